"""The moments of a block of replicates: counts, means and centred sums of squares, which merge exactly."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple, cast

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarkov.core.linalg.batch_last import max_unrolled, sum_unrolled
from jaxmarkov.core.precision import Values
from jaxmarkov.inference.intervals import compute_wald_limits
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.study.estimands import EstimandValues, has_estimate

# An interval of no width still covers a value that differs from it by rounding alone.
COVERAGE_TOLERANCE = 1e-12
STATUS_CODE_COUNT = 64  # every `Status`, and some codes of a user's

_SUM_SPLIT = 8
_STATUS_COLUMNS = 128  # counters for each status, so that a GPU's threads seldom update the same one

# By name, such as "0 error" for the first estimator or "0-1 error" for a pair: [3, element], holding
# the number of replicates, their mean, and their sum of squares about it. There are two exceptions:
# "0 status" is [2, code], the count of each status and the first replicate that has it, and "0 range"
# is [2, element], the smallest and largest estimate.
Moments = dict[str, np.ndarray]
DeviceMoments = dict[str, Values]  # the same, in the memory of the device that computed them


class ReferenceValues(NamedTuple):
    """What estimates are measured against, by element."""

    true: Values
    null: Values
    direction: Values  # of the alternative hypothesis: -1 below `null`, 1 above it, 0 on either side
    positive: Values
    leading: Values  # whether the element counts in the total deviation
    z: float  # an interval's half-width in standard errors


def _fold_replicates(combine: Callable[[Array, Array], Array], values: Array) -> Array:
    """Combine slices of the last axis, which shortens it. XLA vectorises this on a CPU, but no reduction."""
    if values.shape[-1] % (_SUM_SPLIT * 64):
        return values
    return functools.reduce(combine, jnp.split(values, _SUM_SPLIT, axis=-1))


def _sum_masked(values: Array | float, is_used: Array) -> Array:
    return _fold_replicates(jnp.add, jnp.where(is_used, values, 0.0)).sum(axis=-1)


def _compute_masked_moments(values: Array, is_used: Array) -> Array:
    count = jnp.broadcast_to(_sum_masked(1.0, is_used), len(values))
    mean = _sum_masked(values, is_used) / jnp.maximum(count, 1)
    if values.dtype == bool:
        return jnp.stack([count, mean, count * mean * (1 - mean)])
    return jnp.stack([count, mean, _sum_masked((values - mean[:, None]) ** 2, is_used)])


def _compute_range(values: Array, is_used: Array) -> Array:
    low = _fold_replicates(jnp.minimum, jnp.where(is_used, values, jnp.inf))
    high = _fold_replicates(jnp.maximum, jnp.where(is_used, values, -jnp.inf))
    return jnp.stack([low.min(axis=-1), high.max(axis=-1)])


def clip_status[Codes: (Array, np.ndarray, Values)](status: Codes) -> Codes:
    """Return `status` with every code outside [0, `STATUS_CODE_COUNT`) replaced by the last one."""
    is_known = (status >= 0) & (status < STATUS_CODE_COUNT)
    clipped: Codes = status.__array_namespace__().where(is_known, status, STATUS_CODE_COUNT - 1)
    return clipped


def _count_statuses(status: Array, first: int, count: int) -> Array:
    index = jnp.arange(len(status), dtype=jnp.int32)
    position = jnp.where(index < count, clip_status(status), STATUS_CODE_COUNT), index % _STATUS_COLUMNS
    table = jnp.zeros((STATUS_CODE_COUNT, _STATUS_COLUMNS), jnp.int32)
    counts = table.at[position].add(1, mode="drop").sum(axis=1)
    first_index = (table + len(status)).at[position].min(index, mode="drop").min(axis=1)
    return jnp.stack([counts, jnp.where(counts > 0, first + first_index.astype(float), jnp.inf)])


def _compute_moments(
    prefix: str, features: dict[str, Array], is_used: Array, reference: ReferenceValues
) -> dict[str, Array]:
    """Return each feature's moments over `is_used` [element, replicate]. "total" needs every element."""
    has_total = ~max_unrolled(~is_used & reference.leading[:, None])
    return {
        f"{prefix} {name}": _compute_masked_moments(values, has_total if name == "total" else is_used)
        for name, values in features.items()
    }


def _compute_limits(values: EstimandValues, reference: ReferenceValues) -> Array:
    """Return limits [2, element, replicate]: the estimator's own, or else Wald's, or else NaN.

    Wald limits are on the log scale for positive estimands.
    """
    if values.se is None:
        assert values.bounds is not None
        return values.bounds
    low = jnp.where(reference.positive, 0.0, -jnp.inf)[:, None]
    wald = jnp.stack(compute_wald_limits(values.value, reference.z * values.se, low, jnp.inf))
    wald = jnp.where(jnp.isfinite(values.se), wald, jnp.nan)
    return wald if values.bounds is None else jnp.where(jnp.isnan(values.bounds), wald, values.bounds)


def covers(limits: Values, value: Values) -> Values:
    """Return whether limits [2, element, replicate] hold a value for each element."""
    slack = COVERAGE_TOLERANCE * abs(value[:, None]) + COVERAGE_TOLERANCE**2
    return (limits[0] <= value[:, None] + slack) & (value[:, None] - slack <= limits[1])


def _compute_interval_moments(prefix: str, limits: Array, reference: ReferenceValues) -> dict[str, Array]:
    has_limits = ~jnp.isnan(limits).any(axis=0)
    width = limits[1] - limits[0]
    # A one-sided test ignores the limit on the side of its alternative.
    direction = reference.direction[:, None]
    tested = jnp.stack(
        [jnp.where(direction < 0, -jnp.inf, limits[0]), jnp.where(direction > 0, jnp.inf, limits[1])]
    )
    return {
        f"{prefix} covered": _compute_masked_moments(covers(limits, reference.true), has_limits),
        f"{prefix} rejected": _compute_masked_moments(~covers(tested, reference.null), has_limits),
        f"{prefix} width": _compute_masked_moments(width, jnp.isfinite(width)),
    }


@Kernel
def accumulate_moments(
    estimates: list[EstimandValues], reference: ReferenceValues, first: int, count: int
) -> tuple[DeviceMoments, list[Array | None]]:
    """Return the moments of a batch's first `count` replicates, and each estimator's limits.

    `first` is the number of the batch's first replicate.
    """
    sums: DeviceMoments = {}
    summaries = []
    for index, values in enumerate(estimates):
        is_estimated = (has_estimate(values.status) & (jnp.arange(len(values.status)) < count))[None]
        error = values.value - reference.true[:, None]
        total = sum_unrolled(jnp.where(reference.leading[:, None], jnp.abs(error), 0.0))[None]
        powers = jnp.concatenate([total, total**2, total**3])
        features = {"error": error, "square": error**2, "deviation": jnp.abs(error), "total": powers}
        is_used = is_estimated & ~jnp.isnan(values.value)
        sums |= _compute_moments(str(index), features, is_used, reference)
        sums[f"{index} status"] = _count_statuses(jnp.asarray(values.status), first, count)
        sums[f"{index} range"] = _compute_range(jnp.asarray(values.value), is_used)
        if values.is_boundary is not None:
            sums[f"{index} boundary"] = _compute_masked_moments(values.is_boundary[None], is_estimated)
        bounds = None
        if values.se is not None:
            sums[f"{index} variance"] = _compute_masked_moments(
                values.se**2, is_used & jnp.isfinite(values.se)
            )
        if values.se is not None or values.bounds is not None:
            bounds = jnp.where(is_used[None], _compute_limits(values, reference), jnp.nan)
            sums |= _compute_interval_moments(str(index), bounds, reference)
        summaries.append((bounds, error, total, is_used))
    limits, errors, totals, masks = zip(*summaries, strict=True)
    for a, b in itertools.combinations(range(len(estimates)), 2):
        features = {
            "first": errors[a],
            "second": errors[b],
            "error": errors[b] - errors[a],
            "square": errors[b] ** 2 - errors[a] ** 2,
            "deviation": jnp.abs(errors[b]) - jnp.abs(errors[a]),
            "total": totals[b] - totals[a],
        }
        sums |= _compute_moments(f"{a}-{b}", features, masks[a] & masks[b], reference)
    return sums, list(limits)


def _merge_arrays(name: str, a: Values, b: Values) -> Values:
    if name.endswith("message"):
        return a if str(a) else b
    xp = a.__array_namespace__()
    if name.endswith("status"):
        rows = [a[0] + b[0], xp.minimum(a[1], b[1])]
    elif name.endswith("range"):
        rows = [xp.minimum(a[0], b[0]), xp.maximum(a[1], b[1])]
    else:
        count = a[0] + b[0]
        shift = b[1] - a[1]
        mean_shift = shift * (b[0] / xp.maximum(count, 1))
        rows = [count, a[1] + mean_shift, a[2] + b[2] + a[0] * mean_shift * shift]
    merged: Values = xp.stack(rows)
    return merged


def merge_moments[Sums: (Moments, DeviceMoments)](earlier: Sums, later: Sums) -> Sums:
    """Return the sums of two sets of replicates together, by the update of Chan, Golub and LeVeque.

    A sum that either set lacks, as a checkpoint of an earlier version may, is left out.
    """
    if not earlier:
        return later
    with np.errstate(over="ignore", invalid="ignore"):  # an extreme estimate makes a measure infinite
        merged = {name: _merge_arrays(name, a, later[name]) for name, a in earlier.items() if name in later}
    return cast("Sums", merged)


@Kernel
def merge_on_device(earlier: DeviceMoments, later: DeviceMoments) -> DeviceMoments:
    """Return `merge_moments` of two batches."""
    return merge_moments(earlier, later)
