"""What each coefficient of the intensities compares: its variables, levels and reference levels."""

import dataclasses
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.model.advancing import PERIOD
from jaxmarkov.continuous.model.bound_model import BoundModel
from jaxmarkov.continuous.model.segments import TimeScale
from jaxmarkov.validation import Pair, format_label

_INDICATOR = re.compile(r"(?P<factor>.+?)\[(?P<contrast>T\.)?(?P<level>.*)\]", re.DOTALL)
_FACTOR_CALL = re.compile(r"C\(`?(?P<variable>[^`,]+)`?(,.*)?\)")


class Period(NamedTuple):
    """The labels of the breaks around a period. None stands for no limit."""

    start: str | None
    end: str | None


class Comparison(NamedTuple):
    """One factor of a design column. Without `level`, it is an increase of one in `variable`."""

    variable: str  # a column of the data, or an expression of the formula
    level: str | Period | None = None
    reference: str | Period | None = None  # None with a `level`: the effect applies within that level


class Effect(NamedTuple):
    """What one hazard ratio compares."""

    transition: Pair
    comparisons: tuple[Comparison, ...]  # several for an interaction
    modifiers: tuple[str, ...]  # the variables that it interacts with, which are at zero or their reference


def list_periods(time_scale: TimeScale) -> list[Period]:
    """Return the periods of `time_scale`, the first included."""
    labels = time_scale.levels[1:]
    return [Period(start=start, end=end) for start, end in zip([None, *labels], [*labels, None], strict=True)]


def _split_interaction(column: str) -> list[str]:
    """Split the name of a design column at the colons that are outside brackets.

    >>> _split_interaction("C(site)[T.a:b]:log(age)")
    ['C(site)[T.a:b]', 'log(age)']
    """
    parts = [""]
    depth = 0
    for character in column:
        depth += (character in "([") - (character in ")]")
        if character == ":" and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return parts


def _list_parts(bound: BoundModel, column: str) -> list[str]:
    is_interaction = len(bound.terms.variables_by_column.get(column, ())) > 1
    return _split_interaction(column) if is_interaction else [column]


def _describe_numeric(bound: BoundModel, variable: str) -> Comparison:
    values = np.unique(bound.terms.data[variable])
    if len(values) == 2 and values[1] - values[0] == 1:
        return Comparison(variable=variable, level=format_label(values[1]), reference=format_label(values[0]))
    return Comparison(variable=variable)


def _find_reference(bound: BoundModel, factor: str, variable: str) -> str | None:
    """Return the level of `variable` that has no indicator among the design columns of `factor`."""
    parts = {part for column in bound.terms.variables_by_column for part in _list_parts(bound, column)}
    remaining = [
        label
        for label, value in bound.terms.levels[variable].items()
        if parts.isdisjoint({f"{factor}[T.{label}]", f"{factor}[T.{value}]"})
    ]
    return remaining[0] if len(remaining) == 1 else None


def _describe_part(bound: BoundModel, part: str, variables: Collection[str]) -> Comparison:
    if part in variables:
        return _describe_numeric(bound, part)
    indicator = _INDICATOR.fullmatch(part)
    if indicator is None:
        return Comparison(variable=part)
    call = _FACTOR_CALL.fullmatch(indicator["factor"])
    variable = call["variable"] if call else indicator["factor"]
    levels = bound.terms.levels.get(variable, {})
    labels = {text: label for label, value in levels.items() for text in (label, str(value))}
    level = labels.get(indicator["level"])
    if level is None:
        is_condition = indicator["contrast"] and indicator["level"] == "True"
        return (
            Comparison(variable=variable, level="yes", reference="no") if is_condition else Comparison(part)
        )
    reference = _find_reference(bound, indicator["factor"], variable) if indicator["contrast"] else None
    time_scale = bound.covariates.period_scale
    if variable == PERIOD and time_scale is not None:
        periods = dict(zip(time_scale.levels, list_periods(time_scale), strict=True))
        return Comparison(
            variable=time_scale.column, level=periods[level], reference=periods.get(reference or "")
        )
    return Comparison(variable=variable, level=level, reference=reference)


def describe_effect(bound: BoundModel, parameter: str) -> Effect:
    """Return the transition and the comparison of `parameter`, which is a log hazard ratio."""
    parameter_index = bound.parameter_index
    transition_count = len(bound.space.latent.transitions)
    index = parameter_index.coefficient_indices[parameter_index.index(parameter)]
    column_index, transition_index = divmod(int(index), transition_count)
    columns = bound.columns
    column = columns[column_index]
    variables = bound.terms.variables_by_column.get(column, frozenset())
    comparisons = tuple(_describe_part(bound, part, variables) for part in _list_parts(bound, column))
    for time_scale in bound.time_scales:
        if column in time_scale.periods:
            prefix = parameter.removesuffix(column)
            own_periods = tuple(name for name in time_scale.periods if prefix + name in parameter_index.names)
            periods = list_periods(dataclasses.replace(time_scale, periods=own_periods))
            level = periods[1 + own_periods.index(column)]
            comparisons = (Comparison(variable=time_scale.column, level=level, reference=periods[0]),)
            variables = frozenset([PERIOD if time_scale is bound.covariates.period_scale else column])
    column_indices, transition_indices = np.divmod(parameter_index.coefficient_indices, transition_count)
    is_same_transition = (transition_indices == transition_index) & (column_indices < len(columns))
    modifiers: set[str] = set()
    for other_index in column_indices[is_same_transition]:
        other_variables = bound.terms.variables_by_column.get(columns[other_index], frozenset())
        if variables < other_variables:
            modifiers |= other_variables - variables
    return Effect(
        transition=bound.space.transitions[transition_index],
        comparisons=comparisons,
        modifiers=tuple(sorted(modifiers)),
    )
