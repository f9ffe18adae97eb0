"""Aalen-Johansen occupancy with standard errors at every event time, beside `survfit` in R's survival."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import jaxmarkov as jm
from bench.harness import Result, run_r, time_call


def simulate_sojourns(rng, subject_count):
    """Return a start/stop table of illness-death histories, in which no two times are tied."""
    onset, direct, after, censoring = rng.exponential([4, 10, 3, 8], (subject_count, 4)).T
    stop = np.minimum.reduce([onset, direct, censoring])
    target = np.select([stop == onset, stop == direct], [2, 3], 1)
    first = pd.DataFrame({"id": range(subject_count), "start": 0.0, "stop": stop, "from": 1, "to": target})
    death = onset + after
    second = first.assign(start=stop, stop=np.minimum(death, censoring), to=np.where(death < censoring, 3, 2))
    return pd.concat([first, second.assign(**{"from": 2})[target == 2]]).sort_values(["id", "start"])


def time_occupancy(rng, subject_count, has_peer):
    table = simulate_sojourns(rng, subject_count)
    columns = {"subject": "id", "time": "start", "state": "from", "stop": "stop", "to_state": "to"}

    def estimate_curves():
        fit = jm.fit_nonparametric(table, observation="exact", **columns)
        fit.occupancy()
        return fit

    fit, first_seconds, seconds = time_call(estimate_curves)
    result = Result(
        f"Aalen-Johansen, {subject_count:,} subjects", "python", seconds, first_seconds, "survfit"
    )
    result.note = f"{seconds / subject_count * 1e6:.1f} µs a subject"
    if not has_peer:
        return result
    with tempfile.TemporaryDirectory() as directory:
        table.to_csv(Path(directory, "rows.csv"), index=False)
        peer = run_r("survival", "survfit.R", Path(directory, "rows.csv"))
    if peer:
        ours = fit.occupancy(3)
        result.peer_seconds = peer["seconds"]
        result.target = 5
        result.results_agree = np.allclose([ours.estimate, ours.se], [peer["estimate"], peer["se"]], 0, 1e-8)
    return result


def run(reference, rng, quick):
    yield time_occupancy(rng, 10_000, has_peer=True)
    if not quick:
        yield time_occupancy(rng, 100_000, has_peer=True)
        yield time_occupancy(rng, 1_000_000, has_peer=False)
