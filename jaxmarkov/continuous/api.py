"""The entry points for continuous-time models. JAX is imported only after the input passes its checks."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxmarkov.continuous import storage
from jaxmarkov.continuous.loading import bind_data
from jaxmarkov.continuous.model import binding
from jaxmarkov.continuous.model.families import Family
from jaxmarkov.continuous.model.spec_parsing import parse_model_spec
from jaxmarkov.data import Histories, format_label
from jaxmarkov.errors import InputError
from jaxmarkov.runtime.progress import show_progress
from jaxmarkov.validation import format_transition, parse_float

if TYPE_CHECKING:
    from jaxmarkov.continuous.likelihood_model import LikelihoodModel
    from jaxmarkov.continuous.result import Fit


def fit(
    data: object,
    *,
    subject: str | Sequence[str] | None = None,
    time: str | None = None,
    state: str | None = None,
    transitions: Any = None,
    states: Any = None,
    observation: str | None = None,
    exact_entry: Any = None,
    censored: Mapping[Any, Any] | None = None,
    covariates: Any = None,
    equal: Any = None,
    fixed: Mapping[str, float] | None = None,
    breaks: Any = None,
    weights: str | None = None,
    misclassification: Any = None,
    known: str | None = None,
    initial: Any = None,
    method: str = "mle",
    optimizer: str = "scoring",
    start_values: Any = None,
    robust: bool = False,
    cluster: str | None = None,
    advance: Any = None,
    weight_type: str | None = None,
    time_unit: str | None = None,
    priors: Mapping[str, Sequence[float]] | None = None,
    smoothing: Mapping[str, float] | None = None,
    emissions: Mapping[Any, Mapping[str, str | Family]] | None = None,
    emission_covariates: Any = None,
    misclassification_covariates: Any = None,
    initial_covariates: Any = None,
    phases: Mapping[Any, int] | None = None,
    stayers: Any = None,
    hazards: str | Mapping[Any, str] | None = None,
    clock: str = "forward",
    frailty: str | None = None,
    frailty_transitions: Any = None,
    **reading: Any,
) -> "Fit":
    """Fit a continuous-time Markov model to subjects seen at intervals.

    Args:
        data: A path, or a pandas, polars or Arrow table.
        subject, time, state: The names of those columns. Several columns may identify a subject.
        transitions: The transitions that can occur in one jump, such as ["1->2", "2->3"]. By default,
            the pairs of states seen between consecutive rows.
        states: The order of the states in results. By default, their declared or natural order.
        observation: "panel" (the state at each visit), "exact" (every change, when it happened),
            or a column that holds "panel", "exact" or "entry" for each row. By default "panel", but
            start/stop tables and tables in which no state repeats require it.
        exact_entry: Absorbing states, such as death, whose time of entry is known.
        censored: For each code that stands for several states, those states.
        covariates: One formula for all transitions, or a dict with one for each of some.
        equal: Groups of parameters that share a value, such as [["1->2:age", "2->3:age"]].
        fixed: Parameters held at a value, such as {"1->2:sex": 0}.
        breaks: Times at which all rates change, or breaks by column, such as {"age": [50, 65]}, or times
            by transition, such as {"1->2": [5]}.
        weights: A column with each subject's weight.
        misclassification: The possible errors, as "true->observed".
        known: A 0/1 column that marks the rows which show the true state.
        initial: The probabilities of the first true state, as a dict, or "estimate" (the default).
        method: "mle", or Ocaña-Riola's "partition" or "approximate".
        optimizer: "scoring", or "lbfgs", whose end point scoring then verifies.
        start_values: Starting values by parameter, or "ocana-riola". By default, crude rates.
        robust: Use the sandwich covariance, by subject.
        cluster: A column that groups subjects, for the sandwich covariance and the bootstrap.
        advance: Baseline columns, such as age at entry, that increase with time. A column whose
            changes equal those of the time column advances by default. False holds every covariate
            constant between rows, as msm does.
        weight_type: "frequency" (a weight counts identical subjects) or "sampling" (survey weights).
            By default "sampling" if a weight is not a whole number or `robust` is set.
        time_unit: The unit of a numeric time column, such as "days", for labels and `annual_discount`.
        emissions: For each hidden state, its outcome columns and their families, such as
            {"1": {"fev": "normal"}, "2": {"fev": "normal"}}. The state cell of a hidden row is empty.
        emission_covariates: A formula for the locations of all outcomes, or a dict by outcome.
        misclassification_covariates: A formula for the logits of `misclassification`.
        initial_covariates: A formula for the logits of the first true state.
        phases: The number of Coxian phases of each state whose sojourn is not exponential, such as {"2": 2}.
        stayers: The states in which a proportion of the subjects who start there remain for ever.
        hazards: "weibull" or "gompertz" for each transition whose rate depends on `clock`, such as
            {"1->2": "weibull"}, or one family for all transitions.
        clock: "forward" (the time column) or "reset" (the time since the state was entered, for exact data).
        frailty: "subject", or a column of clusters. Each adds one normal random effect to its log rates.
        frailty_transitions: The transitions that `frailty` acts on. By default, all.
        priors: Normal priors as [mean, sd] by parameter, such as {"1->2:sex": [0, 0.5]}. The estimate is
            then the posterior mode.
        smoothing: Smoothing parameters by smooth term, such as {"1->2:s(age)": 0.1}. By default they
            maximise the approximate marginal likelihood.
        reading: How to read the table: the fields of `data.ReadOptions`.

    >>> table = {"id": [1, 1, 2, 2], "years": [0, 3, 0, 1], "state": ["well", "dead", "well", "well"]}
    >>> model = fit(table, subject="id", time="years", state="state", exact_entry="dead")
    >>> round(float(model.intensity().estimate.loc["well", "dead"]), 6)
    0.25
    """
    keywords = dict(locals())
    del keywords["data"], keywords["reading"]
    return fit_bound_model(bind_data(data, keywords, reading))


def build_model(data: object, **keywords: object) -> "LikelihoodModel":
    """Return the log-likelihood of a model as a pure JAX function, without fitting it.

    It takes the arguments of `fit`. A model that needs numerical integration, for an advancing
    covariate, `hazards` on panel data or a frailty, is fitted once to choose its steps and nodes.

    >>> table = {"id": [1, 1], "time": [0, 2], "state": ["well", "well"]}
    >>> model = build_model(table, transitions="well->dead")
    >>> model.parameter_names, round(float(model.compute_loglik({"well->dead": 0.0})), 9)
    (('well->dead',), -2.0)
    """
    defaults = fit.__kwdefaults__ or {}
    reading = {name: value for name, value in keywords.items() if name not in defaults}
    bound = bind_data(data, {name: keywords.get(name, value) for name, value in defaults.items()}, reading)

    from jaxmarkov.continuous.estimation import multistart
    from jaxmarkov.continuous.likelihood_model import LikelihoodModel

    return LikelihoodModel(multistart.maximize_likelihood(bound)[0] if bound.is_approximate else bound)


def load(path: str | os.PathLike[str], *, families: Family | Sequence[Family] = ()) -> "Fit":
    """Read a fit that `Fit.save` wrote. It holds no code, so pass your own `Family` in `families`."""
    contents = storage.read_fit(path, [families] if isinstance(families, Family) else families)

    from jaxmarkov.continuous.estimation.identifiability import Solution
    from jaxmarkov.continuous.result import Fit

    return Fit(bound=contents.bound, solution=Solution(**contents.solution), notices=contents.notices)


def fit_counts(counts: Any, interval: float, transitions: Any = None, states: Any = None) -> "Fit":
    """Fit to a square table of counts, by the state at the start (rows) and end of one interval."""
    table = np.asarray(counts, float)
    if states is None:
        states = counts.index if isinstance(counts, pd.DataFrame) else range(1, len(table) + 1)
    labels = tuple(map(format_label, states))
    if table.shape != (len(labels),) * 2 or not (np.isfinite(table) & (table >= 0)).all():
        raise InputError(
            "Counts must be a square table of numbers that are not negative, a row for each state."
        )
    if parse_float(interval, "`interval`") <= 0:
        raise InputError(f"`interval` must be positive, not {interval!r}.")
    cells = np.argwhere(table > 0)
    histories = Histories(
        subject=np.repeat(np.arange(len(cells)), 2),
        time=np.tile([0.0, float(interval)], len(cells)),
        state=cells.ravel(),
        kind=np.zeros(cells.size, int),
        first=np.tile([True, False], len(cells)),
        row=np.repeat(cells[:, 0] + 1, 2),
        columns={"count": np.repeat(table[table > 0], 2)},
        subjects=np.array([format_transition((labels[a], labels[b])) for a, b in cells], object),
        states=labels,
    )
    spec = parse_model_spec({"transitions": transitions, "states": labels, "weights": "count"})
    return fit_bound_model(binding.bind_model(spec, histories, is_from_counts=True))


def fit_bound_model(bound: binding.BoundModel) -> "Fit":
    """Maximise the likelihood of `bound`. Every continuous-time fit ends here."""
    from jaxmarkov.continuous.estimation import identifiability, partition, smoothing
    from jaxmarkov.continuous.result import Fit

    with show_progress("fitting"):
        bound, objective, state = smoothing.maximize_with_smoothing(bound)
        solution = identifiability.compute_solution(bound, objective, state)
    notices = (
        *binding.list_assumptions(bound),
        *identifiability.build_warnings(bound, solution),
        *partition.build_warnings(bound, solution.coefficients),
    )
    return Fit(bound=bound, solution=solution, notices=notices)
