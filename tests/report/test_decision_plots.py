"""The plots of nonparametric curves and of a cost-effectiveness analysis show their results' values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmarkov as jm
from jaxmarkov.report.style import create_page_axes

TABLE = {
    "id": [1, 1, 2, 2, 3, 3, 4, 4],
    "time": [0, 1, 0, 4, 0, 2, 0, 4],
    "state": ["a", "d", "a", "a", "a", "d", "a", "a"],
    "arm": ["x", "x", "x", "x", "$y$", "$y$", "$y$", "$y$"],
}


def test_aalen_johansen_draws_each_group_with_numbers_at_risk():
    curves = jm.fit_nonparametric(TABLE, observation="exact", by="arm")
    ax = jm.plots.aalen_johansen(curves, ax=create_page_axes())
    points = {tuple(line.get_xydata()[1]) for line in ax.lines}
    assert points == {(1, 0.5), (2, 0.5)}
    texts = [text.get_text() for text in ax.texts]
    assert texts[0] == "Number at risk" and r"\$y\$" in texts
    assert texts[texts.index("x") + 1] == "2" and texts[-1] == "1"


def test_aalen_johansen_draws_each_state_without_groups():
    curves = jm.fit_nonparametric(TABLE, observation="exact")
    ax = jm.plots.aalen_johansen(curves, ax=create_page_axes())
    assert_allclose([line.get_ydata() for line in ax.lines], [[1, 0.75, 0.5, 0.5], [0, 0.25, 0.5, 0.5]])
    with pytest.raises(jm.InputError, match="state"):
        jm.plots.aalen_johansen(curves, "cured")


def test_plane_and_acceptability_curves_show_the_draws():
    usual = jm.Strategy([[0.5, 0.5], [0, 1]])
    drug = jm.Strategy(np.eye(2), initial_cost=[10, 30, 50, 70])
    settings = {"horizon": 1, "cycle_length": 1, "initial": "1", "utilities": [1, 0]}
    result = jm.analyze_cost_effectiveness({"usual": usual, "drug": drug}, **settings)
    points, mean = jm.plots.cost_effectiveness_plane(result, threshold=100, ax=create_page_axes()).collections
    assert_allclose(points.get_offsets(), [[0.25, cost] for cost in (10, 30, 50, 70)])
    assert_allclose(mean.get_offsets(), [[0.25, 40]])
    lines = jm.plots.acceptability_curves(result, [0, 100, 400], ax=create_page_axes()).lines
    assert_allclose(lines[1].get_ydata(), [0, 0.25, 1])
