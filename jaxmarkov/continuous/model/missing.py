"""Missing covariates: which intervals need them, and substitutes where none does."""

import dataclasses
from collections.abc import Mapping

import numpy as np
import pandas as pd

from jaxmarkov.continuous.model.state_space import StateSpace
from jaxmarkov.data import Histories
from jaxmarkov.data.histories import EXACT, PANEL
from jaxmarkov.data.notices import Notice
from jaxmarkov.data.read_options import format_count
from jaxmarkov.errors import format_list


def _find_dependent_intervals(
    space: StateSpace,
    origin_mask: np.ndarray,
    code: np.ndarray,
    kind: np.ndarray,
    is_misclassifiable: np.ndarray,
) -> np.ndarray:
    """Mask the rows whose next interval's likelihood depends on the exit rates of `origin_mask`."""
    state_mask, code = space.expand_codes(code, is_misclassifiable)
    reachable = space.compute_possible_intervals(single_jump=False)[PANEL]
    can_pass_through = (state_mask @ reachable * origin_mask) @ (reachable @ state_mask.T) > 0
    is_exact = np.roll(kind, -1) == EXACT
    return np.where(is_exact, (state_mask @ origin_mask > 0)[code], can_pass_through[code, np.roll(code, -1)])


def drop_incomplete_intervals(
    histories: Histories,
    space: StateSpace,
    origin_masks: Mapping[str, np.ndarray],
    is_misclassifiable: np.ndarray,
) -> Histories:
    """Drop each interval whose likelihood needs a value that is missing at its first row.

    Args:
        histories: The rows.
        space: The model's states.
        origin_masks: For each column, a mask of the states that have an exit rate which depends on it.
        is_misclassifiable: Mask of the rows that may be misclassified.
    """
    code = np.array([space.codes.index(state) for state in histories.states])[histories.state]
    is_last = np.append(histories.first[1:], True)
    is_single_row = histories.first & is_last
    missing_masks = {
        name: pd.isna(histories.columns[name])
        & np.where(
            is_last,
            is_single_row,
            _find_dependent_intervals(space, mask, code, histories.kind, is_misclassifiable),
        )
        for name, mask in origin_masks.items()
    }
    is_dropped = np.any(list(missing_masks.values()), axis=0)  # by the row that starts the interval
    if not is_dropped.any():
        return histories
    index = np.arange(len(is_dropped))

    def find_latest(mask: np.ndarray) -> np.ndarray:
        return np.maximum.accumulate(np.where(mask, index, -1))

    # The true state at a misclassified row depends on the intervals before it, so a history that has
    # begun can resume only at a row whose state is known.
    has_begun = find_latest(~is_dropped) >= find_latest(histories.first)
    can_resume = histories.first | ~is_misclassifiable
    is_dropped |= (find_latest(is_dropped & has_begun) >= find_latest(can_resume)) & ~is_last
    first = histories.first | np.roll(is_dropped, 1)
    is_unused = first & (is_dropped | (is_last & ~is_single_row))
    reason = f"with a missing {format_list(name for name, mask in missing_masks.items() if mask.any())}"
    histories = dataclasses.replace(histories, first=first)
    if (ends_history := is_dropped & ~is_unused).any():
        message = f"Left out {format_count(ends_history.sum(), 'interval')} after a row {reason}."
        histories = histories.add_notices(Notice(message, identifiers=histories.format_rows(ends_history)))
    return histories.drop(is_unused, f"in intervals {reason}")


def fill_unused_values(histories: Histories, values: np.ndarray, rate: float) -> np.ndarray:
    """Fill the missing values, on which the likelihood does not depend, for predictions and simulation.

    A row takes its subject's previous value, or else the next one, advanced by `rate` per unit of time.
    Subjects with no value take those of other subjects, evenly spaced over the data.
    """
    is_missing = pd.isna(values)
    if not is_missing.any():
        return values
    known_rows = np.flatnonzero(~is_missing & ~np.append(histories.first[1:], True))
    by_subject = pd.Series(known_rows, known_rows).reindex(range(len(values))).groupby(histories.subject)
    subject_source = by_subject.ffill().fillna(by_subject.bfill()).to_numpy()
    has_subject_value = ~np.isnan(subject_source)
    fallback_source = known_rows[
        histories.subject.astype(np.int64) * len(known_rows) // len(histories.subjects)
    ]
    source = np.where(has_subject_value, subject_source, fallback_source).astype(int)
    if not rate:
        return values[source]
    return values[source] + rate * has_subject_value * (histories.time - histories.time[source])
