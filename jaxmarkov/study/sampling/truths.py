"""The models that a study simulates from, in one form: a chain, or log intensities linear in a design."""

import contextlib
import dataclasses
import functools
import itertools
import os
import zipfile
from collections.abc import Mapping, Sized
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from jaxmarkov.data import Histories, read_matrix
from jaxmarkov.data.limits import MAX_STATES, check_limit
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.models.chain import Chain
from jaxmarkov.models.matrices import parse_square_matrix
from jaxmarkov.models.process import Process
from jaxmarkov.validation import (
    PathLike,
    format_transition,
    get_state_index,
    normalize_parameter_name,
    parse_float,
    parse_list,
    parse_positive,
    parse_transition,
)

if TYPE_CHECKING:  # these import JAX
    from jaxmarkov.continuous.prediction.predictions import Predictions
    from jaxmarkov.continuous.result import Fit
    from jaxmarkov.study.sampling.kernels import RandomStream, Visits
    from jaxmarkov.study.sampling.population import FittedPopulation

# Up to this many patterns of covariates get fixed proportions of the subjects, as the arms of a trial do.
MAX_POOLED_PATTERNS = 16
# With phases, stayers or `hazards`, the coefficients of the intensities determine only these estimands.
LATENT_MODEL_ESTIMANDS = ("hazard_ratios", "log_hazard_ratios")
# With a frailty they also determine the rates at a frailty of 0.
FRAILTY_MODEL_ESTIMANDS = (*LATENT_MODEL_ESTIMANDS, "rates", "log_rates")
_MAX_PATTERNS = 1_000_000
_MAX_GENERATOR_ENTRIES = 50_000_000  # over all patterns


class Simulator(Protocol):
    """A user's data-generating code, compiled for one cell."""

    @property
    def max_gap_count(self) -> int | None:
        """The most intervals between consecutive records; None if gaps are not multiples of one."""

    @property
    def has_record_covariates(self) -> bool:
        """Whether `Visits` hold each record's covariates, and not a pattern."""

    @property
    def has_varying_covariates(self) -> bool:
        """Whether a subject's covariates change."""

    @property
    def description(self) -> list[object]:
        """What determines the data, beside the fields of the `Truth`."""

    def draw_visits(self, source: RandomStream) -> Visits:
        """Return the replicates in `source`."""

    def describe_visits(self, source: RandomStream) -> Visits:
        """Return the shapes of `draw_visits` for a batch that is no larger than the pilot's."""


@dataclasses.dataclass(frozen=True, eq=False)
class Truth:
    """A model with known parameters."""

    name: str
    states: tuple[str, ...]
    matrix: np.ndarray | None  # of a chain; None in continuous time
    pairs: np.ndarray  # [transition, 2]: the origin and destination of each transition
    coefficients: np.ndarray  # [column, transition]: log intensities, then log hazard ratios
    covariates: tuple[str, ...] = ()  # the names of the columns after the first
    # [column, pattern]: the subjects' covariates at entry, under a first row of ones
    design: np.ndarray = dataclasses.field(default_factory=lambda: np.ones((1, 1)))
    # [pattern]; None where each subject's pattern is drawn at random
    fixed_proportions: np.ndarray | None = dataclasses.field(default_factory=lambda: np.ones(1))
    is_fitted: bool = False
    misclassification: np.ndarray | None = None  # [true state, recorded state], of a hidden model
    notices: tuple[str, ...] = ()
    population: FittedPopulation | None = None  # of a fit
    weights: np.ndarray | None = None  # [pattern]: the probabilities of random patterns; None if equal
    true_values: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # stated, by estimand
    # The built-in estimands that `coefficients` determine; None if they determine every estimand.
    defined_estimands: frozenset[str] | None = None
    simulator: Simulator | None = None  # of a custom truth, whose `coefficients` are only crude rates

    @property
    def proportions(self) -> np.ndarray:
        """The expected proportion of the subjects that have each pattern."""
        proportions = self.weights if self.fixed_proportions is None else self.fixed_proportions
        pattern_count = self.design.shape[1]
        return np.full(pattern_count, 1 / pattern_count) if proportions is None else proportions

    def defines(self, estimand: str) -> bool:
        """Return whether `coefficients` determine the true value of a built-in `estimand`."""
        if self.population is not None:
            bound = self.population.bound
            if self.population.has_latent_states or bound.hazards is not None:
                return estimand in LATENT_MODEL_ESTIMANDS
            if bound.frailty is not None:
                return estimand in FRAILTY_MODEL_ESTIMANDS
        return self.defined_estimands is None or estimand in self.defined_estimands

    @property
    def is_time_varying(self) -> bool:
        """Whether rates change with time, through breaks or advancing covariates."""
        if self.simulator is not None:
            return self.simulator.has_varying_covariates
        return self.population is not None and self.population.is_time_varying

    @property
    def has_observation_model(self) -> bool:
        """Whether `Visits` hold true states, so that only a replicate's table holds what is observed."""
        return self.population is not None and self.population.has_observation_model

    @functools.cached_property
    def model_keywords(self) -> dict[str, object]:
        """The keywords of `fit` for this model on simulated tables; empty if `covariates` describes it."""
        population = self.population
        if population is None:
            return {}
        is_plain = not (self.is_time_varying or self.has_observation_model)
        if is_plain and set(self.covariates) == set(population.bound.covariate_values):
            return {}
        return population.build_model_keywords("time")

    def build_predictions(self, initial: np.ndarray) -> Predictions:
        """Return the predictions of a continuous-time truth, for a study's subjects and `initial` [state]."""
        from jaxmarkov.continuous.model.binding import bind_model
        from jaxmarkov.continuous.model.spec_parsing import parse_model_spec
        from jaxmarkov.study.sampling.population import build_exact_predictions

        weights = np.outer(self.proportions, initial)
        pattern, state = np.nonzero(weights)
        weight = weights[pattern, state]
        if self.population is not None:
            return self.population.build_predictions(pattern, state, weight)
        # One subject with one interval for each pattern and first state.
        subject = np.repeat(np.arange(len(pattern)), 2)
        columns = dict(zip(self.covariates, self.design[1:, pattern[subject]], strict=True))
        suffix = "_" * max(map(len, self.covariates), default=0)  # avoids the covariates' names
        histories = Histories(
            subject=subject,
            time=np.tile([0.0, 1.0], len(pattern)),
            state=state[subject],
            kind=np.zeros(len(subject), int),
            first=np.tile([True, False], len(pattern)),
            row=np.arange(len(subject)),
            columns=columns | {f"weight{suffix}": weight[subject]},
            subjects=np.arange(len(pattern)),
            states=self.states,
        )
        keywords = {
            "time": f"time{suffix}" if "time" in columns else "time",
            "states": self.states,
            "transitions": [(self.states[origin], self.states[target]) for origin, target in self.pairs],
            "covariates": [name if name.isidentifier() else f"`{name}`" for name in self.covariates],
            "weights": f"weight{suffix}",
            "advance": False,
        }
        return build_exact_predictions(
            bind_model(parse_model_spec(keywords), histories), self.coefficients.ravel()
        )

    @property
    def is_continuous(self) -> bool:
        """Whether time is continuous."""
        return self.matrix is None

    @functools.cached_property
    def absorbing(self) -> np.ndarray:
        """Whether each state cannot be left."""
        return ~np.isin(np.arange(len(self.states)), self.pairs[:, 0])

    @functools.cached_property
    def transitions(self) -> list[str]:
        """The names of the transitions."""
        return [format_transition((self.states[a], self.states[b])) for a, b in self.pairs]

    @property
    def effects(self) -> np.ndarray:
        """Whether the model has each effect, as [covariate, transition]. A fit lacks those held at zero."""
        return np.asarray((self.coefficients[1:] != 0) | (not self.is_fitted))

    def compute_generators(self) -> np.ndarray:
        """Return the intensity matrices at entry as [from-state, to-state, pattern]."""
        state_count = len(self.states)
        rates = np.zeros((state_count, state_count, self.design.shape[1]))
        rates[*self.pairs.T] = np.exp(self.coefficients.T @ self.design)
        return rates - np.eye(state_count)[..., None] * rates.sum(axis=1, keepdims=True)

    def get_transition_index(self, transition: object) -> int:
        """Return the index in `pairs` of a transition that is written "from->to"."""
        if normalize_parameter_name(transition) not in self.transitions:
            raise build_unknown_name_error("transition", transition, self.transitions)
        return self.transitions.index(normalize_parameter_name(transition))

    def parse_pair(self, transition: object) -> tuple[int, int]:
        """Return the state indices of a transition that is written "from->to"."""
        origin, destination = parse_transition(transition, "transitions")
        return get_state_index(origin, self.states), get_state_index(destination, self.states)


@dataclasses.dataclass(frozen=True)
class Cohort:
    """A process whose rates depend on covariates, as a trial's planner would state it.

    Attributes:
        process: The `Process`, or its intensity matrix, with every covariate at zero.
        hazard_ratios: For each covariate, its hazard ratio by transition, as in
            `{"treated": {"1->2": 0.6}}`. One number serves all transitions; those left out have 1.
        covariates: The values that subjects have: a DataFrame with a row for each kind of subject,
            or a list for each covariate, to be crossed. By default each is 0 or 1.
    """

    process: object
    hazard_ratios: Mapping[str, float | Mapping[str, float]]
    covariates: object = None


def _build_known_truth(name: str, model: Chain | Process) -> Truth:
    values = np.asarray(model.values)
    notices = tuple(f"{name}: " * (name != "truth") + notice for notice in model.notices)
    pairs = np.argwhere((values > 0) & ~np.eye(len(values), dtype=bool))
    if not len(pairs):
        raise InputError(f"No subject of {name!r} can change state, so there is nothing to estimate.")
    matrix = values if isinstance(model, Chain) else None
    return Truth(
        name=name,
        states=tuple(model.states),
        matrix=matrix,
        pairs=pairs,
        coefficients=np.log(values[*pairs.T])[None],
        notices=notices,
    )


def _parse_covariate_values(raw_value: Any, names: list[str]) -> np.ndarray:
    """Return the covariates' values as [covariate, pattern]."""
    raw_value = {} if raw_value is None else raw_value
    if not hasattr(raw_value, "keys"):
        raise InputError('`covariates` must be a DataFrame, or list values by name: {"treated": [0, 1]}.')
    is_crossed = isinstance(raw_value, Mapping)
    for name in raw_value if is_crossed else names:
        if name not in (names if is_crossed else raw_value):
            raise build_unknown_name_error("covariate", name, names if is_crossed else raw_value)
    for name in names:
        if isinstance(raw_value.get(name), Sized):
            check_limit(len(raw_value[name]), _MAX_PATTERNS, f"values of {name!r}", "Give a sample of them.")
    columns = [
        [parse_float(x, f"A value of {name!r}") for x in parse_list(raw_value.get(name, [0, 1]))]
        for name in names
    ]
    if not all(columns) or (
        is_crossed and np.prod([float(len(column)) for column in columns]) > _MAX_PATTERNS
    ):
        raise InputError("`covariates` must give from 1 to 1,000,000 kinds of subject.")
    return np.array(list(itertools.product(*columns))).T if is_crossed else np.array(columns)


def _build_cohort_truth(name: str, cohort: Cohort) -> Truth:
    truth = parse_truth(name, cohort.process)
    if not truth.is_continuous or truth.covariates:
        raise InputError(f"Hazard ratios need the intensity matrix of a process, which {name!r} lacks.")
    if not isinstance(cohort.hazard_ratios, Mapping):
        raise InputError('`hazard_ratios` must name its covariates, as in {"treated": {"1->2": 0.6}}.')
    names = list(cohort.hazard_ratios)
    effects = np.zeros((len(names), len(truth.pairs)))
    for row, raw_value in zip(effects, cohort.hazard_ratios.values(), strict=True):
        ratios = raw_value if isinstance(raw_value, Mapping) else dict.fromkeys(truth.transitions, raw_value)
        for transition, ratio in ratios.items():
            index = truth.get_transition_index(transition)
            if parse_float(ratio, "A hazard ratio") <= 0:
                raise InputError(f"A hazard ratio must be positive, not {ratio!r}. 1 means no effect.")
            row[index] = np.log(float(ratio))
    values = _parse_covariate_values(cohort.covariates, names) if names else np.ones((0, 1))
    coefficients = np.vstack([truth.coefficients, effects])
    truth = dataclasses.replace(truth, coefficients=coefficients, covariates=tuple(map(str, names)))
    design = np.vstack([np.ones(values.shape[1]), values])
    indices_by_pattern, proportions = _pool_patterns(design, np.ones(design.shape[1]))
    return dataclasses.replace(truth, design=design[:, indices_by_pattern], fixed_proportions=proportions)


def _pool_patterns(values: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a subject for each pattern of `values` [variable, subject], and their weighted proportions.

    Above `MAX_POOLED_PATTERNS` distinct patterns, each subject is a pattern and there are no proportions.
    """
    _, indices, pattern = np.unique(values, axis=1, return_index=True, return_inverse=True)
    totals = np.bincount(pattern.ravel(), weights)
    if np.count_nonzero(totals) > MAX_POOLED_PATTERNS:
        return np.flatnonzero(weights), None
    return indices[totals > 0], totals[totals > 0] / totals.sum()


def allocate_subjects(truth: Truth, allocation: object) -> Truth:
    """Return `truth` with a covariate's values in the ratio `allocation`, from its lowest value up.

    A list of ratios is for the first covariate, and a mapping names the covariate.
    """
    if not truth.covariates:
        raise InputError(f"`allocation` needs a covariate, and {truth.name!r} has none. Use a `Cohort`.")
    by_covariate = allocation if isinstance(allocation, Mapping) else {truth.covariates[0]: allocation}
    proportions = truth.proportions
    for covariate, raw_ratios in by_covariate.items():
        if covariate not in truth.covariates:
            raise build_unknown_name_error("covariate in `allocation`:", covariate, truth.covariates)
        values, group = np.unique(truth.design[1 + truth.covariates.index(covariate)], return_inverse=True)
        ratios = np.array([parse_positive(ratio, "allocation") for ratio in parse_list(raw_ratios)])
        if len(ratios) != len(values):
            raise InputError(
                f"`allocation` needs a ratio for each of the {len(values):,} values of {covariate!r}, "
                f"from the lowest up, as in [1, 2]. It has {len(ratios)}."
            )
        proportions = proportions * (ratios / ratios.sum() / np.bincount(group, proportions))[group]
    if truth.fixed_proportions is None:
        return dataclasses.replace(truth, weights=proportions)
    return dataclasses.replace(truth, fixed_proportions=proportions)


def _build_fitted_truth(name: str, fit: Fit) -> Truth:
    """Give simulated subjects the covariates that the fitted ones had at their first visit, by weight."""
    from jaxmarkov.continuous.prediction.row_sampling import check_samplers
    from jaxmarkov.study.sampling.population import FittedPopulation, find_entry_rows

    bound = fit.bound
    check_samplers(bound)
    population = FittedPopulation(
        bound=bound, coefficients=fit.solution.coefficients, rows=find_entry_rows(bound)
    )
    design = fit.design("population").T
    weights = bound.records.weight[population.rows]
    indices, proportions = _pool_patterns(np.vstack([design, population.get_entry_values()]), weights)
    is_weighted = proportions is None and np.ptp(weights[indices]) > 0
    truth = Truth(
        name=name,
        states=tuple(fit.states),
        matrix=None,
        pairs=np.array([[fit.states.index(state) for state in pair] for pair in fit.transitions]),
        coefficients=fit.coefficients.to_numpy(float)[:, : len(fit.transitions)],  # of each first phase
        covariates=tuple(bound.columns[1:]),
        design=design[:, indices],
        fixed_proportions=proportions,
        weights=weights[indices] / weights.sum() if is_weighted else None,
        is_fitted=True,
        misclassification=np.asarray(fit.misclassification(interval="delta").estimate)
        if bound.spec.misclassification and not population.has_observation_model
        else None,
        population=dataclasses.replace(population, rows=population.rows[indices]),
    )
    time_column = bound.spec.time
    if time_column in bound.covariate_values and time_column not in bound.rates_of_advance:
        raise InputError(
            f"{name!r} holds its time column {time_column!r} constant between rows, so its rates depend on "
            "the visits. Fit it without `advance=False`, or use `breaks`."
        )
    if bound.spec.frailty_column in bound.covariate_values:
        raise InputError(
            f"The `frailty` column of {name!r} is also a covariate, but a study forms new clusters. "
            "Fit with a copy of that column as the covariate."
        )
    reserved = population.column_names & {"subject", "time", "state", "observation"}
    if truth.model_keywords and reserved:
        raise InputError(
            f"The variable {min(reserved)!r} of {name!r} has the name of a column of simulated tables. "
            "Rename it and fit again."
        )
    return truth


def read_model(path: PathLike, **read_options: Any) -> Any:
    """Return the fit or the matrix that a file holds."""
    with contextlib.suppress(OSError, zipfile.BadZipFile):
        if os.path.isfile(path) and zipfile.Path(path, "fit.json").exists():
            from jaxmarkov.continuous.api import load

            return load(path)
    return read_matrix(path, **read_options)


def _parse_known_model(name: str, model: object) -> Chain | Process:
    """Return the chain or process for a result that holds one, or for a bare matrix."""
    if isinstance(model, Chain | Process):
        return model
    if hasattr(model, "intensity"):
        return Process(model.intensity)
    if hasattr(model, "matrix"):
        return Chain(model.matrix)
    if not hasattr(model, "__len__") or isinstance(model, Mapping):
        raise InputError(
            f"The truth {name!r} must be a Chain, a Process, a Cohort, a CustomTruth or a fit, "
            f"not {model!r:.60}."
        )
    return Process(model) if (np.diag(parse_square_matrix(model).values) < 0).any() else Chain(model)


def parse_truth(name: str, model: object) -> Truth:
    """Return the truth for a `Chain`, a `Process`, a `Cohort`, a fit, a bare matrix, or a file of either."""
    model = read_model(model) if isinstance(model, str | os.PathLike) else model
    if isinstance(model, Cohort):
        truth = _build_cohort_truth(name, model)
    elif hasattr(model, "coefficients"):
        truth = _build_fitted_truth(name, cast("Fit", model))
    else:
        truth = _build_known_truth(name, _parse_known_model(name, model))
    check_limit(len(truth.states), MAX_STATES, f"states in {name!r}", "Merge some states.")
    check_limit(
        truth.design.shape[1] * len(truth.states) ** 2,
        _MAX_GENERATOR_ENTRIES,
        f"rates in {name!r} (patterns of covariates x states x states)",
        "Give fewer values in `covariates`.",
    )
    if truth.is_continuous and (truth.coefficients.T @ truth.design).max() > 100:
        raise InputError(
            f"Some rates of {name!r} exceed 1e43. Give hazard ratios per unit of each covariate."
        )
    return truth


def name_truths(raw_value: object) -> dict[str, object]:
    """Return the models by name, from one model, a list of them, or a mapping from their names."""
    if isinstance(raw_value, list | tuple) and not any(
        isinstance(row, list | tuple | np.ndarray) for row in raw_value
    ):
        raw_value = {f"truth {index}": model for index, model in enumerate(raw_value, 1)}
    named = raw_value if isinstance(raw_value, Mapping) else {"truth": raw_value}
    if not named:
        raise InputError("`truth` is empty. Give a Chain, a Process, a Cohort or a fit.")
    return {str(name): model for name, model in named.items()}
