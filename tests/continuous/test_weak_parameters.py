"""Intervals under boundary rates, weights and extreme covariate values, against SciPy and closed forms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats
from scipy.linalg import expm

import jaxmarkov as jm
from bench.boundary_coverage import TRANSITIONS, measure_coverage, simulate_panel
from jaxmarkov.continuous.estimation import profile_traces
from jaxmarkov.continuous.estimation.objective import BlockedObjective

CRITICAL_DEVIANCE = stats.chi2.ppf(0.95, 1)


def build_generator(rates):
    jumps = np.array([[0, rates[0], rates[1]], [rates[2], 0, rates[3]], [0, 0, 0]])
    return jumps - np.diag(jumps.sum(axis=1))


@pytest.fixture(scope="module")
def panel():
    return simulate_panel(1, gap=1.0)


@pytest.fixture(scope="module")
def boundary_fit(panel):
    return jm.fit(panel, transitions=TRANSITIONS)


def count_transitions(panel):
    return pd.crosstab(panel.groupby("subject")["state"].shift(), panel["state"]).to_numpy()


def optimise_over_region(panel, fit, function):
    """Return the minimum and maximum of a function of the rates over the likelihood-ratio region."""
    counts = count_transitions(panel)

    def compute_slack(rates):
        loglik = (counts * np.log(expm(build_generator(rates))[:2])).sum()
        return CRITICAL_DEVIANCE - 2 * (fit.loglik - loglik)

    estimate = np.exp(fit.parameters["estimate"].to_numpy()).clip(1e-10)
    # The region is not convex, so a single start can end at a local optimum.
    starts = [
        estimate * [1, 0, 1, 1 - 6 * rate] + [0, rate, 0, 0] for rate in (1e-10, 0.02, 0.04, 0.06, 0.08)
    ]
    results = [
        optimize.minimize(
            lambda rates, sign=sign: sign * function(rates),
            start,
            method="SLSQP",
            bounds=[(0.1, 30), (1e-10, 1), (0.1, 30), (1e-10, 1)],
            constraints={"type": "ineq", "fun": compute_slack},
            options={"ftol": 1e-10, "maxiter": 300},
        )
        for sign in (1, -1)
        for start in starts
    ]
    values = [function(result.x) for result in results if compute_slack(result.x) > -1e-6]
    return np.array([min(values), max(values)])


def test_default_intervals_of_a_boundary_fit_are_profile_intervals(panel, boundary_fit):
    assert boundary_fit.boundary == ["1->3"]
    intensity = boundary_fit.intensity()
    for index, origin in ((1, "1"), (3, "2")):
        expected = optimise_over_region(panel, boundary_fit, lambda rates, index=index: rates[index])
        limits = boundary_fit.parameters.loc[f"{origin}->3", ["lower", "upper"]]
        assert_allclose(np.exp(limits), expected, rtol=2e-3, atol=1e-7)
        limits = [intensity.lower.loc[origin, "3"], intensity.upper.loc[origin, "3"]]
        assert_allclose(limits, expected, rtol=2e-3, atol=1e-7)
    assert boundary_fit.parameter_table(interval="delta").loc["2->3", "lower"] > np.log(0.2)


@pytest.mark.parametrize(("row", "column"), [(0, 0), (0, 1), (0, 2), (1, 2)])
def test_a_prediction_spans_its_range_over_the_likelihood_region(panel, boundary_fit, row, column):
    expected = optimise_over_region(
        panel, boundary_fit, lambda rates: expm(build_generator(rates))[row, column]
    )
    actual = boundary_fit.transition_matrix(1)
    limits = [actual.lower.iloc[row, column], actual.upper.iloc[row, column]]
    # The envelope linearises in the other parameters, so it may be wider than the exact range.
    excess = (limits - expected) * [-1, 1] / np.ptp(expected)
    assert excess.min() > -0.03 and excess.max() < 0.2


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "index"), [(4, 1), (4, 3), (18, 3)])
@pytest.mark.optimized
def test_a_profile_continues_past_a_plateau_and_a_lower_local_maximum(seed, index):
    panel = simulate_panel(seed, gap=1.0)
    fit = jm.fit(panel, transitions=TRANSITIONS)
    counts = count_transitions(panel)
    limit = np.exp(fit.parameters["upper"].iloc[index])

    def compute_deviance(log_rates):
        probabilities = expm(build_generator(np.insert(np.exp(log_rates), index, limit)))[:2]
        return 2 * (fit.loglik - (counts * np.log(probabilities)).sum())

    results = [
        optimize.minimize(
            compute_deviance, np.log(np.delete([rate, 0.01, 2 * rate, 0.01], index)), bounds=[(-20, 10)] * 3
        )
        for rate in (1, 5, 1000)
    ]
    assert_allclose(min(result.fun for result in results), CRITICAL_DEVIANCE, atol=0.03)


def test_a_regular_fit_keeps_its_wald_intervals(plain):
    assert profile_traces.trace_region(plain.bound, plain.solution, 0.95, is_limited=True) is None
    assert plain.parameters.equals(plain.parameter_table(interval="delta"))


def test_a_model_above_the_cost_limit_names_the_remedy(panel, boundary_fit, monkeypatch):
    expected = boundary_fit.intensity().lower
    monkeypatch.setattr(profile_traces, "_MAX_COST", 1)
    fit = jm.fit(panel, transitions=TRANSITIONS)
    assert 'interval="profile"' in fit.intensity().notices[0]
    assert_allclose(fit.intensity(interval="profile").lower, expected)


def test_sampling_weights_give_the_same_results_at_any_scale(panel):
    small, large = (
        jm.fit(panel.assign(w=panel["w"] * factor), transitions=TRANSITIONS, weights="w")
        for factor in (1e-5, 1)
    )
    assert (small.boundary, small.unidentified) == (large.boundary, large.unidentified)
    assert_allclose(small.parameters["se"], large.parameters["se"], rtol=1e-3)
    assert_allclose(small.transition_matrix(1).lower, large.transition_matrix(1).lower, rtol=5e-3)
    assert_allclose(np.exp(small.profile()["upper"][1::2]), np.exp(large.profile()["upper"][1::2]), rtol=1e-4)


def test_robust_frequency_weights_equal_the_expanded_data(table, fitted):
    table = table[table["subject"] < 150].assign(count=lambda rows: 1 + rows["subject"] % 2)
    copies = table[table["count"] == 2].assign(subject=lambda rows: rows["subject"] + 1000)
    expected = fitted(pd.concat([table, copies]), robust=True)
    actual = fitted(table, weights="count", weight_type="frequency", robust=True)
    assert_allclose(actual.parameters, expected.parameters, rtol=1e-4)
    assert_allclose(actual.profile("a->d"), expected.profile("a->d"), rtol=1e-4)


def simulate_exact_deaths(effect):
    """Return 300 subjects' covariate, follow-up and death indicator."""
    rng = np.random.default_rng(4)
    covariate = rng.normal(size=300)
    lifetime = rng.exponential(5 * np.exp(-effect * covariate))
    return covariate, np.minimum(lifetime, 4.0), lifetime < 4


def fit_exact_deaths(covariate, follow_up, died, weights=1.0, **options):
    subjects = pd.DataFrame({"subject": range(len(died)), "x": covariate, "w": weights})
    first = subjects.assign(time=0.0, state="alive")
    last = subjects.assign(time=follow_up, state=np.where(died, "dead", "alive"))
    rows = pd.concat([first, last]).sort_values(["subject", "time"])
    weight_column = "w" if np.ndim(weights) else None
    return jm.fit(
        rows, transitions="alive->dead", observation="exact", covariates="x", weights=weight_column, **options
    )


def test_survey_weights_imply_the_sandwich_covariance():
    covariate, follow_up, died = simulate_exact_deaths(0.5)
    weights = np.random.default_rng(0).uniform(300, 1700, 300)
    fit = fit_exact_deaths(covariate, follow_up, died, weights)
    design = np.column_stack([np.ones(300), covariate])
    hazards = np.exp(design @ fit.parameters["estimate"]) * follow_up
    influence = (
        design * (weights * (died - hazards))[:, None] @ np.linalg.inv(design.T * weights * hazards @ design)
    )
    assert_allclose(fit.covariance, influence.T @ influence, rtol=1e-6)
    profile = fit.profile()
    assert_allclose(profile["upper"] - profile["lower"], 2 * 1.96 * fit.parameters["se"], rtol=0.01)


@pytest.mark.parametrize("code", [-9999, pytest.param(-99999, marks=pytest.mark.slow)])
def test_an_extreme_covariate_value_leaves_an_interior_maximum(code):
    covariate, follow_up, died = simulate_exact_deaths(0.5)
    index = np.flatnonzero(~died)[0]
    expected = fit_exact_deaths(*(np.delete(values, index) for values in (covariate, follow_up, died)))
    covariate[index] = code  # the rate is then zero, and the subject's likelihood 1
    fit = fit_exact_deaths(covariate, follow_up, died)
    assert fit.converged and not fit.boundary and not fit.unidentified
    assert_allclose(fit.parameters, expected.parameters, rtol=1e-3)
    assert_allclose(fit.profile(), expected.profile(), rtol=1e-3)
    assert any(f"value {code} of the covariate x" in notice for notice in fit.notices)
    assert not any("extreme" in notice for notice in expected.notices)


@pytest.mark.slow
@pytest.mark.optimized
def test_default_intervals_cover_where_rates_are_often_on_the_boundary():
    coverage = measure_coverage(150, gap=1.0, is_survey=False)["default"]
    assert coverage.mean() > 0.93
    assert coverage.min() > 0.95 - 3 * np.sqrt(0.95 * 0.05 / 150)


def test_a_profile_trace_needs_few_likelihood_evaluations(boundary_fit, monkeypatch):
    step_counts = []
    maximize = BlockedObjective.maximize

    def count_steps(*arguments, **options):
        state = maximize(*arguments, **options)
        step_counts.append(int(state.steps))
        return state

    monkeypatch.setattr(BlockedObjective, "maximize", count_steps)
    region = profile_traces.trace_region(boundary_fit.bound, boundary_fit.solution, 0.95, is_limited=True)
    assert sum(step_counts) < 40 * len(region.traces)


@pytest.mark.slow
def test_a_difference_with_an_unbounded_operand_has_an_infinite_limit():
    covariate, _, died = simulate_exact_deaths(0.0)
    is_exposed = covariate > 1.5
    # Every exposed subject is dead at its first visit, so any larger rate fits better.
    subjects = pd.DataFrame({"subject": range(300), "x": 1.0 * is_exposed})
    last = subjects.assign(time=4.0, state=np.where(died | is_exposed, "dead", "alive"))
    rows = pd.concat([subjects.assign(time=0.0, state="alive"), last]).sort_values(["subject", "time"])
    fit = jm.fit(rows, transitions="alive->dead", observation="panel", covariates="x")
    exposed, unexposed = (fit.intensity({"x": value})["alive", "dead"] for value in (1, 0))
    assert exposed.upper == np.inf
    assert (exposed - unexposed).upper == np.inf and (unexposed - exposed).lower == -np.inf
    # The exposed subjects' deviance is -2 n log(1 - exp(-4 rate)).
    expected = -np.log(-np.expm1(-CRITICAL_DEVIANCE / (2 * is_exposed.sum()))) / 4
    assert_allclose(exposed.lower, expected, rtol=0.02)
    assert 0 < (exposed - unexposed).lower < expected
