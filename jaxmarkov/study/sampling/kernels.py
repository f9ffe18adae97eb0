"""Kernels that draw a batch of replicates as counts, and that reduce their visits to counts or rows.

A replicate's key comes from (seed, cell, replicate) alone.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.fit import Rows
from jaxmarkov.core.likelihoods.tiles import Kind
from jaxmarkov.core.precision import Values
from jaxmarkov.core.sampling import multinomial
from jaxmarkov.core.sampling.keys import make_keys
from jaxmarkov.runtime.kernels import Kernel


class RandomStream(NamedTuple):
    """The inputs of a batch's random keys."""

    seed: np.int64
    stream: Values  # [2]: the cell
    numbers: Values  # [replicate]

    def make_keys(self, pattern: Array | int = 0) -> Array:
        """Return a key for each replicate."""
        prefix = jnp.append(jnp.asarray(self.stream, int), pattern)
        return make_keys(self.seed, prefix, jnp.asarray(self.numbers))


class Visits(NamedTuple):
    """One replicate's records as [subject, visit]. The state is -1 where there is no record."""

    time: Values
    state: Values
    kind: Values
    pattern: Values  # [subject]: the column of the truth's design
    # [covariate, subject, visit], of a custom truth whose covariates have no patterns. Its subjects'
    # records are consecutive, and `pattern` is unused.
    covariates: Values | None = None


def get_covariates(visits: Visits, design: Values) -> Values:
    """Return one replicate's covariates [covariate, subject, visit], given the truth's `design`."""
    if visits.covariates is not None:
        return visits.covariates
    return jnp.broadcast_to(
        jnp.asarray(design)[1:, visits.pattern, None], (len(design) - 1, *visits.time.shape)
    )


def expand_covariates(visits: Visits, design_map: Values) -> tuple[Visits, Array]:
    """Return `visits` with a pattern [subject, visit] for each record, and the design of those patterns.

    The design is `design_map` [column, 1 + covariate] times an intercept and `visits.covariates`.
    """
    assert visits.covariates is not None
    values = visits.covariates.reshape(len(visits.covariates), -1)
    pattern = jnp.arange(visits.time.size).reshape(visits.time.shape)
    return visits._replace(pattern=pattern), design_map[:, :1] + jnp.matmul(design_map[:, 1:], values)


@Kernel
def prepare_counts(
    matrix: Values, initial: Values, *, max_subject_count: int | None
) -> multinomial.ConditionalBinomials:
    """Return a chain's conditional binomials for `draw_counts`."""
    return multinomial.build_conditional_binomials(matrix, initial, max_subject_count)


@Kernel
def draw_counts(
    source: RandomStream,
    pattern: int,
    chain: multinomial.ConditionalBinomials,
    subject_count: int,
    step_count: int,
    *,
    max_subject_count: int | None,
) -> Array:
    """Return counts [replicate, from-state, to-state]."""
    return jnp.moveaxis(
        multinomial.draw_counts(
            source.make_keys(pattern), chain, subject_count, step_count, max_subject_count
        ),
        2,
        0,
    )


@Kernel
def draw_step_counts(
    source: RandomStream,
    pattern: int,
    chain: multinomial.ConditionalBinomials,
    subject_count: int,
    *,
    step_count: int,
    max_subject_count: int | None,
) -> Array:
    """Return the first replicate's counts at each step, as [step, from-state, to-state]."""
    return multinomial.draw_step_counts(
        source.make_keys(pattern)[0], chain, subject_count, step_count, max_subject_count
    )


def _find_previous_records(visits: Visits) -> tuple[Array, Array]:
    """Return the time and state of the latest record before each visit but the first."""

    def carry_forward(
        latest: tuple[Array, Array], current: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        is_recorded = current[1] >= 0
        return (
            jnp.where(is_recorded, current[0], latest[0]),
            jnp.where(is_recorded, current[1], latest[1]),
        ), latest

    time, state = lax.scan(
        carry_forward, (visits.time[:, 0], visits.state[:, 0]), (visits.time.T[1:], visits.state.T[1:])
    )[1]
    return time.T, state.T


@Kernel
def count_by_gap(batch: Visits, gaps: Array, *, states: int) -> Array:
    """Return counts [replicate, gap, from, to] of consecutive records, for increasing `gaps` between them."""

    def count_replicate(visits: Visits) -> Array:
        time, origin = _find_previous_records(visits)
        length = visits.time[:, 1:] - time
        destination = visits.state[:, 1:]
        index = jnp.searchsorted(
            gaps, length * (1 - 1e-9), method="compare_all" if len(gaps) < 32 else "scan"
        )
        is_counted = (destination >= 0) & (jnp.abs(gaps[index] - length) < 1e-9 * length)
        return jnp.zeros((len(gaps), states, states)).at[index, origin, destination].add(is_counted)

    return jax.vmap(count_replicate)(batch)


def is_informative(visits: Visits, absorbing: Array) -> Array:
    """Mask the visits after the first that end an interval, unless it starts and ends absorbed."""
    origin = _find_previous_records(visits)[1]
    destination = visits.state[:, 1:]
    return (destination >= 0) & ~(absorbing[origin] & (origin == destination))


@Kernel
def count_max_rows(batch: Visits, absorbing: Array) -> Array:
    """Return the largest number of informative intervals in any replicate."""
    return jax.vmap(lambda visits: is_informative(visits, absorbing).sum())(batch).max()


def build_rows_from_visits(
    visits: Visits, absorbing: Array, design: Array | None, capacity: int
) -> tuple[Rows, Array]:
    """Return one replicate's intervals packed into `capacity` rows, and the times at which they begin."""
    (begin, origin) = _find_previous_records(visits)
    is_selected = is_informative(visits, absorbing)
    row_index = jnp.where(is_selected.ravel(), jnp.cumsum(is_selected.ravel()) - 1, capacity)
    source = jnp.zeros(capacity, int).at[row_index].set(jnp.arange(len(row_index)), mode="drop")
    is_used = jnp.arange(capacity) < is_selected.sum()
    begin, end, origin, destination, kind = (
        jnp.where(is_used, values.ravel()[source], 0)
        for values in (begin, visits.time[:, 1:], origin, visits.state[:, 1:], visits.kind[:, 1:])
    )
    if visits.pattern.ndim == 2:  # an interval takes the covariates of its first record
        pattern = visits.pattern[:, :-1].ravel()[source]
    else:
        pattern = visits.pattern[source // is_selected.shape[1]]
    columns = None if design is None else design[:, pattern]
    return Rows(origin, destination, end - begin, kind, is_used.astype(end.dtype), columns), jnp.stack(
        [begin, end]
    )


def build_rows_from_counts(counts: Array, interval: ArrayLike, design: Array | None) -> Rows:
    """Return counts [pattern, from-state, to-state] as weighted rows, with one `interval` or one each."""
    counts = counts.sum(axis=0, keepdims=True) if design is None else counts
    pattern, origin, destination = (index.ravel() for index in jnp.indices(counts.shape))
    kind = jnp.full(counts.size, Kind.PANEL.value)
    columns = None if design is None else design[:, pattern]
    return Rows(origin, destination, jnp.full(counts.size, interval), kind, counts.ravel(), columns)
