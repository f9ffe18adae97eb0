"""Plots of a simulation study, after Morris, White and Crowther (2019).

Each takes the result of `study` or `summarize_estimates`, and returns a matplotlib figure. `measure` is a
column of its `summary`, or of its `performance` together with an `element` such as "1->2".
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxmarkov.data import format_number
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.inference.intervals import compute_normal_quantile
from jaxmarkov.report.style import INK, MUTED, create_axes, escape_mathtext, select_colors
from jaxmarkov.study.performance.moments import covers
from jaxmarkov.study.performance.tables import PerformanceTables

_NORMAL_QUANTILE = compute_normal_quantile(0.95)


def _create_figure(
    title: str, size: tuple[float, float], row_count: int = 1, column_count: int = 1, **shared: Any
) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(escape_mathtext(title), x=0.01, ha="left", fontsize=11)
    return figure, [
        create_axes(ax) for ax in figure.subplots(row_count, column_count, squeeze=False, **shared).ravel()
    ]


def _format_measure(measure: str) -> str:
    words = measure.replace("_", " ").replace(" se", " SE").replace("mse", "MSE")
    return words[0].upper() + words[1:]


def _select_rows(
    result: PerformanceTables, measure: str, element: str | None = None, estimand: str | None = None
) -> pd.DataFrame:
    """Return the rows of the table that holds a measure."""
    table = result.summary if element is None and measure in result.summary else result.performance
    if f"{measure}_mcse" not in table:
        known = [name for name in (*result.summary, *result.performance) if name.endswith("_mcse")]
        raise build_unknown_name_error("measure", measure, [name.removesuffix("_mcse") for name in known])
    for column, requested in (("estimand", estimand), ("element", element)):
        if column in table and (requested is not None or column == "estimand"):
            matching = table if element is None else table[table["element"] == element]
            requested = requested or (matching if len(matching) else table)[column].iloc[0]
            if requested not in set(table[column]):
                raise build_unknown_name_error(column, requested, table[column].unique())
            table = table[table[column] == requested]
    return table


def _format_cell_names(result: PerformanceTables, cells: Iterable[int]) -> list[str]:
    levels = result.levels
    parts = [
        [
            ("" if name == "truth" else f"{name} ") + format_number(levels[name][cell])
            for name in result.factors
        ]
        for cell in cells
    ]
    return [escape_mathtext(", ".join(part)) for part in parts]


def _get_reference_value(result: PerformanceTables, measure: str) -> float:
    return result.level if measure.endswith("coverage") else 0.0


def _add_legend(figure: Figure, ax: Axes) -> None:
    figure.legend(*ax.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)


def lollipop(
    result: PerformanceTables,
    measure: str = "total_deviation",
    element: str | None = None,
    estimand: str | None = None,
) -> Figure:
    """Draw a measure for each cell and estimator, with its 95% Monte Carlo interval in brackets."""
    table = _select_rows(result, measure, element, estimand)
    names = result.estimator_names
    keys = table[["cell", "element"] if "element" in table and element is None else ["cell"]]
    position = keys.groupby(list(keys), sort=False).ngroup().to_numpy()
    distinct = keys.drop_duplicates()
    labels = _format_cell_names(result, distinct["cell"])
    if "element" in distinct:
        labels = [
            ", ".join(filter(None, [cell, escape_mathtext(name)]))
            for cell, name in zip(labels, distinct["element"], strict=True)
        ]
    title = (
        _format_measure(measure) + (f" of {element}" if element else "") + ", with 95% Monte Carlo intervals"
    )
    figure, (ax,) = _create_figure(title, (8, 1.4 + len(labels) * (0.14 + 0.1 * len(names))))
    target = _get_reference_value(result, measure)
    ax.axvline(target, color=MUTED, linewidth=0.8, linestyle="--")
    for index, (name, color) in enumerate(zip(names, select_colors(len(names)), strict=True)):
        is_plotted = (table["estimator"] == name).to_numpy() & np.isfinite(table[measure].to_numpy())
        y = position[is_plotted] + 0.75 * (index - (len(names) - 1) / 2) / len(names)
        value = table[measure][is_plotted]
        half_width = _NORMAL_QUANTILE * table[f"{measure}_mcse"][is_plotted]
        if is_plotted.any():
            ax.hlines(y, target, value, color=color, linewidth=1)
            ax.plot(value, y, "o", color=color, markersize=4, label=escape_mathtext(name))
            ax.plot(
                value - half_width,
                y,
                linestyle="",
                marker="$($",
                color=color,
                markersize=6,
                markeredgewidth=0,
            )
            ax.plot(
                value + half_width,
                y,
                linestyle="",
                marker="$)$",
                color=color,
                markersize=6,
                markeredgewidth=0,
            )
    ax.set_yticks(range(len(labels)), labels, fontsize=9)
    ax.set_ylim(len(labels) - 0.5, -0.5)
    _add_legend(figure, ax)
    return figure


def nested_loop(
    result: PerformanceTables,
    measure: str = "total_deviation",
    element: str | None = None,
    estimand: str | None = None,
) -> Figure:
    """Draw a measure over all cells in order, above steps that show each factor's level."""
    table = _select_rows(result, measure, element, estimand)
    factors = result.factors
    cell_count = len(result.elements)
    if "element" in table and element is None:
        raise InputError(
            f"A nested-loop plot of {measure} needs an `element`, such as {table['element'].iloc[0]!r}."
        )
    factor_height = 0.2 + 0.5 * len(factors)
    edges = np.arange(cell_count + 1)
    title = _format_measure(measure) + (f" of {element}" if element else "") + " in every cell"
    figure, (ax, steps) = _create_figure(
        title, (8, 3.8 + factor_height), 2, sharex=True, height_ratios=[3, factor_height]
    )
    for name, color in zip(result.estimator_names, select_colors(len(result.estimator_names)), strict=True):
        values = table[table["estimator"] == name].set_index("cell")[measure].reindex(range(cell_count))
        ax.stairs(
            values.where(np.isfinite(values)),
            edges,
            baseline=None,
            color=color,
            linewidth=1.5,
            label=escape_mathtext(name),
        )
    ax.axhline(_get_reference_value(result, measure), color=MUTED, linewidth=0.8, linestyle="--")
    for row, name in enumerate(factors):
        codes, levels = pd.factorize(pd.Series(result.levels[name]))
        steps.stairs(0.45 * codes / codes.max() - row, edges, baseline=None, color=MUTED)
        steps.text(
            0,
            0.55 - row,
            escape_mathtext(f"{name}: {', '.join(map(format_number, levels))}"),
            fontsize=9,
            color=INK,
        )
    steps.set(xlim=(0, cell_count), ylim=(0.9 - len(factors), 1))
    steps.set_axis_off()
    ax.set_xticks([])
    _add_legend(figure, ax)
    return figure


def heat_map(
    result: PerformanceTables,
    measure: str = "bias",
    estimator: str | None = None,
    truth: str | None = None,
    estimand: str | None = None,
) -> Figure:
    """Draw one estimator's measure by cell and element, for one truth. The defaults are the first ones."""
    table = _select_rows(result, measure, None, estimand)
    if "element" not in table:
        raise InputError(f"A heat map needs a measure of single elements, such as 'bias', not {measure!r}.")
    for column, requested in (("estimator", estimator), ("truth", truth)):
        if column not in table and requested is None:
            continue
        if requested is not None and requested not in set(table.get(column, ())):
            raise build_unknown_name_error(column, requested, set(table.get(column, ())))
        table = table[table[column] == (requested or table[column].iloc[0])]
    cell_index, cells = pd.factorize(table["cell"].to_numpy())
    element_index, elements = pd.factorize(table["element"].to_numpy())
    grid = np.full((len(cells), len(elements)), np.nan)
    grid[cell_index, element_index] = table[measure]
    target = _get_reference_value(result, measure)
    values = np.ma.masked_invalid(grid)
    title = f"{_format_measure(measure)} of {table['estimand'].iloc[0]}, by {table['estimator'].iloc[0]}"
    figure, (ax,) = _create_figure(title, (8, min(1.9 + 0.25 * len(cells), 10)))
    half_width = float(np.ma.filled(abs(values - target), 0).max()) or 1.0
    is_signed = measure.endswith(("bias", "coverage", "relative_error"))
    low, high = (target - half_width, target + half_width) if is_signed else (0, None)
    colormap = "RdBu_r" if is_signed else "Blues"
    image = ax.imshow(values, cmap=colormap, vmin=low, vmax=high, aspect="auto", interpolation="none")
    figure.colorbar(image, ax=ax)
    x_ticks, y_ticks = (np.arange(0, size, -(-size // 40)) for size in values.shape[::-1])
    ax.set_xticks(x_ticks, [escape_mathtext(x) for x in elements[x_ticks]], rotation=90, fontsize=8)
    ax.set_yticks(y_ticks, _format_cell_names(result, cells[y_ticks]), fontsize=9)
    return figure


def zip_plot(
    result: PerformanceTables, cell: int = 0, estimator: str | None = None, elements: list[str] | None = None
) -> Figure:
    """Draw a cell's first confidence intervals, ranked by how far they lie from the truth."""
    cell_limits = result.totals.limits[cell] if 0 <= cell < len(result.totals.limits) else {}
    by_name = {result.estimator_names[index]: limits for index, limits in cell_limits.items()}
    estimator = estimator or next(iter(by_name), None)
    if estimator not in by_name:
        raise InputError(
            "A zip plot needs an estimator with standard errors, in one of the study's first cells."
        )
    reference = result.elements[cell]
    widths = np.nan_to_num(by_name[estimator][1] > by_name[estimator][0]).any(axis=1)
    selected = [
        index
        for index, name in enumerate(reference.element)
        if (widths[index] if elements is None else name in elements)
    ][:12] or [0]
    column_count = min(len(selected), 4)
    cell_name = _format_cell_names(result, [cell])[0]
    row_count = -(-len(selected) // column_count)
    title = (
        f"{result.level:.0%} intervals by {estimator}"
        + (f" ({cell_name})" if cell_name else "")
        + "; orange ones miss"
    )
    figure, axes = _create_figure(title, (8, 0.6 + 2.2 * row_count), row_count, column_count, sharey=True)
    for ax, index in zip(axes, selected, strict=False):
        limits = by_name[estimator][:, index]
        true = reference.true[index]
        limits = limits[:, ~np.isnan(limits).any(axis=0)]
        with np.errstate(all="ignore"):
            low, high, centre = (np.log(x) if reference.positive[index] else x for x in (*limits, true))
            limits = limits[:, np.argsort(np.nan_to_num(np.abs(low + high - 2 * centre) / (high - low)))]
        is_covered = covers(limits[:, None], np.array([true]))[0]
        if limits.size:
            # A rate on the boundary has an unbounded interval, which must not set the scale.
            bounded = limits[
                :, limits[1] - limits[0] < 100 * max(abs(true), 1e-3 if reference.positive[index] else 1)
            ]
            span = np.median(bounded, axis=1) if bounded.size else np.array([true, true])
            margin = 1.2 * (span[1] - span[0]) or abs(true) or 1.0
            left = min(span[0], true) - margin
            right = max(span[1], true) + margin
            left = max(left, 0) if reference.positive[index] else left
            rank = 100 * (np.arange(len(is_covered)) + 0.5) / len(is_covered)
            ax.hlines(
                rank,
                np.clip(limits[0], left, right),
                np.clip(limits[1], left, right),
                colors=np.array(select_colors(2)[::-1])[is_covered * 1].tolist(),
                linewidth=0.5,
            )
        ax.axvline(true, color=INK, linewidth=1)
        ax.axhline(100 * result.level, color=INK, linewidth=0.8, linestyle="--")
        ax.set_title(escape_mathtext(reference.element[index]), fontsize=9)
        ax.tick_params(labelsize=8)
    for ax in axes[len(selected) :]:
        ax.set_axis_off()
    figure.supylabel("Centile of |z|", fontsize=9)
    return figure
