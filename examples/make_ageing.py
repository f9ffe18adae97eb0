"""Write ageing.csv: 1,000 simulated people interviewed every two years, with exact ages at death."""

from pathlib import Path

import numpy as np
import pandas as pd

STATES = ["healthy", "disabled", "dead"]
# The rate per year for women at age 75, and log hazard ratios for men and for each year of age.
TRUTH = {
    (0, 1): (0.060, -0.25, 0.08),
    (0, 2): (0.015, 0.50, 0.09),
    (1, 0): (0.150, 0.00, -0.04),
    (1, 2): (0.090, 0.40, 0.06),
}
INTERVIEW_COUNT = 6
MAX_RATE = 10.0  # bounds the total rate up to age 115, for thinning


def compute_rates(state, is_male, age):
    """Return the rate from `state` to each state."""
    rates = np.zeros(len(STATES))
    for (origin, destination), (rate, sex_effect, age_effect) in TRUTH.items():
        if origin == state:
            rates[destination] = rate * np.exp(sex_effect * is_male + age_effect * (age - 75))
    return rates


def simulate_history(rng, is_male):
    """Yield (age, state) at each interview, and at death."""
    age = rng.uniform(65, 85)
    state = int(rng.random() < 0.1 + 0.01 * (age - 65))
    yield age, state
    for interview in age + rng.normal(2, 0.1, INTERVIEW_COUNT - 1).cumsum():
        while (age := age + rng.exponential(1 / MAX_RATE)) < interview:
            probabilities = compute_rates(state, is_male, age) / MAX_RATE
            probabilities[state] = 1 - probabilities.sum()
            state = rng.choice(len(STATES), p=probabilities)
            if state == 2:
                yield age + 0.01, state
                return
        age = interview
        yield age, state


if __name__ == "__main__":
    rng = np.random.default_rng(2027)
    rows = [
        (person, round(age, 2), STATES[state], "male" if person % 2 else "female")
        for person in range(1, 1001)
        for age, state in simulate_history(rng, person % 2)
    ]
    table = pd.DataFrame(rows, columns=["person", "age", "state", "sex"])
    table.to_csv(Path(__file__).with_name("ageing.csv"), index=False)
