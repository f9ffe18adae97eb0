"""`load_histories`: conversion of a table to validated histories."""

import dataclasses
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxmarkov.data import event_rows, follow_up, observation_checks, ordering
from jaxmarkov.data.events import DEATH
from jaxmarkov.data.histories import ENTRY, EXACT, HIDDEN_LABEL, KINDS, PANEL, UNKNOWN, Histories
from jaxmarkov.data.labels import DEFAULTED, are_ratings, parse_labels
from jaxmarkov.data.layouts import SubjectColumns, read_records
from jaxmarkov.data.notices import Notice
from jaxmarkov.data.read_options import ReadOptions, format_count, format_option
from jaxmarkov.data.readers.cells import encode_subjects, run_parallel
from jaxmarkov.data.readers.dates import TimeFormat, read_times
from jaxmarkov.data.readers.table import Table, list_column_names, read_table
from jaxmarkov.data.records import Records, find_default_column
from jaxmarkov.data.states import check_model_labels, parse_states, read_kinds
from jaxmarkov.data.subject_times import convert_to_years, read_event_times, read_time_option
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.validation import Labels, TableSource

_CENSORING_LABELS = frozenset({"censor", "censored", "Censor", "Censored", "cens", "(censored)"})


def load_histories(
    data: TableSource,
    *,
    subject: SubjectColumns = None,
    time: str | None = None,
    state: str | None = None,
    columns: Iterable[str] = (),
    coded_columns: Collection[str | None] = (),
    observation: str | None = None,
    exact_entry: Labels = (),
    absorbing: Labels = (),
    known_states: Labels = (),
    transitions: Collection[tuple[str, str]] | None = None,
    infer_absorbing: bool | None = None,
    calendar: bool = False,
    is_continuous_time: bool = False,
    has_hidden_states: bool = False,
    **read_options: Any,
) -> Histories:
    """Read a table, check it, and return its rows in order.

    Args:
        data: a path, "-" for standard input, a pandas, polars or Arrow table, or a `Table`.
        subject, time, state: column names, or the stems of a wide table's names. `subject` may be several.
        columns: other columns to include.
        coded_columns: those of `columns` that hold numbers even if they have value labels.
        observation: "panel", "exact", or a column that holds one of `KINDS` for each row. By default
            "panel", or "exact" for a table of `events` without visits.
        exact_entry: absorbing states whose time of entry is known exactly.
        absorbing: states that cannot be left.
        known_states: the labels that the model names, which need not occur.
        transitions: the model's transitions, which order simultaneous `events`.
        infer_absorbing: infer the absorbing states from the data. By default, if none is named.
        calendar: count dates in calendar years, unless `origin` is set.
        is_continuous_time: the rows are for a continuous-time model. It supports censored rows
            (`Histories.excluded_states`), and requires `observation` where the rows may be changes.
        has_hidden_states: a row with an empty state cell is retained, under the code `HIDDEN_LABEL`.
            A long table then needs no state column.
        read_options: the fields of `ReadOptions`.

    >>> table = {"id": [7, 7, 7], "date": ["2003-01-01", "2001-01-01", "2005-01-01"], "state": [2, 1, 2.0]}
    >>> histories = load_histories(table)
    >>> histories.time.round(2).tolist(), histories.state.tolist(), histories.states
    ([0.0, 2.0, 4.0], [0, 1, 1], ('1', '2'))
    """
    table = read_table(data, list_expected_names(subject, time, state), **read_options)
    options = table.read_options
    columns = tuple(columns)
    reserved_names = {
        *columns,
        *(name for name in (observation, options.end, options.origin) if isinstance(name, str)),
    }
    if has_hidden_states and state is None:
        table = _complete_state_column(table)
    records = read_records(table, subject, time, state, reserved_names)
    if records.is_baseline_only:
        if observation not in (None, "exact"):
            raise InputError(
                f"`events` are exactly timed and the table has no visits, so observation={observation!r} "
                "does not apply. Omit it, or name the visits' columns with `time` and `state`."
            )
        observation = "exact"
    model_labels = {*parse_labels(exact_entry), *parse_labels(absorbing), *parse_labels(known_states)}
    rows, time_format = _read_rows(table, records, observation or "panel", model_labels)
    rows = _read_columns(table, records, rows, columns, coded_columns)
    if has_hidden_states:
        rows = _mark_hidden_rows(rows, records, options)
    labels = (
        *rows.states,
        *(event.state for event in records.events),
        *filter(None, [records.initial_state]),
    )
    entry_states = set(parse_labels(exact_entry, labels))
    known_labels = parse_labels(known_states, labels)
    absorbing_states = {*entry_states, *parse_labels(absorbing, labels)}
    check_model_labels(
        tuple(dict.fromkeys(labels)),
        {*known_labels, *absorbing_states},
        absorbing_states.difference(known_labels),
    )
    end_times = read_time_option(table, records, rows, time_format, "end")
    origins = read_time_option(table, records, rows, time_format, "origin")
    events = read_event_times(table, records, rows, time_format) if records.events else None

    must_choose_observation = is_continuous_time and observation is None and options.snapshots is None
    if options.stop is not None:
        rows = _complete_intervals(table, records, rows, {*known_labels, *absorbing_states})
        if must_choose_observation:
            raise observation_checks.build_start_stop_error()
    rows = _sort_and_merge_rows(table, records, rows, entry_states, absorbing_states)
    if records.initial_state is not None and options.stop is None and not records.is_baseline_only:
        if time_format.has_dates and origins is None:
            raise InputError(
                f"With dates, `initial_state` needs its date: pass {format_option('origin', 'COLUMN')}."
            )
        zero_times = np.zeros(len(rows.subjects)) if origins is None else origins
        rows = event_rows.prepend_initial_state(rows, records.initial_state, zero_times)
    if events is not None:
        rows, absorbing_events = event_rows.insert_events(rows, events, transitions, records.is_baseline_only)
        absorbing_states |= absorbing_events
        entry_states |= absorbing_events
        rows = _check_censored_rows(rows, options.snapshots is not None, is_continuous_time)
        end_times = None if end_times is None else np.fmin(end_times, events.follow_up)
    withdrawn = follow_up.resolve_withdrawn_labels(rows, options.withdrawn, known_labels)
    should_infer_absorbing = not known_labels if infer_absorbing is None else infer_absorbing
    if (
        options.after_absorbing != "keep"
        and should_infer_absorbing
        and are_ratings(set(rows.states) - set(withdrawn))
    ):
        absorbing_states.update(DEFAULTED)
    if absorbing_states:
        rows = follow_up.stop_at_absorption(
            rows, absorbing_states, withdrawn, options.after_absorbing == "cut"
        )
    has_end = (
        options.end is not None or options.stop is not None or any(event.status for event in records.events)
    )
    rows = follow_up.apply_follow_up(
        rows,
        options,
        time_format,
        end_times,
        absorbing_states,
        withdrawn,
        infer_absorbing=should_infer_absorbing,
        has_end=has_end,
    )
    if entry_states and options.snapshots is None:
        is_entry = rows.get_state_mask(entry_states) & (rows.kind == PANEL)
        rows = dataclasses.replace(rows, kind=np.where(is_entry, ENTRY, rows.kind))
    if len(rows) and rows.state.min() == UNKNOWN:
        rows = rows.remove_rows(rows.state == UNKNOWN)
    if not len(rows):
        raise InputError(f"No row with a state is left in column {records.state.name!r}.")
    if must_choose_observation:
        observation_checks.check_rows_are_visits(rows)
    if time_format.has_dates:
        rows = convert_to_years(rows, options.origin, origins, calendar)
    elif options.origin is not None:
        raise InputError("`origin` applies only to dates, but the table's times are numbers.")
    return rows.compact()


def list_expected_names(subject: SubjectColumns, time: str | None, state: str | None) -> list[str]:
    """Return the column names that the options give, by which a file's header row is recognised."""
    return [*parse_labels(subject), *filter(None, (time, state))]


def _complete_state_column(table: Table) -> Table:
    """Return `table`, with an empty column "state" if it is a long table without a column of states."""
    options = table.read_options
    if find_default_column(table, "state") or options.layout == "wide" or options.visits or options.events:
        return table

    def get_cells(index: int) -> pd.Series | pa.ChunkedArray:
        return (
            table.source(index) if index < len(table.names) else pd.Series(np.full(len(table.rows), np.nan))
        )

    return dataclasses.replace(table, names=(*table.names, "state"), source=get_cells)


def _mark_hidden_rows(rows: Histories, records: Records, options: ReadOptions) -> Histories:
    """Give the code `HIDDEN_LABEL` to each row that has a subject and a time, but no state."""
    if options.stop or options.snapshots is not None or options.end is not None or records.events:
        raise InputError(
            "`emissions` needs a row for each visit, so it cannot be used with `stop`, `events`, `end` or "
            "`snapshots`, which add rows without outcomes. Give each event a row with its state."
        )
    rows, code = event_rows.add_state(rows, HIDDEN_LABEL)
    is_hidden = (rows.state == UNKNOWN) & (rows.subject >= 0) & ~np.isnan(rows.time)
    return dataclasses.replace(rows, state=np.where(is_hidden, code, rows.state))


def _read_rows(
    table: Table, records: Records, observation: str, model_labels: set[str]
) -> tuple[Histories, TimeFormat]:
    """Convert the cells. The rows are in the table's order, and may lack a subject, a time or a state."""
    options = table.read_options
    missing_codes = table.get_missing_codes(records.state.name)
    if records.has_destination:
        missing_codes |= _CENSORING_LABELS
    states, (subject, subjects), times = run_parallel(
        len(records.state.rows),
        lambda: parse_states(records.state, missing_codes, options.recode, model_labels),
        lambda: encode_subjects(records.subject),
        lambda: read_times(records.time, options.dates, table.get_missing_time_codes(records.time.name)),
    )
    if observation in KINDS[:ENTRY]:
        kind = np.full(len(subject), KINDS.index(observation), np.int8)
    elif table.find(observation) is None and not records.visit_numbers:
        raise build_unknown_name_error(
            "observation", observation, (*KINDS[:ENTRY], *list_column_names(table))
        )
    else:
        kind = read_kinds(records.get_column(table, observation), table.get_missing_codes(observation))
    event_notices = [notice for event in records.events for notice in event.notices]
    rows = Histories(
        subject=subject,
        time=times.values,
        state=states.codes,
        kind=kind,
        first=np.zeros(len(subject), bool),
        row=records.state.rows,
        columns={},
        subjects=subjects,
        states=states.labels,
        time_unit="years" if times.unit == "date" else times.unit or records.time_unit,
        notices=(*table.notices, *records.notices, *event_notices, *times.notices, *states.notices),
        date_order=times.order,
        has_declared_state_order=states.has_declared_order,
    )
    return rows, TimeFormat(times.unit == "date", times.order)


def _read_columns(
    table: Table,
    records: Records,
    rows: Histories,
    names: tuple[str, ...],
    coded_names: Collection[str | None],
) -> Histories:
    """Return `rows` with the values and the declared levels of the columns in `names`."""
    values = {}
    levels = {}
    for name in names:
        column = records.get_column(table, name)
        values[name] = table.get_codes(column) if name in coded_names else table.convert(column)
        if values[name].dtype.kind == "O" and (declared := table.get_declared_levels(column)):
            levels[name] = declared
    return dataclasses.replace(rows, columns=values, levels=levels)


def _complete_intervals(table: Table, records: Records, rows: Histories, model_labels: set[str]) -> Histories:
    """Resolve the censoring codes and the missing first states of start/stop records."""
    if table.read_options.to_state is not None or table.read_options.event is not None:
        rows = observation_checks.resolve_censoring_codes(rows, model_labels)
    if records.initial_state is not None:
        rows, code = event_rows.add_state(rows, records.initial_state)
        rows = ordering.fill_origins(rows, code)
    if records.destinations_are_events:
        observation_checks.check_events_change_state(rows)
    return rows


def _check_censored_rows(rows: Histories, has_snapshots: bool, is_supported: bool) -> Histories:
    """Handle the censored rows that `events` added, for a model or snapshots that cannot use them."""
    if not rows.excluded_states or (is_supported and not has_snapshots):
        return rows
    if not has_snapshots:
        raise InputError(
            "`events` leaves subjects in an unknown state at the end of follow-up, which needs `fit` "
            f"(continuous time). To carry each latest state forward instead, "
            f"pass {format_option('snapshots', 1)}."
        )
    return event_rows.resolve_censored_rows(rows)


def _sort_and_merge_rows(
    table: Table, records: Records, rows: Histories, entry_states: Collection[str], absorbing: Collection[str]
) -> Histories:
    """Report empty cells, sort, and merge duplicates. Rows without a state are retained as gaps."""
    options = table.read_options
    is_start_stop = options.stop is not None
    changes_only = options.snapshots is not None
    if rows.subject.min() < 0 or rows.state.min() < 0 or np.isnan(rows.time).any():
        rows = _report_empty_cells(rows, records, len(rows) // 2 if is_start_stop else len(rows))
        if not is_start_stop:
            is_absent_visit = np.isnan(rows.time) & (rows.state == UNKNOWN) & (records.source is not None)
            rows = rows.take((rows.subject >= 0) & ~is_absent_visit)
            rows = ordering.resolve_untimed_rows(rows, changes_only) if len(rows) else rows
    if is_start_stop:
        rows = ordering.join_intervals(rows, records.has_destination)
    if not len(rows):
        raise InputError(f"No row has both a subject and a time in column {records.time.name!r}.")
    rows = ordering.sort_rows(rows)
    is_transition = None
    if options.duplicates == "keep" and not is_start_stop:
        rows = ordering.sort_absorbing_last(rows, {*absorbing, *filter(DEATH.fullmatch, rows.states)})
    if options.duplicates == "keep" or is_start_stop:
        is_transition = ordering.find_timed_changes(rows, entry_states, changes_only)
    rows = ordering.merge_duplicates(rows, options.duplicates, is_transition)
    if rows.kind.min() < 0:
        if (is_missing_kind := (rows.kind < 0) & ~rows.first & (rows.state != UNKNOWN)).any():
            raise InputError(
                f"The kind of observation is missing for {rows.format_rows(is_missing_kind)}. "
                f"Give one of {format_list(KINDS)}."
            )
        rows = dataclasses.replace(rows, kind=np.maximum(rows.kind, PANEL))
    return rows


def _report_empty_cells(rows: Histories, records: Records, row_count: int) -> Histories:
    lacks_subject = rows.subject[:row_count] < 0
    lacks_time = np.isnan(rows.time[:row_count])
    lacks_state = rows.state[:row_count] < 0
    is_unassigned = lacks_subject & ~(lacks_time & lacks_state)
    if is_unassigned.any():
        # Merged cells leave many rows without a subject, and an exact row could split any subject's sojourn.
        if is_unassigned.mean() > 0.2 or (rows.kind == EXACT).any():
            raise records.subject.build_cell_error(
                is_unassigned, "names no subject. Give one on every row, without merged cells."
            )
        message = f"Left out {format_count(is_unassigned.sum(), 'row')} with no subject."
        rows = rows.add_notices(Notice(message, identifiers=format_list(rows.row[:row_count][is_unassigned])))
    # In a wide table, a visit with neither a time nor a state did not occur.
    lacks_state &= ~(lacks_time & (records.source is not None))
    for mask, role in (
        (lacks_time & ~lacks_state & (rows.state[:row_count] >= 0), "time"),
        (lacks_state, "state"),
    ):
        if (mask := mask & ~lacks_subject).any():
            message = f"Left out {format_count(mask.sum(), 'row')} with a missing {role}."
            rows = rows.add_notices(Notice(message, identifiers=rows.format_rows(mask)))
    return rows
