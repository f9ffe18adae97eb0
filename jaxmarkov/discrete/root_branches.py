"""Approximate stochastic roots off the principal branch, from which searches start."""

import numpy as np

_BEAM_WIDTH = 12
_ZERO_THRESHOLD = 1e-11
_MAX_WINDING = 32
# Limits on the beam of `enumerate_roots`: its width, and the values that one of its steps holds.
_MAX_BEAM_WIDTH = 512
_MAX_BEAM_VALUES = 1_000_000


def _list_windings(k: float) -> np.ndarray:
    """Return 0, 1, -1, 2, -2, ...: the winding numbers of the k-th roots of a complex number."""
    indices = np.arange(2 * min(int(k + 1) // 2, _MAX_WINDING) + 1)
    return (indices + 1) // 2 * np.where(indices % 2, 1, -1)


def _list_branches(values: np.ndarray, k: float) -> np.ndarray:
    """Return the roots of each eigenvalue [matrix, state], as [matrix, state, branch]; NaN for none.

    Of a complex pair the upper one stands for both.
    """
    angles = (np.angle(values)[..., None] + 2 * np.pi * _list_windings(k)) / k
    moduli = np.abs(values)[..., None] ** (1 / k)
    branches = np.where(np.abs(angles) <= np.pi, 2 * moduli * np.exp(1j * angles), np.nan)
    real_branches = np.full(branches.shape, np.nan, complex)
    real_branches[..., 0] = (
        np.where(values.real > 0, 1, -1 if k % 2 == 1 else 0) * (values.imag == 0) * moduli[..., 0]
    )
    if k % 2 == 0:
        real_branches[..., 1] = np.where((values.imag == 0) & (values.real > 0), -moduli[..., 0], np.nan)
    return np.where((values.imag > 0)[..., None], branches, real_branches)


def enumerate_root_branches(
    matrices: np.ndarray,
    k: float,
    count: int,
    beam_width: int = _BEAM_WIDTH,
    zero_threshold: float = _ZERO_THRESHOLD,
) -> np.ndarray:
    """Return the `count` real k-th roots [matrix, root, state, state] with the least negative mass.

    Each eigenvalue has up to k roots, so a beam search selects them from the largest down. For a
    defective matrix the results are only approximate. Eigenvalues below `zero_threshold` count as zero.
    """
    values, vectors = np.linalg.eig(matrices)
    values = values.astype(complex)
    vectors = vectors.astype(complex)
    # An eigenvalue this small is rounding error, so its component of the root is unconstrained.
    is_zero = np.abs(values) < zero_threshold
    values[is_zero] = 0
    inverses = np.linalg.pinv(vectors)
    branches = _list_branches(values, k)
    matrix_indices = np.arange(len(matrices))
    beam = ((vectors * branches[:, None, :, 0]) @ inverses).real[:, None]
    for index in np.argsort(-np.abs(values)).T:
        changes = branches[matrix_indices, index] - branches[matrix_indices, index, :1]
        changes = changes[:, ~np.isnan(changes).all(axis=0)]
        projector = vectors[matrix_indices, :, index, None] * inverses[matrix_indices, index, None, :]
        candidates = beam[:, :, None] + (changes[..., None, None] * projector[:, None]).real[:, None]
        candidates = candidates.reshape(len(matrices), -1, *matrices.shape[1:])
        beam = _select_best_roots(candidates, _compute_negative_mass(candidates), beam_width)
    beam = beam[:, : max(_BEAM_WIDTH, 2 * count)]
    beam = np.where(np.isfinite(beam), beam, beam[:, :1]).clip(-10, 10)
    is_singular = is_zero.any(axis=1)
    violations = _compute_negative_mass(beam)
    null_projector = (
        np.eye(len(values.T)) - ((vectors * ~is_zero[:, None]) @ inverses).real[is_singular, None]
    )
    beam[is_singular], violations[is_singular] = _raise_negative_entries(
        beam[is_singular] + (_ZERO_THRESHOLD**2) ** (1 / k) * null_projector, null_projector, k
    )
    return _select_best_roots(beam, violations, count)[:, np.arange(count).clip(0, beam.shape[1] - 1)]


def enumerate_roots(matrix: np.ndarray, k: float, count: int) -> np.ndarray:
    """Return distinct candidate roots [root, state, state] of one matrix, from a wide beam search.

    An eigenvalue near the rounding error may be informative or noise, so each threshold between the
    two that changes the classification contributes up to `count` candidates.
    """
    width = np.clip(_MAX_BEAM_VALUES // (matrix.size * len(_list_windings(k))), _BEAM_WIDTH, _MAX_BEAM_WIDTH)
    magnitudes = np.abs(np.linalg.eigvals(matrix))
    thresholds = {
        int((magnitudes < threshold).sum()): threshold for threshold in (1e-15, 1e-13, _ZERO_THRESHOLD)
    }
    roots = np.concatenate(
        [
            enumerate_root_branches(matrix[None], k, count, int(width), threshold)[0]
            for threshold in thresholds.values()
        ]
    )
    return roots[np.sort(np.unique(roots.round(9), axis=0, return_index=True)[1])]


def _compute_negative_mass(roots: np.ndarray) -> np.ndarray:
    return np.maximum(-roots, 0).sum(axis=(2, 3))


def _select_best_roots(roots: np.ndarray, violations: np.ndarray, count: int) -> np.ndarray:
    """Return the `count` roots with the least `violations`. Earlier ones win ties; NaN sorts last."""
    order = np.argsort(violations.round(11), kind="stable")
    return roots[np.arange(len(roots))[:, None], order[:, :count]]


def _raise_negative_entries(
    roots: np.ndarray, null_projector: np.ndarray, k: float
) -> tuple[np.ndarray, np.ndarray]:
    """Raise negative entries by accelerated projections, changing only the range of `null_projector`.

    Returns the roots and their violations: the remaining negative mass plus that component's k-th power.
    """
    inverse = np.linalg.pinv(null_projector, rtol=1e-4)
    active = np.arange(len(roots))
    violations = np.zeros(roots.shape[:2])
    extrapolations = roots.copy()
    for first_step in range(0, 1000, 25):
        left = null_projector[active] @ inverse[active]
        right = inverse[active] @ null_projector[active]
        current = roots[active]
        extrapolated = extrapolations[active]
        for step in range(first_step, first_step + 25):
            updated = extrapolated + left @ np.maximum(-extrapolated, 0) @ right
            extrapolated = updated + step / (step + 3) * (updated - current)
            current = updated
        change = np.abs(current - roots[active]).max(axis=(1, 2, 3))
        with np.errstate(all="ignore"):
            power_norm = np.linalg.norm(
                np.linalg.matrix_power(null_projector[active] @ current, int(k)), axis=(2, 3)
            )
        roots[active] = current
        extrapolations[active] = extrapolated
        violations[active] = _compute_negative_mass(current) + power_norm
        active = active[(violations[active].min(axis=1) > _ZERO_THRESHOLD) & (change > 1e-12)]
        if not len(active):
            break
    return roots, violations
