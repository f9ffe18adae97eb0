"""Selection by label, and broadcasting by name, for values with labelled axes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.data import format_label
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list

type Axes = Sequence[pd.Index]


class AxisSelection(NamedTuple):
    """The result of `select_labels`."""

    indices: np.ndarray  # [element]: into the flattened values
    axes: list[pd.Index]  # those that remain
    descriptions: list[str]  # of the axes that a single label removed


def build_index_grid(axes: Axes) -> np.ndarray:
    """Return the index of each flattened value, in the shape of `axes`."""
    shape = [len(axis) for axis in axes]
    return np.arange(math.prod(shape)).reshape(shape)


def format_axes(axes: Axes) -> str:
    """Return the names and lengths of `axes`, for error messages."""
    return format_list(f"{axis.name} ({len(axis)})" for axis in axes) if axes else "none"


def _find_label(axis: pd.Index, label: object) -> int:
    labels = [format_label(value) for value in axis]
    text = format_label(label)
    if text not in labels:
        raise build_unknown_name_error(f"label of the axis `{axis.name}`", text, labels)
    if labels.count(text) > 1:
        raise InputError(f"The label {text} is repeated on the axis `{axis.name}`. Use distinct labels.")
    return labels.index(text)


def select_labels(axes: Axes, key: object) -> AxisSelection:
    """Apply `key`: a label, a list of labels or `:` for each of the leading axes, and at most one `...`."""
    parts = list(key) if isinstance(key, tuple) else [key]
    ellipsis_index = next((index for index, part in enumerate(parts) if part is ...), len(parts))
    del parts[ellipsis_index : ellipsis_index + 1]
    if len(parts) > len(axes):
        raise InputError(f"The index has {len(parts)} labels, but the axes are: {format_axes(axes)}.")
    parts[ellipsis_index:ellipsis_index] = [slice(None)] * (len(axes) - len(parts))
    indices = build_index_grid(axes)
    remaining: list[pd.Index] = []
    descriptions = []
    for axis, part in zip(axes, parts, strict=True):
        if isinstance(part, slice):
            if part != slice(None):
                raise InputError(f"Index the axis `{axis.name}` by a label, a list of labels or `:`.")
            remaining.append(axis)
        elif isinstance(part, list | np.ndarray | pd.Index):
            if not len(part):
                raise InputError(f"The list of labels for the axis `{axis.name}` is empty.")
            positions = np.array([_find_label(axis, label) for label in part])
            indices = indices.take(positions, axis=len(remaining))
            remaining.append(axis[positions])
        else:
            indices = indices.take(_find_label(axis, part), axis=len(remaining))
            descriptions.append(f"{axis.name} {format_label(part)}")
    return AxisSelection(indices=np.ravel(indices), axes=remaining, descriptions=descriptions)


def broadcast_indices(axes: Axes, target_axes: Axes) -> np.ndarray:
    """Return, for each flattened value on `target_axes`, the index of the value on `axes` with its labels."""
    shape = []
    unmatched = list(axes)
    for target in target_axes:
        is_match = bool(unmatched) and unmatched[0].name == target.name and unmatched[0].equals(target)
        shape.append(len(unmatched.pop(0)) if is_match else 1)
    if unmatched:
        raise InputError(
            f"The predictions differ in the labels of the axis `{unmatched[0].name}`. Their axes are: "
            f"{format_axes(target_axes)}; {format_axes(axes)}. Index them to the same labels first."
        )
    grid = build_index_grid(axes).reshape(shape)
    return np.broadcast_to(grid, [len(axis) for axis in target_axes]).ravel()
