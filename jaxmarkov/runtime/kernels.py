"""Calls from NumPy into compiled JAX code."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from jaxmarkov.runtime import cache
from jaxmarkov.runtime.device import DeviceProfile, get_device_profile
from jaxmarkov.runtime.parallel import check_not_forked
from jaxmarkov.runtime.progress import show_progress


@functools.cache
def _list_compiler_options(profile: DeviceProfile) -> dict[str, Any]:
    """Return the options of `profile` that this release of XLA has."""
    supported = {}
    for name, value in profile.compiler_options:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            jax.jit(lambda: ()).lower().compile({name: value})
            supported[name] = value
    return supported


class Kernel[**Arguments, Result]:
    """A pure JAX function, compiled in float64 once per shape and cached between runs.

    Positional arguments are arrays or pytrees of them. Keyword arguments are static and must be
    hashable. The caller's JAX settings are unchanged.
    """

    def __init__(self, function: Callable[Arguments, Result]) -> None:
        functools.update_wrapper(self, function)
        self.function = function
        self._programs: dict[Hashable, Callable[..., Result]] = {}
        self._locks: dict[Hashable, threading.Lock] = {}  # different programs compile concurrently

    def __call__(self, *arrays: Arguments.args, **static: Arguments.kwargs) -> Result:
        """Run the function and return its result as read-only NumPy arrays."""
        result: Result = jax.tree.map(np.asarray, self.dispatch(*arrays, **static))
        return result

    def run_on_device(self, *arrays: Arguments.args, **static: Arguments.kwargs) -> Result:
        """Run the function without a transfer: the result is NumPy arrays on a CPU, JAX arrays on a GPU."""
        if get_device_profile().has_host_memory:
            return self(*arrays, **static)
        return self.dispatch(*arrays, **static)

    def dispatch(self, *arrays: Arguments.args, **static: Arguments.kwargs) -> Result:
        """Start the function and return JAX arrays, which may be passed to another kernel."""
        check_not_forked()
        leaves, tree = jax.tree.flatten(arrays)
        leaves = [leaf if hasattr(leaf, "dtype") else np.asarray(leaf) for leaf in leaves]
        arguments = jax.tree.unflatten(tree, leaves)
        signature = tree, tuple((leaf.shape, leaf.dtype) for leaf in leaves), tuple(sorted(static.items()))
        key = signature, cache.get_jax_setting("jax_default_device")
        with jax.enable_x64():
            if key not in self._programs:
                with self._locks.setdefault(key, threading.Lock()):
                    if key not in self._programs:
                        self._programs[key] = cache.load_or_compile(
                            self.function, signature, lambda: self._compile(arguments, static)
                        )
            return self._programs[key](*arguments)

    def _compile(self, arguments: tuple[object, ...], static: dict[str, Any]) -> jax.stages.Compiled:
        with (
            show_progress("compiling"),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            lowered = jax.jit(functools.partial(self.function, **static)).lower(*arguments)
            return lowered.compile(_list_compiler_options(get_device_profile()))

    def __reduce__(self) -> str:
        """Pickle by name, as a function is pickled."""
        return self.function.__qualname__


def to_device[Tree](arrays: Tree) -> Tree:
    """Copy a pytree of arrays to the device once, for many calls."""
    check_not_forked()
    with jax.enable_x64():
        copied: Tree = jax.device_put(arrays)
    return copied
