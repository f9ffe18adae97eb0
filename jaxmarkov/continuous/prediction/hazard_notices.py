"""Notices on what a prediction means under `hazards` or a frailty, and on values that are not finite."""

import itertools

import numpy as np

from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.prediction.quantities import Prediction
from jaxmarkov.errors import format_list
from jaxmarkov.inference.intervals import compute_normal_quantile
from jaxmarkov.validation import format_transition

_UNSOLVED_NOTICE = (
    "A missing value is one that the solver for `hazards` could not compute to its tolerance. Use a shorter "
    "or finite `t`, or `advance=False`."
)


def describe_slopes(
    prediction: Prediction, solution: Solution, estimate: np.ndarray, level: float
) -> tuple[str, ...]:
    """Return notices on the values that are missing, or that a negative Gompertz slope makes infinite."""
    bound = prediction.bound
    if bound.hazards is None:
        return ()
    notices: tuple[str, ...] = (_UNSOLVED_NOTICE,) if np.isnan(estimate).any() else ()
    if not prediction.request.is_unlimited:
        return notices
    indices = bound.parameter_index.get_predictor_indices("hazard")
    slopes = solution.coefficients[indices] * bound.hazards.is_gompertz
    se = np.linalg.norm(solution.covariance_factor[indices], axis=1) * bound.hazards.is_gompertz
    lower = slopes - compute_normal_quantile(level) * se
    transitions = list(map(format_transition, bound.space.transitions))
    if (slopes < 0).any():
        notices += (
            f"The Gompertz slope of {format_list(itertools.compress(transitions, slopes < 0))} is negative, "
            "so that rate vanishes and the transition may never occur. An expected time that depends on it "
            "is then infinite: give a finite `t` or a discount.",
        )
    if (is_uncertain := (slopes >= 0) & (lower < 0)).any():
        coefficients = solution.coefficients.copy()
        coefficients[indices[is_uncertain]] = lower[is_uncertain]
        values = prediction.evaluate_rows(coefficients[None], None).ravel()
        if (~np.isfinite(values) & np.isfinite(estimate.ravel())).any():
            notices += (
                f"The Gompertz slope of {format_list(itertools.compress(transitions, is_uncertain))} may be "
                "negative, which would make some values infinite. Finite upper limits are then too low: "
                'give a finite `t`, or use interval="simulation".',
            )
    return notices
