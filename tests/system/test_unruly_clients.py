"""Clients that die, stall, crowd in or scribble on shared memory harm only themselves."""

import contextlib
import ctypes
import mmap
import os
import random
import re
import signal
import socket
import struct
import time
from pathlib import Path

import gpuops
import numpy as np
import pytest
from harness import wait_until
from wire import DESCRIPTOR, DOORBELL, HEADER, LANE_BYTES, LANE_LAYOUT, Wire, inline
from workloads import (
    LONG,
    LONG_INPUT,
    check_served,
    exit_status,
    fork,
    sealed_memory,
    wait_for_device,
)


@pytest.fixture
def watched(start_daemon):
    """A daemon with a bystander at work all the while, which must end with nothing held."""
    daemon = start_daemon(idle_slab_seconds=0, tier="interpreter")

    def stand_by():
        stopped = []
        signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
        x = np.arange(2000)
        with daemon.connect(label="bystander") as gpu:
            while not stopped:
                x += 1
                doubled, total = gpu.eval("x * 2, sum(x)", x=x)
                assert np.array_equal(doubled, x * 2) and total == x.sum()
                time.sleep(0.001)

    with daemon.leaving_nothing():
        bystander = fork(stand_by)
        try:
            wait_until(lambda: "bystander" in str(daemon.query("clients")))
            yield daemon
        finally:
            os.kill(bystander, signal.SIGTERM)
            assert exit_status(bystander) == 0


def keep_busy(daemon):
    gpu = daemon.connect()
    large = np.arange(1_500_000.0)
    while True:
        for i in range(20):
            gpu.eval("x + 1", x=np.array([i]))
        shared = gpu.shared(large.shape, "f64")
        gpu.eval("sort(x) + y", x=large, y=gpu.device(large), out=shared)
        gpu.prepare(LONG).submit(x=LONG_INPUT, deadline=0.02)


def test_killed_or_stopped_at_any_point(watched):
    dice = random.Random(3)
    for _ in range(25):
        victim = fork(lambda: keep_busy(watched))
        time.sleep(dice.random() ** 2 * 0.3)
        os.kill(victim, signal.SIGSTOP)
        check_served(watched)
        os.kill(victim, signal.SIGKILL)
        assert exit_status(victim) == -signal.SIGKILL


def test_stalled_halfway_through_a_frame(watched):
    with Wire(watched.socket) as wire:
        wire.socket.sendall(HEADER.pack(1 << 20, 2, 0) + b"half")
        check_served(watched)


def slow_to_close(listener):
    """A socket whose last close waits a minute for a peer that does not read."""
    lingering = socket.create_connection(listener.getsockname())
    lingering.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            lingering.send(bytes(1 << 16))
    lingering.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 60))
    return lingering


@pytest.mark.parametrize("count", [1, 2, 5])
def test_descriptors_that_are_slow_to_close(start_daemon, count):
    daemon = start_daemon()
    with socket.create_server(("127.0.0.1", 0)) as listener, daemon.leaving_nothing():
        with Wire(daemon.socket) as wire:
            sockets = [slow_to_close(listener) for _ in range(count)]
            # Stopped, so that the last close is the daemon's.
            daemon.process.send_signal(signal.SIGSTOP)
            os.waitpid(daemon.process.pid, os.WUNTRACED)
            frame = HEADER.pack(0, 2, DESCRIPTOR)
            socket.send_fds(wire.socket, [frame], [each.fileno() for each in sockets])
            for each in sockets:
                each.close()
            daemon.process.send_signal(signal.SIGCONT)
            wire.socket.settimeout(10)
            assert wire.receive()[1].status
        check_served(daemon)


def test_requests_that_swell_when_unpacked_count_at_that_size(start_daemon):
    daemon = start_daemon(backend="cpu", drain_seconds=0)

    def waiting():
        return max(client["jobs"] for client in daemon.query("clients")["clients"])

    with Wire(daemon.socket) as wire:
        wire.send(run={"expression": LONG, "args": [inline(LONG_INPUT, "x")]})
        wait_for_device(daemon)
        wire.socket.settimeout(0.3)
        with contextlib.suppress(TimeoutError):
            for _ in range(60):
                # 10 KB on the wire, and over 500 KB unpacked.
                wire.send(run={"args": [{}] * 5000})
        assert 1 < waiting() < 35


def shared_mappings():
    """Every memfd that this process maps: the library's lane, staging and shared arrays."""
    lines = Path("/proc/self/maps").read_text()
    found = re.findall(r"^(\w+)-(\w+) rw-s .*memfd:", lines, re.MULTILINE)
    return [(int(start, 16), int(end, 16) - int(start, 16)) for start, end in found]


def patiently(call, *args, **options):
    """A scribbler's timeout is too short for its set-up, on a busy machine."""
    while True:
        try:
            return call(*args, **options)
        except gpuops.Error as error:
            if error.status != gpuops.Status.TIMEOUT:
                raise


def scribble_while_working(daemon, seed, punch, begun):
    inherited = set(shared_mappings())
    gpu = patiently(daemon.connect, timeout=0.2)
    x, indices = patiently(gpu.shared, 200_000), patiently(gpu.shared, 5000, "i64")
    for i in range(40):
        patiently(gpu.eval, "x + 1", x=np.array([i]))
    assert len(set(shared_mappings()) - inherited) >= 3
    dice = random.Random(seed)

    def scribble(start, size):
        if punch:
            ctypes.CDLL(None).madvise(ctypes.c_void_p(start), size, mmap.MADV_REMOVE)
        else:
            count = dice.randrange(1, min(size, 30_000))
            ctypes.memmove(start + dice.randrange(size - count), dice.randbytes(count), count)

    texts = "sort(x)", "x[i]", "topk(x, 9)", "x[x > 0]", "bincount(i & 255)", "cumsum(x)", "i + 1"
    while True:
        with contextlib.suppress(gpuops.Error):
            mappings = sorted(set(shared_mappings()) - inherited)
            program = gpu.prepare(dice.choice(texts))
            jobs = [program.submit(x=x, i=indices, place="device") for _ in range(4)]
            for mapping in set(dice.choices(mappings, k=2)) & set(shared_mappings()):
                scribble(*mapping)
                begun[seed] = 1
            jobs[-1].wait(0.2)


@pytest.mark.parametrize("punch", [False, True], ids=["random bytes", "holes"])
def test_scribbling_on_the_librarys_memory(watched, punch):
    answered = watched.counter("lane_requests")
    begun = mmap.mmap(-1, 3)
    victims = [fork(lambda s=s: scribble_while_working(watched, s, punch, begun)) for s in range(3)]
    try:
        wait_until(lambda: all(begun[:]), 60, "every client's scribbling")
        time.sleep(1.5)
    finally:
        for victim in victims:
            os.kill(victim, signal.SIGKILL)
        statuses = [exit_status(victim) for victim in victims]
    assert statuses == [-signal.SIGKILL] * 3
    assert watched.counter("lane_requests") > answered
    assert watched.query("status")["healthy"]


def test_a_lane_full_of_numbered_nonsense(watched):
    slot_bytes, slots, first_slot = 512, 16, 128
    dice = random.Random(4)
    for largest in 504, 2**32:
        errors = watched.counter("request_errors")
        with Wire(watched.socket) as wire:
            memory, lane = sealed_memory(LANE_BYTES)
            wire.call(fd=memory.fileno(), open_lane={"layout": LANE_LAYOUT})
            for number in range(3, 3 + slots):
                at = first_slot + number % slots * slot_bytes
                lane[at + 4 : at + 8] = dice.randrange(1, largest).to_bytes(4, "little")
                lane[at + 8 : at + slot_bytes] = dice.randbytes(slot_bytes - 8)
                lane[at : at + 4] = number.to_bytes(4, "little")
            with contextlib.suppress(BrokenPipeError):
                wire.socket.sendall(HEADER.pack(0, 0, DOORBELL))
            if largest > slot_bytes:
                assert "cannot be in a lane" in wire.receive()[1].message
            else:
                wait_until(lambda e=errors: watched.counter("request_errors") == e + slots)


@pytest.mark.skipif(
    "GPUOPS_SANITIZE" in os.environ, reason="forks an instrumented Python 500 times"
)
def test_500_processes_connect_in_the_same_instant(start_daemon):
    daemon = start_daemon()
    gate, opener = os.pipe()

    def connect_at_the_signal():
        os.close(opener)
        os.read(gate, 1)
        check_served(daemon)

    processes = [fork(connect_at_the_signal) for _ in range(500)]
    os.close(opener)
    os.close(gate)
    assert [exit_status(pid) for pid in processes] == [0] * 500
