"""The average of a prediction over the frailty b, or its value at a given b.

A model at one b is a model without frailty whose intercepts are shifted, so the average serves any function
of the coefficients. It is a trapezoidal sum over b, which converges geometrically.
"""

import functools
from collections.abc import Callable

import numpy as np

from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.errors import InputError
from jaxmarkov.validation import parse_float

# The spacing of the nodes, in standard deviations and in b. The relative error is then below 1e-6.
_MAX_STANDARD_SPACING = 0.8
_MAX_SPACING = 0.5
_STANDARD_RANGE = 5.0
_MAX_NODE_COUNT = 401
# A larger b would take rate x time out of the range of the matrix exponential. Probabilities have converged.
_MAX_FRAILTY = 25.0


def parse_frailty(bound: BoundModel, value: object) -> float | None:
    """Return the b of a conditional prediction, or None for a marginal one."""
    if value is None:
        return None
    if bound.frailty is None:
        raise InputError("This model has no frailty to condition on. Omit `frailty`, or fit with it.")
    frailty = parse_float(value, "`frailty`, the value of the random effect b,")
    if abs(frailty) > _MAX_FRAILTY:
        raise InputError(
            f"`frailty` is added to log rates, so it must be within ±{_MAX_FRAILTY:g}; got {frailty:g}."
        )
    return frailty


def select_nodes(
    bound: BoundModel, coefficients: np.ndarray, is_unlimited: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return standard normal nodes and weights that suit nearly all `coefficients` [draw, coefficient]."""
    sd = float(np.exp(np.quantile(bound.get_frailty_log_sd(coefficients), 0.975).clip(-10, 3)))
    # A value that grows as exp(c |b|) takes its mean from around |b| = c sd².
    exponent = 2.0 if is_unlimited else 1.0
    if is_unlimited and bound.hazards is not None:
        log_shapes = np.median(bound.get_shapes(coefficients), axis=0)[bound.hazards.is_latent_weibull]
        exponent = max(exponent, np.exp(-log_shapes.min(initial=0)))
    limit = min(_STANDARD_RANGE + exponent * sd, 30.0)
    half_count = int(np.ceil(limit / min(_MAX_STANDARD_SPACING, _MAX_SPACING / sd)))
    nodes = np.linspace(-limit, limit, min(2 * half_count + 1, _MAX_NODE_COUNT))
    weights = np.exp(-(nodes**2) / 2)
    return nodes, weights / weights.sum()


def shift_intercepts(bound: BoundModel, coefficients: np.ndarray, shifts: np.ndarray | float) -> np.ndarray:
    """Return `coefficients` [..., coefficient] with `shifts` [...] added to the frail log rates."""
    assert bound.frailty is not None
    direction = np.zeros(coefficients.shape[-1])
    bound.parameter_index.split_coefficients(direction)["intensity"][0] = bound.frailty.transition_mask
    return coefficients + np.asarray(shifts)[..., None] * direction


def scale_nodes(bound: BoundModel, coefficients: np.ndarray, nodes: np.ndarray | float) -> np.ndarray:
    """Return b at the standard normal `nodes`, which broadcast against `coefficients` [..., coefficient]."""
    return np.minimum(nodes * np.exp(bound.get_frailty_log_sd(coefficients).clip(max=20)), _MAX_FRAILTY)


def average_over_frailty(
    evaluate: Callable[[np.ndarray, np.ndarray | None], np.ndarray],
    bound: BoundModel,
    coefficients: np.ndarray,
    tangents: np.ndarray | None,
    frailty: float | None,
    is_unlimited: bool,
) -> np.ndarray:
    """Return the mean over b of `evaluate(coefficients, tangents)`, or its value at b = `frailty`.

    `evaluate` ignores the frailty. With `tangents`, `coefficients` [draw, coefficient] has one draw.
    """
    if bound.frailty is None:
        return evaluate(coefficients, tangents)
    if frailty is not None:
        return evaluate(shift_intercepts(bound, coefficients, frailty), tangents)

    def evaluate_node(node: float, weight: float) -> np.ndarray:
        shifts = scale_nodes(bound, coefficients, node)
        node_tangents = None
        if tangents is not None:
            node_tangents = shift_intercepts(
                bound, tangents, shifts.item() * bound.get_frailty_log_sd(tangents)
            )
        values = evaluate(shift_intercepts(bound, coefficients, shifts), node_tangents)
        return weight * values

    terms = map(evaluate_node, *select_nodes(bound, coefficients, is_unlimited), strict=True)
    return functools.reduce(np.add, terms)
