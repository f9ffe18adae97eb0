"""Eigenvalues of transition matrices [state, state, batch] as roots of the characteristic polynomial.

This is several times faster than the QR algorithm, but less accurate, so each eigenvalue has an error
radius. Complex numbers are pairs of real arrays, which XLA vectorises.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.linalg.batch_last import (
    broadcast_like,
    get_diagonal,
    identity_like,
    materialize,
    matmul,
    sum_unrolled,
)

ROUNDING_ERROR = 4e-16  # relative, of a short sum of products
# Aberth's iteration converges cubically, so a step below this leaves only rounding error.
_STEP_TOLERANCE = 1e-7
_MAX_ITERATIONS = 25

_Complex = tuple[Array, Array]


class Spectrum(NamedTuple):
    """Approximate eigenvalues [state - 1, batch], without the eigenvalue 1 that every such matrix has."""

    real: Array
    imag: Array
    radius: Array  # a disc of this radius contains an eigenvalue; large or NaN where the method fails


def _multiply_add(left: _Complex, right: _Complex, addend: _Complex) -> _Complex:
    return (
        left[0] * right[0] - left[1] * right[1] + addend[0],
        left[0] * right[1] + left[1] * right[0] + addend[1],
    )


def _compute_coefficients(matrices: Array) -> tuple[Array, Array]:
    """Return a_1 to a_n of x^n + a_1 x^(n-1) + ..., and the error bound of each trace(matrices^k) / k."""
    size = len(matrices)

    def compute_traces(power: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        following = matmul(power, matrices)
        transposed = power.swapaxes(0, 1)
        traces = [(factor * transposed).sum(axis=(0, 1)) for factor in (power, following)]
        squares = [(factor * factor).sum(axis=(0, 1)) for factor in (power, following)]
        return following, (jnp.stack(traces), jnp.stack([squares[0], jnp.sqrt(squares[0] * squares[1])]))

    first = jnp.stack([sum_unrolled(get_diagonal(matrices)), sum_unrolled(jnp.abs(get_diagonal(matrices)))])
    traces, magnitudes = (
        jnp.concatenate([head[None], values.reshape(-1, len(head))])[:size]
        for head, values in zip(first, lax.scan(compute_traces, matrices, length=size // 2)[1], strict=True)
    )

    def apply_newton_identity(history: Array, degree: Array) -> tuple[Array, tuple[Array, Array]]:
        # `history` holds the earlier coefficients, the latest first, then a_0 = 1, then zeros.
        terms = history * traces / degree
        coefficient = -sum_unrolled(terms)
        return jnp.concatenate([coefficient[None], history[:-1]]), (coefficient, sum_unrolled(jnp.abs(terms)))

    initial = jnp.zeros_like(traces).at[0].set(1.0)
    coefficients, term_sums = lax.scan(apply_newton_identity, initial, jnp.arange(1.0, size + 1))[1]
    return coefficients, ROUNDING_ERROR * (magnitudes + term_sums)


def _evaluate_polynomial(coefficients: Array, points: _Complex) -> tuple[list[_Complex], _Complex]:
    """Return the partial values of Horner's rule, of which the last is the value, and the derivative."""
    zero = jnp.zeros_like(points[0])
    partials = [(zero + 1, zero)]
    derivative = zero, zero
    for coefficient in coefficients:
        derivative = _multiply_add(derivative, points, partials[-1])
        partials.append(_multiply_add(partials[-1], points, (coefficient[None], zero)))
    return partials, derivative


def _compute_aberth_step(coefficients: Array, points: _Complex) -> _Complex:
    partials, derivative = _evaluate_polynomial(coefficients, points)
    value, derivative = materialize(lambda *values: values, partials[-1], derivative)
    real_gaps, imag_gaps = (part[None] - part[:, None] for part in points)
    weights = 1 / (real_gaps**2 + imag_gaps**2 + 1e-200)
    repulsion = -(real_gaps * weights).sum(axis=0), (imag_gaps * weights).sum(axis=0)
    real, imag = _multiply_add(value, repulsion, derivative)
    scale = 1 / (real**2 + imag**2 + 1e-300)
    return (value[0] * real + value[1] * imag) * scale, (value[1] * real - value[0] * imag) * scale


def compute_spectrum(matrices: Array) -> Spectrum:
    """Return the eigenvalues of transition matrices of at least three states, by Aberth's iteration."""
    deflated = matrices[:-1, :-1] - matrices[-1:, :-1]
    size = len(deflated)
    centre = sum_unrolled(get_diagonal(deflated)) / size
    centred = materialize(lambda: deflated - broadcast_like(centre, deflated) * identity_like(deflated))
    coefficients, errors = _compute_coefficients(centred)

    def update_points(state: tuple[_Complex, Array, Array]) -> tuple[_Complex, Array, Array]:
        points, is_active, iteration = state
        step = _compute_aberth_step(coefficients, points)
        step = materialize(lambda: tuple(jnp.where(is_active[None], part, 0.0) for part in step))
        is_active = (jnp.abs(step[0]) + jnp.abs(step[1])).max(axis=0) > _STEP_TOLERANCE
        return (points[0] - step[0], points[1] - step[1]), is_active, iteration + 1

    # The starts lie on an ellipse around the real axis, and none is the conjugate of another.
    angles = (2 * jnp.pi * (jnp.arange(size * 1.0) + 0.3) / size)[:, None]
    scale = jnp.sqrt(2 * (centred**2).sum(axis=(0, 1)) / size)[None]
    starts = scale * jnp.cos(angles), 0.3 * scale * jnp.sin(angles)
    points = lax.while_loop(
        lambda state: state[1].any() & (state[2] < _MAX_ITERATIONS),
        update_points,
        (starts, jnp.ones(centre.shape, bool), jnp.array(0)),
    )[0]
    # A disc of radius degree x |p / p'| contains a root of p. An error in the k-th trace changes p by a
    # multiple of a partial value.
    partials, derivative = _evaluate_polynomial(coefficients, points)
    moduli = [jnp.abs(real) + jnp.abs(imag) for real, imag in partials]
    residual = sum((error[None] * x for error, x in zip(errors, moduli[-2::-1], strict=True)), moduli[-1])
    radius = materialize(lambda: size * residual / jnp.hypot(*derivative))
    return Spectrum(real=points[0] + centre[None], imag=points[1], radius=radius)


def interpolate_function(matrices: Array, nodes: Array, values: Array) -> tuple[Array, Array]:
    """Return the polynomial through distinct real `nodes` [state, batch] at `matrices`, and its error."""
    eye = identity_like(matrices)
    indices = jnp.arange(len(nodes))[:, None]

    def add_term(state: tuple[Array, Array, Array], index: Array) -> tuple[tuple[Array, Array, Array], Array]:
        # `terms` are `values` over their gaps to the earlier nodes. A divided difference is a sum of them.
        total, factor, terms = state
        factor = matmul(factor, matrices - broadcast_like(nodes[index - 1], eye) * eye)
        gaps = jnp.where(indices == index - 1, 1.0, nodes - nodes[index - 1][None])
        terms = terms / gaps
        weighted = jnp.where(indices == index, 1.0, nodes - nodes[index][None])
        weighted = jnp.where(indices <= index, terms / weighted, 0.0)
        total = total + broadcast_like(sum_unrolled(weighted), eye) * factor
        return (total, factor, terms), sum_unrolled(jnp.abs(weighted)) * (
            1 + jnp.abs(factor).max(axis=(0, 1))
        )

    initial = broadcast_like(values[0], eye) * eye, eye, values
    (total, _, _), magnitudes = lax.scan(add_term, initial, indices[1:, 0])
    return total, ROUNDING_ERROR * magnitudes.sum(axis=0)
