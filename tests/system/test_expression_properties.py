"""Random expressions, and every elementwise function on every dtype, against NumPy 2.

$GPUOPS_SEED moves the random tests to other seeds.
"""

import itertools
import os

import numpy as np
import pytest
from oracle import DTYPES, check, evaluate, report, ulp_errors, values, within_ulps
from random_expressions import FUSING, Case

FIRST_SEED = int(os.environ.get("GPUOPS_SEED", 0))

EXACT_UNARY = """negative abs sign relu floor ceil trunc rint round invert logical_not isnan isinf
isfinite sqrt square signbit positive""".split()  # noqa: SIM905
EXACT_BINARY = """add subtract multiply divide floor_divide remainder minimum maximum bitwise_and
bitwise_or bitwise_xor left_shift right_shift equal not_equal less less_equal greater greater_equal
logical_and logical_or logical_xor fmod copysign nextafter""".split()  # noqa: SIM905
ROUNDED_UNARY = """exp expm1 log log1p log2 log10 sin cos tan arcsin arccos arctan sinh cosh tanh
arcsinh arccosh arctanh erf erfc cbrt exp2""".split()  # noqa: SIM905
ROUNDED_BINARY = ["power", "arctan2", "hypot", "logaddexp"]
WEAK = [True, 0, 2, -1, 3, 255, 300, -200, 2**31, 2**63 - 1, 2**63, 0.5, -2.0, 0.1, 1e300, np.nan]
# CUDA's and NumPy's errors add up. test_expression_tiers.py has the tight bounds.
BOTH_ROUND = within_ulps(8)


@pytest.fixture(scope="module")
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def closeness(name):
    if name == "logaddexp":  # a result near 0 is a difference of terms near 1
        return lambda a, b: BOTH_ROUND(a, b) | (abs(a - b) < 4 * np.finfo(a.dtype).eps)
    return BOTH_ROUND if name in ROUNDED_UNARY + ROUNDED_BINARY else None


@pytest.mark.parametrize("group", range(16))
def test_random_expressions(gpu, group):
    seeds = range(FIRST_SEED + group * 60, FIRST_SEED + group * 60 + 60)
    answers = [Case(seed).check(gpu) for seed in seeds]
    assert answers.count(None) < len(answers) / 4


@pytest.mark.parametrize("group", range(4))
def test_random_chains_beyond_one_formula(gpu, group):
    for seed in range(FIRST_SEED + group * 8, FIRST_SEED + group * 8 + 8):
        Case(seed, FUSING, length=120).check(gpu)


def test_the_lists_hold_every_elementwise_function(gpu):
    listed = {op["name"] for op in gpu.query("ops") if op["summary"] == "elementwise"}
    assert len(listed) > 50
    others = ["sigmoid", "reciprocal", "threefry"]
    assert listed <= {*EXACT_UNARY, *EXACT_BINARY, *ROUNDED_UNARY, *ROUNDED_BINARY, *others}


@pytest.mark.parametrize("dtype", DTYPES)
def test_unary_functions(gpu, dtype):
    x = values(np.random.default_rng(1), 131, DTYPES[dtype])
    for name in EXACT_UNARY + ROUNDED_UNARY:
        check(gpu, f"{name}(x)", {"x": x}, closeness(name))
    check(gpu, "sigmoid(x)", {"x": x}, lambda a, b: BOTH_ROUND(a, b) | (abs(a - b) < 1e-37))
    check(gpu, "x ** 2, x ** 0.5", {"x": x})
    check(gpu, "x ** -1", {"x": x})
    check(gpu, "reciprocal(x)", {"x": x if x.dtype.kind == "f" else x[x != 0]})
    x = values(np.random.default_rng(1), 131, DTYPES[dtype], tame=True)
    check(gpu, "round(x, 1), round(abs(x), -1), round(x, decimals=3)", {"x": x})
    check(gpu, ", ".join(f"astype(abs(x), {other})" for other in DTYPES), {"x": x})


@pytest.mark.parametrize("name", EXACT_BINARY + ROUNDED_BINARY)
def test_binary_functions_promote_as_numpy_does(gpu, name):
    rng = np.random.default_rng(2)
    columns = {dtype: values(rng, 53, DTYPES[dtype]) for dtype in DTYPES}
    for dtype in DTYPES.values():
        variables = {"x": values(rng, (37, 1), dtype), **columns}
        variables |= {f"w{i}": weak for i, weak in enumerate(WEAK)}
        texts = [f"{name}(x, {other})" for other in columns]
        if name == "power":
            texts += [f"power(x, ({other} > 1) * ones_like({other}) * 3)" for other in columns]
        if not name.startswith("logical"):
            texts += [f"{name}(x, w{i})" for i in range(len(WEAK))]
            texts += [f"{name}(w{i}, x)" for i in range(0, len(WEAK), 3)]
        if dtype.kind == "b":  # NumPy cannot compare bool with what i64 does not hold
            texts = [text for text in texts if f"w{WEAK.index(2**63)}" not in text]
        refused = [text for text in texts if isinstance(evaluate(text, variables), Exception)]
        accepted = [text for text in texts if text not in refused]
        batches = [", ".join(accepted[i : i + 16]) for i in range(0, len(accepted), 16)]
        for text in refused + batches:
            check(gpu, text, variables, closeness(name))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_nextafter_of_every_16_bit_float(gpu, dtype):
    if dtype == "bfloat16":
        dtype = pytest.importorskip("ml_dtypes").bfloat16
    x = np.arange(1 << 16, dtype="u2").view(dtype)
    for target in np.array([np.inf, -np.inf, np.nan, 0.3], dtype):
        got = gpu.eval("nextafter(x, to)", x=x, to=np.array(target))
        with np.errstate(all="ignore"):
            wanted = np.nextafter(x, target)
            is_number = ~np.isnan(wanted)
            np.testing.assert_array_equal(np.isnan(got), ~is_number)
        np.testing.assert_array_equal(got.view("u2")[is_number], wanted.view("u2")[is_number])


def test_weak_scalars_fold_as_in_python(gpu):
    numbers = ["True", "0", "2", "(-7)", "3", "0.5", "(-2.5)"]
    operators = ["+", "-", "*", "/", "//", "%", "**", "<<", ">>", "&", "|", "^", "<", "=="]
    for a, operator, b in itertools.product(numbers, operators, numbers):
        text = f"{a} {operator} {b}"
        if not isinstance(evaluate(text, {}), complex):
            check(gpu, text, {})
    check(
        gpu, "-2 ** 2, 2 ** 3 ** 2, ~5, 1 + 2 * 3 << 1 & 12 | 1, 2 ** 100 // 2 ** 90, 0x1f, 1_0", {}
    )
    check(gpu, "2 ** 53 + 1 > 2.0 ** 53, 2 ** 64 - 1, .5e1, 2 ** -1", {})


def test_bf16_rounds_after_each_operation(gpu):
    bf16 = pytest.importorskip("ml_dtypes").bfloat16
    rng = np.random.default_rng(3)
    a, b = (values(rng, 999, "f4", tame=True).astype(bf16) for _ in range(2))
    got = gpu.eval("(a * b + 0.1) / a", a=a, b=b)
    assert got.dtype == bf16
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(np.float32(got), np.float32((a * b + bf16(0.1)) / a))
    assert gpu.eval("sum(a)", a=a) == bf16(np.float64(a).sum())
    for other, wanted in [("i1", bf16), ("i2", "f4"), ("f2", "f4"), ("u4", "f8"), ("f8", "f8")]:
        assert gpu.eval("a + b", a=a, b=np.ones(1, other)).dtype == wanted


SHAPES = [((0,), None), ((3, 0), 1), ((0, 3), 1), ((1,), 0), ((1001,), None), ((37, 65), 0)]
SHAPES += [((37, 65), -1), ((5, 7, 3), (0, 2)), ((5, 1, 3), 1), ((2, 20011), 1)]


@pytest.mark.parametrize("dtype", ["bool", "i8", "u32", "f16", "f32", "f64"])
def test_statistics_are_near_the_exact_value(gpu, dtype):
    rng = np.random.default_rng(4)
    calls = ["sum(x, axis)", "nansum(x, axis)", "mean(x, axis, keepdims=True)", "nanmean(x, axis)"]
    calls += ["var(x, axis)", "std(x, axis, ddof=1)", "nanstd(x, axis, ddof=2)", "nanvar(x, axis)"]
    calls += ["nanmax(x, axis)", "nanmin(x, axis)", "softmax(x, axis)", "cumsum(x)"]
    calls += ["prod(x[..., :3], axis)", "nanprod(x[..., :3], axis)"]
    for (shape, axis), special in itertools.product(SHAPES, [None, np.nan, np.inf]):
        x = values(rng, shape, DTYPES[dtype], tame=True)
        if special and x.dtype.kind != "f":
            continue
        if special:
            x.ravel()[::41] = special
        for call in calls:
            text = call.replace("axis", str(axis))
            exact = evaluate(text, {"x": x.astype(float)})
            bulk = evaluate(text, {"x": np.nan_to_num(abs(x.astype(float)), posinf=0)})

            def is_close(got, _, exact=exact, bulk=bulk):
                # One rounding to the dtype, after accumulating in f32 or wider.
                size = np.fmax(np.fmax(bulk, 1), np.nan_to_num(abs(exact), posinf=0))
                slack = 64 * np.finfo(np.promote_types(got.dtype, "f4")).eps * size
                return (ulp_errors(got, exact) <= 1) | (abs(got - exact) <= slack)

            check(gpu, text, {"x": x}, is_close)


@pytest.mark.parametrize("dtype", ["bool", "i8", "u64", "f16", "f32", "f64"])
def test_matmul_of_views_and_batches(gpu, dtype):
    """The values are small integers, so every order of summing gives the same result."""
    rng = np.random.default_rng(5)
    shapes = [[(7,), (7,)], [(7,), (7, 3)], [(5, 7), (7,)], [(33, 17), (17, 9)], [(0, 3), (3, 2)]]
    shapes += [[(2, 0), (0, 3)], [(4, 5, 7), (7, 3)], [(5, 7), (4, 7, 3)], [(4, 1, 7), (4, 7, 1)]]
    shapes += [[(2, 1, 5, 7), (3, 7, 2)], [(7,), (2, 7, 3)], [(5, 1), (1, 4)], [(2, 3), (4, 5)]]
    texts = ["a @ b", "a[..., ::-1] @ b", "a[..., 1:] @ b.T[..., 1:, :].T", "b.T @ a.T", "a @ a.T"]
    for pair, text, resident in itertools.product(shapes, texts, ["", "ab"]):
        a, b = (rng.integers(0, 4, shape).astype(DTYPES[dtype]) for shape in pair)
        check(gpu, text, {"a": a, "b": b}, resident=resident)


@pytest.mark.parametrize("dtype", ["u8", "i32", "f32", "f64"])
def test_histograms(gpu, dtype):
    rng = np.random.default_rng(6)
    texts = ["histogram(x)", "histogram(x, 7, (-2, 5.5))", "histogram(x, bins=[-9, 0, 0.5, 3, 4])"]
    texts += ["histogram(x, 3, (2, 2))", "histogram(x, 4, (3, 1))", "histogram(x, [1, 0])"]
    texts += ["histogram(x, 5, (0, 4), weights=w)", "histogram(x, 4, (0, 4), density=True)"]
    texts += ["bincount(ravel(x))", "bincount(ravel(abs(x)), ravel(w), minlength=20)"]
    for shape, text in itertools.product([(1,), (77,), (31, 1001)], texts):
        x, w = values(rng, shape, DTYPES[dtype], tame=True), rng.integers(0, 9, shape) / 4
        check(gpu, text, {"x": x, "w": w})
    for text in texts[:3]:
        check(gpu, text, {"x": np.zeros(0, DTYPES[dtype])})
        check(gpu, text, {"x": np.array([1, np.nan, 3, np.inf], "f4")})


@pytest.mark.parametrize("resident", [False, True])
def test_outputs_may_be_inputs(gpu, resident):
    rng = np.random.default_rng(7)
    texts = [
        "b, a",
        "a + b, a - b",
        "a.T, b[::-1]",
        "a @ b, a * 2",
        "cumsum(b, 0), sort(a)",
        "a, a",
    ]
    texts += ["a - max(a, axis=0), concatenate((b[9:], a[:9]))", "y = a + 1; y, y * b"]
    for text in texts:
        originals = {name: rng.integers(0, 9, (301, 301)).astype("f4") for name in "ab"}
        arrays = {name: gpu.device(originals[name]) for name in "ab"}
        if not resident:
            arrays = {name: gpu.shared((301, 301)) for name in "ab"}
            arrays["a"][:], arrays["b"][:] = originals.values()
        gpu.eval(text, arrays, out=tuple(arrays.values()))
        for got, wanted in zip(arrays.values(), evaluate(text, originals), strict=True):
            assert np.array_equal(got, wanted), report(text, originals, "in place")


def test_an_output_may_overlap_an_input_at_another_offset(gpu):
    memory = gpu.shared(100_004)
    memory[:] = np.arange(memory.size)
    gpu.eval("x * 2", x=memory[:-4], out=memory[4:])
    np.testing.assert_array_equal(memory[4:], np.arange(100_000) * 2)
