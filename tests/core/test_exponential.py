"""The exponential against 60-digit arithmetic, and the small solvers against NumPy."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from scipy.linalg import expm_frechet

from jaxmarkov.core.linalg import dense
from jaxmarkov.core.linalg.exponential import transition_matrix
from jaxmarkov.core.linalg.series import Series

RATES = {
    "defective": np.eye(4, k=1),
    "cyclic": np.roll(np.eye(4), 1, axis=1),
    "stiff": np.array([[0, 1, 0, 1e-9], [0.5, 0, 1e-7, 0], [0, 1e-8, 0, 1e-6], [0, 0, 0, 0]]),
    "dense": np.random.default_rng(0).random((4, 4)) / 3 * (1 - np.eye(4)),
    "zero": np.zeros((4, 4)),
}
compiled = jax.jit(transition_matrix, static_argnames="series")


def generator(rates):
    return rates - np.diag(rates.sum(axis=1))


def compute_reference(rates, time):
    with mpmath.workdps(60):
        q = mpmath.matrix(rates.tolist())
        for state in range(len(rates)):
            q[state, state] = -sum(q[state, :])
        return np.array(mpmath.expm(q * time).tolist(), float)


@pytest.mark.parametrize("name", RATES)
def test_transition_matrix_has_relative_accuracy_at_all_times(name):
    for time in 10.0 ** np.arange(-8, 9):
        result = compiled(generator(RATES[name]), time)
        assert_allclose(
            result, compute_reference(RATES[name], time), rtol=1e-11, atol=1e-50, err_msg=f"{time=}"
        )


@pytest.mark.parametrize("series", [Series(28, 0), Series(14, 10)])
def test_series_is_accurate_at_max_rate_time(series):
    result = compiled(generator(RATES["cyclic"]), series.max_rate_time, series=series)
    assert_allclose(result, compute_reference(RATES["cyclic"], series.max_rate_time), rtol=1e-12)


@given(arrays(float, (4, 4), elements=st.floats(-20, 8)), st.floats(0, 50), st.floats(0, 50))
def test_transition_matrix_is_stochastic_semigroup(logs, first, second):
    q = generator(np.exp(logs) * (logs > -15) * (1 - np.eye(4)))
    one, other, both = (np.asarray(compiled(q, np.float64(t))) for t in (first, second, first + second))
    assert both.min() >= 0
    assert_allclose(both.sum(axis=1), 1, atol=1e-13)
    assert_allclose(one @ other, both, atol=1e-11)


def test_batch_matches_single_calls():
    generators = np.array([generator(rates) for rates in RATES.values()])
    times = np.logspace(-3, 5, 5)
    singly = [compiled(q, time) for q, time in zip(generators, times, strict=True)]
    assert_allclose(compiled(generators, times), singly, rtol=1e-12)
    assert_allclose(jax.jit(jax.vmap(transition_matrix))(generators, times), singly, rtol=1e-12)


def test_gradient_matches_frechet_derivative():
    gradient = jax.jit(jax.grad(lambda q: transition_matrix(q, 7.0)[0, 2]))
    direction = generator(RATES["dense"])
    for name in "defective", "cyclic", "stiff", "zero":
        expected = expm_frechet(7 * generator(RATES[name]), 7 * direction)[1][0, 2]
        assert (gradient(generator(RATES[name])) * direction).sum() == pytest.approx(expected, rel=1e-9)


def test_float32_raises_type_error():
    with jax.enable_x64(False), pytest.raises(TypeError, match="needs float64"):
        transition_matrix(np.zeros((2, 2)), 1.0)


@pytest.mark.parametrize("size", [3, 11])
def test_matmul_matches_einsum(size):
    left, right = np.random.default_rng(0).normal(size=(2, size, size, 5))
    assert_allclose(jax.jit(dense.matmul)(left, right), np.einsum("ikb,kjb->ijb", left, right))


def test_solve_pivots_and_differentiates():
    matrices = np.random.default_rng(0).normal(size=(6, 4, 4)) * (1 - np.eye(4))
    right = np.arange(4.0)
    inverses = np.linalg.inv(matrices)
    assert_allclose(jax.jit(jax.vmap(dense.solve, (0, None)))(matrices, right), inverses @ right)
    gradient = jax.jit(jax.grad(lambda matrix: jnp.sum(dense.solve(matrix, right))))(matrices[0])
    assert_allclose(gradient, -np.outer(inverses[0].sum(axis=0), inverses[0] @ right))


def test_solve_positive_definite_detects_definiteness():
    halves = np.random.default_rng(0).normal(size=(40, 4, 4))
    matrices = halves @ halves.swapaxes(1, 2) - 0.1 * np.eye(4)
    solutions, definite = jax.jit(jax.vmap(dense.solve_positive_definite, (0, None)))(matrices, np.ones(4))
    expected = np.linalg.eigvalsh(matrices).min(axis=1) > 0
    assert 0 < expected.sum() < 40 and (definite == expected).all()
    assert_allclose(solutions[expected], np.linalg.inv(matrices[expected]).sum(axis=2))
