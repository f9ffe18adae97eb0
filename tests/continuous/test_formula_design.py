"""Factor levels, spline identifiability, period terms and size limits of formulas."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm
from jaxmarkov.continuous.model import formulas

AGES = np.linspace(50, 79, 60)


def test_unseen_or_omitted_level_is_an_error_that_lists_the_levels():
    terms, _ = formulas.build_terms(["C(floor(age / 10))"], {"age": AGES})
    np.testing.assert_array_equal(terms.evaluate_averaged({"age": np.array([65.0])}, 1).ravel(), [1, 0])
    with pytest.raises(jm.InputError, match=r"no level 8.*5, 6.*7"):
        terms.evaluate_averaged({"age": np.array([85.0])}, 1)
    with pytest.raises(jm.InputError, match=r"no level c.*b.*a"):
        formulas.build_terms(["C(arm, levels=['b', 'a'])"], {"arm": np.array(list("abc"), object)})


@pytest.mark.parametrize("formula", ["dose", "C(dose)"])
def test_declared_order_sets_the_reference_level(fitted, table, formula, tmp_path):
    dose = pd.Categorical.from_codes(table["x"], ["placebo", "drug"], ordered=True)
    fit = fitted(table.assign(dose=dose), covariates=formula)
    expected = fitted(table, covariates="x").parameters.loc["a->b:x", "estimate"]
    fit.save(tmp_path / "fit.jmfit")
    for result in (fit, jm.load(tmp_path / "fit.jmfit")):
        assert result.parameters.loc[f"a->b:{formula}[T.drug]", "estimate"] == pytest.approx(expected)


@pytest.mark.parametrize("formula", ["cr(age, df=3)", "cc(age, df=3)"])
def test_cubic_spline_is_independent_of_the_intercept(formula):
    terms, design = formulas.build_terms([formula], {"age": AGES})
    assert np.linalg.matrix_rank(np.vstack([design, np.ones(len(AGES))])) == len(design) + 1 == 4
    np.testing.assert_allclose(terms.evaluate_averaged({"age": AGES[:2]}, 2), design[:, :2], atol=1e-12)


@pytest.mark.parametrize(
    "formula", ["x * period", pytest.param("x + x:I(time >= 2)", marks=pytest.mark.slow)]
)
def test_period_interaction_gives_events_over_exposure(cohort, formula):
    table = cohort(4, exact=1)
    fit = jm.fit(table, observation="exact", breaks=[2], covariates={"a->b": formula})
    intervals = table.assign(to=table["state"].shift(-1), end=table.groupby("subject")["time"].shift(-1))
    for x, rows in intervals[intervals["state"] == "a"].dropna().groupby("x"):
        for start, stop in (0, 2), (2, np.inf):
            exposure = (rows["end"].clip(start, stop) - rows["time"].clip(start, stop)).sum()
            events = ((rows["to"] == "b") & rows["end"].between(start, stop)).sum()
            rate = np.exp(fit.log_intensities({"x": x}, start=start)[0, 0])
            assert rate == pytest.approx(events / exposure, rel=1e-5)


@pytest.mark.slow
def test_default_start_is_an_entry_time_when_time_is_age(periods, fitted, table):
    shifted = fitted(table.assign(time=table["time"] + 60), breaks=[62])
    np.testing.assert_allclose(shifted.survival(6).estimate, periods.survival(6).estimate, rtol=1e-5)


OVERSIZED_FORMULAS = """
import resource
import numpy as np
from jaxmarkov import InputError
from jaxmarkov.continuous.model import formulas

rng = np.random.default_rng(0)
columns = {name: rng.normal(size=100_000) for name in ["age", *(f"x{index}" for index in range(18))]}
columns |= {name: 1.0 * rng.integers(300, size=100_000) for name in "gh"}
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
names = [f"x{index}" for index in range(18)]
for formula in (
    "C(g) * C(h)", "bs(age, df=100000)", "cr(age, 10**5)", "poly(age, 5000)", "C(floor(age * 1e4))",
    "bs(age, df=1000):bs(x0, df=1000)", "*".join(names), f"({'+'.join(names)})**9", "I(age * 9**9**9)",
    "bs(age, knots=[1] * 10**9)", ":".join(f"C({name} > 0)" for name in names),
):
    try:
        formulas.build_terms([formula], columns)
    except InputError:
        continue
    raise SystemExit(f"accepted {formula}")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers NumPy's allocations only on Linux")
def test_oversized_formulas_raise_within_resource_limits():
    result = subprocess.run([sys.executable, "-c", OVERSIZED_FORMULAS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
