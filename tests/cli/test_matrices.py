import json

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import jaxmarkov as jm
from jaxmarkov.cli import app

ANNUAL = "from,well,ill,worse,dead\nwell,80,20,0,0\nill,10,60,30,0\nworse,0,0,70,30\n"
RATINGS = """id,date,rating,sector
1,2000-12-31,A,bank
1,2002-03-01,B,bank
1,2003-06-01,D,bank
2,2000-12-31,B,shop
2,2002-05-01,NR,shop
3,2000-12-31,A,shop
"""


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result


def test_convert_writes_a_matrix_that_reads_back(tmp_path):
    source = tmp_path / "annual.csv"
    output_path = tmp_path / "monthly.csv"
    source.write_text(ANNUAL)
    result = run_command(
        "convert", source, "--from-cycle", 1, "--to-cycle", "1/12", "--json", "--out", output_path
    )
    document = json.loads(result.stdout)
    assert "percent" in result.stderr
    assert document["matrix"]["dead"] == {"well": 0, "ill": 0, "worse": 0, "dead": 1}
    back = jm.convert(output_path, 1, 12).matrix
    assert np.linalg.norm(back - jm.Chain(source).matrix) == pytest.approx(document["error"])
    with pytest.raises(jm.InputError, match="overwritten"):
        run_command("convert", source, "--from", 12, "--to", 1, "--out", source)
    with pytest.raises(jm.InputError, match="fraction"):
        run_command("convert", source, "--from", 12, "--to", "1/0")


def test_the_cohort_method_counts_year_ends(tmp_path):
    source = tmp_path / "ratings.csv"
    table = tmp_path / "intervals.csv"
    source.write_text(RATINGS)
    arguments = [
        "fit-discrete",
        source,
        "--state",
        "rating",
        "--snapshots",
        1,
        "--end",
        "2003-12-31",
        "--withdrawn",
        "NR",
    ]
    document = json.loads(
        run_command(*arguments, "--json", "--group", "sector", "--intervals", table, "--tests").stdout
    )
    assert document["counts"]["1"]["A"] == {"A": 4, "B": 1, "D": 0}
    assert document["matrix"]["B"] == {"A": 0, "B": 0.5, "D": 0.5}
    assert document["groups"]["bank"]["matrix"]["B"]["D"] == 1
    assert document["upper"]["A"]["D"] > 0
    assert "groups" in document["tests"]
    assert len(pd.read_csv(table)) == 27
    assert "50 refits, of which 0 failed" in run_command(*arguments, "--bootstrap", 50).stderr


def test_counts_give_a_matrix_and_a_generator(tmp_path):
    source = tmp_path / "counts.csv"
    source.write_text(",a,b,c\na,64,0,36\nb,0,9,0\n")
    document = json.loads(run_command("fit-discrete", source, "--counts", 2, "--json").stdout)
    assert document["matrix"]["a"]["a"] == pytest.approx(0.8)
    document = json.loads(
        run_command("generator", source, "--interval", 2, "--method", "qo", "--json").stdout
    )
    assert document["intensity"]["a"]["c"] == pytest.approx(-np.log(0.8))
    assert document["embeddable"]
