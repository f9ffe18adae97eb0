"""The priors of a bound model as a `Penalty` on its log-likelihood."""

import numpy as np

from jaxmarkov.continuous.model.bound_model import BoundModel, get_weight_scale
from jaxmarkov.core.model.penalty import Penalty


def build_penalty(bound: BoundModel) -> Penalty | None:
    """Return the penalty in θ, or None. It scales with sampling weights, so their unit is arbitrary."""
    priors = bound.priors
    if not priors.names:
        return None
    factor = np.sqrt(get_weight_scale(bound))
    return Penalty(
        offset=factor * priors.standardize(bound.transform.origin),
        basis=factor * bound.transform.jacobian[priors.coefficient_indices] / priors.sd[:, None],
    )


def compute_penalty(bound: BoundModel, coefficients: np.ndarray) -> float:
    """Return the log-likelihood minus the objective that was maximised, at `coefficients`."""
    residuals = bound.priors.standardize(coefficients)
    return get_weight_scale(bound) * float(residuals @ residuals) / 2


def compute_log_prior(bound: BoundModel, coefficients: np.ndarray) -> float:
    """Return the log of the joint prior density, on the scale of the weighted log-likelihood."""
    return get_weight_scale(bound) * bound.priors.log_normalizer - compute_penalty(bound, coefficients)


def append_prior_scores(bound: BoundModel, scores: np.ndarray) -> np.ndarray:
    """Append a row for each prior to the clusters' `scores` [cluster, θ], for the sandwich covariance.

    Without these rows, a parameter that its prior alone determines would have variance zero.
    """
    penalty = build_penalty(bound)
    if penalty is None:
        return scores
    return np.vstack([scores, np.sqrt(get_weight_scale(bound)) * penalty.basis])
