"""How a user describes strategies and background mortality."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmarkov.data import read_table
from jaxmarkov.errors import InputError
from jaxmarkov.validation import (
    Label,
    Pair,
    TableSource,
    format_label,
    get_state_index,
    parse_positive,
    parse_state_values,
)

# Values in the order of the states or by label. Each may be a number, or an array with one for each draw.
type StateDraws = Mapping[Label, ArrayLike] | ArrayLike
type TransitionDraws = Mapping[str | Pair, ArrayLike]

_MAX_PROBABILITY = 1 - 1e-12  # a life table's last row is often 1, whose hazard is infinite


@dataclasses.dataclass(frozen=True, eq=False)
class Strategy:
    """One option of a decision: its model of the disease, its costs and its utilities.

    Attributes:
        model: A one-cycle transition matrix, or draws [draw, from, to] of one; a result of `fit`, whose
            parameters are drawn from their normal approximation; or a result of `Fit.bootstrap`.
        costs: The cost of a year in each state. By default that of the analysis, as are the next two.
        utilities: The QALYs of a year in each state.
        transition_costs: The cost of each occurrence of a transition, such as {"well->ill": 2000}.
        initial_cost: A cost at time zero.
        at, assign, start: The covariates and the start of a fit's prediction, as in `Fit.occupancy`.
    """

    model: object
    _: dataclasses.KW_ONLY
    costs: StateDraws | None = None
    utilities: StateDraws | None = None
    transition_costs: TransitionDraws | None = None
    initial_cost: ArrayLike = 0.0
    at: object = None
    assign: Mapping[str, object] | None = None
    start: object = None


@dataclasses.dataclass(frozen=True, eq=False)
class Mortality:
    """Deaths from other causes. They are added to the deaths that the model already has.

    Attributes:
        life_table: The annual probability of death from each age until the next: a mapping, a Series, or
            a table or file whose two columns are the age and the probability. The last value persists.
        age: The cohort's age in years at time zero.
        state: The state that these deaths enter.
        hazard_ratios: Factors on the life table's hazard by state, such as standardised mortality ratios.
            By default 1.
    """

    life_table: TableSource
    _: dataclasses.KW_ONLY
    age: float
    state: Label = "dead"
    hazard_ratios: Mapping[Label, float] | None = None


class BackgroundHazard(NamedTuple):
    """A piecewise constant hazard of death, by years since time zero."""

    edges: np.ndarray  # [band + 1], from 0 to the horizon
    cumulative: np.ndarray  # [band + 1]
    ratios: np.ndarray  # [state]: 0 for the state of death
    state_index: int

    def integrate_hazard(self, times: np.ndarray) -> np.ndarray:
        """Return the hazard [..., interval, state] accumulated between consecutive `times` [..., edge]."""
        return np.diff(np.interp(times, self.edges, self.cumulative))[..., None] * self.ratios


def _read_life_table(source: TableSource) -> tuple[np.ndarray, np.ndarray]:
    """Return the ages in increasing order, and the annual probability of death from each."""
    columns: list[object]
    if isinstance(source, Mapping | pd.Series) and not any(np.ndim(value) for _, value in source.items()):
        columns = [list(source.keys()), [value for _, value in source.items()]]
    else:
        table = read_table(source)
        columns = [table.values(name) for name in table.names]
    try:
        ages, probabilities = np.array(columns, float)
    except TypeError, ValueError:
        ages = probabilities = np.zeros(0)
    is_valid = np.isfinite(ages) & (probabilities >= 0) & (probabilities <= 1)
    if not len(ages) or not is_valid.all() or len(set(ages)) < len(ages):
        raise InputError(
            "`life_table` must have two numeric columns: distinct ages, and annual probabilities of death "
            "from 0 to 1."
        )
    order = np.argsort(ages)
    return ages[order], probabilities[order]


def build_background_hazard(
    mortality: Mortality | None, states: Sequence[str], horizon: float
) -> BackgroundHazard:
    """Return the hazard of `mortality` up to `horizon` years, or a hazard of zero."""
    if mortality is None:
        return BackgroundHazard(
            edges=np.array([0, horizon]), cumulative=np.zeros(2), ratios=np.zeros(len(states)), state_index=0
        )
    if not isinstance(mortality, Mortality):
        raise InputError("`mortality` must be a `Mortality`, such as Mortality(life_table, age=60).")
    ages, probabilities = _read_life_table(mortality.life_table)
    age = parse_positive(mortality.age, "age", allow_zero=True)
    if age < ages[0]:
        raise InputError(f"`life_table` starts at age {ages[0]:g}, but `age` is {age:g}. Add earlier rows.")
    is_used = (ages < age + horizon) & (np.append(ages[1:], np.inf) > age)
    edges = np.append((ages[is_used] - age).clip(0), horizon)
    hazard = -np.log1p(-probabilities[is_used].clip(max=_MAX_PROBABILITY))
    if not isinstance(mortality.hazard_ratios, Mapping | None):
        raise InputError('`hazard_ratios` must map states to factors, such as {"ill": 1.5}.')
    named_ratios = {format_label(state): ratio for state, ratio in (mortality.hazard_ratios or {}).items()}
    ratios = parse_state_values(dict.fromkeys(states, 1.0) | named_ratios, states, "hazard_ratios")
    if ratios.min() < 0:
        raise InputError(f"`hazard_ratios` cannot be negative; got {mortality.hazard_ratios!r}.")
    state_index = get_state_index(mortality.state, states)
    ratios[state_index] = 0
    return BackgroundHazard(
        edges=edges,
        cumulative=np.append(0.0, (hazard * np.diff(edges)).cumsum()),
        ratios=ratios,
        state_index=state_index,
    )


class Accruals(NamedTuple):
    """What one member of a cohort accrues up to the horizon, for each draw and discount rate."""

    years: np.ndarray  # [draw, rate, state]: discounted
    transitions: np.ndarray  # [draw, rate, from, to]: discounted counts; the diagonal has no meaning
