"""Tests of order and of homogeneity (Anderson and Goodman, 1957), as sums of contingency-table tests.

Transitions that span different numbers of cycles go in different tables.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxmarkov.data import format_number
from jaxmarkov.discrete.transitions import ObservedTransitions
from jaxmarkov.errors import InputError
from jaxmarkov.results.rendering import Renderable, Section


@dataclasses.dataclass(frozen=True, repr=False)
class ChiSquare(Renderable):
    """Pearson's and the likelihood-ratio statistic for the hypothesis `null`, with their p-values."""

    null: str
    pearson: float
    likelihood_ratio: float
    df: int
    p_pearson: float
    p_likelihood_ratio: float
    notices: tuple[str, ...] = ()

    def build_sections(self) -> list[Section]:
        """Return the statistics and the notices."""
        text = (
            f"Test that {self.null}: Pearson {format_number(self.pearson)} "
            f"(p = {format_number(self.p_pearson, 3)}), "
            f"likelihood ratio {format_number(self.likelihood_ratio)} "
            f"(p = {format_number(self.p_likelihood_ratio, 3)}), on {self.df} degrees of freedom."
        )
        return [Section(paragraphs=[text], notices=self.notices)]


def compute_independence_test(
    null: str,
    strata: Sequence[np.ndarray],
    row: np.ndarray,
    column: np.ndarray,
    weight: np.ndarray | float = 1.0,
) -> ChiSquare:
    """Test that `row` and `column` are independent within strata. Empty rows and columns are dropped."""
    from scipy.special import chdtrc

    keys = [f"stratum {i}" for i in range(len(strata))]
    table = pd.DataFrame({**dict(zip(keys, strata, strict=True)), "row": row, "column": column, "n": weight})
    cells = table[table.n > 0].groupby([*keys, "row", "column"], as_index=False).n.sum()
    df = int((cells.groupby(keys)[["row", "column"]].nunique() - 1).prod(axis=1).sum())
    if not df:
        raise InputError(
            f"The data cannot test that {null}: there is nothing to compare. More visits are needed."
        )
    row_totals, column_totals, stratum_totals = (
        cells.groupby([*keys, *margin]).n.transform("sum") for margin in (["row"], ["column"], [])
    )
    expected = row_totals * column_totals / stratum_totals
    pearson = max(float((cells.n**2 / expected).sum() - cells.n.sum()), 0.0)
    ratio = max(2 * float((cells.n * np.log(cells.n / expected)).sum()), 0.0)
    notices = (
        ("Many expected counts are under 5, so the p-values are approximate.",)
        if (expected < 5).mean() > 0.2
        else ()
    )
    return ChiSquare(
        null=null,
        pearson=pearson,
        likelihood_ratio=ratio,
        df=df,
        p_pearson=float(chdtrc(df, pearson)),
        p_likelihood_ratio=float(chdtrc(df, ratio)),
        notices=notices,
    )


def compute_memoryless_test(counts: np.ndarray) -> ChiSquare:
    """Test order 0 against order 1, from counts [gap, from, to]."""
    gap, origin, destination = np.indices(counts.shape).reshape(3, -1)
    return compute_independence_test(
        "the next state is independent of the current one", [gap], origin, destination, counts.ravel()
    )


def compute_order_test(transitions: ObservedTransitions, order: int) -> ChiSquare:
    """Test that the last `order` states suffice, against one more."""
    has_history = (
        np.convolve(transitions.gap > 0, np.ones(order + 1, int))[: len(transitions.gap)] == order + 1
    )
    end_rows = np.flatnonzero(has_history)
    strata = [transitions.state[end_rows - lag] for lag in range(1, order + 1)]
    strata += [transitions.gap[end_rows - lag] for lag in range(order)]
    return compute_independence_test(
        f"the chain is of order {order}",
        strata,
        transitions.state[end_rows - order - 1],
        transitions.state[end_rows],
    )


def compute_time_homogeneity_test(transitions: ObservedTransitions, block_count: int | None) -> ChiSquare:
    """Test that the matrix is the same in each block of consecutive steps."""
    end_rows = np.flatnonzero(transitions.gap)
    steps, rank = np.unique(transitions.compute_steps()[end_rows - 1], return_inverse=True)
    block_count = block_count or (len(steps) if len(steps) <= 20 and len(end_rows) > len(steps) else 4)
    if block_count > len(steps):
        raise InputError(f"Transitions start at only {len(steps)} times, too few for {block_count} blocks.")
    strata = [transitions.state[end_rows - 1], transitions.gap[end_rows]]
    null = f"the matrix is the same in {block_count} blocks of time"
    return compute_independence_test(
        null, strata, rank * block_count // len(steps), transitions.state[end_rows]
    )


def compute_group_homogeneity_test(groups: Sequence[tuple[np.ndarray, np.ndarray]]) -> ChiSquare:
    """Test that groups share one matrix, from each one's counts [gap, from, to] and cycles [gap]."""
    cells = [
        (cycles[gap], origin, group, destination, counts[gap, origin, destination])
        for group, (counts, cycles) in enumerate(groups)
        for gap, origin, destination in np.argwhere(counts)
    ]
    gap_cycles, origin, group, destination, weight = np.array(cells).T
    return compute_independence_test(
        "the matrix is the same in every group", [gap_cycles, origin], group, destination, weight
    )
