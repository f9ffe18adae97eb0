"""The expected numbers of subjects in each state, for a batch of coefficient vectors.

The follow-up that an absorbed subject would have had is unknown, and the expected numbers do not use it.
A subject under observation adds the distribution of its last observed state, given its entry state and
that it is not absorbed. Each subject adds to the absorbing states its cumulative hazard of absorption
over its actual follow-up. Both have the expectation of the observed numbers, however entry and
censoring depend on time and covariates.

Intermediate arrays have the rows or histories and the variants (coefficient vectors) as their last axes.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.estimation.interval_packing import pool_durations
from jaxmarkov.continuous.estimation.rate_packing import compute_segment_clock
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.segments import Records
from jaxmarkov.continuous.prediction import frailty, simulation
from jaxmarkov.continuous.prediction.hidden import compute_row_probabilities
from jaxmarkov.core.linalg.exponential import transition_matrix
from jaxmarkov.core.linalg.series import FULL, MATRIX_SCHEDULE, Series, select_series
from jaxmarkov.core.model.hazards import BaselineHazards
from jaxmarkov.core.model.intensities import build_generator, combine_log_rates
from jaxmarkov.core.precision import Values
from jaxmarkov.data.histories import HIDDEN_LABEL
from jaxmarkov.runtime.batching import map_batches, next_power_of_two
from jaxmarkov.runtime.kernels import Kernel


class Grid(NamedTuple):
    """The rows of a chunk, with a row at each requested time within follow-up. Arrays are [row]."""

    records: Records
    time_index: np.ndarray  # the first requested time at or after the row
    is_visit: np.ndarray  # the state is observed at the row
    is_exact: np.ndarray  # the interval that ends at the row is observed continuously
    is_absorbed: np.ndarray
    is_counted: np.ndarray  # the row is at a requested time, and not absorbed
    last_visit: np.ndarray  # the index of the latest visit's row


def find_terminal_states(bound: BoundModel) -> np.ndarray:
    """Mask the absorbing states whose entry is recorded. The others are counted as transient states are."""
    is_hidden = np.isin(bound.space.states, list(bound.spec.emissions))
    return bound.space.absorbing & (~is_hidden | simulation.find_entry_states(bound))


def find_hidden_codes(bound: BoundModel) -> np.ndarray:
    """Mask the code of an empty state cell under `emissions`."""
    return np.array([code == HIDDEN_LABEL for code in bound.space.codes])


@Kernel
def _exponentiate(log_rates: Values, lengths: Values, transition_basis: Values, *, series: Series) -> Values:
    return transition_matrix(
        build_generator(log_rates.T, transition_basis).transpose(2, 0, 1), lengths, series
    )


def normalize(values: np.ndarray, axis: int = 0) -> np.ndarray:
    """Divide `values` by their sums over `axis`. Zeros remain zeros."""
    normalized: np.ndarray = values / np.maximum(values.sum(axis=axis, keepdims=True), 1e-300)
    return normalized


def _compute_matrices(
    transition_basis: np.ndarray, log_rates: np.ndarray, lengths: np.ndarray, series: Series
) -> np.ndarray:
    """Return P [from, to, segment, variant], for `log_rates` [segment, variant, transition]."""
    segment_count, variant_count, transition_count = log_rates.shape
    state_count = transition_basis.shape[1]
    log_rates = log_rates.reshape(-1, transition_count)
    lengths = np.repeat(lengths, variant_count)

    def compute_batch(indices: np.ndarray, count: int) -> np.ndarray:
        return _exponentiate(log_rates[indices], lengths[indices], transition_basis, series=series)

    matrices = map_batches(compute_batch, len(lengths), next_power_of_two(8192 // state_count**2 + 1))
    return matrices.transpose(1, 2, 0).reshape(state_count, state_count, segment_count, variant_count)


def _compute_step_factors(bound: BoundModel, variants: np.ndarray) -> np.ndarray:
    """Return the log baseline hazards [segment, variant, transition], where two segments make a step."""
    assert bound.hazards is not None
    start, end = compute_segment_clock(bound, bound.segments)
    steps = np.array([start[::2].repeat(2), end[1::2].repeat(2), np.arange(len(start)) % 2])
    is_weibull = bound.hazards.is_latent_weibull
    zeros = np.zeros(len(is_weibull))
    baseline = BaselineHazards(
        is_weibull=is_weibull, offset=zeros, basis=np.eye(len(zeros)), log_centre=zeros
    )
    factors = [baseline.compute_node_log_factors(shapes, steps) for shapes in bound.get_shapes(variants)]
    return np.transpose(factors, (2, 0, 1))


def _expand_frailty(bound: BoundModel, variants: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each of `variants` at each node of the frailty, and the weights [node]."""
    if bound.frailty is None:
        return variants, np.ones(1)
    nodes, weights = frailty.select_nodes(bound, variants, is_unlimited=False)
    shifts = frailty.scale_nodes(bound, variants[:, None], nodes)
    return frailty.shift_intercepts(bound, variants[:, None], shifts).reshape(-1, variants.shape[1]), weights


def _sum_nodes(values: np.ndarray, node_count: int) -> np.ndarray:
    """Replace each of `values` [..., variant x node] by the sum over the nodes of its variant."""
    if node_count == 1:
        return values
    return (
        values.reshape(*values.shape[:-1], values.shape[-1] // node_count, node_count)
        .sum(axis=-1)
        .repeat(node_count, axis=-1)
    )


def _iterate_segments(
    bound: BoundModel, variants: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Yield the nth segment of all histories, for each n.

    Each item is the indices of the histories that remain among those of the previous item, their
    segment indices, and P [from, to, history, variant].
    """
    transition_basis = bound.space.latent.transition_basis
    pattern = bound.segments.pattern
    time = bound.segments.time
    log_rates = bound.compute_log_rates(variants).swapaxes(0, 1)
    partner = bound.segments.partner
    if bound.hazards is not None:
        log_rates = log_rates[pattern] + _compute_step_factors(bound, variants)
        pattern = np.arange(len(pattern))
        partner = pattern ^ 1
    log_rates = log_rates.clip(-600, 300)
    if partner is not None:
        log_rates = combine_log_rates(log_rates, log_rates[partner])
    max_rates = (np.exp(log_rates) @ transition_basis.sum(axis=2)).max(axis=(1, 2))
    series = select_series(MATRIX_SCHEDULE, 1.01 * (max_rates[pattern] * time).max(initial=0)) or FULL
    starts = np.searchsorted(bound.segments.row, np.flatnonzero(bound.records.first))
    counts = np.diff(starts, append=len(time))
    for step in range(counts.max()):
        remaining = np.flatnonzero(counts > step)
        starts = starts[remaining]
        counts = counts[remaining]
        segments = starts + step
        indices, patterns, lengths = pool_durations(pattern[segments], time[segments])
        matrices = _compute_matrices(transition_basis, log_rates[patterns], lengths, series)
        yield remaining, segments, np.ascontiguousarray(matrices).take(indices, axis=2)


def _compute_probabilities(
    bound: BoundModel, predictor: str, variants: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Return `compute_row_probabilities` as [..., row, variant], with one row if it has no covariates."""
    records = bound.records.take(rows if predictor in bound.row_covariates else rows[:1])
    values = [compute_row_probabilities(bound, predictor, variant, records) for variant in variants]
    return np.moveaxis(np.stack(values, axis=-1), 0, -2)


def _compute_misclassification(bound: BoundModel, variants: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return P(observed | true state) as [true, observed, row, variant]. The last two axes may broadcast."""
    identity = np.eye(len(bound.space.states))[..., None, None]
    if not bound.spec.misclassification:
        return identity
    matrices = _compute_probabilities(bound, "misclassification", variants, rows)
    return np.where(bound.records.is_misclassifiable[rows, None], matrices, identity)


def _compute_entry_distribution(bound: BoundModel, variants: np.ndarray) -> np.ndarray:
    """Return P(latent state | first row) as [latent state, history, variant]."""
    rows = np.flatnonzero(bound.records.first)
    weights = 1.0 * bound.space.code_to_state_mask[bound.records.code[rows]].T[..., None]
    if bound.space.is_hidden:
        weights = (_compute_misclassification(bound, variants, rows) * weights).sum(axis=1)
        weights = weights * _compute_probabilities(bound, "initial", variants, rows)
    entry_matrices = np.array([simulation.compute_entry_matrix(bound, variant) for variant in variants])
    distribution: np.ndarray = np.einsum("shv,vsl->lhv", normalize(weights), entry_matrices)
    return distribution


def sum_by_time(grid: Grid, time_count: int, current: np.ndarray, absorbed: np.ndarray) -> np.ndarray:
    """Sum [state, row, variant] to [variant, time, state]. `absorbed` accumulates over time."""
    variant_count = current.shape[2]
    cells = (grid.time_index[:, None] * variant_count + np.arange(variant_count)).ravel()

    def sum_rows(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
        cell_count = (time_count + 1) * variant_count
        sums = [np.bincount(cells, (state * weight[:, None]).ravel(), cell_count) for state in values]
        return np.reshape(sums, (len(values), -1, variant_count)).T[:, :-1]

    weight = grid.records.weight
    totals: np.ndarray = sum_rows(absorbed, weight).cumsum(axis=1) + sum_rows(
        current, weight * grid.is_counted
    )
    return totals


def count_nodes(bound: BoundModel, coefficients: np.ndarray) -> int:
    """Return the factor by which a frailty multiplies the variants."""
    return len(_expand_frailty(bound, coefficients[None])[1])


def count_under_follow_up(
    bound: BoundModel, grid: Grid, time_count: int, has_exact_entry: np.ndarray, variants: np.ndarray
) -> np.ndarray:
    """Return the expected numbers [variant, time, state]. `has_exact_entry` is a mask of states."""
    space = bound.space
    records = grid.records
    state_indices = space.latent.state_indices
    is_absorbing = find_terminal_states(bound)[:, None, None]
    variants, node_weights = _expand_frailty(bound, variants)
    sum_nodes = functools.partial(_sum_nodes, node_count=len(node_weights))
    recorded = normalize(1.0 * space.code_to_state_mask[records.code].T)
    current = np.repeat(recorded[..., None], len(variants), axis=2)
    absorbed = current * (records.first & grid.is_absorbed)[:, None]
    visit_rows = np.flatnonzero(grid.is_visit | records.first)
    emissions = _compute_misclassification(bound, variants, visit_rows)[state_indices].swapaxes(0, 1)
    # P(last observed state, true state | entry, no absorption observed) as [observed, latent, ...].
    entry_distribution = _compute_entry_distribution(bound, variants)
    joint = current[:, None, records.first] * entry_distribution
    is_hidden_code = find_hidden_codes(bound)
    is_hidden_entry = is_hidden_code[records.code[records.first]]
    joint[:, :, is_hidden_entry] = (
        space.latent.membership.T[..., None, None] * entry_distribution[:, is_hidden_entry]
    )
    current[:, records.first] = joint.sum(axis=1)
    joint *= np.resize(node_weights, len(variants))
    for remaining, segments, matrices in _iterate_segments(bound, variants):
        rows = bound.segments.row[segments]
        joint = np.einsum("orhv,rshv->oshv", joint.take(remaining, axis=2), matrices)
        is_timed = has_exact_entry[:, None] | (is_absorbing[..., 0] & grid.is_exact[rows])
        latent = joint.sum(axis=0)
        causes = normalize(
            np.einsum("lhv,ls->shv", sum_nodes(latent), space.latent.membership) * is_timed[..., None]
        )
        is_retained = ~is_timed[state_indices, :, None]
        survival = sum_nodes((latent * is_retained).sum(axis=0)).clip(1e-300, 1)
        absorbed[:, rows] -= np.log(survival) * causes
        scale = is_retained / survival
        joint *= scale
        at_visit = np.flatnonzero(grid.is_visit[rows] & bound.segments.last[segments])
        # Without misclassification, `emissions` has one row for all visits.
        emission = emissions.take(np.searchsorted(visit_rows, rows[at_visit]), axis=2, mode="clip")
        visit = emission * (latent * scale).take(at_visit, axis=1)
        observed = sum_nodes(visit.sum(axis=1))
        absorbed[:, rows[at_visit]] += observed * is_absorbing
        visit *= (~is_absorbing / (observed * ~is_absorbing).sum(axis=0).clip(1e-300))[:, None]
        joint[:, :, at_visit] = visit
        current[:, rows] = sum_nodes(joint.sum(axis=1))
    # A subject with a censoring code is in no observed count, so remove its expected contribution.
    state_count = len(space.states)
    for values, codes in (
        (current, records.code[grid.last_visit]),
        (absorbed, records.code * grid.is_absorbed),
    ):
        rows = np.flatnonzero((codes >= state_count) & ~is_hidden_code[codes])
        values[:, rows] -= normalize(values[:, rows] * space.code_to_state_mask[codes[rows]].T[..., None])
    first_nodes = np.s_[..., :: len(node_weights)]
    return sum_by_time(grid, time_count, current[first_nodes], absorbed[first_nodes])


def count_from_entry(bound: BoundModel, variants: np.ndarray) -> np.ndarray:
    """Return the sums of state probabilities [variant, time, state]. Each history has a row per time."""
    records = bound.records
    variants, node_weights = _expand_frailty(bound, variants)
    distribution = _compute_entry_distribution(bound, variants)
    latent_count, history_count, variant_count = distribution.shape
    values = np.zeros((latent_count, len(records.time), variant_count))
    for remaining, segments, matrices in _iterate_segments(bound, variants):
        distribution = np.einsum("rhv,rshv->shv", distribution.take(remaining, axis=1), matrices)
        values[:, bound.segments.row[segments]] = distribution
    values *= records.weight[:, None]
    sums = values.reshape(latent_count, history_count, -1, variant_count).sum(axis=1)
    counts: np.ndarray = sums.T[:, 1:] @ bound.space.latent.membership
    return np.tensordot(counts.reshape(-1, len(node_weights), *counts.shape[1:]), node_weights, (1, 0))
