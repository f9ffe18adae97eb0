"""Safeguarded Fisher scoring that finishes with Newton steps, and the test for a maximum.

The optimiser is a state machine: evaluate the likelihood at `state.trial`, pass the result to
`update_state`, and repeat. `run_to_termination` does that in one compiled loop. Data too large for
one call are evaluated block by block from the host, around the same `update_state`.

Parameters should be on a scale where 1 is a large change, as log intensities are.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.linalg.dense import solve_positive_definite
from jaxmarkov.core.precision import Values
from jaxmarkov.core.status import Status

MAX_STEPS = 300
# The largest change of a parameter in one step: a rate changes at most 20-fold.
_MAX_STEP = 3.0
# Newton's method replaces scoring once the predicted gain in log-likelihood is below this.
_NEWTON_GAIN_THRESHOLD = 10.0
# The weight of the expected information in each candidate curvature: Newton first, scoring last.
_EXPECTED_WEIGHTS = (0.0, 0.03, 0.3, 1.0)
# Before the maximum, a series this far beyond its range is still accurate enough for the next step.
MAX_RANGE_RATIO = 1.4


class Evaluation(NamedTuple):
    """A log-likelihood and its derivatives at one point."""

    loglik: Values
    score: Values  # [parameter]
    expected_information: Values  # [parameter, parameter]: positive semi-definite
    observed_information: Values  # [parameter, parameter]: minus the Hessian
    series_range_ratio: Values  # rate x time over `Series.max_rate_time`; above 1 the rest is inaccurate


Evaluator = Callable[[Array], Evaluation]


class OptimizerState(NamedTuple):
    """The best point so far, the next trial point, and the status."""

    parameters: Values
    evaluation: Evaluation  # at `parameters`
    status: Values  # `Status.OK` only at a verified maximum, which may lie on the boundary
    steps: Values
    trial: Values
    predicted_gain: Values  # of the quadratic model, at `trial`
    trust_radius: Values  # the largest change of a parameter in the next step
    proposed_step: Values  # the step to `trial`, before `_extrapolate_step`


def build_zero_evaluation(parameters: Array) -> Evaluation:
    """Return the evaluation of no data."""
    information = jnp.zeros((len(parameters), len(parameters)))
    return Evaluation(
        loglik=jnp.zeros(()),
        score=jnp.zeros_like(parameters),
        expected_information=information,
        observed_information=information,
        series_range_ratio=jnp.zeros(()),
    )


def init_state(start: Array) -> OptimizerState:
    """Return a state whose first trial is `start`."""
    zero = jnp.zeros(())
    return OptimizerState(
        parameters=start,
        evaluation=build_zero_evaluation(start)._replace(loglik=zero - jnp.inf),
        status=jnp.int32(Status.RUNNING),
        steps=jnp.int32(0),
        trial=start,
        predicted_gain=zero,
        trust_radius=zero + _MAX_STEP,
        proposed_step=jnp.zeros_like(start),
    )


def _propose_step(
    evaluation: Evaluation, trust_radius: Array, tolerance: ArrayLike
) -> tuple[Array, Array, Array]:
    """Return a step, its predicted gain, and whether `evaluation` is at a maximum."""
    score = evaluation.score
    expected = evaluation.expected_information
    observed = evaluation.observed_information
    identity = jnp.eye(len(score))
    # The floor prevents rounding error in a flat direction from being taken as curvature.
    floor = 1e-4 * tolerance + 1e-11 * jnp.diag(expected)
    weights = jnp.array(_EXPECTED_WEIGHTS)[:, None, None]
    curvatures = weights * expected[None] + (1 - weights) * observed[None]
    # Damping by |score| / trust_radius bounds each parameter's step where the curvature vanishes, as
    # it does near a boundary or along a ridge. It tends to zero at the maximum.
    damped = curvatures + (identity * (floor + jnp.abs(score) / (2 * trust_radius))[None])[None]
    # A rate near zero that should increase has curvature -|score|, so it fails this test.
    test_curvature = observed + identity * (floor + 1e-7 * jnp.diag(expected) + jnp.abs(score) / 2)[None]
    steps, is_definite = jax.vmap(solve_positive_definite, (0, None))(
        jnp.concatenate([damped, test_curvature[None]]), score
    )
    gains = steps @ score / 2
    is_maximum = is_definite[-1] & (gains[-1] < tolerance)

    scoring_index = len(_EXPECTED_WEIGHTS) - 1
    is_usable = is_definite[:-1] & (gains[scoring_index] < _NEWTON_GAIN_THRESHOLD)
    index = jnp.argmax(is_usable.at[scoring_index].set(True))
    step = steps[index] * jnp.minimum(1.0, trust_radius / jnp.max(jnp.abs(steps[index])))
    return step, step @ score - step @ curvatures[index] @ step / 2, is_maximum


def _extrapolate_step(step: Array, previous_step: Array, predicted_gain: Array, trust_radius: Array) -> Array:
    """Lengthen a step that repeats `previous_step` with a small `predicted_gain`.

    Near a boundary each Newton step only divides a vanishing rate by e.
    """
    is_repeated = jnp.abs(step - previous_step) < 0.1 * jnp.abs(step)
    repeated_size = jnp.max(jnp.where(is_repeated, jnp.abs(step), 0.0))
    other_size = jnp.max(jnp.where(is_repeated, 0.0, jnp.abs(step)))
    is_near_boundary = (repeated_size > 0.1) & (other_size < 0.2 * repeated_size) & (predicted_gain < 0.1)
    factor = jnp.clip(2 * trust_radius / repeated_size, 1, 7)
    return jnp.where(is_near_boundary & is_repeated, step * factor, step)


def update_state(
    state: OptimizerState, evaluation: Evaluation, tolerance: ArrayLike, max_steps: ArrayLike = MAX_STEPS
) -> OptimizerState:
    """Accept or reject the `evaluation` at `state.trial`, then set the next trial or a final status.

    `tolerance` is the log-likelihood that may remain to be gained at a maximum.
    """
    gain = evaluation.loglik - state.evaluation.loglik
    is_finite = jnp.isfinite(
        evaluation.loglik + jnp.sum(evaluation.expected_information + evaluation.observed_information)
    )
    is_first = state.steps == 0
    # The second term allows for rounding in the sum over rows.
    is_accepted = is_finite & (gain >= 1e-4 * state.predicted_gain - 1e-14 * jnp.abs(evaluation.loglik))
    # A step far beyond the range of the series is usually too long, so a shorter one is tried first.
    max_range_ratio = jnp.maximum(MAX_RANGE_RATIO, 3 * state.evaluation.series_range_ratio)
    is_accepted &= is_first | ~(evaluation.series_range_ratio > max_range_ratio)
    parameters, best_evaluation = jax.tree.map(
        lambda new, old: jnp.where(is_accepted, new, old),
        (state.trial, evaluation),
        (state.parameters, state.evaluation),
    )
    step_size = jnp.max(jnp.abs(state.trial - state.parameters))
    is_poor = gain < state.predicted_gain / 4 - tolerance
    accepted_radius = jnp.where(is_poor, step_size / 2, jnp.minimum(3 * state.trust_radius, _MAX_STEP))
    trust_radius = jnp.where(is_accepted, accepted_radius, step_size / 4)
    step, predicted_gain, is_maximum = _propose_step(best_evaluation, trust_radius, tolerance)

    is_out_of_range = evaluation.series_range_ratio > jnp.where(is_maximum, 1, MAX_RANGE_RATIO)
    is_stalled = ~(jnp.max(jnp.abs(step)) > 1e-13)
    status = jnp.int32(Status.RUNNING)
    for condition, code in [  # a later status overrides an earlier one
        (state.steps + 1 >= max_steps, Status.STEP_LIMIT),
        (is_stalled, Status.STALLED),
        # Beyond its range, the truncation error of the series can exceed the gain that remains.
        (is_stalled & (best_evaluation.series_range_ratio > 1), Status.OUT_OF_REACH),
        (is_maximum, Status.OK),
        (~jnp.isfinite(best_evaluation.loglik), Status.NOT_FINITE),
        (is_out_of_range & (is_accepted | is_first), Status.OUT_OF_REACH),
    ]:
        status = jnp.where(condition, jnp.int32(code), status)
    previous_step = state.proposed_step * is_accepted
    return OptimizerState(
        parameters=parameters,
        evaluation=best_evaluation,
        status=status,
        steps=state.steps + 1,
        trial=parameters + _extrapolate_step(step, previous_step, predicted_gain, trust_radius),
        predicted_gain=predicted_gain,
        trust_radius=trust_radius,
        proposed_step=step,
    )


def run_to_termination(
    evaluate: Evaluator, state: OptimizerState, tolerance: ArrayLike, max_steps: ArrayLike = MAX_STEPS
) -> OptimizerState:
    """Update `state` while its status is `RUNNING`. Reverse-mode autodiff cannot pass this loop."""
    return lax.while_loop(
        lambda state: state.status == Status.RUNNING,
        lambda state: update_state(state, evaluate(state.trial), tolerance, max_steps),
        state,
    )


def compute_default_tolerance(total_weight: Values) -> Values:
    """Return a tolerance just above the rounding error of a sum over `total_weight` intervals.

    With 2,000 intervals, the estimate is then within 5e-5 standard errors of the maximum.
    """
    return 5e-13 * total_weight
