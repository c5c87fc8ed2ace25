"""Small requests, host to host, and what a client and an idle daemon cost."""

import contextlib
import itertools
import resource
import statistics
import subprocess
import sys
import time

import numpy as np
from harness import PRIVATE, Daemon, at_rest
from load import baseline, load
from mps import mps
from timing import is_wanted, median_seconds, row

SMALL = np.arange(1024, dtype=np.float32)
IDLE_CONNECTIONS = 2000
NEW_PROCESS = """
import sys, time, numpy as np
start = time.perf_counter()
import gpuops
result = gpuops.connect(sys.argv[1]).eval("x * 2", x=np.arange(100))
print(time.perf_counter() - start)
assert result[99] == 198
"""


def start_rows(daemon, seconds):
    ours = load(daemon, "connect", "--duration", seconds / 2)["p50_us"]
    yield row("connect to first result, median", "us", ours, target=("<=", 1000))
    yield row("  the same", "us", ours, "CUDA in the process", baseline("cold")["us"])

    command = [sys.executable, "-c", NEW_PROCESS, daemon.socket]
    env = {"PYTHONPATH": str(PRIVATE / "python")}
    times = [float(subprocess.check_output(command, env=env)) for _ in range(5)]
    name = "new Python process: NumPy imported to first result"
    yield row(name, "ms", statistics.median(times) * 1e3, target=("<=", 20))

    with daemon.connect() as gpu:
        times = []
        for f, g, h in itertools.permutations(["sin", "cos", "tanh", "arctan", "sinh"], 3):
            text = f"{f}(x) * {g}(x) + {h}(x)"
            start = time.perf_counter()
            result = gpu.eval(text, x=SMALL / 1024)
            times.append(time.perf_counter() - start)
            expected = eval(text, vars(np).copy(), {"x": SMALL / 1024})
            np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)
    name = "a never-seen expression on 4 KiB, median"
    yield row(name, "us", statistics.median(times) * 1e6, target=("<=", 1000))


def rate_rows(daemon, seconds):
    one = load(daemon, "add", "--duration", seconds)
    twelve = load(daemon, "add", "--clients", 12, "--duration", seconds)
    alone = baseline("small", 1, seconds)["p50_us"]
    name = "add 1 to 4 KiB: 1 process, median"
    yield row(name, "us", one["p50_us"], "in-process launch, mapped", alone, ("<=", 1))
    with mps() as env:
        under_mps = baseline("small", 12, seconds, env=env)["rate"]
    name = "add 1 to 4 KiB: 12 processes"
    yield row(name, "req/s", twelve["rate"], "12 processes under MPS", under_mps, (">=", 1))
    apart = baseline("small", 12, seconds)["rate"]
    yield row("  the same", "req/s", twelve["rate"], "12 separate contexts", apart, (">=", 100))
    for name, varied, bound in [
        ("x * s + 1 on 4 KiB: 12 processes", [], 1.7),
        ("  with a new number each time", ["number"], 1.4),
        ("  with a new length each time, up to 4 KiB", ["length"], 1.4),
    ]:
        rate = load(daemon, "scale", *varied, "--clients", 12, "--duration", seconds)["rate"]
        yield row(name, "req/s", rate, "12 processes under MPS", under_mps, (">=", bound))


def crowd_rows(daemon, seconds):
    many = load(daemon, "add", "--clients", 256, "--duration", 2 * seconds)
    yield row("add 1 to 4 KiB: 256 processes", "req/s", many["rate"], target=(">=", 150_000))
    least, mean = many["least_requests"], many["requests"] / 256
    yield row("  the least served of them", "requests", least, "their mean", mean)


def python_rows(daemon):
    import torch

    with daemon.connect() as gpu:
        np.testing.assert_array_equal(gpu.eval("x + 1", x=SMALL), SMALL + 1)
        ours = median_seconds(lambda: gpu.eval("x + 1", x=SMALL), warm_ups=100)
    theirs = median_seconds(lambda: (torch.from_numpy(SMALL).cuda() + 1).cpu(), warm_ups=100)
    name = "add 1 to 4 KiB from Python, median"
    yield row(name, "us", ours * 1e6, "PyTorch's round trip", theirs * 1e6, ("<=", 0.5))


def idle_rows(daemon):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # A new daemon is still unpacking cuBLASLt's kernels.
    at_rest(lambda: time.sleep(0.2) or daemon.resident_bytes())
    for history, requests in ("after one request", 1), ("after being busy", 40):
        host, device = daemon.resident_bytes(), daemon.query("status")["memory"]["pool"]
        with contextlib.ExitStack() as stack:
            for _ in range(IDLE_CONNECTIONS):
                gpu = stack.enter_context(daemon.connect())
                for _ in range(requests):
                    assert gpu.eval("x + 1", x=SMALL)[5] == 6
            each = (daemon.resident_bytes() - host) / IDLE_CONNECTIONS / 1024
            yield row(f"host memory, each of 2,000 idle, {history}", "KiB", each, target=("<=", 64))
            more = daemon.query("status")["memory"]["pool"] - device
            yield row("  their device memory", "bytes", max(more, 0), target=("<=", 0))


def quiet_rows(daemon):
    load(daemon, "add", "--duration", 0.2)
    time.sleep(1)
    before = np.array([daemon.cpu_seconds("gpuops"), daemon.cpu_seconds("cuda")])
    time.sleep(1)
    own, driver = 100 * ([daemon.cpu_seconds("gpuops"), daemon.cpu_seconds("cuda")] - before)
    name = "CPU from 1 s after the last request: gpuops's threads"
    yield row(name, "% of core", float(own), target=("<=", 0))
    yield row("  the CUDA driver's threads, which every context has", "% of core", float(driver))
    query = ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    busy = float(subprocess.check_output(query).split()[0])
    yield row("  GPU busy then", "%", busy, target=("<=", 0))


def transfer_rows(daemon):
    theirs = baseline("transfer")
    values = np.random.default_rng(1).random(64 << 20, np.float32)
    with daemon.connect() as gpu:
        shared = gpu.shared(values.shape), gpu.shared(values.shape)
        shared[0][:] = values
        cases = [
            ("a shared array", *shared, "pinned", 0.8),
            ("the caller's own memory", values, np.zeros_like(values), "pageable", 1.1),
        ]
        for name, source, target, kind, bound in cases:
            took = median_seconds(lambda x=source, out=target: gpu.eval("x + 1", x=x, out=out))
            assert np.array_equal(target, values + 1)
            peer = f"{kind} copy, run, copy", theirs[f"{kind}_ms"]
            yield row(f"256 MiB host to host, {name}", "ms", took * 1e3, *peer, ("<=", bound))


def rows(options):
    seconds = 0.5 if options.quick else 1.5
    groups = {
        "start": lambda daemon: start_rows(daemon, seconds),
        "rate": lambda daemon: rate_rows(daemon, seconds),
        "crowd": lambda daemon: crowd_rows(daemon, seconds),
        "transfer": transfer_rows,
        "quiet": quiet_rows,
        "python": python_rows,
        "idle": idle_rows,
    }
    with Daemon() as daemon:
        for word, group in groups.items():
            if is_wanted(options, word):
                yield from group(daemon)
