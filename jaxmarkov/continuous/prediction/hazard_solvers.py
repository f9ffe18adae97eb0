"""Runs the solvers of `core.accrual` on a batch, and refines their grids until they are accurate."""

import dataclasses
from typing import NamedTuple, Protocol

import jax
import numpy as np
from jax import Array

from jaxmarkov.continuous.prediction.latent import matmul_with_infinities
from jaxmarkov.continuous.prediction.rate_items import RateItems, RatePoint, stack_derivatives
from jaxmarkov.core.accrual import entry_cohorts, kolmogorov, renewal
from jaxmarkov.core.accrual.process import Accrual, Baseline, HazardProcess
from jaxmarkov.core.model.latent import StateMap
from jaxmarkov.core.precision import Values
from jaxmarkov.runtime.batching import index_tree, map_batches
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.runtime.kernels import Kernel

# Each refinement multiplies the cost of the reset clock by 4 to 8.
_MAX_REFINEMENT = 3


class Structure(NamedTuple):
    """The latent transitions, as in `HazardProcess`, and the map from reported starting states."""

    origins: Values
    destinations: Values
    is_weibull: Values
    state_map: StateMap | None


class _Solver(Protocol):
    """A static argument of `_accrue_items`."""

    def solve(self, process: HazardProcess, discount: Array) -> Accrual:
        """Return the values at the end of each segment."""


@dataclasses.dataclass(frozen=True)
class _ForwardSolver:
    def solve(self, process: HazardProcess, discount: Array) -> Accrual:
        return kolmogorov.solve_forward_equation(process, discount)


@dataclasses.dataclass(frozen=True)
class _RenewalSolver:
    point_count: int
    refinement: int

    def solve(self, process: HazardProcess, discount: Array) -> Accrual:
        return renewal.solve_renewal_equations(process, discount, self.point_count, self.refinement)


@dataclasses.dataclass(frozen=True)
class _RenewalLimitSolver:
    def solve(self, process: HazardProcess, discount: Array) -> Accrual:
        return Accrual._make(values[None] for values in renewal.compute_renewal_limit(process, discount))


@dataclasses.dataclass(frozen=True)
class _CohortSolver:
    refinement: int
    is_unlimited: bool

    def solve(self, process: HazardProcess, discount: Array) -> Accrual:
        return entry_cohorts.accrue_by_entry_time(process, discount, self.refinement, self.is_unlimited)


@Kernel
def _accrue_items(items: RateItems, structure: Structure, discount: Values, *, solver: _Solver) -> Accrual:
    def accrue_item(item: RateItems) -> Accrual:
        def accrue(point: RatePoint) -> Accrual:
            assert point.shapes is not None and item.clock_starts is not None
            process = HazardProcess(
                log_rates=point.log_rates,
                lengths=item.lengths,
                baseline=Baseline(is_weibull=structure.is_weibull, shapes=point.shapes),
                clock_start=item.clock_starts,
                origins=structure.origins,
                destinations=structure.destinations,
            )
            accrual = solver.solve(process, discount)
            if structure.state_map is None:
                return accrual
            entry_matrix = structure.state_map.compute_entry_matrix(point.stayer_logits)
            return Accrual._make(matmul_with_infinities(entry_matrix, values) for values in accrual)

        return stack_derivatives(accrue, item.points, item.tangents)

    if len(items.lengths) == 1:  # a batched loop would select between its old and new state at each step
        return index_tree(accrue_item(index_tree(items, 0)), None)
    return jax.vmap(accrue_item)(items)


def _run_solver(items: RateItems, structure: Structure, discount: float, solver: _Solver) -> Accrual:
    def accrue_batch(indices: np.ndarray, count: int) -> Accrual:
        return _accrue_items(index_tree(items, indices), structure, np.float64(discount), solver=solver)

    return map_batches(accrue_batch, len(items.lengths), get_device_profile().batch_factor)


def _run_until_accurate(
    items: RateItems, structure: Structure, discount: float, solvers: list[_Solver]
) -> Accrual:
    """Apply each of `solvers` to the items for which the earlier ones gave NaN."""
    accrual = _run_solver(items, structure, discount, solvers[0])
    for solver in solvers[1:]:
        failed = np.flatnonzero(np.isnan(accrual.counts[:, 0]).any(axis=(1, 2, 3)))
        if len(failed):
            refined = _run_solver(index_tree(items, failed), structure, discount, solver)
            for values, replacement in zip(accrual, refined, strict=True):
                values[failed] = replacement
    return accrual


def accrue_on_forward_clock(items: RateItems, structure: Structure, discount: float) -> Accrual:
    """Return the values [item, variant, segment, ...] on a clock that no transition resets."""
    return _run_solver(items, structure, discount, _ForwardSolver())


def accrue_on_reset_clock(
    items: RateItems, structure: Structure, discount: float, is_homogeneous: bool
) -> Accrual:
    """Return the values [item, variant, segment, ...]. If it `is_homogeneous`, all segments are alike."""
    is_infinite = np.isinf(items.lengths)
    refinements = range(_MAX_REFINEMENT + 1)
    solvers: list[_Solver]
    if not is_homogeneous:
        solvers = [_CohortSolver(refinement, bool(is_infinite.any())) for refinement in refinements]
        return _run_until_accurate(items, structure, discount, solvers)
    if is_infinite.all():
        return _run_solver(items, structure, discount, _RenewalLimitSolver())
    times = np.where(is_infinite, 0.0, items.lengths).cumsum(axis=1)
    ratio = max(times.max() / times.min(where=times > 0, initial=np.inf), 1.0)
    solvers = [_RenewalSolver(renewal.count_grid_points(ratio, level), level) for level in refinements]
    accrual = _run_until_accurate(items, structure, discount, solvers)
    if is_infinite.any():
        limit = _run_solver(items, structure, discount, _RenewalLimitSolver())
        for values, last in zip(accrual, limit, strict=True):
            values[:, :, -1:] = last
    return accrual
