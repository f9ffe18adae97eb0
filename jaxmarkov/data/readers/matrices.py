"""Matrices with or without labels, from files, tables and arrays."""

import collections
import itertools
import re
from collections.abc import Container
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.data.limits import MAX_STATES, check_limit
from jaxmarkov.data.read_options import ReadOptions, format_count, format_option
from jaxmarkov.data.readers.cells import Column, apply_value_labels, convert_to_text, is_number, parse_numbers
from jaxmarkov.data.readers.delimited import Grid
from jaxmarkov.data.readers.files import is_file, read_file
from jaxmarkov.data.readers.margins import find_margins
from jaxmarkov.data.readers.matrix_blocks import split_blocks
from jaxmarkov.data.readers.matrix_headers import (
    ZERO_SPELLINGS,
    detect_header,
    is_consecutive,
    rows_start_with_labels,
)
from jaxmarkov.data.readers.missing import FORMULA_ERRORS
from jaxmarkov.data.readers.table import get_grid_rows, read_table
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.validation import TableSource, format_label, normalize_text

_OPTIONS = ("encoding", "separator", "decimal", "sheet", "header", "block")
_MAX_DIMENSION = 10 * MAX_STATES  # along one side. A matrix needs no data, so it may be larger than a fit.
_GENERATED_NAME = re.compile(r"(V|X|column_|f)\d+")  # default column names of R, polars and Arrow


class Matrix(NamedTuple):
    """Numbers by from-state and to-state. They are not checked to be probabilities, or to be square."""

    values: np.ndarray
    rows: tuple[str, ...]
    columns: tuple[str, ...]
    labelled: bool  # otherwise the labels are "1", "2", ...
    notices: tuple[str, ...] = ()


class _ParsedMatrix(NamedTuple):
    """The numbers and labels as the source has them, with any margins."""

    values: np.ndarray
    rows: list[str] | None
    columns: list[str] | None
    notices: list[str]


def read_matrix(
    source: TableSource, *, block: int | None = None, state_count: int | None = None, **read_options: Any
) -> Matrix:
    """Read a matrix from a path, "-", a pandas, polars or Arrow table, nested lists or an array.

    Args:
        source: The file or table.
        block: Which of several matrices in the file to read, from 1.
        state_count: The number of states, if known. It determines whether a last column holds totals.
        read_options: `encoding`, `separator`, `decimal`, `sheet` and `header`, as in `ReadOptions`.

    >>> matrix = read_matrix({"from": ["well", "ill"], "ill": [0.1, 1], "well": [0.9, 0]})
    >>> matrix.columns, matrix.values.tolist()
    (('well', 'ill'), [[0.9, 0.1], [0.0, 1.0]])
    """
    options = ReadOptions.from_keywords(read_options)
    if unused := [name for name, value in read_options.items() if name not in _OPTIONS and value is not None]:
        raise InputError(f"A matrix takes only {format_list(_OPTIONS)}. Remove {format_list(unused)}.")
    content = read_file(source, options) if is_file(source) else source
    if not isinstance(content, Grid):
        return _build_matrix(_select_block([_parse_table(content, options)], block), state_count)
    row_count = len(content.columns[0]) if content.columns else 0
    _check_size(row_count, len(content.columns))
    cells = [[_normalize_cell(cell) for cell in row] for row in get_grid_rows(content, 0, row_count)]
    if options.header is not None:
        if options.header not in range(row_count + 1):
            raise InputError(f"`header` must be a row from 1 to {row_count}, or 0; got {options.header!r}.")
        cells = _keep_rows(cells, range(max(options.header - 1, 0), row_count))
    try:
        parsed = _parse_grid(content, cells, options)
        # Stacked matrices repeat their row labels, or have more rows than columns.
        is_single = len(set(parsed.rows or ())) == len(parsed.rows or ())
        is_single &= len(parsed.values) <= parsed.values.shape[1] + 1
    except InputError:
        if len(blocks := split_blocks(cells)) < 2:
            raise
    else:
        if is_single or len(blocks := split_blocks(cells)) < 2:
            return _build_matrix(_select_block([parsed], block), state_count)
    return _build_matrix(
        _parse_grid(content, _keep_rows(cells, _select_block(blocks, block)), options), state_count
    )


def _keep_rows(cells: list[list[str]], indices: Container[int]) -> list[list[str]]:
    """Blank the rows that are not at `indices`, so that row numbers in messages stay those of the file."""
    return [row if index in indices else [""] * len(row) for index, row in enumerate(cells)]


def _select_block[T](blocks: list[T], block: int | None) -> T:
    if block is None and len(blocks) > 1:
        raise InputError(
            f"The file holds {len(blocks)} matrices, one below another. Select one, such as the first with "
            f"{format_option('block', 1)}."
        )
    if block is not None and (isinstance(block, bool) or block not in range(1, len(blocks) + 1)):
        raise InputError(f"`block` must be from 1 to {len(blocks)}, the number of matrices; got {block!r}.")
    return blocks[int(block or 1) - 1]


def _parse_table(content: Any, options: ReadOptions) -> _ParsedMatrix:
    """Parse a pandas, polars or Arrow table, nested lists or an array."""
    if isinstance(content, pd.DataFrame) and all(map(pd.api.types.is_numeric_dtype, content.dtypes)):
        rows, columns = (
            None
            if isinstance(axis, pd.RangeIndex) and axis.start == 0
            else [format_label(item) for item in axis]
            for axis in (content.index, content.columns)
        )
        if rows or not columns or content.shape[1] != content.shape[0] + 1:
            return _ParsedMatrix(
                content.to_numpy(np.float64, na_value=np.nan), rows=rows, columns=columns, notices=[]
            )
    if isinstance(content, pd.DataFrame) and not isinstance(content.index, pd.RangeIndex):
        content = content.rename_axis(index="(from)").reset_index()
    if isinstance(content, dict | pd.DataFrame) or hasattr(content, "__arrow_c_stream__"):
        table = read_table(content)
        _check_size(len(table.rows), len(table.names))
        labelled = (apply_value_labels(table.at(index)) for index in range(len(table.names)))
        columns = [column.text().fill_null("NA").to_pylist() for column in labelled]
        cells = [
            list(table.names),
            *([normalize_text(cell) for cell in row] for row in zip(*columns, strict=True)),
        ]
        return _parse_cells(cells, list(range(len(cells))), options.decimal or ".", [], has_header=True)
    try:
        values = np.array(content, np.float64)
    except TypeError, ValueError:
        raise InputError(
            "A matrix must hold numbers only, and as many in each row as in the others."
        ) from None
    if values.ndim != 2:
        raise InputError(f"A matrix has rows and columns, but this one has the shape {values.shape}.")
    return _ParsedMatrix(values, rows=None, columns=None, notices=[])


def _check_size(*dimensions: int) -> None:
    check_limit(
        max(dimensions), _MAX_DIMENSION, "rows or columns in the matrix", "Is this a table of visits?"
    )


def _build_number_error(row: int, column: int, text: str) -> InputError:
    return InputError(
        f"Row {row}, column {column} of the matrix: {text!r} is not a number. "
        "Correct it; write 0 for a transition that cannot occur."
    )


def _parse_grid(grid: Grid, cells: list[list[str]], options: ReadOptions) -> _ParsedMatrix:
    """Parse the matrix in a grid, skipping titles, notes and empty rows and columns."""
    row_count = len(cells)
    cell_counts = [sum(map(bool, row)) for row in cells]
    number_counts = [sum(is_number(cell) or cell in FORMULA_ERRORS for cell in row) for row in cells]
    # A row of the matrix has two numbers, or one beside its label where zeros are left empty.
    numeric_rows = [index for index, count in enumerate(number_counts) if count > 1]
    if not numeric_rows:
        raise InputError("The file holds no matrix: no row has two numbers. Check its separator.")
    top = numeric_rows[0]
    bottom = numeric_rows[-1]
    header_labels = {format_label(cell) for row in cells[: top + 1] for cell in row[1:] if cell}

    def is_matrix_row(index: int) -> bool:
        name = next(filter(None, cells[index]), "")
        return number_counts[index] == 1 and (
            cell_counts[index] == 1
            or format_label(name) in header_labels - {format_label(c) for c in cells[index][1:]}
        )

    while top and is_matrix_row(top - 1):
        top -= 1
    bottom = max([bottom, *(index for index in range(bottom + 1, row_count) if is_matrix_row(index))])
    row_indices = [index for index in range(top, bottom + 1) if cell_counts[index]]
    column_indices = [
        column for column in range(len(grid.columns)) if any(cells[index][column] for index in row_indices)
    ]
    for index, column in itertools.product(row_indices, column_indices):
        if cells[index][column] in FORMULA_ERRORS:
            raise _build_number_error(index + 1, column + 1, cells[index][column])
    header_index = next((index for index in range(top - 1, -1, -1) if cell_counts[index]), None)
    max_number_count = max(number_counts[index] for index in row_indices)
    has_header = detect_header([cells[index] for index in row_indices], column_indices)
    if (
        header_index is not None
        and cell_counts[header_index] >= max(max_number_count - (max_number_count > len(row_indices)), 2)
        and not cells[header_index][column_indices[0]].endswith(":")
        and not has_header
        and options.header != 0
    ):
        row_indices = [header_index, *row_indices]
        has_header = True
        column_indices = [
            column
            for column in range(len(grid.columns))
            if column in column_indices or cells[header_index][column]
        ]
    if overlong := [index + 1 for index in grid.overlong if index in row_indices]:
        raise InputError(f"Row {overlong[0]} has more cells than the other rows of the matrix. Correct it.")
    notices = list(grid.notices)
    if skipped := [
        index + 1 for index in range(row_count) if cell_counts[index] and index not in row_indices
    ]:
        notices.append(f"Skipped the text around the matrix, in row {format_list(skipped)}.")
    rows = [[cells[index][column] for column in column_indices] for index in row_indices]
    if not rows[0][-1] and all(rows[0][:-1]) and [row[0] for row in rows[1:]] == rows[0][: len(rows) - 1]:
        rows[0] = ["", *rows[0][:-1]]  # R writes no cell above the row names
    if (
        len(column_indices) > 3
        and not rows[0][0]
        and not is_number(rows[0][1])
        and rows_start_with_labels(rows[0][2:], [row[1:] for row in rows[1:]])
    ):
        rows = [row[1:] for row in rows]  # row numbers before the labels
    has_header = (has_header or detect_header(rows)) if options.header is None else options.header > 0
    return _parse_cells(
        rows, [index + 1 for index in row_indices], options.decimal, notices, has_header, grid.has_semicolons
    )


def _normalize_cell(cell: str) -> str:
    """Evaluate a fraction such as 1/3, and blank the rule under a Markdown table's header."""
    if fraction := re.fullmatch(r"(\d{1,9})/([1-9]\d{0,8})", cell):
        return f"{int(fraction[1]) / int(fraction[2]):.17g}"
    return "" if re.fullmatch(r":?-{3,}:?", cell) else cell


def _parse_cells(
    cells: list[list[str]],
    row_numbers: list[int],
    decimal: str | None,
    notices: list[str],
    has_header: bool,
    has_semicolons: bool = False,
) -> _ParsedMatrix:
    header, body, row_numbers = (
        (cells[0], cells[1:], row_numbers[1:]) if has_header else (None, cells, row_numbers)
    )
    if not body:
        raise InputError("The matrix has labels but no rows.")
    width = len(body[0])
    row_labels = [format_label(row[0]) for row in body]
    word_counts = [
        sum(not is_number(row[c]) and row[c] not in ZERO_SPELLINGS for row in body) for c in range(width)
    ]
    if width > 2 and word_counts[0] < len(body) == word_counts[1]:  # row numbers before the labels
        return _parse_cells(
            [row[1:] for row in cells],
            [0] * has_header + row_numbers,
            decimal,
            notices,
            has_header,
            has_semicolons,
        )
    if 2 * word_counts[0] > len(body) or (
        header and (not header[0] or rows_start_with_labels(header[1:], body))
    ):
        label_column = 0
    elif (
        width == len(body) + 1
        and is_consecutive(row_labels)
        and "2" in row_labels
        and not all(map(str.isdigit, itertools.chain(*body)))
    ):
        label_column = 0  # numbered rows: no probability is 2
    elif width > 2 and 2 * word_counts[-1] > len(body):
        label_column = width - 1
    else:
        label_column = None
    value_columns = [column for column in range(width) if column != label_column]
    # Remarks beside the numbers, and a column for labels that was left empty.
    ignored_columns = [
        c
        for c in value_columns
        if word_counts[c] == len(body) > 1 or (c == 0 and not any(row[0] for row in body))
    ]
    if ignored_columns and len(value_columns) - len(ignored_columns) >= len(body):
        notices.append(
            f"Left out column {format_list(c + 1 for c in ignored_columns)}, which holds no numbers."
        )
        value_columns = [column for column in value_columns if column not in ignored_columns]
    texts = [row[column] for row in body for column in value_columns]
    is_zero = np.array([text in ZERO_SPELLINGS for text in texts])
    column = Column(
        "matrix",
        convert_to_text(texts),
        np.repeat(row_numbers, len(value_columns)),
        decimal=decimal,
        has_semicolons=has_semicolons,
    )
    values = parse_numbers(column)[0].copy()
    values[is_zero] = 0
    if (is_invalid := ~np.isfinite(values)).any():
        row, column_index = divmod(int(np.argmax(is_invalid)), len(value_columns))
        raise _build_number_error(
            row_numbers[row], value_columns[column_index] + 1, texts[np.argmax(is_invalid)]
        )
    if is_zero.any():
        notices.append(f"Read {format_count(is_zero.sum(), 'empty cell')} of the matrix as 0.")
    rows = None if label_column is None else [format_label(row[label_column]) for row in body]
    columns = None if header is None else [format_label(header[column]) for column in value_columns]
    return _ParsedMatrix(
        values.reshape(len(body), len(value_columns)), rows=rows, columns=columns, notices=notices
    )


def _build_matrix(parsed: _ParsedMatrix, state_count: int | None) -> Matrix:
    """Drop totals, fill in absent labels, and put the columns in the order of the rows."""
    values, rows, columns, notices = parsed
    if not values.size:
        raise InputError("The matrix is empty.")
    _check_size(*values.shape)
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0] + 1
        raise InputError(f"Row {row}, column {column} of the matrix is missing or infinite. Give a number.")
    margins = find_margins(values, rows, columns, state_count)
    if margins.row is not None:
        values = np.delete(values, margins.row, axis=0)
        rows = rows and rows[: margins.row] + rows[margins.row + 1 :]
        notices.append("Left out the row of totals.")
    if margins.column is not None:
        values = np.delete(values, margins.column, axis=1)
        columns = columns and columns[: margins.column] + columns[margins.column + 1 :]
        notices.append("Left out the column of totals.")
    if columns and all(map(_GENERATED_NAME.fullmatch, columns)) and not set(columns) & set(rows or ()):
        columns = None
    if (
        rows
        and columns
        and is_consecutive(rows)
        and not set(rows) <= set(columns)
        and len(rows) <= len(columns)
    ):
        rows = None  # the row numbers that pandas and R write
    height, width = values.shape
    labelled = bool(rows or columns)
    names = columns or rows or []
    names = [*names, *(str(number) for number in range(len(names) + 1, max(height, width) + 1))]
    rows = rows or names[:height]
    columns = columns or names[:width]
    for axis in (rows, columns):
        if repeated := [name for name, count in collections.Counter(axis).items() if count > 1 or not name]:
            raise InputError(
                f"The matrix has a repeated or empty label: {repeated[0]!r}. Give each state one row."
            )
    if len({name.casefold() for name in rows}) == height:
        spelling = {name.casefold(): name for name in rows}
        columns = [name if name in rows else spelling.get(name.casefold(), name) for name in columns]
    if set(rows) <= set(columns):
        order = iter(rows)
        ordered_columns = [next(order) if name in rows else name for name in columns]
        values = values[:, [columns.index(name) for name in ordered_columns]]
        columns = ordered_columns
    return Matrix(values, tuple(rows), tuple(columns), labelled, tuple(notices))
