"""Users' kernels: what a sandbox costs its own client, and what it costs the others."""

import contextlib
import json
import os
import subprocess
import threading
import time
from functools import partial

import gpuops
import numpy as np
from harness import PRIVATE, Daemon
from timing import is_wanted, row

SOURCE = r"""
#include <assert.h>
extern "C" __global__ void misbehave(unsigned *count, int how) {
    if (how == 0)
        count[1LL << 40] = 1;
    assert(how != 1);
    if (how == 2)
        __trap();
}

extern "C" __global__ void hold(unsigned *count, long long ns) {
    for (long long start = 0, now = 0; now - start < ns;) {
        asm volatile("mov.u64 %0, %globaltimer;" : "=l"(now));
        start = start ? start : now;
    }
    ++*count;
}
"""
ONE = {"grid": 1, "block": 1}


def launch_rows(daemon, gpu, options):
    cubin = daemon.folder / "hold.cubin"
    cubin.write_bytes(gpu.compile(SOURCE, "cubin"))
    env = {**os.environ, "GPUOPS_SOCKET": daemon.socket}
    cases = (("warm launch", 0, 50_000, 2), ("1 ms kernel", 1_000_000, 500, 1.03))
    for name, ns, count, bound in cases:
        command = [PRIVATE / "bench-launches", cubin, ns, count // 5 if options.quick else count]
        printed = subprocess.check_output(list(map(str, command)), env=env, timeout=60)
        ours, theirs = map(float, printed.split())
        yield row(name, "us", ours, "in-process launch and synchronise", theirs, ("<=", bound))


def recovery_rows(gpu, options):
    hold, misbehave = gpu.kernel(SOURCE, "hold"), gpu.kernel(SOURCE, "misbehave")
    count = gpu.zeros((), "u32")
    faults = [(partial(misbehave, count, how), "KERNEL_FAULT") for how in range(3)]
    faults += [(partial(hold, count, 3_000_000_000, deadline=0.01), "DEADLINE")]
    hold(count, 0, **ONE)
    to_error, to_result = [], []
    for launch, status in faults * (1 if options.quick else 3):
        start = time.perf_counter()
        try:
            launch(**ONE)
        except gpuops.Error as error:
            assert error.status.name == status, error
        else:
            raise AssertionError(f"no {status}")
        failed = time.perf_counter()
        hold(count, 0, **ONE)
        to_error.append(failed - start)
        to_result.append(time.perf_counter() - failed)
    assert count.numpy() == 1 + len(to_result)
    yield row("a fault or a deadline: launch to error, slowest", "s", max(to_error))
    yield row("  error to the next launch's result, slowest", "s", max(to_result), target=("<=", 1))
    yield row("  both together, slowest", "s", float(max(np.add(to_error, to_result))))


@contextlib.contextmanager
def launching(gpu, ns):
    hold, count = gpu.kernel(SOURCE, "hold"), gpu.zeros((), "u32")
    stop, launches = threading.Event(), []

    def keep_busy():
        while not stop.is_set():
            launches.append(hold(count, ns, **ONE))

    thread = threading.Thread(target=keep_busy)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert np.asarray(count) == len(launches) > 0


def bystander_rows(daemon, gpu, options):
    def small_jobs():
        duration = 0.2 if options.quick else 2
        command = ["--json", "bench", "add", "--duration", duration, "--warmup", 0.05]
        return json.loads(daemon.ctl(*command).stdout)

    gpu.kernel(SOURCE, "hold")(gpu.zeros((), "u32"), 0, **ONE)
    alone = small_jobs()
    for name, ns in (("empty", 0), ("1 ms", 1_000_000), ("50 ms", 50_000_000)):
        with launching(gpu, ns):
            beside = small_jobs()
        for key in ("p50", "p99"):
            title, field = f"small job beside {name} kernels, {key}", f"{key}_us"
            yield row(title, "us", beside[field], "beside an idle sandbox", alone[field])


def rows(options):
    with Daemon() as daemon, daemon.connect() as gpu:
        if is_wanted(options, "launch"):
            yield from launch_rows(daemon, gpu, options)
        if is_wanted(options, "fault"):
            yield from recovery_rows(gpu, options)
        if is_wanted(options, "bystander"):
            yield from bystander_rows(daemon, gpu, options)
