"""Linear predictors: the affine map from the free parameters θ to one group of coefficients."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxmarkov.core.model.hazards import BaselineHazards
from jaxmarkov.core.precision import Values


class LinearPredictor(NamedTuple):
    """Coefficients [design column, output] = `offset` + `basis` @ θ.

    `basis` holds the constraints and the whitening. The outputs are, for example, the log
    intensities of the transitions. A `baseline` adds a term to them that is not linear in θ, from further
    rows of the design. The `pull_back` methods omit that term.
    """

    offset: Values  # [column, output]
    basis: Values  # [column, output, parameter]
    baseline: BaselineHazards | None = None

    def compute_coefficients(self, parameters: Array) -> Array:
        """Return the coefficients [column, output] at θ."""
        return self.offset + self.basis @ parameters

    def compute_outputs(self, parameters: Array, design: Array) -> Array:
        """Return the outputs [output, pattern] for a `design` [column, pattern]."""
        coefficients = self.compute_coefficients(parameters)
        if self.baseline is None:
            return coefficients.T @ design
        shapes = self.baseline.compute_shapes(parameters)
        log_factors: Array = self.baseline.compute_node_log_factors(shapes, design[len(coefficients) :])
        return coefficients.T @ design[: len(coefficients)] + log_factors

    def pull_back_gradient(self, gradient: Array, design: Array) -> Array:
        """Convert a `gradient` [output, pattern] in the outputs to a gradient in θ."""
        return (design @ gradient.T).ravel() @ self.basis.reshape(self.offset.size, -1)

    def pull_back_gradients(self, gradient: Array, design: Array) -> Array:
        """Return each pattern's term of `pull_back_gradient`, as [pattern, parameter]."""
        return jnp.einsum("cg,ag,cap->gp", design, gradient, self.basis)

    def pull_back_hessian(self, hessian: Array, design: Array) -> Array:
        """Convert second derivatives [output, output, pattern] in the outputs to a matrix in θ."""
        column_count, output_count = self.offset.shape
        column_pairs = (design[:, None] * design[None]).reshape(column_count**2, -1)
        summed = column_pairs @ hessian.reshape(output_count**2, -1).T
        summed = summed.reshape(column_count, column_count, output_count, output_count).swapaxes(1, 2)
        basis = self.basis.reshape(self.offset.size, -1)
        return basis.T @ summed.reshape(len(basis), -1) @ basis

    def reparameterize(self, shift: Values, jacobian: Values) -> LinearPredictor:
        """Return the predictor in new parameters φ, where θ = `shift` + `jacobian` @ φ."""
        return LinearPredictor(
            offset=self.offset + self.basis @ shift,
            basis=self.basis @ jacobian,
            baseline=None if self.baseline is None else self.baseline.reparameterize(shift, jacobian),
        )
