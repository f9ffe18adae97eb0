import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose
from scipy.linalg import expm

from jaxmarkov.core import derived

# State 0 leads to the recurrent class {1, 2}, or to the absorbing state 3.
GENERATOR = np.array([[-3.0, 1, 0, 2], [0, -1, 1, 0], [0, 4, -4, 0], [0, 0, 0, 0]])
compute_length_of_stay = jax.jit(derived.length_of_stay)


def integrate_exponential(q, time, discount=0.0):
    """Van Loan's block exponential."""
    return expm(time * np.block([[q - discount * np.eye(4), np.eye(4)], [np.zeros((4, 8))]]))[:4, 4:]


@settings(max_examples=15)
@given(arrays(float, (4, 4), elements=st.floats(-6, 2)), st.floats(0.01, 30), st.sampled_from([0.0, 0.05]))
def test_length_of_stay_is_the_integral_of_the_exponential(logs, time, discount):
    rates = np.exp(logs) * (logs > -3) * (1 - np.eye(4))
    q = rates - np.diag(rates.sum(axis=1))
    assert_allclose(
        compute_length_of_stay(q, time, discount),
        integrate_exponential(q, time, discount),
        rtol=1e-9,
        atol=1e-11,
    )


def test_unlimited_length_of_stay_is_infinite_only_in_recurrent_states():
    assert_allclose(compute_length_of_stay(GENERATOR, np.inf, 0.0)[0], [1 / 3, np.inf, np.inf, np.inf])
    assert_allclose(
        compute_length_of_stay(GENERATOR, np.inf, 0.1), np.linalg.inv(0.1 * np.eye(4) - GENERATOR), atol=1e-12
    )

    @jax.jit
    def compute_quantities(q):
        return (
            derived.sojourn(q),
            derived.next_state(q)[0],
            derived.visits(q, np.inf)[0],
            derived.passage_probability(q, np.inf)[0],
            derived.first_passage(q, np.array([0, 0, 1, 0])),
        )

    expected = [
        [1 / 3, 1, 1 / 4, np.inf],
        [0, 1 / 3, 0, 2 / 3],
        [0, np.inf, np.inf, 2 / 3],
        [1, 1 / 3, 1 / 3, 2 / 3],
        [np.inf, 1, 0, np.inf],
    ]
    assert_allclose(compute_quantities(GENERATOR), expected, atol=1e-12)


def test_a_schedule_under_vmap_and_grad():
    def compute_total(scale):
        return derived.length_of_stay(np.array([GENERATOR, 2 * GENERATOR]) * scale, np.array([0.5, 1.5]))[
            1, 0, 2
        ]

    def expected(scale):
        return (
            integrate_exponential(scale * GENERATOR, 0.5)
            + expm(0.5 * scale * GENERATOR) @ integrate_exponential(2 * scale * GENERATOR, 1.5)
        )[0, 2]

    values, derivatives = jax.jit(jax.vmap(jax.value_and_grad(compute_total)))(np.array([0.1, 1.0]))
    for scale, value, derivative in zip([0.1, 1.0], values, derivatives, strict=True):
        assert value == pytest.approx(expected(scale), rel=1e-10)
        assert derivative == pytest.approx((expected(scale + 1e-6) - expected(scale - 1e-6)) / 2e-6, rel=1e-6)
