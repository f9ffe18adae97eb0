"""Public core functions return the right value or NaN, and so do their derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm

from jaxmarkov import core

RATES = np.array([[0.0, 0.7, 0.2], [0.4, 0.0, 0.9], [0.0, 0.0, 0.0]])
GENERATOR = RATES - np.diag(RATES.sum(axis=1))


def make_rows(origin, destination, time, kind, weight):
    return core.Rows(*map(jnp.asarray, (origin, destination, time, kind, weight)))


def test_zero_diagonal_is_completed_and_inconsistent_diagonal_is_nan():
    rows = make_rows([0, 1], [1, 2], [3.0, 0.5], [core.Kind.PANEL, core.Kind.EXACT], [2.0, 1.0])
    expected = 2 * np.log(expm(3 * GENERATOR)[0, 1]) + np.log(0.9) - 1.3 * 0.5
    generators = np.array([GENERATOR, RATES, GENERATOR - 0.1 * np.eye(3)])
    logliks = jax.jit(jax.vmap(core.log_likelihood, (0, None)))(generators, rows)
    np.testing.assert_allclose(logliks, [expected, expected, np.nan], rtol=1e-12)
    matrices = jax.jit(core.transition_matrix)(generators, 3.0)
    np.testing.assert_allclose(matrices[:2], [expm(3 * GENERATOR)] * 2, atol=1e-13)
    assert np.isnan(matrices[2]).all()


def test_time_outside_series_range_is_nan_unless_row_is_exact_or_unused():
    series = core.LADDER[0]
    matrices = core.transition_matrix(GENERATOR, jnp.array([10.0, 100.0, -5.0]), series)
    np.testing.assert_allclose(matrices[0], expm(10 * GENERATOR), atol=1e-13)
    assert np.isnan(matrices[1:]).all()
    compute = jax.jit(jax.value_and_grad(lambda q, rows: core.log_likelihood(q, rows, series)))
    loglik, gradient = compute(GENERATOR, make_rows([0, 0], [0, 0], [100.0, 1e9], [0, 0], [1.0, 0.0]))
    assert np.isnan(loglik) and np.isnan(gradient).all()
    loglik, _ = compute(GENERATOR, make_rows([0, 0], [0, 0], [100.0, 1e9], [1, 0], [1.0, 0.0]))
    assert loglik == pytest.approx(-90.0, rel=1e-13)


def fit_binomial(point, max_steps=300):
    """Fit one rate to `point` = (subjects who die, interval), with 30 survivors."""
    rows = make_rows([0, 0], [0, 1], jnp.full(2, point[1]), core.Kind.PANEL, jnp.array([30.0, point[0]]))
    fitted = core.fit_intensities(core.plain_model([[0, 1]], 2), rows, None, core.Series(16, 0), max_steps)
    return jnp.array([fitted.parameters[0], fitted.covariance[0, 0], fitted.loglik])


def solve_binomial(point):
    total = 30 + point[0]
    hazard = jnp.log(total / 30)
    loglik = point[0] * jnp.log(point[0] / total) - 30 * hazard
    return jnp.array([jnp.log(hazard / point[1]), point[0] / (30 * total * hazard**2), loglik])


@pytest.mark.slow
def test_fit_first_derivatives_match_closed_form_and_are_nan_without_convergence():
    point = jnp.array([12.0, 2.0])
    compute = jax.jit(jax.jacrev(fit_binomial))
    np.testing.assert_allclose(compute(point, 300), jax.jacfwd(solve_binomial)(point), rtol=1e-4, atol=1e-7)
    assert np.isnan(compute(point, 1)).all()


@pytest.mark.slow
def test_fit_second_derivatives_match_closed_form():
    point = jnp.array([12.0, 2.0])
    actual = jax.jit(jax.hessian(fit_binomial))(point)
    np.testing.assert_allclose(actual, jax.hessian(solve_binomial)(point), rtol=1e-4, atol=1e-7)
