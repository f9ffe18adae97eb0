"""From the user's `estimands` to their elements and true values under one truth."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.study.estimands import (
    DEFINITIONS,
    NAMES,
    POSITIVE_RANGE,
    REAL_RANGE,
    BuiltinEstimand,
    Contrast,
    EstimandFunction,
    EstimandIndices,
    Form,
    Parameters,
    StatedEstimand,
    Targets,
    build_layout,
    compute_estimands,
)
from jaxmarkov.study.estimators import user_functions
from jaxmarkov.study.estimators.protocol import Estimates
from jaxmarkov.study.predictions import Prediction, build_prediction
from jaxmarkov.study.sampling.truths import Truth
from jaxmarkov.study.specs import PREDICTIONS, QUANTITIES, Estimand, list_named_items
from jaxmarkov.study.true_values import resolve_true_values


class _ParsedEstimand(NamedTuple):
    source: EstimandFunction | Prediction
    labels: list[str]
    null: float | None
    value_range: tuple[float, float]
    true: np.ndarray | None = None  # of a prediction
    direction: int = 0


def _evaluate_at(
    coefficients: np.ndarray, truth: Truth, indices: EstimandIndices, functions: tuple[EstimandFunction, ...]
) -> np.ndarray:
    """Return the elements of `functions` for `coefficients`, or for the matrix of a chain."""
    if truth.matrix is not None and functions == (BuiltinEstimand.probabilities,):
        return truth.matrix.ravel()
    estimate = coefficients if truth.matrix is None else truth.matrix
    values, _ = compute_estimands(
        Estimates(estimate=estimate[None], status=np.zeros(1, np.int32)),
        1,
        build_layout(truth.pairs, truth, slice(None)) if truth.is_continuous else None,
        indices,
        True,
        is_matrix=not truth.is_continuous,
        functions=functions,
        batch_size=1,
    )
    return np.asarray(values.value[:, 0])


def _find_sensitive_elements(
    truth: Truth, indices: EstimandIndices, functions: tuple[EstimandFunction, ...], is_perturbed: np.ndarray
) -> np.ndarray:
    """Return whether each element of `functions` varies with the coefficients where `is_perturbed`."""
    perturbation = np.random.default_rng(0).uniform(0.05, 0.1, truth.coefficients.shape)
    perturbation /= np.maximum(np.abs(truth.design).max(axis=1, keepdims=True), 1)
    values = _evaluate_at(truth.coefficients + perturbation * is_perturbed, truth, indices, functions)
    return ~np.isclose(
        values, _evaluate_at(truth.coefficients, truth, indices, functions), rtol=1e-10, atol=0
    )


def find_estimated_elements(targets: Targets, truth: Truth, is_fitted: np.ndarray) -> np.ndarray:
    """Return whether an analysis estimates each element, given which of the truth's coefficients it fits.

    An element is not estimated if it has no true value, or if it varies with the omitted coefficients
    and with no fitted one.
    """
    is_estimated = ~np.isnan(targets.true)
    if is_fitted.all() or not truth.is_continuous:
        return np.asarray(is_estimated)
    is_sensitive = functools.partial(_find_sensitive_elements, truth, targets.indices, targets.functions)
    is_estimated[~targets.is_prediction] &= is_sensitive(is_fitted) | ~is_sensitive(~is_fitted)
    return np.asarray(is_estimated)


def _select_default_estimands(truth: Truth, forms: Mapping[str, Form]) -> list[str]:
    builtin = [name for name in truth.true_values if name in NAMES]
    stated = [name for name in truth.true_values if name not in NAMES]
    if Form.ESTIMANDS not in forms.values():
        return _select_model_estimands(truth, forms) if truth.simulator is None else builtin or stated
    if truth.simulator is not None or (stated and set(forms.values()) == {Form.ESTIMANDS}):
        return list(truth.true_values)
    return [*_select_model_estimands(truth, forms), *stated]


def _select_model_estimands(truth: Truth, forms: Mapping[str, Form]) -> list[str]:
    if not truth.is_continuous or Form.MATRIX in forms.values():
        return ["probabilities"]
    has_effects = truth.covariates and Form.INTENSITY not in forms.values()
    names = ["rates", "hazard_ratios"] if has_effects else ["rates"]
    defined = [name for name in names if truth.defines(name) or name in truth.true_values]
    return defined or ["sojourn" if truth.defines("sojourn") else "rates"]


def _is_defined(source: EstimandFunction | Prediction, truth: Truth, indices: EstimandIndices) -> bool:
    """Return whether an estimand keeps its nominal value. A function of the hazard ratios alone does."""
    if isinstance(source, BuiltinEstimand):
        return truth.defines(source.name)
    if isinstance(source, Prediction):
        return truth.defined_estimands is None
    if all(map(truth.defines, NAMES)):
        return True
    is_baseline = np.arange(len(truth.coefficients))[:, None] == 0
    return not _find_sensitive_elements(truth, indices, (source,), is_baseline).any()


def _resolve_estimand(
    name: str, estimand: _ParsedEstimand, nominal: np.ndarray, truth: Truth, indices: EstimandIndices
) -> np.ndarray:
    """Return an estimand's true values: those that the user states, or else `nominal` if it holds."""
    source = estimand.source
    if isinstance(source, StatedEstimand):
        return resolve_true_values(truth, source.name, estimand.labels)
    if isinstance(source, Contrast) and (name in NAMES or name not in truth.true_values):
        labels = DEFINITIONS[source.estimand].list_labels(truth)
        elements = _evaluate_at(truth.coefficients, truth, indices, (source.estimand,))
        name = source.estimand.name
        elements = resolve_true_values(truth, name, labels, elements, truth.defines(name))
        return np.asarray(source.combine_elements(elements))
    if isinstance(source, BuiltinEstimand) and name not in truth.true_values:
        name = source.name
    true = resolve_true_values(truth, name, estimand.labels, nominal, _is_defined(source, truth, indices))
    if name not in truth.true_values and truth.simulator is None and not np.isfinite(true).all():
        value = true[~np.isfinite(true)][0]
        raise InputError(f"The estimand {name!r} is {value} under the truth {truth.name!r}.")
    if isinstance(source, Prediction) and np.isnan(true).any():
        raise InputError(f"`true_values` needs every element of {name!r}: {format_list(estimand.labels)}.")
    return true


def _parse_builtin(name: str, truth: Truth, forms: Mapping[str, Form]) -> _ParsedEstimand:
    definition = DEFINITIONS[BuiltinEstimand[name]]
    if not truth.is_continuous and Form.MATRIX not in definition.forms:
        raise InputError(f"The chain {truth.name!r} has no {name}. Use the estimand 'probabilities'.")
    if not truth.covariates and Form.INTENSITY not in definition.forms:
        raise InputError(f"{truth.name!r} has no covariates, so it has no {name}. Use 'rates'.")
    for estimator, form in forms.items():
        if form not in (*definition.forms, Form.ESTIMANDS):
            raise InputError(
                f"The estimator {estimator!r} gives no {name}. Compare on 'probabilities' instead."
            )
    return _ParsedEstimand(
        source=BuiltinEstimand[name],
        labels=definition.list_labels(truth),
        null=definition.null,
        value_range=definition.value_range,
    )


def _parse_quantity(spec: Estimand, truth: Truth, forms: Mapping[str, Form]) -> _ParsedEstimand:
    """Return a built-in estimand with the `contrast`, `labels` and `null` of `spec`."""
    name = str(spec.function)
    estimand = _parse_builtin(name, truth, forms)
    if spec.contrast is not None:
        for element in spec.contrast:
            if element not in estimand.labels:
                raise build_unknown_name_error(
                    f"element of {name!r} in `contrast`:", element, estimand.labels
                )
        contrast = Contrast(
            estimand=BuiltinEstimand[name],
            indices=tuple(map(estimand.labels.index, spec.contrast)),
            weights=tuple(spec.contrast.values()),
        )
        is_element = contrast.weights == (1.0,)
        keeps_range = is_element or estimand.value_range == POSITIVE_RANGE
        estimand = estimand._replace(
            source=contrast,
            labels=list(spec.contrast) if is_element else ["contrast"],
            value_range=estimand.value_range if keeps_range else REAL_RANGE,
        )
    return estimand._replace(
        labels=_select_labels(spec.name, spec, estimand.labels),
        null=estimand.null if spec.has_default_null else spec.null,
    )


def _parse_stated(spec: Estimand, truth: Truth, forms: Mapping[str, Form]) -> _ParsedEstimand:
    """Return an estimand that `true_values` defines, and that estimators return by name."""
    name = str(spec.function)
    if name not in truth.true_values:
        error = build_unknown_name_error("estimand", name, dict.fromkeys([*NAMES, *truth.true_values]))
        hint = f"For a prediction, write Estimand({name!r}, ...)." if name in PREDICTIONS else ""
        raise InputError(f"{error} {hint or 'A new estimand needs its value in `true_values`.'}")
    if Form.ESTIMANDS not in forms.values():
        raise InputError(
            f'No estimator returns the estimand {name!r}. Add one with takes="table" or takes="records", '
            "or give the estimand as a function of the model's parameters."
        )
    stated = truth.true_values[name]
    default_labels = list(stated) if isinstance(stated, dict) else _format_indices(name, np.shape(stated))
    labels = _select_labels(name, spec, default_labels)
    return _ParsedEstimand(
        source=StatedEstimand(name=name, size=len(labels)),
        labels=labels,
        null=spec.null,
        value_range=POSITIVE_RANGE if spec.positive else REAL_RANGE,
    )


def _format_indices(name: str, shape: tuple[int, ...]) -> list[str]:
    """Return the default labels of an array's elements. That of a number is `name`."""
    return [",".join(str(i + 1) for i in index) or name for index in np.ndindex(shape)]


def _select_labels(name: str, spec: Estimand, default_labels: list[str]) -> list[str]:
    labels = list(spec.labels or default_labels)
    if len(labels) != len(default_labels) or not labels:
        raise InputError(
            f"The estimand {name!r} has {len(default_labels)} elements and {len(labels)} labels."
        )
    return labels


def _build_example_parameters(truth: Truth, form: Form) -> Parameters:
    """Return `Parameters` with the shapes that estimates of this `form` have."""
    matrix = np.eye(len(truth.states))
    return Parameters(
        matrix=matrix,
        intensity=None if form is Form.MATRIX else matrix,
        effects=np.zeros((len(truth.covariates), *matrix.shape)) if form is Form.COEFFICIENTS else None,
    )


def _parse_custom(
    name: str, spec: Estimand, truth: Truth, initial: np.ndarray, forms: Mapping[str, Form]
) -> _ParsedEstimand:
    source: EstimandFunction | Prediction
    true = None
    if isinstance(spec.function, str):
        source, default_labels, true = build_prediction(name, spec.function, spec.keywords, truth, initial)
    else:
        model_forms = [form for form in forms.values() if form is not Form.ESTIMANDS]
        for form in (*model_forms, Form.COEFFICIENTS if truth.is_continuous else Form.MATRIX):
            source, result = user_functions.trace_function(
                f"The estimand {name!r}",
                spec.function,
                lambda value: jnp.asarray(value, float),
                _build_example_parameters(truth, form),
            )
        default_labels = _format_indices(name, result.shape)
    labels = _select_labels(name, spec, default_labels)
    value_range = POSITIVE_RANGE if spec.positive else REAL_RANGE
    return _ParsedEstimand(source=source, labels=labels, null=spec.null, value_range=value_range, true=true)


def has_predictions(estimands: object) -> bool:
    """Return whether any of the user's `estimands` is a prediction."""
    items = [] if estimands is None else list_named_items(estimands)
    return any(isinstance(item, Estimand) and item.is_prediction for _, item in items)


def build_targets(estimands: object, truth: Truth, initial: np.ndarray, forms: Mapping[str, Form]) -> Targets:
    """Check `estimands` against `truth`, and against the form of each estimator's result."""
    parsed: dict[str, _ParsedEstimand] = {}
    if estimands is None:
        estimands = _select_default_estimands(truth, forms)
    for name, item in list_named_items(estimands):
        if isinstance(item, str):
            name = name or item
            is_builtin = item in NAMES
            estimand = (
                _parse_builtin(item, truth, forms)
                if is_builtin
                else _parse_stated(Estimand(item), truth, forms)
            )
        else:
            spec = item if isinstance(item, Estimand) else Estimand(item)
            name = name or spec.name
            if spec.function in QUANTITIES:
                estimand = _parse_quantity(spec, truth, forms)
            elif isinstance(spec.function, str) and not spec.is_prediction:
                estimand = _parse_stated(spec, truth, forms)
            else:
                estimand = _parse_custom(name, spec, truth, initial, forms)
            if spec.direction and estimand.null is None:
                raise InputError(
                    f"The estimand {name!r} has a one-sided `alternative`, so it needs a `null`."
                )
            estimand = estimand._replace(direction=spec.direction)
        if name in parsed:
            raise InputError(f"Two estimands are named {name!r}. Name them in a mapping.")
        parsed[name] = estimand
    if not parsed:
        raise InputError(f"`estimands` is empty. Choose from: {', '.join(NAMES)}.")
    if truth.simulator is None and Form.ESTIMANDS not in forms.values():
        known = dict.fromkeys([*parsed, *NAMES])
        for name in truth.true_values:
            if name not in known:
                raise build_unknown_name_error("estimand in `true_values`:", name, known)
    items = list(parsed.values())
    sizes = [len(item.labels) for item in items]
    functions = tuple(item.source for item in items if not isinstance(item.source, Prediction))
    indices = EstimandIndices(
        pairs=truth.pairs,
        transient_states=np.flatnonzero(~truth.absorbing),
        effects=np.flatnonzero(truth.effects),
    )
    names = np.repeat(list(parsed), sizes).tolist()
    is_prediction = np.repeat([item.true is not None for item in items], sizes)
    true = np.concatenate([np.zeros(len(item.labels)) if item.true is None else item.true for item in items])
    true[~is_prediction] = _evaluate_at(truth.coefficients, truth, indices, functions)
    nominal = zip(parsed.items(), np.split(true, np.cumsum(sizes)[:-1]), strict=True)
    true = np.concatenate([_resolve_estimand(*item, values, truth, indices) for item, values in nominal])
    return Targets(
        functions=functions,
        predictions=tuple(item.source for item in items if isinstance(item.source, Prediction)),
        indices=indices,
        estimand=names,
        element=[label for item in items for label in item.labels],
        true=true,
        null=np.repeat([np.nan if item.null is None else float(item.null) for item in items], sizes),
        direction=np.repeat([item.direction for item in items], sizes),
        value_range=np.repeat([item.value_range for item in items], sizes, axis=0).T,
        is_prediction=is_prediction,
        is_stated=np.repeat([isinstance(item.source, StatedEstimand) for item in items], sizes),
    )
