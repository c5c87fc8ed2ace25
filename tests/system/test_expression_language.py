"""The forms of the language that random expressions do not reach, and the manual's examples."""

import re

import numpy as np
import pytest
from harness import ROOT
from oracle import check, flattened, gpuops, within_ulps

MANUAL = ROOT / "docs/expressions.md"
VARIABLES = {
    "x": np.arange(12, dtype="f4").reshape(3, 4) - 4,
    "t": np.arange(24, dtype="i2").reshape(2, 3, 4),
    "v": np.array([3, 1, 4, 1, 5], "i4"),
    "k": 2,
}
FORMS = """
mul2(x), increment(v), vector_add(v, v), matrix_add(x, x)
np.sqrt(abs(x)) * np.pi, x * e, x + inf, x * nan, x[:, np.newaxis], x[newaxis, ..., 0], +x
x.sum(axis=0), x.astype(np.int8), x.astype("float16"), v.astype(x.dtype), f32(v), x.clip(0, 2)
t.reshape(4, -1), t.reshape((6, 4)), t.transpose(2, 0, 1), t.mT, t.flatten(), t.copy(), t.ravel()
x / x.shape[0], len(v), t.ndim * t.size, zeros(t.shape[1:] + (1,)), shape(x)[-1], ndim(v), size(v)
n, m = x.shape; a, b, c = x; a * n + b * m - c
(a, b) = topk(v, k); sum = a; sum + b, topk(x, 3, largest=False)[0], topk(x, 1, axis=0)
r, c = nonzero(x > 1); r, c, x[r, c], x[nonzero(x < 0)], nonzero(v - 1)[0], flatnonzero(x)
z = (x - mean(x, axis=0)) / std(x, axis=0); z[all(abs(z) < 1, axis=1)], max(z)
x[[0, -1]], x[[True, False, True]], x[[]], x[True], x[:, [[0], [1]]], t[0, :, [1, 2]], x[()]
v[: argmax(v)], arange(max(v)), v[argmin(v)], zeros(sum(v > 1), bool), v[:: 2**70], v[-(2**70) :]
arange(5), arange(2, 11, 3), arange(5, 0, -2), arange(0.1, 1, 0.3), arange(3, dtype=f32), arange(-1)
linspace(0, 1, 7), linspace(-1, 2, 4, endpoint=False), linspace(3, 4, 1), linspace(0, 9, dtype=i8)
zeros(3), ones((2, k), i8), full((2, 2), 7), full(k, 0.5, f16), full((2, 5), v), eye(3), zeros(())
zeros_like(v), ones_like(x, bool), full_like(v, 2.7), array([[1, 2], [3, 4.5]]), v * [[1], [2]]
squeeze(t[:1, :, :1]), expand_dims(v, -1), swapaxes(t, 0, 2), moveaxis(t, 0, -1), flip(t, (0, 2))
concatenate((x, v), axis=None), concatenate([v, [9]]), stack((v, v), axis=-1), concatenate((v[:0],))
diff(v), diff(x * x, 2, axis=0), diff(v > 2), outer(v, x), dot(v, v), dot(2, x), matmul(x, x.T)
ptp(x, 0), norm(x, axis=1), np.linalg.norm(v), take_along_axis(x, argsort(-x, 0), 0), take(x, 5)
clip(v, 2, None), clip(v, -(2**40), 2**40), clip(v, max=2.5), where(v > 2, 1, 0.5), where(k, x, 0)
sum(v, dtype=i8), sum(v, dtype=bool), mean(v, dtype=f32), cumsum(v * 30, dtype=i8), sort(x, None)
absolute(x), amax(x), mod(v, 2), pow(v, v), atan2(x, 1), concat((v, v)), sum(3), max(k), sum(x, ())
""".strip().splitlines()


@pytest.fixture(scope="module")
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


@pytest.mark.parametrize("text", FORMS, ids=range(len(FORMS)))
def test_forms(gpu, text):
    assert check(gpu, text, VARIABLES, within_ulps(4))


def test_lines_and_comments(gpu):
    assert check(gpu, "# scale\ny = (x *\n  2)  # twice\n\ny + \\\n 1\n", VARIABLES)


def test_a_variable_may_have_any_name(gpu):
    assert gpu.eval("e * pi + sum(sum) + f32", e=2, pi=3, sum=np.arange(3), f32=1) == 10
    assert gpu.eval("e + np.e", e=1) == 1 + np.e


def test_nonzero_is_one_result(gpu):
    x = VARIABLES["x"]
    np.testing.assert_array_equal(gpu.eval("nonzero(x[1])", x=x), [1, 2, 3])
    np.testing.assert_array_equal(gpu.eval("nonzero(x)", x=x), np.stack(np.nonzero(x)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x[v]", r"index [345] is out of range.* 3"),
        ("x[[0], [4]]", r"index 4 is out of range.* 4"),
        ("v[astype(v - 4, u64)]", "out of range"),
        ("bincount(v - 2)", "column 1: bincount: cannot count a negative value, such as -1"),
        ("v ** (v - 2)", "column 3: power: an integer cannot have a negative power"),
        ("histogram(x / 0)", "histogram: the range must be finite"),
        ("x + kk", "'kk'.*'k'"),
    ],
)
def test_mistakes_in_the_data_are_errors(gpu, text, message):
    with pytest.raises(gpuops.Error, match=message):
        gpu.eval(text, VARIABLES)
    assert gpu.eval("sum(v)", VARIABLES) == 14


@pytest.mark.parametrize(("metric", "worst"), [("dot", -np.inf), ("l2", np.inf)])
def test_search_of_no_rows(gpu, metric, worst):
    scores, rows = gpu.eval(f"search(x[:0], x[:2], 3, '{metric}')", VARIABLES)
    np.testing.assert_array_equal(scores, np.full((2, 3), worst, "f4"), strict=True)
    np.testing.assert_array_equal(rows, np.full((2, 3), -1), strict=True)


def test_search_within_an_expression(gpu):
    text = "s, r = search(x, x[2], 2, where=arange(3) != k); s * 2, v[r]"
    scores, picked = gpu.eval(text, VARIABLES)
    assert (scores.tolist(), picked.tolist()) == ([76, -100], [1, 3])


@pytest.mark.parametrize(("page", "least"), [(MANUAL, 20), (ROOT / "docs/numerical.md", 5)])
def test_the_manuals_examples(gpu, page, least):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    setup, examples = "".join(blocks).split("\n\n", 1)
    variables = {}
    exec(setup, {"np": np}, variables)
    lines = [line.split("  # ") for line in examples.splitlines() if line]
    assert len(lines) > least
    for text, promised in lines:
        try:
            results = flattened(gpu.eval(text, variables))
            outcome = ", ".join(f"{result.dtype} {result.tolist()}" for result in results)
        except gpuops.Error as error:
            outcome = str(error)
        assert outcome == promised, text


def test_the_manual_names_every_function(gpu):
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]*)`", MANUAL.read_text()))))
    assert {op["name"] for op in gpu.query("ops")} <= words
