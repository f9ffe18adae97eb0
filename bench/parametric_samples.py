"""Random illness-death models with baseline hazards or a frailty, and histories from them in plain NumPy."""

from typing import NamedTuple

import numpy as np
import pandas as pd

TRANSITIONS = ["1->2", "1->3", "2->1", "2->3"]
ORIGINS = np.array([1, 1, 2, 2])
DESTINATIONS = np.array([2, 3, 1, 3])
VISIT_COUNT = 6
CENTRE_COUNT = 40


class Sample(NamedTuple):
    """Histories, the keywords of their model, and the true parameters."""

    table: pd.DataFrame
    options: dict
    truth: dict


def draw_shapes(rng, family, centre):
    """Return the shapes [transition], and the log baseline hazards where the clock is at `centre`."""
    is_varying = np.array([1, 0, 0, 1]) * (family is not None)
    if family != "weibull":
        slopes = rng.normal(0.05, 0.08, 4) * is_varying
        return slopes, slopes * centre
    log_shapes = (rng.normal(0, 0.3, 4) + np.log(max(centre / 15, 1))) * is_varying
    return log_shapes, log_shapes + np.expm1(log_shapes) * np.log(centre)


def sample_waits(rng, family, rates, shapes, clock):
    """Return the time [subject, transition] to each transition, by inverting its cumulative hazard."""
    hazard = rng.exponential(size=rates.shape) / rates
    if family == "weibull":
        return (clock ** np.exp(shapes) + hazard) ** np.exp(-shapes) - clock
    with np.errstate(divide="ignore", invalid="ignore"):
        waits = np.log1p(np.maximum(shapes * hazard * np.exp(-shapes * clock), -1)) / shapes
    return np.where(shapes == 0, hazard, waits)


def simulate_paths(rng, family, is_reset, rates, shapes, start, end):
    """Return each subject's first state and its transitions before `end`."""
    subject = np.arange(len(start))
    time = start
    state = rng.choice([1, 2], len(start), p=[0.7, 0.3])
    rows = []
    while len(subject):
        rows.append(pd.DataFrame({"subject": subject, "time": time, "state": state}))
        waits = sample_waits(rng, family, rates[subject], shapes, time[:, None] * (not is_reset))
        waits[state[:, None] != ORIGINS] = np.inf
        time = time + waits.min(axis=1)
        is_observed = time < end[subject]
        subject, time, state = (
            values[is_observed] for values in (subject, time, DESTINATIONS[waits.argmin(1)])
        )
    return pd.concat(rows)


def simulate(
    rng, subject_count, family=None, clock="forward", observation="exact", frailty=None, age=0.0, sd=0.7
):
    """Return a sample in which 1->2 and 2->3 have the hazard `family`, and x acts on 1->2.

    With an `age`, subjects enter up to 15 years after it. `frailty` is "subject" or "centre".
    """
    start = (age + rng.uniform(0, 15, subject_count)) * bool(age)
    visits = start[:, None] + rng.uniform(0.6, 1.4, (subject_count, VISIT_COUNT)).cumsum(axis=1)
    shapes, log_factors = draw_shapes(rng, family, 2.0 if clock == "reset" else visits.mean())
    log_rates = np.log([0.3, 0.04, 0.25, 0.12]) + rng.normal(0, 0.2, 4) - log_factors
    effect = rng.normal(0, 0.4)
    truth = dict(zip(TRANSITIONS, log_rates, strict=True)) | {"1->2:x": effect}
    options = {"transitions": TRANSITIONS, "observation": observation, "covariates": {"1->2": "x"}}
    x = rng.integers(0, 2, subject_count)
    centre = np.arange(subject_count) % CENTRE_COUNT
    rates = np.exp(log_rates + np.outer(x, [effect, 0, 0, 0]))
    if family is not None:
        prefix = "log_shape" if family == "weibull" else "slope"
        truth |= {f"{prefix} 1->2": shapes[0], f"{prefix} 2->3": shapes[3]}
        options |= {"hazards": {"1->2": family, "2->3": family}, "clock": clock}
    if frailty is not None:
        frailties = rng.lognormal(0, sd, (subject_count, 1))
        rates *= frailties if frailty == "subject" else frailties[centre]
        truth["log_sd frailty"] = np.log(sd) if sd else -np.inf
        options["frailty"] = frailty
    paths = simulate_paths(rng, family, clock == "reset", rates, shapes, start, visits[:, -1])
    seen = visits if observation == "panel" else visits[:, -1:]
    rows = pd.DataFrame({"subject": np.repeat(np.arange(subject_count), seen.shape[1]), "time": seen.ravel()})
    rows = pd.merge_asof(rows.sort_values("time"), paths.sort_values("time"), on="time", by="subject")
    if observation == "panel":
        paths = paths[~paths["subject"].duplicated() | (paths["state"] == 3)]
        options["exact_entry"] = "3"
    table = pd.concat([paths, rows[rows["state"] != 3]]).sort_values(["subject", "time"], ignore_index=True)
    return Sample(table.assign(x=x[table["subject"]], centre=centre[table["subject"]]), options, truth)
