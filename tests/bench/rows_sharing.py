"""Fair shares between uids, and what a bystander feels of other clients.

A uid's share is measured from outside the daemon. Its speed is its rate beside the other uid over
its rate alone, and its share is its speed over the sum of both speeds. Both speeds are shown too,
since two sides that are equally slow would also be even.
"""

import contextlib
import itertools
import os
import signal
import time

import numpy as np
from harness import Daemon
from load import load, outcome, start_load
from rows_kernels import ONE, SOURCE
from timing import is_wanted, row

BULK = "elementwise", "--size", "1G"
BYSTANDER = "add", "--rate", 2000
OTHER_UIDS = 60001, 60002
PAIR_ROUNDS = 3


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


def launch_kernels(daemon, uid):
    """Forks a process that launches 1 ms kernels without pause."""
    pid = os.fork()
    if pid:
        return pid
    try:
        os.setpgid(0, 0)
        os.setuid(uid)
        with daemon.connect() as gpu:
            hold, count = gpu.kernel(SOURCE, "hold"), gpu.zeros((), "u32")
            while True:
                hold(count, 1_000_000, **ONE)
    finally:
        os._exit(1)


class Side:
    """One uid's clients for one kind of work, which are stopped except inside `with`."""

    def __init__(self, daemon, uid, commands):
        self.daemon, self.uid = daemon, uid
        endless = "--warmup", 0, "--duration", 600
        self.loads = [
            start_load(daemon, *command, *endless, user=uid, process_group=0)
            for command in commands
        ]
        self.groups = [process.pid for process in self.loads] or [launch_kernels(daemon, uid)]

    def signal(self, number):
        for group in self.groups:
            os.killpg(group, number)

    def __enter__(self):
        self.signal(signal.SIGCONT)

    def __exit__(self, *exception):
        self.signal(signal.SIGSTOP)

    def close(self):
        self.signal(signal.SIGKILL)
        for group in self.groups:
            os.waitpid(group, 0)


def rates(gpu, sides, seconds):
    def answered():
        clients = gpu.query("clients")["clients"]
        counts = [sum(c["requests"] for c in clients if c["uid"] == s.uid) for s in sides]
        return np.array(counts), time.perf_counter()

    with contextlib.ExitStack() as stack:
        for side in sides:
            stack.enter_context(side)
        time.sleep(0.05)
        before, start = answered()
        time.sleep(seconds)
        after, end = answered()
    return (after - before) / (end - start)


def pair_speeds(gpu, pair, seconds):
    """The rate of small jobs drifts by a sixth with where the host runs their processes. So each
    side is timed alone right beside the pair, and the median of several rounds counts."""

    def measure():
        first, together, second = (rates(gpu, it, seconds) for it in (pair[:1], pair, pair[1:]))
        return 100 * together / [*first, *second]

    return np.median([measure() for _ in range(PAIR_ROUNDS)], axis=0)


def pair_rows(daemon, seconds):
    matrices = [f"m{i}" for i in range(8)]
    kinds = {
        "small jobs": [("add", "--clients", 8)],
        "large jobs": [("elementwise", "--size", "1G", "--clients", 2)],
        "searches of 1 matrix": [("search", "root/m", "--clients", 4)],
        "searches of 8": [("search", f"root/{name}") for name in matrices],
        "kernels": [],
    }
    with daemon.connect() as gpu, contextlib.ExitStack() as stack:
        # Each side has its own matrices, or they would share passes and both run at full speed.
        for name in (f"{name}-{side}" for name in ["m", *matrices] for side in "ab"):
            rows = "astype(sin(arange(500000.0)[:, None] * sin(arange(768.0))), f16)"
            gpu.eval(rows, out=gpu.named(name))
            gpu.share(name, "all")
        sides, uids = {}, itertools.count(OTHER_UIDS[0])
        for kind, letter in itertools.product(kinds, "ab"):
            commands = [
                [f"{word}-{letter}" if str(word).startswith("root/") else word for word in command]
                for command in kinds[kind]
            ]
            sides[kind, letter] = side = Side(daemon, next(uids), commands)
            stack.callback(side.close)
        time.sleep(0.1)
        deadline, waiting = time.monotonic() + 30, list(sides.values())
        while waiting:
            assert time.monotonic() < deadline, f"uid {waiting[0].uid} does not get going"
            clients = gpu.query("clients")["clients"]
            for side in waiting[:]:
                # Only a client that is past its set-up has used this much of the GPU.
                used = [c["gpu_seconds"] for c in clients if c["uid"] == side.uid]
                if sum(used) > 0.2:
                    side.signal(signal.SIGSTOP)
                    waiting.remove(side)
            time.sleep(0.02)
        for first, second in itertools.combinations_with_replacement(kinds, 2):
            speeds = pair_speeds(gpu, [sides[first, "a"], sides[second, "b"]], seconds)
            name = f"lesser share: {first} {speeds[0]:.0f}% of alone, {second} {speeds[1]:.0f}%"
            yield row(name, "%", float(100 * min(speeds) / sum(speeds)), target=(">=", 45))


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
        if is_wanted(options, "pairs") and os.geteuid() == 0:
            yield from pair_rows(daemon, seconds / 8)
        if is_wanted(options, "bulk"):
            yield from bulk_rows(daemon, seconds)
        if is_wanted(options, "churn"):
            yield from churn_rows(daemon, seconds)
