"""Posterior modes and draws against closed forms and quadrature.

With exact times and competing risks, each log rate θ has the log-likelihood events x θ - exposure x e^θ.
"""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxmarkov as jm
from jaxmarkov.continuous.posterior import Posterior

TIMES = [1.0, 2.5, 0.5, 4.0, 4.0, 3.0, 5.0]
TABLE = pd.DataFrame(
    [
        row
        for subject, time in enumerate(TIMES)
        for row in ((subject, 0.0, "well"), (subject, time, "ill" if subject < 3 else "well"))
    ],
    columns=["subject", "time", "state"],
)
OPTIONS = {"transitions": ["well->ill", "well->dead"], "observation": "exact"}
EVENTS = {"well->ill": 3, "well->dead": 0}
PRIORS = {"well->dead": [-2.0, 1.5]}
GRID = np.linspace(-20, 12, 32_001)


def compute_loglik(name, log_rate):
    return EVENTS[name] * log_rate - sum(TIMES) * np.exp(log_rate)


def compute_log_posterior(name, log_rate):
    log_prior = stats.norm(*PRIORS[name]).logpdf(log_rate) if name in PRIORS else 0.0
    return compute_loglik(name, log_rate) + log_prior


def assert_matches_quadrature(actual, log_density):
    weight = np.exp(log_density - log_density.max())
    weight /= weight.sum()
    mean = weight @ GRID
    sd = np.sqrt(weight @ (GRID - mean) ** 2)
    lower, median, upper = np.interp([0.025, 0.5, 0.975], weight.cumsum(), GRID)
    assert_allclose(actual[["estimate", "median"]], [mean, median], rtol=0, atol=0.1 * sd)
    assert_allclose(actual[["lower", "upper"]], [lower, upper], rtol=0, atol=0.2 * sd)
    assert actual["se"] == pytest.approx(sd, rel=0.1)


@pytest.fixture(scope="module")
def mode():
    return jm.fit(TABLE, **OPTIONS, priors=PRIORS)


@pytest.fixture(scope="module")
def posterior(mode):
    return mode.sample_posterior(draw_count=20_000, seed=1)


def test_mode_curvature_and_log_posterior_match_closed_form(mode):
    root = optimize.brentq(lambda x: -sum(TIMES) * np.exp(x) - (x + 2) / 1.5**2, -10, 0)
    expected = {"well->ill": np.log(3 / sum(TIMES)), "well->dead": root}
    information = sum(TIMES) * np.exp(root)
    table = mode.parameter_table(interval="delta")
    assert mode.converged and not mode.boundary
    assert_allclose(table["estimate"], list(expected.values()), atol=1e-5)
    assert_allclose(table["se"], [3**-0.5, (information + 1.5**-2) ** -0.5], rtol=1e-4)
    assert mode.loglik == pytest.approx(sum(compute_loglik(*item) for item in expected.items()), abs=1e-4)
    assert mode.log_posterior == pytest.approx(sum(compute_log_posterior(*item) for item in expected.items()))
    assert mode.edf == pytest.approx(1 + information / (information + 1.5**-2), rel=1e-4)
    assert mode.aic == pytest.approx(2 * mode.edf - 2 * mode.loglik)
    assert float(mode.model.compute_log_posterior(expected)) == pytest.approx(mode.log_posterior)


def test_profile_is_that_of_the_log_posterior(mode):
    limits = mode.profile("well->dead").iloc[0]
    values = compute_log_posterior("well->dead", limits[["estimate", "lower", "upper"]].to_numpy())
    assert_allclose(2 * (values[0] - values[1:]), stats.chi2(1).ppf(0.95), rtol=1e-4)


def test_bootstrap_and_robust_errors_keep_the_prior(mode):
    refits = mode.bootstrap(20).estimates["well->dead"]
    assert_allclose(refits, mode.solution.coefficients[1], atol=0.5)
    robust = jm.fit(TABLE, **OPTIONS, priors=PRIORS, robust=True)
    rate = np.exp(mode.solution.coefficients[1])
    variance = (np.square(rate * np.array(TIMES)).sum() + 1.5**-2) / (rate * sum(TIMES) + 1.5**-2) ** 2
    assert robust.covariance.loc["well->dead", "well->dead"] == pytest.approx(variance, rel=1e-3)


def test_mode_does_not_depend_on_the_unit_of_sampling_weights():
    small, large = (
        jm.fit(TABLE.assign(w=scale * (1.5 + TABLE["subject"])), **OPTIONS, priors=PRIORS, weights="w")
        for scale in (1, 1000.3)
    )
    assert_allclose(small.parameters, large.parameters, rtol=1e-3)


def test_saved_fit_keeps_its_priors(mode, tmp_path):
    mode.save(tmp_path / "mode.jmfit")
    loaded = jm.load(tmp_path / "mode.jmfit")
    assert (loaded.log_posterior, loaded.aic) == pytest.approx((mode.log_posterior, mode.aic))
    assert "posterior mode" in " ".join(loaded.summary().split())


def test_tied_parameters_count_one_prior():
    priors = dict.fromkeys(EVENTS, (-2.0, 1.5))
    fit = jm.fit(TABLE, **OPTIONS, equal=list(EVENTS), priors=priors)
    log_prior = stats.norm(-2, 1.5).logpdf(fit.solution.coefficients[0])
    assert fit.log_posterior - fit.loglik == pytest.approx(log_prior)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"priors": {"well->ill": [0]}}, r"must be \[mean, sd\]"),
        ({"priors": {"well->ill": [0, 0]}}, r"must be \[mean, sd\]"),
        ({"priors": {"well->ill": [np.nan, 1]}}, "finite number"),
        ({"priors": [0, 1]}, "must map names to values"),
        ({"priors": {"well->il": [0, 1]}}, "well->ill"),
        ({"priors": PRIORS, "fixed": {"well->dead": -1}}, "cannot have a prior"),
        ({"priors": PRIORS | {"well->ill": [0, 1]}, "equal": list(EVENTS)}, "only one of them"),
    ],
)
def test_invalid_priors_are_refused(options, message):
    with pytest.raises(jm.InputError, match=message):
        jm.fit(TABLE, **OPTIONS, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"draw_count": 5}, "draw_count"),
        ({"draw_count": 10**9}, "Lower `draw_count`"),
        ({"chain_count": 0}, "chain_count"),
        ({"warmup_count": 0}, "warmup_count"),
        ({"target_acceptance": 1}, "between 0 and 1"),
    ],
)
def test_invalid_sampler_options_are_refused(mode, options, message):
    with pytest.raises(jm.InputError, match=message):
        mode.sample_posterior(**options)


def test_flat_prior_on_a_boundary_rate_is_refused():
    with pytest.raises(jm.InputError, match=r"improper.*well->dead"):
        jm.fit(TABLE, **OPTIONS, priors={"well->ill": [0, 1]}).sample_posterior()


def test_robust_fit_is_not_sampled_and_priors_have_no_likelihood_ratio_test(mode):
    with pytest.raises(jm.InputError, match="contradicts `robust`"):
        jm.fit(TABLE, **OPTIONS, priors=PRIORS, robust=True).sample_posterior()
    with pytest.raises(jm.InputError, match="not chi-squared"):
        mode.likelihood_ratio(mode)


def test_draws_match_quadrature(posterior):
    table = posterior.parameters
    assert list(table) == ["estimate", "se", "lower", "median", "upper", "r_hat", "ess"]
    for name in EVENTS:
        assert_matches_quadrature(table.loc[name], compute_log_posterior(name, GRID))
    assert posterior.draws.shape == (20_000, 2)
    assert (table["r_hat"] < 1.01).all() and (table["ess"] > 4000).all()


def test_same_seed_gives_same_draws(mode):
    first, second, other = (mode.sample_posterior(42, seed=seed).draws for seed in (3, 3, 4))
    assert len(first) == 44 and first.equals(second)
    assert not np.allclose(first, other) and not np.allclose(first.loc[0], first.loc[1])


def test_predictions_and_contrasts_take_the_draws(mode, posterior):
    rates = np.exp(posterior.draws).sum(axis=1)
    expected = np.exp(-rates) - np.exp(-2 * rates)
    for contrast in (
        posterior.survival(1) - posterior.survival(2),
        mode.survival(1, interval=posterior) - mode.survival(2, interval=posterior),
    ):
        assert_allclose(contrast.draws, expected, atol=1e-10)
        assert_allclose([contrast.lower, contrast.upper], expected.quantile([0.025, 0.975]))


def test_unreliable_chains_give_notices(posterior):
    chains = posterior.chains
    separated = chains._replace(
        parameters=chains.parameters + np.arange(4)[:, None, None],
        is_divergent=np.arange(20_000).reshape(4, -1) < 7,
    )
    result = Posterior(bound=posterior.bound, solution=posterior.solution, chains=separated)
    for notice, text in zip(result.notices, ("R-hat exceeds", "sample size", "7 of 20,000"), strict=True):
        assert text in notice


@pytest.mark.slow
def test_arviz_reproduces_the_diagnostics(posterior):
    arviz = pytest.importorskip("arviz")
    data = posterior.to_arviz()
    assert list(data["posterior"]["parameter"].values) == list(EVENTS)
    assert_allclose(arviz.rhat(data)["coefficient"], posterior.parameters["r_hat"], rtol=1e-3)
    assert_allclose(arviz.ess(data)["coefficient"], posterior.parameters["ess"], rtol=0.02)
    expected = sum(compute_log_posterior(name, posterior.draws[name]) for name in EVENTS)
    assert_allclose(data["sample_stats"]["lp"].values.ravel(), expected)


@pytest.mark.slow
@pytest.mark.optimized
def test_chains_as_one_batch_match_quadrature(mode, monkeypatch):
    from jaxmarkov.continuous.estimation import nuts
    from jaxmarkov.runtime.device import ACCELERATOR

    monkeypatch.setattr(nuts, "get_device_profile", lambda: ACCELERATOR)
    table = mode.sample_posterior(draw_count=20_000, seed=2).parameters
    for name in EVENTS:
        assert_matches_quadrature(table.loc[name], compute_log_posterior(name, GRID))


@pytest.mark.slow
@pytest.mark.optimized
def test_draws_far_above_the_modal_rate_match_quadrature():
    table = {"subject": [1, 1, 2, 2], "time": [0, 1, 0, 2], "state": ["a", "b", "a", "b"]}
    fit = jm.fit(table, observation="panel", priors={"a->b": [0, 2]})
    rate = np.exp(GRID)
    log_density = np.log(np.expm1(-rate) * np.expm1(-2 * rate)) + stats.norm(0, 2).logpdf(GRID)
    assert_matches_quadrature(fit.sample_posterior(20_000).parameters.loc["a->b"], log_density)


@pytest.mark.slow
def test_plateau_beside_a_regular_mode_is_refused(cohort, fitted):
    fit = fitted(cohort(1, subject_count=40))
    assert fit.converged and not fit.boundary
    with pytest.raises(jm.InputError, match="improper"):
        fit.sample_posterior()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"covariates": "z"}, {"optimizer": "lbfgs"}, {"misclassification": ["a->b", "b->a"]}],
    ids=["covariate", "lbfgs", "hidden"],
)
def test_mode_maximises_an_independent_log_posterior(table, fitted, oracle, options):
    priors = {"a->b": [-2, 0.1], "b->d": [0, 0.2]}
    fit = fitted(table, priors=priors, **options)
    estimate = fit.parameter_table(interval="delta")["estimate"]

    def evaluate(values):
        log_prior = sum(stats.norm(*moments).logpdf(values[name]) for name, moments in priors.items())
        return oracle(values, **options).by_subject(table).sum() + log_prior

    assert fit.log_posterior == pytest.approx(evaluate(estimate), abs=1e-7)
    direction = np.random.default_rng(0).normal(size=len(estimate))
    variances, axes = np.linalg.eigh(fit.covariance.fillna(0))
    direction *= variances > 1e-12
    step = 0.002 * axes @ (np.sqrt(variances.clip(0)) * direction) / np.linalg.norm(direction)
    above, below = evaluate(estimate + step), evaluate(estimate - step)
    assert abs(above - below) / 0.004 < 1e-3
    assert (2 * fit.log_posterior - above - below) / 0.002**2 == pytest.approx(1, abs=1e-2)
