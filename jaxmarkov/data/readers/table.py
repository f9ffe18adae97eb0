"""Named columns, from a file or from a table in memory."""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxmarkov.data.labels import find_spelling_conflict, normalize_name, parse_labels
from jaxmarkov.data.limits import MAX_ROWS, check_limit
from jaxmarkov.data.notices import Notice
from jaxmarkov.data.read_options import ReadOptions, format_option
from jaxmarkov.data.readers.arrays import convert_array
from jaxmarkov.data.readers.categories import get_arrow_levels, get_pandas_levels
from jaxmarkov.data.readers.cells import (
    Column,
    apply_value_labels,
    encode_labels,
    expand_codes,
    find_distinct,
    is_number,
    mask_codes,
    mask_unknown_codes,
    parse_numbers,
)
from jaxmarkov.data.readers.dates import EPOCH, YEAR, read_times
from jaxmarkov.data.readers.delimited import Grid
from jaxmarkov.data.readers.files import is_file, read_file
from jaxmarkov.data.readers.missing import FORMULA_ERRORS, MISSING, MissingCodes, parse_missing_codes
from jaxmarkov.data.readers.statistical import VALUE_LABELS_KEY
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.validation import TableSource, format_label, normalize_text

DEFAULT_COLUMN_NAMES = {"subject": ("subject", "id"), "time": ("time", "date"), "state": ("state",)}
TOTAL = re.compile(r"(?i)(grand |row |column )?(totals?|sum|summe|gesamt|totaal|totale):?")
_HEADER_SEARCH_ROWS = 100  # rows in which the header is looked for
_FOOTER_SEARCH_ROWS = 20  # rows in which totals and notes are looked for


@dataclasses.dataclass(frozen=True)
class Table:
    """A table whose columns are converted lazily."""

    names: tuple[str, ...]
    source: Callable[
        [int], pd.Series | pa.ChunkedArray
    ]  # a column's index to a pandas Series or an Arrow array
    rows: np.ndarray  # each row's number in the source, from 1
    read_options: ReadOptions
    decimal: str | None = None
    notices: tuple[str, ...] = ()
    value_labels: Mapping[str, Mapping[str, str]] = dataclasses.field(default_factory=dict)  # by column name
    level_source: Callable[[int], tuple[str, ...] | None] | None = None  # an index to its declared levels
    has_semicolons: bool = False  # as in `Grid`

    def find(self, name: object) -> str | None:
        """Return the column that `name` means, ignoring case and spaces, or None."""
        if isinstance(name, str) and name in self.names:
            return name
        matches = {item for item in self.names if item and normalize_name(item) == normalize_name(name)}
        if len(matches) > 1:
            raise InputError(
                f"{name!r} could be any of the columns {sorted(matches)}. Spell it as one of them."
            )
        return matches.pop() if matches else None

    def column(self, name: object) -> Column:
        """Return the cells of a column, or raise an error with the nearest name."""
        column_name = self.find(name)
        if column_name is None:
            error = build_unknown_name_error("column", name, filter(None, self.names))
            if any(map(is_number, self.names)) or len(self.names) == 1 or "" in self.names[1:]:
                hint = f"{format_option('header', 'ROW')} and {format_option('separator', ';')}"
                error = InputError(f"{error} If these are not the file's columns, see {hint}.")
            raise error
        if self.names.count(column_name) > 1:
            raise InputError(
                f"There are {self.names.count(column_name)} columns named {column_name!r}. Rename the others."
            )
        return self.at(self.names.index(column_name))

    def at(self, index: int) -> Column:
        """Return the cells of the column at `index`."""
        name = self.names[index]
        cells, categorical = convert_array(self.source(index), name)
        categorical |= name in map(self.find, parse_labels(self.read_options.categorical, self.names))
        column = Column(
            name=name,
            cells=cells,
            rows=self.rows,
            categorical=categorical,
            decimal=self.read_options.decimal or self.decimal,
            has_semicolons=self.has_semicolons,
            levels=self.level_source(index) if categorical and self.level_source else None,
            value_labels=self.value_labels.get(name, {}),
        )
        codes = self._missing_codes.by_column.get(name)
        return mask_codes(column, codes) if codes else column

    @functools.cached_property
    def _missing_codes(self) -> MissingCodes:
        return parse_missing_codes(self.read_options.missing, self.names)

    def _get_option_codes(self, name: str) -> frozenset[str]:
        """Return the codes that the `missing` option gives for a column, a stem or a role."""
        return self._missing_codes.shared.union(self._missing_codes.by_column.get(name, ()))

    @property
    def missing(self) -> frozenset[str]:
        """The spellings of a missing value in every column."""
        return self.get_missing_codes("")

    def get_missing_codes(self, name: str) -> frozenset[str]:
        """Return the spellings of a missing value in the column with `Column.name` equal to `name`."""
        codes = self._get_option_codes(name)
        return MISSING | codes if codes else MISSING

    def get_missing_time_codes(self, name: str) -> frozenset[str]:
        """Like `get_missing_codes`, without shared codes of up to 5 digits: 9 is also a valid time."""
        codes = {code for code in self._missing_codes.shared if not re.fullmatch(r"\d{1,5}", code)}
        codes.update(self._missing_codes.by_column.get(name, ()))
        return MISSING | codes if codes else MISSING

    def get_declared_levels(self, name: str | Column) -> tuple[str, ...] | None:
        """Return a column's labels in the order that its source declares, or None if it declares none.

        The labels are spelled as in `values`, and may include levels that no row has.
        """
        column = name if isinstance(name, Column) else self.column(name)
        codes = self._get_option_codes(column.name)
        levels = apply_value_labels(column, codes).levels
        return None if levels is None else tuple(level for level in levels if level and level not in codes)

    def get_codes(self, name: str | Column) -> np.ndarray:
        """Like `values`, without value labels or categories: for weights and 0/1 indicators."""
        column = name if isinstance(name, Column) else self.column(name)
        column = mask_unknown_codes(column, self._get_option_codes(column.name))
        return self.convert(dataclasses.replace(column, categorical=False))

    def values(self, name: object) -> np.ndarray:
        """Return a covariate as float64 with NaN, or as text with None. Dates become calendar years."""
        return self.convert(self.column(name))

    def convert(self, column: Column) -> np.ndarray:
        """Like `values`, for a `Column` of this table."""
        missing = self.get_missing_codes(column.name)
        column = mask_unknown_codes(apply_value_labels(column, missing), missing)
        if not column.is_text and column.cells.dtype.kind in "Mm":
            times = read_times(column, missing=missing)
            return EPOCH + times.values / YEAR if times.unit == "date" else times.values
        if column.categorical:
            missing = self._get_option_codes(column.name) | FORMULA_ERRORS | {""}
        else:
            values, is_invalid = parse_numbers(column, missing)
            if not is_invalid.any():
                return values
            _reject_mistyped_numbers(column, values, is_invalid)
        codes, distinct_values = find_distinct(column)
        texts = [None if text in missing else text for text in encode_labels(distinct_values)]
        if {text.casefold() for text in texts if text} <= {"true", "false"} and not column.categorical:
            return expand_codes(
                [float(text.casefold() == "true") if text else np.nan for text in texts], codes, np.nan
            )
        if not column.categorical and (pair := next(find_spelling_conflict(filter(None, texts)), None)):
            raise column.build_cell_error(
                expand_codes([text == pair[1] for text in texts], codes, False),
                f"seems to be another spelling of {pair[0]!r}. Correct it, or keep both as levels with "
                f"{format_option('categorical', column.name)}.",
            )
        return expand_codes(np.array(texts, object), codes, None)


def _reject_mistyped_numbers(column: Column, values: np.ndarray, is_invalid: np.ndarray) -> None:
    """Reject text in a mostly numeric column, which would otherwise be read as a factor."""
    finite_values = values[np.isfinite(values)]
    number_count = len(pd.unique(finite_values))
    is_mostly_numeric = len(finite_values) > is_invalid.sum() and (
        number_count > 10 or (number_count > 5 and (finite_values % 1).any())
    )
    has_few_words = number_count > 10 and len(find_distinct(column.take(np.flatnonzero(is_invalid)))[1]) <= 3
    if (
        np.isinf(values).any()
        or len(finite_values) > 50 * is_invalid.sum()
        or is_mostly_numeric
        or has_few_words
    ):
        raise column.build_cell_error(
            is_invalid,
            f"is not a finite number, as the other values are. Correct it, name it as missing with "
            f"{format_option('missing', 'CODE')}, or read the column as levels with "
            f"{format_option('categorical', column.name)}.",
        )


def read_table(data: TableSource, expected: Iterable[object] = (), /, **read_options: Any) -> Table:
    """Open a path, "-" for standard input, or a pandas, polars or Arrow table.

    `expected` names of columns help to tell the header from a title.
    """
    options = ReadOptions.from_keywords(read_options)
    if isinstance(data, Table):
        return dataclasses.replace(data, read_options=options) if read_options else data
    content = read_file(data, options) if is_file(data) else data
    table = (
        _convert_grid(content, options, expected)
        if isinstance(content, Grid)
        else _convert_frame(content, options)
    )
    if not len(table.rows):
        raise InputError("The table has no rows of data.")
    check_limit(len(table.rows), MAX_ROWS, "rows", "Fit a sample of the subjects.")
    return table


def list_column_names(table: Table) -> tuple[str, ...]:
    """Return the names of a table's columns."""
    return tuple(filter(None, table.names))


def _convert_frame(data: Any, read_options: ReadOptions) -> Table:
    if isinstance(data, pd.Series):
        data = data.to_frame(data.name or "state")
    elif isinstance(data, Mapping | list | tuple | np.ndarray):
        if isinstance(data, list | tuple) and all(isinstance(row, list | tuple) for row in data):
            data = dict(enumerate(itertools.zip_longest(*data)))  # sequences of any lengths
        try:
            data = pd.DataFrame(data)
        except ValueError as error:
            raise InputError(f"The data do not form a table: {error}.") from None
    if isinstance(data, pd.DataFrame):
        levels = [name for name in data.index.names if name is not None and name not in data.columns]
        frame = data.reset_index(levels) if levels else data
        keys = frame.columns.tolist()

        def get_series(index: int) -> pd.Series:
            return frame[keys[index]] if frame.columns.is_unique else frame.iloc[:, index]

        return Table(
            names=tuple(map(format_label, keys)),
            source=get_series,
            rows=np.arange(1, len(frame) + 1),
            read_options=read_options,
            decimal=".",
            value_labels=data.attrs.get(VALUE_LABELS_KEY, {}),
            level_source=lambda index: get_pandas_levels(get_series(index)),
        )
    if hasattr(data, "collect"):  # a lazy polars frame
        data = data.collect()
    if not hasattr(data, "__arrow_c_stream__"):
        raise InputError(f"Give a path, or a pandas, polars or Arrow table, not a {type(data).__name__}.")
    table = pa.table(data)
    return Table(
        names=tuple(map(format_label, table.column_names)),
        source=table.column,
        rows=np.arange(1, len(table) + 1),
        read_options=read_options,
        decimal=".",
        level_source=functools.partial(get_arrow_levels, table),
    )


def get_grid_rows(grid: Grid, start: int, stop: int) -> list[list[str]]:
    """Return some rows of a grid as normalised text."""
    cells = (map(normalize_text, column[start:stop].to_pylist()) for column in grid.columns)
    return [list(row) for row in zip(*cells, strict=True)]


def _convert_grid(grid: Grid, read_options: ReadOptions, expected: Iterable[object]) -> Table:
    row_count = len(grid.columns[0]) if grid.columns else 0
    if read_options.header is not None and read_options.header not in range(row_count + 1):
        raise InputError(
            f"header must be a row from 1 to {row_count:,}, or 0 for none, not {read_options.header!r}."
        )
    head = get_grid_rows(grid, 0, _HEADER_SEARCH_ROWS)
    start = _find_header_row(head, expected) if read_options.header is None else int(read_options.header)
    if overlong := [index + 1 for index in grid.overlong if index >= start]:
        raise InputError(
            f"Row {overlong[0]} has more cells than the table has columns. Put quotes around text that holds "
            "the separator, and save numbers with a decimal comma with semicolons between them."
        )
    names = [str(index + 1) for index in range(len(grid.columns))]
    if start:
        names = [format_label(name) for name in get_grid_rows(grid, start - 1, start)[0]]
    if start - 1 in grid.short and _has_row_names(get_grid_rows(grid, start, start + _HEADER_SEARCH_ROWS)):
        names = ["", *names[:-1]]  # R writes no cell above the row names
    notices = list(grid.notices)
    if any(map(any, head[: max(start - 1, 0)])):
        notices.append(f"Took row {start} as the header, and skipped what is above it.")
    stop = row_count
    for row in reversed(get_grid_rows(grid, max(start, row_count - _FOOTER_SEARCH_ROWS), row_count)):
        nonempty_cells = list(filter(None, row))
        is_note = len(nonempty_cells) == 1 and len(row) > 2 and row[0] and not is_number(row[0])
        if nonempty_cells and not is_note and not (len(row) > 1 and TOTAL.fullmatch(nonempty_cells[0])):
            break
        if nonempty_cells:
            identifiers = f"row {stop}, which begins {nonempty_cells[0][:40]!r}"
            notices.append(Notice("Skipped a row below the table.", identifiers=identifiers))
        stop -= 1
    columns = [column[start:stop] for column in grid.columns]
    rows = np.arange(start + 1, stop + 1, dtype=np.int32)
    return Table(
        names=tuple(names),
        source=columns.__getitem__,
        rows=rows,
        read_options=read_options,
        notices=tuple(notices),
        has_semicolons=grid.has_semicolons,
    )


def _has_row_names(rows: list[list[str]]) -> bool:
    return all(row[-1] for row in rows if any(row)) and len({row[0] for row in rows}) == len(rows)


def _find_header_row(head: list[list[str]], expected: Iterable[object]) -> int:
    """Return the number of the row with the expected names, or of the first with the modal cell count."""
    names = {*map(normalize_name, expected), *itertools.chain(*DEFAULT_COLUMN_NAMES.values())}
    matches = [len(names & set(map(normalize_name, row))) for row in head]
    if max(matches, default=0) > 1:
        return matches.index(max(matches)) + 1
    # The first cell is left out, since a column of row names has no name.
    cell_counts = [sum(map(bool, row[1:] or row)) for row in head]
    counts = collections.Counter(filter(None, cell_counts))
    if not counts:
        return next((number for number, row in enumerate(head, 1) if any(row)), 0)
    modal_count = max(counts, key=lambda size: (counts[size], size))
    index = next(index for index, size in enumerate(cell_counts) if size >= modal_count)
    previous_row = head[index - 1]
    if (
        index
        and cell_counts[index - 1] > 1
        and any(map(is_number, head[index]))
        and not any(map(is_number, previous_row))
    ):
        return index  # a header in which some columns have no name
    return index + 1
