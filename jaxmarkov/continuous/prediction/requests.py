"""From the arguments of a prediction to its function of the coefficients, and its title."""

import math

import numpy as np

from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.subsets import find_entry_rows
from jaxmarkov.continuous.prediction.hidden import compute_row_probabilities
from jaxmarkov.continuous.prediction.pooling import pool_starts
from jaxmarkov.continuous.prediction.quantities import (
    Prediction,
    PredictionRequest,
)
from jaxmarkov.continuous.prediction.scenarios import (
    Scenarios,
    is_clock_singular,
    select_intensity_time,
)
from jaxmarkov.data.discounting import UNITS_PER_YEAR
from jaxmarkov.errors import InputError
from jaxmarkov.inference.expressions import Range, Source
from jaxmarkov.validation import (
    InitialDistribution,
    Numbers,
    parse_float,
    parse_initial_distribution,
    parse_list,
)


def parse_times(t: Numbers, allow_infinite: bool) -> np.ndarray:
    """Return the elapsed times in `t`."""
    times = np.array(
        [np.inf if allow_infinite and time == np.inf else parse_float(time, "`t`") for time in parse_list(t)]
    )
    if not len(times) or times.min() < 0 or (len(times) > 1 and not np.ndim(t)):
        raise InputError(f"`t` must be a non-negative number or a sequence of them; got {t!r}.")
    return times


def resolve_intensity_time(
    bound: BoundModel, request: PredictionRequest, scenarios: Scenarios
) -> PredictionRequest:
    """Return a `request` for intensities at times where every Weibull rate is positive and finite."""
    if not is_clock_singular(bound, scenarios):
        return request
    if request.times is None:
        return request._replace(times=np.array([select_intensity_time(bound, scenarios)]))
    if not request.times.all():
        raise InputError("A Weibull rate is zero or infinite where its clock is 0. Give a positive `t`.")
    return request


def _compute_initial_distributions(
    bound: BoundModel, solution: Solution, initial: InitialDistribution, scenarios: Scenarios
) -> np.ndarray:
    """Return the distribution [row of `at`, state] that each row starts from."""
    if initial is not None:
        distribution = parse_initial_distribution(initial, list(bound.space.states))
    elif bound.space.is_hidden:
        entries = bound.records.take(find_entry_rows(bound) if scenarios.rows is None else scenarios.rows)
        by_subject = compute_row_probabilities(bound, "initial", solution.coefficients, entries)
        if scenarios.rows is not None:
            return by_subject
        distribution = entries.weight @ by_subject
    else:
        mask = bound.space.code_to_state_mask
        by_code = mask / mask.sum(axis=1, keepdims=True)
        records = bound.records
        if scenarios.rows is not None:
            return by_code[records.code[scenarios.rows]]
        is_entry = np.diff(records.subject, prepend=-1) != 0
        distribution = np.bincount(records.code[is_entry], records.weight[is_entry], len(mask)) @ by_code
    return np.tile(distribution / distribution.sum(), (len(scenarios.scenario_index), 1))


def build_prediction(
    bound: BoundModel,
    solution: Solution,
    request: PredictionRequest,
    scenarios: Scenarios,
    origins: np.ndarray | None,
    initial: InitialDistribution,
) -> Prediction:
    """Return the prediction from each state index in `origins`, or from `initial` if that is None."""
    is_time_varying = bound.time_scales or scenarios.advance or scenarios.paths or bound.hazards is not None
    if request.times is None and is_time_varying and not request.quantity.is_instantaneous:
        request = request._replace(times=np.array([np.inf]))
    weight = np.ones(len(scenarios.scenario_index)) if scenarios.weight is None else scenarios.weight
    scenario_weight = np.bincount(scenarios.scenario_index, weight)[:, None, None]
    if origins is None:
        row_weights = np.zeros((scenarios.scenario_count, 1, len(bound.space.states)))
        distributions = _compute_initial_distributions(bound, solution, initial, scenarios)
        np.add.at(row_weights[:, 0], scenarios.scenario_index, weight[:, None] * distributions)
    else:
        row_weights = scenario_weight * np.eye(len(bound.space.states))[origins]
    if scenarios.weight is None:
        row_weights /= scenario_weight
    prediction = Prediction(bound=bound, scenarios=scenarios, request=request, row_weights=row_weights)
    return pool_starts(prediction, solution.coefficients)


def build_source(prediction: Prediction) -> Source:
    """Return `prediction` as an expression of its flattened values."""
    request = prediction.request
    shape = prediction.shape
    limits = request.compute_range(len(prediction.bound.space.states))
    low, high = (np.full(shape, limit, float).ravel() for limit in limits)
    return Source(
        evaluate=prediction.evaluate_rows,
        value_range=Range(low=low, high=high),
        group_size=shape[-1] if request.quantity.has_exclusive_columns else 1,
    )


def format_title(request: PredictionRequest, states: list[str], time_unit: str, has_time_axis: bool) -> str:
    """Return the quantity of `request` in words, with its horizon, window and discount."""
    first_word, _, rest = time_unit.partition(" ")
    singular_unit = f"{first_word.removesuffix('s')} {rest}".strip()
    time = np.inf if request.times is None else request.times[0]
    horizon = f"{time:g} {singular_unit if time == 1 else time_unit}"
    if has_time_axis:
        horizon = f"each time, in {time_unit}"
    is_unlimited = time == np.inf and not has_time_axis
    phrases = {
        f"{word}_time": "without a time limit" if is_unlimited else f"{word} {horizon}"
        for word in ("over", "after", "within")
    }
    targets = [] if request.targets is None else np.array(states, object)[request.targets > 0]
    title = request.quantity.title.format(
        unit=singular_unit, units=time_unit, targets=" or ".join(targets), **phrases
    )
    if request.quantity.is_instantaneous and request.times is not None:
        title += f", {phrases['after_time']}"
    if request.since:
        title += (
            f", excluding the first {request.since:g} {singular_unit if request.since == 1 else time_unit}"
        )
    if request.has_rewards:
        title += ", weighted and summed"
    if request.discount and time_unit in UNITS_PER_YEAR:
        annual_rate = math.expm1(request.discount * UNITS_PER_YEAR[time_unit])
        title += f", discounted at {100 * annual_rate:.3g}% a year"
    elif request.discount:
        title += f", discounted at {request.discount:g} per {singular_unit}"
    return title
