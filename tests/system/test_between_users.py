"""What one uid can see of another or take from it, and how the daemon treats its surroundings."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import gpuops
import numpy as np
import pytest
from harness import PREFIX, Daemon, wait_until
from wire import Wire, inline
from workloads import LONG, LONG_INPUT, check_served, exit_status, fork, sealed_memory

ALICE, BOB, NOBODY = 5001, 5002, 65534
FEW_FILES = ["prlimit", "--nofile=1024:1024"]


@contextlib.contextmanager
def acting_as(uid):
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


def connect_as(daemon, uid, **options):
    with acting_as(uid):
        gpu = daemon.connect(**options)
        gpu.query("status")
        return gpu


def until_refused(take):
    held = []
    with pytest.raises(gpuops.Error, match="kept for other users"):
        while len(held) < 2000:
            held.append(take(len(held)))
    return held


def check_others_are_served(daemon):
    with contextlib.ExitStack() as stack:
        for uid in range(BOB, BOB + 3):
            gpu = stack.enter_context(connect_as(daemon, uid))
            assert gpu.eval("sort(x * 2)", x=[3, 1, 2]).tolist() == [2, 4, 6]


@pytest.mark.root
def test_a_uid_sees_its_own_clients_and_totals(start_daemon):
    daemon = start_daemon()
    with connect_as(daemon, ALICE, label="secret") as alice, connect_as(daemon, BOB) as bob:
        alice.put("x", np.arange(4))
        seen = bob.query("clients")
        assert {row["uid"] for row in seen["users"] + seen["clients"]} == {BOB}
        assert seen["totals"]["names"] == 1 and seen["totals"]["connections"] >= 2
        for topic in "status", "clients", "metrics", "all-arrays":
            assert "secret" not in json.dumps(bob.query(topic))
        shown = daemon.ctl("clients").stdout
        assert "secret" in shown and "1 names" in shown


@pytest.mark.root
def test_a_uid_cannot_fill_the_pool(start_daemon):
    daemon = start_daemon(pool_memory="64M")
    with connect_as(daemon, ALICE) as alice:
        held = until_refused(lambda _: alice.zeros(2 << 20, "uint8"))
        assert len(held) == 28
        check_others_are_served(daemon)
        assert alice.eval("sort(x * 2)", x=[2, 1]).tolist() == [2, 4]


@pytest.mark.gpu
@pytest.mark.root
def test_a_uid_cannot_fill_the_card(start_daemon):
    daemon = start_daemon()
    with connect_as(daemon, ALICE) as alice:
        held = []
        for size in 4 << 30, 128 << 20, 2 << 20:
            with pytest.raises(gpuops.Error, match="out of device memory"):
                while True:
                    held.append(alice.zeros(size, "uint8"))
        check_others_are_served(daemon)


@pytest.mark.root
@pytest.mark.parametrize("what", ["connections", "regions"])
def test_a_uid_cannot_take_every_descriptor(start_daemon, what):
    daemon = start_daemon(wrapper=FEW_FILES)
    with connect_as(daemon, ALICE) as alice:
        if what == "connections":
            held = until_refused(lambda _: connect_as(daemon, ALICE))
        else:
            with acting_as(ALICE), Wire(daemon.socket) as wire:
                memory, _ = sealed_memory(4096)
                replies = [wire.ask(fd=memory.fileno(), add_region={}) for _ in range(1000)]
                assert "kept for other users" in replies[-1].message
                os.seteuid(0)
                check_others_are_served(daemon)
            held = []
        check_others_are_served(daemon)
        assert alice.eval("x + 1", x=1) == 2
        for gpu in held:
            gpu.close()


@pytest.mark.root
def test_descriptors_of_waiting_requests_count(start_daemon):
    daemon = start_daemon(wrapper=FEW_FILES, drain_seconds=0)
    memory, _ = sealed_memory(4096)
    with contextlib.ExitStack() as stack:
        with acting_as(ALICE):
            wires = [stack.enter_context(Wire(daemon.socket)) for _ in range(20)]
        for wire in wires:
            wire.send(run={"expression": LONG, "args": [inline(LONG_INPUT, "x")]})
            for _ in range(60):
                wire.send(fd=memory.fileno(), add_region={})
        wait_until(lambda: sum(c["jobs"] for c in daemon.query("clients")["clients"]) > 1100)
        assert len(os.listdir(f"/proc/{daemon.process.pid}/fd")) < 950


def test_descriptors_of_unfinished_frames_count(start_daemon):
    daemon = start_daemon(wrapper=FEW_FILES)
    memory, _ = sealed_memory(4096)

    def descriptor_count():
        return len(os.listdir(f"/proc/{daemon.process.pid}/fd"))

    with daemon.connect() as gpu, contextlib.ExitStack() as stack:
        for _ in range(300):
            peer = stack.enter_context(socket.socket(socket.AF_UNIX))
            peer.connect(daemon.socket)
            with contextlib.suppress(ConnectionError):
                for _ in range(4):
                    socket.send_fds(peer, [b"\0"], [memory.fileno()])
            # What is refused is closed on a worker, which a busy machine may hold up.
            gpu.query("status")
            wait_until(lambda: descriptor_count() < 950)
        wait_until(lambda: "kept for other users" in daemon.log())
    wait_until(lambda: descriptor_count() < 160)
    assert "cannot take a connection" not in daemon.log()


def test_every_array_that_was_accepted_is_restored(start_daemon):
    daemon = start_daemon(wrapper=FEW_FILES, names=1000)
    with daemon.connect() as gpu:
        private = [gpu.device(np.full(2 << 20, i, np.uint8)) for i in range(40)]
        count = len(until_refused(lambda i: gpu.put(f"n{i}", np.int32([i]))))
        assert count > 150
        daemon.process.send_signal(signal.SIGUSR2)
        wait_until(lambda: daemon.log().count(" serves ") == 2)
        assert [gpu.get(f"n{i}")[0] for i in range(count)] == list(range(count))
        assert [array.numpy()[-1] for array in private] == list(range(40))


@pytest.mark.root
def test_nobody_is_a_user_where_every_uid_is_mapped(start_daemon):
    if Path("/proc/self/uid_map").read_text().split()[2] != str(2**32 - 1):
        pytest.skip("runs in a user namespace")
    with connect_as(start_daemon(), NOBODY) as gpu:
        assert gpu.eval("x + 1", x=1) == 2


@pytest.mark.root
def test_in_a_user_namespace_unmapped_ids_are_nobodys():
    if subprocess.run(["unshare", "--user", "true"]).returncode:
        pytest.skip("needs user namespaces")
    wait_for_map = 'until grep -q . /proc/self/gid_map; do sleep 0.01; done; exec "$@"'
    daemon = Daemon(backend="cpu", wrapper=["unshare", "--user", "sh", "-c", wait_for_map, "sh"])
    with contextlib.ExitStack() as stack:
        stack.push(daemon)
        daemon.process = subprocess.Popen(daemon.command)
        process = Path(f"/proc/{daemon.process.pid}")
        while os.readlink(process / "ns/user") == os.readlink("/proc/self/ns/user"):
            time.sleep(0.005)
        (process / "uid_map").write_text(f"0 0 1\n{ALICE} {ALICE} 1\n")
        (process / "gid_map").write_text("0 0 1\n")
        wait_until(daemon._listens)
        with pytest.raises(gpuops.Error, match="user namespace") as raised:
            connect_as(daemon, BOB)
        assert raised.value.status == gpuops.Status.DENIED

        def read_with_an_unmapped_group():
            with daemon.connect() as gpu:
                assert gpu.get("0/open").tolist() == [1]
                with pytest.raises(gpuops.Error, match="shared with you"):
                    gpu.get("0/closed")

        with daemon.connect() as gpu:
            for name, audience in ("open", "all"), ("closed", f"group:{NOBODY}"):
                gpu.put(name, np.int32([1]))
                gpu.share(name, audience)
        assert exit_status(fork(read_with_an_unmapped_group, ALICE)) == 0


def test_a_daemon_started_with_no_standard_descriptors(start_daemon):
    daemon = start_daemon(wrapper=["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"])
    for fd in range(3):
        assert os.readlink(f"/proc/{daemon.process.pid}/fd/{fd}") == "/dev/null"
    check_served(daemon)


def test_a_daemon_removes_only_its_own_socket(start_daemon):
    first = start_daemon(backend="cpu")
    os.unlink(first.socket)
    second = subprocess.Popen([PREFIX / "bin/gpuopsd", "--backend=cpu", "--socket", first.socket])
    try:
        wait_until(first._listens)
        first.stop()
        assert first.query("status")["pid"] == second.pid
    finally:
        second.terminate()
    assert second.wait(60) == 0
    assert not list(first.folder.glob("socket*"))


def test_a_reload_makes_a_lost_socket_again(start_daemon):
    daemon = start_daemon()
    os.unlink(daemon.socket)
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(daemon._listens)
    check_served(daemon)


def test_paths_in_a_config_may_hold_comment_marks(start_daemon, tmp_path):
    files = {"a": "run #2.npy", "b": "x ; y.npy", "c": "c#;.npy", "d" * 64: "d.npy"}
    for number, file in enumerate(files.values()):
        np.save(tmp_path / file, [number])
    lines = [
        f"[array {name}] # a table\r  file = {tmp_path}/{file}" for name, file in files.items()
    ]
    with start_daemon(sections="\r".join(lines) + " #the last\r").connect() as gpu:
        assert [gpu.get(name)[0] for name in files] == [0, 1, 2, 3]
