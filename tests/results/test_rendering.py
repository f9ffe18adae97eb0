"""Estimates and sections as text and HTML."""

import numpy as np
import pandas as pd
import pytest

from jaxmarkov.results.estimate import Estimate
from jaxmarkov.results.rendering import Section, render_html, render_latex


def build_estimate(state_count, times=None):
    states = [f"state {index}" for index in range(state_count)]
    axes = [pd.Index(states, name="from"), pd.Index(states, name="to")]
    if times:
        axes.insert(0, pd.Index(times, name="time"))
    values = np.random.default_rng(0).uniform(0.01, 0.1, [len(axis) for axis in axes])
    return Estimate.from_bounds((values, values / 2, values * 2, values), axes, "Rates", 0.95)


@pytest.mark.parametrize("times", [None, [1.0, 2.5]])
@pytest.mark.parametrize(("state_count", "lines_per_row"), [(2, 1), (3, 2), (8, 8)])
def test_matrix_prints_every_value_in_one_block_of_80_columns(state_count, lines_per_row, times):
    estimate = build_estimate(state_count, times)
    text = repr(estimate)
    lines = text.splitlines()
    assert max(map(len, lines)) <= 80
    assert len(lines) == 3 + lines_per_row * len(estimate.estimate)
    for value in estimate.estimate.to_numpy().ravel():
        assert f"{value:.3g}" in text
        assert f"({value / 2:.3g}, {value * 2:.3g})" in text


def test_latex_escapes_every_field():
    markup = r"[\input{x} 5% & $a_b^#~<"
    escaped = r"{[}\textbackslash{}input\{x\} 5\% \& \$a\_b\textasciicircum{}\#\textasciitilde{}\textless{}"
    table = pd.DataFrame({markup: [markup]}, index=pd.Index([markup], name=markup))
    latex = render_latex([Section(title=markup, table=table, paragraphs=[markup], notices=[markup])])
    assert latex.count(escaped) == 7
    assert r"\input" not in latex


def test_estimate_exports_a_latex_row_for_each_label(tmp_path):
    values = np.array([[[0.25, 0.75]]])
    axes = [pd.Index([2.5], name="time"), pd.Index(["a"], name="from"), pd.Index(["a", "b"], name="to")]
    estimate = Estimate.from_bounds((values, values - 0.05, values + 0.05, values), axes, "P", 0.95)
    estimate.to_latex(tmp_path / "p.tex")
    lines = (tmp_path / "p.tex").read_text().splitlines()
    assert lines[2:8] == [
        r"\caption{P, with 95\% intervals}",
        r"\begin{tabular}{llrr}",
        r"\toprule",
        r"time & from & a & b \\",
        r"\midrule",
        r"2.5 & a & 0.25 (0.2, 0.3) & 0.75 (0.7, 0.8) \\",
    ]


def test_html_escapes_every_field():
    markup = "<i>x</i>"
    table = pd.DataFrame({markup: [markup]}, index=[markup])
    html = render_html([Section(title=markup, table=table, paragraphs=[markup], notices=[markup])])
    assert "<i>" not in html
    assert html.count("&lt;i&gt;x") == 6
