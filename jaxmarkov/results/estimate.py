"""A labelled value with its interval."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxmarkov.data.display import format_number
from jaxmarkov.data.output import format_csv, to_json_value, write_csv
from jaxmarkov.results.rendering import Renderable, Section

# A float, Series or DataFrame. The type depends on the arguments of the call that returns the `Estimate`.
type LabelledValues = Any

_VALUE_FIELDS = ("estimate", "se", "lower", "upper")


def label_array(values: np.ndarray, axes: Sequence[pd.Index]) -> float | pd.Series | pd.DataFrame:
    """Return a float, a Series, or a DataFrame whose columns are the last of `axes`."""
    if not axes:
        return float(values.item())
    if len(axes) == 1:
        return pd.Series(values.ravel(), axes[0])
    index = axes[0]
    if len(axes) > 2:
        index = pd.MultiIndex.from_product([axis.to_flat_index() for axis in axes[:-1]])
    return pd.DataFrame(values.reshape(len(index), -1), index, axes[-1])


def _build_label_columns(index: pd.Index, default_name: str) -> pd.DataFrame:
    return index.to_frame(index=False).set_axis([name or default_name for name in index.names], axis=1)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Estimate(Renderable):
    """A value with its uncertainty. The four values are DataFrames, Series or floats of one shape.

    >>> Estimate(2.5, 1.9, 3.3, 0.35, "Mean sojourn time (years)")
    Mean sojourn time (years), with 95% intervals
    2.5 (1.9, 3.3)
    """

    estimate: LabelledValues
    lower: LabelledValues
    upper: LabelledValues
    se: LabelledValues
    title: str  # the quantity and its unit
    level: float = 0.95
    notices: tuple[str, ...] = ()

    @classmethod
    def from_bounds(
        cls,
        bounds: Sequence[np.ndarray],
        axes: Sequence[pd.Index],
        title: str,
        level: float,
        notices: tuple[str, ...] = (),
    ) -> Estimate:
        """Label the arrays (estimate, lower, upper, se) in `bounds` with `axes`."""
        estimate, lower, upper, se = (label_array(values, axes) for values in bounds)
        return cls(
            estimate=estimate, lower=lower, upper=upper, se=se, title=title, level=level, notices=notices
        )

    def _flatten_field(self, name: str) -> np.ndarray:
        value = getattr(self, name)
        return np.full(np.size(self.estimate), np.nan) if value is None else np.asarray(value, float).ravel()

    def _build_labels(self) -> list[pd.DataFrame]:
        """Return, for each axis, the labels of the flattened values."""
        if isinstance(self.estimate, pd.DataFrame):
            row_count, column_count = self.estimate.shape
            columns = self.estimate.columns[np.tile(np.arange(column_count), row_count)]
            return [
                _build_label_columns(self.estimate.index.repeat(column_count), "from"),
                _build_label_columns(columns, "to"),
            ]
        if isinstance(self.estimate, pd.Series):
            return [_build_label_columns(self.estimate.index, "state")]
        return []

    def to_frame(self) -> pd.DataFrame:
        """Return a row for each value: its labels, then estimate, se, lower and upper."""
        values = pd.DataFrame({name: self._flatten_field(name) for name in _VALUE_FIELDS})
        return pd.concat([*self._build_labels(), values], axis=1)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str | None:
        """Write `to_frame()` to `path`, or return it as text if `path` is None."""
        if path is None:
            return format_csv(self.to_frame())
        write_csv(self.to_frame(), path)
        return None

    def to_dict(self) -> dict[str, Any]:
        """Return all fields in JSON's types. A matrix is {from: {to: value}}."""
        return to_json_value(
            {field.name: getattr(self, field.name) for field in dataclasses.fields(Estimate)}
        )

    @property
    def heading(self) -> str:
        """The title, with the confidence level if there are intervals."""
        has_interval = not np.isnan(self._flatten_field("lower")).all()
        return f"{self.title}, with {100 * self.level:g}% intervals" if has_interval else self.title

    def _format_values(self, digits: int = 3) -> tuple[list[str], list[str]]:
        """Return the flattened estimates and intervals as text. A missing or zero-width interval is ""."""
        estimates = [format_number(value, digits) for value in self._flatten_field("estimate")]
        intervals = [
            ""
            if np.isnan(lower) or lower == upper
            else f"({format_number(lower, digits)}, {format_number(upper, digits)})"
            for lower, upper in zip(self._flatten_field("lower"), self._flatten_field("upper"), strict=True)
        ]
        return estimates, intervals

    def cells(self, digits: int = 3) -> str | pd.Series | pd.DataFrame:
        """Return the values as text such as "0.25 (0.21, 0.3)", in the shape of `estimate`."""
        texts = [" ".join(pair).rstrip() for pair in zip(*self._format_values(digits), strict=True)]
        if isinstance(self.estimate, pd.DataFrame):
            return pd.DataFrame(
                np.reshape(texts, self.estimate.shape), self.estimate.index, self.estimate.columns
            )
        if isinstance(self.estimate, pd.Series):
            return pd.Series(texts, self.estimate.index)
        return ", ".join(texts)

    def _generate_narrow_tables(self) -> Iterator[pd.DataFrame]:
        """Yield a matrix with its intervals on a second line, then a table with a row for each entry."""
        if not isinstance(self.estimate, pd.DataFrame):
            return
        estimates, intervals = self._format_values()
        row_count, column_count = self.estimate.shape
        lines = np.reshape([estimates, intervals], (2, row_count, column_count)).swapaxes(0, 1)
        lines = lines.reshape(-1, column_count)
        index = self.estimate.index
        # pandas prints a repeated label of a MultiIndex as blank.
        levels = [index.get_level_values(level).repeat(2) for level in range(index.nlevels)]
        levels[-1] = levels[-1].astype(object).where(np.arange(len(lines)) % 2 == 0, "")
        stacked_index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else levels[0]
        yield pd.DataFrame(lines, stacked_index, self.estimate.columns)[(lines != "").any(axis=1)]
        long_index = pd.MultiIndex.from_frame(pd.concat(self._build_labels(), axis=1))
        table = pd.DataFrame({"estimate": estimates, "interval": intervals}, long_index)
        yield table if any(intervals) else table[["estimate"]]

    def build_sections(self) -> list[Section]:
        """Return one section with the heading, the values and the notices."""
        cells = self.cells()
        if isinstance(cells, str):
            return [Section(title=self.heading, paragraphs=[cells, *self.notices])]
        return [
            Section(
                title=self.heading,
                table=cells,
                paragraphs=self.notices,
                generate_narrow_tables=self._generate_narrow_tables,
            )
        ]
