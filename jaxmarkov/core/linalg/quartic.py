"""Eigenvalues of transition matrices of up to five states, from the characteristic polynomial.

One eigenvalue is 1, which leaves at most a quartic. This is about 50 times faster than the QR
algorithm, but inaccurate where eigenvalues nearly coincide, so each batch element has an accuracy flag.
Matrices are [state, state, batch].
"""

import functools

import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.linalg.batch_last import materialize, matmul, max_unrolled, tree_where

MAX_STATES = 5
# Closer eigenvalues than this are left to the QR algorithm.
MIN_SEPARATION = 3e-4


def _compute_coefficients(matrices: Array) -> list[Array]:
    """Return a1 to a4 of x⁴ + a1 x³ + ..., with trailing coefficients at rounding level set to zero."""
    deflated = matrices[:-1, :-1] - matrices[-1:, :-1]
    square = matmul(deflated, deflated)
    size = len(deflated)
    pairs = [(i, j) for i in range(size) for j in range(size)]
    zero = jnp.zeros(matrices.shape[-1])
    traces = [sum((x[i, i] for i in range(size)), zero) for x in (deflated, square)]
    traces += [sum((x[i, j] * square[j, i] for i, j in pairs), zero) for x in (deflated, square)]
    terms: list[Array] = []
    for degree in range(1, size + 1):  # Newton's identities
        terms.append(
            -sum((a * t for a, t in zip(terms[::-1], traces, strict=False)), traces[degree - 1]) / degree
        )
    scale = jnp.sqrt(sum((deflated[i, j] ** 2 for i, j in pairs), zero))
    vanishing = zero == 0
    for degree in reversed(range(size)):
        vanishing &= jnp.abs(terms[degree]) <= 1e-15 * scale**degree
        terms[degree] = jnp.where(vanishing, 0.0, terms[degree])
    return terms + [zero] * (4 - size)


def _solve_quadratic(b: Array, c: Array) -> tuple[Array, Array, Array]:
    """Return the real parts of the roots of x² + bx + c, the larger first, and their imaginary part."""
    discriminant = b * b / 4 - c
    width = jnp.sqrt(jnp.abs(discriminant))
    real = discriminant >= 0
    outer = -b / 2 - jnp.where(real, jnp.where(b < 0, -width, width), 0.0)
    return outer, c / jnp.where(outer == 0, 1.0, outer), jnp.where(real, 0.0, width)


def _solve_cubic(a: Array, b: Array, c: Array) -> tuple[Array, Array, Array, Array]:
    """Return a real root of x³ + ax² + bx + c, then the other two as `_solve_quadratic` does."""
    p = b - a * a / 3
    q = c + a * (2 * a * a / 27 - b / 3)
    # Kahan's start, from which Newton's method converges monotonically to the root furthest from the others.
    bound = jnp.maximum(jnp.exp(jnp.log(jnp.abs(q) + 1e-300) / 3), jnp.sqrt(jnp.maximum(-p, 0.0)))
    t = jnp.where(q > 0, -1.325, 1.325) * bound
    t = lax.fori_loop(0, 7, lambda _, t: (2 * t * t * t - q) / (3 * t * t + p), t)
    root = jnp.where(c == 0, 0.0, t - a / 3)
    return root, *_solve_quadratic(a + root, b + (a + root) * root)


def _solve_quartic(a: Array, b: Array, c: Array, d: Array) -> tuple[list[Array], Array]:
    """Return the roots of x⁴ + ax³ + bx² + cx + d by Ferrari's method, and the largest imaginary part."""
    centre = -a / 4
    p = b - 6 * centre**2
    q = c + centre * (2 * b - 8 * centre**2)
    r = d + centre * (c + centre * (b - 3 * centre**2))
    single, first, second, imaginary = _solve_cubic(2 * p, p * p - 4 * r, -q * q)
    square = jnp.maximum(single, jnp.where(imaginary > 0, 0.0, jnp.maximum(first, second)))
    u = jnp.sqrt(jnp.maximum(square, 1e-300))
    left = _solve_quadratic(u, (p + square - q / u) / 2)
    right = _solve_quadratic(-u, (p + square + q / u) / 2)
    # A small u makes q / u and the imaginary parts inaccurate.
    imaginary = jnp.where(square > 1e-8, jnp.maximum(left[2], right[2]), MIN_SEPARATION / 2)
    return [x + centre for x in (*left[:2], *right[:2])], imaginary


def _solve_polynomial(size: int, a: Array, b: Array, c: Array, d: Array) -> tuple[list[Array], Array]:
    """Return the real parts of the roots, exact zeros last, and the largest imaginary part."""
    zero = jnp.zeros_like(a)
    *roots, imaginary = _solve_quadratic(a, b)
    if size > 3:
        *cubic_roots, cubic_imaginary = _solve_cubic(a, b, c)
        roots, imaginary = tree_where(c == 0, ([*roots, zero], imaginary), (cubic_roots, cubic_imaginary))
    if size > 4:
        lower = [*roots, zero], imaginary
        roots, imaginary = lax.cond(
            (d == 0).all(), lambda: lower, lambda: tree_where(d == 0, lower, _solve_quartic(a, b, c, d))
        )
    return roots[: size - 1], imaginary


def compute_small_spectrum(matrices: Array) -> tuple[Array, Array, Array]:
    """Return the eigenvalues [state, batch], and whether they are certainly real or certainly complex.

    Where they are certainly real, the first is 1, zeros are exact and come last, and the others are
    well separated.
    """
    size = len(matrices)
    coefficients = materialize(_compute_coefficients, matrices)
    roots, imaginary = materialize(functools.partial(_solve_polynomial, size), *coefficients)
    roots = materialize(jnp.stack, [0 * imaginary + 1, *roots])
    a, b, c, d = (x[None] for x in coefficients)
    index = jnp.arange(size)[:, None]
    present = index <= jnp.select([d != 0, c != 0, b != 0, a != 0], [4, 3, 2, 1])
    # One Newton step refines a root and estimates its error.
    value = (((roots + a) * roots + b) * roots + c) * roots + d
    derivative = ((4 * roots + 3 * a) * roots + 2 * b) * roots + c
    step = jnp.where(present & (index > 0), value, 0.0) / jnp.where(derivative == 0, 1e-300, derivative)
    roots = jnp.where(present, roots - step, 0.0)
    is_inaccurate = present & ~((jnp.abs(step) <= 1e-6 * jnp.abs(roots)) & (jnp.abs(roots) > 1e-11))
    for i in range(size):
        is_inaccurate |= present & (index != i) & (jnp.abs(roots - roots[i, None]) <= MIN_SEPARATION)
    return roots, (imaginary == 0) & ~max_unrolled(is_inaccurate), imaginary > MIN_SEPARATION
