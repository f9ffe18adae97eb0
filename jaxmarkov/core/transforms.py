"""Batching rules: control flow that stays a branch under `vmap`, and batches of bounded size."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax


@jax.custom_batching.custom_vmap
def reduce_all_replicates(condition: Array) -> Array:
    """Return `condition`, or under `vmap` whether it holds for the whole batch.

    The result has no batch axis, so a `lax.cond` on it runs one branch, not both.
    """
    return condition


@reduce_all_replicates.def_vmap
def _reduce_batch(_size: int, _is_batched: list[bool], condition: Array) -> tuple[Array, bool]:
    return reduce_all_replicates(condition.all()), False


@jax.custom_batching.custom_vmap
def max_over_replicates(count: Array) -> Array:
    """Return `count`, or under `vmap` its maximum over the batch, so that a loop to it masks no carry."""
    return count


@max_over_replicates.def_vmap
def _maximize_batch(_size: int, _is_batched: list[bool], count: Array) -> tuple[Array, bool]:
    return max_over_replicates(count.max()), False


def limit_batch_size[Arguments, Result](
    function: Callable[[Arguments], Result], batch_size: int
) -> Callable[[Arguments], Result]:
    """Return `function` such that `vmap` applies it to `batch_size` replicates at a time.

    That bounds its memory. Further `vmap`s around the first become loops.
    """
    limited = jax.custom_batching.custom_vmap(function)

    @limited.def_vmap
    def map_batches(size: int, is_batched: list[Arguments], arguments: Arguments) -> tuple[Result, Result]:
        leaves, tree = jax.tree.flatten(arguments)
        flags = jax.tree.leaves(is_batched)
        batch_count = -(-size // batch_size)
        # The last batch repeats replicates, because a smaller one would be compiled separately.
        indices = (jnp.arange(batch_count * -(-size // batch_count)) % size).reshape(batch_count, -1)

        @jax.custom_batching.sequential_vmap
        def run_batches(leaves: list[Array]) -> Result:
            def run_replicate(index: Array) -> Result:
                selected = [leaf[index] if flag else leaf for leaf, flag in zip(leaves, flags, strict=True)]
                return function(jax.tree.unflatten(tree, selected))

            results: Result = lax.map(jax.vmap(run_replicate), indices)
            return results

        results = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:size], run_batches(leaves))
        return results, jax.tree.map(lambda _: True, results)

    return limited
