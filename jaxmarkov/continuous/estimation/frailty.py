"""The frailties of a fitted model's clusters, given their data."""

import numpy as np

from jaxmarkov.continuous.estimation.frailty_objective import FrailtyObjective, FrailtyPosterior
from jaxmarkov.continuous.estimation.multistart import build_core_model
from jaxmarkov.continuous.model.bound_model import BoundModel


def compute_frailty_posterior(bound: BoundModel, coefficients: np.ndarray) -> FrailtyPosterior:
    """Return the distribution of b for each of `bound.frailty.labels`, with `coefficients` taken as known."""
    objective = FrailtyObjective(bound, build_core_model(bound))
    return objective.compute_posterior(bound.transform.project_coefficients(coefficients))
