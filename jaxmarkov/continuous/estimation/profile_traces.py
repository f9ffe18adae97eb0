"""Profile traces of the weakly determined parameters, which outline a likelihood-ratio confidence region.

A trace is the path of the constrained maximum as one parameter crosses its profile-likelihood interval.
At each point, the other parameters have a conditional covariance and the rest of the deviance to use.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.estimation import identifiability, outliers
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.estimation.profile_steps import Point
from jaxmarkov.continuous.estimation.profiling import Branch, Profiler
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.transform import ParameterTransform
from jaxmarkov.data.histories import EXACT
from jaxmarkov.inference import intervals
from jaxmarkov.runtime.parallel import map_parallel
from jaxmarkov.runtime.progress import collect_with_progress

# A scaled standard error above this makes a Wald interval unreliable.
WEAK_STANDARD_ERROR = 1.0
# Of the square root of the deviance at a limit.
_TOLERANCE = 2e-3
# Neighbouring points aim to differ by this in arcsin(sqrt(deviance) / z). For a quadratic
# log-likelihood, the envelope is then at least cos(0.2), or 98%, as wide as the Wald interval.
_ANGLE_STEP = 0.4
_MAX_ANGLE = 0.5  # a larger gap gets another point
_MAX_INSERTIONS = 5
# The likelihood of panel data saturates like exp(-rate × interval) as a rate increases. It is far from
# quadratic once this factor times rate × interval times the standard error of the log rate exceeds 1.
SATURATION = 4.0
# The limit on traces × segments × states² × parameters by default: about a minute of one core.
_MAX_COST = 3e8


class Trace(NamedTuple):
    """Constrained maxima across the profile-likelihood interval of one contrast."""

    free_index: int | None  # the free parameter, if the contrast is one
    lower: float
    upper: float
    points: tuple[Solution, ...]  # each `covariance_factor` is scaled by sqrt(1 - deviance / z²)
    open_ends: tuple[int, ...]  # indices of the last points before an infinite limit


class Region(NamedTuple):
    """A likelihood-ratio confidence region."""

    level: float
    center: Solution  # the estimate, with only those flat directions that no trace bounds
    traces: tuple[Trace, ...]
    skipped: tuple[str, ...]  # weak contrasts that the limit on cost left without a trace


class _Contrasts(NamedTuple):
    """The free parameters, then (with covariates) each output at the mean of the design."""

    names: list[str]
    matrix: np.ndarray  # [contrast, coefficient]
    units: np.ndarray  # [contrast]: its change for a unit step of the scaled parameters
    sensitivities: np.ndarray  # [contrast]: the factor on its standard error in the test for weakness


def _is_flat(matrix: np.ndarray, units: np.ndarray, null_directions: np.ndarray) -> np.ndarray:
    return np.linalg.norm(matrix @ null_directions, axis=1) > identifiability.LOADING_THRESHOLD * units


def _compute_rate_sensitivities(bound: BoundModel, log_rates: np.ndarray) -> np.ndarray:
    segments = bound.segments
    panel_interval = bound.mean_interval * (segments.time @ (segments.kind != EXACT)) / segments.time.sum()
    return np.maximum(1.0, SATURATION * np.exp(np.minimum(log_rates, 50)) * panel_interval)


# By predictor: the function from its outputs to their sensitivities. For other predictors these are 1.
_SENSITIVITY_RULES = {"intensity": _compute_rate_sensitivities}


def _list_contrasts(bound: BoundModel, solution: Solution, transform: ParameterTransform) -> _Contrasts:
    parameter_index = bound.parameter_index
    coefficient_count = len(solution.coefficients)
    names = dict(zip(parameter_index.coefficient_indices.tolist(), parameter_index.names, strict=True))
    free_indices, first_indices = np.unique(parameter_index.free_indices, return_index=True)
    free_coefficients = parameter_index.coefficient_indices[first_indices[free_indices >= 0]]

    def build_unit_rows(indices: np.ndarray) -> np.ndarray:
        return 1.0 * (indices[:, None] == np.arange(coefficient_count))

    def compute_units(matrix: np.ndarray) -> np.ndarray:
        return np.linalg.norm(matrix @ transform.jacobian, axis=1)

    rows = [build_unit_rows(free_coefficients)]
    named_coefficients = free_coefficients.tolist()
    sensitivities = np.ones(coefficient_count)
    mean_sensitivities = []
    for predictor, indices in parameter_index.split_coefficients(np.arange(coefficient_count)).items():
        rule = _SENSITIVITY_RULES.get(predictor)
        factor = transform.whitening_factors[predictor]
        if rule is None and len(indices) == 1:
            sensitivities[indices] = factor[0, 0]  # the inverse of an outcome's unit, or else 1
            continue
        intercepts = build_unit_rows(indices[0])
        means = np.zeros_like(intercepts)
        means[np.arange(len(means)), indices] = factor[0][:, None]
        # With effects, an intercept may be an extrapolation, so the output at the column means is tested.
        # If an infinite effect alone makes that output arbitrary, the trace of the effect covers it.
        is_mean_flat = _is_flat(means, compute_units(means), solution.null_directions)
        is_intercept_flat = _is_flat(intercepts, compute_units(intercepts), solution.null_directions)
        has_effects = np.isin(indices[1:], parameter_index.coefficient_indices).any(axis=0)
        uses_mean = has_effects & (is_intercept_flat | ~is_mean_flat)
        output_sensitivities = rule(bound, means @ solution.coefficients) if rule else np.ones(len(means))
        sensitivities[indices] = np.linalg.norm(factor[1:], axis=0)[:, None]
        sensitivities[indices[0]] = np.where(uses_mean, 0.0, output_sensitivities * factor[0, 0])
        rows.append(means[uses_mean])
        named_coefficients += indices[0, uses_mean].tolist()
        mean_sensitivities.append(output_sensitivities[uses_mean])

    matrix = np.vstack(rows)
    return _Contrasts(
        names=[names[index] for index in named_coefficients],
        matrix=matrix,
        units=compute_units(matrix),
        sensitivities=np.concatenate([sensitivities[free_coefficients], *mean_sensitivities]),
    )


def _measure_weakness(
    contrasts: _Contrasts, covariance_factor: np.ndarray, null_directions: np.ndarray
) -> np.ndarray:
    """Return each contrast's scaled standard error: infinite if it moves along a flat direction."""
    weakness: np.ndarray = (
        np.linalg.norm(contrasts.matrix @ covariance_factor, axis=1) * contrasts.sensitivities
    )
    if null_directions.size:
        weakness[_is_flat(contrasts.matrix, contrasts.units, null_directions)] = np.inf
    return weakness


def _fill_branch(branch: Branch, limit: float, z: float) -> list[Point]:
    """Return well-spaced points of a branch inside the region, in order of distance."""
    for insertion in range(_MAX_INSERTIONS + 1):
        points = [point for point in branch.points if point.distance <= limit and point.root < z + _TOLERANCE]
        angles = np.arcsin([min(point.root / z, 1.0) for point in points])
        gaps = np.diff(angles)
        if gaps.max(initial=0) < _MAX_ANGLE or insertion == _MAX_INSERTIONS:
            break
        index = int(gaps.argmax())
        step = gaps[index] / math.ceil(gaps[index] / _MAX_ANGLE)
        branch.insert_between(points[index], points[index + 1], z * math.sin(angles[index] + step))
    return points


def _convert_point(profiler: Profiler, point: Point, z: float) -> Solution:
    """Return a point in the user's coefficients, with as many directions as the estimate has."""
    bound = profiler.bound
    solution = profiler.solution
    covariance_factor = identifiability.apply_sandwich(
        bound, profiler.objective, point.parameters, point.covariance_factor
    )
    covariance_factor = (
        bound.transform.jacobian @ covariance_factor * math.sqrt(max(1 - point.deviance / z**2, 0.0))
    )
    padding = (
        solution.covariance_factor.shape[1] + solution.null_directions.shape[1] - covariance_factor.shape[1]
    )
    return solution._replace(
        coefficients=bound.transform.compute_coefficients(point.parameters),
        covariance_factor=np.pad(covariance_factor, ((0, 0), (0, padding))),
        null_directions=solution.null_directions[:, :0],
        boundary=(),
        unidentified=(),
    )


def _compute_trace(
    profiler: Profiler, contrasts: _Contrasts, index: int, z: float
) -> tuple[Trace, np.ndarray]:
    """Return the trace of one contrast, and the greatest weakness of each contrast on it."""
    contrast = contrasts.matrix[index]
    jacobian = profiler.bound.transform.jacobian
    estimate = float(contrast @ profiler.solution.coefficients)
    limits = []
    points: list[Point] = []
    open_ends = []
    for sign in (-1, 1):
        branch = Branch(profiler, sign * contrast)
        distance = branch.find_limit(z, _ANGLE_STEP)
        limits.append(estimate + sign * distance)
        points += _fill_branch(branch, distance, z)
        if math.isinf(distance):
            open_ends.append(len(points) - 1)
    weakness = [
        _measure_weakness(contrasts, jacobian @ point.covariance_factor, jacobian @ point.null_directions)
        for point in points
    ]
    # The envelope is less exact than a trace for a contrast that this trace moves by over a standard error.
    standard_errors = (
        np.linalg.norm(contrasts.matrix @ profiler.solution.covariance_factor, axis=1)
        + 1e-3 * contrasts.units
    )
    steps = np.array([point.parameters - profiler.estimate.parameters for point in points])
    displacements = np.abs(steps @ jacobian.T @ contrasts.matrix.T) / np.where(
        standard_errors > 0, standard_errors, 1.0
    )
    center = _convert_point(profiler, points[0], z)
    trace = Trace(
        free_index=index if index < profiler.bound.parameter_index.free_count else None,
        lower=limits[0],
        upper=limits[1],
        points=tuple(_convert_point(profiler, point, z) if point.distance else center for point in points),
        open_ends=tuple(open_ends),
    )
    return trace, np.vstack([weakness, displacements]).max(axis=0)


def trace_region(bound: BoundModel, solution: Solution, level: float, is_limited: bool) -> Region | None:
    """Return the confidence region of a fit with weak parameters, and None for any other fit."""
    contrasts = _list_contrasts(
        bound, solution, outliers.select_inliers(bound, solution.coefficients).transform
    )
    weakness = _measure_weakness(contrasts, solution.covariance_factor, solution.null_directions)
    if weakness.max(initial=0) <= WEAK_STANDARD_ERROR:
        return None
    cost = len(bound.segments.time) * len(bound.space.states) ** 2 * bound.parameter_index.free_count
    max_count = int(_MAX_COST // cost) if is_limited else len(weakness)
    z = intervals.compute_normal_quantile(level)
    profiler = Profiler(bound, solution, _TOLERANCE) if max_count else None
    traces: dict[int, Trace] = {}
    # A parameter may be well determined at the estimate, and weak on the trace of another.
    for _ in range(2):
        weak = [index for index in np.argsort(-weakness).tolist() if weakness[index] > WEAK_STANDARD_ERROR]
        indices = [index for index in weak if index not in traces][: max_count - len(traces)]
        if profiler is not None:
            results = map_parallel(lambda index: _compute_trace(profiler, contrasts, index, z), indices)
            completed = collect_with_progress(results, "profile", len(indices))
            for index, (trace, trace_weakness) in zip(indices, completed, strict=True):
                traces[index] = trace
                weakness = np.maximum(weakness, trace_weakness)
    bounded = [index for index, trace in traces.items() if len(trace.open_ends) < 2]
    loadings = contrasts.matrix[bounded] @ solution.null_directions / contrasts.units[bounded, None]
    _, lengths, directions = np.linalg.svd(loadings, full_matrices=False)
    traced = directions[lengths > identifiability.LOADING_THRESHOLD]
    return Region(
        level=level,
        center=solution._replace(
            null_directions=solution.null_directions - solution.null_directions @ traced.T @ traced
        ),
        traces=tuple(traces.values()),
        skipped=tuple(dict.fromkeys(contrasts.names[index] for index in weak if index not in traces)),
    )


def list_unbounded_parameters(bound: BoundModel, solution: Solution, z: float) -> list[str]:
    """Return the parameters without a prior whose profile stays within a root deviance `z` towards infinity.

    With a scaled standard error s, the root deviance of a rate of zero is about 1 / s.
    """
    contrasts = _list_contrasts(
        bound, solution, outliers.select_inliers(bound, solution.coefficients).transform
    )
    weakness = _measure_weakness(contrasts, solution.covariance_factor, solution.null_directions)
    indices = [
        index
        for index in np.flatnonzero(weakness > 1 / z).tolist()
        if not _has_prior(bound, contrasts.matrix[index])
    ]
    if not indices:
        return []
    profiler = Profiler(bound, solution, tolerance=0.1)

    def is_unbounded(index: int) -> bool:
        branches = (Branch(profiler, sign * contrasts.matrix[index]) for sign in (-1, 1))
        return any(math.isinf(branch.find_limit(z)) for branch in branches)

    unbounded = itertools.compress(indices, map_parallel(is_unbounded, indices))
    return list(dict.fromkeys(contrasts.names[index] for index in unbounded))


def _has_prior(bound: BoundModel, contrast: np.ndarray) -> bool:
    """Return whether every free parameter that `contrast` [coefficient] depends on has a prior."""
    parameter_index = bound.parameter_index
    groups = parameter_index.free_indices
    used = groups[contrast[parameter_index.coefficient_indices] != 0]
    with_prior = groups[np.isin(parameter_index.coefficient_indices, bound.priors.coefficient_indices)]
    return bool(np.isin(used[used >= 0], with_prior).all())
