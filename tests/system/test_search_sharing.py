"""Searches that share a pass: with each other, with writers, and with clients that go away."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import gpuops
import numpy as np
import pytest
from brute_force import check
from harness import BACKEND, wait_until
from workloads import exit_status, fork

METRICS = "dot", "cosine", "l2"
# Enough for a pass of several slices.
COUNT, WIDTH = (2_500_000, 8) if BACKEND == "cuda" else (60_000, 32)
RANDOM = np.random.default_rng(3)


def normal(*shape):
    return RANDOM.standard_normal(shape, "f4")


@pytest.fixture
def own(start_daemon):
    return start_daemon()


@pytest.fixture(scope="module")
def rows():
    """The second half repeats the first, so every score is tied across the pass."""
    return np.tile(normal(COUNT // 2, WIDTH).astype("f2"), (2, 1))


def in_threads(daemon, *tasks):
    """Runs each task with a connection of its own."""

    def run(task):
        with daemon.connect(timeout=60) as gpu:
            return task(gpu)

    with ThreadPoolExecutor(len(tasks)) as pool:
        return list(pool.map(run, tasks))


def slices_and_queries(daemon):
    histogram = daemon.query("metrics")["histograms"]["scan_batch_queries"]
    return np.array([sum(histogram["counts"]), histogram["sum"]])


def wait_for_pass(daemon):
    wait_until(lambda: slices_and_queries(daemon).any(), what="the first slice")


def start_endless_search(daemon, gpu, **options):
    """Minutes of work on a CPU, and seconds on a GPU."""
    queries = gpu.zeros((1_000_000, WIDTH), "f16")
    search = gpu.prepare("search(x, q, 1)")
    job = search.submit(x=gpu.named("rows"), q=queries, place="device", **options)
    wait_for_pass(daemon)
    return job


def test_different_searches_share_slices_and_get_their_own_answers(own, rows):
    tenant = (np.arange(COUNT) % 5).astype("u1")
    askers, alone = [], []
    with own.connect() as gpu:
        gpu.put_all({"rows": rows, "tenant": tenant})
        for i in range(10):
            query, k, metric = normal(WIDTH), (1, 10, 75, 2000)[i % 4], METRICS[i % 3]
            count = COUNT - (i % 5 == 1) * (COUNT // 3 + i)
            where = f", where=tenant[:{count}] == {i // 2}" if i % 2 else ""
            text = f'search(x[:{count}], q, {k}, metric="{metric}"{where})'

            def ask(gpu, text=text, query=query, where=where):
                names = {"tenant": gpu.named("tenant")} if where else {}
                return gpu.eval(text, names, x=gpu.named("rows"), q=query)

            askers.append(lambda gpu, ask=ask: [ask(gpu) for _ in range(10)])
            alone.append(ask(gpu))
            mask = tenant[:count] == i // 2 if where else True
            check(alone[-1], rows[:count], query, k, metric, mask)
    before = slices_and_queries(own)
    for answers, expected in zip(in_threads(own, *askers), alone, strict=True):
        for answer in answers:
            np.testing.assert_array_equal(answer, expected)
    slices, queries = slices_and_queries(own) - before
    assert queries > slices


@pytest.mark.parametrize("text", ["search(x, q, 5)", "search(x, q * 2 - q, 5)"])
def test_one_connections_searches_share_slices(own, rows, text):
    queries = normal(200, WIDTH)
    with own.connect(timeout=60) as gpu:
        gpu.put("rows", rows)
        search, x = gpu.prepare(text), gpu.named("rows")
        jobs = [search.submit(x=x, q=query) for query in queries]
        together = [job.wait() for job in jobs]
        slices, searched = slices_and_queries(own)
        assert searched > 2 * slices
        for query, (scores, found) in zip(queries[::10], together[::10], strict=True):
            alone = search(x=x, q=query)
            assert scores.tolist() == alone[0].tolist() and found.tolist() == alone[1].tolist()


def test_one_connections_searches_and_changes_keep_their_order(own, rows):
    with own.connect(timeout=60) as gpu:
        gpu.put("rows", rows)
        x, query = gpu.named("rows"), np.ones(WIDTH, "f4")
        search, change = gpu.prepare("search(x, q, 1)[0]"), gpu.prepare("x * 0 + s")
        chained = gpu.prepare("search(x, ones(n, f32) * q[0], 1)[0]")
        jobs, best = [], gpu.zeros(1, "f32")
        for number in range(1, 6):
            change.submit(x=x, s=number, out=x)
            search.submit(x=x, q=query, out=best)
            jobs += [chained.submit(x=x, q=best, n=WIDTH), search.submit(x=x, q=query)]
        expected = [(number * WIDTH) ** power for number in range(1, 6) for power in (2, 1)]
        assert [job.wait()[0] for job in jobs] == expected


def test_more_queries_than_a_pass_holds(own):
    rows, batches = normal(3000, 8), [normal(size, 8) for size in [15] * 80 + [300] * 4]
    connections = [own.connect() for _ in batches]
    connections[0].put("rows", rows)
    jobs = [
        gpu.prepare("search(x, q, 3)").submit(x=gpu.named("rows"), q=queries)
        for gpu, queries in zip(connections, batches, strict=True)
    ]
    for job, queries, gpu in zip(jobs, batches, connections, strict=True):
        check(job.wait(60), rows, queries, 3)
        gpu.close()
    assert own.counter("search_queries") == sum(map(len, batches))


@pytest.mark.parametrize("change", ["append", "set", "put"])
def test_each_search_sees_one_snapshot_while_another_client_writes(own, rows, change):
    """Version v has three rows of all v + 10, which win, among others that are filtered out."""
    query, versions, acknowledged = np.ones(WIDTH, "f4"), 12, [0]
    spread = np.array([1, COUNT // 2 + 1, COUNT - 3])
    alive = np.ones(COUNT, bool)
    alive[spread + 1] = False

    def version(number):
        made = rows.copy()
        made[spread], made[spread + 1] = number + 10, 1000
        return made

    def expected(number):
        return COUNT + 4 * number + np.arange(-3, 0) if change == "append" and number else spread

    def write(gpu):
        try:
            for number in range(1, versions + 1):
                winners = np.full((4, WIDTH), number + 10, "f2")
                if change == "append":
                    gpu.append({"rows": winners, "alive": np.arange(4) > 0})
                elif change == "set":
                    gpu.set("rows", spread, winners[:3])
                else:
                    gpu.put("rows", version(number))
                acknowledged[0] = number
                gpu.search("rows", query, 1)
        finally:
            written.set()

    def read(gpu):
        finished = False
        while not finished:
            finished, at_least = written.is_set(), acknowledged[0]
            scores, found = gpu.search("rows", query, 3, where="a", a=gpu.named("alive"))
            number = int(scores[0]) // WIDTH - 10
            assert at_least <= number <= versions
            np.testing.assert_array_equal(scores, [(number + 10) * WIDTH] * 3)
            np.testing.assert_array_equal(found, expected(number))

    written = threading.Event()
    with own.connect() as gpu:
        gpu.put_all({"rows": version(0), "alive": alive})
        in_threads(own, write, read, read, read, read)
        query = normal(WIDTH)
        check(gpu.search("rows", query, 20, "l2"), gpu.get("rows"), query, 20, "l2")


def test_rows_masks_and_queries_that_change_in_mid_pass(own):
    with own.connect() as gpu:
        arrays = gpu.shared((20_000, 24), "f16"), gpu.shared((70, 24)), gpu.shared(20_000, bool)
        search = gpu.prepare('search(x, q, 50, metric="cosine", where=m)')
        for _ in range(5):
            job = search.submit(dict(zip("xqm", arrays, strict=True)))
            while not job.done():
                for array in arrays:
                    array.view("u1").flat = RANDOM.integers(0, 256, 1021, "u1") & 0xBF
            found = job.wait()[1]
            assert found.min() >= -1 and found.max() < 20_000
        check(gpu.search(arrays[0], arrays[1][0], 5), arrays[0], arrays[1][0], 5)


@pytest.mark.parametrize("status", ["CANCELLED", "DEADLINE"])
def test_a_stopped_search_ends_and_the_others_go_on(own, rows, status):
    with own.connect() as gpu, own.connect() as other:
        gpu.put("rows", rows)
        job = start_endless_search(own, gpu, deadline=0.3 if status == "DEADLINE" else None)
        query = normal(WIDTH)
        beside = other.search("rows", query, 10)
        if status == "CANCELLED":
            job.cancel()
        with pytest.raises(gpuops.Error) as caught:
            job.wait(20)
        assert caught.value.status == gpuops.Status[status]
        check(beside, rows, query, 10)
        np.testing.assert_array_equal(gpu.search("rows", query, 10), beside)


def test_a_client_killed_in_mid_pass(start_daemon, rows):
    daemon, query = start_daemon(idle_slab_seconds=0), normal(WIDTH)
    with daemon.connect() as gpu:
        gpu.put("rows", rows)
    with daemon.leaving_nothing(), daemon.connect() as gpu:
        victim = fork(lambda: start_endless_search(daemon, gpu).wait())
        try:
            wait_for_pass(daemon)
            job = gpu.prepare("search(x, q, 10)").submit(x=gpu.named("rows"), q=query)
        finally:
            os.kill(victim, signal.SIGKILL)
        assert exit_status(victim) == -signal.SIGKILL
        check(job.wait(20), rows, query, 10)
    assert daemon.counter("search_queries") == 1


@pytest.mark.root
def test_another_user_joins_the_same_pass(own, rows):
    query = normal(WIDTH)

    def visit():
        with own.connect() as visitor:
            check(visitor.search("root/rows", query, 10), rows, query, 10)

    with own.connect() as gpu:
        gpu.put("rows", rows)
        gpu.share("rows", "all")
        job = start_endless_search(own, gpu)
        assert exit_status(fork(visit, uid=60001)) == 0
        job.cancel()
    histogram = own.query("metrics")["histograms"]["scan_batch_queries"]
    assert histogram["counts"][histogram["bounds"].index(256)], "no slice had 129 queries"


def test_many_processes_search_one_copy(own):
    rows, queries = normal(100_000, 128), normal(6, 128)

    def search(query):
        with own.connect() as visitor:
            check(visitor.search("rows", query, 3000), rows, query, 3000)

    with own.connect() as gpu:
        gpu.put("rows", rows)
        searchers = [fork(lambda query=query: search(query)) for query in queries]
        assert [exit_status(pid) for pid in searchers] == [0] * len(queries)
        # The pool keeps idle slabs for a while, so it would still show a second copy.
        assert rows.nbytes <= gpu.query("status")["memory"]["pool"] < 2 * rows.nbytes


def test_removing_the_rows_in_mid_pass(own, rows):
    with own.connect() as gpu, own.connect() as other:
        gpu.put("rows", rows)
        queries = np.tile(normal(WIDTH), (400, 1))
        job = gpu.prepare("search(x, q, 4)").submit(x=gpu.named("rows"), q=queries)
        wait_for_pass(own)
        other.remove("rows")
        other.put("others", np.zeros_like(rows))
        scores, found = job.wait(60)
        check((scores[-1], found[-1]), rows, queries[-1], 4)
        assert (found == found[-1]).all()
