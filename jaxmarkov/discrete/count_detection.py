"""Refuse a matrix of counts that is passed as `data`, where it would be read as histories."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxmarkov.data import Table, format_label, read_table
from jaxmarkov.data.limits import MAX_STATES
from jaxmarkov.data.readers.cells import is_number
from jaxmarkov.data.readers.margins import is_total_label
from jaxmarkov.errors import InputError

_MESSAGE = (
    "`data` looks like a square matrix of counts, not histories. Pass it as `counts` (--counts 1, where 1 is "
    "the number of cycles spanned); for probabilities, use `Chain` or `convert`. If each row is a subject's "
    "history, "
)


def _is_square(rows: list[str], columns: list[str]) -> bool:
    """Return whether the rows are labelled like the columns. Totals and absorbing rows may be absent."""
    row_names, column_names = (
        {name for name in names if not is_total_label(name)} for names in (rows, columns)
    )
    if len(set(rows)) < len(rows) or not row_names:
        return False
    # Subject numbers are often a subset of the visit times.
    return row_names == column_names or (row_names < column_names and not all(map(is_number, row_names)))


def _has_sparse_values(values: np.ndarray) -> bool:
    """Return whether a square array has too many distinct values, too far apart, to be state codes."""
    if values.dtype.kind not in "iuf" or not np.isfinite(values).all() or values.min() < 0:
        return False
    if (values % 1).any() and np.allclose(values.sum(axis=1), 1, atol=0.02):
        return True
    distinct = np.unique(values)
    return len(distinct) > len(values) + 1 and np.ptp(distinct) > 2 * len(distinct)


def reject_count_array(data: Any) -> None:
    """Raise `InputError` if sequences form a small square array whose values are not like state codes."""
    if np.ndim(data) == 0 if isinstance(data, np.ndarray) else not hasattr(data, "__len__"):
        return
    if not 1 < len(data) <= MAX_STATES or any(np.shape(row) != (len(data),) for row in data):
        return
    if _has_sparse_values(np.asarray(data)):
        raise InputError(f"{_MESSAGE}list the states with `states`.")


def read_checked_table(data: Any, read_options: Mapping[str, Any]) -> Table:
    """Read `data` as a table, and raise `InputError` if its rows are labelled like its columns."""
    error = InputError(f'{_MESSAGE}pass layout="wide" (--layout wide).')
    if isinstance(data, pd.DataFrame) and len(data) <= MAX_STATES + 1:
        is_numeric = all(map(pd.api.types.is_numeric_dtype, data.dtypes))
        is_labelled = not isinstance(data.index, pd.RangeIndex)
        if (
            is_numeric
            and is_labelled
            and _is_square(list(map(format_label, data.index)), list(map(format_label, data.columns)))
        ):
            raise error
    table = read_table(data, **read_options)
    is_small = len(table.rows) <= MAX_STATES + 1 and 2 < len(table.names) <= MAX_STATES + 2
    if is_small and table.names[0].casefold() not in ("id", "subject"):
        rows, *columns = (table.at(i).text().fill_null("").to_pylist() for i in range(len(table.names)))
        is_numeric = all(is_number(cell) for column in columns for cell in column if cell)
        if is_numeric and _is_square(list(map(format_label, rows)), list(map(format_label, table.names[1:]))):
            raise error
    return table
