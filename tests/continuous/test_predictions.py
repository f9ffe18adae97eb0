import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.integrate import quad_vec, solve_ivp
from scipy.linalg import expm


def test_hazard_ratios(by_x):
    ratios = by_x.hazard_ratios(level=0.9)
    logs = by_x.parameters.iloc[4:]
    assert_allclose(ratios["upper"], np.exp(logs["estimate"] + stats.norm.ppf(0.95) * logs["se"]))
    assert_allclose(ratios["p"], 2 * stats.norm.sf((logs["estimate"] / logs["se"]).abs()))


def test_values_of_one_generator(by_x, oracle):
    q = oracle(by_x.parameters).q({"x": 1})
    at = {"x": 1}
    jumps = q - np.diag(np.diag(q))
    fundamental = np.linalg.inv(-q[:2, :2])
    durations = quad_vec(lambda u: np.exp(-0.03 * u) * expm(u * q), 0, 5)[0]
    assert_allclose(by_x.intensity(at).estimate, q)
    assert_allclose(by_x.sojourn(at).estimate, -1 / np.diag(q)[:2])
    assert_allclose(by_x.next_state(at).estimate[:2], jumps[:2] / -np.diag(q)[:2, None])
    assert_allclose(by_x.length_of_stay(5, at, discount=0.03).estimate, durations)
    assert_allclose(by_x.length_of_stay(at=at).estimate.iloc[:2], np.c_[fundamental, [np.inf] * 2])
    assert_allclose(by_x.visits(5, at, discount=0.03).estimate, durations @ jumps)
    assert_allclose(by_x.first_passage("d", at).estimate, [*fundamental.sum(axis=1), 0])
    assert list(by_x.first_passage("b", at).estimate) == [np.inf, 0, np.inf]
    passage_probability = q[0, 1] / -q[0, 0] * (1 - np.exp(5 * q[0, 0]))
    assert by_x.passage_probability(5, at).estimate.loc["a", "b"] == pytest.approx(passage_probability)
    value = by_x.length_of_stay(5, at, initial={"a": 3, "b": 1}, discount=0.03, rewards={"a": 1, "b": -0.2})
    assert value.estimate == pytest.approx([0.75, 0.25, 0] @ durations @ [1, -0.2, 0])
    assert value.lower < value.estimate < value.upper


def test_many_times_and_a_table_of_subjects(by_x, oracle):
    subjects = pd.DataFrame({"x": [1, 0, 1], "other": "ignored"}, pd.Index(["p", "q", "r"], name="name"))
    actual = by_x.transition_matrix([4, 0, 0.5], subjects)
    for name, x in subjects["x"].items():
        for time in (4, 0, 0.5):
            assert_allclose(
                actual.estimate.sort_index().loc[name, time], expm(time * oracle(by_x.parameters).q({"x": x}))
            )
    assert list(actual.to_frame()) == ["name", "time", "from", "to", "estimate", "se", "lower", "upper"]
    average = by_x.transition_matrix(4, subjects, average=True).estimate
    assert_allclose(average, actual.estimate.xs(4, level="time").groupby("from").mean())


def test_omitted_covariates_default_to_their_means(by_x, table):
    mean = table.loc[table["subject"] == table["subject"].shift(-1), "x"].mean()
    assert_allclose(by_x.intensity().estimate, by_x.intensity({"x": mean}).estimate)
    assert "means" in by_x.intensity().notices[0]
    assert not by_x.intensity(0).notices
    assert by_x.intensity(table.iloc[0]).estimate.equals(by_x.intensity({"x": table["x"][0]}).estimate)


def test_prediction_is_nan_above_max_rate_time(by_x):
    actual = by_x.transition_matrix(1, {"x": 1e4})
    assert actual.estimate.isna().to_numpy().all() and "too large" in actual.notices[0]


def test_population_average_uses_each_subjects_entry_state(by_x, table, oracle):
    truth = oracle(by_x.parameters)
    entry = table.drop_duplicates("subject").to_dict("records")
    probabilities = np.mean([truth.matrix(row, 3)["ab".index(row["state"])] for row in entry], axis=0)
    assert_allclose(by_x.occupancy(3, "population").estimate, probabilities)
    assert by_x.survival(3, "population").estimate == pytest.approx(1 - probabilities[2])


def test_the_delta_method_works_on_the_logit_scale(by_x, oracle):
    def compute_probabilities(values):
        return oracle(values).matrix({"x": 1}, 2)[:2].ravel()

    estimate = by_x.parameters["estimate"]
    actual = by_x.transition_matrix(2, {"x": 1}).to_frame()[:6]
    jacobian = (
        np.array(
            [
                compute_probabilities(estimate + step) - compute_probabilities(estimate - step)
                for step in 1e-5 * np.eye(8)
            ]
        )
        / 2e-5
    )
    p = compute_probabilities(estimate)
    se = np.sqrt(np.diag(jacobian.T @ by_x.covariance.to_numpy() @ jacobian))
    assert_allclose(actual["se"], se, rtol=1e-6)
    lower = stats.logistic.cdf(stats.logistic.ppf(p) - stats.norm.ppf(0.975) * se / (p * (1 - p)))
    assert_allclose(actual["lower"], lower, rtol=1e-6)


@pytest.mark.parametrize(
    ("interval", "draws"),
    [("simulation", 2000), pytest.param("bootstrap", 300, marks=[pytest.mark.slow, pytest.mark.optimized])],
)
def test_percentile_intervals_agree_with_the_delta_method(plain, interval, draws):
    delta = plain.sojourn()
    percentile = plain.sojourn(interval=interval, draws=draws, seed=1)
    assert_allclose(percentile.estimate, delta.estimate)
    # A 2.5% quantile of n draws has a Monte Carlo error of 2.7 / √n standard errors.
    for end in "lower", "upper":
        assert (abs(getattr(percentile, end) - getattr(delta, end)) < 4 * 2.7 / draws**0.5 * delta.se).all()


def test_predictions_follow_the_periods(periods, oracle):
    truth = oracle(periods.parameters, breaks=[2])
    assert_allclose(periods.transition_matrix(3, start=0.5).estimate, truth.matrix({"time": 0.5}, 3))
    assert_allclose(periods.intensity(start=2).estimate, truth.q({"time": 2}))
    assert "one period only" in periods.intensity().notices[0]
    early = quad_vec(lambda u: truth.matrix({}, u), 0, 2)[0][:2, :2]
    later = truth.matrix({}, 2)[:2, :2] @ np.linalg.inv(-truth.q({"time": 2})[:2, :2])
    assert_allclose(periods.length_of_stay().estimate.iloc[:2, :2], early + later)


@pytest.mark.parametrize(("entry_time", "expected"), [(0.0, 0.0), (0.05, 0.0), (50.0, 50.0)])
def test_default_start_is_zero_unless_entry_is_late(fitted, table, entry_time, expected):
    assert fitted(table.assign(time=table["time"] + entry_time)).default_start == expected


def test_age_band_crossing_depends_on_the_initial_age(fitted, table, oracle):
    fit = fitted(table, breaks={"age": [62]})
    truth = oracle(fit.parameters, breaks={"age": [62]})
    actual = fit.transition_matrix(5, {"age": [50, 60, 70]}).estimate
    for row, age in enumerate([50, 60, 70]):
        assert_allclose(actual.loc[row], truth.matrix({"age": age}, 5))


def test_an_advancing_covariate_solves_the_forward_equation(fitted, table, oracle):
    fit = fitted(table, covariates="age", advance=False)
    truth = oracle(fit.parameters)
    path = solve_ivp(lambda u, p: p @ truth.q({"age": 55 + u}), (0, 8), [1, 0, 0], rtol=1e-10, atol=1e-12)
    assert_allclose(fit.occupancy(8, {"age": 55}, initial="a", advance="age").estimate, path.y[:, -1], 1e-5)


def test_prevalence(plain, table):
    actual = plain.prevalence([0, 1, 4])
    times = [0, 1, 4]
    ends = table.groupby("subject")["time"].max()
    for time in times:
        latest = table[table["time"] <= time].groupby("subject")["state"].last()
        counts = latest[(ends >= time) | (latest == "d")].value_counts().reindex(plain.states, fill_value=0)
        assert_allclose(actual.observed.loc[time], counts)
        assert actual.expected.loc[time].sum() == pytest.approx(counts.sum())
    assert (actual.lower.loc[1] < actual.expected.loc[1]).all()


def test_kaplan_meier_agrees_with_scipy(plain, table):
    last = table.groupby("subject").last()
    curve = plain.kaplan_meier()
    survival = stats.ecdf(stats.CensoredData.right_censored(last["time"], last["state"] != "d")).sf
    times = curve.estimate.index[1:]
    assert_allclose(curve.estimate[times], survival.evaluate(times))
    assert_allclose(curve.lower[times], survival.confidence_interval(method="log-log").low.evaluate(times))


def test_the_summary_labels_its_numbers(everything):
    fit = everything[2]
    text = fit.summary()
    assert max(map(len, text.splitlines())) <= 80
    assert "not probabilities" in text and text.count("at their means") == 1
    assert "a-&gt;b" in fit._repr_html_()
    assert fit.to_dict()["parameters"]["a->b"]["se"] == fit.parameters.loc["a->b", "se"]
