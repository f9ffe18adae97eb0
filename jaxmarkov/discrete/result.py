"""A fitted chain, and bootstrap refits of it."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from jaxmarkov.data import format_number, to_json_value
from jaxmarkov.data.read_options import format_count
from jaxmarkov.discrete import boundary, hypothesis_tests, uncertainty
from jaxmarkov.discrete.fitter import fit_counts
from jaxmarkov.discrete.model import CountModel, find_fixed_entries
from jaxmarkov.discrete.resampling import resample_subjects
from jaxmarkov.discrete.transitions import ObservedTransitions
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.inference import bootstrap
from jaxmarkov.inference.intervals import compute_normal_quantile, compute_percentile_bounds
from jaxmarkov.models.chain import Chain, matrix_power
from jaxmarkov.models.matrices import label_matrix
from jaxmarkov.results.estimate import Estimate
from jaxmarkov.results.rendering import Renderable, Section, render_text
from jaxmarkov.validation import MAX_INT32, parse_integer

_MAX_REPLICATES = 1_000_000
_MAX_RESAMPLED_COUNTS = 50_000_000


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DiscreteFit(Renderable):
    """A one-cycle transition matrix, estimated by maximum likelihood.

    Attributes:
        values: The matrix as an array.
        converged: Whether it is a maximum, which may lie on the boundary or on a flat ridge.
        alternatives: Other maxima that fit exactly as well.
        groups: With `group`, the fit of each; this one then pools them.
        cycle_length: The length of a cycle, in `time_unit`.
        time_unit: Such as "months"; None if it is unknown.
    """

    model: CountModel
    values: np.ndarray
    converged: bool
    alternatives: tuple[pd.DataFrame, ...]
    groups: Mapping[str, DiscreteFit] = dataclasses.field(default_factory=dict)
    cycle_length: float = 1.0
    time_unit: str | None = None

    @property
    def states(self) -> tuple[str, ...]:
        """The labels, as text."""
        return self.model.states

    @property
    def status(self) -> str:
        """`ok`, or `not_converged`."""
        return "ok" if self.converged else "not_converged"

    @property
    def matrix(self) -> pd.DataFrame:
        """The one-cycle transition matrix."""
        return label_matrix(self.values, self.states)

    @property
    def counts(self) -> dict[int, pd.DataFrame]:
        """The transition counts, by the number of cycles that they span."""
        tables = zip(self.model.cycles.tolist(), self.model.counts, strict=True)
        return {gap: label_matrix(table, self.states) for gap, table in tables}

    @property
    def loglik(self) -> float:
        """The log-likelihood conditional on each history's first state, without the prior."""
        return boundary.compute_chain_loglik(self.values, self.model.counts, self.model.cycles)

    @property
    def aic(self) -> float:
        """Akaike's criterion, counting the entries that are free to vary."""
        return 2 * (int(self.model.allowed.sum()) - len(self.states) - self.loglik)

    @functools.cached_property
    def _variance_components(self) -> uncertainty.VarianceComponents:
        return uncertainty.compute_variance(self.values[None], self.model.build_batch())

    @property
    def _is_unidentified(self) -> np.ndarray:
        return np.asarray(np.isinf(self._variance_components.variance[0]))

    @property
    def se(self) -> pd.DataFrame:
        """Standard errors: 0 where the model fixes the entry, and infinite where it is not identified."""
        return label_matrix(np.sqrt(self._variance_components.variance[0]), self.states)

    @property
    def lower(self) -> pd.DataFrame:
        """The lower limits of 95% intervals."""
        return self.transition_matrix().lower

    @property
    def upper(self) -> pd.DataFrame:
        """The upper limits of 95% intervals."""
        return self.transition_matrix().upper

    @property
    def unique(self) -> bool:
        """Whether the search found one maximum, and the information there is not singular."""
        return not self.alternatives and not self._is_unidentified.any()

    @property
    def notices(self) -> tuple[str, ...]:
        """What was dropped or assumed, and what is not identified."""
        notices = list(self.model.notices)
        if not self.converged:
            notices.append("The search did not reach a verified maximum. Do not rely on the estimate.")
        if self.alternatives:
            divisor = np.gcd.reduce(self.model.cycles)
            cause = f", as can happen when every gap is a multiple of {divisor} cycles" if divisor > 1 else ""
            notices.append(
                f"The estimate is not unique: distinct matrices fit equally well{cause}. "
                "The one with the largest diagonal sum is reported, and the intervals hold only near it. "
                "The others are in `alternatives`."
            )
        if self._is_unidentified.any():
            names = format_list(
                f"{self.states[origin]}->{self.states[destination]}"
                for origin, destination in np.argwhere(self._is_unidentified)
            )
            notices.append(
                f"Not identified, as other values fit about equally well: {names}. Try a longer cycle."
            )
        return tuple(notices)

    def transition_matrix(self, *, level: float = 0.95) -> Estimate:
        """Return the one-cycle matrix with score intervals, which lie within 0 and 1."""
        lower, upper = uncertainty.compute_score_limits(
            self.values[None], self.model.allowed, self._variance_components, compute_normal_quantile(level)
        )
        return Estimate(
            estimate=self.matrix,
            lower=label_matrix(lower[0], self.states),
            upper=label_matrix(upper[0], self.states),
            se=self.se,
            title="Transition probabilities over one cycle",
            level=level,
        )

    def chain(self) -> Chain:
        """Return the fitted chain, to analyse or to simulate from."""
        return Chain(self.values, self.states, cycle_length=self.cycle_length, time_unit=self.time_unit)

    def bootstrap(self, replicates: int = 1000, *, seed: int = 0) -> DiscreteBootstrap:
        """Refit to resampled subjects; or, with counts or few subjects, to redrawn rows of counts."""
        limit = min(_MAX_REPLICATES, _MAX_RESAMPLED_COUNTS // self.model.counts.size)
        replicate_count = parse_integer(replicates, "replicates", 2, limit)
        seed = parse_integer(seed, "seed", 0, 2**63)
        counts = resample_subjects(self.model, replicate_count, seed)
        resampled = "counts" if counts is None else "subjects"
        if counts is None:
            counts = bootstrap.resample_rows(self.model.counts, replicate_count, seed)
        refits = fit_counts(self.model.build_batch(counts), start=self.values)
        return DiscreteBootstrap(
            fit=self,
            matrices=refits.matrix[refits.converged],
            failed=int((~refits.converged).sum()),
            resampled=resampled,
        )

    def _require_transitions(self, hypothesis: str) -> ObservedTransitions:
        if self.model.transitions is None:
            raise InputError(f"A test of {hypothesis} needs the histories, and this fit has only counts.")
        return self.model.transitions

    def test_order(self, order: int = 1) -> hypothesis_tests.ChiSquare:
        """Test the chain's order against the next: 0 for independence, 1 for the Markov property."""
        order = parse_integer(order, "order", 0, 20)
        return (
            hypothesis_tests.compute_order_test(self._require_transitions("order"), order)
            if order
            else hypothesis_tests.compute_memoryless_test(self.model.counts)
        )

    def test_time(self, blocks: int | None = None) -> hypothesis_tests.ChiSquare:
        """Test homogeneity over time. By default each of up to 20 steps is a block, or else there are 4."""
        blocks = None if blocks is None else parse_integer(blocks, "blocks", 2, MAX_INT32)
        return hypothesis_tests.compute_time_homogeneity_test(
            self._require_transitions("homogeneity over time"), blocks
        )

    def test_groups(self) -> hypothesis_tests.ChiSquare:
        """Test homogeneity between the groups."""
        if len(self.groups) < 2:
            raise InputError("A test between groups needs two or more. Fit with `group`.")
        return hypothesis_tests.compute_group_homogeneity_test(
            [(fit.model.counts, fit.model.cycles) for fit in self.groups.values()]
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the fit in JSON's types. A matrix is {from: {to: value}}."""
        names = "converged loglik aic states matrix se lower upper counts unique alternatives groups notices"
        return to_json_value({name: getattr(self, name) for name in names.split()})

    def _build_estimate_sections(self, estimate: Estimate) -> list[Section]:
        cycles = self.model.cycles
        gaps = format_count(cycles[0], "cycle") if len(cycles) == 1 else f"{cycles[0]} to {cycles[-1]} cycles"
        total = format_number(self.model.counts.sum(), 9)
        table = estimate.to_frame()[~find_fixed_entries(self.model.allowed).ravel()]
        return [
            Section(
                paragraphs=[f"{total} transitions over gaps of {gaps}. Log-likelihood {self.loglik:.3f}."]
            ),
            Section(table=self.matrix),
            Section(title=estimate.heading, table=table, show_index=False),
        ]

    def describe(self, estimate: Estimate) -> str:
        """Return the size of the data and `estimate` as text, without the notices."""
        return render_text(self._build_estimate_sections(estimate))

    def build_sections(self) -> list[Section]:
        """Return the matrix, its intervals, the notices and each group."""
        sections = [*self._build_estimate_sections(self.transition_matrix()), Section(notices=self.notices)]
        for name, fit in self.groups.items():
            first, *others = fit.build_sections()
            sections += [first._replace(title=f"Group {name}"), *others]
        return sections

    def summary(self) -> str:
        """Return the matrix, its intervals, the notices and each group, as text."""
        return repr(self)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class DiscreteBootstrap(Renderable):
    """Refits of a chain.

    Attributes:
        matrices: Those that converged, as [replicate, from, to]. `convert` takes the whole stack.
        failed: The number that did not.
        resampled: `subjects` or `counts`.
    """

    fit: DiscreteFit
    matrices: np.ndarray
    failed: int
    resampled: str

    def transition_matrix(self, steps: int = 1, *, level: float = 0.95) -> Estimate:
        """Return the matrix over some cycles, with percentile intervals.

        No resample contains an unobserved transition. Over one cycle, an entry at 0 or 1 therefore has at
        least its score interval; over several, the limits allow for each entry at 0 being positive.
        """
        steps = parse_integer(steps, "steps", 1, MAX_INT32)
        bootstrap.check_converged_count(len(self.matrices), "a longer cycle")
        estimate = matrix_power(self.fit.values, steps)
        _, lower, upper, se = compute_percentile_bounds(estimate, matrix_power(self.matrices, steps), level)
        if steps == 1:
            score = self.fit.transition_matrix(level=level)
            is_on_boundary = (estimate == 0) | (estimate == 1)
            lower = np.where(is_on_boundary, np.minimum(lower, score.lower), lower)
            upper = np.where(is_on_boundary, np.maximum(upper, score.upper), upper)
        else:
            limits = boundary.generate_chain_limits(self.fit.model, self.fit.values, level)
            powers = (matrix_power(matrix, steps) for matrix in limits)
            lower, upper = np.clip(boundary.widen_interval(estimate, lower, upper, powers), 0, 1)
        refit_counts = bootstrap.format_refit_counts(len(self.matrices), self.failed)
        return Estimate(
            estimate=label_matrix(estimate, self.fit.states),
            lower=label_matrix(lower, self.fit.states),
            upper=label_matrix(upper, self.fit.states),
            se=label_matrix(se, self.fit.states),
            title=f"Transition probabilities over {format_count(steps, 'cycle')}",
            level=level,
            notices=(f"Bootstrap of {self.resampled}: {refit_counts}.",),
        )

    def build_sections(self) -> list[Section]:
        """Return the one-cycle matrix with its percentile intervals."""
        return self.transition_matrix().build_sections()
