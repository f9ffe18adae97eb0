"""A study's estimates equal those that independent calculations give from the regenerated data."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import linalg, optimize

import jaxmarkov as jm
from jaxmarkov.core.likelihoods.tiles import Kind
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.study import Cohort, Estimator
from jaxmarkov.study.api import regenerate_replicate
from jaxmarkov.study.estimators import user_functions
from jaxmarkov.study.execution.blocks import Job

TRANSITIONS = ([0, 0, 1, 1], [1, 2, 0, 2])
BATCH_KERNELS = "draw_counts", "draw_visits", "estimate_from_counts", "fit_counts", "fit_visits"


def add_intervals(data, states):
    """Return the data with each row's previous state and the time since that row."""
    data = data.assign(to=data["state"].map(states.index))
    previous = data.groupby("subject")[["to", "time"]].shift()
    return (
        data.assign(origin=previous["to"], gap=data["time"] - previous["time"])
        .dropna()
        .astype({"origin": int})
    )


def build_generator(rates):
    q = np.zeros((3, 3))
    q[TRANSITIONS] = rates
    return q - np.diag(q.sum(axis=1))


def assert_is_maximum(compute_loglik, estimate, se):
    """Check an estimate and its standard errors by finite differences of an independent likelihood."""
    steps = 0.01 * np.diag(se)[: len(estimate)]
    gradient = np.array([compute_loglik(estimate + a) - compute_loglik(estimate - a) for a in steps]) / 0.02
    hessian = [
        [
            compute_loglik(estimate + a + b)
            - compute_loglik(estimate + a - b)
            - compute_loglik(estimate - a + b)
            + compute_loglik(estimate - a - b)
            for a in steps
        ]
        for b in steps
    ]
    np.testing.assert_allclose(gradient, 0, atol=2e-3)
    np.testing.assert_allclose(np.diag(np.linalg.inv(-np.array(hessian) / 0.02**2)), 1, rtol=0.01)


def get_estimates(result, replicate, estimator="mle"):
    selected = result.per_replicate.query(f"replicate == {replicate} and estimator == '{estimator}'")
    assert set(selected["status"]) == {"ok"}
    return selected["estimate"].to_numpy(), selected["se"].to_numpy()


@pytest.mark.slow
def test_trial_with_dropout_is_fitted_from_counts_with_nominal_coverage(process):
    trial = Cohort(process, {"dose": {"well->ill": 0.98}}, {"dose": [10, 40]})
    result = jm.study(
        trial,
        subjects=1500,
        initial="well",
        dropout=0.1,
        estimands=["log_rates", "log_hazard_ratios"],
        per_replicate=True,
    )
    rows = add_intervals(result.data(7), process.states).value_counts(["dose", "origin", "to"])

    def compute_loglik(theta):
        matrices = {
            dose: linalg.expm(build_generator(np.exp(theta[:4] + dose * theta[4:]))) for dose in (10, 40)
        }
        return sum(count * np.log(matrices[dose][a, b]) for (dose, a, b), count in rows.items())

    assert_is_maximum(compute_loglik, *get_estimates(result, 7))
    table = result.performance.set_index("element")
    assert (abs(table["coverage"] - 0.95) < 4 * 0.007).all()
    assert table.loc["well->ill:dose", "power"] > 0.99 and table.loc["ill->dead:dose", "power"] < 0.08


@pytest.mark.slow
def test_irregular_visits_with_exact_entry(process):
    design = {"subjects": 250, "initial": "well", "jitter": 0.5, "missed": 0.2, "dropout": 0.1}
    result = jm.study(process, **design, observation="entry", replicates=3, per_replicate=True)
    rows = add_intervals(result.data(2), process.states)
    assert (rows["observation"].eq("entry") == rows["state"].eq("dead")).all()
    assert rows["gap"].max() > 1.5 and rows.query("state != 'dead'")["gap"].min() >= 0.5

    def compute_loglik(rates):
        values, vectors = np.linalg.eig(build_generator(rates))
        matrices = (vectors * np.exp(np.outer(rows["gap"], values))[:, None]) @ np.linalg.inv(vectors)
        matrices[:, :, 2] = matrices[:, :, :2] @ build_generator(rates)[:2, 2]
        return np.log(matrices[np.arange(len(rows)), rows["origin"], rows["to"]]).sum()

    assert_is_maximum(compute_loglik, *get_estimates(result, 2))


@pytest.mark.slow
def test_exact_histories_by_the_approximate_likelihood_and_a_function_of_rows(process):
    def estimate_occurrence_rates(rows):
        jumped = (rows.kind == Kind.EXACT) & (rows.origin != rows.destination)
        events = jnp.zeros((3, 3)).at[rows.origin, rows.destination].add(rows.weight * jumped)
        return events / (jnp.zeros(3).at[rows.origin].add(rows.weight * rows.time)[:, None] + 1e-300)

    estimators = [Estimator(estimate_occurrence_rates, takes="rows"), "approximate"]
    result = jm.study(
        process,
        subjects=100,
        observation="exact",
        jitter=0.3,
        estimators=estimators,
        replicates=2,
        per_replicate=True,
    )
    rows = add_intervals(result.data(1), process.states)
    events = pd.crosstab(rows["origin"], rows["to"]).to_numpy()[TRANSITIONS]
    np.testing.assert_allclose(
        get_estimates(result, 1, "estimate_occurrence_rates")[0],
        events / rows.groupby("origin")["gap"].sum()[TRANSITIONS[0]],
    )

    cuts = np.unique([0, *rows["time"]])
    for origin, selected in rows.groupby("origin"):
        begin, end = (
            (selected["time"] - selected["gap"]).to_numpy()[:, None],
            selected["time"].to_numpy()[:, None],
        )
        margin = np.where(selected["to"] == origin, 1e-12, -1e-12)[:, None]
        sojourn_counts, event_counts = (
            ((begin < cuts[:-1] + 1e-12) & (cuts[1:] < end + margin)).sum(axis=0),
            events[2 * origin :][:2],
        )
        rate = optimize.brentq(
            lambda q, n=sojourn_counts, m=event_counts: (
                (n * q * np.diff(cuts) / (1 - q * np.diff(cuts))).sum() - m.sum()
            ),
            0,
            1,
        )
        np.testing.assert_allclose(
            get_estimates(result, 1, "approximate")[0][2 * origin :][:2],
            rate * event_counts / event_counts.sum(),
            1e-4,
        )


@pytest.mark.slow
def test_hidden_model_corrects_misclassification():
    process = jm.Process([[0, 0.3], [0, 0]])
    design = {"subjects": 200, "initial": "1", "misclassification": [[0.9, 0.1], [0, 1]], "missed": 0.1}
    row = jm.study(process, **design, estimators="hidden", replicates=60).performance.iloc[0]
    assert row["estimated"] == 60 and abs(row["bias"]) < 4 * row["bias_mcse"]
    assert row["model_se"] == pytest.approx(row["empirical_se"], abs=4 * row["empirical_se_mcse"])


@pytest.mark.slow
def test_chain_with_irregular_and_missed_visits_is_counted_by_gap(chain):
    def return_counts(counts, _):
        return counts

    design = {"subjects": 3000, "interval": 2, "jitter": 0.5, "missed": 0.25}
    result = jm.study(chain, **design, estimators=return_counts, replicates=1, per_replicate=True)
    data = result.data(0)
    rows = add_intervals(data, chain.states)
    assert len(rows) / 12_000 == pytest.approx(0.75, abs=0.02)
    for gap in (1, 2, 3):
        counts = pd.crosstab(*(rows[rows["gap"] == gap][name] for name in ("origin", "to"))).to_numpy()
        np.testing.assert_allclose(
            counts / counts.sum(axis=1)[:, None], np.linalg.matrix_power(chain.values, gap), atol=0.07
        )
        if gap == 2:
            np.testing.assert_array_equal(get_estimates(result, 0, "return_counts")[0], counts.ravel())


@pytest.mark.slow
def test_estimator_that_calls_lapack_runs_on_many_threads_and_matches_davis(chain):
    def estimate_by_eigenvectors(counts, k):
        values, vectors = jnp.linalg.eig(counts / counts.sum(axis=1, keepdims=True))
        root = jnp.linalg.solve(vectors.T, (vectors * jnp.cbrt(values.real)).T).T.real
        return jnp.where((values.imag == 0).all(), root, jnp.nan)

    estimators = [estimate_by_eigenvectors, "davis"]
    result = jm.study(
        chain, subjects=50, interval=3, estimators=estimators, replicates=20_000, block_size=4096, threads=4
    )
    custom, builtin = (row for _, row in result.summary.iterrows())
    assert 0 < builtin["failed"] < 1 and custom["failed"] == pytest.approx(builtin["failed"], abs=2e-3)
    assert abs(result.comparisons["deviation_difference"]).max() < 1e-6
    assert result.plan.analyses[0][0].function.calls_lapack or jax.default_backend() != "cpu"


@pytest.mark.slow
def test_study_kernels_lower_for_cuda_without_callbacks_or_solvers(monkeypatch):
    lowered = {}

    def lower_only(kernel, *arrays, **static):
        with jax.enable_x64():
            traced = jax.jit(lambda *arrays: kernel.function(*arrays, **static)).trace(*arrays)
            lowered[kernel.__name__] = traced.lower(lowering_platforms=("cuda",)).as_text()
        # Zeros mark no fit as pending, so that none is repeated on the host.
        return jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), traced.out_info)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(Kernel, "dispatch", lower_only)
    jm.study(jm.Chain([[0.5, 0.5], [0.2, 0.8]]), estimators="davis", replicates=1)
    jm.study(jm.Process([[0, 1], [0, 0]]), jitter=[0, 0.5], subjects=2000, replicates=1)
    assert {*BATCH_KERNELS, "compute_estimands", "accumulate_moments"} <= set(lowered)
    for name, text in lowered.items():
        assert not re.search("custom_call|callback|cholesky|triangular_solve", text), name


@pytest.mark.slow
@pytest.mark.parametrize("design", [{"dropout": 0.1}, {"jitter": 0.5}, {"missed": 0.2}], ids=str)
def test_on_a_gpu_batches_stay_on_the_device_and_give_the_same_results(monkeypatch, process, design):
    truth = Cohort(process, {"dose": {"well->ill": 1.5}}, pd.DataFrame({"dose": [0, 1]}))
    estimators = ["mle"] if "jitter" in design else ["mle", "qo"]
    settings = design | {"subjects": 60, "estimators": estimators, "replicates": 12, "per_replicate": True}
    monkeypatch.setattr(Job, "select_batch_size", lambda job, count: 16)
    expected = jm.study(truth, **settings)
    fetched = set()
    fetch = Kernel.__call__

    def record(kernel, *arrays, **static):
        fetched.add(kernel.__name__)
        return fetch(kernel, *arrays, **static)

    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(Kernel, "__call__", record)
    actual = jm.study(truth, **settings)
    assert not fetched & {*BATCH_KERNELS, "count_by_gap"}
    pd.testing.assert_frame_equal(actual.summary, expected.summary, rtol=1e-6)
    columns = ["status", "estimate"]
    pd.testing.assert_frame_equal(actual.per_replicate[columns], expected.per_replicate[columns], atol=1e-7)


@pytest.mark.slow
@pytest.mark.optimized
def test_fit_is_a_truth_with_its_subjects_covariates_and_its_own_effects(process):
    trial = Cohort(process, {"dose": {"well->ill": 0.98}}, pd.DataFrame({"dose": [10, 10, 10, 40]}))
    data, _ = regenerate_replicate({"truth": trial, "subjects": 300}, None, 0)
    fit = jm.fit(
        data,
        subject="subject",
        time="time",
        state="state",
        states=process.states,
        covariates={"well->ill": "dose"},
    )
    result = jm.study(fit, subjects=1200, estimands="log_hazard_ratios", replicates=300)
    assert result.data(0).drop_duplicates("subject")["dose"].value_counts().to_dict() == {10: 900, 40: 300}
    table = result.performance.set_index("element")
    selected = table.loc["well->ill:dose"]
    assert selected["true"] == pytest.approx(fit.parameters.loc["well->ill:dose", "estimate"])
    assert abs(selected["bias"]) < 4 * selected["bias_mcse"] and len(table) == 1


@pytest.mark.slow
def test_state_that_is_never_seen_fails_the_replicate(process):
    trial = Cohort(process, {"dose": {"well->ill": 0.98}}, {"dose": [10, 40]})
    result = jm.study(
        trial,
        subjects=1500,
        initial="dead",
        dropout=0.1,
        estimands=["log_rates", "log_hazard_ratios"],
        replicates=5,
    )
    assert result.failures[["cause", "count"]].to_numpy().tolist() == [["no_data", 5]]
    assert result.performance["bias"].isna().all() and "no_data" in repr(result)


def test_function_fingerprint_covers_constants_and_lapack_batches():
    def trace(function):
        return user_functions.trace_function("it", function, lambda x: x, np.eye(2))[0]

    large = np.linspace(0, 1, 100_000)
    changed = np.where(np.arange(100_000) == 50_000, 2.0, large)
    first, same, other = (trace(lambda x, c=c: (x[0, 0] * c).sum()) for c in (large, large.copy(), changed))
    assert first.fingerprint == same.fingerprint != other.fingerprint and not first.calls_lapack
    nested = [
        trace(jax.jit(lambda x, c=c: jax.lax.map(lambda y: (y[0] * c).sum(), x))) for c in (large, changed)
    ]
    keyed = [trace(lambda x, k=k: x + jax.random.normal(k)) for k in map(jax.random.key, (1, 2))]
    assert len({function.fingerprint for function in (*nested, *keyed)}) == 4
    if jax.default_backend() == "cpu":
        assert (
            not trace(jnp.linalg.inv).has_lapack_batches
            and trace(lambda x: jnp.linalg.inv(jnp.stack([x, x]))).has_lapack_batches
        )


@pytest.mark.slow
def test_exact_histories_give_events_over_exposure(process):
    result = jm.study(
        process, subjects=100, observation="exact", jitter=0.3, replicates=2, per_replicate=True
    )
    rows = add_intervals(result.data(1), process.states)
    events = pd.crosstab(rows["origin"], rows["to"]).to_numpy()[TRANSITIONS]
    rates = events / rows.groupby("origin")["gap"].sum()[TRANSITIONS[0]].to_numpy()
    np.testing.assert_allclose(get_estimates(result, 1), [rates, rates / np.sqrt(events)], rtol=1e-4)


def test_chain_seen_at_every_cycle_has_binomial_standard_errors(chain):
    result = jm.study(chain, subjects=100, estimators="mle", replicates=2, per_replicate=True)
    rows = add_intervals(result.data(1), chain.states)
    counts = pd.crosstab(rows["origin"], rows["to"]).to_numpy()
    totals = counts.sum(axis=1, keepdims=True)
    proportions = counts / totals
    np.testing.assert_allclose(
        get_estimates(result, 1),
        np.reshape([proportions, np.sqrt(proportions * (1 - proportions) / totals)], (2, 9)),
    )
