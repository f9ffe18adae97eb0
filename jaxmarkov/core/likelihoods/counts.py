"""The likelihood of panel visits that are all one interval apart, from their counts.

One exponential serves all intervals of a covariate pattern. Under `vmap` the replicates become the
last axis, so a batch of these small fits runs many times faster than it would as rows.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmarkov.core.likelihoods.intervals import MIN_PROBABILITY, compute_gram_matrix
from jaxmarkov.core.likelihoods.propagation import differentiate_propagation
from jaxmarkov.core.linalg.batch_last import identity_like, wrap_batch_last
from jaxmarkov.core.linalg.exponential import compute_max_exit_rate, propagate_vectors
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.optimize.newton import Evaluation, Evaluator
from jaxmarkov.core.precision import Values


def _evaluate_patterns(
    log_rates: Array, counts: Array, time: Array, transition_basis: Array, *, series: Series
) -> Evaluation:
    """Differentiate in the log intensities. The last two axes of each array are pattern and replicate."""
    batch_shape = log_rates.shape[1:]
    log_rates, counts, time = (values.reshape(*values.shape[:-2], -1) for values in (log_rates, counts, time))

    def divide_counts(probabilities: Array) -> Array:
        return jnp.where(counts > 0, counts / probabilities, 0.0)

    derivatives = differentiate_propagation(
        lambda matrices, generators: (matrices, compute_max_exit_rate(generators)),
        divide_counts,
        log_rates,
        start=identity_like(counts).astype(log_rates.dtype),
        time=time,
        transition_basis=transition_basis[..., 0],
        series=series,
    )
    probabilities = derivatives.values
    jacobian = derivatives.jacobian.reshape(len(log_rates), -1, len(time))
    reciprocals = jnp.where(probabilities > MIN_PROBABILITY, 1 / probabilities, 0.0)
    expected_weights = counts.sum(axis=1, keepdims=True) * reciprocals
    observed_weights = divide_counts(probabilities) * reciprocals
    outer_curvature = compute_gram_matrix(jacobian, observed_weights.reshape(-1, len(time)))
    evaluation = Evaluation(
        loglik=(counts * jnp.log(jnp.where(counts > 0, probabilities, 1.0))).sum(axis=(0, 1)),
        score=derivatives.gradient,
        expected_information=compute_gram_matrix(jacobian, expected_weights.reshape(-1, len(time))),
        observed_information=outer_curvature - derivatives.inner_curvature,
        series_range_ratio=derivatives.auxiliary * time / series.max_rate_time,
    )
    return Evaluation._make(values.reshape(*values.shape[:-1], *batch_shape) for values in evaluation)


class Counts(NamedTuple):
    """Counts of transitions over intervals of one length. It implements `Likelihood`."""

    weight: Values  # [from-state, to-state, pattern]: the counts
    interval: Values
    design: Values  # [column, pattern]

    def compute_row_logliks(self, parameters: Array, model: MultiStateModel, series: Series) -> Array:
        """Return log P(interval) as [from-state, to-state, pattern]; 0 where the count is 0."""
        generators = model.compute_generators(parameters, self.design)
        time = jnp.full(self.design.shape[1], self.interval)
        matrices = propagate_vectors(identity_like(generators), generators, time, series)
        return jnp.log(jnp.where(self.weight > 0, matrices, 1.0))

    def build_evaluator(self, model: MultiStateModel, series: Series) -> Evaluator:
        """Return the function from θ to the log-likelihood, the score and both informations."""
        predictor = model.intensity
        time = jnp.full(self.design.shape[1], self.interval)
        evaluate_patterns = wrap_batch_last(lambda *arrays: _evaluate_patterns(*arrays, series=series))

        def evaluate(parameters: Array) -> Evaluation:
            log_rates = predictor.compute_outputs(parameters, self.design)
            by_pattern = evaluate_patterns(log_rates, self.weight, time, model.transition_basis)
            return Evaluation(
                loglik=by_pattern.loglik.sum(),
                score=predictor.pull_back_gradient(by_pattern.score, self.design),
                expected_information=predictor.pull_back_hessian(
                    by_pattern.expected_information, self.design
                ),
                observed_information=predictor.pull_back_hessian(
                    by_pattern.observed_information, self.design
                ),
                series_range_ratio=by_pattern.series_range_ratio.max(),
            )

        return evaluate
