"""Named arrays: outliving the daemon, and the speed of put, append and set."""

import itertools
import signal
import time

import numpy as np
from descriptor_store import DaemonWithStore
from harness import wait_until
from timing import is_wanted, median_seconds, row, speed_row

GIB = 1 << 30
# Every word differs, and depends on its place and on its array.
PATTERN = "(astype(arange(words), u64) + seed) * 11400714819323198485"


def resume_rows(total_bytes):
    arrays, words = 10, total_bytes // 10 // 8
    with DaemonWithStore() as daemon, daemon.connect() as gpu:
        for number in range(arrays):
            gpu.eval(PATTERN, words=words, seed=number * words, out=gpu.named(f"part{number}"))

        def check():
            for number in range(arrays):
                part = gpu.named(f"part{number}")
                assert part.shape == (words,)
                assert gpu.eval(f"all(x == {PATTERN})", x=part, words=words, seed=number * words)
                last = (number + 1) * words - 1
                assert gpu.eval("x[-1]", x=part) == last * 11400714819323198485 % 2**64

        def hand_over():
            daemon.process.send_signal(signal.SIGUSR2)
            wait_until(lambda: "handing over" in daemon.log())

        check()
        for name, restart in ("SIGUSR2", hand_over), ("SIGKILL", daemon.crash_and_restart):
            start = time.perf_counter()
            restart()
            assert gpu.eval("x[0]", x=gpu.named("part0")) == 0
            seconds = time.perf_counter() - start
            assert gpu.query("status")["uptime_seconds"] < time.perf_counter() - start
            check()
            size = f"{total_bytes / GIB:.3g} GiB"
            yield row(f"{name} to the next result, {size} intact", "s", seconds, target=("<=", 1))


def pinned_upload_seconds(size):
    import torch

    host = torch.ones(size, dtype=torch.uint8).pin_memory()
    device = torch.empty(size, dtype=torch.uint8, device="cuda")
    return median_seconds(lambda: (device.copy_(host, non_blocking=True), torch.cuda.synchronize()))


def put_rows(size):
    with DaemonWithStore() as daemon, daemon.connect() as gpu:
        shared = gpu.shared(size // 4, "u32")
        shared[:] = np.arange(len(shared), dtype=np.uint32)
        gpu.put("x", shared)
        assert gpu.eval("all(x == arange(n))", x=gpu.named("x"), n=len(shared))
        names = (f"x{number}" for number in itertools.count())
        new = median_seconds(lambda: gpu.put(next(names), shared))
        replacing = median_seconds(lambda: gpu.put("x", shared))
    pinned = {"pinned upload": pinned_upload_seconds(size)}
    name = f"put of {size >> 20} MiB from a shared array"
    yield speed_row(name, "GB/s", size / 1e9, new, pinned, 0.9)
    yield speed_row("  replacing one as large", "GB/s", size / 1e9, replacing, pinned, 0.9)


def append_seconds(gpu, count):
    vectors = np.arange(count, dtype=np.float32)[:, None] + np.zeros(768, np.float32)
    gpu.put("x", vectors[:0])
    start = time.perf_counter()
    for vector in vectors:
        gpu.append({"x": vector})
    seconds = time.perf_counter() - start
    np.testing.assert_array_equal(gpu.get("x"), vectors)
    return seconds


def append_rows(count):
    with DaemonWithStore() as daemon, daemon.connect() as gpu:
        few, many = (append_seconds(gpu, n) / n * 1e6 for n in (count // 10, count))
        name = f"one-row append of 3 KiB from Python, mean of {count:,}"
        yield row(name, "us", many, f"mean of {count // 10:,}", few, ("<=", 1.2))
        vector = np.full(768, -1, np.float32)
        gpu.set("x", 7, vector)
        assert (gpu.eval("x[6:9, 767]", x=gpu.named("x")) == [6, -1, 8]).all()
        yield row(
            "set of one such row", "us", median_seconds(lambda: gpu.set("x", 7, vector)) * 1e6
        )


def rows(options):
    if is_wanted(options, "handover"):
        yield from resume_rows(10 * GIB)
    if is_wanted(options, "put"):
        yield from put_rows(GIB)
    if is_wanted(options, "append", "set"):
        yield from append_rows(10_000 if options.quick else 100_000)
