"""The Aalen-Johansen estimator in a study, against `fit_nonparametric` on the same replicates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxmarkov as jm
from jaxmarkov.study.specs import Estimand

PROCESS = jm.Process([[-0.6, 0.4, 0.2], [0.3, -0.8, 0.5], [0, 0, 0]], states=["well", "ill", "dead"])
SETTINGS = {"initial": [0.6, 0.4, 0], "observation": "exact", "estimators": "aalen_johansen", "dropout": 0.1}
ESTIMANDS = ["probabilities", Estimand("occupancy", t=[1, 3]), Estimand("survival", t=2)]


@pytest.mark.slow
def test_replicate_equals_nonparametric_fit():
    result = jm.study(PROCESS, **SETTINGS, estimands=ESTIMANDS, replicates=3, per_replicate=True)
    rows = result.per_replicate
    rows = rows[rows.replicate == 2].set_index("estimand")
    fit = jm.fit_nonparametric(result.data(2), observation="exact", states=PROCESS.states)
    for field in ("estimate", "se"):
        matrix = np.ravel(getattr(fit.transition_matrix(1), field))
        assert_allclose(rows.loc["probabilities", field].iloc[:6], matrix, atol=1e-9)
        assert_allclose(rows.loc["occupancy", field], np.ravel(getattr(fit.occupancy([1, 3]), field)))
        assert rows.loc["survival", field] == pytest.approx(getattr(fit.survival(2), field))


@pytest.mark.slow
@pytest.mark.optimized
def test_intervals_cover_within_monte_carlo_error():
    result = jm.study(PROCESS, **SETTINGS, estimands=ESTIMANDS, subjects=300, replicates=400)
    rows = result.performance
    rows = rows[(rows.true > 0) & (rows.true < 1)]
    assert len(rows) == 13
    assert_allclose(rows.coverage, 0.95, atol=3.5 * np.sqrt(0.95 * 0.05 / 400))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"observation": "panel"}, "needs observation"), ({"estimands": Estimand("sojourn")}, "predicts only")],
)
def test_unsupported_design_or_estimand_is_refused(settings, message):
    with pytest.raises(jm.InputError, match=message):
        jm.study(PROCESS, **SETTINGS | settings, replicates=2)
