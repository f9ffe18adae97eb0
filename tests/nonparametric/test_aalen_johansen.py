"""Nonparametric curves against a direct product over event times, differentiated by the complex step."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import jaxmarkov as jm
from jaxmarkov.cli import app

TRANSITIONS = ["0->1", "0->2", "1->0", "1->2"]
TIMES = [2.0, 2.5, 4.0, 6.25]
START = 1.0


def simulate_table(subject_count=60, seed=0):
    """Return reversible illness-death histories with tied times and delayed entry."""
    rng = np.random.default_rng(seed)
    rows = []
    for subject in range(subject_count):
        time = rng.choice([0, 0, 0.5, 1, 2, 3])
        state = int(rng.random() < 0.3)
        end = time + rng.integers(4, 40) / 4
        rows.append((subject, time, state))
        while state != 2 and time < end:
            time += np.ceil(rng.exponential(8)) / 4
            if time <= end:
                state = rng.choice([1 - state, 2], p=[0.75, 0.25])
            rows.append((subject, min(time, end), state))
    table = pd.DataFrame(rows, columns=["subject", "time", "state"])
    return table.assign(
        w=rng.uniform(0.5, 3, subject_count)[table.subject],
        n=rng.integers(1, 4, subject_count)[table.subject],
        site=table.subject % 7,
        arm=np.where(table.subject % 2, "drug", "control"),
    )


def compute_directly(table, weight, start=START, initial_state=None):
    """Return [quantity, time, column]: occupancy, its integral, and the hazards out of states 0 and 1."""
    following = table.groupby("subject").shift(-1).dropna()
    rows = table.loc[following.index]
    begin = rows.time.to_numpy()
    end = following.time.to_numpy()
    origin = np.eye(3)[rows.state] * weight[rows.subject][:, None]
    destination = np.eye(3)[following.state.astype(int)]
    occupancy = origin[(begin <= start) & (start < end)].sum(axis=0)
    occupancy = occupancy / occupancy.sum() if initial_state is None else np.eye(3)[initial_state]
    integral = np.zeros(3)
    hazard = np.zeros((3, 3))
    results = []
    for time in np.arange(start + 0.25, max(TIMES) + 0.1, 0.25):
        at_risk = origin[(begin < time) & (time <= end)].sum(axis=0)
        events = origin[end == time].T @ destination[end == time] * (1 - np.eye(3))
        increment = events / np.where(at_risk == 0, 1, at_risk)[:, None]
        integral = integral + 0.25 * occupancy
        hazard = hazard + increment
        occupancy = occupancy @ (np.eye(3) + increment - np.diag(increment.sum(axis=1)))
        if time in TIMES:
            results.append(np.concatenate([occupancy, integral, hazard[[0, 0, 1, 1], [1, 2, 0, 2]]]))
    return np.array(results)


def compute_jackknife(table, weight, units, **options):
    derivatives = [
        compute_directly(table, weight * (1 + 1e-30j * (units == unit)), **options).imag * 1e30
        for unit in np.unique(units)
    ]
    return compute_directly(table, weight, **options), np.linalg.norm(derivatives, axis=0)


def fit_table(table, **options):
    return jm.fit_nonparametric(table, observation="exact", transitions=TRANSITIONS, **options)


def stack_results(fit):
    results = [fit.occupancy(TIMES), fit.length_of_stay(TIMES), fit.compute_cumulative_hazard(TIMES)]
    return [np.hstack([getattr(result, field) for result in results]) for field in ("estimate", "se")]


@pytest.mark.parametrize(
    ("subject_count", "options"),
    [(60, {}), (9, {"weights": "w"}), (60, {"weights": "w", "cluster": "site"})],
)
def test_estimates_and_jackknife_match_direct_calculation(subject_count, options):
    table = simulate_table(subject_count)
    subjects = table.groupby("subject").first()
    weight = subjects.w.to_numpy() if "weights" in options else np.ones(subject_count)
    units = subjects.site.to_numpy() if "cluster" in options else subjects.index.to_numpy()
    actual = stack_results(fit_table(table, start=START, **options))
    assert_allclose(actual, compute_jackknife(table, weight, units), atol=1e-9)


def test_frequency_weights_equal_repeated_subjects():
    table = simulate_table()
    copies = [table[table.n > copy].assign(subject=table.subject + 100 * copy) for copy in range(3)]
    weighted = fit_table(table, weights="n", start=START)
    repeated = fit_table(pd.concat(copies), start=START)
    assert_allclose(stack_results(weighted), stack_results(repeated), atol=1e-12)
    assert_allclose(weighted.count_at_risk(TIMES), repeated.count_at_risk(TIMES))
    sampled = fit_table(table, weights="n", weight_type="sampling", start=START)
    assert_allclose(sampled.count_at_risk(TIMES), fit_table(table, start=START).count_at_risk(TIMES))


@pytest.mark.parametrize("markov", [True, False])
def test_transition_matrix_from_landmark_matches_direct_calculation(markov):
    table = simulate_table()
    result = fit_table(table).transition_matrix(TIMES, start=1.5, markov=markov)
    is_followed = table.groupby("subject").time.max() > 1.5
    state = table[table.time <= 1.5].groupby("subject").state.last().reindex(is_followed.index)
    for origin in (0, 1):
        weight = np.ones(60) if markov else 1.0 * (is_followed & (state == origin)).to_numpy()
        expected = compute_jackknife(table, weight, np.arange(60), start=1.5, initial_state=origin)
        actual = [values.xs(str(origin), level="from") for values in (result.estimate, result.se)]
        assert_allclose(actual, np.array(expected)[..., :3], atol=1e-9)


def test_groups_equal_separate_fits():
    table = simulate_table()
    fit = fit_table(table, by="arm", start=START)
    separate = fit_table(table[table.arm == "drug"], start=START)
    assert list(fit.groups) == ["control", "drug"]
    assert_allclose(fit.occupancy(TIMES).se.loc["drug"], separate.occupancy(TIMES).se)
    assert_allclose(fit.occupancy(4).se.loc["drug"], separate.occupancy(4).se)
    assert fit.survival(4).estimate["drug"] == pytest.approx(1 - separate.occupancy(4).estimate["2"])
    assert fit.survival(TIMES).se["drug"][4.0] == pytest.approx(separate.occupancy(4).se["2"])
    total = fit.length_of_stay(4, rewards={"0": 2})
    assert total.se["drug"] == pytest.approx(2 * separate.length_of_stay(4).se["0"])
    assert max(map(len, repr(fit).splitlines())) <= 80


def test_numbers_at_risk_count_those_followed_just_before_each_time():
    table = simulate_table()
    rows = table.assign(end=table.groupby("subject").time.shift(-1))
    counts = fit_table(table, start=START).count_at_risk([START, *TIMES])
    assert counts.loc[START].sum() == ((rows.time <= START) & (rows.end > START)).sum()
    for time in TIMES:
        assert_allclose(counts.loc[time], np.bincount(rows.state[(rows.time < time) & (rows.end >= time)]))


def test_simultaneous_events_count_once_and_values_end_with_follow_up():
    table = {"id": [1, 2, 3, 4], "rt": [2, 1, 5, 0], "r": [1, 1, 0, 0], "dt": [2, 4, 5, 0], "d": [1, 1, 0, 1]}
    events = {"relapse": ["rt", "r"], "dead": ["dt", "d"]}
    fit = jm.fit_nonparametric(table, subject="id", events=events, initial_state="well")
    occupancy = fit.occupancy([0, 2, 5, 6])
    assert_allclose(4 * occupancy.estimate, [[3, 0, 1], [1, 1, 2], [1, 0, 3], [np.nan] * 3])
    assert "follow-up has ended" in occupancy.notices[0]
    assert any("one instant" in notice for notice in fit.notices)


def test_start_stop_table_equals_long_table():
    table = simulate_table()
    following = table.groupby("subject").shift(-1)
    wide = table.assign(stop=following.time, to=following.state).dropna()
    actual = fit_table(wide, time="time", state="state", stop="stop", to_state="to", start=START)
    assert_allclose(stack_results(actual), stack_results(fit_table(table, start=START)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observation": None}, "exact time"),
        ({"observation": "panel"}, "exact time"),
        ({"start": -1}, "No subject is under observation"),
        ({"by": "w"}, "must define groups"),
        ({"by": ["arm"]}, "one column"),
        ({"transitions": ["0->1", "0->2", "1->2"]}, "1->0"),
        ({"weight_type": "sampling"}, "Name that column"),
        ({"covariates": "arm"}, "covariates"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(jm.InputError, match=message):
        jm.fit_nonparametric(simulate_table(), **{"observation": "exact", **options})


def test_few_subjects_at_start_give_notice_and_earlier_times_raise():
    fit = fit_table(simulate_table(12))
    assert "consider a later `start`" in fit.notices[-1]
    with pytest.raises(jm.InputError, match="from the start"):
        fit.occupancy(-1)


def test_fit_gives_observed_curves_by_time_since_entry():
    table = simulate_table()
    fit = jm.fit(table, observation="exact", covariates="arm")
    shifted = table.assign(time=table.time - table.groupby("subject").time.transform("min"))
    expected = fit_table(shifted[shifted.arm == "drug"])
    subset = {"arm": "drug"}
    assert_allclose(fit.aalen_johansen(TIMES, subset=subset).se, expected.occupancy(TIMES).se)
    assert_allclose(fit.count_at_risk(TIMES, subset=subset), expected.count_at_risk(TIMES).sum(axis=1))


def test_command_prints_json_and_writes_curves(tmp_path):
    table = simulate_table()
    table.to_csv(tmp_path / "rows.csv", index=False)
    arguments = ["fit-nonparametric", str(tmp_path / "rows.csv"), "--observation", "exact", "--by", "arm"]
    arguments += ["--times", "2,4", "--landmark", "3"]
    outputs = ["--out", str(tmp_path / "curves.csv")]
    document = json.loads(CliRunner().invoke(app, [*arguments, *outputs, "--json"]).stdout)
    expected = fit_table(table[table.arm == "drug"]).occupancy([2, 4]).to_dict()
    assert document["groups"]["drug"]["occupancy"] == expected
    assert list(pd.read_csv(tmp_path / "curves.csv"))[:4] == ["arm", "time", "state", "estimate"]
    assert "Nelson-Aalen" in CliRunner().invoke(app, arguments).stdout
