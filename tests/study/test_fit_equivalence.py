"""A replicate's estimates, standard errors, intervals and status equal those of `fit` on its data."""

import dataclasses
import json

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.linalg

import jaxmarkov as jm
from jaxmarkov.runtime import device
from jaxmarkov.study import Cohort, Estimand, Estimator
from jaxmarkov.study.config import read_study
from jaxmarkov.study.estimators import continuous
from jaxmarkov.study.estimators.batched_fit import CountsFit
from jaxmarkov.study.estimators.continuous import ContinuousFitEstimator
from jaxmarkov.study.execution.checkpoints import REVISION_KEY
from jaxmarkov.study.plan import Plan
from jaxmarkov.study.sampling.sampler import Batch

TRANSITIONS = ["well->ill", "well->dead", "ill->well", "ill->dead"]
ENTRIES = ([0, 0, 1, 1], [1, 2, 0, 2])
PARTS = ["estimate", "se", "lower", "upper"]
ESTIMANDS = ["rates", "sojourn", "probabilities"]


@pytest.fixture
def refitted(monkeypatch):
    """Collect the numbers of the replicates that `fit` itself analyses."""
    numbers = []
    fit_replicate = ContinuousFitEstimator._fit_replicate

    def record(estimator, batch, index, direction_count):
        numbers.append(batch.first + index)
        return fit_replicate(estimator, batch, index, direction_count)

    monkeypatch.setattr(ContinuousFitEstimator, "_fit_replicate", record)
    return numbers


def run_study(truth, **settings):
    defaults = {"subjects": 200, "initial": "well", "replicates": 3, "estimands": ESTIMANDS}
    return jm.study(truth, per_replicate=True, **defaults | settings)


def fit_replicate(result, replicate, **keywords):
    data = result.data(replicate)
    defaults = {"transitions": TRANSITIONS, "states": ["well", "ill", "dead"]}
    if "observation" in data:
        defaults["observation"] = "observation"
    return jm.fit(data, subject="subject", time="time", state="state", **defaults | keywords)


def get_values(result, replicate, estimand):
    return result.per_replicate.query("replicate == @replicate and estimand == @estimand")[PARTS].to_numpy()


def assert_equals_fit(result, replicate, **keywords):
    fit = fit_replicate(result, replicate, **keywords)
    rows = result.per_replicate.query("replicate == @replicate")
    assert set(rows["status"]) == {fit.status}
    options = {"at": 0, "interval": "delta"}
    predictions = {
        "rates": fit.intensity(**options).to_frame()[PARTS].to_numpy().reshape(3, 3, 4)[ENTRIES],
        "sojourn": fit.sojourn(**options).to_frame()[PARTS].to_numpy(),
        "probabilities": fit.transition_matrix(1, **options).to_frame()[PARTS].to_numpy(),
    }
    for estimand in predictions.keys() & set(rows["estimand"]):
        actual = get_values(result, replicate, estimand)
        np.testing.assert_allclose(actual, predictions[estimand], rtol=1e-3, atol=1e-7, err_msg=estimand)
    ratios = rows.query("estimand == 'log_hazard_ratios' and status == 'ok'")
    expected = fit.parameter_table(interval="delta").loc[ratios["element"], PARTS]
    np.testing.assert_allclose(ratios[PARTS], expected, rtol=1e-3, atol=1e-4)
    return fit


@pytest.mark.slow
def test_regular_visits_equal_fit_and_boundary_replicates_stay_batched(refitted):
    process = jm.Process([[0, 0.4, 0.005], [0.2, 0, 0.3], [0, 0, 0]], states=["well", "ill", "dead"])
    result = run_study(process, replicates=40)
    rate = result.per_replicate.query("estimand == 'rates' and element == 'well->dead'")
    on_boundary = rate["se"].isna().to_numpy()
    assert on_boundary.sum() > 5 and len(refitted) <= 1
    assert assert_equals_fit(result, on_boundary.argmax()).boundary == ["well->dead"]
    assert not assert_equals_fit(result, on_boundary.argmin()).boundary
    row = result.performance.query("estimand == 'rates' and element == 'well->dead'").iloc[0]
    assert row["with_se"] == 40
    assert row["coverage"] == pytest.approx(rate.eval("lower <= 0.005 <= upper").mean())


@pytest.mark.slow
@pytest.mark.parametrize("design", [{}, {"jitter": 0.5}], ids=["regular", "irregular"])
def test_accelerator_path_keeps_estimates_on_the_device(process, monkeypatch, refitted, design):
    monkeypatch.setattr(device, "CPU", dataclasses.replace(device.CPU, has_host_memory=False))
    complete_estimates = ContinuousFitEstimator._complete_estimates

    def complete_with_second_pending(estimator, batch, result):
        result = result._replace(is_pending=result.is_pending.at[1].set(True), pending_count=1)
        estimates = complete_estimates(estimator, batch, result)
        assert all(isinstance(values, jax.Array) for values in jax.tree.leaves(estimates))
        return estimates

    monkeypatch.setattr(ContinuousFitEstimator, "_complete_estimates", complete_with_second_pending)
    result = run_study(process, estimands="rates", **design)
    assert refitted == [1]
    for replicate in range(3):
        assert_equals_fit(result, replicate)


@pytest.mark.slow
def test_equal_and_fixed_stay_batched(process, refitted):
    model = {"equal": [["well->ill", "ill->dead"]], "fixed": {"ill->well": -1.5}}
    assert_equals_fit(run_study(process, estimators=Estimator("mle", model=model)), 1, **model)
    assert not refitted


@pytest.mark.slow
@pytest.mark.parametrize("design", [{}, {"jitter": 0.5}], ids=["regular", "irregular"])
def test_priors_stay_batched(process, refitted, design):
    model = {"priors": {"well->dead": [-1, 0.1], "ill->well": [-2, 0.5]}}
    result = run_study(process, estimators=Estimator("mle", model=model), **design)
    fit = assert_equals_fit(result, 1, **model)
    assert fit.edf < 3.5 and not refitted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "method"),
    [
        ({"jitter": 0.5, "missed": 0.2}, "mle"),
        ({"jitter": 0.5, "observation": "entry"}, "mle"),
        ({"observation": "exact"}, "mle"),
        ({"observation": "exact", "jitter": 0.2}, "partition"),
        ({"observation": "exact", "jitter": 0.2}, "approximate"),
    ],
    ids=["irregular", "entry", "exact", "partition", "approximate"],
)
def test_records_by_subject_equal_fit(process, refitted, design, method):
    assert_equals_fit(run_study(process, estimators=method, **design), 2, method=method)
    assert not refitted


@pytest.mark.slow
@pytest.mark.parametrize(
    ("design", "doses"),
    [({}, [0, 1]), ({"jitter": 0.5}, [0, 1]), ({"jitter": 0.5}, np.linspace(0, 2, 30))],
    ids=["regular", "two-arms", "continuous"],
)
def test_covariates_equal_fit(process, refitted, design, doses):
    trial = Cohort(process, {"dose": {"well->ill": 0.6}}, {"dose": doses})
    result = run_study(trial, subjects=600, estimands=["rates", "log_hazard_ratios"], **design)
    assert_equals_fit(result, 1, covariates="dose")
    assert not refitted


@pytest.mark.slow
def test_fitted_truth_with_a_factor_stays_batched(process, refitted):
    trial = Cohort(process, {"dose": {"well->ill": 0.6}})
    data = run_study(trial, subjects=600, estimators="qo", estimands="rates").data(0)
    data = data.assign(arm=data["dose"].map({0: "control", 1: "treated"}))
    truth = jm.fit(data, transitions=TRANSITIONS, states=process.states, covariates="arm")
    result = run_study(truth, subjects=600, estimands=["rates", "log_hazard_ratios"])
    assert_equals_fit(result, 1, covariates="arm")
    assert not refitted and (result.performance["estimated"] == 3).all()


def test_large_regular_replicate_is_refitted_from_weighted_counts(process, monkeypatch):
    monkeypatch.setattr(continuous, "_MAX_UNFOLDED_RECORDS", 0)
    fit_batch = CountsFit.fit_batch
    monkeypatch.setattr(
        CountsFit,
        "fit_batch",
        lambda *arguments: fit_batch(*arguments)._replace(is_pending=[True], pending_count=1),
    )
    monkeypatch.delattr(Batch, "build_table")
    assert_equals_fit(run_study(process, replicates=1), 0)


@pytest.mark.slow
@pytest.mark.parametrize("model", [{"robust": True}, {"breaks": [2]}, {"optimizer": "lbfgs"}], ids=str)
def test_other_models_are_fitted_by_replicate(process, refitted, model):
    result = run_study(process, estimators=Estimator("mle", model=model), estimands="rates")
    assert_equals_fit(result, 1, **model)
    assert refitted == [0, 1, 2]


@pytest.mark.slow
def test_hidden_model_equals_fit(process):
    result = run_study(process, misclassification=0.05, estimators="hidden", replicates=1)
    assert_equals_fit(result, 0, misclassification=["well->ill", "ill->well"], initial={"well": 1})


@pytest.mark.slow
def test_divergent_rate_equals_fit():
    result = jm.study(
        jm.Process([[0, 1.5], [0, 0]]), subjects=4, visits=2, initial="1", replicates=12, per_replicate=True
    )
    divergent_count = 0
    for replicate, row in result.per_replicate.iterrows():
        data = result.data(replicate)
        fit = jm.fit(data, transitions="1->2", observation="panel")
        expected = fit.intensity(interval="delta").to_frame()[PARTS].iloc[1] if fit.converged else np.nan
        np.testing.assert_allclose(row[PARTS].astype(float), expected, rtol=1e-4)
        assert row["status"] == fit.status == "ok"
        divergent_count += set(data["state"][data["time"] == 1]) == {"2"}
    assert divergent_count == result.per_replicate["se"].isna().sum() > 0


@pytest.mark.slow
def test_replicate_that_fit_refuses_is_a_counted_failure(process):
    estimator = Estimator("mle", model={"transitions": TRANSITIONS[:2] + TRANSITIONS[3:]})
    result = run_study(process, estimators=estimator)
    assert result.failures[["cause", "count"]].to_numpy().tolist() == [["not_finite", 3]]
    with pytest.raises(jm.InputError, match="ill->well"):
        fit_replicate(result, 0, **estimator.model)


@pytest.mark.slow
def test_results_do_not_depend_on_threads_or_block_size(process):
    first, second = (
        run_study(process, subjects=8, replicates=12, **settings).per_replicate
        for settings in ({"threads": 1}, {"threads": 2, "block_size": 5})
    )
    pd.testing.assert_frame_equal(first, second, rtol=1e-9)


@pytest.mark.slow
def test_prediction_equals_fit_with_its_default_interval(tmp_path):
    (tmp_path / "study.toml").write_text(
        'subjects = 200\ninitial = ["well", "ill"]\nreplicates = 2\n'
        'estimators = [{ method = "mle", model = { robust = true } }]\n'
        'estimands = [{ prediction = "survival", t = 5, at = { treated = 1 } }, "rates"]\n'
        '[truth]\nintensity = [[0, 0.4, 0.1], [0.2, 0, 0.3], [0, 0, 0]]\nstates = ["well", "ill", "dead"]\n'
        'hazard_ratios = { treated = { "well->ill" = 0.5 } }\n'
    )
    result = jm.study(**read_study(tmp_path / "study.toml"), per_replicate=True)
    treated = jm.Process([[0, 0.2, 0.1], [0.2, 0, 0.3], [0, 0, 0]])
    values, vectors = np.linalg.eig(np.asarray(treated.values))
    absorbed = (vectors * np.exp(5 * values) @ np.linalg.inv(vectors))[:2, 2]
    np.testing.assert_allclose(result.performance.query("estimand == 'survival'")["true"], 1 - absorbed)
    keywords = {"transitions": TRANSITIONS, "covariates": "treated", "robust": True}
    expected = jm.fit(result.data(1, cell=0), **keywords).survival(5, at={"treated": 1})
    np.testing.assert_allclose(get_values(result, 1, "survival")[:1], expected.to_frame()[PARTS], rtol=1e-6)


def assert_equals_prediction(result, replicate, estimand, expected):
    actual = get_values(result, replicate, estimand)
    np.testing.assert_allclose(actual, expected.to_frame()[PARTS], rtol=1e-5, atol=1e-9)


@pytest.mark.slow
def test_predictions_are_batched_unless_their_interval_is_profiled(refitted):
    process = jm.Process([[0, 0.4, 0.015], [0.2, 0, 0.3], [0, 0, 0]], states=["well", "ill", "dead"])
    estimands = [Estimand("survival", t=[2, 5]), "rates", Estimand("length_of_stay", t=5)]
    result = run_study(process, estimands=estimands, replicates=5)
    assert 0 < len(refitted) < 5
    for replicate in range(5):
        fit = fit_replicate(result, replicate)
        assert_equals_prediction(result, replicate, "survival", fit.survival([2, 5]))
        assert_equals_prediction(result, replicate, "length_of_stay", fit.length_of_stay(5))


@pytest.mark.slow
def test_prediction_that_depends_on_first_states_is_not_batched(process, refitted):
    result = run_study(process, initial=[0.5, 0.5, 0], estimands=Estimand("survival", t=2))
    assert refitted == [0, 1, 2]
    assert_equals_prediction(result, 1, "survival", fit_replicate(result, 1).survival(2))


@pytest.mark.slow
def test_contrasts_under_a_common_hazard_ratio_equal_fit(process, refitted):
    trial = Cohort(process, {"dose": {"well->ill": 0.6, "ill->dead": 0.6}})
    model = {
        "covariates": {"well->ill": "dose", "ill->dead": "dose"},
        "equal": [["well->ill:dose", "ill->dead:dose"]],
    }
    treated = {"t": 4, "at": "population", "assign": {"dose": 1}}
    estimands = {
        "difference": Estimand("survival", **treated, minus={"assign": {"dose": 0}}),
        "ratio": Estimand("survival", **treated, divided_by={"assign": {"dose": 0}}),
    }
    result = run_study(trial, subjects=600, estimators=Estimator("mle", model=model), estimands=estimands)
    assert not refitted
    fit = fit_replicate(result, 1, **model)
    first, second = (fit.survival(4, at="population", assign={"dose": dose}) for dose in (1, 0))
    assert_equals_prediction(result, 1, "difference", first - second)
    assert_equals_prediction(result, 1, "ratio", first / second)
    generators = [[[-0.4 * r - 0.1, 0.4 * r], [0.2, -0.2 - 0.3 * r]] for r in (0.6, 1)]
    survival = scipy.linalg.expm(4 * np.array(generators))[:, 0].sum(axis=1)
    np.testing.assert_allclose(
        result.performance["true"], [survival[0] - survival[1], survival[0] / survival[1]]
    )

    run_study(
        trial,
        subjects=600,
        estimators=Estimator("mle", model=model),
        estimands=Estimand("survival", t=4, at="population"),
    )
    assert refitted == [0, 1, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"estimators": Estimator("mle", model={"robst": True})}, "robust"),
        ({"estimators": Estimator("mle", model={"fixed": {"well->well": 0}})}, "well->well"),
        ({"estimators": Estimator("mle", model={"phases": {"ill": 2}})}, "ratios or predictions"),
        ({"estimators": Estimator("mle", model={"emissions": {"ill": {"y": "normal"}}})}, 'takes="table"'),
        ({"estimators": Estimator("qo", model={"robust": True})}, "takes no `model`"),
        ({"estimators": Estimator("mle", covariates=[], model={"covariates": "1"})}, "twice"),
        ({"estimands": Estimand("survival", t=1, minus=2)}, "keywords that differ"),
        ({"estimands": Estimand("survival")}, "cannot call `survival`"),
        ({"estimands": Estimand("survival", t=1, level=0.9)}, "takes no `level`"),
        ({"estimands": Estimand("survival", t=1), "estimators": "qo"}, "gives no predictions"),
    ],
)
def test_invalid_model_or_prediction_is_refused_before_the_run(process, settings, message):
    with pytest.raises(jm.InputError, match=message):
        run_study(process, **settings)


def test_unrevised_likelihood_checkpoints_are_read_but_not_extended(process, tmp_path, monkeypatch):
    describe = Plan.describe
    with monkeypatch.context() as patch:
        patch.setattr(
            Plan, "describe", lambda plan: {k: v for k, v in describe(plan).items() if k != REVISION_KEY}
        )
        expected = run_study(process, out=tmp_path).performance
    result = run_study(process, out=tmp_path)
    assert result.totals.resumed == 3
    pd.testing.assert_frame_equal(result.performance, expected)
    with pytest.raises(jm.InputError, match="no block can be added"):
        run_study(process, out=tmp_path, replicates=4)
    assert REVISION_KEY not in json.loads((tmp_path / "study.json").read_text())
