"""Probabilities over time. Further keywords go to the prediction: `start`, `level`, `interval` and so on."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxmarkov.data import format_label
from jaxmarkov.report.arms import Arm, list_curve_arms
from jaxmarkov.report.numbers import format_level
from jaxmarkov.report.plots.helpers import (
    add_legend,
    draw_band,
    format_percent_axis,
    format_time_axis,
    label_axes,
    require_single_scenario,
    select_prediction_times,
    select_state_colors,
)
from jaxmarkov.report.style import INK, create_axes, select_colors
from jaxmarkov.report.terminology import Terminology, Texts, build_terminology, parse_texts
from jaxmarkov.validation import Label, Labels, Numbers

if TYPE_CHECKING:
    from jaxmarkov.continuous.result import Fit

# The dash pattern of each arm, as an offset and the lengths of dashes and gaps.
_LINE_STYLES = [(0, ()), *((0, (4, 1.5, *(1, 1.5) * dot_count)) for dot_count in range(7))]


def transition_probabilities(
    fit: "Fit",
    from_state: Label | None = None,
    *,
    by: object = None,
    until: float | None = None,
    at: object = None,
    labels: Texts = None,
    units: Texts = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Plot one row of P(t) with bands: by default, that of the state which most subjects start in.

    Each level of the covariate `by`, or each row of a table in `at`, has its own line style.
    """
    terminology = build_terminology(fit, labels, units)
    if from_state is None:
        rows = fit.histories
        counts = dict(
            zip(rows.states, np.bincount(rows.state[rows.starts], minlength=len(rows.states)), strict=True)
        )
        from_state = max(fit.states, key=lambda state: counts.get(state, 0))
    origin = format_label(from_state)
    times = select_prediction_times(fit, until)
    arms = list_curve_arms(fit, Arm(label="", at=at, options=options), by, terminology)
    predictions = [fit.occupancy(times, arm.at, initial=origin, **arm.options) for arm in arms]
    palette = select_state_colors(fit, None)
    ax = create_axes(ax)
    handles = [Line2D([], [], color=color) for color in palette.values()]
    names = [terminology.format_state(state) for state in palette]
    for arm, values, style in zip(arms, predictions, _LINE_STYLES, strict=False):
        for state, color in palette.items():
            limits = values.lower[state], values.upper[state]
            draw_band(ax, times, values.estimate[state], *limits, color, linestyle=style)
        if len(arms) > 1:
            handles.append(Line2D([], [], color=INK, linestyle=style))
            names.append(arm.label)
    add_legend(ax, handles, names, None if len(arms) > 1 else "State")
    format_percent_axis(ax)
    title = (
        f"Starting in “{terminology.format_state(origin)}”, with {format_level(predictions[0].level)} bands"
    )
    return label_axes(ax, title, format_time_axis(fit, at, options, terminology), "Probability")


def occupancy(
    source: "Fit | pd.DataFrame",
    *,
    until: float | None = None,
    at: object = None,
    labels: Texts = None,
    units: Texts = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Stack the proportions in each state over time, from a fit or from a table of time by state.

    A fit's subjects start as they do in the data, or as `initial` says.
    """
    if isinstance(source, pd.DataFrame):
        terminology = Terminology(labels=parse_texts(labels, "labels"), units=parse_texts(units, "units"))
        proportions = source.div(source.sum(axis=1), axis=0)
        axis = terminology.format_axis(str(source.index.name or "time"))
    else:
        terminology = build_terminology(source, labels, units)
        proportions = require_single_scenario(
            source.occupancy(select_prediction_times(source, until), at, **options)
        ).estimate
        axis = format_time_axis(source, at, options, terminology)
    ax = create_axes(ax)
    areas = ax.stackplot(
        proportions.index, proportions.to_numpy().T, colors=select_colors(proportions.shape[1])
    )
    add_legend(
        ax, areas[::-1], [terminology.format_state(state) for state in proportions.columns[::-1]], "State"
    )
    format_percent_axis(ax)
    return label_axes(ax, "Expected proportion in each state", axis, "Proportion of subjects")


def prevalence(
    fit: "Fit",
    times: Numbers | None = None,
    *,
    states: Labels = None,
    at: object = None,
    labels: Texts = None,
    units: Texts = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Plot the observed proportion in each state (dots) against the expected one (lines).

    `subset={"arm": "drug"}` selects the subjects of one arm.
    """
    terminology = build_terminology(fit, labels, units)
    palette = select_state_colors(fit, states)
    counts = fit.prevalence(times, at, **options)
    total = counts.observed.sum(axis=1).replace(0, np.nan).sort_index()
    observed, *expected = (
        table.sort_index().div(total, axis=0)
        for table in (counts.observed, counts.expected, counts.lower, counts.upper)
    )
    ax = create_axes(ax)
    lines = []
    for state, color in palette.items():
        estimate, lower, upper = (table[state] for table in expected)
        lines.append(draw_band(ax, total.index, estimate, lower, upper, color))
        ax.plot(total.index, observed[state], "o", color=color, markersize=4, clip_on=False)
    keys = [Line2D([], [], color=INK, marker="o", markersize=4, linestyle=""), Line2D([], [], color=INK)]
    add_legend(ax, [*keys, *lines], ["Observed", "Expected", *map(terminology.format_state, palette)])
    format_percent_axis(ax)
    if fit.histories.time_unit and fit.time_column not in terminology.labels:  # the column held dates
        axis = f"Time ({terminology.time_unit})"
    else:
        axis = terminology.format_axis(fit.time_column)
    arm = ", ".join(terminology.format_value(*item) for item in (options.get("subset") or {}).items())
    title = f"Prevalence: {arm}" if arm else "Observed and expected prevalence"
    return label_axes(ax, title, axis, "Proportion of the subjects counted")
