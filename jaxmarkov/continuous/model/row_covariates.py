"""Covariates that a row's own values supply: those of outcomes, misclassification and the first state."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd

from jaxmarkov.continuous.model import formulas, missing
from jaxmarkov.continuous.model.outcomes import OutcomeGroup
from jaxmarkov.continuous.model.segments import Covariates, Records
from jaxmarkov.continuous.model.spec import ModelSpec
from jaxmarkov.data import Histories
from jaxmarkov.errors import InputError


@dataclasses.dataclass(frozen=True)
class RowCovariates:
    """The formula of one predictor, and its variables at each row of `Histories`."""

    terms: formulas.Terms
    values: dict[str, np.ndarray]  # [row]
    time: np.ndarray  # [row]
    rates: dict[str, float]  # each advancing variable's increase per unit of time

    @property
    def columns(self) -> list[str]:
        """The names of the design columns that follow the intercept."""
        return list(self.terms.variables_by_column)

    def compute_values(self, records: Records) -> dict[str, np.ndarray]:
        """Return the variables at `records`, which may be later than their source rows."""
        elapsed = records.time - self.time[records.source]
        values = {name: column[records.source] for name, column in self.values.items()}
        return values | {name: values[name] + rate * elapsed for name, rate in self.rates.items()}

    def build_design(self, records: Records) -> np.ndarray:
        """Return the design [column, row], the intercept included."""
        row_count = len(records.time)
        columns = self.terms.evaluate_averaged(self.compute_values(records), row_count, self.rates)
        return np.vstack([np.ones(row_count), columns])


def find_dependent_rows(groups: tuple[OutcomeGroup, ...], records: Records, predictor: str) -> np.ndarray:
    """Mask the rows whose likelihood depends on the covariates of `predictor`."""
    for group in groups:
        if predictor == group.location_predictor:
            return ~np.isnan(records.outcomes[group.outcome_index])
    return records.is_misclassifiable if predictor == "misclassification" else records.first


def _read_values(
    spec: ModelSpec, histories: Histories, covariates: Covariates, formula: str, is_needed: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the variables of `formula` at each row, with substitutes for missing values that are unused."""
    values = {}
    for name in formulas.parse_variables(formula):
        recorded = histories.time if name == spec.time else histories.columns[name]
        is_missing = pd.isna(recorded)
        if (is_missing & is_needed).any():
            raise InputError(
                f"The covariate {name} is missing at {histories.format_rows(is_missing & is_needed)}, where "
                f'the formula "{formula}" needs it. Fill them in, or remove the rows or their outcomes.'
            )
        if name in covariates.rates:  # a baseline column holds the value at entry, not the current one
            is_baseline = isinstance(spec.advance, tuple) and name in spec.advance
            values[name] = np.where(is_missing | is_baseline, covariates.values[name], recorded)
        elif is_missing.any():
            values[name] = np.where(
                is_missing, missing.fill_unused_values(histories, recorded, 0.0), recorded
            )
        else:
            values[name] = recorded
    return values


def build_row_covariates(
    spec: ModelSpec,
    histories: Histories,
    covariates: Covariates,
    groups: tuple[OutcomeGroup, ...],
    records: Records,
    fitted: Mapping[str, RowCovariates] | None = None,
) -> dict[str, RowCovariates]:
    """Return the covariates of each predictor that has some. With `fitted`, those terms are reused."""
    by_predictor = {group.location_predictor: spec.emission_covariates.get(group.outcome) for group in groups}
    by_predictor["misclassification"] = spec.misclassification_covariates
    by_predictor["initial"] = spec.initial_covariates
    result = {}
    for predictor, formula in by_predictor.items():
        if not formula:
            continue
        is_needed = find_dependent_rows(groups, records, predictor)
        values = _read_values(spec, histories, covariates, formula, is_needed)
        if fitted is not None:
            terms = fitted[predictor].terms
            values = {name: terms.parse_values(name, list(column)) for name, column in values.items()}
        elif is_needed.any():
            needed = {name: column[is_needed] for name, column in values.items()}
            terms = formulas.build_terms([formula], needed, declared_levels=histories.levels)[0]
        else:
            raise InputError(f'No row depends on the formula "{formula}" of the {predictor}. Remove it.')
        # An unused row may hold a level or a value that the terms do not cover.
        for name, column in values.items():
            if name in terms.levels:
                values[name] = np.where(np.isin(column, terms.data[name]), column, terms.data[name][0])
        rates = {name: rate for name, rate in ({spec.time: 1.0} | covariates.rates).items() if name in values}
        result[predictor] = RowCovariates(
            terms=terms,
            values=values,
            time=histories.time,
            rates={name: rate for name, rate in rates.items() if name not in terms.levels},
        )
    return result
