"""Order statistics, sets, running products and signals, on random arrays, against NumPy."""

import numpy as np
import pytest
from oracle import DTYPES, check, difference, gpuops, values, within_ulps

SEEDS = range(120)


@pytest.fixture(scope="module")
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def cases(ranks=(1, 4), lengths=(0, 1, 2, 3, 4, 5, 8, 13), tame=False):
    """A generator and an array, of each dtype in turn."""
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        dtype = list(DTYPES.values())[seed % len(DTYPES)]
        yield rng, values(rng, rng.choice(lengths, rng.integers(*ranks)), dtype, tame)


def any_axis(rng, x):
    return [None, *range(-x.ndim, x.ndim)][rng.integers(2 * x.ndim + 1)]


def any_axes(rng, x):
    several = tuple(rng.permutation(x.ndim)[:2].tolist())
    return several if rng.random() < 0.3 else any_axis(rng, x)


def near(scale):
    """For results that come from terms of about that size."""
    return lambda got, wanted: abs(got - wanted) <= 4 * scale * np.finfo(got.dtype).eps


def test_median(gpu):
    for rng, x in cases(lengths=(1, 2, 3, 4, 7, 10)):
        if x.dtype.kind == "f":  # NumPy's sum of the middle two would overflow
            x = np.where(np.isfinite(x), x / 2, x)
        text = f"median(x, {any_axes(rng, x)}, keepdims={rng.random() < 0.5})"
        assert check(gpu, text, {"x": x}, within_ulps(1))
    assert check(gpu, "median(x, 0), median(x, 1), median(3)", {"x": np.zeros((0, 2), "f4")})
    assert gpu.eval("median([1.5e308, 1.7e308])") == 1.6e308


@pytest.mark.parametrize("method", ["linear", "midpoint", "lower", "higher", "nearest"])
def test_quantiles(gpu, method):
    for rng, x in cases(lengths=(1, 2, 3, 5, 11), tame=True):
        if x.dtype.kind == "b":
            continue
        if x.dtype.kind == "f" and rng.random() < 0.3:
            x.flat[0] = np.nan
        name, whole = [("quantile", 1), ("percentile", 100)][rng.integers(2)]
        q = ["p", "[p, 0.0, w]", "q", "q.reshape(2, 2)"][rng.integers(4)]
        variables = {"x": x, "p": rng.random() * whole, "w": whole}
        variables["q"] = np.array([0.5, 0.25, rng.random(), 1]) * whole
        text = (
            f"{name}(x, {q}, {any_axes(rng, x)}, method='{method}', keepdims={rng.random() < 0.5})"
        )
        assert check(gpu, text, variables, lambda a, b, x=x: near(30)(a.astype((x * 1.0).dtype), b))


def test_quantiles_beside_infinities_and_extremes(gpu):
    got = gpu.eval("quantile([-inf, 1, 2, inf], [0, 0.1, 1 / 3, 0.5, 0.9, 1])")
    assert got.tolist() == [-np.inf, -np.inf, 1, 1.5, np.inf, np.inf]
    assert gpu.eval("quantile(i8([-128, 127]), 0.5), quantile([-1e308, 1e308], 0.5)") == (-0.5, 0)


def test_searchsorted(gpu):
    for rng, v in cases(ranks=(0, 3)):
        a = values(rng, rng.choice([0, 1, 2, 9, 300]), rng.choice([v.dtype, np.dtype("i2")]))
        text = "searchsorted(sort(a), v), searchsorted(a, v, 'right', argsort(a)), "
        assert check(gpu, text + "searchsorted(sort(a), 1.5)", {"a": a, "v": v})


def test_unique(gpu):
    for _, x in cases(ranks=(0, 3)):
        assert check(gpu, "unique(x), unique_all(x), unique_inverse(x), unique_counts(x)", {"x": x})
        wanted = np.sort(np.unique_values(x))
        np.testing.assert_array_equal(gpu.eval("unique_values(x)", x=x), wanted, strict=True)
    x = np.random.default_rng(0).integers(0, 5000, 30_000)
    assert check(gpu, "v, first, inverse, n = unique_all(x * 2); v[inverse], first, n", {"x": x})


def test_cumprod(gpu):
    for rng, x in cases():
        axis = any_axis(rng, x)
        if x.dtype.kind != "f":
            assert check(gpu, f"cumprod(x, {axis}), cumprod(x | True, {axis}, x.dtype)", {"x": x})
            continue
        x = np.where(np.isfinite(x) & ~((abs(x) < 99) & (abs(x) > 1e-3)), x.dtype.type(-0.5), x)
        with np.errstate(all="ignore"):
            wanted = np.cumprod(np.longdouble(x), axis).astype(x.dtype)
        got = gpu.eval(f"cumprod(x, {axis})", x=x)
        assert not difference(got, wanted, within_ulps(max(x.size, 1) if x.itemsize == 8 else 1))


@pytest.mark.parametrize(
    "x",
    [
        np.arange(3000.0),
        np.arange(1.0, 400),
        np.array([5e-324, 1e308, 1e308, 1e-300, -0.0, 7, np.inf]),
        np.array([1e-300, 1, 1e300, 1e300]),
        1 + np.random.default_rng(0).normal(0, 0.01, 100_003),
    ],
)
def test_cumprod_overflows_only_where_its_result_does(gpu, x):
    assert check(gpu, "cumprod(x)", {"x": x}, within_ulps(1000))


def test_roll_repeat_and_diagonal(gpu):
    for rng, x in cases():
        axis, shift = any_axis(rng, x), rng.integers(-20, 20)
        counts = rng.integers(0, 4, x.size if axis is None else x.shape[axis])
        variables = {"x": x, "n": counts}
        assert check(
            gpu, f"roll(x, {shift}, {any_axes(rng, x)}), roll(x, (1, 2), (0, -1))", variables
        )
        text = f"repeat(x, {abs(shift) % 4}, {axis}), repeat(x, n, {axis}), repeat(x, [2], {axis})"
        assert check(gpu, text, variables)
        first, second = rng.integers(-x.ndim, x.ndim, 2)
        check(gpu, f"diagonal(x, {shift // 5}, {first}, {second})", variables)


def test_interp(gpu):
    for rng, x in cases(ranks=(0, 3)):
        count = rng.integers(1, 9)
        xp = np.sort(values(rng, count, "f8", tame=True))
        variables = {"x": x, "xp": xp, "fp": values(rng, count, rng.choice(["f4", "i2"]))}
        text = "interp(x, xp, fp), interp(x, xp, fp, -1, nan), interp(xp, xp, fp)"
        assert check(gpu, text, variables, near(np.nan_to_num(abs(variables["fp"] * 1.0)).max()))


@pytest.mark.parametrize("name", ["convolve", "correlate"])
def test_convolutions(gpu, name):
    for rng, a in cases(ranks=(1, 2), tame=True):
        v = values(rng, rng.integers(1, 9), rng.choice([a.dtype, np.dtype("i1")]), tame=True)
        if v.dtype.kind == "f" and rng.random() < 0.3:
            v[-1] = np.inf
        text = ", ".join(f"{name}(a, v, '{mode}')" for mode in ("full", "same", "valid"))
        assert bool(check(gpu, text, {"a": a, "v": v}, near(100))) == bool(a.size)


def test_covariances(gpu):
    for rng, x in cases(ranks=(1, 3), lengths=(2, 3, 7, 40), tame=True):
        variables = {"x": x, "y": values(rng, x.shape, "f4", tame=True) + 1000}
        text = """cov(x), cov(x, y, False), cov(x, bias=True), cov(y, x, ddof=0), corrcoef(x), \
                  corrcoef(x, y, rowvar=False)"""
        assert check(gpu, text, variables, near(1000))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("quantile(v, 1.5)", "q must be from 0 to 1, not 1.5"),
        ("percentile(v, [5, nan])", "q must be from 0 to 100"),
        ("quantile(v, v)", "q must be from 0 to 1"),
        ("quantile(v[:0], 0.5)", "empty axis"),
        ("quantile(v, 0.5, method='hazen')", "method must be one of"),
        ("searchsorted(v[None], 1)", r"a must be a vector, not shape \(1, 3\)"),
        ("searchsorted(v, 1, sorter=v)", "index 3 is out of range"),
        ("repeat(v, v - 2)", "repeats cannot be negative"),
        ("repeat(v, -1)", "repeats cannot be negative"),
        ("repeat(v, [1, 2])", "do not broadcast"),
        ("repeat(v, 2**62)", "too large"),
        ("repeat(arange(4), full(4, 2**62))", "64 TiB|too large"),
        ("roll(v, (1, 2, 3), (0, 0))", "3 shifts do not match 2 axes"),
        ("interp(1, v, v[1:])", "one length"),
        ("cov(v[None, None])", "a vector or a matrix"),
    ],
)
def test_mistakes(gpu, text, message):
    with pytest.raises(gpuops.Error, match=message):
        gpu.eval(text, v=np.array([1, 2, 3]))
