"""Likelihood-ratio tests between models."""

import dataclasses

import numpy as np
import pandas as pd

from jaxmarkov.continuous.diagnostics import design_effects
from jaxmarkov.continuous.estimation import identifiability
from jaxmarkov.continuous.estimation.identifiability import Solution
from jaxmarkov.continuous.model.binding import BoundModel
from jaxmarkov.data import format_number, to_json_value
from jaxmarkov.errors import InputError
from jaxmarkov.results.rendering import Renderable, Section


@dataclasses.dataclass(frozen=True, repr=False)
class HypothesisTestResult(Renderable):
    """The outcome of a test."""

    title: str
    statistic: float
    p: float
    df: int | None = None  # None where the p-value comes from a bootstrap
    table: pd.DataFrame | None = None
    notices: tuple[str, ...] = ()

    def to_frame(self) -> pd.DataFrame:
        """Return the table if there is one, with the statistic and p-value as further columns."""
        outcome = {"statistic": self.statistic, "df": self.df, "p": self.p}
        return pd.DataFrame([outcome]) if self.table is None else self.table.assign(**outcome)

    def to_dict(self) -> dict[str, object]:
        """Return everything in JSON's types."""
        table = None if self.table is None else self.table.reset_index().to_dict("records")
        return to_json_value({**vars(self), "table": table})

    def build_sections(self) -> list[Section]:
        """Return the statistic and p-value, the table and the notices."""
        df = "" if self.df is None else f" on {self.df} degrees of freedom"
        title = f"{self.title}: {format_number(self.statistic)}{df}, p = {format_number(self.p, 3)}"
        return [Section(title=title, table=self.table, notices=self.notices)]


def _have_same_rows(first: BoundModel, second: BoundModel) -> bool:
    def list_row_fields(bound: BoundModel) -> list[np.ndarray]:
        records = bound.records
        is_interval = ~records.first
        ranks = np.argsort(np.argsort(bound.space.codes))
        return [
            is_interval,
            records.weight,
            ranks[records.code],
            records.kind * is_interval,
            np.diff(records.time, prepend=0.0) * is_interval,
            records.outcomes[np.argsort(bound.spec.outcomes)],
        ]

    if len(first.records.time) != len(second.records.time) or set(first.spec.outcomes) != set(
        second.spec.outcomes
    ):
        return False
    return all(
        np.allclose(a, b, 1e-9, 0, equal_nan=True)
        for a, b in zip(list_row_fields(first), list_row_fields(second), strict=True)
    )


def compute_likelihood_ratio_test(
    first: tuple[BoundModel, Solution], second: tuple[BoundModel, Solution]
) -> HypothesisTestResult:
    """Test the model with fewer parameters against the one with more."""
    from scipy.special import chdtrc, fdtrc

    (small, restricted), (large, full) = sorted(
        [first, second], key=lambda fit: fit[0].parameter_index.free_count
    )
    df = large.parameter_index.free_count - small.parameter_index.free_count
    if small.priors.names or large.priors.names:
        raise InputError(
            "With `priors` or a smooth term the likelihood ratio is not chi-squared. Compare the fits' `aic`."
        )
    if small.spec.method != large.spec.method or not _have_same_rows(small, large):
        raise InputError(
            f"The fits are not to the same rows ({len(small.records.time):,} and "
            f"{len(large.records.time):,}) by the same method. Where a covariate is missing for some rows, "
            "remove those rows before fitting either model."
        )
    if small.weight_type != large.weight_type or small.spec.cluster != large.spec.cluster:
        raise InputError("The fits differ in `weight_type` or `cluster`. Give both the same values.")
    if small.space.is_hidden != large.space.is_hidden:
        raise InputError(
            "Only a model with `misclassification` counts each subject's first row, so the likelihoods "
            "cannot be compared. Give both models `misclassification`, and hold errors near zero with "
            "`fixed`."
        )
    if small.space.phases != large.space.phases or set(small.spec.emissions) != set(large.spec.emissions):
        raise InputError(
            "The fits differ in their `phases` or hidden states, so the statistic has no chi-squared "
            "distribution. Compare their `aic` or `bic` instead."
        )
    if small.hazards is not None and not (large.hazards is not None and small.spec.clock == large.spec.clock):
        raise InputError(
            "Only the smaller model has `hazards` on its clock. Compare their `aic` or `bic` instead."
        )
    statistic = 2 * (full.loglik - restricted.loglik)
    if df == 0 or statistic < -1e-3:
        raise InputError(
            "Neither model is a special case of the other. Compare their `aic` or `bic` instead."
        )
    notices = []
    if restricted.status != "ok" or full.status != "ok":
        notices.append("One of the fits did not converge, so do not rely on this test.")
    if set(large.space.transitions) - set(small.space.transitions) or (
        set(large.spec.misclassification) - set(small.spec.misclassification)
    ):
        notices.append(
            "The smaller model sets rates or probabilities to zero, so this p-value is conservative."
        )
    if set(large.space.stayers) - set(small.space.stayers):
        notices.append(
            "The smaller model sets a proportion of stayers to zero, so this p-value is conservative."
        )
    if large.frailty is not None and small.frailty is None:
        notices.append(
            "The smaller model sets the variance of the frailty to zero, so this p-value is conservative."
        )
    if not set(small.parameter_index.names) <= set(large.parameter_index.names):
        notices.append(
            "The test holds only if the smaller model is a special case of the larger: check that it is."
        )
    statistic = max(statistic, 0.0)
    if not any(map(identifiability.uses_sandwich_covariance, (small, large))):
        return HypothesisTestResult(
            title="Likelihood-ratio test",
            statistic=statistic,
            p=float(chdtrc(df, statistic)),
            df=df,
            notices=tuple(notices),
        )
    effects = design_effects.compute_design_effects(large, full, (small, restricted))
    denominator_df = identifiability.count_clusters(large) - 1
    if len(effects) > denominator_df or not effects.sum() > 0:
        raise InputError(
            f"The test of {df} parameters needs more clusters than that, and data that determine them. "
            "Test fewer parameters."
        )
    # Satterthwaite's approximation to a sum of chi-squared variables with the weights `effects`.
    effective_df = effects.sum() ** 2 / (effects**2).sum()
    notices.append(
        f"The statistic is divided by the mean design effect, {format_number(effects.mean(), 3)}. "
        f"The p-value is from F({format_number(effective_df, 3)}, {denominator_df:.0f})."
    )
    return HypothesisTestResult(
        title="Likelihood-ratio test with the Rao-Scott correction",
        statistic=float(statistic / effects.mean()),
        p=float(fdtrc(effective_df, denominator_df, statistic / effects.sum())),
        df=df,
        notices=tuple(notices),
    )
