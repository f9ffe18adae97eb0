"""A probabilistic sensitivity analysis in one call, beside a loop over `Chain.trace`."""

import numpy as np

import jaxmarkov as jm
from bench.harness import Result, time_call

COUNTS = np.array([[980, 15, 3, 2], [10, 960, 22, 8], [1, 9, 950, 40]])
COSTS = np.array([480, 1920, 9000, 0])
UTILITIES = np.array([0.85, 0.65, 0.35, 0])
LOOP_DRAW_COUNT = 200  # the loop's time is scaled up from this many draws


def draw_matrices(rng, draw_count):
    rows = [rng.dirichlet(counts, draw_count) for counts in COUNTS]
    return np.stack([*rows, np.tile([0, 0, 0, 1.0], (draw_count, 1))], axis=1)


def run(reference, rng, quick):
    draw_count = 1000 if quick else 10_000
    arms = {name: draw_matrices(rng, draw_count) for name in ("usual", "drug")}
    settings = {"initial": "1", "cycle_length": 1 / 12, "annual_discount": 0.035, "half_cycle": True}

    def analyze_batch():
        strategies = {name: jm.Strategy(matrices) for name, matrices in arms.items()}
        return jm.analyze_cost_effectiveness(
            strategies, horizon=30, costs=COSTS, utilities=UTILITIES, **settings
        )

    def trace_each_draw():
        rewards = {"cost": COSTS / 12, "qaly": UTILITIES / 12}
        return [
            [
                jm.Chain(matrix).trace(360, rewards=rewards, **settings).totals
                for matrix in draws[:LOOP_DRAW_COUNT]
            ]
            for draws in arms.values()
        ]

    result, first_seconds, seconds = time_call(analyze_batch)
    totals, _, loop_seconds = time_call(trace_each_draw)
    yield Result(
        work=f"Cost-effectiveness: 2 strategies, {draw_count:,} draws, 360 cycles",
        interface="python",
        seconds=seconds,
        first_seconds=first_seconds,
        peer_name="loop over Chain.trace",
        peer_seconds=loop_seconds * draw_count / LOOP_DRAW_COUNT,
        target=100,
        results_agree=np.allclose(np.array([result.costs, result.qalys]).T[:, :LOOP_DRAW_COUNT], totals),
        note=f"The loop is timed on {LOOP_DRAW_COUNT} draws",
    )
