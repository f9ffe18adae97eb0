"""Each quantity under `hazards`, from the state probabilities, durations and transition counts."""

from collections.abc import Callable, Mapping

import numpy as np

from jaxmarkov.continuous.estimation.multistart import build_state_map
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.prediction.hazard_solvers import (
    Structure,
    accrue_on_forward_clock,
    accrue_on_reset_clock,
)
from jaxmarkov.continuous.prediction.rate_items import RateItems, multiply_matrices
from jaxmarkov.core.accrual.process import Accrual
from jaxmarkov.core.model.hazards import compute_log_hazard
from jaxmarkov.core.precision import Values
from jaxmarkov.inference import quantities
from jaxmarkov.inference.quantities import Formula


def build_structure(bound: BoundModel) -> Structure:
    """Return the latent transitions of a model with `hazards`."""
    assert bound.hazards is not None
    basis = bound.space.latent.transition_basis
    return Structure(
        origins=basis.sum(axis=2),
        destinations=basis.sum(axis=1),
        is_weibull=bound.hazards.is_latent_weibull,
        state_map=build_state_map(bound.space),
    )


def accrue(bound: BoundModel, items: RateItems, structure: Structure, discount: float) -> Accrual:
    """Return the values [item, variant, segment, reported from-state, ...] on the clock of `bound`."""
    assert bound.hazards is not None
    if not bound.hazards.is_reset:
        return accrue_on_forward_clock(items, structure, discount)
    log_rates = items.points.log_rates
    is_homogeneous = np.allclose(log_rates, log_rates[:, :1], rtol=0, atol=1e-13)
    if items.tangents is not None:  # an effect of zero may still have a standard error
        is_homogeneous &= np.allclose(items.tangents.log_rates, items.tangents.log_rates[:, :, :1], 0, 1e-13)
    return accrue_on_reset_clock(items, structure, discount, is_homogeneous)


def apply_baseline(bound: BoundModel, items: RateItems, elapsed: np.ndarray) -> RateItems:
    """Return `items` with the constant rates that hold at the times `elapsed` [item, segment]."""
    assert bound.hazards is not None and items.clock_starts is not None and items.points.shapes is not None
    is_weibull = bound.hazards.is_latent_weibull
    shapes = items.points.shapes[:, None]
    clock = (items.clock_starts[:, None] + elapsed)[..., None]
    log_factors = compute_log_hazard(is_weibull, shapes, clock)
    points = items.points._replace(
        log_rates=(items.points.log_rates + log_factors).clip(-600, 300), shapes=None
    )
    if (tangents := items.tangents) is not None:
        assert tangents.shapes is not None
        log_clock = np.log(np.where(clock > 0, clock, 1.0))
        derivatives = np.where(is_weibull, 1 + np.exp(shapes * is_weibull) * log_clock, clock)
        log_rates = tangents.log_rates + derivatives[:, None] * tangents.shapes[:, :, None]
        tangents = tangents._replace(log_rates=log_rates, shapes=None)
    return items._replace(points=points, tangents=tangents)


def _build_entry_matrix(bound: BoundModel) -> np.ndarray:
    """Return [latent transition, state]: 1 at the state that a transition enters from another state."""
    latent = bound.space.latent
    return latent.transition_basis.sum(axis=1) @ latent.membership * (latent.transition_indices >= 0)[:, None]


def _accrue_until_targets(bound: BoundModel, items: RateItems, targets: np.ndarray) -> Accrual:
    """Return the values of the process in which the states in `targets` [state] are absorbing."""
    structure = build_structure(bound)
    origins = structure.origins * (1 - bound.space.latent.membership @ targets)
    return accrue(bound, items, structure._replace(origins=origins), 0.0)


def _accrue_first_sojourn(bound: BoundModel, items: RateItems) -> Accrual:
    """Return the values of movers until they leave their first state, so that no clock is reset."""
    structure = build_structure(bound)
    destinations = structure.destinations * (bound.space.latent.transition_indices < 0)[:, None]
    movers = items._replace(
        points=items.points._replace(stayer_logits=None),
        tangents=items.tangents and items.tangents._replace(stayer_logits=None),
    )
    return accrue_on_forward_clock(movers, structure._replace(destinations=destinations), 0.0)


def _compute_sojourn(bound: BoundModel, items: RateItems, argument: Values) -> np.ndarray:
    return _accrue_first_sojourn(bound, items).durations.sum(axis=-1, keepdims=True)


def _compute_next_state(bound: BoundModel, items: RateItems, argument: Values) -> np.ndarray:
    return multiply_matrices(_accrue_first_sojourn(bound, items).counts, _build_entry_matrix(bound))


def _compute_occupancy(bound: BoundModel, items: RateItems, argument: Values) -> np.ndarray:
    return accrue(bound, items, build_structure(bound), 0.0).occupancy @ bound.space.latent.membership


def _compute_length_of_stay(bound: BoundModel, items: RateItems, discount: Values) -> np.ndarray:
    durations = accrue(bound, items, build_structure(bound), float(discount)).durations
    return multiply_matrices(durations, bound.space.latent.membership)


def _compute_visits(bound: BoundModel, items: RateItems, discount: Values) -> np.ndarray:
    counts = accrue(bound, items, build_structure(bound), float(discount)).counts
    return multiply_matrices(counts, _build_entry_matrix(bound))


def _compute_first_passage(bound: BoundModel, items: RateItems, targets: Values) -> np.ndarray:
    durations = _accrue_until_targets(bound, items, targets).durations
    return multiply_matrices(durations, 1 - bound.space.latent.membership @ targets[:, None])


def _compute_passage_probability(bound: BoundModel, items: RateItems, argument: Values) -> np.ndarray:
    identity = np.eye(len(bound.space.states))
    columns = [
        multiply_matrices(_accrue_until_targets(bound, items, target).counts, entries[:, None])
        for target, entries in zip(identity, _build_entry_matrix(bound).T, strict=True)
    ]
    probabilities = np.concatenate(columns, axis=-1)
    probabilities[:, 0] += identity
    return probabilities


# Each returns [item, variant, segment, from-state, column], as its key does for constant rates.
FORMULAS: Mapping[Formula, Callable[[BoundModel, RateItems, Values], np.ndarray]] = {
    quantities.SOJOURN.formula: _compute_sojourn,
    quantities.NEXT_STATE.formula: _compute_next_state,
    quantities.TRANSITION_MATRIX.formula: _compute_occupancy,
    quantities.LENGTH_OF_STAY.formula: _compute_length_of_stay,
    quantities.VISITS.formula: _compute_visits,
    quantities.FIRST_PASSAGE.formula: _compute_first_passage,
    quantities.PASSAGE_PROBABILITY.formula: _compute_passage_probability,
}
