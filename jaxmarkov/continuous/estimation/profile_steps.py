"""Step selection along a profile likelihood, from its derivatives at the points already fitted."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

# Distances are in units of the scaled parameters, in which 1 multiplies a rate by e.
# A limit further than this from the estimate is infinite: a rate changes 2e17-fold.
_MAX_DISTANCE = 40.0
_MAX_STEP = 8.0
# Beyond this distance from the crude rates, a deviance that has stopped changing has reached its asymptote.
_ASYMPTOTE_DISTANCE = 3.0
_ASYMPTOTE_TOLERANCE = 1e-2
_MAX_EXPONENT = 50.0


class Point(NamedTuple):
    """A maximum of the likelihood under one linear constraint. Vectors are in θ."""

    distance: float  # of the constrained value from its estimate
    parameters: np.ndarray
    deviance: float  # divided by the design effect
    covariance_factor: np.ndarray  # [θ, direction]: a square root of the constrained inverse information
    null_directions: np.ndarray  # [θ, direction]
    tangent: np.ndarray  # the derivative of `parameters` in `distance`
    slope: float = math.nan  # the derivative of `deviance` in `distance`; NaN if it is unknown
    curvature: float = math.nan  # the second derivative

    @property
    def root(self) -> float:
        """The square root of the deviance."""
        return math.sqrt(self.deviance)


def predict_step(point: Point, root: float) -> float:
    """Return the change of distance from `point` that makes sqrt(deviance) equal `root`, or NaN.

    This is Newton's method on the power of the deviance that has no curvature at `point`. It is exact
    for a quadratic deviance, and for the exponential one of a rate near zero.

    >>> empty = np.zeros(0)
    >>> round(predict_step(Point(1.0, empty, 1.0, empty, empty, empty, slope=2.0, curvature=2.0), 3.0), 9)
    2.0
    """
    if not point.slope > 0:
        return math.nan
    growth_rate = point.curvature / point.slope
    power = 1 - point.deviance * growth_rate / point.slope
    if growth_rate > 0 and (power < 1e-3 or point.deviance < _ASYMPTOTE_TOLERANCE):
        increase = (root**2 - point.deviance) * growth_rate / point.slope
        return math.log1p(increase) / growth_rate if increase > -1 else math.nan
    if not point.deviance > 0:
        return math.nan
    exponent = min(power * math.log(root**2 / point.deviance), _MAX_EXPONENT)
    return point.deviance / point.slope * math.expm1(exponent) / power


def predict_parameters(points: Sequence[Point], index: int, distance: float) -> np.ndarray:
    """Return the parameters at `distance`, from `points[index]` and the tangent of a neighbouring point."""
    point = points[index]
    step = distance - point.distance
    linear = point.tangent * step
    is_interpolation = step > 0 and index + 1 < len(points)
    other = points[index + 1 if is_interpolation else max(index - 1, 0)]
    if other.distance == point.distance:
        return point.parameters + linear
    # The tangent changes exponentially, at the rate of the deviance's curvature.
    spacing = other.distance - point.distance
    ratio = other.curvature / point.curvature if point.curvature else math.nan
    rate = math.log(ratio) / spacing if 0 < ratio < math.inf else 0.0
    weight = step**2 / (2 * spacing)
    if 1e-3 < abs(rate * spacing) < _MAX_EXPONENT and rate * step < _MAX_EXPONENT:
        weight = (math.expm1(rate * step) / rate - step) / math.expm1(rate * spacing)
    correction = (other.tangent - point.tangent) * weight
    is_reliable = np.abs(correction).max() < np.abs(linear).max()
    return point.parameters + linear + (correction if is_reliable else 0.0)


def interpolate_distance(inside: Point, outside: Point, root: float) -> float:
    """Return a distance between two points, whose values of sqrt(deviance) bracket `root`."""
    for point in sorted((inside, outside), key=lambda point: abs(point.root - root)):
        distance = point.distance + predict_step(point, root)
        if inside.distance < distance < outside.distance:
            return distance
    return (inside.distance + outside.distance) / 2


def propose_distance(
    points: Sequence[Point], z: float, root: float, unit: float, crude_distance: float
) -> float:
    """Return the next distance at which to look for sqrt(deviance) = `z`, or infinity if there is none.

    `points` are in order of distance, from 0. Until they bracket `z`, the step aims at `root`, at most `z`.
    `unit` is the distance of a unit step of the scaled parameters.
    """
    for inside, outside in itertools.pairwise(points):
        if outside.root > z:
            return interpolate_distance(inside, outside, z)
    previous, last = points[-2:]
    spacing = last.distance - previous.distance
    excess = (last.distance - crude_distance) / unit
    is_constant = spacing > 0.99 * unit and abs(last.deviance - previous.deviance) < _ASYMPTOTE_TOLERANCE
    if is_constant and excess > _ASYMPTOTE_DISTANCE:
        return math.inf
    if last.distance > max(crude_distance, 0) + _MAX_DISTANCE * unit:
        return math.inf
    max_step = min(2 * last.distance / unit, max(1.0, excess / 3), _MAX_STEP) * unit
    if last.slope > 0 and last.curvature > 0:  # a plateau may extend to the crude rates
        max_step = max(max_step, min(-excess, _MAX_STEP) * unit)
    elif last.slope > 0 > last.curvature and excess > 0 and last.deviance > 10 * _ASYMPTOTE_TOLERANCE:
        # The deviance approaches an asymptote like exp(-distance / decay_length).
        decay_length = -last.slope / last.curvature
        remaining = last.slope * decay_length
        is_saturated = remaining < min(_ASYMPTOTE_TOLERANCE, (z**2 - last.deviance) / 10)
        # A long last step shows which predictions diverge.
        if is_saturated and excess > _ASYMPTOTE_DISTANCE and spacing > min(1.8 * decay_length, 0.99 * unit):
            return math.inf
        if last.deviance + remaining < root**2:
            min_step = max(_ASYMPTOTE_DISTANCE - excess + 0.01, 0.25) * unit
            decay_count = max(math.log(3 * remaining / _ASYMPTOTE_TOLERANCE), 2.0)
            max_step = min(max_step, max(decay_count * decay_length, min_step))
    step = predict_step(last, root)
    return last.distance + (step if step < max_step else max_step)
