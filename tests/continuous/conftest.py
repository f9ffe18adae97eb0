"""One small cohort for most tests, and a slow reference likelihood to check fits against.

Each shape of model costs seconds to compile, so the tests share a few.
"""

import itertools

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm

STATES = ["a", "b", "d"]
TRANSITIONS = ["a->b", "a->d", "b->a", "b->d"]
TRUE_PARAMETERS = {"a->b": -1.0, "a->d": -2.3, "b->a": -1.2, "b->d": -1.3, "a->b:x": 0.5, "b->d:z": 0.3}


def expm(q):
    """Exponentiate by eigenvalues, which are real and distinct in these models."""
    values, vectors = map(np.real, np.linalg.eig(q))
    return (vectors * np.exp(values)) @ np.linalg.inv(vectors)


class Oracle:
    """The model with these parameters by name, computed a row at a time with NumPy."""

    def __init__(
        self, values, *, breaks=None, censored=None, weights=None, known=None, initial=None, **other_options
    ):
        self.values = dict(values["estimate"] if isinstance(values, pd.DataFrame) else values)
        self.breaks = breaks if isinstance(breaks, dict) else {"time": breaks or []}
        self.censored = censored or {}
        self.weights = weights
        self.known = known
        self.observation = other_options.get("observation", "panel")
        self.is_hidden = bool(other_options.get("misclassification"))
        odds = np.eye(3)
        for (i, true_state), (j, recorded) in itertools.permutations(enumerate(STATES), 2):
            odds[i, j] = np.exp(self.values.get(f"misclassify {true_state}->{recorded}", -np.inf))
        self.errors = odds / odds.sum(axis=1, keepdims=True)
        initial_weights = initial or {"a": 1, "b": np.exp(self.values.get("initial b", 0))}
        self.initial = np.array([initial_weights.get(state, 0) for state in STATES]) / sum(
            initial_weights.values()
        )

    def q(self, row=None, elapsed=0.0):
        """Return the generator some time after a row."""
        row = {"time": 0.0, **(row or {})}
        terms = {name: value for name, value in row.items() if not isinstance(value, str)}
        terms |= {f"{name}[T.{value}]": 1 for name, value in row.items() if isinstance(value, str)}
        for column, points in self.breaks.items():
            if passed_breaks := [point for point in points if point <= row[column] + elapsed]:
                terms[f"{'period' if column == 'time' else column}[{passed_breaks[-1]}]"] = 1
        q = np.zeros((3, 3))
        for transition in TRANSITIONS:
            effects = sum(self.values.get(f"{transition}:{term}", 0) * value for term, value in terms.items())
            q[STATES.index(transition[0]), STATES.index(transition[-1])] = np.exp(
                self.values[transition] + effects
            )
        return q - np.diag(q.sum(axis=1))

    def matrix(self, row, length, kind="panel"):
        """Return the likelihood of an interval for each pair of states at its ends."""
        row = {"time": 0.0, **row}
        break_times = [point - row[column] for column, points in self.breaks.items() for point in points]
        product = np.eye(3)
        for begin, end in itertools.pairwise([0, *sorted(w for w in break_times if 0 < w < length), length]):
            q = self.q(row, (begin + end) / 2)
            product = product @ expm((end - begin) * (np.diag(np.diag(q)) if kind == "exact" else q))
        jumps = q - np.diag(np.diag(q))
        return product @ {"panel": np.eye(3), "exact": np.eye(3) + jumps, "entry": jumps}[kind]

    def factors(self, rows):
        """Return the weights of a history's first state, and a matrix for each later row."""
        kinds = [row.get(self.observation, self.observation) for row in rows]
        if rows[-1]["state"] == "d" and kinds[-1] == "panel":
            kinds[-1] = "entry"
        emissions = [
            np.array([s in self.censored.get(row["state"], [row["state"]]) for s in STATES]) for row in rows
        ]
        emissions = [
            s if row.get(self.known) else self.errors @ s for s, row in zip(emissions, rows, strict=True)
        ]
        steps = [
            self.matrix(rows[i - 1], rows[i]["time"] - rows[i - 1]["time"], kinds[i]) * emissions[i]
            for i in range(1, len(rows))
        ]
        return emissions[0] * (self.initial if self.is_hidden and not rows[0].get(self.known) else 1), steps

    def by_subject(self, table):
        """Return each subject's weighted log-likelihood."""
        logliks = []
        for _, history in itertools.groupby(table.to_dict("records"), lambda row: row["subject"]):
            rows = list(history)
            forward, steps = self.factors(rows)
            for step in steps:
                forward = forward @ step
            logliks.append(rows[0].get(self.weights, 1) * np.log(forward.sum()))
        return np.array(logliks)

    @classmethod
    def check(cls, fit, table, **options):
        """Check a fit's log-likelihood, and its gradient and curvature along random directions."""
        estimate = fit.parameters["estimate"]
        variances, axes = np.linalg.eigh(fit.covariance.fillna(0))
        covariance_factor = (axes * np.sqrt(variances.clip(0)))[:, variances > 1e-12]
        max_loglik = cls(estimate, **options).by_subject(table).sum()
        assert fit.converged
        assert fit.loglik == pytest.approx(max_loglik, abs=1e-8)
        for direction in np.random.default_rng(0).normal(size=(2, covariance_factor.shape[1])):
            step = (
                0.01 * covariance_factor @ direction / np.linalg.norm(direction)
            )  # a hundredth of a standard error
            above, below = (cls(estimate + s, **options).by_subject(table).sum() for s in (step, -step))
            assert abs(above - below) / 0.02 < 1e-3
            assert (2 * max_loglik - above - below) / 0.01**2 == pytest.approx(1, abs=1e-3)


def _simulate_history(rng, q, exact):
    state = rng.choice(2, p=[0.7, 0.3])
    time = 0.0
    end = rng.uniform(3, 6)
    yield time, STATES[state]
    while (visit := time + rng.uniform(0.4, 1.4)) < end:
        while (time := time + rng.exponential(-1 / q[state, state])) < visit:
            state = rng.choice(3, p=q[state].clip(0) / -q[state, state])
            if exact or state == 2:
                yield time, STATES[state]
            if state == 2:
                return
        time = visit
        yield time, STATES[state]


def _simulate_cohort(seed, subject_count=250, exact=0.0, truth=TRUE_PARAMETERS):
    rng = np.random.default_rng(seed)
    rows = []
    for subject in range(subject_count):
        subject_values = {
            "x": rng.integers(2),
            "z": rng.normal(),
            "w": rng.uniform(0.5, 2),
            "site": subject % 25,
        }
        kind = "exact" if rng.random() < exact else "panel"
        age = rng.uniform(50, 70)
        rows += [
            {
                "subject": subject,
                "time": time,
                "state": state,
                "kind": kind,
                "age": age + time,
                **subject_values,
            }
            for time, state in _simulate_history(rng, Oracle(truth).q(subject_values), kind == "exact")
        ]
    return pd.DataFrame(rows)


def _fit_cohort(table, **options):
    return jm.fit(table, **{"transitions": TRANSITIONS, "exact_entry": "d", **options})


@pytest.fixture(scope="session")
def oracle():
    return Oracle


@pytest.fixture(scope="session")
def cohort():
    """Simulate a reversible illness-death model; a proportion `exact` is observed continuously."""
    return _simulate_cohort


@pytest.fixture(scope="session")
def fitted():
    """Fit the cohort's transitions, with exact times of death."""
    return _fit_cohort


@pytest.fixture(scope="session")
def table():
    return _simulate_cohort(1)


@pytest.fixture(scope="session")
def plain(table):
    return _fit_cohort(table)


@pytest.fixture(scope="session")
def by_x(table):
    return _fit_cohort(table, covariates="x")


@pytest.fixture(scope="session")
def by_z(table):
    return _fit_cohort(table, covariates="z")


@pytest.fixture(scope="session")
def periods(table):
    return _fit_cohort(table, breaks=[2])


@pytest.fixture(scope="session")
def everything():
    """A table and the options of a model that uses every feature at once, and its fit."""
    table = _simulate_cohort(2, exact=0.3)
    rng = np.random.default_rng(3)
    is_visit = (table["state"] != "d") & (table["kind"] == "panel")
    table["sure"] = 1 * (~is_visit | (rng.random(len(table)) < 0.3))
    table["z"] += rng.normal(0, 0.3, len(table))
    is_misclassified = (table["sure"] == 0) & (rng.random(len(table)) < 0.12)
    table.loc[is_misclassified, "state"] = table["state"].map({"a": "b", "b": "a"})
    table.loc[is_visit & (rng.random(len(table)) < 0.1), "state"] = "alive"
    options = {
        "observation": "kind",
        "censored": {"alive": ["a", "b"]},
        "covariates": {"a->b": "x", "b->d": "x + z"},
        "equal": [["a->d:period[2]", "b->d:period[2]"]],
        "fixed": {"b->a:period[2]": 0.1},
        "breaks": [2],
        "weights": "w",
        "misclassification": ["a->b", "b->a"],
        "known": "sure",
    }
    return table, options, _fit_cohort(table, **options)
