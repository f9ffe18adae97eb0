"""User functions' programs, checkpoints and intervals, and the elements that an estimator omits."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxmarkov as jm
from jaxmarkov.report.study import write_report
from jaxmarkov.study import Cohort, Estimand, Estimator
from jaxmarkov.study.estimators import user_functions

SCALE = 1.0


def make_callback_estimator(callback):
    def estimate(counts, _):
        shape = jax.ShapeDtypeStruct(counts.shape, jnp.float32)
        return jax.pure_callback(callback, shape, counts, vmap_method="sequential")

    return estimate


def make_constant_estimator(value):
    return make_callback_estimator(lambda counts: np.full(counts.shape, value * SCALE, np.float32))


def compute_fingerprint(function):
    return user_functions.trace_function("estimator", function, lambda x: x, np.eye(2), 1.0)[0].fingerprint


def test_callbacks_have_their_own_programs_and_checkpoints(chain, tmp_path):
    def run_study(first, second):
        estimators = {"first": make_constant_estimator(first), "second": make_constant_estimator(second)}
        return jm.study(chain, subjects=40, estimators=estimators, replicates=4, out=tmp_path)

    np.testing.assert_allclose(run_study(0.25, 0.5).performance["mean"], [0.25] * 9 + [0.5] * 9)
    assert run_study(0.25, 0.5).totals.resumed == 4
    with pytest.raises(jm.InputError, match="differs in: estimators"):
        run_study(0.25, 0.75)


def test_fingerprint_covers_callback_code_and_globals(monkeypatch):
    callbacks = [lambda x: np.sin(x), lambda x: np.cos(x), lambda x: np.sin(x) + 1, np.sin, np.cos]
    assert len({compute_fingerprint(make_callback_estimator(callback)) for callback in callbacks}) == 5
    estimator = make_constant_estimator(0.5)
    original = compute_fingerprint(estimator)
    assert original == compute_fingerprint(make_constant_estimator(0.5))
    monkeypatch.setattr(sys.modules[__name__], "SCALE", 2.0)
    assert compute_fingerprint(estimator) != original


_FINGERPRINT_SCRIPT = """
import functools, threading, jax, numpy as np, pandas as pd, scipy.linalg
from jaxmarkov.study.estimators.user_functions import trace_function

class Model:
    def __init__(self):
        self.state = pd.DataFrame({"a": [1.0], "b": ["x"]}), {"p", "q", "r"}, threading.Lock(), self
    def fit(self, scale, x):
        return scipy.linalg.expm(x) * scale * jax.numpy.ones(1)

callback = functools.partial(Model().fit, np.arange(2))
print(trace_function("f", lambda x: jax.pure_callback(callback, x, x), lambda x: x, np.eye(2))[0].fingerprint)
"""


@pytest.mark.slow
def test_callback_fingerprint_is_equal_in_every_process():
    first, second = (subprocess.check_output([sys.executable, "-c", _FINGERPRINT_SCRIPT]) for _ in range(2))
    assert first == second


def test_rows_estimators_that_differ_only_on_large_input_are_distinct(chain, tmp_path):
    def run_study(row_count):
        def count_rows(rows):
            return jnp.full((3, 3), rows.weight[:row_count].sum())

        estimator = Estimator(count_rows, takes="rows")
        output_directory = tmp_path if row_count > 20 else None
        return jm.study(
            chain, subjects=40, missed=0.1, estimators=estimator, replicates=2, out=output_directory
        )

    assert [run_study(row_count).performance["mean"][0] for row_count in (20, 50)] == [20, 50]
    with pytest.raises(jm.InputError, match="differs in: estimators"):
        run_study(60)


def estimate_with_limits(counts, _):
    matrix = counts / counts.sum(axis=1, keepdims=True)
    return {"lower": matrix - 0.01, "upper": matrix + 0.05, "estimate": matrix}


def test_own_limits_give_coverage_of_elements_that_depend_on_one_entry(chain):
    estimands = {
        "probabilities": "probabilities",
        "exit": Estimand(lambda model: 1 - model.matrix[0, 0], null=None),
        "difference": Estimand(lambda model: model.matrix[0, 0] - model.matrix[1, 1]),
    }
    result = jm.study(
        chain, subjects=40, estimators=estimate_with_limits, estimands=estimands, per_replicate=True
    )
    estimates = result.per_replicate["estimate"].to_numpy().reshape(1000, 11)
    lower = estimates + ([-0.01] * 9 + [-0.05, np.nan])
    upper = estimates + ([0.05] * 9 + [0.01, np.nan])
    np.testing.assert_allclose(result.per_replicate["lower"], lower.ravel(), atol=1e-14)
    np.testing.assert_allclose(result.per_replicate["upper"], upper.ravel(), atol=1e-14)
    true = result.performance["true"].to_numpy()
    expected = ((lower <= true + 1e-13) & (true - 1e-13 <= upper)).mean(axis=0)
    np.testing.assert_allclose(result.performance["coverage"], [*expected[:10], np.nan])
    assert result.performance["with_se"].tolist() == [1000] * 10 + [0]
    with pytest.raises(jm.InputError, match="`lower` and `upper` together"):
        jm.study(chain, estimators=lambda counts, _: {"estimate": counts, "lower": counts})


def make_coefficient_estimator(shape, **options):
    def estimate(rows):
        coefficients = jnp.full(shape, -1.0)
        return {"estimate": coefficients, "lower": coefficients - 1, "upper": coefficients + jnp.inf}

    return Estimator(estimate, takes="rows", gives="coefficients", **options)


def test_omitted_effects_and_transitions_are_not_estimated(process, tmp_path):
    estimators = {
        "crude": make_coefficient_estimator((1, 4), covariates=[]),
        "progressive": make_coefficient_estimator((2, 3), transitions="well->ill,well->dead,ill->dead"),
    }
    estimands = ["log_rates", "hazard_ratios", Estimand(lambda model: model.effects[0, 0, 1], "effect")]
    trial = Cohort(process, {"treated": {"well->ill": 0.6}})
    result = jm.study(
        trial, initial="well", estimators=estimators, estimands=estimands, replicates=3, per_replicate=True
    )
    table = result.performance
    is_estimated = np.array([1, 1, 1, 1, 0, 0, 0, 0, 0, 1, 1, 0, 1, 1, 1, 0, 1, 1], bool)
    np.testing.assert_array_equal(table["estimated"], 3 * is_estimated)
    assert table.loc[~is_estimated, ["mean", "bias", "coverage", "power"]].isna().all(axis=None)
    assert result.summary["total_deviation"].isna().tolist() == [False, True] and result.failures.empty
    assert result.comparisons["pairs"].tolist() == [3, 3, 0, 3, 0, 0, 0, 0, 0, 0]
    ratios = result.per_replicate.query("estimand == 'hazard_ratios' and element == 'well->ill:treated'")
    assert ratios["status"].tolist() == ["not_estimated"] * 3 + ["ok"] * 3
    np.testing.assert_allclose(ratios["lower"], [np.nan] * 3 + [np.exp(-2)] * 3)
    write_report(result, tmp_path / "report.html")
    assert "does not estimate ill-&gt;well" in (tmp_path / "report.html").read_text()


def test_power_and_sample_size_need_initial(chain):
    estimand = Estimand(lambda model: model.matrix[0, 0], null=0.5)
    result = jm.study(chain, subjects=40, estimators=estimate_with_limits, estimands=estimand)
    assert result.performance["power"].isna().all() and result.performance["coverage"].notna().all()
    with pytest.raises(jm.InputError, match="Set `initial`"):
        result.sample_size()
