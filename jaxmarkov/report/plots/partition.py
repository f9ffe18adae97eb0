"""Ocaña-Riola's two diagnostics."""

from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.axes import Axes

from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.report.plots.helpers import (
    add_legend,
    format_time_axis,
    label_axes,
    require_single_scenario,
    select_prediction_times,
)
from jaxmarkov.report.style import INK, MUTED, create_axes, select_colors, select_group_colors
from jaxmarkov.report.terminology import Texts, build_terminology
from jaxmarkov.validation import format_transition, normalize_parameter_name

if TYPE_CHECKING:
    from jaxmarkov.continuous.result import Fit

_BIN_COUNT = 10
_MAX_LABELED_DIFFERENCES = 8


def crude_rates(
    fit: "Fit",
    transition: str | None = None,
    *,
    labels: Texts = None,
    units: Texts = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a transition's crude rate in each interval of the partition, beside its fitted rate.

    Most intervals hold no transition, so the mean over each tenth of follow-up is drawn too.
    A trend in it speaks against a constant rate.
    """
    terminology = build_terminology(fit, labels, units)
    pairs = {format_transition(pair): pair for pair in fit.transitions}
    name = next(iter(pairs)) if transition is None else normalize_parameter_name(transition)
    if name not in pairs:
        raise build_unknown_name_error("transition", name, pairs)
    rates = fit.crude_rates()[name].dropna()
    fitted = fit.intensity().estimate.loc[pairs[name]]
    middle = rates.index.mid.to_numpy()
    length = rates.index.length.to_numpy()
    edges = np.linspace(rates.index.left.min(), rates.index.right.max(), _BIN_COUNT + 1)
    total, time = (np.histogram(middle, edges, weights=weights)[0] for weights in (rates * length, length))
    ax = create_axes(ax)
    handles = [
        ax.scatter(middle, rates, 9, MUTED, alpha=0.5, linewidths=0, rasterized=len(rates) > 2000),
        ax.stairs(total / np.where(time > 0, time, np.nan), edges, baseline=None, color=INK, linewidth=1.5),
        ax.axhline(fitted, color=select_group_colors(2)[1], linestyle="--"),
    ]
    ax.set_yscale(
        "symlog", linthresh=10 ** np.floor(np.log10(max(fitted, rates.max() / 1e6) or 1)), linscale=0.6
    )
    ax.yaxis.set_major_formatter("{x:g}")
    ax.set_ylim(bottom=-0.1 * ax.yaxis.get_transform().linthresh)  # type: ignore[attr-defined]
    add_legend(ax, handles, ["Each interval", "Mean", "Fitted"])
    title = f"Crude rates of {terminology.format_transition(pairs[name])}"
    return label_axes(ax, title, f"Time since entry ({terminology.time_unit})", "Rate")


def method_gap(
    fit: "Fit",
    other: "Fit",
    *,
    until: float | None = None,
    at: object = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Plot the entries of P(t) of one fit minus those of another, and name the largest differences.

    Ocaña-Riola compares `method="approximate"` with `method="partition"`.
    """
    if fit.states != other.states:
        raise InputError("The two fits must have the same states, in the same order.")
    times = select_prediction_times(fit, until)
    first, second = (
        require_single_scenario(model.transition_matrix(times, at, **options)).estimate
        for model in (fit, other)
    )
    differences = (first - second).unstack("from").swaplevel(axis=1)
    sizes = differences.abs().max()
    largest = sizes[sizes > 0].nlargest(_MAX_LABELED_DIFFERENCES).index
    ax = create_axes(ax)
    ax.axhline(0, color=INK, linewidth=0.8)
    if len(largest) < np.count_nonzero(sizes):
        ax.plot(times, differences.drop(columns=largest), color="#c5ccd3", linewidth=0.8)
    lines = [
        ax.plot(times, differences[pair], color=color)[0]
        for pair, color in zip(largest, select_colors(len(largest)), strict=True)
    ]
    if lines:
        add_legend(ax, lines, [format_transition(pair) for pair in largest])
    ax.margins(x=0)
    title = f"P(t): {fit.method} minus {other.method}"
    return label_axes(
        ax, title, format_time_axis(fit, at, options, build_terminology(fit)), "Difference in probability"
    )
