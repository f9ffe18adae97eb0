"""Histories with unknown states, concatenated into lanes for the forward algorithm."""

from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.estimation.interval_packing import (
    PackedBlocks,
    assign_tiles,
    build_block_design,
    index_local_patterns,
    pack_intervals,
    pool_durations,
    scatter_values,
    should_share_patterns,
)
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.segments import Segments
from jaxmarkov.core.likelihoods.forward import Sequences
from jaxmarkov.core.likelihoods.tiles import Kind, Tiles
from jaxmarkov.core.model.emissions import Observations
from jaxmarkov.data.histories import ENTRY, EXACT, HIDDEN_LABEL, PANEL
from jaxmarkov.runtime.batching import next_power_of_two, round_up_size
from jaxmarkov.runtime.device import get_device_profile

_SHARED_TILE_WIDTH = 32
_VECTOR_WIDTH = 8  # the lanes that one instruction of a CPU processes
_MIN_BLOCK_SLOTS = 1024


class _SegmentTiles(NamedTuple):
    """The fields of `Sequences` that describe the segments, for every block."""

    tiles: Tiles
    has_jump: np.ndarray
    partner_design: np.ndarray | None
    is_confined: np.ndarray | None
    segment_index: np.ndarray  # [segment]: index into the rows of its block's tiles, flattened


def _assign_lanes(lengths: np.ndarray, step_count: int) -> np.ndarray:
    """Return the start of each history, as lane x `step_count` + step. Short ones follow long ones."""
    order = np.argsort(lengths, kind="stable")
    sorted_lengths = lengths[order].tolist()
    starts = [0] * len(order)
    shortest = 0
    longest = len(order) - 1
    position = 0
    while shortest <= longest:
        remaining = step_count - position % step_count
        if sorted_lengths[longest] <= remaining:
            starts[longest] = position
            position += sorted_lengths[longest]
            longest -= 1
        elif sorted_lengths[shortest] <= remaining:
            starts[shortest] = position
            position += sorted_lengths[shortest]
            shortest += 1
        else:
            position += remaining
    return scatter_values(order, np.array(starts), order.shape)


def _select_lane_count(bound: BoundModel, step_count: int, used_lane_count: int, share_patterns: bool) -> int:
    """Return the number of lanes in a block, for histories that fill `used_lane_count` lanes."""
    profile = get_device_profile()
    elements_per_slot = len(bound.space.latent.states) ** 2 * max(bound.transform.basis.shape[1], 8)
    slot_count = profile.working_set // elements_per_slot
    if not (profile.has_host_memory and share_patterns):
        used_slot_count = used_lane_count * step_count
        if not profile.has_host_memory:
            slot_count = min(next_power_of_two(used_slot_count, 4096), 2 * slot_count)
        elif used_slot_count > slot_count:  # each segment's own series and tangents must stay in cache
            slot_count //= 2
        return next_power_of_two(max(slot_count // step_count, 4 if step_count < 1000 else 1))
    maximum = next_power_of_two(max(4 * slot_count // step_count, _VECTOR_WIDTH if step_count < 1000 else 1))
    # Small data share one shape. Larger data have a block for each of two cores, or full blocks.
    minimum = next_power_of_two(_MIN_BLOCK_SLOTS // step_count, _VECTOR_WIDTH)
    return min(round_up_size(-(-used_lane_count // 2), minimum), maximum)


def _has_timed_phases(bound: BoundModel, segments: Segments) -> bool:
    """Return whether a timed jump of `segments` must be distinguished from a change of phase."""
    space = bound.space
    if not space.phases:
        return False
    entered_codes = bound.records.code[segments.row[segments.kind == ENTRY]]
    is_entered = space.code_to_state_mask[entered_codes].any(axis=0)
    return EXACT in segments.kind or any(is_entered[space.index(state)] for state in space.phases)


def _pack_segment_tiles(
    bound: BoundModel, segments: Segments, block: np.ndarray, block_count: int, share_patterns: bool
) -> _SegmentTiles:
    """Pack each segment into the tiles of its `block`."""
    pattern_count = segments.design.shape[1]
    has_timed_phases = _has_timed_phases(bound, segments)
    width = _SHARED_TILE_WIDTH if share_patterns else 1
    group_shape = block_count, pattern_count, len(Kind), 2
    ends_in_jump = segments.last & (segments.kind != PANEL)
    pooled_index, group, time = pool_durations(
        np.ravel_multi_index((block, segments.pattern, segments.kind, ends_in_jump), group_shape),
        segments.time,
    )
    slot, tile_group = assign_tiles(group, width)
    tile_block, pattern, kind, has_jump = np.unravel_index(tile_group, group_shape)
    block_tile_counts = np.bincount(tile_block, minlength=block_count)
    tile_count = round_up_size(int(block_tile_counts.max()), 8)
    rank = np.arange(len(tile_block)) - (np.cumsum(block_tile_counts) - block_tile_counts)[tile_block]
    tile = tile_block * tile_count + rank
    shape = block_count, tile_count
    local_pattern = index_local_patterns(tile_block, pattern)[0] if share_patterns else rank
    pattern_capacity = next_power_of_two(pattern_count) if share_patterns else tile_count
    local_slot = rank[slot // width] * width + slot % width

    is_confined = (kind == EXACT) & has_timed_phases

    def pack_design(tile_pattern: np.ndarray) -> np.ndarray:
        pattern_index = tile_block * pattern_capacity + local_pattern
        return build_block_design(
            bound.whitened_design, pattern_index, tile_pattern, (block_count, pattern_capacity)
        )

    return _SegmentTiles(
        tiles=Tiles(
            design=pack_design(pattern),
            pattern=scatter_values(tile, local_pattern, shape) if share_patterns else None,
            kind=scatter_values(tile, np.where(is_confined, PANEL, kind), shape, PANEL),
            time=scatter_values(
                tile_block[slot // width] * tile_count * width + local_slot, time, (*shape, width)
            ),
        ),
        has_jump=scatter_values(tile, has_jump.astype(bool), shape),
        partner_design=None if segments.partner is None else pack_design(segments.partner[pattern]),
        is_confined=scatter_values(tile, is_confined, shape) if has_timed_phases else None,
        segment_index=local_slot[pooled_index],
    )


def _pack_observations(
    bound: BoundModel, rows: np.ndarray, slots: np.ndarray, shape: tuple[int, int, int]
) -> Observations:
    """Pack what `rows` record into `slots`. The other steps allow every state, and have no outcome."""
    records = bound.records
    space = bound.space
    packed_rows = scatter_values(slots, rows, shape, -1)

    def pack_values(values: np.ndarray, padding: np.ndarray | bool) -> np.ndarray:
        """Convert `values` [item, row] to [block, step, item, lane], with `padding` [item] for no row."""
        padded = np.column_stack([values, np.broadcast_to(padding, len(values))])
        return np.ascontiguousarray(padded[:, packed_rows].transpose(1, 2, 0, 3))

    designs = {}
    for predictor in {*bound.row_covariates, *(group.location_predictor for group in bound.outcome_groups)}:
        if predictor in bound.row_covariates:
            design = bound.row_covariates[predictor].build_design(records)
            whitened = bound.transform.whiten_design(design, predictor)
            designs[predictor] = pack_values(whitened, whitened[:, 0])
        else:  # the intercept alone, which carries the outcome's unit
            designs[predictor] = np.tile(
                bound.transform.whiten_design(np.ones((1, 1)), predictor), (shape[0], 1, 1, 1)
            )
    observations = Observations(
        observed_mask=pack_values(space.code_to_state_mask[records.code].T, True),
        is_misclassifiable=np.append(records.is_misclassifiable, False)[packed_rows],
        designs=designs or None,
    )
    if not bound.outcome_groups:
        return observations
    has_outcome = ~np.isnan(records.outcomes)
    # An empty cell takes a recorded value, at which every density and its derivatives are finite.
    placeholders = np.take_along_axis(records.outcomes, has_outcome.argmax(axis=1)[:, None], axis=1)[:, 0]
    placeholders = np.nan_to_num(placeholders, nan=0.5)
    return observations._replace(
        outcomes=pack_values(np.where(has_outcome, records.outcomes, placeholders[:, None]), placeholders),
        has_outcome=pack_values(has_outcome, False),
    )


def find_conditioned_starts(bound: BoundModel, start_rows: np.ndarray) -> np.ndarray:
    """Mask the `start_rows` that show the true state and add no term for it to the likelihood."""
    records = bound.records
    space = bound.space
    is_known = ~records.is_misclassifiable[start_rows]
    if bound.outcome_groups:
        is_known &= records.code[start_rows] != space.codes.index(HIDDEN_LABEL)
    if space.misclassification_mask is None:  # only a history that resumes after a gap
        is_known &= (np.diff(records.subject, prepend=-1) == 0)[start_rows]
    return is_known


def pack_sequences(
    bound: BoundModel, segments: Segments, start_rows: np.ndarray, share_patterns: bool
) -> PackedBlocks:
    """Pack the histories that begin at `start_rows` and continue through `segments`."""
    records = bound.records
    space = bound.space
    history = np.searchsorted(start_rows, segments.row) - 1
    segment_counts = np.bincount(history, minlength=len(start_rows))
    step_count = round_up_size(int(segment_counts.max()) + 1, 8)
    start_positions = _assign_lanes(segment_counts + 1, step_count)
    offsets = start_positions + 1 - (np.cumsum(segment_counts) - segment_counts)
    positions = np.concatenate([start_positions, offsets[history] + np.arange(len(history))])
    lane, step = np.divmod(positions, step_count)
    used_lane_count = int(lane.max()) + 1
    shared_block_count = -(-used_lane_count // _select_lane_count(bound, step_count, used_lane_count, True))
    share_patterns = (
        share_patterns
        and should_share_patterns(segments, len(space.latent.states) * shared_block_count)
        and EXACT not in segments.kind
        and not _has_timed_phases(bound, segments)
    )
    lane_count = _select_lane_count(bound, step_count, used_lane_count, share_patterns)
    shape = -(-used_lane_count // lane_count), step_count, lane_count
    # Blocks take lanes in turn, so that they need equally many tiles.
    slot = np.ravel_multi_index((lane % shape[0], step, lane // shape[0]), shape)
    start_slot, segment_slot = np.split(slot, [len(start_rows)])
    row = np.concatenate([start_rows, segments.row])
    is_observed = np.concatenate([np.ones(len(start_rows), bool), segments.last])
    packed = _pack_segment_tiles(
        bound, segments, segment_slot // (step_count * lane_count), shape[0], share_patterns
    )
    is_conditioned = None
    if space.is_hidden and bound.conventions.condition_on_known_first_row:
        is_conditioned = scatter_values(start_slot, find_conditioned_starts(bound, start_rows), shape)
    blocks = Sequences(
        tiles=packed.tiles,
        has_jump=packed.has_jump,
        segment_index=scatter_values(segment_slot, packed.segment_index, shape),
        is_sequence_start=scatter_values(segment_slot, np.zeros(len(segment_slot), bool), shape, True),
        observations=_pack_observations(bound, row[is_observed], slot[is_observed], shape),
        weight=np.empty(shape),
        partner_design=packed.partner_design,
        is_conditioned=is_conditioned,
        is_confined=packed.is_confined,
    )
    # A break adds no term, unless the subject is known to have remained in its state until then.
    terms = np.flatnonzero(is_observed | (records.kind[row] == EXACT))
    return PackedBlocks(blocks=blocks, row=row[terms], slot=slot[terms])


def pack_histories(
    bound: BoundModel, share_patterns: bool, treat_entry_as_panel: bool = False
) -> PackedBlocks:
    """Pack every history in full, for the forward algorithm."""
    segments = bound.segments
    if treat_entry_as_panel:
        segments = segments._replace(kind=np.where(segments.kind == ENTRY, PANEL, segments.kind))
    return pack_sequences(bound, segments, np.flatnonzero(bound.records.first), share_patterns)


def pack_data(bound: BoundModel, share_patterns: bool) -> list[PackedBlocks]:
    """Return stacks whose log-likelihoods sum to that of `bound`.

    Given a known state, the earlier and the later rows are independent. So only the runs between
    known states that contain an unknown one need the forward algorithm.
    """
    records = bound.records
    segments = bound.segments
    space = bound.space
    if space.is_hidden:
        return [pack_histories(bound, share_patterns)]
    state = space.find_latent_states(records.code)
    is_known = state >= 0
    stacks = []
    if not (segments.last.all() and is_known.all()):
        has_known_states = is_known & np.roll(is_known, 1)
        has_known_states[segments.row[~segments.last & (segments.kind != EXACT)]] = False
        if not has_known_states[segments.row].all():
            unknown = segments.take(~has_known_states[segments.row])
            previous_rows = np.unique(unknown.row) - 1
            start_rows = previous_rows[(is_known | records.first)[previous_rows]]
            stacks.append(pack_sequences(bound, unknown, start_rows, share_patterns))
            segments = segments.take(has_known_states[segments.row])
    if len(segments.row):
        origin = state[segments.row - 1]
        destination = np.where(segments.last, state[segments.row], origin)
        stacks.append(
            pack_intervals(
                segments,
                origin,
                destination,
                bound.whitened_design,
                space.latent.transition_basis,
                share_patterns,
            )
        )
    return stacks
