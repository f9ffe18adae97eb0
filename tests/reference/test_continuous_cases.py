"""Fits and derived values against those of msm, with default options."""

import json

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm


def read_cases(directory):
    return json.loads((directory / "continuous.json").read_text())


def pytest_generate_tests(metafunc):
    directory = metafunc.config.getoption("--reference")
    if "case" in metafunc.fixturenames:
        cases = read_cases(directory) if directory else []
        metafunc.parametrize("case", cases, ids=[case["name"] for case in cases], scope="module")


@pytest.fixture(scope="module")
def fit(case, reference):
    conventions = {"advance": False, "weight_type": "frequency" if "weights" in case["options"] else None}
    return jm.fit(reference / "data" / case["data"], **case["options"], **conventions)


def check_maximum(fit, expected):
    assert fit.converged
    assert set(fit.states) == set(expected["states"])
    assert fit.loglik == pytest.approx(expected["loglik"], abs=1e-3)
    assert fit.n_parameters == expected["n_parameters"]
    parameters = fit.parameter_table(interval="delta")  # the default would profile limits that are unused
    assert set(parameters.index) == set(expected["parameters"])
    assert {*fit.boundary, *fit.unidentified} <= set(expected["weak"])
    for name, right in expected["parameters"].items():
        if name not in expected["weak"]:
            ours = parameters.loc[name]
            assert ours["estimate"] == pytest.approx(right["estimate"], abs=0.01 * right["se"] + 1e-12), name
            assert ours["se"] == pytest.approx(right["se"], rel=0.01), name


def test_maximum(fit, case):
    check_maximum(fit, case["expected"])


@pytest.mark.parametrize("name", ["cav-death", "aneur-panel", "psor-breaks", "cav-misclassified"])
def test_lbfgs_reaches_the_same_maximum(name, reference):
    case = next(case for case in read_cases(reference) if case["name"] == name)
    fit = jm.fit(reference / "data" / case["data"], **case["options"], optimizer="lbfgs")
    check_maximum(fit, case["expected"])


def test_derived_values(fit, case):
    order = case["expected"]["states"]

    def close(ours, right):
        if np.ndim(ours):  # the reference's states are not always in natural order
            ours = ours.loc[order] if set(ours.index) == set(order) else ours
            ours = ours[order]
        right = np.nan_to_num(np.array(right, float), nan=np.inf)
        np.testing.assert_allclose(np.asarray(ours), right, rtol=1e-3, atol=1e-5)

    expected = case["expected"]
    options = {"at": 0, "interval": "delta"}  # the default profiles the limits of weak fits, which are unused
    close(fit.intensity(**options).estimate, expected["intensity"])
    right = expected["transition_matrix"]
    close(fit.transition_matrix(right["t"], **options).estimate, right["value"])
    if "sojourn" not in expected:
        return
    sojourn = fit.sojourn(**options)
    for state, right in expected["sojourn"].items():
        close(sojourn.estimate[state], right["estimate"])
        assert sojourn.se[state] == pytest.approx(right["se"], rel=0.01)
    close(fit.next_state(**options).estimate, expected["next_state"])
    for name in ("length_of_stay", "visits"):
        right = expected[name]
        close(getattr(fit, name)(right["t"], initial=right["start"], **options).estimate, right["value"])
    right = expected["first_passage"]
    close(fit.first_passage(right["to"], **options).estimate, right["value"])
    right = expected["passage_probability"]
    close(fit.passage_probability(right["t"], **options).estimate, right["value"])
    if right := expected.get("prevalence"):
        prevalence = fit.prevalence(right["times"], **options)
        close(prevalence.observed, right["observed"])
        # msm's expected numbers are biased under censoring, so only their totals are comparable.
        np.testing.assert_allclose(prevalence.expected.sum(axis=1), np.sum(right["expected"], axis=1))
    if right := expected.get("viterbi"):
        assert fit.viterbi().sort_values("row")["fitted"].head(len(right)).tolist() == right


@pytest.mark.parametrize(
    ("options", "deviance"),
    [({}, 3986.087), ({"covariates": "age", "advance": False}, 3945.167)],
    ids=["days", "age"],
)
def test_natural_scales(reference, options, deviance):
    table = pd.read_csv(reference / "data" / "cav.csv").assign(days=lambda rows: rows["years"] * 365.25)
    moves = "1->2,1->4,2->1,2->3,2->4,3->2,3->4"
    fit = jm.fit(table, subject="PTNUM", time="days", state="state", transitions=moves, **options)
    assert fit.converged
    assert -2 * fit.loglik == pytest.approx(deviance, abs=2e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("exact_mle", {"observation": "exact"}),
        ("partition_mle", {"method": "partition"}),
        ("partition_mle", {"method": "partition", "observation": "exact", "start_values": "ocana-riola"}),
        ("approximate_mle", {"method": "approximate"}),
    ],
)
def test_cohort_like_ocana_riolas(reference, name, options):
    cohort = json.loads((reference / "discrete.json").read_text())["ocana_riola"]["cohort"]
    fit = jm.fit(reference / cohort["file"], transitions="1->2,1->3,2->1,2->3", **options)
    rates = np.exp(fit.parameters["estimate"])
    assert fit.converged
    assert fit.loglik == pytest.approx(cohort[name]["loglik"], abs=1e-5)
    np.testing.assert_allclose(rates, cohort[name]["q"], rtol=1e-4)
    if "se" in cohort[name]:
        np.testing.assert_allclose(rates * fit.parameters["se"], cohort[name]["se"], rtol=1e-4)
    else:
        assert fit.coarseness() == pytest.approx(cohort["diagnostic"]["h"], rel=1e-4)
        np.testing.assert_allclose(fit.crude_rates().fillna(0).mean(), cohort["initial_estimate"], rtol=1e-4)
