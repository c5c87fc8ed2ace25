"""A disk that is full or failing, and files that are damaged or of a later release."""

import errno
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import gpuops
import numpy as np
import pytest
from descriptor_store import hand_over
from faulty_disk import FaultyDaemon
from harness import ROOT, wait_until
from slow_calls import SlowDaemon
from test_saving import assert_holds, listing, noise, reboot


@pytest.fixture
def faulty():
    with FaultyDaemon(backend="cpu") as daemon:
        yield daemon


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def health(daemon):
    status = daemon.query("status")
    return "" if status["healthy"] else status["health"]


@pytest.mark.parametrize("rows", [1, 500], ids=["small", "large"])
@pytest.mark.parametrize(
    ("call", "cause", "words"),
    [("pwrite", errno.ENOSPC, "No space left"), ("fdatasync", errno.EIO, "Input/output error")],
)
def test_a_failing_disk_is_reported_and_loses_nothing(faulty, call, cause, words, rows):
    gpu = faulty.connect()
    table = noise(1000, 256)
    gpu.put("t", table)
    gpu.sync()
    with faulty.failing(call, cause):
        table[:rows] += 1
        gpu.set("t", np.arange(rows), table[:rows])
        gpu.append({"t": table[0]})
        for _ in range(2):
            with pytest.raises(gpuops.Error, match=f"{faulty.state}.*{words}") as raised:
                gpu.sync()
            assert raised.value.status == gpuops.Status.DISK_FAILED
        assert words in health(faulty) and listing(faulty)["t"]["state"] == "unsaved"
        assert_holds(gpu, expected := {"t": np.concatenate([table, table[:1]])})
    gpu.sync()
    assert not health(faulty)
    assert_holds(reboot(faulty), expected)


def test_a_name_can_be_removed_while_no_file_can_grow(faulty):
    gpu = faulty.connect()
    gpu.put_all({"kept": [0], "unwanted": noise(1 << 20)})
    gpu.sync()
    with faulty.failing("pwrite", errno.ENOSPC, ".data"):
        with pytest.raises(gpuops.Error, match="No space left"):
            for _ in range(100):
                gpu.append({"kept": np.arange(10_000)})
                gpu.sync()
        gpu.remove("unwanted")
    gpu.sync()
    assert list(listing(faulty)) == ["kept"] and not health(faulty)


def test_a_stop_that_cannot_save_says_so_and_leaves_the_earlier_state(faulty):
    gpu = faulty.connect()
    gpu.put("a", [1])
    gpu.sync()
    with faulty.failing("pwrite", errno.ENOSPC):
        gpu.put("a", [2])
        faulty.process.terminate()
        assert faulty.process.wait(20) == 1
        assert "the last changes to 1 named arrays are lost" in faulty.log()
        assert_holds(faulty.start().connect(), {"a": np.array([1])})
        assert "No space left" in health(faulty)


def test_a_removal_that_missed_the_disk_is_finished_by_the_next_daemon(faulty):
    gpu = faulty.connect()
    gpu.put("a", [1])
    gpu.sync()
    with faulty.failing("pwrite", errno.EIO):
        with pytest.raises(gpuops.Error, match="in memory, but not on disk"):
            gpu.remove("a")
        faulty.process.send_signal(signal.SIGUSR2)
        wait_until(lambda: faulty.log().count(" serves ") == 2)
        assert not listing(faulty)
    wait_until(lambda: gpu.put("b", [2]) or not gpu.sync())
    assert_holds(reboot(faulty), {"b": np.array([2])})


@pytest.mark.parametrize("change", ["remove", "make temporary"])
def test_a_removal_stays_unsaved_through_handovers_until_it_is_on_disk(faulty, change):
    gpu = faulty.connect()
    gpu.put("a", [1])
    gpu.sync()
    with faulty.failing("pwrite", errno.EIO):
        if change == "remove":
            with pytest.raises(gpuops.Error, match="in memory, but not on disk"):
                gpu.remove("a")
        else:
            gpu.put("a", [2], temporary=True)
        for _ in range(2):
            hand_over(faulty)
            with pytest.raises(gpuops.Error, match="in memory, but not on disk"):
                gpu.sync()
            gpu.put("b", [2], temporary=True)
            assert [name for name, each in listing(faulty).items() if not each["temporary"]] == []
    gpu.sync()
    assert_holds(reboot(faulty), {})
    assert not list(faulty.state.glob("*.data"))


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_column_stays_on_disk_until_the_collection_that_lacks_it_is_saved(faulty, is_saved):
    gpu, backup = faulty.connect(), faulty.folder / "backup.safetensors"
    gpu.collection("c", key="id", columns={"id": "i64"}).upsert(id=np.arange(100_000))
    faulty.ctl("backup", backup)
    gpu.remove("c")
    gpu.collection("c", key="id", columns={"id": "i64", "year": "i16"}).upsert(id=1, year=2020)
    faulty.stop()
    faulty.start()
    with faulty.failing("fdatasync", errno.ENOSPC, ".data"):
        assert "No space left" in faulty.ctl("restore", backup, check=False).stderr
        hand_over(faulty)
        if not is_saved:
            reboot(faulty)
    gpu.sync()
    records = reboot(faulty).collection("c")
    if is_saved:
        assert len(records) == 100_000 and len(list(faulty.state.glob("*.data"))) == 2
    else:
        assert records.get(1)["year"].tolist() == [2020]


@pytest.mark.parametrize("lost", ["*.data", "*"])
def test_a_handover_saves_again_a_name_whose_file_is_gone(faulty, lost):
    gpu, table = faulty.connect(), noise(1000, 256)
    gpu.put("t", table)
    gpu.sync()
    gpu.set("t", [0], table[:1])
    gpu.sync()
    for file in faulty.state.glob(lost):
        file.unlink()
    with faulty.failing("pwrite", errno.ENOSPC, "2.data"):
        if lost == "*":
            gpu.set("t", [0], table[:1])
            with pytest.raises(gpuops.Error, match="No space left"):
                gpu.sync()
        hand_over(faulty)
        hand_over(faulty)
    gpu.sync()
    assert_holds(reboot(faulty), {"t": table})


def test_a_generation_does_not_come_back_when_the_clock_does(faulty):
    gpu = faulty.connect()
    gpu.put("a", [1])
    gpu.sync()
    gpu.put("b", [2], temporary=True)
    seen = gpu.named("b").generation
    (faulty.folder / "clock").touch()
    gpu = reboot(faulty)
    gpu.put("b", [3])
    assert min(gpu.named("a").generation, gpu.named("b").generation) > seen


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :]


def with_format(data, at):
    return data[:at] + b"\2" + data[at + 1 :]


def test_a_damaged_data_file_costs_only_its_name_and_is_kept(start_daemon):
    daemon = start_daemon(backend="cpu")
    arrays = {"sound": noise(10), "hurt": noise(1000)}
    daemon.connect().put_all(arrays)
    daemon.stop()
    file = max(daemon.state.glob("*.data"), key=lambda file: file.stat().st_size)
    good = file.read_bytes()
    for bad, words in [
        (good[:-100], "damaged or cut short"),
        (with_format(good, 12), "has format 2, and this release reads 1"),
        (flipped(good, 2000), "damaged or cut short"),
    ]:
        file.write_bytes(bad)
        gpu = daemon.start().connect()
        for use in (gpu.get, lambda name: gpu.put(name, [1])):  # noqa: B023
            with pytest.raises(gpuops.Error, match=f"{file.name} .*{words}"):
                use("hurt")
        assert listing(daemon)["hurt"]["state"] == "damaged" and "damaged" in health(daemon)
        assert (gpu.get("sound") == arrays["sound"]).all()
        daemon.stop()
        assert file.read_bytes() == bad
    daemon.start().ctl("rm", "hurt")
    assert not health(daemon)
    daemon.stop()
    assert file.with_suffix(".data.damaged").read_bytes() == bad


def test_a_damaged_manifest_stops_all_use_of_the_folder(start_daemon):
    daemon = start_daemon(backend="cpu")
    gpu = daemon.connect()
    for name, values in (arrays := {"large": noise(100_000), "last": noise(3)}).items():
        gpu.put(name, values)
        gpu.sync()
    daemon.kill()
    manifest = daemon.state / "manifest"
    good = manifest.read_bytes()
    for bad, words in [
        (flipped(good, good.index(b"last")), "manifest is damaged"),
        (flipped(good, 20), "manifest is damaged"),
        (good[: good.index(b"last") - 36], "manifest is damaged"),
        (with_format(good, 8), "has format 2, and this release reads 1"),
        (None, "data files, but no manifest"),
    ]:
        manifest.write_bytes(bad) if bad else manifest.unlink()
        before = contents(daemon.state)
        daemon.start()
        assert words in health(daemon) and words in daemon.ctl("put", "x", 1, check=False).stderr
        assert daemon.ctl("eval", "1 + 1").stdout == "2\n"
        daemon.stop()
        assert contents(daemon.state) == before
    manifest.write_bytes(good)
    assert_holds(daemon.start().connect(), arrays)


def test_a_folder_that_cannot_be_made_leaves_names_in_memory(start_daemon, tmp_path):
    (tmp_path / "file").touch()
    daemon = start_daemon(backend="cpu", state_folder=tmp_path / "file/state")
    daemon.ctl("put", "a", 1)
    assert "Not a directory" in health(daemon)
    assert "Not a directory" in daemon.ctl("sync", check=False).stderr
    daemon.ctl("rm", "a")


def test_a_state_folder_of_format_1_opens(start_daemon, tmp_path):
    """It was left by a kill, so that it has records and patches too. Its names are root's."""
    shutil.copytree(ROOT / "tests/system/state-format-1", tmp_path / "state")
    gpu = start_daemon(state_folder=tmp_path / "state").connect()
    table = np.arange(60, dtype=np.float32).reshape(20, 3)
    table[4] = -1
    assert np.array_equal(gpu.get("0/table"), table)
    assert np.array_equal(gpu.get("0/weights")["w"], np.eye(2, dtype=np.float16))
    assert gpu.get("0/empty").shape == (0, 5)
    assert gpu.collection("0/docs").get(["a", "b"])["year"].tolist() == [3, 2]
    assert "removed" not in [each["name"] for each in gpu.ls(all=True)]


def test_a_collection_with_a_damaged_column_is_refused_whole(start_daemon):
    daemon = start_daemon(backend="cpu")
    columns = {"id": "i64", "vector": ("i32", 10_000)}
    daemon.connect().collection("c", key="id", columns=columns).upsert(id=1, vector=noise(10_000))
    daemon.stop()
    max(daemon.state.glob("*.data"), key=lambda file: file.stat().st_size).unlink()
    gpu = daemon.start().connect()
    assert [(each["name"], each["state"]) for each in gpu.ls()] == [("c", "damaged")]
    assert (gpu.ls()[0]["shape"], gpu.ls()[0]["bytes"]) == ([1], 40_008)
    with pytest.raises(gpuops.Error, match="could not be opened.*was not loaded"):
        gpu.collection("c", key="id", columns=columns)
    gpu.remove("c")
    assert not health(daemon) and gpu.query("status")["named_arrays"] == 0


@pytest.mark.parametrize("then", ["upsert", "sync", "stop"])
def test_a_folder_that_is_emptied_is_filled_again(start_daemon, then):
    daemon = start_daemon(backend="cpu")
    gpu = daemon.connect()
    arrays = {"large": noise(1000, 256), "small": noise(4)}
    gpu.put_all(arrays)
    gpu.collection("c", key="id", columns={"id": "i64"}).upsert(id=np.arange(100_000))
    gpu.sync()
    reboot(daemon)
    for file in daemon.state.iterdir():
        file.unlink()
    if then == "upsert":
        gpu.collection("c").upsert(id=-1)
    elif then == "sync":
        gpu.set("small", [0], arrays["small"][:1])
        gpu.sync()
    (daemon.stop if then == "stop" else daemon.kill)()
    daemon.start()
    assert gpu.collection("c").get(99_999)["id"].tolist() == [99_999]
    assert all(np.array_equal(gpu.get(name), array) for name, array in arrays.items())


def test_a_change_that_finds_the_folder_emptied_waits_though_a_later_one_follows():
    with SlowDaemon(backend="cpu") as daemon, ThreadPoolExecutor() as threads:
        first = daemon.connect().collection("c", key="id", columns={"id": "i64"})
        later = daemon.connect().collection("c", sync=False)
        first.upsert(id=np.arange(1_000_000))
        for file in daemon.state.iterdir():
            file.unlink()
        with daemon.holding("fdatasync") as called:
            upsert = threads.submit(first.upsert, id=-1)
            called()
            later.upsert(id=-2)
        upsert.result()
        assert reboot(daemon).collection("c").get([-1, 7])["id"].tolist() == [-1, 7]
