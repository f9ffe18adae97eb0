"""Read a table with a row for each replicate, estimator and element."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.data import Table, list_column_names, parse_labels, read_table
from jaxmarkov.data.readers.cells import encode_labels, expand_codes, find_distinct, parse_numbers
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.validation import TableSource

_LABEL_DEFAULTS = {"estimator": "estimator", "estimand": "estimates", "element": "", "status": ""}
_NUMBER_COLUMNS = ("estimate", "se", "lower", "upper", "true")
_INFINITIES = {"inf": np.inf, "+inf": np.inf, "-inf": -np.inf, "infinity": np.inf, "-infinity": -np.inf}


class EstimateTable(NamedTuple):
    """A table of estimates in standard form."""

    # "replicate", the labels, and those of `_NUMBER_COLUMNS` that exist. The index is the source's rows.
    rows: pd.DataFrame
    factors: pd.DataFrame  # the columns that define the cells
    notices: list[str]


def _read_labels(table: Table, name: str) -> np.ndarray:
    """Return a column as text, with "" for an empty cell."""
    codes, distinct_values = find_distinct(table.column(name))
    return expand_codes(np.array(encode_labels(distinct_values), object), codes, "")


def _read_levels(table: Table, name: str) -> np.ndarray:
    """Return a column as integers, as other numbers or else as text."""
    values, is_invalid = parse_numbers(table.column(name))
    if is_invalid.any() or np.isnan(values).any() or np.abs(values).max() >= 2**53:
        return _read_labels(table, name)
    return values if (values % 1).any() else values.astype(int)


def _read_numbers(table: Table, name: str) -> np.ndarray:
    """Return a column as float64, with NaN for a missing value. It may hold infinities."""
    column = table.column(name)
    values, is_invalid = parse_numbers(column)
    if is_invalid.any():
        values = values.copy()
        labels = _read_labels(table, name)[is_invalid]
        values[is_invalid] = [_INFINITIES.get(label.casefold(), np.nan) for label in labels]
        if (is_invalid := is_invalid & np.isnan(values)).any():
            raise column.build_cell_error(is_invalid, "is not a number. Correct it, or leave the cell empty.")
    return values


def _select_factors(table: Table, candidates: Iterable[str], replicate: pd.Series) -> dict[str, np.ndarray]:
    """Return the `candidates` in which every level has several replicates, as a design's factors do."""
    columns = {name: _read_levels(table, name) for name in candidates}
    return {name: levels for name, levels in columns.items() if replicate.groupby(levels).nunique().min() > 1}


def read_estimates(source: TableSource, raw_factors: object) -> EstimateTable:
    """Read `source`. `raw_factors` names the factor columns; if it is None they are inferred."""
    table = read_table(source, ("replicate", "estimate"))
    columns = {"replicate": _read_levels(table, "replicate"), "estimate": _read_numbers(table, "estimate")}
    if columns["replicate"].dtype == object and (is_empty := columns["replicate"] == "").any():
        raise table.column("replicate").build_cell_error(is_empty, "is empty. Number every replicate.")
    columns |= {name: _read_numbers(table, name) for name in _NUMBER_COLUMNS[1:] if table.find(name)}
    if ("lower" in columns) != ("upper" in columns):
        raise InputError("The table needs both `lower` and `upper`, or neither.")
    if "se" in columns and (is_negative := columns["se"] < 0).any():
        raise table.column("se").build_cell_error(is_negative, "is negative, which no standard error is.")
    if "lower" in columns and (is_reversed := columns["lower"] > columns["upper"]).any():
        raise table.column("lower").build_cell_error(is_reversed, "is above `upper`. Swap the limits.")
    for name, default in _LABEL_DEFAULTS.items():
        columns[name] = (
            _read_labels(table, name) if table.find(name) else np.full(len(table.rows), default, object)
        )
    rows = pd.DataFrame(columns, index=table.rows)
    notices = list(table.notices)
    known = {table.find(name) for name in columns}
    others = [name for name in list_column_names(table) if name not in known]
    if raw_factors is None:
        factors = _select_factors(table, others, rows["replicate"])
        if ignored := [name for name in others if name not in factors]:
            notices.append(
                f"Ignored the columns {format_list(ignored)}, which vary by replicate. `factors` names the "
                "columns that define the cells."
            )
    else:
        factors = {name: _read_levels(table, name) for name in parse_labels(raw_factors, table.names)}
    return EstimateTable(rows=rows, factors=pd.DataFrame(factors, index=rows.index), notices=notices)
