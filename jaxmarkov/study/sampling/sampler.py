"""A cell's simulated data, in the forms that estimators and users need."""

import functools
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import jax
import numpy as np

from jaxmarkov.core.precision import Values
from jaxmarkov.core.sampling import multinomial
from jaxmarkov.core.sampling.hazards import SemiMarkovRates, TimeVaryingRates
from jaxmarkov.core.sampling.sojourns import ConstantRates
from jaxmarkov.data import KINDS
from jaxmarkov.data.histories import PANEL
from jaxmarkov.models.kernels import compute_exponential
from jaxmarkov.runtime.batching import index_tree, round_up_size
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.study.design import MAX_REPLICATES, Cell, check_paths
from jaxmarkov.study.sampling import kernels, subjects
from jaxmarkov.validation import parse_integer

if TYPE_CHECKING:
    import pandas as pd


class VisitShape(TypedDict):
    """The static arguments of `subjects.draw_visits`."""

    subject_capacity: int
    visit_count: int
    observation: str
    jump_capacity: int | None
    has_subject_keys: bool


def _build_transition_model(cell: Cell) -> subjects.TransitionModel:
    truth = cell.truth
    if truth.matrix is not None:
        gaps = int(cell.interval) + np.arange(-cell.max_jitter_cycles, cell.max_jitter_cycles + 1)
        if cell.follow_up.visit_times is not None:
            gaps = np.diff(cell.follow_up.visit_times).astype(int)
        return np.array([np.linalg.matrix_power(truth.matrix, gap) for gap in gaps])
    if sojourns := cell.departures.sojourns:
        return SemiMarkovRates(
            relative_hazards=truth.compute_generators() / sojourns.exit_rates[:, None, None],
            log_quantiles=sojourns.tabulate_quantiles(),
        )
    if changes := cell.departures.rate_changes:
        return TimeVaryingRates(
            generator=truth.compute_generators(),
            period_begin=changes.period_begin,
            multipliers=changes.multipliers,
            slopes=changes.slopes,
        )
    if truth.population is None or cell.piecewise_rates is None:
        return ConstantRates(truth.compute_generators())
    return truth.population.build_sojourn_sampler(cell.piecewise_rates)


class Sampler:
    """Draws a cell's replicates by number."""

    def __init__(self, cell: Cell, seed: int) -> None:
        self.cell = cell
        self.seed = np.int64(seed)
        self.stream = cell.stream
        self._chains: dict[object, list[multinomial.ConditionalBinomials]] = {}  # by device
        self._chain_lock = threading.Lock()  # the blocks of a cell start together, and one builds the tables
        # Subjects are numbered pattern by pattern, and these are the cumulative counts.
        proportions = np.ones(1) if cell.truth.fixed_proportions is None else cell.truth.fixed_proportions
        self.ends = np.round(cell.subject_count * np.cumsum(proportions)).astype(int)
        self.sizes = np.diff(self.ends, prepend=0)
        self.max_subject_count = multinomial.select_size_class(
            self.sizes.max(), len(cell.truth.states) + bool(cell.dropout)
        )

    def __reduce__(self) -> tuple[type[Sampler], tuple[Cell, int]]:
        return Sampler, (self.cell, int(self.seed))

    def _build_chains(self) -> list[multinomial.ConditionalBinomials]:
        cell = self.cell
        if cell.truth.matrix is None:
            matrices = compute_exponential(np.moveaxis(cell.truth.compute_generators(), 2, 0), cell.interval)
        else:
            matrices = np.linalg.matrix_power(cell.truth.matrix, int(cell.interval))[None]
        initial = cell.initial
        if cell.dropout:
            matrices = np.pad(matrices * (1 - cell.dropout), ((0, 0), (0, 1), (0, 1)))
            initial = np.append(initial, 0)
            matrices[:, :, -1] = np.append(np.full(len(cell.initial), cell.dropout), 1)
        return [
            kernels.prepare_counts.dispatch(matrix, initial, max_subject_count=self.max_subject_count)
            for matrix in matrices
        ]

    def _prepare_chains(self) -> list[multinomial.ConditionalBinomials]:
        """Return each pattern's chain from visit to visit. Dropouts enter an additional state."""
        device = jax.config.values["jax_default_device"]
        with self._chain_lock:
            if device not in self._chains:
                self._chains[device] = self._build_chains()
        return self._chains[device]

    def sample_counts(self, numbers: Values) -> Values:
        """Return a regular cell's counts as [replicate, pattern, from, to]."""
        source = kernels.RandomStream(self.seed, self.stream, numbers)
        state_count = len(self.cell.initial)
        counts = [
            kernels.draw_counts.run_on_device(
                source,
                pattern,
                chain,
                self.sizes[pattern],
                self.cell.visit_count - 1,
                max_subject_count=self.max_subject_count,
            )
            for pattern, chain in enumerate(self._prepare_chains())
        ]
        stack = counts[0].__array_namespace__().stack
        return (counts[0][:, None] if len(counts) == 1 else stack(counts, axis=1))[
            ..., :state_count, :state_count
        ]

    @functools.cached_property
    def _schedule(self) -> subjects.Schedule:
        cell = self.cell
        truth = cell.truth
        follow_up = cell.follow_up
        frailty = cell.departures.frailty
        return subjects.Schedule(
            model=_build_transition_model(cell),
            frailty_quantiles=None if frailty is None else frailty.tabulate_quantiles(),
            initial=cell.initial,
            absorbing=truth.absorbing,
            misclassification_matrix=cell.misclassification,
            pattern_ends=None if truth.fixed_proportions is None else self.ends,
            cumulative_weights=None if truth.weights is None else np.cumsum(truth.weights),
            subject_count=cell.subject_count,
            interval=cell.interval if follow_up.visit_times is None else np.diff(follow_up.visit_times),
            true_state_gap_ratios=follow_up.gap_ratios if follow_up.visits_use_true_state else None,
            last_record_gap_ratios=None if follow_up.visits_use_true_state else follow_up.gap_ratios,
            jitter=cell.jitter,
            missed=cell.missed
            if follow_up.missed is None
            else subjects.StateProbabilities(follow_up.missed, follow_up.visits_use_true_state),
            dropout=cell.dropout
            if follow_up.dropout is None
            else subjects.StateProbabilities(follow_up.dropout, follow_up.dropout_uses_true_state),
            accrual=follow_up.accrual,
            duration=follow_up.duration,
            frailty_sd=None if truth.population is None else truth.population.frailty_sd,
            cluster_count=None
            if truth.population is None
            else truth.population.count_clusters(cell.subject_count),
        )

    @functools.cached_property
    def shape(self) -> VisitShape:
        """The static arguments of `draw_visits`."""
        cell = self.cell
        jumps = cell.max_jump_count if cell.observation == "exact" else 0
        return {
            "subject_capacity": round_up_size(cell.subject_count),
            "visit_count": cell.visit_count,
            "observation": cell.observation,
            "jump_capacity": (jumps if jumps < 16 else round_up_size(jumps))
            if cell.truth.is_continuous
            else None,
            "has_subject_keys": cell.has_common_random_numbers,
        }

    def sample_visits(self, numbers: Values) -> kernels.Visits:
        """Return the replicates' visits, simulated subject by subject."""
        source = kernels.RandomStream(self.seed, self.stream, numbers)
        if self.cell.truth.simulator is not None:
            return self.cell.truth.simulator.draw_visits(source)
        return subjects.draw_visits.run_on_device(source, self._schedule, **self.shape)

    def describe_visits(self) -> kernels.Visits:
        """Return the shapes of one replicate's `Visits`. A custom truth's may be larger in some batches."""
        simulator = self.cell.truth.simulator
        source = kernels.RandomStream(self.seed, self.stream, np.zeros(1, int))
        with jax.enable_x64():
            if simulator is None:
                draw = functools.partial(subjects.draw_visits.function, **self.shape)
                visits = jax.eval_shape(draw, source, self._schedule)
            else:
                visits = simulator.describe_visits(source)
        shapes: kernels.Visits = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), visits)
        return shapes

    @functools.cached_property
    def gaps(self) -> np.ndarray:
        """The times that can lie between consecutive records, where those are whole cycles."""
        cell = self.cell
        if (times := cell.follow_up.visit_times) is not None:
            return np.unique(
                np.concatenate([times[n:] - times[:-n] for n in range(1, cell.max_gap_visits + 1)])
            )
        max_gap_visits = cell.max_gap_visits
        max_jitter_cycles = 0 if cell.truth.is_continuous else cell.max_jitter_cycles
        spans = [
            run * cell.interval + np.arange(-run * max_jitter_cycles, run * max_jitter_cycles + 1)
            for run in range(1, max_gap_visits + 1)
        ]
        return np.unique(np.concatenate(spans))

    def _sample_paths_given_counts(self, number: int) -> kernels.Visits:
        """Return subjects' paths that have exactly a regular replicate's counts, visit by visit.

        Given the counts, every assignment of the transitions to the subjects in a state is equally likely.
        """
        cell = self.cell
        numbers = np.array([number])
        state_count = len(cell.initial)
        rng = np.random.default_rng([int(self.seed), *self.stream, number])
        source = kernels.RandomStream(self.seed, self.stream, numbers)
        pattern = np.repeat(range(cell.pattern_count), self.sizes)
        state = np.empty((cell.subject_count, cell.visit_count), int)
        for index, chain in enumerate(self._prepare_chains()):
            members = np.flatnonzero(pattern == index)
            step_counts = kernels.draw_step_counts(
                source,
                index,
                chain,
                len(members),
                step_count=cell.visit_count - 1,
                max_subject_count=self.max_subject_count,
            ).astype(int)
            labels = np.arange(step_counts.shape[1])
            state[members, 0] = rng.permutation(np.repeat(labels, step_counts[0].sum(axis=1)))
            for visit, transition_counts in enumerate(step_counts):
                order = members[np.lexsort((rng.random(len(members)), state[members, visit]))]
                state[order, visit + 1] = np.repeat(np.tile(labels, len(labels)), transition_counts.ravel())
        time = np.broadcast_to(cell.interval * np.arange(cell.visit_count), state.shape)
        return kernels.Visits(
            time=time,
            state=np.where(state < state_count, state, -1),
            kind=np.zeros_like(state),
            pattern=pattern,
        )

    def build_table(self, number: int) -> pd.DataFrame:
        """Return one replicate's data with a row per record: subject, time, state and any covariates."""
        number = parse_integer(number, "replicate", 0, MAX_REPLICATES - 1)
        check_paths(self.cell, is_pathwise=not self.cell.is_regular)
        if self.cell.is_regular:
            return self.tabulate_replicate(self._sample_paths_given_counts(number), number)
        visits = index_tree(jax.device_get(self.sample_visits(np.array([number]))), 0)
        return self.tabulate_replicate(visits, number)

    def tabulate_replicate(self, visits: kernels.Visits, number: int) -> pd.DataFrame:
        """Return the table of the replicate `number`, which has these `visits`."""
        return tabulate_visits(self.cell, visits, [int(self.seed), *self.stream, number, 1])


def tabulate_visits(cell: Cell, visits: kernels.Visits, seed: Sequence[int] = (0,)) -> pd.DataFrame:
    """Return a row for each record. `seed` is for the outcomes of a truth with an observation model."""
    import pandas as pd

    truth = cell.truth
    subject, visit = np.nonzero(visits.state >= 0)
    elapsed = np.asarray(visits.time[subject, visit])
    pattern = np.asarray(visits.pattern[subject])
    columns = {
        "subject": subject + 1,
        "time": elapsed if truth.is_continuous else elapsed.astype(int),
        "state": np.array(truth.states, object)[visits.state[subject, visit]],
    }
    if cell.observation != "panel":
        columns["observation"] = np.array(KINDS, object)[visits.kind[subject, visit]]
    if visits.covariates is not None:
        covariates = dict(zip(truth.covariates, visits.covariates[:, subject, visit], strict=True))
    elif truth.population is None:
        covariates = dict(zip(truth.covariates, truth.design[1:, pattern], strict=True))
    else:
        columns["time"] = truth.population.entry_times[pattern] + elapsed
        covariates = truth.population.build_columns(pattern, elapsed)
        if truth.population.bound.spec.time == "time":
            covariates.pop("time", None)
        if cluster_count := truth.population.count_clusters(cell.subject_count):
            covariates[str(truth.population.bound.spec.frailty_column)] = 1 + subject % cluster_count
        if truth.has_observation_model:
            is_visit = np.asarray(visits.kind[subject, visit]) == PANEL
            columns |= truth.population.sample_observations(
                pattern, elapsed, visits.state[subject, visit], is_visit, np.random.default_rng(seed)
            )
    return pd.DataFrame(
        columns | {f"{name}_" if name in columns else name: values for name, values in covariates.items()}
    )


def _list_replicate_numbers(first: int, count: int, size: int) -> Values:
    """Return `count` numbers from `first` on, padded to `size` with the last, in the device's memory."""
    xp: Any = np if get_device_profile().has_host_memory else jax.numpy
    with jax.enable_x64():
        numbers: Values = first + xp.minimum(xp.arange(size), count - 1)
    return numbers


class Batch:
    """Some replicates' data, which every estimator shares. Each form is computed on first use."""

    def __init__(self, sampler: Sampler, first: int, count: int, size: int) -> None:
        """Draw `count` replicates from number `first` on, into arrays of length `size`."""
        self.sampler = sampler
        self.cell = sampler.cell
        self.count = count
        self.size = size
        self.first = first
        numbers = _list_replicate_numbers(first, count, size)
        # Counts [replicate, pattern, from-state, to-state] if the cell is regular, or else `Visits`.
        self.data: Any = (
            sampler.sample_counts(numbers) if self.cell.is_regular else sampler.sample_visits(numbers)
        )

    def build_table(self, index: int) -> pd.DataFrame:
        """Return the `Sampler.build_table` of the replicate at `index`, without drawing its visits again."""
        if self.cell.is_regular:
            return self.sampler.build_table(self.first + index)
        return self.sampler.tabulate_replicate(
            jax.device_get(index_tree(self.data, index)), self.first + index
        )

    @functools.cached_property
    def counts_by_gap(self) -> Values:
        """Counts [replicate, gap, from-state, to-state] for the sampler's `gaps`."""
        if self.cell.is_regular:
            return self.data if self.cell.pattern_count == 1 else self.data.sum(axis=1, keepdims=True)
        return kernels.count_by_gap.run_on_device(self.data, self.sampler.gaps, states=len(self.cell.initial))

    @property
    def counts(self) -> Values:
        """Counts [replicate, from-state, to-state] of consecutive records that are one interval apart."""
        return self.counts_by_gap[:, np.searchsorted(self.sampler.gaps, self.cell.interval)]

    @functools.cached_property
    def row_capacity(self) -> int | None:
        """The rows that hold any replicate's intervals; None where the data are counts."""
        return (
            None
            if self.cell.is_regular
            else round_up_size(int(kernels.count_max_rows(self.data, self.cell.truth.absorbing)))
        )
