"""Packing for models with baseline hazards or a frailty, whose designs have further rows.

The design of the covariates is followed by the frailty's column, and then by the clock of each integration
step. Exact intervals between known states have a closed form, and need no steps.
"""

import dataclasses

import numpy as np
import pandas as pd

from jaxmarkov.continuous.estimation import sequence_packing
from jaxmarkov.continuous.estimation.interval_packing import (
    PackedBlocks,
    build_block_design,
    scatter_values,
    select_block_row_count,
)
from jaxmarkov.continuous.model.bound_model import BoundModel
from jaxmarkov.continuous.model.segments import Segments, find_paired_patterns, split_at_breaks
from jaxmarkov.core.likelihoods.sojourns import Sojourns
from jaxmarkov.core.likelihoods.stepped import SteppedIntervals
from jaxmarkov.core.likelihoods.tiles import Tiles
from jaxmarkov.data.histories import EXACT, PANEL
from jaxmarkov.runtime.batching import next_power_of_two, round_up_size
from jaxmarkov.runtime.device import get_device_profile

# Before refinement, the clock crosses its range in at least this many integration steps.
_STEPS_PER_RANGE = 4
# Towards the singularity of a Weibull rate at 0, each step is shorter than the next by this factor.
_GRADING_RATIO = 4.0


def compute_segment_clock(bound: BoundModel, segments: Segments) -> np.ndarray:
    """Return the clock [2, segment] at the start and at the end of `segments`."""
    assert bound.hazards is not None
    origin = bound.hazards.compute_clock(bound.records)[segments.row - 1]
    if segments.last.all():
        return np.array([origin, origin + segments.time])
    end = origin + pd.Series(segments.time).groupby(segments.row, sort=False).cumsum().to_numpy()
    return np.array([np.where(np.roll(segments.last, 1), origin, np.roll(end, 1)), end])


def split_into_steps(bound: BoundModel) -> Segments:
    """Return the halves of the integration steps for the baseline hazards."""
    assert bound.hazards is not None
    records = bound.records
    rows = np.flatnonzero(~records.first)
    start = bound.hazards.compute_clock(records)[rows - 1]
    length = records.time[rows] - records.time[rows - 1]
    end = start + length
    cuts = []
    if bound.hazards.is_weibull.any():
        for power in range(1, 4 + 2 * bound.covariates.refinement):
            elapsed = end / _GRADING_RATIO**power - start
            intervals = np.flatnonzero(elapsed > 0)
            cuts.append((intervals, elapsed[intervals]))
    max_step = min(2 * length.mean(), (end.max() - start.min()) / _STEPS_PER_RANGE) or np.inf
    covariates = dataclasses.replace(bound.covariates, max_step=min(bound.covariates.max_step, max_step))
    return split_at_breaks(records, bound.time_scales, covariates, cuts)


def _get_row_clusters(bound: BoundModel) -> np.ndarray:
    assert bound.frailty is not None
    return bound.frailty.subject_clusters[bound.records.subject]


def _select_segments(bound: BoundModel, is_included: np.ndarray) -> Segments:
    """Return the segments, or with baseline hazards the steps, of the intervals that end at some rows."""
    segments = bound.segments if bound.hazards is None else split_into_steps(bound)
    return segments.take(is_included[segments.row])


def _build_extended_design(
    bound: BoundModel, segments: Segments, frailties: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the whitened design [column, segment] with its further rows, and each segment's partner.

    The frailty's column holds `frailties` [cluster], or by default the cluster's index.
    """
    rows = [bound.transform.whiten_design(segments.design)[:, segments.pattern]]
    if bound.frailty is not None:
        cluster = _get_row_clusters(bound)[segments.row]
        rows.append((cluster if frailties is None else frailties[cluster])[None])
    if segments.partner is None:
        return np.concatenate(rows), None
    is_half = ~segments.last | (segments.kind == PANEL)  # the others are the instants of jumps
    is_later = is_half & (np.cumsum(is_half) % 2 == 0)
    index = np.arange(len(is_half))
    partner = index + is_half * (1 - 2 * is_later)
    if bound.hazards is not None:
        start, end = compute_segment_clock(bound, segments)
        rows.append(np.array([start[index - is_later], end[np.maximum(index, partner)], is_later]))
    return np.concatenate(rows), partner


def _replace_segments(
    bound: BoundModel, segments: Segments, frailties: np.ndarray | None = None
) -> BoundModel:
    """Return `bound` with `segments` and their extended design, for `sequence_packing`."""
    pattern, design, partner = find_paired_patterns(*_build_extended_design(bound, segments, frailties))
    segments = segments._replace(pattern=pattern, design=design, partner=partner)
    return dataclasses.replace(bound, segments=segments, whitened_design=design)


def _pack_steps(bound: BoundModel, segments: Segments) -> PackedBlocks:
    """Pack the steps of intervals between known states, with each interval in one block."""
    design, partner = _build_extended_design(bound, segments)
    assert partner is not None
    ends = np.flatnonzero(segments.last) + 1
    counts = np.diff(ends, prepend=0)
    transition_count, state_count, _ = bound.space.latent.transition_basis.shape
    tile_count = next_power_of_two(
        counts.max(), select_block_row_count(state_count, transition_count, ends[-1])
    )
    edges = [0]
    while edges[-1] < ends[-1]:
        edges.append(ends[np.searchsorted(ends, edges[-1] + tile_count, side="right") - 1])
    shape = len(edges) - 1, tile_count
    index = np.arange(ends[-1])
    slot = index + np.repeat(np.arange(shape[0]) * tile_count - edges[:-1], np.diff(edges))
    state = bound.space.find_latent_states(bound.records.code)
    blocks = SteppedIntervals(
        tiles=Tiles(
            design=build_block_design(design, slot, index, shape),
            pattern=None,
            kind=scatter_values(slot, segments.kind, shape, PANEL),
            time=scatter_values(slot, segments.time, (*shape, 1)),
        ),
        position=scatter_values(slot, index - np.repeat(ends - counts, counts), shape),
        remaining=scatter_values(slot, np.repeat(ends - 1, counts) - index, shape),
        partner=scatter_values(slot, slot[partner] % tile_count, shape),
        origin=scatter_values(slot, state[segments.row - 1], shape),
        destination=scatter_values(slot, state[segments.row], shape),
        weight=np.empty((*shape, 1)),
    )
    return PackedBlocks(blocks=blocks, row=segments.row[segments.last], slot=slot[segments.last])


def _pack_sojourns(bound: BoundModel) -> PackedBlocks:
    """Pack the intervals whose likelihood has a closed form."""
    segments = bound.segments
    if not (is_included := bound.is_closed_form[segments.row]).all():
        segments = segments.take(is_included)
    count = len(segments.row)
    basis = bound.space.latent.transition_basis
    state = bound.space.find_latent_states(bound.records.code)
    origin = state[segments.row - 1]
    destination = np.where(segments.last, state[segments.row], origin)
    design = bound.whitened_design[:, segments.pattern]
    if bound.frailty is not None:
        design = np.vstack([design, _get_row_clusters(bound)[segments.row]])
    capacity = next_power_of_two(get_device_profile().working_set // (len(basis) * max(len(design), 8)), 256)
    tile_count = min(round_up_size(count, 256), capacity)
    block_count = -(-count // tile_count)

    def pack_values(values: np.ndarray) -> np.ndarray:
        """Convert [item, segment] to [block, item, tile]."""
        padded = np.zeros((len(values), block_count * tile_count), values.dtype)
        padded[:, :count] = values
        return np.ascontiguousarray(padded.reshape(-1, block_count, tile_count).swapaxes(0, 1))

    is_transition = basis > 0
    clock = np.zeros((2, count)) if bound.hazards is None else compute_segment_clock(bound, segments)
    blocks = Sojourns(
        tiles=Tiles(
            design=pack_values(design),
            pattern=None,
            kind=np.full((block_count, tile_count), EXACT),
            time=pack_values(segments.time[None]).reshape(block_count, tile_count, 1),
        ),
        is_at_risk=pack_values(is_transition.any(axis=2)[:, origin] & (segments.time > 0)),
        has_occurred=pack_values(is_transition[:, origin, destination]),
        clock=pack_values(clock),
        weight=np.empty((block_count, tile_count, 1)),
    )
    return PackedBlocks(blocks=blocks, row=segments.row, slot=np.arange(count))


def pack_data(bound: BoundModel, share_patterns: bool) -> list[PackedBlocks]:
    """Return stacks whose log-likelihoods sum to that of `bound`, given any frailties."""
    stacks = [_pack_sojourns(bound)] if bound.is_closed_form.any() else []
    if (bound.is_closed_form | bound.records.first).all():
        return stacks
    segments = _select_segments(bound, ~bound.is_closed_form)
    is_stepped = bound.has_known_states[segments.row] & (bound.hazards is not None)
    if is_stepped.any():
        stacks.append(_pack_steps(bound, segments.take(is_stepped)))
    if not is_stepped.all():
        stacks += sequence_packing.pack_data(
            _replace_segments(bound, segments.take(~is_stepped)), share_patterns
        )
    return stacks


def pack_histories(
    bound: BoundModel, share_patterns: bool, treat_entry_as_panel: bool, frailties: np.ndarray | None
) -> PackedBlocks:
    """Return `sequence_packing.pack_histories` for any model, given its `frailties` [cluster]."""
    if bound.hazards is not None or bound.frailty is not None:
        bound = _replace_segments(bound, _select_segments(bound, ~bound.records.first), frailties)
    return sequence_packing.pack_histories(bound, share_patterns, treat_entry_as_panel)
