"""Small inputs with a rule, a call and an expected result each, from `--cases DIRECTORY`."""

import json

import numpy as np
import pytest

import jaxmarkov as jm

PATH_KEYWORDS = ("data", "counts", "p")


def pytest_generate_tests(metafunc):
    directory = metafunc.config.getoption("--cases")
    cases = json.loads((directory / "cases.json").read_text(encoding="utf-8")) if directory else []
    metafunc.parametrize("case", cases, ids=[case["name"] for case in cases])


def run_case(case, directory):
    arguments = {
        name: directory / value if name in PATH_KEYWORDS and isinstance(value, str) else value
        for name, value in case["arguments"].items()
    }
    return getattr(jm, case["function"])(**arguments)


def check_value(result, name, expected):
    match name:
        case "rates":
            actual = np.exp(result.parameters["estimate"]).to_dict()
            assert actual == pytest.approx(expected, rel=1e-4)
        case "parameters":
            actual = result.parameters["estimate"][list(expected)].to_dict()
            assert actual == pytest.approx(expected, rel=1e-4)
        case "loglik":
            assert result.loglik == pytest.approx(expected, abs=1e-5)
        case "matrix":
            np.testing.assert_allclose(np.asarray(result.matrix), expected, atol=1e-6)
        case "notice_contains":
            assert any(expected in notice for notice in result.notices)
        case "state_count":
            assert len(result.states) == expected
        case _:
            pytest.fail(f"Unknown expected value {name!r}.")


def test_case(case, request):
    directory = request.config.getoption("--cases")
    expected = case["expected"]
    if "error_contains" in expected:
        with pytest.raises(jm.InputError) as raised:
            run_case(case, directory)
        assert expected["error_contains"] in str(raised.value).replace(str(directory), "")
        return
    result = run_case(case, directory)
    for name, value in expected.items():
        check_value(result, name, value)
