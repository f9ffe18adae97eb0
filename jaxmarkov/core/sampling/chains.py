"""Paths of discrete-time chains.

A step costs 32 random bits and one look-up in Walker's alias table, whatever the number of states.
Probabilities are therefore rounded to multiples of 2^-32 (2e-10); a zero stays exactly zero.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.precision import as_float64

_MIN_BATCH_SIZE = 64  # a step of the loop costs about as much as this many look-ups


def matrix_power(matrix: Array, cycle_count: int) -> Array:
    """Return the transition matrix over a static number of cycles."""
    if cycle_count < 2:
        return matrix if cycle_count else jnp.eye(len(matrix))
    half = matrix_power(matrix @ matrix, cycle_count // 2)
    return half @ matrix if cycle_count % 2 else half


def _build_alias_row(probabilities: Array) -> Array:
    bit_count = max(len(probabilities) - 1, 1).bit_length()
    columns = jnp.arange(1 << bit_count)
    capacity = 1 << (32 - bit_count)
    proportions = jnp.pad(probabilities / probabilities.sum(), (0, len(columns) - len(probabilities)))
    weight = jnp.round(proportions * 2.0**32).astype(int)
    weight = weight.at[jnp.argmax(weight)].add(2**32 - weight.sum())
    # Columns with a deficit take from those with a surplus, in order. A donor that falls below
    # `capacity` takes from the next donor.
    deficit = jnp.maximum(capacity - weight, 0)
    surplus = jnp.maximum(weight - capacity, 0)
    cumulative_deficit = jnp.cumsum(deficit)
    cumulative_surplus = jnp.cumsum(surplus)
    method = "compare_all" if bit_count <= 3 else "scan"
    excess = (
        cumulative_deficit[jnp.searchsorted(cumulative_deficit, cumulative_surplus, method=method)]
        - cumulative_surplus
    )
    threshold = jnp.where(surplus > 0, capacity - excess, weight)
    donor = jnp.searchsorted(
        cumulative_surplus,
        jnp.where(surplus > 0, cumulative_surplus, cumulative_deficit - deficit),
        "right",
        method=method,
    )
    return jnp.where(threshold == capacity, columns, threshold << bit_count | donor).astype(jnp.uint32)


def build_alias_table(probabilities: ArrayLike) -> Array:
    """Return the table [row, column] from which `sample_alias` draws, for probabilities [row, outcome].

    An entry holds its column's threshold in the high bits and the alias in the low ones.
    """
    return jax.vmap(_build_alias_row)(jnp.atleast_2d(as_float64(probabilities)))


def sample_alias(table: Array, row: ArrayLike, noise: Array) -> Array:
    """Return the outcomes, as int32, that uniform uint32 `noise` selects from rows of an alias `table`."""
    alias_mask = jnp.uint32(table.shape[1] - 1)
    column = noise & alias_mask
    index = jnp.asarray(row).astype(jnp.uint32) * jnp.uint32(table.shape[1]) + column
    entry = table.ravel().at[index].get(mode="promise_in_bounds")
    return jnp.where(noise < (entry & ~alias_mask), column, entry & alias_mask).astype(jnp.int32)


def draw_states(key: Array, probabilities: ArrayLike, subjects: int) -> Array:
    """Return a state for each subject, drawn from one distribution."""
    return sample_alias(build_alias_table(probabilities), 0, jax.random.bits(key, (subjects,), jnp.uint32))


def sample_steps(key: Array, table: Array, start: ArrayLike, step_count: int) -> Array:
    """Return the states [step, subject] that follow `start`, from the alias `table` of a matrix."""

    def sample_step(state: Array, noise: Array) -> tuple[Array, Array]:
        state = sample_alias(table, state, noise)
        return state, state

    start = jnp.asarray(start).astype(jnp.int32)
    segment_count = _MIN_BATCH_SIZE // max(start.size, 1)
    if segment_count < 4 or step_count < 16 * segment_count:
        return lax.scan(sample_step, start, jax.random.bits(key, (step_count, *start.shape), jnp.uint32))[1]

    # Few long paths are split into segments that are sampled in parallel, at first from guessed states.
    # Paths with the same `noise` soon coalesce, so the second pass usually starts each segment where the
    # previous one ends. Each pass fixes at least one more segment, so the result is always exact.
    noise = jax.random.bits(key, (-(-step_count // segment_count), segment_count * start.size), jnp.uint32)

    def resample_segments(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        ends, states = lax.scan(sample_step, carry[1], noise)
        return carry[1], jnp.concatenate([start.ravel(), ends[: -start.size]]), states

    guessed_starts = jnp.tile(start.ravel(), segment_count)
    initial_carry = guessed_starts - 1, guessed_starts, jnp.zeros(noise.shape, jnp.int32)
    states = lax.while_loop(lambda carry: jnp.any(carry[0] != carry[1]), resample_segments, initial_carry)[2]
    return states.reshape(len(noise), segment_count, -1).swapaxes(0, 1).reshape(-1, *start.shape)[:step_count]


def simulate_chain(key: Array, matrix: ArrayLike, start: ArrayLike, steps: int, every: int = 1) -> Array:
    """Return states [subject, steps + 1] observed at every `every`-th cycle, from `start` [subject].

    >>> flip = jnp.array([[0.0, 1.0], [1.0, 0.0]])
    >>> simulate_chain(jax.random.key(0), flip, jnp.array([0, 1]), steps=3).tolist()
    [[0, 1, 0, 1], [1, 0, 1, 0]]
    """
    start = jnp.asarray(start).astype(jnp.int32)
    table = build_alias_table(matrix_power(as_float64(matrix), every))
    return jnp.concatenate([start[None], sample_steps(key, table, start, steps)]).T
