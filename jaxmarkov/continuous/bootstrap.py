"""The result of `Fit.bootstrap`."""

import collections
import dataclasses
import itertools

import numpy as np
import pandas as pd

from jaxmarkov.continuous.estimation import resampling
from jaxmarkov.continuous.prediction.predictions import Predictions
from jaxmarkov.core.status import Status
from jaxmarkov.errors import format_list
from jaxmarkov.inference.bootstrap import format_refit_counts
from jaxmarkov.results.rendering import Renderable, Section


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Bootstrap(Predictions, Renderable):
    """Refits of a model. Its predictions have percentile intervals from the refits that converged."""

    refits: resampling.Refits

    def _get_refit_coefficients(self) -> np.ndarray:
        return self.refits.get_converged_coefficients()

    @property
    def replicates(self) -> int:
        """The number of refits, failed ones included."""
        return len(self.refits.status)

    @property
    def status(self) -> pd.Series:
        """The status of each refit."""
        return pd.Series([Status(code).name.lower() for code in self.refits.status]).rename_axis("replicate")

    @property
    def failed(self) -> int:
        """The number of refits that reached no verified maximum."""
        return int((self.refits.status != Status.OK).sum())

    @property
    def estimates(self) -> pd.DataFrame:
        """The parameters of each refit; NaN for one that failed."""
        values = self.refits.coefficients[:, self.bound.parameter_index.coefficient_indices]
        values = np.where((self.refits.status == Status.OK)[:, None], values, np.nan)
        return pd.DataFrame(values, columns=self.bound.parameter_index.names).rename_axis("replicate")

    @property
    def notices(self) -> tuple[str, ...]:
        """Notices that name the parameters that are on the boundary in some refits."""
        parameter_index = self.bound.parameter_index
        se = np.linalg.norm(self.solution.covariance_factor, axis=1)
        # A refit with a rate of zero ends further from the estimate than any regular refit.
        is_distant = np.abs(self.refits.coefficients - self.solution.coefficients) > 8 * se + 1e-6
        is_affected = is_distant[self.refits.status == Status.OK].any(axis=0)[
            parameter_index.coefficient_indices
        ]
        undetermined = {*self.solution.boundary, *self.solution.unidentified}
        names = [
            name
            for name in itertools.compress(parameter_index.names, is_affected)
            if name not in undetermined
        ]
        if not names:
            return ()
        return (
            f"Some refits are on or near the boundary for {format_list(names)}. That inflates their "
            "bootstrap standard errors and p-values, so use the intervals.",
        )

    def build_sections(self) -> list[Section]:
        """Return the numbers of refits and failures, and the parameters' percentile intervals."""
        converged_count = self.replicates - self.failed
        title = f"Bootstrap: {format_refit_counts(converged_count, self.failed)}"
        if causes := collections.Counter(self.status[self.status != "ok"]):
            title += f" ({format_list(f'{count} {cause}' for cause, count in causes.items())})"
        return [
            Section(title=title, table=self.parameters if converged_count > 1 else None, notices=self.notices)
        ]
