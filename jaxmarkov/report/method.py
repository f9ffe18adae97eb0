"""The method section of a fit's report: the model, the kind of observation and the estimation."""

from collections.abc import Iterable

from markupsafe import Markup

from jaxmarkov.continuous.prediction.boundary import WHOLE_RANGE_NOTICE
from jaxmarkov.continuous.summary import format_heading
from jaxmarkov.data.notices import omit_identifiers
from jaxmarkov.data.read_options import format_count
from jaxmarkov.errors import format_list
from jaxmarkov.report import tables
from jaxmarkov.report.page import Block, Section
from jaxmarkov.report.results import ReportResults
from jaxmarkov.validation import format_label

_RATE_EQUATION = Markup(
    '<p class="equation">log <i>q<sub>rs</sub></i> = <i>α<sub>rs</sub></i> + '
    "<i>β<sub>rs</sub></i><sup>T</sup> <i>x</i></p>"
)
_PROBABILITY_EQUATION = Markup('<p class="equation"><i>P</i>(<i>t</i>) = exp(<i>t Q</i>)</p>')
_FORWARD_EQUATION = Markup('<p class="equation">d<i>P</i>/d<i>u</i> = <i>P</i> <i>Q</i>(<i>u</i>)</p>')
_BASELINE_HAZARDS = {
    "weibull": "Weibull, k u^(k − 1), where log_shape is log k",
    "gompertz": "Gompertz, exp(g u), where g is the slope",
}
_OBSERVATION_KINDS = {
    "panel": "of panel observation: the states at two visits are known, but not the path between them",
    "exact": "of exact observation: the state is known throughout, and so is the time of each transition",
    "entry": "with an exactly timed entry: the time of entry into the last state is known, but not the "
    "state just before it",
}
_INTERVAL_METHODS = {
    "auto": "come from the delta method, on a scale that respects the range of each quantity, or from the "
    "profile likelihood where a parameter is weakly determined",
    "delta": "come from the delta method, on a scale that respects the range of each quantity",
    "profile": "come from the profile likelihood where a parameter is weakly determined, and otherwise from "
    "the delta method",
    "simulation": "are percentiles over draws from the normal approximation to the parameters",
    "bootstrap": "are percentiles over bootstrap refits",
    "posterior": "are percentiles over draws from the posterior, by the no-U-turn sampler",
}


def _describe_rate_factors(results: ReportResults) -> list[Block]:
    """Return the paragraphs on `hazards` and on the frailty."""
    options = results.fit.options
    terminology = results.terminology
    blocks: list[Block] = []
    if families := results.fit.hazard_families:
        introduction = f"The clock u is {terminology.format_variable(results.fit.time_column)}."
        if options["clock"] == "reset":
            introduction = (
                "The model is a continuous-time semi-Markov process. The clock u is the time since the "
                "present state was entered, and a subject's first row counts as an entry."
            )
        blocks += [
            f"{introduction} These rates are multiplied by a baseline hazard in u:",
            [
                f"{terminology.format_transition(pair)}: {_BASELINE_HAZARDS[name]}."
                for pair, name in families.items()
            ],
        ]
    if column := options["frailty"]:
        unit = "subject" if column == "subject" else f"value of {terminology.format_variable(column)}"
        names = [terminology.format_transition(pair) for pair in options["frailty_transitions"]]
        rates = f"the log rates of {format_list(names, len(names))}" if names else "all log rates"
        blocks.append(
            f"Each {unit} has a frailty: a normal random effect with mean 0, which is added to {rates}. The "
            "likelihood integrates over it by adaptive Gauss-Hermite quadrature. The statements on rates "
            "here, and the hazard ratios, hold for a given frailty."
        )
    return blocks


def _describe_model(results: ReportResults) -> list[Block]:
    fit = results.fit
    terminology = results.terminology
    blocks: list[Block] = [
        "The model is a continuous-time Markov process: the rate of a transition depends on the present "
        "state and the covariates, not on earlier states or on the time already spent in the state."
    ]
    if phases := fit.options["phases"]:
        blocks = [
            "The model is a continuous-time semi-Markov process. Each of these states is a series of "
            "phases with rates of their own (a Coxian distribution), so its exit rates depend on the "
            "time already spent in it. Times and probabilities are from entry into a state.",
            [f"“{terminology.format_state(state)}”: {count} phases." for state, count in phases.items()],
        ]
    blocks += [
        f"A proportion of the subjects who start in “{terminology.format_state(state)}” never leave "
        "it. Rates, sojourn times and next states are those of the movers. Other results include both."
        for state in fit.options["stayers"]
    ]
    blocks = [*blocks[fit.options["clock"] == "reset" :], *_describe_rate_factors(results)]
    if len(results.ratios):
        blocks += [
            "The rate q of the transition from state r to state s is log-linear in the covariates x, and "
            "each exp(β) is a hazard ratio:",
            _RATE_EQUATION,
        ]
    if any(fit.formulas.values()):
        blocks.append(tables.tabulate_formulas(results))
    details = [
        f"All rates change with {terminology.format_variable(column)}, in the periods "
        f"{format_list((terminology.format_level(column, period) for period in periods), len(periods))}."
        for column, periods in fit.periods.items()
        if column != fit.time_column or not fit.transition_breaks
    ]
    details += [
        f"The rate {transition} changes at {format_list(map(format_label, points))}."
        for transition, points in fit.options["breaks"].items()
        if transition in fit.transition_breaks
    ]
    if names := [terminology.format_variable(name) for name in fit.advancing_covariates]:
        details.append(f"These covariates increase with time between observations: {format_list(names)}.")
    details += [f"These parameters share one value: {format_list(group)}." for group in fit.options["equal"]]
    details += [f"{name} is fixed at {value:g}." for name, value in fit.options["fixed"].items()]
    details += [
        f"{name} has a normal prior with mean {mean:g} and standard deviation {sd:g}."
        for name, (mean, sd) in fit.options["priors"].items()
    ]
    if details:
        blocks.append(details)
    if fit.options["clock"] == "reset":
        return [*blocks, "Transition probabilities solve the Markov renewal equations, numerically."]
    if fit.hazard_families:
        return [
            *blocks,
            "For the matrix Q(u) of rates, transition probabilities solve, numerically:",
            _FORWARD_EQUATION,
        ]
    return [
        *blocks,
        "Over a time t in which the matrix Q of rates is constant, the transition probabilities are:",
        _PROBABILITY_EQUATION,
    ]


def _describe_observation(results: ReportResults) -> list[Block]:
    fit = results.fit
    format_state = results.terminology.format_state
    counts = fit.observation_counts
    items = [
        f"{format_count(count, 'interval')} {_OBSERVATION_KINDS[kind]}." for kind, count in counts.items()
    ]
    items += [
        f"The code “{code}” stands for any of: {format_list(map(format_state, states))}."
        for code, states in fit.options["censored"].items()
    ]
    if fit.options["misclassification"]:
        items.append(
            "A recorded state can differ from the true one, independently at each visit. The likelihood sums "
            "over all sequences of true states (a hidden Markov model)."
        )
    items += [
        f"In the hidden state “{format_state(state)}”, {results.terminology.format_variable(outcome)} has "
        f"the distribution {getattr(family, 'name', family)}, independently of other outcomes and visits."
        for state, families in fit.options["emissions"].items()
        for outcome, family in families.items()
    ]
    timing = (
        "The times of visits and the end of follow-up are" if "panel" in counts else "The end of follow-up is"
    )
    return [f"{timing} assumed to be uninformative about the state. The likelihood combines:", items]


def _list_notes(notices: Iterable[str]) -> list[str]:
    messages = dict.fromkeys(omit_identifiers(notices))
    return [message.replace("`", "") for message in messages if message != WHOLE_RANGE_NOTICE]


def build_method_section(results: ReportResults) -> Section:
    """Return the formulas, the kinds of observation, the estimation with its notices, and the parameters."""
    fit = results.fit
    intervals = (
        f"{results.interval_kind.capitalize()} intervals {_INTERVAL_METHODS[results.interval_method]}."
    )
    heading, *details = format_heading(fit)
    first, *others = (estimate.notices for estimate in results.probabilities)
    shared_notices = [notice for notice in first if all(notice in notices for notices in others)]
    draw_notices = getattr(results.base.options.get("interval"), "notices", ())
    notes = _list_notes([*fit.notices, *shared_notices, *draw_notices])
    return Section(
        "Method",
        [
            *_describe_model(results),
            *_describe_observation(results),
            " ".join([f"{heading}.", *details, intervals]),
            *(["Notes from the fit:", notes] if notes else []),
            tables.tabulate_parameters(results),
        ],
    )
