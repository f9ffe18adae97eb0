"""A user's simulator as a truth: its record formats, factors, true values and checkpoints."""

import collections
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm
from jaxmarkov.study import CustomTruth, Estimator
from jaxmarkov.study.design import build_cells
from jaxmarkov.study.sampling.sampler import Sampler

STATES = ["well", "ill"]
TIMES = np.arange(4.0)
TRUE_VALUES = {"rates": {"well->ill": 0.3}}


def simulate_trial(key, subjects, ratio=0.5):
    treated = jnp.arange(subjects) % 2
    onset = jax.random.exponential(key, (subjects,)) / (0.3 * ratio**treated)
    return {"time": TIMES, "state": onset[:, None] <= TIMES, "treated": treated}


def simulate_dose(key, subjects, ratio=0.5):
    dose = jax.random.normal(jax.random.fold_in(key, 1), (subjects,))
    onset = jax.random.exponential(key, (subjects,)) / (0.3 * ratio**dose)
    return {"time": TIMES, "state": onset[:, None] <= TIMES, "covariates": {"treated": dose}}


def simulate_switch(key, subjects, ratio=0.5):
    treated = jax.random.bernoulli(jax.random.fold_in(key, 1), 0.5, (subjects, 4))
    is_onset = jax.random.exponential(key, (subjects, 3)) < 0.3 * ratio ** treated[:, :-1]
    state = jnp.pad(is_onset, ((0, 0), (1, 0))).cumsum(axis=1) > 0
    return {"time": TIMES, "state": state, "treated": treated}


def list_true_values(ratio):
    return {"hazard_ratios": {"treated": {"well->ill": ratio}}}


def build_sampler(simulate, **factors):
    (cell,) = build_cells(CustomTruth(simulate, TRUE_VALUES, STATES), factors)
    return Sampler(cell, 0)


@pytest.mark.slow
@pytest.mark.parametrize("simulate", [simulate_trial, simulate_dose, simulate_switch])
def test_study_estimates_equal_fit_of_same_records(simulate):
    truth = CustomTruth(simulate, list_true_values, STATES)
    result = jm.study(
        truth, subjects=200, ratio=[0.5, 1], estimands="log_hazard_ratios", replicates=48, per_replicate=True
    )
    table = result.performance
    assert list(table.columns[:4]) == ["cell", "truth", "subjects", "ratio"]
    np.testing.assert_allclose(table["true"], np.log([0.5, 1]))
    assert (table["estimated"] == 48).all() and (table["bias"].abs() < 4 * table["bias_mcse"]).all()
    fit = jm.fit(result.data(5, ratio=0.5), states=STATES, covariates="treated", transitions=["well->ill"])
    actual = result.per_replicate.query("cell == 0 and replicate == 5")["estimate"].item()
    assert actual == pytest.approx(fit.coefficients.iloc[1, 0], abs=1e-5)


@pytest.mark.slow
def test_record_formats_give_same_table():
    rows = collections.namedtuple("Rows", ["subject", "time", "state", "mask", "treated"])
    is_kept = np.arange(80).reshape(20, 4) % 3 != 0

    def simulate_grid(key):
        return simulate_trial(key, 20) | {"mask": is_kept}

    def simulate_shuffled_rows(key):
        grid = simulate_trial(key, 20)
        subject, visit = np.divmod(np.random.default_rng(0).permutation(80), 4)
        columns = grid["state"][subject, visit], is_kept[subject, visit], grid["treated"][subject]
        return rows(7 * subject, TIMES[visit], *columns)

    expected = build_sampler(simulate_grid).build_table(3)
    subject, visit = np.nonzero(is_kept)
    assert expected[["subject", "time", "treated"]].T.values.tolist() == [
        list(values) for values in (subject + 1, TIMES[visit], subject % 2)
    ]
    copy = pickle.loads(pickle.dumps(build_sampler(simulate_trial, subjects=20)))
    assert len(copy.build_table(0)) == copy.describe_visits().time.shape[1] * 20
    pd.testing.assert_frame_equal(build_sampler(simulate_shuffled_rows).build_table(3), expected)


@pytest.mark.slow
def test_replicate_larger_than_pilot_keeps_every_record():
    def simulate(key):
        is_large = jax.random.uniform(key) < 0.2
        row = jnp.arange(2**16)
        is_used = row < jnp.where(is_large, 400, 4)
        return {"subject": row // jnp.where(is_large, 10, 2), "time": row, "state": row % 2, "mask": is_used}

    sampler = build_sampler(simulate)
    assert sampler.cell.visit_count == 2
    counts = set((sampler.sample_visits(np.arange(24)).state >= 0).sum(axis=(1, 2)).tolist())
    assert counts == {4, 400}


@pytest.mark.slow
def test_count_and_row_estimators_read_custom_records():
    def estimate_crude(rows):
        exposure = (rows.weight * (rows.origin == 0) * rows.design[1] ** 2).sum()
        return jnp.array([[-1.0, 1.0], [0.0, 0.0]]) * exposure

    truth = CustomTruth(simulate_dose, TRUE_VALUES, STATES)
    estimators = ["da", Estimator(estimate_crude, takes="rows")]
    result = jm.study(truth, subjects=200, estimators=estimators, replicates=2, per_replicate=True)
    table = result.data(1)
    at_risk = table.assign(next=table["state"].shift(-1)).query("time < 3 and state == 'well'")
    expected = [-np.log((at_risk["next"] == "well").mean()), (at_risk["treated"] ** 2).sum()]
    np.testing.assert_allclose(result.per_replicate.query("replicate == 1")["estimate"], expected)


@pytest.mark.slow
def test_checkpoints_resume_and_detect_edited_code(tmp_path):
    def run_study(rate, **keywords):
        def simulate(key, subjects):
            return simulate_trial(key, subjects, rate)

        return jm.study(CustomTruth(simulate, TRUE_VALUES, STATES), subjects=200, block_size=8, **keywords)

    run_study(0.5, replicates=8, out=tmp_path, threads=1)
    resumed = run_study(0.5, replicates=24, out=tmp_path, threads=2)
    assert resumed.totals.resumed == 8
    pd.testing.assert_frame_equal(resumed.performance, run_study(0.5, replicates=24).performance)
    with pytest.raises(jm.InputError, match="truth"):
        run_study(0.6, replicates=24, out=tmp_path)


def test_levels_may_decide_python_control_flow_and_use_any_sampler():
    def simulate(key, mean_count, scheme):
        count = jax.random.poisson(key, mean_count if mean_count > 1 else 1.0, (30, 1))
        step = {"weekly": 7, "daily": 1}[scheme]
        return {"time": step * jnp.arange(2), "state": 1 + (count > 2) * jnp.arange(2), "kind": "exact"}

    (cell,) = build_cells(CustomTruth(simulate, {}), {"mean_count": 2.5, "scheme": "weekly"})
    assert cell.labels == {"truth": "truth", "mean_count": 2.5, "scheme": "weekly"}
    assert (cell.truth.transitions, cell.interval, cell.observation) == (["1->2"], 7, "exact")


@pytest.mark.parametrize(
    ("fields", "factors", "message"),
    [
        ({"state": None}, {}, "must return a dict or named tuple"),
        ({"treated": np.zeros(3)}, {}, r"`treated` with shape \(3,\)"),
        ({"time": np.zeros(4)}, {}, "at the same `time`"),
        ({"time": TIMES * np.nan}, {}, "`time` that is NaN"),
        ({"state": np.full((20, 4), 2)}, {}, "from 0 to 1"),
        ({}, {"efect": 1}, "Did you mean 'effect'"),
        ({}, {"effect": None}, "parameter `effect`, which is not a factor"),
        ({}, {"dropout": 0.1}, "no parameter `dropout`"),
    ],
)
def test_invalid_simulator_is_refused(fields, factors, message):
    truth = CustomTruth(lambda key, effect: simulate_trial(key, 20) | fields, TRUE_VALUES, STATES)
    with pytest.raises(jm.InputError, match=message):
        jm.study(truth, **{"effect": 1} | factors)


def test_impure_simulator_is_refused():
    with pytest.raises(jm.InputError, match=r"cannot be compiled.*TracerBoolConversionError"):
        build_sampler(lambda key: simulate_trial(key, 20 if jax.random.bernoulli(key) else 10))


@pytest.mark.slow
def test_invalid_record_outside_pilot_names_its_replicate():
    def simulate(key):
        records = simulate_trial(key, 2**14)
        return records | {"state": records["state"] + 2 * (jax.random.uniform(key) < 0.2)}

    sampler = build_sampler(simulate)
    with pytest.raises(jm.InputError, match=r"Replicate \d+ of the truth 'truth' has a `state`"):
        sampler.sample_visits(np.arange(24))
