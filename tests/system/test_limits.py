"""Input of about ten times a limit of bundles, functions, collections or backups is refused, within
a cap on the daemon's memory and processor time."""

import json
import os
import re
import resource
from pathlib import Path

import gpuops
import numpy as np
import pytest
from harness import Daemon
from workloads import check_served

CPU_SECONDS = 120
MORE_MIB = 400
ONE = np.ones(1, np.float32)


def peak_mib(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10


@pytest.fixture(scope="module")
def daemon():
    # On a GPU, a new daemon grows by itself while cuBLASLt unpacks its kernels.
    with Daemon(backend="cpu", state_folder="", spin="no") as started:
        resource.prlimit(started.process.pid, resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        before = peak_mib(started)
        yield started
        # A sanitizer holds freed memory back.
        assert "GPUOPS_SANITIZE" in os.environ or peak_mib(started) < before + MORE_MIB


def call(gpu, text, parameters=("x",)):
    gpu.define("f", text, parameters)
    return gpu.function("f")(*[ONE] * len(parameters))


def chain(count, step):
    return "".join(f"x = {step.format(i)};" for i in range(count)) + "x"


def call_often(gpu):
    gpu.define("f", chain(10_000, "x + {}"), ["x"])
    gpu.eval(chain(65, "call(f, x)"), f=gpu.named("f"), x=ONE)


def records(gpu):
    return gpu.collection("c", "id", {"id": "i64"})


PAST_LIMITS = {
    "16384 arrays": lambda gpu: gpu.put("b", dict.fromkeys(map(str, range(163_840)), ONE)),
    "1024 bytes, not": lambda gpu: gpu.put("b", {"k" * 10_240: ONE}),
    "header has at most": lambda gpu: call(gpu, "x" + " " * (10 << 20)),
    "text has at most": lambda gpu: call(gpu, "x" + " " * (3 << 20)),
    "63 names": lambda gpu: call(gpu, "x0", [f"x{i}" for i in range(630)]),
    "64 deep": lambda gpu: call(gpu, "(" * 100_000 + "x" + ")" * 100_000),
    "8192 steps": lambda gpu: call(gpu, chain(80_000, "sort(x)")),
    "131072 terms": call_often,
    "too complex": lambda gpu: call(gpu, "sum([" + "1," * 400_000 + "1]) + x"),
    "32 columns": lambda gpu: gpu.collection("w", "c0", {f"c{i}": "i64" for i in range(320)}),
    "1024 bytes of text": lambda gpu: gpu.collection("w", "id", {"id": "S10240"}),
    "65536 bytes of text": lambda gpu: gpu.collection("w", "id", {"id": "i64", "t": "S655360"}),
    "may take 4 MiB": lambda gpu: records(gpu).get(np.zeros(5 << 20, np.int64)),
    "524288 keys": lambda gpu: records(gpu).delete(np.zeros(4 << 20, np.uint8)),
    "quota on pinned": lambda gpu: gpu.shared(160 << 30, "uint8", name="s"),
}


@pytest.mark.parametrize("words", PAST_LIMITS)
def test_a_request_far_past_a_limit(daemon, words):
    with daemon.connect() as gpu, pytest.raises(gpuops.Error, match=words) as refusal:
        PAST_LIMITS[words](gpu)
    assert refusal.value.status == gpuops.Status.LIMIT
    check_served(daemon)


def safetensors(header):
    return len(header).to_bytes(8, "little") + header.encode()


def backup(names):
    described = json.dumps({"format": 1, "names": names})
    return safetensors(json.dumps({"__metadata__": {"gpuops.backup": described}}))


@pytest.mark.parametrize(
    ("command", "name", "contents", "words"),
    [
        (
            "put b",
            "a.safetensors",
            lambda: safetensors(f"[{'{},' * 1_000_000}0]"),
            "too many parts",
        ),
        ("put b", "a.index.json", lambda: bytes(80 << 20), "at most 8 MiB"),
        ("restore", "a.safetensors", lambda: backup([0] * 40_960), "at most 4096 names"),
    ],
)
def test_a_file_far_past_a_limit(daemon, tmp_path, command, name, contents, words):
    (tmp_path / name).write_bytes(contents())
    assert words in daemon.ctl(*command.split(), tmp_path / name, check=False).stderr
