import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.linalg
from hypothesis import given
from hypothesis import strategies as st

import jaxmarkov as jm

STATES = ["well", "ill", "dead"]
P = np.array([[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0, 0, 1]])
Q = np.array([[-0.3, 0.2, 0.1], [0.4, -0.9, 0.5], [0, 0, 0]])


def test_gamblers_ruin_matches_closed_form():
    chain = jm.Chain([[1, 0, 0, 0], [0.5, 0, 0.5, 0], [0, 0.5, 0, 0.5], [0, 0, 0, 1]], states=range(4))
    assert chain.classes == (("0",), ("1", "2"), ("3",))
    assert (chain.recurrent, chain.periods, chain.ergodic) == ((True, False, True), (1, 2, 1), False)
    assert (chain.absorbing_states, chain.transient_states) == (("0", "3"), ("1", "2"))
    np.testing.assert_allclose(chain.absorption_probabilities()["3"], [1 / 3, 2 / 3])
    np.testing.assert_allclose(chain.absorption_times(), [2, 2])
    assert chain.mean_first_passage(to=3).tolist() == [np.inf, np.inf, np.inf, 0]
    np.testing.assert_allclose(chain.mean_first_passage(to=[0, 3]), [0, 2, 2, 0])
    np.testing.assert_allclose(chain.limiting(1), [2 / 3, 0, 0, 1 / 3])


@given(st.integers(0, 10**6), st.integers(1, 8))
def test_sparse_chain_satisfies_definitions(seed, state_count):
    rng = np.random.default_rng(seed)
    p = (
        rng.uniform(0.5, 1, (state_count, state_count)) * (rng.random((state_count, state_count)) < 0.15)
        + np.eye(state_count)[rng.integers(state_count, size=state_count)]
    )
    p /= p.sum(axis=1, keepdims=True)
    chain = jm.Chain(p)
    powers = [np.linalg.matrix_power(p, n) for n in range(1, 3 * state_count)]
    np.testing.assert_allclose(
        chain.limiting(), np.linalg.matrix_power((p + np.eye(state_count)) / 2, 2**20), atol=1e-8
    )
    np.testing.assert_allclose(chain.stationary().to_numpy() @ p, chain.stationary(), atol=1e-14)
    for members, period in zip(chain.classes, chain.periods, strict=True):
        i = chain.states.index(members[0])
        assert period == np.gcd.reduce([0, *(n for n, power in enumerate(powers, 1) if power[i, i] > 0)])
    passage = chain.mean_first_passage().to_numpy()
    onward = 1 + np.nan_to_num(
        np.where(p[:, :, None] > 0, passage[None], 0) * p[:, :, None], posinf=np.inf
    ).sum(axis=1)
    np.testing.assert_allclose(onward, passage + np.diag(chain.mean_recurrence()))


def test_rare_transitions_retain_relative_accuracy():
    chain = jm.Chain([[1, 1e-18], [3e-18, 1]])
    np.testing.assert_allclose(chain.stationary(), [[0.75, 0.25]])
    assert chain.mean_first_passage().loc["1", "2"] == pytest.approx(1e18)


def test_process_matches_definitions():
    process = jm.Process(Q * (1 - np.eye(3)), STATES)
    np.testing.assert_allclose(process.chain(2.5).matrix, scipy.linalg.expm(2.5 * Q), atol=1e-13)
    np.testing.assert_allclose(process.absorption_times(), np.linalg.solve(-Q[:2, :2], np.ones(2)))
    np.testing.assert_allclose(process.jump_chain().matrix.loc["well"], [0, 2 / 3, 1 / 3])
    np.testing.assert_allclose(jm.Process([[0, 1], [3, 0]]).mean_recurrence(), 4 / 3)
    for matrix, message in [
        (P, "use `Chain`"),
        (Q - np.diag([0.1, 0, 0]), "row '1' sums to"),
        (-Q, "negative"),
    ]:
        with pytest.raises(jm.InputError, match=message):
            jm.Process(matrix)


@pytest.mark.parametrize("half_cycle", [False, True])
def test_chain_trace_matches_explicit_recursion(half_cycle):
    later = np.array([[0.5, 0.3, 0.2], [0, 0.5, 0.5], [0, 0, 1]])
    shuffled = pd.DataFrame(later, STATES, STATES).iloc[::-1, ::-1]
    rows = [np.array([1000.0, 0, 0])]
    for cycle in range(6):
        rows.append(rows[-1] @ (P if cycle < 2 else later))
    costs = np.array(rows) @ [10, 50, 0] / 1.035 ** (np.arange(7) / 4)
    expected = scipy.integrate.trapezoid(costs) if half_cycle else costs[:-1].sum()
    for changes in ({2: shuffled}, [P, P, later], lambda cycle: P if cycle < 2 else later):
        trace = jm.Chain(P, STATES).trace(
            6,
            {"well": 1000},
            rewards={"cost": {"ill": 50, "well": 10}},
            changes=changes,
            cycle_length=0.25,
            discount=0.035,
            half_cycle=half_cycle,
        )
        np.testing.assert_allclose(trace.occupancy, rows)
        assert trace.totals["cost"] == pytest.approx(expected)


def test_process_trace_matches_quadrature():
    def compute_occupancy(t):
        return (scipy.linalg.expm(min(t, 1.5) * Q) @ scipy.linalg.expm(max(t - 1.5, 0) * 2 * Q))[0]

    trace = jm.Process(Q, STATES).trace(
        [1, 4], "well", rewards={"qaly": [1, 0.6, 0]}, changes={1.5: 2 * Q}, discount=0.03
    )
    expected = scipy.integrate.quad(
        lambda t: compute_occupancy(t) @ [1, 0.6, 0] / 1.03**t, 0, 4, points=[1.5]
    )[0]
    assert trace.totals["qaly"] == pytest.approx(expected, rel=1e-9)
    np.testing.assert_allclose(trace.occupancy.loc[4], compute_occupancy(4))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"initial": "wel"}, "Did you mean 'well'"),
        ({"initial": [1, 0]}, "number for each of the 3 states"),
        ({"rewards": {"cost": [1, 2, 3]}, "discount": 3.5}, "write 0.035"),
        ({"rewards": {"cost": np.ones((4, 3))}}, "each of the 5 steps"),
        ({"changes": {2: np.eye(2)}}, "`changes` at 2"),
    ],
)
def test_trace_rejects_invalid_options(keywords, message):
    with pytest.raises(jm.InputError, match=message):
        jm.Chain(P, STATES).trace(5, **{"initial": "well", **keywords})


@pytest.mark.parametrize(
    ("subjects", "steps"), [(40_001, 5), pytest.param(1, 300_000, marks=pytest.mark.slow), (1500, 300)]
)
def test_simulated_transitions_match_matrix(subjects, steps):
    p = np.array([[0.7, 0.3, 0], [0.1, 0.6, 0.3], [0.5, 0, 0.5]])
    paths = jm.Chain(p).simulate(subjects=subjects, steps=steps, seed=1, initial=[1, 3, 0])
    assert paths.shape == (subjects, steps + 1)
    assert np.array_equal(paths, jm.Chain(p).simulate(subjects, steps, seed=1, initial=[1, 3, 0]))
    counts = np.bincount((3 * paths[:, :-1] + paths[:, 1:]).ravel(), minlength=9).reshape(3, 3)
    totals = counts.sum(axis=1, keepdims=True)
    assert (np.abs(counts - totals * p) <= 4 * np.sqrt(totals * p * (1 - p))).all()
    assert abs(paths[:, 0].mean() - 0.75) < 4 * 0.44 / np.sqrt(subjects)
    assert steps < 100 or len(np.unique(paths, axis=0)) == subjects


def test_simulated_process_matches_occupancy():
    observed = jm.Process(Q, STATES).simulate(20_000, [0, 2], seed=3, initial="ill")
    assert (observed[:, 0] == 1).all()
    np.testing.assert_allclose(np.bincount(observed[:, 1]) / 20_000, scipy.linalg.expm(2 * Q)[1], atol=0.014)
