"""The likelihood of the models of `bench.parametric_samples`, by SciPy's `solve_ivp` on all rows at once."""

import numpy as np
from scipy import integrate

from bench.parametric_samples import DESTINATIONS, ORIGINS, TRANSITIONS

STATE_MASKS = {1: [1, 0, 0], 2: [0, 1, 0], 3: [0, 0, 1], 99: [1, 1, 0]}
BREAK_TIME = 2


def compute_generators(values, columns, clock, frailties):
    """Return Q [node, row, from, to], with `frailties` [node, transition] added to the log rates."""
    generators = np.zeros((len(frailties), len(clock), 3, 3))
    for index, name in enumerate(TRANSITIONS):
        effects = sum(values.get(f"{name}:{column}", 0) * value for column, value in columns.items())
        log_rate = values[name] + effects + frailties[:, index, None] + values.get(f"slope {name}", 0) * clock
        power = np.exp(values.get(f"log_shape {name}", 0))
        rate = np.exp(log_rate) * power * clock ** (power - 1)
        generators[..., ORIGINS[index] - 1, DESTINATIONS[index] - 1] = rate
    return generators - generators.sum(axis=-1, keepdims=True) * np.eye(3)


def compute_interval_matrices(values, options, table, frailties):
    """Return the matrix [node, row, from, to] of the interval that ends at each row. `age` advances."""
    is_exact = options["observation"] == "exact"
    previous = table.groupby("subject").shift()
    end = table["time"].to_numpy()
    start = previous["time"].fillna(table["time"]).to_numpy()
    entry = table["time"].where(table["state"] != previous["state"]).ffill().shift()
    origin = entry.where(previous["time"].notna(), table["time"]).to_numpy() * (
        options.get("clock") == "reset"
    )

    def compute_at(clock, is_late):
        age = table.get("age", 0) - end + origin + clock
        columns = {"x": table["x"].to_numpy(), "age": np.asarray(age), f"period[{BREAK_TIME}]": is_late}
        return compute_generators(values, columns, np.maximum(clock, 1e-100), frailties)

    matrices = np.tile(np.eye(3), (len(frailties), len(table), 1, 1))
    middle = np.clip(BREAK_TIME, start, end)
    for is_late, lower, upper in ((0, start, middle), (1, middle, end)):

        def compute_slope(root, flat, is_late=is_late, lower=lower - origin, length=upper - lower):
            """In the 6th root of the elapsed fraction, a Weibull rate has no singularity."""
            scaled = compute_at(lower + length * root**6, is_late) * (6 * length * root**5)[:, None, None]
            return (flat.reshape(scaled.shape) @ (scaled * np.eye(3) if is_exact else scaled)).ravel()

        solution = integrate.solve_ivp(
            compute_slope, (0, 1), matrices.ravel(), "DOP853", [1], rtol=1e-10, atol=1e-13
        )
        matrices = solution.y.reshape(matrices.shape)
    has_jump = ((table["state"] == 3) | (is_exact & (table["state"] != previous["state"]))).to_numpy()
    jumps = compute_at(end - origin, end > BREAK_TIME) * (1 - np.eye(3))
    return np.where(has_jump[:, None, None], matrices @ jumps, matrices)


def compute_likelihoods(values, options, table, frailties=((0, 0, 0, 0),)):
    """Return the likelihoods [subject, node] given `frailties` [node, transition]."""
    matrices = compute_interval_matrices(values, options, table, np.array(frailties))
    emission = np.eye(3)
    initial = np.ones((len(frailties), 3))
    if "misclassification" in options:
        error = 1 / (1 + np.exp(-values["misclassify 1->2"]))
        emission[0, :2] = 1 - error, error
        initial *= [options["initial"].get(state, 0) for state in "123"]
    vectors = {}
    for row, (subject, state) in enumerate(zip(table["subject"], table["state"], strict=True)):
        predicted = (
            np.einsum("nr,nrs->ns", vectors[subject], matrices[:, row]) if subject in vectors else initial
        )
        vectors[subject] = predicted * (emission @ STATE_MASKS[state])
    return np.sum(list(vectors.values()), axis=2)


def integrate_frailty(values, options, table):
    """Return the subjects' mean frailties by the trapezoid rule."""
    points, spacing = np.linspace(-5.5, 4.5, 21, retstep=True)
    frailties = np.exp(values["log_sd frailty"]) * points
    mask = np.isin(TRANSITIONS, options.get("frailty_transitions", TRANSITIONS))
    terms = compute_likelihoods(values, options, table, np.outer(frailties, mask))
    terms *= np.exp(-(points**2) / 2) * spacing / np.sqrt(2 * np.pi)
    return terms @ frailties / terms.sum(axis=1)


def assert_derivatives_match(fit, compute_loglik, rtol, step=0.02):
    """Check along a random direction that `compute_loglik` has its maximum and its curvature at the fit."""
    estimate = fit.parameter_table(interval="delta")["estimate"]
    covariance = fit.covariance.reindex(index=estimate.index, columns=estimate.index).fillna(0).to_numpy()
    weights = np.random.default_rng(0).normal(size=len(estimate)) / np.sqrt(np.diag(covariance) + 1e-9)
    direction = step * covariance @ weights / np.sqrt(weights @ covariance @ weights)
    lower, middle, upper = (compute_loglik(estimate + sign * direction) for sign in (-1, 0, 1))
    assert abs(upper - lower) / (2 * step) < rtol
    np.testing.assert_allclose((2 * middle - lower - upper) / step**2, 1, rtol=rtol)
    return middle
