"""Predictions and observed curves for the subjects that have specified covariate values at entry."""

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm


@pytest.fixture(scope="module")
def subjects():
    rng = np.random.default_rng(5)
    arm = np.array(["control", "drug"])[np.arange(200) % 2]
    death = rng.exponential(np.where(arm == "drug", 4, 2))
    return pd.DataFrame({"arm": arm, "years": death.clip(max=4), "died": 1 * (death < 4)})


@pytest.fixture(scope="module")
def fit(subjects):
    return jm.fit(subjects, events={"dead": ["years", "died"]}, initial_state="alive", covariates="arm")


def test_subset_restricts_survival_kaplan_meier_and_prevalence(fit, subjects):
    subset = {"arm": "drug"}
    treated = subjects[subjects.arm == "drug"]
    expected = np.exp(-2 * treated.died.sum() / treated.years.sum())
    assert fit.survival(2, "population", subset=subset).estimate == pytest.approx(expected, rel=1e-4)
    assert fit.kaplan_meier(subset=subset).estimate.iloc[-1] == pytest.approx(1 - treated.died.mean())
    prevalence = fit.prevalence([2], subset=subset)
    assert prevalence.observed.loc[2, "alive"] == (treated.years > 2).sum()
    assert prevalence.expected.loc[2, "alive"] == pytest.approx(100 * expected, rel=1e-4)


@pytest.mark.parametrize(
    ("at", "subset", "message"),
    [
        (None, {"arm": "drug"}, 'needs at="population"'),
        ("population", {"amr": "drug"}, "Did you mean 'arm'"),
        ("population", {"arm": "drugs"}, "Did you mean 'drug'"),
        ("population", "drug", "must map covariates"),
    ],
)
def test_invalid_subset_raises_input_error(fit, at, subset, message):
    with pytest.raises(jm.InputError, match=message):
        fit.survival(2, at, subset=subset)
