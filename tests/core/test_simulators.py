"""The simulators and counts, against exact distributions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

from jaxmarkov.core import counts
from jaxmarkov.core.sampling import chains, multinomial, paths
from jaxmarkov.core.sampling.keys import make_key, make_keys
from jaxmarkov.core.sampling.sojourns import PiecewiseRates
from jaxmarkov.core.status import Status

P = np.array([[0.5, 0.5, 0.0], [0.02, 0.28, 0.7], [0.0, 0.0, 1.0]])
Q = np.array([[-1.0, 0.7, 0.3], [0.2, -0.5, 0.3], [0.0, 0.0, 0.0]])
alias_table = jax.jit(chains.build_alias_table)


def assert_follows(observed, probabilities):
    """Check frequencies by a chi-squared test, in which rare outcomes are pooled."""
    expected = observed.sum() * probabilities
    assert not observed[probabilities == 0].any()
    common = expected > 10
    gaps = np.append((observed - expected)[common], (observed - expected)[~common].sum())
    statistic = (gaps**2 / np.append(expected[common], max(expected[~common].sum(), 1))).sum()
    assert stats.chi2.sf(statistic, common.sum()) > 1e-4


@given(st.lists(st.sampled_from([0, 0, 1, 2, 1e-12, 1e-6, 0.3, 8]), min_size=7, max_size=7).filter(any))
def test_an_alias_table_holds_exactly_its_probabilities(weights):
    expected = np.array(weights) / sum(weights)
    table = np.asarray(alias_table(expected))[0].astype(int)
    thresholds = (table >> 3) / 2**32
    actual = thresholds + np.bincount(table & 7, 1 / 8 - thresholds, minlength=8)
    np.testing.assert_allclose(actual, np.append(expected, 0), rtol=0, atol=1e-9)
    assert not actual[np.append(expected, 0) == 0].any()


def test_a_chain_seen_every_third_cycle_follows_the_cubed_matrix():
    simulate = jax.jit(lambda key: chains.simulate_chain(key, P, jnp.arange(30_000) % 3, 3, every=3))
    observed = np.asarray(counts.count_transitions(simulate(make_key(1)), 3))
    for row, expected in zip(observed, np.linalg.matrix_power(P, 3), strict=True):
        assert_follows(row, expected)


def test_make_keys_equals_make_key_for_each_number():
    seed = 2**62 + 5
    numbers = np.array([0, 7, 2**32 - 1])
    actual = jax.jit(make_keys)(seed, np.array([2**32 - 2, 3]), numbers)
    expected = [jax.random.key_data(make_key(seed, 2**32 - 2, 3, number)) for number in numbers]
    np.testing.assert_array_equal(jax.random.key_data(actual), expected)


def test_long_path_is_continuous_across_segments():
    simulate = jax.jit(lambda matrix: chains.simulate_chain(make_key(2), matrix, jnp.array([0, 1]), 9001))
    cycle = np.roll(np.eye(3), 1, axis=1)  # paths from different states never merge
    np.testing.assert_array_equal(simulate(cycle), (np.arange(9002) + np.array([[0], [1]])) % 3)
    lazy = 0.8 * np.eye(3) + 0.2 * cycle
    for row, expected in zip(np.asarray(counts.count_transitions(simulate(lazy), 3)), lazy, strict=True):
        assert_follows(row, expected)


def test_counts_skip_gaps_and_proportions_fill_empty_rows():
    actual = counts.count_transitions(jnp.array([[0, 1, 1, -1, 0], [1, 0, 7, 0, 1]]), 3)
    np.testing.assert_array_equal(actual, [[0, 2, 0], [1, 1, 0], [0, 0, 0]])
    np.testing.assert_array_equal(counts.row_proportions(actual), [[0, 1, 0], [0.5, 0.5, 0], [0, 0, 1]])
    np.testing.assert_allclose(counts.row_proportions(actual, 1 / 3)[2], 1 / 3)


@pytest.mark.parametrize(
    ("max_subject_count", "sizes"),
    [
        (63, [1, 63]),
        (255, [1, 64, 200, 255]),
        (1023, [1023]),
        (1000, [1000]),
        pytest.param(None, [30, 600, 10**5], marks=pytest.mark.slow),
    ],
)
def test_drawn_counts_are_binomial_by_every_method(max_subject_count, sizes):
    keys = jax.random.split(make_key(3), 20_000)
    draw = jax.jit(
        lambda n: multinomial.draw_counts(
            keys,
            multinomial.build_conditional_binomials(P, np.eye(3)[1], max_subject_count),
            n,
            1,
            max_subject_count,
        )
    )
    for subject_count in sizes:
        drawn = np.asarray(draw(subject_count)).astype(int)
        assert (drawn[1].sum(axis=0) == subject_count).all() and not drawn[[0, 2]].any()
        for state in range(3):
            exact = stats.binom.pmf(np.arange(subject_count + 1), subject_count, P[1, state])
            assert_follows(np.bincount(drawn[1, state], minlength=subject_count + 1), exact)


def test_visits_and_exact_paths_are_views_of_one_history_that_follows_the_exponential():
    start = jnp.arange(20_000) % 2
    times = np.array([0.0, 0.5, 3.0])
    generators = jnp.where(start == 0, Q[..., None], 2 * Q[..., None])
    observed, entry_times = jax.jit(paths.states_at)(make_key(4), generators, start, times)
    for first in (0, 1):
        expected = linalg.expm(3 * (1 + first) * Q)[first]
        assert_follows(np.bincount(observed[first::2, 2], minlength=3), expected)
    exact = jax.jit(paths.simulate_paths, static_argnums=4)
    time, state, status = map(np.asarray, exact(make_key(4), generators, start, 3.0, 20))
    latest = (time[:, None] <= times[:, None]).sum(axis=2) - 1
    np.testing.assert_array_equal(np.take_along_axis(state, latest, 1), observed)
    np.testing.assert_array_equal(np.take_along_axis(time, latest, 1), entry_times)
    assert status == Status.OK
    fast_generators = np.array([[-50.0, 50, 0], [50, -50, 0], [0, 0, 0]])[..., None] + 0 * generators
    assert exact(make_key(4), fast_generators, start, 3.0, 20).status == Status.STEP_LIMIT


def test_piecewise_rates_follow_the_product_of_exponentials():
    generators = np.array([Q, 0 * Q, [[-0.1, 0.1, 0], [2, -2, 0], [0, 0, 0]]])
    lengths = np.array([0.5, 1.0, 0.7])
    exit_rates = -np.diagonal(generators, axis1=1, axis2=2)
    rates = PiecewiseRates(
        first_segment=np.zeros(20_000, int),
        last_segment=np.full(20_000, 2),
        begin=np.cumsum(lengths) - lengths,
        cumulative_hazard=np.cumsum(exit_rates * lengths[:, None], axis=0) - exit_rates * lengths[:, None],
        pattern=np.arange(3),
        rates=generators.clip(0),
    )
    states, _ = jax.jit(paths.states_at)(make_key(5), rates, np.zeros(20_000, int), np.cumsum(lengths))
    expected = np.eye(3)[0]
    for visit, generator in enumerate(generators):
        expected = expected @ linalg.expm(lengths[visit] * generator)
        assert_follows(np.bincount(states[:, visit], minlength=3), expected)


def test_paths_accept_any_sojourn_sampler():
    class WeibullSojourns(NamedTuple):
        shape: float

        def sample_sojourn(self, key, state, begin):
            sojourn = jax.random.exponential(key, state.shape) ** (1 / self.shape)
            return begin + jnp.where(state == 0, sojourn, jnp.inf), state + 1

    simulate = jax.jit(paths.simulate_paths, static_argnums=4)
    time = simulate(make_key(6), WeibullSojourns(2.0), np.zeros(5000, int), 100.0, 1).time
    assert stats.kstest(np.asarray(time[:, 1]), stats.weibull_min(2).cdf).pvalue > 1e-4
