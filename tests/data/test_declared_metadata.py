"""Value labels, declared order and date formats that a file or a table carries."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyreadstat
import pytest

from jaxmarkov import InputError
from jaxmarkov.data import load_histories, read_table
from jaxmarkov.data.readers.cells import stack_columns
from jaxmarkov.data.readers.dates import format_date, read_times
from jaxmarkov.data.readers.missing import MISSING
from jaxmarkov.data.states import parse_states

PANEL = pd.DataFrame(
    {
        "id": [1.0, 1, 2, 2],
        "time": [0.0, 6, 0, 6],
        "state": [1.0, 3, 2, 9],
        "age": [50.0, 61, 999, 47],
        "arm": [1.0, 1, 0, 0],
    }
)
VALUE_LABELS = {
    "id": {1: "Ann", 2: "Ann"},
    "time": {0: "Baseline", 6: "Month 6"},
    "state": {1: "Well", 2: "Ill", 3: "Dead", 9: "Refused"},
    "age": {999: "Unknown"},
    "arm": {0: "Placebo", 1: "Drug"},
}


def write_file(path, frame, **metadata):
    if path.suffix == ".dta":
        pyreadstat.write_dta(frame, str(path), **metadata)
    elif path.suffix == ".xpt":
        pyreadstat.write_xport(frame, str(path), **metadata)
    else:
        pyreadstat.write_sav(frame, str(path), compress=path.suffix == ".zsav", **metadata)
    return path


@pytest.fixture(params=[".dta", ".sav", ".zsav"])
def labelled_path(request, tmp_path):
    return write_file(tmp_path / f"panel{request.param}", PANEL, variable_value_labels=VALUE_LABELS)


def test_value_labels_apply_only_to_fully_labelled_columns(labelled_path):
    histories = load_histories(labelled_path, columns=["age", "arm"])
    assert histories.subjects.tolist() == ["1", "2"]
    assert histories.time.tolist() == [0, 6, 0, 6]
    assert histories.states == ("Well", "Ill", "Dead", "Refused")
    np.testing.assert_array_equal(histories.columns["age"], [50, 61, np.nan, 47])
    assert histories.columns["arm"].tolist() == ["Drug", "Drug", "Placebo", "Placebo"]
    table = read_table(labelled_path)
    assert table.get_declared_levels("arm") == ("Placebo", "Drug")
    assert table.get_declared_levels("age") is None
    assert table.get_codes("arm").tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("missing", [9, "Refused", {"state": 9}, "state=Refused"])
def test_missing_matches_code_or_label(labelled_path, missing):
    assert load_histories(labelled_path, missing=missing).states == ("Well", "Ill", "Dead")


def test_unlabelled_missing_code_does_not_disable_labels(tmp_path):
    labels = {"state": {1: "Well", 2: "Ill", 3: "Dead"}}
    path = write_file(tmp_path / "panel.dta", PANEL, variable_value_labels=labels)
    assert load_histories(path).states == ("1", "2", "3", "9")
    assert load_histories(path, missing=9).states == ("Well", "Ill", "Dead")


@pytest.mark.parametrize(
    ("second_labels", "expected"),
    [({}, ["Well", "Ill", "Well", "Ill"]), ({1: "Ill", 2: "Dead"}, ["Well", "Ill", "Ill", "Dead"])],
)
def test_stacked_columns_keep_their_value_labels(tmp_path, second_labels, expected):
    frame = pd.DataFrame({"s1": [1.0, 2], "s2": [1.0, 2]})
    labels = {"s1": {1: "Well", 2: "Ill"}, "s2": second_labels}
    table = read_table(write_file(tmp_path / "wide.sav", frame, variable_value_labels=labels))
    states = parse_states(stack_columns([table.at(0), table.at(1)], "s"), MISSING, None, ())
    assert [states.labels[code] for code in states.codes] == expected
    assert states.labels == tuple(dict.fromkeys(expected))


SPSS_SECONDS = (np.datetime64("2003-04-01") - np.datetime64("1582-10-14")) / np.timedelta64(1, "s")


@pytest.mark.parametrize(
    ("suffix", "display_format", "value", "expected"),
    [
        (".dta", "%tdDD/NN/CCYY", 366, "1961-01-01"),
        (".dta", "%-td", -1, "1959-12-31"),
        (".dta", "%tm", 520, "2003-05-01"),
        (".dta", "%tq", 173, "2003-04-01"),
        (".dta", "%th", -1, "1959-07-01"),
        (".dta", "%tw", 53, "1961-01-08"),
        (".dta", "%tcDDmonCCYY_HH:MM", 86_400_000 * 31, "1960-02-01"),
        (".sav", "QYR8", SPSS_SECONDS, "2003-04-01"),
        (".sav", "MOYR8", SPSS_SECONDS, "2003-04-01"),
        (".sav", "ADATE10", SPSS_SECONDS, "2003-04-01"),
        (".xpt", "MONYY7.", 366, "1961-01-01"),
        (".xpt", "DDMMYYS10.", 366, "1961-01-01"),
        (".xpt", "E8601DT19.", 86_400 * 31, "1960-02-01"),
    ],
)
def test_date_formats_are_converted(tmp_path, suffix, display_format, value, expected):
    frame = pd.DataFrame({"time": [value, np.nan], "id": 1})
    path = write_file(tmp_path / f"dates{suffix}", frame, variable_format={"time": display_format})
    times = read_times(read_table(path).column("time"))
    assert (times.unit, format_date(times.values[0])) == ("date", expected)
    assert np.isnan(times.values[1])


def test_stata_integer_columns_with_missing_values(tmp_path):
    frame = pd.DataFrame({"time": [366, None], "state": [2, None]}, dtype="Int32")
    frame.to_stata(tmp_path / "integers.dta", write_index=False, value_labels={"state": {2: "Ill"}})
    raw = (tmp_path / "integers.dta").read_bytes().replace(b"%12.0g", b"%tdD_m", 1)
    (tmp_path / "integers.dta").write_bytes(raw)
    table = read_table(tmp_path / "integers.dta")
    assert format_date(read_times(table.column("time")).values[0]) == "1961-01-01"
    assert table.values("state").tolist() == ["Ill", None]


def test_labelled_codes_stack_with_text_and_partial_conflicts_are_rejected(tmp_path):
    frame = pd.DataFrame({"s1": [1.0, 2], "s2": ["Ill", "Dead"], "s3": [1.0, 7]})
    labels = {"s1": {1: "Well", 2: "Ill"}, "s3": {1: "Dead"}}
    table = read_table(write_file(tmp_path / "wide.sav", frame, variable_value_labels=labels))
    assert table.convert(stack_columns([table.at(0), table.at(1)], "s")).tolist() == [
        "Well",
        "Ill",
        "Ill",
        "Dead",
    ]
    with pytest.raises(InputError, match="--missing s3=CODE"):
        stack_columns([table.at(0), table.at(2)], "s")


def test_years_durations_and_business_calendars(tmp_path):
    def read_time_column(name, display_format):
        frame = pd.DataFrame({"time": [2003.0, 43_200]})
        path = write_file(tmp_path / name, frame, variable_format={"time": display_format})
        return read_times(read_table(path).column("time"))

    assert read_time_column("years.dta", "%ty").values[0] == 2003
    assert read_time_column("durations.sav", "DTIME12").values[1] == 0.5
    with pytest.raises(InputError, match="business day"):
        read_time_column("business.dta", "%tbnyse")


LEVELS = ("none", "mild", "unused", "severe")
GRADES = ["severe", "none", "mild"]


def build_pandas_frame(is_ordered):
    return pd.DataFrame({"grade": pd.Categorical(GRADES, LEVELS, ordered=is_ordered)})


def write_parquet(frame, directory):
    frame.to_parquet(directory / "grades.parquet", row_group_size=2)
    return directory / "grades.parquet"


@pytest.mark.parametrize(
    "build_source",
    [
        lambda _: build_pandas_frame(is_ordered=True),
        lambda _: build_pandas_frame(is_ordered=False),
        lambda _: pl.DataFrame({"grade": pl.Series(GRADES, dtype=pl.Enum(LEVELS))}),
        lambda _: pa.table({"grade": pa.DictionaryArray.from_arrays([3, 0, 1], LEVELS)}),
        lambda _: pa.table(build_pandas_frame(is_ordered=True)).to_pandas(types_mapper=pd.ArrowDtype),
        lambda directory: write_parquet(build_pandas_frame(is_ordered=False), directory),
    ],
)
def test_declared_order_holds_for_covariates_and_states(build_source, tmp_path):
    table = read_table(build_source(tmp_path))
    assert table.get_declared_levels("grade") == LEVELS
    states = parse_states(table.column("grade"), MISSING, {"mild": "some"}, ())
    assert states.has_declared_order
    assert (states.labels, states.codes.tolist()) == (("none", "some", "severe"), [2, 0, 1])


STAGES = ["stage 2", "stage 10", "stage 1"]


@pytest.mark.parametrize(
    "source",
    [
        pd.DataFrame({"stage": STAGES}, dtype="category"),
        pl.DataFrame({"stage": pl.Series(STAGES, dtype=pl.Categorical)}).reverse(),
        pa.table({"stage": pa.array(STAGES).dictionary_encode()}),
    ],
)
def test_automatic_categories_declare_no_order(source):
    table = read_table(source)
    assert table.get_declared_levels("stage") is None
    assert parse_states(table.column("stage"), MISSING, None, ()).labels == ("stage 1", "stage 2", "stage 10")


@pytest.mark.parametrize(
    "values",
    [
        pd.cut([50, 7], [5, 10, 100]),
        pd.Categorical([1.0, 2.5], [2.5, 1.0]),
        pd.Categorical([False, True], [True, False]),
    ],
)
def test_declared_levels_are_spelled_like_the_values(values):
    table = read_table({"x": values})
    assert table.get_declared_levels("x") == tuple(table.values("x")[::-1])
