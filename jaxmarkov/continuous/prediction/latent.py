"""Quantities between reported states, from the generator of a model with phases or stayers.

Each is for a subject who has just entered the row's state. With stayers, it is at a first row.
"""

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxmarkov.core import derived
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.latent import StateMap
from jaxmarkov.inference import quantities
from jaxmarkov.inference.quantities import Formula

# The formulas that describe one sojourn. A stayer's never ends, so they are for movers.
SOJOURN_FORMULAS = (quantities.SOJOURN.formula, quantities.NEXT_STATE.formula)


def matmul_with_infinities(left: Array, right: Array) -> Array:
    """Multiply non-negative matrices, with zero times infinity taken as zero."""
    is_infinite = (1.0 * jnp.isinf(left)) @ (1.0 * (right > 0)) + (1.0 * (left > 0)) @ (
        1.0 * jnp.isinf(right)
    )
    product = jnp.where(jnp.isinf(left), 0.0, left) @ jnp.where(jnp.isinf(right), 0.0, right)
    return jnp.where(is_infinite > 0, jnp.inf, product)


def _evaluate_sojourn_formula(
    formula: Formula, generators: Array, lengths: Array, state_map: StateMap, series: Series
) -> Array:
    """Evaluate `formula` on the process in which each exit leads to an absorbing copy of its destination."""
    latent_count, state_count = state_map.membership.shape
    is_same_state = state_map.is_same_state[None]
    exits = jnp.where(is_same_state, 0.0, generators) @ state_map.membership
    stopped = jnp.concatenate([jnp.where(is_same_state, generators, 0.0), exits], axis=2)
    stopped = jnp.pad(stopped, ((0, 0), (0, state_count), (0, 0)))
    if formula is quantities.NEXT_STATE.formula:
        return derived.visits(stopped, lengths, 0.0, series)[:, :latent_count, latent_count:]
    is_copy = 1.0 * (jnp.arange(latent_count + state_count) >= latent_count)
    return derived.first_passage(stopped, is_copy, lengths, series)[:, :latent_count, None]


def evaluate_reported_formula(
    formula: Formula,
    generators: Array,
    lengths: Array,
    argument: ArrayLike,
    series: Series,
    state_map: StateMap,
    stayer_logits: Array | None,
) -> Array:
    """Return `formula` as [segment, reported state, column], for a schedule of latent `generators`."""
    membership = jnp.asarray(state_map.membership)
    if formula in SOJOURN_FORMULAS:
        values = _evaluate_sojourn_formula(formula, generators, lengths, state_map, series)
        stayer_logits = None
    elif formula is quantities.FIRST_PASSAGE.formula:
        values = formula(generators, lengths, membership @ jnp.asarray(argument), series)
    elif formula in (quantities.VISITS.formula, quantities.PASSAGE_PROBABILITY.formula):
        # Every entry into a state is into its first phase.
        values = formula(generators, lengths, argument, series)[..., state_map.first_phase.argmax(axis=1)]
        if formula is quantities.PASSAGE_PROBABILITY.formula:
            values = jnp.where(membership[None] > 0, 1.0, values)
    else:
        values = matmul_with_infinities(formula(generators, lengths, argument, series), membership)
    return matmul_with_infinities(state_map.compute_entry_matrix(stayer_logits), values)
