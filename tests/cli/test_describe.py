import dataclasses
import json
import shlex

import pytest
from typer.testing import CliRunner

import jaxmarkov as jm
from jaxmarkov.cli import app, options
from jaxmarkov.data import ReadOptions

RATINGS = """Customer Id;Date;Rating
1;30.12.2000;AA
1;30.12.2001;BB
1;30.12.2001;D
1;30.12.2002;BB
2;30.12.2000;AA
2;30.12.2002;NR
3;30.12.2000;AA
3;30.12.2003;AA
"""


def run_command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def test_every_reading_option_has_a_flag():
    assert {*options._TABLE_FLAGS, *options._FILE_FLAGS} == {
        field.name for field in dataclasses.fields(ReadOptions)
    }


def test_all_problems_are_listed_and_the_command_runs(tmp_path):
    path = tmp_path / "it's $(a) file.csv"
    path.write_text(RATINGS)
    document = json.loads(run_command("describe", path, "--observation", "exact", "--json"))
    assert (document["subjects"], document["intervals"], document["moves"]["AA"]) == (3, 3, {"AA": 2, "D": 1})
    years = (365 + 730 + 1095) / 365.25
    assert document["follow_up"]["total"] == pytest.approx(years)
    for remedy, problem in zip(
        ("--duplicates", "--withdrawn", "--after-absorbing"), document["problems"], strict=False
    ):
        assert remedy in problem
    program, *arguments = shlex.split(document["command"])
    assert (program, arguments[:4]) == ("jaxmarkov", ["fit", str(path), "--subject", "Customer Id"])
    assert json.loads(run_command(*arguments, "--json"))["intensity"]["estimate"]["AA"]["D"] == pytest.approx(
        1 / years
    )
    *text, command = run_command("describe", path, "--observation", "exact").splitlines()
    assert command == document["command"] and max(map(len, text)) <= 80


def test_kinds_of_observation_are_suggested():
    changes = {"id": 1, "time": range(31), "state": ["on", "off"] * 15 + ["off"]}
    assert jm.describe(changes).options["observation"] == "exact"
    deaths = {"patient": 1, "months": [0, 6, 7], "status": ["Well", "well", "Dead"]}
    names = {"subject": "patient", "time": "months", "state": "status"}
    assert jm.describe(deaths).options == names | {"recode": "well=Well", "exact_entry": "Dead"}
    sojourns = {"id": 1, "tstart": [0, 1], "tstop": [1, 3], "state": ["a", "b"]}
    assert jm.describe(sojourns).histories.time.tolist() == [0, 1, 3]


def test_dates_are_not_guessed():
    with pytest.raises(jm.InputError, match="--dates dmy"):
        jm.describe({"id": 1, "date": ["01/02/2024", "01/03/2024"], "state": 1})
