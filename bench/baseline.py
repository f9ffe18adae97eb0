"""Work with no outside peer, beside an earlier checkout (`--baseline`). Each side runs in its own process."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from bench import panels
from bench.harness import Result, get_baseline, time_call

ROOT = Path(__file__).parents[1]
COLUMNS = {"subject": "subject", "time": "time", "state": "state"}
RATES = np.array([[0, 0.15, 0, 0.05], [0.2, 0, 0.3, 0.05], [0, 0.15, 0, 0.3], [0, 0, 0, 0]])


def time_covariate_fit(rng, interval_count):
    """Fit with three continuous covariates that differ at every row."""
    import jaxmarkov as jm

    rates = panels.draw_rates(rng, 4, 7)
    effects = {name: rng.normal(0, 0.2, rates.shape) for name in "xz"}
    table = panels.simulate_intervals(rng, rates, interval_count, effects=effects)[0]
    noise = rng.normal(size=(3, len(table)))
    table = table.assign(x=table["x"] + 0.3 * noise[0], z=table["z"] + 0.3 * noise[1], w=noise[2])
    options = COLUMNS | {"transitions": panels.list_transitions(rates), "covariates": "x + z + w"}

    def fit_model():
        fit = jm.fit(table, **options)
        return [fit.loglik, fit.converged, *np.sqrt(np.diag(fit.covariance))]

    return time_call(fit_model, 3)


def time_gradient(rng, row_count):
    """Differentiate `core.log_likelihood` with its default series."""
    import jax

    from jaxmarkov import core

    rates = panels.draw_rates(rng, 4, 7)
    table = panels.simulate_intervals(rng, rates, row_count)[0]
    starts = np.flatnonzero(np.diff(table["subject"]) == 0)
    state = table["state"].to_numpy() - 1
    gaps = np.diff(table["time"])[starts]

    def compute_loglik(rates, rows):
        return core.log_likelihood(rates - jax.numpy.diag(rates.sum(axis=1)), rows)

    with jax.enable_x64():
        rows = jax.device_put(core.Rows(state[starts], state[starts + 1], gaps, 0 * starts, 1 + 0 * gaps))
        compute_gradient = jax.jit(jax.grad(compute_loglik))
        return time_call(lambda: np.ravel(compute_gradient(rates, rows))[rates.ravel() > 0].tolist(), 1)


def time_small_fit(rng, interval_count):
    """Fit four states without covariates, from a data frame to the table of parameters."""
    import jaxmarkov as jm

    table = panels.simulate_intervals(rng, RATES, interval_count)[0]
    options = COLUMNS | {"transitions": panels.list_transitions(RATES)}
    return time_call(lambda: jm.fit(table, **options).parameters["estimate"].tolist(), 1)


def time_hidden_fit(rng, interval_count):
    """Fit the same model with 5% of the rows of state 1 recorded as state 2."""
    import jaxmarkov as jm

    table = panels.simulate_intervals(rng, RATES, interval_count)[0]
    table.loc[(table["state"] == 1) & (rng.random(len(table)) < 0.05), "state"] = 2
    options = COLUMNS | {"transitions": panels.list_transitions(RATES), "misclassification": "1->2"}
    return time_call(lambda: [jm.fit(table, **options).loglik], 1)


def time_study(truth, **settings):
    import jaxmarkov as jm

    return time_call(lambda: jm.study(truth, initial="1", **settings).performance["mean"][:1].tolist(), 1)


def time_coverage_study(rng, replicate_count):
    """Run a coverage study of 200 subjects with regular visits."""
    import jaxmarkov as jm

    return time_study(jm.Process(RATES), subjects=200, replicates=replicate_count, seed=int(rng.integers(99)))


def time_trial_study(rng, replicate_count):
    """Run a study of 300 subjects in two arms, with irregular and missed visits."""
    import jaxmarkov as jm
    from jaxmarkov.study import Cohort

    truth = Cohort(jm.Process(RATES), {"treated": {"1->2": 0.7}})
    design = {"subjects": 300, "jitter": 0.3, "missed": 0.1}
    return time_study(truth, **design, replicates=replicate_count, seed=int(rng.integers(99)))


def time_generator(rng, count):
    """Fit a generator to one table of counts over four states."""
    import jaxmarkov as jm

    counts = [rng.multinomial(count, row) for row in np.asarray(jm.Process(RATES).transition_matrix(1))]
    return time_call(lambda: [jm.generator(np.array(counts)).loglik], 1)


JOBS = {
    function.__name__: function
    for function in (
        *(time_covariate_fit, time_gradient, time_small_fit, time_hidden_fit),
        *(time_coverage_study, time_trial_study, time_generator),
    )
}


def compare_job(work, interface, job, size, seed, target, tolerance=1e-6):
    def run_job(checkout):
        command = [sys.executable, "-m", "bench.baseline", checkout, job.__name__, seed, size]
        output = subprocess.run(list(map(str, command)), cwd=ROOT, stdout=subprocess.PIPE, check=True)
        return json.loads(output.stdout)

    figures, first_seconds, seconds = run_job(ROOT)
    result = Result(work, interface, seconds, first_seconds, "the baseline", target=target)
    if baseline := get_baseline():
        baseline_figures, _, result.peer_seconds = run_job(baseline)
        result.results_agree = np.allclose(figures, baseline_figures, rtol=tolerance, atol=tolerance)
    return result


def time_vmapped_fits(rng, replicate_count, column_count):
    """Fit replicates of 800 rows under `vmap` with default arguments, and report XLA's planned memory."""
    import jax

    from jaxmarkov import core

    rates = panels.draw_rates(rng, 4, 7)
    table = panels.simulate_intervals(rng, rates, 20_000)[0]
    starts = rng.choice(np.flatnonzero(np.diff(table["subject"]) == 0), (replicate_count, 800))
    state = table["state"].to_numpy() - 1
    ones = np.ones(starts.shape)
    design = np.stack([ones, rng.normal(size=starts.shape)], axis=1) if column_count > 1 else None
    rows = core.Rows(
        state[starts], state[starts + 1], np.diff(table["time"])[starts], 0 * starts, ones, design
    )
    with jax.enable_x64():
        model = core.plain_model(np.argwhere(rates > 0), 4, column_count)
        program = jax.jit(jax.vmap(lambda rows: core.fit_intensities(model, rows))).lower(rows).compile()
        status, _, seconds = time_call(lambda: np.asarray(program(rows).status), 0)
    gigabytes = program.memory_analysis().temp_size_in_bytes / 1e9
    return Result(
        f"{replicate_count:,} vmapped `core.fit_intensities` of 800 rows"
        + ", a covariate" * (column_count > 1),
        "core",
        seconds,
        results_agree=gigabytes < 2 and (status == 0).mean() > 0.99,
        note=f"XLA plans {gigabytes:.2f} GB; the target is under 2 GB",
    )


def run(reference, rng, quick):
    seed = rng.integers(1 << 30)
    interval_count = 20_000 if quick else 100_000
    work = f"Fit {interval_count:,} intervals, 3 continuous covariates"
    yield compare_job(work, "python", time_covariate_fit, interval_count, seed, 4)
    yield compare_job("Gradient of `core.log_likelihood`, 4,000 rows", "core", time_gradient, 4000, seed, 10)
    for work, job, size, target in (
        ("Fit 2,200 intervals", time_small_fit, 2200, 0.9),
        ("Fit 2,200 intervals with misclassification", time_hidden_fit, 2200, 0.9),
        ("Coverage study, 4,096 replicates", time_coverage_study, 4096, 0.9),
        ("Two-arm study with irregular and missed visits, 64 replicates", time_trial_study, 64, 12),
        ("Generator from counts", time_generator, 1000, 0.9),
    ):
        yield compare_job(work, "python", job, size, seed, target, tolerance=1e-3)
    for column_count in (1, 2):
        yield time_vmapped_fits(rng, 40 if quick else 2000, column_count)


if __name__ == "__main__":
    checkout, job_name, seed, size = sys.argv[1:]
    sys.path.insert(0, checkout)
    print(json.dumps(JOBS[job_name](np.random.default_rng(int(seed)), int(size))))
