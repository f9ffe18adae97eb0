"""The covariate values and start times that a prediction is for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.continuous.model.advancing import PERIOD, check_baseline_unit
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.segments import TimeScale
from jaxmarkov.continuous.model.subsets import Subset, find_entry_rows
from jaxmarkov.continuous.prediction.assignments import Assignment, CovariatePath, parse_assignment
from jaxmarkov.continuous.prediction.frailty import parse_frailty
from jaxmarkov.data import format_label
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.validation import parse_float, parse_list

# A mapping of values, a table of any DataFrame library, "population", "mean", 0 or None.
type CovariateValues = Any

# Predictions start at time 0 if the earliest time is at most this fraction of the latest.
_MAX_ENTRY_FRACTION = 0.1


class Scenarios(NamedTuple):
    """Distinct starting points. The last axis of each array is the scenario."""

    values: dict[str, np.ndarray] | None  # the specified variables; None for a design of zeros
    time_scale_values: np.ndarray  # [time scale, scenario], for `list_time_scales`
    advance: tuple[str, ...]
    notices: tuple[str, ...]
    scenario_index: np.ndarray  # [row of the user's table]: its scenario
    labels: pd.Index | None = None  # of the rows, where each row gets a separate result
    weight: np.ndarray | None = None  # [row]: its proportion, where results are averaged
    rows: np.ndarray | None = None  # [row]: for the population, the subject's entry among the records
    paths: tuple[CovariatePath, ...] = ()
    frailty: float | None = None  # the b to condition on; None averages over it

    @property
    def path_times(self) -> np.ndarray:
        """The elapsed times at which an assigned covariate changes."""
        return np.array(sorted({time for path in self.paths for time in path.times[1:]}), float)

    @property
    def scenario_count(self) -> int:
        """The number of distinct scenarios."""
        return self.time_scale_values.shape[1]

    def take(self, indices: slice | np.ndarray) -> Scenarios:
        """Return the scenarios at `indices`."""
        values = self.values and {name: values[indices] for name, values in self.values.items()}
        return self._replace(values=values, time_scale_values=self.time_scale_values[:, indices])


def _has_forward_clock(bound: BoundModel) -> bool:
    return bound.hazards is not None and not bound.hazards.is_reset


def list_time_scales(bound: BoundModel) -> tuple[TimeScale, ...]:
    """Return the scales that a prediction starts on: those with breaks, and the forward clock."""
    if not _has_forward_clock(bound) or any(scale.column == bound.spec.time for scale in bound.time_scales):
        return bound.time_scales
    return *bound.time_scales, TimeScale(column=bound.spec.time, breaks=np.zeros(0), periods=())


def get_clock_starts(bound: BoundModel, scenarios: Scenarios) -> np.ndarray | None:
    """Return the clock [scenario] of `hazards` at the start of a prediction."""
    if not _has_forward_clock(bound):
        return None if bound.hazards is None else np.zeros(scenarios.scenario_count)
    columns = [scale.column for scale in list_time_scales(bound)]
    return scenarios.time_scale_values[columns.index(bound.spec.time)]


def is_clock_singular(bound: BoundModel, scenarios: Scenarios) -> bool:
    """Return whether a scenario starts at a clock of 0, where a Weibull rate is zero or infinite."""
    starts = get_clock_starts(bound, scenarios)
    return (
        starts is not None
        and bound.hazards is not None
        and bool(bound.hazards.is_weibull.any() and (starts == 0).any())
    )


def select_default_horizon(bound: BoundModel) -> float:
    """Return a round time near the median interval between rows, at which P(t) is informative in any unit."""
    records = bound.records
    median_interval = float(pd.Series(records.time).diff()[~records.first].median())
    return 1.0 if 0.3 < median_interval < 3 else float(f"{median_interval:.0e}")


def select_intensity_time(bound: BoundModel, scenarios: Scenarios) -> float:
    """Return the default elapsed time of `intensity`: 0, unless a Weibull rate is degenerate there."""
    return select_default_horizon(bound) if is_clock_singular(bound, scenarios) else 0.0


def _list_variables(bound: BoundModel) -> list[str]:
    """Return the variables that a prediction can set."""
    variable_names = list(
        dict.fromkeys([*bound.terms.data, *(scale.column for scale in list_time_scales(bound))])
    )
    if bound.covariates.period_scale is not None:
        variable_names.remove(PERIOD)  # it follows from the time
    return variable_names


def _parse_covariates(bound: BoundModel, at: CovariateValues) -> tuple[dict[str, Any], pd.Index | None]:
    variable_names = _list_variables(bound)
    if isinstance(at, Mapping | pd.Series):
        # A Series may be a row of a table, with its other columns.
        is_row = isinstance(at, pd.Series) and at.index.isin(variable_names).any()
        at = {name: value for name, value in at.items() if name in variable_names or not is_row}
        for name in at:
            if name not in variable_names:
                raise build_unknown_name_error("covariate", name, variable_names)
        if not any(np.ndim(value) for value in at.values()):
            return {name: [value] for name, value in at.items()}, None
    try:
        table = at.to_pandas() if hasattr(at, "to_pandas") else pd.DataFrame(at)
    except TypeError, ValueError:
        raise InputError(
            '`at` must be covariate values such as {"sex": 0}, a table of them, 0 or "population", '
            f"not {at!r}."
        ) from None
    if variable_names and not set(variable_names) & set(table):
        raise InputError(
            f"The table in `at` has none of the model's covariates: {format_list(variable_names)}."
        )
    if not len(table):
        raise InputError("The table in `at` has no rows.")
    return {name: table[name].to_numpy() for name in variable_names if name in table}, table.index


def get_default_start(bound: BoundModel) -> float:
    """Return the time that predictions start at: 0 if the data start near it, or else a time of entry."""
    time = bound.histories.time
    if bound.histories.calendar:
        return float(time.min())
    if time.max() > 0 and time.min() <= _MAX_ENTRY_FRACTION * time.max():
        return 0.0
    return float(np.quantile(time[bound.histories.starts], 0.5, method="lower"))


def _list_advancing(bound: BoundModel, advance: object) -> tuple[str, ...]:
    """Return the covariates that advance in a prediction: the fit's, and those named in `advance`."""
    if advance is False:
        return ()
    terms = bound.terms
    requested = [] if advance is True else parse_list(advance)
    for name in requested:
        if name not in terms.data or name in terms.levels:
            raise build_unknown_name_error(
                "numeric covariate in `advance`", name, set(terms.data) - set(terms.levels)
            )
        if name not in bound.rates_of_advance and name != bound.spec.time:
            check_baseline_unit(bound.spec, bound.histories, name, terms.data[name])
    return tuple(dict.fromkeys([*bound.rates_of_advance, *requested]))


def _get_zero(bound: BoundModel, name: str) -> object:
    """Return 0 for a numeric variable, and the first level for a factor."""
    return next(iter(bound.terms.levels[name].values())) if name in bound.terms.levels else 0.0


def _compute_start_values(
    bound: BoundModel, raw_values: dict[str, Any], start: object, row_count: int, notices: list[str]
) -> np.ndarray:
    time_scales = list_time_scales(bound)
    start_values = np.zeros((len(time_scales), row_count))
    for index, (time_scale, values_on_scale) in enumerate(zip(time_scales, start_values, strict=True)):
        is_main_scale = time_scale.column == bound.spec.time
        if is_main_scale and start is not None:
            values_on_scale[:] = bound.histories.to_time(start)
        elif time_scale.column in raw_values:
            values_on_scale[:] = [
                parse_float(value, time_scale.column) for value in raw_values[time_scale.column]
            ]
        elif is_main_scale:
            values_on_scale[:] = get_default_start(bound)
        else:
            observed_values = bound.records.time_scale_values[index]
            values_on_scale[:] = observed_values[bound.segments.row[bound.segments.last] - 1].mean()
            notices.append(f"{time_scale.column} starts at its mean in the data.")
        is_weibull_clock = (
            is_main_scale
            and _has_forward_clock(bound)
            and bound.hazards is not None
            and bound.hazards.is_weibull.any()
        )
        if is_weibull_clock and values_on_scale.min() < 0:
            raise InputError(f"A Weibull rate needs a `start` of 0 or more; got {values_on_scale.min():g}.")
    return start_values


def build_scenarios(
    bound: BoundModel,
    at: CovariateValues,
    start: object,
    advance: object,
    average: bool,
    subset: Subset = None,
    assign: Assignment = None,
    frailty: object = None,
) -> Scenarios:
    """Return the scenarios for the keywords that every prediction takes."""
    terms = bound.terms
    notices: list[str] = []
    is_zero = not isinstance(at, bool) and isinstance(at, int | float | np.number) and at == 0
    index = weight = rows = None
    is_population = isinstance(at, str) and at == "population"
    if subset is not None and not is_population:
        raise InputError('`subset` selects the subjects to average over, so it needs at="population".')
    if is_population:
        rows = find_entry_rows(bound, subset)
        raw_values: dict[str, Any] = {name: values[rows] for name, values in bound.covariate_values.items()}
        entry_values = zip(bound.time_scales, bound.records.time_scale_values[:, rows], strict=True)
        raw_values |= {time_scale.column: values_on_scale for time_scale, values_on_scale in entry_values}
        if _has_forward_clock(bound):
            raw_values[bound.spec.time] = bound.records.time[rows]
        row_count = len(rows)
        weight = bound.records.weight[rows]
    else:
        uses_means = at is None or (isinstance(at, str) and at == "mean")
        raw_values, index = _parse_covariates(bound, {} if uses_means or is_zero else at)
        row_count = 1 if index is None else len(index)
        if average:
            weight = np.ones(row_count)
            index = None
    if weight is not None and raw_values:
        notices.append(f"Averaged over {row_count:,} subjects.")
    assigned, paths, assignment_notices = parse_assignment(bound, assign, _list_variables(bound))
    raw_values |= {name: np.full(row_count, value) for name, value in assigned.items()}
    notices += assignment_notices
    start_values = _compute_start_values(bound, raw_values, start, row_count, notices)
    time_column = bound.spec.time
    has_time_term = time_column in terms.data and time_column not in terms.levels
    if has_time_term and (start is not None or time_column not in raw_values):
        start_time = get_default_start(bound) if start is None else bound.histories.to_time(start)
        raw_values[time_column] = np.full(row_count, start_time)
        notices.append(f"{time_column} starts at {format_label(round(start_time, 6))}.")
    values = {name: terms.parse_values(name, raw_values[name]) for name in terms.data if name in raw_values}
    path_names = {path.name for path in paths}
    advancing = tuple(name for name in _list_advancing(bound, advance) if name not in path_names)
    derived = [] if bound.covariates.period_scale is None else [PERIOD]
    if omitted := [name for name in terms.data if name not in values and name not in derived and not is_zero]:
        notices.append(
            f"Covariates without a given value are at their means in the data: {format_list(omitted)}."
        )
    has_zero_design = is_zero and not (advancing or derived or assigned)
    if is_zero and not has_zero_design:
        values = {name: np.array([_get_zero(bound, name)]) for name in terms.data} | values
    for name in advancing:
        values.setdefault(name, np.full(row_count, terms.data[name].mean()))
    scenario_index = np.zeros(row_count, int)
    for column in (*values.values(), *start_values) if row_count > 1 else ():
        codes, distinct = pd.factorize(column)
        scenario_index = pd.factorize(scenario_index * len(distinct) + codes)[0]
    first_rows = np.unique(scenario_index, return_index=True)[1]
    return Scenarios(
        values=None if has_zero_design else {name: column[first_rows] for name, column in values.items()},
        time_scale_values=start_values[:, first_rows],
        advance=advancing,
        notices=tuple(notices),
        scenario_index=scenario_index,
        labels=index,
        weight=None if weight is None else weight / weight.sum(),
        rows=rows,
        paths=paths,
        frailty=parse_frailty(bound, frailty),
    )


def describe_timing(bound: BoundModel, scenarios: Scenarios, is_time_varying: bool) -> tuple[str, ...]:
    """Return notices on whether a value uses time-varying intensities, or those of one period."""
    starts = [
        f"{time_scale.column} = {format_label(round(values_on_scale[0], 6))}"
        if np.ptp(values_on_scale) == 0
        else f"each subject's {time_scale.column}"
        for time_scale, values_on_scale in zip(
            list_time_scales(bound), scenarios.time_scale_values, strict=True
        )
    ]
    notices: tuple[str, ...] = (
        (f"{format_list(scenarios.advance)} advances with time.",)
        if scenarios.advance and is_time_varying
        else ()
    )
    for name in scenarios.advance if is_time_varying else ():
        limit = min(bound.terms.find_upper_limit(formula, name) for formula in bound.terms.formulas)
        if np.isfinite(limit):
            notices += (f"Beyond {name} = {limit:.4g}, a spline or factor of it keeps its last value.",)
    if bound.hazards is not None and bound.hazards.is_reset:
        notices += ("Time counts from entry into the starting state.",)
    if not starts:
        return notices
    if _has_forward_clock(bound):
        return (f"The rates change with time, which counts from {format_list(starts)}.", *notices)
    if is_time_varying:
        return (f"Follows the periods, starting at {format_list(starts)}.", *notices)
    return (f"For one period only: the one that holds {format_list(starts)}.",)


def describe_frailty(bound: BoundModel, scenarios: Scenarios, is_instantaneous: bool) -> tuple[str, ...]:
    """Return a notice on whether a value is marginal or conditional, if the model has a frailty."""
    if bound.frailty is None:
        return ()
    if scenarios.frailty is None and not is_instantaneous:
        return ("Averaged over the distribution of the frailty. `frailty` conditions on one value.",)
    return (f"For a frailty of {scenarios.frailty or 0:.4g}.",)
