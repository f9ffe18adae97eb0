"""Notices: what a result dropped, assumed or could not determine."""

from collections.abc import Iterable
from typing import Self


class Notice(str):
    """A notice whose identifiers (subject labels, row numbers) are in a field of their own.

    As a string it is the full text, for the person who holds the data. Reports and saved fits
    contain only `message`. A notice without identifiers may be a plain `str`.

    >>> notice = Notice("Left out 1 row with a missing state.", identifiers="subject Ann (row 4)")
    >>> print(notice)
    Left out 1 row with a missing state: subject Ann (row 4).
    >>> omit_identifiers([notice, "Times are dates."])
    ('Left out 1 row with a missing state.', 'Times are dates.')
    """

    message: str
    identifiers: str

    def __new__(cls, message: str, identifiers: str = "") -> Self:
        text = f"{message.removesuffix('.')}: {identifiers}." if identifiers else message
        notice = super().__new__(cls, text)
        notice.message = message
        notice.identifiers = identifiers
        return notice

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.message, self.identifiers)


def omit_identifiers(notices: Iterable[str]) -> tuple[str, ...]:
    """Return the text of `notices` for a file that may be shared."""
    return tuple(notice.message if isinstance(notice, Notice) else notice for notice in notices)
