"""Sojourn samplers: how long each subject remains in its state, and which state it enters next."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.precision import Values, as_float64


@runtime_checkable
class SojournSampler(Protocol):
    """A pytree that defines a process by the distribution of its sojourns."""

    def sample_sojourn(self, key: Array, state: Array, begin: Array) -> tuple[Array, Array]:
        """Return the end time and the next state of the sojourns [subject] in `state` from time `begin`.

        The end time is infinite if the state is never left, and the next state is then arbitrary.
        """


def find_last_at_most(get_value: Callable[[Array], Array], first: Array, last: Array, bound: Array) -> Array:
    """Bisect for the last index in [`first`, `last`] with a nondecreasing value <= `bound`, or `first`."""

    def bisect(bracket: tuple[Array, Array]) -> tuple[Array, Array]:
        lower, upper = bracket
        middle = (lower + upper + 1) >> 1
        is_within = (get_value(middle) <= bound) | (lower >= upper)
        return jnp.where(is_within, middle, lower), jnp.where(is_within, upper, middle - 1)

    return lax.while_loop(lambda bracket: jnp.any(bracket[0] < bracket[1]), bisect, (first, last))[0]


def sample_next_state(rates: Array, uniform: Array) -> tuple[Array, Array]:
    """Return the exit rates, and the states that `uniform` selects from `rates` [to-state, subject]."""
    rates = jnp.maximum(rates, 0.0)  # drops a generator's diagonal
    edges = [rates[0]]
    for rate in rates[1:]:
        edges.append(edges[-1] + rate)
    exit_rate = edges.pop()
    is_passed = [((edge <= uniform * exit_rate) & (edge < exit_rate)).astype(jnp.int32) for edge in edges]
    return exit_rate, sum(is_passed, jnp.zeros(exit_rate.shape, jnp.int32))


def select_rates(generator: Values, state: Array) -> Array:
    """Return the rows [to-state, subject] for `state` of `generator` [from, to] or [from, to, subject]."""
    matrices = as_float64(generator)
    rates = jnp.zeros((len(matrices), len(state)))
    for origin, row in enumerate(matrices.reshape(*matrices.shape[:2], -1)):
        rates = jnp.where((state == origin)[None], row, rates)
    return rates


class ConstantRates(NamedTuple):
    """A time-homogeneous Markov process."""

    generator: Values  # [from-state, to-state], or [from-state, to-state, subject]

    def sample_sojourn(self, key: Array, state: Array, begin: Array) -> tuple[Array, Array]:
        """Draw exponential sojourns."""
        rates = select_rates(self.generator, state)
        time_uniform, state_uniform = jax.random.uniform(key, (2, len(state)), rates.dtype)
        exit_rate, next_state = sample_next_state(rates, state_uniform)
        return begin + jnp.where(exit_rate > 0, -jnp.log(1 - time_uniform) / exit_rate, jnp.inf), next_state


class PiecewiseRates(NamedTuple):
    """A Markov process with rates that are constant on consecutive segments of each subject's time.

    A subject's first segment begins at time 0, and its last one has no end.
    """

    first_segment: Values  # [subject]
    last_segment: Values  # [subject]
    begin: Values  # [segment]
    cumulative_hazard: Values  # [segment, state]: the integral of the exit rate from 0 to `begin`
    pattern: Values  # [segment]
    rates: Values  # [pattern, from-state, to-state], with a zero diagonal

    def select_subjects(self, indices: Array) -> PiecewiseRates:
        """Return the process of the subjects at `indices`."""
        return self._replace(
            first_segment=self.first_segment[indices], last_segment=self.last_segment[indices]
        )

    def sample_sojourn(self, key: Array, state: Array, begin: Array) -> tuple[Array, Array]:
        """Draw sojourns by inverting the cumulative hazard of leaving `state`."""
        first, last, segment_begin, hazard, pattern, rates = map(jnp.asarray, self)
        time_uniform, state_uniform = jax.random.uniform(key, (2, len(state)), rates.dtype)
        current = find_last_at_most(lambda index: segment_begin[index], first, last, begin)
        accrued = rates[pattern[current], state].sum(axis=1) * (begin - segment_begin[current])
        increment = -jnp.log(1 - time_uniform)
        target = hazard[current, state] + accrued + increment
        final = find_last_at_most(lambda index: hazard[index, state], current, last, target)
        exit_rate, next_state = sample_next_state(rates[pattern[final], state].T, state_uniform)
        # Within one segment, `increment` is used directly, since `target` - `hazard` may cancel.
        end = jnp.where(
            final == current,
            begin + increment / exit_rate,
            segment_begin[final] + (target - hazard[final, state]) / exit_rate,
        )
        return jnp.where((exit_rate > 0) & jnp.isfinite(begin), end, jnp.inf), next_state
