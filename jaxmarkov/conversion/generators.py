"""`generator`: the continuous-time process behind counts or a matrix at one interval."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxmarkov.data import format_number, to_json_value
from jaxmarkov.data.labels import parse_allowed_pairs
from jaxmarkov.discrete import boundary
from jaxmarkov.discrete.uncertainty import compute_proportions
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.inference.bootstrap import (
    format_refit_counts,
    parse_replicate_count,
    resample_rows,
    select_converged,
)
from jaxmarkov.inference.intervals import Bounds, compute_normal_quantile, compute_percentile_bounds
from jaxmarkov.models.matrices import (
    LabelledMatrix,
    compute_reachability,
    label_matrix,
    parse_allowed_transitions,
    parse_count_matrix,
    parse_stochastic_matrix,
)
from jaxmarkov.models.process import Process
from jaxmarkov.models.traces import parse_time_unit
from jaxmarkov.results.estimate import Estimate
from jaxmarkov.results.rendering import Renderable, Section, render_text
from jaxmarkov.validation import (
    Labels,
    TableSource,
    parse_integer,
    parse_positive,
    validate_choice,
)

if TYPE_CHECKING:
    from jaxmarkov.continuous.result import Fit

METHODS = ("mle", "da", "wa", "qo")
# Probabilities are fitted as counts of this many subjects from each state.
_NOMINAL_COUNT = 1000


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Generator(Renderable):
    """A valid intensity matrix, and its fit to the data.

    Attributes:
        intensity: Rates per unit of the time in which `interval` is given.
        loglik: Σ counts x log exp(interval x intensity); None for a matrix of probabilities.
        error: The Frobenius distance from exp(interval x intensity) to the observed proportions.
        embeddable: Whether some generator gives the observed proportions exactly; None if undecided.
        verdict: `embeddable` as text, with the reason.
        counts: The counts, or None for a matrix of probabilities.
        jumps: The mask [from, to] of the transitions that may have a positive rate.
        time_unit: The unit of `interval`, such as "years"; None if it is unknown.
    """

    intensity: pd.DataFrame
    method: str
    interval: float
    loglik: float | None
    error: float
    embeddable: bool | None
    verdict: str
    converged: bool
    notices: tuple[str, ...]
    counts: np.ndarray | None
    jumps: np.ndarray
    time_unit: str | None = None

    @property
    def states(self) -> tuple[str, ...]:
        """The labels, as text."""
        return tuple(self.intensity.index)

    def process(self) -> Process:
        """Return the process, for matrices over any time, analysis and simulation."""
        return Process(self.intensity.to_numpy(), self.states, time_unit=self.time_unit)

    def _require_counts(self, operation: str) -> np.ndarray:
        if self.counts is None or self.method != "mle":
            raise InputError(f'{operation} needs counts, not probabilities, and method="mle".')
        return self.counts

    @functools.cached_property
    def fit(self) -> "Fit":
        """The same model as a continuous-time fit, with standard errors and every prediction."""
        from jaxmarkov.continuous.api import fit_counts

        pairs = [
            (self.states[origin], self.states[destination]) for origin, destination in np.argwhere(self.jumps)
        ]
        return fit_counts(self._require_counts("A fit with intervals"), self.interval, pairs, self.states)

    def bootstrap(self, replicates: int = 1000, *, seed: int = 0) -> GeneratorBootstrap:
        """Refit the generator to multinomial resamples of each row of `counts`."""
        replicate_count = parse_replicate_count(replicates, self.intensity.size)
        resamples = resample_rows(
            self._require_counts("A bootstrap"), replicate_count, parse_integer(seed, "seed", 0, 2**63)
        )
        from jaxmarkov.conversion.rates import fit_rates

        # A refit stops within 0.002 standard errors of its maximum.
        rates, converged = fit_rates(resamples, self.intensity.to_numpy() * self.interval, self.jumps, 1e-6)
        intensities, failed_count = select_converged(rates / self.interval, converged, "fewer `transitions`")
        return GeneratorBootstrap(generator=self, intensities=intensities, failed=failed_count)

    def to_dict(self) -> dict[str, Any]:
        """Return the result as JSON types. A matrix is {from: {to: value}}."""
        return to_json_value(
            {"states": self.states}
            | {name: x for name, x in vars(self).items() if name not in ("fit", "counts", "jumps")}
        )

    def build_sections(self) -> list[Section]:
        """Return the intensities, the embeddability result and the notices."""
        loglik = "" if self.loglik is None else f" Log-likelihood {self.loglik:.3f}."
        title = f"Intensities by {self.method.upper()} (rates per unit of time, not probabilities)"
        summary = f"{self.verdict} Error {format_number(self.error, 3)}.{loglik}"
        return [Section(title=title, table=self.intensity, paragraphs=[summary], notices=self.notices)]

    def describe(self) -> str:
        """Return the result as text, without the notices."""
        return render_text(section._replace(notices=()) for section in self.build_sections())


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class GeneratorBootstrap(Renderable):
    """Refits of a generator.

    Attributes:
        intensities: Those that converged, as [replicate, from, to].
        failed: The number that did not.
    """

    generator: Generator
    intensities: np.ndarray
    failed: int

    def _compute_bounds(self, transform: Callable[[np.ndarray], np.ndarray], level: float) -> Bounds:
        """Return intervals for `transform` of the intensity matrix, allowing for rates on the boundary."""
        compute_normal_quantile(level)  # validates `level`
        result = self.generator
        rates = result.intensity.to_numpy()
        # An exit rate that is too fast to measure stops at an arbitrary value, which is no sampling error.
        exit_rates = -np.diagonal(self.intensities, axis1=1, axis2=2)
        is_fast = np.minimum(exit_rates, -np.diag(rates)) * result.interval > boundary.MAX_MEASURABLE_RATE
        scales = np.divide(-np.diag(rates), exit_rates, out=np.ones_like(exit_rates), where=is_fast)
        draws = np.array(list(map(transform, self.intensities * scales[..., None])))
        bounds = compute_percentile_bounds(transform(rates), draws, level)
        limits = boundary.generate_rate_limits(
            result._require_counts("A bootstrap"), rates * result.interval, result.jumps, level
        )
        alternatives = (transform(limit / result.interval) for limit in limits)
        lower, upper = boundary.widen_interval(bounds.estimate, bounds.lower, bounds.upper, alternatives)
        return bounds._replace(lower=lower, upper=upper)

    def _build_estimate(self, bounds: Bounds, title: str, level: float) -> Estimate:
        estimate, lower, upper, se = (label_matrix(x, self.generator.states) for x in bounds)
        notice = f"Bootstrap of counts: {format_refit_counts(len(self.intensities), self.failed)}."
        return Estimate(estimate, lower, upper, se, title, level, (notice,))

    def intensity(self, *, level: float = 0.95) -> Estimate:
        """Return the intensity matrix with percentile intervals, widened for rates on the boundary."""
        bounds = self._compute_bounds(np.asarray, level)
        is_diagonal = np.eye(len(bounds.estimate), dtype=bool)
        # The interval cannot distinguish a rate above this limit from an infinite one.
        max_rate = boundary.MAX_MEASURABLE_RATE / self.generator.interval
        lower = np.where(bounds.lower < -max_rate, -np.inf, bounds.lower)
        upper = np.where(bounds.upper > max_rate, np.inf, bounds.upper)
        bounds = bounds._replace(
            lower=np.where(is_diagonal, lower, np.maximum(lower, 0.0)),
            upper=np.where(is_diagonal, np.minimum(upper, 0.0), upper),
        )
        return self._build_estimate(bounds, "Intensities (rates per unit of time, not probabilities)", level)

    def transition_matrix(self, t: float = 1.0, *, level: float = 0.95) -> Estimate:
        """Return the transition matrix over a time `t`, with intervals like those of `intensity`."""
        from jaxmarkov.models.kernels import compute_exponential

        t = parse_positive(t, "t", allow_zero=True)
        bounds = self._compute_bounds(lambda rates: compute_exponential(rates, t), level)
        bounds = bounds._replace(lower=bounds.lower.clip(0, 1), upper=bounds.upper.clip(0, 1))
        return self._build_estimate(bounds, f"Transition probabilities over a time of {t:g}", level)

    def build_sections(self) -> Sequence[Section]:
        """Return the sections of `intensity()`."""
        return self.intensity().build_sections()


def _parse_input(
    source: TableSource, states: Labels, read_options: Mapping[str, object]
) -> tuple[LabelledMatrix, np.ndarray | None]:
    """Return the proportions, and the counts if the numbers are counts."""
    matrix = parse_count_matrix(source, states, **read_options)
    totals = matrix.values.sum(axis=1)
    if not totals.any():
        raise InputError("The matrix holds only zeros.")
    median_total = np.median(totals[totals > 0])
    is_fractional = (matrix.values % 1 != 0).any()
    if totals.max() == 1 or (is_fractional and (median_total < 1.5 or abs(median_total - 100) < 2)):
        return parse_stochastic_matrix(matrix), None
    notices = list(matrix.notices)
    if (np.abs(totals[totals > 0] - 100) <= 2).all():
        notices.append("The numbers were read as counts. If they are percentages, ignore the intervals.")
    if not totals.all():
        names = format_list(np.array(matrix.states)[totals == 0])
        notices.append(f"Held absorbing, because the row has no data: {names}.")
    return LabelledMatrix(
        values=compute_proportions(matrix.values, np.eye(len(totals))),
        states=matrix.states,
        notices=tuple(notices),
    ), matrix.values


def _build_transition_mask(matrix: LabelledMatrix, transitions: object) -> np.ndarray:
    """Return the mask of `transitions`, or by default of the transitions to all reachable states."""
    identity = np.eye(len(matrix.states), dtype=bool)
    if transitions is None:
        return compute_reachability(matrix.values) & ~identity
    allowed = (
        parse_allowed_transitions(matrix.states, parse_allowed_pairs(transitions, matrix.states)) & ~identity
    )
    if (is_unreachable := (matrix.values > 0) & ~compute_reachability(allowed)).any():
        names = format_list(
            f"{matrix.states[origin]}->{matrix.states[destination]}"
            for origin, destination in np.argwhere(is_unreachable)
        )
        raise InputError(f"No path through `transitions` gives the observed {names}. Add more.")
    return allowed


def generator(
    counts: TableSource,
    interval: float = 1.0,
    method: str = "mle",
    *,
    states: Labels = None,
    transitions: object = None,
    time_unit: str | None = None,
    **read_options: object,
) -> Generator:
    """Return a valid intensity matrix for counts, or for a transition matrix, over one interval.

    Args:
        counts: Counts or probabilities, with origins as rows: an array, a DataFrame or a file. A row
            that is empty or left out is absorbing.
        interval: The time that they span.
        method: "mle" maximises the likelihood. The others repair the logarithm's negative rates:
            "da" through the diagonal, "wa" through the row's other rates, "qo" by the nearest valid row.
        states: Labels for the states.
        transitions: For "mle", the allowed transitions, such as ["1->2", "2->3"].
        time_unit: The unit of `interval`, such as "years", for discounting in `process().trace`.
        read_options: The options of `data.read_matrix`, such as `decimal`, `sheet` and `block`.

    >>> generator([[0.5, 0.5], [0, 1]], method="qo").intensity.round(4).to_numpy().tolist()
    [[-0.6931, 0.6931], [0.0, 0.0]]
    """
    method = validate_choice(str(method).lower(), "method", METHODS)
    interval = parse_positive(interval, "interval")
    if transitions is not None and method != "mle":
        raise InputError('Only method="mle" takes `transitions`.')
    matrix, table = _parse_input(counts, states, read_options)
    jumps = _build_transition_mask(matrix, transitions)
    notices = list(matrix.notices)
    converged = True
    from jaxmarkov.conversion.embeddability import check_embeddability
    from jaxmarkov.conversion.rates import fit_rates
    from jaxmarkov.models.kernels import REPAIRS, compute_exponential, repair_generator

    embeddable, reason, logarithm = check_embeddability(matrix)
    if logarithm is None and method != "mle":
        notices.append(
            f"There is no logarithm for {method.upper()} to repair, so maximum likelihood was used."
        )
        method = "mle"
    initial_rates = (
        matrix.values - np.eye(len(jumps))
        if logarithm is None
        else logarithm * compute_reachability(matrix.values)
    )
    rates = repair_generator(initial_rates, repair=REPAIRS["da" if method == "mle" else method])
    # An exact generator reproduces the counts, so it is their maximum.
    if method == "mle" and not (embeddable and transitions is None):
        weights = _NOMINAL_COUNT * matrix.values if table is None else table
        (rates,), (converged,) = fit_rates(weights[None], rates, jumps)
        if not converged:
            notices.append("The optimiser found no verified maximum; the rates are unreliable.")
        if (is_fast := np.diag(rates) < -boundary.MAX_MEASURABLE_RATE).any():
            names = format_list(np.array(matrix.states)[is_fast])
            notices.append(f"The rates out of {names} are too fast to measure at this interval.")
    fitted = compute_exponential(rates, 1.0)
    with np.errstate(divide="ignore"):
        loglik = None if table is None else float(table[table > 0] @ np.log(fitted[table > 0]))
    conclusions = {
        True: "An exact generator exists",
        False: "No exact generator exists",
        None: "No exact generator was found",
    }
    return Generator(
        intensity=label_matrix(rates / interval + 0.0, matrix.states),  # no negative zeros
        method=method,
        interval=interval,
        loglik=loglik,
        error=float(np.linalg.norm(fitted - matrix.values)),
        embeddable=embeddable,
        verdict=f"{conclusions[embeddable]}: {reason}.",
        converged=bool(converged),
        notices=tuple(notices),
        counts=table,
        jumps=jumps,
        time_unit=parse_time_unit(time_unit),
    )
