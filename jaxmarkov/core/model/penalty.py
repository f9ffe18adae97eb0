"""A quadratic penalty on the log-likelihood: normal priors, and the roughness of splines."""

from typing import NamedTuple

from jaxmarkov.core.optimize.newton import Evaluation, Evaluator
from jaxmarkov.core.precision import Values


class Penalty(NamedTuple):
    """Half the sum of squares of the residuals `offset` + `basis` @ θ. The arrays may be NumPy or JAX."""

    offset: Values  # [term]
    basis: Values  # [term, parameter]

    def compute_value(self, parameters: Values) -> Values:
        """Return the penalty at θ."""
        residuals = self.offset + self.basis @ parameters
        return residuals @ residuals / 2

    def reparameterize(self, shift: Values, jacobian: Values) -> Penalty:
        """Return the penalty in new parameters φ, where θ = `shift` + `jacobian` @ φ."""
        return Penalty(offset=self.offset + self.basis @ shift, basis=self.basis @ jacobian)


def subtract_penalty(evaluation: Evaluation, penalty: Penalty | None, parameters: Values) -> Evaluation:
    """Return the penalised `evaluation` at θ. Apply it once, to the sum over all data."""
    if penalty is None:
        return evaluation
    precision = penalty.basis.T @ penalty.basis
    return evaluation._replace(
        loglik=evaluation.loglik - penalty.compute_value(parameters),
        score=evaluation.score - (penalty.offset + penalty.basis @ parameters) @ penalty.basis,
        expected_information=evaluation.expected_information + precision,
        observed_information=evaluation.observed_information + precision,
    )


def penalize_evaluator(evaluate: Evaluator, penalty: Penalty | None) -> Evaluator:
    """Return `evaluate` followed by `subtract_penalty`."""
    return lambda parameters: subtract_penalty(evaluate(parameters), penalty, parameters)
