"""Maximum likelihood for visits whole numbers of cycles apart, by accelerated EM.

The EM step is that of Craig and Sendi (Health Economics 11, 2002); the acceleration is SQUAREM
(Varadhan and Roland, 2008). Matrices are [state, state, batch] unless a function says otherwise.
EM preserves zeros, so zeros in the start are structural zeros.
"""

import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.linalg.batch_last import (
    broadcast_like,
    frobenius_product,
    identity_like,
    max_abs,
    sum_unrolled,
    tree_where,
)
from jaxmarkov.core.linalg.exponential import propagate_vectors
from jaxmarkov.core.linalg.powers import compute_integer_power, pull_back_power
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.precision import Values

START_COUNT = 48
# An iteration is three EM steps and one extrapolation. Every start gets the screening iterations.
SCREENING_ITERATIONS = 25
MAX_ITERATIONS = 3000
# An entry below this is on the boundary.
ZERO_THRESHOLD = 1e-14


class Counts(NamedTuple):
    """Transition counts, by the number of cycles that they span."""

    counts: Array  # [from-state, to-state, gap, batch]
    cycles: Array  # [gap, batch]


class EMResult(NamedTuple):
    """The last accepted EM iterate."""

    matrix: Array
    loglik: Array  # one step before `matrix`
    converged: Array


class EMState(NamedTuple):
    """Everything that `advance_state` needs to continue. Every array has the batch axis last."""

    matrix: Values
    loglik: Values
    converged: Values
    trial: Values  # the extrapolated matrix
    max_step_length: Values
    iteration: Values


Score = Callable[[Array, Counts], tuple[Array, Array]]


def _compute_loglik(probabilities: Array, data: Counts) -> Array:
    log_probabilities = jnp.log(jnp.where(data.counts > 0, probabilities, 1.0))
    return sum_unrolled(frobenius_product(data.counts, log_probabilities))


def compute_loglik_and_gradient(matrices: Array, data: Counts) -> tuple[Array, Array]:
    """Return Σ counts x log(P^cycles) and its gradient in the entries of P."""
    by_gap = broadcast_like(matrices[:, :, None], data.counts)
    powers = compute_integer_power(by_gap, data.cycles)
    loglik, pull_back = jax.vjp(lambda probabilities: _compute_loglik(probabilities, data), powers)
    (cotangent,) = pull_back(jnp.ones_like(loglik))
    return loglik, sum_unrolled(pull_back_power(compute_integer_power, by_gap, data.cycles, cotangent), 2)


def compute_poisson_loglik_and_gradient(matrices: Array, data: Counts, series: Series) -> tuple[Array, Array]:
    """Like `compute_loglik_and_gradient`, for one gap of a Poisson number of cycles with mean `data.cycles`.

    That is the continuous-time process with generator mean x (P - I). `series` must have no squarings.
    """
    identity = identity_like(matrices)

    def compute_loglik(trial: Array) -> Array:
        probabilities = propagate_vectors(identity, trial - identity, data.cycles[0], series)
        return _compute_loglik(probabilities[:, :, None], data)

    loglik, pull_back = jax.vjp(compute_loglik, matrices)
    return loglik, pull_back(jnp.ones_like(loglik))[0]


def _normalize_rows(weights: Array, default: Array) -> Array:
    totals = sum_unrolled(weights, 1)[:, None]
    return jnp.where(totals > 0, weights / jnp.where(totals > 0, totals, 1.0), default)


def apply_em_step(
    matrices: Array, data: Counts, score: Score = compute_loglik_and_gradient
) -> tuple[Array, Array, Array]:
    """Return the next matrices, the log-likelihood before the step, and the largest growth factor."""
    loglik, gradient = score(matrices, data)
    updated = _normalize_rows(matrices * gradient, matrices)
    # The floor prevents underflow, after which an entry could not increase again.
    updated = jnp.where(matrices > 0, jnp.maximum(updated, 1e-30), 0.0)
    return updated, loglik, max_abs(updated / jnp.maximum(matrices, 1e-30))


def init_state(start: Values) -> EMState:
    """Return the state before the first iteration, in NumPy or JAX arrays like `start`."""
    zeros = start.__array_namespace__().zeros(start.shape[2:])
    return EMState(
        matrix=start,
        loglik=zeros - float("inf"),
        converged=zeros > 0,
        trial=start,
        max_step_length=zeros + 4,
        iteration=zeros,
    )


def advance_state(
    state: EMState, data: Counts, max_iterations: ArrayLike, score: Score = compute_loglik_and_gradient
) -> EMState:
    """Run EM until the log-likelihood is stationary and no small entry is still growing.

    `max_iterations` is a scalar or [batch]. No result depends on the other members of the batch.
    """
    tolerance = 1e-12 * data.counts.sum(axis=(0, 1, 2))

    def is_terminated(state: EMState) -> Array:
        return jnp.logical_or(state.converged, state.iteration >= max_iterations)

    def update_state(state: EMState) -> EMState:
        def take_step(matrices: Array, _: None) -> tuple[Array, tuple[Array, Array, Array]]:
            updated, loglik, growth = apply_em_step(matrices, data, score)
            updated = tree_where(loglik >= state.loglik - tolerance, updated, state.matrix)
            return updated, (updated, loglik, growth)

        (first, second, third), logliks, growths = lax.scan(take_step, state.trial, length=3)[1]
        change = second - first
        curvature = third - 2 * second + first
        ratio = jnp.sqrt(
            frobenius_product(change, change) / (frobenius_product(curvature, curvature) + 1e-300)
        )
        is_accepted = logliks[0] >= state.loglik - tolerance
        limit = state.max_step_length
        limit = jnp.where(
            is_accepted, jnp.where(ratio > limit, 3 * limit, limit), jnp.maximum(limit / 4, 2.0)
        )
        length = broadcast_like(jnp.clip(ratio, 1.0, limit), change)
        extrapolated = jnp.maximum(first + length * (2 * change + length * curvature), third / 10)
        # The tolerances grow with `iteration`, so that EM terminates when the Hessian is nearly singular.
        multiplier = 1 + (state.iteration / 200) ** 4
        is_stationary = logliks[2] - state.loglik <= tolerance * multiplier
        converged = is_accepted & is_stationary & (growths[2] < 1 + 1e-4 * multiplier)
        updated = EMState(
            matrix=third,
            loglik=logliks[2],
            converged=converged,
            trial=_normalize_rows(extrapolated, third),
            max_step_length=limit,
            iteration=state.iteration + 1,
        )
        selected: EMState = tree_where(is_terminated(state), state, updated)
        return selected

    return lax.while_loop(lambda state: ~is_terminated(state).all(), update_state, state)


def run_em(
    start: Array,
    data: Counts,
    max_iterations: ArrayLike = MAX_ITERATIONS,
    score: Score = compute_loglik_and_gradient,
) -> EMResult:
    """Return the result of `advance_state` from `start`."""
    state = advance_state(init_state(start), data, max_iterations, score)
    return EMResult(
        matrix=jnp.asarray(state.matrix),
        loglik=jnp.asarray(state.loglik),
        converged=jnp.asarray(state.converged),
    )


@functools.cache
def generate_random_starts(state_count: int, start_count: int) -> list[list[list[float]]]:
    """Return matrices [start, state, state] from a fixed seed, so that a fit depends only on its data."""
    sample_gamma = random.Random(0).gammavariate
    rows = [[sample_gamma(0.7, 1) for _ in range(state_count)] for _ in range(start_count * state_count)]
    rows = [[entry / total for entry in row] for row, total in zip(rows, map(sum, rows), strict=True)]
    return [rows[first : first + state_count] for first in range(0, len(rows), state_count)]


def smooth_matrix[Matrices: Values](matrices: Matrices, allowed: Values, weight: float) -> Matrices:
    """Mix `matrices` [..., from, to] with `weight` of the uniform matrix, and normalise over `allowed`."""
    weights = (matrices.clip(0) + weight / allowed.shape[-1]) * allowed
    smoothed: Matrices = weights / weights.sum(axis=-1, keepdims=True)  # type: ignore[assignment]
    return smoothed


def generate_starts[Matrices: Values](
    roots: Matrices, counts: Values, cycles: Values, allowed: Values
) -> Matrices:
    """Return `START_COUNT` starts [batch, start, from, to], from NumPy or JAX arrays.

    They are `roots`, three functions of the row proportions, a matrix near the identity, and random ones.

    Args:
        roots: Approximate roots [batch, root, from, to] of the proportions of the most frequent gap.
        counts: [batch, gap, from, to].
        cycles: [gap].
        allowed: [batch, from, to]: False at the structural zeros.
    """
    xp = roots.__array_namespace__()
    batch_size, root_count, state_count, _ = roots.shape
    identity = xp.eye(state_count)
    gap_totals = counts.sum(axis=(2, 3))
    modal_counts = counts[xp.arange(batch_size), gap_totals.argmax(axis=1)]
    modal = smooth_matrix(modal_counts + 1e-9 * identity[None], identity[None] >= 0, 0.0)
    pooled = smooth_matrix(counts.sum(axis=1) + 1e-9 * identity[None], identity[None] >= 0, 0.0)
    mean_gap = xp.maximum(gap_totals @ cycles / xp.maximum(gap_totals.sum(axis=1), 1e-30), 1)
    linear_root = identity[None] + (pooled - identity[None]) / mean_gap[:, None, None]
    random_starts = xp.asarray(generate_random_starts(state_count, START_COUNT - root_count - 4))
    constant = xp.concatenate([0.8 * identity[None] + 0.2 / state_count, random_starts])
    parts = [
        roots,
        xp.stack([linear_root, modal, pooled], axis=1),
        xp.broadcast_to(constant, (batch_size, *constant.shape)),
    ]
    starts = smooth_matrix(xp.concatenate(parts, axis=1), allowed[:, None], 0.02)
    # A state with no observed exit is probably absorbing, so every second start makes it so.
    has_exit = ((counts * (1 - identity)[None, None]) > 0).any(axis=(1, 3))
    is_absorbing = ~has_exit & allowed.diagonal(axis1=1, axis2=2)
    is_even = xp.arange(START_COUNT) % 2 == 0
    mask = is_even[None, :, None, None] & is_absorbing[:, None, :, None]
    selected: Matrices = xp.where(mask, identity[None, None], starts)
    return selected
