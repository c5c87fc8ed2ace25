"""The functions for neural networks, against their definitions in NumPy."""

import itertools
import math

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from oracle import check, gpuops

TOLERANCE = {np.float16: 4e-3, np.float32: 2e-5}
dtypes = pytest.mark.parametrize("dtype", TOLERANCE)


@pytest.fixture(scope="module")
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def assert_near(got, expected, dtype):
    assert (got.dtype, got.shape) == (dtype, expected.shape)
    assert abs(got - expected).max() <= TOLERANCE[dtype] * max(abs(expected).max(), 1)


def softmax(x):
    weights = np.exp(x - np.maximum(x.max(-1, keepdims=True), -1e300))
    return weights / np.maximum(weights.sum(-1, keepdims=True), 1e-300)


@dtypes
def test_activations_and_norms(gpu, dtype):
    x, w, b = normal(3, 40, dtype=dtype) * 3, normal(40, dtype=dtype), normal(1, 40, dtype=dtype)
    d = x.astype(float)
    standard = (d - d.mean(1, keepdims=True)) / d.std(1, keepdims=True)
    for text, expected in {
        "gelu(x)": d * (1 + np.vectorize(math.erf)(d / 2**0.5)) / 2,
        "gelu_tanh(x)": d * (1 + np.tanh((2 / np.pi) ** 0.5 * (d + 0.044715 * d**3))) / 2,
        "silu(x)": d / (1 + np.exp(-d)),
        "softplus(x * 64)": np.logaddexp(0, d * 64),
        "log_softmax(x * 16)": np.log(softmax(d * 16)),
        "layer_norm(x * 256, w, b)": standard * w + b,
        "rms_norm(x * 256, w, eps=0)": d / np.sqrt((d**2).mean(1, keepdims=True)) * w,
    }.items():
        assert_near(gpu.eval(text, x=x, w=w, b=b), expected, dtype)


@pytest.mark.parametrize(
    "name", ["gelu", "gelu_tanh", "silu", "softplus", "log_softmax", "layer_norm", "rms_norm"]
)
def test_integers_and_plain_numbers_are_computed_in_f64(gpu, name):
    text = f"{name}(x, axis=None)" if name.endswith(("max", "norm")) else f"{name}(x)"
    for x in *(np.array([1, 0, 3], dtype) for dtype in ("?", "i1", "u2")), 1.3, 2:
        got, expected = gpu.eval(text, x=x), gpu.eval(text, x=np.array(x, float))
        np.testing.assert_array_equal(got, expected, strict=True)
    assert gpu.eval(text, x=np.zeros((2, 0))).shape == (2, 0)


@dtypes
@pytest.mark.parametrize(
    ("batch", "queries", "keys", "width", "value_width"),
    [((2, 3), 16, 16, 32, 32), ((3,), 37, 70, 64, 40), ((), 1, 33, 8, 128), ((2, 1), 5, 3, 6, 7)],
)
def test_attention(gpu, dtype, batch, queries, keys, width, value_width):
    q, k = normal(*batch, queries, width, dtype=dtype), normal(*batch[1:], keys, width, dtype=dtype)
    v, added = normal(*batch, keys, value_width, dtype=dtype), normal(keys)
    seen = normal(*batch, queries, keys) > 0
    seen[..., 0, :] = False
    scores = q.astype(float) @ k.mT / width**0.5
    for options, masked in {
        "": scores,
        "added, scale=0.25": scores * width**0.5 / 4 + added,
        "seen": np.where(seen, scores, -np.inf),
        "added, causal=True": np.where(np.tri(queries, keys), scores + added, -np.inf),
        "where(seen, f32(0), -3.4e38)": np.where(seen, scores, -3.4e38),
    }.items():
        got = gpu.eval(f"attention(q, k, v, {options})", q=q, k=k, v=v, added=added, seen=seen)
        assert_near(got, softmax(masked) @ v, dtype)


@dtypes
def test_a_mask_may_have_more_batches_than_the_queries(gpu, dtype):
    x, mask = normal(2, 5, 8, dtype=dtype), normal(3, 1, 1, 5)
    d = x.astype(float)
    expected = softmax(d @ d.mT / 8**0.5 + mask) @ d
    assert_near(gpu.eval("attention(x, x, x, mask)", x=x, mask=mask), expected, dtype)


def test_attention_reads_views_at_any_offset(gpu):
    x = normal(2, 9, 100, dtype=np.float16)
    for start in 0, 3:
        heads = x[..., start : start + 96].reshape(2, 9, 3, 2, 16).transpose(2, 0, 3, 1, 4)
        text = """q, k, v = x[..., s:s + 96].reshape(2, 9, 3, 2, 16).transpose(2, 0, 3, 1, 4)
        attention(q, k, v).swapaxes(1, 2).reshape(2, 9, 32)"""
        q, k, v = heads.astype(float)
        expected = (softmax(q @ k.mT / 4) @ v).swapaxes(1, 2).reshape(2, 9, 32)
        assert_near(gpu.eval(text, x=gpu.device(x), s=start), expected, np.float16)


def windows(x, size, stride, padding, dilation, fill):
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *padding], constant_values=fill)
    extent = [(n - 1) * d + 1 for n, d in zip(size, dilation, strict=True)]
    every = sliding_window_view(x, extent, range(2, x.ndim))
    every = every[:, :, *(slice(None, None, step) for step in stride + dilation)]
    return every.reshape(*every.shape[: x.ndim], -1)


WINDOWS = [
    ((2, 4, 11), (3,), (2,), ((1, 2),), (2,)),
    ((1, 4, 9, 8), (1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1)),
    ((2, 4, 9, 8), (3, 2), (2, 1), ((1, 1), (0, 1)), (1, 2)),
    ((1, 4, 4, 5, 3), (2, 3, 1), (1, 2, 1), ((1, 0), (1, 1), (0, 0)), (1, 1, 1)),
]
each_window = pytest.mark.parametrize(("shape", "size", "stride", "padding", "dilation"), WINDOWS)


@dtypes
@each_window
def test_convolution_and_its_transpose(gpu, dtype, shape, size, stride, padding, dilation):
    x = normal(*shape, dtype=dtype)
    patches = windows(x, size, stride, padding, dilation, 0)
    for groups, outputs in (1, 6), (2, 6), (4, 4):
        w, b = normal(outputs, 4 // groups, *size, dtype=dtype), normal(outputs, dtype=dtype)
        parts = zip(np.split(patches, groups, 1), np.split(w, groups), strict=True)
        y = [np.einsum("nc...k,ock->no...", p, u.reshape(*u.shape[:2], -1)) for p, u in parts]
        y = np.concatenate(y, 1)
        got = gpu.eval(f"conv(x, w, b, {stride}, {padding}, {dilation}, {groups})", x=x, w=w, b=b)
        assert_near(got, y + b.reshape(-1, *[1] * len(size)), dtype)
        # <conv(x), z> = <x, conv_transpose(z)>. A negative padding lengthens the ends.
        z, starts = normal(*y.shape, dtype=dtype), tuple((first, -9) for first, _ in padding)
        text = f"conv_transpose(z, w, None, {stride}, {starts}, {dilation}, {groups})"
        back = gpu.eval(text, z=z, w=w)[*map(slice, shape)].astype(float)
        assert abs((y * z).sum() - (x * back).sum()) < TOLERANCE[dtype] * np.linalg.norm(back) * 4


@each_window
def test_pooling(gpu, shape, size, stride, padding, dilation):
    x, options = normal(*shape), f"{size}, {stride}, {padding}, dilation={dilation}"
    patches = windows(x, size, stride, padding, dilation, np.nan)
    for text, expected in {
        f"max_pool(x, {options})": np.nanmax(patches, -1),
        f"avg_pool(x, {options})": np.nan_to_num(patches).mean(-1),
        f"avg_pool(x, {options}, count_padding=False)": np.nanmean(patches, -1),
    }.items():
        assert_near(gpu.eval(text, x=x), expected, np.float32)


@pytest.mark.parametrize(
    "text",
    [
        *(f"pad(x, ((0, 0), (7, 2), (1, 9)), '{mode}')" for mode in ("edge", "wrap", "reflect")),
        "pad(x, 5, 'symmetric'), pad(x[:1], 2, 'reflect')",
        "pad(x, (1, 2), constant_values=7), pad(x[:0], 1), pad(x, 0), pad(x, ((1, 0),))",
        "tile(x, 2), tile(x[0], (2, 1, 3)), tile(x, (0, 1)), tile(x[:1], (3, 1, 1))",
        "a, b = split(x + 1, 2, -1); c, d, e = split(x, (1, -1), 1); a, b, c, d, e",
        "tril(x), triu(x, 1), tril(x > 0, -1), triu(m[1])",
        "max(x, 1, initial=3), min(m, initial=-0.5), max(m, 0, initial=np.nan)",
        "min(x[:0], 0, keepdims=True, initial=7), max(m[:0], initial=-np.inf)",
        "max(x[:0], 1, initial=1), min(x > 0, 0, initial=False), max(x > 0, 0, initial=False)",
        "einsum('bij,bkj->bik', x, x), einsum('...j,...j', x, x), einsum('ijk', x)",
        "einsum('ii', m), einsum('ii->i', m), einsum('ji', m), einsum('i,j', m[0], m[1])",
        "einsum('aij,jk,kl->la', x, m, m), einsum('iji->j', x[:, :, :2])",
        "einsum('ij,ij->', m[:1], m), einsum('b...,c...->...cb', x, m[:3, None])",
        "einsum('ij,jk', m[:, :0], m[:0]), einsum('ij->j', m[:0])",
    ],
)
def test_numpys_functions(gpu, text):
    check(gpu, text, {"x": np.arange(24).reshape(2, 3, 4) - 9, "m": np.arange(16.0).reshape(4, 4)})


def test_scatter_with_repeated_indices(gpu):
    x, at = np.arange(60).reshape(3, 10, 2), np.random.default_rng(0).integers(-4, 5, (2, 9))
    values = np.random.default_rng(1).integers(-3, 40, (3, 2, 9, 2))
    for name in None, "add", "multiply", "minimum", "maximum":
        expected = x.copy()
        for place in itertools.product(range(2), range(9)):
            old, new = expected[:, at[place]], values[:, *place]
            expected[:, at[place]] = getattr(np, name)(old, new) if name else new
        got = gpu.eval(f"scatter(x, at, values, 1, reduce={name!r})", x=x, at=at, values=values)
        assert np.array_equal(got, expected)


def test_resize(gpu):
    x = np.array([[0, 4, 8, 24]], np.float32)
    cubic = np.array([111, 111, 29, -9]) / 242  # Keys's kernel for -0.5, at 1/4, 1/4, 3/4 and 5/4
    for text, expected in {
        "resize(x, (2, 2), 'nearest')": [[4, 24], [4, 24]],
        "resize(x, 8, 'linear')": [[0, 1, 3, 5, 7, 12, 20, 24]],
        "resize(x, 2, 'linear', antialias=True)": [[20 / 7, 100 / 7]],
        "resize(x, 2, 'cubic', antialias=True)": [[cubic @ x[0], cubic[::-1] @ x[0]]],
        "resize(x, 1, 'cubic')": [[12 * 0.59375 - 24 * 0.09375]],
        "interpolate(x, [2.25, -1, 9], 1, 'linear')": [[12, 0, 24]],
    }.items():
        assert_near(gpu.eval(text, x=x), np.array(expected), np.float32)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("resize(x, (2, 2))", "needs its argument 'method'"),
        ("conv(x, x[:, :2])", "do not match"),
        ("conv(x, x, stride=0)", "stride must be from 1"),
        ("conv(x, x, padding=2 ** 62)", "too large"),
        ("max_pool(x, 5)", "a window of 5 does not fit axis 2"),
        ("attention(x, x, x, i64(x[..., :3]))", "mask must be bools"),
        ("max_pool(x[..., :0], 2, padding='same')", "a window of 2 does not fit"),
        ("attention(x, x, x[:, :2])", "do not match"),
        ("pad(x, -1)", "cannot be negative"),
        ("pad(x, 1, 'mean')", 'must be one of "constant", "edge"'),
        ("tile(x, -1)", "negative"),
        ("split(x, 3, 2)", "does not split in 3 equal parts"),
        ("einsum('ij', x)", "'ij' does not match shape"),
        ("einsum('ijk->l', x)", "each letter after"),
        ("einsum('ijk,k', x)", "the number of arrays"),
        ("scatter(x, [2], 0)", "out of range"),
        ("expect(x, (-1, 3, 5), f32, 'image')", "image must have shape"),
        ("expect(x, x.shape, i64, 'ids')", "ids must be i64, not f32"),
    ],
)
def test_mistakes(gpu, text, message):
    with pytest.raises(gpuops.Error, match=message):
        gpu.eval(text, x=normal(2, 3, 4))
