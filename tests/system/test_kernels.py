"""Users' kernels as people write them, and trusted ones. test_sandboxes.py has the rest."""

import os
import shutil
import subprocess

import gpuops
import numpy as np
import pytest
from harness import wait_until
from kernel_harness import (
    EXAMPLES,
    KERNELS,
    ONE,
    OUT_OF_BOUNDS,
    connect_as,
    kernel_daemon,
    refused,
)

needs_gpu = pytest.mark.gpu
HEADERS = {"matrix.h": EXAMPLES / "matrix.h"}
CLANG_PTX = (
    "clang -S -O2 -xcuda --cuda-device-only --cuda-gpu-arch=sm_60 -nocudainc -nocudalib -o -"
)


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


@needs_gpu
@pytest.mark.parametrize("form", ["source", "ptx", "cubin"])
def test_the_examples(gpu, form):
    def load(name):
        source = EXAMPLES / f"{name}.cu"
        code = source if form == "source" else gpu.compile(source, form, headers=HEADERS)
        return gpu.kernel(code, name, headers=HEADERS)

    x = np.arange(65537, dtype=np.int32)
    load("mul2")(x, len(x), grid=257, block=256)
    assert load("increment")(x, len(x), grid=257, block=256) == ""
    np.testing.assert_array_equal(x, np.arange(65537) * 2 + 1)

    a, b = np.random.default_rng(6).random((2, 1000, 777), np.float32)
    c = np.zeros_like(a)
    load("vector_add")(a, b, c, np.uint64(a.size), grid=64, block=128)
    np.testing.assert_array_equal(c, a + b)
    load("matrix_add")(a, a, gpuops.Out(c), 1000, 777, grid=(49, 63), block=(16, 16))
    np.testing.assert_array_equal(c, a + a)
    load("add")(1.5, 2.25, c, **ONE)
    assert c[0, 0] == 3.75


@needs_gpu
def test_ptx_from_clang(gpu):
    """add.ptx is what CLANG_PTX makes of the example, for machines without clang."""
    ptx = KERNELS.with_name("add.ptx").read_bytes()
    if shutil.which("clang"):
        ptx = subprocess.check_output([*CLANG_PTX.split(), EXAMPLES / "add.cu"])
    c = np.zeros(1, np.float32)
    gpu.kernel(ptx, "add")(1.5, 2, c, **ONE)
    assert c[0] == 3.5


@needs_gpu
def test_the_command_in_each_example(daemon):
    def launch(name, *args):
        command = ["launch", EXAMPLES / f"{name}.cu", name, "--grid", 1, "--block", 32, *args]
        return [float(word) for word in daemon.ctl(*command).stdout.split()]

    assert launch("mul2", "inout:1,2,3=-", 3) == [2, 4, 6]
    assert launch("increment", "inout:1,2,3=-", 3) == [2, 3, 4]
    assert launch("vector_add", "in:1,2", "in:10,20", "out:f32:2=-", 2) == [11, 22]
    assert launch("matrix_add", "in:1,2", "in:10,20", "out:f32:2=-", 1, 2) == [11, 22]
    assert launch("add", 1.5, 2.25, "out:f32:1=-") == [3.75]


@needs_gpu
def test_three_dimensions_structs_symbols_and_large_shared_memory(gpu):
    source = """
        struct line { int slope; double offset; char padding[5000]; };
        namespace tables { __constant__ int bias[4]; }
        static __device__ int extra[2];
        template <int WORDS> __global__ void fill(line f, double *out) {
            extern __shared__ int words[];
            int thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
            int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
            words[WORDS - 1 - thread] = block * 24 + thread;
            __syncthreads();
            int i = words[WORDS - 24 + thread];
            out[i] = f.slope * i + f.offset + tables::bias[i % 4] + extra[i % 2] + STEP;
        }
    """
    fill = gpu.kernel(source, "fill<15000>", defines={"STEP": 1000})
    line = np.zeros((), np.dtype([("s", "i4"), ("o", "f8"), ("p", "S5000")], align=True))
    line["s"], line["o"] = 3, 0.5
    out, i = np.zeros(30 * 24), np.arange(30 * 24)
    symbols = {"bias": np.int32([1, 2, 3, 4]), "extra": np.int32([10, 20])}
    shape = {"grid": (2, 3, 5), "block": (4, 3, 2)}
    fill(line.tobytes(), out, shared_bytes=60000, symbols=symbols, **shape)
    np.testing.assert_array_equal(out, 3 * i + 0.5 + (i % 4 + 1) + 10 * (i % 2 + 1) + 1000)
    for options, message in (
        ({"grid": 1, "block": (64, 32)}, "2048 threads"),
        ({"grid": (1, 70000), "block": 1}, "grid's y is 70000"),
        ({**ONE, "shared_bytes": 1 << 20}, "dynamic shared memory"),
    ):
        with refused("INVALID", message):
            fill(line.tobytes(), out, **options)


@needs_gpu
def test_the_toolkits_headers(gpu):
    source = """
        #include <cooperative_groups.h>
        #include <cub/block/block_reduce.cuh>
        #include <cuda_fp16.h>
        __global__ void total(const __half *x, float *sums) {
            using Reduce = cub::BlockReduce<float, 128>;
            __shared__ Reduce::TempStorage storage;
            auto grid = cooperative_groups::this_grid();
            float sum = Reduce(storage).Sum(__half2float(x[grid.thread_rank()]));
            if (!threadIdx.x)
                sums[blockIdx.x] = sum;
            grid.sync();
            if (!grid.thread_rank())
                sums[4] = sums[0] + sums[1] + sums[2] + sums[3];
        }
    """
    sums = np.zeros(5, np.float32)
    gpu.kernel(source, "total")(np.arange(512, dtype=np.float16), sums, grid=4, block=128)
    assert sums[4] == 511 * 256


@needs_gpu
def test_a_cubin_for_another_gpu_is_refused(gpu):
    cubin = gpu.compile(EXAMPLES / "mul2.cu", "cubin", "sm_75")
    if cubin == gpu.compile(EXAMPLES / "mul2.cu", "cubin"):
        pytest.skip("needs a GPU other than sm_75")
    with refused("INVALID", "for another GPU"):
        gpu.kernel(cubin, "mul2")(0, 0, **ONE)


@pytest.fixture
def trusting(tmp_path):
    for source in (KERNELS, EXAMPLES / "matrix_add.cu", EXAMPLES / "matrix.h"):
        shutil.copyfile(source, tmp_path / source.name)
    sections = f"[user {os.geteuid()}]\ntrusted = yes\n"
    with kernel_daemon(trusted_folder=tmp_path, sections=sections) as daemon:
        yield daemon


@pytest.mark.toolkit
@pytest.mark.root
def test_trusted_kernels_come_from_the_folder_and_are_for_listed_uids(trusting, tmp_path):
    with connect_as(trusting, 5001) as gpu, refused("DENIED", "uid 5001 may not"):
        gpu.kernel("kernels.cu", "twice", trusted=True)
    with trusting.connect() as gpu:
        with refused("INVALID", "by its file alone"):
            gpu.kernel(f"../{tmp_path.name}/kernels.cu", "twice", trusted=True)
        with refused("INVALID", "no code, header or define"):
            gpu.kernel("kernels.cu", "twice", defines=["A=1"], trusted=True)
        with refused("NOT_FOUND", "no readable file 'absent.cu'"):
            gpu.kernel("absent.cu", "twice", trusted=True)
        assert gpu.kernel("matrix_add.cu", "matrix_add", trusted=True).parameter(3) == np.int32
        (tmp_path / "matrix.h").write_text("#error it has changed")
        with refused("COMPILE_FAILED", "it has changed"):
            gpu.kernel("matrix_add.cu", "matrix_add", trusted=True)


@needs_gpu
def test_a_fault_in_a_trusted_kernel_leads_to_a_handover(trusting):
    with trusting.connect() as gpu:
        gpu.put("kept", np.arange(1000, dtype=np.int32))
        twice = gpu.kernel("kernels.cu", "twice", trusted=True)
        twice(gpu.named("kept"), 1000, **ONE)
        x = np.ones(1, np.float32)
        gpu.kernel("kernels.cu", "scaled", trusted=True)(x, symbols={"scale": 7}, **ONE)
        assert (x[0], trusting.counter("sandboxes_started")) == (7, 0)
        with refused("DEVICE_FAILED", "fatal CUDA error"):
            gpu.kernel("kernels.cu", "misbehave", trusted=True)(OUT_OF_BOUNDS, 0, **ONE)

        def is_healthy():
            try:
                return gpu.query("status")["healthy"]
            except gpuops.Error:
                return False

        wait_until(is_healthy)
        with refused("GONE", "'scale' lost its value"):
            twice(gpu.named("kept"), 1000, **ONE)
        twice(gpu.named("kept"), 1000, symbols={"scale": 7}, **ONE)
        np.testing.assert_array_equal(gpu.get("kept"), np.arange(1000) * 4)
