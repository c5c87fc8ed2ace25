"""Fourier transforms of random shapes, against NumPy's in extended precision."""

import numpy as np
import pytest
from oracle import gpuops, pairs

NAMES = ["fft", "ifft", "rfft", "irfft"]


@pytest.fixture(scope="module")
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def signal(rng, name, shape, dtype):
    x = rng.standard_normal(shape, dtype)
    return x if name.startswith("rfft") else x + 1j * rng.standard_normal(shape, dtype)


def check(gpu, name, x, *options):
    """The manual's bound: the error's norm over the result's is at most eps * (4 + 2 log2 n)."""
    text = f"np.fft.{name}(x, {', '.join(map(repr, options))})"
    exact = x.astype(np.result_type(x, np.longdouble))
    wanted = pairs(getattr(np.fft, name)(exact, *options))
    got = gpu.eval(text, x=pairs(x))
    assert (got.dtype, got.shape) == (x.real.dtype, wanted.shape), (text, x.shape)
    bound = np.finfo(got.dtype).eps * (4 + 2 * np.log2(max(x.size, got.size, 1)))
    assert np.sum((got - wanted) ** 2) <= bound**2 * np.sum(wanted**2), (text, x.shape)


@pytest.mark.parametrize("name", NAMES)
def test_along_one_axis(gpu, name):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        shape = rng.choice([0, 1, 2, 3, 4, 5, 8, 12, 41], rng.integers(1, 4))
        axis = int(rng.integers(-len(shape), len(shape)))
        n = None if shape[axis] > 1 and rng.random() < 0.5 else int(rng.integers(1, 50))
        norm = [None, "backward", "ortho", "forward"][rng.integers(4)]
        if shape[axis]:  # NumPy leaves a padded empty axis as it finds the memory
            check(gpu, name, signal(rng, name, shape, "fd"[seed % 2]), n, axis, norm)


@pytest.mark.parametrize("name", NAMES)
def test_along_several_axes(gpu, name):
    for seed in range(60):
        rng = np.random.default_rng(seed)
        shape = rng.choice([2, 3, 4, 6, 7], rng.integers(1, 6))
        axes = tuple(rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)].tolist())
        s = tuple(rng.choice([-1, 1, 2, 5, 8], len(axes)).tolist())
        options = [(None, None), (None, axes), (s, axes)][seed % 3]
        check(gpu, name + "n", signal(rng, name, shape, "fd"[seed % 2]), *options, "ortho")


@pytest.mark.parametrize(
    "shape", [(1 << 18,), (100_003,), (2, 37 * 37 * 31), (3, 2 * 20_011), (5000, 16), (70, 1009)]
)
def test_long_and_prime_lengths_and_large_batches(gpu, shape):
    rng = np.random.default_rng(0)
    check(gpu, "fft", signal(rng, "fft", shape, "d"))
    check(gpu, "rfftn", signal(rng, "rfft", shape, "f"))


def test_dtypes_and_slices(gpu):
    x = np.arange(9)
    for dtype, wanted in [("i2", "f8"), ("?", "f8"), ("f2", "f4"), ("f4", "f4")]:
        placed = gpu.device(x.astype(dtype))
        got = gpu.eval("irfft(rfft(x[1:]))", x=placed)
        assert got.dtype == wanted
        np.testing.assert_allclose(got, x[1:].astype(dtype), 1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fft(x)", "last axis of 2, unlike shape .3, 4."),
        ("fft(x[0, :2])", "axis -1 is out of range"),
        ("rfft(x, 0)", "at least 1, not 0"),
        ("irfft(x[:1, :2])", "at least 1, not 0"),
        ("rfft(x, norm='unit')", "norm must be one of"),
        ("rfftn(x, (2, 2), (0,))", "2 lengths for 1 axes"),
        ("rfftn(x, axes=(0, 0))", "named twice"),
        ("rfft(x, 2**62)", "too large|64 TiB"),
    ],
)
def test_mistakes(gpu, text, message):
    with pytest.raises(gpuops.Error, match=message):
        gpu.eval(text, x=np.ones((3, 4)))
