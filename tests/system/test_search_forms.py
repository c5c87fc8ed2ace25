"""Every form of search against a float64 brute force, and isin against NumPy.

GPUOPS_SEARCH_CASES sets how many seeded cases run.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import gpuops
import numpy as np
import pytest
from brute_force import check
from ml_dtypes import bfloat16

CASES = int(os.environ.get("GPUOPS_SEARCH_CASES", "90"))
INTEGERS = np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64
ROW_DTYPES = np.float16, bfloat16, np.float32, np.int8, np.uint8, "bits"
DATA = "normal", "far", "repeated", "far and repeated", "few values"
FILTERS = (
    "a == t",
    "(a != t) & alive",
    "(t < a) | ~alive",
    "(x >= u) ^ (a <= t)",
    "(u > x) & (a > 0) & (a < 4) & alive",
    "(u > x) & (a > 0) & (a < 4) & alive & (a != t)",
    "a % 3 == 1",
    "isin(key, mine)",
    "~isin(key, mine) & alive",
    "isin(key, mine) & (a + 1 > t)",
)


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def make_rows(random, count, width, dtype, data):
    """Rows, and a few more from the same source."""
    if dtype == "bits":
        values = random.integers(2 if data == "few values" else 256, size=(count, width))
    elif data == "few values":
        values = random.integers(3, size=(count, width))
    elif np.dtype(dtype).kind in "iu":
        spread, mean = (3, 100) if "far" in data else (40, 128 * (dtype == np.uint8))
        values = random.normal(mean, spread, (count, width))
        values = values.clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    else:
        offset = random.choice([10, 300]) * random.standard_normal(width) * ("far" in data)
        values = offset + random.standard_normal((count, width))
        values *= random.choice([1e-3, 1, 8])
    if "repeated" in data:
        values[random.random(count) < random.choice([0.1, 1])] = values[-1]
    values[random.integers(count, size=2)] = 0
    return values.astype(np.uint8 if dtype == "bits" else dtype)


def make_queries(random, rows, count, metric):
    queries = rows[random.integers(len(rows), size=count)]
    if metric == "hamming":
        return queries ^ (random.random(queries.shape) < 0.2).astype("u1")
    if random.random() < 0.3:
        return queries
    noise = random.standard_normal(queries.shape) * rows.astype(float).std(axis=0)
    return (random.choice([1, 1, -1, 0.01]) * (queries + noise)).astype(random.choice(["f4", "f8"]))


def make_columns(random, count):
    return {
        "a": random.integers(6, size=count).astype(random.choice(INTEGERS)),
        "x": random.choice([-1, -0.0, 0, 0.5, np.nan, np.inf], count).astype(
            random.choice(["f2", "f4", "f8"])
        ),
        "alive": random.random(count) < 0.8,
        "key": random.integers(-count, count, size=count),
    }


def make_filter(random, columns):
    """Its text, the variables that it reads, and its mask."""
    text = str(random.choice(FILTERS))
    keys = columns["key"]
    given = {
        **columns,
        "t": int(random.integers(6)),
        "u": float(random.choice([0, 0.5, np.inf, np.nan])),
        "mine": random.choice(keys, random.choice([1, 20, len(keys)])),
    }
    read = compile(text, "", "eval").co_names
    variables = {name: value for name, value in given.items() if name in read}
    return text, variables, eval(text, {"isin": np.isin}, variables)


@pytest.mark.parametrize("seed", range(CASES))
def test_seeded_case(gpu, seed):
    random = np.random.default_rng(seed)
    dtype, data = ROW_DTYPES[seed % 6], DATA[seed // 6 % 5]
    metric = "hamming" if dtype == "bits" else ("dot", "cosine", "l2")[seed // 30 % 3]
    width = int(random.choice([1, 2, 3, 7, 16, 16, 34, 72, 300]))
    # The GPU looks for a center and a repeated row from 32,768 rows on.
    count = 33_000 if data != "normal" and width < 300 else int(random.choice([1, 33, 700, 5000]))
    whole = make_rows(random, count, width + int(random.choice([0, 0, 3, 16])), dtype, data)
    rows = whole[:, :width]
    query_count = int(random.choice([1, 3, 70] if rows.size < 40_000 else [1, 3]))
    queries = make_queries(random, rows, query_count, metric)
    k = int(random.choice([1, 10, 100]))

    options, mask, bias = {"columns": width}, True, None
    if (choice := random.random()) < 0.5:
        options["where"], variables, mask = make_filter(random, make_columns(random, count))
        options["variables"] = variables
    elif choice < 0.65:
        options["where"] = mask = random.random((query_count, count)) < random.choice([0.01, 0.5])
    if random.random() < 0.4:
        options["bias"] = bias = random.choice([0, 0, 0.25, -3, 100], count).astype("f4")
    stored = gpu.device(whole)
    scores, found = gpu.search(stored, queries, k, metric, **options)
    check((scores, found), rows, queries, k, metric, mask, bias)

    ids = random.integers(100, size=count).astype(random.choice(INTEGERS))
    if np.ndim(mask) == 2:
        options["where"] = mask[-1]
    alone = gpu.search(stored, queries[-1], k, metric, ids=ids, **options)
    assert alone[0].tobytes() == scores[-1].tobytes() and alone[1].dtype == ids.dtype
    expected = np.where(found[-1] < 0, -1, ids[found[-1]].astype("i8")).astype(ids.dtype)
    np.testing.assert_array_equal(alone[1], expected)


@pytest.mark.parametrize("dtype", [np.float16, np.int8, "bits"])
def test_clients_see_one_snapshot_while_rows_change(daemon, gpu, dtype):
    random = np.random.default_rng(3)
    first, step, total = 32_600, 37, 32_600 + 37 * 12
    rows = make_rows(random, total, 24, dtype, "repeated")
    metric = "hamming" if dtype == "bits" else "l2"
    arrays = {
        "rows": rows,
        "tenant": random.integers(3, size=total, dtype="i4"),
        "boost": random.random(total, "f4"),
        "key": np.arange(total) * 7,
    }
    gpu.put_all({name: array[:first] for name, array in arrays.items()})
    text = f"""
        mine = (tenant == t) | isin(key, more)
        scores, found = search(rows, q, 5, metric="{metric}", where=mine, bias=boost, ids=key)
        scores, found, len(key)
    """

    def ask(client):
        own = np.random.default_rng(client)
        with daemon.connect() as connection:
            named = {name: connection.named(name) for name in arrays}
            for _ in range(5):
                query = make_queries(own, rows[first:], 1, metric)[0]
                more = own.choice(arrays["key"], 300)
                scores, keys, count = connection.eval(text, named, q=query, t=client % 3, more=more)
                mask = (arrays["tenant"] == client % 3) | np.isin(arrays["key"], more)
                seen = rows[:count], query, 5, metric, mask[:count], arrays["boost"][:count]
                check((scores, keys // 7), *seen)

    with ThreadPoolExecutor(4) as pool:
        asking = [pool.submit(ask, client) for client in range(4)]
        for start in range(first, total, step):
            gpu.append({name: array[start : start + step] for name, array in arrays.items()})
        for client in asking:
            client.result()
    for name in arrays:
        gpu.remove(name)


def test_rows_that_no_bound_tells_apart(daemon, gpu):
    """Two clusters far from each other and from the origin, so no centre helps."""
    random = np.random.default_rng(4)
    rows = (random.choice([-1e4, 1e4], (150_000, 1)) + random.random((150_000, 4))).astype("f4")
    queries = rows[:40] + np.float32(0.01)
    before = daemon.counter("thorough_searches")
    scores, found = gpu.search(rows, queries, 10, "l2")
    check((scores[::13], found[::13]), rows, queries[::13], 10, "l2")
    assert daemon.counter("thorough_searches") - before == (daemon.backend == "cuda")


@pytest.mark.parametrize("dtype", [*INTEGERS, np.float16, np.float64])
def test_comparisons_at_the_ends_of_a_dtype(gpu, dtype):
    if np.dtype(dtype).kind == "f":
        column = np.array([-np.inf, -1, -0.0, 0, 1, np.inf, np.nan], dtype)
    else:
        column = np.array([np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max], dtype)
    rows, stored = gpu.zeros((len(column), 1)), gpu.device(column)
    for text in ("c < v", "c <= v", "c == v", "c != v", "v < c", "v <= c"):
        for value in column.tolist():
            found = gpu.search(rows, [1.0], 8, where=text, c=stored, v=value)[1]
            expected = np.flatnonzero(eval(text, {"c": column, "v": value}))
            assert found[found >= 0].tolist() == expected.tolist(), (text, value)


def test_isin(gpu):
    random = np.random.default_rng(5)
    cases = [
        (random.integers(-50_000, 50_000, (300, 200)), random.integers(-9999, 9999, (50, 100))),
        (np.arange(70_000) << 40, np.arange(0, 70_000, 3) << 40),
        (np.arange(5, dtype="u1"), np.zeros(50_000, "i4")),
        (np.array([0.0, -0.0, np.nan, 0.1, np.inf], "f4"), np.array([-0.0, np.nan, 0.1, np.inf])),
        (np.array([1, 2, 3], "i2"), np.array([2.0, 2.5], "f2")),
        (np.array([1.0, 2.5], "f4"), np.array([1, 2], "i8")),
        (np.array([True, False]), np.array([1, 7])),
        (np.array([-1, 5]), np.array([2**64 - 1, 5], "u8")),
        (np.array([2**64 - 1, 5], "u8"), np.array([-1, 5], "i1")),
        (np.array([2**64 - 1, 2**64 - 2], "u8"), np.array([2**64 - 1], "u8")),
        (np.arange(3), np.zeros(0)),
        (np.zeros((0, 2)), np.arange(3)),
    ]
    for x, values in cases:
        found, missing = gpu.eval("isin(x, v), isin(x, v, invert=True)", x=x, v=values)
        np.testing.assert_array_equal(found, np.isin(x, values), strict=True)
        np.testing.assert_array_equal(missing, ~found)


def test_an_append_keeps_the_plan_of_a_filtered_search(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as gpu:
        arrays = {"v": np.ones((3, 8), "i1"), "tenant": [1, 2, 1], "key": [5, 6, 7]}
        gpu.put_all({**arrays, "boost": np.zeros(3, "f4")})
        where = "(tenant == t) & isin(key, mine)"
        variables = {"tenant": gpu.named("tenant"), "key": gpu.named("key"), "t": 1}

        def best(key):
            mine = np.array([5, key])
            options = {"bias": "boost", "ids": "key", "columns": 2, "variables": variables}
            return gpu.search("v", [1, 1], 2, where=where, mine=mine, **options)[1].tolist()

        assert best(6) == [5, -1]
        before = daemon.counter("plan_cache_misses")
        for key in range(10, 30):
            gpu.append({"v": np.ones((1, 8), "i1"), "tenant": [1], "key": [key], "boost": [1]})
            assert best(key) == [key, 5]
        assert daemon.counter("plan_cache_misses") - before < 5
        gpu.append({"tenant": [1]})
        with pytest.raises(gpuops.Error, match="broadcast"):
            best(6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ('search(x, q, 1, metric="hamming")', "hamming takes rows and queries of u8"),
        ('search(astype(x, u8), q, 1, metric="hamming")', "hamming takes rows and queries of u8"),
        ("search(astype(x, i16), q, 1)", "f32, f16, bf16, i8 or u8"),
        ("search(zeros((1, 65537), i8), zeros(65537), 1)", "at most 65536 columns of i8 or u8"),
        ("search(x, q, 1, bias=q)", r"bias must have shape \(3,\)"),
        ("search(x, q, 1, ids=x[:, 0])", "ids must be integers"),
        ("search(x, x, 1, where=x.T > 0)", "such a row for each query"),
        ("s, r = search(x, q, 4, ids=astype([0, 1, 2], u8)); zeros(256)[r]", "padding"),
    ],
)
def test_mistakes(gpu, call, message):
    with pytest.raises(gpuops.Error, match=message):
        gpu.eval(call, x=np.ones((3, 2), "f4"), q=np.ones(2, "f4"))
