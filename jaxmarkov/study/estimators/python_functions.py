"""A user's Python function of a replicate's table, which runs in worker processes."""

import dataclasses
import hashlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np

from jaxmarkov.core.status import Status
from jaxmarkov.errors import InputError, escape_control_characters
from jaxmarkov.study.estimators.callbacks import is_user_module, serialize_callback
from jaxmarkov.study.estimators.named_results import PARTS, ResultReader
from jaxmarkov.study.estimators.protocol import ESTIMATOR_STREAM, Estimates
from jaxmarkov.study.estimators.workers import Reply, Worker, acquire_worker
from jaxmarkov.study.sampling.sampler import Batch

_MAX_MESSAGE_LENGTH = 300


@dataclasses.dataclass(frozen=True, eq=False)
class PickledFunction:
    """A user's function, with a `fingerprint` of its code and of the values that it reads."""

    payload: bytes
    fingerprint: str
    takes_rng: bool


def _count_arguments(name: str, function: Callable[..., object]) -> int:
    """Return 1 if the function can be called with the table alone, and 2 if it needs a generator too."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # an extension function
        return 1
    for count in (1, 2):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return count
    raise InputError(f"The estimator {name!r} must take (table) or (table, rng); it takes {signature}.")


def _dump_by_value(function: Callable[..., object]) -> bytes:
    """Pickle `function` with the code of its own module, which a worker may be unable to import."""
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    is_registered = module is None or module.__name__ in cloudpickle.list_registry_pickle_by_value()
    if not is_registered and module is not None and is_user_module(module.__name__):
        cloudpickle.register_pickle_by_value(module)
        try:
            return bytes(cloudpickle.dumps(function))
        except Exception:  # an unpicklable global, which an import in the worker creates again
            pass
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    return bytes(cloudpickle.dumps(function))


def pickle_function(name: str, function: Callable[..., object]) -> PickledFunction:
    """Return `function` as it is sent to workers."""
    argument_count = _count_arguments(name, function)
    try:
        payload = _dump_by_value(function)
    except Exception as error:
        raise InputError(
            f"The estimator {name!r} cannot be sent to a worker process: {error}. "
            "Create open files, locks and connections inside the function."
        ) from error
    digest = hashlib.sha256()
    for chunk in serialize_callback(function):
        digest.update(chunk)
    return PickledFunction(payload=payload, fingerprint=digest.hexdigest(), takes_rng=argument_count == 2)


@dataclasses.dataclass(frozen=True, eq=False)
class TableEstimator:
    """`function(table)` or `function(table, rng)`. An exception fails only its own replicate."""

    function: PickledFunction
    reader: ResultReader
    session: str  # estimators with the same session share workers

    def _call_function(self, worker: Worker, batch: Batch, index: int) -> Reply:
        sampler = batch.sampler
        entropy = [int(sampler.seed), *sampler.stream, batch.first + index, ESTIMATOR_STREAM]
        rng = np.random.default_rng(entropy)
        global_seed = int(rng.integers(2**32))
        arguments = (batch.build_table(index), rng)[: 1 + self.function.takes_rng]
        reply = worker.call_function(self.function.payload, arguments, global_seed)
        if reply[0] == "exited":  # a second attempt distinguishes a crash from a kill from outside
            reply = worker.call_function(self.function.payload, arguments, global_seed)
        if reply[0] == "unloadable":
            raise InputError(
                f"A worker process cannot load the estimator {self.reader.estimator_name!r}: {reply[1]}. "
                "Make the modules that it uses importable on every machine."
            )
        return reply

    def estimate_batch(self, batch: Batch) -> Estimates:
        """Estimate from each replicate of `batch`."""
        element_count = sum(len(estimand.labels) for estimand in self.reader.estimands)
        outputs: dict[str, Any] = {part: np.full((batch.size, element_count), np.nan) for part in PARTS}
        status = np.full(batch.size, Status.NOT_FINITE, np.int32)
        messages = []
        with acquire_worker(self.session) as worker:
            for index in range(batch.count):
                outcome, value = self._call_function(worker, batch, index)
                if outcome != "ok":
                    status[index] = Status.EXCEPTION
                    messages.append(value if outcome == "raised" else f"The process exited with code {value}")
                elif value is not None:
                    result, _ = self.reader.read_result(value, np)
                    status[index] = result.status
                    for part, output in outputs.items():
                        if (values := getattr(result, part)) is not None:
                            output[index] = values
        message = " ".join(messages[0].split())[:_MAX_MESSAGE_LENGTH] if messages else ""
        return Estimates(status=status, error_message=escape_control_characters(message), **outputs)
