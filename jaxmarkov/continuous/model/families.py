"""The outcome families of hidden states: parameter names, supports, starting values and samplers.

Their log densities are JAX functions, in `core.model.densities`. This module does not import JAX.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jaxmarkov.errors import InputError

if TYPE_CHECKING:
    from jax import Array

type _Start = Callable[[np.ndarray, np.ndarray], Sequence[float]]
type _Sampler = Callable[..., np.ndarray]


@dataclasses.dataclass(frozen=True)
class Family:
    """An outcome distribution of your own, for `emissions`.

    A saved fit holds its name and no code, so pass it to `load` in `families`.

    Attributes:
        name: A name that no built-in family has.
        log_density: A JAX function `log_density(outcome, location, *parameters)`, with its normalising
            constant. The arguments broadcast, and every parameter ranges over the real line.
        parameters: The names of the parameters after the location, such as ["log_scale"].
        start: `start(outcomes, weights)` returns starting values for the location and the parameters.
            The weights sum to 1. By default the location starts at the weighted mean and the others at 0.
        sample: `sample(rng, location, *parameters)` draws an outcome for each location with a NumPy
            generator. `simulate` and the parametric bootstrap need it.
    """

    name: str
    log_density: "Callable[..., Array]"
    parameters: Sequence[str] = ()
    start: _Start | None = None
    sample: _Sampler | None = None

    def __post_init__(self) -> None:
        names = (self.parameters,) if isinstance(self.parameters, str) else tuple(self.parameters)
        object.__setattr__(self, "parameters", names)
        if not isinstance(self.name, str) or not self.name or self.name in BUILTIN_FAMILIES:
            raise InputError(f"A `Family` needs a `name` that no built-in family has; got {self.name!r}.")
        if not callable(self.log_density):
            raise InputError(f"`log_density` of the family {self.name!r} must be a function.")
        is_valid = all(isinstance(name, str) and name.isidentifier() for name in names)
        if not is_valid or len({"location", *names}) <= len(names):
            raise InputError(
                f'`parameters` of the family {self.name!r} must be distinct identifiers, not "location"; '
                f"got {list(names)}."
            )


class Support(NamedTuple):
    """The values that an outcome can take."""

    description: str
    contains: Callable[[np.ndarray], np.ndarray]
    symmetrize: Callable[[np.ndarray], np.ndarray]  # increasing; clusters are sought on its scale
    is_discrete: bool = False


class BuiltinFamily(NamedTuple):
    """A family whose log density is `core.model.densities.LOG_DENSITIES[name]`. See `Family`."""

    name: str
    parameters: tuple[str, ...]
    support: Support
    start: _Start
    sample: _Sampler


def _compute_logit(values: np.ndarray) -> np.ndarray:
    return np.log(values) - np.log1p(-values)


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0.0, -logits))


def _is_positive(values: np.ndarray) -> np.ndarray:
    return values > 0


def _is_proportion(values: np.ndarray) -> np.ndarray:
    return (values > 0) & (values < 1)


def _is_count(values: np.ndarray) -> np.ndarray:
    return (values >= 0) & (values % 1 == 0)


def _is_binary(values: np.ndarray) -> np.ndarray:
    return (values == 0) | (values == 1)


REAL = Support("finite numbers", np.isfinite, np.asarray)
_POSITIVE = Support("positive numbers", _is_positive, np.log)
_PROPORTION = Support("numbers strictly between 0 and 1", _is_proportion, _compute_logit)
_COUNT = Support("whole numbers from 0", _is_count, np.sqrt, is_discrete=True)
_BINARY = Support("0 or 1", _is_binary, np.asarray, is_discrete=True)


def _compute_moments(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the weighted mean and variance. The variance is at least 1e-4 of the unweighted one."""
    mean = float(weights @ values)
    return mean, max(float(weights @ (values - mean) ** 2), 1e-4 * float(values.var()), 1e-300)


def _start_normal(values: np.ndarray, weights: np.ndarray) -> list[float]:
    mean, variance = _compute_moments(values, weights)
    return [mean, np.log(variance) / 2]


def _start_lognormal(values: np.ndarray, weights: np.ndarray) -> list[float]:
    return _start_normal(np.log(values), weights)


def _start_student_t(values: np.ndarray, weights: np.ndarray) -> list[float]:
    order = np.argsort(values)
    lower, median, upper = np.interp([0.25, 0.5, 0.75], np.cumsum(weights[order]), values[order])
    scale = (upper - lower) / 1.45 or _compute_moments(values, weights)[1] ** 0.5
    return [median, np.log(scale), np.log(5.0)]


def _start_gamma(values: np.ndarray, weights: np.ndarray) -> list[float]:
    mean, variance = _compute_moments(values, weights)
    return [np.log(mean), np.log(mean**2 / variance)]


def _start_weibull(values: np.ndarray, weights: np.ndarray) -> list[float]:
    shape = np.pi / np.sqrt(6 * _compute_moments(np.log(values), weights)[1])
    largest = values.max()
    return [np.log(largest) + np.log(weights @ (values / largest) ** shape) / shape, np.log(shape)]


def _start_beta(values: np.ndarray, weights: np.ndarray) -> list[float]:
    mean, variance = _compute_moments(values, weights)
    return [np.log(mean / (1 - mean)), np.log(max(mean * (1 - mean) / variance - 1, 0.5))]


def _start_poisson(values: np.ndarray, weights: np.ndarray) -> list[float]:
    return [np.log(weights @ values + 0.05 * values.mean() + 1e-6)]


def _start_negative_binomial(values: np.ndarray, weights: np.ndarray) -> list[float]:
    (log_mean,) = _start_poisson(values, weights)
    mean, variance = _compute_moments(values, weights)
    return [log_mean, np.log(np.clip(mean**2 / max(variance - mean, 1e-6), 0.1, 5.0))]


def _start_bernoulli(values: np.ndarray, weights: np.ndarray) -> list[float]:
    proportion = 0.8 * (weights @ values) + 0.2 * np.clip(values.mean(), 1e-3, 1 - 1e-3)
    return [np.log(proportion / (1 - proportion))]


def _sample_normal(rng: np.random.Generator, mean: np.ndarray, log_sd: float) -> np.ndarray:
    return rng.normal(mean, np.exp(log_sd))


def _sample_lognormal(rng: np.random.Generator, mean_log: np.ndarray, log_sd: float) -> np.ndarray:
    return rng.lognormal(mean_log, np.exp(log_sd))


def _sample_student_t(
    rng: np.random.Generator, centre: np.ndarray, log_scale: float, log_df: float
) -> np.ndarray:
    return centre + np.exp(log_scale) * rng.standard_t(np.exp(log_df), centre.shape)


def _sample_gamma(rng: np.random.Generator, log_mean: np.ndarray, log_shape: float) -> np.ndarray:
    return rng.gamma(np.exp(log_shape), np.exp(log_mean - log_shape)).clip(1e-300)


def _sample_weibull(rng: np.random.Generator, log_scale: np.ndarray, log_shape: float) -> np.ndarray:
    return (np.exp(log_scale) * rng.weibull(np.exp(log_shape), log_scale.shape)).clip(1e-300)


def _sample_beta(rng: np.random.Generator, logit_mean: np.ndarray, log_precision: float) -> np.ndarray:
    precision = np.exp(log_precision)
    values = rng.beta(precision * _compute_sigmoid(logit_mean), precision * _compute_sigmoid(-logit_mean))
    return values.clip(1e-300, np.nextafter(1.0, 0.0))


def _sample_poisson(rng: np.random.Generator, log_mean: np.ndarray) -> np.ndarray:
    return rng.poisson(np.exp(log_mean))


def _sample_negative_binomial(rng: np.random.Generator, log_mean: np.ndarray, log_size: float) -> np.ndarray:
    return rng.poisson(_sample_gamma(rng, log_mean, log_size))


def _sample_bernoulli(rng: np.random.Generator, logit: np.ndarray) -> np.ndarray:
    return rng.binomial(1, _compute_sigmoid(logit))


BUILTIN_FAMILIES = {
    family.name: family
    for family in (
        BuiltinFamily("normal", ("log_sd",), REAL, _start_normal, _sample_normal),
        BuiltinFamily("lognormal", ("log_sd",), _POSITIVE, _start_lognormal, _sample_lognormal),
        BuiltinFamily("student_t", ("log_scale", "log_df"), REAL, _start_student_t, _sample_student_t),
        BuiltinFamily("gamma", ("log_shape",), _POSITIVE, _start_gamma, _sample_gamma),
        BuiltinFamily("weibull", ("log_shape",), _POSITIVE, _start_weibull, _sample_weibull),
        BuiltinFamily("beta", ("log_precision",), _PROPORTION, _start_beta, _sample_beta),
        BuiltinFamily("poisson", (), _COUNT, _start_poisson, _sample_poisson),
        BuiltinFamily(
            "negative_binomial", ("log_size",), _COUNT, _start_negative_binomial, _sample_negative_binomial
        ),
        BuiltinFamily("bernoulli", (), _BINARY, _start_bernoulli, _sample_bernoulli),
    )
}


def resolve_family(family: str | Family) -> Family | BuiltinFamily:
    """Return the family that a value of `emissions` stands for."""
    return BUILTIN_FAMILIES[family] if isinstance(family, str) else family


def get_support(family: Family | BuiltinFamily) -> Support:
    """Return the support of `family`. That of a user's family is taken as the real line."""
    return family.support if isinstance(family, BuiltinFamily) else REAL


def compute_start_values(
    family: Family | BuiltinFamily, values: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return starting values of the location and the other parameters, for `weights` that sum to 1."""
    if family.start is None:
        return np.append(weights @ values, np.zeros(len(family.parameters)))
    start = np.asarray(family.start(values, weights), float).ravel()
    if len(start) != 1 + len(family.parameters) or not np.isfinite(start).all():
        raise InputError(
            f"`start` of the family {family.name!r} must return {1 + len(family.parameters)} finite numbers, "
            f"the location first; got {start.tolist()}."
        )
    return start


def compute_location_unit(family: Family | BuiltinFamily, values: np.ndarray) -> float:
    """Return a large change of the location: 1 on a log or logit scale, or else the spread of `values`."""
    if get_support(family) is not REAL:
        return 1.0
    lower, upper = np.quantile(values, [0.16, 0.84])
    if isinstance(family, Family) and family.start is not None:  # its link is unknown
        order = np.argsort(values)
        halves = (np.isin(np.arange(len(values)), half) for half in np.array_split(order, 2))
        lower, upper = (compute_start_values(family, values, half / half.sum())[0] for half in halves)
    return float(abs(upper - lower) / 2 or values.std() or 1.0)
