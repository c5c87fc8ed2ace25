"""Requests that are malformed or ask the impossible get a clear error, and cost nothing."""

import array
import fcntl
import os
import socket

import numpy as np
import pytest
from harness import Daemon
from wire import DESCRIPTOR, HEADER, Wire, inline, status_name
from workloads import check_served, sealed_memory

F32, I64 = 12, 5


@pytest.fixture(scope="module")
def watched():
    with Daemon(idle_slab_seconds=0) as daemon:
        yield daemon


@pytest.fixture
def wire(watched):
    with watched.leaving_nothing():
        with Wire(watched.socket) as wire:
            yield wire
        check_served(watched)


def run(expression, *args, **more):
    return {"run": {"expression": expression, "args": args, **more}}


def x_with(**fields):
    return run("x + 1", {**inline(np.arange(4), "x"), **fields})


X = inline(np.arange(4), "x")
BAD_REQUESTS = {
    "no kind": ({}, "UNSUPPORTED", "no such request"),
    "unknown dtype": (x_with(dtype=77), "INVALID", "unknown dtype number 77"),
    "no dtype": (x_with(dtype=0), "INVALID", "unknown dtype"),
    "short data": (x_with(shape=[5]), "INVALID", "takes 40 bytes, but the data has 32"),
    "negative length": (x_with(shape=[-4]), "INVALID", "negative length"),
    "overflowing shape": (x_with(shape=[2**40, 2**40]), "LIMIT", "too large"),
    "too many axes": (x_with(shape=[1] * 17), "LIMIT", "at most 16 axes"),
    "shapes": (run("x + y", X, inline(np.arange(3), "y")), "INVALID", "(4,)"),
    "missing variable": (run("xx + 1", X), "INVALID", "did you mean 'x'"),
    "variable twice": (run("x", X, X), "INVALID", "given twice"),
    "no place": (run("x", {"name": "x"}), "INVALID", "an array is needed"),
    "unknown array": (run("x", {"name": "x", "array": 9}), "NOT_FOUND", "handle 9"),
    "unknown program": ({"run": {"program": 9}}, "UNKNOWN_PROGRAM", "handle 9"),
    "result count": (run("x", X, results=[{}, {}]), "INVALID", "has 1 result"),
    "result type": (run("x", X, results=[{"dtype": F32, "shape": [4]}]), "INVALID", "astype"),
    "index": (run("x[i]", X, inline([7], "i")), "INVALID", "index 7 is out of range"),
    "too much data": (run("x", inline(np.zeros(5 << 20, "u1"), "x")), "LIMIT", "4 MiB"),
    "too many arguments": (run("x", *[X] * 65), "LIMIT", "at most 64"),
    "too many parts": (run("x", *[{}] * 100_000), "PROTOCOL", "too many parts"),
    "huge array": ({"new_array": {"dtype": F32, "shape": [2**40]}}, "NO_MEMORY", "4 TiB"),
    "huge result": (run("zeros((2**20, 2**20))"), "NO_MEMORY", "8 TiB"),
    "priority": ({**run("1"), "priority": 5}, "INVALID", "priority 5"),
    "copy of nothing": ({"copy": {}}, "INVALID", "needs a source"),
    "copy past the end": ({"copy": {"source": X, "size": 33}}, "INVALID", "do not fit"),
    "region without memfd": ({"add_region": {}}, "PROTOCOL", "descriptor"),
    "release": ({"release": {"handles": [9]}}, "NOT_FOUND", "handle 9"),
    "topic": ({"query": {"topic": "weather"}}, "NOT_FOUND", "weather"),
    "protocol": ({"hello": {"protocol": 99}}, "PROTOCOL", "speaks protocol 1"),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_is_refused_and_the_connection_goes_on(wire, case):
    request, status, words = BAD_REQUESTS[case]
    reply = wire.ask(**request)
    assert (status_name(reply), words in reply.message) == (status, True), reply.message
    assert wire.eval("x + 1", x=[1]).tolist() == [2]


def test_bytes_that_are_no_message(wire):
    wire.send_bytes(b"\xff" * 40)
    assert status_name(wire.receive()[1]) == "PROTOCOL"
    assert wire.eval("x + 1", x=[1]).tolist() == [2]


@pytest.mark.parametrize(
    ("frame", "words"),
    [
        (HEADER.pack(2**31, 2, 0), "over the limit of 16 MiB"),
        (HEADER.pack(0, 2, 64), "unknown flags"),
        (HEADER.pack(0, 7, 0), "request number 2 should come next"),
        (HEADER.pack(0, 2, DESCRIPTOR), "none came"),
        (b"GET / HTTP/1.1\r\n\r\n", "over the limit"),
    ],
)
def test_a_broken_frame_ends_the_connection_with_a_reason(wire, frame, words):
    wire.socket.sendall(frame)
    assert words in wire.receive()[1].message
    assert wire.receive() is None


def test_descriptors_that_nobody_asked_for_are_closed(wire):
    memory, _ = sealed_memory(4096)
    assert wire.call(fd=memory.fileno(), query={"topic": "ops"}).text
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [memory.fileno()] * 5)
    wire.socket.sendmsg([HEADER.pack(0, 3, DESCRIPTOR)], [rights])
    assert "descriptor" in wire.receive()[1].message


def test_hello_comes_first(watched):
    with Wire(watched.socket, hello=False) as wire:
        assert "Hello" in wire.ask(**run("1")).message


def test_handles_belong_to_their_connection(watched, wire):
    handle = wire.call(new_array={"dtype": F32, "shape": [4]}).handle
    with Wire(watched.socket) as other:
        assert status_name(other.ask(**run("x", {"name": "x", "array": handle}))) == "NOT_FOUND"
    assert status_name(wire.ask(run={"program": handle})) == "UNKNOWN_PROGRAM"


def test_memory_that_could_shrink_or_is_read_only_is_refused(wire):
    unsealed, _ = sealed_memory(4096, fcntl.F_SEAL_GROW)
    reading, writing = os.pipe()
    for fd in unsealed.fileno(), reading:
        assert "sealed" in wire.ask(fd=fd, add_region={}).message
    sealed, _ = sealed_memory(4096)
    read_only = os.open(f"/proc/self/fd/{sealed.fileno()}", os.O_RDONLY)
    assert "for writing" in wire.ask(fd=read_only, add_region={}).message
    for fd in reading, writing, read_only:
        os.close(fd)


def test_arrays_stay_inside_their_region(wire):
    memory, _ = sealed_memory(4096)
    region = wire.call(fd=memory.fileno(), add_region={}).handle
    part = {"name": "x", "region": region, "dtype": I64, "shape": [4]}
    for offset, words in (4080, "do not fit"), (2**64 - 16, "do not fit"), (8, "multiple of 16"):
        assert words in wire.ask(**run("x", {**part, "offset": offset})).message
    assert "same memory" in wire.ask(**run("x, x", X, results=[part, part])).message
    assert "overlap" in wire.ask(copy={"source": part, "target": part, "size": 8}).message


def test_a_repeated_request_notices_that_its_region_is_gone(wire):
    memory, mapping = sealed_memory(4096)
    region = wire.call(fd=memory.fileno(), add_region={}).handle
    part = {"name": "x", "region": region, "dtype": I64, "shape": [4]}
    for _ in range(3):
        wire.call(**run("x + 1", part, results=[part]))
    assert np.frombuffer(mapping, np.int64)[:5].tolist() == [3, 3, 3, 3, 0]
    wire.call(release={"handles": [region]})
    assert status_name(wire.ask(**run("x + 1", part, results=[part]))) == "NOT_FOUND"


def test_zero_length_axes_get_numpys_answer(wire):
    assert wire.eval("sum(x, axis=0)", x=np.zeros((0, 3))).tolist() == [0, 0, 0]
    assert wire.eval("x + 1", x=np.zeros((3, 0))).shape == (3, 0)


def test_a_label_stays_plain_text(watched, wire):
    wire.call(hello={"protocol": 1, "label": "a\x1b[2J\nb" + "é" * 100})
    labels = [client["label"] for client in watched.query("clients")["clients"]]
    assert "a?[2J?b" + "é" * 28 + "?" in labels
