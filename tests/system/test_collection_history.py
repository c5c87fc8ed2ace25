"""Several writers and a searcher on one collection, against a model, through handovers.

Each writer has keys of its own, so its model is exact. All of them also write the shared keys, as a
group with one stamp, so a reader that sees a change half done finds two stamps or too few records.
GPUOPS_COLLECTION_STEPS makes the run longer, and GPUOPS_SEED makes it another.
"""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import gpuops
import numpy as np
from descriptor_store import DaemonWithStore
from harness import wait_until
from test_handover import last_commit

STEPS = int(os.environ.get("GPUOPS_COLLECTION_STEPS", "120"))
SEED = int(os.environ.get("GPUOPS_SEED", "1"))
WRITERS, OWN_KEYS = 4, 300
SHARED = [f"shared-key-{number}" for number in range(5)]
COLUMNS = {"id": "S16", "owner": "i16", "stamp": "i32", "v": ("f32", 2)}


def upsert(records, owner, keys, stamps):
    vectors = np.stack([stamps, -stamps], axis=1)
    records.upsert(id=keys, owner=[owner] * len(keys), stamp=stamps, v=vectors)


def as_model(found):
    assert np.array_equal(found["v"], np.stack([found["stamp"], -found["stamp"]], axis=1))
    model = dict(zip(found["id"], found["stamp"].tolist(), strict=True))
    assert len(model) == len(found["id"])
    return model


def owned_by(records, owner):
    mine = {"where": "owner == me", "variables": {"me": owner}, "select": ["stamp", "v"]}
    return as_model(records.search("v", [1, 0], OWN_KEYS + 1, **mine))


def write(daemon, writer):
    random, model = np.random.default_rng([SEED, writer]), {}
    with daemon.connect() as gpu:
        records = gpu.collection("records", "id", COLUMNS, sync=writer == 0)
        for _ in range(STEPS):
            numbers = random.integers(OWN_KEYS, size=random.choice([1, 3, 150]))
            keys = [f"writer-{writer}-{number}" for number in numbers]
            stamps = random.integers(1 << 20, size=len(keys))
            match random.integers(6):
                case 0 | 1:
                    upsert(records, writer, keys, stamps)
                    model.update(zip(keys, stamps.tolist(), strict=True))
                case 2:
                    expected = sum(model.pop(key, None) is not None for key in keys)
                    assert records.delete(keys) == expected
                case 3:
                    upsert(records, -1, SHARED, stamps[:1].repeat(len(SHARED)))
                case 4:
                    found = as_model(records.get(sorted(set(keys)), missing_ok=True))
                    assert found == {key: model[key] for key in keys if key in model}
                case 5:
                    assert owned_by(records, writer) == model
    return model


def watch(daemon, done):
    with daemon.connect() as gpu:
        records = gpu.collection("records")
        text = "stamps = c['stamp'][c['owner'] < 0]; len(stamps), ptp(stamps)"
        while not done.wait(0.002):
            for seen in owned_by(records, -1), as_model(records.get(SHARED)):
                assert sorted(seen) == SHARED and len(set(seen.values())) == 1
            assert gpu.eval(text, c=records) == (len(SHARED), 0)


def test_writers_agree_with_a_model(start_daemon):
    daemon, done = start_daemon(), threading.Event()
    with daemon.connect() as gpu, ThreadPoolExecutor(WRITERS + 1) as pool:
        records = gpu.collection("records", "id", COLUMNS)
        upsert(records, -1, SHARED, np.zeros(len(SHARED), int))
        watcher = pool.submit(watch, daemon, done)
        writers = [pool.submit(write, daemon, writer) for writer in range(WRITERS)]
        try:
            for handover in range(1, 2 + STEPS // 100):
                due = records.generation + 40
                wait_until(lambda due=due: records.generation >= due or writers[0].done(), 60)
                daemon.process.send_signal(signal.SIGUSR2)
                wait_until(lambda n=handover: daemon.log().count("named arrays, in") >= n, 60)
            models = [writer.result() for writer in writers]
        finally:
            done.set()
        watcher.result()
        gpu.sync()
        daemon.kill()
        daemon.start()
        assert [owned_by(records, writer) for writer in range(WRITERS)] == models
        assert len(records) == len(SHARED) + sum(map(len, models))


def test_a_crash_while_rows_move_loses_no_record():
    """With no room for a copy, a delete's commit is followed by two for each round of moves."""
    count, width = 45_000, 256
    gone, kept = np.split(np.random.default_rng(SEED).permutation(count), [count // 2])
    with (
        DaemonWithStore(device_memory="64M") as daemon,
        daemon.connect() as gpu,
        ThreadPoolExecutor(1) as pool,
    ):
        records = gpu.collection("c", "id", {"id": "i32", "v": ("i32", width)}, temporary=True)
        for some in np.array_split(np.arange(count, dtype=np.int32), 50):
            records.upsert(id=some, v=some.repeat(width).reshape(-1, width))
        daemon.store.catch_up()
        due = last_commit(daemon.store) + 2
        deleting = pool.submit(records.delete, gone)
        while last_commit(daemon.store) < due and not deleting.done():
            os.sched_yield()
        daemon.crash_and_restart()
        with contextlib.suppress(gpuops.Error):
            deleting.result()
        assert len(records) == len(kept) and records.delete(gone) == 0
        for some in np.array_split(kept, 50):
            assert np.array_equal(records.get(some)["v"][:, -1], some)
