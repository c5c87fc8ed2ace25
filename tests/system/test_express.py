"""Whole small plans in the express executor: right, and with the bits that a stream gives."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import BACKEND
from oracle import DTYPES, flattened, report, values
from random_expressions import FUSING, OTHERS, Case

CASES = int(os.environ.get("GPUOPS_EXPRESS_CASES", "100"))
FLOATS = ["f16", "bf16", "f32", "f64"]
# The CPU backend takes only what costs less than waking a thread.
LENGTH = 1024 if BACKEND == "cuda" else 48
ROW_STEPS = [
    "sum({x} * s, {axes})",
    "sum({x}, {axes})",
    "prod({x} / 99 + 1, {axes})",
    "max({x} * 0, {axes}), min({x}, {axes})",
    "argmax({x}, {axis}), argmin({x} > 1, {axis})",
    "({x} - mean({x}, {axes}, keepdims=True)) / std({x}, {axes}, keepdims=True)",
    "softmax({x} / 9, {axis})",
    "softmax({x})",
    "sort({x}, {axis})",
    "argsort({x}, {axis})",
    "topk({x}, 1, {axis}, False)[1], topk(ravel({x}), {k})[0]",
    "concatenate(({x}, {x} * s), {axis})",
]


class Tiers:
    """Runs a text as it is, and beside a result that is too large for express."""

    def __init__(self, gpu):
        self.gpu = gpu
        self.ballast = gpu.device(np.zeros(200_000, "f4"))

    def count_express(self):
        return self.gpu.query("metrics")["counters"]["express_jobs"]["value"]

    def run(self, text, variables):
        """Gives the results, and whether they came by express."""
        before = self.count_express()
        results = flattened(self.gpu.eval(text, variables))
        return results, self.count_express() > before

    def compare(self, text, variables, resident, note):
        given = variables | {name: self.gpu.device(variables[name]) for name in resident}
        results, is_express = self.run(text, given)
        streamed = flattened(self.gpu.eval(f"{text}, sum(ballast)", given, ballast=self.ballast))
        for number, pair in enumerate(zip(results, streamed[:-1], strict=True)):
            if pair[0].dtype == "f8" and not text.startswith(("sum(", "prod(")):
                # Of two NaNs that meet, only a reduction says which it keeps.
                pair = [np.where(np.isnan(array), np.nan, array) for array in pair]
            got, wanted = (array.ravel().view(f"u{array.itemsize}") for array in pair)
            for at in np.flatnonzero(got != wanted)[:1]:
                cause = f"{note} with {resident} on the device, result {number} at {at}: "
                cause += f"express has {got[at]:#x}, a stream {wanted[at]:#x}"
                pytest.fail(report(text, variables, cause))
        return is_express


@pytest.fixture(scope="module")
def tiers(daemon):
    with daemon.connect() as gpu:
        yield Tiers(gpu)


def test_ballast_keeps_a_plan_out_of_express(tiers):
    variables = {"x": np.ones(8, "f4"), "ballast": tiers.ballast}
    assert not tiers.run("sum(x), sum(ballast)", variables)[1]


def test_common_programs_are_one_express_job(tiers):
    rng = np.random.default_rng(0)
    shapes = {"a": (LENGTH, LENGTH // 4), "b": (LENGTH // 4, LENGTH // 4), "c": (LENGTH // 4, 16)}
    weights = {name: rng.random(shape, "f4") for name, shape in shapes.items()}
    resident = {name: tiers.gpu.device(array) for name, array in weights.items()}
    a, b, c = weights.values()
    for s in 2.0, -0.5, 3.0:
        x = rng.random(LENGTH, "f4")
        programs = {
            "sum(x * s)": np.sum(x * s),
            "softmax(x * s)": np.exp(x * s) / np.exp(x * s).sum(),
            "topk(x * s, 5)[0]": np.sort(x * s)[:-6:-1],
            "(x * s - mean(x)) / (std(x) + 1) + 9": (x * s - x.mean()) / (x.std() + 1) + 9,
            "relu(relu(x * s @ a) @ b) @ c": np.maximum(np.maximum(x * s @ a, 0) @ b, 0) @ c,
        }
        for text, wanted in programs.items():
            before = tiers.count_express()
            np.testing.assert_allclose(tiers.gpu.eval(text, resident, x=x, s=s), wanted, 1e-5)
            assert tiers.count_express() == before + 1, text


def random_shape(chooser):
    most, shape = chooser.choice([8, 64, 300, 1024, 1024, 4096, 8192]), []
    for rest in range(chooser.randint(1, 3), 0, -1):
        shape.append(chooser.randint(1, max(1, round(most ** chooser.uniform(0.5 / rest, 1)))))
        most //= shape[-1]
    chooser.shuffle(shape)
    return tuple(shape)


def test_steps_along_any_axes_have_a_streams_bits(tiers):
    express = 0
    for seed in range(2 * CASES):
        chooser, rng = random.Random(seed), np.random.default_rng(seed)
        shape, dtype = random_shape(chooser), chooser.choice([*DTYPES, *FLOATS * 2])
        x = values(rng, shape, DTYPES.get(dtype, np.dtype("f4")), tame=chooser.random() < 0.7)
        view = chooser.choice(["x", "x", "x", "x.T", "x[::-1]", "x[..., ::2]"])
        axes = chooser.sample(range(len(shape)), chooser.randint(1, len(shape)))
        text = ROW_STEPS[seed % len(ROW_STEPS)].format(
            x=f"astype({view}, {dtype})",
            axis=axes[0],
            axes=tuple(axes),
            k=min(5, (x.size + 1) // 2),
        )
        resident = ["x"] * chooser.randint(0, 1)
        express += tiers.compare(text, {"x": x, "s": 1.5}, resident, f"seed {seed}:")
    assert express > (1.4 if BACKEND == "cuda" else 0.5) * CASES


def test_random_plans_meet_numpy_and_have_a_streams_bits(tiers):
    templates = FUSING + [text for text in OTHERS if "sort" in text or "cat" in text or "@" in text]
    express = 0
    for seed in range(40_000, 40_000 + CASES):
        case = Case(seed, templates)
        case.check(tiers.gpu)
        text = case.giving(f"z = tanh({case.last} * 0.3) * 0.7 + 0.1; z, sum(z), std(z)")
        express += tiers.compare(text, case.variables, case.resident, f"seed {seed}:")
    assert express > 0.3 * CASES


@pytest.mark.parametrize("dtype", [*FLOATS, "i64"])
def test_products_of_every_layout_are_exact_on_whole_numbers(tiers, dtype):
    chooser, rng, express = random.Random(dtype), np.random.default_rng(1), 0
    for _ in range(CASES // 4):
        batch, m = chooser.choice([(), (), (3,)]), chooser.choice([1, 1, 2, 9])
        n, k = (chooser.choice([1, 3, 8, 16, 37, 64, 264]) for _ in "nk")
        a = rng.integers(-1, 2, (*batch, m, k)).astype("f4")
        b = rng.integers(-1, 2, (*chooser.choice([batch, ()]), k, n)).astype("f4")
        stored, texts = {}, []
        for name, array in ("a", a), ("b", b):
            flips, skipped = chooser.random() < 0.5, chooser.choice([0, 0, 1, 8])
            array = array.swapaxes(-1, -2) if flips else array
            array = np.concatenate([np.full((*array.shape[:-1], skipped), 9, "f4"), array], -1)
            stored[name] = tiers.gpu.eval(f"astype(x, {dtype})", x=array, place="device")
            view = f"{name}[..., {skipped}:]"
            texts.append(f"swapaxes({view}, -1, -2)" if flips else view)
        text = f"astype({texts[0]} @ {texts[1]}, f32)"
        (got,), is_express = tiers.run(text, stored)
        np.testing.assert_array_equal(got, a @ b, f"{text} of {a.shape} and {b.shape}")
        express += is_express
    assert express > CASES // 10


def test_a_result_may_replace_an_input_in_host_memory(tiers):
    x = tiers.gpu.shared((LENGTH,), "float32")
    x[:] = wanted = np.arange(LENGTH, dtype="f4")
    for _ in range(3):
        tiers.gpu.eval("x[::-1] - max(x) + x[1]", x=x, out=x)
        wanted = wanted[::-1] - wanted.max() + wanted[1]
        np.testing.assert_array_equal(x, wanted)


def test_a_result_may_be_a_copy_of_another(tiers):
    x = np.arange(LENGTH, dtype="f4")
    for result in tiers.gpu.eval("y = x + max(x); y, y, y", x=x):
        np.testing.assert_array_equal(result, x + x[-1])


def test_busy_clients_get_their_own_whole_results(daemon):
    """Long enough for the resident kernel to reach its lifetime, and be replaced."""
    wrong, end = [], time.monotonic() + 0.4

    def ask(client):
        with daemon.connect() as gpu:
            x, turn = np.arange(LENGTH, dtype="f8") + client, 0
            while time.monotonic() < end or turn < 50:
                x, s, turn = x + 1, (-1.0) ** turn * turn, turn + 1
                text = "x * s - max(x)" if turn % 3 else "x * s"
                if not np.array_equal(gpu.eval(text, x=x, s=s), x * s - x[-1] * (turn % 3 > 0)):
                    wrong.append((client, turn))
        return turn

    with ThreadPoolExecutor(4) as pool:
        assert min(pool.map(ask, range(4))) >= 50
    assert not wrong
