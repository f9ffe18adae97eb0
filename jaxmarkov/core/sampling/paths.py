"""Exact paths of continuous-time processes, jump by jump.

A `generator` is [from-state, to-state], [from-state, to-state, subject], or any `SojournSampler`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.precision import as_float64
from jaxmarkov.core.sampling.sojourns import ConstantRates, SojournSampler
from jaxmarkov.core.status import Status


class Sojourn(NamedTuple):
    """One sojourn of each subject."""

    state: Array
    begin: Array
    end: Array  # the time of the next jump, even if after follow-up; infinite in an absorbing state
    next_state: Array  # the state entered at `end`
    is_active: Array  # `begin` is within the subject's follow-up


class Paths(NamedTuple):
    """Each subject's start at time 0 and jumps. Padding holds an infinite time and the last state."""

    time: Array  # [subject, jump + 1]
    state: Array  # [subject, jump + 1]
    status: Array  # `STEP_LIMIT` if a subject made more than `jumps` jumps


type _Carry[Accumulator] = tuple[Array, Array, Array, Accumulator]  # index, state, entry time, accumulator


def _as_sampler(generator: ArrayLike | SojournSampler) -> SojournSampler:
    return generator if isinstance(generator, SojournSampler) else ConstantRates(as_float64(generator))


def fold_sojourns[Accumulator](
    key: Array,
    sampler: SojournSampler,
    start: ArrayLike,
    horizon: ArrayLike,
    callback: Callable[[Accumulator, Sojourn, Array], Accumulator],
    accumulator: Accumulator,
    max_sojourn_count: int = 2**31 - 1,
) -> Accumulator:
    """Fold `callback(accumulator, sojourn, index)` over the subjects' sojourns from time 0 to `horizon`.

    The paths depend on `key` and not on `callback`, so all summaries of them agree.
    """
    start = jnp.asarray(start).astype(jnp.int32)
    horizon = as_float64(horizon)

    def is_running(carry: _Carry[Accumulator]) -> Array:
        index, _, begin, _ = carry
        return jnp.any((begin <= horizon) & jnp.isfinite(begin)) & (index < max_sojourn_count)

    def add_sojourn(carry: _Carry[Accumulator]) -> _Carry[Accumulator]:
        index, state, begin, accumulator = carry
        end, next_state = sampler.sample_sojourn(jax.random.fold_in(key, index), state, begin)
        sojourn = Sojourn(
            state=state, begin=begin, end=end, next_state=next_state, is_active=begin <= horizon
        )
        return index + 1, next_state, end, callback(accumulator, sojourn, index)

    initial = (jnp.int32(0), start, jnp.zeros(start.shape), accumulator)
    return lax.while_loop(is_running, add_sojourn, initial)[3]


def states_at(
    key: Array, generator: ArrayLike | SojournSampler, start: ArrayLike, times: ArrayLike
) -> tuple[Array, Array]:
    """Return the states at visit times [subject, visit], and the times at which they were entered.

    Times of shape [visit] serve every subject.

    >>> dying = jnp.array([[-1e3, 1e3], [0.0, 0.0]])
    >>> states_at(jax.random.key(0), dying, jnp.array([0]), jnp.array([0.0, 1.0]))[0].tolist()
    [[0, 1]]
    """
    visit_times = jnp.atleast_2d(as_float64(times)).T
    shape = len(visit_times), len(jnp.asarray(start))

    def update_visits(visits: tuple[Array, Array], sojourn: Sojourn, _: Array) -> tuple[Array, Array]:
        has_begun = sojourn.begin[None] <= visit_times
        state = jnp.where(has_begun, sojourn.state[None], visits[0])
        return state, jnp.where(has_begun, sojourn.begin[None], visits[1])

    empty = jnp.zeros(shape, jnp.int32), jnp.zeros(shape)
    horizon = visit_times.max(axis=0)
    state, entry_time = fold_sojourns(key, _as_sampler(generator), start, horizon, update_visits, empty)
    return state.T, entry_time.T


def simulate_paths(
    key: Array, generator: ArrayLike | SojournSampler, start: ArrayLike, horizon: ArrayLike, jumps: int
) -> Paths:
    """Return exact paths up to `horizon` (one time, or one per subject), of at most `jumps` jumps each."""

    def append_sojourn(paths: Paths, sojourn: Sojourn, index: Array) -> Paths:
        return Paths(
            time=paths.time.at[index].set(jnp.where(sojourn.is_active, sojourn.begin, jnp.inf), mode="drop"),
            state=paths.state.at[index].set(sojourn.state, mode="drop"),
            status=jnp.where(index > jumps, jnp.int32(Status.STEP_LIMIT), paths.status),
        )

    shape = jumps + 1, len(jnp.asarray(start))
    empty = Paths(
        time=as_float64(jnp.full(shape, jnp.inf)),
        state=jnp.zeros(shape, jnp.int32),
        status=jnp.int32(Status.OK),
    )
    time, state, status = fold_sojourns(
        key, _as_sampler(generator), start, horizon, append_sojourn, empty, max_sojourn_count=jumps + 2
    )
    is_used = jnp.isfinite(time)
    last_state = jnp.take_along_axis(state, is_used.sum(axis=0, keepdims=True) - 1, axis=0)
    return Paths(time=time.T, state=jnp.where(is_used, state, last_state).T, status=status)
