"""Variances and score intervals for a batch of fitted transition matrices."""

from typing import NamedTuple

import numpy as np

from jaxmarkov.discrete.model import CountBatch, find_fixed_entries


class VarianceComponents(NamedTuple):
    """The variance of an entry at the value p is p(1 - p) / `row_totals` + `excess`."""

    row_totals: np.ndarray  # [replicate, from, 1]: one-cycle transitions, observed or expected
    excess: np.ndarray  # [replicate, from, to]: due to unobserved cycles; infinite if not identified
    variance: np.ndarray  # [replicate, from, to]: at the estimate
    covariance: np.ndarray | None  # [replicate, entry, entry], on request. Its diagonal is `variance`.


def compute_proportions(counts: np.ndarray, default: np.ndarray) -> np.ndarray:
    """Return `core.counts.row_proportions` without importing JAX."""
    totals = counts.sum(axis=-1, keepdims=True)
    return np.where(totals > 0, counts / np.maximum(totals, 1e-300), default)


def _invert_information(information: np.ndarray, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return factors F of the covariances F Fᵀ within `basis`, and whether each information is definite."""
    reduced = basis.mT @ information @ basis
    diagonal = np.arange(reduced.shape[-1])
    reduced[:, diagonal, diagonal] += ~basis.any(axis=1)
    scale = 1 / np.sqrt(np.maximum(reduced[:, diagonal, diagonal], 1e-30))[:, None]
    values, vectors = np.linalg.eigh(reduced * scale * scale.mT)
    # With this floor, an entry that varies along a null direction has a variance far above 1.
    factors = (basis * scale) @ vectors / np.sqrt(np.maximum(values, 1e-14))[:, None]
    return factors, (values > 1e-7).all(axis=1)


def _compute_covariance_factors(matrices: np.ndarray, data: CountBatch) -> tuple[np.ndarray, np.ndarray]:
    """Return the expected row totals, and the covariance factors [replicate, entry, direction]."""
    from jaxmarkov.discrete.kernels import compute_derivatives  # imports JAX

    replicate_count, state_count, _ = matrices.shape
    evaluation = compute_derivatives(matrices, data)
    row_totals = (matrices * evaluation.score.reshape(matrices.shape)).sum(axis=2, keepdims=True)
    # Each allowed entry is free, except the largest of its row, which keeps the row's sum at 1.
    pivots = (np.arange(state_count) * state_count + matrices.argmax(axis=2)).repeat(state_count, axis=1)
    identity = np.eye(state_count**2)
    basis = ((identity - identity[pivots]) * data.allowed.reshape(replicate_count, -1, 1)).mT
    factors = np.empty(basis.shape)
    # The observed information is used where it is definite and the estimate is not on the boundary.
    is_observed = ~((matrices == 0) & data.allowed).any(axis=(1, 2))
    indices = np.flatnonzero(is_observed)
    information = np.asarray(evaluation.observed_information[indices])
    factors[indices], is_observed[indices] = _invert_information(information, basis[indices])
    information = np.asarray(evaluation.expected_information[~is_observed])
    factors[~is_observed] = _invert_information(information, basis[~is_observed])[0]
    return np.maximum(row_totals, 1e-300), factors


def compute_variance(
    matrices: np.ndarray, data: CountBatch, *, with_covariance: bool = False
) -> VarianceComponents:
    """Return the sampling variances of the entries of `matrices` [replicate, from, to]."""
    replicate_count, state_count, _ = matrices.shape
    row_totals = np.maximum(data.counts.sum(axis=(1, 3)), 1e-300)[..., None]
    variance = matrices * (1 - matrices) / row_totals
    excess = np.zeros(matrices.shape)
    covariance = None
    if with_covariance:  # independent multinomial rows
        blocks = np.zeros((replicate_count, *(state_count,) * 4))
        for state in range(state_count):
            row = matrices[:, state]
            blocks[:, state, :, state] = -(row / row_totals[:, state])[:, :, None] * row[:, None]
        covariance = blocks.reshape(replicate_count, state_count**2, -1)
    if len(indices := np.flatnonzero(data.find_common_gaps() != 1)):
        selected = matrices[indices]
        row_totals[indices], factors = _compute_covariance_factors(selected, data.select(indices))
        total = (factors**2).sum(axis=2).reshape(selected.shape)
        variance[indices] = np.where(total > 1, np.inf, total)
        excess[indices] = np.maximum(variance[indices] - selected * (1 - selected) / row_totals[indices], 0.0)
        if covariance is not None:
            covariance[indices] = factors @ factors.mT
    variance[find_fixed_entries(data.allowed)] = 0
    if covariance is not None:
        entries = np.arange(state_count**2)
        covariance[:, entries, entries] = variance.reshape(replicate_count, -1)
    return VarianceComponents(row_totals=row_totals, excess=excess, variance=variance, covariance=covariance)


def compute_score_limits(
    matrices: np.ndarray, allowed: np.ndarray, components: VarianceComponents, z: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the range of the values p that are within `z` standard errors, taken at p, of the estimate.

    If every transition spans one cycle, that is Wilson's interval. A fixed entry's interval has no width.
    """
    weight = z**2 / np.maximum(components.row_totals, 1e-9)
    centre = (matrices + weight / 2) / (1 + weight)
    half_width = np.sqrt(np.maximum(centre**2 - (matrices**2 - z**2 * components.excess) / (1 + weight), 0.0))
    is_fixed = find_fixed_entries(allowed)
    lower = np.where(is_fixed | (matrices == 0), matrices, centre - half_width)
    upper = np.where(is_fixed | (matrices == 1), matrices, centre + half_width)
    return lower.clip(0, matrices), upper.clip(matrices, 1)
