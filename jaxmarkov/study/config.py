"""A study's settings from a TOML file. The file holds data only: it names no code and no output."""

import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.study.design import FACTORS
from jaxmarkov.study.sampling.truths import Cohort
from jaxmarkov.study.specs import Estimand, Estimator
from jaxmarkov.validation import read_toml

_SEARCH_KEYS = ("power", "max_subjects")  # keywords of `find_sample_size` alone
KEYS = (
    "truth",
    *FACTORS,
    "true_values",
    "common_random_numbers",
    "estimators",
    "estimands",
    "replicates",
    "target_mcse",
    "seed",
    "level",
    "block_size",
    *_SEARCH_KEYS,
)
_MODELS = ("matrix", "intensity", "fit")
_ESTIMAND_KINDS = ("prediction", "quantity")
_TRUTH_KEYS = (*_MODELS, "states", "hazard_ratios", "covariates")
_ESTIMATOR_KEYS = tuple(
    field.name for field in dataclasses.fields(Estimator) if field.name not in ("takes", "gives")
)


def _check_keys(table: dict[str, Any], allowed: tuple[str, ...], location: str) -> None:
    for key in table:
        if key in KEYS and key not in allowed:
            raise InputError(
                f"`{key}` stands under {location}. Move it above the first [heading] of the file."
            )
        if key not in allowed:
            raise build_unknown_name_error(f"setting in {location}:", key, allowed)


def _parse_truth(name: str, table: object, directory: Path) -> object:
    from jaxmarkov.models.chain import Chain
    from jaxmarkov.models.process import Process

    if not isinstance(table, dict):
        return directory / table if isinstance(table, str) else table
    _check_keys(table, _TRUTH_KEYS, f"the truth {name!r}")
    kinds = [key for key in _MODELS if key in table]
    if len(kinds) != 1:
        raise InputError(
            f"The truth {name!r} needs one of `matrix` (a chain), `intensity` (a process) and `fit`."
        )
    raw_value = table[kinds[0]]
    source = directory / raw_value if isinstance(raw_value, str) else raw_value
    if kinds == ["fit"]:
        if len(table) > 1 or not isinstance(raw_value, str):
            raise InputError(f"The truth {name!r} takes the path of a saved `fit`, and nothing else.")
        return source
    try:
        model = (Chain if kinds == ["matrix"] else Process)(source, table.get("states"))
    except InputError as error:
        raise InputError(f"In the truth {name!r}: {error}") from error
    has_covariates = "hazard_ratios" in table or "covariates" in table
    return Cohort(model, table.get("hazard_ratios", {}), table.get("covariates")) if has_covariates else model


def _parse_estimator(raw_value: object, name: str | None) -> object:
    if not isinstance(raw_value, dict):
        return raw_value
    _check_keys(raw_value, _ESTIMATOR_KEYS, "an estimator")
    if "method" not in raw_value and name is None:
        raise InputError('An estimator needs a `method`, such as method = "mle".')
    options: dict[str, Any] = {"method": name, **raw_value}
    return Estimator(**options)


def _parse_estimand(raw_value: object) -> object:
    if not isinstance(raw_value, dict):
        return raw_value
    options = dict(raw_value)
    names = [options.pop(key) for key in _ESTIMAND_KINDS if key in options]
    if len(names) != 1 or not isinstance(names[0], str) or "function" in options:
        raise InputError(
            'An estimand\'s table needs a `prediction`, such as prediction = "survival", or a `quantity`, '
            'such as quantity = "hazard_ratios".'
        )
    return Estimand(names[0], **options)


def _parse_items(listed: object, parse_item: Callable[[object, str | None], object]) -> object:
    """Return a list, or a mapping by name, with each item parsed."""
    if isinstance(listed, dict):
        return {name: parse_item(item, name) for name, item in listed.items()}
    return [parse_item(item, None) for item in listed] if isinstance(listed, list) else listed


def _read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the settings of a TOML file, with `truth` as a mapping by name."""
    file = Path(path).expanduser()
    settings = read_toml(path)
    _check_keys(settings, KEYS, repr(file.name))
    if "truth" not in settings:
        raise InputError(f"{str(path)!r} has no truth. Add a [truth] with its `matrix` or `intensity`.")
    truths = settings["truth"]
    if not isinstance(truths, dict) or any(not isinstance(truths.get(key, {}), dict) for key in _MODELS):
        truths = {"truth": truths}
    _check_keys(
        truths,
        tuple(
            name for name in truths if name not in KEYS or isinstance(truths[name], dict) or name == "truth"
        ),
        "[truth]",
    )
    return settings | {"truth": truths}


def list_input_paths(path: str | os.PathLike[str]) -> list[Path]:
    """Return the path of a TOML file and of every matrix or saved fit that it names."""
    file = Path(path).expanduser()
    sources = [
        source
        for truth in _read_settings(path)["truth"].values()
        for source in (map(truth.get, _MODELS) if isinstance(truth, dict) else [truth])
    ]
    return [file, *(file.parent / source for source in sources if isinstance(source, str))]


def read_search_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the keywords of `jaxmarkov.find_sample_size` in a TOML file that `read_study` omits."""
    return {key: value for key, value in _read_settings(path).items() if key in _SEARCH_KEYS}


def read_study(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the keywords of `jaxmarkov.study` that a TOML file gives. Paths start from its directory."""
    settings = {key: value for key, value in _read_settings(path).items() if key not in _SEARCH_KEYS}
    directory = Path(path).expanduser().parent
    settings["truth"] = {
        name: _parse_truth(name, table, directory) for name, table in settings["truth"].items()
    }
    if "estimators" in settings:
        settings["estimators"] = _parse_items(settings["estimators"], _parse_estimator)
    if "estimands" in settings:
        listed = settings["estimands"]
        listed = [listed] if isinstance(listed, dict) and listed.keys() & _ESTIMAND_KINDS else listed
        settings["estimands"] = _parse_items(listed, lambda item, _: _parse_estimand(item))
    return settings
