"""Segments of time, pooled and packed into the blocks of tiles that `core` computes on."""

from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.estimation.stack_logliks import Blocks
from jaxmarkov.continuous.model.segments import Segments
from jaxmarkov.core.likelihoods.intervals import Intervals
from jaxmarkov.core.likelihoods.tiles import Kind, Tiles
from jaxmarkov.data.histories import PANEL
from jaxmarkov.runtime.batching import next_power_of_two, pad_axis, round_up_size
from jaxmarkov.runtime.device import get_device_profile

_TILE_WIDTHS = np.array([1, 4, 16, 64, 256])
# The fixed cost of a tile, in rows.
_TILE_COST = 40
_MIN_TILE_COUNT = 32  # of a block, so that small data share a shape
# Up to this many patterns, sharing also saves the calls of the host loop.
_MAX_FEW_PATTERNS = 8
_LENGTH_SAMPLE_SIZE = 4096


class PackedBlocks(NamedTuple):
    """Blocks of one shape on a first axis, and the position in them of each term of the likelihood."""

    blocks: Blocks
    row: np.ndarray  # [term]: the row of the records
    slot: np.ndarray  # [term]: index into the blocks' weights, flattened

    @property
    def shares_patterns(self) -> bool:
        """Whether tiles share covariate patterns."""
        return self.blocks.tiles.pattern is not None

    def pack_weights(self, weight: np.ndarray) -> np.ndarray:
        """Return the blocks' weights, given the `weight` of each row of the records."""
        shape = self.blocks.weight.shape
        return np.bincount(self.slot, weight[self.row], self.blocks.weight.size).reshape(shape)


class _TileKeys(NamedTuple):
    """What the rows of a tile have in common."""

    pattern: np.ndarray
    kind: np.ndarray
    origin: np.ndarray
    destination: np.ndarray

    def encode(self, pattern_count: int, state_count: int) -> np.ndarray:
        """Return one integer for each combination, in lexicographic order."""
        return np.ravel_multi_index(self, (pattern_count, len(Kind), state_count, state_count))

    @staticmethod
    def decode(group: np.ndarray, pattern_count: int, state_count: int) -> _TileKeys:
        """Invert `encode`."""
        return _TileKeys._make(np.unravel_index(group, (pattern_count, len(Kind), state_count, state_count)))


def should_share_patterns(segments: Segments, state_count: int) -> bool:
    """Return whether to tabulate powers per pattern, which costs as much as a few rows per state."""
    return segments.design.shape[1] <= max(1, len(segments.time) / (4 * state_count))


def pool_durations(group: np.ndarray, time: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return each segment's index among the distinct (group, time) pairs, and those pairs in order."""
    # Lengths that differ only by the rounding of a subtraction, one part in 1e13, are equal.
    time = ((time.view(np.int64) + 512) & ~1023).view(float)
    order = np.argsort(time)
    order = order[np.argsort(group[order].astype(np.min_scalar_type(group.max())), kind="stable")]
    group = group[order]
    time = time[order]
    is_distinct = np.ones(len(time), bool)
    is_distinct[1:] = (group[1:] != group[:-1]) | (time[1:] != time[:-1])
    index = np.empty(len(time), int)
    index[order] = np.cumsum(is_distinct) - 1
    return index, group[is_distinct], time[is_distinct]


def find_runs(group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the length of each run of equal values."""
    edges = np.flatnonzero(np.concatenate([[True], group[1:] != group[:-1], [True]]))
    return edges[:-1], edges[1:] - edges[:-1]


def assign_tiles(group: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Give each run of `group` its own tiles. Returns each item's flat index, and each tile's group."""
    starts, sizes = find_runs(group)
    tile_counts = -(-sizes // width)
    flat_index = np.arange(len(group)) + np.repeat(
        (np.cumsum(tile_counts) - tile_counts) * width - starts, sizes
    )
    return flat_index, np.repeat(group[starts], tile_counts)


def scatter_values(
    flat_index: np.ndarray, values: np.ndarray, shape: tuple[int, ...], padding: int = 0
) -> np.ndarray:
    """Return an array of `shape` with `values` at `flat_index`, and `padding` elsewhere."""
    result = np.full(shape, padding, values.dtype)
    result.ravel()[flat_index] = values
    return result


def index_local_patterns(block: np.ndarray, pattern: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each tile's pattern index within its block, and each block's count. Tiles are sorted by both."""
    is_distinct = np.ones(len(block), bool)
    is_distinct[1:] = (block[1:] != block[:-1]) | (pattern[1:] != pattern[:-1])
    counts = np.bincount(block[is_distinct])
    return np.cumsum(is_distinct) - 1 - (np.cumsum(counts) - counts)[block], counts


def build_block_design(
    design: np.ndarray, flat_index: np.ndarray, pattern: np.ndarray, shape: tuple[int, int]
) -> np.ndarray:
    """Return designs [block, column, pattern]. Padding repeats a real pattern, so its rates are finite."""
    return np.ascontiguousarray(
        design[:, scatter_values(flat_index, pattern, shape, pattern[0])].swapaxes(0, 1)
    )


def _select_tile_shape(group: np.ndarray, state_count: int, transition_count: int) -> tuple[int, int]:
    """Return the number of tiles in a block, and their width."""
    tile_counts = (-(-find_runs(group)[1][:, None] // _TILE_WIDTHS)).sum(axis=0)
    tile_counts[-1] = max(tile_counts[-1], _MIN_TILE_COUNT)  # the padding matters only for the widest tiles
    index = int(np.argmin(tile_counts * (_TILE_WIDTHS + _TILE_COST)))
    width = int(_TILE_WIDTHS[index])
    # A block should stay in cache, but cost more than the tables of its patterns.
    slot_count = get_device_profile().working_set // 16 * next_power_of_two(max(state_count // 4, 1)) ** 2
    derivative_limit = next_power_of_two((1 << 23) // (transition_count * (transition_count + width)))
    max_tile_count = max(min(slot_count // width, slot_count // 16, derivative_limit), 8)
    return min(round_up_size(tile_counts[index], _MIN_TILE_COUNT), max_tile_count), width


def select_block_row_count(state_count: int, transition_count: int, row_count: int) -> int:
    """Return the number of rows in a block where each row has its own generator."""
    profile = get_device_profile()
    capacity = next_power_of_two(profile.working_set // (state_count**2 * transition_count))
    return max(16, min(capacity, 256 if profile.has_host_memory else next_power_of_two(row_count, 4096)))


def _has_repeated_lengths(time: np.ndarray) -> bool:
    """Return whether enough of the first segments have equal lengths for pooling to save time."""
    sample = time[:_LENGTH_SAMPLE_SIZE].astype(np.float32)
    return len(np.unique(sample)) < 0.9 * len(sample)


def _pack_single_rows(
    segments: Segments, keys: _TileKeys, design: np.ndarray, transition_basis: np.ndarray
) -> PackedBlocks:
    """Pack tiles of one row. An accelerator evaluates rows faster than the host could pool or sort them."""
    transition_count, state_count, _ = transition_basis.shape
    time = segments.time
    slot = order = np.arange(len(time))
    if get_device_profile().has_host_memory:
        if _has_repeated_lengths(time):
            slot, group, time = pool_durations(keys.encode(design.shape[1], state_count), time)
            keys = _TileKeys.decode(group, design.shape[1], state_count)
        # In order of length, to within 1%, so that most blocks need only a short series.
        order = np.argsort((time.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16), kind="stable")
        slot = scatter_values(order, np.arange(len(order)), order.shape)[slot]
    tile_count = select_block_row_count(state_count, transition_count, len(time))
    source = pad_axis(order, -(-len(order) // tile_count) * tile_count).reshape(-1, tile_count)
    keys = _TileKeys._make(values[source] for values in keys)
    time = time[source]
    for values, padding in ((time, 0), (keys.kind, PANEL), (keys.origin, 0), (keys.destination, 0)):
        values.ravel()[len(order) :] = padding
    blocks = Intervals(
        tiles=Tiles(
            design=np.stack([column[keys.pattern] for column in design], axis=1),
            pattern=None,
            kind=keys.kind,
            time=time[..., None],
        ),
        origin=keys.origin,
        destination=keys.destination,
        weight=np.empty((*source.shape, 1)),
    )
    return PackedBlocks(blocks=blocks, row=segments.row, slot=slot)


def pack_intervals(
    segments: Segments,
    origin: np.ndarray,
    destination: np.ndarray,
    design: np.ndarray,
    transition_basis: np.ndarray,
    share_patterns: bool,
) -> PackedBlocks:
    """Pack segments whose states are known at both ends. `design` is whitened."""
    transition_count, state_count, _ = transition_basis.shape
    keys = _TileKeys(pattern=segments.pattern, kind=segments.kind, origin=origin, destination=destination)
    # A row of P costs a third of the whole matrix that `should_share_patterns` assumes.
    row_cost_ratio = 3 if design.shape[1] > _MAX_FEW_PATTERNS else 1
    if not (share_patterns and should_share_patterns(segments, row_cost_ratio * state_count)):
        return _pack_single_rows(segments, keys, design, transition_basis)
    pooled_index, group, time = pool_durations(keys.encode(design.shape[1], state_count), segments.time)
    tile_count, width = _select_tile_shape(group, state_count, transition_count)
    slot, tile_group = assign_tiles(group, width)
    keys = _TileKeys.decode(tile_group, design.shape[1], state_count)
    tile = np.arange(len(tile_group))
    shape = -(-len(tile) // tile_count), tile_count
    local_pattern, pattern_counts = index_local_patterns(tile // tile_count, keys.pattern)
    capacity = next_power_of_two(pattern_counts.max())
    pattern_index = tile // tile_count * capacity + local_pattern
    blocks = Intervals(
        tiles=Tiles(
            design=build_block_design(design, pattern_index, keys.pattern, (shape[0], capacity)),
            pattern=scatter_values(tile, local_pattern, shape),
            kind=scatter_values(tile, keys.kind, shape, PANEL),
            time=scatter_values(slot, time, (*shape, width)),
        ),
        origin=scatter_values(tile, keys.origin, shape),
        destination=scatter_values(tile, keys.destination, shape),
        weight=np.empty((*shape, width)),
    )
    return PackedBlocks(blocks=blocks, row=segments.row, slot=slot[pooled_index])
