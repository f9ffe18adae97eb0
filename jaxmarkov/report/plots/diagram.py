"""The state diagram."""

import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patches import Patch
from matplotlib.typing import ColorType

from jaxmarkov.data import format_number
from jaxmarkov.errors import InputError
from jaxmarkov.report.numbers import get_interval, select_format
from jaxmarkov.report.plots.helpers import extract_matrix, format_period, label_axes
from jaxmarkov.report.style import INK, MUTED, create_axes, escape_mathtext, select_colors
from jaxmarkov.report.terminology import Terminology, Texts, build_terminology, format_singular, parse_texts

_MAX_LABELS = 14  # past this many arrows only the thickest are labelled
_CURVATURE = 0.26  # twice the bulge of each arrow of a pair that runs both ways


def state_diagram(
    source: Any,
    *,
    at: object = None,
    labels: Texts = None,
    units: Texts = None,
    ax: Axes | None = None,
    **options: Any,
) -> Axes:
    """Draw the states and transitions, with their rates or, for a chain, their probabilities.

    `source` is a fit, a `Chain`, a `Process` or a matrix.
    """
    is_fit = callable(getattr(source, "intensity", None))
    if is_fit:
        terminology = build_terminology(source, labels, units)
        rates = source.intensity(at, **options)
        matrix = extract_matrix(rates)
        intervals = {pair: get_interval(rates, pair) for pair in source.phase_transitions}
        rate_format = select_format(intervals.values())
        texts = {pair: rate_format.format_estimate(interval) for pair, interval in intervals.items()}
    else:
        terminology = Terminology(labels=parse_texts(labels, "labels"))
        matrix = extract_matrix(source)
        texts = {}
    if not set(matrix.index) <= set(matrix.columns):
        raise InputError("The rows and the columns of the matrix must name the same states.")
    values = matrix.reindex(matrix.columns, fill_value=0).to_numpy()
    off_diagonal = values * (1 - np.eye(len(values)))
    positions = _compute_layout(off_diagonal > 0)
    ax = create_axes(ax, (6.4, 4.8 if np.ptp(positions.imag) > 1.5 else 3.6))
    boxes = [
        _draw_node(ax, position, terminology.format_state(state), color, absorbing=not row.any())
        for position, state, color, row in zip(
            positions, matrix.columns, select_colors(len(off_diagonal)), off_diagonal, strict=True
        )
    ]
    label_positions: list[complex] = []
    for origin, destination in sorted(
        np.argwhere(off_diagonal > 0), key=lambda pair: -off_diagonal[tuple(pair)]
    ):
        start = positions[origin]
        end = positions[destination]
        value = off_diagonal[origin, destination]
        curvature = _CURVATURE / min(abs(end - start), 2) if off_diagonal[destination, origin] > 0 else 0
        arrow = {
            "arrowstyle": "-|>",
            "color": MUTED,
            "connectionstyle": f"arc3,rad={-curvature}",
            "mutation_scale": 13,
        }
        arrow |= {
            "patchA": boxes[origin],
            "patchB": boxes[destination],
            "linewidth": 0.4 + 2.2 * np.sqrt(value / off_diagonal.max()),
        }
        ax.annotate("", (end.real, end.imag), (start.real, start.imag), arrowprops=arrow, zorder=3)
        label_position, clearance = _select_label_position(start, end, curvature, label_positions)
        if np.count_nonzero(off_diagonal) <= _MAX_LABELS or (
            len(label_positions) < _MAX_LABELS and clearance > 0.9
        ):
            label_positions.append(label_position)
            box = {"boxstyle": "round,pad=0.12", "color": "white"}
            ax.text(
                label_position.real,
                label_position.imag,
                texts.get((matrix.columns[origin], matrix.columns[destination])) or format_number(value, 3),
                size="small",
                ha="center",
                va="center",
                bbox=box,
                zorder=4,
            )
    ax.set(
        xlim=(positions.real.min() - 0.5, positions.real.max() + 0.5),
        ylim=(positions.imag.min() - 0.25, positions.imag.max() + 0.3),
    )
    ax.set_aspect("equal")
    ax.set_axis_off()
    title = "Transition rates" if np.diag(values).min() < 0 else "Transition probabilities"
    if is_fit:
        period = format_period(source, at, options, terminology)
        title += f" per {format_singular(terminology.time_unit)}{f', for {period}' if period else ''}"
    return label_axes(ax, title, "", "")


def _select_label_position(
    start: complex, end: complex, curvature: float, occupied: list[complex]
) -> tuple[complex, float]:
    """Return a point of an arrow for its label, and its clearance from `occupied` (1 if no overlap)."""
    # Long arrows cross at their middles.
    fractions = np.array([0.5, 0.4, 0.6] if abs(end - start) < 1.6 else [0.32, 0.42, 0.22, 0.68])
    label_positions = start + (end - start) * fractions * (1 + 2j * (1 - fractions) * curvature)
    gaps = label_positions[:, None] - np.array(occupied, complex)
    clearance = np.maximum(abs(gaps.real) / 0.45, abs(gaps.imag) / 0.14).min(axis=1, initial=1)
    return complex(label_positions[clearance.argmax()]), clearance.max()


def _compute_layout(allowed: np.ndarray) -> np.ndarray:
    """Return complex positions: consecutive stages in a row above the absorbing states, or else a circle."""
    transient = np.flatnonzero(allowed.any(axis=1))
    absorbing = np.flatnonzero(~allowed.any(axis=1))
    origin, destination = np.nonzero(allowed[np.ix_(transient, transient)])
    if not 0 < len(transient) <= 5 or len(absorbing) > 3 or (abs(origin - destination) > 1).any():
        return (1 + len(allowed) / 30) * np.exp(
            1j * np.pi * (0.75 - 2 * np.arange(len(allowed)) / len(allowed))
        )
    positions = np.zeros(len(allowed), complex)
    for states, height in ((transient, 0), (absorbing, -1.1j)):
        positions[states] = 1.4 * (np.arange(len(states)) - (len(states) - 1) / 2) + height
    return positions


def _draw_node(ax: Axes, position: complex, state: str, color: ColorType, absorbing: bool) -> Patch | None:
    """Draw a state, with square corners if it is absorbing, and return its box."""
    tint = 0.85 + 0.15 * np.array(to_rgb(color))
    box = {"boxstyle": f"{'square' if absorbing else 'round'},pad=0.55", "fc": tint, "ec": color, "lw": 1.8}
    text = "\n".join(escape_mathtext(line) for line in textwrap.wrap(state, 12))
    return ax.text(
        position.real, position.imag, text, ha="center", va="center", color=INK, bbox=box, zorder=2
    ).get_bbox_patch()
