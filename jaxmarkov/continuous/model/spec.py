"""The user's description of a model, in the normal form that `spec_parsing` gives it."""

import dataclasses
from typing import Any

from jaxmarkov.continuous.model.hidden_spec import Emissions
from jaxmarkov.data.histories import HIDDEN_LABEL
from jaxmarkov.validation import (
    Pair,
)

METHODS = ("mle", "partition", "approximate")
OPTIMIZERS = ("scoring", "lbfgs")
HAZARD_FAMILIES = ("weibull", "gompertz")
CLOCKS = ("forward", "reset")

type Breaks = dict[str, tuple[float | str, ...]]


@dataclasses.dataclass(frozen=True)
class ModelSpec:
    """The keywords of `fit`. Labels are text, and every value but a `Family` can be written as JSON."""

    subject: str
    time: str
    state: str
    transitions: tuple[Pair, ...] | None
    states: tuple[str, ...] | None
    observation: str
    exact_entry: tuple[str, ...]
    censored: dict[str, tuple[str, ...]]
    covariates: str | dict[str, str]
    equal: tuple[tuple[str, ...], ...]
    fixed: dict[str, float]
    breaks: dict[str, tuple[float | str, ...]]  # by column; dates as text
    # The breaks in time of single transitions. If there are any, `breaks` holds their union for that column.
    transition_breaks: dict[str, tuple[float | str, ...]]
    weights: str | None
    misclassification: tuple[Pair, ...]
    known: str | None
    initial: dict[str, float] | None  # None: estimated
    method: str
    optimizer: str
    start_values: str | dict[str, float] | None
    robust: bool
    cluster: str | None
    advance: tuple[str, ...] | bool  # True: the columns that change with time; a tuple adds baseline columns
    weight_type: str | None  # None: inferred from the weights and `robust`
    time_unit: str | None
    priors: dict[str, tuple[float, float]]  # by parameter: the mean and the standard deviation
    smoothing: dict[str, float]  # by smooth term; a fit adds the values that it selects
    emissions: Emissions
    emission_covariates: dict[str, str]  # by outcome column
    misclassification_covariates: str
    initial_covariates: str
    phases: dict[str, int]  # at least 2
    stayers: tuple[str, ...]
    hazards: str | dict[str, str]  # the family of all transitions, or by transition
    clock: str
    frailty: str | None  # "subject", or a column
    frailty_transitions: tuple[Pair, ...]  # empty: all

    def to_keywords(self) -> dict[str, Any]:
        """Return a copy of the fields, which `parse_model_spec` accepts."""
        emissions = {state: dict(families) for state, families in self.emissions.items()}
        keywords = dataclasses.asdict(dataclasses.replace(self, emissions={})) | {"emissions": emissions}
        if transition_breaks := keywords.pop("transition_breaks"):
            del keywords["breaks"][self.time]
            keywords["breaks"] |= transition_breaks
        return keywords

    @property
    def frailty_column(self) -> str | None:
        """The column whose clusters share a frailty. None if each subject has its own, or there is none."""
        return None if self.frailty == "subject" else self.frailty

    @property
    def outcomes(self) -> list[str]:
        """The columns that `emissions` models."""
        return list(next(iter(self.emissions.values()), ()))

    @property
    def state_sets(self) -> dict[str, tuple[str, ...]]:
        """The states that each censoring code stands for, and with `emissions` those of an empty cell."""
        return self.censored | {HIDDEN_LABEL: tuple(self.emissions)} if self.emissions else self.censored

    @property
    def row_formulas(self) -> list[str]:
        """The formulas that take their values from the row itself."""
        formulas = [*self.emission_covariates.values(), self.misclassification_covariates]
        return [formula for formula in (*formulas, self.initial_covariates) if formula]

    @property
    def formulas(self) -> list[str]:
        """The distinct formulas of the intensities."""
        formulas = [self.covariates] if isinstance(self.covariates, str) else self.covariates.values()
        return [formula for formula in dict.fromkeys(formulas) if formula]

    @property
    def named_states(self) -> list[str]:
        """The states that the model names, in order of first mention."""
        pairs = (*(self.transitions or ()), *self.misclassification)
        return list(dict.fromkeys([*(self.states or ()), *(state for pair in pairs for state in pair)]))
