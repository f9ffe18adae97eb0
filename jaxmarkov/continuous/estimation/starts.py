"""Starting values from the data: crude rates, and variations of them for models with several maxima."""

from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.estimation import clustering, kernels
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.families import compute_start_values


class _StartRule(NamedTuple):
    rate_factor: float  # on the crude rates
    misclassification_odds: float
    log_rate_noise: float  # the standard deviation of a seeded perturbation


class _PhaseRule(NamedTuple):
    """Factors on a state's crude rates. Those of the phases in between are interpolated geometrically."""

    first_exit: float
    last_exit: float
    progression: float  # on the total rate out of the state


_START_RULES = (
    _StartRule(rate_factor=1.0, misclassification_odds=0.1, log_rate_noise=0.0),
    _StartRule(rate_factor=1.0, misclassification_odds=0.01, log_rate_noise=0.0),
    _StartRule(rate_factor=0.3, misclassification_odds=0.3, log_rate_noise=0.3),
    _StartRule(rate_factor=2.0, misclassification_odds=0.05, log_rate_noise=0.7),
)
# A hazard that falls, one that rises, one that falls at once, and one that falls late.
_PHASE_RULES = (
    _PhaseRule(first_exit=2.0, last_exit=0.4, progression=1.5),
    _PhaseRule(first_exit=0.3, last_exit=2.0, progression=1.5),
    _PhaseRule(first_exit=3.0, last_exit=0.9, progression=15.0),
    _PhaseRule(first_exit=1.2, last_exit=0.3, progression=0.2),
)


class _CrudeEstimates(NamedTuple):
    log_rates: np.ndarray  # [transition]
    initial_counts: np.ndarray  # [state]
    assignment: np.ndarray | None = None  # [row, state]: with outcomes, the provisional states


def _compute_crude_estimates(bound: BoundModel, assignment: np.ndarray | None = None) -> _CrudeEstimates:
    """Return crude estimates from the rows' codes, or from the probabilities in `assignment`."""
    records = bound.records
    weight = (records.weight * ~records.first)[1:]
    if not bound.is_from_counts:
        weight = weight / weight[weight > 0].mean()
    if assignment is None:
        code_to_state_mask = bound.space.code_to_state_mask
        code_count = len(code_to_state_mask)
        proportions = code_to_state_mask / code_to_state_mask.sum(axis=1, keepdims=True)
        origin = records.code[:-1]
        code_counts = np.bincount(origin * code_count + records.code[1:], weight, code_count**2)
        counts = proportions.T @ code_counts.reshape(code_count, -1) @ proportions
        exposure = np.bincount(origin, weight * np.diff(records.time), code_count) @ proportions
        initial_counts = np.bincount(records.code[records.first], minlength=code_count) @ proportions
    else:
        counts = (assignment[:-1].T * weight) @ assignment[1:]
        exposure = (weight * np.diff(records.time)) @ assignment[:-1]
        initial_counts = assignment[records.first].sum(axis=0)
        # Errors of assignment add as many spurious changes in one direction as in the other.
        is_reachable = bound.space.compute_possible_intervals(single_jump=False)[0]
        counts = np.maximum(counts - (counts * ~is_reachable).T, 0.2 * counts)
    rates = kernels.compute_crude_rates(counts, exposure, bound.space.transition_basis)
    return _CrudeEstimates(log_rates=np.log(rates), initial_counts=initial_counts, assignment=assignment)


def _expand_log_rates(bound: BoundModel, log_rates: np.ndarray, rule: _PhaseRule) -> np.ndarray:
    """Return the log rates of the latent transitions, for those of the reported ones."""
    latent = bound.space.latent
    if not latent.has_phases:
        return log_rates
    origin = latent.transition_basis.sum(axis=2).argmax(axis=1)
    state = latent.state_indices[origin]
    phase_count = latent.membership[~latent.is_stayer].sum(axis=0)[state]
    position = (origin - latent.first_phases[state]) / np.maximum(phase_count - 1, 1)
    exit_shifts = (1 - position) * np.log(rule.first_exit) + position * np.log(rule.last_exit)
    total_rates = np.exp(log_rates) @ bound.space.transition_basis.sum(axis=2)
    return np.where(
        latent.transition_indices < 0,
        np.log(total_rates[state] * rule.progression * np.maximum(phase_count - 1, 1)),
        log_rates[latent.transition_indices] + exit_shifts * (phase_count > 1),
    )


def _compute_stayer_logits(bound: BoundModel) -> np.ndarray:
    """Return logits [state] of half the proportion who are never seen to leave their first state."""
    records = bound.records
    allowed = bound.space.code_to_state_mask[records.code]
    stayed = np.logical_and.reduceat(allowed, np.flatnonzero(records.first)).sum(axis=0)
    proportions = (stayed + 1) / (allowed[records.first].sum(axis=0) + 2) / 2
    return np.log(proportions / (1 - proportions))


def _set_outcome_values(
    bound: BoundModel, coefficients: dict[str, np.ndarray], assignment: np.ndarray
) -> None:
    """Set the whitened intercepts of the outcomes in `coefficients`, from the rows of each state."""
    for group in bound.outcome_groups:
        outcomes = bound.records.outcomes[group.outcome_index]
        is_recorded = ~np.isnan(outcomes)
        weights = assignment[is_recorded][:, group.state_indices].T + 1e-6
        values = np.array(
            [compute_start_values(group.family, outcomes[is_recorded], row / row.sum()) for row in weights]
        ).T
        inverse_unit = bound.transform.whitening_factors[group.location_predictor][0, 0]
        coefficients[group.location_predictor][0] = values[0] * inverse_unit
        if group.shape_predictor is not None:
            coefficients[group.shape_predictor][0] = values[1:].ravel()


def _build_start(bound: BoundModel, crude: _CrudeEstimates, rule_index: int, phase_index: int) -> np.ndarray:
    """Return θ for one of `_START_RULES` and one of `_PHASE_RULES`, with no covariate effects."""
    rule = _START_RULES[rule_index]
    space = bound.space
    whitened = np.zeros(len(bound.transform.offset))
    coefficients = bound.parameter_index.split_coefficients(whitened)
    log_rates = _expand_log_rates(
        bound, crude.log_rates + np.log(rule.rate_factor), _PHASE_RULES[phase_index]
    )
    coefficients["intensity"][0] = log_rates
    if rule.log_rate_noise:
        rng = np.random.default_rng(rule_index)
        coefficients["intensity"][0] += rng.normal(0, rule.log_rate_noise, len(log_rates))
    if space.misclassification_mask is not None:
        off_diagonal = 1 - np.eye(len(space.states))
        coefficients["misclassification"][0] = np.log(rule.misclassification_odds) * off_diagonal.ravel()
    if space.initial_mask is not None:
        counts = crude.initial_counts + 0.5
        coefficients["initial"][0] = np.log(counts / counts[space.initial_mask][0])
    if space.stayers:
        coefficients["stayer"][0] = _compute_stayer_logits(bound)
    if crude.assignment is not None:
        _set_outcome_values(bound, coefficients, crude.assignment)
    start: np.ndarray = bound.transform.basis.T @ whitened
    return start


def _list_crude_estimates(bound: BoundModel, count: int | None = None) -> list[_CrudeEstimates]:
    """Return the crude estimates, with outcomes for up to `count` plausible assignments of states."""
    if not bound.outcome_groups:
        return [_compute_crude_estimates(bound)]
    return [
        _compute_crude_estimates(bound, item) for item in clustering.assign_states(bound).plausible[:count]
    ]


def compute_default_start(bound: BoundModel) -> np.ndarray:
    """Return the first of `list_starts`: the crude rates with no effects."""
    return _build_start(bound, _list_crude_estimates(bound, 1)[0], 0, 0)


def list_starts(bound: BoundModel) -> np.ndarray:
    """Return the θ [start, parameter] that every fit of the model tries, the default first."""
    space = bound.space
    phase_count = len(_PHASE_RULES) if space.phases else 1
    rule_count = 1 if space.misclassification_mask is None else len(_START_RULES)
    return np.array(
        [
            _build_start(bound, crude, index % rule_count, index % phase_count)
            for crude in _list_crude_estimates(bound)
            for index in range(max(phase_count, rule_count))
        ]
    )


def list_fallback_starts(bound: BoundModel) -> np.ndarray:
    """Return further θ [start, parameter], for a fit that may have stopped at a local maximum."""
    crude = _list_crude_estimates(bound, 1)[0]
    rule_indices = range(1, len(_START_RULES)) if bound.space.misclassification_mask is None else ()
    starts = [_build_start(bound, crude, index, index - 1) for index in rule_indices]
    if bound.outcome_groups:
        assignments = clustering.assign_states(bound, is_exhaustive=True).others
        starts += [_build_start(bound, _compute_crude_estimates(bound, item), 0, 0) for item in assignments]
    return np.array(starts)
