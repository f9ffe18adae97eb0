"""Observed and expected numbers of subjects in each state."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import numpy as np

from jaxmarkov.continuous.diagnostics import reset_counts
from jaxmarkov.continuous.diagnostics.compensators import estimate_frailties
from jaxmarkov.continuous.diagnostics.decoding import tabulate_state_probabilities
from jaxmarkov.continuous.diagnostics.expected_counts import (
    Grid,
    count_from_entry,
    count_nodes,
    count_under_follow_up,
    find_hidden_codes,
    find_terminal_states,
    normalize,
    sum_by_time,
)
from jaxmarkov.continuous.diagnostics.splitting import expand_ranges, insert_rows
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.estimation.rate_packing import split_into_steps
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.segments import Records
from jaxmarkov.continuous.prediction import boundary, propagation, simulation
from jaxmarkov.continuous.prediction.propagation import IntervalMethod
from jaxmarkov.data.histories import ENTRY, EXACT, PANEL
from jaxmarkov.errors import InputError
from jaxmarkov.inference.expressions import stack_directions
from jaxmarkov.inference.intervals import Bounds
from jaxmarkov.runtime.batching import select_batch_size

# Histories are processed in random chunks of this size. Intervals use the first chunk only.
_CHUNK_SIZE = 2000
_RENEWAL_CHUNK_SIZE = 64  # on the reset clock, where each covariate pattern takes milliseconds
# Step of the forward differences, in standard errors.
_DIFFERENCE_STEP = 1e-6
# The limit on rows × states² × the coefficient vectors that are evaluated together.
_MAX_BATCH_CELLS = 1 << 23
_COMPENSATOR_NOTICE = (
    "Expected numbers replace the observed transitions by the cumulative hazards of the observed sojourns. "
    "Their gap accumulates by chance, as the square root of the number of transitions: use `goodness_of_fit`."
)


def _build_grid(bound: BoundModel, times: np.ndarray) -> Grid:
    space = bound.space
    records = bound.records
    is_terminal = find_terminal_states(bound)
    may_be_transient = space.code_to_state_mask @ ~is_terminal
    # A code for both transient and absorbing states is no evidence of follow-up.
    is_informative = (
        ~(may_be_transient & (space.code_to_state_mask @ is_terminal))[records.code] | records.first
    )
    is_informative |= find_hidden_codes(bound)[records.code]
    history = np.cumsum(records.first)
    absorbed_count = np.cumsum(~may_be_transient[records.code]) - ~may_be_transient[records.code]
    is_followed = absorbed_count == absorbed_count[records.first][history - 1]
    candidates = np.flatnonzero(is_informative & is_followed)
    last_rows = candidates[np.searchsorted(history[candidates], history, side="right") - 1]
    is_retained = np.arange(len(history)) <= last_rows
    records = records.take(is_retained)
    previous = np.flatnonzero(~records.first) - 1
    starts = np.searchsorted(times, records.time[previous], side="right")
    counts = (np.searchsorted(times, records.time[previous + 1]) - starts).clip(0)
    split = insert_rows(records, np.repeat(previous, counts), times[expand_ranges(starts, counts)])
    rows = split.records
    is_exact = (records.kind[split.end_row] == EXACT) & ~rows.first
    is_absorbed = ~may_be_transient[rows.code]
    is_timed_entry = is_absorbed & (rows.kind == ENTRY) & ~rows.first
    is_visit = np.where(split.is_inserted, is_exact, is_informative[is_retained][split.end_row])
    is_visit &= ~is_timed_entry
    is_superseded = np.append((np.diff(rows.time) == 0) & ~rows.first[1:], False)
    return Grid(
        records=rows._replace(kind=np.full(len(rows.time), PANEL)),
        time_index=np.searchsorted(times, rows.time),
        is_visit=is_visit,
        is_exact=is_exact,
        is_absorbed=is_absorbed,
        is_counted=np.isin(rows.time, times) & ~is_absorbed & ~is_superseded,
        last_visit=np.maximum.accumulate(np.arange(len(is_visit)) * is_visit),
    )


def _compute_hidden_probabilities(bound: BoundModel, solution: Solution) -> np.ndarray | None:
    """Return P(true state | history) as [source row, state], for a model with `emissions`."""
    if not bound.outcome_groups:
        return None
    source = bound.records.source
    probabilities = np.zeros((source.max() + 1, len(bound.space.states)))
    probabilities[source] = tabulate_state_probabilities(bound, solution, by_latent_state=False)
    return probabilities


def _count_observed(
    bound: BoundModel, times: np.ndarray, hidden_probabilities: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers [time, state], and whether the state of every subject who entered is known."""
    grid = _build_grid(bound, times)
    records = grid.records
    indicator = np.eye(len(bound.space.codes), len(bound.space.states))
    recorded = indicator[records.code]
    if hidden_probabilities is not None:
        is_hidden = find_hidden_codes(bound)[records.code]
        recorded[is_hidden] = hidden_probabilities[records.source[is_hidden]]
    absorbed = recorded.T * grid.is_absorbed
    observed = sum_by_time(grid, len(times), recorded[grid.last_visit].T[..., None], absorbed[..., None])[0]
    is_known = records.code < len(bound.space.states)
    is_current = grid.is_visit & is_known
    # Entries minus absorptions, less the subjects who are observed at the time itself.
    unknown = sum_by_time(
        grid,
        len(times),
        -1.0 * is_current[None, :, None],
        (1.0 * records.first - (grid.is_absorbed & is_known))[None, :, None],
    )
    return observed, unknown[0, :, 0] < 1e-6 * records.weight.min()


def _repeat_entry_rows(records: Records, times: np.ndarray) -> Records:
    """Return each history's first row, then a row at each of `times`, with weight 0 before its entry."""
    entries = records.take(records.first)
    entries = entries._replace(kind=np.full(len(entries.time), PANEL))
    previous = np.repeat(np.arange(len(entries.time)), len(times))
    row_times = np.tile(times, len(entries.time))
    rows = insert_rows(entries, previous, np.maximum(row_times, entries.time[previous])).records
    rows.weight[~rows.first] *= row_times >= entries.time[previous]
    return rows


def _bind_rows(bound: BoundModel, records: Records, covariates: np.ndarray | None) -> BoundModel:
    """Return `bound` for `records`, with `covariates` [design column] in place of the observed ones."""
    rebound = bound.with_records(records)
    if bound.hazards is not None and not bound.hazards.is_reset:
        rebound = dataclasses.replace(rebound, segments=split_into_steps(rebound))
    if covariates is not None:
        rebound.segments.design[1 : 1 + len(covariates)] = covariates[:, None]
    return rebound


def _split_into_chunks(bound: BoundModel, chunk_size: int) -> list[Records]:
    records = bound.records
    history = np.cumsum(records.first) - 1
    chunk_count = history[-1] // chunk_size + 1
    chunk = (np.random.default_rng(0).permutation(history[-1] + 1) % chunk_count)[history]
    rows = np.split(np.argsort(chunk, kind="stable"), np.bincount(chunk).cumsum()[:-1])
    return [records.take(indices) for indices in rows]


def _has_constant_covariates(records: Records) -> bool:
    inner = np.flatnonzero(~records.first[:-1] & ~records.first[1:])
    return np.array_equal(records.covariates[:, inner], records.covariates[:, inner - 1])


def compute_prevalence(
    bound: BoundModel,
    solution: Solution,
    times: np.ndarray,
    covariates: np.ndarray | None,
    method: IntervalMethod,
) -> tuple[np.ndarray, Bounds, tuple[str, ...]]:
    """Return the observed numbers [time, state], the expected ones with their intervals, and notices.

    `times` are distinct and increasing. `covariates` is a design [column] for all subjects, or None for
    the observed covariates.
    """
    is_reset = bound.hazards is not None and bound.hazards.is_reset
    needs_compensators = is_reset and not reset_counts.has_constant_design(bound)
    if needs_compensators and (covariates is not None or bound.space.stayers):
        raise InputError(
            'With clock="reset" and covariates that change, `prevalence` follows the observed histories, so '
            "it takes no `at` and no `stayers`. Compare `occupancy` with `aalen_johansen`."
        )
    frailties = estimate_frailties(bound, solution.coefficients) if needs_compensators else None
    hidden_probabilities = _compute_hidden_probabilities(bound, solution)
    has_exact_entry = simulation.find_entry_states(bound)
    has_many_solves = (
        is_reset and not needs_compensators and bound.segments.design.shape[1] > _RENEWAL_CHUNK_SIZE
    )
    chunks = _split_into_chunks(bound, _RENEWAL_CHUNK_SIZE if has_many_solves else _CHUNK_SIZE)
    summaries = [
        _count_observed(dataclasses.replace(bound, records=chunk), times, hidden_probabilities)
        for chunk in chunks
    ]
    observed = np.sum([counts for counts, _ in summaries], axis=0)
    # Where nobody is censored or overdue, the absorbed would have been observed too.
    is_complete = np.all([is_known for _, is_known in summaries], axis=0)
    is_complete &= not (bound.space.is_hidden or is_reset) and _has_constant_covariates(bound.records)

    def build_counter(chunk: Records) -> Callable[[np.ndarray], np.ndarray]:
        """Return the function from coefficients [variant, coefficient] to numbers [variant, time, state]."""
        counters = []
        if not is_complete.all():
            grid = _build_grid(dataclasses.replace(bound, records=chunk), times)
            rebound = _bind_rows(bound, grid.records, covariates)
            count: Callable[[np.ndarray], np.ndarray]
            if needs_compensators:
                chunk_observed = _count_observed(dataclasses.replace(bound, records=chunk), times, None)[0]
                count = functools.partial(
                    reset_counts.count_given_histories, rebound, grid, chunk_observed, frailties
                )
            elif is_reset:
                count = functools.partial(reset_counts.count_from_renewal, rebound, grid, len(times))
            else:
                count = functools.partial(count_under_follow_up, rebound, grid, len(times), has_exact_entry)
            counters.append((np.ones(len(times), bool), count))
        if is_complete.any():
            rebound = _bind_rows(bound, _repeat_entry_rows(chunk, times[is_complete]), covariates)
            counters.append((is_complete, functools.partial(count_from_entry, rebound)))
        row_count = len(chunk.time) + chunk.first.sum() * len(times)
        row_count *= count_nodes(bound, solution.coefficients)
        batch_size = select_batch_size(_MAX_BATCH_CELLS, int(row_count) * len(bound.space.states) ** 2, 32)

        def count_expected(variants: np.ndarray) -> np.ndarray:
            counts = np.zeros((len(variants), *observed.shape))
            for start in range(0, len(variants), batch_size):
                batch = slice(start, start + batch_size)
                for time_mask, count in counters:
                    counts[batch, time_mask] = count(variants[batch])
            return counts

        return count_expected

    totals = observed.sum(axis=1, keepdims=True)
    count_sample = build_counter(chunks[0])
    counters = itertools.chain([count_sample], map(build_counter, chunks[1:]))
    parts = [count(solution.coefficients[None])[0] for count in counters]
    expected = np.sum(parts, axis=0).clip(0)
    sample_scale = np.divide(expected, parts[0], out=np.zeros_like(expected), where=parts[0] > 0)

    def evaluate(point: Solution, point_method: IntervalMethod) -> Bounds:
        directions = stack_directions(point)
        # The points of a profile trace are padded with zero directions, and its ends have no others.
        is_nonzero = directions.any(axis=1)
        perturbed = point.coefficients + _DIFFERENCE_STEP * directions[is_nonzero]
        draws = [] if point_method.draws is None else [point_method.draws]
        sample = count_sample(np.vstack([point.coefficients, perturbed, *draws])).clip(0)
        values = normalize(np.where(parts[0] > 0, sample * sample_scale, expected), axis=2) * totals
        derivatives = np.zeros((len(directions), *expected.shape))
        derivatives[is_nonzero] = (values[1 : 1 + len(perturbed)] - values[0]) / _DIFFERENCE_STEP
        variants = np.concatenate([values[:1], derivatives, values[1 + len(perturbed) :]])
        return propagation.summarize_variants(variants, point, point_method, (0.0, totals))

    bounds, notices = boundary.compute_bounds(bound, solution, evaluate, (0.0, totals), method)
    return observed, bounds, notices + (_COMPENSATOR_NOTICE,) * needs_compensators
