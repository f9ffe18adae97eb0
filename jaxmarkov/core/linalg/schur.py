"""The complex Schur form by the shifted QR algorithm, and functions of triangular matrices.

Matrices are [state, state, batch]. The recurrences are those of N. J. Higham, *Functions of
Matrices* (2008), taken one superdiagonal at a time.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.derived import compute_reachability
from jaxmarkov.core.linalg.batch_last import (
    broadcast_like,
    get_diagonal,
    identity_like,
    max_abs,
    sum_unrolled,
)
from jaxmarkov.core.linalg.dense import matmul

# Six square roots bring any eigenvalue above 1e-16 within 0.44 of 1, where 44 terms reach 1e-17.
_SQUARE_ROOTS = 6
_LOG_TERMS = 44
# Together these cover a norm of 1e6 in the exponent.
_SQUARINGS = 24
_EXP_TERMS = 9


def _rotate(stack: Array, row: Array, top: Array, bottom: Array) -> Array:
    """Apply to [T; Q] the rotation of `row` and the next that sends (top, bottom) to (r, 0)."""
    length = jnp.sqrt(top.real**2 + top.imag**2 + bottom.real**2 + bottom.imag**2)
    is_needed = (bottom != 0) & (length > 1e-150)
    scale = (1 / jnp.where(is_needed, length, 1.0)).astype(top.dtype)
    c = jnp.where(is_needed, top * scale, 1.0)[None]
    s = jnp.where(is_needed, bottom * scale, 0.0)[None]
    for axis, (cosine, sine) in enumerate([(c.conj(), s.conj()), (c, s)]):
        first, second = jnp.unstack(lax.dynamic_slice_in_dim(stack, row, 2, axis), axis=axis)
        rotated = [cosine * first + sine * second, cosine.conj() * second - sine.conj() * first]
        stack = lax.dynamic_update_slice_in_dim(stack, jnp.stack(rotated, axis), row, axis)
    return stack


def _compute_shift(upper: Array, last: Array, sweeps: Array) -> Array:
    """Return Wilkinson's shift for the block that ends at `last`, or every 11th sweep an exceptional one."""
    batch_index = jnp.arange(len(last))
    a, b, c, d = (upper[last - i, last - j, batch_index] for i, j in [(1, 1), (1, 0), (0, 1), (0, 0)])
    half = (a - d) / 2
    root = jnp.sqrt(half * half + b * c)
    denominator = half + jnp.where((half.conj() * root).real < 0, -root, root)
    # Cyclic permutations are a fixed point of Wilkinson's shift.
    return jnp.where(
        sweeps % 11 == 10, d + (0.6 + 0.45j) * c, d - b * c / jnp.where(denominator == 0, 1.0, denominator)
    )


def compute_schur_form(matrices: Array) -> tuple[Array, Array]:
    """Return upper triangular T and unitary Q with `matrices` = Q T Q*. Not differentiable."""
    size = len(matrices)
    rows = jnp.arange(size)
    # Sorted by `reachable_count`, a progressive chain is triangular, so its repeated eigenvalues are exact.
    reachable_count = jax.vmap(compute_reachability, 2, 2)(jnp.abs(matrices)).sum(axis=1)
    order = (jnp.argsort(-reachable_count, axis=0)[None] == rows[:, None, None]).astype(matrices.dtype)
    stack = jnp.concatenate([matmul(order.swapaxes(0, 1), matmul(matrices, order)), order]).astype(complex)
    if size == 1:
        return stack[:1], stack[1:]
    negligible = 2e-16 * max_abs(matrices)

    def eliminate_entry(stack: Array, index: Array) -> tuple[Array, None]:
        row, column = index
        return _rotate(stack, row, stack[row, column], stack[row + 1, column]), None

    indices = [(row, column) for column in range(size) for row in range(size - 2, column, -1)]
    stack = lax.scan(eliminate_entry, stack, jnp.array(indices, int).reshape(-1, 2))[0]

    depth = jnp.pad(rows[:, None] - rows[None], ((0, size), (0, 0)))[..., None]  # below T's diagonal

    def is_coupled(stack: Array) -> Array:
        return jnp.abs(get_diagonal(stack[1:size, :-1])) > negligible[None]

    def sweep(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        stack, sweeps = carry
        links = is_coupled(stack)
        after = rows[1:, None]
        # Rounding error below the subdiagonal would propagate into it, and undo a deflation.
        is_deflated = (depth == 1) & ~jnp.pad(links, ((0, 1), (0, 0)))[None]
        stack = jnp.where((depth > 1) | is_deflated, 0.0, stack)
        last = jnp.where(links, after, 0).max(axis=0)
        first = jnp.where(~links & (after <= last[None]), after, 0).max(axis=0)
        shift = _compute_shift(stack, last, sweeps)

        def chase_bulge(row: Array, stack: Array) -> Array:
            top = jnp.where(row == first, stack[row, row] - shift, stack[row, row - 1])
            bottom = jnp.where(row == first, stack[row + 1, row], stack[row + 1, row - 1])
            return _rotate(stack, row, top, jnp.where((first <= row) & (row < last), bottom, 0.0))

        return lax.fori_loop(first.min(), last.max(), chase_bulge, stack), sweeps + 1

    stack, _ = lax.while_loop(
        lambda carry: is_coupled(carry[0]).any() & (carry[1] < 60 * size), sweep, (stack, jnp.array(0))
    )
    return jnp.where((rows[:, None] <= rows[None])[..., None], stack[:size], 0.0), stack[size:]


def change_basis(basis: Array, matrices: Array) -> Array:
    """Return `basis` x `matrices` x `basis`*, for a unitary `basis`."""
    return matmul(matmul(basis, matrices), basis.conj().swapaxes(0, 1))


def _fill_superdiagonals(values: Array, rule: Callable[[Array], Array]) -> Array:
    """Build a triangular matrix from its diagonal, taking each superdiagonal from `rule(partial)`."""
    rows = jnp.arange(len(values))
    distance = (rows[None] - rows[:, None])[..., None]
    start = jnp.where(distance == 0, values[None], 0.0)
    return lax.scan(
        lambda partial, d: (jnp.where(distance == d, rule(partial), partial), None), start, rows[1:]
    )[0]


def _invert_gaps(upper: Array, same_cluster: Array) -> Array:
    values = get_diagonal(upper)
    return 1 / jnp.where(same_cluster, 1.0, values[:, None] - values[None])


def compute_projector(upper: Array, marked: Array) -> Array:
    """Return the spectral projector on the marked eigenvalues [state, batch]. Equal ones need equal marks."""
    same_cluster = marked[:, None] == marked[None]
    inverse_gaps = _invert_gaps(upper, same_cluster)
    sign = jnp.where(marked, -1.0 + 0j, 1.0)[None]

    def rule(partial: Array) -> Array:
        # The projector is its own square and commutes with the matrix; one of the two fixes each entry.
        commutator = matmul(partial, upper) - matmul(upper, partial)
        return jnp.where(same_cluster, sign * matmul(partial, partial), commutator * inverse_gaps)

    return _fill_superdiagonals(marked.astype(upper.dtype), rule)


def compute_eigenvectors(upper: Array, same_cluster: Array) -> tuple[Array, Array]:
    """Return the eigenvectors, as a unit triangular matrix, by back substitution.

    Also returns the largest residual within the groups of `same_cluster`, which is 0 unless one is defective.
    """
    values = get_diagonal(upper)
    inverse_gaps = _invert_gaps(upper, same_cluster)
    rows = jnp.arange(len(upper))

    def substitute(vectors: Array, row: Array) -> tuple[Array, Array]:
        residual = vectors[row] * values - sum_unrolled(upper[row][:, None] * vectors)
        entries = jnp.where(
            same_cluster[row] | (rows <= row)[:, None], vectors[row], residual * inverse_gaps[row]
        )
        return vectors.at[row].set(entries), jnp.where(same_cluster[row], jnp.abs(residual), 0.0)

    vectors, residuals = lax.scan(substitute, identity_like(upper), rows, reverse=True)
    return vectors, max_abs(residuals / jnp.abs(vectors).max(axis=0, keepdims=True))


def invert_unit_triangular(upper: Array) -> Array:
    """Return the inverse of a triangular matrix with ones on its diagonal."""

    def substitute(inverse: Array, row: Array) -> tuple[Array, None]:
        return inverse.at[row].set(2 * inverse[row] - sum_unrolled(upper[row][:, None] * inverse)), None

    return lax.scan(substitute, identity_like(upper), jnp.arange(len(upper)), reverse=True)[0]


def compute_logarithm(upper: Array) -> Array:
    """Return the principal logarithm, by inverse scaling and squaring. No eigenvalue may be zero."""

    def take_square_root(matrix: Array, _: None) -> tuple[Array, None]:
        values = jnp.sqrt(get_diagonal(matrix))
        inverse_sums = 1 / (values[:, None] + values[None])
        return _fill_superdiagonals(
            values, lambda partial: (matrix - matmul(partial, partial)) * inverse_sums
        ), None

    eye = identity_like(upper)
    remainder = eye - lax.scan(take_square_root, upper, length=_SQUARE_ROOTS)[0]
    weights = (1 / jnp.arange(_LOG_TERMS, 0.0, -1)).astype(upper.dtype)
    series = lax.scan(lambda partial, c: (matmul(remainder, partial + c * eye), None), 0 * eye, weights)[0]
    return -(2.0**_SQUARE_ROOTS) * series


def compute_exponential(matrices: Array, factor: Array) -> Array:
    """Return exp(factor x matrices). Squaring exp - I, not exp, limits the rounding error."""
    eye = identity_like(matrices)
    small = matrices * broadcast_like((factor * 0.5**_SQUARINGS).astype(eye.dtype), eye)
    weights = (1 / jnp.arange(_EXP_TERMS, 0.0, -1)).astype(eye.dtype)
    remainder = lax.scan(lambda remainder, c: (c * matmul(small, eye + remainder), None), 0 * eye, weights)[0]
    return eye + lax.scan(lambda x, _: (2 * x + matmul(x, x), None), remainder, length=_SQUARINGS)[0]
