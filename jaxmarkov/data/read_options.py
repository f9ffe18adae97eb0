"""The options of the table readers, and their formatting in messages."""

import dataclasses
import json
import shlex
from collections.abc import Mapping
from typing import Any, SupportsInt

from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.validation import Label, Labels

_CHOICES = {
    "decimal": (".", ","),
    "dates": ("dmy", "mdy", "ymd"),
    "layout": ("long", "wide", "sequence"),
    "duplicates": ("first", "last", "keep"),
    "after_absorbing": ("cut", "keep"),
}


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """Keywords that every function which takes a table accepts. docs/input.md explains each."""

    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    header: int | None = None  # the row that holds the names, from 1; 0 for none
    sheet: str | int | None = None
    missing: object = None  # further codes for a missing value
    categorical: Labels = None  # columns that hold levels, even if numeric
    recode: object = None  # {label in the table: state}
    dates: str | None = None
    origin: object = None  # time zero for dates: "subject", "calendar", a date or a column
    layout: str | None = None
    visits: Labels = None  # the state columns of a wide table
    stop: str | None = None  # makes each row a sojourn, from its time to this column's
    to_state: str | None = None
    event: str | None = None
    events: object = None  # {state: [time column, status column, status codes...]}
    initial_state: Label | None = None  # the first state, where the table does not give it
    duplicates: str | None = None
    after_absorbing: str | None = None
    withdrawn: Labels = None
    end: object = None  # a time, a date, a column or "last"
    snapshots: object = None  # a spacing, or a list of times or dates

    @classmethod
    def from_keywords(cls, options: Mapping[str, Any]) -> ReadOptions:
        """Check the names and the choices of keywords."""
        for name, value in options.items():
            if name not in cls.__dataclass_fields__:
                raise build_unknown_name_error("option", name, cls.__dataclass_fields__)
            if value is not None and name in _CHOICES and value not in _CHOICES[name]:
                raise build_unknown_name_error(f"value of {name}", value, _CHOICES[name])
        return cls(**options)


def format_flag(name: str) -> str:
    """Return the command line's spelling of a keyword."""
    return "--" + name.replace("_", "-")


def format_option(name: str, value: object) -> str:
    """Format an option for both Python and the command line.

    >>> print(format_option("after_absorbing", "cut"))
    after_absorbing="cut" (--after-absorbing cut)
    """
    keyword = json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value
    return f"{name}={keyword} ({format_flag(name)} {shlex.quote(str(value))})"


def format_count(count: SupportsInt, noun: str) -> str:
    """Return '1 row' or '1,200 rows'."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class RecoverableInputError(InputError):
    """A data error that an option resolves. `remedy` holds its most likely value, for `describe`."""

    def __init__(self, message: str, **remedy: str) -> None:
        super().__init__(message)
        self.remedy = remedy
