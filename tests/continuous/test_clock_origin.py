"""Moving the origin of a Gompertz clock, as from follow-up to calendar time, changes no result."""

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm

pytestmark = pytest.mark.slow
ORIGIN = 2000
SLOPE = 0.6  # exp(SLOPE x ORIGIN) overflows


@pytest.fixture(scope="module")
def fits():
    rng = np.random.default_rng(4)
    illness = np.log1p(SLOPE * rng.exponential(10, 400)) / SLOPE
    with np.errstate(invalid="ignore"):  # a falling rate may never produce a death
        death = -np.log(np.exp(-SLOPE * illness) - SLOPE * rng.exponential(0.3, 400)) / SLOPE
    rows = []
    for subject, times in enumerate(zip(illness, np.nan_to_num(death, nan=np.inf), strict=True)):
        history = [(0.0, 1), *((time, state) for time, state in zip(times, (2, 3), strict=True) if time < 6)]
        history += [(6.0, history[-1][1])] * (history[-1][1] < 3)
        rows += [(subject, *row) for row in history]
    table = pd.DataFrame(rows, columns=["subject", "time", "state"])
    options = {"transitions": ["1->2", "2->3"], "observation": "exact", "hazards": "gompertz"}
    return [jm.fit(table.assign(time=table["time"] + origin), **options) for origin in (0, ORIGIN)]


@pytest.mark.parametrize(
    "predict",
    [
        lambda fit: fit.intensity(t=1, interval="delta"),
        lambda fit: fit.transition_matrix(3, interval="delta"),
        lambda fit: fit.length_of_stay(5, interval="delta"),
    ],
    ids=["intensity", "transition_matrix", "length_of_stay"],
)
def test_predictions_do_not_depend_on_the_origin(fits, predict):
    expected, actual = map(predict, fits)
    np.testing.assert_allclose(actual.estimate, expected.estimate, rtol=1e-4, atol=1e-9)
    np.testing.assert_allclose(actual.upper, expected.upper, rtol=1e-4, atol=1e-9)


def test_simulated_histories_do_not_depend_on_the_origin(fits):
    expected, actual = (fit.simulate(seed=1) for fit in fits)
    assert actual["state"].tolist() == expected["state"].tolist()
    np.testing.assert_allclose(actual["time"] - ORIGIN, expected["time"], atol=1e-3)


def test_model_checks_do_not_depend_on_the_origin(fits):
    expected, actual = (fit.goodness_of_fit(replicates=5) for fit in fits)
    assert actual.statistic == pytest.approx(expected.statistic, rel=1e-3)
    assert actual.p == expected.p
    expected = fits[0].prevalence([1, 3]).expected
    np.testing.assert_allclose(fits[1].prevalence([ORIGIN + 1, ORIGIN + 3]).expected, expected, rtol=1e-4)
