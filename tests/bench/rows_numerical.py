"""The numerical functions, beside CuPy. Each figure is a blocking call on arrays on the device."""

import cupy
import numpy as np
from harness import Daemon
from oracle import pairs
from timing import is_wanted, median_seconds, speed_row

STENCIL = "(a[2:, 1:-1] + a[:-2, 1:-1] + a[1:-1, 2:] + a[1:-1, :-2]) / 4"
MANY = 1 << 24


def jacobi(a):
    result = a.copy()
    result[1:-1, 1:-1] = eval(STENCIL)
    return result


def normals(a):
    return cupy.random.standard_normal(a.size, a.dtype)


# A word for --only, the expression, the shape and dtype of `a`, CuPy, and the target ratio.
CASES = [
    ("assign", f"assign(a, s_[1:-1, 1:-1], {STENCIL})", (8192, 8192), "f4", jacobi, 2),
    ("fft", "fft(a)", (MANY,), "c8", cupy.fft.fft, 1 / 1.1),
    ("fft", "ifft(a)", (4096, 4096), "c16", cupy.fft.ifft, 1 / 1.1),
    ("fft", "fftn(a)", (4096, 4096), "c8", cupy.fft.fftn, 1 / 1.1),
    ("fft", "rfft(a)", (MANY,), "f4", cupy.fft.rfft, 1 / 1.1),
    ("solve", "solve(a, a[0])", (8192, 8192), "f8", lambda a: cupy.linalg.solve(a, a[0]), 1 / 1.1),
    ("solve", "inv(a)", (1000, 8, 8), "f8", cupy.linalg.inv, None),
    ("svd", "svd(a)[1]", (2048, 2048), "f4", lambda a: cupy.linalg.svd(a)[1], 1 / 1.1),
    ("svd", "eigh(a)[0]", (4096, 4096), "f4", lambda a: cupy.linalg.eigh(a)[0], 1 / 1.1),
    ("order", "median(a)", (MANY,), "f4", cupy.median, None),
    ("order", "unique(a * 9 // 1)", (MANY,), "f4", lambda a: cupy.unique(a * 9 // 1), None),
    ("random", "normal(1, a.size, f32)", (MANY,), "f4", normals, None),
]  # fmt: skip


def check(text, found, wanted):
    if "normal" in text:
        found, wanted = found.std(), 1
    assert np.linalg.norm(found - wanted) <= 1e-3 * np.linalg.norm(wanted), f"{text} is wrong"


def rows(options):
    rng, seconds = np.random.default_rng(0), 0.02 if options.quick else 0.2
    with Daemon(tier="fused") as daemon, daemon.connect() as gpu:
        for word, text, shape, dtype, in_cupy, least in CASES:
            if not is_wanted(options, word):
                continue
            a = rng.standard_normal(shape)
            a = (a + 1j * rng.standard_normal(shape) if dtype[0] == "c" else a).astype(dtype)
            program, ours, theirs = gpu.prepare(text), gpu.device(pairs(a)), cupy.asarray(a)
            check(text, program(a=ours, place="device").numpy(), pairs(in_cupy(theirs).get()))

            def call(program=program, ours=ours):
                program(a=ours, place="device")

            def peer(in_cupy=in_cupy, theirs=theirs):
                in_cupy(theirs)
                cupy.cuda.Device().synchronize()

            peers = {"CuPy": median_seconds(peer, seconds, 3, 1)}
            name = f"{'Jacobi stencil' if word == 'assign' else text}, {shape} {a.dtype}"
            yield speed_row(name, "calls/s", 1, median_seconds(call, seconds, 3, 1), peers, least)
