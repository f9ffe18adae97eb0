"""Times as numbers or as dates. Inside the reader a date is a count of days since 1970."""

import dataclasses
import datetime
import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.data.read_options import format_option
from jaxmarkov.data.readers.cells import (
    Column,
    cast_cells,
    convert_to_text,
    expand_codes,
    find_distinct,
    is_number,
    mask_unknown_codes,
    parse_numbers,
)
from jaxmarkov.data.readers.missing import MISSING
from jaxmarkov.data.readers.placeholders import (
    build_placeholder_error,
    mask_missing_dates,
    reject_placeholder_dates,
)
from jaxmarkov.errors import InputError
from jaxmarkov.validation import normalize_text, parse_float

YEAR = 365.25  # days
EPOCH = 1970
_MAX_SERIAL = 2_958_465  # a spreadsheet's day number for 9999-12-31

# Formats apply after `_normalize_date` has replaced every separator by a hyphen.
_UNAMBIGUOUS_FORMATS = (
    *("%Y-%m-%d", "%Y-%m", "%m-%Y", "%Y-%b-%d", "%Y-%b"),
    *("%d-%b-%Y", "%d-%B-%Y", "%b-%d-%Y", "%B-%d-%Y", "%b-%Y", "%B-%Y", "%d-%b-%y", "%d-%B-%y", "%b-%d-%y"),
)
_FORMATS_BY_ORDER = {"dmy": ("%d-%m-%Y", "%d-%m-%y"), "mdy": ("%m-%d-%Y", "%m-%d-%y"), "ymd": ("%y-%m-%d",)}
_FIELD_PATTERNS = {"%Y": r"\d{4}", "%y": r"\d\d", "%m": r"\d\d?", "%d": r"\d\d?", "%b": r"\D+", "%B": r"\D+"}
_TIME_OF_DAY = r"^(.*?)(?:[T ,:]+(\d{1,2}:\d{2}.*))?$"
_WEEKDAY = r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\W+|(?<=\d)(st|nd|rd|th)\b"


class Times(NamedTuple):
    values: np.ndarray  # NaN where missing
    unit: str | None = None  # "date" for days since 1970, "days" for durations, "years" for fiscal years
    order: str | None = None  # of day, month and year, where the format is ambiguous
    notices: tuple[str, ...] = ()


def read_times(column: Column, order: str | None = None, missing: Collection[str] = MISSING) -> Times:
    """Read a column of numbers or of dates. Value labels never replace times."""
    times = _parse_times(mask_unknown_codes(column, missing), order, missing)
    if times.unit != "date":
        return times
    days = mask_missing_dates(times.values, missing)
    reject_placeholder_dates(column, days)
    return times._replace(values=days)


def _parse_times(column: Column, order: str | None, missing: Collection[str]) -> Times:
    if not column.is_text and column.cells.dtype.kind == "M":
        return Times(_to_days(column.cells), "date")
    if not column.is_text and column.cells.dtype.kind == "m":
        return Times(column.cells / np.timedelta64(1, "D"), "days")
    if column.is_text and _holds_dates(column, missing):
        return _read_fiscal_years(column, order, missing) or _read_dates(column, order, missing)
    values, is_invalid = parse_numbers(column, missing)
    if is_invalid.any():
        raise column.build_cell_error(
            is_invalid,
            "is not a finite number. Correct it, delete the row if it holds units or notes, "
            f"or name it as a missing value with {format_option('missing', 'CODE')}.",
        )
    if "date" in column.name.casefold():
        is_serial = (values > 20_000) & (values < 60_000)
        if (is_serial | np.isnan(values) | (values == _MAX_SERIAL)).all():
            if (values == _MAX_SERIAL).any():
                raise build_placeholder_error(column, values == _MAX_SERIAL, str(_MAX_SERIAL))
            notice = f"Column {column.name!r} holds a spreadsheet's day numbers, so times are in days."
            return Times(values, "days", None, (notice,))
    return _read_packed_dates(column, values) or Times(values)


def _read_fiscal_years(column: Column, order: str | None, missing: Collection[str]) -> Times | None:
    """Read 2003-04, 2004/05 or FY2005-2006 as their first years. Return None unless every value is one."""
    for part in (
        dataclasses.replace(column, cells=column.cells[:100]),
        column,
    ):  # the first rows usually decide
        codes, distinct_values = find_distinct(part)
        texts = [normalize_text(text) for text in distinct_values.to_pylist()]
        years = {text: _parse_fiscal_year(text) for text in texts if text not in missing}
        if None in years.values():
            return None
    if all(re.fullmatch(r"\d{4}\W(0[1-9]|1[0-2])", text) for text in years):  # also valid as months
        if order is not None or len(years) < 2:
            return None
        if len(years) == 2:
            raise column.build_cell_error(
                expand_codes([text in years for text in texts], codes, False),
                "could be a fiscal year or a month. Write fiscal years in full, as in 2003-2004, "
                f"or pass {format_option('dates', 'ymd')} for months.",
            )
    notice = f"Column {column.name!r} holds fiscal years, each of which counts as the year that it starts in."
    values = expand_codes(np.array([years.get(text, np.nan) for text in texts], np.float64), codes, np.nan)
    return Times(values=values, unit="years", notices=(notice,))


def _parse_fiscal_year(text: str) -> int | None:
    """Return the first of two consecutive years, or None if `text` is not such a pair."""
    match = re.fullmatch(r"(?i)(?:[FA]Y ?)?(\d{4}) ?[-–/_] ?(\d\d|\d{4})", text)
    return int(match[1]) if match and str(int(match[1]) + 1).endswith(match[2]) else None


def _holds_dates(column: Column, missing: Collection[str]) -> bool:
    cells = column.cells
    sample = [cells[index].as_py() for index in range(0, len(cells), len(cells) // 50 + 1)]
    texts = [text for text in map(normalize_text, filter(None, sample)) if text not in missing]
    if not texts:  # a column that is nearly empty
        texts = [
            text
            for text in map(normalize_text, cells.drop_null().unique()[:50].to_pylist())
            if text not in missing
        ]
    return 2 * sum(map(_looks_like_date, texts)) > len(texts)


def _looks_like_date(text: str) -> bool:
    if re.fullmatch(r"\d{1,4}\.\d{1,2}\.\d{1,4}\.?", text):
        return True
    return not is_number(text) and bool(
        re.search(r"\d{4}|\d\d?[-/. ]+\w+[-/. ]+\d\d|\d[A-Za-z]{3}\d\d", text)
    )


def _to_days(timestamps: np.ndarray) -> np.ndarray:
    return (timestamps.astype("datetime64[us]", copy=False) - np.datetime64(0, "us")) / np.timedelta64(1, "D")


def _read_packed_dates(column: Column, values: np.ndarray) -> Times | None:
    """Recognise 20030521 and 200305, whose differences as numbers mean nothing."""
    head = values[:100]
    if ((head != 0) & ((head < 1900 * 100) | (head >= 10**8))).any():  # the first rows usually decide
        return None
    codes, distinct_values = pd.factorize(values)
    for date_format, scale in (("%Y%m%d", 10_000), ("%Y%m", 100)):
        is_in_range = (
            (distinct_values > 1900 * scale) & (distinct_values < 2100 * scale) & (distinct_values % 1 == 0)
        )
        is_placeholder = np.isin(distinct_values // scale, (2999, 8888, 9998, 9999))
        if not is_in_range.any() or not (is_in_range | is_placeholder | (distinct_values == 0)).all():
            continue
        texts = np.where(is_in_range, distinct_values, 0).astype(np.int64).astype(str)
        days = _to_days(pd.to_datetime(texts, format=date_format, errors="coerce").to_numpy())
        is_invalid = np.isnan(days)
        if not is_invalid.any():
            notice = f"Numbers in column {column.name!r} were read as dates, year first."
            return Times(expand_codes(days, codes, np.nan), "date", None, (notice,))
        # An arbitrary number is a valid date about one time in ten, and 0 is also a usual first time.
        valid_count = (~is_invalid).sum()
        if valid_count >= 5 * (is_invalid & ~is_placeholder).sum():
            code = distinct_values[is_invalid][0]
            remedy = f"{column.name}=0" if code == 0 else f"{code:.0f}"
            raise build_placeholder_error(column, values == code, remedy)
    return None


def _read_dates(column: Column, order: str | None, missing: Collection[str]) -> Times:
    if missing is MISSING and (timestamps := cast_cells(column.cells, "datetime64[us]")) is not None:
        return Times(_to_days(timestamps), "date")
    codes, distinct_values = find_distinct(column)
    texts = pd.Series([normalize_text(text) for text in distinct_values.to_pylist()], dtype=object)
    is_missing = texts.isin(missing).to_numpy()
    parts = texts.mask(is_missing, "").str.extract(_TIME_OF_DAY)
    day_codes, date_texts = pd.factorize(parts[0])
    dates = pd.Series([_normalize_date(text) for text in date_texts], dtype="string[pyarrow]")
    unambiguous_days = _parse_dates(dates, _UNAMBIGUOUS_FORMATS)
    time_of_day = _parse_times_of_day(parts[1])
    days_by_order = {
        name: np.where(np.isnan(unambiguous_days), _parse_dates(dates, date_formats), unambiguous_days)[
            day_codes
        ]
        + time_of_day
        for name, date_formats in _FORMATS_BY_ORDER.items()
        if order in (None, name)
    }
    failures = {name: np.isnan(days) & ~is_missing for name, days in days_by_order.items()}
    best_order = min(failures, key=lambda name: failures[name].sum())
    if failures[best_order].any():
        raise column.build_cell_error(
            expand_codes(failures[best_order], codes, False),
            f"is not a date{f' in the order {best_order}' if order else ' like the others'}. Write it like "
            f"2003-05-21, or name it as a missing value with {format_option('missing', 'CODE')}.",
        )
    days = days_by_order[best_order]
    valid_orders = [name for name in days_by_order if not failures[name].any()]
    is_ambiguous = np.any([(days_by_order[name] != days) & ~is_missing for name in valid_orders], axis=0)
    if is_ambiguous.any():
        raise column.build_cell_error(
            expand_codes(is_ambiguous, codes, False),
            "can be read in more than one way, and no date in the column tells day, month and year apart. "
            f"Give their order with {' or '.join(format_option('dates', name) for name in valid_orders)}.",
        )
    notices: tuple[str, ...] = ()
    if dates.str.fullmatch(r"(\d\d?|\D+)-\w+-\d\d").any():
        notices = (
            f"Two-digit years in column {column.name!r} were taken to be {_format_two_digit_range()}.",
        )
    resolved_order = best_order if order or len(valid_orders) == 1 else None
    return Times(
        expand_codes(np.where(is_missing, np.nan, days), codes, np.nan), "date", resolved_order, notices
    )


def _normalize_date(text: str) -> str:
    text = re.sub(r"(?i)\bsept\b", "Sep", re.sub(_WEEKDAY, "", text))
    if quarter := re.fullmatch(r"(?i)(\d{4})\W?Q([1-4])|Q([1-4])\W?(\d{4})", text):
        return f"{quarter[1] or quarter[4]}-{3 * int(quarter[2] or quarter[3]) - 2}"
    return "-".join(re.findall(r"\d+|[^\W\d年月日]+", re.sub(r"(?i)^(\d{4})m(?=\d)", r"\1-", text)))


def _get_max_two_digit_year() -> int:
    """Return the latest year that two digits denote. Planned visits are at most 10 years ahead."""
    return datetime.date.today().year + 10


def _format_two_digit_range() -> str:
    return f"from {_get_max_two_digit_year() - 99} to {_get_max_two_digit_year()}"


def _parse_dates(dates: pd.Series, date_formats: tuple[str, ...]) -> np.ndarray:
    days = np.full(len(dates), np.nan)
    for date_format in date_formats:
        pattern = re.sub(
            "%.", lambda field: _FIELD_PATTERNS[field[0]], date_format
        )  # a parse that fails is slow
        is_pending = np.isnan(days) & dates.str.fullmatch(pattern).to_numpy(bool)
        if is_pending.any():
            timestamps = pd.to_datetime(dates[is_pending].astype(object), format=date_format, errors="coerce")
            if "%y" in date_format:
                timestamps = timestamps.mask(
                    timestamps.dt.year > _get_max_two_digit_year(), timestamps - pd.DateOffset(years=100)
                )
            days[is_pending] = _to_days(timestamps.to_numpy())
    return days


def _parse_times_of_day(times: pd.Series) -> np.ndarray:
    """Return times of day in days, in UTC where they name a zone."""
    codes, distinct_values = pd.factorize(times)
    timestamps = pd.to_datetime(
        [f"1970-01-01 {text}" for text in distinct_values], format="mixed", utc=True, errors="coerce"
    )
    return expand_codes(_to_days(timestamps.tz_localize(None).to_numpy()), codes, 0.0)


def is_date(value: object) -> bool:
    """Return whether the value of an option is meant as a date.

    >>> is_date("2003-05-21"), is_date("21 May 2003"), is_date("2003.5"), is_date(2003)
    (True, True, False, False)
    """
    if isinstance(value, str):
        return _looks_like_date(normalize_text(value))
    return isinstance(value, datetime.date | np.datetime64)


def read_time(value: object, name: str, order: str | None = None) -> float:
    """Read the value of the option `name`: a date as days since 1970, and a number as it is."""
    try:
        if is_date(value):
            cell = convert_to_text([str(value)])
            return float(_read_dates(Column(name, cell, np.ones(1, int)), order, MISSING).values[0])
        return parse_float(value, name)
    except TypeError, ValueError:
        raise InputError(
            f"{name}: {str(value)!r} is neither a number nor a clear date such as 2003-05-21."
        ) from None


def format_date(days: float) -> str:
    """Return a count of days since 1970 as a date such as 2003-05-21."""
    return str(np.datetime64(int(np.floor(days)), "D"))


@dataclasses.dataclass(frozen=True)
class TimeFormat:
    """Whether the table's times are dates, and in which order. Time options must have the same format."""

    has_dates: bool
    order: str | None = None

    def read(self, value: object, name: str) -> float:
        if is_date(value) != self.has_dates:
            kind = (
                "dates, so give a date such as 2003-05-21" if self.has_dates else "numbers, so give a number"
            )
            raise InputError(f"{name}: cannot use {str(value)!r}. The table's times are {kind}.")
        return read_time(value, name, self.order)

    def format_time(self, time: float) -> str:
        return format_date(time) if self.has_dates else f"{time:.15g}"
