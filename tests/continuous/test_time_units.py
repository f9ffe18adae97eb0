"""Discounting in the fit's unit of time, and sojourns that span several periods."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmarkov as jm


def test_annual_discount_is_the_same_in_any_unit(table, fitted, plain):
    expected = plain.length_of_stay(10, discount=np.log(1.035)).estimate
    in_days = table.assign(time=table["time"] * 365.25)
    by_keyword = fitted(in_days, time_unit="day")
    by_name = fitted(in_days.rename(columns={"time": "study_days"}), time="study_days")
    for fit in (by_keyword, by_name):
        assert fit.time_unit == "days"
        actual = fit.length_of_stay(3652.5, annual_discount=0.035)
        assert_allclose(actual.estimate / 365.25, expected, rtol=1e-6)
        assert "3.5% a year" in actual.title
        with pytest.raises(jm.InputError, match="above 100% a year"):
            fit.visits(discount=np.log(1.035))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"annual_discount": 0.035}, "time_unit"),
        ({"annual_discount": 3.5}, "0.035 for 3.5%"),
        ({"annual_discount": 0.035, "discount": 0.03}, "not both"),
        ({"interval": "simulation", "draws": 10**9}, "1,000,000,000 draws"),
    ],
)
def test_invalid_keywords_raise_input_error(plain, keywords, message):
    with pytest.raises(jm.InputError, match=message):
        plain.length_of_stay(5, **keywords)


@pytest.mark.parametrize("start", [0.0, 1.5, 3.0])
def test_sojourn_and_next_state_follow_the_periods(periods, oracle, start):
    before, after = (oracle(periods.parameters, breaks=[2]).q({"time": time})[:2] for time in (0.0, 2.0))
    exits_before = -np.diag(before)
    exits_after = -np.diag(after)
    survival = np.exp(-exits_before * max(2 - start, 0))
    sojourn_before = (1 - survival) / exits_before
    sojourn_after = survival / exits_after
    assert_allclose(periods.sojourn(start=start).estimate, sojourn_before + sojourn_after, rtol=1e-9)
    expected = sojourn_before[:, None] * before.clip(0) + sojourn_after[:, None] * after.clip(0)
    assert_allclose(periods.next_state(start=start).estimate[:2], expected, rtol=1e-9)
    assert (periods.sojourn(start=start).se > 0).all()
