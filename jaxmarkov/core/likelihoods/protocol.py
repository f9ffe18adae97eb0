"""The protocol that packed data implement to be maximised."""

import functools
from collections.abc import Sequence
from typing import Protocol

from jax import Array

from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.optimize.newton import Evaluation, Evaluator
from jaxmarkov.core.precision import Values


class Likelihood(Protocol):
    """A pytree of packed data that computes its own log-likelihood under a model."""

    def build_evaluator(self, model: MultiStateModel, series: Series) -> Evaluator:
        """Return the function from θ to the log-likelihood, the score and both informations.

        Work that does not depend on θ is done here, outside the optimiser's loop.
        """

    def compute_row_logliks(self, parameters: Array, model: MultiStateModel, series: Series) -> Array:
        """Return the unweighted log-likelihood of each slot, in the shape of the data's weights."""


def add_evaluations(left: Evaluation, right: Evaluation) -> Evaluation:
    """Return the evaluation of two independent sets of rows, from NumPy or JAX arrays."""
    namespace = left.series_range_ratio.__array_namespace__()
    return Evaluation(
        loglik=left.loglik + right.loglik,
        score=left.score + right.score,
        expected_information=left.expected_information + right.expected_information,
        observed_information=left.observed_information + right.observed_information,
        series_range_ratio=namespace.maximum(left.series_range_ratio, right.series_range_ratio),
    )


def change_basis(evaluation: Evaluation, basis: Values) -> Evaluation:
    """Return `evaluation` with its derivatives taken along the columns of `basis`."""
    return evaluation._replace(
        score=evaluation.score @ basis,
        expected_information=basis.T @ evaluation.expected_information @ basis,
        observed_information=basis.T @ evaluation.observed_information @ basis,
    )


def sum_evaluators(evaluators: Sequence[Evaluator]) -> Evaluator:
    """Return the evaluator of the sum of independent log-likelihoods."""
    return lambda parameters: functools.reduce(
        add_evaluations, [evaluate(parameters) for evaluate in evaluators]
    )
