"""Histories as sojourns: the periods during which a subject is at risk of leaving one state."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxmarkov.data.histories import EXACT, UNKNOWN, Histories


class Sampling(NamedTuple):
    """How each row counts. A subject has the same values in all of its rows."""

    unit: np.ndarray  # index of the independent unit: the subject or its cluster
    weight: np.ndarray
    influence_weight: np.ndarray  # multiplies the derivative with respect to `weight` in the jackknife
    subject_count: np.ndarray  # the number of subjects that the row contributes to the numbers at risk


class Sojourns(NamedTuple):
    """Periods (start, stop] in one state, in the order of the rows.

    A sojourn of length zero stands for a subject whose only transitions are at the instant of entry.
    """

    subject: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    origin: np.ndarray
    destination: np.ndarray  # equal to `origin` if the sojourn is censored
    sampling: Sampling

    def take(self, selection: np.ndarray) -> Sojourns:
        """Return the sojourns in the mask `selection`."""
        if selection.all():
            return self
        indices = np.flatnonzero(selection)
        sampling = Sampling._make(values[indices] for values in self.sampling)
        return Sojourns._make([*(values[indices] for values in self[:-1]), sampling])

    def find_present(self, time: float) -> np.ndarray:
        """Return a mask of the sojourns that give the subjects' states just after `time`."""
        is_present = (self.start <= time) & (time < self.stop)
        if time <= self.start.min(initial=np.inf):
            is_present |= self.stop == time
        return is_present


def build_sampling(
    subject: np.ndarray, weight: np.ndarray, weight_type: str, cluster: np.ndarray | None = None
) -> Sampling:
    """Return the `Sampling` of rows. A frequency weight w stands for w independent subjects."""
    is_frequency = weight_type == "frequency"
    return Sampling(
        unit=subject if cluster is None else cluster,
        weight=weight,
        influence_weight=np.sqrt(weight) if is_frequency and cluster is None else weight,
        subject_count=weight if is_frequency else np.ones(len(weight)),
    )


def _find_continuations(sojourns: Sojourns) -> np.ndarray:
    """Return a mask of the sojourns that start where and when the previous one ends."""
    continues = np.zeros(len(sojourns.start), bool)
    continues[1:] = sojourns.subject[1:] == sojourns.subject[:-1]
    continues[1:] &= sojourns.start[1:] == sojourns.stop[:-1]
    continues[1:] &= sojourns.origin[1:] == sojourns.destination[:-1]
    return continues


def _merge_into_previous(sojourns: Sojourns, mask: np.ndarray) -> Sojourns:
    if not mask.any():
        return sojourns
    is_last = np.append(~mask[1:], True)
    return sojourns.take(~mask)._replace(
        stop=sojourns.stop[is_last], destination=sojourns.destination[is_last]
    )


def build_sojourns(
    subject: np.ndarray, time: np.ndarray, state: np.ndarray, is_observed: np.ndarray, sampling: Sampling
) -> Sojourns:
    """Return the sojourns of sorted rows. `is_observed` marks the rows that end a usable interval.

    A `state` may be `UNKNOWN`, which censors. A subject's transitions at one instant become a single one,
    from the first state to the last.
    """
    previous_state = np.roll(state, 1)
    sojourns = Sojourns(
        subject=subject,
        start=np.roll(time, 1),
        stop=time,
        origin=previous_state,
        destination=np.where(state == UNKNOWN, previous_state, state),
        sampling=sampling,
    ).take(is_observed & (previous_state != UNKNOWN))
    sojourns = _merge_into_previous(
        sojourns, _find_continuations(sojourns) & (sojourns.start == sojourns.stop)
    )
    is_instant = sojourns.start == sojourns.stop
    if is_instant.any():
        is_redundant = np.roll(_find_continuations(sojourns), -1) | (sojourns.origin == sojourns.destination)
        sojourns = sojourns._replace(origin=np.where(is_instant, sojourns.destination, sojourns.origin))
        sojourns = sojourns.take(~(is_instant & is_redundant))
    follows_censoring = np.roll(sojourns.origin == sojourns.destination, 1)
    return _merge_into_previous(sojourns, _find_continuations(sojourns) & follows_censoring)


def extract_exact_sojourns(histories: Histories, states: Sequence[str], sampling: Sampling) -> Sojourns:
    """Return the sojourns of the exactly timed intervals. A label outside `states` is a censoring code."""
    codes = np.array([states.index(label) if label in states else UNKNOWN for label in histories.states])
    is_observed = ~histories.first & (histories.kind == EXACT)
    return build_sojourns(histories.subject, histories.time, codes[histories.state], is_observed, sampling)


def count_at_risk(sojourns: Sojourns, times: np.ndarray, state_count: int) -> np.ndarray:
    """Return the numbers [time, state] at risk just before `times`, or just after the earliest entry."""
    counts = np.zeros((len(times), state_count))
    earliest = sojourns.start.min(initial=np.inf)
    for state in range(state_count):
        in_state = sojourns.take(sojourns.origin == state)
        weight = in_state.sampling.subject_count
        entry = np.where(in_state.start == earliest, np.nextafter(earliest, -np.inf), in_state.start)
        for sign, edges in ((1, entry), (-1, in_state.stop)):
            order = np.argsort(edges)
            cumulative = np.append(0.0, weight[order].cumsum())
            counts[:, state] += sign * cumulative[np.searchsorted(edges[order], times)]
    return counts.round(6) + 0.0
