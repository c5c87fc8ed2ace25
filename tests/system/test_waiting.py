"""A job that has to wait, for a worker, for staging or for memory, holds up nobody else."""

import asyncio
import contextlib
import os
import resource
import select
import signal
import socket
import threading
import time
from pathlib import Path

import gpuops.aio
import numpy as np
import pytest
from harness import BACKEND, wait_until
from slow_calls import SlowDaemon
from wire import Wire, inline, status_name, to_numpy
from workloads import LONG, LONG_INPUT, check_served, exit_status, fork

LARGE = {"dtype": "U8", "shape": [32 << 20]}


@pytest.fixture
def slow():
    daemon = SlowDaemon(backend="cpu", idle_slab_seconds=0, device_memory="48M")
    with daemon, daemon.connect() as gpu:
        # So that a small job needs no new slab.
        keeps_a_slab = gpu.eval("arange(4)", place="device")
        yield daemon
        del keeps_a_slab


def has_reply(wire):
    return bool(select.select([wire.socket], [], [], 0)[0])


def waiting_for(daemon):
    return [client["waiting_for"] for client in daemon.query("clients")["clients"]]


def answer(wire):
    reply = wire.receive()[1]
    assert status_name(reply) == "OK", reply.message
    return reply


def put(wire, name):
    wire.send(store={"values": [inline(np.arange(3), name)]})


def wire_of(daemon, uid):
    os.seteuid(uid)
    try:
        return Wire(daemon.socket)
    finally:
        os.seteuid(0)


def worker_names(daemon):
    threads = Path(f"/proc/{daemon.process.pid}/task").iterdir()
    names = {(thread / "comm").read_text().strip() for thread in threads}
    return {name for name in names if name.startswith("worker")}


def test_no_worker_starts_before_it_is_needed(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as gpu:
        assert gpu.eval("x + 1", x=np.arange(3)).tolist() == [1, 2, 3]
    assert worker_names(daemon) <= {"worker-close"}


@pytest.mark.parametrize("call", ["getpwuid_r", "getgrnam_r"])
def test_only_the_client_that_asked_waits_for_the_name_service(slow, call):
    with Wire(slow.socket) as wire:
        with slow.holding(call) as wait_for_call:
            put(wire, "x")
            if call == "getgrnam_r":
                answer(wire)
                wire.send(share={"named": "x", "audience": "group:root"})
            wait_for_call()
            check_served(slow)
            assert not has_reply(wire)
        answer(wire)
    assert slow.query("arrays")[0]["sharing"] == ("none" if "pw" in call else "group:root")


def test_clients_are_served_while_a_reload_waits_for_the_name_service(slow):
    slow.configure(sections="[user root]\nnames = 7\n")
    with slow.holding("getpwnam_r") as wait_for_call:
        slow.process.send_signal(signal.SIGHUP)
        wait_for_call()
        check_served(slow)
        assert "reloaded" not in slow.log()
    wait_until(lambda: "reloaded" in slow.log())


def test_a_long_plan_is_made_by_a_worker_and_a_short_one_is_not(start_daemon):
    daemon = start_daemon()
    x = np.linspace(1, 2, 50)
    with daemon.connect() as gpu:
        np.testing.assert_allclose(gpu.eval("sum((x - mean(x)) ** 2)", x=x), x.var() * x.size)
        assert "worker-plan" not in worker_names(daemon)
        text = "".join(f"x = x[x > {i}] + 1; " for i in range(60))
        np.testing.assert_allclose(gpu.eval(text + "x", x=x), x + 60)
        assert "worker-plan" in worker_names(daemon)


def test_a_product_is_prepared_by_a_worker(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as gpu:
        assert (gpu.eval("x @ x", x=np.ones((300, 300), np.float32)) == 300).all()
    assert "worker-plan" in worker_names(daemon)


def test_a_deadline_ends_a_wait_for_the_name_service(slow):
    with Wire(slow.socket) as wire, slow.holding("getgrnam_r"):
        reply = wire.ask(share={"named": "x", "audience": "group:root"}, deadline_ms=20)
        assert status_name(reply) == "DEADLINE"


def test_others_are_served_while_a_large_slab_is_cleared_and_freed(slow):
    with Wire(slow.socket) as wire:
        with slow.holding("fallocate") as wait_for_call:
            wire.send(new_array=LARGE)
            wait_for_call()
            check_served(slow)
            assert not has_reply(wire)
        handle = answer(wire).handle
        with slow.holding("madvise") as wait_for_call:
            wire.call(release={"handles": [handle]})
            wait_for_call()
            check_served(slow)


def test_after_a_large_slab_is_freed_a_worker_makes_the_next_small_ones():
    run = {"expression": "(arange(9), arange(5) * 2)", "results": [{"new_array": True}] * 2}

    def pool_mib():
        return slow.query("status")["memory"]["pool"] >> 20

    with contextlib.ExitStack() as stack:
        slow = stack.enter_context(SlowDaemon(backend="cpu", idle_slab_seconds=0))
        named, *wires = (stack.enter_context(Wire(slow.socket)) for _ in range(4))
        # The catalog too calls fallocate, for a new name.
        named.call(store={"values": [inline(np.arange(0), "x")]})
        named.call(release={"handles": [named.call(new_array=LARGE).handle]})
        wait_until(lambda: not pool_mib())
        with slow.holding("fallocate"):
            for wire in wires:
                wire.send(run=run)
            put(named, "x")
            wait_until(lambda: waiting_for(slow).count("clearing") == 4)
            assert pool_mib() == 4 * 2, "a slab for each job"
            wires.pop().close()
            check_served(slow)
        for wire in wires:
            args = [{"array": value.array} for value in answer(wire).values]
            both = wire.call(run={"expression": "concatenate([a, b])", "args": args}).values[0]
            assert to_numpy(both).tolist() == [*range(9), *range(0, 10, 2)]
        answer(named)
        with slow.connect() as gpu:
            assert gpu.get("x").tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    "request_",
    [
        {"new_array": LARGE},
        {"run": {"expression": "cumsum(arange(2400000))[-1]"}},
        {"run": {"expression": "arange(3000000)", "results": [{"named": "x"}]}},
    ],
    ids=["array", "temporary", "named result"],
)
def test_an_allocation_waits_for_memory_that_is_on_its_way_back(slow, request_):
    with Wire(slow.socket) as wire:
        with slow.holding("fallocate"):
            assert status_name(wire.ask(new_array=LARGE, deadline_ms=50)) == "DEADLINE"
            wire.send(**request_)
            wait_until(lambda: has_reply(wire) or "freed memory" in waiting_for(slow))
            assert not has_reply(wire)
        answer(wire)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR2], ids=["stop", "handover"])
def test_a_stop_and_a_handover_wait_for_workers(slow, number):
    with Wire(slow.socket) as wire, slow.holding("getgrnam_r") as wait_for_call:
        wire.ask(share={"named": "x", "audience": "group:root"}, deadline_ms=20)
        wait_for_call()
        slow.process.send_signal(number)
        time.sleep(0.4)
        assert slow.process.poll() is None and slow.log().count(" serves ") == 1
    if number == signal.SIGTERM:
        assert slow.process.wait(20) == 0
    else:
        wait_until(lambda: slow.log().count(" serves ") == 2)


def test_requests_that_fill_their_staging_and_need_more_all_end(daemon):
    x = np.linspace(-1, 1, 4_194_048 // 4, dtype=np.float32)
    run = {"expression": "sum(x[x > mean(sin(arange(3000000)))] > 0.5)", "args": [inline(x, "x")]}
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(daemon.socket)) for _ in range(3)]
        for wire in wires:
            wire.send(run=run)
        for wire in wires:
            assert to_numpy(answer(wire).values[0]) == (x > 0.5).sum()


@pytest.mark.root
def test_a_few_uids_cannot_keep_staging_from_the_rest(start_daemon):
    daemon = start_daemon()
    x = np.resize(LONG_INPUT, (1 << 20) - 256)
    long = {
        "expression": f"x = padded[:{LONG_INPUT.size}]; sum({LONG})",
        "args": [inline(x, "padded")],
    }
    with contextlib.ExitStack() as stack:
        hogs = [stack.enter_context(wire_of(daemon, 60001 + i // 3)) for i in range(7)]
        for hog in hogs:
            running = hog.send(run=long)
        wait_until(lambda: waiting_for(daemon).count("device") == 7)
        hogs[-1].send(run=long)
        newcomer = stack.enter_context(wire_of(daemon, 60009))
        assert newcomer.eval("x + 1", x=np.arange(3)).tolist() == [1, 2, 3]

        newcomer.send(run={"expression": "max(x)", "args": [inline(x, "x")]})
        wait_until(lambda: "staging" in waiting_for(daemon))
        # The hog's next job is ready before the newcomer is woken, and must not get the room.
        hogs[-1].send(cancel={"request": running})
        assert to_numpy(answer(newcomer).values[0]) == x.max()


@pytest.mark.skipif(BACKEND != "cpu", reason="the GPU's loop spins while the device works")
def test_a_waiting_job_costs_no_time(slow):
    with Wire(slow.socket) as wire, slow.holding("getgrnam_r") as wait_for_call:
        wire.send(share={"named": "x", "audience": "group:root"})
        wait_for_call()
        status = Path(f"/proc/{slow.process.pid}/status")

        def sleeps():
            time.sleep(0.1)
            return status.read_text().partition("voluntary_ctxt_switches")[2]

        wait_until(lambda: sleeps() == sleeps(), what="a loop that stays asleep")


@pytest.mark.root
@pytest.mark.parametrize("awaits", [False, True])
def test_a_client_waits_while_its_user_has_too_many_descriptors_in_flight(start_daemon, awaits):
    """Linux then refuses to pass another, with ETOOMANYREFS."""
    daemon = start_daemon()
    x = np.ones(1 << 20)

    async def add_up():
        async with await gpuops.aio.connect(daemon.socket) as gpu:
            return await gpu.eval("sum(x)", x=x)

    def client():
        sender, receiver = socket.socketpair()
        resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
        with open(os.devnull) as file:
            socket.send_fds(sender, [b"x"], [file.fileno()] * 250)
            with pytest.raises(OSError, match="Too many references"):
                socket.send_fds(sender, [b"x"], [file.fileno()])
        threading.Timer(0.3, receiver.close).start()
        total = asyncio.run(add_up()) if awaits else daemon.connect().eval("sum(x)", x=x)
        assert total == x.size

    connections = daemon.counter("connections")
    # The count is a uid's, and Linux lowers it some time after a socket closes.
    assert exit_status(fork(client, 60071 + awaits)) == 0
    assert daemon.counter("connections") == connections + 2, "the client's, and this query's"
    assert daemon.counter("host_registrations") > 0
