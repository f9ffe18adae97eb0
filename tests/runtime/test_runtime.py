"""Kernels, their cache on disk, and the parallel map."""

import os
import threading

import jax
import numpy as np
import pytest

from jaxmarkov.core.derived import sojourn
from jaxmarkov.runtime import cache
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.runtime.parallel import map_parallel

GENERATOR = np.array([[-3.0, 3.0], [0.1, -0.1]])


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXMARKOV_CACHE", str(tmp_path))
    return tmp_path / "programs"


def check_compiles():
    """Run a new kernel, as another process would, and return whether it compiled."""
    kernel = Kernel(sojourn)
    calls = []
    compile_program = kernel._compile
    kernel._compile = lambda *arguments: calls.append(1) or compile_program(*arguments)
    np.testing.assert_allclose(kernel(GENERATOR), [1 / 3, 10], rtol=1e-15)
    return bool(calls)


def test_a_kernel_uses_float64_and_restores_the_setting(cache_directory):
    assert Kernel(sojourn)(GENERATOR).dtype == np.float64
    assert jax.numpy.ones(1).dtype == np.float32


def test_a_second_run_loads_its_program(cache_directory):
    assert [check_compiles(), check_compiles()] == [True, False]


def test_corrupt_program_is_compiled_again(cache_directory):
    check_compiles()
    (program,) = cache_directory.iterdir()
    program.write_bytes(program.read_bytes()[:-10])
    assert [check_compiles(), check_compiles()] == [True, False]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX permissions")
def test_world_writable_directory_is_not_used(cache_directory):
    check_compiles()
    cache_directory.chmod(0o777)
    assert check_compiles()


def test_the_cache_is_bounded(cache_directory, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 10)
    check_compiles()
    assert list(cache_directory.iterdir()) == []


@pytest.mark.parametrize("cache_name", ["", "file"])
def test_disabled_or_unwritable_cache_compiles(cache_name, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("JAXMARKOV_CACHE", cache_name and str(tmp_path / cache_name))
    assert [check_compiles(), check_compiles()] == [True, True]


def test_a_users_function_is_never_stored(cache_directory):
    assert Kernel(lambda x: 2 * x)(3.0) == 6
    assert list(cache_directory.iterdir()) == []


def test_map_parallel_preserves_order_and_uses_threads():
    barrier = threading.Barrier(2, timeout=30)
    assert list(map_parallel(lambda item: (barrier.wait(), item)[1], range(20), threads=2)) == list(range(20))


def test_nested_map_parallel_does_not_deadlock():
    assert list(map_parallel(lambda n: sum(map_parallel(abs, range(n), 2)), range(6), 2)) == [
        0,
        0,
        1,
        3,
        6,
        10,
    ]
