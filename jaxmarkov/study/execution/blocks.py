"""A block of replicates, from random numbers to moments. Threads, GPUs and cluster workers all run this."""

import dataclasses
import functools
import time
from typing import NamedTuple

import jax
import numpy as np

from jaxmarkov.core.precision import Values
from jaxmarkov.inference.intervals import compute_normal_quantile
from jaxmarkov.runtime.batching import next_power_of_two, select_batch_size
from jaxmarkov.runtime.cache import get_jax_setting
from jaxmarkov.runtime.device import CPU, DeviceProfile, get_device_profile, get_devices
from jaxmarkov.study.estimands import EstimandValues, Form, Targets, evaluate_targets
from jaxmarkov.study.estimators.request import Analysis
from jaxmarkov.study.performance import moments
from jaxmarkov.study.performance.sample import select_details, select_sample_size
from jaxmarkov.study.sampling.sampler import Batch, Sampler

# Arrays by name. Those that start with `DETAIL_PREFIX` have the replicate as their last axis; the rest
# are `Moments`.
Block = dict[str, np.ndarray]
DETAIL_PREFIX = "each "
# Estimators that the host runs one replicate at a time get short batches, so that all threads have work.
_MAX_UNBATCHED_SIZE = 16


class Workload(NamedTuple):
    """The cost of one replicate of a cell, from which any device derives its batch and block sizes."""

    element_count: int  # roughly the numbers that a replicate stores, or its work in the same unit
    is_batched: bool
    is_slow: bool

    def select_batch_size(self, profile: DeviceProfile) -> int:
        """Return the replicates in one kernel call: a power of two that fills a CPU's cache or a GPU."""
        if not self.is_batched:
            return select_batch_size(8 * CPU.working_set, self.element_count, _MAX_UNBATCHED_SIZE)
        capacity = profile.working_set * (8 if profile.has_host_memory else 16)
        return select_batch_size(capacity, self.element_count, profile.working_set // 32)


def select_block_sizes(workloads: list[Workload]) -> list[int]:
    """Return block sizes for this process's device. Each amortises a checkpoint, yet takes under a second."""
    profile = get_device_profile()
    return [workload.select_batch_size(profile) * (1 if workload.is_slow else 4) for workload in workloads]


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """A cell, with the estimators and estimands for its replicates."""

    sampler: Sampler
    analyses: list[Analysis]
    forms: list[Form]  # by estimator
    targets: Targets
    is_estimated: np.ndarray  # [estimator, element]
    level: float
    has_details: bool  # whether blocks carry every replicate's estimates, not just those of the sample

    @property
    def sample_size(self) -> int:
        """The number of a cell's first replicates whose estimates are always returned."""
        return select_sample_size(self.is_estimated.size)

    def select_batch_size(self, count: int) -> int:
        """Return the batch size for a block of `count` replicates on the calling thread's device."""
        # A short block is not padded to fill a GPU.
        cpu_size = self.workload.select_batch_size(CPU)
        return min(self.workload.select_batch_size(get_device_profile()), next_power_of_two(count, cpu_size))

    @functools.cached_property
    def workload(self) -> Workload:
        """The cost of one replicate, which depends on the design alone."""
        cell = self.sampler.cell
        shape = self.sampler.shape
        state_count = len(cell.initial)
        record_count = 0
        if not cell.is_regular:
            jump_count = (shape["jump_capacity"] or 0) * (cell.observation == "exact")
            record_count = shape["subject_capacity"] * (cell.visit_count + jump_count)
        sizes = [
            record_count * state_count,
            state_count**2 * cell.pattern_count**cell.is_regular,
            len(self.targets.true),
            2 * state_count**3,  # a root or a logarithm
        ]
        for analysis in self.analyses:
            model = analysis.model
            entry_count = state_count**2 if analysis.layout is None else len(model.columns) * len(model.pairs)
            search_cost = 1000 if analysis.is_fit and cell.is_regular else 4000
            sizes.append(analysis.is_expensive * max(entry_count**2, search_cost))
            sizes.append(analysis.is_fit * record_count * entry_count)
        return Workload(
            element_count=max(sizes),
            is_batched=all(analysis.is_batched for analysis in self.analyses),
            is_slow=any(analysis.is_expensive for analysis in self.analyses),
        )


def _estimate_targets(job: Job, index: int, batch: Batch, messages: Block) -> EstimandValues:
    analysis = job.analyses[index]
    estimates = analysis.estimator.estimate_batch(batch)
    if estimates.error_message is not None:
        name = f"{index} message"
        messages[name] = np.array(str(messages.get(name, "")) or estimates.error_message)
    return evaluate_targets(
        job.targets,
        estimates,
        batch.count,
        analysis.layout,
        job.forms[index],
        job.is_estimated[index],
        job.level,
    )


def _run_batch(
    job: Job, batch: Batch, task_index: int, messages: Block
) -> tuple[moments.DeviceMoments, dict[str, Values]]:
    """Return a batch's moments, and the details of its first replicates. Both stay on the device.

    The first error message of each Python estimator is added to `messages`.
    """
    # Each task starts with another estimator, so that threads compile them concurrently.
    order = np.roll(range(len(job.analyses)), task_index)
    by_index = {index: _estimate_targets(job, index, batch, messages) for index in order}
    estimates = [by_index[index] for index in sorted(by_index)]
    reference = moments.ReferenceValues(
        true=job.targets.true,
        null=job.targets.null,
        direction=job.targets.direction,
        positive=job.targets.positive,
        leading=job.targets.leading,
        z=compute_normal_quantile(job.level),
    )
    sums, limits = moments.accumulate_moments.run_on_device(estimates, reference, batch.first, batch.count)
    detail_count = batch.count if job.has_details else min(batch.count, job.sample_size - batch.first)
    selected = select_details(estimates, limits, detail_count) if detail_count > 0 else {}
    details = {DETAIL_PREFIX + name: values for name, values in selected.items()}
    return sums, details


def time_estimator(job: Job, index: int, first: int, size: int) -> float:
    """Return the seconds that an estimator and its estimands take for `size` replicates from `first` on."""
    with jax.enable_x64():
        for _ in range(2):  # the first run may compile
            batch = Batch(job.sampler, first, size, size)
            jax.block_until_ready(batch.data)
            start = time.perf_counter()
            jax.block_until_ready(_estimate_targets(job, index, batch, {}))
    return time.perf_counter() - start


def split_block(block: Block) -> tuple[moments.Moments, Block]:
    """Return a block's moments, and its details without `DETAIL_PREFIX`."""
    details = {
        name.removeprefix(DETAIL_PREFIX): values
        for name, values in block.items()
        if name.startswith(DETAIL_PREFIX)
    }
    return {name: values for name, values in block.items() if not name.startswith(DETAIL_PREFIX)}, details


def run_block(job: Job, first: int, count: int, task_index: int = 0) -> Block:
    """Simulate and analyse `count` replicates from number `first` on. `task_index` selects the device."""
    devices = get_devices()
    device = devices[task_index % len(devices)] if len(devices) > 1 else get_jax_setting("jax_default_device")
    with jax.enable_x64(), jax.default_device(device):
        size = job.select_batch_size(count)
        has_host_memory = get_device_profile().has_host_memory
        merge = moments.merge_moments if has_host_memory else moments.merge_on_device.dispatch
        sums: moments.DeviceMoments = {}
        parts = []
        messages: Block = {}
        for start in range(first, first + count, size):
            batch = Batch(job.sampler, start, min(size, first + count - start), size)
            batch_sums, details = _run_batch(job, batch, task_index, messages)
            sums = merge(sums, batch_sums) if sums else batch_sums
            parts.append(details)
        host_sums, host_parts = jax.device_get((sums, parts))
    block: Block = host_sums | messages
    for name in host_parts[0]:
        block[name] = np.concatenate([part[name] for part in host_parts if part], axis=-1)
    return block
