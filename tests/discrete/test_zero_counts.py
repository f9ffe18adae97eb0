"""Bootstrap intervals for transitions that were never observed."""

import numpy as np
import pytest

import jaxmarkov as jm


@pytest.mark.slow
def test_generator_upper_limit_at_zero_count_is_the_poisson_limit():
    counts = [[50, 0, 0], [0, 70, 30], [0, 0, 0]]
    refits = jm.generator(counts, 2, transitions="1->3,2->3").bootstrap(20)
    rates = refits.intensity()
    expected = -np.log(0.025) / (50 * 2)
    assert (rates.lower.iloc[0, 2], rates.upper.iloc[0, 2]) == pytest.approx((0, expected), abs=1e-7)
    assert rates.lower.iloc[0, 0] == pytest.approx(-expected)
    assert rates.upper.iloc[0, 1] == 0
    assert refits.transition_matrix(6).upper.iloc[0, 2] == pytest.approx(1 - 0.025 ** (3 / 50))
    assert refits.intensity(level=0.8).upper.iloc[0, 2] == pytest.approx(-np.log(0.1) / 100)


@pytest.mark.slow
def test_generator_has_only_a_lower_limit_when_every_subject_leaves():
    counts = [[0, 0, 40], [0, 70, 30], [0, 0, 0]]
    rates = jm.generator(counts, transitions="1->3,2->3").bootstrap(20).intensity()
    assert rates.upper.iloc[0, 2] == np.inf
    assert rates.lower.iloc[0, 2] == pytest.approx(-np.log(1 - 0.025 ** (1 / 40)), rel=1e-3)


@pytest.mark.parametrize("gap", [1, 2])
def test_chain_upper_limit_over_several_cycles_is_the_binomial_limit(gap):
    counts = [[60, 0, 0], [0, 70, 30], [0, 0, 0]]
    fit = jm.fit_discrete(counts={gap: counts}, transitions="1->3,2->3")
    estimate = fit.bootstrap(20).transition_matrix(steps=4)
    assert estimate.upper.iloc[0, 2] == pytest.approx(1 - 0.025 ** (4 / gap / 60), rel=1e-4)
    assert estimate.lower.iloc[0, 0] == pytest.approx(0.025 ** (4 / gap / 60), rel=1e-4)
    assert estimate.upper.iloc[0, 1] == 0


@pytest.mark.parametrize("fit_model", [jm.generator, jm.fit_discrete])
def test_bootstrap_refuses_too_many_replicates(fit_model):
    with pytest.raises(jm.InputError, match="limit"):
        fit_model(counts=[[8, 2, 0], [1, 7, 2], [0, 0, 0]]).bootstrap(5_000_000)
