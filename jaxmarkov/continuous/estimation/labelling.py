"""The order of hidden states that the likelihood cannot tell apart, and whether states are distinct."""

import itertools
from collections.abc import Iterator

import numpy as np

from jaxmarkov.continuous.estimation.objective import BlockedObjective
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.core.optimize.newton import OptimizerState

_MAX_PERMUTED_STATES = 7
# States are distinct if a location differs by this much, on a log or logit scale or in the outcome's unit.
_MIN_SEPARATION = 0.7


def _get_locations(bound: BoundModel, parameters: np.ndarray) -> np.ndarray:
    """Return the locations [outcome, state] at the mean covariates, in whitened units; NaN if unlisted."""
    transform = bound.transform
    whitened = bound.parameter_index.split_coefficients(transform.offset + transform.basis @ parameters)
    locations = np.full((len(bound.spec.outcomes), len(bound.space.states)), np.nan)
    for group in bound.outcome_groups:
        locations[group.outcome_index, group.state_indices] = whitened[group.location_predictor][0]
    return locations


def has_overlapping_states(bound: BoundModel, parameters: np.ndarray) -> bool:
    """Return whether two states have similar locations for all outcomes, as at many local maxima."""
    if not bound.outcome_groups:
        return False
    locations = _get_locations(bound, parameters)
    separations = np.abs(locations[:, :, None] - locations[:, None]).max(axis=0)
    return bool((separations[np.triu_indices(len(separations), 1)] < _MIN_SEPARATION).any())


def _generate_symmetries(bound: BoundModel, locations: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the orders of states that keep the transitions and families, and sort `locations` better.

    The best order comes first. `order[state]` is the present state that takes that label.
    """
    listed = np.flatnonzero(~np.isnan(locations))
    ranked = listed[np.argsort(locations[listed])].tolist()
    adjacency = bound.space.transition_basis.sum(axis=0)
    for permuted in itertools.permutations(ranked) if len(listed) <= _MAX_PERMUTED_STATES else [ranked]:
        if np.array_equal(permuted, listed):
            return
        order = np.arange(len(locations))
        order[listed] = permuted
        keeps_families = all(
            set(order[list(group.state_indices)]) == set(group.state_indices)
            for group in bound.outcome_groups
        )
        if keeps_families and np.array_equal(adjacency[np.ix_(order, order)], adjacency):
            yield order


def _permute_parameters(bound: BoundModel, parameters: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Return the θ nearest to `parameters` with its states relabelled by `order`."""
    space = bound.space
    assert space.initial_mask is not None
    coefficients = bound.transform.compute_coefficients(parameters)
    views = bound.parameter_index.split_coefficients(coefficients)
    basis = space.transition_basis
    permutation = np.tensordot(basis[:, order][:, :, order], basis, ((1, 2), (1, 2)))
    for name in views.keys() & {"intensity", "hazard"}:
        views[name][:] = views[name] @ permutation
    logits = views["initial"][:, order]
    views["initial"][:] = logits - logits[:, space.initial_mask.argmax(), None]
    for group in bound.outcome_groups:
        outputs = np.searchsorted(group.state_indices, order[list(group.state_indices)])
        for name in filter(None, (group.location_predictor, group.shape_predictor)):
            views[name][:] = views[name].reshape(-1, len(outputs))[:, outputs].reshape(views[name].shape)
    return bound.transform.project_coefficients(coefficients)


def order_states(bound: BoundModel, objective: BlockedObjective, state: OptimizerState) -> OptimizerState:
    """Among labellings of equal likelihood, return that in which the first outcome's location rises."""
    if not bound.outcome_groups or bound.space.latent.is_expanded:
        return state
    # With a frailty, the quadrature nodes have moved since `state` was evaluated.
    max_difference = 100 * objective.tolerance if bound.frailty is None else 1e-2
    for order in _generate_symmetries(bound, _get_locations(bound, state.parameters)[0]):
        start = _permute_parameters(bound, state.parameters, order)
        relabelled = objective.maximize(start, tolerance=np.inf)
        if abs(relabelled.evaluation.loglik - state.evaluation.loglik) < max_difference:
            relabelled = objective.maximize(start)
            return relabelled._replace(steps=state.steps + relabelled.steps)
    return state
