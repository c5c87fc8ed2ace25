#!/usr/bin/env python3
"""Mixed, checked work from several uids, while clients are killed and stopped at random and the
daemon is handed over now and then. Fails on a wrong value, a hang, or memory that stays taken."""

import argparse
import mmap
import os
import random
import signal
import time

from harness import BACKEND, Daemon, at_rest, wait_until

# isort: split
import gpuops
import numpy as np
from numpy.random import default_rng  # Now, since another uid may not be able to read it.
from workloads import LONG, LONG_INPUT, exit_status, fork

UIDS = (60001, 60002, 60003) if os.geteuid() == 0 else (None,)
HANG_SECONDS = 90
# What a daemon may keep: its two caches of 16 MiB, and 32 MiB of staging memory.
KEPT_HOST_MIB = 64
WIDTH = 32
DOUBLE = "__global__ void twice(int *x, int n) { if (threadIdx.x < n) x[threadIdx.x] *= 2; }"


def small(gpu, random):
    for _ in range(100):
        x = random.integers(0, 1000, 1024, np.int32)
        assert np.array_equal(gpu.eval("x + 1", x=x), x + 1)


def large(gpu, random):
    x = random.integers(-1000, 1000, random.integers(1, 3_000_000))
    t = int(random.integers(100))
    kept, total = gpu.eval("x[x > t] * 3, sum(x * t)", x=x, t=t)
    assert np.array_equal(kept, x[x > t] * 3) and total == x.sum() * t


def shared(gpu, random):
    x = gpu.shared(random.integers(1, 1_000_000), "f32")
    x[:] = values = random.random(x.size, np.float32)
    gpu.eval("sort(x)", x=x, out=x)
    assert np.array_equal(x, np.sort(values))


def pipelined(gpu, random):
    values = random.integers(0, 9, (random.integers(1, 200), 100)).astype(np.float32)
    x, step = gpu.device(values), gpu.prepare("x + 1")
    for job in [step.submit(x=x, out=x) for _ in range(20)]:
        job.wait()
    assert np.array_equal(gpu.eval("x @ x.T", x=x), (values + 20) @ (values + 20).T)


def cancelled(gpu, _):
    job = gpu.prepare(LONG).submit(x=LONG_INPUT, deadline=0.01)
    try:
        job.wait()
    except gpuops.Error as error:
        if error.status == gpuops.Status.DEADLINE:
            return
        raise
    raise AssertionError("a long job met its deadline")


def names(gpu, random):
    """Each row of `rows` holds its `tags` entry throughout, whatever the uid's others are doing."""
    tags = random.integers(1, 1000, random.integers(1, 3000))
    both = {"rows": np.repeat(tags[:, None], WIDTH, 1).astype(np.float32), "tags": tags}
    rows, stored = gpu.named("rows"), gpu.named("tags")
    try:
        gpu.put_all(both, if_absent=random.random() < 0.9)
    except gpuops.Error as error:
        if error.status != gpuops.Status.EXISTS:
            raise
        gpu.append(both)
    query = np.ones(WIDTH, np.float32)
    text = "all(r == t[:, None]), search(r, q, 1)[0], max(t)"
    whole, best, largest = gpu.eval(text, r=rows, t=stored, q=query)
    assert whole and best[0] == WIDTH * largest


def overwritten(gpu, random):
    """Every change leaves all of `even` with one value."""
    values = np.full((500, WIDTH), random.integers(1000))
    try:
        gpu.set("even", random.permutation(500), values)
    except gpuops.Error as error:
        if error.status != gpuops.Status.NOT_FOUND:
            raise
        gpu.put("even", values)
    assert gpu.eval("min(x) == max(x)", x=gpu.named("even"))


def kernel(gpu, random):
    x = random.integers(0, 1000, 100, np.int32)
    doubled = x.copy()
    gpu.kernel(DOUBLE, "twice")(doubled, np.int32(100), grid=1, block=128)
    assert np.array_equal(doubled, x * 2)


TASKS = [small, large, shared, pipelined, cancelled, names, overwritten]
TASKS += [kernel] if BACKEND == "cuda" else []


def work(daemon, seed, done):
    random = default_rng(seed)
    gpu = daemon.connect(timeout=HANG_SECONDS)
    while True:
        which = random.integers(len(TASKS))
        TASKS[which](gpu, random)
        done[which] += 1


def remove_names(daemon):
    with daemon.connect() as gpu:
        for array in gpu.ls(all=True):
            gpu.remove(f"{array['uid']}/{array['name']}")


def start_compiler(daemon):
    """Once started it stays, and so does the daemon's socket to it."""
    if BACKEND == "cuda":
        with daemon.connect() as gpu:
            gpu.compile(DOUBLE)


def resting_mib(daemon):
    """A new daemon grows for a while by itself, as cuBLASLt unpacks its kernels."""

    def look():
        time.sleep(1)
        return daemon.resident_bytes() >> 20

    return at_rest(look)


def soak(daemon, seconds, clients, seed, handover_seconds):
    dice = random.Random(seed)
    done = np.frombuffer(mmap.mmap(-1, 8 * clients * len(TASKS)), np.int64).reshape(clients, -1)
    tally = {"kills": 0, "stops": 0, "handovers": 0}

    def start(place):
        own_seed = dice.getrandbits(60)
        return fork(lambda: work(daemon, own_seed, done[place]), UIDS[place % len(UIDS)])

    def kill(pid):
        os.kill(pid, signal.SIGKILL)
        return exit_status(pid) == -signal.SIGKILL

    workers = [start(place) for place in range(clients)]
    try:
        end, handover_due = time.monotonic() + seconds, time.monotonic() + handover_seconds
        # A handover frees all host memory, so the last third has none, and would show a leak.
        last_handover = end - seconds / 3
        while time.monotonic() < end:
            time.sleep(dice.random() * 0.4)
            place = dice.randrange(clients)
            if handover_due < min(time.monotonic(), last_handover):
                daemon.process.send_signal(signal.SIGUSR2)
                handover_due = time.monotonic() + handover_seconds * dice.uniform(0.5, 1.5)
                tally["handovers"] += 1
            elif dice.random() < 0.5:
                victim, workers[place] = workers[place], start(place)
                assert kill(victim), "a client failed"
                tally["kills"] += 1
            else:
                os.kill(workers[place], signal.SIGSTOP)
                time.sleep(dice.random() * 0.2)
                os.kill(workers[place], signal.SIGCONT)
                tally["stops"] += 1
            assert daemon.process.poll() is None, daemon.log()
        before = done.sum(axis=1)
        wait_until(lambda: (done.sum(axis=1) > before).all(), HANG_SECONDS, "every client's work")
    finally:
        survived = [kill(pid) for pid in workers]
    assert all(survived), "a client failed"
    wait_until(lambda: daemon.query("status")["clients"] == 1)
    remove_names(daemon)
    return tally | {task.__name__: int(n) for task, n in zip(TASKS, done.sum(axis=0), strict=True)}


def run(seconds, clients=6, seed=1, handover_seconds=20):
    with Daemon(idle_slab_seconds=1, sandbox_idle_seconds=1, cache_folder="") as daemon:
        start_compiler(daemon)
        before = resting_mib(daemon)
        with daemon.leaving_nothing():
            tally = soak(daemon, seconds, clients, seed, handover_seconds)
            start_compiler(daemon)
        assert "fatal CUDA error" not in daemon.log(), daemon.log()
        after = resting_mib(daemon)
        # A sanitizer holds freed memory back, and looks for leaks itself.
        if "GPUOPS_SANITIZE" not in os.environ:
            assert after <= before + KEPT_HOST_MIB, f"{before} MiB of host memory became {after}"
        return tally | {"host MiB": [before, after]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=6)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--handover-seconds", type=float, default=20)
    print(f"passed on the {BACKEND} backend:", run(**vars(parser.parse_args())))
