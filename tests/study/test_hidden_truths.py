"""Fits with `emissions` or row covariates, as truths and estimators of studies and in `prevalence`."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import expm

import jaxmarkov as jm
from jaxmarkov.study import Estimand, Estimator
from jaxmarkov.study.design import build_cells
from jaxmarkov.study.sampling.sampler import Sampler

GENERATOR = np.array([[-0.4, 0.4, 0.0], [0.2, -0.4, 0.2], [0.0, 0.0, 0.0]])


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(3)
    cumulative = expm(GENERATOR).cumsum(axis=1)
    states = [1 * (rng.random(300) < 0.3)]
    for _ in range(4):
        states.append((rng.random((300, 1)) > cumulative[states[-1]]).sum(axis=1))
    state = np.ravel(states, order="F")
    sex = np.repeat(np.arange(300) % 2, 5)
    columns = {"subject": np.repeat(range(300), 5), "time": np.tile(np.arange(5.0), 300), "sex": sex}
    score = np.where(state < 2, rng.normal(3.0 * state + sex), np.nan)
    table = pd.DataFrame(columns | {"true": state, "state": np.where(state < 2, None, "3"), "score": score})
    return table[(table["true"].shift() != 2) | (table["time"] == 0)]


@pytest.fixture(scope="module")
def fit(table):
    emissions = {"1": {"score": "normal"}, "2": {"score": "normal"}}
    return jm.fit(
        table, transitions="1->2,2->1,2->3", emissions=emissions, emission_covariates={"score": "sex"}
    )


@pytest.mark.slow
def test_replicate_has_outcomes_of_true_states(fit):
    (cell,) = build_cells(fit, {"subjects": 20_000, "visits": 2, "initial": "1"})
    table = Sampler(cell, 0).build_table(0)
    estimate = fit.parameters["estimate"]
    assert set(table["state"].dropna()) == {"3"}
    assert table["score"].isna().equals(table["state"].notna())
    first = table.query("time == 0").groupby("sex")["score"]
    expected = estimate["location score[1]"] + np.array([0, estimate["location score[1]:sex"]])
    np.testing.assert_allclose(first.mean(), expected, atol=0.04)
    np.testing.assert_allclose(first.std(), np.exp(estimate["log_sd score[1]"]), atol=0.03)
    probabilities = fit.transition_matrix(1).estimate.loc["1", ["1", "2"]]
    mean = np.average(estimate[["location score[1]", "location score[2]"]], weights=probabilities)
    assert table.query("time == 1 and sex == 0")["score"].mean() == pytest.approx(mean, abs=0.06)
    assert not table.equals(Sampler(cell, 0).build_table(1))


def test_estimator_of_counts_is_refused(fit):
    with pytest.raises(jm.InputError, match="needs recorded states"):
        jm.study(fit, estimators="da", replicates=2)


@pytest.mark.slow
@pytest.mark.optimized
def test_study_recovers_rates_and_predictions(fit):
    estimands = ["log_rates", Estimand("survival", t=3)]
    result = jm.study(
        fit,
        subjects=300,
        initial=[0.7, 0.3, 0],
        estimators=Estimator("mle"),
        estimands=estimands,
        replicates=12,
    )
    assert (result.summary["failed"] == 0).all()
    assert (result.performance["bias"].abs() < 4 * result.performance["bias_mcse"]).all()


def test_prevalence_counts_hidden_states_by_probability(fit, table):
    prevalence = fit.prevalence([0, 1, 3], interval="delta")
    probabilities = fit.state_probabilities().groupby("time").sum()
    np.testing.assert_allclose(prevalence.observed[["1", "2"]], probabilities.loc[[0, 1, 3], ["1", "2"]])
    initial = fit.initial_probabilities().estimate
    generator = fit.intensity().estimate
    expected = [300 * initial @ expm(time * generator) for time in (0, 1, 3)]
    # The expected numbers condition on the numbers who survive to each visit.
    np.testing.assert_allclose(prevalence.expected, expected, atol=3)
    np.testing.assert_allclose(prevalence.expected.loc[0], expected[0], atol=1e-6)
