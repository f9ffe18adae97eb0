"""The result of `Fit.sample_posterior`, and the checks that the posterior can be sampled."""

import dataclasses
import functools
import importlib.util
from typing import Any, ClassVar, Unpack

import numpy as np
import pandas as pd

from jaxmarkov.continuous.estimation import identifiability, multistart, nuts, profile_traces
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.model.bound_model import BoundModel
from jaxmarkov.continuous.prediction.parameters import IntervalOptions
from jaxmarkov.continuous.prediction.predictions import Predictions
from jaxmarkov.data import format_option
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.results.rendering import Renderable, Section

# The limits of Vehtari et al. (2021), Bayesian Analysis 16:667.
_MAX_R_HAT = 1.01
_MIN_ESS = 400
# Chains reach a plateau of the likelihood within this root deviance of the mode: a density ratio of 4e-6.
_PLATEAU_DEVIANCE_ROOT = 5.0


def _check_posterior(bound: BoundModel, solution: Solution) -> None:
    """Raise `InputError` unless the fit is at the mode of a posterior that is proper in effect."""
    if bound.spec.method != "mle":
        raise InputError(f"Sampling the posterior needs {format_option('method', 'mle')}.")
    if identifiability.uses_sandwich_covariance(bound):
        raise InputError(
            "The posterior takes the likelihood as correct, which contradicts `robust`, `cluster` and "
            "sampling weights. Omit them, or use `bootstrap`."
        )
    if not bound.parameter_index.free_count:
        raise InputError("`fixed` holds every parameter, so there is no posterior to sample.")
    if solution.status != "ok":
        raise InputError("The fit did not converge, so the sampler has no mode to start from. Add `priors`.")
    names = [*solution.boundary, *solution.unidentified] or profile_traces.list_unbounded_parameters(
        bound, solution, _PLATEAU_DEVIANCE_ROOT
    )
    if names:
        example = "0, 1" if ":" in names[0] else f"{np.log(0.1 / bound.mean_interval):.0f}, 2"
        raise InputError(
            f"The posterior is improper: the likelihood does not vanish at extreme values of "
            f"{format_list(names, 20)}, and the prior is flat or nearly so. Refit with a normal prior for "
            f'each in `priors`, as [mean, sd]: for example "{names[0]}": [{example}].'
        )


def sample_posterior(bound: BoundModel, solution: Solution, options: nuts.SamplerOptions) -> Posterior:
    """Check the posterior, and run the chains from around its mode."""
    _check_posterior(bound, solution)
    transform = bound.transform
    mode = transform.project_coefficients(solution.coefficients)
    factor = np.column_stack(
        [transform.project_coefficients(column) for column in solution.covariance_factor.T]
    )
    chains = nuts.sample_chains(multistart.build_objective(bound), mode, factor, options)
    return Posterior(bound=bound, solution=solution, chains=chains)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Posterior(Predictions, Renderable):
    """Draws from the posterior. Predictions are at the mode, with equal-tailed credible intervals."""

    chains: nuts.Draws

    draw_method: ClassVar[str] = "posterior"

    @functools.cached_property
    def _coefficients(self) -> np.ndarray:
        """The draws as [chain, draw, coefficient]."""
        return self.bound.transform.compute_coefficients(np.asarray(self.chains.parameters))

    def _get_refit_coefficients(self) -> np.ndarray:
        return self._coefficients.reshape(-1, len(self.solution.coefficients))

    @property
    def draws(self) -> pd.DataFrame:
        """The parameters at each draw, indexed by chain and draw."""
        parameter_index = self.bound.parameter_index
        index = pd.MultiIndex.from_product(map(range, self._coefficients.shape[:2]), names=["chain", "draw"])
        values = self._get_refit_coefficients()[:, parameter_index.coefficient_indices]
        return pd.DataFrame(values, index, parameter_index.names)

    @property
    def divergences(self) -> int:
        """The number of draws whose trajectory diverged, which indicates a region that the chains miss."""
        return int(self.chains.is_divergent.sum())

    @functools.cached_property
    def _diagnostics(self) -> np.ndarray:
        """R-hat and the effective sample size, as [statistic, parameter]; NaN for a fixed parameter."""
        parameter_index = self.bound.parameter_index
        diagnostics = np.full((2, len(parameter_index.names)), np.nan)
        for index in np.flatnonzero(parameter_index.free_indices >= 0):
            draws = self._coefficients[..., parameter_index.coefficient_indices[index]]
            diagnostics[:, index] = nuts.diagnose_chains(draws)
        return diagnostics

    def parameter_table(self, **options: Unpack[IntervalOptions]) -> pd.DataFrame:
        """Return the posterior mean (`estimate`), standard deviation (`se`), quantiles and diagnostics."""
        table = super().parameter_table(**options)
        if options.get("interval", self) is not self:
            return table
        draws = self.draws
        table.insert(3, "median", draws.median())
        return table.assign(estimate=draws.mean(), r_hat=self._diagnostics[0], ess=self._diagnostics[1])

    @property
    def notices(self) -> tuple[str, ...]:
        """Notices of chains that are unreliable, and of what the draws are conditional on."""
        parameter_index = self.bound.parameter_index
        names = np.array(parameter_index.names)
        is_free = parameter_index.free_indices >= 0
        r_hat, ess = self._diagnostics
        notices = []
        if (is_unmixed := is_free & ~(r_hat <= _MAX_R_HAT)).any():
            notices.append(
                f"R-hat exceeds {_MAX_R_HAT} for {format_list(names[is_unmixed])}, so the chains disagree. "
                "Do not rely on these draws: take more draws, or give narrower `priors`."
            )
        if (is_imprecise := is_free & ~(ess >= _MIN_ESS)).any():
            notices.append(
                f"The effective sample size is below {_MIN_ESS} for {format_list(names[is_imprecise])}, so "
                "the intervals are imprecise. Take more draws."
            )
        if self.divergences:
            notices.append(
                f"{self.divergences:,} of {self.chains.is_divergent.size:,} trajectories diverged, so the "
                "draws may miss part of the posterior. Raise `target_acceptance` to 0.95, or give narrower "
                "`priors`."
            )
        if self.bound.priors.smooth_masks:
            notices.append("The draws are conditional on the smoothing parameters.")
        return tuple(notices)

    def to_arviz(self) -> Any:
        """Return the draws and the sampler's statistics as ArviZ's `DataTree`. It needs ArviZ installed."""
        if importlib.util.find_spec("arviz") is None:
            raise InputError('`to_arviz` needs ArviZ. Install it with: pip install "jaxmarkov[arviz]"')
        import arviz

        chains = self.chains
        shape = chains.energy.shape
        statistics = {
            "lp": chains.log_density + self.bound.priors.log_normalizer,
            "energy": chains.energy,
            "acceptance_rate": chains.acceptance_rate,
            "n_steps": chains.leapfrog_count,
            "diverging": chains.is_divergent,
        }
        return arviz.from_dict(
            {
                "posterior": {"coefficient": self.draws.to_numpy().reshape(*shape, -1)},
                "sample_stats": statistics,
            },
            coords={"parameter": list(self.bound.parameter_index.names)},
            dims={"coefficient": ["parameter"]},
        )

    def build_sections(self) -> list[Section]:
        """Return the numbers of draws and divergences, the parameters and the notices."""
        chain_count, chain_length = self.chains.energy.shape
        title = f"Posterior: {chain_count} chains of {chain_length:,} draws, {self.divergences:,} divergent"
        return [Section(title=title, table=self.parameters, notices=self.notices)]
