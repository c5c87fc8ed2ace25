"""Shared search of 1M x 768 f16 rows, beside PyTorch with and without MPS, and beside NumPy."""

import contextlib
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from harness import Daemon
from load import load
from mps import mps
from timing import is_wanted, median_seconds, row

ROWS, WIDTH, K = 1_000_000, 768, 10
CLIENTS, TORCH_PROCESSES = 64, 12
SIGN_PATTERNS = 1000
RANDOM = np.random.default_rng(5)
QUERY = RANDOM.standard_normal(WIDTH).astype(np.float16)


@contextlib.contextmanager
def pytorch(processes, seconds, env=None):
    """Starts importing at once. A line on its input starts the measurement."""
    script = Path(__file__).with_name("search_torch.py")
    command = [sys.executable, script, *map(str, (processes, ROWS, WIDTH, K, seconds))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env=env, text=True, **pipes) as process:
        yield process


def measure(process):
    return json.loads(process.communicate("go\n", timeout=300)[0])


def put_rows(gpu, name, count):
    """Each row is a normal vector times a pattern of signs, so its scores are those of random
    rows, while NumPy can check all of them without holding the matrix."""
    vectors = RANDOM.standard_normal((count // SIGN_PATTERNS, 1, WIDTH), "f4").astype(np.float16)
    signs = RANDOM.choice(np.float16([-1, 1]), (SIGN_PATTERNS, WIDTH))
    factors = {"v": gpu.device(vectors), "s": gpu.device(signs)}
    gpu.put(name, gpu.eval(f"reshape(v * s, (-1, {WIDTH}))", factors, place="device"), take=True)
    exact = ((vectors[:, 0] * QUERY.astype(float)) @ signs.T.astype(float)).ravel()
    best = np.argpartition(-exact, K)[:K]
    best = best[np.argsort(-exact[best])]
    scores, found = gpu.search(name, QUERY, K)
    np.testing.assert_array_equal(found, best)
    np.testing.assert_allclose(scores, exact[best], rtol=2**-23)


def lone_us(gpu, name, seconds):
    return median_seconds(lambda: gpu.search(name, QUERY, K), seconds) * 1e6


def crowd(daemon, name, seconds, *args):
    sizes = "-k", K, "--clients", CLIENTS, "--duration", seconds
    return load(daemon, "search", name, *sizes, *args)


def shared_rows(daemon, gpu, seconds):
    with mps() as env, pytorch(TORCH_PROCESSES, seconds, env) as many, pytorch(1, 0.3) as one:
        gpu.put("tenants", RANDOM.integers(CLIENTS, size=ROWS, dtype=np.int32))
        gpu.put("alive", RANDOM.random(ROWS) < 0.9)
        assert many.stdout.readline() and one.stdout.readline(), "PyTorch did not start"
        lone = lone_us(gpu, "rows", 0.3)
        plain = crowd(daemon, "rows", seconds)
        where = "(tenant == client) & alive", "tenant=@tenants", "alive=@alive"
        filtered = crowd(daemon, "rows", seconds, "--where", *where)
        in_process, under_mps = measure(one)["p50_us"], measure(many)["rate"]
    rival = f"{TORCH_PROCESSES} PyTorch under MPS", under_mps
    name = f"search of 1M x 768 f16, {CLIENTS} processes"
    yield row(name, "queries/s", plain["rate"], *rival, (">=", 25))
    yield row("  p99", "us", plain["p99_us"], target=("<=", 3000))
    yield row("  each with its own filter", "queries/s", filtered["rate"], *rival, (">=", 12))
    yield row("  p99 with filters", "us", filtered["p99_us"])
    yield row("search, a lone client", "us", lone, "PyTorch in process", in_process, ("<=", 1))


def scaling_rows(daemon, gpu, seconds):
    put_rows(gpu, "more", 10 * ROWS)
    more, fewer = (lone_us(gpu, name, 0.2) for name in ("more", "rows"))
    yield row("search of 10M rows, a lone client", "us", more, "1M rows", fewer, ("<=", 11))
    more, fewer = (crowd(daemon, name, seconds / 2)["p50_us"] for name in ("more", "rows"))
    yield row(f"  {CLIENTS} processes, median", "us", more, "1M rows", fewer, ("<=", 11))
    gpu.remove("more")


def numpy_search(rows, query):
    scores = rows @ query
    best = np.argpartition(scores, -K)[-K:]
    return best[np.argsort(-scores[best])]


def crossover_rows(gpu):
    """f32, because NumPy is slow at f16."""
    query = QUERY.astype(np.float32)
    for count in (1 << power for power in range(5, 16)):
        rows = RANDOM.standard_normal((count, WIDTH), "f4")
        gpu.put("few", rows)
        calls = partial(gpu.search, "few", query, K), partial(numpy_search, rows, query)
        np.testing.assert_array_equal(calls[0]()[1], calls[1]())
        ours, theirs = (median_seconds(call, 0.02) * 1e6 for call in calls)
        yield row(f"search of {count} x 768 f32, a lone client", "us", ours, "NumPy", theirs)
        if theirs > 2 * ours:
            break


def rows(options):
    seconds = 1 if options.quick else 2
    with Daemon() as daemon, daemon.connect() as gpu:
        put_rows(gpu, "rows", ROWS)
        if is_wanted(options, "shared"):
            yield from shared_rows(daemon, gpu, seconds)
        if is_wanted(options, "scaling"):
            yield from scaling_rows(daemon, gpu, seconds)
        if is_wanted(options, "crossover"):
            yield from crossover_rows(gpu)
