"""Default fits of models with outcomes, phases and stayers, on panels simulated in plain NumPy."""

import json

import jax.numpy as jnp
import numpy as np
import pytest
from typer.testing import CliRunner

import jaxmarkov as jm
from bench import hidden_panels
from jaxmarkov.cli import app
from jaxmarkov.study import Estimand

pytestmark = [pytest.mark.slow, pytest.mark.optimized]


@pytest.fixture(scope="module", params=["outcomes", "phases", "stayers"])
def sample(request):
    return getattr(hidden_panels, f"simulate_{request.param}")(np.random.default_rng(3), 200)


@pytest.fixture(scope="module")
def outcomes():
    return hidden_panels.simulate_outcomes(np.random.default_rng(3), 200)


@pytest.fixture(scope="module")
def fit(sample):
    return jm.fit(sample.table, **sample.options)


@pytest.fixture(scope="module")
def outcomes_fit(outcomes):
    return jm.fit(outcomes.table, **outcomes.options)


def test_default_fit_recovers_the_truth(sample, fit):
    assert fit.converged
    assert fit.loglik >= jm.fit(sample.table, **sample.options, start_values=sample.truth).loglik - 1e-6
    matrix = fit.transition_matrix(hidden_panels.HORIZON, interval="delta")
    assert (np.abs(matrix.estimate - sample.transition_matrix) <= 4 * matrix.se + 1e-9).all(axis=None)


@pytest.mark.parametrize("parametric", [False, True])
def test_bootstrap_agrees_with_the_delta_method(fit, parametric):
    bootstrap = fit.bootstrap(30, parametric=parametric)
    se, expected = (
        fit.transition_matrix(3, interval=method).se.iloc[0, 0] for method in (bootstrap, "delta")
    )
    assert 0.6 < se / expected < 1.6


@pytest.mark.parametrize("sign", [1, -1])
def test_exchangeable_states_are_ordered_by_location(outcomes, outcomes_fit, sign):
    table = outcomes.table.assign(y=500 + 40 * sign * outcomes.table["y"])
    fit = jm.fit(table, **outcomes.options)
    estimate = fit.parameters["estimate"]
    assert estimate["location y[1]"] < estimate["location y[2]"]
    expected = outcomes_fit.loglik - table["y"].count() * np.log(40)
    assert fit.loglik == pytest.approx(expected, abs=1e-6)


def test_profile_limits_lower_the_loglik_by_the_quantile(outcomes, outcomes_fit):
    limit = outcomes_fit.profile("location y[2]")["upper"].iloc[0]
    restricted = jm.fit(outcomes.table, **outcomes.options, fixed={"location y[2]": limit})
    assert outcomes_fit.likelihood_ratio(restricted).p == pytest.approx(0.05, abs=1e-3)


def test_custom_family_matches_the_builtin_one(outcomes, outcomes_fit):
    def compute_log_density(outcome, mean, log_sd):
        return -0.5 * ((outcome - mean) / jnp.exp(log_sd)) ** 2 - log_sd - 0.5 * np.log(2 * np.pi)

    family = jm.Family("gaussian", compute_log_density, parameters=["log_sd"])
    custom = jm.fit(outcomes.table, **outcomes.options | {"emissions": {s: {"y": family} for s in "12"}})
    np.testing.assert_allclose(custom.parameters, outcomes_fit.parameters, atol=1e-4)


def test_outcomes_need_no_state_column(outcomes):
    table = outcomes.table[outcomes.table["state"].isna()].drop(columns="state")
    fit = jm.fit(table, transitions=["1->2", "2->1"], emissions=outcomes.options["emissions"])
    assert fit.converged
    assert fit.viterbi(table.head(5))["observed"].isna().all()


def test_absent_stayers_are_on_the_boundary():
    sample = hidden_panels.simulate_stayers(np.random.default_rng(3), 200)
    has_moved = sample.table.groupby("subject")["state"].transform("max") > 1
    assert jm.fit(sample.table[has_moved], **sample.options).boundary == ["stayer 1"]


def test_study_refits_the_latent_model_of_its_truth():
    sample = hidden_panels.simulate_stayers(np.random.default_rng(3), 200)
    truth = jm.fit(sample.table, **sample.options)
    estimand = Estimand("transition_matrix", t=3, interval="delta")
    design = {"subjects": 200, "visits": 8, "interval": 1, "replicates": 2, "per_replicate": True}
    result = jm.study(truth, estimands=estimand, **design)
    expected = jm.fit(result.data(1), **sample.options).transition_matrix(3, interval="delta").estimate
    estimates = result.per_replicate.query("replicate == 1")["estimate"]
    np.testing.assert_allclose(estimates, np.ravel(expected), atol=1e-5)


def test_command_line_and_report_match_the_fit(sample, fit, tmp_path):
    sample.table.to_csv(tmp_path / "panel.csv", index=False)
    flags = {"emissions": "1,2:y=normal", "phases": "2=2", "stayers": "1"}
    (option,) = flags.keys() & sample.options.keys()
    arguments = ["fit", str(tmp_path / "panel.csv"), "--transitions", ",".join(sample.options["transitions"])]
    arguments += [f"--{option}", flags[option], "--json", "--report", str(tmp_path / "report.html")]
    result = CliRunner().invoke(app, [*arguments, "--intervals", "delta"], catch_exceptions=False)
    assert json.loads(result.stdout)["loglik"] == pytest.approx(fit.loglik)
    expected = {"emissions": "states are hidden", "phases": "2[1] → 2[2]", "stayers": "those of the movers"}
    assert expected[option] in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_goodness_of_fit_expects_as_many_visits_as_it_observes():
    sample = hidden_panels.simulate_stayers(np.random.default_rng(3), 200)
    result = jm.fit(sample.table, **sample.options).goodness_of_fit(replicates=3)
    totals = result.table.groupby("from").sum()
    np.testing.assert_allclose(totals["expected"], totals["observed"], rtol=0.02)
    assert 0 < result.p <= 1
