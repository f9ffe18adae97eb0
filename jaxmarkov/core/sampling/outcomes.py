"""The observation process: what is recorded, given the true state."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmarkov.core.sampling.chains import build_alias_table, sample_alias


def sample_outcomes(key: Array, probabilities: ArrayLike | None, state: Array) -> Array:
    """Draw an outcome for each `state` from `probabilities` [state, outcome]. None records the state."""
    if probabilities is None:
        return state
    bits = jax.random.bits(key, state.shape, jnp.uint32)
    return sample_alias(build_alias_table(probabilities), state, bits)
