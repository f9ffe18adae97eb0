"""When subjects are under observation: absorption, withdrawal, the end of follow-up and fixed dates.

These steps take sorted rows with the table's original times, and dates in days.
"""

import dataclasses
from collections.abc import Collection
from fractions import Fraction

import numpy as np
import pandas as pd

from jaxmarkov.data.histories import EXACT, PANEL, UNKNOWN, Histories
from jaxmarkov.data.labels import WITHDRAWN, are_ratings, parse_labels
from jaxmarkov.data.limits import MAX_ROWS, check_limit
from jaxmarkov.data.read_options import ReadOptions, RecoverableInputError, format_count, format_option
from jaxmarkov.data.readers.dates import YEAR, TimeFormat, is_date
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.validation import Labels

_SPACINGS = {"yearly": 1.0, "annual": 1.0, "quarterly": 1 / 4, "monthly": 1 / 12}
_MONTH = YEAR / 12


def stop_at_absorption(
    rows: Histories, absorbing: Collection[str], withdrawn: Collection[str], truncate: bool
) -> Histories:
    """End each history at its first absorbing state. Leaving that state is an error unless `truncate`."""
    is_absorbed = rows.get_state_mask(absorbing)
    if not (is_absorbed[:-1] & (rows.subject[1:] == rows.subject[:-1])).any():
        return rows
    absorbed_counts = np.cumsum(is_absorbed) - is_absorbed  # absorbing rows above each row
    subject_offsets = absorbed_counts[np.maximum.accumulate(np.where(rows.starts, np.arange(len(rows)), 0))]
    is_after_absorption = absorbed_counts > subject_offsets
    absorbing_codes = np.append(rows.state[is_absorbed], UNKNOWN)[subject_offsets]
    is_exit = (
        is_after_absorption
        & (rows.state != absorbing_codes)
        & (rows.state != UNKNOWN)
        & ~rows.get_state_mask(withdrawn)
    )
    if is_exit.any() and not truncate:
        names = format_list(rows.states[state] for state in np.unique(absorbing_codes[is_exit]))
        raise RecoverableInputError(
            f"The absorbing state {names} is followed by another state in "
            f"{format_count(is_exit.sum(), 'row')}: "
            f"{rows.format_rows(is_exit)}. Correct them, or end each history there with "
            f"{format_option('after_absorbing', 'cut')}. If the state can be left, allow those "
            "transitions in the model.",
            after_absorbing="cut",
        )
    exit_clause = f", {is_exit.sum():,} of them in another state" if is_exit.any() else ""
    notice = (
        f"Left out {format_count(is_after_absorption.sum(), 'row')} after an absorbing state{exit_clause}."
    )
    return rows.take(~is_after_absorption).add_notices(notice)


def require_end_time(
    rows: Histories, terminal_states: Collection[str], time_format: TimeFormat, include_panel_rows: bool
) -> None:
    """Reject histories that list only changes, since the sojourns after the last ones would be lost."""
    is_open = rows.ends & ~rows.get_state_mask(terminal_states) & (rows.state != UNKNOWN)
    ends_in_transition = is_open & (rows.first | (rows.state != np.roll(rows.state, 1)))
    if not include_panel_rows:
        ends_in_transition &= rows.kind == EXACT
    if 2 * ends_in_transition.sum() > is_open.sum():
        last_time = time_format.format_time(rows.time.max())
        raise RecoverableInputError(
            f"{ends_in_transition.sum():,} of the {is_open.sum():,} histories that are still open end on a "
            "change of state, so their last sojourn seems to be missing, which "
            "would bias every rate upwards. "
            f"Give the end of observation, as a time or a column: the table runs to "
            f"{format_option('end', last_time)}. "
            f"If it did end at each subject's last row, pass {format_option('end', 'last')}.",
            end=last_time,
        )


def close_sojourns(rows: Histories, end: np.ndarray, terminal_states: Collection[str]) -> Histories:
    """Follow each subject to its `end` (one per subject, NaN for unknown) and no further."""
    is_after_end = rows.time > end[rows.subject]
    if is_after_end.all():
        raise InputError("Every row lies after the end of observation. Give a later end.")
    if is_after_end.any():
        notice = f"Left out {format_count(is_after_end.sum(), 'row')} after the end of observation."
        # The state at the end is known only where the next row gives the whole sojourn.
        end = end.copy()
        is_unobserved = is_after_end & (rows.first | (~np.roll(is_after_end, 1) & (rows.kind != EXACT)))
        end[rows.subject[is_unobserved & (rows.starts | ~np.roll(is_after_end, 1))]] = np.nan
        rows = rows.take(~is_after_end).add_notices(notice)
    is_extended = rows.ends & ~rows.get_state_mask(terminal_states) & (rows.time < end[rows.subject])
    index = np.repeat(np.arange(len(rows)), 1 + is_extended)
    is_added = np.append(False, index[1:] == index[:-1])
    return rows.take(
        index,
        time=np.where(is_added, end[rows.subject[index]], rows.time[index]),
        kind=np.where(is_added, EXACT, rows.kind[index]),
        first=rows.first[index] & ~is_added,
    ).add_notices(f"Continued {format_count(is_extended.sum(), 'open sojourn')} to the end of observation.")


def apply_withdrawals(rows: Histories, withdrawn: Collection[str]) -> Histories:
    """Stop exposure at each withdrawal, and start it again at the subject's next state."""
    is_withdrawn = rows.get_state_mask(withdrawn)
    if not is_withdrawn.any():
        return rows
    follows_withdrawal = np.roll(is_withdrawn, 1) & ~rows.starts
    ends_sojourn = is_withdrawn & ~follows_withdrawal & ~rows.first & (rows.kind == EXACT)
    state = np.where(ends_sojourn, np.roll(rows.state, 1), rows.state)
    return dataclasses.replace(rows, state=state, first=rows.first | follows_withdrawal).remove_rows(
        is_withdrawn & ~ends_sojourn
    )


def compute_snapshot_times(
    snapshots: object, rows: Histories, last_time: float, time_format: TimeFormat
) -> np.ndarray:
    """Return the times at which states are sampled. A spacing of dates counts back from `last_time`."""
    items = snapshots.split(",") if isinstance(snapshots, str) else list(np.atleast_1d(np.asarray(snapshots)))
    if len(items) > 1:
        return np.unique([time_format.read(item, "snapshots") for item in items])
    try:
        text = str(items[0]).strip()
        spacing = 0.0 if is_date(text) else _SPACINGS.get(text) or float(Fraction(text))
    except ValueError, ZeroDivisionError, IndexError:
        spacing = 0.0
    if spacing <= 0:
        raise InputError(
            f"snapshots must be a positive spacing, or two or more times or dates, not {snapshots!r}."
        )
    first_time = rows.time.min()
    step = spacing * (YEAR if time_format.has_dates else 1)
    count = int((last_time - first_time) / step) + 2
    check_limit(count, MAX_ROWS // 100, "snapshots", "Space them more widely.")
    if not time_format.has_dates:
        # Rounded, so that the third snapshot at a spacing of 0.1 is at 0.3 exactly.
        return np.array([float(f"{step * (first_time // step + index):.15g}") for index in range(count + 1)])
    months = round(12 * spacing)
    if abs(12 * spacing - months) > 0.01 * months:
        return last_time - step * np.arange(count)[::-1]
    end = pd.Timestamp(last_time, unit="D")
    epoch = pd.Timestamp(0)
    offset = pd.offsets.MonthEnd if end.is_month_end else lambda step_index: pd.DateOffset(months=step_index)
    return np.array(
        [(end - offset(months * step_index) - epoch) / pd.Timedelta(days=1) for step_index in range(count)]
    )[::-1]


def sample_snapshots(
    rows: Histories, times: np.ndarray, end: np.ndarray, absorbing: Collection[str], time_format: TimeFormat
) -> Histories:
    """Replace the rows by each subject's latest state at each of `times`, up to its `end`."""
    is_last = rows.ends
    is_absorbed = rows.get_state_mask(absorbing)
    end_index = np.searchsorted(times, end[rows.subject], "right")
    start_index = np.searchsorted(times, rows.time)
    stop_index = np.where(
        np.roll(rows.first, -1), np.searchsorted(times, rows.time, "right"), np.roll(start_index, -1)
    )
    stop_index = np.minimum(
        np.where(is_last, np.where(is_absorbed, start_index + 1, end_index), stop_index), end_index
    )
    counts = np.maximum(stop_index - start_index, 0)
    check_limit(int(counts.sum()), MAX_ROWS, "snapshot states", "Space the snapshots more widely.")
    index = np.repeat(np.arange(len(rows)), counts)
    snapshot_index = start_index[index] + np.arange(len(index)) - (np.cumsum(counts) - counts)[index]
    used_indices = np.unique(snapshot_index)
    if len(used_indices) < 2:
        raise InputError(
            "Fewer than two snapshots fall within the histories. Check the snapshots and the end."
        )
    span = " to ".join(map(time_format.format_time, times[used_indices[[0, -1]]]))
    notice = f"Sampled states at {len(used_indices):,} times, from {span}."
    if time_format.has_dates:
        # Months differ in length, but a cohort matrix treats them as equal cycles.
        months = np.round((times - times[-1]) / _MONTH) * _MONTH + times[-1]
        if np.abs(months - times).max() < 4 and (np.diff(months) > 0).all():
            times = months
    sequence_index = np.cumsum(rows.first)[index]
    first = np.append(True, sequence_index[1:] != sequence_index[:-1])
    return rows.take(
        index, time=times[snapshot_index], kind=np.full(len(index), PANEL), first=first
    ).add_notices(notice)


def resolve_withdrawn_labels(
    rows: Histories, raw_value: Labels, known_labels: tuple[str, ...]
) -> tuple[str, ...]:
    """Return the labels that mean a withdrawal, and raise an error if unlisted ratings may be such."""
    if raw_value is None:
        candidates = [state for state in rows.states if state in WITHDRAWN and state not in known_labels]
        if candidates and are_ratings(rows.states):
            names = ",".join(candidates)
            raise RecoverableInputError(
                f"{names} looks like a withdrawn rating "
                f"({format_count(rows.get_state_mask(candidates).sum(), 'row')}). "
                f"To stop exposure there until the next rating, pass {format_option('withdrawn', names)}. "
                f"To keep it as a state, pass {format_option('withdrawn', 'none')}.",
                withdrawn=names,
            )
        return ()
    labels = parse_labels(raw_value, rows.states)
    if labels == ("none",) and "none" not in rows.states:
        return ()
    if labels and not set(labels) & set(rows.states):
        raise build_unknown_name_error("withdrawn state", labels[0], rows.states)
    return labels


def apply_follow_up(
    rows: Histories,
    options: ReadOptions,
    time_format: TimeFormat,
    end_times: np.ndarray | None,
    absorbing: set[str],
    withdrawn: tuple[str, ...],
    infer_absorbing: bool,
    has_end: bool,
) -> Histories:
    """Apply `end`, `snapshots` and `withdrawn`. `has_end` is true if the table or `end` ends follow-up."""
    has_snapshots = options.snapshots is not None
    has_exact_rows = bool((rows.kind == EXACT).any())
    if withdrawn:
        count = format_count(rows.get_state_mask(withdrawn).sum(), "row")
        rows = rows.add_notices(
            f"{format_list(withdrawn)} ({count}) stops exposure until the subject's next state."
        )
    if end_times is not None and not (has_snapshots or has_exact_rows):
        raise RecoverableInputError(
            "end closes the last sojourn of histories that list every change. Fit those in continuous time "
            f"(the duration method) with {format_option('observation', 'exact')}, or sample the states once "
            f"a cycle (the cohort method) with {format_option('snapshots', 1)}.",
            observation="exact",
        )
    lists_rating_actions = time_format.has_dates and are_ratings(
        rows.states
    )  # files of ratings usually list only the changes
    if has_snapshots or has_exact_rows or lists_rating_actions:
        # A state that no row follows is absorbing, as far as the data show.
        transient = {rows.states[code] for code in pd.unique(rows.state[~rows.ends]) if code != UNKNOWN}
        terminal = absorbing | (set(rows.states) - transient)
        if not has_end:
            require_end_time(
                rows,
                {*terminal, *withdrawn},
                time_format,
                include_panel_rows=has_snapshots or not has_exact_rows,
            )
    if end_times is not None and np.isnan(end_times).any():
        rows = rows.add_notices(
            f"With no end, {format_count(np.isnan(end_times).sum(), 'subject')} stopped at the last row."
        )
    if has_snapshots:
        last_time = (
            rows.time.max() if end_times is None else np.fmax.reduce(end_times, initial=rows.time.min())
        )
        default_end_times = np.full(len(rows.subjects), np.nan)
        default_end_times[rows.subject[rows.ends]] = np.where(
            rows.get_state_mask(terminal), last_time, rows.time
        )[rows.ends]
        end_times = (
            default_end_times
            if end_times is None
            else np.where(np.isnan(end_times), default_end_times, end_times)
        )
        times = compute_snapshot_times(options.snapshots, rows, last_time, time_format)
        rows = sample_snapshots(rows, times, end_times, absorbing, time_format)
    elif end_times is not None:
        rows = close_sojourns(rows, end_times, {*(terminal if infer_absorbing else absorbing), *withdrawn})
    return apply_withdrawals(rows, withdrawn) if withdrawn else rows
