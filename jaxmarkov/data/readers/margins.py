"""Find the row and the column of totals in a matrix, by their labels or their values."""

import re
from typing import NamedTuple

import numpy as np

from jaxmarkov.data.readers.table import TOTAL
from jaxmarkov.errors import InputError

# Labels that usually mean a total but can name a state, so they count only where the values agree.
_LIKELY_TOTAL = re.compile(
    r"(?i)\(?(n|all|alle|count|counts|margin|overall|obs|at risk|#|σ|)\)?[.:]?|.*total.*"
)
# The largest probability of a match by coincidence at which the values alone identify totals.
_MAX_COINCIDENCE = 0.002


class Margins(NamedTuple):
    """The indices of the row and the column of totals; None where there is none."""

    row: int | None
    column: int | None


def is_total_label(name: str) -> bool:
    """Return whether `name` is a usual label for totals."""
    return bool(name and (TOTAL.fullmatch(name) or _LIKELY_TOTAL.fullmatch(name)))


def _compute_coincidence(values: np.ndarray, column: int) -> float | None:
    """Return the probability that `column` equals the sums of the other columns by coincidence.

    None means that it does not equal them, to the rounding of `values`.
    """
    totals = values[:, column]
    sums = values.sum(axis=1) - totals
    if values.shape[1] < 3 or values.min() < 0 or not totals.any():
        return None
    if (np.abs(sums - totals) > 0.05 * values.shape[1] + 1e-6 * totals).any():
        return None
    unit = next((10.0**-d for d in range(6) if np.abs(values - values.round(d)).max() < 1e-9), 1e-6)
    tolerance = 0.0 if unit == 1 else unit * values.shape[1] / 2
    if (np.abs(sums - totals) > tolerance + 1e-12 * totals).any():
        return None
    # Rows that repeat, or that sum to 1 or 100 with the column, are no independent evidence.
    if any(np.allclose(sums + totals, row_sum, rtol=0.02) for row_sum in (1, 100)):
        return 1.0
    distinct_totals = np.unique(values, axis=0)[:, column]
    return float(np.minimum((2 * tolerance + unit) / (distinct_totals + unit), 1).prod())


def _find_total_column(
    values: np.ndarray, rows: list[str] | None, columns: list[str] | None, state_count: int | None
) -> int | None:
    """Return the index of a first or last column that has no row of its own and holds totals."""
    height, width = values.shape
    if width == state_count or width < 3:
        return None
    row_names = {name.casefold() for name in rows or ()}
    has_row_names = bool(row_names & {name.casefold() for name in columns or ()})
    for index in (width - 1, 0):
        name = columns[index] if columns else str(index + 1)
        if name.casefold() in row_names if has_row_names else (width <= height or not (columns or index)):
            continue
        is_likely = bool(columns and _LIKELY_TOTAL.fullmatch(name))
        coincidence = _compute_coincidence(values, index)
        if coincidence is None:
            sums = values.sum(axis=1) - values[:, index]
            is_proportions = np.allclose(sums, 1, atol=0.02) or (is_likely and np.allclose(sums, 100, atol=2))
            if is_proportions and (values[:, index] > 2).any() and (is_likely or (values % 1).any()):
                raise InputError(
                    f"Column {name!r} seems to hold sample sizes, beside proportions. Remove it; for "
                    "intervals, first multiply each row's proportions by it to get counts."
                )
        elif is_likely or state_count == width - 1:
            return index
        elif np.diag(values).any() and not np.allclose(values.sum(axis=1), 1, atol=0.02):
            # The values are neither rates with a blank diagonal nor probabilities.
            if coincidence > _MAX_COINCIDENCE:
                raise _build_ambiguity_error(name)
            return index
    return None


def _build_ambiguity_error(name: str) -> InputError:
    return InputError(
        f"Column {name!r} equals the sum of the other columns, so it may hold totals or be a state. "
        "List the states with `states` (--states), with or without it."
    )


def _has_both_margins(values: np.ndarray, names: list[str] | None, state_count: int | None) -> bool:
    """Return whether the last row and the last column, labelled `names[-1]`, both hold totals."""
    if min(values.shape) < 3 or values.shape[1] == state_count:
        return False
    by_row = _compute_coincidence(values[:-1], -1)
    by_column = _compute_coincidence(values.T[:-1], -1)
    if by_row is None or by_column is None:
        return False
    is_likely = bool(names and _LIKELY_TOTAL.fullmatch(names[-1])) or state_count == values.shape[1] - 1
    if values[-1, -1] == 0:  # the grand total is left blank
        return is_likely
    if not np.isclose(values[-1, -1], values[-1, :-1].sum(), rtol=0.02):
        return False
    if is_likely or by_row * by_column <= _MAX_COINCIDENCE / 200:
        return True
    if names:
        raise _build_ambiguity_error(names[-1])
    return False


def find_margins(
    values: np.ndarray, rows: list[str] | None, columns: list[str] | None, state_count: int | None
) -> Margins:
    """Return the margins of a matrix. `state_count`, if known, overrides a match by coincidence.

    >>> find_margins(np.array([[40, 10, 50], [6, 30, 36]]), ["a", "b"], ["a", "b", "N"], None)
    Margins(row=None, column=2)
    """
    height, width = values.shape
    row = height - 1 if rows and TOTAL.fullmatch(rows[-1]) else None
    column = width - 1 if columns and TOTAL.fullmatch(columns[-1]) else None
    if row is None and column is None and _has_both_margins(values, rows or columns, state_count):
        return Margins(row=height - 1, column=width - 1)
    if column is None:
        column = _find_total_column(values[:row], rows and rows[:row], columns, state_count)
    interior = values if column is None else np.delete(values, column, axis=1)
    if row is None and height > 2:
        # A row that matches no column cannot be a state.
        is_extra = height > interior.shape[1]
        if rows and columns and rows[0] in columns:
            state_names = [name.casefold() for index, name in enumerate(columns) if index != column]
            is_extra = rows[-1].casefold() not in state_names
        if is_extra and _compute_coincidence(interior.T, -1) is not None:
            row = height - 1
    return Margins(row=row, column=column)
