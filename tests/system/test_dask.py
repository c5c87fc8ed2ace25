"""gpuops.dask and the sharded search, on a Dask cluster at loopback addresses.

A node is an address with a folder. Its workers run in that folder, and find its daemons there.
"""

import contextlib
import os
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import gpuops
import numpy as np
import pytest
from harness import PRIVATE, ROOT, Daemon, wait_until

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.skipif("GPUOPS_SANITIZE" in os.environ, reason="adds only Python")

EXAMPLE = runpy.run_path(str(ROOT / "client/examples/sharded_search.py"))
Sharded = EXAMPLE["ShardedCollection"]
COLUMNS = {"id": "S8", "vector": ("f16", 16), "year": "i16"}
NODES = {"127.0.0.2": 2, "127.0.0.3": 1}
SOCKETS = "*.sock"


class Cluster:
    def __init__(self, stack, folder):
        self.stack, self.folder, self.served_by = stack, folder, {}
        options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "n_workers": 0}
        scheduler = distributed.LocalCluster(**options, scheduler_kwargs={"dashboard": False})
        self.client = stack.enter_context(distributed.Client(stack.enter_context(scheduler)))
        self.workers = {}
        for host, count in NODES.items():
            (folder / host).mkdir()
            (folder / host / "stopped.sock").symlink_to("absent")
            self.start_worker(host)
            for number in range(count):
                daemon = stack.enter_context(Daemon())
                (folder / host / f"{number}.sock").symlink_to(daemon.socket)
                self.served_by[daemon.process.pid] = host
        self.client.wait_for_workers(len(NODES), 120)
        self.daemons = gpuops.dask.daemons(self.client, SOCKETS)

    def start_worker(self, host, folder=None):
        command = [sys.executable, "-m", "distributed.cli.dask_worker", "--no-nanny"]
        command += ["--host", host, "--dashboard-address", f"{host}:0", "--no-dashboard"]
        command += ["--nthreads=2", "--local-directory=.", self.client.scheduler.address]
        env = os.environ | {"PYTHONPATH": str(PRIVATE / "python")}
        worker = subprocess.Popen(command, cwd=folder or self.folder / host, env=env)
        self.workers[folder or host] = self.stack.enter_context(worker)
        self.stack.callback(worker.kill)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield Cluster(stack, tmp_path_factory.mktemp("dask"))


def records(seed, ids):
    random = np.random.default_rng(seed)
    vectors, years = random.standard_normal((len(ids), 16)), random.integers(0, 30, len(ids))
    return {"id": [f"é{i}" for i in ids], "vector": vectors, "year": years}


def lists(hits):
    return {name: values.tolist() for name, values in hits.items()}


def test_a_function_runs_on_its_daemons_node(cluster):
    def where(gpu):
        return gpu.query("status")["pid"], os.path.basename(os.getcwd())

    assert len(cluster.daemons) == 3
    assert dict(each.submit(where).result(60) for each in cluster.daemons) == cluster.served_by


def test_a_daemon_that_several_hosts_reach_is_listed_once(cluster):
    found = gpuops.dask.daemons(cluster.client, cluster.folder / "127.0.0.3" / SOCKETS)
    assert [each.hosts for each in found] == [tuple(NODES)]


def test_workers_of_one_host_may_have_different_daemons_at_one_path(cluster, tmp_path):
    with Daemon() as own:
        (tmp_path / "0.sock").symlink_to(own.socket)
        cluster.start_worker("127.0.0.3", tmp_path)
        try:
            cluster.client.wait_for_workers(len(NODES) + 1, 120)
            found = gpuops.dask.daemons(cluster.client, f"/proc/self/cwd/{SOCKETS}")
            pids = []
            for each in found:
                tasks = [each.submit(lambda gpu: gpu.query("status")["pid"]) for _ in range(12)]
                pids += {task.result(60) for task in tasks}
            assert sorted(pids) == sorted([*cluster.served_by, own.process.pid])
        finally:
            cluster.workers[tmp_path].kill()
            wait_until(lambda: len(cluster.client.nthreads()) == len(NODES), 60)


def test_errors_name_their_cause(cluster):
    with pytest.raises(gpuops.Error, match="none of 2 Dask workers has a socket at none"):
        gpuops.dask.daemons(cluster.client, "none")
    with pytest.raises(gpuops.Error, match="absent") as raised:
        cluster.daemons[0].submit(lambda gpu: gpu.get("absent")).result(60)
    assert raised.value.status == gpuops.Status.NOT_FOUND


def test_the_shards_give_one_daemons_answer(cluster, start_daemon):
    whole = start_daemon().connect().collection("docs", "id", COLUMNS)
    for docs in (whole, Sharded(cluster.daemons, "docs", "id", COLUMNS)):
        docs.upsert(**records(1, range(900)))
    sharded = Sharded(cluster.daemons[::-1], "docs", "id", COLUMNS)
    for docs in (whole, sharded):
        docs.upsert(**records(2, range(600, 1000)))
        docs.upsert(**records(3, [5]))
        docs.delete([f"é{i}" for i in range(100, 200)])
        docs.delete(["é7"])
    assert len(sharded) == len(whole) == 899
    sizes = [each.submit(lambda gpu: len(gpu.collection("docs"))) for each in cluster.daemons]
    assert min(size.result(60) for size in sizes) > 200

    query = np.random.default_rng(4).standard_normal(16)
    for k, metric, where in [
        (10, "dot", None),
        (1, "cosine", None),
        (50, "l2", "year > 20"),
        (200, "cosine", "year == 3"),
        (5, "dot", "year < 0"),
    ]:
        search = "vector", query, k, metric
        expected = whole.search(*search, where=where, select=["year"])
        assert lists(sharded.search(*search, where=where, select=["year"])) == lists(expected)

    with pytest.raises(RuntimeError, match="not the shards of docs"):
        Sharded(cluster.daemons[:2], "docs", "id", COLUMNS)


def test_the_example_runs(cluster, capsys):
    EXAMPLE["main"](cluster.client.scheduler.address, SOCKETS)
    assert capsys.readouterr().out == "10000 records in 3 shards; the nearest to number 42 is 42\n"


def test_a_search_outlives_a_nodes_only_worker(cluster):
    docs = Sharded(cluster.daemons, "kept", "id", COLUMNS, timeout=120)
    docs.upsert(**records(5, range(300)))
    search = "vector", np.ones(16), 20
    before = lists(docs.search(*search))

    host, started = "127.0.0.3", cluster.folder / "started"

    def hang_once(gpu):
        if not started.exists():
            started.touch()
            time.sleep(600)
        return gpu.query("status")["pid"]

    running = next(each for each in cluster.daemons if each.hosts == (host,)).submit(hang_once)
    wait_until(started.exists, 60)
    cluster.workers[host].kill()
    cluster.workers[host].wait()

    docs.timeout = 0.2
    with pytest.raises(TimeoutError):
        docs.search(*search)
    docs.timeout = 120
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(docs.search, *search)
        cluster.start_worker(host)
        assert lists(waiting.result()) == before
    assert cluster.served_by[running.result(120)] == host
