"""Small programs, host to host, beside PyTorch processes that replay CUDA graphs under MPS."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import Daemon
from load import load
from mps import mps
from programs import PROGRAMS, WEIGHTS
from timing import row

PROCESSES, CROWD = 12, 64
RATIOS = {"sum": 1.5, "softmax": 1.5, "top 5": 1.5, "standardise": 1.5, "perceptron": 1}


def measure_torch(seconds, names, counts):
    command = [sys.executable, Path(__file__).with_name("programs_torch.py")]
    command += map(json.dumps, (seconds, names, counts))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with mps() as env, subprocess.Popen(command, env=env, **pipes) as peer:
        import torch  # noqa: F401  for the checks, while the peer imports it too

        assert peer.stdout.readline() == "ready\n"
        return json.loads(peer.communicate("go\n", timeout=150)[0])


def measure_ours(seconds, names, counts):
    """Gives each program's reports for those numbers of clients."""
    import torch

    rng = np.random.default_rng(1)
    arrays = {name: rng.random(shape, "f4") for name, shape in {"x": 1024, **WEIGHTS}.items()}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    with Daemon() as daemon, daemon.connect() as gpu:
        np.save(daemon.folder / "x.npy", arrays["x"])
        for name in WEIGHTS:
            gpu.put(name, arrays[name])
        for name in names:
            text, program = PROGRAMS[name]
            weights = [word for word in WEIGHTS if re.search(rf"\b{word}\b", text)]
            got = gpu.eval(text, {word: gpu.named(word) for word in weights}, x=arrays["x"], s=2.5)
            np.testing.assert_allclose(got, program(s=2.5, **tensors), 1e-4, 1e-6)
            args = ["eval", text, f"x={daemon.folder}/x.npy", "s=2.5"]
            args += [f"{word}=@{word}" for word in weights]
            args += ["--duration", seconds, "--warmup", 0.05]
            yield name, [load(daemon, *args, "--clients", n) for n in counts]


def rows(options):
    seconds = 0.1 if options.quick else 0.2
    theirs = measure_torch(seconds, list(PROGRAMS), (1, PROCESSES))
    for name, (one, some, crowd) in measure_ours(seconds, PROGRAMS, (1, PROCESSES, CROWD)):
        alone, together = theirs[name]
        has_targets = name in RATIOS
        peer = "PyTorch's graphs under MPS", together["rate"]
        target = (">=", RATIOS[name]) if has_targets else None
        yield row(f"{name}: {PROCESSES} processes", "req/s", some["rate"], *peer, target)
        target = (">=", 250_000) if has_targets else None
        yield row(f"  {CROWD} processes", "req/s", crowd["rate"], target=target)
        peer = "PyTorch's graph", alone["p50_us"]
        yield row("  alone, median", "us", one["p50_us"], *peer, ("<=", 1) if has_targets else None)
