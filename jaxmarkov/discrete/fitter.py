"""The discrete-time fitter. A fit is a batch of one; bootstraps and studies are larger batches."""

from typing import NamedTuple

import numpy as np

from jaxmarkov.discrete.model import CountBatch
from jaxmarkov.discrete.uncertainty import compute_proportions

# The rounding error that is accepted in an eigenvalue, in an entry of a root, and in its power.
_ROOT_TOLERANCE = 1e-11
_MIN_ALTERNATIVE_DISTANCE = 1e-3


class MatrixFits(NamedTuple):
    """Maximum-likelihood transition matrices."""

    matrix: np.ndarray  # [replicate, from, to]
    converged: np.ndarray  # [replicate]
    alternatives: tuple[np.ndarray, ...] = ()  # on request, by replicate: tied maxima [maximum, from, to]


def _compute_principal_roots(matrices: np.ndarray, cycles: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal roots of `matrices` [replicate, from, to], and whether each is stochastic."""
    values, vectors = np.linalg.eig(matrices)
    values = np.where(np.abs(values) < _ROOT_TOLERANCE, 0, values).astype(complex)
    signs = np.where((values.imag == 0) & (values.real < 0), -1, 1)
    root_values = signs * (signs * values) ** (1 / cycles[:, None])
    roots = ((vectors * root_values[:, None]) @ np.linalg.pinv(vectors)).real
    roots = compute_proportions(np.where(roots > _ROOT_TOLERANCE, roots, 0.0), matrices)
    # Negative entries were removed, so this test also rejects them, and defective matrices.
    errors = np.empty(len(roots))
    for cycle_count in np.unique(cycles):
        mask = cycles == cycle_count
        powers = np.linalg.matrix_power(roots[mask], cycle_count)
        errors[mask] = np.abs(powers - matrices[mask]).max(axis=(1, 2))
    return roots, errors < _ROOT_TOLERANCE


def fit_counts(
    data: CountBatch, *, start: np.ndarray | None = None, list_alternatives: bool = False
) -> MatrixFits:
    """Maximise each replicate's likelihood. Of tied maxima, the one with the largest trace is returned.

    No search is needed where all gaps have one length and the principal root of the row proportions
    is a valid matrix, since that root attains the likelihood of the saturated model.

    Args:
        data: The counts, which must be possible under `data.allowed`.
        start: A matrix that replaces the default starts. A row without counts keeps its values.
        list_alternatives: Whether to search for tied maxima, even if the maximum is known.
    """
    default = np.eye(data.allowed.shape[-1]) if start is None else start
    matrices = compute_proportions(data.counts.sum(axis=1), default)
    converged = np.ones(len(matrices), bool)
    alternatives = [matrices[:0]] * len(matrices) if list_alternatives else []
    common_gaps = data.find_common_gaps()
    is_known = common_gaps == 1
    if start is None and len(indices := np.flatnonzero(common_gaps > 1)):
        matrices[indices], is_valid = _compute_principal_roots(matrices[indices], common_gaps[indices])
        is_known[indices] = is_valid & (data.allowed[indices] | (matrices[indices] == 0)).all(axis=(1, 2))

    indices = np.flatnonzero(common_gaps != 1 if list_alternatives else ~is_known)
    if len(indices):
        from jaxmarkov.discrete import multistart  # imports JAX

        pending = data.select(indices)
        if start is None:
            maxima, is_maximum, is_converged = multistart.run_multistart(pending)
            matrices[indices] = np.where(is_known[indices, None, None], matrices[indices], maxima[:, 0])
            converged[indices] = is_known[indices] | is_converged
            if list_alternatives:
                distances = np.abs(maxima - matrices[indices, None]).max(axis=(2, 3))
                is_alternative = is_maximum & (distances > _MIN_ALTERNATIVE_DISTANCE)
                for index, candidates, mask in zip(indices, maxima, is_alternative, strict=True):
                    alternatives[index] = candidates[mask]
        else:
            matrices[indices], _, converged[indices] = multistart.refit_from_estimate(start, pending)
    return MatrixFits(matrix=matrices, converged=converged, alternatives=tuple(alternatives))
