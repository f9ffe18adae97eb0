"""Ocaña-Riola's (2002) partition of time, for one replicate without covariates.

Every recorded time, counted from its subject's entry, cuts the time axis. Pass the rows of
`partition` to `fit.fit_intensities`: with an ordinary series for the partition likelihood, or with
`APPROXIMATE`, which puts I + uQ for exp(uQ), for the approximate one.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarkov.core.likelihoods.rows import Rows
from jaxmarkov.core.likelihoods.tiles import Kind
from jaxmarkov.core.linalg.series import LINEAR
from jaxmarkov.core.precision import as_float64

APPROXIMATE = LINEAR
# Past this `coarseness`, the approximate estimates of the large rates are over 2.5% too low.
SAFE_COARSENESS = 0.05


class Partition(NamedTuple):
    """Counts on the partition. Tied times leave intervals of length 0, with zero counts."""

    rows: Rows
    interval: Array  # [row]: the interval that each of `rows` counts in
    lengths: Array  # [interval]
    counts: Array  # [interval, from-state, to-state]


def partition(
    origin: Array, destination: Array, start: Array, end: Array, weight: Array, state_count: int
) -> Partition:
    """Count subjects' sojourns on the partition. A jump falls in the interval that ends at it."""
    start = as_float64(start)
    end = as_float64(end)
    weight = as_float64(weight)
    cut_times = jnp.concatenate([jnp.zeros(1), jnp.sort(jnp.where(weight > 0, end, 0.0))])
    lengths = jnp.diff(cut_times)
    interval_count = len(end)
    first_interval = jnp.searchsorted(cut_times, start)
    last_interval = jnp.maximum(jnp.searchsorted(cut_times, end) - 1, 0)
    has_transition = origin != destination
    at_risk_changes = (
        jnp.zeros((interval_count + 1, state_count))
        .at[first_interval, origin]
        .add(weight)
        .at[last_interval + ~has_transition, origin]
        .add(-weight)
    )
    stayer_counts = jnp.cumsum(at_risk_changes, axis=0)[:-1]
    stayer_counts = jnp.where(
        (stayer_counts > 1e-12 * weight.sum()) & (lengths > 0)[:, None], stayer_counts, 0.0
    )
    counts = (
        (stayer_counts[..., None] * jnp.eye(state_count)[None])
        .at[last_interval, origin, destination]
        .add(weight * has_transition)
    )
    diagonal_states = jnp.tile(jnp.arange(state_count), interval_count)
    rows = Rows(
        origin=jnp.concatenate([diagonal_states, origin]),
        destination=jnp.concatenate([diagonal_states, destination]),
        time=jnp.concatenate([jnp.repeat(lengths, state_count), lengths[last_interval]]),
        kind=jnp.full(interval_count * (state_count + 1), Kind.PANEL.value),
        weight=jnp.concatenate([stayer_counts.ravel(), weight * has_transition]),
    )
    interval = jnp.concatenate([jnp.repeat(jnp.arange(interval_count), state_count), last_interval])
    return Partition(rows=rows, interval=interval, lengths=lengths, counts=counts)


def initial_estimate(
    origin: Array, destination: Array, time: Array, proportion: Array, interval_count: Array, state_count: int
) -> Array:
    """Return the paper's starting rates [from, to]: the mean over intervals of n_ijk / (n_i.k u_k).

    Rows give n_ijk / n_i.k as `proportion`. Short intervals dominate the mean, so it is a poor start.
    """
    rates = jnp.where(
        (origin != destination) & (proportion > 0), proportion / jnp.where(time > 0, time, 1.0), 0.0
    )
    return jnp.zeros((state_count, state_count)).at[origin, destination].add(rates) / interval_count


def coarseness(origin: Array, time: Array, weight: Array, exit_rate: Array, state_count: int) -> Array:
    """Return h, the largest over states of (exit rate x length), averaged over time at risk.

    The approximate estimate of a large rate falls short of the partition one by about h / 2.
    """
    at_risk = jax.nn.one_hot(origin, state_count).T * (weight * time)[None]
    return jnp.max(at_risk @ (exit_rate * time) / jnp.maximum(at_risk.sum(axis=1), 1e-300))
