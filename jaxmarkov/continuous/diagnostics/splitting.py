"""Extra rows inside the intervals of `Records`, at which a model is evaluated but nothing was observed."""

from typing import NamedTuple

import numpy as np

from jaxmarkov.continuous.model.segments import Records


class SplitRecords(NamedTuple):
    """Records with inserted rows. Each inserted row copies the row that precedes it."""

    records: Records
    is_inserted: np.ndarray  # [row]
    end_row: np.ndarray  # [row]: index of the original row itself, or of the one that ends its interval


def insert_rows(records: Records, previous_rows: np.ndarray, times: np.ndarray) -> SplitRecords:
    """Insert a copy of each of `previous_rows` at the later `times`, with its time scales advanced."""
    row_count = len(records.time)
    source = np.append(np.arange(row_count), previous_rows)
    time = np.append(records.time, times)
    order = np.lexsort((time, source))
    is_inserted = order >= row_count
    copied = records.take(source[order])
    extended = copied._replace(
        time=time[order],
        first=copied.first & ~is_inserted,
        time_scale_values=copied.time_scale_values + (time[order] - copied.time),
    )
    return SplitRecords(records=extended, is_inserted=is_inserted, end_row=source[order] + is_inserted)


def expand_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + count)` for each pair.

    >>> expand_ranges(np.array([5, 1]), np.array([2, 3])).tolist()
    [5, 6, 1, 2, 3]
    """
    return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
