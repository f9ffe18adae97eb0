"""EM, derivatives and Newton's method for a batch of count tables, called from NumPy."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarkov.core.likelihoods import discrete
from jaxmarkov.core.optimize import em, newton
from jaxmarkov.core.optimize.newton import Evaluation, OptimizerState
from jaxmarkov.core.status import Status
from jaxmarkov.discrete.model import CountBatch
from jaxmarkov.runtime.batching import (
    index_tree,
    iterate_batches,
    map_batches,
    next_power_of_two,
    pad_axis,
    select_batch_size,
)
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.runtime.kernels import Kernel

# Second derivatives take memory in proportion to gaps x states^4, so gaps are evaluated in chunks.
_MAX_DERIVATIVE_SIZE = 4_000_000
_BATCHES_PER_GROUP = 64
# The largest change of an entry in a last step that is not evaluated. A longer one follows a ridge.
_MAX_FINAL_STEP = 1e-5


class Candidates(NamedTuple):
    """Iterates of a maximisation. The arrays share their leading axes."""

    matrix: np.ndarray  # [..., from, to]
    loglik: np.ndarray
    converged: np.ndarray


@Kernel
def _advance_batch(state: em.EMState, counts: Array, cycles: Array, max_iterations: Array) -> em.EMState:
    data = em.Counts(counts=counts, cycles=jnp.broadcast_to(cycles[:, None], counts.shape[2:]))
    return em.advance_state(state, data, max_iterations)


@Kernel
def _evaluate_batch(matrices: Array, counts: Array, cycles: Array) -> Evaluation:
    return jax.vmap(discrete.evaluate_likelihood, (0, 0, None))(matrices, counts, cycles)


@Kernel
def _update_batch(
    states: OptimizerState, evaluations: Evaluation, allowed: Array, tolerances: Array
) -> tuple[OptimizerState, Array]:
    return jax.vmap(discrete.update_state)(states, evaluations, allowed, tolerances)


_init_state = Kernel(newton.init_state)


def _pad_gaps(counts: np.ndarray, cycles: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return counts [replicate, from, to, gap] and cycles [gap], extended to `size` gaps by empty ones."""
    return pad_axis(np.moveaxis(counts, 1, 3), size, axis=3), pad_axis(cycles * 1.0, size, fill=1)


class EMSearch:
    """EM from `starts` [start, from, to], each on the counts at its index in `replicates`, in stages."""

    def __init__(self, starts: np.ndarray, data: CountBatch, replicates: np.ndarray) -> None:
        counts, self._cycles = _pad_gaps(data.counts, data.cycles, next_power_of_two(len(data.cycles)))
        self._counts = np.moveaxis(counts, 0, -1).copy()
        self._replicates = replicates
        self._state = jax.tree.map(np.copy, em.init_state(np.moveaxis(starts, 0, -1).astype(float, "C")))
        # There are two batch sizes, so that any number of starts shares two compiled programs.
        item_size = next_power_of_two(counts[0].size)
        self._batch_size = select_batch_size(4096, item_size, 16)
        if len(starts) > 8 * self._batch_size:
            factor = get_device_profile().vector_factor
            self._batch_size = select_batch_size(8192 * factor, item_size, min(256 * factor, 1 << 15))

    def advance(self, max_iterations: np.ndarray | int) -> Candidates:
        """Continue each start up to a total of `max_iterations`, and return all the iterates.

        Starts that have converged or reached their limit are left out of the batches.
        """
        state = self._state
        limits = np.broadcast_to(max_iterations, len(self._replicates)).astype(int)
        pending = np.flatnonzero(~state.converged & (state.iteration < limits))

        def process_batch(positions: np.ndarray, _: int) -> tuple[()]:
            indices = pending[positions]
            selected = jax.tree.map(lambda values: values.take(indices, axis=-1), state)
            counts = self._counts.take(self._replicates[indices], axis=-1)
            updated = _advance_batch(selected, counts, self._cycles, limits[indices])
            for values, new_values in zip(state, updated, strict=True):
                values[..., indices] = new_values
            return ()

        list(iterate_batches(process_batch, len(pending), self._batch_size))
        return Candidates(
            matrix=np.moveaxis(state.matrix, -1, 0).copy(),
            loglik=np.where(np.isnan(state.loglik), -np.inf, state.loglik),
            converged=state.converged.copy(),
        )


def _select_derivative_sizes(data: CountBatch) -> tuple[int, int]:
    """Return the numbers of replicates and of gaps in one evaluation of second derivatives."""
    hessian_size = data.allowed[0].size ** 2
    gap_count = next_power_of_two(min(len(data.cycles), _MAX_DERIVATIVE_SIZE // hessian_size + 1))
    profile = get_device_profile()
    # Batches are small, since a replicate that needs hundreds of steps is padded to a full batch.
    capacity = profile.working_set // 4 * profile.batch_factor
    batch_size = select_batch_size(
        min(capacity, profile.working_set // gap_count), hessian_size, 32 * profile.batch_factor
    )
    # A single fit has at most four candidates.
    return batch_size if len(data.counts) > 4 else 1, gap_count


def _sum_over_gaps(
    matrices: np.ndarray, counts: np.ndarray, cycles: np.ndarray, gap_count: int
) -> Evaluation:
    chunks = (slice(first, first + gap_count) for first in range(0, len(cycles), gap_count))
    parts = (
        _evaluate_batch(matrices, *_pad_gaps(counts[:, gaps], cycles[gaps], gap_count)) for gaps in chunks
    )
    return functools.reduce(lambda total, part: jax.tree.map(np.add, total, part), parts)


def compute_derivatives(matrices: np.ndarray, data: CountBatch) -> Evaluation:
    """Return each replicate's log-likelihood and its derivatives in the flattened entries of its matrix."""
    batch_size, gap_count = _select_derivative_sizes(data)

    def process_batch(indices: np.ndarray, _: int) -> Evaluation:
        return _sum_over_gaps(matrices[indices], data.counts[indices], data.cycles, gap_count)

    return map_batches(process_batch, len(matrices), batch_size)


def run_newton(starts: np.ndarray, data: CountBatch) -> Candidates:
    """Take Newton steps from each replicate's start. `converged` marks a verified maximum."""
    batch_size, gap_count = _select_derivative_sizes(data)
    tolerances = 1e-14 * data.count_cycles()  # rounding error grows with the power

    def process_group(indices: np.ndarray, count: int) -> Candidates:
        """Keep the optimiser states of `count` replicates, and batch those that are still running."""
        group = data.select(indices[:count])
        trials = em.smooth_matrix(starts[indices[:count]], group.allowed, 1e-12)
        logs = np.log(np.where(group.allowed, trials, 1.0)).reshape(count, -1)
        states = jax.tree.map(lambda values: np.repeat(values[None], count, axis=0), _init_state(logs[0]))
        states = states._replace(parameters=logs, trial=logs.copy())
        matrices = trials.copy()
        while len(running := np.flatnonzero(states.status == Status.RUNNING)):
            batch = running[np.arange(batch_size).clip(0, len(running) - 1)]
            evaluations = _sum_over_gaps(trials[batch], group.counts[batch], data.cycles, gap_count)
            updated, next_trials = _update_batch(
                index_tree(states, batch), evaluations, group.allowed[batch], tolerances[indices[batch]]
            )
            accepted = batch[(updated.parameters == states.trial[batch]).all(axis=1)]
            matrices[accepted] = trials[accepted]
            trials[batch] = next_trials
            for values, new_values in zip(jax.tree.leaves(states), jax.tree.leaves(updated), strict=True):
                values[batch] = new_values
        converged = states.status == Status.OK
        # The step proposed at a maximum gains less than the tolerance and removes the effect of the start.
        is_refined = converged & (np.abs(trials - matrices).max(axis=(1, 2)) < _MAX_FINAL_STEP)
        matrices[is_refined] = trials[is_refined]
        return Candidates(matrix=matrices, loglik=states.evaluation.loglik, converged=converged)

    return map_batches(process_group, len(starts), 1 if batch_size == 1 else _BATCHES_PER_GROUP * batch_size)
