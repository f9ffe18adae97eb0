"""Wald limits and bootstrap resampling."""

import jax
import numpy as np
import pytest
from scipy.special import expit, logit

from jaxmarkov.errors import InputError
from jaxmarkov.inference import bootstrap
from jaxmarkov.inference.intervals import compute_wald_limits


@pytest.mark.parametrize("compute_limits", [compute_wald_limits, jax.jit(compute_wald_limits)])
def test_wald_scale_follows_the_range(compute_limits):
    value = np.array([0.2, 0.2, -0.2, 0.2, 0.0])
    low = np.array([0, 0, -np.inf, -np.inf, 0])
    high = np.array([1, np.inf, 0, np.inf, np.inf])
    with jax.enable_x64():
        limits = compute_limits(value, 0.1, low, high)
    for limit, step in zip(limits, (-0.1, 0.1), strict=True):
        logit_limit = expit(logit(0.2) + step / 0.16)
        expected = [logit_limit, 0.2 * np.exp(step / 0.2), -0.2 * np.exp(-step / 0.2), 0.2 + step, step]
        np.testing.assert_allclose(limit, expected, rtol=1e-12)


def test_cluster_multiplicities_count_the_sampled_indices():
    indices = np.random.default_rng([3, 1]).integers(7, size=(2, 7))
    expected = [np.bincount(row, minlength=7) for row in indices]
    np.testing.assert_array_equal(bootstrap.resample_clusters(bootstrap.create_rng(3, 1), 7, 2).T, expected)


def test_resampled_rows_keep_their_totals_and_means():
    counts = np.array([[30.5, 10, 0], [0, 0, 0], [5, 5, 10]])
    draws = bootstrap.resample_rows(counts, 4000, seed=0)
    np.testing.assert_allclose(draws.sum(axis=2), np.tile(counts.sum(axis=1), (4000, 1)))
    np.testing.assert_allclose(draws.mean(axis=0), counts, rtol=0.03)


def test_select_converged_counts_failures_and_needs_two_refits():
    refits, failed_count = bootstrap.select_converged(np.arange(3), np.array([True, False, True]), "less")
    assert (refits.tolist(), failed_count) == ([0, 2], 1)
    with pytest.raises(InputError, match="Fewer than two"):
        bootstrap.select_converged(np.arange(2), np.array([True, False]), "less")
