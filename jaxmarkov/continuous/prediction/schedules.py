"""The piecewise-constant design of each scenario over the time horizon of a prediction."""

import functools
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.continuous.model.advancing import PERIOD, Trajectories
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.segments import build_design
from jaxmarkov.continuous.prediction.scenarios import (
    CovariateValues,
    Scenarios,
    build_scenarios,
    get_clock_starts,
    list_time_scales,
)
from jaxmarkov.core.model.hazards import compute_log_mean_hazard

# The numbers of steps over which advancing covariates are held at their midpoint, and the total
# variation of a log intensity that each serves. The error falls with the square of the step count.
_STEP_COUNTS = ((48, 0.005), (224, 20.0), (960, np.inf))
_NEGLIGIBLE_SURVIVAL = 1e-10
# Covariates stop advancing after this many times the longest follow-up, or when an intensity times
# that follow-up exceeds `_MAX_RATE_TIME`.
_MAX_HORIZON = 64
_MAX_RATE_TIME = 1e10


class Schedule(NamedTuple):
    """Segments of time with constant intensities. Segments of zero length pad the front."""

    lengths: np.ndarray  # [scenario, segment]
    midpoints: np.ndarray  # [scenario, segment]: the elapsed time at which to evaluate the design
    output_indices: np.ndarray  # [scenario, time]: the segment that ends at each requested time


def _get_trajectories(bound: BoundModel, scenarios: Scenarios) -> Trajectories:
    rates = {name: bound.rates_of_advance.get(name, 1.0) for name in scenarios.advance}
    return Trajectories(values=scenarios.values or {}, rates=rates)


def _compute_covariates(bound: BoundModel, scenarios: Scenarios, elapsed: np.ndarray) -> np.ndarray:
    """Return the formulas' design columns as [column, scenario, segment], or with one segment if constant."""
    terms = bound.terms
    time_scale = bound.covariates.period_scale
    if scenarios.values is None:
        return np.zeros((len(terms.variables_by_column), len(elapsed), 1))
    if not scenarios.advance and not scenarios.paths and time_scale is None:
        elapsed = elapsed[:, :1]
    index = np.repeat(np.arange(len(elapsed)), elapsed.shape[1])
    raw_values = _get_trajectories(bound, scenarios).compute_values(index, elapsed.ravel())
    raw_values |= {path.name: path.get_values(elapsed.ravel()) for path in scenarios.paths}
    if time_scale is not None:
        start = scenarios.time_scale_values[
            [scale.column for scale in bound.time_scales].index(time_scale.column)
        ]
        raw_values[PERIOD] = time_scale.find_levels(start[index] + elapsed.ravel())
    if scenarios.advance:
        # Only the passage of time may take a value outside a spline's range or a factor's levels.
        placeholders = {name: np.repeat(values[:1], len(elapsed)) for name, values in terms.data.items()}
        terms.evaluate(placeholders | scenarios.values)
    return terms.evaluate_averaged(raw_values, elapsed.size, scenarios.advance).reshape(
        len(terms.variables_by_column), *elapsed.shape
    )


def build_scenario_design(bound: BoundModel, scenarios: Scenarios, elapsed: np.ndarray) -> np.ndarray:
    """Return the design [column, scenario, segment] after the times [scenario, segment] have passed."""
    covariates = _compute_covariates(bound, scenarios, elapsed)
    covariates = np.broadcast_to(covariates, (len(covariates), *elapsed.shape))
    return build_design(covariates, list_time_scales(bound), scenarios.time_scale_values[..., None] + elapsed)


def build_start_design(bound: BoundModel, at: CovariateValues, start: object) -> np.ndarray:
    """Return the design [row of `at`, column] at the time `start`."""
    scenarios = build_scenarios(bound, at, start, advance=None, average=False)
    design = build_scenario_design(bound, scenarios, np.zeros((scenarios.scenario_count, 1)))
    return design[:, scenarios.scenario_index, 0].T


def _compute_log_rates(
    bound: BoundModel, scenarios: Scenarios, edges: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Return log intensities [scenario, step, transition] midway between the `edges` [scenario, edge]."""
    columns = build_scenario_design(bound, scenarios, (edges[:, 1:] + edges[:, :-1]) / 2)
    return columns.transpose(1, 2, 0) @ bound.get_effects(coefficients)


def _compute_log_baselines(
    bound: BoundModel, scenarios: Scenarios, edges: np.ndarray, coefficients: np.ndarray
) -> np.ndarray | float:
    """Return the log mean factors [scenario, step, transition] of `hazards` between the `edges`.

    On the reset clock they are at most those of a sojourn as long as the mean interval in the data.
    """
    starts = get_clock_starts(bound, scenarios)
    if bound.hazards is None or starts is None:
        return 0.0
    compute = functools.partial(
        compute_log_mean_hazard, bound.hazards.is_latent_weibull, bound.get_shapes(coefficients)
    )
    clock = (starts[:, None] + edges)[..., None]
    log_factors = compute(clock[:, :-1], clock[:, 1:])
    return (
        np.minimum(log_factors, compute(0.0, bound.mean_interval)) if bound.hazards.is_reset else log_factors
    )


def _find_horizon(
    bound: BoundModel, scenarios: Scenarios, times: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Return, per scenario, the time up to which covariates advance: until survival is negligible."""
    from scipy.linalg import expm

    histories = bound.histories
    follow_up = (histories.time[histories.ends] - histories.time[histories.starts]).max()
    latest = times.max()
    if np.isinf(latest):
        latest = max(_MAX_HORIZON * follow_up, times.max(where=np.isfinite(times), initial=0))
    ends = latest * 2 ** np.linspace(-12, 0, 49)
    edges = np.tile(np.append(0.0, ends), (scenarios.scenario_count, 1))
    max_log_rate = np.log(_MAX_RATE_TIME / follow_up)
    log_rates = _compute_log_rates(bound, scenarios, edges, coefficients)
    log_rates = (log_rates + _compute_log_baselines(bound, scenarios, edges, coefficients)).clip(
        max=max_log_rate
    )
    transition_basis = bound.space.latent.transition_basis
    transient = transition_basis.any(axis=(0, 2))
    basis = (transition_basis - transition_basis.sum(axis=2)[..., None] * np.eye(len(transient)))[
        :, transient
    ][..., transient]
    # An intensity that starts above the limit is a boundary estimate, not the result of advancing.
    has_overflowed = ((log_rates >= max_log_rate) & (log_rates[:, :1] < max_log_rate)).any(axis=2)
    horizon = np.full(len(edges), latest)
    active = np.arange(len(edges))
    matrices = np.eye(transient.sum())[None]
    for step, length in enumerate(np.diff(edges[0])):
        matrices = matrices @ expm(length * np.tensordot(np.exp(log_rates[active, step]), basis, 1))
        has_ended = (matrices.sum(axis=2).max(axis=1) < _NEGLIGIBLE_SURVIVAL) | has_overflowed[active, step]
        horizon[active[has_ended]] = ends[step]
        active = active[~has_ended]
        matrices = matrices[~has_ended]
        if not len(active):
            break
    return horizon


def _build_grid(
    bound: BoundModel, scenarios: Scenarios, horizon: np.ndarray, coefficients: np.ndarray
) -> np.ndarray:
    """Return the times [scenario, cut] at which to update advancing covariates."""

    def build_edges(step_count: int) -> np.ndarray:
        # Steps grow with time, because later ones carry less probability.
        return horizon[:, None] * np.linspace(0, 1, step_count + 1) ** 1.5

    log_rates = _compute_log_rates(bound, scenarios, build_edges(_STEP_COUNTS[0][0]), coefficients)
    variation = np.abs(np.diff(log_rates, axis=1)).sum(axis=1).max()
    cuts = [build_edges(next(count for count, limit in _STEP_COUNTS if not variation > limit))[:, 1:]]
    trajectories = _get_trajectories(bound, scenarios)
    added = [name for name in scenarios.advance if name not in bound.rates_of_advance]
    for switch in [*bound.covariates.switches, *bound.terms.list_switches(added, bound.terms.data)]:
        if switch.variables & bound.terms.data.keys() <= trajectories.values.keys():
            index, elapsed = trajectories.find_switch_times(switch, horizon, _STEP_COUNTS[0][0])
            rank = pd.Series(index).groupby(index).cumcount().to_numpy()
            cuts.append(np.zeros((len(horizon), rank.max(initial=-1) + 1)))
            cuts[-1][index, rank] = elapsed
    return np.column_stack(cuts)


def build_schedule(
    bound: BoundModel, scenarios: Scenarios, times: np.ndarray, coefficients: np.ndarray
) -> Schedule:
    """Split the time horizon at each of `times` and wherever the intensities change.

    `coefficients` [draw, coefficient] determine the steps for advancing covariates, through their median.
    """
    is_infinite = np.isinf(times)
    count = scenarios.scenario_count
    horizon = np.full(count, np.inf)
    grid = np.zeros((count, 0))
    if scenarios.advance and times.max() > 0:
        median_coefficients = np.median(coefficients, axis=0)
        horizon = _find_horizon(bound, scenarios, times, median_coefficients)
        grid = _build_grid(bound, scenarios, horizon, median_coefficients)
    break_offsets = [
        time_scale.breaks - values_on_scale[:, None]
        for time_scale, values_on_scale in zip(
            list_time_scales(bound), scenarios.time_scale_values, strict=True
        )
    ]
    requested = np.tile(np.where(is_infinite, 0.0, times), (count, 1))
    path_times = np.tile(scenarios.path_times, (count, 1))
    cuts = np.column_stack([requested, grid, path_times, *break_offsets]).clip(0, times.max())
    cut_count = cuts.shape[1] + int(is_infinite.any())
    cuts = np.pad(cuts, ((0, 0), (0, 4 ** (((cut_count - 1).bit_length() + 1) // 2) - cut_count)))
    order = np.argsort(cuts, axis=1)
    ends = np.take_along_axis(cuts, order, axis=1)
    output_indices = np.argsort(order, axis=1)[:, : len(times)]
    lengths = np.diff(ends, axis=1, prepend=0.0)
    midpoints = ends - lengths / 2
    if is_infinite.any():
        output_indices[:, is_infinite] = cuts.shape[1]
        lengths = np.column_stack([lengths, np.full(count, np.inf)])
        midpoints = np.column_stack([midpoints, 2 * ends[:, -1] + 1])
    return Schedule(
        lengths=lengths, midpoints=np.minimum(midpoints, horizon[:, None]), output_indices=output_indices
    )
