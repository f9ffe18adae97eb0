"""The arguments and the labelled result of `Fit.prevalence`."""

import dataclasses

import numpy as np
import pandas as pd

from jaxmarkov.continuous.diagnostics.prevalence import compute_prevalence
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.continuous.prediction.propagation import IntervalMethod
from jaxmarkov.continuous.prediction.scenarios import CovariateValues
from jaxmarkov.continuous.prediction.schedules import build_start_design
from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError
from jaxmarkov.results.rendering import Renderable, Section
from jaxmarkov.validation import parse_list

_MAX_TIMES = 2000


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Prevalence(Renderable):
    """Numbers of subjects, as tables of time by state."""

    observed: pd.DataFrame
    expected: pd.DataFrame
    lower: pd.DataFrame  # of the expected numbers
    upper: pd.DataFrame
    notices: tuple[str, ...]

    def build_sections(self) -> list[Section]:
        """Return one table of the observed and expected numbers."""
        table = pd.concat({"observed": self.observed, "expected": self.expected}, axis=1)
        return [Section(table=table, notices=self.notices)]


def _parse_times(bound: BoundModel, times: object) -> np.ndarray:
    row_times = bound.records.time
    if times is None:
        start = np.median(row_times[bound.histories.starts])
        times = np.linspace(start, max(np.quantile(row_times[bound.histories.ends], 0.95), start + 1e-9), 11)
    check_limit(len(parse_list(times)), _MAX_TIMES, "times", "Give fewer `times`.")
    parsed = np.array([bound.histories.to_time(time) for time in parse_list(times)])
    if not parsed.size or parsed.max() < row_times.min() or parsed.min() < min(row_times.min(), 0):
        raise InputError(
            f"Nobody is under observation before time {row_times.min():g}. Choose `times` from then on."
        )
    return parsed


def _parse_covariates(bound: BoundModel, at: CovariateValues) -> np.ndarray | None:
    """Return the design [column] of the formulas for `at`, or None for the observed covariates."""
    if at is None or (isinstance(at, str) and at == "population"):
        return None
    design = build_start_design(bound, at, None)
    if len(design) > 1:
        raise InputError("`prevalence` uses the fitted subjects, so `at` cannot be a table. Omit `at`.")
    return design[0, 1 : 1 + len(bound.terms.variables_by_column)]


def tabulate_prevalence(
    bound: BoundModel, solution: Solution, times: object, at: CovariateValues, method: IntervalMethod
) -> Prevalence:
    """Return the observed and expected numbers at `times`, in their order."""
    parsed_times = _parse_times(bound, times)
    covariates = _parse_covariates(bound, at)
    distinct_times, inverse = np.unique(parsed_times, return_inverse=True)
    counts, bounds, notices = compute_prevalence(bound, solution, distinct_times, covariates, method)
    if covariates is not None:
        notices += ("Expected numbers use the covariates in `at`.",)
    if bound.outcome_groups:
        notices += (
            "A hidden state is counted by its probability given the subject's history. That depends on the "
            "model too, so a poor fit shows less than with recorded states.",
        )
    axes = pd.Index(parsed_times, name="time"), pd.Index(bound.space.states, name="state")
    return Prevalence(
        observed=pd.DataFrame(counts[inverse], *axes),
        expected=pd.DataFrame(bounds.estimate[inverse], *axes),
        lower=pd.DataFrame(bounds.lower[inverse], *axes),
        upper=pd.DataFrame(bounds.upper[inverse], *axes),
        notices=notices,
    )
