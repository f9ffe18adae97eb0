"""Random multi-state models, and panels simulated from them in plain NumPy."""

import numpy as np
import pandas as pd


def draw_rates(rng, state_count, transition_count):
    """Return rates [from, to]: a chain of stages that ends in absorption, plus random other transitions."""
    chain = [(state, state + 1) for state in range(state_count - 1)]
    others = [(a, b) for a in range(state_count - 1) for b in range(state_count) if b not in (a, a + 1)]
    selected = chain + [others[i] for i in rng.permutation(len(others))[: transition_count - len(chain)]]
    rates = np.zeros((state_count, state_count))
    rates[tuple(np.transpose(selected))] = rng.lognormal(0, 0.6, len(selected))
    exits = rng.uniform(0.15, 1.0, state_count - 1)
    rates[:-1] *= (exits / rates[:-1].sum(axis=1))[:, None]
    return rates


def list_transitions(rates):
    return [f"{a + 1}->{b + 1}" for a, b in np.argwhere(rates > 0)]


def simulate(rng, rates, subject_count, visit_count, effects=None, grid=None):
    """Return a panel with about one unit of time between visits, and the true parameters by name.

    `effects` maps "x" (0 or 1) and "z" (standard normal) to log hazard ratios [from, to].
    """
    state_count = len(rates)
    effects = effects or {}
    covariates = {"x": rng.integers(2, size=subject_count) * 1.0, "z": rng.normal(size=subject_count)}
    covariates = {name: covariates[name] for name in effects}
    gaps = rng.gamma(6, 1 / 6, (subject_count, visit_count - 1))
    gaps = gaps if grid is None else np.ceil(gaps / grid) * grid
    path = np.zeros((subject_count, visit_count), int)
    state = path[:, 0] = rng.integers(state_count - 1, size=subject_count)
    for visit in range(1, visit_count):
        remaining = gaps[:, visit - 1].copy()
        active = np.flatnonzero(state < state_count - 1)
        while len(active):
            logs = sum(covariates[name][active, None] * effects[name][state[active]] for name in effects)
            totals = (rates[state[active]] * np.exp(logs)).cumsum(axis=1)
            remaining[active] -= rng.exponential(1 / totals[:, -1])
            jumps = remaining[active] > 0
            active = active[jumps]
            totals = totals[jumps]
            state[active] = (totals < rng.random((len(active), 1)) * totals[:, -1:]).sum(axis=1)
            active = active[state[active] < state_count - 1]
        path[:, visit] = state
    subject, visit = np.nonzero(np.pad(path[:, :-1], ((0, 0), (1, 0))) < state_count - 1)
    time = np.pad(gaps.cumsum(axis=1), ((0, 0), (1, 0)))
    table = {"subject": subject + 1, "time": time[subject, visit], "state": path[subject, visit] + 1}
    truth = dict(zip(list_transitions(rates), np.log(rates[rates > 0]), strict=True))
    for name, values in effects.items():
        table[name] = covariates[name][subject]
        truth |= {
            f"{transition}:{name}": value
            for transition, value in zip(list_transitions(rates), values[rates > 0], strict=True)
        }
    return pd.DataFrame(table), truth


def simulate_intervals(rng, rates, interval_count, **options):
    """Return `simulate`'s results, with this many intervals."""
    table, truth = simulate(rng, rates, interval_count // 2, 8, **options)
    interval_ends = np.flatnonzero(np.diff(table["subject"]) == 0) + 1
    return table.iloc[: interval_ends[min(interval_count, len(interval_ends)) - 1] + 1], truth
