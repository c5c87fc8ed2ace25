"""Fair shares between uids, and what a bystander feels of other clients."""

import itertools
import os
import time

import numpy as np
from harness import Daemon
from load import load, outcome, start_load
from timing import is_wanted, row

BULK = "elementwise", "--size", "1G"
BYSTANDER = "add", "--rate", 2000
OTHER_UIDS = 60001, 60002


def fairness_rows(daemon, seconds):
    # The lone connection starts at once and runs longer, so the others never have the GPU alone.
    work = "elementwise", "--size", "256M", "--warmup", 0
    loads = [
        start_load(daemon, *work, "--clients", clients, "--duration", seconds + extra, user=uid)
        for uid, clients, extra in zip(OTHER_UIDS, (1, 32), (2.5, 1.5), strict=True)
    ]

    def answered():
        clients = daemon.query("clients")["clients"]
        return np.array([sum(c["requests"] for c in clients if c["uid"] == u) for u in OTHER_UIDS])

    time.sleep(1.3)
    before = answered()
    time.sleep(seconds)
    lone, crowd = (int(count) for count in answered() - before)
    for process in loads:
        outcome(process)
    share = 100 * lone / (lone + crowd)
    yield row("share of equal jobs: a uid with 1 connection", "%", share, target=(">=", 45))
    yield row("  beside a uid with 32", "%", 100 - share, target=(">=", 45))


def bulk_rows(daemon, seconds):
    alone = load(daemon, *BULK, "--duration", seconds / 2)["rate"]
    bystander = start_load(daemon, *BYSTANDER, "--duration", seconds, "--warmup", 0.5)
    beside = load(daemon, *BULK, "--duration", seconds, "--warmup", 0.4)["rate"]
    p99 = outcome(bystander)["p99_us"]
    yield row("bystander beside 1 GiB jobs, p99", "us", p99, target=("<=", 200))
    yield row("  the 1 GiB jobs", "jobs/s", beside, "with no bystander", alone, (">=", 0.85))


def come_and_go(daemon, text):
    """Connects, registers 1 GiB, has a new expression compiled, and leaves."""
    loaded = daemon.counter("fused_kernels_loaded")
    with daemon.connect() as gpu:
        x = gpu.shared(1 << 28)[: 1 << 20]
        x[:] = np.linspace(0, 1, x.size)
        expected = eval(text, vars(np).copy(), {"x": x})
        deadline = time.monotonic() + 20
        while daemon.counter("fused_kernels_loaded") == loaded:
            assert time.monotonic() < deadline, "no kernel was compiled"
            np.testing.assert_allclose(gpu.eval(text, x=x)[::997], expected[::997], rtol=1e-5)
            time.sleep(0.02)


def churn_rows(daemon, seconds):
    functions = itertools.permutations(["sin", "cos", "tanh", "arctan", "exp", "sqrt"], 2)
    bystander = start_load(daemon, *BYSTANDER, "--duration", 3 * seconds)
    visits = 0
    while bystander.poll() is None:
        come_and_go(daemon, "{}(x) + {}(x)".format(*next(functions)))
        visits += 1
    felt = outcome(bystander)
    name = f"bystander while {visits} come, pin 1 GiB, compile and go, p99"
    yield row(name, "us", felt["p99_us"], target=("<=", 1000))
    yield row("  maximum", "us", felt["max_us"], target=("<=", 10_000))


def rows(options):
    seconds = 1 if options.quick else 2
    with Daemon() as daemon:
        if is_wanted(options, "fairness") and os.geteuid() == 0:
            yield from fairness_rows(daemon, seconds)
        if is_wanted(options, "bulk"):
            yield from bulk_rows(daemon, seconds)
        if is_wanted(options, "churn"):
            yield from churn_rows(daemon, seconds)
