"""The subjects of a fit as the population of a study: their covariates, and their rates over time."""

import dataclasses

import numpy as np
import pandas as pd

from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.estimation.rate_objectives import compute_typical_log_factors
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.row_covariates import RowCovariates
from jaxmarkov.continuous.model.segments import Records
from jaxmarkov.continuous.prediction import row_sampling
from jaxmarkov.continuous.prediction.predictions import Predictions
from jaxmarkov.continuous.prediction.simulation import (
    add_rate_factors,
    build_piecewise_rates,
    compute_entry_matrix,
)
from jaxmarkov.core.model.hazards import compute_cumulative_hazard
from jaxmarkov.core.sampling.hazards import ParametricRates
from jaxmarkov.core.sampling.latent import LatentSojourns
from jaxmarkov.core.sampling.sojourns import PiecewiseRates
from jaxmarkov.data.histories import HIDDEN_LABEL, PANEL


def find_entry_rows(bound: BoundModel) -> np.ndarray:
    """Return the row of `bound.records` that starts each subject's first interval."""
    records = bound.records
    rows = np.flatnonzero(records.first[:-1] & ~records.first[1:])
    return rows[np.diff(records.subject[rows], prepend=-1) != 0]


def build_exact_predictions(bound: BoundModel, coefficients: np.ndarray) -> Predictions:
    """Return the predictions at known `coefficients`, with standard errors of zero."""
    solution = Solution(
        coefficients=coefficients,
        covariance_factor=np.zeros((len(coefficients), 1)),
        null_directions=np.zeros((len(coefficients), 0)),
        boundary=(),
        unidentified=(),
        loglik=np.nan,
        status="ok",
        steps=0,
    )
    return Predictions(bound, solution)


@dataclasses.dataclass(frozen=True, eq=False)
class FittedPopulation:
    """A fitted model, and the fitted subject whose values at entry each covariate pattern takes."""

    bound: BoundModel
    coefficients: np.ndarray
    rows: np.ndarray  # [pattern]: a row of `bound.records` that starts an interval

    @property
    def is_time_varying(self) -> bool:
        """Whether a subject's rates change with time, as they also do with phases, stayers or a frailty."""
        bound = self.bound
        return bool(
            bound.time_scales or bound.rates_of_advance or self.has_latent_states or self.has_rate_factors
        )

    @property
    def has_rate_factors(self) -> bool:
        """Whether the model has `hazards` or a frailty."""
        return self.bound.hazards is not None or self.bound.frailty is not None

    @property
    def frailty_sd(self) -> float | None:
        """The standard deviation of the frailty, if there is one."""
        return (
            None
            if self.bound.frailty is None
            else float(np.exp(self.bound.get_frailty_log_sd(self.coefficients)))
        )

    def count_clusters(self, subject_count: int) -> int | None:
        """Return the number of clusters of the fit's mean size; None unless subjects share frailties."""
        frailty = self.bound.frailty
        if frailty is None or self.bound.spec.frailty_column is None:
            return None
        return max(round(subject_count * len(frailty.labels) / len(frailty.subject_clusters)), 2)

    @property
    def has_latent_states(self) -> bool:
        """Whether the model has phases or stayers."""
        return self.bound.space.latent.is_expanded

    @property
    def has_observation_model(self) -> bool:
        """Whether `sample_observations` turns the simulated true states into what a table records."""
        return bool(self.bound.outcome_groups) or "misclassification" in self.bound.row_covariates

    @property
    def has_other_parameters(self) -> bool:
        """Whether the data depend on coefficients that a `Truth` does not hold."""
        return self.has_latent_states or self.has_observation_model or self.has_rate_factors

    @property
    def _row_covariates(self) -> list[RowCovariates]:
        """The covariates of outcomes and misclassification. A study's `initial` replaces the fit's."""
        return [covariates for name, covariates in self.bound.row_covariates.items() if name != "initial"]

    @property
    def column_names(self) -> set[str]:
        """The columns of a simulated table that come from the model."""
        bound = self.bound
        row_variables = (name for covariates in self._row_covariates for name in covariates.values)
        names = {*bound.covariate_values, *bound.spec.breaks, *bound.spec.outcomes, *row_variables}
        names.update(filter(None, [bound.spec.frailty_column]))
        return names - {bound.spec.time}

    @property
    def observation_keywords(self) -> dict[str, object]:
        """The keywords of `fit` for the outcomes, and for misclassification with covariates."""
        if not self.has_observation_model:
            return {}
        keywords = self.bound.spec.to_keywords()
        names = "emissions", "emission_covariates", "misclassification", "misclassification_covariates"
        return {name: keywords[name] for name in names if keywords[name]}

    @property
    def entry_times(self) -> np.ndarray:
        """The time of each pattern's first visit: 0, unless the rates depend on the time column."""
        bound = self.bound
        row_variables = (name for covariates in self._row_covariates for name in covariates.values)
        uses_time = bound.spec.time in (*bound.spec.breaks, *bound.covariate_values, *row_variables)
        uses_time |= bound.hazards is not None and not bound.hazards.is_reset
        return bound.records.time[self.rows] * uses_time

    def get_entry_values(self) -> np.ndarray:
        """Return the values [variable, pattern] at entry that the design of the intensities omits."""
        bound = self.bound
        advancing = [bound.covariate_values[name][self.rows] for name in bound.rates_of_advance]
        entries = bound.records.take(self.rows)
        designs = [covariates.build_design(entries) for covariates in self._row_covariates]
        return np.vstack([entries.time_scale_values, *advancing, *designs, self.entry_times])

    def build_model_keywords(self, time_column: str) -> dict[str, object]:
        """Return the keywords of `fit` for this model, on a table with times in `time_column`."""
        spec = self.bound.spec
        breaks = {
            time_column if scale.column == spec.time else scale.column: scale.breaks.tolist()
            for scale in self.bound.time_scales
        }
        if spec.transition_breaks:
            del breaks[time_column]
            for transition, points in spec.transition_breaks.items():
                breaks[transition] = list(map(self.bound.histories.to_time, points))
        keywords = {
            "covariates": spec.covariates,
            "breaks": breaks,
            "misclassification": list(spec.misclassification),
            "phases": spec.phases,
            "stayers": list(spec.stayers),
            "hazards": spec.hazards,
            "clock": spec.clock if spec.clock == "reset" else None,
            "frailty": spec.frailty,
            "frailty_transitions": list(spec.frailty_transitions),
        }
        # Naming the columns makes them advance even in a replicate too small for detection.
        advance = list(self.bound.rates_of_advance) or False
        keywords = {name: value for name, value in keywords.items() if value}
        return keywords | self.observation_keywords | {"advance": advance}

    def build_columns(
        self, pattern: np.ndarray, elapsed: np.ndarray
    ) -> dict[str, np.ndarray | pd.Categorical]:
        """Return the model's columns for rows with these patterns and times since entry."""
        bound = self.bound
        rows = self.rows[pattern]
        columns: dict[str, np.ndarray | pd.Categorical] = {}
        for name, values in bound.covariate_values.items():
            if name in bound.rates_of_advance:
                columns[name] = values[rows] + bound.rates_of_advance[name] * elapsed
            elif name in bound.histories.levels and values.dtype == object:
                columns[name] = pd.Categorical(values[rows], bound.histories.levels[name])
            elif name in bound.histories.columns:
                columns[name] = values[rows]
        for scale, values in zip(bound.time_scales, bound.records.time_scale_values, strict=True):
            if scale.column != bound.spec.time:
                columns.setdefault(scale.column, values[rows] + elapsed)
        if bound.spec.time in bound.covariate_values:
            columns[bound.spec.time] = self.entry_times[pattern] + elapsed
        for covariates in self._row_covariates:
            for name, values in covariates.compute_values(self._build_records(pattern, elapsed)).items():
                levels = bound.histories.levels.get(name) if values.dtype == object else None
                columns.setdefault(name, values if levels is None else pd.Categorical(values, levels))
        return columns

    def _build_records(self, pattern: np.ndarray, elapsed: np.ndarray) -> Records:
        """Return copies of the patterns' first rows, at these times since entry."""
        entries = self.bound.records.take(self.rows[pattern])
        return entries._replace(time=entries.time + elapsed)

    def sample_observations(
        self,
        pattern: np.ndarray,
        elapsed: np.ndarray,
        state: np.ndarray,
        is_visit: np.ndarray,
        rng: np.random.Generator,
    ) -> dict[str, np.ndarray]:
        """Return the column "state" and the outcomes, for rows with this true `state`.

        A visit hides a state in `emissions` with the probability that the fitted rows do.
        """
        bound = self.bound
        space = bound.space
        rows = self._build_records(pattern, elapsed)
        recorded = state
        if bound.spec.misclassification:
            drawn = row_sampling.sample_recorded_states(bound, self.coefficients, rows, state, rng)
            recorded = np.where(is_visit, drawn, state)
        labels = np.array(space.states, object)[recorded]
        if not bound.outcome_groups:
            return {"state": labels}
        is_listed = np.isin(space.states, list(bound.spec.emissions))
        codes = bound.records.code[(space.code_to_state_mask @ is_listed)[bound.records.code]]
        hidden_proportion = np.mean(codes == space.codes.index(HIDDEN_LABEL))
        labels[is_listed[state] & is_visit & (rng.random(len(state)) < hidden_proportion)] = None
        is_recorded = np.ones(rows.outcomes.shape, bool)
        outcomes = row_sampling.sample_outcome_values(bound, self.coefficients, rows, state, is_recorded, rng)
        return {"state": labels, **dict(zip(bound.spec.outcomes, outcomes, strict=True))}

    def build_rates(self, horizon: float) -> PiecewiseRates:
        """Return each pattern's rates from entry to `horizon` later."""
        records = self.bound.records.take(np.repeat(self.rows, 2))
        elapsed = np.tile([0.0, horizon], len(self.rows))
        intervals = records._replace(
            time=records.time + elapsed, first=elapsed == 0, kind=np.full(len(elapsed), PANEL)
        )
        return build_piecewise_rates(self.bound.with_records(intervals), self.coefficients)

    def estimate_max_mean_jumps(self, rates: PiecewiseRates, horizon: float) -> float:
        """Return a generous estimate of a subject's expected jumps, for a model with `has_rate_factors`.

        It takes the largest rates, at 4 standard deviations of the frailty.
        On the reset clock, a sojourn is taken to last its median.
        """
        bound = self.bound
        basis = bound.space.latent.transition_basis
        scales = np.tensordot(basis, rates.rates.max(axis=0), 2)
        if bound.frailty is not None:
            scales = scales * np.exp(4 * (self.frailty_sd or 0) * bound.frailty.transition_mask)
        spans = np.array([horizon])
        exposure = np.full((1, len(basis)), horizon)
        if bound.hazards is not None:
            starts = np.array([self.entry_times.min(), self.entry_times.max()])[:, None, None]
            if bound.hazards.is_reset:
                spans = horizon * np.geomspace(1e-9, 1, 200)
                starts = np.zeros((1, 1, 1))
            shapes = bound.get_shapes(self.coefficients)
            log_offsets = compute_typical_log_factors(bound, self.coefficients)  # `rates` include them
            exposure = compute_cumulative_hazard(
                bound.hazards.is_latent_weibull, shapes, starts, starts + spans[:, None], -log_offsets
            ).max(axis=0)
        hazards = (scales * exposure) @ basis.sum(axis=2)
        # Each state's expected exits if a subject were always in it. A cycle needs two states.
        span_indices = np.minimum((hazards < np.log(2)).sum(axis=0), len(spans) - 1)
        exit_counts = hazards[span_indices, np.arange(hazards.shape[1])] * horizon / spans[span_indices]
        return 2 * float(np.sort(exit_counts)[-2])

    def build_sojourn_sampler(
        self, rates: PiecewiseRates
    ) -> PiecewiseRates | ParametricRates | LatentSojourns:
        """Return the process on the reported states, for the result of `build_rates`."""
        scaled_rates = add_rate_factors(self.bound, self.coefficients, rates, self.entry_times)
        if not self.has_latent_states:
            return scaled_rates
        return LatentSojourns(
            rates=scaled_rates,
            state_indices=self.bound.space.latent.state_indices,
            entry_matrix=compute_entry_matrix(self.bound, self.coefficients),
        )

    def build_predictions(self, pattern: np.ndarray, state: np.ndarray, weight: np.ndarray) -> Predictions:
        """Return the predictions for subjects with these patterns, first states and weights."""
        bound = self.bound
        rows = (self.rows[pattern, None] + [0, 1]).ravel()
        subject = np.repeat(np.arange(len(pattern)), 2)
        records = bound.records.take(rows)._replace(
            subject=subject, code=state[subject], weight=weight[subject], source=np.arange(len(rows))
        )
        time = records.time - (bound.records.time[self.rows] - self.entry_times)[pattern][subject]
        covariates = dataclasses.replace(
            bound.covariates,
            values={name: values[rows] for name, values in bound.covariate_values.items()},
            time=time,
        )
        space = bound.space
        coefficients = self.coefficients.copy()
        if space.is_hidden:
            initial = np.bincount(state, weight, len(space.states))
            space = dataclasses.replace(space, initial_mask=initial > 0)
            logits = np.log(initial / initial[state.min()], where=initial > 0, out=np.zeros(len(initial)))
            initial_coefficients = bound.parameter_index.split_coefficients(coefficients)["initial"]
            initial_coefficients[0] = logits
            initial_coefficients[1:] = 0
        row_covariates = {
            predictor: dataclasses.replace(
                fitted, values={name: values[rows] for name, values in fitted.values.items()}, time=time
            )
            for predictor, fitted in bound.row_covariates.items()
        }
        histories = bound.histories.take(rows, subject=subject, time=time)
        bound = dataclasses.replace(
            bound, histories=histories, covariates=covariates, space=space, row_covariates=row_covariates
        )
        return build_exact_predictions(bound.with_records(records._replace(time=time)), coefficients)
