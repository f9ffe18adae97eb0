"""The main findings of a fit's report, as sentences."""

from collections.abc import Mapping, Sequence

from jaxmarkov.errors import format_list
from jaxmarkov.report import tables
from jaxmarkov.report.arms import is_population, is_table
from jaxmarkov.report.numbers import (
    PERCENT,
    UNDETERMINED,
    Interval,
    get_interval,
    list_row_intervals,
    select_ratio_format,
)
from jaxmarkov.report.page import Block, Caution, Section
from jaxmarkov.report.plots.helpers import list_starts
from jaxmarkov.report.results import ReportResults

_MAX_STATES = 12  # with sentences of their own
_MAX_ABSORBING_STATES = 3


def _format_parameter(results: ReportResults, name: str) -> str:
    terminology = results.terminology
    if name in results.ratios.index:
        effect = results.fit.describe_effect(name)
        transition = terminology.format_transition(effect.transition)
        return f"the hazard ratio of {transition} for “{terminology.format_effect(effect)}”"
    pairs = {"->".join(pair): pair for pair in results.fit.transitions}
    return f"the rate of {terminology.format_transition(pairs[name])}" if name in pairs else name


def _list_cautions(results: ReportResults) -> list[Block]:
    fit = results.fit
    cautions: list[Block] = []
    if not fit.converged:
        cautions.append(
            Caution("The fit did NOT converge. None of the figures on this page can be relied on.")
        )
    if names := [_format_parameter(results, name) for name in (*fit.boundary, *fit.unidentified)]:
        cautions.append(
            Caution(
                f"The data do not determine {format_list(names)}. An estimate that is left open reads "
                f"“{UNDETERMINED}”, with any limit that the data do give. See the notes under Method."
            )
        )
    return cautions


def _describe_subjects(results: ReportResults) -> str:
    """Return the sentence that states which subjects the times and probabilities are for."""
    fit = results.fit
    terminology = results.terminology
    at = results.base.at
    arm_names = [] if results.grouping is None else [results.grouping.covariate]
    starts = list_starts(fit, at, results.base.options, terminology)
    started = fit.compute_start_values(at, advance=results.base.options.get("advance"))
    covariates = [name for name in fit.covariate_names if name not in [*started, *arm_names]]
    parts = []
    if is_population(at) or is_table(at):
        subjects = "the subjects in the data" if is_population(at) else "the requested covariate values"
        if covariates or starts:
            parts.append(
                f"are averages over {subjects}{', as if all had been in each group' if arm_names else ''}"
            )
    elif isinstance(at, int | float):
        parts.append("are for covariates at zero or their reference level")
    else:
        values = at if isinstance(at, Mapping) else {}
        specified = [terminology.format_value(name, values[name]) for name in covariates if name in values]
        if averaged := [terminology.format_variable(name) for name in covariates if name not in values]:
            specified.append(f"the mean in the data of {format_list(averaged)}")
        if specified:
            parts.append(f"are for {format_list(specified)}")
    if starts:
        parts.append(f"start from {format_list(starts)}")
    if fit.options["clock"] == "reset":
        parts.append("count from entry into the first state")
    if fit.options["frailty"]:
        frailty = results.base.options.get("frailty")
        parts.append(
            "are averaged over the frailty" if frailty is None else f"are for a frailty of {frailty:g}"
        )
    if started:
        parts.append("allow for the later changes in the rates")
    return f"Times and probabilities {_join_phrases(parts)}." if parts else ""


def _join_phrases(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _describe_states(results: ReportResults) -> list[str]:
    """Return the mean sojourn time and the outlook from each transient state, for a report of one arm."""
    terminology = results.terminology
    span = terminology.format_duration(results.horizon)
    (sojourn,) = results.sojourn
    (probabilities,) = results.probabilities
    names = {state: f"“{terminology.format_state(state)}”" for state in results.fit.states}
    sojourn_format = tables.select_shared_format([sojourn], results.transient_states)
    sojourn_format = sojourn_format._replace(suffix=f" {terminology.time_unit}")
    sentences = []
    for state in results.transient_states[:_MAX_STATES]:
        outcomes = [
            f"{PERCENT.format_interval(get_interval(probabilities, (state, end)))} for {names[end]}"
            for end in [state, *results.fit.absorbing_states[:_MAX_ABSORBING_STATES]]
        ]
        sentences.append(
            f"From {names[state]}: the mean time until the next transition is "
            f"{sojourn_format.format_interval(get_interval(sojourn, state))}. "
            f"After {span}, the probability is {_join_phrases(outcomes)}."
        )
    return sentences


def _interpret_ratio(interval: Interval) -> str:
    if interval.lower == interval.upper:
        return ", fixed in the model"
    if interval.lower > 1:
        return ", a higher rate"
    if interval.upper < 1:
        return ", a lower rate"
    return ", compatible with no effect" if interval.is_determined else ""


def _describe_effects(results: ReportResults) -> dict[str, list[str]]:
    intervals = list_row_intervals(results.ratios)
    ratio_format = select_ratio_format(intervals)
    return {
        comparison: [
            f"{transition}: hazard ratio {ratio_format.format_interval(intervals[index])}"
            f"{_interpret_ratio(intervals[index])}."
            for transition, index in transitions
        ]
        for comparison, transitions in results.terminology.group_effects(
            results.fit, results.ratios.index
        ).items()
    }


def _describe_misclassification(results: ReportResults) -> dict[str, list[str]]:
    pairs = results.fit.options["misclassification"]
    if not pairs:
        return {}
    values = results.fit.misclassification(**results.interval_options)
    format_state = results.terminology.format_state
    items = [
        f"A true “{format_state(state)}” is recorded as “{format_state(seen)}” at "
        f"{PERCENT.format_interval(get_interval(values, (state, seen)))} of visits."
        for state, seen in pairs
    ]
    return {"Misclassification": [*items, "All other findings are about the true states."]}


def build_findings_section(results: ReportResults) -> Section:
    """Return the cautions, the outcomes by arm or by starting state, and every hazard ratio."""
    intervals = f"{results.level_text} {results.interval_kind} intervals"
    caption = f"Brackets hold {intervals}. {_describe_subjects(results)}"
    blocks = [*_list_cautions(results), caption.rstrip()]
    if results.grouping is None:
        blocks.append({"Outlook from each state": _describe_states(results)})
    else:
        blocks.append(tables.tabulate_comparison(results))
    return Section(
        "Main findings", [*blocks, _describe_effects(results), _describe_misclassification(results)]
    )
