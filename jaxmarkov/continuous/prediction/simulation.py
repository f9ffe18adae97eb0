"""New histories from a fitted model, on the data's schedule of visits."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array

from jaxmarkov.continuous.estimation.multistart import build_state_map
from jaxmarkov.continuous.estimation.rate_objectives import compute_typical_log_factors
from jaxmarkov.continuous.estimation.sequence_packing import find_conditioned_starts
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.segments import Records
from jaxmarkov.continuous.prediction import row_sampling
from jaxmarkov.continuous.prediction.hidden import compute_row_probabilities
from jaxmarkov.continuous.prediction.rate_items import get_stayer_logits
from jaxmarkov.continuous.prediction.visit_schedule import extend_visit_schedule, find_entry_states
from jaxmarkov.core.model.intensities import combine_log_rates
from jaxmarkov.core.model.latent import StateMap
from jaxmarkov.core.precision import Values
from jaxmarkov.core.sampling.hazards import ParametricRates
from jaxmarkov.core.sampling.keys import make_key
from jaxmarkov.core.sampling.outcomes import sample_outcomes
from jaxmarkov.core.sampling.paths import Paths, simulate_paths
from jaxmarkov.core.sampling.sojourns import PiecewiseRates, find_last_at_most
from jaxmarkov.core.status import Status
from jaxmarkov.data import KINDS
from jaxmarkov.data.histories import ENTRY, EXACT, HIDDEN_LABEL, PANEL
from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError
from jaxmarkov.runtime.batching import next_power_of_two, pad_axis, round_up_size
from jaxmarkov.runtime.kernels import Kernel

__all__ = ["build_piecewise_rates", "find_entry_states", "simulate_table"]

# A replicate is redrawn from the same key at the next capacity if a history has more jumps.
JUMP_CAPACITIES = (15, 127, 1023, 8191, 100_000)
_MAX_ARRAY_SIZE = 200_000_000
# Event times are drawn at constant intensities within a segment, so segments are shorter than in the fit.
_EXTRA_REFINEMENT = 2


def _pad(values: np.ndarray) -> np.ndarray:
    """Pad the first axis with zeros, so that schedules of similar size share a compiled program."""
    return pad_axis(values, round_up_size(len(values)))


def build_piecewise_rates(bound: BoundModel, coefficients: np.ndarray) -> PiecewiseRates:
    """Return the rates of each history in `bound.records`, in time since its first row.

    With `hazards` they are the rates at the centre of the clock.
    """
    bound = bound.refine(_EXTRA_REFINEMENT) if bound.rates_of_advance else bound
    segments = bound.segments
    check_limit(
        segments.design.shape[1] * len(bound.space.latent.states) ** 2,
        _MAX_ARRAY_SIZE,
        "rates to simulate from (covariate patterns x states x states)",
        "Round the continuous covariates, or merge states.",
    )
    log_rates = bound.compute_log_rates(coefficients) + compute_typical_log_factors(bound, coefficients)
    if segments.partner is not None:
        log_rates = combine_log_rates(log_rates, log_rates[segments.partner])
    rates = np.tensordot(np.exp(log_rates), bound.space.latent.transition_basis, 1)
    increments = np.column_stack([np.ones(len(rates)), rates.sum(axis=2)])[segments.pattern]
    increments *= segments.time[:, None]
    history = np.cumsum(bound.records.first)[segments.row]
    # Sums restart with each history, so that one extreme rate costs no other history its precision.
    totals = np.roll(pd.DataFrame(increments).groupby(history, sort=False).cumsum().to_numpy(), 1, axis=0)
    totals[np.diff(history, prepend=0) > 0] = 0
    first_segment = np.searchsorted(segments.row, np.flatnonzero(bound.records.first))
    last_segment = np.maximum(np.append(first_segment[1:], len(history)) - 1, first_segment)
    capacity = next_power_of_two(len(history) + 1)
    return PiecewiseRates(
        first_segment=first_segment,
        last_segment=last_segment,
        begin=pad_axis(totals[:, 0], capacity),
        cumulative_hazard=pad_axis(totals[:, 1:], capacity),
        pattern=pad_axis(segments.pattern, capacity),
        rates=pad_axis(rates, next_power_of_two(len(rates), 16)),
    )


def add_rate_factors(
    bound: BoundModel, coefficients: np.ndarray, rates: PiecewiseRates, start_times: np.ndarray
) -> PiecewiseRates | ParametricRates:
    """Return `rates` with the model's baseline hazards and frailties of 0, or unchanged without either."""
    hazards = bound.hazards
    if hazards is None and bound.frailty is None:
        return rates
    basis = bound.space.latent.transition_basis
    zeros = np.zeros(len(basis))
    return ParametricRates(
        piecewise=rates,
        is_weibull=np.tensordot(zeros if hazards is None else hazards.is_latent_weibull, basis, 1) > 0,
        shapes=np.tensordot(zeros if hazards is None else bound.get_shapes(coefficients), basis, 1),
        log_offsets=np.tensordot(zeros + compute_typical_log_factors(bound, coefficients), basis, 1),
        is_reset=hazards is not None and hazards.is_reset,
        start_times=start_times,
        frailty_mask=np.tensordot(
            zeros if bound.frailty is None else bound.frailty.transition_mask, basis, 1
        ),
        frailties=np.zeros(len(start_times)),
    )


class Schedule(NamedTuple):
    """The padded inputs of `sample_replicate`."""

    rates: PiecewiseRates | ParametricRates
    initial_probabilities: Values  # [distribution, latent state]
    initial_index: Values  # [history]: its row of `initial_probabilities`
    horizon: Values  # [history]
    history: Values  # [row]
    elapsed: Values  # [row]: the time since the history's first row
    misclassification_matrix: Values | None  # [latent state, recorded state], unless it has covariates


class _Replicate(NamedTuple):
    """Latent states, and the outcomes that are recorded where a row is misclassifiable."""

    paths: Paths
    jump_outcome: Array  # [history, jump + 1]
    visit_state: Array  # [row]
    visit_outcome: Array  # [row]


@Kernel
def _compute_entry_matrix(state_map: StateMap, stayer_logits: Values | None) -> Values:
    return state_map.compute_entry_matrix(stayer_logits)


@Kernel
def sample_replicate(schedule: Schedule, key_data: Values, *, jump_capacity: int) -> _Replicate:
    initial_key, path_key, outcome_key = jax.random.split(make_key(*key_data), 3)
    start = sample_outcomes(initial_key, schedule.initial_probabilities, jnp.asarray(schedule.initial_index))
    paths = simulate_paths(path_key, schedule.rates, start, schedule.horizon, jump_capacity)
    history = jnp.asarray(schedule.history)
    first = jnp.zeros_like(history)
    sojourn = find_last_at_most(
        lambda index: paths.time[history, index], first, first + jump_capacity, jnp.asarray(schedule.elapsed)
    )
    state = paths.state[history, sojourn]
    visit_key, jump_key = jax.random.split(outcome_key)
    return _Replicate(
        paths=paths,
        jump_outcome=sample_outcomes(jump_key, schedule.misclassification_matrix, paths.state),
        visit_state=state,
        visit_outcome=sample_outcomes(visit_key, schedule.misclassification_matrix, state),
    )


def compute_entry_matrix(bound: BoundModel, coefficients: np.ndarray) -> np.ndarray:
    """Return P(latent state | true state) at a first row, as [state, latent state]."""
    state_map = build_state_map(bound.space)
    if state_map is None:
        return np.eye(len(bound.space.states))
    return np.asarray(_compute_entry_matrix(state_map, get_stayer_logits(bound, coefficients)))


class Simulator:
    """Draws replicates on one extended visit schedule. A replicate depends on (seed, its number) alone."""

    def __init__(self, bound: BoundModel, coefficients: np.ndarray, seed: int) -> None:
        row_sampling.check_samplers(bound)
        rng = np.random.default_rng([seed, 0, 1])
        self._coefficients = coefficients
        self.bound = extend_visit_schedule(bound, rng)
        self.key_seed = rng.integers(2**63)
        records = self.bound.records
        space = bound.space
        self._starts = np.flatnonzero(records.first)
        history = np.cumsum(records.first) - 1
        elapsed = records.time - records.time[self._starts][history]
        self._row_keys = history + 1j * elapsed  # complex numbers sort lexicographically
        self.is_entry_state = find_entry_states(self.bound)
        # A history ends when it is recorded in such a state.
        self._is_terminal = space.absorbing & ~np.isin(space.states, list(bound.spec.emissions))
        entries = records.take(self._starts)
        initial_probabilities = space.code_to_state_mask * 1.0
        initial_index = entries.code
        matrix = None
        if (mask := space.misclassification_mask) is not None:
            self._is_terminal &= (mask.sum(axis=0) == 1) & (mask.sum(axis=1) == 1)
            if "misclassification" not in bound.row_covariates:
                matrices = compute_row_probabilities(
                    bound, "misclassification", coefficients, entries.take(np.arange(1))
                )
                matrix = matrices[0, space.latent.state_indices]
        if space.is_hidden:
            has_covariates = "initial" in bound.row_covariates
            distinct = entries if has_covariates else entries.take(np.arange(1))
            probabilities = compute_row_probabilities(bound, "initial", coefficients, distinct)
            initial_probabilities = np.vstack([initial_probabilities, probabilities])
            is_conditioned = find_conditioned_starts(self.bound, self._starts)
            own_index = len(space.codes) + has_covariates * np.arange(len(self._starts))
            initial_index = np.where(is_conditioned, initial_index, own_index)
        rates = build_piecewise_rates(self.bound, coefficients)
        rates = rates._replace(
            first_segment=_pad(np.asarray(rates.first_segment)),
            last_segment=_pad(np.asarray(rates.last_segment)),
        )
        self.schedule = Schedule(
            rates=add_rate_factors(bound, coefficients, rates, _pad(entries.time)),
            initial_probabilities=initial_probabilities @ compute_entry_matrix(bound, coefficients),
            initial_index=_pad(initial_index),
            horizon=_pad(elapsed[np.roll(records.first, -1)]),
            history=_pad(history),
            elapsed=_pad(elapsed),
            misclassification_matrix=matrix,
        )

    def _draw_frailties(self, number: int) -> Schedule:
        """Return `schedule` with a replicate's frailties: one for each cluster."""
        frailty = self.bound.frailty
        rates = self.schedule.rates
        if frailty is None or not isinstance(rates, ParametricRates):
            return self.schedule
        sd = np.exp(self.bound.get_frailty_log_sd(self._coefficients))
        by_cluster = np.random.default_rng([self.key_seed, number, 1]).normal(0, sd, len(frailty.labels))
        by_history = by_cluster[frailty.subject_clusters[self.bound.records.subject[self._starts]]]
        return self.schedule._replace(rates=rates._replace(frailties=_pad(by_history)))

    def _sample(self, number: int) -> _Replicate:
        schedule = self._draw_frailties(number)
        for capacity in JUMP_CAPACITIES:
            replicate = sample_replicate(schedule, np.array([self.key_seed, number]), jump_capacity=capacity)
            if replicate.paths.status == Status.OK:
                return replicate
            if 8 * replicate.paths.time.size > _MAX_ARRAY_SIZE:
                break
        raise InputError(
            f"A history would have over {capacity:,} jumps: the fitted rates are too fast to simulate. "
            "Merge the states with the fastest transitions, or set their rates with `fixed`."
        )

    def simulate_records(self, number: int) -> Records:
        """Return one replicate's rows. Each history ends with its schedule or on absorption."""
        records = self.bound.records
        row_count = len(records.time)
        replicate = self._sample(number)
        path_time = np.asarray(replicate.paths.time)[: len(self._starts), 1:]
        space = self.bound.space
        path_state = space.latent.state_indices[np.asarray(replicate.paths.state)[: len(self._starts)]]
        history, jump = np.nonzero(np.isfinite(path_time) & (np.diff(path_state) != 0))  # not those of phase
        elapsed = path_time[history, jump]
        end_row = np.searchsorted(self._row_keys, history + 1j * elapsed)
        jump_state = path_state[history, jump + 1]
        is_exact = records.kind[end_row] == EXACT
        timed = np.flatnonzero(is_exact | self.is_entry_state[jump_state])

        # Each timed jump is inserted before the scheduled row that ends its interval.
        end_row = np.append(end_row[timed], np.arange(row_count))
        state = np.append(jump_state[timed], space.latent.state_indices[replicate.visit_state[:row_count]])
        order = np.argsort(end_row, kind="stable")
        is_first = records.first[end_row[order]]
        order = order[is_first | ~np.roll(self._is_terminal[state[order]], 1)]
        is_scheduled = order >= len(timed)
        end_row = end_row[order]
        rows = records.take(end_row - ~is_scheduled)

        jump_time = records.time[self._starts[history[timed]]] + elapsed[timed]
        time = np.append(jump_time, records.time)[order]
        time = np.where(is_scheduled, time, time.clip(np.nextafter(rows.time, np.inf), records.time[end_row]))
        kind = np.where(records.kind[end_row] == EXACT, EXACT, np.where(is_scheduled, PANEL, ENTRY))
        # A timed jump is as misclassifiable as the row that ends its interval in the data, and a visit
        # that replaces an observed entry as any other visit.
        is_misclassifiable = records.is_misclassifiable[end_row] | (records.kind[end_row] == ENTRY)
        is_misclassifiable &= (kind != ENTRY) & (space.misclassification_mask is not None)
        is_first = rows.first & is_scheduled
        rows = rows._replace(
            time=time,
            kind=np.where(is_first, PANEL, kind),
            first=is_first,
            is_misclassifiable=is_misclassifiable,
            time_scale_values=rows.time_scale_values + (time - rows.time),
        )
        state = state[order]
        rng = np.random.default_rng([self.key_seed, number])
        if "misclassification" in self.bound.row_covariates:
            outcome = row_sampling.sample_recorded_states(self.bound, self._coefficients, rows, state, rng)
        else:
            jump_outcome = np.asarray(replicate.jump_outcome)[history[timed], jump[timed] + 1]
            outcome = np.append(jump_outcome, replicate.visit_outcome[:row_count])[order]
        code = np.where(is_misclassifiable, outcome, state)
        is_censored = is_scheduled & space.code_to_state_mask[rows.code, code]
        rows = rows._replace(code=np.where(is_censored, rows.code, code))
        if not self.bound.outcome_groups:
            return rows
        return row_sampling.sample_emissions(
            self.bound, self._coefficients, rows, records.take(end_row), state, rng
        )


def build_table(bound: BoundModel, rows: Records) -> pd.DataFrame:
    """Return simulated `rows` under the data's column names."""
    spec = bound.spec
    histories = bound.histories
    table = {name: values[rows.source] for name, values in histories.columns.items()}
    for name in table.keys() & bound.covariate_values.keys() - bound.rates_of_advance.keys():
        table[name] = bound.covariate_values[name][rows.source]
    for time_scale, values in zip(bound.time_scales, rows.time_scale_values, strict=True):
        if time_scale.column not in bound.terms.data:
            table[time_scale.column] = values
    history = np.cumsum(rows.first)
    entry = np.flatnonzero(rows.first)[history - 1]
    elapsed = rows.time - rows.time[entry]
    for name, rate in bound.rates_of_advance.items():
        is_baseline = name in table and (histories.columns[name] != bound.covariate_values[name]).any()
        if not (is_baseline and isinstance(spec.advance, tuple) and name in spec.advance):
            table[name] = bound.covariate_values[name][rows.source[entry]] + rate * elapsed
    original = histories.subject[rows.source]
    subjects = histories.subjects[original]
    # A table cannot represent a gap or a copy of a subject, so each further history gets a new label.
    if history[-1] > len(histories.subjects):
        copy_index = history - history[np.searchsorted(original, original)]
        pairs = zip(subjects, copy_index, strict=True)
        subjects = np.array([f"{label} ({index + 1})" if index else str(label) for label, index in pairs])
    for covariates in bound.row_covariates.values():
        table |= covariates.compute_values(rows) | {name: table[name] for name in bound.rates_of_advance}
    table |= dict(zip(spec.outcomes, rows.outcomes, strict=True))
    if spec.weights:
        table[spec.weights] = rows.weight
    if spec.known:
        table[spec.known] = 1 * ~rows.is_misclassifiable
    if spec.observation not in KINDS:
        table[spec.observation] = np.array(KINDS)[rows.kind]
    main_columns = {
        spec.subject: subjects,
        spec.time: rows.time,
        spec.state: np.array([None if code == HIDDEN_LABEL else code for code in bound.space.codes], object)[
            rows.code
        ],
    }
    return pd.DataFrame(main_columns | table | main_columns)


def simulate_table(bound: BoundModel, coefficients: np.ndarray, seed: int) -> pd.DataFrame:
    """Return new histories as a table, with the follow-up of the parametric bootstrap."""
    simulator = Simulator(bound, coefficients, seed)
    return build_table(simulator.bound, simulator.simulate_records(0))
