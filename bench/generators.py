"""The maximum-likelihood generator of a table of rating counts, beside the EM of R's ctmcd."""

import json
import tempfile
from pathlib import Path

import numpy as np
import scipy.linalg

import jaxmarkov as jm
from bench.harness import Result, run_r, time_call

# ctmcd's default of 1e-6 stops short of the maximum in the third decimal of the log-likelihood.
TOLERANCES = {"R ctmcd, run to the maximum": 1e-10, "R ctmcd, default tolerance": 1e-6}
PEER_REFITS = 5


def simulate_rating_counts(rng, state_count):
    """Return one year of transitions between grades, mostly to a neighbour, the last grade absorbing."""
    distance = np.abs(np.arange(state_count)[:, None] - np.arange(state_count))
    rates = rng.uniform(0.3, 1, (state_count, state_count)) * 0.15**distance * (distance > 0)
    rates[-1] = 0
    matrix = scipy.linalg.expm(rates - np.diag(rates.sum(axis=1)))
    return rng.multinomial(
        np.append(rng.integers(200, 1500, state_count - 1), 0), matrix / matrix.sum(axis=1)[:, None]
    )


def compare_with_ctmcd(name, counts, replicate_count, peers):
    estimate, first_seconds, seconds = time_call(lambda: jm.generator(counts), 0.5)
    refits, first_refits, bootstrap_seconds = time_call(
        lambda: estimate.bootstrap(replicate_count, seed=1), max_calls=3
    )
    for peer_name in peers:
        fit = Result(f"Generator MLE, {name}", "python", seconds, first_seconds, peer_name, target=20)
        work = f"Generator bootstrap, {name}, {replicate_count} refits"
        bootstrap = Result(
            work,
            "python",
            bootstrap_seconds,
            first_refits,
            peer_name,
            target=20,
            results_agree=not refits.failed,
        )
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "counts.csv")
            np.savetxt(path, counts, "%d", ",")
            if peer := run_r("ctmcd", "ctmcd.R", path, PEER_REFITS, TOLERANCES[peer_name]):
                fit.peer_seconds = peer["fit"]
                bootstrap.peer_seconds = peer["refits"] * replicate_count / PEER_REFITS
                fit.results_agree = -1e-6 < estimate.loglik - peer["loglik"] < 0.1
                fit.note = f"our log-likelihood is higher by {estimate.loglik - peer['loglik']:.1g}"
                bootstrap.note = f"the peer's time is scaled from {PEER_REFITS} refits"
        yield from (fit, bootstrap)


def run(reference, rng, quick):
    if quick:
        yield from compare_with_ctmcd(
            "5 random grades", simulate_rating_counts(rng, 5), 20, list(TOLERANCES)[:1]
        )
        return
    if reference is not None:
        case = json.loads((reference / "discrete.json").read_text())["generators"][0]
        yield from compare_with_ctmcd(case["name"], np.array(case["counts"]), 200, TOLERANCES)
    yield from compare_with_ctmcd("8 random grades", simulate_rating_counts(rng, 8), 200, TOLERANCES)
