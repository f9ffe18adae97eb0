"""The forward equation dP/du = P Q(u), by the Radau IIA method of order 5 with adaptive steps.

The method is L-stable, so large rates do not shorten the steps. The equation is linear, so a step is one
linear solve. Step doubling estimates the error. Only forward-mode derivatives are available.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.accrual.process import (
    Accrual,
    HazardProcess,
    build_initial_accrual,
    compute_accrual_error,
)
from jaxmarkov.core.derived import compute_reachability
from jaxmarkov.core.linalg.dense import solve
from jaxmarkov.core.linalg.exponential import mask_invalid

_ROOT = 6**0.5
_NODES = ((4 - _ROOT) / 10, (4 + _ROOT) / 10, 1.0)
# The integral from 0 to each node of each node's Lagrange polynomial. The last row holds the weights.
_TABLEAU = (
    ((88 - 7 * _ROOT) / 360, (296 - 169 * _ROOT) / 1800, (-2 + 3 * _ROOT) / 225),
    ((296 + 169 * _ROOT) / 1800, (88 + 7 * _ROOT) / 360, (-2 - 3 * _ROOT) / 225),
    ((16 - _ROOT) / 36, (16 + _ROOT) / 36, 1 / 9),
)
# On one step against two halves, which are 31 times as accurate. It is absolute below `_ERROR_FLOOR`.
_TOLERANCE = 1e-7
_ERROR_FLOOR = 1e-3
_MAX_STEPS = 4000  # in one segment
# An infinite segment ends when the probability of any further change of the results is below this value.
_NEGLIGIBLE_PROBABILITY = 1e-13


class _SolverState(NamedTuple):
    accrual: Accrual
    elapsed: Array  # within the segment
    step: Array
    step_count: Array


def _compute_step(
    process: HazardProcess, log_rates: Array, discount: Array, clock: Array, step: Array
) -> Accrual:
    """Return the values over one step from `clock`."""
    identity = jnp.eye(process.origins.shape[1])
    size = len(_NODES) * len(identity)
    rates = process.compute_rates(log_rates, clock + step * jnp.array(_NODES))
    exit_rates = rates @ process.origins + discount
    generators = process.scatter_rates(rates) - exit_rates[..., None] * identity
    system = jnp.eye(size) - step * jnp.einsum("ij,jrs->isjr", jnp.array(_TABLEAU), generators).reshape(
        size, size
    )
    inverse = solve(lax.stop_gradient(system), jnp.eye(size))  # every tangent reuses it
    stages = lax.custom_linear_solve(
        lambda values: system @ values,
        jnp.tile(identity, (len(_NODES), 1)),
        lambda _, values: inverse @ values,
    )
    stages = stages.reshape(len(_NODES), *identity.shape).swapaxes(1, 2)
    durations = step * jnp.array(_TABLEAU[-1])[:, None, None] * stages
    return Accrual(
        occupancy=stages[-1],
        durations=durations.sum(axis=0),
        counts=(durations @ process.origins.T * rates[:, None]).sum(axis=0),
    )


def _append_step(before: Accrual, step: Accrual) -> Accrual:
    return Accrual(
        occupancy=before.occupancy @ step.occupancy,
        durations=before.durations + before.occupancy @ step.durations,
        counts=before.counts + before.occupancy @ step.counts,
    )


def _find_recurrent_states(process: HazardProcess, discount: Array) -> tuple[Array, Array]:
    """Return the recurrent states [state] and the reachability, once integrable rates have vanished."""
    is_persistent = 1.0 * ~process.baseline.is_integrable
    is_reachable = compute_reachability(process.scatter_rates(is_persistent))
    may_end = (is_persistent * (1 - process.destinations.sum(axis=1))) @ process.origins > 0
    is_transient = (is_reachable & (~is_reachable.T | may_end[None])).any(axis=1)
    return ~is_transient & (discount == 0), is_reachable


def _mark_infinite_values(process: HazardProcess, discount: Array, accrual: Accrual) -> Accrual:
    """Return `accrual` with the limits of the values that grow without bound."""
    baseline = process.baseline
    is_recurrent, _ = _find_recurrent_states(process, discount)
    is_unbounded = compute_reachability(process.scatter_rates(jnp.ones(len(baseline.shapes)))) & is_recurrent
    is_recurring = (1.0 * is_unbounded @ process.origins.T > 0) & ~baseline.is_integrable
    # Ever shorter sojourns in a recurrent state can have a finite sum.
    has_growing_exit = 1.0 * (baseline.shapes > 0) @ process.origins > 0
    return accrual._replace(
        durations=jnp.where(is_unbounded, jnp.where(has_growing_exit, jnp.nan, jnp.inf), accrual.durations),
        counts=jnp.where(is_recurring, jnp.inf, accrual.counts),
    )


def solve_forward_equation(process: HazardProcess, discount: Array) -> Accrual:
    """Return the values at the end of each segment, on a clock that no transition resets."""
    baseline = process.baseline
    is_recurrent, is_reachable = _find_recurrent_states(process, discount)

    def integrate_segment(
        carry: tuple[Accrual, Array], segment: tuple[Array, Array, Array]
    ) -> tuple[tuple[Accrual, Array], Accrual]:
        log_rates, length, start = segment

        def is_unfinished(state: _SolverState) -> Array:
            rates = process.compute_rates(log_rates, start + state.elapsed)
            remaining_hazards = jnp.where(baseline.is_integrable, rates / -baseline.shapes, 0.0)
            is_pending = ~is_recurrent + jnp.minimum(is_reachable @ (remaining_hazards @ process.origins), 1)
            is_converged = (jnp.abs(state.accrual.occupancy) @ is_pending).max() < _NEGLIGIBLE_PROBABILITY
            return jnp.where(jnp.isinf(length), ~is_converged, state.elapsed < length)

        def attempt_step(state: _SolverState) -> _SolverState:
            is_last = state.step >= length - state.elapsed
            step = jnp.where(is_last, length - state.elapsed, state.step)
            clocks = start + state.elapsed + step * jnp.array([0.0, 0.0, 0.5])
            steps = jax.vmap(_compute_step, (None, None, None, 0, 0))(
                process, log_rates, discount, clocks, step * jnp.array([1.0, 0.5, 0.5])
            )
            whole, first, second = (Accrual._make(values[index] for values in steps) for index in range(3))
            accurate = _append_step(_append_step(state.accrual, first), second)
            error = compute_accrual_error(accurate, _append_step(state.accrual, whole), _ERROR_FLOOR)
            ratio = jnp.nan_to_num(lax.stop_gradient(error) / _TOLERANCE, nan=jnp.inf)
            is_accepted = ratio <= 1
            proposal = step * jnp.clip(0.85 * ratio ** (-1 / 6), 0.02, 8.0)
            return _SolverState(
                accrual=jax.tree.map(
                    lambda new, old: jnp.where(is_accepted, new, old), accurate, state.accrual
                ),
                elapsed=jnp.where(
                    is_accepted, jnp.where(is_last, length, state.elapsed + step), state.elapsed
                ),
                step=jnp.where(is_accepted & is_last, jnp.maximum(proposal, state.step), proposal),
                step_count=state.step_count + 1,
            )

        initial = _SolverState(
            accrual=carry[0], elapsed=jnp.zeros(()), step=carry[1], step_count=jnp.int32(0)
        )
        state = lax.while_loop(
            lambda state: is_unfinished(state) & (state.step_count < _MAX_STEPS), attempt_step, initial
        )
        accrual = Accrual._make(mask_invalid(values, ~is_unfinished(state)) for values in state.accrual)
        limit = _mark_infinite_values(process, discount, accrual)
        output = jax.tree.map(lambda new, old: jnp.where(jnp.isinf(length), new, old), limit, accrual)
        return (accrual, state.step), output

    starts = process.clock_start + jnp.append(0.0, jnp.cumsum(process.lengths[:-1]))
    segments = process.log_rates, process.lengths, starts
    accrual = lax.scan(integrate_segment, (build_initial_accrual(process), jnp.ones(())), segments)[1]
    # Below the tolerance, a value and its derivatives are rounding error of either sign.
    is_negligible = accrual.occupancy < _NEGLIGIBLE_PROBABILITY
    return accrual._replace(occupancy=jnp.where(is_negligible, 0.0, accrual.occupancy))
