"""The table of quantities that an intensity matrix implies. Predictions and studies both read it.

To add a quantity, write its formula in `core.derived` and add a `Quantity` here.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxmarkov.core import derived
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.inference.intervals import Limit

# (generator, time, argument, series) -> [..., from-state, column], for one generator or a schedule as in
# `core.derived`. `argument` is a discount rate or a mask of target states; other formulas ignore it.
type Formula = Callable[[Array, ArrayLike, ArrayLike, Series], Array]
# (state count, discounted length of the time horizon) -> (low, high)
type RangeFunction = Callable[[int, Limit], tuple[Limit, Limit]]


@dataclasses.dataclass(frozen=True)
class Quantity:
    """A matrix [from-state, column] that depends on the intensities. It can be a static kernel argument.

    Attributes:
        title: A template. Its fields are `unit`, `units`, `targets`, and phrases such as `over_time`.
        formula: A module-level JAX function, so that the compile cache can identify it.
        get_range: Returns the range of the values, which selects the scale of Wald intervals.
        column_axis: The name of the axis of states in the columns, or None if there is one column.
        has_absorbing_rows: Whether the value is defined when starting in an absorbing state.
        is_instantaneous: Whether the value depends on the intensities at the start only.
        has_exclusive_columns: Whether the upper limit of the range also holds for the sum of a row.
    """

    title: str
    formula: Formula
    get_range: RangeFunction
    column_axis: str | None = "to"
    has_absorbing_rows: bool = True
    is_instantaneous: bool = False
    has_exclusive_columns: bool = False


def _get_intensity_range(state_count: int, duration: Limit) -> tuple[Limit, Limit]:
    is_diagonal = np.eye(state_count, dtype=bool)
    return np.where(is_diagonal, -np.inf, 0), np.where(is_diagonal, 0, np.inf)


def _get_probability_range(state_count: int, duration: Limit) -> tuple[Limit, Limit]:
    return 0.0, 1.0


def _get_count_range(state_count: int, duration: Limit) -> tuple[Limit, Limit]:
    return 0.0, np.inf


def _get_duration_range(state_count: int, duration: Limit) -> tuple[Limit, Limit]:
    return 0.0, duration


def _get_intensity(generator: Array, time: ArrayLike, argument: ArrayLike, series: Series) -> Array:
    return generator


def _compute_sojourn(generator: Array, time: ArrayLike, argument: ArrayLike, series: Series) -> Array:
    return derived.sojourn(generator, time)[..., None]


def _compute_next_state(generator: Array, time: ArrayLike, argument: ArrayLike, series: Series) -> Array:
    return derived.next_state(generator, time)


def _compute_occupancy(generator: Array, time: ArrayLike, argument: ArrayLike, series: Series) -> Array:
    return derived.occupancy(generator, time, series)


def _compute_passage(generator: Array, time: ArrayLike, argument: ArrayLike, series: Series) -> Array:
    return derived.passage_probability(generator, time, series)


def _compute_first_passage(generator: Array, time: ArrayLike, targets: ArrayLike, series: Series) -> Array:
    return derived.first_passage(generator, targets, time, series)[..., None]


INTENSITY = Quantity(
    title="Intensities (rates per {unit}, not probabilities)",
    formula=_get_intensity,
    get_range=_get_intensity_range,
    is_instantaneous=True,
)
SOJOURN = Quantity(
    title="Mean sojourn time, in {units}",
    formula=_compute_sojourn,
    get_range=_get_duration_range,
    column_axis=None,
    has_absorbing_rows=False,
)
NEXT_STATE = Quantity(
    title="Probability of the next state",
    formula=_compute_next_state,
    get_range=_get_probability_range,
    has_exclusive_columns=True,
)
TRANSITION_MATRIX = Quantity(
    title="Transition probabilities {over_time}",
    formula=_compute_occupancy,
    has_exclusive_columns=True,
    get_range=_get_probability_range,
)
OCCUPANCY = dataclasses.replace(
    TRANSITION_MATRIX, title="Probability of each state {after_time}", column_axis="state"
)
SURVIVAL = dataclasses.replace(OCCUPANCY, title="Probability of survival {after_time}")
PASSAGE_PROBABILITY = Quantity(
    title="Probability of reaching each state {within_time}",
    formula=_compute_passage,
    get_range=_get_probability_range,
)
FIRST_PASSAGE = Quantity(
    title="Mean time to reach {targets}, in {units}, {within_time}",
    formula=_compute_first_passage,
    get_range=_get_duration_range,
    column_axis=None,
)
LENGTH_OF_STAY = Quantity(
    title="Expected time in each state {over_time}",
    formula=derived.length_of_stay,
    has_exclusive_columns=True,
    get_range=_get_duration_range,
    column_axis="state",
)
VISITS = Quantity(
    title="Expected entries into each state {over_time}",
    formula=derived.visits,
    get_range=_get_count_range,
    column_axis="state",
)
