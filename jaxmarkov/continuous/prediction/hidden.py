"""The probabilities of misclassification and of the first true state, at given coefficients."""

import functools
from collections.abc import Mapping

import jax
import numpy as np
import pandas as pd
from jax import Array

from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.segments import Records
from jaxmarkov.continuous.prediction.rate_items import stack_derivatives
from jaxmarkov.core.precision import Values
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.inference.expressions import Range, Source
from jaxmarkov.runtime.kernels import Kernel


@Kernel
def _evaluate_softmax(logits: Values, tangents: Values | None, mask: Values) -> Values:
    def evaluate(point: Array) -> Array:
        return jax.nn.softmax(point.reshape(mask.shape), where=mask)

    return jax.vmap(lambda point: stack_derivatives(evaluate, point, tangents))(logits)


def _get_mask(bound: BoundModel, predictor: str) -> np.ndarray:
    mask = bound.space.initial_mask if predictor == "initial" else bound.space.misclassification_mask
    if mask is None:
        alternative = " or `emissions`" if predictor == "initial" else ""
        raise InputError(f"This model has no `misclassification`{alternative}.")
    return mask


def compute_row_probabilities(
    bound: BoundModel, predictor: str, coefficients: np.ndarray, records: Records
) -> np.ndarray:
    """Return "initial" probabilities [row, state] or "misclassification" ones [row, true, recorded]."""
    mask = _get_mask(bound, predictor)
    logits = bound.compute_row_outputs(predictor, coefficients, records).reshape(-1, *mask.shape)
    logits = np.where(mask, logits, -np.inf)
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    probabilities: np.ndarray = odds / odds.sum(axis=-1, keepdims=True)
    return probabilities


def build_design(bound: BoundModel, predictor: str, at: object) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return the design [column] of `predictor` for the values in `at`, and notices."""
    covariates = bound.row_covariates.get(predictor)
    names = [] if covariates is None else list(covariates.terms.data)
    if isinstance(at, int | float) and at == 0:
        return np.eye(bound.parameter_index.predictor_shapes[predictor][0])[0], ()
    if at is not None and not isinstance(at, Mapping | pd.Series):
        raise InputError(
            f'`at` must be covariate values such as {{"sex": 0}}, or 0; got {type(at).__name__}.'
        )
    values = {} if at is None else dict(at.items())
    for name in values:
        if name not in names:
            raise build_unknown_name_error("covariate", name, names)
    if covariates is None:
        return np.ones(1), ()
    terms = covariates.terms
    columns = terms.evaluate_averaged({name: terms.parse_values(name, [values[name]]) for name in values}, 1)
    omitted = [name for name in names if name not in values]
    notice = f"Covariates without a given value are at their means in the data: {format_list(omitted)}."
    return np.append(1.0, columns), (notice,) if omitted else ()


def _evaluate_probabilities(
    bound: BoundModel,
    predictor: str,
    design: np.ndarray,
    coefficients: np.ndarray,
    tangents: np.ndarray | None,
) -> np.ndarray:
    mask = _get_mask(bound, predictor)
    split = bound.parameter_index.split_coefficients
    logit_tangents = None if tangents is None else design @ split(tangents)[predictor]
    values = _evaluate_softmax(design @ split(coefficients)[predictor], logit_tangents, mask)
    return np.reshape(values, (-1, mask.size))


def build_probability_source(bound: BoundModel, predictor: str, at: object) -> tuple[Source, tuple[str, ...]]:
    """Return the flattened probabilities of `predictor` at the covariates `at`, and notices."""
    mask = _get_mask(bound, predictor)
    design, notices = build_design(bound, predictor, at)

    evaluate = functools.partial(_evaluate_probabilities, bound, predictor, design)
    value_range = Range(low=np.zeros(mask.size), high=np.ones(mask.size))
    return Source(evaluate=evaluate, value_range=value_range, group_size=len(mask)), notices
