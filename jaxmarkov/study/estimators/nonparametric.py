"""The Aalen-Johansen estimator in a study. The host estimates from one replicate at a time."""

import dataclasses
from collections.abc import Mapping
from typing import cast

import numpy as np

from jaxmarkov.core.status import Status
from jaxmarkov.errors import InputError
from jaxmarkov.nonparametric import estimators
from jaxmarkov.nonparametric.curves import Curves
from jaxmarkov.nonparametric.sojourns import Sojourns, build_sampling, build_sojourns
from jaxmarkov.study.estimators.protocol import Estimates
from jaxmarkov.study.predictions import Prediction
from jaxmarkov.study.sampling.kernels import Visits
from jaxmarkov.study.sampling.sampler import Batch
from jaxmarkov.study.sampling.truths import Truth
from jaxmarkov.validation import Numbers, parse_float

_CURVES = {"occupancy": Curves.occupancy, "survival": Curves.survival}
_KEYWORDS = frozenset(["t", "at", "interval"])


def _select_patterns(name: str, prediction: Prediction, truth: Truth) -> np.ndarray:
    """Return a mask of the covariate patterns whose subjects estimate `prediction`."""
    if prediction.method not in _CURVES or not prediction.keywords.keys() <= _KEYWORDS:
        raise InputError(
            f"The estimator {name!r} predicts only 'occupancy' and 'survival', with `t` and `at`."
        )
    at = prediction.keywords.get("at")
    if not truth.covariates or (isinstance(at, str) and at == "population"):
        return np.ones(truth.design.shape[1], bool)
    if isinstance(at, Mapping) and at.keys() == set(truth.covariates):
        values = [parse_float(at[covariate], f"`at` for {covariate}") for covariate in truth.covariates]
        if (mask := np.equal(truth.design[1:].T, values).all(axis=1)).any():
            return np.asarray(mask)
    raise InputError(
        f'The estimator {name!r} has no covariate model. Set `at` to "population", or to values of all '
        "covariates that some subjects have."
    )


def _extract_sojourns(visits: Visits, index: int, pattern_mask: np.ndarray, truth: Truth) -> Sojourns:
    """Return the sojourns of the subjects in replicate `index` whose pattern is in `pattern_mask`."""
    subject, visit = np.nonzero((visits.state[index] >= 0) & pattern_mask[visits.pattern[index]][:, None])
    state = visits.state[index, subject, visit].astype(int)
    is_observed = (np.diff(subject, prepend=-1) == 0) & ~truth.absorbing[np.roll(state, 1)]
    sampling = build_sampling(subject, np.ones(len(subject)), "frequency")
    return build_sojourns(subject, visits.time[index, subject, visit], state, is_observed, sampling)


def _estimate_matrix(sojourns: Sojourns, absorbing: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the transition matrix from time 0 to 1, and a factor of its entries' covariance.

    A row is NaN if nobody is in its state before time 1, or if follow-up ends sooner.
    """
    state_count = len(absorbing)
    sojourns = sojourns.take(sojourns.start < 1)
    is_followed = sojourns.stop.max(initial=0) >= 1
    is_estimable = np.isin(np.arange(state_count), sojourns.origin)
    sojourns = sojourns._replace(
        destination=np.where(sojourns.stop > 1, sojourns.origin, sojourns.destination)
    )
    table = estimators.build_risk_table(sojourns, 0.0, state_count)
    estimate, covariance = estimators.estimate_occupancy(table, initial_states=np.arange(state_count))
    matrix = estimate[-1].reshape(state_count, state_count)
    is_estimable &= is_followed | (matrix @ ~absorbing == 0)
    variances, directions = np.linalg.eigh(covariance[-1])
    return np.where((is_estimable | absorbing)[:, None], matrix, np.nan), directions * np.sqrt(
        variances.clip(0)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class AalenJohansenEstimator:
    """Its estimate is the transition matrix from time 0 to 1, of the subjects whose covariates are zero."""

    predictions: tuple[Prediction, ...]
    pattern_masks: tuple[np.ndarray, ...]  # for each prediction
    level: float
    has_standard_errors: bool

    def estimate_batch(self, batch: Batch) -> Estimates:
        """Estimate from each replicate of `batch`."""
        truth = batch.cell.truth
        visits = Visits(*map(np.asarray, batch.data))
        state_count = len(truth.states)
        is_reference = ~truth.design[1:].any(axis=0)
        matrices = np.zeros((batch.size, state_count, state_count))
        factors = np.zeros((batch.size, state_count**2, state_count**2))
        element_count = sum(len(prediction.indices) for prediction in self.predictions)
        predictions = np.zeros((batch.size, 4, element_count))
        for index in range(batch.count):
            sojourns = _extract_sojourns(visits, index, is_reference, truth)
            matrices[index], factors[index] = _estimate_matrix(sojourns, truth.absorbing)
            if self.predictions:
                predictions[index] = np.hstack(
                    [
                        self._predict(prediction, _extract_sojourns(visits, index, mask, truth), truth)
                        for prediction, mask in zip(self.predictions, self.pattern_masks, strict=True)
                    ]
                )
        return Estimates(
            estimate=matrices,
            status=np.full(batch.size, Status.OK.value, np.int32),
            covariance_factor=factors if self.has_standard_errors else None,
            null_directions=np.zeros_like(factors[..., :1]) if self.has_standard_errors else None,
            predictions=predictions if self.predictions else None,
        )

    def _predict(self, prediction: Prediction, sojourns: Sojourns, truth: Truth) -> np.ndarray:
        if not sojourns.find_present(0.0).any():
            return np.full((4, len(prediction.indices)), np.nan)
        curves = Curves(
            sojourns=sojourns,
            states=truth.states,
            transitions=tuple((truth.states[origin], truth.states[target]) for origin, target in truth.pairs),
            start=0.0,
            time_unit="units of time",
        )
        times = cast(Numbers, prediction.keywords["t"])
        return prediction.select_values(_CURVES[prediction.method](curves, times, level=self.level))


def build_aalen_johansen_estimator(
    name: str, truth: Truth, predictions: tuple[Prediction, ...], level: float, has_standard_errors: bool
) -> AalenJohansenEstimator:
    """Return the estimator, after checking that it can estimate `predictions`."""
    return AalenJohansenEstimator(
        predictions=predictions,
        pattern_masks=tuple(_select_patterns(name, prediction, truth) for prediction in predictions),
        level=level,
        has_standard_errors=has_standard_errors,
    )
