"""The `events` and `initial_state` options, against counts and exposures computed directly."""

import io

import numpy as np
import pandas as pd
import pytest
import scipy.linalg

import jaxmarkov as jm
from jaxmarkov.data import KINDS, load_histories

PAIRS = "rtime,rstat,dtime,dstat"
EVENTS = {"relapse": ["rtime", "rstat"], "dead": ["dtime", "dstat"]}


def load_text(header, text, **options):
    return load_histories(io.StringIO("\n".join([header, *text.split()])), is_continuous_time=True, **options)


def format_intervals(rows):
    """Return the intervals as "start-stop:from>to", with the kind in brackets unless it is exact."""
    return " ".join(
        f"{rows.time[index - 1]:g}-{rows.time[index]:g}:"
        f"{rows.states[rows.state[index - 1]]}>{rows.states[rows.state[index]]}"
        f"[{KINDS[rows.kind[index]]}]".replace("[exact]", "")
        for index in np.flatnonzero(~rows.first)
    )


def simulate_pairs(subject_count, seed):
    """Simulate an illness-death model with times rounded to whole numbers, so that events tie."""
    rng = np.random.default_rng(seed)
    relapse, death, survival, censoring = rng.exponential([[4], [8], [2], [9]], (4, subject_count))
    death = np.where(relapse < death, relapse + survival, death)
    follow_up = np.minimum(death, censoring)
    return pd.DataFrame(
        {
            "rtime": np.minimum(relapse, follow_up).round(),
            "rstat": 1 * (relapse < follow_up),
            "dtime": follow_up.round(),
            "dstat": 1 * (death <= censoring),
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize("transitions", [None, "start->relapse,start->dead,relapse->dead"])
def test_rates_equal_counts_over_exposure_with_tied_events(transitions, tmp_path):
    table = simulate_pairs(subject_count=150, seed=0)
    assert ((table.rtime == table.dtime) & (table.rstat + table.dstat == 2)).sum() > 3
    fit = jm.fit(table, events=dict(reversed(EVENTS.items())), transitions=transitions)
    expected = {
        "start->relapse": table.rstat.sum() / table.rtime.sum(),
        "start->dead": (table.dstat > table.rstat).sum() / table.rtime.sum(),
        "relapse->dead": (table.dstat * table.rstat).sum() / (table.dtime - table.rtime).sum(),
    }
    assert fit.states == ["start", "relapse", "dead"]
    assert np.exp(fit.parameters["estimate"]).to_dict() == pytest.approx(expected, rel=1e-5)
    fit.save(tmp_path / "fit.jmfit")
    assert jm.load(tmp_path / "fit.jmfit").loglik == fit.loglik
    assert set(fit.simulate(seed=1)["state"]) == set(fit.states)


def test_tied_events_follow_transitions():
    events = {"a": ["ta", "sa"], "b": ["tb", "sb"]}
    rows = load_text("ta,sa,tb,sb", "2,1,2,1", events=events, transitions=[("start", "b"), ("b", "a")])
    assert format_intervals(rows) == "0-2:start>b 2-2:b>a"


def test_tied_events_follow_untied_order_without_transitions():
    rows = load_text("ta,sa,tb,sb", "2,1,2,1 3,1,1,1", events="a=ta,sa,b=tb,sb", initial_state="s")
    assert format_intervals(rows) == "0-2:s>b 2-2:b>a 0-1:s>b 1-3:b>a"


def test_state_is_unknown_after_transient_event_is_censored():
    rows = load_text(PAIRS, "1,1,2,1 3,0,5,1 3,0,6,0 4,0,4,0", events=EVENTS)
    assert format_intervals(rows) == (
        "0-1:start>relapse 1-2:relapse>dead 0-3:start>start 3-5:start>dead[entry] "
        "0-3:start>start 3-6:start>(not dead)[panel] 0-4:start>start"
    )


def test_competing_event_censored_at_other_event_does_not_hide_state():
    events = {"a": ["ta", "sa"], "b": ["tb", "sb"], "dead": ["td", "sd"]}
    rows = load_text("ta,sa,tb,sb,td,sd", "1,1,1,0,4,1 2,0,2,1,5,0", events=events)
    assert format_intervals(rows) == "0-1:start>a 1-4:a>dead 0-2:start>b 2-5:b>b"


def test_event_without_status_column_occurs_where_its_time_is_given():
    rows = load_text("cr,futime,death", "1,3,1 ,2,0 1,4,0", events={"cr": "cr", "dead": ["futime", "death"]})
    assert format_intervals(rows) == "0-1:start>cr 1-3:cr>dead 0-2:start>start 0-1:start>cr 1-4:cr>cr"


VISITS = (
    "id,time,state,futime,status",
    "1,0,a,5,2 1,1,b,5,2 2,0,a,3,0 2,2,a,3,0 3,0,b,1,1 3,1,b,1,1 4,0,a,0,0",
)


def test_competing_status_codes_beside_visits():
    events = {"transplant": ["futime", "status", 1], "dead": ["futime", "status", 2]}
    assert format_intervals(load_text(*VISITS, events=events)) == (
        "0-1:a>b[panel] 1-5:b>dead[entry] 0-2:a>a[panel] 2-3:a>(not transplant or dead)[panel] "
        "0-1:b>b[panel] 1-1:b>transplant[entry]"
    )


@pytest.mark.parametrize("entry", [["futime", "status"], ["futime", "status", 2]])
def test_unassigned_status_code_is_rejected(entry):
    with pytest.raises(jm.InputError, match="status codes 0, 1, 2"):
        load_text(*VISITS, events={"dead": entry})


def test_status_codes_can_be_merged_or_censored_explicitly():
    merged = load_text(*VISITS, events={"gone": ["futime", "status", [1, 2]]})
    censored = load_text(*VISITS, events="gone=futime,status,2,censored=futime,status,1")
    assert (merged.get_state_mask(["gone"]).sum(), censored.get_state_mask(["gone"]).sum()) == (2, 1)


@pytest.mark.slow
def test_loglik_with_visits_and_vital_status_equals_matrix_products():
    table = pd.read_csv(io.StringIO("\n".join([VISITS[0], *VISITS[1].split()])))
    fixed = {"a->b": np.log(0.4), "a->dead": np.log(0.1)}
    transitions = [*fixed, "b->dead"]
    fit = jm.fit(table, events={"dead": ["futime", "status", 1, 2]}, transitions=transitions, fixed=fixed)
    q = fit.intensity().estimate.to_numpy()
    p1, p2, p4 = (scipy.linalg.expm(time * q) for time in (1, 2, 4))
    likelihoods = [p1[0, 1], (p4 @ q)[1, 2], p2[0, 0], p1[0, :2].sum(), p1[1, 1], q[1, 2]]
    assert fit.loglik == pytest.approx(np.log(likelihoods).sum(), abs=1e-8)


def test_dated_events_count_from_origin():
    text = "2000-01-01,2004-01-01,1"
    with pytest.raises(jm.InputError, match="--origin"):
        load_text("entry,died_on,died", text, events="dead=died_on,died")
    for options in ({"origin": "entry"}, {"origin": "2000-01-01"}, {"time": "entry"}):
        rows = load_text("entry,died_on,died", text, events="dead=died_on,died", **options)
        assert format_intervals(rows) == "0-4:start>dead"


def test_end_truncates_but_does_not_extend_follow_up():
    rows = load_text("time,status", "2,0 9,1 1,1", events="dead=time,status", end=5)
    assert format_intervals(rows) == "0-2:start>start 0-5:start>start 0-1:start>dead"


def test_later_rows_update_covariates_when_there_is_no_state_column():
    text = "1,0,10,1,1,5,0 1,2,20,1,1,5,0"
    rows = load_text(f"id,day,x,{PAIRS}", text, events=EVENTS, time="day", columns=["x"])
    assert format_intervals(rows) == "0-1:start>relapse 1-2:relapse>relapse 2-5:relapse>relapse"
    assert rows.columns["x"].tolist() == [10, 10, 20, 20]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1,1,,1", {}, "'dead' occurred"),
        ("1,1,2,", {}, "is not a status"),
        ("-1,1,2,1", {}, "precedes the subject's first row"),
        ("3,1,2,1", {}, "absorbing state dead is followed"),
        ("1,1,2,1", {"observation": "panel"}, "does not apply"),
        ("1,1,2,1", {"events": "rtime,rstat"}, "must map each state"),
        ("1,1,2,1", {"events": {"a": ["rtime", "rstat"], "b": ["dtime", "rstat"]}}, "means both"),
    ],
)
def test_invalid_events_are_rejected(text, options, message):
    with pytest.raises(jm.InputError, match=message):
        load_text(PAIRS, text, **{"events": EVENTS} | options)


def test_initial_state_precedes_a_list_of_changes():
    rows = load_text("id,time,state", "1,2,b 1,3,c 2,0,b 2,1,c", initial_state="a", observation="exact")
    assert format_intervals(rows) == "0-2:a>b 2-3:b>c 0-1:b>c"


def test_discrete_fit_needs_snapshots_for_censored_follow_up():
    table = {"id": [1, 1, 2], "time": [0, 1, 0], "state": "a", "futime": [3, 3, 2], "died": [0, 0, 1]}
    with pytest.raises(jm.InputError, match="--snapshots"):
        jm.fit_discrete(table, events="dead=futime,died")
    fit = jm.fit_discrete(table, events="dead=futime,died", snapshots=1)
    assert fit.matrix.loc["a", "dead"] == pytest.approx(1 / 5)
