"""Each tier meets NumPy and the ULP bounds, and all of them give the same bits."""

import contextlib

import numpy as np
import pytest
from harness import BACKEND, SAMPLES, Daemon
from oracle import DTYPES, evaluate, flattened, report, ulp_errors, values
from random_expressions import FUSING, Case

# The CPU backend has one way to run a formula.
TIERS = ["auto", "interpreter", "fused"] if BACKEND == "cuda" else ["auto"]

# The CUDA C++ Programming Guide's maximum errors, for f32 and f64.
ULP_BOUNDS = {"exp": (2, 1), "sin": (2, 2), "tanh": (2, 1)}


@pytest.fixture(scope="module")
def daemons(daemon):
    with contextlib.ExitStack() as stack:
        yield {
            tier: daemon if tier == "auto" else stack.enter_context(Daemon(tier=tier))
            for tier in TIERS
        }


@pytest.fixture(scope="module")
def tiers(daemons):
    with contextlib.ExitStack() as stack:
        yield {tier: stack.enter_context(daemon.connect()) for tier, daemon in daemons.items()}


def assert_same_bits(tiers, text, variables, note=""):
    arrays = [name for name, value in variables.items() if isinstance(value, np.ndarray)]
    for resident in (arrays, []):
        results = {
            tier: gpu.eval(text, variables | {n: gpu.device(variables[n]) for n in resident})
            for tier, gpu in tiers.items()
        }
        for tier, result in results.items():
            pairs = zip(flattened(result), flattened(results["interpreter"]), strict=True)
            for number, pair in enumerate(pairs):
                got, wanted = (array.ravel().view(f"u{array.itemsize}") for array in pair)
                for at in np.flatnonzero(got != wanted)[:1]:
                    cause = f"{note} with {resident} on the device, result {number} at {at}: "
                    cause += f"{tier} has {got[at]:#x}, the interpreter {wanted[at]:#x}"
                    pytest.fail(report(text, variables, cause))


@pytest.mark.parametrize("group", range(8))
@pytest.mark.parametrize("tier", TIERS)
def test_random_expressions(tiers, tier, group):
    for seed in range(10_000 + group * 4, 10_004 + group * 4):
        Case(seed).check(tiers[tier])


@pytest.mark.gpu
@pytest.mark.parametrize("group", range(8))
def test_random_chains_and_their_sums_have_the_same_bits(tiers, group):
    for seed in range(20_000 + group * 3, 20_003 + group * 3):
        case = Case(seed, FUSING)
        text = case.giving(f"z = tanh({case.last} * 0.3) * 0.7 + 0.1; z, sum(z)")
        assert_same_bits(tiers, text, case.variables, f"seed {seed}:")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["i32", "u64", "f16", "f32", "f64"])
@pytest.mark.parametrize("half", range(2))
def test_every_operation_has_the_same_bits(tiers, dtype, half):
    rng = np.random.default_rng(1)
    variables = {name: values(rng, 5003, DTYPES[dtype]) for name in "abx"}
    calls = [op["signature"] for op in tiers["auto"].query("ops") if op["summary"] == "elementwise"]
    for call in calls[half::2]:
        wanted = evaluate(call, variables)
        # Integers would only repeat the float functions.
        if not isinstance(wanted, Exception) and wanted.dtype in (DTYPES[dtype], bool):
            assert_same_bits(tiers, call, variables)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(5, 7), (1000, 3), (3, 70_001), (1031, 1024)])
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_reductions_have_the_same_bits(tiers, shape, dtype):
    x = values(np.random.default_rng(2), shape, DTYPES[dtype], tame=True)
    text = "sum(x * x + 0.1), sum(x, axis=0), mean(x, axis=1), prod(x / 999 + 1, 1), argmax(x, 0)"
    assert_same_bits(tiers, text, {"x": x})


@pytest.mark.gpu
def test_scalars_and_sizes_compile_nothing(daemons, tiers):
    daemon, gpu = daemons["fused"], tiers["fused"]
    # The rows are too long for a group, whose kernel is for a range of lengths.
    text = "y = x * s + t; y, sum(y * y), x - mean(x)"
    before = daemon.counter("compiles")
    gpu.eval(text, x=gpu.device(np.ones(32768, "f4")), s=3.0, t=1.5)
    compiled = daemon.counter("compiles")
    assert compiled > before
    for size, s, t in [(32768, 2.0, 2.0), (20_007, 0, 1), (100_000, -1, 0.5), (3_000_001, 1, 1)]:
        x = np.resize(np.arange(4, dtype="f4"), size)
        y, total, _ = gpu.eval(text, x=gpu.device(x), s=s, t=t)
        np.testing.assert_array_equal(y, x * s + t)
        np.testing.assert_allclose(total, np.sum(np.float64(y) ** 2), rtol=1e-5)
        assert daemon.counter("compiles") == compiled, (size, s, t)
    gpu.eval("x * 7 + 7", x=gpu.device(x))
    assert daemon.counter("compiles") == compiled


@pytest.mark.parametrize("name", ULP_BOUNDS)
@pytest.mark.parametrize("tier", TIERS)
def test_ulp_bounds(tiers, tier, name):
    path = SAMPLES / f"umath/umath-validation-set-{name}.csv"
    if not path.exists():
        pytest.skip(f"needs {path}")
    rows = [line.split(",") for line in path.read_text().splitlines() if line.startswith("np.")]
    for size, bound in zip((4, 8), ULP_BOUNDS[name], strict=True):
        bits = [
            [int(row[1], 16), int(row[2], 16)] for row in rows if row[0] == f"np.float{size * 8}"
        ]
        x, exact = np.array(bits, f"u{size}").view(f"f{size}").T
        errors = ulp_errors(tiers[tier].eval(f"{name}(x)", x=x), exact)
        assert errors.max() <= bound, f"f{size * 8}: {errors.max()} ULP at {x[errors.argmax()]!r}"
