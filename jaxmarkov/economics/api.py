"""The entry point for cost-effectiveness analysis."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.continuous.prediction.predictions import Predictions
from jaxmarkov.data.limits import check_limit
from jaxmarkov.economics import cohorts, fitted
from jaxmarkov.economics.result import CostEffectiveness
from jaxmarkov.economics.specs import (
    Accruals,
    Mortality,
    StateDraws,
    Strategy,
    TransitionDraws,
    build_background_hazard,
)
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.models.matrices import parse_stochastic_matrix
from jaxmarkov.models.traces import Discount, parse_discount_rates
from jaxmarkov.validation import (
    InitialDistribution,
    Labels,
    get_state_index,
    parse_bool,
    parse_initial_distribution,
    parse_integer,
    parse_positive,
    parse_state_values,
    parse_transition,
)

_MAX_CYCLES = 1_000_000
_MAX_DRAW_CELLS = 50_000_000  # draws times entries of the matrix


class _Cohort(NamedTuple):
    """The settings that every strategy's cohort shares."""

    horizon: float
    initial: InitialDistribution
    mortality: Mortality | None
    rates: np.ndarray  # the distinct continuous discount rates per year


class _Trajectory(NamedTuple):
    """A strategy's accruals, before they are valued."""

    accruals: Accruals
    states: tuple[str, ...]
    notices: tuple[str, ...]


def _trace_matrices(
    strategy: Strategy, cohort: _Cohort, states: Labels, cycle_length: float | None, half_cycle: bool
) -> _Trajectory:
    if any(value is not None for value in (strategy.at, strategy.assign, strategy.start)):
        raise InputError("`at`, `assign` and `start` apply to a fit, but `model` is a matrix. Omit them.")
    if cycle_length is None or cohort.initial is None:
        raise InputError("A transition matrix needs `initial`, and `cycle_length` in years, such as 1 / 12.")
    cycle_years = parse_positive(cycle_length, "cycle_length")
    ratio = cohort.horizon / cycle_years
    if ratio > _MAX_CYCLES or abs(ratio - round(ratio)) > 1e-9 * ratio:
        raise InputError(
            f"`horizon` must be a whole number of cycles, at most {_MAX_CYCLES:,}, but is {ratio:.10g}. "
            "Both `horizon` and `cycle_length` are in years."
        )
    matrix = parse_stochastic_matrix(strategy.model, states, stacks=True)
    if matrix.values.ndim > 3:
        raise InputError(f"Draws of a matrix must have the axes [draw, from, to], not {matrix.values.shape}.")
    accruals = cohorts.accrue_cycles(
        matrix.values.reshape(-1, *matrix.values.shape[-2:]),
        parse_initial_distribution(cohort.initial, matrix.states),
        build_background_hazard(cohort.mortality, matrix.states, cohort.horizon),
        cohort.rates,
        cycle_count=round(ratio),
        cycle_years=cycle_years,
        half_cycle=half_cycle,
    )
    return _Trajectory(accruals=accruals, states=matrix.states, notices=matrix.notices)


def _trace_fit(model: Predictions, strategy: Strategy, cohort: _Cohort, draws: int, seed: int) -> _Trajectory:
    states = tuple(model.states)
    check_limit(draws * len(states) ** 2, _MAX_DRAW_CELLS, "matrix entries over all draws", "Lower `draws`.")
    coefficients, draw_notices = fitted.draw_coefficients(model, draws, seed)
    background = build_background_hazard(cohort.mortality, states, cohort.horizon)
    accruals, notices = fitted.accrue_fit(
        model, strategy, coefficients, cohort.initial, background, cohort.rates
    )
    return _Trajectory(accruals=accruals, states=states, notices=(*draw_notices, *notices))


def _parse_draws(value: object, name: str) -> np.ndarray:
    """Return a number, or a number for each draw, as [draw]."""
    try:
        values = np.array(value, float, ndmin=1)
    except TypeError, ValueError:
        values = np.array([np.nan])
    if values.ndim > 1 or not values.size or not np.isfinite(values).all():
        raise InputError(f"{name} must be a finite number, or an array with one for each draw.")
    return values


def _count_draws(arrays: Iterable[np.ndarray]) -> int:
    """Return the common length of `arrays`. Those of length 1 are constants."""
    counts = {len(values) for values in arrays} - {1}
    if len(counts) > 1:
        raise InputError(
            f"The inputs have different numbers of draws: {format_list(map(str, sorted(counts)))}. "
            "Give every uncertain input the same number; `draws` sets it for a fit."
        )
    return max(counts, default=1)


def _value_states(
    years: np.ndarray, values: StateDraws | None, states: tuple[str, ...], name: str
) -> np.ndarray:
    """Return the total [draw] of `values` per year, over `years` [draw, state]."""
    rewards = np.atleast_2d(parse_state_values({} if values is None else values, states, name, batched=True))
    if rewards.ndim > 2:
        raise InputError(f"`{name}` must have the axes [state] or [draw, state], not {rewards.shape}.")
    _count_draws([years, rewards])
    return np.asarray((years * rewards).sum(axis=1))


def _value_transitions(
    counts: np.ndarray, costs: TransitionDraws | None, states: tuple[str, ...]
) -> list[np.ndarray]:
    """Return the total [draw] of each transition in `costs`, for `counts` [draw, from, to]."""
    if not isinstance(costs, Mapping | None):
        raise InputError('`transition_costs` must map transitions to costs, such as {"well->ill": 2000}.')
    totals = []
    for name, value in (costs or {}).items():
        origin, target = (
            get_state_index(state, states) for state in parse_transition(name, "transition_costs")
        )
        cost = _parse_draws(value, f"The cost of {name}")
        _count_draws([counts, cost])
        totals.append(counts[:, origin, target] * cost)
    return totals


def _merge_notices(notices: Mapping[str, tuple[str, ...]]) -> tuple[str, ...]:
    """Return each notice once, with its strategy's name unless all strategies have it."""
    texts = (
        text if all(text in others for others in notices.values()) else f"Strategy {name!r}: {text}"
        for name, own in notices.items()
        for text in own
    )
    return tuple(dict.fromkeys(texts))


def _select_override[Value](override: Value | None, default: Value | None) -> Value | None:
    return default if override is None else override


def analyze_cost_effectiveness(
    strategies: Mapping[str, Strategy],
    *,
    horizon: float,
    costs: StateDraws | None = None,
    utilities: StateDraws | None = None,
    transition_costs: TransitionDraws | None = None,
    initial: InitialDistribution = None,
    annual_discount: Discount = 0.0,
    mortality: Mortality | None = None,
    states: Labels = None,
    cycle_length: float | None = None,
    half_cycle: bool = True,
    draws: int = 1000,
    seed: int = 0,
) -> CostEffectiveness:
    """Compare strategies by their discounted costs and QALYs, for every draw of the uncertain inputs.

    Draw i of every input belongs together, so inputs that strategies share cancel in the increments.

    Args:
        strategies: At least two, by name. The first is the reference of the increments.
        horizon: In years.
        costs, utilities, transition_costs: The defaults for the fields of `Strategy`.
        initial: A state, or proportions by state. For a fit, by default those of its subjects.
        annual_discount: An annual rate, such as 0.035, or {"cost": rate, "qaly": rate}.
        mortality: Deaths from a life table, added to those of every model.
        states: Labels for matrices.
        cycle_length: The length of a matrix's cycle, in years.
        half_cycle: For matrices, average the two ends of each cycle. Otherwise count its start.
        draws, seed: Of a fit's parameters. Strategies with the same fit share them.

    >>> usual, drug = Strategy([[0.5, 0.5], [0, 1]]), Strategy([[1, 0], [0, 1]], initial_cost=100)
    >>> settings = {"horizon": 1, "cycle_length": 1, "initial": "1", "utilities": [1, 0]}
    >>> float(analyze_cost_effectiveness({"usual": usual, "drug": drug}, **settings).table.icer["drug"])
    400.0
    """
    is_valid = isinstance(strategies, Mapping) and all(isinstance(x, Strategy) for x in strategies.values())
    if not is_valid or len(set(map(str, strategies))) < max(len(strategies), 2):
        raise InputError("`strategies` must map at least two distinct names to a `Strategy` each.")
    rates_by_outcome = parse_discount_rates(annual_discount, ("cost", "qaly"))
    rates, (cost_rate, qaly_rate) = np.unique(list(rates_by_outcome.values()), return_inverse=True)
    cohort = _Cohort(
        horizon=parse_positive(horizon, "horizon"), initial=initial, mortality=mortality, rates=rates
    )
    half_cycle = parse_bool(half_cycle, "half_cycle")
    draws = parse_integer(draws, "draws", 2)
    seed = parse_integer(seed, "seed")
    model_ids = [id(strategy.model) for strategy in strategies.values()]
    state_orders: dict[frozenset[str], tuple[str, ...]] = {}
    cost_terms = {}
    qalys = {}
    notices = {}
    for name, strategy in strategies.items():
        strategy_utilities = _select_override(strategy.utilities, utilities)
        if strategy_utilities is None:
            raise InputError(f"The strategy {name!r} has no `utilities`. Give the QALYs of a year by state.")
        if isinstance(strategy.model, Predictions):
            model_seed = seed + model_ids.index(id(strategy.model))
            trajectory = _trace_fit(strategy.model, strategy, cohort, draws, model_seed)
        else:
            trajectory = _trace_matrices(strategy, cohort, states, cycle_length, half_cycle)
        years, transitions = trajectory.accruals
        labels = trajectory.states
        if state_orders.setdefault(frozenset(labels), labels) != labels:
            raise InputError(f"The model of {name!r} lists the states in another order. Set `states`.")
        strategy_transition_costs = _select_override(strategy.transition_costs, transition_costs)
        cost_terms[name] = [
            _parse_draws(strategy.initial_cost, "`initial_cost`"),
            _value_states(years[:, cost_rate], _select_override(strategy.costs, costs), labels, "costs"),
            *_value_transitions(transitions[:, cost_rate], strategy_transition_costs, labels),
        ]
        qalys[name] = _value_states(years[:, qaly_rate], strategy_utilities, labels, "utilities")
        notices[name] = trajectory.notices
    draw_count = _count_draws([*qalys.values(), *(term for terms in cost_terms.values() for term in terms)])
    zeros = np.zeros(draw_count)
    index = pd.RangeIndex(draw_count, name="draw")
    columns = pd.Index(map(str, strategies), name="strategy")
    return CostEffectiveness(
        costs=pd.DataFrame(
            np.transpose([sum(terms, zeros) for terms in cost_terms.values()]), index, columns
        ),
        qalys=pd.DataFrame(np.transpose([zeros + values for values in qalys.values()]), index, columns),
        horizon=cohort.horizon,
        notices=_merge_notices(notices),
    )
