"""A study's directory: finished blocks that outlive the run, under a lock that ends with its process.

`study.json` describes the study. Each block is a NumPy archive without pickles, whose checksums
show any damage, in a directory that is named after the format and a hash of that description.
"""

import contextlib
import hashlib
import json
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import pandas as pd

from jaxmarkov.data import format_csv, write_atomically, write_file
from jaxmarkov.data.output import OutputDirectory
from jaxmarkov.errors import InputError, format_list

# Raise this whenever a block's content, or the data that a seed gives, changes.
FORMAT = 1
MANIFEST = "study.json"
LOCK = ".lock"
# The key of a description that versions its likelihood estimators. Version 0.1 wrote none.
REVISION_KEY = "likelihood_revision"
REPORT = "report.html"
REPLICATES = "replicates.parquet"
TABLE_FILES = ("summary.csv", "performance.csv", "comparisons.csv", "failures.csv")
OUTPUTS = (*TABLE_FILES, REPLICATES, REPORT)

type BlockKey = tuple[int, int, int]  # the cell, the first replicate and the number of replicates


def describe_directory(out: str | os.PathLike[str] | None, per_replicate: bool = True) -> OutputDirectory:
    """Return the entries that a run writes in `out`, for `check_outputs`."""
    entries = (MANIFEST, LOCK, "blocks-v*", *TABLE_FILES, *[REPLICATES] * per_replicate)
    return OutputDirectory(path=out, entries=entries)


def _format_blocks_name(description: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(description, sort_keys=True).encode()).hexdigest()
    return f"blocks-v{FORMAT}-{digest[:16]}"


class Checkpoints:
    """The blocks of one study."""

    def __init__(self, directory: Path, description: dict[str, Any]) -> None:
        self.directory = directory
        self.description = json.loads(json.dumps(description))
        self.blocks_directory = directory / _format_blocks_name(description)
        unrevised = {key: value for key, value in description.items() if key != REVISION_KEY}
        unrevised_blocks = directory / _format_blocks_name(unrevised)
        # Blocks of an earlier revision are read, but never combined with new ones.
        self.is_read_only = not self.blocks_directory.is_dir() and unrevised_blocks.is_dir()
        if self.is_read_only:
            self.blocks_directory = unrevised_blocks

    def _check_writable(self) -> None:
        if self.is_read_only:
            raise InputError(
                f"{os.fspath(self.directory)!r} holds blocks from version 0.1, whose likelihood estimators "
                "were defined differently, so no block can be added. Repeat the original `replicates` "
                "and `per_replicate` for its tables, or choose another `out` to run the study again."
            )

    def _read_manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads((self.directory / MANIFEST).read_bytes())
        except OSError, ValueError:
            return {}
        return manifest if isinstance(manifest, dict) else {}

    def validate_manifest(self) -> None:
        """Raise unless the directory holds this study or none. Nothing is written."""
        if self.blocks_directory.is_dir():
            return
        manifest = self._read_manifest()
        name = os.fspath(self.directory)
        remedy = "It is unchanged. Choose another directory, or repeat that study's settings to resume it."
        if manifest.get("format", FORMAT) != FORMAT:
            raise InputError(
                f"{name!r} holds checkpoints of format {manifest['format']}, not {FORMAT}. {remedy}"
            )
        changed = [key for key, value in self.description.items() if manifest.get(key) != value]
        if "format" in manifest and not changed:
            return
        if "format" in manifest:
            raise InputError(
                f"{name!r} holds another study, which differs in: {format_list(changed)}. {remedy}"
            )
        others = [
            path.name
            for pattern in ("blocks-v*", MANIFEST, *OUTPUTS)
            for path in self.directory.glob(pattern)
        ]
        if others:
            raise InputError(f"{name!r} holds another study's files: {format_list(others)}. {remedy}")

    def begin(self, block_sizes: list[int], require_match: bool) -> list[int]:
        """Record the study, and return each cell's block size: that of its first run, on any machine."""
        stored = self._read_manifest().get("block_sizes")
        is_usable = isinstance(stored, list) and len(stored) == len(block_sizes)
        is_usable = is_usable and all(isinstance(size, int) and size > 0 for size in stored or [])
        if is_usable and require_match and stored != block_sizes:
            raise InputError(
                f"{os.fspath(self.directory)!r} holds blocks of another size. Leave out `block_size`."
            )
        self.blocks_directory.mkdir(exist_ok=True)
        for abandoned in (
            *self.blocks_directory.glob(".*.partial"),
            *self.directory.glob(".????????????????.partial"),
        ):
            abandoned.unlink()
        if is_usable and stored:
            return list(stored)
        self._check_writable()
        write_file(
            self.directory / MANIFEST,
            json.dumps({"format": FORMAT, **self.description, "block_sizes": block_sizes}),
        )
        return block_sizes

    def remove_stale_outputs(self, summary: pd.DataFrame, parquet: object) -> None:
        """Delete the optional outputs of an earlier run if its summary differs from `summary`.

        `parquet` is the per-replicate output of the current run, which is kept.
        """
        with contextlib.suppress(OSError, ValueError):
            if (self.directory / TABLE_FILES[0]).read_text("utf-8-sig") == format_csv(summary):
                return
        current = Path(parquet).expanduser().resolve() if isinstance(parquet, str | os.PathLike) else None
        for path in (self.directory / REPLICATES, self.directory / REPORT):
            if path.resolve() != current:
                path.unlink(missing_ok=True)

    def _get_path(self, block_key: BlockKey) -> Path:
        return self.blocks_directory / "{}-{}-{}.npz".format(*block_key)

    def load(self, block_key: BlockKey) -> dict[str, np.ndarray] | None:
        """Return the block at (cell, first replicate, count), or None if it is missing or damaged."""
        try:
            with self._get_path(block_key).open("rb") as file, np.load(file, allow_pickle=False) as archive:
                block = dict(archive)
            if block.pop("place").tolist() == [*block_key, len(block)]:
                return block
        except OSError, ValueError, EOFError, KeyError, TypeError, RuntimeError, zipfile.BadZipFile:
            pass
        self._check_writable()
        return None

    def save(self, block_key: BlockKey, block: dict[str, Any]) -> None:
        """Write a block atomically."""
        self._check_writable()
        try:
            with write_atomically(self._get_path(block_key)) as temporary, temporary.open("wb") as file:
                np.savez(file, place=np.array([*block_key, len(block)]), **block)
        except InputError as error:
            raise InputError(
                f"{error} Completed blocks remain in {os.fspath(self.directory)!r}; "
                "rerun the command to resume."
            ) from error


@contextlib.contextmanager
def open_checkpoints(out: str | os.PathLike[str], description: dict[str, Any]) -> Iterator[Checkpoints]:
    """Hold a study's directory for one run. The system frees the lock if the process dies."""
    store = Checkpoints(Path(out).expanduser(), description)
    store.validate_manifest()
    lock = filelock.FileLock(store.directory / LOCK, timeout=0)
    try:
        store.directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"{os.fspath(out)!r} is in use by another run. Wait for it, or choose another directory. "
            f"If no run is active, delete the lock file {os.fspath(store.directory / LOCK)!r}."
        ) from None
    except OSError as error:
        raise InputError(
            f"Cannot keep checkpoints in {os.fspath(out)!r}: {error.strerror}. Choose another directory."
        ) from error
    try:
        store.validate_manifest()  # a run may have begun and ended since the first look
        yield store
    finally:
        lock.release()
