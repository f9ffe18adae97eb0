"""Rows for the events, the censoring times and the initial state that a table gives outside its rows."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.data.events import DEATH
from jaxmarkov.data.histories import ENTRY, EXACT, PANEL, UNKNOWN, Histories
from jaxmarkov.data.read_options import format_count, format_option
from jaxmarkov.errors import InputError

_MAX_PERMUTED_EVENTS = 7


class EventTimes(NamedTuple):
    """Each subject's events. Arrays are [subject, event], with NaN where the time does not apply."""

    states: tuple[str, ...]
    occurrence: np.ndarray
    censoring: np.ndarray

    @property
    def follow_up(self) -> np.ndarray:
        """Each subject's last time, or NaN if none of its events has a censoring time."""
        last_censoring = np.fmax.reduce(self.censoring, axis=1)
        return np.where(np.isnan(last_censoring), np.nan, np.fmax(last_censoring, self.last_occurrence))

    @property
    def last_occurrence(self) -> np.ndarray:
        """The time of each subject's last event, or NaN if it has none."""
        return np.fmax.reduce(self.occurrence, axis=1)


def add_state(rows: Histories, state: str) -> tuple[Histories, int]:
    """Return `rows` with `state` among its labels, and the index of that label."""
    if state not in rows.states:
        rows = dataclasses.replace(rows, states=(*rows.states, state))
    return rows, rows.states.index(state)


def prepend_initial_state(rows: Histories, state: str, zero_times: np.ndarray) -> Histories:
    """Start each subject in `state` at its time in `zero_times`, unless a row gives a state by then."""
    rows, code = add_state(rows, state)
    starts = rows.starts
    is_blank = starts & (rows.state == UNKNOWN) & (rows.time <= zero_times[rows.subject])
    index = np.repeat(np.arange(len(rows)), 1 + (starts & (rows.time > zero_times[rows.subject])))
    is_added = np.append(index[:-1] == index[1:], False)
    return rows.take(
        index,
        time=np.where(is_added, zero_times[rows.subject[index]], rows.time[index]),
        state=np.where(is_added | is_blank[index], code, rows.state[index]),
        first=rows.first[index] & ~np.roll(is_added, 1),
    )


def _rank_events(events: EventTimes) -> list[int]:
    """Return the indices of the events in the order that untied times show, with deaths last."""
    last_time = np.fmax(events.last_occurrence, events.follow_up)

    def get_sort_key(index: int) -> tuple[bool, bool, int]:
        times = events.occurrence[:, [index]]
        return (
            bool(DEATH.fullmatch(events.states[index])),
            not (times[:, 0] < last_time).any(),
            int((events.occurrence < times).sum() - (events.occurrence > times).sum()),
        )

    return sorted(range(len(events.states)), key=get_sort_key)


def _order_ties(state: np.ndarray, is_tied: np.ndarray, allowed: np.ndarray) -> None:
    """Permute, in place, each run of simultaneous events into an order that `allowed` permits.

    `is_tied` marks the events that share their subject and time with the event before them.
    """
    orders: dict[tuple[int, ...], Sequence[int]] = {}
    edges = np.flatnonzero(np.diff(is_tied, prepend=False, append=False)).reshape(-1, 2)
    for begin, end in edges[np.diff(edges)[:, 0] < _MAX_PERMUTED_EVENTS]:
        previous, *tied = key = tuple(state[begin - 2 : end].tolist())
        if key not in orders:
            valid = (
                order
                for order in itertools.permutations(tied)
                if allowed[(previous, *order[:-1]), order].all()
            )
            orders[key] = next(valid, tied)
        state[begin - 1 : end] = orders[key]


def _build_allowed(states: tuple[str, ...], transitions: Collection[tuple[str, str]]) -> np.ndarray:
    """Return the mask [from, to] of `transitions`, with a last row and column for `UNKNOWN`."""
    allowed = np.zeros((len(states) + 1, len(states) + 1), bool)
    for origin, destination in transitions:
        if origin in states and destination in states:
            allowed[states.index(origin), states.index(destination)] = True
    return allowed


def _insert_occurrences(rows: Histories, events: EventTimes) -> tuple[Histories, np.ndarray]:
    """Return the rows with one more for each event, and their mask. Ties keep the order of `events`."""
    subject, event = np.nonzero(~np.isnan(events.occurrence))
    is_present = np.isin(subject, rows.subject)
    subject = subject[is_present]
    event = event[is_present]
    time = np.append(rows.time, events.occurrence[subject, event])
    subject = np.append(rows.subject, subject)
    state = np.append(rows.state, np.array([rows.states.index(name) for name in events.states])[event])
    order = np.lexsort((time, subject))
    is_event = order >= len(rows)
    # An event takes its covariates from the latest row before it.
    source = np.maximum.accumulate(np.where(is_event, -1, order))
    is_early = is_event & ((source < 0) | (rows.subject[source] != subject[order]))
    if is_early.any():
        is_invalid = rows.starts & np.isin(rows.subject, subject[order][is_early])
        raise InputError(
            f"An event precedes the subject's first row: {rows.format_rows(is_invalid)}. Correct the times, "
            "which must be on one time scale, or remove these subjects."
        )
    merged = rows.take(source, time=time[order], state=state[order], first=rows.first[source] & ~is_event)
    return merged, is_event


def _append_after(
    rows: Histories, mask: np.ndarray, time: np.ndarray, state: np.ndarray, kind: np.ndarray
) -> Histories:
    """Insert a row after each row in `mask`. The other arrays have one item for each of `rows`."""
    index = np.repeat(np.arange(len(rows)), 1 + mask)
    is_added = np.append(False, index[1:] == index[:-1])
    return rows.take(
        index,
        time=np.where(is_added, time[index], rows.time[index]),
        state=np.where(is_added, state[index], rows.state[index]),
        kind=np.where(is_added, kind[index], rows.kind[index]),
        first=rows.first[index] & ~is_added,
    )


def insert_events(
    rows: Histories,
    events: EventTimes,
    transitions: Collection[tuple[str, str]] | None,
    is_baseline_only: bool,
) -> tuple[Histories, set[str]]:
    """Add a row for each event and each censoring time to sorted rows. Also return the absorbing events."""
    order = _rank_events(events)
    events = EventTimes(
        states=tuple(events.states[index] for index in order),
        occurrence=events.occurrence[:, order],
        censoring=events.censoring[:, order],
    )
    is_exact = is_baseline_only or bool((rows.kind == EXACT).all())
    if not is_exact:
        rows = rows.remove_rows(rows.state == UNKNOWN)
    for state in events.states:
        rows = add_state(rows, state)[0]
    rows, is_event = _insert_occurrences(dataclasses.replace(rows, has_declared_state_order=True), events)
    codes = np.array([rows.states.index(state) for state in events.states])
    state = rows.state.copy()
    follows_event = np.roll(is_event, 1) & ~rows.starts
    if is_baseline_only:  # later rows only update the covariates
        state = state[np.maximum.accumulate(np.where(is_event | rows.starts, np.arange(len(rows)), 0))]
    if transitions is None:
        allowed = _build_allowed(rows.states, ())
        allowed[np.roll(state, 1)[is_event], state[is_event]] = True
        is_followed = (events.occurrence < events.follow_up[:, None]).any(axis=0)
        is_transient = allowed[codes].any(axis=1) | is_followed
        is_transient &= [not DEATH.fullmatch(name) for name in events.states]
        allowed[codes[~is_transient]] = False
    else:
        allowed = _build_allowed(rows.states, transitions)
        _order_ties(state, is_event & follows_event & (np.diff(rows.time, prepend=np.nan) == 0), allowed)
        is_transient = np.isin(events.states, [origin for origin, _ in transitions])
    is_transient_event = np.isin(state, codes[is_transient]) & is_event
    if not is_baseline_only and (is_late := np.roll(is_transient_event, 1) & follows_event & ~is_event).any():
        raise InputError(
            f"A visit follows an event of `events`: {rows.format_rows(is_late)}. Beside visits, "
            "an event may lead only to other events. Remove the later visits, or give the event as a row "
            "of its own with "
            f"{format_option('observation', 'COLUMN')}."
        )
    kind = np.where(is_event, np.where(is_exact | follows_event, EXACT, ENTRY), rows.kind)
    rows = dataclasses.replace(rows, state=state, kind=kind)
    is_continuous = is_exact | is_event
    rows = _insert_censoring(rows, events, allowed[:, codes], is_transient, is_continuous)
    return rows, {name for name, transient in zip(events.states, is_transient, strict=True) if not transient}


def _insert_censoring(
    rows: Histories,
    events: EventTimes,
    allowed: np.ndarray,
    is_transient: np.ndarray,
    is_continuous: np.ndarray,
) -> Histories:
    """Close each history at its censoring time. `allowed` is [state, event].

    After a row in `is_continuous`, the state is known until the first possible transient event is censored.
    From then on, as after a visit, only the events that are still under observation are excluded.
    """
    censoring = events.censoring[rows.subject]
    is_last = rows.ends
    codes = [rows.states.index(state) for state in events.states]
    is_open = (rows.state != UNKNOWN) & ~np.isin(rows.state, np.array(codes)[~is_transient])
    follow_up = np.where(is_last, events.follow_up[rows.subject], np.roll(rows.time, -1))
    observed_until = np.fmin.reduce(np.where(allowed[rows.state] & is_transient, censoring, np.nan), axis=1)
    known_until = np.where(is_continuous, np.fmax(np.fmin(observed_until, follow_up), rows.time), rows.time)
    has_gap = is_open & (known_until < follow_up)
    enters_event = np.isin(np.roll(rows.state, -1), codes) & (np.roll(rows.state, -1) != rows.state)
    has_gap &= is_last | enters_event
    kind = np.where(np.roll(has_gap & ~is_last, 1), ENTRY, rows.kind)
    rows = dataclasses.replace(rows, kind=kind)

    state = rows.state.copy()
    is_unknown = has_gap & is_last
    patterns, pattern_index = np.unique(
        censoring[is_unknown] >= follow_up[is_unknown, None], axis=0, return_inverse=True
    )
    exclusions = {}
    pattern_codes = []
    for pattern in patterns:
        excluded = tuple(itertools.compress(events.states, pattern))
        name = f"(not {' or '.join(excluded)})"
        exclusions[name] = excluded
        rows, code = add_state(rows, name)
        pattern_codes.append(code)
    state[is_unknown] = np.array(pattern_codes, int)[pattern_index]

    has_sojourn = is_open & (is_last | has_gap) & (known_until > rows.time)
    index = np.repeat(np.arange(len(rows)), 1 + has_sojourn)
    rows = _append_after(rows, has_sojourn, known_until, rows.state, np.full(len(rows), EXACT))
    rows = _append_after(
        rows, is_unknown[index] & rows.ends, follow_up[index], state[index], np.full(len(rows), PANEL)
    )
    if is_unknown.any():
        rows = rows.add_notices(
            f"{format_count(is_unknown.sum(), 'subject')} ended follow-up in an unknown state, and so in a "
            f"censored row: {', '.join(exclusions)}."
        )
    return dataclasses.replace(rows, excluded_states=exclusions)


def resolve_censored_rows(rows: Histories) -> Histories:
    """Replace each censored row's code by the subject's latest state, which is what a snapshot reads."""
    state = pd.Series(np.where(rows.get_state_mask(rows.excluded_states), np.nan, rows.state)).ffill()
    return dataclasses.replace(rows, state=state.to_numpy(int), excluded_states={})
