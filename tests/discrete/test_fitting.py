import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special
import scipy.stats

import jaxmarkov as jm
from jaxmarkov.discrete import multistart
from jaxmarkov.discrete.fitter import fit_counts
from jaxmarkov.discrete.model import CountBatch

P = np.array([[0.7, 0.2, 0.1], [0.15, 0.6, 0.25], [0.2, 0.1, 0.7]])


def simulate_paths(matrix, subject_count, step_count, seed):
    rng = np.random.default_rng(seed)
    paths = np.zeros((subject_count, step_count + 1), int)
    for step in range(step_count):
        paths[:, step + 1] = (rng.random((subject_count, 1)) > matrix.cumsum(axis=1)[paths[:, step]]).sum(
            axis=1
        )
    return paths


def build_long_table(paths):
    subject, time = np.indices(paths.shape)
    return pd.DataFrame({"id": subject.ravel(), "time": time.ravel(), "state": paths.ravel()})


def compute_loglik(matrix, counts):
    return sum(
        scipy.special.xlogy(table, np.linalg.matrix_power(matrix, k)).sum() for k, table in counts.items()
    )


PATHS = simulate_paths(P, 200, 6, 0)
COUNTS = np.histogram2d(PATHS[:, :-1].ravel(), PATHS[:, 1:].ravel(), 3)[0]


def test_every_input_format_returns_row_proportions():
    table = build_long_table(PATHS).sample(frac=1, random_state=0)
    dated = table.assign(time=[pd.Timestamp(2001, 1 + month, 1) for month in table.time])
    wide = pd.DataFrame(PATHS, columns=[f"visit{i}" for i in range(7)]).rename_axis("id").reset_index()
    for fit in [
        jm.fit_discrete(PATHS),
        jm.fit_discrete(PATHS * 10 - 5),
        jm.fit_discrete(np.array(list("abc"))[PATHS].tolist()),
        jm.fit_discrete([*PATHS[1:], PATHS[0, :4], [], PATHS[0, 3:]]),
        jm.fit_discrete(
            table.assign(time=table.time * 0.1), subject="id", time="time", state="state", cycle=0.1
        ),
        jm.fit_discrete(dated, cycle=1 / 12),
        jm.fit_discrete(wide, subject="id"),
        jm.fit_discrete(counts=COUNTS),
    ]:
        np.testing.assert_allclose(fit.matrix, COUNTS / COUNTS.sum(axis=1, keepdims=True))
        assert fit.loglik == pytest.approx(compute_loglik(fit.values, {1: COUNTS}))


@pytest.mark.parametrize("state_count", [3, 11, 12])
def test_long_sequence_counts_match_histogram(state_count):
    path = np.random.default_rng(0).integers(state_count, size=300_001)
    expected = np.histogram2d(path[:-1], path[1:], state_count)[0]
    assert np.array_equal(jm.fit_discrete(path).counts[1], expected)


def test_one_cycle_intervals_match_wilson_at_boundary():
    counts = np.array([[7, 3, 0], [0, 12, 0], [0, 0, 0]])
    fit = jm.fit_discrete(counts=counts)
    for i, j in np.ndindex(2, 3):
        expected = scipy.stats.binomtest(counts[i, j], counts[i].sum()).proportion_ci(method="wilson")
        np.testing.assert_allclose([fit.lower.iloc[i, j], fit.upper.iloc[i, j]], expected, atol=1e-12)
    assert fit.matrix.loc["3"].tolist() == fit.upper.loc["3"].tolist() == [0, 0, 1]
    assert "the row has no data: 3" in fit.notices[0]
    assert fit.bootstrap(50).transition_matrix().upper.iloc[0, 2] == fit.upper.iloc[0, 2]


def test_missed_visits_match_numerical_maximum_and_hessian():
    incomplete_paths = np.where(np.random.default_rng(1).random(PATHS.shape) < 0.3, np.nan, PATHS)
    fit = jm.fit_discrete(incomplete_paths)
    counts = {k: table.to_numpy() for k, table in fit.counts.items()}
    assert (
        sum(table.sum() for table in counts.values())
        == (np.isfinite(incomplete_paths).sum(axis=1) - 1).clip(0).sum()
    )

    def compute_loss(x):
        return -compute_loglik(np.column_stack([x.reshape(3, 2), 1 - x.reshape(3, 2).sum(axis=1)]), counts)

    best = scipy.optimize.minimize(
        compute_loss, P[:, :2].ravel(), method="Nelder-Mead", tol=1e-10, options={"maxfev": 9000}
    )
    assert fit.converged
    assert fit.unique
    np.testing.assert_allclose(fit.values[:, :2].ravel(), best.x, atol=1e-6)
    offsets = 1e-4 * np.eye(6)
    hessian = [
        [sum(a * b * compute_loss(best.x + a * u + b * v) for a in (1, -1) for b in (1, -1)) for u in offsets]
        for v in offsets
    ]
    se = np.sqrt(np.diag(np.linalg.inv(np.array(hessian) / 4e-8)))
    np.testing.assert_allclose(fit.se.to_numpy()[:, :2].ravel(), se, rtol=1e-3)
    refits = fit.bootstrap(100, seed=1)
    assert (refits.failed, refits.resampled) == (0, "subjects")
    np.testing.assert_allclose(refits.transition_matrix().se, fit.se, rtol=0.3)


@pytest.mark.slow
def test_alternating_chain_is_recovered_or_listed_as_alternative():
    truth = np.array([[0.1, 0.8, 0.1], [0.8, 0.1, 0.1], [0.2, 0.2, 0.6]])
    fit = jm.fit_discrete(counts={1: 5 * truth, 2: 500 * truth @ truth})
    np.testing.assert_allclose(fit.matrix, truth, atol=1e-6)
    assert fit.unique
    even = jm.fit_discrete(counts={2: 500 * truth @ truth})
    assert not even.unique
    assert "every gap is a multiple of 2" in " ".join(even.notices)
    assert any(np.allclose(other, truth, atol=1e-5) for other in even.alternatives)
    assert even.values[0, 0] > 0.5


def test_valid_principal_root_is_returned_without_search(monkeypatch):
    monkeypatch.delattr(multistart, "run_multistart")
    cycles = np.array([1, 3, 4])
    truths = np.array(
        [P, [[0.1, 0.8, 0.1], [0.8, 0.1, 0.1], [0, 0, 1]], [[0.8, 0.2, 0], [0, 0.7, 0.3], [0, 0, 1]]]
    )
    counts = np.zeros((3, 3, 3, 3))
    for index, gap in enumerate(cycles):
        counts[index, index] = 100 * np.linalg.matrix_power(truths[index], gap)
    fits = fit_counts(CountBatch(counts=counts, cycles=cycles, allowed=np.ones((3, 3, 3), bool)))
    assert fits.converged.all()
    np.testing.assert_allclose(fits.matrix, truths, atol=1e-12)
    np.testing.assert_array_equal(fits.matrix == 0, truths == 0)


@pytest.mark.slow
@pytest.mark.optimized
def test_stopping_starts_early_retains_the_maximum(monkeypatch):
    rng = np.random.default_rng(0)
    powers = np.linalg.matrix_power(rng.dirichlet(np.full(3, 0.3), (40, 3)), 4)
    counts = rng.multinomial(100, powers) * 1.0
    data = CountBatch(counts=counts[:, None], cycles=np.array([4]), allowed=np.ones(counts.shape, bool))

    def compute_logliks():
        fitted = np.linalg.matrix_power(fit_counts(data).matrix, 4)
        return (counts * np.log(np.where(counts > 0, fitted, 1.0))).sum(axis=(1, 2))

    actual = compute_logliks()
    monkeypatch.setattr(multistart, "_select_promising", lambda current, gains, is_retained: is_retained)
    assert (actual >= compute_logliks() - 1e-4).all()


def test_singular_information_is_reported():
    fit = jm.fit_discrete(counts={3: np.full((3, 3), 40)})
    assert not fit.unique
    assert "Not identified" in " ".join(fit.notices)
    assert (fit.lower.min(axis=None), fit.upper.max(axis=None)) == (0, 1)


def test_boundary_estimate_is_zero_with_positive_upper_limit():
    fit = jm.fit_discrete(counts={3: [[50, 30, 1], [0, 40, 30], [0, 0, 9]]})
    assert fit.converged
    assert fit.values[0, 2] == fit.values[1, 0] == fit.lower.iloc[0, 2] == 0
    assert 0.005 < fit.upper.iloc[0, 2] < 0.1
    assert fit.values[2].tolist() == [0, 0, 1]


def test_structural_zeros_and_absorbing_states_are_fixed():
    counts = {3: [[50, 25, 12], [0, 40, 30], [0, 0, 0]]}
    fit = jm.fit_discrete(counts=counts, transitions="1->2,2->3", absorbing="3", prior=0.5)
    assert fit.values[0, 2] == fit.upper.iloc[0, 2] == fit.se.iloc[2, 2] == 0
    same = jm.fit_discrete(counts=counts, allowed=[[1, 1, 0], [0, 1, 1]], prior=0.5)
    np.testing.assert_allclose(same.matrix, fit.matrix, atol=1e-7)
    with pytest.raises(jm.InputError, match=r"0->2 over a gap of 1.*subject \d+ \(row"):
        jm.fit_discrete(build_long_table(PATHS), transitions=["0->1", "1->0", "1->2", "2->0", "2->1"])


def test_prior_changes_estimate_but_not_loglik():
    fit = jm.fit_discrete(counts=[[8, 0], [0, 0]], prior=1)
    assert fit.values.tolist() == [[0.9, 0.1], [0, 1]]
    assert fit.loglik == pytest.approx(8 * np.log(0.9))


def test_labelled_counts_are_matched_by_name():
    first = pd.DataFrame([[3, 1], [1, 1]], ["b", "a"], ["b", "a"])
    fit = jm.fit_discrete(counts={"x": {1: first}, "y": {1: first.iloc[::-1, ::-1]}}, states=["a", "b"])
    assert fit.counts[1].to_numpy().tolist() == [[2, 2], [2, 6]]
    assert fit.test_groups().pearson == pytest.approx(0)


def sum_contingency_tests(tables, power):
    tests = [scipy.stats.chi2_contingency(x[x.any(axis=1)], correction=False, lambda_=power) for x in tables]
    return pytest.approx((sum(test.statistic for test in tests), sum(test.dof for test in tests)))


def test_hypothesis_tests_equal_sums_of_contingency_tests():
    table = build_long_table(PATHS)
    fit = jm.fit_discrete(table.assign(arm=np.where(table.id < 80, "new", "old")), group="arm")
    subject, step = np.indices(PATHS[:, 1:].shape)

    def build_tables(*columns):
        return np.histogramdd(
            np.stack(columns, axis=-1).reshape(-1, 3), [len(np.unique(x)) for x in columns]
        )[0]

    for actual, expected in [
        (fit.test_order(0), [COUNTS]),
        (fit.test_order(), build_tables(PATHS[:, 1:-1], PATHS[:, :-2], PATHS[:, 2:])),
        (fit.test_time(), build_tables(PATHS[:, :-1], step, PATHS[:, 1:])),
        (fit.test_time(2), build_tables(PATHS[:, :-1], step // 3, PATHS[:, 1:])),
        (fit.test_groups(), build_tables(PATHS[:, :-1], subject // 80 > 0, PATHS[:, 1:])),
    ]:
        assert (actual.pearson, actual.df) == sum_contingency_tests(expected, 1)
        assert (actual.likelihood_ratio, actual.df) == sum_contingency_tests(expected, 0)
        assert actual.p_pearson == pytest.approx(scipy.stats.chi2.sf(actual.pearson, actual.df))
    np.testing.assert_allclose(fit.groups["new"].matrix, jm.fit_discrete(PATHS[:80]).matrix)


def test_bootstrap_resamples_subjects():
    # Half the subjects never change state and half always do, so transitions are correlated.
    fit = jm.fit_discrete(np.array([[0] * 21, [0, 1] * 10 + [0]] * 20))
    assert fit.bootstrap(500).transition_matrix().se.iloc[0, 1] > 3 * fit.se.iloc[0, 1]
    assert np.array_equal(fit.bootstrap(9, seed=4).matrices, fit.bootstrap(9, seed=4).matrices)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({}, "either `data`"),
        ({"data": build_long_table(PATHS), "cycle": 0.4}, r"subject 0 \(row \d+\).*snapshots.*round_gaps"),
        ({"data": build_long_table(PATHS), "cycle": 1e-9}, "longest gap"),
        ({"data": build_long_table(PATHS), "states": [0, 1]}, "lacks: 2"),
        ({"data": build_long_table(PATHS), "absorbing": [2]}, "after_absorbing"),
        ({"data": [[1], [2]]}, "no subject is seen twice"),
        ({"data": np.arange(500)}, "states"),
        ({"data": PATHS, "cycle": 3}, "Only a table takes cycle"),
        ({"counts": {1.5: COUNTS}}, "whole number"),
        ({"counts": {1: COUNTS, 2: np.ones((2, 2))}}, "2 states, not 3"),
        ({"counts": -COUNTS}, "negative"),
    ],
)
def test_invalid_input_raises_input_error(keywords, message):
    with pytest.raises(jm.InputError, match=message):
        jm.fit_discrete(**keywords)
