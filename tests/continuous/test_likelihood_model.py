"""`build_model` and `fit.model` against SciPy's exponential and against the fit."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from scipy.linalg import expm

import jaxmarkov as jm

TRANSITIONS = ["1->2", "1->3", "2->1", "2->3"]
RATES = np.array([0.4, 0.1, 0.3, 0.25])


def build_generator(rates):
    generator = np.zeros((3, 3))
    generator[[0, 0, 1, 1], [1, 2, 0, 2]] = rates
    return generator - np.diag(generator.sum(axis=1))


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(3)
    rows = []
    for subject in range(150):
        time = 0.0
        state = subject % 2
        arm = subject // 2 % 2
        for _ in range(5):
            rows.append((subject, time, state + 1, arm, 1 + subject % 3))
            gap = rng.uniform(0.5, 1.5)
            time += gap
            state = rng.choice(3, p=expm(build_generator(RATES * 0.7**arm) * gap)[state].clip(0))
    return pd.DataFrame(rows, columns=["subject", "time", "state", "arm", "weight"])


@pytest.fixture(scope="module")
def fit(table):
    effects = [f"{transition}:arm" for transition in TRANSITIONS]
    return jm.fit(
        table,
        transitions=TRANSITIONS,
        covariates="arm",
        equal=[effects],
        fixed={"1->3": -2.3},
        weights="weight",
    )


def compute_expected_logliks(table, parameters):
    log_rates = np.array([parameters[0], -2.3, parameters[1], parameters[2]])
    logliks = np.zeros(table["subject"].nunique())
    for before, after in zip(table.itertuples(), table[1:].itertuples(), strict=False):
        if before.subject == after.subject:
            generator = build_generator(np.exp(log_rates + parameters[3] * before.arm))
            probability = expm(generator * (after.time - before.time))[before.state - 1, after.state - 1]
            logliks[before.subject] += before.weight * np.log(probability)
    return logliks


def test_logliks_match_scipy_inside_and_beyond_the_fast_series(table, fit):
    model = fit.model
    assert model.parameter_names == ("1->2", "2->1", "2->3", "1->2:arm")
    for parameters in (model.initial_parameters, np.array([6.0, 5.5, -1.0, 0.2])):
        expected = compute_expected_logliks(table, parameters)
        np.testing.assert_allclose(model.compute_subject_logliks(parameters), expected, rtol=1e-9, atol=1e-11)
    assert np.isnan(model.compute_subject_logliks(np.array([60.0, 0, 0, 0]))).all()


@pytest.mark.slow
def test_transformations_reproduce_the_fit(fit):
    model = fit.model
    estimate = fit.parameters["estimate"]
    assert float(model.compute_loglik(estimate)) == pytest.approx(fit.loglik, abs=1e-9)
    names = list(model.parameter_names)
    with jax.enable_x64():
        point = jnp.array(estimate[names].to_numpy())
        hessian = jax.jit(jax.hessian(model.compute_loglik))(point)
        np.testing.assert_allclose(np.linalg.inv(-hessian), fit.covariance.loc[names, names], rtol=1e-6)
        points = jnp.stack([point, point + jnp.array([6.0, 6.0, 0.0, 0.0])])
        for batch in (points[:1], points):
            logliks, gradients = jax.vmap(jax.value_and_grad(model.compute_loglik))(batch)
            np.testing.assert_allclose(logliks, [model.compute_loglik(row) for row in batch], rtol=1e-11)
            np.testing.assert_allclose(gradients[0], 0, atol=1e-3)
            assert np.isfinite(gradients).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "keywords",
    [
        {"breaks": [2]},
        {"misclassification": ["1->2"], "fixed": {"misclassify 1->2": -3.0}},
        {"covariates": {"1->2": "time"}},
    ],
)
@pytest.mark.optimized
def test_optax_reaches_the_maximum_of_the_fit(table, keywords):
    fit = jm.fit(table, transitions=TRANSITIONS, **keywords)
    model = jm.build_model(table, transitions=TRANSITIONS, **keywords)
    solver = optax.lbfgs()

    def compute_loss(parameters):
        return -model.compute_loglik(parameters)

    def update(_, carry):
        parameters, state = carry
        loss, gradient = optax.value_and_grad_from_state(compute_loss)(parameters, state=state)
        step, state = solver.update(
            gradient, state, parameters, value=loss, grad=gradient, value_fn=compute_loss
        )
        return parameters + step, state

    with jax.enable_x64():
        start = jnp.array(model.initial_parameters)
        parameters, _ = jax.lax.fori_loop(0, 40, update, (start, solver.init(start)))
        assert float(model.compute_subject_logliks(parameters).sum()) == pytest.approx(fit.loglik, abs=1e-5)


def test_invalid_parameters_are_refused(fit):
    with pytest.raises(jm.InputError, match=r"shape \(4,\)"):
        fit.model.compute_loglik(np.zeros(5))
    with pytest.raises(jm.InputError, match="no value for 2->1"):
        fit.model.compute_loglik({"1->2": 0.0})
    with pytest.raises(TypeError, match="float64"):
        jax.jit(fit.model.compute_loglik)(np.zeros(4))
