"""The codes that mean a missing value: the built-in ones, and those of the `missing` option."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxmarkov.data.labels import normalize_name, parse_labels
from jaxmarkov.data.read_options import format_option
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.validation import format_label

FORMULA_ERRORS = frozenset(
    {"#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NUM!", "#NAME?", "#NULL!", "#SPILL!", "#CALC!", "#FIELD!"}
    | {"#BLOCKED!", "#CONNECT!", "#BUSY!", "#UNKNOWN!", "#PYTHON!", "#EXTERNAL!", "#TIMEOUT!", "#ERROR!"}
    | {"#GETTING_DATA", "#DATA!", "#N/A N/A", "#NA", "Err:502", "Err:504", "Err:508", "Err:511", "Err:522"}
    # Excel localises the errors in a CSV file: German, French, Spanish, Italian, Portuguese and Dutch.
    | {"#NV", "#WERT!", "#BEZUG!", "#ZAHL!", "#KALK!", "#ÜBERLAUF!", "#VALEUR!", "#NOM?", "#NOMBRE!"}
    | {"#NUL!", "#N/D", "#¡DIV/0!", "#¡VALOR!", "#¡REF!", "#¡NUM!", "#¿NOMBRE?", "#VALORE!", "#RIF!"}
    | {"#NOME?", "#VALOR!", "#NÚM!", "#N/B", "#WAARDE!", "#VERW!", "#GETAL!", "#NAAM?", "#DEEL/0!"}
)
# "None" is not here: it is a common grade of a symptom.
MISSING = FORMULA_ERRORS | {"", ".", "NA", "N/A", "n/a", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N"}
# Value labels that mark a code of a measurement as missing.
UNKNOWN_LABEL = re.compile(
    r"(?i)[\W\d]*(unknown|missing( data| value)?|refus(ed|al)|declined|no (answer|response|data)|n/?a|dk"
    r"|(don.?t|do not|does not) know|inapplicable"
    r"|not (known|applicable|available|recorded|stated|measured|reported|asked|answered|done))\W*"
)
_ROLES = ("state", "time")  # the names of a wide table's stacked columns, if no stem is given


@dataclasses.dataclass(frozen=True)
class MissingCodes:
    """The parsed `missing` option."""

    shared: frozenset[str]  # codes for every column
    by_column: Mapping[str, frozenset[str]]  # keyed by column name, stem or role


def parse_missing_codes(value: object, column_names: Sequence[str]) -> MissingCodes:
    """Parse a code, a mapping from columns to codes, text such as "-99,smoker=9", or a list of these.

    >>> codes = parse_missing_codes("-99, Smoker=9", ["age", "smoker"])
    >>> codes.shared, codes.by_column
    (frozenset({'-99'}), {'smoker': frozenset({'9'})})
    """
    shared: set[str] = set()
    by_column: dict[str, frozenset[str]] = {}
    for key, codes in _iterate_entries(value):
        if key is None:
            shared.update(codes)
            continue
        for name in _match_columns(key, column_names):
            by_column[name] = by_column.get(name, frozenset()).union(codes)
    return MissingCodes(shared=frozenset(shared), by_column=by_column)


def _iterate_entries(value: object) -> Iterator[tuple[str | None, tuple[str, ...]]]:
    """Yield (column, codes), with None as the column of shared codes."""
    if isinstance(value, Mapping):
        yield from ((format_label(key), parse_labels(codes)) for key, codes in value.items())
    elif isinstance(value, str):
        yield from _iterate_text_entries(value)
    elif isinstance(value, Iterable):
        for item in value:
            yield from (
                _iterate_entries(item) if isinstance(item, Mapping) else [(None, (format_label(item),))]
            )
    else:
        yield None, parse_labels(value)


def _iterate_text_entries(text: str) -> Iterator[tuple[str | None, tuple[str, ...]]]:
    previous_key = None
    for item in parse_labels(text):
        if entry := re.fullmatch(r"(.*[^<>!=])=([^=]+)", item):
            previous_key = format_label(entry[1])
            yield previous_key, (format_label(entry[2]),)
        elif previous_key is not None and re.fullmatch(r"-?[\d.]*\d", item):
            raise InputError(
                f"In missing={text!r}, the code {item} could apply to column {previous_key!r} or to all "
                f"columns. Write {previous_key}={item}, or list the codes for all columns first."
            )
        else:
            yield None, (item,)


def _match_columns(key: str, column_names: Sequence[str]) -> list[str]:
    """Return the columns that `key` names. A stem names itself and its numbered columns."""
    if key in column_names:
        return [key]
    if names := [name for name in column_names if normalize_name(name) == normalize_name(key)]:
        return names
    names = [
        name for name in column_names if normalize_name(re.sub(r"[.\d]+", "", name)) == normalize_name(key)
    ]
    if not names and key not in _ROLES:
        error = build_unknown_name_error("column in missing", key, filter(None, column_names))
        raise InputError(f"{error} Give codes by column as in {format_option('missing', 'COLUMN=CODE')}.")
    return [key, *names]
