"""Covariates that advance with time, such as age: their detection, and the design between two rows."""

import dataclasses
import itertools
import re
from collections.abc import Mapping

import numpy as np

from jaxmarkov.continuous.model.expressions import Columns, Expression
from jaxmarkov.continuous.model.spec import ModelSpec
from jaxmarkov.data import Histories
from jaxmarkov.data.discounting import UNITS_PER_YEAR
from jaxmarkov.errors import InputError, build_unknown_name_error

PERIOD = "period"  # in formulas, the factor of the periods between breaks in the time column
# The fraction of an interval's length by which its ends are moved inwards to take one-sided limits.
MARGIN = 1e-9

_UNIT_RATIOS = np.array([1.0, *(a / b for a, b in itertools.permutations(UNITS_PER_YEAR.values(), 2))])
_ROUNDOFF = 1e-13  # relative changes up to this are floating-point error
_DETECTION_ROWS = 100_000
_MIN_INLIER_PROPORTION = 0.95  # of subjects, so that a few mistyped values do not prevent detection
_MIN_DISTINCT_VALUES = 10
_MAX_AGE_IN_YEARS = 150
_MAX_SWITCH_ROUNDS = 100


def _compute_resolution(values: np.ndarray, changes: np.ndarray) -> float:
    """Return the unit that a column is rounded to: the smallest gap between its values or its changes."""
    differences = np.concatenate([np.diff(np.unique(values)), np.diff(np.unique(np.append(changes, 0.0)))])
    return float(differences.min(where=differences > 1e-6 * np.abs(changes).max(), initial=np.inf))


def _estimate_rate(values: np.ndarray, time: np.ndarray, subject: np.ndarray) -> float | None:
    """Return the increase per unit of time of values that are linear in time up to rounding, or None."""
    is_same_subject = subject[1:] == subject[:-1]
    increments = np.diff(values)[is_same_subject]
    elapsed = np.diff(time)[is_same_subject]
    if increments.sum() <= _ROUNDOFF * np.abs(values).max(initial=0) * len(increments) or elapsed.sum() <= 0:
        return None
    mean_rate = increments.sum() / elapsed.sum()
    if np.abs(increments - mean_rate * elapsed).max() <= 1e-9 * increments.max():
        return float(mean_rate)
    starts = np.flatnonzero(np.append(True, ~is_same_subject))
    has_interval = np.diff(starts, append=len(values)) > 1
    mean_increase = increments.sum() / has_interval.sum()
    median_rate = np.median(increments[elapsed > 0] / elapsed[elapsed > 0])
    resolution = _compute_resolution(values, increments)
    time_resolution = _compute_resolution(time, elapsed)

    def compute_inlier_proportion(rate: float, tolerance: float) -> float:
        residual = values - rate * time
        residual_range = np.maximum.reduceat(residual, starts) - np.minimum.reduceat(residual, starts)
        return float(np.mean(residual_range[has_interval] <= tolerance))

    def list_unit_ratios(estimate: float) -> list[float]:
        distance = np.abs(_UNIT_RATIOS - estimate)
        return [float(_UNIT_RATIOS[distance.argmin()])] if distance.min() < 0.25 * estimate else []

    unit_ratios = list_unit_ratios(mean_rate) + list_unit_ratios(median_rate)
    candidates = [rate for rate in (*unit_ratios, mean_rate, median_rate) if rate > 0]
    for rounding in (resolution, resolution + mean_rate * time_resolution):
        tolerance = rounding + 0.01 * increments.mean()
        proportions = [compute_inlier_proportion(rate, tolerance) for rate in candidates]
        if mean_increase >= 2 * tolerance and max(proportions) >= _MIN_INLIER_PROPORTION:
            return float(candidates[int(np.argmax(proportions))])
    # Where values increase by about one rounding unit, an indicator or a count also stays within it.
    # Require a ratio of time units, many distinct values and no outlier.
    if len(np.unique(values)) >= _MIN_DISTINCT_VALUES:
        for rate in unit_ratios:
            if compute_inlier_proportion(rate, 1.01 * resolution) == 1:
                return rate
    return None


def detect_rate(histories: Histories, values: np.ndarray) -> float | None:
    """Return a numeric column's increase per unit of time if it advances with time, or else None."""
    is_known = np.isfinite(values[:_DETECTION_ROWS])
    # A row that only closes the follow-up often repeats the covariates of the row before it.
    for selected in (is_known, is_known & ~histories.ends[:_DETECTION_ROWS]):
        rows = np.flatnonzero(selected)
        rate = _estimate_rate(values[rows], histories.time[rows], histories.subject[rows])
        if rate is not None:
            return rate
    return None


def check_baseline_unit(spec: ModelSpec, histories: Histories, name: str, values: np.ndarray) -> None:
    """Raise `InputError` if the column `name` appears to be an age in years while time is not in years."""
    is_age = re.search(r"(?<![a-z])age", name.casefold()) and np.nanmax(values) < _MAX_AGE_IN_YEARS
    unit = spec.time_unit or histories.time_unit or spec.time.casefold().removesuffix("s") + "s"
    if not is_age or unit.removesuffix("s") in name.casefold():
        return
    follow_up = (histories.time[histories.ends] - histories.time[histories.starts]).max()
    if UNITS_PER_YEAR.get(unit, 1.0) > 1 or follow_up > _MAX_AGE_IN_YEARS:
        raise InputError(
            f"`advance` adds the elapsed {spec.time!r} to {name!r}, but their units appear to differ. "
            f"Convert {spec.time!r} to years, or fit a column with the current age at each row."
        )


def find_rates(spec: ModelSpec, histories: Histories, numeric: Columns) -> tuple[dict[str, float], Columns]:
    """Return each advancing column's increase per unit of time, and baseline columns' current values."""
    if spec.advance is False:
        return {}, {}
    detected = {name: detect_rate(histories, values) for name, values in numeric.items()}
    rates = {name: rate for name, rate in detected.items() if rate is not None}
    current_values = {}
    for name in () if spec.advance is True else spec.advance:
        if name not in numeric:
            raise build_unknown_name_error("numeric covariate in `advance`", name, numeric)
        if name in rates:
            continue
        check_baseline_unit(spec, histories, name, numeric[name])
        rates[name] = 1.0
        changes = np.abs(np.diff(numeric[name]))[~histories.starts[1:]]
        if not (changes > _ROUNDOFF * np.nanmax(np.abs(numeric[name]))).any():
            entry_rows = np.searchsorted(histories.subject, histories.subject)
            current_values[name] = numeric[name] + histories.time - histories.time[entry_rows]
    return rates, current_values


@dataclasses.dataclass(frozen=True)
class Trajectories:
    """Formula variables as linear functions of the time since a starting point."""

    values: Columns  # [starting point]
    rates: Mapping[str, float]  # the increase per unit of time; other variables are constant

    def compute_values(self, index: np.ndarray, elapsed: np.ndarray) -> dict[str, np.ndarray]:
        """Return the variables at the time `elapsed` after each starting point in `index`."""
        return {
            name: values[index] + self.rates[name] * elapsed if name in self.rates else values[index]
            for name, values in self.values.items()
        }

    def find_switch_times(
        self, switch: Expression, lengths: np.ndarray, sample_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the starting points and elapsed times, below `lengths`, at which `switch` changes.

        Each length is divided into `sample_count` brackets, and those whose ends differ are bisected.
        """
        used_values = {name: values for name, values in self.values.items() if name in switch.variables}
        trajectories = Trajectories(values=used_values, rates=self.rates)

        def evaluate(index: np.ndarray, elapsed: np.ndarray) -> np.ndarray:
            value = switch.evaluate(trajectories.compute_values(index, elapsed))
            return np.array(list(value.values()) if isinstance(value, Mapping) else [value])

        index = np.repeat(np.arange(len(lengths)), sample_count)
        edges = lengths[:, None] * np.linspace(MARGIN, 1 - MARGIN, sample_count + 1)
        lower = edges[:, :-1].ravel()
        end = edges[:, 1:].ravel()
        indices = [np.zeros(0, int)]
        times = [np.zeros(0)]
        for _ in range(_MAX_SWITCH_ROUNDS):
            lower_value = evaluate(index, lower)
            changes = (lower_value != evaluate(index, end)).any(axis=0)
            if not changes.any():
                break
            index = index[changes]
            lower = lower[changes]
            end = end[changes]
            lower_value = lower_value[:, changes]
            upper = end
            for _ in range(40):
                middle = (lower + upper) / 2
                is_past = (lower_value != evaluate(index, middle)).any(axis=0)
                lower = np.where(is_past, lower, middle)
                upper = np.where(is_past, middle, upper)
            indices.append(index)
            times.append(upper)
            lower = upper
        return np.concatenate(indices), np.concatenate(times)
