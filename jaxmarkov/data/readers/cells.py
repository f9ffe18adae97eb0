"""Columns of cells, and their conversion to labels or numbers."""

import dataclasses
import graphlib
import operator
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import DTypeLike

from jaxmarkov.data.labels import find_encoding_conflicts, sort_naturally
from jaxmarkov.data.read_options import format_option
from jaxmarkov.data.readers.missing import FORMULA_ERRORS as FORMULA_ERRORS
from jaxmarkov.data.readers.missing import MISSING as MISSING
from jaxmarkov.data.readers.missing import UNKNOWN_LABEL
from jaxmarkov.errors import InputError
from jaxmarkov.runtime.parallel import map_parallel
from jaxmarkov.validation import format_label, normalize_text

_MIN_PARALLEL_ROWS = 200_000
_NUMERIC = re.compile(r"[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?%?")
_GROUPED = {
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?"),
}


@dataclasses.dataclass(frozen=True)
class Column:
    """Cells as their source holds them: a NumPy array of numbers or dates, or Arrow text in chunks."""

    name: str
    cells: Any  # np.ndarray, or pa.ChunkedArray if `is_text`
    rows: np.ndarray  # each cell's row in the source
    categorical: bool = False
    decimal: str | None = None  # the decimal mark, where the user or the source specifies it
    has_semicolons: bool = False  # as in `Grid`
    levels: tuple[str, ...] | None = None  # the labels in the order that the source declares
    # Stata's or SPSS's label for each code, in code order. `cells` holds the codes: see `apply_value_labels`.
    value_labels: Mapping[str, str] = dataclasses.field(default_factory=dict)

    @property
    def is_text(self) -> bool:
        return not isinstance(self.cells, np.ndarray)

    def take(self, index: np.ndarray) -> Column:
        return dataclasses.replace(self, cells=self.cells.take(index), rows=self.rows[index])

    def text(self) -> pa.ChunkedArray:
        """Return the cells as text, with nulls where they are missing."""
        if self.is_text:
            return self.cells
        return pa.chunked_array([pa.array(self.cells, from_pandas=True).cast(pa.string())])

    def build_cell_error(self, is_invalid: np.ndarray, message: str) -> InputError:
        """Return an error about the first cell of the mask `is_invalid`."""
        index = int(np.argmax(is_invalid))
        count_clause = f" (and {is_invalid.sum() - 1:,} more)" if is_invalid.sum() > 1 else ""
        value = str(self.cells[index])[:60]
        return InputError(f"Column {self.name!r}, row {self.rows[index]}{count_clause}: {value!r} {message}")


def run_parallel(row_count: int, *jobs: Callable[[], Any]) -> list[Any]:
    """Return the results of jobs on columns. They run in parallel from `_MIN_PARALLEL_ROWS`."""
    if row_count < _MIN_PARALLEL_ROWS:
        return [job() for job in jobs]
    return list(map_parallel(operator.call, jobs))


def convert_to_text(texts: Sequence[str | None]) -> pa.ChunkedArray:
    """Return text in the form that a `Column` holds."""
    return pa.chunked_array([pa.array(texts, pa.string())])


def _concatenate_chunks(chunks: Iterable[pa.Array], length: int, dtype: DTypeLike) -> np.ndarray:
    """Copy each chunk into one preallocated array. Allocation costs more than the conversion."""
    result = np.empty(length, dtype)
    start = 0
    for chunk in chunks:
        result[start : start + len(chunk)] = chunk.to_numpy(zero_copy_only=False)
        start += len(chunk)
    return result


def stack_columns(columns: Sequence[Column], name: str) -> Column:
    """Join columns end to end."""
    value_labels = {code: text for column in columns for code, text in column.value_labels.items()}
    if value_labels and not all(_shares_codes(column, value_labels) for column in columns):
        return stack_columns(_apply_separate_labels(columns), name)
    if any(c.is_text for c in columns) or len({c.cells.dtype.kind in "Mm" for c in columns}) > 1:
        cells = pa.chunked_array([chunk for column in columns for chunk in column.text().chunks], pa.string())
    else:
        cells = np.concatenate([column.cells for column in columns])
    rows = np.concatenate([column.rows for column in columns])
    return dataclasses.replace(
        columns[0],
        name=name,
        cells=cells,
        rows=rows,
        levels=_merge_levels([column.levels for column in columns if column.levels is not None]),
        value_labels={code: value_labels[code] for code in sort_naturally(value_labels)},
    )


def _shares_codes(column: Column, value_labels: Mapping[str, str]) -> bool:
    """Return whether the cells of `column` are codes with the meanings in `value_labels`."""
    if column.value_labels or not column.is_text:
        return column.value_labels.items() <= value_labels.items()
    return set(encode_labels(find_distinct(column)[1])).isdisjoint(value_labels.values())


def _apply_separate_labels(columns: Sequence[Column]) -> list[Column]:
    """Apply each column's own value labels, for columns whose codes are not comparable."""
    labelled = [apply_value_labels(column) for column in columns]
    partial = [column.name for column in labelled if column.value_labels]
    if 0 < len(partial) < sum(bool(column.value_labels) for column in columns):
        raise InputError(
            f"Column {partial[0]!r} has a code without a value label, and its labels differ from the "
            f"other columns'. Label the code, or pass {format_option('missing', partial[0] + '=CODE')}."
        )
    return [dataclasses.replace(column, value_labels={}) for column in labelled]


def _merge_levels(orders: Sequence[tuple[str, ...]]) -> tuple[str, ...] | None:
    """Return an order that agrees with all of `orders`, or None if they conflict or there are none."""
    sorter: graphlib.TopologicalSorter[str] = graphlib.TopologicalSorter()
    for order in orders:
        for index, level in enumerate(order):
            sorter.add(level, *order[max(index - 1, 0) : index])
    try:
        return tuple(sorter.static_order()) or None
    except graphlib.CycleError:
        return None


def mask_codes(column: Column, missing: Collection[str]) -> Column:
    """Return `column` with nulls in the cells whose value or value label is in `missing`."""
    codes, values = find_distinct(column)
    is_date = not column.is_text and column.cells.dtype.kind == "M"
    texts = np.datetime_as_string(values, "D").tolist() if is_date else encode_labels(values)
    is_missing = [text in missing or column.value_labels.get(text, text) in missing for text in texts]
    if not any(is_missing):
        return column
    mask = expand_codes(is_missing, codes, False)
    if column.is_text or column.cells.dtype.kind in "biu":
        return dataclasses.replace(column, cells=pc.if_else(pa.array(mask), None, column.text()))
    null = np.nan if column.cells.dtype.kind == "f" else column.cells.dtype.type("NaT", "D")
    return dataclasses.replace(column, cells=np.where(mask, null, column.cells))


def mask_unknown_codes(column: Column, missing: Collection[str]) -> Column:
    """Return a measurement without value labels, and with nulls for codes such as 999="Unknown"."""
    if not column.value_labels:
        return column
    codes = {code for code, text in column.value_labels.items() if UNKNOWN_LABEL.fullmatch(text)}
    return dataclasses.replace(mask_codes(column, codes | (set(missing) - MISSING)), value_labels={})


def apply_value_labels(column: Column, missing: Collection[str] = MISSING) -> Column:
    """Replace codes by their value labels if every observed code that is not in `missing` has one."""
    if not column.value_labels:
        return column
    column = mask_codes(column, set(missing) - MISSING)
    codes, values = find_distinct(column)
    texts = [column.value_labels.get(text) for text in encode_labels(values)]
    if any(text is None and code for text, code in zip(texts, encode_labels(values), strict=True)):
        return column
    return dataclasses.replace(
        column,
        cells=convert_to_text(texts).take(pa.array(codes, mask=codes < 0)),
        categorical=True,
        levels=tuple(dict.fromkeys(column.value_labels.values())),
        value_labels={},
    )


def find_distinct(column: Column) -> tuple[np.ndarray, Any]:
    """Return each cell's index among the distinct values (-1 for a null), and those values.

    The values are an Arrow array if `column.is_text`, and a NumPy array otherwise.
    """
    if not column.is_text:
        return pd.factorize(column.cells)
    encoded = column.cells.dictionary_encode()
    codes = _concatenate_chunks(
        (chunk.indices.fill_null(-1) for chunk in encoded.chunks), len(encoded), np.int32
    )
    return codes, encoded.chunks[-1].dictionary if encoded.chunks else pa.array([], pa.string())


def expand_codes(values: Sequence[Any] | np.ndarray, codes: np.ndarray, null: object) -> np.ndarray:
    """Return `values[codes]`, with `null` for the code -1."""
    return np.append(values, np.array([null], np.asarray(values).dtype))[codes]


def encode_labels(values: np.ndarray | pa.Array) -> list[str]:
    """Return the labels of the values that `find_distinct` returns."""
    return [
        format_label(value) for value in (values if isinstance(values, np.ndarray) else values.to_pylist())
    ]


def encode_subjects(column: Column) -> tuple[np.ndarray, np.ndarray]:
    """Number the subjects of a column in sorted order, with -1 for none, and return their labels."""
    if len(set(column.value_labels.values())) == len(
        column.value_labels
    ):  # equal labels would merge subjects
        column = apply_value_labels(column)
    cells = _cast_integers(column.cells) if column.is_text else column.cells
    if cells is None:
        return _encode_text_subjects(column)
    if len(cells) > 1 and (cells[1:] >= cells[:-1]).all():
        is_run_start = np.append(True, cells[1:] != cells[:-1])
        codes = index_runs(is_run_start)
        names = cells[is_run_start]
    elif cells.dtype.kind in "iu" and cells.min() >= 0 and cells.max() < 4 * len(cells):
        is_present = np.zeros(
            int(cells.max()) + 1, bool
        )  # a table of all the numbers is faster than hashing them
        is_present[cells] = True
        codes = (np.cumsum(is_present) - 1).take(cells)
        names = np.flatnonzero(is_present)
    else:
        codes, names = pd.factorize(cells, sort=True)
    return codes, names if names.dtype.kind in "iu" else np.array(encode_labels(names), object)


def _encode_text_subjects(column: Column) -> tuple[np.ndarray, np.ndarray]:
    # A subject's rows are usually contiguous, so only the first of each run is hashed.
    cells = column.cells
    is_run_start = np.append(True, pc.not_equal(cells[1:], cells[:-1]).fill_null(True).to_numpy())
    codes, values = find_distinct(dataclasses.replace(column, cells=cells.filter(is_run_start)))
    needs_normalization = pc.match_substring_regex(values, r"[^A-Za-z0-9_/-]")
    if pc.any(needs_normalization).as_py():
        normalized = [_format_subject_label(text) for text in values.filter(needs_normalization).to_pylist()]
        if pair := next(find_encoding_conflicts(normalized), None):
            raise InputError(
                f"Column {column.name!r} has the subjects {pair[0]!r} and {pair[1]!r}, which are one name in "
                "two encodings. Save all rows as UTF-8."
            )
        merged = pc.replace_with_mask(
            values, needs_normalization, pa.array(normalized, values.type)
        ).dictionary_encode()
        codes = expand_codes(merged.indices.to_numpy(), codes, -1)
        values = merged.dictionary
    present = pc.indices_nonzero(pc.invert(pc.is_in(values, pa.array(MISSING, values.type)))).to_numpy()
    names = values.take(present)
    integers = _cast_integers(pa.chunked_array([names]))
    order = pc.sort_indices(names).to_numpy() if integers is None else np.argsort(integers)
    rank = np.full(len(values), -1)
    rank[present[order]] = np.arange(len(order))
    codes = np.repeat(
        expand_codes(rank, codes, -1), np.diff(np.flatnonzero(is_run_start), append=len(is_run_start))
    )
    return codes, (names.to_numpy(zero_copy_only=False) if integers is None else integers)[order]


def index_runs(starts: np.ndarray) -> np.ndarray:
    """Number the runs that begin where `starts` is true, as its first item is."""
    first = np.flatnonzero(starts)
    return np.repeat(np.arange(len(first)), np.diff(first, append=len(starts)))


def _format_subject_label(text: str) -> str:
    # Subject 1.000 may be the thousandth, so it must not become subject 1.
    return normalize_text(text) if re.search(r"\d\.000\s*$", text) else format_label(text)


def _cast_integers(text: pa.ChunkedArray) -> np.ndarray | None:
    """Return text as integers, or None if that is lossy, as it is for 007."""
    values = None if text.null_count else cast_cells(text, "int64")
    if values is None:
        return None
    zeros = text.filter(pc.starts_with(text, "0"))
    return None if pc.any(pc.not_equal(zeros, "0")).as_py() else values


def cast_cells(text: pa.ChunkedArray, dtype: str) -> np.ndarray | None:
    """Cast text in canonical format to `dtype`, or return None."""
    arrow_type = pa.from_numpy_dtype(np.dtype(dtype))
    try:
        text[:100].cast(arrow_type)  # a cast that fails is slow, since it goes on to the end of the chunk
        return _concatenate_chunks((chunk.cast(arrow_type) for chunk in text.chunks), len(text), dtype)
    except pa.ArrowInvalid:
        return None


def parse_numbers(column: Column, missing: Collection[str] = MISSING) -> tuple[np.ndarray, np.ndarray]:
    """Return a column as float64 with NaN for missing cells, and a mask of the cells that are not numbers."""
    if not column.is_text:
        values = column.cells.astype(np.float64, copy=False)
        is_invalid = np.isinf(values)
    elif (cast_values := _cast_decimals(column)) is not None:
        values = cast_values
        is_invalid = np.isinf(cast_values)
    else:
        codes, distinct_values = find_distinct(column)
        texts = [normalize_text(text) for text in distinct_values.to_pylist()]
        is_missing = np.array([text in missing for text in texts], bool)
        parsed = np.where(is_missing, np.nan, _parse_formatted_numbers(texts, column, codes))
        values = expand_codes(parsed, codes, np.nan)
        is_invalid = expand_codes(~np.isfinite(parsed) & ~is_missing, codes, False)
    if missing is not MISSING:
        missing_numbers = [float(code) for code in missing if re.fullmatch(r"-?\d+(\.\d+)?", code)]
        values = np.where(np.isin(values, missing_numbers), np.nan, values)
    return values, is_invalid


def _cast_decimals(column: Column) -> np.ndarray | None:
    """Read in bulk a column whose numbers all have one decimal mark and no separator of thousands."""
    text = column.cells
    values = cast_cells(text, "float64")
    decimal_mark = "."
    if values is None:
        text = pc.utf8_trim_whitespace(text)
        text = pc.if_else(pc.is_in(text, pa.array(MISSING, text.type)), None, text)
        values = cast_cells(text, "float64")
    if values is None and not pc.any(pc.match_substring(text, ".")).as_py():
        values = cast_cells(pc.replace_substring(text, ",", "."), "float64")
        decimal_mark = ","
    if values is None or column.decimal not in (None, decimal_mark):
        return None
    if column.decimal is None:
        _reject_ambiguous_decimals(column, text, values, decimal_mark)
    return values


def _reject_ambiguous_decimals(
    column: Column, text: pa.ChunkedArray, values: np.ndarray, decimal_mark: str
) -> None:
    """Raise an error if every number with `decimal_mark` has the form 1,234, which may mean 1234."""
    grouped_pattern = rf"^-?[1-9]\d{{0,2}}[{decimal_mark}]\d{{3}}$"
    for part in (text[:100], text):  # the first rows usually decide
        has_mark = pc.match_substring(part, decimal_mark).fill_null(False)
        if pc.all(pc.match_substring_regex(part.filter(has_mark), grouped_pattern)).as_py() is False:
            return
    mask = has_mark.to_numpy()
    # A point is a decimal point unless the file has semicolons, as in locales with a decimal comma,
    # or the other values run up to the hundreds, as counts of days do.
    if mask.any() and (decimal_mark == "," or column.has_semicolons or (np.abs(values[~mask]) >= 100).any()):
        raise _build_ambiguity_error(column, mask)


def _build_ambiguity_error(column: Column, mask: np.ndarray) -> InputError:
    return column.build_cell_error(
        mask,
        "could hold decimals or thousands. "
        f"Give the decimal mark with {format_option('decimal', '.')} or {format_option('decimal', ',')}.",
    )


def _parse_formatted_numbers(texts: list[str], column: Column, codes: np.ndarray) -> np.ndarray:
    """Parse formatted numbers such as 1 234,5 and 1,234.5 and 12%."""
    texts = [_remove_digit_spacing(text) for text in texts]
    point, comma = (
        np.array([_parse_number(text, decimal_mark) for text in texts], np.float64) for decimal_mark in ".,"
    )
    if column.decimal == ",":
        return comma
    is_ambiguous = (point != comma) & ~np.isnan(point) & ~np.isnan(comma)
    has_point = (np.isnan(comma) & ~np.isnan(point)).any()
    has_comma = (np.isnan(point) & ~np.isnan(comma)).any()
    if column.decimal == "." or (has_point and not has_comma):
        return point
    if is_ambiguous.any() and has_point == has_comma:
        raise _build_ambiguity_error(column, expand_codes(is_ambiguous, codes, False))
    return np.where(np.isnan(comma), point, comma)


def _remove_digit_spacing(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("−", "-").replace(" %", "%")
    return re.sub(r"(?<=\d)[ '’](?=\d{3}(?!\d))", "", text)


def _parse_number(text: str, decimal_mark: str) -> float:
    if not _NUMERIC.fullmatch(text):
        return np.nan
    digits = text.removesuffix("%")
    group_separator = "," if decimal_mark == "." else "."
    if group_separator in digits and not _GROUPED[decimal_mark].fullmatch(digits):
        return np.nan
    try:
        return float(digits.replace(group_separator, "").replace(decimal_mark, ".")) / (
            100 if text.endswith("%") else 1
        )
    except ValueError:
        return np.nan


def is_number(text: str) -> bool:
    """Return whether a cell holds a number in any spelling."""
    return bool(_NUMERIC.fullmatch(_remove_digit_spacing(text)))
