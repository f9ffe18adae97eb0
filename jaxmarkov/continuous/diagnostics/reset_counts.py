"""The expected numbers of `expected_counts` on the reset clock, where no product of matrices gives them."""

import numpy as np

from jaxmarkov.continuous.diagnostics.compensators import compute_state_residuals
from jaxmarkov.continuous.diagnostics.expected_counts import Grid, normalize, sum_by_time
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.prediction import hazards
from jaxmarkov.continuous.prediction.frailty import average_over_frailty
from jaxmarkov.continuous.prediction.rate_items import build_rate_items

# Probabilities are interpolated between this many steps, which are equal in the square root of time.
_STEP_COUNT = 256


def has_constant_design(bound: BoundModel) -> bool:
    """Return whether each history has one design throughout, so that renewal equations hold."""
    segments = bound.segments
    is_same_history = np.diff(np.cumsum(bound.records.first)[segments.row]) == 0
    return not np.diff(segments.design[:, segments.pattern])[:, is_same_history].any()


def _compute_probabilities(
    bound: BoundModel, design: np.ndarray, times: np.ndarray, variants: np.ndarray
) -> np.ndarray:
    """Return P [variant, pattern, time, from, to] from entry, for `design` [column, pattern]."""
    variant, pattern = np.divmod(np.arange(len(variants) * design.shape[1]), design.shape[1])
    lengths = np.tile(np.diff(times, prepend=0.0), (len(pattern), 1))

    def evaluate(coefficients: np.ndarray, tangents: np.ndarray | None) -> np.ndarray:
        items = build_rate_items(
            bound, design[:, pattern, None], lengths, np.zeros(len(pattern)), coefficients[variant], None
        )
        occupancy = hazards.accrue(bound, items, hazards.build_structure(bound), 0.0).occupancy[:, 0]
        return occupancy.clip(0) @ bound.space.latent.membership

    probabilities = average_over_frailty(evaluate, bound, variants, None, None, is_unlimited=False)
    return probabilities.reshape(len(variants), -1, *probabilities.shape[1:])


def count_from_renewal(bound: BoundModel, grid: Grid, time_count: int, variants: np.ndarray) -> np.ndarray:
    """Return the expected numbers [variant, time, state] of histories with a constant design."""
    records = bound.records
    segments = bound.segments
    is_absorbing = bound.space.absorbing
    current = np.repeat(
        normalize(1.0 * bound.space.code_to_state_mask[records.code].T)[..., None], len(variants), axis=2
    )
    absorbed = current * (records.first & grid.is_absorbed)[:, None]
    rows = segments.row[segments.last]
    entry_rows = np.flatnonzero(records.first)[np.cumsum(records.first)[rows] - 1]
    elapsed = records.time[np.array([rows - 1, rows])] - records.time[entry_rows]
    if elapsed.any():
        design, pattern = np.unique(
            segments.design[:, segments.pattern[segments.last]], axis=1, return_inverse=True
        )
        times = elapsed.max() * np.linspace(0, 1, _STEP_COUNT + 1) ** 2
        probabilities = _compute_probabilities(bound, design, times, variants)
        survival = (probabilities @ ~is_absorbing).clip(1e-300)[..., None]
        causes = normalize(np.diff(probabilities, axis=2, prepend=0.0).clip(0) * is_absorbing, axis=-1)
        cumulative_hazards = (-np.diff(np.log(survival), axis=2, prepend=0.0) * causes).cumsum(axis=2)
        origin = current[:, entry_rows, 0].argmax(axis=0)

        def interpolate(table: np.ndarray, time: np.ndarray) -> np.ndarray:
            """Return `table` at each row's `time`, as [state, row, variant]."""
            position = _STEP_COUNT * np.sqrt(time / times[-1])
            index = position.astype(int).clip(max=_STEP_COUNT - 1)
            lower, upper = (table[:, pattern.ravel(), index + offset, origin].T for offset in (0, 1))
            return lower + (position - index)[:, None] * (upper - lower)

        current[:, rows] = interpolate(probabilities * ~is_absorbing / survival, elapsed[1])
        absorbed[:, rows] = interpolate(cumulative_hazards, elapsed[1]) - interpolate(
            cumulative_hazards, elapsed[0]
        )
    return sum_by_time(grid, time_count, current, absorbed)


def count_given_histories(
    bound: BoundModel, grid: Grid, observed: np.ndarray, frailties: np.ndarray | None, variants: np.ndarray
) -> np.ndarray:
    """Return the `observed` numbers [time, state] with the transitions replaced by their compensators."""
    residuals = np.stack(
        [compute_state_residuals(bound, variant, frailties) for variant in variants], axis=-1
    )
    return observed + sum_by_time(grid, len(observed), np.zeros_like(residuals), residuals)
