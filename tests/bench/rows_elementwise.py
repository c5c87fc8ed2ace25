"""Maps and sums of 1 GiB arrays on the device, beside a device copy, PyTorch and CuPy.

Each figure is one blocking call, and its rate counts each input and output once.
"""

from functools import partial

import cupy
import torch
from harness import Daemon
from timing import is_wanted, median_seconds, speed_row

SIDE = 16384
ARRAY_GIGABYTES = SIDE * SIDE * 4 / 1e9

# The text, how many arrays it moves, and the same for `xp`, which is PyTorch or CuPy.
STORED = [
    ("mul2(a)", 2, lambda xp, a, b: a * 2),
    ("increment(a)", 2, lambda xp, a, b: a + 1),
    ("vector_add(reshape(a, -1), reshape(b, -1))", 3, lambda xp, a, b: (a + b).ravel()),
    ("matrix_add(a, b)", 3, lambda xp, a, b: a + b),
]
CHAINS = [
    ("tanh(a*b+1)*0.5+a", 3, lambda xp, a, b: xp.tanh(a * b + 1) * 0.5 + a),
    ("sum((a-b)**2)", 2, lambda xp, a, b: xp.sum((a - b) ** 2)),
]
SUMS = [
    ("sum(a)", 1, lambda xp, a, b: a.sum()),
    ("sum(a, axis=0)", 1, lambda xp, a, b: a.sum(0)),
    ("sum(a, axis=1)", 1, lambda xp, a, b: a.sum(1)),
]


class Arrays:
    """The same two matrices in each library."""

    def __init__(self, gpu, options):
        self.gpu = gpu
        self.seconds = 0.03 if options.quick else 0.3
        self.a, self.b = (torch.randn((SIDE, SIDE), device="cuda") for _ in range(2))
        self.resident = {name: gpu.device(getattr(self, name).cpu().numpy()) for name in "ab"}
        self.copy_seconds = self.peer(partial(torch.empty_like(self.a).copy_, self.a))

    def peer(self, call):
        return median_seconds(lambda: (call(), torch.cuda.synchronize()), self.seconds)

    def ours(self, text, function):
        program = self.gpu.prepare(text)
        inputs = {name: self.resident[name] for name in ("ab" if "b" in text else "a")}
        call = partial(program, inputs, place="device")
        exact = function(torch, self.a.double(), self.b.double())
        error = torch.from_numpy(call().numpy()).cuda() - exact
        assert error.norm() <= 1e-5 * exact.norm(), f"{text} is wrong"
        return median_seconds(call, self.seconds)

    def copy(self, moved):
        return {"device copy": self.copy_seconds * moved / 2}

    def eager(self, function):
        views = cupy.asarray(self.a), cupy.asarray(self.b)
        return {
            "PyTorch": self.peer(partial(function, torch, self.a, self.b)),
            "CuPy": self.peer(partial(function, cupy, *views)),
        }

    def compiled(self, function):
        torch.compiler.reset()
        compiled = torch.compile(lambda a, b: function(torch, a, b))
        return {"torch.compile": self.peer(partial(compiled, self.a, self.b))}


def rate_row(name, moved, seconds, peers, at_least=None):
    return speed_row(name, "GB/s", moved * ARRAY_GIGABYTES, seconds, peers, at_least)


def stored_rows(arrays):
    for text, moved, function in STORED:
        name = f"{text.partition('(')[0]}, 1 GiB arrays"
        yield rate_row(name, moved, arrays.ours(text, function), arrays.copy(moved), 0.95)


def chain_rows(arrays, options):
    for text, moved, function in CHAINS:
        seconds = arrays.ours(text, function)
        yield rate_row(f"{text}, 2^28 f32", moved, seconds, arrays.copy(moved), 0.9)
        yield rate_row("  the same", moved, seconds, arrays.eager(function))
        if not options.quick:
            yield rate_row("  the same", moved, seconds, arrays.compiled(function), 0.98)


def sum_rows(arrays, options):
    for text, moved, function in SUMS:
        peers = arrays.eager(function) | ({} if options.quick else arrays.compiled(function))
        yield rate_row(f"{text}, 2^28 f32", moved, arrays.ours(text, function), peers, 0.95)


def rows(options):
    torch.manual_seed(0)
    # A job waits for its fused kernel here, so no timing mixes the interpreter's runs in.
    with Daemon(tier="fused") as daemon, daemon.connect() as gpu:
        arrays = Arrays(gpu, options)
        if is_wanted(options, "stored"):
            yield from stored_rows(arrays)
        if is_wanted(options, "chains"):
            yield from chain_rows(arrays, options)
        if is_wanted(options, "sums"):
            yield from sum_rows(arrays, options)
