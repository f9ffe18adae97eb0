"""Tables as LaTeX. The output needs only the `booktabs` package, and labels stay text."""

import pandas as pd

from jaxmarkov.data.display import format_number
from jaxmarkov.errors import escape_control_characters

_REPLACEMENTS = str.maketrans(
    {
        **{character: "\\" + character for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\textquotedbl{}",
        "`": r"\textasciigrave{}",
        # At the start of a row, these would be read as an argument of the preceding \\ or \midrule.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "\n": " ",
        "→": r"$\rightarrow$",
        "−": "$-$",
        "≤": r"$\leq$",
        "≥": r"$\geq$",
        "×": r"$\times$",
        "∞": r"$\infty$",
    }
)


def escape_latex(text: object) -> str:
    r"""Return LaTeX that typesets `text` literally.

    >>> print(escape_latex("50% of a_b → c"))
    50\% of a\_b $\rightarrow$ c
    """
    return escape_control_characters(text).translate(_REPLACEMENTS)


def _format_row(cells: list[object], digits: int) -> str:
    return " & ".join(escape_latex(format_number(cell, digits)) for cell in cells) + r" \\"


def _list_levels(label: object) -> list[object]:
    return list(label) if isinstance(label, tuple) else [label]


def format_latex_table(
    table: pd.DataFrame | pd.Series, caption: str = "", digits: int = 4, index: bool = True
) -> str:
    """Return a `table` environment. Numbers have `digits` significant digits, and all text is escaped."""
    frame = table.to_frame(table.name or "") if isinstance(table, pd.Series) else table
    index_names: list[object] = [name or "" for name in frame.index.names] if index else []
    headings = [" ".join(format_number(part, 6) for part in _list_levels(name)) for name in frame.columns]
    rows = []
    for label, values in zip(frame.index, frame.itertuples(index=False), strict=True):
        labels = [format_number(part, 6) for part in _list_levels(label)] if index else []
        rows.append(_format_row([*labels, *values], digits))
    lines = [
        r"\begin{table}",
        r"\centering",
        *([rf"\caption{{{escape_latex(caption)}}}"] if caption else []),
        rf"\begin{{tabular}}{{{'l' * len(index_names)}{'r' * len(headings)}}}",
        r"\toprule",
        _format_row([*index_names, *headings], digits),
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
