"""One record per observation, and the builders of its columns that all layouts share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxmarkov.data import wide
from jaxmarkov.data.events import Event
from jaxmarkov.data.read_options import format_option
from jaxmarkov.data.readers.cells import (
    Column,
    convert_to_text,
    encode_subjects,
    stack_columns,
)
from jaxmarkov.data.readers.dates import format_date, is_date, read_time, read_times
from jaxmarkov.data.readers.table import DEFAULT_COLUMN_NAMES, Table, list_column_names
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.validation import format_label

_DEFAULT_INITIAL_STATE = "start"


class Records(NamedTuple):
    """The cells of each observation."""

    subject: Column
    time: Column
    state: Column
    source: np.ndarray | None = None  # each record's row of the table, unless they are the same
    visit_numbers: tuple[float, ...] = ()  # the numbers in the names of a wide table's state columns
    notices: tuple[str, ...] = ()
    time_unit: str | None = None  # the unit that a wide table's names state
    has_bare_stem: bool = False  # the first visit's column has no number, as in `state, state2`
    has_destination: bool = False  # start/stop rows give the state at the stop
    destinations_are_events: bool = False  # every state at a stop is an event, so it must be a change
    events: tuple[Event, ...] = ()  # the events that are still to be inserted among the records
    is_baseline_only: bool = False  # the records hold no visits: `events` are all the transitions
    initial_state: str | None = None  # the first state of the subjects whose records give none

    def get_column(self, table: Table, name: str) -> Column:
        """Return another column, with a cell for each record."""
        if self.visit_numbers and (self.has_bare_stem or table.find(name) is None):
            series = wide.find_series(table, name)
            if series.keys() >= set(self.visit_numbers):
                return stack_columns([table.column(series[number]) for number in self.visit_numbers], name)
        column = table.column(name)
        return column if self.source is None else column.take(self.source)


def find_default_column(
    table: Table, role: str, excluded: set[str] | frozenset[str] = frozenset()
) -> str | None:
    return next(
        (name for name in map(table.find, DEFAULT_COLUMN_NAMES[role]) if name and name not in excluded), None
    )


def build_unnamed_column_error(table: Table, role: str, alternative: str = "") -> InputError:
    names = format_list(list_column_names(table), 30)
    return InputError(
        f"Name the column of the {role} with {format_option(role, 'COLUMN')}, from: {names}. "
        f"{alternative}".strip()
    )


def build_subject_column(table: Table, values: np.ndarray) -> Column:
    return Column("subject", values, table.rows)


def build_step_column(subjects: Column) -> Column:
    codes = encode_subjects(subjects)[0]
    return Column("step", pd.Series(codes).groupby(codes).cumcount().to_numpy(), subjects.rows)


def build_text_column(table: Table, name: str, texts: Sequence[str], indices: np.ndarray) -> Column:
    """Return a column with the cells `texts[indices]`, and nulls where the index is negative."""
    return Column(name, convert_to_text(texts).take(pa.array(indices, mask=indices < 0)), table.rows)


def build_constant_column(table: Table, name: str, text: str) -> Column:
    return build_text_column(table, name, [text], np.zeros(len(table.rows), int))


def read_subjects(table: Table, names: tuple[str, ...]) -> Column:
    """Return the subject column: the row number without `names`, and joined labels for several."""
    if not names:
        return build_subject_column(table, np.arange(1, len(table.rows) + 1))
    if len(names) == 1:
        return table.column(names[0])
    indices, part_labels = zip(*(encode_subjects(table.column(name)) for name in names), strict=True)
    is_complete = np.min(indices, axis=0) >= 0
    codes = np.full(len(table.rows), -1)
    codes[is_complete], keys = pd.MultiIndex.from_arrays([part[is_complete] for part in indices]).factorize()
    # Escaping keeps ("a / b", "c") and ("a", "b / c") distinct.
    texts = [[str(text).replace("\\", "\\\\").replace("/", "\\/") for text in part] for part in part_labels]
    labels = [" / ".join(part[index] for part, index in zip(texts, key, strict=True)) for key in keys]
    return build_text_column(table, ",".join(names), labels, codes)


def get_initial_state(table: Table) -> str:
    initial_state = table.read_options.initial_state
    return _DEFAULT_INITIAL_STATE if initial_state is None else format_label(initial_state)


def build_zero_times(table: Table, reference: Column) -> Column:
    """Return time zero for each row, as a number or as a date according to the times in `reference`."""
    read_options = table.read_options
    times = read_times(reference, read_options.dates, table.get_missing_time_codes(reference.name))
    if times.unit != "date":
        is_duration = not reference.is_text and reference.cells.dtype.kind == "m"
        return Column(
            reference.name,
            np.zeros(len(table.rows), reference.cells.dtype if is_duration else int),
            table.rows,
        )
    if isinstance(read_options.origin, str) and table.find(read_options.origin):
        return table.column(read_options.origin)
    if is_date(read_options.origin):
        return build_constant_column(
            table, "origin", format_date(read_time(read_options.origin, "origin", times.order))
        )
    raise InputError(
        f"Column {reference.name!r} holds dates, but the first state has no date. Give the date on which "
        f"observation started, as a column or a date, with {format_option('origin', 'COLUMN')}."
    )
