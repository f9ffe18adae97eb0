"""Posterior modes, and posteriors by quadrature and by sampling, against the reference cases."""

import json

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import logsumexp

import jaxmarkov as jm

pytestmark = pytest.mark.optimized


def pytest_generate_tests(metafunc):
    directory = metafunc.config.getoption("--reference")
    cases = json.loads((directory / "extensions.json").read_text()) if directory else []
    cases = [case for case in cases if case["tier"] == "prior"]
    if "posterior" in metafunc.fixturenames:
        cases = [case for case in cases if "posterior" in case["expected"]]
    metafunc.parametrize("case", cases, ids=[case["name"] for case in cases])


@pytest.fixture
def fit(case, reference):
    return jm.fit(reference / "data" / case["data"], **case["options"])


@pytest.fixture
def posterior(case):
    return pd.DataFrame(case["expected"]["posterior"]).T


def test_mode_matches_reference(case, fit):
    expected = case["expected"]
    parameters = pd.DataFrame(expected["parameters"]).T
    actual = fit.parameters.loc[parameters.index]
    assert fit.converged and fit.n_parameters == expected["n_parameters"]
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-4)
    assert fit.log_posterior == pytest.approx(expected["log_posterior"], abs=1e-4)
    assert_allclose((actual["estimate"] - parameters["estimate"]) / parameters["se"], 0, atol=0.02)
    assert_allclose(actual["se"], parameters["se"], rtol=0.01)


def test_draws_match_reference(fit, posterior):
    result = fit.sample_posterior(draw_count=4000, seed=1)
    actual = result.parameters.rename(columns={"estimate": "mean"}).loc[posterior.index]
    for column, tolerance in {"mean": 0.1, "median": 0.1, "lower": 0.2, "upper": 0.2}.items():
        assert_allclose((actual[column] - posterior[column]) / posterior["sd"], 0, atol=tolerance)
    assert_allclose(actual["se"], posterior["sd"], rtol=0.1)
    assert result.notices == ()


def test_quadrature_of_log_posterior_matches_reference(case, fit, posterior):
    posterior = posterior.loc[list(fit.model.parameter_names)]
    axes = np.linspace(posterior["mean"] - 8 * posterior["sd"], posterior["mean"] + 6 * posterior["sd"], 24).T
    points = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))
    with jax.enable_x64():
        log_density = np.asarray(jax.lax.map(fit.model.compute_log_posterior, points))
    log_total = logsumexp(log_density)
    weight = np.exp(log_density - log_total)
    log_marginal = log_total + np.log(axes[:, 1] - axes[:, 0]).sum()
    assert log_marginal == pytest.approx(case["expected"]["log_marginal_likelihood"], abs=1e-3)
    assert_allclose(weight @ points, posterior["mean"], atol=1e-3)
    assert_allclose(np.sqrt(weight @ (points - weight @ points) ** 2), posterior["sd"], atol=1e-3)
