"""Expressions that could give a wrong value in silence give the right one, or an error."""

import bisect
import re

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from oracle import check, gpuops

VARIABLES = {
    "x": np.eye(3, dtype="f4"),
    "q": np.array([1.0, 2, 3]),
    "tenant": np.array([7, 1, 9]),
    "alive": np.array([True, True, False]),
    "t": 7,
    "yes": True,
}
PADDED = "s, r = search(x, q, 3, where=tenant != 9); "  # r is [1, 0, -1]


@pytest.fixture(scope="module")
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("tenant == t & alive", "(tenant == t) & alive"),
        ("alive&tenant==t", "alive& (tenant==t)"),
        ("alive | tenant > 1 ^ alive", "alive | (tenant > 1) ^ alive"),
        ("sum(q < 5 & alive)", "(q < 5) & alive"),
        ("alive & ~alive == 0", "alive & (~alive == 0)"),
        ("alive == yes & alive", "(alive == yes) & alive"),
        ("m = t & alive; tenant == t & alive", "(tenant == t) & alive"),
        ("(tenant == t # mine\n & alive)", "(a == b) & c"),
        ("q.astype('i8')", "'int8' or 'int64'"),
        ('zeros(2, "u8")', "'uint8' or 'uint64'"),
        ("q.astype('f8')", "write 'float64'"),
        ("q.astype('<u2')", "write 'uint16'"),
        ("q.astype(i4)", "write 'int32'"),
        ("np.linalg.eig(x)", "NumPy's 'eig' is not supported"),
        ("q.trace()", "NumPy's 'trace' is not supported"),
        ("np.random.rand(3)", "NumPy's 'random' is not supported"),
        ("[0] * 3", "full(n, a)"),
        ("[1, 2] + [3, 4]", "concatenate((a, b))"),
        ("i8([300])", "300 is out of range for i8"),
        ("[2**63, -1]", "-1 is out of range for u64"),
        ("arange(0, 5, 0.5, dtype=i64)", "step must be a whole number"),
        ("arange(0, 2**64, 2**62)", "out of range for i64; give a dtype"),
        ("integers(1, 0, 3, 5, bool)", "high is out of range for bool"),
        ("linspace(2**60 + 1, 2**60 + 9, 3, dtype=i64)", "beyond 2 ** 53"),
        ("linspace(0, tenant[0] << 58, 3, dtype=i64)", "beyond 2 ** 53"),
        ("histogram(f16([1000, 1001]), 10)", "fewer bins"),
        ("histogram(f16(q), 4, (0, 1e5))", "fewer bins"),
        ("histogram(f32(q), 100, (1, 1.000001))", "fewer bins"),
        ("histogram(tenant + 2**60, 4)", "fewer bins"),
        ("histogram(q, [0, nan, 4])", "must ascend"),
        ("histogram(-tenant, [0, 2**64 - 1])", "no dtype holds both"),
        ("take(q, u8(tenant), fill=0)", "u8 cannot hold"),
        ("take(q, tenant, fill=0)", "out of range"),
        ("take(q[:0], [0], fill=0)", "out of range"),
        ("q; tenant", "only the last statement gives results"),
    ],
)
def test_errors_name_the_remedy(gpu, text, remedy):
    with pytest.raises(gpuops.Error, match=re.escape(remedy)):
        gpu.eval(text, VARIABLES)


def test_brackets_and_bit_tests_keep_their_meaning(gpu):
    text = "tenant & 4 == 4, tenant == (t & alive), (tenant == t) & alive, tenant & 8 == alive"
    assert check(gpu, text + ", alive ^ alive[::-1] == alive, astype(tenant, i8)", VARIABLES)


def test_an_unread_option_is_an_error(gpu):
    x = VARIABLES["x"]
    with pytest.raises(gpuops.Error, match=re.escape("sum(..., axis=axis)")):
        gpu.eval("sum(x)", x=x, axis=0)
    with pytest.raises(gpuops.Error, match="does not read 'where'"):
        gpu.eval("search(x, x, 1)", x=x, where=VARIABLES["alive"])
    assert gpu.eval("sum(x, axis) + sum(x)", x=x, axis=0, spare=1).tolist() == [4, 4, 4]


@pytest.mark.parametrize(
    "text",
    [
        *["tenant[r]", "take(tenant, r)", "take_along_axis(tenant, r)", "x[r, 0]", "x[r, r]"],
        *["x[:, r]", "tenant[r[2]]", "tenant[: r[2]]", "tenant[r[::-1, None].T.ravel()]"],
        *[f"arange(70000)[{dtype}(r)]" for dtype in ("i8", "i32", "u8", "u16", "u32", "u64")],
        *["tenant[i64(f32(r))]", "tenant[r // 2]", "tenant[sort(r)]", "tenant[topk(r, 3)[0]]"],
        *["tenant[min(r)]", "tenant[concatenate((r, [0]))]", "tenant[r[argsort(s)]]"],
        *["tenant[r[s < 9]]", "tenant[take(tenant % 3, r, fill=-1)]", "tenant[[r[2], 0]]"],
        *["tenant[r + 1]", "tenant[r % 3]", "tenant[abs(r)]", "tenant[where(s < 9, r + 1, 0)]"],
        *["tenant[search(x[:0], q, 2)[1]]", "tenant[: r[2] + 1]", "arange(300)[sort(u8(r))]"],
    ],
)
def test_padding_is_no_index(gpu, text):
    with pytest.raises(gpuops.Error, match=r"comes from a search.*take\(.*fill="):
        gpu.eval(PADDED + text, VARIABLES)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("r", [1, 0, -1]),
        ("tenant[r[:2]]", [1, 7]),
        ("tenant[r[r >= 0]]", [1, 7]),
        ("tenant[where(r < 0, 0, r)]", [1, 7, 7]),
        ("tenant[where(r < 0, 0, r + 1)]", [9, 1, 7]),
        ("tenant[clip(r, 0, 2)]", [1, 7, 7]),
        ("take(tenant, u32(r) + 1, fill=0)", [9, 1, 0]),
        ("tenant[argmax(r) - 1]", 9),
        ("tenant[-(r >= 0).sum()]", 1),
        ("tenant[array([-1, -2])[r[:2]]]", [1, 9]),
        ("take(tenant, r, fill=-5)", [1, 7, -5]),
        ("take(tenant, r, fill=0.5)", [1, 7, 0.5]),
        ("take(x, r, axis=0, fill=4)", [[0, 1, 0], [1, 0, 0], [4, 4, 4]]),
        ("take(x[:2], r, axis=1, fill=4)", [[0, 1, 4], [1, 0, 4]]),
        ("take(tenant[:0], search(x[:0], q, 2)[1], fill=3)", [3, 3]),
        ("[.5, .25] * len(q)", [1.5, 0.75]),
        ("1 - -[1, 2] * t", [8, 15]),
        ("tenant + 1; _ * 2", [16, 4, 20]),
        ("[2**63 + 5, 12345678901234567]", [2**63 + 5, 12345678901234567]),
        ("i64([[12345678901234567], [1.0]])", [[12345678901234567], [1]]),
        ("n = tenant[1] << 62; arange(n + 1, n + 3)", [2**62 + 1, 2**62 + 2]),
        ("arange(2**60 + 1, 2**60 + 4, 2.0, dtype=i64)", [2**60 + 1, 2**60 + 3]),
        ("arange(0, 2.5, dtype=i32)", [0, 1, 2]),
        ("arange(2**63 - 2, 2**63)", [2**63 - 2, 2**63 - 1]),
        ("arange(0, 2**64, 2**62, dtype=f32)", [0, 2**62, 2**63, 3 * 2**62]),
        ("arange(0, 2**64, 2**62, dtype=u64)", [0, 2**62, 2**63, 3 * 2**62]),
        ("arange(2, 3, inf)", [2]),
        ("round(f16([1000, 0.125]), 5)", [1000, 0.125]),
        ("round(f16([1000, 0.5]), 2)", [1000, 0.5]),
        ("round([1e308, 0.126], 2)", [1e308, 0.13]),
        ("linspace(f16(-40000), f16(40000), 3)", [-40000, 0, 40000]),
        ("linspace(f16(0), f16(1), 100001)[50000]", 0.5),
        ("linspace(-1e308, 1e308, 3)", [-1e308, 0, 1e308]),
        ("histogram(f16([-40000, 0, 40000]), 4)[0]", [1, 0, 1, 1]),
        ("histogram(f16([-40000, 0, 40000]), 4)[1]", [-40000, -20000, 0, 20000, 40000]),
        ("histogram(q, f16([-32768, 32768]), density=True)[0]", [2**-16]),
        ("histogram(q, i8([-128, 0]) + i8([0, 127]), density=True)[0]", [1 / 255]),
        ("histogram(q, [0, 2.5, 9], weights=[2**60, 1, -3])[0]", [2**60 + 1, -3]),
        ("astype(q * 1e19, i64)[0]", 2**63 - 1),
        ("hypot([1.7976931348623157e308], [1, 1e300])", [1.7976931348623157e308] * 2),
    ],
)
def test_values(gpu, text, wanted):
    assert gpu.eval(PADDED + text, VARIABLES).tolist() == wanted


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_remainders_are_exact_however_far_apart_the_exponents(gpu, dtype):
    x, y = np.frombuffer(np.random.default_rng(2).bytes(1 << 20), dtype).reshape(2, -1)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(
            gpu.eval("fmod(x, y), x % y", x=x, y=y), [np.fmod(x, y), x % y]
        )


@pytest.mark.parametrize("dtype", [np.float16, bfloat16])
@pytest.mark.parametrize("end", ["max", "smallest_normal"])
def test_composites_at_the_ends_of_the_half_floats(gpu, dtype, end):
    size = float(getattr(finfo(dtype), end)) * (1 if end == "max" else 16)
    x = (np.array([0.6, 0.7, -0.3]) * size).astype(dtype)
    exact = x.astype(float)
    weights = np.exp(exact - exact.max())
    wanted = [np.linalg.norm(exact), exact.mean(), exact.std(), exact.std(), exact.mean()]
    wanted += [weights / weights.sum(), weights / weights.sum()]
    text = (
        "norm(x), mean(x), std(x), nanstd(x), nanmean(x), softmax(x), softmax(x[:, None], 0).T[0]"
    )
    for got, value in zip(gpu.eval(text, x=x), wanted, strict=True):
        assert got.dtype == dtype
        np.testing.assert_allclose(got.astype(float), value, rtol=float(finfo(dtype).eps))


@pytest.mark.parametrize("dtypes", [("i1", "u1", "f2"), ("u2", "i1", "f2"), ("i2", "u2", "f4")])
def test_three_dtypes_promote_as_in_numpy(gpu, dtypes):
    arrays = {name: np.array([1, 2], dtype) for name, dtype in zip("abc", dtypes, strict=True)}
    for text in "concatenate((a, b, c))", "stack((b, a, c))", "clip(a, b, c)", "array([a, b, c])":
        check(gpu, text, arrays)
    check(gpu, "einsum('i,i,i', a, b, c)", arrays)


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("einsum('i,i,i->', large, large, small)", 2**15),
        ("einsum('i,j->', large, small)", 2),
        ("scatter(-large, [0, 0], large, reduce='add')[0]", 2**15),
        ("scatter(small, [1, 1], f16([512, 512]), reduce='multiply')[1]", 4),
    ],
)
def test_einsum_and_scatter_of_f16_round_once(gpu, text, wanted):
    got = gpu.eval(text, large=np.full(2, 2**15, "f2"), small=np.full(2, 2**-16, "f2"))
    assert (got.dtype, got) == (np.float16, wanted)


def test_products_of_f16_keep_wide_intermediates(gpu):
    a, b = np.float16([[300, -300, 2]] * 2), np.float16([[400, 400, 3]] * 2)
    got = gpu.eval("dot(a[0], b[0]), a @ b.T, norm(f16([300, 400]))", a=a, b=b)
    assert [result.tolist() for result in got] == [6, [[6, 6], [6, 6]], 500]


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2"])
def test_composites_at_the_ends_of_the_small_integers(gpu, dtype):
    x = np.array([np.iinfo(dtype).min, np.iinfo(dtype).max, np.iinfo(dtype).max], dtype)
    text = "norm(x), mean(x), var(x), std(x), sum(x), cumsum(x), softmax(x), dot(x, x), "
    text += "linspace(x[0], x[1], 4), histogram(x, 3)"
    assert check(gpu, text, {"x": x}, np.isclose)


@pytest.mark.parametrize("dtype", ["i8", "u8"])
def test_rounding_64_bit_integers_is_exact(gpu, dtype):
    numbers = [1700000000123456789, 1700000000123456500, 1700000000123457500, 499, 0]
    numbers += [-n if dtype == "i8" else n + 10**19 for n in numbers]
    got = gpu.eval("round(x, -3)", x=np.array(numbers, dtype))
    assert got.tolist() == [round(n, -3) for n in numbers]


@pytest.mark.parametrize("data_dtype", ["i8", "u8"])
@pytest.mark.parametrize("edge_dtype", ["i8", "u8"])
@pytest.mark.parametrize("is_wide", [False, True])
def test_histograms_of_64_bit_integers_are_exact(gpu, data_dtype, edge_dtype, is_wide):
    start, data, ends = 1700000000123456789, np.iinfo(data_dtype), np.iinfo(edge_dtype)
    values = [data.min, data.max, 0, *range(start - 9, start + 5000)]
    edges = [start, start + 1, start + 7, start + 7, start + 4000]
    if is_wide:
        edges = [ends.min, *edges, ends.max - 1]
    wanted = [0] * (len(edges) - 1)
    for value in values:
        if edges[0] <= value <= edges[-1]:
            wanted[min(bisect.bisect_right(edges, value), len(wanted)) - 1] += 1
    x, bins = np.array(values, data_dtype), np.array(edges, edge_dtype)
    counts, returned = gpu.eval("histogram(x, b)", x=x, b=bins)
    assert (counts.tolist(), returned.tolist()) == (wanted, edges)
