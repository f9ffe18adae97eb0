"""Colours and axes for all plots. No function changes `matplotlib.rcParams`."""

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.typing import ColorType

from jaxmarkov.errors import escape_control_characters

INK = "#22303c"
MUTED = "#6b7785"
# Okabe and Ito's colours, which readers with a colour deficiency can tell apart.
_PALETTE = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8c6d31", "#555555")
# For arms and other groups. None of these is a state's colour.
_GROUP_PALETTE = (INK, "#b2182b", "#6a3d9a", "#01665e", "#7f7f00", "#2233cc")


def select_colors(count: int) -> list[ColorType]:
    """Return a colour for each of `count` states or estimators."""
    if count <= len(_PALETTE):
        return list(_PALETTE[:count])
    return [tuple(color) for color in matplotlib.colormaps["turbo"](np.linspace(0.05, 0.95, count))]


def select_group_colors(count: int) -> list[ColorType]:
    """Return a colour for each of `count` arms. They differ from the colours of states."""
    if count <= len(_GROUP_PALETTE):
        return list(_GROUP_PALETTE[:count])
    return [tuple(color) for color in matplotlib.colormaps["magma"](np.linspace(0, 0.8, count))]


def escape_mathtext(label: object) -> str:
    """Return a label that matplotlib shows as it is, and does not typeset or hide from a legend."""
    text = escape_control_characters(label).replace("$", r"\$")
    return " " + text if text.startswith("_") else text


def create_axes(ax: Axes | None = None, size: tuple[float, float] = (6.4, 4.0)) -> Axes:
    """Return the caller's axes, or those of a new pyplot figure, without the top and right edges."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(figsize=size, layout="constrained").add_subplot()
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def create_page_axes(size: tuple[float, float] = (6.4, 4.0)) -> Axes:
    """Return axes for a report: pyplot does not know of them, so they need no screen and no closing."""
    return create_axes(Figure(figsize=size, layout="constrained").add_subplot())
