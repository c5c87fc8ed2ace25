"""What the benchmarks share: timing a call, and making a row for tests/bench/run."""

import statistics
import time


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
