"""The profile likelihood of a linear function of the coefficients, and its confidence limits."""

import bisect
import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxmarkov.continuous.estimation import identifiability, multistart, outliers, penalties
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.estimation.profile_steps import (
    Point,
    interpolate_distance,
    predict_parameters,
    predict_step,
    propose_distance,
)
from jaxmarkov.continuous.estimation.rate_objectives import compute_typical_log_rates
from jaxmarkov.continuous.estimation.starts import compute_default_start
from jaxmarkov.continuous.model.bound_model import BoundModel, get_weight_scale
from jaxmarkov.core.likelihoods.protocol import change_basis
from jaxmarkov.core.optimize.newton import Evaluation
from jaxmarkov.core.status import Status
from jaxmarkov.inference import intervals
from jaxmarkov.runtime.parallel import map_parallel
from jaxmarkov.runtime.progress import collect_with_progress

# Distances are in units of the scaled parameters, in which 1 multiplies a rate by e.
# The optimiser cannot return from much further than this along a flat direction.
_MAX_START_DISTANCE = 4.0
# Nor does it detect the score of a rate that is further than this below its crude value, on the log scale.
_MAX_START_LOG_RATIO = 10.0
_MAX_REFITS = 40  # for one limit; most need fewer than 8
# A standard error above this, in the same units, is that of about ten events or fewer.
_SPARSE_STANDARD_ERROR = 0.3
# The factor on the column of the θ that a constraint eliminates. The optimiser cannot change that θ,
# and a division recovers its score and information, which give the derivatives of the profile.
_PIVOT_SCALE = 2.0**-100
# A limit is extrapolated from the last refit if no parameter changes by more than this.
_MAX_EXTRAPOLATION = 0.2
# The information at a refit's last evaluation serves its maximum if no parameter is further than this.
_MAX_FINAL_STEP = 0.03
# Above this relative change of the tangent before a limit, a refit checks this multiple of its distance.
_MAX_TANGENT_CHANGE = 0.25
_PROBE_FACTOR = 1.2
_CONVERGED = (Status.OK, Status.STALLED)


class Profiler:
    """State shared by all profiles of one fit. `tolerance` applies to sqrt(deviance) at a limit."""

    def __init__(self, bound: BoundModel, solution: Solution, tolerance: float) -> None:
        if bound.weight_type == "sampling":  # normalised, so that no refit depends on their scale
            scale = get_weight_scale(bound)
            solution = solution._replace(loglik=solution.loglik / scale)
            bound = dataclasses.replace(
                bound,
                spec=dataclasses.replace(bound.spec, weight_type="sampling"),
                records=bound.records._replace(weight=bound.records.weight / scale),
            )
        self.bound = bound
        self.solution = solution
        self.max_objective = solution.loglik - penalties.compute_penalty(bound, solution.coefficients)
        self.objective = multistart.build_objective(bound)
        self.inlier_transform = outliers.select_inliers(bound, solution.coefficients).transform
        self.crude_start = compute_default_start(bound)
        self.tolerance = tolerance
        information_scale = identifiability.get_information_scale(bound)
        self.loglik_tolerance = max(0.1 * tolerance * information_scale, self.objective.tolerance)
        # After a Newton step from the last evaluation, the error is of order (predicted gain)^(3/2).
        self.coarse_tolerance = max(0.6 * tolerance ** (2 / 3) * information_scale, self.loglik_tolerance)
        self.estimate = Point(
            distance=0.0,
            parameters=bound.transform.project_coefficients(solution.coefficients),
            deviance=0.0,
            covariance_factor=self._convert_directions(solution.covariance_factor),
            null_directions=self._convert_directions(solution.null_directions),
            tangent=np.zeros(bound.transform.jacobian.shape[1]),
        )

    def _convert_directions(self, directions: np.ndarray) -> np.ndarray:
        transform = self.bound.transform
        return np.reshape(
            [transform.project_coefficients(column) for column in directions.T],
            (-1, transform.jacobian.shape[1]),
        ).T

    def _compute_log_rates(self, parameters: np.ndarray) -> np.ndarray:
        return compute_typical_log_rates(self.bound, parameters)

    def retract_start(self, start: np.ndarray, null_directions: np.ndarray) -> np.ndarray:
        """Move `start` along `null_directions` towards the crude rates, so that it can leave a boundary."""
        if not null_directions.size:
            return start
        basis = np.linalg.qr(null_directions)[0]
        displacement = basis @ (basis.T @ (self.crude_start - start))
        log_rates = self._compute_log_rates(start)
        increase = self._compute_log_rates(start + displacement) - log_rates
        excess = max(np.abs(displacement).max() / _MAX_START_DISTANCE, increase.max() / _MAX_START_LOG_RATIO)
        if excess <= 1:
            return start
        # With a large effect, the step could give some patterns rates that need a long series.
        headroom = np.maximum(self._compute_log_rates(self.crude_start) - log_rates, 1.0)
        fraction = 1 / np.max(increase / headroom, initial=excess / (excess - 1))
        retracted: np.ndarray = start + fraction * displacement
        return retracted

    @functools.cached_property
    def evaluation(self) -> Evaluation:
        """The log-likelihood and its derivatives at the estimate."""
        return self.objective.maximize(self.estimate.parameters, tolerance=self.loglik_tolerance).evaluation

    @functools.cached_property
    def _model_covariance_factor(self) -> np.ndarray:
        """A square root [θ, direction] of the inverse information at the estimate."""
        return identifiability.invert_information(self.bound, self.evaluation, self.inlier_transform)[0]

    def compute_design_effect(self, gradient: np.ndarray, is_sparse: bool, is_flat: bool) -> float:
        """Return the sandwich variance of `gradient @ θ` over its model-based variance (Rao and Scott)."""
        bound = self.bound
        if not identifiability.uses_sandwich_covariance(bound):
            return 1.0
        weights = bound.records.weight[bound.records.first]
        # With few events the variance of the scores is imprecise, so the weights set a minimum (Kish).
        minimum = float(weights @ weights / weights.sum()) if bound.weight_type == "sampling" else 1.0
        model_factor = self._model_covariance_factor
        if not model_factor.size:
            return minimum
        if is_flat:  # no variance to compare, so take the mean over the other directions
            effect = (
                np.linalg.lstsq(model_factor, self.estimate.covariance_factor)[0] ** 2
            ).sum() / model_factor.shape[1]
        else:
            effect = ((gradient @ self.estimate.covariance_factor) ** 2).sum() / (
                (gradient @ model_factor) ** 2
            ).sum()
        return max(float(effect), minimum if is_sparse else 1e-12 * minimum)


class Branch:
    """The profile likelihood of `contrast @ coefficients` at values above its estimate.

    Negate `contrast` for the values below. `points` is in order of distance, from the estimate itself.
    """

    def __init__(self, profiler: Profiler, contrast: np.ndarray) -> None:
        self._profiler = profiler
        self._gradient = contrast @ profiler.bound.transform.jacobian
        self._unit = float(np.linalg.norm(contrast @ profiler.inlier_transform.jacobian))
        estimate = profiler.estimate
        self._origin = float(self._gradient @ estimate.parameters)
        self._standard_error = float(np.linalg.norm(self._gradient @ estimate.covariance_factor))
        self._is_flat = bool(
            np.linalg.norm(self._gradient @ estimate.null_directions)
            > identifiability.LOADING_THRESHOLD * self._unit
        )
        is_sparse = self._is_flat or self._standard_error > _SPARSE_STANDARD_ERROR * self._unit
        self._design_effect = profiler.compute_design_effect(self._gradient, is_sparse, self._is_flat)
        # The constraint determines one θ from the others, which keeps the compiled shapes.
        self._pivot = int(np.argmax(np.abs(self._gradient)))
        self._is_pivot = np.arange(len(self._gradient)) == self._pivot
        self._shift = self._is_pivot / self._gradient[self._pivot]
        self._projection = np.eye(len(self._gradient)) - np.outer(self._shift, self._gradient)
        self._projection[:, self._pivot] = 0
        evaluation = change_basis(profiler.evaluation, self._build_basis(1.0))
        center = self._build_point(0.0, estimate.parameters, evaluation)
        self.points = [center._replace(parameters=estimate.parameters, deviance=0.0, slope=math.nan)]

    def _build_basis(self, pivot_scale: float) -> np.ndarray:
        """Return directions [θ, direction] that keep the contrast, except the pivot's, which changes it."""
        return self._projection + pivot_scale * np.outer(self._shift, self._is_pivot)

    def _list_starts(self, distance: float) -> list[np.ndarray]:
        """Return starting values that meet the constraint, in order of preference."""
        gradient = self._gradient
        # A point further from the estimate may lie at a lower local maximum.
        index = max(index for index, point in enumerate(self.points) if point.distance <= distance)
        point = self.points[index]
        change = distance - point.distance
        starts = [point.parameters + gradient * change / (gradient @ gradient)]
        predicted = predict_parameters(self.points, index, distance)
        # Where the other parameters would change much more than this one, the prediction is unreliable.
        if np.abs(predicted - point.parameters).max() < 2 * (self._unit + 2 * change) / np.linalg.norm(
            gradient
        ):
            starts.insert(0, predicted)
        return [self._profiler.retract_start(start, point.null_directions) for start in starts]

    def _build_point(self, distance: float, parameters: np.ndarray, evaluation: Evaluation) -> Point:
        """Return the point one Newton step from `parameters`. `evaluation` is in `_build_basis(1.0)`."""
        profiler = self._profiler
        pivot = self._pivot
        constrained = change_basis(evaluation, np.diag(1.0 * ~self._is_pivot))
        factor, null_directions = identifiability.invert_information(
            profiler.bound, constrained, profiler.inlier_transform
        )
        factor[pivot] = 0
        # One of the flat directions is the θ that the constraint eliminated, which projects to zero.
        vectors, lengths, _ = np.linalg.svd(self._projection @ null_directions, full_matrices=False)
        is_flat = lengths > 1e-6
        score = evaluation.score @ factor
        coupling = evaluation.observed_information[pivot] @ factor
        factor = self._projection @ factor
        tangent = self._shift - factor @ coupling
        loss = max(profiler.max_objective - float(evaluation.loglik + score @ score / 2), 0.0)
        scale = 2 / self._design_effect
        return Point(
            distance=distance,
            parameters=self._shift * (self._origin + distance)
            + self._projection @ parameters
            + factor @ score,
            deviance=min(scale * loss, 1e4),
            covariance_factor=factor,
            null_directions=(vectors * lengths)[:, is_flat],
            tangent=tangent - vectors[:, is_flat] @ (tangent @ vectors[:, is_flat]),
            slope=scale * float(coupling @ score - evaluation.score[pivot]),
            curvature=scale * float(evaluation.observed_information[pivot, pivot] - coupling @ coupling),
        )

    def _maximize(self, distance: float) -> Point:
        """Return the constrained maximum at `distance` above the estimate."""
        profiler = self._profiler
        offset = self._shift * (self._origin + distance)
        model = profiler.objective.model.reparameterize(offset, self._build_basis(_PIVOT_SCALE))
        maximize = functools.partial(profiler.objective.maximize, model=model)
        unscale = np.diag(np.where(self._is_pivot, 1 / _PIVOT_SCALE, 1.0))
        states = []
        for start in self._list_starts(distance):
            states.append(maximize(start, tolerance=profiler.coarse_tolerance))
            if states[-1].status in _CONVERGED:
                break
        best = max(states, key=lambda state: float(state.evaluation.loglik))
        point = self._build_point(distance, best.parameters, change_basis(best.evaluation, unscale))
        # The final Newton step omits the flat directions, where the score is about the gain that remains.
        flat_gain = np.abs(best.evaluation.score @ point.null_directions).sum()
        final_step = point.parameters - offset - self._projection @ best.parameters
        if flat_gain > 5 * profiler.loglik_tolerance or np.abs(final_step).max() > _MAX_FINAL_STEP:
            resumed = maximize(best.trial, tolerance=profiler.loglik_tolerance)
            if not resumed.evaluation.loglik >= best.evaluation.loglik:
                resumed = maximize(best.parameters, tolerance=profiler.loglik_tolerance)
            best = resumed
            point = self._build_point(distance, best.parameters, change_basis(best.evaluation, unscale))
        return point if best.status in _CONVERGED else point._replace(slope=math.nan)

    def _insert_point(self, point: Point) -> int:
        """Add `point` to `points`, and return its index."""
        index = bisect.bisect(self.points, point.distance, key=lambda known: known.distance)
        self.points.insert(index, point)
        return index

    def insert_between(self, inside: Point, outside: Point, root: float) -> None:
        """Add a point between two others, where sqrt(deviance) is about `root`."""
        self._insert_point(self._maximize(interpolate_distance(inside, outside, root)))

    def _extrapolate_limit(self, index: int, z: float) -> Point | None:
        """Return the point where sqrt(deviance) is z, if `points[index]` predicts it within the tolerance."""
        point = self.points[index]
        tolerance = self._profiler.tolerance
        # The error of `predict_step` is cubic in the step, with a small coefficient.
        if abs(point.root - z) > 1.4 * math.cbrt(tolerance):
            return None
        distance = point.distance + predict_step(point, z)
        parameters = predict_parameters(self.points, index, distance)
        if not np.abs(parameters - point.parameters).max() < min(
            _MAX_EXTRAPOLATION, 2 * math.cbrt(tolerance)
        ):
            return None
        return point._replace(distance=distance, parameters=parameters, deviance=z**2)

    def _switch_to_higher_maximum(self, index: int, limit: float, z: float) -> bool:
        """Return whether a refit beyond `limit` has a root deviance below z, and if so continue from it.

        The refits follow one local maximum. Its tangent changes fast where it is about to vanish.
        """
        tangent = self.points[index].tangent
        if (
            np.abs(tangent - self.points[index - 1].tangent).max()
            < _MAX_TANGENT_CHANGE * np.abs(tangent).max()
        ):
            return False
        probe = self._maximize(_PROBE_FACTOR * limit)
        if probe.root >= z:
            return False
        self.points = [point for point in self.points if point.root < z]
        self._insert_point(probe)
        return True

    def find_limit(self, z: float, angle_step: float = math.pi) -> float:
        """Return the distance at which the deviance's square root is z, or infinity.

        Consecutive refits aim to differ by at most `angle_step` in arcsin(sqrt(deviance) / z).
        """
        tolerance = self._profiler.tolerance
        unit = self._unit
        crude_distance = float(self._gradient @ self._profiler.crude_start) - self._origin

        def select_target() -> float:
            remaining = math.acos(min(self.points[-1].root / z, 1.0))
            return z * math.cos(remaining * (1 - 1 / max(math.ceil(remaining / angle_step), 1)))

        distance = min(select_target() * self._standard_error, unit) or unit
        if self._is_flat:  # skip the plateau between a boundary and the data
            distance = max(unit, crude_distance - _MAX_START_DISTANCE * unit)
        for _ in range(_MAX_REFITS):
            index = self._insert_point(self._maximize(distance))
            limit = self._extrapolate_limit(index, z)
            if limit is not None or abs(self.points[index].root - z) < tolerance:
                distance = distance if limit is None else limit.distance
                if not self._switch_to_higher_maximum(index, distance, z):
                    if limit is not None:
                        self._insert_point(limit)
                    return distance
            distance = propose_distance(self.points, z, select_target(), unit, crude_distance)
            gap = min(abs(point.distance - distance) for point in self.points)
            if math.isinf(distance) or gap < 1e-3 * tolerance * distance:
                break
        return distance


def compute_profile_intervals(
    bound: BoundModel, solution: Solution, names: Sequence[str], level: float
) -> pd.DataFrame:
    """Return the estimate and profile-likelihood interval of each named parameter."""
    parameter_index = bound.parameter_index
    z = intervals.compute_normal_quantile(level)
    indices = [parameter_index.index(name) for name in names]
    profiler = Profiler(bound, solution, tolerance=5e-6)

    def find_limit(task: tuple[int, int]) -> float:
        index, sign = task
        estimate = float(solution.coefficients[parameter_index.coefficient_indices[index]])
        if parameter_index.free_indices[index] < 0:
            return estimate
        contrast = sign * (
            np.arange(len(solution.coefficients)) == parameter_index.coefficient_indices[index]
        )
        return estimate + sign * Branch(profiler, contrast).find_limit(z)

    tasks = [(index, sign) for sign in (-1, 1) for index in indices]
    limits = collect_with_progress(map_parallel(find_limit, tasks), "profile limit", len(tasks))
    lower, upper = np.reshape(limits, (2, -1))
    table = {
        "estimate": solution.coefficients[parameter_index.coefficient_indices[indices]],
        "lower": lower,
        "upper": upper,
    }
    return pd.DataFrame(table, pd.Index(names, name="parameter"))
