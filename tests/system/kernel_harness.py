"""Daemons that can launch kernels: on the GPU, or without one on a stand-in backend."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import gpuops
import pytest
from harness import BACKEND, PREFIX, PRIVATE, ROOT, Daemon

EXAMPLES = ROOT / "client/examples"
KERNELS = Path(__file__).with_name("kernels.cu")
ONE = {"grid": 1, "block": 1}
BEHAVE, OUT_OF_BOUNDS, ASSERT, TRAP, DAWDLE = range(5)


@contextlib.contextmanager
def kernel_daemon(
    stand_in=BACKEND != "cuda", uid=None, sandbox="gpuops-sandbox", kind=Daemon, **options
):
    """Runs from a tree of its own, which any uid can reach."""
    # Clients refuse another user's daemon under /tmp.
    with mock.patch("tempfile.tempdir", tempfile.tempdir if uid is None else "/run"):
        daemon = kind(backend="cuda", **options)
    with tempfile.TemporaryDirectory(prefix="gpuops-tree-") as tree:
        private = Path(tree, "lib/gpuops")
        private.mkdir(parents=True)
        Path(tree).chmod(0o755)
        for name in ("gpuops-compiler", "gpuops-cpu.so"):
            shutil.copy(PRIVATE / name, private)
        shutil.copy(PRIVATE / sandbox, private / "gpuops-sandbox")
        backend = "stand-in-backend.so" if stand_in else "gpuops-cuda.so"
        shutil.copy(PRIVATE / backend, private / "gpuops-cuda.so")
        program = PREFIX / "bin/gpuopsd"
        daemon.command[daemon.command.index(program)] = shutil.copy(program, private)
        if uid is not None:
            os.chown(daemon.folder, uid, uid)
        with contextlib.ExitStack() as stack:
            stack.push(daemon)
            yield daemon.start(**({} if uid is None else {"user": uid, "group": uid}))


def connect_as(daemon, uid):
    os.seteuid(uid)
    try:
        return daemon.connect()
    finally:
        os.seteuid(0)


@contextlib.contextmanager
def refused(status, match=None):
    with pytest.raises(gpuops.Error, match=match) as caught:
        yield caught
    assert caught.value.status == gpuops.Status[status], caught.value


def descendants(pid):
    """Maps the pid of each live one to its program's name."""
    found = {}
    with contextlib.suppress(OSError):
        for child in map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            found[child] = Path(f"/proc/{child}/comm").read_text().strip()
            found.update(descendants(child))
    return {child: name for child, name in found.items() if is_alive(child)}


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def sandbox_pids(daemon):
    processes = descendants(daemon.process.pid)
    return [pid for pid, name in processes.items() if name == "gpuops-sandbox"]
