"""Subjects' histories: the validated representation of a table that every model takes."""

import dataclasses
import functools
from collections.abc import Container, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxmarkov.data.notices import Notice
from jaxmarkov.data.read_options import format_count, format_option
from jaxmarkov.data.readers.cells import index_runs, run_parallel
from jaxmarkov.data.readers.dates import YEAR, is_date, read_time
from jaxmarkov.errors import InputError

# The kinds of observation, in the order of their codes (those of `core.likelihoods`).
KINDS = ("panel", "exact", "entry")
PANEL, EXACT, ENTRY = range(3)
UNKNOWN = -1  # the state of a row that has none. `load_histories` removes such rows.

HIDDEN_LABEL = "(hidden)"  # the code of an empty state cell, in a model with outcomes

_MAX_LISTED_ROWS = 6


@dataclasses.dataclass(frozen=True)
class Histories:
    """Rows sorted by subject, then by time. Arrays have one item per row.

    A subject's rows share a time only across a sojourn of length zero, which ends in an exact or entry row.
    """

    subject: np.ndarray  # index into `subjects`
    time: np.ndarray  # float64
    state: np.ndarray  # index into `states`
    kind: np.ndarray  # index into `KINDS`: how the interval that ends at this row was observed
    first: np.ndarray  # no interval ends at this row: it starts a subject, or follows a withdrawal
    row: np.ndarray  # the row's number in the source, for messages
    columns: Mapping[str, np.ndarray]  # other columns: float64 with NaN, or objects with None
    subjects: np.ndarray  # labels, as text or integers
    states: tuple[str, ...]  # labels, in natural order
    time_unit: str | None = None  # "years" where the times were dates
    calendar: bool = False  # times are calendar years (2003.5), not years since a subject's first row
    notices: tuple[str, ...] = ()  # what was dropped, assumed or converted
    origin: float | None = None  # the date of time zero in days since 1970, if all subjects share one
    date_order: str | None = None  # of day, month and year in the table
    # The declared order of each categorical column's levels. Other factors are in sorted order.
    levels: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    has_declared_state_order: bool = False  # `states` is in the source's declared order
    # For each censoring code that `events` adds to `states`, the states that the subject is not in.
    excluded_states: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.time)

    @property
    def starts(self) -> np.ndarray:
        """Mask of each subject's first row."""
        return np.append(True, self.subject[1:] != self.subject[:-1])[: len(self)]

    @property
    def ends(self) -> np.ndarray:
        """Mask of each subject's last row."""
        return np.roll(self.starts, -1)

    def get_state_mask(self, labels: Container[str]) -> np.ndarray:
        """Mask of the rows whose state is one of `labels`."""
        return np.array([*(state in labels for state in self.states), False])[self.state]

    def moves(self) -> pd.DataFrame:
        """Count the intervals by the states at their start and at their end."""
        state_count = len(self.states)
        is_interval = ~self.first[1:]
        pairs = (self.state[:-1].astype(np.intp) * state_count + self.state[1:])[is_interval]
        counts = np.bincount(pairs, minlength=state_count * state_count).reshape(state_count, state_count)
        return pd.DataFrame(counts, pd.Index(self.states, name="from"), pd.Index(self.states, name="to"))

    def format_rows(self, mask: np.ndarray) -> str:
        """Format the first rows of a mask, as in "subject 7 (row 12), subject 9 (row 20)"."""
        index = np.flatnonzero(mask)
        names = [
            f"subject {self.subjects[self.subject[i]]} (row {self.row[i]})" for i in index[:_MAX_LISTED_ROWS]
        ]
        omitted_count = len(index) - len(names)
        return ", ".join(names) + (f" and {omitted_count:,} more" if omitted_count else "")

    def to_time(self, value: object) -> float:
        """Convert a number or a date to the time scale of `time`."""
        time = read_time(value, "Time", self.date_order)
        if not is_date(value):
            return time
        if self.origin is not None:
            return (time - self.origin) / YEAR
        if self.time_unit == "years":
            raise InputError(
                f"The date {str(value)!r} is at another time for each subject. Give a number of years, "
                f"or count in calendar time with {format_option('origin', 'calendar')}."
            )
        raise InputError(f"{str(value)!r} is a date, but the table's times are numbers. Give a number.")

    def add_notices(self, *notices: str) -> Histories:
        """Return these histories with more notices."""
        return dataclasses.replace(self, notices=(*self.notices, *notices))

    def take(self, index: np.ndarray, **changes: Any) -> Histories:
        """Return the rows at `index` (indices or a mask), with some fields replaced."""
        index = np.flatnonzero(index) if index.dtype == bool else index
        names = [name for name in ("subject", "time", "state", "kind", "first", "row") if name not in changes]
        arrays = [*(getattr(self, name) for name in names), *self.columns.values()]
        taken = run_parallel(len(index), *(functools.partial(values.take, index) for values in arrays))
        columns = dict(zip(self.columns, taken[len(names) :], strict=True))
        return dataclasses.replace(self, **dict(zip(names, taken, strict=False)), **changes, columns=columns)

    def drop(self, mask: np.ndarray, reason: str) -> Histories:
        """Remove the rows of `mask` and add a notice: `reason` continues "Left out 3 rows ...".

        Subjects and states without rows are removed too, and the others are renumbered.
        """
        if not mask.any():
            return self
        if mask.all():
            raise InputError(f"No rows are left after leaving out those {reason}.")
        retained = self.remove_rows(mask).compact()
        removed_count = len(self.subjects) - len(retained.subjects)
        subject_clause = f", which removes {format_count(removed_count, 'subject')}" if removed_count else ""
        message = f"Left out {format_count(mask.sum(), 'row')} {reason}{subject_clause}."
        return retained.add_notices(Notice(message, identifiers=self.format_rows(mask)))

    def remove_rows(self, mask: np.ndarray) -> Histories:
        """Remove rows. An exact row implies a sojourn since the previous row, so a gap starts a sequence."""
        retained = np.flatnonzero(~mask)

        def any_since_previous_retained(flags: np.ndarray) -> np.ndarray:
            return np.diff(np.cumsum(flags)[retained], prepend=0) > 0

        is_same_state = (self.kind == EXACT) & (self.state == np.roll(self.state, 1))
        is_interrupted = (self.kind[retained] == EXACT) & any_since_previous_retained(mask & ~is_same_state)
        return self.take(retained, first=any_since_previous_retained(self.first) | is_interrupted)

    def compact(self) -> Histories:
        """Remove the subjects and the states that have no row."""
        starts = self.starts
        is_observed = np.bincount(self.state, minlength=len(self.states)) > 0
        if is_observed.all() and np.count_nonzero(starts) == len(self.subjects):
            return self
        return dataclasses.replace(
            self,
            subject=index_runs(starts),
            subjects=self.subjects[self.subject[starts]],
            state=(np.cumsum(is_observed) - 1)[self.state],
            states=tuple(state for state, has_rows in zip(self.states, is_observed, strict=True) if has_rows),
        )
