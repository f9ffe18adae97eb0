"""Write trial.csv: a simulated two-arm trial of 800 patients, with times of progression and death."""

from pathlib import Path

import numpy as np
import pandas as pd

PATIENT_COUNT = 800
# The rate per month in the control arm at age 62, and hazard ratios for the drug and for each year of age.
TRUTH = {
    "stable->progressed": (0.035, 0.6, 1.00),
    "stable->dead": (0.006, 1.0, 1.05),
    "progressed->dead": (0.050, 1.0, 1.02),
}


def simulate_trial(rng):
    """Return a row for each patient. Follow-up ends after 24 to 60 months, or at a rare dropout."""
    is_treated = rng.permutation(PATIENT_COUNT) % 2
    age = rng.normal(62, 9, PATIENT_COUNT).round().astype(int)
    progression, direct_death, later_death = (
        rng.exponential(1 / (rate * drug_ratio**is_treated * age_ratio ** (age - 62))) + 0.01
        for rate, drug_ratio, age_ratio in TRUTH.values()
    )
    death = np.where(progression < direct_death, progression + later_death, direct_death)
    censoring = np.minimum(rng.uniform(24, 60, PATIENT_COUNT), rng.exponential(300, PATIENT_COUNT) + 0.01)
    end = np.minimum(death, censoring)
    columns = {
        "patient": np.arange(1, PATIENT_COUNT + 1),
        "arm": np.where(is_treated, "drug", "control"),
        "age": age,
        "progression_time": np.minimum(progression, end).round(2),
        "progression": (progression < end).astype(int),
        "death_time": end.round(2),
        "death": (death < censoring).astype(int),
    }
    return pd.DataFrame(columns)


if __name__ == "__main__":
    simulate_trial(np.random.default_rng(2027)).to_csv(Path(__file__).with_name("trial.csv"), index=False)
