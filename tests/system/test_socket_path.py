"""The socket's path: which daemon a client accepts there, and what the path may look like."""

import contextlib
import os
import shutil
import signal
import socket
import tempfile
from pathlib import Path

import gpuops
import pytest
from slow_calls import SlowDaemon
from workloads import exit_status, fork

STRANGER, THIRD = 60001, 60002
needs_root = pytest.mark.skipif(os.getuid() != 0, reason="needs several uids")


@pytest.fixture
def folder():
    made = Path(tempfile.mkdtemp(prefix="gpuops-"))
    made.chmod(0o755)
    yield made
    shutil.rmtree(made)


def make_folder(path, mode, owner=0):
    path.mkdir()
    path.chmod(mode)
    os.chown(path, owner, -1)
    return path


def is_accepted(path, through=None, listener_uid=STRANGER):
    """Whether a client sends anything to a listener of that uid."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        os.seteuid(listener_uid)
        try:
            listener.listen()
        finally:
            os.seteuid(0)
        with pytest.raises(gpuops.Error) as caught:
            gpuops.connect(str(through or path), timeout=0.1)
        with contextlib.closing(listener.accept()[0]) as accepted:
            greeted = bool(accepted.recv(100))
    path.unlink()
    assert (caught.value.status == gpuops.Status.DENIED) != greeted
    assert greeted or f"uid {listener_uid}" in str(caught.value)
    return greeted


@needs_root
def test_a_strangers_daemon_needs_a_path_that_others_cannot_write(folder):
    assert is_accepted(folder / "s")
    assert is_accepted(make_folder(folder / "its-own", 0o755, STRANGER) / "s")
    assert not is_accepted(make_folder(folder / "a-third's", 0o755, THIRD) / "s")
    for mode in (0o1777, 0o777, 0o775):
        public = make_folder(folder / f"{mode:o}", mode)
        assert not is_accepted(public / "s")
        assert not is_accepted(make_folder(public / "below", 0o755, STRANGER) / "s")
        assert is_accepted(public / "s", listener_uid=0)


@needs_root
def test_links_do_not_hide_a_public_folder(folder):
    public = make_folder(folder / "public", 0o1777)
    (public / "out").symlink_to(folder / "s")
    (folder / "in").symlink_to("public/s")
    (folder / "by-way-of").symlink_to(public / "out")
    (folder / "safe").symlink_to("s")
    assert not is_accepted(folder / "s", through=public / "out")
    assert not is_accepted(public / "s", through=folder / "in")
    assert not is_accepted(folder / "s", through=folder / "by-way-of")
    assert is_accepted(folder / "s", through=folder / "safe")


@pytest.mark.parametrize("depth", [1, 150])
def test_a_relative_path_outlasts_chdir_and_fork(start_daemon, folder, monkeypatch, depth):
    home = folder / ("d" * depth)
    home.mkdir()
    (home / "own.sock").symlink_to(start_daemon().socket)
    monkeypatch.chdir(home)
    with gpuops.connect("own.sock") as gpu:
        monkeypatch.chdir("/")

        def use():
            assert gpu.eval("sum(arange(4))") == 6

        assert exit_status(fork(use)) == 0


def test_a_long_path_is_refused_with_the_limit():
    with pytest.raises(gpuops.Error, match="108 bytes, over the limit of 107"):
        gpuops.connect("/" + "s" * 107)


def test_a_path_that_is_not_utf8(start_daemon, folder):
    path = os.fsdecode(os.fsencode(folder / "é") + b"\xff.sock")
    with pytest.raises(gpuops.Error, match=r"no daemon at .*é\\xff\.sock"):
        gpuops.connect(path)
    daemon = start_daemon()
    os.symlink(daemon.socket, path)
    with gpuops.connect(path) as gpu:
        assert gpu.eval("sum(arange(4))") == 6


@pytest.mark.parametrize("mode, others", [("0666", 0o66), ("0600", 0)])
def test_a_socket_admits_the_right_users_from_its_first_moment(mode, others):
    with SlowDaemon(backend="cpu", socket_mode=mode) as daemon:
        os.unlink(daemon.socket)
        with daemon.holding("fchmodat") as wait_for_call:
            daemon.process.send_signal(signal.SIGHUP)
            wait_for_call()
            assert os.stat(daemon.socket).st_mode & 0o77 == others
