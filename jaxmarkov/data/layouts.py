"""Long, wide, start/stop and time/status tables, each converted to one record per observation."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jaxmarkov.data import wide
from jaxmarkov.data.events import Event, parse_events, read_event_indices
from jaxmarkov.data.labels import normalize_name, parse_labels
from jaxmarkov.data.limits import MAX_ROWS, check_limit
from jaxmarkov.data.read_options import format_option
from jaxmarkov.data.readers.cells import (
    Column,
    apply_value_labels,
    convert_to_text,
    encode_labels,
    encode_subjects,
    find_distinct,
    stack_columns,
)
from jaxmarkov.data.readers.table import DEFAULT_COLUMN_NAMES, Table, list_column_names
from jaxmarkov.data.records import (
    Records,
    build_constant_column,
    build_step_column,
    build_subject_column,
    build_text_column,
    build_unnamed_column_error,
    build_zero_times,
    find_default_column,
    get_initial_state,
    read_subjects,
)
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list

type SubjectColumns = str | Sequence[str] | None


def list_subject_columns(table: Table, subject: SubjectColumns) -> tuple[str, ...]:
    """Return the names of the columns that identify a subject. A table may have none."""
    if subject is None:
        return tuple(filter(None, [find_default_column(table, "subject")]))
    names = parse_labels(subject, table.names)
    # `Fit.simulate` writes a composite subject as one column, under the joined names.
    joined = table.find(",".join(names))
    return (joined,) if joined else names


def list_labels_with_commas(table: Table, state: str | None) -> tuple[str, ...]:
    """Return the labels that contain a comma in the columns that may hold states."""
    read_options = table.read_options
    names = [
        name for name in list_column_names(table) if normalize_name(state or "state") in normalize_name(name)
    ]
    names += filter(
        None,
        map(
            table.find,
            [*parse_labels(read_options.visits, table.names), *parse_labels(read_options.to_state)],
        ),
    )
    labels: list[str] = []
    for name in names or list_column_names(table):
        column = apply_value_labels(table.at(table.names.index(name)))
        if column.is_text and pc.any(pc.match_substring(column.cells, ",")).as_py():
            labels += encode_labels(find_distinct(column)[1][:1000])
    return tuple(text for text in labels if "," in text)


def read_records(
    table: Table, subject: SubjectColumns, time: str | None, state: str | None, reserved_names: set[str]
) -> Records:
    """Find the observations of a table. `reserved_names` are the columns that serve another purpose."""
    records = _read_layout(table, subject, time, state, reserved_names)
    if table.read_options.initial_state is None:
        return records
    return records._replace(initial_state=get_initial_state(table))


def _read_layout(
    table: Table, subject: SubjectColumns, time: str | None, state: str | None, reserved_names: set[str]
) -> Records:
    read_options = table.read_options
    subjects = list_subject_columns(table, subject)
    events = parse_events(read_options.events, table)
    reserved_names = reserved_names | {
        name for event in events for name in (event.time, event.status) if name
    }
    if read_options.stop is not None:
        return _read_intervals(table, subjects, time, state, events)
    if read_options.layout == "wide" or read_options.visits is not None:
        return _read_wide(table, subjects, time, state, reserved_names)._replace(events=events)
    if events:
        default_state, default_time = (
            find_default_column(table, role, reserved_names) for role in ("state", "time")
        )
        if state is None and (
            default_state is None or (read_options.initial_state is not None and not default_time)
        ):
            return _read_baseline(table, subjects, time, None, events)
        time = time or default_time
        if time is None:
            return _read_baseline(table, subjects, None, state or default_state, events)
    return _read_long(table, subjects, time, state, reserved_names)._replace(events=events)


def _read_long(
    table: Table, subject: tuple[str, ...], time: str | None, state: str | None, reserved_names: set[str]
) -> Records:
    read_options = table.read_options
    state = find_default_column(table, "state") if state is None else state
    if read_options.layout != "sequence" and time is None:
        time = find_default_column(table, "time")
    names = list_column_names(table)
    unused_names = set(names) - {
        table.find(name) for name in (*subject, time, state, *reserved_names) if name is not None
    }
    if state is None and len(unused_names) == 1:
        state = unused_names.pop()
    if (
        state is None
        and time is None
        and read_options.layout is None
        and len(wide.find_visit_columns(unused_names, table)) == len(unused_names) > 1
    ):
        return _read_wide(table, subject, time, state, reserved_names)
    if state is None:
        raise build_unnamed_column_error(
            table,
            "state",
            f"For a column per visit, pass {format_option('layout', 'wide')}. "
            f"For a time and a status column per event, pass {format_option('events', 'STATE=TIME,STATUS')}.",
        )
    states = table.column(state)
    for role, name in (("subject", subject or None), ("time", time)):
        if name is None and unused_names and read_options.layout != "sequence":
            raise build_unnamed_column_error(
                table, role, f"If the rows are simply in order, pass {format_option('layout', 'sequence')}."
            )
    role_names = [table.find(name) or name for name in (*subject, time, state) if name is not None]
    if len(set(role_names)) < len(role_names):
        raise InputError("The subject, the time and the state must be three different columns.")
    subjects = (
        read_subjects(table, subject)
        if subject
        else build_subject_column(table, np.ones(len(table.rows), int))
    )
    if time is not None:
        return Records(subject=subjects, time=table.column(time), state=states)
    notice = "There is no column of times, so each subject's rows were taken as steps 0, 1, 2, ..."
    return Records(subject=subjects, time=build_step_column(subjects), state=states, notices=(notice,))


def _read_baseline(
    table: Table, subject: tuple[str, ...], time: str | None, state: str | None, events: tuple[Event, ...]
) -> Records:
    """Return each subject's entry into observation, for a table whose transitions are all in `events`."""
    subjects = read_subjects(table, subject)
    if state is None:
        states = build_constant_column(table, "state", get_initial_state(table))
    else:
        states = table.column(state)
    if time is None:
        codes, labels = encode_subjects(subjects)
        if state is not None and np.count_nonzero(codes >= 0) > len(labels):
            raise build_unnamed_column_error(
                table, "time", "Subjects have several rows, so each needs the time of its visit."
            )
        times = build_zero_times(
            table, stack_columns([table.column(event.time) for event in events], events[0].time)
        )
    else:
        times = table.column(time)
    return Records(subject=subjects, time=times, state=states, events=events, is_baseline_only=True)


def _read_wide(
    table: Table, subject: tuple[str, ...], time: str | None, state: str | None, reserved_names: set[str]
) -> Records:
    if state is None and table.read_options.visits is None and wide.find_series(table, "state"):
        state = "state"
    if time is None and state is not None:
        time = next((stem for stem in DEFAULT_COLUMN_NAMES["time"] if wide.find_series(table, stem)), None)
    time_columns = wide.find_series(table, time) if time is not None else {}
    names = wide.select_state_columns(table, state, {*subject, *reserved_names, *time_columns.values()})
    check_limit(len(names) * len(table.rows), MAX_ROWS, "visits", "Fit a sample of the subjects.")
    numbers = wide.parse_visit_numbers(table, names)
    source = np.tile(np.arange(len(table.rows)), len(names))
    time_unit = None
    if time_columns:
        times, notice = _stack_visit_times(table, names, numbers, time_columns, str(time))
    else:
        if time is not None and normalize_name(time) not in ("time", "date"):
            stems = {match[1] for match in map(wide.NUMBERED.fullmatch, table.names) if match}
            raise build_unknown_name_error("stem of time columns", time, stems)
        header_times, time_unit = wide.parse_header_times(table, names)
        cells = convert_to_text(header_times).take(np.repeat(np.arange(len(names)), len(table.rows)))
        decimal = table.read_options.decimal if header_times == names else "."
        times = Column("header", cells, table.rows[source], decimal=decimal)
        notice = f", at times {format_list(header_times)}" + (f" in {time_unit}" if time_unit else "")
    return Records(
        subject=read_subjects(table, subject).take(source),
        time=times,
        state=stack_columns([table.column(name) for name in names], state or "state"),
        source=source,
        visit_numbers=numbers,
        notices=(f"Read a visit from each of the columns {format_list(names)}{notice}.",),
        time_unit=time_unit,
        has_bare_stem=bool(numbers) and not wide.NUMBERED.fullmatch(names[0]),
    )


def _stack_visit_times(
    table: Table, names: list[str], numbers: tuple[float, ...], time_columns: dict[float, str], stem: str
) -> tuple[Column, str]:
    """Return the times of the visits in `names`, and the end of the notice that describes them."""
    untimed_numbers = set(numbers) - time_columns.keys()
    if len(numbers) < 1 + len(untimed_numbers) or not untimed_numbers <= {min(numbers)}:
        raise InputError(
            f"Each of the columns {format_list(names)} needs a column of times with the same number, "
            f"but those are {format_list(time_columns.values())}."
        )
    columns = {number: table.column(time_columns[number]) for number in numbers if number in time_columns}
    notice = ""
    for number in untimed_numbers:
        columns[number] = build_zero_times(table, stack_columns(list(columns.values()), stem))
        notice = f", with {names[numbers.index(number)]} at time 0"
    return stack_columns([columns[number] for number in numbers], stem), notice


def _read_intervals(
    table: Table, subject: tuple[str, ...], time: str | None, state: str | None, events: tuple[Event, ...]
) -> Records:
    """Return two records per row: all the starts, then all the stops."""
    read_options = table.read_options
    time = time or table.find("start") or table.find("tstart")
    if not subject:
        raise build_unnamed_column_error(table, "subject")
    if time is None:
        raise build_unnamed_column_error(table, "time")
    stops = table.column(read_options.stop)
    destinations = None
    if read_options.to_state is not None:
        destinations = _mask_non_events(table, table.column(read_options.to_state))
    elif events and all(event.time == stops.name for event in events):
        indices = read_event_indices(table, events)
        destinations = build_text_column(table, "events", [event.state for event in events], indices)
        events = ()
    elif read_options.event is not None:
        destinations = _read_event_states(table, table.column(read_options.event), stops.name)
    state = state or find_default_column(table, "state") or table.find("istate")
    if state is not None:
        origins = table.column(state)
    elif destinations is not None and (
        read_options.initial_state is not None or read_options.events is not None
    ):
        origins = build_text_column(table, destinations.name, [""], np.full(len(table.rows), -1))
    else:
        raise build_unnamed_column_error(
            table,
            "state",
            "If the table gives only the state at each stop, name that column with "
            f"{format_option('to_state', 'COLUMN')} and the first state with "
            f"{format_option('initial_state', 'start')}.",
        )
    source = np.tile(np.arange(len(table.rows)), 2)
    return Records(
        subject=read_subjects(table, subject).take(source),
        time=stack_columns([table.column(time), stops], f"{time}/{read_options.stop}"),
        state=stack_columns([origins, origins if destinations is None else destinations], origins.name),
        source=source,
        has_destination=destinations is not None,
        destinations_are_events=destinations is not None and read_options.to_state is None,
        initial_state=get_initial_state(table) if state is None else None,
        events=events,
    )


def _mask_non_events(table: Table, destinations: Column) -> Column:
    """Return `destinations` with nulls in the rows where the `event` column is 0."""
    if table.read_options.event is None:
        return destinations
    event = table.get_codes(table.read_options.event)
    if not np.isin(event, (0, 1)).all():
        raise table.column(table.read_options.event).build_cell_error(
            ~np.isin(event, (0, 1)), "is not 0 or 1."
        )
    return dataclasses.replace(
        destinations, cells=pc.if_else(pa.array(event == 1), destinations.text(), None)
    )


def _read_event_states(table: Table, column: Column, stop: str) -> Column:
    """Read an `event` column that names the state entered at each stop, as R's survival package writes it."""
    if set(encode_labels(find_distinct(column)[1][:3])) <= {"0", "1", "True", "False", "TRUE", "FALSE"}:
        raise InputError(
            f"The 0/1 column {column.name!r} does not name the state that an event leads to. Name the column "
            f"of that state with {format_option('to_state', 'COLUMN')}, or replace `event` by "
            f"{format_option('events', f'dead={stop},{column.name}')}."
        )
    return column
