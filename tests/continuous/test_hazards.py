"""Fits with Weibull and Gompertz rates, against SciPy's integration of the forward equation."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import integrate

import jaxmarkov as jm
from bench.parametric_samples import simulate
from jaxmarkov.core.model.hazards import compute_cumulative_hazard
from tests.continuous.rate_oracles import assert_derivatives_match, compute_likelihoods

SUBJECT_COUNT = 70


def draw_sample(**design):
    return simulate(np.random.default_rng(5), SUBJECT_COUNT, **design)


def assert_matches_oracle(table, options, tolerance, step=0.02):
    fit = jm.fit(table, **options)
    assert fit.converged
    loglik = assert_derivatives_match(
        fit, lambda values: np.log(compute_likelihoods(values, options, table)).sum(), 1e-2, step
    )
    assert fit.loglik == pytest.approx(loglik, abs=tolerance)
    return fit


@pytest.mark.parametrize(
    ("is_weibull", "shape", "start", "end"),
    [
        (True, -1, 0, 2),
        (True, 2, 60, 61),
        (True, 0, 1, 3),
        (False, 0, -1, 2),
        (False, 0.03, 0, 3),
        (False, -2, 1, 4),
    ],
)
def test_cumulative_hazard_and_its_derivatives(is_weibull, shape, start, end):
    def compute_rates(clock):
        """The rate, and its first two derivatives in the shape."""
        if not is_weibull:
            return np.exp(shape * clock) * clock ** np.arange(3)
        log_power = np.exp(shape) * np.log(clock)
        return (
            np.exp(shape + log_power) / clock * np.array([1, 1 + log_power, (1 + log_power) ** 2 + log_power])
        )

    def compute_integral(value):
        return compute_cumulative_hazard(is_weibull, value, float(start), float(end))

    expected = [integrate.quad(lambda u, k=order: compute_rates(u)[k], start, end)[0] for order in range(3)]
    with jax.enable_x64():
        derivatives = jax.jit(
            lambda value: (jax.grad(compute_integral)(value), jax.hessian(compute_integral)(value))
        )
        np.testing.assert_allclose(derivatives(float(shape)), expected[1:], rtol=1e-7)
    assert compute_integral(np.array(float(shape))) == pytest.approx(expected[0], rel=1e-9)


@pytest.mark.parametrize(
    "design",
    [
        {"family": "weibull", "clock": "reset", "age": 10},
        pytest.param({"family": "gompertz", "clock": "reset"}, marks=pytest.mark.slow),
        pytest.param({"family": "weibull", "age": 60}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_exact_data(design):
    table, options, _ = draw_sample(**design)
    # On an age scale the likelihood has a curved ridge, so a longer step has a large truncation error.
    assert_matches_oracle(table, options, 1e-6, step=0.002)


@pytest.mark.slow
def test_reset_clock_continues_through_breaks():
    table, options, _ = draw_sample(family="weibull", clock="reset")
    assert_matches_oracle(table, options | {"breaks": {"1->2": [2]}}, 1e-5)


@pytest.mark.slow
def test_panel_data_from_the_weibull_singularity_with_censored_states():
    table, options, _ = draw_sample(family="weibull", observation="panel")
    table.loc[(table.index % 9 == 4) & (table["time"] > 0) & (table["state"] != 3), "state"] = 99
    table["time"] = table["time"] ** 1.5  # divides each shape by 1.5
    fit = assert_matches_oracle(table, options | {"censored": {99: [1, 2]}}, 1e-3)
    assert fit.parameter_table(interval="delta").loc["log_shape 1->2", "estimate"] < 0


@pytest.mark.slow
def test_misclassification_with_an_advancing_covariate():
    table, options, _ = draw_sample(family="gompertz", observation="panel")
    table.loc[(table.index % 7 == 3) & (table["state"] == 1), "state"] = 2
    table["age"] = table["time"] + table["subject"] % 10
    hidden = {"misclassification": "1->2", "initial": {"1": 0.7, "2": 0.3}, "covariates": {"1->2": "age"}}
    assert_matches_oracle(table, options | hidden, 1e-3)


@pytest.mark.parametrize(("family", "shift"), [("gompertz", 700_000), ("weibull", 0)])
def test_estimates_are_invariant_to_the_time_scale(family, shift):
    table, options, _ = draw_sample(family=family, age=60)
    years = jm.fit(table, **options)
    days = jm.fit(table.assign(time=365 * table["time"] + shift), **options)
    event_count = (table.groupby("subject")["state"].diff().fillna(0) != 0).sum()
    assert days.converged
    assert not days.boundary and not days.unidentified
    assert days.loglik == pytest.approx(years.loglik - event_count * np.log(365), abs=1e-6)
    name, factor = ("slope 1->2", 365) if shift else ("log_shape 1->2", 1)
    actual, expected = (
        fit.parameter_table(interval="delta").loc[name, ["estimate", "se"]] for fit in (days, years)
    )
    np.testing.assert_allclose(actual * factor, expected, rtol=1e-4)


def test_saved_fit_keeps_its_hazards(tmp_path):
    table, options, _ = draw_sample(family="weibull", clock="reset", age=10)
    fit = jm.fit(table, **options)
    fit.save(tmp_path / "fit.jmfit")
    loaded = jm.load(tmp_path / "fit.jmfit")
    pd.testing.assert_frame_equal(
        loaded.parameter_table(interval="delta"), fit.parameter_table(interval="delta")
    )
    assert loaded.bound.spec == fit.bound.spec


@pytest.mark.slow
def test_profile_limit_has_the_nominal_deviance():
    table, options, _ = draw_sample(family="weibull", age=60)
    fit = jm.fit(table, **options)
    for name, limit in fit.profile(["1->2", "log_shape 1->2"])["upper"].items():
        constrained = jm.fit(table, **options, fixed={name: limit})
        assert 2 * (fit.loglik - constrained.loglik) == pytest.approx(3.8415, abs=1e-2)


def test_transition_without_events_is_on_the_boundary():
    table, options, _ = draw_sample(family="gompertz", age=60)
    is_death_when_ill = (table["state"] == 3) & (table["state"].shift() == 2)
    fit = jm.fit(table.assign(state=table["state"].mask(is_death_when_ill, 2)), **options)
    assert "2->3" in fit.boundary
    assert {*fit.boundary, *fit.unidentified} == {"2->3", "slope 2->3"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"observation": "panel"}, "ends a panel interval. Use `phases`"),
        ({"misclassification": "1->2"}, "conceal. Use `phases`"),
        ({"phases": {"2": 2}}, "two models of the sojourn times"),
        ({"hazards": None}, "applies only to the rates in `hazards`"),
        ({"hazards": {"3->1": "weibull"}}, "transition in `hazards`"),
        ({"hazards": {"1->2": "weibul"}}, "family in `hazards`"),
        ({"clock": "forward", "method": "partition"}, "no `hazards` or `frailty`"),
        ({"clock": "forward"}, "not defined at a negative time"),
        ({"censored": {"99": ["1", "2"]}, "state": "censored"}, "a censored state conceals"),
        ({"time": "tied", "duplicates": "keep"}, "Give that sojourn a positive length"),
        ({"covariates": "incomplete"}, "needs its earlier rows"),
    ],
)
def test_undefined_models_are_refused(changes, message):
    table = pd.DataFrame(
        {
            "subject": 1,
            "time": [-1, 0, 1, 2],
            "tied": [0, 1, 2, 2],
            "state": [1, 1, 2, 3],
            "censored": [1, 99, 2, 3],
            "incomplete": [np.nan, 1, 2, 3],
        }
    )
    options = {"transitions": "1->2,2->3", "observation": "exact", "hazards": "weibull", "clock": "reset"}
    with pytest.raises(jm.InputError, match=message):
        jm.fit(table, **options | changes)
