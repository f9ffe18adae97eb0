"""The closed-form likelihood of exactly observed intervals between known states, with baseline hazards.

Each transition at risk contributes minus its cumulative hazard, and the one that occurs its log rate.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmarkov.core.likelihoods.tiles import Tiles
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.intensities import expand_elementwise
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.optimize.newton import Evaluation, Evaluator
from jaxmarkov.core.precision import Values


class Sojourns(NamedTuple):
    """Exact intervals, one to a tile. Rows of weight 0 are padding. It implements `Likelihood`."""

    tiles: Tiles
    is_at_risk: Values  # [transition, tile]: false for an interval of length 0
    has_occurred: Values  # [transition, tile]: the transition ends the interval
    clock: Values  # [2, tile]: at the start and at the end
    weight: Values  # [tile, 1]

    def _compute_terms(self, log_means: Array, log_rates: Array) -> tuple[Array, Array]:
        """Return the rows' log-likelihoods [tile] and the cumulative hazards [transition, tile]."""
        cumulative = jnp.exp(jnp.where(self.is_at_risk, log_means, 0.0)) * self.tiles.time.T * self.is_at_risk
        return (jnp.where(self.has_occurred, log_rates, 0.0) - cumulative).sum(axis=0), cumulative

    def compute_row_logliks(self, parameters: Array, model: MultiStateModel, series: Series) -> Array:
        """Return each row's unweighted log-likelihood as [tile, 1]."""
        baseline = model.intensity.baseline
        log_rates = log_means = model.intensity.compute_coefficients(parameters).T @ self.tiles.design
        if baseline is not None:
            shapes = baseline.compute_shapes(parameters)
            log_means += baseline.compute_log_means(shapes, *self.clock)
            log_rates += baseline.compute_log_factors(shapes, self.clock[1])
        return self._compute_terms(log_means, log_rates)[0][:, None]

    def differentiate_rows(
        self, parameters: Array, model: MultiStateModel, series: Series
    ) -> tuple[Evaluation, Array]:
        """Return the evaluation at θ, and the weighted score [tile, parameter] of each row.

        The information for scoring is the integral of rate x (gradient of the log rate)² over the intervals.
        """
        predictor = model.intensity
        baseline = predictor.baseline
        design = self.tiles.design
        weight = self.weight.T
        log_means = log_rates = predictor.compute_coefficients(parameters).T @ design
        if baseline is not None:
            shapes = baseline.compute_shapes(parameters)
            means = expand_elementwise(lambda point: baseline.compute_log_means(point, *self.clock), shapes)
            ends = expand_elementwise(
                lambda point: baseline.compute_log_factors(point, self.clock[1]), shapes
            )
            log_means += means.value
            log_rates += ends.value
        logliks, cumulative = self._compute_terms(log_means, log_rates)
        expected_counts = cumulative * weight
        counts = self.has_occurred * weight
        moments = (expected_counts[:, None] * design[None]) @ design.T
        information = jnp.einsum("ctp,tcd,dtq->pq", predictor.basis, moments, predictor.basis)
        evaluation = Evaluation(
            loglik=logliks @ weight[0],
            score=predictor.pull_back_gradient(counts - expected_counts, design),
            expected_information=information,
            observed_information=information,
            series_range_ratio=jnp.zeros(()),
        )
        row_scores = predictor.pull_back_gradients(counts - expected_counts, design)
        if baseline is None:
            return evaluation, row_scores
        shape_scores = counts * ends.first - expected_counts * means.first
        mixed = jnp.einsum("ctp,tc->pt", predictor.basis, (expected_counts * means.first) @ design.T)
        information += mixed @ baseline.basis + (mixed @ baseline.basis).T
        curvature = (expected_counts * (means.second + means.first**2)).sum(axis=1)
        # The second derivative of a Weibull log rate is its first derivative minus a constant.
        log_rate_curvature = baseline.is_weibull[:, None] * (means.first - 1 - baseline.log_centre[:, None])
        expected = curvature - (expected_counts * log_rate_curvature).sum(axis=1)
        observed = curvature - (counts * ends.second).sum(axis=1)
        evaluation = evaluation._replace(
            score=evaluation.score + shape_scores.sum(axis=1) @ baseline.basis,
            expected_information=information + baseline.basis.T * expected[None] @ baseline.basis,
            observed_information=information + baseline.basis.T * observed[None] @ baseline.basis,
        )
        return evaluation, row_scores + shape_scores.T @ baseline.basis

    def build_evaluator(self, model: MultiStateModel, series: Series) -> Evaluator:
        """Return the function from θ to the log-likelihood, the score and both informations."""
        return lambda parameters: self.differentiate_rows(parameters, model, series)[0]
