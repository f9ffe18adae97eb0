"""The goodness-of-fit test: observed against expected transitions, calibrated by parametric bootstrap.

Over a whole origin state, the maximum likelihood estimate makes observed and expected numbers equal. The
test therefore gets its power from bands within each state, which must divide the time at risk even where
all intervals have the same start and length.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.continuous.diagnostics import compensators
from jaxmarkov.continuous.diagnostics.hypothesis_tests import HypothesisTestResult
from jaxmarkov.continuous.diagnostics.splitting import insert_rows
from jaxmarkov.continuous.estimation import multistart, resampling, simulated_refits
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.estimation.rate_objectives import build_history_objective
from jaxmarkov.continuous.model.bound_model import BoundModel, get_weight_scale
from jaxmarkov.continuous.model.segments import Records
from jaxmarkov.continuous.prediction import simulation
from jaxmarkov.core.likelihoods.decoding import forecast_codes
from jaxmarkov.core.status import Status
from jaxmarkov.data import format_number, format_option
from jaxmarkov.data.histories import EXACT, PANEL
from jaxmarkov.errors import InputError
from jaxmarkov.runtime.parallel import map_parallel
from jaxmarkov.runtime.progress import collect_with_progress

_BAND_COUNT = 3
_FRACTIONS = np.arange(1, _BAND_COUNT) / _BAND_COUNT
_VISITS, _TIMED = range(2)
# For visits and for timed transitions, the names of the two measures that define a cell.
_MEASURE_NAMES = (("visit after", "in state"), ("timed at", "in state"))
# A statistic below this value in every replicate is rounding error: the cells have no degree of freedom.
_SATURATED = 1e-4


class _Intervals(NamedTuple):
    """Measures [row] of the interval that ends at each row."""

    origin: np.ndarray
    is_usable: np.ndarray  # both ends have a single state
    length: np.ndarray
    since_entry: np.ndarray  # at the start of the interval
    in_state: np.ndarray  # at the start of the interval: time since the origin was first observed


def _measure_intervals(records: Records, state_count: int) -> _Intervals:
    origin = np.roll(records.code, 1)
    is_known = records.code < state_count
    is_new_state = records.first | (records.code != origin)
    run_start = np.maximum.accumulate(np.arange(len(origin)) * is_new_state)
    entry = np.searchsorted(records.subject, records.subject)
    return _Intervals(
        origin=origin.clip(max=state_count - 1),
        is_usable=~records.first & is_known & np.roll(is_known, 1),
        length=np.diff(records.time, prepend=0.0),
        since_entry=np.roll(records.time - records.time[entry], 1),
        in_state=np.roll(records.time - records.time[run_start], 1),
    )


def _select_visit_edges(values: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return weighted tertiles of `values`, moved apart and below the maximum where values are tied."""
    distinct, inverse = np.unique((values / (values.max() or 1)).round(7), return_inverse=True)
    cumulative = np.bincount(inverse, weight).cumsum()
    indices = np.searchsorted(cumulative, _FRACTIONS * cumulative[-1])
    offsets = np.arange(len(indices))
    indices = np.maximum.accumulate(indices - offsets).clip(max=len(distinct) - _BAND_COUNT) + offsets
    # The margin keeps values that differ by rounding in one band.
    return np.array([values[inverse == index].max() for index in indices.clip(0)]) * (1 + 1e-9)


def _select_exposure_edges(starts: np.ndarray, lengths: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return the points that divide the weighted time at risk in the intervals into equal parts."""
    points = np.concatenate([starts, starts + lengths])
    order = np.argsort(points)
    at_risk = np.concatenate([weight, -weight])[order].cumsum()[:-1].clip(0)
    exposure = np.append(0.0, np.cumsum(at_risk * np.diff(points[order])))
    return np.interp(_FRACTIONS * exposure[-1], exposure, points[order])


def _find_timed_intervals(bound: BoundModel, has_exact_entry: np.ndarray) -> np.ndarray:
    """Return the mask of rows whose interval can end in an exactly timed transition that is tested."""
    return np.where(bound.records.kind == EXACT, bound.space.is_directly_observed, has_exact_entry.any())


def _select_edges(bound: BoundModel, has_exact_entry: np.ndarray) -> np.ndarray:
    """Return the edges of the bands as [visits or timed, measure, origin, edge]."""
    records = bound.records
    state_count = len(bound.space.states)
    intervals = _measure_intervals(records, state_count)
    is_visit = (records.kind != EXACT) & ~(bound.space.code_to_state_mask @ has_exact_entry)[records.code]
    is_timed = _find_timed_intervals(bound, has_exact_entry)
    edges = np.full((2, 2, state_count, _BAND_COUNT - 1), np.inf)
    for state in range(state_count):
        is_selected = intervals.is_usable & (intervals.origin == state)
        if (rows := is_selected & is_visit).any():
            for index, values in enumerate([intervals.length, intervals.in_state]):
                edges[_VISITS, index, state] = _select_visit_edges(values[rows], records.weight[rows])
        if (rows := is_selected & is_timed).any():
            for index, values in enumerate([intervals.since_entry, intervals.in_state]):
                edges[_TIMED, index, state] = _select_exposure_edges(
                    values[rows], intervals.length[rows], records.weight[rows]
                )
    return edges


def _count_cells(
    bound: BoundModel, parameters: np.ndarray, edges: np.ndarray, has_exact_entry: np.ndarray
) -> np.ndarray:
    """Return [observed or expected, visits or timed, band, band, from, to].

    A timed transition is compared with its cumulative hazard, for which intervals are split at the edges.
    The state at a visit is compared with its probability given that no timed transition came first.
    """
    original = bound.records
    space = bound.space
    state_count = len(space.states)
    intervals = _measure_intervals(original, state_count)
    starts = np.array([intervals.since_entry, intervals.in_state])
    offsets = edges[_TIMED][:, intervals.origin] - starts[..., None]
    margin = 1e-9 * intervals.length[:, None]
    is_inside = (offsets > margin) & (offsets < intervals.length[:, None] - margin)
    is_inside &= (intervals.is_usable & _find_timed_intervals(bound, has_exact_entry))[:, None]
    # Both measures have the same edge where a sojourn starts at entry.
    is_inside[1] &= ~(
        np.abs(offsets[1][:, :, None] - offsets[0].clip(max=1e300)[:, None]) < margin[..., None]
    ).any(axis=2)
    previous = np.nonzero(is_inside)[1] - 1
    records, is_inserted, end_row = insert_rows(
        original, previous, original.time[previous] + offsets[is_inside]
    )
    is_exact = original.kind[end_row] == EXACT
    # An inserted row repeats the state of an exact interval. Otherwise it excludes timed entries only.
    records = records._replace(
        code=np.where(is_inserted & ~is_exact, len(space.codes), records.code),
        kind=np.where(is_inserted, np.where(is_exact, EXACT, PANEL), records.kind),
        is_misclassifiable=records.is_misclassifiable & ~is_inserted,
    )
    extended_space = dataclasses.replace(
        space, code_to_state_mask=np.vstack([space.code_to_state_mask, ~has_exact_entry])
    )
    split = dataclasses.replace(bound, space=extended_space).with_records(records)
    origin = intervals.origin[end_row]
    is_usable = intervals.is_usable[end_row]
    elapsed = (records.time + np.roll(records.time, 1)) / 2 - original.time[end_row - 1]
    measures = np.array(
        [np.array([intervals.length, intervals.in_state])[:, end_row], starts[:, end_row] + elapsed]
    )
    bands = (measures[..., None] > edges[:, :, origin]).sum(axis=-1)
    cells = np.zeros((2, 2, _BAND_COUNT, _BAND_COUNT, state_count, state_count))
    destination = np.eye(len(space.codes) + 1, state_count)[records.code]

    def add_rows(measure_type: int, rows: np.ndarray, expected: np.ndarray, is_observed: np.ndarray) -> None:
        index = *bands[measure_type][:, rows], origin[rows]
        weight = records.weight[rows, None]
        np.add.at(cells[0, measure_type], index, destination[rows] * is_observed[:, None] * weight)
        np.add.at(cells[1, measure_type], index, expected * weight)

    coefficients = bound.transform.compute_coefficients(parameters)
    frailties = compensators.estimate_frailties(bound, coefficients)
    if space.is_directly_observed:
        segments = split.segments
        is_exact_segment = (is_usable & is_exact)[segments.row]
        rows = segments.row[is_exact_segment]
        cumulative_hazards = compensators.integrate_rates(split, coefficients, frailties)[is_exact_segment]
        basis = space.transition_basis
        hazards = (cumulative_hazards * basis.sum(axis=2).T[origin[rows]]) @ basis.sum(axis=1)
        add_rows(
            _TIMED, rows, hazards, segments.last[is_exact_segment] & (origin[rows] != records.code[rows])
        )
    if (is_forecast := is_usable & ~is_exact).any():
        objective = build_history_objective(split, multistart.build_core_model(split), True, frailties)
        for block_rows, block_forecast in objective.iterate_row_values(parameters, forecast_codes):
            rows = block_rows[is_forecast[block_rows]]
            forecast = block_forecast[is_forecast[block_rows]]
            survival = (forecast @ ~has_exact_entry).clip(1e-300, 1)[:, None]
            is_entry = destination[rows] @ has_exact_entry > 0
            is_visit = ~is_entry & ~is_inserted[rows]
            add_rows(_VISITS, rows, forecast * ~has_exact_entry / survival * is_visit[:, None], is_visit)
            causes = forecast * has_exact_entry / (forecast @ has_exact_entry).clip(1e-300)[:, None]
            add_rows(_TIMED, rows, -np.log(survival) * causes, is_entry)
    return cells


def _format_band_names(name: str, edges: np.ndarray) -> list[str]:
    lower, upper = (format_number(edge, 3) for edge in edges)
    return [f"{name} <= {lower}", f"{name} {lower}-{upper}", f"{name} > {upper}"]


def _tabulate_cells(bound: BoundModel, cells: np.ndarray, edges: np.ndarray) -> pd.DataFrame:
    states = bound.space.states
    labels = []
    values = []
    for measure_type, origin in itertools.product((_VISITS, _TIMED), range(len(states))):
        first_names, second_names = map(
            _format_band_names, _MEASURE_NAMES[measure_type], edges[measure_type, :, origin], strict=True
        )
        for first, second, target in np.argwhere(cells[:, measure_type, :, :, origin].sum(axis=0) > 1e-9):
            labels.append((f"{first_names[first]}, {second_names[second]}", states[origin], states[target]))
            values.append(cells[:, measure_type, first, second, origin, target])
    index = pd.MultiIndex.from_tuples(labels, names=["rows", "from", "to"])
    return pd.DataFrame(values, index, ["observed", "expected"])


def assess_goodness_of_fit(
    bound: BoundModel, solution: Solution, replicate_count: int, seed: int
) -> HypothesisTestResult:
    """Rank the Pearson statistic of the data among those of refits to simulated data sets."""
    if bound.spec.method != "mle":
        raise InputError(f"The goodness-of-fit test needs {format_option('method', 'mle')}.")
    if bound.outcome_groups:
        raise InputError(
            "The goodness-of-fit test counts observed transitions, which a model with `emissions` lacks. "
            "Use `prevalence`, compare the outcomes with those of `simulate`, or compare models by `aic`."
        )
    simulator = resampling.build_simulator(bound, solution, seed)
    has_exact_entry = simulation.find_entry_states(bound)
    edges = _select_edges(bound, has_exact_entry)
    cells = _count_cells(
        bound, bound.transform.project_coefficients(solution.coefficients), edges, has_exact_entry
    )
    if not cells.any():
        raise InputError(
            "The test needs visits, or exactly timed transitions, with a single state at both ends."
        )
    start = resampling.compute_warm_start(bound, solution)
    weight_scale = get_weight_scale(bound)

    def compute_statistic(counts: np.ndarray) -> float:
        observed, expected = counts / weight_scale
        # Adding 0.5 bounds the contribution of one event in a cell whose expected number is near 0.
        return float(((observed - expected) ** 2 / (expected + 0.5)).sum())

    batch_parameters, batch_status = simulated_refits.refit_on_accelerator(simulator, start, replicate_count)

    def simulate_statistic(replicate: int) -> float:
        records = simulator.simulate_records(replicate)
        rebound, parameters, status = (
            (bound.with_records(records), batch_parameters[replicate], Status.OK)
            if batch_status[replicate] == Status.OK
            else resampling.refit_records(bound, start, records)
        )
        return (
            compute_statistic(_count_cells(rebound, parameters, edges, has_exact_entry))
            if status == Status.OK
            else np.nan
        )

    statistic = compute_statistic(cells)
    statistics = map_parallel(simulate_statistic, range(replicate_count))
    simulated = np.array(collect_with_progress(statistics, "goodness-of-fit refit", replicate_count))
    simulated = simulated[~np.isnan(simulated)]
    notices = [
        f"The p-value comes from {len(simulated):,} parametric bootstrap refits; "
        f"{replicate_count - len(simulated):,} more failed."
    ]
    if bound.frailty is not None:
        notices.append("Expected numbers are given each frailty's estimate from the same data.")
    p = (1 + (simulated >= statistic).sum()) / (1 + len(simulated)) if len(simulated) else np.nan
    if simulated.max(initial=statistic) < _SATURATED:
        p = np.nan
        notices.append("The model reproduces any data with these visit times, so there is no p-value.")
    return HypothesisTestResult(
        title="Goodness of fit",
        statistic=statistic,
        p=float(p),
        table=_tabulate_cells(bound, cells, edges),
        notices=tuple(notices),
    )
