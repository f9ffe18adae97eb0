"""Tables of values as pictures: a matrix, and hazard ratios."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from jaxmarkov.data import format_number
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.report.numbers import Interval, format_level, list_row_intervals, select_ratio_format
from jaxmarkov.report.plots.helpers import extract_matrix, label_axes
from jaxmarkov.report.style import INK, MUTED, create_axes, escape_mathtext
from jaxmarkov.report.terminology import Texts, build_terminology
from jaxmarkov.validation import normalize_parameter_name, parse_list

_MAX_ANNOTATED_STATES = 12
_MAX_HEADING_LENGTH = 75  # characters


def heatmap(source: object, *, ax: Axes | None = None) -> Axes:
    """Shade a matrix, or that of a result or a known model. A generator's diagonal is left unshaded."""
    matrix = extract_matrix(source)
    values = matrix.to_numpy()
    ax = create_axes(ax, (6.0, 4.8))
    # On a square-root scale the small entries off the diagonal still show.
    scale = PowerNorm(0.5, 0, max(values.max(), 0) or 1)
    image = ax.imshow(np.ma.masked_less(values, 0), cmap="Blues", norm=scale, aspect="auto")
    if max(values.shape) > _MAX_ANNOTATED_STATES:
        ax.figure.colorbar(image, ax=ax)
    else:
        size = "small" if max(values.shape) < 8 else "x-small"
        for (row, column), value in np.ndenumerate(values):
            text_color = "white" if value > 0 and scale(value) > 0.6 else INK
            ax.text(
                column,
                row,
                format_number(value, 3 - (abs(value) < 0.1)),
                ha="center",
                va="center",
                color=text_color,
                size=size,
            )
    is_crowded = sum(map(len, matrix.columns)) > 40
    ax.set_xticks(range(values.shape[1]), map(escape_mathtext, matrix.columns), rotation=90 * is_crowded)
    ax.set_yticks(range(len(values)), map(escape_mathtext, matrix.index))
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    title = getattr(source, "title", "")
    return label_axes(ax, title if isinstance(title, str) else "", "To", "From")


def _list_forest_rows(
    source: Any, table: pd.DataFrame, labels: Texts, units: Texts
) -> list[tuple[str, int | None]]:
    """Return the text of each line of a forest plot, and its row of `table`, which is None for a heading."""
    if isinstance(source, pd.DataFrame):
        return [(str(name), index) for index, name in enumerate(table.index)]
    terminology = build_terminology(source, labels, units)
    rows: list[tuple[str, int | None]] = []
    for comparison, transitions in terminology.group_effects(source, table.index).items():
        rows.append((comparison, None))
        rows += transitions
    return rows


def _format_ratio_axis(ax: Axes, intervals: Sequence[Interval]) -> None:
    estimates = [1.0, *(item.estimate for item in intervals)]
    # One huge interval must not squeeze the others to dots.
    left = max(min([1.0, *(item.lower for item in intervals)]), min(estimates) / 10) / 1.15
    right = min(max([1.0, *(item.upper for item in intervals)]), max(estimates) * 10) * 1.15
    ax.set(xscale="log", xlim=(left, right))
    if right / left > 300:
        ax.xaxis.set_major_locator(LogLocator())
    elif right / left > 3:
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if right / left > 15 else (1, 1.5, 2, 3, 5, 7)))
    else:
        ax.xaxis.set_major_locator(MaxNLocator(5))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())


def hazard_ratios(
    source: Any,
    *,
    parameters: Sequence[str] | None = None,
    labels: Texts = None,
    units: Texts = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw a forest plot of a fit's hazard ratios, or those in `parameters`, or rows of `hazard_ratios()`."""
    table = source if isinstance(source, pd.DataFrame) else source.hazard_ratios(**options)
    if table.empty:
        raise InputError("The model has no covariates or breaks, so there are no hazard ratios.")
    if parameters is not None:
        names = [normalize_parameter_name(name) for name in parse_list(parameters)]
        for name in set(names) - set(table.index):
            raise build_unknown_name_error("hazard ratio in `parameters`", name, table.index)
        table = table.loc[names]
    intervals = list_row_intervals(table)
    ratio_format = select_ratio_format(intervals)
    rows = _list_forest_rows(source, table, labels, units)
    drawn = {
        line: intervals[index]
        for line, (_, index) in enumerate(rows)
        if index is not None and intervals[index].is_determined
    }
    ax = create_axes(ax, (7.0, 1.2 + 0.26 * len(rows)))
    _format_ratio_axis(ax, list(drawn.values()))
    left, right = ax.get_xlim()
    ax.axvline(1, color=MUTED, linewidth=0.8)
    lower = [max(item.lower, left) for item in drawn.values()]
    upper = [min(item.upper, right) for item in drawn.values()]
    ax.hlines(list(drawn), lower, upper, color=INK)
    ax.plot([item.estimate for item in drawn.values()], list(drawn), "s", color=INK, markersize=5)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.set_yticks(range(len(rows)), ["" if index is None else escape_mathtext(text) for text, index in rows])
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    style: dict[str, Any] = {"transform": ax.get_yaxis_transform(), "va": "center", "size": "small"}
    for line, (text, index) in enumerate(rows):
        if index is None:
            box = {"color": "white", "pad": 1}
            heading = escape_mathtext(textwrap.shorten(text, _MAX_HEADING_LENGTH, placeholder="…"))
            ax.text(0, line, heading, weight="bold", bbox=box, in_layout=False, **style)
        else:
            ax.text(1.02, line, ratio_format.format_interval(intervals[index]), **style)
    title = "Hazard ratios"
    if not isinstance(source, pd.DataFrame):
        title += f", with {format_level(options.get('level', 0.95))} intervals"
    return label_axes(ax, title, "Hazard ratio (log scale)", "")
