"""How a cell's subjects are observed: visit times, staggered entry, dropout and misclassification."""

import dataclasses
import math
import statistics
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.study.factors import is_list, is_matrix, is_number
from jaxmarkov.study.sampling.truths import Truth
from jaxmarkov.validation import (
    get_state_index,
    parse_float,
    parse_initial_distribution,
    parse_integer,
    parse_positive,
    parse_proportion,
    validate_choice,
)

FACTORS = ("visit_times", "visits_depend_on", "dropout_depends_on", "accrual", "duration")
_MAX_VISIT_TIMES = 1000


@dataclasses.dataclass(frozen=True, eq=False)
class FollowUp:
    """What a cell's numbers `interval`, `missed` and `dropout` do not describe. None where it is unused."""

    visit_times: np.ndarray | None = None  # [visit]
    gap_ratios: np.ndarray | None = None  # [state]: the gap, relative to the cell's `interval`
    missed: np.ndarray | None = None  # [state]
    dropout: np.ndarray | None = None  # [state]
    visits_use_true_state: bool = False
    dropout_uses_true_state: bool = False
    accrual: float = 0.0
    duration: float | None = None

    @property
    def has_equal_gaps(self) -> bool:
        """Whether every scheduled gap is the cell's `interval`, before jitter."""
        return self.visit_times is None and self.gap_ratios is None

    @property
    def is_present(self) -> bool:
        """Whether any option is in use."""
        options = self.missed, self.dropout, self.duration
        return not self.has_equal_gaps or any(option is not None for option in options)


@dataclasses.dataclass(frozen=True)
class VisitPlan:
    """A cell's visits. Where `interval`, `missed` or `dropout` varies, the number is its maximum."""

    visits: int
    interval: float
    jitter: float
    missed: float
    dropout: float
    follow_up: FollowUp


def _parse_visit_times(truth: Truth, raw_value: Any) -> np.ndarray:
    times = np.array([parse_float(time, "visit_times") for time in raw_value] if is_list(raw_value) else [])
    if len(times) < 2 or times[0] != 0 or (np.diff(times) <= 0).any():
        raise InputError(
            f"`visit_times` must list increasing times from 0, as in [0, 1, 3], not {raw_value!r}."
        )
    check_limit(len(times), _MAX_VISIT_TIMES, "`visit_times`", "Use `visits` and `interval`.")
    if not truth.is_continuous:
        for time in raw_value:
            parse_integer(time, "A time in a chain's `visit_times`", 0, 10**6)
    return times


def _parse_intervals(truth: Truth, by_state: Mapping[str, object]) -> np.ndarray:
    """Return the gap [state] after each state. It is the longest one for an omitted absorbing state."""
    if not truth.is_continuous:
        raise InputError(
            f"An `interval` by state needs a continuous-time truth, and {truth.name!r} is a chain."
        )
    intervals = np.zeros(len(truth.states))
    for state, interval in by_state.items():
        intervals[get_state_index(state, truth.states)] = parse_positive(interval, "interval")
    if omitted := [truth.states[index] for index in np.flatnonzero((intervals == 0) & ~truth.absorbing)]:
        raise InputError(f"`interval` by state must give every transient state. Add {format_list(omitted)}.")
    return np.where(intervals > 0, intervals, intervals.max())


def _parse_probabilities(truth: Truth, raw_value: object, name: str) -> tuple[float, np.ndarray | None]:
    """Return the largest probability, and for a mapping those by state, with default 0."""
    if not isinstance(raw_value, Mapping):
        return parse_proportion(raw_value, name), None
    probabilities = np.zeros(len(truth.states))
    for state, probability in raw_value.items():
        index = get_state_index(state, truth.states)
        probabilities[index] = parse_proportion(probability, name, allow_one=name == "dropout")
    return float(probabilities.max()), probabilities


def _uses_true_state(levels: Mapping[str, Any], name: str) -> bool:
    value = levels.get(name)
    return value is not None and validate_choice(value, name, ("observed", "true")) == "true"


def _parse_closing(levels: Mapping[str, Any], last_visit_time: float) -> tuple[float, float | None]:
    """Return `accrual` and `duration`. The default duration is the first subject's last visit."""
    accrual = levels.get("accrual")
    duration = levels.get("duration")
    if accrual is None and duration is None:
        return 0.0, None
    accrual = parse_positive(accrual or 0, "accrual", allow_zero=True)
    duration = last_visit_time if duration is None else parse_positive(duration, "duration")
    if accrual > duration:
        raise InputError(
            f"`accrual` = {accrual:g} exceeds the study's `duration` = {duration:g}, which is counted from "
            "the first entry. Increase `duration`."
        )
    return accrual, duration


def parse_visit_plan(truth: Truth, levels: Mapping[str, Any]) -> VisitPlan:
    """Return the visits that a cell's `levels` describe."""
    interval = levels.get("interval")
    visit_times = gap_ratios = None
    if levels.get("visit_times") is not None:
        visit_times = _parse_visit_times(truth, levels["visit_times"])
        gaps = np.diff(visit_times).tolist()
        # Estimators that take counts use a chain's records that are one `interval` apart.
        interval = max(gaps) if truth.is_continuous else statistics.mode(gaps)
        if levels.get("jitter") and not truth.is_continuous:
            raise InputError("A chain's `visit_times` cannot have `jitter`. Use `missed`.")
    elif isinstance(interval, Mapping):
        intervals = _parse_intervals(truth, interval)
        interval = intervals.max()
        gap_ratios = intervals / interval
    elif not truth.is_continuous:
        parse_integer(interval, "interval", 1, 10**6)
    elif not (is_number(interval) and 0 < levels["interval"] < math.inf):
        raise InputError(f"`interval` must be a positive time between visits, not {interval!r}.")
    interval = parse_float(interval, "interval")
    visits = parse_integer(levels["visits"], "visits") if visit_times is None else len(visit_times)
    missed, missed_by_state = _parse_probabilities(truth, levels.get("missed") or 0, "missed")
    dropout, dropout_by_state = _parse_probabilities(truth, levels.get("dropout") or 0, "dropout")
    last_visit_time = (visits - 1) * interval if visit_times is None else float(visit_times[-1])
    accrual, duration = _parse_closing(levels, last_visit_time)
    follow_up = FollowUp(
        visit_times=visit_times,
        gap_ratios=gap_ratios,
        missed=missed_by_state,
        dropout=dropout_by_state,
        visits_use_true_state=_uses_true_state(levels, "visits_depend_on"),
        dropout_uses_true_state=_uses_true_state(levels, "dropout_depends_on"),
        accrual=accrual,
        duration=duration,
    )
    return VisitPlan(
        visits=visits,
        interval=interval,
        jitter=parse_proportion(levels.get("jitter") or 0, "jitter"),
        missed=missed,
        dropout=dropout,
        follow_up=follow_up,
    )


def _parse_misclassification_matrix(rows: list[list[float]], truth: Truth) -> np.ndarray:
    state_count = len(truth.states)
    if {len(rows), *map(len, rows)} != {state_count}:
        raise InputError(
            f"`misclassification` needs {state_count} x {state_count} probabilities "
            f"for the states of {truth.name!r}."
        )
    return np.array(
        [
            parse_initial_distribution(row, truth.states, "misclassification", require_unit_sum=True)
            for row in rows
        ]
    )


def parse_misclassification(value: Any, truth: Truth) -> np.ndarray | None:
    """Return P(recorded | true). A number is the probability of recording an adjacent transient state."""
    state_count = len(truth.states)
    if value is None:
        return truth.misclassification
    if is_matrix(value):
        matrix = _parse_misclassification_matrix(value, truth)
    else:
        probability = parse_proportion(value, "misclassification")
        transient_states = np.flatnonzero(~truth.absorbing)
        neighbours = np.zeros((state_count, state_count))
        neighbours[transient_states[:-1], transient_states[1:]] = neighbours[
            transient_states[1:], transient_states[:-1]
        ] = 1
        matrix = probability * neighbours / np.maximum(neighbours.sum(axis=1, keepdims=True), 1)
        matrix += np.diag(1 - matrix.sum(axis=1))
    return None if np.array_equal(matrix, np.eye(state_count)) else matrix
