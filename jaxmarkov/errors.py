"""The exception that bad input raises, and the helpers that format its messages."""

import difflib
import re
from collections.abc import Iterable

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class InputError(ValueError):
    """The data or the options cannot be used. The message names the cause and the remedy."""


def escape_control_characters(text: object) -> str:
    r"""Return `text` with its control codes escaped, so that a terminal does not interpret them.

    >>> print(escape_control_characters("\x1b[31mill"))
    \x1b[31mill
    """
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), str(text))


def format_list(items: Iterable[object], max_items: int = 8) -> str:
    """Join items for a message, counting those past the first `max_items`.

    >>> format_list(range(5), max_items=3)
    '0, 1, 2 and 2 more'
    """
    texts = [str(item) for item in items]
    suffix = f" and {len(texts) - max_items:,} more" if len(texts) > max_items else ""
    return ", ".join(texts[:max_items]) + suffix


def find_nearest_name(name: object, known: Iterable[object]) -> str | None:
    """Return the item of `known` that `name` is probably a misspelling of, or None."""
    by_casefold = {str(item).casefold(): str(item) for item in known}
    matches = difflib.get_close_matches(str(name).casefold(), by_casefold, n=1)
    return by_casefold[matches[0]] if matches else None


def build_unknown_name_error(kind: str, name: object, known: Iterable[object]) -> InputError:
    """Return the error for a name that is not among the known ones, with the nearest as a hint.

    >>> print(build_unknown_name_error("column", "stat", ["id", "state"]))
    Unknown column 'stat'. Did you mean 'state'? Choose from: id, state.
    """
    names = [str(item) for item in known]
    nearest = find_nearest_name(name, names)
    hint = "" if nearest is None else f" Did you mean {nearest!r}?"
    choices = f"Choose from: {format_list(names, 30)}." if names else "There are none to choose from."
    return InputError(f"Unknown {kind} {str(name)!r}.{hint} {choices}")
