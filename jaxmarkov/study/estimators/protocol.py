"""What a study needs from an estimator: one call that estimates from a batch of replicates."""

from typing import NamedTuple, Protocol

from jaxmarkov.core.precision import Values
from jaxmarkov.study.sampling.sampler import Batch

# The last index of an estimator's random stream. Those of the data have a covariate pattern's there.
ESTIMATOR_STREAM = 2**31 - 1


class Estimates(NamedTuple):
    """An estimator's results. In a batch, each array has a first axis of `Batch.size` replicates.

    Uncertainty is given either as `covariance`, or as `covariance_factor` with `null_directions`.
    The second form selects the intervals of a fit's `interval="delta"`.
    """

    estimate: Values  # a transition or intensity matrix, coefficients [column, transition] or elements
    status: Values  # int32 codes of `Status`
    covariance: Values | None = None  # [entry, entry] of the flattened estimate
    lower: Values | None = None  # the estimator's confidence limits, in the shape of `estimate`
    upper: Values | None = None
    covariance_factor: Values | None = None  # F [entry, direction], with F Fᵀ the covariance
    null_directions: Values | None = None  # [entry, direction]: the likelihood is flat along them
    predictions: Values | None = None  # [4, element]: estimate, lower, upper and se of the predictions
    is_boundary: Values | None = None  # whether the estimate is on the boundary of the parameter space
    se: Values | None = None  # in place of `covariance`, if the estimate is the study's elements
    error_message: str | None = None  # of a batch's first `Status.EXCEPTION`; never passed to a kernel


class BatchEstimator(Protocol):
    """An estimator that is prepared for one cell. It is picklable, and threads call it concurrently."""

    def estimate_batch(self, batch: Batch) -> Estimates:
        """Estimate from the first `batch.count` replicates. The results for the padding are ignored."""
