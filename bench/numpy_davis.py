"""The peer for Davis's study: multinomial counts, batched LAPACK, and no root at k = 1."""

import numpy as np


def simulate_block(task):
    """Return the count, sum and sum of squares of the total deviations in a block of replicates."""
    matrix, subject_count, k, replicate_count, seed = task
    rng = np.random.default_rng(seed)
    step = np.linalg.matrix_power(matrix, k)
    occupancy = rng.multinomial(subject_count, np.full(len(matrix), 1 / len(matrix)), replicate_count)
    counts = 0
    for _ in range(4):
        transitions = rng.multinomial(occupancy, step)
        occupancy = transitions.sum(axis=1)
        counts = counts + transitions
    totals = counts.sum(axis=2, keepdims=True)
    estimate = np.where(totals > 0, counts / np.maximum(totals, 1), 1 / len(matrix))
    if k > 1:
        values, vectors = np.linalg.eig(estimate)
        real = (values.imag == 0).all(axis=1)
        values = values[real].real
        vectors = vectors[real].real
        usable = np.abs(np.linalg.det(vectors)) >= 1e-8
        roots = np.sign(values[usable]) * np.abs(values[usable]) ** (1 / k)
        estimate = (vectors[usable] * roots[:, None]) @ np.linalg.inv(vectors[usable])
    deviation = np.abs(estimate - matrix).sum(axis=(1, 2))
    return len(deviation), deviation.sum(), (deviation**2).sum()
