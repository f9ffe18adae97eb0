"""Intervals for a function of the coefficients, from its derivatives or from its values at draws."""

from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.estimation.profile_traces import Region
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.prediction.quantities import Prediction
from jaxmarkov.inference import intervals
from jaxmarkov.inference.expressions import Expression, stack_directions
from jaxmarkov.inference.intervals import Bounds, Limit


class IntervalMethod(NamedTuple):
    """How to compute an interval. With neither `draws` nor `region`, it is a Wald interval."""

    level: float
    draws: np.ndarray | None = None  # [draw, coefficient], to take percentiles over
    is_bootstrap: bool = False  # the draws are bootstrap refits or posterior draws
    region: Region | None = None
    name: str = "delta"  # as in the keyword `interval`


def summarize_variants(
    variants: np.ndarray, solution: Solution, method: IntervalMethod, value_range: tuple[Limit, Limit]
) -> Bounds:
    """Return intervals from the value, its derivatives along `stack_directions`, and its values at draws.

    `variants` has these on its first axis, in that order.
    """
    null_start = 1 + solution.covariance_factor.shape[1]
    draw_start = null_start + solution.null_directions.shape[1]
    wald = intervals.compute_wald_bounds(variants[0], variants[1:null_start], *value_range, method.level)
    bounds = wald
    if method.draws is not None:
        bounds = intervals.compute_percentile_bounds(wald.estimate, variants[draw_start:], method.level)
    if method.is_bootstrap and not solution.unidentified:  # refits vary in the boundary parameters too
        return bounds
    mask = intervals.is_undetermined(wald, variants[null_start:draw_start], *value_range)
    return intervals.set_uninformative_bounds(bounds, mask, *value_range)


def compute_expression_bounds(expression: Expression, solution: Solution, method: IntervalMethod) -> Bounds:
    """Return the bounds [element] of `expression`."""
    variants = expression.differentiate(solution)
    if method.draws is not None:
        variants = np.concatenate([variants, expression.evaluate_draws(method.draws)])
    return summarize_variants(variants, solution, method, expression.value_range)


def compute_table_bounds(prediction: Prediction, solution: Solution, method: IntervalMethod) -> Bounds:
    """Return bounds as [row of `at`, time, row, column], holding the draws of one group of rows at a time."""
    tangents = stack_directions(solution)
    value_range = prediction.request.compute_range(len(prediction.bound.space.states))

    def evaluate_variants(group: Prediction) -> np.ndarray:
        variants = group.evaluate(solution.coefficients[None], tangents)
        return variants if method.draws is None else np.concatenate([variants, group.evaluate(method.draws)])

    variant_count = len(tangents) + (1 if method.draws is None else len(method.draws))
    group_variants = map(evaluate_variants, prediction.split_scenarios(variant_count))
    parts = [summarize_variants(variants, solution, method, value_range) for variants in group_variants]
    scenario_index = prediction.scenarios.scenario_index
    return Bounds(*(np.concatenate(values)[scenario_index] for values in zip(*parts, strict=True)))


def sample_coefficients(bound: BoundModel, solution: Solution, draw_count: int, seed: int) -> np.ndarray:
    """Return draws [draw, coefficient] from the asymptotic normal distribution of the estimate.

    They use the symmetric root of the named parameters' correlation matrix, which is unique, so a `seed`
    gives the same draws for every factorisation of the covariance.
    """
    factor = solution.covariance_factor[bound.parameter_index.coefficient_indices]
    se = np.linalg.norm(factor, axis=1, keepdims=True)
    # With G = U S Vᵀ the standardised factor, the symmetric root is U S Uᵀ = G V Uᵀ.
    left, _, right = np.linalg.svd(factor / np.where(se > 0, se, 1.0), full_matrices=False)
    normal = np.random.default_rng(seed).standard_normal((draw_count, len(factor)))
    return solution.coefficients + normal @ (left @ right @ solution.covariance_factor.T)
