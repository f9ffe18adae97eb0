"""Transition counts and their row proportions."""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmarkov.core.precision import as_float64


def count_pairs(origin: ArrayLike, destination: ArrayLike, states: int, weight: ArrayLike = 1.0) -> Array:
    """Return the weight [from-state, to-state] of pairs of states. A state out of range is missing."""
    origin = jnp.asarray(origin).astype(jnp.int32)
    destination = jnp.asarray(destination).astype(jnp.int32)
    is_observed = (jnp.minimum(origin, destination) >= 0) & (jnp.maximum(origin, destination) < states)
    cell = jnp.where(is_observed, origin * states + destination, states**2).astype(jnp.uint32)
    weight = as_float64(weight)
    sums = jnp.zeros(states**2 + 1, weight.dtype).at[cell].add(weight, mode="promise_in_bounds")
    return sums[:-1].reshape(states, states)


def count_transitions(paths: ArrayLike, states: int, lag: int = 1) -> Array:
    """Return counts [from-state, to-state] of states `lag` apart in paths [..., visit]. -1 marks a gap.

    >>> count_transitions(jnp.array([[0, 0, 1], [1, -1, 0]]), states=2).tolist()
    [[1.0, 1.0], [0.0, 0.0]]
    """
    paths = jnp.asarray(paths)
    return count_pairs(paths[..., :-lag], paths[..., lag:], states)


def row_proportions(counts: ArrayLike, empty: ArrayLike | None = None) -> Array:
    """Return each row of counts over its total: the maximum-likelihood transition matrix.

    A row without counts is taken from `empty`, by default the identity, which makes the state absorbing.
    """
    counts = as_float64(counts)
    totals = counts.sum(axis=-1, keepdims=True)
    default = jnp.eye(counts.shape[-1]) if empty is None else as_float64(empty)
    return jnp.where(
        totals > 0, counts / jnp.where(totals > 0, totals, 1.0), jnp.broadcast_to(default, counts.shape)
    )
