"""Sojourns in reported states, from a process on latent ones: Coxian phases and stayers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.precision import Values
from jaxmarkov.core.sampling.hazards import ParametricRates
from jaxmarkov.core.sampling.sojourns import PiecewiseRates


class LatentSojourns(NamedTuple):
    """A `SojournSampler` whose every sojourn starts in a first phase. One from time 0 may be a stayer's."""

    rates: PiecewiseRates | ParametricRates  # on the latent states
    state_indices: Values  # [latent state]: its reported state
    entry_matrix: Values  # [state, latent state]: P(latent state | state) at time 0

    def sample_sojourn(self, key: Array, state: Array, begin: Array) -> tuple[Array, Array]:
        """Draw latent sojourns until the reported state changes."""
        state_indices = jnp.asarray(self.state_indices)
        first_phase = jnp.argmax(state_indices[None] == state[:, None], axis=1).astype(state.dtype)
        stayer_key, phase_key = jax.random.split(key)
        mover_probability = jnp.asarray(self.entry_matrix)[state, first_phase]
        is_stayer = (begin == 0) & (jax.random.uniform(stayer_key, state.shape) >= mover_probability)

        def is_unfinished(carry: tuple[Array, Array, Array]) -> Array:
            _, time, latent = carry
            return jnp.isfinite(time) & (state_indices[latent] == state)

        def add_phase(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            index, time, latent = carry
            end, following = self.rates.sample_sojourn(jax.random.fold_in(phase_key, index), latent, time)
            is_active = is_unfinished(carry)
            return index + 1, jnp.where(is_active, end, time), jnp.where(is_active, following, latent)

        initial = jnp.int32(0), jnp.where(is_stayer, jnp.inf, begin), first_phase
        _, end, latent = lax.while_loop(lambda carry: is_unfinished(carry).any(), add_phase, initial)
        return end, state_indices[latent].astype(state.dtype)
