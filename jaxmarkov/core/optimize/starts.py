"""Starting values for the intensities, from observed transitions and time at risk."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.linalg.dense import solve_positive_definite
from jaxmarkov.core.model.multistate import MultiStateModel


def compute_crude_rates(counts: Array, exposure: Array, transition_basis: Array) -> Array:
    """Return intensities [transition] from `counts` [from-state, to-state] and `exposure` [state].

    A pair of states that is not one jump apart is divided evenly among its shortest paths. Half an
    event is added to each transition, so that none starts at zero.
    """
    identity = jnp.eye(len(counts))

    def sum_log_path_counts(adjacency: Array) -> Array:
        def extend_paths(carry: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
            path_counts, longest = carry
            extended = jnp.where(lax.stop_gradient(path_counts) > 0, 0.0, longest @ adjacency)
            return (path_counts + extended, extended), None

        (path_counts, _), _ = lax.scan(extend_paths, (identity, identity), length=len(counts) - 1)
        return jnp.sum(counts * jnp.log(jnp.where(path_counts > 0, path_counts, 1.0)))

    events = jnp.tensordot(transition_basis, jax.grad(sum_log_path_counts)(transition_basis.sum(axis=0)), 2)
    mean_interval = exposure.sum() / jnp.maximum(counts.sum(), 1e-300)
    origin_mask = transition_basis.sum(axis=2)
    # Each passage through a state implies some time in it, although no interval starts there.
    passages = (origin_mask.T @ events - (counts.sum(axis=1) - jnp.diag(counts))).clip(0)
    return (events + 0.5) / (origin_mask @ (exposure + (1 + passages / 2) * mean_interval))


def compute_default_start(model: MultiStateModel, counts: Array, exposure: Array) -> Array:
    """Return the θ whose coefficients are nearest to the crude rates, with no covariate effects."""
    predictor = model.intensity
    log_rates = jnp.log(compute_crude_rates(counts, exposure, model.transition_basis))
    target = jnp.zeros_like(predictor.offset).at[0].set(log_rates)
    basis = predictor.basis.reshape(target.size, -1)
    normal_matrix = basis.T @ basis
    # A parameter that no intensity depends on starts at zero.
    normal_matrix = normal_matrix + jnp.diag(jnp.diag(normal_matrix) == 0)
    return solve_positive_definite(normal_matrix, (target - predictor.offset).ravel() @ basis)[0]
