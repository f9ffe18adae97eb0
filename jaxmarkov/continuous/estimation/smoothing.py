"""Smoothing parameters by the Laplace marginal likelihood, and effective degrees of freedom.

The update is the generalised Fellner-Schall method (Wood and Fasiolo, 2017, Biometrics 73:1071).
"""

import dataclasses

import numpy as np
import pandas as pd

from jaxmarkov.continuous.estimation import multistart, penalties
from jaxmarkov.continuous.estimation.objective import BlockedObjective
from jaxmarkov.continuous.model.bound_model import BoundModel, get_weight_scale
from jaxmarkov.core.optimize.covariance import MIN_INFORMATION
from jaxmarkov.core.optimize.newton import OptimizerState
from jaxmarkov.core.status import Status

# At these limits a term is in effect unpenalised, or linear.
_SMOOTHING_RANGE = 1e-7, 1e5
# One refit follows a change of a smoothing parameter by at most this factor, once it affects the fit.
_MAX_DECREASE = 100.0
# Selection ends when no term's effective degrees of freedom change by more than this.
_DF_TOLERANCE = 0.01
_MAX_REFITS = 30
_MAX_UPDATES = 200


class _QuadraticModel:
    """The second-order expansion of the log-likelihood at a penalised maximum, under any prior precisions."""

    def __init__(self, bound: BoundModel, state: OptimizerState) -> None:
        priors = bound.priors
        self.precisions = priors.sd**-2.0
        self._loadings = bound.transform.jacobian[priors.coefficient_indices]
        self._deviations = priors.sd * priors.standardize(
            bound.transform.compute_coefficients(state.parameters)
        )
        penalized = np.asarray(state.evaluation.observed_information) / get_weight_scale(bound)
        eigenvalues, eigenvectors = np.linalg.eigh(penalized - self._weigh_loadings(self.precisions))
        # Away from its own maximum, a log-likelihood need not be concave.
        self._information = eigenvectors * eigenvalues.clip(1e-4 * MIN_INFORMATION) @ eigenvectors.T

    def _weigh_loadings(self, precisions: np.ndarray) -> np.ndarray:
        return self._loadings.T * precisions @ self._loadings

    def solve(self, precisions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return, by prior, the mode minus the prior mean, and the degrees of freedom that remain."""
        information = self._information + self._weigh_loadings(precisions)
        covariance = self._loadings @ np.linalg.solve(information, self._loadings.T)
        shift = covariance @ ((self.precisions - precisions) * self._deviations)
        return self._deviations + shift, (1 - precisions * covariance.diagonal()).clip(0, 1)


def _update_precisions(quadratic: _QuadraticModel, masks: list[np.ndarray]) -> np.ndarray:
    """Iterate λ = degrees of freedom / roughness for the term of each of `masks`."""
    precisions = quadratic.precisions.copy()
    minimum = np.maximum(precisions / _MAX_DECREASE, _SMOOTHING_RANGE[0])
    for _ in range(_MAX_UPDATES):
        previous = precisions.copy()
        deviations, df = quadratic.solve(precisions)
        for mask in masks:
            update = df[mask].sum() / max(deviations[mask] @ deviations[mask], 1e-100)
            precisions[mask] = np.clip(update, minimum[mask], _SMOOTHING_RANGE[1])
        if np.allclose(precisions, previous, rtol=1e-4, atol=0):
            break
    return precisions


def maximize_with_smoothing(bound: BoundModel) -> tuple[BoundModel, BlockedObjective, OptimizerState]:
    """Return `multistart.maximize_likelihood`, with the selected values added to `spec.smoothing`."""
    bound, objective, state = multistart.maximize_likelihood(bound)
    masks = {
        term: mask for term, mask in bound.priors.smooth_masks.items() if term not in bound.spec.smoothing
    }
    if not masks:
        return bound, objective, state
    for iteration in range(_MAX_REFITS):
        if state.status != Status.OK:
            break
        quadratic = _QuadraticModel(bound, state)
        precisions = _update_precisions(quadratic, list(masks.values()))
        df_change = quadratic.solve(precisions)[1] - quadratic.solve(quadratic.precisions)[1]
        if iteration and max(abs(df_change[mask].sum()) for mask in masks.values()) < _DF_TOLERANCE:
            break
        if iteration >= _MAX_REFITS // 5:  # a shorter step ends a cycle
            precisions = np.sqrt(precisions * quadratic.precisions)
        selected = {term: float(precisions[mask][0]) for term, mask in masks.items()}
        spec = dataclasses.replace(bound.spec, smoothing=bound.spec.smoothing | selected)
        bound = dataclasses.replace(bound, spec=spec)
        model = objective.model._replace(penalty=penalties.build_penalty(bound))
        refit = objective.maximize(state.parameters, model=model)
        state = refit._replace(steps=state.steps + refit.steps)
    else:
        state = state._replace(status=np.int32(Status.STEP_LIMIT))
    return bound, multistart.build_objective(bound), state


def compute_prior_df(bound: BoundModel, coefficients: np.ndarray) -> np.ndarray:
    """Return the effective degrees of freedom [prior], from 0 to 1, of each parameter that has a prior."""
    if not bound.priors.names:
        return np.zeros(0)
    state = multistart.build_objective(bound).maximize(bound.transform.project_coefficients(coefficients))
    quadratic = _QuadraticModel(bound, state)
    return quadratic.solve(quadratic.precisions)[1]


def tabulate_smooth_terms(bound: BoundModel, prior_df: np.ndarray) -> pd.DataFrame:
    """Return each term's smoothing parameter and degrees of freedom, with 1 for its linear column."""
    priors = bound.priors
    rows = [
        (priors.sd[mask][0] ** -2.0, 1 + prior_df[mask].sum(), 1 + int(mask.sum()))
        for mask in priors.smooth_masks.values()
    ]
    return pd.DataFrame(rows, pd.Index(priors.smooth_masks, name="term"), ["smoothing", "edf", "max_df"])
