import csv
import io
import json
import os

import numpy as np
import pandas as pd
import pytest

from jaxmarkov import InputError
from jaxmarkov.data import format_text_table, read_matrix, to_json, write_atomically, write_csv, write_file
from jaxmarkov.results.estimate import Estimate

LABELS = ["<b>", "[red]", "$x$", "=1+1", "@a", "-1", "Sévère", "\x1b[2J"]
VALUES = pd.DataFrame(np.arange(64).reshape(8, 8) / 7, LABELS, LABELS)
ESTIMATE = Estimate(VALUES, VALUES - 1, VALUES + np.inf, None, "P <i>", notices=("<u>",))


def test_text_output_fits_80_columns_and_escapes_control_codes():
    text = str(ESTIMATE)
    assert max(map(len, text.splitlines())) <= 80
    assert "\x1b" not in text and "[red]" in text and "0.143 (-0.857, inf)" in " ".join(text.split())
    assert max(map(len, format_text_table(VALUES, index=False).splitlines())) <= 80


def test_notebook_display_escapes_labels():
    page = ESTIMATE._repr_html_()
    assert "&lt;b&gt;" in page and "mathjax_ignore" in page
    assert not any(tag in page for tag in ("<b>", "<i>", "<u>"))


def test_to_frame_returns_long_format():
    row = ESTIMATE.to_frame().set_index(["from", "to"]).loc["[red]", "$x$"]
    assert (row.estimate, row.lower) == (10 / 7, 10 / 7 - 1)
    series = pd.Series([1.0], ["a"])
    assert list(Estimate(series, series, series, series, "").to_frame()) == [
        "state",
        "estimate",
        "se",
        "lower",
        "upper",
    ]
    assert Estimate(1.0, 0.5, 2.0, 0.25, "").to_csv() == "estimate,se,lower,upper\n1.0,0.25,0.5,2.0\n"


def test_json_is_strict():
    document = json.loads(to_json({"p": ESTIMATE, (1, 2): np.float32("nan")}), parse_constant=pytest.fail)
    assert document["p"]["estimate"]["[red]"]["$x$"] == 10 / 7
    assert document["p"]["upper"]["<b>"]["<b>"] is document["1, 2"] is None


def test_csv_escapes_formulas_and_round_trips(tmp_path):
    cells = {cell for row in csv.reader(io.StringIO(ESTIMATE.to_csv())) for cell in row}
    assert {"'=1+1", "'@a", "-1", "-1.0"} <= cells and not {"=1+1", "@a"} & cells
    write_csv(VALUES.iloc[:7, :7], tmp_path / "p.csv", index=True)
    matrix = read_matrix(tmp_path / "p.csv")
    assert matrix.rows == matrix.columns == tuple(LABELS[:7])
    assert matrix.values.tolist() == VALUES.iloc[:7, :7].to_numpy().tolist()


def test_write_file_rejects_input_path(tmp_path):
    source = tmp_path / "in.csv"
    source.write_text("data")
    os.symlink(source, tmp_path / "soft.csv")
    os.link(source, tmp_path / "hard.csv")
    for name in ("in.csv", "soft.csv", "hard.csv"):
        with pytest.raises(InputError, match="input file"):
            write_file(tmp_path / name, "result", [str(source), VALUES])
    assert source.read_text() == "data"
    for path in (tmp_path, tmp_path / "absent" / "out.csv"):
        with pytest.raises(InputError, match="directory"):
            write_file(path, "result")


@pytest.mark.parametrize(
    ("failure", "expected_error"), [(KeyboardInterrupt, KeyboardInterrupt), (OSError, InputError)]
)
def test_failed_write_preserves_existing_file(tmp_path, failure, expected_error):
    path = tmp_path / "out.csv"
    write_file(path, "old")
    with pytest.raises(expected_error), write_atomically(path) as temporary:
        temporary.write_text("half")
        raise failure
    assert [(item.name, item.read_text()) for item in tmp_path.iterdir()] == [("out.csv", "old")]
