"""The arrays that `core` works on, and its float64 requirement."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

# A field of a record: a JAX array, or a NumPy one on its way into or out of compiled code.
Values = Any


def as_float64(values: ArrayLike) -> jax.Array:
    """Return `values` as a float64 array, or say clearly that JAX has float64 turned off.

    `core` never turns it on: under a caller's float32 `jit` the inputs would be rounded already.
    """
    if jax.dtypes.canonicalize_dtype(jnp.float64) != jnp.float64:
        raise TypeError(
            "jaxmarkov.core needs float64. Call it inside `with jax.enable_x64():`, or set "
            '`jax.config.update("jax_enable_x64", True)` when your program starts.'
        )
    return jnp.asarray(values, dtype=jnp.float64)
