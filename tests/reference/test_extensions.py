"""Hidden Markov, Coxian, parametric and frailty fits against reference maxima, with default options."""

import json

import numpy as np
import pytest

import jaxmarkov as jm

pytestmark = pytest.mark.optimized

TIERS = ("emission", "phase", "parametric", "frailty")


def read_cases(directory):
    cases = json.loads((directory / "extensions.json").read_text())
    return [case for case in cases if case["tier"] in TIERS]


def pytest_generate_tests(metafunc):
    directory = metafunc.config.getoption("--reference")
    if "case" in metafunc.fixturenames:
        cases = read_cases(directory) if directory else []
        metafunc.parametrize("case", cases, ids=[case["name"] for case in cases], scope="module")


@pytest.fixture(scope="module")
def fit(case, reference):
    return jm.fit(reference / "data" / case["data"], **case["options"])


def test_maximum(fit, case):
    expected = case["expected"]
    assert fit.converged
    assert fit.states == expected["states"]
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-3 if fit.bound.is_approximate else 1e-4)
    assert fit.n_parameters == expected["n_parameters"]
    parameters = fit.parameter_table(interval="delta")
    assert set(parameters.index) == set(expected["parameters"])
    if case["tier"] == "phase":  # different phase parameters can give the same law
        values = {name: item["estimate"] for name, item in expected["parameters"].items()}
        assert float(fit.model.compute_loglik(values)) == pytest.approx(expected["loglik"], abs=1e-4)
        return
    assert {*fit.boundary, *fit.unidentified} == set(expected["weak"])
    for name, item in expected["parameters"].items():
        if name not in expected["weak"]:
            assert parameters.loc[name, "estimate"] == pytest.approx(
                item["estimate"], abs=0.02 * item["se"]
            ), name
            assert parameters.loc[name, "se"] == pytest.approx(item["se"], rel=0.01), name


def test_derived_values(fit, case):
    expected = case["expected"]
    options = {"at": 0, "interval": "delta"}
    if case["tier"] == "emission":
        values = expected["state_probabilities"]
        order = np.argsort(fit.histories.row)[: len(values)]
        np.testing.assert_allclose(fit.state_probabilities().iloc[order], values, atol=1e-3, rtol=0)
        return
    assert {"transition_matrix", "sojourn"} & set(expected)
    if item := expected.get("transition_matrix"):
        matrix = fit.transition_matrix(item["t"], start=item.get("start"), **options).estimate
        np.testing.assert_allclose(matrix, item["value"], atol=1e-3, rtol=0)
    for label, mean in expected.get("frailty_means", {}).items():
        assert fit.frailty_means[label] == pytest.approx(mean, abs=1e-3), label
    if "sojourn" in expected:
        np.testing.assert_allclose(
            fit.next_state(**options).estimate, expected["next_state"], atol=1e-3, rtol=0
        )
        sojourn = fit.sojourn(**options)
        for state, item in expected["sojourn"].items():
            assert sojourn.estimate[state] == pytest.approx(item["estimate"], rel=1e-3), state
            assert sojourn.se[state] == pytest.approx(item["se"], rel=0.01), state
