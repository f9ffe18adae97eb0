"""Roots of stacks of transition matrices [matrix, state, state], exact or with the smallest error found."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarkov.conversion import EXACT_TOLERANCE
from jaxmarkov.core.linalg.powers import compute_binomial_power, compute_real_power
from jaxmarkov.core.optimize import em, projected_gradient
from jaxmarkov.core.optimize.projected_gradient import DescentResult
from jaxmarkov.core.repairs import nearest_stochastic
from jaxmarkov.core.roots import TOLERANCE, Root, matrix_root
from jaxmarkov.core.status import Status
from jaxmarkov.discrete.root_branches import enumerate_root_branches, enumerate_roots
from jaxmarkov.models.matrices import compute_reachability
from jaxmarkov.runtime.batching import map_batches, next_power_of_two, select_batch_size
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.runtime.parallel import map_parallel

# The search terminates below this error.
_ERROR_TOLERANCE = 1e-11
_FIRST_PASS_STEPS = 40
_SCREENING_STEPS = 100
_MAX_STEPS = 2000
_START_COUNT = 16
_CANDIDATE_COUNT = 8
# The cost of a Levenberg-Marquardt step grows as the sixth power of the state count.
_MAX_NEWTON_STATES = 20


def _map_batch_last[Result](kernel: Callable[..., Result], *stacks: np.ndarray) -> Result:
    """Apply a batch-last `kernel` to `stacks` [matrix, state, state], in one of two batch sizes."""
    matrix_count = len(stacks[0])
    entry_count = next_power_of_two(stacks[0][0].size)
    batch_size = select_batch_size(4096, entry_count, 16)
    if matrix_count > 8 * batch_size:
        capacity, maximum = (8192, 256) if get_device_profile().has_host_memory else (1 << 22, 1 << 15)
        batch_size = select_batch_size(capacity, entry_count, maximum)

    def process_batch(indices: np.ndarray, _: int) -> Result:
        outputs = kernel(*(np.ascontiguousarray(np.moveaxis(stack[indices], 0, -1)) for stack in stacks))
        result: Result = jax.tree.map(lambda values: np.moveaxis(values, -1, 0), outputs)
        return result

    return map_batches(process_batch, matrix_count, batch_size)


@Kernel
def _compute_series_roots(matrices: Array, k: Array) -> tuple[Array, Array]:
    return compute_binomial_power(matrices, jnp.broadcast_to(1 / k, matrices.shape[2:]))


@Kernel
def _compute_schur_roots(matrices: Array, k: Array) -> Root:
    return jax.vmap(matrix_root, (2, None), Root(2, 0))(matrices, k)  # type: ignore[arg-type]


@Kernel
def _run_descent(
    start: Array, target: Array, allowed: Array, k: Array, max_steps: Array, *, is_integer: bool
) -> DescentResult:
    return projected_gradient.run_descent(
        start, target, allowed, jnp.broadcast_to(k, start.shape[2:]), max_steps, is_integer
    )


_project_to_stochastic = Kernel(nearest_stochastic)


@Kernel
def _linearize_power(matrix: Array, k: Array) -> tuple[Array, Array]:
    def compute_power(entries: Array) -> tuple[Array, Array]:
        return (compute_real_power(entries.reshape(*matrix.shape, 1), k[None]).ravel(),) * 2

    result: tuple[Array, Array] = jax.jacfwd(compute_power, has_aux=True)(matrix.ravel())
    return result


def _compute_allowed_mask(matrices: np.ndarray) -> np.ndarray:
    """Return the entries that may be positive in a root or power: those of reachable states."""
    is_positive = matrices > 0
    return np.broadcast_to(
        compute_reachability(is_positive[0] if (is_positive == is_positive[0]).all() else is_positive),
        is_positive.shape,
    )


def _compute_roots(matrices: np.ndarray, k: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    roots, series_converged = _map_batch_last(
        lambda block: _compute_series_roots(block, np.asarray(k)), matrices
    )
    has_negative = (roots < -TOLERANCE).any(axis=(1, 2))
    status = np.where(has_negative, Status.NEGATIVE_ENTRIES, Status.OK)
    if not series_converged.all():
        roots[~series_converged], status[~series_converged] = _map_batch_last(
            lambda block: _compute_schur_roots(block, np.asarray(k)), matrices[~series_converged]
        )
    return roots, status, series_converged


def compute_principal_roots(matrices: np.ndarray, k: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal k-th roots, or finite placeholders, and their `Status`."""
    roots, status, _ = _compute_roots(matrices, k)
    return np.where(_compute_allowed_mask(matrices), roots, 0.0), status


def find_nearest_powers(matrices: np.ndarray, exponent: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the valid matrices nearest to fractional powers above 1, their distances, and each `Status`."""
    powers, status = compute_principal_roots(matrices, 1 / exponent)
    imaginary = np.zeros(len(matrices))
    has_no_power = (status != Status.OK) & (status != Status.NEGATIVE_ENTRIES)
    if has_no_power.any():
        # No real power exists, so interpolate between the adjacent integer powers.
        lower_power = np.linalg.matrix_power(matrices[has_no_power], int(exponent))
        step = lower_power @ matrices[has_no_power] - lower_power
        powers[has_no_power] = lower_power + exponent % 1 * step
        imaginary[has_no_power] = np.linalg.norm(step, axis=(1, 2)) / 2
    projected = _map_batch_last(_project_to_stochastic, powers, _compute_allowed_mask(matrices))
    projected /= projected.sum(axis=2, keepdims=True)
    return projected, np.linalg.norm(projected - powers, axis=(1, 2)) + imaginary, status


def _refine_roots(
    starts: np.ndarray, targets: np.ndarray, allowed: np.ndarray, k: float, max_steps: int
) -> DescentResult:
    result = _map_batch_last(
        lambda start, target, mask: _run_descent(
            start, target, mask, np.asarray(k), np.asarray(max_steps), is_integer=k % 1 == 0
        ),
        starts,
        targets,
        allowed,
    )
    is_unevaluated = np.isinf(result.error)
    if is_unevaluated.any():
        powers, status = compute_principal_roots(result.matrix[is_unevaluated], 1 / k)
        exists = (status == Status.OK) | (status == Status.NEGATIVE_ENTRIES)
        result.error[is_unevaluated] = np.where(
            exists, np.linalg.norm(powers - targets[is_unevaluated], axis=(1, 2)), np.inf
        )
    return result


def _run_multistart(targets: np.ndarray, allowed: np.ndarray, k: float) -> DescentResult:
    """Search from roots on other branches, and from random matrices."""
    state_count = targets.shape[1]
    target_indices = np.arange(len(targets))
    # A fractional power of the last guess always exists.
    guesses = [
        enumerate_root_branches(targets, k, 3),
        targets[:, None],
        (0.7 * np.eye(state_count) + 0.3 * targets)[:, None],
    ]
    random_starts = np.broadcast_to(
        em.generate_random_starts(state_count, _START_COUNT - 5),
        (len(targets), _START_COUNT - 5, state_count, state_count),
    )
    starts = np.concatenate([*guesses, random_starts], axis=1).reshape(-1, state_count, state_count)
    result = _refine_roots(
        starts,
        targets.repeat(_START_COUNT, axis=0),
        allowed.repeat(_START_COUNT, axis=0),
        k,
        _SCREENING_STEPS,
    )
    best_start = np.maximum(result.error, _ERROR_TOLERANCE).reshape(-1, _START_COUNT).argmin(axis=1)
    return DescentResult(*(x[target_indices * _START_COUNT + best_start] for x in result))


def _run_levenberg_marquardt(
    matrix: np.ndarray, target: np.ndarray, allowed: np.ndarray, k: float
) -> np.ndarray:
    """Refine `matrix` by Levenberg-Marquardt steps, for problems too ill-conditioned for descent."""
    from scipy.optimize import nnls

    is_free = allowed.ravel()
    identity = np.eye(allowed.sum())
    row_sum_penalty = 1e3 * k * np.eye(len(matrix)).repeat(len(matrix), axis=1)[:, is_free]
    trial = matrix
    error = np.inf
    damping = 1.0
    for _ in range(300):
        full_jacobian, power = _linearize_power(trial, np.asarray(k))
        if (trial_error := float(np.linalg.norm(power - target.ravel()))) < error:
            matrix = trial
            error = trial_error
            damping = damping / 2
            jacobian = full_jacobian[:, is_free]
            residual = target.ravel() - power
        else:
            damping *= 3
        if not _ERROR_TOLERANCE < error < np.inf or damping > 1e6:
            break
        system = np.vstack([row_sum_penalty, jacobian, damping * error * identity])
        right_side = system @ matrix[allowed] + np.pad(residual, (len(row_sum_penalty), len(identity)))
        trial = np.zeros_like(matrix)
        try:
            trial[allowed] = nnls(system, right_side, maxiter=50 * len(identity))[0]
        except RuntimeError:  # `maxiter` was reached
            break
        trial /= trial.sum(axis=1, keepdims=True)
    return matrix


def _compute_errors(roots: np.ndarray, target: np.ndarray, k: float) -> np.ndarray:
    """Return the distance from the k-th power of each of `roots` to `target`, for an integer `k`."""
    return np.linalg.norm(np.linalg.matrix_power(roots, int(k)) - target, axis=(-2, -1))


def _clip_to_stochastic(roots: np.ndarray, allowed: np.ndarray) -> np.ndarray:
    weights = (np.maximum(roots, 0.0) + 1e-300) * allowed
    return weights / weights.sum(axis=-1, keepdims=True)


def _search_branches(matrix: np.ndarray, target: np.ndarray, allowed: np.ndarray, k: float) -> np.ndarray:
    """Return the best of `matrix` and the refined candidates of `enumerate_roots`."""
    roots = enumerate_roots(target, k, _CANDIDATE_COUNT)
    candidates = _clip_to_stochastic(roots, allowed)
    distances = np.abs(candidates - roots).max(axis=(1, 2))
    is_singular = np.abs(np.linalg.eigvals(target)).min() < EXACT_TOLERANCE
    best_error = _compute_errors(matrix, target, k)
    errors = _compute_errors(candidates, target, k)
    for index in np.argsort(errors):
        # With well-determined eigenvalues, a candidate that is far from valid is near no valid root.
        if best_error <= EXACT_TOLERANCE or not (
            distances[index] < 1e-3 or (is_singular and best_error < 0.02)
        ):
            continue
        refined = candidates[index]
        if errors[index] > _ERROR_TOLERANCE:
            refined = _run_levenberg_marquardt(refined, target, allowed, k)
        if (error := _compute_errors(refined, target, k)) < best_error:
            matrix = refined
            best_error = error
    return matrix


def _select_periodic_candidates(
    matrices: np.ndarray, allowed: np.ndarray, indices: np.ndarray, k: float, chunk_size: int
) -> np.ndarray:
    """Return those of `index` whose matrix, though near the identity, may have a nearly periodic root."""
    if k > 4 and len(indices):
        # A high power with a positive diagonal is positive at every reachable state.
        indices = indices[~((matrices == 0) & allowed).any(axis=(1, 2))[indices]]
    chunks = (indices[offset : offset + chunk_size] for offset in range(0, len(indices), chunk_size))
    selected = (
        part[enumerate_root_branches(matrices[part], k, 1).min(axis=(1, 2, 3)) > -1e-6] for part in chunks
    )
    return np.concatenate([indices[:0], *selected])


def find_other_root(root: np.ndarray, target: np.ndarray, k: float) -> np.ndarray | None:
    """Return a valid k-th root of `target` that differs from `root` by over 0.001, if one is found."""
    if k % 1 or len(target) > _MAX_NEWTON_STATES:
        return None
    values, vectors = np.linalg.eig(target)
    # The root is free on the invariant subspace of eigenvalues that are zero to rounding.
    is_zero = np.abs(values) < _ERROR_TOLERANCE
    projector = np.eye(len(root)) - ((vectors * ~is_zero) @ np.linalg.pinv(vectors)).real
    shifted = [
        root + step * direction for step in (0.01, -0.01) for direction in (projector, projector @ root)
    ]
    roots = np.concatenate([enumerate_roots(target, k, _CANDIDATE_COUNT), shifted])
    candidates = _clip_to_stochastic(roots, _compute_allowed_mask(target[None])[0])
    differences = np.abs(candidates - root).max(axis=(1, 2)) * (
        _compute_errors(candidates, target, k) <= EXACT_TOLERANCE
    )
    return candidates[differences.argmax()] if differences.max() > 1e-3 else None


def find_closest_roots(matrices: np.ndarray, k: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the valid matrices whose k-th powers are closest, the distances, and the roots' `Status`.

    Each stage processes only the matrices that are still unresolved, so a result does not depend on
    the rest of the stack.
    """
    roots, status, series_converged = _compute_roots(matrices, k)
    allowed = _compute_allowed_mask(matrices)
    state_count = matrices.shape[1]
    best = _refine_roots(roots, matrices, allowed, k, _FIRST_PASS_STEPS)

    def update_best(indices: np.ndarray, result: DescentResult, margin: float = 1 + 1e-6) -> None:
        is_better = result.error <= best.error[indices] * margin
        for old, new in zip(best, result, strict=True):
            old[indices[is_better]] = new[is_better]

    def continue_descent() -> None:
        indices = np.flatnonzero(~best.converged & (best.error > _ERROR_TOLERANCE))
        if len(indices):
            update_best(
                indices,
                _refine_roots(best.matrix[indices], matrices[indices], allowed[indices], k, _MAX_STEPS),
            )

    continue_descent()
    # With a large diagonal, a root on another branch would have to be nearly periodic.
    diagonals = np.diagonal(matrices, axis1=1, axis2=2)
    has_small_diagonal = np.where(diagonals < 1, diagonals - 0.5, 0.0).sum(axis=1) < 0

    def search_starts(indices: np.ndarray) -> None:
        # A well-conditioned principal root needs further starts only if another has less negative mass.
        converged_indices = indices[series_converged[indices]]
        indices = indices[~series_converged[indices]]
        if len(converged_indices):
            distances = np.abs(
                enumerate_root_branches(matrices[converged_indices], k, 1)[:, 0] - roots[converged_indices]
            ).max(axis=(1, 2))
            indices = np.append(indices, converged_indices[distances > 1e-3])
        if len(indices):
            update_best(indices, _run_multistart(matrices[indices], allowed[indices], k), 1 - 1e-6)

    unresolved = np.flatnonzero((best.error > _ERROR_TOLERANCE) & (~series_converged | has_small_diagonal))
    chunk_size = max(1, 4096 // state_count**2)
    list(
        map_parallel(
            search_starts,
            (unresolved[offset : offset + chunk_size] for offset in range(0, len(unresolved), chunk_size)),
        )
    )
    continue_descent()

    def refine_root(i: np.integer) -> np.ndarray:
        return _run_levenberg_marquardt(best.matrix[i], matrices[i], allowed[i], k)

    # With eigenvalues near zero, a small gradient does not show that a small error is the minimum.
    needs_refinement = ~best.converged | (~series_converged & (best.error < 1e-3))
    indices = np.flatnonzero(
        needs_refinement & (best.error > 10 * _ERROR_TOLERANCE) & (state_count <= _MAX_NEWTON_STATES)
    )
    if len(indices):
        update_best(
            indices,
            _refine_roots(
                np.array(list(map_parallel(refine_root, indices))), matrices[indices], allowed[indices], k, 1
            ),
        )

    def search_branches(i: np.integer) -> np.ndarray:
        return _search_branches(best.matrix[i], matrices[i], allowed[i], k)

    indices = np.flatnonzero(
        (best.error > EXACT_TOLERANCE) & (k % 1 == 0) & (state_count <= _MAX_NEWTON_STATES)
    )
    is_near_identity = (series_converged & ~has_small_diagonal)[indices]
    indices = np.append(
        indices[~is_near_identity],
        _select_periodic_candidates(matrices, allowed, indices[is_near_identity], k, chunk_size),
    )
    if len(indices):
        refined = np.array(list(map_parallel(search_branches, indices)))
        update_best(indices, _refine_roots(refined, matrices[indices], allowed[indices], k, 1), 1 - 1e-6)
    return best.matrix, best.error, status
