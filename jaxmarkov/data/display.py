"""Numbers and tables as text for a terminal of 80 columns, and as HTML."""

import html
import textwrap

import numpy as np
import pandas as pd

from jaxmarkov.errors import escape_control_characters

WIDTH = 80
_NO_MATHS = "tex2jax_ignore mathjax_ignore"  # keeps a notebook from typesetting a label such as $x$


def wrap_paragraph(text: str, indent: str = "") -> str:
    """Wrap text to the terminal, with `indent` before each line but the first."""
    return textwrap.fill(
        escape_control_characters(text),
        WIDTH,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def format_number(value: object, digits: int = 4) -> str:
    """Format a number to `digits` significant digits, and a missing one as a dash.

    >>> [format_number(value) for value in (0.123456, 12345.6, 1.5e-7, float("nan"), 3)]
    ['0.1235', '12346', '1.5e-07', '-', '3']
    """
    if not isinstance(value, float | np.floating):
        return "-" if value is None or value is pd.NA else escape_control_characters(value)
    number = float(value) + 0.0  # without the sign of -0.0
    if np.isnan(number):
        return "-"
    return f"{number:.0f}" if 10**digits - 1 <= abs(number) < 1e9 else f"{number:.{digits}g}"


def _format_cells(table: pd.DataFrame | pd.Series, digits: int) -> pd.DataFrame:
    frame = table.to_frame(table.name or "") if isinstance(table, pd.Series) else table
    cells = frame.astype(object).map(lambda value: format_number(value, digits))
    return cells.rename(
        index=lambda name: format_number(name, 6), columns=lambda name: format_number(name, 6)
    )


def format_text_table(table: pd.DataFrame | pd.Series, digits: int = 4, index: bool = True) -> str:
    """Format a table in 80 columns. Columns that do not fit continue below."""
    if table.empty:
        return "(none)"
    with pd.option_context("display.unicode.east_asian_width", True):
        # Three columns are left for the mark that pandas ends a continued block with.
        text = _format_cells(table, digits).to_string(index=index, line_width=WIDTH - 3)
    return "\n".join(line.rstrip() for line in text.splitlines())


def format_html_table(table: pd.DataFrame | pd.Series, digits: int = 4, index: bool = True) -> str:
    """Return a table as HTML in which labels stay text."""
    text = _format_cells(table, digits)
    if index and text.index.nlevels == text.columns.nlevels == 1:  # one row of headings, not two
        corner = " \\ ".join(str(name) for name in (text.index.name, text.columns.name) if name)
        text = text.rename_axis(index=[None], columns=[corner or None])
    with pd.option_context("display.max_colwidth", None):
        return text.to_html(index=index, border=0, classes=_NO_MATHS)


def format_html_text(text: str, tag: str = "pre") -> str:
    """Return text as an HTML element in which it stays text."""
    return f'<{tag} class="{_NO_MATHS}">{html.escape(escape_control_characters(text))}</{tag}>'
