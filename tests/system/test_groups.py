"""Steps that work on the same rows run as one kernel, with the bits that they give one by one."""

import os

import numpy as np
import pytest
from harness import BACKEND, Daemon

SEEDS = int(os.environ.get("GPUOPS_GROUP_SEEDS", "4"))
KEEP = "-1, keepdims=True"
LAYER_NORM = f"h = x + y; (h - mean(h, {KEEP})) / sqrt(var(h, {KEEP}) + 1e-5) * g + 1"
LOG_SOFTMAX = f"h = x - max(x, {KEEP}); h - log(sum(exp(h), {KEEP}))"
RMS_NORM = f"x / sqrt(mean(x * x, {KEEP}) + 1e-6) * g"
MASKED_SOFTMAX = "softmax(where(y[:1] > -1, x * 0.125, -inf))"
STATISTICS = "min(x, -1), argmax(x, -1), sum(x * arange(x.shape[-1]), -1)"
COLUMNS = ["mean(x, 0), argmin(x, 0)", "std(x * y, 0)", "sum(x[:, 1:], 0), sum(y.ravel()[1:])"]

# Each is one group. The shapes reach every way to lay threads over a row.
CASES = [
    (LAYER_NORM, (2, 8, 384), "f2"),
    (LAYER_NORM, (1001, 768), "f4"),
    (LOG_SOFTMAX, (77, 1001), "f4"),
    (RMS_NORM, (3, 9000), "f4"),
    (MASKED_SOFTMAX, (3, 12, 16, 16), "f2"),
    (MASKED_SOFTMAX, (5, 1500), "f8"),
    ("min(x, -1), argmax(x, -1), sum(x, -1)", (333, 50), "i2"),
    ("mean(x, 1), argmax(x, 1)", (7, 100, 33), "f4"),
    ("var(x + y, 1)", (3, 300, 64), "f2"),
    ("sum(x, -1)", (5001, 3), "f4"),
    ("softmax(x)", (5001, 10), "f4"),
    ("concatenate([x, y[:, :1], x * 2], -1)", (5001, 3), "f4"),
]


@pytest.fixture(scope="module")
def fused(daemon):
    if BACKEND != "cuda":
        yield daemon
        return
    with Daemon(tier="fused") as started:
        yield started


@pytest.fixture(scope="module")
def interpreter():
    with Daemon(tier="interpreter") as started:
        yield started


def variables_of(shape, dtype, seed=0):
    rng = np.random.default_rng(seed)
    scale = 1 if dtype[0] == "f" else 100
    shapes = {"x": shape, "y": shape, "g": shape[-1:]}
    return {name: (rng.normal(size=it) * scale).astype(dtype) for name, it in shapes.items()}


def run(daemon, text, variables):
    """Gives the results, and the number of launches that they took."""
    with daemon.connect() as gpu:
        resident = {name: gpu.device(array) for name, array in variables.items()}
        before = daemon.counter("slices")
        results = gpu.eval(text, resident, place="device")
        launches = daemon.counter("slices") - before
        results = results if isinstance(results, tuple) else (results,)
        return [result.numpy() for result in results], launches


def assert_same_bits(fused, interpreter, text, variables):
    found, launches = run(fused, text, variables)
    for got, wanted in zip(found, run(interpreter, text, variables)[0], strict=True):
        bits = f"u{got.itemsize}"
        note = f"{text} of {variables['x'].shape} {variables['x'].dtype}"
        np.testing.assert_array_equal(got.view(bits), wanted.view(bits), note)
    return launches


@pytest.mark.gpu
@pytest.mark.parametrize(("text", "shape", "dtype"), CASES)
def test_a_group_is_one_launch_with_the_same_bits(fused, interpreter, text, shape, dtype):
    assert assert_same_bits(fused, interpreter, text, variables_of(shape, dtype)) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_rows_have_the_same_bits(fused, interpreter, seed):
    rng = np.random.default_rng(seed)
    length = int(2 ** rng.uniform(1, 14.2))
    shape = (int(2 ** rng.uniform(0, 21)) // length + 1, length + rng.choice([0, -length % 8]))
    variables = variables_of(shape, rng.choice(["f2", "f4", "f8"]), seed)
    for special in (np.inf, -np.inf, -0.0):
        variables["x"].flat[rng.integers(variables["x"].size)] = special
    text = rng.choice([LAYER_NORM, LOG_SOFTMAX, RMS_NORM, MASKED_SOFTMAX, STATISTICS, *COLUMNS])
    assert_same_bits(fused, interpreter, str(text), variables)


@pytest.mark.parametrize(
    ("text", "wanted_of"),
    [
        (f"x - sum(x, {KEEP})[::-1]", lambda x: x - x.sum(-1, keepdims=True)[::-1]),
        ("x - sum(x, -1)", lambda x: x - x.sum(-1)),
        ("s = sum(x, -1); x - s[:, None] + s[0]", lambda x: x - x.sum(-1)[:, None] + x[0].sum()),
        (f"cumsum(x - max(x, {KEEP}), 0)", lambda x: (x - x.max(-1, keepdims=True)).cumsum(0)),
    ],
)
def test_a_step_may_read_other_rows(fused, text, wanted_of):
    x = np.random.default_rng(0).integers(-9, 9, (600, 600)).astype("f4")
    np.testing.assert_array_equal(run(fused, text, {"x": x})[0][0], wanted_of(x))


def test_a_result_may_replace_rows_that_the_group_reads(fused):
    x = np.random.default_rng(0).integers(-9, 9, (20_000, 64)).astype("f4")
    with fused.connect() as gpu:
        resident = gpu.device(x)
        gpu.eval(f"x - sum(x[::-1], {KEEP})", x=resident, out=resident)
        np.testing.assert_array_equal(resident.numpy(), x - x[::-1].sum(-1, keepdims=True))


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(
    ("text", "launches", "wanted_of"),
    [
        ("x @ w + b[:200]", 1, lambda x, w, b: x @ w + b[:200]),
        ("b[1:] + x[0, 0] @ w", 1, lambda x, w, b: b[1:] + x[0, 0] @ w),
        ("(x @ w + b[1:]).mT", 2, lambda x, w, b: (x @ w + b[1:]).swapaxes(1, 2)),
        ("relu(x @ w + b[1:])", 2, lambda x, w, b: np.maximum(x @ w + b[1:], 0)),
        ("x @ w + b[:0:-1]", 2, lambda x, w, b: x @ w + b[:0:-1]),
        ("p = x @ w; (p + b[1:])[::-1] - p", 3, lambda x, w, b: (x @ w + b[1:])[::-1] - x @ w),
    ],
)
def test_a_bias_joins_its_product(fused, text, launches, wanted_of, dtype):
    rng = np.random.default_rng(0)
    shapes = {"x": (3, 40, 256), "w": (256, 200), "b": (201,)}
    variables = {name: rng.integers(-2, 3, shape).astype("f8") for name, shape in shapes.items()}
    (found,), took = run(fused, text, {name: x.astype(dtype) for name, x in variables.items()})
    np.testing.assert_array_equal(found, wanted_of(**variables))
    assert BACKEND != "cuda" or took == launches


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_a_look_up_takes_indices_as_they_are(daemon, dtype):
    table = np.arange(600, dtype="f4").reshape(2, 300)
    lowest = -128 if dtype[0] == "i" else 0
    indices = np.resize(np.arange(lowest, lowest + 256), 3001).astype(dtype)
    (flat, columns), _ = run(daemon, "t[0][i], t[:, i]", {"t": table, "i": indices})
    np.testing.assert_array_equal(flat, table[0][indices])
    np.testing.assert_array_equal(columns, table[:, indices])
