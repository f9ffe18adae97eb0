"""Batches of small matrices with the batch axis last, where a CPU works on many of them at once.

Code written for this layout can branch on the whole batch, and run an expensive fallback on only
the batch elements that need it. Code under `vmap` can do neither.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.linalg import dense

# XLA passes a large reduction to a library, which is several times slower on short axes than the
# unrolled sum. Above these lengths, unrolling costs too much compile time.
_MAX_UNROLLED_SUM = 24
_MAX_UNROLLED_PRODUCT = 12


def wrap_batch_last(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a batch-last function as one of a single replicate, whose `vmap` restores the batch axis."""
    batched = jax.custom_batching.custom_vmap(function)

    @batched.def_vmap
    def apply_batched(size: int, mapped: Any, *arrays: Any) -> tuple[Any, Any]:
        def merge(is_mapped: bool, x: Array) -> Array:
            x = jnp.moveaxis(x, 0, -1) if is_mapped else jnp.broadcast_to(x[..., None], (*x.shape, size))
            return x.reshape(*x.shape[:-2], -1)

        result = batched(*jax.tree.map(merge, list(mapped), list(arrays)))
        result = jax.tree.map(lambda x: jnp.moveaxis(x.reshape(*x.shape[:-1], -1, size), -1, 0), result)
        return result, jax.tree.map(lambda _: True, result)

    def apply_single(*arrays: Any) -> Any:
        return jax.tree.map(lambda x: x[..., 0], batched(*jax.tree.map(lambda x: x[..., None], arrays)))

    return apply_single


def broadcast_like(values: Array, like: Array) -> Array:
    """Broadcast values to the shape of `like`, aligning the last axes."""
    return jnp.broadcast_to(values, like.shape)


def tree_where(condition: Array, if_true: Any, if_false: Any) -> Any:
    """Select between two pytrees, per batch element."""
    return jax.tree.map(lambda a, b: jnp.where(broadcast_like(condition, a), a, b), if_true, if_false)


def identity_like(like: Array) -> Array:
    """Return identity matrices in the shape and type of `like` [state, state, ...]."""
    eye = jnp.eye(len(like), dtype=like.dtype)
    return broadcast_like(eye.reshape(eye.shape + (1,) * (like.ndim - 2)), like)


def get_diagonal(matrices: Array) -> Array:
    """Return the diagonals [state, ...] of matrices [state, state, ...]."""
    return matrices.reshape(-1, *matrices.shape[2:])[:: len(matrices) + 1]


def materialize(function: Callable[..., Any], *arrays: Any) -> Any:
    """Call a function and keep its result in memory.

    XLA would otherwise repeat an unrolled product inside every use of it. A branch prevents that,
    where `optimization_barrier` alone does not.
    """

    def build_zeros(*_: Any) -> Any:
        return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), jax.eval_shape(function, *arrays))

    return lax.cond(lax.optimization_barrier(jnp.array(True)), function, build_zeros, *arrays)


def prevent_fusion[Result](function: Callable[[], Result]) -> Result:
    """Return `materialize(function)` on a CPU. On a GPU a branch waits for the host, so none is used."""
    traced = jax.jit(function)
    result: Result = lax.platform_dependent(cpu=lambda: materialize(traced), default=traced)
    return result


def sum_unrolled(values: Array, axis: int = 0) -> Array:
    """Return the sum over a short axis."""
    if values.shape[axis] > _MAX_UNROLLED_SUM:
        return values.sum(axis)
    return functools.reduce(jnp.add, jnp.unstack(values, axis=axis))


@functools.partial(jax.jit, static_argnames="axis")
def sum_products(left: Array, right: Array, axis: int) -> Array:
    """Return `(left * right).sum(axis)` for a short axis. XLA vectorises the unrolled sum on a CPU."""
    if left.shape[axis] > _MAX_UNROLLED_PRODUCT:
        return (left * right).sum(axis)
    products = map(jnp.multiply, jnp.unstack(left, axis=axis), jnp.unstack(right, axis=axis), strict=True)
    result: Array = functools.reduce(jnp.add, products)
    return result


def max_unrolled(values: Array, axis: int = 0) -> Array:
    """Return the maximum over a short axis."""
    if values.shape[axis] > _MAX_UNROLLED_SUM:
        return values.max(axis)
    return functools.reduce(jnp.maximum, jnp.unstack(values, axis=axis))


@jax.jit
def _matmul_unrolled(left: Array, right: Array) -> Array:
    return functools.reduce(jnp.add, (left[:, k, None] * right[None, k] for k in range(len(right))))


def matmul(left: Array, right: Array) -> Array:
    """Like `dense.matmul`, but faster to run in wide blocks, and slower to compile."""
    if len(right) > _MAX_UNROLLED_PRODUCT:
        return dense.matmul(left, right)
    result: Array = materialize(_matmul_unrolled, left, right)
    return result


def max_abs(matrices: Array) -> Array:
    """Return the largest absolute entry of each of the matrices [state, state, ...]."""
    result: Array = materialize(lambda x: max_unrolled(max_unrolled(jnp.abs(x))), matrices)
    return result


def recompute_masked(
    pending: Array, compute: Callable[..., Any], arrays: tuple[Any, ...], results: Any, chunk_count: int = 32
) -> Any:
    """Replace `results` by `compute(*arrays)` where `pending` is true, in up to `chunk_count` chunks."""
    batch_size = len(pending)
    chunk_size = min(batch_size, max(8, batch_size // chunk_count))

    def process_chunk(carry: tuple[Array, Any]) -> tuple[Array, Any]:
        pending, results = carry
        # Unused slots repeat the first pending batch element, which adds no iterations to loops in `compute`.
        (index,) = jnp.nonzero(pending, size=chunk_size, fill_value=jnp.argmax(pending))
        result = compute(*jax.tree.map(lambda x: x[..., index], arrays))
        results = jax.tree.map(lambda old, new: old.at[..., index].set(new), results, result)
        return pending.at[index].set(False), results

    return lax.while_loop(lambda carry: carry[0].any(), process_chunk, (pending, results))[1]


def frobenius_product(left: Array, right: Array) -> Array:
    """Return the sum over both states of the entries' products."""
    return sum_unrolled(sum_unrolled(left * right))
