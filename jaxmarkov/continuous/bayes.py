"""The members of `Fit` that concern priors, smooth terms and the posterior."""

import dataclasses
import functools

import numpy as np
import pandas as pd

from jaxmarkov.continuous import posterior
from jaxmarkov.continuous.estimation import nuts, penalties, smoothing
from jaxmarkov.continuous.posterior import Posterior
from jaxmarkov.continuous.prediction.predictions import Predictions
from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError
from jaxmarkov.validation import parse_float, parse_integer

_MAX_ITERATIONS = 1_000_000
_MAX_DRAW_CELLS = 50_000_000  # iterations times coefficients
_MAX_CHAINS = 4096
_MIN_CHAIN_LENGTH = 10


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class BayesianInference(Predictions):
    """A posterior mode. Parameters without a prior have a flat one."""

    @property
    def log_posterior(self) -> float:
        """`loglik` plus the log densities of the priors, including those that smooth terms imply."""
        return self.solution.loglik + penalties.compute_log_prior(self.bound, self.solution.coefficients)

    @functools.cached_property
    def _prior_df(self) -> np.ndarray:
        return smoothing.compute_prior_df(self.bound, self.solution.coefficients)

    @property
    def edf(self) -> float:
        """The effective degrees of freedom: `n_parameters`, less what priors and smoothing determine."""
        return self.bound.parameter_index.free_count - float((1 - self._prior_df).sum())

    @property
    def smooth_terms(self) -> pd.DataFrame:
        """The `smoothing` parameter and effective degrees of freedom of each `s(x)`; `edf` 1 is a line."""
        return smoothing.tabulate_smooth_terms(self.bound, self._prior_df)

    def sample_posterior(
        self,
        draw_count: int = 4000,
        *,
        seed: int = 0,
        chain_count: int = 4,
        warmup_count: int = 200,
        target_acceptance: float = 0.8,
    ) -> Posterior:
        """Draw from the posterior with the no-U-turn sampler. An improper posterior is refused.

        Args:
            draw_count: The draws of all chains together, rounded up to a multiple of `chain_count`.
            seed: The same seed gives the same draws on the same kind of device.
            chain_count: The number of chains. An accelerator runs them as one batch.
            warmup_count: The iterations of each chain that tune the sampler, and are discarded.
            target_acceptance: The target for tuning the step size. A higher one avoids divergences.
        """
        chain_count = parse_integer(chain_count, "`chain_count`", 1, _MAX_CHAINS)
        draw_count = parse_integer(draw_count, "`draw_count`", _MIN_CHAIN_LENGTH * chain_count)
        options = nuts.SamplerOptions(
            chain_length=-(-draw_count // chain_count),
            chain_count=chain_count,
            warmup_count=parse_integer(warmup_count, "`warmup_count`", nuts.WINDOW_LENGTH),
            target_acceptance=parse_float(target_acceptance, "`target_acceptance`"),
            seed=parse_integer(seed, "`seed`", 0),
        )
        if not 0 < options.target_acceptance < 1:
            raise InputError(f"`target_acceptance` must be between 0 and 1; got {target_acceptance!r}.")
        check_limit(
            draw_count + chain_count * options.warmup_count,
            min(_MAX_ITERATIONS, _MAX_DRAW_CELLS // len(self.solution.coefficients)),
            "iterations",
            "Lower `draw_count`, `chain_count` or `warmup_count`: 4,000 draws are usually enough.",
        )
        return posterior.sample_posterior(self.bound, self.solution, options)
