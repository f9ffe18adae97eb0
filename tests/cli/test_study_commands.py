"""`jaxmarkov study` and `jaxmarkov simulate`."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxmarkov as jm
from jaxmarkov.cli import app

P = [[0.6, 0.3, 0.1], [0.1, 0.5, 0.4], [0.3, 0.1, 0.6]]


def run_command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_study_file_matches_python_call_and_regenerates_replicates(tmp_path):
    file = tmp_path / "s.toml"
    file.write_text(f"subjects = [40, 60]\nestimators = ['davis', 'mle']\nseed = 3\n[truth.P]\nmatrix = {P}")
    document = json.loads(run_command("study", file, "--estimators", "root", "--replicates", 500, "--json"))
    result = jm.study({"P": jm.Chain(P)}, subjects=[40, 60], estimators="root", replicates=500, seed=3)
    # JSON has null for NaN, such as the boundary rate of an estimator that reports no boundary status.
    assert document["summary"] == result.summary.replace({float("nan"): None}).to_dict("records")
    data = pd.read_csv(
        io.StringIO(run_command("simulate", file, "--cell", 1, "--replicate", 9)), dtype={"state": str}
    )
    np.testing.assert_array_equal(data, result.data(9, cell=1))


@pytest.mark.slow
@pytest.mark.optimized
def test_davis_study_matches_published_figures(tmp_path):
    text = run_command("study", "davis", "--estimators", "davis", "--replicates", 4000, "--out", tmp_path)
    assert "P1  50 5 2.900 (0.93)" in text and max(map(len, text.splitlines())) <= 80
    from jaxmarkov.study.papers import DAVIS_PUBLISHED as paper

    actual = pd.read_csv(tmp_path / "summary.csv")
    error = actual["total_deviation_sd"] * np.sqrt(1 / 750 + 1 / actual["estimated"])
    assert (abs(actual["total_deviation"] - paper["total_deviation"]) < 4 * error).all()
    assert actual["failed"][2] == pytest.approx(0.252, abs=0.05)
    assert "Davis&#39;s estimator" in (tmp_path / "report.html").read_text()


def test_simulate_reads_a_labelled_matrix_and_does_not_overwrite_it(tmp_path):
    file = tmp_path / "p.csv"
    file.write_text(",a,b,c\na,0,1,0\nb,0,0,1\nc,1,0,0\n")
    text = run_command("simulate", file, "--subjects", 1, "--steps", 4, "--interval", 2, "--initial", "b")
    assert text.split() == ["subject,time,state", "1,0,b", "1,2,a", "1,4,c", "1,6,b", "1,8,a"]
    with pytest.raises(jm.InputError, match="overwritten"):
        run_command("simulate", file, "--out", file)
    with pytest.raises(jm.InputError, match="Did you mean 'davis'"):
        run_command("study", "davies")
