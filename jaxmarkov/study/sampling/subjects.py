"""The kernel that simulates a cell subject by subject: each path, then the visits that observe it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.likelihoods.tiles import Kind
from jaxmarkov.core.precision import Values
from jaxmarkov.core.sampling import chains, paths
from jaxmarkov.core.sampling.hazards import (
    ParametricRates,
    SemiMarkovRates,
    TimeVaryingRates,
    interpolate_quantile,
)
from jaxmarkov.core.sampling.latent import LatentSojourns
from jaxmarkov.core.sampling.outcomes import sample_outcomes
from jaxmarkov.core.sampling.sojourns import ConstantRates, PiecewiseRates, SojournSampler
from jaxmarkov.core.sampling.visits import (
    VisitStates,
    sample_visits_by_last_record,
    sample_visits_by_true_state,
)
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.study.sampling.kernels import RandomStream, Visits

# Subject-level rates are [from-state, to-state, pattern]. A chain has matrices [gap, from-state, to-state].
type TransitionModel = (
    ConstantRates
    | SemiMarkovRates
    | TimeVaryingRates
    | PiecewiseRates
    | ParametricRates
    | LatentSojourns
    | Values
)


class StateProbabilities(NamedTuple):
    """A probability at each visit that depends on the true state, or on the state last recorded."""

    probabilities: Values  # [state]
    uses_true_state: bool

    def select(self, last_record: Array, state: Array) -> Array:
        """Return each subject's probability."""
        return jnp.asarray(self.probabilities)[jnp.where(self.uses_true_state, state, last_record)]


class Schedule(NamedTuple):
    """A cell that is simulated subject by subject. A field that is None is unused."""

    model: TransitionModel
    frailty_quantiles: Values | None  # [1, node]
    initial: Values
    absorbing: Values  # [state]
    misclassification_matrix: Values | None  # [true state, recorded state]
    pattern_ends: Values | None  # [pattern]: cumulative subject counts; None draws patterns at random
    cumulative_weights: Values | None  # [pattern], of random patterns
    subject_count: int
    interval: float | Values  # one gap, or [visit - 1]
    true_state_gap_ratios: Values | None  # [state]
    last_record_gap_ratios: Values | None  # [state]
    jitter: float
    missed: float | StateProbabilities
    dropout: float | StateProbabilities
    accrual: float
    duration: float | None
    frailty_sd: float | None = None  # of a fitted truth
    cluster_count: int | None = None  # subject i has the frailty of cluster i modulo this; None for its own


class _Keys(NamedTuple):
    """The keys of a replicate. Their order determines seeded data."""

    initial: Array
    pattern: Array
    time: Array
    path: Array
    missed: Array
    dropout: Array
    outcome: Array
    frailty: Array
    entry: Array


def _split_keys(key: Array) -> _Keys:
    # The indices of the last two keys are beyond those that `split` uses.
    return _Keys(*[*jax.random.split(key, 7), jax.random.fold_in(key, 100), jax.random.fold_in(key, 101)])


def _accumulate_gaps(gaps: Array) -> Array:
    return jnp.cumsum(jnp.pad(gaps, ((0, 0), (1, 0))), axis=1)


def _sample_chain_visits(
    key: Array, matrices: Array, start: Array, interval: Array, visit_count: int
) -> tuple[Array, Array]:
    time_key, path_key = jax.random.split(key)
    shape = (visit_count - 1, len(start))
    table = chains.build_alias_table(matrices.reshape(-1, matrices.shape[-1]))
    gap = jnp.zeros(shape, int)
    if interval.ndim:
        gap += jnp.arange(visit_count - 1)[:, None]
    elif len(matrices) > 1:
        gap = jax.random.randint(time_key, shape, 0, len(matrices), jnp.int32)

    def sample_step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        state = chains.sample_alias(table, inputs[0] * matrices.shape[-1] + state, inputs[1])
        return state, state

    states = lax.scan(sample_step, start, (gap, jax.random.bits(path_key, shape, jnp.uint32)))[1]
    lengths = interval[gap] if interval.ndim else interval - len(matrices) // 2 + gap
    return _accumulate_gaps(lengths.T), jnp.concatenate([start[None], states]).T


def _sample_exact_visits(
    key: Array, sampler: SojournSampler, start: Array, end: Array, absorbing: Array, jump_capacity: int
) -> tuple[Array, Array]:
    """Return every jump, followed by a record at the `end` of a censored sojourn."""
    time, state, _ = paths.simulate_paths(key, sampler, start, end, jump_capacity + 1)
    is_used = jnp.isfinite(time)
    is_closing = ~is_used & jnp.roll(is_used, 1, axis=1) & ~absorbing[state] & (end > 0)[:, None]
    return jnp.minimum(time, end[:, None]), jnp.where(is_used | is_closing, state, -1)


def _build_sojourn_sampler(
    key: Array, cell: Schedule, pattern: Array, cluster_normal: Array | None
) -> SojournSampler:
    """Return the process of subjects with these covariate patterns. `key` draws their frailties."""
    model = cell.model
    if isinstance(model, PiecewiseRates | ParametricRates | LatentSojourns):
        selected = (model.rates if isinstance(model, LatentSojourns) else model).select_subjects(pattern)
        if isinstance(selected, ParametricRates) and cell.frailty_sd is not None:
            normal = jax.random.normal(key, pattern.shape) if cluster_normal is None else cluster_normal
            selected = selected._replace(frailties=cell.frailty_sd * normal)
        return model._replace(rates=selected) if isinstance(model, LatentSojourns) else selected
    assert isinstance(model, ConstantRates | SemiMarkovRates | TimeVaryingRates)
    rates = model[0] if model[0].shape[2] == 1 else model[0][:, :, pattern]
    if cell.frailty_quantiles is not None:
        exponential = -jnp.log(1 - jax.random.uniform(key, pattern.shape))
        rates = rates * interpolate_quantile(cell.frailty_quantiles, 0, exponential)
    return type(model)._make([rates, *model[1:]])


class _Observer(NamedTuple):
    """Records one visit at a time, for a cell in which later visits depend on the records."""

    cell: Schedule
    outcome_key: Array
    missed_uniform: Array  # [visit, subject]

    def record_visit(self, index: Array, last_record: Array, state: Array) -> Array:
        """Return the state last recorded after the visit at `index`."""
        key = jax.random.fold_in(self.outcome_key, index)
        outcome = sample_outcomes(key, self.cell.misclassification_matrix, state)
        return jnp.where(self.is_attended(index, last_record, state), outcome, last_record)

    def is_attended(self, index: Array, last_record: Array, state: Array) -> Array:
        """Return whether each subject attends the visit at `index`, unless it has dropped out."""
        missed = self.cell.missed
        probability = missed.select(last_record, state) if isinstance(missed, StateProbabilities) else missed
        return (index == 0) | (self.missed_uniform[index] >= probability)

    def record_visits(self, state: Array) -> tuple[Array, Array]:
        """Return the state last recorded after each visit, and its attendance, as [subject, visit]."""

        def scan_visit(last_record: Array, inputs: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
            index, true_state = inputs
            record = self.record_visit(index, last_record, true_state)
            return record, (record, self.is_attended(index, last_record, true_state))

        records, is_attended = lax.scan(scan_visit, state[:, 0], (jnp.arange(state.shape[1]), state.T))[1]
        return records.T, is_attended.T


def _sample_process_visits(
    key: Array,
    cell: Schedule,
    sampler: SojournSampler,
    start: Array,
    gaps: Array,
    observer: _Observer,
    end: Array,
) -> VisitStates:
    """Return the visits [subject, visit] after scheduled `gaps`. Their states are valid up to `end`."""
    time = _accumulate_gaps(gaps)
    horizon = jnp.minimum(time[:, -1], end)  # no gap ratio exceeds 1
    if cell.true_state_gap_ratios is not None:
        ratios = jnp.asarray(cell.true_state_gap_ratios)
        visits = sample_visits_by_true_state(key, sampler, start, time.T, ratios, horizon)
    elif cell.last_record_gap_ratios is not None:
        ratios = jnp.asarray(cell.last_record_gap_ratios)
        visits = sample_visits_by_last_record(
            key, sampler, start, gaps.T, ratios, observer.record_visit, horizon
        )
    else:
        return VisitStates(time, *paths.states_at(key, sampler, start, jnp.minimum(time, end[:, None])))
    return VisitStates(*(values.T for values in visits))


def _sample_presence(key: Array, dropout: float | StateProbabilities, records: Array, state: Array) -> Array:
    """Return whether each subject has not dropped out by each visit."""
    subject_count, visit_count = state.shape
    if isinstance(dropout, StateProbabilities):
        # One exponential draw is compared with the cumulative hazard, as in the geometric case below.
        log_survival = _accumulate_gaps(jnp.log1p(-dropout.select(records[:, :-1], state[:, 1:])))
        threshold = jnp.log(jnp.maximum(jax.random.uniform(key, (subject_count,)), 1e-300))
        return log_survival >= threshold[:, None]
    last_visit = jnp.log(jax.random.uniform(key, (subject_count,))) / jnp.minimum(
        jnp.log1p(-dropout), -1e-300
    )
    return jnp.arange(visit_count)[None] <= last_visit[:, None]


def _sample_subjects(
    keys: _Keys,
    cell: Schedule,
    pattern: Array,
    is_enrolled: Array,
    cluster_normal: Array | None,
    visit_count: int,
    observation: str,
    jump_capacity: int | None,
) -> Visits:
    """Return the records of subjects with these covariate patterns."""
    capacity = len(pattern)
    shape = capacity, visit_count
    start = chains.draw_states(keys.initial, cell.initial, capacity)
    closing = jnp.full(capacity, jnp.inf)  # the end of the study, in time since the subject's entry
    if cell.duration is not None:
        closing = cell.duration - cell.accrual * jax.random.uniform(keys.entry, (capacity,))
    last_time = closing * (1 + 1e-12)  # a sum of gaps may exceed `closing` by rounding
    missed_uniform = jax.random.uniform(keys.missed, shape)
    observer = _Observer(cell=cell, outcome_key=keys.outcome, missed_uniform=missed_uniform.T)
    if jump_capacity is None:
        matrices = jnp.asarray(cell.model)
        time, state = _sample_chain_visits(
            keys.path, matrices, start, jnp.asarray(cell.interval), visit_count
        )
    else:
        sampler = _build_sojourn_sampler(keys.frailty, cell, pattern, cluster_normal)
        jitter_uniform = jax.random.uniform(keys.time, (capacity, visit_count - 1), minval=-1.0)
        gaps = cell.interval * (1 + cell.jitter * jitter_uniform)
        # Exact follow-up reaches `closing` only if the subject would attend the next visit.
        end = last_time + gaps.max(axis=1) * (observation == "exact")
        time, state, entry_time = _sample_process_visits(
            keys.path, cell, sampler, start, gaps, observer, jnp.where(is_enrolled, end, 0.0)
        )

    is_follow_up = (jnp.arange(visit_count) > 0)[None]
    is_by_state = isinstance(cell.missed, StateProbabilities) or isinstance(cell.dropout, StateProbabilities)
    if is_by_state or cell.last_record_gap_ratios is not None:
        outcome, is_recorded = observer.record_visits(state)
    else:
        outcome = sample_outcomes(keys.outcome, cell.misclassification_matrix, state)
        is_recorded = ~is_follow_up | (missed_uniform >= cell.missed)
    is_present = _sample_presence(keys.dropout, cell.dropout, outcome, state) & is_enrolled[:, None]

    if observation == "exact":
        assert jump_capacity is not None
        end = jnp.minimum(jnp.where(is_present, time, 0.0).max(axis=1), closing)
        time, state = _sample_exact_visits(keys.path, sampler, start, end, cell.absorbing, jump_capacity)
        kind = jnp.full(time.shape, Kind.EXACT.value, jnp.int8)
        return Visits(time=time, state=jnp.where(is_enrolled[:, None], state, -1), kind=kind, pattern=pattern)

    is_present &= time <= last_time[:, None]
    kind = jnp.full(shape, Kind.PANEL.value, jnp.int8)
    if observation == "entry":
        is_absorbed = cell.absorbing[state]
        was_absorbed = is_follow_up & jnp.roll(is_absorbed, 1, axis=1)
        is_entry = is_follow_up & is_absorbed & ~was_absorbed
        time = jnp.where(is_absorbed, entry_time, time)
        outcome = jnp.where(is_absorbed, state, outcome)
        is_recorded = (is_recorded | is_entry) & ~was_absorbed
        kind = jnp.where(is_entry, jnp.int8(Kind.ENTRY), kind)
    return Visits(
        time=time, state=jnp.where(is_recorded & is_present, outcome, -1), kind=kind, pattern=pattern
    )


def _assign_patterns(key: Array, cell: Schedule, subject: Array) -> tuple[Array, Array, Array]:
    """Return each subject's covariate pattern, and two indices that identify it in a cell of any size."""
    if cell.pattern_ends is not None:
        pattern = (subject[:, None] >= cell.pattern_ends[None, :-1]).sum(axis=1)
        return pattern, pattern, subject - jnp.append(0, cell.pattern_ends)[pattern]
    if cell.cumulative_weights is not None:
        uniform = jax.random.uniform(key, subject.shape)
        pattern = jnp.searchsorted(cell.cumulative_weights[:-1], uniform, side="right")
    else:
        model = cell.model.rates if isinstance(cell.model, LatentSojourns) else cell.model
        model = model.piecewise if isinstance(model, ParametricRates) else model
        count = len(model.first_segment) if isinstance(model, PiecewiseRates) else model[0].shape[2]
        pattern = jax.random.randint(key, subject.shape, 0, count)
    return pattern, jnp.zeros_like(subject), subject


@Kernel
def draw_visits(
    source: RandomStream,
    cell: Schedule,
    *,
    subject_capacity: int,
    visit_count: int,
    observation: str,
    jump_capacity: int | None,
    has_subject_keys: bool,
) -> Visits:
    """Return each replicate's `Visits`, padded to `subject_capacity`. A chain has no `jump_capacity`.

    With `has_subject_keys`, a subject's random numbers do not depend on the number of subjects.
    """
    subject = jnp.arange(subject_capacity)
    is_enrolled = subject < cell.subject_count
    options = visit_count, observation, jump_capacity

    def sample_replicate(key: Array) -> Visits:
        keys = _split_keys(key)
        pattern, group, rank = _assign_patterns(keys.pattern, cell, subject)
        cluster_normal = None
        if cell.cluster_count is not None:
            cluster_normal = jax.random.normal(keys.frailty, subject.shape)[subject % cell.cluster_count]
        if not has_subject_keys:
            return _sample_subjects(keys, cell, pattern, is_enrolled, cluster_normal, *options)

        def sample_subject(
            group: Array, rank: Array, pattern: Array, is_enrolled: Array, normal: Array | None
        ) -> Visits:
            subject_key = jax.random.fold_in(jax.random.fold_in(keys.path, group), rank)
            visits = _sample_subjects(
                _split_keys(subject_key),
                cell,
                pattern[None],
                is_enrolled[None],
                None if normal is None else normal[None],
                *options,
            )
            return Visits._make(None if values is None else values[0] for values in visits)

        return jax.vmap(sample_subject)(group, rank, pattern, is_enrolled, cluster_normal)

    return jax.vmap(sample_replicate)(source.make_keys())
