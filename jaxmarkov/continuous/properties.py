"""Public properties of a fitted model's structure, for code that presents a fit."""

from typing import Any

import numpy as np

from jaxmarkov.continuous.diagnostics import observed
from jaxmarkov.continuous.model import effects
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.subsets import find_entry_rows
from jaxmarkov.continuous.prediction import scenarios
from jaxmarkov.data.histories import KINDS
from jaxmarkov.errors import build_unknown_name_error
from jaxmarkov.validation import Labels, Pair, format_label, format_transition


class ModelProperties:
    """The structure of the model in `bound`."""

    bound: BoundModel

    @property
    def method(self) -> str:
        """The likelihood that was maximised: "mle", "partition" or "approximate"."""
        return self.bound.spec.method

    @property
    def is_hidden(self) -> bool:
        """Whether the true states are observed with error, or through outcomes."""
        return self.bound.space.is_hidden

    @property
    def absorbing_states(self) -> list[str]:
        """The states that no transition leaves."""
        space = self.bound.space
        return [space.states[index] for index in np.flatnonzero(space.absorbing)]

    @property
    def time_column(self) -> str:
        """The name of the time column."""
        return self.bound.spec.time

    @property
    def breaks(self) -> dict[str, np.ndarray]:
        """The values at which the intensities change, by column."""
        return {scale.column: np.array(scale.breaks) for scale in self.bound.time_scales}

    @property
    def transition_breaks(self) -> dict[str, np.ndarray]:
        """The times at which single intensities change, by transition. `breaks` holds their union."""
        return {
            transition: np.unique([self.bound.histories.to_time(point) for point in points])
            for transition, points in self.bound.spec.transition_breaks.items()
        }

    @property
    def periods(self) -> dict[str, list[effects.Period]]:
        """The periods between `breaks`, by column."""
        return {scale.column: effects.list_periods(scale) for scale in self.bound.time_scales}

    @property
    def formulas(self) -> dict[Pair, str]:
        """The covariate formula of each transition, or "" if it has none."""
        covariates = self.bound.spec.covariates
        return {
            pair: covariates if isinstance(covariates, str) else covariates.get(format_transition(pair), "")
            for pair in self.bound.space.transitions
        }

    @property
    def hazard_families(self) -> dict[Pair, str]:
        """The family, "weibull" or "gompertz", of each transition in `hazards`."""
        hazards = self.bound.hazards
        if hazards is None:
            return {}
        families = np.select([hazards.is_weibull, hazards.is_gompertz], ["weibull", "gompertz"], "").tolist()
        return {pair: name for pair, name in zip(self.bound.space.transitions, families, strict=True) if name}

    @property
    def phase_transitions(self) -> tuple[Pair, ...]:
        """The (from, to) labels of the rates in `intensity`: `transitions`, split by any `phases`."""
        return self.bound.space.latent.transitions

    @property
    def options(self) -> dict[str, Any]:
        """A copy of the model's keywords of `fit`, normalised."""
        return self.bound.spec.to_keywords()

    @property
    def observation_counts(self) -> dict[str, int]:
        """The number of intervals of each kind of observation that occurs: "panel", "exact" or "entry"."""
        records = self.bound.records
        counts = np.bincount(records.kind[~records.first], minlength=len(KINDS))
        return {kind: int(count) for kind, count in zip(KINDS, counts, strict=True) if count}

    @property
    def is_exactly_timed(self) -> bool:
        """Whether the rows give every transition and its time, as `aalen_johansen` needs."""
        return observed.is_exactly_timed(self.bound)

    @property
    def covariate_names(self) -> list[str]:
        """The variables of the formulas, and the columns that have breaks."""
        return list(dict.fromkeys([*self.bound.terms.data, *self.breaks]))

    @property
    def advancing_covariates(self) -> list[str]:
        """The variables of the formulas that increase with time between rows."""
        return list(self.bound.rates_of_advance)

    @property
    def default_start(self) -> float:
        """The time at which predictions start unless `start` is set."""
        return scenarios.get_default_start(self.bound)

    def compute_start_values(
        self, at: object = None, start: object = None, advance: Labels = None, average: bool = False
    ) -> dict[str, np.ndarray]:
        """Return a prediction's starting values [scenario] of the time scales and advancing covariates."""
        starts = scenarios.build_scenarios(self.bound, at, start, advance, average)
        advancing = {name: starts.values[name] for name in starts.advance} if starts.values else {}
        columns = [scale.column for scale in scenarios.list_time_scales(self.bound)]
        return advancing | dict(zip(columns, starts.time_scale_values, strict=True))

    def select_intensity_time(self, at: object = None, start: object = None) -> float:
        """Return the default `t` of `intensity`: 0, unless a Weibull clock starts at 0."""
        starts = scenarios.build_scenarios(self.bound, at, start, advance=None, average=False)
        return scenarios.select_intensity_time(self.bound, starts)

    def describe_effect(self, parameter: str) -> effects.Effect:
        """Return the transition and the comparison behind a row of `hazard_ratios`."""
        return effects.describe_effect(self.bound, parameter)

    def list_levels(self, covariate: str, *, at_entry: bool = True) -> list[str]:
        """Return the distinct values of `covariate` in the model's order: at entry, or in any interval."""
        terms = self.bound.terms
        if covariate not in terms.data:
            raise build_unknown_name_error("covariate of the model", covariate, terms.data)
        values = terms.data[covariate]
        if at_entry:
            values = self.bound.covariate_values[covariate][find_entry_rows(self.bound)]
        labels = dict.fromkeys(map(format_label, np.unique(values)))
        return [label for label in terms.levels.get(covariate, labels) if label in labels]

    def is_constant_within_subjects(self, covariate: str) -> bool:
        """Return whether each subject has one value of `covariate` in all its intervals."""
        records = self.bound.records
        starts = np.flatnonzero(~records.first) - 1
        values = self.bound.covariate_values[covariate][starts]
        is_same_subject = np.diff(records.subject[starts]) == 0
        has_changes = (values[1:] != values[:-1])[is_same_subject].any()
        return not has_changes and covariate not in self.bound.rates_of_advance
