"""A user's function as part of a compiled program, on this machine or a cluster's."""

import contextlib
import copy
import hashlib
import re
import threading
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from jaxmarkov.core.status import Status
from jaxmarkov.errors import InputError
from jaxmarkov.runtime.device import get_device_profile
from jaxmarkov.study.estimators.callbacks import serialize_callback
from jaxmarkov.study.estimators.protocol import Estimates

_BATCHED_LAPACK = threading.Lock()
_IDENTITIES: dict[int, str] = {}  # by the `id` of a live function


def _get_identity(function: Callable[..., object]) -> str:
    """Return a token that no other function object shares, even after this one is garbage collected."""
    if id(function) not in _IDENTITIES:
        try:
            weakref.finalize(function, _IDENTITIES.pop, id(function), None)
        except TypeError:
            return uuid.uuid4().hex
        _IDENTITIES[id(function)] = uuid.uuid4().hex
    return _IDENTITIES[id(function)]


class TracedFunction:
    """A user's function, with a `fingerprint` of its traced program, constants and callbacks.

    Checkpoints use the fingerprint to detect an edit. Compiled programs are keyed by the function's
    `identity` too, which its copies on a cluster's workers keep.
    """

    def __init__(self, function: Callable[..., object], program: str, constants: Iterable[Any]) -> None:
        digest = hashlib.sha256(program.encode())
        for value in constants:  # the program's text leaves the large ones out
            if isinstance(value, bytes):
                digest.update(value)
                continue
            is_key = jnp.issubdtype(getattr(value, "dtype", float), jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(value) if is_key else value).tobytes())
        self.function = function
        self.fingerprint = digest.hexdigest()
        self.identity = _get_identity(function)
        # Batched LAPACK calls can deadlock when two are in flight. A function that calls LAPACK is
        # therefore run on one replicate at a time, and by one thread if it batches those calls.
        self.calls_lapack = "lapack_" in program
        self.has_lapack_batches = re.search(r'num_batch_dims = "[1-9]', program) is not None

    def __call__(self, *arguments: object) -> object:
        """Call the user's function."""
        return self.function(*arguments)

    def rebind(self, function: Callable[..., object]) -> TracedFunction:
        """Return a copy for `function`, which the traced wrapper called, so that calls share programs."""
        rebound = copy.copy(self)
        rebound.function = function
        rebound.identity = _get_identity(function)
        return rebound

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TracedFunction) and (other.identity, other.fingerprint) == (
            self.identity,
            self.fingerprint,
        )

    def __hash__(self) -> int:
        return hash((self.identity, self.fingerprint))


def _iterate_constants(value: Any) -> Iterator[Any]:
    """Yield the constants of a jaxpr and of those within it, and its callbacks as bytes."""
    if isinstance(value, core.Literal):
        yield value.val
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_constants(item)
    elif hasattr(value, "eqns"):
        yield from getattr(value, "consts", ())
        for equation in value.eqns:
            if "callback" in equation.params and not equation.primitive.name.startswith("debug"):
                yield from serialize_callback(equation.params["callback"])
            yield from _iterate_constants([*equation.invars, *equation.params.values()])
        yield from _iterate_constants(getattr(value, "jaxpr", value).outvars)


def trace_function[Result](
    name: str,
    function: Callable[..., object],
    unpack: Callable[[Any], Result],
    *examples: object,
    hint: str = "",
) -> tuple[TracedFunction, Result]:
    """Trace `function` on example arguments. Returns it wrapped, and the shapes of `unpack(result)`."""
    try:
        with jax.enable_x64():
            traced = jax.jit(lambda *arguments: unpack(function(*arguments))).trace(*examples)
            program = traced.lower().as_text()
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        raise InputError(
            f"{name} cannot be compiled. It must be a pure JAX function of {len(examples)} argument(s), "
            f"which uses jax.numpy and no `if` on its data. {hint}{cause}"
        ) from error
    return TracedFunction(function, program, _iterate_constants(traced.jaxpr)), traced.out_info


def unpack_result(result: Any) -> Estimates:
    """Read an estimator's result: an array, (estimate, status), or a named tuple or dict.

    Beside the estimate, those may hold a `status`, a `covariance` or independent standard errors `se`,
    and confidence limits `lower` and `upper`.
    """
    if isinstance(result, Estimates):
        return result
    if isinstance(result, dict) or hasattr(result, "_asdict"):
        fields = result if isinstance(result, dict) else result._asdict()
    elif isinstance(result, tuple):
        fields = dict(zip(("estimate", "status"), result, strict=True))
    else:
        fields = {"estimate": result}
    others = [name for name in fields if name not in ("status", "se", "covariance", "lower", "upper")]
    estimate = jnp.asarray(fields["estimate" if "estimate" in fields else others[0]])
    if jnp.iscomplexobj(estimate):
        raise TypeError("its estimate is complex: return the real part.")
    covariance = jnp.diag(jnp.ravel(fields["se"]) ** 2) if "se" in fields else fields.get("covariance")
    status = jnp.asarray(fields.get("status", Status.OK.value))
    if not jnp.issubdtype(status.dtype, jnp.integer):
        raise TypeError("its status is not a whole number: use jaxmarkov.core.status.Status.")
    limits = {
        name: jnp.asarray(fields[name], float) for name in ("lower", "upper") if fields.get(name) is not None
    }
    if [limit.shape for limit in limits.values()] not in ([], [estimate.shape] * 2):
        raise InputError(
            f"An estimator must return `lower` and `upper` together, in the shape {estimate.shape}."
        )
    return Estimates(
        estimate=estimate.astype(float),
        status=status.astype(jnp.int32),
        covariance=covariance,
        lower=limits.get("lower"),
        upper=limits.get("upper"),
    )


def calls_lapack(functions: Iterable[object]) -> bool:
    """Return whether a user's function among `functions` calls LAPACK."""
    return any(isinstance(function, TracedFunction) and function.calls_lapack for function in functions)


def serialize_lapack_calls(functions: Iterable[object]) -> contextlib.AbstractContextManager[object]:
    """Return the context in which a program that contains `functions` may run."""
    if any(isinstance(function, TracedFunction) and function.has_lapack_batches for function in functions):
        return _BATCHED_LAPACK
    return contextlib.nullcontext()


def scale_to_device(cpu_size: int, batch_size: int) -> int:
    """Return the number of replicates that one operation processes, given `cpu_size` for a CPU."""
    return min(batch_size, cpu_size * get_device_profile().vector_factor)


def map_replicates[Result](
    function: Callable[[Any], Result], replicates: object, count: int | Array, batch_size: int
) -> Result:
    """Map `function` over the first `count` of `replicates`, `batch_size` at a time.

    `batch_size` divides the length of `replicates`. A loop in `function` ends when its own chunk is done.
    """
    size = len(jax.tree.leaves(replicates)[0])
    if batch_size == size > 1:
        return jax.vmap(function)(replicates)

    @jax.jit  # traced once, for the shapes and for the loop
    def process_chunk(chunk: object) -> object:
        if batch_size > 1:
            return jax.vmap(function)(chunk)
        return jax.tree.map(lambda values: values[None], function(jax.tree.map(lambda x: x[0], chunk)))

    def get_chunk(index: int | Array) -> object:
        return jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, index * batch_size, batch_size), replicates)

    def store_chunk(index: Array, results: object) -> object:
        return jax.tree.map(
            lambda output, values: lax.dynamic_update_slice_in_dim(output, values, index * batch_size, 0),
            results,
            process_chunk(get_chunk(index)),
        )

    shapes = jax.eval_shape(process_chunk, get_chunk(0))
    empty = jax.tree.map(lambda values: jnp.zeros((size, *values.shape[1:]), values.dtype), shapes)
    results: Result = lax.fori_loop(0, -(-count // batch_size), store_chunk, empty)
    return results
