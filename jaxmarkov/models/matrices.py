"""Parsers that turn input matrices (labelled or not, rounded, in percent) into valid square ones."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov import data
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.validation import Labels, TableSource, get_state_index, parse_list


class LabelledMatrix(NamedTuple):
    """A square matrix [from-state, to-state], or a stack of them, with notices of its adjustments."""

    values: np.ndarray
    states: tuple[str, ...]
    notices: tuple[str, ...] = ()
    labelled: bool = True  # otherwise the states are "1", "2", ...


def label_matrix(
    values: np.ndarray, states: Sequence[str], columns: Sequence[str] | None = None
) -> pd.DataFrame:
    """Return `values` as a DataFrame with axes "from" and "to". `columns` defaults to `states`."""
    column_index = pd.Index(list(states if columns is None else columns), name="to")
    return pd.DataFrame(np.array(values), index=pd.Index(list(states), name="from"), columns=column_index)


def _read_values(
    source: TableSource, state_count: int | None, read_options: Mapping[str, Any]
) -> data.Matrix:
    """Read one matrix in any form, or take a stack of numbers as it is."""
    source = getattr(source, "estimate", source)
    if isinstance(source, data.Matrix):
        return source
    if isinstance(source, LabelledMatrix):
        return data.Matrix(source.values, source.states, source.states, source.labelled, source.notices)
    if isinstance(source, list | tuple) or (hasattr(source, "__array__") and not hasattr(source, "columns")):
        with contextlib.suppress(TypeError, ValueError):
            source = np.asarray(source, float)
    if not isinstance(source, np.ndarray) or source.ndim < 3 or source.dtype != float or not source.size:
        return data.read_matrix(source, state_count=state_count, **read_options)
    first = data.read_matrix(np.zeros(source.shape[-2:]), **read_options)
    return first._replace(values=source)


def parse_square_matrix(
    source: TableSource, states: Labels = None, *, stacks: bool = False, **read_options: Any
) -> LabelledMatrix:
    """Return a square matrix. Omitted rows become rows of zeros.

    `states` labels a matrix that has no labels, and orders or renames one that has. `read_options` holds
    the options of `data.read_matrix`.
    """
    states = states if isinstance(states, str | None) else parse_list(states)
    names = data.parse_labels(states)
    state_count = read_options.pop("state_count", len(names) or None)
    values, rows, columns, labelled, notices = _read_values(source, state_count, read_options)
    if values.ndim > 2 and not stacks:
        raise InputError(f"Expected one matrix, but the values have the shape {values.shape}.")
    column_count = len(columns)
    if not set(rows) <= set(columns):
        raise InputError(
            f"The matrix has no column for {format_list(row for row in rows if row not in columns)}. "
            f"Its {len(rows)} rows must be among the states that its {column_count} columns name: "
            f"{format_list(columns)}."
        )
    if rows != columns:
        row_values = values
        values = np.zeros((*values.shape[:-2], column_count, column_count))
        values[..., [columns.index(row) for row in rows], :] = row_values
    if states is not None:
        names = data.parse_labels(states, columns)
        if len(names) != column_count or len(set(names)) < column_count:
            raise InputError(f"`states` must be {column_count} different labels, not {format_list(names)}.")
        if labelled and set(names) == set(columns):
            order = [columns.index(name) for name in names]
            values = values[np.ix_(order, order)]
        columns = names
    matrix = LabelledMatrix(
        values=values, states=columns, notices=notices, labelled=labelled or states is not None
    )
    _reject_entries(
        matrix, ~np.isfinite(values), "is missing or infinite", "Write 0 for an impossible transition."
    )
    return matrix


def _format_row(matrix: LabelledMatrix, index: Sequence[int]) -> str:
    stacked = f" of matrix {', '.join(map(str, index[:-1]))}" if len(index) > 1 else ""
    return f"row {matrix.states[index[-1]]!r}{stacked}"


def _reject_entries(matrix: LabelledMatrix, is_invalid: np.ndarray, fault: str, remedy: str) -> None:
    if is_invalid.any():
        *row, column = np.argwhere(is_invalid)[0].tolist()
        entry = f"The entry in {_format_row(matrix, row)}, column {matrix.states[column]!r}"
        raise InputError(f"{entry} {fault} ({matrix.values[(*row, column)]:g}). {remedy}")


def _compute_sum_tolerance(values: np.ndarray) -> np.ndarray:
    """Return the tolerance of each row's sum, from the number of decimals in its entries."""
    unit = np.full(values.shape[:-1], 1e-4)
    for decimals in (3, 2):
        unit[(np.abs(values - values.round(decimals)) < 1e-8).all(axis=-1)] = 0.1**decimals
    return np.clip(unit * values.shape[-1] / 2, 0.002, 0.02) + 1e-9


def _format_row_sums(matrix: LabelledMatrix, sums: np.ndarray, is_invalid: np.ndarray) -> str:
    rows = np.argwhere(is_invalid)
    suffix = f", and {len(rows) - 5:,} more rows are off" if len(rows) > 5 else ""
    return (
        "; ".join(f"{_format_row(matrix, row)} sums to {sums[tuple(row)]:.6g}" for row in rows[:5].tolist())
        + suffix
    )


def parse_stochastic_matrix(
    source: TableSource, states: Labels = None, *, stacks: bool = False, **read_options: Any
) -> LabelledMatrix:
    """Return a transition matrix. Percentages, rounded rows and omitted absorbing rows are accepted.

    >>> parse_stochastic_matrix([[90, 10]]).values.tolist()
    [[0.9, 0.1], [0.0, 1.0]]
    """
    matrix = parse_square_matrix(source, states, stacks=stacks, **read_options)
    values = matrix.values
    notices = list(matrix.notices)
    if values.min() < 0:
        _reject_entries(matrix, values < -1e-12, "is negative", "For a matrix of rates, use `Process`.")
        values = np.maximum(values, 0.0)
    sums = values @ np.ones(len(matrix.states))
    if np.abs(sums - 1).max() < 1e-9:
        return matrix._replace(values=values / sums[..., None])
    is_empty = sums == 0
    if is_empty.all(axis=-1).any():
        raise InputError("The matrix holds only zeros. Each row must sum to 1.")
    unit = 100 if abs(np.median(sums[~is_empty]) - 100) < 30 else 1
    if unit == 100:
        notices.append("The matrix was read as percentages.")
    errors = np.where(is_empty, 0.0, np.abs(sums / unit - 1))
    is_invalid = errors > _compute_sum_tolerance(values / unit)
    if is_invalid.any():
        remedy = "Correct the entries; for counts, use `fit_discrete` (`jaxmarkov fit-discrete --counts`)."
        if (np.abs(values.sum(axis=-2) / unit - 1) < 0.02).all():
            remedy = "The columns do, so transpose the matrix: rows are the origin states."
        raise InputError(
            f"Each row must sum to {unit}, but {_format_row_sums(matrix, sums, is_invalid)}. {remedy}"
        )
    if errors.max() > 1e-6:
        extremes = f"{sums[~is_empty].min():.6g} to {sums[~is_empty].max():.6g}"
        notices.append(
            f"The rows summed to {extremes}, as rounding leaves them, and were scaled to sum to 1."
        )
    if is_empty.any():
        names = np.array(matrix.states)[is_empty.reshape(-1, len(matrix.states)).any(axis=0)]
        notices.append(f"Held absorbing, because the row is omitted or empty: {format_list(names)}.")
        values = values + is_empty[..., None] * np.eye(len(matrix.states))
        sums = sums + is_empty
    return matrix._replace(values=values / sums[..., None], notices=tuple(notices))


def parse_intensity_matrix(source: TableSource, states: Labels = None, **read_options: Any) -> LabelledMatrix:
    """Return a generator. The diagonal may be rounded, or left at zero."""
    matrix = parse_square_matrix(source, states, **read_options)
    diagonal = np.diag(matrix.values)
    rates = matrix.values - np.diag(diagonal)
    _reject_entries(matrix, rates < -1e-12, "is negative", "Rates off the diagonal must be at least 0.")
    _reject_entries(
        matrix, np.diag(diagonal > 1e-12), "is positive", "For a matrix of probabilities, use `Chain`."
    )
    rates = np.maximum(rates, 0.0)
    exit_rates = rates.sum(axis=1)
    errors = np.where(diagonal.any(), np.abs(exit_rates + diagonal), 0.0)
    is_invalid = errors > 0.02 * exit_rates + 1e-12
    if is_invalid.any():
        raise InputError(
            f"Each row must sum to 0, but {_format_row_sums(matrix, exit_rates + diagonal, is_invalid)}. "
            "Correct it, or leave the whole diagonal 0."
        )
    notices = (
        ("The diagonal was reset so that each row sums to 0.",)
        if (errors > 1e-6 * exit_rates + 1e-12).any()
        else ()
    )
    return matrix._replace(values=rates - np.diag(exit_rates), notices=matrix.notices + notices)


def parse_count_matrix(source: TableSource, states: Labels = None, **read_options: Any) -> LabelledMatrix:
    """Return a matrix of counts, which need not be integers."""
    matrix = parse_square_matrix(source, states, **read_options)
    _reject_entries(matrix, matrix.values < 0, "is negative", "Counts must be at least 0.")
    return matrix


def align_matrix(
    source: TableSource,
    states: Sequence[str],
    name: str,
    parse_matrix: Callable[..., LabelledMatrix] = parse_count_matrix,
) -> LabelledMatrix:
    """Return a further matrix over a model's states: by label if it has labels, or else by position."""
    try:
        matrix = parse_matrix(source, state_count=len(states))
        if len(matrix.states) != len(states) or (matrix.labelled and set(matrix.states) != set(states)):
            raise InputError(f"Its states must be {format_list(states)}.")
    except InputError as error:
        raise InputError(f"The matrix in {name} cannot be used. {error}") from None
    return parse_square_matrix(matrix, states)


def parse_allowed_transitions(
    states: tuple[str, ...],
    pairs: Sequence[tuple[str, str]] | None,
    absorbing: Labels = (),
    allowed: TableSource = None,
) -> np.ndarray:
    """Return the mask of entries that may be positive, from `pairs`, `absorbing` and `allowed`."""
    identity = np.eye(len(states), dtype=bool)
    mask = identity.copy() if pairs else np.ones_like(identity)
    for origin, destination in pairs or ():
        mask[get_state_index(origin, states), get_state_index(destination, states)] = True
    if allowed is not None:
        mask &= align_matrix(allowed, states, "`allowed`").values > 0
    is_absorbing = mask.sum(axis=1) == 0
    is_absorbing[[get_state_index(state, states) for state in data.parse_labels(absorbing, states)]] = True
    return np.where(is_absorbing[:, None], identity, mask)


def compute_reachability(matrices: np.ndarray) -> np.ndarray:
    """Return the reflexive transitive closure of the positive entries of `matrices` [..., from, to]."""
    is_reachable = (matrices > 0) | np.eye(matrices.shape[-1], dtype=bool)
    for _ in range(matrices.shape[-1].bit_length()):
        is_reachable = is_reachable.astype(np.float32) @ is_reachable.astype(np.float32) > 0
    return is_reachable
