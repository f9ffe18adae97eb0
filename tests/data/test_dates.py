import datetime

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmarkov import InputError
from jaxmarkov.data import load_histories

DATES = [datetime.date(1999, 12, 30), datetime.date(2001, 3, 4), datetime.date(2004, 9, 2)]
YEARS = [(date - DATES[0]).days / 365.25 for date in DATES]


def load_times(times, **options):
    return load_histories({"id": 1, "time": times, "state": 1, "born": "1950-06-15"}, **options)


@pytest.mark.parametrize(
    "date_format",
    [
        *(
            "%Y-%m-%d",
            "%Y/%m/%d",
            "%Y%m%d",
            "%d-%m-%Y",
            "%d.%m.%Y",
            "%m/%d/%Y",
            "%m/%d/%y",
            "%d%b%Y",
            "%d-%b-%y",
        ),
        *("%d %B %Y", "%b %d, %Y", "%A, %B %d, %Y", "%Y年%m月%d日", "%d/%m/%Y 14:30", "%m/%d/%Y 2:30:00 PM"),
        *("%Y-%m-%dT08:00:00", "%Y-%m-%dT08:00:00+05:30", "%Y-%m-%d 08:00:00.5Z", "%d%b%Y:08:00:00"),
    ],
)
def test_date_formats_are_parsed(date_format):
    rows = load_times([date.strftime(date_format) for date in DATES])
    assert rows.time == pytest.approx(YEARS, abs=1e-12)
    assert rows.time_unit == "years"
    assert "years since each subject's first row" in rows.notices[-1]


@pytest.mark.parametrize(
    "times",
    [
        DATES,
        pd.to_datetime(DATES),
        pd.to_datetime(DATES).tz_localize("UTC").tz_convert("Asia/Tokyo"),
        [19991230, 20010304, 20040902],
        [DATES[0], "2001-03-04", "2 Sept 2004"],
        ["30/12/1999", "2001-03-04", "2nd September 2004"],
    ],
)
def test_typed_and_mixed_dates(times):
    assert load_times(times).time == pytest.approx(YEARS, abs=1e-12)


@pytest.mark.parametrize(
    "times", [["2001-01", "2001-07"], ["2001Q1", "2001Q3"], ["Jan 2001", "Jul 2001"], [200101, 200107]]
)
def test_months_and_quarters(times):
    assert load_times(times).time[1] == 181 / 365.25


def test_zones_and_durations():
    assert load_times(["2001-01-01T12:00+02:00", "2001-01-01T12:00-04:00"]).time[1] == pytest.approx(
        0.25 / 365.25
    )
    rows = load_times(pd.to_timedelta([0, 36], "h"))
    assert (rows.time.tolist(), rows.time_unit) == ([0, 1.5], "days")


def test_ambiguous_date_order_is_rejected():
    times = ["01/02/2024", "01/03/2024"]
    with pytest.raises(InputError, match=r"'01/02/2024'.*--dates dmy.*--dates mdy"):
        load_times(times)
    assert load_times(times, dates="dmy").time[1] == 29 / 365.25
    assert load_times(times, dates="mdy").time[1] == 1 / 365.25
    with pytest.raises(InputError, match="--dates ymd"):
        load_times(["21-03-15", "22-04-16"])


@pytest.mark.parametrize("invalid_date", ["12/31/2001", "31/02/2001", "soon"])
def test_inconsistent_date_is_rejected(invalid_date):
    with pytest.raises(InputError, match=f"row 3: '{invalid_date}'"):
        load_times(["30/12/1999", "30/12/2000", invalid_date])


def test_two_digit_years_are_not_in_the_far_future():
    assert load_times(["30-Dec-65", "30-Dec-05"]).time[1] == pytest.approx(40, abs=0.01)


@given(
    st.lists(st.dates(datetime.date(1900, 1, 1), datetime.date(2099, 1, 1)), min_size=1, unique=True).map(
        sorted
    ),
    st.booleans(),
)
def test_dates_are_parsed_correctly_or_rejected_as_ambiguous(dates, day_first):
    try:
        rows = load_times([date.strftime("%d/%m/%Y" if day_first else "%m/%d/%Y") for date in dates])
    except InputError:
        assert all(date.day <= 12 for date in dates)
    else:
        assert rows.time == pytest.approx([(date - dates[0]).days / 365.25 for date in dates])


def test_origin_sets_time_zero():
    calendar = load_times(DATES, calendar=True)
    assert calendar.calendar and calendar.time[0] == pytest.approx(2000, abs=0.01)
    assert calendar.to_time("2001-03-04") == calendar.time[1]
    assert calendar.to_time(2002.5) == 2002.5
    fixed = load_times(DATES, origin="1998-12-30")
    assert fixed.time[0] == 365 / 365.25 == fixed.to_time(DATES[0])
    assert load_times(DATES, origin="born").time[0] == (DATES[0] - datetime.date(1950, 6, 15)).days / 365.25
    with pytest.raises(InputError, match="--origin calendar"):
        load_times(DATES).to_time(DATES[1])
    with pytest.raises(InputError, match="times are numbers"):
        load_times([0, 1]).to_time(DATES[1])
