"""A user's JAX function of a whole replicate and a random key."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarkov.core.precision import Values
from jaxmarkov.runtime.batching import select_batch_size
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.study.design import Cell
from jaxmarkov.study.estimators import user_functions
from jaxmarkov.study.estimators.protocol import ESTIMATOR_STREAM, Estimates
from jaxmarkov.study.sampling.kernels import RandomStream, Visits, get_covariates
from jaxmarkov.study.sampling.sampler import Batch, Sampler


class Replicate(NamedTuple):
    """One replicate's records as [subject, record]. Each subject's come first, in order of time."""

    subject: Array  # numbered from 1, as in `StudyResult.data`
    time: Array
    state: Array  # the index of the state; -1 in the padding
    kind: Array  # of `core.likelihoods.tiles.Kind`
    covariates: dict[str, Array]
    is_recorded: Array  # False in the padding, where `time`, `kind` and `covariates` are 0


class ReplicateLayout(NamedTuple):
    """The static description of a `Replicate`."""

    covariate_names: tuple[str, ...]
    subject_count: int | None  # None keeps every row of the visits


def _build_replicate(visits: Visits, design: Values, layout: ReplicateLayout) -> Replicate:
    subjects = slice(layout.subject_count)
    order = jnp.argsort(visits.state[subjects] < 0, axis=1, stable=True)
    state = jnp.take_along_axis(visits.state[subjects], order, axis=1)
    is_recorded = state >= 0

    def move_padding_last(values: Values) -> Array:
        return jnp.where(is_recorded, jnp.take_along_axis(values[subjects], order, axis=1), 0)

    covariates = map(move_padding_last, get_covariates(visits, design))
    return Replicate(
        subject=1 + jnp.indices(state.shape)[0],
        time=move_padding_last(visits.time),
        state=state,
        kind=move_padding_last(visits.kind),
        covariates=dict(zip(layout.covariate_names, covariates, strict=True)),
        is_recorded=is_recorded,
    )


def _convert_key(key: Array) -> Array:
    """Return a Threefry key, which every sampler of `jax.random` accepts."""
    return jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")


def _build_layout(cell: Cell) -> ReplicateLayout:
    return ReplicateLayout(
        covariate_names=tuple(cell.truth.covariates),
        subject_count=cell.subject_count if cell.truth.simulator is None else None,
    )


def describe_arguments(cell: Cell) -> tuple[Replicate, Array]:
    """Return the shapes of the arguments that the user's function receives."""
    visits = Sampler(cell, 0).describe_visits()
    with jax.enable_x64():
        replicate = jax.eval_shape(
            lambda x: _build_replicate(x, cell.truth.design, _build_layout(cell)), visits
        )
        return replicate, jax.eval_shape(lambda: _convert_key(jax.random.key(0)))


@Kernel
def estimate_from_records(
    data: Visits,
    source: RandomStream,
    count: int,
    design: Values,
    *,
    function: user_functions.TracedFunction,
    layout: ReplicateLayout,
    batch_size: int,
) -> Estimates:
    """Apply `function` to the records and the key of each of the first `count` replicates."""

    def estimate_replicate(item: tuple[Visits, Array]) -> Estimates:
        visits, key = item
        return user_functions.unpack_result(
            function(_build_replicate(visits, design, layout), _convert_key(key))
        )

    items = data, source.make_keys(ESTIMATOR_STREAM)
    return user_functions.map_replicates(estimate_replicate, items, count, batch_size)


@dataclasses.dataclass(frozen=True, eq=False)
class RecordEstimator:
    """A user's function of a `Replicate` and a key."""

    function: user_functions.TracedFunction
    has_standard_errors: bool

    def estimate_batch(self, batch: Batch) -> Estimates:
        """Estimate from each replicate of `batch`."""
        sampler = batch.sampler
        numbers = batch.first + np.minimum(np.arange(batch.size), batch.count - 1)
        cpu_size = select_batch_size(2**15, batch.data.time.size // batch.size, 16)
        with user_functions.serialize_lapack_calls([self.function]):
            estimates = estimate_from_records.run_on_device(
                batch.data,
                RandomStream(seed=sampler.seed, stream=sampler.stream, numbers=numbers),
                batch.count,
                batch.cell.truth.design,
                function=self.function,
                layout=_build_layout(batch.cell),
                batch_size=1
                if self.function.calls_lapack
                else user_functions.scale_to_device(cpu_size, batch.size),
            )
        return estimates if self.has_standard_errors else estimates._replace(covariance=None)
