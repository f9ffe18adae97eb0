"""Departures from the time-homogeneous Markov model: sojourn distributions, frailty, and changing rates."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError
from jaxmarkov.study.sampling.truths import Truth
from jaxmarkov.validation import get_state_index, parse_positive, validate_choice

FACTORS = (
    "sojourn_shape",
    "sojourn_distribution",
    "frailty_variance",
    "frailty_distribution",
    "rate_changes",
    "rate_trend",
)
_MIN_SHAPE = 0.1
_MAX_SHAPE = 100.0
_MAX_FRAILTY_VARIANCE = 1 / _MIN_SHAPE
_MAX_PERIODS = 1000
# With this many nodes, the relative error of an interpolated quantile is below 1e-5 / shape.
_NODE_COUNT = 4096
_TAIL_HAZARD = 37.0  # -log(1e-16)
_EFFECTS = frozenset(["hazard_ratios", "log_hazard_ratios"])
_RATES = frozenset(["rates", "log_rates"])

# From a parameter and cumulative hazards to the log quantiles of a distribution with mean 1.
type QuantileFunction = Callable[[float, np.ndarray], np.ndarray]


def bound_poisson_count(mean: float) -> float:
    """Return Bernstein's bound on a Poisson count, for a tail probability of 1e-16."""
    return mean + _TAIL_HAZARD / 3 + math.sqrt(_TAIL_HAZARD**2 / 9 + 2 * _TAIL_HAZARD * mean)


def _compute_weibull_quantiles(shape: float, hazard: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(hazard) / shape - math.lgamma(1 + 1 / shape))


def _compute_gamma_quantiles(shape: float, hazard: np.ndarray) -> np.ndarray:
    from scipy import special

    probability = -np.expm1(-hazard)
    lower_tail = special.gammaincinv(shape, probability)
    upper_tail = special.gammainccinv(shape, np.exp(-hazard))
    return np.asarray(np.log(np.where(probability < 0.5, lower_tail, upper_tail) / shape))


def _compute_gamma_frailty_quantiles(variance: float, hazard: np.ndarray) -> np.ndarray:
    return _compute_gamma_quantiles(1 / variance, hazard)


def _compute_lognormal_quantiles(variance: float, hazard: np.ndarray) -> np.ndarray:
    from scipy import special

    log_variance = math.log1p(variance)
    return np.asarray(-special.ndtri_exp(-hazard) * math.sqrt(log_variance) - log_variance / 2)


_SOJOURN_DISTRIBUTIONS = {"weibull": _compute_weibull_quantiles, "gamma": _compute_gamma_quantiles}
_FRAILTY_DISTRIBUTIONS = {
    "gamma": _compute_gamma_frailty_quantiles,
    "lognormal": _compute_lognormal_quantiles,
}


@functools.lru_cache(maxsize=256)
def _tabulate_quantiles(function: QuantileFunction, parameter: float) -> np.ndarray:
    from jaxmarkov.core.sampling.hazards import LOG_HAZARD_RANGE

    node_count = 2 if function is _compute_weibull_quantiles else _NODE_COUNT
    return function(parameter, np.exp(np.linspace(*LOG_HAZARD_RANGE, node_count)))


@dataclasses.dataclass(frozen=True, eq=False)
class Sojourns:
    """Sojourn times that, with covariates at zero, have the Markov model's means and another shape."""

    distribution: QuantileFunction
    shapes: np.ndarray  # [state]
    exit_rates: np.ndarray  # [state]: with covariates at zero; 1 for an absorbing state

    def tabulate_quantiles(self) -> np.ndarray:
        """Return the log quantiles [state, node] of the baseline sojourn times."""
        tables = np.array([_tabulate_quantiles(self.distribution, shape) for shape in self.shapes.tolist()])
        return np.asarray(tables - np.log(self.exit_rates)[:, None])

    def bound_jump_count(self, max_exit_rates: np.ndarray, horizon: float) -> float:
        """Return Chernoff's bound on the jumps up to `horizon`, for a tail probability of 1e-16."""
        edges = np.append(0, np.geomspace(1e-12, _TAIL_HAZARD, 200))
        probabilities = -np.diff(np.exp(-edges), append=0)
        arguments = np.geomspace(1e-1, 1e5, 30)[:, None]
        transforms = []
        for state in np.flatnonzero(max_exit_rates > 0):
            hazard = np.minimum(edges[1:] * self.exit_rates[state] / max_exit_rates[state], 600)
            times = np.exp(self.distribution(self.shapes[state], np.maximum(hazard, 1e-25)))
            lower_bounds = np.append(0, times / self.exit_rates[state] / horizon)
            transforms.append(np.exp(-arguments * lower_bounds) @ probabilities)
        decay = np.maximum(-np.log(np.max(transforms, axis=0)), 1e-18)
        return float(((_TAIL_HAZARD + arguments[:, 0]) / decay).min())


@dataclasses.dataclass(frozen=True)
class Frailty:
    """A random multiplier of all of a subject's hazards, with mean 1."""

    distribution: QuantileFunction
    variance: float

    def tabulate_quantiles(self) -> np.ndarray:
        """Return the log quantiles [1, node]."""
        if not self.variance:
            return np.zeros((1, _NODE_COUNT))
        return _tabulate_quantiles(self.distribution, self.variance)[None]

    @property
    def upper_bound(self) -> float:
        """The value that is exceeded with probability 1e-16."""
        return math.exp(self.distribution(self.variance, np.array(_TAIL_HAZARD))) if self.variance else 1.0


@dataclasses.dataclass(frozen=True, eq=False)
class RateChanges:
    """Rates that are multiplied by `multipliers`[period] x exp(`slopes` t) at time t since entry."""

    period_begin: np.ndarray  # [period]
    multipliers: np.ndarray  # [period, from-state, to-state]
    slopes: np.ndarray  # [from-state, to-state]

    def compute_max_multipliers(self, horizon: float) -> np.ndarray:
        """Return an upper bound [from-state, to-state] on the multipliers up to `horizon`."""
        growth = np.exp(np.clip(self.slopes * horizon, 0, 100))
        return np.asarray(self.multipliers[self.period_begin <= horizon].max(axis=0) * growth)


@dataclasses.dataclass(frozen=True, eq=False)
class Departures:
    """A cell's departures. Frailty combines with either of the others."""

    sojourns: Sojourns | None = None
    frailty: Frailty | None = None
    rate_changes: RateChanges | None = None

    @property
    def is_present(self) -> bool:
        """Whether any factor of `FACTORS` is set, even to the value of the Markov model."""
        return bool(self.sojourns or self.frailty or self.rate_changes)

    def bound_jump_count(self, rates: np.ndarray, horizon: float) -> float:
        """Return a bound with tail probability 1e-16 on the jumps, for `rates` [from, to, pattern]."""
        rates = np.maximum(rates, 0) * (self.frailty.upper_bound if self.frailty else 1)
        if self.rate_changes:
            rates = rates * self.rate_changes.compute_max_multipliers(horizon)[..., None]
        max_exit_rates = rates.sum(axis=1).max(axis=1)
        if self.sojourns:
            return self.sojourns.bound_jump_count(max_exit_rates, horizon)
        return bound_poisson_count(float(max_exit_rates.max()) * horizon)

    @property
    def defined_estimands(self) -> frozenset[str] | None:
        """The built-in estimands that keep their nominal values; None if the model is Markov."""
        changes = self.rate_changes
        restrictions = []
        if self.sojourns and (self.sojourns.shapes != 1).any():
            restrictions.append(_EFFECTS | {"sojourn"})
        if self.frailty and self.frailty.variance:
            restrictions.append(_EFFECTS | _RATES)
        if changes and ((changes.multipliers != 1).any() or changes.slopes.any()):
            restrictions.append(_EFFECTS | _RATES)
        return frozenset.intersection(*restrictions) if restrictions else None


def _parse_sojourns(truth: Truth, raw_value: Any, distribution: object) -> Sojourns:
    shapes = np.ones(len(truth.states))
    by_state = raw_value if isinstance(raw_value, Mapping) else dict.fromkeys(truth.states, raw_value)
    for state, shape in by_state.items():
        shapes[get_state_index(state, truth.states)] = parse_positive(shape, "sojourn_shape")
    if shapes.min() < _MIN_SHAPE or shapes.max() > _MAX_SHAPE:
        raise InputError(f"`sojourn_shape` must be from {_MIN_SHAPE:g} to {_MAX_SHAPE:g}, not {raw_value!r}.")
    name = validate_choice(distribution or "weibull", "sojourn_distribution", _SOJOURN_DISTRIBUTIONS)
    exit_rates = np.bincount(truth.pairs[:, 0], np.exp(truth.coefficients[0]), len(truth.states))
    return Sojourns(
        distribution=_SOJOURN_DISTRIBUTIONS[name],
        shapes=shapes,
        exit_rates=np.where(exit_rates > 0, exit_rates, 1),
    )


def _parse_frailty(raw_value: object, distribution: object) -> Frailty:
    variance = parse_positive(raw_value, "frailty_variance", allow_zero=True)
    if variance > _MAX_FRAILTY_VARIANCE:
        raise InputError(f"`frailty_variance` must be at most {_MAX_FRAILTY_VARIANCE:g}, not {raw_value!r}.")
    name = validate_choice(distribution or "gamma", "frailty_distribution", _FRAILTY_DISTRIBUTIONS)
    return Frailty(distribution=_FRAILTY_DISTRIBUTIONS[name], variance=variance)


def _parse_multipliers(truth: Truth, raw_value: object, name: str, allow_zero: bool) -> np.ndarray:
    """Return multipliers [from-state, to-state] from one number, or by transition with default 1."""
    multipliers = np.ones((len(truth.states),) * 2)
    ratios = raw_value if isinstance(raw_value, Mapping) else dict.fromkeys(truth.transitions, raw_value)
    for transition, ratio in ratios.items():
        pair = truth.pairs[truth.get_transition_index(transition)]
        multipliers[*pair] = parse_positive(ratio, name, allow_zero=allow_zero)
    return multipliers


def _parse_rate_changes(truth: Truth, changes: object, trend: object) -> RateChanges:
    changes = {} if changes is None else changes
    if not isinstance(changes, Mapping):
        raise InputError(f"`rate_changes` must map times to multipliers, as in {{2: 1.5}}, not {changes!r}.")
    check_limit(len(changes), _MAX_PERIODS, "times in `rate_changes`", "Use `rate_trend`, or fewer times.")
    periods = {0.0: 1} | {parse_positive(time, "A time in `rate_changes`"): x for time, x in changes.items()}
    times = sorted(periods)
    return RateChanges(
        period_begin=np.array(times),
        multipliers=np.array([_parse_multipliers(truth, periods[t], "rate_changes", True) for t in times]),
        slopes=np.log(_parse_multipliers(truth, 1 if trend is None else trend, "rate_trend", False)),
    )


def parse_departures(truth: Truth, levels: Mapping[str, Any]) -> Departures:
    """Return the departures that a cell's `levels` of `FACTORS` describe."""
    shape, sojourn_name, variance, frailty_name, changes, trend = map(levels.get, FACTORS)
    names = [name for name in FACTORS if levels.get(name) is not None]
    if names and (not truth.is_continuous or truth.is_time_varying):
        raise InputError(
            f"`{names[0]}` needs a continuous-time truth with constant rates, which {truth.name!r} is not."
        )
    if sojourn_name is not None and "sojourn_shape" not in levels:
        raise InputError("`sojourn_distribution` needs a `sojourn_shape`, such as 1.5.")
    if frailty_name is not None and "frailty_variance" not in levels:
        raise InputError("`frailty_distribution` needs a `frailty_variance`, such as 0.5.")
    has_changes = changes is not None or trend is not None
    if shape is not None and has_changes:
        raise InputError(
            "`sojourn_shape` cannot be combined with `rate_changes` or `rate_trend`. "
            "Run two studies, or write a `CustomTruth`."
        )
    return Departures(
        sojourns=None if shape is None else _parse_sojourns(truth, shape, sojourn_name),
        frailty=None if variance is None else _parse_frailty(variance, frailty_name),
        rate_changes=_parse_rate_changes(truth, changes, trend) if has_changes else None,
    )
