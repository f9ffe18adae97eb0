"""The predictions of a fitted model, each with an interval."""

import dataclasses
import functools
from typing import Unpack

import numpy as np
import pandas as pd

from jaxmarkov.continuous.model.subsets import Subset
from jaxmarkov.continuous.prediction import boundary, hidden, latent, propagation, requests
from jaxmarkov.continuous.prediction.assignments import Assignment
from jaxmarkov.continuous.prediction.contrasts import Derivation, JointEstimate, Uncertainty
from jaxmarkov.continuous.prediction.hazard_notices import describe_slopes
from jaxmarkov.continuous.prediction.parameters import IntervalOptions, ParameterInference
from jaxmarkov.continuous.prediction.quantities import (
    PredictionRequest,
)
from jaxmarkov.continuous.prediction.scenarios import (
    CovariateValues,
    build_scenarios,
    describe_frailty,
    describe_timing,
)
from jaxmarkov.data import format_label
from jaxmarkov.data.discounting import infer_time_unit, resolve_discount_rate
from jaxmarkov.errors import InputError
from jaxmarkov.inference import quantities
from jaxmarkov.inference.quantities import Quantity
from jaxmarkov.validation import (
    InitialDistribution,
    Label,
    Labels,
    Numbers,
    StateValues,
    parse_float,
    parse_list,
    parse_state_values,
)


class PredictionOptions(IntervalOptions, total=False):
    """What every prediction takes, besides `at`."""

    start: object  # with breaks or the forward clock, the time or date that the prediction starts at
    advance: Labels | bool | None  # covariates, such as age, that grow by one with each unit of time
    average: bool  # average over the rows of a table in `at`
    subset: Subset  # with at="population", only the subjects who have these covariate values at entry
    assign: Assignment  # covariate values, or paths {elapsed time: value}, that replace those in `at`
    frailty: float | None  # the value of the random effect b to condition on; by default, the mean over b


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Predictions(ParameterInference):
    """The values of a fitted model.

    `at` is a dict of covariate values, a table of them (a result for each row), `"population"` (the
    average over the fitted subjects at entry), or 0. Covariates left out take their means in the data.
    `initial` is a starting state or a dict of proportions. `t` is one elapsed time or several.
    """

    @property
    def states(self) -> list[str]:
        """The state labels, in the order of all vectors and matrices."""
        return list(self.bound.space.states)

    @property
    def time_unit(self) -> str:
        """The unit of time, in words: "years" for dates, or else `time_unit` or the time column's name."""
        spec = self.bound.spec
        unit = self.bound.histories.time_unit or spec.time_unit or infer_time_unit(spec.time)
        return unit or f"units of {spec.time}"

    def _predict(
        self,
        request: PredictionRequest,
        at: CovariateValues,
        options: PredictionOptions,
        t: Numbers = np.inf,
        *,
        by_origin: bool = True,
        initial: InitialDistribution = None,
    ) -> JointEstimate:
        """Return `request` with intervals, from each state if `by_origin`, or else from `initial`."""
        quantity = request.quantity
        bound = self.bound
        if quantity.is_instantaneous and bound.space.latent.is_expanded:
            bound = dataclasses.replace(bound, space=bound.space.expand_phases())
        states = list(bound.space.states)
        origins = np.flatnonzero(~bound.space.absorbing | quantity.has_absorbing_rows) if by_origin else None
        scenarios = build_scenarios(
            self.bound,
            at,
            options.get("start"),
            options.get("advance"),
            options.get("average", False),
            options.get("subset"),
            options.get("assign"),
            options.get("frailty"),
        )
        if quantity.is_instantaneous:
            request = requests.resolve_intensity_time(self.bound, request, scenarios)
        prediction = requests.build_prediction(bound, self.solution, request, scenarios, origins, initial)
        uncertainty = Uncertainty(self.bound, self.solution, self._resolve_method(options, PredictionOptions))
        source = requests.build_source(prediction)
        if prediction.shape[0] == 1:
            bounds, interval_notices = uncertainty.compute_bounds(source)
        else:
            bounds, interval_notices = boundary.compute_bounds(
                self.bound,
                self.solution,
                functools.partial(propagation.compute_table_bounds, prediction),
                request.compute_range(len(states)),
                uncertainty.method,
            )
        has_time_axis = bool(np.ndim(t))
        axes = []
        if (labels := scenarios.labels) is not None:
            axes.append(labels if labels.name else labels.to_flat_index().rename("row"))
        if has_time_axis:
            axes.append(pd.Index(request.times, name="time"))
        if origins is not None:
            axes.append(pd.Index(states, name="from")[origins])
        if quantity.column_axis and request.column_weights is None:
            axes.append(pd.Index(states, name=quantity.column_axis))
        timing_notices = describe_timing(self.bound, scenarios, prediction.request.times is not None)
        notices = (
            scenarios.notices
            + timing_notices
            + describe_frailty(self.bound, scenarios, quantity.is_instantaneous)
        )
        notices += describe_slopes(prediction, self.solution, bounds.estimate, uncertainty.method.level)
        if self.bound.space.stayers and (
            quantity.is_instantaneous or quantity.formula in latent.SOJOURN_FORMULAS
        ):
            notices += ("Intensities, sojourn times and next states are those of movers.",)
        derivation = Derivation(uncertainty=uncertainty, expression=source, axes=axes, notices=notices)
        title = requests.format_title(request, self.states, self.time_unit, has_time_axis)
        return derivation.build_estimate(bounds, title, interval_notices)

    def intensity(
        self, at: CovariateValues = None, *, t: Numbers | None = None, **options: Unpack[PredictionOptions]
    ) -> JointEstimate:
        """Return the intensity matrix Q, by phase if there are `phases`. Its rates may exceed 1.

        They are those at `start`, or `t` later; on the reset clock, after `t` in the state. Where a Weibull
        clock starts at 0, the default `t` is a typical interval. The default `frailty` is 0.
        """
        times = None if t is None else requests.parse_times(t, allow_infinite=False)
        return self._predict(
            PredictionRequest(quantities.INTENSITY, times), at, options, np.inf if t is None else t
        )

    def sojourn(self, at: CovariateValues = None, **options: Unpack[PredictionOptions]) -> JointEstimate:
        """Return the mean sojourn time in each transient state, for a sojourn that begins at `start`."""
        return self._predict(PredictionRequest(quantities.SOJOURN), at, options)

    def next_state(self, at: CovariateValues = None, **options: Unpack[PredictionOptions]) -> JointEstimate:
        """Return the probability that each state is the next one entered, after `start`."""
        return self._predict(PredictionRequest(quantities.NEXT_STATE), at, options)

    def transition_matrix(
        self, t: Numbers = 1.0, at: CovariateValues = None, **options: Unpack[PredictionOptions]
    ) -> JointEstimate:
        """Return P(t), the probability of being in the column's state `t` after being in the row's."""
        request = PredictionRequest(
            quantities.TRANSITION_MATRIX, requests.parse_times(t, allow_infinite=False)
        )
        return self._predict(request, at, options, t)

    def occupancy(
        self,
        t: Numbers,
        at: CovariateValues = None,
        *,
        initial: InitialDistribution = None,
        **options: Unpack[PredictionOptions],
    ) -> JointEstimate:
        """Return the probability of each state. By default subjects start as they do in the data."""
        request = PredictionRequest(quantities.OCCUPANCY, requests.parse_times(t, allow_infinite=False))
        return self._predict(request, at, options, t, by_origin=False, initial=initial)

    def survival(
        self,
        t: Numbers,
        at: CovariateValues = None,
        *,
        initial: InitialDistribution = None,
        **options: Unpack[PredictionOptions],
    ) -> JointEstimate:
        """Return the probability of not being absorbed. By default subjects start as they do in the data."""
        request = PredictionRequest(
            quantity=quantities.SURVIVAL,
            times=requests.parse_times(t, allow_infinite=False),
            column_weights=1.0 * ~self.bound.space.absorbing,
        )
        return self._predict(request, at, options, t, by_origin=False, initial=initial)

    def passage_probability(
        self, t: Numbers = np.inf, at: CovariateValues = None, **options: Unpack[PredictionOptions]
    ) -> JointEstimate:
        """Return the probability of having been in the column's state by time `t`."""
        request = PredictionRequest(
            quantities.PASSAGE_PROBABILITY, requests.parse_times(t, allow_infinite=True)
        )
        return self._predict(request, at, options, t)

    def first_passage(
        self,
        to: Label | Labels,
        at: CovariateValues = None,
        *,
        t: Numbers = np.inf,
        **options: Unpack[PredictionOptions],
    ) -> JointEstimate:
        """Return the mean time to reach a state, or any of several: infinite if it may never be reached.

        A finite `t` truncates the passage time, which gives a restricted mean.
        """
        names = (
            [format_label(to)]
            if format_label(to) in self.states
            else [format_label(state) for state in parse_list(to)]
        )
        if not names:
            raise InputError("Name at least one state to reach.")
        request = PredictionRequest(
            quantity=quantities.FIRST_PASSAGE,
            times=requests.parse_times(t, allow_infinite=True),
            targets=parse_state_values(dict.fromkeys(names, 1), self.states, "to"),
        )
        return self._predict(request, at, options, t)

    def _build_total_request(
        self,
        quantity: Quantity,
        t: Numbers,
        discount: float,
        annual_discount: float | None,
        rewards: StateValues | None,
        since: float,
    ) -> PredictionRequest:
        times = requests.parse_times(t, allow_infinite=True)
        since = parse_float(since, "`since`")
        if not 0 <= since <= times.min():
            raise InputError(f"`since` must lie between 0 and `t` = {times.min():g}; got {since:g}.")
        return PredictionRequest(
            quantity=quantity,
            times=times,
            since=since,
            discount=resolve_discount_rate(discount, annual_discount, self.time_unit),
            column_weights=None if rewards is None else parse_state_values(rewards, self.states, "rewards"),
            has_rewards=rewards is not None,
        )

    def length_of_stay(
        self,
        t: Numbers = np.inf,
        at: CovariateValues = None,
        *,
        initial: InitialDistribution = None,
        since: float = 0.0,
        discount: float = 0.0,
        annual_discount: float | None = None,
        rewards: StateValues | None = None,
        **options: Unpack[PredictionOptions],
    ) -> JointEstimate:
        """Return the expected time in each state up to `t`, from each starting state or from `initial`.

        Time u has weight exp(-discount u), or (1 + annual_discount)^-u with u in years. With `rewards`,
        a cost or utility for each unit of time in each state, the result is their total. Time before
        the elapsed time `since` is excluded.
        """
        request = self._build_total_request(
            quantities.LENGTH_OF_STAY, t, discount, annual_discount, rewards, since
        )
        return self._predict(request, at, options, t, by_origin=initial is None, initial=initial)

    def visits(
        self,
        t: Numbers = np.inf,
        at: CovariateValues = None,
        *,
        initial: InitialDistribution = None,
        since: float = 0.0,
        discount: float = 0.0,
        annual_discount: float | None = None,
        rewards: StateValues | None = None,
        **options: Unpack[PredictionOptions],
    ) -> JointEstimate:
        """Return the expected number of entries into each state up to `t`. `rewards` are for each entry."""
        request = self._build_total_request(quantities.VISITS, t, discount, annual_discount, rewards, since)
        return self._predict(request, at, options, t, by_origin=initial is None, initial=initial)

    def _predict_hidden(
        self, predictor: str, axis_names: list[str], title: str, at: object, options: IntervalOptions
    ) -> JointEstimate:
        """Return the probabilities whose logits `predictor` gives, with intervals."""
        source, notices = hidden.build_probability_source(self.bound, predictor, at)
        uncertainty = Uncertainty(self.bound, self.solution, self._resolve_method(options, IntervalOptions))
        bounds, interval_notices = uncertainty.compute_bounds(source)
        axes = [pd.Index(self.states, name=name) for name in axis_names]
        derivation = Derivation(uncertainty=uncertainty, expression=source, axes=axes, notices=notices)
        return derivation.build_estimate(bounds, title, interval_notices)

    def misclassification(self, at: object = None, **options: Unpack[IntervalOptions]) -> JointEstimate:
        """Return the probability of seeing the column's state when the row's is true.

        `at` is a dict of values of the `misclassification_covariates`, or 0. The default is their means.
        """
        title = "Probability of seeing each state"
        return self._predict_hidden("misclassification", ["true", "seen"], title, at, options)

    def initial_probabilities(self, at: object = None, **options: Unpack[IntervalOptions]) -> JointEstimate:
        """Return the probability of each true state at a subject's first row, in a hidden Markov model.

        `at` is a dict of values of the `initial_covariates`, or 0. By default they are at their means.
        """
        title = "Probability of each true state at the first row"
        return self._predict_hidden("initial", ["state"], title, at, options)
