"""Models with baseline hazards or a frailty: reference cases beside their peers' times, and time by rows.

`python -m bench.parametric [MODELS] [SEED] [DESIGN ...]` compares default fits of random models with fits
started at the truth, and measures the coverage of their intervals.
"""

import functools
import json
import sys

import numpy as np
import pandas as pd

import jaxmarkov as jm
from bench.harness import Result, time_call
from bench.parametric_samples import simulate
from jaxmarkov.runtime.parallel import map_parallel

TARGETS = {"flexsurv": 10, "nhm": 50}
DESIGNS = {
    "weibull-reset": {"family": "weibull", "clock": "reset"},
    "weibull-age": {"family": "weibull", "age": 60},
    "gompertz-calendar": {"family": "gompertz", "age": 2000},
    "weibull-panel": {"family": "weibull", "observation": "panel"},
    "gompertz-panel": {"family": "gompertz", "observation": "panel", "age": 60},
    "frailty-centre": {"frailty": "centre"},
    "frailty-weibull": {"frailty": "subject", "family": "weibull", "clock": "reset"},
    "frailty-panel": {"frailty": "subject", "observation": "panel"},
}


def time_reference_cases(reference):
    for case in json.loads((reference / "extensions.json").read_text()):
        if not {"hazards", "frailty"} & set(case["options"]):
            continue
        table = pd.read_csv(reference / "data" / case["data"])
        fit, first_seconds, seconds = time_call(functools.partial(jm.fit, table, **case["options"]))
        peer = case["peer"] or {"name": "", "seconds": None}
        yield Result(
            work=case["name"],
            interface="python",
            seconds=seconds,
            first_seconds=first_seconds,
            peer_name=f"{peer['name']}, as recorded",
            peer_seconds=peer["seconds"],
            target=TARGETS.get(peer["name"].partition(" ")[0]),
            results_agree=abs(fit.loglik - case["expected"]["loglik"]) < 1e-3,
        )


def run(reference, rng, quick):
    if reference and not quick:
        yield from time_reference_cases(reference)
    for design, subject_count in (
        ("weibull-reset", 3_000),
        ("gompertz-panel", 1_700),
        ("frailty-centre", 3_000),
    ):
        seed = rng.integers(1 << 32)
        for factor in (1,) if quick else (1, 10):
            sample = simulate(np.random.default_rng(seed), factor * subject_count, **DESIGNS[design])
            fit, first_seconds, seconds = time_call(functools.partial(jm.fit, sample.table, **sample.options))
            yield Result(
                work=f"{design}, {len(sample.table):,} rows",
                interface="python",
                seconds=seconds,
                first_seconds=first_seconds,
                results_agree=fit.converged,
            )


def assess_fit(design, seed, subject_count=300):
    """Return whether a default fit is as high as one from the truth, whether it converged, and coverage."""
    table, options, truth = simulate(np.random.default_rng(seed), subject_count, **DESIGNS[design])
    default = jm.fit(table, **options)
    is_as_high = default.loglik >= jm.fit(table, **options, start_values=truth).loglik - 1e-3
    parameters = default.parameter_table(interval="delta").loc[list(truth)]
    is_covered = (parameters["lower"] <= list(truth.values())) & (list(truth.values()) <= parameters["upper"])
    return is_as_high, default.converged, is_covered.mean()


def main(model_count=200, seed=1, *designs):
    for design in designs or DESIGNS:
        seeds = ([seed, model] for model in range(model_count))
        results = list(map_parallel(functools.partial(assess_fit, design), seeds))
        is_as_high, converged, coverage = np.transpose(results)
        print(
            f"{design}: of {model_count} default fits, {is_as_high.sum():.0f} as high and "
            f"{converged.sum():.0f} converged. 95% delta intervals cover {coverage.mean():.3f} "
            f"± {coverage.std(ddof=1) / model_count**0.5:.3f}",
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:3]), *sys.argv[3:])
