"""Parsers of the values that users pass as options. Each raises `InputError` with the option's name.

`name` is the option as a message shows it. A bare identifier gets backticks: `seed`.
"""

import math
import numbers
import os
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from jaxmarkov.errors import InputError, build_unknown_name_error, format_list

if TYPE_CHECKING:
    import numpy as np

type PathLike = str | os.PathLike[str]
type Label = str | int | float
type Labels = Label | Iterable[Label] | None  # one label, several, or text with commas between them
type Numbers = float | str | Iterable[float | str]  # one number, several, or text with commas between them
type StateValues = Mapping[Any, float] | Iterable[float]  # by label, or in the order of the states
type InitialDistribution = Label | StateValues | None  # None selects the default
# A path, an open file, a pandas, Polars or Arrow table, a mapping of columns, or rows: no common base class.
type TableSource = object

Pair = tuple[str, str]

MAX_INT32 = 2**31 - 1
MAX_TOML_BYTES = 10_000_000
_SUM_TOLERANCE = 1e-3  # probabilities are often typed to three decimals

_COLOUR_OR_INVISIBLE = re.compile("\x1b\\[[0-9;]*m|[\u200b\ufeff\u202a-\u202e\u2066-\u2069]")
_WHITESPACE_OR_CONTROL = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
_INTEGER_WITH_DECIMALS = re.compile(r"(-?\d+)(?:\.0+|,00?)")
# A bare 12E3 may be a code, so an exponent needs a sign or a decimal point.
_EXPONENT = re.compile(r"-?\d+(?:\.\d+[eE][+-]?|[eE][+-])\d\d?")


def normalize_text(text: str) -> str:
    r"""Return `text` in Unicode form NFC, without control codes and with its whitespace collapsed.

    >>> normalize_text(" very\till\x00 ")
    'very ill'
    """
    visible = _COLOUR_OR_INVISIBLE.sub("", text)
    return unicodedata.normalize("NFC", _WHITESPACE_OR_CONTROL.sub(" ", visible).strip())


def format_label(value: object) -> str:
    """Return the canonical spelling of a state or level.

    >>> [format_label(value) for value in (1, 1.0, " 1.0", "007", "BBB-", "1-5")]
    ['1', '1', '1', '007', 'BBB-', '1-5']
    """
    # NumPy's float32 is no `float`. The slower test of the abstract class is skipped for `str` and `int`.
    if isinstance(value, float) or (
        not isinstance(value, (str, int))
        and isinstance(value, numbers.Real)
        and not isinstance(value, numbers.Rational)
    ):
        number = float(value)
        if number.is_integer():
            return str(int(number))
    text = str(value)
    if text.isascii() and text.isalnum():
        return text
    text = normalize_text(value.decode(errors="replace") if isinstance(value, bytes) else text)
    if text.isdecimal():
        return "".join(str(int(digit)) for digit in text)
    if match := _INTEGER_WITH_DECIMALS.fullmatch(text):
        return match[1]
    if _EXPONENT.fullmatch(text):
        return format(Decimal(text).normalize(), "f")
    # Remove the apostrophe that escapes a formula in a spreadsheet.
    return text[1:] if text.startswith(("'=", "'+", "'-", "'@")) else text


def format_transition(pair: Pair) -> str:
    """Return the name of a transition."""
    return f"{pair[0]}->{pair[1]}"


def normalize_parameter_name(name: object) -> str:
    """Return a parameter's name without the spaces that may be typed around its arrow."""
    return "->".join(part.strip() for part in str(name).split("->", 1))


def _quote(name: str) -> str:
    return f"`{name}`" if name.isidentifier() else name


def parse_list(value: object) -> list[Any]:
    """Return the items of a collection, of comma-separated text, or of a scalar."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) else [value]


def parse_float(value: object, name: str) -> float:
    """Return `value` as a finite number."""
    try:
        number = float(cast(float, value))
    except TypeError, ValueError, OverflowError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"{_quote(name)} must be a finite number, not {value!r}.")
    return number


def parse_integer(value: object, name: str, minimum: int = 0, maximum: int | None = None) -> int:
    """Return `value` as an integer from `minimum` to `maximum`, both included.

    >>> parse_integer("1e3", "replicates", 1, MAX_INT32)
    1000
    """
    number = parse_float(value, name)
    if not number.is_integer() or number < minimum:
        raise InputError(f"{_quote(name)} must be a whole number of at least {minimum}, not {value!r}.")
    try:
        integer = int(cast(int, value))  # exact above 2**53
    except ValueError:
        integer = int(number)
    if maximum is not None and integer > maximum:
        raise InputError(f"{_quote(name)} is {integer:,}, and the limit is {maximum:,}.")
    return integer


def parse_positive(value: object, name: str, *, allow_zero: bool = False) -> float:
    """Return `value` as a finite number above 0, or at least 0 with `allow_zero`."""
    number = parse_float(value, name)
    if number < 0 or (number == 0 and not allow_zero):
        raise InputError(f"{_quote(name)} must be {'at least' if allow_zero else 'above'} 0, not {value!r}.")
    return number


def parse_proportion(value: object, name: str, *, allow_zero: bool = True, allow_one: bool = False) -> float:
    """Return `value` as a number between 0 and 1. The flags say which bounds are included."""
    number = parse_float(value, name)
    if not 0 <= number <= 1 or (number == 0 and not allow_zero) or (number == 1 and not allow_one):
        lower = "at least" if allow_zero else "above"
        upper = "at most" if allow_one else "below"
        raise InputError(f"{_quote(name)} must be {lower} 0 and {upper} 1 (0.1 for 10%), not {value!r}.")
    return number


def parse_bool(value: object, name: str) -> bool:
    """Return `value` as a boolean. Text is rejected, since "no" is truthy."""
    if isinstance(value, Iterable):
        raise InputError(f"{_quote(name)} must be true or false, not {value!r}.")
    return bool(value)


def validate_choice(value: object, name: str, choices: Iterable[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise build_unknown_name_error(name, value, choices)
    return value


def parse_transition(value: object, name: str) -> Pair:
    """Return the origin and destination labels of "from->to" or of a pair. They must differ.

    >>> parse_transition("1 -> 2", "transitions"), parse_transition((1.0, "dead"), "transitions")
    (('1', '2'), ('1', 'dead'))
    """
    labels = [
        format_label(end) for end in (value.split("->") if isinstance(value, str) else parse_list(value))
    ]
    if len(labels) != 2 or not all(labels):
        raise InputError(
            f'Cannot read {value!r} in {_quote(name)}. Write each as "from->to", such as "1->2". '
            "On a command line put it in quotes, or the shell takes > for a redirection."
        )
    origin, destination = labels
    if origin == destination:
        raise InputError(
            f"{_quote(name)} lists {origin}->{origin}. Staying in a state is implied: leave it out."
        )
    return origin, destination


def get_state_index(state: object, states: Sequence[str]) -> int:
    """Return the index in `states` of a state's label."""
    label = format_label(state)
    if label not in states:
        raise build_unknown_name_error("state", label, states)
    return states.index(label)


def parse_state_values(
    values: object, states: Sequence[str], name: str, *, batched: bool = False
) -> np.ndarray:
    """Return finite numbers [state] from a sequence in the order of `states`, or by label with default 0.

    With `batched` the result may have leading axes: [..., state].

    >>> parse_state_values({"b": 2}, ("a", "b"), "rewards")
    array([0., 2.])
    """
    import numpy as np

    try:
        if hasattr(values, "items"):
            by_index = {get_state_index(state, states): np.asarray(x, float) for state, x in values.items()}
            columns = (by_index.get(index, 0.0) for index in range(len(states)))
            array = np.stack(np.broadcast_arrays(*columns), axis=-1)
        else:
            array = np.asarray(values if hasattr(values, "__array__") else parse_list(values), float)
    except InputError:
        raise
    except TypeError, ValueError:
        array = np.zeros(0)
    if (array.shape[-1:] if batched else array.shape) != (len(states),) or not np.isfinite(array).all():
        raise InputError(
            f"{_quote(name)} needs a finite number for each of the {len(states)} states, in order or by "
            f"label: {format_list(states)}."
        )
    return array


def parse_initial_distribution(
    value: object,
    states: Sequence[str],
    name: str = "initial",
    *,
    require_unit_sum: bool = False,
    normalize: bool = True,
) -> np.ndarray:
    """Return probabilities [state] from None or "uniform", one state, or non-negative values by state.

    `require_unit_sum` rejects values that are not probabilities. `normalize=False` returns them unscaled.

    >>> parse_initial_distribution([30, 10], ("a", "b")), parse_initial_distribution("b", ("a", "b"))
    (array([0.75, 0.25]), array([0., 1.]))
    """
    import numpy as np

    if value is None or (isinstance(value, str) and value == "uniform" and value not in states):
        return np.full(len(states), 1 / len(states))
    if isinstance(value, str) or not isinstance(value, Iterable) or getattr(value, "ndim", 1) == 0:
        value = {format_label(value): 1.0}
    weights = parse_state_values(value, states, name)
    if require_unit_sum and (weights.min() < 0 or abs(weights.sum() - 1) >= _SUM_TOLERANCE):
        raise InputError(f"{_quote(name)} must hold probabilities that sum to 1, not {weights.tolist()}.")
    if weights.min() < 0 or not weights.any():
        raise InputError(
            f"{_quote(name)} must be a state, or values by state that are at least 0 and not all 0."
        )
    return weights / weights.sum() if normalize else weights


def read_toml(path: PathLike) -> dict[str, Any]:
    """Return the content of a TOML file of at most `MAX_TOML_BYTES` bytes."""
    name = repr(str(path))
    try:
        with Path(path).expanduser().open("rb") as stream:
            content = stream.read(MAX_TOML_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    if len(content) > MAX_TOML_BYTES:
        raise InputError(f"{name} is over {MAX_TOML_BYTES:,} bytes. Keep large matrices in CSV files.")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text, as TOML must be. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f'{name} is not valid TOML: {error}. Quote keys such as "1->2".') from None
