"""A discrete-time Markov chain with a known transition matrix."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pandas as pd

from jaxmarkov.data.discounting import UNITS_PER_YEAR
from jaxmarkov.errors import InputError
from jaxmarkov.models.markov_model import MarkovModel
from jaxmarkov.models.matrices import LabelledMatrix, label_matrix, parse_stochastic_matrix
from jaxmarkov.models.traces import (
    UNKNOWN_UNIT,
    Discount,
    Trace,
    build_reward_tables,
    check_trace_size,
    compute_cycle_weights,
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


def matrix_power(values: np.ndarray, steps: int) -> np.ndarray:
    """Return transition matrices [..., from, to] over `steps` cycles, with rows that still sum to 1."""
    power = np.linalg.matrix_power(values, steps)
    return power / power.sum(axis=-1, keepdims=True)


class Chain(MarkovModel):
    """A chain to analyse and to simulate from. Times are in cycles.

    Args:
        p: The transition matrix, with origins as rows: an array, a DataFrame or a file. It may be
            rounded, in percent, or without the rows of absorbing states.
        states: Labels for the states.
        cycle_length: The length of a cycle, in `time_unit`. It is used for discounting only.
        time_unit: The unit of `cycle_length`, such as "months".
        read_options: The options of `data.read_matrix`, such as `decimal`, `sheet` and `block`.

    >>> Chain([[0.75, 0.25], [0, 1]], states=["well", "dead"]).absorption_times().to_dict()
    {'well': 4.0}
    """

    def __init__(
        self,
        p: TableSource,
        states: Labels = None,
        *,
        cycle_length: float = 1.0,
        time_unit: str | None = None,
        **read_options: object,
    ) -> None:
        super().__init__(parse_stochastic_matrix(p, states, stacks=False, **read_options))
        self.cycle_length = parse_positive(cycle_length, "cycle_length")
        self.time_unit = parse_time_unit(time_unit)

    @property
    def matrix(self) -> pd.DataFrame:
        """The one-cycle transition matrix."""
        return label_matrix(self.values, self.states)

    @property
    def periods(self) -> tuple[int, ...]:
        """The period of each of `classes`: 1 if aperiodic, 0 if no return is possible."""
        periods = []
        for members in self._class_masks:
            adjacency = self.values[np.ix_(members, members)] > 0
            distance = np.where(np.arange(len(adjacency)) == 0, 0, -1)
            depth = 0
            while (distance < 0).any():
                distance[adjacency[distance == depth].any(axis=0) & (distance < 0)] = depth + 1
                depth += 1
            # The period is the gcd of distance[from] + 1 - distance[to] over the class's transitions.
            periods.append(int(np.gcd.reduce((distance[:, None] + 1 - distance)[adjacency])))
        return tuple(periods)

    @property
    def ergodic(self) -> bool:
        """Whether the chain is irreducible and aperiodic."""
        return self.periods == (1,)

    def transition_matrix(self, steps: int = 1) -> pd.DataFrame:
        """Return the matrix over an integer number of cycles. `convert` gives any other length."""
        return label_matrix(
            matrix_power(self.values, parse_integer(steps, "steps", 0, MAX_INT32)), self.states
        )

    def mean_recurrence(self) -> pd.Series:
        """Return the expected number of cycles to return to each state; infinite if it is transient."""
        return self._compute_recurrence_times(1.0)

    def simulate(
        self,
        subjects: int,
        steps: int,
        *,
        seed: int | None = None,
        initial: InitialDistribution | None = None,
        every: int = 1,
    ) -> np.ndarray:
        """Return paths [subjects, steps + 1] as indices into `states`.

        Args:
            subjects: The number of paths.
            steps: The number of transitions in each.
            seed: The same seed and sizes give the same paths.
            initial: A state, or values by state. By default all are equally likely.
            every: The number of cycles that a step spans.
        """
        subject_count = parse_integer(subjects, "subjects", 1, MAX_INT32)
        step_count = parse_integer(steps, "steps", 0, MAX_INT32)
        matrix = matrix_power(self.values, parse_integer(every, "every", 1, MAX_INT32))
        distribution = parse_initial_distribution(initial, self.states)
        from jaxmarkov.models.simulation import parse_seed, simulate_chain_paths

        return simulate_chain_paths(matrix, distribution, subject_count, step_count, parse_seed(seed))

    def _compute_cycle_years(self, cycle_length: float | None, time_unit: str | None) -> float | None:
        """Return the length of a cycle in years for the arguments of `trace`, or None if no unit is known."""
        unit = parse_time_unit(time_unit)
        if cycle_length is not None:
            return parse_positive(cycle_length, "cycle_length") / UNITS_PER_YEAR[unit or "years"]
        unit = unit or self.time_unit
        return None if unit is None else self.cycle_length / UNITS_PER_YEAR[unit]

    def trace(
        self,
        cycles: int,
        initial: InitialDistribution,
        *,
        rewards: Mapping[str, object] | None = None,
        changes: Mapping[int, TableSource]
        | Sequence[TableSource]
        | Callable[[int], TableSource]
        | None = None,
        cycle_length: float | None = None,
        time_unit: str | None = None,
        discount: Discount = 0.0,
        annual_discount: Discount | None = None,
        half_cycle: bool = False,
    ) -> Trace:
        """Propagate a cohort, and sum its discounted rewards.

        Args:
            cycles: The horizon.
            initial: A state, or the number or proportion that starts in each.
            rewards: By name, the reward for one cycle in each state; or a row of them for each cycle.
            changes: Matrices that replace the chain's: {first cycle: matrix}, a list with one for each
                cycle (the last one persists), or a function of the cycle. Cycles count from 0.
            cycle_length: In years, or in the `time_unit` passed with it. By default the chain's.
            time_unit: The unit of the cycle length, such as "months". By default the chain's.
            discount: As `annual_discount`, but a cycle length of at most 1 with no unit is in years.
            annual_discount: The annual rate, such as 0.035; or one for each reward.
            half_cycle: Average the discounted rewards at the two ends of each cycle. Otherwise a
                cycle's reward is counted at its start.
        """
        cycles = parse_integer(cycles, "cycles", 1, 1_000_000)
        check_trace_size(cycles, self.values.size if callable(changes) else len(self.states))
        cycle_years = self._compute_cycle_years(cycle_length, time_unit)
        discount = select_annual_discount(discount, annual_discount, has_unit=cycle_years is not None)
        tables = build_reward_tables(rewards, discount, self.states, cycles)
        if cycle_years is None:
            cycle_years = self.cycle_length
            if cycle_years > 1 and any(rate for _, rate in tables.values()):
                raise InputError(f"The chain's cycle length is {cycle_years:g}. {UNKNOWN_UNIT}")
        if callable(changes):
            changes = [changes(cycle) for cycle in range(cycles)]
        pairs = (
            changes.items() if isinstance(changes, Mapping) else enumerate(() if changes is None else changes)
        )
        start_times, matrices, notices = parse_schedule(
            LabelledMatrix(self.values, self.states, self.notices),
            {parse_integer(cycle, "changes", 0, MAX_INT32): matrix for cycle, matrix in pairs},
            parse_stochastic_matrix,
        )
        rows = [self._parse_cohort(initial)]
        for matrix_index in np.searchsorted(start_times, np.arange(cycles), "right") - 1:
            rows.append(rows[-1] @ matrices[matrix_index])
        index = pd.RangeIndex(cycles + 1, name="cycle")
        occupancy = np.array(rows)
        reward_columns = {}
        for name, (values, rate) in tables.items():
            start_weights, end_weights = compute_cycle_weights(cycles, rate * cycle_years, half_cycle)
            discounted = start_weights[:, None] * occupancy[:-1] + end_weights[:, None] * occupancy[1:]
            reward_columns[name] = (values * discounted).sum(axis=1)
        return Trace(
            occupancy=pd.DataFrame(occupancy, index, list(self.states)),
            rewards=pd.DataFrame(reward_columns, index[1:]),
            notices=notices,
        )
