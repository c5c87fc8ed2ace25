#!/usr/bin/env python3
"""Mixed, checked work from several uids, while clients are killed and paused at random, and the
daemon is now and then handed over, parked, or stopped and started. Fails on a wrong value, a hang,
a lost change, or memory or disk space that stays taken."""

import argparse
import itertools
import json
import os
import random
import signal
import time
from collections import Counter

from harness import BACKEND, Daemon, at_rest, wait_until

# isort: split
import gpuops
from numpy.random import default_rng
from soak_tasks import DOUBLE, REDEFINED_SHARE, TASKS, Ledger, kernel, loans, shared_integers
from test_batching import shared_batches
from test_parking import park
from workloads import exit_status, fork

UIDS = (60001, 60002, 60003) if os.geteuid() == 0 else (None,)
HANG_SECONDS = 90
# What a daemon may keep: its two caches of 16 MiB, and 32 MiB of staging memory.
KEPT_HOST_MIB = 64
# A replaced function's header and plan stay in two more caches, of 256 MiB each.
KEPT_MIB_FOR_A_FUNCTION = 0.02
# On a GPU a borrower starts CUDA. That is slow, and a forked client cannot if its parent has.
STARTS_CUDA = loans if BACKEND == "cuda" else None
# What a call may get from a stop. A handover and parking excuse nothing.
STOP_STATUSES = (gpuops.Status.NO_DAEMON, gpuops.Status.OUTCOME_UNKNOWN, gpuops.Status.GONE)


def new_ledgers(place):
    return {kind: Ledger(f"{kind}-{place}") for kind in ("rows", "records")}


class Clients:
    """A process in each place, with what it shares with the soak and with its successors."""

    def __init__(self, daemon, count, dice):
        self.daemon, self.dice = daemon, dice
        self.done = shared_integers(count, len(TASKS))
        self.ledgers = [new_ledgers(place) for place in range(count)]
        # Counts the starts and ends of stops, so it is odd during one.
        self.stop_edges = shared_integers(1)
        self.should_rest, self.resting = shared_integers(1), shared_integers(count)
        self.pids = [None] * count
        for place in range(count):
            self.start(place)

    def start(self, place):
        seed, uid = self.dice.getrandbits(60), UIDS[place % len(UIDS)]
        self.pids[place] = fork(lambda: self.work(place, default_rng(seed)), uid)

    def kill(self, place):
        """Gives whether it had not failed."""
        pid, self.pids[place] = self.pids[place], None
        os.kill(pid, signal.SIGKILL)
        return exit_status(pid) == -signal.SIGKILL

    def replace(self, place):
        """A ledger's name has one writer, so the successor waits for the last job to end."""
        pid = self.pids[place]
        assert self.kill(place), "a client failed"
        wait_until(
            lambda: all(each["pid"] != pid for each in self.daemon.query("clients")["clients"]),
            HANG_SECONDS,
            "the end of a killed client's jobs",
        )
        self.start(place)

    def work(self, place, random):
        gpu = None
        while True:
            while self.should_rest[0]:
                self.resting[place] = True
                time.sleep(0.01)
            self.resting[place] = False
            edges, which = self.stop_edges[0], random.integers(len(TASKS))
            if place and TASKS[which] is STARTS_CUDA:
                continue
            try:
                gpu = gpu or self.daemon.connect(timeout=HANG_SECONDS)
                TASKS[which](gpu, random, self.ledgers[place])
                self.done[place, which] += 1
            except gpuops.Error as error:
                met_a_stop = edges % 2 or edges != self.stop_edges[0]
                if not (met_a_stop and error.status in STOP_STATUSES):
                    raise

    def await_progress(self):
        before = self.done.sum(axis=1)

        def all_have_gone_on():
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            assert not any(os.waitid(os.P_PID, pid, flags) for pid in self.pids), "a client failed"
            return (self.done.sum(axis=1) > before).all()

        wait_until(all_have_gone_on, HANG_SECONDS, "every client's work")


def handovers(daemon, _):
    daemon.process.send_signal(signal.SIGUSR2)


def stops(daemon, clients):
    clients.stop_edges += 1
    daemon.stop()
    daemon.start()
    clients.stop_edges += 1


def parks(daemon, clients):
    clients.should_rest[0] = True
    wait_until(clients.resting.all, HANG_SECONDS, "every client's rest")
    park(daemon)
    clients.should_rest[0] = False


def remove_names(daemon):
    with daemon.connect() as gpu:
        for array in gpu.ls(all=True):
            gpu.remove(f"{array['uid']}/{array['name']}")


def warm_up(daemon):
    """Imports what the tasks need, which another uid may not be able to read."""
    with daemon.connect() as gpu:
        for task in TASKS:
            if task not in (kernel, STARTS_CUDA):
                task(gpu, default_rng(0), new_ledgers("warm-up"))
    remove_names(daemon)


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


def disturb(daemon, clients, seconds, restarts):
    """Spreads that many restarts over the time, and kills or pauses a client every moment."""
    dice, tally = clients.dice, Counter()
    for restart in [*itertools.islice(itertools.cycle([stops, parks, handovers]), restarts), None]:
        end = time.monotonic() + seconds / (restarts + 1)
        while time.monotonic() < end:
            time.sleep(dice.random() * 0.4)
            place = dice.randrange(len(clients.pids))
            if dice.random() < 0.5:
                clients.replace(place)
                tally["kills"] += 1
            else:
                os.kill(clients.pids[place], signal.SIGSTOP)
                time.sleep(dice.random() * 0.2)
                os.kill(clients.pids[place], signal.SIGCONT)
                tally["pauses"] += 1
            assert daemon.process.poll() is None, daemon.log()
        if restart:
            restart(daemon, clients)
            tally[restart.__name__] += 1
    return tally


def soak(daemon, seconds, count, seed, restart_seconds):
    warm_up(daemon)
    clients = Clients(daemon, count, random.Random(seed))
    try:
        # A restart frees all host memory, so the last third has none, and would show a leak.
        tally = disturb(daemon, clients, seconds * 2 / 3, round(seconds * 2 / 3 / restart_seconds))
        tally += disturb(daemon, clients, seconds / 3, 0)
        clients.await_progress()
    finally:
        survived = [clients.kill(place) for place, pid in enumerate(clients.pids) if pid]
    assert all(survived), "a client failed"
    wait_until(lambda: daemon.query("status")["clients"] == 1)
    status = daemon.query("status")
    assert status["healthy"], status["health"]
    remove_names(daemon)
    done = {task.__name__: int(n) for task, n in zip(TASKS, clients.done.sum(axis=0), strict=True)}
    return {**tally, **done, "shared batches since the last restart": shared_batches(daemon)}


def run(seconds, clients=6, seed=1, restart_seconds=10):
    with Daemon(idle_slab_seconds=1, sandbox_idle_seconds=1, cache_folder="") as daemon:
        start_compiler(daemon)
        before = resting_mib(daemon)
        with daemon.leaving_nothing():
            tally = soak(daemon, seconds, clients, seed, restart_seconds)
            start_compiler(daemon)
        for trouble in "fatal CUDA error", "not being saved", "not loaded", "disconnected":
            assert trouble not in daemon.log(), daemon.log()
        wait_until(lambda: sorted(os.listdir(daemon.state)) == ["lock", "manifest"], what="no data")
        assert daemon.query("status")["disk"]["used"] == 0
        after = resting_mib(daemon)
        # A sanitizer holds freed memory back, and looks for leaks itself.
        if "GPUOPS_SANITIZE" not in os.environ:
            cached = min(tally["functions"] * REDEFINED_SHARE * KEPT_MIB_FOR_A_FUNCTION, 512)
            allowed = before + KEPT_HOST_MIB + cached
            assert after <= allowed, f"{before} MiB of host memory became {after}"
        return tally | {"host MiB": [before, after]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=6)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--restart-seconds", type=float, default=10)
    print(f"passed on the {BACKEND} backend:", json.dumps(run(**vars(parser.parse_args()))))
