"""The covariance at a maximum, and the parameters that the data do not determine."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.estimation import outliers, penalties
from jaxmarkov.continuous.estimation.kernels import compute_row_scores, diagnose_maximum
from jaxmarkov.continuous.estimation.multistart import MAX_RESOLVED_RATE_TIME
from jaxmarkov.continuous.estimation.objective import BlockedObjective
from jaxmarkov.continuous.estimation.rate_objectives import compute_typical_log_factors
from jaxmarkov.continuous.model.bound_model import BoundModel, get_weight_scale
from jaxmarkov.continuous.model.families import REAL, get_support
from jaxmarkov.continuous.model.transform import ParameterTransform
from jaxmarkov.core.optimize.newton import Evaluation, OptimizerState
from jaxmarkov.core.status import Status
from jaxmarkov.data import format_option
from jaxmarkov.data.subject_columns import encode_clusters
from jaxmarkov.errors import InputError, format_list

# A value whose relative loading on the null directions exceeds this is not determined.
LOADING_THRESHOLD = 1e-3
# A rate is effectively zero if it gives fewer events than this in the total follow-up.
_MIN_EXPECTED_EVENTS = 1e-2
_MAX_LOGIT = 7.0  # odds of about 1,000
_MIN_FRAILTY_LOG_SD = -3.0  # a standard deviation of 0.05


class Solution(NamedTuple):
    """A maximum in the user's coefficients, with its uncertainty."""

    coefficients: np.ndarray
    covariance_factor: np.ndarray  # [coefficient, direction]: F, where the covariance is F Fᵀ
    null_directions: np.ndarray  # [coefficient, direction]: the likelihood is constant along these
    boundary: tuple[str, ...]
    unidentified: tuple[str, ...]
    loglik: float
    status: str
    steps: int


def get_cluster_indices(bound: BoundModel) -> np.ndarray:
    """Return the index of each row's cluster, which is its subject unless the user names a column."""
    if bound.spec.cluster is None and bound.spec.frailty_column is not None:
        return encode_clusters(bound.histories, bound.spec.frailty_column)
    if bound.spec.cluster is None:
        return np.cumsum(np.diff(bound.records.subject, prepend=bound.records.subject[0]) != 0)
    return encode_clusters(bound.histories, bound.spec.cluster)


def uses_sandwich_covariance(bound: BoundModel) -> bool:
    """Return whether the covariance is the sandwich: with `robust`, `cluster` or sampling weights."""
    return bound.spec.robust or bound.weight_type == "sampling"


def get_information_scale(bound: BoundModel) -> float:
    """Return the factor on thresholds for the information, the exposure and the log-likelihood."""
    if bound.weight_type == "sampling":
        return get_weight_scale(bound)
    return min(1.0, float(bound.records.weight.mean()))


def has_replicated_clusters(bound: BoundModel) -> bool:
    """Return whether a weight w stands for w independent clusters, not for one cluster with weight w."""
    return (
        bound.weight_type == "frequency" and bound.spec.cluster is None and bound.spec.frailty_column is None
    )


def count_clusters(bound: BoundModel) -> int:
    """Return the number of independent clusters, which frequency weights may replicate."""
    cluster = get_cluster_indices(bound)
    if not has_replicated_clusters(bound):
        return int(cluster.max()) + 1
    return round(bound.records.weight[np.diff(cluster, prepend=-1) != 0].sum())


def _compute_cluster_scores(
    bound: BoundModel, objective: BlockedObjective, parameters: np.ndarray
) -> np.ndarray:
    cluster = get_cluster_indices(bound)
    weight = bound.records.weight
    factor = np.sqrt(weight) if has_replicated_clusters(bound) else weight
    totals = np.zeros((cluster.max() + 1, len(parameters)))
    for rows, scores in objective.iterate_row_values(parameters, compute_row_scores):
        np.add.at(totals, cluster[rows], scores * factor[rows, None])
    return totals


def apply_sandwich(
    bound: BoundModel, objective: BlockedObjective, parameters: np.ndarray, covariance_factor: np.ndarray
) -> np.ndarray:
    """Return a square root of the covariance of θ, given one of the inverse information at `parameters`."""
    if not uses_sandwich_covariance(bound):
        return covariance_factor
    scores = _compute_cluster_scores(bound, objective, parameters)
    scores = penalties.append_prior_scores(bound, scores) @ covariance_factor
    eigenvalues, eigenvectors = np.linalg.eigh(scores.T @ scores)
    return covariance_factor @ eigenvectors * np.sqrt(eigenvalues.clip(0))


def invert_information(
    bound: BoundModel, evaluation: Evaluation, transform: ParameterTransform
) -> tuple[np.ndarray, np.ndarray]:
    """Return a square root of the inverse information and the flat directions, each as [θ, direction].

    Flatness is judged in the units of `transform`.
    """
    # Ocaña-Riola takes the partition's standard errors from the expected information.
    information = (
        evaluation.expected_information
        if bound.spec.method == "partition"
        else evaluation.observed_information
    )
    jacobian = np.eye(len(information))
    if transform is not bound.transform:
        jacobian = outliers.compute_jacobian(bound, transform)
        information = jacobian.T @ information @ jacobian
    diagnosis = diagnose_maximum(information, evaluation.score @ jacobian, get_information_scale(bound))
    null_directions = diagnosis.directions[:, diagnosis.is_flat]
    factor = diagnosis.covariance_factor[:, ~diagnosis.is_flat]
    if null_directions.size:  # an orthonormal basis, and the pseudo-inverse among the generalised inverses
        null_directions = np.linalg.qr(null_directions)[0]
        factor = factor - null_directions @ (null_directions.T @ factor)
    return jacobian @ factor, jacobian @ null_directions


def _find_extreme_log_rates(bound: BoundModel, log_rates: np.ndarray) -> np.ndarray:
    exposure = bound.records.weight[bound.segments.row] @ bound.segments.time / get_information_scale(bound)
    is_zero = log_rates + np.log(exposure) < np.log(_MIN_EXPECTED_EVENTS)
    return is_zero | (log_rates + np.log(bound.mean_interval) > np.log(MAX_RESOLVED_RATE_TIME))


def _find_extreme_outputs(bound: BoundModel, predictor: str, outputs: np.ndarray) -> np.ndarray:
    """Mask the `outputs` [pattern, output] of `predictor` that are at an end of their range."""
    if predictor == "intensity":
        return _find_extreme_log_rates(bound, outputs)
    if predictor == "frailty":
        return outputs < _MIN_FRAILTY_LOG_SD
    if predictor == "hazard":
        assert bound.transform.shape_whitening is not None
        outputs = outputs * bound.transform.shape_whitening.scales
    for group in bound.outcome_groups:
        if predictor == group.location_predictor and get_support(group.family) is REAL:
            return np.zeros(outputs.shape, bool)  # on the outcome's own scale
    return np.abs(outputs) > _MAX_LOGIT


def _find_boundary_coefficients(
    bound: BoundModel, coefficients: np.ndarray, patterns: Mapping[str, np.ndarray]
) -> np.ndarray:
    """Mask the coefficients of outputs that are at an end of their range.

    `patterns` restricts the design of the predictors that it names.
    """
    masks = []
    by_predictor = bound.parameter_index.split_coefficients(coefficients)
    for name, values in by_predictor.items():
        outputs = bound.get_design(name)[:, patterns.get(name, slice(None))].T @ values
        if name == "intensity" and bound.hazards is not None:
            is_extreme = _find_extreme_log_rates(
                bound, outputs + compute_typical_log_factors(bound, coefficients)
            )
            # The intercept diverges with an extreme shape.
            is_extreme |= (
                _find_extreme_outputs(bound, "hazard", by_predictor["hazard"]) @ bound.hazards.to_latent > 0
            )
        else:
            is_extreme = _find_extreme_outputs(bound, name, outputs)
        # The effects on an output that is extreme for all patterns are unidentified instead.
        is_boundary_effect = is_extreme.any(axis=0) & ~is_extreme.all(axis=0)
        masks += [is_extreme.any(axis=0), np.tile(is_boundary_effect, len(values) - 1)]
    return np.concatenate(masks)


def compute_solution(bound: BoundModel, objective: BlockedObjective, state: OptimizerState) -> Solution:
    """Return the solution at the optimiser's final `state`."""
    if bound.spec.method != "mle" and bound.weight_type == "sampling":
        raise InputError(
            f"Sampling weights need the sandwich covariance, and so {format_option('method', 'mle')}. "
            f"If each weight counts identical subjects, set {format_option('weight_type', 'frequency')}."
        )
    transform = bound.transform
    parameter_index = bound.parameter_index
    inliers = outliers.select_inliers(bound, transform.compute_coefficients(state.parameters))
    if inliers.transform is not transform and state.status != Status.OK:
        state = outliers.resume_maximization(bound, objective, state, inliers.transform)
    covariance_factor, null_directions = invert_information(bound, state.evaluation, inliers.transform)
    covariance_factor = apply_sandwich(bound, objective, state.parameters, covariance_factor)
    coefficients = transform.compute_coefficients(state.parameters)
    directions = transform.jacobian @ null_directions
    indices = parameter_index.coefficient_indices
    is_boundary = is_flat = np.zeros(len(indices), bool)
    if null_directions.size:
        units = np.linalg.norm(inliers.transform.jacobian, axis=1)
        is_flat = (np.linalg.norm(directions, axis=1) > LOADING_THRESHOLD * units)[indices]
        is_boundary = is_flat & _find_boundary_coefficients(bound, coefficients, inliers.patterns)[indices]
    return Solution(
        coefficients=coefficients,
        covariance_factor=transform.jacobian @ covariance_factor,
        null_directions=directions,
        boundary=tuple(parameter_index.names[index] for index in np.flatnonzero(is_boundary)),
        unidentified=tuple(parameter_index.names[index] for index in np.flatnonzero(is_flat & ~is_boundary)),
        loglik=float(state.evaluation.loglik) + penalties.compute_penalty(bound, coefficients),
        status=Status(int(state.status)).name.lower(),
        steps=int(state.steps),
    )


def build_warnings(bound: BoundModel, solution: Solution) -> list[str]:
    """Return notices about non-convergence, undetermined parameters, few clusters and outliers."""
    notices = []
    if solution.status != "ok":
        notices.append(
            f"The optimiser ended without a verified maximum ({solution.status.replace('_', ' ')}), so do "
            "not rely on these estimates. Try fewer transitions or covariates, or other `start_values`."
        )
    if solution.boundary:
        notices.append(
            f"On the boundary: {format_list(solution.boundary, 20)}. The data fit best with a rate or "
            "probability of zero (or an infinite rate), for some subjects or all. Their values are only "
            "where the optimiser stopped, and have no standard error. Default intervals allow for "
            "them, by profile likelihood. Other standard errors treat them as known, so use the intervals."
        )
    if "log_sd frailty" in solution.boundary:
        notices.append(
            "The frailty's standard deviation is estimated as zero, so the model without `frailty` fits "
            "equally well."
        )
    if solution.unidentified:
        notices.append(
            f"Not identified: {format_list(solution.unidentified, 20)}. Other values fit the data "
            "equally well. Drop them, or constrain them with `equal` or `fixed`. "
            "The other standard errors are valid."
        )
    min_count = max(20, solution.covariance_factor.shape[1])
    if uses_sandwich_covariance(bound) and (count := count_clusters(bound)) < min_count:
        notices.append(f"Robust standard errors from only {count} clusters are likely to be too small.")
    return [*notices, *outliers.describe_outliers(bound)]
