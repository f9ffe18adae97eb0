"""The likelihood of clusters that share a normal frailty, by adaptive Gauss-Hermite quadrature.

The frailty is b = sd x z, with z standard normal. Given z it is the effect of one more design column, so
each likelihood evaluates it unchanged. In the packed data, that column holds the index of the cluster.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxmarkov.core.likelihoods.forward import Sequences
from jaxmarkov.core.likelihoods.intervals import Intervals
from jaxmarkov.core.likelihoods.protocol import add_evaluations
from jaxmarkov.core.likelihoods.sojourns import Sojourns
from jaxmarkov.core.likelihoods.stepped import SteppedIntervals
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.optimize.newton import Evaluation, build_zero_evaluation
from jaxmarkov.core.precision import Values

# A node with less posterior weight than this is omitted from the derivatives.
MIN_NODE_WEIGHT = 1e-15
# Beyond this b, a likelihood is constant or zero, and the rates would exceed the range of any series.
_MAX_FRAILTY = 25.0
# The search for the modes, in units of b: the first limit of a step, and that of the finite differences.
_MAX_MODE_STEP = 2.0
_MAX_DIFFERENCE = 0.5
_STEP_DECAY = 0.9  # on the limit at each iteration, which ends any cycle
_MAX_MODE_ITERATIONS = 40
_MODE_TOLERANCE = 0.05  # in posterior standard deviations

type Block = Intervals | Sequences | Sojourns | SteppedIntervals


class ClusterStack(NamedTuple):
    """Blocks of one shape on a first axis, with the weights of their rows within a cluster."""

    blocks: Block
    cluster: Values  # in the shape of the blocks' weights
    is_used: Values  # [block]: false for padding


class QuadratureRule(NamedTuple):
    """Gauss-Hermite nodes for the standard normal distribution."""

    points: Values  # [node]
    log_weights: Values


class NodePlacement(NamedTuple):
    """The mode of each cluster's posterior of z, and the standard deviation that its curvature implies."""

    mode: Values  # [cluster]
    scale: Values

    def compute_nodes(self, rule: QuadratureRule) -> Values:
        """Return z as [node, cluster]."""
        return self.mode[None] + rule.points[:, None] * self.scale[None]

    def integrate(self, rule: QuadratureRule, logliks: Values) -> tuple[Values, Values]:
        """Return the marginal log-likelihoods [cluster] and the posterior weights of the nodes.

        `logliks` [node, cluster] are conditional on `compute_nodes`. NumPy arrays give NumPy results.
        """
        xp = logliks.__array_namespace__()
        log_weights = (rule.log_weights + rule.points**2 / 2)[:, None] + xp.log(self.scale)[None]
        terms = logliks + log_weights - self.compute_nodes(rule) ** 2 / 2
        maximum = terms.max(axis=0)
        relative = xp.exp(terms - maximum[None])
        total = relative.sum(axis=0)
        return maximum + xp.log(total), relative / total[None]


def compute_frailty_sd(parameters: Values, model: MultiStateModel) -> Values:
    """Return the standard deviation of the frailty at θ."""
    log_sd = model.predictors["frailty"].compute_coefficients(parameters)
    return log_sd.__array_namespace__().exp(log_sd[0, 0])


def _append_sd(parameters: Array, model: MultiStateModel) -> tuple[Array, MultiStateModel]:
    """Return (θ, sd), and the model of those parameters in which sd is the effect of the column of z."""
    count = len(parameters)
    extended = model.reparameterize(jnp.zeros(count), jnp.eye(count, count + 1))
    intensity = extended.intensity._replace(
        basis=extended.intensity.basis.at[-1, :, -1].set(model.frailty_mask)
    )
    return (
        jnp.append(parameters, compute_frailty_sd(parameters, model)),
        extended._replace(predictors=extended.predictors | {"intensity": intensity}),
    )


def _substitute_frailties(block: Block, model: MultiStateModel, standardized: Array) -> Block:
    """Replace the cluster indices in the designs of `block` by z [cluster]."""
    column = len(model.intensity.offset) - 1

    def substitute(design: Array) -> Array:
        return design.at[column].set(standardized[design[column].astype(int)])

    if isinstance(block, Sequences) and block.partner_design is not None:
        block = block._replace(partner_design=substitute(block.partner_design))
    return block._replace(tiles=block.tiles._replace(design=substitute(block.tiles.design)))


def _fold_blocks[Total](
    add_block: Callable[[Total, ClusterStack], Total], total: Total, stacks: tuple[ClusterStack, ...]
) -> Total:
    """Apply `add_block` to each block in turn. Reverse mode stores one block at a time."""

    def scan_block(stack: ClusterStack, carry: Total, index: Array) -> tuple[Total, None]:
        def add_selected() -> Total:
            return add_block(carry, jax.tree.map(lambda values: values[index], stack))

        return lax.cond(stack.is_used[index], add_selected, lambda: carry), None

    for stack in stacks:
        step = functools.partial(scan_block, jax.tree.map(jnp.asarray, stack))
        total = lax.scan(jax.checkpoint(step), total, jnp.arange(len(stack.is_used)))[0]
    return total


def compute_conditional_logliks(
    parameters: Array,
    model: MultiStateModel,
    stacks: tuple[ClusterStack, ...],
    standardized: Array,
    *,
    series: Series,
) -> Array:
    """Return each cluster's log-likelihood given z [cluster]; minus infinity where the rates overflow."""
    parameters, model = _append_sd(parameters, model)
    standardized = jnp.minimum(standardized, _MAX_FRAILTY / lax.stop_gradient(parameters[-1]))

    def add_block(totals: Array, item: ClusterStack) -> Array:
        block = _substitute_frailties(item.blocks, model, standardized)
        logliks = block.compute_row_logliks(parameters, model, series)
        return totals.at[item.cluster].add(jnp.where(block.weight > 0, logliks, 0.0) * block.weight)

    totals = _fold_blocks(add_block, jnp.zeros(len(standardized)), stacks)
    return jnp.where(jnp.isfinite(totals), totals, -jnp.inf)


def differentiate_conditionally(
    parameters: Array,
    model: MultiStateModel,
    stacks: tuple[ClusterStack, ...],
    standardized: Array,
    cluster_weight: Array,
    *,
    series: Series,
) -> tuple[Evaluation, Array]:
    """Return the evaluation given z [cluster], and the weighted scores [cluster, parameter], in (θ, sd)."""
    parameters, model = _append_sd(parameters, model)
    standardized = jnp.minimum(standardized, _MAX_FRAILTY / lax.stop_gradient(parameters[-1]))

    def add_block(totals: tuple[Evaluation, Array], item: ClusterStack) -> tuple[Evaluation, Array]:
        block = _substitute_frailties(item.blocks, model, standardized)
        block = block._replace(weight=block.weight * cluster_weight[item.cluster])
        if isinstance(block, Sequences):
            evaluation = block.build_evaluator(model, series)(parameters)
            scores = (
                jax.jacfwd(block.compute_row_logliks)(parameters, model, series) * block.weight[..., None]
            )
        else:
            evaluation, scores = block.differentiate_rows(parameters, model, series)
        scores = totals[1].at[item.cluster.ravel()].add(scores.reshape(-1, len(parameters)))
        return add_evaluations(totals[0], evaluation), scores

    initial = build_zero_evaluation(parameters), jnp.zeros((len(standardized), len(parameters)))
    return _fold_blocks(add_block, initial, stacks)


def place_nodes(
    parameters: Array,
    model: MultiStateModel,
    stacks: tuple[ClusterStack, ...],
    start: NodePlacement,
    *,
    series: Series,
) -> NodePlacement:
    """Find the posterior modes from `start`, by Newton's method with central differences."""
    sd = compute_frailty_sd(parameters, model)
    compute_logliks = functools.partial(compute_conditional_logliks, parameters, model, stacks, series=series)

    def update(carry: tuple[NodePlacement, Array, Array]) -> tuple[NodePlacement, Array, Array]:
        placement, iteration, _ = carry
        spacing = jnp.minimum(placement.scale, _MAX_DIFFERENCE / sd)
        points = placement.mode[None] + jnp.array([[-1.0], [0.0], [1.0]]) * spacing[None]
        lower, middle, upper = lax.map(compute_logliks, points) - points**2 / 2
        # The floor keeps the nodes within reach of the prior where the likelihood is convex.
        curvature = jnp.maximum((2 * middle - lower - upper) / spacing**2, 0.5)
        max_step = _MAX_MODE_STEP * _STEP_DECAY**iteration / sd
        is_finite = jnp.isfinite(lower + middle + upper)
        step = jnp.where(is_finite, (upper - lower) / (2 * spacing * curvature), -max_step)
        scale = jnp.where(is_finite, lax.rsqrt(curvature), placement.scale)
        change = jnp.maximum(jnp.abs(step) / scale, jnp.abs(scale / placement.scale - 1))
        updated = NodePlacement(mode=placement.mode + step.clip(-max_step, max_step), scale=scale)
        return updated, iteration + 1, change.max()

    return lax.while_loop(
        lambda carry: (carry[1] < _MAX_MODE_ITERATIONS) & (carry[2] > _MODE_TOLERANCE),
        update,
        (start, jnp.zeros(()), jnp.ones(())),
    )[0]


class Clusters(NamedTuple):
    """Clusters of any size, as one term each. Clusters of weight 0 are padding."""

    stacks: tuple[ClusterStack, ...]
    rule: QuadratureRule
    weight_unit: Values  # [cluster, 1]: the `weight` that counts the cluster once
    weight: Values  # [cluster, 1]

    def compute_row_logliks(self, parameters: Array, model: MultiStateModel, series: Series) -> Array:
        """Return the marginal log-likelihoods [cluster, 1] for each unit of weight.

        The nodes are constants to autodiff, so the derivatives are quadratures of the exact ones.
        """
        constants = lax.stop_gradient((parameters, model, self.stacks))
        prior = NodePlacement(mode=jnp.zeros(len(self.weight)), scale=jnp.ones(len(self.weight)))
        placement = place_nodes(*constants, prior, series=series)
        nodes = placement.compute_nodes(self.rule)
        logliks = lax.map(functools.partial(compute_conditional_logliks, *constants, series=series), nodes)
        # The derivatives at a node of likelihood 0 are undefined, so the mode takes its place.
        is_kept = placement.integrate(self.rule, logliks)[1] > MIN_NODE_WEIGHT
        compute_logliks = functools.partial(
            compute_conditional_logliks, parameters, model, self.stacks, series=series
        )
        logliks = lax.map(jax.checkpoint(compute_logliks), jnp.where(is_kept, nodes, placement.mode[None]))
        marginal: Array = placement.integrate(self.rule, jnp.where(is_kept, logliks, -jnp.inf))[0]
        return marginal[:, None] / self.weight_unit
