"""Continuous-time fits beside msm: the reference cases, bootstraps, and random models small and large."""

import functools
import json
import statistics
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import jaxmarkov as jm
from bench import msm, panels
from bench.harness import Result, time_call

COLUMNS = {"subject": "subject", "time": "time", "state": "state"}


def fit_model(table, options):
    """Fit, up to the standard errors. `parameters` would add profile intervals near a boundary."""
    fit = jm.fit(table, **options)
    np.sqrt(np.diag(fit.covariance))
    return fit


def time_parameter_table(name, table, options):
    """Time a fit with its default intervals, which are profile intervals for weak parameters."""
    _, first_seconds, seconds = time_call(lambda: jm.fit(table, **options).parameters, 0.5)
    return Result(f"Fit {name} with the table of parameters", "python", seconds, first_seconds)


def compare_with_msm(work, table, options, target, **tuning):
    fit, first_seconds, seconds = time_call(lambda: fit_model(table, options), 0.5)
    result = Result(work, "python", seconds, first_seconds, "msm", target=target)
    timeout = max(30, 130 * seconds)
    try:
        msm_result = msm.run(table, options, fit, timeout=timeout + 5, **tuning)
    except subprocess.TimeoutExpired:
        result.peer_seconds = timeout
        result.results_agree = fit.converged
        msm_result = None
        result.note = "msm was stopped unfinished, so the ratio is a lower bound"
    if msm_result:
        difference = None if msm_result["loglik"] is None else fit.loglik - msm_result["loglik"]
        if difference is not None and abs(difference) < 1e-3 + 1e-7 * abs(fit.loglik):
            result.peer_seconds = msm_result["seconds"]
            result.results_agree = fit.converged
        else:  # no comparison: msm failed, stopped short, or has another likelihood
            outcome = "an error" if difference is None else f"a log-likelihood {-difference:+.3f} from ours"
            result.note = f"msm ends with {outcome} after {msm_result['seconds']:.2f} s"
            result.target = None
    return result


def time_reference_cases(reference, quick):
    cases = json.loads((reference / "continuous.json").read_text())
    ratios = []
    for case in cases[1:3] if quick else cases:
        table = pd.read_csv(reference / "data" / case["data"])
        options = {"advance": False} | case["options"]
        result = compare_with_msm(f"Fit {case['name']}", table, options, 20)
        ratios += [(result.seconds, result.peer_seconds)] if result.peer_seconds else []
        yield result
        yield time_parameter_table(case["name"], table, options)
    if ratios:
        seconds, peer_seconds = map(statistics.geometric_mean, zip(*ratios, strict=True))
        yield Result(
            f"Geometric mean of the {len(ratios)} that msm solves",
            "python",
            seconds,
            None,
            "msm",
            peer_seconds,
            100,
        )


def load_main_case(reference, rng):
    """Return cav with exact deaths, or a random panel of its size without the reference."""
    if reference is None:
        rates = panels.draw_rates(rng, 4, 7)
        return (
            "a random panel",
            panels.simulate_intervals(rng, rates, 2200)[0],
            COLUMNS | {"transitions": panels.list_transitions(rates)},
        )
    case = next(
        c for c in json.loads((reference / "continuous.json").read_text()) if c["name"] == "cav-death"
    )
    return case["name"], pd.read_csv(reference / "data" / case["data"]), case["options"]


def time_bootstraps(name, table, options, quick):
    fit = fit_model(table, options)
    count = 100 if quick else 1000
    refits, first_seconds, seconds = time_call(lambda: fit.bootstrap(count, seed=1))
    msm_result = msm.run(table, options, fit, refits=2 if quick else 20)
    peer_seconds = msm_result and msm_result["refit_seconds"] * count
    note = "msm's time is scaled up from fewer refits"
    yield Result(
        f"{count:,} bootstrap refits of {name}",
        "python",
        seconds,
        first_seconds,
        "boot.msm",
        peer_seconds,
        500,
        not refits.failed,
        note,
    )
    for work, call in {
        "Fit with the table of parameters": lambda: jm.fit(table, **options).parameters,
        "P(t) at 100 times, with intervals": lambda: fit.transition_matrix(np.linspace(0, 10, 100)),
        "Length of stay, 1,000 simulated draws": lambda: fit.length_of_stay(10, interval="simulation"),
        "Profile intervals of all parameters": fit.profile,
        "Goodness of fit, 200 refits": fit.goodness_of_fit,
    }.items():
        _, first_seconds, seconds = time_call(call, 0.3)
        yield Result(f"{work}, {name}", "python", seconds, first_seconds)


def time_advancing_covariate(name, table, options):
    fit, first_seconds, seconds = time_call(lambda: fit_model(table, options | {"covariates": "age"}))
    work = f"Fit {name} with age, which advances between visits"
    return Result(work, "python", seconds, first_seconds, results_agree=fit.converged)


def time_core_fit(rng):
    rates = panels.draw_rates(rng, 4, 7)
    table, _ = panels.simulate_intervals(rng, rates, 2200)
    options = COLUMNS | {"transitions": panels.list_transitions(rates)}
    interval_starts = np.flatnonzero(np.diff(table["subject"]) == 0)
    state = table["state"].to_numpy() - 1
    gaps = np.diff(table["time"])
    with jax.enable_x64():
        rows = (
            state[interval_starts],
            state[interval_starts + 1],
            gaps[interval_starts],
            np.zeros_like(interval_starts),
            np.ones(len(interval_starts)),
        )
        model = jm.core.plain_model(np.argwhere(rates > 0), 4)
        rows = jm.core.Rows(*map(jnp.asarray, rows))
        fit_rows = jax.jit(lambda rows: jm.core.fit_intensities(model, rows, series=jm.core.LADDER[0]))
        fitted, first_seconds, seconds = time_call(lambda: jax.block_until_ready(fit_rows(rows)), 0.5)
    msm_result = msm.run(table, options, fit_model(table, options))
    results_agree = msm_result and msm_result["loglik"] and float(fitted.loglik) > msm_result["loglik"] - 1e-3
    return Result(
        "Fit a random 4-state model",
        "core",
        seconds,
        first_seconds,
        "msm",
        msm_result and msm_result["seconds"],
        None,
        results_agree,
    )


def time_random_model(
    rng, state_count, transition_count, interval_count, covariates=(), target=None, grid=None
):
    rates = panels.draw_rates(rng, state_count, transition_count)
    effects = {name: rng.normal(0, 0.2, rates.shape) for name in covariates}
    table, _ = panels.simulate_intervals(rng, rates, interval_count, effects=effects, grid=grid)
    options = COLUMNS | {"transitions": panels.list_transitions(rates)}
    options |= {"covariates": " + ".join(covariates)} if covariates else {}
    work = f"Fit a random {state_count}-state model, {interval_count:,} intervals" + ", 2 covariates" * bool(
        covariates
    )
    return compare_with_msm(
        work, table, options, target, control={"fnscale": interval_count, "maxit": 10000, "reltol": 1e-10}
    )


def time_recompilation(rng):
    """Time the first fit to another panel of a similar size, against fitting it again."""
    rates = panels.draw_rates(rng, 5, 9)
    results = []
    for interval_count in (3000, 2800, 3200):
        table, _ = panels.simulate_intervals(rng, rates, interval_count)
        options = COLUMNS | {"transitions": panels.list_transitions(rates)}
        results.append(time_call(functools.partial(fit_model, table, options), 0.1))
    _, new_data_seconds, repeat_seconds = max(results[1:], key=lambda result: result[1])
    note = "compiling takes over a second"
    return Result(
        "First fit to another data set",
        "python",
        new_data_seconds,
        results[0][1],
        "fitting it again",
        repeat_seconds,
        None,
        new_data_seconds < 0.3,
        note,
    )


def run(reference, rng, quick):
    if reference is not None:
        yield from time_reference_cases(reference, quick)
        if not quick:
            yield time_advancing_covariate(*load_main_case(reference, rng))
    yield from time_bootstraps(*load_main_case(reference, rng), quick)
    yield time_core_fit(rng)
    yield time_recompilation(rng)
    yield time_random_model(rng, 2, 1, 500)
    if not quick:
        yield time_random_model(rng, 8, 16, 2000, grid=1 / 12)
        yield time_random_model(rng, 20, 45, 5000, target=100, grid=1 / 12)
        yield time_random_model(rng, 4, 7, 100_000, ("x", "z"), target=100)
