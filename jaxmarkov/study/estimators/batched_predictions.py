"""A fit's predictions with Wald intervals, for a whole batch of estimates."""

import dataclasses

import numpy as np

from jaxmarkov.continuous.model.bound_model import BoundModel
from jaxmarkov.errors import InputError
from jaxmarkov.inference import intervals
from jaxmarkov.inference.expressions import Expression, Operation, Selection, Source
from jaxmarkov.study.estimators.protocol import Estimates
from jaxmarkov.study.predictions import Prediction
from jaxmarkov.study.sampling.population import build_exact_predictions

# The intervals that are Wald's if no parameter is weakly determined.
_BATCHED_INTERVALS = ("auto", "profile", "delta")
_MAX_CHUNK_CELLS = 1 << 22


def _differentiate_draws(expression: Expression, draws: np.ndarray) -> np.ndarray:
    """Return the value and the derivative in each coefficient, as [variant, draw, element]."""
    if isinstance(expression, Selection):
        return _differentiate_draws(expression.operand, draws)[..., expression.indices].sum(axis=-1)
    if isinstance(expression, Operation):
        left = _differentiate_draws(expression.left, draws)
        right = _differentiate_draws(expression.right, draws)
        operator = expression.operator
        return np.concatenate([operator.apply(left[:1], right[:1]), operator.differentiate(left, right)])
    assert isinstance(expression, Source)
    variants = expression.evaluate(draws, np.eye(draws.shape[1]))
    return variants.reshape(len(draws), 1 + draws.shape[1], -1).swapaxes(0, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class BatchedPredictions:
    """Predictions that depend on a replicate through its estimate alone."""

    expressions: list[tuple[Expression, np.ndarray]]  # each with the indices of its estimands
    order: np.ndarray  # the model's coefficients are the flattened estimate at these indices
    level: float
    may_profile: bool  # a weakly determined parameter changes the intervals

    def _evaluate_chunk(self, coefficients: np.ndarray, factor: np.ndarray) -> np.ndarray:
        parts = []
        for expression, indices in self.expressions:
            with np.errstate(all="ignore"):
                variants = _differentiate_draws(expression, coefficients)[..., indices]
                derivatives = np.einsum("cre,rcd->dre", variants[1:], factor)
            low, high = (limit[indices] for limit in expression.value_range)
            parts.append(intervals.compute_wald_bounds(variants[0], derivatives, low, high, self.level))
        return np.concatenate(parts, axis=2).swapaxes(0, 1)

    def evaluate_batch(self, estimates: Estimates, is_selected: np.ndarray) -> np.ndarray:
        """Return `Prediction.evaluate` as [replicate, 4, element]; zeros unless `is_selected`."""
        coefficients = np.reshape(estimates.estimate, (len(is_selected), -1))[:, self.order]
        factor = np.asarray(estimates.covariance_factor)[:, self.order]
        values = np.zeros((len(is_selected), 4, sum(len(indices) for _, indices in self.expressions)))
        cell_count = max(len(expression.value_range.low) for expression, _ in self.expressions)
        chunk_size = max(_MAX_CHUNK_CELLS // (cell_count * (1 + len(self.order))), 1)
        selected = np.flatnonzero(is_selected)
        for start in range(0, len(selected), chunk_size):
            chunk = selected[start : start + chunk_size]
            values[chunk] = self._evaluate_chunk(coefficients[chunk], factor[chunk])
        return values


def build_batched_predictions(
    predictions: tuple[Prediction, ...],
    templates: tuple[BoundModel, BoundModel],
    entries: np.ndarray,
    level: float,
) -> BatchedPredictions | None:
    """Return the batched form of `predictions`, or None if they need each replicate's fit.

    Args:
        predictions: The estimands.
        templates: The model, bound to data sets that differ in their mix of covariates and first states.
            A prediction that differs between them depends on each replicate's data.
        entries: The indices [column, transition] of the coefficients that an estimate holds.
        level: The confidence level.
    """
    calls = [keywords for prediction in predictions for keywords in prediction.list_calls()]
    methods = [keywords.get("interval", "auto") for keywords in calls]
    transform = templates[0].transform
    if (
        entries.size != len(transform.origin)
        or any(method not in _BATCHED_INTERVALS for method in methods)
        or any(keywords.get("advance") for keywords in calls)
    ):
        return None
    parameters = np.random.default_rng(0).uniform(-1, 0, transform.jacobian.shape[1])
    parameters = parameters + transform.basis.T @ _build_time_shift(templates[0])
    models = [
        build_exact_predictions(bound, transform.compute_coefficients(parameters)) for bound in templates
    ]
    expressions = []
    for prediction in predictions:
        try:
            first, second = (prediction.predict(model, interval="delta") for model in models)
        except InputError:  # `fit` reports it for each replicate
            return None
        if not np.allclose(first.estimate, second.estimate, rtol=1e-10, atol=0):
            return None
        expressions.append((first.derivation.expression, prediction.indices))
    return BatchedPredictions(
        expressions=expressions,
        order=np.argsort(entries.ravel()),
        level=level,
        may_profile=set(methods) != {"delta"},
    )


def _build_time_shift(bound: BoundModel) -> np.ndarray:
    """Return whitened coefficients with rates of one event in the follow-up, at which nothing saturates."""
    whitened = np.zeros(len(bound.transform.offset))
    bound.get_effects(whitened)[0] = -np.log(bound.mean_interval)
    return whitened
