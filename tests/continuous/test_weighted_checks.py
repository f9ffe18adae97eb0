"""Tests, criteria, curves and bootstraps under frequency weights, sampling weights and clusters."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxmarkov as jm


def build_survival_table(seed, subject_count=200):
    rng = np.random.default_rng(seed)
    death = rng.exponential(2, subject_count)
    end = np.minimum(death, rng.uniform(1, 5, subject_count))
    subjects = pd.DataFrame({"subject": np.arange(subject_count), "w": rng.uniform(200, 2000, subject_count)})
    subjects = subjects.assign(x=rng.integers(2, size=subject_count), site=subjects.subject % 40)
    last = subjects.assign(time=end.round(1) + 0.1, state=np.where(death == end, "d", "a"))
    return pd.concat(
        [subjects.assign(time=0.0, state="a"), subjects.assign(time=0.05, state="a"), last]
    ), last


def fit_exact(table, **options):
    return jm.fit(table, observation="exact", **options)


@pytest.mark.parametrize("cluster", [None, "site"])
def test_kaplan_meier_variance_matches_numerical_influence(cluster):
    table, last = build_survival_table(0)
    curve = fit_exact(table, weights="w", cluster=cluster).kaplan_meier()
    times = curve.estimate.index[:20].to_numpy()[:, None]
    is_event = np.isclose(last.time, times) & (last.state == "d").to_numpy()
    is_at_risk = last.time.to_numpy() >= times

    def compute_survival(weight):
        return np.cumprod(1 - (is_event @ weight) / (is_at_risk @ weight))

    weight = last.w.to_numpy()
    units = last[cluster or "subject"].to_numpy()
    influence = [compute_survival(weight * (1 + 1e-20j * (units == unit))).imag * 1e20 for unit in set(units)]
    assert_allclose(curve.se.iloc[:20], np.linalg.norm(influence, axis=0), atol=1e-9)


def test_rao_scott_statistic_and_criteria_match_closed_form():
    table, last = build_survival_table(1)
    small = fit_exact(table, weights="w")
    large = fit_exact(table, weights="w", covariates="x")
    is_dead = last.state == "d"
    deaths = (last.w * is_dead).groupby(last.x).sum()
    rates = deaths / (last.w * last.time).groupby(last.x).sum()
    score_variance = ((last.w * (is_dead - last.x.map(rates) * last.time)) ** 2).groupby(last.x).sum()
    effect = (score_variance / deaths**2).sum() / (1 / deaths).sum()
    statistic = 2 * (large.loglik - small.loglik) / effect
    result = small.likelihood_ratio(large)
    assert result.statistic == pytest.approx(statistic, rel=0.02)
    assert result.p == pytest.approx(stats.f.sf(result.statistic, 1, 199))
    expected_aic = 2 * ((score_variance / deaths).sum() - large.loglik) / last.w.mean()
    assert large.aic == pytest.approx(expected_aic)
    rescaled = fit_exact(table.assign(w=table.w / 1000), weights="w", covariates="x")
    assert (rescaled.aic, rescaled.bic) == pytest.approx((large.aic, large.bic))


@pytest.mark.slow
@pytest.mark.parametrize("design", ["weights", "cluster"])
@pytest.mark.optimized
def test_likelihood_ratio_keeps_its_level(design):
    p = []
    for seed in range(200):
        table, _ = build_survival_table(seed, 100)
        options = {"weights": "w"}
        if design == "cluster":
            table = pd.concat(
                table.assign(site=table.subject, subject=table.subject + 100 * n) for n in range(3)
            )
            options = {"cluster": "site"}
        p.append(fit_exact(table, **options).likelihood_ratio(fit_exact(table, covariates="x", **options)).p)
    assert stats.kstest(p, "uniform").pvalue > 0.01


@pytest.mark.parametrize("parametric", [False, True])
def test_bootstrap_resamples_the_subjects_that_frequency_weights_count(parametric):
    columns = {
        "subject": [1, 1, 2, 2],
        "time": [0, 1, 0, 2],
        "state": list("adaa"),
        "n": [300, 300, 700, 700],
    }
    fit = fit_exact(pd.DataFrame(columns), weights="n")
    refits = fit.bootstrap(200, parametric=parametric)
    assert refits.failed == 0
    assert refits.parameters["se"].item() == pytest.approx(300**-0.5, rel=0.2)


def test_oversized_and_unsupported_resampling_is_refused():
    table, _ = build_survival_table(0)
    fit = fit_exact(table, weights="w", cluster="site")
    for method in (fit.bootstrap, fit.goodness_of_fit):
        with pytest.raises(jm.InputError, match="limit"):
            method(10**9)
    with pytest.raises(jm.InputError, match="cluster"):
        fit.goodness_of_fit()
