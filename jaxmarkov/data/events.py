"""The `events` option: a time column and a status column for each event."""

import dataclasses
import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxmarkov.data.labels import parse_labels, sort_naturally, split_text
from jaxmarkov.data.read_options import format_option
from jaxmarkov.data.readers.cells import Column, encode_labels, expand_codes, find_distinct
from jaxmarkov.data.readers.table import Table
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.validation import format_label

CENSORED_ENTRY = "censored"  # the entry of `events` that lists further status codes for censoring
DEATH = re.compile(r"(?i)dead|death|died|deceased")
CENSORED_CODE = re.compile(r"(?i)0|false|no|none|alive|\(?cens(or(ed)?)?\)?")
_EVENT_CODE = re.compile(r"(?i)1|true|yes")
_MAX_EVENTS = 50
_MAX_STATUS_CODES = 100


@dataclasses.dataclass(frozen=True)
class Event:
    """One entry of `events`, with its status codes resolved against the table."""

    state: str
    time: str
    status: str | None  # None: the event occurred wherever `time` is given
    codes: tuple[str, ...]  # the status codes that mean this event
    notices: tuple[str, ...] = ()


def format_events(events: Mapping[str, Sequence[str]]) -> str:
    """Return `events` as text.

    >>> format_events({"relapse": ["rtime", "recur"], "dead": ["futime", "status", "2"]})
    'relapse=rtime,recur,dead=futime,status,2'
    """
    return ",".join(f"{state}={','.join(map(str, items))}" for state, items in events.items())


def _split_entries(value: object, names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Return the items of each entry, from a mapping, from text or from a list of texts."""
    if isinstance(value, Mapping):
        return {format_label(state): _flatten_items(items, names) for state, items in value.items()}
    entries: dict[str, tuple[str, ...]] = {}
    for text in value if isinstance(value, list | tuple) else [value]:
        state = None
        for part in split_text(str(text), names):
            if "=" in part and format_label(part) not in names:
                prefix, _, part = part.rpartition("=")
                state = format_label(prefix)
                if state in entries:
                    raise InputError(f"`events` lists the state {state!r} twice. Give each state one entry.")
            if not state:
                raise InputError(
                    '`events` must map each state to its time and status columns, as in {"dead": '
                    f'["futime", "died"]}} or "dead=futime,died"; got {value!r}.'
                )
            entries[state] = (*entries.get(state, ()), format_label(part))
    return entries


def _flatten_items(items: object, names: Sequence[str]) -> tuple[str, ...]:
    if not isinstance(items, list | tuple):
        return parse_labels(items, names)
    return tuple(text for item in items for text in parse_labels([item] if isinstance(item, str) else item))


def parse_events(value: object, table: Table) -> tuple[Event, ...]:
    """Parse `events`, and require that every code in a status column has a meaning."""
    if value is None:
        return ()
    entries = _split_entries(value, table.names)
    if not 0 < len(entries.keys() - {CENSORED_ENTRY}) <= _MAX_EVENTS or not all(entries.values()):
        raise InputError(
            f"`events` must map 1 to {_MAX_EVENTS} states to [time column, status column]; got {value!r}."
        )
    events = [
        Event(
            state=state,
            time=table.column(items[0]).name,
            status=table.column(items[1]).name if len(items) > 1 else None,
            codes=items[2:],
        )
        for state, items in entries.items()
    ]
    resolved = {event.state: event for event in events}
    for status in dict.fromkeys(event.status for event in events if event.status):
        status_events = [event for event in events if event.status == status]
        resolved |= {
            event.state: event for event in _resolve_codes(table, table.column(status), status_events)
        }
    return tuple(event for event in resolved.values() if event.state != CENSORED_ENTRY)


def read_status(table: Table, column: Column) -> tuple[np.ndarray, list[str]]:
    """Return each cell's index into the status codes (-1 where it is missing), and those codes."""
    indices, values = find_distinct(column)
    if len(values) > _MAX_STATUS_CODES:
        raise InputError(
            f"Column {column.name!r} has {len(values):,} distinct values, so it is not a status. "
            "Give each entry of `events` as [time column, status column]."
        )
    texts = encode_labels(values)
    missing = table.get_missing_codes(column.name)
    codes = [text for text in sort_naturally(texts) if not {text, column.value_labels.get(text)} & missing]
    return expand_codes(
        np.array([codes.index(text) if text in codes else -1 for text in texts], int), indices, -1
    ), codes


def _resolve_codes(table: Table, column: Column, events: list[Event]) -> list[Event]:
    """Return the `events` that share the status `column`, each with the codes that mean it."""
    observed = read_status(table, column)[1]
    code_by_label = {text: code for code, text in column.value_labels.items()}
    state_by_code: dict[str, str] = {}
    resolved = []
    for event in events:
        codes = tuple(code if code in observed else code_by_label.get(code, code) for code in event.codes)
        codes = codes or tuple(filter(_EVENT_CODE.fullmatch, observed))
        for code in codes:
            if code not in observed and not code.isdigit():
                raise build_unknown_name_error(f"code of column {column.name!r}", code, observed)
            if state_by_code.setdefault(code, event.state) != event.state:
                raise InputError(
                    f"Code {code} of column {column.name!r} means both {state_by_code[code]!r} and "
                    f"{event.state!r}. "
                    "Give each entry of `events` its own code, as [time column, status column, code]."
                )
        resolved.append(dataclasses.replace(event, codes=codes))
    unassigned = [
        code for code in observed if code not in state_by_code and not CENSORED_CODE.fullmatch(code)
    ]
    if observed == ["1", "2"] and unassigned == ["1"]:
        notice = f"Column {column.name!r} holds only 1 and 2, so 1 was read as censored."
        resolved[0] = dataclasses.replace(resolved[0], notices=(notice,))
    elif unassigned:
        candidates = [code for code in observed if not CENSORED_CODE.fullmatch(code)]
        example = format_events({f"event {code}": [events[0].time, column.name, code] for code in candidates})
        raise InputError(
            f"Column {column.name!r} holds the status codes {format_list(observed)}, and no entry of "
            f"`events` names {format_list(unassigned)}. Give each code an entry, as in "
            f"{format_option('events', example)}. "
            f"An entry named {CENSORED_ENTRY!r} lists the codes that mean censoring."
        )
    return resolved


def read_indicator(table: Table, event: Event) -> np.ndarray:
    """Return, for each row, 1 if `event` occurred, 0 if it is censored and NaN if the status is missing."""
    indices, codes = read_status(table, table.column(event.status))
    return expand_codes(np.array([code in event.codes for code in codes], float), indices, np.nan)


def read_event_indices(table: Table, events: Sequence[Event]) -> np.ndarray:
    """Return the index of the event that ends each start/stop row, or -1 if there is none."""
    indices = np.full(len(table.rows), -1)
    for index, event in enumerate(events):
        if event.status is None:
            raise InputError(
                f"The entry {event.state!r} of `events` needs a status column after {event.time!r}."
            )
        column = table.column(event.status)
        indicator = read_indicator(table, event)
        if np.isnan(indicator).any():
            raise column.build_cell_error(np.isnan(indicator), "is not a status. Give 0 for no event.")
        if (is_tied := (indicator == 1) & (indices >= 0)).any():
            raise column.build_cell_error(
                is_tied, "marks a second event in one row. Add a row of length zero for it."
            )
        indices[indicator == 1] = index
    return indices
