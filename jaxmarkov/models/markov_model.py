"""The base class of chains and processes: classes, long-run behaviour, absorption and passage.

A chain with matrix P has the same results as the process with generator P - I, with time in cycles.
"""

import functools

import numpy as np
import pandas as pd

from jaxmarkov.errors import InputError
from jaxmarkov.models.matrices import LabelledMatrix, compute_reachability, label_matrix
from jaxmarkov.results.rendering import Renderable, Section
from jaxmarkov.validation import (
    InitialDistribution,
    Labels,
    get_state_index,
    parse_initial_distribution,
    parse_list,
)


def _compute_occupation_times(rates: np.ndarray, is_inside: np.ndarray) -> np.ndarray:
    """Return the expected time [from, in] before leaving the states `is_inside`, which must be certain.

    Each pivot is a sum of the rates out of a state, as in Grassmann, Taksar and Heyman's method.
    Nothing is subtracted, so rare transitions keep their relative accuracy.
    """
    state_count = int(is_inside.sum())
    rows = rates[is_inside]
    table = np.column_stack([rows[:, is_inside], rows[:, ~is_inside].sum(axis=1), np.eye(state_count)])
    for k in range(state_count):
        table[k] /= table[k, k + 1 : state_count + 1].sum()
        inflow = np.where(np.arange(state_count) == k, 0.0, table[:, k])
        table[:, k + 1 : state_count + k + 2] += np.outer(inflow, table[k, k + 1 : state_count + k + 2])
    return table[:, state_count + 1 :]


class MarkovModel(Renderable):
    """A Markov model with known parameters.

    Attributes:
        values: The model's matrix as a read-only array.
        states: The labels, as text. Without any, states are "1", "2" and so on.
        notices: The adjustments that made the matrix valid.
    """

    def __init__(self, matrix: LabelledMatrix) -> None:
        self.values, self.states, self.notices, _ = matrix
        self.values.setflags(write=False)
        self._off_diagonal = self.values * (1 - np.eye(len(self.states)))

    def build_sections(self) -> list[Section]:
        """Return the model's matrix and its notices."""
        table = label_matrix(self.values, self.states)
        return [Section(title=type(self).__name__, table=table, notices=self.notices)]

    def _select_states(self, mask: np.ndarray) -> tuple[str, ...]:
        return tuple(self.states[i] for i in np.flatnonzero(mask))

    def _build_series(self, values: np.ndarray, name: str, mask: np.ndarray | None = None) -> pd.Series:
        return pd.Series(
            values,
            pd.Index(self.states if mask is None else self._select_states(mask), name="state"),
            name=name,
        )

    @functools.cached_property
    def _reachability(self) -> np.ndarray:
        return compute_reachability(self._off_diagonal)

    @functools.cached_property
    def _class_masks(self) -> np.ndarray:
        """The membership mask [class, state], in the order of the classes' first states."""
        communicates = self._reachability & self._reachability.T
        return communicates[np.unique(communicates.argmax(axis=1))]

    @property
    def _is_transient(self) -> np.ndarray:
        return (self._reachability & ~self._reachability.T).any(axis=1)

    @property
    def _recurrent_masks(self) -> np.ndarray:
        return self._class_masks[list(self.recurrent)]

    @property
    def _recurrent_names(self) -> list[str]:
        return [", ".join(self._select_states(members)) for members in self._recurrent_masks]

    @property
    def classes(self) -> tuple[tuple[str, ...], ...]:
        """The communicating classes: sets of states that all lead to one another."""
        return tuple(map(self._select_states, self._class_masks))

    @property
    def recurrent(self) -> tuple[bool, ...]:
        """Whether each of `classes` is recurrent, that is, can never be left."""
        return tuple((~self._is_transient[self._class_masks.argmax(axis=1)]).tolist())

    @property
    def transient_states(self) -> tuple[str, ...]:
        """The states that have a return probability below 1."""
        return self._select_states(self._is_transient)

    @property
    def absorbing_states(self) -> tuple[str, ...]:
        """The states that cannot be left."""
        return self._select_states(~self._off_diagonal.any(axis=1))

    @property
    def irreducible(self) -> bool:
        """Whether every state leads to every other."""
        return len(self._class_masks) == 1

    @property
    def ergodic(self) -> bool:
        """Whether the model is irreducible and aperiodic."""
        return self.irreducible

    @functools.cached_property
    def _stationary(self) -> np.ndarray:
        weights = np.zeros(self._recurrent_masks.shape)
        for row, members in zip(weights, self._recurrent_masks, strict=True):
            # The time spent in each state between two visits to the class's first state.
            first = members.argmax()
            others = members & (np.arange(len(members)) != first)
            row[first] = 1
            row[others] = self._off_diagonal[first, others] @ _compute_occupation_times(
                self._off_diagonal, others
            )
        return weights / weights.sum(axis=1, keepdims=True)

    def stationary(self) -> pd.DataFrame:
        """Return the stationary distributions: one row for each recurrent class."""
        return label_matrix(self._stationary, self._recurrent_names, self.states).rename_axis(
            index="class", columns="state"
        )

    @functools.cached_property
    def _fundamental(self) -> np.ndarray:
        return _compute_occupation_times(self._off_diagonal, self._is_transient)

    def fundamental(self) -> pd.DataFrame:
        """Return the expected total time in each transient state, from each."""
        return label_matrix(self._fundamental, self.transient_states)

    def absorption_probabilities(self) -> pd.DataFrame:
        """Return the probability of absorption in each recurrent class, from each transient state."""
        probabilities = self._fundamental @ self._off_diagonal[self._is_transient] @ self._recurrent_masks.T
        return label_matrix(np.minimum(probabilities, 1.0), self.transient_states, self._recurrent_names)

    def absorption_times(self) -> pd.Series:
        """Return the expected time to reach a recurrent class, from each transient state."""
        return self._build_series(self._fundamental.sum(axis=1), "absorption time", self._is_transient)

    def limiting(self, initial: InitialDistribution | None = None) -> pd.DataFrame | pd.Series:
        """Return the long-run proportion of time in each state: from each state, or from `initial`.

        It is the limit of the transition matrix, unless a recurrent class is periodic.
        """
        absorption = self._recurrent_masks.T.astype(float)
        absorption[self._is_transient] = self.absorption_probabilities().to_numpy()
        limit = absorption @ self._stationary
        if initial is None:
            return label_matrix(limit, self.states)
        return self._build_series(parse_initial_distribution(initial, self.states) @ limit, "limiting")

    def _compute_passage_times(self, targets: np.ndarray) -> np.ndarray:
        reachability = (
            self._reachability
            if self.irreducible
            else compute_reachability(self._off_diagonal * ~targets[:, None])
        )
        cannot_reach = ~reachability[:, targets].any(axis=1)
        is_certain = ~targets & ~reachability[:, cannot_reach].any(axis=1)
        times = np.where(targets, 0.0, np.inf)
        times[is_certain] = _compute_occupation_times(self._off_diagonal, is_certain).sum(axis=1)
        return times

    def mean_first_passage(self, to: Labels = None) -> pd.DataFrame | pd.Series:
        """Return the expected time to first reach each state, or any of the states `to`.

        It is 0 at the target itself, and infinite where the hitting probability is below 1.
        """
        identity = np.eye(len(self.states), dtype=bool)
        if to is None:
            return label_matrix(
                np.column_stack([self._compute_passage_times(target) for target in identity]), self.states
            )
        indices = [
            get_state_index(state, self.states) for state in ([to] if isinstance(to, str) else parse_list(to))
        ]
        return self._build_series(
            self._compute_passage_times(identity[indices].sum(axis=0) > 0), "mean first passage"
        )

    def _compute_recurrence_times(self, visit_rates: float | np.ndarray) -> pd.Series:
        with np.errstate(divide="ignore"):
            return self._build_series(1 / (self._stationary.sum(axis=0) * visit_rates), "mean recurrence")

    def _parse_cohort(self, initial: InitialDistribution) -> np.ndarray:
        """Return the initial cohort size in each state, from a label or from values by state."""
        if initial is None:
            raise InputError("`initial` must be a state, or values by state, not None.")
        return parse_initial_distribution(initial, self.states, normalize=False)
