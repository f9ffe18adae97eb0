"""Design effects: the sandwich variance relative to the inverse information, along a set of directions."""

import numpy as np

from jaxmarkov.continuous.estimation import identifiability, multistart
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.estimation.kernels import compute_row_scores
from jaxmarkov.continuous.model.binding import BoundModel


def _compute_row_scores(bound: BoundModel, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    """Return the unweighted scores [row, parameter] of θ, and the observed information."""
    objective = multistart.build_objective(bound)
    parameters = bound.transform.project_coefficients(solution.coefficients)
    scores = np.zeros((len(bound.records.time), len(parameters)))
    for rows, values in objective.iterate_row_values(parameters, compute_row_scores):
        np.add.at(scores, rows, values)
    return scores, objective.maximize(parameters).evaluation.observed_information


def _compute_regular_basis(bound: BoundModel, solution: Solution) -> np.ndarray:
    """Return an orthonormal basis [parameter, direction] of the θ that the data determine."""
    null_directions = np.linalg.lstsq(bound.transform.jacobian, solution.null_directions)[0]
    return np.linalg.svd(null_directions)[0][:, solution.null_directions.shape[1] :]


def compute_design_effects(
    bound: BoundModel, solution: Solution, nested: tuple[BoundModel, Solution] | None = None
) -> np.ndarray:
    """Return the eigenvalues of the sandwich covariance times the information.

    With a `nested` fit to the same rows, they are for the directions that it constrains: the weights of
    the chi-squared variables whose sum is the likelihood-ratio statistic (Rao and Scott, 1984).
    """
    weight = bound.records.weight[:, None]
    scores, information = _compute_row_scores(bound, solution)
    basis = _compute_regular_basis(bound, solution)
    values, vectors = np.linalg.eigh(basis.T @ information @ basis)
    is_positive = values > 0
    scores = scores @ basis @ (vectors[:, is_positive] / np.sqrt(values[is_positive]))
    if nested is not None:
        # The nested model's scores are linear combinations of these, whatever its parameters are named.
        nested_scores = _compute_row_scores(*nested)[0] @ _compute_regular_basis(*nested)
        embedding = np.linalg.lstsq(scores * np.sqrt(weight), nested_scores * np.sqrt(weight))[0]
        scores = scores @ np.linalg.svd(embedding)[0][:, embedding.shape[1] :]
    cluster = identifiability.get_cluster_indices(bound)
    totals = np.zeros((cluster.max() + 1, scores.shape[1]))
    np.add.at(
        totals,
        cluster,
        scores * (np.sqrt(weight) if identifiability.has_replicated_clusters(bound) else weight),
    )
    return np.linalg.eigvalsh(totals.T @ totals).clip(0)
