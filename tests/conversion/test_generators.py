import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.special

import jaxmarkov as jm

COUNTS = np.array([[160, 39, 1], [20, 140, 40], [0, 0, 0]])
Q = np.array([[-0.3, 0.2, 0.1], [0.4, -0.9, 0.5], [0, 0, 0]])


@pytest.mark.parametrize("method", ["mle", "da", "wa", "qo"])
@pytest.mark.parametrize("scale", [1, 100, 5000])
def test_generator_recovers_exact_intensities(method, scale):
    result = jm.generator(scale * scipy.linalg.expm(2 * Q), interval=2, method=method)
    np.testing.assert_allclose(result.intensity, Q, atol=1e-12)
    assert (result.embeddable, result.loglik is None) == (True, scale < 5000)
    assert result.error < 1e-12


def test_repairs_match_definitions():
    log = scipy.linalg.logm(np.vstack([COUNTS[:2] / 200, [0, 0, 1]]))
    diagonal_entry, move, negative = log[0]
    rates = {"da": move, "wa": -diagonal_entry, "qo": move + negative / 2}
    for method, rate in rates.items():
        result = jm.generator(COUNTS, method=method)
        np.testing.assert_allclose(result.intensity, [[-rate, rate, 0], *log[1:]], atol=1e-12)
        assert result.embeddable is False
        assert "negative rates" in result.verdict


@pytest.mark.slow
def test_mle_matches_nelder_mead():
    def loss(x):
        rates = np.array([[0, x[0], x[1]], [x[2], 0, x[3]], [0, 0, 0]])
        return -scipy.special.xlogy(COUNTS, scipy.linalg.expm(3 * (rates - np.diag(rates.sum(axis=1))))).sum()

    best = scipy.optimize.minimize(
        loss, np.full(4, 0.05), bounds=[(0, 1)] * 4, method="Nelder-Mead", tol=1e-11
    )
    result = jm.generator(COUNTS, interval=3)
    assert result.loglik == pytest.approx(-best.fun, abs=1e-7)
    np.testing.assert_allclose(result.intensity.to_numpy()[[0, 0, 1, 1], [1, 2, 0, 2]], best.x, atol=1e-6)
    assert result.intensity.iloc[0, 2] == 0
    refits = result.bootstrap(100, seed=1)
    assert refits.failed == 0
    assert result.fit.loglik == pytest.approx(result.loglik)
    np.testing.assert_allclose(refits.transition_matrix(3).se.iloc[1, 2], np.sqrt(0.2 * 0.8 / 200), rtol=0.3)
    assert refits.intensity().se.iloc[1, 2] == pytest.approx(result.fit.intensity().se.iloc[1, 2], rel=0.3)
    assert jm.generator(COUNTS, 3, transitions="1->2,2->1,2->3").loglik == pytest.approx(result.loglik)
    with pytest.raises(jm.InputError, match="observed 2->1"):
        jm.generator(COUNTS, transitions="1->2,2->3")


def test_generator_finds_non_principal_logarithm():
    # The rates around the ring are so fast that an eigenvalue winds past the negative axis.
    ring = np.array([[-4, 4, 0], [0, -4.5, 4.5], [3.8, 0, -3.8]])
    result = jm.generator(scipy.linalg.expm(ring), method="qo")
    assert result.embeddable
    assert result.error < 1e-10


@pytest.mark.parametrize(
    ("matrix", "reason"),
    [
        ([[0.2, 0.8, 0], [0.7, 0.3, 0], [0, 0, 1]], "no real logarithm"),
        ([[0.5, 0.3, 0.2], [0.5, 0.3, 0.2], [0, 0, 1]], "singular"),
        ([[0.8, 0.2, 0], [0, 0.7, 0.3], [0, 0, 1]], "1->3 can happen in steps"),
    ],
)
@pytest.mark.slow
def test_non_embeddable_matrix_reports_reason_and_error(matrix, reason):
    result = jm.generator(matrix, method="da")
    assert result.embeddable is False
    assert reason in result.verdict
    assert result.error == pytest.approx(
        np.linalg.norm(result.process().transition_matrix() - np.array(matrix))
    )
    assert result.error < 0.6
    with pytest.raises(jm.InputError, match="needs counts"):
        result.bootstrap()


def test_diagonal_counts_give_zero_rates_and_invalid_row_raises():
    assert not jm.generator(np.diag([5, 7, 2])).intensity.any(axis=None)
    with pytest.raises(jm.InputError, match=r"row '1' sums to 0\.9"):
        jm.generator([[0.7, 0.2], [0.1, 0.9]])
