import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

from jaxmarkov.core import repairs, roots
from jaxmarkov.core.linalg import polynomial, schur
from jaxmarkov.core.status import Status

root = jax.jit(roots.matrix_root)
DEFECTIVE = np.array([[0.8, 0.2, 0, 0], [0, 0.8, 0.2, 0], [0, 0, 0.8, 0.2], [0, 0, 0, 1.0]])
WALK = np.array([[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1], [0, 0, 1, 1]]) / 2  # eigenvalues 1, ±0.707, 0
SKEW = np.random.default_rng(0).normal(size=(4, 4))


def similar(matrix):
    return SKEW @ np.array(matrix, float) @ np.linalg.inv(SKEW)


@given(st.integers(0, 10**6), st.floats(0.3, 60))
def test_root_matches_scipy_principal_root(seed, k):
    matrix = np.random.default_rng(seed).dirichlet(np.ones(4), 4)
    result = root(matrix, k)
    expected = scipy.linalg.fractional_matrix_power(matrix, 1 / k)
    if np.abs(np.imag(expected)).max() < 1e-12:
        np.testing.assert_allclose(result.matrix, np.real(expected), atol=1e-10)
        assert result.status == (Status.NEGATIVE_ENTRIES if expected.real.min() < -1e-9 else Status.OK)
    elif abs(k - round(k)) > 1e-9 and abs(1 / k - round(1 / k)) > 1e-9:
        assert result.status == Status.NEGATIVE_EIGENVALUE


@pytest.mark.parametrize(
    "matrix",
    [
        DEFECTIVE,
        DEFECTIVE[::-1, ::-1],
        WALK,
        np.eye(4),
        np.full((4, 4), 0.25),
        similar(DEFECTIVE),
        similar([[-0.4, 1, 0, 0], [0, -0.4, 0, 0], [0, 0, 0, 0], [0, 0, 0, 0.4]]),
    ],
)
def test_cube_root_inverts_cube(matrix):
    result = root(np.linalg.matrix_power(matrix, 3), 3.0)
    np.testing.assert_allclose(result.matrix, matrix, atol=1e-9)
    assert result.status == (Status.OK if matrix.min() >= 0 else Status.NEGATIVE_ENTRIES)


@pytest.mark.parametrize("length", [2, 3, 4])
def test_jordan_block_at_zero_has_no_root_in_any_basis(length):
    block = np.diag(np.arange(1, 4) < length, 1) + np.diag(np.arange(4) >= length)
    for matrix in (block * 1.0, similar(block)):
        result = root(matrix, 3.0)
        assert result.status == Status.DEFECTIVE_AT_ZERO
        assert np.isfinite(result.matrix).all()


def test_status_of_permutation_and_invalid_input():
    permutation = np.eye(4)[[1, 2, 0, 3]]
    np.testing.assert_allclose(
        np.linalg.matrix_power(root(permutation, 2.0).matrix, 2), permutation, atol=1e-12
    )
    assert root(WALK, 2.0).status == Status.NEGATIVE_EIGENVALUE
    assert root(DEFECTIVE * np.nan, 2.0).status == Status.NOT_FINITE


def test_schur_form_is_accurate_at_twenty_states():
    rng = np.random.default_rng(3)
    band = np.abs(np.subtract.outer(range(20), range(20))) <= 3
    stack = np.concatenate([rng.random((15, 20, 20)) * band, [np.roll(np.eye(20), 1, 0)]])
    upper, basis = (np.moveaxis(x, 2, 0) for x in jax.jit(schur.compute_schur_form)(np.moveaxis(stack, 0, 2)))
    np.testing.assert_allclose(basis @ upper @ basis.conj().mT, stack, atol=1e-13)
    np.testing.assert_allclose(basis @ basis.conj().mT - np.eye(20), 0, atol=1e-13)
    assert not np.tril(upper, -1).any()


def test_polynomial_discs_contain_eigenvalues():
    rng = np.random.default_rng(4)
    # Small counts give repeated and defective eigenvalues; large ones give distinct eigenvalues.
    counts = np.concatenate([rng.multinomial(n, 0.7 * np.eye(9) + 0.3 / 9, (50, 9)) for n in (3, 500)])
    stack = counts / counts.sum(axis=2, keepdims=True)
    real, imag, radius = map(np.transpose, jax.jit(polynomial.compute_spectrum)(np.moveaxis(stack, 0, 2)))
    distances = np.abs((real + 1j * imag)[:, :, None] - np.linalg.eigvals(stack)[:, None]).min(axis=2)
    assert not (distances > radius + 1e-13).any()
    assert np.median(radius[50:]) < 1e-10


def test_batch_matches_single_calls():
    stack = np.array([DEFECTIVE, WALK, DEFECTIVE * np.nan])
    ks = np.array([3.0, 2.5])
    result = jax.jit(jax.vmap(jax.vmap(roots.matrix_root, (0, None)), (None, 0)))(stack, ks)
    for i, j in np.ndindex(2, 3):
        single = root(stack[j], float(ks[i]))
        np.testing.assert_allclose(result.matrix[i, j], single.matrix, atol=1e-13)
        assert result.status[i, j] == single.status


def test_gradients_match_finite_differences():
    weights = np.random.default_rng(1).normal(size=(4, 4))
    gradients = jax.jit(jax.grad(lambda p, k: jnp.sum(weights * roots.matrix_root(p, k).matrix), (0, 1)))

    def value(p, k):
        return float(np.sum(weights * root(p, k).matrix))

    for matrix, k in [(DEFECTIVE, 2.5), (np.eye(4), 12.0), (0.9 * WALK + 0.1 * np.eye(4), 3.0)]:
        expected = (value(matrix + 1e-6 * SKEW, k) - value(matrix - 1e-6 * SKEW, k)) / 2e-6
        assert np.sum(gradients(matrix, k)[0] * SKEW) == pytest.approx(expected, rel=1e-6)
    in_k = (value(DEFECTIVE, 2.5 + 1e-5) - value(DEFECTIVE, 2.5 - 1e-5)) / 2e-5
    assert gradients(DEFECTIVE, 2.5)[1] == pytest.approx(in_k, rel=1e-6)


def test_repairs_match_constrained_least_squares():
    rows = np.random.default_rng(2).normal(size=(4, 4))
    stochastic = repairs.nearest_stochastic(rows)
    generator = repairs.nearest_generator(rows)
    for i, row in enumerate(rows):
        for result, total, free in [(stochastic[i], 1, None), (generator[i], 0, i)]:
            best = scipy.optimize.minimize(
                lambda x, row=row: np.sum((x - row) ** 2),
                np.zeros(4),
                bounds=[(None if j == free else 0, None) for j in range(4)],
                constraints=scipy.optimize.LinearConstraint(np.ones(4), total, total),
                tol=1e-14,
            )
            np.testing.assert_allclose(result, best.x, atol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_roots_of_perturbed_jordan_blocks(seed):
    basis = np.eye(4) + np.random.default_rng(seed).normal(0, 0.3, (4, 4))
    negative, singular = (
        basis @ (np.diag(values) + np.diag(links, 1)) @ np.linalg.inv(basis)
        for values, links in [([-0.2] * 4, [0.3] * 3), ([0, 0, 0.5, 1], [0.3, 0, 0])]
    )
    np.testing.assert_allclose(np.linalg.matrix_power(root(negative, 3.0).matrix, 3), negative, atol=1e-10)
    assert root(negative, 2.0).status == Status.NEGATIVE_EIGENVALUE
    assert root(singular, 3.0).status == Status.DEFECTIVE_AT_ZERO
    for power in (1, 2):
        result = root(singular, 1 / power)
        assert result.status in (Status.OK, Status.NEGATIVE_ENTRIES)
        np.testing.assert_allclose(result.matrix, np.linalg.matrix_power(singular, power), atol=1e-14)
