"""Simulation studies beside NumPy and msm, and how they scale with cores, subjects and replicates."""

import json
import multiprocessing
import os
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

import jaxmarkov as jm
from bench import numpy_davis, panels
from bench.chains import draw_matrix
from bench.harness import Result, run_r, time_call
from jaxmarkov.core import estimators
from jaxmarkov.core.sampling import multinomial
from jaxmarkov.core.sampling.keys import make_key
from jaxmarkov.runtime.parallel import get_cpu_count
from jaxmarkov.study import papers
from jaxmarkov.study.estimands import has_estimate

DAVIS = papers.settings("davis") | {"estimators": "davis"}
RATES = np.array([[0, 0.15, 0, 0.05], [0.2, 0, 0.3, 0.05], [0, 0.15, 0, 0.3], [0, 0, 0, 0]])
PEER = "NumPy, a process per core"

# Runs Davis's study on its first argument's number of cores, once for each later argument.
_SUBPROCESS_SCRIPT = """
import json, os, resource, sys, time
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: int(sys.argv[1])])
import jaxmarkov as jm
from jaxmarkov.study import papers
times = []
for replicates in sys.argv[2:]:
    start = time.perf_counter()
    jm.study(**papers.settings("davis") | {"estimators": "davis"}, replicates=int(replicates)).summary
    times.append(time.perf_counter() - start)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
if os.path.exists("/proc/self/status"):  # Linux passes the parent's peak on to its child
    peak = next(1024 * int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)
print(json.dumps([times, peak]))
"""


def _run_json_command(*arguments):
    return json.loads(
        subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, check=True).stdout
    )


def _run_numpy_study(pool, cells, replicate_count):
    """Return each cell's mean total deviation and its Monte Carlo standard error."""
    sizes = [min(2500, replicate_count - start) for start in range(0, replicate_count, 2500)]
    tasks = [
        (*cell, size, [index, part]) for index, cell in enumerate(cells) for part, size in enumerate(sizes)
    ]
    count, total, squares = (
        np.reshape(pool.map(numpy_davis.simulate_block, tasks, 1), (len(cells), -1, 3)).sum(axis=1).T
    )
    return total / count, np.sqrt((squares / count - (total / count) ** 2) / count)


def _check_agreement(mean, error, peer_result):
    """Compare the means. Ours may be missing only where the peer also has no estimable replicate."""
    differs = np.abs(np.subtract(mean, peer_result[0])) >= 5 * np.hypot(error, peer_result[1])
    return not differs.any() and bool((np.isfinite(mean) | np.isnan(peer_result[0])).all())


def _compare_with_numpy(pool, work, settings, replicate_count, target=None):
    result, first_seconds, seconds = time_call(
        lambda: jm.study(**settings, replicates=replicate_count).summary, 3
    )
    cells = [
        (np.array(settings["truth"][row.truth]), row.subjects, row.interval) for row in result.itertuples()
    ]
    peer_result, _, peer = time_call(
        lambda: _run_numpy_study(pool, cells, replicate_count), 3 if target else 0.5
    )
    # NumPy follows the paper's rule, which rejects other replicates than ours does in this one cell.
    peer_result[0][result.eval("truth == 'P2' and subjects == 50 and interval == 5")] = np.nan
    results_agree = _check_agreement(result["total_deviation"], result["total_deviation_mcse"], peer_result)
    return Result(work, "python", seconds, first_seconds, PEER, peer, target, results_agree), peer_result


def _time_random_chains(pool, rng):
    for state_count, subject_count, count in (
        (3, 100, 50_000),
        (4, 6000, 50_000),
        (9, 200, 20_000),
        (18, 1000, 2500),
    ):
        links = np.diag(rng.uniform(0.1, 0.3, state_count - 1), 1)
        # Most replicates of the reversible chain have a real root; those of the dense one are mostly complex.
        matrices = {
            "reversible": links + links.T + np.diag(1 - (links + links.T).sum(axis=1)),
            "dense": draw_matrix(rng, state_count),
        }
        for name, matrix in matrices.items():
            settings = {
                "truth": {name: matrix},
                "subjects": subject_count,
                "interval": 3,
                "estimators": "davis",
            }
            work = f"Study of a random {name} {state_count}-state chain, {subject_count:,} subjects"
            yield _compare_with_numpy(pool, f"{work}, {count:,} replicates", settings, count, 1.5)[0]


def _time_first_study():
    """Time the demonstration command with an empty compile cache, and again with the cache that it fills."""
    command = [sys.executable, "-m", "jaxmarkov", "study", "davis"]
    with tempfile.TemporaryDirectory() as directory:
        environment = os.environ | {"JAXMARKOV_CACHE": directory}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        _, first_seconds, seconds = time_call(
            lambda: subprocess.run(command, capture_output=True, check=True, env=environment), 0
        )
    note = "the first call has an empty cache; the aim is 2.5 times the speed of commit 4030b44"
    return Result("jaxmarkov study davis, whole process", "command", seconds, first_seconds, note=note)


def _time_core_study(replicate_count):
    matrix = np.array(papers.DAVIS_MATRICES["P1"])

    @jax.jit
    def compute_deviations(keys):
        chain = multinomial.build_conditional_binomials(
            np.linalg.matrix_power(matrix, 3), jnp.full(4, 0.25), 255
        )
        counts = jnp.moveaxis(multinomial.draw_counts(keys, chain, 200, 4, 255), 2, 0)
        values = jax.lax.map(lambda one: estimators.davis(one, 3), counts, batch_size=500)
        return jnp.where(
            has_estimate(values.status), jnp.abs(values.matrix - matrix).sum(axis=(1, 2)), jnp.nan
        )

    with jax.enable_x64():
        keys = jax.random.split(make_key(0), replicate_count)
        values, first_seconds, seconds = time_call(lambda: np.asarray(compute_deviations(keys)), 0.3)
    (count, total, _), _, peer = time_call(
        lambda: numpy_davis.simulate_block((matrix, 200, 3, replicate_count, 0)), 0.3
    )
    error = np.nanstd(values) / np.sqrt(count)
    results_agree = _check_agreement(np.nanmean(values), error, (total / count, error))
    return Result(
        f"One cell of Davis's, {replicate_count:,} replicates",
        "core",
        seconds,
        first_seconds,
        "NumPy",
        peer,
        None,
        results_agree,
    )


def _compare_with_msm(rng, work, rates, jitter, replicate_count, peer_replicate_count):
    """Time one replicate of a coverage study. Ours runs on one thread, as msm does."""
    settings = {
        "subjects": 200,
        "initial": "1",
        "jitter": jitter,
        "replicates": replicate_count,
        "threads": 1,
    }
    table, first_seconds, seconds = time_call(lambda: jm.study(jm.Process(rates), **settings).performance, 1)
    peer = run_r("msm", "coverage.R", *rates.ravel(), 200, jitter, peer_replicate_count, rng.integers(2**31))
    results_agree = peer and _check_agreement(
        table["mean"], table["bias_mcse"], (peer["means"], table["empirical_se"] / peer_replicate_count**0.5)
    )
    note = f"one thread; coverage {table['coverage'].min():.3f} to {table['coverage'].max():.3f}"
    name = "simmulti.msm and msm"
    return Result(
        work,
        "python",
        seconds / replicate_count,
        first_seconds,
        name,
        peer and peer["seconds"],
        300,
        results_agree,
        note,
    )


def _time_20_states(rng):
    """Time maximum likelihood with standard errors at 20 states, where no peer is near."""
    process = jm.Process(panels.draw_rates(rng, 20, 45))
    chain = jm.Chain(process.transition_matrix(1))
    for name, truth, design, count in (
        ("chain, k = 1", chain, {}, 256),
        ("chain, k = 3", chain, {"interval": 3}, 16),
        ("process", process, {}, 64),
        ("process, irregular visits", process, {"jitter": 0.3}, 8),
    ):
        settings = design | {"subjects": 1000, "estimators": "mle", "replicates": count}
        _, first_seconds, seconds = time_call(lambda: jm.study(truth, **settings).performance)  # noqa: B023
        yield Result(f"A replicate of mle for a 20-state {name}", "python", seconds / count, first_seconds)


def _time_scaling(replicate_count):
    small, large = (
        time_call(
            lambda n=n: jm.study(
                papers.DAVIS_MATRICES["P1"], subjects=n, interval=3, estimators="davis", replicates=50_000
            )
        )
        for n in (200, 100_000)
    )
    work = "50,000 replicates of 100,000 subjects"
    yield Result(
        work, "python", large[2], large[1], "20 times our own time for 200 subjects", 20 * small[2], 1
    )
    if get_cpu_count() > 1 and hasattr(os, "sched_setaffinity"):
        one, two = (
            min(_run_json_command("-c", _SUBPROCESS_SCRIPT, count, *[replicate_count] * 4)[0][1:])
            for count in (1, 2)
        )
        yield Result(
            "Davis's 12 cells on two cores", "python", two, None, "our own time on one core", one, 1.8
        )
    (_, million_seconds, ten_million_seconds), peak = _run_json_command(
        "-c", _SUBPROCESS_SCRIPT, get_cpu_count(), 1, 83_334, 833_334
    )
    note = f"peak memory {peak / 1e9:.2f} GB; under 1 GB is the aim"
    yield Result(
        "Ten million replicates",
        "python",
        ten_million_seconds,
        None,
        "10 times our own time for a million",
        10 * million_seconds,
        0.9,
        peak < 1e9,
        note,
    )


def run(reference, rng, quick):
    replicate_count = 5000 if quick else 50_000
    with multiprocessing.get_context("spawn").Pool(get_cpu_count()) as pool:
        work = f"Davis's 12 cells, {replicate_count:,} replicates each"
        result, peer_result = _compare_with_numpy(pool, work, DAVIS, replicate_count, 5)
        yield result
        if quick:
            return
        command = (
            "-m",
            "jaxmarkov",
            "study",
            "davis",
            "--estimators",
            "davis",
            "--json",
            "--replicates",
            replicate_count,
        )
        document, first_seconds, seconds = time_call(lambda: _run_json_command(*command), 3)
        columns = (
            [row[name] for row in document["summary"]] for name in ("total_deviation", "total_deviation_mcse")
        )
        note = "ours is the whole process; the peer's processes are already running"
        yield Result(
            work,
            "command",
            seconds,
            first_seconds,
            PEER,
            result.peer_seconds,
            None,
            _check_agreement(*columns, peer_result),
            note,
        )
        yield from _time_random_chains(pool, rng)
    yield _time_first_study()
    yield _time_core_study(20_000)
    work = "A replicate of a 4-state coverage study"
    yield _compare_with_msm(rng, work, RATES, 0, 4096, 60)
    yield _compare_with_msm(rng, f"{work}, random rates", RATES * rng.uniform(0.7, 1.5, (4, 4)), 0, 4096, 60)
    yield _compare_with_msm(rng, f"{work}, irregular visits", RATES, 0.5, 512, 20)
    yield from _time_20_states(rng)
    yield from _time_scaling(replicate_count)
