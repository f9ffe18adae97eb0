"""Resampled counts for the bootstrap of a discrete-time fit."""

import numpy as np

from jaxmarkov.discrete.model import CountModel
from jaxmarkov.inference.bootstrap import create_rng, resample_clusters
from jaxmarkov.runtime.parallel import map_parallel

# With fewer subjects than this, resampling them estimates the sampling error poorly.
_MIN_SUBJECTS = 20


def resample_subjects(model: CountModel, replicate_count: int, seed: int) -> np.ndarray | None:
    """Return counts [replicate, gap, from, to] of resampled subjects, or None if there are too few."""
    if model.transitions is None:
        return None
    is_transition = model.transitions.gap[1:] > 0
    labels, subjects = np.unique(model.transitions.get_subjects()[1:][is_transition], return_inverse=True)
    subject_count = len(labels)
    if subject_count < _MIN_SUBJECTS:
        return None
    from scipy import sparse

    cells = model.transitions.compute_cells()[is_transition].astype(np.intp) - model.allowed.size
    subject_counts = sparse.csr_array(
        (np.ones(len(cells)), (cells, subjects)), shape=(model.counts.size, subject_count)
    )
    chunk_size = max(1, (1 << 16) // subject_count)

    def resample_chunk(first: int) -> np.ndarray:
        weights = resample_clusters(create_rng(seed, first), subject_count, chunk_size)
        return np.asarray(subject_counts @ weights.astype(float)).T

    chunks = list(map_parallel(resample_chunk, range(0, replicate_count, chunk_size)))
    return np.concatenate(chunks)[:replicate_count].reshape(-1, *model.counts.shape)
