"""A process with time-dependent rates, and what accrues under it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmarkov.core.model.hazards import compute_log_hazard
from jaxmarkov.core.precision import Values

_MAX_LOG_RATE = 300.0


class Baseline(NamedTuple):
    """The factor on each rate at the clock u, as in `core.model.hazards`."""

    is_weibull: Values  # [transition]
    shapes: Values  # [transition]: log k, or g

    def integrate_rates(self, log_rates: Values, clock: Values) -> Values:
        """Return the integral of exp(`log_rates`) times the factors, from 0 to `clock`.

        It has a third of the transcendental calls of `compute_cumulative_hazard`, which takes any start.
        """
        xp = self.shapes.__array_namespace__()
        log_power = xp.exp(xp.where(self.is_weibull, self.shapes, 0.0)) * xp.log(xp.maximum(clock, 1e-300))
        growth = xp.minimum(xp.where(self.is_weibull, 0.0, self.shapes) * clock, _MAX_LOG_RATE)
        is_small = xp.abs(growth) < 1e-6
        mean_factor = xp.where(is_small, 1 + growth / 2, xp.expm1(growth) / xp.where(is_small, 1.0, growth))
        scale = xp.exp(xp.minimum(log_rates + xp.where(self.is_weibull, log_power, 0.0), _MAX_LOG_RATE))
        return scale * xp.where(self.is_weibull, clock > 0, clock * mean_factor)

    @property
    def is_integrable(self) -> Values:
        """Whether each cumulative hazard has a finite limit, so that the transition may never occur."""
        return ~self.is_weibull & (self.shapes < 0)


class HazardProcess(NamedTuple):
    """Rates exp(`log_rates`) x `baseline`, with `log_rates` constant on consecutive segments of time."""

    log_rates: Array  # [segment, transition]
    lengths: Array  # [segment]: the last may be infinite
    baseline: Baseline
    clock_start: Array  # the clock at the start of the first segment
    origins: Array  # [transition, state]: 1 at the origin. A row of zeros removes the transition.
    destinations: Array  # [transition, state]: a row of zeros ends the process at that transition

    def compute_rates(self, log_rates: Array, clock: Array) -> Array:
        """Return the rates [..., transition] at `clock` [...], for one segment's `log_rates`."""
        log_factors = compute_log_hazard(*self.baseline, clock[..., None])
        return jnp.exp(jnp.minimum(log_rates + log_factors, _MAX_LOG_RATE))

    def scatter_rates(self, rates: Array) -> Array:
        """Return values [..., transition] as matrices [..., from-state, to-state]."""
        return jnp.tensordot(rates, self.origins[:, :, None] * self.destinations[:, None], 1)


class Accrual(NamedTuple):
    """Expected values from each starting state. Each is discounted, and NaN if it cannot be computed."""

    occupancy: Array  # [..., from-state, state]: undefined at an infinite time
    durations: Array  # [..., from-state, state]
    counts: Array  # [..., from-state, transition]


def build_initial_accrual(process: HazardProcess) -> Accrual:
    """Return the values at time 0."""
    identity = jnp.eye(process.origins.shape[1])
    return Accrual(occupancy=identity, durations=0 * identity, counts=jnp.zeros(process.origins.T.shape))


def compute_accrual_error(accurate: Accrual, rough: Accrual, floor: float) -> Array:
    """Return the largest difference relative to the value plus `floor`, or that fraction of all durations."""
    total_durations = accurate.durations.sum(axis=-1, keepdims=True) + 1e-300
    scales: tuple[Array | float, ...] = (1.0, total_durations, 1.0)
    errors = [
        (jnp.abs(values - others) / (jnp.abs(values) + floor * scale)).max()
        for values, others, scale in zip(accurate, rough, scales, strict=True)
    ]
    return jnp.stack(errors).max()
