"""The cost-effectiveness plane and acceptability curves."""

from typing import TYPE_CHECKING

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.ticker import StrMethodFormatter

from jaxmarkov.report.plots.helpers import add_legend, format_percent_axis, label_axes
from jaxmarkov.report.style import MUTED, create_axes, select_group_colors
from jaxmarkov.validation import Numbers, parse_positive

if TYPE_CHECKING:
    from jaxmarkov.economics.result import CostEffectiveness

_MAX_POINTS = 2000  # for each strategy, to bound the size of the image
_MONEY_FORMAT = "{x:,.10g}"


def cost_effectiveness_plane(
    result: "CostEffectiveness",
    *,
    reference: str | None = None,
    threshold: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the increments of the first 2,000 draws, the mean of all, and a `threshold` per QALY."""
    name, costs, qalys = result.compute_differences(reference)
    slope = None if threshold is None else parse_positive(threshold, "threshold", allow_zero=True)
    colors = dict(zip(result.costs, select_group_colors(result.costs.shape[1]), strict=True))
    ax = create_axes(ax)
    ax.axhline(0, color=MUTED, linewidth=0.6)
    ax.axvline(0, color=MUTED, linewidth=0.6)
    handles: list[Artist] = []
    names = list(costs)
    for strategy in names:
        color = colors[strategy]
        points = qalys[strategy][:_MAX_POINTS], costs[strategy][:_MAX_POINTS]
        ax.scatter(*points, s=7, color=color, alpha=0.3, linewidths=0)
        mean = qalys[strategy].mean(), costs[strategy].mean()
        handles.append(ax.scatter(*mean, s=60, color=color, edgecolors="white", linewidths=1.5, zorder=3))
    if slope is not None:
        handles.append(ax.axline((0, 0), slope=slope, color=MUTED, linestyle="--", linewidth=1))
        names.append(f"{slope:,.10g} per QALY")
    ax.yaxis.set_major_formatter(StrMethodFormatter(_MONEY_FORMAT))
    add_legend(ax, handles, names)
    return label_axes(ax, f"Cost-effectiveness against {name}", "Incremental QALYs", "Incremental cost")


def acceptability_curves(
    result: "CostEffectiveness", thresholds: Numbers | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw the probability that each strategy has the highest net benefit, by the threshold per QALY."""
    table = result.compute_acceptability(thresholds).sort_index()
    ax = create_axes(ax)
    lines = [
        ax.plot(table.index, table[name], color=color)[0]
        for name, color in zip(table, select_group_colors(table.shape[1]), strict=True)
    ]
    format_percent_axis(ax)
    ax.xaxis.set_major_formatter(StrMethodFormatter(_MONEY_FORMAT))
    ax.locator_params(axis="x", nbins=6)
    add_legend(ax, lines, list(table))
    return label_axes(ax, "Acceptability", "Threshold per QALY", "Probability of highest net benefit")
