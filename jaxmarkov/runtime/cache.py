"""Compiled programs on disk, so that a second run neither traces nor compiles.

The directory holds machine code, so it is used only if it belongs to the user and nobody else can
write to it. `JAXMARKOV_CACHE` names another directory, or turns the cache off when empty. Where the
user has set JAX's own compilation cache, that one is used instead.
"""

import contextlib
import dataclasses
import enum
import functools
import hashlib
import os
import pickle
import platform
import tempfile
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jaxlib
import platformdirs
from jax.experimental import serialize_executable

MAX_BYTES = 500_000_000
_SUFFIX = ".program"


def get_jax_setting(name: str) -> Any:
    """Return one of JAX's settings, as the calling thread sees it."""
    return getattr(jax.config, name)


def _get_directory() -> Path | None:
    override = os.environ.get("JAXMARKOV_CACHE")
    if (
        override == ""
        or get_jax_setting("jax_compilation_cache_dir")
        or not get_jax_setting("jax_enable_compilation_cache")
    ):
        return None
    directory = Path(override or platformdirs.user_cache_dir("jaxmarkov")) / "programs"
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        stat = directory.stat()
    except OSError:
        return None
    is_private = not hasattr(os, "getuid") or (stat.st_uid == os.getuid() and not stat.st_mode & 0o022)
    return directory if is_private else None


@functools.cache
def _compute_environment_key() -> str:
    """Return everything but the call itself that a compiled program depends on."""
    source = hashlib.sha256()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        source.update(path.read_bytes())
    processor = platform.processor() if platform.system() != "Linux" else ""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        processor = next((line for line in lines if line.startswith(("flags", "Features"))), "")
    device = jax.devices()[0]
    versions = jax.__version__, jaxlib.__version__, platform.python_version(), device.client.platform_version
    return repr(
        (
            source.hexdigest(),
            versions,
            platform.machine(),
            processor,
            device.device_kind,
            os.getenv("XLA_FLAGS"),
        )
    )


def _compute_static_key(value: object) -> str:
    """Return text that identifies a static value in any process. Raises LookupError if there is none."""
    if value is None or isinstance(value, bool | int | float | str | enum.Enum):
        return repr(value)
    if isinstance(value, tuple):
        return f"{type(value).__name__}({','.join(map(_compute_static_key, value))})"
    if isinstance(value, types.FunctionType):
        if str(value.__module__).startswith("jaxmarkov.") and "<" not in value.__qualname__:
            return f"{value.__module__}.{value.__qualname__}"
    elif dataclasses.is_dataclass(value) and type(value).__module__.startswith("jaxmarkov."):
        return type(value).__name__ + _compute_static_key(
            tuple(getattr(value, field.name) for field in dataclasses.fields(value))
        )
    raise LookupError  # a user's code may change between runs


def _store_program(path: Path, program: jax.stages.Compiled) -> None:
    content = pickle.dumps(serialize_executable.serialize(program))
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_SUFFIX, delete=False) as file:
        file.write(hashlib.sha256(content).digest() + content)
    os.replace(file.name, path)
    total_bytes = 0
    entries = [(entry.stat(), entry) for entry in path.parent.glob("*" + _SUFFIX)]
    for stat, entry in sorted(entries, key=lambda pair: -pair[0].st_mtime):
        total_bytes += stat.st_size
        if total_bytes > MAX_BYTES:
            entry.unlink()


def _load_program(path: Path) -> jax.stages.Compiled:
    stored = path.read_bytes()
    if hashlib.sha256(stored[32:]).digest() != stored[:32]:
        raise OSError("checksum mismatch")
    with contextlib.suppress(OSError):
        path.touch()  # eviction is by modification time
    code, arguments, results = pickle.loads(stored[32:])
    return serialize_executable.deserialize_and_load(
        code, arguments, results, execution_devices=jax.devices()[:1]
    )


def load_or_compile(
    function: Callable[..., object],
    signature: tuple[object, object, object],
    compile_program: Callable[[], jax.stages.Compiled],
) -> jax.stages.Compiled:
    """Return the compiled program for a call, from disk or else from `compile_program`."""
    tree, shapes, static = signature
    directory = _get_directory()
    try:
        call = repr(
            (
                _compute_static_key(function),
                str(tree),
                shapes,
                _compute_static_key(static),
                get_jax_setting("jax_threefry_partitionable"),
            )
        )
    except LookupError:
        directory = None
    if directory is None or get_jax_setting("jax_default_device") not in (None, jax.devices()[0]):
        return compile_program()
    path = directory / (hashlib.sha256((_compute_environment_key() + call).encode()).hexdigest() + _SUFFIX)
    # The cache only saves time: whatever goes wrong with it, compiling gives the same program.
    with contextlib.suppress(Exception):
        return _load_program(path)
    program = compile_program()
    with contextlib.suppress(Exception):
        _store_program(path, program)
    return program
