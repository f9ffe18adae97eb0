"""A log-likelihood on packed blocks: its evaluation, and its maximisation with a sufficient series."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.estimation import kernels
from jaxmarkov.continuous.estimation.interval_packing import PackedBlocks
from jaxmarkov.core.likelihoods.forward import Sequences
from jaxmarkov.core.likelihoods.intervals import Intervals
from jaxmarkov.core.likelihoods.protocol import add_evaluations
from jaxmarkov.core.likelihoods.sojourns import Sojourns
from jaxmarkov.core.linalg.series import FULL, LINEAR, ROW_SCHEDULE, SHARED_PATTERN_SCHEDULE, Series
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.model.penalty import subtract_penalty
from jaxmarkov.core.optimize import newton
from jaxmarkov.core.optimize.newton import Evaluation, OptimizerState
from jaxmarkov.core.status import Status
from jaxmarkov.data.histories import EXACT
from jaxmarkov.runtime.batching import index_tree, next_power_of_two, select_batch_size
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.runtime.kernels import to_device
from jaxmarkov.runtime.parallel import get_cpu_count, map_parallel

# A single fit skips the shortest shared series: they save less time than compiling another program takes.
_SHARED_SCHEDULE = tuple(series for series in SHARED_PATTERN_SCHEDULE if series.terms >= 64)
# Rates that need `FULL` tend to infinity, where each further digit is expensive. The optimiser then
# stops with this much log-likelihood left to gain, which is within 0.005 standard errors.
_DIVERGENT_TOLERANCE = 1e-5
# With fewer calls than this, one series for each stack saves more compilation than it costs.
_MIN_CALLS_FOR_MIXED_SERIES = 8
# The factors on the current rate x time that a series must cover: at the start, and after one was exceeded.
INITIAL_MARGIN = 1.2
_RESTART_MARGIN = 2.0
# The memory of a tile's derivatives, or of a step of the forward algorithm, relative to a row's.
_TILE_MEMORY = 16
# The replicates of one call of the compiled loop on a CPU, which makes the cost of the call negligible.
CPU_REPLICATES_PER_CALL = 8


class _Call(NamedTuple):
    """The blocks of one stack that one kernel call evaluates."""

    stack_index: int
    block_indices: np.ndarray  # padded by repeating the last
    block_count: int


def _split_into_calls(stack_index: int, blocks: kernels.Blocks) -> list[_Call]:
    """Divide a stack's blocks into calls of equal work, the same number for each core."""
    block_count = len(blocks.weight)
    # One block of sequences takes milliseconds, and a call is padded with copies of its last block.
    capacity = 1 if isinstance(blocks, Sequences) else get_device_profile().blocks_per_call
    call_count = min(-(-block_count // (capacity * get_cpu_count())) * get_cpu_count(), block_count)
    edges = [block_count * index // call_count for index in range(call_count + 1)]
    return [
        _Call(
            stack_index=stack_index,
            block_indices=np.minimum(np.arange(start, start + capacity), end - 1),
            block_count=end - start,
        )
        for start, end in itertools.pairwise(edges)
    ]


class BlockedObjective:
    """The log-likelihood of stacks of blocks, for any weights of the rows.

    Args:
        pack_data: Returns the stacks. Its argument says whether tiles may share covariate patterns.
        model: The map from θ to the whitened coefficients.
        weight: The weight of each row of the records.
        is_linear: Use Ocaña-Riola's I + tQ for the exponential.
    """

    supports_batches = True  # `kernels.maximize_stacks` can take the place of `maximize`

    def __init__(
        self,
        pack_data: Callable[[bool], list[PackedBlocks]],
        model: MultiStateModel,
        weight: np.ndarray,
        is_linear: bool = False,
    ) -> None:
        self.model = model
        self.weight = weight
        self._pack_data = pack_data
        self._is_linear = is_linear
        self.stacks = [
            stack._replace(blocks=stack.blocks._replace(weight=stack.pack_weights(weight)))
            for stack in pack_data(True)
        ]
        self.tolerance = newton.compute_default_tolerance(
            sum(stack.blocks.weight.sum() for stack in self.stacks)
        )
        self._plan_calls()

    def _plan_calls(self) -> None:
        # By stack, the longest time [block, tile] that needs an exponential, which exact rows do not.
        self._max_times = [
            stack.blocks.tiles.time.max(axis=2) * (stack.blocks.tiles.kind != EXACT) for stack in self.stacks
        ]
        self._schedules = list(map(self._select_schedule, self.stacks, self._max_times, strict=True))
        self._calls = [
            call for index, stack in enumerate(self.stacks) for call in _split_into_calls(index, stack.blocks)
        ]
        # One small block is maximised in one compiled loop. On a CPU, larger data use several threads.
        has_single_blocks = all(len(stack.blocks.weight) == 1 for stack in self.stacks)
        is_small = len(self.stacks) == 1 and (
            self.stacks[0].shares_patterns or isinstance(self.stacks[0].blocks, Sojourns)
        )
        self.uses_compiled_loop = has_single_blocks and (is_small or not get_device_profile().has_host_memory)

    def _select_schedule(self, stack: PackedBlocks, max_times: np.ndarray) -> tuple[Series, ...]:
        if self._is_linear or not max_times.any():
            return (LINEAR,)
        return _SHARED_SCHEDULE if stack.shares_patterns else ROW_SCHEDULE

    @functools.cached_property
    def unshared(self) -> BlockedObjective:
        """The same likelihood, packed for rates beyond the range of shared patterns."""
        return BlockedObjective(lambda _: self._pack_data(False), self.model, self.weight, self._is_linear)

    @functools.cached_property
    def unweighted_blocks(self) -> tuple[kernels.Blocks, ...]:
        """Each stack's blocks without their weights, which `kernels.maximize_stacks` takes separately."""
        return tuple(stack.blocks._replace(weight=None) for stack in self.stacks)

    @functools.cached_property
    def _device_blocks(self) -> list[kernels.Blocks]:
        return [
            to_device(index_tree(self.stacks[call.stack_index].blocks, call.block_indices))
            for call in self._calls
        ]

    def _select_series_indices(
        self, parameters: np.ndarray, model: MultiStateModel, margin: float
    ) -> np.ndarray | None:
        """Return, per call, the index of the first series that covers `margin` x rate x time.

        Returns None if no shared-pattern series does.
        """
        coefficients = model.intensity.compute_coefficients(parameters)
        origin_mask = model.transition_basis.sum(axis=2)
        has_effects = coefficients[1:].any() or model.intensity.baseline is not None
        patterns = slice(None if has_effects else 1)  # as at the default start, all then have the same rates
        indices = []
        for call in self._calls:
            tiles = self.stacks[call.stack_index].blocks.tiles
            schedule = self._schedules[call.stack_index]
            if len(schedule) == 1:
                indices.append(0)
                continue
            blocks = slice(call.block_indices[0], call.block_indices[0] + call.block_count)
            designs = tiles.design[blocks, :, patterns]
            if model.intensity.baseline is None:
                log_rates = coefficients.T @ designs
            else:
                log_rates = np.array([model.intensity.compute_outputs(parameters, item) for item in designs])
            exit_rates = (origin_mask.T @ np.exp(np.minimum(log_rates, 300))).max(axis=1)
            if tiles.pattern is not None and has_effects:
                exit_rates = np.take_along_axis(exit_rates, tiles.pattern[blocks], axis=1)
            rate_time = (exit_rates * self._max_times[call.stack_index][blocks]).max()
            index = sum(series.max_rate_time < margin * rate_time for series in schedule)
            if index == len(schedule) and tiles.pattern is not None:
                return None
            indices.append(min(index, len(schedule) - 1))
        if len(indices) == len(self.stacks) or len(indices) >= _MIN_CALLS_FOR_MIXED_SERIES:
            return np.array(indices)
        stack_indices = np.array([call.stack_index for call in self._calls])
        return np.array([np.max(indices, where=stack_indices == index, initial=0) for index in stack_indices])

    def _get_stack_series(self, series_indices: np.ndarray) -> tuple[Series, ...]:
        """Return the longest series that any call of each stack uses."""
        longest = dict(sorted(zip((call.stack_index for call in self._calls), series_indices, strict=True)))
        return tuple(self._schedules[stack_index][index] for stack_index, index in longest.items())

    def select_series(
        self, parameters: np.ndarray, margin: float
    ) -> tuple[BlockedObjective, tuple[Series, ...]]:
        """Return this objective or `unshared`, and a series per stack that covers `margin` x the rates."""
        series_indices = self._select_series_indices(parameters, self.model, margin)
        if series_indices is None:
            return self.unshared.select_series(parameters, margin)
        return self, self._get_stack_series(series_indices)

    def _pack_weights(self, weight: np.ndarray | None) -> tuple[np.ndarray, ...]:
        return tuple(
            stack.blocks.weight if weight is None else stack.pack_weights(weight) for stack in self.stacks
        )

    def _run_compiled_loop(
        self,
        starts: np.ndarray,
        model: MultiStateModel,
        weight: np.ndarray | None,
        tolerance: float,
        series_indices: np.ndarray,
    ) -> OptimizerState:
        """Maximise from each of `starts` in one kernel call. The states may end with padding."""
        batch_size = len(starts)
        # On a CPU the padding is skipped, and a fit shares its program with the bootstrap.
        capacity = CPU_REPLICATES_PER_CALL if get_device_profile().has_host_memory else batch_size
        weights = self._pack_weights(weight)
        padded_weights = tuple(np.zeros((capacity, *packed.shape)) for packed in weights)
        for padded, packed in zip(padded_weights, weights, strict=True):
            padded[:batch_size] = packed
        return kernels.maximize_stacks(
            starts[np.arange(capacity) % batch_size],
            model,
            self.unweighted_blocks,
            padded_weights,
            tolerance * (np.arange(capacity) < batch_size),
            newton.MAX_STEPS,
            series=self._get_stack_series(series_indices),
            batch_size=batch_size,
        )

    def _run_host_loop(
        self,
        start: np.ndarray,
        model: MultiStateModel,
        weight: np.ndarray | None,
        tolerance: float,
        series_indices: np.ndarray,
    ) -> OptimizerState:
        """Maximise from `start`, evaluating the calls on all cores at each step."""
        penalty = model.penalty
        model = to_device(model)
        blocks = self._device_blocks
        if weight is not None:
            weights = self._pack_weights(weight)
            blocks = [
                block._replace(weight=weights[call.stack_index][call.block_indices])
                for block, call in zip(blocks, self._calls, strict=True)
            ]
        state = kernels.init_state(start)

        def evaluate_call(index: int) -> Evaluation:
            call = self._calls[index]
            series = self._schedules[call.stack_index][series_indices[index]]
            return kernels.evaluate_blocks(state.trial, model, blocks[index], call.block_count, series=series)

        while state.status == Status.RUNNING:
            with np.errstate(invalid="ignore", over="ignore"):
                evaluation = functools.reduce(
                    add_evaluations, map_parallel(evaluate_call, range(len(blocks)))
                )
                evaluation = subtract_penalty(evaluation, penalty, state.trial)
            state = kernels.update_state(state, evaluation, tolerance)
        return state

    def maximize(
        self,
        start: np.ndarray,
        weight: np.ndarray | None = None,
        model: MultiStateModel | None = None,
        tolerance: float | None = None,
    ) -> OptimizerState:
        """Maximise from `start`, and continue with a longer series whenever the rates exceed its range."""
        model = model or self.model
        step_count = 0
        previous_indices = np.array(-1)
        margin = INITIAL_MARGIN
        while (series_indices := self._select_series_indices(start, model, margin)) is not None:
            series_indices = np.maximum(series_indices, previous_indices)
            stage_tolerance = tolerance or self.tolerance
            if max(series.squarings for series in self._get_stack_series(series_indices)) >= FULL.squarings:
                stage_tolerance = max(stage_tolerance, min(_DIVERGENT_TOLERANCE, 1e5 * self.tolerance))
            if self.uses_compiled_loop:
                states = self._run_compiled_loop(start[None], model, weight, stage_tolerance, series_indices)
                state = index_tree(states, 0)
            else:
                state = self._run_host_loop(start, model, weight, stage_tolerance, series_indices)
            state = state._replace(steps=state.steps + step_count)
            is_exhausted = np.array_equal(series_indices, previous_indices) or state.steps > newton.MAX_STEPS
            if state.status != Status.OUT_OF_REACH or is_exhausted:
                return state
            start = state.parameters
            step_count = state.steps
            previous_indices = series_indices
            margin = _RESTART_MARGIN
        state = self.unshared.maximize(start, weight, model, tolerance)
        return state._replace(steps=state.steps + step_count)

    def maximize_many(self, starts: np.ndarray, tolerance: float) -> Iterator[OptimizerState]:
        """Maximise from each of a few `starts`: on all cores, or on an accelerator as one batch."""
        series_indices = None
        if self.uses_compiled_loop and self.supports_batches and not get_device_profile().has_host_memory:
            series_indices = self._select_series_indices(starts[0], self.model, INITIAL_MARGIN)
        if series_indices is None:
            yield from map_parallel(functools.partial(self.maximize, tolerance=tolerance), starts)
            return
        states = self._run_compiled_loop(starts, self.model, None, tolerance, series_indices)
        for index in range(len(starts)):
            state = index_tree(states, index)
            is_out_of_range = state.status == Status.OUT_OF_REACH
            yield self.maximize(state.parameters, tolerance=tolerance) if is_out_of_range else state

    def select_batch_size(self, replicate_count: int) -> int:
        """Return how many of `replicate_count` replicates an accelerator should evaluate together."""
        profile = get_device_profile()
        element_count = 0
        for stack in self.stacks:
            slot_count = stack.blocks.weight.size
            tile_count = stack.blocks.tiles.kind.size if isinstance(stack.blocks, Intervals) else slot_count
            element_count += (slot_count + _TILE_MEMORY * tile_count) * self.model.transition_basis.size
        maximum = min(next_power_of_two(replicate_count, 4), 4 * profile.vector_factor)
        return select_batch_size(profile.batch_factor * profile.working_set, element_count, maximum)

    def run_lbfgs(self, start: np.ndarray) -> tuple[np.ndarray, int]:
        """Run L-BFGS. Returns its last point and its number of steps."""
        objective, series = self.select_series(start, _RESTART_MARGIN)
        stacks = tuple(stack.blocks for stack in objective.stacks)
        point, step_count = kernels.run_lbfgs(start, self.model, stacks, self.tolerance, series=series)
        return np.asarray(point), int(step_count)

    def iterate_row_values(
        self, parameters: np.ndarray, function: kernels.RowFunction
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield, block by block, the records' row of each term and its value of `function`."""
        objective, stack_series = self.select_series(parameters, 1.0)
        for stack, series in zip(objective.stacks, stack_series, strict=True):
            block_count = len(stack.blocks.weight)
            slot_count = stack.blocks.weight[0].size
            order = np.argsort(stack.slot, kind="stable")
            edges = np.searchsorted(stack.slot[order], np.arange(block_count + 1) * slot_count)
            apply = functools.partial(
                kernels.apply_row_function, parameters, self.model, series=series, function=function
            )
            blocks = (index_tree(stack.blocks, index) for index in range(block_count))
            for index, values in enumerate(map_parallel(apply, blocks)):
                terms = order[edges[index] : edges[index + 1]]
                flat_values = np.reshape(values, (slot_count, *values.shape[2:]))
                yield stack.row[terms], flat_values[stack.slot[terms] % slot_count]
