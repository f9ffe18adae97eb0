"""Directories of exported tables and figures. Importing this module does not import matplotlib."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from jaxmarkov.data import write_file
from jaxmarkov.errors import InputError
from jaxmarkov.validation import Labels, PathLike, parse_list, validate_choice

FIGURE_FORMATS = ("pdf", "svg")


def parse_figure_formats(formats: Labels) -> list[str]:
    """Return the requested formats, or all of `FIGURE_FORMATS`."""
    return [
        validate_choice(name, "figure format", FIGURE_FORMATS)
        for name in parse_list(formats) or FIGURE_FORMATS
    ]


def create_directory(directory: PathLike) -> Path:
    """Create `directory` if it does not exist, and return its path."""
    path = Path(directory).expanduser()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot create the directory {str(path)!r}: {error.strerror}.") from None
    return path


def write_directory(
    directory: PathLike, contents: Mapping[str, str | bytes], inputs: Iterable[object]
) -> None:
    """Write `contents`, by file name, to `directory`. Raises `InputError` for a file among `inputs`."""
    path = create_directory(directory)
    protected = list(inputs)
    for name, content in contents.items():
        write_file(path / name, content, protected)
