"""Confidence intervals: Wald intervals on a scale that respects the value's range, and percentiles.

A value's range is [`low`, `high`], and either end may be infinite. The functions that use `xp` also
trace under `jax.jit`.
"""

import statistics
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxmarkov.errors import InputError
from jaxmarkov.validation import parse_float

if TYPE_CHECKING:
    from jaxmarkov.core.precision import Values

type Limit = float | np.ndarray

# A standard error below this fraction of its value is rounding error: the model's structure fixes the value.
_MIN_RELATIVE_SE = 1e-13
_MAX_EXPONENT = 700  # its exponential is finite


class Bounds(NamedTuple):
    """Estimates with their confidence limits and standard errors, as arrays of one shape."""

    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    se: np.ndarray


def compute_normal_quantile(level: float) -> float:
    """Return the z of a two-sided interval at confidence `level`.

    >>> round(compute_normal_quantile(0.95), 3)
    1.96
    """
    if not 0 < parse_float(level, "`level`") < 1:
        raise InputError(f"`level` must lie between 0 and 1, such as 0.95, not {level!r}.")
    return statistics.NormalDist().inv_cdf((1 + float(level)) / 2)


def compute_wald_limits(
    value: "Values", half_width: "Values", low: "Values", high: "Values"
) -> tuple["Values", "Values"]:
    """Return Wald limits on the logit, log or plain scale, for a range with two, one or no finite ends.

    `value` is a NumPy or JAX array, and the other arguments broadcast against it. `half_width` is z times
    the standard error. A value that is not strictly inside its range uses the plain scale.

    >>> [float(limit.round(3)) for limit in compute_wald_limits(np.array(2.0), 2.0, 0.0, np.inf)]
    [0.736, 5.437]
    """
    xp = value.__array_namespace__()
    with np.errstate(all="ignore"):
        above_low = value - low
        below_high = high - value
        is_inside = (above_low > 0) & (below_high > 0)
        has_low = is_inside & xp.isfinite(above_low)
        has_high = is_inside & xp.isfinite(below_high)
        growth = xp.exp(xp.minimum(half_width * (1 / above_low + 1 / below_high), _MAX_EXPONENT))

        def compute_limit(factor: "Values", plain_limit: "Values") -> "Values":
            logit_limit = low + (high - low) / (1 + below_high / above_low / factor)
            return xp.where(
                has_low,
                xp.where(has_high, logit_limit, low + above_low * factor),
                xp.where(has_high, high - below_high / factor, plain_limit),
            )

        return compute_limit(1 / growth, value - half_width), compute_limit(growth, value + half_width)


def compute_wald_bounds(
    value: np.ndarray, derivatives: np.ndarray, low: Limit, high: Limit, level: float
) -> Bounds:
    """Return delta-method intervals. A value at an end of its range has an interval of zero width.

    `derivatives` [direction, ...] are taken along the columns of a square root of the covariance.
    """
    xp = value.__array_namespace__()
    value = value.clip(low, high)
    with np.errstate(all="ignore"):
        se = xp.sqrt((derivatives**2).sum(axis=0))
        se = xp.where(se <= _MIN_RELATIVE_SE * xp.abs(value), 0.0, se)
        lower, upper = compute_wald_limits(value, compute_normal_quantile(level) * se, low, high)
    has_width = (se > 0) & (value > low) & (value < high)
    return Bounds(
        estimate=value,
        lower=xp.where(has_width, lower, value),
        upper=xp.where(has_width, upper, value),
        se=xp.where(xp.isfinite(value), se, np.nan),
    )


def compute_percentile_bounds(value: np.ndarray, draws: np.ndarray, level: float) -> Bounds:
    """Return percentile intervals from the values [draw, ...] at draws of the parameters."""
    compute_normal_quantile(level)  # validates `level`
    with np.errstate(all="ignore"):
        lower, upper = np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0)
        se = draws.std(axis=0, ddof=1)
        is_constant = se <= _MIN_RELATIVE_SE * np.abs(value)
    upper = np.where(is_constant, value, upper)
    return Bounds(
        estimate=value,
        lower=np.where(np.isnan(lower) | is_constant, value, lower),
        upper=np.where(np.isnan(upper), np.inf, upper),
        se=np.where(is_constant, 0.0, se),
    )


def _compute_scale(value: np.ndarray, low: Limit, high: Limit) -> np.ndarray:
    """Return the distance from `value` to the nearest of 0, `low` and `high`."""
    xp = value.__array_namespace__()
    distance: np.ndarray = xp.minimum(value - low, high - value)
    return xp.minimum(xp.abs(value), distance)


def is_undetermined(wald: Bounds, null_derivatives: np.ndarray, low: Limit, high: Limit) -> np.ndarray:
    """Return whether each value varies along the information's null directions [direction, ...]."""
    xp = null_derivatives.__array_namespace__()
    with np.errstate(all="ignore"):
        scale = _compute_scale(wald.estimate, low, high)
        threshold = 1e-2 * wald.se + 1e-6 * scale + 1e-15 * (scale == 0)
        return xp.sqrt((null_derivatives**2).sum(axis=0)) > threshold


def set_uninformative_bounds(bounds: Bounds, mask: np.ndarray, low: Limit, high: Limit) -> Bounds:
    """Set the intervals selected by `mask` to the whole range, and their standard errors to NaN."""
    xp = bounds.se.__array_namespace__()
    return Bounds(
        estimate=bounds.estimate,
        lower=xp.where(mask, low, bounds.lower),
        upper=xp.where(mask, high, bounds.upper),
        se=xp.where(mask, np.nan, bounds.se),
    )


def narrow_to_limit(bounds: Bounds, conditional: Bounds, limit: Bounds, low: Limit, high: Limit) -> Bounds:
    """Narrow the uninformative intervals of values that converge as the boundary parameters diverge.

    The new interval spans `conditional`, with those parameters fixed at their estimates, and `limit`.
    """
    with np.errstate(all="ignore"):
        ratio = _compute_scale(limit.estimate, low, high) / _compute_scale(conditional.estimate, low, high)
        is_interior = np.abs(np.log10(ratio)) < 6
    converges = np.isnan(bounds.se) & np.isfinite(limit.se) & is_interior
    return Bounds(
        estimate=bounds.estimate,
        lower=np.where(converges, np.minimum(conditional.lower, limit.lower), bounds.lower),
        upper=np.where(converges, np.maximum(conditional.upper, limit.upper), bounds.upper),
        se=np.where(converges, conditional.se, bounds.se),
    )


def is_diverging(before: np.ndarray, after: np.ndarray, low: Limit, high: Limit) -> np.ndarray:
    """Return whether a step halves a value's distance to an end of its range, or doubles it to infinity."""
    with np.errstate(all="ignore"):
        above_low = (after - low) / (before - low)
        below_high = (high - after) / (high - before)
    return (
        (above_low < 0.5)
        | (below_high < 0.5)
        | (np.isinf(high) & (above_low > 2))
        | (np.isinf(low) & (below_high > 2))
    )


def include_limit(bounds: Bounds, limit: Bounds, mask: np.ndarray, low: Limit, high: Limit) -> Bounds:
    """Extend the intervals selected by `mask` to the values with the boundary parameters at infinity."""
    diverges = np.isnan(bounds.se) & is_diverging(bounds.estimate, limit.estimate, low, high)
    range_end = np.where(limit.estimate > bounds.estimate, high, low)
    is_usable = mask & np.isfinite(limit.se) & ~diverges
    lower = np.select([diverges, is_usable], [range_end, limit.lower], np.nan)
    upper = np.select([diverges, is_usable], [range_end, limit.upper], np.nan)
    return bounds._replace(lower=np.fmin(bounds.lower, lower), upper=np.fmax(bounds.upper, upper))
