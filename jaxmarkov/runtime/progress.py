"""A progress line on standard error for long work. It is silent unless standard error is a terminal."""

import contextlib
import dataclasses
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from typing import TextIO

# Work that ends within this many seconds shows nothing.
DELAY_SECONDS = 1.0
_REFRESH_SECONDS = 0.2


@dataclasses.dataclass(eq=False)
class Task:
    """Work in progress. Its owner increments `completed`."""

    label: str
    total: int | None = None
    completed: int = 0

    def __str__(self) -> str:
        """Return the label, with the counts if there is a total."""
        return self.label if self.total is None else f"{self.label} {self.completed:,} of {self.total:,}"


# A process has one line to draw on, so nested and concurrent tasks share it. The first of them draws it.
_tasks: list[Task] = []
_line_lock = threading.Lock()


def _is_terminal(stream: TextIO | None) -> bool:
    """Return whether `stream` is a terminal that no bar of `rich`, such as a study's, is drawing on."""
    try:
        return stream is not None and stream.isatty() and not hasattr(stream, "rich_proxied_file")
    except AttributeError, ValueError:
        return False


def _draw_line(stream: TextIO, is_finished: threading.Event) -> None:
    """Redraw the tasks and the elapsed time until `is_finished`, then erase them."""
    start = time.monotonic()
    width = 0
    with contextlib.suppress(OSError, ValueError):
        while not is_finished.wait(_REFRESH_SECONDS if width else DELAY_SECONDS):
            text = f"{', '.join(dict.fromkeys(map(str, _tasks.copy())))} ({time.monotonic() - start:.0f} s)"
            width = max(width, len(text))
            print("\r" + (text[0].upper() + text[1:]).ljust(width), end="", file=stream, flush=True)
        if width:
            print("\r" + " " * width + "\r", end="", file=stream, flush=True)


@contextlib.contextmanager
def show_progress(label: str, total: int | None = None) -> Iterator[Task]:
    """Show `label`, and the yielded task's count out of `total`, while the block runs."""
    task = Task(label=label, total=total)
    with contextlib.ExitStack() as cleanup:
        if _is_terminal(sys.stderr):
            _tasks.append(task)
            cleanup.callback(_tasks.remove, task)
            if _line_lock.acquire(blocking=False):
                cleanup.callback(_line_lock.release)
                is_finished = threading.Event()
                thread = threading.Thread(target=_draw_line, args=(sys.stderr, is_finished), daemon=True)
                thread.start()
                cleanup.callback(thread.join)
                cleanup.callback(is_finished.set)
        yield task


def collect_with_progress[Item](items: Iterable[Item], label: str, total: int) -> list[Item]:
    """Return the list of the lazily computed `items`, showing how many of `total` are complete."""
    results = []
    with show_progress(label, total) as task:
        for item in items:
            results.append(item)
            task.completed += 1
    return results
