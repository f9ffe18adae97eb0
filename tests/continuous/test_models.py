"""Fits reach the maximum of the likelihood as it is defined, whatever form the data take."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxmarkov as jm
from jaxmarkov.continuous.api import fit_counts


def assert_same_estimates(fit, other):
    differences = (fit.parameters - other.parameters).div(other.parameters["se"], axis=0)
    assert fit.converged
    assert differences.abs().to_numpy().max() < 1e-3


def test_panel_rows_with_exact_deaths(plain, table, oracle):
    oracle.check(plain, table)
    assert plain.aic == pytest.approx(8 - 2 * plain.loglik)
    assert plain.bic == pytest.approx(4 * np.log(len(table) - 250) - 2 * plain.loglik)


def test_covariates(by_x, by_z, table, oracle):
    oracle.check(by_x, table)
    oracle.check(by_z, table)


def test_constant_covariate_is_read_from_interval_start(fitted, table, oracle):
    oracle.check(fitted(table, covariates="age", advance=False), table)


def test_breaks(periods, fitted, table, oracle):
    oracle.check(periods, table, breaks=[2])
    # A death on a break belongs to the period that ends there.
    shifted = table.copy()
    before = table["time"].shift()
    shifted.loc[(table["state"] == "d") & (before < 2) & (table["time"] > 1.5), "time"] = 2.0
    oracle.check(fitted(shifted, breaks=[2]), shifted, breaks=[2])


@pytest.mark.slow
@pytest.mark.optimized
def test_age_bands_from_the_current_age_or_the_age_at_entry(fitted, table, oracle):
    fit = fitted(table, breaks={"age": [62]})
    oracle.check(fit, table, breaks={"age": [62]})
    at_entry = fitted(
        table.assign(age=table.groupby("subject")["age"].transform("first")), breaks={"age": 62}
    )
    assert_same_estimates(at_entry, fit)
    assert "increases with time" in at_entry.notices[0]
    with pytest.raises(jm.InputError, match="one unit"):
        fitted(table.assign(age=table["age"] * 12), breaks={"age": [700]})


def test_censored_rows_sum_over_their_states(fitted, table, oracle):
    censored = table.assign(state=table["state"].mask((table.index % 6 == 0) & (table["state"] != "d"), "99"))
    options = {"censored": {"99": ["a", "b"]}, "breaks": [2], "weights": "w"}
    oracle.check(fitted(censored, **options, weight_type="frequency"), censored, **options)


def test_all_options_combined(everything, fitted, oracle):
    table, options, fit = everything
    # The oracle checks the inverse Hessian, which sampling weights replace by the sandwich.
    oracle.check(fitted(table, **options, weight_type="frequency"), table, **options)
    estimate = fit.parameters["estimate"]
    se = fit.parameters["se"]
    assert estimate["a->d:period[2]"] == pytest.approx(estimate["b->d:period[2]"])
    assert (estimate["b->a:period[2]"], se["b->a:period[2]"]) == (0.1, 0)
    assert fit.n_parameters == len(estimate) - 2 == 12
    reference = oracle(fit.parameters, **options)
    np.testing.assert_allclose(fit.misclassification().estimate, reference.errors)
    np.testing.assert_allclose(fit.initial_probabilities().estimate, reference.initial)


@pytest.mark.slow
@pytest.mark.optimized
def test_fixed_initial_probabilities(everything, fitted, oracle):
    table, options, _ = everything
    options = {**options, "initial": {"a": 0.6, "b": 0.4}, "fixed": {}}
    oracle.check(fitted(table, **options, weight_type="frequency"), table, **options)


def test_decoding_agrees_with_enumeration(everything, oracle):
    table, options, fit = everything
    reference = oracle(fit.parameters, **options)
    paths = fit.viterbi()
    probabilities = fit.state_probabilities()
    for subject, rows in itertools.islice(table.groupby("subject"), 60):
        joint, steps = reference.factors(rows.to_dict("records"))
        for step in steps:  # an axis for each row
            joint = joint[..., None] * step
        best = np.unravel_index(joint.argmax(), joint.shape)
        assert list(paths.loc[subject, "fitted"]) == [fit.states[state] for state in best]
        margins = [joint.swapaxes(0, row).reshape(3, -1).sum(axis=1) for row in range(joint.ndim)]
        np.testing.assert_allclose(probabilities.loc[subject], margins / joint.sum(), atol=1e-10)


def test_exact_rates_are_events_over_exposure(cohort):
    table = cohort(4, exact=1)
    fit = jm.fit(table, observation="exact")
    intervals = table.assign(
        to=table["state"].shift(-1), length=table.groupby("subject")["time"].diff().shift(-1)
    )
    intervals = intervals.dropna()
    for origin, destination in fit.transitions:
        at_risk = intervals[intervals["state"] == origin]
        events = (at_risk["to"] == destination).sum()
        actual = fit.parameters.loc[f"{origin}->{destination}"]
        assert actual["estimate"] == pytest.approx(np.log(events / at_risk["length"].sum()), abs=1e-5)
        assert actual["se"] == pytest.approx(events**-0.5, rel=1e-5)
    assert "observed transitions" in fit.notices[0]

    # Without the last sojourn of each survivor, exposure would be far too short.
    changes = table[table["state"] != table.groupby("subject")["state"].shift()]
    with pytest.raises(jm.InputError, match="end"):
        jm.fit(changes, observation="exact", states="a,b,d")
    with_end = changes.assign(until=changes["subject"].map(table.groupby("subject")["time"].max()))
    assert_same_estimates(jm.fit(with_end, observation="exact", end="until", states="a,b,d"), fit)


def test_dropped_row_splits_an_exact_history(cohort):
    table = cohort(4, exact=1)
    gap = pd.DataFrame({"subject": -1, "time": [0, 1, 99, 100], "state": ["a", None, "b", "b"]})
    observed = gap.dropna().assign(subject=[-2, -1, -1])
    with_gap, without = (jm.fit(pd.concat([table, rows]), observation="exact") for rows in (gap, observed))
    assert_same_estimates(with_gap, without)


@pytest.mark.slow
def test_ocana_riolas_methods_approach_the_exact_fit(cohort, fitted):
    table = cohort(4, 100, exact=1)
    exact, partition, approximate = (
        fitted(table, observation="exact", exact_entry=None, covariates="x", method=method)
        for method in ("mle", "partition", "approximate")
    )
    assert exact.converged and partition.converged and approximate.converged
    assert approximate.coarseness() < 0.05
    for fit in partition, approximate:
        np.testing.assert_allclose(fit.parameters["estimate"], exact.parameters["estimate"], atol=0.05)

    cuts = np.unique(table["time"])
    loglik = 0.0
    values = approximate.parameters["estimate"]
    for before, after in itertools.pairwise(table.itertuples()):
        if before.subject == after.subject:
            transitions = [transition for transition in values.index[:4] if transition[0] == before.state]
            rates = {
                transition[-1]: np.exp(values[transition] + values[f"{transition}:x"] * before.x)
                for transition in transitions
            }
            lengths = np.diff(cuts[(cuts >= before.time) & (cuts <= after.time)])
            probabilities = 1 - lengths * sum(rates.values())
            if after.state != before.state:
                probabilities[-1] = lengths[-1] * rates[after.state]
            loglik += np.log(probabilities).sum()
    assert approximate.loglik == pytest.approx(loglik, abs=1e-7)


def test_coarse_partition_gives_warning(fitted, table):
    yearly = table.assign(time=table.groupby("subject").cumcount())
    fit = fitted(yearly, exact_entry=None, covariates="x", method="approximate")
    assert "unsafe" in fit.notices[-1]
    first = yearly.pivot(index="subject", columns="time", values="state").dropna(subset=1)
    assert fit.crude_rates()["a->b"].iloc[0] == pytest.approx((first.loc[first[0] == "a", 1] == "b").mean())


def test_counts_of_two_states_have_a_closed_form():
    fit = fit_counts([[80, 20], [30, 70]], interval=2)
    total_rate = -np.log(1 - 0.2 - 0.3) / 2
    np.testing.assert_allclose(
        np.exp(fit.parameters["estimate"]), [0.4 * total_rate, 0.6 * total_rate], rtol=1e-5
    )


@pytest.mark.parametrize(
    "options",
    [{"optimizer": "lbfgs"}, {"start_values": "ocana-riola"}, {"start_values": {"a->b": 3, "b->d": -9}}],
)
def test_optimizer_and_start_values_reach_same_maximum(plain, fitted, table, options):
    assert_same_estimates(fitted(table, **options), plain)


@pytest.mark.slow
def test_all_parameters_fixed(plain, fitted, table, oracle):
    values = {"a->b": -1, "a->d": -2, "b->a": -1, "b->d": 0}
    fit = fitted(table, fixed=values)
    assert fit.converged and fit.n_parameters == 0
    assert fit.loglik == pytest.approx(oracle(values).by_subject(table).sum())
    assert fit.sojourn().upper["b"] == pytest.approx(1 / (1 + np.exp(-1)))
    assert fit.likelihood_ratio(plain).df == 4


@pytest.mark.parametrize("factor", [1e-6, 365.25, 1e6])
def test_the_time_unit_only_shifts_the_log_rates(by_x, fitted, table, factor):
    fit = fitted(table.assign(time=table["time"] * factor), covariates="x")
    shift = np.log(factor) * (np.arange(8) < 4)
    np.testing.assert_allclose(fit.parameters["estimate"] + shift, by_x.parameters["estimate"], atol=1e-4)
    np.testing.assert_allclose(fit.parameters["se"], by_x.parameters["se"], rtol=1e-4)
    np.testing.assert_allclose(fit.transition_matrix(factor).lower, by_x.transition_matrix(1).lower, 1e-4)


@settings(max_examples=8)
@given(shift=st.floats(-1e4, 1e4), scale=st.sampled_from([1e-8, -1e-3, 30, 1e9]))
def test_fit_is_invariant_to_covariate_origin_and_scale(by_z, fitted, table, shift, scale):
    fit = fitted(table.assign(z=(table["z"] + shift) * scale), covariates="z")
    assert fit.loglik == pytest.approx(by_z.loglik, abs=1e-7)
    assert not fit.notices
    np.testing.assert_allclose(fit.hazard_ratios()["p"], by_z.hazard_ratios()["p"], rtol=1e-3)
    np.testing.assert_allclose(fit.sojourn({"z": shift * scale}).upper, by_z.sojourn(0).upper, rtol=1e-4)


@settings(max_examples=8)
@given(labels=st.permutations([0, 7, "très mal"]), seed=st.integers(0, 99))
def test_fit_is_invariant_to_labels_and_row_order(plain, table, labels, seed):
    names = dict(zip("abd", labels, strict=True))
    shuffled = table.assign(state=table["state"].map(names)).sample(frac=1, random_state=seed)
    transitions = [(names[origin], names[destination]) for origin, destination in plain.transitions]
    fit = jm.fit(shuffled, transitions=transitions, exact_entry=names["d"])
    assert fit.states == ["0", "7", "très mal"]
    np.testing.assert_allclose(fit.parameters, plain.parameters, atol=1e-4)


def test_dates_become_years_and_breaks_may_be_dates(periods, fitted, table):
    dated = table.assign(time=pd.Timestamp("2001-01-01") + pd.to_timedelta(table["time"] * 365.25, "D"))
    fit = fitted(dated, breaks=[pd.Timestamp("2003-01-01 12:00")])
    assert fit.time_unit == "years" and "per year" in fit.summary()
    np.testing.assert_allclose(fit.parameters, periods.parameters, atol=1e-4)
    np.testing.assert_allclose(
        fit.intensity(start="2004-01-01").estimate, periods.intensity(start=3).estimate, rtol=1e-4
    )


def test_duplicate_rows_are_ignored(plain, fitted, table):
    dead = table[table["state"] == "d"]
    assert_same_estimates(
        fitted(pd.concat([table, table.head(30), dead.assign(time=dead["time"] + 1)])), plain
    )


def test_integer_weights_match_replicated_subjects(fitted, table):
    weighted = table.assign(w=np.select([table["subject"] < 10, table["subject"] < 20], [0, 2], 1))
    duplicates = weighted[weighted["w"] == 2]
    copied = pd.concat([weighted[weighted["w"] > 0], duplicates.assign(subject=duplicates["subject"] + 1000)])
    fit = fitted(weighted, weights="w")
    assert_same_estimates(fit, fitted(copied))
    assert "weight 0, which removes 10 subjects" in fit.notices[0]


def test_missing_covariate_drops_the_next_interval_only(by_x, fitted, table):
    is_last = table["subject"] != table["subject"].shift(-1)
    fit = fitted(table.assign(x=table["x"].mask(is_last)), covariates="x")
    assert_same_estimates(fit, by_x)
    assert not fit.notices
    is_gap = ~is_last & (table.index % 50 == 1)
    fit = fitted(table.assign(x=table["x"].mask(is_gap)), covariates="x")
    split = table.assign(subject=(is_last | is_gap).shift(fill_value=False).cumsum())
    assert_same_estimates(fit, fitted(split, covariates="x"))
    assert "with a missing x" in fit.notices[0]


def test_default_rating_is_absorbing_with_explicit_states():
    ratings = pd.DataFrame({"subject": [1] * 4, "time": range(4), "state": ["AA", "BB", "D", "BB"]})
    with pytest.raises(jm.InputError, match="after_absorbing"):
        jm.fit(ratings, states=["AA", "BB", "D"])
