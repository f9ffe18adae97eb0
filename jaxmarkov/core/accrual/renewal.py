"""The Markov renewal equations X(t) = G(t) + ∫ dF(u) X(t - u), for a clock that each transition resets.

F is the semi-Markov kernel, and G accrues in the first sojourn. X is collocated on a uniform grid in log t,
where powers of t are smooth. With u = t sigmoid(y), the integral is a trapezoidal sum over y, whose
interpolation weights are the same at every grid point. An infinite time needs only the embedded chain.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.accrual.kolmogorov import solve_forward_equation
from jaxmarkov.core.accrual.process import (
    Accrual,
    HazardProcess,
    build_initial_accrual,
    compute_accrual_error,
)
from jaxmarkov.core.derived import compute_total_durations
from jaxmarkov.core.linalg.dense import solve
from jaxmarkov.core.linalg.exponential import mask_invalid

_STENCIL_SIZE = 6
# The grid starts exp(-this) before the shortest time. Earlier values are taken as those at time 0.
_LOG_LEAD_TIME = 14.0
_BASE_SPACING = 0.15  # in log t
# On the grid against one of twice the spacing, which is about 30 times less accurate.
_TOLERANCE = 3e-4


def _compute_lagrange_weights(position: Array) -> Array:
    """Return the weights [..., node] that interpolate at `position` [...] from the nodes 0, 1, 2, ..."""
    nodes = jnp.arange(_STENCIL_SIZE)
    is_own = jnp.eye(_STENCIL_SIZE)
    factors = (position[..., None, None] - nodes) / (nodes[:, None] - nodes + is_own)
    return (factors * (1 - is_own) + is_own).prod(axis=-1)


def _build_quadrature(spacing: float) -> tuple[Array, Array, Array]:
    """Return the fractions u / t [node], their weights, and those of X(t - u) on the grid [lag, node]."""
    # The lower end depends on `spacing`, so that comparing two grids also tests the truncation.
    logits = jnp.arange(-20 + 4 * math.log(spacing / _BASE_SPACING), _LOG_LEAD_TIME, 2 * spacing)
    fractions = jax.nn.sigmoid(logits)
    lags = jax.nn.softplus(logits) / spacing
    first_lag = jnp.maximum(lags.astype(int) - _STENCIL_SIZE // 2 + 1, 0)
    rows = first_lag[:, None] + jnp.arange(_STENCIL_SIZE)
    interpolation = jnp.zeros((int(_LOG_LEAD_TIME / spacing) + _STENCIL_SIZE, len(logits)))
    interpolation = interpolation.at[rows, jnp.arange(len(logits))[:, None]].set(
        _compute_lagrange_weights(lags - first_lag)
    )
    return fractions, 2 * spacing * fractions * (1 - fractions), interpolation


def count_grid_points(time_ratio: float, refinement: int) -> int:
    """Return the `point_count` for positive times whose largest is `time_ratio` times the smallest."""
    return 32 * math.ceil((_LOG_LEAD_TIME + math.log(time_ratio)) / _BASE_SPACING / 32) << refinement


def _solve_on_grid(
    process: HazardProcess, discount: Array, times: Array, point_count: int, spacing: float
) -> Accrual:
    """Return the values at the finite `times`, from a grid that ends at their maximum."""
    fractions, weights, interpolation = _build_quadrature(spacing)
    log_rates = process.log_rates[-1]
    origins = process.origins
    identity = jnp.eye(origins.shape[1])
    initial = jnp.hstack(build_initial_accrual(process))
    first_fraction = fractions[0] * math.exp(-spacing)  # where the first node's cell begins

    def solve_point(history: Array, time: Array) -> tuple[Array, Array]:
        clock = time * jnp.append(fractions, jnp.array([first_fraction, 1.0]))
        hazards = process.baseline.integrate_rates(log_rates, clock[:, None])
        state_hazards = hazards @ origins
        exit_probabilities = -jnp.expm1(-state_hazards[-2:]) @ origins.T
        durations = time * weights[:, None] * jnp.exp(-state_hazards[:-2])
        masses = durations @ origins.T * process.compute_rates(log_rates, clock[:-2])
        early_shares = hazards[-2] / jnp.maximum(origins @ state_hazards[-2], 1e-100)
        masses = masses.at[0].add(exit_probabilities[0] * early_shares)
        # Exact total masses keep an error from accumulating over many transitions.
        masses *= exit_probabilities[1] / jnp.maximum(origins @ (masses.sum(axis=0) @ origins), 1e-100)
        discounts = jnp.exp(-discount * clock)
        masses *= discounts[:-2, None]
        first_durations = discounts[:-2] @ durations + clock[-2] * jnp.exp(-state_hazards[-2])
        first_sojourn = Accrual(
            occupancy=identity * discounts[-1] * jnp.exp(-state_hazards[-1]),
            durations=identity * first_durations,
            counts=origins.T * masses.sum(axis=0),
        )
        kernel = process.scatter_rates(interpolation @ masses)
        known = jnp.hstack(first_sojourn) + jnp.einsum("lrs,lsc->rc", kernel[1:], history)
        values = solve(identity - kernel[0], known)
        return jnp.concatenate([values[None], history[:-1]]), values

    end = jnp.maximum(times.max(), 1e-100)
    grid = end * jnp.exp(spacing * jnp.arange(1 - point_count, 1))
    table = lax.scan(solve_point, jnp.tile(initial, (len(interpolation) - 1, 1, 1)), grid)[1]
    position = point_count - 1 + jnp.log(jnp.where(times > 0, times / end, 1.0)) / spacing
    first = jnp.clip(position.astype(int) - _STENCIL_SIZE // 2 + 1, 0, point_count - _STENCIL_SIZE)
    stencils = table[first[:, None] + jnp.arange(_STENCIL_SIZE)]
    values = jnp.einsum("tn,tnrc->trc", _compute_lagrange_weights(position - first), stencils)
    values = jnp.where(times[:, None, None] > 0, values, initial)
    return Accrual._make(jnp.split(values, [len(identity), 2 * len(identity)], axis=2))


def solve_renewal_equations(
    process: HazardProcess, discount: Array, point_count: int, refinement: int
) -> Accrual:
    """Return the values at the end of each finite segment, at the last segment's `log_rates`.

    They are NaN if the grid is too coarse. Each `refinement` halves its spacing.
    """
    times = jnp.cumsum(jnp.where(jnp.isinf(process.lengths), 0.0, process.lengths))
    spacing = _BASE_SPACING / 2**refinement
    accurate = _solve_on_grid(process, discount, times, point_count, spacing)
    rough = _solve_on_grid(*lax.stop_gradient((process, discount, times)), point_count // 2, 2 * spacing)
    is_accurate = compute_accrual_error(accurate, rough, 1.0) <= _TOLERANCE
    return Accrual._make(mask_invalid(values, is_accurate) for values in accurate)


def compute_renewal_limit(process: HazardProcess, discount: Array) -> Accrual:
    """Return the values at an infinite time, at the last segment's `log_rates`."""
    origins = process.origins
    one_sojourn = process._replace(
        log_rates=process.log_rates[-1:],
        lengths=jnp.full(1, jnp.inf),
        destinations=jnp.zeros_like(process.destinations),
    )
    sojourn = jax.tree.map(lambda values: values[0], solve_forward_equation(one_sojourn, discount))
    probabilities = jnp.maximum((sojourn.counts * origins.T).sum(axis=0), 1e-300)
    jumps = process.scatter_rates(probabilities)
    is_certain_exit = 1.0 * ~process.baseline.is_integrable @ origins > 0
    can_end = (1 - process.destinations.sum(axis=1)) @ origins > 0
    is_defective = ~is_certain_exit | can_end | (discount > 0)
    defects = jnp.where(is_defective, jnp.maximum(1 - jumps.sum(axis=1), 1e-300), 0.0)
    # The embedded chain at rate 1, with a last state for the sojourns that have no successor.
    rates = jnp.pad(jnp.column_stack([jumps, defects]), ((0, 1), (0, 0)))
    generator = rates - jnp.diag(rates.sum(axis=1))
    entries, is_unbounded = (values[:-1, :-1] for values in compute_total_durations(generator, jnp.zeros(())))
    means = jnp.diagonal(sojourn.durations)
    is_infinite = is_unbounded | ((entries != 0) & jnp.isinf(means))
    return Accrual(
        occupancy=jnp.full_like(entries, jnp.nan),
        durations=jnp.where(is_infinite, jnp.inf, entries * jnp.where(jnp.isinf(means), 0.0, means)),
        counts=jnp.where(1.0 * is_unbounded @ origins.T > 0, jnp.inf, entries @ origins.T * probabilities),
    )
