"""The outcome columns of hidden states: their values, and the states that share a family."""

from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.model.families import BuiltinFamily, Family, get_support, resolve_family
from jaxmarkov.continuous.model.spec import ModelSpec
from jaxmarkov.continuous.model.state_space import StateSpace
from jaxmarkov.data import Histories
from jaxmarkov.data.subject_columns import get_numeric_column
from jaxmarkov.errors import InputError


class OutcomeGroup(NamedTuple):
    """One outcome in the states that give it the same family."""

    outcome: str
    outcome_index: int
    family: Family | BuiltinFamily
    state_indices: tuple[int, ...]

    @property
    def location_predictor(self) -> str:
        """The name of the predictor of the locations, which has an output for each state."""
        return f"location {self.outcome_index} {self.state_indices[0]}"

    @property
    def shape_predictor(self) -> str | None:
        """The name of the predictor whose outputs are the other parameters [parameter, state], if any."""
        return f"shape {self.outcome_index} {self.state_indices[0]}" if self.family.parameters else None


def list_outcome_groups(spec: ModelSpec, space: StateSpace) -> tuple[OutcomeGroup, ...]:
    """Return a group for each outcome and each of its families."""
    groups = []
    for outcome_index, outcome in enumerate(spec.outcomes):
        families = {
            index: resolve_family(spec.emissions[state][outcome])
            for index, state in enumerate(space.states)
            if state in spec.emissions
        }
        for family in {family.name: family for family in families.values()}.values():
            state_indices = tuple(index for index in families if families[index].name == family.name)
            groups.append(
                OutcomeGroup(
                    outcome=outcome, outcome_index=outcome_index, family=family, state_indices=state_indices
                )
            )
    return tuple(groups)


def read_outcomes(
    spec: ModelSpec, histories: Histories, groups: tuple[OutcomeGroup, ...], may_emit: np.ndarray
) -> np.ndarray:
    """Return the outcomes [outcome, row]; NaN in an empty cell, and at the rows outside `may_emit`."""
    columns = [get_numeric_column(histories, outcome, "emissions") for outcome in spec.outcomes]
    outcomes = np.array([np.where(may_emit, values, np.nan) for values in columns]).reshape(-1, len(may_emit))
    for group in groups:
        values = outcomes[group.outcome_index]
        support = get_support(group.family)
        with np.errstate(invalid="ignore"):
            is_invalid = ~np.isnan(values) & ~(support.contains(values) & np.isfinite(values))
        if is_invalid.any():
            raise InputError(
                f"The family {group.family.name} needs {support.description} in column {group.outcome!r}, "
                f"which holds {values[is_invalid][0]:g}. Correct {histories.format_rows(is_invalid)}, "
                "list a missing-value code in `missing`, or choose another family."
            )
    return outcomes


def check_outcomes_vary(spec: ModelSpec, outcomes: np.ndarray) -> None:
    """Raise `InputError` for an outcome that cannot distinguish states, because it has under two values."""
    for outcome, values in zip(spec.outcomes, outcomes, strict=True):
        recorded = values[~np.isnan(values)]
        if not len(recorded) or not np.ptp(recorded):
            raise InputError(
                f"The outcome {outcome!r} has fewer than two distinct values in the states of `emissions`. "
                "Remove it from `emissions`."
            )
