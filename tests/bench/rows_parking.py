"""What a parked daemon draws, and how long its first request takes. Wants the card to itself."""

import statistics
import subprocess
import time

import numpy as np
from harness import Daemon, wait_until
from timing import row

NAMED_BYTES = 1 << 30
# A card takes some seconds to leave its high power state.
SETTLE_SECONDS = 12
PARK_SECONDS = 2


def watts(uuid):
    query = [
        "nvidia-smi",
        f"--id={uuid}",
        "--query-gpu=power.draw",
        "--format=csv,noheader,nounits",
    ]
    time.sleep(SETTLE_SECONDS)
    samples = []
    for _ in range(5):
        samples.append(float(subprocess.check_output(query)))
        time.sleep(0.3)
    return statistics.median(samples)


def wait_until_parked(daemon):
    wait_until(lambda: daemon.query("status")["parked"], 120, "parking")


def rows(options):
    values = np.arange(1 << 20)
    with Daemon() as daemon, daemon.connect() as gpu:
        gpu.eval("sum(x)", x=values)
        uuid = daemon.query("status")["uuid"]
        awake = watts(uuid)
    with Daemon(park_seconds=PARK_SECONDS) as daemon, daemon.connect() as gpu:
        gpu.eval("ones(n, u8)", n=NAMED_BYTES, out=gpu.named("ones"))
        private = gpu.device(values)
        waits = []
        for _ in range(2 if options.quick else 5):
            wait_until_parked(daemon)
            start = time.perf_counter()
            total = gpu.eval("sum(x)", x=private)
            waits.append(time.perf_counter() - start)
            assert total == values.sum()
        wait_until_parked(daemon)
        parked = watts(uuid)
        start = time.perf_counter()
        total = gpu.eval("sum(x)", x=gpu.named("ones"))
        waits.append(time.perf_counter() - start)
        assert total == NAMED_BYTES
    absent = watts(uuid)
    yield row("an idle daemon that is awake", "W", awake, "no daemon", absent)
    yield row("a parked daemon with 1 GiB", "W", parked, "no daemon", absent)
    yield row("  more than with no daemon", "W", parked - absent, target=("<=", 5))
    yield row("its first request, median", "s", statistics.median(waits), target=("<=", 1))
    yield row("  maximum", "s", max(waits), target=("<=", 1))
