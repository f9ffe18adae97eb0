"""What the forward algorithm implies about the states behind packed histories."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.likelihoods.filtering import run_filter
from jaxmarkov.core.likelihoods.forward import Sequences
from jaxmarkov.core.linalg.batch_last import identity_like
from jaxmarkov.core.linalg.dense import matmul
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.multistate import MultiStateModel


def forecast_codes(data: Sequences, parameters: Array, model: MultiStateModel, series: Series) -> Array:
    """Return the probability of recording each state given the earlier rows, as [step, lane, state]."""
    predicted = run_filter(data.compute_inputs(parameters, model, series))[1].swapaxes(1, 2)
    if model.state_map is not None:
        predicted = predicted @ model.state_map.membership
    return model.emission.predict_codes(model.compute_coefficients(parameters), data.observations, predicted)


def smooth_states(data: Sequences, parameters: Array, model: MultiStateModel, series: Series) -> Array:
    """Return the probability of each latent state given the whole history, as [step, lane, state]."""
    inputs = data.compute_inputs(parameters, model, series)

    def sum_logliks(emission_likelihood: Array) -> Array:
        return run_filter(inputs._replace(emission_likelihood=emission_likelihood))[0].sum()

    gradient: Array = jax.grad(sum_logliks)(inputs.emission_likelihood)
    return (inputs.emission_likelihood * gradient).swapaxes(1, 2)


def decode_states(data: Sequences, parameters: Array, model: MultiStateModel, series: Series) -> Array:
    """Return the jointly most probable latent states as [step, lane], by the Viterbi algorithm.

    Only steps of non-zero weight are decoded. The states at the others, the breaks, are summed over.
    """
    inputs = data.compute_inputs(parameters, model, series)
    identity = identity_like(inputs.matrices[0])
    state_count, lane_count = identity.shape[1:]
    same_state = jnp.broadcast_to(jnp.arange(state_count)[:, None], (state_count, lane_count))

    def extend_paths(
        carry: tuple[Array, Array], step: tuple[Array, ...]
    ) -> tuple[tuple[Array, Array], Array]:
        path_probabilities, pending_matrix = carry
        matrix, emission_likelihood, initial_weights, is_start, is_decoded = step
        pending_matrix = matmul(pending_matrix, matrix)
        candidates = path_probabilities[:, None] * pending_matrix
        extended = jnp.where(is_start[None], initial_weights, candidates.max(axis=0))
        extended = extended * emission_likelihood
        # A new history points to the most probable last state of the previous one in its lane.
        pointers = jnp.where(
            is_start[None], path_probabilities.argmax(axis=0)[None], candidates.argmax(axis=0)
        )
        is_row = (is_decoded | is_start)[None]
        normalized = extended / extended.max(axis=0, keepdims=True)
        carry = (
            jnp.where(is_row, normalized, path_probabilities),
            jnp.where(is_row[None], identity, pending_matrix),
        )
        return carry, jnp.where(is_row, pointers, same_state)

    def follow_pointers(state: Array, pointers: Array) -> tuple[Array, Array]:
        return pointers[state, jnp.arange(lane_count)], state

    steps = (
        inputs.matrices,
        inputs.emission_likelihood,
        inputs.initial_weights,
        inputs.is_sequence_start,
        data.weight != 0,
    )
    initial = jnp.ones((state_count, lane_count)), identity
    (path_probabilities, _), pointers = lax.scan(extend_paths, initial, steps)
    return lax.scan(follow_pointers, path_probabilities.argmax(axis=0), pointers, reverse=True)[1]
