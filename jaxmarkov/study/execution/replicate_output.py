"""Per-replicate output in bounded memory: a Parquet file that grows block by block."""

import contextlib
import functools
import io
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxmarkov.data import write_atomically
from jaxmarkov.study.estimands import has_estimate
from jaxmarkov.study.execution.blocks import Block, Job
from jaxmarkov.study.performance.measures import format_status
from jaxmarkov.study.performance.moments import STATUS_CODE_COUNT, clip_status
from jaxmarkov.validation import PathLike

if TYPE_CHECKING:
    import pyarrow as pa


def _build_table(
    names: list[str], levels: dict[str, list[Any]], cell: int, job: Job, first: int, details: Block
) -> pa.Table:
    """Return a block's estimates with a row for each estimator, replicate and element."""
    import pyarrow as pa

    def encode_labels(labels: list[str], index: np.ndarray) -> pa.DictionaryArray:
        distinct, codes = np.unique(labels, return_inverse=True)
        return pa.DictionaryArray.from_arrays(codes.astype(np.int32)[index], distinct.tolist())

    status = clip_status(np.array([details[f"{index} status"] for index in range(len(names))]))
    shape = (*status.shape, len(job.targets.true))
    estimator, replicate, element = (index.ravel() for index in np.indices(shape))
    values = np.full((4, *shape), np.nan)
    for index in range(len(names)):
        values[0, index] = details[f"{index} value"].T
        if f"{index} se" in details:
            values[1, index] = details[f"{index} se"].T
        if f"{index} limits" in details:
            values[2:, index] = details[f"{index} limits"].swapaxes(1, 2)
    values[:, ~has_estimate(status)] = np.nan
    cell_index = np.full(len(element), cell)
    return pa.table(
        {
            **{
                name: encode_labels(labels, cell_index)
                if isinstance(labels[0], str)
                else np.array(labels)[cell_index]
                for name, labels in levels.items()
            },
            "estimator": encode_labels(names, estimator),
            "replicate": first + replicate,
            "status": encode_labels(
                [*map(format_status, range(STATUS_CODE_COUNT)), "not_estimated"],
                np.where(
                    job.is_estimated[estimator, element], status[estimator, replicate], STATUS_CODE_COUNT
                ),
            ),
            "estimand": encode_labels(job.targets.estimand, element),
            "element": encode_labels(job.targets.element, element),
            "true": job.targets.true[element],
            **dict(zip(("estimate", "se", "lower", "upper"), values.reshape(4, -1), strict=True)),
        }
    )


@contextlib.contextmanager
def open_parquet_writer(
    target: PathLike | io.BytesIO, names: list[str], levels: dict[str, list[Any]]
) -> Iterator[Callable[[int, Job, int, Block], None]]:
    """Yield a function that appends (cell, job, first replicate, details) to a Parquet file or buffer."""
    from pyarrow.parquet import ParquetWriter

    with contextlib.ExitStack() as stack:
        sink = target if isinstance(target, io.BytesIO) else stack.enter_context(write_atomically(target))
        writers: list[ParquetWriter] = []
        build_table = functools.partial(_build_table, names, levels)

        def append(cell: int, job: Job, first: int, details: Block) -> None:
            table = build_table(cell, job, first, details)
            if not writers:
                writers.append(stack.enter_context(ParquetWriter(sink, table.schema)))
            writers[0].write_table(table)

        yield append
