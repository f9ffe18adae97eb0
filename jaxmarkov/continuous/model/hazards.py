"""The keywords `hazards` and `clock`: which rates depend on a clock, and that clock at each row."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.continuous.model.segments import Records
from jaxmarkov.continuous.model.spec import ModelSpec
from jaxmarkov.continuous.model.state_space import StateSpace
from jaxmarkov.data import Histories, format_option
from jaxmarkov.data.histories import EXACT, PANEL
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.validation import format_transition

_RESET_ALTERNATIVE = (
    'Use `phases` for sojourn times that are not exponential, or clock="forward" for rates that depend on '
    "the time column."
)


class Hazards(NamedTuple):
    """The families of the reported transitions. A transition without one has a constant rate."""

    is_weibull: np.ndarray  # [transition]
    is_gompertz: np.ndarray  # [transition]
    is_reset: bool  # the clock is the time since the state was entered, and not the time column
    to_latent: np.ndarray  # [transition, latent transition]: 1 for its exit from each phase

    @property
    def is_latent_weibull(self) -> np.ndarray:
        """`is_weibull` by latent transition."""
        return self.is_weibull @ self.to_latent > 0

    def compute_clock(self, records: Records) -> np.ndarray:
        """Return the clock [row] at the start of the interval that follows each row."""
        if not self.is_reset:
            return records.time
        is_entry = records.first | (records.code != np.roll(records.code, 1))
        entry_rows = np.maximum.accumulate(np.where(is_entry, np.arange(len(is_entry)), 0))
        return records.time - records.time[entry_rows]


def build_hazards(spec: ModelSpec, space: StateSpace) -> Hazards | None:
    """Return the families that `spec.hazards` gives, or None if it is empty."""
    if not spec.hazards:
        return None
    names = [format_transition(pair) for pair in space.transitions]
    by_name = spec.hazards if isinstance(spec.hazards, Mapping) else dict.fromkeys(names, spec.hazards)
    for name in by_name:
        if name not in names:
            raise build_unknown_name_error("transition in `hazards`", name, names)
    families = np.array([by_name.get(name, "") for name in names])
    return Hazards(
        is_weibull=families == "weibull",
        is_gompertz=families == "gompertz",
        is_reset=spec.clock == "reset",
        to_latent=1.0 * (np.arange(len(names))[:, None] == space.latent.transition_indices),
    )


def check_entries_are_known(complete: Histories, retained: Histories) -> None:
    """Raise `InputError` for a sojourn whose entry is in a gap, or in an interval not in `retained`."""
    is_resumed = complete.first & ~complete.starts & ~np.roll(complete.first, -1)
    if is_resumed.any():
        raise InputError(
            'clock="reset" needs the time of entry into each state, which a gap in observation conceals at '
            f"{complete.format_rows(is_resumed)}. End those histories at the gap. {_RESET_ALTERNATIVE}"
        )
    if retained is complete:
        return
    is_continued = ~complete.first & (complete.state == np.roll(complete.state, 1))
    complete_keys, retained_keys = (
        pd.MultiIndex.from_arrays([rows.subjects[rows.subject], rows.time]) for rows in (complete, retained)
    )
    is_lost = retained.first & retained_keys.isin(complete_keys[is_continued]) & ~np.roll(retained.first, -1)
    if is_lost.any():
        raise InputError(
            f'With clock="reset", the sojourn that continues at {retained.format_rows(is_lost)} needs its '
            "earlier rows, in which a covariate is missing. Fill it in, or remove those subjects."
        )


def _check_reset_rows(space: StateSpace, histories: Histories, records: Records) -> None:
    is_followed = ~np.roll(records.first, -1)
    is_transient = (space.code_to_state_mask @ ~space.absorbing)[records.code]
    is_untimed = (records.kind != EXACT) & ~records.first & np.roll(is_transient, 1)
    if is_untimed.any():
        raise InputError(
            f'clock="reset" needs the time of every transition, but {histories.format_rows(is_untimed)} '
            f"ends a panel interval. {_RESET_ALTERNATIVE} If the table lists every transition when it "
            f"happened, set {format_option('observation', 'exact')}."
        )
    if (is_unknown := is_followed & is_transient & (records.code >= len(space.states))).any():
        raise InputError(
            'clock="reset" needs the time of entry into each state, which a censored state conceals at '
            f"{histories.format_rows(is_unknown)}. End those histories there. {_RESET_ALTERNATIVE}"
        )


def _check_weibull_rows(hazards: Hazards, space: StateSpace, histories: Histories, records: Records) -> None:
    clock = hazards.compute_clock(records)
    if (clock < 0).any():
        raise InputError(
            "A Weibull rate on the forward clock is not defined at a negative time, as at "
            f"{histories.format_rows(clock < 0)}. Count time from the start of the process, or use "
            'the family "gompertz".'
        )
    rows = np.flatnonzero((clock[:-1] == 0) & (np.diff(records.time) == 0) & ~records.first[1:]) + 1
    if not len(rows):
        return
    state_mask, code = space.expand_codes(records.code, records.is_misclassifiable)
    weibull_jumps = space.transition_basis[hazards.is_weibull].sum(axis=0)
    has_weibull_jump = (state_mask @ weibull_jumps @ state_mask.T)[code[rows - 1], code[rows]] > 0
    is_instant = np.zeros(len(clock), bool)
    is_instant[rows] = has_weibull_jump & (records.kind[rows] != PANEL)
    if is_instant.any():
        raise InputError(
            "A Weibull rate is zero or infinite where its clock is 0, so the likelihood is undefined for the "
            f"transition at {histories.format_rows(is_instant)}. Give that sojourn a positive length, such "
            'as half the precision of the times, or use the family "gompertz".'
        )


def check_clock(hazards: Hazards, space: StateSpace, histories: Histories, records: Records) -> None:
    """Raise `InputError` for rows at which the clock is unknown, or a Weibull rate is undefined."""
    if hazards.is_reset:
        _check_reset_rows(space, histories, records)
    if hazards.is_weibull.any():
        _check_weibull_rows(hazards, space, histories, records)


class ShapeWhitening(NamedTuple):
    """The linear map that decorrelates each shape from the intercepts of its transition."""

    scales: np.ndarray  # [transition]: the whitened shape is the shape times this
    loadings: np.ndarray  # [transition, latent transition]: of the shape in the whitened intercepts


class ClockMoments(NamedTuple):
    """The mean and standard deviation, while each transition is at risk, of u, or for a Weibull of log u."""

    mean: np.ndarray  # [transition]
    sd: np.ndarray

    def build_whitening(self, hazards: Hazards, fixed_shapes: np.ndarray) -> ShapeWhitening:
        """Return the whitening at constant rates, or at the `fixed_shapes` that are not 0."""
        log_powers = np.where(hazards.is_weibull & (fixed_shapes != 0), fixed_shapes, 1e-300)
        weibull_loadings = 1 + self.mean * np.expm1(log_powers) / log_powers
        return ShapeWhitening(
            scales=np.where(hazards.is_weibull, 1.0, self.sd),
            loadings=np.where(hazards.is_weibull, weibull_loadings, self.mean)[:, None] * hazards.to_latent,
        )

    def linearize_whitening(self, hazards: Hazards, shapes: np.ndarray) -> ShapeWhitening:
        """Return the whitening for small changes of `shapes`."""
        powers = np.exp(np.where(hazards.is_weibull, shapes, 0.0))
        return ShapeWhitening(
            scales=np.where(hazards.is_weibull, 1.0, self.sd),
            loadings=(hazards.is_weibull + powers * self.mean)[:, None] * hazards.to_latent,
        )


def compute_clock_moments(hazards: Hazards, space: StateSpace, records: Records) -> ClockMoments:
    """Return the moments over the middles and ends of the intervals that may start in each origin."""
    rows = np.flatnonzero(~records.first)
    length = records.time[rows] - records.time[rows - 1]
    clock = hazards.compute_clock(records)[rows - 1] + length * np.array([[0.5], [1.0]])
    # Every interval counts a little, for an origin that no row shows.
    is_at_risk = space.transition_basis.sum(axis=2) @ space.code_to_state_mask.T + 1e-9
    code = records.code[rows - 1]
    weight = records.weight[rows] * (length > 0) + 1e-300

    def compute_mean(values: np.ndarray) -> np.ndarray:
        return is_at_risk @ np.bincount(code, weight * values, is_at_risk.shape[1])

    def compute_moments(values: np.ndarray) -> np.ndarray:
        centre = values[1].mean()
        deviations = values - centre
        mean, mean_square = (compute_mean((deviations**power).mean(axis=0)) / total for power in (1, 2))
        sd = np.sqrt(np.maximum(mean_square - mean**2, 0))
        return np.array([centre + mean, np.where(sd > 0, sd, 1.0)])

    total = compute_mean(np.ones(1))
    moments = np.array([[0.0], [1.0]])
    if hazards.is_gompertz.any():
        moments = np.where(hazards.is_gompertz, compute_moments(clock), moments)
    if hazards.is_weibull.any():
        moments = np.where(hazards.is_weibull, compute_moments(np.log(clock + (clock == 0))), moments)
    return ClockMoments(mean=moments[0], sd=moments[1])
