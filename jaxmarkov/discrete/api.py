"""`fit_discrete`: a one-cycle transition matrix from visits that are whole numbers of cycles apart."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.data import format_option, load_histories, parse_labels, read_table, sort_naturally
from jaxmarkov.data.discounting import UNITS_PER_YEAR, infer_time_unit
from jaxmarkov.data.histories import EXACT
from jaxmarkov.data.labels import parse_allowed_pairs
from jaxmarkov.data.layouts import list_labels_with_commas
from jaxmarkov.data.limits import check_limit
from jaxmarkov.data.loading import list_expected_names
from jaxmarkov.discrete.count_detection import read_checked_table, reject_count_array
from jaxmarkov.discrete.fitter import fit_counts
from jaxmarkov.discrete.model import CountModel, Sample, build_count_model
from jaxmarkov.discrete.result import DiscreteFit
from jaxmarkov.discrete.transitions import (
    MAX_CYCLES,
    ObservedTransitions,
    extract_transitions,
    is_sequences,
    list_sequence_labels,
    read_sequences,
)
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.models.matrices import label_matrix, parse_allowed_transitions, parse_count_matrix
from jaxmarkov.models.traces import parse_time_unit
from jaxmarkov.validation import (
    Labels,
    TableSource,
    format_label,
    get_state_index,
    parse_integer,
    parse_positive,
)

# Beyond one cycle, the size of the information matrix is the fourth power of the number of states.
_MAX_MULTI_CYCLE_STATES = 40
_MAX_GROUPS = 1000


class _CountInput(NamedTuple):
    pooled: Sample
    groups: dict[str, Sample]
    states: tuple[str, ...]
    notices: list[str]


def _parse_states(states: Labels, known_labels: Collection[str]) -> tuple[str, ...]:
    names = parse_labels(states, known_labels)
    if len(set(names)) < len(names):
        raise InputError(f"`states` lists a state twice: {format_list(names)}.")
    return names


def _check_visits(observed: ObservedTransitions, read_options: Mapping[str, Any]) -> None:
    """Reject rows that time the transitions: as visits, they would leave the cycles between unobserved."""
    assert observed.histories is not None
    if observed.cycles.max() == 1 or read_options.get("snapshots") is not None:
        return
    is_undeclared = read_options.get("stop") is not None and read_options.get("observation") is None
    if is_undeclared or (observed.histories.kind == EXACT).any():
        alternative = (
            f" If they are visits, pass {format_option('observation', 'panel')}." if is_undeclared else ""
        )
        raise InputError(
            "The rows seem to give the time of every transition, so the state is known in each cycle "
            f"between them. Read it once a cycle with "
            f"{format_option('snapshots', f'{observed.cycle:g}')}.{alternative}"
        )


def _parse_counts(counts: Any, states: Labels, read_options: Mapping[str, Any]) -> _CountInput:
    """Read {cycles: counts}, or {group: {cycles: counts}}. Labelled tables may each lack some states."""
    is_grouped = isinstance(counts, Mapping) and all(isinstance(part, Mapping) for part in counts.values())
    groups = counts if is_grouped else {"": counts if isinstance(counts, Mapping) else {1: counts}}
    state_count = len(parse_labels(states)) or None
    tables = {
        (
            format_label(group),
            parse_integer(gap, "the key of counts", 1, MAX_CYCLES),
        ): parse_count_matrix(table, state_count=state_count, **read_options)
        for group, part in groups.items()
        for gap, table in part.items()
    }
    if not tables:
        raise InputError("`counts` is empty. Give {cycles spanned: matrix of counts}.")
    labelled = [table.states for table in tables.values() if table.labelled]
    widest = max(labelled or [table.states for table in tables.values()], key=len)
    names = _parse_states(states, widest) or tuple(
        dict.fromkeys([*widest, *(state for part in labelled for state in part)])
    )
    cycles = sorted({gap for _, gap in tables})
    keys = list(map(format_label, groups))
    group_counts = np.zeros((len(keys), len(cycles), len(names), len(names)))
    for (group, gap), table in tables.items():
        if not table.labelled and len(table.states) != len(names):
            raise InputError(
                f"The counts over {gap} cycles have {len(table.states)} states, not {len(names)}."
            )
        order = [get_state_index(state, names) for state in (table.states if table.labelled else names)]
        group_counts[keys.index(group), cycles.index(gap)][np.ix_(order, order)] = table.values
    notices = list(dict.fromkeys(notice for table in tables.values() for notice in table.notices))
    totals = group_counts.sum(axis=-1)
    if (group_counts % 1 != 0).any() and (np.abs(totals[totals > 0] - 1) < 0.02).all():
        notices.append(
            "Each row of counts sums to 1. For probabilities, ignore the intervals, or use `convert`."
        )
    parts = {
        key: Sample(counts=part, cycles=np.array(cycles))
        for key, part in zip(keys, group_counts, strict=True)
    }
    return _CountInput(
        pooled=Sample(counts=group_counts.sum(axis=0), cycles=np.array(cycles)),
        groups=parts if is_grouped else {},
        states=names,
        notices=notices,
    )


def _build_sample(observed: ObservedTransitions) -> Sample:
    return Sample(counts=observed.count_by_gap(), cycles=observed.cycles, transitions=observed)


def _split_by_group(observed: ObservedTransitions, column: str) -> dict[str, Sample]:
    """Assign each transition to the group of the row that it starts from."""
    assert observed.histories is not None
    codes, values = pd.factorize(observed.histories.columns[column])
    origins = np.roll(observed.gap > 0, -1)
    if (is_missing := origins & (codes < 0)).any():
        raise InputError(
            f"The group is missing for {observed.histories.format_rows(is_missing)}. "
            "Fill it in, or leave those rows out."
        )
    check_limit(len(values), _MAX_GROUPS, "groups", "Is that the column of groups?")
    parts = {
        format_label(values[code]): observed.select_origins(codes == code)
        for code in np.unique(codes[origins])
    }
    names = [name for name in observed.histories.levels.get(column, sort_naturally(parts)) if name in parts]
    return {name: _build_sample(parts[name]) for name in names}


def _order_states(observed: ObservedTransitions, listed_states: tuple[str, ...]) -> tuple[str, ...]:
    """Return the observed and the `listed_states` states: in the source's declared order, if it has one."""
    if observed.histories is not None and observed.histories.has_declared_state_order:
        return tuple(dict.fromkeys([*observed.states, *listed_states]))
    return sort_naturally({*observed.states, *listed_states}) if listed_states else observed.states


def _resolve_time_unit(
    time_unit: str | None, table_unit: str | None, time_column: str | None, cycle: float
) -> str | None:
    """Return the unit of `cycle`: that of the table's dates or durations, `time_unit`, or the column's."""
    if table_unit in UNITS_PER_YEAR:
        if time_unit not in (None, table_unit):
            raise InputError(f"The times are counted in {table_unit}, so omit time_unit={time_unit!r}.")
        return table_unit
    # A column named "quarter" with a cycle of 0.25 holds years.
    return time_unit or (infer_time_unit(str(time_column)) if cycle % 1 == 0 else None)


def _fit_model(model: CountModel, cycle_length: float, time_unit: str | None) -> DiscreteFit:
    if not model.is_one_cycle:
        check_limit(
            len(model.states),
            _MAX_MULTI_CYCLE_STATES,
            "states, with gaps of several cycles",
            "Merge some states.",
        )
    fits = fit_counts(model.build_batch(), list_alternatives=True)
    return DiscreteFit(
        model=model,
        values=fits.matrix[0],
        converged=bool(fits.converged[0]),
        alternatives=tuple(label_matrix(matrix, model.states) for matrix in fits.alternatives[0]),
        cycle_length=cycle_length,
        time_unit=time_unit,
    )


def fit_discrete(
    data: TableSource = None,
    *,
    subject: str | Sequence[str] | None = None,
    time: str | None = None,
    state: str | None = None,
    cycle: float | None = None,
    counts: object = None,
    states: Labels = None,
    transitions: object = None,
    absorbing: Labels = (),
    allowed: object = None,
    prior: object = 0.0,
    group: Any = None,
    round_gaps: bool = False,
    time_unit: str | None = None,
    **read_options: Any,
) -> DiscreteFit:
    """Estimate the one-cycle transition matrix by maximum likelihood. It is always a valid matrix.

    Args:
        data: A long or wide table (a path, or a pandas, polars or Arrow table); or a sequence of
            states, a list of sequences or an array [subject, step], with None for a missed visit.
        subject, time, state: The table's columns.
        cycle: The length of a cycle in the unit of `time`, or in years for dates. By default 1,
            or with `snapshots` their spacing.
        counts: In place of `data`: {cycles spanned: matrix of counts}, or {group: such a mapping}.
        states: Every state, in the order of the results.
        transitions: Those possible in one cycle, such as ["1->2", "2->3"]. The diagonal is implied.
        absorbing: States that cannot be left.
        allowed: A matrix with 0 at the entries that are zero by design, on the diagonal too.
        prior: Dirichlet pseudo-counts of the allowed one-cycle transitions: a number or a matrix.
        group: A column whose groups are also fitted separately; for sequences, the group of each.
        round_gaps: Round any gap to the nearest whole number of cycles, and to at least one.
        time_unit: The unit of `time`, or of one cycle of counts or sequences, such as "months".
        read_options: Options for the table (`data.ReadOptions`) or the counts (`data.read_matrix`).

    >>> fit_discrete([["well", "well", "ill"], ["well", "ill", "ill"]]).matrix.loc["well"].round(2).to_dict()
    {'ill': 0.67, 'well': 0.33}
    """
    if (data is None) == (counts is None):
        raise InputError("Give either `data` (a table or sequences) or `counts`.")
    cycle_length = parse_positive(1.0 if cycle is None else cycle, "cycle")
    table_keywords = {
        "subject": subject,
        "time": time,
        "state": state,
        "cycle": None if cycle_length == 1 else cycle,
    }
    if counts is not None:
        table_keywords |= {"group": group}
    if (counts is not None or is_sequences(data)) and (
        unexpected := [name for name, value in table_keywords.items() if value is not None]
    ):
        raise InputError(
            f"Only a table takes {format_list(unexpected)}. Counts and sequences are in cycles already."
        )
    unit = parse_time_unit(time_unit)
    if counts is not None:
        pooled, groups, names, notices = _parse_counts(counts, states, read_options)
        pairs = parse_allowed_pairs(transitions, names)
    else:
        table_options = {name: value for name, value in read_options.items() if name != "observation"}
        roles = (subject, time, state, read_options.get("layout"), read_options.get("visits"))
        if not is_sequences(data) and all(name is None for name in roles):
            data = read_checked_table(data, table_options)
        known_labels: Collection[str] = ()
        if any(isinstance(text, str) and "," in text for text in (states, transitions)):
            if is_sequences(data):
                known_labels = list_sequence_labels(data)
            else:
                data = read_table(data, list_expected_names(subject, time, state), **table_options)
                known_labels = list_labels_with_commas(data, state)
        pairs = parse_allowed_pairs(transitions, known_labels)
        names = _parse_states(states, known_labels)
        listed_states = tuple(dict.fromkeys([*names, *(end for pair in pairs or () for end in pair)]))
        load_options = {
            "absorbing": absorbing,
            "known_states": listed_states,
            "transitions": pairs,
            **read_options,
        }
        if is_sequences(data):
            if states is None:
                reject_count_array(data)
            observed = read_sequences(data, group, **load_options)
            column = "group"
        else:
            is_cohort = load_options["calendar"] = read_options.get("snapshots") is not None
            columns = [] if group is None else [group]
            column = group
            histories = load_histories(
                data, subject=subject, time=time, state=state, columns=columns, **load_options
            )
            observed = extract_transitions(
                histories, None if is_cohort and cycle is None else cycle_length, round_gaps
            )
            _check_visits(observed, read_options)
            cycle_length = observed.cycle
            unit = _resolve_time_unit(unit, histories.time_unit, time, cycle_length)
        names = names or _order_states(observed, listed_states)
        if unlisted := [name for name in observed.states if name not in names]:
            raise InputError(
                f"The data hold states that `states` lacks: {format_list(unlisted)}. List every state."
            )
        observed = observed.reindex_states(names)
        pooled = _build_sample(observed)
        groups = {} if group is None else _split_by_group(observed, column)
        notices = [] if observed.histories is None else list(observed.histories.notices)
    mask = parse_allowed_transitions(names, pairs, absorbing, allowed)
    model = build_count_model(pooled, names, mask, prior)
    group_models = {name: build_count_model(sample, names, mask, prior) for name, sample in groups.items()}
    fit = _fit_model(dataclasses.replace(model, notices=(*notices, *model.notices)), cycle_length, unit)
    group_fits = {
        name: _fit_model(group_model, cycle_length, unit) for name, group_model in group_models.items()
    }
    return dataclasses.replace(fit, groups=group_fits)
