"""Models with outcomes or phases: the reference cases beside msm's recorded times, and time by rows."""

import functools
import json
import statistics

import pandas as pd

import jaxmarkov as jm
from bench import hidden_panels
from bench.harness import Result, time_call

TARGET = 30


def time_reference_cases(reference):
    ratios = []
    for case in json.loads((reference / "extensions.json").read_text()):
        if case["tier"] not in ("emission", "phase") and "stayers" not in case["options"]:
            continue
        table = pd.read_csv(reference / "data" / case["data"])
        fit, first_seconds, seconds = time_call(functools.partial(jm.fit, table, **case["options"]))
        peer_seconds = case["peer"] and case["peer"]["seconds"]
        if peer_seconds:
            ratios.append((seconds, first_seconds, peer_seconds))
        yield Result(
            work=case["name"],
            interface="python",
            seconds=seconds,
            first_seconds=first_seconds,
            peer_name="msm, as recorded",
            peer_seconds=peer_seconds,
            results_agree=abs(fit.loglik - case["expected"]["loglik"]) < 1e-4,
        )
    seconds, first_seconds, peer_seconds = map(statistics.geometric_mean, zip(*ratios, strict=True))
    yield Result(
        work=f"Geometric mean of {len(ratios)} cases",
        interface="python",
        seconds=seconds,
        first_seconds=first_seconds,
        peer_name="msm, as recorded",
        peer_seconds=peer_seconds,
        target=TARGET,
        note="msm's times are user CPU on another machine",
    )


def run(reference, rng, quick):
    if reference and not quick:
        yield from time_reference_cases(reference)
    for subject_count in (1_600,) if quick else (1_600, 16_000):
        sample = hidden_panels.simulate_outcomes(rng, subject_count, grid=None)
        fit, first_seconds, seconds = time_call(functools.partial(jm.fit, sample.table, **sample.options))
        yield Result(
            work=f"Normal outcomes, {len(sample.table):,} rows",
            interface="python",
            seconds=seconds,
            first_seconds=first_seconds,
            results_agree=fit.converged,
        )
