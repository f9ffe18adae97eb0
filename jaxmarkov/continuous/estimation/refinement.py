"""Control of the integration error: double the nodes, then the steps, until the maximum no longer moves."""

from collections.abc import Callable

import numpy as np

from jaxmarkov.continuous.estimation.objective import BlockedObjective
from jaxmarkov.continuous.model.bound_model import MAX_REFINEMENT, BoundModel
from jaxmarkov.continuous.model.frailty import MAX_NODE_REFINEMENT
from jaxmarkov.core.optimize.newton import OptimizerState
from jaxmarkov.core.status import Status
from jaxmarkov.errors import InputError, format_list

# Refinement ends when it moves the estimate by at most this many standard errors. After halving the steps,
# the error that remains is 1/15 of that for smooth rates, and 1/3 for rates with kinks.
_MAX_ESTIMATE_SHIFT = 0.02
_MAX_LOGLIK_SHIFT = 0.01  # for up to 10,000 intervals, and proportional to their number beyond

type Maximum = tuple[BoundModel, BlockedObjective, OptimizerState]
# Maximises a model, given the final state for a coarser one if there is any.
type _Maximizer = Callable[[BoundModel, OptimizerState | None], Maximum]


def is_resumable(bound: BoundModel, state: OptimizerState) -> bool:
    """Return whether a refined model may start at `state`: a maximum, or a stall for too few nodes."""
    return bool(state.status == Status.OK or (state.status == Status.STALLED and bound.frailty is not None))


def _has_converged(bound: BoundModel, coarse: OptimizerState, fine: OptimizerState) -> bool:
    """Compare the maxima before and after a refinement."""
    weight = bound.records.weight[~bound.records.first]
    weight_unit = weight.mean() if bound.weight_type == "sampling" else min(weight.mean(), 1.0)
    shift = fine.parameters - coarse.parameters
    squared_distance = shift @ fine.evaluation.observed_information @ shift
    loglik_shift = abs(fine.evaluation.loglik - coarse.evaluation.loglik)
    return bool(
        squared_distance <= _MAX_ESTIMATE_SHIFT**2 * weight_unit
        and loglik_shift <= _MAX_LOGLIK_SHIFT * max(weight_unit, weight.sum() / 10_000)
    )


def _refine_until_stable(
    maximum: Maximum, maximize: _Maximizer, refine: Callable[[BoundModel], BoundModel], max_count: int
) -> tuple[Maximum, bool]:
    """Apply `refine` up to `max_count` times. Returns the last maximum, and whether it needs more."""
    for _ in range(max_count):
        bound, _, coarse = maximum
        bound, objective, fine = maximize(refine(bound), coarse)
        maximum = bound, objective, fine._replace(steps=fine.steps + coarse.steps)
        if fine.status == Status.OK:
            is_final = _has_converged(bound, coarse, fine)
        else:
            is_final = coarse.status != Status.OK and not is_resumable(bound, fine)
        if is_final:
            return maximum, False
    return maximum, True


def maximize_with_refinement(bound: BoundModel, maximize: _Maximizer) -> Maximum:
    """Return `bound` with sufficient integration steps and nodes, its likelihood and the maximum."""
    maximum = maximize(bound, None)
    if bound.frailty is not None:
        max_count = MAX_NODE_REFINEMENT - bound.frailty.refinement
        maximum, is_inaccurate = _refine_until_stable(
            maximum, maximize, BoundModel.refine_quadrature, max_count
        )
        if is_inaccurate:  # as where the standard deviation tends to infinity
            return *maximum[:2], maximum[2]._replace(status=np.int32(Status.STALLED))
    if bound.has_integration_steps:
        max_count = MAX_REFINEMENT - bound.covariates.refinement
        maximum, is_inaccurate = _refine_until_stable(maximum, maximize, BoundModel.refine, max_count)
        if is_inaccurate and bound.hazards is not None:
            raise InputError(
                "The rates in `hazards` change too fast, or are too large, to integrate between rows. "
                "List fewer `hazards`, give `priors` for their parameters, or use `breaks`."
            )
        if is_inaccurate:
            raise InputError(
                f"The intensities change too fast with {format_list(bound.rates_of_advance)} to integrate "
                "between rows. Use a smoother formula, or `breaks` with `advance=False`."
            )
    return maximum
