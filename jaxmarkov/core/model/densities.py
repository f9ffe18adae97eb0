"""Log densities of the outcome families, with their normalising constants.

Each takes the outcome, the location on its link scale, and the family's other parameters on the log
scale. The arguments broadcast.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import gammaln

type LogDensity = Callable[..., Array]

_LOG_SQRT_TWO_PI = 0.5 * math.log(2 * math.pi)
# From this argument, these terms of Stirling's series are accurate to 1e-15.
_MIN_STIRLING_ARGUMENT = 10
_STIRLING_COEFFICIENTS = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360)


def _compute_stirling_remainder(value: Array) -> Array:
    inverse = 1 / value
    total = jnp.zeros_like(value)
    for coefficient in reversed(_STIRLING_COEFFICIENTS):
        total = total * inverse**2 + coefficient
    return total * inverse


def _compute_log_gamma(value: Array) -> Array:
    """Return log Γ(`value`) in elementary functions, whose second derivatives cost far less than XLA's."""
    is_small = value < _MIN_STIRLING_ARGUMENT
    small = jnp.where(is_small, value, 1.0)
    product = math.prod((small + shift for shift in range(1, _MIN_STIRLING_ARGUMENT)), start=small)
    large = jnp.where(is_small, value + _MIN_STIRLING_ARGUMENT, value)
    stirling = (large - 0.5) * jnp.log(large) - large + _LOG_SQRT_TWO_PI + _compute_stirling_remainder(large)
    return stirling - jnp.where(is_small, jnp.log(product), 0.0)


def _compute_log_gamma_ratio(log_base: Array, increment: Array | float) -> Array:
    """Return log(Γ(b + increment) / (Γ(b) b^increment)), without cancellation as b tends to infinity."""
    base = jnp.exp(log_base)
    is_large = base > _MIN_STIRLING_ARGUMENT
    small = jnp.where(is_large, 1.0, base)
    large = jnp.where(is_large, base, float(_MIN_STIRLING_ARGUMENT))
    direct = _compute_log_gamma(small + increment) - _compute_log_gamma(small) - increment * log_base
    asymptotic = (large + increment - 0.5) * jnp.log1p(increment / large) - increment
    asymptotic += _compute_stirling_remainder(large + increment) - _compute_stirling_remainder(large)
    return jnp.where(is_large, asymptotic, direct)


def _normal(outcome: Array, mean: Array, log_sd: Array) -> Array:
    return -0.5 * ((outcome - mean) * jnp.exp(-log_sd)) ** 2 - log_sd - _LOG_SQRT_TWO_PI


def _lognormal(outcome: Array, mean_log: Array, log_sd: Array) -> Array:
    return _normal(jnp.log(outcome), mean_log, log_sd) - jnp.log(outcome)


def _student_t(outcome: Array, centre: Array, log_scale: Array, log_df: Array) -> Array:
    df = jnp.exp(log_df)
    residual = (outcome - centre) * jnp.exp(-log_scale)
    constant = _compute_log_gamma_ratio(log_df - math.log(2), 0.5) - _LOG_SQRT_TWO_PI - log_scale
    return constant - (df + 1) / 2 * jnp.log1p(residual**2 / df)


def _gamma(outcome: Array, log_mean: Array, log_shape: Array) -> Array:
    shape = jnp.exp(log_shape)
    log_ratio = jnp.log(outcome) - log_mean
    return shape * (log_shape + log_ratio - jnp.exp(log_ratio)) - gammaln(shape) - jnp.log(outcome)


def _weibull(outcome: Array, log_scale: Array, log_shape: Array) -> Array:
    # The cap applies where the density is exp(-1e100), and keeps its derivatives finite.
    log_hazard = jnp.minimum(jnp.exp(log_shape) * (jnp.log(outcome) - log_scale), 230.0)
    return log_shape + log_hazard - jnp.exp(log_hazard) - jnp.log(outcome)


def _beta(outcome: Array, logit_mean: Array, log_precision: Array) -> Array:
    precision = jnp.exp(log_precision)
    first_shape = precision * jax.nn.sigmoid(logit_mean)
    second_shape = precision * jax.nn.sigmoid(-logit_mean)
    constant = gammaln(precision) - gammaln(first_shape) - gammaln(second_shape)
    return constant + (first_shape - 1) * jnp.log(outcome) + (second_shape - 1) * jnp.log1p(-outcome)


def _poisson(outcome: Array, log_mean: Array) -> Array:
    return outcome * log_mean - jnp.exp(log_mean) - gammaln(outcome + 1)


def _negative_binomial(outcome: Array, log_mean: Array, log_size: Array) -> Array:
    constant = _compute_log_gamma_ratio(log_size, outcome) - gammaln(outcome + 1)
    log_variance_ratio = jnp.log1p(jnp.exp(log_mean - log_size))
    return constant + outcome * log_mean - (jnp.exp(log_size) + outcome) * log_variance_ratio


def _bernoulli(outcome: Array, logit: Array) -> Array:
    return jax.nn.log_sigmoid((2 * outcome - 1) * logit)


LOG_DENSITIES: dict[str, LogDensity] = {
    "normal": _normal,
    "lognormal": _lognormal,
    "student_t": _student_t,
    "gamma": _gamma,
    "weibull": _weibull,
    "beta": _beta,
    "poisson": _poisson,
    "negative_binomial": _negative_binomial,
    "bernoulli": _bernoulli,
}
