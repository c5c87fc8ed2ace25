"""The compiler service, which needs the toolkit but no GPU."""

import os
import shutil
import signal
import subprocess

import gpuops
import numpy as np
import pytest
from harness import PRIVATE, wait_until
from kernel_harness import EXAMPLES, ONE, connect_as, descendants, is_alive, kernel_daemon, refused
from wire import Wire, status_name

toolkit = pytest.mark.toolkit
MUL2 = EXAMPLES / "mul2.cu"
# Each level doubles the preprocessor's work.
ENDLESS = "#define A0\n" + "".join(f"#define A{i + 1} A{i} A{i}\n" for i in range(40)) + "A40\n"


@pytest.fixture(scope="module")
def loader():
    """Loads kernels, on a backend that need not run them."""
    with kernel_daemon(stand_in=True) as daemon, daemon.connect() as gpu:
        yield gpu


def parameters(kernel, count):
    return [str(kernel.parameter(i)) for i in range(count)]


def numbered(number):
    return f"__global__ void k(int *x) {{ *x = {number}; }}"


def entries(daemon):
    return list((daemon.folder / "cache").iterdir())


def start_endless(daemon):
    wire = Wire(daemon.socket)
    wire.send(compile={"source": {"code": {"content": ENDLESS.encode()}}})
    return wire


def await_compilers(daemon, count):
    """The warm process, and two for each compilation."""
    wait_until(lambda: len(descendants(daemon.process.pid)) == 1 + 2 * count)
    return descendants(daemon.process.pid)


def test_the_cpu_backend_says_that_a_launch_needs_a_gpu(start_daemon):
    with start_daemon(backend="cpu").connect() as gpu, refused("UNSUPPORTED", "needs a GPU"):
        gpu.kernel(MUL2, "mul2")


@pytest.mark.skipif((PRIVATE / "gpuops-compiler").exists(), reason="needs a build with no toolkit")
def test_a_build_without_the_toolkit_says_so(daemon):
    with daemon.connect() as gpu, refused("UNSUPPORTED", "without the CUDA Toolkit"):
        gpu.compile(MUL2)


@toolkit
def test_source_becomes_ptx_and_cubin_without_a_gpu(start_daemon, tmp_path):
    daemon = start_daemon(backend="cpu")
    daemon.ctl("compile", EXAMPLES / "matrix_add.cu", "-o", tmp_path / "k.ptx")
    assert ".entry _Z10matrix_addPKfS0_Pfii" in (tmp_path / "k.ptx").read_text()
    for source in (MUL2, tmp_path / "k.ptx"):
        daemon.ctl("compile", source, "--arch", "sm_80", "-o", tmp_path / "k.cubin")
        assert (tmp_path / "k.cubin").read_bytes().startswith(b"\x7fELF")
    assert "--arch" in daemon.ctl("compile", MUL2, "-o", tmp_path / "k.cubin", check=False).stderr


@toolkit
@pytest.mark.parametrize("prologue", ["", "#include <stdint.h>\nint main() {}\n"])
def test_headers_defines_and_messages_with_either_compiler(loader, prologue):
    source = prologue + '#include "../common/a.h"\n__global__ void k(int *x) { *x = A + PICK; }'
    headers = {"../common/a.h": '#include "detail/b.h"', "detail/b.h": "#define A 4000"}
    ptx = loader.compile(source, headers=headers, defines={"PICK": "max(3, 321)"})
    assert b"4321" in ptx
    line = prologue.count("\n") + 2
    with refused("COMPILE_FAILED", rf'kernel.cu\({line}\): error: identifier "PICK" is undefined'):
        loader.compile(source, headers=headers)
    with pytest.warns(gpuops.CompilerWarning, match='"spare" was declared but never referenced'):
        loader.compile(prologue + "__global__ void k() { int spare; }")


@toolkit
def test_names_and_types_of_kernels(loader):
    source = """
        #include <cuda_fp16.h>
        struct pair { int a, b; };
        template <int N, class T> __global__ void gemm(const T *x, __half h, pair p, float4 *v) {}
        namespace ns { __global__ void inner(unsigned char *x, double (*rows)[4], void *any) {} }
        extern "C" __global__ void plain(const long *__restrict__ x, unsigned n) {}
        __global__ void twin(int *x) {}
        __global__ void twin(float *x) {}
    """
    gemm = loader.kernel(source, "gemm<2 * 8, short>")
    assert parameters(gemm, 4) == ["int16", "float16", "None", "float32"]
    assert parameters(loader.kernel(source, "plain"), 2) == ["int64", "uint32"]
    cubin = loader.compile(source, "cubin")
    for name in ("ns::inner", "inner"):
        assert parameters(loader.kernel(cubin, name), 3) == ["uint8", "float64", "None"]
    for name in ("twin(float *)", "_Z4twinPf"):
        assert loader.kernel(cubin, name).parameter(0) == np.float32
    with refused("INVALID", r"ambiguous.*twin\(int\*\)"):
        loader.kernel(cubin, "twin")
    with refused("NOT_FOUND", r"no kernel 'win'.*ns::inner"):
        loader.kernel(cubin, "win")


@toolkit
def test_ptx_gives_what_types_it_can(loader):
    ptx = loader.compile('extern "C" __global__ void k(int *x, int n, float f) {}')
    kernel, x = loader.kernel(ptx, "k"), np.zeros(1, np.int32)
    assert parameters(kernel, 3) == ["None", "None", "float32"]
    with refused("INVALID", "parameter 2 takes an integer, not f32"):
        kernel(x, np.float32(1), 1.0, **ONE)
    with refused("INVALID", "parameter 2 takes 4 bytes, not 8"):
        kernel(x, np.int64(1), 1.0, **ONE)


@toolkit
def test_damaged_images_are_refused_or_described(loader):
    cubin = loader.compile(MUL2, "cubin")
    for size in (4, 63, len(cubin) // 2, len(cubin) - 1):
        with refused("INVALID", "no cubin|cut short"):
            loader.kernel(cubin[:size], "mul2")
    random = np.random.default_rng(6)
    for _ in range(40):
        damaged = np.frombuffer(cubin, np.uint8).copy()
        damaged[random.integers(4, len(cubin), 60)] = random.integers(0, 256, 60)
        try:
            loader.kernel(damaged.tobytes(), "mul2")
        except gpuops.Error as error:
            assert "crashed" not in str(error)
    with refused("INVALID", "NUL bytes"):
        loader.kernel(MUL2.read_text().encode("utf-16"), "mul2")
    with refused("COMPILE_FAILED", "ptxas"):
        loader.kernel(".version 7.0\n.target sm_80\nnonsense", "k")


@toolkit
def test_words_of_a_request_stay_words(loader):
    with refused("INVALID", "not an architecture"):
        loader.compile(MUL2, arch="sm_90 --help")
    with refused("INVALID", "define 1"):
        loader.compile(MUL2, defines=["A=1\n#error"])
    with refused("INVALID", "kernel's name"):
        loader.kernel(MUL2, "k<1>; int x")
    text = "#include <stdio.h>\n__global__ void k() { printf(TEXT); }"
    ptx = loader.compile(text, defines={"TEXT": '"$(a),`b`"'})
    assert ", ".join(map(str, b"$(a),`b`")).encode() in ptx


@toolkit
def test_a_compiler_reaches_no_file_but_its_own(loader, tmp_path):
    (tmp_path / "secret.h").write_text("the_secret_word")
    os.mkfifo(tmp_path / "fifo")
    for directive, name in (("#", "secret.h"), ("%:", "secret.h"), ("#", "fifo")):
        with refused("COMPILE_FAILED", "Permission denied") as caught:
            loader.compile(f'{directive}include "{tmp_path / name}"')
        assert "the_secret_word" not in str(caught.value)
    with refused("INVALID", "cannot put"):
        loader.compile("int main() {}", headers={str(tmp_path / "secret.h"): "overwritten"})
    assert (tmp_path / "secret.h").read_text() == "the_secret_word"


@toolkit
def test_the_cache_goes_by_content_and_options_and_survives_damage(start_daemon):
    daemon = start_daemon(backend="cpu")
    with daemon.connect() as gpu:
        variants = [{}, {"arch": "sm_80"}, {"defines": ["A"]}, {"headers": {"a.h": ""}}]
        first = [gpu.compile(MUL2, **variant) for variant in variants]
        assert (daemon.counter("compiles"), len(entries(daemon))) == (4, 4)
    daemon.stop()
    daemon.start()
    with daemon.connect() as gpu:
        assert [gpu.compile(MUL2, **variant) for variant in variants] == first
        assert (daemon.counter("compiles"), daemon.counter("compile_cache_hits")) == (0, 4)
        a, b, c, d = entries(daemon)
        a.write_bytes(b"")
        b.write_bytes(b.read_bytes().replace(b"mul2", b"mul3"))
        c.write_bytes(d.read_bytes())
        assert [gpu.compile(MUL2, **variant) for variant in variants] == first
        assert daemon.counter("compiles") == 3
        shutil.rmtree(daemon.folder / "cache")
        (daemon.folder / "cache").write_text("no folder")
        assert gpu.compile(MUL2) == first[0]


@toolkit
def test_the_cache_is_bounded(start_daemon):
    daemon = start_daemon(backend="cpu", cache_size="16K")
    with daemon.connect() as gpu:
        for number in range(8):
            gpu.compile(numbered(number), "cubin", "sm_80")
        wait_until(lambda: len(entries(daemon)) <= 4)
        gpu.compile(numbered(7), "cubin", "sm_80")
    assert daemon.counter("compile_cache_hits") == 1


@toolkit
@pytest.mark.root
def test_a_full_disk_only_costs_the_cache(start_daemon, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("needs a mount namespace")
    script = f'mount -t tmpfs -o size=4k,mode=700 none "{tmp_path}" && echo >"{tmp_path}/all"'
    wrapper = ["unshare", "--mount", "sh", "-c", script + ' && exec "$@"', "sh"]
    daemon = start_daemon(backend="cpu", wrapper=wrapper, cache_folder=tmp_path)
    with daemon.connect() as gpu:
        assert gpu.compile(MUL2) == gpu.compile(MUL2) != b""
    assert daemon.counter("compiles") == 2
    assert os.listdir(f"/proc/{daemon.process.pid}/root{tmp_path}") == ["all"]


@toolkit
def test_time_and_memory_are_limited(start_daemon, tmp_path):
    daemon = start_daemon(backend="cpu", compile_seconds=1, env={"TMPDIR": str(tmp_path)})
    with daemon.connect() as gpu, refused("LIMIT", "longer than the limit of 1 s"):
        gpu.compile(ENDLESS)
    await_compilers(daemon, 0)
    assert not os.listdir(tmp_path)
    daemon = start_daemon(backend="cpu", compile_memory="512M")
    with daemon.connect() as gpu:
        with refused("COMPILE_FAILED", "memory"):
            gpu.compile("__device__ int big[1 << 28] = {1};")
        assert b".entry" in gpu.compile(MUL2)


@toolkit
@pytest.mark.root
def test_one_uid_cannot_take_every_compiler(start_daemon):
    daemon = start_daemon(backend="cpu")
    wires = [start_endless(daemon) for _ in range(6)]
    await_compilers(daemon, 2)
    with connect_as(daemon, 5001) as gpu:
        assert b".entry" in gpu.compile(MUL2)
    wires[0].send(cancel={"request": 2})
    assert {status_name(wires[0].receive()[1]) for _ in range(2)} == {"OK", "CANCELLED"}
    for wire in wires:
        wire.close()
    await_compilers(daemon, 0)


@toolkit
def test_compilers_are_restarted_and_die_with_the_daemon(start_daemon):
    daemon = start_daemon(backend="cpu")
    with daemon.connect() as gpu:
        gpu.compile(numbered(1))
        (warm,) = await_compilers(daemon, 0)
        assert sorted(os.listdir(f"/proc/{warm}/fd")) == ["0", "1", "2", "3"]
        os.kill(warm, signal.SIGKILL)
        wait_until(lambda: not is_alive(warm))
        assert b".entry" in gpu.compile(numbered(2))
    await_compilers(daemon, 0)
    with start_endless(daemon):
        compilers = await_compilers(daemon, 1)
        daemon.kill()
    wait_until(lambda: not any(map(is_alive, compilers)))
