"""The worked study beside a loop in R, and a custom truth beside the same truth built in."""

import math
from pathlib import Path

import jax
import jax.numpy as jnp

import jaxmarkov as jm
from bench.harness import Result, run_r, time_call
from jaxmarkov.study import CustomTruth
from jaxmarkov.study.config import read_study

SHAPE = 1.8
# The cell with increasing hazards and informative visits.
SETTINGS = read_study(Path(__file__).parents[1] / "examples/studies/weibull.toml") | {
    "sojourn_shape": SHAPE,
    "visits_depend_on": "true",
}


def simulate_trial(key, subjects):
    """Return the records of the cell in `SETTINGS`, written as a user would."""
    treated = jnp.arange(subjects)[:, None] % 2
    first, second, cause = jax.random.uniform(key, (3, subjects, 1))
    scale = 1 / (0.4 * math.gamma(1 + 1 / SHAPE))
    illness_rate = 0.3 * 0.6**treated
    onset = scale * (-jnp.log1p(-first) * 0.4 / (illness_rate + 0.1)) ** (1 / SHAPE)
    illness = scale * (-jnp.log1p(-second)) ** (1 / SHAPE) * (cause < illness_rate / (illness_rate + 0.1))
    clock = jnp.arange(17.0)  # it runs four times as fast during illness
    time = jnp.minimum(clock, onset) + jnp.clip((clock - onset) / 4, 0, illness)
    state = (clock >= onset).astype(int) + (clock >= onset + 4 * illness)
    time_after_death = jnp.maximum(clock - onset - 4 * illness, 0)
    mask = (time + time_after_death <= 4) & (time_after_death < 1)
    return {"time": time, "state": state, "kind": 2 * (state == 2), "mask": mask, "treated": treated}


CUSTOM_TRUTH = CustomTruth(
    simulate_trial,
    {"hazard_ratios": {"treated": {"well->ill": 0.6, "well->dead": 1, "ill->dead": 1}}},
    states=["well", "ill", "dead"],
    transitions=["well->ill", "well->dead", "ill->dead"],
)


def time_study(settings):
    """Return the row of the effect on illness, the time of the first call, and the time per replicate."""
    row, first_seconds, seconds = time_call(lambda: jm.study(**settings).performance.iloc[0])
    return row, first_seconds, seconds / settings["replicates"]


def run(reference, rng, quick):
    seed = int(rng.integers(2**31))
    common = {"replicates": 1000 if quick else 10_000, "seed": seed, "threads": 1}
    row, first_seconds, seconds = time_study(SETTINGS | common)
    peer_count = 5 if quick else 40
    peer = run_r("msm", "weibull.R", peer_count, seed, SETTINGS["subjects"], SHAPE)
    yield Result(
        work="A replicate of the worked study: Weibull sojourns, informative visits, 400 subjects",
        interface="python",
        seconds=seconds,
        first_seconds=first_seconds,
        peer_name="R loop and msm",
        peer_seconds=peer and peer["seconds"],
        target=200,
        results_agree=peer and abs(peer["mean"] - row["mean"]) < 4 * row["empirical_se"] / peer_count**0.5,
        note="One thread each",
    )
    row, _, seconds = time_study(SETTINGS | common | {"common_random_numbers": False})
    custom = {"truth": CUSTOM_TRUTH, "subjects": SETTINGS["subjects"], "estimands": SETTINGS["estimands"]}
    custom_row, first_seconds, custom_seconds = time_study(custom | common)
    error = math.hypot(row["bias_mcse"], custom_row["bias_mcse"])
    yield Result(
        work="The same as a `CustomTruth`",
        interface="python",
        seconds=custom_seconds,
        first_seconds=first_seconds,
        peer_name="built in",
        peer_seconds=seconds,
        target=0.67,
        results_agree=abs(row["bias"] - custom_row["bias"]) < 4 * error,
        note="Without common random numbers",
    )
