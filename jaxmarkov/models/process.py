"""A continuous-time Markov process with a known intensity matrix."""

from collections.abc import Mapping, Sized

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from jaxmarkov.data.discounting import UNITS_PER_YEAR
from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError
from jaxmarkov.models.chain import Chain
from jaxmarkov.models.markov_model import MarkovModel
from jaxmarkov.models.matrices import LabelledMatrix, label_matrix, parse_intensity_matrix
from jaxmarkov.models.traces import (
    Discount,
    Trace,
    build_reward_tables,
    check_trace_size,
    parse_schedule,
    parse_time_unit,
    select_annual_discount,
)
from jaxmarkov.validation import (
    MAX_INT32,
    InitialDistribution,
    Labels,
    TableSource,
    parse_initial_distribution,
    parse_integer,
    parse_positive,
)

# The cost of an exact path is proportional to its jump count.
_MAX_PATH_JUMPS = 1e7
_MAX_TOTAL_JUMPS = 10**11
_MAX_TIMES = 1_000_000


def _parse_times(times: ArrayLike) -> np.ndarray:
    count = len(times) if isinstance(times, Sized) and not isinstance(times, np.ndarray) else np.size(times)
    check_limit(count, _MAX_TIMES, "`times`", "Use fewer times.")
    parsed = np.array([parse_positive(time, "times", allow_zero=True) for time in np.ravel(times).tolist()])
    if not len(parsed) or (np.diff(parsed) <= 0).any():
        raise InputError("`times` must be one or more times, in increasing order.")
    return parsed


class Process(MarkovModel):
    """A process to analyse and to simulate from. Times are in the unit of the rates.

    Args:
        q: The intensity matrix, with origins as rows: an array, a DataFrame or a file. The diagonal
            may be left at zero, and the rows of absorbing states left out.
        states: Labels for the states.
        time_unit: The unit of time of the rates, such as "days". It is used for discounting only.
        read_options: The options of `data.read_matrix`, such as `decimal`, `sheet` and `block`.

    >>> Process([[0, 0.5], [0, 0]], states=["well", "dead"]).sojourn().to_dict()
    {'well': 2.0, 'dead': inf}
    """

    def __init__(
        self, q: TableSource, states: Labels = None, *, time_unit: str | None = None, **read_options: object
    ) -> None:
        super().__init__(parse_intensity_matrix(q, states, **read_options))
        self.time_unit = parse_time_unit(time_unit)

    @property
    def intensity(self) -> pd.DataFrame:
        """The intensity matrix."""
        return label_matrix(self.values, self.states)

    def sojourn(self) -> pd.Series:
        """Return the mean sojourn time in each state."""
        from jaxmarkov.models.kernels import compute_sojourn

        return self._build_series(compute_sojourn(self.values), "sojourn")

    def mean_recurrence(self) -> pd.Series:
        """Return the expected time between entries into each state; infinite if transient or absorbing."""
        return self._compute_recurrence_times(self._off_diagonal.sum(axis=1))

    def jump_chain(self) -> Chain:
        """Return the chain of the states entered, one step for each jump."""
        from jaxmarkov.models.kernels import compute_next_state

        return Chain(compute_next_state(self.values) + np.diag(~self._off_diagonal.any(axis=1)), self.states)

    def transition_matrix(self, t: float = 1.0) -> pd.DataFrame:
        """Return the probabilities of being in each state after a time `t`."""
        t = parse_positive(t, "t", allow_zero=True)
        from jaxmarkov.models.kernels import compute_exponential

        return label_matrix(compute_exponential(self.values, t), self.states)

    def chain(self, cycle: float = 1.0) -> Chain:
        """Return the chain of the states observed at intervals of `cycle`."""
        matrix = self.transition_matrix(parse_positive(cycle, "cycle")).to_numpy()
        return Chain(matrix, self.states, cycle_length=cycle, time_unit=self.time_unit)

    def simulate(
        self,
        subjects: int,
        times: ArrayLike,
        *,
        seed: int | None = None,
        initial: InitialDistribution | None = None,
    ) -> np.ndarray:
        """Return the states [subjects, times] of exact paths, as indices into `states`.

        Subjects start at time 0 from `initial`: a state, or values by state (by default equal).
        """
        subjects = parse_integer(subjects, "subjects", 1, MAX_INT32)
        times = _parse_times(times)
        start = parse_initial_distribution(initial, self.states)
        jump_count = times[-1] * self._stationary.sum(axis=0) @ self._off_diagonal.sum(axis=1)
        if jump_count > _MAX_PATH_JUMPS:
            raise InputError(
                f"A path would make over {_MAX_PATH_JUMPS:,.0f} jumps. Use `.chain(cycle).simulate`."
            )
        remedy = "Use fewer `subjects`, or `.chain(cycle).simulate`."
        check_limit(int(subjects * jump_count), _MAX_TOTAL_JUMPS, "jumps to simulate", remedy)
        from jaxmarkov.models.simulation import parse_seed, simulate_process_visits

        return simulate_process_visits(self.values, start, subjects, times, parse_seed(seed))

    def trace(
        self,
        times: ArrayLike,
        initial: InitialDistribution,
        *,
        rewards: Mapping[str, object] | None = None,
        changes: Mapping[float, TableSource] | None = None,
        unit_length: float | None = None,
        time_unit: str | None = None,
        discount: Discount = 0.0,
        annual_discount: Discount | None = None,
    ) -> Trace:
        """Propagate a cohort, and integrate its discounted rewards exactly: no correction is needed.

        Args:
            times: The times to report. The cohort starts at 0, and the last is the horizon.
            initial: A state, or the number or proportion that starts in each.
            rewards: By name, the reward per unit of time in each state; or a row of them for each step.
            changes: Intensity matrices that replace the process's, as {time from which it holds: matrix}.
            unit_length: The unit of time in years. It is used for discounting only.
            time_unit: In place of `unit_length`, the unit's name. By default the process's.
            discount: As `annual_discount`, but time with no unit is in years.
            annual_discount: The annual rate, such as 0.035; or one for each reward.
        """
        times = np.union1d(0.0, _parse_times(times))
        start = self._parse_cohort(initial)
        check_trace_size(len(times), self.values.size)
        if unit_length is not None and time_unit is not None:
            raise InputError("Pass either `unit_length` or `time_unit`, not both.")
        unit = parse_time_unit(time_unit) or self.time_unit
        unit_years = (
            1 / UNITS_PER_YEAR[unit or "years"]
            if unit_length is None
            else parse_positive(unit_length, "unit_length")
        )
        discount = select_annual_discount(discount, annual_discount, has_unit=bool(unit or unit_length))
        tables = build_reward_tables(rewards, discount, self.states, len(times) - 1)
        base_matrix = LabelledMatrix(self.values, self.states, self.notices)
        start_times, generators, notices = parse_schedule(base_matrix, changes or {}, parse_intensity_matrix)
        breaks = np.union1d(times, start_times[start_times < times[-1]])
        # A first segment of length 0 gives the values at time 0.
        segments = (
            generators[np.searchsorted(start_times, np.append(0.0, breaks[:-1]), "right") - 1],
            np.diff(breaks, prepend=0),
        )
        report_indices = np.searchsorted(breaks, times)
        from jaxmarkov.models.kernels import propagate_schedule

        reward_columns = {
            name: (
                values
                * np.diff(start @ propagate_schedule(*segments, rate * unit_years)[1][report_indices], axis=0)
            ).sum(axis=1)
            for name, (values, rate) in tables.items()
        }
        index = pd.Index(times, name="time")
        occupancy = pd.DataFrame(
            start @ propagate_schedule(*segments, 0.0)[0][report_indices], index, list(self.states)
        )
        return Trace(occupancy=occupancy, rewards=pd.DataFrame(reward_columns, index[1:]), notices=notices)
