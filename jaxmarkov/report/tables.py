"""The tables of a fit's report."""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from jaxmarkov.report.arms import MAX_ARMS, Arm
from jaxmarkov.report.numbers import (
    PERCENT,
    PERCENTAGE_POINTS,
    Interval,
    NumberFormat,
    format_p_value,
    get_interval,
    list_row_intervals,
    select_format,
    select_ratio_format,
)
from jaxmarkov.report.page import Table
from jaxmarkov.report.plots.helpers import format_period
from jaxmarkov.report.results import Outcome, ReportResults, compare_arms
from jaxmarkov.report.terminology import capitalize_first, format_singular
from jaxmarkov.results.estimate import Estimate
from jaxmarkov.validation import Pair

_CERTAIN_PROBABILITY = 1 - 1e-4


def _build_frame(
    rows: Sequence[Sequence[str]], label_names: Sequence[str], value_names: Sequence[str]
) -> pd.DataFrame:
    """Return a table whose rows each hold their labels and then their values."""
    label_count = len(label_names)
    index = pd.MultiIndex.from_tuples([tuple(row[:label_count]) for row in rows], names=label_names)
    return pd.DataFrame(
        [row[label_count:] for row in rows],
        index if label_count > 1 else index.get_level_values(0),
        value_names,
    )


def _format_title(results: ReportResults, title: str) -> str:
    return f"{title}, with {results.level_text} {results.interval_kind} intervals"


def select_shared_format(estimates: Sequence[Estimate], keys: Sequence[Hashable]) -> NumberFormat:
    """Return one format for the entries `keys` of all `estimates`."""
    return select_format(get_interval(estimate, key) for estimate in estimates for key in keys)


def _list_arm_columns(results: ReportResults) -> list[str]:
    return [capitalize_first(arm.label) or "Estimate" for arm in results.arms]


def _tabulate_by_arm(
    results: ReportResults,
    estimates: Sequence[Estimate],
    labels: Mapping[Hashable, str],
    label_name: str,
) -> pd.DataFrame:
    """Return a row for each key of `labels`, and a column for each arm."""
    cell_format = select_shared_format(estimates, list(labels))
    rows = [
        [label, *(cell_format.format_interval(get_interval(estimate, key)) for estimate in estimates)]
        for key, label in labels.items()
    ]
    return _build_frame(rows, [label_name], _list_arm_columns(results))


def _label_transitions(results: ReportResults) -> dict[Hashable, str]:
    return {pair: results.terminology.format_transition(pair) for pair in results.fit.phase_transitions}


def _label_states(results: ReportResults, states: Sequence[str]) -> dict[Hashable, str]:
    return {state: results.terminology.format_state(state) for state in states}


def _list_period_arms(results: ReportResults, arm: Arm) -> list[Arm]:
    """Return `arm` in each period, if the rates are constant within the periods of one column."""
    fit = results.fit
    scales = fit.compute_start_values(arm.at, advance=arm.options.get("advance"))
    if len(scales) != 1 or len(fit.breaks) != 1 or fit.advancing_covariates:
        return []
    ((column, breaks),) = fit.breaks.items()
    if len(breaks) >= MAX_ARMS:
        return []
    period_arms = []
    for start, period in zip([np.nextafter(breaks[0], -np.inf), *breaks], fit.periods[column], strict=True):
        period_arm = arm._replace(label=results.terminology.format_value(column, period))
        if column == fit.time_column:
            period_arms.append(period_arm._replace(options=arm.options | {"start": float(start)}))
        else:
            period_arms.append(period_arm.assign_values({column: float(start)}))
    return period_arms


def tabulate_rates(results: ReportResults) -> Table:
    """Return the intensities by transition and arm, and by period if the model has breaks."""
    fit = results.fit
    labels = _label_transitions(results)
    title = f"Transition rates per {format_singular(results.terminology.time_unit)}"
    period_arms = [_list_period_arms(results, arm) for arm in results.arms]
    if not period_arms[0] or fit.hazard_families:  # such rates also change within a period
        rates = [fit.intensity(arm.at, **arm.options) for arm in results.arms]
        if period := format_period(fit, results.base.at, results.base.options, results.terminology):
            title += f", for {period}"
        cells = _tabulate_by_arm(results, rates, labels, "Transition")
        return Table(name="intensity", title=_format_title(results, title), cells=cells)
    period_rates = [[fit.intensity(arm.at, **arm.options) for arm in arms] for arms in period_arms]
    rate_format = select_shared_format([rate for rates in period_rates for rate in rates], list(labels))
    rows = [
        [
            label,
            *_list_arm_label(arm),
            *(rate_format.format_interval(get_interval(rate, key)) for rate in rates),
        ]
        for key, label in labels.items()
        for arm, rates in zip(results.arms, period_rates, strict=True)
    ]
    if fit.options["frailty"]:
        title += f", for frailty {results.base.options.get('frailty') or 0:g}"
    periods = [capitalize_first(arm.label) for arm in period_arms[0]]
    cells = _build_frame(rows, ["Transition", *_list_arm_heading(results)], periods)
    return Table(name="intensity", title=_format_title(results, title), cells=cells)


def _list_arm_label(arm: Arm) -> list[str]:
    return [arm.label] if arm.label else []


def _list_arm_heading(results: ReportResults) -> list[str]:
    return [] if results.grouping is None else [capitalize_first(results.grouping_name)]


def tabulate_sojourn(results: ReportResults) -> Table:
    """Return the mean sojourn time by state and arm."""
    return Table(
        name="sojourn",
        title=_format_title(results, f"Mean sojourn time ({results.terminology.time_unit})"),
        cells=_tabulate_by_arm(
            results, results.sojourn, _label_states(results, results.transient_states), "State"
        ),
        note="A sojourn is one uninterrupted spell in a state.",
    )


def _get_next_state_interval(estimate: Estimate, pair: Pair) -> Interval:
    """Return one probability. It is undetermined if it is the complement of undetermined ones."""
    origin, destination = pair
    interval = get_interval(estimate, pair)
    others = [get_interval(estimate, (origin, state)) for state in estimate.estimate if state != destination]
    upper_limits = [other.upper for other in others if not other.is_determined]
    if upper_limits and interval.estimate > _CERTAIN_PROBABILITY:
        return interval._replace(lower=max(0.0, 1 - sum(upper_limits)), upper=1.0, is_determined=False)
    return interval


def tabulate_next_state(results: ReportResults) -> Table:
    """Return the probability that each transition is the next one, by arm."""
    estimates = [results.fit.next_state(arm.at, **arm.options) for arm in results.arms]
    rows = [
        [
            results.terminology.format_transition(pair),
            *(PERCENT.format_interval(_get_next_state_interval(estimate, pair)) for estimate in estimates),
        ]
        for pair in results.fit.transitions
    ]
    return Table(
        name="next_state",
        title=_format_title(results, "Probability that a sojourn ends with each transition"),
        cells=_build_frame(rows, ["Transition"], _list_arm_columns(results)),
    )


def tabulate_probabilities(results: ReportResults) -> Table:
    """Return P(t) at the horizon, with a row for each transient state and arm."""
    terminology = results.terminology
    states = results.fit.states
    rows = [
        [
            terminology.format_state(origin),
            *_list_arm_label(arm),
            *(PERCENT.format_interval(get_interval(matrix, (origin, state))) for state in states),
        ]
        for origin in results.transient_states
        for arm, matrix in zip(results.arms, results.probabilities, strict=True)
    ]
    title = f"Probability of each state after {terminology.format_duration(results.horizon)}"
    cells = _build_frame(
        rows, ["Starting state", *_list_arm_heading(results)], [*map(terminology.format_state, states)]
    )
    return Table(name="transition_matrix", title=_format_title(results, title), cells=cells)


def _format_outcomes(results: ReportResults, outcomes: Sequence[Outcome]) -> list[list[str]]:
    """Return, for each of `outcomes`, its value in each arm and then its differences."""
    time_format = select_format(
        value for item in outcomes if not item.is_probability for value in item.values
    )
    time_format = time_format._replace(high=results.horizon, suffix=f" {results.terminology.time_unit}")
    rows = []
    for outcome in outcomes:
        value_format = PERCENT if outcome.is_probability else time_format
        difference_format = (
            PERCENTAGE_POINTS if outcome.is_probability else time_format._replace(low=-results.horizon)
        )
        values = map(value_format.format_interval, outcome.values)
        rows.append([*values, *map(difference_format.format_interval, outcome.differences)])
    return rows


def tabulate_comparison(results: ReportResults) -> Table:
    """Return the outcomes by arm, with their differences from the reference arm."""
    outcomes = compare_arms(results)
    labels = [arm.label for arm in results.arms]
    differences = (
        [f"{label} minus {labels[0]}" for label in labels[1:]] if len(labels) > 2 else ["Difference"]
    )
    rows = [
        [item.label, *row] for item, row in zip(outcomes, _format_outcomes(results, outcomes), strict=True)
    ]
    return Table(
        name="comparison",
        title=_format_title(results, f"Outcomes by {results.grouping_name}"),
        cells=_build_frame(rows, ["Outcome"], [*map(capitalize_first, [*labels, *differences])]),
        note=f"Differences are from {labels[0]} (reference), and points are percentage points. In each "
        "group, subjects start in the same mix of states as in the data.",
    )


def tabulate_hazard_ratios(results: ReportResults) -> Table:
    """Return every hazard ratio, grouped by what it compares."""
    intervals = list_row_intervals(results.ratios)
    ratio_format = select_ratio_format(intervals)
    p_values = results.ratios["p"].tolist()
    rows = [
        [
            comparison,
            transition,
            ratio_format.format_interval(intervals[index]),
            format_p_value(p_values[index]),
        ]
        for comparison, transitions in results.terminology.group_effects(
            results.fit, results.ratios.index
        ).items()
        for transition, index in transitions
    ]
    return Table(
        name="hazard_ratios",
        title=_format_title(results, "Hazard ratios"),
        cells=_build_frame(rows, ["Comparison", "Transition"], ["Hazard ratio", "p"]),
        note="Each p-value is from a two-sided Wald test, without adjustment for multiple comparisons.",
    )


def tabulate_misclassification(results: ReportResults) -> Table:
    """Return the probability of recording each state, by true state."""
    values = results.fit.misclassification(**results.interval_options)
    labels = _label_states(results, results.fit.states)
    rows = [
        [label, *(PERCENT.format_interval(get_interval(values, (state, seen))) for seen in labels)]
        for state, label in labels.items()
    ]
    return Table(
        name="misclassification",
        title=_format_title(results, "Probability of recording each state"),
        cells=_build_frame(rows, ["True state"], [f"Recorded as {label}" for label in labels.values()]),
    )


def tabulate_initial_probabilities(results: ReportResults) -> Table:
    """Return the probability of each true state at entry."""
    values = results.fit.initial_probabilities(**results.interval_options)
    labels = _label_states(results, results.fit.states)
    rows = [[label, PERCENT.format_interval(get_interval(values, state))] for state, label in labels.items()]
    return Table(
        name="initial_probabilities",
        title=_format_title(results, "Probability of each true state at entry"),
        cells=_build_frame(rows, ["True state"], ["Estimate"]),
        note="These are fixed in the model, not estimated." if results.fit.options["initial"] else "",
    )


def tabulate_counts(results: ReportResults) -> Table:
    """Return the number of intervals by the recorded states at their start and end."""
    counts = results.fit.histories.moves()
    order = [state for state in dict.fromkeys([*results.fit.states, *counts.index]) if state in counts.index]
    format_state = results.terminology.format_state
    rows = [
        [format_state(origin), *(f"{counts.loc[origin, state]:,}" for state in order)]
        for origin in order
        if counts.loc[origin].any()
    ]
    return Table(
        name="counts",
        title="Pairs of consecutive observations",
        cells=_build_frame(rows, ["Earlier state"], [*map(format_state, order)]),
        note="The columns are the later state. A pair without a change ends at a visit or in censoring.",
    )


def tabulate_formulas(results: ReportResults) -> Table:
    """Return the covariate formula of each transition."""
    rows = [
        [results.terminology.format_transition(pair), formula.strip() or "no covariates"]
        for pair, formula in results.fit.formulas.items()
    ]
    return Table(
        name="formulas", title="Covariate formulas", cells=_build_frame(rows, ["Transition"], ["Formula"])
    )


def tabulate_parameters(results: ReportResults) -> Table:
    """Return every parameter under the name that `fixed` and `equal` take."""
    parameters = results.fit.parameter_table(**results.interval_options)
    intervals = list_row_intervals(parameters)
    number_format = select_format(intervals, min_decimals=2, low=-math.inf)
    rows = [
        [
            name,
            number_format.format_interval(item),
            number_format.format_number(se) if item.is_determined else "",
        ]
        for name, item, se in zip(parameters.index, intervals, parameters["se"].fillna(0), strict=True)
    ]
    return Table(
        name="parameters",
        title=_format_title(results, "Parameters"),
        cells=_build_frame(rows, ["Parameter"], ["Estimate", "Standard error"]),
        note="Rates with all covariates at zero, and hazard ratios, are on the log scale. Probabilities are "
        "on the logit scale."
        + " An outcome's location is on the scale of its family."
        * bool(results.fit.options["emissions"]),
    )
