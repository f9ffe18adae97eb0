"""The inputs of the prediction kernels: the rates of each pair of a draw and a scenario, with tangents."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.core.precision import Values


class RatePoint(NamedTuple):
    """The outputs of the predictors that a prediction depends on, or their tangents."""

    log_rates: Values  # [..., segment, latent transition]
    stayer_logits: Values | None  # [..., state]
    shapes: Values | None  # [..., latent transition]


class RateItems(NamedTuple):
    """Pairs of a draw and a scenario, on the first axis of each array."""

    points: RatePoint
    tangents: RatePoint | None  # [item, tangent, ...]
    lengths: Values  # [item, segment]
    clock_starts: Values | None  # with `hazards`


def stack_derivatives[Point, Result](
    function: Callable[[Point], Result], point: Point, tangents: Point | None
) -> Result:
    """Return the value, then its derivative along each tangent, on the first axis of each array."""
    stacked: Result
    if tangents is None:
        stacked = jax.tree.map(lambda value: value[None], function(point))
        return stacked
    differentiate = jax.vmap(lambda tangent: jax.jvp(function, (point,), (tangent,)), out_axes=(None, 0))
    stacked = jax.tree.map(lambda value, rest: jnp.concatenate([value[None], rest]), *differentiate(tangents))
    return stacked


def multiply_matrices(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Multiply matrices, with zero times infinity taken as zero."""
    if np.isfinite(left).all() and np.isfinite(right).all():
        return left @ right
    with np.errstate(invalid="ignore"):
        terms = left[..., None] * right[..., None, :, :]
        return np.where((left[..., None] == 0) | (right[..., None, :, :] == 0), 0.0, terms).sum(axis=-2)


def get_stayer_logits(bound: BoundModel, coefficients: np.ndarray) -> np.ndarray | None:
    """Return the logits [..., state] of stayers in `coefficients` [..., coefficient], if there are any."""
    if not bound.space.stayers:
        return None
    return bound.parameter_index.split_coefficients(coefficients)["stayer"][..., 0, :]


def build_rate_items(
    bound: BoundModel,
    design: np.ndarray,
    lengths: np.ndarray,
    clock_starts: np.ndarray | None,
    coefficients: np.ndarray,
    tangents: np.ndarray | None,
) -> RateItems:
    """Return the items of a `design` [column, item, segment], at `coefficients` [item, coefficient]."""
    columns = design.transpose(1, 2, 0)

    def build_point(log_rates: np.ndarray, values: np.ndarray) -> RatePoint:
        shapes = None if bound.hazards is None else bound.get_shapes(values)
        return RatePoint(log_rates=log_rates, stayer_logits=get_stayer_logits(bound, values), shapes=shapes)

    point_tangents = None
    if tangents is not None:
        item_tangents = np.broadcast_to(tangents, (len(coefficients), *tangents.shape))
        point_tangents = build_point(columns[:, None] @ bound.get_effects(tangents), item_tangents)
    log_rates = columns @ bound.get_effects(coefficients)
    if bound.hazards is None:  # otherwise the baseline hazard may cancel an extreme log rate
        log_rates = log_rates.clip(-600, 300)
    return RateItems(
        points=build_point(log_rates, coefficients),
        tangents=point_tangents,
        lengths=lengths,
        clock_starts=clock_starts,
    )
