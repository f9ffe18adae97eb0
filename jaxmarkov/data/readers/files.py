"""Files of every supported format, read from disk or from standard input."""

import datetime
import functools
import io
import os
import re
import sys
from pathlib import Path
from typing import IO, Any, TypeIs

import pandas as pd
import pyarrow as pa

from jaxmarkov.data.limits import MAX_FILE_BYTES, MAX_ROWS, check_limit
from jaxmarkov.data.read_options import ReadOptions, format_option
from jaxmarkov.data.readers.delimited import Grid, build_grid, read_delimited
from jaxmarkov.data.readers.missing import FORMULA_ERRORS
from jaxmarkov.data.readers.statistical import READER_NAMES, read_statistical
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.validation import PathLike

type FileSource = PathLike | io.IOBase

_COMPRESSION = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_SIGNATURES = {
    b"PK\x03\x04": ".xlsx",
    b"\xd0\xcf\x11\xe0": ".xls",
    b"PAR1": ".parquet",
    b"<stata_dta>": ".dta",
    b"$FL2": ".sav",
    b"$FL3": ".zsav",
}
_UNSUPPORTED = (".rds", ".rda", ".rdata", ".pkl", ".pickle", ".json", ".zip", ".npy", ".pdf", ".docx")


def is_file(source: object) -> TypeIs[FileSource]:
    """Return whether `source` is a path, "-" or an open file."""
    return isinstance(source, str | os.PathLike | io.IOBase)


def read_file(source: FileSource, read_options: ReadOptions) -> Grid | pa.Table | pd.DataFrame:
    """Return the cells of a text file or a workbook, or the typed table of another format."""
    raw, suffix = _read_bytes(source)
    if suffix in _UNSUPPORTED:
        raise InputError(f"Files of type {suffix} are not read. Save the table as CSV, xlsx or Parquet.")
    if not raw or raw.isspace():
        raise InputError("The file is empty.")
    file_format = next((name for start, name in _SIGNATURES.items() if raw.startswith(start)), suffix)
    try:
        if file_format in (".xlsx", ".xls") and raw.startswith(tuple(_SIGNATURES)):
            return _read_workbook(raw, read_options.sheet)
        if file_format in (".parquet", ".feather", ".arrow"):
            return _read_arrow(raw, file_format)
        if file_format in READER_NAMES:
            return read_statistical(raw, file_format, read_options.encoding)
    except InputError:
        raise
    except Exception as error:  # each library has its own errors for a damaged file
        raise InputError(
            f"The file cannot be read as {file_format}: {str(error)[:200]!r}. Save it again."
        ) from None
    return read_delimited(raw, read_options)


def _read_bytes(source: FileSource) -> tuple[bytes, str]:
    """Return a file's bytes and its suffix."""
    if isinstance(source, io.IOBase):
        return _read_all(source), ""
    if source == "-":
        return _read_all(getattr(sys.stdin, "buffer", sys.stdin)), ""
    name = os.fspath(source)
    if re.match(r"[A-Za-z][\w+.-]+://", name):
        raise InputError(f"{name!r} is an address, and only local files are read. Download it first.")
    path = Path(os.path.expanduser(name))
    try:
        _check_size(path.stat().st_size)
        with path.open("rb") as stream:
            if codec := _COMPRESSION.get(path.suffix.lower()):
                return _read_all(pa.CompressedInputStream(stream, codec)), Path(path.stem).suffix.lower()
            return stream.read() if path.is_file() else _read_all(stream), path.suffix.lower()
    except FileNotFoundError:
        raise InputError(f"There is no file {name!r}. Check its name and directory.") from None
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot read {name[:200]!r}: {getattr(error, 'strerror', None) or error}."
        ) from None


def _read_all(stream: IO[Any] | io.IOBase) -> bytes:
    contents = io.BytesIO()
    while block := stream.read(1 << 24):
        contents.write(block.encode() if isinstance(block, str) else block)
        _check_size(contents.tell())
    return contents.getvalue()


def _check_size(size: int) -> None:
    check_limit(size, MAX_FILE_BYTES, "bytes in the file", "Keep only the columns that the model uses.")


def _read_workbook(raw: bytes, sheet: str | int | None) -> Grid:
    import python_calamine

    workbook = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(raw))
    names = workbook.sheet_names
    load_sheet = functools.partial(workbook.get_sheet_by_name, load_merged_cells=False)
    if sheet is None:
        visible = python_calamine.SheetVisibleEnum.Visible
        visible_names = [item.name for item in workbook.sheets_metadata if item.visible == visible] or names
        # A sheet of notes often comes first, and has a single column.
        name = next((name for name in visible_names if load_sheet(name).width > 1), visible_names[0])
    else:
        choices = {str(number): name for number, name in enumerate(names, 1)} | {
            n.casefold(): n for n in names
        }
        if str(sheet).casefold() not in choices:
            raise build_unknown_name_error("sheet", sheet, names)
        name = choices[str(sheet).casefold()]
    rows = load_sheet(name).to_python(skip_empty_area=False, preserve_errors=True)
    error = python_calamine.CellError  # such as #REF!, which must not be read as an empty cell
    grid = build_grid(
        [[_format_error(c.value) if isinstance(c, error) else _format_cell(c) for c in row] for row in rows]
    )
    if sheet is None and len(names) > 1:
        notice = (
            f"Read sheet {name!r} of {format_list(map(repr, names))}. "
            f"Choose with {format_option('sheet', 'NAME')}."
        )
        grid = grid._replace(notices=(notice,))
    return grid


def _format_error(text: str) -> str:
    """Return the text of an error cell as one of `FORMULA_ERRORS`."""
    return text if text in FORMULA_ERRORS else "#VALUE!"


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        text = repr(cell).removesuffix(".0")
        # A fourth decimal shows that the point of 1.234 does not separate thousands.
        return text + "0" if text[-4:-3] == "." and text[-3:].isdigit() else text
    return str(cell / datetime.timedelta(days=1) if isinstance(cell, datetime.timedelta) else cell)


def _read_arrow(raw: bytes, file_format: str) -> pa.Table:
    if file_format != ".parquet":
        return pa.ipc.open_file(pa.BufferReader(raw)).read_all()
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(pa.BufferReader(raw))
    check_limit(file.metadata.num_rows, MAX_ROWS, "rows", "Fit a sample of the subjects.")
    return file.read()
