"""Whole transition matrices of tiles that share covariate patterns, and their derivatives.

A segment's matrix is Σ_k Poisson(k; λt) X_k, where X_k = R^k, or R^k J if a jump ends the segment. The
recurrence X_(k+1) = R X_k is linear in the intensities, so its Hessian is C + Cᵀ as in `propagation`.
It runs once per pattern, and one matrix product per tile then gives the values and all tangents.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.likelihoods.tiles import Tiles, zero_diagonal
from jaxmarkov.core.linalg.batch_last import identity_like, sum_products
from jaxmarkov.core.linalg.exponential import compute_taylor_terms, uniformize
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.intensities import build_unit_generators
from jaxmarkov.core.precision import Values


def _accumulate_powers(matrix: Array, sources: Array, reverse: bool = False) -> Array:
    """Return X_k = `matrix` @ X_(k-1) + `sources`[k] as [term, variant, state, column]."""

    def advance(previous: Array, source: Array) -> tuple[Array, Array]:
        current = sum_products(matrix[..., None], previous[:, None], axis=2) + source
        return current, current

    return lax.scan(advance, jnp.zeros_like(sources[0]), sources, reverse=reverse)[1]


class MatrixDerivatives(NamedTuple):
    """The segments' matrices and their derivatives in the log intensities, as in `Composition`."""

    values: Array  # [tile, row, from-state x to-state]
    jacobian: Array  # [tile x row, from-state, transition, to-state]
    gradient: Array  # [transition, pattern]
    inner_curvature: Array  # [transition, transition, pattern]


class SharedMatrices(NamedTuple):
    """The factors of the segments' matrices, from `tabulate_matrices`.

    Each pattern has two consecutive variants: without a final jump, and with one.
    """

    jump_matrix: Array  # [variant, state, state]: R
    rate: Array  # [variant]: λ
    powers: Array  # [term, variant, from-state, to-state]: X_k
    poisson: Array  # [tile, row, term]
    variant: Array  # [tile]

    def _sum_terms(self, table: Array) -> Array:
        """Convert `table` [term, variant, ...] to the sums [tile, row, entry] of its flattened entries."""
        by_variant = table.reshape(*table.shape[:2], -1).swapaxes(0, 1)
        return self.poisson @ by_variant[self.variant]

    def compute_values(self) -> Array:
        """Return each segment's matrix as [tile, row, from-state x to-state]."""
        return self._sum_terms(self.powers)

    def differentiate(
        self, outer_gradient: Callable[[Array], Array], log_rates: Array, transition_basis: Array
    ) -> MatrixDerivatives:
        """Return the derivatives in `log_rates`, given the gradient of a function of `compute_values`."""
        term_count, variant_count, state_count, _ = self.powers.shape
        transition_count = len(log_rates)
        rates = jnp.repeat(jnp.exp(log_rates).T, 2, axis=0)[:, None, :, None]
        has_jump = (jnp.arange(variant_count) % 2)[:, None, None, None]
        # The tangents of R and of X_0, as [variant, from-state, transition, to-state].
        directions = build_unit_generators(transition_basis).swapaxes(0, 1)[None]
        directions = directions * rates / self.rate[:, None, None, None]
        first = transition_basis.swapaxes(0, 1)[None] * rates * has_jump
        later = sum_products(directions[None, ..., None], self.powers[:-1, :, None, None], axis=4)
        sources = jnp.concatenate([first[None], later])
        tangents = _accumulate_powers(self.jump_matrix, sources.reshape(*sources.shape[:3], -1))

        values = self.compute_values()
        tile_cotangents = outer_gradient(values).swapaxes(1, 2) @ self.poisson
        cotangents = jnp.zeros((variant_count, state_count**2, term_count))
        cotangents = jnp.moveaxis(cotangents.at[self.variant].add(tile_cotangents), 2, 0)
        totals = _accumulate_powers(
            self.jump_matrix.swapaxes(1, 2), cotangents.reshape(self.powers.shape), reverse=True
        )
        gradient = jnp.einsum("kvij,kviaj->av", totals, sources)
        products = jnp.einsum("kvij,kvmbj->vimb", totals[1:], tangents[:-1].reshape(later.shape))
        half = jnp.einsum("viam,vimb->abv", directions, products)
        curvature = half + half.swapaxes(0, 1) + jnp.eye(transition_count)[:, :, None] * gradient[None]
        return MatrixDerivatives(
            values=values,
            jacobian=self._sum_terms(tangents).reshape(-1, *first.shape[1:]),
            gradient=gradient[..., ::2] + gradient[..., 1::2],
            inner_curvature=curvature[..., ::2] + curvature[..., 1::2],
        )


def tabulate_matrices(tiles: Tiles, has_jump: Values, generators: Array, series: Series) -> SharedMatrices:
    """Return the factors of the matrices of `tiles`, for `generators` [from-state, to-state, pattern]."""
    if series.squarings:
        raise ValueError(f"Tiles that share patterns need a Series without squarings; got {series}.")
    state_count = len(generators)
    term_count = series.count_terms(state_count)
    jump_matrix, rate, decay = uniformize(generators, series)
    jump_matrix = jnp.repeat(jnp.moveaxis(jump_matrix, 2, 0), 2, axis=0)
    first = jnp.stack([identity_like(generators), zero_diagonal(generators)], axis=3)
    first = jnp.moveaxis(first.reshape(state_count, state_count, -1), 2, 0)
    time = tiles.compute_unobserved_time()
    poisson = compute_taylor_terms(tiles.gather_by_tile(rate)[:, None] * time, term_count)
    return SharedMatrices(
        jump_matrix=jump_matrix,
        rate=jnp.repeat(rate, 2),
        powers=_accumulate_powers(jump_matrix, jnp.zeros((term_count, *first.shape)).at[0].set(first)),
        poisson=poisson * jnp.exp(-tiles.gather_by_tile(decay)[:, None] * time)[..., None],
        variant=2 * jnp.asarray(tiles.pattern) + has_jump,
    )
