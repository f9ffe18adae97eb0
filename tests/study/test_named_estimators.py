"""Estimators of a whole replicate, in JAX or in plain Python, that return estimands by name."""

import os
import signal
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm
from jaxmarkov.study import Cohort, Estimand, Estimator

PARTS = ["estimate", "se", "lower", "upper"]
Z = 1.959963984540054
CHAIN_DESIGN = {"subjects": 40, "replicates": 20, "per_replicate": True}


def get_rows(result, estimator, estimand):
    return result.per_replicate.query("estimator == @estimator and estimand == @estimand")


def run_function(chain, function, **settings):
    defaults = CHAIN_DESIGN | {"true_values": {"theta": 1.0}}
    return jm.study(chain, estimators={"user": Estimator(function, takes="table")}, **defaults | settings)


@pytest.mark.slow
def test_python_estimator_is_compared_with_builtin_on_the_same_data(chain):
    def estimate(table):
        print("Output does not corrupt the reply.")
        previous = table.groupby("subject")["state"].shift()
        matrix = pd.crosstab(previous, table["state"], normalize="index")
        is_first_state = table["state"] == "1"
        return {
            "probabilities": matrix.iloc[::-1],  # read by its labels
            "prevalence": {"estimate": is_first_state.mean(), "se": 0.05},
            "ignored": 0,
        }

    result = jm.study(
        chain,
        estimators={"root": "root", "user": Estimator(estimate, takes="table")},
        true_values={"prevalence": 0.3},
        **CHAIN_DESIGN,
    )
    user, root = (get_rows(result, name, "probabilities")["estimate"] for name in ("user", "root"))
    np.testing.assert_allclose(user, root, atol=1e-12)
    expected = np.array([(result.data(replicate)["state"] == "1").mean() for replicate in range(20)])
    np.testing.assert_allclose(get_rows(result, "user", "prevalence")["estimate"], expected)
    rows = result.performance.query("estimand == 'prevalence'").set_index("estimator")
    assert rows["estimated"].to_dict() == {"root": 0, "user": 20}
    assert rows.loc["user", "bias"] == pytest.approx(expected.mean() - 0.3)
    assert rows.loc["user", "coverage"] == pytest.approx((abs(expected - 0.3) <= Z * 0.05).mean())
    assert not result.summary["failed"].any()


def count_initial_subjects(table):
    return int((table["state"][table["time"] == 0] == "1").sum())


def test_exception_is_a_counted_failure_with_its_message(chain, tmp_path):
    def estimate(table):
        count = count_initial_subjects(table)
        if count % 3 == 0:
            raise ValueError(f"{count} is\na multiple of 3")
        return np.nan if count % 3 == 1 else 1.0

    result = run_function(chain, estimate, out=tmp_path, block_size=3)
    counts = np.array([count_initial_subjects(result.data(replicate)) for replicate in range(20)])
    first = np.argmax(counts % 3 == 0)
    failures = result.failures.set_index("cause")
    assert failures["count"].to_dict() == {
        "not_finite": sum(counts % 3 == 1),
        "exception": sum(counts % 3 == 0),
    }
    assert failures.loc["exception", "first_replicate"] == first
    assert failures["message"].tolist() == ["", f"ValueError: {counts[first]} is a multiple of 3"]
    assert f"ValueError: {counts[first]} is" in str(result)
    resumed = run_function(chain, estimate, out=tmp_path)
    assert resumed.totals.resumed == 20
    pd.testing.assert_frame_equal(resumed.failures, result.failures)
    with pytest.raises(jm.InputError, match="differs in: estimators"):
        run_function(chain, lambda table: 1.0, out=tmp_path)


@pytest.mark.slow
def test_crash_fails_one_replicate_and_killed_worker_fails_none(chain, tmp_path):
    reference = jm.study(chain, estimators="davis", **CHAIN_DESIGN).data(3)
    marker = tmp_path / "killed"

    def estimate(table):
        if not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGTERM)
        return os._exit(7) if table.equals(reference) else 1.0

    failures = run_function(chain, estimate, threads=1).failures
    expected = [["exception", 1, 3, "The process exited with code 7"]]
    assert failures[["cause", "count", "first_replicate", "message"]].to_numpy().tolist() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ({"thetta": 1.0}, "theta. It returns thetta"),
        ({"theta": [1.0, 2.0]}, "returns 2 values for 'theta'"),
        ({"theta": "high"}, "real numbers"),
        ({"estimate": 1.0, "lower": 0.0}, "`lower` and `upper` together"),
        ({"estimate": 1.0, "sd": 0.1}, "sd"),
    ],
)
def test_malformed_result_raises(chain, returned, message):
    with pytest.raises(jm.InputError, match=message):
        run_function(chain, lambda table: returned, replicates=1)


def test_unusable_function_or_estimand_raises_before_the_run(chain):
    lock = threading.Lock()
    with pytest.raises(jm.InputError, match="cannot be sent to a worker"):
        run_function(chain, lambda table: lock.locked())
    with pytest.raises(jm.InputError, match=r"must take \(table\)"):
        run_function(chain, lambda table, rng, other: 1.0)
    with pytest.raises(jm.InputError, match="true_values"):
        run_function(chain, lambda table: 1.0, estimands="phi")
    with pytest.raises(jm.InputError, match='takes="table"'):
        jm.study(chain, estimators=lambda table: table["state"].mean())
    with pytest.raises(jm.InputError, match="No estimator"):
        jm.study(chain, estimators="davis", estimands="theta", true_values={"theta": 1.0})


@pytest.mark.slow
def test_function_of_counts_returns_named_estimand_with_jackknife_error(chain):
    def estimate(counts, _):
        return {"retention": counts[0, 0] / counts[0].sum()}

    result = jm.study(
        chain,
        estimators={"user": Estimator(estimate, gives="estimands", standard_errors=True)},
        estimands=Estimand("retention", null=0.5, alternative="greater"),
        true_values={"retention": 0.625},
        initial="uniform",
        **CHAIN_DESIGN,
    )
    table = result.data(4)
    is_retained = table["state"][table.groupby("subject")["state"].shift() == "1"] == "1"
    rows = get_rows(result, "user", "retention")
    np.testing.assert_allclose(
        rows[["estimate", "se"]].iloc[4],
        [is_retained.mean(), np.sqrt(is_retained.var(ddof=0) / len(is_retained))],
    )
    assert result.performance["power"].item() == pytest.approx((rows["lower"] > 0.5).mean())


def estimate_from_records(records, key):
    is_interval = records.is_recorded[:, 1:] & (records.state[:, :-1] == 0)
    is_treated = is_interval & (records.covariates["dose"][:, :-1] == 1)
    exposure = (jnp.diff(records.time, axis=1) * is_treated).sum()
    rate = (is_treated & (records.state[:, 1:] == 1)).sum() / exposure
    return {
        "rates": {
            "estimate": {"well->ill": rate},
            "lower": {"well->ill": rate / 2},
            "upper": {"well->ill": 2 * rate},
        },
        "size": [records.subject.max(), records.is_recorded.sum()],
        "noise": jax.random.poisson(key, 1000.0),
    }


def estimate_from_table(table):
    following = table.groupby("subject").shift(-1)
    is_treated = (table["state"] == "well") & (table["dose"] == 1)
    rate = (following["state"][is_treated] == "ill").sum() / (following["time"] - table["time"])[
        is_treated
    ].sum()
    limits = pd.DataFrame({"estimate": [rate], "lower": [rate / 2], "upper": [2 * rate]}, ["well->ill"])
    return {"rates": limits, "size": pd.Series([table["subject"].max(), len(table)])}


@pytest.mark.slow
@pytest.mark.parametrize("design", [{}, {"missed": 0.3, "jitter": 0.4}], ids=["regular", "irregular"])
def test_jax_function_receives_the_records_of_the_table(process, design):
    def run_study(**settings):
        return jm.study(
            Cohort(process, {"dose": {"well->ill": 0.6}}),
            subjects=50,
            initial="well",
            estimators={
                "jax": Estimator(estimate_from_records, takes="records"),
                "python": Estimator(estimate_from_table, takes="table"),
            },
            estimands=["rates", Estimand("size", labels=["subjects", "records"]), "noise"],
            true_values={"size": [50, 250], "noise": 1000},
            replicates=20,
            per_replicate=True,
            **design | settings,
        )

    result = run_study()
    for estimand in ("rates", "size"):
        actual, expected = (get_rows(result, name, estimand)[PARTS] for name in ("jax", "python"))
        np.testing.assert_allclose(actual, expected, rtol=1e-12)
    estimated = result.performance.query("estimator == 'jax'")["estimated"]
    assert estimated.tolist() == [20, 0, 0, 0, 20, 20, 20]
    noise = get_rows(result, "jax", "noise")["estimate"]
    assert noise.nunique() > 10 and abs(noise.mean() - 1000) < 5 * np.sqrt(1000 / 20)
    actual, expected = (
        study.per_replicate.sort_values(["estimator", "replicate"], kind="stable", ignore_index=True)
        for study in (run_study(block_size=7, threads=1), result)
    )
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    assert not np.array_equal(noise, get_rows(run_study(seed=1), "jax", "noise")["estimate"])


# It has no `__main__` guard. The first argument is the output directory, and the second the replicates.
_SCRIPT = """
import sys, jax, jax.numpy as jnp, numpy as np, jaxmarkov as jm
from jaxmarkov.study import CustomTruth, Estimator

def simulate(key):
    event_time = jax.random.exponential(key, (30, 1))
    time = jnp.tile(jnp.arange(3.0), (30, 1))
    return {"time": time, "state": (time > event_time).astype(int)}

def resample(table, rng):
    final = (table["state"][table["time"] == 2] == "1").to_numpy()
    if final.all():
        raise ValueError("No subject is censored")
    return {"risk": {"estimate": rng.choice(final, 30).mean(), "se": np.random.uniform(0.05, 0.1)}}

def perturb(records, key):
    return {"risk": records.state[:, 2].mean() + jax.random.normal(key) / 100}

def run_study(**settings):
    return jm.study(
        CustomTruth(simulate, {"risk": 1 - np.exp(-2)}),
        estimators=[Estimator(resample, takes="table"), Estimator(perturb, takes="records")],
        **{"replicates": 200, "block_size": 16} | settings,
    )

if sys.argv[1:2] == ["run"]:
    run_study(out=sys.argv[2], replicates=10**6)
"""


def assert_same_tables(actual, expected):
    for table in ("summary", "performance", "comparisons", "failures"):
        pd.testing.assert_frame_equal(getattr(actual, table), getattr(expected, table), check_exact=True)


def load_script():
    namespace = {"__name__": "__main__"}
    exec(_SCRIPT, namespace)
    return namespace["run_study"]


@pytest.mark.slow
def test_results_are_identical_for_any_threads_and_after_a_kill(tmp_path):
    run_study = load_script()
    expected = run_study(threads=1)
    assert expected.failures["message"].tolist() == ["ValueError: No subject is censored"]
    assert_same_tables(run_study(threads=3), expected)
    (tmp_path / "script.py").write_text(_SCRIPT)
    output_directory = tmp_path / "out"
    with subprocess.Popen([sys.executable, tmp_path / "script.py", "run", output_directory]) as child:
        deadline = time.monotonic() + 300
        while len(list(output_directory.glob("blocks-*/*.npz"))) < 3:
            if child.poll() is not None or time.monotonic() > deadline:
                break
            time.sleep(0.01)
        child.kill()
    resumed = run_study(out=output_directory)
    assert resumed.totals.resumed >= 48
    assert_same_tables(resumed, expected)


@pytest.mark.slow
def test_results_are_identical_on_dask_workers(tmp_path):
    distributed = pytest.importorskip("distributed")
    run_study = load_script()
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        local_directory=tmp_path,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as cluster:
        assert_same_tables(run_study(client=cluster.scheduler_address), run_study())
