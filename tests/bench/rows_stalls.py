"""What a bystander at a fixed rate feels while another client does something slow."""

import contextlib
import itertools
import signal
import threading
import time

import gpuops
import numpy as np
from harness import Daemon, wait_until
from load import outcome, start_load
from onnx_models import encoder, resnet
from rows_models import clients, load_model
from slow_calls import SlowDaemon
from timing import is_wanted, row
from wire import Wire
from workloads import LONG

from gpuops.onnx import convert  # isort: skip

SECONDS = 0.5
WARM_UP_SECONDS = 0.1


def slow_name_service(daemon, gpu):
    gpu.put("shared", np.arange(3))

    def share():
        with Wire(daemon.socket) as wire:
            with daemon.holding("getgrnam_r"):
                wire.send(share={"named": "shared", "audience": "group:root"})
                time.sleep(0.1)
            assert wire.receive()[1].status == 0

    return share


def large_zeros(daemon, gpu):
    size = min(20 << 30, daemon.query("status")["memory"]["free"] // 3)
    # Freed after each, since the daemon keeps no idle slab.
    return lambda: gpu.eval("zeros(n, u8)", n=size, place="device")


def first_allocation(daemon, gpu):
    """The driver is still clearing what was freed."""
    return lambda: gpu.eval("zeros(3 << 20, u8)", place="device")


def data_dependent_shapes(daemon, gpu):
    text = "".join(f"x = sin(x[x > -{2 + i}]) * cos(sum(x) / len(x)) / 2; " for i in range(60))
    lengths = iter(range(100, 1 << 20))
    return lambda: gpu.eval(text + "sum(x)", x=np.ones(next(lengths), np.float32))


def first_products(daemon, gpu):
    sides = (200, 1000, 333, 2048, 96, 4096, 520, 1500, 77, 3000)
    shapes = itertools.product(range(0, 4000, 8), sides, ("f16", "f32", "bf16", "f64"))

    def multiply():
        more, side, dtype = next(shapes)
        gpu.eval(f"a = ones(({side + more}, 256), {dtype}); sum(a @ a.T)")

    return multiply


def first_calls(daemon, gpu):
    convert(resnet(), daemon.folder / "resnet", "f16")
    images = (np.zeros((count, 224, 224, 3), np.uint8) for count in itertools.cycle((1, 2, 3)))

    def load_and_call():
        gpu.load("resnet", daemon.folder / "resnet", temporary=True)
        gpu.function("resnet")(next(images))

    return load_and_call


def on_device(gpu, text):
    return gpu.eval(text, place="device")


def hot_bins(daemon, gpu):
    bins, weights = on_device(gpu, "i = arange(1 << 24); (i % 2 * 999999, sin(astype(i, f32)))")
    return lambda: gpu.eval("sum(bincount(b, w))", b=bins, w=weights)


def all_pairs(daemon, gpu):
    x = on_device(gpu, "reshape(sin(astype(arange(4096 * 512), f32)), (4096, 512))")
    return lambda: gpu.eval("max(sum(abs(x[:, None] - x), axis=2))", x=x)


def huge_remainders(daemon, gpu):
    x = on_device(gpu, "(2 + sin(arange(1 << 26))) * 1e300")
    return lambda: gpu.eval("sum(x % 1.1e-300)", x=x)


# The word for --only, the row's name, and what sets the slow work up.
STALLS = [
    ("names", "a slow name service", slow_name_service),
    ("planning", "60 shapes that depend on data", data_dependent_shapes),
    ("products", "cuBLASLt's first use of kernels", first_products),
    ("model", "the load and first call of ResNet-50", first_calls),
    ("bincount", "a bincount with 2 hot bins", hot_bins),
    ("pairs", "an all-pairs l1 distance", all_pairs),
    ("remainder", "% of huge by tiny floats", huge_remainders),
    ("zeros", "zeros of 20 GiB", large_zeros),
    ("zeros", "a small allocation after those", first_allocation),
]
# Slices that are too long hold up large jobs, and small ones overtake them.
SLICED = {"bincount", "pairs", "remainder"}
SMALL_JOBS = "add", "--rate", 2000
LARGE_JOBS = "elementwise", "--size", "128M", "--rate", 200


def start_bystander(daemon, work):
    return start_load(daemon, *work, "--duration", SECONDS, "--warmup", WARM_UP_SECONDS)


def felt_beside(daemon, work, stall):
    bystander = start_bystander(daemon, work)
    # So that the first time, which may be the only slow one, is measured.
    time.sleep(WARM_UP_SECONDS + 0.05)
    while bystander.poll() is None:
        stall()
    return outcome(bystander)


def bystander_rows(name, felt):
    yield row(f"bystander beside {name}, p99", "us", felt["p99_us"], target=("<=", 500))
    yield row("  maximum", "us", felt["max_us"], target=("<=", 10_000))


def felt_beside_long_job(daemon, gpu, hands_over):
    """The long job outlasts the bystander, so the handover's last moment is not measured."""
    x = np.linspace(0, 1, 1 << 21, dtype=np.float32)

    def long_job():
        with contextlib.suppress(gpuops.Error):
            gpu.eval(LONG, x=x, deadline=SECONDS + 0.4, priority="batch")

    job = threading.Thread(target=long_job)
    job.start()
    bystander = start_bystander(daemon, SMALL_JOBS)
    time.sleep(WARM_UP_SECONDS + 0.05)
    if hands_over:
        daemon.process.send_signal(signal.SIGUSR2)
    felt = outcome(bystander)
    assert job.is_alive(), "the long job ended too early"
    job.join()
    return felt


def felt_beside_first_crowd(daemon, gpu):
    """Each length and size of batch is planned, compiled and recorded meanwhile."""
    load_model(gpu, "minilm", encoder())
    with clients(daemon, 12) as measure:
        return felt_beside(daemon, SMALL_JOBS, lambda: measure("spread", 0.2))


def rows(options):
    if is_wanted(options, "crowd"):
        with Daemon() as daemon, daemon.connect() as gpu:
            felt = felt_beside_first_crowd(daemon, gpu)
        yield from bystander_rows("12 processes' first calls of MiniLM", felt)
    if is_wanted(options, "handover"):
        with Daemon() as daemon, daemon.connect() as gpu:
            # A new daemon unpacks cuBLASLt's kernels, which is a stall of its own.
            for name in "a long job, as the daemon starts", "a long job":
                yield from bystander_rows(name, felt_beside_long_job(daemon, gpu, False))
            felt = felt_beside_long_job(daemon, gpu, True)
            yield from bystander_rows("a handover that waits for that job", felt)
    with SlowDaemon() as daemon, daemon.connect() as gpu:
        for word, name, set_up in STALLS:
            if not is_wanted(options, word):
                continue
            daemon.configure(idle_slab_seconds=0 if set_up is large_zeros else 10)
            reloads = daemon.log().count("reloaded")
            daemon.process.send_signal(signal.SIGHUP)
            wait_until(lambda: daemon.log().count("reloaded") > reloads)  # noqa: B023
            stall = set_up(daemon, gpu)
            yield from bystander_rows(name, felt_beside(daemon, SMALL_JOBS, stall))
            if word in SLICED:
                longest = felt_beside(daemon, LARGE_JOBS, stall)["max_us"]
                yield row("  maximum for large jobs", "us", longest, target=("<=", 10_000))
