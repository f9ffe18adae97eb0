"""Text files to grids of cells. Libraries do the decoding, the choice of separator and the parsing."""

import collections
import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import charset_normalizer
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxmarkov.data.limits import MAX_COLUMNS, check_limit
from jaxmarkov.data.read_options import ReadOptions, format_option
from jaxmarkov.data.readers.cells import convert_to_text, is_number
from jaxmarkov.errors import InputError

_SAMPLE_LINES = 200
_BLOCK_BYTES = 1 << 22  # bytes that are parsed at a time
_SEPARATORS = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


class Grid(NamedTuple):
    """Every row of a sheet or text file as text, the header and what lies around it included."""

    columns: list[pa.ChunkedArray]
    overlong: tuple[int, ...] = ()  # indices of the rows that had more cells than there are columns
    short: tuple[int, ...] = ()  # indices of those that had one cell too few
    notices: tuple[str, ...] = ()
    has_semicolons: bool = False  # the separator is a semicolon, so 1.250 may mean 1250


def build_grid(rows: Sequence[Sequence[str]], column_count: int | None = None) -> Grid:
    """Return rows of any lengths as a grid."""
    column_count = max(map(len, rows), default=0) if column_count is None else column_count
    check_limit(column_count, MAX_COLUMNS, "columns", "Give one row for each visit.")
    cells = ([row[index] if index < len(row) else "" for row in rows] for index in range(column_count))
    short = tuple(index for index, row in enumerate(rows) if len(row) == column_count - 1)
    return Grid([convert_to_text(column) for column in cells], short=short)


def read_delimited(raw: bytes, read_options: ReadOptions) -> Grid:
    """Read the bytes of a CSV or TSV file."""
    data = _convert_to_utf8(raw, read_options.encoding)
    lines = list(itertools.islice(_iterate_lines(data), _SAMPLE_LINES))
    separator = _detect_separator(lines, read_options.separator)
    try:
        return _split_cells(data, lines, separator)._replace(has_semicolons=separator == ";")
    except (csv.Error, pa.ArrowInvalid) as error:
        raise InputError(
            f"The file is not a table. Look for a quote that is never closed. ({str(error)[:80]!r})"
        ) from None


def _split_cells(data: bytes, sample_lines: list[str], separator: str) -> Grid:
    if separator == " ":
        return build_grid(_split_lines((line.strip() for line in _iterate_lines(data)), separator))
    if any(f'{separator} "' in line for line in sample_lines):  # Arrow takes such quotes for text
        return build_grid(_split_lines(_iterate_lines(data), separator))
    return _parse_with_arrow(data, separator, _infer_column_count(_split_lines(sample_lines, separator)))


def _convert_to_utf8(raw: bytes, encoding: str | None) -> bytes:
    data = raw if raw.isascii() and not encoding else _decode(raw, encoding)
    if data is None or 5 * data[:1000].count(0) > len(data[:1000]):
        raise InputError(
            "The file is not text in UTF-8, UTF-16 or Windows-1252. Save it as CSV or xlsx, "
            f"or name its encoding, for example with {format_option('encoding', 'utf-16-le')}."
        )
    return data


def _decode(raw: bytes, encoding: str | None) -> bytes | None:
    if encoding:
        try:
            return raw.decode(encoding).removeprefix("\ufeff").encode()
        except (LookupError, UnicodeError) as error:
            raise InputError(f"The file cannot be read with the encoding {encoding!r}: {error}.") from None
    # Judged on one character only, the first of these encodings that can decode all the bytes wins.
    match = charset_normalizer.from_bytes(
        raw, steps=1, chunk_size=1, threshold=np.inf, cp_isolation=["utf_8", "utf_16", "cp1252"]
    ).best()
    return None if match is None else str(match).encode()


def _iterate_lines(data: bytes) -> Iterable[str]:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8")


def _detect_separator(lines: list[str], separator: str | None) -> str:
    if separator is not None:
        separator = _SEPARATORS.get(separator, separator)
        if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
            raise InputError(f"The separator must be one character, 'tab' or 'space', not {separator!r}.")
        return separator
    if lines and (declared := re.match(r'"?sep=([,;\t|])', lines[0])):
        return declared[1]
    nonempty_lines = [line for line in lines if line.strip()]
    candidates = [
        character
        for character in ",;\t|"
        if 3 * sum(character in line for line in nonempty_lines) > len(nonempty_lines)
    ]
    if len(candidates) > 1:
        import clevercsv  # slow to import, and most files have one candidate

        # clevercsv raises an error on NUL bytes.
        sample = "".join(line[:2000] for line in nonempty_lines[:40]).replace("\0", "")
        dialect = clevercsv.Detector().detect(sample, candidates)
        if dialect is None or dialect.delimiter not in candidates:
            raise InputError(
                f"The file's separator is unclear. Give it with {format_option('separator', candidates[1])}."
            )
        return dialect.delimiter
    if candidates:
        return candidates[0]
    return " " if sum(" " in line.strip() for line in nonempty_lines) > 0.9 * len(nonempty_lines) else ","


def _split_lines(lines: Iterable[str], separator: str) -> list[list[str]]:
    return list(csv.reader(lines, delimiter=separator, skipinitialspace=True))


def _infer_column_count(sample: list[list[str]]) -> int:
    """Return the modal number of cells, or more where only the header has more."""
    cell_counts = [len(row) for row in sample if any(cell.strip() for cell in row)] or [1]
    counts = collections.Counter(cell_counts)
    modal_count = max(counts, key=lambda column_count: (counts[column_count], column_count))
    first = next((row for row in sample if len(row) == modal_count), [])
    return (
        next(column_count for column_count in cell_counts if column_count >= modal_count)
        if any(map(is_number, first))
        else modal_count
    )


def _read_rows(data: bytes, separator: str, column_count: int) -> tuple[pa.Table, dict[int, str]]:
    """Return the rows that have `column_count` cells, and the text of the others by their index."""
    names = [str(index) for index in range(column_count)]
    ragged: dict[int, str] = {}

    def record_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        ragged[row.number - 1] = row.text
        return "skip"

    def read_csv(use_threads: bool) -> pa.Table:
        return pyarrow.csv.read_csv(
            pa.BufferReader(data if b"\n" in data else data + b"\n"),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=use_threads, block_size=_BLOCK_BYTES),
            pyarrow.csv.ParseOptions(
                delimiter=separator,
                newlines_in_values=b'"' in data,
                ignore_empty_lines=False,
                invalid_row_handler=None if use_threads else record_ragged_row,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        )

    if len(data) > 2 * _BLOCK_BYTES:
        # The threaded reader does not number invalid rows, so it applies only to files without any.
        with contextlib.suppress(pa.ArrowInvalid):
            return read_csv(use_threads=True), ragged
    return read_csv(use_threads=False), ragged


def _parse_with_arrow(data: bytes, separator: str, column_count: int) -> Grid:
    check_limit(column_count, MAX_COLUMNS, "columns", "Give one row for each visit.")
    table, ragged = _read_rows(data, separator, column_count)
    columns = table.columns
    rows = {index: _split_lines([line], separator)[0] for index, line in ragged.items()}
    if rows:
        regular = np.delete(np.arange(len(table) + len(rows)), list(rows))
        order = np.argsort(np.append(regular, list(rows)), kind="stable")
        padded = build_grid(list(rows.values()), column_count).columns
        columns = [
            pa.chunked_array([*a.chunks, *b.chunks]).take(order) for a, b in zip(columns, padded, strict=True)
        ]
    if b'"' in data:
        _reject_unclosed_quotes(columns, separator)
    overlong = tuple(index for index, row in rows.items() if "".join(row[column_count:]).strip())
    return Grid(
        columns, overlong, tuple(index for index, row in rows.items() if len(row) == column_count - 1)
    )


def _reject_unclosed_quotes(columns: list[pa.ChunkedArray], separator: str) -> None:
    """Reject an unclosed quote, which would silently merge the following rows into one cell."""
    for column in columns:
        if not any(
            b"\n" in cells or b"\r" in cells
            for cells in (bytes(c.buffers()[2] or b"") for c in column.chunks)
        ):
            continue
        has_line_break = pc.or_(pc.match_substring(column, "\n"), pc.match_substring(column, "\r"))
        for index in pc.indices_nonzero(has_line_break).to_pylist():
            continuation_lines = column[index].as_py().splitlines()[1:]
            if continuation_lines and all(
                line.count(separator) >= len(columns) - 1 for line in continuation_lines if line
            ):
                raise InputError(f"Row {index + 1} opens a quote that it does not close. Remove the quote.")
