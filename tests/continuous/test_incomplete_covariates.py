"""A missing covariate drops an interval only if that interval's likelihood depends on it."""

import zipfile

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm
from jaxmarkov.continuous.model import binding
from jaxmarkov.continuous.model.spec_parsing import parse_model_spec
from jaxmarkov.data import load_histories


def list_fitted_intervals(states, covariate, **keywords):
    """Return the end times of the intervals that are fitted for the first of two subjects."""
    table = pd.DataFrame({"subject": 1, "time": range(len(states)), "state": list(states), "x": covariate})
    table = pd.concat([table, pd.DataFrame({"subject": 2, "time": [0, 1], "state": "a", "x": 5.0})])
    histories = load_histories(table, subject="subject", time="time", state="state", columns=["x"])
    bound = binding.bind_model(parse_model_spec({"covariates": {"a->b": "x"}, **keywords}), histories)
    assert np.isfinite(bound.segments.design).all()
    rows = bound.histories
    return rows.time[~rows.first & (rows.subjects[rows.subject] == rows.subjects[0])].tolist()


def test_panel_interval_needs_covariate_only_if_its_transition_is_reachable():
    covariate = [1, np.nan, 1, np.nan, np.nan, np.nan]
    assert list_fitted_intervals("aaabbd", covariate, transitions="a->b,b->d") == [1, 3, 4, 5]
    assert list_fitted_intervals("aaabbd", covariate, transitions="a->b,b->a,b->d") == [1, 3]


def test_misclassified_history_ends_at_the_dropped_interval():
    model = {"transitions": "a->b,b->a", "misclassification": "a->b,b->a"}
    assert list_fitted_intervals("aabab", [1, 1, np.nan, 1, 1], **model) == [1, 2]
    assert list_fitted_intervals("aabab", [np.nan, 1, 1, 1, 1], **model) == [2, 3, 4]


@pytest.mark.slow
def test_exact_event_is_retained_when_its_covariate_is_missing(cohort):
    table = cohort(4, exact=1)
    model = {"observation": "exact", "covariates": {"a->b": "x"}}
    fit = jm.fit(table.assign(x=table["x"].where(table["state"] == "a")), **model)
    intervals = table.assign(
        to=table["state"].shift(-1), length=table.groupby("subject")["time"].diff().shift(-1)
    )
    at_risk = intervals[intervals["state"] == "a"].dropna()
    rates = (at_risk["to"] == "b").groupby(at_risk["x"]).sum() / at_risk.groupby("x")["length"].sum()
    estimate = fit.parameters["estimate"]
    np.testing.assert_allclose(np.exp(estimate[["a->b", "a->b:x"]].cumsum()), rates, rtol=1e-5)
    assert len(fit.histories) == len(table)
    assert fit.simulate(0)["x"].notna().all()


@pytest.mark.slow
def test_saved_fit_has_the_same_rows_and_no_excluded_subject(fitted, table, tmp_path):
    is_missing = (table["subject"] == 7) | (table.index % 40 == 1)
    labelled = table.assign(
        subject=table["subject"].map("patient-{:03}".format), x=table["x"].mask(is_missing)
    )
    fit = fitted(labelled, covariates="x")
    assert "patient-007" in " ".join(fit.notices)
    fit.save(tmp_path / "fit.jmfit")
    with zipfile.ZipFile(tmp_path / "fit.jmfit") as archive:
        assert not any(b"patient-007" in archive.read(name) for name in archive.namelist())
    loaded = jm.load(tmp_path / "fit.jmfit")
    np.testing.assert_array_equal(loaded.histories.row, fit.histories.row)
    restricted = fitted(labelled, covariates="x", fixed={"a->b:x": 0})
    assert loaded.likelihood_ratio(restricted).statistic == pytest.approx(
        2 * (fit.loglik - restricted.loglik)
    )
