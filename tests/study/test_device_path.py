"""The path that a study takes on an accelerator, as far as a CPU can show it."""

import dataclasses
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from jax._src.array import ArrayImpl

import jaxmarkov as jm
from jaxmarkov.runtime import device
from jaxmarkov.runtime.kernels import Kernel
from jaxmarkov.study import Estimator
from jaxmarkov.study.execution import blocks, scheduler


@pytest.fixture
def accelerator(monkeypatch):
    """Select the accelerator's code path, with the CPU's sizes."""
    monkeypatch.setattr(device, "CPU", dataclasses.replace(device.CPU, has_host_memory=False))


def estimate_proportions(counts, _):
    return counts / counts.sum(axis=1, keepdims=True)


def count_bytes(block):
    return sum(values.nbytes for values in block.values())


@pytest.mark.parametrize("standard_errors", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_block_is_read_once_and_has_constant_size(chain, accelerator, monkeypatch, standard_errors):
    estimator = Estimator(estimate_proportions, standard_errors=True) if standard_errors else "davis"
    job = jm.study(chain, subjects=40, estimators=estimator, replicates=1).plan.build_job(0)
    blocks.run_block(job, 0, 10_000)  # prepares the sampler's tables, and compiles
    transfers = []
    device_get = jax.device_get

    def refuse_read(*_, **__):
        raise AssertionError("The host read an array inside a block.")

    def record_transfer(tree):
        transfers.append(sum(leaf.nbytes for leaf in jax.tree.leaves(tree)))
        guards.undo()
        return device_get(tree)

    def guard_conversion(convert):
        return lambda x, *args, **kwargs: (refuse_read if isinstance(x, ArrayImpl) else convert)(
            x, *args, **kwargs
        )

    monkeypatch.setattr(jax, "device_get", record_transfer)
    for first, count in ((0, 10_000), (0, 40_000), (40_000, 5000), (40_000, 40_000)):
        with pytest.MonkeyPatch.context() as guards:
            guards.setattr(ArrayImpl, "_value", property(refuse_read))
            guards.setattr(ArrayImpl, "__array__", refuse_read)
            for name in ("asarray", "array"):  # on a CPU these use the buffer protocol
                guards.setattr(np, name, guard_conversion(getattr(np, name)))
            block = blocks.run_block(job, first, count)
        assert block["0 status"][0].sum() == count and count_bytes(block) == transfers[-1]
    assert len(transfers) == 4
    assert transfers[0] == transfers[1] and transfers[2] == transfers[3] < 4000


def test_accelerator_path_gives_the_same_tables(chain, request):
    settings = {"subjects": 40, "estimators": "davis", "replicates": 20_000}
    expected = jm.study(chain, **settings)
    request.getfixturevalue("accelerator")
    actual = jm.study(chain, **settings)
    pd.testing.assert_frame_equal(actual.performance, expected.performance, rtol=1e-10, atol=1e-15)
    assert f"Computed on {jax.devices()[0].device_kind}." in actual.heading


@pytest.mark.slow
def test_every_kernel_of_a_block_lowers_for_cuda(process, accelerator, monkeypatch):
    lowered = {}
    dispatch = Kernel.dispatch

    def lower_and_dispatch(kernel, *arrays, **static):
        if kernel.__name__ not in lowered:
            with jax.enable_x64():
                traced = jax.jit(lambda *arrays: kernel.function(*arrays, **static)).trace(*arrays)
                lowered[kernel.__name__] = traced.lower(lowering_platforms=("cuda",)).as_text()
        return dispatch(kernel, *arrays, **static)

    monkeypatch.setattr(Kernel, "dispatch", lower_and_dispatch)
    result = jm.study(process, initial="well", replicates=2100, block_size=2100)
    assert {"accumulate_moments", "merge_on_device"} <= lowered.keys()
    assert [name for name, text in lowered.items() if "custom_call" in text] == []
    assert result.summary["estimated"].item() == 2100


def test_worker_selects_batch_size_for_its_own_device(chain, monkeypatch):
    job = jm.study(chain, subjects=40, estimators="davis", replicates=1).plan.build_job(0)
    monkeypatch.setattr(device, "get_platform", lambda: "cpu")
    assert job.select_batch_size(10**7) == 4096
    copy = pickle.loads(pickle.dumps(job))
    monkeypatch.setattr(device, "get_platform", lambda: "gpu")
    assert [copy.select_batch_size(count) for count in (1, 5000, 10**7)] == [4096, 8192, 2**19]
    assert blocks.select_block_sizes([copy.workload]) == [2**21]


@pytest.mark.slow
def test_cluster_selects_block_sizes_and_stops_like_threads(chain):
    distributed = pytest.importorskip("distributed")
    settings = {
        "subjects": 40,
        "estimators": "projected",
        "replicates": 200_000,
        "target_mcse": {"bias": 5e-4},
    }
    with (
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        actual = jm.study(chain, **settings, client=client, threads=1)
    pd.testing.assert_frame_equal(
        actual.performance, jm.study(chain, **settings).performance, check_exact=True
    )
    assert actual.replicate_counts < [200_000]


def test_cluster_client_plans_on_the_cpu(chain, monkeypatch):
    default_devices = []

    def stop_before_connecting(*_):
        default_devices.append(jax.config.jax_default_device)
        raise InterruptedError

    monkeypatch.setattr(scheduler, "open_workers", stop_before_connecting)
    with pytest.raises(InterruptedError):
        jm.study(chain, estimators="davis", client=object())
    assert default_devices == jax.local_devices(backend="cpu")[:1]
