"""Sequences of launches, and the examples that are made of a module and a sequence."""

import random
import runpy

import numpy as np
import pytest
from gpuops import In, Out
from harness import BACKEND
from kernel_harness import DAWDLE, EXAMPLES, KERNELS, ONE, TRAP, kernel_daemon, refused

pytestmark = pytest.mark.toolkit


@pytest.fixture(scope="module")
def daemon():
    with kernel_daemon() as shared:
        yield shared


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


@pytest.fixture
def module(gpu):
    return gpu.module(KERNELS)


def test_the_convolution_example(daemon, gpu):
    random = np.random.default_rng(1)
    weights, before = random.random(5), daemon.counter("compiles")
    convolution = runpy.run_path(EXAMPLES / "convolution.py")["Convolution"](gpu, weights)
    for shape in (5, 7), (701, 1003) if BACKEND == "cuda" else (19, 35):
        expected = image = random.random(shape, np.float32)
        for axis in 1, 0:
            expected = np.apply_along_axis(np.convolve, axis, expected, weights, "same")
        np.testing.assert_allclose(convolution(image), expected, rtol=1e-5)
    assert daemon.counter("compiles") == before + 1


def test_the_scan_example(daemon, gpu):
    before = daemon.counter("compiles")
    scan = runpy.run_path(EXAMPLES / "scan.py")["Scan"](gpu)
    for length in 0, 256, 3_000_001 if BACKEND == "cuda" else 700:
        x = np.random.default_rng(length).integers(-99, 99, length, np.int32)
        np.testing.assert_array_equal(scan(x), np.cumsum(x))
    assert daemon.counter("compiles") == before + 1


def test_a_sequence_is_one_request_and_keeps_its_order(daemon, gpu, module):
    double_into, say = module.kernel("double_into"), module.kernel("say")
    arrays = [gpu.device(np.int32([1])) for _ in range(21)]
    launches = [double_into.bind(arrays[i + 1], arrays[i], **ONE) for i in range(20)]
    sequence = gpu.sequence([say.bind(1, **ONE), *launches, *[say.bind(2, **ONE)] * 43])
    assert sequence().count("\n") == 87
    assert arrays[20].numpy() == 2**20
    before = gpu.query("metrics")["counters"]
    assert sequence.submit().wait().startswith("line 0")
    after = gpu.query("metrics")["counters"]
    assert after["kernel_launches"]["value"] == before["kernel_launches"]["value"] + 64
    # The first query, and perhaps the offer of a lane.
    assert after["requests"]["value"] <= before["requests"]["value"] + 3


def test_a_lane_carries_the_same_sequence_as_the_socket(gpu, module):
    """A connection gets its lane after a few jobs, and a short sequence then has another form."""
    out, x = gpu.zeros(5, "f64"), gpu.device(np.float32([1]))
    for i in range(12):
        numbers = -i, np.uint16(300 + i), 2**40 + i, np.float32(i / 2), i % 2 == 1
        launches = [
            module.kernel("widen").bind(*numbers, out, **ONE),
            module.kernel("say").bind(1, **ONE),
            module.kernel("scaled").bind(x, symbols={"scale": np.float32(2)}, **ONE),
        ]
        assert gpu.sequence(launches)(deadline=30).startswith("line 0")
        assert (out.numpy().tolist(), x.numpy()) == (list(numbers), 2 ** (i + 1))
    with refused("INVALID", "launch 4 of 4: .*threads"):
        gpu.sequence([*launches, module.kernel("say").bind(1, grid=1, block=(8, 8, 32))])()


@pytest.mark.parametrize("place", ["host", "strided", "shared", "large"])
def test_it_does_what_its_launches_would_one_by_one(gpu, module, place):
    double_into, twice = module.kernel("double_into"), module.kernel("twice")
    pick = random.Random(place)

    def new_arrays():
        length = 300_000 if place == "large" else 4
        make = gpu.shared if place == "shared" else np.zeros
        arrays = [make(length, np.int32)[:: 2 if place == "strided" else 1] for _ in range(3)]
        for number, array in enumerate(arrays):
            array[:] = number + 1
        return arrays

    def new_launch():
        to, source = pick.sample(range(3), 2)
        writing, reading = pick.choice([Out, np.asarray]), pick.choice([In, np.asarray])
        return pick.choice(
            [
                lambda x: (twice, x[to], 2),
                lambda x: (double_into, writing(x[to]), reading(x[source])),
                lambda x: (double_into, Out(x[to]), In(x[to])),
                lambda x: (double_into, x[to], x[to]),
            ]
        )

    for round in range(4 if place == "large" else 30):
        launches = [new_launch() for _ in range(pick.randint(1, 6))]
        apart, together = new_arrays(), new_arrays()
        for kernel, *args in (launch(apart) for launch in launches):
            kernel(*args, **ONE)
        calls = (launch(together) for launch in launches)
        sequence = gpu.sequence(kernel.bind(*args, **ONE) for kernel, *args in calls)
        sequence.submit().wait() if round % 2 else sequence()
        np.testing.assert_array_equal(together, apart)


def test_one_launch_loses_no_write_to_a_strided_array_that_it_gets_twice(module):
    x = np.int32([3, 0, 0])
    module.kernel("double_into")(x[::2], x[::2], **ONE)
    assert x[0] == 6
    with refused("INVALID", "overlaps"):
        module.kernel("double_into")(x, x[::2], **ONE)


def test_memory_that_cannot_be_followed_is_refused(gpu, module):
    double_into, twice = module.kernel("double_into"), module.kernel("twice")
    x = np.ones(8, np.int32)
    for first, second in (x, x[1:]), (x, x[::2]), (x[::2], x), (x[::2], In(x[:1])):
        with refused("INVALID", "overlaps what an earlier one writes"):
            gpu.sequence([twice.bind(first, 1, **ONE), twice.bind(second, 1, **ONE)])()
    with refused("INVALID", "mark both parameters alike"):
        gpu.sequence([twice.bind(x, 1, **ONE), double_into.bind(x, In(x), **ONE)])()
    gpu.sequence([twice.bind(x[::2], 4, **ONE), twice.bind(x[1::2], 2, **ONE)])()
    assert x.tolist() == [2, 2, 2, 2, 2, 1, 2, 1]


def test_named_arrays_are_written_in_place(gpu, module):
    twice, double_into = module.kernel("twice"), module.kernel("double_into")
    gpu.put_all({f"x{i}": np.int32([1]) for i in range(33)}, temporary=True)
    gpu.put_all({f"y{i}": np.int32([1]) for i in range(33)}, temporary=True)
    generation = gpu.get("x0").generation
    gpu.sequence([twice.bind(gpu.named("x0"), 1, **ONE)] * 5)()
    assert gpu.get("x0") == 32
    assert gpu.get("x0").generation > generation
    pairs = [double_into.bind(gpu.named(f"y{i}"), gpu.named(f"x{i}"), **ONE) for i in range(33)]
    with refused("LIMIT", "64 named arrays"):
        gpu.sequence(pairs)()
    gpu.sequence(pairs[:32] * 2)()
    assert (gpu.get("y0"), gpu.get("y31"), gpu.get("y32")) == (64, 2, 1)


def test_no_kernel_runs_if_one_launch_is_wrong(daemon, gpu, module):
    twice, scaled = module.kernel("twice"), module.kernel("scaled")
    x = gpu.device(np.int32([1]))
    right = twice.bind(x, 1, **ONE)
    with refused("INVALID", "launch 2 of 3: the kernel takes 2 arguments"):
        gpu.sequence([right, twice.bind(x, **ONE), right])()
    too_large = twice.bind(x, 1, grid=1, block=(64, 32))
    with refused("INVALID", "launch 2 of 3: .*threads"):
        gpu.sequence([right, too_large, scaled.bind(0, symbols={"scale": 3}, **ONE)])()
    assert module.get("scale") == 3
    with refused("INVALID", "1 to 64 launches, not 0"):
        gpu.sequence([])()
    with refused("LIMIT", "1 to 64 launches, not 65"):
        gpu.sequence([right] * 65)()
    with daemon.connect() as other, refused("INVALID", "launch 2 of 2 has no kernel of this"):
        gpu.sequence([right, other.module(KERNELS).kernel("say").bind(1, **ONE)])()
    with pytest.raises(TypeError, match="bind"):
        gpu.sequence([twice])
    assert x.numpy() == 1


@pytest.mark.parametrize(("how", "status"), [(TRAP, "KERNEL_FAULT"), (DAWDLE, "DEADLINE")])
def test_a_fault_or_the_deadline_ends_the_rest(gpu, module, how, status):
    x = gpu.device(np.int32([1]))
    twice = module.kernel("twice").bind(x, 1, **ONE)
    gpu.sequence([twice])()
    bad = gpu.sequence([module.kernel("misbehave").bind(how, 0, **ONE), twice])
    with refused(status):
        bad(deadline=0.05 if how == DAWDLE else None)
    gpu.sequence([twice, twice])()
    assert x.numpy() == 8


def test_a_lost_symbol_counts_as_set_only_from_its_launch_on(gpu, module):
    scaled, x = module.kernel("scaled"), np.float32([1])
    plain, setting = scaled.bind(x, **ONE), scaled.bind(x, symbols={"scale": 3}, **ONE)
    other = gpu.module(KERNELS, defines=["OTHER"])
    for each in module, other:
        each.set("scale", 2)
    with refused("KERNEL_FAULT"):
        module.kernel("misbehave")(TRAP, 0, **ONE)
    with refused("GONE", "launch 1 of 2: the symbol 'scale'"):
        gpu.sequence([plain, setting])()
    with refused("GONE", "launch 2 of 2"):
        gpu.sequence([setting, other.kernel("scaled").bind(x, **ONE)])()
    with refused("GONE"):
        gpu.sequence([plain])()
    gpu.sequence([setting, plain])()
    assert x == 9


def test_a_dropped_sequence_still_runs(gpu, module):
    double_into, x = module.kernel("double_into"), gpu.device(np.int32([0]))
    launches = [double_into.bind(x, In(np.int32([i])), **ONE) for i in range(64)]
    gpu.sequence(launches).submit()
    del double_into, launches
    assert x.numpy() == 126
