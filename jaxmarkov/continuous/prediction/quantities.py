"""Predictions and their derivatives at given coefficients, for many scenarios and draws at once.

Nothing here computes an interval. The variants of a result are its value followed by its derivative along
each tangent, for each draw of the coefficients.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from jaxmarkov.continuous.estimation.multistart import build_state_map
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.prediction import hazards
from jaxmarkov.continuous.prediction.frailty import average_over_frailty
from jaxmarkov.continuous.prediction.latent import evaluate_reported_formula
from jaxmarkov.continuous.prediction.rate_items import (
    RateItems,
    RatePoint,
    build_rate_items,
    multiply_matrices,
    stack_derivatives,
)
from jaxmarkov.continuous.prediction.scenarios import Scenarios, get_clock_starts
from jaxmarkov.continuous.prediction.schedules import Schedule, build_scenario_design, build_schedule
from jaxmarkov.core.linalg.series import FULL, Series
from jaxmarkov.core.model.intensities import build_generator
from jaxmarkov.core.model.latent import StateMap
from jaxmarkov.core.precision import Values
from jaxmarkov.data.limits import check_limit
from jaxmarkov.inference.intervals import Limit
from jaxmarkov.inference.quantities import Formula, Quantity
from jaxmarkov.runtime.batching import map_batches, next_power_of_two
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.runtime.kernels import Kernel

_DEFAULT_SERIES = Series(14, 12)
_MAX_BATCH_SIZE = 64  # on a CPU
_MAX_GROUP_CELLS = 1 << 22
_MAX_TABLE_CELLS = 50_000_000  # values of a table of predictions, times draws or derivatives


class PredictionRequest(NamedTuple):
    """A quantity with its arguments."""

    quantity: Quantity
    times: np.ndarray | None = None  # None for a function of the intensities at the start only
    discount: float = 0.0
    targets: np.ndarray | None = None  # [state]: 1 for the states to reach
    column_weights: np.ndarray | None = None  # [state]: sums the columns to one
    # Whether `column_weights` are rewards, which scale the range, and not a mask.
    has_rewards: bool = False
    since: float = 0.0  # the elapsed time from which a total accumulates

    @property
    def is_unlimited(self) -> bool:
        """Whether the value depends on the intensities at all later times."""
        return not self.quantity.is_instantaneous and (self.times is None or bool(np.isinf(self.times).any()))

    def compute_range(self, state_count: int) -> tuple[Limit, Limit]:
        """Return the range of the values, broadcastable to [time, row, column]."""
        duration: Limit = np.inf
        if self.times is not None:
            times = self.times[:, None, None] - self.since
            duration = -np.expm1(-self.discount * times) / self.discount if self.discount else times
            duration = duration * math.exp(-self.discount * self.since)
        low, high = self.quantity.get_range(state_count, duration)
        if not self.has_rewards or self.column_weights is None:
            return low, high
        min_reward = self.column_weights.min(initial=0)
        max_reward = self.column_weights.max(initial=0)
        return min_reward * high if min_reward else 0.0, max_reward * high if max_reward else 0.0


def select_series(max_rate_time: float) -> Series:
    """Return the shorter of the two series of predictions that covers `max_rate_time`."""
    return _DEFAULT_SERIES if max_rate_time < _DEFAULT_SERIES.max_rate_time else FULL


@Kernel
def _evaluate_formula(
    points: RatePoint,
    tangents: RatePoint | None,
    lengths: Values,
    transition_basis: Values,
    state_map: StateMap | None,
    argument: Values,
    *,
    formula: Formula,
    series: Series,
) -> Values:
    def evaluate_item(item: RatePoint, item_tangents: RatePoint | None, item_lengths: Array) -> Array:
        def evaluate(point: RatePoint) -> Array:
            generators = build_generator(point.log_rates.T, transition_basis).transpose(2, 0, 1)
            if state_map is None:
                return formula(generators, item_lengths, argument, series)
            return evaluate_reported_formula(
                formula, generators, item_lengths, argument, series, state_map, point.stayer_logits
            )

        return stack_derivatives(evaluate, item, item_tangents)

    return jax.vmap(evaluate_item)(points, tangents, lengths)


class Prediction(NamedTuple):
    """A request applied to scenarios: a function of the coefficients."""

    bound: BoundModel
    scenarios: Scenarios
    request: PredictionRequest
    # [scenario, row, from-state]: each row's initial distribution, times the scenario's weight in an average
    row_weights: np.ndarray

    def split_scenarios(self, variant_count: int) -> Iterator[Prediction]:
        """Yield predictions for groups of scenarios, so that memory does not grow with their number."""
        time_count = 1 if self.request.times is None else len(self.request.times)
        cell_count = variant_count * time_count * len(self.bound.space.states) ** 2
        step_count = 256 * bool(self.scenarios.advance) + len(self.scenarios.path_times)
        cell_count += step_count * len(self.bound.whitened_design)
        group_size = max(1, _MAX_GROUP_CELLS // cell_count)
        for start in range(0, self.scenarios.scenario_count, group_size):
            group = slice(start, start + group_size)
            yield self._replace(scenarios=self.scenarios.take(group), row_weights=self.row_weights[group])

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape [row of `at`, time, row, column] of the result. An average has one row of `at`."""
        request = self.request
        has_columns = request.quantity.column_axis and request.column_weights is None
        return (
            len(self.scenarios.scenario_index) if self.scenarios.weight is None else 1,
            1 if request.times is None else len(request.times),
            self.row_weights.shape[1],
            self.row_weights.shape[2] if has_columns else 1,
        )

    def evaluate_rows(self, coefficients: np.ndarray, tangents: np.ndarray | None) -> np.ndarray:
        """Return [variant, *shape] at `coefficients` [draw, coefficient]."""
        variant_count = len(coefficients) * (1 if tangents is None else 1 + len(tangents))
        if self.shape[0] > 1:
            check_limit(
                variant_count * math.prod(self.shape),
                _MAX_TABLE_CELLS,
                "values times draws or parameters",
                "Use fewer rows in `at`, fewer times in `t` or fewer `draws`.",
            )
        parts = (group.evaluate(coefficients, tangents) for group in self.split_scenarios(variant_count))
        if self.scenarios.weight is not None:
            return functools.reduce(np.add, parts)
        return np.concatenate(list(parts), axis=1)[:, self.scenarios.scenario_index]

    def evaluate(self, coefficients: np.ndarray, tangents: np.ndarray | None = None) -> np.ndarray:
        """Return [variant, scenario, time, row, column] at `coefficients` [draw, coefficient].

        If the scenarios are averaged, their axis has length 1.
        """
        is_marginal = self.scenarios.frailty is None and not self.request.quantity.is_instantaneous
        frailty = None if is_marginal else self.scenarios.frailty or 0.0
        return average_over_frailty(
            self._evaluate_conditional, self.bound, coefficients, tangents, frailty, self.request.is_unlimited
        )

    def _build_schedule(self, coefficients: np.ndarray) -> Schedule:
        request = self.request
        if request.times is not None and not request.quantity.is_instantaneous:
            times = np.append(request.times, request.since) if request.since else request.times
            return build_schedule(self.bound, self.scenarios, times, coefficients)
        times = np.tile(0.0 if request.times is None else request.times, (self.scenarios.scenario_count, 1))
        return Schedule(
            lengths=np.full(times.shape, np.inf), midpoints=times, output_indices=np.indices(times.shape)[1]
        )

    def _evaluate_items(self, items: RateItems, midpoints: np.ndarray) -> np.ndarray:
        """Return [item, variant, segment, from-state, column]."""
        bound = self.bound
        request = self.request
        argument = request.discount if request.targets is None else request.targets
        if bound.hazards is not None:
            if not request.quantity.is_instantaneous:
                return hazards.FORMULAS[request.quantity.formula](bound, items, argument)
            items = hazards.apply_baseline(bound, items, midpoints)
        total_rates = np.exp(items.points.log_rates).sum(axis=2) + request.discount
        max_rate_time = (total_rates * np.where(np.isinf(items.lengths), 0.0, items.lengths)).max()
        space = bound.space
        return _evaluate_formula(
            items.points,
            items.tangents,
            items.lengths,
            space.latent.transition_basis,
            build_state_map(space),
            argument,
            formula=request.quantity.formula,
            series=select_series(max_rate_time),
        )

    def _evaluate_conditional(self, coefficients: np.ndarray, tangents: np.ndarray | None) -> np.ndarray:
        """Return `evaluate` at a frailty of 0."""
        bound, scenarios, request, row_weights = self
        scenario_count = scenarios.scenario_count
        schedule = self._build_schedule(coefficients)
        design = build_scenario_design(bound, scenarios, schedule.midpoints)
        clock_starts = get_clock_starts(bound, scenarios)

        def evaluate_batch(indices: np.ndarray, count: int) -> np.ndarray:
            draw, scenario = np.divmod(indices, scenario_count)
            items = build_rate_items(
                bound,
                design[:, scenario],
                schedule.lengths[scenario],
                None if clock_starts is None else clock_starts[scenario],
                coefficients[draw],
                tangents,
            )
            values = self._evaluate_items(items, schedule.midpoints[scenario])
            values = np.take_along_axis(values, schedule.output_indices[scenario][:, None, :, None, None], 2)
            if request.since:
                values = values[:, :, :-1] - values[:, :, -1:]
            values = multiply_matrices(row_weights[scenario][:, None, None], values)
            if request.column_weights is None:
                return values
            return multiply_matrices(values, request.column_weights[:, None])

        item_count = len(coefficients) * scenario_count
        item_size = schedule.lengths.shape[1] * len(bound.space.latent.states) ** 2
        item_size *= 1 if tangents is None else 1 + len(tangents)
        profile = get_device_profile()
        batch_size = min(
            next_power_of_two(profile.working_set // item_size), _MAX_BATCH_SIZE * profile.batch_factor
        )
        if bound.hazards is not None and not request.quantity.is_instantaneous:
            batch_size = profile.batch_factor  # the items take different numbers of steps
        values = map_batches(evaluate_batch, item_count, 1 if item_count == 1 else batch_size)
        values = values.reshape(len(coefficients), scenario_count, *values.shape[1:]).swapaxes(1, 2)
        values = values.reshape(-1, *values.shape[2:])
        return values if scenarios.weight is None else values.sum(axis=1, keepdims=True)
