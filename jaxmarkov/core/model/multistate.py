"""The model that every continuous-time likelihood takes: one pytree with named linear predictors."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarkov.core.model.emissions import DirectObservation, Emission, Observations
from jaxmarkov.core.model.intensities import build_generator
from jaxmarkov.core.model.latent import StateMap
from jaxmarkov.core.model.penalty import Penalty
from jaxmarkov.core.model.predictors import LinearPredictor
from jaxmarkov.core.precision import Values


class MultiStateModel(NamedTuple):
    """The map from the free parameters θ to generators, emissions and initial probabilities.

    The predictor "intensity" gives the log intensities. "initial" gives the logits of the first true
    state where `initial_mask` is set. The `emission` reads the predictors that it names. With a
    `state_map`, the generator is on latent states, and "stayer" gives the logit of each state's stayers.
    """

    transition_basis: Values  # [transition, from-state, to-state]: 1 at the transition's entry
    predictors: dict[str, LinearPredictor]
    emission: Emission = DirectObservation()
    initial_mask: Values | None = None  # [state]: the possible first states; None conditions on the first row
    state_map: StateMap | None = None
    penalty: Penalty | None = None  # the maximiser subtracts it; a `Likelihood` ignores it
    # [transition]: 1 where a frailty acts. "frailty" gives its log sd. It is the last column of "intensity".
    frailty_mask: Values | None = None

    @property
    def intensity(self) -> LinearPredictor:
        """The predictor of the log intensities."""
        return self.predictors["intensity"]

    @property
    def state_count(self) -> int:
        """The number of states of the generator."""
        return int(self.transition_basis.shape[1])

    def compute_coefficients(self, parameters: Array) -> dict[str, Array]:
        """Return each predictor's coefficients [column, output] at θ."""
        return {
            name: predictor.compute_coefficients(parameters) for name, predictor in self.predictors.items()
        }

    def compute_generators(self, parameters: Array, design: Array) -> Array:
        """Return the generators [from-state, to-state, pattern] for a `design` [column, pattern]."""
        return build_generator(self.intensity.compute_outputs(parameters, design), self.transition_basis)

    def compute_initial_weights(self, coefficients: Mapping[str, Array], observations: Observations) -> Array:
        """Return P(first true state) as [step, state, lane], or ones if the first row is conditioned on."""
        shape = observations.observed_mask.shape
        if self.initial_mask is None:
            return jnp.ones(shape)
        logits = observations.compute_outputs(coefficients, "initial")
        return jnp.broadcast_to(jax.nn.softmax(logits, axis=1, where=self.initial_mask[None, :, None]), shape)

    def reparameterize(self, shift: Values, jacobian: Values) -> MultiStateModel:
        """Return the model in new parameters φ, where θ = `shift` + `jacobian` @ φ."""
        predictors = {
            name: predictor.reparameterize(shift, jacobian) for name, predictor in self.predictors.items()
        }
        penalty = None if self.penalty is None else self.penalty.reparameterize(shift, jacobian)
        return self._replace(predictors=predictors, penalty=penalty)
