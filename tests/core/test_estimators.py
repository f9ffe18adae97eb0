import jax
import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components

from jaxmarkov.core import estimators
from jaxmarkov.core.roots import Rule, matrix_root
from jaxmarkov.core.status import Status

estimate_by_rule = jax.jit(jax.vmap(estimators.estimate_by_rule, (0, None, None)))
compute_general_root = jax.jit(jax.vmap(matrix_root, (0, None)))
RUIN = np.array([[0, 0, 2, 0, 2], [0, 0, 4, 0, 0], [1, 1, 0, 1, 1], [0, 0, 2, 0, 2], [0, 0, 0, 0, 4]]) / 4


def apply_tolerant_rule(matrix, k):
    """Davis's estimate with LAPACK's eigenvalues and singular values."""
    values = np.linalg.eigvals(matrix)
    eye = np.eye(len(matrix))
    count, group = connected_components(np.abs(values[:, None] - values) < 1e-4)
    means = np.array([values[group == g].mean() for g in range(count)])
    if np.abs(means.imag).max() > 1e-9:
        return Status.COMPLEX, None
    means = np.where(np.abs(means) > 1e-12, means.real, 0)
    result = 0
    for g, mean in enumerate(means):
        size = np.sum(group == g)
        if size > 1 and np.sum(np.linalg.svd(matrix - mean * eye)[1] < 1e-9) < size:
            return Status.DEFECTIVE, None
        term = np.sign(mean) * abs(mean) ** (1 / k) * eye
        for other in np.delete(means, g):
            term = term @ (matrix - other * eye) / (mean - other)
        result = result + term
    return Status.NEGATIVE_ENTRIES if result.min() < -1e-9 else Status.OK, result


def sample_counts(size):
    """Small counts from several kinds of chain, so that ties, zeros and complex pairs all occur."""
    rng = np.random.default_rng(size)
    truths = [np.triu(np.ones((size, size))), np.ones((size, size)), 6 * np.eye(size) + 1, np.eye(size)]
    truths = [x / x.sum(axis=1, keepdims=True) for x in truths] + [np.linalg.matrix_power(RUIN, 5)] * (
        size == 5
    )
    return np.concatenate([rng.multinomial(n, x, (40, size)) for x in truths for n in (4, 30)]) * 1.0


@pytest.mark.parametrize(
    "size", [4, pytest.param(5, marks=pytest.mark.slow), pytest.param(6, marks=pytest.mark.slow)]
)
def test_davis_follows_the_tolerant_rule(size):
    counts = sample_counts(size)
    result = estimate_by_rule(counts, 3.0, int(Rule.TOLERANT))
    for table, matrix, status in zip(counts, *map(np.asarray, result), strict=True):
        expected_status, expected = apply_tolerant_rule(table / table.sum(axis=1, keepdims=True), 3)
        assert status == expected_status
        if expected is not None:
            np.testing.assert_allclose(matrix, expected, atol=1e-8, rtol=1e-8)
    assert {*result.status.tolist()} == {Status.OK, Status.NEGATIVE_ENTRIES, Status.COMPLEX, Status.DEFECTIVE}


def test_general_roots_accept_counts_that_davis_rejects():
    counts = sample_counts(5)
    principal, projected = (
        estimate_by_rule(counts, 3.0, int(rule)) for rule in (Rule.PRINCIPAL, Rule.MIRRORED)
    )
    exists = np.asarray(principal.status != Status.DEFECTIVE_AT_ZERO)
    cubes = np.linalg.matrix_power(principal.matrix, 3)
    np.testing.assert_allclose(cubes[exists], (counts / counts.sum(axis=2, keepdims=True))[exists], atol=1e-7)
    assert exists.mean() > 0.7
    assert (projected.status[exists] == Status.OK).all()
    assert projected.matrix.min() >= 0
    np.testing.assert_allclose(projected.matrix.sum(axis=2), 1)


@pytest.mark.parametrize("k", [1.0, 2.0, 3.0, 2.5])
@pytest.mark.slow
def test_transition_root_equals_general_root_for_many_states(k):
    counts = sample_counts(6)
    result = estimate_by_rule(counts, k, int(Rule.PRINCIPAL))
    expected = compute_general_root(counts / counts.sum(axis=2, keepdims=True), k)
    np.testing.assert_array_equal(result.status, expected.status)
    np.testing.assert_allclose(result.matrix, expected.matrix, atol=1e-9, rtol=1e-9)


def test_an_empty_row_is_uniform_for_davis_and_absorbing_for_the_others():
    counts = sample_counts(5)
    counts[:, 4] = 0
    counts[0] = 0
    assert estimate_by_rule(counts, 1.0, int(Rule.TOLERANT)).matrix[1, 4].tolist() == [0.2] * 5
    result = estimate_by_rule(counts, 1.0, int(Rule.PRINCIPAL))
    assert result.matrix[1, 4].tolist() == [0, 0, 0, 0, 1]
    assert result.status[0] == Status.NO_DATA


def test_the_mle_is_valid_and_at_least_as_likely_as_the_truth():
    power = np.linalg.matrix_power(RUIN, 3)
    counts = np.random.default_rng(0).multinomial(100, power, (32, 5)) * 1.0
    result = jax.jit(jax.vmap(estimators.mle, (0, None)))(counts, 3)
    assert (result.status == Status.OK).all()
    assert result.matrix.min() >= 0
    np.testing.assert_allclose(result.matrix.sum(axis=2), 1)
    gains = counts * np.log((np.linalg.matrix_power(result.matrix, 3) + 1e-300) / (power + 1e-300))
    assert gains.sum(axis=(1, 2)).min() > 0


@pytest.mark.slow
def test_the_mle_has_the_derivative_of_its_closed_form():
    # With one exit, the diagonal entry is (diagonal count / row total)^(1/k).
    value, gradient = jax.jit(jax.value_and_grad(lambda x: estimators.mle(x, 2).matrix[0, 0]))(
        np.array([[64.0, 36], [0, 10]])
    )
    assert value == pytest.approx(0.8, abs=1e-6)
    np.testing.assert_allclose(gradient[0], np.array([36, -64]) / 100**2 / 1.6, rtol=1e-4)


def test_the_estimators_lower_for_a_gpu_without_solver_calls_or_callbacks():
    with jax.numpy_rank_promotion("raise"):
        traced = jax.jit(jax.vmap(estimators.mle, (0, None))).trace(np.ones((8, 4, 4)), 3)
    assert "custom_call" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("rule", [Rule.PRINCIPAL, Rule.MIRRORED])
def test_a_first_root_is_the_row_proportions(rule):
    counts = sample_counts(6)
    result = estimate_by_rule(counts, 1.0, int(rule))
    np.testing.assert_allclose(result.matrix, counts / counts.sum(axis=2, keepdims=True), atol=1e-15)
    assert (np.asarray(result.status) == Status.OK).all()
