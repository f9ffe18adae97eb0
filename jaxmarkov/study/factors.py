"""A factor's levels: from what the user writes to values, and to the labels that the tables show."""

import inspect
import itertools
import numbers
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxmarkov.errors import InputError

MAX_CELLS = 100_000


class Level(NamedTuple):
    """One level of a factor."""

    label: Any
    value: Any


def is_number(value: object) -> bool:
    """Return whether `value` is a real number, and not a boolean."""
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def is_list(value: object) -> bool:
    """Return whether `value` is a sequence or an array, and not text or a mapping."""
    return (
        isinstance(value, Iterable) and not isinstance(value, str | Mapping) and getattr(value, "ndim", 1) > 0
    )


def is_vector(value: Any) -> bool:
    """Return whether `value` is a list of numbers, or a mapping to numbers."""
    items = list(value.values()) if isinstance(value, Mapping) else value
    return is_list(items) and len(items) > 0 and all(map(is_number, items))


def is_matrix(value: Any) -> bool:
    """Return whether `value` is a list of lists of numbers."""
    return is_list(value) and len(value) > 0 and all(is_list(row) and is_vector(row) for row in value)


def is_mapping(value: object) -> bool:
    """Return whether `value` is a mapping."""
    return isinstance(value, Mapping)


def _to_builtin(value: Any) -> Any:
    """Turn arrays, tables and ranges into lists, and NumPy numbers into Python's."""
    if is_list(value) and not hasattr(value, "__array__"):
        value = list(itertools.islice(value, MAX_CELLS + 1))
    if is_list(value) and len(value) > MAX_CELLS:
        raise InputError(f"A factor has more levels than the limit of {MAX_CELLS:,} cells. Use fewer levels.")
    if isinstance(value, Mapping):
        return {str(key): _to_builtin(item) for key, item in value.items()}
    if hasattr(value, "__array__"):
        return np.asarray(value).tolist()
    return [_to_builtin(item) for item in value] if is_list(value) else value


def _make_hashable(value: object) -> object:
    if isinstance(value, dict):
        return frozenset((key, _make_hashable(item)) for key, item in value.items())
    return tuple(map(_make_hashable, value)) if isinstance(value, list) else value


def format_level(label: Any) -> str:
    """Return a level as text.

    >>> format_level({"ill": 0.5, "well": 1.0}), format_level([[1, 2], [3, 4]]), format_level(None)
    ('ill=0.5 well=1', '1 2; 3 4', 'default')
    """
    if isinstance(label, dict):
        return " ".join(f"{key}={format_level(item)}" for key, item in label.items())
    if is_list(label):
        return ("; " if is_matrix(label) else " ").join(map(format_level, label))
    if isinstance(label, float):
        return f"{label:g}"
    return "default" if label is None else str(getattr(label, "__name__", label))


def describe_level(value: Any) -> object:
    """Return a form of a level whose `repr` ignores the order of a mapping and the type of a number."""
    if isinstance(value, dict):
        return [(key, describe_level(value[key])) for key in sorted(value)]
    if isinstance(value, list):
        return list(map(describe_level, value))
    return float(value) if is_number(value) else format_level(value)


def parse_levels(name: str, value: Any, is_single_level: Callable[[Any], bool]) -> list[Level]:
    """Return a factor's levels. Unless it `is_single_level`, a list gives several and a mapping names them.

    The labels are all numbers, all booleans or all text.
    """
    value = _to_builtin(value)
    if is_single_level(value) or not (isinstance(value, dict) or is_list(value)):
        value = [value]
    labels = list(value)
    if not labels:
        raise InputError(f"`{name}` is empty. Give a value, or a list of values to compare.")
    keys = set()
    for label in labels:
        key = _make_hashable(label)
        if key in keys:
            raise InputError(f"`{name}` lists {label!r} twice. Give each level once.")
        keys.add(key)
    if not (all(map(is_number, labels)) or all(isinstance(label, bool) for label in labels)):
        labels = list(map(format_level, labels))
    return list(map(Level, labels, value.values() if isinstance(value, dict) else value, strict=True))


class Parameters(NamedTuple):
    """The keyword parameters of a user's function of a cell's levels."""

    required: tuple[str, ...]
    optional: tuple[str, ...]
    accepts_any: bool  # it has `**levels`

    def accepts(self, name: str) -> bool:
        """Return whether the function takes the keyword `name`."""
        return self.accepts_any or name in self.required or name in self.optional

    def select_levels(self, levels: Mapping[str, Any], subject: str) -> dict[str, Any]:
        """Return the `levels` that the function takes. `subject` names it in an error message."""
        for name in self.required:
            if name not in levels:
                raise InputError(
                    f"{subject} has the parameter `{name}`, which is not a factor of the study. "
                    f"Pass {name}=... to `study`, or give the parameter a default."
                )
        return {name: value for name, value in levels.items() if self.accepts(name)}


def list_parameters(function: Callable[..., object], positional_count: int = 0) -> Parameters:
    """Return the parameters of `function` that follow its first `positional_count`."""
    parameters = list(inspect.signature(function).parameters.values())
    keywords = [
        parameter
        for parameter in parameters[positional_count:]
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    ]
    return Parameters(
        required=tuple(parameter.name for parameter in keywords if parameter.default is parameter.empty),
        optional=tuple(parameter.name for parameter in keywords if parameter.default is not parameter.empty),
        accepts_any=any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters),
    )
