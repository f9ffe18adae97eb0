"""The registry of estimators. Each is checked against a cell and prepared for it once."""

import functools
from collections.abc import Callable, Mapping

import numpy as np

from jaxmarkov.core.roots import Rule
from jaxmarkov.data.limits import MAX_PARAMETERS, check_limit
from jaxmarkov.errors import InputError
from jaxmarkov.study.design import MAX_ARRAY_SIZE
from jaxmarkov.study.estimands import BuiltinEstimand, Contrast, Form, StatedEstimand, build_layout
from jaxmarkov.study.estimators import counts, rows
from jaxmarkov.study.estimators.analysis_model import (
    build_analysis_model,
    build_fit_keywords,
    list_hidden_keywords,
)
from jaxmarkov.study.estimators.request import MODEL_FREE, Analysis, AnalysisRequest, get_result_form
from jaxmarkov.study.estimators.user_analysis import build_user_analysis
from jaxmarkov.study.sampling.truths import FRAILTY_MODEL_ESTIMANDS, LATENT_MODEL_ESTIMANDS, Truth
from jaxmarkov.study.specs import FITS, ROOTS, WHOLE_REPLICATE_INPUTS, Estimator


def _check_request(request: AnalysisRequest) -> None:
    """Refuse an estimator that cannot use a cell's data, or that would ignore one of its options."""
    spec = request.spec
    cell = request.cell
    method = request.method
    is_exact = cell.observation == "exact"
    has_model = request.takes_rows and method not in MODEL_FREE
    if method is None and spec.takes in WHOLE_REPLICATE_INPUTS:
        has_model = get_result_form(spec, cell.truth) is Form.COEFFICIENTS and spec.observation is None
    violations = {
        "needs recorded states, which a truth with `emissions` or `misclassification_covariates` has only "
        'in its table. Use "mle" or "hidden", or a function with takes="table"': (
            cell.truth.has_observation_model and method not in FITS and spec.takes != "table"
        ),
        "needs equally spaced panel visits. Omit `jitter`, `visit_times` and `observation`, or use 'mle'": (
            not request.takes_rows
            and cell.truth.is_continuous
            and not (cell.has_equal_gaps and cell.observation == "panel")
        ),
        "needs an `interval` of whole cycles": method in (*ROOTS, "mle_discrete") and cell.interval % 1,
        "needs observation = 'exact'": method in ("partition", "approximate", *MODEL_FREE) and not is_exact,
        "needs panel visits, with or without exact entry": method == "hidden" and is_exact,
        "has no analysis model: omit `transitions`, `covariates` and `observation`": (
            not has_model and (spec.transitions, spec.covariates, spec.observation) != (None, None, None)
        ),
        "takes no `model`, which is for continuous-time fits": method not in FITS and spec.model,
        "gives no predictions. Use a continuous-time fit, or estimands such as 'rates'": (
            method not in (*FITS, "aalen_johansen") and request.predictions
        ),
        "has no choice of `optimizer`": method != "mle_continuous" and spec.optimizer != "scoring",
        "has no standard errors": method == "initial" and spec.standard_errors,
    }
    for message, is_violated in violations.items():
        if is_violated:
            raise InputError(f"The estimator {request.name!r} {message}.")
    if not request.takes_rows:
        span_count = cell.max_gap_visits * (1 + (cell.max_gap_visits + 1) * cell.max_jitter_cycles)
        gap_count = min(span_count, int(2 * cell.max_gap_visits * cell.interval) + 1)
        size = max(span_count, gap_count * len(cell.initial) ** 2)
        remedy = "Lower `visits`, `missed` or `jitter`."
        check_limit(size, MAX_ARRAY_SIZE, f"counts by gap for {request.name!r}", remedy)


def check_coefficient_count(name: str, spec: Estimator, truth: Truth) -> None:
    """Refuse an analysis model with more than `MAX_PARAMETERS` coefficients."""
    if get_result_form(spec, truth) is Form.COEFFICIENTS:
        model = build_analysis_model(name, spec, truth)
        remedy = "Use fewer `transitions` or `covariates`."
        check_limit(
            len(model.columns) * len(model.pairs), MAX_PARAMETERS, f"coefficients in {name!r}", remedy
        )


def _build_root(rule: Rule, request: AnalysisRequest) -> Analysis:
    estimator = counts.build_root_estimator(rule, request.has_standard_errors)
    return Analysis(estimator=estimator, model=request.model, has_standard_errors=request.has_standard_errors)


def _build_repair(function: counts.CountFunction, request: AnalysisRequest) -> Analysis:
    estimator = counts.CountEstimator(function=function, has_standard_errors=request.has_standard_errors)
    return Analysis(estimator=estimator, model=request.model, has_standard_errors=request.has_standard_errors)


def _build_initial(request: AnalysisRequest) -> Analysis:
    return Analysis(
        estimator=rows.InitialEstimator(), model=request.model, has_standard_errors=False, is_iterative=True
    )


def _build_aalen_johansen(request: AnalysisRequest) -> Analysis:
    # Deferred, so that a study of roots does not import the data readers.
    from jaxmarkov.study.estimators.nonparametric import build_aalen_johansen_estimator

    estimator = build_aalen_johansen_estimator(
        request.name, request.cell.truth, request.predictions, request.level, request.has_standard_errors
    )
    return Analysis(
        estimator=estimator,
        model=request.model,
        has_standard_errors=request.has_standard_errors,
        is_iterative=True,
        is_batched=False,
    )


def _build_discrete_fit(request: AnalysisRequest) -> Analysis:
    # Deferred, so that a study of roots does not import the data readers.
    from jaxmarkov.study.estimators.discrete import DiscreteFitEstimator

    return Analysis(
        estimator=DiscreteFitEstimator(request.has_standard_errors, request.level),
        model=request.model,
        has_standard_errors=request.has_standard_errors,
        is_iterative=True,
    )


def _check_model_estimands(request: AnalysisRequest, keywords: Mapping[str, object]) -> None:
    """Refuse the estimands that would read a fit as a homogeneous Markov model when it is not one."""
    if any(map(keywords.get, ("phases", "stayers", "hazards"))):
        allowed: tuple[str, ...] = LATENT_MODEL_ESTIMANDS
        description = "`hazards`" if keywords.get("hazards") else "`phases` or `stayers`"
    elif keywords.get("frailty"):
        allowed = FRAILTY_MODEL_ESTIMANDS
        description = "a `frailty`"
    else:
        return
    for function in request.targets.functions:
        source = function.estimand if isinstance(function, Contrast) else function
        is_effect = isinstance(source, BuiltinEstimand) and source.name in allowed
        if not is_effect and not isinstance(source, StatedEstimand):
            raise InputError(
                f"The estimator {request.name!r} has {description}, so its `estimands` must be "
                f"{'rates, ' * ('rates' in allowed)}hazard ratios or predictions, such as "
                "Estimand('transition_matrix', t=1)."
            )


def _build_continuous_fit(method_keywords: Mapping[str, object], request: AnalysisRequest) -> Analysis:
    # Deferred, so that a study of count estimators does not import the continuous-time engine.
    from jaxmarkov.study.estimators.continuous import build_fit_estimator

    cell = request.cell
    truth = cell.truth
    is_constant = np.ptp(truth.design[request.model.columns[1:]], axis=1) == 0
    has_default_covariates = "covariates" not in (request.spec.model or {})
    if is_constant.any() and has_default_covariates and not truth.model_keywords:
        raise InputError(
            f"A covariate of {truth.name!r} has one value only, so {request.name!r} cannot estimate "
            "its effect."
        )
    keywords = build_fit_keywords(request.spec, request.model, cell, method_keywords)
    _check_model_estimands(request, keywords)
    estimator, model = build_fit_estimator(
        keywords,
        request.model.pairs,
        cell,
        request.predictions,
        request.level,
        request.has_standard_errors,
    )
    return Analysis(
        estimator=estimator,
        model=model,
        has_standard_errors=request.has_standard_errors,
        layout=build_layout(model.pairs, truth, model.columns),
        is_iterative=True,
        is_fit=True,
        is_batched=estimator.batched_fit is not None,
    )


# By the full name of a method. None stands for a user's function.
_BUILDERS: Mapping[str | None, Callable[[AnalysisRequest], Analysis]] = {
    "davis": functools.partial(_build_root, Rule.TOLERANT),
    "root": functools.partial(_build_root, Rule.PRINCIPAL),
    "projected": functools.partial(_build_root, Rule.MIRRORED),
    "da": functools.partial(_build_repair, counts.estimate_diagonal_adjustment),
    "wa": functools.partial(_build_repair, counts.estimate_weighted_adjustment),
    "qo": functools.partial(_build_repair, counts.estimate_nearest_generator),
    "initial": _build_initial,
    "aalen_johansen": _build_aalen_johansen,
    "mle_discrete": _build_discrete_fit,
    "mle_continuous": functools.partial(_build_continuous_fit, {}),
    "hidden": lambda request: _build_continuous_fit(list_hidden_keywords(request.cell), request),
    "partition": functools.partial(_build_continuous_fit, {"method": "partition"}),
    "approximate": functools.partial(_build_continuous_fit, {"method": "approximate"}),
    None: build_user_analysis,
}


def prepare_analysis(request: AnalysisRequest) -> Analysis:
    """Return the estimator of `request`, checked against its cell."""
    _check_request(request)
    analysis = _BUILDERS[request.method](request)
    if analysis.has_standard_errors and analysis.layout is None and analysis.returned_elements is None:
        check_limit(
            len(request.cell.initial) ** 2,
            2 * MAX_PARAMETERS,
            f"matrix entries for the covariance of {request.name!r}",
            "Give it `standard_errors = false`.",
        )
    return analysis
