"""The likelihoods and their fits under a caller's jit, vmap and grad."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxmarkov.core import partition
from jaxmarkov.core.fit import Rows, fit_intensities, log_likelihood, plain_model
from jaxmarkov.core.likelihoods.decoding import decode_states, smooth_states
from jaxmarkov.core.likelihoods.forward import Sequences
from jaxmarkov.core.likelihoods.tiles import Kind, Tiles
from jaxmarkov.core.linalg.series import LADDER, Series
from jaxmarkov.core.model.emissions import Misclassification, Observations
from jaxmarkov.core.model.predictors import LinearPredictor
from jaxmarkov.core.optimize import newton
from jaxmarkov.core.status import Status

PAIRS = np.array([(0, 1), (1, 0), (1, 2)])
TRUTH = np.log([0.5, 0.3, 0.4])


def build_generator(log_rates):
    q = np.zeros((3, 3))
    q[tuple(PAIRS.T)] = np.exp(log_rates)
    return q - np.diag(q.sum(axis=1))


def compute_probabilities(log_rates, time, kind):
    q = build_generator(log_rates)
    jumps = q - np.diag(np.diag(q))
    if kind == Kind.EXACT:
        return np.diag(np.exp(time * np.diag(q))) @ (np.eye(3) + jumps)
    values, vectors = map(np.real, np.linalg.eig(time * q))
    return (vectors * np.exp(values)) @ np.linalg.inv(vectors) @ (jumps if kind == Kind.ENTRY else np.eye(3))


def compute_expected_loglik(log_rates, rows):
    return sum(
        w * np.log(compute_probabilities(log_rates, t, k)[a, b])
        for a, b, t, k, w in zip(*rows[:5], strict=True)
    )


def differentiate_numerically(function, point, size=1e-4):
    steps = size * np.eye(len(point))
    return np.array([function(point + step) - function(point - step) for step in steps]) / (2 * size)


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    origin = rng.integers(2, size=150)
    time = rng.uniform(0.2, 2, 150)
    kind = rng.choice(3, 150, p=[0.8, 0.1, 0.1])
    weights = np.array(
        [compute_probabilities(TRUTH, t, k)[a] for a, t, k in zip(origin, time, kind, strict=True)]
    )
    destination = np.where(kind == Kind.ENTRY, 2, [rng.choice(3, p=p / p.sum()) for p in weights])
    return Rows(origin, destination, time, kind, rng.uniform(0.5, 2, 150))


@jax.jit
def fit_rows(rows):
    return fit_intensities(plain_model(PAIRS, 3), rows, series=LADDER[0])


def test_log_likelihood_and_its_gradient(rows):
    value, gradient = jax.jit(jax.value_and_grad(log_likelihood))(build_generator(TRUTH), rows)
    assert value == pytest.approx(compute_expected_loglik(TRUTH, rows), abs=1e-10)
    directional = (differentiate_numerically(build_generator, TRUTH) * np.asarray(gradient)).sum(axis=(1, 2))
    assert_allclose(
        directional, differentiate_numerically(lambda x: compute_expected_loglik(x, rows), TRUTH), atol=1e-6
    )


def test_a_fit_is_a_maximum_with_the_observed_information(rows):
    result = fit_rows(rows)
    score = functools.partial(differentiate_numerically, lambda x: compute_expected_loglik(x, rows))
    estimate = np.asarray(result.parameters)
    assert result.status == Status.OK
    assert result.loglik == pytest.approx(compute_expected_loglik(estimate, rows), abs=1e-9)
    assert_allclose(score(estimate), 0, atol=1e-4)
    assert_allclose(
        result.covariance, np.linalg.inv(-differentiate_numerically(score, estimate, 1e-3)), rtol=1e-3
    )


@pytest.mark.slow
def test_failed_replicate_does_not_affect_its_batch(rows):
    impossible = rows._replace(
        origin=np.where(np.arange(150) == 0, 2, rows.origin), destination=0 * rows.origin
    )
    too_long = rows._replace(
        time=np.where(rows.time == rows.time[rows.kind == Kind.PANEL][0], 1e3, rows.time)
    )
    too_long = too_long._replace(weight=np.where(too_long.time == 1e3, 1e-6, rows.weight))
    replicates = [rows, impossible, too_long, rows._replace(time=rows.time * 3)]
    batch = jax.jit(jax.vmap(fit_rows))(jax.tree.map(lambda *parts: np.stack(parts), *replicates))
    assert list(batch.status) == [Status.OK, Status.NOT_FINITE, Status.OUT_OF_REACH, Status.OK]
    assert_allclose(batch.parameters[0], fit_rows(rows).parameters, atol=1e-9)
    assert_allclose(batch.parameters[3], batch.parameters[0] - np.log(3), atol=1e-5)


def test_the_estimate_is_differentiable_in_the_data(rows):
    def estimate(weight):
        return fit_rows(rows._replace(weight=weight)).parameters[0]

    direction = np.random.default_rng(1).normal(0, 0.01, 150)
    change = (estimate(rows.weight + direction) - estimate(rows.weight - direction)) / 2
    assert jax.jit(jax.grad(estimate))(rows.weight) @ direction == pytest.approx(float(change), rel=1e-3)


@jax.jit
def maximize_quartic(start, scale, max_steps):
    def loglik(x):  # a saddle at 0, peaks at x[0] = ±1, and a supremum as x[1] falls
        return -((x[0] ** 2 - 1) ** 2) - scale * jnp.exp(x[1])

    def evaluate(x):
        observed = -jax.hessian(loglik)(x)
        return newton.Evaluation(loglik(x), jax.grad(loglik)(x), jnp.eye(2), observed, jnp.zeros(()))

    return newton.run_to_termination(evaluate, newton.init_state(start), 1e-10, max_steps)


@pytest.mark.parametrize(
    ("start", "scale", "max_steps", "status"),
    [
        ([28.7, 5.0], 1.0, 300, Status.OK),
        ([0.01, 0.0], 0.0, 300, Status.OK),
        ([28.7, 5.0], 1.0, 3, Status.STEP_LIMIT),
        ([0.0, 0.0], 0.0, 300, Status.STALLED),
        ([1.0, 0.0], np.nan, 300, Status.NOT_FINITE),
    ],
)
def test_optimizer_returns_ok_only_at_local_maximum(start, scale, max_steps, status):
    result = maximize_quartic(np.array(start), scale, max_steps)
    assert result.status == status
    assert status != Status.OK or result.evaluation.loglik > -1e-9


def test_the_forward_algorithm_agrees_with_enumeration():
    times = np.array([1.0, 0.5, 1.2, 0.8])
    observed_mask = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 1]], bool)
    kinds = np.array([Kind.PANEL] * 3 + [Kind.ENTRY])
    support = np.array([[1, 1, 0], [1, 1, 0], [0, 0, 1], [1, 1, 0]], bool)
    data = Sequences(
        tiles=Tiles(design=np.ones((1, 4)), pattern=None, kind=kinds, time=times[:, None]),
        has_jump=kinds == Kind.ENTRY,
        segment_index=np.arange(4)[:, None],
        is_sequence_start=(np.arange(4) == 0)[:, None],
        observations=Observations(
            observed_mask=observed_mask[..., None], is_misclassifiable=np.ones((4, 1), bool)
        ),
        weight=np.ones((4, 1)),
    )
    basis = np.eye(15)[:, [0, 1, 2, 4, 6, 13]]
    bases = dict(zip(["intensity", "misclassification", "initial"], np.split(basis, [3, 12]), strict=True))
    model = plain_model(PAIRS, 3)._replace(
        predictors={
            name: LinearPredictor(offset=np.zeros((1, len(part))), basis=part[None])
            for name, part in bases.items()
        },
        emission=Misclassification(mask=support[:3]),
        initial_mask=support[3],
    )
    point = np.array([*TRUTH, -2, -1.5, -1])

    def enumerate_paths(x):
        weights = np.exp((basis @ x)[3:].reshape(4, 3)) * support
        probabilities = weights / weights.sum(axis=1, keepdims=True)
        steps = [compute_probabilities(x[:3], t, k) for t, k in zip(times, kinds, strict=True)]
        result = np.zeros((3,) * 4)
        for path in itertools.product(range(3), repeat=4):
            path_probability = np.prod([steps[row][path[row - 1], path[row]] for row in (1, 2, 3)])
            result[path] = (
                probabilities[3, path[0]]
                * path_probability
                * (probabilities[list(path)] * observed_mask).sum(axis=1).prod()
            )
        return result

    @jax.jit
    def evaluate_all(x, data):
        series = Series(28, 0)
        evaluation = data.build_evaluator(model, series)(x)
        return evaluation, smooth_states(data, x, model, series), decode_states(data, x, model, series)

    evaluation, smoothed, path = evaluate_all(point, data)
    table = enumerate_paths(point)
    score = functools.partial(differentiate_numerically, lambda x: np.log(enumerate_paths(x).sum()))
    assert evaluation.loglik == pytest.approx(np.log(table.sum()), abs=1e-12)
    assert_allclose(evaluation.score, score(point), atol=1e-7)
    assert_allclose(evaluation.observed_information, -differentiate_numerically(score, point), atol=1e-6)
    assert_allclose(smoothed[2, 0], table.sum(axis=(0, 1, 3)) / table.sum())
    assert tuple(path[:, 0]) == np.unravel_index(table.argmax(), table.shape)


def test_partition_matches_explicit_counts():
    # One subject jumps 0 -> 1 at time 1 and is followed to 4. Another, of weight 2, jumps at time 3.
    sojourns = map(np.array, ([0, 1, 0], [1, 1, 1], [0, 1, 0], [1, 4, 3], [1, 1, 2]))
    result = jax.jit(partition.partition, static_argnums=5)(*sojourns, 2)
    assert_allclose(result.lengths, [1, 2, 1])
    assert_allclose(result.counts, [[[2, 1], [0, 0]], [[0, 2], [0, 1]], [[0, 0], [0, 1]]])
    rows = Rows(*map(np.asarray, result.rows[:5]))
    proportion = rows.weight / np.maximum(np.sum(result.counts, axis=2)[result.interval, rows.origin], 1)
    rates = jax.jit(partition.initial_estimate, static_argnums=5)(*rows[:3], proportion, 3, 2)
    assert rates[0, 1] == pytest.approx((1 / 3 + 1 / 2) / 3)
    coarseness = jax.jit(partition.coarseness, static_argnums=4)
    h = coarseness(rows.origin, rows.time, rows.weight, 0.1 * (rows.origin == 0), 2)
    assert h == pytest.approx(0.1 * (3 * 1 + 4 * 2) / 7)
    q = np.array([[-0.2, 0.2], [0, 0]])
    approximate = jax.jit(log_likelihood, static_argnums=2)(q, rows, partition.APPROXIMATE)
    assert approximate == pytest.approx(np.log(0.8**2 * 0.2 * 0.4**2))


@pytest.mark.parametrize("count", [12, pytest.param(150, marks=pytest.mark.slow)])
def test_constant_rows_of_one_kind_give_events_over_exposure(count):
    origin, destination = np.resize([[0, 0], [0, 1], [1, 0], [1, 1], [1, 2]], (count, 2)).T
    time = np.linspace(0.2, 2, count)
    rows = Rows(origin, destination, time, Kind.EXACT, np.ones(count))
    result = jax.jit(lambda: fit_intensities(plain_model(PAIRS, 3), rows, series=LADDER[0]))()
    expected = [np.sum((origin == a) & (destination == b)) / time[origin == a].sum() for a, b in PAIRS]
    assert result.status == Status.OK
    assert_allclose(np.exp(result.parameters), expected, rtol=1e-5)
