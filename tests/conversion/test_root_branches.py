"""Exact roots off the principal branch, and roots that are not unique."""

import numpy as np
import pytest

import jaxmarkov as jm


def generate_fast_chains(count, state_count, seed):
    rng = np.random.default_rng(seed)
    shape = (count, state_count, state_count)
    weights = rng.exponential(size=shape) * (rng.random(shape) < 0.5) + 0.001 * np.eye(state_count)
    return weights / weights.sum(axis=2, keepdims=True)


@pytest.mark.slow
@pytest.mark.parametrize(("state_count", "k"), [(4, 4), (4, 12), (6, 12)])
@pytest.mark.optimized
def test_convert_finds_a_root_of_each_power_of_a_fast_chain(state_count, k):
    powers = np.linalg.matrix_power(generate_fast_chains(150, state_count, seed=k), k)
    roots = jm.convert(powers, k, 1).matrix
    assert roots.min() >= 0
    np.testing.assert_allclose(np.linalg.matrix_power(roots, k), powers, rtol=0, atol=1e-9)


def test_convert_finds_a_cyclic_root_of_a_matrix_near_the_identity():
    root = np.array([[0, 0.99, 0, 0.01], [0.01, 0, 0.99, 0], [0.98, 0, 0, 0.02], [0, 0, 0, 1]])
    power = np.linalg.matrix_power(root, 3)
    conversion = jm.convert(power, 3, 1)
    assert (conversion.exact, conversion.cause) == (True, "negative_entries")
    np.testing.assert_allclose(conversion.matrix, root, atol=1e-8)
    assert "principal root is not valid" in conversion.notices[0]


def test_convert_reports_several_valid_roots():
    slow = np.array([[0.8, 0.2, 0, 0], [0.2, 0.8, 0, 0], [0, 0, 0.9, 0.1], [0, 0, 0, 1]])
    conversion = jm.convert(slow @ slow, 2, 1)
    np.testing.assert_allclose(conversion.matrix, slow, atol=1e-12)
    assert "several valid roots exist, with entries that differ by as much as 0.6" in conversion.notices[0]
    assert not jm.convert(np.linalg.matrix_power(slow, 3), 3, 1).notices
    assert not jm.convert(np.eye(4), 2, 1).notices
