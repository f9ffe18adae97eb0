"""Visits whose times depend on the path: on the state last recorded, or on the current true state.

Arrays have the axes [visit, subject]. As in `paths`, the path depends on `key` and the sampler alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.sampling.paths import Sojourn, fold_sojourns
from jaxmarkov.core.sampling.sojourns import SojournSampler

# From (visit index, state last recorded before it, true state) to the state last recorded after it.
type Recorder = Callable[[Array, Array, Array], Array]


class VisitStates(NamedTuple):
    """Each visit's time and true state. They are valid for the times up to the horizon."""

    time: Array
    state: Array
    entry_time: Array  # at which `state` was entered


def _build_empty_states(time: Array) -> VisitStates:
    return VisitStates(time=time, state=jnp.zeros(time.shape, jnp.int32), entry_time=jnp.zeros_like(time))


def sample_visits_by_true_state(
    key: Array, sampler: SojournSampler, start: Array, scheduled: Array, gap_ratios: Array, horizon: Array
) -> VisitStates:
    """Visit when a clock reaches each `scheduled` time. In state r it runs at 1 / `gap_ratios`[r].

    A transition between two visits changes the time of the second, so the visits are informative.
    """

    def update_visits(
        carry: tuple[Array, VisitStates], sojourn: Sojourn, _: Array
    ) -> tuple[Array, VisitStates]:
        clock, visits = carry
        ratio = gap_ratios[sojourn.state]
        has_begun = clock[None] <= scheduled
        time = sojourn.begin[None] + (scheduled - clock[None]) * ratio[None]
        visits = VisitStates(
            time=jnp.where(has_begun, time, visits.time),
            state=jnp.where(has_begun, sojourn.state[None], visits.state),
            entry_time=jnp.where(has_begun, sojourn.begin[None], visits.entry_time),
        )
        duration = sojourn.end - sojourn.begin
        return jnp.where(jnp.isfinite(sojourn.end), clock + duration / ratio, jnp.inf), visits

    initial = jnp.zeros(len(start), scheduled.dtype), _build_empty_states(scheduled)
    return fold_sojourns(key, sampler, start, horizon, update_visits, initial)[1]


def sample_visits_by_last_record(
    key: Array,
    sampler: SojournSampler,
    start: Array,
    gaps: Array,
    gap_ratios: Array,
    record_visit: Recorder,
    horizon: Array,
) -> VisitStates:
    """Visit at time 0, then after each of `gaps` times `gap_ratios`[the state last recorded].

    Each sojourn recomputes the visits from its beginning on, as if it did not end.
    """
    next_gaps = jnp.pad(gaps, ((0, 1), (0, 0)))

    def update_visits(visits: VisitStates, sojourn: Sojourn, _: Array) -> VisitStates:
        def update_visit(
            carry: tuple[Array, Array], inputs: tuple[Array, Array, VisitStates]
        ) -> tuple[tuple[Array, Array], VisitStates]:
            time, last_record = carry
            index, gap, previous = inputs
            has_begun = sojourn.begin <= time
            visit = VisitStates(
                time=time,
                state=jnp.where(has_begun, sojourn.state, previous.state),
                entry_time=jnp.where(has_begun, sojourn.begin, previous.entry_time),
            )
            last_record = record_visit(index, last_record, visit.state)
            return (time + gap * gap_ratios[last_record], last_record), visit

        initial = jnp.zeros(len(start), gaps.dtype), start.astype(jnp.int32)
        return lax.scan(update_visit, initial, (jnp.arange(len(next_gaps)), next_gaps, visits))[1]

    return fold_sojourns(key, sampler, start, horizon, update_visits, _build_empty_states(next_gaps))
