"""The batched maximiser. Starts, bootstrap weights and replicates are its batch axis; a fit has one."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.optimize import newton
from jaxmarkov.core.optimize.newton import Evaluator, OptimizerState
from jaxmarkov.core.status import Status


def maximize_batch[Replicate](
    build_evaluator: Callable[[Replicate], Evaluator],
    replicates: Replicate,
    starts: Array,
    tolerances: Array,
    *,
    batch_size: int,
    max_steps: ArrayLike = newton.MAX_STEPS,
) -> OptimizerState:
    """Maximise one log-likelihood per replicate, and return the final states [replicate, ...].

    Each iteration updates at most `batch_size` replicates with status `RUNNING`. Terminated
    replicates are replaced by pending ones, so a slow replicate delays no other.

    Args:
        build_evaluator: Returns the evaluator for one slice of `replicates`.
        replicates: A pytree of whatever differs between replicates, on a first axis.
        starts: The starting parameters [replicate, parameter].
        tolerances: The log-likelihood that may remain to be gained [replicate]. A replicate whose
            tolerance is 0 is padding: it is skipped, with status `NO_DATA`.
        batch_size: The number of replicates that are evaluated together.
        max_steps: The limit on each replicate's evaluations.
    """
    states: OptimizerState = jax.vmap(newton.init_state)(starts)
    states = states._replace(status=jnp.where(tolerances > 0, states.status, jnp.int32(Status.NO_DATA)))

    def run_replicate(item: tuple[OptimizerState, Replicate, Array]) -> OptimizerState:
        state, replicate, tolerance = item
        final_state: OptimizerState = lax.cond(
            state.status == Status.RUNNING,
            lambda: newton.run_to_termination(build_evaluator(replicate), state, tolerance, max_steps),
            lambda: state,
        )
        return final_state

    def step_replicate(state: OptimizerState, replicate: Replicate, tolerance: Array) -> OptimizerState:
        return newton.update_state(state, build_evaluator(replicate)(state.trial), tolerance, max_steps)

    def step_batch(states: OptimizerState) -> OptimizerState:
        is_running = states.status == Status.RUNNING
        # Unused slots repeat the first running replicate.
        (indices,) = jnp.nonzero(is_running, size=batch_size, fill_value=jnp.argmax(is_running))
        selected = jax.tree.map(lambda values: values[indices], (states, replicates, tolerances))
        updated = jax.vmap(step_replicate)(*selected)
        merged: OptimizerState = jax.tree.map(lambda old, new: old.at[indices].set(new), states, updated)
        return merged

    if batch_size == 1:  # one replicate at a time builds its evaluator once, not at every step
        return lax.map(run_replicate, (states, replicates, tolerances))
    return lax.while_loop(lambda states: jnp.any(states.status == Status.RUNNING), step_batch, states)
