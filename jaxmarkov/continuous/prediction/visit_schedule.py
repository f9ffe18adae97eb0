"""The visits at which simulated subjects are observed: the data's, continued past absorption."""

import dataclasses
import math

import numpy as np

from jaxmarkov.continuous.diagnostics.splitting import expand_ranges
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.model.segments import Records
from jaxmarkov.data.histories import ENTRY, EXACT, PANEL
from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError

_MAX_EXPANDED_ROWS = 2_000_000


def find_entry_states(bound: BoundModel) -> np.ndarray:
    """Mask the states that are absorbing and whose entry is timed exactly."""
    records = bound.records
    space = bound.space
    entry_codes = np.unique(records.code[(records.kind == ENTRY) & ~records.first])
    is_entered = space.code_to_state_mask[entry_codes].any(axis=0)
    return (is_entered | np.isin(space.states, bound.spec.exact_entry)) & space.absorbing


def expand_frequencies(bound: BoundModel) -> Records:
    """Return the records with a subject of integer frequency weight w replaced by w subjects of weight 1."""
    records = bound.records
    if bound.weight_type != "frequency" or (records.weight == 1).all():
        return records
    if bound.frailty is not None:
        raise InputError(
            "Simulation with a `frailty` needs a row for each subject, not frequency `weights`. Repeat the "
            "rows under new subject labels, or use the bootstrap over subjects."
        )
    if (records.weight % 1).any():
        raise InputError(
            'Simulation needs whole frequency `weights`. Round them, or use weight_type="sampling".'
        )
    check_limit(
        int(records.weight.sum()),
        _MAX_EXPANDED_ROWS,
        "rows to simulate after repeating each subject by its frequency weight",
        'Use the bootstrap over subjects, or weight_type="sampling" if the weights are not counts.',
    )
    starts = np.flatnonzero(np.diff(records.subject, prepend=-1))
    original = np.repeat(np.arange(len(starts)), records.weight[starts].astype(int))
    row_counts = np.diff(starts, append=len(records.time))[original]
    subject = np.repeat(np.arange(len(original)), row_counts)
    rows = expand_ranges(starts[original], row_counts)
    return records.take(rows)._replace(subject=subject, weight=np.ones(len(rows)))


def _stratify_by_entry(entry_time: np.ndarray) -> np.ndarray:
    """Number about sqrt(n) / 2 strata of equal size by `entry_time`. Equal times share a stratum."""
    rank = np.searchsorted(np.sort(entry_time), entry_time)
    return rank * max(math.isqrt(len(rank)) // 2, 1) // len(rank)


def _impute_visits(records: Records, is_absorbed: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the rows that continue the absorbed histories: each one's history, donor row and time."""
    starts = np.flatnonzero(records.first)
    ends = np.append(starts[1:], len(records.first)) - 1
    elapsed = records.time - records.time[starts][np.cumsum(records.first) - 1]
    tolerance = 1e-9 * np.abs(records.time).max()  # times that differ by rounding are one visit
    study_end = records.time.max()
    stratum = _stratify_by_entry(records.time[starts])
    sort_keys = stratum + 1j * elapsed[ends]  # complex numbers sort lexicographically
    order = np.argsort(sort_keys)
    # The donors of each history, those of its stratum with longer follow-up, are a range of `order`.
    lower = np.searchsorted(sort_keys[order], sort_keys + 1j * tolerance, side="right")
    upper = np.searchsorted(stratum[order], stratum, side="right")
    needs_donor = is_absorbed & (lower < upper)
    # The time of an entry is not that of a visit, but it ends the follow-up if no donor continues it.
    is_visit = records.kind != ENTRY
    is_visit[ends[~needs_donor]] = True
    is_closing = (records.kind == EXACT) | (records.time >= study_end - tolerance)
    recipient = np.flatnonzero(needs_donor)
    previous = recipient
    imputed = [(recipient[:0], recipient[:0], np.zeros(0))]
    while len(recipient):
        donor = order[rng.integers(lower[previous], upper[previous])]
        row_counts = ends[donor] - starts[donor]
        rows = expand_ranges(starts[donor] + 1, row_counts)
        history = np.repeat(recipient, row_counts)
        time = records.time[starts[history]] + elapsed[rows]
        is_later = elapsed[rows] > np.repeat(elapsed[ends[previous]], row_counts) + tolerance
        # Follow-up stops at the end of the study, with a record then if the donor has one.
        is_in_study = (time <= study_end + tolerance) | is_closing[rows]
        selected = is_later & is_visit[rows] & is_in_study
        imputed.append((history[selected], rows[selected], np.minimum(time[selected], study_end)))
        recipient = recipient[needs_donor[donor]]
        previous = donor[needs_donor[donor]]
    history, rows, time = map(np.concatenate, zip(*imputed, strict=True))
    distinct = np.unique(history + 1j * time, return_index=True)[1]
    distinct = distinct[time[distinct] > records.time[ends[history[distinct]]]]
    return [history[distinct], rows[distinct], time[distinct]]


def extend_visit_schedule(bound: BoundModel, rng: np.random.Generator) -> BoundModel:
    """Return the model with the visits that absorbed subjects would have had without absorption.

    Each takes the later visits of a random subject who entered at a similar time and was followed for
    longer, repeatedly if that one was absorbed too. Follow-up then has its Kaplan-Meier distribution,
    and ends with the last time in the data. The last covariates are carried forward.
    """
    records = expand_frequencies(bound)
    space = bound.space
    ends = np.flatnonzero(np.append(records.first[1:], True))
    is_absorbed = ~(space.code_to_state_mask @ ~space.absorbing)[records.code[ends]] & ~records.first[ends]
    history, donor_row, time = _impute_visits(records, is_absorbed, rng)
    previous = records.take(ends[history] - 1)
    is_exact = records.kind[ends[history]] == EXACT
    has_donor_visit = ~is_exact & (records.kind[donor_row] != ENTRY)
    imputed = previous._replace(
        time=time,
        code=np.where(is_exact, records.code[ends[history]], records.code[donor_row]),
        kind=np.where(is_exact, EXACT, PANEL),
        first=np.zeros(len(time), bool),
        is_misclassifiable=np.where(
            has_donor_visit, records.is_misclassifiable[donor_row], previous.is_misclassifiable
        ),
        time_scale_values=previous.time_scale_values + (time - previous.time),
    )
    last = ends[np.unique(history)]
    observed = Records(*(values.copy() for values in records))
    observed.source[last] = records.source[last - 1]
    observed.covariates[:, last] = records.covariates[:, last - 1]
    last_interval = records.time[last] - records.time[last - 1]
    observed.time_scale_values[:, last] = records.time_scale_values[:, last - 1] + last_interval
    is_retained = np.ones(len(records.time), bool)
    is_retained[last] = records.kind[last] != ENTRY  # the time of a death is not that of a visit
    pairs = zip(observed.take(is_retained), imputed, strict=True)
    joined = Records(*(np.concatenate(pair, axis=-1) for pair in pairs))
    order = np.lexsort((joined.time, np.append((np.cumsum(records.first) - 1)[is_retained], history)))
    spec = dataclasses.replace(
        bound.spec, exact_entry=tuple(np.array(space.states)[find_entry_states(bound)])
    )
    return dataclasses.replace(bound, spec=spec).with_records(joined.take(order))
