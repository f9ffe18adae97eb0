"""Small dense linear algebra in plain JAX.

LAPACK calls in a batch can deadlock on a CPU and run one matrix at a time on a GPU.
"""

import jax.numpy as jnp
from jax import Array, lax

# Up to this inner size, fused multiplies and adds beat a call to a matrix-product kernel.
_MAX_FUSED_SIZE = 8


def matmul(left: Array, right: Array) -> Array:
    """Multiply matrices that have their batch axes last: [i, k, ...] by [k, j, ...]."""
    if len(right) > _MAX_FUSED_SIZE or (len(right) > 4 and left.shape[2:] == right.shape[2:] == (1,)):
        return jnp.einsum("ik...,kj...->ij...", left, right)
    return (left[:, :, None] * right[None]).sum(axis=1)


def gather_rows(table: Array, index: Array) -> Array:
    """Return `table[index]`. From a short table a product does it, whose gradient needs no scatter."""
    if len(table) > 64:
        return table[index]
    return jnp.tensordot((index[:, None] == jnp.arange(len(table))[None]).astype(table.dtype), table, 1)


def _eliminate(table: Array, pivoting: bool) -> tuple[Array, Array]:
    """Reduce [A | B] to [I | X] by Gauss-Jordan steps. Returns X and the smallest pivot."""
    size = table.shape[0]
    rows = jnp.arange(size)

    def eliminate_column(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        table, min_pivot = state
        if pivoting:
            pivot_row = jnp.argmax(jnp.where(rows >= k, jnp.abs(table[:, k]), -1.0))
            table = table[jnp.where(rows == k, pivot_row, jnp.where(rows == pivot_row, k, rows))]
        row = table[k] / table[k, k]
        cleared = jnp.where((rows == k)[:, None], row[None], table - table[:, k, None] * row[None])
        return cleared, jnp.minimum(min_pivot, table[k, k].real)

    table, min_pivot = lax.fori_loop(0, size, eliminate_column, (table, jnp.array(jnp.inf)))
    return table[:, size:], min_pivot


def solve(matrix: Array, right: Array) -> Array:
    """Solve `matrix @ x = right` with row pivoting. `right` is a vector or a matrix."""

    def solve_system(system: Array, values: Array) -> Array:
        return _eliminate(jnp.column_stack([system, values]), True)[0].reshape(values.shape)

    solution: Array = lax.custom_linear_solve(
        lambda x: matrix @ x,
        right,
        lambda _, values: solve_system(matrix, values),
        lambda _, values: solve_system(matrix.T, values),
    )
    return solution


def solve_positive_definite(matrix: Array, right: Array) -> tuple[Array, Array]:
    """Solve a symmetric system, and say whether the matrix is positive definite.

    The solution means nothing where it is not.
    """
    solution, min_pivot = _eliminate(jnp.column_stack([matrix, right]), False)
    return solution.reshape(right.shape), min_pivot > 0
