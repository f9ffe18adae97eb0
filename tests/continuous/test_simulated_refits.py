"""The accelerator's batched refits to simulated panels, against the host's refits to the same replicates."""

import dataclasses

import numpy as np
import pytest

from jaxmarkov.continuous.estimation import resampling, simulated_refits
from jaxmarkov.runtime import device

pytestmark = pytest.mark.slow
REPLICATE_COUNT = 12


def select_device_path(monkeypatch, has_host_memory):
    for name in ("CPU", "ACCELERATOR"):
        profile = dataclasses.replace(getattr(device, name), has_host_memory=has_host_memory)
        monkeypatch.setattr(device, name, profile)


@pytest.mark.parametrize("name", ["by_x", "by_z"])
def test_batched_refits_equal_the_hosts(name, request, monkeypatch):
    fit = request.getfixturevalue(name)
    select_device_path(monkeypatch, has_host_memory=True)
    expected = fit.bootstrap(REPLICATE_COUNT, parametric=True, seed=3).estimates
    expected_test = fit.goodness_of_fit(replicates=REPLICATE_COUNT, seed=3)

    select_device_path(monkeypatch, has_host_memory=False)
    monkeypatch.setattr(resampling, "refit_records", lambda *_: pytest.fail("The host refitted a replicate."))
    actual = fit.bootstrap(REPLICATE_COUNT, parametric=True, seed=3).estimates
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    assert fit.goodness_of_fit(replicates=REPLICATE_COUNT, seed=3).p == expected_test.p


def test_host_repeats_the_refits_that_a_batch_did_not_finish(by_x, monkeypatch):
    expected = by_x.bootstrap(REPLICATE_COUNT, parametric=True, seed=3).estimates
    refit_on_accelerator = simulated_refits.refit_on_accelerator

    def fail_alternate_refits(*arguments):
        parameters, status = refit_on_accelerator(*arguments)
        parameters[::2] = np.nan
        status[::2] = resampling.Status.STEP_LIMIT
        return parameters, status

    select_device_path(monkeypatch, has_host_memory=False)
    monkeypatch.setattr(simulated_refits, "refit_on_accelerator", fail_alternate_refits)
    actual = by_x.bootstrap(REPLICATE_COUNT, parametric=True, seed=3).estimates
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_intervals_split_at_breaks_are_left_to_the_host(periods, monkeypatch):
    select_device_path(monkeypatch, has_host_memory=False)
    simulator = resampling.build_simulator(periods.bound, periods.solution, 0)
    start = resampling.compute_warm_start(periods.bound, periods.solution)
    assert (simulated_refits.refit_on_accelerator(simulator, start, 4)[1] != resampling.Status.OK).all()
