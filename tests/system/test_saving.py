"""Named arrays on disk: what is there after a stop or a kill, and what saving costs."""

import contextlib
import os
import signal
import stat
import subprocess
import threading

import gpuops
import numpy as np
import pytest
from harness import BACKEND, PREFIX, wait_until
from kernel_harness import KERNELS, ONE, kernel_daemon
from numpy.testing import assert_array_equal
from slow_calls import SlowDaemon

MIB = 1 << 20


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 1 << 31, shape, dtype=np.int32)


def listing(daemon):
    return {each["name"]: each for each in daemon.query("arrays")}


def folder_bytes(daemon):
    return sum(file.stat().st_size for file in daemon.state.iterdir())


def reboot(daemon):
    daemon.kill()
    return daemon.start().connect()


def assert_holds(gpu, expected):
    assert sorted(each["name"] for each in gpu.ls()) == sorted(expected)
    for name, values in expected.items():
        assert_array_equal(gpu.get(name), values, strict=True, err_msg=name)


def test_names_of_every_shape_survive_a_stop_and_a_change_of_backend(start_daemon):
    daemon = start_daemon()
    gpu = daemon.connect()
    arrays = {
        "..": np.array(2.5),
        "empty": np.zeros((0, 3), np.float16),
        "odd": np.arange(35, dtype=np.uint8).reshape(5, 7),
        "large": noise(2 * MIB + 1, 3),
    }
    gpu.put_all(arrays)
    gpu.share("odd", "all")
    gpu.put("scratch", [1], temporary=True)
    gpu.put("scratch", [2])
    assert listing(daemon)["scratch"]["state"] == "temporary"
    gpu.sync()
    for seed, backend in enumerate(["cpu", BACKEND]):
        for name, count in [("large", 3), ("large", 20_000), ("odd", 1)]:
            rows = np.random.default_rng(seed).permutation(len(arrays[name]))[:count]
            arrays[name][rows] += 1
            gpu.set(name, rows, arrays[name][rows])
            gpu.append({name: arrays[name][:2]})
            arrays[name] = np.concatenate([arrays[name], arrays[name][:2]])
            if name == "large":
                gpu.sync()
        generation = gpu.named("odd").generation
        daemon.stop()
        daemon.command[daemon.command.index("--backend") + 1] = backend
        gpu = daemon.start().connect()
        assert_holds(gpu, arrays)
        assert listing(daemon)["odd"]["sharing"] == "all"
        assert {each["state"] for each in gpu.ls()} == {"saved"}
        assert gpu.named("odd").generation > generation
    files = [daemon.state, *daemon.state.iterdir()]
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o700, 0o600}


def test_a_change_is_saved_unasked_and_shown_until_then(start_daemon):
    daemon = start_daemon()
    gpu = daemon.connect()
    gpu.put("a", np.arange(10))
    wait_until(lambda: listing(daemon)["a"]["state"] == "saved")
    assert_holds(gpu := reboot(daemon), {"a": np.arange(10)})

    def is_shown():
        gpu.append({"a": 1})
        shown, disk = gpu.ls()[0], gpu.query("status")["disk"]
        gauge = gpu.query("metrics")["gauges"]["unsaved_bytes"]["value"]
        gpu.sync()
        seen = shown["state"], shown["unsaved_bytes"], disk["unsaved_names"], gauge
        return seen == ("unsaved", 8, 1, 8)

    wait_until(is_shown)
    assert gpu.query("status")["disk"]["unsaved_bytes"] == 0
    assert str(daemon.state) in daemon.ctl("status").stdout


def test_a_removal_and_an_unshare_are_on_disk_when_acknowledged(start_daemon):
    daemon = start_daemon()
    gpu = daemon.connect()
    gpu.put_all({"gone": [1], "private": [2], "passing": [3]})
    gpu.share("private", "all")
    daemon.ctl("put", "passing", "4", "--temporary")
    daemon.ctl("sync")
    gpu.remove("gone")
    gpu = reboot(daemon)
    assert list(listing(daemon)) == ["private"]
    gpu.share("private", "none")
    reboot(daemon)
    assert listing(daemon)["private"]["sharing"] == "none"


def test_a_small_change_to_a_large_name_is_a_small_write_and_the_file_stays_bounded(start_daemon):
    daemon = start_daemon()
    gpu = daemon.connect()
    table = noise(4096, 256)
    gpu.put("t", table)
    gpu.sync()
    written, commits = daemon.counter("disk_bytes_written"), daemon.counter("disk_commits")
    gpu.set("t", 5, table[5])
    gpu.sync()
    assert daemon.counter("disk_bytes_written") - written == 1024 + 32
    assert daemon.counter("disk_commits") - commits == 1
    random = np.random.default_rng(1)
    for turn in range(100):
        rows = random.permutation(len(table))[:200]
        table[rows] = turn
        gpu.set("t", rows, table[rows])
        gpu.sync()
    wait_until(lambda: folder_bytes(daemon) < 2 * table.nbytes)
    assert_holds(reboot(daemon), {"t": table})


@pytest.mark.parametrize("change", ["set", "put"])
def test_sync_ends_with_one_moment_while_large_names_keep_changing(start_daemon, change):
    daemon = start_daemon()
    gpu, writer = daemon.connect(), daemon.connect()
    zeros = np.zeros((4096, 1024), np.int32)
    gpu.put_all({"a": zeros, "b": zeros})
    done, turns = threading.Event(), [0]

    def write():
        while not done.is_set():
            turn = turns[0] + 1
            if change == "set":
                row = np.full(1024, turn, np.int32)
                writer.set({"a": row, "b": row}, np.arange(0, 4096, 16))
            else:
                a, b = writer.named("a"), writer.named("b")
                writer.eval("a + 1, b + 1", a=a, b=b, out=(a, b))
            turns[0] = turn

    thread = threading.Thread(target=write)
    thread.start()
    try:
        for _ in range(3):
            wait_until(lambda: turns[0] > 2)
            synced = turns[0]
            gpu.sync()
        daemon.process.send_signal(signal.SIGSTOP)
        saved = daemon.folder / "copy"
        subprocess.run(["cp", "-a", daemon.state, saved], check=True)
    finally:
        daemon.process.send_signal(signal.SIGCONT)
        done.set()
        thread.join()
    daemon.configure(state_folder=saved)
    gpu = reboot(daemon)
    a = gpu.get("a")
    assert_array_equal(gpu.get("b"), a)
    assert a[0, 0] >= synced and (a[:: 16 if change == "set" else 1] == a[0, 0]).all()


def test_the_disk_quota_counts_what_is_saved(start_daemon):
    gpu = start_daemon(disk_space="1K").connect()
    gpu.put("a", np.zeros(100))
    gpu.put("a", np.zeros(128))
    gpu.put("big", np.zeros(1000), temporary=True)
    gpu.append({"big": 1})
    for change in (
        lambda: gpu.append({"a": 1}),
        lambda: gpu.put("b", [1]),
        lambda: gpu.eval("x", x=gpu.named("big"), out=gpu.named("b")),
    ):
        with pytest.raises(gpuops.Error, match="over the quota on disk space.*its 1 KiB"):
            change()
    gpu.remove("a")
    gpu.put("b", np.zeros(128))


def test_a_daemon_with_no_config_has_a_folder_for_its_socket(start_daemon, tmp_path):
    env = {"STATE_DIRECTORY": "", "XDG_STATE_HOME": "", "HOME": str(tmp_path)}
    one, other = start_daemon(env=env, backend="cpu"), start_daemon(env=env, backend="cpu")
    one.connect().put("a", [1])
    one.stop()
    assert list(listing(one.start())) == ["a"] and not listing(other)
    assert len(list((tmp_path / ".local/state/gpuops").iterdir())) == 2


def test_with_no_state_folder_nothing_is_saved(start_daemon):
    daemon = start_daemon(state_folder="", backend="cpu")
    daemon.connect().put("a", [1])
    assert "saves nothing" in daemon.ctl("sync", check=False).stderr
    daemon.stop()
    assert not listing(daemon.start()) and not daemon.state.exists()


def test_a_second_daemon_on_the_folder_is_refused(start_daemon, tmp_path):
    daemon = start_daemon(backend="cpu")
    daemon.ctl("put", "a", "1,2")
    command = [PREFIX / "bin/gpuopsd", "--backend=cpu", "--socket", tmp_path / "socket"]
    second = subprocess.run(command, env=daemon.env, capture_output=True, text=True, timeout=60)
    assert second.returncode == 1
    assert f"another daemon (pid {daemon.process.pid}) is using it" in second.stderr
    daemon.stop()
    assert list(listing(daemon.start())) == ["a"]


def test_what_does_not_fit_stays_on_disk(start_daemon):
    daemon = start_daemon()
    arrays = {"small": noise(10), "large": noise(4 * MIB), "unwanted": noise(4 * MIB)}
    daemon.connect().put_all(arrays)
    daemon.stop()
    daemon.configure(pool_memory="12M")
    gpu = daemon.start().connect()
    large = listing(daemon)["large"]
    assert (large["state"], large["shape"]) == ("not loaded", [4 * MIB])
    assert gpu.query("status")["disk"]["unloaded_names"] == 2
    for use in (lambda: gpu.get("large"), lambda: gpu.put("large", [1])):
        with pytest.raises(gpuops.Error, match="is on disk, but was not loaded: it needs 16"):
            use()
    gpu.remove("unwanted")
    del arrays["unwanted"]
    daemon.stop()
    daemon.configure(pool_memory="unlimited")
    assert_holds(daemon.start().connect(), arrays)


def test_a_handover_reads_and_writes_nothing_that_is_saved(start_daemon):
    daemon = start_daemon()
    gpu = daemon.connect()
    table = noise(MIB)
    gpu.put("t", table)
    gpu.sync()
    table[7] = 7
    gpu.set("t", 7, 7)
    daemon.process.send_signal(signal.SIGUSR2)
    wait_until(lambda: daemon.log().count(" serves ") == 2)
    gpu.sync()
    assert daemon.counter("disk_bytes_written") == 0 and ": loaded" not in daemon.log()
    assert_holds(reboot(daemon), {"t": table})


@pytest.mark.skipif(not os.environ.get("GPUOPS_EARLIER_PREFIX"), reason="needs an earlier release")
def test_an_upgrade_keeps_the_arrays_and_saves_them(start_daemon, tmp_path):
    daemon = start_daemon()
    daemon.stop()
    subprocess.run(["rm", "-r", daemon.state], check=True)

    def install(prefix):
        copy = ["cp", "-a", "--remove-destination", "-t", tmp_path, prefix / "bin", prefix / "lib"]
        subprocess.run(copy, check=True)

    install(PREFIX / os.environ["GPUOPS_EARLIER_PREFIX"])
    daemon.command[0] = tmp_path / "bin/gpuopsd"
    daemon.start().ctl("put", "old", "1,2,3")
    daemon.ctl("share", "old", "all")
    assert not daemon.state.exists()
    install(PREFIX)
    daemon.process.send_signal(signal.SIGUSR2)
    wait_until(lambda: "restored 1 named" in daemon.log())
    wait_until(lambda: listing(daemon)["old"]["state"] == "saved")
    assert_holds(reboot(daemon), {"old": np.array([1, 2, 3])})
    assert listing(daemon)["old"]["sharing"] == "all"


def test_a_save_gives_back_a_replaced_array_that_a_put_has_no_room_beside():
    with SlowDaemon(backend="cpu", device_memory="70M") as daemon, daemon.connect() as gpu:
        with daemon.holding("sync_file_range") as await_call:
            gpu.eval("full(n, 1, u8)", n=32 * MIB, out=gpu.named("a"))
            await_call()
            for value in (2, 3):
                gpu.eval("full(n, v, u8)", n=32 * MIB, v=value, out=gpu.named("a"))
            gpu.put("unrelated", [1])
            wait_until(lambda: listing(daemon)["unrelated"]["state"] == "saved")
            assert listing(daemon)["a"]["state"] == "unsaved"
        gpu.sync()
        assert (reboot(daemon).get("a") == 3).all()


def test_a_set_during_a_save_neither_waits_nor_copies_nor_tears():
    with SlowDaemon(backend="cpu", device_memory="40M") as daemon, daemon.connect() as gpu:
        with daemon.holding("sync_file_range") as await_call:
            gpu.eval("zeros(n, u8)", n=32 * MIB, out=gpu.named("a"))
            await_call()
            gpu.set("a", [0, -1], 1)
        wait_until(lambda: daemon.counter("disk_commits"))
        assert daemon.counter("disk_bytes_written") < 33 * MIB
        assert np.flatnonzero(reboot(daemon).get("a")).tolist() == [0, 32 * MIB - 1]


def test_a_stop_outwaits_a_slow_disk():
    def upsert(records):
        with contextlib.suppress(gpuops.Error):
            records.upsert(id=np.arange(4), vector=noise(4, MIB))

    with SlowDaemon(backend="cpu", drain_seconds=0) as daemon, daemon.connect() as gpu:
        records = gpu.collection("c", key="id", columns={"id": "i64", "vector": ("i32", MIB)})
        with daemon.holding("sync_file_range") as await_call:
            (writer := threading.Thread(target=upsert, args=[records])).start()
            await_call()
            daemon.process.terminate()
            writer.join()
        assert daemon.process.wait(20) == 0, daemon.log()
        assert len(daemon.start().connect().collection("c")) == 4


@pytest.mark.toolkit
def test_what_a_kernel_writes_is_saved():
    with kernel_daemon() as daemon, daemon.connect() as gpu:
        gpu.put("x", np.ones(1, np.int32))
        gpu.sync()
        gpu.kernel(KERNELS, "twice")(gpu.named("x"), 1, **ONE)
        written = gpu.get("x")
        gpu.sync()
        assert reboot(daemon).get("x") == written != 1
