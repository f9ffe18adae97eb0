"""Ocaña-Riola's partition of time for a model, his initial estimate, and the checks on his methods."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jax import Array

from jaxmarkov.continuous.estimation import interval_packing
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.segments import Segments, split_at_breaks
from jaxmarkov.core import partition as core
from jaxmarkov.core.likelihoods.rows import Rows
from jaxmarkov.data import format_option
from jaxmarkov.data.histories import PANEL
from jaxmarkov.errors import InputError
from jaxmarkov.runtime.batching import next_power_of_two, pad_axis
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.validation import format_transition

# Intervals of the partition times states times patterns of covariates.
MAX_CELLS = 100_000_000


class PartitionCounts(NamedTuple):
    """The non-zero counts on the partition."""

    interval: np.ndarray
    pattern: np.ndarray
    origin: np.ndarray
    destination: np.ndarray
    weight: np.ndarray
    lengths: np.ndarray  # [interval]


@Kernel
def _compute_partition(sojourns: Sequence[Array], *, state_count: int) -> tuple[Rows, Array, Array]:
    result = core.partition(sojourns[0], sojourns[1], sojourns[2], sojourns[3], sojourns[4], state_count)
    return result.rows, result.lengths, result.interval


_compute_initial_estimate = Kernel(core.initial_estimate)
_compute_coarseness = Kernel(core.coarseness)


def _pad_rows(*arrays: np.ndarray) -> list[np.ndarray]:
    return [pad_axis(values, next_power_of_two(len(values), 1024)) for values in arrays]


def _get_segments(bound: BoundModel) -> Segments:
    """Return the intervals cut at the breaks only: integration steps are not part of the partition."""
    return split_at_breaks(bound.records, bound.time_scales) if bound.rates_of_advance else bound.segments


def count_on_partition(bound: BoundModel, pooled: bool = False) -> PartitionCounts:
    """Count the sojourns on the partition, for each pattern of covariates unless `pooled`."""
    records = bound.records
    segments = _get_segments(bound)
    state_count = len(bound.space.states)
    if not bound.space.is_directly_observed or records.code.max() >= state_count:
        raise InputError(
            "Ocaña-Riola's partition needs known states, without censoring, misclassification, outcomes, "
            "phases or stayers."
        )
    pattern = segments.pattern * (not pooled)
    group_count = state_count * (pattern.max() + 1)
    if group_count * len(pattern) > MAX_CELLS:
        raise InputError(
            f"The partition has {group_count * len(pattern):,} cells, and the limit is {MAX_CELLS:,}. "
            f"Use {format_option('method', 'mle')} with {format_option('observation', 'exact')}, "
            "which both of Ocaña-Riola's methods approximate."
        )
    entry = records.time[records.first][np.cumsum(records.first) - 1]
    elapsed = np.cumsum(segments.time * ~segments.last)
    ends = np.flatnonzero(segments.last)
    elapsed_in_interval = elapsed - np.repeat(np.append(0.0, elapsed[ends[:-1]]), np.diff(ends, prepend=-1))
    end = (
        np.where(
            segments.last, records.time[segments.row], records.time[segments.row - 1] + elapsed_in_interval
        )
        - entry[segments.row]
    )
    cuts = np.unique(end)
    cuts = cuts[np.diff(cuts, prepend=-np.inf) > 1e-12 * np.abs(records.time).max()]
    end = cuts[np.searchsorted(cuts, end, side="right") - 1]  # times that differ by rounding are one cut
    starts_history = np.append(True, segments.last[:-1]) & records.first[segments.row - 1]
    origin = records.code[segments.row - 1]
    destination = np.where(segments.last, records.code[segments.row], origin)
    # Each pair of a pattern and a state counts as a distinct state.
    sojourns = (
        origin + state_count * pattern,
        destination + state_count * pattern,
        np.where(starts_history, 0.0, np.roll(end, 1)),
        end,
    )
    rows, lengths, interval = _compute_partition(
        _pad_rows(*sojourns, records.weight[segments.row]), state_count=int(group_count)
    )
    nonzero = np.flatnonzero(rows.weight > 0)
    pattern, origin = np.divmod(rows.origin[nonzero], state_count)
    return PartitionCounts(
        interval=interval[nonzero],
        pattern=pattern,
        origin=origin,
        destination=rows.destination[nonzero] % state_count,
        weight=rows.weight[nonzero],
        lengths=lengths,
    )


def pack_partition(bound: BoundModel) -> tuple[interval_packing.PackedBlocks, np.ndarray]:
    """Return the partition as panel intervals, and their weights."""
    counts = count_on_partition(bound)
    row_count = len(counts.weight)
    segments = Segments(
        row=np.arange(row_count),
        time=counts.lengths[counts.interval],
        last=np.ones(row_count, bool),
        kind=np.full(row_count, PANEL),
        pattern=counts.pattern,
        design=bound.segments.design,
    )
    # Only unshared generators give the exact expected information.
    stack = interval_packing.pack_intervals(
        segments,
        counts.origin,
        counts.destination,
        bound.whitened_design,
        bound.space.transition_basis,
        share_patterns=False,
    )
    return stack, counts.weight


def _compute_proportions(counts: PartitionCounts, state_count: int) -> np.ndarray:
    cell = counts.interval * state_count + counts.origin
    return counts.weight / np.bincount(cell, counts.weight)[cell]


def estimate_initial_rates(bound: BoundModel) -> np.ndarray:
    """Return the paper's initial estimate of each intensity."""
    counts = count_on_partition(bound, pooled=True)
    state_count = len(bound.space.states)
    origin, destination, time, proportion = _pad_rows(
        counts.origin,
        counts.destination,
        counts.lengths[counts.interval],
        _compute_proportions(counts, state_count),
    )
    rates = _compute_initial_estimate(
        origin, destination, time, proportion, np.count_nonzero(counts.lengths), state_count=state_count
    )
    return np.tensordot(bound.space.transition_basis, rates, 2)


def tabulate_crude_rates(bound: BoundModel) -> pd.DataFrame:
    """Return n_ijk / (n_i.k u_k) for each interval of the partition; NaN where no subject is at risk."""
    counts = count_on_partition(bound, pooled=True)
    transition_basis = bound.space.transition_basis
    state_count = transition_basis.shape[1]
    lengths = counts.lengths
    proportions = np.zeros((len(lengths), state_count, state_count))
    np.add.at(
        proportions,
        (counts.interval, counts.origin, counts.destination),
        _compute_proportions(counts, state_count),
    )
    proportions[proportions.sum(axis=2) == 0] = np.nan
    _, origin, destination = np.nonzero(transition_basis)
    ends = np.cumsum(lengths)
    is_positive = lengths > 0
    return pd.DataFrame(
        proportions[is_positive][:, origin, destination] / lengths[is_positive, None],
        pd.IntervalIndex.from_breaks(np.append(0.0, ends[is_positive]), name="interval"),
        [format_transition(pair) for pair in bound.space.transitions],
    )


def compute_coarseness(bound: BoundModel, coefficients: np.ndarray) -> float:
    """Return h of `core.partition.coarseness` at these coefficients."""
    counts = count_on_partition(bound)
    transition_basis = bound.space.transition_basis
    log_rates = _get_segments(bound).design.T @ bound.get_effects(coefficients)
    exit_rates = np.exp(log_rates) @ transition_basis.sum(axis=2)
    origin, time, weight, exit_rate = _pad_rows(
        counts.origin,
        counts.lengths[counts.interval],
        counts.weight,
        exit_rates[counts.pattern, counts.origin],
    )
    return float(_compute_coarseness(origin, time, weight, exit_rate, state_count=transition_basis.shape[1]))


def build_warnings(bound: BoundModel, coefficients: np.ndarray) -> list[str]:
    """Warn where the approximate likelihood is unsafe."""
    if bound.spec.method != "approximate":
        return []
    coarseness = compute_coarseness(bound, coefficients)
    if coarseness <= core.SAFE_COARSENESS:
        return []
    return [
        f"The approximation is unsafe: the partition is coarse (h = {coarseness:.2g}, above "
        f"{core.SAFE_COARSENESS}), so the large rates are too low by {coarseness / 2:.0%} or more. "
        f"Use {format_option('method', 'mle')}."
    ]
