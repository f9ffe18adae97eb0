"""The cumulative hazards of exactly timed histories, which are the expected numbers of their transitions."""

import numpy as np

from jaxmarkov.continuous.estimation.frailty import compute_frailty_posterior
from jaxmarkov.continuous.estimation.rate_packing import compute_segment_clock
from jaxmarkov.continuous.model.bound_model import BoundModel
from jaxmarkov.core.model.hazards import compute_cumulative_hazard


def estimate_frailties(bound: BoundModel, coefficients: np.ndarray) -> np.ndarray | None:
    """Return log E(exp(b) | data) by cluster, at which a cumulative hazard has its posterior mean."""
    if bound.frailty is None:
        return None
    posterior = compute_frailty_posterior(bound, coefficients)
    return np.log((posterior.weights * np.exp(posterior.nodes)).sum(axis=1))


def integrate_rates(bound: BoundModel, coefficients: np.ndarray, frailties: np.ndarray | None) -> np.ndarray:
    """Return the integral of each rate over each segment as [segment, latent transition]."""
    segments = bound.segments
    log_rates = bound.compute_log_rates(coefficients)[segments.pattern]
    if bound.frailty is not None and frailties is not None:
        cluster = bound.frailty.subject_clusters[bound.records.subject[segments.row]]
        log_rates += frailties[cluster, None] * bound.frailty.transition_mask
    if bound.hazards is None:
        return np.exp(log_rates) * segments.time[:, None]
    start, end = compute_segment_clock(bound, segments)[..., None]
    shapes = bound.get_shapes(coefficients)
    return compute_cumulative_hazard(bound.hazards.is_latent_weibull, shapes, start, end, log_rates)


def compute_state_residuals(
    bound: BoundModel, coefficients: np.ndarray, frailties: np.ndarray | None
) -> np.ndarray:
    """Return the expected minus the observed net entries [state, row], in the interval that ends at a row."""
    records = bound.records
    rows = bound.segments.row
    basis = bound.space.transition_basis
    states = bound.space.code_to_state_mask[records.code] * 1.0
    counts = integrate_rates(bound, coefficients, frailties) * (states[rows - 1] @ basis.sum(axis=2).T)
    residuals = -np.diff(states, axis=0, prepend=0.0) * ~records.first[:, None]
    np.add.at(residuals, rows, counts @ (basis.sum(axis=1) - basis.sum(axis=2)))
    return residuals.T
