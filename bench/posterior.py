"""Posterior draws by NUTS, beside the time of maximum-likelihood fits in msm."""

import numpy as np

import jaxmarkov as jm
from bench import msm
from bench.fits import fit_model, load_main_case
from bench.harness import Result, time_call

MSM_FIT_COUNT = 20  # the draws should take less time than this many default fits in msm


def run(reference, rng, quick):
    name, table, options = load_main_case(reference, rng)
    draw_count = 1000 if quick else 4000
    mode = jm.fit(table, **options, priors=dict.fromkeys(options["transitions"], (-2, 2)))
    seed = int(rng.integers(1 << 30))
    posterior, first_seconds, seconds = time_call(lambda: mode.sample_posterior(draw_count, seed=seed))
    summary = posterior.parameters
    maximum = fit_model(table, options)
    msm_result = msm.run(table, options, maximum)
    # Under these wide priors, the maximum-likelihood estimates must lie inside the credible intervals.
    estimates = maximum.parameter_table(interval="delta")["estimate"]
    yield Result(
        work=f"{draw_count:,} posterior draws for {name}",
        interface="python",
        seconds=seconds,
        first_seconds=first_seconds,
        peer_name=f"{MSM_FIT_COUNT} msm fits",
        peer_seconds=msm_result and MSM_FIT_COUNT * msm_result["seconds"],
        target=1,
        results_agree=bool(np.all(estimates.between(summary["lower"], summary["upper"]))),
        note=f"Smallest effective sample size {summary['ess'].min():,.0f}, largest R-hat "
        f"{summary['r_hat'].max():.3f}, {posterior.divergences} divergences",
    )
