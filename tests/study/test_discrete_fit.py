"""A study's discrete-time estimator equals `fit_discrete` on each replicate's data."""

import numpy as np
import pytest

import jaxmarkov as jm

ERGODIC = [[0.7, 0.2, 0.1], [0.15, 0.6, 0.25], [0.2, 0.1, 0.7]]
PROGRESSIVE = [[0.8, 0.2, 0], [0, 0.7, 0.3], [0, 0, 1]]
RARELY_ENTERED = [[0.8, 0.2, 0], [0.3, 0.69, 0.01], [0, 0.1, 0.9]]
DESIGNS = {
    "one_cycle": (ERGODIC, {}),
    "empty_rows": (RARELY_ENTERED, {"initial": "1", "subjects": 30}),
    "several_cycles": (ERGODIC, {"interval": 3}),
    "even_gaps": (ERGODIC, {"interval": 2}),
    "boundary": (PROGRESSIVE, {"interval": 3}),
    "empty_rows_over_several_cycles": (RARELY_ENTERED, {"initial": "1", "subjects": 10, "interval": 2}),
    "missed_visits": (PROGRESSIVE, {"missed": 0.2}),
    "rarely_missed_visits": (ERGODIC, {"missed": 0.005}),
    "jitter": (ERGODIC, {"interval": 3, "jitter": 0.4}),
}


@pytest.mark.parametrize(
    "name",
    [
        name if name == "one_cycle" else pytest.param(name, marks=[pytest.mark.slow, pytest.mark.optimized])
        for name in DESIGNS
    ],
)
def test_replicates_equal_fit_discrete(name):
    matrix, design = DESIGNS[name]
    settings = {"subjects": 50, "visits": 4, "replicates": 8, "level": 0.9, "per_replicate": True} | design
    result = jm.study(jm.Chain(matrix), estimators="mle", **settings)
    for index, (_, actual) in enumerate(result.per_replicate.groupby("replicate")):
        fit = jm.fit_discrete(result.data(index), states=[1, 2, 3])
        expected = fit.transition_matrix(level=0.9).to_frame()
        assert set(actual.status) == {fit.status} == {"ok"}
        for column in ("estimate", "se", "lower", "upper"):
            np.testing.assert_allclose(actual[column], expected[column], rtol=1e-6, atol=1e-8, err_msg=column)
