"""Snapshots: a named array is read as it was at one moment, whatever happens to the name."""

import contextlib
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from descriptor_store import hand_over
from harness import PREFIX, Daemon, wait_until
from kernel_harness import connect_as, refused
from wire import Wire, inline, status_name

MIB = 1 << 20
ALICE, BOB = 60001, 60002


def take(wire, *names):
    return wire.call(snapshot={"names": names}).values


def piece(snapshot, start=0, count=2):
    return {"source": {"snapshot": snapshot.snapshot, "offset": 8 * start}, "size": 8 * count}


def read(wire, snapshot, start=0, count=2):
    data = wire.call(copy=piece(snapshot, start, count)).values[0].data
    return np.frombuffer(data, np.int64).tolist()


def wire_as(daemon, uid):
    os.seteuid(uid)
    try:
        wire = Wire(daemon.socket, hello=False)
    finally:
        os.seteuid(0)
    wire.call(hello={"protocol": 1})
    return wire


def used(daemon):
    return daemon.query("status")["memory"]["used"]


@contextlib.contextmanager
def setting_both_ends(daemon):
    """Gives the value at the ends of @x for each generation."""
    stop = threading.Event()
    with daemon.connect() as gpu, ThreadPoolExecutor(1) as pool:
        written = {gpu.named("x").generation: 0}

        def write():
            while not stop.is_set():
                gpu.set("x", [0, -1], len(written))
                written[gpu.named("x").generation] = len(written)

        writer = pool.submit(write)
        try:
            wait_until(lambda: len(written) > 1)
            yield written
        finally:
            stop.set()
        writer.result()


def test_get_reads_one_moment_while_rows_are_set(start_daemon, tmp_path):
    daemon = start_daemon()
    with daemon.connect() as gpu:
        gpu.put("x", np.zeros(5 * MIB, np.int64))
        with setting_both_ends(daemon) as written:
            arrays = [gpu.get("x") for _ in range(3)]
            daemon.ctl("get", "x", "-o", tmp_path / "x.npy")
    assert all(x[0] == x[-1] == written[x.generation] for x in arrays)
    x = np.load(tmp_path / "x.npy")
    assert x[0] == x[-1] > 0


def test_a_stalled_get_holds_up_no_set_and_outlasts_a_handover(start_daemon):
    daemon = start_daemon(drain_seconds=0)
    with daemon.connect() as gpu:
        gpu.put("x", np.zeros((40, MIB // 8), np.int64))
        command = [PREFIX / "bin/gpuopsctl", "--socket", daemon.socket, "get", "x"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as get:
            first = get.stdout.read(1)
            gpu.set("x", -1, np.ones(MIB // 8))
            hand_over(daemon)
            text = first + get.stdout.read()
    assert get.returncode == 0 and text.count(b"0") == 5 * MIB and b"1" not in text


@pytest.mark.parametrize("handovers", [0, 2])
def test_snapshots_keep_their_values_through_every_change(start_daemon, handovers):
    daemon = start_daemon(idle_slab_seconds=0, drain_seconds=0)
    names = ["set", "put", "removed", "grown", "untouched", "empty"]
    with daemon.connect() as gpu, Wire(daemon.socket) as wire:
        gpu.put_all({name: np.array([1, 2] * (name != "empty"), np.int64) for name in names})
        generation = gpu.named("set").generation
        snapshots = [*take(wire, *names), *take(wire, *names)]
        assert {snapshot.generation for snapshot in snapshots} == {generation}
        gpu.set("set", 0, 9)
        gpu.put_all({"put": [9, 9], "empty": [9]})
        gpu.remove("removed")
        # Past its reserved addresses, so that the same slabs are mapped anew.
        gpu.append({"grown": gpu.zeros(5 * MIB, "int64")})
        before = used(daemon)
        for _ in range(handovers):
            hand_over(daemon)
        assert used(daemon) == before
        for name in "grown", "untouched":
            gpu.set(name, 0, 9)
            assert gpu.eval("x[0]", x=gpu.named(name)) == 9
        for _ in range(handovers):
            hand_over(daemon)

        for snapshot in snapshots:
            length = snapshot.shape[0]
            assert read(wire, snapshot, 0, length) == [1, 2][:length]
            assert status_name(wire.ask(copy=piece(snapshot, 1))) == "INVALID"
        wire.call(release={"handles": [snapshot.snapshot for snapshot in snapshots]})
        for array in gpu.ls():
            gpu.remove(array["name"])
        wait_until(lambda: used(daemon) == 0)


def test_a_snapshot_is_only_read_and_is_taken_of_all_names_or_none():
    with Daemon() as daemon, daemon.connect() as gpu, Wire(daemon.socket) as wire:
        gpu.put("x", [1, 2])
        (x,) = take(wire, "x")
        for place in {"snapshot": x.snapshot}, {"array": x.snapshot}:
            for request in (
                {"copy": {"source": {"data": bytes(8)}, "target": place, "size": 8}},
                {"run": {"expression": "x", "args": [inline([9, 9], "x")], "results": [place]}},
                {"store": {"values": [{"name": "y", **place}], "take": True}},
            ):
                assert status_name(wire.ask(**request)) in ("INVALID", "NOT_FOUND")
        assert read(wire, x) == [1, 2]
        wire.call(release={"handles": [x.snapshot]})
        assert status_name(wire.ask(snapshot={"names": ["x", "absent"]})) == "NOT_FOUND"
        assert status_name(wire.ask(snapshot={"names": ["x"] * 4097})) == "LIMIT"
        gpu.remove("x")
        wait_until(lambda: used(daemon) == 0)


def test_a_set_with_no_room_for_a_copy_ends_the_snapshot(start_daemon):
    daemon = start_daemon(device_memory="16M", drain_seconds=0)
    with daemon.connect() as gpu, Wire(daemon.socket) as wire:
        gpu.put("x", np.zeros(10 * MIB // 8, np.int64))
        (x,) = take(wire, "x")
        gpu.set("x", 0, 9)
        for _ in range(2):
            reply = wire.ask(copy=piece(x))
            assert status_name(reply) == "CHANGED" and "no room for a copy" in reply.message
            hand_over(daemon)
        assert gpu.get("x")[0] == 9


@pytest.mark.root
def test_another_user_pays_for_the_old_versions_in_its_snapshots(start_daemon):
    daemon = start_daemon(device_memory="24M", idle_slab_seconds=0, drain_seconds=0)
    alice, bob, name = connect_as(daemon, ALICE), connect_as(daemon, BOB), f"{ALICE}/x"
    with wire_as(daemon, BOB) as wire:
        alice.put("x", np.zeros(10 * MIB // 8, np.int64))
        assert status_name(wire.ask(snapshot={"names": [name]})) == "NOT_FOUND"
        alice.share("x", "all")
        snapshots = []
        for number in 1, 2, 3:
            snapshots += take(wire, name)
            alice.set("x", 0, number)
        for _ in range(2):
            # Refused at once: only bob can bring that memory back.
            with refused("LIMIT", "uses 30 MiB"):
                bob.get(name)
            alice.zeros(14 * MIB, "uint8")
            hand_over(daemon)
        assert [read(wire, snapshot)[0] for snapshot in snapshots] == [0, 1, 2]
    assert bob.get(name)[0] == 3


@pytest.mark.root
def test_another_users_snapshots_leave_the_owner_descriptors(start_daemon):
    daemon = start_daemon(wrapper=["prlimit", "--nofile=512:512"])
    alice = connect_as(daemon, ALICE)
    alice.put("x", [0])
    alice.share("x", "all")
    with wire_as(daemon, BOB) as wire:
        for number in range(200):
            reply = wire.ask(snapshot={"names": [f"{ALICE}/x"]})
            alice.put("x", [number])
        assert status_name(reply) == "LIMIT" and "descriptors" in reply.message
