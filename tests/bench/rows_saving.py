"""What saving costs those who change names, and how fast a large array is saved and loaded."""

import os
import re
import shutil
import statistics
import time
from pathlib import Path

import numpy as np
from harness import Daemon
from load import outcome, start_load
from timing import is_wanted, row

GIB, PIECE = 1 << 30, 4 << 20


def rate(change, seconds):
    start, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        change()
        count += 1
    return count / elapsed


def change_rows(gpu):
    """The two names take turns, each for longer than a change waits for its save."""
    small, vector = np.ones(1024, np.float32), np.ones(384, np.float16)
    large = gpu.zeros(16 << 20)
    for title, first, change in [
        ("puts of 4 KiB", small, lambda name: gpu.put(name, small)),
        ("puts of 64 MiB from the device", small, lambda name: gpu.put(name, large)),
        ("appends of 768 bytes", vector[None], lambda name: gpu.append({name: vector})),
    ]:
        rates = {"saved": [], "temporary": []}
        for name in rates:
            gpu.put(name, first, temporary=name == "temporary")
            change(name)
        for name in [*rates] * 2:
            gpu.sync()
            rates[name].append(rate(lambda: change(name), 0.3))  # noqa: B023
        saved, temporary = map(statistics.mean, rates.values())
        yield row(title, "/s", saved, "temporary", temporary, (">=", 0.9))
        for name in rates:
            gpu.remove(name)


def drop_from_cache(path):
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def plain_seconds(path, size):
    """Of a write and an fsync, and then of a read."""
    piece = bytearray(os.urandom(PIECE))
    start = time.perf_counter()
    with open(path, "wb", buffering=0) as file:
        for _ in range(size // PIECE):
            file.write(piece)
        os.fsync(file.fileno())
    written = time.perf_counter() - start
    drop_from_cache(path)
    start = time.perf_counter()
    with open(path, "rb", buffering=0) as file:
        while file.readinto(piece):
            pass
    read = time.perf_counter() - start
    path.unlink()
    return written, read


def peak_mib(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    peak = re.search(r"VmHWM:\s*(\d+)", status)
    return int(peak[1]) / 1024 if peak else daemon.resident_bytes() / (1 << 20)


def large_rows(daemon, gpu, gib):
    size = int(min(gib * GIB, shutil.disk_usage(daemon.folder).free / 2)) // PIECE * PIECE
    title, gigabytes = f"{size / GIB:.3g} GiB", size / 1e9
    write_seconds, read_seconds = plain_seconds(daemon.folder / "plain", size)
    values = gpu.eval("arange(n) * 6364136223846793005", n=size // 8, place="device")
    check = "sum(x ^ arange(len(x)))"
    expected, before = gpu.eval(check, x=values), peak_mib(daemon)
    duration = min(write_seconds / 2, 5)
    bystander = start_load(daemon, "add", "--rate", 2000, "--duration", duration, "--warmup", 0.2)
    time.sleep(0.2)
    gpu.put("large", values, take=True)
    start = time.perf_counter()
    gpu.sync()
    speed, plain = gigabytes / (time.perf_counter() - start), gigabytes / write_seconds
    yield row(f"saving {title}", "GB/s", speed, "write and fsync", plain, (">=", 0.7))
    yield row("  extra host memory", "MiB", peak_mib(daemon) - before, target=("<=", 256))
    yield row("  a bystander's p99", "us", outcome(bystander)["p99_us"], target=("<=", 500))

    daemon.stop()
    for file in daemon.state.iterdir():
        drop_from_cache(file)
    daemon.start()
    seconds = float(re.search(r"loaded 1 named arrays .* in (\S+) s", daemon.log())[1])
    extra = peak_mib(daemon) - before
    with daemon.connect() as again:
        assert again.eval(check, x=again.named("large")) == expected
    plain = gigabytes / read_seconds
    yield row(f"loading {title}", "GB/s", gigabytes / seconds, "read", plain, (">=", 0.7))
    yield row("  extra host memory", "MiB", max(extra, 0), target=("<=", 256))


def rows(options):
    with Daemon() as daemon, daemon.connect() as gpu:
        if is_wanted(options, "changes"):
            yield from change_rows(gpu)
        if is_wanted(options, "large"):
            yield from large_rows(daemon, gpu, options.saved_gib or (1 if options.quick else 10))
