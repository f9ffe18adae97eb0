"""From a root or a logarithm with negative entries to a valid transition matrix or generator."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmarkov.core.linalg.batch_last import max_unrolled
from jaxmarkov.core.precision import as_float64


def _compute_threshold(rows: Array, rank: Array, target: float) -> Array:
    """Return the amount [row, 1, ...] to take from each entry so that those left positive sum to `target`.

    It is the largest such amount over the sets made of an entry and all that rank above it.
    """
    pairs = [(rank[:, j, None] >= rank, rows[:, j, None]) for j in range(rows.shape[1])]
    sums = sum((jnp.where(above, entry, 0.0) for above, entry in pairs), jnp.array(-target))
    return max_unrolled(sums / sum(jnp.where(above, 1.0, 0.0) for above, _ in pairs), 1)[:, None]


def nearest_stochastic(matrix: ArrayLike, allowed: ArrayLike = True) -> Array:
    """Return the nearest probability vector to each row of [state, state, ...], zero where not allowed.

    >>> nearest_stochastic(jnp.array([[1.25, -0.25], [0.25, 0.25]])).tolist()
    [[1.0, 0.0], [0.5, 0.5]]
    """
    rows = jnp.where(allowed, as_float64(matrix), -1e30)
    return jnp.maximum(rows - _compute_threshold(rows, rows, 1.0), 0.0)


def _clip_to_generator(rates: Array) -> Array:
    eye = jnp.eye(len(rates))
    jumps = jnp.maximum(rates, 0.0) * (1 - eye)
    return jumps - eye * jumps.sum(axis=1, keepdims=True)


def diagonal_adjustment(logarithm: ArrayLike) -> Array:
    """DA: set negative rates to zero, and reset the diagonal."""
    return _clip_to_generator(as_float64(logarithm))


def weighted_adjustment(logarithm: ArrayLike) -> Array:
    """WA: set negative rates to zero, and shrink the row's other rates to keep its diagonal."""
    logarithm = as_float64(logarithm)
    valid = _clip_to_generator(logarithm)
    exit_rates = -jnp.diag(valid)
    target = jnp.maximum(-jnp.diag(logarithm), 0.0)
    return valid * (target / jnp.where(exit_rates > 0, exit_rates, 1.0))[:, None]


def nearest_generator(logarithm: ArrayLike) -> Array:
    """QO: project each row on the valid rows of a generator."""
    rows = as_float64(logarithm)
    return _clip_to_generator(
        rows - _compute_threshold(rows, jnp.where(jnp.eye(len(rows), dtype=bool), jnp.inf, rows), 0.0)
    )
