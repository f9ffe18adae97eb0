"""Bootstrap intervals that allow for parameters on the boundary.

No resample contains a transition that the data lack, so percentiles treat its probability as known.
Each such parameter is varied, alone, until the log-likelihood has fallen by -log((1 - level) / 2).
For a zero count that is the exact binomial or Poisson upper limit. The log-likelihood is about linear
in these parameters, so the extreme of any quantity over all of them is at one of those points.
"""

import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from jaxmarkov.discrete.model import CountModel
from jaxmarkov.models.chain import matrix_power

# Rate x interval above which an interval is too long to measure a rate.
MAX_MEASURABLE_RATE = 10.0


def widen_interval(
    estimate: np.ndarray, lower: np.ndarray, upper: np.ndarray, alternatives: Iterable[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Add the largest deviation of `alternatives` from `estimate` to each side, in quadrature."""
    minimum = maximum = estimate
    for alternative in alternatives:
        minimum = np.minimum(minimum, alternative)
        maximum = np.maximum(maximum, alternative)
    return (
        np.where(minimum < estimate, estimate - np.hypot(estimate - lower, estimate - minimum), lower),
        np.where(maximum > estimate, estimate + np.hypot(upper - estimate, maximum - estimate), upper),
    )


def _compute_loglik(counts: np.ndarray, probabilities: np.ndarray) -> float:
    return float(counts[counts > 0] @ np.log(np.maximum(probabilities[counts > 0], 1e-300)))


def compute_chain_loglik(matrix: np.ndarray, counts: np.ndarray, cycles: np.ndarray) -> float:
    """Return Σ `counts` x log(`matrix`^`cycles`), for counts [gap, from, to]."""
    return _compute_loglik(counts, np.array([matrix_power(matrix, gap) for gap in cycles]))


def _find_limit(
    start: np.ndarray, direction: np.ndarray, compute_loglik: Callable[[np.ndarray], float], level: float
) -> np.ndarray:
    """Return the point from `start` to `start + direction` at which the log-likelihood reaches its limit."""
    from scipy.optimize import brentq

    threshold = compute_loglik(start) + np.log((1 - level) / 2)

    def compute_excess(log_step: float) -> float:
        return compute_loglik(start + np.exp(log_step) * direction) - threshold

    log_step = 0.0 if compute_excess(0.0) >= 0 else brentq(compute_excess, -60, 0, xtol=1e-7)
    return start + np.exp(log_step) * direction


def generate_chain_limits(model: CountModel, matrix: np.ndarray, level: float) -> Iterator[np.ndarray]:
    """Yield `matrix` with each allowed entry that is 0, in turn, at its upper limit."""
    data = model.build_batch()
    row_totals = data.counts.sum(axis=(0, 1, 3))
    identity = np.eye(len(matrix))
    compute_loglik = functools.partial(compute_chain_loglik, counts=data.counts[0], cycles=data.cycles)
    for origin, destination in np.argwhere(model.allowed & (matrix == 0)):
        direction = np.outer(identity[origin], identity[destination] - matrix[origin])
        if model.is_one_cycle:
            yield matrix - np.expm1(np.log((1 - level) / 2) / row_totals[origin]) * direction
        else:
            yield _find_limit(matrix, direction, compute_loglik, level)


def generate_rate_limits(
    counts: np.ndarray, rates: np.ndarray, allowed: np.ndarray, level: float
) -> Iterator[np.ndarray]:
    """Yield `rates` (intensity x interval) with each parameter on the boundary, in turn, at its limit."""
    from scipy.linalg import expm

    identity = np.eye(len(rates))
    find_limit = functools.partial(
        _find_limit, rates, compute_loglik=lambda trial: _compute_loglik(counts, expm(trial)), level=level
    )
    # A rate that accounts for under 0.01 expected transitions is 0 to the precision of the refits.
    is_zero = rates * counts.sum(axis=1, keepdims=True) < 0.01
    for origin, destination in np.argwhere(allowed & (is_zero | (counts == 0))):
        direction = np.outer(identity[origin], identity[destination] - identity[origin])
        yield find_limit(10 * MAX_MEASURABLE_RATE * direction)
    # If every subject leaves a state, the data give only a lower limit for its exit rate.
    is_always_left = (np.diag(counts) == 0) | (np.diag(rates) < -MAX_MEASURABLE_RATE)
    for origin in np.flatnonzero(is_always_left & (np.diag(rates) < 0)):
        direction = np.outer(identity[origin], rates[origin])
        yield find_limit(-direction)
        yield find_limit(10 * MAX_MEASURABLE_RATE * direction)
