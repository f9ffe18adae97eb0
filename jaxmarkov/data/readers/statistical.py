"""Stata, SPSS and SAS files: their date formats and value labels."""

import io
import re

import numpy as np
import pandas as pd

from jaxmarkov.data.labels import sort_naturally
from jaxmarkov.data.limits import MAX_ROWS, check_limit
from jaxmarkov.validation import format_label

VALUE_LABELS_KEY = "jaxmarkov.value_labels"
READER_NAMES = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".sas7bdat": "read_sas7bdat",
    ".xpt": "read_xport",
}
_EPOCH_1960 = np.datetime64("1960-01-01", "us")  # of Stata and SAS
_SPSS_EPOCH = np.datetime64("1582-10-14", "us")
_SECONDS_PER_DAY = 86_400
_MAX_SECONDS = 1e12  # about 30,000 years, well within the range of datetime64[us]
_STATA_FORMAT = re.compile(r"%-?(?:t([cCdwmqhb])|d)")
_STATA_MONTHS_PER_UNIT = {"m": 1, "q": 3, "h": 6}
# Format names, without their width.
_SPSS_DATE = re.compile(r"[AEJS]?DATE|QYR|MOYR|WKYR|DATETIME|YMDHMS")
_SAS_DATE = re.compile(
    r"DATE|DAY|DOWNAME|JULDAY|JULIAN|MINGUO|MONNAME|MONTH|MONYY|NENGO|QTRR?|YEAR|YYMON|NLDATE\w*"
    r"|(DDMMYY|MMDDYY|YYMMDD|MMYY|YYMM|YYQR?)[BCDNPS]?|(WEEK|WORD)DAT[EX]|WEEKDAY|(YY)?WEEK[UVW]"
    r"|(E|B|IS)8601DA|[A-Z]{3}DF(DD|DE|DN|DWN|MN|MY|WDX|WKX)"
)
_SAS_DATETIME = re.compile(
    r"DATETIME|DATEAMPM|MDYAMPM|DT(DATE|MONYY|WKDATX|YEAR|YYQC)|NLDATM\w*|(E|B|IS)8601(D[NTXZ]|LX)|[A-Z]{3}DFDT"
)
_DURATION = re.compile(r"[DM]?TIME|HHMM|HOUR|MMSS|TIMEAMPM|TOD|(E|B|IS)8601TM")  # in seconds


def read_statistical(raw: bytes, suffix: str, encoding: str | None) -> pd.DataFrame:
    """Return the codes of a file, with `attrs[VALUE_LABELS_KEY]` as {column: {code: label}} in code order."""
    import pyreadstat

    read = getattr(pyreadstat, READER_NAMES[suffix])
    metadata = read(io.BytesIO(raw), encoding=encoding, metadataonly=True)[1]
    check_limit(metadata.number_rows or 0, MAX_ROWS, "rows", "Fit a sample of the subjects.")
    # pyreadstat converts only some date formats, and returns the others as bare numbers.
    frame, metadata = read(io.BytesIO(raw), encoding=encoding, disable_datetime_conversion=True)
    value_labels = {}
    for name in frame.columns:
        display_format = metadata.original_variable_types.get(name) or ""
        times = _convert_times(frame[name], display_format, suffix)
        if times is not None:
            frame[name] = times
        elif raw_labels := metadata.variable_value_labels.get(name):
            labels = {
                format_label(code): format_label(text)
                for code, text in raw_labels.items()
                if format_label(text)
            }
            value_labels[format_label(name)] = {code: labels[code] for code in sort_naturally(labels)}
    frame.attrs[VALUE_LABELS_KEY] = value_labels
    return frame


def _convert_times(column: pd.Series, display_format: str, suffix: str) -> np.ndarray | None:
    """Return `column` as dates or durations, or None if `display_format` is not a time format."""
    if pd.api.types.infer_dtype(column) == "string":
        return None
    values = column.to_numpy(np.float64, na_value=np.nan)  # integers with missing values are objects
    if suffix == ".dta":
        match = _STATA_FORMAT.match(display_format)
        return _convert_stata_times(values, match[1] or "d") if match else None
    format_name = display_format.upper().rstrip("0123456789.")
    if _DURATION.fullmatch(format_name):
        return _to_timedelta(values)
    if READER_NAMES[suffix] == "read_sav":
        return _SPSS_EPOCH + _to_timedelta(values) if _SPSS_DATE.fullmatch(format_name) else None
    if _SAS_DATETIME.fullmatch(format_name):
        return _EPOCH_1960 + _to_timedelta(values)
    if _SAS_DATE.fullmatch(format_name):
        return _EPOCH_1960 + _to_timedelta(values * _SECONDS_PER_DAY)
    return None


def _convert_stata_times(values: np.ndarray, unit: str) -> np.ndarray:
    """Convert counts of the `unit` of a %t format since 1960. A period becomes its first day."""
    if unit == "b":  # the calendar is in another file; as text, the column is rejected as a time
        return np.array([None if np.isnan(day) else f"business day {day:,.0f}" for day in values], object)
    if unit in "cC":
        return _EPOCH_1960 + _to_timedelta(values / 1000)
    if unit == "d":
        return _EPOCH_1960 + _to_timedelta(values * _SECONDS_PER_DAY)
    periods = np.floor(values)
    if unit == "w":  # every year has 52 weeks, the first of which starts on 1 January
        return _add_months(periods // 52 * 12) + _to_timedelta(periods % 52 * 7 * _SECONDS_PER_DAY)
    return _add_months(periods * _STATA_MONTHS_PER_UNIT[unit])


def _add_months(month_counts: np.ndarray) -> np.ndarray:
    """Return the dates that are `month_counts` after January 1960."""
    max_months = _MAX_SECONDS / _SECONDS_PER_DAY / 31
    offsets = np.clip(month_counts, -max_months, max_months).astype("timedelta64[M]")
    return (np.datetime64("1960-01") + offsets).astype("datetime64[us]")


def _to_timedelta(seconds: np.ndarray) -> np.ndarray:
    return np.round(np.clip(seconds, -_MAX_SECONDS, _MAX_SECONDS) * 1e6).astype("timedelta64[us]")
