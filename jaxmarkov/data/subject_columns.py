"""Columns of `Histories` that describe whole subjects: weights, clusters and groups."""

import numpy as np
import pandas as pd

from jaxmarkov.data.histories import Histories
from jaxmarkov.errors import InputError

WEIGHT_TYPES = ("frequency", "sampling")


def get_numeric_column(histories: Histories, column: str, role: str) -> np.ndarray:
    """Return `column`, which must be numeric for its `role` in the model."""
    values = histories.columns[column]
    if values.dtype.kind != "f":
        is_invalid = pd.isna(pd.to_numeric(values, errors="coerce")) & ~pd.isna(values)
        location = f", at {histories.format_rows(is_invalid)}" if is_invalid.any() else ""
        raise InputError(
            f"The column {column!r} ({role}) must hold numbers, but has text{location}. Correct it."
        )
    return values


def get_subject_values(histories: Histories, column: str) -> np.ndarray:
    """Return, for each row, its subject's unique value of `column`."""
    values = histories.columns[column]
    known_rows = np.flatnonzero(~pd.isna(values))[::-1]
    subject_values = np.full(len(histories.subjects), np.nan, values.dtype)
    subject_values[histories.subject[known_rows]] = values[known_rows]
    differs = (subject_values[histories.subject] != values) & ~pd.isna(values)
    if differs.any():
        raise InputError(
            f"The column {column!r} must have one value for each subject, "
            f"but changes at {histories.format_rows(differs)}."
        )
    return subject_values[histories.subject]


def encode_clusters(histories: Histories, column: str) -> np.ndarray:
    """Return the index of each row's cluster."""
    codes, distinct = pd.factorize(get_subject_values(histories, column))
    if (codes < 0).any():
        raise InputError(
            f"The cluster {column!r} is missing at {histories.format_rows(codes < 0)}. Supply it."
        )
    if len(distinct) < 2:
        raise InputError(f"The column {column!r} holds only one cluster. Omit `cluster`.")
    return codes


def read_weights(histories: Histories, column: str | None) -> np.ndarray:
    """Return each row's subject weight from `column`, or ones if it is None."""
    if column is None:
        return np.ones(len(histories.time))
    values = get_numeric_column(histories, column, "weights")
    is_invalid = (values < 0) | np.isinf(values)
    if is_invalid.any():
        raise InputError(
            f"Weights must be finite and not negative. Correct {histories.format_rows(is_invalid)}."
        )
    return get_subject_values(histories, column)


def drop_weightless_subjects(histories: Histories, column: str | None) -> Histories:
    """Drop the subjects whose weight in `column` is missing or 0."""
    if column is None:
        return histories
    histories = histories.drop(np.isnan(read_weights(histories, column)), "with no weight")
    return histories.drop(read_weights(histories, column) == 0, "with weight 0")
