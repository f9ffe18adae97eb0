"""Refits to panels that are simulated from a fit, with both steps in one kernel on an accelerator."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarkov.continuous.estimation.multistart import build_core_model
from jaxmarkov.continuous.model.bound_model import BoundModel
from jaxmarkov.continuous.prediction.simulation import JUMP_CAPACITIES, Schedule, Simulator, sample_replicate
from jaxmarkov.core.likelihoods.intervals import Intervals
from jaxmarkov.core.likelihoods.rows import Rows, pack_by_pattern, pack_single_rows
from jaxmarkov.core.likelihoods.tiles import Kind
from jaxmarkov.core.linalg.series import FULL, ROW_SCHEDULE, SHARED_PATTERN_SCHEDULE, Series, select_series
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.model.penalty import penalize_evaluator
from jaxmarkov.core.optimize.batch import maximize_batch
from jaxmarkov.core.optimize.newton import compute_default_tolerance
from jaxmarkov.core.precision import Values
from jaxmarkov.core.status import Status
from jaxmarkov.data.histories import EXACT
from jaxmarkov.runtime.batching import map_batches, next_power_of_two, pad_axis, select_batch_size
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.runtime.kernels import Kernel, to_device
from jaxmarkov.runtime.progress import show_progress

# A refit that needs more evaluations is left to the host, so that it does not delay its batch.
_MAX_STEPS = 30
# The factor on the fit's rate x time that the series covers.
_RANGE_MARGIN = 2.0
_MIN_ROWS_PER_PATTERN = 200  # below this, a table of powers for each covariate pattern saves no time
_BATCHES_PER_CALL = 4


class _Panel(NamedTuple):
    """What all replicates share. Each row of the schedule ends an interval."""

    weight: Values  # [row]: 0 for a first row and for padding
    pattern: Values  # [row]
    design: Values  # [column, pattern], whitened
    is_entry_state: Values  # [state]
    is_absorbing: Values  # [state]


def _sample_intervals(
    schedule: Schedule, panel: _Panel, key_data: Array, jump_capacity: int, shares_patterns: bool
) -> tuple[Intervals, Array]:
    """Return the intervals of `Simulator.simulate_records`, and whether `jump_capacity` was sufficient."""
    replicate = sample_replicate.function(schedule, key_data, jump_capacity=jump_capacity)
    path_time = replicate.paths.time
    destination = replicate.visit_state
    origin = jnp.roll(destination, 1)
    weight = panel.weight * ~panel.is_absorbing[origin]
    is_entry = panel.is_entry_state[destination]
    absorption_time = jnp.where(jnp.isfinite(path_time), path_time, 0.0).max(axis=1)
    end = jnp.where(is_entry, absorption_time[schedule.history], schedule.elapsed)
    is_used = weight > 0
    rows = Rows(
        origin=origin * is_used,
        destination=destination * is_used,
        time=(end - jnp.roll(schedule.elapsed, 1)) * is_used,
        kind=jnp.where(is_entry & is_used, Kind.ENTRY.value, Kind.PANEL.value),
        weight=weight,
    )
    if shares_patterns:
        intervals = pack_by_pattern(rows, panel.pattern, panel.design, len(panel.is_absorbing))
    else:
        intervals = pack_single_rows(rows._replace(design=panel.design[:, panel.pattern]))
    return intervals, replicate.paths.status == Status.OK


@Kernel
def _refit_replicates(
    schedule: Schedule,
    panel: _Panel,
    model: MultiStateModel,
    start: Values,
    key_data: Values,
    count: int,
    *,
    jump_capacity: int,
    shares_patterns: bool,
    series: Series,
    batch_size: int,
) -> tuple[Values, Values]:
    """Return θ and the status of the first `count` replicates of `key_data` [replicate, 2]."""
    intervals, is_complete = jax.vmap(_sample_intervals, (None, None, 0, None, None))(
        schedule, panel, key_data, jump_capacity, shares_patterns
    )
    tolerances = compute_default_tolerance(intervals.weight.sum(axis=(1, 2)))
    states = maximize_batch(
        lambda data: penalize_evaluator(data.build_evaluator(model, series), model.penalty),
        intervals,
        jnp.tile(start, (len(key_data), 1)),
        tolerances * (is_complete & (jnp.arange(len(key_data)) < count)),
        batch_size=batch_size,
        max_steps=_MAX_STEPS,
    )
    return states.parameters, states.status


def _is_batchable(simulator: Simulator) -> bool:
    """Return whether each replicate has one interval of constant rates for each row of the schedule."""
    bound = simulator.bound
    space = bound.space
    return bool(
        bound.spec.method == "mle"
        and space.is_directly_observed
        and bound.hazards is None
        and bound.frailty is None
        and not bound.rates_of_advance
        and bound.segments.last.all()
        and (bound.records.kind != EXACT).all()
        and (bound.records.code < len(space.states)).all()
        and space.absorbing[simulator.is_entry_state].all()
    )


def _compute_rate_times(bound: BoundModel, start: np.ndarray) -> np.ndarray:
    """Return the largest exit rate times the length of each interval."""
    rates = np.exp(bound.compute_log_rates(bound.transform.compute_coefficients(start)))
    exit_rates = rates @ bound.space.latent.transition_basis.sum(axis=2)
    return exit_rates.max(axis=1)[bound.segments.pattern] * bound.segments.time


def refit_on_accelerator(
    simulator: Simulator, start: np.ndarray, replicate_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return θ [replicate, parameter] and the statuses. The host must do each refit that is not `OK`.

    That is all of them on a CPU, where compiling this kernel takes longer than it saves.
    """
    if get_device_profile().has_host_memory or not _is_batchable(simulator):
        return np.tile(start, (replicate_count, 1)), np.full(replicate_count, Status.RUNNING.value)
    bound = simulator.bound
    segments = bound.segments
    row_capacity = len(simulator.schedule.history)
    pattern = np.zeros(row_capacity, int)
    pattern[segments.row] = segments.pattern
    panel = _Panel(
        weight=pad_axis(bound.records.weight * ~bound.records.first, row_capacity),
        pattern=pattern,
        design=bound.whitened_design,
        is_entry_state=simulator.is_entry_state,
        is_absorbing=bound.space.absorbing,
    )
    rate_times = _RANGE_MARGIN * _compute_rate_times(bound, start)
    series = select_series(SHARED_PATTERN_SCHEDULE, rate_times.max())
    shares_patterns = series is not None and _MIN_ROWS_PER_PATTERN * panel.design.shape[1] <= row_capacity
    if series is None or not shares_patterns:
        series = select_series(ROW_SCHEDULE, rate_times.max()) or FULL
    history_rate_times = np.bincount(np.cumsum(bound.records.first)[segments.row], rate_times)
    jump_capacity = JUMP_CAPACITIES[int(history_rate_times.max() > JUMP_CAPACITIES[0])]
    model = build_core_model(bound)
    row_size = series.terms if shares_patterns else series.terms + model.transition_basis.size
    path_size = len(simulator.schedule.horizon) * jump_capacity
    batch_size = select_batch_size(
        4 * get_device_profile().working_set,
        row_capacity * row_size + path_size,
        next_power_of_two(replicate_count // _BATCHES_PER_CALL, 2),
    )
    inputs = to_device((simulator.schedule, panel, model, start))

    def refit_batch(indices: np.ndarray, count: int) -> tuple[Values, Values]:
        results = _refit_replicates(
            *inputs,
            np.column_stack([np.full(len(indices), simulator.key_seed), indices]),
            count,
            jump_capacity=jump_capacity,
            shares_patterns=shares_patterns,
            series=series,
            batch_size=batch_size,
        )
        progress.completed += count
        return results

    with show_progress("simulated refit", replicate_count) as progress:
        return map_batches(refit_batch, replicate_count, _BATCHES_PER_CALL * batch_size)
