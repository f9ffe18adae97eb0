"""Generators from log intensities, and second derivatives in the log intensities."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.precision import Values

# Above this number of transitions, tangents are evaluated one at a time, which bounds the memory.
_MAX_SIMULTANEOUS_TANGENTS = 48


def build_unit_generators(transition_basis: Array) -> Array:
    """Return the generator [transition, from-state, to-state] of each transition alone, at intensity 1."""
    exits = transition_basis.sum(axis=2, keepdims=True) * jnp.eye(transition_basis.shape[1])[None]
    return transition_basis - exits


def build_generator(log_rates: Array, transition_basis: Array) -> Array:
    """Return generators [from-state, to-state, ...] from log intensities [transition, ...]."""
    return jnp.tensordot(build_unit_generators(transition_basis), jnp.exp(log_rates), axes=(0, 0))


def combine_log_rates(own: Values, partner: Values) -> Values:
    """Return the log intensities of one half of a fourth-order commutator-free Magnus step.

    `own` is at the Gauss-Legendre node in that half, and `partner` at the other. The scheme (Blanes
    and Moan 2006) uses mean x (1 + k tanh d), with d = (own - partner) / 2 and k = 2 / sqrt(3).
    Replacing k tanh d by tanh kd keeps the order and the sum of both halves, and is never negative.
    """
    logaddexp = own.__array_namespace__().logaddexp
    return logaddexp(own, partner) - logaddexp(0.0, 2 / 3**0.5 * (partner - own))


class Expansion(NamedTuple):
    """The values of a function, and the first two derivatives of each in its one argument."""

    value: Array
    first: Array
    second: Array


def expand_elementwise(function: Callable[[Array], Array], point: Array) -> Expansion:
    """Differentiate twice a `function` whose values depend on one element of `point` each."""
    tangent = (jnp.ones_like(point),)
    (value, first), (_, second) = jax.jvp(
        lambda inner: jax.jvp(function, (inner,), tangent), (point,), tangent
    )
    return Expansion(value=value, first=first, second=second)


class Composition[Inner, Auxiliary](NamedTuple):
    """The derivatives of outer(inner(log_rates)). Each jacobian has the transition as its first axis."""

    values: Inner
    auxiliary: Auxiliary
    jacobian: Inner
    auxiliary_jacobian: Auxiliary
    gradient: Array  # [transition, pattern]
    inner_curvature: Array  # [transition, transition, pattern]


def differentiate_composition[Inner, Auxiliary](
    inner: Callable[[Array], tuple[Inner, Auxiliary]],
    outer_gradient: Callable[[Inner], Inner],
    log_rates: Array,
) -> Composition[Inner, Auxiliary]:
    """Differentiate outer(inner(log_rates)) twice, omitting the curvature of the outer function.

    The caller adds that term, jacobianᵀ outer'' jacobian, which is far cheaper than propagating
    second derivatives through every row. Patterns are independent, so one tangent per transition
    serves all patterns.

    Args:
        inner: Returns (values, auxiliary values) from log intensities [transition, pattern].
        outer_gradient: Returns the gradient of the outer function at the values.
        log_rates: The point of differentiation.
    """

    def compute_gradient(point: Array) -> tuple[tuple[Inner, Auxiliary], Array]:
        values, pull_back, auxiliary = jax.vjp(inner, point, has_aux=True)
        return (values, auxiliary), pull_back(outer_gradient(lax.stop_gradient(values)))[0]

    transition_count = len(log_rates)
    tangents = jnp.broadcast_to(jnp.eye(transition_count)[..., None], (transition_count, *log_rates.shape))

    def differentiate(tangent: Array) -> tuple[tuple[tuple[Inner, Auxiliary], Array], ...]:
        return jax.jvp(compute_gradient, (log_rates,), (tangent,))

    if transition_count <= _MAX_SIMULTANEOUS_TANGENTS:
        primal, derivatives = jax.vmap(differentiate, out_axes=(None, 0))(tangents)
    else:
        primal = compute_gradient(log_rates)
        derivatives = lax.map(lambda tangent: differentiate(tangent)[1], tangents)
    (values, auxiliary), gradient = primal
    (jacobian, auxiliary_jacobian), inner_curvature = derivatives
    return Composition(
        values=values,
        auxiliary=auxiliary,
        jacobian=jacobian,
        auxiliary_jacobian=auxiliary_jacobian,
        gradient=gradient,
        inner_curvature=inner_curvature,
    )
