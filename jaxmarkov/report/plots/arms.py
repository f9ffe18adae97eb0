"""Fitted curves by arm, each against the observed curve of that arm's subjects."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from jaxmarkov.errors import InputError
from jaxmarkov.report.arms import Arm, list_curve_arms
from jaxmarkov.report.numbers import format_level
from jaxmarkov.report.plots.helpers import (
    add_legend,
    draw_band,
    format_percent_axis,
    label_axes,
    select_prediction_times,
    select_state_colors,
)
from jaxmarkov.report.plots.nonparametric import RiskRow, write_numbers_at_risk
from jaxmarkov.report.style import INK, MUTED, create_axes, escape_mathtext, select_group_colors
from jaxmarkov.report.terminology import Terminology, Texts, build_terminology
from jaxmarkov.results.estimate import Estimate
from jaxmarkov.validation import Label, format_label

if TYPE_CHECKING:
    from jaxmarkov.continuous.result import Fit

_MAX_STEPS = 1000  # of an observed curve, to bound the size of the image
_OBSERVED_POINT_COUNT = 256


class _Curve(NamedTuple):
    """Probabilities by time, with their limits."""

    estimate: pd.Series
    lower: pd.Series
    upper: pd.Series


def _draw_step_curve(ax: Axes, curve: _Curve, color: ColorType, has_band: bool) -> None:
    count = curve.estimate.count()  # values after the end of follow-up are NaN
    steps = np.linspace(0, count - 1, min(_MAX_STEPS, count)).round().astype(int)
    estimate, lower, upper = (values.iloc[steps] for values in curve)
    style: dict[str, Any] = {"drawstyle": "steps-post", "linewidth": 0.8}
    if has_band:
        draw_band(ax, estimate.index, estimate, lower, upper, color, **style)
    else:
        ax.plot(estimate.index, estimate, color=color, **style)


def _draw_arms(
    ax: Axes,
    fit: "Fit",
    arms: Sequence[Arm],
    fitted: Sequence[_Curve],
    observe: Callable[[Arm], _Curve] | None,
    observed_name: str,
    terminology: Terminology,
    colors: Sequence[ColorType],
) -> None:
    """Draw each arm's fitted curve, its observed curve from `observe`, and the numbers at risk."""
    # Rows of `at` that are no arms of the data share the observed curve of all subjects.
    has_own_subjects = len(arms) == 1 or all(arm.subset for arm in arms)
    observed_arms = arms if has_own_subjects else [arms[0]._replace(label="All", subset=None)]
    observed_colors = colors if len(observed_arms) > 1 else [INK if has_own_subjects else MUTED]
    if observe is not None:
        for arm, color in zip(observed_arms, observed_colors, strict=True):
            _draw_step_curve(ax, observe(arm), color, has_band=len(arms) == 1)
    lines = [
        draw_band(ax, curve.estimate.index, *curve, color, linewidth=2)
        for curve, color in zip(fitted, colors, strict=True)
    ]
    names = [arm.label or "Fitted" for arm in arms]
    if len(arms) > 1 and observe is not None:
        lines.append(Line2D([], [], color=MUTED, linewidth=2))
        names.append("Fitted")
    if observe is not None:
        lines.append(Line2D([], [], color=MUTED if len(arms) > 1 else INK, linewidth=0.8))
        names.append(observed_name)
    add_legend(ax, lines, names)
    format_percent_axis(ax)
    ax.set_xlim(0, fitted[0].estimate.index[-1])
    ax.set_xlabel(escape_mathtext(f"Time since entry ({terminology.time_unit})"))
    rows = [
        RiskRow(
            label=arm.label,
            color=color,
            count_subjects=functools.partial(fit.count_at_risk, subset=arm.subset),
        )
        for arm, color in zip(observed_arms, observed_colors, strict=True)
    ]
    write_numbers_at_risk(ax, rows)


def survival(
    fit: "Fit",
    *,
    by: object = None,
    until: float | None = None,
    at: object = "population",
    labels: Texts = None,
    units: Texts = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Plot fitted survival against the Kaplan-Meier curve, with numbers at risk.

    Each level of the covariate `by`, or each row of a table in `at`, has its own curves. By default a
    fitted curve is the average over the subjects of its Kaplan-Meier curve.
    """
    terminology = build_terminology(fit, labels, units)
    arms = list_curve_arms(fit, Arm(label="", at=at, options=options), by, terminology)
    times = select_prediction_times(fit, until)
    level = options.get("level", 0.95)

    def observe(arm: Arm) -> _Curve:
        values = fit.kaplan_meier(level, subset=arm.subset)
        return _Curve(estimate=values.estimate, lower=values.lower, upper=values.upper)

    if not fit.absorbing_states:
        raise InputError("The model has no absorbing state, so there is no survival curve.")
    predictions = [fit.survival(times, arm.at, **arm.options) for arm in arms]
    fitted = [_Curve(estimate=item.estimate, lower=item.lower, upper=item.upper) for item in predictions]
    colors = select_group_colors(max(2, len(arms)))[-len(arms) :]
    ax = create_axes(ax)
    _draw_arms(ax, fit, arms, fitted, observe, "Kaplan-Meier", terminology, colors)
    absorbing = " or ".join(f"“{terminology.format_state(state)}”" for state in fit.absorbing_states)
    return label_axes(ax, f"Survival, with {format_level(level)} bands", None, f"Not yet in {absorbing}")


def state_occupancy(
    fit: "Fit",
    state: Label,
    *,
    by: object = None,
    until: float | None = None,
    at: object = "population",
    labels: Texts = None,
    units: Texts = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Plot the fitted probability of one state by arm, as `survival` does.

    If all transitions are timed exactly, each arm's Aalen-Johansen curve is drawn too.
    """
    terminology = build_terminology(fit, labels, units)
    name = format_label(state)
    state_color = select_state_colors(fit, [name])[name]
    arms = list_curve_arms(fit, Arm(label="", at=at, options=options), by, terminology)
    times = select_prediction_times(fit, until)
    level = options.get("level", 0.95)

    def select_state(values: Estimate) -> _Curve:
        return _Curve(estimate=values.estimate[name], lower=values.lower[name], upper=values.upper[name])

    def observe(arm: Arm) -> _Curve:
        grid = np.linspace(0, times[-1], _OBSERVED_POINT_COUNT)
        return select_state(fit.aalen_johansen(grid, level, subset=arm.subset))

    fitted = [select_state(fit.occupancy(times, arm.at, **arm.options)) for arm in arms]
    colors = select_group_colors(len(arms)) if len(arms) > 1 else [state_color]
    ax = create_axes(ax)
    _draw_arms(
        ax,
        fit,
        arms,
        fitted,
        observe if fit.is_exactly_timed else None,
        "Aalen-Johansen",
        terminology,
        colors,
    )
    title = f"In “{terminology.format_state(name)}”, with {format_level(level)} bands"
    return label_axes(ax, title, None, "Probability")
