"""Fits as truths: simulated data and true values against closed forms."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxmarkov as jm
from jaxmarkov.study import Cohort
from jaxmarkov.study.design import build_cells
from jaxmarkov.study.sampling.sampler import Batch, Sampler

LOG_RATE = np.log(0.1)
ENTRY_AGES = np.array([0.0, 3.0])
ENTRY_TIMES = np.array([0.0, 1.0])
HORIZON = 4
SUBJECT_COUNT = 20_000
# The keywords of each model, and the cumulative hazard of each arm over `HORIZON`.
MODELS = {
    "breaks": (
        {"breaks": [2], "fixed": {"alive->dead:period[2]": np.log(3)}},
        0.1 * (2 - ENTRY_TIMES) + 0.3 * (2 + ENTRY_TIMES),
    ),
    "age bands": (
        {"breaks": {"age": [3.5]}, "fixed": {"alive->dead:age[3.5]": np.log(3)}},
        0.1 * (3.5 - ENTRY_AGES) + 0.3 * (0.5 + ENTRY_AGES),
    ),
    "gompertz": (
        {"covariates": "age", "fixed": {"alive->dead:age": 0.2}},
        0.5 * np.exp(0.2 * ENTRY_AGES) * np.expm1(0.2 * HORIZON),
    ),
    "time": (
        {"covariates": "years", "fixed": {"alive->dead:years": 0.2}},
        0.5 * np.exp(0.2 * ENTRY_TIMES) * np.expm1(0.2 * HORIZON),
    ),
    "factor": (
        {"covariates": "arm", "fixed": {"alive->dead:arm[T.b]": np.log(2)}},
        np.array([0.4, 0.8]),
    ),
}


def fit_mortality(**keywords):
    """Fit two arms that differ in their age and time at entry."""
    rng = np.random.default_rng(0)
    rows = []
    for subject in range(200):
        arm = subject % 2
        for visit in range(min(rng.geometric(0.2), HORIZON) + 1):
            rows.append([subject, ENTRY_TIMES[arm] + visit, "alive", ENTRY_AGES[arm] + visit, "ab"[arm]])
        if visit < HORIZON:
            rows[-1][2] = "dead"
    table = pd.DataFrame(rows, columns=["id", "years", "status", "age", "arm"])
    return jm.fit(table, subject="id", time="years", state="status", **keywords)


def build_cell(truth, **factors):
    (cell,) = build_cells(
        truth, {"subjects": SUBJECT_COUNT, "visits": HORIZON + 1, "initial": "alive"} | factors
    )
    return cell


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "breaks" else pytest.mark.slow) for name in MODELS]
)
@pytest.mark.slow
def test_survival_matches_closed_form(name):
    keywords, hazards = MODELS[name]
    fit = fit_mortality(**keywords)
    expected = np.exp(-hazards * np.exp(fit.parameters.loc["alive->dead", "estimate"] - LOG_RATE))
    cell = build_cell(fit)
    table = pickle.loads(pickle.dumps(Sampler(cell, 0))).build_table(0)
    is_alive = (table.groupby("subject")["state"].last() == "alive").to_numpy().reshape(2, -1)
    for count, probability in zip(is_alive.sum(axis=1), expected, strict=True):
        assert stats.binomtest(count, SUBJECT_COUNT // 2, probability).pvalue > 1e-4
    predictions = cell.truth.build_predictions(cell.initial)
    survival = predictions.survival(HORIZON, at="population", interval="delta").estimate
    np.testing.assert_allclose(survival, expected.mean(), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.optimized
def test_replicate_recovers_the_formula_that_generated_it():
    fit = fit_mortality(covariates="arm + age", breaks=[2])
    cell = build_cell(fit, observation="entry", jitter=0.3)
    sampler = Sampler(cell, 0)
    table = sampler.build_table(3)
    pd.testing.assert_frame_equal(Batch(sampler, 2, 2, 2).build_table(1), table)
    assert list(table) == ["subject", "time", "state", "observation", "arm", "age"]
    np.testing.assert_allclose(table["age"] - table["time"], np.where(table["arm"] == "a", 0, 2), atol=1e-12)
    refit = jm.fit(table, observation="observation", **cell.truth.model_keywords).parameters
    assert (abs(refit["estimate"] - fit.parameters["estimate"]) < 4 * refit["se"]).all()


@pytest.mark.slow
def test_hidden_truth_misclassifies_and_predicts_from_initial(process):
    table = Sampler(
        build_cell(process, subjects=300, initial=[0.5, 0.5, 0], misclassification=0.1), 0
    ).build_table(0)
    fit = jm.fit(
        table,
        transitions=["well->ill", "ill->dead"],
        states=process.states,
        misclassification=["well->ill", "ill->well"],
    )
    cell = build_cell(fit, initial="ill")
    first_states = Sampler(cell, 0).build_table(0).groupby("subject")["state"].first()
    probability = fit.misclassification(interval="delta").estimate.loc["ill", "well"]
    assert stats.binomtest((first_states == "well").sum(), SUBJECT_COUNT, probability).pvalue > 1e-4
    survival = cell.truth.build_predictions(cell.initial).survival(2, interval="delta").estimate
    np.testing.assert_allclose(survival, np.exp(-2 * np.exp(fit.parameters.loc["ill->dead", "estimate"])))


@pytest.mark.parametrize("name", ["time", "dose (mg)"])
def test_cohort_predictions_average_over_patterns(name):
    process = jm.Process([[0, 0.1], [0, 0]], states=["alive", "dead"])
    for truth, rates in (process, [0.1]), (Cohort(process, {name: 2}, {name: [0, 1, 1]}), [0.1, 0.2, 0.2]):
        predictions = build_cell(truth).truth.build_predictions(np.array([0.75, 0.25]))
        survival = predictions.survival(3, at="population", interval="delta").estimate
        np.testing.assert_allclose(survival, 0.75 * np.exp(-3 * np.array(rates)).mean())


@pytest.mark.slow
@pytest.mark.optimized
def test_study_of_time_varying_truth_is_unbiased():
    fit = fit_mortality(covariates="arm + age", breaks=[2])
    result = jm.study(fit, subjects=400, initial="alive", replicates=16)
    assert result.summary["failed"].tolist() == [0]
    performance = result.performance
    expected = np.exp(fit.parameters["estimate"])
    np.testing.assert_allclose(np.sort(performance["true"]), np.sort(expected))
    assert (performance["bias"].abs() < 4 * performance["bias_mcse"]).all()


@pytest.mark.slow
def test_spline_and_period_formula_simulates_after_pickling():
    fit = fit_mortality(covariates="bs(age, df=3) + C(arm):period", breaks=[2])
    cell = build_cell(fit)
    table = pickle.loads(pickle.dumps(Sampler(cell, 0))).build_table(0)
    alive_count = (table.groupby("subject")["state"].last() == "alive").sum()
    for predictions in fit, cell.truth.build_predictions(cell.initial):
        survival = predictions.survival(HORIZON, at="population", interval="delta").estimate
        assert stats.binomtest(alive_count, SUBJECT_COUNT, float(survival)).pvalue > 1e-4
