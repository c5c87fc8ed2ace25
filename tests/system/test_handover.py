"""Named arrays outlive the daemon: its `exec`, its death at any moment, and a fatal CUDA error."""

import contextlib
import os
import shutil
import signal
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpuops
import numpy as np
import pytest
from descriptor_store import DaemonWithStore, hand_over, handing_over
from harness import BACKEND, PREFIX, PRIVATE, Daemon, wait_until
from numpy.testing import assert_array_equal, assert_equal
from wire import Wire, inline

MIB = 1 << 20
TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
# A GPU takes most of a second for each start.
KILLS = int(os.environ.get("GPUOPS_KILLS", 200 if BACKEND == "cpu" else 6))

# The catalog's format, as docs/formats.md gives it.
HEADER = struct.Struct("<8sIIQQ16s48s")
RECORD = struct.Struct("<QI68s56xQQII128xQQQQ")
RECORD_BYTES = 2048


def listed_slabs(store):
    """The slabs that the stored catalog refers to."""
    store.catch_up()
    fd = store.held["catalog"]
    image = os.pread(fd, os.fstat(fd).st_size, 0)
    _, _, slots, committed, *_ = HEADER.unpack_from(image)
    ids = []
    for slot in range(slots):
        starts = [HEADER.size + (2 * slot + i) * RECORD_BYTES for i in range(2)]
        records = [(RECORD.unpack_from(image, start), start) for start in starts]
        record, start = max(pair for pair in records if pair[0][0] <= committed)
        stamp, _, name, *_, redo_rows, redo_id, _, count = record
        if stamp and name[0]:
            ids += struct.unpack_from(f"<{2 * count}Q", image, start + RECORD.size)[::2]
            ids += [redo_id] * (redo_rows > 0)
    return {f"slab-{number}" for number in ids}


def last_commit(store):
    return HEADER.unpack(os.pread(store.held["catalog"], HEADER.size, 0))[3]


def everything(daemon):
    with daemon.connect() as gpu:
        return {array["name"]: gpu.get(array["name"]) for array in gpu.ls()}


@pytest.fixture
def kept():
    with DaemonWithStore() as daemon:
        yield daemon


def listing_but_for_saving(gpu):
    return [entry | {"state": None, "unsaved_bytes": None} for entry in gpu.ls()]


@pytest.mark.parametrize(
    "kind, restart",
    [
        (Daemon, hand_over),
        (DaemonWithStore, hand_over),
        (DaemonWithStore, DaemonWithStore.crash_and_restart),
    ],
)
def test_arrays_and_a_running_client_carry_on(kind, restart):
    bits = np.random.default_rng(3).integers(0, 2**64, (5000, 256), np.uint64)
    with kind() as daemon, daemon.connect() as gpu:
        gpu.put_all({"grown": bits[:1], "empty": TABLE[:0], "scalar": 2.5, "gone": TABLE})
        gpu.put("taken", gpu.device(bits), take=True)
        gpu.share("scalar", "all")
        gpu.remove("gone")
        total = gpu.prepare("sum(x)")
        for first, end in (1, 2000), (2000, 5000):
            assert gpu.append({"grown": bits[first:end]}) == first
            before = listing_but_for_saving(gpu)
            restart(daemon)
            assert listing_but_for_saving(gpu) == before
            assert total(x=gpu.named("grown")) == bits[:end].sum()
        gpu.append({"taken": bits})
        expected = {"grown": bits, "empty": TABLE[:0], "scalar": 2.5}
        assert_equal(everything(daemon), expected | {"taken": np.concatenate([bits, bits])})


def test_a_busy_client_loses_nothing_to_sigusr2(start_daemon):
    daemon = start_daemon()
    done = threading.Event()

    def keep_appending(gpu):
        count = 0
        while not done.is_set():
            assert gpu.append({"log": count}) == count
            count += 1
        return count

    with daemon.connect() as gpu, ThreadPoolExecutor() as pool:
        gpu.put("log", np.zeros(0, np.int64))
        appending = pool.submit(keep_appending, gpu)
        try:
            for _ in range(3):
                rows = daemon.query("arrays")[0]["shape"]
                wait_until(
                    lambda rows=rows: appending.done() or daemon.query("arrays")[0]["shape"] > rows
                )
                hand_over(daemon)
        finally:
            done.set()
        count = appending.result()
        assert_array_equal(gpu.get("log"), np.arange(count))


def daemon_from_copy(prefix, module, **options):
    """Runs a copy of gpuopsd, with `module` for its CPU backend."""
    (prefix / "bin").mkdir()
    (prefix / "lib/gpuops").mkdir(parents=True)
    (prefix / "lib/gpuops/gpuops-cpu.so").symlink_to(PRIVATE / module)
    daemon = Daemon(backend="cpu", **options)
    daemon.command[0] = shutil.copy(PREFIX / "bin/gpuopsd", prefix / "bin")
    return daemon


def test_sigusr2_waits_for_a_program_and_a_config_that_can_start(tmp_path):
    program = tmp_path / "bin/gpuopsd"
    with daemon_from_copy(tmp_path, "gpuops-cpu.so") as daemon, daemon.connect() as gpu:
        gpu.put("x", TABLE)
        program.unlink()
        daemon.process.send_signal(signal.SIGUSR2)
        wait_until(lambda: "no handover: cannot execute" in daemon.log())
        shutil.copy(PREFIX / "bin/gpuopsd", program)
        daemon.configure(names="several")
        daemon.process.send_signal(signal.SIGUSR2)
        wait_until(lambda: "no handover until the config" in daemon.log())
        daemon.configure(names=5)
        hand_over(daemon)
        assert os.readlink(f"/proc/{daemon.process.pid}/exe") == str(program)
        assert_array_equal(gpu.get("x"), TABLE)


def random_change(random, arrays):
    """Gives a request, and the arrays as it leaves them. `rows` and `ids` change together."""

    def fresh(count):
        ids = random.integers(0, 2**30, count, np.int32)
        return {"rows": ids[:, None] + np.arange(16384, dtype=np.int32), "ids": ids}

    def store(mode, values, **more):
        return {"store": {"mode": mode, "values": [inline(values[n], n) for n in values], **more}}

    length = len(arrays.get("ids", ()))
    choice = random.choice(["put", "append", "append", "set", "set", "other"])
    if choice == "put" or not 0 < length < 100:
        values = fresh(random.integers(1, 40))
        return store("PUT", values), arrays | values
    if choice == "append":
        values = fresh(random.integers(1, 20))
        grown = {name: np.concatenate([arrays[name], values[name]]) for name in values}
        return store("APPEND", values), arrays | grown
    if choice == "set":
        # One row for many, so that the daemon spends its time applying, and not receiving.
        rows = random.permutation(length)[: random.integers(1, length + 1)]
        values = {name: value[0] for name, value in fresh(1).items()}
        changed = {name: arrays[name].copy() for name in values}
        for name in values:
            changed[name][rows] = values[name]
        return store("SET", values, rows=inline(rows)), arrays | changed
    if "other" in arrays:
        return {"remove": {"named": "other"}}, {n: a for n, a in arrays.items() if n != "other"}
    values = {"other": random.integers(0, 9, 100)}
    return store("PUT", values), arrays | values


def same(left, right):
    return left.keys() == right.keys() and all(np.array_equal(left[n], right[n]) for n in left)


def test_kills_at_random_moments_lose_tear_and_leak_nothing(kept):
    random = np.random.default_rng(4)
    arrays = {}
    kept.store.catch_up()
    for _ in range(KILLS):
        states, requests = [arrays], []
        for _ in range(4):
            request, after = random_change(random, states[-1])
            requests.append(request)
            states.append(after)
        # The requests before the last one sent are acknowledged; that one may or may not be.
        acknowledged = random.integers(len(requests))
        with Wire(kept.socket) as wire:
            for request in requests[:acknowledged]:
                wire.call(**request)
            commit = last_commit(kept.store)
            wire.send(**requests[acknowledged])
            # Half of the kills come just after a commit, where a set is still being applied.
            if random.integers(2):
                deadline = time.monotonic() + 1
                while last_commit(kept.store) == commit and time.monotonic() < deadline:
                    os.sched_yield()
            else:
                time.sleep(10 ** random.uniform(-4.5, -2.3))
            kept.kill()
            with contextlib.suppress(ConnectionError):
                if answer := wire.receive():
                    assert answer[1].status == 0, answer
                    states[acknowledged] = states[acknowledged + 1]
        kept.start()
        arrays = everything(kept)
        assert any(same(arrays, state) for state in states[acknowledged : acknowledged + 2])
        assert kept.store.slabs() == listed_slabs(kept.store)
    with kept.connect() as gpu:
        for name in arrays:
            gpu.remove(name)
        assert not kept.store.slabs()
        assert gpu.query("status")["memory"]["used"] == 0


def test_nothing_commits_before_the_descriptor_store_has_the_slab(kept):
    with kept.connect() as gpu:
        gpu.put("x", TABLE)
    slabs = kept.store.slabs()
    at_barrier, go_on = threading.Event(), threading.Event()
    kept.store.on_barrier = lambda: (at_barrier.set(), go_on.wait(60))
    with Wire(kept.socket) as wire:
        wire.send(store={"values": [inline(-TABLE, "x")]})
        assert at_barrier.wait(60)
        assert_equal(everything(kept), {"x": TABLE})
        kept.kill()
        go_on.set()
    assert len(kept.store.slabs()) == 2
    kept.start()
    assert_equal(everything(kept), {"x": TABLE})
    assert kept.store.slabs() == slabs


def test_an_append_waits_for_the_descriptor_store_only_with_a_new_slab(kept):
    with kept.connect() as gpu:
        gpu.put("x", np.zeros((1, 4096), np.uint8))
        barriers = kept.store.barriers
        for _ in range(600):
            gpu.append({"x": np.ones(4096, np.uint8)})
    assert (kept.store.barriers - barriers, len(kept.store.slabs())) == (1, 2)


@pytest.mark.parametrize("is_shared", [False, True])
def test_a_replaced_arrays_slab_serves_the_next_put_and_outlives_a_crash(kept, is_shared):
    size = 64 * MIB
    with kept.connect() as gpu:

        def put(name, length, value):
            array = gpu.shared(length, "uint8") if is_shared else np.empty(length, np.uint8)
            array[:] = value
            gpu.put(name, array, temporary=True)  # The saver would hold the old slab for a while.

        put("x", size, 1)
        put("x", size, 2)
        slabs = kept.counter("slabs_created")
        put("y", size - 5, 3)
        assert kept.counter("slabs_created") == slabs
        if BACKEND == "cpu":
            tails = {os.pread(kept.store.held[slab], 6, size - 6) for slab in kept.store.slabs()}
            assert tails == {b"\2" * 6, b"\3" + bytes(5)}
        kept.crash_and_restart()
        assert gpu.eval("all(x == 2) & all(y == 3)", x=gpu.named("x"), y=gpu.named("y"))
        assert len(kept.store.slabs()) == 2

        # A sandbox of the last daemon may have had a restored slab.
        gpu.remove("x")
        slabs = kept.counter("slabs_created")
        put("x", size, 4)
        assert kept.counter("slabs_created") == slabs + 1


def test_sets_share_one_redo_slab_and_outlive_a_crash(kept):
    expected = np.zeros((50, 3), np.int64)
    with kept.connect() as gpu:
        gpu.put("x", expected)
        slabs = kept.counter("slabs_created")
        for count in range(40, 0, -1):
            expected[:count] = count
            gpu.set("x", np.arange(count), expected[:count])
        assert kept.counter("slabs_created") == slabs + 1
        gpu.put("y", [7])
        assert kept.counter("slabs_created") == slabs + 1
        gpu.set("y", [0], [8])
        assert len(kept.store.slabs()) == 2
        kept.crash_and_restart()
        assert np.array_equal(gpu.get("x"), expected) and gpu.get("y").tolist() == [8]


def test_a_taken_slab_holds_nothing_past_the_array():
    with DaemonWithStore(backend="cpu") as daemon, daemon.connect() as gpu:
        gpu.device(np.full(2 * MIB, 0xAB, np.uint8))
        slabs = daemon.counter("slabs_created")
        gpu.put("x", gpu.device(np.ones(MIB + 1, np.uint8)), take=True)
        assert daemon.counter("slabs_created") == slabs
        (slab,) = daemon.store.slabs()
        assert os.pread(daemon.store.held[slab], 2 * MIB, 0) == b"\1" * (MIB + 1) + bytes(MIB - 1)


@pytest.mark.parametrize(
    "offset, damage, words",
    [
        (8, b"\x02", "has format 2"),
        (32, b"npu\0", "of the npu backend"),
        (HEADER.size + RECORD_BYTES + 152, b"\x63", "slot 0 of the catalog is damaged"),
    ],
)
def test_a_catalog_that_cannot_be_restored_is_left_alone(kept, offset, damage, words):
    with kept.connect() as gpu:
        gpu.put("x", TABLE)
        kept.kill()
        slabs, catalog = kept.store.slabs(), kept.store.held["catalog"]
        sound = os.pread(catalog, len(damage), offset)
        os.pwrite(catalog, damage, offset)
        image = os.pread(catalog, MIB, 0)
        kept.start()
        assert words in kept.log()
        assert words in kept.query("status")["health"]
        assert gpu.eval("x + 1", x=1) == 2
        for call in lambda: gpu.get("x"), lambda: gpu.put("y", TABLE), lambda: gpu.remove("x"):
            with pytest.raises(gpuops.Error, match=words):
                call()
        assert (kept.store.slabs(), os.pread(catalog, MIB, 0)) == (slabs, image)
        os.pwrite(catalog, sound, offset)
        hand_over(kept)
        assert_array_equal(gpu.get("x"), TABLE)


def test_a_slab_that_the_descriptor_store_dropped_costs_only_its_name(kept):
    with kept.connect() as gpu:
        gpu.put("lost", TABLE, temporary=True)
        (slab,) = kept.store.slabs()
        gpu.put("x", TABLE)
    os.close(kept.store.held.pop(slab))
    kept.crash_and_restart()
    assert "/lost is lost" in kept.log()
    assert_equal(everything(kept), {"x": TABLE})


def test_dropped_slabs_are_read_back_from_disk_and_a_collection_whole(kept):
    with kept.connect() as gpu:
        gpu.put("x", TABLE)
        gpu.sync()
        (slab,) = kept.store.slabs()
        records = gpu.collection("c", key="id", columns={"id": "i64", "year": "i16"})
        before = set(kept.store.slabs())
        records.upsert(id=1, year=1)
        gpu.collection("c", sync=False).upsert(id=2, year=2)
    for dropped in slab, max(set(kept.store.slabs()) - before):
        os.close(kept.store.held.pop(dropped))
    kept.crash_and_restart()
    with kept.connect() as gpu:
        assert_array_equal(gpu.get("x"), TABLE)
        assert gpu.collection("c").get([1])["year"] == [1]


def test_what_a_crash_left_unsaved_is_saved_by_the_next_daemon(kept):
    with kept.connect() as gpu:
        gpu.put("x", [1, 2])
        gpu.sync()
        gpu.set("x", 0, 3)
    kept.crash_and_restart()
    kept.ctl("sync")
    kept.kill()
    with Daemon(
        backend="cpu", state_folder=shutil.copytree(kept.state, kept.folder / "copy")
    ) as new:
        assert_equal(everything(new), {"x": [3, 2]})


def faulting_daemon(prefix, **more_env):
    env = {"REAL_BACKEND": str(PRIVATE / "gpuops-cpu.so"), "FAULT_FILE": str(prefix / "fault")}
    return daemon_from_copy(prefix, "faulting-backend.so", env=env | more_env)


def fault_in_a_set(daemon, gpu):
    Path(daemon.env["FAULT_FILE"]).touch()
    with handing_over(daemon), pytest.raises(gpuops.Error) as caught:
        gpu.set("x", [1, 2], -TABLE[:2])
    assert caught.value.status == gpuops.Status.OUTCOME_UNKNOWN


def test_a_set_that_causes_a_fatal_error_is_finished_by_the_next_daemon(tmp_path):
    with faulting_daemon(tmp_path) as daemon, daemon.connect() as gpu:
        gpu.put("x", TABLE)
        fault_in_a_set(daemon, gpu)
        assert "finished a set" in daemon.log()
        assert_array_equal(gpu.get("x"), [TABLE[0], -TABLE[0], -TABLE[1], TABLE[3]])
        assert gpu.query("status")["memory"]["used"] == 2 * MIB


def test_a_fatal_error_with_a_bad_config_goes_on_with_the_last_good_one(tmp_path):
    with faulting_daemon(tmp_path) as daemon, daemon.connect() as gpu:
        gpu.put("x", TABLE)
        daemon.configure(names=1)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: "reloaded" in daemon.log())
        daemon.configure(names="several")
        for _ in range(2):
            fault_in_a_set(daemon, gpu)
            assert_array_equal(gpu.get("x")[3], TABLE[3])
            with pytest.raises(gpuops.Error, match="may have 1"):
                gpu.put("y", TABLE)
        assert daemon.log().count("line 3: names takes a whole number") == 2


def test_the_config_lists_arrays_to_load(start_daemon, tmp_path):
    large = np.asfortranarray(np.arange(1500 * 1000, dtype=">f4").reshape(1500, 1000))
    np.save(tmp_path / "large.npy", large)
    np.save(tmp_path / "small.npy", TABLE)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "large.npy").read_bytes()[:-4])
    sections = "".join(
        f"[array {name}]\nfile = {tmp_path / name}.npy\nowner = {owner}\nshare = all\n"
        for name, owner in [("cut", 0), ("large", 60001), ("absent", 0), ("small", os.getuid())]
    )
    daemon = start_daemon(sections=sections)
    assert "cannot load @cut" in daemon.log() and "cannot load @absent" in daemon.log()
    with daemon.connect() as gpu:
        assert [array["name"] for array in gpu.ls(all=True)] == ["large", "small"]
        assert_array_equal(gpu.get("60001/large"), large)
        gpu.append({"small": TABLE})
        hand_over(daemon)
        assert_array_equal(gpu.get("small"), np.concatenate([TABLE, TABLE]))
