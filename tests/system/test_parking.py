"""An idle daemon gives up its device, and no client notices."""

import os
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from descriptor_store import DaemonWithStore, hand_over, handing_over
from faulty_disk import FaultyDaemon
from harness import BACKEND, PREFIX, PRIVATE, Daemon, wait_until
from kernel_harness import kernel_daemon, refused
from numpy.testing import assert_array_equal
from test_kernel_variables import COUNTING, result
from wire import Wire, inline

MIB = 1 << 20
VALUES = np.random.default_rng(1).integers(0, 256, 3 * MIB, np.uint8)


def is_parked(daemon):
    return daemon.query("status")["parked"]


def wait_until_parked(daemon):
    wait_until(lambda: is_parked(daemon), 60, "parking")


def reload(daemon, **config):
    daemon.configure(**config)
    reloads = daemon.log().count("reloaded")
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: daemon.log().count("reloaded") > reloads)


def park(daemon):
    """It stays awake for good once it is woken."""
    reload(daemon, park_seconds=1)
    wait_until_parked(daemon)
    reload(daemon, park_seconds=3600)


def wait_for_obstacle(daemon, words):
    wait_until(lambda: words in daemon.query("status")["parking_obstacle"], what=words)
    assert not is_parked(daemon)


def mappings(daemon):
    return Path(f"/proc/{daemon.process.pid}/maps").read_text()


def test_every_kind_of_array_and_the_connections_last(start_daemon):
    daemon = start_daemon(idle_slab_seconds=0)
    with daemon.connect() as gpu:
        gpu.put("saved", VALUES)
        gpu.put("temporary", VALUES[::-1], temporary=True)
        gpu.define("twice", "x * w", parameters=["x"], arrays={"w": np.array([2])})
        docs = gpu.collection("docs", key="id", columns={"id": "i64", "year": "i16"})
        docs.upsert(id=[1, 2, 3], year=[10, 20, 30])
        docs.delete([2])
        private = [(gpu.device(VALUES[:n]), VALUES[:n]) for n in (0, 1, 300, MIB, 3 * MIB)]
        shared, ring = gpu.shared(MIB, "uint8"), gpu.shared(4, "int32", name="ring")
        increment = gpu.prepare("x + 1")
        for _ in range(100):
            increment(x=1)
        for number in (1, 2):
            park(daemon)
            assert f"gpuops-{BACKEND}.so" not in mappings(daemon)
            ring[:] = number
            increment(x=shared, out=shared)
            assert f"gpuops-{BACKEND}.so" in mappings(daemon)
            assert (shared == number).all()
            assert gpu.eval("sum(x)", x=ring) == 4 * number
            for array, expected in private:
                assert_array_equal(array.numpy(), expected)
            assert_array_equal(gpu.get("saved"), VALUES)
            assert_array_equal(gpu.get("temporary"), VALUES[::-1])
            assert gpu.function("twice")(np.array([4])) == 8
            assert len(docs) == 2
            assert docs.get([3])["year"].tolist() == [30]
        assert daemon.counter("parks") == 2
    assert "loaded" not in daemon.log().replace("reloaded", "")


def test_watching_neither_keeps_it_awake_nor_wakes_it(start_daemon):
    daemon = start_daemon(idle_slab_seconds=0)
    with Wire(daemon.socket) as wire:
        daemon.ctl("put", "x", "1,2")
        handle = wire.call(new_array={"dtype": 4, "shape": [MIB]}).handle
        requests = daemon.counter("requests")
        park(daemon)
        before = daemon.query("status")
        assert before["healthy"] and before["named_arrays"] == 1 and before["backend"] == BACKEND
        assert before["uptime_seconds"] > 1
        assert daemon.counter("requests") > requests
        assert "parked   yes" in daemon.ctl("status").stdout
        assert daemon.query("metrics")["gauges"]["parked"]["value"] == 1
        for verb in ("metrics", "clients", "ops", "sync", "top"):
            daemon.ctl(verb)
        wire.call(release={"handles": [handle]})
        wait_until(lambda: daemon.query("status")["memory"]["pool"] < before["memory"]["pool"])
        assert "woke" not in daemon.log()

        reload(daemon, park_seconds=0)
        wait_until(lambda: not is_parked(daemon))


def test_parking_and_waking_read_neither_the_config_nor_its_files(start_daemon, tmp_path):
    np.save(tmp_path / "listed.npy", np.arange(3))
    daemon = start_daemon(names=1, sections=f"[array listed]\nfile = {tmp_path}/listed.npy\n")
    daemon.ctl("rm", "listed")
    reload(daemon, state_folder=tmp_path / "only at start")
    park(daemon)
    daemon.configure(names=5)
    assert daemon.query("arrays") == []
    daemon.ctl("put", "first", "1")
    assert "quota" in daemon.ctl("put", "second", "1", check=False).stderr
    assert daemon.query("status")["disk"]["folder"] == str(daemon.state)


def test_requests_that_meet_the_moment_of_parking_run_once_and_in_order(start_daemon):
    daemon = start_daemon(park_seconds=1, state_folder="")
    failures = []

    def count(name, pause):
        try:
            with daemon.connect() as gpu:
                gpu.put(name, np.array(0))
                step = gpu.prepare("n + 1")
                barrier.wait(60)
                time.sleep(pause)
                n = gpu.named(name)
                for job in [step.submit(n=n, out=n) for _ in range(20)]:
                    job.wait()
                assert gpu.get(name) == 20
        except Exception as failure:
            failures.append(failure)

    barrier = threading.Barrier(6)
    threads = [threading.Thread(target=count, args=(f"n{i}", 1.002 + i / 200)) for i in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures


def test_a_handover_a_restart_a_crash_and_a_stop_while_parked():
    with DaemonWithStore() as daemon, daemon.connect() as gpu:
        gpu.put("saved", VALUES)
        gpu.put("temporary", VALUES, temporary=True)
        private = gpu.device(VALUES)

        park(daemon)
        hand_over(daemon)
        park(daemon)
        daemon.process.send_signal(signal.SIGINT)
        assert daemon.process.wait(60) == 0, daemon.log()
        daemon.start()
        assert_array_equal(private.numpy(), VALUES)

        park(daemon)
        daemon.crash_and_restart()
        assert_array_equal(gpu.get("temporary"), VALUES)

        park(daemon)
        daemon.stop()
        with Daemon(state_folder=daemon.state) as later, later.connect() as again:
            assert_array_equal(again.get("saved"), VALUES)


def test_it_stays_awake_for_a_failing_disk_and_for_a_loan():
    with FaultyDaemon(park_seconds=1) as daemon, daemon.connect() as gpu:
        with daemon.failing("fdatasync", 5), daemon.failing("fsync", 5):
            gpu.put("x", VALUES)
            wait_for_obstacle(daemon, "not saved")
            assert "parked   no, because a named" in daemon.ctl("status", check=False).stdout
            library = pytest.importorskip("cupy") if BACKEND == "cuda" else np
            borrowed = library.from_dlpack(gpu.named("x"))
        gpu.sync()
        wait_for_obstacle(daemon, "on loan")
        borrowed[:] = 7
        del borrowed
        wait_until_parked(daemon)
        daemon.kill()
        daemon.start()
        assert (gpu.get("x") == 7).all()


def daemon_with_own_files(tmp_path):
    private = tmp_path / "lib/gpuops"
    private.mkdir(parents=True)
    shutil.copy(PRIVATE / f"gpuops-{BACKEND}.so", private)
    daemon = Daemon()
    daemon.command[0] = shutil.copy(PREFIX / "bin/gpuopsd", private)
    return daemon, private


@pytest.mark.parametrize(
    ("missing", "status"), [(f"gpuops-{BACKEND}.so", "UNSUPPORTED"), ("gpuopsd", "INVALID")]
)
def test_a_daemon_that_cannot_wake_says_why_and_keeps_everything(tmp_path, missing, status):
    daemon, private = daemon_with_own_files(tmp_path)
    with daemon, daemon.connect() as gpu, Wire(daemon.socket) as wire:
        gpu.put("temporary", VALUES, temporary=True)
        array = gpu.device(VALUES)
        park(daemon)
        (private / missing).rename(tmp_path / "away")
        with refused(status, f"wake.*{missing}"):
            array.numpy()
        assert "cannot wake" in daemon.ctl("status", check=False).stderr
        daemon.process.send_signal(signal.SIGUSR2)
        wait_until(lambda: "no handover" in daemon.log())
        (tmp_path / "away").rename(private / missing)

        run = {"expression": "x + 1", "args": [inline(np.array([1]), "x")]}
        wait_until(lambda: wire.ask(run=run).status == 0)
        assert_array_equal(array.numpy(), VALUES)
        assert_array_equal(gpu.get("temporary"), VALUES)
        assert daemon.query("status")["healthy"]


def test_an_upgrade_while_parked_takes_over_at_the_wake(tmp_path):
    daemon, private = daemon_with_own_files(tmp_path)
    with daemon, daemon.connect() as gpu:
        array = gpu.device(VALUES)
        park(daemon)
        os.rename(shutil.copy(PREFIX / "bin/gpuopsd", tmp_path), private / "gpuopsd")
        with handing_over(daemon):
            assert_array_equal(array.numpy(), VALUES)


@pytest.mark.toolkit
def test_kernels_and_their_variables_last(tmp_path):
    (tmp_path / "counting.cu").write_text(COUNTING)
    options = {"trusted_folder": tmp_path, "sections": f"[user {os.geteuid()}]\ntrusted = yes\n"}
    with kernel_daemon(park_seconds=1, **options) as daemon, daemon.connect() as gpu:
        counted = gpu.kernel(COUNTING, "counted")
        assert result(counted, np.int32) == 1
        wait_for_obstacle(daemon, "sandbox")
        with daemon.connect() as other:
            trusted = other.kernel("counting.cu", "counted", trusted=True)
            reload(daemon, sandbox_idle_seconds=0)
            wait_for_obstacle(daemon, "trusted kernel")
            del trusted
        wait_until_parked(daemon)
        assert not Path(
            f"/proc/{daemon.process.pid}/task/{daemon.process.pid}/children"
        ).read_text()
        assert result(counted, np.int32) == 2


def context_count():
    """In a container, nvidia-smi may show other pids than ours, so processes are only counted."""
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    return len(subprocess.check_output(query).splitlines())


@pytest.mark.gpu
def test_a_parked_daemon_holds_no_context(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as gpu:
        array = gpu.device(VALUES)
        awake = context_count()
        park(daemon)
        assert "libcuda" not in mappings(daemon)
        descriptors = Path(f"/proc/{daemon.process.pid}/fd").iterdir()
        assert not [each for each in descriptors if "nvidia-uvm" in os.path.realpath(each)]
        wait_until(lambda: context_count() <= max(awake - 1, 0))
        assert_array_equal(array.numpy(), VALUES)
