"""The closed form for two states against the general jackknife."""

import numpy as np
from numpy.testing import assert_allclose

from jaxmarkov.nonparametric.estimators import build_risk_table, estimate_occupancy
from jaxmarkov.nonparametric.sojourns import Sojourns, build_sampling


def test_greenwood_variance_equals_jackknife_with_ties_weights_and_empty_risk_set():
    rng = np.random.default_rng(0)
    subject = np.arange(60)
    stop = np.append(rng.integers(1, 15, 59), 20.0)
    sojourns = Sojourns(
        subject=subject,
        start=np.zeros(60),
        stop=stop,
        origin=np.zeros(60, int),
        destination=1 * ((rng.random(60) < 0.6) | (stop == 20)),
        sampling=build_sampling(subject, rng.integers(1, 4, 60) * 1.0, "frequency"),
    )
    table = build_risk_table(sojourns, 0.0, 2)
    estimate, covariance = estimate_occupancy(table)
    expected_estimate, expected_covariance = estimate_occupancy(table, initial_states=np.array([0]))
    assert estimate[-1, 0] == 0
    assert_allclose(estimate, expected_estimate, atol=1e-15)
    assert_allclose(covariance, expected_covariance, atol=1e-15)
