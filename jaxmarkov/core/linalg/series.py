"""The truncation of the uniformisation series, and the schedules that fits choose it from."""

import dataclasses
import functools
import math
from collections.abc import Sequence

# The Poisson probability that a series may omit.
_TAIL_PROBABILITY = 1e-14


@dataclasses.dataclass(frozen=True)
class Series:
    """The amount of work for a matrix exponential. It is static under `jit`.

    Attributes:
        terms: Poisson terms. One more is added for each state, so that the longest path
            through the states is as accurate as the shortest.
        squarings: Doublings of the time that the terms cover.
        linear: Use I + tQ, Ocaña-Riola's approximation, in place of the exponential.
    """

    terms: int = 14
    squarings: int = 50
    linear: bool = False

    @functools.cached_property
    def max_unscaled_rate_time(self) -> float:
        """The largest rate x time that the terms cover without squaring."""
        rate_time = 0.0
        for _ in range(60):  # the fixed point of Poisson(terms; rate_time) = _TAIL_PROBABILITY
            log_power = math.log(_TAIL_PROBABILITY) + math.lgamma(self.terms + 1) + rate_time
            rate_time = math.exp(log_power / self.terms)
        return rate_time

    @property
    def max_rate_time(self) -> float:
        """The largest rate x time at which the result is accurate to about 1e-13."""
        return math.inf if self.linear else self.max_unscaled_rate_time * 2.0**self.squarings

    def count_terms(self, state_count: int) -> int:
        """Return the number of powers of R in the sum, the zeroth included."""
        return 2 if self.linear else self.terms + state_count - 1

    def get_power_grid(self, state_count: int) -> tuple[int, int]:
        """Return numbers of coarse and fine powers whose product is at least `count_terms`."""
        term_count = self.count_terms(state_count)
        fine_count = min(term_count, 8 if self.terms < 128 else 16)
        return -(-term_count // fine_count), fine_count


# Covers a rate x time of 7e14.
FULL = Series()
LINEAR = Series(squarings=0, linear=True)

# Each schedule is in increasing order of `max_rate_time` and of cost.
# For users of `core.fit_intensities`: rate x time 23, 600 and 7e14.
LADDER = (Series(64, 0), Series(14, 10), FULL)
# For tiles that share a table of powers, which excludes squaring.
SHARED_PATTERN_SCHEDULE = (Series(16, 0), Series(24, 0), Series(40, 0), Series(64, 0), Series(256, 0))
# For rows that have a generator each, and carry one row of P until squaring is needed.
ROW_SCHEDULE = (Series(28, 0), Series(64, 0), Series(14, 16), FULL, Series(14, 200))
# For whole matrices, where squaring is cheaper than further terms.
MATRIX_SCHEDULE = (Series(12, 3), Series(12, 7), Series(14, 12), FULL)


def select_series(schedule: Sequence[Series], rate_time: float) -> Series | None:
    """Return the first series of `schedule` that covers `rate_time`, or None.

    >>> select_series(MATRIX_SCHEDULE, 10.0)
    Series(terms=12, squarings=7, linear=False)
    """
    return next((series for series in schedule if series.max_rate_time >= rate_time), None)
