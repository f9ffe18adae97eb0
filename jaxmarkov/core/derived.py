"""Functions of a generator: sojourns, occupancy, lengths of stay and passage times.

Functions that take `time` accept one generator and one time, or a schedule: generators
[segment, from-state, to-state] that hold for the times [segment] in turn. For a schedule they return
the value at the end of each segment.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.linalg.dense import solve
from jaxmarkov.core.linalg.exponential import complete_generator, transition_matrix
from jaxmarkov.core.linalg.series import FULL, Series
from jaxmarkov.core.precision import as_float64


def _get_off_diagonal(generator: Array) -> Array:
    return generator * jnp.broadcast_to(1 - jnp.eye(generator.shape[-1]), generator.shape)


def _compute_first_sojourns(generators: Array, times: Array) -> Array:
    """Return the expected time [segment, state] of the first sojourn in each state, by segment."""
    exits = _get_off_diagonal(generators).sum(axis=-1)
    lengths = jnp.broadcast_to(times[:, None], exits.shape)
    is_infinite = jnp.isinf(lengths)
    hazards = exits * jnp.where(is_infinite, 0.0, lengths)
    survival = jnp.exp(-jnp.cumsum(jnp.concatenate([jnp.zeros_like(hazards[:1]), hazards[:-1]]), axis=0))
    exit_probabilities = jnp.where(is_infinite, 1.0, -jnp.expm1(-hazards))
    durations = survival * exit_probabilities / jnp.where(exits > 0, exits, 1.0)
    never_exits = jnp.where(
        is_infinite & (survival > 0), jnp.inf, survival * jnp.where(is_infinite, 0.0, lengths)
    )
    return jnp.where(exits > 0, durations, never_exits)


def sojourn(generator: ArrayLike, time: ArrayLike | None = None) -> Array:
    """Return the mean sojourn time in each state; infinite in an absorbing state.

    With `time`, the sojourn starts with the schedule and is capped at its end, which may be infinite.
    """
    if time is not None:
        generators, times, shape = _parse_schedule(generator, time)
        return jnp.cumsum(_compute_first_sojourns(generators, times), axis=0).reshape(shape[:-1])
    exits = _get_off_diagonal(as_float64(generator)).sum(axis=-1)
    return jnp.where(exits > 0, 1 / jnp.where(exits > 0, exits, 1.0), jnp.inf)


def next_state(generator: ArrayLike, time: ArrayLike | None = None) -> Array:
    """Return the probability that each state is the next one entered; zeros in absorbing rows.

    With `time`, only a transition before the end of the schedule counts. That end may be infinite.
    """
    if time is not None:
        generators, times, shape = _parse_schedule(generator, time)
        durations = _compute_first_sojourns(generators, times)
        probabilities = jnp.where(jnp.isinf(durations), 0.0, durations)[..., None] * _get_off_diagonal(
            generators
        )
        return jnp.cumsum(probabilities, axis=0).reshape(shape)
    jumps = _get_off_diagonal(as_float64(generator))
    exits = jumps.sum(axis=-1, keepdims=True)
    return jumps / jnp.where(exits > 0, exits, 1.0)


def compute_reachability(generator: Array) -> Array:
    """Return whether each state can ever lead to each other, itself included."""
    adjacency = ((generator > 0) | jnp.eye(len(generator), dtype=bool)).astype(generator.dtype)
    return (
        lax.scan(lambda x, _: (jnp.minimum(x @ x, 1), None), adjacency, length=len(adjacency).bit_length())[0]
        > 0
    )


def _cumulative_matmul(matrices: Array) -> Array:
    """Return the running products of matrices [segment, state, state]."""
    return lax.scan(lambda previous, matrix: (previous @ matrix,) * 2, jnp.eye(matrices.shape[-1]), matrices)[
        1
    ]


def _parse_schedule(generator: ArrayLike, time: ArrayLike) -> tuple[Array, Array, tuple[int, ...]]:
    generator = complete_generator(generator)
    return generator.reshape(-1, *generator.shape[-2:]), as_float64(time).reshape(-1), generator.shape


def occupancy(generator: ArrayLike, time: ArrayLike, series: Series = FULL) -> Array:
    """Return the probability of being in each state, as [from-state, to-state]."""
    generators, times, shape = _parse_schedule(generator, time)
    return _cumulative_matmul(transition_matrix(generators, times, series)).reshape(shape)


def compute_total_durations(generator: Array, discount: Array) -> tuple[Array, Array]:
    """Return the finite part of the expected time in each state, and where that time is infinite."""
    is_reachable = compute_reachability(generator)
    identity = jnp.eye(len(generator))
    is_recurrent = ~(is_reachable & ~is_reachable.T).any(axis=1) & (discount == 0)
    is_transient_pair = ~is_recurrent[:, None] & ~is_recurrent[None]
    duration = solve(
        jnp.where(is_transient_pair, discount * identity - generator, identity), identity * is_transient_pair
    )
    return jnp.where(is_reachable, duration, 0.0), is_reachable & is_recurrent[None]


def _accumulate(
    generators: Array, times: Array, discount: ArrayLike, rewards: Array, series: Series
) -> Array:
    """Return the running sum of (discounted time in each state) @ rewards [segment, state, reward]."""
    discount = as_float64(discount)
    state_count = generators.shape[-1]
    is_infinite = jnp.isinf(times)
    times = jnp.where(is_infinite, 0.0, times)
    # Add a transition at the discount rate from each state to an absorbing copy of it. The probability
    # of a copy is that rate times the discounted length of stay. Without a discount a negligible rate is
    # used, because small probabilities keep their relative accuracy.
    rate = jnp.maximum(discount, 1e-20 / jnp.maximum(lax.stop_gradient(times), 1e-100))[:, None, None]
    discount_rates = rate * jnp.eye(state_count)[None]
    zeros = jnp.zeros_like(generators)
    augmented = transition_matrix(
        jnp.block([[generators - discount_rates, discount_rates], [zeros, zeros]]), times, series
    )
    durations = augmented[:, :state_count, state_count:] / rate
    total_durations, is_unbounded = jax.vmap(compute_total_durations, (0, None))(generators, discount)
    previous = _cumulative_matmul(
        jnp.concatenate([jnp.eye(state_count)[None], augmented[:-1, :state_count, :state_count]])
    )
    total = jnp.cumsum(
        previous @ jnp.where(is_infinite[:, None, None], total_durations, durations) @ rewards, axis=0
    )
    return jnp.where(
        is_infinite[:, None, None] & (previous @ (is_unbounded * 1.0) @ rewards > 0), jnp.inf, total
    )


def length_of_stay(
    generator: ArrayLike, time: ArrayLike, discount: ArrayLike = 0.0, series: Series = FULL
) -> Array:
    """Return the expected time in each state, ∫ exp(-discount u) P(u) du. The last time may be infinite.

    >>> round(float(length_of_stay(jnp.array([[-2.0, 2.0], [0.0, 0.0]]), jnp.inf)[0, 0]), 9)
    0.5
    """
    generators, times, shape = _parse_schedule(generator, time)
    identities = jnp.broadcast_to(jnp.eye(shape[-1]), generators.shape)
    return _accumulate(generators, times, discount, identities, series).reshape(shape)


def visits(generator: ArrayLike, time: ArrayLike, discount: ArrayLike = 0.0, series: Series = FULL) -> Array:
    """Return the expected number of entries into each state, not counting the start."""
    generators, times, shape = _parse_schedule(generator, time)
    return _accumulate(generators, times, discount, _get_off_diagonal(generators), series).reshape(shape)


def passage_probability(generator: ArrayLike, time: ArrayLike, series: Series = FULL) -> Array:
    """Return the probability of having been in the column's state. The last time may be infinite."""
    generators, times, shape = _parse_schedule(generator, time)
    is_infinite = jnp.isinf(times)

    def compute_column(target: Array) -> Array:
        stopped = generators * (1 - target)[None, :, None]
        probabilities = occupancy(stopped, jnp.where(is_infinite, 0.0, times), series)
        duration, _ = compute_total_durations(stopped[-1], jnp.zeros(()))
        hitting_probabilities = target + duration @ stopped[-1] @ target
        return jnp.where(is_infinite[:, None], probabilities @ hitting_probabilities, probabilities @ target)

    return jax.vmap(compute_column, out_axes=2)(jnp.eye(shape[-1])).reshape(shape)


def first_passage(
    generator: ArrayLike, targets: ArrayLike, time: ArrayLike = jnp.inf, series: Series = FULL
) -> Array:
    """Return the expected time to reach any of the states marked in `targets`, from each state.

    It is infinite where they may never be reached. A finite `time` truncates the passage time.
    """
    generators, times, shape = _parse_schedule(generator, time)
    is_not_target = 1 - as_float64(targets)
    rewards = jnp.broadcast_to(is_not_target[:, None], (*generators.shape[:2], 1))
    return _accumulate(generators * is_not_target[None, :, None], times, 0.0, rewards, series).reshape(
        shape[:-1]
    )
