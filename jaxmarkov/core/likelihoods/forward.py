"""The likelihood of histories with unknown states, by the forward algorithm.

A state is unknown where it is censored, misclassified or latent, and at a break between two visits.
Histories are concatenated into lanes of equal length, and all lanes advance together.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarkov.core.likelihoods.filtering import (
    FilterPass,
    ForwardInputs,
    InputTangents,
    differentiate_filter,
    run_filter,
    run_passes,
)
from jaxmarkov.core.likelihoods.propagation import differentiate_propagation
from jaxmarkov.core.likelihoods.shared_matrices import MatrixDerivatives, tabulate_matrices
from jaxmarkov.core.likelihoods.tiles import Tiles
from jaxmarkov.core.linalg.batch_last import identity_like, sum_products
from jaxmarkov.core.linalg.exponential import propagate_vectors
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.emissions import Observations
from jaxmarkov.core.model.intensities import (
    build_generator,
    combine_log_rates,
    differentiate_composition,
)
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.optimize.newton import Evaluation, Evaluator
from jaxmarkov.core.precision import Values


def _differentiate_emission(
    model: MultiStateModel, parameters: Array, observations: Observations, posterior: Array
) -> tuple[Array | None, Array | None, Array]:
    """Return the emission's fields of `InputTangents`, and the Hessian of Σ `posterior` x log emission.

    `posterior` is [step, state of the generator, lane].
    """
    curvature = jnp.zeros((len(parameters),) * 2)
    factors = model.emission.list_factors(model.predictors, parameters, observations)
    if not factors:
        return None, None, curvature
    if model.state_map is not None:
        posterior = sum_products(posterior[:, :, None], model.state_map.membership[None, :, :, None], axis=1)
    gradients = []
    bases = []
    for factor in factors:
        hessians = factor.sum_hessians(posterior[:, list(factor.state_indices)])
        curvature += jnp.einsum("asp,abs,bsq->pq", factor.basis, hessians, factor.basis)
        # A state outside the factor takes the gradient of the first one, and has a zero basis.
        states = range(posterior.shape[1])
        indices = [
            factor.state_indices.index(state) if state in factor.state_indices else 0 for state in states
        ]
        gradients.append(jnp.stack([factor.gradient[:, :, index] for index in indices], axis=2))
        membership = jnp.eye(len(states))[jnp.array(factor.state_indices)]
        bases.append(jnp.einsum("asp,st->apt", factor.basis, membership))
    gradient = jnp.concatenate(gradients, axis=1)
    basis = jnp.concatenate(bases)
    if model.state_map is None:
        return gradient, basis, curvature
    reported_states = model.state_map.membership.argmax(axis=1)
    return gradient[:, :, reported_states], basis[:, :, reported_states], curvature


class Sequences(NamedTuple):
    """Histories as steps in lanes. It implements `Likelihood`.

    A step starts a history, or crosses one segment of time and observes its end.
    """

    tiles: Tiles  # the segments of time
    has_jump: Values  # [tile]: a jump may end the segment
    segment_index: Values  # [step, lane]: index into the tiles' rows, flattened
    is_sequence_start: Values  # [step, lane]: true for padding too
    observations: Observations
    weight: Values  # [step, lane]
    # [column, pattern]: the design of the other half of each integration step, if a covariate advances
    partner_design: Values | None = None
    is_conditioned: Values | None = None  # [step, lane]: the initial probabilities do not apply to this start
    # [tile]: no reported state is left during the segment, although its phase may change. Such a tile has
    # the kind `PANEL`, because it needs an exponential. None unless a timed jump involves phases.
    is_confined: Values | None = None

    def _compute_log_rates(self, parameters: Array, model: MultiStateModel) -> Array:
        log_rates = model.intensity.compute_outputs(parameters, self.tiles.design)
        if self.partner_design is None:
            return log_rates
        return combine_log_rates(log_rates, model.intensity.compute_outputs(parameters, self.partner_design))

    def _compute_segment_matrices(self, log_rates: Array, model: MultiStateModel, series: Series) -> Array:
        """Return each segment's matrix as [tile, row, from-state x to-state]."""
        tiles = self.tiles
        generators = build_generator(log_rates, model.transition_basis)
        if tiles.pattern is not None:  # never with exact rows
            return tabulate_matrices(tiles, self.has_jump, generators, series).compute_values()
        time = tiles.compute_unobserved_time()
        if self.is_confined is None:
            vectors = propagate_vectors(identity_like(generators), generators, time[:, 0], series)
            return self._complete_single_matrices(vectors, generators)
        assert model.state_map is not None
        exits = jnp.where(model.state_map.is_same_state[..., None], 0.0, generators)
        # In a confined segment the exits lead to a further, absorbing state, which is then discarded.
        diverted = exits * self.is_confined[None, None]
        augmented = jnp.concatenate([generators - diverted, diverted.sum(axis=1, keepdims=True)], axis=1)
        augmented = jnp.pad(augmented, ((0, 1), (0, 0), (0, 0)))
        vectors = propagate_vectors(identity_like(augmented)[:-1], augmented, time[:, 0], series)
        return self._complete_single_matrices(vectors[:, :-1], exits)

    def _complete_single_matrices(self, propagated: Array, generators: Array) -> Array:
        """Return `_compute_segment_matrices` for tiles of one row, given P over their unobserved time."""
        matrices = self.tiles.complete_matrices(propagated, generators, self.has_jump)
        return matrices.reshape(len(generators) ** 2, -1).T[:, None]

    def _differentiate_segment_matrices(
        self,
        outer_gradient: Callable[[Array], Array],
        log_rates: Array,
        model: MultiStateModel,
        series: Series,
    ) -> MatrixDerivatives:
        """Return the derivatives in `log_rates` of a function of the segments' matrices."""
        basis = model.transition_basis
        if self.tiles.pattern is not None:
            table = tabulate_matrices(self.tiles, self.has_jump, build_generator(log_rates, basis), series)
            return table.differentiate(outer_gradient, log_rates, basis)
        if self.is_confined is not None:
            composition = differentiate_composition(
                lambda point: (self._compute_segment_matrices(point, model, series), None),
                outer_gradient,
                log_rates,
            )
        else:
            composition = differentiate_propagation(
                lambda propagated, generators: (self._complete_single_matrices(propagated, generators), None),
                outer_gradient,
                log_rates,
                start=identity_like(build_generator(log_rates, basis)),
                time=self.tiles.compute_unobserved_time()[:, 0],
                transition_basis=basis,
                series=series,
            )
        return MatrixDerivatives(
            values=composition.values,
            jacobian=composition.jacobian.reshape(len(basis), -1, *basis.shape[1:]).transpose(1, 2, 0, 3),
            gradient=composition.gradient,
            inner_curvature=composition.inner_curvature,
        )

    def _gather_step_matrices(self, segment_matrices: Array) -> Array:
        """Return each step's matrix as [step, from-state, to-state, lane]."""
        step_count, lane_count = self.segment_index.shape
        state_count = math.isqrt(segment_matrices.shape[-1])
        matrices = segment_matrices.reshape(-1, state_count**2)[self.segment_index]
        return matrices.swapaxes(1, 2).reshape(step_count, state_count, state_count, lane_count)

    def _compute_initial_weights(self, parameters: Array, model: MultiStateModel) -> Array:
        """Return the weights of the generator's states at a start, broadcastable to [step, state, lane]."""
        coefficients = model.compute_coefficients(parameters)
        observations = self.observations
        if observations.get_design("initial").size == 1:  # every row has the same weights
            observations = observations._replace(observed_mask=observations.observed_mask[:1, :, :1])
        weights = model.compute_initial_weights(coefficients, observations)
        if self.is_conditioned is not None:
            weights = jnp.where(self.is_conditioned[:, None], 1.0, weights)
        if model.state_map is None:
            return weights
        entry_matrix = model.state_map.compute_entry_matrix(coefficients.get("stayer"))
        return (weights[:, :, None] * entry_matrix[None, :, :, None]).sum(axis=1)

    def _complete_inputs(self, matrices: Array, parameters: Array, model: MultiStateModel) -> ForwardInputs:
        coefficients = model.compute_coefficients(parameters)
        likelihood, log_scale = model.emission.compute_likelihood(coefficients, self.observations)
        if model.state_map is not None:
            likelihood = likelihood[:, model.state_map.membership.argmax(axis=1)]
        initial_weights = jnp.broadcast_to(self._compute_initial_weights(parameters, model), likelihood.shape)
        return ForwardInputs(
            matrices=matrices,
            emission_likelihood=likelihood,
            initial_weights=initial_weights,
            is_sequence_start=self.is_sequence_start,
            log_scale=log_scale,
        )

    def compute_inputs(self, parameters: Array, model: MultiStateModel, series: Series) -> ForwardInputs:
        """Return the terms of the forward recursion at θ."""
        log_rates = self._compute_log_rates(parameters, model)
        matrices = self._gather_step_matrices(self._compute_segment_matrices(log_rates, model, series))
        return self._complete_inputs(matrices, parameters, model)

    def compute_row_logliks(self, parameters: Array, model: MultiStateModel, series: Series) -> Array:
        """Return each step's unweighted term of the log-likelihood as [step, lane]."""
        return run_filter(self.compute_inputs(parameters, model, series))[0]

    def build_evaluator(self, model: MultiStateModel, series: Series) -> Evaluator:
        """Return the function from θ to the log-likelihood, the score and both informations.

        The information for scoring is the outer product of the steps' scores.
        """
        tiles = self.tiles
        compute_log_rates = functools.partial(self._compute_log_rates, model=model)

        def evaluate(parameters: Array) -> Evaluation:
            @jax.jit  # traced once for both calls
            def compute_passes(matrices: Array) -> FilterPass:
                return run_passes(self._complete_inputs(matrices, parameters, model), self.weight)

            def compute_matrix_gradient(segment_matrices: Array) -> Array:
                matrices, pull_back = jax.vjp(self._gather_step_matrices, segment_matrices)
                gradient: Array = pull_back(compute_passes(matrices).matrix_gradient)[0]
                return gradient

            log_rates = compute_log_rates(parameters)
            derivatives = self._differentiate_segment_matrices(
                compute_matrix_gradient, log_rates, model, series
            )
            point = compute_passes(self._gather_step_matrices(derivatives.values))

            def sum_initial_weights(values: Array) -> tuple[Array, Array]:
                """Return the log-likelihood, linearised in the initial weights, and those."""
                weights = self._compute_initial_weights(values, model)
                return jnp.sum(weights * point.initial_gradient), weights

            initial_curvature, initial_tangents = jax.vmap(
                lambda tangent: jax.jvp(
                    jax.grad(sum_initial_weights, has_aux=True), (parameters,), (tangent,)
                )[1],
            )(jnp.eye(len(parameters)))
            log_emission, emission_basis, emission_curvature = _differentiate_emission(
                model, parameters, self.observations, point.log_emission_gradient
            )
            log_rate_jacobian = jax.jacfwd(compute_log_rates)(parameters)
            tile = self.segment_index // tiles.time.shape[1]
            pattern = tile if tiles.pattern is None else jnp.asarray(tiles.pattern)[tile]
            tangents = InputTangents(
                matrices=derivatives.jacobian,
                segment_index=self.segment_index,
                log_rates=log_rate_jacobian.swapaxes(0, 1),
                pattern=pattern,
                log_emission=log_emission,
                emission_basis=emission_basis,
                initial_weights=initial_tangents,
            )
            outer = differentiate_filter(point, tangents)
            if self.partner_design is None:
                inner_curvature = model.intensity.pull_back_hessian(derivatives.inner_curvature, tiles.design)
            else:  # the log intensities are not linear in θ, so they add curvature of their own
                inner_curvature = jnp.einsum(
                    "agp,abg,bgq->pq", log_rate_jacobian, derivatives.inner_curvature, log_rate_jacobian
                ) + jax.hessian(lambda values: jnp.sum(derivatives.gradient * compute_log_rates(values)))(
                    parameters
                )
            generators = build_generator(log_rates, model.transition_basis)
            return Evaluation(
                loglik=point.loglik,
                score=outer.score,
                expected_information=outer.score_products,
                observed_information=-outer.curvature
                - initial_curvature
                - emission_curvature
                - inner_curvature,
                series_range_ratio=tiles.compute_range_ratio(generators, series),
            )

        return evaluate
