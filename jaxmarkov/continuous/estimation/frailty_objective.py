"""The marginal likelihood of a model with a frailty, evaluated from the host node by node."""

import functools
from typing import NamedTuple, cast

import numpy as np

from jaxmarkov.continuous.estimation import kernels, rate_packing
from jaxmarkov.continuous.estimation.interval_packing import PackedBlocks, scatter_values
from jaxmarkov.continuous.estimation.objective import BlockedObjective
from jaxmarkov.continuous.estimation.rate_objectives import RateObjective
from jaxmarkov.continuous.estimation.stack_logliks import Blocks
from jaxmarkov.continuous.model.bound_model import BoundModel
from jaxmarkov.core.likelihoods import clusters
from jaxmarkov.core.likelihoods.clusters import Clusters, ClusterStack, NodePlacement, QuadratureRule
from jaxmarkov.core.likelihoods.sojourns import Sojourns
from jaxmarkov.core.linalg.series import FULL, Series
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.model.penalty import subtract_penalty
from jaxmarkov.core.optimize import newton
from jaxmarkov.core.optimize.newton import Evaluation, OptimizerState
from jaxmarkov.core.status import Status
from jaxmarkov.runtime.batching import index_tree, next_power_of_two, round_up_size
from jaxmarkov.runtime.kernels import Kernel, to_device
from jaxmarkov.runtime.parallel import map_parallel

# The nodes stay where they are until a mode moves by this many standard deviations, or a scale by this
# fraction. Near the maximum the function is therefore fixed, and its derivatives are exact.
_MAX_NODE_DRIFT = 0.2
# The factor on the default tolerance, since the score is a difference of sums over the nodes.
_TOLERANCE_FACTOR = 10.0
# Of steps that move the nodes. More of them show that the nodes are too few.
_MAX_REJECTIONS = 6
# Beyond this standard deviation, the integrands are step functions, which the quadrature cannot resolve.
_MAX_SD = 20.0
# Padding blocks are skipped, and let data of different sizes share the compiled programs.
_MIN_BLOCK_CAPACITY = 32

_place_nodes = Kernel(clusters.place_nodes)
_compute_conditional_logliks = Kernel(clusters.compute_conditional_logliks)
_differentiate_conditionally = Kernel(clusters.differentiate_conditionally)


class FrailtyPosterior(NamedTuple):
    """The distribution of each cluster's frailty b given its data, on the quadrature nodes."""

    nodes: np.ndarray  # [cluster, node]
    weights: np.ndarray  # [cluster, node]

    @property
    def mean(self) -> np.ndarray:
        """E(b | data) by cluster."""
        return (self.weights * self.nodes).sum(axis=1)

    @property
    def sd(self) -> np.ndarray:
        """The standard deviation of b given the data, by cluster."""
        return np.sqrt((self.weights * (self.nodes - self.mean[:, None]) ** 2).sum(axis=1))


@functools.cache
def _build_rule(node_count: int) -> QuadratureRule:
    points, weights = np.polynomial.hermite_e.hermegauss(node_count)
    return QuadratureRule(points=points, log_weights=np.log(weights / weights.sum()))


def _pack_clusters(bound: BoundModel) -> PackedBlocks:
    """Pack all clusters as one block, with the term of each at one of its rows."""
    assert bound.frailty is not None
    records = bound.records
    cluster = bound.frailty.subject_clusters[records.subject]
    # A frequency weight counts subjects within their cluster. Any other weight is that of a whole cluster.
    is_within = bound.spec.frailty_column is not None and bound.weight_type == "frequency"
    inner_weight = records.weight if is_within else np.ones(len(cluster))
    stacks = []
    for stack in rate_packing.pack_data(bound, share_patterns=False):
        weight = stack.pack_weights(inner_weight)
        is_single = isinstance(stack.blocks, Sojourns) and len(weight) == 1
        block_indices = np.arange(1 if is_single else next_power_of_two(len(weight), _MIN_BLOCK_CAPACITY))
        packed = ClusterStack(
            blocks=stack.blocks._replace(weight=weight),
            cluster=scatter_values(stack.slot, cluster[stack.row], weight.shape),
            is_used=np.ones(len(weight), bool),
        )
        padded = index_tree(packed, np.minimum(block_indices, len(weight) - 1))
        stacks.append(padded._replace(is_used=block_indices < len(weight)))
    present, rows = np.unique(cluster, return_index=True)
    shape = round_up_size(len(bound.frailty.labels), 64), 1
    block = Clusters(
        stacks=tuple(stacks),
        rule=_build_rule(bound.frailty.node_count),
        weight_unit=scatter_values(present, inner_weight[rows], shape, 1),
        weight=np.empty(shape),
    )
    # It has no tiles. Only the methods that `FrailtyObjective` overrides read those.
    return PackedBlocks(blocks=cast(Blocks, index_tree(block, None)), row=rows, slot=present)


def _take_absolute_eigenvalues(information: np.ndarray) -> np.ndarray:
    """Return a positive semi-definite information. That of the complete data overstates large clusters."""
    if not np.isfinite(information).all():
        return information
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    return eigenvectors * np.abs(eigenvalues) @ eigenvectors.T


def _has_drifted(placement: NodePlacement, previous: NodePlacement) -> bool:
    change = np.abs(placement.mode - previous.mode) + np.abs(placement.scale - previous.scale)
    return not (change <= _MAX_NODE_DRIFT * placement.scale).all()


class FrailtyObjective(RateObjective):
    """The log-likelihood of `bound`, which has a frailty. Its one stack has a term for each cluster."""

    def __init__(self, bound: BoundModel, model: MultiStateModel) -> None:
        super().__init__(bound, model, lambda _: [_pack_clusters(bound)])
        assert bound.frailty is not None
        total_weight = bound.records.weight[~bound.records.first].sum()
        self.tolerance = _TOLERANCE_FACTOR * newton.compute_default_tolerance(total_weight)
        self._cluster_count = len(bound.frailty.labels)
        self._clusters = cast(Clusters, index_tree(self.stacks[0].blocks, 0))
        self._device_stacks = to_device(self._clusters.stacks)
        # One block of exact rows takes less time than passing it to another thread.
        self._thread_count = 1 if sum(len(stack.is_used) for stack in self._clusters.stacks) == 1 else None
        capacity = len(self._clusters.weight)
        self._prior = NodePlacement(mode=np.zeros(capacity), scale=np.ones(capacity))

    def _plan_calls(self) -> None:
        self.uses_compiled_loop = False

    @functools.cached_property
    def unshared(self) -> BlockedObjective:
        """This objective, which shares no patterns."""
        return self

    def select_series(
        self, parameters: np.ndarray, margin: float
    ) -> tuple[BlockedObjective, tuple[Series, ...]]:
        """Return this objective and the longest series, since the outer nodes have extreme rates."""
        return self, (FULL,)

    def _integrate(
        self, parameters: np.ndarray, model: MultiStateModel, placement: NodePlacement
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the nodes, the marginal log-likelihoods and the posterior weights."""
        nodes = placement.compute_nodes(self._clusters.rule)
        compute_logliks = functools.partial(
            _compute_conditional_logliks, parameters, model, self._device_stacks, series=FULL
        )
        logliks = np.array(list(map_parallel(compute_logliks, nodes, self._thread_count)))
        with np.errstate(invalid="ignore"):
            return nodes, *placement.integrate(self._clusters.rule, logliks)

    def compute_posterior(self, parameters: np.ndarray) -> FrailtyPosterior:
        """Return the distribution of the frailties given the data, at θ."""
        placement = _place_nodes(parameters, self.model, self._device_stacks, self._prior, series=FULL)
        nodes, _, weights = self._integrate(parameters, self.model, placement)
        return FrailtyPosterior(
            nodes=nodes.T[: self._cluster_count] * clusters.compute_frailty_sd(parameters, self.model),
            weights=weights.T[: self._cluster_count],
        )

    def _evaluate(
        self, parameters: np.ndarray, model: MultiStateModel, weight: np.ndarray, placement: NodePlacement
    ) -> Evaluation:
        """Evaluate at θ for the clusters' `weight`, with Louis's formula for the information.

        It is the posterior mean of the conditional information, minus the variance of the conditional score.
        """
        device_model = to_device(model)
        nodes, logliks, posterior = self._integrate(parameters, device_model, placement)
        posterior = np.where(posterior > clusters.MIN_NODE_WEIGHT, posterior, 0.0) * (weight > 0)

        def differentiate(index: int) -> tuple[Evaluation, np.ndarray]:
            standardized = np.where(posterior[index] > 0, nodes[index], placement.mode)
            return _differentiate_conditionally(
                parameters,
                device_model,
                self._device_stacks,
                standardized,
                posterior[index] * weight,
                series=FULL,
            )

        size = len(parameters) + 1
        information = np.zeros((size, size))
        scores = np.zeros((len(weight), size))
        indices = np.flatnonzero(posterior.any(axis=1))
        for index, (evaluation, node_scores) in zip(
            indices, map_parallel(differentiate, indices, self._thread_count), strict=True
        ):
            node_weight = np.where(posterior[index] > 0, posterior[index] * weight, np.inf)
            information += evaluation.observed_information - node_scores.T / node_weight @ node_scores
            scores += node_scores
        information += scores.T / np.where(weight > 0, weight, np.inf) @ scores
        # From (θ, sd) to θ, which has the logarithm of sd.
        log_sd_gradient = model.predictors["frailty"].basis[0, 0]
        sd_gradient = clusters.compute_frailty_sd(parameters, model) * log_sd_gradient
        jacobian = np.vstack([np.eye(len(parameters)), sd_gradient])
        score = scores.sum(axis=0)
        information = jacobian.T @ information @ jacobian - score[-1] * np.outer(sd_gradient, log_sd_gradient)
        return Evaluation(
            loglik=np.where(weight > 0, logliks, 0.0) @ weight,
            score=score @ jacobian,
            expected_information=_take_absolute_eigenvalues(information),
            observed_information=information,
            series_range_ratio=np.zeros(()),
        )

    def _maximize_model(
        self, start: np.ndarray, weight: np.ndarray | None, model: MultiStateModel, tolerance: float | None
    ) -> OptimizerState:
        """Maximise from `start`. It stalls where the error of the quadrature exceeds the gain of a step."""
        cluster_weight = (self._pack_weights(weight)[0][0] / self._clusters.weight_unit)[:, 0]
        state = kernels.init_state(start)
        accepted = self._prior
        rejection_count = 0
        while state.status == Status.RUNNING:
            trial = state.trial
            placement = _place_nodes(trial, model, self._device_stacks, accepted, series=FULL)
            if state.steps and not _has_drifted(placement, accepted):
                placement = accepted
            with np.errstate(invalid="ignore", over="ignore"):
                evaluation = self._evaluate(trial, model, cluster_weight, placement)
                evaluation = subtract_penalty(evaluation, model.penalty, trial)
            state = kernels.update_state(state, evaluation, tolerance or self.tolerance)
            if np.array_equal(state.parameters, trial):
                accepted = placement
            elif placement is not accepted:
                rejection_count += 1
            is_divergent = clusters.compute_frailty_sd(state.parameters, model) > _MAX_SD
            if is_divergent or (rejection_count > _MAX_REJECTIONS and state.status == Status.RUNNING):
                state = state._replace(status=np.int32(Status.STALLED))
        return state
