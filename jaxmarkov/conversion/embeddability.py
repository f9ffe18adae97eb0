"""Whether a transition matrix is the exponential of a generator."""

import itertools
import math

import numpy as np

from jaxmarkov.core.status import Status
from jaxmarkov.errors import format_list
from jaxmarkov.models.kernels import compute_logarithm
from jaxmarkov.models.matrices import LabelledMatrix, compute_reachability

_MAX_BRANCHES = 5000


def _search_logarithm_branches(matrix: np.ndarray) -> tuple[bool | None, np.ndarray | None]:
    """Search the non-principal real logarithms for a generator. The flag is None if undecided."""
    # No eigenvalue of a generator is further from the real axis than its trace, log det P.
    if np.linalg.det(matrix) > math.exp(-math.pi):
        return False, None
    eigenvalues, eigenvectors = np.linalg.eig(matrix)
    eigenvalues = eigenvalues.astype(complex)
    state_count = len(matrix)
    logs = np.log(eigenvalues)
    upper_indices = np.flatnonzero(eigenvalues.imag > 0)
    # Runnenberg's bound is tighter.
    limits = (-logs.real / math.tan(math.pi / max(state_count, 3)) + math.pi) // (2 * math.pi)
    windings = [range(-int(limits[i]), int(limits[i]) + 1) for i in upper_indices]
    gaps = np.abs(eigenvalues[:, None] - eigenvalues) + np.eye(state_count)
    has_repeated = ((gaps < 1e-6 * np.abs(eigenvalues)) & (limits > 0)).any() or np.linalg.cond(
        eigenvectors
    ) > 1e8
    if math.prod(map(len, windings)) > _MAX_BRANCHES or (has_repeated and len(upper_indices) == 0):
        return None, None
    inverse = np.linalg.pinv(eigenvectors)
    for winding_numbers in itertools.product(*windings):
        shifted = logs.copy()
        shifted[upper_indices] += (
            4j * math.pi * np.array(winding_numbers)
        )  # doubled, to include the conjugate
        candidate = ((eigenvectors * shifted) @ inverse).real
        if (
            (candidate[~np.eye(state_count, dtype=bool)] > -1e-9).all()
            and not has_repeated
            and (eigenvalues.real[eigenvalues.imag == 0] > 0).all()
        ):
            return True, candidate
    return (None if has_repeated else False), None


def check_embeddability(matrix: LabelledMatrix) -> tuple[bool | None, str, np.ndarray | None]:
    """Return whether a generator exists, the reason, and the generator or the principal logarithm."""
    values = matrix.values
    principal, status = compute_logarithm(matrix.values)
    if status == Status.OK:
        return True, "the logarithm of the matrix is one", principal
    logarithm = principal if status == Status.NEGATIVE_ENTRIES else None
    if status == Status.SINGULAR:
        return False, "the matrix is singular, so it has no logarithm", None
    if np.linalg.slogdet(values).sign < 0:
        return (
            False,
            "the matrix has a negative eigenvalue and determinant, so it has no real logarithm",
            None,
        )
    # The next two conditions are from Israel, Rosenthal and Wei (Mathematical Finance 11, 2001).
    if (is_missing := compute_reachability(values) & (values == 0)).any():
        pairs = format_list(
            (f"{matrix.states[a]}->{matrix.states[b]}" for a, b in np.argwhere(is_missing)), 3
        )
        return False, f"{pairs} can happen in steps yet has probability 0, which no process allows", logarithm
    if np.linalg.slogdet(values).logabsdet > np.log(np.diag(values)).sum() + 1e-9:
        return False, "the determinant exceeds the product of the diagonal", logarithm
    exists, generator = _search_logarithm_branches(values)
    if exists:
        return True, "a logarithm off the principal branch is one", generator
    cause = "the matrix has negative eigenvalues" if logarithm is None else "the logarithm has negative rates"
    return (
        exists,
        cause + (", and other logarithms could not all be checked" if exists is None else ""),
        logarithm,
    )
