"""Intervals from a fit with weakly determined parameters, or boundary parameters, which are infinite."""

from collections.abc import Callable

import numpy as np

from jaxmarkov.continuous.estimation import resampling
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.estimation.profile_traces import Region
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.prediction.propagation import IntervalMethod
from jaxmarkov.errors import format_list
from jaxmarkov.inference import intervals
from jaxmarkov.inference.intervals import Bounds, Limit

# At this multiple of the optimiser's displacement, a rate is negligible even at a covariate value of 0.005.
_EXTRAPOLATION_FACTOR = 200
# A value that a trace moves by less than this many standard errors keeps its Wald interval.
_MIN_DISPLACEMENT = 0.1
# A conditional interval is at most this many times as wide as on the plain scale. On the log scale,
# the upper limit of a value near zero would be arbitrarily large. Ratios are exempt: their limits must
# agree with those of log hazard ratios.
_MAX_WIDTH_RATIO = 1.5
WHOLE_RANGE_NOTICE = "A value that the data leave open has its whole range as its interval."
MISSING_NOTICE = (
    "Some values are missing, because a rate times the time ahead is too large to compute with. "
    "Check that the covariates and times are in the data's units."
)


type Evaluate = Callable[[Solution], Bounds]


def _extrapolate_boundary(bound: BoundModel, solution: Solution) -> Solution:
    """Return the solution with its boundary parameters extrapolated towards infinity."""
    interior = bound.transform.compute_coefficients(resampling.compute_warm_start(bound, solution))
    indices = bound.parameter_index.coefficient_indices[
        [bound.parameter_index.index(name) for name in solution.boundary]
    ]
    coefficients = solution.coefficients.copy()
    coefficients[indices] += _EXTRAPOLATION_FACTOR * (coefficients - interior)[indices]
    return solution._replace(coefficients=coefficients)


def _stack_signed(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Stack the negated lower and the upper side, so that the extreme of both is a maximum."""
    return np.stack([-lower, upper])


def _is_diverging_at_end(
    wald: Bounds, before: np.ndarray, after: np.ndarray, low: Limit, high: Limit
) -> np.ndarray:
    """Return whether the last step of a trace, `before` to `after`, moves a value to an end of its range.

    A range such as that of a difference of rates has no finite end to measure from. The step must then
    double the distance from the estimate, and exceed the standard error.
    """
    has_doubled = np.abs(after - wald.estimate) > 2 * np.abs(before - wald.estimate)
    is_large = np.abs(after - before) > np.nan_to_num(wald.se) + 1e-6 * np.abs(before)
    is_unbounded = np.isinf(low) & np.isinf(high) & has_doubled & is_large
    is_diverging: np.ndarray = is_unbounded | intervals.is_diverging(before, after, low, high)
    return is_diverging


def compute_envelope(
    evaluate: Evaluate, region: Region, low: Limit, high: Limit, is_ratio: bool = False
) -> Bounds:
    """Return the range of each value over a likelihood-ratio confidence region.

    Each limit is the envelope of the conditional intervals on the trace that moves the value furthest.
    """
    wald = evaluate(region.center)
    z = intervals.compute_normal_quantile(region.level)
    center = _stack_signed(wald.estimate, wald.estimate)
    furthest = envelope = diverging = np.full(center.shape, -np.inf)
    with np.errstate(all="ignore"):
        for trace in region.traces:
            extremes = limits = center
            previous = wald.estimate
            at_estimate = evaluate(trace.points[0])  # both branches start there
            for index, point in enumerate(trace.points):
                bounds = at_estimate if point is trace.points[0] else evaluate(point)
                values = _stack_signed(bounds.estimate, bounds.estimate)
                max_width = (
                    np.where(np.isnan(bounds.se), np.nan, np.inf)
                    if is_ratio
                    else _MAX_WIDTH_RATIO * z * bounds.se
                )
                capped = np.minimum(_stack_signed(bounds.lower, bounds.upper), values + max_width)
                extremes = np.fmax(extremes, values)
                limits = np.fmax(np.fmax(limits, capped), values)
                if index in trace.open_ends:
                    is_outward = values > _stack_signed(previous, previous)
                    is_outward &= _is_diverging_at_end(wald, previous, bounds.estimate, low, high)
                    diverging = np.where(is_outward, np.fmax(diverging, values), diverging)
                previous = bounds.estimate
            envelope = np.where(extremes > furthest, limits, envelope)
            furthest = np.fmax(furthest, extremes)
        # A value near its extreme that still diverges at an infinite limit reaches the end of its range.
        signs = _stack_signed(*np.ones(center.shape))
        is_unbounded = np.isfinite(diverging) & ~intervals.is_diverging(
            signs * diverging, signs * furthest, low, high
        )
        is_unbounded &= np.isfinite(low) | np.isfinite(high) | (furthest - center <= 2 * (diverging - center))
        ends = _stack_signed(np.broadcast_to(low, center.shape[1:]), np.broadcast_to(high, center.shape[1:]))
        envelope = np.where(is_unbounded, ends, envelope)
        is_displaced = furthest.sum(axis=0) > _MIN_DISPLACEMENT * wald.se + 1e-12 * np.abs(wald.estimate)
    is_displaced &= ~_is_uninformative(wald)
    return wald._replace(
        lower=np.where(is_displaced, -envelope[0], wald.lower),
        upper=np.where(is_displaced, envelope[1], wald.upper),
    )


def _apply_envelope(
    bounds: Bounds, evaluate: Evaluate, region: Region, low: Limit, high: Limit, is_ratio: bool = False
) -> Bounds:
    """Replace the limits of `bounds`, except for values that depend on a parameter without a trace."""
    envelope = compute_envelope(evaluate, region, low, high, is_ratio)
    was_uninformative = _is_uninformative(envelope)
    return bounds._replace(
        lower=np.where(was_uninformative, bounds.lower, envelope.lower),
        upper=np.where(was_uninformative, bounds.upper, envelope.upper),
    )


def compute_bounds(
    bound: BoundModel,
    solution: Solution,
    evaluate: Callable[[Solution, IntervalMethod], Bounds],
    value_range: tuple[Limit, Limit],
    method: IntervalMethod,
    is_ratio: bool = False,
) -> tuple[Bounds, tuple[str, ...]]:
    """Return the intervals of the values that `evaluate(solution, method)` returns, and notices."""
    low, high = value_range
    bounds = evaluate(solution, method)
    wald_method = IntervalMethod(level=method.level)
    notices = []
    limit = None
    if solution.boundary and (method.is_bootstrap or _is_uninformative(bounds).any()):
        with np.errstate(all="ignore"):  # an infinite rate may overflow, which gives NaN
            conditional = evaluate(solution._replace(null_directions=0 * solution.null_directions), method)
            limit = evaluate(_extrapolate_boundary(bound, solution), wald_method)
            is_sensitive = np.abs(
                limit.estimate - conditional.estimate
            ) > 1e-2 * conditional.se + 1e-5 * np.nanmax(
                np.abs(conditional.estimate), where=np.isfinite(conditional.estimate), initial=0
            )
        was_uninformative = _is_uninformative(bounds)
        bounds = intervals.narrow_to_limit(bounds, conditional, limit, low, high)
        if is_sensitive.any() and len(bound.whitened_design) > 1:
            notices.append(
                f"With {format_list(solution.boundary)} on the boundary, the estimates at these covariate "
                "values depend on where the search stopped. The intervals reach to the values in the limit. "
                "Predict at values that subjects have, or for the population."
            )
    if (region := method.region) and region.traces:
        bounds = _apply_envelope(
            bounds, lambda point: evaluate(point, wald_method), region, low, high, is_ratio
        )
        if limit is not None:
            bounds = intervals.include_limit(bounds, limit, was_uninformative, low, high)
    if region and region.skipped:
        notices.append(
            f"The model is too large to profile {format_list(region.skipped)} by default, so intervals "
            'may be too narrow. Pass interval="profile", which refits the model about 8 times for each.'
        )
    if np.isnan(bounds.estimate).any():
        notices.append(MISSING_NOTICE)
    if (_is_uninformative(bounds) & (bounds.lower == low) & (bounds.upper == high)).any():
        notices.append(WHOLE_RANGE_NOTICE)
    return bounds, tuple(notices)


def compute_parameter_bounds(bound: BoundModel, solution: Solution, method: IntervalMethod) -> Bounds:
    """Return the intervals of the named parameters."""
    parameter_index = bound.parameter_index
    z = intervals.compute_normal_quantile(method.level)

    def evaluate(point: Solution) -> Bounds:
        estimate = point.coefficients[parameter_index.coefficient_indices]
        se = np.linalg.norm(point.covariance_factor[parameter_index.coefficient_indices], axis=1)
        return Bounds(estimate=estimate, lower=estimate - z * se, upper=estimate + z * se, se=se)

    bounds = evaluate(solution)
    if method.draws is not None:
        bounds = intervals.compute_percentile_bounds(
            bounds.estimate, method.draws[:, parameter_index.coefficient_indices], method.level
        )
    region = method.region
    traces = region.traces if region else ()
    if region and traces:
        bounds = _apply_envelope(bounds, evaluate, region, -np.inf, np.inf)
    if flat_names := {*solution.boundary, *solution.unidentified}:
        is_flat = np.array([name in flat_names for name in parameter_index.names])
        bounds = intervals.set_uninformative_bounds(bounds, is_flat, -np.inf, np.inf)
    for trace in traces:
        if trace.free_index is not None:
            bounds.lower[parameter_index.free_indices == trace.free_index] = trace.lower
            bounds.upper[parameter_index.free_indices == trace.free_index] = trace.upper
    return bounds


def _is_uninformative(bounds: Bounds) -> np.ndarray:
    return np.isnan(bounds.se) & np.isfinite(bounds.estimate)
