"""A table saved in any usual way gives the histories that were saved."""

import gzip
import io
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from jaxmarkov import InputError
from jaxmarkov.data import list_column_names, load_histories, read_table
from jaxmarkov.data.readers import files

CLEAN = pd.DataFrame(
    {
        "id": [7, 7, 7, 12, 12, 30, 30],
        "time": [0, 1.25, 2.5, 0, 0.75, 0, 1200.5],
        "state": ["Léger", "Sévère", "Décès", "Léger", "Léger", "Sévère", "Léger"],
        "age": [50.5, 51.75, 53, 61, 61.75, 0, 44],
    }
)
TEXT = CLEAN.to_csv(index=False, lineterminator="\n")
HEADER, *ROWS = TEXT.splitlines()
EUROPEAN = CLEAN.to_csv(index=False, sep=";", decimal=",", lineterminator="\n")


def assert_clean(source, **options):
    rows = load_histories(source, subject="id", time="time", state="state", columns=["age"], **options)
    assert [str(name) for name in rows.subjects[rows.subject]] == CLEAN.id.astype(str).tolist()
    assert rows.time.tolist() == CLEAN.time.tolist()
    assert [rows.states[code] for code in rows.state] == CLEAN.state.tolist()
    assert rows.columns["age"].tolist() == CLEAN.age.tolist()
    return rows


def join_lines(*parts):
    return "\n".join(parts) + "\n"


SPELLINGS = {
    "plain": TEXT,
    "windows": TEXT.replace("\n", "\r\n"),
    "old mac": TEXT.replace("\n", "\r"),
    "no last newline": TEXT.rstrip(),
    "tabs": TEXT.replace(",", "\t"),
    "bars": TEXT.replace(",", "|"),
    "aligned": CLEAN.to_string(index=False),
    "decimal commas": EUROPEAN,
    "thousands": EUROPEAN.replace("1200,5", "1.200,5"),
    "thousands in quotes": TEXT.replace("1200.5", '"1,200.5"'),
    "thousands with a space": EUROPEAN.replace("1200,5", "1\u202f200,5"),
    "quoted decimal commas": CLEAN.to_csv(index=False, decimal=","),
    "tabs and decimal commas": EUROPEAN.replace(";", "\t"),
    "declared separator": "sep=;\n" + EUROPEAN,
    "title": "Visits, as of May\n\n" + TEXT,
    "title with commas": "Visits, by patient, by year, all sites, final\n" + TEXT,
    "padded title": "Visits;;;\n;;;\n" + EUROPEAN,
    "details": "Exported by,registry\nDate,2024-01-01\n\n" + TEXT,
    "empty rows": join_lines(HEADER, "", *ROWS[:2], "   ", ",,,", *ROWS[2:], "", ",,,"),
    "spaces": TEXT.replace(",", " , "),
    "spaces before quotes": CLEAN.to_csv(index=False, quoting=1).replace(",", ", "),
    "header case": join_lines("ID,Time ,STATE,Age", *ROWS),
    "trailing separator": join_lines(HEADER, *(row + "," for row in ROWS)),
    "row numbers": CLEAN.to_csv(),
    "row names from R": join_lines(HEADER, *(f"{number},{row}" for number, row in enumerate(ROWS, 1))),
    "absent last cell": join_lines(HEADER + ",note", *ROWS[:-1], ROWS[-1] + ',"moved,\nthen lost"'),
    "totals and source": TEXT + "Total,1205,,321\n\nSource: registry\n",
    "whole numbers with a point": CLEAN.astype({"id": float}).to_csv(index=False),
    "separate accents": TEXT.replace("Sévère", "Se\u0301ve\u0300re", 1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_delimited_variants_give_equal_histories(name):
    assert_clean(io.BytesIO(SPELLINGS[name].encode()))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_common_encodings_are_detected(encoding):
    assert_clean(io.BytesIO(EUROPEAN.encode(encoding)))


@given(st.text(st.characters(categories=["Lo", "So"]), min_size=1, max_size=8))
def test_utf8_is_always_detected(text):
    table = read_table(io.BytesIO(f"id,state\n1,{text}\n".encode()))
    assert table.column("state").cells.to_pylist() == [text]


def test_other_encodings_require_encoding_option():
    raw = TEXT.encode("utf-16-le")
    with pytest.raises(InputError, match="--encoding"):
        read_table(io.BytesIO(raw))
    assert_clean(io.BytesIO(raw), encoding="utf-16-le")
    assert_clean(io.BytesIO(TEXT.encode("mac-roman")), encoding="mac-roman")
    with pytest.raises(InputError, match="klingon"):
        read_table(io.BytesIO(raw), encoding="klingon")


WRITERS = {
    "panel.xlsx": lambda path: CLEAN.to_excel(path, index=False, startrow=2, startcol=1),
    "panel.parquet": CLEAN.to_parquet,
    "panel.feather": CLEAN.to_feather,
    "panel.dta": lambda path: CLEAN.astype({"state": "category"}).to_stata(path, version=118),
    "panel.xpt": lambda path: pyreadstat.write_xport(CLEAN, str(path)),
    "panel.sav": lambda path: pyreadstat.write_sav(CLEAN, str(path)),
    "PANEL.CSV.GZ": lambda path: path.write_bytes(gzip.compress(TEXT.encode())),
    "really text.xls": lambda path: path.write_bytes(TEXT.replace(",", "\t").encode()),
}


@pytest.mark.parametrize("name", WRITERS)
def test_file_formats_give_equal_histories(name, tmp_path):
    WRITERS[name](tmp_path / name)
    assert_clean(tmp_path / name)


@pytest.mark.parametrize("name", [name for name in WRITERS if "text" not in name])
def test_truncated_file_is_rejected(name, tmp_path):
    path = tmp_path / name
    WRITERS[name](path)
    path.write_bytes(path.read_bytes()[:60])
    with pytest.raises(InputError):
        assert_clean(path)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        lambda frame: pl.from_pandas(frame).with_columns(pl.col("state").cast(pl.Categorical)).lazy(),
        pa.Table.from_pandas,
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.set_index(["id", "time"]),
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.convert_dtypes(dtype_backend="pyarrow"),
        lambda frame: frame.astype(object),
        lambda frame: frame.astype(str),
        lambda frame: frame.astype({"id": "category", "state": "category"}),
    ],
)
def test_tables_in_memory(convert):
    assert_clean(convert(CLEAN))


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT.encode("utf-16"))))
    assert_clean("-")


def test_sheet_is_selected_by_name_number_or_content(tmp_path):
    path = tmp_path / "book.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"Notes": ["About this file"]}).to_excel(book, sheet_name="Read me", index=False)
        CLEAN.to_excel(book, sheet_name="Visits", index=False)
        CLEAN[["id", "age"]].to_excel(book, sheet_name="Ages", index=False)
    assert "Visits" in assert_clean(path).notices[0]
    assert (
        list_column_names(read_table(path, sheet="ages"))
        == list_column_names(read_table(path, sheet=3))
        == ("id", "age")
    )
    with pytest.raises(InputError, match="Did you mean 'Visits'"):
        read_table(path, sheet="Visit")


@pytest.mark.parametrize("title", ["", "Visits\n"])
def test_large_file_keeps_row_numbers(title):
    table = pd.DataFrame({"id": np.arange(600_000) // 3, "time": np.arange(600_000) % 3 / 8, "state": "well"})
    table.loc[599_999, "state"] = "ill"
    rows = load_histories(io.StringIO(title + table[::-1].to_csv(index=False)))
    assert (rows.subject == table.id).all() and (rows.time == table.time).all()
    assert rows.format_rows(rows.get_state_mask(["ill"])) == f"subject 199999 (row {2 + bool(title)})"


def test_rows_are_numbered_as_in_the_file():
    rows = assert_clean(io.StringIO(join_lines("Title", "", HEADER, ROWS[0], "", " ", *ROWS[1:])))
    assert rows.row.tolist() == [4, 7, 8, 9, 10, 11, 12]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        (HEADER, "no rows"),
        (join_lines(HEADER, "#,years,,years", *ROWS), "row 2: 'years'"),
        (TEXT.replace("1.25", "1,25"), "Row 3 has more cells"),
        (TEXT.replace("1.25", "inf"), "row 3: 'inf'"),
        (TEXT.replace("1.25", "about 1"), "row 3: 'about 1'"),
        (TEXT.replace("61.0", '"61'), "Row 5 opens a quote"),
        (TEXT.replace("0.75,L", '0.75,"L'), "Row 6 opens a quote"),
        (TEXT.replace("age", "state"), "2 columns named 'state'"),
        (TEXT.replace("state", "stat"), "Did you mean 'stat'"),
        (join_lines(*ROWS), "--header"),
    ],
)
def test_malformed_input_error_names_cause(text, message):
    with pytest.raises(InputError, match=message):
        assert_clean(io.StringIO(text))


@pytest.mark.parametrize(("mark", "other_mark"), [",.", ".,"])
def test_ambiguous_decimal_mark_is_rejected(mark, other_mark):
    text = f"id;time;state\n1;0;1\n1;365;1\n1;1{mark}095;2\n"
    with pytest.raises(InputError, match=r"row 4.*--decimal"):
        load_histories(io.StringIO(text))
    assert load_histories(io.StringIO(text), decimal=other_mark).time.tolist() == [0, 365, 1095]
    assert load_histories(io.StringIO(text), decimal=mark).time.tolist() == [0, 1.095, 365]


def test_workbook_decimals_are_unambiguous(tmp_path):
    pd.DataFrame({"id": 1, "time": [0, 1.095, 365], "state": 1}).to_excel(tmp_path / "a.xlsx", index=False)
    assert load_histories(tmp_path / "a.xlsx").time.tolist() == [0, 1.095, 365]


def test_unsupported_sources_are_rejected(tmp_path, monkeypatch):
    CLEAN.to_pickle(tmp_path / "panel.pkl")
    for source, message in [
        (tmp_path / "panel.pkl", "not read"),
        (tmp_path, "Cannot read"),
        (tmp_path / "absent.csv", "no file"),
        (f"file://{tmp_path}/panel.csv", "only local files"),
        (3, "Give a path"),
    ]:
        with pytest.raises(InputError, match=message):
            read_table(source)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 1000)
    (tmp_path / "large.csv.gz").write_bytes(gzip.compress(TEXT.encode() * 100))
    with pytest.raises(InputError, match="limit is 1,000"):
        read_table(tmp_path / "large.csv.gz")


def test_covariates_are_converted_to_numbers_or_levels():
    def read_values(cells, **options):
        return read_table({"x": cells}, **options).values("x")

    np.testing.assert_array_equal(
        read_values(["1", "NA", "", "#DIV/0!", "−2", "50%"]), [1, *[np.nan] * 3, -2, 0.5]
    )
    np.testing.assert_array_equal(read_values([1, -99], missing=-99), [1, np.nan])
    assert read_values(["TRUE", "false"]).tolist() == read_values([True, False]).tolist() == [1, 0]
    assert read_values(["1", "2", "3+", None]).tolist() == ["1", "2", "3+", None]
    assert (
        read_values(pd.Categorical([1, 2])).tolist()
        == read_values([1.0, 2.0], categorical="X").tolist()
        == ["1", "2"]
    )
    assert read_values(["EU", "NA"], categorical="x").tolist() == ["EU", "NA"]
    with pytest.raises(InputError, match="row 3: 'male'"):
        read_values(["Male", "Female", "male"])
    with pytest.raises(InputError, match="row 21: '4O'"):
        read_values([*map(str, range(20)), "4O"])


@given(st.lists(st.sampled_from([*',;\t"\n\r .-', "1", "20", "id", "state", "time", "é", "\0"]), max_size=60))
@example([";", "\n", ";", "\0"])
def test_arbitrary_text_loads_or_raises_input_error(tokens):
    try:
        rows = load_histories(io.StringIO("id,time,state\n1,0,1\n" + "".join(tokens)))
    except InputError:
        return
    assert np.isfinite(rows.time).all() and rows.state.min() >= 0
