"""Named parameters and their constraints.

Each named linear predictor has a coefficient matrix [design column, output], whose first design column
is the intercept. The coefficient vector concatenates these matrices, flattened.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.model.hazards import Hazards
from jaxmarkov.continuous.model.outcomes import OutcomeGroup
from jaxmarkov.continuous.model.spec import ModelSpec
from jaxmarkov.continuous.model.state_space import StateSpace
from jaxmarkov.data.limits import MAX_PARAMETERS
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.validation import format_label, format_transition


@dataclasses.dataclass(frozen=True)
class ParameterIndex:
    """Which coefficients are parameters: each one is fixed, or equals one free parameter."""

    names: tuple[str, ...]
    coefficient_indices: np.ndarray  # [name]: its index in the coefficient vector
    free_indices: np.ndarray  # [name]: its free parameter, or -1 if it is fixed
    fixed_values: np.ndarray  # [coefficient]: the values of those that are not free
    # The shape [design column, output] of each named predictor's coefficients, in the order of the vector.
    predictor_shapes: dict[str, tuple[int, int]]
    # [coefficient]: the one that each copies, as later phases copy effects. None if there is no copy.
    copy_sources: np.ndarray | None = None

    def fill_copies(self, coefficients: np.ndarray) -> np.ndarray:
        """Return `coefficients` [..., coefficient] with each unnamed copy set from its named source."""
        return coefficients if self.copy_sources is None else coefficients[..., self.copy_sources]

    def split_coefficients(self, coefficients: np.ndarray) -> dict[str, np.ndarray]:
        """Return views [..., design column, output] of `coefficients` [..., coefficient], by predictor."""
        views = {}
        start = 0
        for name, shape in self.predictor_shapes.items():
            end = start + shape[0] * shape[1]
            views[name] = coefficients[..., start:end].reshape(*coefficients.shape[:-1], *shape)
            start = end
        return views

    def get_predictor_indices(self, *predictors: str) -> np.ndarray:
        """Return the indices of the coefficients of `predictors` in the coefficient vector."""
        indices = self.split_coefficients(np.arange(len(self.fixed_values)))
        return np.concatenate([indices[name].ravel() for name in predictors])

    @property
    def free_count(self) -> int:
        """The number of free parameters."""
        return int(self.free_indices.max()) + 1

    def index(self, name: str) -> int:
        """Return the index of the parameter `name`."""
        if name not in self.names:
            raise build_unknown_name_error("parameter", name, self.names)
        return self.names.index(name)


class _PredictorIndex(NamedTuple):
    """The parameters of one linear predictor."""

    indices: dict[str, int]  # by parameter name, into the predictor's flattened coefficients
    fixed_values: np.ndarray  # [design column, output]: the values of the coefficients without a name


def _index_misclassification(spec: ModelSpec, space: StateSpace) -> _PredictorIndex:
    state_count = len(space.states)
    indices = {
        f"misclassify {format_transition(pair)}": space.index(pair[0]) * state_count + space.index(pair[1])
        for pair in spec.misclassification
    }
    return _PredictorIndex(indices=indices, fixed_values=np.zeros((1, state_count**2)))


def _index_initial(spec: ModelSpec, space: StateSpace, initial_mask: np.ndarray) -> _PredictorIndex:
    states = np.flatnonzero(initial_mask).tolist()
    fixed_values = np.zeros((1, len(space.states)))
    if spec.initial is None:
        indices = {f"initial {space.states[state]}": state for state in states[1:]}
        return _PredictorIndex(indices=indices, fixed_values=fixed_values)
    fixed_values[0, states] = np.log([spec.initial[space.states[state]] for state in states])
    return _PredictorIndex(indices={}, fixed_values=fixed_values)


def _index_outcome_group(group: OutcomeGroup, space: StateSpace) -> dict[str, _PredictorIndex]:
    predictors = {}
    for predictor, parameters in (
        (group.location_predictor, ["location"]),
        (group.shape_predictor, group.family.parameters),
    ):
        names = [
            f"{parameter} {group.outcome}[{space.states[state]}]"
            for parameter in parameters
            for state in group.state_indices
        ]
        if predictor is not None:
            predictors[predictor] = _PredictorIndex(
                indices={name: index for index, name in enumerate(names)},
                fixed_values=np.zeros((1, len(names))),
            )
    return predictors


def _index_shapes(hazards: Hazards, space: StateSpace) -> _PredictorIndex:
    indices = {
        f"{'log_shape' if hazards.is_weibull[index] else 'slope'} {format_transition(pair)}": index
        for index, pair in enumerate(space.transitions)
        if hazards.is_weibull[index] or hazards.is_gompertz[index]
    }
    return _PredictorIndex(indices=indices, fixed_values=np.zeros((1, len(space.transitions))))


def _add_effects(predictor: _PredictorIndex, columns: Sequence[str]) -> _PredictorIndex:
    """Return `predictor` with an effect of each design column on each named output."""
    output_count = predictor.fixed_values.shape[1]
    effects = {
        f"{name}:{column}": column_index * output_count + index
        for column_index, column in enumerate(columns, 1)
        for name, index in predictor.indices.items()
    }
    fixed_values = np.pad(predictor.fixed_values, ((0, len(columns)), (0, 0)))
    return _PredictorIndex(indices=predictor.indices | effects, fixed_values=fixed_values)


def _name_periods(breaks: Sequence[float | str]) -> set[str]:
    return {f"period[{format_label(point)}]" for point in breaks}


def _list_continued_periods(
    spec: ModelSpec, space: StateSpace, columns: Sequence[str]
) -> list[tuple[int, int]]:
    """Return (design column, transition) for each period that starts at no break of that transition."""
    transitions = [format_transition(pair) for pair in space.transitions]
    own_periods = {}
    for transition, points in spec.transition_breaks.items():
        if transition not in transitions:
            raise build_unknown_name_error("transition in `breaks`", transition, transitions)
        own_periods[transition] = _name_periods(points)
    periods = set().union(*own_periods.values())
    if not periods <= set(columns):
        raise InputError(
            "`breaks` has one date in two formats. Write it in the same way for each transition."
        )
    return [
        (column_index, index)
        for column_index, column in enumerate(columns, 1)
        for index, transition in enumerate(transitions)
        if column in periods and column not in own_periods.get(transition, ())
    ]


def _index_intensities(
    spec: ModelSpec,
    space: StateSpace,
    columns: Sequence[str],
    columns_by_formula: Mapping[str, Sequence[str]],
) -> _PredictorIndex:
    latent_transitions = space.latent.transitions
    transitions = [format_transition(pair) for pair in space.transitions]
    formulas = (
        dict.fromkeys(transitions, spec.covariates) if isinstance(spec.covariates, str) else spec.covariates
    )
    for transition in formulas:
        if transition not in transitions:
            raise build_unknown_name_error("transition in `covariates`", transition, transitions)
    covariate_columns = {
        column for formula_columns in columns_by_formula.values() for column in formula_columns
    }
    # A transition is named by the phase that it leaves, and by the state that it enters.
    indices = {
        format_transition((origin, destination if source < 0 else space.transitions[source][1])): index
        for index, ((origin, destination), source) in enumerate(
            zip(latent_transitions, space.latent.transition_indices, strict=True)
        )
    }
    for column_index, column in enumerate(columns, 1):
        for index, transition in enumerate(transitions):
            if column not in covariate_columns or column in columns_by_formula.get(
                formulas.get(transition, ""), ()
            ):
                indices[f"{transition}:{column}"] = column_index * len(latent_transitions) + index
    for column_index, index in _list_continued_periods(spec, space, columns):
        del indices[f"{transitions[index]}:{columns[column_index - 1]}"]
    return _PredictorIndex(
        indices=indices, fixed_values=np.zeros((len(columns) + 1, len(latent_transitions)))
    )


def _find_copy_sources(
    spec: ModelSpec, space: StateSpace, columns: Sequence[str], coefficient_count: int
) -> np.ndarray | None:
    """Return `ParameterIndex.copy_sources`.

    A continued period shares the previous one's effect, and the exits from later phases the first phase's.
    """
    effect_count = len(columns)
    continued = _list_continued_periods(spec, space, columns)
    if not (space.latent.has_phases or continued) or not effect_count:
        return None
    reported = space.latent.transition_indices
    sources = np.arange(coefficient_count)
    effects = sources[len(reported) : len(reported) * (effect_count + 1)].reshape(effect_count, -1)
    periods = _name_periods(spec.breaks.get(spec.time, ()))
    for column_index, index in continued:
        if column_index > 1 and columns[column_index - 2] in periods:  # or else the effect stays zero
            effects[column_index - 1, index] = effects[column_index - 2, index]
    effects[:, reported >= 0] = effects[:, reported[reported >= 0]]
    return sources


def build_parameter_index(
    spec: ModelSpec,
    space: StateSpace,
    columns: Sequence[str],
    columns_by_formula: Mapping[str, Sequence[str]],
    groups: Sequence[OutcomeGroup],
    row_columns: Mapping[str, Sequence[str]],
    hazards: Hazards | None = None,
) -> ParameterIndex:
    """Name the parameters, and apply the constraints.

    `columns` are the intensities' design columns that follow the intercept, and `row_columns` those of
    the other predictors that have any.
    """
    predictors = {"intensity": _index_intensities(spec, space, columns, columns_by_formula)}
    if space.misclassification_mask is not None:
        predictors["misclassification"] = _index_misclassification(spec, space)
    for group in groups:
        predictors |= _index_outcome_group(group, space)
    if space.initial_mask is not None:
        predictors["initial"] = _index_initial(spec, space, space.initial_mask)
    if space.stayers:
        stayers = {f"stayer {state}": space.index(state) for state in space.stayers}
        predictors["stayer"] = _PredictorIndex(indices=stayers, fixed_values=np.zeros((1, len(space.states))))
    if hazards is not None:
        predictors["hazard"] = _index_shapes(hazards, space)
    if spec.frailty is not None:
        predictors["frailty"] = _PredictorIndex(indices={"log_sd frailty": 0}, fixed_values=np.zeros((1, 1)))
    predictors |= {name: _add_effects(predictors[name], effects) for name, effects in row_columns.items()}
    indices: dict[str, int] = {}
    fixed_values = np.zeros(0)
    for predictor in predictors.values():
        indices |= {name: len(fixed_values) + index for name, index in predictor.indices.items()}
        fixed_values = np.append(fixed_values, predictor.fixed_values)
    if len(indices) > MAX_PARAMETERS:
        raise InputError(
            f"The model has {len(indices):,} parameters, and the limit is {MAX_PARAMETERS:,}. "
            "List fewer `transitions`, or give `covariates` for some transitions only."
        )
    parameter_index = ParameterIndex(
        names=tuple(indices),
        coefficient_indices=np.array(list(indices.values())),
        free_indices=np.arange(len(indices)),
        fixed_values=fixed_values,
        predictor_shapes={name: predictor.fixed_values.shape for name, predictor in predictors.items()},
        copy_sources=_find_copy_sources(spec, space, columns, len(fixed_values)),
    )
    for name in spec.start_values if isinstance(spec.start_values, dict) else ():
        parameter_index.index(name)
    return _apply_constraints(parameter_index, spec) if spec.equal or spec.fixed else parameter_index


def _apply_constraints(parameter_index: ParameterIndex, spec: ModelSpec) -> ParameterIndex:
    groups = parameter_index.free_indices
    for names in spec.equal:
        if len(set(names)) < 2:
            raise InputError(
                f"A group in `equal` needs at least two parameters, not {format_list(names) or 'none'}."
            )
        is_tied = np.isin(groups, groups[[parameter_index.index(name) for name in names]])
        groups = np.where(is_tied, groups[is_tied].min(), groups)
    is_free = np.ones(len(groups), bool)
    for name, value in spec.fixed.items():
        is_tied = groups == groups[parameter_index.index(name)]
        if (
            not is_free[is_tied].all()
            and parameter_index.fixed_values[parameter_index.coefficient_indices[is_tied][0]] != value
        ):
            raise InputError(f"{name} is tied by `equal` to a parameter that `fixed` gives another value.")
        parameter_index.fixed_values[parameter_index.coefficient_indices[is_tied]] = value
        is_free[is_tied] = False
    free_indices = np.full(len(groups), -1)
    free_indices[is_free] = np.unique(groups[is_free], return_inverse=True)[1]
    return dataclasses.replace(parameter_index, free_indices=free_indices)
