"""A self-contained HTML page: no script, and nothing to fetch."""

import base64
import io
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jinja2
import matplotlib
import pandas as pd
from markupsafe import Markup
from matplotlib.figure import Figure

from jaxmarkov import __version__
from jaxmarkov.data import format_html_table
from jaxmarkov.data.notices import omit_identifiers
from jaxmarkov.errors import escape_control_characters

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("jaxmarkov.report", "templates"), autoescape=True, trim_blocks=True
)
_TABLE_TEMPLATE = (
    '<h3>{title}</h3><div class="table">'
    "<table><thead>{header}</thead><tbody>{body}</tbody></table></div>{note}"
)


class Table(NamedTuple):
    """A table of text with a title. The index of `cells` labels the rows."""

    name: str  # of its file
    title: str
    cells: pd.DataFrame
    note: str = ""


class Plot(NamedTuple):
    """A figure with the name of its file."""

    name: str
    figure: Figure


# A mapping is a list of headings, each with its own list. `Markup` is trusted HTML.
type Text = str | Sequence[str] | Mapping[str, Sequence[str]]
type Block = Text | pd.DataFrame | pd.Series | Table | Figure | Plot


class Section(NamedTuple):
    """A heading over blocks: paragraphs, lists of text, tables and matplotlib figures."""

    heading: str
    blocks: Sequence[Block]


class Caution(str):
    """A paragraph that the reader must not miss."""


def render_page(title: str, sections: Iterable[Section], subtitle: str = "") -> str:
    """Return the HTML of a page. All text in it is escaped, and notices lose their identifiers."""
    rendered = [Section(heading, [_render_block(block) for block in blocks]) for heading, blocks in sections]
    template = _TEMPLATES.get_template("page.html")
    return template.render(title=title, subtitle=subtitle, sections=rendered, version=__version__)


def _render_block(block: Block) -> Markup:
    if isinstance(block, Figure):
        return _render_figure(block)
    if isinstance(block, Plot):
        return _render_figure(block.figure)
    if isinstance(block, Table):
        return _render_table(block)
    if isinstance(block, Markup):
        return block
    if isinstance(block, Mapping):
        groups = (
            Markup("<h3>{}</h3>{}").format(escape_control_characters(heading), _render_block(items))
            for heading, items in block.items()
        )
        return Markup("").join(groups)
    if isinstance(block, pd.DataFrame | pd.Series):
        table = format_html_table(block, index=not isinstance(block.index, pd.RangeIndex))
        return Markup('<div class="table">{}</div>').format(Markup(table))
    if not isinstance(block, str):
        items = (
            Markup("<li>{}</li>").format(escape_control_characters(item)) for item in omit_identifiers(block)
        )
        return Markup("<ul>{}</ul>").format(Markup("").join(items))
    if isinstance(block, Caution):
        return Markup('<p class="caution" role="alert">{}</p>').format(escape_control_characters(block))
    return Markup("<p>{}</p>").format(escape_control_characters(*omit_identifiers([block])))


def _render_row(labels: Iterable[object], values: Iterable[object], value_tag: str) -> Markup:
    cells = [
        *(Markup('<th class="label">{}</th>').format(escape_control_characters(text)) for text in labels),
        *(Markup("<{0}>{1}</{0}>").format(value_tag, escape_control_characters(text)) for text in values),
    ]
    return Markup("<tr>{}</tr>").format(Markup("").join(cells))


def _render_table(table: Table) -> Markup:
    cells = table.cells
    labels = cells.index.to_frame().itertuples(index=False)
    rows = map(_render_row, labels, cells.itertuples(index=False), itertools.repeat("td"))
    return Markup(_TABLE_TEMPLATE).format(
        title=escape_control_characters(table.title),
        header=_render_row([name or "" for name in cells.index.names], cells.columns, "th"),
        body=Markup("").join(rows),
        note=Markup('<p class="note">{}</p>').format(escape_control_characters(table.note))
        if table.note
        else "",
    )


def encode_figure(figure: Figure, file_format: str) -> bytes:
    """Return `figure` as a reproducible "svg" or "pdf" file, in which text stays text."""
    image = io.BytesIO()
    metadata = {"Creator": None, "Date" if file_format == "svg" else "CreationDate": None}
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jaxmarkov", "pdf.fonttype": 42}),
        warnings.catch_warnings(),
    ):
        if file_format == "svg":  # the viewer's fonts cover every script
            warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(image, format=file_format, metadata=metadata)
    return image.getvalue()


def _render_figure(figure: Figure) -> Markup:
    titles = [
        figure.get_suptitle(),
        *(ax.get_title(side) for ax in figure.axes for side in ("left", "center")),
    ]
    description = next(filter(None, titles), "Plot").replace(r"\$", "$")
    source = base64.b64encode(encode_figure(figure, "svg")).decode()
    return Markup('<img alt="{}" src="data:image/svg+xml;base64,{}">').format(description, source)
