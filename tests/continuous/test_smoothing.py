"""Penalised splines: their basis, the selected smoothing, and the recovery of known curves."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import jaxmarkov as jm
from jaxmarkov.continuous.model.splines import compute_smooth_basis

OPTIONS = {"transitions": "a->b", "observation": "exact"}
DOSES = np.linspace(0, 10, 41)


def compute_log_rate(dose):
    return np.sin(0.6 * dose) - 1


def build_table(times, end, **columns):
    """Return exact histories from time 0, censored at `end`."""
    first = pd.DataFrame({"subject": range(len(times)), "time": 0.0, "state": "a", **columns})
    last = first.assign(time=np.minimum(times, end), state=np.where(times < end, "b", "a"))
    return pd.concat([first, last]).sort_values(["subject", "time"])


def simulate_doses(log_rate, seed=0):
    rng = np.random.default_rng(seed)
    dose = rng.choice(DOSES, 1500)
    return build_table(rng.exponential(np.exp(-log_rate(dose))), 4, dose=dose)


def assert_recovers(estimates, expected, tolerance):
    estimate, lower, upper = np.log(estimates[["estimate", "lower", "upper"]].to_numpy().T)
    assert np.sqrt(np.mean((estimate - expected) ** 2)) < tolerance
    assert np.mean((lower < expected) & (expected < upper)) > 0.8


def select_transition(estimate):
    table = estimate.to_frame()
    return table[(table["from"] == "a") & (table["to"] == "b")]


@pytest.fixture(scope="module")
def doses():
    return simulate_doses(compute_log_rate)


@pytest.fixture(scope="module")
def smooth(doses):
    return jm.fit(doses, **OPTIONS, covariates="s(dose)")


def test_roughness_is_the_sum_of_squared_coefficients_and_extrapolation_is_linear():
    rng = np.random.default_rng(0)
    state = {}
    compute_smooth_basis(np.append(rng.beta(2, 5, 100), [0, 1]), 6, _state=state)
    x, step = np.linspace(-0.5, 1.5, 4001, retstep=True)
    _, *columns = compute_smooth_basis(x, _state=state).values()
    coefficients = rng.normal(size=5)
    curvature = np.diff(coefficients @ columns, 2) / step**2
    assert curvature @ curvature * step == pytest.approx(coefficients @ coefficients, rel=1e-3)
    assert_allclose(curvature[np.abs(x[1:-1] - 0.5) > 0.501], 0, atol=1e-6)


def test_known_curve_in_a_covariate_is_recovered(smooth):
    others = (simulate_doses(compute_log_rate, seed) for seed in range(1, 5))
    fits = [smooth, *(jm.fit(table, **OPTIONS, covariates="s(dose)") for table in others)]
    assert all(fit.converged for fit in fits)
    estimates = pd.concat([select_transition(fit.intensity({"dose": DOSES})) for fit in fits])
    # With 7 effective parameters and 1,050 events, the expected error is sqrt(7 / 1,050) = 0.08.
    assert_recovers(estimates, np.tile(compute_log_rate(DOSES), len(fits)), 0.1)
    term = smooth.smooth_terms.loc["a->b:s(dose)"]
    assert 4 < term["edf"] < 7.5 and term["max_df"] == 8
    assert smooth.aic == pytest.approx(2 * (1 + term["edf"]) - 2 * smooth.loglik)


def test_selected_smoothing_maximises_the_laplace_marginal_likelihood(doses, smooth):
    def compute_log_marginal(factor):
        smoothing = {"a->b:s(dose)": factor * smooth.options["smoothing"]["a->b:s(dose)"]}
        fit = jm.fit(doses, **OPTIONS, covariates="s(dose)", smoothing=smoothing)
        assert fit.options["smoothing"] == smoothing
        return fit.log_posterior + np.linalg.slogdet(fit.covariance)[1] / 2

    assert compute_log_marginal(1) > max(compute_log_marginal(0.8), compute_log_marginal(1.25))


def test_linear_truth_has_few_degrees_of_freedom():
    fit = jm.fit(simulate_doses(lambda dose: 0.1 * dose - 1), **OPTIONS, covariates="s(dose)")
    assert fit.converged and fit.smooth_terms["edf"].item() < 2.5


def test_saved_fit_keeps_the_basis_and_the_smoothing(smooth, tmp_path):
    smooth.save(tmp_path / "smooth.jmfit")
    loaded = jm.load(tmp_path / "smooth.jmfit")
    assert_allclose(loaded.smooth_terms, smooth.smooth_terms)
    assert_allclose(loaded.log_intensities({"dose": [-1, 3]}), smooth.log_intensities({"dose": [-1, 3]}))
    assert "effective degrees of freedom" in " ".join(loaded.summary().split())
    assert "smooth_terms" in loaded.to_dict()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": "s(dose, df=1)"}, "integer from 2 to 40"),
        ({"covariates": "s(dose > 3)"}, "3 distinct values"),
        ({"covariates": "s(dose)", "smoothing": {"a->b:s(dos)": 1}}, r"a->b:s\(dose\)"),
        ({"covariates": "s(dose)", "smoothing": {"a->b:s(dose)": 0}}, "from 1e-12"),
    ],
)
def test_invalid_smooth_terms_are_refused(doses, options, message):
    with pytest.raises(jm.InputError, match=message):
        jm.fit(doses, **OPTIONS, **options)


@pytest.mark.slow
@pytest.mark.optimized
def test_known_curve_in_time_is_recovered_from_panel_data():
    rng = np.random.default_rng(1)
    law = stats.fisk(3, loc=-1, scale=6)  # its hazard rises and then falls
    times = law.isf(law.sf(0) * rng.random(800))
    visits = rng.uniform(0.5, 1.5, (800, 13)).cumsum(axis=1)
    visits[:, 0] = 0
    rows = [
        (subject, time, "a" if time < times[subject] else "b")
        for subject, schedule in enumerate(visits)
        for time in schedule[: np.searchsorted(schedule, times[subject]) + 1]
    ]
    fit = jm.fit(pd.DataFrame(rows, columns=["subject", "time", "state"]), covariates="s(time)")
    grid = np.linspace(1, 11, 21)
    assert fit.converged and fit.smooth_terms["edf"].item() > 2.5
    estimates = pd.concat([select_transition(fit.intensity(start=time)) for time in grid])
    assert_recovers(estimates, law.logpdf(grid) - law.logsf(grid), 0.15)


@pytest.mark.slow
def test_step_in_one_formula_is_a_break_for_that_transition(table, fitted):
    step = fitted(table, covariates={"a->b": "I(time >= 2)"})
    others = dict.fromkeys(["a->d:period[2]", "b->a:period[2]", "b->d:period[2]"], 0)
    constrained = fitted(table, breaks=[2], fixed=others)
    assert step.loglik == pytest.approx(constrained.loglik, abs=1e-6)
    assert fitted(table, breaks={"a->b": [2]}).loglik == pytest.approx(constrained.loglik, abs=1e-6)
    assert_allclose(step.transition_matrix(5).estimate, constrained.transition_matrix(5).estimate, atol=1e-5)


def test_transition_breaks_give_events_over_exposure_in_each_period(tmp_path):
    rng = np.random.default_rng(0)
    table = build_table(rng.exponential(3, 200), 6)
    table.loc[(table["state"] == "b") & (table["subject"] % 2 == 0), "state"] = "c"
    table.loc[(table["state"] == "b") & (table["subject"] % 3 == 0), "state"] = "d"
    breaks = {"a->b": [1, 4], "a -> c": [2]}
    jm.fit(table, observation="exact", breaks=breaks).save(tmp_path / "breaks.jmfit")
    fit = jm.load(tmp_path / "breaks.jmfit")
    assert fit.n_parameters == 6 and fit.options["breaks"] == {"a->b": (1, 4), "a->c": (2,)}
    assert fit.describe_effect("a->b:period[1]").comparisons[0].level == ("1", "4")
    ends = table[table["time"] > 0]
    for state, edges in {"b": [0, 1, 4, 7], "c": [0, 2, 7], "d": [0, 7]}.items():
        for time in (0.5, 1.5, 3, 5):
            lower, upper = edges[np.searchsorted(edges, time) - 1 :][:2]
            event_count = ((ends["state"] == state) & ends["time"].between(lower, upper)).sum()
            exposure = (ends["time"].clip(lower, upper) - lower).sum()
            actual = fit.intensity(start=time, interval="delta").estimate.loc["a", state]
            assert actual == pytest.approx(event_count / exposure, rel=1e-5)


@pytest.mark.parametrize(
    ("breaks", "message"), [({"a->c": [1]}, "a->b"), ({"a->b": [1], "time": [2]}, "all of its breaks")]
)
def test_invalid_transition_breaks_are_refused(doses, breaks, message):
    with pytest.raises(jm.InputError, match=message):
        jm.fit(doses, **OPTIONS, breaks=breaks)
