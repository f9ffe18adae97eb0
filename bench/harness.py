"""What every benchmark shares: timing, R, and the record of one comparison."""

import dataclasses
import json
import os
import statistics
import subprocess
import time
from pathlib import Path


@dataclasses.dataclass
class Result:
    """One workload, timed beside its peer. Times are in seconds, for the same amount of work."""

    work: str
    interface: str  # "core", "python" or "command"
    seconds: float
    first_seconds: float | None = None  # our first call, compilation included
    peer_name: str = ""
    peer_seconds: float | None = None
    target: float | None = None  # the minimum `peer_seconds` / `seconds`
    results_agree: bool | None = None  # whether both sides reached the same answer
    note: str = ""


def time_call(function, time_budget=1.0, max_calls=50):
    """Return the result of `function()`, the time of its first call, and the median of later calls."""
    times = []
    while len(times) < 2 or (sum(times[1:]) < time_budget and len(times) <= max_calls):
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return result, times[0], statistics.median(times[1:])


def get_baseline():
    """Return the checkout to compare with (`--baseline`, or $BENCH_BASELINE), or None."""
    return Path(path).resolve() if (path := os.environ.get("BENCH_BASELINE")) else None


def get_rscript(package):
    """Return the Rscript that has `package`: $RSCRIPT_<PACKAGE> if set, or else the one on the path."""
    return os.environ.get(f"RSCRIPT_{package.upper()}", "Rscript")


def run_r(package, script, *arguments, timeout=None):
    """Run an R script of this directory and return the JSON on its last line, or None without the package."""
    program = get_rscript(package)
    try:
        subprocess.run([program, "-e", f"library({package})"], capture_output=True, check=True)
    except OSError, subprocess.CalledProcessError:
        return None
    command = [program, str(Path(__file__).with_name(script)), *map(str, arguments)]
    return json.loads(
        subprocess.run(
            command, capture_output=True, check=True, text=True, timeout=timeout
        ).stdout.splitlines()[-1]
    )
