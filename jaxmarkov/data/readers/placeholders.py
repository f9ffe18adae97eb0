"""Dates such as 9999-12-31, which databases store for an unknown or open-ended time."""

import re
from collections.abc import Collection

import numpy as np

from jaxmarkov.data.read_options import format_option
from jaxmarkov.data.readers.cells import Column
from jaxmarkov.data.readers.missing import MISSING
from jaxmarkov.errors import InputError


def _to_days(*dates: str) -> np.ndarray:
    return np.array(dates, "datetime64[D]").astype(np.float64)


_EARLIEST_DAY, _LATEST_DAY = _to_days("1000-01-02", "2900-01-01")
# These are valid dates too, so they count as placeholders only if far from the column's other dates.
_COMMON_PLACEHOLDERS = _to_days(
    *("1582-10-14", "1601-01-01", "1753-01-01", "1800-01-01", "1899-12-30", "1899-12-31", "1900-01-01"),
    *("2099-01-01", "2099-12-31", "2100-01-01", "2100-12-31", "2199-12-31", "2200-01-01", "2262-04-11"),
)
_MIN_GAP_DAYS = 15 * 365
_MIN_ROWS = 10  # in fewer rows, one distant date is not unusual


def mask_missing_dates(days: np.ndarray, missing: Collection[str]) -> np.ndarray:
    """Return `days` since 1970 with NaN on the dates that `missing` lists as YYYY-MM-DD."""
    if missing is MISSING:
        return days
    for code in missing:
        if re.fullmatch(r"\d{4}-\d\d-\d\d", code):
            try:
                days = np.where(np.floor(days) == _to_days(code), np.nan, days)
            except ValueError:  # a code such as 0000-00-00, which can only match as text
                continue
    return days


def reject_placeholder_dates(column: Column, days: np.ndarray) -> None:
    """Raise `InputError` if the earliest or latest of `days` since 1970 is a placeholder."""
    for day in np.floor([np.fmin.reduce(days, initial=np.nan), np.fmax.reduce(days, initial=np.nan)]):
        is_out_of_range = day < _EARLIEST_DAY or day > _LATEST_DAY
        if is_out_of_range or (day in _COMMON_PLACEHOLDERS and _is_isolated(day, days)):
            raise build_placeholder_error(column, np.floor(days) == day, str(np.datetime64(int(day), "D")))


def _is_isolated(day: float, days: np.ndarray) -> bool:
    dates = np.floor(days[~np.isnan(days)])
    others = np.unique(dates[dates != day])
    if not len(others) or (len(dates) < _MIN_ROWS and (dates == day).sum() == 1):
        return False
    return bool(np.abs(others - day).min() > max(_MIN_GAP_DAYS, 3 * np.diff(others).max(initial=0)))


def build_placeholder_error(column: Column, mask: np.ndarray, code: str) -> InputError:
    """Return the error for the cells in `mask`, which `missing=code` would mark as missing."""
    return column.build_cell_error(
        mask,
        "is a placeholder or a mistyped date. If it marks an open-ended interval, replace it with the date "
        f"on which observation ended. If the date is unknown, pass {format_option('missing', code)}.",
    )
