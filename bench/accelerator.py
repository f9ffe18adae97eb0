"""Batched work on a GPU beside the same machine's own cores. Without a GPU there is nothing to time."""

import functools
import json
import os
import subprocess
import sys
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import jaxmarkov as jm
from bench import fits, panels, studies
from bench.harness import Result, time_call
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.runtime.parallel import get_cpu_count


class Job(NamedTuple):
    """Work whose time is proportional to a count. The CPU does less of it, and its time is scaled up."""

    work: str
    run: Callable  # from the count to figures that both devices must agree on
    count: int
    cpu_count: int
    target_seconds: float | None = None  # for `count`, on an H100


def build_jobs(seed):
    rng = np.random.default_rng(seed)
    rates = panels.draw_rates(rng, 4, 7)
    options = fits.COLUMNS | {"transitions": panels.list_transitions(rates)}
    effects = {name: rng.normal(0, 0.2, (4, 4)) for name in "xz"}

    @functools.cache
    def simulate_panel(interval_count, has_covariates):
        panel_rng = np.random.default_rng([seed, interval_count])
        return panels.simulate_intervals(
            panel_rng, rates, interval_count, effects=effects if has_covariates else {}
        )[0]

    def fit_panel(interval_count, covariates=None):
        return jm.fit(simulate_panel(interval_count, bool(covariates)), **options, covariates=covariates)

    def run_davis(count):
        return jm.study(**studies.DAVIS, replicates=count // 12).summary["total_deviation"]

    def run_coverage(count, jitter):
        truth = jm.Process(studies.RATES)
        return jm.study(truth, subjects=200, jitter=jitter, replicates=count).performance["coverage"]

    def run_bootstrap(count, covariates=None, parametric=False):
        return fit_panel(2200, covariates).bootstrap(count, parametric=parametric).parameters["lower"]

    def run_fit(count, covariates=None):
        return fit_panel(count, covariates).parameters[["estimate", "se"]]

    return [
        Job("Davis's 12 cells, {:,} replicates", run_davis, 120_000_000, 1_200_000, 120 / 50),
        Job("Coverage study, {:,} fits", lambda count: run_coverage(count, 0), 2_000_000, 50_000, 1),
        Job("The same, {:,} with irregular visits", lambda count: run_coverage(count, 0.5), 250_000, 5000, 1),
        Job("{:,} bootstrap refits of 2,200 intervals", run_bootstrap, 100_000, 2000, 1),
        Job("The same, {:,} with 2 covariates", lambda count: run_bootstrap(count, "x + z"), 5000, 100),
        Job("The same, {:,} parametric", lambda count: run_bootstrap(count, parametric=True), 20_000, 200),
        Job("Fit {:,} intervals, 2 covariates", lambda count: run_fit(count, "x + z"), 10**6, 10**6, 0.4),
        Job("Fit {:,} intervals", run_fit, 2200, 2200),
    ]


def run(reference, rng, quick):
    if get_device_profile().has_host_memory:
        return
    seed = int(rng.integers(1 << 30))
    command = [sys.executable, "-m", "bench.accelerator", str(seed)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    on_cpu = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    for job, (cpu_figures, cpu_seconds) in zip(build_jobs(seed), on_cpu, strict=True):
        _, first_seconds, seconds = time_call(functools.partial(job.run, job.count), 0.5)
        note = f"{job.count / seconds:,.0f} a second"
        if job.target_seconds:
            note += f"; the target is {job.target_seconds:g} s" + ", missed" * (seconds > job.target_seconds)
        yield Result(
            job.work.format(job.count),
            "python",
            seconds,
            first_seconds,
            f"its own {get_cpu_count()} cores",
            cpu_seconds * job.count / job.cpu_count,
            results_agree=np.allclose(job.run(job.cpu_count), cpu_figures, rtol=1e-3, atol=1e-3),
            note=note,
        )


if __name__ == "__main__":
    timings = [
        time_call(functools.partial(job.run, job.cpu_count), 0) for job in build_jobs(int(sys.argv[1]))
    ]
    print(json.dumps([(figures.to_numpy().tolist(), seconds) for figures, _, seconds in timings]))
