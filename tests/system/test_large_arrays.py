"""Scans, sorts, indexing, histograms, products and transposes against NumPy, at sizes on both
sides of each kernel's limits."""

import threading

import gpuops
import ml_dtypes
import numpy as np
import pytest
from harness import BACKEND
from numpy.testing import assert_allclose, assert_array_equal

FLOATS = ["float16", "bfloat16", "float32", "float64"]
DTYPES = ["bool", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)), *FLOATS]
ONE_OF_EACH_SIZE = ["uint8", "float16", "float32", "int64"]


@pytest.fixture(scope="module")
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


@pytest.fixture(params=["device", "shared", "offset"])
def evaluate(request, gpu):
    """Evaluates with `x` on the device, across the bus, or one element off its alignment."""

    def run(text, x, **others):
        if request.param == "shared":
            placed = gpu.shared(x.shape, x.dtype)
            placed[...] = x
            return gpu.eval(text, x=placed, **others)
        if request.param == "device":
            return gpu.eval(text, x=gpu.device(x), **others)
        padded = gpu.device(np.concatenate([x.flat[:1], x.ravel()]))
        return gpu.eval(f"x = reshape(padded[1:], {x.shape}); {text}", padded=padded, **others)

    return run


def sample(dtype, shape, seed=0):
    random = np.random.default_rng(seed)
    if dtype == "bool":
        return random.random(shape) < 0.5
    if dtype in FLOATS:
        return random.standard_normal(shape).astype(dtype)
    return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def awkward(dtype, shape):
    """Many ties, and the extremes; in floats, both zeroes and both signs of NaN."""
    x = sample(dtype, shape)
    if dtype == "bool":
        return x
    if dtype in FLOATS:
        extremes = np.array([0.0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1]).astype(dtype)
    else:
        extremes = np.array([0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    random = np.random.default_rng(1)
    return np.where(random.random(shape) < 0.2, random.choice(extremes, shape), x)


def stable_order(x, descending=False):
    comparable = x.astype(np.float64) if x.dtype.name in FLOATS else x
    if not descending:
        return np.argsort(comparable, kind="stable")
    return x.shape[-1] - 1 - np.argsort(comparable[..., ::-1], kind="stable")[..., ::-1]


def assert_same_bits(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    bits = f"u{found.itemsize}"
    assert_array_equal(found.view(bits), expected.view(bits))


def check_sort(evaluate, x):
    order = stable_order(x)
    values, indices = evaluate("sort(x), argsort(x)", x=x)
    assert_array_equal(indices, order)
    assert_same_bits(values, np.take_along_axis(x, order, -1))


def check_topk(evaluate, x, k):
    for largest in (True, False):
        order = stable_order(x, largest)[..., :k]
        values, indices = evaluate(f"topk(x, {k}, largest={largest})", x=x)
        assert_array_equal(indices, order)
        assert_same_bits(values, np.take_along_axis(x, order, -1))


@pytest.mark.parametrize("dtype", DTYPES)
def test_sort_is_stable_and_keeps_bits(gpu, dtype):
    for shape in [(2,), (3000, 3), (41, 255), (2, 4096), (4097,), (8192,), (3, 8193), (70001,)]:
        check_sort(gpu.eval, awkward(dtype, shape))


@pytest.mark.parametrize("dtype", DTYPES)
def test_topk_gives_ties_to_the_lower_index(gpu, dtype):
    for shape, k in [
        ((9,), 9),
        ((900, 77), 3),
        ((2, 9001), 5000),
        ((3, 20011), 1),
        ((70001,), 999),
    ]:
        check_topk(gpu.eval, awkward(dtype, shape), k)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_sort_and_topk_from_any_place(evaluate, dtype):
    check_sort(evaluate, sample(dtype, (2, 20000)))
    check_topk(evaluate, sample(dtype, (2, 20000)), 10)


def test_topk_when_the_best_lie_together_or_all_tie(gpu):
    rising = np.arange(100_003, dtype=np.float32)
    for x in (rising, -rising, np.full_like(rising, np.nan), np.full_like(rising, -np.inf)):
        check_topk(gpu.eval, x, 100)


@pytest.mark.parametrize("dtype", ["int32", "uint64", "float32", "float64"])
def test_cumsum(evaluate, dtype):
    rows = [(1, 2, 1), (1001, 3, 1), (7, 1024, 1), (3, 1025, 1), (2, 12289, 1), (1, 500_001, 1)]
    for shape in [*rows, (2, 64, 5), (2, 65, 300), (3, 4200, 2)]:
        # Sums of small whole numbers are exact in any order.
        x = sample("int8", shape).astype(dtype) if dtype in FLOATS else sample(dtype, shape)
        found = evaluate(f"cumsum(x, axis=1, dtype={dtype})", x)
        assert_array_equal(found, np.cumsum(x, axis=1, dtype=dtype))


def test_cumsum_keeps_negative_zero_and_spreads_no_nan_backwards(gpu):
    x = np.full((3, 40_000), -0.0, np.float32)
    x[0, 30_000], x[1, 20_000], x[1, 35_000] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        expected = np.cumsum(x, axis=1)
    found = gpu.eval("cumsum(x, axis=1)", x=x)
    assert_array_equal(found, expected)
    assert np.signbit(found[expected == 0]).all()


def test_cumsum_error_stays_small_along_a_long_row(gpu):
    x = np.random.default_rng(0).random(1 << 22, np.float32)
    assert_allclose(gpu.eval("cumsum(x)", x=x), np.cumsum(x, dtype=np.float64), rtol=1e-5)


def check_softmax(evaluate, x):
    with np.errstate(invalid="ignore"):
        exact = x.astype(np.float64)
        exact = np.exp(exact - exact.max(-1, keepdims=True))
        exact /= exact.sum(-1, keepdims=True)
    found, limits = evaluate("softmax(x)", x=x), ml_dtypes.finfo(x.dtype)
    assert found.dtype == x.dtype
    rtol = float(limits.eps) * (1 if x.itemsize == 2 else 32)
    assert_allclose(found.astype(np.float64), exact, rtol, float(limits.smallest_subnormal))


@pytest.mark.parametrize("dtype", FLOATS)
def test_softmax(evaluate, dtype):
    for shape in [(1001, 3), (77, 130), (9, 1025), (3, 16384), (2, 32768), (3, 32769)]:
        check_softmax(evaluate, sample(dtype, shape))


@pytest.mark.parametrize("length", [40, 5000, 50_000])
def test_softmax_of_masked_and_extreme_rows(gpu, length):
    x = sample("float32", (6, length))
    x[0, :-5] = x[1] = -np.inf
    x[2, -1], x[3, 7] = np.nan, np.inf
    x[4] += 1e4
    check_softmax(gpu.eval, x)


@pytest.mark.parametrize("dtype", ["bool", *ONE_OF_EACH_SIZE])
def test_transpose(evaluate, dtype):
    for shape, axes in [
        ((16, 17), (1, 0)),
        ((256, 384), (1, 0)),
        ((3, 130, 257), (0, 2, 1)),
        ((33, 2, 3, 144), (3, 2, 1, 0)),
    ]:
        x = sample(dtype, shape)
        assert_same_bits(evaluate(f"transpose(x, {axes})", x), x.transpose(axes))
    x = sample(dtype, (300, 400))
    assert_same_bits(evaluate("x[::-1, 16:].T", x), x[::-1, 16:].T)


@pytest.mark.parametrize("dtype", ONE_OF_EACH_SIZE)
def test_take(evaluate, dtype):
    for shape in [(1, 1000, 1), (3, 50, 7), (2, 9, 48)]:
        x = sample(dtype, shape)
        picks = np.random.default_rng(0).integers(-shape[1], shape[1], 3001)
        assert_same_bits(evaluate("take(x, picks, axis=1)", x, picks=picks), x[:, picks])


@pytest.mark.parametrize("wrong", [100, -101, 2**63 - 1, -(2**63)])
def test_take_names_an_index_out_of_range(gpu, wrong):
    picks = np.zeros(100_000, np.int64)
    picks[54_321:] = wrong
    with pytest.raises(gpuops.Error, match=str(wrong)):
        gpu.eval("take(x, picks)", x=np.arange(100), picks=picks)


@pytest.mark.parametrize("width", [1, 6, 48])
def test_set_scatters_rows(gpu, width):
    table, rows = sample("uint8", (5000, width)), sample("uint8", (3001, width), seed=1)
    picks = np.random.default_rng(0).permutation(len(table))[: len(rows)]
    gpu.put("scattered", table)
    gpu.set("scattered", picks, rows)
    found = gpu.get("scattered")
    gpu.remove("scattered")
    table[picks] = rows
    assert_array_equal(found, table)


@pytest.mark.parametrize("share", [0.001, 0.5, 1])
def test_nonzero(evaluate, share):
    for length in (63, 16384, 16385, 700_001):
        x = np.random.default_rng(0).random(length) < share
        assert_array_equal(evaluate("nonzero(x)", x), np.flatnonzero(x))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_histogram(evaluate, dtype):
    x = awkward(dtype, (200_003,))
    for bins in (1, 10, 8192, 8193):
        counts, edges = evaluate(f"histogram(x, {bins}, (-1, 1))", x)
        assert_array_equal(counts, np.histogram(x[np.isfinite(x)], edges)[0])


@pytest.mark.parametrize("bins", [1, 100, 4097, 100_000])
def test_bincount(evaluate, bins):
    x = np.random.default_rng(0).integers(0, bins, 200_003)
    weights = sample("int8", x.shape).astype(np.float64)
    counts, sums = evaluate("bincount(x), bincount(x, weights)", x, weights=weights)
    assert_array_equal(counts, np.bincount(x))
    assert_array_equal(sums, np.bincount(x, weights))


@pytest.mark.parametrize("dtype", [*FLOATS, "int64"])
@pytest.mark.parametrize("text", ["x @ y", "x.mT @ y", "x @ y.mT"])
def test_matmul(evaluate, dtype, text):
    for x_batch, y_batch, m, k, n in [
        ((500,), (500,), 3, 4, 5),
        ((), (2,), 33, 100, 65),
        ((2,), (2,), 130, 133, 131),
        ((3,), (), 64, 256, 136),
        ((), (), 1, 500, 300),
        ((), (), 300, 500, 1),
        ((), (), 3, 20_001, 2),
    ]:
        x = sample(dtype, x_batch + ((k, m) if "x.mT" in text else (m, k)))
        y = sample(dtype, y_batch + ((n, k) if "y.mT" in text else (k, n)), seed=1)
        found = evaluate(text, x, y=y)
        if dtype == "int64":
            assert_array_equal(found, eval(text, {"x": x, "y": y}))
            continue
        exact = eval(text, {"x": x.astype(np.float64), "y": y.astype(np.float64)})
        # Too tight for TF32, or for sums that are kept in 16 bits.
        bound = float(ml_dtypes.finfo(dtype).eps) * (0.5 if x.itemsize == 2 else 64)
        assert found.shape == exact.shape
        assert np.linalg.norm(found.astype(np.float64) - exact) <= bound * np.linalg.norm(exact)


def test_inputs_that_change_meanwhile_do_no_harm(gpu):
    x, picks = gpu.shared(200_000), gpu.shared(200_000, "i64")
    versions = [(awkward("float32", x.shape), np.arange(x.size)), (0, x.size - 1)]
    stop = threading.Event()

    def change():
        while not stop.wait(1e-5):
            versions.reverse()
            x[...], picks[...] = versions[0]

    changer = threading.Thread(target=change)
    changer.start()
    try:
        for _ in range(10):
            order = gpu.eval("argsort(x)", x=x)
            assert_array_equal(np.sort(order), np.arange(x.size))
            _, best = gpu.eval("topk(x, 50)", x=x)
            assert len(set(best)) == 50 and best.min() >= 0 and best.max() < x.size
            counts, _ = gpu.eval("histogram(x, 99, (-1, 1))", x=x)
            assert 0 < counts.sum() <= x.size
            gpu.eval("x[picks], cumsum(x), softmax(x), x[x > 0]", x=x, picks=picks)
    finally:
        stop.set()
        changer.join()


def test_transfers_span_the_slabs_of_a_grown_array(gpu):
    x = gpu.shared(3_000_001, "uint8")
    x[:] = sample("uint8", x.shape)
    gpu.put("grown", x)
    for _ in range(4):
        gpu.append({"grown": x})
    assert_array_equal(gpu.get("grown"), np.tile(x, 5))
    whole = gpu.shared(5 * x.size, "uint8")
    assert_array_equal(gpu.eval("x", x=gpu.named("grown"), out=whole), np.tile(x, 5))
    gpu.remove("grown")


@pytest.mark.gpu
def test_a_reduction_that_cannot_be_sliced_finely_enough_is_refused(gpu):
    a, b = gpu.zeros(2**23, "uint8"), gpu.zeros(2**23, "uint8")
    with pytest.raises(gpuops.Error, match="reduce it in pieces"):
        gpu.eval(f"max(a[:, None]{' % b' * 57})", a=a, b=b, deadline=0.1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "kept", "reduced"), [("u1", 70_001, 40_003), ("i4", 9001, 2**24)]
)
def test_a_reduction_with_more_parts_than_its_scratch_holds(gpu, dtype, kept, reduced):
    """The narrower dtype lays a block's threads across the results."""
    random = np.random.default_rng(8)
    a, b = (
        random.integers(100, size=kept, dtype=dtype),
        random.integers(100, size=reduced, dtype="i4"),
    )
    b[-2] = 100
    assert_array_equal(
        gpu.eval("sum(a[:, None] + b, 1)", a=a, b=b), a * np.int64(reduced) + b.sum()
    )
    assert_array_equal(gpu.eval("argmax(a[:, None] * b, 1)", a=a, b=b), (a > 0) * (reduced - 2))


# Each is true, and needs no data from the host.
IDENTITIES = {
    "cumsum": "c = cumsum(full(n, 1, u32), dtype=u32); all(c == astype(arange(n) + 1, u32))",
    "cumsum of columns": "c = cumsum(full((n // 1024, 1024), 1, u32), axis=0, dtype=u32);"
    "all(c == arange(n // 1024)[:, None] + 1)",
    "sort": "all(sort(astype(arange(n) % 1024, i16)) == arange(n) // (n // 1024))",
    "argsort": "i = arange(n); each = n // 256;"
    "all(argsort(astype(i % 256, u8)) == i % each * 256 + i // each)",
    "topk": "_, i = topk(astype(arange(n) // (n - 1000), u8), 2000);"
    "all(i == (arange(2000) + n - 1000) % n)",
    "softmax": "s = softmax(astype(arange(n) >= n - 4, f16) * 100);"
    "all(s == (arange(n) >= n - 4) * 0.25)",
    "nonzero": "i = nonzero(arange(n) % 1024 == 1023); all(i == arange(n // 1024) * 1024 + 1023)",
    "take": "x = reshape(astype(arange(n) % 251, u8), (1024, -1));"
    "all(x[1023 - arange(1024)] == x[::-1])",
    "transpose": "x = reshape(astype(arange(n) % 251, u8), (1024, -1));"
    "t = take(x.T, arange(n // 1024), axis=0); all(t == x.T)",
    "histogram": "c, _ = histogram(astype(arange(n) % 4, f32), 4, (0, 4)); all(c == n // 4)",
    "dot": "x = astype(arange(n) % (n // 1024) == 5, f16); x @ x == 1024",
    "matmul in blocks": "i = astype(arange(m) % 7, f32); one = full((m, 5001), 1, f32);"
    "all((i[:, None] * one) @ (i[:, None] * one).T == i[:, None] * i * 5001)",
    "matmul in unequal batches": "i = astype(arange(37) % 7, f32)[:, None, None];"
    "s = m // 6 + 1; x = i * full((37, s, s), 1, f32);"
    "all(x @ x == i * i * s) & all(x[1:] @ x[1:] == (i * i)[1:] * s)",
    "matmul in layers": "i = astype(arange(m // 4) % 7, bf16); k = n // 4096;"
    "x = i[:, None] * full(k, 1, bf16); w = astype(i, f32);"
    "all(x @ x.T == astype(w[:, None] * w * k, bf16))",
}


def test_identities(start_daemon):
    """On a GPU these pass 2^31 elements or take many slices. They go one by one, in a daemon that
    ends with them, because they need up to 40 GB."""
    sizes = "n = 2**31 + 2**20; m = 9001" if BACKEND == "cuda" else "n = 2**20 + 2**14; m = 101"
    false, too_large = [], []
    with start_daemon().connect() as gpu:
        for name, text in IDENTITIES.items():
            try:
                if not gpu.eval(f"{sizes}; {text}"):
                    false.append(name)
            except gpuops.Error as error:
                if error.status != gpuops.Status.NO_MEMORY:
                    raise
                too_large.append(name)
    assert not false
    if too_large:
        pytest.skip(f"too little free memory for {', '.join(too_large)}")
