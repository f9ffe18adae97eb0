"""The likelihood and the fit of one replicate, from plain rows of intervals."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxmarkov.core.likelihoods.intervals import Intervals
from jaxmarkov.core.likelihoods.rows import Rows, pack_rows, pack_single_rows
from jaxmarkov.core.likelihoods.tiles import Kind
from jaxmarkov.core.linalg.exponential import complete_generator, is_in_range, mask_invalid
from jaxmarkov.core.linalg.series import FULL, LADDER, Series
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.model.predictors import LinearPredictor
from jaxmarkov.core.optimize import newton
from jaxmarkov.core.optimize.covariance import diagnose_maximum
from jaxmarkov.core.optimize.starts import compute_default_start
from jaxmarkov.core.precision import as_float64
from jaxmarkov.core.status import Status
from jaxmarkov.core.transforms import limit_batch_size, reduce_all_replicates

__all__ = ["Fitted", "Rows", "fit_intensities", "log_likelihood", "plain_model"]

# The variance that `Fitted.covariance` gives a direction along which the likelihood is flat.
_FLAT_VARIANCE = 1e8
# `log_likelihood` uses this series, which needs no squaring, wherever it covers the rates.
_SHORT_SERIES = LADDER[0]
# Under `vmap`, the replicates that are fitted together have about this many rows x transitions x states².
_MAX_BATCH_ELEMENTS = 1 << 21


class Fitted(NamedTuple):
    """A maximum-likelihood fit."""

    parameters: Array  # for a `plain_model`: [design column, transition], flattened
    covariance: Array  # the inverse observed information; 1e8 along directions that the data do not determine
    loglik: Array
    status: Array
    steps: Array


def plain_model(transitions: ArrayLike, states: int, columns: int = 1) -> MultiStateModel:
    """Return the model with a free coefficient for each design column and (from, to) pair."""
    pairs = jax.nn.one_hot(jnp.asarray(transitions), states, dtype=as_float64(0).dtype)
    shape = columns, len(pairs)
    predictor = LinearPredictor(
        offset=jnp.zeros(shape), basis=jnp.eye(columns * len(pairs)).reshape(*shape, -1)
    )
    return MultiStateModel(
        transition_basis=pairs[:, 0, :, None] * pairs[:, 1, None, :], predictors={"intensity": predictor}
    )


def log_likelihood(generator: ArrayLike, rows: Rows, series: Series = FULL) -> Array:
    """Return the log-likelihood under one generator, or one per row as [from, to, row].

    The diagonal may be left at zero. The result is NaN for any other diagonal that does not make the
    rows sum to zero, for a negative time, and where a row's rate x time exceeds `series.max_rate_time`.

    >>> rows = Rows(*map(jnp.array, ([0], [0], [2.0], [Kind.PANEL], [1.0])))
    >>> round(float(log_likelihood(jnp.array([[-0.5, 0.5], [0.0, 0.0]]), rows)), 9)
    -1.0
    """
    return _compute_loglik(as_float64(generator), rows._replace(design=None), series)


def _sum_row_logliks(series: Series, generators: Array, rows: Rows) -> Array:
    """Return the log-likelihood under `generators` [from, to, row], whose last axis may have size 1."""
    state_count = len(generators)
    data = pack_rows(rows, state_count, series) if generators.shape[2] == 1 else pack_single_rows(rows)
    generators = jnp.broadcast_to(generators, (state_count, state_count, data.tiles.design.shape[1]))
    return jnp.sum(data.weight * data.compute_logliks_for_generators(generators, series))


@functools.partial(jax.jit, static_argnums=2)
def _compute_loglik(generator: Array, rows: Rows, series: Series) -> Array:
    state_count = len(generator)
    generators = complete_generator(jnp.moveaxis(generator.reshape(state_count, state_count, -1), 2, 0))
    generators = jnp.moveaxis(generators, 0, 2)
    is_exact = rows.kind == Kind.EXACT
    is_valid = (is_exact & (rows.time >= 0)) | is_in_range(generators, rows.time, series)
    rows = rows._replace(time=jnp.where(is_valid, rows.time, 0.0))
    compute_general = functools.partial(_sum_row_logliks, series)
    if series.max_rate_time <= _SHORT_SERIES.max_rate_time or series.linear:
        loglik = compute_general(generators, rows)
    else:
        # Shared powers have no derivative in a time of zero, so such a row takes the general branch.
        is_short = is_in_range(generators, rows.time, _SHORT_SERIES) & ((rows.time > 0) | (rows.weight == 0))
        # Without the checkpoint, a gradient would allocate the residuals of the branch that is not taken.
        loglik = lax.cond(
            reduce_all_replicates((is_exact | is_short).all()),
            functools.partial(_sum_row_logliks, _SHORT_SERIES),
            jax.checkpoint(compute_general),
            generators,
            rows,
        )
    return mask_invalid(loglik, (is_valid | (rows.weight == 0)).all())


def compute_start_from_rows(model: MultiStateModel, rows: Rows) -> Array:
    """Return `compute_default_start` for the transitions and the time at risk in `rows`."""
    origin_mask = jax.nn.one_hot(rows.origin, model.state_count)
    counts = (origin_mask.T * rows.weight[None]) @ jax.nn.one_hot(rows.destination, model.state_count)
    return compute_default_start(model, counts, (rows.weight * rows.time) @ origin_mask)


def fit_intensities(
    model: MultiStateModel,
    rows: Rows,
    start: Array | None = None,
    series: Series = FULL,
    max_steps: ArrayLike = newton.MAX_STEPS,
) -> Fitted:
    """Maximise the likelihood by safeguarded scoring. Design columns should be of order 1.

    Under `vmap`, replicates are fitted a few at a time, so memory grows only with their data.
    The default series is accurate for any rates, and slow. For speed start with `LADDER[0]`, and repeat
    the replicates that end as `OUT_OF_REACH` with the next series. The estimate, its covariance and the
    log-likelihood have derivatives of any order in the weights, times and design, by the implicit
    function theorem. They are NaN unless the status is `OK`.
    """
    data = pack_rows(rows, model.state_count, series)
    start = compute_start_from_rows(model, rows) if start is None else as_float64(start)
    tolerance = newton.compute_default_tolerance(rows.weight.sum())
    return _fit_packed(series, model, data, start, tolerance, max_steps)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _fit_packed(
    series: Series,
    model: MultiStateModel,
    data: Intervals,
    start: Array,
    tolerance: Array,
    max_steps: ArrayLike,
) -> Fitted:
    element_count = data.weight.size * model.transition_basis.size

    def maximize(arguments: tuple[MultiStateModel, Intervals, Array, Array, Array]) -> Fitted:
        return _maximize(series, *arguments)

    fit_replicate = limit_batch_size(maximize, max(_MAX_BATCH_ELEMENTS // element_count, 1))
    return fit_replicate(jax.tree.map(jnp.asarray, (model, data, start, tolerance, max_steps)))


def _maximize(
    series: Series,
    model: MultiStateModel,
    data: Intervals,
    start: Array,
    tolerance: Array,
    max_steps: ArrayLike,
) -> Fitted:
    evaluate = data.build_evaluator(model, series)
    state = newton.run_to_termination(evaluate, newton.init_state(start), tolerance, max_steps)
    mean_weight = data.weight.sum() / jnp.maximum((data.weight > 0).sum(), 1)
    evaluation = state.evaluation
    diagnosis = diagnose_maximum(
        evaluation.observed_information, evaluation.score, jnp.minimum(mean_weight, 1.0)
    )
    factor = diagnosis.covariance_factor + _FLAT_VARIANCE**0.5 * diagnosis.null_directions
    return Fitted(
        parameters=state.parameters,
        covariance=factor @ factor.T,
        loglik=evaluation.loglik,
        status=state.status,
        steps=state.steps,
    )


@_fit_packed.defjvp
def _differentiate_fit(series: Series, primals: tuple, tangents: tuple) -> tuple[Fitted, Fitted]:
    fitted = _fit_packed(series, *primals)

    # The evaluator stops some gradients, so its score and information cannot be differentiated further.
    def compute_loglik(parameters: Array, model: MultiStateModel, data: Intervals) -> Array:
        return jnp.sum(data.weight * data.compute_row_logliks(parameters, model, series))

    _, (loglik_tangent, score_tangent) = jax.jvp(
        functools.partial(jax.value_and_grad(compute_loglik), fitted.parameters), primals[:2], tangents[:2]
    )
    parameter_tangent = fitted.covariance @ score_tangent
    _, hessian_tangent = jax.jvp(
        jax.hessian(compute_loglik), (fitted.parameters, *primals[:2]), (parameter_tangent, *tangents[:2])
    )
    is_maximum = fitted.status == Status.OK
    integer_tangent = jnp.zeros((), jax.dtypes.float0)
    return fitted, Fitted(
        parameters=mask_invalid(parameter_tangent, is_maximum),
        covariance=mask_invalid(fitted.covariance @ hessian_tangent @ fitted.covariance, is_maximum),
        loglik=mask_invalid(loglik_tangent, is_maximum),
        status=integer_tangent,
        steps=integer_tangent,
    )
