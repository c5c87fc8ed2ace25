"""Work along rows, short axes and middle axes, beside the faster of eager PyTorch and CuPy.

Each figure is one blocking call on f32 arrays on the device, with a result from a warm pool.
"""

import cupy
import torch
from harness import Daemon
from timing import is_wanted, median_seconds, speed_row

KEEP = "-1, keepdims=True"
LAYER_NORM = f"(x - mean(x, {KEEP})) / sqrt(var(x, {KEEP}) + 1e-5) * g + b"
MANY = 10_000_000


def layer_norm(rows, length):
    shapes = {"x": (rows, length), "g": (length,), "b": (length,)}
    return "norm", LAYER_NORM, shapes, lambda x, g, b: torch.layer_norm(x, (length,), g, b), None


def reduction(name, shape, axis):
    def call(x):
        return getattr(x, name)(axis)

    return name, f"{name}(x, {axis})", {"x": shape}, call, call


def join(name, shape):
    def call_in(library):
        return lambda x, y: getattr(library, name)([x, y], -1)

    return "join", f"{name}([x, y], -1)", {"x": shape, "y": shape}, call_in(torch), call_in(cupy)


# A word for --only, the expression, its variables' shapes, PyTorch, and CuPy. `i` is u8.
CASES = [
    layer_norm(65536, 1024),
    layer_norm(131072, 384),
    layer_norm(8192, 8192),
    ("softmax", f"h = x - max(x, {KEEP}); h - log(sum(exp(h), {KEEP}))", {"x": (65536, 1000)},
     lambda x: x.log_softmax(-1), None),
    ("softmax", "softmax(x)", {"x": (MANY // 2, 10)}, lambda x: x.softmax(-1), None),
    reduction("mean", (256, 512, 512), 1),
    reduction("mean", (8192, 16, 512), 1),
    reduction("mean", (333, 777, 255), 1),
    *(reduction("sum", shape, axis) for shape in [(MANY, 3), (3, MANY)] for axis in (0, 1)),
    ("look-up", "x[i]", {"x": (256,), "i": (5 * MANY,)}, lambda x, i: x[i.int()],
     lambda x, i: x[i]),
    join("stack", (2 * MANY,)),
    join("concatenate", (MANY, 3)),
]  # fmt: skip


def make_tensor(name, shape):
    if name == "i":
        return torch.randint(256, shape, dtype=torch.uint8, device="cuda")
    return torch.randn(shape, device="cuda")


def peer_seconds(tensors, in_torch, in_cupy, seconds):
    views = {name: cupy.asarray(tensor) for name, tensor in tensors.items()}
    calls = {"PyTorch": lambda: in_torch(**tensors)}
    if in_cupy:
        calls["CuPy"] = lambda: in_cupy(**views)
    return {
        name: median_seconds(lambda call=call: (call(), torch.cuda.synchronize()), seconds, 3, 1)
        for name, call in calls.items()
    }


def checked_seconds(gpu, text, tensors, wanted, seconds):
    program = gpu.prepare(text)
    resident = {name: gpu.device(tensor.cpu().numpy()) for name, tensor in tensors.items()}
    found = torch.from_numpy(program(**resident, place="device").numpy()).cuda()
    assert (found - wanted).norm() <= 1e-4 * wanted.norm(), f"{text} is wrong"
    return median_seconds(lambda: program(**resident, place="device"), seconds)


def rows(options):
    torch.manual_seed(0)
    seconds = 0.02 if options.quick else 0.1
    with Daemon(tier="fused") as daemon, daemon.connect() as gpu:
        for word, text, shapes, in_torch, in_cupy in CASES:
            if not is_wanted(options, word):
                continue
            tensors = {name: make_tensor(name, shape) for name, shape in shapes.items()}
            ours = checked_seconds(gpu, text, tensors, in_torch(**tensors), seconds)
            peers = peer_seconds(tensors, in_torch, in_cupy, seconds)
            largest = max(tensors.values(), key=torch.numel)
            title = {"norm": "layer norm"}.get(word, "log_softmax" if "log" in text else text)
            name = f"{title}, {tuple(largest.shape)}"
            yield speed_row(name, "G/s", largest.numel() / 1e9, ours, peers, 0.95)
