"""Reports and plots of a model whose time is age, with intensities that change at a break."""

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm
from jaxmarkov.continuous.model.effects import Comparison, Period
from jaxmarkov.report.fit import build_report
from jaxmarkov.report.style import create_page_axes
from jaxmarkov.report.terminology import build_terminology


@pytest.fixture(scope="module")
def table():
    """Entry at age 60, with a hazard of 0.03 until age 65 and 0.2 afterwards."""
    rng = np.random.default_rng(0)
    early = rng.exponential(1 / 0.03, 200)
    death = 60 + np.where(early < 5, early, 5 + rng.exponential(5, 200))
    entry = pd.DataFrame({"subject": [f"patient{n}" for n in range(200)], "age": 60.0, "state": "alive"})
    return pd.concat([entry, entry.assign(age=death, state="dead"), entry.head(1).assign(age=np.nan)])


@pytest.fixture(scope="module")
def fit(table):
    return jm.fit(table, time="age", observation="exact", exact_entry="dead", breaks=[65], time_unit="years")


def test_plots_name_the_period_and_the_start(fit):
    assert "for age <65 years" in jm.plots.state_diagram(fit, ax=create_page_axes()).get_title("left")
    assert "for age ≥65 years" in jm.plots.state_diagram(fit, start=70, ax=create_page_axes()).get_title(
        "left"
    )
    assert jm.plots.occupancy(fit, ax=create_page_axes()).get_xlabel() == "Time from age 60 (years)"
    assert jm.plots.prevalence(fit, ax=create_page_axes()).get_xlabel() == "Age (years)"


@pytest.mark.slow
def test_report_headline_follows_the_periods(fit, table):
    ages = table.age[table.state == "dead"]
    early_rate = (ages < 65).sum() / (ages.clip(upper=65) - 60).sum()
    survival = np.exp(-5 * early_rate)
    expected = (1 - survival) / early_rate + survival * (ages[ages > 65] - 65).mean()
    report = build_report(fit)
    text = report.render_html()
    assert f"next transition is {expected:.1f} years (" in text
    rates = report.tables["intensity"].loc["alive → dead"]
    assert rates["Age <65 years"].startswith(f"{early_rate:.3f} (")
    assert rates["Age ≥65 years"].startswith(f"{1 / (ages[ages > 65] - 65).mean():.3f} (")
    assert "patient" in " ".join(fit.notices) and "patient" not in text


def test_fit_describes_its_periods(fit):
    effect = fit.describe_effect(fit.hazard_ratios().index[0])
    assert effect.transition == ("alive", "dead")
    assert effect.comparisons == (Comparison("age", level=Period("65", None), reference=Period(None, "65")),)
    assert (fit.absorbing_states, fit.time_column, fit.default_start) == (["dead"], "age", 60)
    assert fit.breaks["age"].tolist() == [65]


@pytest.mark.parametrize(
    ("formula", "labels", "expected"),
    [
        ("arm", ("a", "b:[1]"), "Arm: b:[1] versus a (reference)"),
        ("C(arm)", (1, 2), "Arm: 2 versus 1 (reference)"),
        ("C(arm, Treatment('b'))", ("a", "b"), "Arm: a versus b (reference)"),
        ("arm", (0, 1), "Arm: 1 versus 0 (reference)"),
        ("arm", (0, 2), "Arm, per unit"),
        ("log(arm)", (1, 3), "log(arm), per unit"),
    ],
)
def test_effects_name_their_reference_level(table, formula, labels, expected):
    rows = table.assign(arm=np.array(labels)[table.index % 2])
    fit = jm.fit(rows, time="age", observation="exact", exact_entry="dead", covariates=formula)
    assert list(build_terminology(fit).group_effects(fit, fit.hazard_ratios().index)) == [expected]


@pytest.mark.slow
def test_interactions_name_both_factors(table):
    rows = table.assign(arm=np.array(["a", "b"])[table.index % 2], dose=table.index % 3)
    fit = jm.fit(rows, time="age", observation="exact", exact_entry="dead", covariates="arm * dose")
    terminology = build_terminology(fit, labels={"arm:b": "new"}, units={"dose": "mg"})
    assert list(terminology.group_effects(fit, fit.hazard_ratios().index)) == [
        "Arm: new versus a (reference), with dose at zero or the reference level",
        "Dose, per mg, with arm at zero or the reference level",
        "Interaction of [arm: new versus a (reference)] × [dose, per mg]",
    ]


@pytest.mark.slow
def test_effects_by_period_name_the_periods(table):
    rows = table.assign(arm=table.index % 2)
    fit = jm.fit(
        rows, time="age", observation="exact", exact_entry="dead", covariates="arm * period", breaks=[65]
    )
    assert list(build_terminology(fit).group_effects(fit, fit.hazard_ratios(interval="delta").index)) == [
        "Arm: 1 versus 0 (reference), with period at zero or the reference level",
        "Interaction of [arm: 1 versus 0 (reference)] × [age: ≥65 versus <65 (reference)]",
        "Age: ≥65 versus <65 (reference), with arm at zero or the reference level",
    ]
