"""Estimators that are functions of a replicate's counts: roots, repaired logarithms and a user's."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarkov.core import estimators, repairs
from jaxmarkov.core.counts import row_proportions
from jaxmarkov.core.precision import Values
from jaxmarkov.core.roots import Root, Rule, matrix_log
from jaxmarkov.core.status import Status
from jaxmarkov.runtime.batching import select_batch_size
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.study.estimators import user_functions
from jaxmarkov.study.estimators.protocol import Estimates
from jaxmarkov.study.sampling.sampler import Batch

type CountFunction = Callable[..., object]


def _repair_logarithm(repair: Callable[[Array], Array], counts: Array, interval: Array) -> Root:
    logarithm = matrix_log(row_proportions(counts))
    status = jnp.where(logarithm.status == Status.NEGATIVE_ENTRIES, jnp.int32(Status.OK), logarithm.status)
    status = jnp.where(counts.sum() > 0, status, jnp.int32(Status.NO_DATA))
    return Root(matrix=repair(logarithm.matrix / interval), status=status)


def estimate_diagonal_adjustment(counts: Array, interval: Array) -> Root:
    """Return the logarithm of the proportions, repaired on its diagonal."""
    return _repair_logarithm(repairs.diagonal_adjustment, counts, interval)


def estimate_weighted_adjustment(counts: Array, interval: Array) -> Root:
    """Return the logarithm of the proportions, repaired in proportion to its entries."""
    return _repair_logarithm(repairs.weighted_adjustment, counts, interval)


def estimate_nearest_generator(counts: Array, interval: Array) -> Root:
    """Return the generator that is nearest to the logarithm of the proportions."""
    return _repair_logarithm(repairs.nearest_generator, counts, interval)


@Kernel
def estimate_from_counts(
    replicates: tuple[Values, ...],
    count: int,
    shared: tuple[Values | float, ...],
    *,
    function: CountFunction,
    has_standard_errors: bool,
    batch_size: int,
) -> Estimates:
    """Apply `function(counts, *shared, *rest)` to each of the first `count` `replicates` (counts, *rest).

    If `function` returns no covariance, it is the infinitesimal jackknife's: the delta method with
    each count's variance taken as the count.
    """

    @jax.jit
    def apply_function(counts: Array, *rest: Array) -> tuple[Values, Estimates]:
        result = user_functions.unpack_result(function(counts, *shared, *rest))
        return result.estimate.ravel(), result

    def estimate_replicate(arguments: tuple[Array, ...]) -> Estimates:
        if not has_standard_errors:
            return apply_function(*arguments)[1]._replace(covariance=None)
        if jax.eval_shape(apply_function, *arguments)[1].covariance is not None:
            return apply_function(*arguments)[1]
        jacobian, result = jax.jacfwd(apply_function, has_aux=True)(*arguments)
        counts = arguments[0]
        factor = jnp.where(counts > 0, jacobian * jnp.sqrt(counts), 0.0).reshape(len(jacobian), -1)
        return result._replace(covariance=factor @ factor.T)

    return user_functions.map_replicates(estimate_replicate, replicates, count, batch_size)


def _select_vector_size(batch: Batch, is_expensive: bool) -> int:
    cpu_size = select_batch_size(2**14, len(batch.cell.initial) ** 2, 128 if is_expensive else 512)
    return user_functions.scale_to_device(cpu_size, batch.size)


@dataclasses.dataclass(frozen=True)
class CountEstimator:
    """`function(counts, interval, *constants)`, for the records that are one interval apart."""

    function: CountFunction
    has_standard_errors: bool
    constants: tuple[int, ...] = ()  # traced, so that estimators which differ in them share a program

    def estimate_batch(self, batch: Batch) -> Estimates:
        """Estimate from each replicate of `batch`."""
        vector_size = _select_vector_size(batch, self.has_standard_errors)
        with user_functions.serialize_lapack_calls([self.function]):
            return estimate_from_counts.run_on_device(
                (batch.counts,),
                batch.count,
                (batch.cell.interval, *self.constants),
                function=self.function,
                has_standard_errors=self.has_standard_errors,
                batch_size=1 if user_functions.calls_lapack([self.function]) else vector_size,
            )


def build_root_estimator(rule: Rule, has_standard_errors: bool) -> CountEstimator:
    """Return the estimator that takes a root of the row proportions by `rule`."""
    return CountEstimator(estimators.estimate_by_rule, has_standard_errors, (rule.value,))
