"""`describe`: summary statistics of a table, its data errors, and the options that a fit needs."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from jaxmarkov.data.detection import (
    check_event_type_layout,
    detect_options,
    list_unused_event_columns,
    list_unused_time_columns,
)
from jaxmarkov.data.display import format_number, format_text_table, wrap_paragraph
from jaxmarkov.data.events import DEATH, format_events
from jaxmarkov.data.histories import ENTRY, PANEL, Histories
from jaxmarkov.data.labels import are_ratings
from jaxmarkov.data.layouts import SubjectColumns
from jaxmarkov.data.loading import list_expected_names, load_histories
from jaxmarkov.data.output import to_json_value
from jaxmarkov.data.read_options import RecoverableInputError, format_count, format_option
from jaxmarkov.data.readers.table import Table, read_table
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.validation import TableSource

_MIN_TRANSITION_COUNT = 5


def compute_follow_up(rows: Histories) -> dict[str, float]:
    """Return the time under observation: in total, by subject and by interval."""
    durations = np.where(rows.first, 0, np.diff(rows.time, prepend=0))
    subject_durations = np.bincount(rows.subject, durations)
    median_interval = np.nan if rows.first.all() else np.median(durations[~rows.first])
    return {
        "total": subject_durations.sum(),
        "median": np.median(subject_durations),
        "longest": subject_durations.max(),
        "median_interval": median_interval,
    }


def format_overview(rows: Histories, unit: str | None = None) -> list[str]:
    """Return the size of the data and the length of follow-up, as sentences."""
    times = {name: format_number(value) for name, value in compute_follow_up(rows).items()}
    return [
        f"{format_count(len(rows.subjects), 'subject')}, {format_count(len(rows), 'row')} and "
        f"{format_count((~rows.first).sum(), 'interval')}.",
        f"Follow-up in {unit or rows.time_unit or 'the units of the times'}: {times['total']} in all, "
        f"{times['median']} for the median subject and {times['longest']} at most. "
        f"The median interval is {times['median_interval']}.",
    ]


@dataclasses.dataclass(frozen=True, repr=False)
class Description:
    """The result of `describe`."""

    histories: Histories
    options: dict[str, Any]  # keywords with which the table can be fitted
    problems: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        """Return the description in JSON's types."""
        rows = self.histories
        sizes = {"subjects": len(rows.subjects), "rows": len(rows), "intervals": (~rows.first).sum()}
        findings = {"problems": self.problems, "notices": rows.notices, "options": self.options}
        return to_json_value(
            {
                **sizes,
                "states": rows.states,
                "time_unit": rows.time_unit,
                "follow_up": compute_follow_up(rows),
            }
            | {"moves": self.histories.moves(), **findings}
        )

    def __repr__(self) -> str:
        parts = [
            "\n".join(map(wrap_paragraph, format_overview(self.histories))),
            "Observed transitions (intervals, by first and last state)\n"
            + format_text_table(self.histories.moves()),
        ]
        for heading, items in (
            ("Problems", self.problems or ("None found.",)),
            ("Notes", self.histories.notices),
        ):
            if items:
                parts.append("\n".join([heading, *(wrap_paragraph(f"- {item}", "  ") for item in items)]))
        return "\n\n".join(parts)


def describe(
    data: TableSource,
    *,
    subject: SubjectColumns = None,
    time: str | None = None,
    state: str | None = None,
    **options: Any,
) -> Description:
    """Summarise a table and list its problems, applying the most likely remedy of each to find the next.

    Columns that are not named are chosen by their names. `options` are `observation`, `exact_entry` and
    the reading options.
    """
    options = {name: value for name, value in options.items() if value is not None}
    read_options = {
        name: value for name, value in options.items() if name not in ("observation", "exact_entry")
    }
    table = read_table(data, list_expected_names(subject, time, state), **read_options)
    named_columns = {"subject": subject, "time": time, "state": state}
    detected = {
        name: value for name, value in detect_options(table, named_columns).items() if value is not None
    }
    check_event_type_layout(table, detected, is_state_named=state is not None)
    rows, resolved, problems = _resolve_problems(table, detected | options)
    if "duplicates" in resolved.keys() - options.keys() and not are_ratings(rows.states):
        rows, resolved = _select_duplicates(table, rows, resolved)
    detected_columns = [
        f"{role} {format_events(name) if role == 'events' else name!r}"
        for role, name in detected.items()
        if name != (named_columns | options).get(role) and role not in ("layout", "initial_state")
    ]
    if detected_columns:
        rows = rows.add_notices(f"Columns were chosen by their names: {format_list(detected_columns)}.")
    if unused := list_unused_event_columns(table, resolved):
        problems.append(
            f"Column {unused[0]!r} seems to record events, but no column was recognised as their time. "
            f"Before fitting, name it with {format_option('events', f'{unused[0]}=TIME,{unused[0]}')}."
        )
    if unused := list_unused_time_columns(table, resolved):
        problems.append(
            f"{format_list(unused)} may give the times of further events, which the suggested fit omits. "
            f"Add each to `events` without a status column, as in "
            f"{format_option('events', f'STATE={unused[0]}')}."
        )
    return Description(rows, resolved, (*problems, *_list_data_limitations(rows)))


def _resolve_problems(table: Table, options: dict[str, Any]) -> tuple[Histories, dict[str, Any], list[str]]:
    """Load `table`, adding the likeliest remedy of each problem to `options`. Also return the problems."""
    problems: list[str] = []
    while True:
        try:
            rows = load_histories(table, is_continuous_time=True, **options)
        except RecoverableInputError as error:
            problems.append(str(error))
            options = _apply_remedy(options, error)
            continue
        except InputError as error:
            raise InputError("\n\n".join([*problems, str(error)])) from None
        deaths = [state for state in rows.states if DEATH.fullmatch(state)]
        is_panel = "snapshots" not in options and not rows.kind.any()
        if is_panel and "observation" not in options and _lists_rating_actions(rows):
            options = options | {"observation": "exact"}
            problems.append(
                "The rows seem to give the times of changes, not of visits, so they are read as exact."
            )
        elif is_panel and deaths and "exact_entry" not in options:
            options = options | {"exact_entry": ",".join(deaths)}
            problems.append(
                f"The time of entry to {format_list(deaths)} is usually known, so it is read as exact."
            )
        else:
            return rows, options, problems


def _apply_remedy(options: dict[str, Any], error: RecoverableInputError) -> dict[str, Any]:
    """Return the options with a problem's remedy added."""
    remedy: dict[str, Any] = dict(error.remedy)
    for name in remedy.keys() & options.keys():
        current_value = options[name]
        items = list(current_value) if isinstance(current_value, list | tuple) else [current_value]
        is_applied = remedy[name] in items or (
            isinstance(current_value, str) and f",{remedy[name]}," in f",{current_value},"
        )
        if name not in ("recode", "missing") or is_applied:
            raise error
        remedy[name] = (
            f"{current_value},{remedy[name]}" if isinstance(current_value, str) else [*items, remedy[name]]
        )
    return options | remedy


def _select_duplicates(
    table: Table, rows: Histories, options: dict[str, Any]
) -> tuple[Histories, dict[str, Any]]:
    """Return the value of `duplicates` that loses no transition or, failing that, the fewest deaths."""

    def count_deaths(candidate: Histories) -> int:
        is_death = candidate.get_state_mask([state for state in candidate.states if DEATH.fullmatch(state)])
        return int((is_death | (candidate.kind == ENTRY)).sum())

    def load_with(base_options: dict[str, Any], value: str) -> list[tuple[Histories, dict[str, Any]]]:
        try:
            return [_resolve_problems(table, base_options | {"duplicates": value})[:2]]
        except InputError:
            return []

    best = max([(rows, options), *load_with(options, "first")], key=lambda result: count_deaths(result[0]))
    return next(iter(load_with(best[1], "keep")), best)


def _lists_rating_actions(rows: Histories) -> bool:
    """Return whether the rows are ratings at irregular times, which mark changes and not visits."""
    gaps = np.diff(rows.time)[~rows.first[1:]]
    return are_ratings(rows.states) and len(pd.unique(gaps.round(1))) > 12


def _list_data_limitations(rows: Histories) -> list[str]:
    """Return messages on the features of `rows` that allow a fit but limit its precision."""
    limitations = []
    if single_row_count := int((np.bincount(rows.subject, ~rows.first) == 0).sum()):
        limitations.append(
            f"{format_count(single_row_count, 'subject')} with no interval between two rows "
            "will add nothing to a fit."
        )
    counts = rows.moves().to_numpy() * (1 - np.eye(len(rows.states), dtype=int))
    counts[:, [state in rows.excluded_states for state in rows.states]] = 0
    if not counts.any():
        limitations.append("No subject ever changes state, so there is nothing to fit.")
    rare_transitions = [
        f"{rows.states[origin]}->{rows.states[destination]}"
        for origin, destination in np.argwhere((counts > 0) & (counts < _MIN_TRANSITION_COUNT))
    ]
    if rare_transitions:
        limitations.append(
            f"Seen fewer than {_MIN_TRANSITION_COUNT} times, so poorly determined: "
            f"{format_list(rare_transitions, 12)}. "
            "Check those rows, or list only the direct ones in `transitions`."
        )
    absorbing = [state for state, row_counts in zip(rows.states, counts, strict=True) if not row_counts.any()]
    absorbing = [state for state in absorbing if state not in rows.excluded_states]
    if counts.any() and (
        panel_absorbing := [
            state for state in absorbing if (rows.kind[rows.get_state_mask([state])] == PANEL).any()
        ]
    ):
        limitations.append(
            f"No subject leaves {format_list(panel_absorbing)}. If the time of entry is known exactly, "
            f"as for a death, add {format_option('exact_entry', ','.join(panel_absorbing))}."
        )
    return limitations
