"""Standard errors, tests and refits, and boundary or unidentified parameters."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxmarkov as jm
from jaxmarkov.continuous.bootstrap import Bootstrap
from jaxmarkov.continuous.estimation import resampling
from jaxmarkov.continuous.estimation.reweighting import build_resampler
from jaxmarkov.core.status import Status


@pytest.mark.parametrize("cluster", [None, "site"])
def test_robust_covariance_matches_numerical_sandwich(fitted, table, oracle, cluster):
    naive = fitted(table, weights="w", weight_type="frequency")
    estimate = naive.parameters["estimate"]
    inverse_information = naive.covariance.to_numpy()
    perturbed_logliks = [
        [oracle(estimate + step, weights="w").by_subject(table) for step in size * np.eye(4)]
        for size in (1e-5, -1e-5)
    ]
    scores = pd.DataFrame(np.subtract(*perturbed_logliks).T / 2e-5)
    scores = scores.groupby(scores.index % (25 if cluster else 250)).sum().to_numpy()
    fit = fitted(table, weights="w", robust=True, cluster=cluster)
    assert_allclose(fit.covariance, inverse_information @ scores.T @ scores @ inverse_information, atol=1e-8)


@pytest.mark.slow
@pytest.mark.optimized
def test_robust_errors_ignore_the_scale_of_weights(everything, fitted):
    table, options, _ = everything
    unscaled, other = (fitted(table.assign(w=table["w"] * k), robust=True, **options) for k in (1, 1e-4))
    assert_allclose(unscaled.parameters, other.parameters, atol=1e-4)


def test_profile_limits_have_critical_deviance(plain, table, oracle):
    limits = plain.profile(["a->d"], level=0.9).loc["a->d"]
    others = plain.parameters["estimate"].drop("a->d")
    covariance = plain.covariance
    inverse = np.linalg.inv(np.linalg.inv(covariance)[[0, 2, 3]][:, [0, 2, 3]])
    for value in limits["lower"], limits["upper"]:

        def compute_loss(x, value=value):
            return -oracle({**dict(zip(others.index, x, strict=True)), "a->d": value}).by_subject(table).sum()

        optimum = optimize.minimize(
            compute_loss, others, options={"hess_inv0": (inverse + inverse.T) / 2, "gtol": 0.02}
        )
        assert 2 * (plain.loglik + optimum.fun) == pytest.approx(stats.chi2.ppf(0.9, 1), abs=1e-3)


def test_likelihood_ratio(plain, by_x, by_z, everything, fitted, table):
    test = plain.likelihood_ratio(by_x)
    assert (test.statistic, test.df) == (2 * (by_x.loglik - plain.loglik), 4)
    assert test.p == pytest.approx(stats.chi2.sf(test.statistic, 4))
    assert by_x.likelihood_ratio(plain) == test
    with pytest.raises(jm.InputError, match="special case"):
        by_x.likelihood_ratio(by_z)
    for other in fitted(table[table["subject"] > 3]), everything[2]:
        with pytest.raises(jm.InputError, match="same rows"):
            by_x.likelihood_ratio(other)


def test_a_refit_equals_a_fit_to_independent_copies(plain, fitted, table):
    refits = plain.bootstrap(3, seed=5)
    *_, multiplicities = build_resampler(plain.bound, seed=5).iterate_multiplicities(3)
    sampled_subjects = np.repeat(np.arange(250), multiplicities[:250].astype(int))
    copies = pd.concat(
        table[table["subject"] == old].assign(subject=new) for new, old in enumerate(sampled_subjects)
    )
    assert_allclose(refits.estimates.loc[2], fitted(copies).parameters["estimate"], atol=1e-3)
    assert_allclose(plain.bootstrap(4, seed=5).estimates[:3], refits.estimates)


@pytest.mark.parametrize(
    "parametric", [False, pytest.param(True, marks=[pytest.mark.slow, pytest.mark.optimized])]
)
def test_bootstrap_standard_errors_match_wald(plain, parametric):
    refits = plain.bootstrap(200, seed=1, parametric=parametric)
    se = plain.parameters["se"]
    assert refits.failed == 0
    assert_allclose(refits.parameters["se"], se, rtol=4 / 400**0.5)
    assert (abs(refits.estimates.mean() - plain.parameters["estimate"]) < 4 * se / 200**0.5).all()
    assert_allclose(refits.parameters["upper"], refits.estimates.quantile(0.975))
    assert_allclose(plain.sojourn(interval=refits).lower, refits.sojourn().lower)


def test_failed_refits_are_counted_and_excluded(plain):
    refits = plain.bootstrap(5).refits
    refits.status[0] = Status.STALLED
    refits.coefficients[0] = 99
    with_failure = Bootstrap(plain.bound, plain.solution, refits)
    assert with_failure.failed == 1 and "1 stalled" in repr(with_failure)
    assert with_failure.estimates.loc[0].isna().all() and (with_failure.parameters["upper"] < 0).all()


def test_refits_without_a_rare_transition_produce_a_notice(cohort, fitted, plain):
    table = cohort(5, truth={"a->b": -1.0, "a->d": -2.3, "b->a": -50, "b->d": -1.3})
    rare_transition = pd.DataFrame({"subject": 250, "time": [0, 1], "state": ["b", "a"]})
    assert "boundary for b->a." in fitted(pd.concat([table, rare_transition])).bootstrap(20).notices[0]
    assert not plain.bootstrap(20).notices


@pytest.mark.slow
@pytest.mark.optimized
def test_goodness_of_fit_rejects_only_the_wrong_model(plain, fitted, table):
    test = plain.goodness_of_fit(39)
    assert test.p > 0.05
    assert test.table["observed"].sum() == len(table) - 250
    assert fitted(table.assign(time=table["time"] ** 2)).goodness_of_fit(39).p == 1 / 40


def test_simulation_keeps_the_schedule(by_x, table):
    new = by_x.simulate(seed=1)
    visits = new[new["state"] != "d"].merge(table, on=["subject", "time"], how="left")
    is_imputed = visits["x_y"].isna()
    assert (visits["x_x"] == visits["x_y"])[~is_imputed].all()
    # Only a subject who died in the data has imputed visits. They follow the last observed visit.
    last_visits = (
        table[table["state"] != "d"].groupby("subject").last().loc[visits.loc[is_imputed, "subject"]]
    )
    dead_subjects = table.loc[table["state"] == "d", "subject"]
    assert last_visits.index.isin(dead_subjects).all()
    assert (visits.loc[is_imputed, "time"].to_numpy() > last_visits["time"]).all()
    assert (visits.loc[is_imputed, "x_x"].to_numpy() == last_visits["x"]).all()
    assert list(new.drop_duplicates("subject")["state"]) == list(table.drop_duplicates("subject")["state"])
    end_times = table.groupby("subject")["time"].max()
    end_times.loc[dead_subjects] = table["time"].max()
    assert (new.groupby("subject")["time"].max() <= end_times).all()
    assert new.equals(by_x.simulate(seed=1)) and not new.equals(by_x.simulate(seed=2))


def test_the_parametric_bootstrap_has_as_much_follow_up_as_the_data(plain, table):
    simulator = resampling.build_simulator(plain.bound, plain.solution, 0)
    replicates = [simulator.simulate_records(replicate) for replicate in range(20)]
    assert np.mean([len(rows.time) for rows in replicates]) == pytest.approx(len(table), rel=0.03)
    deaths = np.mean([(rows.code == 2).sum() for rows in replicates])
    assert deaths == pytest.approx((table["state"] == "d").sum(), rel=0.07)


@pytest.mark.slow
@pytest.mark.optimized
def test_parametric_refits_are_median_unbiased(everything, fitted):
    table, options, truth = everything
    refits = truth.bootstrap(60, parametric=True)
    free = truth.parameters["se"] > 0
    bias = (refits.estimates.median() - truth.parameters["estimate"]) / truth.parameters["se"]
    assert refits.failed == 0
    # Weights inflate the refits' standard deviation, and a median's is 1.25 times that of a mean.
    inflation = np.sqrt((table["w"] ** 2).mean() / table["w"].mean())
    assert (bias[free].abs() < 4 * inflation * 1.25 / 60**0.5).all()
    assert fitted(truth.simulate(), **options).converged


@pytest.mark.slow
def test_simulation_preserves_gaps_in_histories(cohort, fitted):
    table = cohort(4, exact=1)
    table.loc[(table.index % 9 == 4) & (table["state"] != "d"), "state"] = "NR"
    fit = fitted(table, observation="exact", withdrawn="NR", end="last")
    assert fit.simulate()["subject"].nunique() == fit.histories.first.sum() > 250


def test_a_rate_of_zero_is_on_the_boundary(cohort, fitted, oracle):
    table = cohort(5, truth={"a->b": -1.0, "a->d": -2.3, "b->a": -50, "b->d": -1.3})
    fit = fitted(table)
    oracle.check(fit, table)
    assert (fit.boundary, fit.unidentified) == (["b->a"], [])
    assert "On the boundary: b->a" in fit.notices[0]
    probabilities = fit.transition_matrix(2)
    assert 0 < probabilities.lower.loc["a", "b"] < probabilities.upper.loc["a", "b"] < 0.5
    limits = fit.profile("b->a").loc["b->a"]
    assert fit.intensity().lower.loc["b", "a"] == 0
    assert fit.intensity().upper.loc["b", "a"] == pytest.approx(np.exp(limits["upper"]), rel=0.01)
    assert fit.intensity(interval="delta").upper.loc["b", "a"] == np.inf
    assert limits["lower"] == -np.inf
    constrained_loglik = (
        oracle({**fit.parameters["estimate"], "b->a": limits["upper"]}).by_subject(table).sum()
    )
    assert 2 * (fit.loglik - constrained_loglik) == pytest.approx(stats.chi2.ppf(0.95, 1), rel=0.02)


def test_boundary_effect_changes_only_dependent_intervals(cohort, fitted):
    table = cohort(5, truth={"a->b": -1.0, "a->d": -2.3, "b->a": -1.2, "b->d": -1.3, "b->a:x": -50})
    table["x"] *= table["subject"] % 4 == 0
    fit = fitted(table, covariates="x")
    assert fit.converged and fit.boundary == ["b->a:x"]
    reference_prediction = fit.transition_matrix(2, 0)
    subset_prediction = fitted(table[table["x"] == 0]).transition_matrix(2)
    assert_allclose(reference_prediction.lower, subset_prediction.lower, atol=1e-4)
    assert not reference_prediction.notices
    intermediate = fit.transition_matrix(2, {"x": 0.1})
    estimates = fit.parameters["estimate"]
    assert "where the search stopped" in intermediate.notices[0]
    assert 0.1 < intermediate.lower.loc["b", "b"] < intermediate.upper.loc["b", "b"] < 0.8
    rate = np.exp(estimates["b->d"] + 0.1 * estimates["b->d:x"])
    assert intermediate.estimate.loc["b", "b"] < np.exp(-2 * rate) < intermediate.upper.loc["b", "b"]
    assert "Averaged over 250 subjects" in fit.summary()


@pytest.mark.parametrize("values", [0.0, 7.0])
@pytest.mark.slow
def test_a_constant_covariate_is_not_identified(plain, fitted, table, values):
    fit = fitted(table.assign(x=values), covariates="x")
    assert fit.converged and fit.loglik == pytest.approx(plain.loglik)
    assert set(fit.hazard_ratios().index) <= set(fit.unidentified) and not fit.boundary
    assert "Not identified" in fit.notices[0]
    assert_allclose(fit.sojourn({"x": values}).se, plain.sojourn().se, rtol=1e-4)
    assert fit.sojourn({"x": values + 1}).se.isna().all()


def test_collinear_covariate_does_not_change_other_standard_errors(by_x, fitted, table):
    formulas = {"a->b": "x + twice", "a->d": "x", "b->a": "x", "b->d": "x"}
    fit = fitted(table.assign(twice=2 * table["x"]), covariates=formulas)
    assert fit.unidentified == ["a->b:x", "a->b:twice"]
    assert_allclose(fit.parameters.dropna(), by_x.parameters.drop("a->b:x"), atol=1e-4)
