"""`describe` recognises published layouts, and its command reads every event."""

import json
import shlex

import pytest
from typer.testing import CliRunner

import jaxmarkov as jm
from jaxmarkov.cli import app
from jaxmarkov.continuous import api

# Each table with the count of each transition between different states.
TABLES = {
    "pairs without id": (
        "prtime,prstat,rfstime,rfsstat,age 2,1,5,1,30 4,0,4,1,31 3,1,3,1,32 6,0,6,0,33",
        {"start>pr": 2, "pr>rfs": 2, "start>rfs": 1},
    ),
    "follow-up and death": (
        "id,sex,ptime,pstat,futime,death 1,F,2,1,2,1 2,M,4,0,4,1 3,F,1,1,9,0",
        {"start>p": 2, "p>death": 1, "start>death": 1},
    ),
    "suffixed status": (
        "id,rel,rel.s,srv,srv.s 1,2,1,3,1 2,4,0,4,0",
        {"start>rel": 1, "rel>srv": 1},
    ),
    "status coded 1 and 2": ("time,status,age 5,2,60 3,1,61 4,2,62", {"start>event": 2}),
    "visits with competing codes": (
        "id,futime,status,day,stage 1,9,2,0,1 1,9,2,4,2 2,5,1,0,1 2,5,1,2,1 3,3,0,0,2 3,3,0,3,2",
        {"1>2": 1, "2>status_2": 1, "1>status_1": 1},
    ),
    "survival with istate": (
        "id,tstart,tstop,event,istate 1,0,2,ill,well 1,2,2,dead,ill 2,0,3,censor,well",
        {"well>ill": 1, "ill>dead": 1},
    ),
    "survival without istate": (
        "id,tstart,tstop,event 1,0,2,1 1,2,4,2 2,0,3,0",
        {"start>1": 1, "1>2": 1},
    ),
    "counting process": ("id,start,stop,death,dose 1,0,2,0,5 1,2,4,1,6 2,0,3,0,5", {"start>death": 1}),
    "row per possible transition": (
        "id,from,to,Tstart,Tstop,time,status 1,1,2,0,2,2,1 1,1,3,0,2,2,0 1,2,1,2,2,0,0 1,2,3,2,2,0,1",
        {"1>2": 1, "2>3": 1},
    ),
    "death on the day of a visit": (
        "id,time,state 1,0,well 1,1,well 1,2,dead 1,2,ill 2,0,ill 2,1,ill",
        {"well>ill": 1, "ill>dead": 1},
    ),
    "wide": ("id,day,stage,day2,stage2 1,0,a,2,b 2,1,a,4,a", {"a>b": 1}),
    "labels with operators": ("id,time,state 1,0,CD4>=200 1,1,cd4>=200 1,2,low", {"cd4>=200>low": 1}),
}


def count_transitions(histories):
    counts = histories.moves().stack().items()
    return {f"{origin}>{target}": count for (origin, target), count in counts if count and origin != target}


@pytest.mark.parametrize("name", TABLES)
def test_suggested_command_reads_every_transition(name, tmp_path, monkeypatch):
    text, expected = TABLES[name]
    path = tmp_path / "data.csv"
    path.write_text("\n".join(text.split()))
    assert count_transitions(jm.describe(path).histories) == expected

    def check_bound_model(bound):
        assert count_transitions(bound.histories) == expected
        raise SystemExit(42)  # the optimiser is not under test

    monkeypatch.setattr(api, "fit_bound_model", check_bound_model)
    result = CliRunner().invoke(app, ["describe", str(path), "--json"], catch_exceptions=False)
    arguments = shlex.split(json.loads(result.stdout)["command"])[1:]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 42


def test_event_column_without_time_is_reported():
    table = {"id": 1, "time": [0, 1, 2], "state": "a", "died": [0, 0, 1]}
    assert "'died' seems to record events" in jm.describe(table).problems[0]


def test_time_column_without_status_is_reported():
    table = {"futime": [4, 5], "death": [1, 0], "crtime": [2, None]}
    assert "--events STATE=crtime" in jm.describe(table).problems[0]


def test_recurrent_events_are_refused_rather_than_dropped():
    table = {"id": 1, "tstart": [0, 2], "tstop": [2, 5], "status": [1, 1]}
    with pytest.raises(jm.InputError, match=r"already in: subject 1 \(row 2\)"):
        jm.describe(table)


def test_remedy_is_added_to_an_option_given_as_a_mapping():
    table = {"id": 1, "time": [0, 1, 2], "state": ["x", "-", "y"], "dose": 9}
    assert jm.describe(table, missing={"dose": 9}).options["missing"] == [{"dose": 9}, "-"]
