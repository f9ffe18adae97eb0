"""Plain sums with text factors, which bypass formulaic, against formulaic."""

import numpy as np
import pytest

from jaxmarkov.continuous.model.formulas import build_terms


@pytest.mark.parametrize("declared_levels", [{}, {"arm": ("low", "unused", "High", "a b")}])
def test_design_equals_that_of_formulaic(declared_levels):
    columns = {
        "arm": np.array(["low", "High", "a b", "low"], object),
        "age": np.array([3.0, 1.0, 4.0, 1.5]),
        "site": np.array(["x"] * 4, object),
        "sex": np.array(["M", "F", "F", "M"], object),
    }
    plain, design = build_terms(["sex + age + site + arm"], columns, declared_levels=declared_levels)
    general, expected = build_terms(["1 + sex + age + site + arm"], columns, declared_levels=declared_levels)
    assert list(plain.formulas.values()) == [None] != list(general.formulas.values())
    assert list(plain.variables_by_column.items()) == list(general.variables_by_column.items())
    np.testing.assert_array_equal(design, expected)
    second_row = {name: values[1:2] for name, values in columns.items()}
    np.testing.assert_array_equal(plain.evaluate(second_row), expected[:, 1:2])
