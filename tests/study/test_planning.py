"""One-sided tests, contrasts, the search for a sample size, and stopping at a Monte Carlo error."""

import functools
import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from typer.testing import CliRunner

import jaxmarkov as jm
from jaxmarkov.cli import app
from jaxmarkov.study import Cohort, Estimand, Estimator
from jaxmarkov.study.config import read_study
from jaxmarkov.study.sample_size import search_size


def test_one_sided_tests_and_contrasts_agree_with_numpy(chain):
    estimands = {
        name: Estimand("probabilities", contrast={"1->1": 1, "2 -> 2": -2}, null=-0.3, alternative=name)
        for name in ("two-sided", "less", "greater")
    }
    result = jm.study(
        chain,
        subjects=40,
        initial="uniform",
        estimators=Estimator(lambda counts, _: counts / counts.sum(axis=1)[:, None], standard_errors=True),
        estimands={"all": "probabilities", **estimands},
        per_replicate=True,
    )
    rows = result.per_replicate.query("status == 'ok'")
    entries = rows.query("estimand == 'all'").pivot(index="replicate", columns="element")
    value = entries["estimate", "1->1"] - 2 * entries["estimate", "2->2"]
    z = (value + 0.3) / np.hypot(entries["se", "1->1"], 2 * entries["se", "2->2"])
    actual = result.performance.query("element == 'contrast'")
    np.testing.assert_allclose(actual["true"], chain.values[0, 0] - 2 * chain.values[1, 1])
    expected = [(abs(z) > 1.959964).mean(), (z < -1.959964).mean(), (z > 1.959964).mean()]
    assert min(expected) > 0
    np.testing.assert_allclose(actual["power"], expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"alternative": "less"}, "needs a `null`"),
        ({"alternative": "lower"}, "alternative"),
        ({"contrast": "1->9"}, "1->9"),
        ({"contrast": {"1->1": 0}}, "must name an element"),
    ],
)
def test_invalid_estimand_raises(chain, options, message):
    with pytest.raises(jm.InputError, match=message):
        jm.study(chain, estimators="davis", estimands=Estimand("probabilities", **options))


def test_toml_estimand_has_quantity_and_alternative(tmp_path):
    path = tmp_path / "study.toml"
    path.write_text(
        "truth = [[0, 1], [0, 0]]\n"
        "estimands = { quantity = 'hazard_ratios', contrast = '1->2:x', null = 1.3, alternative = 'less' }"
    )
    (estimand,) = read_study(path)["estimands"]
    assert (estimand.contrast, estimand.null, estimand.direction) == ({"1->2:x": 1.0}, 1.3, -1)


@pytest.mark.parametrize("effect", [0.9, 0.2, 0.02])
def test_search_is_unbiased_with_a_calibrated_error(effect):
    rng = np.random.default_rng(1)

    def search():
        @functools.cache
        def simulate_power(subjects, replicates):
            return rng.binomial(replicates, norm.cdf(effect * np.sqrt(subjects) - 1.96)) / replicates

        return search_size(simulate_power, 0.8, 1.96, 100, 100_000, 1000)[:2]

    sizes, errors = np.transpose([search() for _ in range(200)])
    expected = ((1.96 + norm.ppf(0.8)) / effect) ** 2
    assert abs(sizes.mean() - expected) < 1 + 4 * sizes.std() / np.sqrt(200)  # sizes are rounded up
    assert np.sqrt((errors**2).mean() + 1 / 12) == pytest.approx(sizes.std(), rel=0.25)


def test_search_ends_at_its_limits():
    assert search_size(lambda *_: 0.02, 0.8, 1.96, 100, 999, 1000).status == "above_max_subjects"
    assert search_size(lambda *_: 1.0, 0.8, 1.96, 100, 999, 1000).subjects == 4


def build_trial(hazard_ratio):
    return Cohort(jm.Process([[0, 0.3], [0, 0]], ["well", "ill"]), {"treated": {"well->ill": hazard_ratio}})


@pytest.mark.slow
@pytest.mark.optimized
def test_planned_size_matches_expected_information(tmp_path):
    rates = 0.3 * np.array([1, 0.7])
    # Each of the 4 intervals that starts in "well" is a Bernoulli trial with probability 1 - exp(-rate).
    at_risk = np.exp(-np.outer(rates, range(4))).sum(axis=1)
    information = at_risk * rates**2 / np.expm1(rates)
    expected = 2 * (1 / information).sum() * ((norm.ppf(0.975) + norm.ppf(0.8)) / np.log(0.7)) ** 2
    path = tmp_path / "trial.toml"
    path.write_text(
        "initial = 'well'\npower = 0.8\nreplicates = 4000\nsubjects = 400\n"
        "estimands.benefit = { quantity = 'hazard_ratios', alternative = 'less' }\n"
        "estimands.harm = { quantity = 'hazard_ratios', alternative = 'greater' }\n"
        "[truth]\nstates = ['well', 'ill']\nintensity = [[0, 0.3], [0, 0]]\n"
        "hazard_ratios = { treated = { 'well->ill' = 0.7 } }"
    )
    output = CliRunner().invoke(app, ["sample-size", str(path), "--json"], catch_exceptions=False)
    benefit, harm = json.loads(output.stdout)["sample_size"]
    assert abs(benefit["subjects"] - expected) < 3 * benefit["subjects_mcse"] < 0.06 * expected
    assert (harm["subjects"], harm["status"]) == (None, "null_holds")


@pytest.mark.slow
@pytest.mark.optimized
def test_non_inferiority_test_has_its_level_at_the_margin():
    estimand = Estimand("hazard_ratios", null=1.3, alternative="less")
    truths = {"margin": build_trial(1.3), "inferior": build_trial(1.8)}
    result = jm.study(truths, subjects=400, initial="well", estimands=estimand, replicates=20_000)
    margin, inferior = result.performance["power"]
    assert abs(margin - 0.025) < 3 * np.sqrt(0.025 * 0.975 / 20_000)
    assert inferior < 0.001
    assert "one-sided Wald test at the 0.025 level" in " ".join(repr(result).split())


def test_command_accepts_target_mcse_and_timing(chain, tmp_path):
    path = tmp_path / "study.toml"
    path.write_text(
        f"subjects = 40\nestimators = 'projected'\nblock_size = 100\ntruth = {chain.values.tolist()}\n"
        "target_mcse = { bias = 1e-9 }"
    )
    arguments = ["study", str(path), "--target-mcse", "bias=0.1", "--timing", "--json"]
    document = json.loads(CliRunner().invoke(app, arguments, catch_exceptions=False).stdout)
    assert document["summary"][0]["replicates"] == 400 and document["timing"][0]["seconds"] > 0


def test_cells_stop_at_the_first_block_that_meets_target_mcse(chain, tmp_path):
    settings = {"subjects": [40, 60], "estimators": "projected", "block_size": 100}
    stopping = settings | {"replicates": 5000, "target_mcse": {"bias": 0.003}}
    result = jm.study(chain, **stopping, threads=3, out=tmp_path, per_replicate=True)
    for cell, rows in jm.study(chain, **settings, replicates=2000, per_replicate=True).per_replicate.groupby(
        "cell"
    ):
        estimates = rows.pivot(index="replicate", columns="element", values="estimate")
        expected = next(count for count in range(400, 2000, 100) if estimates[:count].sem().max() <= 0.003)
        assert result.summary["replicates"][cell] == expected > 400
    assert len(result.per_replicate) == 9 * result.summary["replicates"].sum() and not result.notices
    for other in (jm.study(chain, **stopping, threads=1), jm.study(chain, **stopping, out=tmp_path)):
        pd.testing.assert_frame_equal(other.performance, result.performance, check_exact=True)
    assert "Raise `replicates`" in jm.study(chain, **stopping | {"replicates": 400}).notices[0]
    with pytest.raises(jm.InputError, match="target_mcse"):
        jm.study(chain, **stopping | {"target_mcse": {"bais": 0.1}})
