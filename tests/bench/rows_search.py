"""Shared search of 1M x 768 f16 rows, beside PyTorch with and without MPS, and beside NumPy."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from harness import Daemon
from load import load, outcome, start_load
from mps import mps
from timing import is_wanted, median_seconds, row

ROWS, WIDTH, K = 1_000_000, 768, 10
CLIENTS, TORCH_PROCESSES = 64, 12
SIGN_PATTERNS = 1000
ALLOWED_IDS = 10_000
OTHER_UID = 60001
BIT_WEIGHTS = np.uint8([128, 64, 32, 16, 8, 4, 2, 1])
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
    sizes = "-k", K, "--clients", CLIENTS, "--duration", seconds, "--warmup", seconds / 4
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


def derive(gpu, name, text, **variables):
    variables["x"] = gpu.named("rows")
    gpu.put(name, gpu.eval(text, variables, place="device"), take=True)


def form_rows(daemon, gpu, seconds):
    keys = RANDOM.permutation(ROWS) << 32 | RANDOM.integers(1 << 32, size=ROWS)
    tenants = RANDOM.integers(CLIENTS, size=ROWS, dtype=np.int32)
    gpu.put_all({"keys": keys, "tenants": tenants, "boosts": RANDOM.random(ROWS, "f4")})
    derive(gpu, "bytes", "astype(round(x * 24), i8)")
    derive(gpu, "bits", "sum(reshape(x > 0, (-1, 96, 8)) * w, axis=2, dtype=u8)", w=BIT_WEIGHTS)
    with tempfile.NamedTemporaryFile(suffix=".npy") as lists:
        np.save(lists.name, [RANDOM.choice(keys, ALLOWED_IDS, False) for _ in range(CLIENTS)])
        allowed = "--where", "isin(key, client_keys)", "key=@keys", f"client_keys={lists.name}"
        tenant = "--where", "tenant == client", "tenant=@tenants"
        plain = crowd(daemon, "rows", seconds)["rate"]
        for title, name, args, target in (
            (f"search of i8 rows, {CLIENTS} processes", "bytes", (), 1.5),
            ("  Hamming on 768 bits", "bits", ("--metric", "hamming"), 3),
            ("  f16 with a bias", "rows", ("--bias", "@boosts"), 0.9),
            ("  with ids", "rows", ("--ids", "@keys"), 0.9),
            ("  a prefix of 256 columns", "rows", ("--prefix", 256), 0.9),
            (f"  each with its own {ALLOWED_IDS} allowed ids", "rows", allowed, 0.5),
            ("  each with its own tenant", "rows", tenant, 0.8),
        ):
            result = crowd(daemon, name, seconds, *args)
            yield row(title, "queries/s", result["rate"], "plain f16", plain, (">=", target))
    yield row("  p99 with tenants", "us", result["p99_us"], target=("<=", 3000))
    few = partial(gpu.search, "rows", QUERY, K, where="isin(key, mine)", key=gpu.named("keys"))
    few_us = median_seconds(partial(few, mine=keys[:1000]), 0.03) * 1e6
    yield row(
        "  a lone client with 1000 allowed ids", "us", few_us, "all", lone_us(gpu, "rows", 0.03)
    )


def batch_us(gpu, name, queries, metric):
    return median_seconds(partial(gpu.search, name, queries, K, metric), 0.01, 3, 1) * 1e6


def hard_row(daemon, gpu, title, metric, easy_us, queries):
    """Of the matrix called "hard". Another uid asks while this one does without pause."""
    hard_us = batch_us(gpu, "hard", queries, metric)
    yield row(title, "us", hard_us, *(("Gaussian rows", easy_us, ("<=", 3)) if easy_us else ()))
    if os.geteuid() == 0:
        gpu.share("hard", "all")
        timing = "--duration", 0.2, "--warmup", 0.02
        other = start_load(daemon, "search", "0/hard", "--metric", metric, *timing, user=OTHER_UID)
        while other.poll() is None:
            gpu.search("hard", queries, K, metric)
        yield row("  another uid's p99", "us", outcome(other)["p99_us"], target=("<=", 3000))


def hard_rows(daemon, gpu):
    """The queries lie among the rows that are hard to tell apart."""
    measure = partial(hard_row, daemon, gpu)
    noise = RANDOM.standard_normal((CLIENTS, WIDTH), "f4")
    derive(gpu, "hard", "astype(x, f32)")
    easy = batch_us(gpu, "hard", noise, "l2")
    derive(gpu, "hard", "astype(x, f32) + 10")
    yield from measure("64 queries, f32 rows with a mean of 10, l2", "l2", easy, noise + 10)
    yield from measure("64 queries, the same by cosine", "cosine", easy, noise + 10)

    easy = batch_us(gpu, "rows", noise, "dot")
    for share, title in (0.1, "a tenth"), (1, "all"):
        same = RANDOM.random((ROWS, 1)) < share
        derive(gpu, "hard", "where(same, q, x)", same=same, q=QUERY)
        yield from measure(f"64 queries, {title} of the rows the same", "dot", easy, noise + QUERY)

    points = RANDOM.standard_normal((4 * ROWS + CLIENTS, 2), "f4")
    gpu.put("hard", points[CLIENTS:])
    easy = batch_us(gpu, "hard", points[:CLIENTS], "l2")
    city = points * np.float32(0.05) + np.float32([40.7, -74])
    gpu.put("hard", city[CLIENTS:])
    yield from measure("64 queries, 4M places in one city, l2", "l2", easy, city[:CLIENTS])

    # No one center serves two clusters, so these queries score half of all rows.
    derive(
        gpu, "hard", "astype(x, f32) + side", side=RANDOM.choice([-30, 30], (ROWS, 1)).astype("f4")
    )
    title = "64 queries, f32 rows in two far clusters, l2"
    yield from measure(title, "l2", None, noise + 30)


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
    with Daemon(state_folder="") as daemon, daemon.connect() as gpu:
        put_rows(gpu, "rows", ROWS)
        if is_wanted(options, "shared"):
            yield from shared_rows(daemon, gpu, seconds)
        if is_wanted(options, "forms"):
            yield from form_rows(daemon, gpu, seconds / 5)
        if is_wanted(options, "hard"):
            yield from hard_rows(daemon, gpu)
        if is_wanted(options, "scaling"):
            yield from scaling_rows(daemon, gpu, seconds)
        if is_wanted(options, "crossover"):
            yield from crossover_rows(gpu)
