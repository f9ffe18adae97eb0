"""The exponential of a generator, by uniformisation with scaling and squaring.

With λ the largest exit rate and R = I + Q/λ, exp(tQ) = Σ_k Poisson(k; λt) R^k. Every term is
non-negative, so tiny probabilities keep their relative accuracy, and no eigenvalue is needed, so
defective and cyclic generators are not special. The identity holds for any λ, which is therefore
a constant to autodiff.
"""

import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.linalg.dense import matmul
from jaxmarkov.core.linalg.series import FULL, Series
from jaxmarkov.core.precision import as_float64

# The relative difference between a diagonal entry and minus its row's exit rate that counts as rounding.
_DIAGONAL_TOLERANCE = 1e-4
# A series with more squarings skips those that no generator of the batch needs.
_MAX_UNCONDITIONAL_SQUARINGS = 16


def compute_max_exit_rate(generator: Array) -> Array:
    """Return λ for each generator [state, state, ...], as a constant to autodiff."""
    return jnp.max(-lax.stop_gradient(generator), axis=(0, 1))


def mask_invalid(values: Array, is_valid: Array) -> Array:
    """Return `values`, with NaN in them and in their derivatives where `is_valid` is false."""
    return values * jnp.broadcast_to(jnp.where(is_valid, 1.0, jnp.nan), values.shape)


def complete_generator(generator: ArrayLike) -> Array:
    """Return generators [..., from-state, to-state] whose diagonal is minus the sum of the other entries.

    A generator is all NaN if one of its given diagonal entries is neither that value nor zero.
    """
    generator = as_float64(generator)
    identity = jnp.broadcast_to(jnp.eye(generator.shape[-1]), generator.shape)
    rates = generator * (1 - identity)
    exit_rates = rates.sum(axis=-1, keepdims=True)
    diagonal = (generator * identity).sum(axis=-1, keepdims=True)
    magnitude = jnp.abs(rates).sum(axis=-1, keepdims=True)
    tolerance = _DIAGONAL_TOLERANCE * magnitude + 1e-10 * magnitude.max(axis=-2, keepdims=True)
    is_valid = (diagonal == 0) | (jnp.abs(diagonal + exit_rates) <= tolerance)
    return mask_invalid(rates - identity * exit_rates, is_valid.all(axis=-2, keepdims=True))


def is_in_range(generator: Array, time: Array, series: Series) -> Array:
    """Return whether 0 <= rate x time <= `series.max_rate_time`, for generators [state, state, batch]."""
    rate_time = compute_max_exit_rate(generator) * time
    return (rate_time >= -1e-6) & (rate_time <= series.max_rate_time)


def uniformize(generator: Array, series: Series) -> tuple[Array, Array, Array]:
    """Return R, λ and d with P(t) = exp(-dt) Σ (λtR)^k / k!, for generators [state, state, batch]."""
    rate = compute_max_exit_rate(generator)
    if series.linear:
        return generator, jnp.ones_like(rate), jnp.zeros_like(rate)
    # Any positive λ serves a zero generator.
    rate = jnp.maximum(rate, 1e-60)
    return jnp.eye(len(generator))[..., None] + generator / rate[None, None], rate, rate


def compute_powers(jump: Array, count: int) -> tuple[Array, Array]:
    """Return R^0 to R^(count - 1) as [power, state, state, batch], and R^count."""
    identity = jnp.broadcast_to(jnp.eye(len(jump))[..., None], jump.shape)
    return lax.scan(lambda power, _: (matmul(power, jump), power), identity, length=count)[::-1]


def compute_taylor_terms(x: Array, count: int) -> Array:
    """Return x^k / k! for k below `count`, along a new last axis."""
    log_factorials = jnp.array([math.lgamma(k + 1) for k in range(count)])
    logs = jnp.log(jnp.maximum(x, 1e-300)).reshape(-1, 1) * jnp.arange(0.0, count)[None]
    return jnp.exp(logs - log_factorials[None]).reshape(*x.shape, count)


def compute_monomials(x: Array, count: int) -> Array:
    """Return x^k for k below `count` as [tile, k, row], from x [tile, row]."""
    exponents = jnp.arange(count)[None, :, None]
    result = jnp.ones((1, 1, 1))
    square = x[:, None]
    for digit in range(max(count - 1, 1).bit_length()):
        result = result * jnp.where((exponents >> digit) & 1 == 1, square, 1.0)
        square = square * square
    return result


def _sum_series(start: Array, generator: Array, time: Array, series: Series) -> Array:
    jump, rate, decay = uniformize(generator, series)
    scaled = jump * (rate * time)[None, None]
    reciprocals = 1 / jnp.arange(series.count_terms(len(jump)) - 1.0, 0, -1)
    total, _ = lax.scan(lambda total, c: (start + matmul(total, scaled) * c, None), start, reciprocals)
    return total * jnp.exp(-decay * time)[None, None]


def count_squarings(generator: Array, time: Array, series: Series) -> Array:
    """Return how often each `time` [batch] must be halved for the terms of `series` to cover it."""
    range_ratio = compute_max_exit_rate(generator) * lax.stop_gradient(time) / series.max_unscaled_rate_time
    return jnp.minimum(jnp.ceil(jnp.log2(jnp.maximum(range_ratio, 1.0))), series.squarings)


def normalize_rows(matrix: Array) -> Array:
    """Divide [from-state, to-state, batch] by its row sums, whose rounding doubles with each squaring."""
    return matrix * (1 / matrix.sum(axis=1, keepdims=True))


def propagate_vectors(start: Array, generator: Array, time: Array, series: Series = FULL) -> Array:
    """Return `start @ exp(time * generator)` for a batch of generators.

    Args:
        start: Row vectors, [vector, state, batch].
        generator: [from-state, to-state, batch].
        time: [batch].
        series: The result is accurate up to its `max_rate_time`.
    """
    if not series.squarings:
        return _sum_series(start, generator, time, series)
    squaring_counts = count_squarings(generator, time, series)
    identity = jnp.broadcast_to(jnp.eye(len(generator))[..., None], generator.shape)

    def square(matrix: Array, iteration: Array) -> tuple[Array, None]:
        squared = normalize_rows(matmul(matrix, matrix))
        return jnp.where((iteration < squaring_counts)[None, None], squared, matrix), None

    def square_if_required(matrix: Array, iteration: Array) -> tuple[Array, None]:
        is_required = iteration < jnp.nan_to_num(squaring_counts).max()
        return lax.cond(is_required, lambda: square(matrix, iteration)[0], lambda: matrix), None

    step = square_if_required if series.squarings > _MAX_UNCONDITIONAL_SQUARINGS else square
    matrix = _sum_series(identity, generator, time * 0.5**squaring_counts, series)
    return matmul(start, lax.scan(step, matrix, jnp.arange(0.0, series.squarings))[0])


def transition_matrix(generator: ArrayLike, time: ArrayLike, series: Series = FULL) -> Array:
    """Return P(t) = exp(tQ) as [..., from-state, to-state]. Leading axes of both broadcast.

    The diagonal of Q may be left at zero. The result is NaN for any other diagonal that does not make
    the rows sum to zero, for a negative time, and where rate x time exceeds `series.max_rate_time`.

    >>> p = transition_matrix(jnp.array([[-1.0, 1.0], [0.0, 0.0]]), 2.0)
    >>> round(float(p[0, 0]), 6)
    0.135335
    """
    generator = complete_generator(generator)
    time = as_float64(time)
    state_count = generator.shape[-1]
    batch = jnp.broadcast_shapes(generator.shape[:-2], time.shape)
    stack = jnp.moveaxis(
        jnp.broadcast_to(generator, (*batch, state_count, state_count)).reshape(-1, state_count, state_count),
        0,
        2,
    )
    identity = jnp.broadcast_to(jnp.eye(state_count)[..., None], stack.shape)
    times = jnp.broadcast_to(time, batch).ravel()
    matrices = mask_invalid(
        propagate_vectors(identity, stack, times, series), is_in_range(stack, times, series)
    )
    return jnp.moveaxis(matrices, 2, 0).reshape(*batch, state_count, state_count)
