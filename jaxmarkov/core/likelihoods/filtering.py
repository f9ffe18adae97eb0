"""The forward recursion on lanes of steps, and its first and second derivatives.

A step multiplies the filtered distribution by a matrix, then by the emission, and normalises. Its second
derivatives are products of first ones, so the Hessian needs one backward pass without tangents and one
forward pass with them. That is several times as fast as forward-over-reverse autodiff of `run_filter`.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.linalg.batch_last import prevent_fusion, sum_products
from jaxmarkov.core.linalg.dense import matmul


class ForwardInputs(NamedTuple):
    """The terms of the forward recursion."""

    matrices: Array  # [step, from-state, to-state, lane]
    emission_likelihood: Array  # [step, state, lane]
    initial_weights: Array  # [step, state, lane]
    is_sequence_start: Array  # [step, lane]
    log_scale: Array | None = None  # [step, lane]: the log of a constant factor on `emission_likelihood`


def run_filter(inputs: ForwardInputs) -> tuple[Array, Array]:
    """Return each step's log density given the earlier ones, and the predicted states [step, state, lane]."""

    def update(filtered: Array, step: ForwardInputs) -> tuple[Array, tuple[Array, Array]]:
        propagated = matmul(filtered[None], step.matrices)[0]
        predicted = jnp.where(step.is_sequence_start[None], step.initial_weights, propagated)
        joint = predicted * step.emission_likelihood
        density = joint.sum(axis=0)
        return joint * (1 / density)[None], (density, predicted)

    densities, predicted = lax.scan(update, jnp.zeros_like(inputs.emission_likelihood[0]), inputs)[1]
    log_densities = jnp.log(densities)
    return log_densities if inputs.log_scale is None else log_densities + inputs.log_scale, predicted


def _shift_steps(values: Array, is_sequence_start: Array) -> Array:
    """Return the previous step's `values` [..., step, state, lane], or zero at the start of a sequence."""
    is_start = jnp.broadcast_to(is_sequence_start[:, None], values.shape[-3:])
    return jnp.where(jnp.broadcast_to(is_start, values.shape), 0.0, jnp.roll(values, 1, axis=-3))


class FilterPass(NamedTuple):
    """The recursion at one point, with the gradients of the weighted log-likelihood. See `run_passes`."""

    inputs: ForwardInputs
    weight: Array  # [step, lane]
    loglik: Array
    inverse_density: Array  # [step, lane]
    predicted: Array  # [step, state, lane], as are the following
    filtered: Array
    filtered_gradient: Array  # through the later steps
    joint_gradient: Array  # in `predicted` x the emission

    @property
    def previous(self) -> Array:
        """The filtered distribution that each step's matrix multiplies."""
        return _shift_steps(self.filtered, self.inputs.is_sequence_start)

    @property
    def predicted_gradient(self) -> Array:
        """The gradient in `predicted`."""
        return self.joint_gradient * self.inputs.emission_likelihood

    @property
    def matrix_gradient(self) -> Array:
        """The gradient in `inputs.matrices`."""
        return self.previous[:, :, None] * self.predicted_gradient[:, None]

    @property
    def log_emission_gradient(self) -> Array:
        """The gradient in the log of `inputs.emission_likelihood`."""
        return self.predicted_gradient * self.predicted

    @property
    def initial_gradient(self) -> Array:
        """The gradient in `inputs.initial_weights`."""
        return self.predicted_gradient * self.inputs.is_sequence_start[:, None]


def run_passes(inputs: ForwardInputs, weight: Array) -> FilterPass:
    """Run the filter, then differentiate the sum of its terms times `weight` [step, lane] backwards."""
    terms, predicted = run_filter(inputs)
    joint = predicted * inputs.emission_likelihood
    inverse_density = 1 / joint.sum(axis=1)
    filtered = joint * inverse_density[:, None]

    def pull_back(
        gradient: Array, step: tuple[ForwardInputs, Array, Array, Array]
    ) -> tuple[Array, tuple[Array, Array]]:
        step_inputs, step_weight, step_inverse, step_filtered = step
        offset = step_weight - (gradient * step_filtered).sum(axis=0)
        joint_gradient = (gradient + offset[None]) * step_inverse[None]
        earlier = matmul(step_inputs.matrices, (joint_gradient * step_inputs.emission_likelihood)[:, None])[
            :, 0
        ]
        return jnp.where(step_inputs.is_sequence_start[None], 0.0, earlier), (gradient, joint_gradient)

    steps = inputs, weight, inverse_density, filtered
    filtered_gradient, joint_gradient = lax.scan(pull_back, jnp.zeros_like(joint[0]), steps, reverse=True)[1]
    return FilterPass(
        inputs=inputs,
        weight=weight,
        loglik=jnp.sum(weight * terms),
        inverse_density=inverse_density,
        predicted=predicted,
        filtered=filtered,
        filtered_gradient=filtered_gradient,
        joint_gradient=joint_gradient,
    )


class InputTangents(NamedTuple):
    """The derivatives of `ForwardInputs` in the parameters, as factors that each step multiplies out."""

    matrices: Array  # [segment, from-state, transition, to-state]: in the log rates
    segment_index: Array  # [step, lane]
    log_rates: Array  # [pattern, transition, parameter]
    pattern: Array  # [step, lane]
    # The log emission likelihood in local coefficients [step, coefficient, state, lane], and those in the
    # parameters [coefficient, parameter, state]. None if the emission has no parameter.
    log_emission: Array | None
    emission_basis: Array | None
    initial_weights: Array  # broadcastable to [parameter, step, state, lane]


class FilterDerivatives(NamedTuple):
    """The derivatives of the weighted log-likelihood in the parameters."""

    score: Array
    score_products: Array  # the weighted sum of the outer products of the steps' scores
    # The Hessian, without the second derivatives of the matrices, the log emission and the initial weights.
    curvature: Array


class _Step(NamedTuple):
    """What one step of `differentiate_filter` reads. Arrays without a comment are [state, lane]."""

    matrix: Array  # [from-state, to-state, lane]
    is_start: Array  # [lane]
    weight: Array  # [lane]
    previous: Array
    predicted: Array
    relative_emission: Array  # over the step's density
    filtered: Array
    predicted_gradient: Array
    filtered_gradient: Array
    segment_index: Array  # [lane]
    pattern: Array  # [lane]
    log_emission: Array | None  # [coefficient, state, lane]


def _differentiate_step(
    step: _Step, tangents: InputTangents, previous_tangents: Array, initial_tangents: Array
) -> tuple[Array, Array, Array]:
    """Return the tangents of `filtered`, the scores [parameter, lane] and C [parameter, parameter, lane].

    The step's curvature is C + Cᵀ, minus the weighted outer product of its scores.
    """
    is_start = step.is_start[None, None]
    matrices = prevent_fusion(lambda: jnp.moveaxis(tangents.matrices[step.segment_index], 0, -1))
    log_rates = tangents.log_rates[0, :, :, None, None]
    if len(tangents.log_rates) > 1:
        log_rates = prevent_fusion(lambda: jnp.moveaxis(tangents.log_rates[step.pattern], 0, -1)[:, :, None])
    # Through this matrix alone: the tangents of `predicted`, and of the previous `filtered_gradient`.
    sources, effects = prevent_fusion(
        lambda: (
            sum_products(matrices, step.previous[:, None, None], axis=0),
            sum_products(matrices.swapaxes(0, 1), step.predicted_gradient[None, None], axis=2),
        )
    )

    def convert_to_parameters() -> tuple[Array, Array]:
        predicted = sum_products(previous_tangents[:, :, None], step.matrix[None], axis=1)
        predicted += sum_products(sources[:, None], log_rates, axis=0)
        converted = sum_products(effects[:, None], log_rates, axis=0)
        return jnp.where(is_start, initial_tangents, predicted), jnp.where(is_start, 0.0, converted)

    predicted, matrix_effects = prevent_fusion(convert_to_parameters)
    emission_products: Array | float = 0.0
    if step.log_emission is not None and tangents.emission_basis is not None:
        local_tangents = step.log_emission[:, None]
        basis = tangents.emission_basis[..., None]
        log_emission = prevent_fusion(lambda: sum_products(local_tangents, basis, axis=0))

        def add_emission() -> tuple[Array, Array]:
            emission_term = log_emission * step.predicted[None]
            return predicted + emission_term, (predicted + emission_term / 2) * step.predicted_gradient[None]

        predicted, midpoint = prevent_fusion(add_emission)
        emission_products = sum_products(midpoint[:, None], log_emission[None], axis=2)
    emission = step.relative_emission[None]
    scores = prevent_fusion(lambda: sum_products(predicted, emission, axis=1))
    filtered = prevent_fusion(lambda: predicted * emission - scores[:, None] * step.filtered[None])
    later_scores = prevent_fusion(lambda: sum_products(filtered, step.filtered_gradient[None], axis=1))
    matrix_products = sum_products(previous_tangents[:, None], matrix_effects[None], axis=2)
    return filtered, scores, matrix_products + emission_products - scores[:, None] * later_scores[None]


def differentiate_filter(point: FilterPass, tangents: InputTangents) -> FilterDerivatives:
    """Propagate `tangents` through the recursion at `point`.

    Each step adds its terms to sums by lane, so the tangents of one step stay in cache.
    """
    parameter_count = len(tangents.initial_weights)
    step_count, state_count, lane_count = point.filtered.shape
    steps = _Step(
        matrix=point.inputs.matrices,
        is_start=point.inputs.is_sequence_start,
        weight=point.weight,
        previous=point.previous,
        predicted=point.predicted,
        relative_emission=point.inputs.emission_likelihood * point.inverse_density[:, None],
        filtered=point.filtered,
        predicted_gradient=point.predicted_gradient,
        filtered_gradient=point.filtered_gradient,
        segment_index=tangents.segment_index,
        pattern=tangents.pattern,
        log_emission=tangents.log_emission,
    )

    def push_forward(
        carry: tuple[Array, FilterDerivatives], item: tuple[_Step, Array]
    ) -> tuple[tuple[Array, FilterDerivatives], None]:
        previous_tangents, totals = carry
        step, initial_index = item
        initial = lax.dynamic_index_in_dim(tangents.initial_weights, initial_index, 1, keepdims=False)
        filtered, scores, products = _differentiate_step(step, tangents, previous_tangents, initial)
        weighted_scores = scores * step.weight[None]
        totals = FilterDerivatives(
            score=totals.score + weighted_scores,
            score_products=totals.score_products + scores[:, None] * weighted_scores[None],
            curvature=totals.curvature + products,
        )
        return (filtered, totals), None

    zeros = jnp.zeros((parameter_count, parameter_count, lane_count))
    totals = FilterDerivatives(score=zeros[0], score_products=zeros, curvature=zeros)
    start = jnp.zeros((parameter_count, state_count, lane_count)), totals
    initial_indices = jnp.minimum(jnp.arange(step_count), tangents.initial_weights.shape[1] - 1)
    totals = lax.scan(push_forward, start, (steps, initial_indices))[0][1]
    score, score_products, half = (values @ jnp.ones(lane_count) for values in totals)
    return FilterDerivatives(
        score=score, score_products=score_products, curvature=half + half.T - score_products
    )
