"""Random models with outcomes, phases or stayers, and panels simulated from them in plain NumPy."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special, stats
from scipy.linalg import expm

from bench import panels

HORIZON = 3.0
VISIT_COUNT = 8
# Each takes the location and the other parameters, in the order of `PARAMETERS`.
DISTRIBUTIONS = {
    "normal": lambda m, a: stats.norm(m, np.exp(a)),
    "lognormal": lambda m, a: stats.lognorm(np.exp(a), scale=np.exp(m)),
    "student_t": lambda m, a, b: stats.t(np.exp(b), m, np.exp(a)),
    "gamma": lambda m, a: stats.gamma(np.exp(a), scale=np.exp(m - a)),
    "weibull": lambda m, a: stats.weibull_min(np.exp(a), scale=np.exp(m)),
    "beta": lambda m, a: stats.beta(np.exp(a) * special.expit(m), np.exp(a) * special.expit(-m)),
    "poisson": lambda m: stats.poisson(np.exp(m)),
    "negative_binomial": lambda m, a: stats.nbinom(np.exp(a), special.expit(a - m)),
    "bernoulli": lambda m: stats.bernoulli(special.expit(m)),
}
PARAMETERS = {
    "normal": {"log_sd": -0.5},
    "lognormal": {"log_sd": -0.5},
    "student_t": {"log_scale": -0.7, "log_df": 1.5},
    "gamma": {"log_shape": 1.2},
    "weibull": {"log_shape": 0.7},
    "beta": {"log_precision": 2.3},
    "poisson": {},
    "negative_binomial": {"log_size": 1.5},
    "bernoulli": {},
}


class Sample(NamedTuple):
    """A panel, the keywords of its model, the true parameters, and the true P(`HORIZON`)."""

    table: pd.DataFrame
    options: dict
    truth: dict
    transition_matrix: np.ndarray


def compute_transition_matrix(rates):
    return expm(HORIZON * (rates - np.diag(rates.sum(axis=1))))


def draw_rates(rng):
    """Return the rates of two states that lead to each other and to absorption."""
    return np.array([[0, 0.3, 0.03], [0.25, 0, 0.12], [0, 0, 0]]) * rng.lognormal(0, 0.3, (3, 3))


def simulate_outcomes(rng, subject_count, family="normal", grid=0.25):
    """Return a sample with an outcome of `family` in two hidden states, a tenth of it missing."""
    rates = draw_rates(rng)
    table, truth = panels.simulate(rng, rates, subject_count, VISIT_COUNT, grid=grid)
    distance = rng.uniform(1.2, 2.2) * (2.5 if family == "bernoulli" else 1)
    locations = np.array([-0.5, 0.5]) * distance + (family in ("poisson", "negative_binomial"))
    table["y"] = np.nan
    for state, location in enumerate(locations, 1):
        values = {"location": location}
        values |= {name: value + rng.normal(0, 0.2) for name, value in PARAMETERS[family].items()}
        rows = (table["state"] == state) & (rng.random(len(table)) > 0.1)
        table.loc[rows, "y"] = DISTRIBUTIONS[family](*values.values()).rvs(rows.sum(), random_state=rng)
        truth |= {f"{name} y[{state}]": value for name, value in values.items()}
    table["state"] = table["state"].where(table["state"] == 3)
    options = {"transitions": panels.list_transitions(rates), "emissions": {s: {"y": family} for s in "12"}}
    return Sample(table, options, truth | {"initial 2": 0.0}, compute_transition_matrix(rates))


def simulate_phases(rng, subject_count, grid=0.25):
    """Return a sample whose second state has two phases, with a hazard that either falls or rises."""
    first_exit, second_exit = (0.7, 0.08) if rng.random() < 0.5 else (0.08, 0.7)
    rates = np.array([[0, 0.4, 0, 0.05], [0, 0, 0.5, first_exit], [0, 0, 0, second_exit], [0, 0, 0, 0]])
    rates *= rng.lognormal(0, 0.2, rates.shape)
    table, _ = panels.simulate(rng, rates, subject_count * 3 // 2, VISIT_COUNT, grid=grid)
    table = table[table.groupby("subject")["state"].transform("first") != 3]  # entry is in the first phase
    reported = np.array([0, 1, 1, 2])
    names = "1->2", "1->3", "2[1]->2[2]", "2[1]->3", "2[2]->3"
    return Sample(
        table=table.assign(state=reported[table["state"] - 1] + 1),
        options={"transitions": ["1->2", "1->3", "2->3"], "phases": {"2": 2}},
        truth=dict(zip(names, np.log(rates[rates > 0]), strict=True)),
        transition_matrix=compute_transition_matrix(rates)[[0, 1, 3]] @ np.eye(3)[reported],
    )


def simulate_stayers(rng, subject_count, grid=0.25):
    """Return a sample in which some of the subjects who start in the first state never leave it."""
    rates = draw_rates(rng)
    proportion = rng.uniform(0.15, 0.5)
    movers, truth = panels.simulate(rng, rates, subject_count, VISIT_COUNT, grid=grid)
    visits, _ = panels.simulate(rng, 1e-100 * rates, subject_count, VISIT_COUNT, grid=grid)
    is_stayer = (movers.groupby("subject")["state"].first() == 1) & (rng.random(subject_count) < proportion)
    table = pd.concat(
        [movers[~movers["subject"].map(is_stayer)], visits[visits["subject"].map(is_stayer)].assign(state=1)]
    )
    matrix = compute_transition_matrix(rates)
    matrix[0] = (1 - proportion) * matrix[0] + proportion * np.eye(3)[0]
    options = {"transitions": panels.list_transitions(rates), "stayers": "1"}
    return Sample(table, options, truth | {"stayer 1": special.logit(proportion)}, matrix)
