"""The nonparametric bootstrap as a batch of weights on one packed data set."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarkov.continuous.estimation import identifiability, kernels
from jaxmarkov.continuous.estimation.objective import (
    CPU_REPLICATES_PER_CALL,
    INITIAL_MARGIN,
    BlockedObjective,
)
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.core.optimize import newton
from jaxmarkov.core.precision import Values
from jaxmarkov.core.sampling.keys import make_key
from jaxmarkov.core.status import Status
from jaxmarkov.inference.bootstrap import create_rng, resample_multinomial
from jaxmarkov.runtime.batching import map_batches, pad_axis, round_up_size, select_batch_size
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.runtime.kernels import Kernel, to_device
from jaxmarkov.runtime.parallel import map_parallel
from jaxmarkov.runtime.progress import Task

# On an accelerator, refits that need more evaluations than this are repeated later, in small batches.
_FIRST_PASS_STEPS = 8
_SLOW_BATCH_SIZE = 64
# The replicates of one kernel call, in batches. Its queue keeps all but the last batches full.
_BATCHES_PER_CALL = 4
# The linear approximation of a refit changes no θ by more than this: further out it is unreliable.
_MAX_START_SHIFT = 1.0


class Resampler(NamedTuple):
    """A replicate's weight of a row is `weight` times the multiplicity of the row's sampling unit."""

    unit: np.ndarray  # [row]
    weight: np.ndarray  # [row]
    unit_capacity: int  # the number of units, with padding
    sample_multiplicities: Callable[[np.ndarray], Values]  # from indices [replicate] to [replicate, unit]

    def iterate_multiplicities(self, replicate_count: int) -> Iterator[np.ndarray]:
        """Yield each replicate's multiplicities [unit] on the host."""
        batch_size = select_batch_size(get_device_profile().working_set, self.unit_capacity, 64)
        for start in range(0, replicate_count, batch_size):
            batch = self.sample_multiplicities(np.arange(start, start + batch_size))
            yield from np.asarray(batch)[: replicate_count - start]

    def compute_weight(self, multiplicities: np.ndarray) -> np.ndarray:
        """Return the weights [row] of the replicate with `multiplicities` [unit]."""
        return self.weight * multiplicities[self.unit]


@Kernel
def _resample_units(seed: int, replicates: Values, unit_count: int, *, capacity: int) -> Array:
    """Return multiplicities [replicate, unit]. The draws are integers, so they are equal on all devices."""

    def count_draws(replicate: Array) -> Array:
        draws = jax.random.randint(make_key(seed, replicate), (capacity,), 0, unit_count, jnp.int32)
        return jnp.zeros(capacity).at[draws].add(jnp.arange(capacity) < unit_count)

    return jax.vmap(count_draws)(replicates)


def build_resampler(bound: BoundModel, seed: int) -> Resampler:
    """Return the resampler of subjects or clusters, or of the cells of a table of counts."""
    records = bound.records
    unit = (
        np.arange(len(records.time)) // 2
        if bound.is_from_counts
        else identifiability.get_cluster_indices(bound)
    )
    frequencies = np.bincount(unit, records.weight) / np.bincount(unit)
    capacity = round_up_size(len(frequencies), 256)
    # Frequency weights count the sampling units, unless those are clusters.
    if not bound.is_from_counts and not (
        identifiability.has_replicated_clusters(bound) and (frequencies != 1).any()
    ):
        key_seed = int(create_rng(seed, 0).integers(1 << 62))
        return Resampler(
            unit=unit,
            weight=records.weight,
            unit_capacity=capacity,
            sample_multiplicities=lambda replicates: _resample_units.run_on_device(
                key_seed, replicates, len(frequencies), capacity=capacity
            ),
        )
    # Counts are resampled conditionally on the total from each state.
    stratum = records.code[::2] if bound.is_from_counts else np.zeros(len(frequencies), int)
    strata = [np.flatnonzero(stratum == index) for index in np.unique(stratum)]

    def sample_frequencies(replicates: np.ndarray) -> np.ndarray:
        multiplicities = np.zeros((len(replicates), capacity))
        for row, replicate in zip(multiplicities, replicates.tolist(), strict=True):
            rng = create_rng(seed, replicate)
            for units in strata:
                row[units] = resample_multinomial(rng, frequencies[units], 1)[0]
        return multiplicities

    return Resampler(
        unit=unit, weight=np.ones(len(unit)), unit_capacity=capacity, sample_multiplicities=sample_frequencies
    )


class LinearRefit(NamedTuple):
    """The infinitesimal jackknife's approximation of a refit. As a start it saves one evaluation."""

    estimate: Values  # [θ]
    influence: Values  # [unit, θ]

    def compute_start(self, multiplicities: Values) -> Values:
        """Return θ [..., parameter] for `multiplicities` [..., unit]."""
        return self.estimate + (multiplicities @ self.influence).clip(-_MAX_START_SHIFT, _MAX_START_SHIFT)


def linearize_refit(
    objective: BlockedObjective, resampler: Resampler, start: np.ndarray, is_regular: bool
) -> LinearRefit:
    """Return the approximation at `start`, which is constant unless that is a maximum that `is_regular`."""
    scores = np.zeros((resampler.unit_capacity, len(start)))
    if not is_regular:
        return LinearRefit(estimate=start, influence=scores)
    for rows, row_scores in objective.iterate_row_values(start, kernels.compute_row_scores):
        np.add.at(scores, resampler.unit[rows], row_scores * resampler.weight[rows, None])
    information = objective.maximize(start).evaluation.observed_information
    return LinearRefit(estimate=start, influence=scores @ np.linalg.pinv(information, hermitian=True))


class _Terms(NamedTuple):
    """The terms of one stack's likelihood. Padding has weight 0."""

    slot: Values
    unit: Values
    weight: Values


@Kernel
def _prepare_replicates(
    multiplicities: Values,
    linear: LinearRefit,
    terms: tuple[_Terms, ...],
    *,
    shapes: tuple[tuple[int, ...], ...],
) -> tuple[Values, tuple[Array, ...]]:
    """Return the starts [replicate, θ] and each stack's packed weights [replicate, *shape]."""

    def pack_weights(stack_terms: _Terms, shape: tuple[int, ...]) -> Array:
        weights = multiplicities[:, stack_terms.unit] * stack_terms.weight[None]
        packed = jnp.zeros((len(multiplicities), np.prod(shape))).at[:, stack_terms.slot].add(weights)
        return packed.reshape(-1, *shape)

    return linear.compute_start(multiplicities), tuple(map(pack_weights, terms, shapes, strict=True))


class Refitter(NamedTuple):
    """Refits of `objective` to the replicates of `resampler`. Each method returns θ and the statuses."""

    objective: BlockedObjective
    resampler: Resampler
    linear: LinearRefit
    tolerance: float
    progress: Task

    def refit_all(self, replicate_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Refit in batches, except on a CPU for data of several blocks or where the series is too short."""
        if not self.objective.supports_batches:
            return self._refit_singly(self.resampler.iterate_multiplicities(replicate_count))
        replicates = np.arange(replicate_count)
        if not get_device_profile().has_host_memory:
            batch_size = self.objective.select_batch_size(replicate_count)
            parameters, status = self._refit_in_batches(replicates, batch_size, _FIRST_PASS_STEPS)
            if len(slow := np.flatnonzero(status == Status.STEP_LIMIT)):
                self.progress.completed -= len(slow)
                batch_size = min(batch_size, _SLOW_BATCH_SIZE)
                parameters[slow], status[slow] = self._refit_in_batches(slow, batch_size, newton.MAX_STEPS)
        elif self.objective.uses_compiled_loop:
            parameters, status = self._refit_in_batches(replicates, 1, newton.MAX_STEPS)
        else:
            return self._refit_singly(self.resampler.iterate_multiplicities(replicate_count))
        if len(rest := np.flatnonzero(status == Status.OUT_OF_REACH)):
            self.progress.completed -= len(rest)
            parameters[rest], status[rest] = self._refit_singly(
                np.asarray(self.resampler.sample_multiplicities(index))[0] for index in rest[:, None]
            )
        return parameters, status

    def _refit_singly(self, replicates: Iterator[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        def refit(multiplicities: np.ndarray) -> tuple[np.ndarray, int]:
            start = self.linear.compute_start(multiplicities)
            weight = self.resampler.compute_weight(multiplicities)
            state = self.objective.maximize(start, weight, tolerance=self.tolerance)
            self.progress.completed += 1
            return state.parameters, int(state.status)

        parameters, status = zip(*map_parallel(refit, replicates), strict=True)
        return np.array(parameters), np.array(status)

    def _refit_in_batches(
        self, replicates: np.ndarray, batch_size: int, max_steps: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Draw the weights and maximise on the device. Only θ and the statuses are copied back."""
        resampler = self.resampler
        objective, series = self.objective.select_series(self.linear.estimate, INITIAL_MARGIN)
        shapes = tuple(stack.blocks.weight.shape for stack in objective.stacks)
        terms = tuple(
            _Terms._make(
                pad_axis(values, round_up_size(len(values)))
                for values in (stack.slot, resampler.unit[stack.row], resampler.weight[stack.row])
            )
            for stack in objective.stacks
        )
        linear, terms, model, stacks = to_device(
            (self.linear, terms, objective.model, objective.unweighted_blocks)
        )

        def refit_batch(indices: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
            multiplicities = resampler.sample_multiplicities(replicates[indices])
            starts, weights = _prepare_replicates.dispatch(multiplicities, linear, terms, shapes=shapes)
            tolerances = np.where(np.arange(len(indices)) < count, self.tolerance, 0.0)
            states = kernels.maximize_stacks.dispatch(
                starts, model, stacks, weights, tolerances, max_steps, series=series, batch_size=batch_size
            )
            results = np.asarray(states.parameters), np.asarray(states.status)
            self.progress.completed += count
            return results

        call_size = max(_BATCHES_PER_CALL * batch_size, CPU_REPLICATES_PER_CALL)
        return map_batches(refit_batch, len(replicates), call_size)
