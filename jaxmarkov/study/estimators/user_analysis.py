"""A user's function, checked against a cell and prepared for it."""

import dataclasses
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxmarkov.errors import InputError
from jaxmarkov.study.estimands import Form, build_layout
from jaxmarkov.study.estimators import counts, records, rows, user_functions
from jaxmarkov.study.estimators.named_results import NamedEstimand, NamedFunction, ResultReader
from jaxmarkov.study.estimators.protocol import BatchEstimator, Estimates
from jaxmarkov.study.estimators.request import Analysis, AnalysisRequest, TracedEstimator, get_result_form
from jaxmarkov.study.sampling.sampler import Batch

_PYTHON_HINT = 'For a Python function of a DataFrame, use Estimator(function, takes="table"). '


def _get_function(request: AnalysisRequest) -> Callable[..., object]:
    return cast("Callable[..., object]", request.spec.method)


def _build_reader(request: AnalysisRequest) -> ResultReader:
    truth = request.cell.truth
    labels: dict[str, list[str]] = {}
    for name, element in zip(request.targets.estimand, request.targets.element, strict=True):
        labels.setdefault(name, []).append(element)
    estimands = [
        NamedEstimand(
            name=name,
            labels=elements,
            matrix_indices=truth.pairs.T if elements == truth.transitions else None,
            state_count=len(truth.states),
        )
        for name, elements in labels.items()
    ]
    return ResultReader(estimator_name=request.name, estimands=estimands)


def _trace_model_function(
    request: AnalysisRequest, arguments: tuple[object, ...], form: Form
) -> TracedEstimator:
    """Trace a function that returns a matrix or coefficients, and check their shape."""
    subject = f"The estimator {request.name!r}"
    shape = (len(request.cell.truth.states),) * 2
    if form is Form.COEFFICIENTS:
        shape = len(request.model.columns), len(request.model.pairs)

    def list_outputs(raw_result: object) -> tuple[Any, ...]:
        # The order of the outputs is part of the fingerprint, and therefore of the checkpoint format.
        result = user_functions.unpack_result(raw_result)
        limits = () if result.lower is None else (result.lower, result.upper)
        return result.estimate, result.covariance, result.status, *limits

    function, (estimate, covariance, status, *_) = user_functions.trace_function(
        subject, _get_function(request), list_outputs, *arguments, hint=_PYTHON_HINT
    )
    covariance_shape = (int(np.prod(shape)),) * 2
    is_covariance_valid = covariance is None or covariance.shape == covariance_shape
    if estimate.shape != shape or status.shape or not is_covariance_valid:
        raise InputError(
            f"{subject} must return an estimate of shape {shape}, with at most one status and a "
            f"covariance of shape {covariance_shape}. Its estimate has shape {estimate.shape}. "
            'For estimands by name, set gives="estimands".'
        )
    return TracedEstimator(function=function, has_own_errors=covariance is not None, returned_elements=None)


def _trace_named_function(request: AnalysisRequest, arguments: tuple[object, ...]) -> TracedEstimator:
    """Trace a function that returns estimands by name."""
    reader = _build_reader(request)
    masks: list[np.ndarray] = []

    def read_result(raw_result: object) -> Estimates:
        estimates, is_returned = reader.read_result(raw_result, jnp)
        masks.append(is_returned)
        return estimates

    function, shapes = user_functions.trace_function(
        f"The estimator {request.name!r}", _get_function(request), read_result, *arguments, hint=_PYTHON_HINT
    )
    # The identity stays that of the user's function, so that later studies reuse its programs.
    function.function = NamedFunction(function=function.function, reader=reader)
    return TracedEstimator(
        function=function, has_own_errors=shapes.se is not None, returned_elements=masks[0]
    )


def _build_jax_analysis(request: AnalysisRequest) -> Analysis:
    spec = request.spec
    model = request.model
    truth = request.cell.truth
    form = get_result_form(spec, truth)
    design = truth.design[model.columns] if len(model.columns) > 1 else None
    arguments: tuple[object, ...] = jax.ShapeDtypeStruct((len(truth.states),) * 2, np.float64), np.float64(1)
    if spec.takes == "rows":
        arguments = (rows.describe_rows(request.cell, design),)
    elif spec.takes == "records":
        arguments = records.describe_arguments(request.cell)
    cache = request.function_cache.traced
    key = request.name, truth, tuple(jax.tree.leaves(arguments))
    if key not in cache and form is Form.ESTIMANDS:
        cache[key] = _trace_named_function(request, arguments)
    elif key not in cache:
        cache[key] = _trace_model_function(request, arguments, form)
    function, has_own_errors, returned_elements = cache[key]
    if spec.standard_errors and request.takes_rows and not has_own_errors:
        fields = "`se`" if form is Form.ESTIMANDS else "`covariance` or `se`"
        raise InputError(
            f"The estimator {request.name!r} takes {spec.takes}, so it must return its own {fields}."
        )
    has_standard_errors = has_own_errors if spec.standard_errors is None else spec.standard_errors
    needs_covariance = has_standard_errors and not (has_own_errors and form is Form.ESTIMANDS)
    estimator: BatchEstimator = counts.CountEstimator(function, needs_covariance)
    if spec.takes == "rows":
        estimator = rows.RowEstimator(
            function=function,
            design=design,
            design_map=np.eye(len(truth.design))[model.columns],
            is_panel=spec.observation == "panel",
            has_standard_errors=needs_covariance,
        )
    elif spec.takes == "records":
        estimator = records.RecordEstimator(function=function, has_standard_errors=needs_covariance)
    return Analysis(
        estimator=estimator,
        model=model,
        has_standard_errors=has_standard_errors,
        layout=build_layout(model.pairs, truth, model.columns) if form is Form.COEFFICIENTS else None,
        function=function,
        returned_elements=returned_elements,
        is_iterative=request.takes_rows,
    )


def _build_python_analysis(request: AnalysisRequest) -> Analysis:
    # Deferred, so that other studies do not import cloudpickle and subprocess.
    from jaxmarkov.study.estimators.python_functions import TableEstimator, pickle_function

    cache = request.function_cache
    if request.name not in cache.pickled:
        cache.pickled[request.name] = pickle_function(request.name, _get_function(request))
    function = cache.pickled[request.name]
    return Analysis(
        estimator=TableEstimator(function=function, reader=_build_reader(request), session=cache.session),
        model=request.model,
        has_standard_errors=request.spec.standard_errors is not False,
        function=function.fingerprint,
        returned_elements=np.ones(len(request.targets.true), bool),
        is_iterative=True,
        is_batched=False,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class _WithoutStandardErrors:
    estimator: BatchEstimator

    def estimate_batch(self, batch: Batch) -> Estimates:
        return self.estimator.estimate_batch(batch)._replace(se=None)


def build_user_analysis(request: AnalysisRequest) -> Analysis:
    """Return the analysis of a user's function."""
    is_python = request.spec.takes == "table"
    analysis = _build_python_analysis(request) if is_python else _build_jax_analysis(request)
    if request.spec.standard_errors is not False:
        return analysis
    return dataclasses.replace(analysis, estimator=_WithoutStandardErrors(analysis.estimator))
