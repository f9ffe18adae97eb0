"""Powers of matrices [state, state, batch] by products alone, with an exponent for each batch element.

The loops have dynamic lengths, so they support only forward-mode autodiff. That suffices
for gradients too: see `pull_back_power`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.linalg.batch_last import (
    broadcast_like,
    get_diagonal,
    identity_like,
    matmul,
    max_abs,
    tree_where,
)

Power = Callable[[Array, Array], Array]

# Enough for real eigenvalues above 0.06.
_MAX_TERMS = 400


def compute_integer_power(matrices: Array, exponent: Array) -> Array:
    """Return the matrices to the power of integers, by repeated squaring."""
    exponent = exponent.astype(jnp.int32)

    def apply_bit(state: tuple[Array, Array]) -> tuple[Array, Array]:
        power, bit_index = state
        square = matmul(power, power)
        is_odd = (exponent >> bit_index) & 1 == 1
        return lax.cond(
            is_odd.any(), lambda: tree_where(is_odd, matmul(square, matrices), square), lambda: square
        ), bit_index - 1

    top_bit = 31 - lax.clz(jnp.maximum(exponent.max(), 1))
    first = tree_where(exponent >> top_bit == 1, matrices, identity_like(matrices))
    return lax.while_loop(lambda state: state[1] >= 0, apply_bit, (first, top_bit - 1))[0]


def compute_binomial_power(matrices: Array, exponent: Array) -> tuple[Array, Array]:
    """Return principal real powers of transition matrices, and whether the series converged.

    It converges when the eigenvalues lie well to the right of zero, as in most models in use.
    """
    eye = identity_like(matrices)
    integer_part = jnp.floor(exponent)
    # Halfway between 1 and an estimate of the smallest eigenvalue.
    centre = lax.stop_gradient(1 + jnp.maximum(get_diagonal(matrices).min(axis=0), 0.2)) / 2
    deviation = matrices / broadcast_like(centre, eye) - eye
    fraction = exponent - integer_part

    def add_term(state: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        total, term, is_active, count = state
        term = matmul(term, deviation) * broadcast_like(
            jnp.where(is_active, (fraction - count) / (count + 1), 0.0), eye
        )
        size = max_abs(term)
        # A divergent series stops after its first large term, which the test of `total` detects.
        return total + term, term, (size > 1e-17) & (size < 10), count + 1

    total, _, is_active, _ = lax.while_loop(
        lambda state: state[2].any() & (state[3] < _MAX_TERMS),
        add_term,
        (eye, eye, fraction > 0, jnp.zeros(())),
    )
    power = matmul(
        total * broadcast_like(centre**fraction, eye), compute_integer_power(matrices, integer_part)
    )
    return power, ~is_active & (max_abs(total) < 3)


def compute_real_power(matrices: Array, exponent: Array) -> Array:
    """Return `compute_binomial_power` without its status."""
    return compute_binomial_power(matrices, exponent)[0]


def pull_back_power(power: Power, matrices: Array, exponent: Array, weights: Array) -> Array:
    """Return the gradient of Σ weights x power(matrices).

    For a function of a matrix, that is the function's derivative at the transpose along the weights.
    """
    gradient: Array = jax.jvp(lambda x: power(x, exponent), (matrices.swapaxes(0, 1),), (weights,))[1]
    return gradient
