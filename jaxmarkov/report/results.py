"""The predictions that a fit's report shows, computed once for its sentences and its tables."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd

from jaxmarkov.report.arms import Arm, Grouping
from jaxmarkov.report.numbers import Interval, format_level, get_interval
from jaxmarkov.report.terminology import Terminology
from jaxmarkov.results.estimate import Estimate

if TYPE_CHECKING:
    from jaxmarkov.continuous.prediction.contrasts import JointEstimate
    from jaxmarkov.continuous.result import Fit

INTERVAL_KEYWORDS = ("interval", "level", "draws", "seed")


class Outcome(NamedTuple):
    """One quantity in each arm, and its difference from the reference arm in each of the others."""

    label: str
    values: list[Interval]
    differences: list[Interval]
    is_probability: bool


@dataclasses.dataclass(frozen=True)
class ReportResults:
    """A fit with the settings of its report. Each list of estimates has an item for each of `arms`."""

    fit: "Fit"
    terminology: Terminology
    plot_options: dict[str, Any]  # `labels` and `units`
    base: Arm  # the subjects that predictions describe, before a level of `grouping` is assigned
    grouping: Grouping | None
    arms: list[Arm]  # [base] without a `grouping`
    horizon: float
    sojourn: list[Estimate]
    probabilities: list[Estimate]
    ratios: pd.DataFrame

    @property
    def interval_options(self) -> dict[str, Any]:
        """The keywords that select the level and the kind of interval."""
        return {name: value for name, value in self.base.options.items() if name in INTERVAL_KEYWORDS}

    @property
    def level_text(self) -> str:
        """The confidence level, such as "95%"."""
        return format_level(self.probabilities[0].level)

    @property
    def interval_method(self) -> str:
        """The name of the interval method, such as "delta", "bootstrap" or "posterior"."""
        interval = self.base.options.get("interval", "auto")
        return interval if isinstance(interval, str) else interval.draw_method

    @property
    def interval_kind(self) -> str:
        """The adjective for the intervals: "credible" or "confidence"."""
        return "credible" if self.interval_method == "posterior" else "confidence"

    @property
    def transient_states(self) -> list[str]:
        """The states that some transition leaves."""
        return list(self.sojourn[0].estimate.index)

    @property
    def grouping_name(self) -> str:
        """The label of the covariate that defines the arms, or "" if there is one arm."""
        return "" if self.grouping is None else self.terminology.format_variable(self.grouping.covariate)

    @property
    def by(self) -> Mapping[str, Sequence[str]] | None:
        """`grouping` as the `by` of a plot."""
        return None if self.grouping is None else {self.grouping.covariate: self.grouping.levels}


def _build_outcomes(
    estimates: Sequence[JointEstimate], labels: Mapping[Hashable, str], is_probability: bool
) -> list[Outcome]:
    differences = [estimate - estimates[0] for estimate in estimates[1:]]
    return [
        Outcome(
            label=label,
            values=[get_interval(estimate, key) for estimate in estimates],
            differences=[get_interval(difference, key) for difference in differences],
            is_probability=is_probability,
        )
        for key, label in labels.items()
    ]


def compare_arms(results: ReportResults) -> list[Outcome]:
    """Return survival, occupancy and restricted mean times at the horizon, from the observed first states."""
    fit = results.fit
    terminology = results.terminology
    horizon = results.horizon
    span = terminology.format_duration(horizon)
    names = {state: f"“{terminology.format_state(state)}”" for state in fit.states}
    transient_states = results.transient_states
    outcomes = []
    if fit.absorbing_states:
        survival = [fit.survival(horizon, arm.at, **arm.options) for arm in results.arms]
        outcomes += _build_outcomes(survival, {None: f"Survival at {span}"}, is_probability=True)
    # A state that alone is transient, or alone is absorbing, would repeat survival.
    states = [
        state for group in (transient_states, fit.absorbing_states) if len(group) > 1 for state in group
    ]
    occupancy = [fit.occupancy(horizon, arm.at, **arm.options) for arm in results.arms]
    labels: dict[Hashable, str] = {state: f"In {names[state]} at {span}" for state in states}
    outcomes += _build_outcomes(occupancy, labels, is_probability=True)
    initial = fit.occupancy(0, results.base.at, **results.base.options).estimate.to_dict()
    times = [fit.length_of_stay(horizon, arm.at, initial=initial, **arm.options) for arm in results.arms]
    labels = {state: f"Mean time in {names[state]} within {span}" for state in transient_states}
    return outcomes + _build_outcomes(times, labels, is_probability=False)
