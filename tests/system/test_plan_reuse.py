"""One plan serves every value of a number that the planner did not look at."""

import random
import re

import gpuops
import numpy as np
import pytest

NUMBERS = [
    [0, 1, 2, 3, -1, -2, 7, 127, 128, 255, 256, 300, -129, 70000, 2**31, 2**63 - 1, -(2**63)],
    [2**63, 2**63 + 5, 2**64 - 1, 4],
    [0.0, -0.0, 0.5, 2.0, -1.0, 0.1, 3.7, -200.5, 1e-8, 65520.0, 1e30, 1e300],
    [True, False],
]
DTYPES = ["bool", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
OPERATORS = ["+", "-", "*", "/", "//", "%", "**", "<", ">=", "==", "&", "|", "<<", ">>"]
FORMS = [
    *["({a} {op} {n})", "({n} {op} {a})"] * 4,
    "({a} {op} {a})",
    "where({a} > {n}, {n}, {a})",
    "where({n}, {a}, {n})",
    "clip({a}, {n}, {n})",
    "maximum({a}, {n})",
    "power({a}, {n})",
    "({a} + less({n}, {n}))",
    "({a} + square({n}))",
    "({a} * array({n}))",
    "({a} * astype({n}, i16))",
    "({a} + full_like(x, {n}))",
    "({a} + full(6, {n}))",
    "({a} - sum({a} * {n}))",
    "({a} + [{n}, 1, 2, 3, 4, 5])",
    "({a} + {a}[{n} % 6])",
    "({a} + sum(x[x > {n}]))",
    "({a} * {n})[::-1]",
    "round({a}, {n} % 3)",
]


def number_text(rng, depth):
    if not depth or rng.random() < 0.6:
        return rng.choice(["s", "t", "s", "t", "2"])
    left, right = number_text(rng, depth - 1), number_text(rng, depth - 1)
    return f"(-{left})" if rng.random() < 0.1 else f"({left} {rng.choice(OPERATORS)} {right})"


def array_text(rng, depth):
    parts = {
        "a": lambda: array_text(rng, depth - 1),
        "n": lambda: number_text(rng, 2),
        "op": lambda: rng.choice(OPERATORS),
    }
    return re.sub(r"{(\w+)}", lambda m: parts[m[1]](), rng.choice(FORMS)) if depth else "x"


def outcome(gpu, text, **variables):
    try:
        result = gpu.eval(text, **variables)
    except gpuops.Error as error:
        return type(error), re.sub(r"column \d+", "", str(error))
    return result.dtype, result.shape, result.tobytes()


@pytest.mark.parametrize("seed", range(4))
def test_a_number_gives_the_bits_and_errors_of_its_literal(daemon, seed):
    rng = random.Random(seed)
    results = 0
    with daemon.connect() as gpu:
        for _ in range(150):
            text = array_text(rng, rng.choice([1, 1, 2]))
            x = np.array([0, 1, 2, 5, 100, -3]).astype(rng.choice(DTYPES))
            pools = {name: rng.choice(NUMBERS) for name in "st"}
            for _ in range(8):
                numbers = {name: rng.choice(pool) for name, pool in pools.items()}
                literal = re.sub(r"\b[st]\b", lambda m, n=numbers: f"({n[m[0]]})", text)
                wanted = outcome(gpu, literal, x=x)
                assert outcome(gpu, text, x=x, **numbers) == wanted, (text, x.dtype, numbers)
                results += len(wanted) == 3
    assert results > 400


def plans_made(daemon, action):
    before = daemon.counter("plan_cache_misses")
    action()
    return daemon.counter("plan_cache_misses") - before


@pytest.mark.parametrize("length", [5, 100_000])
@pytest.mark.parametrize(
    "text",
    [
        "x * s + t",
        "x * (1 - 0.5**s) + x / (t + 1)",
        "clip(x, s, t + 9)",
        "where(x > s, x, t)",
        "max(x * s) - t",
        "x[::-1] * s + full_like(x, t)",
    ],
)
@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_new_numbers_need_no_new_plan(daemon, text, dtype, length):
    x = (np.arange(length) % 50).astype(dtype)

    def run(values):
        for s in values:
            wanted = eval(text, {**vars(np), "max": np.max}, {"x": x, "s": s, "t": s + 2})
            np.testing.assert_array_equal(gpu.eval(text, x=x, s=s, t=s + 2), wanted)

    with daemon.connect() as gpu:
        run([1] * 10)
        assert plans_made(daemon, lambda: run(range(2, 30))) == 0


def test_a_number_that_a_plan_depends_on_leaves_the_others_free(daemon):
    x = np.arange(20.0)

    def run(values):
        for s in values:
            for n in 3, 4:
                assert gpu.eval("x[:n] * s", x=x, n=n, s=s).tolist() == (x[:n] * s).tolist()

    with daemon.connect() as gpu:
        run([0.5] * 5)
        assert plans_made(daemon, lambda: run([1.5, 2.5, 3.5])) == 0


def test_a_value_out_of_range_has_a_plan_of_its_own(daemon):
    x = np.array([0, 9, 255], np.uint8)

    def run(values):
        for s in values:
            assert gpu.eval("x < s", x=x, s=s).tolist() == [v < s for v in x.tolist()]

    with daemon.connect() as gpu:
        run([300] * 8 + [5])
        assert plans_made(daemon, lambda: run([300, 6, 10, 255, 300])) == 0


def test_more_numbers_than_a_plan_leaves_free(daemon):
    text = "x" + "".join(f" + (s + {i})" for i in range(100))
    with daemon.connect() as gpu:
        for s in 1, 2, 3:
            assert gpu.eval(text, x=np.zeros(2, np.int64), s=s).tolist() == [100 * s + 4950] * 2


def test_jobs_in_flight_keep_their_own_numbers(daemon):
    with daemon.connect() as a, daemon.connect() as b:
        programs = [gpu.prepare("sum(x * s), x + s") for gpu in (a, b)]
        for length in 8, 300_000:
            x = np.ones(length, np.float32)
            jobs = [(s, programs[s % 2].submit(x=x, s=s)) for s in range(24)]
            for s, job in jobs:
                total, shifted = job.wait()
                assert total == length * s and (shifted == 1 + s).all()


@pytest.mark.parametrize(
    ("text", "replans"),
    [
        ("search(rows, q, 2)[1]", False),
        ("search(rows, q, 2)[1] + 0 * len(rows)", True),
        ("search(rows, q, 2, where=True)[1]", False),
        ("search(rows, q, 2, where=rows[:, 0] >= 0)[1]", True),
    ],
)
def test_a_search_sees_appended_rows(start_daemon, text, replans):
    daemon = start_daemon()

    def grow(counts):
        for count in counts:
            gpu.append({"rows": np.full((1, 8), count, np.float32)})
            found = gpu.eval(text, rows=gpu.named("rows"), q=np.ones(8, np.float32))
            assert found.tolist() == [count - 1, count - 2]

    with daemon.connect() as gpu:
        gpu.put("rows", np.zeros((0, 8), np.float32))
        grow(range(1, 10))
        planned = plans_made(daemon, lambda: grow(range(10, 30)))
        assert planned >= 20 if replans else planned < 5
