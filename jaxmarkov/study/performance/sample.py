"""The measures that no mergeable sum gives, from the estimates of a cell's first replicates.

Those replicates are a random sample of all, and their number is bounded, so memory and transfers from a
device do not grow with the study. The Monte Carlo errors account for the size of the sample.
"""

import collections
from collections.abc import Sequence

import numpy as np

from jaxmarkov.core.precision import Values
from jaxmarkov.study.estimands import EstimandValues, has_estimate
from jaxmarkov.study.performance.moments import Moments, covers

MAX_SAMPLE_SIZE = 10_000
_MIN_SAMPLE_SIZE = 400
_MAX_SAMPLE_VALUES = 2**22  # replicates x estimators x elements
# An outlier is further from the median than this multiple of (interquartile range + |median bias|).
OUTLIER_FACTOR = 10
_MIN_RELATIVE_SCALE = 1e-9  # below this, most estimates equal the true value, and none is an outlier


def select_sample_size(value_count: int) -> int:
    """Return the number of replicates in the sample, if each has `value_count` estimates."""
    return min(max(_MAX_SAMPLE_VALUES // value_count, _MIN_SAMPLE_SIZE), MAX_SAMPLE_SIZE)


def select_details(
    estimates: Sequence[EstimandValues], limits: Sequence[Values | None], count: int
) -> dict[str, Values]:
    """Return the first `count` replicates of a batch, by names such as "0 value" for the first estimator."""
    details: dict[str, Values] = {}
    for index, (values, bounds) in enumerate(zip(estimates, limits, strict=True)):
        arrays = {"value": values.value, "se": values.se, "status": values.status, "limits": bounds}
        details |= {
            f"{index} {name}": array[..., :count] for name, array in arrays.items() if array is not None
        }
    return details


def _interpolate_quantile(
    ordered: np.ndarray, count: np.ndarray, probability: np.ndarray | float
) -> np.ndarray:
    """Return each row's quantile, for `ordered` [element, replicate] with `count` numbers before its NaNs."""
    position = np.clip(probability, 0, 1) * np.maximum(count - 1, 0)
    rows = np.arange(len(ordered))
    low = ordered[rows, np.floor(position).astype(int)]
    high = ordered[rows, np.ceil(position).astype(int)]
    return np.where(low == high, low, low + (position % 1) * (high - low))  # both may be infinite


def _sort_rows(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `values` [element, replicate] in increasing order, and each row's count of numbers."""
    ordered = np.sort(values, axis=1)
    return ordered, np.array([np.searchsorted(row, np.nan) for row in ordered])


def _estimate_median(ordered: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Return [2, element]: each row's median, and its standard error from the order statistics."""
    # The rank of the true median is binomial, so the quantiles at 1/2 ± 1/√count are 4 errors apart.
    half_width = 1 / np.sqrt(np.maximum(count, 1))
    low, median, high = (
        _interpolate_quantile(ordered, count, 0.5 + sign * half_width) for sign in (-1, 0, 1)
    )
    return np.array([median, np.where(count > 1, (high - low) / 4, np.nan)])


def _summarize_values(values: np.ndarray, true: np.ndarray, value_range: np.ndarray) -> Moments:
    """Return the order statistics of `values` [element, replicate], which are NaN without an estimate."""
    ordered, count = _sort_rows(values)
    median, median_mcse = _estimate_median(ordered, count)
    lower_quartile, upper_quartile = (_interpolate_quantile(ordered, count, p) for p in (0.25, 0.75))
    scale = upper_quartile - lower_quartile + np.abs(median - true)
    scale[scale <= _MIN_RELATIVE_SCALE * np.where(true == 0, 1, np.abs(true))] = np.inf
    fences = median + OUTLIER_FACTOR * np.array([-scale, scale])
    # No estimate of a probability is extreme while it lies in [0, 1].
    widened = np.array([np.minimum(fences[0], value_range[0]), np.maximum(fences[1], value_range[1])])
    fences = np.where(np.isfinite(value_range).all(axis=0), widened, fences)
    is_outlier = (ordered < fences[0, :, None]) | (ordered > fences[1, :, None])
    return {
        "median": np.array([median - true, median_mcse]),
        "outliers": np.array([count, np.count_nonzero(is_outlier, axis=1)], float),
        "fences": fences,
    }


def _estimate_mean_coverage(
    limits: np.ndarray, true: np.ndarray, mean: np.ndarray, covered: np.ndarray
) -> np.ndarray:
    """Return [2, element]: the probability that an interval holds `mean`, and its standard error.

    The sample is post-stratified by whether an interval holds `true`, whose moments `covered` are known
    for all replicates. If the sample is all replicates, this is the plain proportion and its error.
    """
    total_count, coverage, _ = covered
    has_limits = ~np.isnan(limits).any(axis=0)
    covers_true = covers(limits, true)
    strata = np.array([covers_true, has_limits & ~covers_true])
    counts = strata.sum(axis=2)
    hits = (strata & covers(limits, mean)).sum(axis=2)
    sample_count = counts.sum(axis=0)
    proportions = np.where(counts > 0, hits / counts, hits.sum(axis=0) / sample_count)
    weights = np.array([coverage, 1 - coverage]).clip(0, 1)
    within = (weights * proportions * (1 - proportions)).sum(axis=0) / sample_count
    between = weights.prod(axis=0) * (proportions[0] - proportions[1]) ** 2 / total_count
    return np.array([(weights * proportions).sum(axis=0), np.sqrt(within + between)])


class Sample:
    """The estimates, statuses and limits of a cell's first `size` replicates."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._block_count = 0
        self._parts = collections.defaultdict[str, list[np.ndarray]](list)

    def add(self, first: int, details: dict[str, np.ndarray]) -> None:
        """Add the `details` of the next block, which starts at replicate `first`."""
        if first < self._size:
            self._block_count += 1
            for name, values in details.items():
                self._parts[name].append(values[..., : self._size - first].copy())

    def _join_parts(self, quantity: str) -> dict[int, np.ndarray]:
        """Return a `quantity` by estimator, unless a checkpoint of an earlier version lacks it."""
        return {
            int(name.split()[0]): np.concatenate(parts, axis=-1)
            for name, parts in sorted(self._parts.items())
            if name.endswith(quantity) and len(parts) == self._block_count
        }

    def get_limits(self, count: int) -> dict[int, np.ndarray]:
        """Return the limits [2, element, replicate] of the first `count` replicates, by estimator."""
        return {index: limits[..., :count].copy() for index, limits in self._join_parts("limits").items()}

    @np.errstate(all="ignore")
    def summarize(self, moments: Moments, true: np.ndarray, value_range: np.ndarray) -> Moments:
        """Return each estimator's statistics as [2, element]. `moments` are those of all replicates.

        "median", "median width" and "covered mean" hold a value and its standard error, "outliers" the
        counts of estimates and of outliers, and "fences" the limits beyond which an estimate is one.
        """
        results = {}
        statuses = self._join_parts("status")
        for index, values in self._join_parts("value").items():
            values[:, ~has_estimate(statuses[index])] = np.nan
            for name, array in _summarize_values(values, true, value_range).items():
                results[f"{index} {name}"] = array
        for index, limits in self._join_parts("limits").items():
            mean = true + moments[f"{index} error"][1]
            covered = moments[f"{index} covered"]
            results[f"{index} covered mean"] = _estimate_mean_coverage(limits, true, mean, covered)
            results[f"{index} median width"] = _estimate_median(*_sort_rows(limits[1] - limits[0]))
        return results
