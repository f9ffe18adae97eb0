"""Every measure, against NumPy on the estimates of single replicates."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxmarkov as jm
from jaxmarkov.core.status import Status
from jaxmarkov.study import Estimand, Estimator
from jaxmarkov.study.performance import measures
from jaxmarkov.study.performance import moments as study_moments


def proportions(counts, _):
    return counts / counts.sum(axis=1, keepdims=True)


def shrunk(counts, _):
    """Biased, with its own standard errors, and failing in two ways."""
    totals = counts.sum(axis=1, keepdims=True) + 9
    matrix = (counts + 3) / totals * jnp.where(counts[0, 1] % 7 == 0, jnp.nan, 1)
    status = jnp.where(counts[0, 0] % 5 == 0, Status.STALLED, Status.OK)
    return {"estimate": matrix, "se": jnp.sqrt(matrix * (1 - matrix) / totals), "status": status}


@pytest.fixture(scope="module")
def result(chain):
    estimands = ["probabilities", Estimand(lambda model: model.matrix[0, 0] - model.matrix[1, 1], "gap")]
    estimators = [Estimator(proportions, standard_errors=True), shrunk]
    return jm.study(
        chain,
        subjects=[40, 60],
        initial="uniform",
        estimators=estimators,
        estimands=estimands,
        replicates=700,
        block_size=300,
        per_replicate=True,
    )


def compute_mcse(values):
    return values.std(ddof=1) / np.sqrt(len(values))


def test_performance_agrees_with_numpy(result):
    groups = result.per_replicate.query("status == 'ok'").groupby(
        ["cell", "estimator", "element"], observed=True
    )
    assert len(result.performance) == len(groups) == 2 * 2 * 10
    for row in result.performance.to_dict("records"):
        rows = groups.get_group((row["cell"], row["estimator"], row["element"]))
        value = rows["estimate"].to_numpy()
        se = rows["se"].to_numpy()
        true = row["true"]
        count = len(rows)
        error = value - true
        sd = value.std(ddof=1)
        half_width = 1.959963984540054 * se
        expected = {"estimated": count, "with_se": count, "mean": value.mean(), "empirical_se": sd}
        expected |= {"empirical_se_mcse": sd / np.sqrt(2 * (count - 1)), "model_se": np.sqrt((se**2).mean())}
        expected["model_se_mcse"] = compute_mcse(se**2) / (2 * expected["model_se"])
        ratio = expected["model_se"] / sd
        relative_variance = (se**2).var(ddof=1) / (4 * count * expected["model_se"] ** 4) + 1 / (
            2 * count - 2
        )
        expected["model_se_relative_error"] = ratio - 1
        expected["model_se_relative_error_mcse"] = ratio * np.sqrt(relative_variance)
        expected |= {"median_bias": np.median(error), "median_interval_width": 2 * np.median(half_width)}
        expected |= {"minimum": value.min(), "maximum": value.max(), "sampled": count, "unbounded": 0}
        for name, x in {
            "interval_width": 2 * half_width,
            "bias": error,
            "relative_bias": error / true,
            "mse": error**2,
            "deviation": abs(error),
        }.items():
            expected |= {name: x.mean(), f"{name}_mcse": compute_mcse(x)}
        indicators = {
            "coverage": abs(error) <= half_width,
            "bias_eliminated_coverage": abs(value - value.mean()) <= half_width,
        }
        for name, indicator in (
            indicators | ({"power": abs(value) > half_width} if row["element"] == "gap" else {})
        ).items():
            expected |= {name: indicator.mean(), f"{name}_mcse": indicator.std() / np.sqrt(count)}
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=1e-9)


@pytest.mark.slow
def test_summary_of_per_replicate_file_equals_study(result, tmp_path):
    result.per_replicate.to_csv(tmp_path / "estimates.csv", index=False)
    summary = jm.summarize_estimates(tmp_path / "estimates.csv", null={"gap": 0})
    for name in ("summary", "performance", "comparisons", "failures"):
        pd.testing.assert_frame_equal(
            getattr(summary, name), getattr(result, name), rtol=1e-8, check_dtype=False
        )


def test_timing_is_by_cell_and_estimator_and_not_in_the_tables(result):
    timing = result.timing
    assert timing[["cell", "estimator"]].equals(result.summary[["cell", "estimator"]])
    assert (timing["seconds"] > 0).all() and np.isfinite(timing["seconds_mcse"]).all()
    assert "seconds" not in str(result.to_dict())


def test_summary_failures_and_comparisons_agree_with_numpy(result):
    rows = result.per_replicate.query("cell == 1")
    errors = rows.assign(error=rows["estimate"] - rows["true"]).pivot(
        index="replicate", columns=["estimator", "element"], values="error"
    )
    totals = {
        name: errors[name].drop(columns="gap").abs().sum(axis=1, skipna=False) for name in result.plan.names
    }
    row = result.summary.iloc[3]
    total = totals["shrunk"].dropna()
    assert (row["replicates"], row["estimated"], row["failed"]) == (
        700,
        len(total),
        pytest.approx(1 - len(total) / 700),
    )
    actual = row[["total_deviation", "total_deviation_mcse", "total_deviation_sd", "total_deviation_sd_mcse"]]
    sd_error = compute_mcse((total - total.mean()) ** 2) / (2 * total.std())
    assert actual.tolist() == pytest.approx(
        [total.mean(), compute_mcse(total), total.std(), sd_error], rel=1e-8
    )

    failed = rows.query("estimator == 'shrunk' and element == 'gap' and status != 'ok'").astype(
        {"status": str}
    )
    expected = failed.groupby("status")["replicate"].agg(["size", "min"])
    causes = result.failures.query("cell == 1").set_index("cause")
    assert list(expected.index) == ["not_finite", "stalled"]
    np.testing.assert_array_equal(causes.loc[expected.index, ["count", "first_replicate"]], expected)

    paired = result.comparisons.query("cell == 1").set_index("element")
    complete_pairs = errors.dropna()
    a = complete_pairs["proportions", "1->2"]
    b = complete_pairs["shrunk", "1->2"]
    ratio = a.var() / b.var()
    expected = {"pairs": len(complete_pairs), "relative_precision": ratio - 1}
    expected["relative_precision_mcse"] = 2 * ratio * np.sqrt((1 - a.corr(b) ** 2) / (len(a) - 1))
    for name, x in {"bias": b - a, "mse": b**2 - a**2, "deviation": abs(b) - abs(a)}.items():
        expected |= {f"{name}_difference": x.mean(), f"{name}_difference_mcse": compute_mcse(x)}
    assert paired.loc["1->2", list(expected)].to_dict() == pytest.approx(expected, rel=1e-8)
    assert paired.loc["total", "deviation_difference"] == pytest.approx(
        (totals["shrunk"] - totals["proportions"]).mean()
    )


def test_a_replicate_regenerates_with_its_estimate_and_binomial_errors(result):
    data = result.data(512, subjects=60)
    assert len(data) == 300 and (data.groupby("subject")["time"].diff().dropna() == 1).all()
    counts = pd.crosstab(data.groupby("subject")["state"].shift(), data["state"]).to_numpy()
    stored = result.per_replicate.query("cell == 1 and replicate == 512 and estimator == 'proportions'")[:9]
    matrix = proportions(counts, 1)
    np.testing.assert_allclose(stored["estimate"], matrix.ravel())
    np.testing.assert_allclose(
        stored["se"], np.sqrt(matrix * (1 - matrix) / counts.sum(axis=1)[:, None]).ravel()
    )


@given(st.lists(st.lists(st.floats(-1, 1), max_size=6), min_size=1, max_size=5))
def test_merged_moments_equal_moments_of_all_replicates(shards):
    def moments(values):
        values = 1e6 + np.array(values)
        return np.array(
            [len(values), values.mean(), len(values) * values.var()] if len(values) else [0, 0, 0]
        )

    merged = {}
    for shard in shards:
        merged = study_moments.merge_moments(merged, {"x": moments(shard)})
    np.testing.assert_allclose(merged["x"], moments([x for shard in shards for x in shard]), atol=1e-7)


def test_sample_size_inverts_the_power_of_a_wald_test():
    from scipy.stats import norm

    subjects = np.array([50.0, 100, 400])
    power = norm.cdf(0.2 * np.sqrt(subjects) - 1.96)
    subject_count, _ = measures.interpolate_sample_size(0.8, subjects, power, np.full(3, 1000))
    assert subject_count == np.ceil(((1.96 + norm.ppf(0.8)) / 0.2) ** 2)
    assert np.isnan(measures.interpolate_sample_size(0.999, subjects, power, np.full(3, 1000))[0])


@pytest.mark.slow
def test_the_report_holds_every_plot_and_keeps_labels_as_text(result, tmp_path):
    from jaxmarkov.report.study import write_report

    write_report(result, tmp_path / "report.html", title="<script>x</script>")
    page = (tmp_path / "report.html").read_text()
    for plot in (
        "Total deviation, with",
        "Total deviation in every cell",
        "Bias of probabilities",
        "95% intervals by",
    ):
        assert f'<img alt="{plot}' in page
    assert "<script" not in page and "stalled" in page and 'src="http' not in page
