"""The names and units under which a report or a plot shows a fit's variables, levels and states."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING

from jaxmarkov.continuous.model.effects import Comparison, Effect, Period
from jaxmarkov.data import format_number, is_date
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.validation import Pair, format_label

if TYPE_CHECKING:
    from jaxmarkov.continuous.result import Fit

type Texts = Mapping[str, str] | None

UNKNOWN_TIME_UNIT = "time units"
_STATE_KEY = "state"
_BOOLEAN_LEVELS = ("yes", "true", "false")  # need the name of their variable, as short levels do


@dataclasses.dataclass(frozen=True)
class Terminology:
    """Display names. A key of `labels` is a column, "column:level" or "state:label"."""

    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)
    units: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by column
    time_column: str = "time"

    @property
    def time_unit(self) -> str:
        """The unit of time, in the plural."""
        return self.units.get(self.time_column, UNKNOWN_TIME_UNIT)

    def format_duration(self, time: float) -> str:
        """Return text such as "5 years" or "1 year"."""
        return f"{format_number(time)} {format_singular(self.time_unit) if time == 1 else self.time_unit}"

    def format_variable(self, column: str) -> str:
        """Return the label of `column`. A time column that is named after its unit is "time"."""
        is_unit_name = column.casefold().removesuffix("s") == self.time_unit.removesuffix("s")
        return self.labels.get(column, "time" if column == self.time_column and is_unit_name else column)

    def format_axis(self, column: str) -> str:
        """Return the label of `column` with its unit, if that is known."""
        name = capitalize_first(self.format_variable(column))
        return f"{name} ({self.units[column]})" if column in self.units else name

    def format_state(self, state: str) -> str:
        """Return the label of `state`."""
        return self.labels.get(f"{_STATE_KEY}:{state}", state)

    def format_transition(self, pair: Pair) -> str:
        """Return text such as "well → dead"."""
        return " → ".join(map(self.format_state, pair))

    def format_level(self, column: str, level: object) -> str:
        """Return a value or a period of `column`, with its unit."""
        if isinstance(level, Period):
            is_dated = is_date(level.start or level.end)
            if level.start is None:
                text = f"before {level.end}" if is_dated else f"<{level.end}"
            elif level.end is None:
                text = f"from {level.start}" if is_dated else f"≥{level.start}"
            else:
                text = f"{level.start} to {'' if is_dated else '<'}{level.end}"
            return text if is_dated else f"{text} {self.units.get(column, '')}".rstrip()
        label = format_label(level)
        return self.labels.get(f"{column}:{label}") or f"{label} {self.units.get(column, '')}".rstrip()

    def format_value(self, column: str, level: object) -> str:
        """Return a value that can stand alone: its label, or else text such as "age 60 years"."""
        text = self.format_level(column, level)
        label = format_label(level)
        is_descriptive = len(label) > 2 and label[0].isalpha() and label.casefold() not in _BOOLEAN_LEVELS
        if not isinstance(level, Period) and (is_descriptive or f"{column}:{label}" in self.labels):
            return text
        has_unit = column in self.units or isinstance(level, Period)
        return f"{self.format_variable(column)}{' ' if has_unit else ' = '}{text}"

    def _format_comparison(self, comparison: Comparison) -> str:
        column = comparison.variable
        name = self.format_variable(column)
        if comparison.level is None:
            return f"{name}, per {format_singular(self.units.get(column, 'unit'))}"
        level = self.format_level(column, comparison.level)
        if comparison.reference is None:
            return f"{name}: {level}"
        return f"{name}: {level} versus {self.format_level(column, comparison.reference)} (reference)"

    def format_effect(self, effect: Effect) -> str:
        """Return what a hazard ratio compares, with its reference level."""
        texts = [self._format_comparison(comparison) for comparison in effect.comparisons]
        text = capitalize_first(texts[0]) if len(texts) == 1 else f"Interaction of [{'] × ['.join(texts)}]"
        if effect.modifiers:
            names = " and ".join(map(self.format_variable, effect.modifiers))
            text += f", with {names} at zero or the reference level"
        return text

    def group_effects(self, fit: "Fit", parameters: Iterable[str]) -> dict[str, list[tuple[str, int]]]:
        """Return, for each comparison, its transitions with their indices in `parameters`."""
        groups: dict[str, list[tuple[str, int]]] = {}
        for index, parameter in enumerate(parameters):
            effect = fit.describe_effect(parameter)
            transition = self.format_transition(effect.transition)
            groups.setdefault(self.format_effect(effect), []).append((transition, index))
        return groups


def capitalize_first(text: str) -> str:
    """Return `text` with an upper-case first letter, unless its first word is like "eGFR" or "a_b"."""
    word = text.partition(" ")[0].rstrip(",:")
    return text[:1].upper() + text[1:] if word.islower() and word.isalpha() else text


def format_singular(unit: str) -> str:
    """Return the singular of a unit that is an English plural.

    >>> [format_singular(unit) for unit in ("years", "time units", "ms", "m/s")]
    ['year', 'time unit', 'ms', 'm/s']
    """
    last_word = unit.rpartition(" ")[2]
    return unit.removesuffix("s") if len(last_word) > 3 and last_word.isalpha() else unit


def parse_texts(value: object, option: str) -> dict[str, str]:
    """Return the mapping of names to text that `labels` or `units` holds."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(text, str) for text in value.values()):
        raise InputError(f'`{option}` must map names to text, such as {{"age": "years"}}; got {value!r}.')
    return {str(name): text for name, text in value.items()}


def _check_label_key(fit: "Fit", key: str, columns: Collection[str]) -> None:
    if key in columns:
        return
    column, separator, level = key.partition(":")
    if separator and column == _STATE_KEY:
        if level not in [*fit.states, *fit.histories.states]:
            raise build_unknown_name_error("state in `labels`", level, fit.states)
    elif column not in columns:
        raise build_unknown_name_error("variable in `labels`", column, columns)
    elif level not in (levels := fit.list_levels(column, at_entry=False)):
        raise build_unknown_name_error(f"level of {column} in `labels`", level, levels)


def build_terminology(fit: "Fit", labels: Texts = None, units: Texts = None) -> Terminology:
    """Return the terminology of `fit`. Raises `InputError` for a key that names nothing in the model."""
    parsed_labels = parse_texts(labels, "labels")
    parsed_units = parse_texts(units, "units")
    columns = list(dict.fromkeys([*fit.covariate_names, fit.time_column]))
    for key in parsed_labels:
        _check_label_key(fit, key, columns)
    for name in parsed_units.keys() - set(columns):
        raise build_unknown_name_error("variable in `units`", name, columns)
    if fit.time_unit != f"units of {fit.time_column}":
        parsed_units.setdefault(fit.time_column, fit.time_unit)
    if fit.time_column in parsed_units:  # a column with breaks has the unit of time
        parsed_units = dict.fromkeys(fit.breaks, parsed_units[fit.time_column]) | parsed_units
    return Terminology(labels=parsed_labels, units=parsed_units, time_column=fit.time_column)
