"""Draws, on the host, of what simulated rows record where that depends on the rows' own covariates."""

import numpy as np

from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.segments import Records
from jaxmarkov.continuous.prediction.hidden import compute_row_probabilities
from jaxmarkov.data.histories import HIDDEN_LABEL, PANEL
from jaxmarkov.errors import InputError


def check_samplers(bound: BoundModel) -> None:
    """Raise `InputError` if a user's family cannot be sampled."""
    for group in bound.outcome_groups:
        if group.family.sample is None:
            raise InputError(
                f"The family {group.family.name!r} has no `sample` function, so it cannot be simulated. "
                "Give the `Family` one, or use the bootstrap over subjects."
            )


def sample_recorded_states(
    bound: BoundModel, coefficients: np.ndarray, rows: Records, state: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw the state that each of `rows` would record if misclassifiable, given its true `state`."""
    matrices = compute_row_probabilities(bound, "misclassification", coefficients, rows)
    cumulative = matrices[np.arange(len(state)), state].cumsum(axis=1)
    recorded: np.ndarray = (rng.random((len(state), 1)) * cumulative[:, -1:] < cumulative).argmax(axis=1)
    return recorded


def sample_outcome_values(
    bound: BoundModel,
    coefficients: np.ndarray,
    rows: Records,
    state: np.ndarray,
    is_recorded: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Draw the outcomes [outcome, row] for the true `state`; NaN unless `is_recorded` [outcome, row]."""
    outcomes = np.full(is_recorded.shape, np.nan)
    by_predictor = bound.parameter_index.split_coefficients(coefficients)
    for group in bound.outcome_groups:
        assert group.family.sample is not None
        locations = bound.compute_row_outputs(group.location_predictor, coefficients, rows)
        shapes = np.zeros(0) if group.shape_predictor is None else by_predictor[group.shape_predictor]
        for output, index in enumerate(group.state_indices):
            selected = is_recorded[group.outcome_index] & (state == index)
            parameters = shapes.ravel()[output :: len(group.state_indices)]
            outcomes[group.outcome_index, selected] = group.family.sample(
                rng, locations[selected, output], *parameters
            )
    return outcomes


def sample_emissions(
    bound: BoundModel,
    coefficients: np.ndarray,
    rows: Records,
    templates: Records,
    state: np.ndarray,
    rng: np.random.Generator,
) -> Records:
    """Return `rows` with outcomes drawn for their true `state`, and that state hidden as in the data.

    A row has the empty cells of its row in `templates`. Where that shows a state without outcomes, such as
    death, all outcomes are drawn.
    """
    space = bound.space
    is_listed = np.isin(space.states, list(bound.spec.emissions))
    is_replaced = ~(space.code_to_state_mask @ is_listed)[templates.code]
    is_recorded = ~np.isnan(templates.outcomes) | is_replaced
    outcomes = sample_outcome_values(bound, coefficients, rows, state, is_recorded, rng)
    hidden_code = space.codes.index(HIDDEN_LABEL)
    is_hidden = (templates.code == hidden_code) | (is_replaced & (bound.records.code == hidden_code).any())
    is_hidden &= is_listed[state] & (rows.kind == PANEL)
    code = np.where(rows.code == hidden_code, state, rows.code)
    return rows._replace(
        code=np.where(is_hidden, hidden_code, code),
        is_misclassifiable=rows.is_misclassifiable & ~is_hidden,
        outcomes=outcomes,
    )
