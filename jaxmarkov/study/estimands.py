"""What a study estimates: functions of a model's parameters, and the predictions of a fit."""

import dataclasses
import enum
from collections.abc import Callable
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarkov.core import derived
from jaxmarkov.core.linalg.exponential import transition_matrix
from jaxmarkov.core.model.intensities import build_generator
from jaxmarkov.core.precision import Values
from jaxmarkov.core.status import Status
from jaxmarkov.inference import intervals
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.study.estimators import user_functions
from jaxmarkov.study.estimators.protocol import Estimates
from jaxmarkov.study.predictions import Prediction
from jaxmarkov.study.sampling.truths import Truth
from jaxmarkov.validation import format_transition

_MAX_COEFFICIENT = 700.0  # its exponential is finite


class Form(enum.Enum):
    """What an estimate holds."""

    MATRIX = "matrix"
    INTENSITY = "intensity"
    COEFFICIENTS = "coefficients"
    ESTIMANDS = "estimands"  # the study's elements themselves


class Parameters(NamedTuple):
    """A model, true or estimated, with its covariates at zero. Discrete-time models have only `matrix`."""

    matrix: Values  # [from-state, to-state]: over one cycle, or one unit of time
    intensity: Values | None  # [from-state, to-state]
    effects: Values | None  # [covariate, from-state, to-state]: log hazard ratios


class Layout(NamedTuple):
    """The meaning of an estimator's log-linear coefficients [column, transition]."""

    transition_basis: Values  # [transition, from-state, to-state]
    columns: Values  # [the truth's column, the estimator's column]


class EstimandIndices(NamedTuple):
    """The entries that the built-in estimands select."""

    pairs: Values  # [transition, 2]
    transient_states: Values
    effects: Values  # into [covariate x transition]


class EstimandValues(NamedTuple):
    """Estimates as [element, replicate]."""

    value: Values
    se: Values | None
    status: Values  # [replicate]
    bounds: Values | None = None  # [2, element, replicate]: the estimator's own interval, or NaN
    is_boundary: Values | None = None  # [replicate]


class BuiltinEstimand(enum.Enum):
    """An estimand that the user selects by name."""

    probabilities = enum.auto()
    rates = enum.auto()
    log_rates = enum.auto()
    sojourn = enum.auto()
    hazard_ratios = enum.auto()
    log_hazard_ratios = enum.auto()


@dataclasses.dataclass(frozen=True)
class Contrast:
    """A linear combination of a built-in estimand's elements; of their logarithms if they are positive."""

    estimand: BuiltinEstimand
    indices: tuple[int, ...]
    weights: tuple[float, ...]

    def combine_elements(self, elements: Values) -> Values:
        """Return the contrast [1] of the estimand's `elements`."""
        values = elements[np.array(self.indices)]
        weights = np.array(self.weights)
        if DEFINITIONS[self.estimand].value_range == POSITIVE_RANGE:
            return (values**weights).prod(keepdims=True)
        return (values * weights).sum(keepdims=True)


@dataclasses.dataclass(frozen=True)
class StatedEstimand:
    """An estimand that is no function of the model: the user states its true value, and estimates it."""

    name: str  # in `true_values`
    size: int


type EstimandFunction = StatedEstimand | BuiltinEstimand | Contrast | user_functions.TracedFunction
NAMES = tuple(BuiltinEstimand.__members__)


def _get_rates(model: Parameters, indices: EstimandIndices) -> Values:
    assert model.intensity is not None
    return model.intensity[*indices.pairs.T]


def _get_effects(model: Parameters, indices: EstimandIndices) -> Values:
    assert model.effects is not None
    return model.effects[:, *indices.pairs.T].ravel()[indices.effects]


def _compute_sojourn_times(model: Parameters, indices: EstimandIndices) -> Values:
    assert model.intensity is not None
    return derived.sojourn(model.intensity)[indices.transient_states]


def _list_entries(truth: Truth) -> list[str]:
    return [format_transition((origin, end)) for origin in truth.states for end in truth.states]


def _list_transitions(truth: Truth) -> list[str]:
    return truth.transitions


def _list_transient_states(truth: Truth) -> list[str]:
    return [truth.states[index] for index in np.flatnonzero(~truth.absorbing)]


def _list_effects(truth: Truth) -> list[str]:
    return [f"{truth.transitions[b]}:{truth.covariates[a]}" for a, b in np.argwhere(truth.effects)]


class EstimandDefinition(NamedTuple):
    """How a built-in estimand is computed and labelled."""

    compute: Callable[[Parameters, EstimandIndices], Values]
    list_labels: Callable[[Truth], list[str]]
    forms: tuple[Form, ...]  # of the estimates that determine it
    value_range: tuple[float, float]
    null: float | None = None


_RATE_FORMS = Form.INTENSITY, Form.COEFFICIENTS
POSITIVE_RANGE = 0.0, np.inf
REAL_RANGE = -np.inf, np.inf
DEFINITIONS = {
    BuiltinEstimand.probabilities: EstimandDefinition(
        lambda model, _: model.matrix.ravel(), _list_entries, tuple(Form), (0.0, 1.0)
    ),
    BuiltinEstimand.rates: EstimandDefinition(_get_rates, _list_transitions, _RATE_FORMS, POSITIVE_RANGE),
    BuiltinEstimand.log_rates: EstimandDefinition(
        lambda *arguments: jnp.log(_get_rates(*arguments)), _list_transitions, _RATE_FORMS, REAL_RANGE
    ),
    BuiltinEstimand.sojourn: EstimandDefinition(
        _compute_sojourn_times, _list_transient_states, _RATE_FORMS, POSITIVE_RANGE
    ),
    BuiltinEstimand.hazard_ratios: EstimandDefinition(
        lambda *arguments: jnp.exp(_get_effects(*arguments)),
        _list_effects,
        _RATE_FORMS[1:],
        POSITIVE_RANGE,
        1.0,
    ),
    BuiltinEstimand.log_hazard_ratios: EstimandDefinition(
        _get_effects, _list_effects, _RATE_FORMS[1:], REAL_RANGE, 0.0
    ),
}


@dataclasses.dataclass(frozen=True, eq=False)
class Targets:
    """A truth's estimands, flattened into elements."""

    functions: tuple[EstimandFunction, ...]
    predictions: tuple[Prediction, ...]
    indices: EstimandIndices
    estimand: list[str]  # by element, as are the remaining fields
    element: list[str]
    true: np.ndarray
    null: np.ndarray  # NaN where there is no test
    direction: np.ndarray  # of the alternative hypothesis: -1 below `null`, 1 above it, 0 on either side
    value_range: np.ndarray  # [2, element]
    is_prediction: np.ndarray  # the others come from `functions`
    is_stated: np.ndarray  # of a `StatedEstimand`

    @property
    def positive(self) -> np.ndarray:
        """Whether each element's Wald interval is on the log scale."""
        return np.asarray((self.value_range.T == POSITIVE_RANGE).all(axis=1))

    @property
    def leading(self) -> np.ndarray:
        """Whether each element counts in the total deviation: those of the first estimand do."""
        return np.asarray(np.array(self.estimand) == self.estimand[0])


def build_transition_basis(pairs: np.ndarray, state_count: int) -> np.ndarray:
    """Return [transition, from-state, to-state], with 1 at each of `pairs`."""
    basis = np.zeros((len(pairs), state_count, state_count))
    basis[np.arange(len(pairs)), *pairs.T] = 1
    return basis


def build_layout(pairs: np.ndarray, truth: Truth, columns: np.ndarray | slice) -> Layout:
    """Return the layout of coefficients for the transitions in `pairs` and the truth's `columns`."""
    return Layout(
        transition_basis=build_transition_basis(pairs, len(truth.states)),
        columns=np.eye(len(truth.design))[:, columns],
    )


def build_parameters(estimate: Array, layout: Layout | None, is_matrix: bool) -> Parameters:
    """Return the model for a transition matrix, an intensity matrix, or coefficients in a `layout`."""
    if is_matrix:
        return Parameters(matrix=estimate, intensity=None, effects=None)
    if layout is None:
        return Parameters(matrix=transition_matrix(estimate, 1.0), intensity=estimate, effects=None)
    coefficients = jnp.matmul(layout.columns, estimate)
    generator = build_generator(coefficients[0], layout.transition_basis)
    effects = jnp.tensordot(coefficients[1:], layout.transition_basis, 1)
    return Parameters(matrix=transition_matrix(generator, 1.0), intensity=generator, effects=effects)


def _compute_values(function: EstimandFunction, model: Parameters, indices: EstimandIndices) -> Values:
    if isinstance(function, StatedEstimand):
        return jnp.zeros(function.size)
    if isinstance(function, BuiltinEstimand):
        return DEFINITIONS[function].compute(model, indices)
    if isinstance(function, Contrast):
        return function.combine_elements(_compute_values(function.estimand, model, indices))
    return jnp.asarray(function(model), float).ravel()


def has_estimate[Codes: (Array, np.ndarray, Values)](status: Codes) -> Codes:
    """Return whether each status comes with an estimate. A root with negative entries is one."""
    return (status == Status.OK) | (status == Status.NEGATIVE_ENTRIES)


def _transform_limits(compute_values: Callable[[Array], Array], result: Estimates, largest: float) -> Array:
    """Return intervals [element, 2] from the limits for each entry of the estimate, clipped at `largest`.

    They carry over to an element that is a monotonic function of one entry. Other elements get NaN.
    """
    assert result.lower is not None and result.upper is not None
    estimate = jnp.asarray(result.estimate)
    depends = jax.jacfwd(compute_values)(estimate).reshape(-1, estimate.size) != 0
    limits = jnp.stack([result.lower, result.upper])
    is_missing = jnp.isnan(limits).any(axis=0)
    ends = jax.vmap(compute_values)(jnp.where(is_missing, estimate, jnp.clip(limits, -largest, largest)))
    low = ends.min(axis=0)
    high = ends.max(axis=0)
    value = compute_values(estimate)
    is_inside = (depends & ((limits[0] < estimate) & (estimate < limits[1])).reshape(1, -1)).any(axis=1)
    slack = 1e-12 * jnp.abs(value)
    is_monotonic = ~is_inside | ((low <= value + slack) & (value - slack <= high))
    is_valid = (depends.sum(axis=1) == 1) & ~(depends & is_missing.reshape(1, -1)).any(axis=1) & is_monotonic
    return jnp.where(is_valid[:, None], jnp.stack([low, high], axis=1), jnp.nan)


@Kernel
def compute_estimands(
    estimates: Estimates,
    count: int,
    layout: Layout | None,
    indices: EstimandIndices,
    is_estimated: Values | bool,
    *,
    is_matrix: bool,
    functions: tuple[EstimandFunction, ...],
    batch_size: int,
) -> tuple[EstimandValues, Array | None]:
    """Return the values of `functions`, and the norm of their derivatives along the null directions.

    Elements that are not `is_estimated` are NaN.
    """

    def compute_values(estimate: Array) -> Array:
        model = build_parameters(estimate, layout, is_matrix)
        values = [_compute_values(function, model, indices) for function in functions]
        return jnp.concatenate([jnp.zeros(0), *values])

    def evaluate_replicate(result: Estimates) -> tuple[EstimandValues, Array | None]:
        estimate = jnp.asarray(result.estimate)

        def differentiate(first: Values, second: Values) -> list[Array]:
            tangents = jnp.concatenate([first, second]).reshape(-1, *estimate.shape)
            derivatives = jax.vmap(lambda tangent: jax.jvp(compute_values, (estimate,), (tangent,))[1])
            return jnp.split(derivatives(tangents), [len(first)])

        value = compute_values(estimate)
        se = null_norm = None
        if result.covariance is not None:
            # The derivative along each row of the covariance saves a product of two large matrices.
            jacobian, product = differentiate(jnp.eye(estimate.size), result.covariance)
            se = jnp.sqrt((jacobian * product).sum(axis=0))
        elif result.covariance_factor is not None and result.null_directions is not None:
            derivatives = differentiate(result.covariance_factor.T, result.null_directions.T)
            se, null_norm = (jnp.sqrt((values**2).sum(axis=0)) for values in derivatives)
        is_invalid = has_estimate(result.status) & (is_estimated & ~jnp.isfinite(value)).any()
        # Coefficients pass through matrix products, in which one infinite limit would affect all.
        largest = jnp.inf if layout is None else _MAX_COEFFICIENT
        values = EstimandValues(
            value=jnp.where(is_estimated, value, jnp.nan),
            se=None if se is None else jnp.where(is_estimated, se, jnp.nan),
            status=jnp.where(is_invalid, jnp.int32(Status.NOT_FINITE), result.status),
            bounds=None if result.lower is None else _transform_limits(compute_values, result, largest),
            is_boundary=result.is_boundary,
        )
        return values, null_norm

    results = user_functions.map_replicates(evaluate_replicate, estimates, count, batch_size)
    transposed: tuple[EstimandValues, Array | None] = jax.tree.map(jnp.transpose, results)
    return transposed


@Kernel
def add_delta_bounds(
    values: EstimandValues, null_norm: Values, value_range: np.ndarray, *, level: float
) -> EstimandValues:
    """Return `values` with the standard errors and limits of a fit's `interval="delta"`."""
    low, high = value_range[..., None]
    wald = intervals.compute_wald_bounds(
        cast(np.ndarray, values.value), cast(np.ndarray, values.se)[None], low, high, level
    )
    is_undetermined = intervals.is_undetermined(wald, cast(np.ndarray, null_norm)[None], low, high)
    bounds = intervals.set_uninformative_bounds(wald, is_undetermined, low, high)
    return values._replace(se=bounds.se, bounds=jnp.stack([bounds.lower, bounds.upper]))


def _insert_predictions(values: EstimandValues, predictions: Values, mask: np.ndarray) -> EstimandValues:
    """Return `values` with `predictions` [replicate, 4, element] as the elements in `mask`."""
    parts = np.moveaxis(np.asarray(predictions), 0, 2)
    order = np.argsort(np.argsort(mask, kind="stable"))

    def merge(existing: Values | None, inserted: np.ndarray) -> np.ndarray | None:
        return None if existing is None else np.concatenate([existing, inserted], axis=-2)[..., order, :]

    is_invalid = has_estimate(np.asarray(values.status)) & ~np.isfinite(parts[0]).all(axis=0)
    return EstimandValues(
        value=np.asarray(merge(values.value, parts[0])),
        se=merge(values.se, parts[3]),
        status=np.where(is_invalid, np.int32(Status.NOT_FINITE), values.status),
        bounds=merge(values.bounds, parts[1:3]),
        is_boundary=values.is_boundary,
    )


@Kernel
def _transpose_elements(estimates: Estimates, is_estimated: Values) -> EstimandValues:
    """Return estimates that are already [replicate, element]. Those not `is_estimated` become NaN."""
    se = estimates.se
    if estimates.covariance is not None:
        se = jnp.sqrt(jnp.diagonal(estimates.covariance, axis1=1, axis2=2))
    return EstimandValues(
        value=jnp.where(is_estimated, estimates.estimate, jnp.nan).T,
        se=None if se is None else jnp.where(is_estimated & (se >= 0), se, jnp.nan).T,
        status=estimates.status,
        bounds=None
        if estimates.lower is None
        else jnp.array([estimates.lower, estimates.upper]).swapaxes(1, 2),
    )


def evaluate_targets(
    targets: Targets,
    estimates: Estimates,
    count: int,
    layout: Layout | None,
    form: Form,
    is_estimated: np.ndarray,
    level: float,
) -> EstimandValues:
    """Return every element of `targets` for the first `count` replicates of `estimates`."""
    if form is Form.ESTIMANDS:
        return _transpose_elements.run_on_device(estimates._replace(error_message=None), is_estimated)
    with user_functions.serialize_lapack_calls(targets.functions):
        values, null_norm = compute_estimands.run_on_device(
            estimates._replace(predictions=None),
            count,
            layout,
            targets.indices,
            is_estimated[~targets.is_prediction],
            is_matrix=form is Form.MATRIX,
            functions=targets.functions,
            batch_size=1 if user_functions.calls_lapack(targets.functions) else len(estimates.status),
        )
    if null_norm is not None:
        value_range = targets.value_range[:, ~targets.is_prediction]
        values = add_delta_bounds.run_on_device(values, null_norm, value_range, level=level)
    if estimates.predictions is None:
        return values
    return _insert_predictions(values, estimates.predictions, targets.is_prediction)
