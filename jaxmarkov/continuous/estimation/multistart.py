"""From a bound model to its maximum: its likelihood, and when to try further starts."""

import functools

import numpy as np

from jaxmarkov.continuous.estimation import (
    kernels,
    labelling,
    partition,
    rate_objectives,
    refinement,
    sequence_packing,
    starts,
)
from jaxmarkov.continuous.estimation.frailty_objective import FrailtyObjective
from jaxmarkov.continuous.estimation.objective import BlockedObjective
from jaxmarkov.continuous.estimation.penalties import build_penalty
from jaxmarkov.continuous.model.bound_model import BoundModel
from jaxmarkov.continuous.model.families import Family
from jaxmarkov.continuous.model.state_space import StateSpace
from jaxmarkov.core.model.densities import LOG_DENSITIES
from jaxmarkov.core.model.emissions import (
    DirectObservation,
    Emission,
    Misclassification,
    OutcomeDensity,
    Outcomes,
)
from jaxmarkov.core.model.latent import StateMap
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.model.predictors import LinearPredictor
from jaxmarkov.core.optimize.newton import OptimizerState
from jaxmarkov.core.status import Status
from jaxmarkov.errors import InputError

# Further starts pause with this much log-likelihood left to gain, which shows their maximum well enough.
_COARSE_TOLERANCE = 0.3
# Above this rate x mean interval, visits cannot time a transition and the likelihood has a plateau.
MAX_RESOLVED_RATE_TIME = 20.0


def build_state_map(space: StateSpace) -> StateMap | None:
    """Return the map from the latent states of `space`, or None if they are the reported ones."""
    latent = space.latent
    if not latent.is_expanded:
        return None
    return StateMap(
        membership=latent.membership,
        first_phase=np.eye(len(latent.states))[latent.first_phases],
        stayer=latent.membership.T * latent.is_stayer,
    )


def _build_emission(bound: BoundModel) -> Emission:
    mask = bound.space.misclassification_mask
    codes: Emission = DirectObservation() if mask is None else Misclassification(mask=mask)
    densities = tuple(
        OutcomeDensity(
            log_density=group.family.log_density
            if isinstance(group.family, Family)
            else LOG_DENSITIES[group.family.name],
            outcome_index=group.outcome_index,
            state_indices=group.state_indices,
            location_predictor=group.location_predictor,
            shape_predictor=group.shape_predictor,
        )
        for group in bound.outcome_groups
    )
    return Outcomes(codes=codes, densities=densities) if densities else codes


def build_core_model(bound: BoundModel) -> MultiStateModel:
    """Return the map from θ to the coefficients of the whitened designs."""
    offsets = bound.parameter_index.split_coefficients(bound.transform.offset)
    bases = bound.parameter_index.split_coefficients(bound.transform.basis.T)
    predictors = {
        name: LinearPredictor(
            offset=offsets[name], basis=np.ascontiguousarray(bases[name].transpose(1, 2, 0))
        )
        for name in offsets
    }
    model = MultiStateModel(
        transition_basis=bound.space.latent.transition_basis,
        predictors=predictors,
        emission=_build_emission(bound),
        initial_mask=bound.space.initial_mask,
        state_map=build_state_map(bound.space),
        penalty=build_penalty(bound),
    )
    return rate_objectives.add_rate_factors(bound, model)


def build_objective(bound: BoundModel) -> BlockedObjective:
    """Return the likelihood that the method of `bound` maximises."""
    model = build_core_model(bound)
    if bound.frailty is not None:
        return FrailtyObjective(bound, model)
    if bound.hazards is not None:
        return rate_objectives.build_hazard_objective(bound, model)
    if bound.spec.method == "mle":
        return BlockedObjective(
            functools.partial(sequence_packing.pack_data, bound), model, bound.records.weight
        )
    stack, weight = partition.pack_partition(bound)
    return BlockedObjective(lambda _: [stack], model, weight, is_linear=bound.spec.method == "approximate")


def _apply_start_values(bound: BoundModel, default: np.ndarray) -> np.ndarray:
    """Return `default` with the user's `start_values` substituted."""
    start_values = bound.spec.start_values
    index = bound.parameter_index
    coefficients = bound.transform.compute_coefficients(default)
    if isinstance(start_values, str):
        rates = partition.estimate_initial_rates(bound)
        bound.get_effects(coefficients)[0, rates > 0] = np.log(rates[rates > 0])
    else:
        for name, value in (start_values or {}).items():
            coefficients[index.coefficient_indices[index.index(name)]] = value
    return bound.transform.project_coefficients(coefficients)


def maximize_from(bound: BoundModel, objective: BlockedObjective, start: np.ndarray) -> OptimizerState:
    """Maximise from `start`, with lower rates if the likelihood underflows or is undefined there."""
    intercept_direction = objective.model.intensity.basis[0].sum(axis=0)
    for shift in (0.0, 1.0, 3.0, 7.0, 15.0):
        state = objective.maximize(start - shift * intercept_direction)
        if state.status != Status.NOT_FINITE:
            break
    return state


def _build_zero_likelihood_error(
    bound: BoundModel, objective: BlockedObjective, start: np.ndarray
) -> InputError:
    if bound.spec.method != "mle":
        return InputError('The likelihood is zero at the `fixed` rates. Lower them, or use method="mle".')
    is_impossible = np.zeros(len(bound.records.time), bool)
    for rows, logliks in objective.iterate_row_values(start, kernels.compute_row_logliks):
        is_impossible[rows[~np.isfinite(logliks)]] = True
    # The terms after an impossible row are undefined, so only the first is reported.
    is_impossible[1:] &= ~is_impossible[:-1] | bound.records.first[1:]
    return InputError(
        f"The model rules out the history up to {bound.histories.format_rows(is_impossible)}. "
        "Correct the rows, or allow for them in `transitions`, `misclassification`, `initial` or `fixed`."
        + " An extreme outcome has the same effect: check it, or use the family student_t."
        * bool(bound.outcome_groups)
    )


def _has_divergent_rate(bound: BoundModel, state: OptimizerState) -> bool:
    """Return whether a rate is on a plateau of the likelihood, which may conceal a higher maximum."""
    log_rates = rate_objectives.compute_typical_log_rates(bound, state.parameters)
    return bool(log_rates.max() + np.log(bound.mean_interval) > np.log(MAX_RESOLVED_RATE_TIME))


def _is_dominated(candidate: OptimizerState, best: OptimizerState) -> bool:
    """Return whether a paused `candidate` is far below the `best` maximum, or converging to it."""
    difference = candidate.trial - best.parameters
    shortfall = best.evaluation.loglik - candidate.evaluation.loglik
    is_near = (
        np.abs(difference).max() < 0.5
        and difference @ best.evaluation.observed_information @ difference < 0.3
    )
    return bool(shortfall > 10 * _COARSE_TOLERANCE or (is_near and shortfall >= 0))


def _try_starts(
    objective: BlockedObjective, best: OptimizerState, start_values: np.ndarray
) -> OptimizerState:
    """Return the highest of `best` and the maxima from `start_values` [start, parameter]."""
    if not len(start_values):
        return best
    for candidate in list(
        objective.maximize_many(start_values, tolerance=max(_COARSE_TOLERANCE, objective.tolerance))
    ):
        if best.status == Status.OK and _is_dominated(candidate, best):
            continue
        state = objective.maximize(candidate.parameters)
        # A verified maximum is preferred to a point that is higher by rounding alone.
        margin = 10 * objective.tolerance if best.status == Status.OK else -1e-3 * (state.status == Status.OK)
        if state.evaluation.loglik > best.evaluation.loglik + margin:
            best = state._replace(steps=state.steps + candidate.steps)
    return best


def run_multistart(bound: BoundModel, objective: BlockedObjective) -> OptimizerState:
    """Return the highest maximum from the default start and, where it may be a local one, further starts."""
    has_start_values = bool(bound.spec.start_values)
    default_starts = starts.list_starts(bound)
    default = default_starts[0]
    start = _apply_start_values(bound, default) if has_start_values else default
    lbfgs_steps = 0
    if bound.spec.optimizer == "lbfgs":
        start, lbfgs_steps = objective.run_lbfgs(start)
    best = maximize_from(bound, objective, start)
    if best.status == Status.NOT_FINITE and has_start_values:
        best = maximize_from(bound, objective, default)
    if best.status == Status.NOT_FINITE:
        raise _build_zero_likelihood_error(bound, objective, default)
    best = best._replace(steps=best.steps + lbfgs_steps)
    if best.status == Status.OK and has_start_values:
        return best
    best = _try_starts(objective, best, default_starts[0 if has_start_values else 1 :])
    if (
        best.status != Status.OK
        or _has_divergent_rate(bound, best)
        or labelling.has_overlapping_states(bound, best.parameters)
    ):
        best = _try_starts(objective, best, starts.list_fallback_starts(bound))
    return labelling.order_states(bound, objective, best)


def maximize_likelihood(bound: BoundModel) -> tuple[BoundModel, BlockedObjective, OptimizerState]:
    """Return `bound` with sufficient integration steps and nodes, its likelihood and the maximum."""

    def maximize(refined: BoundModel, previous: OptimizerState | None) -> refinement.Maximum:
        objective = build_objective(refined)
        if previous is not None and refinement.is_resumable(refined, previous):
            return refined, objective, objective.maximize(previous.parameters)
        return refined, objective, run_multistart(refined, objective)

    return refinement.maximize_with_refinement(bound, maximize)
