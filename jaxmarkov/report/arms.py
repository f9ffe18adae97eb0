"""The arms that a report, a plot or a contrast compares, as the arguments of their predictions."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.report.terminology import Terminology
from jaxmarkov.validation import format_label, parse_list

if TYPE_CHECKING:
    from jaxmarkov.continuous.result import Fit

MAX_ARMS = 8


class Grouping(NamedTuple):
    """A covariate and the levels of it to compare. The first level is the reference."""

    covariate: str
    levels: tuple[str, ...]


class Arm(NamedTuple):
    """The subjects that one curve or one column describes."""

    label: str  # "" if there is one arm
    at: object
    options: dict[str, Any]  # the other keywords of its predictions
    subset: dict[str, str] | None = None  # the subjects whose observed curve it is compared with

    def assign_values(self, values: Mapping[str, object]) -> Arm:
        """Return this arm with the covariates in `values` set for every subject."""
        if self.at is None or isinstance(self.at, Mapping):
            return self._replace(at={**(self.at or {}), **values})
        return self._replace(options=self.options | {"assign": {**self.options.get("assign", {}), **values}})


def is_population(at: object) -> bool:
    """Return whether `at` requests the average over the fitted subjects."""
    return isinstance(at, str) and at == "population"


def _find_reference(fit: "Fit", covariate: str) -> object:
    names = (name for name in fit.hazard_ratios(interval="delta").index if covariate in name)
    comparisons = (item for name in names for item in fit.describe_effect(name).comparisons)
    return next((item.reference for item in comparisons if item.variable == covariate), None)


def parse_grouping(fit: "Fit", by: object, option: str = "by") -> Grouping:
    """Return the arms for a covariate's name, {name: levels} or "name=level,level"."""
    if isinstance(by, str):
        name, _, raw_levels = (by, "", "") if by in fit.covariate_names else by.partition("=")
        by = {name.strip(): raw_levels}
    if not isinstance(by, Mapping) or len(by) != 1:
        raise InputError(
            f'`{option}` must be one covariate, or one with levels as in "arm=placebo,drug"; got {by!r}.'
        )
    ((covariate, requested),) = by.items()
    available = fit.list_levels(covariate)
    levels = list(dict.fromkeys(map(format_label, parse_list(requested))))
    for level in levels:
        if level not in available:
            raise build_unknown_name_error(f"level of {covariate}", level, available)
    if not levels:
        reference = _find_reference(fit, covariate)
        levels = sorted(available, key=lambda level: level != reference)
    if not 2 <= len(levels) <= MAX_ARMS:
        raise InputError(
            f"`{option}` compares 2 to {MAX_ARMS} values of {covariate}, not {len(levels):,}. List them with "
            f'the reference first, as in "{covariate}={available[0]},{available[-1]}".'
        )
    return Grouping(covariate=covariate, levels=tuple(levels))


def build_standardized_arms(base: Arm, grouping: Grouping, terminology: Terminology) -> list[Arm]:
    """Return `base` with each level assigned to all its subjects, so that only the level differs."""
    return [
        base.assign_values({grouping.covariate: level})._replace(
            label=terminology.format_value(grouping.covariate, level), subset={grouping.covariate: level}
        )
        for level in grouping.levels
    ]


def build_observed_arms(base: Arm, grouping: Grouping, terminology: Terminology) -> list[Arm]:
    """Return each arm's own subjects if `base` is the population, or else `build_standardized_arms`."""
    arms = build_standardized_arms(base, grouping, terminology)
    if not is_population(base.at):
        return arms
    return [arm._replace(options=base.options | {"subset": arm.subset}) for arm in arms]


def is_table(at: object) -> bool:
    """Return whether `at` holds several rows of covariate values."""
    if isinstance(at, Mapping | pd.Series):
        return any(np.ndim(value) for _, value in at.items())
    return not (at is None or np.isscalar(at))


def _find_subset(fit: "Fit", row: Mapping[str, object], columns: Sequence[str]) -> dict[str, str] | None:
    """Return the values of `columns` in `row` if each is a level of a discrete covariate, or else None."""
    subset = {name: format_label(row[name]) for name in columns}
    for name, level in subset.items():
        levels = [] if name in fit.breaks else fit.list_levels(name)
        if len(levels) > MAX_ARMS or level not in levels:
            return None
    return subset or None


def _build_row_arms(fit: "Fit", base: Arm, terminology: Terminology) -> list[Arm]:
    try:
        table = base.at.to_pandas() if hasattr(base.at, "to_pandas") else pd.DataFrame(base.at)
    except TypeError, ValueError:
        return [base]  # the prediction raises the `InputError`
    columns = [name for name in table if name in fit.covariate_names]
    if not columns or table.empty or (isinstance(base.at, Mapping) and len(columns) < len(base.at)):
        return [base]
    if len(table) > MAX_ARMS:
        raise InputError(
            f"A plot shows at most {MAX_ARMS} rows of `at`, not {len(table):,}. Give fewer, or average=True."
        )
    varying = [name for name in columns if table[name].nunique() > 1]
    return [
        Arm(
            label=", ".join(terminology.format_value(name, row[name]) for name in varying),
            at=row,
            options=base.options,
            subset=_find_subset(fit, row, varying),
        )
        for row in table[columns].to_dict("records")
    ]


def list_curve_arms(fit: "Fit", base: Arm, by: object, terminology: Terminology) -> list[Arm]:
    """Return an arm for each level of `by` or each row of a table in `base.at`, or else `base` alone."""
    has_rows = is_table(base.at) and not base.options.get("average")
    if by is not None and has_rows:
        raise InputError("Give either `by` or several rows in `at`, or pass average=True.")
    if by is not None:
        return build_observed_arms(base, parse_grouping(fit, by), terminology)
    if has_rows:
        return _build_row_arms(fit, base, terminology)
    return [base._replace(subset=base.options.get("subset"))]
