"""The steps that several plots share."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import PercentFormatter
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from jaxmarkov.data import format_label, parse_labels, read_matrix
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.report.numbers import UNDETERMINED
from jaxmarkov.report.style import MUTED, escape_mathtext, select_colors
from jaxmarkov.report.terminology import Terminology
from jaxmarkov.results.estimate import Estimate
from jaxmarkov.validation import Labels

if TYPE_CHECKING:
    from jaxmarkov.continuous.result import Fit

_POINT_COUNT = 64
_UNDETERMINED_LABEL = f"No band: {UNDETERMINED}"


def select_prediction_times(fit: "Fit", until: float | None) -> np.ndarray:
    """Return times from zero to `until`, or to when 95% of the subjects had left the study."""
    if until is None:
        rows = fit.histories
        spans = rows.time[rows.ends] - rows.time[rows.starts]
        until = float(np.quantile(spans[spans > 0], 0.95))
    if not 0 < until < np.inf:
        raise InputError(f"`until` must be a positive time, not {until!r}.")
    return np.linspace(0, until, _POINT_COUNT)


def _compute_start_values(fit: "Fit", at: object, options: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return fit.compute_start_values(
        at, **{name: options[name] for name in ("start", "advance", "average") if name in options}
    )


def list_starts(fit: "Fit", at: object, options: Mapping[str, Any], terminology: Terminology) -> list[str]:
    """Return the nonzero starting values of a prediction's time scales, such as "age 60 years"."""
    return [
        terminology.format_value(name, float(f"{values[0]:.5g}"))
        if np.ptp(values) == 0
        else f"each subject's {terminology.format_variable(name)} at entry"
        for name, values in _compute_start_values(fit, at, options).items()
        if values.any()
    ]


def format_time_axis(fit: "Fit", at: object, options: Mapping[str, Any], terminology: Terminology) -> str:
    """Return the label of an axis of time ahead, with the start where the intensities depend on it."""
    starts = [
        text.removesuffix(f" {terminology.time_unit}") for text in list_starts(fit, at, options, terminology)
    ]
    return f"Time {f'from {format_list(starts)}' if starts else 'ahead'} ({terminology.time_unit})"


def format_period(fit: "Fit", at: object, options: Mapping[str, Any], terminology: Terminology) -> str:
    """Return the time and frailty at which `fit.intensity(at, **options)` holds, or "" if it always does."""
    breaks = fit.breaks
    parts = []
    for name, values in _compute_start_values(fit, at, options).items():
        keys = np.searchsorted(breaks[name], values, side="right") if name in breaks else values
        if np.ptp(keys) > 0:
            parts.append(f"each subject's {terminology.format_variable(name)} at entry")
        elif name in breaks:
            parts.append(terminology.format_value(name, fit.periods[name][keys[0]]))
        else:
            parts.append(terminology.format_value(name, float(f"{values[0]:.5g}")))
    if elapsed := fit.select_intensity_time(at, options.get("start")):
        is_reset = fit.options["clock"] == "reset"
        parts.append(
            f"{terminology.format_duration(elapsed)} {'after entry into a state' if is_reset else 'later'}"
        )
    elif fit.options["clock"] == "reset":
        parts.append("entry into a state")
    if fit.options["frailty"]:
        parts.append(f"frailty {options.get('frailty') or 0:g}")
    return ", ".join(parts)


def select_state_colors(fit: "Fit", states: Labels) -> dict[str, ColorType]:
    """Return the colours of `states`, or of all. A state has the same colour in every plot."""
    palette = dict(zip(fit.states, select_colors(len(fit.states)), strict=True))
    names = [format_label(states)] if format_label(states) in palette else parse_labels(states)
    for name in names:
        if name not in palette:
            raise build_unknown_name_error("state", name, palette)
    return palette if states is None else {name: palette[name] for name in names}


def draw_band(
    ax: Axes,
    times: ArrayLike,
    estimate: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    color: ColorType,
    **style: Any,
) -> Line2D:
    """Draw a probability over `times` with its interval, and return the line."""
    # An undetermined value has the interval [0, 1], whose band would cover the plot.
    is_bounded = np.asarray(upper) - np.asarray(lower) < 1 - 1e-9
    shading: dict[str, Any] = {
        "color": color,
        "alpha": 0.16,
        "linewidth": 0,
        "step": "post" if "drawstyle" in style else None,
    }
    ax.fill_between(times, lower, upper, is_bounded.tolist(), **shading)
    if not is_bounded.all() and all(text.get_text() != _UNDETERMINED_LABEL for text in ax.texts):
        ax.text(
            0.99,
            0.99,
            _UNDETERMINED_LABEL,
            transform=ax.transAxes,
            ha="right",
            va="top",
            size="x-small",
            color=MUTED,
        )
    return ax.plot(times, estimate, color=color, **style)[0]


def format_percent_axis(ax: Axes) -> None:
    """Show the vertical axis from 0% to 100%."""
    ax.set_ylim(0, 1.02)
    ax.margins(x=0)
    ax.yaxis.set_major_formatter(PercentFormatter(1))


def require_single_scenario(values: Estimate) -> Estimate:
    """Refuse the predictions for a table of several subjects."""
    if values.estimate.index.nlevels > 1 and values.estimate.index.names[0] != "time":
        raise InputError("A plot shows one set of covariates. Give `at` as a dict, or pass average=True.")
    return values


def extract_matrix(source: object) -> pd.DataFrame:
    """Return the labelled matrix of a result or a known model, or read one."""
    for name in ("matrix", "intensity", "estimate"):
        if not isinstance(source, pd.DataFrame) and hasattr(source, name):
            source = getattr(source, name)
            source = source() if callable(source) else source
    if isinstance(source, pd.DataFrame) and source.index.nlevels > 1:
        raise InputError("A plot shows one matrix. Ask for one time and one set of covariates.")
    matrix = read_matrix(source)
    return pd.DataFrame(matrix.values, matrix.rows, matrix.columns)


def label_axes(ax: Axes, title: str, x: str | None, y: str) -> Axes:
    """Write the title and the axis labels, any of which may hold a user's text. None keeps a label."""
    ax.set_title(escape_mathtext(title), loc="left", fontsize="medium", fontweight="bold")
    if x is not None:
        ax.set_xlabel(escape_mathtext(x))
    ax.set_ylabel(escape_mathtext(y))
    return ax


def add_legend(
    ax: Axes, handles: Sequence[Artist], names: Sequence[object], title: str | None = None
) -> None:
    """Put a legend beside the axes, where it hides nothing."""
    texts = [escape_mathtext(name) for name in names]
    columns = 1 + len(names) // 17
    ax.legend(
        handles,
        texts,
        title=title,
        ncols=columns,
        loc="upper left",
        bbox_to_anchor=(1, 1),
        frameon=False,
        fontsize="small",
    )
