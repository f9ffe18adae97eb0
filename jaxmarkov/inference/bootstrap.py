"""What all bootstraps share: the replicate limit, resampling, and the count of failed refits.

This module does not import JAX, so the command line can validate `replicates` before that import.
"""

import numpy as np

from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError
from jaxmarkov.validation import parse_integer

_MAX_REPLICATES = 100_000
_MAX_REPLICATE_CELLS = 50_000_000  # replicates times stored values per replicate


def check_replicate_count(replicates: int, value_count: int = 1) -> None:
    """Raise `InputError` if `replicates` is too large to run, or to store with `value_count` values each."""
    limit = min(_MAX_REPLICATES, _MAX_REPLICATE_CELLS // max(value_count, 1))
    check_limit(replicates, limit, "replicates", "Use fewer: 2,000 are enough for a 95% interval.")


def parse_replicate_count(replicates: object, value_count: int = 1) -> int:
    """Return `replicates` as an integer from 2 to the limit of `check_replicate_count`."""
    replicate_count = parse_integer(replicates, "`replicates`", 2)
    check_replicate_count(replicate_count, value_count)
    return replicate_count


def create_rng(seed: int, index: int) -> np.random.Generator:
    """Return the generator of the replicate or chunk at `index`, independent of execution order."""
    return np.random.default_rng([seed, index])


def resample_clusters(rng: np.random.Generator, cluster_count: int, replicate_count: int = 1) -> np.ndarray:
    """Return the multiplicities [cluster, replicate] in samples of the clusters with replacement."""
    indices = rng.integers(cluster_count, size=(replicate_count, cluster_count), dtype=np.int32)
    cells = indices * replicate_count + np.arange(replicate_count)[:, None]
    return np.bincount(cells.ravel(), minlength=cells.size).reshape(cluster_count, replicate_count)


def resample_multinomial(rng: np.random.Generator, counts: np.ndarray, replicate_count: int) -> np.ndarray:
    """Return integer counts [replicate, ..., category] drawn with the proportions of each row of `counts`.

    A row's sample size is its rounded total, and at least 1.
    """
    totals = counts.sum(axis=-1, keepdims=True)
    sample_sizes = np.maximum(totals[..., 0].round(), 1).astype(int)
    proportions = counts / np.maximum(totals, 1e-300)
    return rng.multinomial(sample_sizes, proportions, (replicate_count, *counts.shape[:-1]))


def resample_rows(counts: np.ndarray, replicate_count: int, seed: int) -> np.ndarray:
    """Return `resample_multinomial` of `counts`, scaled to the original (possibly fractional) row totals."""
    totals = counts.sum(axis=-1, keepdims=True)
    draws = resample_multinomial(np.random.default_rng(seed), counts, replicate_count)
    return draws * (totals / np.maximum(totals.round(), 1))


def check_converged_count(converged_count: int, remedy: str) -> None:
    """Raise `InputError` if too few refits converged for an interval. `remedy` is a noun phrase."""
    if converged_count < 2:
        raise InputError(f"Fewer than two bootstrap refits converged. Use more replicates, or {remedy}.")


def select_converged(refits: np.ndarray, is_converged: np.ndarray, remedy: str) -> tuple[np.ndarray, int]:
    """Return the converged `refits` [replicate, ...] and the failure count. At least two must converge."""
    converged_count = int(is_converged.sum())
    check_converged_count(converged_count, remedy)
    return refits[is_converged], len(refits) - converged_count


def format_refit_counts(converged_count: int, failed_count: int) -> str:
    """Return the numbers of refits and failures as text.

    >>> format_refit_counts(997, 3)
    '1,000 refits, of which 3 failed'
    """
    return f"{converged_count + failed_count:,} refits, of which {failed_count:,} failed"
