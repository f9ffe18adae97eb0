"""Reading and checking a CSV file, beside a bare `pandas.read_csv` that checks nothing."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from bench.harness import Result, time_call
from jaxmarkov.data import load_histories

VISITS = 10
STATES = 20


def _simulate_panel(rng, row_count, kind):
    """Return a table of `rows` visits: "sorted", "shuffled", or with "text and dates"."""
    subject = np.repeat(np.arange(row_count // VISITS), VISITS)
    days = rng.integers(1, 700, (row_count // VISITS, VISITS)).cumsum(axis=1).ravel()
    table = pa.table(
        {"id": subject, "time": (days / 365.25).round(6), "state": rng.integers(1, STATES + 1, row_count)}
    )
    if kind == "shuffled":
        return table.take(rng.permutation(row_count))
    if kind == "text and dates":
        names = pa.array([f"P{number:07}" for number in range(row_count // VISITS)])
        dates = pa.array(pd.date_range("2000-01-01", periods=days.max() + 1).strftime("%d/%m/%Y"))
        stages = pa.array([f"stage {number}" for number in range(STATES + 1)])
        return pa.table(
            {"id": names.take(subject), "time": dates.take(days), "state": stages.take(table["state"])}
        )
    return table


def _compare_with_pandas(rng, row_count, kind):
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "panel.csv")
        pyarrow.csv.write_csv(
            _simulate_panel(rng, row_count, kind), path, pyarrow.csv.WriteOptions(quoting_style="none")
        )
        # The cost of fresh memory varies widely from call to call, so the median needs several.
        budget = row_count / 1_000_000
        histories, first_seconds, seconds = time_call(lambda: load_histories(path), budget)
        frame, _, peer_seconds = time_call(lambda: pd.read_csv(path), budget)
    counts = {str(state): count for state, count in frame["state"].value_counts().items()}
    results_agree = counts == dict(zip(histories.states, np.bincount(histories.state), strict=True))
    results_agree &= (
        len(histories.subjects) == row_count // VISITS
        and (np.diff(histories.time) > 0)[~histories.first[1:]].all()
    )
    return Result(
        f"Read and check {row_count:,} rows, {kind}",
        "python",
        seconds,
        first_seconds,
        "pandas.read_csv",
        peer_seconds,
        1 / 3,
        bool(results_agree),
    )


def run(reference, rng, quick):
    large = 1_000_000 if quick else 10_000_000
    small = _compare_with_pandas(rng, large // 10, "sorted")
    yield small
    result = _compare_with_pandas(rng, large, "sorted")
    yield result
    yield Result(
        f"Read and check {large:,} rows, against a tenth of them",
        "python",
        result.seconds,
        peer_name=f"ours on {large // 10:,} rows",
        peer_seconds=small.seconds,
        target=1 / 12,
    )
    for kind in ("shuffled", "text and dates"):
        yield _compare_with_pandas(rng, large, kind)
