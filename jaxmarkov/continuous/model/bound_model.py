"""A model bound to its data: everything that is known before a likelihood is computed."""

import dataclasses
import functools
from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.model import formulas
from jaxmarkov.continuous.model.expressions import Columns
from jaxmarkov.continuous.model.frailty import Frailty
from jaxmarkov.continuous.model.hazards import ClockMoments, Hazards
from jaxmarkov.continuous.model.outcomes import OutcomeGroup
from jaxmarkov.continuous.model.parameter_index import ParameterIndex
from jaxmarkov.continuous.model.priors import Priors, build_priors
from jaxmarkov.continuous.model.row_covariates import RowCovariates, find_dependent_rows
from jaxmarkov.continuous.model.segments import Covariates, Records, Segments, TimeScale, split_at_breaks
from jaxmarkov.continuous.model.spec import ModelSpec
from jaxmarkov.continuous.model.state_space import StateSpace
from jaxmarkov.continuous.model.transform import ParameterTransform
from jaxmarkov.data import Histories
from jaxmarkov.data.histories import EXACT

MAX_REFINEMENT = 8


class Conventions(NamedTuple):
    """Rules of the likelihood that a fit saved in format version 1 does not follow."""

    centre_splines: bool = True  # see `expressions.build_context`
    condition_on_known_first_row: bool = True


@dataclasses.dataclass(frozen=True)
class BoundModel:
    """A model and the rows to fit it to."""

    spec: ModelSpec
    histories: Histories  # row for row the source of `records`, unless those are simulated
    space: StateSpace
    terms: formulas.Terms
    time_scales: tuple[TimeScale, ...]
    parameter_index: ParameterIndex
    transform: ParameterTransform
    records: Records
    segments: Segments
    whitened_design: np.ndarray  # the design of `segments`, whitened
    covariates: Covariates
    conventions: Conventions
    outcome_groups: tuple[OutcomeGroup, ...]
    row_covariates: dict[str, RowCovariates]  # by predictor
    is_from_counts: bool = False  # the rows come from a table of counts, which are their weights
    hazards: Hazards | None = None
    clock_moments: ClockMoments | None = None  # with `hazards`
    frailty: Frailty | None = None

    @property
    def covariate_values(self) -> Columns:
        """Each formula variable at each row of `histories`, with no missing value."""
        return self.covariates.values

    @property
    def rates_of_advance(self) -> dict[str, float]:
        """The increase per unit of time of each covariate that advances with time."""
        return self.covariates.rates

    @functools.cached_property
    def has_known_states(self) -> np.ndarray:
        """Mask of the rows that end an interval whose latent states are known at both ends."""
        is_known = (self.space.find_latent_states(self.records.code) >= 0) & (not self.space.is_hidden)
        return is_known & np.roll(is_known, 1) & ~self.records.first

    @functools.cached_property
    def is_closed_form(self) -> np.ndarray:
        """Mask of the rows of `has_known_states` that are exact, unless their hazards need integration."""
        needs_integration = self.hazards is not None and bool(self.rates_of_advance)
        return self.has_known_states & (self.records.kind == EXACT) & (not needs_integration)

    @property
    def has_integration_steps(self) -> bool:
        """Whether the likelihood integrates over time numerically, so that `refine` changes it."""
        if self.hazards is None:
            return bool(self.rates_of_advance)
        return not (self.is_closed_form | self.records.first).all()

    @property
    def is_approximate(self) -> bool:
        """Whether the likelihood depends on integration steps or quadrature nodes, which a fit selects."""
        return self.has_integration_steps or self.frailty is not None

    @property
    def weight_type(self) -> str:
        """Whether a weight counts identical subjects ("frequency") or is a "sampling" weight."""
        if self.spec.weights is None or self.is_from_counts:
            return "frequency"
        is_fractional = bool((self.records.weight % 1).any())
        return self.spec.weight_type or ("sampling" if is_fractional or self.spec.robust else "frequency")

    @functools.cached_property
    def priors(self) -> Priors:
        """The normal priors that `spec.priors` and the smooth terms give."""
        return build_priors(self.spec, self.parameter_index)

    @property
    def mean_interval(self) -> float:
        """The mean time between two consecutive rows."""
        return float(self.segments.time.sum() / self.segments.last.sum())

    @property
    def columns(self) -> list[str]:
        """The names of the design columns."""
        return [
            "Intercept",
            *self.terms.variables_by_column,
            *(period for time_scale in self.time_scales for period in time_scale.periods),
        ]

    def get_effects(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the matrix [..., design column, latent transition] in coefficients [..., coefficient]."""
        index = self.parameter_index
        return index.split_coefficients(index.fill_copies(coefficients))["intensity"]

    def get_shapes(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the `log_shape` or `slope` [..., latent transition] of `hazards`; 0 for a constant rate."""
        assert self.hazards is not None
        shapes = self.parameter_index.split_coefficients(coefficients)["hazard"]
        return shapes[..., 0, :] @ self.hazards.to_latent

    def get_frailty_log_sd(self, coefficients: np.ndarray) -> np.ndarray:
        """Return `log_sd frailty` [...] in coefficients [..., coefficient]."""
        return self.parameter_index.split_coefficients(coefficients)["frailty"][..., 0, 0]

    def compute_log_rates(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the log intensities [pattern, latent transition], without baseline hazards or frailty."""
        return self.segments.design.T @ self.get_effects(coefficients)

    def get_design(self, predictor: str) -> np.ndarray:
        """Return the design [column, pattern] of `predictor`: by default, the intercept alone."""
        if predictor in self.row_covariates:
            is_dependent = find_dependent_rows(self.outcome_groups, self.records, predictor)
            return self.row_covariates[predictor].build_design(self.records.take(is_dependent))
        return {"intensity": self.segments.design}.get(predictor, np.ones((1, 1)))

    def compute_row_outputs(self, predictor: str, coefficients: np.ndarray, records: Records) -> np.ndarray:
        """Return the outputs [row, output] of a `predictor` other than the intensities', at `records`."""
        values = self.parameter_index.split_coefficients(coefficients)[predictor]
        if predictor not in self.row_covariates:
            return np.repeat(values, len(records.time), axis=0)
        return self.row_covariates[predictor].build_design(records).T @ values

    def with_records(self, records: Records) -> BoundModel:
        """Return the same model, with the same θ, for other `records`."""
        segments = split_at_breaks(records, self.time_scales, self.covariates)
        return dataclasses.replace(
            self,
            records=records,
            segments=segments,
            whitened_design=self.transform.whiten_design(segments.design),
        )

    def refine(self, count: int = 1) -> BoundModel:
        """Return the same model, with the same θ, with its integration steps halved `count` times."""
        covariates = dataclasses.replace(self.covariates, refinement=self.covariates.refinement + count)
        return dataclasses.replace(self, covariates=covariates).with_records(self.records)

    def refine_quadrature(self, count: int = 1) -> BoundModel:
        """Return the same model, with the same θ, with the frailty's nodes doubled `count` times."""
        assert self.frailty is not None
        frailty = self.frailty._replace(refinement=self.frailty.refinement + count)
        return dataclasses.replace(self, frailty=frailty)


def get_weight_scale(bound: BoundModel) -> float:
    """Return the weight that stands for one subject: the mean of sampling weights, or else 1."""
    if bound.weight_type != "sampling":
        return 1.0
    records = bound.records
    return float(records.weight[records.first].mean())
