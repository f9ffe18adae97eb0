"""Performance measures for a table of estimates, and those that come from the sample of replicates."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from typer.testing import CliRunner

import jaxmarkov as jm
from jaxmarkov.cli import app
from jaxmarkov.study.performance import sample as study_sample

REPLICATE_COUNT = 250


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    index = pd.MultiIndex.from_product(
        [[50, 200], ["mean", "shifted"], range(1, REPLICATE_COUNT + 1)], names=["n", "estimator", "replicate"]
    )
    rows = index.to_frame(index=False)
    se = rows["n"] ** -0.5
    estimate = rng.normal(1 + 0.1 * (rows["estimator"] == "shifted"), se)
    return rows.assign(element="theta", estimate=estimate, se=se, seconds=rng.random(len(rows)))


def test_measures_agree_with_pandas(table):
    result = jm.summarize_estimates(table, {"theta": 1.0}, null=0.8, alternative="greater")
    groups = table.assign(
        error=table["estimate"] - 1,
        covers=(table["estimate"] - 1).abs() <= norm.ppf(0.975) * table["se"],
        rejects=table["estimate"] - 0.8 > norm.ppf(0.975) * table["se"],
    ).groupby(["n", "estimator"])
    expected = groups.agg(
        bias=("error", "mean"),
        bias_mcse=("error", "sem"),
        median_bias=("error", "median"),
        coverage=("covers", "mean"),
        power=("rejects", "mean"),
    )
    pd.testing.assert_frame_equal(
        result.performance.set_index(["n", "estimator"])[expected.columns], expected
    )
    assert result.factors == ["n"] and len(result.notices) == 1 and "seconds" in result.notices[0]


def test_failures_and_outliers_are_counted(table):
    table["status"] = "ok"
    table.loc[[3, 8], "status"] = "timeout"
    table.loc[5, "estimate"] = np.nan
    table.loc[[10, 11, 12], ["estimate", "status"]] = -500, "boundary"
    result = jm.summarize_estimates(table.drop(index=20), 1, factors="n")
    failures = result.failures.set_index("cause")[["count", "first_replicate"]].T.to_dict("list")
    assert failures == {"not_finite": [1, 6], "missing": [1, 21], "timeout": [2, 4]}
    row = result.performance.iloc[0]
    assert row["outliers"] * row["sampled"] == pytest.approx(3) and row["minimum"] == -500
    assert row["bias"] < -6 and abs(row["median_bias"]) < 0.05
    assert result.summary["boundary"].tolist() == pytest.approx([3 / (REPLICATE_COUNT - 4), 0, 0, 0])
    (notice,) = result.notices
    assert "'mean' has 3 outlying estimates" in notice and "-500" in notice


@pytest.mark.parametrize(
    ("edit", "options", "message"),
    [
        (lambda table: table.drop(columns="estimate"), {}, "estimate"),
        (lambda table: table.drop(columns="n"), {}, "repeats replicate 1"),
        (lambda table: table.assign(lower=0), {}, "both `lower` and `upper`"),
        (lambda table: table.assign(se=-1), {}, "negative"),
        (lambda table: table.assign(estimate="n/k?"), {}, "not a number"),
        (lambda table: table.rename(columns={"n": "bias"}), {}, "result column"),
        (lambda table: table, {"true_values": None}, "no true value for theta"),
        (lambda table: table, {"true_values": {"thta": 1}}, "thta"),
        (lambda table: table, {"alternative": "less"}, "needs a `null`"),
    ],
)
def test_invalid_table_raises(table, edit, options, message):
    with pytest.raises(jm.InputError, match=message):
        jm.summarize_estimates(edit(table), **{"true_values": 1} | options)


@pytest.mark.slow
def test_command_writes_tables_and_report(table, tmp_path):
    table.assign(lower=table["estimate"] - 0.2, upper="Inf").to_csv(tmp_path / "estimates.csv", index=False)
    arguments = [
        "summarize",
        tmp_path / "estimates.csv",
        "--true",
        "theta=1",
        "--out",
        tmp_path / "out",
        "--json",
    ]
    output = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    expected = (table["estimate"] <= 1.2).groupby([table["n"], table["estimator"]]).mean()
    rows = json.loads(output.stdout)["performance"]
    assert [row["coverage"] for row in rows] == pytest.approx(expected.tolist())
    assert (pd.read_csv(tmp_path / "out" / "performance.csv")["unbounded"] == 1).all()
    page = (tmp_path / "out" / "report.html").read_text()
    assert all(
        f'<img alt="{plot}' in page for plot in ("Bias of estimates", "Coverage, with", "95% intervals by")
    )


def test_sample_measures_have_calibrated_errors():
    # Each of 400 elements is an independent study of 2,000 replicates, of which 500 are in the sample.
    values = np.random.default_rng(0).normal(1, 1, (400, 2000))
    limits = np.array([values - 1.96, values + 1.96])
    sample = study_sample.Sample(500)
    sample.add(0, {"0 value": values, "0 limits": limits, "0 status": np.zeros(2000, int)})
    counts = np.full(400, 2000)
    moments = {
        "0 error": np.array([counts, values.mean(axis=1), counts]),
        "0 covered": np.array([counts, (abs(values) < 1.96).mean(axis=1), counts]),
    }
    results = sample.summarize(moments, np.zeros(400), np.full((2, 400), np.inf) * [[-1], [1]])
    for name, expected in (("0 median", 1), ("0 covered mean", 0.95)):
        estimates, errors = results[name]
        assert abs(estimates.mean() - expected) < 4 * estimates.std() / 20
        assert np.sqrt((errors**2).mean()) == pytest.approx(estimates.std(), rel=0.12)


def test_outlier_after_the_sample_gets_a_notice(chain, monkeypatch):
    monkeypatch.setattr(study_sample, "MAX_SAMPLE_SIZE", 20)

    def estimate(counts, _):
        return counts / counts.sum(axis=1)[:, None] + 1e6 * (counts[0, 1] == 22)

    result = jm.study(chain, subjects=40, estimators=estimate, replicates=4000)
    assert not result.performance["outliers"].any() and (result.performance["sampled"] == 20).all()
    assert "at least 9 outlying estimates" in result.notices[0] and "1e+06" in result.notices[0]


def test_blocks_without_the_newer_sums_give_nan(chain, tmp_path):
    settings = {"subjects": 40, "estimators": "davis", "block_size": 100, "out": tmp_path}
    jm.study(chain, replicates=100, **settings)
    (path,) = tmp_path.glob("blocks-*/*.npz")
    block = {
        name: values for name, values in np.load(path).items() if name[:4] != "each" and name != "0 range"
    }
    block["place"][-1] = len(block) - 1
    np.savez(path, **block)
    extended = jm.study(chain, replicates=300, **settings)
    expected = jm.study(chain, replicates=300, **settings | {"out": None})
    assert extended.totals.resumed == 100 and "version 0.1" in extended.notices[0]
    assert extended.performance[["median_bias", "outliers", "minimum"]].isna().all(axis=None)
    pd.testing.assert_frame_equal(
        extended.performance.loc[:, :"power"], expected.performance.loc[:, :"power"]
    )
