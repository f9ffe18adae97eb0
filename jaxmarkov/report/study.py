"""A simulation study's report: one HTML file with its tables and plots."""

import math
from collections.abc import Iterable, Sequence

import pandas as pd

from jaxmarkov.data import write_file
from jaxmarkov.report import study_plots as plots
from jaxmarkov.report.page import Block, Section, render_page
from jaxmarkov.study.performance.tables import PerformanceTables
from jaxmarkov.study.result import StudyResult
from jaxmarkov.validation import PathLike

# The page stays small enough to open and read.
_MAX_ROWS = 200
_MAX_LOLLIPOPS = 60
_MAX_PLOTS = 8
_ESTIMATE_MEASURES = ["bias", "relative_bias", "median_bias", "empirical_se", "mse", "outliers"]
_INTERVAL_MEASURES = [
    "model_se",
    "model_se_relative_error",
    "coverage",
    "bias_eliminated_coverage",
    "interval_width",
    "median_interval_width",
    "unbounded",
    "power",
]


def _build_table_blocks(
    result: PerformanceTables, table: pd.DataFrame, labels: list[str], measures: list[str]
) -> list[Block]:
    displayed = result.format_measures(table.head(_MAX_ROWS), labels, measures)
    if len(table) <= _MAX_ROWS:
        return [displayed]
    return [displayed, f"The first {_MAX_ROWS} of {len(table):,} rows. The CSV files hold them all."]


def _build_design_section(result: PerformanceTables) -> Section:
    levels = [
        f"{name}: {', '.join(map(str, dict.fromkeys(values)))}"
        for name, values in result.levels.items()
        if name != "cell"
    ]
    blocks: list[Block] = [[*levels, f"estimators: {', '.join(result.estimator_names)}", *result.notices]]
    simulated = result.plan.targets if isinstance(result, StudyResult) else {}
    truths = {truth.name: truth for truth in simulated if truth.simulator is None}
    for truth in list(truths.values())[:_MAX_PLOTS]:
        states = pd.Index(truth.states)
        if truth.matrix is None:
            table = pd.DataFrame(truth.coefficients.T, truth.transitions).map(math.exp)
            caption = "rates" + ", and hazard ratios per unit of each covariate" * bool(truth.covariates)
            blocks += [
                f"{truth.name}: {caption}.",
                table.set_axis(["rate", *truth.covariates], axis=1).head(_MAX_ROWS),
            ]
        else:
            blocks += [
                f"{truth.name}: transition probabilities over one cycle.",
                pd.DataFrame(truth.matrix, states, states),
            ]
    return Section("Design", blocks)


def _build_summary_section(result: PerformanceTables) -> Section:
    blocks: list[Block] = [
        "The total deviation adds up |estimate - truth| over the first estimand's elements. Failures are a "
        "proportion of all replicates; the other measures are over the estimated ones.",
        *_build_table_blocks(
            result,
            result.summary,
            ["estimator", "estimated"],
            [
                "failed",
                "boundary",
                *["not_stochastic"] * bool(result.summary["not_stochastic"].any()),
                "total_deviation",
                "total_deviation_sd",
            ],
        ),
    ]
    if len(result.elements) <= _MAX_LOLLIPOPS:
        blocks.append(plots.lollipop(result))
    if result.factors:
        blocks.append(plots.nested_loop(result))
    return Section("Summary", blocks)


def _build_performance_section(result: PerformanceTables) -> Section:
    table = result.performance
    groups = table.drop_duplicates([name for name in ("estimator", "truth", "estimand") if name in table])
    blocks: list[Block] = [
        _draw_heat_map(result, "bias", row) for _, row in groups.head(_MAX_PLOTS).iterrows()
    ]
    labels = ["estimator", *["estimand"] * (table["estimand"].nunique() > 1), "element", "true"]
    blocks += _build_table_blocks(result, table, [*labels, "estimated"], _ESTIMATE_MEASURES)
    if len(with_intervals := table[table["with_se"] > 0]):
        blocks += _build_table_blocks(result, with_intervals, [*labels, "with_se"], _INTERVAL_MEASURES)
    return Section("Performance", blocks)


def _draw_heat_map(result: PerformanceTables, measure: str, row: pd.Series) -> Block:
    """Return the heat map that holds a `row` of the performance table."""
    return plots.heat_map(result, measure, row["estimator"], row.get("truth"), row["estimand"])


def _build_intervals_section(result: PerformanceTables) -> Section:
    table = result.performance
    blocks: list[Block] = []
    for measure in ("coverage", "power"):
        for estimand, rows in table.dropna(subset=measure).groupby("estimand", sort=False):
            if len(rows.drop_duplicates(["cell", "element"])) <= _MAX_LOLLIPOPS:
                blocks.append(plots.lollipop(result, measure, estimand=estimand))
            else:
                blocks.append(_draw_heat_map(result, measure, rows.iloc[0]))
    zip_keys = [
        (cell, result.estimator_names[index])
        for cell, limits in enumerate(result.totals.limits)
        for index in limits
    ]
    blocks = blocks[:_MAX_PLOTS] + [plots.zip_plot(result, *key) for key in zip_keys[:4]]
    return Section("Intervals", blocks)


def write_report(
    result: PerformanceTables,
    path: PathLike,
    title: str = "Simulation study",
    tables: Sequence[tuple[str, pd.DataFrame]] = (),
    inputs: Iterable[object] = (),
) -> None:
    """Write a study's report. `tables` are further (caption, table) pairs to show first."""
    sections = [
        _build_design_section(result),
        Section("Results", [block for pair in tables for block in pair]),
        _build_summary_section(result),
    ]
    failures: list[Block] = ["No replicate failed."]
    if len(result.failures):
        failures = _build_table_blocks(
            result,
            result.failures,
            [
                "estimator",
                "cause",
                "count",
                "replicates",
                "first_replicate",
                *{"message"} & set(result.failures),
            ],
            ["share"],
        )
    sections += [
        Section("Failures", failures),
        _build_intervals_section(result),
        _build_performance_section(result),
    ]
    if len(result.comparisons):
        table = result.comparisons
        measures = ["deviation_difference", "bias_difference", "mse_difference", "relative_precision"]
        displayed = table if len(table) <= _MAX_ROWS else table[table["element"] == "total"]
        caption = (
            "Each estimator less its baseline, over the pairs of replicates in which both gave an estimate."
        )
        sections.append(
            Section(
                "Paired comparisons",
                [
                    caption,
                    *_build_table_blocks(
                        result, displayed, ["estimator", "baseline", "element", "pairs"], measures
                    ),
                ],
            )
        )
    write_file(
        path, render_page(title, [section for section in sections if section.blocks], result.heading), inputs
    )
