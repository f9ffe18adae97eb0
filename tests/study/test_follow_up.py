"""Visit schedules, dropout, entry, allocation and common random numbers, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import expm

import jaxmarkov as jm
from jaxmarkov.study import Cohort
from jaxmarkov.study.design import build_cells
from jaxmarkov.study.sampling.sampler import Batch, Sampler

SUBJECT_COUNT = 60_000
GENERATOR = np.array([[-0.5, 0.4, 0.1], [0.2, -0.5, 0.3], [0, 0, 0]])  # of the fixture `process`
MISCLASSIFICATION = np.array([[0.8, 0.2, 0], [0.3, 0.7, 0], [0, 0, 1]])


def build_sampler(truth, common_random_numbers=False, **factors):
    defaults = {"subjects": SUBJECT_COUNT, "initial": [1, 0, 0]}
    (cell,) = build_cells(truth, defaults | factors, None, common_random_numbers)
    return Sampler(cell, 0)


def draw_visits(truth, **factors):
    visits = build_sampler(truth, **factors).sample_visits(np.zeros(1, int))
    return visits.time[0, :SUBJECT_COUNT], visits.state[0, :SUBJECT_COUNT]


def assert_distribution(state, expected):
    """Compare the proportions of the recorded states with `expected`, whose remainder is unrecorded."""
    expected = np.append(max(1 - expected.sum(), 0), expected)
    actual = np.bincount(state + 1, minlength=len(expected)) / len(state)
    error = np.sqrt(np.abs(expected * (1 - expected)) / len(state))
    np.testing.assert_array_less(np.abs(actual - expected), 4 * error + 1e-9)


def test_visit_times_follow_transition_matrices(process, chain):
    times = [0, 1, 2, 5, 7]
    for truth, matrix in ((process, expm(GENERATOR)), (chain, np.asarray(chain.values))):
        time, state = draw_visits(truth, visit_times=times)
        assert (time == times).all()
        for visit, elapsed in enumerate(times):
            assert_distribution(state[:, visit], np.linalg.matrix_power(matrix, elapsed)[0])


@pytest.mark.slow
def test_chain_counts_by_gap_hold_every_interval(chain):
    sampler = build_sampler(chain, subjects=50, visit_times=[0, 1, 2, 5], missed=0.3)
    gaps = sampler.build_table(0).groupby("subject")["time"].diff().value_counts().sort_index()
    counts = Batch(sampler, 0, 1, 1).counts_by_gap[0].sum(axis=(1, 2))
    assert dict(zip(sampler.gaps, counts, strict=True)) == gaps.to_dict()


@pytest.mark.slow
def test_gaps_by_observed_state_follow_records(process):
    gaps = np.array([1, 0.25, 1])
    time, state = draw_visits(process, interval={"well": 1, "ill": 0.25}, misclassification=MISCLASSIFICATION)
    np.testing.assert_allclose(np.diff(time), gaps[state[:, :-1]])
    probabilities = np.array([1.0, 0, 0])
    for visit in range(5):
        joint = probabilities[:, None] * MISCLASSIFICATION
        assert_distribution(state[:, visit], joint.sum(axis=0))
        probabilities = sum(joint[:, record] @ expm(GENERATOR * gap) for record, gap in enumerate(gaps))


def test_gaps_by_true_state_follow_time_changed_process(process):
    time, state = draw_visits(process, interval={"well": 1, "ill": 0.25}, visits_depend_on="true")
    gaps = np.array([1, 0.25, 1])
    # The last column of this exponential integrates the gap over the scheduled time.
    augmented = np.block([[GENERATOR * gaps[:, None], gaps[:, None]], [np.zeros((1, 4))]])
    for visit in range(1, 5):
        expected = expm(augmented * visit)[0]
        assert_distribution(state[:, visit], expected[:3])
        assert abs(time[:, visit].mean() - expected[3]) < 4 * time[:, visit].std() / np.sqrt(SUBJECT_COUNT)


@pytest.mark.parametrize("depends_on", ["observed", "true"])
def test_dropout_and_missed_visits_by_state_match_recursion(process, depends_on):
    dropout = np.array([0.05, 0.4, 0])
    missed = np.array([0.5, 0.1, 0])
    _, state = draw_visits(
        process,
        dropout={"well": 0.05, "ill": 0.4},
        missed={"well": 0.5, "ill": 0.1},
        visits_depend_on=depends_on,
        dropout_depends_on=depends_on,
    )
    index = np.s_[None, :] if depends_on == "true" else np.s_[:, None]
    joint = np.diag([1.0, 0, 0])  # [last record, true state] of the subjects that remain
    for visit in range(1, 5):
        joint = joint @ expm(GENERATOR) * (1 - dropout[index])
        recorded = (joint * (1 - missed[index])).sum(axis=0)
        assert_distribution(state[:, visit], recorded)
        joint = joint * missed[index] + np.diag(recorded)


def test_staggered_entry_censors_at_end_of_study(process):
    _, state = draw_visits(process, accrual=3, duration=4.5)
    for visit in range(5):
        assert_distribution(state[:, visit], expm(GENERATOR * visit)[0] * min((4.5 - visit) / 3, 1))


@pytest.mark.slow
def test_exact_follow_up_ends_at_end_of_study():
    recurrent = jm.Process([[0, 0.3], [0.3, 0]])
    table = build_sampler(recurrent, subjects=5000, initial="1", accrual=3, observation="exact").build_table(
        0
    )
    quantiles = table.groupby("subject")["time"].last().quantile([0, 0.25, 0.5, 1])
    np.testing.assert_allclose(quantiles, [1, 1.75, 2.5, 4], atol=0.07)


def test_allocation_sets_sizes_of_arms(process):
    cohort = Cohort(process, {"treated": 0.5, "sex": 2})
    sampler = build_sampler(cohort, subjects=120, allocation=[1, 2])
    assert sampler.cell.is_regular and sampler.sizes.tolist() == [20, 20, 40, 40]
    assert build_sampler(cohort, subjects=120, allocation={"sex": [3, 1]}).sizes.tolist() == [45, 15, 45, 15]
    cohort = Cohort(process, {"treated": 0.5, "age": 1}, {"age": range(20)})
    visits = build_sampler(cohort, allocation=[1, 3]).sample_visits(np.zeros(1, int))
    assert_distribution(visits.pattern[0] // 20, np.array([0.25, 0.75]))


@pytest.mark.slow
@pytest.mark.parametrize("value_count", [2, 40])
def test_weighted_fit_draws_subjects_by_weight(value_count):
    subject = np.repeat(np.arange(200), 2)
    dose = subject % value_count / (value_count - 1)
    state = np.where((np.arange(400) % 2 == 1) & (subject % 3 == 0), "ill", "well")
    table = pd.DataFrame({"subject": subject, "time": np.arange(400) % 2, "state": state, "dose": dose})
    fit = jm.fit(table.assign(weight=1 + 3 * (dose > 0.5)), covariates="dose", weights="weight")
    drawn = build_sampler(fit, subjects=20_000, initial="well", visits=2).build_table(0)
    assert (drawn["dose"] > 0.5).mean() == pytest.approx(0.8, abs=0.012)


@pytest.mark.slow
def test_common_random_numbers_couple_subjects_across_cells(process):
    def draw_table(**factors):
        defaults = {"subjects": 40, "jitter": 0.3, "missed": 0.2, "sojourn_shape": 1}
        return build_sampler(Cohort(process, {"treated": 0.5}), True, **defaults | factors).build_table(2)

    small = draw_table()
    large = draw_table(subjects=80, visits=7)
    large["subject"] -= 20 * large["treated"].astype(int)
    shared = small.merge(large, on=["subject", "time", "treated"])
    assert len(shared) == len(small) and (shared["state_x"] == shared["state_y"]).all()
    assert 0.8 < (draw_table(sojourn_shape=1.1)["state"] == small["state"]).mean() < 1
    cells = build_cells(process, {"subjects": [40, 80]}, None, True)
    assert len({cell.digest.tobytes() for cell in [*cells, *build_cells(process, {"subjects": 40})]}) == 3


@pytest.mark.slow
def test_common_random_numbers_keep_distribution(process):
    _, state = draw_visits(process, common_random_numbers=True, dropout=0.1)
    for visit in range(5):
        assert_distribution(state[:, visit], expm(GENERATOR * visit)[0] * 0.9**visit)


@pytest.mark.parametrize(
    ("factors", "message"),
    [
        ({"visit_times": [1, 2]}, "increasing times from 0"),
        ({"visit_times": [0, 2], "visits": 3}, "replaces `visits`"),
        ({"visit_times": [0, 1, 3], "estimators": "da"}, "needs equally spaced"),
        ({"interval": {"well": 1}}, "Add ill"),
        ({"dropout": {"ill": 2}}, "dropout"),
        ({"visits_depend_on": "hidden"}, "Choose from: observed, true"),
        ({"accrual": 5}, "exceeds the study's `duration`"),
        ({"allocation": [1, 2]}, "needs a covariate"),
    ],
)
def test_invalid_follow_up_is_refused(process, factors, message):
    with pytest.raises(jm.InputError, match=message):
        jm.study(process, **factors)
