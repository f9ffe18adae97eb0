"""Hidden outcomes, phases and stayers at known parameters, against enumeration and SciPy."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats
from scipy.linalg import expm

import jaxmarkov as jm
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.loading import bind_data
from jaxmarkov.continuous.result import Fit
from jaxmarkov.study import Estimand
from jaxmarkov.study.design import build_cells
from jaxmarkov.study.predictions import build_prediction
from jaxmarkov.study.sampling.sampler import Sampler

LATENT_STATES = ["a", "b[1]", "b[2]", "d", "a[stayer]"]
MEMBERSHIP = np.eye(3)[[0, 1, 1, 2, 0]]
LATENT_OPTIONS = {
    "transitions": ["a->b", "a->d", "b->a", "b->d"],
    "exact_entry": "d",
    "covariates": {"b->d": "x"},
    "phases": {"b": 2},
    "stayers": "a",
}
LATENT_VALUES = {
    "a->b": -0.5, "a->d": -2.0, "b[1]->a": -0.2, "b[1]->d": -0.9, "b[2]->a": -1.8, "b[2]->d": -1.5,
    "b[1]->b[2]": -0.3, "b->d:x": 0.6, "stayer a": -1.0,
}  # fmt: skip
HIDDEN_OPTIONS = LATENT_OPTIONS | {
    "emissions": {"a": {"y": "normal", "n": "poisson"}, "b": {"y": "student_t", "n": "poisson"}},
    "emission_covariates": {"y": "x"},
    "misclassification": ["b->a"],
    "misclassification_covariates": "x",
    "initial_covariates": "x",
    "censored": {"alive": ["a", "b"]},
    "breaks": [1.5],
    "weights": "w",
}
HIDDEN_VALUES = LATENT_VALUES | {
    "a->b:period[1.5]": 0.4, "a->d:period[1.5]": 0.0, "b->a:period[1.5]": -0.3, "b->d:period[1.5]": 0.0,
    "misclassify b->a": -1.0, "misclassify b->a:x": 0.8, "initial b": -0.6, "initial b:x": 0.9,
    "location y[a]": 10.0, "location y[a]:x": 1.0, "log_sd y[a]": 0.7, "location y[b]": 14.0,
    "location y[b]:x": -0.5, "log_scale y[b]": 0.9, "log_df y[b]": 1.5,
    "location n[a]": 0.0, "location n[b]": 1.0,
}  # fmt: skip
HIDDEN_TABLE = pd.DataFrame(
    [
        (1, 0.0, None, 9.0, 1, 0.5, 1), (1, 1.0, None, 13.0, None, -1.0, 1), (1, 2.2, "a", None, 3, 1.0, 1),
        (1, 2.9, "d", None, None, None, 1), (2, 0.3, "b", 15.0, 2, 1.5, 2),
        (2, 1.9, "alive", 11.0, 0, 0.0, 2), (2, 2.5, None, None, None, 0.2, 2),
        (3, 0.0, None, 12.0, 4, -0.4, 3),
    ],
    columns=["subject", "time", "state", "y", "n", "x", "w"],
)  # fmt: skip


def build_fit(table, values, options):
    """Return a fit whose estimates are `values`, independent with standard error 0.1."""
    bound = bind_data(table, jm.fit.__kwdefaults__ | options, {})
    index = bound.parameter_index
    assert set(index.names) == set(values)
    directions = index.fill_copies(np.eye(len(index.fixed_values))[index.coefficient_indices])
    solution = Solution(
        coefficients=index.fixed_values + [values[name] for name in index.names] @ directions,
        covariance_factor=0.1 * directions.T,
        null_directions=np.zeros((len(index.fixed_values), 0)),
        boundary=(),
        unidentified=(),
        loglik=0.0,
        status="ok",
        steps=0,
    )
    return Fit(bound=bound, solution=solution, notices=())


def build_generator(values, x, time=0.0):
    generator = np.zeros((5, 5))
    for origin, destination in itertools.product(LATENT_STATES[:3], ["a", "b", "b[2]", "d"]):
        if (name := f"{origin}->{destination}") in values:
            transition = f"{origin[0]}->{destination}"
            effect = values.get(f"{transition}:x", 0) * x
            effect += values.get(f"{transition}:period[1.5]", 0) * (time >= 1.5)
            column = LATENT_STATES.index("b[1]" if destination == "b" else destination)
            generator[LATENT_STATES.index(origin), column] = np.exp(values[name] + effect)
    return generator - np.diag(generator.sum(axis=1))


def build_entry_matrix(values):
    stayer = special.expit(values["stayer a"])
    return np.array([[1 - stayer, 0, 0, 0, stayer], [0, 1, 0, 0, 0], [0, 0, 0, 1, 0]])


def compute_interval_matrix(values, previous, row, is_exact=False):
    is_same_state = MEMBERSHIP @ MEMBERSHIP.T > 0
    matrix = np.eye(5)
    for start, end in itertools.pairwise([previous.time, np.clip(1.5, previous.time, row.time), row.time]):
        generator = build_generator(values, previous.x, (start + end) / 2)
        matrix = matrix @ expm((end - start) * generator * (is_same_state | (not is_exact)))
    exits = build_generator(values, previous.x, row.time) * ~is_same_state
    return matrix @ exits if row.state == "d" or (is_exact and row.state != previous.state) else matrix


def compute_row_weights(values, row):
    if row.state == "d":
        return MEMBERSHIP[:, 2]
    error = special.expit(values["misclassify b->a"] + values["misclassify b->a:x"] * row.x)
    weights = np.array({"a": [1, error, 0], "b": [0, 1 - error, 0]}.get(row.state, [1.0, 1.0, 0.0]))
    if not np.isnan(row.y):
        mean_a, mean_b = (values[f"location y[{s}]"] + values[f"location y[{s}]:x"] * row.x for s in "ab")
        weights[0] *= stats.norm.pdf(row.y, mean_a, np.exp(values["log_sd y[a]"]))
        weights[1] *= stats.t.pdf(
            row.y, np.exp(values["log_df y[b]"]), mean_b, np.exp(values["log_scale y[b]"])
        )
    if not np.isnan(row.n):
        weights[:2] *= stats.poisson.pmf(row.n, np.exp([values["location n[a]"], values["location n[b]"]]))
    return MEMBERSHIP @ weights


def enumerate_paths(values, history):
    """Return the joint density of the rows and each latent path, with an axis for each row."""
    rows = list(history.itertuples())
    second = special.expit(values["initial b"] + values["initial b:x"] * rows[0].x)
    joint = [1 - second, second, 0] @ build_entry_matrix(values) * compute_row_weights(values, rows[0])
    for previous, row in itertools.pairwise(rows):
        joint = (
            joint[..., None]
            * compute_interval_matrix(values, previous, row)
            * compute_row_weights(values, row)
        )
    return joint


@pytest.fixture(scope="module")
def hidden_fit():
    return build_fit(HIDDEN_TABLE, HIDDEN_VALUES, HIDDEN_OPTIONS)


@pytest.fixture(scope="module")
def latent_fit():
    visits = pd.DataFrame(itertools.product(range(4000), [0.0, 1.0, 3.0]), columns=["subject", "time"])
    table = visits.assign(state=np.where(visits["subject"] % 4 < 2, "a", "b"), x=visits["subject"] % 2)
    return build_fit(table, LATENT_VALUES, LATENT_OPTIONS)


def test_state_probabilities_match_enumeration(hidden_fit):
    expected = []
    for _, history in HIDDEN_TABLE.groupby("subject"):
        joint = enumerate_paths(HIDDEN_VALUES, history)
        expected += [np.einsum(joint, range(joint.ndim), [axis]) / joint.sum() for axis in range(joint.ndim)]
    by_latent_state = hidden_fit.state_probabilities(latent=True)
    assert by_latent_state.columns.tolist() == LATENT_STATES
    np.testing.assert_allclose(by_latent_state, expected, atol=1e-12)
    np.testing.assert_allclose(hidden_fit.state_probabilities(), expected @ MEMBERSHIP, atol=1e-12)


@pytest.mark.slow
def test_loglik_and_viterbi_path_match_enumeration(hidden_fit):
    joints = [enumerate_paths(HIDDEN_VALUES, history) for _, history in HIDDEN_TABLE.groupby("subject")]
    expected = np.log([joint.sum() for joint in joints]) * [1, 2, 3]
    np.testing.assert_allclose(hidden_fit.model.compute_subject_logliks(HIDDEN_VALUES), expected, rtol=1e-11)
    path = [
        LATENT_STATES[index] for joint in joints for index in np.unravel_index(joint.argmax(), joint.shape)
    ]
    decoded = hidden_fit.viterbi()
    assert decoded["latent"].tolist() == path
    assert decoded["fitted"].tolist() == [label[0] for label in path]


@pytest.mark.slow
def test_new_subjects_are_decoded_as_the_fitted_ones(hidden_fit):
    expected = hidden_fit.state_probabilities()
    for subject in (2, 3):  # the second has a single row
        history = HIDDEN_TABLE[HIDDEN_TABLE["subject"] == subject].drop(columns="w")
        np.testing.assert_allclose(hidden_fit.state_probabilities(history), expected.loc[subject], atol=1e-12)
    with pytest.raises(jm.InputError, match="poisson needs whole numbers"):
        hidden_fit.viterbi(HIDDEN_TABLE.assign(n=0.5))


@pytest.mark.slow
def test_exact_rows_keep_their_phase():
    table = pd.DataFrame(
        {
            "subject": [1] * 5 + [2] * 2 + [3] * 3,
            "time": [0, 0.4, 1.0, 2.1, 2.5, 0, 3.0, 0, 1.2, 2.0],
            "state": list("abbad" + "aa" + "bbd"),
            "x": [1.0] * 5 + [0.0] * 2 + [-0.5] * 3,
        }
    )
    values = {
        name: HIDDEN_VALUES[name] for name in HIDDEN_VALUES if name in LATENT_VALUES or "period" in name
    }
    expected = []
    for _, history in table.groupby("subject"):
        weights = build_entry_matrix(values)["abd".index(history["state"].iloc[0])]
        for previous, row in itertools.pairwise(history.itertuples()):
            weights = weights @ compute_interval_matrix(values, previous, row, is_exact=True)
            weights = weights * MEMBERSHIP[:, "abd".index(row.state)]
        expected.append(np.log(weights.sum()))
    model = jm.build_model(table, **LATENT_OPTIONS, observation="exact", breaks=[1.5])
    np.testing.assert_allclose(model.compute_subject_logliks(values), expected, rtol=1e-11)


def compute_transition_matrix(values, t=2.0, x=1):
    return build_entry_matrix(values) @ expm(t * build_generator(values, x)) @ MEMBERSHIP


def test_transition_matrix_and_its_standard_errors(latent_fit):
    predicted = latent_fit.transition_matrix(2, at={"x": 1}, interval="delta")
    expected = compute_transition_matrix(LATENT_VALUES)
    gradient = [
        (compute_transition_matrix(LATENT_VALUES | {name: value + 1e-7}) - expected) / 1e-7
        for name, value in LATENT_VALUES.items()
    ]
    np.testing.assert_allclose(predicted.estimate, expected, atol=1e-12)
    np.testing.assert_allclose(predicted.se, 0.1 * np.linalg.norm(gradient, axis=0), atol=1e-7)


@pytest.mark.slow
def test_totals_and_sojourns_match_fundamental_matrices(latent_fit):
    options = {"at": {"x": 1}, "interval": "delta"}
    generator = build_generator(LATENT_VALUES, 1)
    mover = 1 - special.expit(LATENT_VALUES["stayer a"])
    durations = np.linalg.inv(-generator[:3, :3])
    stay = latent_fit.length_of_stay(**options).estimate
    np.testing.assert_allclose(stay.loc["b", ["a", "b"]], durations[1] @ MEMBERSHIP[:3, :2])
    assert stay.loc["a", "a"] == np.inf
    assert stay.loc["a", "b"] == pytest.approx(mover * durations[0, 1:].sum())
    assert latent_fit.first_passage("d", **options).estimate["b"] == pytest.approx(durations[1].sum())
    visits = latent_fit.visits(**options).estimate
    assert visits.loc["a", "b"] == pytest.approx(mover * durations[0, 0] * generator[0, 1])
    passage = latent_fit.passage_probability(**options).estimate
    np.testing.assert_allclose(passage.loc["a"], [1, mover * generator[0, 1] / -generator[0, 0], mover])
    in_phases = np.linalg.inv(-generator[1:3, 1:3])[0]
    np.testing.assert_allclose(
        latent_fit.sojourn(**options).estimate, [-1 / generator[0, 0], in_phases.sum()]
    )
    next_state = latent_fit.next_state(**options).estimate
    np.testing.assert_allclose(next_state.loc["b", ["a", "d"]], in_phases @ generator[1:3][:, [0, 3]])
    intensity = latent_fit.intensity(**options).estimate
    assert intensity.columns.tolist() == LATENT_STATES[:4]
    np.testing.assert_allclose(intensity, generator[:4, :4])


@pytest.mark.slow
def test_cost_effectiveness_sums_over_latent_states():
    table = pd.DataFrame(
        {"subject": [1, 1, 2, 2], "years": [0, 1] * 2, "state": list("abba"), "x": [0, 0, 1, 1]}
    )
    fit = build_fit(table, LATENT_VALUES, LATENT_OPTIONS | {"time": "years"})
    fit.solution.covariance_factor[:] = 0
    strategies = {
        f"x{x}": jm.Strategy(fit, at={"x": x}, costs={"b": 1.0}, utilities={"a": 1.0}) for x in (0, 1)
    }
    result = jm.analyze_cost_effectiveness(strategies, horizon=3, initial="a", annual_discount=0, draws=2)
    expected = fit.length_of_stay(3, at={"x": 1}, initial="a", interval="delta").estimate
    assert [result.qalys["x1"].mean(), result.costs["x1"].mean()] == pytest.approx(
        expected[["a", "b"]].tolist()
    )


@pytest.mark.slow
def test_simulated_states_and_expected_prevalence_follow_the_mixture(latent_fit):
    simulated = latent_fit.simulate(seed=1)
    last = simulated.groupby("subject").agg(
        first=("state", "first"), last=("state", "last"), x=("x", "first")
    )
    expected_total = np.zeros(3)
    for (first, x), group in last.groupby(["first", "x"]):
        expected = compute_transition_matrix(LATENT_VALUES, 3.0, x)["ab".index(first)]
        assert stats.chisquare(group["last"].value_counts()[list("abd")], len(group) * expected).pvalue > 1e-3
        expected_total += len(group) * expected
    prevalence = build_fit(simulated, LATENT_VALUES, LATENT_OPTIONS).prevalence([3.0], interval="delta")
    np.testing.assert_allclose(prevalence.expected.iloc[0], expected_total, rtol=1e-8)


@pytest.mark.slow
def test_simulated_first_rows_follow_their_covariates():
    copies = [HIDDEN_TABLE.assign(subject=HIDDEN_TABLE["subject"] + 3 * copy, w=1) for copy in range(3000)]
    simulated = build_fit(pd.concat(copies), HIDDEN_VALUES, HIDDEN_OPTIONS).simulate(seed=2)
    assert simulated.loc[simulated["state"] == "d", ["y", "n"]].isna().all(axis=None)
    first = simulated.drop_duplicates("subject")
    hidden = first[first["x"] == 0.5]
    second = special.expit(-0.6 + 0.9 * 0.5)
    assert hidden["state"].isna().all()
    assert stats.ttest_1samp(hidden["y"], (1 - second) * 10.5 + second * 13.75).pvalue > 1e-3
    assert stats.ttest_1samp(hidden["n"], 1 - second + second * np.e).pvalue > 1e-3
    recorded = first.loc[first["x"] == 1.5, "state"]
    expected = special.expit(-0.6 + 0.9 * 1.5) * special.expit(1.0 - 0.8 * 1.5)
    assert stats.binomtest((recorded == "b").sum(), len(recorded), expected).pvalue > 1e-3


@pytest.mark.slow
def test_study_draws_from_latent_states_and_has_their_true_values(latent_fit):
    estimand = Estimand("transition_matrix", t=3, at={"x": 1})
    design = {"subjects": 4000, "visits": 2, "interval": 3, "initial": [0.5, 0.5, 0]}
    (cell,) = build_cells(latent_fit, design)
    _, _, true = build_prediction("P", "transition_matrix", estimand.keywords, cell.truth, cell.initial)
    expected = compute_transition_matrix(LATENT_VALUES, 3.0)
    np.testing.assert_allclose(true, expected.ravel(), atol=1e-12)
    states = (
        Sampler(cell, 1).build_table(0).query("x == 1").groupby("subject")["state"].agg(["first", "last"])
    )
    for first, group in states.groupby("first"):
        counts = group["last"].value_counts()[list("abd")]
        assert stats.chisquare(counts, len(group) * expected["ab".index(first)]).pvalue > 1e-3
    with pytest.raises(jm.InputError, match="phases or stayers"):
        jm.study(latent_fit, **design, estimands="rates", replicates=2)


def test_study_refuses_rates_of_a_truth_with_outcomes_and_phases(hidden_fit):
    with pytest.raises(jm.InputError, match="phases or stayers"):
        jm.study(hidden_fit, subjects=10, visits=2, interval=1, estimands="rates", replicates=2)


def test_hidden_probabilities_take_covariates(hidden_fit):
    options = {"at": {"x": 2}, "interval": "delta"}
    error = hidden_fit.misclassification(**options)
    probability = special.expit(-1.0 + 0.8 * 2)
    assert error.estimate.loc["b", "a"] == pytest.approx(probability)
    assert error.se.loc["b", "a"] == pytest.approx(probability * (1 - probability) * 0.1 * 5**0.5)
    assert hidden_fit.initial_probabilities(**options).estimate["b"] == pytest.approx(special.expit(1.2))


def test_saved_fit_restores_coefficients_and_needs_a_custom_family(hidden_fit, tmp_path):
    hidden_fit.save(tmp_path / "fit.zip")
    loaded = jm.load(tmp_path / "fit.zip")
    np.testing.assert_array_equal(loaded.solution.coefficients, hidden_fit.solution.coefficients)
    np.testing.assert_array_equal(loaded.bound.records.outcomes, hidden_fit.bound.records.outcomes)
    family = jm.Family("counts", lambda outcome, location: outcome * location)
    emissions = {state: families | {"n": family} for state, families in HIDDEN_OPTIONS["emissions"].items()}
    build_fit(HIDDEN_TABLE, HIDDEN_VALUES, HIDDEN_OPTIONS | {"emissions": emissions}).save(
        tmp_path / "fit.zip"
    )
    with pytest.raises(jm.InputError, match=r"'counts'.*holds no code"):
        jm.load(tmp_path / "fit.zip")
    loaded = jm.load(tmp_path / "fit.zip", families=[family])
    assert loaded.options["emissions"]["a"]["n"] is family
    with pytest.raises(jm.InputError, match="no `sample` function"):
        loaded.simulate()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"emissions": {"a": "normal"}}, "must map each state"),
        ({"emissions": {"a": {"y": "gaussian"}}}, "family 'gaussian'"),
        ({"emissions": {"a": {"y": "normal"}, "b": {"n": "poisson"}}}, "the same outcomes"),
        ({"emissions": {"a": {"y": "normal"}, "b": {"y": "poisson"}}}, "discrete and continuous"),
        ({"emissions": {"a": {"y": "beta"}, "b": {"y": "beta"}}}, "strictly between 0 and 1.*subject 1"),
        ({"emission_covariates": {"z": "x"}}, "outcome in `emission_covariates`"),
        ({"emission_covariates": {"y": "n"}}, "covariate n is missing at subject 1"),
        ({"initial": {"a": 1}}, 'initial="estimate"'),
        ({"observation": "exact"}, "needs its state"),
        ({"end": 4}, "a row for each visit"),
        ({"phases": {"d": 2}}, "no transition leaves"),
        ({"phases": {"b": 99}}, "at most 10"),
        ({"method": "partition"}, "need known states"),
    ],
)
def test_invalid_models_are_refused(changes, message):
    with pytest.raises(jm.InputError, match=message):
        jm.fit(HIDDEN_TABLE, **HIDDEN_OPTIONS | changes)


@pytest.mark.slow
def test_prevalence_with_outcomes_has_equal_observed_and_expected_totals(hidden_fit):
    prevalence = hidden_fit.prevalence([0], interval="delta")
    np.testing.assert_allclose(prevalence.expected.sum(axis=1), prevalence.observed.sum(axis=1))
    assert prevalence.observed.loc[0].sum() > 0


def test_goodness_of_fit_is_refused_with_outcomes(hidden_fit):
    with pytest.raises(jm.InputError, match="`simulate`"):
        hidden_fit.goodness_of_fit()
