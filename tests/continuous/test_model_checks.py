"""Prevalence and goodness of fit under true and false models."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import jaxmarkov as jm


def simulate_design(design, subject_count=3000):
    """Draw a->b->d histories whose entry, visits and censoring follow `design`."""
    rng = np.random.default_rng(11)
    rows = []
    for subject in range(subject_count):
        x = subject % 2
        entry = rng.uniform(0, 6)
        end = {"calendar": 10, "duration": entry + 4}.get(design, entry + rng.exponential(8 - 6 * x))
        state = "a" if rng.random() < 0.7 else "b"
        onset = entry + (state == "a") * rng.exponential(1 / (0.3 * 2**x))
        death = onset + rng.exponential(1 / 0.4)
        if (early_death := entry + rng.exponential(10)) < onset:
            death = early_death
        rows.append((subject, entry, state, x))
        for visit in [*np.arange(entry + 2.5, end - 1e-9, 2.5), end]:
            if death < visit:
                rows.append((subject, visit if design == "panel_deaths" else death, "d", x))
                break
            state = "a" if visit < onset else "b"
            rows.append((subject, visit, "alive" if design == "coded" and rng.random() < 0.4 else state, x))
    return pd.DataFrame(rows, columns=["subject", "time", "state", "x"])


@pytest.mark.slow
@pytest.mark.parametrize("design", ["duration", "calendar", "by_x", "panel_deaths", "coded"])
@pytest.mark.optimized
def test_prevalence_agrees_under_delayed_entry_and_censoring(design, fitted):
    options = {"coded": {"censored": {"alive": ["a", "b"]}}, "panel_deaths": {"exact_entry": None}}
    table = simulate_design(design)
    fit = fitted(table, covariates="x", **options.get(design, {}))
    result = fit.prevalence([0, 1, 3, 5, 7, 9, 10])
    assert result.observed.loc[9, "d"] == ((table.state == "d") & (table.time <= 9)).sum()
    assert_allclose(result.expected.sum(axis=1), result.observed.sum(axis=1))
    assert (abs(result.observed - result.expected) <= 3 * np.sqrt(result.expected)).all(axis=None)


@pytest.mark.slow
@pytest.mark.optimized
def test_prevalence_shows_a_wrong_rate(fitted):
    fit = fitted(simulate_design("calendar", 1000), covariates="x", fixed={"b->d": np.log(0.1), "a->d": -3})
    result = fit.prevalence([8], at={"x": 0})
    assert result.observed.loc[8, "d"] > 1.4 * result.upper.loc[8, "d"]


def test_prevalence_with_complete_follow_up_sums_transition_probabilities(fitted, oracle):
    table = simulate_design("calendar", 250)
    fit = fitted(table, covariates="x")
    truth = oracle(fit.parameters)
    expected = sum(
        truth.matrix({"x": row.x}, 10 - row.time)["ab".index(row.state)]
        for row in table.drop_duplicates("subject").itertuples()
    )
    result = fit.prevalence([10])
    assert_allclose(result.expected.loc[10], expected)
    drawn = fit.prevalence([10], interval="simulation", draws=200)
    assert_allclose(result.upper - result.lower, drawn.upper - drawn.lower, rtol=0.25)


def test_prevalence_agrees_under_misclassification(everything):
    result = everything[2].prevalence([0, 1, 2, 3, 4])
    assert_allclose(result.expected.loc[0], result.observed.loc[0])
    assert (abs(result.observed - result.expected) <= 3 * np.sqrt(result.expected)).all(axis=None)


def build_fixed_sojourns(observation, sojourns):
    """Return histories that leave state a after `sojourns`."""
    if observation == "panel":
        rows = [
            (i, t, "ad"[int(t >= end)])
            for i, end in enumerate(sojourns)
            for t in np.arange(0, end + 0.5, 0.5)
        ]
    else:
        rows = [row for i, end in enumerate(sojourns) for row in [(i, 0.0, "a"), (i, end, "d")]]
    return pd.DataFrame(rows, columns=["subject", "time", "state"])


OBSERVATION_OPTIONS = {"exact": {"observation": "exact"}, "entry": {"exact_entry": "d"}, "panel": {}}


@pytest.mark.parametrize(
    "observation", ["exact", *(pytest.param(name, marks=pytest.mark.slow) for name in ("entry", "panel"))]
)
@pytest.mark.slow
def test_goodness_of_fit_rejects_a_fixed_sojourn(observation):
    fit = jm.fit(build_fixed_sojourns(observation, np.ones(60)), **OBSERVATION_OPTIONS[observation])
    result = fit.goodness_of_fit(39)
    assert result.p == 1 / 40
    if observation != "panel":
        assert_allclose(result.table, [[0, 20], [0, 20], [60, 20]], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("observation", OBSERVATION_OPTIONS)
@pytest.mark.optimized
def test_goodness_of_fit_keeps_its_level(observation):
    rng = np.random.default_rng(2)
    tables = (build_fixed_sojourns(observation, rng.exponential(size=60)) for _ in range(60))
    p = np.array(
        [jm.fit(table, **OBSERVATION_OPTIONS[observation]).goodness_of_fit(19).p for table in tables]
    )
    assert (p <= 0.05).sum() <= 8
    assert abs(p.mean() - 0.525) < 3 * (1 / 12 / 60) ** 0.5


@pytest.mark.slow
@pytest.mark.optimized
def test_expected_numbers_follow_an_advancing_age():
    rng = np.random.default_rng(4)
    rows = []
    for subject in range(600):
        age = rng.uniform(50, 80)
        death = np.log1p(rng.exponential() * 0.1 / np.exp(0.1 * age - 10)) / 0.1
        visits = np.arange(0, rng.choice([6, 11, 16]), 5.0)
        rows += [(subject, time, "a", age + time) for time in visits[visits < death]]
        if death < visits[-1]:
            rows.append((subject, death, "d", age + death))
    table = pd.DataFrame(rows, columns=["subject", "time", "state", "age"])
    fit = jm.fit(table, covariates="age", exact_entry="d")
    result = fit.prevalence([3, 5, 8, 12])
    assert (abs(result.observed - result.expected) <= 3 * np.sqrt(result.expected)).all(axis=None)
    subjects = table.groupby("subject")
    end = subjects.time.last()
    edges = [brentq(lambda edge, k=k: end.clip(upper=edge).sum() - k * end.sum() / 3, 0, 15) for k in (1, 2)]
    intercept, slope = fit.parameters["estimate"]
    cumulative = [
        np.exp(intercept + slope * (subjects.age.first() + end.clip(upper=edge))).sum() / slope
        for edge in (0, *edges, 15)
    ]
    assert_allclose(
        fit.goodness_of_fit(2).table["expected"].xs("d", level="to"), np.diff(cumulative), rtol=1e-3
    )
