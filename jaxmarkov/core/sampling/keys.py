"""Random keys. The simulators take any JAX key; these are the fastest that are exact under `vmap`."""

import jax
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.linalg.batch_last import materialize


def make_key(seed: ArrayLike, *numbers: ArrayLike) -> Array:
    """Return the key for a seed and further indices, such as (seed, cell, replicate).

    The seed has 64 bits and each further number 32. A key depends on nothing else, so work gives
    the same draws however it is split into blocks.
    """
    key = jax.random.key(seed, impl="philox4x32")
    for number in numbers:
        key = jax.random.fold_in(key, number)
    return key


def make_keys(seed: ArrayLike, prefix: Array, numbers: Array) -> Array:
    """Return `make_key(seed, *prefix, number)` for each of `numbers`, for use in compiled code.

    XLA would copy a chain of unrolled hashes into every use of the keys, which doubles the compile time.
    """
    key = lax.scan(lambda key, number: (jax.random.fold_in(key, number), None), make_key(seed), prefix)[0]
    keys: Array = materialize(jax.vmap(jax.random.fold_in, (None, 0)), key, numbers)
    return keys
