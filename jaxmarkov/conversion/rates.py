"""Maximum-likelihood intensities from count matrices, by `maximize_batch` from an EM start.

Many rates have their maximum at zero, which Newton steps on the log scale approach slowly. EM
iterations are cheaper and identify those rates first.
"""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarkov.core.fit import plain_model
from jaxmarkov.core.likelihoods.counts import Counts
from jaxmarkov.core.linalg.series import FULL, SHARED_PATTERN_SCHEDULE, Series, select_series
from jaxmarkov.core.optimize import em, newton
from jaxmarkov.core.optimize.batch import maximize_batch
from jaxmarkov.core.status import Status
from jaxmarkov.runtime.batching import map_batches, next_power_of_two
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.runtime.kernels import Kernel

_EM_ITERATIONS = 60
# EM needs a series without squaring. The longest of these covers a rate x time of 23.
_EM_SCHEDULE = SHARED_PATTERN_SCHEDULE[:4]
_NEWTON_SCHEDULE = (*_EM_SCHEDULE, FULL)
# Padding is skipped, so on a CPU one fit and its bootstrap share a compiled program.
_MIN_BATCH_SIZE = 8


@Kernel
def _run_em(
    start: Array, counts: Array, uniformization_rate: Array, *, series: Series
) -> tuple[Array, Array]:
    data = em.Counts(counts[..., None, None], uniformization_rate[None, None])
    evaluate = functools.partial(em.compute_poisson_loglik_and_gradient, series=series)
    jump_matrix = em.run_em(start[..., None], data, _EM_ITERATIONS, evaluate).matrix
    return jump_matrix[..., 0], em.apply_em_step(jump_matrix, data, evaluate)[0][..., 0]


@Kernel
def _maximize(
    starts: Array, pairs: Array, counts: Array, tolerances: Array, *, series: Series, batch_size: int
) -> tuple[Array, Array]:
    model = plain_model(pairs, counts.shape[-1])

    def build_evaluator(table: Array) -> newton.Evaluator:
        data = Counts(weight=table[..., None], interval=jnp.ones(()), design=jnp.ones((1, 1)))
        return data.build_evaluator(model, series)

    states = maximize_batch(build_evaluator, counts, starts, tolerances, batch_size=batch_size)
    return states.parameters, states.status


def _compute_start(counts: np.ndarray, guess: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    """Return rates x time near the maximum, positive exactly where `allowed`."""
    rate = np.clip(-1.8 * np.diag(guess).min(), 1e-6, _EM_SCHEDULE[-1].max_rate_time)
    identity = np.eye(len(guess))
    start = em.smooth_matrix(identity + guess / rate, allowed | (identity > 0), 0.003)
    series = select_series(_EM_SCHEDULE, rate) or _EM_SCHEDULE[-1]
    jump_matrix, next_matrix = _run_em(start, counts, rate, series=series)
    # A rate that still decreases after the others have converged tends to zero.
    is_stable = next_matrix >= 0.9995 * jump_matrix
    return np.maximum(np.where(is_stable, rate * jump_matrix, 0.0), 1e-14) * allowed


def fit_rates(
    counts: np.ndarray, guess: np.ndarray, allowed: np.ndarray, tolerance: float = 0.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return generators x time [table, from, to], and whether each is a verified maximum.

    Args:
        counts: Transition counts [table, from, to] over one interval.
        guess: An approximate generator x time.
        allowed: The transitions [from, to] that may have a positive rate.
        tolerance: The log-likelihood that may remain to be gained, if above its rounding error.
    """
    if not allowed.any():
        return np.zeros(counts.shape), np.ones(len(counts), bool)
    pairs = np.argwhere(allowed)
    totals = counts.sum(axis=(1, 2))
    tolerances = np.maximum(tolerance, newton.compute_default_tolerance(totals))
    profile = get_device_profile()
    batch_size = min(next_power_of_two(len(counts), _MIN_BATCH_SIZE), _MIN_BATCH_SIZE * profile.batch_factor)

    def fit_batch(indices: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        tables = counts[indices]
        starts = np.array([_compute_start(table, guess, allowed) for table in tables[:count]])
        rates = starts[indices - indices[0]]
        status = np.where(np.arange(batch_size) < count, Status.OUT_OF_REACH, Status.NO_DATA)
        for series in _NEWTON_SCHEDULE:
            is_pending = status == Status.OUT_OF_REACH
            if series is not _NEWTON_SCHEDULE[-1]:
                is_pending &= rates.sum(axis=2).max(axis=1) < series.max_rate_time
            if not is_pending.any():
                continue
            log_rates, new_status = _maximize(
                np.log(rates[:, allowed]),
                pairs,
                tables,
                tolerances[indices] * is_pending,
                series=series,
                batch_size=min(batch_size, profile.vector_factor),
            )
            rates[:, allowed] = np.where(is_pending[:, None], np.exp(log_rates), rates[:, allowed])
            status = np.where(is_pending, new_status, status)
        return rates, status == Status.OK

    rates, is_converged = map_batches(fit_batch, len(counts), batch_size)
    rates[rates * totals[:, None, None] < 1e-7] = 0  # on the boundary
    return rates - np.eye(len(allowed)) * rates.sum(axis=2, keepdims=True), is_converged
