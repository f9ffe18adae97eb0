"""Bootstrap refits: over subjects, as a batch of weights, or on histories simulated from the fit."""

from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.estimation import multistart, reweighting, simulated_refits
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.estimation.starts import compute_default_start
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.segments import Records
from jaxmarkov.continuous.prediction.simulation import Simulator
from jaxmarkov.core.status import Status
from jaxmarkov.errors import InputError
from jaxmarkov.inference.bootstrap import check_converged_count, check_replicate_count
from jaxmarkov.runtime.parallel import map_parallel
from jaxmarkov.runtime.progress import collect_with_progress, show_progress

# A refit stops this close to its maximum log-likelihood: within 0.002 standard errors of it.
_TOLERANCE = 1e-6
_PROGRESS_LABEL = "bootstrap refit"


class Refits(NamedTuple):
    """The coefficients and status of each refit."""

    coefficients: np.ndarray  # [replicate, coefficient]
    status: np.ndarray  # [replicate]

    def get_converged_coefficients(self) -> np.ndarray:
        """Return the coefficients of the refits that converged."""
        is_converged = self.status == Status.OK
        check_converged_count(int(is_converged.sum()), "a simpler model")
        return self.coefficients[is_converged]


def compute_warm_start(bound: BoundModel, solution: Solution) -> np.ndarray:
    """Return the estimate as θ, shifted off any boundary, where the gradient vanishes."""
    estimate = bound.transform.project_coefficients(solution.coefficients)
    if not solution.null_directions.size:
        return estimate
    null_directions = np.array(
        [bound.transform.project_coefficients(direction) for direction in solution.null_directions.T]
    )
    return estimate - null_directions.T @ (null_directions @ (estimate - compute_default_start(bound))) * 0.8


def refit_records(
    bound: BoundModel, start: np.ndarray, records: Records
) -> tuple[BoundModel, np.ndarray, int]:
    """Fit the same model to other rows. Returns the model bound to `records`, θ, and the status."""
    if records.first.all():
        return bound, start, Status.NO_DATA
    rebound = bound.with_records(records)
    state = multistart.maximize_from(rebound, multistart.build_objective(rebound), start)
    return rebound, state.parameters, int(state.status)


def build_simulator(bound: BoundModel, solution: Solution, seed: int) -> Simulator:
    """Return the simulator of the parametric bootstrap."""
    if bound.is_from_counts:
        raise InputError("Counts have no visit schedule to simulate on. Use the bootstrap over subjects.")
    if bound.spec.cluster is not None:
        raise InputError(
            "Simulation from the fit makes subjects independent, which contradicts `cluster`. Use the "
            "bootstrap without `parametric`, or test the fit of the same model without `cluster`."
        )
    return Simulator(bound, solution.coefficients, seed)


def _refit_simulations(
    bound: BoundModel, simulator: Simulator, start: np.ndarray, replicate_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return θ [replicate, parameter] and the statuses of the parametric bootstrap."""
    parameters, status = simulated_refits.refit_on_accelerator(simulator, start, replicate_count)
    pending = np.flatnonzero(status != Status.OK).tolist()
    results = map_parallel(
        lambda replicate: refit_records(bound, start, simulator.simulate_records(replicate))[1:], pending
    )
    refits = collect_with_progress(results, _PROGRESS_LABEL, len(pending))
    for replicate, refit in zip(pending, refits, strict=True):
        parameters[replicate], status[replicate] = refit
    return parameters, status


def run_bootstrap(
    bound: BoundModel, solution: Solution, replicate_count: int, seed: int, parametric: bool
) -> Refits:
    """Refit to each replicate. A subject or cluster drawn twice counts twice, as independent copies do."""
    check_replicate_count(replicate_count, len(solution.coefficients))
    start = compute_warm_start(bound, solution)
    resampler = reweighting.build_resampler(bound, seed)

    def refit_resample(multiplicities: np.ndarray) -> tuple[np.ndarray, int]:
        weight = resampler.compute_weight(multiplicities)
        return refit_records(bound, start, bound.records._replace(weight=weight).take(weight > 0))[1:]

    if parametric:
        simulator = build_simulator(bound, solution, seed)
        parameters, status = _refit_simulations(bound, simulator, start, replicate_count)
    elif bound.spec.method != "mle":  # a partition depends on the sampled subjects
        results = map_parallel(refit_resample, resampler.iterate_multiplicities(replicate_count))
        refits = collect_with_progress(results, _PROGRESS_LABEL, replicate_count)
        parameters, status = map(np.array, zip(*refits, strict=True))
    else:
        with show_progress(_PROGRESS_LABEL, replicate_count) as progress:
            objective = multistart.build_objective(bound)
            is_regular = solution.status == "ok" and not solution.null_directions.size
            refitter = reweighting.Refitter(
                objective=objective,
                resampler=resampler,
                linear=reweighting.linearize_refit(objective, resampler, start, is_regular),
                tolerance=max(_TOLERANCE * min(1.0, bound.records.weight.mean()), objective.tolerance),
                progress=progress,
            )
            parameters, status = refitter.refit_all(replicate_count)
    return Refits(coefficients=bound.transform.compute_coefficients(parameters), status=status)
