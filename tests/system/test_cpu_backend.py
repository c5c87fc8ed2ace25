"""The CPU backend at sizes that take many parts, slices and rounds, and its threads."""

import math
import os
import signal
import time
from pathlib import Path

import gpuops
import numpy as np
import pytest
from harness import Daemon
from numpy.testing import assert_allclose, assert_array_equal

RANDOM = np.random.default_rng(5)


@pytest.fixture(scope="module")
def daemon():
    with Daemon(backend="cpu") as started:
        yield started


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def small_integers(shape, dtype):
    """Their sums and products are exact in any order, and they tie often."""
    return RANDOM.integers(0 if np.dtype(dtype).kind in "ub" else -3, 4, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["i1", "u2", "f2", "f4", "f8"])
def test_map_walks_strided_operands(gpu, dtype):
    x, y = small_integers((37, 5, 1201), dtype), small_integers((601, 1, 37), dtype)
    text = "where(x[::-1, :, ::2] > y.T, x[:, 2:3, ::2] * y.T, y.T - 1)"
    expected = eval(text, {"where": np.where, "x": x, "y": y})
    assert_array_equal(gpu.eval(text, x=x, y=y), expected, strict=True)


@pytest.mark.parametrize("dtype", ["?", "i2", "u8", "f4", "f8"])
@pytest.mark.parametrize(
    "shape, axis",
    [((100_003,), 0), ((3, 70_001), 1), ((70_001, 3), 0), ((70_001, 3), 1), ((3, 601, 530), 1)],
)
def test_reductions_along_and_across_chunks(gpu, dtype, shape, axis):
    x = small_integers(shape, dtype)
    if x.dtype.kind == "f":
        x.flat[[x.size // 2, x.size - 5]] = np.nan
    for name in "sum", "min", "max", "argmin", "argmax":
        expected = getattr(np, name)(x, axis=axis)
        assert_array_equal(gpu.eval(f"{name}(x, axis={axis})", x=x), expected, name, strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sums_keep_their_accuracy_and_do_not_depend_on_the_workers(gpu, start_daemon, dtype):
    x = (RANDOM.random((40_000, 32)) + 0.1).astype(dtype)
    total, columns = gpu.eval("sum(x), sum(x, axis=0)", x=x)
    assert_allclose(total, math.fsum(x.flat), rtol=2 * np.finfo(dtype).eps)
    assert_allclose(columns, [math.fsum(column) for column in x.T], rtol=np.finfo(dtype).eps)
    one_core = ["taskset", "-c", str(min(os.sched_getaffinity(0)))]
    with start_daemon(backend="cpu", wrapper=one_core).connect() as alone:
        assert alone.query("status")["device"] == "CPU, threads: 1"
        text = "sum(x), sum(x, axis=0), cumsum(x), x.T @ x"
        for ours, theirs in zip(gpu.eval(text, x=x), alone.eval(text, x=x), strict=True):
            assert ours.tobytes() == theirs.tobytes()


@pytest.mark.parametrize("dtype", ["i8", "f4", "f8"])
@pytest.mark.parametrize("shape", [(2, 300_001, 1), (2, 100_001, 3), (2, 600, 515), (5000, 2, 3)])
def test_cumsum_across_segments(gpu, dtype, shape):
    x = small_integers(shape, dtype)
    assert_array_equal(gpu.eval("cumsum(x, axis=1)", x=x), np.cumsum(x, axis=1), strict=True)


def test_cumsum_keeps_a_negative_zero(gpu):
    assert np.signbit(gpu.eval("cumsum(x)", x=[-0.0, -0.0])).all()


@pytest.mark.parametrize("dtype", ["?", "i1", "u4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("shape", [(300, 49), (2, 16_385), (2, 5 * 16_384 + 7)])
def test_sort_and_topk_across_merges(gpu, dtype, shape):
    x = (RANDOM.standard_normal(shape) * 40).astype(np.int64).astype(dtype)
    if x.dtype.kind == "f":
        x.flat[::97], x.flat[::89], x.flat[::83] = np.nan, -0.0, -np.inf
    ascending = np.argsort(x, kind="stable")
    descending = shape[1] - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1]
    values, indices = gpu.eval("sort(x), argsort(x)", x=x)
    assert_array_equal(indices, ascending)
    assert values.tobytes() == np.take_along_axis(x, ascending, 1).tobytes()
    for k in 1, 48, 49, shape[1] // 2:
        for largest, order in (True, descending), (False, ascending):
            values, indices = gpu.eval(f"topk(x, {k}, largest={largest})", x=x)
            assert_array_equal(indices, order[:, :k])
            assert_array_equal(values, np.take_along_axis(x, indices, 1))


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_softmax_of_long_rows(gpu, dtype):
    x = (RANDOM.standard_normal((4, 50_000)) * 5 + 1000).astype(dtype)
    x[1, :20_000], x[2, 40_000], x[3] = -np.inf, np.nan, -np.inf
    with np.errstate(invalid="ignore"):
        powers = np.exp(x.astype(float) - x.max(axis=1, keepdims=True))
    expected = powers / powers.sum(axis=1, keepdims=True)
    assert_allclose(gpu.eval("softmax(x)", x=x), expected, rtol=max(np.finfo(dtype).eps, 1e-13))


def test_gather_and_nonzero_across_parts(gpu):
    x, indices = RANDOM.random((3, 1000, 37), np.float32), RANDOM.integers(-1000, 1000, 9000)
    assert_array_equal(gpu.eval("take(x, i, axis=1)", x=x, i=indices), x[:, indices])
    indices[8000] = 1000
    with pytest.raises(gpuops.Error, match="1000"):
        gpu.eval("take(x, i, axis=1)", x=x, i=indices)
    flat = RANDOM.random(400_001)
    assert_array_equal(gpu.eval("x[x < 0.3]", x=flat), flat[flat < 0.3])


@pytest.mark.parametrize("bins", [1, 100, 5000])
def test_histograms_with_few_and_many_bins(gpu, bins):
    x, labels = RANDOM.standard_normal(200_001), RANDOM.integers(0, bins, 200_001)
    counts, _ = gpu.eval(f"histogram(x, {bins}, (-2, 2))", x=x)
    assert_array_equal(counts, np.histogram(x, bins, (-2, 2))[0])
    weighed = gpu.eval("bincount(i, weights=x)", i=labels, x=x)
    assert_allclose(weighed, np.bincount(labels, x), atol=1e-9)


@pytest.mark.parametrize("dtype", ["i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("m, k, n", [(259, 1030, 261), (1, 300_000, 1), (3, 1, 600)])
def test_matmul_across_tiles_and_rounds(gpu, dtype, m, k, n):
    a, b = small_integers((2, m, k), dtype), small_integers((k, n), dtype)
    expected = (a.astype(float) @ b.astype(float)).astype(dtype)
    assert_array_equal(gpu.eval("a @ b", a=a, b=b), expected, strict=True)
    assert_array_equal(gpu.eval("a.T @ b.T", a=a[1].T, b=b.T), expected[1], strict=True)


def test_more_memory_than_the_machine_has_free_is_an_error(gpu):
    memory = gpu.query("status")["memory"]
    with pytest.raises(gpuops.Error) as caught:
        gpu.zeros(memory["total"] - (4 << 20), "uint8")
    assert caught.value.status in (gpuops.Status.NO_MEMORY, gpuops.Status.LIMIT)
    assert gpu.eval("x + 1", x=1) == 2


def test_workers_sleep_when_idle_and_take_no_signal(daemon, gpu):
    gpu.eval("x @ x", x=np.ones((600, 600)))
    tasks = Path(f"/proc/{daemon.process.pid}/task").iterdir()
    others = [task for task in tasks if task.name != str(daemon.process.pid)]

    def fields(task):
        return dict(line.split(":\t", 1) for line in (task / "status").read_text().splitlines())

    workers = [task for task in others if fields(task)["Name"] == "gpuops-worker"]
    assert len(workers) > 1
    assert all(int(fields(task)["SigBlk"], 16) >> (signal.SIGUSR2 - 1) & 1 for task in others)
    time.sleep(0.1)
    before = [(task / "schedstat").read_text() for task in workers]
    time.sleep(0.2)
    assert [(task / "schedstat").read_text() for task in workers] == before
