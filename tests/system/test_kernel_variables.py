"""Kernels of one source share its variables, which are never lost in silence."""

import os

import numpy as np
import pytest
from harness import wait_until
from kernel_harness import KERNELS, ONE, TRAP, kernel_daemon, refused
from workloads import exit_status, fork

pytestmark = pytest.mark.toolkit

SCALING = """
__constant__ float scale[2] = {1, 0};
__device__ const int table[2] = {0, 0};
extern "C" __global__ void scaled_rows(float *x) { *x *= scale[table[threadIdx.x]]; }
namespace { __global__ void scaled_columns(float *x) { *x *= scale[0]; } }
template <int N> __global__ void scaled(float *x) { *x *= scale[0]; }
template __global__ void scaled<1>(float *);
"""
COUNTING = """
__device__ int count;
__global__ void counted(int *x) { *x = ++count; }
__global__ void counted_too(int *x) { *x = ++count; }
"""


@pytest.fixture(scope="module")
def daemon():
    with kernel_daemon(sandbox_idle_seconds=1) as shared:
        yield shared


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def result(kernel, dtype=np.float32, **symbols):
    x = np.ones(1, dtype)
    kernel(x, symbols=symbols, **ONE)
    return x[0]


def end_sandbox(gpu):
    with refused("KERNEL_FAULT"):
        gpu.kernel(KERNELS, "misbehave")(TRAP, 0, **ONE)


def test_kernels_of_a_source_share_variables_within_a_connection(daemon, gpu):
    assert result(gpu.kernel(SCALING, "scaled_rows"), scale=np.float32([3, 0])) == 3
    for name in "scaled_columns", "scaled<1>", "scaled_rows":
        assert result(gpu.kernel(SCALING, name)) == 3
    assert result(gpu.kernel(SCALING, "scaled_rows", defines=["OTHER=1"])) == 1
    with daemon.connect() as other:
        assert result(other.kernel(SCALING, "scaled_columns")) == 1


def test_a_lost_symbol_is_an_error_for_every_kernel_until_it_is_set(gpu):
    rows, columns = gpu.kernel(SCALING, "scaled_rows"), gpu.kernel(SCALING, "scaled_columns")
    result(rows, scale=np.float32([3, 4]))
    end_sandbox(gpu)
    for kernel in columns, rows, gpu.kernel(SCALING, "scaled_rows"):
        with refused("GONE", "'scale' lost its value when the sandbox ended"):
            result(kernel)
    with refused("GONE", "set all of it again"):
        result(columns, scale=np.float32([5]))
    assert (result(columns, scale=np.float32([5, 6])), result(rows)) == (5, 5)


def test_a_template_that_the_source_does_not_instantiate(gpu):
    rows, own = gpu.kernel(SCALING, "scaled_rows"), gpu.kernel(SCALING, "scaled<2>")
    assert (result(own), result(rows, scale=np.float32([3]))) == (1, 3)
    with refused("GONE", "only if the source instantiates them"):
        result(own)
    assert result(own, scale=np.float32([4])) == 4


def test_what_kernels_wrote_outlasts_idleness_and_is_missed_after_a_fault(gpu):
    first, second = gpu.kernel(COUNTING, "counted"), gpu.kernel(COUNTING, "counted_too")
    assert result(first, np.int32) == 1
    wait_until(lambda: not gpu.query("status")["sandboxes"])
    assert result(second, np.int32) == 2
    end_sandbox(gpu)
    for kernel in first, second:
        with refused("GONE", "'count' lost its value.*or load the kernel again"):
            result(kernel, np.int32)
    assert result(gpu.kernel(COUNTING, "counted"), np.int32) == 1
    assert result(second, np.int32, count=10) == 11


@pytest.mark.parametrize("first_line", ["", "#include <stdio.h>"], ids=["nvrtc", "nvcc"])
def test_the_toolkits_own_variables_are_not_missed(gpu, first_line):
    source = """
        #include <cooperative_groups.h>
        #include <cuda/std/array>
        __global__ void scaled(float *x) {
            __shared__ float kept[2];
            assert(*x > 0);
            kept[cooperative_groups::this_thread_block().thread_rank()] = *x;
            __syncthreads();
            if (kept[0] > 9)
                printf("%s %f", "large", sin((double)*x));
        }
    """
    kernel = gpu.kernel(first_line + source, "scaled")
    assert result(kernel) == 1
    end_sandbox(gpu)
    assert result(kernel) == 1


def test_freed_kernels_keep_the_variables_of_eight_sources(gpu):
    def load(number):
        return gpu.kernel(SCALING, "scaled_rows", defines={"NUMBER": number})

    for number in range(9):
        result(load(number), scale=np.float32([3]))
    assert result(load(1)) == 3
    with refused("GONE", "when its kernels were freed"):
        result(load(0))


def test_a_compiler_and_a_sandbox_of_a_daemon_with_no_standard_descriptors():
    wrapper = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh"]
    with kernel_daemon(wrapper=wrapper) as daemon, daemon.connect() as gpu:
        assert gpu.kernel(KERNELS, "say")(1, **ONE).startswith("line 0")


def test_symbols_are_missed_after_a_fork_and_a_crash(daemon, gpu):
    rows, columns = gpu.kernel(SCALING, "scaled_rows"), gpu.kernel(SCALING, "scaled_columns")
    result(rows, scale=np.float32([3]))

    def check_missed():
        with refused("GONE", "'scale' lost its value"):
            result(columns)
        assert (result(columns, scale=np.float32([5])), result(rows)) == (5, 5)

    assert exit_status(fork(check_missed)) == 0
    assert result(columns) == 3
    daemon.kill()
    daemon.start()
    check_missed()


@pytest.mark.parametrize(
    ("declaration", "dtype"),
    [
        ("__constant__ float c[4];", "f32"),
        ("static __device__ int c[2][2];", "i32"),
        ("namespace n { __constant__ float4 c[2]; } using n::c;", "f32"),
        ("#include <stdio.h>\nstatic __constant__ float c[4]; int main() {}", "f32"),
    ],
)
def test_an_array_symbol_takes_only_its_own_dtype(gpu, declaration, dtype):
    source = declaration + "\n__global__ void k(const void **x) { *x = c; }"
    with refused("INVALID", f"c' takes {dtype}, not f64"):
        gpu.kernel(source, "k")(0, symbols={"c": np.float64([1, 2])}, **ONE)


def test_a_number_too_large_for_its_float_is_refused(gpu):
    with refused("INVALID", "cannot hold 1e\\+39"):
        result(gpu.kernel(KERNELS, "scaled"), scale=1e39)


@pytest.mark.gpu
def test_trusted_kernels_share_variables(tmp_path):
    (tmp_path / "scaling.cu").write_text(SCALING)
    sections = f"[user {os.geteuid()}]\ntrusted = yes\n"
    options = {"trusted_folder": tmp_path, "sections": sections}
    with kernel_daemon(**options) as daemon, daemon.connect() as gpu:
        rows = gpu.kernel("scaling.cu", "scaled_rows", trusted=True)
        assert result(rows, scale=np.float32([3])) == 3
        del rows
        assert result(gpu.kernel("scaling.cu", "scaled_columns", trusted=True)) == 3


@pytest.mark.gpu
def test_a_refused_launch_still_sets_its_symbols(gpu):
    rows = gpu.kernel(SCALING, "scaled_rows")
    with refused("INVALID", "threads"):
        rows(0, symbols={"scale": np.float32([3])}, grid=1, block=(64, 32))
    assert result(rows) == 3
