"""`jaxmarkov.fit` as a study's estimator: batched where that gives the same result, else by replicate."""

import dataclasses
import re
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxmarkov.continuous import api
from jaxmarkov.continuous.estimation import outliers
from jaxmarkov.continuous.loading import bind_data
from jaxmarkov.continuous.model import formulas
from jaxmarkov.continuous.model.bound_model import BoundModel
from jaxmarkov.continuous.result import Fit
from jaxmarkov.core.status import Status
from jaxmarkov.errors import InputError
from jaxmarkov.runtime.batching import pad_axis
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.study.design import Cell
from jaxmarkov.study.estimators.analysis_model import AnalysisModel, list_covariate_columns
from jaxmarkov.study.estimators.batched_fit import BatchResult, CountsFit, VisitsFit, build_batched_fit
from jaxmarkov.study.estimators.batched_predictions import BatchedPredictions, build_batched_predictions
from jaxmarkov.study.estimators.protocol import Estimates
from jaxmarkov.study.predictions import Prediction
from jaxmarkov.study.sampling.kernels import Visits
from jaxmarkov.study.sampling.sampler import Batch, tabulate_visits

# The keywords of `fit` that the batched fit implements. Any other must have its default.
_TABLE_KEYWORDS = "subject", "time", "state", "states", "observation"
_BATCHED_KEYWORDS = frozenset(
    [*_TABLE_KEYWORDS, "transitions", "covariates", "equal", "fixed", "priors", "method", "advance"]
)
# A regular replicate with more records than this is passed to `fit` as weighted counts.
_MAX_UNFOLDED_RECORDS = 200_000
_WEIGHT_COLUMN = "subject count"
_POOLED_TEMPLATE_SIZE = 256
_MAX_TEMPLATE_SIZE = 20_000


def _tabulate_intervals(cell: Cell, pattern: np.ndarray, states: np.ndarray, length: float) -> pd.DataFrame:
    """Return a table with one subject for each panel interval between `states` [subject, 2]."""
    time = np.broadcast_to([0.0, length], states.shape)
    return tabulate_visits(cell, Visits(time=time, state=states, kind=0 * states, pattern=pattern))


def _build_template(cell: Cell, state_indices: np.ndarray, is_skewed: bool = False) -> pd.DataFrame:
    """Return a table with the cell's covariates, which no model forbids: no subject changes state.

    Subjects take `state_indices` in turn. If it `is_skewed`, two patterns have more than their proportion.
    """
    proportions = cell.truth.fixed_proportions
    if cell.pattern_count == 1:
        pattern = np.zeros(2, int)
    elif proportions is None:
        pattern = np.linspace(0, cell.pattern_count - 1, min(cell.pattern_count, _MAX_TEMPLATE_SIZE)).astype(
            int
        )
    else:
        pattern = np.repeat(
            range(cell.pattern_count), np.ceil(_POOLED_TEMPLATE_SIZE * proportions).astype(int)
        )
    if is_skewed:
        pattern = np.repeat(pattern, [len(pattern), *[1] * (len(pattern) - 2), 4 * len(pattern)])
        pattern = np.tile(pattern, -(-len(state_indices) // len(pattern)))
    if cell.truth.has_observation_model:  # a discrete outcome must take several values
        pattern = np.resize(pattern, max(len(pattern), _POOLED_TEMPLATE_SIZE))
    states = np.resize(state_indices, len(pattern))[:, None].repeat(2, axis=1)
    return _tabulate_intervals(cell, pattern, states, cell.interval * (cell.visit_count - 1))


def _bind_template(template: pd.DataFrame, keywords: dict[str, Any]) -> BoundModel:
    return bind_data(template, (api.fit.__kwdefaults__ or {}) | keywords, {})


def _bind_contrasting_templates(cell: Cell, keywords: dict[str, Any]) -> tuple[BoundModel, BoundModel]:
    """Return the model on two data sets, whose covariates and first states differ as replicates' may."""
    is_initial_known = cell.misclassification is None and cell.truth.simulator is None
    first_states = np.flatnonzero((cell.initial > 0) | (not is_initial_known))
    first_states = first_states[np.argsort(cell.truth.absorbing[first_states], kind="stable")]
    return (
        _bind_template(_build_template(cell, first_states[:1]), keywords),
        _bind_template(_build_template(cell, first_states, is_skewed=True), keywords),
    )


def _is_batchable(bound: BoundModel, keywords: dict[str, Any], cell: Cell) -> bool:
    """Return whether the model is the same for every replicate, and needs only their intervals."""
    spec = bound.spec
    defaults = (api.fit.__kwdefaults__ or {}).items()
    others = [
        (keywords[name], value) for name, value in defaults if name in keywords.keys() - _BATCHED_KEYWORDS
    ]
    variables = {name for formula in spec.formulas for name in formulas.parse_variables(formula)}
    return (
        all(type(actual) is type(default) and actual == default for actual, default in others)
        and spec.observation in ("panel", "observation" if cell.observation == "entry" else cell.observation)
        and (spec.method == "mle" or (cell.observation == "exact" and not variables))
        and not (variables and (cell.truth.is_time_varying or bound.rates_of_advance))
        and not cell.truth.has_observation_model
        and variables.isdisjoint(_TABLE_KEYWORDS)
        # A call other than `C`, such as a spline, may learn its columns from the data.
        and not any("(" in re.sub(r"`[^`]*`|\bC\(", "", formula) for formula in spec.formulas)
        and outliers.select_inliers(bound).transform is bound.transform
    )


def _build_design(bound: BoundModel, cell: Cell) -> np.ndarray | None:
    """Return the model's design [column, pattern] for the truth's patterns, or None if it is unknown."""
    truth = cell.truth
    values = dict(zip(list_covariate_columns(cell), truth.design[1:], strict=True))
    if values.keys() >= set(bound.columns[1:]):
        return np.vstack([truth.design[0], *(values[name] for name in bound.columns[1:])])
    return None if truth.model_keywords else np.vstack([truth.design[0], bound.terms.evaluate(values)])


def _find_entries(bound: BoundModel, columns: list[str]) -> np.ndarray:
    """Return the indices [column, transition] of the coefficients of the intercept and of `columns`."""
    indices = bound.get_effects(np.arange(len(bound.transform.origin)))
    indices = indices[:, : len(bound.space.transitions)]  # with phases, the exits from each first one
    return indices[[0, *(1 + bound.columns[1:].index(name) for name in columns)]]


def _resize_factor(factor: np.ndarray, direction_count: int) -> np.ndarray:
    """Return G [entry, `direction_count`] with G Gᵀ = `factor` `factor`ᵀ."""
    if factor.shape[1] > direction_count:
        factor = np.linalg.qr(factor.T, mode="r").T
    return pad_axis(factor, direction_count, axis=1)


@Kernel
def _replace_replicate(estimates: Estimates, index: int, replacement: Estimates) -> Estimates:
    replaced: Estimates = jax.tree.map(lambda old, new: old.at[index].set(new), estimates, replacement)
    return replaced


@dataclasses.dataclass(frozen=True, eq=False)
class ContinuousFitEstimator:
    """`fit(table, **keywords)`. Its estimate holds the coefficients of the intercept and of `columns`."""

    keywords: dict[str, Any]
    columns: list[str]
    batched_fit: CountsFit | VisitsFit | None
    predictions: tuple[Prediction, ...]
    batched_predictions: BatchedPredictions | None
    level: float
    has_standard_errors: bool

    def estimate_batch(self, batch: Batch) -> Estimates:
        """Estimate from each replicate of `batch`."""
        if self.batched_fit is None:
            results = [self._fit_replicate(batch, index, self._entry_count) for index in range(batch.count)]
            estimates: Estimates = jax.tree.map(lambda *rows: pad_axis(np.array(rows), batch.size), *results)
        else:
            estimates = self._complete_estimates(
                batch, self._add_predictions(batch, self.batched_fit.fit_batch(batch))
            )
        if self.has_standard_errors:
            return estimates
        return estimates._replace(covariance_factor=None, null_directions=None)

    @property
    def _entry_count(self) -> int:
        return (1 + len(self.columns)) * len(self.keywords["transitions"])

    def _add_predictions(self, batch: Batch, result: BatchResult) -> BatchResult:
        """Add the predictions that have Wald intervals. The other replicates become pending."""
        if self.batched_predictions is None:
            return result
        result = jax.device_get(result)
        is_used = np.arange(batch.size) < batch.count
        is_flat = np.any(result.estimates.null_directions, axis=(1, 2))
        is_irregular = result.may_be_weak if self.batched_predictions.may_profile else is_flat
        is_pending = is_used & (result.is_pending | is_irregular)
        predictions = self.batched_predictions.evaluate_batch(result.estimates, is_used & ~is_pending)
        return result._replace(
            estimates=result.estimates._replace(predictions=predictions),
            is_pending=is_pending,
            pending_count=is_pending.sum(),
        )

    def _complete_estimates(self, batch: Batch, result: BatchResult) -> Estimates:
        """Replace the pending replicates by `fit`'s. Without any, the host reads one number."""
        estimates = result.estimates
        assert estimates.covariance_factor is not None
        direction_count = estimates.covariance_factor.shape[2]
        for index in np.flatnonzero(result.is_pending).tolist() if result.pending_count else ():
            replacement = self._fit_replicate(batch, index, direction_count)
            estimates = _replace_replicate.run_on_device(estimates, index, replacement)
        return estimates

    def _build_failure(self, status: Status, direction_count: int) -> Estimates:
        factor = np.zeros((self._entry_count, direction_count))
        element_count = sum(len(prediction.indices) for prediction in self.predictions)
        return Estimates(
            estimate=np.zeros((1 + len(self.columns), len(self.keywords["transitions"]))),
            status=np.int32(status),
            covariance_factor=factor,
            null_directions=factor,
            predictions=np.zeros((4, element_count)) if self.predictions else None,
            is_boundary=np.array(False),
        )

    def _build_data(self, batch: Batch, index: int) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Return a replicate's table, and the keywords of `fit` for it."""
        cell = batch.cell
        is_large = cell.subject_count * cell.visit_count > _MAX_UNFOLDED_RECORDS
        if not (is_large and isinstance(self.batched_fit, CountsFit)):
            return batch.build_table(index), self.keywords
        counts = np.asarray(batch.data[index])
        cells = np.argwhere(counts)
        table = _tabulate_intervals(cell, cells[:, 0], cells[:, 1:], cell.interval)
        table[_WEIGHT_COLUMN] = np.repeat(counts[counts > 0], 2)
        return table, self.keywords | {"weights": _WEIGHT_COLUMN, "weight_type": "frequency"}

    def _fit_replicate(self, batch: Batch, index: int, direction_count: int) -> Estimates:
        table, keywords = self._build_data(batch, index)
        try:
            return self._summarize_fit(api.fit(table, **keywords), direction_count)
        except InputError:
            truth = batch.cell.truth
            origins = table["state"][table["subject"].duplicated(keep="last")]
            has_data = origins.isin(np.array(truth.states)[~truth.absorbing]).any()
            return self._build_failure(Status.NOT_FINITE if has_data else Status.NO_DATA, direction_count)

    def _summarize_fit(self, fit: Fit, direction_count: int) -> Estimates:
        if not set(self.columns) <= set(fit.bound.columns):  # a factor level that this replicate lacks
            return self._build_failure(Status.NO_DATA, direction_count)
        entries = _find_entries(fit.bound, self.columns)
        solution = fit.solution
        predictions = self._build_failure(Status.NO_DATA, direction_count).predictions
        if self.predictions and fit.converged:
            predictions = np.hstack([prediction.evaluate(fit, self.level) for prediction in self.predictions])
        return Estimates(
            estimate=solution.coefficients[entries],
            status=np.int32(Status[fit.status.upper()]),
            covariance_factor=_resize_factor(solution.covariance_factor[entries.ravel()], direction_count),
            null_directions=_resize_factor(solution.null_directions[entries.ravel()], direction_count),
            predictions=predictions,
            is_boundary=np.array(bool(fit.boundary)),
        )


def build_fit_estimator(
    keywords: dict[str, Any],
    pairs: np.ndarray,
    cell: Cell,
    predictions: tuple[Prediction, ...],
    level: float,
    has_standard_errors: bool,
) -> tuple[ContinuousFitEstimator, AnalysisModel]:
    """Check the model of `keywords` against `cell`. Returns its estimator, and which effects it has."""
    bound = _bind_template(_build_template(cell, pairs[:1, 0]), keywords)
    truth_columns = list_covariate_columns(cell)
    columns = [name for name in truth_columns if name in bound.columns[1:]]
    entries = _find_entries(bound, columns)
    effects = np.zeros((len(truth_columns), len(pairs)), bool)
    effects[[truth_columns.index(name) for name in columns]] = np.isin(
        entries[1:], bound.parameter_index.coefficient_indices
    )
    batched_fit = None
    batched_predictions = None
    if _is_batchable(bound, keywords, cell):
        design = _build_design(bound, cell)
        batched_fit = None if design is None else build_batched_fit(bound, cell, design, entries)
    if batched_fit is not None and predictions:
        templates = _bind_contrasting_templates(cell, keywords)
        batched_predictions = build_batched_predictions(predictions, templates, entries, level)
        batched_fit = None if batched_predictions is None else batched_fit
    estimator = ContinuousFitEstimator(
        keywords=keywords,
        columns=columns,
        batched_fit=batched_fit,
        predictions=predictions,
        batched_predictions=batched_predictions,
        level=level,
        has_standard_errors=has_standard_errors,
    )
    return estimator, AnalysisModel(pairs=pairs, effects=effects)
