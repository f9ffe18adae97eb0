"""Histories and sequences as transitions between visits that are whole numbers of cycles apart."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxmarkov.data import Histories, format_label, format_option, load_histories
from jaxmarkov.data.limits import MAX_STATES, check_limit
from jaxmarkov.data.read_options import format_count
from jaxmarkov.errors import InputError

MAX_CYCLES = 100_000
_MAX_CELLS = 5_000_000
# Rows counted at once: few enough to stay in cache.
_CHUNK_SIZE = 1 << 17


@dataclasses.dataclass(frozen=True)
class ObservedTransitions:
    """Visits in order. A transition ends at each row that does not start a history."""

    state: np.ndarray  # [row]: index into `states`
    gap: np.ndarray  # [row]: 0 at the start of a history, or else 1 + an index into `cycles`
    states: tuple[str, ...]
    cycles: np.ndarray  # the numbers of cycles that transitions span
    histories: Histories | None = None  # None for plain sequences
    cycle: float = 1.0

    def get_subjects(self) -> np.ndarray:
        """Return each row's subject, numbered from 0."""
        return np.cumsum(self.gap == 0) - 1 if self.histories is None else self.histories.subject

    def compute_steps(self) -> np.ndarray:
        """Return each row's time, in cycles."""
        if self.histories is None:
            return np.arange(len(self.gap)) - np.flatnonzero(self.gap == 0)[self.get_subjects()]
        return np.round((self.histories.time - self.histories.time.min()) / self.cycle).astype(int)

    def compute_cells(self, rows: slice = slice(None)) -> np.ndarray:
        """Return the flat index in [1 + gap, from, to] of the transition from each row to the next."""
        state_count = len(self.states)
        state = self.state[rows]
        # The narrowest type that holds the indices is several times faster.
        result = self.gap[rows][1:].astype(np.min_scalar_type((len(self.cycles) + 1) * state_count**2))
        for part in (state[:-1], state[1:]):
            result *= state_count
            result += part.astype(result.dtype, copy=False)
        return result

    def count_by_gap(self) -> np.ndarray:
        """Return the number of transitions [gap, from, to]."""
        shape = len(self.cycles) + 1, len(self.states), len(self.states)
        result = np.zeros(np.prod(shape))
        chunk_size = max(_CHUNK_SIZE, len(result))
        for first in range(0, len(self.state), chunk_size):
            cells = self.compute_cells(slice(first, first + chunk_size + 1))
            if cells.itemsize == 1 and len(cells) == chunk_size:  # two at a time takes half as long
                pairs = np.bincount(cells.view(np.uint16), minlength=256 * len(result)).reshape(-1, 256)
                result += pairs.sum(axis=1) + pairs.sum(axis=0)[: len(result)]
            else:
                result += np.bincount(cells, minlength=len(result))
        return result.reshape(shape)[1:]

    def select_origins(self, origins: np.ndarray) -> ObservedTransitions:
        """Return the transitions that start at the rows in the mask `origins`."""
        return dataclasses.replace(self, gap=self.gap * np.roll(origins, 1))

    def reindex_states(self, states: tuple[str, ...]) -> ObservedTransitions:
        """Return the transitions with indices into `states`, which must contain every observed state."""
        if states == self.states:
            return self
        codes = np.array([states.index(state) for state in self.states])
        return dataclasses.replace(self, state=codes[self.state], states=states)


def is_sequences(data: object) -> bool:
    """Return whether data are states in order, with no table around them."""
    if isinstance(data, list | tuple):
        return not (len(data) and isinstance(data[0], Mapping))
    is_array = hasattr(data, "__array__") and not hasattr(data, "columns")
    return is_array and np.asarray(data).dtype.names is None


def _flatten_sequences(data: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return all states concatenated, and the length of each sequence."""
    if isinstance(data, list | tuple) and len(data) == 1 and np.ndim(data[0]) == 1:
        data = data[0]
    if isinstance(data, list | tuple) and len(data) and all(np.ndim(part) == 1 for part in data):
        parts = [part if isinstance(part, np.ndarray) else pd.Series(part).to_numpy() for part in data]
        return np.concatenate([part for part in parts if len(part)] or parts), np.array(list(map(len, parts)))
    values = np.atleast_2d(pd.Series(data).to_numpy() if isinstance(data, list | tuple) else np.asarray(data))
    if values.ndim > 2:
        raise InputError(
            "Sequences must be one list of states, a list of lists, or an array [subject, step]."
        )
    return values.ravel(), np.full(len(values), values.shape[1])


def list_sequence_labels(data: Any) -> set[str]:
    """Return the distinct labels in one sequence of states or several."""
    return set(map(format_label, pd.unique(_flatten_sequences(data)[0])))


def _get_categorical_dtype(data: Any) -> pd.CategoricalDtype | None:
    """Return the categorical type that all sequences share, which declares the order of the states."""
    parts = data if isinstance(data, list | tuple) else [data]
    dtype = getattr(parts[0], "dtype", None)
    is_shared = isinstance(dtype, pd.CategoricalDtype) and all(
        dtype == getattr(part, "dtype", None) for part in parts
    )
    return dtype if is_shared else None


def read_sequences(data: Any, group: Any, **load_options: Any) -> ObservedTransitions:
    """Read one sequence of states or several, a cycle apart. None or NaN marks a missed visit."""
    values, lengths = _flatten_sequences(data)
    if not len(values):
        raise InputError("The sequences are empty.")
    starts = np.cumsum(lengths) - lengths
    state_dtype = _get_categorical_dtype(data)
    has_options = any(
        value is not None and not (isinstance(value, tuple) and not value) for value in load_options.values()
    )
    is_integer_coded = values.dtype.kind in "iu" and group is None and state_dtype is None and not has_options
    if is_integer_coded and (span := int(values.max()) - (minimum := int(values.min()))) < MAX_STATES:
        gap = np.ones(len(values), np.uint8)
        gap[starts[lengths > 0]] = 0
        codes = (values - minimum if minimum else values).astype(np.uint8)
        # All states usually occur early, which saves a pass over long sequences.
        is_observed = np.bincount(codes[:10_000], minlength=span + 1) > 0
        if not is_observed.all():
            is_observed = np.bincount(codes) > 0
            codes = (np.cumsum(is_observed) - 1)[codes]
        return ObservedTransitions(
            state=codes,
            gap=gap,
            states=tuple(str(code + minimum) for code in np.flatnonzero(is_observed).tolist()),
            cycles=np.ones(1, int),
        )
    subject = np.repeat(np.arange(len(lengths)), lengths)
    table = pd.DataFrame(
        {"subject": subject + 1, "time": np.arange(len(values)) - starts[subject], "state": values}
    )
    if state_dtype is not None:
        table["state"] = pd.Categorical(values, dtype=state_dtype)
    if group is not None:
        if np.shape(group) != lengths.shape:
            raise InputError(f"With sequences, `group` must list a group for each of the {len(lengths)}.")
        table["group"] = np.asarray(group)[subject]
    histories = load_histories(table, columns=() if group is None else ["group"], **load_options)
    return extract_transitions(histories, 1.0, False)


def extract_transitions(histories: Histories, cycle: float | None, round_gaps: bool) -> ObservedTransitions:
    """Count the gaps between visits in cycles. Without a `cycle`, it is the shortest gap."""
    check_limit(len(histories.states), MAX_STATES, "states", "Is that the column of states?")
    is_transition = ~histories.first
    if not is_transition.any():
        raise InputError(
            "No subject is seen twice, so there is no transition to count. Check the subject column."
        )
    lengths = np.diff(histories.time, prepend=0.0)[is_transition]
    cycle = cycle or float(lengths.min())
    cycle_counts = np.maximum(np.round(lengths / cycle), 1)
    rounding_errors = np.zeros(len(is_transition))
    rounding_errors[is_transition] = np.abs(lengths / cycle - cycle_counts)
    # Months and years differ in length, and times in files are rounded.
    tolerance = 0.1 if histories.time_unit == "years" else 0.02
    if (rounding_errors > tolerance).any() and not round_gaps:
        raise InputError(
            f"Visits must be whole numbers of cycles of {cycle:g} apart, but are not at "
            f"{histories.format_rows(rounding_errors > tolerance)}. If the rows list every change, as rating "
            "actions do, read the states once a cycle with "
            f"{format_option('snapshots', f'{cycle:g}')}. If they are visits, "
            "choose another `cycle`, use `fit` (continuous time), or pass round_gaps=True (--round-gaps)."
        )
    if rounding_errors.max() > 0.005:
        rounded = format_count(int((rounding_errors > 0.005).sum()), "gap")
        histories = histories.add_notices(
            f"Rounded {rounded} to whole cycles, by at most {rounding_errors.max():.2g} of a cycle."
        )
    check_limit(
        int(min(cycle_counts.max(), 1e18)),
        MAX_CYCLES,
        "cycles in the longest gap",
        "Choose a longer `cycle`.",
    )
    gap_cycles = cycle_counts.astype(int)
    is_observed = np.bincount(gap_cycles) > 0
    cell_count = int(is_observed.sum()) * len(histories.states) ** 2
    check_limit(cell_count, _MAX_CELLS, "pairs of states times lengths of gap", "Choose a longer `cycle`.")
    gap = np.zeros(len(is_transition), int)
    gap[is_transition] = np.cumsum(is_observed)[gap_cycles]
    return ObservedTransitions(
        state=histories.state,
        gap=gap,
        states=histories.states,
        cycles=np.flatnonzero(is_observed),
        histories=histories,
        cycle=cycle,
    )
