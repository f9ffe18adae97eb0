"""The first maximisation of `fit`, for a whole batch of replicates on the device.

A replicate on which `fit` would do anything further is reported, and left to `fit` itself.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarkov.continuous.estimation.identifiability import LOADING_THRESHOLD
from jaxmarkov.continuous.estimation.multistart import MAX_RESOLVED_RATE_TIME, build_core_model
from jaxmarkov.continuous.estimation.profile_traces import SATURATION, WEAK_STANDARD_ERROR
from jaxmarkov.continuous.model.bound_model import BoundModel
from jaxmarkov.core.counts import count_pairs
from jaxmarkov.core.likelihoods.counts import Counts
from jaxmarkov.core.likelihoods.intervals import Intervals
from jaxmarkov.core.likelihoods.protocol import Likelihood
from jaxmarkov.core.likelihoods.rows import Rows, pack_by_pattern, pack_exact_rows, pack_single_rows
from jaxmarkov.core.likelihoods.tiles import Kind
from jaxmarkov.core.linalg.series import (
    FULL,
    LINEAR,
    MATRIX_SCHEDULE,
    ROW_SCHEDULE,
    SHARED_PATTERN_SCHEDULE,
    Series,
    select_series,
)
from jaxmarkov.core.model.multistate import MultiStateModel
from jaxmarkov.core.model.penalty import penalize_evaluator
from jaxmarkov.core.optimize.batch import maximize_batch
from jaxmarkov.core.optimize.covariance import MIN_INFORMATION, diagnose_maximum
from jaxmarkov.core.optimize.newton import Evaluator, OptimizerState, compute_default_tolerance
from jaxmarkov.core.optimize.starts import compute_default_start
from jaxmarkov.core.precision import Values
from jaxmarkov.core.status import Status
from jaxmarkov.runtime.batching import select_batch_size
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.study.design import Cell
from jaxmarkov.study.estimators.protocol import Estimates
from jaxmarkov.study.estimators.rows import count_on_partition
from jaxmarkov.study.estimators.user_functions import map_replicates, scale_to_device
from jaxmarkov.study.sampling.kernels import Visits, build_rows_from_visits, expand_covariates
from jaxmarkov.study.sampling.sampler import Batch

# A rate is on the boundary if it implies fewer events than this in the whole replicate.
_MAX_BOUNDARY_EVENTS = 1.0
_FIT_BOUNDARY_EVENTS = 1e-2  # the stricter limit at which `fit` lists it in `boundary`
# Information within this factor of `MIN_INFORMATION` may be classified differently by `fit`: the default
# tolerance leaves it uncertain by 0.5%. With covariates, `fit` also whitens each replicate's own design.
_BORDERLINE_FACTOR = 1.02
_BORDERLINE_FACTOR_WITH_COVARIATES = 5.0
# `fit` may take its mean interval over other rows than `_Totals` counts.
_WEAKNESS_MARGIN = 1.1
# A replicate that needs more steps is left to `fit`, which bounds the rounds of a batch's loop.
_MAX_STEPS = 60
# Each round updates at most 1 / this of a batch, so that pending replicates replace terminated ones.
_MIN_QUEUE_FACTOR = 8


class FitInputs(NamedTuple):
    """A model that is bound to a cell."""

    model: MultiStateModel
    design: Values  # [column, pattern], whitened
    origin: Values  # [column, transition]: the reported coefficients are origin + jacobian @ θ
    jacobian: Values  # [column x transition, parameter]
    effect_scales: Values  # [column x transition]: half the range of the column
    absorbing: Values  # [state], under the truth
    interval: float
    design_map: Values | None = None  # [column, the truth's column], if records hold their covariates


class BatchResult(NamedTuple):
    """The estimates of a batch, and the replicates among them that `fit` must repeat."""

    estimates: Estimates
    is_pending: Values  # [replicate]
    pending_count: Values
    may_be_weak: Values  # [replicate]: the default intervals of `fit` may not be Wald intervals


class _Totals(NamedTuple):
    """What a replicate's starting values depend on."""

    counts: Array  # [from-state, to-state]
    exposure: Array  # [state]


type _Summary = tuple[Estimates, Array, Array]
type _Packer = Callable[[Rows, Array, Array, int], Intervals]


def _bound_weakness(
    inputs: FitInputs, covariance_factor: Values, rates: Array, totals: _Totals, design: Array
) -> Array:
    """Return an upper bound on the scaled standard errors that `profile_traces.trace_region` tests.

    A log rate and its standard error are convex in the covariates, so a pattern bounds their mean's.
    """
    derivatives = jnp.einsum("cp,ctd->tpd", design, inputs.model.intensity.basis @ covariance_factor)
    rate_time = rates.max(axis=1) * totals.exposure.sum() / totals.counts.sum()
    sensitivities = jnp.maximum(1.0, _WEAKNESS_MARGIN * SATURATION * rate_time)
    rate_weakness = jnp.linalg.norm(derivatives, axis=2).max(axis=1) * sensitivities
    effect_weakness = jnp.linalg.norm(inputs.jacobian @ covariance_factor, axis=1) * inputs.effect_scales
    return jnp.maximum(rate_weakness.max(), effect_weakness.max())


def _summarize_maximum(inputs: FitInputs, state: OptimizerState, totals: _Totals, design: Array) -> _Summary:
    """Return one replicate's estimate, whether `fit` would return the same, and `may_be_weak`."""
    diagnosis = diagnose_maximum(state.evaluation.observed_information, state.evaluation.score)
    predictor = inputs.model.intensity
    rates = jnp.exp(predictor.compute_outputs(state.parameters, design))
    total_exposure = totals.exposure.sum()
    is_resolved = rates.max() * total_exposure < MAX_RESOLVED_RATE_TIME / 2 * totals.counts.sum()

    factor = _BORDERLINE_FACTOR if len(design) == 1 else _BORDERLINE_FACTOR_WITH_COVARIATES
    ratio = diagnosis.information / MIN_INFORMATION
    is_borderline = jnp.where(diagnosis.is_flat, ratio > 1 / factor, ratio < factor).any()

    is_zero = rates * total_exposure < _MAX_BOUNDARY_EVENTS
    loadings = jnp.einsum("cp,ctd->tpd", design, predictor.basis @ diagnosis.null_directions)
    is_determined = (loadings**2).sum(axis=2) < (10 * LOADING_THRESHOLD) ** 2
    max_flat_count = jnp.where(is_zero.all(axis=1), len(design), is_zero.any(axis=1)).sum()
    is_identified = (is_zero | is_determined).all() & (diagnosis.is_flat.sum() <= max_flat_count)
    estimates = Estimates(
        estimate=inputs.origin + (inputs.jacobian @ state.parameters).reshape(inputs.origin.shape),
        status=state.status,
        covariance_factor=inputs.jacobian @ diagnosis.covariance_factor,
        null_directions=inputs.jacobian @ diagnosis.null_directions,
        is_boundary=(~is_determined & (rates * total_exposure < _FIT_BOUNDARY_EVENTS)).any(),
    )
    is_final = (state.status == Status.OK) & is_resolved & ~is_borderline & is_identified
    weakness = _bound_weakness(inputs, diagnosis.covariance_factor, rates, totals, design)
    return estimates, is_final, diagnosis.is_flat.any() | (weakness > 0.99 * WEAK_STANDARD_ERROR)


def _build_result(estimates: Estimates, is_final: Array, may_be_weak: Array, count: int) -> BatchResult:
    is_pending = ~is_final & (jnp.arange(len(is_final)) < count)
    return BatchResult(
        estimates=estimates, is_pending=is_pending, pending_count=is_pending.sum(), may_be_weak=may_be_weak
    )


def _build_evaluator(data: Likelihood, model: MultiStateModel, series: Series) -> Evaluator:
    return penalize_evaluator(data.build_evaluator(model, series), model.penalty)


def _compute_tolerances(weights: Array, count: int) -> Array:
    """Return the tolerance for each replicate's `weights`, and 0 for the padding after `count`."""
    totals = weights.reshape(len(weights), -1).sum(axis=1)
    return jnp.where(jnp.arange(len(weights)) < count, compute_default_tolerance(totals), 0.0)


@Kernel
def fit_counts(
    data: Values, count: int, inputs: FitInputs, *, series: Series, batch_size: int
) -> BatchResult:
    """Fit regular visits, from their counts [replicate, pattern, from-state, to-state]."""
    counts = jnp.moveaxis(data, 1, 3) * (1 - jnp.diag(inputs.absorbing))[..., None]
    if len(inputs.design) == 1:
        counts = counts.sum(axis=3, keepdims=True)
    totals = _Totals(counts=counts.sum(axis=3), exposure=counts.sum(axis=(2, 3)) * inputs.interval)
    states = maximize_batch(
        lambda weight: _build_evaluator(Counts(weight, inputs.interval, inputs.design), inputs.model, series),
        counts,
        jax.vmap(compute_default_start, (None, 0, 0))(inputs.model, *totals),
        _compute_tolerances(counts, count),
        batch_size=batch_size,
        max_steps=_MAX_STEPS,
    )
    summarize = jax.vmap(_summarize_maximum, (None, 0, 0, None))
    return _build_result(*summarize(inputs, states, totals, inputs.design), count)


def _pack_unshared(rows: Rows, pattern: Array, design: Array, state_count: int) -> Intervals:
    return pack_single_rows(rows._replace(design=design[:, pattern]))


def _compute_expected_information(
    model: MultiStateModel, parameters: Array, lengths: Array, at_risk: Array, series: Series
) -> Array:
    """Return the expected information of a partition with `at_risk` [interval, state] subjects."""
    interval, origin = (index.ravel() for index in jnp.indices(at_risk.shape))
    rows = Rows(
        origin=origin,
        destination=origin,
        time=lengths[interval],
        kind=jnp.array(Kind.PANEL.value),
        weight=at_risk.ravel(),
    )
    return jnp.asarray(
        _build_evaluator(pack_single_rows(rows), model, series)(parameters).expected_information
    )


@Kernel
def fit_visits(
    data: Visits,
    count: int,
    inputs: FitInputs,
    *,
    pack: _Packer,
    kind: int | None,
    is_partitioned: bool,
    capacity: int,
    series: Series,
    batch_size: int,
) -> BatchResult:
    """Fit records that were simulated by subject. `kind` replaces that of every row, unless it is None."""
    model = inputs.model
    state_count = model.state_count

    def pack_replicate(visits: Visits) -> tuple[Intervals, _Totals, Array, tuple[Array, ...]]:
        if len(inputs.design) == 1:
            visits = visits._replace(pattern=jnp.zeros_like(visits.pattern))
        design = inputs.design
        if inputs.design_map is not None:
            visits, design = expand_covariates(visits, inputs.design_map)
        pattern_indices = jnp.arange(design.shape[1])[None]
        rows, endpoints = build_rows_from_visits(visits, inputs.absorbing, pattern_indices, capacity)
        assert rows.design is not None
        pattern = rows.design[0]
        totals = _Totals(
            counts=count_pairs(rows.origin, rows.destination, state_count, rows.weight),
            exposure=jnp.zeros(state_count).at[rows.origin].add(rows.weight * rows.time),
        )
        risk_sets: tuple[Array, ...] = ()
        if is_partitioned:
            counted = count_on_partition(rows, endpoints, state_count)
            rows = counted.rows
            pattern = jnp.zeros(len(rows.time), int)
            risk_sets = counted.lengths, counted.counts.sum(axis=2)
        if kind is not None:
            rows = rows._replace(kind=jnp.array(kind))
        packed = pack(rows, pattern, design, state_count)
        return packed, totals, compute_default_start(model, *totals), risk_sets

    def summarize_replicate(
        item: tuple[OptimizerState, _Totals, Array, tuple[Array, ...]],
    ) -> _Summary:
        state, totals, design, risk_sets = item
        if is_partitioned and not series.linear:  # as in `identifiability.invert_information`
            lengths, at_risk = risk_sets
            information = _compute_expected_information(model, state.parameters, lengths, at_risk, series)
            state = state._replace(evaluation=state.evaluation._replace(observed_information=information))
        return _summarize_maximum(inputs, state, totals, design)

    packed, totals, starts, risk_sets = map_replicates(pack_replicate, data, count, batch_size)
    states = maximize_batch(
        lambda intervals: _build_evaluator(intervals, model, series),
        packed,
        starts,
        _compute_tolerances(packed.weight, count),
        batch_size=batch_size,
        max_steps=_MAX_STEPS,
    )
    items = states, totals, packed.tiles.design, risk_sets
    return _build_result(*map_replicates(summarize_replicate, items, count, batch_size), count)


def _compute_rate_time(cell: Cell) -> float:
    """Return the truth's largest exit rate times the longest probable gap between records."""
    truth = cell.truth
    if truth.matrix is None:
        max_rate = -truth.compute_generators().min()
    else:
        max_rate = -np.log(max(truth.matrix.diagonal().min(), 0.01))
    visit_count = min(cell.visit_count - 1, 3) if cell.missed else 1
    return float(max_rate * visit_count * cell.interval * (1 + cell.jitter))


def _get_max_width(batch: Batch) -> int:
    """Return the most replicates that one round of the optimiser updates."""
    return max(batch.size // _MIN_QUEUE_FACTOR, 1)


@dataclasses.dataclass(frozen=True, eq=False)
class CountsFit:
    """The batched fit of a regular cell."""

    inputs: FitInputs
    series: Series

    def fit_batch(self, batch: Batch) -> BatchResult:
        """Fit each replicate of `batch`."""
        element_count = self.inputs.model.transition_basis.size * batch.cell.pattern_count
        batch_size = scale_to_device(select_batch_size(2**13, element_count, 64), _get_max_width(batch))
        return fit_counts.run_on_device(
            batch.data, batch.count, self.inputs, series=self.series, batch_size=batch_size
        )


@dataclasses.dataclass(frozen=True, eq=False)
class VisitsFit:
    """The batched fit of a cell that is simulated by subject."""

    inputs: FitInputs
    series: Series
    pack: _Packer
    kind: int | None
    is_partitioned: bool

    def fit_batch(self, batch: Batch) -> BatchResult:
        """Fit each replicate of `batch`."""
        assert batch.row_capacity is not None
        profile = get_device_profile()
        transition_basis = self.inputs.model.transition_basis
        # A row with its own generator stores a matrix for each derivative, not a number.
        has_row_generators = self.pack is _pack_unshared or self.is_partitioned
        row_size = transition_basis.size if has_row_generators else len(transition_basis)
        # A GPU is limited by its kernel launches, so it takes as many replicates as a few GB hold.
        capacity = profile.working_set * (1 if profile.has_host_memory else 2)
        max_width = 1 if profile.has_host_memory else _get_max_width(batch)
        batch_size = select_batch_size(capacity, batch.row_capacity * row_size, max_width)
        return fit_visits.run_on_device(
            batch.data,
            batch.count,
            self.inputs,
            pack=self.pack,
            kind=self.kind,
            is_partitioned=self.is_partitioned,
            capacity=batch.row_capacity,
            series=self.series,
            batch_size=batch_size,
        )


def build_batched_fit(
    bound: BoundModel, cell: Cell, design: np.ndarray, entries: np.ndarray
) -> CountsFit | VisitsFit | None:
    """Return the batched fit of the model in `bound`, or None if its design is not known in advance.

    Args:
        bound: The model, bound to a template data set.
        cell: The cell whose replicates are fitted.
        design: The model's design [column, pattern] for the truth's patterns.
        entries: The indices [column, transition] of the coefficients to report.
    """
    inputs = FitInputs(
        model=build_core_model(bound),
        design=bound.transform.whiten_design(design) if len(design) > 1 else np.ones((1, 1)),
        origin=bound.transform.origin[entries],
        jacobian=bound.transform.jacobian[entries.ravel()],
        effect_scales=np.repeat(
            np.ptp(design, axis=1)[entries[:, 0] // entries.shape[1]] / 2, entries.shape[1]
        ),
        absorbing=cell.truth.absorbing,
        interval=cell.interval,
    )
    if len(design) > 1 and cell.truth.simulator is not None and cell.truth.simulator.has_record_covariates:
        design_map = np.linalg.lstsq(cell.truth.design.T, np.transpose(inputs.design))[0].T
        if not np.allclose(design_map @ cell.truth.design, inputs.design, rtol=0, atol=1e-9):
            return None
        inputs = inputs._replace(design_map=design_map)
    rate_time = _compute_rate_time(cell)
    if cell.is_regular:
        return CountsFit(inputs=inputs, series=select_series(MATRIX_SCHEDULE, 4 * rate_time) or FULL)
    is_partitioned = bound.spec.method != "mle"
    kind = {"panel": Kind.PANEL.value, "exact": Kind.EXACT.value}.get(bound.spec.observation)
    if is_partitioned:
        kind = Kind.PANEL.value
        rate_time *= min(1, 7 / cell.subject_count)  # the partition's intervals shorten with more subjects
    is_linear = kind == Kind.EXACT or bound.spec.method == "approximate"
    series = LINEAR if is_linear else select_series(SHARED_PATTERN_SCHEDULE, 3 * rate_time)
    pack: _Packer = pack_exact_rows if kind == Kind.EXACT else pack_by_pattern
    if series is None or (len(design) > 1 and cell.truth.fixed_proportions is None):
        pack = _pack_unshared
        series = LINEAR if is_linear else select_series(ROW_SCHEDULE, 3 * rate_time) or FULL
    return VisitsFit(inputs=inputs, series=series, pack=pack, kind=kind, is_partitioned=is_partitioned)
