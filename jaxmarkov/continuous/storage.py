"""Saved fits: a zip archive of one JSON document and plain NumPy arrays. Nothing in it is ever run.

It holds the options, the rows that were fitted (only the columns that the model uses), and the
solution by parameter name, so that it does not depend on how a release arranges its computations.
"""

import dataclasses
import io
import json
import os
import re
import zipfile
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.continuous.model import binding
from jaxmarkov.continuous.model.bound_model import MAX_REFINEMENT
from jaxmarkov.continuous.model.families import Family
from jaxmarkov.continuous.model.frailty import MAX_NODE_REFINEMENT
from jaxmarkov.continuous.model.spec_parsing import parse_model_spec
from jaxmarkov.data import Histories, write_atomically
from jaxmarkov.data.limits import MAX_FILE_BYTES, check_limit
from jaxmarkov.data.notices import Notice, omit_identifiers
from jaxmarkov.errors import InputError

FORMAT = "jaxmarkov fit"
VERSION = 2
_ROW_ARRAYS = ("subject", "time", "state", "kind", "first", "row")
_HISTORY_ATTRIBUTES = tuple(
    field.name
    for field in dataclasses.fields(Histories)
    if field.name not in (*_ROW_ARRAYS, "columns", "subjects")
)
# The name in the archive of each array field of `Solution`.
_SOLUTION_ARRAYS = {"coefficients": "coefficients", "covariance_factor": "root", "null_directions": "flat"}
# The formats in which version 1 wrote identifiers into notices, as (message, identifiers).
_VERSION_1_NOTICES = (
    re.compile(r"(.*?): (subject .* \(row \d+\).*|(?<=with no subject: ).*)\.", re.DOTALL),
    re.compile(r"(Skipped) (row \d+ below the table.*)\.", re.DOTALL),
)
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    AttributeError,
    LookupError,
    TypeError,
    ValueError,
)

Document = dict[str, Any]  # parsed JSON


class SavedFit(NamedTuple):
    """The contents of a saved fit."""

    bound: binding.BoundModel
    solution: Document  # the fields of `Solution`
    notices: tuple[str, ...]


def _describe_family(family: Family) -> Document:
    """Return what a saved fit holds of a user's family, in place of its code."""
    return {"name": family.name, "parameters": list(family.parameters)}


def _restore_families(options: Document, families: Sequence[Family]) -> None:
    """Replace each description of a user's family in `options` by the one of `families` that it matches."""
    for by_outcome in options.get("emissions", {}).values():
        for outcome, saved in by_outcome.items():
            if isinstance(saved, dict):
                by_outcome[outcome] = next(
                    (item for item in families if _describe_family(item) == saved), None
                )
                if by_outcome[outcome] is None:
                    raise InputError(
                        f"The fit uses the family {saved['name']!r} with parameters {saved['parameters']}, "
                        "and a saved fit holds no code. Pass that `Family` to `load(path, families=...)`."
                    )


def write_fit(contents: SavedFit, path: str | os.PathLike[str]) -> None:
    """Write a fit atomically."""
    bound = contents.bound
    histories = bound.histories
    solution = dict(contents.solution)
    arrays = {name: getattr(histories, name) for name in _ROW_ARRAYS}
    for name, key in _SOLUTION_ARRAYS.items():
        arrays[key] = solution.pop(name)[bound.parameter_index.coefficient_indices]
    column_levels = {}
    for index, (name, values) in enumerate(histories.columns.items()):
        codes, levels = pd.factorize(values) if values.dtype.kind == "O" else (values, None)
        arrays[f"column{index}"] = codes
        column_levels[name] = None if levels is None else levels.tolist()
    document = {
        "format": FORMAT,
        "version": VERSION,
        "options": bound.spec.to_keywords(),
        "counted": bound.is_from_counts,
        "conventions": bound.conventions._asdict(),
        "refinement": bound.covariates.refinement,
        "histories": {name: getattr(histories, name) for name in _HISTORY_ATTRIBUTES}
        | {"notices": omit_identifiers(histories.notices), "levels": dict(histories.levels)},
        "subjects": histories.subjects.tolist(),
        "columns": column_levels,
        "parameters": bound.parameter_index.names,
        "solution": solution,
        "notices": omit_identifiers(contents.notices),
    }
    if bound.frailty is not None:
        document["node_refinement"] = bound.frailty.refinement
    with (
        write_atomically(path) as temporary,
        zipfile.ZipFile(temporary, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        archive.writestr("fit.json", json.dumps(document, default=_describe_family))
        for name, values in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values, allow_pickle=False)


def _convert_lists(document: Document) -> Document:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in document.items()}


def _migrate_notice(text: str) -> str:
    """Move the identifiers in a version 1 notice to `Notice.identifiers`."""
    listed, skipped = (pattern.fullmatch(text) for pattern in _VERSION_1_NOTICES)
    if listed:
        return Notice(f"{listed[1]}.", identifiers=listed[2])
    return Notice("Skipped a row below the table.", identifiers=skipped[2]) if skipped else text


def _migrate_version_1(document: Document) -> None:
    """Add the fields of version 2, with the conventions that version 1 fitted under."""
    has_counts = document["options"]["weights"] is not None and not document["options"]["robust"]
    document["options"] |= {"advance": False, "weight_type": "frequency" if has_counts else None}
    document["conventions"] = {"centre_splines": False, "condition_on_known_first_row": False}
    document["refinement"] = 0
    for part in (document, document["histories"]):
        part["notices"] = [_migrate_notice(text) for text in part["notices"]]


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    values: np.ndarray = np.load(io.BytesIO(archive.read(f"{name}.npy")), allow_pickle=False)
    return values


def _read_histories(archive: zipfile.ZipFile, document: Document) -> Histories:
    columns = {}
    for index, (name, levels) in enumerate(document["columns"].items()):
        values = _read_array(archive, f"column{index}")
        columns[name] = values if levels is None else np.array([*levels, None], object)[values]
    fields = _convert_lists(document["histories"])
    fields["levels"] = _convert_lists(fields.get("levels", {}))
    fields |= {name: _read_array(archive, name) for name in _ROW_ARRAYS}
    return Histories(columns=columns, subjects=pd.Series(document["subjects"]).to_numpy(), **fields)


def _read_archive(archive: zipfile.ZipFile, families: Sequence[Family]) -> SavedFit:
    byte_count = sum(member.file_size for member in archive.infolist())
    check_limit(byte_count, 4 * MAX_FILE_BYTES, "bytes in the saved fit", "")
    document = json.loads(archive.read("fit.json"))
    if document["format"] != FORMAT or document["version"] > VERSION:
        raise InputError(
            f"{archive.filename!r} is a {document['format']} of version {document['version']}, and this "
            f"release reads a {FORMAT} up to version {VERSION}. Upgrade jaxmarkov."
        )
    if document["version"] == 1:
        _migrate_version_1(document)
    _restore_families(document["options"], families)
    bound = binding.bind_rows(
        parse_model_spec(document["options"]),
        _read_histories(archive, document),
        document["counted"],
        binding.Conventions(**document["conventions"]),
    )
    if document["refinement"]:
        bound = bound.refine(range(MAX_REFINEMENT + 1).index(document["refinement"]))
    if bound.frailty is not None:
        bound = bound.refine_quadrature(range(MAX_NODE_REFINEMENT + 1).index(document["node_refinement"]))
    index = bound.parameter_index
    order = [document["parameters"].index(name) for name in index.names]
    solution = _convert_lists(document["solution"])
    for name, key in _SOLUTION_ARRAYS.items():
        stored = _read_array(archive, key)
        solution[name] = (
            index.fixed_values.copy()
            if stored.ndim == 1
            else np.zeros((len(index.fixed_values), stored.shape[1]))
        )
        solution[name][index.coefficient_indices] = stored[order]
        solution[name] = index.fill_copies(solution[name].T).T
    if solution.keys() != {*_SOLUTION_ARRAYS, "boundary", "unidentified", "loglik", "status", "steps"}:
        raise ValueError(f"its solution has the fields {sorted(solution)}")
    return SavedFit(bound=bound, solution=solution, notices=tuple(document["notices"]))


def read_fit(path: str | os.PathLike[str], families: Sequence[Family] = ()) -> SavedFit:
    """Read what `write_fit` wrote, in this or an earlier release."""
    try:
        with zipfile.ZipFile(os.path.expanduser(path)) as archive:
            return _read_archive(archive, families)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {os.fspath(path)!r}: {error.strerror or error}.") from None
    except _CORRUPTION_ERRORS as error:
        raise InputError(f"{os.fspath(path)!r} is not a saved fit, or is damaged ({error}).") from None
