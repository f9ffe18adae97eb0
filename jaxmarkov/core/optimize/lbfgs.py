"""L-BFGS from optax, with the stopping rule that it lacks."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array, lax
from jax.typing import ArrayLike


def run_lbfgs(
    loglik: Callable[[Array], Array], start: Array, tolerance: ArrayLike, max_steps: int = 500
) -> tuple[Array, Array]:
    """Iterate until a step gains less than `tolerance`. Returns the point and the number of steps.

    Gradients alone cannot verify a maximum: pass the point to `newton.run_to_termination` for the status.
    """
    solver = optax.lbfgs(
        linesearch=optax.scale_by_zoom_linesearch(20, max_learning_rate=1.0, initial_guess_strategy="one")
    )

    def loss(parameters: Array) -> Array:
        value = -loglik(parameters)
        return jnp.where(jnp.isnan(value), jnp.inf, value)

    def step(carry: tuple[Array, Any, Array, Array]) -> tuple[Array, Any, Array, Array]:
        point, state, _, step_count = carry
        value, gradient = optax.value_and_grad_from_state(loss)(point, state=state)
        change, state = solver.update(gradient, state, point, value=value, grad=gradient, value_fn=loss)
        gain = value - optax.tree.get(state, "value")
        return jnp.where(gain > 0, point + change, point), state, gain, step_count + 1

    initial_carry = start, solver.init(start), jnp.array(jnp.inf), jnp.int32(0)
    point, _, _, step_count = lax.while_loop(
        lambda carry: (carry[2] > tolerance) & (carry[3] < max_steps), step, initial_carry
    )
    return point, step_count
