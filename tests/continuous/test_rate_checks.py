"""Fits with `hazards` or `frailty`: model checks, studies, the command line and the report."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from typer.testing import CliRunner

import jaxmarkov as jm
from jaxmarkov.study import Estimand, Estimator
from jaxmarkov.study.design import build_cells
from jaxmarkov.study.sampling.sampler import Sampler

pytestmark = [pytest.mark.slow, pytest.mark.optimized]
SUBJECT_COUNT = 600
OPTIONS = {"transitions": "alive->dead", "observation": "exact"}


def build_table(times, end, **columns):
    """Return the rows of survival `times`, censored at `end`."""
    time = np.column_stack([0 * times, np.minimum(times, end)])
    state = np.column_stack([np.full(len(times), "alive"), np.where(times < end, "dead", "alive")])
    columns = {
        name: np.repeat(values, 2) for name, values in ({"subject": range(len(times))} | columns).items()
    }
    return pd.DataFrame(columns | {"time": time.ravel(), "state": state.ravel()})


@pytest.fixture(scope="module")
def weibull_table():
    return build_table(3 * np.random.default_rng(1).weibull(0.6, SUBJECT_COUNT), 5)


@pytest.fixture(scope="module")
def frailty_fit():
    rng = np.random.default_rng(2)
    centre = np.arange(SUBJECT_COUNT) % 30
    times = rng.exponential(3 * np.exp(-rng.normal(0, 0.8, 30))[centre])
    return jm.fit(build_table(times, 5, centre=centre), frailty="centre", **OPTIONS)


@pytest.mark.parametrize("clock", ["forward", "reset"])
def test_checks_follow_weibull_hazard(weibull_table, clock):
    fit = jm.fit(weibull_table, hazards="weibull", clock=clock, **OPTIONS)
    log_rate, log_shape = fit.parameters["estimate"]
    times = np.array([0.2, 1, 4])
    exposure = times[:, None]
    if clock == "reset":
        exposure = np.minimum(exposure, weibull_table["time"].to_numpy()[1::2])
    hazards = np.exp(log_rate) * exposure ** np.exp(log_shape)
    expected = fit.prevalence(times, interval="delta").expected
    if clock == "reset":  # the survivors, and the cumulative hazards of all subjects
        survivors = (exposure == times[:, None]).sum(axis=1)
        odds = hazards.sum(axis=1) / survivors
    else:
        odds = np.expm1(hazards[:, 0])
    np.testing.assert_allclose(expected["dead"] / expected["alive"], odds, rtol=1e-4)
    test = fit.goodness_of_fit(20)
    assert test.p > 0.05
    assert test.table["expected"].sum() == pytest.approx(test.table["observed"].sum(), rel=1e-5)
    se = fit.bootstrap(30, parametric=True).parameters["se"]
    np.testing.assert_allclose(se, fit.parameters["se"], rtol=0.4)


def test_frailty_means_and_prevalence_match_quadrature(frailty_fit):
    log_rate, log_sd = frailty_fit.parameters["estimate"]
    density = stats.norm(0, np.exp(log_sd)).pdf
    rows = frailty_fit.histories
    ends = ~rows.first & (rows.subject % 30 == 7)
    deaths = (rows.time[ends] < 5).sum()

    def compute_posterior(frailty):
        return density(frailty) * np.exp(
            deaths * (frailty + 1) - np.exp(log_rate + frailty) * rows.time[ends].sum()
        )

    moments = integrate.quad_vec(lambda b: compute_posterior(b) * np.array([1, b]), -6, 6)[0]
    assert frailty_fit.frailty_means["7"] == pytest.approx(moments[1] / moments[0], abs=1e-4)
    survival = integrate.quad(lambda b: density(b) * np.exp(-2 * np.exp(log_rate + b)), -8, 8)[0]
    expected = frailty_fit.prevalence([2], interval="delta").expected.loc[2, "alive"]
    assert expected == pytest.approx(SUBJECT_COUNT * survival, rel=1e-5)
    # After the end of follow-up, the expected deaths are the cumulative marginal hazards.
    times = rows.time[~rows.first]
    survivals = integrate.quad_vec(lambda b: density(b) * np.exp(-times * np.exp(log_rate + b)), -8, 8)[0]
    table = frailty_fit.prevalence([2, 6], interval="delta")
    assert table.expected.loc[2].sum() == pytest.approx(SUBJECT_COUNT)
    assert -np.log(survivals).sum() == pytest.approx(table.observed.loc[6, "dead"], rel=0.1)
    assert frailty_fit.goodness_of_fit(10).p > 0.05


def test_study_draws_clusters_and_refits_frailty(frailty_fit):
    design = {
        "subjects": SUBJECT_COUNT,
        "visits": 2,
        "interval": 5,
        "initial": "alive",
        "observation": "exact",
    }
    (cell,) = build_cells(frailty_fit, design)
    assert set(Sampler(cell, 0).build_table(0).groupby("centre")["subject"].nunique()) == {20}
    estimators = {"frailty": Estimator("mle"), "plain": Estimator("mle", model={"frailty": None})}
    result = jm.study(
        frailty_fit, **design, estimators=estimators, estimands=Estimand("survival", t=10), replicates=20
    )
    performance = result.performance.set_index("estimator")
    assert abs(performance.loc["frailty", "bias"]) < 3 * performance.loc["frailty", "bias_mcse"]
    assert performance.loc["frailty", "coverage"] > 0.75 > performance.loc["plain", "coverage"]
    with pytest.raises(jm.InputError, match="no true value"):
        jm.study(frailty_fit, **design, estimands="sojourn")


def test_study_refits_hazards_and_shows_bias_of_constant_rates(weibull_table):
    fit = jm.fit(weibull_table, hazards="weibull", **OPTIONS)
    design = {
        "subjects": SUBJECT_COUNT,
        "visits": 2,
        "interval": 5,
        "initial": "alive",
        "observation": "exact",
    }
    estimators = {"weibull": Estimator("mle"), "constant": Estimator("mle", model={"hazards": {}})}
    result = jm.study(
        fit, **design, estimators=estimators, estimands=Estimand("survival", t=0.5), replicates=20
    )
    performance = result.performance.set_index("estimator")
    scores = performance["bias"].abs() / performance["bias_mcse"]
    assert scores["weibull"] < 3
    assert scores["constant"] > 10
    with pytest.raises(jm.InputError, match="has `hazards`"):
        jm.study(jm.Process([[0, 1], [0, 0]]), estimators=Estimator("mle", model={"hazards": "weibull"}))


def test_command_line_and_report(weibull_table, tmp_path):
    from jaxmarkov.cli import app

    weibull_table.to_csv(tmp_path / "rows.csv", index=False)
    (tmp_path / "model.toml").write_text('data = "rows.csv"\nobservation = "exact"\nclock = "forward"\n')
    report = tmp_path / "report.html"
    arguments = ["fit", str(tmp_path / "model.toml"), "--hazards", "alive->dead=weibull", "--t", "2"]
    result = CliRunner().invoke(app, [*arguments, "--json", "--report", str(report)])
    document = json.loads(result.stdout)
    assert "log_shape alive->dead" in document["parameters"]
    assert "Weibull, k u" in report.read_text(encoding="utf-8")
