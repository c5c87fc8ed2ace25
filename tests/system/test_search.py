"""Search against a float64 brute force, for one client at a time."""

import gpuops
import numpy as np
import pytest
from brute_force import check
from ml_dtypes import bfloat16

METRICS = "dot", "cosine", "l2"
ROW_DTYPES = np.float16, bfloat16, np.float32
every_metric = pytest.mark.parametrize("metric", METRICS)
every_dtype = pytest.mark.parametrize("dtype", ROW_DTYPES)


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


@pytest.fixture
def normal():
    generator = np.random.default_rng(1)
    return lambda *shape: generator.standard_normal(shape)


def search_and_check(gpu, rows, queries, k, metric="dot"):
    answer = gpu.search(gpu.device(rows), queries, k, metric)
    check(answer, rows, queries, k, metric)
    return answer


@every_dtype
@pytest.mark.parametrize("width", [1, 2, 3, 8, 17, 50, 64, 129, 768, 2051])
def test_any_width_and_query_dtype(gpu, normal, dtype, width):
    rows = normal(601, width).astype(dtype)
    for metric in METRICS:
        for query_dtype in (*ROW_DTYPES, np.float64):
            search_and_check(gpu, rows, normal(2, width).astype(query_dtype), 7, metric)


@every_metric
@pytest.mark.parametrize("k", [1, 33, 1025, 4096, 8192])
def test_any_k(gpu, normal, metric, k):
    search_and_check(gpu, normal(40_000, 16).astype("f2"), normal(16).astype("f4"), k, metric)


@every_metric
@pytest.mark.parametrize("count", [0, 1, 31, 33])
def test_fewer_rows_than_k(gpu, normal, metric, count):
    search_and_check(gpu, normal(count, 5).astype("f4"), normal(3, 5), 40, metric)


@pytest.mark.parametrize("count", [17, 65, 128, 129, 2500])
def test_many_queries_get_what_each_gets_alone(gpu, normal, count):
    rows, queries = normal(700, 24).astype("f2"), normal(count, 24).astype("f4")
    scores, found = search_and_check(gpu, rows, queries, 5, "cosine")
    for number in (0, count // 2, count - 1):
        alone = gpu.search(rows, queries[number], 5, "cosine")
        np.testing.assert_array_equal(alone, (scores[number], found[number]))


def test_rows_in_every_place_and_alignment(gpu, normal):
    rows, query = normal(3000, 40).astype("f2"), normal(40)
    shared = gpu.shared(rows.shape, rows.dtype)
    shared[:] = rows
    check(gpu.search(rows, query, 9), rows, query, 9)
    check(gpu.search(shared, query, 9), rows, query, 9)
    for offset in (1, 2, 4):
        flat = gpu.device(np.concatenate([np.full(offset, np.nan, "f2"), rows.ravel()]))
        text = f"search(reshape(x[{offset}:], (-1, 40)), q, 9)"
        check(gpu.eval(text, x=flat, q=query), rows, query, 9)
    on_device = gpu.search(shared, gpu.device(query), 9, place="device")
    check([array.numpy() for array in on_device], rows, query, 9)


@every_dtype
def test_near_duplicates_with_large_norms_under_l2(gpu, normal, dtype):
    centre = 1000 * normal(96)
    step = 1e-3 if dtype == np.float32 else 2
    rows = (centre + step * normal(20_000, 96)).astype(dtype)
    queries = np.stack([rows[777].astype(float), centre, centre + step * normal(96)])
    scores, found = search_and_check(gpu, rows, queries, 10, "l2")
    assert (scores[0, 0], found[0, 0]) == (0, 777)


@every_metric
@pytest.mark.parametrize("direction", [1, -1])
def test_rows_sorted_by_score(gpu, normal, metric, direction):
    rows, query = normal(200_000, 8).astype("f2"), normal(8)
    distances = np.linalg.norm(rows - query, axis=1)
    norms = np.linalg.norm(rows.astype(float), axis=1)
    scores = {"dot": rows @ query, "cosine": rows @ query / norms, "l2": -distances}[metric]
    for k in (10, 3000):
        search_and_check(gpu, rows[np.argsort(direction * scores)], query, k, metric)


@every_metric
@pytest.mark.parametrize("k", [10, 5000])
def test_ties_go_to_the_lower_row(gpu, normal, metric, k):
    query = normal(8).astype("f2")
    rows = np.tile(np.stack([-query, query, query]), (50_000, 1))
    _, found = search_and_check(gpu, rows, query, k, metric)
    np.testing.assert_array_equal(found, np.flatnonzero(np.arange(len(rows)) % 3)[:k])


@every_metric
@every_dtype
def test_differences_that_tensor_cores_would_round_away(gpu, normal, metric, dtype):
    if dtype == np.float32:
        rows, query = 1 + 2**-14 * normal(5000, 32), normal(32)
    else:
        shuffles = np.random.default_rng(2).permuted(np.tile(normal(32), (5000, 1)), axis=1)
        rows, query = shuffles, 1 + 2**-14 * normal(32)
    search_and_check(gpu, rows.astype(dtype), query, 10, metric)


@every_metric
@every_dtype
def test_extreme_magnitudes(gpu, normal, metric, dtype):
    extremes = (1e-7, 1e4) if dtype == np.float16 else (1e-39, 1e-25, 1e25, 1e37)
    scales = [1e-150, 1e-30, 1e-6, 1, 1e6, 1e30, 1e100]
    if metric == "cosine":
        scales += [1e-300, 1e300]
    queries = normal(len(scales), 40) * np.array(scales)[:, None]
    for scale in (*extremes, np.resize([1, *extremes], (900, 1))):
        search_and_check(gpu, (normal(900, 40) * scale).astype(dtype), queries, 6, metric)


@every_metric
@every_dtype
@pytest.mark.parametrize("k", [4, 300])
def test_nan_infinity_and_zero(gpu, normal, metric, dtype, k):
    rows, queries = abs(normal(300, 20)), normal(5, 20)
    rows[::7], rows[3::11, 19], rows[5, 0], rows[6, 0] = 0, np.nan, np.inf, -np.inf
    queries[0], queries[1, 3], queries[2, 2], queries[3] = 0, np.nan, np.inf, -1
    scores, found = search_and_check(gpu, rows.astype(dtype), queries, k, metric)
    assert (found[1] == -1).all() and not np.isnan(scores).any()
    if metric == "cosine":
        assert list(found[0, :3]) == [0, 1, 2] and list(found[3, :3]) == [0, 7, 21]
        assert not scores[[0, 3], :3].any()


@every_metric
def test_filters(gpu, normal, metric):
    rows, queries = normal(30_001, 16).astype("f2"), normal(3, 16)
    tenant, alive = np.arange(len(rows)) % 1000, normal(len(rows)) > -1
    on_device, args = gpu.device(rows), {"tenant": gpu.device(tenant), "alive": alive}
    for k in (5, 50):
        for t in (0, 999, 1000):
            answer = gpu.search(on_device, queries, k, metric, "(tenant == t) & alive", t=t, **args)
            check(answer, rows, queries, k, metric, (tenant == t) & alive)
    odd_bytes = np.concatenate([[1], alive * 128]).astype("u1").view(bool)
    answer = gpu.search(on_device, queries, 9, metric, "m[1:]", m=odd_bytes)
    check(answer, rows, queries, 9, metric, alive)


def test_a_filter_may_have_statements_and_comments(gpu):
    where = "# whose rows\nmine = tenant == 7; mine & (tenant > 0)  # and no others\n"
    _, found = gpu.search(np.eye(3, dtype="f4"), [1, 2, 3], 3, where=where, tenant=[7, 8, 7])
    assert found.tolist() == [2, 0, -1]


def test_large_integer_queries_are_not_narrowed(gpu):
    scores, _ = gpu.search(np.float32([[1, -1]]), np.array([2**24 + 1, 2**24]), 1)
    assert scores.tolist() == [1]


def test_search_inside_an_expression(gpu, normal):
    rows, query, labels = normal(500, 8).astype("f4"), normal(8), np.arange(500) * 3
    found = gpu.eval("take(labels, search(x * 2, -q, 4)[1])", x=rows, q=query, labels=labels)
    np.testing.assert_array_equal(found, labels[np.argsort(rows @ query)[:4]])


@pytest.mark.parametrize(
    "change, cause",
    [
        ({"k": 0}, "^search: k must"),
        ({"k": 8193}, "8192"),
        ({"rows": np.ones((1, 2**20 + 1), "f2")}, "at most 1048576 columns"),
        ({"queries": np.ones(5)}, "5"),
        ({"rows": np.ones((9, 4), int)}, "i64"),
        ({"rows": np.ones(4, "f4")}, "rows"),
        ({"where": "m", "m": np.ones(8, bool)}, "8"),
        ({"where": "m", "m": np.ones(9)}, "^search: where must be bool"),
        ({"where": "None"}, "not None"),
        ({"tenant": 7}, "^where does not read 'tenant': there is no where"),
        ({"where": "m # tenant", "m": np.ones(9, bool), "tenant": 7}, "does not read 'tenant'"),
        ({"where": "m + m[:2] > 0", "m": np.ones(9)}, "^column 3: add"),
        ({"where": "n = m[:2]\nm + n > 0", "m": np.ones(9)}, "^line 2, column 3: add"),
        ({"where": "m == 1 & b", "m": np.ones(9, int), "b": np.ones(9, bool)}, r"\(m == 1\) & b"),
    ],
)
def test_bad_searches_are_refused(gpu, change, cause):
    args = {"rows": np.ones((9, 4), "f4"), "queries": np.ones(4), "k": 2, **change}
    with pytest.raises(gpuops.Error, match=cause):
        gpu.search(args.pop("rows"), args.pop("queries"), **args)


def test_gpuopsctl_refuses_a_variable_that_the_filter_does_not_read(daemon, gpu):
    gpu.put("unfiltered", np.eye(2, dtype="f4"))
    where = ["--where", "t == 7", "t=7", "tenant=7"]
    done = daemon.ctl("search", "unfiltered", "0,1", "-k1", *where, check=False)
    assert done.returncode and "where does not read 'tenant'" in done.stderr
