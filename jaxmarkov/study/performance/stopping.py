"""The rule that ends a cell when its measures reach stated Monte Carlo standard errors."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jaxmarkov.errors import InputError
from jaxmarkov.study.performance import measures
from jaxmarkov.study.performance.moments import Moments
from jaxmarkov.study.performance.tables import Elements
from jaxmarkov.validation import parse_positive, validate_choice

# With fewer replicates, a rare event may not have occurred yet, and its error would appear to be 0.
MIN_REPLICATES = 400
_SUMMARY_MEASURES = ("failed", "boundary", "total_deviation")
_PERFORMANCE_MEASURES = (
    "bias",
    "relative_bias",
    "empirical_se",
    "mse",
    "deviation",
    "model_se",
    "model_se_relative_error",
    "coverage",
    "interval_width",
    "power",
)


@dataclasses.dataclass(frozen=True)
class StoppingRule:
    """The largest acceptable Monte Carlo standard error of some measures, over estimators and elements."""

    targets: Mapping[str, float]  # by measure
    estimator_count: int

    def compute_errors(self, moments: Moments, elements: Elements) -> dict[str, float]:
        """Return the largest error of each measure in `targets`; NaN if the measure has no value."""
        tables = [
            measures.compute_summary(moments, index)
            | measures.compute_performance(moments, index, elements.true, elements.null)
            for index in range(self.estimator_count)
        ]
        return {
            name: float(np.fmax.reduce(np.hstack([table[f"{name}_mcse"] for table in tables])))
            for name in self.targets
        }

    def is_met(self, moments: Moments, elements: Elements) -> bool:
        """Return whether a cell whose blocks so far merge to `moments` needs no more replicates."""
        if moments["0 status"][0].sum() < MIN_REPLICATES:
            return False
        return all(
            error <= self.targets[name] for name, error in self.compute_errors(moments, elements).items()
        )

    def describe_misses(self, sums: Sequence[Moments], elements: Sequence[Elements]) -> list[str]:
        """Return a notice for each measure that misses its target in some cell."""
        errors = list(map(self.compute_errors, sums, elements, strict=True))
        notices = []
        for name, target in self.targets.items():
            values = np.array([cell_errors[name] for cell_errors in errors])
            if count := np.isnan(values).sum():
                notices.append(f"`target_mcse` names `{name}`, which has no value in {count:,} of the cells.")
            if count := (values > target).sum():
                notices.append(
                    f"The Monte Carlo error of `{name}` is up to {np.nanmax(values):.2g}, above "
                    f"`target_mcse` {target:g}, in {count:,} of the cells. Raise `replicates`."
                )
        return notices


def parse_stopping_rule(raw_value: object, estimator_count: int) -> StoppingRule:
    """Return the rule for the user's `target_mcse`."""
    if not isinstance(raw_value, Mapping) or not raw_value:
        raise InputError(
            '`target_mcse` must map measures to Monte Carlo standard errors, such as {"coverage": 0.005}; '
            f"got {raw_value!r:.60}."
        )
    names = (*_PERFORMANCE_MEASURES, *_SUMMARY_MEASURES)
    targets = {
        validate_choice(name, "measure for `target_mcse`", names): parse_positive(value, "target_mcse")
        for name, value in raw_value.items()
    }
    return StoppingRule(targets=targets, estimator_count=estimator_count)
