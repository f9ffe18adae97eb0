"""Run a plan's blocks on threads, GPUs or a cluster, and merge them in a fixed order.

Blocks have fixed bounds and are merged by number, so the result is the same wherever and whenever
each was computed.
"""

import collections
import contextlib
import functools
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, NamedTuple

from jaxmarkov.errors import InputError
from jaxmarkov.runtime.device import get_device_profile, get_devices
from jaxmarkov.runtime.parallel import get_cpu_count, map_parallel
from jaxmarkov.study.execution.blocks import (
    DETAIL_PREFIX,
    Block,
    Job,
    run_block,
    select_block_sizes,
    split_block,
)
from jaxmarkov.study.execution.checkpoints import Checkpoints
from jaxmarkov.study.performance import moments
from jaxmarkov.study.performance.sample import Sample
from jaxmarkov.study.performance.stopping import StoppingRule
from jaxmarkov.study.performance.tables import Elements, Totals
from jaxmarkov.study.plan import Plan

WORKER_TIMEOUT = 5.0  # seconds to wait for the first Dask worker
_STATUS_DETAIL = f"{DETAIL_PREFIX}0 status"


class _PendingBlock(NamedTuple):
    key: tuple[int, int, int]  # the cell, the first replicate and the replicate count
    job: Job
    cached: Block | None  # from a checkpoint


class _Task(NamedTuple):
    job: Job | None  # None where a checkpoint holds the block
    cell: int
    first: int
    size: int
    task_index: int


class _TaskResult(NamedTuple):
    block: Block
    device: str


def _run_task(stopped_cells: set[int], task: _Task) -> _TaskResult | None:
    if task.job is None or task.cell in stopped_cells:
        return None
    block = run_block(task.job, task.first, task.size, task.task_index)
    return _TaskResult(block=block, device=get_devices()[0].device_kind)


def request_block_sizes(plan: Plan, executor: Executor) -> list[int]:
    """Return each cell's block size. On a cluster a worker chooses them, for its own device."""
    workloads = [plan.build_job(index).workload for index in range(len(plan.cells))]
    if isinstance(executor, ThreadPoolExecutor):
        return select_block_sizes(workloads)
    return executor.submit(select_block_sizes, workloads).result()


@contextlib.contextmanager
def open_workers(threads: int | None, client: Any) -> Iterator[tuple[Executor, int]]:
    """Yield an executor and the number of blocks that it runs concurrently."""
    if client is None:
        # Two threads keep a GPU busy: one computes while the other fetches its results.
        threads = threads or (
            2 * len(get_devices()) if not get_device_profile().has_host_memory else get_cpu_count()
        )
        pool = ThreadPoolExecutor(threads, "jaxmarkov-study")
        try:
            yield pool, threads
        finally:
            pool.shutdown(wait=False)
        return
    with contextlib.ExitStack() as stack:
        if isinstance(client, str):
            client = stack.enter_context(_connect(client))
        if not hasattr(client, "get_executor"):
            raise InputError(f"`client` must be a Dask client or a scheduler's address, not {client!r:.60}.")
        if not client.nthreads():
            _wait_for_workers(client, is_size_known=threads is not None)
        # More workers may still be joining, as under a job scheduler.
        yield client.get_executor(pure=False), threads or max(sum(client.nthreads().values()), 16)


def _wait_for_workers(client: Any, is_size_known: bool) -> None:
    """Warn if the caller expects workers to join later; otherwise raise after `WORKER_TIMEOUT`."""
    if is_size_known:
        warnings.warn("The Dask cluster has no workers yet. The study waits until one joins.", stacklevel=1)
        return
    try:
        client.wait_for_workers(1, timeout=WORKER_TIMEOUT)
    except TimeoutError:
        raise InputError(
            "The Dask cluster has no workers. Start some, or wait for them by setting `threads` "
            "(--threads) to the cluster's eventual number of threads."
        ) from None


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError:
        raise InputError('A cluster needs Dask. Install it with: pip install "jaxmarkov[cluster]"') from None
    try:
        return Client(address, set_as_default=False, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(
            f"No Dask scheduler answers at {address!r}. Start one, or correct the address."
        ) from error


@contextlib.contextmanager
def open_progress_bar(total: int, is_visible: bool | None) -> Iterator[Callable[[int, bool], None]]:
    """Yield a function that reports (replicates, whether resumed). By default only a terminal shows it."""
    if not (sys.stderr is not None and sys.stderr.isatty() if is_visible is None else is_visible):
        yield lambda *_: None
        return
    from rich import console, progress

    columns = (
        progress.BarColumn(),
        "{task.completed:,} of {task.total:,} replicates",
        progress.TimeRemainingColumn(),
        "left",
    )
    with progress.Progress(*columns, console=console.Console(stderr=True), redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)

        def advance(count: int, resumed: bool) -> None:
            if resumed:  # says nothing about the time left
                bar.reset(task, completed=int(bar.tasks[0].completed) + count)
            else:
                bar.advance(task, count)

        yield advance


def list_elements(plan: Plan) -> list[Elements]:
    """Return what each cell estimates. A cell without `initial` has no tests."""
    by_truth = {
        truth: Elements(
            estimand=targets.estimand,
            element=targets.element,
            true=targets.true,
            null=targets.null,
            direction=targets.direction,
            positive=targets.positive,
        )
        for truth, targets in plan.targets.items()
    }
    untested = {truth: item._replace(null=item.null * math.nan) for truth, item in by_truth.items()}
    return [(by_truth if cell.has_initial else untested)[cell.truth] for cell in plan.cells]


def execute_plan(
    plan: Plan,
    replicates: int,
    block_sizes: list[int],
    pool: tuple[Executor, int],
    checkpoints: Checkpoints | None,
    write_details: Callable[[int, Job, int, Block], None] | None,
    advance: Callable[[int, bool], None],
    stopping_rule: StoppingRule | None = None,
) -> Totals:
    """Run every cell. `write_details` receives each block's details, and `advance` its size.

    A cell ends with the first block that meets `stopping_rule`. Later blocks in progress are discarded.
    """
    stopped_cells = set[int]()
    elements = list_elements(plan)

    def iterate_blocks() -> Iterator[_PendingBlock]:
        for cell, size in enumerate(block_sizes):
            job = plan.build_job(cell, has_details=write_details is not None)
            for first in range(0, replicates, size):
                if cell in stopped_cells:
                    break
                key = cell, first, min(size, replicates - first)
                cached = checkpoints.load(key) if checkpoints else None
                lacks_details = cached and write_details and len(cached.get(_STATUS_DETAIL, ())) < key[2]
                yield _PendingBlock(key=key, job=job, cached=None if lacks_details else cached)

    pending: collections.deque[_PendingBlock] = collections.deque()

    def iterate_tasks() -> Iterator[_Task]:
        for task_index, block in enumerate(iterate_blocks()):
            pending.append(block)
            cell, first, size = block.key
            yield _Task(
                job=None if block.cached else block.job,
                cell=cell,
                first=first,
                size=size,
                task_index=task_index,
            )

    executor, thread_count = pool
    totals = Totals(moments=[], limits=[])
    resumed_count = 0
    devices = set[str]()
    run_task = functools.partial(_run_task, stopped_cells)
    with contextlib.closing(map_parallel(run_task, iterate_tasks(), thread_count, executor)) as results:  # type: ignore[type-var]
        finished = ((pending.popleft(), computed) for computed in results)
        for cell, blocks in itertools.groupby(finished, lambda pair: pair[0].key[0]):
            merged: moments.Moments = {}
            targets = plan.targets[plan.cells[cell].truth]
            sample = Sample(plan.build_job(cell).sample_size)
            for (key, job, cached), computed in blocks:
                _, first, size = key
                if computed:
                    devices.add(computed.device)
                    if checkpoints:
                        checkpoints.save(key, computed.block)
                block_moments, details = split_block(computed.block if computed else cached or {})
                merged = moments.merge_moments(merged, block_moments)
                sample.add(first, details)
                if write_details:
                    write_details(cell, job, first, details)
                resumed_count += size * bool(cached)
                advance(size, bool(cached))
                if stopping_rule and stopping_rule.is_met(merged, elements[cell]):
                    stopped_cells.add(cell)
                    advance(replicates - first - size, True)
                    break
            totals.add_cell(merged | sample.summarize(merged, targets.true, targets.value_range), sample)
    return totals._replace(resumed=resumed_count, devices=tuple(sorted(devices)))
