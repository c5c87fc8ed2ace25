"""Starting, configuring, reloading and stopping gpuopsd."""

import os
import signal
import socket
import subprocess
from pathlib import Path

import gpuops
import numpy as np
import pytest
from harness import HAS_GPU, PREFIX, wait_until
from wire import Wire, inline, status_name, to_numpy
from workloads import LONG, LONG_INPUT, check_served, wait_for_device


def gpuopsd(*args):
    return subprocess.run(
        [PREFIX / "bin/gpuopsd", *args], capture_output=True, text=True, timeout=60
    )


def test_a_second_daemon_refuses_and_the_first_is_untouched(start_daemon):
    daemon = start_daemon()
    second = gpuopsd("--socket", daemon.socket)
    assert second.returncode == 1
    assert "another daemon is listening" in second.stderr
    check_served(daemon)


def test_starts_over_a_stale_socket(start_daemon):
    daemon = start_daemon()
    daemon.kill()
    assert Path(daemon.socket).is_socket()
    check_served(daemon.start())


def test_never_replaces_a_file_that_is_no_socket(tmp_path):
    notes = tmp_path / "notes"
    notes.write_text("keep me")
    assert "is not a socket" in gpuopsd("--socket", notes).stderr
    assert notes.read_text() == "keep me"


@pytest.mark.parametrize("args", [["--backend", "tpu"], ["--frobnicate"], ["extra"]])
def test_wrong_usage(args):
    done = gpuopsd(*args)
    assert done.returncode == 2
    assert args[-1] in done.stderr


@pytest.mark.skipif(HAS_GPU, reason="needs a machine with no GPU")
def test_only_auto_falls_back_to_the_cpu(start_daemon, tmp_path):
    status = start_daemon(backend="auto").query("status")
    assert status["backend"] == "cpu"
    assert "CUDA does not work" in status["backend_reason"]
    assert gpuopsd("--backend", "cuda", "--socket", tmp_path / "s").returncode == 1
    assert not list(tmp_path.iterdir())


def test_a_stop_finishes_accepted_jobs(start_daemon):
    daemon = start_daemon()
    x = LONG_INPUT[::16]

    def accepted():
        return [each["requests"] + each["jobs"] for each in daemon.query("clients")["clients"]]

    with Wire(daemon.socket) as wire:
        for _ in range(3):
            wire.send(run={"expression": LONG, "args": [inline(x, "x")]})
        wait_until(lambda: 4 in accepted(), what="the hello and the three jobs")
        daemon.process.send_signal(signal.SIGTERM)
        for _ in range(3):
            result = to_numpy(wire.receive()[1].values[0])
            np.testing.assert_allclose(result[-1], np.sin(x[-1] * x).sum(), rtol=1e-4)
        assert status_name(wire.receive()[1]) == "NO_DAEMON"
    assert daemon.process.wait(60) == 0
    assert not Path(daemon.socket).exists()


def test_a_stop_cancels_what_outlasts_the_drain(start_daemon):
    daemon = start_daemon(drain_seconds=0)
    with daemon.connect() as gpu:
        job = gpu.prepare(LONG).submit(x=LONG_INPUT)
        wait_for_device(daemon)
        daemon.stop()
        with pytest.raises(gpuops.Error) as raised:
            job.wait()
    assert raised.value.status == gpuops.Status.CANCELLED


def test_reload_changes_quotas_unless_the_config_is_bad(start_daemon):
    daemon = start_daemon(device_memory="4M")

    def reload(expected, **config):
        daemon.configure(**config)
        daemon.process.send_signal(signal.SIGHUP)
        wait_until(lambda: expected in daemon.log())

    with daemon.connect() as gpu:
        reload("line 3: device_memory takes a size", device_memory="lots")
        with pytest.raises(gpuops.Error, match="quota"):
            gpu.zeros(8 << 20, "uint8")
        reload("reloaded", device_memory="64M")
        assert gpu.zeros(8 << 20, "uint8").shape == (8 << 20,)


def test_a_stop_during_a_handover_is_not_lost(start_daemon):
    daemon = start_daemon(drain_seconds=1)
    with Wire(daemon.socket) as wire:
        for _ in range(3):
            wire.send(run={"expression": LONG, "args": [inline(LONG_INPUT, "x")]})
        wait_for_device(daemon)
        daemon.process.send_signal(signal.SIGUSR2)
        wait_until(lambda: "handing over" in daemon.log())
        daemon.process.send_signal(signal.SIGTERM)
        assert daemon.process.wait(20) == 0
    assert not Path(daemon.socket).exists()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("spin = yes\nspinn = no\n", "line 2: unknown key 'spinn'"),
        ("\n\nspin = maybe\n", "line 3: spin takes yes or no"),
        ("tier = fast\n", "line 1: tier takes one of: auto interpreter fused"),
        ("names = -1\n", "line 1: names takes a whole number"),
        ("pool_memory = 1,5G\n", "line 1: pool_memory takes a size"),
        ("spin = no\njust words\n", "line 2: expected `key = value`"),
        ("[user no-such-user]\nnames = 1\n", "line 1: there is no user"),
        ("spin = no\n[usr root]\n", "line 2: [usr root] is neither"),
        ("stuck_seconds = 0\n", "line 1: stuck_seconds takes a whole number of at least 1"),
        ("# quotas\rspin = no\rnames = x\r", "line 3: names takes"),
        ("spin = no\r\n\r\nnames = x", "line 3: names takes"),
        ("s\0p\0", "save the file as UTF-8"),
        ("cache_folder = /srv/run #2/cache\n", "'#2/cache' may be a comment or part of the path"),
        ("[array v]\nfile = a\n[array v]\nfile = b\n", "line 3: [array v] is on line 1 already"),
        ("[user 0]\nspin = no\n", "general keys go above all sections"),
        ("[users]\nnames = 1\n", "neither [user NAME] nor [array NAME]"),
        ("[array v]\nshare = all\n", "[array v] needs a `file`"),
        ("[user 0] names = 1\n", "line 1: 'names = 1' follows a heading"),
        ("[user 0]\n[]\nnames = 1\n", "line 2: [] is neither"),
        ("[array a b]\nfile = a\n", "line 1: a name is 1 to 64 of"),
        ("[array ]\nfile = a\n", "line 1: a name is 1 to 64 of"),
        ("[array v]\nfile = a\nshare = everyone\n", "line 1: share with none, all or group"),
        ("[array v]\nfile = a\nshare = group:no-such\n", "there is no group 'no-such'"),
        ('state_folder = "/srv/state"\n', "line 1: state_folder takes a path as it is"),
        ("state_folder = ~/state\n", "line 1: state_folder takes a path as it is"),
        ("[array v]\nfile = $HOME/v.npy\n", "line 2: file takes a path as it is"),
        ("trusted_folder = /" + "x" * 5000 + "\n", "line 1: a line may have"),
    ],
    ids=lambda text: text[:20],
)
def test_a_bad_config_names_its_line(tmp_path, text, complaint):
    (tmp_path / "config").write_text(text)
    done = gpuopsd("--check", "--config", tmp_path / "config")
    assert done.returncode == 1
    assert complaint in done.stderr


def test_a_config_as_people_save_it(start_daemon):
    daemon = start_daemon()
    text = f"\ufeff# quotas\r\nspin=no\r\n\r\n[user {os.getuid()}]\r\n  names = 5\r\n"
    text += "  device_memory = 1G\r\n  device_memory = 6 MiB  # small\r\n"
    (daemon.folder / "config").write_bytes(text.encode())
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: "reloaded" in daemon.log())
    with daemon.connect() as gpu, pytest.raises(gpuops.Error, match="of its 6 MiB"):
        gpu.zeros(8 << 20, "uint8")


def test_speaks_to_a_service_manager(start_daemon, tmp_path):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(60)
        env = {"NOTIFY_SOCKET": str(tmp_path / "notify"), "WATCHDOG_USEC": "400000"}
        daemon = start_daemon(env=env)

        def hear(word):
            while word not in (message := manager.recv(4096).decode()):
                pass
            return message

        assert "STATUS=Serving" in hear("READY=1")
        hear("WATCHDOG=1")
        daemon.process.send_signal(signal.SIGTERM)
        hear("STOPPING=1")
    assert daemon.process.wait(60) == 0
