"""The entry point for nonparametric estimates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmarkov.data import Histories, Notice, ReadOptions, format_option, load_histories, sort_naturally
from jaxmarkov.data.discounting import infer_time_unit
from jaxmarkov.data.histories import EXACT
from jaxmarkov.data.labels import parse_labels
from jaxmarkov.data.read_options import format_count
from jaxmarkov.data.subject_columns import (
    WEIGHT_TYPES,
    drop_weightless_subjects,
    encode_clusters,
    get_subject_values,
    read_weights,
)
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.models.traces import parse_time_unit
from jaxmarkov.nonparametric.curves import Curves
from jaxmarkov.nonparametric.result import NonparametricFit
from jaxmarkov.nonparametric.sojourns import Sampling, Sojourns, build_sampling, extract_exact_sojourns
from jaxmarkov.validation import (
    Labels,
    Pair,
    TableSource,
    format_label,
    format_transition,
    get_state_index,
    parse_list,
    parse_transition,
    validate_choice,
)

# With fewer subjects at the start, one early event moves the whole curve by over 10%.
_MIN_INITIAL_SUBJECTS = 10


def fit_nonparametric(
    data: TableSource,
    *,
    subject: str | Sequence[str] | None = None,
    time: str | None = None,
    state: str | None = None,
    transitions: str | Sequence[str | Pair] | None = None,
    states: Labels = None,
    observation: str | None = None,
    exact_entry: Labels = None,
    by: str | None = None,
    start: object = None,
    weights: str | None = None,
    weight_type: str | None = None,
    cluster: str | None = None,
    time_unit: str | None = None,
    **reading: Any,
) -> NonparametricFit:
    """Estimate Aalen-Johansen and Nelson-Aalen curves from exactly timed transitions.

    Args:
        data, subject, time, state, transitions, states, exact_entry, time_unit: As in `fit`.
        observation: Must be "exact", unless the table is read with `events`.
        by: A column, constant within a subject, whose values define the groups.
        start: The time origin, as a number or a date. By default, the first time at which every group
            has a subject.
        weights: A column with each subject's weight.
        weight_type: "frequency" or "sampling". By default "sampling" if a weight is not a whole number.
        cluster: A column that groups subjects into independent units, for the standard errors.
        reading: How to read the table: the fields of `data.ReadOptions`.

    >>> table = {"id": [1, 1, 2, 2], "time": [0, 1, 0, 3], "state": ["well", "dead", "well", "well"]}
    >>> fit_nonparametric(table, observation="exact").length_of_stay(2).estimate.to_dict()
    {'dead': 0.5, 'well': 1.5}
    """
    for name in reading.keys() - ReadOptions.__dataclass_fields__.keys():
        keywords = [*(fit_nonparametric.__kwdefaults__ or ()), *ReadOptions.__dataclass_fields__]
        raise build_unknown_name_error("option", name, keywords)
    for name, column in {"by": by, "weights": weights, "cluster": cluster}.items():
        if not isinstance(column, str | None):
            raise InputError(f"`{name}` takes the name of one column, not a {type(column).__name__}.")
    if weight_type is not None:
        validate_choice(weight_type, "weight_type", WEIGHT_TYPES)
        if weights is None:
            raise InputError("`weight_type` describes the column in `weights`. Name that column, or omit it.")
    has_events = reading.get("events") is not None
    if observation is None and not has_events:
        raise _build_timing_error()
    pairs = tuple(dict.fromkeys(parse_transition(item, "transitions") for item in parse_list(transitions)))
    named_states = list(dict.fromkeys([*parse_labels(states), *(label for pair in pairs for label in pair)]))
    absorbing = [label for label in named_states if pairs and label not in dict(pairs)]
    histories = load_histories(
        data,
        subject=subject,
        time=time,
        state=state,
        columns=list(dict.fromkeys(filter(None, [by, weights, cluster]))),
        coded_columns=[weights],
        observation=observation,
        transitions=pairs or None,
        is_continuous_time=True,
        exact_entry=exact_entry,
        absorbing=[*absorbing, *parse_labels(exact_entry)],
        known_states=named_states,
        infer_absorbing=not pairs,
        **reading,
    )
    # `events` adds rows that are not exact where a state is unknown; those end the time at risk.
    if (histories.kind[histories.first if has_events else ~histories.first] != EXACT).any():
        raise _build_timing_error()
    histories = drop_weightless_subjects(histories, weights)
    if by is not None:
        histories = histories.drop(pd.isna(get_subject_values(histories, by)), f"with no value of {by}")
    weight = read_weights(histories, weights)
    sampling = build_sampling(
        histories.subject,
        weight,
        weight_type or ("sampling" if (weight % 1).any() else "frequency"),
        None if cluster is None else encode_clusters(histories, cluster),
    )
    return fit_histories(
        histories,
        states=_order_states(histories, parse_labels(states), named_states),
        transitions=pairs,
        sampling=sampling,
        by=by,
        start=None if start is None else histories.to_time(start),
        time_unit=_resolve_time_unit(histories, time_unit, time or "time"),
    )


def _build_timing_error() -> InputError:
    return InputError(
        "Nonparametric estimates need the exact time of every transition. If the rows give those, pass "
        f"{format_option('observation', 'exact')}. For states seen at visits, use `fit`."
    )


def _resolve_time_unit(histories: Histories, time_unit: str | None, column: str) -> str:
    unit = parse_time_unit(time_unit)
    if unit and histories.time_unit not in (None, unit):
        raise InputError(f"time_unit={unit!r} contradicts the table, which is read in {histories.time_unit}.")
    return histories.time_unit or unit or infer_time_unit(column) or f"units of {column}"


def _order_states(histories: Histories, states: tuple[str, ...], named: Sequence[str]) -> tuple[str, ...]:
    """Return `states`, or else the `named` or observed states in their declared or natural order."""
    observed = [label for label in histories.states if label not in histories.excluded_states]
    ordered = tuple(dict.fromkeys(states)) or tuple(sort_naturally(named or observed))
    for label in (*observed, *named):
        get_state_index(label, ordered)
    if histories.has_declared_state_order and not states:
        return tuple(dict.fromkeys([*observed, *ordered]))
    return ordered


def _check_transitions(histories: Histories, states: Sequence[str], transitions: Sequence[Pair]) -> None:
    labels = histories.states
    is_allowed = np.array([[a == b or (a, b) in transitions for b in labels] for a in labels])
    is_allowed |= ~np.isin(labels, states)[:, None] | ~np.isin(labels, states)  # censoring codes
    is_invalid = ~is_allowed[np.roll(histories.state, 1), histories.state]
    is_invalid &= ~histories.first & (histories.kind == EXACT)
    if is_invalid.any():
        row = is_invalid.argmax()
        name = format_transition((labels[histories.state[row - 1]], labels[histories.state[row]]))
        raise InputError(
            f"The data hold a transition that `transitions` lacks, such as {name}, at "
            f"{histories.format_rows(is_invalid)}. Add it to `transitions`, or correct the rows."
        )


def _list_transitions(sojourns: Sojourns, states: Sequence[str]) -> list[Pair]:
    counts = np.bincount(sojourns.origin * len(states) + sojourns.destination, minlength=len(states) ** 2)
    return [(states[a], states[b]) for a, b in np.argwhere(counts.reshape(len(states), -1)) if a != b]


def _split_groups(histories: Histories, sojourns: Sojourns, by: str | None) -> dict[str, Sojourns]:
    if by is None:
        return {"all": sojourns}
    rows = np.searchsorted(histories.subject, sojourns.subject)
    codes, values = pd.factorize(get_subject_values(histories, by)[rows])
    if len(values) > max(len(histories.subjects) // 2, 20):
        raise InputError(f"`by` must define groups, but {by!r} has {len(values):,} values. Categorise it.")
    labels = [format_label(value) for value in values]
    order = [label for label in histories.levels.get(by, ()) if label in labels] or sort_naturally(labels)
    return {label: sojourns.take(codes == labels.index(label)) for label in order}


def _check_start(name: str, sojourns: Sojourns, start: float) -> list[str]:
    """Raise `InputError` if the group `name` is empty at `start`, and return a notice if it is small."""
    is_present = sojourns.find_present(start)
    if not is_present.any() or start >= sojourns.stop.max():
        raise InputError(
            f"No subject{name} is under observation at the start, {start:g}. Set `start` to a time within "
            f"follow-up, which runs from {sojourns.start.min():g} to {sojourns.stop.max():g}."
        )
    count = round(sojourns.sampling.subject_count[is_present].sum())
    later_subjects = np.setdiff1d(sojourns.subject[sojourns.start > start], sojourns.subject[is_present])
    if count >= _MIN_INITIAL_SUBJECTS or not len(later_subjects):
        return []
    return [
        f"The curves{name} start at {start:g} with only {format_count(count, 'subject')}, since the others "
        "enter later. Early events then dominate the estimates: consider a later `start`."
    ]


def fit_histories(
    histories: Histories,
    *,
    states: tuple[str, ...],
    transitions: tuple[Pair, ...],
    sampling: Sampling,
    time_unit: str,
    by: str | None = None,
    start: float | None = None,
) -> NonparametricFit:
    """Return the curves of the exactly timed intervals. Empty `transitions` means the observed ones."""
    sojourns = extract_exact_sojourns(histories, states, sampling)
    observed = _list_transitions(sojourns, states)
    if not len(sojourns.start) or not (transitions or observed):
        raise InputError("No subject changes state, so there is nothing to estimate. Check the columns.")
    notices = list(histories.notices)
    if transitions:
        _check_transitions(histories, states, transitions)
    is_interval = ~histories.first
    is_instant = is_interval & np.roll(is_interval, 1) & (np.diff(histories.time, prepend=np.nan) == 0)
    added = [pair for pair in observed if pair not in transitions]
    if is_instant.any():
        message = "A subject's transitions at one instant count as one, from the first state to the last."
        if transitions and added:
            message += f" This adds {format_list(map(format_transition, added))}."
        notices.append(Notice(message, identifiers=histories.format_rows(is_instant)))
    if (is_inexact := is_interval & (histories.kind != EXACT)).any():
        message = (
            f"Left out {format_count(is_inexact.sum(), 'interval')} during which the state is unknown, with "
            "any event at the end. This assumes that losing track of the state is unrelated to the risk."
        )
        notices.append(Notice(message, identifiers=histories.format_rows(is_inexact)))
    groups = _split_groups(histories, sojourns, by)
    if start is None:
        start = max(float(group.start.min()) for group in groups.values())
    for label, group in groups.items():
        notices += _check_start("" if by is None else f" with {by} = {label}", group, start)
    curves = {
        label: Curves(
            sojourns=group,
            states=states,
            transitions=(*transitions, *added),
            start=start,
            time_unit=time_unit,
            histories=histories,
        )
        for label, group in groups.items()
    }
    return NonparametricFit(groups=curves, by=by, notices=tuple(notices))
