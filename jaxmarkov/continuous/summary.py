"""The main results of a fit, as sections to render and as JSON. Importing this module does not import JAX."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, Unpack

import pandas as pd

from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.prediction import scenarios
from jaxmarkov.continuous.prediction.scenarios import CovariateValues
from jaxmarkov.data import format_number, to_json_value
from jaxmarkov.results.estimate import Estimate
from jaxmarkov.results.rendering import Renderable, Section, render_text
from jaxmarkov.validation import Numbers, format_transition

if TYPE_CHECKING:
    from jaxmarkov.continuous.prediction.predictions import PredictionOptions, Predictions

type Results = Mapping[str, pd.DataFrame | Renderable]

_METHOD_NAMES = {
    "mle": "maximum likelihood",
    "partition": "the partition likelihood",
    "approximate": "the approximate likelihood",
}
_TABLE_TITLES = {
    "parameters": "Parameters (log rates at covariates zero, log hazard ratios and logits), with intervals",
    "hazard_ratios": "Hazard ratios, with intervals and p-values",
    "profile": "Profile-likelihood intervals",
    "bootstrap": "Intervals are percentiles of the bootstrap refits that did not fail",
    "posterior": "Intervals are credible intervals, from draws of the posterior",
    "prevalence": "Numbers observed and expected in each state, with intervals for the expected",
    "frailty_means": "Mean of each frailty, given the data",
    "viterbi": "The most probable true states",
    "state_probabilities": "Probability of each true state, given the whole history",
    "simulated": "Histories simulated from the fit",
}
_JSON_FIELDS = (
    "converged status steps loglik n_parameters aic bic states time_unit boundary unidentified notices "
    "log_posterior edf"
)
# A table with more than `_MAX_ROWS` rows is truncated to `_TRUNCATED_ROWS`.
_MAX_ROWS = 2000
_TRUNCATED_ROWS = 20


class FitStatistics(Protocol):
    """The attributes of a fit that its heading shows."""

    @property
    def bound(self) -> BoundModel: ...
    @property
    def status(self) -> str: ...
    @property
    def steps(self) -> int: ...
    @property
    def loglik(self) -> float: ...
    @property
    def aic(self) -> float: ...
    @property
    def bic(self) -> float: ...
    @property
    def smooth_terms(self) -> pd.DataFrame: ...


def select_default_horizon(fit: "Predictions") -> float:
    """Return a round time near the median interval between rows, at which P(t) is informative in any unit."""
    return scenarios.select_default_horizon(fit.bound)


def select_default_covariates(fit: "Predictions") -> str | None:
    """Return the `at` of a summary: the means, unless an infinite effect makes values there arbitrary."""
    parameter_index = fit.bound.parameter_index
    for name in fit.solution.boundary:
        coefficient_index = parameter_index.coefficient_indices[parameter_index.index(name)]
        if (
            0
            < coefficient_index // len(fit.bound.space.latent.transitions)
            <= len(fit.bound.terms.variables_by_column)
        ):
            return "population"
    return None


def compute_summary_results(
    fit: "Predictions",
    t: Numbers | None = None,
    at: CovariateValues = None,
    **options: Unpack["PredictionOptions"],
) -> dict[str, Any]:
    """Return the results that every summary shows, by name."""
    interval_names = ("interval", "level", "draws", "seed")
    interval_options: dict[str, Any] = {
        name: value for name, value in options.items() if name in interval_names
    }
    at = select_default_covariates(fit) if at is None else at
    t = select_default_horizon(fit) if t is None else t
    results: dict[str, pd.DataFrame | Estimate] = {"parameters": fit.parameter_table(**interval_options)}
    if len(fit.bound.columns) > 1:
        results["hazard_ratios"] = fit.hazard_ratios(**interval_options)
    results["intensity"] = fit.intensity(at, **options)
    results["transition_matrix"] = fit.transition_matrix(t, at, **options)
    results["sojourn"] = fit.sojourn(at, **options)
    if fit.bound.spec.misclassification:
        results["misclassification"] = fit.misclassification(**interval_options)
    if fit.bound.space.is_hidden:
        results["initial_probabilities"] = fit.initial_probabilities(**interval_options)
    return results


def format_heading(fit: FitStatistics) -> list[str]:
    """Return the lines that describe the model, the data and the optimiser's status."""
    from jaxmarkov.continuous.estimation.identifiability import uses_sandwich_covariance  # imports JAX

    bound = fit.bound
    spec = bound.spec
    if bound.is_from_counts:
        size = f"{format_number(bound.records.weight[::2].sum())} counted intervals"
    else:
        size = f"{len(bound.histories.subjects):,} subjects, {(~bound.records.first).sum():,} intervals"
    description = (
        f"{size}, {len(bound.space.states)} states, {bound.parameter_index.free_count} free parameters."
    )
    if spec.weights and not bound.is_from_counts:
        description += f" {spec.weights} holds {bound.weight_type} weights."
    if uses_sandwich_covariance(bound):
        description += f" Standard errors are robust, by {spec.cluster or spec.frailty_column or 'subject'}."
    if bound.hazards is not None:
        clock = "the time in the state" if bound.hazards.is_reset else spec.time
        description += f" Rates with a shape or slope depend on {clock}."
    if bound.frailty is not None:
        units = "subjects" if spec.frailty_column is None else f"values of {spec.frailty_column}"
        description += f" Each of {len(bound.frailty.labels):,} {units} has a normal frailty."
    if spec.priors:
        description += " The estimates are the posterior mode."
    for term, edf in fit.smooth_terms["edf"].items() if bound.priors.smooth_masks else ():
        description += f" {term} has {edf:.1f} effective degrees of freedom."
    status = f"Converged in {fit.steps} steps"
    if fit.status != "ok":
        status = f"NOT CONVERGED ({fit.status.replace('_', ' ')})"
    is_sampled = bound.weight_type == "sampling"
    likelihood_name = "Log-pseudolikelihood" if is_sampled else "Log-likelihood"
    criterion_name = "design-based AIC" if is_sampled or spec.cluster else "AIC"
    process_name = "semi-Markov" if spec.clock == "reset" else "Markov"
    return [
        f"Continuous-time {process_name} model, fitted by {_METHOD_NAMES[spec.method]}",
        description,
        f"{status}. {likelihood_name} {fit.loglik:.3f}, {criterion_name} {fit.aic:.1f}, BIC {fit.bic:.1f}.",
    ]


def deduplicate_notices(results: Results) -> dict[str, pd.DataFrame | Renderable]:
    """Return `results` with each notice of an `Estimate` only at its first occurrence."""
    emitted_notices: set[str] = set()
    deduplicated = dict(results)
    for name, result in results.items():
        if isinstance(result, Estimate):
            notices = tuple(notice for notice in result.notices if notice not in emitted_notices)
            deduplicated[name] = dataclasses.replace(result, notices=notices)
            emitted_notices.update(notices)
    return deduplicated


def _build_table_section(title: str, table: pd.DataFrame) -> Section:
    if len(table) <= _MAX_ROWS:
        return Section(title=title, table=table, show_index=table.index.name is not None)
    remainder = f"... and {len(table) - _TRUNCATED_ROWS:,} more rows, which --csv and --json give."
    return Section(title=title, table=table.head(_TRUNCATED_ROWS), paragraphs=[remainder], show_index=False)


def build_sections(fit: FitStatistics, results: Results, notices: Sequence[str]) -> list[Section]:
    """Return the heading, a section for each of `results`, and `notices`."""
    sections = [Section(paragraphs=format_heading(fit))]
    for name, result in deduplicate_notices(results).items():
        if isinstance(result, Renderable):
            sections.extend(result.build_sections())
        else:
            sections.append(_build_table_section(_TABLE_TITLES[name], result))
    return [*sections, Section(notices=notices)]


def format_text(fit: FitStatistics, results: Results, notices: Sequence[str]) -> str:
    """Return `build_sections` as text for 80 columns."""
    return render_text(build_sections(fit, results, notices))


def build_json_document(fit: FitStatistics, results: Results) -> dict[str, Any]:
    """Return the fit's attributes and `results` in JSON's types."""
    document = {name: getattr(fit, name) for name in _JSON_FIELDS.split()}
    document["transitions"] = [format_transition(pair) for pair in fit.bound.space.transitions]
    if fit.bound.priors.smooth_masks:
        document["smooth_terms"] = fit.smooth_terms
    for name, result in results.items():
        if isinstance(result, pd.DataFrame) and result.index.name is None:
            document[name] = result.to_dict("records")
        else:
            document[name] = result
    return to_json_value(document)
