"""Roots and conversions of transition matrices, beside a loop over SciPy."""

import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import scipy.linalg

import jaxmarkov as jm
from bench.harness import Result, time_call
from jaxmarkov.core.roots import matrix_root

PEER = "SciPy fractional_matrix_power"
PEER_COMMAND = (
    "import sys, numpy, scipy.linalg as s; "
    "print(s.fractional_matrix_power(numpy.loadtxt(sys.argv[1], delimiter=','), 1 / 12))"
)


def draw_matrices(rng, state_count, count):
    """Return Dirichlet draws around a random model of disease with some recovery, ending in death."""
    transitions = np.triu(
        rng.random((state_count, state_count)) * (rng.random((state_count, state_count)) < 0.6), 1
    )
    transitions += np.eye(state_count, k=1) + 0.3 * np.eye(state_count, k=-1)
    transitions[-1] = np.eye(state_count)[-1]
    exit_probability = rng.uniform(0.1, 0.35, (state_count, 1))
    mean = (1 - exit_probability) * np.eye(state_count) + exit_probability * transitions / transitions.sum(
        axis=1, keepdims=True
    )
    draws = rng.gamma(200 * mean, size=(count, state_count, state_count))
    return draws / draws.sum(axis=2, keepdims=True)


def compute_scipy_roots(stack, k):
    return np.array([scipy.linalg.fractional_matrix_power(matrix, 1 / k).real for matrix in stack])


def check_roots(stack, k, result, roots):
    """Return whether `result` is SciPy's root if valid, or else closer than its clipped root."""
    clipped = np.maximum(roots, 0) / np.maximum(roots, 0).sum(axis=2, keepdims=True)
    actual = result.matrix[: len(stack)]
    valid = roots.min(axis=(1, 2)) > -1e-12
    errors = [np.linalg.norm(compute_scipy_roots(x, 1 / k) - stack, axis=(1, 2)) for x in (actual, clipped)]
    return bool(
        actual.min() >= 0
        and np.allclose(actual[valid], roots[valid])
        and (errors[0] <= errors[1] + 1e-9).all()
    )


def time_stack(rng, state_count, count, k):
    stack = draw_matrices(rng, state_count, count)
    sample = stack[:100]
    result, first_seconds, seconds = time_call(lambda: jm.convert(stack, k, 1), max_calls=5)
    roots, _, peer_seconds = time_call(lambda: compute_scipy_roots(sample, k), 0.3)
    work = f"Convert {count:,} x {state_count} states by {k:.3g}"
    note = "SciPy's root has negative entries" + (
        f"; its time is scaled from {len(sample)}" if count > 100 else ""
    )
    target = 20 if count > 1 else None
    results_agree = check_roots(sample, k, result, roots)
    return Result(
        work,
        "python",
        seconds,
        first_seconds,
        PEER,
        peer_seconds * count / len(sample),
        target,
        results_agree,
        note,
    )


def run(reference, rng, quick):
    sizes = [
        (4, 100_000, 12),
        (4, 1, 12),
        (2, 100_000, 12),
        (8, 100_000, 12),
        (20, 5000, 12),
        (5, 100_000, 52 / 12),
    ]
    for state_count, count, k in [(4, 5000, 12)] if quick else sizes:
        yield time_stack(rng, state_count, count, k)
    if quick:
        return
    counts = (200 * draw_matrices(rng, 5, 1)[0]).round()
    fit, first_seconds, seconds = time_call(lambda: jm.generator(counts), 0.3)
    yield Result("Generator of 5 x 5 counts", "python", seconds, first_seconds, results_agree=fit.converged)
    stack = draw_matrices(rng, 4, 256)
    expected, _, peer_seconds = time_call(lambda: compute_scipy_roots(stack, 12), 0.3)
    with jax.enable_x64():
        batch = jax.jit(jax.vmap(matrix_root, (0, None)))
        result, first_seconds, seconds = time_call(lambda: np.asarray(batch(stack, 12.0).matrix), 0.3)
    yield Result(
        "Roots of 256 x 4 states",
        "core",
        seconds,
        first_seconds,
        PEER,
        peer_seconds,
        None,
        np.allclose(result, expected),
    )
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "annual.csv")
        np.savetxt(path, stack[0], delimiter=",")
        commands = [
            ["-m", "jaxmarkov", "convert", path, "--from", "12", "--to", "1"],
            ["-c", PEER_COMMAND, path],
        ]
        (_, first_seconds, seconds), (_, _, peer_seconds) = (
            time_call(
                lambda arguments=arguments: subprocess.run(
                    [sys.executable, *arguments], capture_output=True, check=True
                )
            )
            for arguments in commands
        )
    yield Result("jaxmarkov convert, whole process", "command", seconds, first_seconds, PEER, peer_seconds)
