"""The records that a user's `simulate` returns: their accepted formats, and their conversion to `Visits`."""

import enum
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxmarkov.core.precision import Values
from jaxmarkov.data import KINDS
from jaxmarkov.errors import InputError, format_list
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.study.sampling.kernels import Visits
from jaxmarkov.validation import validate_choice

_FORMAT = "a dict or named tuple with `time` and `state`, as [subject, visit] or as rows with `subject`"


class Records(NamedTuple):
    """One replicate's records as [row]."""

    subject: Values
    time: Values
    state: Values
    kind: Values
    is_used: Values
    covariates: Values  # [covariate, row]


class Violation(enum.Enum):
    """A defect of simulated records. The value completes an error message."""

    TIME = "has a `time` that is NaN. Exclude such records with `mask`"
    DUPLICATE = "has two records of one subject at the same `time`. Exclude one with `mask`"
    STATE = "has a `state` that is not the index of a state. List every label in `states`"
    KIND = "has a `kind` that the pilot replicates lack, or that is not 0 (panel), 1 (exact) or 2 (entry)"
    COVARIATE = "has a covariate that is not finite"
    PATTERN = "has covariate values that the pilot replicates lack. Set `pool_covariates=False`"


class RecordDomain(NamedTuple):
    """The values that records may have."""

    first_code: int  # the code of the state at index 0
    state_count: int
    is_kind_allowed: Values  # [kind]
    patterns: Values | None  # [covariate, pattern]; None keeps each record's own covariates


class RecordSummary(NamedTuple):
    """What the host checks before it uses a replicate's `Visits`."""

    subject_count: Values
    visit_count: Values  # the most records of one subject
    is_sorted: Values
    violations: Values  # [violation]


def _list_fields(result: Any) -> dict[str, Any]:
    """Return the fields of `result`, with those of its `covariates` among them."""
    if not (isinstance(result, Mapping) or hasattr(result, "_asdict")):
        raise InputError(f"`simulate` must return {_FORMAT}, not a {type(result).__name__}.")
    fields = dict(result if isinstance(result, Mapping) else result._asdict())
    if isinstance(fields.get("covariates"), Mapping):
        covariates = fields.pop("covariates")
        if duplicates := covariates.keys() & {*fields, "subject", "kind", "mask"}:
            raise InputError(f"`simulate` returns a covariate with the reserved name {min(duplicates)!r}.")
        fields |= covariates
    elif fields.get("covariates") is not None:
        raise InputError('`simulate` must return `covariates` as arrays by name: {"treated": values}.')
    fields = {str(name): values for name, values in fields.items() if values is not None}
    if not {"time", "state"} <= fields.keys():
        raise InputError(f"`simulate` must return {_FORMAT}. It returns: {format_list(fields)}.")
    return fields


def _broadcast_field(name: str, values: Any, shape: tuple[int, ...]) -> Array:
    """Return a field as [row]. Beside [subject, visit], a vector is by visit for `time` and `kind`."""
    array = jnp.asarray(values)
    if len(shape) == 2 and array.ndim == 1 and name not in ("time", "kind"):
        array = array[:, None]
    try:
        return jnp.broadcast_to(array, shape).ravel()
    except ValueError:
        raise InputError(
            f"`simulate` returns `{name}` with shape {jnp.shape(values)}, which does not match the shape "
            f"{shape} of `state`."
        ) from None


def flatten_records(result: Any) -> tuple[Records, tuple[str, ...]]:
    """Return what `simulate` returned as `Records`, and the names of its covariates."""
    fields = _list_fields(result)
    shape = jnp.shape(fields["state"])
    if len(shape) == 2:
        fields.setdefault("subject", jnp.arange(shape[0]))
    if len(shape) not in (1, 2) or "subject" not in fields or 0 in shape:
        raise InputError(f"`simulate` must return {_FORMAT}. Its `state` has shape {shape}.")
    kind = fields.get("kind", "panel")
    if isinstance(kind, str):
        fields["kind"] = KINDS.index(validate_choice(kind, "value of `kind`", KINDS[:2]))
    columns = {name: _broadcast_field(name, values, shape) for name, values in fields.items()}
    subject, time, state, kind = (columns.pop(name) for name in ("subject", "time", "state", "kind"))
    mask = columns.pop("mask", jnp.ones(len(state), bool))
    state = state.astype(float)
    records = Records(
        subject=subject,
        time=time.astype(float),
        state=state,
        kind=kind.astype(jnp.int32),
        is_used=mask.astype(bool) & ~(state < 0) & (time != jnp.inf),
        covariates=jnp.array(list(columns.values()), float).reshape(len(columns), len(state)),
    )
    return records, tuple(columns)


def _find_violations(records: Records, domain: RecordDomain) -> tuple[dict[Violation, Array], Array]:
    """Return where each violation of a single record occurs, and each record's covariate pattern."""
    state = records.state - domain.first_code
    is_allowed = (records.kind[None] == jnp.arange(len(KINDS))[:, None]) & domain.is_kind_allowed[:, None]
    is_match = jnp.ones((1, len(state)), bool)
    if domain.patterns is not None:
        is_match = jnp.isclose(records.covariates[:, None], domain.patterns[..., None], 1e-12, 0).all(axis=0)
    violations = {
        Violation.TIME: ~jnp.isfinite(records.time),
        Violation.STATE: ~((state >= 0) & (state < domain.state_count) & (state == jnp.floor(state))),
        Violation.KIND: ~is_allowed.any(axis=0),
        Violation.COVARIATE: ~jnp.isfinite(records.covariates).all(axis=0),
        Violation.PATTERN: ~is_match.any(axis=0),
    }
    return violations, (is_match * jnp.arange(len(is_match))[:, None]).max(axis=0)


def _list_selected(is_selected: Array, capacity: int, fill: int | Array) -> Array:
    """Return the indices at which `is_selected`, padded to `capacity` with `fill`."""
    target = jnp.where(is_selected, jnp.cumsum(is_selected) - 1, capacity)
    return jnp.full(capacity, fill, int).at[target].set(jnp.arange(len(target)), mode="drop")


def _arrange_replicate(
    records: Records, domain: RecordDomain, shape: tuple[int, int], needs_sort: bool
) -> tuple[Visits, RecordSummary]:
    row_count = len(records.time)
    used_count = records.is_used.sum()
    if needs_sort:
        order = jnp.lexsort((records.time, records.subject, ~records.is_used))
    else:
        order = _list_selected(records.is_used, row_count, 0)
    violations, pattern = _find_violations(records, domain)
    is_violated = {violation: (mask & records.is_used).any() for violation, mask in violations.items()}

    is_used = jnp.arange(row_count) < used_count
    subject = records.subject[order]
    time = records.time[order]
    is_continuation = is_used[1:] & (subject[1:] == subject[:-1])
    is_descending = (is_used[1:] & (subject[1:] < subject[:-1])) | (is_continuation & (time[1:] < time[:-1]))
    is_violated[Violation.DUPLICATE] = (is_continuation & (time[1:] == time[:-1])).any()
    is_violated[Violation.PATTERN] |= (is_continuation & (jnp.diff(pattern[order]) != 0)).any()

    is_first = is_used & ~jnp.append(False, is_continuation)
    bounds = _list_selected(is_first, shape[0] + 1, used_count)
    position = bounds[:-1, None] + jnp.arange(shape[1])[None]
    is_record = position < bounds[1:, None]
    row = order[jnp.minimum(position, row_count - 1)]
    visits = Visits(
        time=jnp.where(is_record, records.time[row], 0.0),
        state=jnp.where(is_record, records.state[row] - domain.first_code, -1).astype(jnp.int32),
        kind=jnp.where(is_record, records.kind[row], 0).astype(jnp.int8),
        pattern=pattern[row[:, 0]],
        covariates=jnp.where(is_record[None], records.covariates[:, row], 0.0)
        if domain.patterns is None
        else None,
    )
    summary = RecordSummary(
        subject_count=is_first.sum(),
        visit_count=jnp.diff(bounds).max(),
        is_sorted=~is_descending.any(),
        violations=jnp.stack([is_violated[violation] for violation in Violation]),
    )
    return visits, summary


@Kernel
def arrange_records(
    records: Records, domain: RecordDomain, *, shape: tuple[int, int], needs_sort: bool
) -> tuple[Visits, RecordSummary]:
    """Return each replicate's records as `Visits` of `shape` [subject, visit], in order of time.

    They are valid if the summary is sorted, has no violation, and has counts within `shape`.
    """
    return jax.vmap(lambda replicate: _arrange_replicate(replicate, domain, shape, needs_sort))(records)
