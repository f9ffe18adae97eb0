"""Sojourn samplers with proportional hazards that depend on the time in the state, or since entry."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarkov.core.precision import Values, as_float64
from jaxmarkov.core.sampling.sojourns import (
    PiecewiseRates,
    find_last_at_most,
    sample_next_state,
    select_rates,
)

# The logarithms of the cumulative hazards at the first and last node of a quantile table. They cover
# every exponential draw in float64, and exp(-exp(6.5)) does not underflow.
LOG_HAZARD_RANGE = -40.0, 6.5


def interpolate_quantile(table: Values, row: Array | int, cumulative_hazard: Array) -> Array:
    """Return the value at which a positive random variable reaches `cumulative_hazard`.

    `table` [row, node] holds log quantiles at equally spaced nodes over `LOG_HAZARD_RANGE`. It is
    interpolated and extrapolated linearly, so two nodes describe a Weibull distribution exactly.
    """
    nodes = as_float64(table)
    interval_count = nodes.shape[1] - 1
    low, high = LOG_HAZARD_RANGE
    position = (jnp.log(jnp.maximum(cumulative_hazard, 1e-300)) - low) * (interval_count / (high - low))
    index = jnp.clip(position, 0, interval_count - 1).astype(jnp.int32)
    lower = nodes[row, index]
    return jnp.exp(lower + (position - index) * (nodes[row, index + 1] - lower))


class SemiMarkovRates(NamedTuple):
    """A process whose hazards depend on the time since the last transition.

    The hazard of r -> s is `relative_hazards`[r, s] times the baseline hazard of the sojourns in r.
    """

    relative_hazards: Values  # [from-state, to-state], or [from-state, to-state, subject]
    log_quantiles: Values  # [state, node]: of the baseline sojourn times, for `interpolate_quantile`

    def sample_sojourn(self, key: Array, state: Array, begin: Array) -> tuple[Array, Array]:
        """Draw sojourns by inverting the cumulative hazard of leaving `state`."""
        time_uniform, state_uniform = jax.random.uniform(key, (2, len(state)), begin.dtype)
        total, next_state = sample_next_state(select_rates(self.relative_hazards, state), state_uniform)
        duration = interpolate_quantile(self.log_quantiles, state, -jnp.log(1 - time_uniform) / total)
        return begin + jnp.where(total > 0, duration, jnp.inf), next_state


def _integrate_exponential(slope: Array, length: Array) -> Array:
    """Return the integral of exp(`slope` t) from 0 to `length`."""
    return jnp.where(slope == 0, length, jnp.expm1(slope * length) / jnp.where(slope == 0, 1.0, slope))


def _invert_integral(slope: Array, integral: Array) -> Array:
    """Return the length at which `_integrate_exponential` reaches `integral`, or infinity."""
    length = jnp.log1p(jnp.maximum(slope * integral, -1.0)) / jnp.where(slope == 0, 1.0, slope)
    return jnp.where(slope == 0, integral, length)


class TimeVaryingRates(NamedTuple):
    """A Markov process with rates `generator` x `multipliers`[period] x exp(`slopes` t) at time t."""

    generator: Values  # [from-state, to-state], or [from-state, to-state, subject]
    period_begin: Values  # [period]: increasing from 0
    multipliers: Values  # [period, from-state, to-state]
    slopes: Values  # [from-state, to-state]

    def sample_sojourn(self, key: Array, state: Array, begin: Array) -> tuple[Array, Array]:
        """Draw a latent time for each destination by inverting its cumulative hazard, and take the first."""
        rates = jnp.maximum(select_rates(self.generator, state), 0.0)
        slopes = select_rates(self.slopes, state)
        period_begin = as_float64(self.period_begin)
        period_end = jnp.append(period_begin[1:], jnp.inf)

        def scan_period(
            carry: tuple[Array, Array], period: tuple[Array, Array, Array]
        ) -> tuple[tuple[Array, Array], None]:
            remaining, time = carry
            lower, upper, multipliers = period
            start = jnp.maximum(begin, lower)[None]
            length = jnp.maximum(upper - start, 0.0)
            rate = rates * select_rates(multipliers, state) * jnp.exp(slopes * start)
            is_at_risk = (rate > 0) & (length > 0) & jnp.isinf(time)
            wait = _invert_integral(slopes, remaining / rate)
            accrued = jnp.where(is_at_risk, rate * _integrate_exponential(slopes, length), 0.0)
            time = jnp.where(is_at_risk & (wait < length), start + wait, time)
            return (jnp.maximum(remaining - accrued, 0.0), time), None

        exponential = -jnp.log(1 - jax.random.uniform(key, rates.shape, rates.dtype))
        periods = period_begin, period_end, as_float64(self.multipliers)
        (_, time), _ = jax.lax.scan(scan_period, (exponential, jnp.full_like(rates, jnp.inf)), periods)
        return time.min(axis=0), time.argmin(axis=0).astype(jnp.int32)


class ParametricRates(NamedTuple):
    """`PiecewiseRates` times the baseline hazards of `core.model.hazards`, and times exp(frailty)."""

    piecewise: PiecewiseRates
    is_weibull: Values  # [from-state, to-state]
    shapes: Values  # [from-state, to-state]
    # [from-state, to-state]: the log of the constant that `piecewise` includes, so that it cannot overflow
    log_offsets: Values
    is_reset: bool
    start_times: Values  # [subject]: the forward clock at time 0
    frailty_mask: Values  # [from-state, to-state]
    frailties: Values  # [subject]

    def select_subjects(self, indices: Array) -> ParametricRates:
        """Return the process of the subjects at `indices`."""
        return self._replace(
            piecewise=self.piecewise.select_subjects(indices),
            start_times=self.start_times[indices],
            frailties=self.frailties[indices],
        )

    def _invert_baselines(self, state: Array, clock: Array, integral: Array) -> Array:
        """Return the times [subject, to-state] in which each baseline hazard accumulates `integral`."""
        is_weibull = jnp.asarray(self.is_weibull)[state]
        shapes = as_float64(self.shapes)[state]
        power = jnp.exp(shapes)
        log_integral = jnp.log(integral) + as_float64(self.log_offsets)[state]
        relative_integral = jnp.exp(log_integral - power * jnp.log(clock))
        weibull = jnp.where(
            clock > 0, clock * jnp.expm1(jnp.log1p(relative_integral) / power), jnp.exp(log_integral / power)
        )
        gompertz = _invert_integral(shapes, jnp.exp(log_integral - shapes * clock))
        return jnp.where(is_weibull, weibull, gompertz)

    def sample_sojourn(self, key: Array, state: Array, begin: Array) -> tuple[Array, Array]:
        """Draw a latent time for each destination in each segment, until one falls within its segment."""
        first, last, segment_begin, _, pattern, rates = map(jnp.asarray, self.piecewise)
        multipliers = jnp.exp(as_float64(self.frailty_mask)[state] * self.frailties[:, None])
        clock_offset = jnp.where(self.is_reset, -begin, self.start_times)

        def scan_segment(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
            iteration, is_pending, end, next_state = carry
            segment = jnp.minimum(current + iteration, last)
            lower = jnp.maximum(begin, segment_begin[segment])
            upper = jnp.where(segment < last, segment_begin[segment + 1], jnp.inf)
            scale = rates[pattern[segment], state] * multipliers
            exponential = jax.random.exponential(jax.random.fold_in(key, iteration), scale.shape, scale.dtype)
            waits = self._invert_baselines(state, (lower + clock_offset)[:, None], exponential / scale)
            times = jnp.where((scale > 0) & ~jnp.isnan(waits), lower[:, None] + waits, jnp.inf)
            has_jump = is_pending & (times.min(axis=1) < upper)
            return (
                iteration + 1,
                is_pending & ~has_jump & (segment < last),
                jnp.where(has_jump, times.min(axis=1), end),
                jnp.where(has_jump, times.argmin(axis=1).astype(state.dtype), next_state),
            )

        current = find_last_at_most(lambda index: segment_begin[index], first, last, begin)
        is_pending = jnp.isfinite(begin) & (rates.max(axis=(0, 2))[state] > 0)
        initial = jnp.int32(0), is_pending, jnp.full_like(begin, jnp.inf), state
        _, _, end, next_state = jax.lax.while_loop(lambda carry: carry[1].any(), scan_segment, initial)
        # A Weibull likelihood needs a sojourn whose length survives rounding.
        return jnp.maximum(end, begin + 1e-12 * (begin + jnp.abs(self.start_times))), next_state
