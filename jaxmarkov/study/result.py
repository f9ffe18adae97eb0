"""A finished study, as tables."""

import functools
import io
import itertools
from typing import Any

import numpy as np
import pandas as pd

from jaxmarkov.errors import InputError, format_list
from jaxmarkov.study.design import check_power_design, find_cell
from jaxmarkov.study.execution.blocks import time_estimator
from jaxmarkov.study.execution.scheduler import list_elements
from jaxmarkov.study.performance import measures
from jaxmarkov.study.performance.stopping import StoppingRule
from jaxmarkov.study.performance.tables import PerformanceTables, Totals
from jaxmarkov.study.plan import Plan
from jaxmarkov.study.sampling.sampler import Sampler
from jaxmarkov.validation import PathLike

_TIMED_BATCHES = 4


class StudyResult(PerformanceTables):
    """The tables of a study. A column that ends in `_mcse` is a measure's Monte Carlo standard error.

    Every table starts with `cell`, the cell's number, and its level of each factor.
    """

    def __init__(
        self,
        plan: Plan,
        replicates: int,
        totals: Totals,
        parquet: PathLike | io.BytesIO | None,
        stopping_rule: StoppingRule | None = None,
    ) -> None:
        super().__init__(plan.names, plan.levels, list_elements(plan), plan.level, totals)
        self.plan = plan
        self.replicates = replicates
        self._parquet = parquet
        self._stopping_rule = stopping_rule

    @functools.cached_property
    def timing(self) -> pd.DataFrame:
        """A row per cell and estimator, with its `seconds` per replicate, without simulating or compiling.

        It is measured on first use, on a few batches that run one at a time on this machine.
        """
        rows = []
        for cell in range(len(self.plan.cells)):
            job = self.plan.build_job(cell)
            size = job.select_batch_size(self.replicates)
            for index, name in enumerate(self.estimator_names):
                starts = range(0, _TIMED_BATCHES * size, size)
                seconds = np.array([time_estimator(job, index, first, size) for first in starts]) / size
                rows.append(
                    {factor: values[cell] for factor, values in self.levels.items()}
                    | {"estimator": name, "timed": _TIMED_BATCHES * size, "seconds": seconds.mean()}
                    | {"seconds_mcse": seconds.std(ddof=1) / np.sqrt(_TIMED_BATCHES)}
                )
        return pd.DataFrame(rows)

    @functools.cached_property
    def per_replicate(self) -> pd.DataFrame:
        """A row per cell, estimator, replicate and element. Failed replicates keep their rows and cause."""
        if self._parquet is None:
            raise InputError("The estimates of single replicates were not kept. Run with per_replicate=True.")
        return pd.read_parquet(self._parquet)

    def data(self, replicate: int, cell: int | None = None, **levels: object) -> pd.DataFrame:
        """Regenerate one replicate's data. Name its cell by number, or by levels such as `subjects=50`."""
        return Sampler(find_cell(self.plan.cells, cell, levels), self.plan.seed).build_table(replicate)

    def sample_size(self, power: float = 0.8) -> pd.DataFrame:
        """Return the subjects needed for a power, interpolated between the design's numbers of subjects.

        It is NaN where those do not bracket the power. The Monte Carlo error is by the delta method.
        `jaxmarkov.find_sample_size` needs no grid.
        """
        check_power_design(any(cell.has_initial for cell in self.plan.cells))
        if "subjects" not in self.levels:
            raise InputError("A sample size needs a design with the factor `subjects`.")
        table = self.performance.dropna(subset="power").sort_values("subjects", kind="stable")
        if table.empty or not 0 < power < 1:
            raise InputError(
                "A sample size needs a `power` between 0 and 1, and an estimand with a null value."
            )
        keys = [name for name in self.plan.levels if name not in ("cell", "subjects")] + [
            "estimator",
            "estimand",
            "element",
        ]
        rows = [
            (
                *key,
                power,
                *measures.interpolate_sample_size(
                    power, *group[["subjects", "power", "with_se"]].to_numpy(float).T
                ),
            )
            for key, group in table.groupby(keys, sort=False)
        ]
        return pd.DataFrame(rows, columns=[*keys, "power", "subjects", "subjects_mcse"])

    def to_dict(self) -> dict[str, Any]:
        """Return the settings and the notices, and each table as a list of rows."""
        return {"replicates": self.replicates, "seed": self.plan.seed, **super().to_dict()}

    def _describe_source(self) -> str:
        varying = ("cell", "truth", *self.factors)
        constant_levels = [f"{name} {x[0]}" for name, x in self.levels.items() if name not in varying]
        settings = ", ".join([*constant_levels, f"seed {self.plan.seed}"])
        devices = f" Computed on {', '.join(self.totals.devices)}." if self.totals.devices else ""
        return f"{self._describe_size()}: {settings}.{devices}"

    @property
    def notices(self) -> list[str]:
        """What was done to the truths' matrices to make them valid, and what the measures omit or hide."""
        notices = [notice for truth in self.plan.targets for notice in truth.notices]
        for truth, targets in self.plan.targets.items():
            has_value = ~np.isnan(targets.true)
            if elements := dict.fromkeys(itertools.compress(targets.element, ~has_value)):
                notices.append(f"`true_values` omits {format_list(elements)}, which is thus not estimated.")
            for name, is_estimated in zip(self.plan.names, self.plan.is_estimated[truth], strict=True):
                if elements := dict.fromkeys(itertools.compress(targets.element, has_value & ~is_estimated)):
                    notices.append(f"The estimator {name!r} does not estimate {format_list(elements)}.")
        if any(
            not cell.has_initial and np.isfinite(self.plan.targets[cell.truth].null).any()
            for cell in self.plan.cells
        ):
            notices.append("Power is not reported, because it depends on `initial`, which is not set.")
        if any("0 range" not in moments for moments in self.totals.moments):
            notices.append(
                "Some checkpoints are from version 0.1, so medians, outliers, interval widths and `boundary` "
                "may be missing. Choose another `out` to compute them."
            )
        if self._stopping_rule:
            notices += self._stopping_rule.describe_misses(self.totals.moments, self.elements)
        return list(dict.fromkeys([*notices, *super().notices]))
