"""A study's output directory, devices, cluster and process."""

import os
import subprocess
import sys

import filelock
import pandas as pd
import pytest

import jaxmarkov as jm
from jaxmarkov.study.execution import scheduler


def test_optional_outputs_are_removed_only_when_results_change(chain, tmp_path):
    settings = {"subjects": 40, "estimators": "davis", "block_size": 100, "out": tmp_path}
    jm.study(chain, replicates=100, per_replicate=True, **settings)
    (tmp_path / "report.html").write_text("100 replicates")
    jm.study(chain, replicates=100, **settings)
    assert (tmp_path / "report.html").exists() and (tmp_path / "replicates.parquet").exists()
    jm.study(chain, replicates=200, per_replicate=True, **settings)
    assert len(pd.read_parquet(tmp_path / "replicates.parquet")) == 200 * 9
    assert not (tmp_path / "report.html").exists()
    jm.study(chain, replicates=300, **settings)
    assert not (tmp_path / "replicates.parquet").exists()


def test_lock_error_names_lock_file(chain, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"), pytest.raises(jm.InputError, match=r"delete .*\.lock"):
        jm.study(chain, estimators="davis", out=tmp_path)


def test_cluster_without_workers_raises_or_warns(chain, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr(scheduler, "WORKER_TIMEOUT", 0.1)
    scheduler_options = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with (
        distributed.LocalCluster(
            n_workers=0, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=scheduler_options
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        with pytest.raises(jm.InputError, match="no workers"):
            jm.study(chain, estimators="davis", client=client)
        with (
            pytest.warns(UserWarning, match="no workers"),
            scheduler.open_workers(8, client) as (_, thread_count),
        ):
            assert thread_count == 8


def run_script(script):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", script]
    return subprocess.check_output(command, text=True, env=environment, timeout=300).splitlines()


_DEFAULT_DEVICE_SCRIPT = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import jaxmarkov as jm
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.runtime.parallel import map_parallel

dispatch = Kernel.dispatch
device_ids = set()

def record_device(*arguments, **static):
    result = dispatch(*arguments, **static)
    device_ids.add(jax.tree.leaves(result)[0].device.id)
    return result

Kernel.dispatch = record_device
with jax.default_device(jax.devices()[1]):
    jm.study([[0.5, 0.5], [0.25, 0.75]], estimators=lambda counts, _: counts, block_size=100)
    list(map_parallel(Kernel(lambda x: x + 1), range(4), threads=2))
print(device_ids)
"""


@pytest.mark.slow
def test_worker_threads_use_default_device():
    assert run_script(_DEFAULT_DEVICE_SCRIPT) == ["{1}"]


_FORK_SCRIPT = """
import multiprocessing
from jaxmarkov.runtime.parallel import map_parallel

def run_in_threads():
    return list(map_parallel(abs, [-1, -2, -3], threads=2))

def run_kernel():
    from jaxmarkov.runtime.kernels import Kernel
    try:
        return int(Kernel(lambda x: x + 1)(1))
    except RuntimeError as error:
        return "spawn" in str(error)

def run_forked(function):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        print(pool.apply_async(function).get(timeout=120), flush=True)

run_in_threads()
run_forked(run_in_threads)
import jax
run_forked(run_kernel)
run_kernel()
run_forked(run_kernel)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_forked_child_raises_only_after_jax_has_started():
    assert run_script(_FORK_SCRIPT) == ["[1, 2, 3]", "2", "True"]
