"""The layout of a table and the roles of its columns, inferred from names and values for `describe`."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmarkov.data import wide
from jaxmarkov.data.events import CENSORED_CODE, DEATH, format_events, parse_events, read_status
from jaxmarkov.data.labels import normalize_name, sort_naturally
from jaxmarkov.data.layouts import list_subject_columns
from jaxmarkov.data.read_options import format_option
from jaxmarkov.data.readers.cells import (
    apply_value_labels,
    encode_labels,
    encode_subjects,
    expand_codes,
    find_distinct,
)
from jaxmarkov.data.readers.dates import read_times
from jaxmarkov.data.readers.table import Table, list_column_names
from jaxmarkov.errors import InputError

# Patterns of normalised column names, in order of priority.
_PATTERNS = {
    "subject": (
        "subject|id",
        "(subject|patient|pt|pat|person|participant|customer|obligor|issuer|firm|u?subj)(id|num|no|number)?",
        ".*(subject|patient|customer).*|.*id",
    ),
    "time": (
        "time|date|t|t?start",
        "years?|months?|weeks?|days?",
        ".*(time|date)|(time|date).*",
        "age|visit|wave|cycle",
    ),
    "state": ("state|rating", "status|stage|grade", ".*(state|status|stage|grade|rating)"),
}
_START = (r"t?\.?start", r"(time|date)\.?start|start\.?(time|date)")
_STOP = (r"t?\.?(stop|end)", r"(time|date)\.?(stop|end)|(stop|end)\.?(time|date)")
_ORIGIN = (r"istate|from(\.?state)?|state\.?from",)
_DESTINATION = (r"to(\.?state)?|state\.?to|(next|new|end)\.?state|state\.?next",)
_OUTCOME = ("event|endpoint", "dead|death|died|deceased", "status|outcome")
_STATUS_AFFIX = re.compile(r"^(status|event|delta)\.?|\.?(status|stat|event|ind|delta)$|\.s$")
_TIME_AFFIX = re.compile(r"^(time|date|days|years)(to|of)?\.?|^t\.|\.?(time|date|days|years|months)$|\.t$")
_EVENT_NAME = re.compile("dead|death|died|deceased|relapsed?|recur(rence)?|progress(ion|ed)|transplant(ed)?")
_FOLLOW_UP_STEM = re.compile("|fu|followup|follow|os|surv(ival)?|last(seen|contact)?|exit")
_EVENT_TYPE = re.compile(r"(e|ev|event|endpoint|outcome)?\.?type|event|endpoint|cause|param(cd)?")
_MAX_STATUS_CODES = 6
_MAX_EVENT_TYPES = 20


def detect_options(table: Table, roles: Mapping[str, Any]) -> dict[str, Any]:
    """Return `roles` (subject, time, state) with the missing ones filled in, and the layout's options."""
    read_options = table.read_options
    options = dict(roles)
    used = {table.find(name) for name in (roles["time"], roles["state"], read_options.stop) if name}
    used |= {table.find(name) for name in (read_options.to_state, read_options.event) if name}
    names = [name for name in list_column_names(table) if name not in used and table.names.count(name) == 1]
    options["subject"] = roles["subject"] or _match_role("subject", names)
    subject_names = list_subject_columns(table, options["subject"])
    names = [name for name in names if name not in map(table.find, subject_names)]
    start = roles["time"] or _match_name(_START, names)
    if read_options.stop or (_match_name(_START, [start or ""]) and _match_name(_STOP, names)):
        return _detect_intervals(table, options | {"time": start}, [name for name in names if name != start])
    subject_codes = _read_subject_codes(table, subject_names)
    is_row_per_subject = len(pd.unique(subject_codes)) == len(subject_codes)
    entries: Mapping[str, Sequence[str | None]]
    if read_options.events is not None:
        entries = {
            event.state: [event.time, event.status] for event in parse_events(read_options.events, table)
        }
    elif read_options.layout != "sequence" and (entries := _detect_events(table, names, subject_codes)):
        options["events"] = entries
    else:
        entries = {}
    names = [name for name in names if not any(name in items[:2] for items in entries.values())]
    if read_options.layout == "wide" or read_options.visits is not None:
        return options
    if is_row_per_subject and read_options.layout is None and (stems := _detect_stems(table, roles)):
        # Numbered columns that the user lists in `events` are not visits.
        visit_columns = wide.find_series(table, str(stems["state"])).values()
        if read_options.events is None or not set(visit_columns).isdisjoint(names):
            return options | stems | {"layout": "wide"}
    if entries and is_row_per_subject:
        return options
    if read_options.layout != "sequence":
        options["time"] = roles["time"] or _match_role("time", names)
    options["state"] = roles["state"] or _match_role(
        "state", [name for name in names if name != options["time"]]
    )
    return options


def list_unused_event_columns(table: Table, options: Mapping[str, Any]) -> list[str]:
    """Return the status columns that seem to record events, and that `options` do not read."""
    used = {table.find(options[role]) for role in ("state", "to_state", "event") if role in options}
    used |= {event.status for event in parse_events(options.get("events"), table)}
    names = [name for name in list_column_names(table) if name not in used and table.names.count(name) == 1]
    names = [name for name in names if re.fullmatch(f"event|{_EVENT_NAME.pattern}", normalize_name(name))]
    return [name for name in names if _list_event_codes(table, name)]


def list_unused_time_columns(table: Table, options: Mapping[str, Any]) -> list[str]:
    """Return the columns beside `events` that seem to give an event's time, and are empty without it."""
    used = {event.time for event in parse_events(options.get("events"), table)}
    names = [
        name
        for name in list_column_names(table)
        if used and name not in used and table.names.count(name) == 1
    ]

    def get_missing_fraction(name: str) -> float:
        indices, values = find_distinct(table.column(name))
        return float(expand_codes(np.isin(encode_labels(values), list(table.missing)), indices, True).mean())

    return [
        name
        for name in names
        if _TIME_AFFIX.search(normalize_name(name)) and get_missing_fraction(name) > 0.1
    ]


def check_event_type_layout(table: Table, options: Mapping[str, Any], is_state_named: bool) -> None:
    """Reject a table with one row per subject and event type, as in `colon` of R's survival package.

    Its status column is an event indicator. Read as a state, it would merge the event types.

    Args:
        table: The table.
        options: The result of `detect_options`, without None values.
        is_state_named: The user named the state column, so column names are not sufficient evidence.
    """
    read_options = table.read_options
    if options.keys() & {"stop", "events"} or read_options.events is not None or read_options.layout:
        return
    time, status = (table.find(options.get(role, "")) for role in ("time", "state"))
    subject_names = list_subject_columns(table, options.get("subject"))
    if not time or not status or not subject_names or not _list_event_codes(table, status):
        return
    subject_codes = _read_subject_codes(table, subject_names)
    indices, codes = read_status(table, table.column(status))
    event_codes = _list_event_codes(table, status)
    is_censored = expand_codes([code not in event_codes for code in codes], indices, False)
    # The events that did not occur are all censored at the end of the subject's follow-up. Visits have
    # distinct times.
    censoring_times = pd.Series(find_distinct(table.column(time))[0][is_censored])
    counts = censoring_times.groupby(subject_codes[is_censored]).agg(["size", "nunique"]).query("size > 1")
    has_tied_censoring = 2 * (counts["nunique"] == 1).sum() > len(counts)
    if is_state_named and not has_tied_censoring:
        return
    reserved_names = {time, status, *map(table.find, subject_names)}
    names = [
        name
        for name in list_column_names(table)
        if name not in reserved_names and table.names.count(name) == 1
    ]
    type_names = [name for name in names if _EVENT_TYPE.fullmatch(normalize_name(name))]
    for name in [*type_names, *names] if has_tied_censoring else type_names:
        type_codes, types = find_distinct(table.column(name))
        if not 1 < len(types) <= _MAX_EVENT_TYPES or len(pd.unique(subject_codes)) == len(subject_codes):
            continue
        if pd.MultiIndex.from_arrays([subject_codes, type_codes]).has_duplicates:
            continue
        events = {
            f"{name}{label}": [f"{name}{label}_{time}", f"{name}{label}_{status}"]
            for label in sort_naturally(encode_labels(types))
        }
        alternative = f" If {status!r} is a state, pass {format_option('state', status)}."
        raise InputError(
            f"The table has one row per subject and event type (column {name!r}), so {status!r} is an event "
            f"indicator, not a state. Reshape it to one row per subject, with a pair of {time!r} and "
            f"{status!r} columns for each value of {name!r} (`pivot` in pandas, `reshape` in R), and pass "
            f"{format_option('events', format_events(events))}.{'' if has_tied_censoring else alternative}"
        )


def _match_name(patterns: Iterable[str], names: Collection[str]) -> str | None:
    return next(
        (name for pattern in patterns for name in names if re.fullmatch(pattern, normalize_name(name))), None
    )


def _match_role(role: str, names: Collection[str]) -> str | None:
    # time1, time2, ... are the visits of a wide table.
    return _match_name(_PATTERNS[role], [name for name in names if not name[-1].isdigit()])


def _read_subject_codes(table: Table, names: Collection[str]) -> np.ndarray:
    """Return a code for each row's subject. Without subject columns, each row is a subject."""
    if not names:
        return np.arange(len(table.rows))
    codes = [encode_subjects(table.column(name))[0] for name in names]
    return codes[0] if len(codes) == 1 else pd.MultiIndex.from_arrays(codes).factorize()[0]


def _detect_stems(table: Table, roles: Mapping[str, Any]) -> dict[str, str | None]:
    """Return the state and time stems of a wide table, or {} if no state column is numbered."""
    matches = filter(None, map(wide.NUMBERED.fullmatch, table.names))
    stems = list(dict.fromkeys(match[1] for match in matches if match[1] and not match[3]))
    state = roles["state"] or _match_role("state", stems)
    if state is None or len(wide.find_series(table, state)) < 2:
        return {}
    return {"state": state, "time": roles["time"] or _match_name(_PATTERNS["time"][:3], stems)}


def _list_event_codes(table: Table, name: str) -> list[str]:
    """Return the codes that mean an event if the column is a status, and [] if it is not."""
    column = table.column(name)
    if len(find_distinct(column)[1]) > _MAX_STATUS_CODES:
        return []
    codes = read_status(table, column)[1]
    if codes == ["1", "2"]:
        return ["2"]
    event_codes = [code for code in codes if not CENSORED_CODE.fullmatch(code)]
    return event_codes if len(event_codes) < len(codes) or codes == ["1"] else []


def _build_entries(table: Table, state: str, time: str, status: str) -> dict[str, list[str]]:
    """Return the entries of `events` for one status column: one for each code."""
    codes = _list_event_codes(table, status)
    labels = table.column(status).value_labels
    if codes == ["1"]:
        return {state: [time, status]}
    if len(codes) == 1:
        return {state: [time, status, *codes]}
    return {
        labels.get(code, f"{status}_{code}" if code.isdigit() else code): [time, status, code]
        for code in codes
    }


def _detect_events(table: Table, names: list[str], subject_codes: np.ndarray) -> dict[str, list[str]]:
    """Pair status columns with time columns by their names. Both must be constant within a subject."""

    def is_constant(values: np.ndarray) -> bool:
        return bool(pd.Series(values).groupby(subject_codes).nunique().max() <= 1)

    def is_event_time(name: str) -> bool:
        try:
            times = read_times(
                table.column(name), table.read_options.dates, table.get_missing_time_codes(name)
            )
        except InputError:  # dates in an unclear order are still times, and the fit asks for the order
            return "date" in normalize_name(name)
        # A single sequence without a subject column is in order of time.
        is_sequence = (
            len(pd.unique(subject_codes)) == len(subject_codes) and (np.diff(times.values) > 0).all()
        )
        return is_constant(times.values) and not (is_sequence and normalize_name(name) in ("time", "date"))

    statuses = [
        name
        for name in names
        if _STATUS_AFFIX.search(normalize_name(name)) or _EVENT_NAME.fullmatch(normalize_name(name))
    ]
    statuses = [name for name in statuses if _list_event_codes(table, name)]
    time_stems = {name: _TIME_AFFIX.sub("", normalize_name(name)) for name in names if name not in statuses}
    entries: dict[str, list[str]] = {}
    for status in statuses:
        stem = _STATUS_AFFIX.sub("", normalize_name(status))
        is_death = bool(DEATH.fullmatch(stem) or _FOLLOW_UP_STEM.fullmatch(stem) or stem == "vital")
        candidates = [
            *(name for name, text in time_stems.items() if text == stem),
            *(name for name, text in time_stems.items() if text == stem[:1] != normalize_name(name)),
            *(name for name, text in time_stems.items() if is_death and DEATH.fullmatch(text)),
            *(name for name, text in time_stems.items() if is_death and _FOLLOW_UP_STEM.fullmatch(text)),
        ]
        time = next(
            filter(is_event_time, sorted(candidates, key=lambda name: "date" in normalize_name(name))), None
        )
        indices = read_status(table, table.column(status))[0]
        if time is not None and is_constant(np.where(indices < 0, np.nan, indices)):
            state = "event" if _FOLLOW_UP_STEM.fullmatch(stem) else stem
            entries |= _build_entries(table, status if state in entries else state, time, status)
    return entries


def _detect_intervals(table: Table, options: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Add the columns of a start/stop table: the states at both ends, or the event at the stop."""
    read_options = table.read_options
    stop = read_options.stop or _match_name(_STOP, names)
    names = [name for name in names if name != stop]
    options = options | {"stop": stop, "time": options["time"] or _match_role("time", names)}
    destination = read_options.to_state or _match_name(_DESTINATION, names)
    outcome = (
        _match_name(_OUTCOME, names) if read_options.event is None and read_options.events is None else None
    )
    is_indicator = outcome is not None and _is_indicator(table, outcome)
    if outcome is not None and is_indicator and destination is not None:
        options["event"] = outcome
    elif outcome is not None and is_indicator:
        options["events"] = {outcome: [stop, outcome]}
    elif outcome is not None and destination is None and _has_destinations(table, outcome):
        options["event"] = outcome
        names = [name for name in names if normalize_name(name) != "status" or not _is_indicator(table, name)]
    else:
        outcome = None
    names = [name for name in names if name not in (destination, outcome, options["time"])]
    options["to_state"] = destination
    options["state"] = options["state"] or _match_name(_ORIGIN, names) or _match_role("state", names)
    if options["state"] is None and read_options.initial_state is None:
        options["initial_state"] = "start"
    return options


def _is_indicator(table: Table, name: str) -> bool:
    return _list_event_codes(table, name) in (["1"], ["True"], ["TRUE"])


def _has_destinations(table: Table, name: str) -> bool:
    """Return whether an outcome column gives the state at each stop, not the state during the row."""
    labels = encode_labels(find_distinct(apply_value_labels(table.column(name)))[1][:1000])
    has_censoring = any(CENSORED_CODE.fullmatch(text) and text.casefold() != "alive" for text in labels)
    return normalize_name(name) != "status" or has_censoring
