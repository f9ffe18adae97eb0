"""Subjects' histories as lines along time."""

import itertools
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from jaxmarkov.data import Histories, load_histories, parse_labels
from jaxmarkov.data.histories import EXACT
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.report.plots.helpers import add_legend, label_axes
from jaxmarkov.report.style import create_axes, escape_mathtext, select_colors
from jaxmarkov.validation import Labels


def histories(
    source: Any, subjects: Labels = 20, *, names: bool = True, ax: Axes | None = None, **read_options: Any
) -> Axes:
    """Draw a dot for each row, a thick line for each exact sojourn and a thin one between visits.

    `source` is a fit, or a table with the keywords that read it. `subjects` is a list of subjects, or how
    many to take evenly from the data. `names=False` hides who they are.
    """
    rows = getattr(source, "histories", source)
    rows = rows if isinstance(rows, Histories) else load_histories(source, **read_options)
    selected = _select_subjects(rows, subjects)
    order = list(dict.fromkeys([*(source.states if hasattr(source, "histories") else ()), *rows.states]))
    palette = dict(zip(order, select_colors(len(order)), strict=True))
    ax = create_axes(ax, (6.4, 1.4 + 0.18 * min(len(selected), 60)))
    for line, subject in enumerate(selected):
        index = np.arange(*np.searchsorted(rows.subject, [subject, subject + 1]))
        ends = index[~rows.first[index]]
        exact = rows.kind[ends] == EXACT
        colors = [
            palette[rows.states[code]] if is_exact else "#c5ccd3"
            for code, is_exact in zip(rows.state[ends - 1], exact, strict=True)
        ]
        ax.hlines(
            np.full(len(ends), line), rows.time[ends - 1], rows.time[ends], colors, linewidths=1 + 3 * exact
        )
        ax.scatter(
            rows.time[index],
            np.full(len(index), line),
            22,
            [palette[rows.states[code]] for code in rows.state[index]],
            zorder=3,
        )
    add_legend(
        ax,
        [Line2D([], [], color=color, marker="o", linestyle="") for color in palette.values()],
        order,
        "State",
    )
    labeled = selected if names and len(selected) <= 60 else []
    ax.set_yticks(
        range(len(labeled)), [escape_mathtext(rows.subjects[subject]) for subject in labeled], size="small"
    )
    ax.set_ylim(len(selected) - 0.4, -0.6)
    unit = getattr(source, "time_unit", rows.time_unit)
    title = f"Histories of {len(selected):,} of the {len(rows.subjects):,} subjects"
    return label_axes(ax, title, f"Time ({unit})" if unit else "Time", "Subject")


def _select_subjects(rows: Histories, subjects: Labels) -> list[int]:
    if isinstance(subjects, int):
        if subjects < 1:
            raise InputError(f"Ask for at least one subject, not {subjects}.")
        return (
            np.linspace(0, len(rows.subjects) - 1, min(subjects, len(rows.subjects)))
            .round()
            .astype(int)
            .tolist()
        )
    indices = {str(name): index for index, name in enumerate(rows.subjects)}
    requested = parse_labels(subjects)
    for name in requested:
        if name not in indices:
            raise build_unknown_name_error("subject", name, itertools.islice(indices, 1000))
    return [indices[name] for name in requested]
