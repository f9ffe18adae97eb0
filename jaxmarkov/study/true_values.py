"""True values that the user states, for estimands that a truth does not determine."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.study.factors import describe_level, list_parameters
from jaxmarkov.study.sampling.truths import Truth
from jaxmarkov.validation import normalize_parameter_name

# Selects the value under the truth's intensity matrix, as if the process were Markov.
NOMINAL = "nominal"
_LOG_ESTIMANDS = {"rates": "log_rates", "hazard_ratios": "log_hazard_ratios"}
_EXAMPLE = '{"hazard_ratios": {"1->2:treated": 0.7}}'


def _flatten_elements(values: Mapping[Any, Any]) -> dict[str, Any]:
    """Return values by element. {"treated": {"1->2": x}} is the element "1->2:treated"."""
    elements: dict[str, object] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            elements |= {f"{normalize_parameter_name(inner)}:{key}": item for inner, item in value.items()}
        else:
            elements[normalize_parameter_name(key)] = value
    return elements


def _parse_values(name: str, raw_value: object) -> Any:
    """Return `NOMINAL`, a number, nested lists of numbers, or numbers by element."""
    if isinstance(raw_value, str) and raw_value == NOMINAL:
        return NOMINAL
    if isinstance(raw_value, Mapping):
        return {key: _parse_values(name, item) for key, item in _flatten_elements(raw_value).items()}
    try:
        values = np.asarray(raw_value, float)
    except TypeError, ValueError:
        values = np.array(np.nan)
    if not np.isfinite(values).all():
        raise InputError(f"`true_values` needs finite numbers for {name!r}, not {raw_value!r:.60}.")
    return values.tolist()


def _is_selected(table: Mapping[str, Any], levels: Mapping[str, Any]) -> bool:
    return all(
        describe_level(table[name]) == describe_level(levels[name]) for name in table if name in levels
    )


def evaluate_true_values(raw_value: object, levels: Mapping[str, Any]) -> dict[str, Any]:
    """Return a cell's stated values by estimand, from a mapping, a function of the levels, or a list.

    In a list of mappings, the keys that name factors select the cells to which a mapping applies.
    """
    if callable(raw_value):
        import jax

        with jax.enable_x64():
            raw_value = raw_value(**list_parameters(raw_value).select_levels(levels, "`true_values`"))
    if isinstance(raw_value, list | tuple) and all(isinstance(table, Mapping) for table in raw_value):
        tables = [table for table in raw_value if _is_selected(table, levels)]
        raw_value = {name: value for table in tables for name, value in table.items() if name not in levels}
    if not isinstance(raw_value, Mapping):
        raise InputError(
            f"`true_values` must give values by estimand, as in {_EXAMPLE}; got {raw_value!r:.60}."
        )
    return {str(name): _parse_values(str(name), value) for name, value in raw_value.items()}


def _arrange_values(truth: Truth, name: str, labels: Sequence[str], stated: Any) -> np.ndarray:
    """Return `stated` in the order of `labels`, with NaN for the elements that it omits."""
    if isinstance(stated, dict):
        for label, value in stated.items():
            if label not in labels:
                raise build_unknown_name_error(f"element of {name!r} in `true_values`:", label, labels)
            if not isinstance(value, float):
                raise InputError(f"`true_values` needs one number for the element {label!r} of {name!r}.")
        return np.array([stated.get(label, np.nan) for label in labels])
    values = np.array(stated)
    if list(labels) == truth.transitions and values.shape == (len(truth.states),) * 2:
        values = values[*truth.pairs.T]
    if values.ndim and values.size != len(labels):
        raise InputError(
            f"`true_values` has {values.size} values for the {len(labels)} elements of {name!r}. "
            f"Give them by element, as in {{{labels[0]!r}: ...}}."
        )
    return np.broadcast_to(values.ravel(), len(labels))


def resolve_true_values(
    truth: Truth, name: str, labels: Sequence[str], nominal: np.ndarray | None = None, is_defined: bool = True
) -> np.ndarray:
    """Return the true value of each element of the estimand `name`; NaN for an element that has none.

    Args:
        truth: Its `true_values` take precedence over `nominal`. They may be on the log scale.
        name: The estimand's name.
        labels: The names of its elements.
        nominal: The values under the truth's coefficients, if the estimand is a function of those.
        is_defined: Whether `nominal` holds under the truth's departures from the Markov model.
    """
    sources = {name: np.asarray}
    sources |= {plain: np.log for plain, logged in _LOG_ESTIMANDS.items() if logged == name}
    sources |= {logged: np.exp for plain, logged in _LOG_ESTIMANDS.items() if plain == name}
    has_nominal = nominal is not None and truth.simulator is None
    values = nominal if has_nominal and is_defined else None
    for source in [source for source in sources if source in truth.true_values][:1]:
        if truth.true_values[source] == NOMINAL:
            values = nominal if has_nominal else None
            continue
        stated = _arrange_values(truth, source, labels, truth.true_values[source])
        if source in _LOG_ESTIMANDS and source != name and (stated <= 0).any():
            raise InputError(f"`true_values` needs positive {source!r}, since the study estimates {name!r}.")
        stated = sources[source](stated)
        values = stated if values is None else np.where(np.isnan(stated), values, stated)
    if values is None:
        hint = f', or {{{name!r}: "{NOMINAL}"}} for its value under the intensity matrix' * has_nominal
        condition = "" if truth.simulator or nominal is None else " with these sojourns, frailty or rates"
        if truth.population is not None and truth.population.has_latent_states:
            condition = ", which has phases or stayers. Use a prediction, such as Estimand('survival', t=5)"
        elif truth.population is not None and truth.population.has_rate_factors:
            condition = (
                ", which has `hazards` or a frailty. Use a prediction, such as Estimand('survival', t=5)"
            )
        raise InputError(
            f"The estimand {name!r} has no true value under {truth.name!r}{condition}. "
            f"State it in `true_values`: {{{name!r}: values}}{hint}."
        )
    return values
