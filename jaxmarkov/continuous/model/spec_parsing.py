"""The keywords of `fit`, validated and normalised before any data are read."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from jaxmarkov.continuous.model.hidden_spec import Emissions, parse_emissions, parse_phases
from jaxmarkov.continuous.model.spec import CLOCKS, HAZARD_FAMILIES, METHODS, OPTIMIZERS, Breaks, ModelSpec
from jaxmarkov.data import format_option, is_date, parse_labels
from jaxmarkov.data.discounting import UNITS_PER_YEAR
from jaxmarkov.data.labels import parse_allowed_pairs, parse_transitions
from jaxmarkov.data.subject_columns import WEIGHT_TYPES
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.validation import (
    format_label,
    format_transition,
    normalize_parameter_name,
    parse_bool,
    parse_float,
    parse_list,
    parse_transition,
    validate_choice,
)


def _parse_unique_labels(value: object, known_labels: Collection[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(parse_labels(value, known_labels)))


def _parse_mapping(value: object, option: str, example: str) -> Mapping[Any, Any]:
    if value is None:
        return {}
    if not hasattr(value, "items"):
        raise InputError(f"`{option}` must map names to values, such as {example}, not {value!r}.")
    return dict(value.items())


def _parse_parameter_values(value: object, option: str) -> dict[str, float]:
    mapping = _parse_mapping(value, option, '{"1->2": -2.0}')
    return {
        normalize_parameter_name(name): parse_float(mapping[name], f"`{option}` for {name}")
        for name in mapping
    }


def _parse_priors(value: object) -> dict[str, tuple[float, float]]:
    priors = {}
    for name, raw_moments in _parse_mapping(value, "priors", '{"1->2": [-2, 1]}').items():
        moments = [parse_float(moment, f"`priors` for {name}") for moment in parse_list(raw_moments)]
        if len(moments) != 2 or not 1e-12 <= moments[1] <= 1e12:
            raise InputError(
                f"`priors` for {name} must be [mean, sd], with sd from 1e-12 to 1e12; got {raw_moments!r}."
            )
        priors[normalize_parameter_name(name)] = moments[0], moments[1]
    return priors


def _parse_smoothing(value: object) -> dict[str, float]:
    smoothing = _parse_parameter_values(value, "smoothing")
    if not all(1e-12 <= weight <= 1e12 for weight in smoothing.values()):
        raise InputError(f"The values of `smoothing` must be from 1e-12 to 1e12; got {smoothing}.")
    return smoothing


def _parse_formula(value: object) -> str:
    if not isinstance(value, str):
        value = " + ".join(
            f"`{name}`" if re.fullmatch(r"\w+( \w+)+", str(name)) else str(name) for name in parse_list(value)
        )
    text = value.strip().removeprefix("~").strip()
    return "" if text == "1" else text


def _parse_covariates(value: object) -> str | dict[str, str]:
    if isinstance(value, Mapping):
        return {
            format_transition(parse_transition(name, "covariates")): _parse_formula(formula)
            for name, formula in value.items()
        }
    return _parse_formula(value)


def _parse_emission_covariates(value: object, emissions: Emissions) -> dict[str, str]:
    outcomes = list(next(iter(emissions.values()), ()))
    if not isinstance(value, Mapping):
        value = dict.fromkeys(outcomes or [""], value)
    formulas = {str(outcome): _parse_formula(formula) for outcome, formula in value.items()}
    formulas = {outcome: formula for outcome, formula in formulas.items() if formula}
    if formulas and not outcomes:
        raise InputError("`emission_covariates` applies only with `emissions`. Add it, or omit them.")
    for outcome in formulas:
        if outcome not in outcomes:
            raise build_unknown_name_error("outcome in `emission_covariates`", outcome, outcomes)
    return formulas


def _parse_breaks(value: object, time: str) -> Breaks:
    by_column = value if isinstance(value, Mapping) else {time: value}
    return {
        str(column): tuple(
            str(point).removesuffix(" 00:00:00") if is_date(point) else parse_float(point, "A break")
            for point in parse_list(points)
        )
        for column, points in by_column.items()
        if parse_list(points)
    }


def _split_breaks(breaks: Breaks, time: str) -> tuple[Breaks, Breaks]:
    """Return `ModelSpec.breaks` and `ModelSpec.transition_breaks`, given breaks by column or transition."""
    by_column = {name: points for name, points in breaks.items() if "->" not in name or name == time}
    by_transition = {
        format_transition(parse_transition(name, "breaks")): points
        for name, points in breaks.items()
        if name not in by_column
    }
    if not by_transition:
        return by_column, {}
    if time in by_column:
        raise InputError(
            "`breaks` has times both for all transitions and for single ones. List each transition with "
            "all of its breaks."
        )
    union = dict.fromkeys(point for points in by_transition.values() for point in points)
    return {time: tuple(union)} | by_column, by_transition


def _parse_initial(value: object) -> dict[str, float] | None:
    if value is None or (isinstance(value, str) and value == "estimate"):
        return None
    mapping = _parse_mapping(value, "initial", '{"1": 0.8, "2": 0.2}, or be "estimate"')
    probabilities = {
        format_label(state): parse_float(mapping[state], f"`initial` for {state}") for state in mapping
    }
    if min(probabilities.values(), default=0) < 0 or abs(sum(probabilities.values()) - 1) > 1e-3:
        raise InputError(f"`initial` must hold probabilities that sum to 1, not {mapping}.")
    return probabilities


def _parse_column(value: object, option: str) -> str | None:
    if not isinstance(value, str) and isinstance(value, Iterable):
        raise InputError(f"`{option}` takes the name of a column, not its values or a list.")
    return None if value is None else str(value)


def _parse_advance(value: object) -> tuple[str, ...] | bool:
    if value is None or isinstance(value, bool):
        return value is not False
    return tuple(dict.fromkeys(map(str, parse_list(value)))) or True


def _parse_time_unit(value: object) -> str | None:
    if value is None:
        return None
    return validate_choice(str(value).strip().casefold().removesuffix("s") + "s", "time_unit", UNITS_PER_YEAR)


def _parse_start_values(value: object) -> str | dict[str, float]:
    if isinstance(value, str):
        return validate_choice(value, "start_values", ["ocana-riola"])
    return _parse_parameter_values(value, "start_values")


def _parse_hazards(value: object) -> str | dict[str, str]:
    if isinstance(value, str):
        return validate_choice(value, "family in `hazards`", HAZARD_FAMILIES)
    return {
        format_transition(parse_transition(name, "hazards")): validate_choice(
            family, "family in `hazards`", HAZARD_FAMILIES
        )
        for name, family in _parse_mapping(value, "hazards", '{"1->2": "weibull"}').items()
    }


def _parse_frailty(value: object, subject: str) -> str | None:
    if isinstance(value, bool):
        raise InputError(f'`frailty` must be "subject" or the name of a column of clusters, not {value!r}.')
    column = _parse_column(value, "frailty")
    return "subject" if column == subject else column


def _parse_subject(value: object) -> str:
    """Return the name of the subject column. Several names are joined by commas."""
    if isinstance(value, list | tuple) and value and all(isinstance(name, str) for name in value):
        return ",".join(value)
    return _parse_column(value, "subject") or "subject"


def parse_model_spec(keywords: Mapping[str, object], known_labels: Collection[str] = ()) -> ModelSpec:
    """Return the specification for the `keywords` of `fit`. Parsing is idempotent.

    A comma inside one of `known_labels` does not separate states.
    """
    get = keywords.get
    time = _parse_column(get("time"), "time") or "time"
    weight_type = get("weight_type")
    transitions = parse_allowed_pairs(get("transitions"), known_labels)
    censored = _parse_mapping(get("censored"), "censored", '{"99": ["1", "2"]}')
    breaks, transition_breaks = _split_breaks(_parse_breaks(get("breaks"), time), time)
    groups = parse_list(get("equal"))
    if groups and all(isinstance(name, str) and "," not in name for name in groups):
        groups = [groups]
    emissions = parse_emissions(get("emissions"))
    subject = _parse_subject(get("subject"))
    spec = ModelSpec(
        subject=subject,
        time=time,
        state=_parse_column(get("state"), "state") or "state",
        transitions=transitions,
        states=_parse_unique_labels(get("states"), known_labels) or None,
        observation=_parse_column(get("observation"), "observation") or "panel",
        exact_entry=_parse_unique_labels(get("exact_entry"), known_labels),
        censored={
            format_label(code): _parse_unique_labels(states, known_labels)
            for code, states in censored.items()
        },
        covariates=_parse_covariates(get("covariates")),
        equal=tuple(tuple(map(normalize_parameter_name, parse_list(group))) for group in groups),
        fixed=_parse_parameter_values(get("fixed"), "fixed"),
        breaks=breaks,
        transition_breaks=transition_breaks,
        weights=_parse_column(get("weights"), "weights"),
        misclassification=parse_transitions(get("misclassification"), "misclassification", known_labels),
        known=_parse_column(get("known"), "known"),
        initial=_parse_initial(get("initial")),
        method=validate_choice(get("method", "mle"), "method", METHODS),
        optimizer=validate_choice(get("optimizer", "scoring"), "optimizer", OPTIMIZERS),
        start_values=_parse_start_values(get("start_values")),
        robust=parse_bool(get("robust"), "robust") or get("cluster") is not None,
        cluster=_parse_column(get("cluster"), "cluster"),
        advance=_parse_advance(get("advance")),
        weight_type=validate_choice(weight_type, "weight_type", WEIGHT_TYPES) if weight_type else None,
        time_unit=_parse_time_unit(get("time_unit")),
        priors=_parse_priors(get("priors")),
        smoothing=_parse_smoothing(get("smoothing")),
        emissions=emissions,
        emission_covariates=_parse_emission_covariates(get("emission_covariates"), emissions),
        misclassification_covariates=_parse_formula(get("misclassification_covariates")),
        initial_covariates=_parse_formula(get("initial_covariates")),
        phases=parse_phases(get("phases")),
        stayers=_parse_unique_labels(get("stayers"), known_labels),
        hazards=_parse_hazards(get("hazards")),
        clock=validate_choice(get("clock") or "forward", "clock", CLOCKS),
        frailty=_parse_frailty(get("frailty"), subject),
        frailty_transitions=parse_transitions(
            get("frailty_transitions"), "frailty_transitions", known_labels
        ),
    )
    _validate_spec(spec)
    _validate_rate_options(spec)
    _validate_hidden_options(spec)
    return spec


def _validate_spec(spec: ModelSpec) -> None:
    uses_partition = spec.method != "mle"
    exits = [pair for pair in spec.transitions or () if pair[0] in spec.exact_entry]
    misclassified_entries = [pair for pair in spec.misclassification if set(pair) & set(spec.exact_entry)]
    conflicting_codes = [code for code in spec.censored if code in spec.named_states]
    if spec.weight_type and spec.weights is None:
        raise InputError(
            f"weight_type={spec.weight_type!r} describes the column in `weights`. Name that column, "
            "or omit `weight_type`."
        )
    if exits:
        raise InputError(
            f"`exact_entry` is for absorbing states, but `transitions` lists "
            f"{format_transition(exits[0])}. To time other transitions exactly, use `observation`."
        )
    if misclassified_entries:
        raise InputError(
            f"`misclassification` lists {format_transition(misclassified_entries[0])}, but a state in "
            "`exact_entry` is never misclassified."
        )
    if conflicting_codes:
        raise InputError(
            f"The censoring code {conflicting_codes[0]} is also a state. Give censored rows a distinct code."
        )
    if not all(spec.censored.values()):
        raise InputError("Each code in `censored` needs the states that it may stand for.")
    if uses_partition and spec.robust:
        raise InputError(
            f"Robust standard errors need {format_option('method', 'mle')}. Use `bootstrap` instead."
        )


def _validate_rate_options(spec: ModelSpec) -> None:
    if spec.clock == "reset" and not spec.hazards:
        raise InputError('clock="reset" applies only to the rates in `hazards`. Add it, or omit `clock`.')
    if spec.clock == "reset" and (spec.misclassification or spec.emissions):
        raise InputError(
            'clock="reset" needs the time of entry into each true state, which `misclassification` and '
            "`emissions` conceal. Use `phases` for sojourn times that are not exponential, or "
            'clock="forward".'
        )
    if spec.clock == "reset" and spec.phases:
        raise InputError(
            'clock="reset" and `phases` are two models of the sojourn times. Use one of them, or '
            'clock="forward".'
        )
    if spec.frailty_transitions and spec.frailty is None:
        raise InputError("`frailty_transitions` applies only with `frailty`. Add it, or omit them.")
    if (spec.hazards or spec.frailty) and spec.method != "mle":
        raise InputError(
            f"Ocaña-Riola's methods have no `hazards` or `frailty`. Use {format_option('method', 'mle')}."
        )


def _validate_hidden_options(spec: ModelSpec) -> None:
    is_hidden = bool(spec.misclassification or spec.emissions)
    if spec.misclassification and spec.transitions is None:
        raise InputError(
            "With `misclassification`, list the true `transitions`: observed ones include errors."
        )
    if spec.emissions and spec.transitions is None:
        raise InputError("With `emissions`, list the `transitions`: those of hidden states are not observed.")
    if spec.emissions and spec.observation == "exact":
        raise InputError(
            'An exact row needs its state, so observation="exact" contradicts `emissions`. Omit it, and list '
            "the absorbing states whose time of entry is known in `exact_entry`."
        )
    if (spec.known and not spec.misclassification) or (spec.initial and not is_hidden):
        raise InputError(
            "`known` and `initial` apply only with `misclassification`, and `initial` also with `emissions`. "
            "Add it, or omit them."
        )
    if spec.misclassification_covariates and not spec.misclassification:
        raise InputError("`misclassification_covariates` needs `misclassification`. Add it, or omit them.")
    if spec.initial_covariates and (not is_hidden or spec.initial is not None):
        raise InputError(
            '`initial_covariates` needs `misclassification` or `emissions`, and initial="estimate".'
        )
    has_unknown_states = is_hidden or spec.censored or spec.phases or spec.stayers
    if (spec.method != "mle" or spec.start_values == "ocana-riola") and has_unknown_states:
        raise InputError("Ocaña-Riola's methods need known states. Omit `method` and `start_values`.")
