"""Labels, their order and the table layouts of `fit_discrete`, and the outputs of its command."""

import io
import subprocess
import sys

import pandas as pd
import pytest

import jaxmarkov as jm

LABELS = ["none", "mild, stable", "dead, any cause"]
SEQUENCE = [LABELS[index] for index in (0, 0, 1, 1, 1, 2)]


@pytest.mark.parametrize(
    "source",
    [
        {"data": SEQUENCE},
        {"data": pd.DataFrame({"id": 1, "time": range(6), "state": SEQUENCE})},
        {"counts": pd.DataFrame([[1, 1, 0], [0, 4, 2], [0, 0, 0]], LABELS, LABELS)},
    ],
)
def test_options_accept_labels_with_commas(source):
    transitions = "none->mild, stable,mild, stable->dead, any cause"
    fit = jm.fit_discrete(**source, states=",".join(LABELS), absorbing=LABELS[2], transitions=transitions)
    assert list(fit.states) == LABELS
    assert fit.values[1] == pytest.approx([0, 2 / 3, 1 / 3])


def test_declared_order_holds_for_states_and_groups():
    order = ("low", "mid", "high")
    states = pd.Categorical(["low", "mid", "high", "low", "low", "mid"], order, ordered=True)
    arms = pd.Categorical(["placebo"] * 3 + ["drug"] * 3, ["placebo", "drug"], ordered=True)
    table = pd.DataFrame({"id": [1, 1, 1, 2, 2, 2], "time": [0, 1, 2] * 2, "state": states, "arm": arms})
    fit = jm.fit_discrete(table, transitions="low->mid,mid->high", group="arm")
    assert (fit.states, list(fit.groups)) == (order, ["placebo", "drug"])
    assert jm.fit_discrete(pd.Series(states)).states == order


def test_start_stop_rows_need_snapshots():
    table = pd.DataFrame({"id": [1, 2], "start": 0, "stop": [4, 2], "from": "well", "to": "dead"})
    columns = {"time": "start", "stop": "stop", "state": "from", "to_state": "to"}
    with pytest.raises(jm.InputError, match="snapshots"):
        jm.fit_discrete(table, **columns)
    assert jm.fit_discrete(table, **columns, snapshots=1).matrix.loc["well", "dead"] == pytest.approx(2 / 6)


def test_counts_with_an_ambiguous_point_need_decimal():
    text = ";a;b\na;1.250;250\nb;100;400"
    with pytest.raises(jm.InputError, match="decimal"):
        jm.fit_discrete(counts=io.StringIO(text))
    assert jm.fit_discrete(counts=io.StringIO(text), decimal=",").values[0, 0] == pytest.approx(1250 / 1500)


def test_command_refuses_one_path_for_two_outputs(tmp_path):
    (tmp_path / "counts.csv").write_text(",a,b\na,8,2\nb,1,9\n")
    output_path = tmp_path / "result.csv"
    output_path.write_text("earlier result")
    arguments = [tmp_path / "counts.csv", "--counts", "1", "--out", output_path, "--intervals", output_path]
    result = subprocess.run(
        [sys.executable, "-m", "jaxmarkov", "fit-discrete", *arguments],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (result.returncode, output_path.read_text()) == (2, "earlier result")
    assert "--intervals" in result.stderr
