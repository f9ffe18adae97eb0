"""The log-likelihood of stacks of blocks as a JAX function, for reverse-mode autodiff."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.likelihoods.clusters import Clusters
from jaxmarkov.core.likelihoods.forward import Sequences
from jaxmarkov.core.likelihoods.intervals import Intervals
from jaxmarkov.core.likelihoods.sojourns import Sojourns
from jaxmarkov.core.likelihoods.stepped import SteppedIntervals
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.runtime.batching import index_tree

Blocks = Intervals | Sequences | Sojourns | SteppedIntervals  # with the block as a first axis


def _map_blocks(
    function: Callable[[Series, Blocks], Array], stacks: Sequence[Blocks], series: Sequence[Series]
) -> list[Array]:
    """Return each stack's values [block, ...]. Reverse mode stores one block at a time."""
    values = []
    for blocks, stack_series in zip(stacks, series, strict=True):
        apply = functools.partial(function, stack_series)
        is_single = len(blocks.weight) == 1
        values.append(
            apply(index_tree(blocks, 0))[None] if is_single else lax.map(jax.checkpoint(apply), blocks)
        )
    return values


def compute_term_logliks(
    parameters: Array, model: MultiStateModel, stacks: Sequence[Blocks], series: Sequence[Series]
) -> list[Array]:
    """Return each stack's unweighted log-likelihoods, in the shape of its weights."""
    return _map_blocks(
        lambda stack_series, block: block.compute_row_logliks(parameters, model, stack_series), stacks, series
    )


def sum_terms(stacks: Sequence[Blocks], terms: Sequence[Array]) -> Array:
    """Return the weighted sum of the result of `compute_term_logliks`."""
    totals = [jnp.sum(blocks.weight * values) for blocks, values in zip(stacks, terms, strict=True)]
    return jnp.stack(totals).sum()


def compute_penalized_loglik(
    parameters: Array, model: MultiStateModel, stacks: Sequence[Blocks], series: Sequence[Series]
) -> Array:
    """Return the log-likelihood minus the model's penalty."""
    loglik = sum_terms(stacks, compute_term_logliks(parameters, model, stacks, series))
    return loglik if model.penalty is None else loglik - model.penalty.compute_value(parameters)


def compute_range_ratio(
    parameters: Array, model: MultiStateModel, stacks: Sequence[Blocks], series: Sequence[Series]
) -> Array:
    """Return the largest rate x time relative to the range of its stack's series."""

    def compute_ratio(stack_series: Series, block: Blocks) -> Array:
        if isinstance(block, Sojourns | Clusters):  # neither has a limited range
            return jnp.zeros(())
        generators = model.compute_generators(lax.stop_gradient(parameters), block.tiles.design)
        return block.tiles.compute_range_ratio(generators, stack_series)

    return jnp.concatenate(_map_blocks(compute_ratio, stacks, series)).max()
