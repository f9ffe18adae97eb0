"""Estimators that are functions of a replicate's intervals: Ocaña-Riola's initial estimate and a user's."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarkov.core import partition, repairs
from jaxmarkov.core.counts import row_proportions
from jaxmarkov.core.likelihoods.rows import Rows
from jaxmarkov.core.likelihoods.tiles import Kind
from jaxmarkov.core.precision import Values
from jaxmarkov.runtime.batching import round_up_size, select_batch_size
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.study.design import Cell
from jaxmarkov.study.estimators import user_functions
from jaxmarkov.study.estimators.protocol import Estimates
from jaxmarkov.study.sampling.kernels import (
    Visits,
    build_rows_from_counts,
    build_rows_from_visits,
    expand_covariates,
)
from jaxmarkov.study.sampling.sampler import Batch


class RowInputs(NamedTuple):
    """What converts a replicate's data to rows."""

    interval: float
    absorbing: Values  # [state], under the truth
    design: Values | None  # [column, pattern]
    design_map: Values  # [column, the truth's column], for records that hold their covariates


def describe_rows(cell: Cell, design: np.ndarray | None) -> Rows:
    """Return the shapes of the largest `Rows` that a replicate of `cell` can have."""
    state_count = len(cell.initial)
    rows: Rows
    with jax.enable_x64():
        if cell.is_regular:
            counts = jax.ShapeDtypeStruct((cell.pattern_count, state_count, state_count), float)
            rows = jax.eval_shape(build_rows_from_counts, counts, cell.interval, design)
            return rows
        interval_count = cell.max_jump_count + 1 if cell.observation == "exact" else cell.visit_count - 1
        capacity = round_up_size(cell.subject_count * interval_count)
        visits = Visits(
            time=np.zeros((1, 2)),
            state=np.zeros((1, 2), np.int32),
            kind=np.zeros((1, 2), np.int8),
            pattern=np.zeros(1, int),
        )
        rows, _ = jax.eval_shape(
            functools.partial(build_rows_from_visits, capacity=capacity), visits, cell.truth.absorbing, design
        )
    return rows


def count_on_partition(rows: Rows, endpoints: Array, state_count: int) -> partition.Partition:
    """Return Ocaña-Riola's partition of `rows`, which begin and end at `endpoints` [2, row]."""
    begin, end = endpoints
    return partition.partition(rows.origin, rows.destination, begin, end, rows.weight, state_count)


def _select_vector_size(batch: Batch) -> int:
    cpu_size = select_batch_size(2**14, len(batch.cell.initial) ** 2, 16)
    return user_functions.scale_to_device(cpu_size, batch.size)


@Kernel
def estimate_from_rows(
    data: Values | Visits,
    count: int,
    inputs: RowInputs,
    *,
    function: user_functions.TracedFunction,
    capacity: int | None,
    is_panel: bool,
    batch_size: int,
) -> Estimates:
    """Apply `function` to the `Rows` of each of the first `count` replicates."""

    def estimate_replicate(replicate: Array | Visits) -> Estimates:
        if isinstance(replicate, Visits):
            assert capacity is not None
            design = inputs.design
            if design is not None and replicate.covariates is not None:
                replicate, design = expand_covariates(replicate, inputs.design_map)
            rows, _ = build_rows_from_visits(replicate, inputs.absorbing, design, capacity)
        else:
            rows = build_rows_from_counts(replicate, inputs.interval, inputs.design)
        if is_panel:
            rows = rows._replace(kind=jnp.full_like(rows.kind, Kind.PANEL.value))
        return user_functions.unpack_result(function(rows))

    return user_functions.map_replicates(estimate_replicate, data, count, batch_size)


@dataclasses.dataclass(frozen=True, eq=False)
class RowEstimator:
    """A user's function of `Rows`."""

    function: user_functions.TracedFunction
    design: np.ndarray | None  # [column, pattern]
    design_map: np.ndarray  # [column, the truth's column]
    is_panel: bool  # exactly timed records are passed as visits
    has_standard_errors: bool

    def estimate_batch(self, batch: Batch) -> Estimates:
        """Estimate from each replicate of `batch`."""
        cell = batch.cell
        with user_functions.serialize_lapack_calls([self.function]):
            estimates = estimate_from_rows.run_on_device(
                batch.data,
                batch.count,
                RowInputs(
                    interval=cell.interval,
                    absorbing=cell.truth.absorbing,
                    design=self.design,
                    design_map=self.design_map,
                ),
                function=self.function,
                capacity=batch.row_capacity,
                is_panel=self.is_panel,
                batch_size=1 if self.function.calls_lapack else _select_vector_size(batch),
            )
        return estimates if self.has_standard_errors else estimates._replace(covariance=None)


def _estimate_initial_generator(absorbing: Values, capacity: int, visits: Visits) -> Estimates:
    state_count = len(absorbing)
    counted = count_on_partition(*build_rows_from_visits(visits, absorbing, None, capacity), state_count)
    interval, origin, destination = (index.ravel() for index in jnp.indices(counted.counts.shape))
    proportions = row_proportions(counted.counts).ravel()
    rates = partition.initial_estimate(
        origin, destination, counted.lengths[interval], proportions, (counted.lengths > 0).sum(), state_count
    )
    return user_functions.unpack_result(repairs.diagonal_adjustment(rates))


@Kernel
def estimate_initial_generators(
    data: Visits, count: int, absorbing: Values, *, capacity: int, batch_size: int
) -> Estimates:
    """Return Ocaña-Riola's initial estimate for each of the first `count` replicates."""
    estimate_replicate = functools.partial(_estimate_initial_generator, absorbing, capacity)
    return user_functions.map_replicates(estimate_replicate, data, count, batch_size)


class InitialEstimator:
    """Ocaña-Riola's initial estimate, from exact histories."""

    def estimate_batch(self, batch: Batch) -> Estimates:
        """Estimate from each replicate of `batch`."""
        assert batch.row_capacity is not None
        return estimate_initial_generators.run_on_device(
            batch.data,
            batch.count,
            batch.cell.truth.absorbing,
            capacity=batch.row_capacity,
            batch_size=_select_vector_size(batch),
        )
