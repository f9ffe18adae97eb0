"""A clock that each transition resets, with covariates that change in time.

The process is then not homogeneous, so no renewal equation holds. Time is divided into cells, and the
subjects who enter a state within one cell form a cohort that entered at its midpoint. The scheme has order
2, and is extrapolated from two grids. Its cost is quadratic in the number of cells.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.accrual.process import (
    Accrual,
    HazardProcess,
    build_initial_accrual,
    compute_accrual_error,
)
from jaxmarkov.core.accrual.renewal import compute_renewal_limit
from jaxmarkov.core.linalg.dense import solve
from jaxmarkov.core.linalg.exponential import mask_invalid

_BASE_CELL_COUNT = 64
# On the difference between the grids. The extrapolation's error is a third of it even at order 1.3.
_TOLERANCE = 3e-3
# An infinite segment is truncated at this multiple of the expected time in the transient states.
_TAIL_MULTIPLE = 18.0
_NEGLIGIBLE_PROBABILITY = 1e-6


def _follow_cohorts(process: HazardProcess, discount: Array, edges: Array) -> Accrual:
    """Return the values at each of `edges`, which start at 0 and include the ends of the segments."""
    origins = process.origins
    initial = build_initial_accrual(process)
    identity = initial.occupancy
    midpoints = (edges[:-1] + edges[1:]) / 2
    entry_times = jnp.append(0.0, midpoints)
    segments = jnp.searchsorted(jnp.cumsum(process.lengths)[:-1], midpoints)

    def advance_cell(cohorts: Array, index: Array) -> tuple[Array, Accrual]:
        ages = jnp.maximum(lax.dynamic_slice(edges, (index,), (2,))[:, None] - entry_times, 0.0)
        cumulative = process.baseline.integrate_rates(process.log_rates[segments[index]], ages[..., None])
        hazards = cumulative[1] - cumulative[0]  # [cohort, transition]
        lengths = (ages[1] - ages[0])[:, None]
        totals = jnp.maximum(hazards @ origins + discount * lengths, 1e-100)
        mean_survival = -jnp.expm1(-totals) / totals
        exit_probabilities = hazards * (mean_survival @ origins.T)
        earlier_counts = ((cohorts @ origins.T) * exit_probabilities[:, None]).sum(axis=0)
        # The new cohort includes those who pass through other states within the cell.
        system = identity - process.scatter_rates(exit_probabilities[index + 1])
        entries = solve(system.T, (earlier_counts @ process.destinations).T).T
        cohorts = cohorts.at[index + 1].set(entries)
        survivors = cohorts * jnp.exp(-totals)[:, None]
        return survivors, Accrual(
            occupancy=survivors.sum(axis=0),
            durations=(cohorts * (lengths * mean_survival)[:, None]).sum(axis=0),
            counts=earlier_counts + entries @ origins.T * exit_probabilities[index + 1],
        )

    cohorts = jnp.zeros((len(entry_times), *identity.shape)).at[0].set(identity)
    cells = lax.scan(advance_cell, cohorts, jnp.arange(len(midpoints)))[1]
    cells = jax.tree.map(lambda first, later: jnp.concatenate([first[None], later]), initial, cells)
    return cells._replace(durations=cells.durations.cumsum(axis=0), counts=cells.counts.cumsum(axis=0))


def accrue_by_entry_time(
    process: HazardProcess, discount: Array, refinement: int, is_unlimited: bool
) -> Accrual:
    """Return the values at the end of each segment. `is_unlimited` says that the last one is infinite.

    They are NaN if the grid is too coarse. Each `refinement` doubles its cells.
    """
    ends = jnp.cumsum(jnp.where(jnp.isinf(process.lengths), 0.0, process.lengths))
    uniform = jnp.linspace(0, 1, (_BASE_CELL_COUNT << refinement) + 1)
    grid = ends[-1] * uniform**2
    if is_unlimited:
        limit = lax.stop_gradient(compute_renewal_limit(process, discount))
        is_finite = ~jnp.isinf(limit.durations)
        tail = _TAIL_MULTIPLE * jnp.where(is_finite, limit.durations, 0.0).sum(axis=1).max()
        grid = jnp.append(grid, ends[-1] + tail * (0.15 * uniform[1:] ** 2 + 0.85 * uniform[1:] ** 10))
        ends = ends.at[-1].add(tail)
    edges = jnp.sort(jnp.append(grid, ends))
    indices = jnp.searchsorted(edges, ends)
    bisected = jnp.append(jnp.stack([edges[:-1], (edges[:-1] + edges[1:]) / 2], axis=1), edges[-1])
    rough = Accrual._make(values[indices] for values in _follow_cohorts(process, discount, edges))
    accurate = Accrual._make(values[2 * indices] for values in _follow_cohorts(process, discount, bisected))
    is_accurate = compute_accrual_error(accurate, rough, 1.0) <= _TOLERANCE
    accrual = jax.tree.map(lambda fine, coarse: (4 * fine - coarse) / 3, accurate, rough)
    if is_unlimited:
        # The whole duration of an absorbing state would hide the error in the others.
        transient = [values._replace(durations=values.durations * is_finite) for values in (accurate, rough)]
        is_accurate &= compute_accrual_error(transient[0], transient[1], 1.0) <= _TOLERANCE
        is_accurate &= (accurate.occupancy[-1] * is_finite).max() < _NEGLIGIBLE_PROBABILITY
        accrual = jax.tree.map(
            lambda values, last: values.at[-1].set(jnp.where(jnp.isinf(last), jnp.inf, values[-1])),
            accrual,
            limit,
        )
    return Accrual._make(mask_invalid(values, is_accurate) for values in accrual)
