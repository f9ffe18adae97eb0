"""An estimator's analysis model: its transitions and effects, and the keywords of `fit` that state it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmarkov.continuous import api
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.study.design import Cell
from jaxmarkov.study.sampling.truths import Truth
from jaxmarkov.study.specs import Estimator
from jaxmarkov.validation import format_transition, parse_list

# The columns of a replicate's table. `states` fixes the order of every result.
_RESERVED_KEYWORDS = ("subject", "time", "state", "states")
# A replicate's table has outcomes only if the truth has.
_OUTCOME_KEYWORDS = ("emissions", "emission_covariates")


class AnalysisModel(NamedTuple):
    """The part of the truth's model that an estimator's `transitions` and `covariates` select."""

    pairs: np.ndarray  # [transition, 2]
    effects: np.ndarray  # [the truth's covariate, transition]: whether the model has that effect

    @property
    def columns(self) -> np.ndarray:
        """The indices of the truth's design columns that the model uses, the intercept included."""
        return np.flatnonzero(np.append(True, self.effects.any(axis=1)))

    @property
    def is_free(self) -> np.ndarray:
        """Whether the model has each coefficient [the truth's column, transition]."""
        return np.vstack([np.ones(len(self.pairs), bool), self.effects])

    def find_fitted_coefficients(self, truth: Truth) -> np.ndarray:
        """Return whether the model has each of the truth's coefficients [column, transition]."""
        is_fitted = np.zeros((len(self.effects) + 1, *(len(truth.states),) * 2), bool)
        is_fitted[:, *self.pairs.T] = self.is_free
        return is_fitted[:, *truth.pairs.T]


def build_analysis_model(name: str, estimator: Estimator, truth: Truth) -> AnalysisModel:
    """Return the transitions and effects of `estimator`. By default they are the truth's."""
    pairs = truth.pairs
    transitions = (estimator.model or {}).get("transitions", estimator.transitions)
    if transitions is not None:
        pairs = np.array(list(dict.fromkeys(map(truth.parse_pair, parse_list(transitions)))))
        if not len(pairs):
            raise InputError(f"The estimator {name!r} has no `transitions`. List some, or omit the option.")
        if truth.absorbing[pairs[:, 0]].any():
            raise InputError(
                f"The estimator {name!r} has `transitions` out of an absorbing state. Remove those."
            )
    effects = np.zeros((len(truth.covariates), *(len(truth.states),) * 2), bool)
    covariates = estimator.covariates
    if covariates is None:
        effects[:] = True
        effects[:, *truth.pairs.T] = truth.effects
    for transition, names in (covariates if isinstance(covariates, Mapping) else {None: covariates}).items():
        for covariate in parse_list(names or None):
            if covariate not in truth.covariates:
                raise build_unknown_name_error("covariate", covariate, truth.covariates)
            entry = () if transition is None else truth.parse_pair(transition)
            effects[truth.covariates.index(covariate), *entry] = True
    return AnalysisModel(pairs=pairs, effects=effects[:, *pairs.T])


def list_covariate_columns(cell: Cell) -> list[str]:
    """Return the names of the truth's covariates in a replicate's table."""
    taken = ["subject", "time", "state", *["observation"] * (cell.observation != "panel")]
    return [f"{name}_" if name in taken else name for name in cell.truth.covariates]


def _format_formula(columns: list[str], is_included: np.ndarray) -> str:
    names = (columns[index] for index in np.flatnonzero(is_included))
    return " + ".join(name if name.isidentifier() else f"`{name}`" for name in names)


def _list_initial_keywords(cell: Cell) -> dict[str, object]:
    """Return `initial` for a hidden Markov model, if all subjects start in one state."""
    initial_states = np.flatnonzero(cell.initial)
    return {"initial": {cell.truth.states[initial_states[0]]: 1.0}} if len(initial_states) == 1 else {}


def list_hidden_keywords(cell: Cell) -> dict[str, object]:
    """Return the keywords of `fit` that model the cell's misclassification and outcomes, if it has any."""
    truth = cell.truth
    if truth.population is not None and truth.has_observation_model:
        return truth.population.observation_keywords | _list_initial_keywords(cell)
    if cell.misclassification is None:
        return {}
    pairs = [(truth.states[a], truth.states[b]) for a, b in np.argwhere(cell.misclassification > 0) if a != b]
    return {"misclassification": pairs} | (_list_initial_keywords(cell) if pairs else {})


def build_fit_keywords(
    estimator: Estimator, model: AnalysisModel, cell: Cell, method_keywords: Mapping[str, object]
) -> dict[str, Any]:
    """Return the keywords with which `fit` analyses a replicate's table."""
    truth = cell.truth
    overrides = dict(estimator.model or {})
    allowed = [name for name in api.fit.__kwdefaults__ or () if name not in _RESERVED_KEYWORDS]
    for name in overrides:
        if name in _OUTCOME_KEYWORDS and "emissions" not in truth.model_keywords:
            raise InputError(
                f"`model` has `{name}`, but {truth.name!r} has no outcomes. Use a fit with `emissions` as "
                'the truth, or call `fit` in a function of the table: Estimator(function, takes="table").'
            )
        if name not in allowed:
            raise build_unknown_name_error("keyword in `model`:", name, allowed)
    overrides.pop("transitions", None)
    transitions = [(truth.states[origin], truth.states[destination]) for origin, destination in model.pairs]
    columns = list_covariate_columns(cell)
    formulas = {
        format_transition(pair): _format_formula(columns, is_included)
        for pair, is_included in zip(transitions, model.effects.T, strict=True)
    }
    observation = "observation" if cell.observation == "entry" else cell.observation
    if cell.observation == "entry" and "exact_entry" in overrides:
        observation = "panel"
    keywords: dict[str, Any] = {
        "subject": "subject",
        "time": "time",
        "state": "state",
        "states": list(truth.states),
        "transitions": transitions,
        "covariates": {transition: formula for transition, formula in formulas.items() if formula},
        "observation": estimator.observation or observation,
        "optimizer": estimator.optimizer,
    }
    if estimator.covariates is None:
        # Only "hidden" models the misclassification, so that "mle" shows the effect of ignoring it.
        keywords |= {
            name: value
            for name, value in truth.model_keywords.items()
            if not name.startswith("misclassification")
        }
        if isinstance(keywords["covariates"], Mapping):
            keywords["covariates"] = {
                transition: formula
                for transition, formula in keywords["covariates"].items()
                if transition in formulas
            }
        if not overrides.get("hazards", True):
            keywords.pop("clock", None)
        if not overrides.get("frailty", True):
            keywords.pop("frailty_transitions", None)
    overrides |= {
        name: None for name in ("hazards", "frailty") if not overrides.get(name, True)
    }  # TOML has no None
    if "emissions" in truth.model_keywords:  # no state can be estimated without them
        keywords |= list_hidden_keywords(cell)
    return keywords | dict(method_keywords) | overrides
