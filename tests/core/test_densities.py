"""The outcome families' log densities against SciPy's, and their samplers against the densities."""

import jax
import numpy as np
import pytest
from scipy import special, stats

from jaxmarkov.continuous.model.families import BUILTIN_FAMILIES
from jaxmarkov.core.model.densities import LOG_DENSITIES

DISTRIBUTIONS = {
    "normal": lambda m, a: stats.norm(m, np.exp(a)),
    "lognormal": lambda m, a: stats.lognorm(np.exp(a), scale=np.exp(m)),
    "student_t": lambda m, a, b: stats.t(np.exp(b), m, np.exp(a)),
    "gamma": lambda m, a: stats.gamma(np.exp(a), scale=np.exp(m - a)),
    "weibull": lambda m, a: stats.weibull_min(np.exp(a), scale=np.exp(m)),
    "beta": lambda m, a: stats.beta(np.exp(a) * special.expit(m), np.exp(a) * special.expit(-m)),
    "poisson": lambda m: stats.poisson(np.exp(m)),
    "negative_binomial": lambda m, a: stats.nbinom(np.exp(a), special.expit(a - m)),
    "bernoulli": lambda m: stats.bernoulli(special.expit(m)),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_log_density_matches_scipy(name):
    for values in ([0.7, 0.4, 1.3], [0.7, 4.5, 5.0]):  # the second reaches Stirling's series
        arguments = values[: 1 + len(BUILTIN_FAMILIES[name].parameters)]
        distribution = DISTRIBUTIONS[name](*arguments)
        outcomes = distribution.ppf([0.05, 0.5, 0.95])
        compute_expected = getattr(distribution, "logpdf", None) or distribution.logpmf
        actual = jax.jit(LOG_DENSITIES[name])(outcomes, *arguments)
        np.testing.assert_allclose(actual, compute_expected(outcomes), rtol=1e-10, atol=1e-11)


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_samples_and_start_values_match_the_distribution(name):
    family = BUILTIN_FAMILIES[name]
    location, *parameters = [0.7, 0.4, 1.6][: 1 + len(family.parameters)]
    distribution = DISTRIBUTIONS[name](location, *parameters)
    outcomes = family.sample(np.random.default_rng(1), np.full(40_000, location), *parameters)
    quantiles = distribution.ppf([0.1, 0.5, 0.9])
    proportions = (outcomes[:, None] <= quantiles).mean(axis=0)
    np.testing.assert_allclose(proportions, distribution.cdf(quantiles), atol=0.01)  # 4 standard errors
    start = family.start(outcomes, np.full(len(outcomes), 1 / len(outcomes)))
    np.testing.assert_allclose(start, [location, *parameters], atol=0.1)


def test_densities_reach_their_limits_without_cancellation():
    outcomes = np.array([0.0, 3.0, 12.0])
    counts = jax.jit(LOG_DENSITIES["negative_binomial"])(outcomes, 1.0, 35.0)
    np.testing.assert_allclose(counts, stats.poisson(np.e).logpmf(outcomes), atol=1e-11)
    measurements = jax.jit(LOG_DENSITIES["student_t"])(outcomes, 1.0, 0.0, 45.0)
    np.testing.assert_allclose(measurements, stats.norm(1.0).logpdf(outcomes), atol=1e-11)
