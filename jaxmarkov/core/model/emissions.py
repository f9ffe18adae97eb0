"""Emissions: the distribution of what a row records, given the true state."""

import dataclasses
import functools
import itertools
import uuid
from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.linalg.batch_last import sum_products
from jaxmarkov.core.model.densities import LOG_DENSITIES, LogDensity
from jaxmarkov.core.model.predictors import LinearPredictor
from jaxmarkov.core.precision import Values


class Observations(NamedTuple):
    """What the rows of packed histories record."""

    observed_mask: Values  # [step, state, lane]: the states that the row's code stands for
    is_misclassifiable: Values  # [step, lane]: the code may differ from the true state
    outcomes: Values | None = None  # [step, outcome, lane]: within the support, even where not recorded
    has_outcome: Values | None = None  # [step, outcome, lane]
    # By predictor: the design [step, column, lane] of the row itself. Its step and lane axes may have
    # length 1. A predictor without an entry has an intercept only.
    designs: dict[str, Values] | None = None

    def compute_outputs(self, coefficients: Mapping[str, Array], predictor: str) -> Array:
        """Return the outputs of `predictor`, broadcastable to [step, output, lane]."""
        design = (self.designs or {}).get(predictor)
        if design is None:
            return coefficients[predictor][:, :, None]
        return sum_products(coefficients[predictor][None, :, :, None], design[:, :, None], axis=1)

    def get_design(self, predictor: str) -> Values:
        """Return the design of `predictor`, broadcastable to [step, column, lane]."""
        return (self.designs or {}).get(predictor, jnp.ones((1, 1, 1)))


class ScaledLikelihood(NamedTuple):
    """P(row | true state) = `relative` x exp(`log_scale`). The scale prevents underflow of densities."""

    relative: Array  # [step, state, lane]
    log_scale: Array | None = None  # [step, lane]; None is zero


class EmissionFactor(NamedTuple):
    """The derivatives of the log of one factor of P(row | true state).

    They are in local coefficients, of which each state has its own: far fewer than there are parameters.
    """

    state_indices: tuple[int, ...]  # the states that the factor applies to
    basis: Array  # [coefficient, state, parameter]: the derivatives of the local coefficients in θ
    gradient: Array  # [step, coefficient, state, lane]
    # From weights [step, state, lane] to the weighted sum of the Hessians [coefficient, coefficient, state].
    sum_hessians: Callable[[Array], Array]


def _sum_rows(values: Array) -> Array:
    """Return the sum of `values` [step, ..., lane] over the steps and the lanes."""
    by_lane = jnp.ones(len(values)) @ values.reshape(len(values), -1)
    return by_lane.reshape(values.shape[1:]) @ jnp.ones(values.shape[-1])


class Emission(Protocol):
    """A pytree that computes P(row | true state) from the coefficients of the model's predictors."""

    def compute_likelihood(
        self, coefficients: Mapping[str, Array], observations: Observations
    ) -> ScaledLikelihood:
        """Return P(row | true state)."""

    def list_factors(
        self, predictors: Mapping[str, LinearPredictor], parameters: Array, observations: Observations
    ) -> list[EmissionFactor]:
        """Return the derivatives of the factors of P(row | true state) that depend on `parameters`."""

    def predict_codes(
        self, coefficients: Mapping[str, Array], observations: Observations, probabilities: Array
    ) -> Array:
        """Convert `probabilities` [step, lane, state] of true states to those of recorded states."""


class DirectObservation(NamedTuple):
    """Each row records the true state, or a set that contains it."""

    def compute_likelihood(
        self, coefficients: Mapping[str, Array], observations: Observations
    ) -> ScaledLikelihood:
        """Return 1 for the states that each row allows, and 0 for the others."""
        return ScaledLikelihood(observations.observed_mask.astype(float))

    def list_factors(
        self, predictors: Mapping[str, LinearPredictor], parameters: Array, observations: Observations
    ) -> list[EmissionFactor]:
        """Return no factor: the likelihood has no parameter."""
        return []

    def predict_codes(
        self, coefficients: Mapping[str, Array], observations: Observations, probabilities: Array
    ) -> Array:
        """Return `probabilities` unchanged."""
        return probabilities


class Misclassification(NamedTuple):
    """A row may record another state. The predictor "misclassification" holds the logits."""

    mask: Values  # [true state, recorded state]: the possible pairs, the diagonal included

    def _compute_matrices(self, coefficients: Mapping[str, Array], observations: Observations) -> Array:
        """Return P(recorded state | true state), broadcastable to [step, true, recorded, lane]."""
        logits = observations.compute_outputs(coefficients, "misclassification")
        logits = logits.reshape(len(logits), *self.mask.shape, -1)
        return jax.nn.softmax(logits, axis=2, where=self.mask[None, :, :, None])

    def compute_likelihood(
        self, coefficients: Mapping[str, Array], observations: Observations
    ) -> ScaledLikelihood:
        """Return P(row | true state)."""
        observed = observations.observed_mask.astype(float)
        matrices = self._compute_matrices(coefficients, observations)
        misclassified = sum_products(matrices, observed[:, None], axis=2)
        return ScaledLikelihood(jnp.where(observations.is_misclassifiable[:, None], misclassified, observed))

    def list_factors(
        self, predictors: Mapping[str, LinearPredictor], parameters: Array, observations: Observations
    ) -> list[EmissionFactor]:
        """Return one factor, whose local coefficients are [column, recorded state]."""
        predictor = predictors["misclassification"]
        state_count = len(self.mask)
        coefficients = {"misclassification": predictor.compute_coefficients(parameters)}
        design = observations.get_design("misclassification")
        observed = observations.observed_mask[:, :, None].astype(float)
        # As [step, recorded, true, lane]: the probabilities of the codes, before and after the row is read.
        prior = self._compute_matrices(coefficients, observations).swapaxes(1, 2)
        likelihood = sum_products(prior, observed, axis=1)[:, None]
        is_active = observations.is_misclassifiable[:, None, None] & (likelihood > 0)
        posterior = prior * observed * (1 / jnp.where(is_active, likelihood, 1.0))
        basis = predictor.basis.reshape(design.shape[1], state_count, state_count, -1).swapaxes(1, 2)
        basis = basis.reshape(design.shape[1] * state_count, state_count, -1)
        gradient = design[:, :, None, None] * jnp.where(is_active, posterior - prior, 0.0)[:, None]
        gradient = gradient.reshape(len(gradient), len(basis), state_count, -1)

        def sum_hessians(weights: Array) -> Array:
            """In the logits, that is diag(d) - (d sᵀ + s dᵀ) / 2 with d, s = `posterior` ∓ `prior`."""
            is_same_code = jnp.tile(jnp.eye(state_count), (design.shape[1], 1))[:, None, :, None, None]

            def add_step(total: Array, step: tuple[Array, Array, Array]) -> tuple[Array, None]:
                step_gradient, scale, sums = step
                terms = (
                    step_gradient[:, None, None] * scale[None, :, None] * (is_same_code - sums[None, None])
                )
                return total + terms, None

            steps = gradient, design[:, :, None] * weights[:, None], posterior + prior
            zeros = jnp.zeros((len(basis), design.shape[1], *posterior.shape[1:]))
            half = lax.scan(add_step, zeros, steps)[0] @ jnp.full(weights.shape[-1], 0.5)
            half = half.reshape(len(basis), len(basis), state_count)
            return half + half.swapaxes(0, 1)

        factor = EmissionFactor(
            state_indices=tuple(range(state_count)),
            basis=basis,
            gradient=gradient,
            sum_hessians=sum_hessians,
        )
        return [factor]

    def predict_codes(
        self, coefficients: Mapping[str, Array], observations: Observations, probabilities: Array
    ) -> Array:
        """Apply the misclassification matrix at the rows that are subject to it."""
        matrices = self._compute_matrices(coefficients, observations).transpose(0, 3, 1, 2)
        misclassified = (probabilities[..., None] * matrices).sum(axis=2)
        return jnp.where(observations.is_misclassifiable[..., None], misclassified, probabilities)


def _build_partial_derivative(
    function: Callable[[list[Array]], Array], index: int
) -> Callable[[list[Array]], Array]:
    """Return the derivative of an elementwise `function` in its argument `index`."""

    def compute_derivative(arguments: list[Array]) -> Array:
        derivative: Array = jax.jvp(
            lambda value: function([*arguments[:index], value, *arguments[index + 1 :]]),
            (arguments[index],),
            (jnp.ones_like(arguments[index]),),
        )[1]
        return derivative

    return compute_derivative


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, repr=False)
class OutcomeDensity:
    """The density of one outcome in the states that share a family. It is static under `jit`."""

    log_density: LogDensity
    outcome_index: int
    state_indices: tuple[int, ...]
    location_predictor: str  # with an output for each of `state_indices`
    shape_predictor: str | None  # with outputs [parameter, state], flattened; None if there is no parameter

    def __repr__(self) -> str:
        """Return text for the compile cache's key. A user's function may change, so its text never recurs."""
        is_builtin = self.log_density in LOG_DENSITIES.values()
        name = self.log_density.__name__ if is_builtin else uuid.uuid4().hex
        predictors = self.location_predictor, self.shape_predictor
        return f"OutcomeDensity({name}, {self.outcome_index}, {self.state_indices}, {predictors})"

    def _list_arguments(self, coefficients: Mapping[str, Array], observations: Observations) -> list[Array]:
        """Return the location and the other parameters, broadcastable to [step, state, lane]."""
        arguments = [observations.compute_outputs(coefficients, self.location_predictor)]
        if self.shape_predictor is not None:
            arguments += list(coefficients[self.shape_predictor].reshape(-1, 1, len(self.state_indices), 1))
        return arguments

    def _evaluate(self, observations: Observations, arguments: list[Array]) -> Array:
        assert observations.outcomes is not None and observations.has_outcome is not None
        values = self.log_density(observations.outcomes[:, self.outcome_index, None], *arguments)
        return jnp.where(observations.has_outcome[:, self.outcome_index, None], values, 0.0)

    def compute_log_densities(self, coefficients: Mapping[str, Array], observations: Observations) -> Array:
        """Return the log densities [step, state of `state_indices`, lane]; 0 where there is no outcome."""
        return self._evaluate(observations, self._list_arguments(coefficients, observations))

    def differentiate(
        self, predictors: Mapping[str, LinearPredictor], parameters: Array, observations: Observations
    ) -> EmissionFactor:
        """Return the factor whose local coefficients are those of the location, then the other parameters."""
        names = list(filter(None, (self.location_predictor, self.shape_predictor)))
        coefficients = {name: predictors[name].compute_coefficients(parameters) for name in names}
        arguments = self._list_arguments(coefficients, observations)
        evaluate = functools.partial(self._evaluate, observations)
        partials = [_build_partial_derivative(evaluate, index) for index in range(len(arguments))]
        design = observations.get_design(self.location_predictor)

        def sum_hessians(weights: Array) -> Array:
            blocks = {}
            scales = [design[:, :, None]] + [jnp.ones((1, 1, 1, 1))] * (len(arguments) - 1)
            for row, column in itertools.combinations_with_replacement(range(len(arguments)), 2):
                weighted = weights * _build_partial_derivative(partials[row], column)(arguments)
                blocks[row, column] = _sum_rows(
                    scales[row][:, :, None] * scales[column][:, None] * weighted[:, None, None]
                )
                blocks[column, row] = blocks[row, column].swapaxes(0, 1)
            indices = range(len(arguments))
            return jnp.concatenate(
                [jnp.hstack([blocks[row, column] for column in indices]) for row in indices]
            )

        gradients = [partial(arguments)[:, None] for partial in partials]
        shape = -1, len(self.state_indices), len(parameters)
        return EmissionFactor(
            state_indices=self.state_indices,
            basis=jnp.concatenate([predictors[name].basis.reshape(shape) for name in names]),
            gradient=jnp.concatenate([gradients[0] * design[:, :, None], *gradients[1:]], axis=1),
            sum_hessians=sum_hessians,
        )


class Outcomes(NamedTuple):
    """A row records a code and outcomes, which are independent given the true state."""

    codes: Emission  # of the state column
    densities: tuple[OutcomeDensity, ...]

    def compute_likelihood(
        self, coefficients: Mapping[str, Array], observations: Observations
    ) -> ScaledLikelihood:
        """Return P(code | true state) times the outcomes' densities, relative to the largest density."""
        code_likelihood = self.codes.compute_likelihood(coefficients, observations).relative
        by_state = [jnp.zeros_like(code_likelihood[:, 0])] * code_likelihood.shape[1]
        for density in self.densities:
            values = density.compute_log_densities(coefficients, observations)
            for output, state in enumerate(density.state_indices):
                by_state[state] = by_state[state] + values[:, output]
        log_densities = jnp.where(code_likelihood > 0, jnp.stack(by_state, axis=1), -jnp.inf)
        log_scale = lax.stop_gradient(log_densities).max(axis=1)
        relative = code_likelihood * jnp.exp(log_densities - log_scale[:, None])
        return ScaledLikelihood(relative=relative, log_scale=log_scale)

    def list_factors(
        self, predictors: Mapping[str, LinearPredictor], parameters: Array, observations: Observations
    ) -> list[EmissionFactor]:
        """Return the factors of the state column, and one for each density."""
        return [
            *self.codes.list_factors(predictors, parameters, observations),
            *(density.differentiate(predictors, parameters, observations) for density in self.densities),
        ]

    def predict_codes(
        self, coefficients: Mapping[str, Array], observations: Observations, probabilities: Array
    ) -> Array:
        """Convert `probabilities` as the emission of the state column does."""
        return self.codes.predict_codes(coefficients, observations, probabilities)
