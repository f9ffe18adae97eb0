"""The same result on any threads or workers, and after any interruption."""

import errno
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest

import jaxmarkov as jm
from jaxmarkov.study.execution import checkpoints


@pytest.fixture
def run_study(chain):
    def run_study(**changes):
        settings = {"subjects": [40, 60], "estimators": "davis", "replicates": 1000, "block_size": 100}
        return jm.study(chain, **settings | changes)

    return run_study


def assert_same_tables(actual, expected):
    for table in ("summary", "performance", "failures"):
        pd.testing.assert_frame_equal(getattr(actual, table), getattr(expected, table), check_exact=True)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_results_are_independent_of_threads_and_block_size(run_study):
    single_threaded = run_study(threads=1, per_replicate=True)
    other = run_study(block_size=333, per_replicate=True)
    assert_same_tables(single_threaded, run_study(threads=3))
    pd.testing.assert_frame_equal(single_threaded.per_replicate, other.per_replicate, check_exact=True)
    pd.testing.assert_frame_equal(single_threaded.performance, other.performance, rtol=1e-11, atol=1e-15)
    assert not single_threaded.summary.equals(run_study(seed=1).summary)


def test_cell_data_are_independent_of_other_cells(run_study):
    assert run_study(subjects=60).summary["total_deviation"][0] == run_study().summary["total_deviation"][1]


def test_more_replicates_extend_a_run(run_study, tmp_path):
    run_study(out=tmp_path, replicates=450)
    extended = run_study(out=tmp_path, block_size=None)
    assert extended.totals.resumed == 2 * 400
    assert_same_tables(extended, run_study())
    np.testing.assert_allclose(pd.read_csv(tmp_path / "summary.csv")["failed"], extended.summary["failed"])
    assert len(run_study(out=tmp_path, per_replicate=True).per_replicate) == 2 * 1000 * 9
    assert len(pd.read_parquet(tmp_path / "replicates.parquet")) == 2 * 1000 * 9


def test_only_corrupt_blocks_are_recomputed(run_study, tmp_path):
    uninterrupted = run_study(out=tmp_path)
    truncated, empty, flipped, swapped, other = sorted(tmp_path.glob("blocks-*/*.npz"))[:5]
    truncated.write_bytes(truncated.read_bytes()[:900])
    empty.write_bytes(b"")
    flipped.write_bytes(bytes(byte ^ (index == 700) for index, byte in enumerate(flipped.read_bytes())))
    swapped.write_bytes(other.read_bytes())
    (tmp_path / "study.json").write_text('{"form')
    resumed = run_study(out=tmp_path)
    assert resumed.totals.resumed == 2000 - 400
    assert_same_tables(resumed, uninterrupted)


def test_completed_blocks_resume_after_enospc(run_study, tmp_path, monkeypatch):
    save = np.savez
    capacity = iter(range(7))

    def save_until_full(file, **arrays):
        if next(capacity, None) is None:
            file.write(b"PK")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(file, **arrays)

    with monkeypatch.context() as patch, pytest.raises(jm.InputError, match=r"No space left.*resume"):
        patch.setattr(np, "savez", save_until_full)
        run_study(out=tmp_path)
    resumed = run_study(out=tmp_path)
    assert resumed.totals.resumed == 700
    assert_same_tables(resumed, run_study())


def test_mismatched_or_locked_directory_raises_and_is_unchanged(run_study, tmp_path):
    description = run_study(out=tmp_path).plan.describe()
    before = read_files(tmp_path)
    for change, cause in [
        ({"seed": 1}, "seed"),
        ({"visits": 4}, "factors"),
        ({"block_size": 50}, "another size"),
    ]:
        with pytest.raises(jm.InputError, match=cause):
            run_study(out=tmp_path, **change)
    assert read_files(tmp_path) == before
    with checkpoints.open_checkpoints(tmp_path, description), pytest.raises(jm.InputError, match="in use"):
        run_study(out=tmp_path)
    (tmp_path / "existing").mkdir()
    (tmp_path / "existing" / "summary.csv").write_text("user data")
    with pytest.raises(jm.InputError, match=r"summary\.csv"):
        run_study(out=tmp_path / "existing")
    assert os.listdir(tmp_path / "existing") == ["summary.csv"]


def test_edited_estimator_invalidates_checkpoints(run_study, tmp_path):
    def estimator(prior):
        return {"custom": lambda counts, _: (counts + prior) / (counts + prior).sum(axis=1, keepdims=True)}

    run_study(out=tmp_path, estimators=estimator(1))
    assert run_study(out=tmp_path, estimators=estimator(1)).totals.resumed == 2000
    with pytest.raises(jm.InputError, match="differs in: estimators"):
        run_study(out=tmp_path, estimators=estimator(2))


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.slow
def test_a_killed_or_interrupted_command_resumes(run_study, chain, tmp_path):
    file = tmp_path / "study.toml"
    out = tmp_path / "out"
    file.write_text(
        f"subjects = [40, 60]\nestimators = 'davis'\nblock_size = 100\ntruth = {chain.values.tolist()}"
    )
    # A test run in the background would inherit an ignored SIGINT.
    main = "import signal, jaxmarkov.cli as c; signal.signal(2, signal.default_int_handler); c.main()"
    command = [sys.executable, "-c", main, "study", file, "--out", out, "--replicates", "10000000"]
    for signal_number, code in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        min_block_count = len(list(out.glob("blocks-*/*.npz"))) + 3
        with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
            try:
                wait_until(
                    lambda n=min_block_count: (
                        child.poll() is not None or len(list(out.glob("blocks-*/*.npz"))) >= n
                    )
                )
                child.send_signal(signal_number)
                assert b"Traceback" not in child.communicate(timeout=60)[1] and child.returncode == code
            finally:
                child.kill()
    resumed = run_study(out=out)
    assert resumed.totals.resumed >= 600
    assert_same_tables(resumed, run_study())


@pytest.mark.slow
def test_results_are_unchanged_after_worker_failure(run_study, tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    distributed = pytest.importorskip("distributed")
    cluster_options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    }
    settings = {
        "estimators": {"custom": lambda counts, _: counts / counts.sum(axis=1, keepdims=True)},
        "replicates": 6000,
    }
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, local_directory=tmp_path, **cluster_options
        ) as cluster,
        ThreadPoolExecutor(1) as background,
    ):
        worker_pid = cluster.workers[0].pid
        running = background.submit(
            run_study, **settings, client=cluster.scheduler_address, out=tmp_path / "out"
        )
        wait_until(lambda: running.done() or any(tmp_path.glob("out/blocks-*/*.npz")))
        os.kill(worker_pid, getattr(signal, "SIGKILL", signal.SIGTERM))
        assert not running.done()
        assert_same_tables(running.result(timeout=300), run_study(**settings))


_ON_TWO_DEVICES = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import jaxmarkov as jm
from jaxmarkov.runtime.kernels import Kernel

dispatch = Kernel.dispatch
device_ids = set()

def record_device(*arguments, **static):
    output = dispatch(*arguments, **static)
    device_ids.add(jax.tree.leaves(output)[0].device.id)
    return output

Kernel.dispatch = record_device
result = jm.study([[0.5, 0.5], [0.25, 0.75]], estimators=lambda c, _: c / c.sum(1)[:, None], block_size=100)
print(sorted(device_ids), abs(result.performance["bias"]).max() < 0.005)
"""


@pytest.mark.slow
def test_blocks_run_on_every_device():
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    completed = subprocess.run(
        [sys.executable, "-c", _ON_TWO_DEVICES], capture_output=True, text=True, env=environment
    )
    assert completed.stdout.strip() == "[0, 1] True", completed.stderr
