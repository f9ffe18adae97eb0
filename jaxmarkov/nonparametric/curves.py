"""The nonparametric curves of one group of subjects."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from jaxmarkov.data.histories import Histories
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.inference.intervals import Bounds, Limit, compute_wald_bounds
from jaxmarkov.nonparametric import estimators
from jaxmarkov.nonparametric.sojourns import Sojourns, count_at_risk
from jaxmarkov.results.estimate import Estimate
from jaxmarkov.validation import (
    Numbers,
    Pair,
    StateValues,
    format_transition,
    parse_bool,
    parse_float,
    parse_list,
    parse_state_values,
)

# A value this close to an end of its range, relative to the range, is at that end but for rounding error.
_ROUNDING_ERROR = 1e-12


def _compute_bounds(value: np.ndarray, variance: np.ndarray, low: Limit, high: Limit, level: float) -> Bounds:
    margin = _ROUNDING_ERROR * np.where(np.isfinite(high), high - low, 0.0)
    value = np.where(value >= high - margin, high, value)
    se = np.sqrt(variance.clip(0)) * ((value > low) & (value < high))
    return compute_wald_bounds(value, se[None], low, high, level)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Curves:
    """Step functions of time for one group. Each includes the events at the requested time.

    `times` are values of the time column, from `start` on; by default `start`, every event time and the end
    of follow-up. Standard errors are the infinitesimal jackknife's. Values after the end of follow-up are
    NaN, unless everyone has been absorbed.
    """

    sojourns: Sojourns
    states: tuple[str, ...]
    transitions: tuple[Pair, ...]
    start: float
    time_unit: str
    histories: Histories | None = None  # converts dates to the time scale

    def __repr__(self) -> str:
        return f"Curves of {format_list(self.states)}, from {self.start:g} to {self.end:g} {self.time_unit}"

    @property
    def end(self) -> float:
        """The end of follow-up."""
        return float(self.sojourns.stop.max())

    @property
    def event_times(self) -> np.ndarray:
        """The times at which the curves jump."""
        return self._table.times[1:]

    @property
    def is_transient(self) -> np.ndarray:
        """Whether each state can be left."""
        return np.isin(self.states, [origin for origin, _ in self.transitions])

    @functools.cached_property
    def _table(self) -> estimators.RiskTable:
        return estimators.build_risk_table(self.sojourns, self.start, len(self.states))

    @functools.cached_property
    def _occupancy(self) -> tuple[np.ndarray, np.ndarray]:
        return estimators.estimate_occupancy(self._table)

    @functools.cached_property
    def _integrated_occupancy(self) -> tuple[np.ndarray, np.ndarray]:
        return estimators.estimate_occupancy(self._table, integrate=True)

    def _parse_time(self, time: object) -> float:
        return parse_float(time, "A time") if self.histories is None else self.histories.to_time(time)

    def parse_times(self, times: Numbers | None, start: float) -> np.ndarray:
        """Return numbers or dates as values of the time column, none of them before `start`."""
        if times is None:
            return np.unique([start, *self.event_times[self.event_times > start], max(start, self.end)])
        if isinstance(times, np.ndarray) and times.dtype.kind in "fiu":
            values = times.astype(float).ravel()
        else:
            values = np.array([self._parse_time(time) for time in parse_list(times)])
        if not len(values) or not (np.isfinite(values) & (values >= start)).all():
            raise InputError(
                f"`times` must be values of the time column from the start, {start:g}, on; got {times!r}."
            )
        return values

    def _build_estimate(
        self,
        compute_bounds: Callable[[np.ndarray], Bounds],
        times: Numbers | None,
        axes: Sequence[pd.Index],
        title: str,
        level: float,
        start: float | None = None,
    ) -> Estimate:
        """Label `compute_bounds(times)`, whose arrays are [time, ...] and NaN where they are unknown."""
        values = self.parse_times(times, self.start if start is None else start)
        bounds = compute_bounds(values)
        notices = []
        if np.isnan(bounds.estimate).any():
            notices.append("Values are missing where follow-up has ended, or nobody starts in the state.")
        is_scalar = times is not None and not np.ndim(times) and len(values) == 1
        if is_scalar:
            title += f", at {values[0]:g} {self.time_unit}"
        else:
            title += f", by time in {self.time_unit}"
            axes = [pd.Index(values, name="time"), *axes]
        return Estimate.from_bounds(bounds, axes, title, level, tuple(notices))

    def _evaluate_occupancy(
        self,
        table: estimators.RiskTable,
        moments: tuple[np.ndarray, np.ndarray],
        columns: np.ndarray,
        level: float,
        times: np.ndarray,
    ) -> Bounds:
        """Return occupancy @ `columns` [state, column], or its integral if `moments` include that."""
        estimate, covariance = moments
        state_count = len(self.states)
        step = np.searchsorted(table.times, times, side="right") - 1
        weights = np.broadcast_to(columns, (len(times), *columns.shape))
        duration = np.ones((len(times), 1))
        if estimate.shape[1] > state_count:
            weights = np.concatenate([(times - table.times[step])[:, None, None] * weights, weights], axis=1)
            duration = (times - table.times[0])[:, None]
        value = np.einsum("ti,tic->tc", estimate[step], weights)
        variance = np.einsum("tic,tic->tc", covariance[step] @ weights, weights)
        if estimate[-1, :state_count] @ self.is_transient > 0:
            value[times > table.sojourns.stop.max()] = np.nan
        low = duration * columns.min(initial=0)
        high = duration * columns.max(initial=0)
        return _compute_bounds(value, variance, low, high, level)

    def occupancy(self, times: Numbers | None = None, *, level: float = 0.95) -> Estimate:
        """Return the Aalen-Johansen probability of each state. It needs no Markov assumption."""
        columns = np.eye(len(self.states))
        evaluate = functools.partial(self._evaluate_occupancy, self._table, self._occupancy, columns, level)
        axes = [pd.Index(self.states, name="state")]
        return self._build_estimate(evaluate, times, axes, "Aalen-Johansen probability of each state", level)

    def survival(self, times: Numbers | None = None, *, level: float = 0.95) -> Estimate:
        """Return the Aalen-Johansen probability of not being absorbed."""
        if self.is_transient.all():
            raise InputError("The model has no absorbing state, so there is no survival curve.")
        columns = 1.0 * self.is_transient[:, None]
        evaluate = functools.partial(self._evaluate_occupancy, self._table, self._occupancy, columns, level)
        return self._build_estimate(evaluate, times, [], "Aalen-Johansen probability of survival", level)

    def length_of_stay(
        self, times: Numbers | None = None, *, rewards: StateValues | None = None, level: float = 0.95
    ) -> Estimate:
        """Return the restricted mean time in each state since `start`, or its total weighted by `rewards`."""
        columns = np.eye(len(self.states))
        axes = [pd.Index(self.states, name="state")]
        title = f"Restricted mean time in each state since {self.start:g}"
        if rewards is not None:
            columns = parse_state_values(rewards, self.states, "rewards")[:, None]
            axes = []
            title += ", weighted and summed"
        moments = self._integrated_occupancy
        evaluate = functools.partial(self._evaluate_occupancy, self._table, moments, columns, level)
        return self._build_estimate(evaluate, times, axes, title, level)

    def transition_matrix(
        self, times: Numbers | None = None, *, start: object = None, markov: bool = True, level: float = 0.95
    ) -> Estimate:
        """Return the probability of each state at `times`, given the state at the landmark time `start`.

        With `markov=False` each row uses only the subjects in its state at `start`. This is the landmark
        Aalen-Johansen estimator (Putter and Spitoni 2018), which needs no Markov assumption.
        """
        landmark = self.start if start is None else self._parse_time(start)
        if not self.start <= landmark < self.end:
            raise InputError(
                f"`start` must be at least {self.start:g} and below {self.end:g}; got {start!r}."
            )
        is_markov = parse_bool(markov, "markov")
        state_count = len(self.states)
        origins = np.flatnonzero(self.is_transient)
        is_present = self.sojourns.find_present(landmark)

        def evaluate_row(origin: int, values: np.ndarray) -> np.ndarray:
            sojourns = self.sojourns
            if not is_markov:
                subjects = sojourns.subject[is_present & (sojourns.origin == origin)]
                sojourns = sojourns.take(np.isin(sojourns.subject, subjects))
            table = estimators.build_risk_table(sojourns, landmark, state_count)
            if origin not in table.sojourns.origin:
                return np.full((len(Bounds._fields), len(values), state_count), np.nan)
            moments = estimators.estimate_occupancy(table, initial_states=np.array([origin]))
            return np.array(self._evaluate_occupancy(table, moments, np.eye(state_count), level, values))

        def evaluate(values: np.ndarray) -> Bounds:
            return Bounds(*np.stack([evaluate_row(origin, values) for origin in origins], axis=2))

        axes = [pd.Index(self.states, name="from")[origins], pd.Index(self.states, name="to")]
        title = f"{'' if is_markov else 'Landmark '}Aalen-Johansen transition probabilities from {landmark:g}"
        return self._build_estimate(evaluate, times, axes, title, level, landmark)

    def compute_cumulative_hazard(self, times: Numbers | None = None, *, level: float = 0.95) -> Estimate:
        """Return the Nelson-Aalen cumulative hazard of each transition since `start`."""

        def evaluate(values: np.ndarray) -> Bounds:
            step = np.searchsorted(self._table.times, values, side="right") - 1
            columns = [
                estimators.estimate_cumulative_hazard(self._table, *map(self.states.index, pair))
                for pair in self.transitions
            ]
            hazard, variance = np.stack(columns, axis=2)[:, step]
            hazard[values > self.end] = np.nan
            return _compute_bounds(hazard, variance, 0.0, np.inf, level)

        axes = [pd.Index(map(format_transition, self.transitions), name="transition")]
        return self._build_estimate(evaluate, times, axes, "Nelson-Aalen cumulative hazard", level)

    def count_at_risk(self, times: Numbers | None = None) -> pd.DataFrame:
        """Return the number of subjects at risk in each transient state. Sampling weights do not count."""
        values = self.parse_times(times, self.start)
        sojourns = self._table.sojourns
        counts = count_at_risk(
            sojourns._replace(start=sojourns.start.clip(self.start)), values, len(self.states)
        )
        table = pd.DataFrame(counts, pd.Index(values, name="time"), pd.Index(self.states, name="state"))
        return table.loc[:, self.is_transient]
