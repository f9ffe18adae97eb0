"""The true states of censored, misclassified and hidden rows."""

import dataclasses

import numpy as np
import pandas as pd

from jaxmarkov.continuous.estimation import multistart
from jaxmarkov.continuous.estimation.frailty import compute_frailty_posterior
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.estimation.kernels import RowFunction, compute_row_logliks
from jaxmarkov.continuous.estimation.rate_objectives import build_history_objective
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.core.likelihoods.decoding import decode_states, smooth_states
from jaxmarkov.data.histories import HIDDEN_LABEL, PANEL
from jaxmarkov.errors import InputError


def _evaluate_rows(
    bound: BoundModel,
    solution: Solution,
    row_function: RowFunction,
    result: np.ndarray,
    frailties: np.ndarray | None,
) -> np.ndarray:
    if bound.records.first.all():  # packing needs an interval, and one of length zero changes no probability
        records = bound.records.take(np.append(np.arange(len(result)), -1))
        records.first[-1] = records.is_misclassifiable[-1] = False
        records.code[-1] = len(bound.space.codes)
        records.kind[-1] = PANEL
        records.outcomes[:, -1] = np.nan
        mask = np.vstack([bound.space.code_to_state_mask, np.ones(len(bound.space.states), bool)])
        space = dataclasses.replace(bound.space, code_to_state_mask=mask)
        extended = dataclasses.replace(bound, space=space).with_records(records)
        return _evaluate_rows(
            extended, solution, row_function, np.concatenate([result, result[:1]]), frailties
        )[:-1]
    objective = build_history_objective(bound, multistart.build_core_model(bound), frailties=frailties)
    for rows, values in objective.iterate_row_values(
        bound.transform.project_coefficients(solution.coefficients), row_function
    ):
        is_last_step = np.append(rows[1:] != rows[:-1], True)  # the last step includes the observation
        result[rows[is_last_step]] = values[is_last_step]
    return result


def check_histories_are_possible(bound: BoundModel, solution: Solution) -> None:
    """Raise `InputError` for a history that has probability zero, and so no most probable states."""
    frailties = None if bound.frailty is None else np.zeros(len(bound.frailty.labels))
    is_impossible = ~np.isfinite(
        _evaluate_rows(bound, solution, compute_row_logliks, np.zeros(len(bound.records.time)), frailties)
    )
    if is_impossible.any():
        raise InputError(
            f"The fitted model rules out the history at {bound.histories.format_rows(is_impossible)}. "
            "Correct or remove those rows."
        )


def _build_row_index(bound: BoundModel) -> pd.MultiIndex:
    records = bound.records
    spec = bound.spec
    return pd.MultiIndex.from_arrays(
        [bound.histories.subjects[records.subject], records.time], names=[spec.subject, spec.time]
    )


def tabulate_viterbi_path(bound: BoundModel, solution: Solution) -> pd.DataFrame:
    """Return each row's index in the source, its observed state, and its state on the most probable path."""
    space = bound.space
    frailties = (
        None if bound.frailty is None else compute_frailty_posterior(bound, solution.coefficients).mean
    )
    path = _evaluate_rows(bound, solution, decode_states, np.zeros(len(bound.records.time), int), frailties)
    labels = np.array([None if code == HIDDEN_LABEL else code for code in space.codes], object)
    table = {
        "row": bound.histories.row,
        "observed": labels[bound.records.code],
        "fitted": labels[space.latent.state_indices[path]],
    }
    if space.latent.is_expanded:
        table["latent"] = np.array(space.latent.states, object)[path]
    return pd.DataFrame(table, _build_row_index(bound))


def tabulate_state_probabilities(
    bound: BoundModel, solution: Solution, by_latent_state: bool
) -> pd.DataFrame:
    """Return the probability of each true state at each row, given the subject's whole history."""
    latent = bound.space.latent
    values = np.zeros((len(bound.records.time), len(latent.states)))
    if bound.frailty is None:
        values = _evaluate_rows(bound, solution, smooth_states, values, None)
    else:
        posterior = compute_frailty_posterior(bound, solution.coefficients)
        row_weights = posterior.weights[bound.frailty.subject_clusters[bound.records.subject]]
        for frailties, weight in zip(posterior.nodes.T, row_weights.T[..., None], strict=True):
            conditional = _evaluate_rows(bound, solution, smooth_states, np.zeros_like(values), frailties)
            values += np.where(weight > 0, weight * conditional, 0.0)
    if by_latent_state:
        return pd.DataFrame(values, _build_row_index(bound), pd.Index(latent.states, name="state"))
    return pd.DataFrame(
        values @ latent.membership, _build_row_index(bound), pd.Index(bound.space.states, name="state")
    )
