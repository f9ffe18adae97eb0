"""Whole processes: the command line beside Rscript, and how fits scale with cores and rows."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bench import fits, msm, panels
from bench.harness import Result, get_rscript, run_r, time_call
from jaxmarkov.runtime.parallel import get_cpu_count


def _run_process(*command, cache=None):
    environment = os.environ | ({} if cache is None else {"JAXMARKOV_CACHE": str(cache)})
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment).stdout


def time_commands(reference, rng):
    name, table, options = fits.load_main_case(reference, rng)
    fit = fits.fit_model(table, options)
    program = (sys.executable, "-m", "jaxmarkov")
    flags = [
        f"--{key.replace('_', '-')}={v if isinstance(v, str) else ','.join(v)}" for key, v in options.items()
    ]
    with tempfile.TemporaryDirectory() as directory:
        table.to_csv(path := Path(directory, "data.csv"), index=False)
        msm.write_inputs(directory, table, options, fit)
        output, first_seconds, seconds = time_call(
            lambda: _run_process(*program, "fit", path, *flags, "--json", cache=directory), 5
        )
        peer_seconds = results_agree = None
        if msm_result := run_r("msm", "msm.R", directory):
            peer_seconds = time_call(
                lambda: _run_process(get_rscript("msm"), Path(__file__).with_name("msm.R"), directory), 5
            )[2]
            results_agree = abs(json.loads(output)["loglik"] - msm_result["loglik"]) < 1e-3
    yield Result(
        f"jaxmarkov fit on {name}, second run",
        "command",
        seconds,
        None,
        "Rscript",
        peer_seconds,
        1,
        results_agree,
    )
    yield Result(
        f"jaxmarkov fit on {name}, first run ever",
        "command",
        first_seconds,
        None,
        "Rscript",
        peer_seconds,
        1 / 1.5,
        results_agree,
    )
    import_seconds = time_call(lambda: _run_process(sys.executable, "-c", "import jax"), 2)[2]
    for work, arguments in {
        "--help": ["--help"],
        "An error in the arguments": ["fit", "--subjet", "id"],
    }.items():
        seconds = time_call(lambda: _run_process(*program, *arguments), 1)[2]  # noqa: B023
        yield Result(work, "command", seconds, None, "importing JAX", import_seconds, 2)


def _measure_job(core_count, seed, job):
    """Time one job in this process, and print the time and the peak memory."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:core_count])
    rng = np.random.default_rng(seed)
    rates = panels.draw_rates(rng, 4, 7)
    options = fits.COLUMNS | {"transitions": panels.list_transitions(rates)}
    if job == "bootstrap":
        fit = fits.fit_model(panels.simulate_intervals(rng, rates, 2200)[0], options)
        seconds = time_call(lambda: fit.bootstrap(1000), 3)[2]
    else:
        effects = {name: rng.normal(0, 0.2, rates.shape) for name in "xz"}
        table = panels.simulate_intervals(rng, rates, int(job), effects=effects)[0]
        options = options | {"covariates": "x + z"}
        fits.fit_model(table.head(50_000), options)
        start = time.perf_counter()
        fits.fit_model(table, options)
        seconds = time.perf_counter() - start
    status = Path("/proc/self/status")
    lines = status.read_text().splitlines() if status.exists() else []
    print(
        json.dumps([seconds, next((int(line.split()[1]) / 1e6 for line in lines if "VmHWM" in line), np.nan)])
    )


def time_scaling(rng, quick):
    seed = rng.integers(1 << 30)

    def measure_job(core_count, job):
        return json.loads(_run_process(sys.executable, "-m", "bench.processes", core_count, seed, job))

    if get_cpu_count() > 1:
        for work, job in {"1,000 bootstrap refits": "bootstrap", "Fit 100,000 intervals": 100_000}.items():
            yield Result(
                f"{work} on two cores",
                "python",
                measure_job(2, job)[0],
                None,
                "one core",
                measure_job(1, job)[0],
                1.8,
            )
    if not quick:
        (small, _) = measure_job(get_cpu_count(), 100_000)
        (large, peak) = measure_job(get_cpu_count(), 1_000_000)
        work = "Fit a million intervals, 2 covariates"
        note = f"peak memory {peak:.2f} GB"
        yield Result(work, "python", large, None, "12 times 100,000", 12 * small, 1, not peak > 2, note)


def run(reference, rng, quick):
    yield from time_commands(reference, rng)
    yield from time_scaling(rng, quick)


if __name__ == "__main__":
    _measure_job(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
