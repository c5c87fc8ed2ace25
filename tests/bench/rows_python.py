"""gpuops inside other programs: PyTorch's loans, and asyncio."""

import asyncio
import json
import subprocess
import sys
import time

import gpuops
import numpy as np
from harness import PRIVATE, Daemon
from load import load
from timing import is_wanted, row

TASKS, WIDTH, BORROWERS = 64, 768, 8
BORROWER = """
import json, sys, time, gpuops, torch
gpu = gpuops.connect(sys.argv[1])
torch.ones(1, device="cuda").sum().item()
print(flush=True)
sys.stdin.readline()
if sys.argv[2] == "large":
    free, start = torch.cuda.mem_get_info()[0], time.perf_counter()
    tensor = torch.from_dlpack(gpu.named("large"))
    seconds, taken = time.perf_counter() - start, free - torch.cuda.mem_get_info()[0]
    assert tensor.numel() == 10 << 30 and tensor[-1] == 7
    print(json.dumps([seconds, taken]), flush=True)
    sys.stdin.readline()
with torch.device("meta"):
    layers = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8)))
weights = gpu.named("weights")
layers.load_state_dict({k: torch.from_dlpack(weights[k]) for k in weights.keys()}, assign=True)
print(layers[7].weight[-1, -1].item(), flush=True)
sys.stdin.readline()
"""


def tell(process):
    print(file=process.stdin, flush=True)
    return process.stdout.readline()


def loan_rows(daemon, gpu):
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    options["env"] = {**daemon.env, "PYTHONPATH": str(PRIVATE / "python")}
    command = [sys.executable, "-c", BORROWER, daemon.socket]
    roles = ["large"] + ["weights"] * (BORROWERS - 1)
    borrowers = [subprocess.Popen([*command, role], **options) for role in roles]
    try:
        gpu.put(
            "large", gpu.eval("full(10 << 30, 7, u8)", place="device"), take=True, temporary=True
        )
        weights = {f"{i}.weight": np.full((2048, 2048), i, np.float32) for i in range(8)}
        weights |= {f"{i}.bias": np.zeros(2048, np.float32) for i in range(8)}
        gpu.put("weights", weights, temporary=True)
        assert all(borrower.stdout.readline() for borrower in borrowers), "PyTorch did not start"
        seconds, taken = json.loads(tell(borrowers[0]))
        yield row(
            "10 GiB named, to a tensor in another process", "ms", seconds * 1e3, target=("<=", 10)
        )
        yield row("  the device memory that this takes", "MiB", taken / 2**20)
        free = gpu.query("status")["memory"]["free"]
        assert [float(tell(borrower)) for borrower in borrowers] == [7] * BORROWERS
        more = (free - gpu.query("status")["memory"]["free"]) / 2**20
        name = f"{BORROWERS} processes load a bundle as a state dict, and take"
        yield row(name, "MiB", more, "its size", sum(w.nbytes for w in weights.values()) / 2**20)
    finally:
        for borrower in borrowers:
            borrower.communicate()


async def search_rate(socket, seconds):
    queries = np.random.default_rng(1).standard_normal((1024, WIDTH)).astype(np.float16)
    async with await gpuops.aio.connect(socket) as gpu:
        await gpu.set("rows", np.arange(len(queries)), queries)

        async def ask(first, end):
            count = 0
            while time.perf_counter() < end:
                number = (first + count * TASKS) % len(queries)
                assert (await gpu.search("rows", queries[number], 10))[1][0] == number
                count += 1
            return count

        for length in (0.2, seconds):
            end = time.perf_counter() + length
            counts = await asyncio.gather(*(ask(task, end) for task in range(TASKS)))
    return sum(counts) / seconds


def aio_rows(daemon, gpu, seconds):
    noise = f"astype(sin(astype(arange({WIDTH} * 1000000), f64) ** 2), f16)"
    rows = gpu.eval(f"reshape({noise}, (-1, {WIDTH}))", place="device")
    gpu.put("rows", rows, take=True, temporary=True)
    ours = asyncio.run(search_rate(daemon.socket, seconds))
    crowd = load(daemon, "search", "rows", "--clients", TASKS, "--duration", seconds)["rate"]
    name = f"search of 1M x {WIDTH} f16, one process with {TASKS} tasks"
    yield row(name, "queries/s", ours, f"{TASKS} processes", crowd, (">=", 0.5))


def rows(options):
    with Daemon() as daemon, daemon.connect() as gpu:
        if is_wanted(options, "aio"):
            yield from aio_rows(daemon, gpu, 0.5 if options.quick else 1)
        if is_wanted(options, "loans"):
            yield from loan_rows(daemon, gpu)
