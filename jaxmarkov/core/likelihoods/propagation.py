"""Second derivatives through the matrix exponential, for segments that have a generator each.

Each step of Horner's rule and each squaring is a product of two factors. The Hessian is therefore
C + Cᵀ, where C sums the products of both factors' tangents against each step's cotangent. No tangent
is stored or propagated backwards, so the loops stop at the step that the rates require. This is five
times as fast as forward-over-reverse autodiff of `propagate_vectors`, which the tests compare it with.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.linalg.batch_last import identity_like
from jaxmarkov.core.linalg.dense import matmul
from jaxmarkov.core.linalg.exponential import count_squarings, normalize_rows, uniformize
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.intensities import (
    Composition,
    build_generator,
    build_unit_generators,
    differentiate_composition,
)
from jaxmarkov.core.transforms import max_over_replicates


def _read_step(history: Array, step: Array) -> Array:
    return lax.dynamic_index_in_dim(history, step, 0, keepdims=False, allow_negative_indices=False)


def _write_step(history: Array, step: Array, values: Array) -> Array:
    return lax.dynamic_update_index_in_dim(history, values, step, 0, allow_negative_indices=False)


def _sum_products(left: Array, right: Array) -> Array:
    """Return the inner products [left index, right index, batch] of matrices [index, row, column, batch]."""
    return (left[:, None] * right[None]).sum(axis=(2, 3))


class _Recurrence(NamedTuple):
    """v <- `start` + v @ `matrix` / degree, with the degree descending to 1. The batch axis is last."""

    start: Array  # [vector, state, batch]
    matrix: Array  # λtR [from-state, to-state, batch]
    degree: Array  # the highest power that this replicate needs
    step_count: Array  # the largest `degree` of all replicates under `vmap`

    def get_coefficient(self, step: Array) -> Array:
        """Return the factor on the product at `step`: zero above `degree`, so that batches change no bit."""
        power = self.step_count - step
        return jnp.where(power <= self.degree, 1 / power.astype(float), 0.0)

    def advance(self, step: Array, vectors: Array) -> Array:
        """Return the vectors after `step`."""
        return self.start + matmul(vectors, self.matrix) * self.get_coefficient(step)

    def list_cotangents(self, cotangent: Array, capacity: int) -> Array:
        """Return the cotangent of each step's product [step, vector, state, batch], given the final one."""

        def pull_back(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            current, history = carry
            step = self.step_count - 1 - index
            current = current * self.get_coefficient(step)
            return matmul(current, self.matrix.swapaxes(0, 1)), _write_step(history, step, current)

        initial = cotangent, jnp.zeros((capacity, *cotangent.shape))
        history: Array = lax.fori_loop(0, self.step_count, pull_back, initial)[1]
        return history

    def differentiate(self, cotangents: Array, directions: Array) -> tuple[Array, Array]:
        """Differentiate along `directions` [direction, from-state, to-state] of `matrix`.

        Returns the jacobian [direction, vector, state, batch] of the final vectors, and the Hessian
        [direction, direction, batch] of their inner product with the final cotangent.
        """

        # For one vector it is faster to apply `directions` at each step; for a matrix, once at the end.
        is_vector = len(self.start) == 1
        apply_directions = jax.vmap(matmul, (None, 0))

        def multiply(tangents: Array, cotangent: Array) -> Array:
            if not is_vector:
                return jax.vmap(matmul, (0, None))(tangents.swapaxes(1, 2), cotangent)
            return _sum_products(tangents, apply_directions(cotangent, directions.swapaxes(1, 2)[..., None]))

        def push_forward(step: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            vectors, tangents, products = carry
            products += multiply(tangents, _read_step(cotangents, step))
            propagated = jax.vmap(matmul, (0, None))(tangents, self.matrix)
            sources = apply_directions(vectors, directions[..., None])
            return self.advance(step, vectors), (propagated + sources) * self.get_coefficient(step), products

        tangents = jnp.zeros((len(directions), *self.start.shape))
        initial = self.start, tangents, jnp.zeros(jax.eval_shape(multiply, tangents, self.start).shape)
        _, jacobian, products = lax.fori_loop(0, self.step_count, push_forward, initial)
        half = products if is_vector else jnp.einsum("bij,aijg->abg", directions, products)
        return jacobian, half + half.swapaxes(0, 1)


class _Squarings(NamedTuple):
    """Repeated squaring of matrices [from-state, to-state, batch], each `counts` times."""

    counts: Array  # [batch]
    step_count: Array  # the largest count of all replicates under `vmap`
    capacity: int

    def _select(self, step: Array, product: Array, matrix: Array) -> Array:
        return jnp.where((step < self.counts)[None, None], normalize_rows(product), matrix)

    def _square(self, step: Array, matrix: Array) -> Array:
        return self._select(step, matmul(matrix, matrix), matrix)

    def run(self, matrix: Array) -> tuple[Array, Array]:
        """Return the final matrix, and the matrix before each step."""

        def advance(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            return self._square(step, carry[0]), _write_step(carry[1], step, carry[0])

        initial = matrix, jnp.zeros((self.capacity, *matrix.shape))
        return lax.fori_loop(0, self.step_count, advance, initial)

    def list_cotangents(self, cotangent: Array, matrices: Array) -> tuple[Array, Array]:
        """Return the cotangents of the first matrix and of each step's product."""

        def pull_back(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            step = self.step_count - 1 - index
            matrix = _read_step(matrices, step)
            product, pull_back_product = jax.vjp(lambda factor: matmul(factor, factor), matrix)
            of_product, of_matrix = jax.vjp(functools.partial(self._select, step), product, matrix)[1](
                carry[0]
            )
            return of_matrix + pull_back_product(of_product)[0], _write_step(carry[1], step, of_product)

        return lax.fori_loop(0, self.step_count, pull_back, (cotangent, jnp.zeros_like(matrices)))

    def differentiate(
        self, matrices: Array, cotangents: Array, jacobian: Array, hessian: Array
    ) -> tuple[Array, Array]:
        """Carry the results of `_Recurrence.differentiate` through the squarings."""

        def push_forward(step: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            tangents, half = carry
            weighted = jax.vmap(matmul, (0, None))(tangents.swapaxes(1, 2), _read_step(cotangents, step))
            half += _sum_products(weighted, tangents)
            square = functools.partial(self._square, step)
            matrix = _read_step(matrices, step)
            return jax.vmap(lambda tangent: jax.jvp(square, (matrix,), (tangent,))[1])(tangents), half

        jacobian, half = lax.fori_loop(0, self.step_count, push_forward, (jacobian, hessian / 2))
        return jacobian, half + half.swapaxes(0, 1)


def _count_required_terms(rate_time: Array, series: Series) -> Array:
    """Return the fewest terms, up to those of `series`, that cover `rate_time` and two derivatives."""
    ranges = [Series(max(terms - 2, 1), 0).max_rate_time for terms in range(series.terms)]
    return jnp.sum(jnp.array(ranges) <= rate_time, dtype=jnp.int32).clip(min=3)


def differentiate_propagation[Inner, Auxiliary](
    inner: Callable[[Array, Array], tuple[Inner, Auxiliary]],
    outer_gradient: Callable[[Inner], Inner],
    log_rates: Array,
    *,
    start: Array,
    time: Array,
    transition_basis: Array,
    series: Series,
) -> Composition[Inner, Auxiliary]:
    """Return `differentiate_composition` of `inner(start @ exp(time x generators), generators)`.

    `log_rates` is [transition, batch], `start` is [vector, state, batch] and `time` is [batch].
    """
    state_count = start.shape[1]
    generators = build_generator(log_rates, transition_basis)
    squarings = None
    if series.squarings:
        counts = count_squarings(generators, time, series)
        step_count = max_over_replicates(jnp.nan_to_num(counts).max().astype(int))
        squarings = _Squarings(counts=counts, step_count=step_count, capacity=series.squarings)
        time = time * 0.5**counts
    jump_matrix, rate, decay_rate = uniformize(generators, series)
    max_degree = series.count_terms(state_count) - 1
    degree = jnp.minimum(_count_required_terms(jnp.max(rate * time), series) + state_count - 2, max_degree)
    recurrence = _Recurrence(
        start=start if squarings is None else identity_like(generators),
        matrix=jump_matrix * (rate * time)[None, None],
        degree=degree,
        step_count=max_over_replicates(degree),
    )
    decay = jnp.exp(-decay_rate * time)[None, None]
    propagated = lax.fori_loop(0, recurrence.step_count, recurrence.advance, recurrence.start) * decay
    if squarings is not None:
        propagated, matrices = squarings.run(propagated)

    def apply_inner(values: Array, generators: Array) -> tuple[Inner, Auxiliary]:
        return inner(values if squarings is None else matmul(start, values), generators)

    values, pull_back, _ = jax.vjp(lambda values: apply_inner(values, generators), propagated, has_aux=True)
    outer_cotangent = outer_gradient(values)
    (cotangent,) = pull_back(outer_cotangent)
    if squarings is not None:
        cotangent, product_cotangents = squarings.list_cotangents(cotangent, matrices)
    jacobian, hessian = recurrence.differentiate(
        recurrence.list_cotangents(cotangent * decay, max_degree), build_unit_generators(transition_basis)
    )
    scale = jnp.exp(log_rates) * time[None]
    jacobian = jacobian * decay[None] * scale[:, None, None]
    hessian = hessian * scale[:, None] * scale[None]
    if squarings is not None:
        jacobian, hessian = squarings.differentiate(matrices, product_cotangents, jacobian, hessian)

    def compute_linearized(point: Array) -> tuple[Inner, Auxiliary]:
        """Return `inner` with the exponential replaced by its linearisation in the intensities."""
        change = (jnp.expm1(point - lax.stop_gradient(point))[:, None, None] * jacobian).sum(axis=0)
        return apply_inner(propagated + change, build_generator(point, transition_basis))

    composition = differentiate_composition(compute_linearized, lambda _: outer_cotangent, log_rates)
    return composition._replace(inner_curvature=composition.inner_curvature + hessian)
