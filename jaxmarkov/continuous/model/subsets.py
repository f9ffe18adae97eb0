"""The subjects of a model that have specified covariate values at entry."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jaxmarkov.continuous.model.bound_model import BoundModel
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.validation import Label

type Subset = Mapping[str, Label] | None


def find_entry_rows(bound: BoundModel, subset: Subset = None) -> np.ndarray:
    """Return the row that starts the first interval of each subject in `subset`, or of all subjects."""
    records = bound.records
    rows = np.flatnonzero(records.first[:-1] & ~records.first[1:])
    rows = rows[np.diff(records.subject[rows], prepend=-1) != 0]
    if subset is None:
        return rows
    if not isinstance(subset, Mapping):
        raise InputError(
            f'`subset` must map covariates to values, such as {{"arm": "drug"}}; got {subset!r}.'
        )
    for name, value in subset.items():
        if name not in bound.terms.data:
            raise build_unknown_name_error("covariate in `subset`", name, bound.terms.data)
        rows = rows[bound.covariate_values[name][rows] == bound.terms.parse_values(name, [value])]
    if not len(rows):
        raise InputError(
            f"No subject has {dict(subset)} at entry. Give `subset` values that occur in the data."
        )
    return rows


def select_subjects(bound: BoundModel, subset: Subset) -> BoundModel:
    """Return the same model, with the same θ, for the rows of the subjects in `subset`."""
    if subset is None:
        return bound
    records = bound.records
    is_selected = np.isin(records.subject, records.subject[find_entry_rows(bound, subset)])
    selected = bound.with_records(records.take(is_selected))
    return dataclasses.replace(selected, histories=bound.histories.take(is_selected))
