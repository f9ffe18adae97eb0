"""The two papers' studies, against independent runs in the reference directory."""

import json

import jax
import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm
from jaxmarkov.study import Estimator, papers

pytestmark = pytest.mark.optimized


@pytest.fixture(scope="module")
def discrete(reference):
    return json.loads((reference / "discrete.json").read_text())


def assert_within_error(actual, actual_error, expected, expected_error):
    assert np.all(np.abs(np.subtract(actual, expected)) <= 4 * np.hypot(actual_error, expected_error) + 1e-5)


def test_davis_matches_the_tolerant_rule(discrete):
    result = jm.study(**papers.settings("davis") | {"estimators": "davis"}, replicates=20_000, seed=1)
    for row, cell in zip(result.summary.itertuples(), discrete["davis"]["cells"], strict=True):
        expected = cell["tolerant_rule"]
        elements = result.performance.query(f"cell == {row.cell}")
        assert (row.truth, row.subjects, row.interval) == (cell["matrix"], cell["N"], cell["k"])
        assert_within_error(
            row.total_deviation, row.total_deviation_mcse, expected["mean"], expected["mean_se"]
        )
        assert_within_error(
            row.total_deviation_sd, row.total_deviation_sd_mcse, expected["sd"], expected["sd_se"]
        )
        assert_within_error(row.failed, row.failed_mcse, *expected["unestimable"].values())
        assert_within_error(row.not_stochastic, row.not_stochastic_mcse, *expected["not_stochastic"].values())
        assert_within_error(
            -elements["bias"],
            elements["bias_mcse"],
            np.ravel(expected["element_mean"]),
            elements["bias_mcse"],
        )
        causes = result.failures.query(f"cell == {row.cell}").set_index("cause")
        for cause, proportion in expected["causes"].items():
            assert_within_error(
                causes["share"].get(cause, 0), causes["share_mcse"].get(cause, 0), *proportion.values()
            )
        published = papers.DAVIS_PUBLISHED.iloc[row.cell, 3:] * [1, 1, 1000]
        assert published.tolist() == pytest.approx(list(cell["published"].values()))


def test_mle_is_always_valid_and_no_worse_than_the_reference(discrete):
    settings = papers.settings("davis") | {"estimators": Estimator("mle", standard_errors=False)}
    result = jm.study(**settings, replicates=2000, per_replicate=True)
    assert not result.summary["failed"].any() and result.per_replicate["estimate"].min() >= 0
    for row, cell in zip(result.summary.itertuples(), discrete["davis"]["cells"], strict=True):
        expected = cell["better"]["mle"]
        assert row.total_deviation < expected["mean"] + 4 * np.hypot(
            row.total_deviation_mcse, expected["mean_se"]
        )


def test_ocana_riola_cohorts_match_the_reference_sampling(discrete):
    table = jm.study(**papers.settings("ocana-riola"), replicates=1000).performance
    means = table.pivot(index="element", columns="estimator", values="mean")
    for name, rows in table.groupby("estimator"):
        expected = discrete["ocana_riola"]["sampling"][f"{name}_mle"]
        assert (rows["estimated"] == 1000).all()
        assert_within_error(
            rows["mean"], rows["bias_mcse"], expected["mean"], np.divide(expected["sd"], 2000**0.5)
        )
        assert_within_error(
            rows["empirical_se"],
            rows["empirical_se_mcse"],
            expected["sd"],
            np.divide(expected["sd"], 4000**0.5),
        )
        np.testing.assert_allclose(
            means[name] / means["exact"], expected.get("mean_ratio_to_exact", 1), atol=0.006
        )


def test_the_partition_of_the_saved_cohort_gives_its_three_fits(discrete, reference):
    from jaxmarkov.core import partition
    from jaxmarkov.core.fit import Rows, fit_intensities, plain_model
    from jaxmarkov.core.linalg.series import LADDER

    data = pd.read_csv(reference / "data" / "cohort241.csv")
    pairs = data.join(data.groupby("subject").shift().add_suffix("_before")).dropna()
    origin, destination = (pairs[name].to_numpy(int) - 1 for name in ("state_before", "state"))
    begin = pairs["time_before"].to_numpy()
    end = pairs["time"].to_numpy()
    ones = np.ones(len(pairs))
    with jax.enable_x64():
        model = plain_model([[0, 1], [0, 2], [1, 0], [1, 2]], 3)
        segments = partition.partition(origin, destination, begin, end, ones, 3).rows
        for name, rows, series in [
            ("exact", Rows(origin, destination, end - begin, ones.astype(int), ones), LADDER[0]),
            ("partition", segments, LADDER[0]),
            ("approximate", segments, partition.APPROXIMATE),
        ]:
            fit = jax.jit(fit_intensities, static_argnums=3)(model, rows, None, series)
            np.testing.assert_allclose(
                np.exp(fit.parameters), discrete["ocana_riola"]["cohort"][f"{name}_mle"]["q"], 1e-4
            )
