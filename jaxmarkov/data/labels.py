"""Parsing, comparison and natural ordering of the labels of states and levels."""

import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator

from jaxmarkov.errors import InputError
from jaxmarkov.validation import Pair, format_label, normalize_text, parse_list, parse_transition

_NUMBER = re.compile(r"-?\d+(?:\.\d+)?")
_RATING = re.compile(r"(AAA|AA|A|BBB|BB|B|CCC(?:/C|-C)?|CC|C|Aaa|Aa|Baa|Ba|Caa(?:-C)?|Ca)([+\-−123]?)")
_GRADES = ("AAA", "AA", "A", "BBB", "BB", "B", "CCC", "CC", "C")
_NOTCHES = {"+": 0, "1": 0, "": 1, "2": 1, "-": 2, "−": 2, "3": 2}

DEFAULTED = ("D", "DEF", "Default", "default", "DEFAULT")
WITHDRAWN = ("NR", "WR", "WD", "N.R.")


def normalize_name(name: object) -> str:
    """Return a column name in lowercase, without spaces and underscores."""
    return re.sub(r"[ _]", "", format_label(name).casefold())


def parse_labels(value: object, known_labels: Collection[str] = ()) -> tuple[str, ...]:
    """Return the labels of an option given as a list, as one value, or as text with commas.

    A comma inside one of `known_labels` is not a separator.

    >>> parse_labels("3, 4"), parse_labels(4), parse_labels([3.0, "dead"]), parse_labels(None)
    (('3', '4'), ('4',), ('3', 'dead'), ())
    >>> parse_labels("p, q, r", known_labels=["p", "q, r"])
    ('p', 'q, r')
    """
    if value is None:
        return ()
    if isinstance(value, str):
        value = split_text(value, known_labels)
    return tuple(map(format_label, value)) if isinstance(value, Iterable) else (format_label(value),)


def split_text(text: str, known_labels: Collection[str] = ()) -> list[str]:
    """Split `text` at its commas, joining the longest run of parts that equals one of `known_labels`."""
    parts = text.split(",")
    max_part_count = 1 + max((str(known).count(",") for known in known_labels), default=0)
    items = []
    start = 0
    while start < len(parts):
        stops = range(min(start + max_part_count, len(parts)), start + 1, -1)
        stop = next(
            (stop for stop in stops if format_label(",".join(parts[start:stop])) in known_labels), start + 1
        )
        items.append(",".join(parts[start:stop]))
        start = stop
    return [item for item in items if item.strip()]


def parse_transitions(value: object, option: str, known_labels: Collection[str]) -> tuple[Pair, ...]:
    """Return the distinct (origin, destination) pairs of an option. Commas in `known_labels` are text."""
    if isinstance(value, str) and known_labels:
        labels = [label for part in value.split("->") for label in split_text(part, known_labels)]
        if len(labels) == 2 * value.count("->"):
            value = list(zip(labels[::2], labels[1::2], strict=True))
    return tuple(dict.fromkeys(parse_transition(item, option) for item in parse_list(value)))


def parse_allowed_pairs(transitions: object, known_labels: Collection[str]) -> tuple[Pair, ...] | None:
    """Return the pairs of a model's `transitions`, which is None or not empty."""
    if transitions is None:
        return None
    if not (pairs := parse_transitions(transitions, "transitions", known_labels)):
        raise InputError("`transitions` is empty. List some, or omit it to use the observed ones.")
    return pairs


def find_spelling_conflict(labels: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield pairs that differ only in encoding, case, width or a full stop. Short codes such as a and A may.

    >>> list(find_spelling_conflict(["Mild", "a", "A", "mild."]))
    [('Mild', 'mild.')]
    """
    labels = list(labels)
    yield from find_encoding_conflicts(labels)
    first_spellings: dict[str, str] = {}
    for text in labels:
        first_spelling = first_spellings.setdefault(
            unicodedata.normalize("NFKC", text).casefold().rstrip("."), text
        )
        if first_spelling != text and len(text) > 2:
            yield first_spelling, text


def find_encoding_conflicts(labels: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield each label with its UTF-8 bytes decoded as Windows-1252, if both are in `labels`.

    >>> list(find_encoding_conflicts(["lÃ©ger", "léger", "sévère"]))
    [('léger', 'lÃ©ger')]
    """
    candidates = dict.fromkeys(text for text in labels if not text.isascii())
    for text in candidates:
        misdecoded = normalize_text(text.encode(errors="replace").decode("cp1252", errors="replace"))
        if misdecoded in candidates:
            yield text, misdecoded


def are_ratings(labels: Iterable[str]) -> bool:
    """Return whether the labels are credit ratings, and not just the letters A to D."""
    special_labels = {*DEFAULTED, *WITHDRAWN, "SD", "RD"}
    matches = [_RATING.fullmatch(text) for text in labels if text not in special_labels]
    return all(matches) and any(match and len(match[1]) > 1 for match in matches)


def sort_naturally(labels: Iterable[str]) -> tuple[str, ...]:
    """Sort distinct labels: numbers by value, also inside text, and credit ratings from the best down.

    >>> sort_naturally(["10", "2", "stage 10", "stage 9"])
    ('2', '10', 'stage 9', 'stage 10')
    >>> sort_naturally(["D", "A", "BBB-", "AAA", "BBB+"])
    ('AAA', 'A', 'BBB+', 'BBB-', 'D')
    """
    distinct = set(labels)
    return tuple(
        sorted(distinct, key=_get_rating_sort_key if are_ratings(distinct) else _get_numeric_sort_key)
    )


def _get_numeric_sort_key(text: str) -> tuple[int, float | list[float | str], str]:
    if _NUMBER.fullmatch(text):
        return 0, float(text), text
    parts = re.split(r"(\d+)", text.casefold())
    return 1, [float(part) if index % 2 else part for index, part in enumerate(parts)], text


def _get_rating_sort_key(text: str) -> tuple[int, int, str]:
    match = _RATING.fullmatch(text)
    if not match:
        return len(_GRADES) + (text in DEFAULTED) + 2 * (text in WITHDRAWN), 0, text
    letters = re.split("[/-]", match[1])[0]
    return _GRADES.index(letters[0] * len(letters)), _NOTCHES[match[2]], text
