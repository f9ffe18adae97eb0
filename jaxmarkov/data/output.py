"""Strict JSON, CSV that is safe to open in a spreadsheet, and atomic writes of files."""

import contextlib
import dataclasses
import fnmatch
import itertools
import json
import math
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from jaxmarkov.data.readers.cells import is_number
from jaxmarkov.errors import InputError
from jaxmarkov.validation import PathLike


def to_json_value(value: object) -> Any:
    """Return a value in JSON's own types, with None for NaN and infinities.

    A Series becomes {label: value}, and a DataFrame {row: {column: value}}.

    >>> to_json_value({"p": np.array([0.5, np.nan])})
    {'p': [0.5, None]}
    """
    if isinstance(value, pd.DataFrame):
        rows = value.itertuples(index=False, name=None)
        value = {
            name: dict(zip(value.columns, row, strict=True))
            for name, row in zip(value.index, rows, strict=True)
        }
    elif hasattr(value, "to_dict"):
        value = value.to_dict()
    elif hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {_format_key(key): to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if value is None or value is pd.NA or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value if isinstance(value, str | int | float) else str(value)


def _format_key(key: object) -> str:
    return ", ".join(map(str, key)) if isinstance(key, tuple) else str(key)


def to_json(value: object) -> str:
    """Return one JSON document that any parser accepts."""
    return json.dumps(to_json_value(value), indent=2, allow_nan=False)


def _escape_formula[T](cell: T) -> T | str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) and not is_number(cell):
        return "'" + cell
    return cell


def format_csv(frame: pd.DataFrame, index: bool = False) -> str:
    """Return a table as CSV at full precision, in which labels stay text."""
    escaped = frame.rename(columns=_escape_formula)
    escaped = (
        escaped.rename(index=_escape_formula).rename_axis(list(map(_escape_formula, escaped.index.names)))
        if index
        else escaped
    )
    for column_index, dtype in enumerate(escaped.dtypes):
        if not pd.api.types.is_numeric_dtype(dtype):
            codes, cells = pd.factorize(escaped.iloc[:, column_index])
            escaped.isetitem(column_index, np.array([*map(_escape_formula, cells), None], object)[codes])
    return escaped.to_csv(index=index, lineterminator="\n")


def write_csv(
    frame: pd.DataFrame, path: PathLike, index: bool = False, inputs: Iterable[object] = ()
) -> None:
    """Write `format_csv(frame, index)` to a file."""
    text = format_csv(frame, index)
    # Without a byte-order mark Excel takes UTF-8 for Windows-1252.
    write_file(path, text.encode("ascii" if text.isascii() else "utf-8-sig"), inputs)


def write_file(path: PathLike, content: str | bytes, inputs: Iterable[object] = ()) -> None:
    """Write a file atomically, unless it is one of `inputs`."""
    with write_atomically(path, inputs) as temporary:
        temporary.write_bytes(content.encode() if isinstance(content, str) else content)


def check_output(path: PathLike, inputs: Iterable[object] = ()) -> None:
    """Reject a path that cannot be written, or that is one of `inputs` under any name."""
    target = Path(os.path.expanduser(path))
    name = os.fspath(path)
    if os.path.isdir(target):
        raise InputError(f"{name!r} is a directory. Give the name of a file.")
    if not os.path.isdir(target.parent):
        raise InputError(f"Cannot write {name!r}: its directory does not exist. Create it first.")
    if not os.access(target if os.path.exists(target) else target.parent, os.W_OK):
        raise InputError(f"Cannot write {name!r}: permission denied. Choose another path.")
    if os.path.isfile(target) and any(_is_same_file(target, source) for source in inputs):
        raise InputError(f"{name!r} is the input file, and would be overwritten. Choose another name.")


@dataclasses.dataclass(frozen=True)
class OutputDirectory:
    """A directory that a command creates if necessary, and the glob patterns of the entries it may write."""

    path: PathLike | None
    entries: tuple[str, ...]


def check_outputs(
    outputs: Mapping[str, PathLike | OutputDirectory | None], inputs: Iterable[object] = ()
) -> None:
    """Raise `InputError` if an output is not writable, or is the same file as an input or another output.

    Call it once per command, before any work. Symbolic and hard links count as the file they point to.

    Args:
        outputs: Each output by the name of its option, such as "--out". None stands for no output.
        inputs: Every path that the command reads, with "-" for stdin. Other values are ignored.
    """
    inputs = list(inputs)
    directories = {
        option: (_resolve_path(output.path), output.entries)
        for option, output in outputs.items()
        if isinstance(output, OutputDirectory) and output.path is not None
    }
    files = [(option, path) for option, path in outputs.items() if isinstance(path, str | os.PathLike)]
    created = [path for directory, _ in directories.values() for path in (directory, *directory.parents)]
    for option, path in files:
        target = _resolve_path(path)
        for other, (directory, patterns) in directories.items():
            entry = target.relative_to(directory).parts[:1] if target.is_relative_to(directory) else ()
            if directory.is_relative_to(target) or any(fnmatch.filter(entry, name) for name in patterns):
                raise InputError(f"{other} also writes {os.fspath(path)!r}. Give {option} another path.")
        if os.path.exists(target.parent) or target.parent not in created:
            check_output(path, inputs)
    for option, (directory, patterns) in directories.items():
        existing = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
        if not os.path.isdir(existing) or not os.access(existing, os.W_OK | os.X_OK):
            raise InputError(
                f"Cannot write to {str(directory)!r}: {str(existing)!r} is not a writable directory. "
                f"Give {option} another path."
            )
        for path in {path for pattern in patterns for path in directory.glob(pattern)}:
            if not path.is_dir() or path.name in patterns:
                check_output(path, inputs)
                files.append((option, path))
    for (option, path), (other, other_path) in itertools.combinations(files, 2):
        target = _resolve_path(path)
        is_stream = os.path.exists(os.path.expanduser(path)) and not os.path.isfile(target)
        if not is_stream and (target == _resolve_path(other_path) or _is_same_file(target, other_path)):
            raise InputError(
                f"{option} ({os.fspath(path)!r}) and {other} ({os.fspath(other_path)!r}) name the same file. "
                "Give each output its own path."
            )


def _resolve_path(path: PathLike) -> Path:
    return Path(os.path.realpath(os.path.expanduser(path)))


def _is_same_file(target: Path, source: object) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    try:
        return os.path.samestat(
            target.stat(), os.stat(sys.stdin.fileno() if source == "-" else os.path.expanduser(source))
        )
    except OSError, ValueError:
        return False


@contextlib.contextmanager
def write_atomically(path: PathLike, inputs: Iterable[object] = ()) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block finishes."""
    check_output(path, inputs)
    target = Path(os.path.expanduser(path))
    is_stream = target.exists() and not target.is_file()  # a pipe or a device must not be replaced
    target = target if is_stream else target.resolve()
    temporary = target.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        yield target if is_stream else temporary
        if not is_stream:
            with temporary.open("r+b") as stream:
                os.fsync(stream.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            os.replace(temporary, target)
    except OSError as error:
        raise InputError(f"Cannot write {os.fspath(path)!r}: {error.strerror or error}.") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
