"""The compiled programs that fit a model to blocks of data. Only shapes determine what is compiled."""

import functools
from collections.abc import Callable

import jax
from jax import Array, lax

from jaxmarkov.continuous.estimation.stack_logliks import Blocks, compute_penalized_loglik
from jaxmarkov.core.likelihoods.protocol import Likelihood, add_evaluations, sum_evaluators
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.model.penalty import penalize_evaluator
from jaxmarkov.core.optimize import covariance, newton, starts
from jaxmarkov.core.optimize.batch import maximize_batch
from jaxmarkov.core.optimize.newton import Evaluation, Evaluator, OptimizerState
from jaxmarkov.core.precision import Values
from jaxmarkov.runtime.batching import index_tree
from jaxmarkov.runtime.kernels import Kernel

# Returns a value for each slot of one block, on the first two axes.
type RowFunction[Data] = Callable[[Data, Array, MultiStateModel, Series], Array]

init_state = Kernel(newton.init_state)
update_state = Kernel(newton.update_state)
compute_crude_rates = Kernel(starts.compute_crude_rates)
diagnose_maximum = Kernel(covariance.diagnose_maximum)


def _sum_blocks(
    parameters: Values, model: MultiStateModel, blocks: Blocks, block_count: int, series: Series
) -> Evaluation:
    def add_block(index: Array, total: Evaluation) -> Evaluation:
        return add_evaluations(total, index_tree(blocks, index).build_evaluator(model, series)(parameters))

    total: Evaluation = lax.fori_loop(0, block_count, add_block, newton.build_zero_evaluation(parameters))
    return total


@Kernel
def evaluate_blocks(
    parameters: Values, model: MultiStateModel, blocks: Blocks, block_count: int, *, series: Series
) -> Evaluation:
    """Evaluate the first `block_count` blocks in sequence, so that each stays in cache."""
    return _sum_blocks(parameters, model, blocks, block_count, series)


@Kernel
def maximize_stacks(
    start_values: Values,
    model: MultiStateModel,
    stacks: tuple[Blocks, ...],
    weights: tuple[Values, ...],
    tolerances: Values,
    max_steps: int,
    *,
    series: tuple[Series, ...],
    batch_size: int,
) -> OptimizerState:
    """Run `maximize_batch` on whole stacks. Starts, weights and tolerances have a batch axis."""

    def build_stack_evaluator(blocks: Blocks, weight: Values, stack_series: Series) -> Evaluator:
        blocks = blocks._replace(weight=weight)
        if len(weight) == 1:
            return index_tree(blocks, 0).build_evaluator(model, stack_series)
        return lambda parameters: _sum_blocks(parameters, model, blocks, len(weight), stack_series)

    def build_evaluator(replicate_weights: tuple[Values, ...]) -> Evaluator:
        evaluators = list(map(build_stack_evaluator, stacks, replicate_weights, series, strict=True))
        return penalize_evaluator(sum_evaluators(evaluators), model.penalty)

    return maximize_batch(
        build_evaluator, weights, start_values, tolerances, batch_size=batch_size, max_steps=max_steps
    )


@Kernel
def run_lbfgs(
    start: Values,
    model: MultiStateModel,
    stacks: tuple[Blocks, ...],
    tolerance: float,
    *,
    series: tuple[Series, ...],
) -> tuple[Array, Array]:
    """Run L-BFGS on whole stacks. Returns its last point and its number of steps."""
    from jaxmarkov.core.optimize import lbfgs  # optax is slow to import

    compute_loglik = functools.partial(compute_penalized_loglik, model=model, stacks=stacks, series=series)
    return lbfgs.run_lbfgs(compute_loglik, start, tolerance)


def compute_row_logliks(data: Likelihood, parameters: Array, model: MultiStateModel, series: Series) -> Array:
    """The `RowFunction` of the unweighted log-likelihoods."""
    return data.compute_row_logliks(parameters, model, series)


def compute_row_scores(data: Likelihood, parameters: Array, model: MultiStateModel, series: Series) -> Array:
    """The `RowFunction` of the gradients of the unweighted log-likelihoods, on a last axis."""
    scores: Array = jax.jacfwd(data.compute_row_logliks)(parameters, model, series)
    return scores


@Kernel
def apply_row_function(
    parameters: Values, model: MultiStateModel, block: Blocks, *, series: Series, function: RowFunction
) -> Array:
    """Return the values of `function` for one block."""
    return function(block, parameters, model, series)
