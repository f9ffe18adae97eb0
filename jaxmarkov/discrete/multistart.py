"""The search for the maximum when transitions span several cycles, for a batch of count tables."""

import itertools

import numpy as np

from jaxmarkov.core.optimize import em
from jaxmarkov.discrete.kernels import Candidates, EMSearch, run_newton
from jaxmarkov.discrete.model import CountBatch
from jaxmarkov.discrete.root_branches import enumerate_root_branches

_ROOT_COUNT = 4
# The iterations of a start, for one gap. Fewer, or keeping a fixed number of starts, misses some maxima.
_START_ITERATIONS = 300
# The iterations after which starts are compared, and those that `_select_promising` rejects are stopped.
_CHECKPOINTS = (8, 12, 16, 24, 32, 48, 64, 96, 128, 192)
# A start continues if this many iterations at its latest gain would bring it within `_LOGLIK_MARGIN` of
# the best. With 300, starts that were passing a saddle point were stopped in 3 of 880 tables.
_EXTRAPOLATED_ITERATIONS = 1000
_LOGLIK_MARGIN = 0.1
# Until this iteration only duplicates are stopped.
_MIN_ITERATIONS = 24
# The most distinct candidates that then continue.
_FINAL_COUNT = 4
# Candidates whose entries differ by less than these are duplicates: during the search, and at its end.
_MIN_SEARCH_SEPARATION = 0.02
_MIN_SEPARATION = 1e-3
# Maxima within this log-likelihood are tied.
_TIE_TOLERANCE = 1e-6
# A Newton step costs the sixth power of the number of states. Above the first limit, it is taken
# only where EM does not converge.
_MAX_VERIFIED_STATES = 10
_MAX_NEWTON_STATES = 20


def _select_distinct(
    matrices: np.ndarray, priorities: np.ndarray, max_count: int, separation: float
) -> np.ndarray:
    """Return the mask [replicate, candidate] of up to `max_count` distinct matrices, by `priorities`.

    A candidate with priority -inf is never selected, and the earlier one wins a tie.
    """
    replicates = np.arange(len(matrices))
    is_selected = np.zeros(priorities.shape, bool)
    for _ in range(max_count):
        best = priorities.argmax(axis=1)
        is_available = priorities[replicates, best] > -np.inf
        if not is_available.any():
            break
        is_selected[replicates, best] |= is_available
        distances = np.abs(matrices - matrices[replicates, best, None]).max(axis=(2, 3))
        priorities = np.where(distances > separation, priorities, -np.inf)
    return is_selected


def _assign_candidates(candidates: Candidates, mask: np.ndarray, updates: Candidates) -> None:
    for values, new_values in zip(candidates, updates, strict=True):
        values[mask] = new_values


def _remove_small_entries(matrices: np.ndarray, data: CountBatch) -> np.ndarray:
    """Set to 0 the entries of `matrices` [replicate, from, to] with under 1e-6 expected transitions."""
    threshold = np.minimum(1e-6 / np.maximum(data.count_cycles(), 1), 1e-9)[:, None, None]
    return em.smooth_matrix(np.where(matrices < threshold, 0.0, matrices), data.allowed, 0.0)


def maximize_locally(starts: np.ndarray, data: CountBatch, *, verify: bool = False) -> Candidates:
    """Maximise from one start for each replicate: by EM, then by Newton's method where EM does not converge.

    With `verify`, only Newton's method is used, which checks the curvature at the maximum.
    """
    if verify:
        result = run_newton(starts, data)
    else:
        result = EMSearch(starts, data, np.arange(len(starts))).advance(em.MAX_ITERATIONS)
        is_pending = ~result.converged & np.isfinite(result.loglik)
        if is_pending.any() and starts.shape[-1] <= _MAX_NEWTON_STATES:
            updates = run_newton(result.matrix[is_pending], data.select(is_pending))
            _assign_candidates(result, is_pending, updates)
    return result._replace(matrix=_remove_small_entries(result.matrix, data))


def _select_promising(current: Candidates, gains: np.ndarray | float, is_retained: np.ndarray) -> np.ndarray:
    """Return the mask [replicate, start] of those that can reach the best and duplicate no better start.

    `gains` are the log-likelihood that each start may still gain. Only `is_retained` ones are compared.
    """
    logliks = current.loglik
    entries = current.matrix.reshape(*logliks.shape, -1)
    norms = (entries**2).sum(axis=2)
    is_near = norms[:, :, None] + norms[:, None] - 2 * entries @ entries.mT < _MIN_SEARCH_SEPARATION**2
    ranks = np.argsort(np.argsort(-logliks, kind="stable"))
    is_duplicate = (is_near & is_retained[:, None] & (ranks[:, None] < ranks[:, :, None])).any(axis=2)
    is_dominated = logliks + gains < logliks.max(axis=1, keepdims=True) - _LOGLIK_MARGIN
    return np.asarray(is_retained & ~is_duplicate & ~is_dominated)


def _screen_starts(data: CountBatch) -> Candidates:
    """Return the candidates [replicate, start, ...] after EM from every start."""
    replicates = np.arange(len(data.counts))
    identity = np.eye(data.allowed.shape[-1])
    modal_gaps = data.counts.sum(axis=(2, 3)).argmax(axis=1)
    proportions = em.smooth_matrix(data.counts[replicates, modal_gaps] + 1e-9 * identity, identity >= 0, 0.0)
    roots = np.empty((len(replicates), _ROOT_COUNT, *identity.shape))
    for gap in np.unique(modal_gaps):
        mask = modal_gaps == gap
        roots[mask] = enumerate_root_branches(proportions[mask], data.cycles[gap], _ROOT_COUNT)
    starts = em.generate_starts(roots, data.counts, data.cycles, data.allowed)
    gap_counts = data.counts.any(axis=(2, 3)).sum(axis=1)
    limits = np.maximum(_START_ITERATIONS // gap_counts**0.5, em.SCREENING_ITERATIONS)
    search = EMSearch(starts.reshape(-1, *identity.shape), data, replicates.repeat(em.START_COUNT))
    is_retained = np.ones(starts.shape[:2], bool)

    def advance_retained(iteration: int) -> Candidates:
        result = search.advance((np.minimum(limits, iteration)[:, None] * is_retained).ravel())
        return Candidates(*(values.reshape(*starts.shape[:2], *values.shape[1:]) for values in result))

    previous = advance_retained(_CHECKPOINTS[0])
    for first, last in itertools.pairwise(_CHECKPOINTS):
        current = advance_retained(last)
        with np.errstate(invalid="ignore"):  # the log-likelihood of an impossible start is -inf
            gains = (current.loglik - previous.loglik) * (_EXTRAPOLATED_ITERATIONS / (last - first))
            is_retained &= _select_promising(
                current, np.inf if last < _MIN_ITERATIONS else gains, is_retained
            )
        previous = current
    return advance_retained(_START_ITERATIONS)


def run_multistart(data: CountBatch) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Run EM from every start, then maximise from the best distinct results.

    Returns the matrices [replicate, candidate, from, to] by decreasing trace, the mask [replicate,
    candidate] of the distinct maxima with the highest likelihood, and convergence [replicate].
    """
    candidates = _screen_starts(data)
    matrices, logliks, converged = candidates

    is_close = logliks >= logliks.max(axis=1, keepdims=True) - np.where(converged, 1e-3, 0.1)
    priorities = np.where(is_close, logliks.round(6), -np.inf)
    is_selected = _select_distinct(matrices, priorities, _FINAL_COUNT, _MIN_SEARCH_SEPARATION)
    logliks[~is_selected] = -np.inf
    if is_selected.any():
        selected = data.select(np.nonzero(is_selected)[0])
        starts = em.smooth_matrix(matrices[is_selected], selected.allowed, 1e-12)
        verify = matrices.shape[-1] <= _MAX_VERIFIED_STATES
        _assign_candidates(candidates, is_selected, maximize_locally(starts, selected, verify=verify))

    tolerances = _TIE_TOLERANCE + 1e-11 * data.counts.sum(axis=(1, 2, 3))
    is_tied = is_selected & (logliks >= (logliks.max(axis=1) - tolerances)[:, None])
    traces = np.where(is_tied, np.trace(matrices, axis1=2, axis2=3).round(9), -np.inf)
    order = np.arange(len(traces))[:, None], np.argsort(-traces, kind="stable")[:, :_FINAL_COUNT]
    is_maximum = _select_distinct(matrices[order], traces[order], _FINAL_COUNT, _MIN_SEPARATION)
    return matrices[order], is_maximum, (is_tied & converged).any(axis=1)


def refit_from_estimate(estimate: np.ndarray, data: CountBatch) -> Candidates:
    """Maximise each replicate's likelihood from `estimate` [from, to], smoothed so that zeros can change."""
    return maximize_locally(em.smooth_matrix(estimate, data.allowed, 1e-3 / data.cycles.max()), data)
