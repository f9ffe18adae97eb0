"""The covariates and time scales of a model, read from its histories."""

import dataclasses

import numpy as np
import pandas as pd

from jaxmarkov.continuous.model import advancing, formulas, missing
from jaxmarkov.continuous.model.advancing import MARGIN, PERIOD, Trajectories
from jaxmarkov.continuous.model.bound_model import Conventions
from jaxmarkov.continuous.model.segments import Covariates, TimeScale
from jaxmarkov.continuous.model.spec import ModelSpec
from jaxmarkov.data import Histories, format_label, format_option
from jaxmarkov.data.limits import MAX_DESIGN_CELLS
from jaxmarkov.data.subject_columns import get_numeric_column
from jaxmarkov.errors import InputError, format_list

# Before refinement, an advancing covariate crosses its range in at least this many integration steps.
_STEPS_PER_RANGE = 8


def _list_variables(spec: ModelSpec) -> list[str]:
    return list(
        dict.fromkeys(name for formula in spec.formulas for name in formulas.parse_variables(formula))
    )


def list_covariate_columns(spec: ModelSpec) -> list[str]:
    """Return the columns that the intensities depend on, other than time and its periods."""
    derived = {spec.time, PERIOD} if spec.time in spec.breaks else {spec.time}
    return [name for name in dict.fromkeys([*_list_variables(spec), *spec.breaks]) if name not in derived]


def build_time_scale(spec: ModelSpec, histories: Histories, column: str) -> tuple[TimeScale, np.ndarray]:
    """Return the time scale of `column`, and its value at each row."""
    breaks = spec.breaks[column]
    is_time = column == spec.time
    if not is_time and any(isinstance(value, str) for value in breaks):
        raise InputError(f"The breaks in {column!r} must be numbers. Only the time column takes dates.")
    labels = {histories.to_time(value) if is_time else float(value): format_label(value) for value in breaks}
    periods = tuple(f"{'period' if is_time else column}[{labels[value]}]" for value in sorted(labels))
    time_scale = TimeScale(column=column, breaks=np.array(sorted(labels)), periods=periods)
    if is_time:
        return time_scale, histories.time
    values = get_numeric_column(histories, column, "breaks")
    is_interval = ~histories.first[1:] & ~np.isnan(np.diff(values))
    increments = np.diff(values)[is_interval]
    elapsed = np.diff(histories.time)[is_interval]
    values = missing.fill_unused_values(histories, values, rate=float(increments.any()))
    if not increments.any():  # a value at entry, repeated on every row
        entry_rows = np.searchsorted(histories.subject, histories.subject)
        return time_scale, values + histories.time - histories.time[entry_rows]
    if not 0.75 < increments.sum() / elapsed.sum() < 1.33:
        raise InputError(
            f"The column {column!r} has breaks, so it must advance with time, but it increases by "
            f"{increments.sum() / elapsed.sum():.3g} for each unit of {spec.time!r}. Give both in one unit."
        )
    return time_scale, values


def _read_variables(
    spec: ModelSpec, histories: Histories, period_scale: TimeScale | None
) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Return the formula variables at each row, and the increase per unit of time of those that advance."""
    available = {spec.time: histories.time, **histories.columns}
    if period_scale is not None:
        available[PERIOD] = period_scale.find_levels(histories.time)
    values = {name: available[name] for name in _list_variables(spec)}
    factors = formulas.list_factors(spec.formulas, values)
    numeric = {name: column for name, column in values.items() if name not in factors}
    rates, current_values = advancing.find_rates(spec, histories, numeric)
    if rates and spec.method != "mle":
        raise InputError(
            f"{format_list(rates)} advances with time, but Ocaña-Riola's methods hold covariates constant "
            f"between rows. Use {format_option('method', 'mle')}, or accept that with `advance=False`."
        )
    for name, column in (values | dict(current_values)).items():
        if pd.isna(column).any() and pd.isna(column[:-1][~histories.first[1:]]).all():
            raise InputError(f"The covariate {name} is missing at every row that starts an interval.")
        values[name] = missing.fill_unused_values(histories, column, rates.get(name, 0.0))
    return values, rates


def build_covariates(
    spec: ModelSpec, histories: Histories, time_scales: tuple[TimeScale, ...], conventions: Conventions
) -> tuple[Covariates, np.ndarray]:
    """Return the covariates, and their design [column, row] at the rows that start an interval."""
    has_period = PERIOD in _list_variables(spec) and PERIOD not in histories.columns
    period_scale = next(
        (time_scale for time_scale in time_scales if has_period and time_scale.column == spec.time), None
    )
    values, rates = _read_variables(spec, histories, period_scale)
    starts = np.flatnonzero(~histories.first) - 1
    at_starts = {name: column[starts] for name, column in values.items()}
    training = at_starts
    declared_levels = dict(histories.levels)
    max_step = np.inf
    if rates or period_scale is not None:
        # Knots and factor levels must cover the values at the ends of the intervals too.
        lengths = histories.time[starts + 1] - histories.time[starts]
        elapsed = np.concatenate([np.zeros(len(starts)), lengths * (1 - MARGIN)])
        training = Trajectories(values=values, rates=rates).compute_values(np.tile(starts, 2), elapsed)
        spans = [np.ptp(training[name]) / rate / _STEPS_PER_RANGE for name, rate in rates.items()]
        max_step = min([2 * lengths.mean(), *spans])
        if period_scale is not None:
            # Every period is a level, including one that lies strictly between two rows.
            training[PERIOD][len(starts) :] = np.resize(period_scale.levels, len(starts))
            declared_levels[PERIOD] = period_scale.levels
    terms, design = formulas.build_terms(
        spec.formulas,
        at_starts,
        training=training,
        declared_levels=declared_levels,
        interaction_only=None if period_scale is None else PERIOD,
        centre_splines=conventions.centre_splines,
    )
    column_count = len(design) + sum(map(len, spec.breaks.values()))
    if column_count * len(histories.time) > MAX_DESIGN_CELLS:
        raise InputError(
            f"The design has {column_count:,} columns and {len(histories.time):,} rows, past the limit of "
            f"{MAX_DESIGN_CELLS:,} cells. Use fewer covariates or breaks."
        )
    row_design = np.zeros((len(design), len(histories.time)))
    row_design[:, starts] = design[:, : len(starts)] if len(design) else 0.0
    for name, column in zip(terms.variables_by_column, row_design, strict=True):
        if not np.isfinite(column).all():
            rows = histories.format_rows(~np.isfinite(column))
            raise InputError(
                f"The covariate {name} is not finite at {rows}. Correct the rows or the formula."
            )
    covariates = Covariates(
        terms=terms,
        values=values,
        time=histories.time,
        rates=rates,
        switches=terms.list_switches(rates, training),
        period_scale=period_scale,
        max_step=max_step,
        refinement=0,
    )
    return covariates, row_design


def rebuild_covariates(
    spec: ModelSpec, histories: Histories, fitted: Covariates
) -> tuple[Covariates, np.ndarray]:
    """Return `build_covariates` for other `histories`, with the terms and rates of advance of `fitted`."""
    terms = fitted.terms
    raw_values, _ = _read_variables(spec, histories, fitted.period_scale)
    values = {name: terms.parse_values(name, list(column)) for name, column in raw_values.items()}
    starts = np.flatnonzero(~histories.first) - 1
    design = np.zeros((len(terms.variables_by_column), len(histories.time)))
    if len(starts):
        at_starts = {name: column[starts] for name, column in values.items()}
        design[:, starts] = terms.evaluate_averaged(at_starts, len(starts))
    return dataclasses.replace(fitted, values=values, time=histories.time), design
