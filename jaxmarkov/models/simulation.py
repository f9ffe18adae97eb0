"""Simulated paths, computed in parallel in tiles that fit the cache."""

import functools
import secrets

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarkov.core.sampling import chains, paths
from jaxmarkov.core.sampling.keys import make_key, make_keys
from jaxmarkov.errors import InputError
from jaxmarkov.runtime.batching import next_power_of_two
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.runtime.parallel import map_parallel
from jaxmarkov.validation import parse_integer

# The same on every device, so that a seed gives the same paths everywhere.
_TILE_SIZE = 1 << 18
_MAX_VALUES = 2_000_000_000


def parse_seed(seed: object) -> int:
    """Return the seed, or a fresh one for None."""
    return secrets.randbits(63) if seed is None else parse_integer(seed, "seed", 0, 2**63 - 1)


def _allocate_paths(subject_count: int, visit_count: int) -> np.ndarray:
    if subject_count * visit_count > _MAX_VALUES:
        raise InputError(
            f"The paths hold {subject_count * visit_count:,} states; "
            f"the limit is {_MAX_VALUES:,}. Simulate in parts."
        )
    return np.empty((visit_count, subject_count), np.int32)


@Kernel
def _build_alias_tables(matrix: Array, initial: Array) -> tuple[Array, Array]:
    return chains.build_alias_table(matrix), chains.build_alias_table(initial)


@functools.lru_cache(maxsize=4)
def _get_alias_tables(matrix: bytes, initial: bytes) -> tuple[Array, Array]:
    """Return the tables for float64 buffers. Building them costs as much as 50,000 steps."""
    distribution = np.frombuffer(initial)
    return _build_alias_tables(np.frombuffer(matrix).reshape(len(distribution), -1), distribution)


@Kernel
def _sample_tile(
    tables: tuple[Array, Array], key_indices: Array, start: Array, *, step_count: int
) -> tuple[Array, Array]:
    """Continue paths from `start`; in a subject's first tile, from a drawn state."""
    seed, block_index, tile_index = key_indices
    initial_key, tile_key = make_keys(seed, block_index[None], jnp.stack([0, tile_index]))
    initial_states = chains.sample_steps(initial_key, tables[1], 0 * start, 1)[0]
    start = start + (tile_index == 1) * initial_states
    return start, chains.sample_steps(tile_key, tables[0], start, step_count)


def simulate_chain_paths(
    matrix: np.ndarray, initial: np.ndarray, subject_count: int, step_count: int, seed: int
) -> np.ndarray:
    """Return states [subject, steps + 1]."""
    output = _allocate_paths(subject_count, step_count + 1)
    tables = _get_alias_tables(np.asarray(matrix, float).tobytes(), np.asarray(initial, float).tobytes())
    block_size = min(
        next_power_of_two(subject_count), max(512, _TILE_SIZE // next_power_of_two(step_count, 4))
    )
    # Rounding up to an eighth of a power of two limits both compilations and padding.
    step_multiple = next_power_of_two(step_count, 32) // 8
    tile_steps = min(_TILE_SIZE // block_size, step_multiple * -(-max(step_count, 1) // step_multiple))

    def fill_block(block_index: int) -> None:
        block_output = output[:, block_index * block_size : (block_index + 1) * block_size]
        state = np.zeros(block_size, np.int32)
        for tile_index, step_offset in enumerate(range(0, max(step_count, 1), tile_steps), 1):
            start_states, sampled = _sample_tile(
                tables, np.array([seed, block_index, tile_index]), state, step_count=tile_steps
            )
            block_output[step_offset] = start_states[: subject_count - block_index * block_size]
            state = sampled[-1]
            block_output[step_offset + 1 : step_offset + 1 + tile_steps] = sampled[
                : step_count - step_offset, : block_output.shape[1]
            ]

    list(map_parallel(fill_block, range(-(-subject_count // block_size))))
    return output.T


@Kernel
def _sample_visits(
    generator: Array, initial: Array, times: Array, key_indices: Array, *, subject_count: int
) -> Array:
    start = chains.draw_states(make_key(*key_indices, 0), initial, subject_count)
    return paths.states_at(make_key(*key_indices, 1), generator, start, times)[0]


def simulate_process_visits(
    generator: np.ndarray, initial: np.ndarray, subject_count: int, times: np.ndarray, seed: int
) -> np.ndarray:
    """Return states [subject, visit], from exact paths."""
    output = _allocate_paths(subject_count, len(times))
    padded_times = np.pad(times, (0, next_power_of_two(len(times), 4) - len(times)), "edge")
    block_size = min(next_power_of_two(subject_count, 64), max(64, _TILE_SIZE // 8 // len(padded_times)))

    def fill_block(block_index: int) -> None:
        block_output = output[:, block_index * block_size : (block_index + 1) * block_size]
        sampled = _sample_visits(
            generator, initial, padded_times, np.array([seed, block_index]), subject_count=block_size
        )
        block_output[:] = sampled.T[: len(times), : block_output.shape[1]]

    list(map_parallel(fill_block, range(-(-subject_count // block_size))))
    return output.T
