"""What gpuops.numpy adds to the standard's values: laziness, views, bounds, forks and tracing."""

import concurrent.futures
import copy
import multiprocessing
import os
import pickle
import subprocess
import sys

import gpuops
import gpuops.numpy as xp
import numpy as np
import pytest
from array_api_cases import Draw
from harness import PRIVATE


@pytest.fixture(autouse=True)
def gpu(daemon):
    with daemon.connect() as connection:
        xp.use(connection)
        yield connection


@pytest.fixture
def requests(monkeypatch):
    """The text of each request, as it is made."""
    texts = []

    class RecordedText(xp._requests.Text):
        def ending_in(self, results):
            texts.append(super().ending_in(results))
            return texts[-1]

    monkeypatch.setattr(xp._requests, "Text", RecordedText)
    return texts


def same(ours, theirs, rtol=0):
    np.testing.assert_allclose(np.asarray(ours), theirs, rtol, strict=True)


def test_importing_gpuops_loads_none_of_it():
    code = "import sys, gpuops; assert 'gpuops.numpy' not in sys.modules; gpuops.numpy.zeros(3) + 1"
    env = os.environ | {"PYTHONPATH": str(PRIVATE / "python"), "GPUOPS_SOCKET": "/nonexistent"}
    subprocess.run([sys.executable, "-c", code], env=env, check=True, timeout=60)


def test_a_chain_is_one_request(requests):
    def chain(xp, x):
        centred = x - xp.mean(x, axis=1, keepdims=True)
        return xp.sum(xp.tanh(centred @ centred.T / 7)[::-1] ** 2, axis=0)

    x = np.arange(12.0).reshape(3, 4) ** 0.5
    result = chain(xp, xp.asarray(x))
    assert (result.shape, result.dtype, requests) == ((3,), xp.float64, [])
    same(result, chain(np, x), 1e-12)
    same(result, chain(np, x), 1e-12)
    assert len(requests) == 1


def test_what_is_still_referred_to_is_computed_once(requests):
    x = xp.ones((100, 100))
    product = (x @ x).T.copy()
    other = xp.exp(x)
    pending, other = other + 1, xp.sum(other) + xp.sum(product)
    assert float(other) == pytest.approx(1e6 + 1e4 * np.e)
    assert (float(product[0, 0]), float(pending[0, 0])) == (100, pytest.approx(np.e + 1))
    assert [text.count("@") + text.count("exp(") for text in requests] == [2, 0, 0]


def test_evaluate_computes_several_together(requests):
    x = xp.arange(10_000.0)
    a, b = x + 1, x * 2
    xp.evaluate(a, b[::2])
    same(a, np.arange(10_000.0) + 1)
    same(b, np.arange(10_000.0) * 2)
    assert len(requests) == 1


def test_inputs_and_fetched_arrays_are_copies():
    for size in (3, 30_000):
        host = np.zeros(size)
        x = xp.asarray(host)
        pending = x + 1
        host += 5
        np.asarray(x)[:] = 7
        np.asarray(pending)[:] = 7
        np.from_dlpack(x, device="cpu")[:] = 7
        x += 2
        same(pending, np.ones(size))
        same(x, np.full(size, 2.0))


MISTAKES = [
    (ValueError, "x + xp.ones(4)"),
    (ValueError, "x @ x"),
    (ValueError, "x.reshape(4, -1)"),
    (ValueError, "xp.concat([x, x.T])"),
    (ValueError, "xp.sum(x, axis=2)"),
    (ValueError, "xp.max(x[:0])"),
    (ValueError, "xp.arange(3) ** -1"),
    (ValueError, "xp.zeros((1,) * 17)"),
    (ValueError, "xp.fft.fft(x, n=0)"),
    (ValueError, "xp.linalg.inv(x)"),
    (ValueError, "x.__setitem__(0, xp.ones(2))"),
    (ValueError, "x[0].__iadd__(x)"),
    (ValueError, "xp.broadcast_to(x, (2, 2, 3)).__iadd__(1)"),
    (ValueError, "xp.broadcast_to(x, (2, 3)).__iadd__(1)"),
    (IndexError, "x[2]"),
    (IndexError, "x[0, 0, 0]"),
    (IndexError, "x[[0, 2]]"),
    (IndexError, "x[[0, 1], [0, 1, 2]]"),
    (IndexError, "x[xp.ones(3, dtype=xp.bool)]"),
    (IndexError, "x[x]"),
    (TypeError, "x & x"),
    (TypeError, "x + 'a'"),
    (TypeError, "x < 1j"),
    (TypeError, "(x > 0) - (x > 0)"),
    (TypeError, "xp.arange(3).__itruediv__(2)"),
    (TypeError, "xp.astype(x * 1j, xp.float64)"),
    (TypeError, "xp.asarray(['a'])"),
    (OverflowError, "xp.ones(3, dtype=xp.uint8) + 300"),
    (OverflowError, "xp.full(3, -1, dtype=xp.uint8)"),
    (gpuops.Error, "xp.asarray(np.ma.masked_array([1], [True]))"),
    (gpuops.Error, "xp.asarray([np.ma.masked_array([1], [True])], dtype=xp.int8)"),
    (gpuops.Error, "xp.asarray([2**60 + 1, 0.5])"),
]


@pytest.mark.parametrize("error, text", MISTAKES)
def test_a_mistake_is_raised_where_it_is_made(error, text, requests):
    with pytest.raises(error):
        eval(text, {"xp": xp, "np": np, "x": xp.ones((2, 3))})
    assert not requests


def test_mistakes_that_only_data_shows():
    x, beyond = xp.arange(3.0), xp.arange(2) + 2
    picked = x[beyond]
    for _ in range(2):
        with pytest.raises(IndexError, match="index 3 is out of range"):
            np.asarray(picked)
    with pytest.raises(IndexError):
        x[beyond] = 9
    with pytest.raises(ValueError):
        x[x > 0] = xp.ones(3)
    same(x, [0.0, 1, 2])


def test_solvers_fail_where_they_are_called():
    with pytest.raises(np.linalg.LinAlgError, match="singular"):
        xp.linalg.inv(xp.zeros((2, 2)))
    with pytest.raises(xp.linalg.LinAlgError, match="positive definite"):
        xp.linalg.cholesky(-xp.eye(2))


@pytest.mark.parametrize("seed", range(12))
def test_views_and_writes_follow_numpy(seed):
    d = Draw(seed)
    first = d.array(["i4", "f8", "c16"], (4, 3, 4))
    pairs = [(first, xp.asarray(first))]
    for _ in range(30):
        theirs, ours = d.pick(*pairs)
        index, axes = d.index(theirs.shape), d.axes(theirs.ndim, theirs.ndim)
        index += () if ... in index else (...,)
        values = d.array(theirs.dtype, d.broadcastable(theirs[index].shape))
        match d.pick("slice", "slice", "turn", "reshape", "part", "copy", "set", "add", "mask"):
            case "slice" if theirs[index].size:
                pairs.append((theirs[index], ours[index]))
            case "turn":
                pairs.append((theirs.transpose(axes), xp.permute_dims(ours, axes)))
            case "reshape":
                shape = d.pick((-1,), theirs.shape[::-1], (1, *theirs.shape))
                if shape == (-1,) and d.pick(True, False):
                    pairs.append((theirs.ravel(), ours.ravel()))
                else:
                    pairs.append((theirs.reshape(shape), ours.reshape(shape)))
            case "part" if theirs.dtype.kind == "c":
                pairs.append(d.pick((theirs.real, ours.real), (theirs.imag, ours.imag)))
            case "copy":
                pairs.append((theirs.copy(), copy.copy(ours)))
            case "set":
                theirs[index], ours[index] = values, xp.asarray(values)
            case "add":
                theirs[index] += values
                ours[index] += values
            case "mask":
                theirs[theirs.real > 1], ours[ours.real > 1] = -1, -1
    for theirs, ours in pairs:
        same(ours, theirs)


@pytest.mark.parametrize(
    "text",
    [
        "x[0, ::2].ravel()",
        "x[1:].ravel()",
        "x[:, None, :2].squeeze().reshape(-1)",
        "x.T[None].reshape(4, 3)[1:].reshape(-1)",
        "x[:, :2].reshape(3, 2, 1)[:, 0].reshape(3, 1)",
        "x.real.ravel()",
        "x.imag.reshape(-1)",
        "xp.broadcast_to(x[0], (2, 4)).reshape(-1)",
        "xp.linalg.diagonal(x).ravel()",
    ],
)
def test_a_reshape_is_a_view_only_where_numpys_is(text):
    host = np.arange(12).reshape(3, 4) * (1 + 1j)
    x = xp.asarray(host)
    eval(text, {"xp": np, "x": host})[...] = -1
    eval(text, {"xp": xp, "x": x})[...] = -1
    same(x, host)


def test_the_ends_of_the_dtypes():
    top, bottom = xp.asarray([2**64 - 1], dtype=xp.uint64), xp.asarray([-(2**63)])
    assert top < 2**64 and top != 2**64 and top < 10**400 and bottom > -(2**63) - 1
    assert not xp.isin(top >> 1, xp.asarray([2**63 - 2]))
    small = xp.asarray([1, 100], dtype=xp.int8)
    same(xp.clip(small, xp.asarray([300, -300]), xp.asarray([400, -200])), np.int8([127, -128]))
    half = xp.asarray([300, -400], dtype=xp.float16)
    same(xp.vecdot(half, xp.abs(half[::-1])), np.float16(0))
    same(xp.linalg.vector_norm(half), np.float16(500))
    same(xp.std(half), np.float16(350))


def test_indices_beyond_the_standard():
    host = np.arange(120).reshape(2, 3, 4, 5)
    i, mask = np.array([[1], [0]]), np.array([True, False, True])
    for index in [
        np.s_[:, i, 1:, [0, 2]],
        np.s_[:, i, [0, 2]],
        np.s_[1, :, i],
        np.s_[:, i, ..., [0, 2], 1:],
        np.s_[None, ..., i, None],
        np.s_[:, mask, 1],
        np.s_[True],
        np.s_[[]],
    ]:
        x, changed = xp.asarray(host), host.copy()
        assert x[index].shape == host[index].shape
        same(x[index], host[index])
        x[index], changed[index] = -x[index], -host[index]
        same(x, changed)
    x = xp.arange(3)
    x[0], x[2] = x[2], x[0]
    x[1:] = x[:-1]
    assert x.tolist() == [2, 2, 1] and x[None][:0].shape == (0, 3)


def test_numpy_code_beyond_the_standard():
    host = Draw(1).rng.normal(size=(4, 5))
    for text in [
        "np.arange(5) * x + np.float32(2) - [1, 2, 3, 4, 5]",
        "np.sum(x, axis=0) + x.mean(0) + x.std(ddof=1) + x.T.dot(x[:, 0]) + x.cumsum()[:5]",
        "xp.array([x[0, 0], 2, x.max()])",
        "xp.dot(x, xp.ones((2, 5, 3))) + xp.outer(x[:2, 0], x[0, :3])",
        "xp.median(x, axis=1) + xp.percentile(x, 30) + xp.quantile(x, [0.1, 0.9], axis=1)",
        "xp.cov(x) + xp.corrcoef(x) + xp.cov(x[0], bias=True)",
        "xp.cov(x, x**2, rowvar=False, ddof=2) + xp.corrcoef(x[0], x[1])[0, 1]",
        "xp.interp(x, [-1, 0, 2], [5, 1, 2]) + xp.interp(x, [0, 1], [1, 2], right=-7)",
        "xp.concat([xp.convolve(x[0], [1, 2]), xp.correlate([1, 2], x[1], 'same')])",
        "xp.unique(xp.where(x > 1, xp.nan, xp.round(x)))",
        "xp.quantile(x.astype('f4'), 0.3, axis=0)",
        "xp.bincount(x.argmax(0), x[0], 6) + xp.bincount(x.argmin(0), minlength=6)",
        "xp.isin(xp.round(x), xp.arange(2))",
        "xp.linalg.norm(x) + xp.linalg.norm(x, 1, axis=0) + xp.linalg.norm(x, 2)",
        "xp.concatenate([xp.ravel(each) for each in xp.linalg.lstsq(x.T, x[0] ** 2)])",
        "xp.fft.irfft2(xp.fft.rfft2(x)) + xp.fft.ifft2(xp.fft.fft2(x))[:, :4]",
        "xp.sqrt(xp.arange(3, dtype='i1')) + 1",
        "(x > 0) + (x > 1) * 2 < 2 ** 70",
        "xp.linalg.lstsq(x, x[:, 0])[2]",
        "xp.linalg.solve(x[:, :4].astype('f4'), xp.arange(4, dtype='i1'))",
        "xp.where(x > 0, x > 1, True)",
        "xp.arange(3) / 2 ** 70",
        "xp.arange(2, 3, xp.inf)",
        "xp.diff(x, n=0, prepend=1)",
        "xp.linspace(x.astype('f4').min(), 2, 3)",
    ]:
        ours, theirs = (eval(text, {"np": np, "xp": m, "x": m.asarray(host)}) for m in (xp, np))
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), text
        same(ours, theirs, 1e-6)


def test_the_median_of_nothing_is_nan():
    assert np.isnan(np.asarray(xp.median(xp.zeros((0, 2)), axis=0))).tolist() == [True, True]


def relax(xp, u, turn):
    u[1:-1] = 0.5 * (u[2:] + u[:-2]) + 1 / (turn + 1)
    return u


def orbit(xp, state, turn):
    position, speed = state
    speed = speed - 0.01 * xp.sin(position) * xp.max(speed * speed) / (turn + 1)
    return position + 0.01 * speed, speed


LOOPS = {
    "chain": (lambda xp, x, turn: xp.cos(x) * 0.5 + 1 / (turn + 1), lambda x: x),
    "complex": (lambda xp, z, turn: z * z / 4 + 1j / (turn + 1), lambda x: x),
    "stencil": (relax, lambda x: x),
    "two arrays": (orbit, lambda x: (x, x / 2)),
    "views": (lambda xp, x, turn: x.reshape(-1, 2).T.T[::-1].reshape(-1)[::-1], lambda x: x),
    "rows": (lambda xp, s, i: (s[0] + s[1][i % 900], s[1]), lambda x: (x[0], x)),
    "windows": (lambda xp, s, i: (s[0] + s[1][i + 9 : i + 12], s[1]), lambda x: (x[:3], x)),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_long_loop_has_few_texts_and_plans(name, daemon, requests):
    step, start = LOOPS[name]
    host = np.linspace(0, 1, 1000)
    ours, theirs, plans = start(xp.asarray(host)), start(host), daemon.counter("plan_cache_misses")
    for turn in range(900):
        ours, theirs = step(xp, ours, turn), step(np, theirs, turn)
    assert 5 < len(requests) < 250 and len(set(requests)) <= 8
    assert daemon.counter("plan_cache_misses") - plans <= 16
    same(*(each[0] if isinstance(each, tuple) else each for each in (ours, theirs)), 1e-9)


def test_a_loop_that_tests_its_result_repeats_one_request(requests):
    x, turns = xp.ones(5000), 0
    while float(xp.max(x)) > 1e-30:
        x, turns = x / 2, turns + 1
    assert turns == 100 and len(requests) == 101 and len(set(requests[3:])) == 1


@pytest.mark.parametrize("kind", ["uploads", "history"])
def test_a_long_loop_holds_few_arrays(kind, start_daemon, monkeypatch):
    monkeypatch.setattr("gpuops.numpy._graph.MAX_HELD_BYTES", 4 << 20)
    with start_daemon(device_memory="48M").connect() as gpu:
        xp.use(gpu)
        host, total, history = np.ones(1 << 17), 0, []
        x = xp.asarray(host)
        for _ in range(120):
            if kind == "uploads":
                total = total + xp.asarray(host)
            else:
                x = x + 1
                history.append(xp.max(x) / 2)
        assert float(xp.max(total) if kind == "uploads" else sum(history) - 3570) == 120


def test_graphs_beyond_the_limits_of_one_request():
    host = np.arange(600.0).reshape(300, 2)
    rows = [xp.asarray(row) * i + 1 for i, row in enumerate(host)]
    same(xp.stack(rows), host * np.arange(300)[:, None] + 1)
    level = [xp.exp(xp.asarray(row) * 1e-3j) for row in host[:128]]
    while len(level) > 1:
        level = [a * b for a, b in zip(level[::2], level[1::2], strict=True)]
    same(level[0], np.exp(host[:128].sum(0) * 1e-3j), 1e-12)
    many = [xp.asarray(host) + i for i in range(40)]
    xp.evaluate(*many)
    same(many[-1], host + 39)


@pytest.mark.parametrize("size", [5, 3000])
def test_a_long_random_program(size):
    """Its graph is cut at many places, with arrays that live and die in any order."""
    d = Draw(size)
    steps = [
        lambda xp, a, b: xp.sin(a) + b / 2,
        lambda xp, a, b: xp.where(a > xp.mean(a) + 0.01, a[::-1], -b),
        lambda xp, a, b: xp.concat([a[2:], xp.broadcast_to(b[1], (2,))]),
        lambda xp, a, b: xp.real(xp.exp(1j * a) * b) / 2,
        lambda xp, a, b: xp.sort(a) - xp.max(b) / 2,
    ]
    theirs = [d.array(["f8"], (size,)) for _ in range(24)]
    ours = [*map(xp.asarray, theirs)]
    for turn in range(700):
        step, (a, b, target) = d.pick(*steps), d.rng.integers(24, size=3)
        theirs[target], ours[target] = step(np, theirs[a], theirs[b]), step(xp, ours[a], ours[b])
        if turn % 300 == 299:
            np.testing.assert_allclose(ours[a], theirs[a], atol=1e-9)
    np.testing.assert_allclose(xp.stack(ours), theirs, atol=1e-9)


def test_threads_share_arrays():
    shared, table = xp.cumsum(xp.ones(5000)) * 2, xp.zeros((4, 50))

    def work(row):
        for column in range(50):
            table[row, column] = shared[column] + row
        return float(xp.sum(shared * row))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, range(4))) == [5000 * 5001 * row for row in range(4)]
    finally:
        sys.setswitchinterval(interval)
    same(table, 2.0 * np.arange(1, 51) + np.arange(4)[:, None])


def test_a_forked_child(gpu):
    gpu.put("table", np.arange(10_000.0))
    small, large = xp.unique_values(xp.arange(3.0) + 1), xp.asarray(np.ones(10_000))
    named = xp.asarray(gpu.named("table"), copy=False)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def child():
        small[0] = xp.max(named)
        with pytest.raises(gpuops.Error, match="fork"):
            float(xp.sum(large))
        theirs.send((small * 2, xp.random.rand(2)))

    process = context.Process(target=child)
    process.start()
    theirs.close()
    doubled, drawn = ours.recv()
    process.join()
    assert doubled.tolist() == [19998, 4, 6] and small.tolist() == [1, 2, 3]
    assert float(xp.sum(large)) == 10_000 and drawn.tolist() != xp.random.rand(2).tolist()
    gpu.remove("table")


def test_named_and_device_arrays(gpu):
    gpu.put("w", [1.0, 2.0])
    device = gpu.device([5.0, 6.0])
    copied, live = xp.asarray(gpu.named("w")), xp.asarray(gpu.named("w"), copy=False)
    total = copied + xp.asarray(device)
    device.write([0.0, 0.0])
    gpu.put("w", [3.0, 4.0])
    assert (total.tolist(), (live + 0).tolist()) == ([6, 8], [3, 4])
    with pytest.raises(ValueError, match="read-only"):
        live += 1
    gpu.put("w", [3.0])
    for stale in (live, live + 0):
        with pytest.raises(gpuops.Error, match="named array"):
            np.asarray(stale)
    gpu.put("w", {"key": np.ones(2, np.float16)})
    assert (xp.asarray(gpu.named("w")["key"]) + 1).tolist() == [2, 2]
    gpu.remove("w")
    gpu.put("w", total)
    assert gpu.eval("w + t", w=gpu.named("w"), t=total).tolist() == [12, 16]
    assert pickle.loads(pickle.dumps(total[::-1] * 1j)).tolist() == [8j, 6j]
    gpu.remove("w")


@pytest.mark.gpu
def test_pytorch_takes_and_gives_arrays(daemon):
    pytest.importorskip("torch")
    code = """
import gpuops.numpy as xp, torch
for size in (3, 30_000):
    x = xp.arange(float(size)) + 1
    tensor = torch.from_dlpack(x)
    tensor *= 2
    assert tensor.is_cuda and bool(xp.all(xp.from_dlpack(tensor) == 2 * x))
"""
    env = os.environ | {"PYTHONPATH": str(PRIVATE / "python"), "GPUOPS_SOCKET": daemon.socket}
    subprocess.run([sys.executable, "-c", code], env=env, check=True, timeout=240)


def test_random(requests):
    def draws(rng):
        return [
            rng.random(20_000, xp.float32),
            rng.uniform(-1, 3, 20_000),
            rng.normal([1, 5], 2, (10_000, 2)),
            rng.exponential(3, 20_000),
            rng.integers(2, 5, 20_000, xp.uint8, endpoint=True),
            rng.choice(xp.arange(50) * 2, 20_000),
        ]

    first = draws(xp.random.default_rng(7))
    assert not requests
    moments = [(0.5, 12**-0.5), (1, 4 / 12**0.5), (3, 8**0.5), (3, 3), (3.5, 1.25**0.5), (49, 28.9)]
    for x, again, expected in zip(first, draws(xp.random.default_rng(7)), moments, strict=True):
        same(again, host := np.asarray(x))
        assert host.dtype == x.dtype and (host.mean(), host.std()) == pytest.approx(expected, 0.04)
    assert abs(np.corrcoef(first[0], first[1])[0, 1]) < 0.04
    xp.random.seed(3)
    deck, hand = xp.arange(52), xp.random.choice(52, (2, 26), replace=False)
    xp.random.shuffle(deck)
    assert deck.tolist() != sorted(deck.tolist()) == sorted(hand.ravel().tolist()) == [*range(52)]


def test_a_traced_function(gpu, requests):
    rng = np.random.default_rng(0)
    layers = [rng.normal(size=(70, 70)).astype("f4") / 9 for _ in range(40)]

    def model(x, scale, xp=xp):
        for weights in layers:
            x = xp.maximum(x @ xp.asarray(weights) + x[:, :1], -xp.inf) * 0.5
        x = x.reshape(x.shape[0], 7, 10)
        x[:, 0] -= 2
        return xp.mean(x, axis=0) * scale, xp.argmax(x[:, 1], axis=-1)

    traced = xp.trace_function(model, ((None, 70), xp.float32), np.float32(1))
    assert traced.parameters == ["x", "scale"] and len(traced.arrays) == 40 and not requests
    gpu.define("model", *traced)
    for rows in (1, 5):
        x = rng.normal(size=(rows, 70)).astype("f4")
        for ours, theirs in zip(gpu.function("model")(x, scale=3), model(x, 3, np), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-4, strict=True)
    with pytest.raises(gpuops.Error, match=r"\bx\b.*\(2, 69\)"):
        gpu.function("model")(np.ones((2, 69), "f4"), 1)
    gpu.remove("model")


def test_traced_indices_serve_any_length(gpu):
    def pick(x):
        y = x.copy()
        y[::2][::-1][:1] = y[-1]
        y[1:] += 1
        return x[::2][::-1], x[:5][-2:], x[:-1][:2], x[:20_000], x[:20_000, [1]], y

    def rank(x):
        return xp.argsort(x[:5], axis=0, descending=True)

    gpu.define("pick", *xp.trace_function(pick, ((None, 2), xp.int64)))
    gpu.define("rank", *xp.trace_function(rank, ((None, 2), xp.int64)))
    for rows in 1, 2, 3, 6, 20_001:
        x = np.arange(2 * rows).reshape(rows, 2)
        for ours, theirs in zip(gpu.function("pick")(x), pick(x), strict=True):
            same(ours, theirs)
        same(gpu.function("rank")(x), np.argsort(-x[:5], axis=0))
    gpu.remove("pick")
    gpu.remove("rank")


def test_a_traced_stack_and_variance_serve_any_length(gpu):
    def spread(x):
        return xp.var(xp.stack([x, 2 * x]), axis=1, correction=1)

    gpu.define("spread", *xp.trace_function(spread, ((None,), xp.float64)))
    assert gpu.function("spread")([1.0, 3.0, 5.0]).tolist() == [4, 16]
    assert np.isnan(gpu.function("spread")([1.0])).all()
    gpu.remove("spread")


@pytest.mark.parametrize(
    "error, function",
    [
        (TypeError, lambda x: x if x[0] > 0 else -x),
        (TypeError, lambda x: x[x > 0]),
        (TypeError, lambda x: x * 1j),
        (ValueError, lambda x: xp.sum(x) / x.shape[0]),
        (ValueError, lambda x: xp.sum(x) / xp.asarray(x.shape[0])),
        (ValueError, lambda x: xp.sum(x[:3]) / len(x[:3])),
        (ValueError, lambda x: x[5] / len(x[:10])),
        (ValueError, lambda x: xp.zeros_like(x[:3])),
        (ValueError, lambda x: xp.squeeze(x)),
        (ValueError, lambda x: x if len(x) > 100 else -x),
    ],
)
def test_what_cannot_be_traced(error, function):
    with pytest.raises(error):
        xp.trace_function(function, ((None,), xp.float32))
