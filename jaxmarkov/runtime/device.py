"""The device that kernels run on, and the sizes that suit it."""

import dataclasses
from typing import Any

import jax

from jaxmarkov.runtime.cache import get_jax_setting
from jaxmarkov.runtime.parallel import check_not_forked


@dataclasses.dataclass(frozen=True)
class DeviceProfile:
    """Everything that the package does differently on a CPU and on an accelerator.

    Attributes:
        has_host_memory: Reading a kernel's result costs no transfer, so the host may drive a loop.
        working_set: The array elements that one kernel call should touch: a CPU's cache, or enough to
            occupy a GPU.
        batch_factor: The factor on a CPU's limit for the items of one kernel call.
        vector_factor: The factor on a CPU's number of replicates that one operation processes together.
        blocks_per_call: The most blocks of data that one call evaluates in sequence.
        compiler_options: Options for XLA, used where its release has them.
    """

    has_host_memory: bool
    working_set: int
    batch_factor: int
    vector_factor: int
    blocks_per_call: int
    compiler_options: tuple[tuple[str, str | bool | int], ...] = ()


CPU = DeviceProfile(
    has_host_memory=True,
    working_set=1 << 17,
    batch_factor=1,
    vector_factor=1,
    blocks_per_call=16,  # a few milliseconds of work, against 0.1 ms to make the call
    compiler_options=(
        # The library to which XLA passes reductions is several times slower on axes as short as states.
        ("xla_cpu_experimental_ynn_fusion_type", ""),
        # Products are small, and the host already runs one block on each core.
        ("xla_cpu_multi_thread_eigen", False),
        ("xla_cpu_prefer_vector_width", 512),
    ),
)
ACCELERATOR = DeviceProfile(
    has_host_memory=False, working_set=1 << 24, batch_factor=64, vector_factor=1024, blocks_per_call=1
)


def get_devices() -> list[Any]:
    """Return the devices that kernels may use: that of `jax.default_device` if it is set, or else all."""
    check_not_forked()
    device = get_jax_setting("jax_default_device")
    if device is None:
        return list(jax.local_devices())
    return jax.local_devices(backend=device)[:1] if isinstance(device, str) else [device]


def get_platform() -> str:
    """Return the platform that the calling thread's kernels run on, such as "cpu" or "gpu"."""
    device = get_jax_setting("jax_default_device")
    return jax.default_backend() if device is None else str(getattr(device, "platform", device))


def describe_accelerator() -> str | None:
    """Return the name of the device that the calling thread's kernels run on, or None for a CPU."""
    platform = get_platform()
    return None if platform == "cpu" else f"{platform.upper()} ({get_devices()[0].device_kind})"


def get_device_profile() -> DeviceProfile:
    """Return the profile of the device that the calling thread's kernels run on."""
    return CPU if get_platform() == "cpu" else ACCELERATOR
