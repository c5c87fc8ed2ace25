"""Sources as people have them for nvcc: several kernels, trees of headers, options, old calls."""

import os
import subprocess

import numpy as np
import pytest
from harness import PRIVATE
from kernel_harness import EXAMPLES, kernel_daemon, refused

pytestmark = pytest.mark.toolkit

NUMBA_NAME = "_ZN8__main__3addB2v1B4cw51E5ArrayIfLi1E1C7mutable7alignedEx"


@pytest.fixture(scope="module")
def daemon():
    with kernel_daemon(stand_in=True) as shared:
        yield shared


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def write_tree(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


def test_a_file_is_compiled_once_for_all_of_its_kernels(daemon, gpu):
    source = """
        __constant__ float weights[2];
        __global__ void first(float *x) { *x = weights[1]; }
        extern "C" __global__ void second(short *x) {}
        extern "C" __global__ void third(double *x) {}
    """
    before = daemon.counter("compiles")
    dtypes = [gpu.kernel(source, name).parameter(0) for name in ("first", "second", "third")]
    assert dtypes == [np.float32, np.int16, np.float64]
    assert daemon.counter("compiles") == before + 1
    with refused("NOT_FOUND", "the file has: .*second"):
        gpu.kernel(source, "fourth")


def test_an_extern_c_kernel_in_a_namespace(gpu):
    source = 'namespace ns { extern "C" __global__ void k(short *x) {} }\n__device__ void k() {}'
    assert gpu.kernel(source, "ns::k").parameter(0) == np.int16
    assert gpu.kernel(source, "k").parameter(0) is None


def test_numbas_names_give_no_types_to_its_parameters(gpu):
    """An array is seven parameters, so the integer's type is not the second's."""
    parameters = ", ".join(f".param .u64 p{i}" for i in range(8))
    ptx = ".version 8.0\n.target sm_75\n.address_size 64\n"
    kernel = gpu.kernel(f"{ptx}.visible .entry {NUMBA_NAME}({parameters}) {{ ret; }}", "add")
    assert [kernel.parameter(i) for i in range(8)] == [None] * 8


def test_has_include_sees_the_systems_headers(gpu):
    source = "#if __has_include(<stdint.h>)\n__global__ void found() {}\n#endif"
    assert b"found" in gpu.compile(source)


@pytest.mark.parametrize("ending", ["\r\n", "\r"])
@pytest.mark.parametrize("start", ["// first\n", "\ufeff"])
def test_files_as_other_systems_save_them(daemon, gpu, tmp_path, start, ending):
    files = {
        "k.cu": '#include "a.h"\n__global__ void k(int *x) { *x = A + B; }',
        "a.h": '#include "b.h"\n#define A \\\n4000\n',
        "b.h": "#define B 321\n",
    }
    for name, text in files.items():
        (tmp_path / name).write_text(start + text, encoding="utf-8", newline=ending)
    assert b"4321" in gpu.compile(tmp_path / "k.cu")
    daemon.ctl("compile", tmp_path / "k.cu", "-o", tmp_path / "k.ptx")
    assert "4321" in (tmp_path / "k.ptx").read_text()


def test_each_folder_has_its_own_config(daemon, gpu, tmp_path):
    kernel = "__global__ void k(int *x) { *x = A + B + C; }"
    files = {
        "a/a.h": '#pragma once\n#include "config.h"\n#include "../a/a.h"',
        "a/config.h": "#define A 4000",
        "b/b.h": '#include "config.h"',
        "b/config.h": "#define B 300",
        "config.h": "#define C 21",
        "beside.cu": f'#include "a/a.h"\n#include "b/b.h"\n#include "config.h"\n{kernel}',
        "searched.cu": f'#include <b.h>\n#include "c.h"\n#include "config.h"\n{kernel}',
        "c/c.h": '#include "config.h"',
        "c/config.h": "#define A 4000",
    }
    write_tree(tmp_path, files)
    assert b"4321" in gpu.compile(tmp_path / "beside.cu")
    folders = "-I", tmp_path / "b", "-I", tmp_path / "c"
    for name, options in ("beside.cu", ()), ("searched.cu", folders):
        daemon.ctl("compile", tmp_path / name, *options, "-o", tmp_path / "k.ptx")
        assert "4321" in (tmp_path / "k.ptx").read_text()


def test_python_finds_the_header_beside_a_path(gpu):
    assert gpu.kernel(EXAMPLES / "matrix_add.cu", "matrix_add").parameter(0) == np.float32


def test_python_takes_no_files_name_for_source(gpu):
    with refused("INVALID", "pass Path"):
        gpu.module(str(EXAMPLES / "mul2.cu"))


def test_two_headers_that_a_link_spells_alike_are_refused(daemon, gpu, tmp_path):
    files = {"real/deep/a.h": '#include "../b.h"', "real/b.h": "#define A", "b.h": "#define B"}
    write_tree(tmp_path, files | {"k.cu": '#include "link/a.h"\n#include "b.h"'})
    (tmp_path / "link").symlink_to("real/deep")
    assert "means both" in daemon.ctl("module", tmp_path / "k.cu", check=False).stderr
    with refused("INVALID", "different headers"):
        gpu.module(tmp_path / "k.cu")


def test_options_come_from_a_safe_list(daemon, gpu, tmp_path):
    source = "template <class> concept c = true;\n__global__ void k(float *x) { *x = sinf(*x); }"
    write_tree(tmp_path, {"k.cu": source})
    options = "--nvcc=-std=c++20", "--nvcc=--use_fast_math"
    daemon.ctl("compile", tmp_path / "k.cu", *options, "-o", tmp_path / "k.ptx")
    assert "sin.approx" in (tmp_path / "k.ptx").read_text()
    for option in "-ccbin=cc", "--std=c++20 -G", "-I/usr", "-I..", "-Ia b", "-", "std=c++20":
        with refused("INVALID", "compiler option"):
            gpu.compile(source, options=[option])


def test_host_code_with_removed_calls_and_the_standard_library(gpu):
    source = """
        #include <algorithm>
        __global__ void k(int *x) { *x = std::max(x[1], x[2]); }
        int main() { cudaThreadSynchronize(); return cudaThreadExit(); }
    """
    assert b"max.s32" in gpu.compile(source, options=["--expt-relaxed-constexpr"])


@pytest.mark.skipif("GPUOPS_SANITIZE" in os.environ, reason="a sanitizer reserves terabytes")
def test_a_lower_limit_of_the_daemons_stays(start_daemon):
    wrapper = ["prlimit", f"--as={3 << 30}"]
    with start_daemon(backend="cpu", wrapper=wrapper).connect() as gpu:
        assert b"mul2" in gpu.compile(EXAMPLES / "mul2.cu")


def test_the_call_filter_alone_stops_truncation(tmp_path):
    write_tree(tmp_path, {"file": "kept"})
    subprocess.run([PRIVATE / "filtered-truncate", tmp_path / "file"], check=True, timeout=30)
    assert (tmp_path / "file").read_text() == "kept\n"
