"""From a table and the keywords of `fit` to a bound model. It does not import JAX."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmarkov.continuous.model import binding
from jaxmarkov.continuous.model.formulas import parse_variables
from jaxmarkov.continuous.model.spec import ModelSpec
from jaxmarkov.continuous.model.spec_parsing import parse_model_spec
from jaxmarkov.data import Histories, ReadOptions, format_option, load_histories, read_table
from jaxmarkov.data.histories import EXACT
from jaxmarkov.data.layouts import list_labels_with_commas
from jaxmarkov.data.loading import list_expected_names
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list


def bind_data(data: object, keywords: Mapping[str, Any], reading: Mapping[str, Any]) -> binding.BoundModel:
    """Read `data` and bind the model to it. `keywords` holds every named keyword of `fit`."""
    for name in reading.keys() - ReadOptions.__dataclass_fields__.keys() - {"calendar"}:
        raise build_unknown_name_error(
            "option",
            name,
            [
                *ModelSpec.__dataclass_fields__.keys() - {"transition_breaks"},
                *ReadOptions.__dataclass_fields__,
            ],
        )
    columns = {name: keywords[name] for name in ("subject", "time", "state")}
    known_labels: tuple[str, ...] = ()
    if _has_comma_separated_labels(keywords):
        table_options = {name: value for name, value in reading.items() if name != "calendar"}
        data = read_table(data, list_expected_names(*columns.values()), **table_options)
        known_labels = list_labels_with_commas(data, columns["state"])
    spec = parse_model_spec(keywords, known_labels)
    observation = keywords["observation"]
    if observation is None and spec.method != "mle" and reading.get("events") is None:
        observation = "panel"  # Ocaña-Riola's methods are defined on lists of changes, without `observation`
    histories = _read_histories(data, spec, {**columns, "observation": observation, **reading})
    _check_times(spec, histories)
    if reading.get("events") is not None:
        spec = _add_event_options(spec, histories)
    return binding.bind_model(spec, histories)


def _check_times(spec: ModelSpec, histories: Histories) -> None:
    """Refuse a `time_unit` or a `method` that does not apply to the times of `histories`."""
    if spec.time_unit and histories.time_unit not in (None, spec.time_unit):
        raise InputError(
            f"time_unit={spec.time_unit!r} contradicts the table, whose times are read in "
            f"{histories.time_unit}. Omit `time_unit`: it is for a column of plain numbers."
        )
    if spec.method == "mle":
        return
    is_instant = ~histories.first & (np.diff(histories.time, prepend=np.nan) == 0)
    if is_instant.any():
        raise InputError(
            f"method={spec.method!r} gives probability zero to a sojourn of length zero, as at "
            f"{histories.format_rows(is_instant)}. Use {format_option('method', 'mle')}."
        )


def _has_comma_separated_labels(keywords: Mapping[str, Any]) -> bool:
    """Return whether an option that lists states is text with a comma, which may be part of a label."""
    names = "transitions", "states", "exact_entry", "misclassification", "stayers", "frailty_transitions"
    values = [keywords[name] for name in names]
    if isinstance(keywords["censored"], Mapping):
        values += keywords["censored"].values()
    return any(isinstance(value, str) and "," in value for value in values)


def _add_event_options(spec: ModelSpec, histories: Histories) -> ModelSpec:
    """Return `spec` with the censoring codes and the kind of observation that `events` implies."""
    codes = {*spec.censored, *histories.excluded_states}
    states = [state for state in dict.fromkeys([*histories.states, *spec.named_states]) if state not in codes]
    censored = {
        code: [state for state in states if state not in excluded]
        for code, excluded in histories.excluded_states.items()
    }
    changes: dict[str, object] = {"censored": spec.censored | censored}
    if (histories.kind[histories.first] == EXACT).all() and spec.observation == "panel":
        changes["observation"] = "exact"
    return parse_model_spec(spec.to_keywords() | changes)


def _read_histories(data: object, spec: ModelSpec, reading: Mapping[str, Any]) -> Histories:
    """Return the histories with the columns that the model uses. `reading` names the main ones."""
    transient_states = {pair[0] for pair in spec.transitions or ()}.union(
        *spec.misclassification, spec.emissions
    )
    absorbing_states = [
        state for state in spec.named_states if spec.transitions and state not in transient_states
    ]
    has_date_breaks = any(isinstance(point, str) for point in spec.breaks.get(spec.time, ()))
    return load_histories(
        data,
        columns=binding.list_model_columns(spec),
        coded_columns=(spec.weights, spec.known, *spec.outcomes),
        transitions=spec.transitions,
        is_continuous_time=True,
        has_hidden_states=bool(spec.emissions),
        exact_entry=spec.exact_entry,
        absorbing=list(dict.fromkeys([*absorbing_states, *spec.exact_entry])),
        known_states=[*spec.named_states, *spec.censored],
        infer_absorbing=spec.transitions is None,
        **{"calendar": has_date_breaks, **reading},
    )


def bind_new_data(bound: binding.BoundModel, data: object, reading: Mapping[str, Any]) -> binding.BoundModel:
    """Read the subjects in `data`, and bind the fitted model `bound` to them."""
    spec = dataclasses.replace(
        bound.spec, transitions=bound.space.transitions, states=bound.space.states, weights=None, cluster=None
    )
    if data is None:
        raise InputError(f"{format_list(reading)} describes how to read `data`. Pass that table too.")
    # A default name may stand for another that the reader detects, such as "id" for "subject".
    columns = {
        role: getattr(spec, role) for role in ("subject", "time", "state") if getattr(spec, role) != role
    }
    options = {**columns, "observation": spec.observation, "calendar": bound.histories.calendar, **reading}
    histories = _read_histories(data, spec, options)
    fitted = bound.histories
    variables = {
        name for formula in (*spec.formulas, *spec.row_formulas) for name in parse_variables(formula)
    }
    has_forward_clock = bool(spec.hazards) and spec.clock == "forward"
    has_other_origin = (
        has_forward_clock or spec.time in {*variables, *spec.breaks}
    ) and histories.origin != fitted.origin
    if has_other_origin or histories.time_unit != fitted.time_unit:
        raise InputError(
            "The times in `data` are not on the scale of the fitted times. Give them in the same form, and "
            "pass the same `origin`."
        )
    return binding.rebind_model(bound, spec, histories)
