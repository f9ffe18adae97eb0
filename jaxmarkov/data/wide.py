"""The columns of a wide table: which of them hold visits, and the times that their names state."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from jaxmarkov.data.discounting import UNITS_PER_YEAR
from jaxmarkov.data.labels import normalize_name, parse_labels
from jaxmarkov.data.read_options import format_option
from jaxmarkov.data.readers.cells import apply_value_labels, encode_labels, find_distinct, is_number
from jaxmarkov.data.readers.dates import is_date
from jaxmarkov.data.readers.table import Table, list_column_names
from jaxmarkov.errors import InputError, format_list

NUMBERED = re.compile(r"(.*?)[ _.]?(\d+(?:\.\d+)?)(\D*)")
_BASELINE_WORDS = frozenset(
    {"baseline", "base", "bl", "initial", "entry", "start", "enrolment", "enrollment"}
)
_UNIT_PATTERNS = {
    "hours": "h|hrs?|hours?",
    "days": "d|days?",
    "weeks": "w|wks?|weeks?",
    "months": "m|mos?|mths?|months?",
    "years": "y|yrs?|years?",
}


def split_words(name: str) -> list[str]:
    """Return the lowercase words of a column name, without digits.

    >>> split_words("stateBaseline_2")
    ['state', 'baseline']
    """
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())


def _normalize_stem(text: str) -> str:
    return normalize_name(text).strip(".")


def _parse_unit(word: str) -> str | None:
    return next((unit for unit, pattern in _UNIT_PATTERNS.items() if re.fullmatch(pattern, word)), None)


def _is_baseline_name(name: str, stem: str) -> bool:
    """Return whether `name` is `stem` with a word such as "baseline" before or after it."""
    joined = _normalize_stem(name).replace(".", "")
    return any(joined in (stem + word, word + stem) for word in _BASELINE_WORDS)


def find_series(table: Table, stem: str) -> dict[float, str]:
    """Return the columns that are named `stem` and a visit number, by that number.

    `stem_baseline` is visit 0. `stem` alone, before the numbered columns, is the visit before them.
    """
    stem = _normalize_stem(stem)
    series: dict[float, str] = {}
    for name in table.names:
        match = NUMBERED.fullmatch(name)
        if not match or _normalize_stem(match[1] + match[3]) != stem:
            continue
        if (first := series.setdefault(float(match[2]), name)) != name:
            raise InputError(f"The columns {first!r} and {name!r} have the same visit number. Rename one.")
    if not series or 0 in series:
        return series
    for name in table.names:
        if _is_baseline_name(name, stem):
            return {0.0: name} | series
    for name in table.names[: table.names.index(next(iter(series.values())))]:
        if _normalize_stem(name) == stem:
            starts_at_two = sorted(series) == list(range(2, len(series) + 2))
            return {float(starts_at_two): name} | series
    return series


def find_visit_columns(names: Collection[str], table: Table) -> list[str]:
    """Return the largest family of `names` that are dates, numbers, or one stem with numbers."""
    families: dict[str, list[str]] = {}
    for name in table.names:
        if name in names and (is_date(name) or is_number(name)):
            families.setdefault("", []).append(name)
        elif name in names and (match := NUMBERED.fullmatch(name)):
            families.setdefault(normalize_name(match[1] + match[3]), []).append(name)
    return max(families.values(), key=len, default=[])


def select_state_columns(table: Table, stem: str | None, used_names: Collection[str | None]) -> list[str]:
    """Return the names of the columns that hold states. `used_names` serve another purpose."""
    if table.read_options.visits is not None:
        return [table.column(name).name for name in parse_labels(table.read_options.visits, table.names)]
    unused = set(list_column_names(table)) - {table.find(name) for name in used_names if name is not None}
    names = list(find_series(table, stem).values()) if stem is not None else []
    if not names:
        names = find_visit_columns(unused, table)
        if not names or len(find_visit_columns(unused - set(names), table)) > 1:
            names = []
        elif match := NUMBERED.fullmatch(names[0]):
            series = find_series(table, match[1] + match[3]).values()
            names = [name for name in series if name in unused - set(names)] + names
        if len(names) < 2:
            raise InputError(
                "Specify the visit columns, by the stem of their names with "
                f"{format_option('state', 'STEM')} and {format_option('time', 'STEM')}, or in order with "
                f"{format_option('visits', 'A,B,C')}. "
                f"The columns are: {format_list(list_column_names(table), 30)}."
            )
    _check_no_visit_omitted(table, names, unused - set(names))
    return names


def _check_no_visit_omitted(table: Table, names: Sequence[str], unused: Collection[str]) -> None:
    """Reject an unused column that is named like the visits in `names` and holds the same states."""

    def get_stem_words(name: str) -> set[str]:
        return {word for word in split_words(name) if not _parse_unit(word) and word not in _BASELINE_WORDS}

    def get_labels(name: str) -> set[str]:
        column = apply_value_labels(table.column(name))
        return set(encode_labels(find_distinct(column)[1][:1000])) - table.get_missing_codes(name)

    def is_named_like_visit(name: str) -> bool:
        has_time = NUMBERED.fullmatch(name) or _BASELINE_WORDS.intersection(split_words(name))
        if has_time and not get_stem_words(name):
            return True
        return bool(stem_words) and stem_words <= get_stem_words(name)

    stem_words = get_stem_words(names[-1])
    candidates = [name for name in table.names if name in unused and is_named_like_visit(name)]
    states = set().union(*map(get_labels, names)) if candidates else set()
    omitted = [name for name in candidates if 2 * len(get_labels(name) & states) >= len(get_labels(name)) > 0]
    if omitted:
        visits = ",".join(name for name in table.names if name in names or name in omitted)
        raise InputError(
            f"{format_list(map(repr, omitted))} holds the same states as {format_list(names)}, but its "
            "name does not follow their pattern. List the visits in order, as in "
            f"{format_option('visits', visits)}."
        )


def parse_visit_numbers(table: Table, names: Sequence[str]) -> tuple[float, ...]:
    """Return the visit number of each of `names`, or () unless they belong to one series."""
    match = NUMBERED.fullmatch(names[-1])
    if not match or not split_words(names[-1]):
        return ()
    numbers = {name: number for number, name in find_series(table, match[1] + match[3]).items()}
    return tuple(numbers[name] for name in names) if numbers.keys() >= set(names) else ()


def parse_header_times(table: Table, names: Sequence[str]) -> tuple[list[str], str | None]:
    """Return the time that each of `names` states, as text, and the unit if names mix units."""
    steps = [str(step) for step in range(len(names))]
    if table.read_options.layout == "sequence" or not any(map(NUMBERED.fullmatch, names)):
        return steps, None
    if all(is_date(name) or is_number(name) for name in names):
        return list(names), None
    times = parse_visit_numbers(table, names)
    unit = None
    if not times:
        times, unit = _parse_durations(names)
    is_listed = table.read_options.visits is not None
    if not times or (is_listed and (np.diff(times) <= 0).any()):
        raise InputError(
            f"The names {format_list(names)} do not state increasing times. Rename them to their times "
            "(0, 0.5, 6), or read them as steps 0, 1, 2, ... with "
            f"{format_option('layout', 'sequence')} and {format_option('visits', ','.join(names))}."
        )
    return [f"{time:.15g}" for time in times], unit


def _parse_durations(names: Sequence[str]) -> tuple[tuple[float, ...], str | None]:
    """Parse names such as "baseline", "week2" and "year1" as times in the longest unit among them."""
    durations: list[tuple[float, str | None]] = []
    stems = set()
    for name in names:
        words = split_words(name)
        match = NUMBERED.fullmatch(name)
        if match:
            durations.append((float(match[2]), next(filter(None, map(_parse_unit, reversed(words))), None)))
            stems.add(tuple(word for word in words if not _parse_unit(word)))
        elif _BASELINE_WORDS.intersection(words):
            durations.append((0.0, None))
        else:
            return (), None
    units = {unit for value, unit in durations if value}
    if len(stems) > 1 or (len(units) > 1 and None in units):
        return (), None
    if len(units) <= 1:
        return tuple(value for value, _ in durations), None
    longest = min(filter(None, units), key=UNITS_PER_YEAR.__getitem__)
    scale = UNITS_PER_YEAR[longest]
    return tuple(value * scale / UNITS_PER_YEAR[unit or longest] for value, unit in durations), longest
