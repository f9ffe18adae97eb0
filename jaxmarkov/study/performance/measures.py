"""Performance measures with their Monte Carlo standard errors, from a cell's sums.

The formulas are those of Morris, White and Crowther (Statistics in Medicine 38, 2019). Each function
returns columns; a measure without enough replicates is NaN.
"""

import statistics
from typing import Any, NamedTuple

import numpy as np

from jaxmarkov.core.status import Status
from jaxmarkov.study.estimands import has_estimate
from jaxmarkov.study.performance.moments import STATUS_CODE_COUNT, Moments

_MIN_RELATIVE_SE = 1e-13  # a smaller spread is rounding error
Columns = dict[str, Any]
_ignore_float_errors = np.errstate(divide="ignore", invalid="ignore", over="ignore")


class _Sample(NamedTuple):
    size: np.ndarray  # the number of replicates
    mean: np.ndarray
    variance: np.ndarray

    def build_columns(self, name: str) -> Columns:
        return {name: self.mean, f"{name}_mcse": np.sqrt(self.variance / self.size)}


def _get_sample(moments: Moments, name: str, size: int = 1) -> _Sample:
    count, mean, squares = moments.get(name, np.zeros((3, size)))
    return _Sample(
        count, np.where(count > 0, mean, np.nan), np.where(count > 1, squares / (count - 1), np.nan)
    )


def _build_proportion_columns(name: str, proportion: Any, count: Any) -> Columns:
    proportion = np.clip(proportion, 0, 1)
    return {name: proportion, f"{name}_mcse": np.sqrt(proportion * (1 - proportion) / count)}


def format_status(code: int) -> str:
    """Return a status as the tables show it."""
    return Status(code).name.lower() if code in list(Status) else f"status_{code}"


@_ignore_float_errors
def compute_summary(moments: Moments, index: int) -> Columns:
    """Return one estimator's row of the summary."""
    status_counts = moments[f"{index} status"][0]
    replicates = status_counts.sum()
    estimated = status_counts[has_estimate(np.arange(len(status_counts)))].sum()
    _, (mean, second, third), (variance, variance_of_square, _) = _get_sample(moments, f"{index} total")
    boundary = _get_sample(moments, f"{index} boundary")
    # The variance of (t - mean)^2, for an error of the sd that holds for skewed deviations too.
    square_variance = (
        variance_of_square
        + 4 * mean**2 * variance
        - 4 * mean * (third - mean * second) * estimated / (estimated - 1)
    )
    return {
        "replicates": int(replicates),
        "estimated": int(estimated),
        **_build_proportion_columns("failed", (replicates - estimated) / replicates, replicates),
        **_build_proportion_columns(
            "not_stochastic", status_counts[Status.NEGATIVE_ENTRIES] / estimated, estimated
        ),
        **_build_proportion_columns("boundary", boundary.mean[0], boundary.size[0]),
        "total_deviation": mean,
        "total_deviation_mcse": np.sqrt(variance / estimated),
        "total_deviation_sd": np.sqrt(variance),
        "total_deviation_sd_mcse": np.sqrt(np.maximum(square_variance, 0) / (4 * variance * estimated)),
    }


def tabulate_failures(moments: Moments, index: int) -> Columns:
    """Return a row for each cause for which an estimator failed."""
    status_counts, first = moments[f"{index} status"]
    codes = np.flatnonzero((status_counts > 0) & ~has_estimate(np.arange(len(status_counts))))
    columns: Columns = {
        "cause": np.array([format_status(int(code)) for code in codes], object),
        "count": status_counts[codes].astype(int),
        "replicates": np.full(len(codes), int(status_counts.sum())),
        **_build_proportion_columns("share", status_counts[codes] / status_counts.sum(), status_counts.sum()),
        "first_replicate": first[codes].astype(int),
    }
    if any(name.endswith("message") for name in moments):  # the study has a Python estimator
        message = str(moments.get(f"{index} message", ""))
        columns["message"] = np.array([message * bool(code == Status.EXCEPTION) for code in codes], object)
    return columns


@_ignore_float_errors
def compute_performance(moments: Moments, index: int, true: np.ndarray, null: np.ndarray) -> Columns:
    """Return a row for each element that an estimator estimates."""
    error, square, deviation, variance, covered, width, rejected = (
        _get_sample(moments, f"{index} {name}", len(true))
        for name in ("error", "square", "deviation", "variance", "covered", "width", "rejected")
    )
    scale = np.where(true == 0, np.nan, true)
    empirical_se = np.sqrt(error.variance)
    model_se = np.sqrt(variance.mean)
    model_se_mcse = np.where(
        model_se == 0, 0.0, np.sqrt(variance.variance / (4 * variance.size * variance.mean))
    )
    se_ratio = model_se / np.where(empirical_se > _MIN_RELATIVE_SE * np.abs(true), empirical_se, np.nan)
    centred, median, median_width, outliers, extremes = (
        moments.get(f"{index} {name}", np.full((2, len(true)), np.nan))
        for name in ("covered mean", "median", "median width", "outliers", "range")
    )
    extremes = np.where(error.size > 0, extremes, np.nan)
    has_width = f"{index} width" in moments
    return {
        "true": true,
        "estimated": error.size.astype(int),
        "mean": true + error.mean,
        **error.build_columns("bias"),
        "relative_bias": error.mean / scale,
        "relative_bias_mcse": empirical_se / np.sqrt(error.size) / np.abs(scale),
        "empirical_se": empirical_se,
        "empirical_se_mcse": empirical_se / np.sqrt(2 * (error.size - 1)),
        **square.build_columns("mse"),
        **deviation.build_columns("deviation"),
        "with_se": covered.size.astype(int),
        "model_se": model_se,
        "model_se_mcse": model_se_mcse,
        **_build_proportion_columns("coverage", covered.mean, covered.size),
        "bias_eliminated_coverage": centred[0],
        "bias_eliminated_coverage_mcse": centred[1],
        **_build_proportion_columns("power", np.where(np.isnan(null), np.nan, rejected.mean), rejected.size),
        "model_se_relative_error": se_ratio - 1,
        "model_se_relative_error_mcse": np.hypot(
            model_se_mcse / empirical_se, se_ratio / np.sqrt(2 * (error.size - 1))
        ),
        **width.build_columns("interval_width"),
        **_build_proportion_columns(
            "unbounded", 1 - width.size / covered.size if has_width else np.nan, covered.size
        ),
        "sampled": np.nan_to_num(outliers[0]).astype(int),
        "median_bias": median[0],
        "median_bias_mcse": median[1],
        "median_interval_width": median_width[0],
        "median_interval_width_mcse": median_width[1],
        **_build_proportion_columns("outliers", outliers[1] / outliers[0], outliers[0]),
        "minimum": extremes[0],
        "maximum": extremes[1],
    }


@_ignore_float_errors
def count_outliers(moments: Moments, index: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each element's known number of outliers, and how far its extremes lie beyond the fences.

    The count is that of the sample, or 1 if only a later replicate is an outlier. The distance is in
    units of the width between the fences.
    """
    if not {f"{index} fences", f"{index} range"} <= moments.keys():
        return np.zeros(1), np.zeros(1)
    low, high = moments[f"{index} fences"]
    minimum, maximum = moments[f"{index} range"]
    distance = np.fmax(np.fmax(low - minimum, maximum - high) / (high - low), 0)
    return np.maximum(moments[f"{index} outliers"][1], distance > 0), distance


@_ignore_float_errors
def compute_comparison(moments: Moments, baseline: int, index: int) -> Columns:
    """Return a row for each element, then one for the total deviation: an estimator less its baseline.

    Only replicates in which both gave an estimate count.
    """
    first, second, error, square, deviation, total = (
        _get_sample(moments, f"{baseline}-{index} {name}")
        for name in ("first", "second", "error", "square", "deviation", "total")
    )
    ratio = first.variance / second.variance
    covariance = (first.variance + second.variance - error.variance) / 2
    unexplained = np.maximum(1 - covariance**2 / (first.variance * second.variance), 0)
    elements = {
        **error.build_columns("bias_difference"),
        **square.build_columns("mse_difference"),
        **deviation.build_columns("deviation_difference"),
        "relative_precision": ratio - 1,
        "relative_precision_mcse": 2 * ratio * np.sqrt(unexplained / (error.size - 1)),
    }
    last = total.build_columns("deviation_difference")
    return {
        "pairs": np.append(error.size, total.size).astype(int),
        **{name: np.append(values, last.get(name, np.nan)) for name, values in elements.items()},
    }


def list_column_names() -> set[str]:
    """Return the names of the measures and counts in all tables."""
    moments = {"0 status": np.ones((2, STATUS_CODE_COUNT)), "0 total": np.ones((3, 3))}
    return {
        *compute_summary(moments, 0),
        *tabulate_failures(moments, 0),
        *compute_performance(moments, 0, np.ones(1), np.ones(1)),
        *compute_comparison(moments, 0, 1),
        "baseline",
    }


def interpolate_sample_size(
    power: float, subjects: np.ndarray, observed_power: np.ndarray, count: np.ndarray
) -> tuple[float, float]:
    """Return where the `observed_power` at increasing numbers of `subjects` reaches `power`, and its error.

    A Wald test's power is close to linear in the square root of the subjects, on the probit scale.
    """
    normal = statistics.NormalDist()
    for index in np.flatnonzero((observed_power[:-1] < power) & (observed_power[1:] >= power))[-1:]:
        pair = slice(index, index + 2)
        proportions = np.clip(observed_power[pair], 0.5 / count[pair], 1 - 0.5 / count[pair])
        probits = np.array([*map(normal.inv_cdf, proportions)])
        (low, high) = np.sqrt(subjects[pair])
        errors = np.sqrt(proportions * (1 - proportions) / count[pair]) / [*map(normal.pdf, probits)]
        probit_difference = max(probits[1] - probits[0], 1e-9)
        fraction = np.clip((normal.inv_cdf(power) - probits[0]) / probit_difference, 0, 1)
        root = low + fraction * (high - low)
        return float(np.ceil(root**2)), float(
            2 * root * (high - low) / probit_difference * np.hypot(*(errors * [1 - fraction, fraction]))
        )
    return np.nan, np.nan
