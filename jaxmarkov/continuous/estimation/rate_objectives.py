"""Baseline hazards and frailties in the core model, and maximisation in coordinates that suit a Weibull."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.estimation import rate_packing
from jaxmarkov.continuous.estimation.interval_packing import PackedBlocks
from jaxmarkov.continuous.estimation.objective import BlockedObjective
from jaxmarkov.continuous.model.bound_model import BoundModel
from jaxmarkov.core.likelihoods.protocol import change_basis
from jaxmarkov.core.model.hazards import BaselineHazards, compute_log_hazard
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.model.predictors import LinearPredictor
from jaxmarkov.core.optimize.newton import OptimizerState


def _replace_intensity(model: MultiStateModel, intensity: LinearPredictor) -> MultiStateModel:
    return model._replace(predictors=model.predictors | {"intensity": intensity})


def add_rate_factors(bound: BoundModel, model: MultiStateModel) -> MultiStateModel:
    """Return the `model` of the whitened coefficients with the baseline hazards and frailty of `bound`."""
    transform = bound.transform
    if bound.hazards is not None:
        assert transform.shape_whitening is not None
        # The baseline hazards are not centred, so the intercepts must not be.
        loadings = transform.shape_whitening.loadings.T / transform.shape_whitening.scales
        offset = model.intensity.offset.copy()
        basis = model.intensity.basis.copy()
        offset[0] -= loadings @ model.predictors["hazard"].offset[0]
        basis[0] -= loadings @ model.predictors["hazard"].basis[0]
        baseline = BaselineHazards(
            is_weibull=bound.hazards.is_latent_weibull,
            offset=bound.get_shapes(transform.origin),
            basis=np.ascontiguousarray(bound.get_shapes(transform.jacobian.T).T),
            log_centre=np.zeros(offset.shape[1]),
        )
        model = _replace_intensity(model, LinearPredictor(offset=offset, basis=basis, baseline=baseline))
    if bound.frailty is not None:
        intensity = model.intensity._replace(
            offset=np.pad(model.intensity.offset, ((0, 1), (0, 0))),
            basis=np.pad(model.intensity.basis, ((0, 1), (0, 0), (0, 0))),
        )
        model = _replace_intensity(model, intensity)._replace(frailty_mask=bound.frailty.transition_mask)
    return model


def compute_typical_log_factors(bound: BoundModel, coefficients: np.ndarray) -> np.ndarray | float:
    """Return the log baseline hazards [latent transition] at the centre of the clock, or 0 without any."""
    if bound.hazards is None:
        return 0.0
    assert bound.clock_moments is not None
    is_weibull = bound.hazards.is_latent_weibull
    mean = bound.clock_moments.mean @ bound.hazards.to_latent
    clock = np.where(is_weibull, np.exp(mean * is_weibull), mean)
    return compute_log_hazard(is_weibull, bound.get_shapes(coefficients), clock)


def compute_typical_log_rates(bound: BoundModel, parameters: np.ndarray) -> np.ndarray:
    """Return the log intensities [pattern, latent transition] at θ, at the centre of the clock."""
    coefficients = bound.transform.compute_coefficients(parameters)
    return bound.compute_log_rates(coefficients) + compute_typical_log_factors(bound, coefficients)


class _Centring(NamedTuple):
    """Coordinates φ in which a Weibull intercept is the log rate at the centre c of the log clock.

    That rate is linear in k, but θ has log k. So on a clock far from 0, such as age, the likelihood in θ
    has a narrow curved ridge, along which Newton's method takes many short steps.
    """

    baseline: BaselineHazards
    directions: np.ndarray  # [transition, θ]: each changes one intercept and nothing else

    def compute_shift(self, point: np.ndarray) -> np.ndarray:
        """Return φ - θ at a `point` in either, which have the same shapes."""
        return self.baseline.compute_centring(self.baseline.compute_shapes(point)) @ self.directions

    def convert_state(self, state: OptimizerState) -> OptimizerState:
        """Convert `state` from φ to θ. The informations are exact where the intercepts' scores vanish."""
        baseline = self.baseline
        slopes = baseline.log_centre * np.expm1(
            baseline.compute_shapes(state.parameters) * baseline.is_weibull
        )
        jacobian = np.eye(len(state.parameters)) + self.directions.T * slopes @ baseline.basis
        return state._replace(
            parameters=state.parameters - self.compute_shift(state.parameters),
            trial=state.trial - self.compute_shift(state.trial),
            evaluation=change_basis(state.evaluation, jacobian),
        )


def _build_centring(model: MultiStateModel, log_centres: np.ndarray) -> _Centring:
    """Centre each intercept that is free: no constraint ties it, and no prior applies to it."""
    assert model.intensity.baseline is not None
    others = [predictor.basis for name, predictor in model.predictors.items() if name != "intensity"]
    bases = [model.intensity.basis, *others, *([] if model.penalty is None else [model.penalty.basis])]
    loadings = np.concatenate([basis.reshape(-1, basis.shape[-1]) for basis in bases])
    intercepts = np.eye(len(loadings), len(log_centres))
    directions = np.linalg.lstsq(loadings, intercepts)[0]
    is_free = np.abs(loadings @ directions - intercepts).max(axis=0) < 1e-9
    baseline = model.intensity.baseline._replace(log_centre=log_centres * is_free)
    return _Centring(baseline=baseline, directions=directions.T)


class RateObjective(BlockedObjective):
    """The log-likelihood of a model with baseline hazards, or the base of one with a frailty."""

    supports_batches = False

    def __init__(
        self, bound: BoundModel, model: MultiStateModel, pack_data: Callable[[bool], list[PackedBlocks]]
    ) -> None:
        super().__init__(pack_data, model, bound.records.weight)
        self._log_centres = np.zeros(0)
        if bound.hazards is not None and bound.clock_moments is not None:
            self._log_centres = bound.clock_moments.mean * bound.hazards.is_weibull @ bound.hazards.to_latent

    def _maximize_model(
        self, start: np.ndarray, weight: np.ndarray | None, model: MultiStateModel, tolerance: float | None
    ) -> OptimizerState:
        return super().maximize(start, weight, model, tolerance)

    def maximize(
        self,
        start: np.ndarray,
        weight: np.ndarray | None = None,
        model: MultiStateModel | None = None,
        tolerance: float | None = None,
    ) -> OptimizerState:
        """Maximise from `start`, with centred Weibull intercepts. The arguments and the result are in θ."""
        model = model or self.model
        if not self._log_centres.any():
            return self._maximize_model(start, weight, model, tolerance)
        centring = _build_centring(model, self._log_centres)
        centred = _replace_intensity(model, model.intensity._replace(baseline=centring.baseline))
        with np.errstate(invalid="ignore", over="ignore"):
            state = self._maximize_model(start + centring.compute_shift(start), weight, centred, tolerance)
            return centring.convert_state(state)


def build_hazard_objective(bound: BoundModel, model: MultiStateModel) -> RateObjective:
    """Return the likelihood of `bound`, which has `hazards` and no frailty."""
    return RateObjective(bound, model, functools.partial(rate_packing.pack_data, bound))


def build_history_objective(
    bound: BoundModel,
    model: MultiStateModel,
    treat_entry_as_panel: bool = False,
    frailties: np.ndarray | None = None,
) -> BlockedObjective:
    """Return the whole histories of any model for the forward algorithm, given its `frailties` [cluster]."""
    if bound.frailty is not None:
        if frailties is None:
            raise ValueError("The histories of a model with a frailty are conditional on `frailties`.")
        offset = np.vstack([model.intensity.offset[:-1], model.frailty_mask])
        model = _replace_intensity(model, model.intensity._replace(offset=offset))
    return BlockedObjective(
        lambda share_patterns: [
            rate_packing.pack_histories(bound, share_patterns, treat_entry_as_panel, frailties)
        ],
        model,
        bound.records.weight,
    )
