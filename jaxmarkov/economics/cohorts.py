"""The accruals of a discrete-time cohort model, for many draws of its matrix at once."""

import numpy as np

from jaxmarkov.economics.specs import Accruals, BackgroundHazard
from jaxmarkov.models.traces import check_trace_size, compute_cycle_weights
from jaxmarkov.runtime.batching import map_batches, select_batch_size

_MAX_BATCH_CELLS = 1 << 22  # occupancies that a batch stores
_MAX_BATCH_SIZE = 2048


def accrue_cycles(
    matrices: np.ndarray,
    initial: np.ndarray,
    background: BackgroundHazard,
    rates: np.ndarray,
    *,
    cycle_count: int,
    cycle_years: float,
    half_cycle: bool,
) -> Accruals:
    """Return the accruals of `matrices` [draw, from, to], for continuous discount `rates` per year.

    In each cycle the background deaths come first, and the survivors follow the matrix. A transition is
    discounted as the time in its cycle is.
    """
    draw_count, state_count = matrices.shape[:2]
    check_trace_size(cycle_count, state_count)
    survival = np.exp(-background.integrate_hazard(cycle_years * np.arange(cycle_count + 1)))
    has_deaths = bool((survival < 1).any())
    start_weights, end_weights = compute_cycle_weights(cycle_count, rates * cycle_years, half_cycle)
    occupancy_weights = np.pad(start_weights, ((0, 0), (0, 1))) + np.pad(end_weights, ((0, 0), (1, 0)))
    transition_weights = (start_weights + end_weights)[:, :, None]
    # [state, survivors or deaths, rate, cycle]
    outflow_weights = np.stack([transition_weights * survival, transition_weights * (1 - survival)])
    outflow_weights = np.ascontiguousarray(outflow_weights.transpose(3, 0, 1, 2))

    def accrue_batch(indices: np.ndarray, count: int) -> Accruals:
        # With the draws on the last axis, each cycle is a few long vector operations.
        batch = np.ascontiguousarray(matrices[indices[:count]].transpose(1, 2, 0))
        occupancy = np.empty((cycle_count + 1, state_count, count))
        occupancy[0] = initial[:, None]
        for cycle, current in enumerate(occupancy[:-1]):
            survivors = current * survival[cycle, :, None] if has_deaths else current
            np.einsum("sd,std->td", survivors, batch, out=occupancy[cycle + 1])
            if has_deaths:
                occupancy[cycle + 1, background.state_index] += (1 - survival[cycle]) @ current
        years = cycle_years * np.tensordot(occupancy_weights, occupancy, 1)
        outflows = outflow_weights @ occupancy[:-1].swapaxes(0, 1)[:, None]
        transitions = outflows[:, 0, :, None] * batch[:, None]
        transitions[:, :, background.state_index] += outflows[:, 1]
        return Accruals(years=years.transpose(2, 0, 1), transitions=transitions.transpose(3, 1, 0, 2))

    batch_size = select_batch_size(_MAX_BATCH_CELLS, (cycle_count + 1) * state_count, _MAX_BATCH_SIZE)
    return map_batches(accrue_batch, draw_count, batch_size)
