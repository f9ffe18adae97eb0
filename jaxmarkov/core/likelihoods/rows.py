"""Plain rows of intervals, and their packing into tiles inside compiled code."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmarkov.core.likelihoods.intervals import Intervals
from jaxmarkov.core.likelihoods.tiles import Kind, Tiles, divide_or_zero
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.precision import as_float64


class Rows(NamedTuple):
    """Intervals, one to a row. Rows of weight 0 contribute nothing."""

    origin: Array
    destination: Array
    time: Array
    kind: Array  # of `Kind`; a single one for all rows is faster
    weight: Array
    design: Array | None = None  # [column, row], the first column all ones; None without covariates


def pack_single_rows(rows: Rows) -> Intervals:
    """Return `rows` as tiles of one row, each with a generator of its own."""
    row_count = len(rows.time)
    tiles = Tiles(
        design=jnp.ones((1, row_count)) if rows.design is None else rows.design,
        pattern=None,
        kind=jnp.broadcast_to(rows.kind, row_count),
        time=as_float64(rows.time)[:, None],
    )
    weight = as_float64(rows.weight)[:, None]
    return Intervals(tiles=tiles, origin=rows.origin, destination=rows.destination, weight=weight)


def _build_group_tiles(
    group: Array, kinds: Array, design: Array, state_count: int, time: Array, weight: Array
) -> Intervals:
    """Return tiles for `group` [tile], a flat index into [pattern, kind, origin, destination]."""
    shape = design.shape[1], len(kinds), state_count, state_count
    pattern, kind_index, origin, destination = jnp.unravel_index(group, shape)
    tiles = Tiles(design=design, pattern=pattern, kind=kinds[kind_index], time=time)
    return Intervals(tiles=tiles, origin=origin, destination=destination, weight=weight)


def pack_by_pattern(rows: Rows, pattern: Array, design: Array, state_count: int) -> Intervals:
    """Return `rows` in tiles that share their covariate pattern, kind, origin and destination.

    Args:
        rows: The intervals. Their own `design` is ignored.
        pattern: Each row's index into the last axis of `design`.
        design: The distinct covariate patterns [column, pattern].
        state_count: The number of states.
    """
    row_count = len(rows.time)
    kinds = jnp.arange(len(Kind)) if jnp.ndim(rows.kind) else jnp.array([rows.kind])
    kind_index = rows.kind.astype(int) if jnp.ndim(rows.kind) else 0
    group_count = design.shape[1] * len(kinds) * state_count**2
    group = ((pattern * len(kinds) + kind_index) * state_count + rows.origin) * state_count + rows.destination
    time = as_float64(rows.time)
    weight = as_float64(rows.weight)
    if row_count <= 2 * group_count:
        return _build_group_tiles(group, kinds, design, state_count, time[:, None], weight[:, None])
    width = 16 if row_count <= 100 * group_count else 64
    order = jnp.argsort(group)
    group_sizes = jnp.zeros(group_count, int).at[group].add(1)
    group_tile_counts = -(-group_sizes // width)
    tile_ends = jnp.cumsum(group_tile_counts)
    tile = jnp.arange(row_count // width + group_count)
    tile_group = jnp.minimum(
        jnp.searchsorted(tile_ends, tile, side="right", method="compare_all"), group_count - 1
    )
    rank = (tile - (tile_ends - group_tile_counts)[tile_group])[:, None] * width + jnp.arange(width)[None]
    group_starts = jnp.cumsum(group_sizes) - group_sizes
    source = order[jnp.minimum(group_starts[tile_group, None] + rank, row_count - 1)]
    is_used = rank < group_sizes[tile_group, None]
    time, weight = (jnp.where(is_used, values[source], 0) for values in (time, weight))
    return _build_group_tiles(tile_group, kinds, design, state_count, time, weight)


def pack_exact_rows(rows: Rows, pattern: Array, design: Array, state_count: int) -> Intervals:
    """Return one tile for each pattern, origin and destination of `rows`, which must all be exact.

    Their log-likelihood is linear in time, so each group needs only its weight and its mean time.
    """
    group = (pattern * state_count + rows.origin) * state_count + rows.destination
    zeros = jnp.zeros(design.shape[1] * state_count**2)
    weight = zeros.at[group].add(rows.weight)
    mean_time = divide_or_zero(zeros.at[group].add(rows.weight * rows.time), weight)
    kinds = jnp.array([Kind.EXACT.value])
    return _build_group_tiles(
        jnp.arange(len(zeros)), kinds, design, state_count, mean_time[:, None], weight[:, None]
    )


def pack_rows(rows: Rows, state_count: int, series: Series) -> Intervals:
    """Return `rows` in the fastest layout that their covariates and `series` allow."""
    if rows.design is not None or series.squarings:
        return pack_single_rows(rows)
    return pack_by_pattern(rows, jnp.zeros(len(rows.time), int), jnp.ones((1, 1)), state_count)
