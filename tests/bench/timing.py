"""What the benchmarks share: timing a call, and making a row for tests/bench/run."""

import random
import statistics
import time

# Texts of 5 to 128 tokens, and those lengths padded to a multiple of 16.
TOKEN_COUNTS = range(5, 129)
SPREAD_LENGTHS = [-(-count // 16) * 16 for count in TOKEN_COUNTS]


def median_seconds(call, seconds=0.2, least=5, warm_ups=2):
    """Times call(), which must wait for its own work, for about `seconds` and `least` times."""
    for _ in range(warm_ups):
        call()
    times = []
    deadline = time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def warm_up(daemon, call):
    """Repeats call() until the daemon has compiled nothing for a second, which outlasts the
    planning that comes before a compilation. Gives the seconds until then."""

    def look():
        metrics = daemon.query("metrics")
        pending = metrics["gauges"]["fused_kernels_pending"]["value"]
        return pending, metrics["counters"]["fused_kernels_loaded"]["value"]

    start = time.perf_counter()
    while True:
        began, (_, loaded) = time.perf_counter(), look()
        median_seconds(call, 1, 1, 0)
        if look() == (0, loaded):
            return began - start


def rate_of(calls, seconds, seed=0):
    """Calls a second, of `calls` picked at random, one at a time."""
    pick, count, start = random.Random(seed).choice, 0, time.perf_counter()
    while (elapsed := time.perf_counter() - start) < seconds:
        pick(calls)()
        count += 1
    return count / elapsed


def row(name, unit, gpuops, baseline_name=None, baseline=None, target=None):
    """`target` is (">=" or "<=", bound), on gpuops / baseline, or on gpuops if it stands alone."""
    return {
        "name": name,
        "unit": unit,
        "gpuops": gpuops,
        "baseline_name": baseline_name,
        "baseline": baseline,
        "target": target,
    }


def speed_row(name, unit, work, seconds, peers, at_least=None):
    """The rate of `work` beside the fastest of `peers`, which maps a name to its seconds."""
    fastest = min(peers, key=peers.get)
    target = None if at_least is None else (">=", at_least)
    return row(name, unit, work / seconds, fastest, work / peers[fastest], target)


def is_wanted(options, *words):
    """Whether --only lets through a row that goes by any of these words."""
    return not options.only or not options.only.isdisjoint(words)
