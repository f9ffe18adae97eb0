"""Write clinic.csv: 600 simulated patients seen about once a year, with exact dates of death."""

from pathlib import Path

import numpy as np
import pandas as pd

STATES = ["well", "mild", "severe", "dead"]
# Rates per year at age 55 without treatment, and log hazard ratios for treatment and for each year of age.
TRUTH = {
    (0, 1): (0.20, -0.5, 0.02),
    (0, 3): (0.02, 0.0, 0.06),
    (1, 0): (0.15, 0.3, 0.0),
    (1, 2): (0.25, -0.4, 0.02),
    (1, 3): (0.05, 0.0, 0.06),
    (2, 1): (0.10, 0.0, 0.0),
    (2, 3): (0.30, 0.0, 0.03),
}


def simulate_history(rng, treated, age):
    """Yield (years, state) at each visit, and at death."""
    rates = np.zeros((4, 4))
    for transition, (rate, treatment, ageing) in TRUTH.items():
        rates[transition] = rate * np.exp(treatment * treated + ageing * (age - 55))
    state = rng.choice(2, p=[0.85, 0.15])
    time = 0.0
    end = rng.uniform(4, 10)
    yield time, state
    while (visit := time + rng.gamma(12, 1 / 12)) < end:
        while (time := time + rng.exponential(1 / rates[state].sum())) < visit:
            state = rng.choice(4, p=rates[state] / rates[state].sum())
            if state == 3:
                yield time + 0.001, state
                return
        time = visit
        yield time, state


if __name__ == "__main__":
    rng = np.random.default_rng(2027)
    rows = []
    for patient in range(1, 601):
        treated = rng.integers(2)
        age = round(rng.normal(55, 10))
        rows += [
            (patient, round(t, 3), STATES[s], treated, age) for t, s in simulate_history(rng, treated, age)
        ]
    table = pd.DataFrame(rows, columns=["patient", "years", "state", "treated", "age"])
    table.to_csv(Path(__file__).with_name("clinic.csv"), index=False)
