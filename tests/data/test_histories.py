"""Labels, order, duplicates, gaps, layouts and exposure."""

import io
import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxmarkov import InputError
from jaxmarkov.data import KINDS, load_histories, sort_naturally


def load_text(text, header="id,time,state", **options):
    return load_histories(io.StringIO("\n".join([header, *text.split()])), **options)


def list_intervals(rows):
    """Return (subject, start, stop, from, to) for each interval."""
    return [
        (
            str(rows.subjects[rows.subject[i]]),
            *rows.time[i - 1 : i + 1].tolist(),
            *(rows.states[code] for code in rows.state[i - 1 : i + 1]),
        )
        for i in np.flatnonzero(~rows.first)
    ]


def format_intervals(rows):
    """Return the intervals in short, as "0-1:a>b"."""
    return " ".join(f"{start:g}-{stop:g}:{a}>{b}" for _, start, stop, a, b in list_intervals(rows))


def test_labels_are_normalized_without_merging_distinct_values():
    rows = load_text("007,0,1 007,1,1.0 7,0,BBB- 7.0,1,1-5 1.10,0,None 1.1,0,10 1e+05,0,2 100000,1,2")
    assert sorted(rows.subjects) == ["007", "1.1", "1.10", "100000", "7"]
    assert rows.states == ("1", "2", "10", "1-5", "BBB-", "None")


def test_large_integer_subjects_remain_distinct():
    table = pd.DataFrame({"id": pd.array([2**60, 2**60 + 1] * 3 + [None]), "time": range(7), "state": 1})
    assert load_histories(table).subjects.tolist() == [2**60, 2**60 + 1]


def test_ratings_are_ordered_by_grade():
    for order in [
        "AAA AA+ AA AA- A BBB BB B CCC/C D NR",
        "Aaa Aa1 Aa2 A3 Baa1 Ba B Caa Ca C WR",
        "A B C D E",
    ]:
        assert sort_naturally(sorted(order.split(), reverse=True)) == tuple(order.split())


def test_spelling_conflict_requires_recode():
    text = "1,0,Mild 1,1,mild 1,2,Severe"
    with pytest.raises(InputError, match="--recode mild=Mild"):
        load_text(text)
    assert (
        load_text(text, recode="mild=Mild").states
        == load_text(text, recode={"mild": "Mild"}).states
        == ("Mild", "Severe")
    )
    assert load_text("1,0,a 1,1,A").states == ("A", "a")


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"exact_entry": "ded"}, "dead"),
        ({"known_states": ["well", "Dead"]}, "dead"),
        ({"withdrawn": "wel"}, "well"),
        ({"state": "stat"}, "state"),
        ({"observation": "exakt"}, "exact"),
        ({"duplicate": "last"}, "duplicates"),
        ({"duplicates": "lsat"}, "last"),
    ],
)
def test_unknown_name_error_suggests_nearest_name(options, hint):
    with pytest.raises(InputError, match=f"Did you mean '{hint}'"):
        load_text("1,0,well 1,1,dead", **options)


def test_dash_state_requires_missing_or_recode():
    with pytest.raises(InputError, match="--missing -"):
        load_text("1,0,a 1,1,- 1,2,b")
    assert load_text("1,0,a 1,1,- 1,2,b", missing="-").states == ("a", "b")
    assert load_text("1,0,+ 1,1,-").states == ("+", "-")


def test_known_states_may_be_unobserved():
    assert load_text("1,0,s1 1,1,s2", known_states="s1,s2,s3", exact_entry="s3").states == ("s1", "s2")


@pytest.mark.parametrize("values", [np.arange(30) / 7, np.arange(101), np.arange(1_100_000) / 3])
def test_continuous_state_column_is_rejected(values):
    with pytest.raises(InputError, match="does not hold states"):
        load_histories({"id": 1, "time": np.arange(len(values)), "state": values})


RECORDS = st.dictionaries(
    st.tuples(st.integers(0, 4), st.integers(-3, 9)), st.sampled_from("abc"), min_size=1
)


@given(RECORDS, st.randoms())
def test_histories_are_invariant_to_row_order_and_duplicates(records, random):
    ordered = [(*key, state) for key, state in sorted(records.items())]
    shuffled = ordered + random.choices(ordered, k=3)
    random.shuffle(shuffled)
    expected = [(str(a[0]), a[1], b[1], a[2], b[2]) for a, b in itertools.pairwise(ordered) if a[0] == b[0]]
    assert list_intervals(load_histories(pd.DataFrame(shuffled, columns=["id", "time", "state"]))) == expected


def test_sort_resolves_times_with_equal_rounded_keys():
    assert load_histories({"id": 1, "time": [2e-9, 1e300, 1e-9, 0], "state": 1}).row.tolist() == [4, 3, 1, 2]


def test_conflicting_rows_require_duplicates_option():
    text = "1,1,b 1,0,a 1,1,c 1,1,"
    with pytest.raises(InputError, match=r"subject 1, rows 2 and 4 \(b and c\)"):
        load_text(text)
    assert format_intervals(load_text(text, duplicates="first")) == "0-1:a>b"
    assert format_intervals(load_text(text, duplicates="last")) == "0-1:a>c"
    text = "1,0,a,5 1,0,a,6 1,1,b, 1,1,b,"
    header = "id,time,state,x"
    assert format_intervals(load_text(text, header)) == "0-1:a>b"
    with pytest.raises(InputError, match=r"1 case.*other columns differ"):
        load_text(text, header, columns=["x"])


def test_rows_after_an_absorbing_state():
    rows = load_text("1,0,a 1,1,d 1,2,d 2,0,a 2,1,a", exact_entry="d")
    assert format_intervals(rows) == "0-1:a>d 0-1:a>a"
    assert [KINDS[kind] for kind in rows.kind] == ["panel", "entry", "panel", "panel"]
    text = "1,0,a 1,1,d 1,2,a 1,3,d"
    with pytest.raises(InputError, match=r"subject 1 \(row 4\).*--after-absorbing cut"):
        load_text(text, absorbing="d")
    assert format_intervals(load_text(text, absorbing="d", after_absorbing="cut")) == "0-1:a>d"


def test_missing_cells_are_counted():
    rows = load_text("1,0,a 1,1, 1,,b 1,3,c 2,0,NA 2,1,a 2,2,9 2,9,b ,4,a", missing="9")
    assert format_intervals(rows) == "0-3:a>c 1-9:a>b"
    for fragment in ("1 row with no subject", "1 row with a missing time", "3 rows with a missing state"):
        assert any(fragment in notice for notice in rows.notices)
    with pytest.raises(InputError, match="merged cells"):
        load_text("1,0,a ,1,a ,2,b")


@pytest.mark.parametrize("gap", ["1,2,", "1,,c", "1,,"])
def test_exact_sojourn_does_not_span_missing_row(gap):
    rows = load_text(f"1,0,a 1,1,b {gap} 1,3,a 1,4,a", observation="exact")
    assert format_intervals(rows) == "0-1:a>b 3-4:a>a"
    assert format_intervals(load_text(f"1,0,a 1,1,b {gap}", observation="exact", end=9)) == "0-1:a>b"


def test_untimed_change_in_unsorted_table_removes_subject():
    assert format_intervals(load_text("1,4,a 1,,b 1,0,a 2,0,a 2,2,a", observation="exact")) == "0-2:a>a"


def test_drop_removes_rows_and_adds_notice():
    text = "1,0,a 1,1,b 1,2,c 1,3,c 2,0,z"
    second = np.array([0, 1, 0, 0, 1], bool)
    rows = load_text(text).drop(second, "with no age")
    assert (format_intervals(rows), rows.states, rows.subjects.tolist()) == (
        "0-2:a>c 2-3:c>c",
        ("a", "c"),
        [1],
    )
    assert rows.notices[0].startswith("Left out 2 rows with no age, which removes 1 subject")
    assert format_intervals(load_text(text, observation="exact", end="last").drop(second, "")) == "2-3:c>c"


def test_kinds_from_a_column():
    header = "id,time,state,kind"
    assert load_text("1,0,a, 1,1,b,Exact 1,2,d,entry", header, observation="kind").kind.tolist() == [0, 1, 2]
    with pytest.raises(InputError, match="row 3: '2'"):
        load_text("1,0,a, 1,1,b,2", header, observation="kind")


CHANGES = "1,0,a,5 1,1,b,5 2,0,b, 2,2,a,3 3,0,a,9 3,1,d,9"


def test_end_closes_open_sojourns():
    def format_closed_intervals(end):
        return format_intervals(load_text(CHANGES, "id,time,state,until", observation="exact", end=end))

    with pytest.raises(InputError, match=r"2 of the 2 histories.*--end 2\).*--end last"):
        format_closed_intervals(None)
    assert format_closed_intervals("last") == "0-1:a>b 0-2:b>a 0-1:a>d"
    assert (
        format_closed_intervals(4)
        == format_closed_intervals("4")
        == "0-1:a>b 1-4:b>b 0-2:b>a 2-4:a>a 0-1:a>d"
    )
    assert format_closed_intervals("until") == "0-1:a>b 1-5:b>b 0-2:b>a 2-3:a>a 0-1:a>d"
    assert format_closed_intervals(1.5) == "0-1:a>b 1-1.5:b>b 0-1.5:b>b 0-1:a>d"
    with pytest.raises(InputError, match="times are numbers"):
        format_closed_intervals("2020-01-01")
    with pytest.raises(InputError, match="--observation exact"):
        load_text(CHANGES, "id,time,state,until", end=4)


def test_withdrawn_ratings():
    text = "1,0,NR 1,1,AA 1,2,NR 1,3,NR 1,4,BB 1,5,D 1,6,NR 2,0,BB 2,1,NR"
    with pytest.raises(InputError, match="--withdrawn NR"):
        load_text(text)
    assert (
        format_intervals(load_text(text, withdrawn="NR", observation="exact", end=9))
        == "1-2:AA>AA 4-5:BB>D 0-1:BB>BB"
    )
    assert format_intervals(load_text(text, withdrawn="NR")) == "4-5:BB>D"
    assert "5-6:D>NR" in format_intervals(load_text(text, withdrawn="none", after_absorbing="keep"))
    assert "NR" in load_text("1,0,CR 1,1,NR").states


@given(
    st.dictionaries(st.tuples(st.integers(0, 3), st.integers(0, 20)), st.sampled_from("aabbwd"), min_size=8)
)
def test_exposure_and_snapshots_match_daily_states(records):
    records |= {(9, 0): "a", (9, 1): "w"} | {(8, 0): "a"}
    daily_states = {}
    for subject, day in itertools.product({key[0] for key in records}, range(17)):
        before = daily_states.get((subject, day - 1))
        daily_states[subject, day] = before if before == "d" else records.get((subject, day), before)
    table = pd.DataFrame([(*key, state) for key, state in records.items()], columns=["id", "time", "state"])
    options = {
        "withdrawn": "w",
        "absorbing": "d",
        "known_states": "a,b,d,w",
        "after_absorbing": "cut",
        "end": 16,
    }

    def list_state_pairs(step):
        later = (
            (key, daily_states.get((key[0], key[1] + step))) for key in daily_states if key[1] % step == 0
        )
        return [
            (daily_states[key], state) for key, state in later if daily_states[key] in ("a", "b") and state
        ]

    exact = list_intervals(load_histories(table, observation="exact", **options))
    for state in "ab":
        assert sum(b - a for _, a, b, start, _ in exact if start == state) == sum(
            a == state for a, _ in list_state_pairs(1)
        )
    assert sorted(row[3:] for row in exact if row[3] != row[4]) == sorted(
        p for p in list_state_pairs(1) if p[1] not in (p[0], "w")
    )
    cohort = list_intervals(load_histories(table, snapshots=4, **options))
    assert sorted(row[3:] for row in cohort) == sorted(pair for pair in list_state_pairs(4) if pair[1] != "w")
    assert {row[2] - row[1] for row in cohort} == {4}


def test_snapshots_of_dates_are_whole_cycles():
    text = "1,2000-06-15,a 1,2001-12-31,b 1,2002-01-01,a 1,2003-02-01,d"
    expected = "0-1:a>b 1-2:b>a 2-3:a>d"
    assert format_intervals(load_text(text, snapshots="yearly", end="2004-12-31", absorbing="d")) == expected
    assert (
        format_intervals(
            load_text(text, snapshots=[f"{year}-12-31" for year in range(2000, 2004)], end="2004-12-31")
        )
        == expected
    )
    assert np.diff(load_text(text, snapshots="1/12", end="2002-02-28").time) == pytest.approx([1 / 12] * 20)
    for spacing in (0, "often", 1e-9):
        with pytest.raises(InputError, match="snapshots"):
            load_text(text, snapshots=spacing, end="last")


@pytest.mark.parametrize(
    ("header", "text", "options"),
    [
        ("id,0,2,5", "1,a,b,c 2,a,,b", {}),
        ("id,wave0,wave2,wave5", "1,a,b,c 2,a,,b", {}),
        ("id,sex,m5,m0,m2", "1,0,c,a,b 2,1,b,a,", {"layout": "wide"}),
        (
            "id,state_0,x_0,state_2,x_2,state_5,x_5",
            "1,a,1,b,1,c,1 2,a,1,,1,b,1",
            {"state": "state", "layout": "wide"},
        ),
        ("id,t1,s1,t2,s2,t3,s3", "1,0,a,2,b,5,c 2,0,a,5,b,,", {"layout": "wide", "state": "s", "time": "t"}),
        ("id,x,0 y,2 y,5 y", "1,0,a,b,c 2,0,a,,b", {"visits": ["0 y", "2 y", "5 y"]}),
        (
            "id,t0,t1,state,to",
            "2,0,5,a,b 1,2,5,b,c 1,0,2,a,b",
            {"time": "t0", "stop": "t1", "to_state": "to"},
        ),
        ("id,t0,t1,state", "1,0,2,a 1,2,5,b 1,5,,c 2,0,5,a 2,5,5,b", {"time": "t0", "stop": "t1"}),
        (
            "id,t0,t1,state,to,status",
            "1,0,2,a,c,0 1,0,2,a,b,1 1,2,5,b,c,1 2,0,5,a,b,1 2,0,5,a,c,0",
            {"time": "t0", "stop": "t1", "to_state": "to", "event": "status"},
        ),
    ],
)
def test_layouts_give_equal_intervals(header, text, options):
    assert format_intervals(load_text(text, header, **options)) == "0-2:a>b 2-5:b>c 0-5:a>b"


def test_covariates_of_a_wide_table():
    rows = load_text(
        "1,0,a,10,b,20", "id,sex,s1,bmi1,s2,bmi2", layout="wide", state="s", columns=["bmi", "sex"]
    )
    assert {name: values.tolist() for name, values in rows.columns.items()} == {
        "bmi": [10, 20],
        "sex": [0, 0],
    }


def test_start_and_stop_with_censoring_gaps_and_overlaps():
    options = {
        "header": "id,t0,t1,state,to",
        "time": "t0",
        "stop": "t1",
        "to_state": "to",
        "observation": "exact",
    }
    assert (
        format_intervals(load_text("1,0,1,a,censor 1,1,2,a,b 1,4,6,b,", **options))
        == "0-1:a>a 1-2:a>b 4-6:b>b"
    )
    for text in ("1,0,2,a,b 1,1,3,b,a", "1,0,2,a,b 1,2,3,c,a", "1,0,2,a,b 1,3,2,b,a"):
        with pytest.raises(InputError, match=r"subject 1 \(row 3\)"):
            load_text(text, **options)


def test_sequence_layout_numbers_steps():
    assert format_intervals(load_text("a b b", "rain")) == "0-1:a>b 1-2:b>b"
    assert format_intervals(load_text("1,a,5 2,b,5 1,b,5", "id,state,x", layout="sequence")) == "0-1:a>b"
    with pytest.raises(InputError, match="--time"):
        load_text("1,a,5 1,b,6", "id,state,years")
