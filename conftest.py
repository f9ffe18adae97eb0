"""Settings for the tests and the docstring examples."""

import gc
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from hypothesis import HealthCheck, settings

from jaxmarkov.runtime.kernels import Kernel

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Compiled programs stay with the checkout, out of the user's own cache.
os.environ.setdefault("JAXMARKOV_CACHE", str(Path(__file__).with_name(".pytest_cache") / "jaxmarkov"))
# Inherited by xdist's workers, which occupy the cores that idle BLAS threads would spin on.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
MAX_MAPPING_COUNT = 40_000  # Linux allows a process 65,530 by default


@pytest.fixture(autouse=True)
def _enable_x64_for_core(request, doctest_namespace):
    """Only `core` leaves float64 to its caller. The other layers are tested with it off."""
    doctest_namespace["jnp"] = jnp
    with jax.enable_x64("core" in request.path.relative_to(request.config.rootpath).parts):
        yield


@pytest.fixture(autouse=True, scope="module")
def _unload_programs():
    """Unload compiled programs, each of which holds about 100 memory mappings, above `MAX_MAPPING_COUNT`."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > MAX_MAPPING_COUNT:
        for instance in gc.get_objects():
            if type(instance) is Kernel:
                instance._programs.clear()
        jax.clear_caches()
        gc.collect()


def pytest_addoption(parser):
    parser.addoption("--reference", type=Path, help="directory of reference cases to check against")
    parser.addoption("--cases", type=Path, help="directory that holds cases.json and its inputs")


def pytest_itemcollected(item):
    """Mark the reference cases `slow`."""
    if item.path.is_relative_to(item.config.rootpath / "tests" / "reference"):
        item.add_marker("slow")


@pytest.fixture(scope="session")
def reference(request):
    """The directory of reference cases, which is not part of the project."""
    directory = request.config.getoption("--reference")
    if directory is None:
        pytest.skip("needs --reference DIRECTORY")
    return directory.resolve()
