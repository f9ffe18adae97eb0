"""The batched maximiser and the covariance routine, against closed forms and NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmarkov.core.optimize.batch import maximize_batch
from jaxmarkov.core.optimize.covariance import diagnose_maximum
from jaxmarkov.core.optimize.newton import Evaluation
from jaxmarkov.core.status import Status


def build_poisson_evaluator(counts):
    def evaluate(log_means):
        information = jnp.diag(jnp.exp(log_means))
        return Evaluation(
            loglik=counts @ log_means - jnp.exp(log_means).sum(),
            score=counts - jnp.exp(log_means),
            expected_information=information,
            observed_information=information,
            series_range_ratio=jnp.zeros(()),
        )

    return evaluate


@pytest.mark.parametrize("batch_size", [1, 4])
def test_each_replicate_reaches_its_own_maximum(batch_size):
    counts = np.random.default_rng(0).lognormal(2, 3, (11, 2))
    counts[3] = np.nan
    tolerances = np.where(np.arange(11) == 7, 0, 1e-13)
    maximize = jax.jit(functools.partial(maximize_batch, build_poisson_evaluator, batch_size=batch_size))
    states = maximize(counts, np.zeros((11, 2)), tolerances)
    expected_status = np.full(11, Status.OK)
    expected_status[[3, 7]] = Status.NOT_FINITE, Status.NO_DATA
    np.testing.assert_array_equal(states.status, expected_status)
    is_ok = expected_status == Status.OK
    np.testing.assert_allclose(np.exp(states.parameters[is_ok]), counts[is_ok], rtol=1e-5)


@given(seed=st.integers(0, 1000), rank=st.integers(1, 6))
def test_diagnosis_gives_the_null_space_and_a_generalized_inverse(seed, rank):
    rng = np.random.default_rng(seed)
    vectors = np.linalg.qr(rng.normal(size=(6, 6)))[0][:, :rank]
    information = vectors * 10 ** rng.uniform(-1, 4, rank) @ vectors.T
    diagnosis = jax.jit(diagnose_maximum)(information, np.zeros(6))
    assert diagnosis.is_flat.sum() == 6 - rank
    np.testing.assert_allclose(vectors.T @ diagnosis.null_directions, 0, atol=1e-8)
    factor = vectors.T @ diagnosis.covariance_factor
    expected = vectors.T @ np.linalg.pinv(information, rtol=1e-9) @ vectors
    np.testing.assert_allclose(factor @ factor.T, expected, rtol=1e-6, atol=1e-9)
