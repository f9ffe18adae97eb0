"""Baseline hazards: the factor on a rate that depends on a clock u.

The Weibull factor is k u^(k - 1), with `shape` = log k. The Gompertz factor is exp(g u), with `shape` = g,
so a constant rate is the Gompertz one with shape 0. The functions are elementwise and broadcast their
arguments. They compute with NumPy if `shape` is a NumPy array, and otherwise with JAX.
"""

from typing import NamedTuple

from jaxmarkov.core.precision import Values

# Below this magnitude, the series of `_compute_log_mean_exponential` is exact to rounding.
_SERIES_LIMIT = 0.1
# Stands for log(end / start) where a Weibull interval starts at 0.
_INFINITE_LOG_RATIO = 1e12
_GAUSS_NODE = 0.5 - 3**0.5 / 6


def _compute_log_mean_exponential(exponent: Values) -> Values:
    """Return log of the mean of exp(`exponent` t) over t from 0 to 1, with accurate derivatives at 0."""
    xp = exponent.__array_namespace__()
    is_small = xp.abs(exponent) < _SERIES_LIMIT
    square = xp.where(is_small, exponent, 0.0) ** 2
    series = square * (1 / 24 - square * (1 / 2880 - square * (1 / 181440 - square / 9676800)))
    magnitude = xp.where(is_small, 1.0, xp.abs(exponent))
    closed_form = xp.maximum(exponent, 0.0) + xp.log(-xp.expm1(-magnitude) / magnitude)
    return xp.where(is_small, exponent / 2 + series, closed_form)


def _compute_weibull_power(is_weibull: Values, shape: Values) -> Values:
    """Return k, or 1 for a Gompertz hazard."""
    xp = shape.__array_namespace__()
    return xp.exp(xp.where(is_weibull, shape, 0.0))


def compute_log_hazard(is_weibull: Values, shape: Values, clock: Values) -> Values:
    """Return the log of the factor at `clock`. A Weibull factor needs a positive one: elsewhere it is k."""
    xp = shape.__array_namespace__()
    log_clock = xp.log(xp.where(clock > 0, clock, 1.0))
    weibull = shape + (_compute_weibull_power(is_weibull, shape) - 1) * log_clock
    return xp.where(is_weibull, weibull, shape * clock)


def compute_log_mean_hazard(is_weibull: Values, shape: Values, start: Values, end: Values) -> Values:
    """Return the log of the factor's mean from `start` to `end`. They may be equal, and `start` may be 0."""
    xp = shape.__array_namespace__()
    length = end - start
    log_ratio = xp.log1p(xp.where(start > 0, length, 0.0) / xp.where(start > 0, start, 1.0))
    log_ratio = xp.where((start > 0) | (length == 0), log_ratio, _INFINITE_LOG_RATIO)
    # In log u, the Weibull factor is a Gompertz one with slope k.
    exponent = xp.where(is_weibull, _compute_weibull_power(is_weibull, shape) * log_ratio, shape * length)
    log_jacobian = xp.where(is_weibull, _compute_log_mean_exponential(-log_ratio), 0.0)
    log_relative_mean = _compute_log_mean_exponential(-exponent) - log_jacobian
    return compute_log_hazard(is_weibull, shape, end) + log_relative_mean


def compute_cumulative_hazard(
    is_weibull: Values, shape: Values, start: Values, end: Values, log_rate: Values | float = 0.0
) -> Values:
    """Return the integral of exp(`log_rate`) times the factor, from `start` to a finite `end`.

    On a clock far from 0, such as calendar time, either alone may overflow.

    >>> import numpy as np
    >>> round(float(compute_cumulative_hazard(True, np.log(np.array(3.0)), 0.0, 2.0)), 9)
    8.0
    """
    xp = shape.__array_namespace__()
    return (end - start) * xp.exp(log_rate + compute_log_mean_hazard(is_weibull, shape, start, end))


class BaselineHazards(NamedTuple):
    """The baseline hazard of each transition, whose shapes are `offset` + `basis` @ θ."""

    is_weibull: Values  # [transition]
    offset: Values  # [transition]
    basis: Values  # [transition, parameter]
    # [transition]: c, where a Weibull log rate omits c (k - 1 - log k). Zero except during maximisation.
    log_centre: Values

    def compute_shapes(self, parameters: Values) -> Values:
        """Return the shapes [transition] at θ."""
        return self.offset + self.basis @ parameters

    def compute_centring(self, shapes: Values) -> Values:
        """Return the term [transition] that the log rates omit."""
        return self.log_centre * (_compute_weibull_power(self.is_weibull, shapes) - 1 - shapes)

    def compute_log_means(self, shapes: Values, start: Values, end: Values) -> Values:
        """Return the log mean factors [transition, segment] between two clock times [segment]."""
        log_means = compute_log_mean_hazard(self.is_weibull[:, None], shapes[:, None], start[None], end[None])
        return log_means - self.compute_centring(shapes)[:, None]

    def compute_log_factors(self, shapes: Values, clock: Values) -> Values:
        """Return the log factors [transition, segment] at `clock` [segment]."""
        log_factors = compute_log_hazard(self.is_weibull[:, None], shapes[:, None], clock[None])
        return log_factors - self.compute_centring(shapes)[:, None]

    def compute_node_log_factors(self, shapes: Values, steps: Values) -> Values:
        """Return the log factors [transition, half] at the Gauss-Legendre nodes of integration steps.

        `steps` [3, half] holds the clock at both ends of the step, and 1 for its later half. The two values
        of a step are scaled to have the exact mean, so survival has no integration error, even from u = 0.
        """
        xp = shapes.__array_namespace__()
        start, end, is_later = steps
        margin = (end - start) * _GAUSS_NODE
        increase = self.compute_log_factors(shapes, end - margin)
        increase -= self.compute_log_factors(shapes, start + margin)
        log_shares = -xp.logaddexp(0.0, (1 - 2 * is_later)[None] * increase)
        return self.compute_log_means(shapes, start, end) + xp.log(2.0) + log_shares

    def reparameterize(self, shift: Values, jacobian: Values) -> BaselineHazards:
        """Return the hazards in new parameters φ, where θ = `shift` + `jacobian` @ φ."""
        return self._replace(offset=self.compute_shapes(shift), basis=self.basis @ jacobian)
