"""`jm.fit_discrete` as a study's estimator."""

import numpy as np

from jaxmarkov.core.status import Status
from jaxmarkov.discrete.fitter import fit_counts
from jaxmarkov.discrete.model import CountBatch, restrict_empty_rows
from jaxmarkov.discrete.uncertainty import compute_score_limits, compute_variance
from jaxmarkov.inference.intervals import compute_normal_quantile
from jaxmarkov.runtime.batching import pad_axis
from jaxmarkov.study.estimators.protocol import Estimates
from jaxmarkov.study.sampling.sampler import Batch


class DiscreteFitEstimator:
    """The estimates, standard errors and score intervals of `fit_discrete` with the truth's states."""

    def __init__(self, has_standard_errors: bool, level: float) -> None:
        self.has_standard_errors = has_standard_errors
        self.z = compute_normal_quantile(level)

    def estimate_batch(self, batch: Batch) -> Estimates:
        """Fit the first `batch.count` replicates. The padding has no counts, and so needs no search."""
        counts = pad_axis(np.asarray(batch.counts_by_gap, float)[: batch.count], batch.size)
        has_data = counts.any(axis=(1, 3))
        data = CountBatch(
            counts=counts,
            cycles=batch.sampler.gaps.round().astype(int),
            allowed=restrict_empty_rows(True, has_data),
        )
        matrices, converged, _ = fit_counts(data)
        status = np.where(
            has_data.any(axis=1), np.where(converged, Status.OK, Status.STEP_LIMIT), Status.NO_DATA
        )
        estimates = Estimates(estimate=matrices, status=status.astype(np.int32))
        if not self.has_standard_errors:
            return estimates
        components = compute_variance(matrices, data, with_covariance=True)
        lower, upper = compute_score_limits(matrices, data.allowed, components, self.z)
        return estimates._replace(covariance=components.covariance, lower=lower, upper=upper)
