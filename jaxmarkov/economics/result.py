"""The result of `analyze_cost_effectiveness`."""

import dataclasses
from typing import Any

import numpy as np
import pandas as pd

from jaxmarkov.data.output import to_json_value
from jaxmarkov.errors import InputError
from jaxmarkov.inference.intervals import Bounds, compute_normal_quantile, compute_percentile_bounds
from jaxmarkov.results.estimate import Estimate
from jaxmarkov.results.rendering import Renderable, Section
from jaxmarkov.validation import Numbers, parse_list, parse_positive, validate_choice

_THRESHOLD_COUNT = 101


def _find_frontier(costs: np.ndarray, qalys: np.ndarray) -> tuple[list[int], list[str]]:
    """Return the indices of the efficient strategies and each one's status, for input sorted by cost."""
    status = ["dominated"] * len(costs)
    frontier: list[int] = []

    def compute_icer(first: int, second: int) -> float:
        return float((costs[second] - costs[first]) / (qalys[second] - qalys[first]))

    for index in range(len(costs)):
        if frontier and qalys[index] <= qalys[frontier[-1]]:
            continue
        while len(frontier) > 1 and compute_icer(*frontier[-2:]) > compute_icer(frontier[-1], index):
            status[frontier.pop()] = "extendedly dominated"
        frontier.append(index)
        status[index] = "efficient"
    return frontier, status


def _parse_thresholds(thresholds: Numbers) -> np.ndarray:
    values = [parse_positive(value, "threshold", allow_zero=True) for value in parse_list(thresholds)]
    if not values:
        raise InputError("Give at least one threshold: the most that a QALY may cost.")
    return np.array(values)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class CostEffectiveness(Renderable):
    """Each strategy's discounted cost and QALYs per person. Estimates are means over the draws.

    Attributes:
        costs, qalys: A row for each draw, and a column for each strategy.
        horizon: In years.
        notices: What was assumed or converted.
    """

    costs: pd.DataFrame
    qalys: pd.DataFrame
    horizon: float
    notices: tuple[str, ...] = ()

    @property
    def table(self) -> pd.DataFrame:
        """The strategies by increasing cost. Each efficient one has its ICER against the previous one.

        A strategy is "dominated" if another gives at least its QALYs for at most its cost, and "extendedly
        dominated" if a mixture of two others does.
        """
        table = pd.DataFrame({"cost": self.costs.mean(), "qaly": self.qalys.mean()})
        table = table.sort_values(["cost", "qaly"], ascending=[True, False])
        frontier, status = _find_frontier(table["cost"].to_numpy(), table["qaly"].to_numpy())
        increments = table.iloc[frontier].diff()
        return table.assign(icer=increments["cost"] / increments["qaly"], status=status)

    def compute_differences(self, reference: str | None = None) -> tuple[str, pd.DataFrame, pd.DataFrame]:
        """Return the reference (by default the first strategy), and the draws of the others' increments.

        The two tables hold incremental costs and incremental QALYs.
        """
        names = list(self.costs)
        name = validate_choice(names[0] if reference is None else reference, "reference", names)
        costs, qalys = (
            values.drop(columns=name).sub(values[name], axis=0) for values in (self.costs, self.qalys)
        )
        return name, costs, qalys

    def _summarize_draws(self, draws: np.ndarray, axes: list[pd.Index], title: str, level: float) -> Estimate:
        compute_normal_quantile(level)  # validates `level`
        mean = draws.mean(axis=0)
        missing = np.full_like(mean, np.nan)
        bounds = Bounds(estimate=mean, lower=missing, upper=missing, se=missing)
        if len(draws) > 1:
            bounds = compute_percentile_bounds(mean, draws, level)
        return Estimate.from_bounds(bounds, axes, title, level)

    def compute_increments(self, reference: str | None = None, *, level: float = 0.95) -> Estimate:
        """Return each strategy's cost and QALYs minus those of `reference`, with percentile intervals."""
        name, costs, qalys = self.compute_differences(reference)
        axes = [costs.columns, pd.Index(["cost", "qaly"], name="outcome")]
        return self._summarize_draws(np.stack([costs, qalys], axis=2), axes, f"Increments over {name}", level)

    def compute_net_benefit(
        self, threshold: float, reference: str | None = None, *, level: float = 0.95
    ) -> Estimate:
        """Return the incremental net monetary benefit over `reference`: `threshold` x QALYs - cost."""
        threshold = parse_positive(threshold, "threshold", allow_zero=True)
        name, costs, qalys = self.compute_differences(reference)
        title = f"Net monetary benefit over {name}, at {threshold:,.10g} per QALY"
        return self._summarize_draws((threshold * qalys - costs).to_numpy(), [costs.columns], title, level)

    def compute_acceptability(self, thresholds: Numbers | None = None) -> pd.DataFrame:
        """Return the share of draws in which each strategy has the highest net benefit. Ties share a draw.

        By default the thresholds run from 0 to three times the largest ICER, or to 100,000 if none exists.
        """
        if thresholds is None:
            largest = self.table["icer"].max()
            thresholds = np.linspace(0, 3 * largest if largest > 0 else 100_000, _THRESHOLD_COUNT)
        values = _parse_thresholds(thresholds)
        costs = self.costs.to_numpy().T
        qalys = self.qalys.to_numpy().T
        shares = []
        for threshold in values:
            benefit = threshold * qalys - costs
            is_best = benefit == benefit.max(axis=0)
            shares.append((is_best / is_best.sum(axis=0)).mean(axis=1))
        return pd.DataFrame(shares, pd.Index(values, name="threshold"), self.costs.columns)

    def to_dict(self) -> dict[str, Any]:
        """Return the table and the increments in JSON's types."""
        fields = {"horizon": self.horizon, "draw_count": len(self.costs), "strategies": self.table}
        return to_json_value(
            fields | {"increments": self.compute_increments().to_dict(), "notices": self.notices}
        )

    def build_sections(self) -> list[Section]:
        """Return the table, the increments over the first strategy, and the notices."""
        title = f"Discounted cost and QALYs per person over {self.horizon:g} years"
        if len(self.costs) > 1:
            title += f": means of {len(self.costs):,} draws"
        return [
            Section(title=title, table=self.table, digits=5),
            *self.compute_increments().build_sections(),
            Section(notices=self.notices),
        ]
