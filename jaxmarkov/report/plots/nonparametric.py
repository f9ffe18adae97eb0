"""Aalen-Johansen curves, with the numbers at risk."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.typing import ColorType

from jaxmarkov.errors import InputError
from jaxmarkov.report.plots.helpers import add_legend, draw_band, format_percent_axis, label_axes
from jaxmarkov.report.style import INK, create_axes, escape_mathtext, select_colors, select_group_colors
from jaxmarkov.validation import Label, get_state_index

if TYPE_CHECKING:
    from jaxmarkov.nonparametric.curves import Curves
    from jaxmarkov.nonparametric.result import NonparametricFit

_MAX_STEPS = 1000  # of a curve, to bound the size of the image
_FIRST_ROW_OFFSET = 38  # points from the time axis to the heading of the numbers at risk
_ROW_HEIGHT = 12  # points


class RiskRow(NamedTuple):
    """A row of the table of numbers at risk."""

    label: str
    color: ColorType
    count_subjects: Callable[[np.ndarray], pd.Series]  # by time


def _write_below_axis(ax: Axes, text: str, x: float, row: int, shift: float = 0, **style: Any) -> None:
    ax.annotate(
        escape_mathtext(text),
        (x, 0),
        (shift, -_FIRST_ROW_OFFSET - _ROW_HEIGHT * row),
        xycoords=ax.get_xaxis_transform(),
        textcoords="offset points",
        va="top",
        size="small",
        annotation_clip=False,
        **style,
    )


def write_numbers_at_risk(ax: Axes, rows: Sequence[RiskRow]) -> None:
    """Write `rows` under the ticks of the time axis."""
    left, right = ax.get_xlim()
    ticks = np.asarray(ax.get_xticks())
    ticks = ticks[(ticks >= left) & (ticks <= right)]
    _write_below_axis(ax, "Number at risk", left, 0, -14, color=INK, weight="bold")
    for index, row in enumerate(rows, 1):
        _write_below_axis(ax, row.label, left, index, -22, color=row.color, ha="right")
        for tick, count in zip(ticks, row.count_subjects(ticks), strict=True):
            _write_below_axis(ax, f"{count:,.0f}", tick, index, color=row.color, ha="center")


def _draw_curve(
    ax: Axes, curves: "Curves", state: str | None, label: str, color: ColorType, level: float
) -> RiskRow:
    """Draw the probability of `state`, or of survival, and return the row of those at risk in any state."""
    times = curves.parse_times(None, curves.start)
    if len(times) > _MAX_STEPS:
        times = np.linspace(curves.start, curves.end, _MAX_STEPS)
    result = curves.survival(times, level=level) if state is None else curves.occupancy(times, level=level)
    estimate, lower, upper = (
        values if state is None else values[state] for values in (result.estimate, result.lower, result.upper)
    )
    draw_band(ax, times, estimate, lower, upper, color, drawstyle="steps-post", linewidth=1.4)
    return RiskRow(label, color, lambda ticks: curves.count_at_risk(ticks).sum(axis=1))


def aalen_johansen(
    result: "NonparametricFit", state: Label | None = None, *, level: float = 0.95, ax: Axes | None = None
) -> Axes:
    """Draw the probability of `state` in each group. By default, draw all states or each group's survival."""
    if not hasattr(result, "summary_times"):
        raise InputError(f"The plot needs a result of `fit_nonparametric`, not a {type(result).__name__}.")
    states = result.states
    label = None if state is None else states[get_state_index(state, states)]
    ax = create_axes(ax, (6.4, 4.4))
    if result.by is None:
        curves = result.groups["all"]
        colors = dict(zip(states, select_colors(len(states)), strict=True))
        names = states if label is None else [label]
        rows = [_draw_curve(ax, curves, name, "", colors[name], level) for name in names]
        rows = [rows[0]._replace(color=INK)]
        quantity = "each state" if label is None else label
    else:
        names = list(result.groups)
        rows = [
            _draw_curve(ax, result.groups[name], label, name, color, level)
            for name, color in zip(names, select_group_colors(len(names)), strict=True)
        ]
        quantity = "survival" if label is None else label
    format_percent_axis(ax)
    add_legend(ax, list(ax.lines)[-len(names) :], names)
    write_numbers_at_risk(ax, rows)
    title = f"Aalen-Johansen probability of {quantity}"
    return label_axes(ax, title, f"Time ({result.time_unit})", "Probability")
