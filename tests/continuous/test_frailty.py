"""Fits with a normal frailty, against SciPy's quadrature."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize

import jaxmarkov as jm
from bench.parametric_samples import simulate
from jaxmarkov.continuous.estimation.frailty import compute_frailty_posterior
from jaxmarkov.continuous.estimation.multistart import build_objective
from tests.continuous.rate_oracles import assert_derivatives_match, integrate_frailty

SURVIVAL = {"transitions": "1->2", "observation": "exact", "frailty": "centre"}


def build_survival_table(event_counts, exposures):
    """Return centres with a subject for each event and a censored one, who share the centre's exposure."""
    centre = np.repeat(np.arange(len(exposures)), np.add(event_counts, 1))
    ends = pd.DataFrame({"centre": centre, "time": np.divide(exposures, np.add(event_counts, 1))[centre]})
    ends["state"] = 1 + ends["centre"].duplicated()
    return pd.concat([ends.assign(time=0.0, state=1), ends]).rename_axis("subject").reset_index()


def integrate_poisson(values, event_count, exposure):
    """Return a centre's log-likelihood, and the mean and standard deviation of its frailty."""
    sd = np.exp(values["log_sd frailty"])

    def compute_log_density(frailty):
        log_rate = values["1->2"] + frailty
        return event_count * log_rate - exposure * np.exp(log_rate) - (frailty / sd) ** 2 / 2

    mode = optimize.minimize_scalar(lambda b: -compute_log_density(b), bounds=(-9, 9)).x
    total, first, second = integrate.quad_vec(
        lambda b: np.exp(compute_log_density(b) - compute_log_density(mode)) * (b - mode) ** np.arange(3),
        mode - 8 * sd,
        mode + 8 * sd,
        points=[mode - 0.1, mode, mode + 0.1],
    )[0]
    loglik = np.log(total / sd / np.sqrt(2 * np.pi)) + compute_log_density(mode)
    return loglik, mode + first / total, np.sqrt(second / total - (first / total) ** 2)


EVENT_COUNTS = [0, 0, 1, 2, 5, 9, 30, 41]
EXPOSURES = [30, 4, 25, 3, 20, 10, 20, 9]


@pytest.fixture(scope="module")
def fit():
    return jm.fit(build_survival_table(EVENT_COUNTS, EXPOSURES), **SURVIVAL)


def assert_matches_poisson(fit, event_counts, exposures):
    def integrate_centres(values):
        return np.array(
            [integrate_poisson(values, *pair) for pair in zip(event_counts, exposures, strict=True)]
        )

    assert fit.converged
    loglik = assert_derivatives_match(fit, lambda values: integrate_centres(values)[:, 0].sum(), 1e-2)
    assert fit.loglik == pytest.approx(loglik, abs=1e-3)
    posterior = compute_frailty_posterior(fit.bound, fit.solution.coefficients)
    expected = integrate_centres(fit.parameter_table(interval="delta")["estimate"])[:, 1:]
    np.testing.assert_allclose(np.transpose([posterior.mean, posterior.sd]), expected, atol=1e-3)


def test_skewed_posteriors_with_a_large_variance(fit):
    assert_matches_poisson(fit, EVENT_COUNTS, EXPOSURES)


def test_frequency_weights_make_large_clusters():
    table = build_survival_table(EVENT_COUNTS, EXPOSURES)
    fit = jm.fit(table.assign(count=10_000), **SURVIVAL, weights="count")
    assert_matches_poisson(fit, 10_000 * np.array(EVENT_COUNTS), 10_000 * np.array(EXPOSURES))


def test_zero_variance_is_on_the_boundary():
    fit = jm.fit(build_survival_table([10] * 8, [20] * 8), **SURVIVAL)
    assert fit.boundary == ["log_sd frailty"]
    assert fit.loglik == pytest.approx(80 * np.log(0.5) - 80, abs=1e-6)
    estimate, se = fit.parameter_table(interval="delta").loc["1->2", ["estimate", "se"]]
    assert (estimate, se) == pytest.approx((np.log(0.5), 80**-0.5), rel=1e-4)


@pytest.mark.slow
def test_infinite_variance_is_not_reported_as_converged():
    table = pd.DataFrame({"subject": np.repeat(np.arange(40), 2), "time": np.tile([0.0, 1.0], 40)})
    table["state"] = 1 + (table["subject"] < 20) * (table["time"] > 0)
    fit = jm.fit(table.assign(centre=table["subject"] // 5), frailty="centre")  # all move, or none
    assert fit.status == "stalled"


def test_saved_fit_keeps_its_nodes(fit, tmp_path):
    fit.save(tmp_path / "fit.jmfit")
    loaded = jm.load(tmp_path / "fit.jmfit")
    assert loaded.bound.frailty.node_count == fit.bound.frailty.node_count > 11
    pd.testing.assert_frame_equal(
        loaded.parameter_table(interval="delta"), fit.parameter_table(interval="delta")
    )


@pytest.mark.slow
def test_sandwich_uses_the_scores_of_clusters(fit):
    robust = jm.fit(build_survival_table(EVENT_COUNTS, EXPOSURES), **SURVIVAL, robust=True)
    estimate = fit.parameter_table(interval="delta")["estimate"]

    def compute_logliks(values):
        return np.array(
            [integrate_poisson(values, *pair)[0] for pair in zip(EVENT_COUNTS, EXPOSURES, strict=True)]
        )

    scores = [
        (compute_logliks(estimate + step) - compute_logliks(estimate - step)) / 2e-3
        for step in 1e-3 * np.eye(2)
    ]
    influence = fit.covariance.to_numpy() @ scores
    np.testing.assert_allclose(robust.covariance, influence @ influence.T, rtol=1e-2)


@pytest.mark.slow
def test_bootstrap_resamples_whole_clusters():
    table = build_survival_table([5, 60], [20, 20])
    refits = jm.fit(table, **SURVIVAL).bootstrap(20, seed=1).estimates
    # A replicate holds one centre twice, or both. The first two have no variance, and the centre's rate.
    rates = np.sort(np.exp(refits["1->2"]).round(3).unique())
    assert len(rates) == 3
    assert rates[[0, 2]] == pytest.approx([0.25, 3.0])


@pytest.mark.slow
def test_likelihood_model_has_the_information_of_the_fit(fit):
    estimate = fit.parameter_table(interval="delta")["estimate"].to_numpy()
    assert float(fit.model.compute_loglik(estimate)) == pytest.approx(fit.loglik, abs=1e-4)
    with jax.enable_x64():
        hessian = np.asarray(jax.hessian(fit.model.compute_loglik)(estimate))
    np.testing.assert_allclose(np.linalg.inv(-hessian), fit.covariance, rtol=1e-2)
    with pytest.raises(jm.InputError, match="one joint likelihood"):
        fit.model.compute_subject_logliks(estimate)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [(None, {"censored": {99: [1, 2]}}), ("gompertz", {"frailty_transitions": ["1->2", "2->1"]})],
)
def test_panel_data(family, changes):
    rng = np.random.default_rng(2)
    table, options, _ = simulate(rng, 60, family, observation="panel", frailty="subject", sd=0.8)
    if "censored" in changes:
        table.loc[(table.index % 9 == 4) & (table["time"] > 0) & (table["state"] != 3), "state"] = 99
    fit = jm.fit(table, **options | changes, fixed={"1->3": -3})
    assert fit.converged
    estimate = fit.parameter_table(interval="delta")["estimate"]
    means = integrate_frailty(estimate.to_dict(), options | changes, table[table["subject"] < 3])
    np.testing.assert_allclose(fit.frailty_means.iloc[:3], means, atol=1e-3)
    objective = build_objective(fit.bound)

    def compute_loglik(values):
        coefficients = fit.solution.coefficients.copy()
        coefficients[fit.bound.parameter_index.coefficient_indices] = values
        parameters = fit.bound.transform.project_coefficients(coefficients)
        return objective.maximize(parameters, tolerance=1e3).evaluation.loglik

    assert_derivatives_match(fit, compute_loglik, 1e-2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frailty": True}, 'must be "subject" or the name of a column'),
        ({"frailty": "constant"}, "only one cluster"),
        ({"frailty": "incomplete"}, "is missing at"),
        ({"frailty": None, "frailty_transitions": "1->2"}, "applies only with `frailty`"),
        ({"frailty_transitions": "2->1"}, "transition in `frailty_transitions`"),
        ({"cluster": "parity"}, "separates subjects who share a frailty"),
        ({"weights": "fraction"}, "applies to a whole cluster"),
    ],
)
def test_undefined_models_are_refused(changes, message):
    table = build_survival_table([2, 3], [4, 4])
    parity = table["subject"] % 2
    table = table.assign(
        constant=1, parity=parity, fraction=parity + 0.5, incomplete=parity.where(parity > 0)
    )
    with pytest.raises(jm.InputError, match=message):
        jm.fit(table, **SURVIVAL | changes)
