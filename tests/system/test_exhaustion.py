"""The daemon runs out of memory or descriptors, says so, and goes on."""

import contextlib
import itertools
import mmap
import os
import resource
import socket

import numpy as np
import pytest
from harness import PRIVATE, Daemon, wait_until
from wire import Wire, inline, status_name, to_numpy
from workloads import check_served, sealed_memory

X = np.array([5.0, 1.0, 4.0, 2.0], np.float32)


class Refused(Exception):
    pass


def ask(wire, **request):
    wire.send(**request)
    received = wire.receive()
    if received is None or received[1].status:
        raise Refused(received and received[1])
    return received[1]


def evaluate(wire, text, *args, **more):
    reply = ask(wire, run={"expression": text, "args": [inline(X, "x"), *args], **more})
    return to_numpy(reply.values[0]).tolist() if reply.values[0].data else reply.values[0]


def expressions(wire, number):
    """`number` makes each text new to the caches."""
    assert evaluate(wire, f"cumsum(sort(x[x > 1]))[[2, 0]] + {number}") == [11 + number, 2 + number]
    assert evaluate(wire, f"argmax(softmax(x * (x @ x))) + {number}") == number
    assert ask(wire, prepare={"expression": f"x + {number}"}).variables == ["x"]


def arrays(wire, _):
    handle = ask(wire, new_array={"dtype": 12, "shape": [1 << 20]}).handle
    ask(wire, copy={"source": inline(X), "target": {"array": handle}, "size": 16})
    assert evaluate(wire, "sum(y)", {"name": "y", "array": handle}) == 12
    assert evaluate(wire, "x * 2", results=[{"new_array": True}]).array
    memory, mapping = sealed_memory(20480)
    region = ask(wire, fd=memory.fileno(), add_region={}).handle
    evaluate(wire, "x + 1", results=[{"region": region, "room": 64}])
    assert np.frombuffer(mapping, np.float32)[:4].tolist() == [6, 2, 5, 3]
    lane, _ = sealed_memory(20480)
    ask(wire, fd=lane.fileno(), open_lane={"layout": 3})


def search(wire, _):
    assert evaluate(wire, "search(x[:, None], x[:1], 2, where=x < 5)[1]") == [2, 3]


def names(wire, _):
    named = {"name": "v", "named": "v"}
    ask(wire, store={"values": [inline(X, "v")]})
    ask(wire, store={"mode": "APPEND", "values": [inline(X, "v")]})
    ask(wire, store={"mode": "SET", "values": [inline(X[:1], "v")], "rows": inline([1])})
    ask(wire, share={"named": "v", "audience": "all"})
    evaluate(wire, "v * 2", named, results=[{"named": "v"}])
    assert evaluate(wire, "v", named) == [10, 10, 8, 4, 10, 2, 8, 4]
    assert '"v"' in ask(wire, query={"topic": "arrays"}).text


def queries(wire, _):
    for topic in "status", "clients":
        assert "clients" in ask(wire, query={"topic": topic}).text


def owner_and_group(wire, _):
    ask(wire, store={"values": [inline(X, "v")]})
    # A failed look-up of a number falls back on the number.
    ask(wire, share={"named": "v", "audience": "group:54321"})


class Allocations:
    """Fails one chosen allocation of a daemon that has these options."""

    def __init__(self, folder):
        (folder / "countdown").write_bytes(bytes(8))
        with open(folder / "countdown", "r+b") as file:
            self.countdown = np.frombuffer(mmap.mmap(file.fileno(), 8), np.int64)
        env = {
            # A path in LD_PRELOAD cannot have spaces.
            "LD_PRELOAD": "failing-allocations.so",
            "LD_LIBRARY_PATH": os.pathsep.join(
                filter(None, [str(PRIVATE), os.getenv("LD_LIBRARY_PATH")])
            ),
            "GPUOPS_COUNTDOWN": str(folder / "countdown"),
            "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
        }
        # The driver's own allocations are not ours to fail.
        self.options = {"backend": "cpu", "env": env, "idle_slab_seconds": 0}
        self.refusals = 0

    def fail(self, number, daemon, work):
        """Gives whether the work made that many."""
        self.countdown[0] = number
        try:
            with Wire(daemon.socket, hello=False) as wire:
                ask(wire, hello={"protocol": 1})
                work(wire, number)
        except ConnectionError:
            self.refusals += 1
        except Refused as refused:
            self.refusals += 1
            reply = refused.args[0]
            assert not reply or status_name(reply) == "NO_MEMORY", (number, reply)
        spare, self.countdown[0] = self.countdown[0], 0
        wait_until(lambda: daemon.query("status")["clients"] == 1)
        return not spare


@pytest.mark.parametrize("work", [expressions, arrays, search, names, queries])
def test_each_allocation_fails_in_turn(start_daemon, tmp_path, work):
    allocations = Allocations(tmp_path)
    daemon = start_daemon(**allocations.options)
    with daemon.leaving_nothing():
        for number in itertools.count(1):
            wait_until(lambda: daemon.query("status")["memory"]["pool"] == 0)
            reached = allocations.fail(number, daemon, work)
            with Wire(daemon.socket) as wire:
                wire.ask(remove={"named": "v"})
            if not reached:
                break
    assert allocations.refusals > 10


@pytest.mark.parametrize("work", [expressions, arrays, search, owner_and_group])
def test_each_allocation_of_a_new_daemon_fails_in_turn(tmp_path, work):
    """Some are made once in a process's life, so each turn takes a new daemon."""
    allocations = Allocations(tmp_path)
    for number in itertools.count(1):
        with Daemon(**allocations.options) as daemon:
            if not allocations.fail(number, daemon, work):
                break
    assert allocations.refusals > 10


def test_running_out_of_descriptors(start_daemon):
    daemon = start_daemon(backend="cpu")
    pid = daemon.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    with Wire(daemon.socket) as early, contextlib.ExitStack() as crowd:
        room = len(os.listdir(f"/proc/{pid}/fd")) + 5
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (room, limits[1]))
        for _ in range(20):
            crowd.enter_context(socket.socket(socket.AF_UNIX)).connect(daemon.socket)
        wait_until(lambda: "cannot take a connection" in daemon.log())
        # An earlier client's socket may close only now, and leave a number free.
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        assert early.eval("x + 1", x=[1]).tolist() == [2]
        assert "open files" in early.ask(new_array={"dtype": 12, "shape": [4]}).message
        memory, _ = sealed_memory(4096)
        early.send(fd=memory.fileno(), add_region={})
        assert "too many open" in early.receive()[1].message
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (room, limits[1]))
    check_served(daemon)
