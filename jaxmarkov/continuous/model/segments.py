"""Encoded rows, and their intervals split into segments of constant intensities."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.continuous.model.advancing import MARGIN, PERIOD, Trajectories
from jaxmarkov.continuous.model.expressions import Columns, Expression
from jaxmarkov.continuous.model.formulas import Terms
from jaxmarkov.data.histories import ENTRY, PANEL
from jaxmarkov.data.limits import MAX_DESIGN_CELLS, check_limit

# The first of the two Gauss-Legendre nodes, as a fraction of a step.
_GAUSS_NODE = 0.5 - 3**0.5 / 6
_SWITCH_SAMPLES = 4  # per interval


class Records(NamedTuple):
    """Rows in the order of `Histories`. The last axis of each array is the row."""

    subject: np.ndarray
    time: np.ndarray
    code: np.ndarray  # index into `StateSpace.codes`
    kind: np.ndarray
    first: np.ndarray
    is_misclassifiable: np.ndarray  # the row may be misclassified
    weight: np.ndarray
    covariates: np.ndarray  # [design column, row], for the interval that starts at the row
    time_scale_values: np.ndarray  # [time scale, row]
    source: np.ndarray  # the row of `Histories` whose covariates apply to the interval that starts here
    outcomes: np.ndarray  # [outcome, row]: NaN where none is recorded

    def take(self, rows: np.ndarray) -> Records:
        """Return the records at `rows`."""
        return Records(*(values[..., rows] for values in self))


@dataclasses.dataclass(frozen=True)
class TimeScale:
    """A variable that advances with time, such as time itself or age, and its breaks."""

    column: str
    breaks: np.ndarray
    periods: tuple[str, ...]  # the name of the period that each break starts

    @property
    def levels(self) -> tuple[str, ...]:
        """The labels of all periods, the first included."""
        return "first", *(period.rpartition("[")[2].removesuffix("]") for period in self.periods)

    def find_levels(self, scale_values: np.ndarray) -> np.ndarray:
        """Return the label of the period that contains each of `scale_values`."""
        return np.array(self.levels, object)[np.searchsorted(self.breaks, scale_values, side="right")]


@dataclasses.dataclass(frozen=True)
class Covariates:
    """The formula variables at each row of `Histories`, and how they change between rows."""

    terms: Terms
    values: Columns  # [row]
    time: np.ndarray  # [row]
    rates: dict[str, float]  # each advancing variable's increase per unit of time
    switches: list[Expression]
    period_scale: TimeScale | None  # the time column's, if formulas use `period`
    max_step: float  # the longest integration step before refinement
    refinement: int  # how many times each integration step is halved

    def get_trajectories(self, records: Records, rows: np.ndarray) -> Trajectories:
        """Return the variables from each of these rows of `records` onwards."""
        source = records.source[rows]
        trajectories = Trajectories(values=self.values, rates=self.rates)
        values = trajectories.compute_values(source, records.time[rows] - self.time[source])
        return Trajectories(values=values, rates=self.rates)


class Segments(NamedTuple):
    """Subintervals with constant intensities, in order."""

    row: np.ndarray  # the row that ends the interval
    time: np.ndarray
    last: np.ndarray  # the segment ends its interval
    kind: np.ndarray
    pattern: np.ndarray  # index into the design's last axis
    design: np.ndarray  # [column, pattern]: the intercept, the covariates, then the periods
    # [pattern]: the pattern of the other half of the integration step. None if no covariate advances.
    partner: np.ndarray | None = None

    def take(self, selection: np.ndarray) -> Segments:
        """Return the segments at `selection`."""
        return Segments._make([*(values[selection] for values in self[:-2]), self.design, self.partner])


def build_design(
    covariates: np.ndarray, time_scales: Sequence[TimeScale], scale_values: np.ndarray
) -> np.ndarray:
    """Return the design for `covariates` [column, ...] and `scale_values` [time scale, ...]."""
    periods = [
        np.searchsorted(time_scale.breaks, scale_value, side="right") == period + 1
        for time_scale, scale_value in zip(time_scales, scale_values, strict=True)
        for period in range(len(time_scale.breaks))
    ]
    return np.array([np.ones(covariates.shape[1:]), *covariates, *periods])


def _find_patterns(design: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each segment's pattern and the distinct patterns, or `design` itself if few are repeated."""
    segment_count = design.shape[1]
    pattern = np.zeros(segment_count, int)
    pattern_count = 1
    for values in design[1:]:
        codes, levels = pd.factorize(values)
        pattern, unique_codes = (
            (codes, levels) if pattern_count == 1 else pd.factorize(pattern * len(levels) + codes)
        )
        pattern_count = len(unique_codes)
        if pattern_count > max(segment_count / 2, 1000):
            return np.arange(segment_count), design
    representative = np.empty(pattern_count, int)
    representative[pattern] = np.arange(segment_count)
    return pattern, design[:, representative]


def find_paired_patterns(
    design: np.ndarray, partner: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return `Segments.pattern`, `design` and `partner`, given a `design` and a `partner` by segment."""
    if partner is None:
        return *_find_patterns(design), None
    pattern, paired_design = _find_patterns(np.concatenate([design, design[1:, partner]]))
    partner_pattern = np.empty(paired_design.shape[1], int)
    partner_pattern[pattern] = pattern[partner]
    return pattern, paired_design[: len(design)].copy(), partner_pattern


def _split_intervals(lengths: np.ndarray, cuts: Sequence[tuple[np.ndarray, np.ndarray]]) -> list[np.ndarray]:
    """Return the interval, start and length of each segment, for cuts given as (interval, elapsed time)."""
    interval = np.concatenate([np.arange(len(lengths)), *(intervals for intervals, _ in cuts)])
    end = np.concatenate([lengths, *(offsets for _, offsets in cuts)])
    order = np.lexsort((end, interval))
    interval = interval[order]
    end = end[order]
    start = np.append(0.0, np.where(interval[1:] != interval[:-1], 0.0, end[:-1]))
    return [interval, start, end - start]


def _split_into_steps(
    covariates: Covariates, start: np.ndarray, length: np.ndarray, has_jump: np.ndarray
) -> list[np.ndarray]:
    """Divide segments into integration steps of two halves, one for each Gauss-Legendre node.

    Where `has_jump`, a last segment of length 0 carries the intensities at the instant of the jump.

    Returns:
        Each new segment's parent and length, the elapsed time at which its design is evaluated, and
        the index of the other half of its step.
    """
    step_count = np.maximum(np.ceil(length / covariates.max_step), 1).astype(int) << covariates.refinement
    segment_count = 2 * step_count + has_jump
    check_limit(
        int(segment_count.sum()) * (len(covariates.terms.variables_by_column) + 1),
        MAX_DESIGN_CELLS,
        "design cells (integration steps x columns)",
        "Use fewer covariates, or `breaks` for age with `advance=False`.",
    )
    parent = np.repeat(np.arange(len(length)), segment_count)
    index = np.arange(len(parent))
    step_index, half = np.divmod(index - (np.cumsum(segment_count) - segment_count)[parent], 2)
    step = (length / step_count)[parent]
    is_jump = step_index == step_count[parent]
    node = start[parent] + step * (step_index + np.where(half, 1 - _GAUSS_NODE, _GAUSS_NODE))
    return [
        parent,
        np.where(is_jump, 0.0, step / 2),
        np.where(is_jump, (start + length)[parent] * (1 - MARGIN), node),
        np.where(is_jump, index, index + 1 - 2 * half),
    ]


def split_at_breaks(
    records: Records,
    time_scales: Sequence[TimeScale],
    covariates: Covariates | None = None,
    step_cuts: Sequence[tuple[np.ndarray, np.ndarray]] | None = None,
) -> Segments:
    """Return the intervals of `records`, split at the breaks and into the steps that `covariates` need.

    With `step_cuts`, as (interval, elapsed time), there are steps even if no covariate advances.
    """
    row = np.flatnonzero(~records.first)
    time = records.time[row] - records.time[row - 1]
    last = np.ones(len(row), bool)
    scale_values = records.time_scale_values[:, row - 1]
    stepping = covariates if covariates is not None and (covariates.rates or step_cuts is not None) else None
    if covariates is not None and not covariates.rates and covariates.period_scale is None:
        covariates = None
    if not time_scales and covariates is None and stepping is None:
        design = build_design(records.covariates[:, row - 1], time_scales, scale_values)
        pattern, design = _find_patterns(design)
        return Segments(row=row, time=time, last=last, kind=records.kind[row], pattern=pattern, design=design)
    cuts = list(step_cuts or ())
    for time_scale, scale_value in zip(time_scales, scale_values, strict=True):
        for break_value in time_scale.breaks:
            # The margin is for rounding: a row on a break belongs to the period that ends there.
            margin = 1e-12 * (abs(break_value) + time)
            time_to_break = break_value - scale_value
            crossing = np.flatnonzero((time_to_break > margin) & (time_to_break < time - margin))
            cuts.append((crossing, time_to_break[crossing]))
    if covariates is not None:
        trajectories = covariates.get_trajectories(records, row - 1)
        cuts += [
            trajectories.find_switch_times(switch, time, _SWITCH_SAMPLES) for switch in covariates.switches
        ]
    interval, start, time = _split_intervals(time, cuts)
    middle = start + time / 2
    node = middle
    partner = None
    if stepping is not None:
        has_jump = np.append(interval[1:] != interval[:-1], True) & (records.kind[row[interval]] != PANEL)
        parent, time, node, partner = _split_into_steps(stepping, start, time, has_jump)
        interval = interval[parent]
        middle = middle[parent]
    row = row[interval]
    last = np.append(interval[1:] != interval[:-1], True)
    if covariates is None:
        columns = records.covariates[:, row - 1]
    else:
        values = trajectories.compute_values(interval, node)
        if covariates.period_scale is not None:
            values[PERIOD] = covariates.period_scale.find_levels(records.time[row - 1] + middle)
        columns = covariates.terms.evaluate_averaged(values, len(row), covariates.rates)
    kind = np.where(last | (records.kind[row] != ENTRY), records.kind[row], PANEL)
    design = build_design(columns, time_scales, scale_values[:, interval] + middle)
    pattern, design, partner_pattern = find_paired_patterns(design, partner)
    return Segments(
        row=row, time=time, last=last, kind=kind, pattern=pattern, design=design, partner=partner_pattern
    )
