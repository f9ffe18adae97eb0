"""Second derivatives in the entries of a transition matrix, and Newton's method over valid matrices.

EM converges slowly where a matrix power is insensitive to its root. These steps complete the fit,
through `optimize.newton` on the logarithms of the entries.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarkov.core.linalg.batch_last import broadcast_like
from jaxmarkov.core.linalg.powers import compute_integer_power
from jaxmarkov.core.optimize import em, newton
from jaxmarkov.core.optimize.newton import Evaluation, OptimizerState


def evaluate_likelihood(matrix: Array, counts: Array, cycles: Array) -> Evaluation:
    """Return the log-likelihood of counts [from, to, gap] over cycles [gap], and its derivatives in P."""
    data = em.Counts(counts=counts[..., None], cycles=cycles[:, None])

    def compute_terms(entries: Array) -> tuple[tuple[Array, Array], tuple[Array, Array, Array]]:
        batch = entries.reshape(*matrix.shape, 1)
        loglik, gradient = em.compute_loglik_and_gradient(batch, data)
        probabilities = compute_integer_power(broadcast_like(batch[:, :, None], data.counts), data.cycles)
        return (gradient.ravel(), probabilities.ravel()), (loglik[0], gradient.ravel(), probabilities)

    derivatives, (loglik, score, probabilities) = jax.jacfwd(compute_terms, has_aux=True)(matrix.ravel())
    hessian, jacobian = derivatives
    weights = data.counts.sum(axis=1, keepdims=True) / jnp.maximum(probabilities, 1e-12)
    return Evaluation(
        loglik=loglik,
        score=score,
        expected_information=jacobian.T @ (weights.reshape(-1, 1) * jacobian),
        observed_information=-(hessian + hessian.T) / 2,
        series_range_ratio=jnp.zeros(()),
    )


def build_matrix_from_logs(logs: Array, allowed: Array) -> Array:
    """Return the transition matrix whose allowed entries are proportional to exp(logs), by row."""
    return jax.nn.softmax(logs.reshape(allowed.shape), axis=1, where=allowed)


def update_state(
    state: OptimizerState, evaluation: Evaluation, allowed: Array, tolerance: Array
) -> tuple[OptimizerState, Array]:
    """Update `state` with the derivatives in P at its trial. Return it and the next trial matrix."""

    def compute_entries(logs: Array) -> Array:
        return build_matrix_from_logs(logs, allowed).ravel()

    jacobian = jax.jacfwd(compute_entries)(state.trial)
    curvature = jax.hessian(lambda logs: evaluation.score @ compute_entries(logs))(state.trial)
    in_logs = evaluation._replace(
        score=evaluation.score @ jacobian,
        expected_information=jacobian.T @ evaluation.expected_information @ jacobian,
        observed_information=jacobian.T @ evaluation.observed_information @ jacobian - curvature,
    )
    state = newton.update_state(state, in_logs, tolerance)
    return state, build_matrix_from_logs(state.trial, allowed)
