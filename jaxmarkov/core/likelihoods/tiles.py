"""Tiles: segments of time that differ only in length, and the table of powers that they share."""

import math
from enum import IntEnum
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarkov.core.linalg.batch_last import identity_like
from jaxmarkov.core.linalg.dense import matmul
from jaxmarkov.core.linalg.exponential import (
    compute_max_exit_rate,
    compute_monomials,
    compute_powers,
    uniformize,
)
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.precision import Values


class Kind(IntEnum):
    """What the row that ends an interval records."""

    PANEL = 0  # the state at that time
    EXACT = 1  # that the earlier state was held until that time, and the state from then on
    ENTRY = 2  # that the state was entered at that time, from an unknown state


def divide_or_zero(numerator: Array, denominator: Array) -> Array:
    """Divide, with 0 / 0 as 0. XLA can fold a tiny constant divisor into an infinite factor."""
    return numerator / jnp.where(denominator > 0, denominator, 1.0)


class Tiles(NamedTuple):
    """Segments of time at constant intensities."""

    design: Values  # [column, pattern]
    pattern: Values | None  # [tile]; None if each tile is one row with a pattern of its own
    kind: Values  # [tile]
    time: Values  # [tile, row]

    def gather_by_tile(self, values: Array) -> Array:
        """Convert a last axis of patterns to one of tiles."""
        return values if self.pattern is None else values[..., self.pattern]

    def compute_unobserved_time(self) -> Array:
        """Return the time [tile, row] during which unobserved transitions may have occurred."""
        return jnp.where((self.kind == Kind.EXACT)[:, None], 0.0, self.time)

    def complete_matrices(self, propagated: Array, generators: Array, has_jump: Values) -> Array:
        """Return the matrices [from-state, to-state, tile] of single rows, given P over the unobserved time.

        They include an exactly observed sojourn, and the jump that may end a tile where `has_jump`.
        """
        identity = identity_like(generators)
        observed_time = (self.time - self.compute_unobserved_time())[:, 0]
        sojourn = jnp.exp((identity * generators).sum(axis=1) * observed_time[None])
        no_jump = identity * (self.kind != Kind.ENTRY)[None, None]
        return matmul(
            propagated * sojourn[:, None], no_jump + zero_diagonal(generators) * has_jump[None, None]
        )

    def compute_range_ratio(self, generators: Array, series: Series) -> Array:
        """Return the largest rate x time, divided by `series.max_rate_time`."""
        exit_rates = self.gather_by_tile(compute_max_exit_rate(generators))
        return jnp.max(exit_rates * self.compute_unobserved_time().max(axis=1)) / series.max_rate_time

    def compute_time_basis(self, state_count: int, series: Series) -> Array:
        """Return the functions of time [tile, term, row] that a tile's coefficients multiply."""
        if self.pattern is None:
            return jnp.ones((len(self.time), 1, 1))
        time = self.compute_unobserved_time()
        scaled_time = divide_or_zero(time, time.max(axis=1, keepdims=True))
        return compute_monomials(scaled_time, math.prod(series.get_power_grid(state_count)))


def zero_diagonal(generators: Array) -> Array:
    """Return generators [state, state, batch] with zeros on their diagonals."""
    return generators * (1 - jnp.eye(len(generators)))[..., None]


class PowerTable(NamedTuple):
    """What the tiles of a pattern share: two short lists of powers, with R^(ni + j) = R^(ni) R^j."""

    coarse: Array  # [pattern, from-state, i, state]
    fine: Array  # [pattern, jump, to-state, j, state]: R^j, and R^j followed by a jump
    rate: Array  # [pattern]: the λ and d of `uniformize`
    decay: Array


def tabulate_powers(generators: Array, series: Series) -> PowerTable:
    """Return the powers of R for generators [from-state, to-state, pattern]."""
    if series.squarings:
        raise ValueError(f"Tiles that share patterns need a Series without squarings; got {series}.")
    jump_matrix, rate, decay = uniformize(generators, series)
    coarse_count, fine_count = series.get_power_grid(len(jump_matrix))
    fine, coarse_step = compute_powers(jump_matrix, fine_count)
    fine_with_jump = jax.vmap(matmul, (0, None))(fine, zero_diagonal(generators))
    return PowerTable(
        coarse=compute_powers(coarse_step, coarse_count)[0].transpose(3, 1, 0, 2),
        fine=jnp.stack([fine, fine_with_jump]).transpose(4, 0, 3, 1, 2),
        rate=rate,
        decay=decay,
    )
