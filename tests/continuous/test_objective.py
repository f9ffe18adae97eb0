"""`BlockedObjective`: reuse of compiled programs, block layouts, accelerator batching and memory."""

import dataclasses
import functools
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy.linalg import expm

import jaxmarkov as jm
from bench import panels
from jaxmarkov.continuous.estimation import reweighting
from jaxmarkov.runtime import device
from jaxmarkov.runtime.kernels import Kernel

RATES = np.array([[0, 0.4, 0.1], [0.3, 0, 0.3], [0, 0, 0]])
TRANSITIONS = ["1->2", "1->3", "2->1", "2->3"]


def simulate_panel(interval_count):
    return panels.simulate_intervals(np.random.default_rng(interval_count), RATES, interval_count)[0]


def compute_reference_loglik(table, fit):
    state = table["state"].to_numpy() - 1
    starts = np.flatnonzero(np.diff(table["subject"]) == 0)
    matrices = expm(fit.intensity().estimate.to_numpy() * np.diff(table["time"])[starts, None, None])
    return np.log(matrices[np.arange(len(starts)), state[starts], state[starts + 1]]).sum()


def test_data_in_one_size_class_reuse_compiled_programs(monkeypatch):
    jm.fit(simulate_panel(1500), transitions=TRANSITIONS)
    monkeypatch.setattr("jaxmarkov.runtime.cache.load_or_compile", lambda *_: pytest.fail("compiled again"))
    for interval_count in (1300, 1450, 1600):
        assert jm.fit(simulate_panel(interval_count), transitions=TRANSITIONS).converged


@pytest.mark.parametrize(
    ("interval_count", "added_time"),
    [
        (20_000, 1),
        pytest.param(1500, 100, marks=[pytest.mark.slow, pytest.mark.optimized]),
        pytest.param(1500, 1e5, marks=[pytest.mark.slow, pytest.mark.optimized]),
    ],
)
@pytest.mark.slow
def test_multiple_blocks_and_long_intervals_match_reference_loglik(interval_count, added_time):
    table = simulate_panel(interval_count)
    table.loc[table.index[-1], "time"] += added_time
    fit = jm.fit(table, transitions=[*TRANSITIONS, "3->1"])
    assert fit.converged
    assert fit.loglik == pytest.approx(compute_reference_loglik(table, fit), rel=1e-11)


def simulate_covariate_panel(interval_count):
    table = simulate_panel(interval_count).copy()
    table["x"] = np.random.default_rng(0).normal(size=len(table))
    return table


@pytest.mark.slow
@pytest.mark.parametrize(
    ("covariates", "working_set"),
    [(None, device.ACCELERATOR.working_set), ("x", 1 << 14)],
    ids=["one block", "several blocks with a covariate"],
)
def test_accelerator_refits_match_cpu_refits_and_lower_for_cuda(monkeypatch, covariates, working_set):
    fit = jm.fit(simulate_covariate_panel(1500), transitions=TRANSITIONS, covariates=covariates)
    expected = fit.bootstrap(4, seed=1).estimates
    calls = []
    dispatch = Kernel.dispatch

    def record_dispatch(kernel, *arrays, **static):
        calls.append((kernel, arrays, static))
        return dispatch(kernel, *arrays, **static)

    monkeypatch.setattr(device, "get_platform", lambda: "gpu")
    profile = dataclasses.replace(device.ACCELERATOR, working_set=working_set, batch_factor=1 << 12)
    monkeypatch.setattr(device, "ACCELERATOR", profile)
    monkeypatch.setattr(reweighting, "_FIRST_PASS_STEPS", 1)  # so that every refit needs the second pass
    monkeypatch.setattr(Kernel, "dispatch", record_dispatch)
    np.testing.assert_allclose(fit.bootstrap(4, seed=1).estimates, expected, atol=1e-8)
    sampling, preparation, maximization = calls[-3:]
    assert isinstance(preparation[1][0], jax.Array)  # the multiplicities never reach the host
    (weights,) = maximization[1][3]
    assert isinstance(weights, jax.Array)
    assert (weights.shape[1] > 1) == bool(covariates)
    assert maximization[2]["batch_size"] == 4
    for kernel, arrays, static in (sampling, preparation, maximization):
        with jax.enable_x64():
            traced = jax.jit(functools.partial(kernel.function, **static)).trace(*arrays)
            assert "custom_call" not in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_multiplicities_have_the_moments_of_a_sample_with_replacement():
    table = simulate_panel(1500)
    fit = jm.fit(table, transitions=TRANSITIONS)
    resampler = reweighting.build_resampler(fit.bound, seed=1)
    multiplicities = np.array(list(resampler.iterate_multiplicities(200)))
    subject_count = table["subject"].nunique()
    assert (multiplicities[:, :subject_count].sum(axis=1) == subject_count).all()
    assert not multiplicities[:, subject_count:].any()
    assert multiplicities[:, :subject_count].mean(axis=0) == pytest.approx(1, abs=5 / 200**0.5)
    assert multiplicities[:, :subject_count].var(axis=0).mean() == pytest.approx(1, abs=0.05)


# A birth-death chain, observed at 6 times for each of 2,000 subjects. Two cores bound the concurrent blocks.
LARGE_MODEL_SCRIPT = """
import os, re
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import numpy as np
import pandas as pd
from scipy.linalg import expm
import jaxmarkov as jm

rng = np.random.default_rng(0)
rates = 0.3 * (np.eye(100, k=1) + np.eye(100, k=-1))
cumulative = expm(rates - np.diag(rates.sum(axis=1))).cumsum(axis=1)[:, :-1]
states = [np.arange(2000) % 100]
for _ in range(5):
    states.append((cumulative[states[-1]] < rng.random((2000, 1))).sum(axis=1))
subject, time = np.divmod(np.arange(12_000), 6)
table = pd.DataFrame({"subject": subject, "time": time, "state": np.transpose(states).ravel() + 1})
transitions = (np.argwhere(rates) + 1).tolist()
# Memory does not depend on the start. A start at the truth saves steps and further starts.
start_values = {f"{origin}->{destination}": np.log(0.3) for origin, destination in transitions}
fit = jm.fit(table, transitions=transitions, start_values=start_values)
assert fit.converged and fit.n_parameters == 198
assert abs(fit.parameters["estimate"].median() - np.log(0.3)) < 0.1
with open("/proc/self/status") as status:
    print(re.search(r"VmHWM:\\s*(\\d+) kB", status.read())[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident memory from /proc")
@pytest.mark.optimized
def test_model_with_100_states_fits_in_2_gb_of_resident_memory():
    result = subprocess.run(
        [sys.executable, "-c", LARGE_MODEL_SCRIPT],
        capture_output=True,
        text=True,
        cwd=Path(jm.__file__).parents[1],
    )
    assert result.returncode == 0, result.stderr
    assert 1024 * int(result.stdout) < 2e9
