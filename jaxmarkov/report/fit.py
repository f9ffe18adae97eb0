"""One page about a continuous-time fit, in words that need no training in Markov models."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxmarkov.continuous.summary import select_default_covariates, select_default_horizon
from jaxmarkov.data import format_number
from jaxmarkov.data.description import compute_follow_up, format_overview
from jaxmarkov.errors import InputError
from jaxmarkov.report import plots, tables
from jaxmarkov.report.arms import MAX_ARMS, Arm, Grouping, build_standardized_arms, is_table, parse_grouping
from jaxmarkov.report.document import Report
from jaxmarkov.report.findings import build_findings_section
from jaxmarkov.report.method import build_method_section
from jaxmarkov.report.page import Block, Plot, Section
from jaxmarkov.report.results import INTERVAL_KEYWORDS, ReportResults
from jaxmarkov.report.style import create_page_axes, escape_mathtext
from jaxmarkov.report.terminology import UNKNOWN_TIME_UNIT, Texts, build_terminology, capitalize_first
from jaxmarkov.validation import Numbers, PathLike, format_transition, parse_float, parse_list

if TYPE_CHECKING:
    from jaxmarkov.continuous.result import Fit

_MAX_PLOTS = 6  # of one kind
_MAX_FOREST_ROWS = 60
# Sizes in inches. Two half-width figures fit side by side.
_HALF_WIDTH_SIZE = (4.9, 3.3)
_ARM_ROW_HEIGHT = 0.17  # of one row of numbers at risk


def write_report(fit: "Fit", path: PathLike, inputs: Iterable[object] = (), **options: Any) -> None:
    """Write the page of `build_report(fit, **options)` to `path`, unless that is one of `inputs`."""
    build_report(fit, **options).write_html(path, inputs)


def build_report(
    fit: "Fit",
    *,
    t: Numbers | None = None,
    at: object = None,
    by: object = None,
    title: str | None = None,
    labels: Texts = None,
    units: Texts = None,
    **options: Any,
) -> Report:
    """Return the report of a fit. It names no subject.

    Args:
        fit: The result of `jm.fit`.
        t: The time ahead of the probabilities that the report quotes. Of several, the largest.
        at: The covariates of predictions. A table is averaged. With `by`, the default is "population".
        by: The covariate whose levels are the arms to compare, or {covariate: levels} with the reference
            first. By default, a model's only covariate if it is discrete and `at` is not given.
        title: The heading of the page.
        labels: Display names, by "column", "column:level" or "state:label".
        units: The units of numeric covariates and of the time column, by column.
        options: The other keywords of predictions.
    """
    results = _compute_results(fit, t, at, by, {"labels": labels, "units": units}, options)
    sections = [
        build_findings_section(results),
        *([_build_curves_section(results)] if results.grouping else []),
        *([_build_effects_section(results)] if len(results.ratios) else []),
        _build_transitions_section(results),
        _build_outlook_section(results),
        *([_build_hidden_section(results)] if fit.is_hidden else []),
        _build_checks_section(results),
        _build_data_section(results),
        build_method_section(results),
    ]
    subtitle = format_overview(fit.histories)[0]
    return Report(title=str(title or "Multi-state model"), subtitle=subtitle, sections=sections)


def _select_default_grouping(fit: "Fit") -> Grouping | None:
    """Return the levels of the model's only covariate, if it is discrete and constant within subjects."""
    names = [name for name in fit.covariate_names if name not in fit.breaks]
    if len(names) != 1 or not fit.is_constant_within_subjects(names[0]):
        return None
    return parse_grouping(fit, names[0]) if 2 <= len(fit.list_levels(names[0])) <= MAX_ARMS // 2 else None


def _compute_results(
    fit: "Fit",
    t: Numbers | None,
    at: object,
    by: object,
    plot_options: dict[str, Texts],
    options: Mapping[str, Any],
) -> ReportResults:
    terminology = build_terminology(fit, **plot_options)
    grouping = None if by is None else parse_grouping(fit, by)
    if at is None:
        grouping = grouping or _select_default_grouping(fit)
        at = "population" if grouping else select_default_covariates(fit)
    if isinstance(at, pd.Series):  # a row of a table, with its other columns
        at = {name: at[name] for name in fit.covariate_names if name in at}
    base = Arm(label="", at=at, options=dict(options))
    if is_table(at):
        base.options["average"] = True  # a column of a table describes one kind of subject, or their average
    if options.get("interval") == "bootstrap":  # refit once for all tables and plots
        base.options["interval"] = fit.bootstrap(options.get("draws", 1000), seed=options.get("seed", 0))
    arms = [base] if grouping is None else build_standardized_arms(base, grouping, terminology)
    horizon = max((parse_float(time, "`t`") for time in parse_list(t)), default=select_default_horizon(fit))
    return ReportResults(
        fit=fit,
        terminology=terminology,
        plot_options=plot_options,
        base=base,
        grouping=grouping,
        arms=arms,
        horizon=horizon,
        sojourn=[fit.sojourn(arm.at, **arm.options) for arm in arms],
        probabilities=[fit.transition_matrix(horizon, arm.at, **arm.options) for arm in arms],
        ratios=fit.hazard_ratios(
            **{name: base.options[name] for name in INTERVAL_KEYWORDS if name in options}
        ),
    )


def _draw_plot(
    results: ReportResults,
    name: str,
    plot: Callable[..., Axes],
    *arguments: object,
    size: tuple[float, float] = _HALF_WIDTH_SIZE,
    **options: Any,
) -> Plot:
    ax = create_page_axes(size)
    plot(results.fit, *arguments, ax=ax, **results.plot_options, **options)
    return Plot(name=name, figure=cast(Figure, ax.figure))


def _draw_arm_plots(
    results: ReportResults, name: str, plot: Callable[..., Axes], size: tuple[float, float] = _HALF_WIDTH_SIZE
) -> list[Plot]:
    """Return `plot` once for each arm, with the arm above its title."""
    figures = []
    for index, arm in enumerate(results.arms, 1):
        suffix = f"_arm_{index}" if arm.label else ""
        figure = _draw_plot(results, name + suffix, plot, size=size, at=arm.at, **arm.options)
        if arm.label:
            ax = figure.figure.axes[0]
            title = f"{escape_mathtext(capitalize_first(arm.label))}\n{ax.get_title('left')}"
            ax.set_title(title, loc="left", fontsize="medium", fontweight="bold")
        figures.append(figure)
    return figures


def _draw_observed_curves(results: ReportResults) -> list[Plot]:
    """Return survival and, where it can be observed or compared, the probability of each state."""
    fit = results.fit
    options = {"by": results.by, **results.interval_options}
    extra_height = _ARM_ROW_HEIGHT * (1 + len(results.arms))
    figures = []
    if fit.absorbing_states and not fit.options["emissions"].keys() & set(fit.absorbing_states):
        figures.append(
            _draw_plot(results, "survival", plots.survival, size=(7.5, 3.8 + extra_height), **options)
        )
    if (fit.is_exactly_timed or results.grouping) and (len(fit.states) > 2 or not fit.absorbing_states):
        width, height = _HALF_WIDTH_SIZE
        for index, state in enumerate(fit.states, 1):
            # The only absorbing state would repeat survival.
            if [state] != fit.absorbing_states and len(figures) <= _MAX_PLOTS:
                name = f"state_{index}_occupancy"
                size = width, height + extra_height
                figures.append(_draw_plot(results, name, plots.state_occupancy, state, size=size, **options))
    return figures


def _describe_observed_curves(results: ReportResults) -> str:
    subjects = "the subjects of its group" if results.grouping else "the subjects"
    return (
        f"Each thick curve is the model's prediction, averaged over {subjects}. A thin step curve is "
        "estimated from the same subjects without a model: if the model fits, the two agree. The numbers at "
        "risk count the subjects who are still followed and have not reached a final state."
    )


def _build_curves_section(results: ReportResults) -> Section:
    return Section(
        f"Curves by {results.grouping_name}",
        [_describe_observed_curves(results), *_draw_observed_curves(results)],
    )


def _build_effects_section(results: ReportResults) -> Section:
    names = list(results.ratios.index[:_MAX_FOREST_ROWS])
    line_count = len(names) + len(results.terminology.group_effects(results.fit, names))
    text = (
        "A hazard ratio multiplies the rate of one transition, for each unit of a covariate or against the "
        "reference level. Above 1 the transition comes sooner, and below 1 later. Where the interval "
        "includes 1, the data are compatible with no effect. A ratio shows an association, which need not be "
        "a cause unless the covariate was randomised."
    )
    if len(names) < len(results.ratios):
        text += f" The plot shows the first {len(names)} ratios."
    options = {"parameters": names, **results.interval_options}
    forest = _draw_plot(
        results, "hazard_ratios", plots.hazard_ratios, size=(8.0, 1.0 + 0.25 * line_count), **options
    )
    return Section("Hazard ratios", [text, forest, tables.tabulate_hazard_ratios(results)])


def _build_transitions_section(results: ReportResults) -> Section:
    is_small = len(results.fit.transitions) < 10
    size = (7.0, 3.8 if is_small else 6.0)
    if is_small and results.grouping:
        size = _HALF_WIDTH_SIZE
    return Section(
        "Transitions",
        [
            "Each arrow is a transition that the model allows. Its number is a rate: how often the "
            "transition happens for each unit of time spent in the state that it leaves. A rate is not a "
            "probability, and can be above 1. A state with square corners is final: it is never left.",
            *_draw_arm_plots(results, "state_diagram", plots.state_diagram, size),
            tables.tabulate_rates(results),
            tables.tabulate_sojourn(results),
            tables.tabulate_next_state(results),
        ],
    )


def _build_outlook_section(results: ReportResults) -> Section:
    states = results.fit.states
    base = results.base
    # Arms have curves of their own, which would make the bands of these plots overlap.
    origins = [] if results.grouping else results.transient_states[: _MAX_PLOTS - 1]
    return Section(
        "Outlook",
        [
            "Read a row as the state now, and a column as the state later. These probabilities include every "
            "route between the two, through any other states.",
            tables.tabulate_probabilities(results),
            "A stacked plot follows subjects who start in the same states as those in the data.",
            *_draw_arm_plots(results, "occupancy", plots.occupancy),
            *(
                _draw_plot(
                    results,
                    f"probabilities_from_state_{states.index(state) + 1}",
                    plots.transition_probabilities,
                    state,
                    at=base.at,
                    **base.options,
                )
                for state in origins
            ),
        ],
    )


def _build_hidden_section(results: ReportResults) -> Section:
    blocks: list[Block] = []
    options = results.fit.options
    if options["emissions"]:
        blocks.append(
            "The states are hidden, and inferred from the outcomes. The table of parameters under Method "
            "gives the distribution of each outcome in each state."
        )
    if options["misclassification"]:
        blocks += [
            "The state recorded at a visit may be wrong. The model estimates how often, and its rates and "
            "probabilities are those of the true states.",
            tables.tabulate_misclassification(results),
        ]
    if options["misclassification_covariates"] or options["initial_covariates"]:
        blocks.append("The covariates of these probabilities are at their means in the data.")
    return Section("Recorded and true states", [*blocks, tables.tabulate_initial_probabilities(results)])


def _build_checks_section(results: ReportResults) -> Section:
    fit = results.fit
    text = (
        "If the model suits the data, the dots lie near the lines. A steady gap suggests that rates change "
        "with time, or differ between subjects in ways that the model leaves out. Dots and lines count the "
        "subjects still under observation and those already in a final state, so they are not the "
        "probabilities under Outlook. The bands come from the delta method."
    )
    if "panel" in fit.observation_counts:
        text += " Dots and lines carry the last recorded state forward, so sparse visits cause no gap."
    if fit.options["clock"] == "reset" and (
        fit.breaks or not all(map(fit.is_constant_within_subjects, fit.covariate_names))
    ):
        text += (
            " With the reset clock and covariates that change, the lines follow the observed sojourns, so "
            "a gap also accumulates by chance, as the square root of the number of transitions."
        )
    blocks: list[Block] = [text]
    # Each profile point or bootstrap draw would cost several passes over all histories.
    band_options = results.interval_options | {"interval": "delta"}
    rows = fit.histories  # past the median last row, few but the absorbed are still counted
    times = np.linspace(np.median(rows.time[rows.starts]), np.median(rows.time[rows.ends]), 11)
    if fit.options["emissions"]:
        blocks.append("The states are hidden, so the dots sum their probabilities given each history.")
    for index, arm in enumerate(results.arms, 1):
        name = f"prevalence_arm_{index}" if arm.label else "prevalence"
        options = {"times": times if times[-1] > times[0] else None, "subset": arm.subset}
        try:
            blocks.append(
                _draw_plot(results, name, plots.prevalence, size=_HALF_WIDTH_SIZE, **options, **band_options)
            )
        except InputError as error:
            blocks.append(str(error))
    if not results.grouping and (figures := _draw_observed_curves(results)):
        blocks += [_describe_observed_curves(results), *figures]
    if fit.method != "mle":
        blocks += [
            _draw_plot(results, f"crude_rates_{index}", plots.crude_rates, format_transition(pair))
            for index, pair in enumerate(fit.transitions[:_MAX_PLOTS], 1)
        ]
    return Section("Does the model fit?", blocks)


def _build_data_section(results: ReportResults) -> Section:
    time_unit = results.terminology.time_unit
    follow_up = compute_follow_up(results.fit.histories)
    times = {name: f"{format_number(value, 3)} {time_unit}" for name, value in follow_up.items()}
    sentences = [
        format_overview(results.fit.histories)[0],
        f"Follow-up is {times['total']} in all, {times['median']} for the median subject and "
        f"{times['longest']} at most. The median interval is {times['median_interval']}.",
    ]
    if time_unit == UNKNOWN_TIME_UNIT:
        sentences.append("The data do not name their unit of time, which the option time_unit sets.")
    return Section("Data", [" ".join(sentences), tables.tabulate_counts(results)])
