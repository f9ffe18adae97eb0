"""Contrasts of predictions, against SciPy's matrix exponential and finite differences."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest
from scipy.integrate import quad_vec
from scipy.linalg import expm, sqrtm

import jaxmarkov as jm
from jaxmarkov import InputError
from jaxmarkov.results.estimate import Estimate

Z = 1.959963984540054
UTILITIES = {"a": 0.9, "b": 0.5}


def compute_delta_method(fit, function):
    """Return `function` of the named parameters and its standard error, by central differences."""
    estimate = fit.parameters["estimate"]
    steps = 1e-5 * np.eye(len(estimate))
    gradient = np.array([function(estimate + step) - function(estimate - step) for step in steps]) / 2e-5
    return function(estimate), np.sqrt(gradient @ fit.covariance.to_numpy() @ gradient)


def compute_qalys(generator, start, end, discount):
    durations, _ = quad_vec(
        lambda u: np.exp(-discount * u) * expm(u * generator)[0], start, end, epsabs=1e-12
    )
    return durations @ [0.9, 0.5, 0]


def predict_arms(method, *arguments, **options):
    return [method(*arguments, assign={"x": x}, **options) for x in (1, 0)]


def assert_same_bounds(actual, expected):
    for name in ("estimate", "se", "lower", "upper"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name), rtol=1e-8, atol=1e-12)


def test_survival_difference_and_ratio_match_delta_method(by_x, table, oracle):
    initial = table.groupby("subject")["state"].first().value_counts(normalize=True)[["a", "b"]].to_numpy()

    def compute_survival(values, x):
        return initial @ (1 - expm(5 * oracle(values).q({"x": x}))[:2, 2])

    treated, control = predict_arms(by_x.survival, 5, at="population", interval="delta")
    value, se = compute_delta_method(by_x, lambda v: compute_survival(v, 1) - compute_survival(v, 0))
    difference = treated - control
    assert (difference.estimate, difference.se) == pytest.approx((value, se), rel=1e-6)
    limits = np.tanh(np.arctanh(value) + np.array([-Z, Z]) * se / (1 - value**2))
    assert (difference.lower, difference.upper) == pytest.approx(limits, rel=1e-6)
    value, se = compute_delta_method(by_x, lambda v: np.log(compute_survival(v, 1) / compute_survival(v, 0)))
    ratio = treated / control
    assert (ratio.lower, ratio.upper) == pytest.approx(np.exp([value - Z * se, value + Z * se]), rel=1e-6)
    assert (1 - ratio).lower == pytest.approx(1 - ratio.upper)
    assert (np.float64(100) * difference).upper == pytest.approx(100 * difference.upper)
    assert (-difference).lower == pytest.approx(-difference.upper)
    assert (treated - treated).se == 0
    assert difference.title.endswith(": difference")
    assert difference.to_dict().keys() == {"estimate", "lower", "upper", "se", "title", "level", "notices"}


@pytest.mark.parametrize("since", [0, 2])
def test_qaly_difference_matches_quadrature(by_x, oracle, since):
    def compute_difference(values):
        treated, control = (compute_qalys(oracle(values).q({"x": x}), since, 5, 0.03) for x in (1, 0))
        return treated - control

    treated, control = predict_arms(
        by_x.length_of_stay, 5, initial="a", rewards=UTILITIES, discount=0.03, since=since
    )
    difference = treated - control
    expected = compute_delta_method(by_x, compute_difference)
    assert (difference.estimate, difference.se) == pytest.approx(expected, rel=1e-6)


def test_intensity_ratio_is_hazard_ratio_for_stated_change(by_z):
    ratio = by_z.intensity({"z": 11}, interval="delta") / by_z.intensity({"z": 1}, interval="delta")
    expected = by_z.hazard_ratios(interval="delta").loc["a->b:z", ["estimate", "lower", "upper"]] ** 10
    element = ratio["a", "b"]
    assert (element.estimate, element.lower, element.upper) == pytest.approx(list(expected), rel=1e-8)
    assert np.isnan(ratio.upper.loc["d"]).all()
    assert any("0 / 0" in notice for notice in ratio.notices)
    assert ratio.lower.loc["a", "a"] > 0


@pytest.mark.slow
def test_assign_standardises_over_other_covariates(everything):
    table, _, fit = everything
    entries = table.groupby("subject").first()
    by_row = fit.intensity(entries.assign(x=1), interval="delta")[:, "b", "d"].estimate
    actual = fit.intensity("population", assign={"x": 1}, interval="delta")["b", "d"]
    assert actual.estimate == pytest.approx(np.average(by_row, weights=entries["w"][by_row.index]))
    errors = fit.misclassification(interval="delta")
    assert_same_bounds(1 - errors["a", "a"], errors["a", "b"])


def test_indexing_sums_and_broadcasting(by_x):
    occupancy = by_x.occupancy([1, 5], {"x": [0, 1]})
    survival = by_x.survival([1, 5], {"x": [0, 1]})
    assert_same_bounds(occupancy[..., ["a", "b"]].sum("state"), survival)
    assert_same_bounds(occupancy[:, :, "a"] + occupancy[:, :, "b"], survival)
    assert_same_bounds(survival[1, 5], by_x.survival(5, assign={"x": 1}))
    assert_same_bounds(survival[1, 5], by_x.survival(5, 0, assign={"x": 1}))
    assert occupancy[0, 1].sum().estimate == pytest.approx(1)
    conditional = occupancy / survival
    assert_same_bounds(conditional[1, 5, "b"], occupancy[1, 5, "b"] / survival[1, 5])
    assert_same_bounds(pickle.loads(pickle.dumps(survival)), survival)
    assert_same_bounds(copy.deepcopy(survival)[1], survival[1])


def test_covariate_path_multiplies_transition_matrices(by_x, oracle):
    def compute_probability(values):
        generators = [oracle(values).q({"x": x}) for x in (1, 0.5, 0)]
        return (expm(generators[0]) @ expm(2 * generators[1]) @ expm(2 * generators[2]))[0, 2]

    path = {"x": {0: 1, 3: 0, 1: 0.5, 9: 1}}
    actual = by_x.transition_matrix(5, assign=path)["a", "d"]
    expected = compute_delta_method(by_x, compute_probability)
    assert (actual.estimate, actual.se) == pytest.approx(expected, rel=1e-6)
    first, second = (-oracle(by_x.parameters).q({"x": x})[0, 0] for x in (1, 0))
    sojourn = by_x.sojourn(assign={"x": {0: 1, 2: 0}})["a"]
    assert sojourn.estimate == pytest.approx(-np.expm1(-2 * first) / first + np.exp(-2 * first) / second)


@pytest.mark.parametrize("method", ["simulation", pytest.param("bootstrap", marks=pytest.mark.slow)])
def test_contrast_takes_percentiles_of_joint_draws(by_x, oracle, method):
    if method == "bootstrap":
        refits = by_x.bootstrap(40)
        parameters = refits.estimates.dropna().to_numpy()
        treated, control = predict_arms(refits.survival, 5, initial="a")
    else:
        se = by_x.parameters["se"].to_numpy()
        root = sqrtm(by_x.covariance.to_numpy() / np.outer(se, se))
        normal = np.random.default_rng(3).standard_normal((40, len(se)))
        parameters = by_x.parameters["estimate"].to_numpy() + normal @ root * se
        treated, control = predict_arms(by_x.survival, 5, initial="a", interval=method, draws=40, seed=3)
    models = [oracle(dict(zip(by_x.parameters.index, row, strict=True))) for row in parameters]
    expected = [(expm(5 * model.q({"x": 0})) - expm(5 * model.q({"x": 1})))[0, 2] for model in models]
    difference = treated - control
    np.testing.assert_allclose(difference.draws, expected, atol=1e-9)
    assert (difference.lower, difference.upper) == pytest.approx(np.quantile(expected, [0.025, 0.975]))


@pytest.mark.slow
@pytest.mark.parametrize("seed", [6, 7, 18, 19])
def test_ratio_of_weak_fit_has_profile_limits_of_hazard_ratio(cohort, fitted, seed):
    fit = fitted(cohort(seed, subject_count=40), covariates="x")
    expected = fit.hazard_ratios()
    assert not expected.equals(fit.hazard_ratios(interval="delta"))
    treated, control = predict_arms(fit.intensity)
    ratio = treated / control
    for origin, destination in ["ab", "ad", "ba", "bd"]:
        actual = ratio[origin, destination]
        limits = expected.loc[f"{origin}->{destination}:x", ["lower", "upper"]]
        assert (actual.lower, actual.upper) == pytest.approx(list(limits), rel=1e-4)


@pytest.mark.parametrize(
    ("compute", "message"),
    [
        (lambda fit: fit.survival(5) - fit.survival(5, interval="delta"), "methods: auto and delta"),
        (lambda fit: fit.survival(5) - fit.survival(5, level=0.9), "different levels"),
        (
            lambda fit: (
                fit.survival(5, interval="simulation", draws=40)
                - fit.survival(5, interval="simulation", draws=40, seed=1)
            ),
            "different draws",
        ),
        (lambda fit: fit.survival([1, 5]) - fit.survival([1, 4]), "axis `time`"),
        (lambda fit: fit.survival(5) - fit.kaplan_meier(), "got Estimate"),
        (lambda fit: fit.survival(5) / 0, "divide"),
        (lambda fit: fit.survival(5) * np.nan, "number"),
        (lambda fit: fit.survival(5).draws, "no draws"),
        (lambda fit: fit.survival(5)["a"], "axes are: none"),
        (lambda fit: fit.occupancy(5)["q"], "axis `state`"),
        (lambda fit: fit.occupancy(5)[1:], "by a label"),
        (lambda fit: fit.occupancy(5).sum("time"), "axis"),
        (lambda fit: fit.survival(5, assign={"y": 1}), "covariate in `assign`"),
        (lambda fit: fit.survival(5, assign={"x": [0, 1]}), "one value of x"),
        (lambda fit: fit.survival(5, assign={"x": {1: 0}}), "start at time 0"),
        (lambda fit: fit.survival(5, assign="x"), "must map covariates"),
        (lambda fit: fit.length_of_stay(5, since=6), "`since` must lie"),
        (lambda fit: fit.prevalence(assign={"x": 1}), "no `assign`"),
    ],
)
def test_invalid_contrast_raises_input_error(by_x, compute, message):
    with pytest.raises(InputError, match=message):
        compute(by_x)


def test_predictions_of_different_fits_are_refused(by_x, by_z):
    with pytest.raises(InputError, match="different fits"):
        by_x.survival(5) - by_z.survival(5)


def test_ratio_reports_denominator_interval_that_includes_zero(by_x):
    survival = by_x.survival(5)
    ratio = survival / (survival - (survival.estimate + 0.001))
    assert any("includes zero" in notice for notice in ratio.notices)


def test_simulation_draws_do_not_depend_on_covariance_factor(by_x):
    factor = by_x.solution.covariance_factor
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(factor.shape[1],) * 2))
    rotated = dataclasses.replace(by_x, solution=by_x.solution._replace(covariance_factor=factor @ rotation))
    actual, expected = (fit.survival(5, interval="simulation", draws=40).draws for fit in (rotated, by_x))
    np.testing.assert_allclose(actual, expected, rtol=1e-10)


@pytest.mark.slow
@pytest.mark.optimized
def test_contrast_intervals_have_nominal_coverage(cohort, fitted, oracle):
    truth = {"a->b": -1.0, "a->d": -2.0, "b->a": -1.0, "b->d": -1.0, "a->b:x": -0.5, "b->d:x": -0.4}
    generators = [oracle(truth).q({"x": x}) for x in (1, 0)]
    survival = [1 - expm(5 * generator)[0, 2] for generator in generators]
    qalys = [compute_qalys(generator, 0, 5, 0.03) for generator in generators]
    true_values = [survival[0] - survival[1], survival[0] / survival[1], qalys[0] - qalys[1]]
    replicate_count = 300
    covered_counts = np.zeros(len(true_values))
    for seed in range(replicate_count):
        fit = fitted(cohort(1000 + seed, truth=truth), covariates={"a->b": "x", "b->d": "x"})
        treated, control = predict_arms(fit.survival, 5, initial="a")
        totals = predict_arms(fit.length_of_stay, 5, initial="a", rewards=UTILITIES, discount=0.03)
        contrasts = [treated - control, treated / control, totals[0] - totals[1]]
        covered_counts += [
            contrast.lower <= value <= contrast.upper
            for contrast, value in zip(contrasts, true_values, strict=True)
        ]
    coverage = covered_counts / replicate_count
    print("coverage", coverage)
    np.testing.assert_allclose(coverage, 0.95, atol=3 * np.sqrt(0.95 * 0.05 / replicate_count))


def test_pickled_prediction_omits_the_fitted_rows():
    table = {"id": ["patient-0417"] * 2 + ["b"] * 2, "years": [0, 3, 0, 1], "state": [1, 2, 1, 1]}
    prediction = jm.fit(table, subject="id", time="years", state="state", exact_entry=2).survival(
        1, interval="delta"
    )
    content = pickle.dumps(prediction)
    assert b"patient-0417" not in content
    assert type(pickle.loads(content)) is Estimate
    assert pickle.loads(content).to_dict() == prediction.to_dict()
    assert (copy.deepcopy(prediction) - copy.copy(prediction)).se == 0
