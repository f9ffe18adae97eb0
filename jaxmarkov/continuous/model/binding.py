"""Validation of a model against its data, and construction of the `BoundModel`."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxmarkov.continuous.model import formulas, hazards, missing, outcomes
from jaxmarkov.continuous.model.bound_model import BoundModel, Conventions
from jaxmarkov.continuous.model.covariates import (
    build_covariates,
    build_time_scale,
    list_covariate_columns,
    rebuild_covariates,
)
from jaxmarkov.continuous.model.families import compute_location_unit
from jaxmarkov.continuous.model.frailty import build_frailty, check_clusters
from jaxmarkov.continuous.model.parameter_index import build_parameter_index
from jaxmarkov.continuous.model.priors import build_priors
from jaxmarkov.continuous.model.row_covariates import RowCovariates, build_row_covariates, find_dependent_rows
from jaxmarkov.continuous.model.segments import Records, split_at_breaks
from jaxmarkov.continuous.model.spec import ModelSpec
from jaxmarkov.continuous.model.state_space import StateSpace, build_state_space, check_transitions
from jaxmarkov.continuous.model.transform import build_parameter_transform, whiten_design
from jaxmarkov.data import Histories
from jaxmarkov.data.histories import ENTRY, HIDDEN_LABEL, PANEL
from jaxmarkov.data.read_options import format_count
from jaxmarkov.data.subject_columns import (
    drop_weightless_subjects,
    encode_clusters,
    get_numeric_column,
    read_weights,
)
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.validation import format_transition


def list_model_columns(spec: ModelSpec) -> list[str]:
    """Return the columns that the model reads, other than the subject, the time and the state."""
    row_variables = [name for formula in spec.row_formulas for name in formulas.parse_variables(formula)]
    names = [*list_covariate_columns(spec), spec.weights, spec.known, spec.cluster, *spec.outcomes]
    names.append(spec.frailty_column)
    names += [name for name in row_variables if name != spec.time]
    return list(dict.fromkeys(filter(None, names)))


def _find_dependent_states(spec: ModelSpec, space: StateSpace, column: str) -> np.ndarray:
    """Mask the states that have an exit rate which depends on a column."""
    if column in spec.breaks or isinstance(spec.covariates, str):
        return ~space.absorbing
    by_transition = [spec.covariates.get(format_transition(pair), "") for pair in space.transitions]
    is_used = [bool(formula) and column in formulas.parse_variables(formula) for formula in by_transition]
    return space.transition_basis[is_used].any(axis=(0, 2))


def _drop_incomplete_rows(histories: Histories, spec: ModelSpec) -> Histories:
    """Drop the intervals whose likelihood needs a missing value."""
    complete = histories
    incomplete = [name for name in list_covariate_columns(spec) if pd.isna(histories.columns[name]).any()]
    if incomplete:
        space = build_state_space(spec, histories)
        origin_masks = {name: _find_dependent_states(spec, space, name) for name in incomplete}
        is_misclassifiable = _find_misclassifiable_rows(spec, histories, histories.kind)
        is_uncertain = is_misclassifiable | histories.get_state_mask(
            [HIDDEN_LABEL, *spec.phases, *spec.stayers]
        )
        histories = missing.drop_incomplete_intervals(histories, space, origin_masks, is_uncertain)
    if spec.clock == "reset":
        hazards.check_entries_are_known(complete, histories)
    return histories


def _drop_unusable_rows(histories: Histories, spec: ModelSpec) -> Histories:
    """Drop subjects without weight, and intervals whose likelihood needs a missing value."""
    histories = _drop_incomplete_rows(drop_weightless_subjects(histories, spec.weights), spec)
    if histories.first.all():
        raise InputError(
            f"No subject has two usable rows, so there is no interval to fit. Check that {spec.subject!r} "
            f"holds the subjects. {' '.join(histories.notices)}".strip()
        )
    return histories


def _find_misclassifiable_rows(spec: ModelSpec, histories: Histories, kind: np.ndarray) -> np.ndarray:
    is_misclassifiable = (kind != ENTRY) & bool(spec.misclassification)
    if spec.emissions:
        is_misclassifiable &= ~histories.get_state_mask([HIDDEN_LABEL])
    if spec.known is None:
        return is_misclassifiable
    known = np.nan_to_num(get_numeric_column(histories, spec.known, "known"))
    is_invalid = (known != 0) & (known != 1)
    if is_invalid.any():
        raise InputError(
            f"The column {spec.known!r} must hold 0 or 1. Correct {histories.format_rows(is_invalid)}."
        )
    return is_misclassifiable & (known == 0)


def bind_model(spec: ModelSpec, histories: Histories, is_from_counts: bool = False) -> BoundModel:
    """Check the model against the histories, and prepare both for fitting."""
    return bind_rows(spec, _drop_unusable_rows(histories, spec), is_from_counts, Conventions())


def _fix_known_initial(spec: ModelSpec, histories: Histories) -> ModelSpec:
    """Set `initial` to the observed proportions if every first row is known: the likelihood omits it then."""
    if not spec.known or spec.initial is not None or spec.initial_covariates:
        return spec
    is_uncertain = _find_misclassifiable_rows(spec, histories, histories.kind)
    if ((is_uncertain | histories.get_state_mask([HIDDEN_LABEL])) & histories.first).any():
        return spec
    is_counted = histories.starts & ~histories.get_state_mask(spec.censored)
    totals = np.bincount(histories.state, read_weights(histories, spec.weights) * is_counted)
    proportions = {
        histories.states[index]: float(totals[index] / totals.sum()) for index in np.flatnonzero(totals)
    }
    return dataclasses.replace(spec, initial=proportions or None)


def _check_uncertain_rows(space: StateSpace, histories: Histories, code: np.ndarray) -> None:
    """Raise `InputError` for rows whose likelihood a model with hidden or latent states does not define."""
    is_hidden = histories.get_state_mask([HIDDEN_LABEL])
    if (is_timed := is_hidden & (histories.kind != PANEL) & ~histories.first).any():
        raise InputError(
            f"An exact or entry row needs its state, which is empty at {histories.format_rows(is_timed)}. "
            "Fill it in, or mark the row as panel in `observation`."
        )
    has_several = space.code_to_state_mask @ (space.latent.membership.sum(axis=0) > 1)
    if (is_resumed := histories.first & ~histories.starts & has_several[code]).any():
        raise InputError(
            f"Observation resumes after a gap at {histories.format_rows(is_resumed)}, in a state of `phases` "
            "or `stayers`, whose latent state depends on the gap. End those histories at the gap."
        )


def _encode_records(
    spec: ModelSpec, space: StateSpace, histories: Histories, groups: tuple[outcomes.OutcomeGroup, ...]
) -> Records:
    """Return the records of `histories`, without covariates or time scales, after checking their states."""
    codes = [space.codes.index(state) for state in histories.states]
    code = np.array(codes)[histories.state]
    kind = histories.kind.astype(int)
    is_misclassifiable = _find_misclassifiable_rows(spec, histories, kind)
    is_repeated = (kind[1:] == ENTRY) & (code[1:] == code[:-1]) & ~is_misclassifiable[:-1]
    kind[1:][is_repeated & (space.code_to_state_mask @ space.absorbing)[code[1:]]] = PANEL
    if groups or spec.phases or spec.stayers:
        _check_uncertain_rows(space, histories, code)
    check_transitions(
        space, histories, code, kind, is_misclassifiable, single_jump=spec.method == "approximate"
    )
    empty = np.zeros((0, len(code)))
    outcome_values = empty
    if groups:
        state_mask, expanded_code = space.expand_codes(code, is_misclassifiable)
        may_emit = (state_mask @ np.isin(space.states, list(spec.emissions)) > 0)[expanded_code]
        outcome_values = outcomes.read_outcomes(spec, histories, groups, may_emit)
    return Records(
        subject=histories.subject,
        time=histories.time,
        code=code,
        kind=kind,
        first=histories.first,
        is_misclassifiable=is_misclassifiable,
        weight=read_weights(histories, spec.weights),
        covariates=empty,
        time_scale_values=empty,
        source=np.arange(len(code)),
        outcomes=outcome_values,
    )


def _compute_row_whitening(
    groups: tuple[outcomes.OutcomeGroup, ...], row_covariates: dict[str, RowCovariates], records: Records
) -> dict[str, np.ndarray]:
    """Return the whitening factors of the predictors that have row covariates, or a unit of their own."""
    factors = {}
    for predictor, covariates in row_covariates.items():
        dependent = records.take(find_dependent_rows(groups, records, predictor))
        factors[predictor] = whiten_design(covariates.build_design(dependent), dependent.weight)[1]
    for group in groups:
        values = records.outcomes[group.outcome_index]
        unit = compute_location_unit(group.family, values[~np.isnan(values)])
        factors[group.location_predictor] = factors.get(group.location_predictor, np.eye(1)) / unit
    return factors


def _add_intensity_design(
    records: Records, design: np.ndarray, scale_values: Sequence[np.ndarray]
) -> Records:
    time_scale_values = np.array(scale_values).reshape(-1, len(records.time))
    return records._replace(covariates=design, time_scale_values=time_scale_values)


def bind_rows(
    spec: ModelSpec, histories: Histories, is_from_counts: bool, conventions: Conventions
) -> BoundModel:
    """Bind `spec` to `histories` from which the unusable rows have been dropped."""
    if conventions.condition_on_known_first_row:
        spec = _fix_known_initial(spec, histories)
    if spec.cluster is not None:
        encode_clusters(histories, spec.cluster)
    space = build_state_space(spec, histories)
    groups = outcomes.list_outcome_groups(spec, space)
    records = _encode_records(spec, space, histories, groups)
    outcomes.check_outcomes_vary(spec, records.outcomes)
    families = hazards.build_hazards(spec, space)
    scales_and_values = [build_time_scale(spec, histories, column) for column in spec.breaks]
    time_scales = tuple(time_scale for time_scale, _ in scales_and_values)
    covariates, design = build_covariates(spec, histories, time_scales, conventions)
    records = _add_intensity_design(records, design, [values for _, values in scales_and_values])
    row_covariates = build_row_covariates(spec, histories, covariates, groups, records)
    terms = covariates.terms
    parameter_index = build_parameter_index(
        spec,
        space,
        [*terms.variables_by_column, *(name for time_scale in time_scales for name in time_scale.periods)],
        terms.columns_by_formula,
        groups,
        {predictor: item.columns for predictor, item in row_covariates.items()},
        families,
    )
    build_priors(spec, parameter_index)  # validates `priors` and `smoothing`
    segments = split_at_breaks(records, time_scales, covariates)
    whitened_design, whitening_factor = whiten_design(
        segments.design, np.bincount(segments.pattern, records.weight[segments.row])
    )
    whitening_factors = {"intensity": whitening_factor} | _compute_row_whitening(
        groups, row_covariates, records
    )
    clock_moments = None
    shape_whitening = None
    if families is not None:
        hazards.check_clock(families, space, histories, records)
        clock_moments = hazards.compute_clock_moments(families, space, records)
        fixed_shapes = parameter_index.split_coefficients(parameter_index.fixed_values)["hazard"][0]
        shape_whitening = clock_moments.build_whitening(families, fixed_shapes)
    bound = BoundModel(
        spec=spec,
        histories=histories,
        space=space,
        terms=terms,
        time_scales=time_scales,
        parameter_index=parameter_index,
        transform=build_parameter_transform(parameter_index, whitening_factors, shape_whitening),
        records=records,
        segments=segments,
        whitened_design=whitened_design,
        covariates=covariates,
        conventions=conventions,
        outcome_groups=groups,
        row_covariates=row_covariates,
        is_from_counts=is_from_counts,
        hazards=families,
        clock_moments=clock_moments,
        frailty=build_frailty(spec, space, histories),
    )
    if bound.frailty is not None:
        sampling_weight = records.weight if bound.weight_type == "sampling" else None
        check_clusters(spec, bound.frailty, histories, sampling_weight)
    return bound


def rebind_model(bound: BoundModel, spec: ModelSpec, histories: Histories) -> BoundModel:
    """Return the model of `bound`, with its terms and θ, for other `histories` that `spec` has read."""
    spec = dataclasses.replace(spec, states=bound.space.states, transitions=bound.space.transitions)
    build_state_space(spec, histories)  # it rejects a label that the model lacks
    histories = _drop_incomplete_rows(histories, spec)
    groups = bound.outcome_groups
    records = _encode_records(spec, bound.space, histories, groups)
    covariates, design = rebuild_covariates(spec, histories, bound.covariates)
    scale_values = [build_time_scale(spec, histories, column)[1] for column in spec.breaks]
    records = _add_intensity_design(records, design, scale_values)
    row_covariates = build_row_covariates(spec, histories, covariates, groups, records, bound.row_covariates)
    if bound.hazards is not None:
        hazards.check_clock(bound.hazards, bound.space, histories, records)
    rebound = dataclasses.replace(
        bound,
        spec=spec,
        histories=histories,
        covariates=covariates,
        row_covariates=row_covariates,
        frailty=build_frailty(spec, bound.space, histories),
    )
    if bound.frailty is not None:
        rebound = rebound.refine_quadrature(bound.frailty.refinement)
    return rebound.with_records(records)


def list_assumptions(bound: BoundModel) -> list[str]:
    """Return what was dropped, assumed or converted in binding the model."""
    notices = list(bound.histories.notices)
    if bound.spec.transitions is None:
        transitions = format_list(map(format_transition, bound.space.transitions), 40)
        notices.append(f"No `transitions` were given, so the observed transitions are used: {transitions}.")
    for name, rate in bound.rates_of_advance.items():
        notices.append(
            f"{name} advances with time, by {rate:.4g} per unit of {bound.spec.time}, between rows "
            "and in predictions."
        )
    for name, levels in bound.terms.levels.items():
        if len(levels) == 1:
            notices.append(f"The covariate {name} has one level only, so it has no effect to estimate.")
    for time_scale, values in zip(bound.time_scales, bound.records.time_scale_values, strict=True):
        recorded = bound.histories.columns.get(time_scale.column, values)
        if time_scale.column != bound.spec.time and ((recorded != values) & ~pd.isna(recorded)).any():
            notices.append(
                f"{time_scale.column} never changes within a subject, so its bands take it as the value "
                "at the first row, which increases with time."
            )
    for name, values in zip(bound.spec.outcomes, bound.records.outcomes, strict=True):
        if ignored_count := int((np.isnan(values) & ~np.isnan(bound.histories.columns[name])).sum()):
            notices.append(
                f"Ignored {format_count(ignored_count, 'value')} of {name} in states that `emissions` omits."
            )
    if bound.space.phases:
        notices.append(
            f"A first row in state {format_list(bound.space.phases)} is taken to be in its first phase."
        )
    if bound.hazards is not None and bound.hazards.is_reset:
        notices.append("The reset clock takes each subject's first row as its entry into that state.")
    code_counts = np.bincount(bound.records.code, minlength=len(bound.space.codes))
    is_observed = bound.space.code_to_state_mask[code_counts > 0].any(axis=0)
    if not is_observed.all():
        unobserved = format_list(np.array(bound.space.states)[~is_observed])
        notices.append(f"No row is in the state {unobserved}. Check its spelling.")
    return notices
