"""`jaxmarkov.summarize_estimates`: a study's performance measures for estimates from any source."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from jaxmarkov.core.status import Status
from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError, build_unknown_name_error, format_list
from jaxmarkov.inference.intervals import compute_normal_quantile
from jaxmarkov.runtime.batching import next_power_of_two, pad_axis, select_batch_size
from jaxmarkov.study.design import MAX_ARRAY_SIZE, MAX_CELLS
from jaxmarkov.study.estimands import REAL_RANGE, EstimandValues, has_estimate
from jaxmarkov.study.estimate_table import EstimateTable, read_estimates
from jaxmarkov.study.performance import measures, moments, tables
from jaxmarkov.study.performance.sample import Sample, select_details
from jaxmarkov.study.plan import MAX_ESTIMATORS
from jaxmarkov.study.specs import DIRECTIONS
from jaxmarkov.validation import TableSource, format_label, parse_float, parse_proportion, validate_choice

_BOUNDARY = "boundary"
_SUCCESSES = ("", "ok", "converged", "success", "true", "0", _BOUNDARY)
_NOT_ESTIMATED = "not_estimated"
# Failures of the table's own take the status codes from this one on. The last stands for all further causes.
_FIRST_CAUSE_CODE = 24
_MISSING_CODE = _FIRST_CAUSE_CODE  # the replicate lacks a row
_MIN_BATCH_SIZE = 256
_MAX_BATCH_SIZE = 4096


class _Hypotheses(NamedTuple):
    """The user's true and null values."""

    true_values: dict[str, float] | float | None
    null: dict[str, float] | float | None
    direction: int


class EstimateSummary(tables.PerformanceTables):
    """The tables of `summarize_estimates`. They have the columns of a study's."""

    def __init__(
        self,
        estimator_names: list[str],
        levels: dict[str, list[Any]],
        elements: list[tables.Elements],
        level: float,
        totals: tables.Totals,
        causes: list[str],
        replicate_labels: list[np.ndarray],
        notices: list[str],
    ) -> None:
        super().__init__(estimator_names, levels, elements, level, totals)
        self._causes = {
            measures.format_status(code): name for code, name in enumerate(causes, _FIRST_CAUSE_CODE)
        }
        self._replicate_labels = replicate_labels
        self._notices = notices

    @functools.cached_property
    def failures(self) -> pd.DataFrame:
        """A row per cell, estimator and cause of failure, with a replicate to inspect."""
        table = self._build_failures()
        positions = zip(table["cell"], table["first_replicate"], strict=True)
        return table.assign(
            cause=[self._causes.get(cause, cause) for cause in table["cause"]],
            first_replicate=[self._replicate_labels[cell][index] for cell, index in positions],
        )

    def _describe_source(self) -> str:
        factors = f", by {format_list(self.factors)}" if self.factors else ""
        return f"{self._describe_size()}{factors}."

    def _select_displayed_rows(self) -> pd.DataFrame:
        return self.performance[self.performance["estimated"] > 0]

    @property
    def notices(self) -> list[str]:
        """How the table was read, and which estimators have outliers."""
        return [*self._notices, *super().notices]


def _parse_values(raw_value: object, name: str, rows: pd.DataFrame) -> dict[str, float] | float | None:
    """Return one number for all elements, or numbers by element or estimand."""
    if not isinstance(raw_value, Mapping | pd.Series):
        return None if raw_value is None else parse_float(raw_value, name)
    values = {format_label(key): parse_float(value, name) for key, value in raw_value.items()}
    known = [*rows["element"].unique(), *rows["estimand"].unique()]
    for key in values:
        if key not in known:
            raise build_unknown_name_error(f"element in `{name}`:", key, known)
    return values


def _look_up_values(values: dict[str, float] | float | None, keys: pd.DataFrame) -> np.ndarray:
    """Return the value for each (estimand, element) in `keys`, or NaN."""
    if not isinstance(values, dict):
        return np.full(len(keys), np.nan if values is None else values)
    return np.array(
        [values.get(element, values.get(estimand, np.nan)) for estimand, element in keys.to_numpy()]
    )


def _build_elements(
    rows: pd.DataFrame, element_index: np.ndarray, hypotheses: _Hypotheses
) -> tables.Elements:
    keys = rows[["estimand", "element"]].drop_duplicates()
    true = _look_up_values(hypotheses.true_values, keys)
    if "true" in rows:
        low, high = rows["true"].groupby(element_index).agg(["min", "max"]).to_numpy().T
        if (is_varying := np.isnan(true) & (low < high)).any():
            raise InputError(
                f"`true` varies within a cell for {format_list(keys['element'][is_varying])}. "
                "Name the columns on which it depends in `factors`."
            )
        true = np.where(np.isnan(true), low, true)
    has_estimates = rows["estimate"].notna().groupby(element_index).any().to_numpy()
    if (is_missing := has_estimates & ~np.isfinite(true)).any():
        raise InputError(
            f"There is no true value for {format_list(keys['element'][is_missing])}. "
            "Give it in `true_values` (--true), or in a column named `true`."
        )
    return tables.Elements(
        estimand=keys["estimand"].tolist(),
        element=keys["element"].tolist(),
        true=true,
        null=_look_up_values(hypotheses.null, keys),
        direction=np.full(len(keys), hypotheses.direction),
        positive=np.zeros(len(keys), bool),
    )


def _encode_statuses(rows: pd.DataFrame) -> tuple[pd.DataFrame, list[str]]:
    """Return `rows` with a status `code` and flags, and the causes of the codes from `_FIRST_CAUSE_CODE`."""
    index, labels = pd.factorize(rows["status"])
    folded = np.array([label.casefold() for label in labels])
    codes = {status.name.lower(): status.value for status in Status}
    codes |= dict.fromkeys((*_SUCCESSES, _NOT_ESTIMATED), Status.OK.value)
    causes = list(dict.fromkeys(["missing", *labels[~np.isin(folded, list(codes))]]))
    cause_codes = dict(zip(causes, range(_FIRST_CAUSE_CODE, moments.STATUS_CODE_COUNT - 1), strict=False))
    other_code = moments.STATUS_CODE_COUNT - 1
    label_codes = [codes.get(label.casefold(), cause_codes.get(label, other_code)) for label in labels]
    encoded = rows.assign(
        code=np.array(label_codes, np.int32)[index],
        is_boundary=(folded == _BOUNDARY)[index],
        is_estimated=(folded != _NOT_ESTIMATED)[index],
    )
    return encoded, [*cause_codes, "other"]


def _arrange_estimates(rows: pd.DataFrame, shape: tuple[int, int], has_boundary: bool) -> EstimandValues:
    """Return one estimator's rows in one cell as arrays of `shape` [element, replicate].

    As in a study, a replicate fails as a whole if any element that the estimator estimates does.
    """
    rows = rows[rows["is_estimated"]]
    position = rows["element_index"].to_numpy(), rows["replicate_index"].to_numpy()

    def scatter_column(name: str, fill: float) -> np.ndarray:
        values = np.full(shape, fill, rows[name].dtype)
        values[position] = rows[name]
        return values

    def has_values(name: str) -> bool:
        return name in rows and bool(rows[name].notna().any())

    value = scatter_column("estimate", np.nan)
    codes = scatter_column("code", _MISSING_CODE)
    codes[has_estimate(codes) & ~np.isfinite(value)] = Status.NOT_FINITE
    codes = codes[np.unique(position[0])] if len(rows) else codes
    # A stated cause takes precedence over a missing row or number, and any failure over a success.
    is_implied = np.isin(codes, (_MISSING_CODE, Status.NOT_FINITE))
    rank = np.where(has_estimate(codes), codes != Status.OK, 3 - is_implied)
    return EstimandValues(
        value=value,
        se=scatter_column("se", np.nan) if has_values("se") else None,
        status=codes[rank.argmax(axis=0), np.arange(shape[1])],
        bounds=np.array([scatter_column(name, np.nan) for name in ("lower", "upper")])
        if has_values("lower")
        else None,
        is_boundary=scatter_column("is_boundary", False).any(axis=0) if has_boundary else None,
    )


def _reduce_estimates(
    estimates: list[EstimandValues], elements: tables.Elements, level: float
) -> tuple[moments.Moments, Sample]:
    """Return a cell's sums, by the kernel and the merge of a study. Its sample is every replicate."""
    reference = moments.ReferenceValues(
        true=elements.true,
        null=elements.null,
        direction=elements.direction,
        positive=elements.positive,
        leading=np.array(elements.estimand) == elements.estimand[0],
        z=compute_normal_quantile(level),
    )
    replicate_count = len(estimates[0].status)
    size = min(
        next_power_of_two(replicate_count, _MIN_BATCH_SIZE),
        select_batch_size(2**20, len(elements.true), _MAX_BATCH_SIZE),
    )
    sums: moments.Moments = {}
    sample = Sample(replicate_count)
    for first in range(0, replicate_count, size):
        count = min(size, replicate_count - first)
        batch = jax.tree.map(
            lambda x, first=first: pad_axis(x[..., first : first + size], size, axis=-1), estimates
        )
        batch_sums, limits = moments.accumulate_moments(batch, reference, first, count)
        sums = moments.merge_moments(sums, jax.device_get(batch_sums))
        sample.add(first, jax.device_get(select_details(batch, limits, count)))
    value_range = np.repeat([REAL_RANGE], len(elements.true), axis=0).T
    return sums | sample.summarize(sums, elements.true, value_range), sample


def _check_rows(rows: pd.DataFrame) -> None:
    keys = ["estimator", "estimand", "element", "replicate"]
    if (is_repeated := rows.duplicated(keys)).any():
        estimator, _, element, replicate = rows.loc[is_repeated, keys].iloc[0]
        raise InputError(
            f"Row {rows.index[is_repeated][0]} repeats replicate {replicate} of {element!r} by "
            f"{estimator!r}. Name the columns that distinguish the scenarios in `factors` (--factors)."
        )


def _build_levels(source: EstimateTable) -> tuple[np.ndarray, dict[str, list[Any]]]:
    """Return each row's cell, numbered in order of appearance, and the cells' levels."""
    factors = source.factors
    if not len(factors.columns):
        return np.zeros(len(source.rows), int), {"cell": [0]}
    reserved = measures.list_column_names()
    if clashes := [name for name in factors if name in reserved]:
        raise InputError(
            f"The factor {clashes[0]!r} is named as a result column. Rename it, or omit it from `factors`."
        )
    distinct = factors.drop_duplicates()
    check_limit(len(distinct), MAX_CELLS, "cells", "Name the design's columns in `factors` (--factors).")
    levels: dict[str, list[Any]] = {"cell": list(range(len(distinct)))}
    for name in map(str, factors):
        values = distinct[name].tolist()
        levels["cell_label" if name == "cell" and values != levels["cell"] else name] = values
    return factors.groupby(list(factors), sort=False).ngroup().to_numpy(), levels


def summarize_estimates(
    table: TableSource,
    true_values: Mapping[str, float] | float | None = None,
    *,
    factors: object = None,
    level: float = 0.95,
    null: Mapping[str, float] | float | None = None,
    alternative: str = "two-sided",
) -> EstimateSummary:
    """Compute a study's performance measures from a table of estimates made by any program.

    Args:
        table: A data frame or a file, with a row for each `replicate`, `estimator` and `element`, and the
            `estimate`. Optional columns are `se`, `lower` and `upper`, `status`, `estimand` and `true`.
        true_values: The true value by element, or one for all. It takes precedence over the column `true`.
        factors: The columns that define the cells. By default every other column in which each level has
            several replicates.
        level: Of `lower` and `upper`, and of the Wald intervals that `se` gives where those are absent.
        null: The value that the test behind `power` rejects, by element or one for all.
        alternative: "two-sided", or "less" or "greater" for a one-sided test at half of 1 - `level`.

    >>> table = pd.DataFrame({"replicate": [1, 2, 3], "element": "theta", "estimate": [0.9, 1.1, 1.6]})
    >>> summarize_estimates(table, {"theta": 1.0}).performance[["bias", "median_bias"]].round(2)
       bias  median_bias
    0   0.2          0.1
    """
    level = parse_proportion(level, "level", allow_zero=False)
    direction = DIRECTIONS[validate_choice(alternative, "alternative", DIRECTIONS)]
    if direction and null is None:
        raise InputError("A one-sided `alternative` needs a `null`.")
    source = read_estimates(table, factors)
    rows, causes = _encode_statuses(source.rows)
    if (rows["element"] == "").all():  # the table has one element for each estimand
        is_named = isinstance(true_values, Mapping) and len(true_values) == 1 == rows["estimand"].nunique()
        rows["element"] = (
            format_label(*true_values) if isinstance(true_values, Mapping) and is_named else rows["estimand"]
        )
    hypotheses = _Hypotheses(
        true_values=_parse_values(true_values, "true_values", rows),
        null=_parse_values(null, "null", rows),
        direction=direction,
    )
    names = rows["estimator"].unique().tolist()
    check_limit(len(names), MAX_ESTIMATORS, "estimators", "Summarise them in groups.")
    cell_index, levels = _build_levels(source)
    has_boundary = bool(rows["is_boundary"].any())
    totals = tables.Totals(moments=[], limits=[])
    elements = []
    replicate_labels = []
    for _, cell_rows in rows.groupby(cell_index):
        _check_rows(cell_rows)
        replicate_index, labels = pd.factorize(cell_rows["replicate"], sort=True)
        element_index = cell_rows.groupby(["estimand", "element"], sort=False).ngroup().to_numpy()
        shape = int(element_index.max()) + 1, len(labels)
        remedy = "Give the estimators the same `replicate` numbers, or name more `factors`."
        check_limit(len(names) * shape[0] * shape[1], MAX_ARRAY_SIZE // 4, "estimates in one cell", remedy)
        elements.append(_build_elements(cell_rows, element_index, hypotheses))
        indexed = cell_rows.assign(replicate_index=replicate_index, element_index=element_index)
        estimates = [
            _arrange_estimates(indexed[indexed["estimator"] == name], shape, has_boundary) for name in names
        ]
        sums, sample = _reduce_estimates(estimates, elements[-1], level)
        totals.add_cell(sums, sample)
        replicate_labels.append(labels.to_numpy())
    return EstimateSummary(names, levels, elements, level, totals, causes, replicate_labels, source.notices)
