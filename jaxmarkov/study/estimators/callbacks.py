"""A fingerprint of the Python callbacks in a traced program, whose text does not show their code."""

import contextlib
import sys
import sysconfig
import types
from collections.abc import Iterator

import jax
import numpy as np

_LIBRARY_DIRECTORIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


def is_user_module(name: object) -> bool:
    """Return whether a module is neither installed nor built in, so that it may be edited between runs."""
    module = sys.modules.get(str(name))
    if module is None or name == "__main__":
        return True
    path = getattr(module, "__file__", None)
    return (
        bool(path)
        and not str(path).startswith(_LIBRARY_DIRECTORIES)
        and not str(name).startswith("jaxmarkov")
    )


def _list_names(code: types.CodeType) -> list[str]:
    """Return the global and attribute names that `code` and its nested functions use."""
    nested = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *(name for inner in nested for name in _list_names(inner))]


def _list_function_state(function: types.FunctionType) -> list[object]:
    """Return a function's code, defaults and closure, and for user code the globals that it reads."""
    state: list[object] = [function.__code__, function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an unassigned variable
            state.append(cell.cell_contents)
    if is_user_module(function.__globals__.get("__name__")):
        names = _list_names(function.__code__)
        for value in (function.__globals__[name] for name in names if name in function.__globals__):
            state.append(value)
            if isinstance(value, types.ModuleType) and is_user_module(value.__name__):
                state.append([vars(value).get(name) for name in names])
    return state


def _list_state(value: object) -> list[object]:
    """Return the objects that determine the behaviour of `value`."""
    match value:
        case list() | tuple():
            return list(value)
        case dict():
            return list(value.items())
        case set() | frozenset():
            return sorted(value, key=repr)
        case types.ModuleType():
            return [value.__name__]
        case types.CodeType():
            return [value.co_code, value.co_names, value.co_consts]
        case types.FunctionType():
            return _list_function_state(value)
        case types.MethodType():
            return [value.__func__, value.__self__]
        case property():
            return [value.fget]
        case type() if is_user_module(value.__module__):
            members = vars(value).items()
            return [value.__bases__, [item for name, item in members if callable(item) or name[:2] != "__"]]
        case type():
            return [value.__qualname__]
        case np.ndarray() | jax.Array() if isinstance(value.dtype, np.dtype) and not value.dtype.hasobject:
            return [value.shape, value.dtype.str, np.asarray(value).tobytes()]
        case _ if hasattr(value, "__wrapped__"):
            return [value.__wrapped__]
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError, NotImplementedError:  # a ufunc, a lock or an open file has no serialisable state
        return [getattr(value, "__name__", None)]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)]


def serialize_callback(callback: object) -> Iterator[bytes]:
    """Yield bytes that change with a callback's code or captured values, and are equal in every process."""
    pending = [callback]
    visited: dict[int, tuple[int, object]] = {}  # (index, object) by `id`, which is thus never reused
    while pending:
        value = pending.pop()
        if value is None or isinstance(value, int | float | complex | str):
            yield repr(value).encode() + b","
        elif isinstance(value, bytes):
            yield value
        elif id(value) not in visited:
            if not isinstance(value, tuple):  # whether equal tuples are one object varies by process
                visited[id(value)] = len(visited), value
            state = _list_state(value)
            pending += state
            yield f"{type(value).__name__}:{len(state)}".encode()
        else:
            yield f"reference:{visited[id(value)][0]}".encode()
