"""Missing codes, labels with separators, and numbers or dates that have two readings."""

import datetime
import io
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmarkov import InputError
from jaxmarkov.data import format_label, load_histories, parse_labels, read_table
from jaxmarkov.data.notices import omit_identifiers
from jaxmarkov.data.readers.missing import MISSING
from jaxmarkov.data.states import parse_recode, parse_states


def load_times(times, **options):
    return load_histories({"id": 1, "time": times, "state": 1}, **options)


def parse_state_values(values, recode=None):
    return parse_states(read_table({"state": values}).at(0), MISSING, recode, ())


@pytest.mark.parametrize(
    "missing",
    [{"smoker": 9}, {"Smoker": [8, 9]}, "smoker=9", "-99,smoker=8,smoker=9", [-99, {"smoker": "9"}]],
)
@pytest.mark.parametrize("is_file", [False, True])
def test_missing_codes_apply_by_column(missing, is_file):
    frame = pd.DataFrame({"smoker": [0, 9, 1], "school": [9, 12, 9]})
    table = read_table(io.StringIO(frame.to_csv(index=False)) if is_file else frame, missing=missing)
    np.testing.assert_array_equal(table.values("smoker"), [0, np.nan, 1])
    assert table.values("school").tolist() == [9, 12, 9]


def test_missing_codes_by_column_apply_to_times_and_stems():
    assert load_times([0, 9, 999], missing={"time": 999}).time.tolist() == [0, 9]
    wide = {"id": [1, 2], "stage1": [1, 1], "stage2": [2, 9]}
    for missing in ({"stage": 9}, {"stage2": 9}):
        assert load_histories(wide, layout="wide", state="stage", missing=missing).states == ("1", "2")


@pytest.mark.parametrize(("missing", "message"), [({"smoke": 9}, "smoker"), ("smoker=8,9", "smoker=9")])
def test_unclear_missing_option_is_rejected(missing, message):
    with pytest.raises(InputError, match=message):
        read_table({"smoker": [0, 9]}, missing=missing).values("smoker")


def test_missing_code_among_states_is_quoted_with_a_working_remedy():
    values = ["cart", "null", "NA", ""]
    states = parse_state_values(values)
    assert states.labels == ("cart",)
    assert "'NA', 'null'" in states.notices[0]
    assert "--recode NA=NA,null=null" in states.notices[0]
    states = parse_state_values(values, recode="NA=NA,null=null")
    assert (states.labels, states.notices) == (("cart", "NA", "null"), ())


def test_repeated_decimals_are_states_and_unrepeated_ones_are_not():
    ranks = np.arange(1, 101) / 101
    assert len(parse_state_values(np.tile(ranks, 2)).labels) == 100
    with pytest.raises(InputError, match="does not hold states"):
        parse_state_values(ranks)


LABELS = ["CD4>=200", "cd4>=200", "CD4<200", "<=5", "ill, treated", "well", "x = 1"]


@given(
    st.dictionaries(st.sampled_from(LABELS), st.sampled_from([*LABELS, "new", "n>=3", "a, b"]), min_size=1)
)
def test_recode_text_round_trips(changes):
    text = ",".join(f"{old}={new}" for old, new in changes.items())
    assert parse_recode(text, LABELS) == changes


def test_recode_text_may_name_absent_labels():
    assert parse_recode("A+=A, B>=1=B,A-=A", ["A", "A-"]) == {"A+": "A", "B>=1": "B", "A-": "A"}
    with pytest.raises(InputError, match="recode must map"):
        parse_recode("CD4>=200", LABELS)


@given(st.lists(st.sampled_from(LABELS)), st.sampled_from([",", ", "]))
def test_label_lists_round_trip(labels, separator):
    assert parse_labels(separator.join(labels), LABELS) == tuple(map(format_label, labels))


def test_point_before_three_digits_is_ambiguous_in_a_semicolon_file():
    text = "id;time;state\n1;0;1\n1;1.250;2\n"
    with pytest.raises(InputError, match=r"'1\.250'.*--decimal"):
        load_histories(io.StringIO(text))
    assert load_histories(io.StringIO(text), decimal=",").time[1] == 1250
    assert load_histories(io.StringIO(text), decimal=".").time[1] == 1.25
    assert load_histories(io.StringIO(text + "1;2.5;2\n")).time[1] == 1.25
    assert load_histories(io.StringIO(text.replace(";", ","))).time[1] == 1.25


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (["2003-04", "2004-05", "2006-07"], [2003, 2004, 2006]),
        (["1999/00", "2012/13"], [1999, 2012]),
        (["2003-2004", "2004-2005"], [2003, 2004]),
        (["FY2003-04", "FY2004-05"], [2003, 2004]),
    ],
)
def test_fiscal_years_are_one_year_apart(times, expected):
    histories = load_times(times)
    assert (histories.time.tolist(), histories.time_unit) == (expected, "years")


def test_two_fiscal_years_that_are_valid_months_are_ambiguous():
    with pytest.raises(InputError, match=r"fiscal year or a month.*--dates ymd"):
        load_times(["2003-04", "2004-05"])
    assert load_times(["2003-04", "2004-05"], dates="ymd").time[1] == 396 / 365.25


@pytest.mark.parametrize(
    ("times", "code"),
    [
        (["2003-01-01", "2003-01-31", "9999-12-31"], "9999-12-31"),
        (["01/01/2003", "31/01/2003", "31/12/9999 23:59"], "9999-12-31"),
        ([datetime.date(2003, 1, 1), datetime.date(2003, 1, 31), datetime.date.max], "9999-12-31"),
        (["2003-01-01", "2003-01-31", "2099-12-31", "2099-12-31"], "2099-12-31"),
        (["1900-01-01", "1900-01-01", "2003-01-01", "2003-01-31"], "1900-01-01"),
        ([20030101, 20030131, 99991231], "99991231"),
    ],
)
def test_placeholder_date_is_rejected_with_a_working_remedy(times, code):
    with pytest.raises(InputError, match=f"placeholder.*--missing {code}"):
        load_times(times)
    assert load_times(times, missing=code).time.tolist() == [0, 30 / 365.25]


def test_valid_times_near_placeholders_are_read():
    assert len(load_times([f"{year}-01-01" for year in range(1900, 2100, 20)])) == 10
    assert load_times([0, 200_001, 200_050]).time.tolist() == [0, 200_001, 200_050]


def test_invalid_packed_date_is_rejected():
    with pytest.raises(InputError, match="20030231"):
        load_times([*range(20030101, 20030110), 20030231])


@pytest.mark.parametrize("error", ["#CALC!", "#SPILL!", "#GETTING_DATA"])
def test_workbook_error_cells_are_missing(error):
    original = io.BytesIO()
    frame = pd.DataFrame({"id": 1, "time": [0, 1, 2], "state": ["a", "#REF!", "b"]})
    frame.to_excel(original, index=False, engine="openpyxl")
    edited = io.BytesIO()
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(edited, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"#REF!", error.encode()))
    edited.seek(0)
    assert load_histories(edited).states == ("a", "b")


def test_spreadsheet_errors_are_missing_in_categorical_columns():
    table = read_table({"region": ["NA", "#CALC!", "#WERT!"]}, categorical="region")
    assert table.values("region").tolist() == ["NA", None, None]


@pytest.mark.parametrize("row", ["1,{},léger,x", "1,{},a,à côté", "José,{},a,x"])
def test_rows_in_two_encodings_are_rejected(row):
    raw = f"id,time,state,site\n{row.format(0)}\n".encode("cp1252") + f"{row.format(1)}\n".encode()
    with pytest.raises(InputError, match="Ã"):
        load_histories(io.BytesIO(raw), columns=["site"])


def test_notice_for_a_skipped_last_row_keeps_its_text_out_of_shared_files():
    notices = read_table(io.StringIO("id,time,state\nBo,0,1\nBo,1,2\nAnn,,\n")).notices
    assert "Ann" in notices[0]
    assert omit_identifiers(notices) == ("Skipped a row below the table.",)


@pytest.mark.parametrize(
    "cells",
    [["about 51.5", *(f"{age}.5" for age in range(6))], ["unknown"] * 30 + [str(age) for age in range(11)]],
)
def test_measurement_with_words_is_not_read_as_a_factor(cells):
    with pytest.raises(InputError, match=f"row 1.*'{cells[0]}'.*--categorical age"):
        read_table({"age": cells}).values("age")
    assert np.isnan(read_table({"age": cells}, missing=cells[0]).values("age")[0])
