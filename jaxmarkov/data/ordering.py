"""Sorting of rows by subject and time, merging of duplicates, and joining of start/stop rows."""

import dataclasses
from collections.abc import Collection

import numpy as np
import pandas as pd

from jaxmarkov.data.histories import ENTRY, EXACT, UNKNOWN, Histories
from jaxmarkov.data.read_options import RecoverableInputError, format_count, format_option
from jaxmarkov.errors import InputError

_MAX_TIED_TRANSITIONS = 100  # rows of one subject at one time that are reordered


def _find_inversions(subject: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return the mask of the rows, from the second, that sort before the previous row."""
    return (subject[1:] < subject[:-1]) | ((subject[1:] == subject[:-1]) & (time[1:] < time[:-1]))


def _argsort_approximately(subject: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Order rows by subject and by rounded time. Sorting one integer that holds both, and the row's
    index, is ten times faster than `np.lexsort`."""
    index_bits = len(time).bit_length()
    time_bits = min(62 - index_bits - int(subject.max()).bit_length(), 50)
    scaled = time / 2 - time.min() / 2  # halved, so that the range is finite
    scaled /= scaled.max() or 1
    scaled *= 2**time_bits - 1
    keys = subject << time_bits
    np.add(keys, scaled, out=keys, dtype=np.int64, casting="unsafe")
    keys <<= index_bits
    keys |= np.arange(len(time), dtype=np.int32)
    keys.sort()
    keys &= 2**index_bits - 1
    return keys


def sort_rows(rows: Histories) -> Histories:
    """Sort by subject and time, and mark each subject's first row."""
    if _find_inversions(rows.subject, rows.time).any():
        rows = rows.take(_argsort_approximately(rows.subject, rows.time))
        if (
            is_inverted := _find_inversions(rows.subject, rows.time)
        ).any():  # times that were rounded to one key
            order = np.arange(len(rows))
            unsorted_indices = np.flatnonzero(np.isin(rows.subject, rows.subject[1:][is_inverted]))
            order[unsorted_indices] = unsorted_indices[
                np.lexsort((rows.time[unsorted_indices], rows.subject[unsorted_indices]))
            ]
            rows = rows.take(order)
    return dataclasses.replace(rows, first=rows.first | rows.starts)


def resolve_untimed_rows(rows: Histories, changes_only: bool) -> Histories:
    """Resolve rows that have no time, before sorting.

    Where rows stand for changes, the sojourn around such a row is unknown. In a table that is in order of
    time the row becomes a gap at its index. In any other it could lie anywhere in the subject's history.
    """
    lacks_time = np.isnan(rows.time)
    if not lacks_time.any():
        return rows
    has_exact_rows = np.bincount(rows.subject, rows.kind == EXACT) > 0
    is_gap = lacks_time & (changes_only | has_exact_rows[rows.subject])
    rows = rows.take(~lacks_time | is_gap)
    if not is_gap.any():
        return rows
    rows = rows.take(np.argsort(rows.subject, kind="stable"))
    lacks_time = np.isnan(rows.time)
    if _find_inversions(rows.subject[~lacks_time], rows.time[~lacks_time]).any():
        is_removed = np.isin(rows.subject, rows.subject[lacks_time])
        return rows.drop(is_removed, "of subjects with an untimed change that cannot be placed")
    previous_time = pd.Series(rows.time).groupby(rows.subject).ffill().to_numpy()
    time = np.where(lacks_time, np.nextafter(previous_time, np.inf), rows.time)
    rows = dataclasses.replace(rows, time=time, state=np.where(lacks_time, UNKNOWN, rows.state))
    return rows.take(~np.isnan(time))


def _find_repeats(rows: Histories) -> np.ndarray:
    """Return the mask of the rows with the same subject and time as the row before."""
    return np.append(False, (rows.time[1:] == rows.time[:-1]) & (rows.subject[1:] == rows.subject[:-1]))


def sort_absorbing_last(rows: Histories, absorbing: Collection[str]) -> Histories:
    """Among sorted rows with one subject and time, sort those in an `absorbing` state to the end."""
    return rows.take(
        np.lexsort((rows.get_state_mask(absorbing), np.cumsum(~_find_repeats(rows)))), first=rows.first
    )


def find_timed_changes(rows: Histories, entry_states: Collection[str], changes_only: bool) -> np.ndarray:
    """Return the mask of the rows that give the exact time of a transition from the row before."""
    is_timed = changes_only | (rows.kind == EXACT) | (rows.kind == ENTRY) | rows.get_state_mask(entry_states)
    previous = np.roll(rows.state, 1)
    return is_timed & ~rows.first & (rows.state != previous) & (rows.state != UNKNOWN) & (previous != UNKNOWN)


def merge_duplicates(rows: Histories, keep: str | None, is_transition: np.ndarray | None = None) -> Histories:
    """Keep one of the sorted rows that share a subject and a time. Those that differ need `keep`.

    A row in `is_transition` ends a sojourn of length zero, so it does not duplicate the row before.
    """
    is_repeat = _find_repeats(rows)
    if is_transition is not None and (instant_count := int((is_repeat & is_transition).sum())):
        is_repeat &= ~is_transition
        rows = rows.add_notices(
            f"Kept {format_count(instant_count, 'transition')} after a sojourn of length zero."
        )
    if not is_repeat.any():
        return rows
    tied = np.flatnonzero(is_repeat | np.roll(is_repeat, -1))
    group = np.cumsum(~is_repeat[tied]) - 1
    lacks_state = rows.state[tied] == UNKNOWN
    tied = tied[np.lexsort((rows.row[tied] * (-1 if keep == "last" else 1), lacks_state, group))]
    is_group_start = np.append(True, group[1:] != group[:-1])
    selected = tied[is_group_start][group]
    has_state = rows.state[tied] != UNKNOWN
    differs = np.zeros(len(tied), bool)
    for values in (rows.state, rows.kind, *rows.columns.values()):
        tied_values = values[tied]
        selected_values = values[selected]
        differs |= (
            has_state & (tied_values != selected_values) & ~(pd.isna(tied_values) & pd.isna(selected_values))
        )
    conflict_count = len(np.unique(group[differs]))
    if conflict_count and keep in (None, "keep"):
        examples = "; ".join(
            f"subject {rows.subjects[rows.subject[a]]}, rows {rows.row[a]} and {rows.row[b]} "
            + (
                f"({rows.states[rows.state[a]]} and {rows.states[rows.state[b]]})"
                if rows.state[a] != rows.state[b]
                else "(other columns differ)"
            )
            for a, b in zip(selected[differs][:6], tied[differs][:6], strict=True)
        )
        raise RecoverableInputError(
            f"Rows for one subject at one time conflict in {format_count(conflict_count, 'case')}: {examples}"
            f"{'; and more' if differs.sum() > 6 else ''}. Correct them, or keep one of each with "
            f"{format_option('duplicates', 'last')} or {format_option('duplicates', 'first')}. "
            "If they are exactly timed transitions in the order of the rows, "
            f"pass {format_option('duplicates', 'keep')}.",
            duplicates="last",
        )
    is_retained = np.ones(len(rows), bool)
    is_retained[tied[~is_group_start]] = False
    first = rows.first.copy()
    first[tied[is_group_start]] = np.bincount(group, rows.first[tied]) > 0
    rows = dataclasses.replace(rows, first=first).take(is_retained)
    if identical_count := int((has_state & ~is_group_start & ~differs).sum()):
        rows = rows.add_notices(f"Left out {format_count(identical_count, 'row')} identical to another.")
    if conflict_count:
        rows = rows.add_notices(
            f"Kept the {keep} of the conflicting rows in {format_count(conflict_count, 'case')}."
        )
    return rows


def fill_origins(rows: Histories, initial_code: int) -> Histories:
    """Give start/stop records that lack a first state the last destination before them, or `initial_code`."""
    count = len(rows) // 2
    order = np.lexsort((rows.time[count:], rows.time[:count], rows.subject[:count]))
    # Origins and destinations alternate, so the latest known item is the current state.
    index = np.stack([order, order + count], axis=1).ravel()
    known = pd.Series(np.where(rows.state[index] == UNKNOWN, np.nan, rows.state[index]))
    current = known.groupby(rows.subject[index]).ffill().fillna(initial_code).to_numpy(int)
    state = rows.state.copy()
    state[order] = current[::2]
    return dataclasses.replace(rows, state=state)


def _order_tied_transitions(
    order: np.ndarray,
    is_tied: np.ndarray,
    has_previous: np.ndarray,
    origin: np.ndarray,
    destination: np.ndarray,
) -> None:
    """Sort, in place, each run of zero-length rows so that each starts in the state that the last led to.

    `is_tied` marks the items of `order` that continue a run.
    """
    for begin, end in np.flatnonzero(np.diff(is_tied, prepend=False, append=False)).reshape(-1, 2):
        pending = order[begin - 1 : end].tolist()
        source_states = set(origin[pending]) - set(destination[pending])
        state = (
            destination[order[begin - 2]] if has_previous[begin - 1] else min(source_states, default=UNKNOWN)
        )
        for index in range(begin - 1, min(end, begin + _MAX_TIED_TRANSITIONS)):
            row = next((row for row in pending if origin[row] == state), pending[0])
            pending.remove(row)
            order[index] = row
            state = destination[row]
        order[end - len(pending) : end] = pending


def join_intervals(rows: Histories, has_destination: bool) -> Histories:
    """Convert the records of start/stop rows (all starts, then all stops) to sorted observations."""
    count = len(rows) // 2
    # A sojourn without a stop is known at its start only. In ties, a row with an event comes first.
    start = rows.time[:count]
    stop = np.where(np.isnan(rows.time[count:]), rows.time[:count], rows.time[count:])
    origin = rows.state[:count]
    destination = rows.state[count:]
    destination = np.where(destination == UNKNOWN, origin, destination)
    subject = rows.subject[:count]
    if (is_reversed := stop < start).any():
        raise InputError(
            f"The stop comes before the start for {rows.format_rows(is_reversed)}. Correct the times."
        )
    order = np.lexsort((destination == origin, stop, start, subject))
    order = order[~np.isnan(start[order]) & (subject[order] >= 0)]

    def equals_previous(*arrays: np.ndarray) -> np.ndarray:
        return np.append(False, np.all([a[order[1:]] == a[order[:-1]] for a in arrays], axis=0))[: len(order)]

    # A zero-length row without a transition adds nothing to a zero-length row with one.
    is_transition = destination != origin
    if has_destination and (is_instant := stop == start).any():
        is_tied = equals_previous(subject, start, stop)
        group_start = np.maximum.accumulate(np.where(is_tied, 0, np.arange(len(order))))
        order = order[~(is_instant & ~is_transition)[order] | ~is_transition[order[group_start]]]
        is_tied = equals_previous(subject, start, stop) & (is_instant & is_transition)[order]
        _order_tied_transitions(order, is_tied, equals_previous(subject), origin, destination)
    # Tables for competing risks repeat a sojourn for each transition that it could have ended in.
    order = order[
        ~(
            equals_previous(subject, start, stop, origin)
            & (equals_previous(destination) | (destination == origin)[order])
        )
    ]
    has_previous = equals_previous(subject)
    previous = np.roll(order, 1)
    is_contiguous = has_previous & (start[order] == stop[previous])
    is_inconsistent = has_previous & (start[order] < stop[previous])
    follows_transition = (destination != origin)[previous] if has_destination else False
    is_inconsistent |= is_contiguous & follows_transition & (origin[order] != destination[previous])
    if is_inconsistent.any():
        raise InputError(
            "A row overlaps the one before it, or starts in another state than that one led to: "
            f"{rows.take(order).format_rows(is_inconsistent)}. Correct them. If each sojourn is repeated "
            "for every possible transition, name the 0/1 column of the one that occurred with "
            f"{format_option('event', 'COLUMN')}."
        )
    # A row's start also closes the interval before it, whose kind it therefore takes.
    index = np.stack([order, order + count], axis=1)
    state = np.stack([origin[order], destination[order]], axis=1)
    time = np.stack([start[order], stop[order]], axis=1)
    kind = np.stack(
        [np.where(is_contiguous, rows.kind[previous], rows.kind[order]), rows.kind[order]], axis=1
    )
    first = np.stack([~is_contiguous, np.zeros_like(is_contiguous)], axis=1)
    is_retained = np.stack(
        [
            np.ones_like(is_contiguous),
            ~np.roll(is_contiguous, -1) & ((stop > start) | (destination != origin))[order],
        ],
        axis=1,
    )
    return rows.take(
        index[is_retained],
        state=state[is_retained],
        time=time[is_retained],
        kind=kind[is_retained],
        first=first[is_retained],
    )
