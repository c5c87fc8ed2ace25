"""MiniLM-L6 and ResNet-50 in f16, a request at a time, beside PyTorch's CUDA graphs under MPS.

With --only gpuops, PyTorch is left out.
"""

import contextlib
import json
import multiprocessing
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
from harness import Daemon
from mps import mps
from onnx_models import encoder, resnet
from timing import SPREAD_LENGTHS, TOKEN_COUNTS, is_wanted, rate_of, row, warm_up

from gpuops.onnx import convert  # isort: skip

FEW, MANY = 12, 64
RANDOM = np.random.default_rng(0)


def text(count, length):
    return RANDOM.integers(30000, size=(1, length)), (np.arange(length) < count)[None] * 1


REQUESTS = {
    "minilm": ("minilm", [text(16, 16)]),
    "spread": ("minilm", list(map(text, TOKEN_COUNTS, SPREAD_LENGTHS))),
    "resnet": ("resnet", [(RANDOM.integers(256, size=(1, 224, 224, 3), dtype=np.uint8),)]),
}


def load_model(gpu, name, model):
    """Gives what ONNX Runtime makes of the first request."""
    with tempfile.TemporaryDirectory() as folder:
        convert(model, Path(folder, "f"), "f16")
        gpu.load(name, Path(folder, "f"))
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    names = [info.name for info in session.get_inputs()]
    return session.run(None, dict(zip(names, REQUESTS[name][1][0], strict=True)))[0]


def work(daemon, number, orders, outcomes, barrier):
    gpu = daemon.connect()
    for name, seconds, expected in iter(orders.get, None):
        function = gpu.function(REQUESTS[name][0])
        calls = [partial(function, *inputs) for inputs in REQUESTS[name][1]]
        barrier.wait(120)
        rate = rate_of(calls, seconds, number)
        outcomes.put(
            (rate, expected is None or abs(calls[0]() - expected).max() < abs(expected).max() / 50)
        )


@contextlib.contextmanager
def clients(daemon, count):
    """Gives a function that has so many processes make requests, and gives their rate."""
    context = multiprocessing.get_context("fork")
    orders, outcomes, barrier = context.SimpleQueue(), context.Queue(), context.Barrier(count)
    workers = [
        context.Process(target=work, args=(daemon, i, orders, outcomes, barrier), daemon=True)
        for i in range(count)
    ]

    def measure(name, seconds, expected=None):
        for _ in workers:
            orders.put((name, seconds, expected))
        rates, checks = zip(*(outcomes.get(timeout=120) for _ in workers), strict=True)
        assert all(checks), f"{name} differs from ONNX Runtime"
        return sum(rates)

    for worker in workers:
        worker.start()
    try:
        yield measure
    finally:
        for worker in workers:
            worker.kill()
            worker.join()


def device_mib():
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query, text=True).split()[0])


def measure_gpuops(seconds):
    rates, idle_mib = {}, device_mib()
    with Daemon() as daemon, daemon.connect() as gpu, contextlib.ExitStack() as stack:
        crowds = {count: stack.enter_context(clients(daemon, count)) for count in (1, FEW, MANY)}
        for name, build in ("minilm", encoder), ("spread", None), ("resnet", resnet):
            expected = build and load_model(gpu, name, build())
            for count, measure in crowds.items():
                # Each size of batch is planned and compiled when it first comes up.
                rates[name, count, "warm-up"] = warm_up(daemon, partial(measure, name, 0.25))
                rates[name, count] = measure(name, seconds, expected)
            rates[name, "MiB"] = device_mib() - idle_mib
    return rates


def measure_pytorch(process):
    assert process.stdout.readline(), "PyTorch did not start"
    return json.loads(process.communicate("go\n", timeout=300)[0])


def rows(options):
    seconds = 0.3 if options.quick else 0.5
    ours, theirs = measure_gpuops(seconds), {}
    if is_wanted(options, "pytorch"):
        command = [
            sys.executable,
            Path(__file__).with_name("models_torch.py"),
            f"{FEW}",
            f"{seconds}",
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with mps() as env, subprocess.Popen(command, env=env, **pipes) as process:
            theirs = measure_pytorch(process)

    def compared(label, unit, figure, rival_name, rival, target):
        return row(label, unit, figure, rival and rival_name, rival, rival and target)

    for name, label, few, many in (
        ("minilm", "MiniLM-L6 in f16, 16 tokens", (">=", 1), (">=", 3)),
        ("spread", "MiniLM-L6 in f16, 5 to 128 tokens", None, None),
        ("resnet", "ResNet-50 in f16", None, (">=", 1)),
    ):
        alone = theirs and 1e6 / theirs[f"{name} alone"]
        yield compared(
            f"{label}, alone",
            "us",
            1e6 / ours[name, 1],
            "PyTorch's graph",
            alone or None,
            ("<=", 1.5),
        )
        for count, target in (FEW, few), (MANY, many):
            rival = f"{FEW} PyTorch graphs under MPS", theirs.get(name)
            yield compared(f"  {count} processes", "requests/s", ours[name, count], *rival, target)
        for count in 1, FEW, MANY:
            yield row(f"  until all is compiled for {count}", "s", ours[name, count, "warm-up"])
        limit = ("<=", 2048) if name != "resnet" else None
        yield row("  device memory", "MiB", ours[name, "MiB"], target=limit)
