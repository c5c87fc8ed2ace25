"""The daemon runs out of memory or descriptors, says so, and goes on."""

import contextlib
import json
import os
import resource
import socket

import numpy as np
import pytest
from failing_allocations import Allocations
from harness import Daemon, wait_until
from test_batching import run, send_together, shared_batches
from wire import LANE_BYTES, LANE_LAYOUT, Wire, inline, status_name, to_numpy
from workloads import check_served, function_file, sealed_memory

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
    lane, _ = sealed_memory(LANE_BYTES)
    ask(wire, fd=lane.fileno(), open_lane={"layout": LANE_LAYOUT})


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
        assert "clients" in json.loads(ask(wire, query={"topic": topic}).text)


def owner_and_group(wire, _):
    ask(wire, store={"values": [inline(X, "v")]})
    # A failed look-up of a number falls back on the number.
    ask(wire, share={"named": "v", "audience": "group:54321"})


def functions(wire, number):
    file = np.frombuffer(function_file(f"relu(x - weights) * 2 + {number}", weights=X[::-1]), "u1")
    ask(wire, store={"values": [inline(file, "v")], "kinds": ["NAME_FUNCTION"], "temporary": True})
    named = {"name": "v", "named": "v"}
    assert evaluate(wire, "call(v, x)", named) == [6 + number, number, 6 + number, number]
    assert evaluate(wire, "x + v['weights']", named) == [7, 5, 5, 7]
    assert json.loads(ask(wire, query={"topic": "function v"}).text)["parameters"] == ["x"]
    borrow(wire, borrow={"source": named, "key": "weights"})


def borrow(wire, **request):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours, theirs:
        reply = ask(wire, fd=theirs.fileno(), **request)
        (slab,) = socket.recv_fds(ours, 1, 1)[1]
    with open(slab, "rb") as file:
        return np.frombuffer(os.pread(file.fileno(), 16, reply.values[0].offset), "f4").tolist()


def loans(wire, _):
    handle = evaluate(wire, "x", results=[{"new_array": True}]).array
    assert borrow(wire, borrow={"source": {"array": handle}}) == X.tolist()
    ask(wire, store={"values": [inline(X, "v")], "temporary": True})
    assert borrow(wire, borrow={"source": {"named": "v"}}) == X.tolist()
    ask(wire, remove={"named": "v"})
    for _ in "created", "opened":
        assert borrow(wire, open_shared={"named": "v", "dtype": 12, "shape": [4]}) == [0] * 4


def snapshots(wire, _):
    ask(wire, store={"values": [inline(X, "v")], "temporary": True})
    handle = ask(wire, snapshot={"names": ["v", "v"]}).values[1].snapshot
    ask(wire, store={"mode": "SET", "values": [inline(X[:1], "v")], "rows": inline([1])})
    ask(wire, store={"mode": "APPEND", "values": [inline(X, "v")]})
    assert ask(wire, copy={"source": {"snapshot": handle}, "size": 16}).values[0].data == bytes(X)


def collections(wire, _):
    columns = [{"name": "id", "dtype": 5}, {"name": "size", "dtype": 12}]
    ask(wire, open_collection={"named": "v", "columns": columns, "temporary": True})
    ask(wire, upsert={"named": "v", "values": [inline([7, 8, 9, 7], "id"), inline(X, "size")]})
    assert ask(wire, delete_records={"named": "v", "keys": inline([8, 3])}).record_count == 1
    got = ask(wire, get_records={"named": "v", "keys": inline([9, 7]), "columns": ["id", "size"]})
    assert evaluate(wire, "y", {"name": "y", "array": got.values[1].array}) == [4, 2]
    assert evaluate(wire, "sum(v['size'])", {"name": "v", "named": "v"}) == 6
    text = "search(size[:, None], [1], 2, where=(size > 3) & live)[0]"
    assert evaluate(wire, text, {"name": "live", "named": "v:=live"}, collection="v") == [
        4,
        -np.inf,
    ]
    ask(wire, snapshot={"names": ["v:dead", "v:1"]})
    ask(wire, share={"named": "v", "audience": "all"})
    values = [inline([1, 2, 3, 4], "id"), inline(X, "size")]
    ask(wire, put_collection={"named": "v", "values": values, "is_text": [False, False]})
    assert evaluate(wire, "sum(v['size'])", {"name": "v", "named": "v"}) == 12


def is_refused(allocations, number, daemon, work):
    """Whether the work is refused when that allocation fails."""
    try:
        with allocations.failing(number), Wire(daemon.socket, hello=False) as wire:
            ask(wire, hello={"protocol": 1})
            work(wire, number)
    except ConnectionError:
        return True
    except Refused as refused:
        reply = refused.args[0]
        assert (
            not reply or status_name(reply) == "NO_MEMORY" or "no room for a copy" in reply.message
        ), (number, reply)
        return True
    finally:
        wait_until(lambda: daemon.query("status")["clients"] == 1)
    return False


@pytest.mark.parametrize(
    "work", [expressions, arrays, search, names, queries, functions, loans, snapshots, collections]
)
def test_each_allocation_fails_in_turn(start_daemon, tmp_path, work):
    allocations, refusals = Allocations(tmp_path), 0
    daemon = start_daemon(state_folder="", **allocations.options)
    with daemon.leaving_nothing():
        for number in allocations.in_turn():
            wait_until(lambda: daemon.query("status")["memory"]["pool"] == 0)
            refusals += is_refused(allocations, number, daemon, work)
            with Wire(daemon.socket) as wire:
                wire.ask(remove={"named": "v"})
    assert refusals > 10


@pytest.mark.parametrize("work", [expressions, arrays, search, owner_and_group])
def test_each_allocation_of_a_new_daemon_fails_in_turn(tmp_path, work):
    """Some are made once in a process's life, so each turn takes a new daemon."""
    allocations, refusals = Allocations(tmp_path), 0
    for number in allocations.in_turn():
        with Daemon(state_folder="", **allocations.options) as daemon:
            refusals += is_refused(allocations, number, daemon, work)
    assert refusals > 10


def test_each_allocation_of_batching_fails_in_turn(start_daemon, tmp_path):
    """The jobs then run alone, or one of them is refused."""
    allocations = Allocations(tmp_path)
    daemon = start_daemon(**allocations.options)
    with daemon.leaving_nothing():
        for number in allocations.in_turn(step=5):
            text = f"cumsum(sort(x * n))[i] + {number}"
            requests = [run(text, x=X, n=n, i=np.array([3, 0])) for n in range(8)]
            with Wire(daemon.socket) as wire, contextlib.suppress(ConnectionError):
                wire.call(**requests[0])
                with allocations.failing(number):
                    for _ in range(8):
                        numbers = send_together(wire, requests)
                        for n, received in enumerate([wire.receive() for _ in numbers]):
                            if received and status_name(received[1]) != "NO_MEMORY":
                                expected = [12 * n + number, n + number]
                                assert to_numpy(received[1].values[0]).tolist() == expected
    assert shared_batches(daemon) and number > 10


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
