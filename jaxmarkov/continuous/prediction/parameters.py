"""The parameters and hazard ratios of a fitted model, and the choice of interval method."""

import dataclasses
import functools
import math
from typing import ClassVar, TypedDict, Unpack

import numpy as np
import pandas as pd

from jaxmarkov.continuous.estimation import profile_traces, resampling
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.prediction import boundary, propagation
from jaxmarkov.continuous.prediction.propagation import IntervalMethod
from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.inference import intervals
from jaxmarkov.validation import (
    parse_float,
    parse_integer,
    validate_choice,
)

INTERVAL_METHODS = ("auto", "delta", "profile", "simulation", "bootstrap")
_PARAMETER_COLUMNS = pd.Index(["estimate", "se", "lower", "upper"])
_MAX_DRAWS = 1_000_000
_MAX_DRAW_CELLS = 50_000_000  # draws times coefficients


class IntervalOptions(TypedDict, total=False):
    """How to compute an interval."""

    # One of `INTERVAL_METHODS` ("auto" by default), or the result of `bootstrap` or `sample_posterior`.
    interval: str | ParameterInference
    level: float  # 0.95 by default
    draws: int  # for "simulation" and "bootstrap"; 1,000 by default
    seed: int


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ParameterInference:
    """The parameters of a fitted model, with intervals."""

    bound: BoundModel
    solution: Solution

    draw_method: ClassVar[str] = "bootstrap"  # the name of the interval method, if a subclass has draws

    def _get_refit_coefficients(self) -> np.ndarray | None:
        """Return the bootstrap refits or posterior draws that intervals use by default, if any."""
        return None

    @functools.cached_property
    def _regions(self) -> dict[tuple[float, bool], profile_traces.Region | None]:
        """The confidence regions computed so far, by level and by whether their cost is limited."""
        return {}

    def _get_region(self, level: float, is_limited: bool) -> profile_traces.Region | None:
        if (level, is_limited) not in self._regions:
            self._regions[level, is_limited] = profile_traces.trace_region(
                self.bound, self.solution, level, is_limited
            )
        return self._regions[level, is_limited]

    def _resolve_method(self, options: IntervalOptions, allowed: type) -> IntervalMethod:
        """Check the keywords in `options` against those `allowed`, and return the method that they select."""
        for name in options:
            if name not in allowed.__annotations__:
                raise build_unknown_name_error("keyword", name, allowed.__annotations__)
        interval = options.get("interval", self)
        level = parse_float(options.get("level", 0.95), "`level`")
        count = parse_integer(options.get("draws", 1000), "`draws`", 2)
        seed = parse_integer(options.get("seed", 0), "`seed`", 0)
        draw_limit = min(_MAX_DRAWS, _MAX_DRAW_CELLS // len(self.solution.coefficients))
        check_limit(count, draw_limit, "draws", "Lower `draws`: 10,000 are enough for a 95% interval.")
        intervals.compute_normal_quantile(level)
        if isinstance(interval, ParameterInference):
            if interval.bound is not self.bound:
                raise InputError(f"The {interval.draw_method} in `interval` belongs to another fit.")
            if (draws := interval._get_refit_coefficients()) is not None:
                return IntervalMethod(level=level, draws=draws, is_bootstrap=True, name=interval.draw_method)
            interval = "auto"
        match validate_choice(interval, "interval", INTERVAL_METHODS):
            case "auto" | "profile":
                return IntervalMethod(
                    level=level, region=self._get_region(level, is_limited=interval == "auto"), name=interval
                )
            case "bootstrap":
                draws = resampling.run_bootstrap(
                    self.bound, self.solution, count, seed, parametric=False
                ).get_converged_coefficients()
                return IntervalMethod(level=level, draws=draws, is_bootstrap=True, name="bootstrap")
            case "simulation":
                draws = propagation.sample_coefficients(self.bound, self.solution, count, seed)
                return IntervalMethod(level=level, draws=draws, name="simulation")
        return IntervalMethod(level=level)

    def _compute_parameter_bounds(self, options: IntervalOptions) -> intervals.Bounds:
        method = self._resolve_method(options, IntervalOptions)
        return boundary.compute_parameter_bounds(self.bound, self.solution, method)

    @functools.cached_property
    def parameters(self) -> pd.DataFrame:
        """Log intensities, log hazard ratios and logits by name, with standard errors and 95% intervals."""
        return self.parameter_table()

    def parameter_table(self, **options: Unpack[IntervalOptions]) -> pd.DataFrame:
        """Return `parameters` with another level or kind of interval."""
        estimate, lower, upper, se = self._compute_parameter_bounds(options)
        names = pd.Index(self.bound.parameter_index.names, name="parameter")
        return pd.DataFrame(np.array([estimate, se, lower, upper]).T, names, _PARAMETER_COLUMNS.copy())

    def hazard_ratios(self, **options: Unpack[IntervalOptions]) -> pd.DataFrame:
        """Return the factor on an intensity for each unit of a covariate, with a two-sided Wald p-value."""
        estimate, lower, upper, se = self._compute_parameter_bounds(options)
        parameter_index = self.bound.parameter_index
        transition_count = len(self.bound.space.latent.transitions)
        with np.errstate(all="ignore"):
            p = [
                math.erfc(abs(z) / math.sqrt(2))
                for z in estimate / np.where(parameter_index.free_indices < 0, np.nan, se)
            ]
            ratios = {"estimate": np.exp(estimate), "lower": np.exp(lower), "upper": np.exp(upper), "p": p}
        table = pd.DataFrame(ratios, pd.Index(parameter_index.names, name="parameter"))
        return table[
            (parameter_index.coefficient_indices >= transition_count)
            & (parameter_index.coefficient_indices < transition_count * len(self.bound.columns))
        ]
