"""The status that each replicate carries in place of an exception."""

from enum import IntEnum


class Status(IntEnum):
    """How a computation ended. Outside `core`, results show the name in lower case."""

    OK = 0
    # Optimisers
    RUNNING = 1
    STEP_LIMIT = 2
    STALLED = 3  # no step gains, yet the point is not a verified maximum
    NOT_FINITE = 4
    OUT_OF_REACH = 5  # rate x time is too large for the `Series` in use: run again with a longer one
    # Roots
    COMPLEX = 6
    DEFECTIVE = 7
    NEGATIVE_ENTRIES = 8
    NEGATIVE_EIGENVALUE = 9
    DEFECTIVE_AT_ZERO = 10
    # Estimates from counts
    NO_DATA = 11
    SINGULAR = 12  # a zero eigenvalue, which has no logarithm
    # Studies
    EXCEPTION = 13  # a Python estimator raised one
