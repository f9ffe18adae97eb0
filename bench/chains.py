"""Simulation, counting and fits of discrete chains, beside quantecon, deeptime and R's markovchain."""

import importlib
import tempfile
from pathlib import Path

import numpy as np

import jaxmarkov as jm
from bench.harness import Result, run_r, time_call


def import_optional(module):
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def draw_matrix(rng, state_count):
    return 0.4 * np.eye(state_count) + 0.6 * rng.dirichlet(np.ones(state_count), state_count)


def check_transition_counts(paths, matrix):
    """Return whether the transition counts of `paths` are within six standard errors of their means."""
    counts = jm.fit_discrete(paths, states=range(len(matrix))).counts[1].to_numpy()
    expected = counts.sum(axis=1, keepdims=True) * matrix
    return bool((np.abs(counts - expected) <= 6 * np.sqrt(expected) + 3).all())


def time_simulation(rng, state_count, subject_count, step_count):
    matrix = draw_matrix(rng, state_count)
    library = import_optional("quantecon")
    chain = jm.Chain(matrix)
    paths, first_seconds, seconds = time_call(lambda: chain.simulate(subject_count, step_count, seed=1), 0.5)
    result = Result(
        f"Simulate {subject_count:,} x {step_count:,} steps, {state_count} states",
        "python",
        seconds,
        first_seconds,
        "quantecon",
    )
    if library:
        peer = library.MarkovChain(matrix)
        peer_result, _, result.peer_seconds = time_call(
            lambda: peer.simulate_indices(step_count + 1, num_reps=subject_count, random_state=1), 0.5
        )
        result.target = 4
        result.results_agree = check_transition_counts(paths, matrix) and check_transition_counts(
            peer_result, matrix
        )
    return result


def time_counting(rng, state_count, subject_count, step_count):
    paths = list(
        np.ascontiguousarray(
            jm.Chain(draw_matrix(rng, state_count)).simulate(subject_count, step_count, seed=1)
        )
    )
    counts, first_seconds, seconds = time_call(lambda: jm.fit_discrete(paths).counts[1], 0.5)
    result = Result(
        f"Count {subject_count:,} x {step_count:,} steps, {state_count} states",
        "python",
        seconds,
        first_seconds,
        "deeptime",
    )
    if library := import_optional("deeptime.markov"):
        estimator = library.TransitionCountEstimator(lagtime=1, count_mode="sliding")
        peer_result, _, result.peer_seconds = time_call(
            lambda: estimator.fit(paths).fetch_model().count_matrix, 0.5
        )
        result.target = 2
        result.results_agree = np.array_equal(counts, peer_result)
    return result


def time_bootstrap(rng, state_count, step_count, replicate_count):
    sequence = jm.Chain(draw_matrix(rng, state_count)).simulate(1, step_count, seed=1)[0]
    labels = np.array([f"s{state}" for state in sequence])
    estimate, first_seconds, seconds = time_call(
        lambda: jm.fit_discrete(labels).bootstrap(replicate_count, seed=1).transition_matrix(), 0.5
    )
    work = f"Fit {step_count:,} steps, {state_count} states, with {replicate_count} bootstrap refits"
    result = Result(work, "python", seconds, first_seconds, "R markovchain")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "sequence.txt")
        np.savetxt(path, labels, "%s")
        if peer := run_r("markovchain", "markovchain.R", path, replicate_count):
            # Its estimate is the mean of its refits.
            difference = np.abs(np.reshape(peer["estimate"], (state_count, state_count)) - estimate.estimate)
            result.peer_seconds = peer["seconds"]
            result.target = 20
            result.results_agree = bool(
                (difference <= 6 * estimate.se / np.sqrt(replicate_count) + 2e-3).all(axis=None)
            )
    return result


def time_gap_fit(rng, state_count):
    matrix = draw_matrix(rng, state_count)
    counts = {k: rng.multinomial(50 * state_count, np.linalg.matrix_power(matrix, k)) for k in (1, 2, 3)}
    fit, first_seconds, seconds = time_call(lambda: jm.fit_discrete(counts=counts), 0.5)
    return Result(
        f"Fit gaps of 1 to 3 cycles, {state_count} states",
        "python",
        seconds,
        first_seconds,
        results_agree=fit.converged,
    )


def run(reference, rng, quick):
    shapes = [
        (3, 1000, 1000),
        (20, 1000, 1000),
        (int(rng.integers(4, 20)), 100_000, 20),
        (3, 1, 1_000_000),
        (3, 1000, 20),
    ]
    for shape in shapes[:1] if quick else shapes:
        yield time_simulation(rng, *shape)
    for shape in [(5, 1, 1_000_000)] + ([] if quick else [(20, 1000, 1000), (3, 1, 1000)]):
        yield time_counting(rng, *shape)
    for shape in [(3, 1000, 100)] + ([] if quick else [(8, 10_000, 100)]):
        yield time_bootstrap(rng, *shape)
    for state_count in () if quick else (4, 10, 20):
        yield time_gap_fit(rng, state_count)
