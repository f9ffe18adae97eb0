"""The likelihood of intervals between known states under baseline hazards, in Magnus steps.

The segments of an interval are consecutive tiles, and its likelihood is an entry of the product of their
matrices. Partial products are accumulated by doubling, so the shapes do not depend on the number of steps.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.likelihoods.intervals import MIN_PROBABILITY
from jaxmarkov.core.likelihoods.propagation import differentiate_propagation
from jaxmarkov.core.likelihoods.tiles import Kind, Tiles
from jaxmarkov.core.linalg import batch_last
from jaxmarkov.core.linalg.batch_last import identity_like, prevent_fusion, sum_products
from jaxmarkov.core.linalg.dense import matmul
from jaxmarkov.core.linalg.exponential import propagate_vectors
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.intensities import build_generator, combine_log_rates, expand_elementwise
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.model.predictors import LinearPredictor
from jaxmarkov.core.optimize.newton import Evaluation, Evaluator
from jaxmarkov.core.precision import Values


def _accumulate(matrices: Array, sources: Array, position: Array) -> Array:
    """Solve x[n] = x[n - 1] @ `matrices`[n] + `sources`[n], with x[n - 1] = 0 where `position` is 0.

    `sources` is [vector, state, tile], and `matrices` is [from-state, to-state, tile].
    """

    def double_window(carry: tuple[Array, Array], width: Array) -> tuple[Array, Array]:
        sums, products = carry
        is_extended = (position >= width)[None, None]
        return (
            sums + jnp.where(is_extended, matmul(jnp.roll(sums, width, axis=2), products), 0.0),
            jnp.where(is_extended, matmul(jnp.roll(products, width, axis=2), products), products),
        )

    def scan_width(carry: tuple[Array, Array], width: Array) -> tuple[tuple[Array, Array], None]:
        return lax.cond(width <= position.max(), double_window, lambda same, _: same, carry, width), None

    widths = 1 << jnp.arange((len(position) - 1).bit_length())
    return lax.scan(scan_width, (sources, matrices), widths)[0][0]


def _propagate(matrices: Array, start: Array, position: Array) -> tuple[Array, Array]:
    """Return the row vectors [1, state, tile] before and after each segment, from each interval's `start`."""
    is_first = (position == 0)[None, None]
    after = _accumulate(matrices, jnp.where(is_first, matmul(start, matrices), 0.0), position)
    return jnp.where(is_first, start, jnp.roll(after, 1, axis=2)), after


def _sum_outer_products(left: Array, right: Array) -> Array:
    """Return the inner products [parameter, parameter] of two arrays [parameter, item, tile]."""
    left, right = prevent_fusion(lambda: (left, right))
    return left.reshape(len(left), -1) @ right.reshape(len(right), -1).T


class _LogRates(NamedTuple):
    """The log rates [transition, tile] of the halves of the steps, with their derivatives in θ."""

    value: Array
    jacobian: Array  # [parameter, transition, tile]
    change_jacobian: Array  # of the change in the log rate from a half's node to its partner's
    change_curvature: Array  # the second derivative in that change
    shape_curvature: Array  # the rest of the second derivative in the shape


class SteppedIntervals(NamedTuple):
    """Intervals as runs of tiles, with the term of each at its last. It implements `Likelihood`."""

    tiles: Tiles  # the halves of the steps, then the instant of any jump
    position: Values  # [tile]: the number of earlier tiles in the interval
    remaining: Values  # [tile]: the number of later ones
    partner: Values  # [tile]: the other half of the step
    origin: Values  # [tile]
    destination: Values  # [tile]
    weight: Values  # [tile, 1]

    def _complete_matrices(self, propagated: Array, generators: Array) -> Array:
        has_jump = (self.remaining == 0) & (self.tiles.kind != Kind.PANEL)
        return self.tiles.complete_matrices(propagated, generators, has_jump)

    def _encode_ends(self, state_count: int) -> tuple[Array, Array]:
        """Return indicators [1, state, tile] of the origins and of the destinations."""
        origin, destination = (
            jax.nn.one_hot(states, state_count, dtype=float, axis=0)[None]
            for states in (self.origin, self.destination)
        )
        return origin, destination

    def _compute_likelihoods(self, after: Array, destination: Array) -> Array:
        """Return each interval's likelihood at its last tile; 1 elsewhere, and where padding underflows."""
        likelihoods = (after * destination).sum(axis=(0, 1))
        is_padding = (self.weight[:, 0] == 0) & ~(likelihoods > MIN_PROBABILITY)
        return jnp.where((self.remaining > 0) | is_padding, 1.0, likelihoods)

    def _run_passes(self, matrices: Array) -> tuple[Array, Array, Array, Array]:
        """Return both results of `_propagate`, the gradient in the second, and the likelihoods."""
        origin, destination = self._encode_ends(len(matrices))
        before, after = _propagate(matrices, origin, self.position)
        likelihoods = self._compute_likelihoods(after, destination)
        flipped = (jnp.flip(values, -1) for values in (matrices.swapaxes(0, 1), destination, self.remaining))
        scale = (self.weight[:, 0] / likelihoods)[jnp.arange(len(likelihoods)) + self.remaining]
        return before, after, jnp.flip(_propagate(*flipped)[0], -1) * scale[None, None], likelihoods

    def compute_row_logliks(self, parameters: Array, model: MultiStateModel, series: Series) -> Array:
        """Return each interval's unweighted log-likelihood at its last tile, as [tile, 1]."""
        node_log_rates = model.intensity.compute_outputs(parameters, self.tiles.design)
        log_rates = combine_log_rates(node_log_rates, node_log_rates[:, self.partner])
        generators = build_generator(log_rates, model.transition_basis)
        time = self.tiles.compute_unobserved_time()[:, 0]
        propagated = propagate_vectors(identity_like(generators), generators, time, series)
        origin, destination = self._encode_ends(model.state_count)
        after = _propagate(self._complete_matrices(propagated, generators), origin, self.position)[1]
        return jnp.log(self._compute_likelihoods(after, destination))[:, None]

    def _differentiate_log_rates(self, parameters: Array, predictor: LinearPredictor) -> _LogRates:
        baseline = predictor.baseline
        assert baseline is not None
        design, steps = jnp.split(self.tiles.design, [len(predictor.offset)])
        shapes = baseline.compute_shapes(parameters)
        factors = expand_elementwise(lambda point: baseline.compute_node_log_factors(point, steps), shapes)
        factors = prevent_fusion(lambda: factors)
        node_log_rates = predictor.compute_coefficients(parameters).T @ design + factors.value
        design_change, log_rate_change, first_change, second_change = prevent_fusion(
            lambda: [values[:, self.partner] - values for values in (design, node_log_rates, *factors[1:])]
        )
        # A half's log rate is that at its node, plus a function of the difference between both nodes.
        mixing = expand_elementwise(lambda change: combine_log_rates(0 * change, change), log_rate_change)
        mixing = prevent_fusion(lambda: mixing)

        def build_jacobian(columns: Array, shape_derivatives: Array) -> Array:
            linear = jnp.einsum("ctp,cg->ptg", predictor.basis, columns)
            return linear + baseline.basis.T[..., None] * shape_derivatives[None]

        change_jacobian = build_jacobian(design_change, first_change)
        return prevent_fusion(
            lambda: _LogRates(
                value=node_log_rates + mixing.value,
                jacobian=build_jacobian(design, factors.first) + mixing.first[None] * change_jacobian,
                change_jacobian=change_jacobian,
                change_curvature=mixing.second,
                shape_curvature=factors.second + mixing.first * second_change,
            )
        )

    def differentiate_rows(
        self, parameters: Array, model: MultiStateModel, series: Series
    ) -> tuple[Evaluation, Array]:
        """Return the evaluation at θ, and the weighted scores [tile, parameter].

        The information for scoring is the expected one for panel intervals, and otherwise the outer product
        of the scores.
        """

        def compute_matrix_gradient(matrices: Array) -> Array:
            before, _, cotangent, _ = self._run_passes(matrices)
            return before.swapaxes(0, 1) * cotangent

        assert model.intensity.baseline is not None
        log_rates = self._differentiate_log_rates(parameters, model.intensity)
        generators = build_generator(log_rates.value, model.transition_basis)
        local = differentiate_propagation(
            lambda propagated, generators: (self._complete_matrices(propagated, generators), None),
            compute_matrix_gradient,
            log_rates.value,
            start=identity_like(generators),
            time=self.tiles.compute_unobserved_time()[:, 0],
            transition_basis=model.transition_basis,
            series=series,
        )
        before, after, cotangent, likelihoods = self._run_passes(local.values)
        # In the log rates: the tangents of the vector after each segment, and of the cotangent before it.
        sources, effects, local_curvature = prevent_fusion(
            lambda: (
                sum_products(local.jacobian, before[0][None, :, None], axis=1),
                sum_products(local.jacobian, cotangent[None], axis=2),
                local.inner_curvature,
            )
        )
        jacobian = log_rates.jacobian
        tangents = _accumulate(local.values, batch_last.matmul(jacobian, sources), self.position)
        earlier_tangents = jnp.where((self.position > 0)[None, None], jnp.roll(tangents, 1, axis=2), 0.0)
        cross_products = _sum_outer_products(earlier_tangents, batch_last.matmul(jacobian, effects))
        weighted_change = log_rates.change_jacobian * (local.gradient * log_rates.change_curvature)[None]
        shape_basis = model.intensity.baseline.basis
        hessian = (
            cross_products
            + cross_products.T
            + _sum_outer_products(batch_last.matmul(jacobian, local_curvature), jacobian)
            + _sum_outer_products(weighted_change, log_rates.change_jacobian)
            + shape_basis.T * (local.gradient * log_rates.shape_curvature).sum(axis=1)[None] @ shape_basis
        )
        weight = self.weight[:, 0]
        relative_destination = self._encode_ends(model.state_count)[1] / likelihoods[None, None]
        scores = sum_products(tangents, relative_destination, axis=1)
        outcome_scale = jnp.where(
            (self.tiles.kind == Kind.PANEL)[None, None],
            jnp.where(after > MIN_PROBABILITY, lax.rsqrt(after), 0.0),
            relative_destination,
        )
        scaled_tangents = tangents * prevent_fusion(lambda: outcome_scale * jnp.sqrt(weight)[None, None])
        evaluation = Evaluation(
            loglik=weight @ jnp.log(likelihoods),
            score=scores @ weight,
            expected_information=_sum_outer_products(scaled_tangents, scaled_tangents),
            observed_information=scores * weight[None] @ scores.T - hessian,
            series_range_ratio=self.tiles.compute_range_ratio(generators, series),
        )
        return evaluation, (scores * weight[None]).T

    def build_evaluator(self, model: MultiStateModel, series: Series) -> Evaluator:
        """Return the function from θ to the log-likelihood, the score and both informations."""
        return lambda parameters: self.differentiate_rows(parameters, model, series)[0]
