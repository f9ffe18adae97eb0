"""The result of `fit_nonparametric`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from jaxmarkov.data.output import to_json_value
from jaxmarkov.nonparametric.curves import Curves
from jaxmarkov.results.estimate import Estimate
from jaxmarkov.results.rendering import Renderable, Section
from jaxmarkov.validation import Numbers, Pair, StateValues

_SUMMARY_TIME_COUNT = 4


def select_round_times(start: float, end: float, count: int) -> np.ndarray:
    """Return at most about `count` round, evenly spaced times in (`start`, `end`].

    >>> select_round_times(0, 9.7, 4).tolist()
    [2.0, 4.0, 6.0, 8.0]
    """
    spacing = (end - start) / (count + 1)
    steps = np.array([1, 2, 2.5, 5, 10]) * 10 ** np.floor(np.log10(spacing))
    step = steps[steps >= spacing][0]
    times = (np.arange(start // step, end // step + 2) * step).round(12)
    return times[(times > start) & (times <= end)]


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class NonparametricFit(Renderable):
    """Aalen-Johansen and Nelson-Aalen curves. Its methods are those of `Curves`, for all groups at once.

    Attributes:
        groups: The `Curves` for each value of `by`, or for "all".
        by: The column that defines the groups. If it is set, results have the group as their first axis.
        notices: What was dropped, assumed or converted.
    """

    groups: dict[str, Curves]
    by: str | None
    notices: tuple[str, ...]

    @property
    def _first_group(self) -> Curves:
        return next(iter(self.groups.values()))

    @property
    def states(self) -> list[str]:
        """The state labels, in the order of all results."""
        return list(self._first_group.states)

    @property
    def transitions(self) -> tuple[Pair, ...]:
        """The (from, to) pairs."""
        return self._first_group.transitions

    @property
    def start(self) -> float:
        """The time origin."""
        return self._first_group.start

    @property
    def time_unit(self) -> str:
        """The unit of time, in words."""
        return self._first_group.time_unit

    @property
    def summary_times(self) -> np.ndarray:
        """A few round times within the follow-up of every group."""
        end = min(curves.end for curves in self.groups.values())
        return select_round_times(self.start, end, _SUMMARY_TIME_COUNT)

    def parse_times(self, times: Numbers) -> np.ndarray:
        """Return numbers or dates as values of the time column, none of them before `start`."""
        return self._first_group.parse_times(times, self.start)

    def _stack_values(self, values: list[Any]) -> pd.Series | pd.DataFrame:
        index = pd.Index(self.groups, name=self.by)
        if isinstance(values[0], float):
            return pd.Series(values, index)
        if isinstance(values[0], pd.Series) and values[0].index.name != "time":
            return pd.DataFrame(values, index)
        return pd.concat(values, keys=index)

    def _stack_groups(self, compute: Callable[[Curves], Estimate]) -> Estimate:
        estimates = [compute(curves) for curves in self.groups.values()]
        if self.by is None:
            return estimates[0]
        fields: dict[str, Any] = {
            name: self._stack_values([getattr(estimate, name) for estimate in estimates])
            for name in ("estimate", "lower", "upper", "se")
        }
        notices = dict.fromkeys(notice for estimate in estimates for notice in estimate.notices)
        return dataclasses.replace(estimates[0], **fields, notices=tuple(notices))

    def occupancy(self, times: Numbers | None = None, *, level: float = 0.95) -> Estimate:
        """Return the Aalen-Johansen probability of each state."""
        return self._stack_groups(lambda curves: curves.occupancy(times, level=level))

    def survival(self, times: Numbers | None = None, *, level: float = 0.95) -> Estimate:
        """Return the Aalen-Johansen probability of not being absorbed."""
        return self._stack_groups(lambda curves: curves.survival(times, level=level))

    def length_of_stay(
        self, times: Numbers | None = None, *, rewards: StateValues | None = None, level: float = 0.95
    ) -> Estimate:
        """Return the restricted mean time in each state since `start`, or its total weighted by `rewards`."""
        return self._stack_groups(lambda curves: curves.length_of_stay(times, rewards=rewards, level=level))

    def transition_matrix(
        self, times: Numbers | None = None, *, start: object = None, markov: bool = True, level: float = 0.95
    ) -> Estimate:
        """Return the probability of each state at `times`, given the state at the landmark time `start`."""
        return self._stack_groups(
            lambda curves: curves.transition_matrix(times, start=start, markov=markov, level=level)
        )

    def compute_cumulative_hazard(self, times: Numbers | None = None, *, level: float = 0.95) -> Estimate:
        """Return the Nelson-Aalen cumulative hazard of each transition since `start`."""
        return self._stack_groups(lambda curves: curves.compute_cumulative_hazard(times, level=level))

    def count_at_risk(self, times: Numbers | None = None) -> pd.DataFrame:
        """Return the number of subjects at risk in each transient state."""
        tables = [curves.count_at_risk(times) for curves in self.groups.values()]
        return tables[0] if self.by is None else pd.concat(tables, keys=pd.Index(self.groups, name=self.by))

    def to_dict(self, times: Numbers | None = None, *, level: float = 0.95) -> dict[str, Any]:
        """Return each group's main results in JSON's types, by default at `summary_times`."""
        times = self.summary_times if times is None else times
        groups = {
            name: {
                "at_risk": curves.count_at_risk(times),
                "occupancy": curves.occupancy(times, level=level).to_dict(),
                "length_of_stay": curves.length_of_stay(times, level=level).to_dict(),
                "cumulative_hazard": curves.compute_cumulative_hazard(times, level=level).to_dict(),
            }
            for name, curves in self.groups.items()
        }
        fields = {"states": self.states, "start": self.start, "time_unit": self.time_unit, "by": self.by}
        return to_json_value(fields | {"groups": groups, "notices": self.notices})

    def tabulate_times(self, times: np.ndarray, level: float) -> list[Section]:
        """Return sections with the numbers at risk and the occupancy at `times`."""
        at_risk = self.count_at_risk(np.union1d(times, self.start))
        occupancy = self.occupancy(times, level=level)
        return [Section(title="Numbers at risk", table=at_risk, digits=9), *occupancy.build_sections()]

    def build_sections(self) -> list[Section]:
        """Return the numbers at risk and the occupancy at `summary_times`, and the notices."""
        return [*self.tabulate_times(self.summary_times, 0.95), Section(notices=self.notices)]
