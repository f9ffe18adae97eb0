"""Batches of a few fixed sizes, so that inputs of any length share compiled programs."""

from collections.abc import Callable, Iterator

import jax
import numpy as np

from jaxmarkov.runtime.parallel import map_parallel


def next_power_of_two(size: int, minimum: int = 1) -> int:
    """Round `size` up to a power of two that is at least `minimum`.

    >>> next_power_of_two(5), next_power_of_two(3, minimum=16)
    (8, 16)
    """
    return max(minimum, 1 << max(int(size) - 1, 0).bit_length())


def round_up_size(size: int, minimum: int = 16) -> int:
    """Round `size` up to a power of two or, above `minimum`, to 1.5 times one.

    >>> round_up_size(1), round_up_size(40), round_up_size(49)
    (16, 48, 64)
    """
    power = next_power_of_two(size, minimum)
    return power * 3 // 4 if power > minimum and size <= power * 3 // 4 else power


def select_batch_size(capacity: int, item_size: int, maximum: int) -> int:
    """Return the largest power of two, from 1 to `maximum`, of items of `item_size` that fit `capacity`."""
    return min(maximum, next_power_of_two(capacity // item_size + 1, 2) // 2)


def pad_axis(values: np.ndarray, size: int, axis: int = 0, fill: float = 0) -> np.ndarray:
    """Return `values` with `axis` extended to `size` by `fill`."""
    widths = [(0, 0)] * values.ndim
    widths[axis] = (0, size - values.shape[axis])
    return np.pad(values, widths, constant_values=fill)


def index_tree[Tree](tree: Tree, index: object) -> Tree:
    """Return the pytree whose arrays are those of `tree` at `index`."""
    selected: Tree = jax.tree.map(lambda values: values[index], tree)
    return selected


def iterate_batches[Result](
    process_batch: Callable[[np.ndarray, int], Result], item_count: int, batch_size: int
) -> Iterator[Result]:
    """Yield `process_batch(indices, count)` for consecutive batches, computed on all cores.

    `indices` always has `batch_size` entries: those after the first `count` repeat the last item. The
    first axis of each array in the result is cut to `count`.
    """

    def run_batch(start: int) -> Result:
        count = min(batch_size, item_count - start)
        indices = start + np.minimum(np.arange(batch_size), count - 1)
        return index_tree(process_batch(indices, count), slice(count))

    return map_parallel(run_batch, range(0, item_count, batch_size))


def map_batches[Result](
    process_batch: Callable[[np.ndarray, int], Result], item_count: int, batch_size: int
) -> Result:
    """Return the results of `iterate_batches`, concatenated on their first axis."""
    batches = iterate_batches(process_batch, item_count, batch_size)
    result: Result = jax.tree.map(lambda *parts: np.concatenate(parts), *batches)
    return result
