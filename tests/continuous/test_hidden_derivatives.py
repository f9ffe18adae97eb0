"""The hand-written derivatives of the forward algorithm against central differences of its value."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxmarkov as jm
from jaxmarkov.continuous.estimation import kernels, multistart, starts
from jaxmarkov.continuous.loading import bind_data

OPTIONS = {
    "transitions": ["a->b", "a->d", "b->a", "b->d"],
    "exact_entry": "d",
    "covariates": {"b->d": "x"},
    "phases": {"b": 2},
    "stayers": "a",
    "emissions": {"a": {"y": "normal"}, "b": {"y": "student_t"}},
    "emission_covariates": "x",
    "misclassification": ["b->a"],
    "misclassification_covariates": "x",
    "initial_covariates": "x",
    "weights": "w",
}


def simulate_table(rng):
    subject, visit = np.divmod(np.arange(160), 4)
    state = rng.choice(np.array(["a", "b", None]), 160)
    is_dead = (visit == 3) & (subject % 3 == 0)
    return pd.DataFrame(
        {
            "subject": subject,
            "time": visit + rng.random(160) / 2,
            "state": np.where(is_dead, "d", state),
            "y": np.where(is_dead | (rng.random(160) < 0.2), np.nan, rng.normal(size=160)),
            "x": rng.integers(2, size=160),
            "w": 1 + subject % 2,
        }
    )


@pytest.mark.slow
def test_score_and_information_with_outcomes_misclassification_and_phases_match_differences():
    rng = np.random.default_rng(0)
    bound = bind_data(simulate_table(rng), jm.fit.__kwdefaults__ | OPTIONS, {})
    start = starts.compute_default_start(bound)
    point = start + rng.normal(0, 0.3, len(start))
    objective, (series,) = multistart.build_objective(bound).select_series(point, 1.2)
    (stack,) = objective.stacks
    assert stack.shares_patterns

    def evaluate(parameters):
        block_count = len(stack.blocks.weight)
        return kernels.evaluate_blocks(parameters, objective.model, stack.blocks, block_count, series=series)

    actual = evaluate(point)
    pairs = [(evaluate(point + step), evaluate(point - step)) for step in 1e-5 * np.eye(len(point))]
    assert_allclose(actual.score, [(upper.loglik - lower.loglik) / 2e-5 for upper, lower in pairs], atol=1e-6)
    expected_information = [(lower.score - upper.score) / 2e-5 for upper, lower in pairs]
    assert_allclose(actual.observed_information, expected_information, atol=1e-6)
