"""Checks for tables whose observation scheme or censoring codes are ambiguous."""

import dataclasses
import re
from collections.abc import Collection

import numpy as np

from jaxmarkov.data.histories import PANEL, UNKNOWN, Histories
from jaxmarkov.data.read_options import RecoverableInputError, format_count, format_option
from jaxmarkov.errors import InputError

_POSSIBLE_CENSORING_CODE = re.compile(
    r"(?i)0|-1|-?99+|-9|none|no([ _]?event)?|false|alive|\(?cens(or\w*)?\)?"
)
# Below these counts, a panel may lack a repeated state by chance.
_MIN_INTERVALS = 5
_MIN_INNER_INTERVALS = 20


def _format_choices() -> str:
    return (
        f"If the rows give the times of all transitions, pass {format_option('observation', 'exact')}. "
        f"If they are visits, between which any transition may occur, "
        f"pass {format_option('observation', 'panel')}."
    )


def build_start_stop_error() -> RecoverableInputError:
    """Return the error for a start/stop table without `observation`."""
    return RecoverableInputError(
        f"A start/stop table needs `observation`. {_format_choices()}", observation="exact"
    )


def check_rows_are_visits(rows: Histories) -> None:
    """Reject the default `observation="panel"` if no state repeats in consecutive rows."""
    is_interval = ~rows.first
    is_visit = is_interval & (rows.kind == PANEL)
    is_repeat = is_visit & (rows.state == np.roll(rows.state, 1))
    if is_repeat.any():
        # A list of changes may repeat the state in each subject's last row, to end its follow-up.
        is_inner = is_visit & ~rows.ends
        if (is_repeat & is_inner).any() or is_inner.sum() < _MIN_INNER_INTERVALS:
            return
    elif not is_visit.any() or is_interval.sum() < _MIN_INTERVALS:
        return
    scope = " before a subject's last row" if is_repeat.any() else ""
    raise RecoverableInputError(
        f"No state repeats in consecutive rows{scope}, so the rows seem to list changes, not visits. "
        + _format_choices(),
        observation="exact",
    )


def check_events_change_state(rows: Histories) -> None:
    """Reject start/stop records (starts, then stops) in which an event recurs, since it would be lost."""
    origin, destination = np.split(rows.state, 2)
    is_recurrence = (destination == origin) & (destination != UNKNOWN)
    if is_recurrence.any():
        raise InputError(
            f"An event leads to the state that the subject is already in: "
            f"{rows.format_rows(is_recurrence)}. A "
            "transition must change the state. Add a column that numbers the recurrences (first, second, "
            f"..., empty for no event), and name it with {format_option('to_state', 'COLUMN')}."
        )


def resolve_censoring_codes(rows: Histories, model_labels: Collection[str]) -> Histories:
    """Handle codes such as 0 that occur only as destinations of start/stop records (starts, then stops).

    Such a code means censoring if the model names every other state. If not, it is ambiguous.
    """
    count = len(rows) // 2
    origins = set(np.unique(rows.state[:count]).tolist())
    candidates = [
        state
        for index, state in enumerate(rows.states)
        if _POSSIBLE_CENSORING_CODE.fullmatch(state) and index not in origins and state not in model_labels
    ]
    if not candidates:
        return rows
    is_candidate = rows.get_state_mask(candidates)
    summary = f"{', '.join(map(repr, candidates))} ({format_count(is_candidate.sum(), 'row')})"
    if not model_labels or set(rows.states) - set(candidates) - set(model_labels):
        recode = ",".join(f"{state}=censored" for state in candidates)
        raise RecoverableInputError(
            f"The code {summary} occurs only as the state at a stop. If it means censoring, pass "
            f"{format_option('recode', recode)}. If it is a state, list it in `transitions` or `states`.",
            recode=recode,
        )
    rows = dataclasses.replace(rows, state=np.where(is_candidate, UNKNOWN, rows.state))
    return rows.add_notices(f"The model has no state {summary}, so it was read as censoring.")
