"""The covariance at a maximum, and the directions along which the likelihood is flat."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.precision import Values

# Along a direction with less information than this, the standard error of a log rate exceeds 100.
MIN_INFORMATION = 1e-4


class Diagnosis(NamedTuple):
    """Unit directions in θ that are conjugate under the information matrix."""

    directions: Values  # [parameter, direction]
    information: Values  # [direction]: the curvature along each
    is_flat: Values  # [direction]: the data do not determine θ along it

    @property
    def covariance_factor(self) -> Values:
        """F [parameter, direction], with F Fᵀ the covariance. The columns of flat directions are zero."""
        information = self.information * ~self.is_flat + self.is_flat
        return self.directions * (~self.is_flat / information**0.5)[..., None, :]

    @property
    def null_directions(self) -> Values:
        """The flat directions [parameter, direction]. The other columns are zero."""
        return self.directions * self.is_flat[..., None, :]


def diagnose_maximum(information: Array, score: Array, weight_scale: ArrayLike = 1.0) -> Diagnosis:
    """Split the parameter space into directions that the data determine and flat ones.

    This is a Cholesky factorisation that pivots on the largest remaining curvature, and therefore
    reveals the rank. It needs no LAPACK call, so it runs under `vmap` on any device.

    Args:
        information: The observed or expected information [parameter, parameter] at the maximum.
        score: The gradient that remains there. Near a boundary the curvature is as small as it is.
        weight_scale: The weight of a typical observation, which scales `MIN_INFORMATION`.
    """
    indices = jnp.arange(len(score))
    rounding_floor = 1e-12 * jnp.max(jnp.diag(information))

    def eliminate(_: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        complement, directions, is_pending = carry
        squared_norms = (directions**2).sum(axis=0)
        curvatures = jnp.diag(complement) / squared_norms
        thresholds = MIN_INFORMATION * weight_scale + 10 * jnp.abs(score) @ directions**2 / squared_norms
        is_eligible = is_pending & (curvatures > thresholds) & (curvatures > rounding_floor)
        pivot = jnp.argmax(jnp.where(is_eligible, curvatures, -jnp.inf))
        is_pending = is_pending & ~(is_eligible & (indices == pivot))
        row = complement[pivot]
        divisor = jnp.where(is_eligible[pivot], row[pivot], 1.0)
        multipliers = jnp.where(is_pending & is_eligible[pivot], row / divisor, 0.0)
        complement = complement - (row * is_pending)[:, None] * multipliers[None]
        directions = directions - directions[:, pivot, None] * multipliers[None]
        return complement, directions, is_pending

    initial = (information + information.T) / 2, jnp.eye(len(score)), jnp.ones(len(score), bool)
    complement, directions, is_flat = lax.fori_loop(0, len(score), eliminate, initial)
    squared_norms = (directions**2).sum(axis=0)
    return Diagnosis(
        directions=directions / jnp.sqrt(squared_norms)[None],
        information=jnp.diag(complement) / squared_norms,
        is_flat=is_flat,
    )
