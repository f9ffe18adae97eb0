"""The map from latent states, such as Coxian phases and stayers, to the states that rows report."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarkov.core.precision import Values


class StateMap(NamedTuple):
    """0/1 matrices between the latent states of the generator and the reported states."""

    membership: Values  # [latent state, state]
    first_phase: Values  # [state, latent state]: where every entry into the state leads
    stayer: Values  # [state, latent state]: the state's absorbing copy, if it has one

    @property
    def is_same_state(self) -> Values:
        """Whether two latent states belong to one state, as [latent state, latent state]."""
        return self.membership @ self.membership.T > 0

    def compute_entry_matrix(self, stayer_logits: Array | None) -> Array:
        """Return P(latent state | state) at a first row as [state, latent state]. None has no stayers."""
        if stayer_logits is None:
            return jnp.asarray(self.first_phase)
        logits = stayer_logits.reshape(-1, 1)
        mixture = jax.nn.sigmoid(-logits) * self.first_phase + jax.nn.sigmoid(logits) * self.stayer
        return jnp.where(self.stayer.sum(axis=1, keepdims=True) > 0, mixture, self.first_phase)
