"""No allocation that fails while names are saved, loaded, backed up or restored loses any."""

import contextlib
import os
import re
import shutil

import gpuops
import numpy as np
import pytest
from failing_allocations import Allocations
from gpuops import Status
from harness import Daemon

# Too large to travel in the manifest.
LARGE = np.arange(40_000).reshape(-1, 2)
COLUMNS = {"id": "S4", "v": ("f32", 2)}


def fill(gpu):
    gpu.put("large", LARGE)
    gpu.share("large", "all")
    gpu.define("function", "x * factors + len(factors)", ["x"], {"factors": np.array([2, 3])})
    records = gpu.collection("records", "id", COLUMNS)
    records.upsert(id=["a", "b", "c"], v=[[1, 2], [3, 4], [5, 6]])
    records.delete("b")


def check_filled(gpu):
    listed = {each["name"]: each["sharing"] for each in gpu.ls()}
    assert listed == {"large": "all", "function": "none", "records": "none"}
    assert np.array_equal(gpu.get("large"), LARGE)
    assert gpu.function("function")(10).tolist() == [22, 32]
    found = gpu.collection("records").get(["a", "b", "c"], missing_ok=True)
    assert found["v"].tolist() == [[1, 2], [5, 6]]


def contents(gpu):
    def read(name, kind):
        if kind == "collection":
            return gpu.collection(name).get(["a", "b"], missing_ok=True)["v"].tobytes()
        return hash(gpu.get(name).tobytes())

    return {each["name"]: read(each["name"], each["kind"]) for each in gpu.ls()}


@contextlib.contextmanager
def may_lack_memory():
    try:
        yield
    except gpuops.Error as error:
        lost_connection = error.status in (Status.OUTCOME_UNKNOWN, Status.GONE)
        assert lost_connection or "memory" in str(error), error


def change_arrays(gpu, name):
    gpu.put(name, LARGE)
    gpu.sync()
    gpu.set(name, [5, 9000], [-1, -1])
    gpu.append({name: [7, 7]})
    gpu.sync()


def change_records(gpu, name):
    records = gpu.collection(name, "id", COLUMNS)
    records.upsert(id=["a", "b"], v=[[1, 2], [3, 4]])
    records.delete("a")


def remove_names(gpu, name):
    gpu.put_all({name: [1], "other": [2]})
    gpu.sync()
    gpu.remove("other")


@pytest.mark.parametrize("change", [change_arrays, change_records, remove_names])
def test_saving(start_daemon, tmp_path, change):
    """What a later sync leaves on disk is what is in memory."""
    allocations = Allocations(tmp_path)
    daemon = start_daemon(names=2000, **allocations.options)
    for number in allocations.in_turn():
        with daemon.connect() as gpu:
            with may_lack_memory(), allocations.failing(number):
                change(gpu, f"v{number}")
            gpu.sync()
    assert number > 20 and "not being saved: out of host memory" in daemon.log()
    with daemon.connect() as gpu:
        assert gpu.query("status")["healthy"]
        before = contents(gpu)
    daemon.kill()
    with daemon.start().connect() as gpu:
        assert contents(gpu) == before


def test_starting(tmp_path):
    """The daemon ends, or serves without some names. Either way the next one has them all."""
    allocations = Allocations(tmp_path)
    with Daemon(**allocations.options) as daemon:
        with daemon.connect() as gpu:
            fill(gpu)
            gpu.sync()
        daemon.kill()
        shutil.copytree(daemon.state, tmp_path / "state")
        for number in allocations.in_turn(step=29):
            shutil.rmtree(daemon.state)
            shutil.copytree(tmp_path / "state", daemon.state)
            # Some libraries end the process when they have no memory to start.
            ended = contextlib.suppress(AssertionError, ConnectionError, TypeError)
            with ended, allocations.failing(number):
                daemon.start()
            daemon.process.terminate()
            daemon.process.wait()
            with daemon.start().connect() as gpu:
                check_filled(gpu)
            daemon.kill()
        assert "was not loaded" in daemon.log()


def test_stopping(tmp_path):
    allocations = Allocations(tmp_path)
    with Daemon(**allocations.options) as daemon:
        for number in allocations.in_turn(step=3):
            with daemon.connect() as gpu:
                gpu.put_all({"large": LARGE + number, "small": [number]})
            with allocations.failing(number):
                daemon.stop()
            with daemon.start().connect() as gpu:
                assert gpu.get("small") == number
                assert np.array_equal(gpu.get("large"), LARGE + number)


def test_backup_and_restore(start_daemon, tmp_path):
    """gpuopsctl does all of its work, or says that it lacks memory."""
    allocations, daemon = Allocations(tmp_path), start_daemon(state_folder="")
    env, file = {**os.environ, **allocations.env}, tmp_path / "backup.safetensors"

    def succeeds(verb, number):
        with allocations.failing(number):
            done = daemon.ctl(verb, file, env=env, check=False)
        # The library gives up a connection whose reply it has no memory for.
        assert not done.returncode or re.search("memory|is gone", done.stderr), done.stderr
        return not done.returncode

    with daemon.connect() as gpu:
        fill(gpu)
        daemon.ctl("backup", file)
        whole = file.read_bytes()
        for number in allocations.in_turn(step=3):
            succeeds("backup", number)
            assert file.read_bytes() == whole, number
        for number in allocations.in_turn(step=3):
            for each in gpu.ls():
                gpu.remove(each["name"])
            if succeeds("restore", number):
                check_filled(gpu)
