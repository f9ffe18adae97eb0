"""The accruals of a fitted continuous-time model, for many draws of its parameters at once.

They are integrals over segments of constant intensities, so there is no cycle to choose or to correct for.
"""

import functools
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarkov.continuous.estimation.multistart import build_state_map
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.prediction import hazards, requests, schedules
from jaxmarkov.continuous.prediction.assignments import Assignment
from jaxmarkov.continuous.prediction.frailty import average_over_frailty
from jaxmarkov.continuous.prediction.parameters import IntervalOptions
from jaxmarkov.continuous.prediction.predictions import Predictions
from jaxmarkov.continuous.prediction.quantities import (
    Prediction,
    PredictionRequest,
    select_series,
)
from jaxmarkov.continuous.prediction.rate_items import RateItems, build_rate_items
from jaxmarkov.continuous.prediction.scenarios import (
    build_scenarios,
    describe_frailty,
    describe_timing,
    get_clock_starts,
)
from jaxmarkov.core import derived
from jaxmarkov.core.linalg.series import Series
from jaxmarkov.core.model.intensities import build_generator
from jaxmarkov.core.model.latent import StateMap
from jaxmarkov.core.precision import Values
from jaxmarkov.data.discounting import UNITS_PER_YEAR
from jaxmarkov.data.limits import check_limit
from jaxmarkov.economics.specs import Accruals, BackgroundHazard, Strategy
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.inference import quantities
from jaxmarkov.runtime.batching import map_batches, select_batch_size
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.validation import InitialDistribution

_MAX_BATCH_SIZE = 64  # on a CPU
_MAX_ITEMS = 20_000_000  # draws times covariate patterns; each takes a matrix exponential per segment


@Kernel
def _accrue_segments(
    log_rates: Values,
    death_rates: Values,
    lengths: Values,
    initial: Values,
    stayer_logits: Values | None,
    transition_basis: Values,
    state_map: StateMap | None,
    death_basis: Values,
    discounts: Values,
    *,
    series: Series,
) -> Accruals:
    """Return the accruals, in the fit's unit of time, for items on the first axis of the first five."""

    def accrue_item(
        item_log_rates: Array, deaths: Array, item_lengths: Array, start: Array, logits: Array | None
    ) -> Accruals:
        if state_map is not None:
            start = start @ state_map.compute_entry_matrix(logits)
        generators = build_generator(item_log_rates.T, transition_basis).transpose(2, 0, 1)
        generators += deaths[:, :, None] * death_basis[None]

        def accrue(discount: Array) -> tuple[Array, Array]:
            cumulative = start @ derived.length_of_stay(generators, item_lengths, discount, series)
            durations = jnp.diff(cumulative, axis=0, prepend=0.0)
            return cumulative[-1], (durations[:, :, None] * generators).sum(axis=0)

        durations, flows = jax.vmap(accrue)(discounts)
        if state_map is None:
            return Accruals(durations, flows)
        membership = jnp.asarray(state_map.membership)
        return Accruals(durations @ membership, membership.T @ flows @ membership)

    return jax.vmap(accrue_item)(log_rates, death_rates, lengths, initial, stayer_logits)


def _accrue_hazards(
    bound: BoundModel,
    items: RateItems,
    death_rates: np.ndarray,
    initial: np.ndarray,
    death_index: int,
    discounts: np.ndarray,
) -> Accruals:
    """Return `_accrue_segments` under `hazards`. Background deaths are further transitions."""
    structure = hazards.build_structure(bound)
    membership = bound.space.latent.membership
    if death_rates.any():
        identity = np.eye(len(membership))
        structure = structure._replace(
            origins=np.vstack([structure.origins, identity * (1 - identity[death_index])]),
            destinations=np.vstack([structure.destinations, identity[[death_index] * len(identity)]]),
            is_weibull=np.pad(structure.is_weibull, (0, len(identity))),
        )
        points = items.points._replace(
            log_rates=np.concatenate([items.points.log_rates, np.log(death_rates.clip(1e-200))], axis=2),
            shapes=np.pad(items.points.shapes, ((0, 0), (0, len(identity)))),
        )
        items = items._replace(points=points)
    distinct, inverse = np.unique(discounts, return_inverse=True)
    accruals = [hazards.accrue(bound, items, structure, discount) for discount in distinct]
    durations = np.einsum("ir,dirs->ids", initial, [accrual.durations[:, 0, -1] for accrual in accruals])
    counts = np.einsum("ir,dirt->idt", initial, [accrual.counts[:, 0, -1] for accrual in accruals])
    flows = np.einsum(
        "idt,tr,ts->idrs", counts, structure.origins @ membership, structure.destinations @ membership
    )
    return Accruals(years=durations[:, inverse] @ membership, transitions=flows[:, inverse])


def draw_coefficients(model: Predictions, draw_count: int, seed: int) -> tuple[np.ndarray, list[str]]:
    """Return a bootstrap's refits or else normal draws, as [draw, coefficient], and notices."""
    refits = model._get_refit_coefficients()
    if refits is not None:
        return refits, []
    options = IntervalOptions(interval="simulation", draws=draw_count, seed=seed)
    draws = model._resolve_method(options, IntervalOptions).draws
    assert draws is not None
    notices = []
    if undetermined := [*model.solution.boundary, *model.solution.unidentified]:
        notices.append(
            f"The data do not determine {format_list(undetermined)}, so the draws understate the "
            "uncertainty. Simplify the model, or pass `fit.bootstrap()` as the model."
        )
    return draws, notices


def _accrue_scenarios(
    prediction: Prediction, coefficients: np.ndarray, background: BackgroundHazard, discounts: np.ndarray
) -> Accruals:
    """Return the accruals summed over the weighted scenarios. All arguments are in the fit's unit of time."""
    bound = prediction.bound
    scenario_count = prediction.scenarios.scenario_count
    latent = bound.space.latent
    identity = np.eye(len(latent.states))
    schedule = schedules.build_schedule(bound, prediction.scenarios, background.edges[1:], coefficients)
    design = schedules.build_scenario_design(bound, prediction.scenarios, schedule.midpoints)
    ends = np.pad(schedule.lengths.cumsum(axis=1), ((0, 0), (1, 0)))
    durations = np.where(schedule.lengths > 0, schedule.lengths, np.inf)
    death_rates = background.integrate_hazard(ends) / durations[..., None]
    death_rates = death_rates[..., latent.state_indices]
    death_index = latent.first_phases[background.state_index]
    clock_starts = get_clock_starts(bound, prediction.scenarios)

    def accrue_batch(indices: np.ndarray, count: int) -> Accruals:
        draw, scenario = np.divmod(indices, scenario_count)
        items = build_rate_items(
            bound,
            design[:, scenario],
            schedule.lengths[scenario],
            None if clock_starts is None else clock_starts[scenario],
            coefficients[draw],
            None,
        )
        initial = prediction.row_weights[scenario, 0]
        if bound.hazards is not None:
            return _accrue_hazards(bound, items, death_rates[scenario], initial, death_index, discounts)
        log_rates = items.points.log_rates
        lengths = items.lengths
        total_rates = np.exp(log_rates).sum(axis=2) + death_rates[scenario].max(axis=2) + discounts.max()
        return _accrue_segments(
            log_rates,
            death_rates[scenario],
            lengths,
            initial,
            items.points.stayer_logits,
            latent.transition_basis,
            build_state_map(bound.space),
            identity[death_index] - identity,
            discounts,
            series=select_series((total_rates * lengths).max()),
        )

    profile = get_device_profile()
    item_size = 4 * schedule.lengths.shape[1] * identity.size * len(discounts)
    batch_size = select_batch_size(profile.working_set, item_size, _MAX_BATCH_SIZE * profile.batch_factor)
    if bound.hazards is not None:
        batch_size = profile.batch_factor
    items = map_batches(accrue_batch, len(coefficients) * scenario_count, batch_size)
    return Accruals._make(
        values.reshape(len(coefficients), scenario_count, *values.shape[1:]).sum(axis=1) for values in items
    )


def accrue_fit(
    model: Predictions,
    strategy: Strategy,
    coefficients: np.ndarray,
    initial: InitialDistribution,
    background: BackgroundHazard,
    rates: np.ndarray,
) -> tuple[Accruals, tuple[str, ...]]:
    """Return the accruals up to the last edge of `background`, and notices. `rates` are per year."""
    if model.time_unit not in UNITS_PER_YEAR:
        raise InputError(
            "Costs and utilities are per year, but the fit has no unit of time. "
            'Fit with `time_unit`, such as "days".'
        )
    units_per_year = UNITS_PER_YEAR[model.time_unit]
    bound = model.bound
    background = background._replace(edges=background.edges * units_per_year)
    assign = cast(Assignment, strategy.assign)
    select_scenarios = functools.partial(
        build_scenarios, bound, strategy.at, strategy.start, None, assign=assign
    )
    scenarios = select_scenarios(average=False)
    if scenarios.labels is not None:  # a table in `at` describes the cohort
        scenarios = select_scenarios(average=True)
    request = PredictionRequest(quantity=quantities.LENGTH_OF_STAY, times=background.edges[1:])
    prediction = requests.build_prediction(bound, model.solution, request, scenarios, None, initial)
    check_limit(
        len(coefficients) * scenarios.scenario_count,
        _MAX_ITEMS,
        "draws times covariate patterns",
        "Use fewer `draws`, or a smaller table in `at`.",
    )

    def accrue_conditional(draws: np.ndarray, tangents: np.ndarray | None) -> np.ndarray:
        """Return the years as the last row of each matrix of transitions."""
        groups = prediction.split_scenarios(len(draws))
        parts = (_accrue_scenarios(group, draws, background, rates / units_per_year) for group in groups)
        return functools.reduce(
            np.add, (np.append(flows, years[:, :, None], axis=2) for years, flows in parts)
        )

    stacked = average_over_frailty(accrue_conditional, bound, coefficients, None, None, is_unlimited=False)
    total = Accruals(years=stacked[:, :, -1], transitions=stacked[:, :, :-1])
    if not np.isfinite(total.years).all():
        raise InputError(
            "Some draws have intensities that are too large to compute with. Check the units of the "
            "covariates, or simplify the model."
        )
    notices = (
        scenarios.notices
        + describe_timing(bound, scenarios, True)
        + describe_frailty(bound, scenarios, False)
    )
    return total._replace(years=total.years / units_per_year), notices
