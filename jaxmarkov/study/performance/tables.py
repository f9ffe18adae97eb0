"""The tables of performance measures, for a study's replicates or for estimates from elsewhere."""

import abc
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.data import format_number, write_csv
from jaxmarkov.results.rendering import Renderable, Section
from jaxmarkov.study.performance import measures
from jaxmarkov.study.performance.moments import Moments
from jaxmarkov.study.performance.sample import OUTLIER_FACTOR, Sample
from jaxmarkov.validation import PathLike

TABLES = ("summary", "performance", "comparisons", "failures")
# The zip plots show the intervals of this many replicates, in this many cells.
_MAX_PLOTTED_REPLICATES = 400
_MAX_PLOTTED_CELLS = 24
_MAX_DISPLAYED_ROWS = 120  # rows of a printed table


class Totals(NamedTuple):
    """The merged results of a run, by cell."""

    moments: list[Moments]
    limits: list[dict[int, np.ndarray]]  # by estimator: [2, element, replicate] for the first replicates
    resumed: int = 0  # replicates that came from checkpoints
    devices: tuple[str, ...] = ()  # the kinds of device that computed the other replicates

    def add_cell(self, moments: Moments, sample: Sample) -> None:
        """Append the results of the next cell."""
        is_plotted = len(self.moments) < _MAX_PLOTTED_CELLS
        self.moments.append(moments)
        self.limits.append(sample.get_limits(_MAX_PLOTTED_REPLICATES) if is_plotted else {})


class Elements(NamedTuple):
    """What is estimated in one cell. Every field is by element."""

    estimand: list[str]
    element: list[str]
    true: np.ndarray
    null: np.ndarray  # NaN where there is no test
    direction: np.ndarray  # of the alternative hypothesis, as in `ReferenceValues`
    positive: np.ndarray


def format_with_mcse(value: float, error: float) -> str:
    """Write a measure to the two digits of its Monte Carlo standard error, which follows in brackets.

    >>> format_with_mcse(0.123456, 0.00789), format_with_mcse(3e-18, 1e-19), format_with_mcse(1.0, 0.0)
    ('0.1235 (0.0079)', '0', '1')
    """
    if not 1e-14 < error < np.inf:  # nothing varies but rounding
        return format_number(round(value, 14), 4)
    if not 1e-6 < error < 1e5:
        return f"{value:.3g} ({error:.1g})"
    decimals = max(1 - int(np.floor(np.log10(error))), 0)
    return f"{value:z.{decimals}f} ({error:.{decimals}f})"


def describe_tests(level: float, directions: Iterable[int]) -> str:
    """Return the name and the level of the tests whose alternatives have `directions`."""
    tests = {
        False: f"the two-sided Wald test at the {1 - level:.3g} level",
        True: f"the one-sided Wald test at the {(1 - level) / 2:.3g} level",
    }
    return " or ".join(tests[is_one_sided] for is_one_sided in sorted(set(map(bool, directions))))


class PerformanceTables(Renderable):
    """Performance measures. A column that ends in `_mcse` is a measure's Monte Carlo standard error.

    Every table starts with `cell`, the cell's number, and its level of each factor.
    """

    def __init__(
        self,
        estimator_names: list[str],
        levels: dict[str, list[Any]],
        elements: Sequence[Elements],
        level: float,
        totals: Totals,
    ) -> None:
        self.estimator_names = estimator_names
        self.levels = levels
        self.elements = elements
        self.level = level
        self.totals = totals

    def _build_table(
        self, compute_columns: Callable[[Moments, Elements], Iterable[measures.Columns]]
    ) -> pd.DataFrame:
        parts = []
        cell_indices = []
        for index, (elements, moments) in enumerate(zip(self.elements, self.totals.moments, strict=True)):
            for columns in compute_columns(moments, elements):
                arrays = np.broadcast_arrays(*map(np.atleast_1d, columns.values()))
                parts.append(dict(zip(columns, arrays, strict=True)))
                cell_indices += [index] * len(parts[-1]["estimator"])
        levels = {name: np.array(values)[np.array(cell_indices, int)] for name, values in self.levels.items()}
        return pd.DataFrame(
            levels | {name: np.concatenate([part[name] for part in parts]) for name in (parts or [{}])[0]}
        )

    def _build_estimator_table(
        self, compute_columns: Callable[[Moments, int, Elements], measures.Columns]
    ) -> pd.DataFrame:
        return self._build_table(
            lambda moments, elements: (
                {"estimator": name} | compute_columns(moments, index, elements)
                for index, name in enumerate(self.estimator_names)
            )
        )

    @functools.cached_property
    def summary(self) -> pd.DataFrame:
        """A row per cell and estimator. `failed` is relative to `replicates`; the rest use `estimated`."""
        return self._build_estimator_table(lambda moments, index, _: measures.compute_summary(moments, index))

    @functools.cached_property
    def performance(self) -> pd.DataFrame:
        """A row per cell, estimator and element. Measures use the count before them as denominator."""
        return self._build_estimator_table(
            lambda moments, index, elements: (
                {"estimand": elements.estimand, "element": elements.element}
                | measures.compute_performance(moments, index, elements.true, elements.null)
            )
        )

    def _build_failures(self) -> pd.DataFrame:
        return self._build_estimator_table(
            lambda moments, index, _: measures.tabulate_failures(moments, index)
        )

    @functools.cached_property
    def failures(self) -> pd.DataFrame:
        """A row per cell, estimator and cause of failure, with the number of a replicate to inspect."""
        return self._build_failures()

    @functools.cached_property
    def comparisons(self) -> pd.DataFrame:
        """Each estimator against each earlier one, over the `pairs` of replicates where both succeeded."""
        names = self.estimator_names
        return self._build_table(
            lambda moments, elements: (
                {
                    "estimator": names[index],
                    "baseline": names[baseline],
                    "estimand": [*elements.estimand, elements.estimand[0]],
                    "element": [*elements.element, "total"],
                    **measures.compute_comparison(moments, baseline, index),
                }
                for baseline, index in itertools.combinations(range(len(names)), 2)
            )
        )

    @property
    def factors(self) -> list[str]:
        """The factors that have more than one level."""
        return [name for name, values in self.levels.items() if name != "cell" and len(set(values)) > 1]

    @property
    def replicate_counts(self) -> list[int]:
        """The number of replicates in each cell."""
        return [int(moments["0 status"][0].sum()) for moments in self.totals.moments]

    def to_dict(self) -> dict[str, Any]:
        """Return the level and the notices, and each table as a list of rows."""
        tables = {name: getattr(self, name).to_dict("records") for name in TABLES}
        return {"level": self.level, **tables, "notices": self.notices}

    def to_csv(self, directory: PathLike) -> None:
        """Write each table to a CSV file of its name, in an existing `directory`."""
        for name in TABLES:
            write_csv(getattr(self, name), Path(directory) / f"{name}.csv")

    def format_measures(self, table: pd.DataFrame, labels: list[str], measured: list[str]) -> pd.DataFrame:
        """Return the varying factors, the `labels`, and the `measured` columns with their errors as text."""
        present = [name for name in measured if table[name].notna().any() or len(measured) == 1]
        displayed = table[[*(name for name in self.factors if name not in measured), *labels]].assign(
            **{
                name: list(map(format_with_mcse, table[name], table[f"{name}_mcse"], strict=True))
                for name in present
            }
        )
        return displayed.rename(columns=lambda name: name.replace("_", " ")).reset_index(drop=True)

    def _describe_size(self) -> str:
        counts = self.replicate_counts
        size = " to ".join(f"{count:,}" for count in sorted({min(counts), max(counts)}))
        return f"{size} replicates in " + (
            f"each of {len(counts):,} cells" if len(counts) > 1 else "one cell"
        )

    @abc.abstractmethod
    def _describe_source(self) -> str:
        """Return the first sentences of `heading`."""

    @property
    def heading(self) -> str:
        """The size and the settings, in a few sentences."""
        brackets = "Brackets hold Monte Carlo standard errors, unless a table says otherwise."
        return f"{self._describe_source()} {brackets}"

    def _describe_outliers(self) -> list[str]:
        """Return a notice for each estimator that has estimates far from the others."""
        notices = []
        for index, name in enumerate(self.estimator_names):
            outliers = [measures.count_outliers(moments, index) for moments in self.totals.moments]
            count = sum(int(counts.sum()) for counts, _ in outliers)
            if not count:
                continue
            cell = int(np.argmax([distances.max() for _, distances in outliers]))
            element = int(outliers[cell][1].argmax())
            label = self.elements[cell].element[element]
            moments = self.totals.moments[cell]
            median = self.elements[cell].true[element] + moments[f"{index} median"][0, element]
            extreme = max(moments[f"{index} range"][:, element], key=lambda value: abs(value - median))
            is_sampled = any(
                (sums[f"{index} outliers"][0] < sums[f"{index} error"][0]).any()
                for sums in self.totals.moments
                if f"{index} outliers" in sums
            )
            notices.append(
                f"The estimator {name!r} has {'at least ' * is_sampled}{count:,} outlying "
                f"estimate{'s' * (count > 1)}, over {OUTLIER_FACTOR} interquartile ranges from the median. "
                f"The most extreme is {extreme:.4g}, for {label} in cell {cell}, "
                f"where the median is {median:.4g}. Outliers can dominate `bias`, `empirical_se` and `mse`: "
                "see `outliers` and `median_bias`."
            )
        return notices

    @property
    def notices(self) -> list[str]:
        """What a reader of the tables should know."""
        return self._describe_outliers()

    def build_tables(self) -> list[tuple[str, pd.DataFrame]]:
        """Return the main results as (caption, table), with the measures as text."""
        has_boundary = bool((self.summary["boundary"] > 0).any())
        overall = self.format_measures(
            self.summary, ["estimator"], ["failed", *["boundary"] * has_boundary, "total_deviation"]
        )
        caption = "Share of replicates that failed, and mean sum of |estimate - truth| over the rest."
        displayed = [(caption + " `boundary` is the share of fits on the boundary." * has_boundary, overall)]
        rows = self._select_displayed_rows()
        labels = ["estimator"] * (len(self.estimator_names) > 1) + ["element", "true"]
        if rows.duplicated(["cell", "estimator", "element"]).any():
            labels.insert(-2, "estimand")
        if 0 < len(rows) <= _MAX_DISPLAYED_ROWS:
            measured = ["bias", *["median_bias"] * bool((rows["outliers"] > 0).any()), "coverage"]
            caption = "Bias and coverage, over the replicates that gave an estimate."
            displayed.append((caption, self.format_measures(rows, labels, measured)))
        if 0 < len(tested := rows.dropna(subset="power")) <= _MAX_DISPLAYED_ROWS:
            directions = np.concatenate([item.direction[~np.isnan(item.null)] for item in self.elements])
            caption = f"Power of {describe_tests(self.level, directions)}."
            displayed.append((caption, self.format_measures(tested, labels, ["power"])))
        if len(self.failures):
            rules = {"count": "sum"} | ({"message": "first"} if "message" in self.failures else {})
            causes = self.failures.groupby(["estimator", "cause"], sort=False, as_index=False).agg(rules)
            displayed.append((f"Failures among {sum(self.replicate_counts):,} replicates.", causes))
        return displayed

    def _select_displayed_rows(self) -> pd.DataFrame:
        return self.performance[self.performance["with_se"] > 0]

    def build_sections(self) -> list[Section]:
        """Return the heading and the notices, then each of `tables`."""
        tables = [
            Section(title=caption, table=table, show_index=False) for caption, table in self.build_tables()
        ]
        return [Section(paragraphs=[self.heading], notices=self.notices), *tables]
