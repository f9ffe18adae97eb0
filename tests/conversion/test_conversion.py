import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import jaxmarkov as jm

DISEASE = np.array([[0.8, 0.2, 0, 0], [0.1, 0.6, 0.3, 0], [0, 0, 0.7, 0.3], [0, 0, 0, 1]])
seeds = st.integers(0, 10**6)
sparsity = st.sampled_from([0.1, 1.0])


def assert_valid(matrix):
    assert np.min(matrix) >= 0
    np.testing.assert_allclose(np.sum(matrix, axis=-1), 1, atol=1e-14)


def distance(root, k, target):
    return np.linalg.norm(scipy.linalg.fractional_matrix_power(root, k) - target)


def projected(matrix):
    """The nearest probability vector to each row, by bisection."""
    levels = [
        scipy.optimize.brentq(lambda t, r=r: np.maximum(r - t, 0).sum() - 1, -1e6, 1e6, xtol=1e-15)
        for r in matrix
    ]
    return np.maximum(matrix - np.array(levels)[:, None], 0)


@given(seeds, sparsity, st.sampled_from([2, 3, 12, 52]), st.sampled_from([0.52, 1.0]))
def test_convert_inverts_power_of_slow_chain(seed, alpha, k, max_diagonal):
    rng = np.random.default_rng(seed)
    diagonal_entry = rng.uniform(0.5, max_diagonal, (4, 1))
    power = np.linalg.matrix_power(
        diagonal_entry * np.eye(4) + (1 - diagonal_entry) * rng.dirichlet(np.full(4, alpha), 4), k
    )
    result = jm.convert(power, from_cycle=k, to_cycle=1)
    assert_valid(result.matrix)
    assert max(result.error, distance(result.matrix, k, power)) < 1e-8


@given(seeds, sparsity, st.integers(2, 7), st.booleans())
def test_convert_error_is_at_most_that_of_projected_root(seed, alpha, k, powered):
    matrix = np.linalg.matrix_power(
        np.random.default_rng(seed).dirichlet(np.full(4, alpha), 4), k if powered else 1
    )
    result = jm.convert(matrix, k, 1)
    root = jm.matrix_root(matrix, k).matrix
    assert_valid(result.matrix)
    assert result.error == pytest.approx(distance(result.matrix, k, matrix), abs=1e-12)
    if root is not None:
        assert result.error <= distance(projected(root), k, matrix) + 1e-10


@pytest.mark.parametrize("k", [12, 52 / 12])
def test_inexact_root_minimizes_error_and_preserves_zeros(k):
    result = jm.convert(DISEASE, from_cycle=k, to_cycle=1)
    assert (result.status, result.cause) == ("closest", "negative_entries")
    assert "negative entries" in repr(result)
    assert result.matrix[3].tolist() == [0, 0, 0, 1]
    assert not result.matrix[2, :2].any()
    assert result.error == pytest.approx(distance(result.matrix, k, DISEASE), rel=1e-9)
    for origin, source, sink in np.ndindex(2, 4, 4):  # no shift of probability within a row does better
        perturbed = result.matrix.copy()
        amount = min(perturbed[origin, source], 1e-5)
        perturbed[origin, source] -= amount
        perturbed[origin, sink] += amount
        assert distance(perturbed, k, DISEASE) >= result.error - 1e-11


def test_convert_finds_non_principal_root():
    permutation = np.eye(4)[[1, 2, 0, 3]]
    assert jm.matrix_root(permutation, 2).status == "negative_entries"
    np.testing.assert_allclose(jm.convert(permutation, 2, 1).matrix, permutation.T, atol=1e-12)


@pytest.mark.parametrize(
    ("matrix", "cause"),
    [(np.eye(4)[[1, 0, 2, 3]], "negative_eigenvalue"), (np.eye(4)[[1, 2, 3, 3]], "defective_at_zero")],
)
@pytest.mark.parametrize("k", [2, 2.5, 0.8])
def test_convert_reports_cause_when_no_root_exists(matrix, cause, k):
    root = jm.matrix_root(matrix, k)
    result = jm.convert(matrix, k, 1)
    assert (root.matrix, root.status, result.cause, result.exact) == (None, cause, cause, False)
    assert_valid(result.matrix)
    assert np.isfinite(result.error)


def test_convert_to_longer_cycle_equals_power():
    np.testing.assert_allclose(jm.convert(DISEASE, 1 / 12, 1).matrix, np.linalg.matrix_power(DISEASE, 12))
    result = jm.convert(DISEASE, 2, 7)
    np.testing.assert_allclose(result.matrix, scipy.linalg.fractional_matrix_power(DISEASE, 3.5), atol=1e-13)
    assert result.exact


def test_convert_handles_tunnel_state_above_nilpotency_index():
    tunnel = np.array([[0, 1, 0, 0], [0, 0, 0.9, 0.1], [0, 0, 0.8, 0.2], [0, 0, 0, 1]])
    result = jm.convert(tunnel, 1, 4.5)
    assert result.exact
    np.testing.assert_allclose(result.matrix @ result.matrix, np.linalg.matrix_power(tunnel, 9), atol=1e-13)


def test_stack_matches_single_conversions():
    stack = np.random.default_rng(0).gamma(50 * DISEASE, size=(3, 100, 4, 4))
    stack /= stack.sum(axis=-1, keepdims=True)
    stack[0, 0] = np.eye(4)[[1, 2, 3, 3]]
    stack[0, 1] = np.eye(4)
    result = jm.convert(stack, 12, 1)
    assert_valid(result.matrix)
    for index in [(0, 0), (0, 1), (1, 7), (2, 99)]:
        single = jm.convert(stack[index], 12, 1)
        np.testing.assert_allclose(result.matrix[index], single.matrix, atol=1e-6)
        assert (result.status[index], result.cause[index]) == (single.status, single.cause)
    assert np.isnan(jm.matrix_root(stack, 12).matrix[0, 0]).all()
    stack[2, 5, 1] *= 0.9
    with pytest.raises(jm.InputError, match=r"row '2' of matrix 2, 5 sums to 0\.9"):
        jm.convert(stack, 12, 1)


def test_convert_accepts_rounded_percentages_with_notices():
    table = pd.DataFrame([[90.0, 8.01, 2.0], [10.0, 79.99, 10.0]], ["A", "B"], ["A", "B", "D"])
    result = jm.convert(table, 1, 1)
    assert result.matrix.loc["D"].tolist() == [0, 0, 1]
    assert result.matrix.loc["A", "B"] == pytest.approx(8.01 / 100.01)
    assert all(word in " ".join(result.notices) for word in ("percent", "99.99 to 100.01", "absorbing"))


@pytest.mark.parametrize(
    ("matrix", "message"),
    [
        ([[0.5, 0.4], [0, 1]], r"row '1' sums to 0\.9"),
        ([[0.9, 0.1], [0.2051, 0.8]], "row '2' sums to"),
        ([[90, 10], [0.2, 0.8]], "must sum to"),
        ([[0.9, 0.3], [0.1, 0.7]], "transpose"),
        ([[30, 12], [4, 9]], "fit_discrete"),
        ([[1.1, -0.1], [0, 1]], "row '1', column '2' is negative"),
        ([[np.nan, 1], [0, 1]], "missing"),
        ([[1, 0], [0, 1], [0, 1]], "no column for 3"),
        ([[1, 0], [1]], "numbers only"),
        (np.zeros((2, 2)), "only zeros"),
    ],
)
def test_convert_rejects_invalid_matrix(matrix, message):
    with pytest.raises(jm.InputError, match=message):
        jm.convert(matrix, 12, 1)


@pytest.mark.parametrize("length", [0, -1, np.nan, "month", 1e-9, 1e-320])
def test_convert_rejects_invalid_cycle_length(length):
    with pytest.raises(jm.InputError, match="cycle"):
        jm.convert(DISEASE, 12, length)
