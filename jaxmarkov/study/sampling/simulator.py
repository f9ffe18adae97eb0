"""A user's `simulate` as a compiled program that draws batches of replicates."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxmarkov.core.sampling.keys import make_key
from jaxmarkov.data.limits import check_limit
from jaxmarkov.errors import InputError
from jaxmarkov.runtime.batching import round_up_size
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.study.design import MAX_ROWS
from jaxmarkov.study.estimators import user_functions
from jaxmarkov.study.factors import is_list, is_matrix, is_vector
from jaxmarkov.study.sampling.kernels import RandomStream, Visits
from jaxmarkov.study.sampling.records import (
    RecordDomain,
    Records,
    Violation,
    arrange_records,
    flatten_records,
)


@dataclasses.dataclass(frozen=True)
class Program:
    """`simulate` with the levels that are fixed at compile time. Equal programs share compiled code."""

    function: user_functions.TracedFunction
    static_levels: Mapping[str, object] = dataclasses.field(compare=False)  # the fingerprint covers them


def _call_simulate(
    simulate: Callable[..., object],
    static_levels: Mapping[str, object],
    key: Array,
    levels: Mapping[str, Array],
) -> object:
    # Some samplers of `jax.random`, such as `poisson`, accept only Threefry keys.
    user_key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
    return simulate(user_key, **static_levels, **levels)


@Kernel
def draw_records(source: RandomStream, levels: Mapping[str, Any], *, program: Program) -> Records:
    """Return each replicate's `Records`."""

    def draw_replicate(key: Array) -> Records:
        return flatten_records(_call_simulate(program.function.function, program.static_levels, key, levels))[
            0
        ]

    keys = source.make_keys()
    return (
        jax.lax.map(draw_replicate, keys) if program.function.calls_lapack else jax.vmap(draw_replicate)(keys)
    )


class RecordSource(NamedTuple):
    """`simulate` at one cell's levels."""

    program: Program
    traced_levels: dict[str, np.ndarray]
    covariates: tuple[str, ...]
    row_count: int

    def draw_records(self, source: RandomStream) -> Records:
        """Return the records of the replicates in `source`."""
        with user_functions.serialize_lapack_calls([self.program.function]):
            return draw_records.run_on_device(source, self.traced_levels, program=self.program)


def _trace_levels(
    simulate: Callable[..., object], levels: Mapping[str, Any], traced: set[str]
) -> RecordSource:
    static_levels = {name: value for name, value in levels.items() if name not in traced}
    traced_levels = {name: np.asarray(levels[name]) for name in sorted(traced)}
    covariates: list[str] = []

    def unpack_records(result: object) -> Records:
        records, covariates[:] = flatten_records(result)
        return records

    call = functools.partial(_call_simulate, simulate, static_levels)
    function, shapes = user_functions.trace_function(
        "`simulate`",
        lambda seed, values: call(make_key(seed), values),
        unpack_records,
        np.int64(0),
        traced_levels,
    )
    return RecordSource(
        program=Program(function=function.rebind(simulate), static_levels=static_levels),
        traced_levels=traced_levels,
        covariates=tuple(covariates),
        row_count=shapes.time.shape[0],
    )


def _is_traceable(value: Any) -> bool:
    is_rectangular = is_matrix(value) and len(set(map(len, value))) == 1
    return isinstance(value, float) or is_rectangular or (is_list(value) and is_vector(value))


def trace_simulate(name: str, simulate: Callable[..., object], levels: Mapping[str, Any]) -> RecordSource:
    """Check `simulate` at `levels`. Floats and arrays are traced if it allows that, so cells share code."""
    traced = {factor for factor, value in levels.items() if _is_traceable(value)}
    arrays = {factor for factor in traced if is_list(levels[factor])}
    for candidate in dict.fromkeys(map(frozenset, (traced, arrays, ()))):
        try:
            source = _trace_levels(simulate, levels, set(candidate))
        except InputError as error:
            if error.__cause__ is None:
                raise InputError(f"In the truth {name!r}: {error}") from None
            cause = error.__cause__
        else:
            check_limit(source.row_count, MAX_ROWS, f"records in a replicate of {name!r}", "Simulate fewer.")
            return source
    raise InputError(
        f"In the truth {name!r}: `simulate(key, **levels)` cannot be compiled. It must be a pure JAX "
        "function, with no Python `if` or array shape that depends on random values (return a `mask`). "
        f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]}"
    ) from cause


@dataclasses.dataclass(frozen=True, eq=False)
class CustomSimulator:
    """Draws a custom truth's replicates as `Visits`, and checks them."""

    name: str
    source: RecordSource
    domain: RecordDomain
    shape: tuple[int, int]  # [subject, visit]: it holds the pilot replicates, and grows for a larger batch
    needs_sort: bool
    max_gap_count: int | None = None
    has_varying_covariates: bool = False

    @property
    def has_record_covariates(self) -> bool:
        """Whether `Visits` hold each record's covariates, and not a pattern."""
        return self.domain.patterns is None

    @property
    def description(self) -> list[object]:
        """What determines the data, beside the fields of the `Truth`."""
        return [self.source.program.function, self.source.traced_levels]

    def describe_visits(self, source: RandomStream) -> Visits:
        """Return the shapes of `draw_visits` for a batch that is no larger than the pilot's."""
        draw = functools.partial(draw_records.function, program=self.source.program)
        arrange = functools.partial(arrange_records.function, shape=self.shape, needs_sort=False)
        records = jax.eval_shape(draw, source, self.source.traced_levels)
        visits: Visits = jax.eval_shape(arrange, records, self.domain)[0]
        return visits

    def draw_visits(self, source: RandomStream) -> Visits:
        """Return the replicates in `source`. Raises `InputError` for invalid records."""
        records = self.source.draw_records(source)
        shape = self.shape
        needs_sort = self.needs_sort
        while True:
            check_limit(
                shape[0] * shape[1],
                2 * MAX_ROWS,
                f"entries in a replicate of {self.name!r} (subjects x the most records of one subject)",
                "Simulate fewer subjects or records.",
            )
            visits, summary = arrange_records.run_on_device(
                records, self.domain, shape=shape, needs_sort=needs_sort
            )
            summary = jax.device_get(summary)
            counts = int(summary.subject_count.max()), int(summary.visit_count.max())
            if not needs_sort and not summary.is_sorted.all():
                needs_sort = True
            elif counts[0] > shape[0]:
                shape = round_up_size(counts[0]), shape[1]
            elif counts[1] > shape[1]:
                shape = shape[0], round_up_size(counts[1], 2)
            else:
                break
        for replicate, index in np.argwhere(summary.violations):
            number = source.numbers[replicate]
            raise InputError(f"Replicate {number} of the truth {self.name!r} {list(Violation)[index].value}.")
        return visits
