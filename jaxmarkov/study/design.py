"""The cells of a study: every combination of its factors' levels, checked before anything runs."""

import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

import numpy as np

from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError, build_unknown_name_error
from jaxmarkov.study import factors
from jaxmarkov.study.factors import MAX_CELLS, Level
from jaxmarkov.study.sampling import departures, follow_up
from jaxmarkov.study.sampling.departures import Departures
from jaxmarkov.study.sampling.follow_up import FollowUp
from jaxmarkov.study.sampling.truths import Truth, allocate_subjects, name_truths, parse_truth
from jaxmarkov.study.true_values import evaluate_true_values
from jaxmarkov.validation import parse_bool, parse_initial_distribution, parse_integer, validate_choice

if TYPE_CHECKING:  # it imports JAX
    from jaxmarkov.core.sampling.sojourns import PiecewiseRates

# The factors that the tables of a built-in truth show by default, and then the optional ones.
REQUIRED_FACTORS = {"subjects": 100, "visits": 5, "interval": 1}
_BASIC_FACTORS = (
    *REQUIRED_FACTORS,
    "initial",
    "jitter",
    "missed",
    "dropout",
    "misclassification",
    "observation",
)
FACTORS = (*_BASIC_FACTORS, *follow_up.FACTORS, "allocation", *departures.FACTORS)
OBSERVATIONS = ("panel", "entry", "exact")
# Whether a list or a mapping is one level. Any other lists or names several.
_SINGLE_LEVEL_TESTS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(FACTORS, factors.is_mapping),
    "initial": factors.is_vector,
    "misclassification": factors.is_matrix,
    "visit_times": factors.is_vector,
    "allocation": lambda value: factors.is_mapping(value) or factors.is_vector(value),
}
# Columns of the result tables, which a factor of the user's would overwrite.
_RESERVED_NAMES = (
    *("cell", "truth", "estimator", "baseline", "estimand", "element", "replicate", "status", "true"),
    *("estimate", "estimated", "se", "lower", "upper", "mean", "bias", "mse", "deviation", "coverage"),
    *("power", "failed", "pairs", "cause", "count", "share", "null", "seconds", "timed"),
    *("boundary", "unbounded", "sampled", "outliers", "minimum", "maximum", "message"),
)
MAX_REPLICATES = 2**32  # a replicate's number has 32 bits in its key
MAX_SUBJECTS = 10**9
MAX_VISITS = 100_000
# Past these, one replicate that is simulated subject by subject takes gigabytes or minutes.
MAX_ROWS = 20_000_000
MAX_JUMPS = 10_000
MAX_ARRAY_SIZE = 100_000_000  # numbers in one array of a replicate or a block


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """One data-generating mechanism. `labels` holds the levels as the result tables show them."""

    truth: Truth
    subject_count: int
    visit_count: int
    interval: float
    initial: np.ndarray  # [state]
    jitter: float = 0.0
    missed: float = 0.0
    dropout: float = 0.0
    misclassification: np.ndarray | None = None  # [true state, recorded state]
    observation: str = "panel"
    labels: dict[str, Any] = dataclasses.field(default_factory=dict)
    has_initial: bool = True  # False if `initial` is the default, under which no power is reported
    follow_up: FollowUp = dataclasses.field(default_factory=FollowUp)
    departures: Departures = dataclasses.field(default_factory=Departures)
    other_levels: object = None  # describes the levels that the fields above `labels` do not
    is_pathwise: bool = False  # subjects are simulated even if transition counts would suffice
    has_common_random_numbers: bool = False

    @property
    def pattern_count(self) -> int:
        """The number of rows of covariates that subjects are given."""
        return self.truth.design.shape[1]

    @property
    def is_regular(self) -> bool:
        """Whether transition counts are sufficient, so that they can be drawn without paths."""
        is_complete = not self.jitter and not self.missed and self.misclassification is None
        is_complete &= not self.truth.has_observation_model
        return (
            is_complete
            and not (self.is_pathwise or self.has_common_random_numbers)
            and not (self.truth.is_time_varying or self.follow_up.is_present or self.departures.is_present)
            and self.observation == "panel"
            and self.truth.fixed_proportions is not None
        )

    @property
    def has_equal_gaps(self) -> bool:
        """Whether every gap between records is a multiple of `interval`."""
        if self.truth.simulator is not None:
            return self.truth.simulator.max_gap_count is not None
        return not self.jitter and self.follow_up.has_equal_gaps

    @property
    def max_gap_visits(self) -> int:
        """A number of visits that a gap between records exceeds with probability under 1e-18."""
        if self.truth.simulator is not None:
            return self.truth.simulator.max_gap_count or 1
        return min(self.visit_count - 1, math.ceil(-42 / math.log(self.missed))) if self.missed else 1

    @property
    def max_jitter_cycles(self) -> int:
        """The maximum number of cycles by which jitter changes a gap between a chain's visits."""
        return math.floor(self.jitter * self.interval + 1e-9)

    @property
    def max_follow_up(self) -> float:
        """The longest possible time from a subject's first visit to its last."""
        times = self.follow_up.visit_times
        scheduled = (self.visit_count - 1) * self.interval if times is None else float(times[-1])
        return min(scheduled * (1 + self.jitter), self.follow_up.duration or math.inf)

    @functools.cached_property
    def piecewise_rates(self) -> PiecewiseRates | None:
        """Each pattern's rates during follow-up; None where they are constant."""
        population = self.truth.population
        if population is None or not population.is_time_varying:
            return None
        return population.build_rates(self.max_follow_up)

    @functools.cached_property
    def max_jump_count(self) -> int:
        """A number of jumps that a subject exceeds with probability under 1e-16."""
        if self.truth.simulator is not None:
            return self.visit_count - 2
        piecewise = self.piecewise_rates
        rates = self.truth.compute_generators() if piecewise is None else np.moveaxis(piecewise.rates, 0, 2)
        is_allowed = rates.max(axis=2) > 0
        if not np.linalg.matrix_power(is_allowed, len(is_allowed)).any():
            return len(is_allowed) - 1
        if piecewise is not None and (population := self.truth.population) and population.has_rate_factors:
            mean = population.estimate_max_mean_jumps(piecewise, self.max_follow_up)
            return math.ceil(min(departures.bound_poisson_count(mean), 1e18))
        return math.ceil(min(self.departures.bound_jump_count(rates, self.max_follow_up), 1e18))

    def _describe_levels(self) -> str:
        if self.truth.simulator is not None:
            return repr((self.truth.name, self.other_levels))
        arrays = [None if x is None else x.round(12).tolist() for x in (self.initial, self.misclassification)]
        levels = self.subject_count, self.visit_count, self.interval, self.jitter, self.missed, self.dropout
        text = repr((self.truth.name, levels, arrays, self.observation))
        return text + repr(self.other_levels) if self.other_levels else text

    @property
    def stream(self) -> np.ndarray:
        """Two numbers for the cell's keys. Other cells can be added or reordered without changing them."""
        return _hash_text("common" if self.has_common_random_numbers else self._describe_levels())

    @property
    def digest(self) -> np.ndarray:
        """Two numbers that identify the cell's levels and random numbers in a checkpoint."""
        return _hash_text(self._describe_levels() + "common" * self.has_common_random_numbers)


def _hash_text(text: str) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(text.encode()).digest()[:8], "<u4")


@runtime_checkable
class CellFactory(Protocol):
    """A truth that defines its own factors and observation process."""

    def list_parameters(self) -> factors.Parameters:
        """Return the factors that it takes."""

    def build_cell(self, name: str, levels: Mapping[str, Any]) -> Cell:
        """Return its cell at `levels`."""


def _build_cell(truth: Truth, levels: dict[str, Any]) -> Cell:
    """Return the cell of a built-in truth. A level of None is the factor's default."""
    levels = levels | {name: x for name, x in REQUIRED_FACTORS.items() if levels.get(name) is None}
    plan = follow_up.parse_visit_plan(truth, levels)
    other_levels = {
        name: value
        for name, value in levels.items()
        if name in FACTORS
        and value is not None
        and (name not in _BASIC_FACTORS or (name != "initial" and factors.is_mapping(value)))
    }
    return Cell(
        truth=truth,
        subject_count=parse_integer(levels["subjects"], "subjects", 1, MAX_SUBJECTS),
        visit_count=parse_integer(plan.visits, "visits", 2, MAX_VISITS),
        interval=plan.interval,
        initial=parse_initial_distribution(levels.get("initial"), truth.states, require_unit_sum=True),
        jitter=plan.jitter,
        missed=plan.missed,
        dropout=plan.dropout,
        misclassification=follow_up.parse_misclassification(levels.get("misclassification"), truth),
        observation=validate_choice(levels.get("observation") or "panel", "observation", OBSERVATIONS),
        has_initial=levels.get("initial") is not None,
        follow_up=plan.follow_up,
        departures=departures.parse_departures(truth, levels),
        other_levels=factors.describe_level(other_levels),
    )


def _check_cell(cell: Cell) -> None:
    truth = cell.truth
    is_exact = cell.observation == "exact"
    if cell.observation != "panel" and not truth.is_continuous:
        raise InputError(f"A chain such as {truth.name!r} has no exact times. Use observation = 'panel'.")
    if cell.observation == "entry" and not truth.absorbing.any() and truth.simulator is None:
        raise InputError(f"{truth.name!r} has no absorbing state to enter. Use observation = 'panel'.")
    if is_exact and (cell.missed or cell.misclassification is not None):
        raise InputError("Exact observation sees every jump: leave out `missed` and `misclassification`.")
    if truth.has_observation_model and (is_exact or cell.misclassification is not None):
        raise InputError(
            f"{truth.name!r} has its own model of what a visit records. Omit `misclassification`, and use "
            "observation = 'panel' or 'entry'."
        )
    if cell.jitter and not truth.is_continuous and not 0 < cell.max_jitter_cycles <= 1000:
        raise InputError(
            f"A chain's visits fall on whole cycles, so `jitter` x `interval` must be from 1 to 1,000, "
            f"not {cell.jitter * cell.interval:g}. Change either, or use `missed`."
        )
    if not cell.is_regular:
        check_paths(cell)


def check_paths(cell: Cell, is_pathwise: bool = True) -> None:
    """Raise `InputError` if a replicate has too many rows or, if it `is_pathwise`, too many jumps."""
    if cell.truth.simulator is not None:  # it checks its own records
        return
    jumps = cell.max_jump_count if is_pathwise and cell.truth.is_continuous else 0
    if jumps > MAX_JUMPS:
        raise InputError(
            f"A subject of {cell.truth.name!r} may jump over {MAX_JUMPS:,} times. Check that `interval` "
            "is in the rates' unit of time, or use regular panel visits, which have no such limit."
        )
    rows = cell.subject_count * (cell.visit_count + (jumps if cell.observation == "exact" else 0))
    if rows > MAX_ROWS:
        raise InputError(
            f"One replicate would hold {rows:,} rows, and the limit is {MAX_ROWS:,}. "
            "Lower `subjects` or `visits`."
        )
    entry_count = len(cell.initial) ** 2
    if not is_pathwise:
        size = cell.visit_count * entry_count
    elif cell.truth.is_continuous:
        size = cell.subject_count * (
            entry_count if cell.pattern_count > 1 or cell.departures.frailty else len(cell.initial)
        )
    else:
        size = (2 * cell.max_jitter_cycles + 1) * entry_count
    check_limit(
        size,
        MAX_ARRAY_SIZE,
        "numbers in one replicate's arrays",
        "Lower `subjects` or `visits`, or merge states.",
    )


def _select_factors(
    truths: Mapping[str, Truth | CellFactory], raw_factors: Mapping[str, object], keywords: Iterable[str]
) -> dict[str, object]:
    """Return the factors in the order of the tables' columns, with the defaults that a truth needs."""
    values = {name: value for name, value in raw_factors.items() if value is not None}
    signatures = [truth.list_parameters() for truth in truths.values() if isinstance(truth, CellFactory)]
    has_builtin = len(signatures) < len(truths)
    named = [name for signature in signatures for name in (*signature.required, *signature.optional)]
    for name in values:
        if not (
            (has_builtin and name in FACTORS) or any(signature.accepts(name) for signature in signatures)
        ):
            if name in FACTORS:
                raise InputError(f"`simulate` has no parameter `{name}`. Add one, or omit `{name}`.")
            raise build_unknown_name_error("keyword or factor", name, [*named, *keywords, *FACTORS])
        if name in _RESERVED_NAMES:
            raise InputError(f"The factor `{name}` has the name of a column of the results. Rename it.")
    omitted = ("visits", "interval") if "visit_times" in values else ()
    if has_builtin and values.keys() & omitted:
        raise InputError("`visit_times` replaces `visits` and `interval`. Omit those two.")
    for name, default in REQUIRED_FACTORS.items():
        is_needed = any(
            name in signature.required or (signature.accepts_any and name not in signature.optional)
            for signature in signatures
        )
        if (has_builtin or is_needed) and name not in omitted:
            values.setdefault(name, default)
    return {name: values[name] for name in FACTORS if name in values} | values


def _parse_factor(name: str, raw_value: object) -> list[Level]:
    levels = factors.parse_levels(name, raw_value, _SINGLE_LEVEL_TESTS.get(name, lambda _: False))
    if name == "initial":
        return [level._replace(label=str(level.label)) for level in levels]
    if name not in _BASIC_FACTORS and any(isinstance(level.value, float) for level in levels):
        return [x._replace(value=float(x.value)) if factors.is_number(x.value) else x for x in levels]
    return levels


class _TruthVariants:
    """Copies of the built-in truths, one for each allocation and set of true values."""

    def __init__(self, true_values: object) -> None:
        self._true_values = {} if true_values is None else true_values
        self._truths: dict[object, Truth] = {}

    def select_truth(self, cell: Cell, levels: Mapping[str, Any]) -> Truth:
        """Return the truth of `cell` at `levels`. Cells with the same one share their estimands."""
        truth = cell.truth
        allocation = levels.get("allocation")
        true_values = evaluate_true_values(self._true_values, {"truth": truth.name, **levels})
        defined = cell.departures.defined_estimands
        key = truth, repr((allocation, true_values)), defined
        if key not in self._truths:
            truth = truth if allocation is None else allocate_subjects(truth, allocation)
            self._truths[key] = dataclasses.replace(truth, true_values=true_values, defined_estimands=defined)
        return self._truths[key]


def build_cells(
    truth: object,
    raw_factors: Mapping[str, object],
    true_values: object = None,
    common_random_numbers: object = False,
    keywords: Iterable[str] = (),
) -> list[Cell]:
    """Cross the truths with the factors. Optional factors left at None get no column in the tables.

    `keywords` are the caller's other keywords, which an error for a misspelt factor may suggest.
    """
    truths = {
        name: model if isinstance(model, CellFactory) else parse_truth(name, model)
        for name, model in name_truths(truth).items()
    }
    if true_values is not None and not any(isinstance(model, Truth) for model in truths.values()):
        raise InputError("A `CustomTruth` has its own `true_values`. Pass them to it, not to `study`.")
    is_common = parse_bool(common_random_numbers, "common_random_numbers")
    levels = {
        name: _parse_factor(name, x) for name, x in _select_factors(truths, raw_factors, keywords).items()
    }
    count = len(truths) * math.prod(map(len, levels.values()))
    if count > MAX_CELLS:
        raise InputError(f"The design has {count:,} cells, and the limit is {MAX_CELLS:,}. Use fewer levels.")
    variants = _TruthVariants(true_values)
    cells = []
    for (name, model), selected in itertools.product(truths.items(), itertools.product(*levels.values())):
        values = {factor: level.value for factor, level in zip(levels, selected, strict=True)}
        labels = {factor: level.label for factor, level in zip(levels, selected, strict=True)}
        if isinstance(model, Truth):
            cell = _build_cell(model, values)
            cell = dataclasses.replace(cell, truth=variants.select_truth(cell, values))
            sizes = {"subjects": cell.subject_count, "visits": cell.visit_count}
            labels |= {factor: size for factor, size in sizes.items() if factor in labels}
        else:
            cell = dataclasses.replace(
                model.build_cell(name, values), other_levels=factors.describe_level(labels)
            )
        cells.append(
            dataclasses.replace(cell, labels={"truth": name} | labels, has_common_random_numbers=is_common)
        )
        _check_cell(cells[-1])
    return cells


def check_power_design(has_initial: bool) -> None:
    """Raise `InputError` for a sample size that would rest on the default of `initial`."""
    if not has_initial:
        raise InputError(
            "A sample size depends on the states in which subjects start, and the default is uniform over "
            "all states, absorbing ones included. Set `initial` to a state's label or to probabilities."
        )


def find_cell(design: list[Cell], number: int | None, levels: dict[str, Any]) -> Cell:
    """Return the one cell with this number, or with these levels."""
    for name in levels:
        if name not in design[0].labels:
            raise build_unknown_name_error("factor", name, design[0].labels)
    candidates = design if number is None else [design[parse_integer(number, "cell", 0, len(design) - 1)]]
    matches = [
        cell for cell in candidates if all(cell.labels[name] == level for name, level in levels.items())
    ]
    if len(matches) != 1:
        raise InputError(
            f"{len(matches)} cells match. Choose one by `cell` (--cell), from 0 to {len(design) - 1}."
        )
    return matches[0]
