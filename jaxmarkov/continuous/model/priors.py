"""The independent normal priors of a model: those in `priors`, and those that smooth terms imply."""

import math
from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.model.parameter_index import ParameterIndex
from jaxmarkov.continuous.model.spec import ModelSpec
from jaxmarkov.continuous.model.splines import get_smooth_term
from jaxmarkov.errors import InputError, build_unknown_name_error

# Until it is selected, the smoothing parameter allows about one oscillation of a log rate by ±1.
_INITIAL_SMOOTHING = 0.01


class Priors(NamedTuple):
    """One normal prior for each free parameter that has any."""

    names: tuple[str, ...]
    coefficient_indices: np.ndarray
    mean: np.ndarray
    sd: np.ndarray
    smooth_masks: dict[str, np.ndarray]  # by smooth term: its priors

    def standardize(self, coefficients: np.ndarray) -> np.ndarray:
        """Return the distance [prior] of `coefficients` from the means, in standard deviations."""
        return (coefficients[self.coefficient_indices] - self.mean) / self.sd

    @property
    def log_normalizer(self) -> float:
        """The log of the joint prior density at the means."""
        return -float(np.log(math.sqrt(2 * math.pi) * self.sd).sum())


def build_priors(spec: ModelSpec, parameter_index: ParameterIndex) -> Priors:
    """Return the priors. A group in `equal` has one, and an entry in `priors` replaces the smoothing."""
    by_group: dict[int, tuple[str, tuple[float, float]]] = {}
    for name, moments in spec.priors.items():
        group = int(parameter_index.free_indices[parameter_index.index(name)])
        if group < 0:
            raise InputError(f"{name} is held by `fixed`, so it cannot have a prior. Remove one of the two.")
        first_name, first_moments = by_group.setdefault(group, (name, moments))
        if first_moments != moments:
            raise InputError(f"{name} is tied by `equal` to {first_name}, so give only one of them a prior.")
    terms = [""] * len(by_group)
    for name, group in zip(parameter_index.names, parameter_index.free_indices.tolist(), strict=True):
        if (term := get_smooth_term(name)) and group >= 0 and group not in by_group:
            by_group[group] = name, (0.0, spec.smoothing.get(term, _INITIAL_SMOOTHING) ** -0.5)
            terms.append(term)
    smooth_masks = {term: np.array(terms) == term for term in dict.fromkeys(terms) if term}
    for term in spec.smoothing.keys() - smooth_masks.keys():
        raise build_unknown_name_error("smooth term in `smoothing`:", term, smooth_masks)
    names = tuple(name for name, _ in by_group.values())
    mean, sd = np.reshape([moments for _, moments in by_group.values()], (-1, 2)).T
    return Priors(
        names=names,
        coefficient_indices=parameter_index.coefficient_indices[list(map(parameter_index.index, names))],
        mean=mean,
        sd=sd,
        smooth_masks=smooth_masks,
    )
