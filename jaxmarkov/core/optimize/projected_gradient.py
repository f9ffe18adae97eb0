"""The transition matrix whose power is closest to a given one, in the Frobenius norm.

The search is the spectral projected gradient method (Birgin, Martínez and Raydan, 2000), so every
point on the way is a valid matrix. Matrices are [state, state, batch].
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.linalg.batch_last import broadcast_like, frobenius_product, tree_where
from jaxmarkov.core.linalg.powers import (
    compute_binomial_power,
    compute_integer_power,
    compute_real_power,
    pull_back_power,
)
from jaxmarkov.core.repairs import nearest_stochastic


class DescentResult(NamedTuple):
    """The best matrix found in each batch element."""

    matrix: Array
    error: Array  # ‖matrix^k - target‖; infinite if a fractional power could not be had by products
    converged: Array


def compute_loss(matrices: Array, target: Array, k: Array, is_integer: bool) -> tuple[Array, Array]:
    """Return half the squared distance from the k-th power to the target, and its gradient."""
    power, is_valid = (
        (compute_integer_power(matrices, k), k > 0) if is_integer else compute_binomial_power(matrices, k)
    )
    value, pull_back = jax.vjp(lambda x: frobenius_product(x - target, x - target) / 2, power)
    gradient = pull_back_power(
        compute_integer_power if is_integer else compute_real_power,
        matrices,
        k,
        pull_back(jnp.ones_like(value))[0],
    )
    return jnp.where(is_valid, value, jnp.inf), gradient


class DescentState(NamedTuple):
    best: DescentResult
    point: Array
    gradient: Array
    reference_value: Array  # a running mean of the values, which a step must beat
    length: Array
    trial: Array


def run_descent(
    start: Array, target: Array, allowed: Array, k: Array, steps: ArrayLike, is_integer: bool
) -> DescentResult:
    """Improve on the projection of `start`, for at most `steps` steps. `is_integer` refers to `k`."""

    def step(carry: tuple[DescentState, Array]) -> tuple[DescentState, Array]:
        (best, point, gradient, reference_value, length, trial), iteration = carry
        value, trial_gradient = compute_loss(trial, target, k, is_integer)
        error = jnp.sqrt(2 * value)
        displacement = trial - point
        gradient_change = trial_gradient - gradient
        # The allowance is for rounding in the value.
        accepted = jnp.isfinite(value) & (value <= reference_value + 1e-15 * error)
        distance = frobenius_product(displacement, displacement)
        curvature = frobenius_product(displacement, gradient_change)
        is_converged = (error < 1e-15 * k) | (
            accepted & (iteration > 0) & (jnp.sqrt(distance) <= length * k * (1e-6 * error + 1e-15))
        )
        is_finished = is_converged | ~jnp.isfinite(jnp.minimum(error, best.error)) | (length < 1e-12 / k**2)
        matrix, min_error = tree_where(~best.converged & (error < best.error), (trial, error), best[:2])
        # Barzilai and Borwein's two step lengths, in turn.
        spectral = jnp.where(
            iteration % 2 == 0,
            distance / curvature,
            curvature / frobenius_product(gradient_change, gradient_change),
        )
        spectral = jnp.where(curvature > 0, spectral, jnp.where(iteration > 0, 4 * length, length))
        length = jnp.where(accepted, jnp.minimum(spectral, 1e12), length / 4)
        reference_value = jnp.where(
            accepted, jnp.where(iteration > 0, 0.85 * reference_value + 0.15 * value, value), reference_value
        )
        point, gradient = tree_where(accepted, (trial, trial_gradient), (point, gradient))
        trial = nearest_stochastic(point - broadcast_like(length, point) * gradient, allowed)
        return DescentState(
            DescentResult(matrix, min_error, best.converged | is_finished),
            point,
            gradient,
            reference_value,
            length,
            trial,
        ), iteration + 1

    start = nearest_stochastic(start, allowed)
    infinity = jnp.full_like(k, jnp.inf)
    first = DescentState(DescentResult(start, infinity, k < 0), start, 0 * start, infinity, 1 / k**2, start)
    result = lax.while_loop(
        lambda carry: ~carry[0].best.converged.all() & (carry[1] < steps), step, (first, jnp.array(0))
    )[0].best
    return result._replace(matrix=result.matrix / result.matrix.sum(axis=1, keepdims=True))
