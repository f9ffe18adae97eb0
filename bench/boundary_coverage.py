"""Coverage of default 95% intervals where rates are often on the boundary or on a ridge.

Run `python -m bench.boundary_coverage [replicates] [visit gap] [survey]`. The model is illness-death with
recovery, with 100 subjects and 6 visits. With `survey`, subjects have sampling weights near 1,000.
"""

import sys

import numpy as np
import pandas as pd
from scipy.linalg import expm

import jaxmarkov as jm
from jaxmarkov.continuous.result import Fit

TRANSITIONS = ["1->2", "1->3", "2->1", "2->3"]
RATES = np.array([1.0, 0.08, 2.0, 0.12])
GENERATOR = np.array([[-1.08, 1.0, 0.08], [2.0, -2.12, 0.12], [0.0, 0.0, 0.0]])
SUBJECT_COUNT = 100
VISIT_COUNT = 6


def simulate_panel(seed: int, gap: float) -> pd.DataFrame:
    """Return visits up to death. Half of the subjects start in each living state."""
    rng = np.random.default_rng(seed)
    cumulative = expm(gap * GENERATOR).cumsum(axis=1)
    states = [np.arange(SUBJECT_COUNT) % 2]
    for _ in range(VISIT_COUNT - 1):
        states.append((rng.random((SUBJECT_COUNT, 1)) > cumulative[states[-1], :2]).sum(axis=1))
    paths = np.column_stack(states)
    subject, visit = np.nonzero(np.cumsum(paths == 2, axis=1) <= 1)
    weights = rng.uniform(300, 1700, SUBJECT_COUNT)
    return pd.DataFrame(
        {"subject": subject, "time": gap * visit, "state": paths[subject, visit] + 1, "w": weights[subject]}
    )


def check_coverage(fit: Fit, interval: str) -> dict[str, bool]:
    """Return whether each interval contains its true value."""
    length_of_stay = np.linalg.inv(-GENERATOR[:2, :2])
    table = fit.parameter_table(interval=interval)
    covered = dict((table["lower"] <= np.log(RATES)) & (np.log(RATES) <= table["upper"]))
    predictions = {
        "intensity": (fit.intensity(interval=interval), GENERATOR, [(0, 2), (1, 2), (1, 1)]),
        "P(0.25)": (
            fit.transition_matrix(0.25, interval=interval),
            expm(GENERATOR / 4),
            [(0, 1), (0, 2), (1, 2)],
        ),
        "P(1)": (fit.transition_matrix(1, interval=interval), expm(GENERATOR), [(0, 1), (0, 2), (1, 2)]),
        "survival(5)": (
            fit.survival([5], initial="2", interval=interval),
            1 - expm(5 * GENERATOR)[1, 2:],
            [0],
        ),
        "length_of_stay": (fit.length_of_stay(interval=interval), length_of_stay, [(0, 0), (1, 1)]),
        "sojourn": (fit.sojourn(interval=interval), -1 / np.diag(GENERATOR)[:2], [0, 1]),
    }
    for name, (estimate, truth, indices) in predictions.items():
        for index in indices:
            lower = estimate.lower.to_numpy()[index]
            upper = estimate.upper.to_numpy()[index]
            covered[f"{name} {np.add(index, 1)}"] = lower <= truth[index] <= upper
    return covered


def measure_coverage(replicate_count: int, gap: float, is_survey: bool) -> pd.DataFrame:
    """Return the coverage of default and Wald intervals, in all fits and in those on the boundary."""
    default = []
    wald = []
    is_boundary = []
    for seed in range(replicate_count):
        fit = jm.fit(simulate_panel(seed, gap), transitions=TRANSITIONS, weights="w" if is_survey else None)
        default.append(check_coverage(fit, "auto"))
        wald.append(check_coverage(fit, "delta"))
        is_boundary.append(bool(fit.boundary))
    coverage = pd.DataFrame(default).mean()
    return pd.DataFrame(
        {
            "default": coverage,
            "mcse": np.sqrt(coverage * (1 - coverage) / replicate_count),
            "wald": pd.DataFrame(wald).mean(),
            f"default in {sum(is_boundary)} boundary fits": pd.DataFrame(default)[is_boundary].mean(),
            "wald in those": pd.DataFrame(wald)[is_boundary].mean(),
        }
    )


if __name__ == "__main__":
    arguments = dict(enumerate(sys.argv[1:]))
    result = measure_coverage(int(arguments.get(0, 400)), float(arguments.get(1, 1)), 2 in arguments)
    print(result.round(3).to_string())
