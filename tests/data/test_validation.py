"""The parsers of options."""

import numpy as np
import pandas as pd
import pytest

from jaxmarkov import InputError, validation

STATES = ("1", "2", "dead")


def test_parse_integer_is_exact_above_float_precision():
    assert validation.parse_integer(str(2**62 + 1), "seed") == 2**62 + 1
    assert validation.parse_integer(3.0, "seed", 3, 3) == 3


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, [1 / 3] * 3),
        ("uniform", [1 / 3] * 3),
        (np.float32(2), [0, 1, 0]),
        ({1: 3, "dead": 1}, [0.75, 0, 0.25]),
        (pd.Series({"dead": 1, 1: 3}), [0.75, 0, 0.25]),
        ([2, 2, 0], [0.5, 0.5, 0]),
    ],
)
def test_parse_initial_distribution_accepts_each_form(value, expected):
    assert validation.parse_initial_distribution(value, STATES).tolist() == expected


@pytest.mark.parametrize(
    ("parse", "message"),
    [
        (lambda: validation.parse_integer(1.5, "seed"), "`seed` must be a whole number"),
        (lambda: validation.parse_integer(11, "seed", 0, 10), "limit is 10"),
        (lambda: validation.parse_float(10**400, "t"), "finite number"),
        (lambda: validation.parse_positive(0, "cycle"), "above 0"),
        (lambda: validation.parse_proportion(1, "missed"), "below 1"),
        (lambda: validation.parse_transition("1-2", "transitions"), "from->to"),
        (lambda: validation.parse_transition((1, 1.0), "transitions"), "1->1"),
        (lambda: validation.parse_state_values([1, 2], STATES, "rewards"), "each of the 3 states"),
        (lambda: validation.parse_state_values(np.eye(3), STATES, "rewards"), "each of the 3 states"),
        (lambda: validation.parse_initial_distribution("ded", STATES), "Did you mean 'dead'"),
        (lambda: validation.parse_initial_distribution([1, -1, 1], STATES), "at least 0"),
        (lambda: validation.parse_initial_distribution([1, 1, 0], STATES, require_unit_sum=True), "sum to 1"),
    ],
)
def test_invalid_value_error_names_cause(parse, message):
    with pytest.raises(InputError, match=message):
        parse()


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"\xff", "not UTF-8"), (b"1->2 = 3", "not valid TOML"), (b"#" * 101, "over 100")],
)
def test_read_toml_rejects_invalid_files(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(validation, "MAX_TOML_BYTES", 100)
    path = tmp_path / "model.toml"
    path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        validation.read_toml(path)
