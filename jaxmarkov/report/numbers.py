"""Estimates as text. The values of one table share their decimal places, and undetermined ones their text."""

import math
from collections.abc import Hashable, Iterable
from typing import NamedTuple

import pandas as pd

from jaxmarkov.results.estimate import Estimate

UNDETERMINED = "not determined"
_MAX_FIXED_POINT = 1e7
_MAX_SIGNIFICANT_DIGITS = 5


class Interval(NamedTuple):
    """One estimate with its limits."""

    estimate: float
    lower: float
    upper: float
    is_determined: bool  # False if the estimate is on the boundary, unidentified or missing


def get_interval(values: Estimate, key: Hashable = None) -> Interval:
    """Return the entry `key` of `values`, or its only value if `key` is None."""
    fields = values.estimate, values.lower, values.upper, values.se
    estimate, lower, upper, se = (float(field if key is None else field.loc[key]) for field in fields)
    is_determined = not math.isnan(estimate) and (
        not math.isnan(se) or lower == upper or math.isinf(estimate)
    )
    return Interval(estimate=estimate, lower=lower, upper=upper, is_determined=is_determined)


def list_row_intervals(table: pd.DataFrame) -> list[Interval]:
    """Return the rows of `hazard_ratios` or `parameter_table`, whose `p` or `se` is NaN if undetermined."""
    # A table without either column is undetermined where a limit is infinite.
    fallback = table["upper"].replace(math.inf, math.nan)
    uncertainties = table.get("se", table.get("p", fallback))
    rows = zip(table["estimate"], table["lower"], table["upper"], uncertainties, strict=True)
    return [
        Interval(
            estimate=estimate,
            lower=lower,
            upper=upper,
            is_determined=not math.isnan(uncertainty) or lower == upper,
        )
        for estimate, lower, upper, uncertainty in rows
    ]


class NumberFormat(NamedTuple):
    """How to write the values of one quantity, whose range is `low` to `high`."""

    decimals: int
    low: float = 0.0
    high: float = math.inf
    scale: float = 1.0
    suffix: str = ""  # follows an estimate, such as "%" or " years"

    def format_number(self, value: float) -> str:
        """Return `value` with `decimals` decimal places."""
        scaled = self.scale * value
        text = f"{scaled:z,.{self.decimals}f}" if abs(scaled) < _MAX_FIXED_POINT else f"{scaled:.1e}"
        return text.replace("inf", "∞").replace("-", "−")

    def format_estimate(self, interval: Interval) -> str:
        """Return the estimate without its limits."""
        return self.format_number(interval.estimate) + self.suffix if interval.is_determined else UNDETERMINED

    def format_interval(self, interval: Interval) -> str:
        """Return the estimate with its limits. An undetermined one shows only the limits that restrict it.

        >>> PERCENT.format_interval(Interval(0.25, 0.2, 0.304, True))
        '25.0% (20.0 to 30.4)'
        >>> PERCENT.format_interval(Interval(1e-9, 0.0, 0.03, False))
        'not determined (at most 3.0%)'
        """
        estimate = self.format_estimate(interval)
        lower = self.format_number(interval.lower)
        upper = self.format_number(interval.upper)
        if interval.is_determined:
            return f"{estimate} ({lower} to {upper})" if interval.lower < interval.upper else estimate
        has_lower = interval.lower > self.low and lower != self.format_number(self.low)
        has_upper = interval.upper < self.high and upper != self.format_number(self.high)
        if has_lower and has_upper:
            return f"{estimate} ({lower} to {upper}{self.suffix})"
        if has_lower:
            return f"{estimate} (at least {lower}{self.suffix})"
        return f"{estimate} (at most {upper}{self.suffix})" if has_upper else estimate


PERCENT = NumberFormat(decimals=1, high=1.0, scale=100.0, suffix="%")
PERCENTAGE_POINTS = NumberFormat(decimals=1, low=-1.0, high=1.0, scale=100.0, suffix=" points")


def select_format(intervals: Iterable[Interval], min_decimals: int = 0, low: float = 0.0) -> NumberFormat:
    """Return the format that shows two significant digits of the width of the narrowest interval.

    >>> select_format([Interval(4.2, 3.9, 4.6, True), Interval(12.0, 8.0, 18.0, True)]).decimals
    2
    """
    determined = [item for item in intervals if item.is_determined and 0 < abs(item.estimate) < math.inf]
    if not determined:
        return NumberFormat(decimals=max(min_decimals, 2), low=low)
    widths = [item.upper - item.lower for item in determined if 0 < item.upper - item.lower < math.inf]
    largest = max(abs(item.estimate) for item in determined)
    decimals = 1 - math.floor(math.log10(min(widths, default=largest / 10)))
    max_decimals = _MAX_SIGNIFICANT_DIGITS - 1 - math.floor(math.log10(largest))
    return NumberFormat(decimals=max(min_decimals, min(decimals, max_decimals)), low=low)


def select_ratio_format(intervals: Iterable[Interval]) -> NumberFormat:
    """Return two decimal places, or more if the limits of a hazard ratio near 1 would otherwise coincide."""
    near_one = [item for item in intervals if 0.5 < item.estimate < 2]
    return NumberFormat(decimals=max(2, select_format(near_one).decimals - 1))


def format_p_value(p: float) -> str:
    """Return a p-value with three decimal places, or "" for NaN."""
    if math.isnan(p):
        return ""
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def format_level(level: float) -> str:
    """Return a confidence level such as "95%" or "97.5%"."""
    return f"{100 * level:g}%"
