"""`CustomTruth`: a user's simulator, and what a study infers about it from pilot replicates."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxmarkov.data import KINDS
from jaxmarkov.data.limits import MAX_STATES, check_limit
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.runtime.batching import round_up_size, select_batch_size
from jaxmarkov.study.design import Cell
from jaxmarkov.study.factors import Parameters, list_parameters
from jaxmarkov.study.sampling.kernels import RandomStream
from jaxmarkov.study.sampling.records import RecordDomain, Violation
from jaxmarkov.study.sampling.simulator import CustomSimulator, RecordSource, trace_simulate
from jaxmarkov.study.sampling.truths import MAX_POOLED_PATTERNS, Truth
from jaxmarkov.study.true_values import evaluate_true_values
from jaxmarkov.validation import format_label, parse_list

_PILOT_ROWS = 2**17
_MAX_PILOT_REPLICATES = 256
# A covariate pattern with fewer subjects than this in the pilot suggests that rarer ones were not drawn.
_MIN_PATTERN_SUBJECTS = 30
_MAX_DESIGN_SIZE = 1000
_MAX_GAP_COUNT = 1000


class _Pilot(NamedTuple):
    """The records [row] of the pilot replicates, sorted by replicate, subject and time."""

    replicate: np.ndarray
    is_first: np.ndarray  # of its subject
    time: np.ndarray
    code: np.ndarray  # of the state
    kind: np.ndarray
    covariates: np.ndarray  # [covariate, row]
    needs_sort: bool

    @property
    def ends(self) -> np.ndarray:
        """The rows that end an interval."""
        return np.flatnonzero(~self.is_first)

    @property
    def gaps(self) -> np.ndarray:
        """The lengths of the intervals."""
        return np.asarray(self.time[self.ends] - self.time[self.ends - 1])


def _draw_pilot(name: str, source: RecordSource) -> _Pilot:
    """Draw replicates from a fixed seed, so that what is inferred does not depend on the study's seed."""
    numbers = np.arange(select_batch_size(_PILOT_ROWS, source.row_count, _MAX_PILOT_REPLICATES))
    records = jax.device_get(source.draw_records(RandomStream(np.int64(0), np.zeros(2, np.uint32), numbers)))
    replicate, row = np.nonzero(records.is_used)
    order = np.lexsort((records.time[replicate, row], records.subject[replicate, row], replicate))
    index = replicate[order], row[order]
    subject = records.subject[index]
    is_same_subject = (np.diff(index[0]) == 0) & (subject[1:] == subject[:-1])
    if not is_same_subject.any():
        raise InputError(f"No subject of the truth {name!r} has two records. Check `subject` and `mask`.")
    pilot = _Pilot(
        replicate=index[0],
        is_first=np.append(True, ~is_same_subject),
        time=records.time[index],
        code=records.state[index],
        kind=records.kind[index],
        covariates=records.covariates[index[0], :, index[1]].T,
        needs_sort=bool((np.diff(order) < 0).any()),
    )
    is_valid = {
        Violation.TIME: np.isfinite(pilot.time),
        Violation.DUPLICATE: pilot.gaps != 0,
        Violation.STATE: np.isfinite(pilot.code) & (pilot.code == np.floor(pilot.code)),
        Violation.KIND: np.isin(pilot.kind, range(len(KINDS))),
        Violation.COVARIATE: np.isfinite(pilot.covariates),
    }
    for violation in (violation for violation, mask in is_valid.items() if not mask.all()):
        raise InputError(f"A replicate of the truth {name!r} {violation.value}.")
    return pilot


def _list_states(name: str, raw_value: object, pilot: _Pilot) -> tuple[tuple[str, ...], int]:
    """Return the labels of the states, and the code of the first."""
    first_code = int(pilot.code.min()) if raw_value is None else 0
    last_code = int(pilot.code.max())
    labels = range(first_code, last_code + 1) if raw_value is None else parse_list(raw_value)
    check_limit(len(labels), MAX_STATES, f"states in {name!r}", "Use consecutive integers as `state`.")
    states = tuple(map(format_label, labels))
    if len(set(states)) < len(states):
        raise InputError(f"The `states` of {name!r} must be distinct, not {format_list(states)}.")
    if last_code - first_code >= len(states):
        raise InputError(
            f"The truth {name!r} returns the `state` {last_code}, and has {len(states)} `states`. "
            f"Return their indices, from 0 to {len(states) - 1}."
        )
    return states, first_code


def _find_patterns(pilot: _Pilot) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the distinct covariates [covariate, pattern] and their proportions, if there are few."""
    values = pilot.covariates[:, pilot.is_first]
    if not len(values):
        return np.zeros((0, 1)), np.ones(1)
    patterns, counts = np.unique(values, axis=1, return_counts=True)
    if len(counts) > MAX_POOLED_PATTERNS or counts.min() < _MIN_PATTERN_SUBJECTS:
        return None
    return patterns, counts / counts.sum()


def _find_spacing(pilot: _Pilot, visit_count: int) -> tuple[float, int | None]:
    """Return the shortest gap and the most multiples of it in a gap; or the longest gap and None."""
    gaps = pilot.gaps
    multiples = gaps / gaps.min()
    if multiples.max() > _MAX_GAP_COUNT or not np.allclose(multiples, multiples.round(), rtol=1e-10, atol=0):
        return float(gaps.max()), None
    interval = float(f"{gaps.min():.12g}")
    longest = round(multiples.max())
    return interval, 1 if longest == 1 else max(longest, min(visit_count, _MAX_GAP_COUNT))


@dataclasses.dataclass(frozen=True, eq=False)
class CustomTruth:
    """A data-generating mechanism that the user writes.

    Attributes:
        simulate: A pure JAX function `simulate(key, **levels)` that returns one replicate's records: a
            dict or named tuple of `time` and `state` as [subject, visit], or as rows with `subject`.
            It may add a `mask`, a `kind`, and covariates under any other names. Its keyword
            parameters are factors of the study.
        true_values: The true values by estimand, or a function of the levels that returns them.
        states: The labels of the states, which `state` indexes from 0. By default each is its code.
        transitions: The transitions of the default analysis model. By default those with a positive
            true value of "rates", or else all that occur between consecutive records.
        pool_covariates: Whether fits may assume that covariates take only the values in the pilot
            replicates, if those are few. It changes the speed, not the estimates.
    """

    simulate: Callable[..., object]
    true_values: Mapping[str, object] | Callable[..., Mapping[str, object]]
    states: Sequence[object] | None = None
    transitions: object = None
    pool_covariates: bool = True

    def list_parameters(self) -> Parameters:
        """Return the factors that `simulate` takes."""
        if not callable(self.simulate):
            raise InputError(f"`simulate` must be a function of (key, **levels), not {self.simulate!r:.60}.")
        return list_parameters(self.simulate, positional_count=1)

    def _list_pairs(self, truth: Truth, counts: np.ndarray) -> tuple[np.ndarray, tuple[str, ...]]:
        """Return the transitions [transition, 2], and a notice if they are inferred from `counts`."""
        rates = truth.true_values.get("rates")
        transitions = self.transitions
        if transitions is None and isinstance(rates, dict):
            transitions = [transition for transition, rate in rates.items() if rate != 0]
        if transitions is not None:
            return np.array(list(dict.fromkeys(map(truth.parse_pair, parse_list(transitions))))), ()
        is_off_diagonal = ~np.eye(len(counts), dtype=bool)
        if np.shape(rates) == counts.shape:
            return np.argwhere((np.array(rates) > 0) & is_off_diagonal), ()
        pairs = np.argwhere((counts > 0) & is_off_diagonal)
        names = format_list(dataclasses.replace(truth, pairs=pairs).transitions)
        return pairs, (
            f"The transitions of {truth.name!r} are those in its records: {names}. Set `transitions`.",
        )

    def _add_transitions(self, truth: Truth, pilot: _Pilot, state: np.ndarray) -> Truth:
        """Return `truth` with its transitions and their crude rates, which select the fits' series."""
        origin = state[pilot.ends - 1]
        counts = np.zeros((len(truth.states),) * 2)
        np.add.at(counts, (origin, state[pilot.ends]), 1)
        pairs, notices = self._list_pairs(truth, counts)
        if not len(pairs):
            raise InputError(
                f"No subject of {truth.name!r} can change state, so there is nothing to estimate."
            )
        exposure = np.bincount(origin, pilot.gaps, len(counts)) + pilot.gaps.mean()
        coefficients = np.zeros((len(truth.design), len(pairs)))
        coefficients[0] = np.log((counts[*pairs.T] + 0.5) / exposure[pairs[:, 0]]).round(2)
        return dataclasses.replace(truth, pairs=pairs, coefficients=coefficients, notices=notices)

    def build_cell(self, name: str, levels: Mapping[str, Any]) -> Cell:
        """Return the cell at `levels`, with the sizes, states and kind of observation of its records."""
        source = trace_simulate(
            name, self.simulate, self.list_parameters().select_levels(levels, "`simulate`")
        )
        pilot = _draw_pilot(name, source)
        states, first_code = _list_states(name, self.states, pilot)
        state = pilot.code.astype(int) - first_code
        subject_count = int(np.bincount(pilot.replicate[pilot.is_first]).max())
        visit_count = int(np.bincount(np.cumsum(pilot.is_first)).max())
        interval, max_gap_count = _find_spacing(pilot, visit_count)

        kinds = np.unique(pilot.kind[pilot.ends]).tolist()
        observation = KINDS[kinds[0]] if len(kinds) == 1 else "entry"  # "entry" reads each record's kind
        is_varying = bool((pilot.covariates[:, pilot.ends] != pilot.covariates[:, pilot.ends - 1]).any())
        is_pooled = (self.pool_covariates or not source.covariates) and not is_varying
        step = -(-len(state) // _MAX_DESIGN_SIZE)
        patterns, proportions = (is_pooled and _find_patterns(pilot)) or (pilot.covariates[:, ::step], None)
        simulator = CustomSimulator(
            name=name,
            source=source,
            domain=RecordDomain(
                first_code=first_code,
                state_count=len(states),
                is_kind_allowed=np.isin(range(len(KINDS)), kinds) | (observation == "entry"),
                patterns=None if proportions is None else patterns,
            ),
            shape=(round_up_size(subject_count), visit_count),
            needs_sort=pilot.needs_sort,
            max_gap_count=max_gap_count,
            has_varying_covariates=is_varying,
        )
        truth = Truth(
            name=name,
            states=states,
            matrix=None,
            pairs=np.zeros((0, 2), int),
            coefficients=np.zeros((0, 0)),
            covariates=source.covariates,
            design=np.vstack([np.ones(patterns.shape[1]), patterns]),
            fixed_proportions=proportions,
            true_values=evaluate_true_values(self.true_values, {"truth": name, **levels}),
            defined_estimands=frozenset(),
            simulator=simulator,
        )
        return Cell(
            truth=self._add_transitions(truth, pilot, state),
            subject_count=subject_count,
            visit_count=visit_count,
            interval=interval,
            initial=np.bincount(state[pilot.is_first], minlength=len(states)) / pilot.is_first.sum(),
            observation=observation,
            is_pathwise=True,
        )
