"""Parallel map over the machine's cores or GPUs.

XLA hardly uses a second core inside a loop of small operations, so the host schedules blocks.
"""

import collections
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor

_thread = threading.local()
_has_inherited_jax = False


def get_cpu_count() -> int:
    """Return the number of cores that this process may use."""
    return os.process_cpu_count() or 1


@functools.cache
def _get_pool(threads: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "jaxmarkov", lambda: setattr(_thread, "is_worker", True))


def _reset_after_fork() -> None:
    """Discard the thread pools in a forked child, which has none of the parent's threads."""
    global _has_inherited_jax
    _get_pool.cache_clear()
    bridge = sys.modules.get("jax._src.xla_bridge")
    _has_inherited_jax = bool(getattr(bridge, "_backends", None))


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_after_fork)


def check_not_forked() -> None:
    """Raise `RuntimeError` in a process forked after JAX started its threads, where JAX would deadlock."""
    if _has_inherited_jax:
        raise RuntimeError(
            "This process was forked after JAX had started its threads, so JAX would deadlock in it. "
            'Start it with the `spawn` method: multiprocessing.get_context("spawn").'
        )


def _bind_default_device[Item, Result](function: Callable[[Item], Result]) -> Callable[[Item], Result]:
    """Return `function` under the calling thread's `jax.default_device`, which is thread-local."""
    # Reading a table must not import JAX; another thread may be in the middle of that import.
    config = getattr(sys.modules.get("jax"), "config", None)
    device = getattr(config, "jax_default_device", None)
    if device is None:
        return function
    import jax

    def run_on_device(item: Item) -> Result:
        with jax.default_device(device):
            return function(item)

    return run_on_device


def map_parallel[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    threads: int | None = None,
    executor: Executor | None = None,
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order, computed on `threads` threads (default: all cores).

    At most 4 * `threads` items are pending, which bounds memory and the latency of Ctrl-C.
    A nested call runs in the calling thread. With an `executor`, such as a
    cluster's, all items are submitted to it, and the calling thread only waits.
    """
    threads = threads or get_cpu_count()
    iterator = iter(items)
    head = list(itertools.islice(iterator, 2))
    if executor is None and (threads == 1 or len(head) < 2 or hasattr(_thread, "is_worker")):
        yield from map(function, itertools.chain(head, iterator))
        return
    if executor is None or isinstance(executor, ThreadPoolExecutor):
        function = _bind_default_device(function)
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for item in itertools.chain(head, iterator):
            pending.append((executor or _get_pool(threads)).submit(function, item))
            if len(pending) >= 4 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()
