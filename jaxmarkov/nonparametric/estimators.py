"""The Aalen-Johansen and Nelson-Aalen estimators, with infinitesimal jackknife covariances.

A unit's influence is the derivative of the estimate with respect to its weight. Together with the unit's
weight at risk in each state, it follows a linear recurrence over the event times, whose matrices all units
share. The covariance is the sum of the influences' outer products (Parner, Andersen and Overgaard 2023,
Lifetime Data Analysis 29:654).
"""

from typing import NamedTuple

import numpy as np

from jaxmarkov.data.limits import check_limit
from jaxmarkov.nonparametric.recurrences import Increments, compute_second_moments, compute_states
from jaxmarkov.nonparametric.sojourns import Sojourns

_MAX_MATRIX_CELLS = 100_000_000


class RiskTable(NamedTuple):
    """The risk sets and transitions at each step. Step 0 is the start, and the others are event times."""

    times: np.ndarray  # [step]
    at_risk: np.ndarray  # [step, state]: the total weight, or 1 where nobody leaves the state
    hazard: np.ndarray  # [step, from, to]: the Nelson-Aalen increments; rows sum to 0
    sojourns: Sojourns  # those present at the start or later
    is_initial: np.ndarray  # [sojourn]: present at the start
    entry_step: np.ndarray  # [sojourn]: at risk after this step,
    exit_step: np.ndarray  # [sojourn]: up to and including this one


def _check_size(step_count: int, size: int) -> None:
    remedy = "Round the times, for example to days, or merge states with `recode`."
    check_limit(step_count * size**2, _MAX_MATRIX_CELLS, "matrix entries over all event times", remedy)


def build_risk_table(sojourns: Sojourns, start: float, state_count: int) -> RiskTable:
    """Return the risk table after `start`. At a tied time, events precede censoring and entry."""
    is_initial = sojourns.find_present(start)
    is_used = is_initial | (sojourns.stop > start)
    sojourns = sojourns.take(is_used)
    origin = sojourns.origin
    weight = sojourns.sampling.weight
    is_event = origin != sojourns.destination
    times = np.append(start, np.unique(sojourns.stop[is_event]))
    _check_size(len(times), state_count)
    entry_step = np.searchsorted(times[1:], sojourns.start, side="right")
    order = np.argsort(sojourns.stop)  # sorted keys are found several times faster
    exit_step = np.empty_like(entry_step)
    exit_step[order] = np.searchsorted(times[1:], sojourns.stop[order], side="right")

    def sum_remaining(values: np.ndarray) -> np.ndarray:
        """Sum `values` [sojourn] over those at risk at each step that do not leave their state at it."""
        cell_count = (len(times) + 1) * state_count
        added = np.bincount((entry_step + 1) * state_count + origin, values, cell_count)
        removed = np.bincount((exit_step + ~is_event) * state_count + origin, values, cell_count)
        return (added - removed).reshape(-1, state_count).cumsum(axis=0)[:-1]

    cell = (exit_step * state_count + origin) * state_count + sojourns.destination
    events = np.bincount(cell, weight * is_event, len(times) * state_count**2)
    events = events.reshape(-1, state_count, state_count)
    leaving = events.sum(axis=2)
    # Counting the sojourns removes the rounding error of fractional weights from an emptied state.
    remaining = np.where(sum_remaining(np.ones(len(weight))) > 0, sum_remaining(weight).clip(0), 0.0)
    at_risk = np.where(leaving > 0, remaining + leaving, 1.0)
    diagonal = np.arange(state_count)
    events[:, diagonal, diagonal] = -leaving
    return RiskTable(
        times=times,
        at_risk=at_risk,
        hazard=events / at_risk[:, :, None],
        sojourns=sojourns,
        is_initial=is_initial[is_used],
        entry_step=entry_step,
        exit_step=exit_step,
    )


def _build_increments(
    table: RiskTable,
    selection: np.ndarray,
    exposure: np.ndarray,
    entry_influence: np.ndarray,
    exit_influence: np.ndarray,
) -> Increments:
    """Return the increments of (influence, weight at risk) as the sojourns at `selection` start and stop."""
    sampling = table.sojourns.sampling
    value = np.block([[entry_influence, exposure], [exit_influence, -exposure]])
    value *= np.tile(sampling.influence_weight[selection], 2)[:, None]
    return Increments(
        unit=np.tile(sampling.unit[selection], 2),
        step=np.concatenate([table.entry_step[selection], table.exit_step[selection]]),
        value=value,
    )


def _estimate_initial_occupancy(table: RiskTable) -> tuple[np.ndarray, np.ndarray]:
    """Return the proportions [state] at the start, and each sojourn's influence [sojourn, state] on them."""
    sojourns = table.sojourns
    state_count = table.at_risk.shape[1]
    totals = np.bincount(sojourns.origin, sojourns.sampling.weight * table.is_initial, state_count)
    proportions = totals / totals.sum()
    deviation = np.eye(state_count)[sojourns.origin] - proportions
    return proportions, deviation * table.is_initial[:, None] / totals.sum()


def _is_plain_survival(table: RiskTable) -> bool:
    """Return whether independent subjects all start in the first of two states, and have one sojourn."""
    sampling = table.sojourns.sampling
    return bool(
        table.at_risk.shape[1] == 2
        and table.is_initial.all()
        and not table.sojourns.origin.any()
        and (np.diff(sampling.unit) > 0).all()
        and np.array_equal(sampling.influence_weight, np.sqrt(sampling.weight))
    )


def _estimate_survival(table: RiskTable) -> tuple[np.ndarray, np.ndarray]:
    """Return `estimate_occupancy` under `_is_plain_survival`, where the jackknife is Greenwood's formula."""
    hazard = table.hazard[:, 0, 1]
    survival = np.cumprod(1 - hazard)
    terms = hazard / (table.at_risk[:, 0] * np.where(hazard < 1, 1 - hazard, 1.0))
    variance = survival**2 * terms.cumsum()
    absorbed = np.cumsum(hazard * np.append(1.0, survival[:-1]))
    return np.column_stack([survival, absorbed]), variance[:, None, None] * np.array([[1, -1], [-1, 1]])


def estimate_occupancy(
    table: RiskTable, *, initial_states: np.ndarray | None = None, integrate: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Aalen-Johansen occupancy [step, entry] and its covariance [step, entry, entry].

    Args:
        table: The risk sets.
        initial_states: The entries are the flattened rows of the transition matrix from these states.
            By default they are one row, which starts from the observed proportions.
        integrate: Append the integral of each entry since the start.
    """
    if initial_states is None and not integrate and _is_plain_survival(table):
        return _estimate_survival(table)
    sojourns = table.sojourns
    step_count, state_count = table.at_risk.shape
    identity = np.eye(state_count)
    transient = np.flatnonzero(table.hazard.any(axis=(0, 2)))
    row_count = 1 if initial_states is None else len(initial_states)
    width = row_count * state_count
    size = width * (1 + integrate)
    _check_size(step_count, size + len(transient))
    matrices = np.tile(np.eye(size + len(transient)), (step_count, 1, 1))
    matrices[:, :width, :width] += np.kron(np.eye(row_count), table.hazard)
    if integrate:
        lengths = np.diff(table.times, prepend=table.times[0])
        matrices[:, :width, width:size] = lengths[:, None, None] * np.eye(width)
    initial = np.zeros(size)
    entry_influence = np.zeros((len(sojourns.origin), size))
    if initial_states is None:
        initial[:width], entry_influence[:, :width] = _estimate_initial_occupancy(table)
    else:
        initial[:width] = identity[initial_states].ravel()
    estimate = compute_states(initial[None], matrices[:, :size, :size])[:, 0]
    # [step, state, row]: the probability that one unit of weight at risk carries. Step 0 has no events.
    previous = np.roll(estimate[:, :width], 1, axis=0).reshape(step_count, row_count, state_count)
    mass = previous.mT / table.at_risk[:, :, None]
    compensator = mass[:, transient, :, None] * table.hazard[:, transient, None, :]
    matrices[:, size:, :width] = -compensator.reshape(step_count, len(transient), width)
    origin = identity[sojourns.origin]
    change = identity[sojourns.destination] - origin
    jump = mass[table.exit_step, sojourns.origin][:, :, None] * change[:, None, :]
    exit_influence = np.zeros_like(entry_influence)
    exit_influence[:, :width] = jump.reshape(len(origin), width)
    everyone = np.arange(len(origin))
    increments = _build_increments(table, everyone, origin[:, transient], entry_influence, exit_influence)
    return estimate, compute_second_moments(matrices, increments)[:, :size, :size].copy()


def estimate_cumulative_hazard(
    table: RiskTable, origin: int, destination: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the Nelson-Aalen cumulative hazard [step] of one transition, and its variance [step]."""
    hazard = table.hazard[:, origin, destination]
    at_risk = table.at_risk[:, origin]
    matrices = np.tile(np.eye(2), (len(hazard), 1, 1))
    matrices[:, 1, 0] = -hazard / at_risk
    selection = np.flatnonzero(table.sojourns.origin == origin)
    is_event = table.sojourns.destination[selection] == destination
    exit_influence = (is_event / at_risk[table.exit_step[selection]])[:, None]
    exposure = np.ones_like(exit_influence)
    increments = _build_increments(table, selection, exposure, 0 * exposure, exit_influence)
    return hazard.cumsum(), compute_second_moments(matrices, increments)[:, 0, 0]
