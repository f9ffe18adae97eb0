"""Times that a table gives once for each subject: `end`, `origin` and `events`."""

import dataclasses

import numpy as np

from jaxmarkov.data.event_rows import EventTimes
from jaxmarkov.data.events import read_indicator
from jaxmarkov.data.histories import Histories
from jaxmarkov.data.readers.cells import Column
from jaxmarkov.data.readers.dates import EPOCH, YEAR, TimeFormat, format_date, is_date, read_times
from jaxmarkov.data.readers.table import Table, list_column_names
from jaxmarkov.data.records import Records
from jaxmarkov.errors import InputError, build_unknown_name_error

_KEYWORDS = {"end": ("last",), "origin": ("subject", "calendar")}


def read_time_option(
    table: Table, records: Records, rows: Histories, time_format: TimeFormat, name: str
) -> np.ndarray | None:
    """Read the option `name` as a time for each subject, from a column or from one value."""
    value = getattr(table.read_options, name)
    if value is None or str(value) in _KEYWORDS[name]:
        return None
    if not isinstance(value, str) or table.find(value) is None:
        if isinstance(value, str) and not is_date(value) and not value.strip()[-1:].isdigit():
            raise build_unknown_name_error(f"column for {name}", value, list_column_names(table))
        return np.full(len(rows.subjects), time_format.read(value, name))
    return _read_subject_times(table, records.get_column(table, value), rows, time_format, name)


def read_event_times(table: Table, records: Records, rows: Histories, time_format: TimeFormat) -> EventTimes:
    """Read each subject's event and censoring times. `rows` are still in the order of `records`."""
    occurrence = np.full((len(rows.subjects), len(records.events)), np.nan)
    censoring = occurrence.copy()
    source = slice(None) if records.source is None else records.source
    for index, event in enumerate(records.events):
        time_column = records.get_column(table, event.time)
        times = _read_subject_times(table, time_column, rows, time_format, f"time of {event.state!r}")
        if event.status is None:
            occurrence[:, index] = times
            continue
        status_column = records.get_column(table, event.status)
        indicator = read_indicator(table, event)[source]
        status = _reduce_by_subject(status_column, indicator, rows, f"status of {event.state!r}")
        has_subject = rows.subject >= 0
        if (is_invalid := np.isnan(status)[rows.subject] & has_subject).any():
            raise status_column.build_cell_error(
                is_invalid,
                "is not a status. Give 0 and the last time without the event, or remove the subject.",
            )
        if (is_invalid := (np.isnan(times) & (status == 1))[rows.subject] & has_subject).any():
            raise time_column.build_cell_error(
                is_invalid,
                f"is not a time, but {event.state!r} occurred. Give its time, or remove the subject.",
            )
        occurrence[status == 1, index] = times[status == 1]
        censoring[status == 0, index] = times[status == 0]
    return EventTimes(
        states=tuple(event.state for event in records.events), occurrence=occurrence, censoring=censoring
    )


def _read_subject_times(
    table: Table, column: Column, rows: Histories, time_format: TimeFormat, role: str
) -> np.ndarray:
    times = read_times(
        column, table.read_options.dates or time_format.order, table.get_missing_time_codes(column.name)
    )
    if (times.unit == "date") != time_format.has_dates and not np.isnan(
        times.values[rows.subject >= 0]
    ).all():
        raise InputError(f"Column {column.name!r} and the times must both be dates, or both be numbers.")
    return _reduce_by_subject(column, times.values, rows, role)


def _reduce_by_subject(column: Column, values: np.ndarray, rows: Histories, role: str) -> np.ndarray:
    """Return each subject's one value, ignoring NaN. `values` are the converted cells of `column`."""
    is_present = ~np.isnan(values) & (rows.subject >= 0)
    result = np.full(len(rows.subjects), np.nan)
    result[rows.subject[is_present]] = values[is_present]
    if (differs := is_present & (result[rows.subject] != values)).any():
        raise column.build_cell_error(
            differs, f"differs from another row of its subject. Give each subject one {role}."
        )
    return result


def convert_to_years(
    rows: Histories, origin: object, origins: np.ndarray | None, calendar: bool
) -> Histories:
    """Convert days since 1970 to years since each subject's origin."""
    shared_origin = None
    if origins is not None:
        zero_time = origins[rows.subject]
        if np.isnan(zero_time).any():
            raise InputError(
                f"The origin is missing for {rows.format_rows(np.isnan(zero_time) & rows.starts)}. "
                "Fill it in."
            )
        shared_origin = float(zero_time[0]) if (zero_time == zero_time[0]).all() else None
        origin_clause = f"since {origin if shared_origin is None else format_date(shared_origin)}"
    elif origin == "calendar" or (calendar and origin is None):
        zero_time = shared_origin = -EPOCH * YEAR
        origin_clause = "of the calendar"
    else:
        starts = np.flatnonzero(rows.starts)
        zero_time = np.repeat(rows.time[starts], np.diff(starts, append=len(rows)))
        origin_clause = "since each subject's first row"
    time = np.subtract(rows.time, zero_time, out=zero_time if isinstance(zero_time, np.ndarray) else None)
    time /= YEAR
    rows = dataclasses.replace(rows, time=time, origin=shared_origin, calendar=shared_origin == -EPOCH * YEAR)
    return rows.add_notices(f"Times are dates, counted in years {origin_clause}.")
