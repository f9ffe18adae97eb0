"""Extreme covariate values, such as an undeclared missing-value code, and a transform that excludes them."""

from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.estimation.objective import BlockedObjective
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.transform import (
    ParameterTransform,
    build_parameter_transform,
    whiten_design,
)
from jaxmarkov.core.optimize.newton import OptimizerState
from jaxmarkov.data import format_label
from jaxmarkov.data.notices import Notice

# A value is extreme beyond this many median absolute deviations of the covariate's distinct values.
_MAX_DEVIATIONS = 100
_SAMPLE_SIZE = 2_000


class Inliers(NamedTuple):
    """The design patterns without extreme covariate values."""

    patterns: dict[str, np.ndarray]  # by predictor; absent if no pattern is excluded
    transform: ParameterTransform  # of those patterns alone


def _find_outliers(bound: BoundModel) -> dict[str, np.ndarray]:
    """Return a row mask for each numeric covariate with extreme values at the start of an interval."""
    outliers = {}
    for name in bound.terms.data:
        values = bound.histories.columns.get(name)
        if values is None or name in bound.terms.levels or values.dtype.kind != "f":
            continue
        # Distinct values, so that neither a frequent code nor a rare 0/1 indicator distorts the median.
        distinct = np.unique(values[:: 1 + len(values) // _SAMPLE_SIZE])
        distinct = distinct[np.isfinite(distinct)]
        if len(distinct) < 2:
            continue
        median = distinct[len(distinct) // 2]
        radius = _MAX_DEVIATIONS * np.sort(np.abs(distinct - median))[len(distinct) // 2]
        is_extreme = (values < median - radius) | (values > median + radius)
        is_extreme &= np.append(~bound.histories.first[1:], False)
        if is_extreme.any():
            outliers[name] = is_extreme
    return outliers


def select_inliers(bound: BoundModel, coefficients: np.ndarray | None = None) -> Inliers:
    """Return the patterns and the transform by which to judge whether a standard error is large.

    One extreme value inflates the standard deviation of its covariate, so that in the optimiser's
    units a well-determined effect has almost no information.

    Weibull shapes are whitened at `coefficients`, if they are given.
    """
    segments = bound.segments
    factors = bound.transform.whitening_factors
    shape_whitening = bound.transform.shape_whitening
    inlier_patterns = {}
    if outliers := _find_outliers(bound):
        is_inlier = ~np.any(list(outliers.values()), axis=0)[segments.row - 1]
        weights = np.bincount(segments.pattern, bound.records.weight[segments.row] * is_inlier)
        if (patterns := np.flatnonzero(weights)).size:
            _, whitening_factor = whiten_design(segments.design[:, patterns], weights[patterns])
            factors = factors | {"intensity": whitening_factor}
            inlier_patterns["intensity"] = patterns
    if coefficients is not None and bound.hazards is not None and bound.hazards.is_weibull.any():
        assert bound.clock_moments is not None
        shapes = bound.parameter_index.split_coefficients(coefficients)["hazard"][0]
        shape_whitening = bound.clock_moments.linearize_whitening(bound.hazards, shapes)
    elif not inlier_patterns:
        return Inliers(patterns={}, transform=bound.transform)
    transform = build_parameter_transform(bound.parameter_index, factors, shape_whitening)
    return Inliers(patterns=inlier_patterns, transform=transform)


def compute_jacobian(bound: BoundModel, transform: ParameterTransform) -> np.ndarray:
    """Return the matrix that maps a step in the parameters of `transform` to a step in θ."""
    return bound.transform.project_coefficients(transform.jacobian.T).T


def resume_maximization(
    bound: BoundModel, objective: BlockedObjective, state: OptimizerState, transform: ParameterTransform
) -> OptimizerState:
    """Continue from `state` in the inliers' `transform`, where the maximum is a few bounded steps away."""
    jacobian = compute_jacobian(bound, transform)
    rescaled = objective.model.reparameterize(state.parameters, jacobian)
    step = objective.maximize(np.zeros(len(jacobian)), model=rescaled)
    resumed = objective.maximize(state.parameters + jacobian @ step.parameters)
    if resumed.evaluation.loglik >= state.evaluation.loglik:
        return resumed._replace(steps=state.steps + step.steps + resumed.steps)
    return state


def describe_outliers(bound: BoundModel) -> list[Notice]:
    """Return a notice that quotes the most extreme value of each covariate that has any."""
    notices = []
    for name, is_extreme in _find_outliers(bound).items():
        values = bound.histories.columns[name]
        extremes = values[is_extreme]
        median = np.nanmedian(values[~is_extreme])
        extreme = extremes[np.abs(extremes - median).argmax()]
        message = (
            f"If the extreme value {format_label(extreme)} of the covariate {name} (median {median:.3g}) "
            "is a missing-value code, list it in `missing`. It was fitted as a number, and can dominate the "
            f"effect and the mean of {name}."
        )
        notices.append(
            Notice(message, identifiers=bound.histories.format_rows(is_extreme & (values == extreme)))
        )
    return notices
