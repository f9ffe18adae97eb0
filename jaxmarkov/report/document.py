"""A report, and its export as a page, as LaTeX tables and as figure files."""

import dataclasses
from collections.abc import Iterable, Sequence

import pandas as pd
from matplotlib.figure import Figure

from jaxmarkov.data import write_file
from jaxmarkov.report.files import parse_figure_formats, write_directory
from jaxmarkov.report.page import Plot, Section, Table, encode_figure, render_page
from jaxmarkov.results import rendering
from jaxmarkov.validation import Labels, PathLike


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The sections of a report. No `write_` method overwrites one of its `inputs`."""

    title: str
    subtitle: str
    sections: Sequence[Section]

    def _list_blocks[T](self, kind: type[T]) -> list[T]:
        return [block for section in self.sections for block in section.blocks if isinstance(block, kind)]

    @property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The text of each table, by name."""
        return {table.name: table.cells for table in self._list_blocks(Table)}

    @property
    def figures(self) -> dict[str, Figure]:
        """The matplotlib figures, by name. Changes to them appear in files that are written afterwards."""
        return {plot.name: plot.figure for plot in self._list_blocks(Plot)}

    def render_html(self) -> str:
        """Return the self-contained page."""
        return render_page(self.title, self.sections, self.subtitle)

    def render_latex(self) -> dict[str, str]:
        """Return each table as LaTeX for `booktabs`, by name."""
        return {
            table.name: rendering.render_latex(
                [rendering.Section(title=table.title, table=table.cells, paragraphs=[table.note])]
            )
            for table in self._list_blocks(Table)
        }

    def write_html(self, path: PathLike, inputs: Iterable[object] = ()) -> None:
        """Write the page to `path`."""
        write_file(path, self.render_html(), inputs)

    def write_latex(self, directory: PathLike, inputs: Iterable[object] = ()) -> None:
        """Write each table to `directory` as NAME.tex."""
        write_directory(
            directory, {f"{name}.tex": text for name, text in self.render_latex().items()}, inputs
        )

    def write_figures(
        self, directory: PathLike, formats: Labels = None, inputs: Iterable[object] = ()
    ) -> None:
        """Write each figure to `directory` in each of `formats`: by default as NAME.pdf and NAME.svg."""
        contents = {
            f"{name}.{file_format}": encode_figure(figure, file_format)
            for file_format in parse_figure_formats(formats)
            for name, figure in self.figures.items()
        }
        write_directory(directory, contents, inputs)
