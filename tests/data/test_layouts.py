"""Start/stop tables, wide tables, composite subjects and the default observation scheme."""

import dataclasses
import io
import itertools
import json

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm
from jaxmarkov.continuous.model.spec_parsing import parse_model_spec
from jaxmarkov.data import KINDS, load_histories

SOJOURNS = {"time": "start", "stop": "stop", "state": "from", "to_state": "to"}
SOJOURN_HEADER = "id,start,stop,from,to"


def load_text(header, text, **options):
    return load_histories(io.StringIO("\n".join([header, *text.split()])), is_continuous_time=True, **options)


def format_rows(rows):
    return " ".join(
        f"{time:.4g}:{rows.states[code]}" for time, code in zip(rows.time, rows.state, strict=True)
    )


def test_start_stop_table_requires_observation():
    with pytest.raises(jm.InputError, match=r"--observation exact.*--observation panel"):
        load_text(SOJOURN_HEADER, "1,0,2,a,b", **SOJOURNS)


@pytest.mark.parametrize(
    "lines", list(itertools.permutations(["1,0,2,a,b", "1,2,2,b,c", "1,2,2,c,d", "1,2,5,d,"]))
)
def test_zero_length_sojourns_keep_their_transitions_in_any_row_order(lines):
    rows = load_text(SOJOURN_HEADER, " ".join(lines), observation="exact", **SOJOURNS)
    assert format_rows(rows) == "0:a 2:b 2:c 2:d 5:d"


def test_zero_length_sojourn_in_table_with_a_row_per_possible_transition():
    text = "1,0,2,a,b,1 1,0,2,a,d,0 1,2,2,b,a,0 1,2,2,b,d,1"
    rows = load_text(f"{SOJOURN_HEADER},status", text, observation="exact", event="status", **SOJOURNS)
    assert format_rows(rows) == "0:a 2:b 2:d"


def test_duplicates_keep_orders_absorbing_state_last():
    text = "1,0,a 1,2,dead 1,2,b 1,2,b"
    rows = load_text("id,time,state", text, exact_entry="dead", duplicates="keep")
    assert format_rows(rows) == "0:a 2:b 2:dead"
    with pytest.raises(jm.InputError, match="conflict"):
        load_text("id,time,state", "1,0,a 1,2,a 1,2,b", duplicates="keep")


@pytest.mark.parametrize("code", ["0", "none", "99"])
def test_code_only_at_stops_is_ambiguous_until_model_names_states(code):
    text = f"1,0,2,a,b 1,2,3,b,{code}"
    options = SOJOURNS | {"observation": "exact"}
    with pytest.raises(jm.InputError, match=f"--recode {code}=censored"):
        load_text(SOJOURN_HEADER, text, **options)
    assert format_rows(load_text(SOJOURN_HEADER, text, recode=f"{code}=censored", **options)) == "0:a 2:b 3:b"
    assert format_rows(load_text(SOJOURN_HEADER, text, known_states="a,b", **options)) == "0:a 2:b 3:b"
    assert (
        format_rows(load_text(SOJOURN_HEADER, text, known_states=["a", "b", code], **options))
        == f"0:a 2:b 3:{code}"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"to_state": "event", "state": "istate"},
        {"to_state": "event", "state": None, "initial_state": "well"},
        {"event": "event"},
    ],
)
def test_survival_layout_with_and_without_istate(options):
    text = "1,2,3,censor,ill 1,0,1,censor,well 1,1,2,ill,well 1,3,6,dead,ill"
    header = "id,tstart,tstop,event," + ("other" if "initial_state" in options else "istate")
    rows = load_text(header, text, stop="tstop", observation="exact", **options)
    assert format_rows(rows) == "0:well 1:well 2:ill 3:ill 6:dead"


def test_list_of_changes_is_not_a_panel_by_default():
    text = " ".join(f"{subject},0,a {subject},1,b {subject},2,dead" for subject in range(3))
    with pytest.raises(jm.InputError, match="No state repeats"):
        load_text("id,time,state", text, exact_entry="dead")
    assert len(load_text("id,time,state", text, observation="panel")) == 9
    assert len(load_text("id,time,state", f"{text} 9,0,a 9,1,a")) == 11
    deaths = " ".join(f"{subject},0,a {subject},1,dead" for subject in range(9))
    assert len(load_text("id,time,state", deaths, exact_entry="dead")) == 18


def test_exact_entry_does_not_change_exact_rows():
    rows = load_text("id,time,state", "1,0,a 1,1,dead", observation="exact", exact_entry="dead")
    assert KINDS[rows.kind[1]] == "exact"


@pytest.mark.parametrize(
    ("header", "text", "options", "expected"),
    [
        ("id,day,state,day2,state2", "1,3,a,7,b", {"time": "day", "state": "state"}, "3:a 7:b"),
        ("id,date,state,date2,state2", "1,2000-01-01,a,2004-01-01,b", {}, "0:a 4:b"),
        ("id,state,state.1,state.2", "1,a,b,c", {}, "0:a 1:b 2:c"),
        ("id,state,state2,state3", "1,a,b,c", {}, "1:a 2:b 3:c"),
        ("id,state_baseline,state_6", "1,a,b", {}, "0:a 6:b"),
        ("id,baseline_grade,grade_6,grade_12", "1,a,b,c", {}, "0:a 6:b 12:c"),
        ("id,s0,day1,s1", "1,a,2.5,b", {"time": "day", "state": "s"}, "0:a 2.5:b"),
        ("id,baseline,m6,m18", "1,a,b,c", {"visits": "baseline,m6,m18"}, "0:a 6:b 18:c"),
        (
            "id,day0,week2,month6,year1",
            "1,a,b,c,d",
            {"visits": "day0,week2,month6,year1"},
            "0:a 0.03833:b 0.5:c 1:d",
        ),
        ("id,y99,y00", "1,a,b", {"visits": "y99,y00", "layout": "sequence"}, "0:a 1:b"),
    ],
)
def test_wide_table_keeps_every_visit_in_order(header, text, options, expected):
    assert format_rows(load_text(header, text, **{"layout": "wide"} | options)) == expected


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("id,state_1,state_2,state_final", {}),
        ("id,state_3m,state_6m,state_1y", {}),
        ("id,baseline,m6,m12", {}),
        ("id,y98,y99,y00", {"visits": "y98,y99,y00"}),
        ("id,screening,m6,m12", {"visits": "screening,m6,m12"}),
    ],
)
def test_wide_table_rejects_omitted_or_unordered_visits(header, options):
    with pytest.raises(jm.InputError, match=f"--visits {header.removeprefix('id,')}"):
        load_text(header, "1,a,b,a 2,b,a,b", layout="wide", **options)


@pytest.mark.parametrize("subject", [["site", "patient"], "site,patient"])
def test_subject_takes_several_columns(subject):
    table = {
        "site": ["a / b", "a", "a / b", "a", "a", "a"],
        "patient": ["c", "b / c", "c", "b / c", "c", None],
        "time": [0, 0, 1, 2, 5, 0],
        "state": list("xyyxxx"),
    }
    rows = load_histories(table, subject=subject)
    assert sorted(np.bincount(rows.subject)) == [1, 2, 2]
    assert rows.moves().to_numpy().tolist() == [[0, 1], [1, 0]]


def test_labels_with_commas_and_declared_order_reach_the_fit():
    states = pd.Categorical(
        ["well, mostly", "dead, any cause"] + ["well, mostly"] * 2, ["well, mostly", "dead, any cause"]
    )
    table = {"id": [1, 1, 2, 2], "time": [0, 3, 0, 1], "state": states}
    fit = jm.fit(table, transitions="well, mostly->dead, any cause", exact_entry="dead, any cause")
    assert fit.states == ["well, mostly", "dead, any cause"]
    assert np.exp(fit.parameters["estimate"].item()) == pytest.approx(1 / 4)


def test_contradictory_options_are_rejected():
    table = {"id": 1, "date": ["2000-01-01", "2001-01-01"], "state": ["a", "b"]}
    with pytest.raises(jm.InputError, match="contradicts the table"):
        jm.fit(table, time_unit="days")
    with pytest.raises(jm.InputError, match="`weights`"):
        jm.fit(table, weight_type="sampling")


@pytest.mark.parametrize("advance", [None, False, "age,bmi"])
def test_options_survive_json(advance):
    keywords = {"subject": ["a", "b"], "weights": "w", "weight_type": "sampling", "time_unit": "Day"}
    parsed = parse_model_spec(keywords | {"advance": advance, "transitions": [("p, q", "r")]})
    assert parse_model_spec(json.loads(json.dumps(dataclasses.asdict(parsed)))) == parsed


def test_partition_method_rejects_zero_length_sojourn():
    table = {"id": 1, "start": [0, 2], "stop": [2, 2], "from": ["a", "b"], "to": ["b", "c"]}
    with pytest.raises(jm.InputError, match="sojourn of length zero"):
        jm.fit(table, observation="exact", method="partition", **SOJOURNS)
