"""The evaluator of rows with their own generators, against autodiff of the plain log-likelihood."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxmarkov.core import Rows, plain_model
from jaxmarkov.core.likelihoods.rows import pack_single_rows
from jaxmarkov.core.linalg.series import FULL, LINEAR, Series


@pytest.mark.parametrize(
    ("series", "log_rate_shifts"),
    [
        (Series(28, 0), (-12.0, -3.0, 0.0)),
        pytest.param(FULL, (-12.0, 0.0, 6.0, 25.0), marks=pytest.mark.slow),
        pytest.param(LINEAR, (-2.0,), marks=pytest.mark.slow),
    ],
)
def test_evaluator_matches_autodiff(series, log_rate_shifts):
    rng = np.random.default_rng(0)
    with jax.enable_x64():
        model = plain_model([[0, 1], [1, 0], [1, 2], [0, 2]], 3, 2)
        rows = Rows(
            origin=jnp.array([0, 0, 1, 1, 0, 1]),
            destination=jnp.array([0, 1, 2, 2, 2, 0]),
            time=jnp.array([0.0, 1.5, 0.3, 1.0, 2.0, 0.7]),
            kind=jnp.array([0, 0, 0, 1, 2, 0]),
            weight=jnp.array(rng.uniform(0.5, 2, 6)),
            design=jnp.array([np.ones(6), rng.normal(size=6)]),
        )
        data = pack_single_rows(rows)

        def compute_loglik(parameters):
            return jnp.sum(data.weight * data.compute_row_logliks(parameters, model, series))

        evaluate = jax.jit(data.build_evaluator(model, series))
        differentiate = jax.jit(
            lambda point: (*jax.value_and_grad(compute_loglik)(point), -jax.hessian(compute_loglik)(point))
        )
        for shift in log_rate_shifts:  # on the two transitions between transient states
            parameters = np.append([shift - 1, shift - 1.5, -1.0, -2.0], rng.normal(0, 0.2, 4))
            evaluation = evaluate(parameters)
            actual = evaluation.loglik, evaluation.score, evaluation.observed_information
            for value, expected in zip(actual, differentiate(parameters), strict=True):
                np.testing.assert_allclose(value, expected, rtol=1e-10, atol=1e-10)
