"""Plots, reports and exports of a two-arm trial, against closed forms."""

import functools
import re
import xml.etree.ElementTree

import matplotlib.colors
import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm
from jaxmarkov.report.fit import build_report
from jaxmarkov.report.numbers import Interval, select_format, select_ratio_format
from jaxmarkov.report.style import create_page_axes, select_colors

approx = functools.partial(pytest.approx, rel=1e-4)
EVENTS = {"dead": ["years", "died"]}
DRUG = r"50% \new{drug} <b>"
LABELS = {"arm": "Treatment", "arm:0": "placebo", "arm:1": DRUG, "state:alive": "living"}


@pytest.fixture(scope="module")
def subjects():
    """One constant hazard, halved in arm 1, with follow-up of four years."""
    rng = np.random.default_rng(5)
    arm = np.arange(200) % 2
    death = rng.exponential(2.0 * 2**arm)
    return pd.DataFrame({"arm": arm, "years": death.clip(max=4), "died": 1 * (death < 4)})


def fit_model(subjects):
    return jm.fit(subjects, events=EVENTS, initial_state="alive", covariates="arm", time_unit="years")


@pytest.fixture(scope="module")
def fit(subjects):
    return fit_model(subjects)


@pytest.fixture(scope="module")
def rates(subjects):
    totals = subjects.groupby("arm").sum()
    return (totals.died / totals.years).to_numpy()


@pytest.fixture(scope="module")
def report(fit):
    return build_report(fit, t=2, title="Trial <1>", labels=LABELS)


@pytest.mark.parametrize("options", [{"by": "arm"}, {"at": {"arm": [0, 1]}}])
def test_each_arm_has_its_own_curves_and_numbers_at_risk(fit, subjects, rates, options):
    ax = jm.plots.survival(fit, until=3.5, ax=create_page_axes(), **options)
    for arm in (0, 1):
        observed, fitted = ax.lines[arm], ax.lines[2 + arm]
        rows = subjects[subjects.arm == arm]
        assert observed.get_ydata()[-1] == approx(1 - rows.died.mean())
        assert fitted.get_ydata() == approx(np.exp(-rates[arm] * fitted.get_xdata()))
        assert observed.get_color() == fitted.get_color()
        label, *counts = (text for text in ax.texts[1:] if text.get_color() == fitted.get_color())
        assert label.get_text() == f"arm = {arm}"
        assert len(counts) > 3
        assert [int(text.get_text()) for text in counts] == [
            (rows.years >= text.xy[0]).sum() for text in counts
        ]


def test_state_occupancy_draws_the_observed_proportion_of_each_arm(fit, subjects):
    ax = jm.plots.state_occupancy(fit, "dead", by="arm=1,0", until=3, ax=create_page_axes())
    expected = [(subjects.years[subjects.arm == arm] <= 3).mean() for arm in (1, 0)]
    assert [line.get_ydata()[-1] for line in ax.lines[:2]] == approx(expected)


def test_states_keep_their_colors_and_arms_use_others(fit):
    state_colors = select_colors(2)
    lines = jm.plots.transition_probabilities(fit, by="arm", ax=create_page_axes()).lines
    assert [line.get_color() for line in lines] == 2 * state_colors
    assert (
        jm.plots.state_occupancy(fit, "dead", ax=create_page_axes()).lines[1].get_color() == state_colors[1]
    )
    areas = jm.plots.occupancy(fit, ax=create_page_axes()).collections
    assert [matplotlib.colors.to_hex(area.get_facecolor()[0]) for area in areas] == state_colors
    survival = jm.plots.survival(fit, by="arm", ax=create_page_axes())
    assert {line.get_color() for line in survival.lines}.isdisjoint(select_colors(8))


def test_report_compares_the_arms(report, subjects, rates):
    survival = np.exp(-2 * rates)
    variance = ((2 * rates * survival) ** 2 / subjects.groupby("arm").died.sum()).sum()
    difference = survival[1] - survival[0]
    # The interval of a difference of probabilities is symmetric on the logit scale of [-1, 1].
    half_width = 1.959964 * np.sqrt(variance) / (1 - difference**2)
    lower, upper = 100 * np.tanh(np.arctanh(difference) + np.array([-half_width, half_width]))
    comparison = report.tables["comparison"]
    assert comparison.columns.tolist() == ["Placebo", DRUG, "Difference"]
    row = comparison.loc["Survival at 2 years"]
    assert row["Placebo"].startswith(f"{survival[0]:.1%} (")
    assert row["Difference"] == f"{100 * difference:.1f} points ({lower:.1f} to {upper:.1f})"
    mean_time = comparison.loc["Mean time in “living” within 2 years", DRUG]
    assert mean_time.startswith(f"{(1 - survival[1]) / rates[1]:.2f} years (")


def test_page_has_the_title_the_reference_level_and_the_method(report):
    page = report.render_html()
    assert "<h1>Trial &lt;1&gt;</h1>" in page and "<b>" not in page
    assert "&lt;b&gt; versus placebo (reference)" in page
    assert "200 intervals of exact observation" in page
    assert report.tables["formulas"].loc["living → dead", "Formula"] == "arm"


@pytest.mark.slow
def test_every_table_and_figure_exports(report, tmp_path):
    report.write_latex(tmp_path / "tables")
    report.write_figures(tmp_path / "figures", "svg")
    assert len(list((tmp_path / "tables").iterdir())) == report.render_html().count("<table>")
    assert len(list((tmp_path / "figures").iterdir())) == report.render_html().count("<img")
    latex = (tmp_path / "tables/comparison.tex").read_text("utf-8")
    assert r"Outcome & Placebo & 50\% \textbackslash{}new\{drug\} \textless{}b\textgreater{} & Diff" in latex
    assert not re.search(r"(?<!\\)%", latex)
    texts = xml.etree.ElementTree.parse(tmp_path / "figures/survival.svg").getroot().itertext()
    assert {DRUG, "Number at risk"} <= set(texts)
    with pytest.raises(jm.InputError, match="figure format"):
        report.write_figures(tmp_path, "gif")


@pytest.mark.slow
def test_undetermined_effect_reads_the_same_in_every_table(subjects):
    report = build_report(fit_model(subjects.assign(died=subjects.died * (1 - subjects.arm))), t=2)
    tables = report.tables
    assert tables["hazard_ratios"].iloc[0, 0].startswith("not determined (at most 0.0")
    assert tables["intensity"].iloc[0, 1].startswith("not determined")
    assert tables["sojourn"].iloc[0, 1].startswith("not determined")
    assert tables["parameters"].iloc[1, 0].startswith("not determined (at most −")
    assert "not determined" not in tables["intensity"].iloc[0, 0]
    assert "hazard ratio not determined" in report.render_html()


@pytest.mark.slow
def test_complement_of_an_undetermined_probability_is_undetermined(subjects):
    fit = jm.fit(subjects, events=EVENTS, initial_state="alive", transitions="alive->dead,alive->cured")
    cells = build_report(fit).tables["next_state"]["Estimate"]
    # The profile limit of a probability with no event in n is 1 - exp(-1.92 / n).
    limit = 1 - np.exp(-1.920729 / subjects.died.sum())
    assert cells["alive → cured"] == f"not determined (at most {limit:.1%})"
    assert cells["alive → dead"] == f"not determined (at least {1 - limit:.1%})"


def test_values_of_one_table_share_their_decimal_places():
    intervals = [Interval(0.2, 0.15, 0.3, True), Interval(0.0123, 0.01, 0.02, True), Interval(2, 1, 4, True)]
    rate_format = select_format([*intervals, Interval(1e-12, 0, np.inf, False)])
    assert [rate_format.format_interval(item) for item in intervals] == [
        "0.200 (0.150 to 0.300)",
        "0.012 (0.010 to 0.020)",
        "2.000 (1.000 to 4.000)",
    ]
    assert select_ratio_format([Interval(1.0021, 1.0004, 1.0038, True)]).format_number(1.0021) == "1.002"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "amr"}, "Did you mean 'arm'"),
        ({"by": "arm=0,2"}, "Unknown level of arm '2'"),
        ({"by": "arm=0"}, "compares 2 to 8 values"),
        ({"by": 3}, "must be one covariate"),
        ({"labels": {"amr": "Arm"}}, "Unknown variable in `labels`"),
        ({"labels": {"arm:2": "Drug"}}, "Unknown level of arm"),
        ({"labels": {"state:ded": "Dead"}}, "Did you mean 'dead'"),
        ({"units": "years"}, "must map names to text"),
    ],
)
def test_invalid_options_raise_input_error(fit, options, message):
    with pytest.raises(jm.InputError, match=message):
        build_report(fit, **options)
