"""Annual discounting in every unit of time."""

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm

REWARDS = {"cost": [1, 1]}
MATRIX = [[0.9, 0.1], [0.2, 0.8]]


def build_visits(times, column="time"):
    return pd.DataFrame({"id": 1, column: times, "state": [1, 1, 2, 2, 1]})


def compute_total(chain, **keywords):
    return chain.trace(8, "1", rewards=REWARDS, **keywords).totals["cost"]


def test_quarterly_chains_discount_by_a_quarter_of_a_year():
    expected = pytest.approx((1.05 ** (-np.arange(8) / 4)).sum())
    dates = pd.date_range("2020-01-01", periods=5, freq="QS")
    chains = [
        jm.Chain(MATRIX, time_unit="quarters"),
        jm.Chain(MATRIX, cycle_length=3, time_unit="month"),
        jm.Process([[0, 1], [1, 0]], time_unit="months").chain(3),
        jm.fit_discrete(build_visits(dates), cycle=0.25).chain(),
        jm.fit_discrete(build_visits(3 * np.arange(5)), cycle=3, time_unit="months").chain(),
        jm.fit_discrete(build_visits(3 * np.arange(5), "month"), time="month", cycle=3).chain(),
        jm.fit_discrete(counts={"a": {1: [[9, 1], [2, 8]]}}, time_unit="quarters").groups["a"].chain(),
    ]
    for chain in chains:
        assert compute_total(chain, annual_discount=0.05) == expected
        assert compute_total(chain, discount=0.05) == expected
        assert compute_total(chain, discount=0.05, cycle_length=0.25) == expected
    unitless = jm.fit_discrete(build_visits(np.arange(5) / 4), cycle=0.25).chain()
    assert compute_total(unitless, discount=0.05) == expected
    assert compute_total(unitless, annual_discount=0.05, cycle_length=3, time_unit="months") == expected


def test_process_in_days_discounts_by_the_year():
    process = jm.Process([[0, 0.001], [0, 0]], time_unit="days")
    rate = 0.001 + np.log(1.035) / 365.25
    trace = process.trace(3000, "1", rewards={"days": [1, 0]}, annual_discount=0.035)
    assert trace.totals["days"] == pytest.approx(-np.expm1(-3000 * rate) / rate)


@pytest.mark.parametrize(
    ("cycle_length", "keywords", "message"),
    [
        (1, {"annual_discount": 0.03}, "time_unit"),
        (30, {"discount": 0.03}, "cycle length is 30.*time_unit"),
        (1, {"annual_discount": 3.5, "time_unit": "years"}, "0.035 for 3.5%"),
        (1, {"annual_discount": 0.03, "discount": 0.03}, "not both"),
        (1, {"time_unit": "fortnights"}, "time_unit"),
    ],
)
def test_trace_refuses_an_ambiguous_discount(cycle_length, keywords, message):
    with pytest.raises(jm.InputError, match=message):
        compute_total(jm.Chain(MATRIX, cycle_length=cycle_length), **keywords)


def test_oversized_traces_and_simulations_are_refused():
    process = jm.Process([[0, 1], [1, 0]])
    for run in (
        lambda: jm.Chain(np.eye(100)).trace(1_000_000, "1"),
        lambda: process.trace(range(10**9), "1"),
        lambda: process.simulate(10**8, [1e6]),
    ):
        with pytest.raises(jm.InputError, match="limit"):
            run()
