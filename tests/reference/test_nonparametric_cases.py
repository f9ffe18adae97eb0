"""Aalen-Johansen and Nelson-Aalen estimates against those of `survfit` in R's survival."""

import json

from numpy.testing import assert_allclose

import jaxmarkov as jm


def pytest_generate_tests(metafunc):
    directory = metafunc.config.getoption("--reference")
    cases = json.loads((directory / "extensions.json").read_text()) if directory else []
    cases = [case for case in cases if case["tier"] == "nonparametric"]
    metafunc.parametrize("case", cases, ids=[case["name"] for case in cases])


def test_estimates_and_standard_errors_match_survfit(case, reference):
    fit = jm.fit_nonparametric(reference / "data" / case["data"], **case["options"])
    expected = case["expected"]
    times = expected["times"]
    transitions = expected.get("transitions", case["options"]["transitions"])
    assert set(fit.groups) == set(expected["groups"])
    for name, curves in fit.groups.items():
        results = {
            "occupancy": (curves.occupancy(times), expected["states"]),
            "restricted_mean": (curves.length_of_stay(times), expected["states"]),
            "cumulative_hazard": (curves.compute_cumulative_hazard(times), transitions),
        }
        for quantity, (result, columns) in results.items():
            for field in ("estimate", "se"):
                values = expected["groups"][name][quantity][field]
                assert_allclose(getattr(result, field)[columns], values, rtol=0, atol=1e-8)
