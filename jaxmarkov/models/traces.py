"""Cohort traces, with discounted rewards and schedules of matrices."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxmarkov.data.discounting import UNITS_PER_YEAR, resolve_discount_rate
from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.models.matrices import LabelledMatrix, align_matrix
from jaxmarkov.results.rendering import Renderable, Section
from jaxmarkov.validation import (
    TableSource,
    parse_positive,
    parse_state_values,
    validate_choice,
)

# An annual rate, or one for each reward.
type Discount = float | Mapping[str, float]

UNKNOWN_UNIT = (
    'Discounting needs the unit of time, which is unknown. Pass `time_unit`, such as "months" or "years".'
)
_MAX_DISPLAYED_ROWS = 60
_MAX_TRACE_VALUES = 50_000_000


@dataclasses.dataclass(frozen=True, repr=False)
class Trace(Renderable):
    """A cohort's occupancy and rewards over time.

    Attributes:
        occupancy: The cohort size in each state (column) at each cycle or time (row).
        rewards: Each discounted reward (column) accrued in the step that ends at the row.
        notices: The adjustments that made the matrices valid.
    """

    occupancy: pd.DataFrame
    rewards: pd.DataFrame
    notices: tuple[str, ...] = ()

    @property
    def totals(self) -> pd.Series:
        """Each discounted reward, summed over the whole horizon."""
        return self.rewards.sum()

    def build_sections(self) -> list[Section]:
        """Return the occupancy (its first and last rows, if long), the totals and the notices."""
        totals = [f"Total {name}: {value:,.6g}" for name, value in self.totals.items()]
        table = self.occupancy
        title = ""
        if len(table) > _MAX_DISPLAYED_ROWS:
            title = f"Occupancy: the first and last 5 of {len(table):,} rows"
            table = pd.concat([table.head(5), table.tail(5)])
        return [Section(title=title, table=table, paragraphs=totals, notices=self.notices)]


def parse_time_unit(time_unit: object) -> str | None:
    """Return `time_unit` as a key of `UNITS_PER_YEAR`, or None if it is not set."""
    if time_unit is None:
        return None
    unit = str(time_unit).strip().casefold().removesuffix("s") + "s"
    return validate_choice(unit, "time_unit", UNITS_PER_YEAR)


def select_annual_discount(
    discount: Discount, annual_discount: Discount | None, *, has_unit: bool
) -> Discount:
    """Return whichever of the two annual rates is set. `annual_discount` assumes no unit of time."""
    if annual_discount is None:
        return discount
    if discount:
        raise InputError("Pass either `discount` or `annual_discount`, not both.")
    if annual_discount and not has_unit:
        raise InputError(UNKNOWN_UNIT)
    return annual_discount


def check_trace_size(step_count: int, values_per_step: int) -> None:
    """Raise `InputError` if a trace would hold more than `_MAX_TRACE_VALUES` numbers."""
    remedy = "Use fewer steps, or trace the horizon in parts."
    check_limit(step_count * values_per_step, _MAX_TRACE_VALUES, "values in the trace", remedy)


def parse_discount_rates(discount: Discount, names: Collection[str]) -> dict[str, float]:
    """Return the continuous discount rate per year of each reward in `names`."""
    annual_rates = discount if isinstance(discount, Mapping) else dict.fromkeys(names, discount)
    for name in set(annual_rates) - set(names):
        raise build_unknown_name_error("reward in `discount`", name, names)
    rates = {}
    for name in names:
        rate = parse_positive(annual_rates.get(name), f"`discount` of {name!r}", allow_zero=True)
        if rate >= 1:
            raise InputError(
                f"The discount rate is a proportion per year: write {rate / 100:g} for {rate:g}%."
            )
        rates[name] = resolve_discount_rate(None, rate, "years")
    return rates


def compute_cycle_weights(
    cycle_count: int, rate: float | np.ndarray, half_cycle: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights [..., cycle] of the occupancy at the start and at the end of each cycle.

    `rate` [...] is the continuous discount rate per cycle.
    """
    factors = np.exp(-np.multiply.outer(rate, np.arange(cycle_count + 1)))
    end_share = 0.5 if half_cycle else 0.0
    return (1 - end_share) * factors[..., :-1], end_share * factors[..., 1:]


def build_reward_tables(
    rewards: Mapping[str, object] | None, discount: Discount, states: tuple[str, ...], step_count: int
) -> dict[str, tuple[np.ndarray, float]]:
    """Return each reward's values [step, state] and its continuous discount rate per year."""
    if not isinstance(rewards, Mapping | pd.DataFrame | None):
        raise InputError('`rewards` must name each reward, as in {"cost": [100, 900, 0]}.')
    rewards_by_name = {} if rewards is None else dict(rewards.items())
    rates = parse_discount_rates(discount, rewards_by_name)
    tables = {}
    for name, raw_values in rewards_by_name.items():
        values = parse_state_values(raw_values, states, f"`rewards[{name!r}]`", batched=True)
        if values.shape[:-1] not in ((), (step_count,)):
            raise InputError(f"Reward {name!r} must be one row, or a row for each of the {step_count} steps.")
        tables[name] = np.broadcast_to(values, (step_count, len(states))), rates[name]
    return tables


def parse_schedule(
    initial_matrix: LabelledMatrix,
    changes: Mapping[Any, TableSource],
    parse_matrix: Callable[..., LabelledMatrix],
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Return the times from which each matrix holds, the matrices, and their notices."""
    matrices = {0.0: initial_matrix}
    for start_time, source in changes.items():
        matrix = align_matrix(source, initial_matrix.states, f"`changes` at {start_time}", parse_matrix)
        matrices[parse_positive(start_time, "changes", allow_zero=True)] = matrix
    start_times = sorted(matrices)
    notices = dict.fromkeys(notice for start_time in start_times for notice in matrices[start_time].notices)
    return (
        np.array(start_times),
        np.array([matrices[start_time].values for start_time in start_times]),
        tuple(notices),
    )
