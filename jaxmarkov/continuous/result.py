"""The result of `fit`: its predictions, and the inference and checks that need the data again."""

import dataclasses
import functools
import math
from typing import Any, Unpack

import numpy as np
import pandas as pd

from jaxmarkov.continuous import loading, storage, summary
from jaxmarkov.continuous.bayes import BayesianInference
from jaxmarkov.continuous.bootstrap import Bootstrap
from jaxmarkov.continuous.diagnostics import (
    decoding,
    design_effects,
    goodness,
    hypothesis_tests,
    observed,
)
from jaxmarkov.continuous.diagnostics.prevalence_table import Prevalence, tabulate_prevalence
from jaxmarkov.continuous.estimation import partition, profiling, resampling
from jaxmarkov.continuous.estimation.frailty import compute_frailty_posterior
from jaxmarkov.continuous.likelihood_model import LikelihoodModel
from jaxmarkov.continuous.model.bound_model import BoundModel, get_weight_scale
from jaxmarkov.continuous.model.spec import Pair
from jaxmarkov.continuous.model.subsets import Subset, select_subjects
from jaxmarkov.continuous.prediction import schedules, simulation
from jaxmarkov.continuous.prediction.predictions import PredictionOptions
from jaxmarkov.continuous.prediction.scenarios import CovariateValues
from jaxmarkov.continuous.properties import ModelProperties
from jaxmarkov.data import Histories
from jaxmarkov.errors import InputError
from jaxmarkov.inference.bootstrap import parse_replicate_count
from jaxmarkov.results.estimate import Estimate
from jaxmarkov.results.rendering import Renderable, Section
from jaxmarkov.validation import (
    Labels,
    Numbers,
    PathLike,
    format_label,
    format_transition,
    normalize_parameter_name,
    parse_integer,
    parse_list,
)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit(BayesianInference, ModelProperties, Renderable):
    """A continuous-time model fitted to histories."""

    notices: tuple[str, ...]  # dropped rows, assumptions and undetermined parameters

    @property
    def converged(self) -> bool:
        """Whether the estimate is a verified maximum, which may lie on the boundary or on a flat ridge."""
        return self.solution.status == "ok"

    @property
    def status(self) -> str:
        """The optimiser's status: "ok", "step_limit", "stalled" or "out_of_reach"."""
        return self.solution.status

    @property
    def loglik(self) -> float:
        """The log-likelihood at the estimate, without priors or smoothing penalties."""
        return self.solution.loglik

    @property
    def steps(self) -> int:
        """The number of steps that the optimiser took."""
        return self.solution.steps

    @property
    def boundary(self) -> list[str]:
        """The parameters whose best value is infinite, as that of a rate of zero is."""
        return list(self.solution.boundary)

    @property
    def unidentified(self) -> list[str]:
        """The parameters for which other values fit equally well."""
        return list(self.solution.unidentified)

    @property
    def transitions(self) -> tuple[Pair, ...]:
        """The (from, to) pairs of the model."""
        return self.bound.space.transitions

    @property
    def histories(self) -> Histories:
        """The rows that were fitted."""
        return self.bound.histories

    @functools.cached_property
    def model(self) -> LikelihoodModel:
        """The log-likelihood as a pure JAX function of the parameters, as `build_model` returns it."""
        return LikelihoodModel(self.bound)

    @property
    def n_parameters(self) -> int:
        """The number of free parameters. A group in `equal` counts once."""
        return self.bound.parameter_index.free_count

    @functools.cached_property
    def _criterion_terms(self) -> tuple[float, float, float]:
        """The deviance, the effective number of parameters and the sample size of `aic` and `bic`."""
        bound = self.bound
        is_interval = ~bound.records.first
        is_sampled = bound.weight_type == "sampling"
        sample_size = float(is_interval.sum() if is_sampled else bound.records.weight @ is_interval)
        if not is_sampled and bound.spec.cluster is None:
            return -2 * self.loglik, self.edf, sample_size
        scale = get_weight_scale(bound)
        effects = design_effects.compute_design_effects(bound, self.solution) / scale
        # A parameter on the boundary or a flat ridge has no design effect, and counts as one.
        return -2 * self.loglik / scale, float(effects.sum()) + self.n_parameters - len(effects), sample_size

    @property
    def aic(self) -> float:
        """Akaike's information criterion; design-based under sampling weights or `cluster`."""
        deviance, parameter_count, _ = self._criterion_terms
        return deviance + 2 * parameter_count

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with the number of intervals as sample size. See `aic`."""
        deviance, parameter_count, sample_size = self._criterion_terms
        return deviance + parameter_count * math.log(sample_size)

    @property
    def covariance(self) -> pd.DataFrame:
        """The covariance of `parameters`; NaN for those without a standard error."""
        factor = self.solution.covariance_factor[self.bound.parameter_index.coefficient_indices]
        names = pd.Index(self.bound.parameter_index.names, name="parameter")
        flat_names = {*self.solution.boundary, *self.solution.unidentified}
        nan_mask = np.array(
            [np.nan if name in flat_names else 1.0 for name in self.bound.parameter_index.names]
        )
        return pd.DataFrame(factor @ factor.T * np.outer(nan_mask, nan_mask), names, names)

    @property
    def coefficients(self) -> pd.DataFrame:
        """The log intensities and log hazard ratios as a table of design column by transition."""
        effects = self.bound.get_effects(self.solution.coefficients)
        return pd.DataFrame(
            effects,
            self.bound.columns,
            [format_transition(pair) for pair in self.bound.space.latent.transitions],
        )

    @functools.cached_property
    def _frailty_means(self) -> np.ndarray:
        return compute_frailty_posterior(self.bound, self.solution.coefficients).mean

    @property
    def frailty_means(self) -> pd.Series:
        """E(b | data) for each subject or cluster, by its label as text, at the estimates."""
        if self.bound.frailty is None:
            raise InputError(
                'This model has no frailty. Fit it with frailty="subject" or a column of clusters.'
            )
        name = self.bound.spec.frailty_column or self.bound.spec.subject
        labels = pd.Index(list(map(format_label, self.bound.frailty.labels)), name=name)
        return pd.Series(self._frailty_means, labels, name="frailty")

    def design(self, at: CovariateValues = None, start: object = None) -> np.ndarray:
        """Return the design [row, column] for covariate values, as predictions take them."""
        return schedules.build_start_design(self.bound, at, start)

    def log_intensities(self, at: CovariateValues = None, start: object = None) -> np.ndarray:
        """Return the log intensities [row, transition] for covariate values, at a frailty of 0."""
        if self.bound.hazards is not None:
            raise InputError(
                "With `hazards` the intensities depend on the clock. Use `intensity(t=...)`, or "
                "`design(at) @ coefficients` for the linear predictors."
            )
        return self.design(at, start) @ self.bound.get_effects(self.solution.coefficients)

    def bootstrap(self, replicates: int = 1000, *, seed: int = 0, parametric: bool = False) -> Bootstrap:
        """Refit to subjects (or clusters) drawn with replacement, or to histories simulated from the fit."""
        replicate_count = parse_replicate_count(replicates, len(self.solution.coefficients))
        seed = parse_integer(seed, "`seed`", 0)
        refits = resampling.run_bootstrap(self.bound, self.solution, replicate_count, seed, parametric)
        return Bootstrap(bound=self.bound, solution=self.solution, refits=refits)

    def simulate(self, seed: int = 0) -> pd.DataFrame:
        """Return new histories from the fitted model, with the data's subjects, covariates and visits."""
        return simulation.simulate_table(
            self.bound, self.solution.coefficients, parse_integer(seed, "`seed`", 0)
        )

    def profile(self, parameters: Labels | None = None, *, level: float = 0.95) -> pd.DataFrame:
        """Return profile-likelihood intervals for the named parameters, or for all."""
        names = self.bound.parameter_index.names
        raw_names = (
            [parameters] if isinstance(parameters, str) and parameters in names else parse_list(parameters)
        )
        requested = [normalize_parameter_name(name) for name in raw_names] or names
        return profiling.compute_profile_intervals(self.bound, self.solution, requested, level)

    def likelihood_ratio(self, other: Fit) -> hypothesis_tests.HypothesisTestResult:
        """Test whichever of the two fits has fewer parameters against the other."""
        if not isinstance(other, Fit):
            raise InputError(f"The test needs another result of `fit`, not a {type(other).__name__}.")
        return hypothesis_tests.compute_likelihood_ratio_test(
            (self.bound, self.solution), (other.bound, other.solution)
        )

    def goodness_of_fit(
        self, replicates: int = 200, *, seed: int = 0
    ) -> hypothesis_tests.HypothesisTestResult:
        """Compare observed with expected transitions, with a p-value from the parametric bootstrap."""
        replicate_count = parse_replicate_count(replicates)
        seed = parse_integer(seed, "`seed`", 0)
        return goodness.assess_goodness_of_fit(self.bound, self.solution, replicate_count, seed)

    def prevalence(
        self, times: object = None, at: CovariateValues = None, **options: Unpack[PredictionOptions]
    ) -> Prevalence:
        """Return the numbers observed in each state at these values of the time column, and those expected.

        Each subject is predicted from its own entry, covariates and follow-up. A dict in `at` replaces
        every subject's covariates, and `subset` selects subjects by their covariates at entry.
        """
        method = self._resolve_method(options, PredictionOptions)
        if options.get("assign") is not None:
            raise InputError(
                "`prevalence` checks the fit against the observed subjects, so it takes no `assign`. "
                'Use `occupancy` with at="population".'
            )
        if options.get("frailty") is not None:
            raise InputError(
                "`prevalence` averages over the frailty. For a given `frailty`, use `occupancy`."
            )
        bound = select_subjects(self.bound, options.get("subset"))
        return tabulate_prevalence(bound, self.solution, times, at, method)

    def kaplan_meier(self, level: float = 0.95, *, subset: Subset = None) -> Estimate:
        """Return the Kaplan-Meier curve of time from first row to absorption, to set beside `survival`."""
        return observed.compute_kaplan_meier(select_subjects(self.bound, subset), self.time_unit, level)

    def aalen_johansen(
        self, times: Numbers | None = None, level: float = 0.95, *, subset: Subset = None
    ) -> Estimate:
        """Return the observed occupancy of exactly timed rows, by time since each subject's first row."""
        curves = observed.build_state_curves(select_subjects(self.bound, subset), self.time_unit)
        return curves.occupancy(times, level=level)

    def count_at_risk(self, times: Numbers, *, subset: Subset = None) -> pd.Series:
        """Return the number of subjects followed and not absorbed, by time since each one's first row."""
        curves = observed.build_absorption_curves(select_subjects(self.bound, subset), self.time_unit)
        return curves.count_at_risk(times).sum(axis=1).rename("at risk")

    def _bind_new_data(self, data: object, reading: dict[str, Any]) -> BoundModel:
        """Return the model for the rows of `data`, or for the fitted ones if it is None."""
        if data is None and not reading:
            return self.bound
        bound = loading.bind_new_data(self.bound, data, reading)
        decoding.check_histories_are_possible(bound, self.solution)
        return bound

    def viterbi(self, data: object = None, **reading: Any) -> pd.DataFrame:
        """Return each row's observed state, and its `fitted` one on the most probable path of true states.

        `data` is a table of new subjects with the fitted columns, and `reading` holds its `ReadOptions`.
        With `phases` or `stayers` the path is that of the `latent` states. With a frailty it is given
        E(b | data).
        """
        return decoding.tabulate_viterbi_path(self._bind_new_data(data, reading), self.solution)

    def state_probabilities(
        self, data: object = None, *, latent: bool = False, **reading: Any
    ) -> pd.DataFrame:
        """Return the probability of each true state at each row, given the subject's whole history.

        `data` and `reading` are as in `viterbi`. `latent` gives each phase and the stayers a column.
        """
        return decoding.tabulate_state_probabilities(
            self._bind_new_data(data, reading), self.solution, latent
        )

    def crude_rates(self) -> pd.DataFrame:
        """Return each transition's crude rate in each interval of Ocaña-Riola's partition."""
        return partition.tabulate_crude_rates(self.bound)

    def coarseness(self) -> float:
        """Return h, the largest exit rate times the partition's typical step. Above 0.05 is too coarse."""
        return partition.compute_coarseness(self.bound, self.solution.coefficients)

    def save(self, path: PathLike) -> None:
        """Write the fit, with the rows that it was fitted to, for `jaxmarkov.load`."""
        contents = storage.SavedFit(bound=self.bound, solution=self.solution._asdict(), notices=self.notices)
        storage.write_fit(contents, path)

    def to_dict(self) -> dict[str, Any]:
        """Return the main results in JSON's types."""
        return summary.build_json_document(self, summary.compute_summary_results(self))

    def summary(self) -> str:
        """Return the main results as text for 80 columns."""
        return repr(self)

    def build_sections(self) -> list[Section]:
        """Return the main results and the notices, for display."""
        return summary.build_sections(self, summary.compute_summary_results(self), self.notices)
