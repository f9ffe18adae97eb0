"""Digests that distinguish one study's checkpoints from another's.

The descriptions are part of the checkpoint format: a change to their content or order makes every
existing output directory belong to another study.
"""

import hashlib
from collections.abc import Mapping

import numpy as np

from jaxmarkov.study.estimands import Form, Targets, build_transition_basis
from jaxmarkov.study.estimators.request import Analysis, AnalysisRequest, get_result_form
from jaxmarkov.study.estimators.user_functions import TracedFunction
from jaxmarkov.study.sampling.truths import Truth


def _serialize(value: object) -> str:
    if isinstance(value, TracedFunction):
        return value.fingerprint
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return f"{value.shape}{(value.astype(float).round(11) + 0.0).tobytes().hex()}"
    if isinstance(value, np.ndarray):
        return _serialize(value.tolist())
    if hasattr(value, "items"):  # a mapping, a Series or a DataFrame
        return _serialize(sorted(value.items(), key=lambda item: str(item[0])))
    return f"[{','.join(map(_serialize, value))}]" if isinstance(value, list | tuple) else repr(value)


def compute_digest(description: object) -> str:
    """Return a hash that is equal in every process, and ignores rounding in the last digits."""
    return hashlib.sha256(_serialize(description).encode()).hexdigest()[:16]


def _list_if_present(options: Mapping[str, object] | None) -> list[object]:
    return [options] if options else []


def describe_truth(truth: Truth) -> list[object]:
    """Return what determines the data that `truth` generates."""
    return [
        truth.name,
        truth.states,
        truth.matrix,
        truth.pairs,
        truth.coefficients,
        truth.covariates,
        truth.design,
        truth.fixed_proportions,
        truth.is_fitted,
        truth.misclassification,
        truth.notices,
        *_list_if_present(truth.model_keywords),
        *([] if truth.weights is None else [truth.weights]),
        *(
            [truth.population.coefficients]
            if truth.population and truth.population.has_other_parameters
            else []
        ),
        *_list_if_present(truth.true_values),
        *([] if truth.simulator is None else truth.simulator.description),
    ]


def describe_targets(targets: Targets) -> list[object]:
    """Return what defines the estimands."""
    functions = [getattr(function, "name", function) for function in targets.functions]
    predictions = [(prediction.method, prediction.keywords) for prediction in targets.predictions]
    directions = [targets.direction] * bool(targets.direction.any())
    labels = [targets.element] * bool(targets.is_stated.any())  # results are matched to them
    return [functions, targets.estimand, targets.null, targets.positive, *predictions, *directions, *labels]


def describe_analysis(request: AnalysisRequest, analysis: Analysis) -> list[object]:
    """Return an estimator's method, options and analysis model."""
    spec = request.spec
    cell = request.cell
    truth = cell.truth
    model = request.model
    form = get_result_form(spec, truth)
    columns = np.eye(len(truth.design))[:, model.columns]
    if analysis.is_fit:  # a fit's design is described in standardised units
        covariates = truth.design[model.columns[1:]]
        scale = covariates.std(axis=1)
        columns[0, 1:] = -covariates.mean(axis=1)
        columns[:, 1:] /= np.where(scale > 0, scale, 1)
    is_free = model.is_free[model.columns].ravel()
    layout = None
    if form is Form.COEFFICIENTS:
        basis = np.eye(len(is_free))
        transition_basis = build_transition_basis(model.pairs, len(truth.states))
        layout = transition_basis, columns, basis[:, is_free] if analysis.is_fit else basis
    method = request.method
    hidden_mask = None
    if method == "hidden" and cell.misclassification is None:
        method = "mle_continuous"
    elif method == "hidden" and cell.misclassification is not None:
        is_possible = (cell.misclassification > 0) | np.eye(len(cell.initial), dtype=bool)
        hidden_mask = np.vstack([is_possible, cell.initial > 0])
    return [
        method or analysis.function,
        form.value,
        analysis.has_standard_errors,
        request.takes_rows,
        (spec.observation == "panel", cell.observation, spec.optimizer, analysis.has_standard_errors),
        layout,
        columns.T @ truth.design if request.takes_rows and len(model.columns) > 1 else None,
        is_free,
        hidden_mask,
        *_list_if_present(spec.model),
    ]
