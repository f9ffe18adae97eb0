"""`Fit.simulate` reproduces the follow-up and the sample size of the data."""

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm
from jaxmarkov.continuous.prediction.visit_schedule import extend_visit_schedule


def test_simulated_deaths_match_the_data(plain, table):
    deaths = [(plain.simulate(seed)["state"] == "d").sum() for seed in range(40)]
    assert np.mean(deaths) == pytest.approx((table["state"] == "d").sum(), rel=0.04)


def test_frequency_weight_replicates_independent_subjects(fitted, table):
    simulated = fitted(table.assign(w=3), weights="w").simulate(0)
    assert simulated["subject"].nunique() == 3 * 250
    assert (simulated["w"] == 1).all()
    histories = simulated.groupby("subject", sort=False)["state"].sum().to_numpy().reshape(250, 3)
    assert (histories[:, 0] != histories[:, 1]).mean() > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("observation", ["exact", "panel"])
def test_staggered_entry_keeps_the_study_end_and_the_death_count(observation):
    rng = np.random.default_rng(0)
    rows = []
    for subject, entry in enumerate(rng.uniform(0, 9, 2000)):
        death = entry + rng.exponential(5)
        visits = np.arange(entry, min(death, 10), 1 if observation == "panel" else 100)
        rows += [(subject, time, "alive") for time in visits]
        rows.append((subject, min(death, 10), "dead" if death < 10 else "alive"))
    data = pd.DataFrame(rows, columns=["subject", "time", "state"])
    fit = jm.fit(data, observation=observation, exact_entry="dead")
    replicates = [fit.simulate(seed) for seed in range(10)]
    assert max(replicate["time"].max() for replicate in replicates) == 10
    follow_up = 10 - data.groupby("subject")["time"].min()
    expected = -np.expm1(-follow_up * np.exp(fit.parameters["estimate"].iloc[0])).sum()
    death_counts = [(replicate["state"] == "dead").sum() for replicate in replicates]
    assert np.mean(death_counts) == pytest.approx(expected, rel=0.02)  # 3.5 Monte Carlo standard errors


@pytest.mark.slow
def test_follow_up_extends_to_a_last_death_without_later_visits():
    data = pd.DataFrame(
        {
            "subject": [1, 1, 2, 2, 2],
            "time": [0, 0.5, 0, 1, 9],
            "state": ["alive", "dead", "alive", "alive", "dead"],
        }
    )
    bound = jm.fit(data, observation="panel", exact_entry="dead").bound
    records = extend_visit_schedule(bound, np.random.default_rng(0)).records
    assert records.time.tolist() == [0, 1, 9, 0, 1, 9]
