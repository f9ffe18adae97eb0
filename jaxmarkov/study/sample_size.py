"""`jaxmarkov.find_sample_size`: search by simulation for the number of subjects that gives a power."""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxmarkov.errors import InputError
from jaxmarkov.inference.intervals import compute_normal_quantile
from jaxmarkov.results.rendering import Renderable, Section
from jaxmarkov.study import api, design
from jaxmarkov.study.performance.measures import interpolate_sample_size
from jaxmarkov.study.performance.tables import Elements, describe_tests
from jaxmarkov.study.result import StudyResult
from jaxmarkov.validation import parse_integer, parse_proportion

_DEFAULT_START = 100
_MIN_SUBJECTS = 4
_PILOT_REPLICATES = 250
_MAX_PILOT_STEPS = 12
_MAX_PILOT_FACTOR = 4.0  # between the subjects of consecutive pilot runs
# The ratio of the subjects in two full runs. Power is nearly linear between them on the scale of
# `interpolate_sample_size`, yet differs by much more than its Monte Carlo error.
_BRACKET_FACTOR = 1.3
_MAX_QUIET_FAILURES = 0.01  # a larger proportion of replicates without a test gets a notice
_UNSUPPORTED_KEYWORDS = ("out", "per_replicate", "target_mcse")


class _Size(NamedTuple):
    """The result of one search."""

    subjects: float = math.nan
    subjects_mcse: float = math.nan
    status: str = "ok"


def _guess_size(
    simulate_power: Callable[[int], float], power: float, z: float, start: int, max_subjects: int
) -> float:
    """Return an approximate size from pilot runs, since a Wald statistic grows as √subjects."""
    normal = statistics.NormalDist()
    subjects = float(start)
    for _ in range(_MAX_PILOT_STEPS):
        observed = min(max(simulate_power(round(subjects)), 1 / _PILOT_REPLICATES), 1 - 1 / _PILOT_REPLICATES)
        factor = ((z + normal.inv_cdf(power)) / max(z + normal.inv_cdf(observed), 1e-3)) ** 2
        factor = min(max(factor, 1 / _MAX_PILOT_FACTOR), _MAX_PILOT_FACTOR)
        previous = subjects
        subjects = min(max(subjects * factor, _MIN_SUBJECTS), max_subjects)
        if 1 / _BRACKET_FACTOR < subjects / previous < _BRACKET_FACTOR:
            break
    return subjects


def search_size(
    simulate_power: Callable[[int, int], float],
    power: float,
    z: float,
    start: int,
    max_subjects: int,
    replicates: int,
) -> _Size:
    """Return the size at which `simulate_power(subjects, replicates)` reaches `power`.

    Pilot runs locate the size. Full runs then bracket it, and it is interpolated between two of them.
    """
    pilot_count = min(replicates, _PILOT_REPLICATES)
    guess = _guess_size(lambda subjects: simulate_power(subjects, pilot_count), power, z, start, max_subjects)

    def scale_size(subjects: float, factor: float) -> int:
        """Return `subjects` x `factor`, rounded outwards to an even number so that two arms are equal."""
        even = 2 * (math.ceil if factor > 1 else math.floor)(subjects * factor / 2)
        return min(max(even, _MIN_SUBJECTS), max_subjects)

    low = scale_size(guess, _BRACKET_FACTOR**-0.5)
    high = scale_size(guess, _BRACKET_FACTOR**0.5)
    while simulate_power(high, replicates) < power:
        if high == max_subjects:
            return _Size(status="above_max_subjects")
        low = high
        high = scale_size(high, _BRACKET_FACTOR)
    while simulate_power(low, replicates) >= power:
        if low == _MIN_SUBJECTS:
            return _Size(subjects=_MIN_SUBJECTS)
        high = low
        low = scale_size(low, 1 / _BRACKET_FACTOR)
    observed = np.array([simulate_power(subjects, replicates) for subjects in (low, high)])
    return _Size(*interpolate_sample_size(power, np.array([low, high]), observed, np.full(2, replicates)))


@dataclasses.dataclass(frozen=True, repr=False)
class SampleSizeResult(Renderable):
    """The result of `find_sample_size`.

    Attributes:
        sizes: A row per cell, estimator and tested element: `subjects` in all arms together, its Monte
            Carlo error, and a `status` that says why it is NaN.
        runs: The power of every test in every simulation that the search made.
        heading: The power, the test and the device.
        notices: What a reader of `sizes` should know.
    """

    sizes: pd.DataFrame
    runs: pd.DataFrame
    heading: str
    notices: list[str]

    def to_dict(self) -> dict[str, Any]:
        """Return each table as a list of rows, and the notices."""
        tables = {"sample_size": self.sizes.to_dict("records"), "runs": self.runs.to_dict("records")}
        return {**tables, "notices": self.notices}

    def build_sections(self) -> list[Section]:
        """Return the heading, the sizes and the notices."""
        identifiers = self.sizes.loc[:, :"estimand"].columns.drop("cell")
        labels = [
            *(name for name in identifiers if self.sizes[name].nunique() > 1),
            "element",
            "true",
            "null",
        ]
        sizes = [
            f"{subjects:,.0f} ({error:,.0f})".removesuffix(" (nan)") if status == "ok" else status
            for subjects, error, status in self.sizes[["subjects", "subjects_mcse", "status"]].to_numpy()
        ]
        table = self.sizes[labels].assign(subjects=sizes)
        return [Section(title=self.heading, table=table, show_index=False, notices=self.notices)]


class _CellRuns:
    """The simulations of one cell at different numbers of subjects, which all its tests share."""

    def __init__(self, truth: object, keywords: dict[str, Any], options: api.RunOptions, cell: int) -> None:
        self._truth = truth
        self._keywords = keywords
        self._options = options
        self._cell = cell
        self.results: dict[tuple[int, int], StudyResult] = {}  # by subjects and replicates

    def run_study(self, subjects: int, replicates: int) -> StudyResult:
        """Return the cell's study with this many `subjects` and `replicates`."""
        if (subjects, replicates) not in self.results:
            cell = api.build_design(self._truth, self._keywords | {"subjects": subjects})[self._cell]
            options = dataclasses.replace(self._options, replicates=replicates)
            self.results[subjects, replicates] = api.run_cells([cell], options)
        return self.results[subjects, replicates]

    def tabulate_power(self, subjects: int, replicates: int) -> pd.DataFrame:
        """Return the power by estimator and element. A replicate without an interval does not reject."""
        result = self.run_study(subjects, replicates)
        table = result.performance
        power = table["power"].fillna(0) * table["with_se"] / replicates
        return table[[*result.levels, "estimator", "estimand", "element"]].assign(
            cell=self._cell,
            replicates=replicates,
            untested=1 - table["with_se"] / replicates,
            power=power,
            power_mcse=np.sqrt(power * (1 - power) / replicates),
        )

    def get_power(self, row: int, subjects: int, replicates: int) -> float:
        """Return one row's value of `tabulate_power`."""
        return float(self.tabulate_power(subjects, replicates)["power"].iloc[row])


def _diagnose_test(result: StudyResult, estimator: int, element: int) -> str | None:
    """Return why no sample size gives power to the test of an element, or None."""
    elements: Elements = result.elements[0]
    true = elements.true[element]
    null = elements.null[element]
    if (
        math.isclose(true, null, rel_tol=1e-9, abs_tol=1e-12)
        or elements.direction[element] * (true - null) < 0
    ):
        return "null_holds"
    is_estimated = result.plan.is_estimated[result.plan.cells[0].truth][estimator, element]
    return None if is_estimated and f"{estimator} covered" in result.totals.moments[0] else "no_interval"


def _parse_start(raw_value: object, max_subjects: int) -> int:
    """Return the subjects of the first pilot run: the median of the user's `subjects`."""
    levels = np.ravel(np.array(_DEFAULT_START if raw_value is None else raw_value, object))
    sizes = [parse_integer(level, "subjects", 1) for level in levels] or [_DEFAULT_START]
    return min(max(statistics.median_low(sizes), _MIN_SUBJECTS), max_subjects)


def _list_notices(sizes: pd.DataFrame, runs: pd.DataFrame, max_subjects: int) -> list[str]:
    explanations = {
        "null_holds": "the true value satisfies the null hypothesis, so no size gives power",
        "no_interval": "the estimator gives no interval for the element; see `standard_errors`",
        "above_max_subjects": f"the power is not reached with `max_subjects` = {max_subjects:,}",
    }
    notices = [
        f"{status}: {text}." for status, text in explanations.items() if status in set(sizes["status"])
    ]
    keys = ["cell", "estimator", "estimand", "element"]
    joined = runs.merge(sizes[[*keys, "subjects"]].rename(columns={"subjects": "size"}), on=keys)
    is_near = (joined["subjects"] / joined["size"]).between(1 / _BRACKET_FACTOR, _BRACKET_FACTOR)
    if (untested := joined["untested"][is_near].max()) > _MAX_QUIET_FAILURES:
        notices.append(
            f"Up to {untested:.0%} of the replicates gave no interval. They count as not rejecting."
        )
    return notices


@api.plan_on_cpu_for_cluster
def find_sample_size(
    truth: object, power: float = 0.8, *, max_subjects: int = 100_000, **keywords: Any
) -> SampleSizeResult:
    """Find by simulation the subjects, in all arms together, that give each test a `power`.

    There is one search for each cell, estimator and element that has a `null`.

    Args:
        truth: As in `study`.
        power: The required probability of rejecting the null hypothesis.
        max_subjects: The largest size to try.
        keywords: Those of `study`, except `out`, `per_replicate` and `target_mcse`. `subjects` is a first
            guess. `replicates` decides the Monte Carlo error: 1,000 give 2 to 3% of the size.
    """
    power = parse_proportion(power, "power", allow_zero=False)
    max_subjects = parse_integer(max_subjects, "max_subjects", 2 * _MIN_SUBJECTS, design.MAX_SUBJECTS)
    for name in _UNSUPPORTED_KEYWORDS:
        if keywords.get(name):
            raise InputError(
                f"A search for the sample size takes no `{name}`. Set it in a study of that size."
            )
    options = api.parse_run_options(keywords)
    if power <= 1 - options.level:
        raise InputError(f"`power` must exceed 1 - `level`, which is {1 - options.level:.3g}; got {power:g}.")
    z = compute_normal_quantile(options.level)
    start = _parse_start(keywords.get("subjects"), max_subjects)
    cells = api.build_design(truth, keywords | {"subjects": start})
    design.check_power_design(all(cell.has_initial for cell in cells))
    sizes = []
    runs = []
    notices: list[str] = []
    devices = set[str]()
    directions = set[int]()
    for index, cell in enumerate(cells):
        cell_runs = _CellRuns(truth, keywords, options, index)
        pilot = cell_runs.run_study(start, min(options.replicates, _PILOT_REPLICATES))
        elements = pilot.elements[0]
        is_tested = np.tile(~np.isnan(elements.null), len(options.estimators))
        if not is_tested.any():
            raise InputError(
                "A sample size needs an estimand with a `null`, such as 'hazard_ratios' of a `Cohort`."
            )
        for row in np.flatnonzero(is_tested).tolist():
            estimator, element = divmod(row, len(elements.true))
            if status := _diagnose_test(pilot, estimator, element):
                size = _Size(status=status)
            else:
                get_power = functools.partial(cell_runs.get_power, row)
                size = search_size(get_power, power, z, start, max_subjects, options.replicates)
            directions.add(int(elements.direction[element]))
            labels = pilot.performance.loc[row, ["estimator", "estimand", "element", "true"]].to_dict()
            levels = {name: level for name, level in cell.labels.items() if name != "subjects"}
            test = {"null": elements.null[element], "power": power}
            sizes.append({"cell": index, **levels, **labels, **test, **size._asdict()})
        runs += [cell_runs.tabulate_power(*key)[is_tested] for key in cell_runs.results]
        devices.update(*(result.totals.devices for result in cell_runs.results.values()))
        notices += cell.truth.notices
    size_table = pd.DataFrame(sizes)
    run_table = pd.concat(runs, ignore_index=True)
    heading = (
        f"Subjects in all arms for a power of {power:g} in {describe_tests(options.level, directions)}, "
        f"with Monte Carlo standard errors in brackets. Computed on {', '.join(sorted(devices))}."
    )
    notices = [*dict.fromkeys(notices), *_list_notices(size_table, run_table, max_subjects)]
    return SampleSizeResult(sizes=size_table, runs=run_table, heading=heading, notices=notices)
