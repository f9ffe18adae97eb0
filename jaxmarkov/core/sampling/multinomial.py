"""Transition counts drawn directly, at a cost that hardly depends on the number of subjects.

Subjects are exchangeable, so those in a state at one visit split multinomially over the states at
the next. Functions here take one key or a batch of keys, whose axis comes last in the result: that
is much faster on a CPU than `vmap`, and gives each key the same draws.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.linalg.batch_last import materialize
from jaxmarkov.core.precision import as_float64
from jaxmarkov.core.sampling.chains import build_alias_table, sample_alias

# Bounds on the number of subjects, each with its method of drawing a binomial: alias tables, a sum
# of probabilities (whose first cannot underflow), and rejection for any number.
_TABLE_SIZES = (63, 255, 1023)
_MAX_INVERSION_TRIALS = 1000
_MAX_TABLE_ENTRIES = 2**21  # entries
# Binomials add, so one table serves the trials modulo this, and another their multiples of it.
_BASE = 64
# Rejection needs a mean of at least 10.
_MIN_REJECTION_MEAN = 10.0
_MIN_CHUNK_SIZE = 256  # of the proposals in one round of rejection
# `_compute_stirling_error` where its series is inaccurate.
_SMALL_STIRLING_ERRORS = [
    math.lgamma(x) - (x - 0.5) * math.log(x) + x - math.log(2 * math.pi) / 2 for x in range(1, 11)
]
_TERMS_PER_ITERATION = 8  # summed between two checks on whether every draw has terminated

# The keys for a step, made a step ahead so that XLA does not make them again for each draw, and the
# subjects [state, key] that take it.
_Visit = tuple[Array, Array]


class ConditionalBinomials(NamedTuple):
    """A chain prepared for `draw_counts`. Its last row is the initial distribution."""

    probabilities: Array  # [to-state, row]: of the state, given that no earlier one was drawn
    tables: tuple[Array, ...]  # of the low and high trials: alias tables by (to-state, row, trials)


def select_size_class(subject_count: int, state_count: int) -> int | None:
    """Return the fastest `max_subject_count` for `subject_count`, which similar counts share."""
    table_sizes = [
        max_subject_count
        for max_subject_count in _TABLE_SIZES
        if state_count**2 * (_BASE**2 + max_subject_count**2 / _BASE) <= _MAX_TABLE_ENTRIES
    ]
    return next(
        (
            max_subject_count
            for max_subject_count in (*table_sizes, _MAX_INVERSION_TRIALS)
            if subject_count <= max_subject_count
        ),
        None,
    )


def _build_binomial_table(probabilities: Array, max_subject_count: int, stride: int) -> Array:
    """Return the alias table for each probability and multiple of `stride` up to `max_subject_count`."""
    trials = jnp.arange(0.0, max_subject_count + 1, stride)[None, :, None]
    count = jnp.arange(max_subject_count + 1.0)[None, None]
    log_success, log_failure = (
        jnp.log(jnp.maximum(x, 1e-300)).reshape(-1, 1, 1) for x in (probabilities, 1 - probabilities)
    )
    failure_count = trials - count
    log_factorials = jnp.array([math.lgamma(k + 1) for k in range(max_subject_count + 1)])
    log_coefficients = (
        log_factorials[::stride, None] - log_factorials[None] - log_factorials[failure_count[0].astype(int)]
    )
    log_probabilities = jnp.where(
        failure_count >= 0,
        log_coefficients[None] + count * log_success + failure_count * log_failure,
        -jnp.inf,
    )
    return build_alias_table(jnp.exp(log_probabilities).reshape(-1, max_subject_count + 1))


def build_conditional_binomials(
    matrix: ArrayLike, initial: ArrayLike, max_subject_count: int | None = None
) -> ConditionalBinomials:
    """Prepare a transition `matrix` and `initial` probabilities for up to `max_subject_count` subjects."""
    rows = jnp.concatenate([as_float64(matrix), as_float64(initial)[None]])
    remaining = jnp.cumsum(rows[:, ::-1], axis=1)[:, ::-1]
    probabilities = jnp.where(remaining > 0, rows / remaining, 0.0).clip(0, 1).T[:-1]
    if max_subject_count not in _TABLE_SIZES:
        return ConditionalBinomials(probabilities=probabilities, tables=())
    sizes = [(_BASE - 1, 1), (max_subject_count, _BASE)][: 1 + (max_subject_count >= _BASE)]
    return ConditionalBinomials(
        probabilities=probabilities,
        tables=tuple(_build_binomial_table(probabilities, *size) for size in sizes),
    )


def _fold_keys(keys: Array, number: ArrayLike) -> Array:
    return jax.vmap(jax.random.fold_in, (0, None))(keys, number)


def _sample_uniforms(keys: Array, number: ArrayLike, size: int) -> Array:
    """Return uniforms [size, key], from each key folded with `number`."""
    return jax.vmap(lambda key: jax.random.uniform(key, (size,), jnp.float64), out_axes=1)(
        _fold_keys(keys, number)
    )


def _invert_binomial(uniform: Array, trials: Array, probability: Array) -> Array:
    """Return binomial quantiles, by adding up probabilities from zero."""
    odds = probability / (1 - probability)

    def add_terms(carry: tuple[Array, Array, Array, Array]) -> tuple[Array, Array, Array, Array]:
        term_count, term, residual, count = carry
        for k in range(_TERMS_PER_ITERATION):
            residual = residual - term
            count = count + (residual >= 0)
            term = term * ((trials - (term_count + k)) * (odds * (1 / (term_count + k + 1))))
        return term_count + _TERMS_PER_ITERATION, term, residual, count

    # Shrunk so that rounding in the sum of terms cannot leave a draw unfinished.
    start = (
        jnp.zeros(()),
        jnp.exp(trials * jnp.log1p(-probability)),
        uniform * (1 - 1e-12),
        jnp.zeros_like(uniform),
    )
    return lax.while_loop(lambda carry: jnp.max(carry[3]) >= carry[0], add_terms, start)[3]


def _compute_stirling_error(k: Array) -> Array:
    """Return log k! less Stirling's formula at k + 1."""
    x = 1 / (k + 1)
    y = x * x
    series = (1 / 12 - (1 / 360 - (1 / 1260 - (1 / 1680 - y * (1 / 1188)) * y) * y) * y) * x
    # A gather from the table would prevent vectorisation.
    for index, error in enumerate(_SMALL_STIRLING_ERRORS):
        series = jnp.where(k == index, error, series)
    return series


def _propose_binomial(bits: Array, trials: Array, probability: Array) -> Array:
    """Return a binomial draw, or -1 if it is rejected: a round of Hörmann's (1993) BTRS."""
    standard_deviation = jnp.sqrt(trials * probability * (1 - probability))
    odds = probability / (1 - probability)
    b = 1.15 + 2.53 * standard_deviation
    a = -0.0873 + 0.0248 * b + 0.01 * probability
    mode = jnp.floor((trials + 1) * probability)
    u = ((bits >> 32) + 0.5) / 2.0**32 - 0.5
    v = (bits.astype(jnp.uint32) + 0.5) / 2.0**32
    edge = 0.5 - jnp.abs(u)
    k = jnp.floor((2 * a / edge + b) * u + trials * probability + 0.5)
    height = jnp.log(v * (2.83 + 5.1 / b) * standard_deviation / (a / (edge * edge) + b))
    density = (
        (mode + 0.5) * jnp.log((mode + 1) / (odds * (trials - mode + 1)))
        + (trials + 1) * jnp.log1p((k - mode) / (trials - k + 1))
        + (k + 0.5) * jnp.log(odds * (trials - k + 1) / (k + 1))
        + (_compute_stirling_error(mode) + _compute_stirling_error(trials - mode))
        - (_compute_stirling_error(k) + _compute_stirling_error(trials - k))
    )
    return jnp.where((k >= 0) & (k <= trials) & (height <= density), k, -1.0)


def _sample_by_rejection(keys: Array, trials: Array, probability: Array, is_selected: Array) -> Array:
    """Draw binomials [row, key] where `is_selected`, from a queue to which rejected draws return."""
    row_keys = jax.vmap(_fold_keys, (None, 0))(keys, 1 + jnp.arange(len(trials))).reshape(-1)
    inputs = row_keys, jnp.ravel(trials), jnp.broadcast_to(probability, trials.shape).ravel()
    size = len(row_keys)
    chunk_size = max(min(size, _MIN_CHUNK_SIZE), size // 16)
    slots = jnp.arange(chunk_size)

    def compact(indices: Array, mask: Array) -> Array:
        """Return the `indices` in `mask`, followed by the out-of-bounds index `size`."""
        positions = jnp.where(mask, jnp.cumsum(mask, dtype=jnp.int32) - 1, len(mask))
        return jnp.full_like(indices, size).at[positions].set(indices, mode="drop")

    def sample_bits(key: Array, round_index: Array) -> Array:
        return jax.random.bits(jax.random.fold_in(key, round_index), (), jnp.uint64)

    def process_chunk(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # A pending draw's count is minus the number of its rounds so far.
        counts, queue, length = carry
        first = jnp.maximum(length - chunk_size, 0)
        indices = jnp.where(slots < length, lax.dynamic_slice_in_dim(queue, first, chunk_size), size)
        previous, chunk_keys, *parameters = materialize(
            lambda: [values.at[indices].get(mode="clip") for values in (counts, *inputs)]
        )
        bits = materialize(jax.vmap(sample_bits), chunk_keys, (-previous).astype(jnp.uint32))
        drawn = materialize(_propose_binomial, bits, *parameters)
        is_rejected = (drawn < 0) & (indices < size)
        counts = counts.at[indices].set(jnp.where(is_rejected, previous - 1, drawn), mode="drop")
        queue = lax.dynamic_update_slice_in_dim(queue, compact(indices, is_rejected), first, 0)
        return counts, queue, first + is_rejected.sum()

    queue = compact(jnp.arange(size, dtype=jnp.int32), is_selected.ravel())
    initial = jnp.zeros(size), queue, is_selected.sum()
    return lax.while_loop(lambda carry: carry[2] > 0, process_chunk, initial)[0].reshape(trials.shape)


def _sample_multinomial(
    keys: Array, totals: Array, chain: ConditionalBinomials, first_row: int, max_subject_count: int | None
) -> Array:
    """Return multinomial counts [to-state, row, key] of totals [row, key], for the rows from `first` on."""
    outcome_count = len(chain.probabilities)
    rows = first_row + jnp.arange(len(totals))

    def sample_by_table(remaining: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        outcome, noise = inputs
        count = 0 * remaining
        table_index = outcome * chain.probabilities.shape[1] + rows[:, None]
        for digit, table in enumerate(chain.tables):
            trials = lax.div(remaining, jnp.int32(_BASE)) if digit else remaining & (_BASE - 1)
            position = table_index * (len(table) // chain.probabilities.size) + trials
            count += sample_alias(table, position, (noise >> 32 if digit else noise).astype(jnp.uint32))
        return remaining - count, count

    def sample_binomial(remaining: Array, outcome: Array) -> tuple[Array, Array]:
        outcome_keys = _fold_keys(keys, outcome)
        probability = chain.probabilities[outcome, rows][:, None]
        min_probability = jnp.minimum(probability, 1 - probability)
        uniform = _sample_uniforms(outcome_keys, 0, len(rows))
        if max_subject_count is not None and max_subject_count <= _MAX_INVERSION_TRIALS:
            count = _invert_binomial(uniform, remaining, min_probability)
        else:
            is_large = remaining * min_probability >= _MIN_REJECTION_MEAN
            count = _invert_binomial(
                uniform, jnp.where(is_large, 0.0, remaining), min_probability
            ) + _sample_by_rejection(outcome_keys, remaining, min_probability, is_large)
        count = jnp.where(probability > 0.5, remaining - count, count)
        return remaining - count, count

    if chain.tables:
        dtype = jnp.uint64 if len(chain.tables) > 1 else jnp.uint32
        noise = jax.vmap(lambda key: jax.random.bits(key, (outcome_count * len(rows),), dtype), out_axes=1)(
            keys
        )
        last, counts = lax.scan(
            sample_by_table, totals, (jnp.arange(outcome_count), noise.reshape(-1, *totals.shape))
        )
    else:
        last, counts = lax.scan(sample_binomial, totals, jnp.arange(outcome_count))
    return jnp.concatenate([counts, last[None]])


def _sample_initial_counts(
    keys: Array, chain: ConditionalBinomials, subject_count: ArrayLike, max_subject_count: int | None
) -> _Visit:
    totals = jnp.full((1, len(keys)), subject_count, jnp.int32 if chain.tables else jnp.float64)
    return _fold_keys(keys, 1), _sample_multinomial(
        _fold_keys(keys, 0), totals, chain, len(chain.probabilities) + 1, max_subject_count
    )[:, 0]


def _sample_transitions(
    keys: Array, chain: ConditionalBinomials, max_subject_count: int | None, visit: _Visit, number: Array
) -> tuple[_Visit, Array]:
    """Return the next visit, and the transitions [to-state, from-state, key] that lead to it."""
    transitions = _sample_multinomial(*visit, chain, 0, max_subject_count)
    occupancy = functools.reduce(jnp.add, (transitions[:, origin] for origin in range(len(transitions))))
    return (_fold_keys(keys, number + 2), occupancy), transitions


def draw_counts(
    key: Array,
    chain: ConditionalBinomials,
    subject_count: ArrayLike,
    step_count: ArrayLike,
    max_subject_count: int | None = None,
) -> Array:
    """Return the counts [from-state, to-state, ...] of `subject_count` paths of `step_count` steps.

    Args:
        key: One key, or a vector of them.
        chain: From `build_conditional_binomials`.
        subject_count, step_count: These need not be static.
        max_subject_count: As for `chain`. It changes the draws, but not their distribution.

    >>> chain = build_conditional_binomials(jnp.full((2, 2), 0.5), jnp.array([1.0, 0.0]))
    >>> float(draw_counts(jax.random.key(0), chain, 10**9, 4).sum())
    4000000000.0
    """
    keys = key.reshape(-1)
    state_count = len(chain.probabilities) + 1

    def add_step(number: Array, carry: tuple[_Visit, Array]) -> tuple[_Visit, Array]:
        visit, transitions = _sample_transitions(keys, chain, max_subject_count, carry[0], number)
        return visit, carry[1] + transitions

    first = _sample_initial_counts(keys, chain, subject_count, max_subject_count)
    total = lax.fori_loop(
        0, step_count, add_step, (first, jnp.zeros((state_count, state_count, len(keys)), first[1].dtype))
    )[1]
    return as_float64(total).swapaxes(0, 1).reshape(state_count, state_count, *key.shape)


def draw_step_counts(
    key: Array,
    chain: ConditionalBinomials,
    subject_count: ArrayLike,
    step_count: int,
    max_subject_count: int | None = None,
) -> Array:
    """Return the counts [step, from-state, to-state] that add up to `draw_counts` for one key."""
    first = _sample_initial_counts(key[None], chain, subject_count, max_subject_count)
    transitions = lax.scan(
        functools.partial(_sample_transitions, key[None], chain, max_subject_count),
        first,
        jnp.arange(step_count),
    )[1]
    return as_float64(transitions[..., 0]).swapaxes(1, 2)
