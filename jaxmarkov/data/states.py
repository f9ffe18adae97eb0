"""The columns that hold states and kinds of observation, as codes."""

import dataclasses
import re
from collections.abc import Collection, Mapping

import numpy as np

from jaxmarkov.data.histories import KINDS, UNKNOWN
from jaxmarkov.data.labels import find_spelling_conflict, sort_naturally
from jaxmarkov.data.limits import MAX_STATES
from jaxmarkov.data.read_options import RecoverableInputError, format_option
from jaxmarkov.data.readers.cells import (
    Column,
    apply_value_labels,
    encode_labels,
    expand_codes,
    find_distinct,
    is_number,
)
from jaxmarkov.data.readers.missing import MISSING
from jaxmarkov.errors import InputError, build_unknown_name_error, find_nearest_name, format_list
from jaxmarkov.validation import format_label

_MAX_UNREPEATED_DECIMALS = 20  # a disability scale in half points has 20 grades
_PLACEHOLDER_LABELS = ("-", "--", "–", "—", "?")
_MAX_SPELLINGS = 100 * MAX_STATES


@dataclasses.dataclass(frozen=True)
class StateColumn:
    """A column of states as indices into `labels`."""

    codes: np.ndarray  # `UNKNOWN` where the state is missing
    labels: tuple[str, ...]
    has_declared_order: bool  # `labels` is in the source's declared order, not in natural order
    notices: tuple[str, ...]


def parse_states(
    column: Column, missing: Collection[str], recode: object, model_labels: Collection[str]
) -> StateColumn:
    """Encode a column of states. `model_labels`, and codes recoded to themselves, override `missing`."""
    column = apply_value_labels(column, set(missing) - set(model_labels))
    # The first rows of a large continuous column suffice to reject it.
    for part in (
        (dataclasses.replace(column, cells=column.cells[: 10**5]), column)
        if len(column.rows) > 10**6
        else (column,)
    ):
        codes, distinct_values = find_distinct(part)
        if len(distinct_values) > _MAX_SPELLINGS:
            raise _build_too_many_states_error(
                column, encode_labels(distinct_values[:5]), f"more than {_MAX_SPELLINGS:,}"
            )
    texts = encode_labels(distinct_values)
    new_labels = parse_recode(recode, set(texts))
    if new_labels and not set(new_labels) & set(texts):
        raise build_unknown_name_error("state to recode", next(iter(new_labels)), sort_naturally(texts))
    model_labels = {*model_labels, *(old for old, new in new_labels.items() if old == new)}
    default_codes = sort_naturally(MISSING.intersection(texts) - {"", *model_labels, *new_labels})
    texts = [new_labels.get(text, text) for text in texts]
    states = sort_naturally(text for text in texts if text not in missing or text in model_labels)
    levels = dict.fromkeys(new_labels.get(level, level) for level in column.levels or ())
    has_declared_order = bool(levels) and levels.keys() >= set(states)
    if has_declared_order:
        states = tuple(filter(set(states).__contains__, levels))
    state_indices = {state: index for index, state in enumerate(states)}
    codes = expand_codes(
        np.array([state_indices.get(text, UNKNOWN) for text in texts], np.intp), codes, UNKNOWN
    )
    if len(states) > MAX_STATES or _is_measurement(states, codes):
        raise _build_too_many_states_error(column, states, f"{len(states):,}")
    _reject_spelling_conflicts(states, model_labels)
    placeholders = [state for state in states if state in _PLACEHOLDER_LABELS and state not in model_labels]
    if placeholders and "+" not in states:
        raise RecoverableInputError(
            f"Column {column.name!r} holds {placeholders[0]!r}. If that means no state, pass "
            f"{format_option('missing', placeholders[0])}. If it is one, name it with "
            f"{format_option('recode', placeholders[0] + '=NAME')}.",
            missing=placeholders[0],
        )
    return StateColumn(
        codes=codes,
        labels=states,
        has_declared_order=has_declared_order,
        notices=(_format_missing_notice(column, default_codes),) if default_codes else (),
    )


def _is_measurement(states: tuple[str, ...], codes: np.ndarray) -> bool:
    """Return whether there are many decimal values, most of which occur only once."""
    decimal_count = sum(is_number(text) and not text.lstrip("-").isdigit() for text in states)
    if decimal_count <= _MAX_UNREPEATED_DECIMALS:
        return False
    return bool(np.median(np.bincount(codes[codes != UNKNOWN])) == 1)


def _format_missing_notice(column: Column, codes: tuple[str, ...]) -> str:
    remedy = format_option("recode", ",".join(f"{code}={code}" for code in codes))
    return (
        f"In column {column.name!r}, {', '.join(map(repr, codes))} was read as a missing value. "
        f"To read it as a state, pass {remedy}."
    )


def _build_too_many_states_error(column: Column, examples: Collection[str], count: str) -> InputError:
    return InputError(
        f"Column {column.name!r} has {count} different values ({format_list(list(examples)[:4])}, ...), "
        f"so it does not hold states: the limit is {MAX_STATES} values that repeat. "
        "Name another column, or cut this one into a few grades."
    )


def parse_recode(recode: object, known_labels: Collection[str]) -> dict[str, str]:
    """Parse a mapping, text of the form "old=new,old=new", or a list of these.

    In text, "=" and "," inside one of `known_labels` are not separators.

    >>> parse_recode("cd4>=200=CD4>=200,a, b=c", ["cd4>=200", "CD4>=200", "a, b"])
    {'cd4>=200': 'CD4>=200', 'a, b': 'c'}
    """
    if recode is None:
        return {}
    if isinstance(recode, Mapping):
        return {format_label(old): format_label(new) for old, new in recode.items()}
    if isinstance(recode, list | tuple):
        return {old: new for item in recode for old, new in parse_recode(item, known_labels).items()}
    new_labels = {}
    remainder = str(recode)
    while remainder.strip():
        old, remainder = _split_old_label(remainder, known_labels)
        if not old:
            raise InputError(
                f'recode must map old labels to new ones, as in {{"A+": "A"}} or "A+=A,A-=A"; got {recode!r}.'
            )
        new_labels[old], remainder = _split_new_label(remainder, known_labels)
    return new_labels


def _split_known_label(text: str, separator: str, known_labels: Collection[str]) -> tuple[str, str] | None:
    """Split `text` at the last `separator` that follows one of `known_labels`, if there is one."""
    max_length = (
        2 * max(map(len, known_labels), default=0) + 20
    )  # allows for spaces that `format_label` removes
    for match in reversed(list(re.finditer(separator, text[:max_length]))):
        if (prefix := format_label(text[: match.start()])) and prefix in known_labels:
            return prefix, text[match.end() :]
    return None


def _split_old_label(text: str, known_labels: Collection[str]) -> tuple[str, str]:
    """Return the label before the first assignment's "=" (empty if there is none) and the text after it."""
    if parts := _split_known_label(text, "=", known_labels):
        return parts
    match = re.match(r"([^,]*?[^,<>])=", text)
    return (format_label(match[1]), text[match.end() :]) if match else ("", "")


def _split_new_label(text: str, known_labels: Collection[str]) -> tuple[str, str]:
    """Return the label that ends where the next assignment starts, and the text from there."""
    parts = _split_known_label(text + ",", ",", known_labels)
    if parts and (not parts[1] or _split_old_label(parts[1], known_labels)[0]):
        return parts[0], parts[1].removesuffix(",")
    for match in re.finditer(",", text):
        remainder = text[match.end() :]
        if not remainder.strip() or _split_old_label(remainder, known_labels)[0]:
            return format_label(text[: match.start()]), remainder
    return format_label(text), ""


def _reject_spelling_conflicts(states: tuple[str, ...], model_labels: Collection[str]) -> None:
    for pair in find_spelling_conflict(states):
        if not all(state in model_labels for state in pair):
            preferred, variant = sorted(
                pair, key=lambda state: (state not in model_labels, len(state), state.isupper())
            )
            raise RecoverableInputError(
                f"The states {preferred!r} and {variant!r} seem to be one state spelled in two ways. "
                f"Merge them with {format_option('recode', f'{variant}={preferred}')}, "
                "or rename one in that way.",
                recode=f"{variant}={preferred}",
            )


def check_model_labels(
    states: tuple[str, ...], model_labels: Collection[str], required: Collection[str]
) -> None:
    """Reject a label absent from `states` that is `required`, or resembles a state not in the model."""
    unnamed = [state for state in states if state not in model_labels]
    for name in model_labels:
        if name not in states and (name in required or find_nearest_name(name, unnamed) is not None):
            raise build_unknown_name_error("state", name, unnamed if name not in required else states)


def read_kinds(column: Column, missing: Collection[str]) -> np.ndarray:
    """Return each cell's index into `KINDS`, or -1 for an empty one."""
    column = apply_value_labels(column, missing)
    codes, distinct_values = find_distinct(column)
    texts = [
        "" if text in missing else text.casefold() for text in encode_labels(distinct_values[:_MAX_SPELLINGS])
    ]
    is_valid = np.zeros(len(distinct_values), bool)
    is_valid[: len(texts)] = [not text or text in KINDS for text in texts]
    if not is_valid.all():
        raise column.build_cell_error(
            expand_codes(~is_valid, codes, False), f"is not one of {format_list(KINDS)}."
        )
    return expand_codes(np.array([KINDS.index(text) if text else -1 for text in texts], np.intp), codes, -1)
