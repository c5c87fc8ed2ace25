"""Every family of built-in kernels, in a daemon that NVIDIA's compute-sanitizer watches."""

import contextlib
import os
import shutil
import signal
import socket
import struct

import brute_force
import numpy as np
import pytest
from harness import Daemon
from random_expressions import Case
from test_batching import (
    check_batches,
    check_random_expressions,
    close_to,
    connections,
    publish,
    run,
)

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer"),
]
# The sums are of small whole numbers, and so exact.
FAMILIES = {
    "x * 2 + 1": lambda x: x * 2 + 1,
    "sum(x * x)": lambda x: np.sum(x * x),
    "sum(x, 0)": lambda x: x.sum(0),
    "argmax(x, 1)": lambda x: x.argmax(1),
    "cumsum(x)": np.cumsum,
    "cumsum(x, 0)": lambda x: x.cumsum(0),
    "sort(x)": np.sort,
    "argsort(x)": lambda x: x.argsort(kind="stable"),
    "topk(x, 3)[0]": lambda x: -np.sort(-x)[:, :3],
    "softmax(x)": lambda x: np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(1)[:, None],
    "searchsorted(sort(x[0]), x)": lambda x: np.searchsorted(np.sort(x[0]), x),
    "x.T": np.transpose,
    "x[x > 1]": lambda x: x[x > 1],
    "take(x, argmax(x, 0)[:9], 0)": lambda x: x[x.argmax(0)[:9]],
    "histogram(x, 4, (0, 4))[0]": lambda x: np.histogram(x, 4, (0, 4))[0],
    "x[:99] @ x[:99].T": lambda x: x[:99] @ x[:99].T,
    "astype(x[:99], i32) @ astype(x[0], i32)": lambda x: x[:99] @ x[0],
}


def listening_pid(path):
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(path)
        return struct.unpack("3i", client.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]


def run_express_plans(gpu):
    """From host memory, and long enough for stages to span warps."""
    for shape, dtype in ((2, 1101), "f4"), ((24, 40), "f4"), ((3, 301), "f8"):
        x = np.random.default_rng(4).integers(4, size=shape).astype(dtype)
        for text, in_numpy in FAMILIES.items():
            np.testing.assert_allclose(gpu.eval(text, x=x), in_numpy(x), 1e-5, err_msg=text)
        np.testing.assert_array_equal(gpu.eval("x[:, 0] @ x + max(x)", x=x), x[:, 0] @ x + 3)


def run_every_family(gpu, cases):
    random = np.random.default_rng(3)
    for shape in (5, 7), (1031, 67), (3, 70_001):
        x = random.integers(4, size=shape).astype(np.float32)
        resident = gpu.device(x)
        for text, in_numpy in FAMILIES.items():
            np.testing.assert_allclose(gpu.eval(text, x=resident), in_numpy(x), 1e-5, err_msg=text)
    run_express_plans(gpu)
    for dtype, metric, count in ("f2", "dot", 1), ("f4", "l2", 70):
        rows = random.standard_normal((3001, 50)).astype(dtype)
        gpu.put("rows", rows)
        gpu.set("rows", [7], rows[7:8])
        answer = gpu.search("rows", rows[:count], 10, metric)
        brute_force.check(answer, rows, rows[:count], 10, metric)
    for seed in range(cases):
        Case(30_000 + seed).check(gpu)


@contextlib.contextmanager
def watched_daemon(tmp_path, tool, tier):
    report = tmp_path / "report"
    wrapper = ["compute-sanitizer", "--tool", tool, "--log-file", report, "--error-exitcode", "66"]
    wrapper += ["--target-processes", "application-only"]
    with Daemon(wrapper=wrapper, tier=tier, stuck_seconds=300) as daemon:
        pid = listening_pid(daemon.socket)
        try:
            yield daemon
        finally:
            os.kill(pid, signal.SIGTERM)
            status = daemon.process.wait(120)
            print(report.read_text(), daemon.log())
        assert status == 0 and "SUMMARY: 0 " in report.read_text()


@pytest.mark.parametrize(
    ("tool", "tier", "cases"),
    [("memcheck", "auto", 20), ("memcheck", "fused", 3), ("racecheck", "auto", 3)],
)
def test_it_finds_nothing(tmp_path, tool, tier, cases):
    with watched_daemon(tmp_path, tool, tier) as daemon, daemon.connect() as gpu:
        run_every_family(gpu, cases)


def test_it_finds_nothing_in_batches(tmp_path):
    with watched_daemon(tmp_path, "memcheck", "auto") as daemon, connections(daemon) as wires:
        rng = np.random.default_rng(0)
        table = publish(daemon, {"t": rng.random((50, 9), np.float32)})
        text = "y = take(t, i, 0) * s; sort(y @ y.T), sum(y, 0), astype(i, u8), softmax(y)"
        requests = [run(text, i=i, s=rng.random(), **table) for i in rng.integers(50, size=(11, 3))]
        assert check_batches(daemon, wires, requests, close_to(1e-5), seconds=60)
        check_random_expressions(daemon, wires, range(6))
