"""Modules: a source that is compiled once, whose variables can be listed, set and read."""

import asyncio
import json
import os

import gpuops
import numpy as np
import pytest
from descriptor_store import hand_over
from harness import wait_until
from kernel_harness import ONE, kernel_daemon, refused, sandbox_pids
from test_kernel_variables import end_sandbox, result
from wire import Wire, status_name

pytestmark = pytest.mark.toolkit

LENGTH = 300_000
SOURCE = f"""
__constant__ float scale[2] = {{1, 0}};
__device__ int count;
__device__ int history[{LENGTH}];
extern "C" __global__ void scaled(float *x) {{ *x *= scale[0]; }}
__global__ void counted(int *x) {{ *x = ++count + history[threadIdx.x]; }}
"""
VARIED = """
#include <cuda/std/utility>
struct pair { int a; float b; };
__constant__ short bias;
static __device__ double grid[2][3];
namespace n { __constant__ float4 vectors[2]; }
__device__ pair both;
__global__ void over(int *x) { *x = bias + grid[*x][1]++ + n::vectors[*x].x + both.a++; }
__global__ void over(float *x) { assert(*x > 0); printf("%f", sin((double)*x)); }
namespace n { __global__ void inside(long x) {} }
namespace { __global__ void hidden() {} }
template <int N> __global__ void made(char *x) {}
template __global__ void made<1>(char *);
extern "C" __global__ void plain(unsigned short *x) {}
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trusted")
    (folder / "source.cu").write_text(SOURCE)
    sections = f"[user {os.geteuid()}]\ntrusted = yes\n"
    with kernel_daemon(sandbox_idle_seconds=1, trusted_folder=folder, sections=sections) as shared:
        yield shared


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def test_a_module_lists_what_its_source_has_and_needs_no_cache():
    with kernel_daemon(stand_in=True, cache_size=0) as daemon, daemon.connect() as gpu:
        module = gpu.module(VARIED)
        assert module.variables == {
            "bias": (np.int16, ()),
            "grid": (np.float64, (2, 3)),
            "n::vectors": (np.float32, (2, 4)),
            "both": (np.uint8, (8,)),
        }
        assert {name: module.kernel(name).parameter(0) for name in module.kernels} == {
            "over(int*)": np.int32,
            "over(float*)": np.float32,
            "n::inside": np.int64,
            "hidden": None,
            "made<1>": np.int8,
            "plain": np.uint16,
        }
        assert module.kernel("inside").parameter(0) == np.int64
        with refused("INVALID", "ambiguous"):
            module.kernel("over")
        with refused("NOT_FOUND", "only the templates that its source instantiates"):
            module.kernel("made<2>")
        assert (daemon.counter("compiles"), daemon.counter("compile_cache_hits")) == (1, 0)


@pytest.mark.parametrize("form", ["ptx", "cubin"])
def test_an_image_with_no_types_gives_bytes(gpu, form):
    module = gpu.module(gpu.compile(SOURCE, form))
    assert sorted(module.kernels) == ["counted", "scaled"]
    assert module.variables["scale"] == (np.uint8, (8,))
    module.set("scale", np.float32([3, 4]))
    assert module.get("scale", np.float32).tolist() == [3, 4]
    assert result(module.kernel("scaled")) == 3


def test_variables_are_set_and_read(daemon, gpu):
    module = gpu.module(SOURCE)
    assert module.get("scale").tolist() == [1, 0]
    module.set("scale", np.float32([3]))
    module.set("count", 41)
    assert result(module.kernel("counted"), np.int32) == 42
    assert result(gpu.kernel(SOURCE, "scaled")) == 3
    assert (module.get("count").shape, module.get("count")) == ((), 42)
    values = np.arange(LENGTH, dtype=np.int32)
    for given in values, gpu.device(values[::-1]):
        module.set("history", given)
        np.testing.assert_array_equal(module.get("history"), np.asarray(given))
    assert gpu.module(SOURCE).get("count") == 42
    with daemon.connect() as other:
        assert other.module(SOURCE).get("count") == 0


def test_a_module_shares_with_a_kernel_that_came_first_and_its_kernels_outlive_it(gpu):
    assert result(gpu.kernel(SOURCE, "counted"), np.int32) == 1
    counted = gpu.module(SOURCE).kernel("counted")
    assert result(counted, np.int32) == 2


def test_mistakes_with_variables(gpu):
    module = gpu.module(SOURCE)
    for call in (lambda: module.get("scael")), (lambda: module.set("scael", 1)):
        with refused("NOT_FOUND", "scael"):
            call()
    with refused("INVALID", "takes f32, not f64"):
        module.set("scale", np.float64([1]))
    with refused("INVALID", "takes 8 bytes, not 12"):
        module.set("scale", np.float32([1, 2, 3]))
    with refused("INVALID", "by its name"):
        module.set("", 1)
    with refused("COMPILE_FAILED", "undefined"):
        gpu.module("__global__ void k() { nothing(); }")


def test_mistakes_in_requests(daemon):
    source = {"code": {"name": "kernel.cu", "content": SOURCE.encode()}}
    with Wire(daemon.socket) as wire:
        module = wire.call(load_kernel={"source": source, "as_module": True}).handle
        kernel = wire.call(load_kernel={"module": module, "kernel": "scaled"}).handle
        read = {"name": "count", "access": "OUT"}
        requests = [
            {"load_kernel": {"module": kernel, "kernel": "scaled"}},
            {"load_kernel": {"module": module, "kernel": "scaled", "source": source}},
            {"load_kernel": {"module": module}},
            {"launch": {"program": module, "args": [{**read, "integer": 1}]}},
            {"launch": {"program": module, "args": [{**read, "named": "x"}]}},
            {"launch": {"program": module, "args": [{**read, "dtype": "F32", "data": b""}]}},
            {"sequence": {}},
        ]
        assert {status_name(wire.ask(**request)) for request in requests} == {"INVALID"}
        assert status_name(wire.ask(sequence={"launches": [{}] * 65})) == "LIMIT"
        assert status_name(wire.ask(sequence={"launches": [{}]})) == "UNKNOWN_PROGRAM"
        setting = {"program": module, "args": [{"name": "count", "integer": 7}]}
        getting = {"program": module, "args": [{**read, "dtype": "I32", "data": b""}]}
        (value,) = wire.call(sequence={"launches": [setting, getting]}).values
        assert value.data == np.int32(7).tobytes()


@pytest.mark.parametrize("trusted", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_module_outlasts_its_sandbox_and_a_handover(daemon, gpu, trusted):
    module = gpu.module("source.cu" if trusted else SOURCE, trusted=trusted)
    counted = module.kernel("counted")
    no_variables = gpu.module('extern "C" __global__ void twice(int *x, int n) { *x *= 2; }')
    twice = no_variables.kernel("twice")
    module.set("scale", np.float32([3, 4]))
    module.set("count", 5)
    wait_until(lambda: not sandbox_pids(daemon))
    assert result(counted, np.int32) == 6
    hand_over(daemon)
    assert (module.get("count"), module.get("scale").tolist()) == (6, [3, 4])
    x, y = np.int32([0]), np.float32([2])
    gpu.sequence([counted.bind(x, **ONE), module.kernel("scaled").bind(y, **ONE)])()
    for kernel in twice, no_variables.kernel("twice"):
        kernel(x, 1, **ONE)
    assert (x[0], y[0], daemon.counter("compiles")) == (28, 6, 0)


def test_a_lost_value_is_never_read_and_each_can_be_set_alone(gpu):
    module = gpu.module(SOURCE)
    module.set("scale", np.float32([3, 4]))
    module.set("count", 5)
    end_sandbox(gpu)
    assert not module.get("history").any()
    with refused("GONE", "set all of it again"):
        module.set("scale", np.float32([5]))
    module.set("scale", np.float32([5, 6]))
    assert module.get("scale").tolist() == [5, 6]
    with refused("GONE", "'count' lost its value when the sandbox ended"):
        module.get("count")
    with refused("GONE", "'count'.*or its module"):
        result(module.kernel("scaled"))
    assert gpu.module(SOURCE).get("count") == 0
    assert result(module.kernel("scaled")) == 5


def test_after_a_crash_kernels_come_back_and_values_are_missed(daemon, gpu):
    other, module = gpu.module(SOURCE, defines=["OTHER"]), gpu.module(SOURCE)
    scaled, x = module.kernel("scaled"), np.float32([1])
    given = {"scale": np.float32([3])}
    launches = [other.kernel("scaled").bind(x, **ONE), scaled.bind(x, symbols=given, **ONE)]
    gpu.sequence(launches)()
    daemon.kill()
    daemon.start()
    with refused("GONE", "lost its value in a crash"):
        result(scaled)
    with refused("GONE", "'scale' lost its value in a crash"):
        module.get("scale")
    assert other.get("scale").tolist() == [1, 0]


def test_modules_and_sequences_are_awaited(daemon):
    pytest.importorskip("greenlet")

    async def main():
        async with await gpuops.aio.connect(daemon.socket) as gpu:
            module = await gpu.module(SOURCE)
            await module.set("count", 10)
            counted, x = await module.kernel("counted"), np.int32([0])
            sequence = gpu.sequence([counted.bind(x, **ONE)] * 3)
            await sequence()
            await (await sequence.submit()).wait()
            return module.variables["count"].dtype, x[0], await module.get("count")

    assert asyncio.run(main()) == (np.int32, 16, 16)


def test_the_command_lists_and_reads(daemon, tmp_path):
    (path := tmp_path / "kernel.cu").write_text(SOURCE)
    listed = json.loads(daemon.ctl("--json", "module", path).stdout)
    assert sorted(kernel["name"] for kernel in listed["kernels"]) == ["counted", "scaled"]
    assert {"name": "scale", "dtype": "f32", "shape": [2]} in listed["variables"]
    counted = ["counted", "--grid", 1, "--block", 1, "x"]
    command = ["launch", path, "--array", "x=out:i32:1=-", *counted, "--symbol", "count=i32:5"]
    assert daemon.ctl(*command, "then", *counted, "--read", "count=-").stdout.split() == ["7", "7"]
    for wrong, message in [
        (["then"], "must follow"),
        (["then", "counted", "x"], "--grid"),
        (["--read", "cuont=-"], "no variable 'cuont'"),
        (["--array", "x=out:i32:1"], "names two"),
        (["--array", "y=5"], "--array takes"),
    ]:
        assert message in daemon.ctl(*command, *wrong, check=False).stderr
