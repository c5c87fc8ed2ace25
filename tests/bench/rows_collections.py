"""A collection of 1M x 384 f16: upserts beside SQLite's, and search beside a plain matrix's."""

import contextlib
import multiprocessing
import sqlite3
import time

import numpy as np
from harness import Daemon, wait_until
from load import load
from timing import is_wanted, median_seconds, row

ROWS, WIDTH, K = 1_000_000, 384, 10
WRITERS, CLIENTS = 16, 64
RECORD_BYTES = 8 + 2 * WIDTH
COLUMNS = {"id": "i64", "vector": ("f16", WIDTH)}
RANDOM = np.random.default_rng(7)
# A key's vector is one of these times a pattern of signs, so any process can write it again.
VECTORS = RANDOM.standard_normal((1000, WIDTH), "f4").astype(np.float16)
SIGNS = RANDOM.choice(np.float16([-1, 1]), (ROWS // 1000, WIDTH))
PROCESSES = multiprocessing.get_context("fork")


def vector_of(key):
    return VECTORS[key % 1000] * SIGNS[key // 1000]


def vectors_of(gpu, keys):
    return gpu.eval("v[k % 1000] * s[k // 1000]", v=VECTORS, s=SIGNS, k=keys, place="device")


def fill(gpu, name, count, **options):
    records = gpu.collection(name, "id", COLUMNS, **options)
    records.upsert(id=np.arange(count), vector=vectors_of(gpu, np.arange(count)))
    return records


@contextlib.contextmanager
def writing(connect, count, rate=None):
    """Runs so many writers meanwhile. Gives a list, which then holds their upserts a second."""
    ready, done = PROCESSES.Barrier(count + 1), PROCESSES.RawValue("b")
    counts, outcome = PROCESSES.RawArray("q", count), []

    def write(writer):
        upsert = connect()
        keys = np.random.default_rng(writer).integers(ROWS, size=1 << 16).tolist()
        ready.wait()
        start = time.perf_counter()
        while not done.value:
            key = keys[counts[writer] % len(keys)]
            upsert(key, vector_of(key))
            counts[writer] += 1
            if rate:
                due = start + (counts[writer] + writer / count) * count / rate
                time.sleep(max(0, due - time.perf_counter()))

    writers = [PROCESSES.Process(target=write, args=[writer]) for writer in range(count)]
    for writer in writers:
        writer.start()
    try:
        ready.wait(30)
        start = time.perf_counter()
        yield outcome
        outcome.append(sum(counts) / (time.perf_counter() - start))
    finally:
        done.value = True
        for writer in writers:
            writer.join()
    assert not any(writer.exitcode for writer in writers)


def connect_to_collection(daemon):
    records = daemon.connect(spin=False).collection("records")
    return lambda key, vector: records.upsert(id=key, vector=vector)


def connect_to_sqlite(path):
    database = sqlite3.connect(path, timeout=60, isolation_level=None)
    database.execute("PRAGMA synchronous = FULL")
    replace = "INSERT OR REPLACE INTO records VALUES (?, ?)"
    return lambda key, vector: database.execute(replace, (key, vector.tobytes()))


def upsert_rows(daemon, seconds):
    path = daemon.folder / "records.sqlite"
    with contextlib.closing(sqlite3.connect(path, isolation_level=None)) as database:
        # A tenth of the rows, to save time, which can only favour SQLite.
        keys = f"SELECT 0 UNION ALL SELECT id + 10 FROM keys WHERE id + 10 < {ROWS}"
        database.executescript(f"""
            CREATE TABLE records (id INTEGER PRIMARY KEY, vector BLOB);
            WITH keys(id) AS ({keys})
            INSERT INTO records SELECT id, zeroblob({2 * WIDTH}) FROM keys;
            PRAGMA journal_mode = WAL;
        """)
    with writing(lambda: connect_to_sqlite(path), WRITERS) as theirs:
        time.sleep(seconds)
    with writing(lambda: connect_to_collection(daemon), WRITERS) as ours:
        time.sleep(seconds)
    name = f"upserts of one record, {WRITERS} writers"
    yield row(name, "upserts/s", ours[0], "SQLite, WAL and FULL", theirs[0], (">=", 1))


def search_rows(daemon, gpu, records, seconds):
    gpu.put("matrix", vectors_of(gpu, np.arange(ROWS)), take=True, temporary=True)
    hits, (scores, found) = records.search("vector", SIGNS[0], K), gpu.search("matrix", SIGNS[0], K)
    assert np.array_equal(hits["id"], found) and np.array_equal(hits["score"], scores)
    sizes = "-k", K, "--clients", CLIENTS, "--duration", seconds, "--warmup", 0.1
    plain = "a plain matrix", load(daemon, "search", "matrix", *sizes)["rate"]
    gpu.remove("matrix")
    alone = load(daemon, "records", "records", *sizes)["rate"]
    yield row(f"search of records, {CLIENTS} processes", "queries/s", alone, *plain, (">=", 0.9))
    with writing(lambda: connect_to_collection(daemon), WRITERS, rate=1000) as written:
        beside = load(daemon, "records", "records", *sizes)["rate"]
    yield row("  beside 1,000 upserts a second", "queries/s", beside, *plain, (">=", 0.7))
    yield row("  those upserts", "upserts/s", written[0], target=(">=", 950))


def scaling_rows(gpu):
    """Without the wait for the disk, which would hide the rest."""

    def upsert_us(records, count):
        keys = iter(RANDOM.integers(count, size=1 << 20).tolist())
        return 1e6 * median_seconds(lambda: records.upsert(id=next(keys), vector=VECTORS[0]), 0.15)

    times = []
    for count in ROWS, ROWS // 10:
        times.append(upsert_us(fill(gpu, "sized", count, temporary=True), count))
        gpu.remove("sized")
    yield row("an upsert among 1M records", "us", times[0], "100,000 records", times[1], ("<=", 2))


def churn_rows(daemon, gpu, records):
    """Ten changes for each record: each turn deletes a fiftieth of them, and upserts twice that."""
    unsynced = gpu.collection("records", sync=False)
    for _ in range(10 * 50 // 3 + 1):
        keys = RANDOM.integers(ROWS, size=2 * ROWS // 50)
        unsynced.delete(keys[::2])
        unsynced.upsert(id=keys, vector=vectors_of(gpu, keys))
    gpu.sync()
    assert len(records) == ROWS
    np.testing.assert_array_equal(records.get(keys[:9])["vector"], vector_of(keys[:9]))

    def held():
        return gpu.query("status")["memory"]

    wait_until(lambda: held()["pool"] - held()["used"] < 16 << 20, what="the return of idle slabs")
    live = "the live records", ROWS * RECORD_BYTES / 2**20
    disk = sum(file.stat().st_blocks * 512 for file in daemon.state.rglob("*"))
    yield row("device memory after 10M changes", "MiB", held()["pool"] / 2**20, *live, ("<=", 2))
    yield row("  disk", "MiB", disk / 2**20, *live, ("<=", 2))


def rows(options):
    seconds = 0.5 if options.quick else 1
    with Daemon(idle_slab_seconds=1) as daemon, daemon.connect() as gpu:
        records = fill(gpu, "records", ROWS)
        if is_wanted(options, "search"):
            yield from search_rows(daemon, gpu, records, seconds)
        if is_wanted(options, "upserts"):
            yield from upsert_rows(daemon, seconds)
        if is_wanted(options, "scaling"):
            yield from scaling_rows(gpu)
        if is_wanted(options, "churn"):
            yield from churn_rows(daemon, gpu, records)
