"""The nonparametric curves of a model's subjects, by time since each subject's first row."""

import dataclasses

import numpy as np
import pandas as pd

from jaxmarkov.continuous.estimation.identifiability import get_cluster_indices
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.data.histories import EXACT, Histories
from jaxmarkov.errors import InputError
from jaxmarkov.inference.intervals import compute_normal_quantile
from jaxmarkov.nonparametric.api import fit_histories
from jaxmarkov.nonparametric.curves import Curves
from jaxmarkov.nonparametric.sojourns import Sampling, build_sampling, build_sojourns
from jaxmarkov.results.estimate import Estimate


def _shift_to_entry(histories: Histories) -> Histories:
    entry = histories.time[np.searchsorted(histories.subject, histories.subject)]
    return dataclasses.replace(histories, time=histories.time - entry, origin=None, calendar=False)


def _build_sampling(bound: BoundModel) -> Sampling:
    cluster = (
        None if (bound.spec.cluster or bound.spec.frailty_column) is None else get_cluster_indices(bound)
    )
    return build_sampling(bound.records.subject, bound.records.weight, bound.weight_type, cluster)


def is_exactly_timed(bound: BoundModel) -> bool:
    """Return whether the rows give every transition and its time, as the Aalen-Johansen estimator needs."""
    records = bound.records
    has_exact_rows = bound.spec.observation == "exact" or (records.kind[~records.first] == EXACT).all()
    return bool(has_exact_rows) and not bound.space.is_hidden


def build_state_curves(bound: BoundModel, unit: str) -> Curves:
    """Return the curves of all states."""
    if not is_exactly_timed(bound):
        raise InputError(
            "The Aalen-Johansen estimate needs the exact time of every transition, without "
            "misclassification. Use `prevalence` or `kaplan_meier` instead."
        )
    result = fit_histories(
        _shift_to_entry(bound.histories),
        states=bound.space.states,
        transitions=bound.space.transitions,
        sampling=_build_sampling(bound),
        time_unit=unit,
    )
    return result.groups["all"]


def build_absorption_curves(bound: BoundModel, unit: str) -> Curves:
    """Return the curves of two states, transient and absorbed. Absorption is dated at its first row."""
    space = bound.space
    if any(space.absorbing[space.index(state)] for state in bound.spec.emissions):
        raise InputError(
            "An absorbing state is in `emissions`, so absorption is not observed. Use `survival` or "
            "`state_probabilities`."
        )
    histories = _shift_to_entry(bound.histories)
    is_absorbed = ~(space.code_to_state_mask & ~space.absorbing).any(axis=1)[bound.records.code]
    is_observed = ~histories.first & ~np.roll(is_absorbed, 1)
    sampling = _build_sampling(bound)
    sojourns = build_sojourns(histories.subject, histories.time, 1 * is_absorbed, is_observed, sampling)
    if not len(sojourns.start):
        raise InputError("No subject is followed in a transient state, so there is no observed curve.")
    states = ("transient", "absorbed")
    return Curves(
        sojourns=sojourns,
        states=states,
        transitions=(states,),
        start=float(sojourns.start.min()),
        time_unit=unit,
        histories=histories,
    )


def compute_kaplan_meier(bound: BoundModel, unit: str, level: float) -> Estimate:
    """Return the proportion not yet absorbed, with a log-log interval.

    With independent subjects of frequency weights, the jackknife variance equals Greenwood's.
    """
    if not bound.space.absorbing.any():
        raise InputError("The model has no absorbing state, so there is no survival curve.")
    curve = build_absorption_curves(bound, unit).survival(level=level)
    survival = curve.estimate.to_numpy()
    se = curve.se.to_numpy()
    with np.errstate(all="ignore"):
        log_log_se = np.where(se > 0, se / survival / -np.log(survival), 0.0)
        power = np.exp(compute_normal_quantile(level) * log_log_se)
        values = survival, survival**power, survival ** (1 / power), se
    title = f"Kaplan-Meier probability of survival, by time in {unit}"
    return Estimate.from_bounds(values, [pd.Index(curve.estimate.index, name="time")], title, level)
