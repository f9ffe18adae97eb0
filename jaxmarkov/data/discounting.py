"""Units of time, and the continuous discount rate per unit."""

import math
import re

from jaxmarkov.errors import InputError

UNITS_PER_YEAR = {
    "seconds": 365.25 * 86_400,
    "minutes": 365.25 * 1_440,
    "hours": 365.25 * 24,
    "days": 365.25,
    "weeks": 365.25 / 7,
    "months": 12.0,
    "quarters": 4.0,
    "years": 1.0,
}


def infer_time_unit(column: str) -> str | None:
    """Return the unit that the name of a time column states, if it states exactly one.

    >>> [infer_time_unit(column) for column in ("Day", "followup_months", "time", "second_visit")]
    ['days', 'months', None, None]
    """
    words = re.findall(r"[a-z]+", column.casefold())
    if len(words) == 1:
        words = [words[0].removesuffix("s") + "s"]
    units = UNITS_PER_YEAR.keys() & words
    return units.pop() if len(units) == 1 else None


def _parse_rate(value: float | None, keyword: str) -> float:
    try:
        rate = 0.0 if value is None else float(value)
    except TypeError, ValueError:
        rate = math.nan
    if not 0 <= rate < math.inf:
        raise InputError(f"`{keyword}` must be a finite number and cannot be negative, not {value!r}.")
    return rate


def resolve_discount_rate(
    discount: float | None, annual_discount: float | None, time_unit: str | None
) -> float:
    """Return the continuous discount rate per unit of time.

    Args:
        discount: A continuous rate per unit of time.
        annual_discount: An annual rate: a value at t years is divided by (1 + annual_discount)^t.
        time_unit: A key of `UNITS_PER_YEAR`. Any other value means that the unit is unknown.

    >>> round(math.exp(12 * resolve_discount_rate(None, 0.035, "months")), 6)
    1.035
    """
    rate = _parse_rate(discount, "discount")
    annual_rate = _parse_rate(annual_discount, "annual_discount")
    units_per_year = UNITS_PER_YEAR.get(time_unit or "")
    if rate and annual_discount is not None:
        raise InputError("Pass either `discount` or `annual_discount`, not both.")
    if annual_rate > 1:
        raise InputError(
            f"`annual_discount` is a fraction of at most 1: pass {annual_rate / 100:g} for {annual_rate:g}%."
        )
    if units_per_year is None:
        if annual_rate:
            raise InputError(
                "`annual_discount` needs the unit of time, which is unknown. Fit with `time_unit` set, "
                'for example to "days", or pass `discount`, a continuous rate per unit of time.'
            )
        return rate
    if rate * units_per_year > math.log(2):
        raise InputError(
            f"`discount` is a continuous rate per unit of time, and with time in {time_unit}, {rate:g} is "
            "above 100% a year. Pass `annual_discount` instead, for example 0.035 for 3.5% a year."
        )
    return rate or math.log1p(annual_rate) / units_per_year
