"""Collections and memory: compaction, quotas, and allocations that fail."""

import itertools
import signal

import gpuops
import numpy as np
import pytest
from failing_allocations import Allocations
from gpuops import Status
from harness import wait_until
from test_collections import refusal
from test_transactions import ENDLESS, jobs_on_device
from wire import Wire


def stored_keys(daemon, name):
    """Of a collection with i32 keys, dead rows included."""
    with Wire(daemon.socket) as wire:
        (keys,) = wire.call(snapshot={"names": [f"{name}:0"]}).values
        copy = {"source": {"snapshot": keys.snapshot}, "size": 4 * keys.shape[0]}
        return np.frombuffer(wire.call(copy=copy).values[0].data, np.int32).tolist()


def test_a_compaction_in_place_that_meets_a_reader_leaves_nothing(start_daemon):
    """There is no room to spare for a copy of the live rows, but just enough."""
    daemon = start_daemon(
        device_memory="158M", idle_slab_seconds=0, tier="interpreter", state_folder=""
    )
    with daemon.leaving_nothing(), daemon.connect() as gpu, Wire(daemon.socket) as reader:
        full = gpu.collection("full", "id", {"id": "i32", "v": ("uint8", 1 << 20)})
        for key in range(76):
            full.upsert(id=key, v=np.ones(1 << 20, np.uint8))
        (snapshot,) = reader.call(snapshot={"names": ["full:0"]}).values
        assert full.delete(np.arange(60, 76)) == 16
        reader.call(copy={"source": {"snapshot": snapshot.snapshot}, "size": 76 * 4})
        assert stored_keys(daemon, "full") == list(range(60))
        gpu.remove("full")


def test_a_delete_succeeds_though_its_compaction_gives_way_to_a_job(start_daemon):
    daemon = start_daemon(
        backend="cpu",
        device_memory="140M",
        idle_slab_seconds=0,
        tier="interpreter",
        state_folder="",
    )
    with daemon.leaving_nothing(), daemon.connect() as gpu, daemon.connect() as reader:
        full = gpu.collection("full", "id", {"id": "i32", "v": ("uint8", 1 << 20)})
        for key in range(76):
            full.upsert(id=key, v=np.ones(1 << 20, np.uint8))
        endless = reader.prepare("x = arange(1 << 17) + c['id'][0]; " + ENDLESS)
        job = endless.submit(c=reader.collection("full"))
        wait_until(lambda: jobs_on_device(daemon))
        assert full.delete(np.arange(16)) == 16
        assert len(full) == 60 and len(stored_keys(daemon, "full")) == 76
        job.cancel()
        refusal(Status.CANCELLED, None, job.wait)
        assert full.delete([16]) == 1
        assert sorted(stored_keys(daemon, "full")) == list(range(17, 76))
        gpu.remove("full")


def test_a_get_that_is_given_up_leaves_nothing(start_daemon):
    daemon = start_daemon(idle_slab_seconds=0, tier="interpreter")
    names = [f"c{i}" for i in range(32)]
    with daemon.connect() as patient:
        wide = patient.collection("wide", "c0", dict.fromkeys(names, "i32"), temporary=True)
        wide.upsert(**dict.fromkeys(names, 1))
    with daemon.connect(timeout=1) as gpu:
        wide = gpu.collection("wide")
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            refusal(Status.TIMEOUT, "timed out", wide.get, [1])
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        assert len(wide) == 1
        assert [client["device_bytes"] for client in gpu.query("clients")["clients"]] == [0]


def test_large_changes_and_room_that_comes_back(start_daemon):
    # With no compiler, which would leave a socket open.
    daemon = start_daemon(idle_slab_seconds=0, tier="interpreter")
    count, width = 100_000, 32
    keys = np.random.default_rng(1).permutation(count) * 7919
    with daemon.leaving_nothing(), daemon.connect() as gpu:
        big = gpu.collection("big", "id", {"id": "i64", "v": ("i32", width)})
        for turn in range(10):
            some = keys[turn % 5 :: 5] if turn else keys
            values = np.repeat(np.int32(some + turn), width).reshape(-1, width)
            big.upsert(id=some, v=values)
            assert np.array_equal(big.get(some[::-1])["v"], values[::-1])
        assert len(big) == count
        live = count * (8 + 4 * width)
        wait_until(lambda: gpu.query("status")["memory"]["pool"] < 2 * live + (6 << 20))
        assert big.delete(keys[5:]) == count - 5
        wait_until(lambda: gpu.query("status")["memory"]["pool"] <= 10 << 20)
        assert sorted(gpu.eval("c['id']", c=big)) == sorted(keys[:5])
        assert big.delete(keys) == 5 and len(big) == 0
        gpu.remove("big")
        assert gpu.query("clients")["users"][0]["names"] == 0


def test_a_collection_that_fills_its_quota_can_still_change(start_daemon):
    daemon = start_daemon(device_memory="64M")
    batch, width = 500, 256

    def upsert(keys):
        full.upsert(id=keys, v=np.repeat(np.float32(keys), width).reshape(-1, width))

    with daemon.connect() as gpu:
        full = gpu.collection("full", "id", {"id": "i32", "v": ("f32", width)}, sync=False)
        with pytest.raises(gpuops.Error, match="quota"):
            while True:
                upsert(np.arange(batch) + len(full))
        keys = np.random.default_rng(2).permutation(len(full))
        assert len(keys) > 50_000
        gone, kept = np.split(keys, [len(keys) // 2])
        assert full.delete(gone) == len(gone)
        for start in range(0, len(gone), batch):
            upsert(gone[start : start + batch])
        assert len(full) == len(keys)
        assert full.delete(kept[:1000]) == 1000
        best = full.search("v", np.ones(width), 50)["id"]
        assert best.tolist() == sorted([*gone, *kept[1000:]], reverse=True)[:50]
        assert full.delete(gone) == len(gone)
        for some in np.array_split(kept[1000::7], 20):
            assert np.array_equal(full.get(some)["v"][:, -1], some)


def test_a_compaction_needs_no_room_for_its_scratch(start_daemon):
    """With this many rows, the masks leave no part of a slab free."""
    daemon = start_daemon()
    daemon.connect().collection("c", "id", {"id": "i32"}).upsert(id=np.arange(1_000_000))
    daemon.stop()
    daemon.configure(device_memory="8M")
    full = daemon.start().connect().collection("c")
    assert full.delete(np.arange(300_000)) == 300_000
    daemon.stop()
    daemon.configure(device_memory="64M")
    daemon.start()
    assert full.get([299_999, 300_000], missing_ok=True)["id"].tolist() == [300_000]


def test_a_collection_whose_index_fills_its_quota_can_be_read_and_can_shrink(start_daemon):
    daemon = start_daemon(pinned_memory="1M")
    full = daemon.connect().collection("c", "id", {"id": "S200"}, sync=False)
    with pytest.raises(gpuops.Error, match="quota on pinned memory"):
        while True:
            full.upsert(id=[str(key) for key in np.arange(10) + len(full)])
    assert full.get("7")["id"].tolist() == ["7"]
    daemon.stop()
    daemon.configure(pinned_memory="512K")
    daemon.start()
    assert full.delete("7") == 1


def test_an_upsert_fits_where_a_put_of_its_records_would(start_daemon):
    gpu = start_daemon(device_memory="64M").connect()
    docs = gpu.collection("docs", key="id", columns={"id": "S48", "vector": ("f32", 256)})
    vectors = np.arange(36_000, dtype=np.float32).repeat(256).reshape(-1, 256)
    docs.upsert(id=[*map(str, range(35_999)), "0"], vector=vectors)
    assert len(docs) == 35_999 and docs.get(["0", "7"])["vector"][:, -1].tolist() == [35_999, 7]


def test_each_allocation_fails_in_turn(start_daemon, tmp_path):
    """The upsert builds the index, kills rows and compacts. It takes effect wholly or not."""
    allocations = Allocations(tmp_path)
    daemon = start_daemon(state_folder="", **allocations.options)
    keys, columns = np.arange(1100), {"id": "i32", "v": "i64"}
    with daemon.leaving_nothing():
        for number in itertools.count(1):
            with daemon.connect() as gpu:
                records = gpu.collection("c", "id", columns)
                records.upsert(id=keys, v=keys)
                records.upsert(id=keys, v=keys * 0)
                allocations.countdown[0], expected = number, {1}
                try:
                    records.upsert(id=keys, v=keys * 0 + 1)
                    records.get([5])
                except gpuops.Error:
                    expected.add(0)
                spare, allocations.countdown[0] = allocations.countdown[0], 0
                (value,) = set(records.get(keys)["v"])
                assert value in expected and gpu.eval("sum(c['v'])", c=records) == value * 1100
                gpu.remove("c")
            if spare:
                break
    assert number > 20
