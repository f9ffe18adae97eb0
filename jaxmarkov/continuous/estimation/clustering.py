"""Provisional states of rows with outcomes, from which a hidden Markov model takes its starting values."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.families import get_support
from jaxmarkov.data.histories import PANEL

_MAX_SCORE = 4.0  # in standard deviations, so that an outlier forms no cluster
_EM_STEPS = 12
_SAMPLE_SIZE = 2_000
_MIN_VARIANCE = 0.05  # of a cluster, relative to that of all scores
_MAX_PERMUTATIONS = 720
_MAX_ASSIGNMENTS = 6  # for one clustering
_INDIRECT_COST = 0.2  # of a pair of rows that needs several jumps, where an impossible pair costs 1


class Assignments(NamedTuple):
    """Probabilities [row, state] of the rows' states, one array for each way to label the clusters."""

    plausible: list[np.ndarray]  # in increasing order of conflict with the model
    others: list[np.ndarray]


def _standardize(values: np.ndarray) -> np.ndarray:
    """Return `values` with mean 0 and variance 1, after clipping outliers. NaN becomes 0."""
    recorded = values[~np.isnan(values)]
    lower, upper = np.quantile(recorded, [0.01, 0.99])
    clipped = values.clip(lower, upper) if lower < upper else values
    recorded = clipped[~np.isnan(values)]
    return np.nan_to_num((clipped - recorded.mean()) / (recorded.std() or 1.0)).clip(-_MAX_SCORE, _MAX_SCORE)


def _compute_scores(bound: BoundModel) -> np.ndarray:
    """Return the principal components [component, row] of the outcomes; NaN at a row without any."""
    outcomes = bound.records.outcomes
    groups = {group.outcome_index: group for group in bound.outcome_groups}
    columns = np.array(
        [
            _standardize(get_support(groups[index].family).symmetrize(values))
            for index, values in enumerate(outcomes)
        ]
    )
    for index, group in groups.items():  # a covariate's effect is not a difference between states
        if (covariates := bound.row_covariates.get(group.location_predictor)) is not None:
            is_recorded = ~np.isnan(outcomes[index])
            design = covariates.build_design(bound.records.take(is_recorded)).T
            columns[index, is_recorded] -= design @ np.linalg.lstsq(design, columns[index, is_recorded])[0]
    loadings = np.linalg.eigh(columns @ columns.T)[1][:, ::-1]
    loadings *= np.where(loadings[0] < 0, -1, 1)
    return np.where(np.isnan(outcomes).all(axis=0), np.nan, loadings.T @ columns)


def _cluster_scores(scores: np.ndarray, cluster_count: int) -> np.ndarray:
    """Return P(cluster | score) as [row, cluster], for a normal mixture with increasing means."""
    is_recorded = ~np.isnan(scores)
    standardized = _standardize(scores)
    sample = standardized[is_recorded][:: 1 + is_recorded.sum() // _SAMPLE_SIZE]
    positions = (np.arange(cluster_count) + 0.5) / cluster_count
    # The second term separates quantiles that are tied, as those of a binary outcome are.
    means = 0.7 * np.quantile(sample, positions) + (positions - 0.5)
    proportions = np.full(cluster_count, 1 / cluster_count)
    variance = 0.5 / cluster_count
    min_variance = 0.5 if len(np.unique(sample)) <= cluster_count else _MIN_VARIANCE / cluster_count

    def compute_memberships(values: np.ndarray) -> np.ndarray:
        logits = -0.5 * (values - means[:, None]) ** 2 / variance
        joint = proportions[:, None] * np.exp(logits - logits.max(axis=0)) + 1e-6
        memberships: np.ndarray = joint / joint.sum(axis=0)
        return memberships

    for _ in range(_EM_STEPS):
        memberships = compute_memberships(sample)
        totals = memberships.sum(axis=1)
        means = memberships @ sample / totals
        proportions = (totals / len(sample)).clip(0.05)
        variance = max(
            float((memberships * (sample - means[:, None]) ** 2).sum()) / len(sample), min_variance
        )
    return np.where(is_recorded, compute_memberships(standardized), proportions[:, None]).T[
        :, np.argsort(means)
    ]


def _list_permutations(count: int) -> list[tuple[int, ...]]:
    """Return orders of `count` clusters, the increasing one first. Beyond a limit, it and its reverse."""
    if math.factorial(count) <= _MAX_PERMUTATIONS:
        return list(itertools.permutations(range(count)))
    return [tuple(range(count)), tuple(reversed(range(count)))]


def _label_clusters(bound: BoundModel, memberships: np.ndarray) -> Assignments:
    """Assign clusters to the states of `emissions`, in the orders that contradict the model least."""
    space = bound.space
    records = bound.records
    assert space.initial_mask is not None
    listed = np.flatnonzero(np.isin(space.states, list(bound.spec.emissions)))
    allowed = space.code_to_state_mask[records.code]
    prior = np.ones(allowed.shape)
    prior[:, listed] = memberships
    is_clustered = (allowed[:, listed].sum(axis=1) > 1)[:, None]
    provisional = allowed * np.where(is_clustered, prior, 1.0)
    provisional /= provisional.sum(axis=1, keepdims=True)
    clustered = provisional * is_clustered
    # The parts of `provisional` that a labelling permutes, then those that it does not.
    parts = np.hstack([clustered, provisional - clustered])
    pair_counts = (parts[:-1] * ~records.first[1:, None]).T @ parts[1:]
    first_counts = clustered[records.first].sum(axis=0)
    filled_counts = (allowed[:, listed] * ~is_clustered).T @ memberships  # [listed state, cluster]
    is_adjacent = space.compute_possible_intervals(single_jump=True)[PANEL]
    is_reachable = space.compute_possible_intervals(single_jump=False)[PANEL]
    pair_costs = np.where(is_reachable, _INDIRECT_COST * ~is_adjacent, 1.0)
    is_never_initial = ~space.initial_mask
    state_count = len(space.states)

    def expand_order(order: tuple[int, ...]) -> np.ndarray:
        """Return the column of `provisional` that each state takes."""
        columns = np.arange(state_count)
        columns[listed] = listed[list(order)]
        return columns

    def compute_cost(order: tuple[int, ...]) -> float:
        columns = expand_order(order)
        identity = np.eye(state_count)
        labelling = np.hstack([identity[columns], identity])
        cost = (labelling @ pair_counts @ labelling.T * pair_costs).sum()
        cost += first_counts[columns] @ is_never_initial
        return round(float(cost + filled_counts.sum() - np.trace(filled_counts[:, order])), 6)

    costs = {order: compute_cost(order) for order in _list_permutations(len(listed))}
    orders = sorted(costs, key=costs.__getitem__)[:_MAX_ASSIGNMENTS]
    limit = costs[orders[0]] + 5 * math.sqrt(costs[orders[0]] + 4)
    assignments = Assignments(plausible=[], others=[])
    for order in orders:
        weights = allowed * np.where(is_clustered, prior[:, expand_order(order)], 1.0)
        target = assignments.plausible if costs[order] <= limit else assignments.others
        target.append(weights / weights.sum(axis=1, keepdims=True))
    return assignments


def assign_states(bound: BoundModel, is_exhaustive: bool = False) -> Assignments:
    """Cluster the rows by the first principal component of their outcomes, and label the clusters.

    With `is_exhaustive`, `others` also has clusters by distance from the median, for states that differ
    in spread alone, and clusters by the second component.
    """
    cluster_count = len(bound.spec.emissions)
    scores = _compute_scores(bound)
    assignments = _label_clusters(bound, _cluster_scores(scores[0], cluster_count))
    if is_exhaustive:
        for values in (np.sqrt(np.abs(scores[0] - np.nanmedian(scores[0]))), *scores[1:2]):
            further = _label_clusters(bound, _cluster_scores(values, cluster_count))
            assignments.others.extend([*further.plausible, *further.others][:2])
    return assignments
