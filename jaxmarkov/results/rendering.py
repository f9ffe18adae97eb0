"""Sections of a result, and their rendering as text of 80 columns, as HTML and as LaTeX."""

import abc
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import pandas as pd

from jaxmarkov.data.display import format_html_table, format_html_text, format_text_table, wrap_paragraph
from jaxmarkov.data.notices import omit_identifiers
from jaxmarkov.data.output import write_file
from jaxmarkov.results.latex import escape_latex, format_latex_table
from jaxmarkov.validation import PathLike


class Section(NamedTuple):
    """One part of a displayed result. The fields are optional, and are rendered in this order."""

    title: str = ""
    table: pd.DataFrame | pd.Series | None = None
    paragraphs: Sequence[str] = ()
    notices: Sequence[str] = ()  # each is prefixed with "Note: "
    show_index: bool = True
    digits: int = 4  # significant digits of the numbers in `table`
    # Yields other layouts of `table`. Text uses the first that fits 80 columns, or else the last.
    generate_narrow_tables: Callable[[], Iterable[pd.DataFrame]] = tuple


class Renderable(abc.ABC):
    """A result whose `repr` and notebook display come from `build_sections`.

    A dataclass that derives from it needs `repr=False`.
    """

    @abc.abstractmethod
    def build_sections(self) -> Sequence[Section]:
        """Return the sections to display."""

    def to_latex(self, path: PathLike | None = None) -> str | None:
        """Write the displayed tables to `path` as LaTeX for `booktabs`, or return the text if it is None."""
        text = render_latex(self.build_sections())
        if path is None:
            return text
        write_file(path, text)
        return None

    def __repr__(self) -> str:
        return render_text(self.build_sections())

    def _repr_html_(self) -> str:
        return render_html(self.build_sections())


def _format_section_table(section: Section) -> str:
    if section.table is None:
        return ""
    text = format_text_table(section.table, section.digits, section.show_index)
    if "\n\n" in text:  # a blank line separates the blocks of a wrapped table
        for table in section.generate_narrow_tables():
            text = format_text_table(table, section.digits, section.show_index)
            if "\n\n" not in text:
                break
    return text.lstrip("\n")  # the header of an unnamed Series is blank


def _format_section_text(section: Section) -> str:
    parts = [
        wrap_paragraph(section.title),
        _format_section_table(section),
        *map(wrap_paragraph, section.paragraphs),
        *(wrap_paragraph(f"Note: {notice}", "  ") for notice in section.notices),
    ]
    return "\n".join(filter(None, parts))


def _format_section_html(section: Section) -> str:
    parts = [
        format_html_text(section.title, "strong") if section.title else "",
        "" if section.table is None else format_html_table(section.table, section.digits, section.show_index),
        *(format_html_text(paragraph, "p") for paragraph in section.paragraphs),
        *(format_html_text(f"Note: {notice}", "p") for notice in section.notices),
    ]
    return f"<div>{''.join(parts)}</div>" if any(parts) else ""


def _format_section_latex(section: Section) -> str:
    paragraphs = [*section.paragraphs, *(f"Note: {notice}" for notice in omit_identifiers(section.notices))]
    if section.table is None:
        heading = escape_latex(section.title)
    else:
        heading = format_latex_table(section.table, section.title, section.digits, section.show_index)
    return "\n\n".join(filter(None, [heading.rstrip(), *map(escape_latex, omit_identifiers(paragraphs))]))


def render_latex(sections: Iterable[Section]) -> str:
    """Return the non-empty `sections` as LaTeX, with all text escaped and without identifiers."""
    return "\n\n".join(filter(None, map(_format_section_latex, sections))) + "\n"


def render_text(sections: Iterable[Section]) -> str:
    """Return the non-empty `sections` as text, separated by blank lines.

    >>> print(render_text([Section("Title", paragraphs=["Text."]), Section(notices=["A notice."])]))
    Title
    Text.
    <BLANKLINE>
    Note: A notice.
    """
    return "\n\n".join(filter(None, map(_format_section_text, sections)))


def render_html(sections: Iterable[Section]) -> str:
    """Return the non-empty `sections` as HTML, with all text escaped."""
    return "\n".join(filter(None, map(_format_section_html, sections)))
