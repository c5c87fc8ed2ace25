"""Scans, sorts, softmax, products and transposes of arrays on the device, beside PyTorch and CuPy.

Each figure is one blocking call. All three libraries allocate their result from a warm pool.
"""

import cupy
import torch
from harness import Daemon
from timing import is_wanted, median_seconds, speed_row

SIDE = 16384
COUNT = SIDE * SIDE
TOP = 100


def timed(call, options):
    return median_seconds(call, seconds=0.03 if options.quick else 0.3, least=3, warm_ups=1)


def peer_seconds(x, in_torch, in_cupy, options):
    view = cupy.asarray(x)
    calls = {"PyTorch": lambda: in_torch(x)}
    if in_cupy:
        calls["CuPy"] = lambda: in_cupy(view)
    if in_cupy and not options.quick:
        torch.compiler.reset()
        compiled = torch.compile(lambda x: in_torch(x))
        calls["torch.compile"] = lambda: compiled(x)
    return {
        name: timed(lambda call=call: (call(), torch.cuda.synchronize()), options)
        for name, call in calls.items()
    }


def relative_error(found, exact):
    return ((found.double() - exact).norm() / exact.norm()).item()


def near(exact_of, bound):
    return lambda x, found: relative_error(found, exact_of(x.double())) <= bound


def same(expected_of):
    return lambda x, found: torch.equal(found, expected_of(x))


def cupy_softmax(x):
    powers = cupy.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def cupy_topk(x):
    best = cupy.argpartition(x, -TOP)[-TOP:]
    return x[best], best


def torch_transpose(x):
    return x.T.contiguous()


def torch_topk(x):
    return x.topk(TOP).values


# Name, expression, shape, check, PyTorch, CuPy, and the least ratio to the fastest of the peers.
ARRAY_CASES = [
    ("cumsum", "cumsum(x)", (COUNT,), near(lambda x: x.cumsum(0), 1e-5),
     lambda x: x.cumsum(0), cupy.cumsum, 0.95),
    ("sort", "sort(x)", (COUNT,), same(lambda x: x.sort().values), torch.sort, cupy.sort, 0.95),
    ("argsort", "argsort(x)", (COUNT,), same(lambda x: x.argsort(stable=True)),
     torch.argsort, cupy.argsort, None),
    ("topk", f"topk(x, {TOP})", (COUNT,), same(torch_topk), torch_topk, cupy_topk, 0.95),
    ("softmax", "softmax(x)", (SIDE, SIDE), near(lambda x: x.softmax(-1), 1e-6),
     lambda x: x.softmax(-1), cupy_softmax, 0.95),
    # This target is against eager PyTorch alone.
    ("transpose", "x.T", (SIDE, SIDE), same(torch_transpose), torch_transpose, None, 2.5),
]  # fmt: skip


def checked_seconds(gpu, text, x, check, options):
    program, resident = gpu.prepare(text), gpu.device(x.cpu().numpy())
    results = program(x=resident, place="device")
    first = results[0] if isinstance(results, tuple) else results
    assert check(x, torch.from_numpy(first.numpy()).cuda()), f"{text} is wrong"
    return timed(lambda: program(x=resident, place="device"), options)


def array_rows(gpu, options):
    for word, text, shape, check, in_torch, in_cupy, at_least in ARRAY_CASES:
        if is_wanted(options, word):
            x = torch.randn(shape, device="cuda")
            seconds = checked_seconds(gpu, text, x, check, options)
            peers = peer_seconds(x, in_torch, in_cupy, options)
            yield speed_row(f"{text}, 2^28 f32", "G/s", COUNT / 1e9, seconds, peers, at_least)


def matmul_rows(gpu, options):
    side = 8192

    def square(x):
        return x @ x

    for name, dtype, bound in [("f16", torch.float16, 5e-4), ("f32", torch.float32, 1e-5)]:
        x = torch.randn((side, side), device="cuda", dtype=dtype)
        seconds = checked_seconds(gpu, "x @ x", x, near(square, bound), options)
        peers = peer_seconds(x, square, square, options)
        work = 2 * side**3 / 1e12
        yield speed_row(f"matmul, {side} x {side} {name}", "TFLOP/s", work, seconds, peers, 0.95)


def rows(options):
    torch.manual_seed(0)
    with Daemon() as daemon, daemon.connect() as gpu:
        yield from array_rows(gpu, options)
        if is_wanted(options, "matmul"):
            yield from matmul_rows(gpu, options)
