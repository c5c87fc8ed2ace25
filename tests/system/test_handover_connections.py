"""A planned handover keeps every connection as it is, so that no client notices."""

import json
import mmap
import os
import resource
import signal
import subprocess
import time

import numpy as np
import pytest
from descriptor_store import DaemonWithStore, hand_over, handing_over
from harness import BACKEND, PREFIX, Daemon, wait_until
from numpy.random import default_rng
from numpy.testing import assert_array_equal
from wire import HEADER, Wire, inline, messages, status_name, to_numpy
from workloads import LONG, LONG_INPUT, exit_status, fork, sealed_memory, wait_for_device

MIB = 1 << 20
# A GPU takes most of a second for each start.
HANDOVERS = int(os.environ.get("GPUOPS_HANDOVERS", 30 if BACKEND == "cpu" else 5))


def restart(daemon):
    """As `systemctl restart` does it."""
    daemon.process.send_signal(signal.SIGINT)
    assert daemon.process.wait(60) == 0, daemon.log()
    daemon.start()


@pytest.fixture(
    params=[(Daemon, hand_over), (DaemonWithStore, restart)], ids=["sigusr2", "restart"]
)
def planned(request):
    """A daemon, and a function that hands it over."""
    kind, hand_over = request.param
    with kind(drain_seconds=0, idle_slab_seconds=0) as daemon:
        yield daemon, lambda: hand_over(daemon)
        assert "cannot keep" not in daemon.log()


def client_row(daemon, label):
    return next(row for row in daemon.query("clients")["clients"] if row["label"] == label)


def block(wire):
    """Leaves so large a reply unread that the connection's later jobs wait."""
    x = np.arange(MIB // 4, dtype=np.int32)
    wire.send(run={"expression": "x", "args": [inline(x, "x")]})
    return x


def test_a_result_that_is_ready_is_delivered(planned):
    daemon, hand_over = planned
    with daemon.connect(label="waiter") as gpu:
        job = gpu.prepare("arange(n)").submit(n=MIB)
        wait_until(lambda: client_row(daemon, "waiter")["device_bytes"] >= 8 * MIB)
        hand_over()
        assert_array_equal(job.wait(), np.arange(MIB))


def test_dropped_jobs_run(planned):
    daemon, hand_over = planned
    with daemon.connect() as gpu:
        program = gpu.prepare(LONG)
        x = gpu.device(LONG_INPUT[::16])
        for i in range(6):
            program.submit(x=x, out=gpu.named(f"n{i}"))
        hand_over()
        wait_until(lambda: len(daemon.query("arrays")) == 6)


def test_device_and_shared_arrays_keep_their_values_and_leak_nothing(planned):
    daemon, hand_over = planned
    random = default_rng(1)
    values = [random.integers(0, 256, n, np.uint8) for n in (0, 1, 300, MIB, MIB + 1, 5 * MIB)]
    with daemon.leaving_nothing(), daemon.connect() as gpu, daemon.connect() as other:
        arrays = [(each.device(v), v) for v in values for each in (gpu, other)]
        shared = gpu.shared(5 * MIB, "uint8")
        for number in range(1, 3):
            del arrays[3]
            used = daemon.query("status")["memory"]["used"]
            hand_over()
            assert daemon.query("status")["memory"]["used"] == used
            arrays += [(gpu.device(v[::-1]), v[::-1]) for v in values]
            gpu.eval("x + 1", x=shared, out=shared)
            assert (shared == number).all()
            for array, expected in arrays:
                assert_array_equal(array.numpy(), expected)
        gpu.put("taken", arrays[8][0], take=True)
        hand_over()
        assert_array_equal(gpu.get("taken"), arrays[8][1])
        gpu.remove("taken")
        del arrays, array, shared


def test_a_plain_socket_goes_on_in_the_middle_of_everything(planned):
    daemon, hand_over = planned
    file, memory = sealed_memory(mmap.PAGESIZE)
    with file, Wire(daemon.socket) as wire, Wire(daemon.socket, hello=False) as silent:
        program = wire.call(prepare={"expression": "x * 2"}).handle
        released = wire.call(new_array={"dtype": 4, "shape": [1]}).handle
        wire.call(release={"handles": [released]})
        x = block(wire)
        wait_until(lambda: client_row(daemon, "wire")["requests"] == 5)
        double = {"program": program, "args": [inline(x[:3], "x")]}
        wire.send(run=double)
        wire.send(fd=file.fileno(), add_region={})
        wire.send_bytes(b"\x0a\x7f")
        last = messages()["gpuops.Request"](run=double).SerializeToString()
        wire.socket.sendall(HEADER.pack(len(last), wire.last_id + 1, 0) + last[:5])
        wire.last_id += 1
        hand_over()
        hand_over()
        wire.socket.sendall(last[5:])

        numbers, replies = zip(*(wire.receive() for _ in range(5)), strict=True)
        assert numbers == tuple(range(5, 10))
        statuses = [status_name(reply) for reply in replies]
        assert statuses == ["OK", "OK", "OK", "PROTOCOL", "OK"]
        assert_array_equal(to_numpy(replies[0].values[0]), x)
        assert to_numpy(replies[4].values[0]).tolist() == [0, 2, 4]
        assert replies[2].handle > released
        result = {"region": replies[2].handle, "dtype": 4, "shape": [3]}
        wire.call(run=double | {"results": [result]})
        assert np.frombuffer(memory, np.int32)[:3].tolist() == [0, 2, 4]
        assert status_name(silent.ask(query={"topic": "status"})) == "PROTOCOL"


def test_others_are_served_while_it_waits_for_a_long_job(start_daemon):
    daemon = start_daemon(drain_seconds=0)
    length = min(4 * len(LONG_INPUT), MIB)
    with Wire(daemon.socket) as wire, daemon.connect() as gpu:
        long = {"expression": LONG, "args": [inline(np.resize(LONG_INPUT, length), "x")]}
        first = wire.send(run=long, priority="BATCH")
        wire.send(query={"topic": "status"}, deadline_ms=1)
        cancelled = wire.send(query={"topic": "status"})
        wire.send(query={"topic": "status"})
        wait_for_device(daemon)
        with handing_over(daemon):
            daemon.process.send_signal(signal.SIGUSR2)
            wait_until(lambda: "handing over" in daemon.log())
            for i in range(20):
                assert gpu.eval("x + 1", x=i) == i + 1
            assert daemon.query("status")["healthy"]
            wire.call(cancel={"request": cancelled})
            assert daemon.log().count(" serves ") == 1
            wire.call(cancel={"request": first})
        replies = [wire.receive()[1] for _ in range(4)]
        assert [status_name(r) for r in replies] == ["CANCELLED", "DEADLINE", "CANCELLED", "OK"]
        assert json.loads(replies[3].text)["healthy"]


def test_a_job_that_outlasts_drain_seconds_ends_well(planned):
    daemon, hand_over = planned
    x = LONG_INPUT[::4]
    with daemon.connect(label="slow") as gpu:
        job = gpu.prepare(LONG).submit(x=x)
        wait_until(lambda: job.done() or client_row(daemon, "slow")["jobs"])
        hand_over()
        np.testing.assert_allclose(job.wait()[-1], np.sin(x[-1] * x).sum(), rtol=1e-4)


def test_lower_quotas_take_nothing_away(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as first, daemon.connect() as gpu:
        x, shared = gpu.device(np.ones(8 * MIB, np.uint8)), gpu.shared(8 * MIB, "uint8")
        daemon.configure(device_memory="2M", pinned_memory="1M", connections=1, max_connections=1)
        hand_over(daemon)
        gpu.eval("x", x=x, out=shared)
        assert shared.all() and first.query("status")["clients"] == 2


def test_more_descriptors_than_one_message_holds(start_daemon):
    daemon = start_daemon()
    wires = [Wire(daemon.socket) for _ in range(300)]
    hand_over(daemon)
    for i, wire in enumerate(wires):
        with wire:
            assert wire.eval("x + 1", x=i) == i + 1


def test_a_connection_that_cannot_be_kept_gets_a_farewell_and_the_others_go_on(start_daemon):
    daemon = start_daemon()
    with Wire(daemon.socket) as modest, Wire(daemon.socket) as greedy:
        for _ in range(40):
            greedy.call(new_array={"dtype": 6, "shape": [2 * MIB]})
        limit = max(map(int, os.listdir(f"/proc/{daemon.process.pid}/fd"))) + 10
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
        with handing_over(daemon):
            daemon.process.send_signal(signal.SIGUSR2)
        assert status_name(greedy.receive()[1]) == "NO_DAEMON"
        assert modest.eval("x + 1", x=1) == 2
    assert "cannot keep a connection" in daemon.log()


def small_jobs(daemon, gpu, random, turn):
    x = random.integers(0, 1000, 100, np.int32)
    for _ in range(50):
        assert_array_equal(gpu.eval("x + 1", x=x), x + 1)


def large_results(daemon, gpu, random, turn):
    n = int(random.integers(MIB // 4, MIB))
    assert_array_equal(gpu.eval("arange(n)", n=n), np.arange(n))


def streamed_puts(daemon, gpu, random, turn):
    x = random.integers(0, 256, random.integers(5 * MIB, 20 * MIB), np.uint8)
    gpu.put("streamed", x)
    assert np.array_equal(gpu.get("streamed"), x)


def appends(daemon, gpu, random, turn):
    if not turn:
        gpu.put("log", np.zeros(0, np.int64))
    assert gpu.append({"log": turn}) == turn


def dropped_jobs(daemon, gpu, random, turn):
    if not turn:
        gpu.put("count", 0)
    step, count = gpu.prepare("n + 1"), gpu.named("count")
    for _ in range(6):
        step.submit(n=count, out=count)
    assert gpu.get("count") == 6 * (turn + 1)


def printing(daemon, gpu, random, turn):
    n = int(random.integers(200_000, 700_000))
    command = [PREFIX / "bin/gpuopsctl", "--socket", daemon.socket, "eval", f"arange({n})"]
    assert subprocess.check_output(command).split() == [b"%d" % i for i in range(n)]


def test_busy_processes_notice_none_of_many_handovers(start_daemon):
    tasks = [small_jobs, large_results, streamed_puts, appends, dropped_jobs, printing]
    daemon = start_daemon(drain_seconds=0)
    counts = np.frombuffer(mmap.mmap(-1, 8 * (len(tasks) + 1)), np.int64)
    turns, stop = counts[:-1], counts[-1:]

    def work(place):
        random = default_rng(place)
        with daemon.connect(timeout=60) as gpu:
            # It would be gone if the library had had to connect anew.
            witness = gpu.device([place])
            while not stop[0]:
                tasks[place](daemon, gpu, random, int(turns[place]))
                turns[place] += 1
            assert witness.numpy() == [place]

    workers = [fork(lambda place=place: work(place)) for place in range(len(tasks))]
    try:
        wait_until(turns.all, 60, "a turn of every worker")
        for pause in default_rng(7).uniform(0, 0.1, HANDOVERS):
            time.sleep(pause)
            hand_over(daemon)
    finally:
        stop[0] = 1
        statuses = [exit_status(pid) for pid in workers]
    assert statuses == [0] * len(tasks), daemon.log()
    with daemon.connect() as gpu:
        assert_array_equal(gpu.get("log"), np.arange(turns[tasks.index(appends)]))
