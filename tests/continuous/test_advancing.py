"""Covariates that advance with time, against ODE solutions and closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import quad, solve_ivp

import jaxmarkov as jm
from jaxmarkov.continuous.model import advancing, binding
from jaxmarkov.continuous.model.spec_parsing import parse_model_spec
from jaxmarkov.data import load_histories

TRANSITIONS = ["well->ill", "well->dead", "ill->well", "ill->dead"]
STATES = ["well", "ill", "dead"]
ORIGINS = [0, 0, 1, 1]
DESTINATIONS = [1, 2, 0, 2]


def build_generators(log_rates):
    generators = np.zeros((len(log_rates), 3, 3))
    generators[:, ORIGINS, DESTINATIONS] = np.exp(log_rates)
    return generators - generators.sum(axis=2)[..., None] * np.eye(3)


def simulate_illness_death(seed, subject_count, exact=False):
    """Return visits about 4 years apart (or every transition), from Bernoulli steps of 0.02 years."""
    rng = np.random.default_rng(seed)
    entry_age = rng.uniform(55, 75, subject_count)
    state = np.zeros(subject_count, int)
    frames = [pd.DataFrame({"subject": range(subject_count), "time": 0.0, "state": state})]
    phase = rng.integers(200, size=subject_count)
    for step in range(1, 751):
        log_rates = np.log([0.1, 0.02, 0.2, 0.1]) + np.outer(
            entry_age + step * 0.02 - 70, [0.05, 0.1, -0.04, 0.07]
        )
        probabilities = np.eye(3)[state] + 0.02 * build_generators(log_rates)[range(subject_count), state]
        previous = state
        state = (probabilities.cumsum(axis=1) < rng.random((subject_count, 1))).sum(axis=1)
        is_visit = (step == 750) if exact else (step % 200 == phase)
        observed = np.flatnonzero((previous < 2) & (is_visit | (state == 2) | (exact & (state != previous))))
        frames.append(pd.DataFrame({"subject": observed, "time": step * 0.02, "state": state[observed]}))
    table = pd.concat(frames).sort_values(["subject", "time"], ignore_index=True)
    return table.assign(
        age=entry_age[table["subject"]] + table["time"], state=np.array(STATES)[table["state"]]
    )


def compute_loglik(table, compute_log_rates, *, exact=False, breaks=(), misclassification=None):
    """Solve the forward equations for all intervals at once, restarting at each age in `breaks`."""
    is_first = (table["subject"].diff() != 0).to_numpy()
    rows = np.flatnonzero(~is_first)
    start = table["age"].to_numpy()[rows - 1]
    end = table["age"].to_numpy()[rows]
    matrices = np.tile(np.eye(3), (len(rows), 1, 1))
    for low, high in zip((-np.inf, *breaks), (*breaks, np.inf), strict=True):
        begin = start.clip(low, high)
        length = end.clip(low, high) - begin

        def compute_derivative(fraction, flat, begin=begin, length=length):
            generators = build_generators(
                compute_log_rates(begin + np.clip(fraction, 1e-12, 1 - 1e-12) * length)
            )
            generators = generators * np.eye(3) if exact else generators
            return (flat.reshape(-1, 3, 3) @ generators * length[:, None, None]).ravel()

        solution = solve_ivp(compute_derivative, (0, 1), matrices.ravel(), "DOP853", rtol=1e-11, atol=1e-13)
        matrices = solution.y[:, -1].reshape(-1, 3, 3)
    jumps = build_generators(compute_log_rates(end - 1e-10)) * (1 - np.eye(3))
    is_dead = (table["state"].to_numpy()[rows] == "dead")[:, None, None]
    matrices = iter(matrices @ (np.eye(3) + jumps if exact else np.where(is_dead, jumps, np.eye(3))))
    emissions = dict(
        zip(STATES, np.eye(3) if misclassification is None else misclassification.T, strict=True)
    )
    emissions["alive"] = emissions["well"] + emissions["ill"]
    loglik = 0.0
    for first, state in zip(is_first, table["state"], strict=True):
        if first:
            filtered = np.eye(3)[0]
        filtered = (filtered if first else filtered @ next(matrices)) * emissions[state]
        loglik += np.log(filtered.sum())
        filtered = filtered / filtered.sum()
    return loglik


def get_log_rate_function(estimate, columns):
    """Return the function from ages to log intensities, for design columns given as functions of age."""

    def compute_log_rates(age):
        design = {"": np.ones(len(age))} | {f":{name}": compute(age) for name, compute in columns.items()}
        by_transition = [
            sum(estimate.get(transition + suffix, 0) * values for suffix, values in design.items())
            for transition in TRANSITIONS
        ]
        return np.array(by_transition).T

    return compute_log_rates


def assert_is_exact_maximum(fit, table, columns, **keywords):
    """Assert that the exact likelihood's Newton step is below 0.01 standard errors, and its curvature."""
    estimate = fit.parameters["estimate"]

    def evaluate(step):
        return compute_loglik(table, get_log_rate_function(estimate + step, columns), **keywords)

    assert fit.converged
    max_loglik = evaluate(0)
    assert fit.loglik == pytest.approx(max_loglik, abs=1e-3)
    variances, axes = np.linalg.eigh(fit.covariance)
    steps = 0.01 * (axes * np.sqrt(variances.clip(0))).T[variances > 1e-12]
    above, below = np.array([[evaluate(step), evaluate(-step)] for step in steps]).T
    assert np.linalg.norm(above - below) / 0.02 < 0.01
    np.testing.assert_allclose((2 * max_loglik - above - below) / 0.01**2, 1, atol=2e-3)


def fit_model(table, **keywords):
    return jm.fit(table, transitions=TRANSITIONS, states=STATES, **{"exact_entry": "dead", **keywords})


@pytest.fixture(scope="module")
def visits():
    return simulate_illness_death(0, 300)


@pytest.fixture(scope="module")
def age_fit(visits):
    return fit_model(visits, covariates="age")


@pytest.mark.slow
def test_fit_maximises_exactly_integrated_likelihood(visits, age_fit):
    assert_is_exact_maximum(age_fit, visits, {"age": lambda age: age})


@pytest.mark.slow
@pytest.mark.optimized
def test_time_unit_baseline_column_and_time_column_give_the_same_fit(visits, age_fit):
    expected = age_fit.parameters["estimate"].to_numpy()
    baseline = visits.assign(age=visits["age"] - visits["time"])
    for fit in (
        fit_model(baseline, covariates="age", advance="age"),
        fit_model(visits, covariates="age", time="age"),
    ):
        np.testing.assert_allclose(fit.parameters["estimate"], expected, atol=1e-4)
    days = fit_model(visits.assign(time=visits["time"] * 365.25), covariates="age")
    np.testing.assert_allclose(days.parameters["estimate"][4:], expected[4:], atol=1e-6)
    np.testing.assert_allclose(
        days.transition_matrix(3652.5, {"age": 60}).estimate,
        age_fit.transition_matrix(10, {"age": 60}).estimate,
        atol=1e-6,
    )


@pytest.mark.slow
@pytest.mark.optimized
def test_predictions_match_ode_solution(visits, age_fit):
    compute_log_rates = get_log_rate_function(age_fit.parameters["estimate"], {"age": lambda age: age})
    mean_age = visits["age"][visits["subject"].diff(-1) == 0].mean()

    def compute_derivative(time, values):
        return np.append(
            values[:3] @ build_generators(compute_log_rates(np.array([mean_age + time])))[0], values[:2]
        )

    solution = solve_ivp(compute_derivative, (0, 70), np.eye(5)[0], "LSODA", [10, 70], rtol=1e-10, atol=1e-12)
    np.testing.assert_allclose(
        age_fit.transition_matrix(10).estimate.loc["well"], solution.y[:3, 0], rtol=1e-4
    )
    expected = solution.y[3:, 1]
    np.testing.assert_allclose(age_fit.length_of_stay().estimate.loc["well"][:2], expected, rtol=1e-4)
    assert age_fit.first_passage("dead").estimate["well"] == pytest.approx(expected.sum(), rel=1e-4)
    assert age_fit.first_passage("dead", t=1e4).estimate["well"] == pytest.approx(expected.sum(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.optimized
def test_saved_fit_preserves_integration_steps(age_fit, tmp_path):
    age_fit.save(tmp_path / "fit.jmfit")
    pd.testing.assert_frame_equal(jm.load(tmp_path / "fit.jmfit").simulate(1), age_fit.simulate(1))


@pytest.mark.slow
@pytest.mark.optimized
def test_exact_times_with_threshold_and_kink():
    table = simulate_illness_death(1, 300, exact=True)
    columns = {"I(age > 72.5)": lambda age: age > 72.5, "maximum(age, 65)": lambda age: np.maximum(age, 65)}
    fit = fit_model(table, covariates=" + ".join(columns), observation="exact", exact_entry=None)
    assert_is_exact_maximum(fit, table, columns, exact=True, breaks=(65, 72.5))


@pytest.mark.slow
@pytest.mark.optimized
def test_misclassification_censoring_and_breaks(visits):
    is_censored = (visits.index % 7 == 0) & (visits["state"] != "dead") & (visits["time"] > 0)
    table = visits.assign(state=visits["state"].mask(is_censored, "alive"))
    fit = fit_model(
        table,
        covariates="age",
        breaks={"age": [75]},
        censored={"alive": ["well", "ill"]},
        misclassification="well->ill",
        initial={"well": 1},
        fixed={"misclassify well->ill": np.log(1 / 19)},
    )
    misclassification = np.array([[0.95, 0.05, 0], [0, 1, 0], [0, 0, 1]])
    columns = {"age": lambda age: age, "age[75]": lambda age: age >= 75}
    assert_is_exact_maximum(fit, table, columns, breaks=(75,), misclassification=misclassification)


@pytest.mark.slow
@pytest.mark.optimized
def test_spline_and_factor_of_age_predict_to_unlimited_horizon():
    table = simulate_gompertz(0, 300, 5)
    for formula in ("bs(age, df=3)", "C(floor(age / 20))"):
        fit = jm.fit(table, covariates=formula, exact_entry="dead")
        result = fit.first_passage("dead", {"age": 62})
        assert 10 < result.estimate["alive"] < 30
        assert any("keeps its last value" in notice for notice in result.notices)
        with pytest.raises(jm.InputError, match=r"bounds|Its levels"):
            fit.first_passage("dead", {"age": 130})


def simulate_gompertz(seed, subject_count, interval):
    """Return visits over 20 years from age 60 to 80, with hazard 0.01 exp(0.1 (age - 60))."""
    rng = np.random.default_rng(seed)
    entry_age = rng.uniform(60, 80, subject_count)
    death = 10 * np.log1p(rng.exponential(size=subject_count) * 10 / np.exp(0.1 * (entry_age - 60)))
    times = np.arange(0, 20.01, interval)
    subject, visit = np.nonzero(times < death[:, None])
    dead = np.flatnonzero(death < 20)
    alive = pd.DataFrame({"subject": subject, "time": times[visit], "state": "alive"})
    table = pd.concat([alive, pd.DataFrame({"subject": dead, "time": death[dead], "state": "dead"})])
    table = table.sort_values(["subject", "time"], ignore_index=True)
    return table.assign(age=entry_age[table["subject"]] + table["time"])


@pytest.mark.slow
@pytest.mark.optimized
def test_gompertz_life_expectancy_and_parametric_bootstrap():
    expected = quad(lambda time: np.exp(-0.1 * np.expm1(0.1 * time)), 0, 100)[0]
    fit = jm.fit(simulate_gompertz(0, 2000, 5), covariates="age", exact_entry="dead")
    result = fit.first_passage("dead", {"age": 60})
    assert result.estimate["alive"] == pytest.approx(expected, abs=3 * result.se["alive"])
    refits = fit.bootstrap(30, parametric=True).estimates
    bias = (refits.mean() - fit.parameters["estimate"]) / fit.parameters["se"]
    assert bias.abs().max() < 3 / 30**0.5
    refit = jm.fit(fit.simulate(0), covariates="age", exact_entry="dead")
    assert refit.bound.rates_of_advance == {"age": pytest.approx(1)}


def test_detection_of_advancing_columns():
    rng = np.random.default_rng(0)
    for gap in (0.3, 1, 5):
        time = np.cumsum(rng.uniform(0.5, 1.5, (200, 5)) * gap, axis=1)
        age = rng.uniform(50, 80, (200, 1)) + time
        subject = np.repeat(np.arange(200), 5)
        table = pd.DataFrame({"subject": subject, "time": time.ravel() * 365.25, "state": 1})
        histories = load_histories(table, subject="subject", time="time", state="state")
        repeated_last = np.column_stack([age[:, :-1], age[:, -2]])
        mistyped = age + 10 * (rng.random(age.shape) < 0.003)
        per_year = [(age, 1), (np.floor(age), 1), (age.round(1), 1), (np.round(age * 12), 12)]
        for values, rate in (*per_year, ((age - 65) / 8.7, 1 / 8.7), (repeated_last, 1), (mistyped, 1)):
            assert advancing.detect_rate(histories, values.ravel()) == pytest.approx(rate / 365.25, rel=2e-3)
        events = rng.poisson(0.4, age.shape).cumsum(axis=1)
        for values in (
            age - time,
            events,
            events > 0,
            events + np.floor(age - time),
            age + rng.normal(size=age.shape),
        ):
            assert advancing.detect_rate(histories, 1.0 * values.ravel()) is None


def test_advance_false_holds_covariates_constant(visits):
    histories = load_histories(visits, subject="subject", time="time", state="state", columns=["age"])
    bound = binding.bind_model(parse_model_spec({"covariates": "age", "advance": False}), histories)
    starts = visits[visits["subject"].diff(-1) == 0]
    np.testing.assert_array_equal(bound.segments.design[1, bound.segments.pattern], starts["age"])


def test_ambiguous_advance_raises_input_error(visits):
    baseline = visits.assign(age=visits["age"] - visits["time"], time=visits["time"] * 365.25)
    with pytest.raises(jm.InputError, match="units appear to differ"):
        fit_model(baseline, covariates="age", advance="age")
    with pytest.raises(jm.InputError, match="advance=False"):
        fit_model(visits, covariates="age", method="partition")
