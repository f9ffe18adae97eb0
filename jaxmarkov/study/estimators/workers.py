"""Worker processes for Python estimators, whose threads would contend for the GIL.

A worker is a new interpreter that runs this file. It never imports the user's `__main__`, so a script
needs no guard, and it can be started by a daemon process such as a Dask worker. It exits at the end
of its input, and therefore with its parent.
"""

import contextlib
import os
import pickle
import random
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal

import cloudpickle
import numpy as np

# Seconds for which an unused worker is kept, so that consecutive blocks share its imports.
_IDLE_TIMEOUT = 10.0
# There is a worker for each core, so each has one thread. The parent process owns any GPU.
_ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    "JAX_PLATFORMS": "cpu",
}

# "ok" with the function's result, "raised" with its exception's text, "unloadable" with the text of the
# exception from unpickling it, or "exited" with the exit code of the process.
type Reply = tuple[Literal["ok", "raised", "unloadable", "exited"], Any]


class Worker:
    """A process that calls one function at a time. It is restarted on demand after it exits."""

    def __init__(self, session: str) -> None:
        self.session = session
        self._process: subprocess.Popen[bytes] | None = None
        self._payload: bytes | None = None  # the pickled function that the process holds

    def call_function(self, payload: bytes, arguments: tuple[object, ...], seed: int) -> Reply:
        """Call the function pickled in `payload`, with the global random generators seeded by `seed`."""
        if self._process is None:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | _ENVIRONMENT,
            )
        process = self._process
        assert process.stdin is not None and process.stdout is not None
        request = None if payload == self._payload else payload, arguments, seed
        self._payload = payload
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            reply: Reply = pickle.load(process.stdout)
        except EOFError, OSError, pickle.UnpicklingError:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=5)
            self.close()
            if process.returncode == -signal.SIGINT:
                raise KeyboardInterrupt from None
            return "exited", process.returncode
        return reply

    def close(self) -> None:
        """End the process."""
        if self._process is not None:
            with contextlib.suppress(OSError), self._process:
                self._process.kill()
        self._process = None
        self._payload = None


_lock = threading.Lock()
_idle_workers: dict[Worker, threading.Timer] = {}


def _close_if_idle(worker: Worker) -> None:
    with _lock:
        is_idle = _idle_workers.pop(worker, None) is not None
    if is_idle:
        worker.close()


@contextlib.contextmanager
def acquire_worker(session: str) -> Iterator[Worker]:
    """Yield a worker for the calling thread. Sessions share none, so each imports current modules."""
    with _lock:
        worker = next((idle for idle in _idle_workers if idle.session == session), None) or Worker(session)
        if worker in _idle_workers:
            _idle_workers.pop(worker).cancel()
    try:
        yield worker
    except BaseException:
        worker.close()
        raise
    timer = threading.Timer(_IDLE_TIMEOUT, _close_if_idle, [worker])
    timer.daemon = True
    with _lock:
        _idle_workers[worker] = timer
        timer.start()


def _format_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _compute_reply(function: Callable[..., object], arguments: tuple[object, ...], seed: int) -> bytes:
    random.seed(seed)
    np.random.seed(seed)
    try:
        reply: bytes = cloudpickle.dumps(("ok", function(*arguments)))
    except (Exception, SystemExit) as error:
        reply = pickle.dumps(("raised", _format_exception(error)))
    return reply


def _serve_requests() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.path[:] = sys.argv[1:]
    del sys.argv[1:]
    # The pipes move to private descriptors, so that the function's `print` goes to standard error.
    with open(os.dup(0), "rb") as requests, open(os.dup(1), "wb") as replies:
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        sys.stdout = sys.stderr
        while requests.peek(1):
            payload, arguments, seed = pickle.load(requests)
            try:
                if payload is not None:
                    function = pickle.loads(payload)
            except Exception as error:
                replies.write(pickle.dumps(("unloadable", _format_exception(error))))
            else:
                replies.write(_compute_reply(function, arguments, seed))
            replies.flush()


if __name__ == "__main__":
    with contextlib.suppress(BrokenPipeError):  # the parent has exited
        _serve_requests()
