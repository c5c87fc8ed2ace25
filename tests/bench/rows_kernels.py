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
from kernel_harness import (
    ASSERT,
    BEHAVE,
    OUT_OF_BOUNDS,
    TRAP,
    connect_as,
    kernel_daemon,
    sandbox_pids,
)
from mps import clients, mps
from timing import is_wanted, row

SOURCE = r"""
#include <assert.h>
extern "C" __global__ void misbehave(int how, unsigned *count) {
    if (how == 1)
        count[1LL << 40] = 1;
    assert(how != 2);
    if (how == 3)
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
ALICE, BOB = 5001, 5002
SHORT_NS = 100_000


def launch_rows(daemon, gpu, options):
    cubin = daemon.folder / "hold.cubin"
    cubin.write_bytes(gpu.compile(SOURCE, "cubin"))
    env = {**os.environ, "GPUOPS_SOCKET": daemon.socket}
    cases = [
        ("warm launch", 0, 50_000, 1, 2),
        ("1 ms kernel", 1_000_000, 500, 1, 1.03),
        ("ten empty launches as a sequence", 0, 20_000, 10, 1.2),
        ("ten 5 us launches as a sequence", 5_000, 10_000, 10, 1.2),
    ]
    for name, ns, count, length, bound in cases:
        count //= 5 if options.quick else 1
        command = [PRIVATE / "bench-launches", cubin, ns, count, length]
        printed = subprocess.check_output(list(map(str, command)), env=env, timeout=60)
        ours, theirs = map(float, printed.split())
        yield row(name, "us", ours, "in-process launch and synchronise", theirs, ("<=", bound))


def recovery_rows(gpu, options):
    hold, misbehave = gpu.kernel(SOURCE, "hold"), gpu.kernel(SOURCE, "misbehave")
    count = gpu.zeros((), "u32")
    faults = [
        (partial(misbehave, how, count), "KERNEL_FAULT") for how in (OUT_OF_BOUNDS, ASSERT, TRAP)
    ]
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
    both = float(max(np.add(to_error, to_result)))
    yield row("  both together, slowest", "s", both, target=("<=", 0.7))
    for index, name in enumerate(("out of bounds", "assert", "trap", "deadline")):
        yield row(f"  launch to error, {name}", "s", max(to_error[index :: len(faults)]))


@contextlib.contextmanager
def launching(gpu, ns):
    """Gives a list that gets the time at which each launch ends."""
    hold, count = gpu.kernel(SOURCE, "hold"), gpu.zeros((), "u32")
    stop, launches = threading.Event(), []

    def keep_busy():
        while not stop.is_set():
            hold(count, ns, **ONE)
            launches.append(time.perf_counter())

    hold(count, 0, **ONE)
    thread = threading.Thread(target=keep_busy)
    thread.start()
    try:
        yield launches
    finally:
        stop.set()
        thread.join()
    assert np.asarray(count) == len(launches) + 1 > 1


def small_jobs(daemon, seconds):
    command = ["--json", "bench", "add", "--duration", seconds, "--warmup", 0.05]
    return json.loads(daemon.ctl(*command).stdout)


def bystander_rows(daemon, gpu, options):
    seconds = 0.2 if options.quick else 2
    gpu.kernel(SOURCE, "hold")(gpu.zeros((), "u32"), 0, **ONE)
    alone = small_jobs(daemon, seconds)
    for name, ns in (("empty", 0), ("1 ms", 1_000_000), ("50 ms", 50_000_000)):
        with launching(gpu, ns):
            beside = small_jobs(daemon, seconds)
        for key in ("p50", "p99"):
            title, field = f"small job beside {name} kernels, {key}", f"{key}_us"
            yield row(title, "us", beside[field], "beside an idle sandbox", alone[field])


def percent_in_kernels(ends, start, end):
    """Of the middle of that time, which leaves out the start and the exit of the other client."""
    first, last = start + (end - start) / 4, end - (end - start) / 4
    return 100 * sum(first <= each < last for each in ends) * SHORT_NS / 1e9 / (last - first)


def sharing_rows(daemon, options, prefix=""):
    """One uid launches 100 us kernels without pause, and another makes small requests."""
    seconds = 1 if options.quick else 4
    with connect_as(daemon, ALICE) as gpu:
        alone = small_jobs(daemon, seconds / 4)
        with launching(gpu, SHORT_NS) as ends:
            start = time.perf_counter()
            time.sleep(seconds / 4)
            middle = time.perf_counter()
            beside = small_jobs(daemon, seconds)
            end = time.perf_counter()
    title = f"{prefix}small job beside 100 us kernels"
    yield row(f"{title}, p50", "us", beside["p50_us"], target=("<=", 200))
    yield row(f"{title}, p99", "us", beside["p99_us"], "with no kernels", alone["p99_us"])
    share = percent_in_kernels(ends, middle, end)
    yield row("  their share of the time", "%", share, target=(">=", 45))
    yield row("  their share with no small jobs", "%", percent_in_kernels(ends, start, middle))


def containment_rows(daemon, prefix="", target=("<=", 0)):
    """One uid's kernel writes out of bounds, while another uses private arrays and a kernel."""
    stop, ends, harm = threading.Event(), [], {"errors": 0, "wrong values": 0}

    def work(gpu, hold, count):
        while not stop.is_set():
            try:
                before = gpu.eval("n + 1", n=count)
                hold(count, 0, **ONE)
                harm["wrong values"] += int(count.numpy() != before)
            except gpuops.Error:
                harm["errors"] += 1
                stop.wait(0.01)
            ends.append(time.perf_counter())

    with connect_as(daemon, ALICE) as culprit, connect_as(daemon, BOB) as other:
        misbehave, hold = culprit.kernel(SOURCE, "misbehave"), other.kernel(SOURCE, "hold")
        victim, count = culprit.zeros((), "u32"), other.zeros((), "u32")
        misbehave(BEHAVE, victim, **ONE)
        hold(count, 0, **ONE)
        thread = threading.Thread(target=work, args=(other, hold, count))
        thread.start()
        try:
            time.sleep(0.2)
            misbehave(OUT_OF_BOUNDS, victim, **ONE)
        except gpuops.Error:
            time.sleep(3)
        else:
            raise AssertionError("the kernel did not fault")
        finally:
            stop.set()
            thread.join()
    for what, number in harm.items():
        yield row(f"{prefix}a fault: another uid's {what}", "", number, target=target)
    yield row("  its longest wait", "s", float(np.diff(ends).max()))


def joins_mps(daemon, env):
    with connect_as(daemon, ALICE) as gpu, contextlib.suppress(gpuops.Error):
        gpu.kernel(SOURCE, "hold")(gpu.zeros((), "u32"), 0, **ONE)
        return {daemon.process.pid, *sandbox_pids(daemon)} <= clients(env)
    return False


def mps_rows(options):
    with mps() as env:
        with kernel_daemon(env=env) as daemon:
            joins = int(joins_mps(daemon, env))
            assert daemon.process.pid in clients(env), daemon.log()
            yield row("MPS for the daemon alone: its sandbox joins", "", joins, target=("<=", 0))
            yield from containment_rows(daemon, "MPS for the daemon alone: ")
        with kernel_daemon(env=env, sandbox="bench-unconfined-sandbox") as daemon:
            assert joins_mps(daemon, env), daemon.log()
            yield from sharing_rows(daemon, options, "MPS: ")
            try:
                yield from containment_rows(daemon, "MPS: ", None)
            finally:
                daemon.kill()  # The fault may have left it unable to stop cleanly.


def rows(options):
    with Daemon() as daemon, daemon.connect() as gpu:
        if is_wanted(options, "launch"):
            yield from launch_rows(daemon, gpu, options)
        if is_wanted(options, "fault"):
            yield from recovery_rows(gpu, options)
        if is_wanted(options, "bystander"):
            yield from bystander_rows(daemon, gpu, options)
    if os.geteuid() != 0:
        return
    if is_wanted(options, "share"):
        with Daemon() as daemon:
            yield from sharing_rows(daemon, options)
            yield from containment_rows(daemon)
    if is_wanted(options, "mps"):
        yield from mps_rows(options)
