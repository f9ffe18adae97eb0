"""Real powers and the logarithm of a matrix, through its Schur form.

The k-th root is the matrix function that takes an eigenvalue λ to λ^(1/k) on the principal branch,
zero to zero, and a negative λ to its real root when k is an odd integer.
"""

import enum
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.derived import compute_reachability
from jaxmarkov.core.linalg import batch_last, polynomial, quartic, schur
from jaxmarkov.core.linalg.batch_last import (
    broadcast_like,
    get_diagonal,
    identity_like,
    max_abs,
    recompute_masked,
    tree_where,
    wrap_batch_last,
)
from jaxmarkov.core.linalg.dense import matmul
from jaxmarkov.core.linalg.powers import compute_integer_power
from jaxmarkov.core.precision import as_float64
from jaxmarkov.core.status import Status

# The tolerant rule. Eigenvalues chained by distances below CLUSTER_TOLERANCE form a cluster. An
# imaginary part, a defect or a negative entry is nonzero above TOLERANCE, an eigenvalue above ZERO_TOLERANCE.
CLUSTER_TOLERANCE = 1e-4
TOLERANCE = 1e-9
ZERO_TOLERANCE = 1e-12
# Eigenvalues this close differ by rounding alone.
_EQUALITY_TOLERANCE = 1e-14
# The largest factor by which the eigenvectors may amplify rounding error.
_MAX_CONDITION = 1e4
# Above this many states, the characteristic polynomial seldom gives a root within `_MAX_ERROR`.
_MAX_INTERPOLATED_STATES = 12
_MAX_ERROR = 1e-9
# Above this many, it seldom proves that an eigenvalue is complex.
_MAX_POLYNOMIAL_STATES = 24
# The largest relative perturbation of the eigenvalues of a Jordan block by rounding.
_JORDAN_RADIUS = 1e-2


class Root(NamedTuple):
    """A matrix and its status.

    With `OK` or `NEGATIVE_ENTRIES` it is the requested matrix. With any other status none exists,
    and it is a finite placeholder.
    """

    matrix: Array
    status: Array


class Rule(enum.IntEnum):
    """Which root to take. It may be traced, so that one compiled program serves all three."""

    PRINCIPAL = 0
    MIRRORED = 1  # for odd k, -(-λ)^(1/k) whenever Re λ < 0
    TOLERANT = 2  # the principal root, only if the matrix has a real diagonalisation


class _RootSpec(NamedTuple):
    """The root requested for each batch element. None denotes the logarithm."""

    k: Array
    rule: Array


def select_status(*cases: tuple[Array, Status]) -> Array:
    """Return the status of the first case that holds, or `OK`."""
    status = jnp.int32(Status.OK)
    for condition, case in reversed(cases):
        status = jnp.where(condition, jnp.int32(case), status)
    return status


def _is_integer(x: Array) -> Array:
    return jnp.abs(x - jnp.round(x)) < 1e-12 * x


def _is_odd(k: Array) -> Array:
    return _is_integer((k + 1) / 2)


def _compute_squared_gaps(values: Array) -> Array:
    """Return the squared distances [state, state, batch] between complex `values` [state, batch]."""
    return (values.real[:, None] - values.real[None]) ** 2 + (values.imag[:, None] - values.imag[None]) ** 2


def _classify_eigenvalues(values: Array, spec: _RootSpec | None) -> tuple[Array, Array]:
    """Mark the eigenvalues [state, batch] that count as zero, and those that count as negative."""
    zero = jnp.abs(values) <= ZERO_TOLERANCE
    # Rounding perturbs a Jordan block of size 3 or more into a circle, which must be classified as one.
    is_near = _compute_squared_gaps(values) <= (2 * _JORDAN_RADIUS * jnp.abs(values)[None]) ** 2
    is_clustered = is_near.sum(axis=0) > 2
    on_axis = (
        jnp.abs(values.imag)
        <= jnp.where(is_clustered, _JORDAN_RADIUS, CLUSTER_TOLERANCE) * jnp.abs(values.real)
        + ZERO_TOLERANCE / 10
    )
    if spec is not None:
        on_axis |= (_is_odd(spec.k) & (spec.rule == Rule.MIRRORED))[None]
    return zero, ~zero & (values.real < 0) & on_axis


def _evaluate_triangular(upper: Array, spec: _RootSpec | None) -> tuple[Array, Array]:
    """Return the function of a triangular matrix, and whether the matrix is defective at zero."""
    values = lax.stop_gradient(get_diagonal(upper))
    zero, negative = _classify_eigenvalues(values, spec)
    null, flipped = jax.vmap(schur.compute_projector, (None, 0))(upper, jnp.stack([zero, negative]))
    eye = identity_like(upper)
    # Replace zero eigenvalues by 1 and negate the negative ones. `restore` reverses both.
    log = schur.compute_logarithm(matmul(upper, eye - 2 * flipped - null) + null)
    # Rounding perturbs a Jordan block at zero into a small circle of eigenvalues. Then the logarithm
    # is large, or else the projector on the circle's negative part is.
    sizes = jnp.abs(values)
    inside = jnp.where(sizes[None] <= 1.5 * sizes[:, None], values[None], 0.0).sum(axis=1)
    is_large = jnp.maximum(max_abs(log), max_abs(flipped)) > 1e5
    is_perturbed_block = (~zero & (sizes < 1e-2) & (jnp.abs(inside) < 1e-10)).any(axis=0) & is_large
    # A Jordan block at zero vanishes in a power that is at least its size.
    block = lax.stop_gradient(matmul(upper, null))
    power = 0.0 if spec is None else lax.stop_gradient(1 / spec.k)
    remainder = lax.fori_loop(
        1, len(upper), lambda i, x: tree_where(jnp.asarray(i < power), matmul(x, block), x), block
    )
    nilpotent = is_perturbed_block | (max_abs(remainder) > TOLERANCE)
    if spec is None:
        return log + jnp.log(ZERO_TOLERANCE + 0j) * null, nilpotent
    # Where a negative eigenvalue has no real root, the real part of the principal one is used.
    sign = jnp.where(_is_odd(spec.k), -1.0, jnp.cos(jnp.pi / lax.stop_gradient(spec.k))).astype(eye.dtype)
    restore = eye + broadcast_like(sign - 1, eye) * flipped - null
    return matmul(schur.compute_exponential(log, 1 / spec.k), restore), nilpotent


def _group_eigenvalues(values: Array) -> tuple[Array, Array, Array]:
    """Return the clusters [state, state, batch], and their largest imaginary mean and radius [batch]."""
    is_near = (_compute_squared_gaps(values) < CLUSTER_TOLERANCE**2).astype(float)
    same_cluster = jax.vmap(compute_reachability, 2, 2)(is_near)
    sizes = same_cluster.astype(values.dtype).sum(axis=1)
    means = jnp.where(same_cluster, values[None], 0.0).sum(axis=1) / sizes
    return same_cluster, jnp.abs(means.imag).max(axis=0), jnp.abs(values - means).max(axis=0)


def _list_tolerant_cases(upper: Array) -> list[tuple[Array, Status]]:
    same_cluster, max_imaginary, radius = _group_eigenvalues(get_diagonal(upper))
    defect = jnp.maximum(schur.compute_eigenvectors(upper, same_cluster)[1], radius)
    return [(max_imaginary > TOLERANCE, Status.COMPLEX), (defect > TOLERANCE, Status.DEFECTIVE)]


def _build_root(matrices: Array, output: Array, k: Array, *cases: tuple[Array, Status]) -> Root:
    """Add the statuses that need only the root. A matrix is exactly its own first root."""
    is_finite = jnp.isfinite(max_abs(output)) & (k > 0)
    negative = max_abs(jnp.minimum(output, 0.0)) > TOLERANCE
    status = select_status(*cases, (~is_finite, Status.NOT_FINITE), (negative, Status.NEGATIVE_ENTRIES))
    return Root(matrix=tree_where(is_finite & (k != 1), output, matrices), status=status)


def _evaluate_by_schur(matrices: Array, spec: _RootSpec | None) -> Root:
    upper, basis = schur.compute_schur_form(matrices)
    output, nilpotent = _evaluate_triangular(upper, spec)
    output = schur.change_basis(basis, output).real
    zero, negative = (marks.any(axis=0) for marks in _classify_eigenvalues(get_diagonal(upper), spec))
    if spec is None:
        cases = [(zero | nilpotent, Status.SINGULAR), (negative, Status.NEGATIVE_EIGENVALUE)]
        rates = output * (1 - identity_like(output))
        return Root(matrix=output, status=_build_root(matrices, rates, jnp.ones(zero.shape), *cases).status)
    k = spec.k
    is_tolerant = spec.rule == Rule.TOLERANT
    # An integer power exists for any eigenvalues, and is computed by products.
    is_integer_power = _is_integer(1 / k) & (k > 2.0**-30)
    power = compute_integer_power(matrices, jnp.where(is_integer_power, jnp.round(1 / k), 1.0))
    cases = [
        *((condition & is_tolerant, status) for condition, status in _list_tolerant_cases(upper)),
        (nilpotent & ~is_integer_power, Status.DEFECTIVE_AT_ZERO),
        (negative & ~_is_odd(k) & ~is_integer_power, Status.NEGATIVE_EIGENVALUE),
    ]
    return _build_root(matrices, tree_where(nilpotent | is_integer_power, power, output), k, *cases)


def _compute_real_roots(values: Array, k: Array) -> Array:
    return jnp.sign(values) * jnp.exp(jnp.log(jnp.abs(values) + 1e-300) / k[None])


def _evaluate_by_interpolation(matrices: Array, spec: _RootSpec) -> Root:
    """Interpolate at distinct real eigenvalues in Newton form; else use `_evaluate_by_schur`."""
    matrices = batch_last.materialize(lambda x: x, matrices)
    k = spec.k
    nodes, real, is_complex = batch_last.materialize(quartic.compute_small_spectrum, matrices)
    size = len(nodes)
    eye = identity_like(matrices)
    negative = batch_last.max_unrolled(nodes < 0)
    values = batch_last.materialize(_compute_real_roots, nodes, k)
    factors = [matrices - eye]
    weights = []
    volume = jnp.ones_like(k)
    for order in range(1, size):
        gaps = nodes[order:] - nodes[:-order]
        values = (values[1:] - values[:-1]) / jnp.where(gaps == 0, 1.0, gaps)
        # Only the first zero is a node.
        weights.append(jnp.where(nodes[order - 1] != 0, values[0], 0.0))
        if order < size - 1:
            factors.append(batch_last.matmul(factors[-1], matrices - broadcast_like(nodes[order], eye) * eye))
            volume = volume * jnp.where(nodes[order] == 0, 1.0, jnp.abs(nodes[order]))
    output = batch_last.materialize(
        lambda: sum((broadcast_like(w, eye) * f for w, f in zip(weights, factors, strict=True)), eye)
    )
    # With a repeated zero, the product up to the first one vanishes unless the matrix is defective.
    defect = jnp.zeros_like(k)
    for order in reversed(range(1, size - 1)):
        defect = jnp.where(nodes[order] == 0, max_abs(factors[order]) / volume, defect)
    is_tolerant = spec.rule == Rule.TOLERANT
    cases = [(is_complex, Status.COMPLEX), (defect > TOLERANCE, Status.DEFECTIVE)]
    result = _build_root(matrices, tree_where(real & (defect <= TOLERANCE), output, matrices), k, *cases)
    is_decisive = (defect < TOLERANCE / 100) | ((defect > TOLERANCE * 100) & (volume > 1e-8) & is_tolerant)
    is_resolved = (real & is_decisive & (_is_odd(k) | ~negative)) | (is_complex & is_tolerant)
    return recompute_masked(~is_resolved, _evaluate_by_schur, (matrices, spec), result)


def _evaluate_by_eigenvectors(matrices: Array, spec: _RootSpec) -> Root:
    """Take the root of each eigenvalue if well conditioned; else use `_evaluate_by_schur`."""
    upper, basis = schur.compute_schur_form(matrices)
    k = spec.k
    values = get_diagonal(upper)
    is_zero, is_negative = _classify_eigenvalues(values, spec)
    is_equal = _compute_squared_gaps(values) <= _EQUALITY_TOLERANCE**2
    vectors, defect = schur.compute_eigenvectors(upper, is_equal)
    inverse = schur.invert_unit_triangular(vectors)
    sign = jnp.where(is_negative, -1.0, 1.0)
    logs = jnp.log(jnp.where(is_zero, 1.0, sign * values))
    roots = batch_last.materialize(lambda: jnp.where(is_zero, 0.0, sign * jnp.exp(logs / k[None])))
    output = schur.change_basis(basis, matmul(vectors * roots[None], inverse)).real
    _, max_imaginary, radius = _group_eigenvalues(values)
    is_tolerant = spec.rule == Rule.TOLERANT
    is_complex = is_tolerant & (max_imaginary > TOLERANCE)
    is_defective = is_tolerant & (radius > TOLERANCE)
    is_accurate = (defect <= _EQUALITY_TOLERANCE) & (max_abs(vectors) * max_abs(inverse) < _MAX_CONDITION)
    is_accurate &= _is_odd(k) | ~is_negative.any(axis=0)
    is_accurate &= ~is_tolerant | ((max_imaginary < ZERO_TOLERANCE) & (radius <= _EQUALITY_TOLERANCE))
    cases = [(is_complex, Status.COMPLEX), (is_defective, Status.DEFECTIVE)]
    result = _build_root(matrices, tree_where(is_accurate, output, matrices), k, *cases)
    is_pending = ~(is_accurate | is_complex | is_defective)
    return recompute_masked(is_pending, _evaluate_by_schur, (matrices, spec), result)


def _evaluate_by_polynomial(matrices: Array, spec: _RootSpec) -> tuple[Root, Array]:
    """Return the tolerant rule's result from approximate eigenvalues, and the mask where it is certain."""
    k = spec.k
    real, imag, radius = polynomial.compute_spectrum(matrices)
    is_complex = (jnp.abs(imag) - radius > quartic.MIN_SEPARATION).any(axis=0) & (spec.rule == Rule.TOLERANT)
    # An eigenvalue that is near the real axis and far from all others has no conjugate, so it is real.
    nodes = jnp.concatenate([jnp.ones_like(real[:1]), real])
    is_near = jnp.abs(nodes[:, None] - nodes[None]) <= quartic.MIN_SEPARATION
    is_real = (is_near.sum(axis=(0, 1)) == len(nodes)) & (_is_odd(k) | (real > 0).all(axis=0))
    max_radius = jnp.where((k == 1)[None], CLUSTER_TOLERANCE / 10, _MAX_ERROR * jnp.abs(real))
    is_real &= (jnp.abs(imag) + radius < max_radius).all(axis=0)
    output = matrices
    is_accurate = k == 1
    if len(matrices) <= _MAX_INTERPOLATED_STATES:
        values = batch_last.materialize(_compute_real_roots, nodes, k)
        output, error = polynomial.interpolate_function(matrices, nodes, values)
        is_accurate |= error < _MAX_ERROR
    is_accurate &= is_real
    result = _build_root(matrices, tree_where(is_accurate, output, matrices), k, (is_complex, Status.COMPLEX))
    return result, is_accurate | is_complex


def _evaluate_stochastic(matrices: Array, spec: _RootSpec) -> Root:
    if 1 < len(matrices) <= quartic.MAX_STATES:
        return _evaluate_by_interpolation(matrices, spec)
    # Only the tolerant rule needs the eigenvalues for a first root.
    is_tolerant = spec.rule == Rule.TOLERANT
    trivial = _build_root(matrices, matrices, spec.k), (spec.k == 1) & ~is_tolerant
    if not 1 < len(matrices) <= _MAX_POLYNOMIAL_STATES:
        return recompute_masked(~trivial[1], _evaluate_by_eigenvectors, (matrices, spec), trivial[0], 1)
    # The Schur form of a triangular matrix costs less than its polynomial.
    has_lower_entries = (jnp.tril(jnp.abs(matrices).sum(axis=2), -1) > 0).any()
    result, is_resolved = lax.cond(
        is_tolerant.any() & has_lower_entries,
        lambda: _evaluate_by_polynomial(matrices, spec),
        lambda: trivial,
    )
    return recompute_masked(~is_resolved, _evaluate_by_eigenvectors, (matrices, spec), result, 4)


_decompose = jax.custom_jvp(wrap_batch_last(schur.compute_schur_form))


@_decompose.defjvp
def _reject_second_derivative(primals: tuple, tangents: tuple) -> tuple:
    raise NotImplementedError("Matrix roots and logarithms have first derivatives only.")


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _evaluate_function(matrix: Array, spec: _RootSpec | None, stochastic: bool) -> Root:
    output: Root = wrap_batch_last(_evaluate_stochastic if stochastic else _evaluate_by_schur)(matrix, spec)
    return output


@_evaluate_function.defjvp
def _evaluate_function_jvp(stochastic: bool, primals: tuple, tangents: tuple) -> tuple[Root, Root]:
    # A change E in T changes f(T) as it changes the corner of f([[T, E], [0, T]]), which is still
    # triangular, so autodiff can pass through the recurrences.
    matrix, spec = primals
    size = len(primals[0])
    upper, basis = (x[..., None] for x in _decompose(matrix))
    change = schur.change_basis(basis.conj().swapaxes(0, 1), tangents[0].astype(complex)[..., None])

    def evaluate_blocks(corner: Array, spec: _RootSpec | None) -> Array:
        blocks = jnp.concatenate(
            [jnp.concatenate(row, axis=1) for row in [(upper, corner), (0 * upper, upper)]]
        )
        top = _evaluate_triangular(blocks, jax.tree.map(lambda x: x[None], spec))[0][:size]
        return schur.change_basis(basis, top[:, :size] + top[:, size:]).real[..., 0]

    tangent = jax.jvp(evaluate_blocks, (0 * upper, spec), (change, tangents[1]))[1]
    return _evaluate_function(matrix, spec, stochastic), Root(
        matrix=tangent, status=jnp.zeros((), jax.dtypes.float0)
    )


def matrix_root(matrix: ArrayLike, k: ArrayLike) -> Root:
    """Return the k-th root of a matrix, for any real k > 0.

    It has first derivatives in the matrix and in k wherever the root has them, at repeated and
    defective eigenvalues too.

    >>> root = matrix_root(jnp.array([[0.25, 0.75], [0.0, 1.0]]), 2)
    >>> root.matrix.round(9).tolist(), Status(int(root.status)).name
    ([[0.5, 0.5], [0.0, 1.0]], 'OK')
    """
    return _evaluate_function(
        as_float64(matrix), _RootSpec(k=as_float64(k), rule=as_float64(Rule.PRINCIPAL)), False
    )


def compute_transition_root(matrix: Array, k: ArrayLike, rule: ArrayLike) -> Root:
    """Return a root, by a `Rule`, of a matrix whose rows sum to 1. The eigenvalue 1 makes it faster."""
    return _evaluate_function(matrix, _RootSpec(k=as_float64(k), rule=as_float64(rule)), True)


def matrix_log(matrix: ArrayLike) -> Root:
    """Return the principal logarithm of a transition matrix. `OK` means that it is a generator."""
    return _evaluate_function(as_float64(matrix), None, False)
