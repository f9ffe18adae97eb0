"""The input of a discrete-time fit: counts by gap, the entries that may be positive, and a prior."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxmarkov.discrete.transitions import ObservedTransitions
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.models.matrices import align_matrix
from jaxmarkov.validation import parse_positive


class CountBatch(NamedTuple):
    """Count tables that are fitted independently. A replicate may have no counts for some gaps."""

    counts: np.ndarray  # [replicate, gap, from, to]
    cycles: np.ndarray  # [gap]: integers
    allowed: np.ndarray  # [replicate, from, to]

    def select(self, indices: np.ndarray) -> CountBatch:
        """Return the replicates at `indices`, or in a mask."""
        return CountBatch(counts=self.counts[indices], cycles=self.cycles, allowed=self.allowed[indices])

    def count_cycles(self) -> np.ndarray:
        """Return the total number of cycles that each replicate's transitions span."""
        return np.asarray(self.counts.sum(axis=(2, 3)) @ self.cycles)

    def find_common_gaps(self) -> np.ndarray:
        """Return the cycles that all of a replicate's transitions span: 0 if they differ, 1 without any."""
        is_observed = self.counts.any(axis=(2, 3))
        longest = np.where(is_observed, self.cycles, 1).max(axis=1)
        return np.where((is_observed & (self.cycles != longest[:, None])).any(axis=1), 0, longest)


class Sample(NamedTuple):
    """The data of one fit."""

    counts: np.ndarray  # [gap, from, to]
    cycles: np.ndarray  # [gap], increasing
    transitions: ObservedTransitions | None = None  # None if only counts were passed


@dataclasses.dataclass(frozen=True)
class CountModel:
    """Counts and the model for them."""

    counts: np.ndarray  # [gap, from, to]
    cycles: np.ndarray  # [gap], increasing
    states: tuple[str, ...]
    allowed: np.ndarray  # [from, to]
    prior: np.ndarray  # [from, to]: pseudo-counts of one-cycle transitions
    transitions: ObservedTransitions | None
    notices: tuple[str, ...]

    @property
    def is_one_cycle(self) -> bool:
        """Whether every transition spans one cycle, so that the estimate is the row proportions."""
        return self.cycles.tolist() == [1]

    def build_batch(self, counts: np.ndarray | None = None) -> CountBatch:
        """Return `counts` [replicate, gap, from, to], by default the model's, with the prior as a gap."""
        counts = self.counts[None] if counts is None else counts
        cycles = self.cycles
        if self.prior.any():
            counts = np.concatenate([counts, np.broadcast_to(self.prior, counts[:, :1].shape)], axis=1)
            cycles = np.append(cycles, 1)
        allowed = np.broadcast_to(self.allowed, (len(counts), *self.allowed.shape))
        return CountBatch(counts=counts, cycles=cycles, allowed=allowed)


def restrict_empty_rows(allowed: np.ndarray | bool, has_data: np.ndarray) -> np.ndarray:
    """Return `allowed` [..., from, to] with the states absorbing where `has_data` [..., from] is false."""
    return np.where(has_data[..., None], allowed, np.eye(has_data.shape[-1], dtype=bool))


def find_fixed_entries(allowed: np.ndarray) -> np.ndarray:
    """Return the mask of the entries [..., from, to] that the model fixes at 0 or 1."""
    return np.asarray(~allowed | (allowed.sum(axis=-1, keepdims=True) == 1))


def _check_support(sample: Sample, labels: np.ndarray, allowed: np.ndarray) -> None:
    """Raise `InputError` if no path of allowed transitions explains some count."""
    is_possible = np.array([np.linalg.matrix_power(allowed, int(gap)) for gap in sample.cycles])
    is_forbidden = (sample.counts > 0) & ~is_possible
    if not is_forbidden.any():
        return
    names = format_list(
        f"{labels[origin]}->{labels[destination]} over a gap of {sample.cycles[gap]}"
        for gap, origin, destination in np.argwhere(is_forbidden)
    )
    location = ""
    if sample.transitions is not None and sample.transitions.histories is not None:
        mask = np.pad(is_forbidden, ((1, 0), (0, 0), (0, 0))).ravel()[sample.transitions.compute_cells()]
        location = f", at {sample.transitions.histories.format_rows(np.append(False, mask))}"
    raise InputError(
        f"The data contain transitions that the model forbids: {names}{location}. Correct them, or allow "
        "the transitions."
    )


def build_count_model(
    sample: Sample, states: tuple[str, ...], allowed: np.ndarray, prior: object
) -> CountModel:
    """Check the counts against the model, and fix as absorbing the states without data."""
    counts, cycles, transitions = sample
    if not counts.any():
        raise InputError(
            "There is no transition to count: the counts are all zero, or no subject is seen twice."
        )
    labels = np.array(states, object)
    _check_support(sample, labels, allowed)
    is_exit = ~np.eye(len(states), dtype=bool)
    has_data = counts.any(axis=(0, 2))
    if np.isscalar(prior):
        pseudo_counts = np.full(allowed.shape, parse_positive(prior, "prior", allow_zero=True))
    else:
        pseudo_counts = align_matrix(prior, states, "`prior`").values
        has_data = has_data | (pseudo_counts * allowed).any(axis=1)
    notices = []
    if (is_empty := ~has_data & (allowed & is_exit).any(axis=1)).any():
        notices.append(f"Held absorbing, because the row has no data: {format_list(labels[is_empty])}.")
    allowed = restrict_empty_rows(allowed, has_data)
    pseudo_counts = pseudo_counts * ~find_fixed_entries(allowed)
    has_only_prior_exits = ~(counts * is_exit).any(axis=(0, 2)) & (pseudo_counts * is_exit).any(axis=1)
    if has_only_prior_exits.any():
        notices.append(
            f"Only the prior lets subjects leave {format_list(labels[has_only_prior_exits])}; "
            "see `absorbing`."
        )
    is_used = counts.any(axis=(1, 2))
    if transitions is not None and not is_used.all():
        gap = np.append(0, np.cumsum(is_used))[transitions.gap]
        transitions = dataclasses.replace(transitions, gap=gap, cycles=cycles[is_used])
    return CountModel(
        counts=counts[is_used],
        cycles=cycles[is_used],
        states=states,
        allowed=allowed,
        prior=pseudo_counts,
        transitions=transitions,
        notices=tuple(notices),
    )
