"""No output overwrites an input or another output."""

import pytest
from typer.testing import CliRunner

import jaxmarkov as jm
from jaxmarkov.cli import app
from jaxmarkov.data.output import OutputDirectory, check_outputs

MATRIX = ",a,b\na,0.9,0.1\nb,0.3,0.7\n"


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "matrix.csv").write_text(MATRIX)
    (tmp_path / "symbolic.csv").symlink_to("matrix.csv")
    (tmp_path / "hard.csv").hardlink_to("matrix.csv")
    (tmp_path / "results").mkdir()
    (tmp_path / "results" / "summary.csv").symlink_to("../matrix.csv")
    return tmp_path


@pytest.mark.parametrize("truth", ["truth = 'matrix.csv'", "[truth.P]\nmatrix = 'symbolic.csv'"])
@pytest.mark.parametrize(
    "arguments",
    [
        "simulate study.toml --out matrix.csv",
        "simulate study.toml --out hard.csv",
        "study study.toml --report symbolic.csv",
        "study study.toml --out . --report matrix.csv",
        "study study.toml --out . --report study.toml",
        "study study.toml --out results",
    ],
)
def test_commands_reject_output_that_is_an_input(directory, truth, arguments):
    (directory / "study.toml").write_text(truth)
    with pytest.raises(jm.InputError, match="input file"):
        CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    assert (directory / "matrix.csv").read_text() == MATRIX


def test_study_rejects_per_replicate_that_is_the_truth(directory):
    with pytest.raises(jm.InputError, match="input file"):
        jm.study({"P": "matrix.csv"}, per_replicate="hard.csv")
    assert (directory / "matrix.csv").read_text() == MATRIX


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("new.csv", "results/../new.csv"),
        ("hard.csv", "symbolic.csv"),
        ("hard.csv", OutputDirectory(path="results", entries=("summary.csv",))),
        ("new/summary.csv", OutputDirectory(path="new", entries=("summary.csv",))),
        ("new/blocks-1/0.npz", OutputDirectory(path="new", entries=("blocks-*",))),
        ("new", OutputDirectory(path="new/nested", entries=())),
    ],
)
def test_check_outputs_rejects_colliding_outputs(directory, first, second):
    with pytest.raises(jm.InputError, match=r"--first.*--second|--second.*--first"):
        check_outputs({"--first": first, "--second": second})


def test_check_outputs_accepts_file_in_directory_to_be_created(directory):
    tables = OutputDirectory(path="new/nested", entries=("summary.csv",))
    check_outputs({"--csv": tables, "--report": "new/report.html", "--save": None}, ["matrix.csv", None])
    assert not (directory / "new").exists()
