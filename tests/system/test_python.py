"""The Python package: what it adds to the library."""

import asyncio
import gc
import multiprocessing
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import gpuops
import ml_dtypes
import numpy as np
import pytest
from gpuops import Status
from harness import PRIVATE, ROOT, wait_until
from numpy.testing import assert_array_equal

DTYPES = [*"?bhilqBHILQefd", ml_dtypes.bfloat16]
GRID = np.arange(24, dtype=np.float32).reshape(4, 6)


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def raises(status, match=None):
    return pytest.raises(gpuops.Error, match=match, check=lambda error: error.status is status)


def same(actual, expected):
    assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_in_each_place(gpu, dtype):
    values = GRID.astype(dtype)
    shared = gpu.shared(values.shape, dtype)
    assert gpu.eval("x", x=values, out=shared) is shared
    for x in (values, shared, gpu.device(values), gpu.eval("x", x=values, place="device")):
        assert (x.shape, x.dtype) == (values.shape, values.dtype)
        same(gpu.eval("x", x=x), values)
        same(np.asarray(x), values)


def test_dtype_names_mean_what_they_do_in_expressions(gpu):
    names = ["int8", "uint8", "f16", "float16", "bf16"]
    assert [gpu.zeros(1, name).dtype.itemsize for name in names] == [1, 1, 2, 2, 2]


@pytest.mark.parametrize(
    "x",
    [
        GRID.T,
        GRID[::-1, ::2],
        GRID.astype(">f4"),
        GRID.astype(">i8").T,
        np.broadcast_to(GRID[0], (3, 6)),
        np.frombuffer(b"\0" + GRID.tobytes(), np.float32, offset=1),
        np.zeros((3, 0)),
        np.array(2.5, ">f8"),
        np.float64(2.5),
        [[1, 2], [3, 4]],
    ],
)
def test_any_layout_is_an_input(gpu, x):
    same(gpu.eval("x + 1", x=x), np.asarray(x) + 1)
    same(gpu.device(x).numpy() + 1, np.asarray(x) + 1)


@pytest.mark.parametrize("n", [3, 2.5, True, np.float64(2.5), np.int16(3), np.array(3)])
def test_only_pythons_scalars_are_weak(gpu, n):
    same(gpu.eval("x * n", x=GRID, n=n), GRID * n)


def test_results_go_where_they_are_asked_to(gpu):
    strided, swapped = np.zeros((6, 4), np.float32).T, np.zeros((4, 6), ">f4")
    device = gpu.zeros((4, 6))
    out = strided, swapped, device, None
    results = gpu.eval("x + 1, x + 2, x + 3, x + 4", x=GRID, out=out, place="device")
    assert all(result is given for result, given in zip(results[:3], out, strict=False))
    assert isinstance(results[3], gpuops.DeviceArray)
    for n, result in enumerate(results, 1):
        assert_array_equal(result, GRID + n)
    same(gpu.eval("out + place", {"out": GRID, "place": 1}), GRID + 1)


def test_slices_of_a_shared_array(gpu):
    shared = gpu.shared(100, np.int32)
    shared[:] = expected = np.arange(100, dtype=np.int32)
    for part in (slice(4, 20), slice(1, 50), slice(None, None, 3)):
        gpu.eval("x * 2", x=shared[part], out=shared[part])
        expected[part] *= 2
    same(shared, expected)


@pytest.mark.parametrize(("skew", "extra"), [(0, 0), (1, 1), (63, 16384 + 70), (17, 2**20 - 1)])
def test_large_memory_at_any_alignment(gpu, skew, extra):
    size = 8 * 2**20 + extra
    x = np.random.default_rng(skew).integers(256, size=size + skew, dtype=np.uint8)[skew:]
    guarded = np.full(size + 256, 7, np.uint8)
    start = 64 + (skew - guarded.ctypes.data) % 64
    gpu.eval("~x", x=x, out=guarded[start : start + size])
    assert np.array_equal(guarded[start : start + size], ~x)
    assert (guarded[:start] == 7).all() and (guarded[start + size :] == 7).all()


def test_parts_of_a_device_array(gpu):
    array = gpu.zeros((2, 3), "i32")
    array.write(np.int32([7, 8]), 2)
    same(array.read(1, 4), np.int32([0, 7, 8, 0]))
    with raises(Status.INVALID):
        array.read(5, 2)
    with raises(Status.INVALID, "float64"):
        array.write([1.0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"x": np.zeros(2, np.complex64)}, "complex64"),
        ({"x": np.zeros(2, "m8[s]")}, "timedelta64"),
        ({"x": None}, "object"),
        ({"x": "vectors"}, "gpu.named"),
        ({"x": np.ma.masked_invalid([1.0, np.nan])}, "mask"),
        ({"x": 1 << 64}, "64 bits"),
        ({"x": GRID, "out": np.zeros((4, 6))}, "f64"),
        ({"x": GRID, "out": np.broadcast_to(GRID, (4, 6))}, "read-only"),
        ({"x": GRID, "out": [0]}, "list"),
        ({"x": GRID, "out": (None, None)}, "1 result, not 2"),
        ({"x": GRID, "place": "gpu"}, "host, device"),
        ({"x": GRID, "deadline": -1}, "deadline"),
        ({"y": GRID}, "'[xy]'"),
    ],
)
def test_mistakes_name_their_cause(gpu, arguments, cause):
    with raises(Status.INVALID, cause) as caught:
        gpu.eval("x + 1", **arguments)
    assert pickle.loads(pickle.dumps(caught.value)).status is Status.INVALID
    same(gpu.eval("x + 1", x=GRID), GRID + 1)


def test_too_many_values_are_refused(gpu):
    with raises(Status.LIMIT):
        gpu.eval("x", **{f"x{i}": GRID for i in range(200)})
    with raises(Status.LIMIT):
        gpu.eval("x", x=1, out=(None,) * 200)
    with raises(Status.LIMIT):
        gpu.zeros((1,) * 40)
    with raises(Status.NO_MEMORY):
        gpu.shared(1 << 45, "uint8")


def test_more_texts_than_the_daemon_keeps(gpu):
    assert [gpu.eval(f"x + {n}", x=np.int64(1)) for n in range(1100)] == list(range(1, 1101))


def test_jobs_keep_their_order_through_copies(gpu):
    x = np.zeros((3, 2), np.int64)
    add = gpu.prepare("x + 1")
    for view in (x, x.T, x, x, x[::-1], x.T):
        add.submit(x=view, out=view)
    same(gpu.eval("x", x=x), np.full((3, 2), 6))


def test_a_result_that_large_ones_crowd_out_of_the_reply_keeps_its_order(gpu):
    """A new connection has no staging ring, so `y` comes in a device array, and is fetched."""
    y = np.zeros(4, np.int64)
    first, second = gpu.prepare("arange(n), arange(4)"), gpu.prepare("arange(4) + 10")
    jobs = [first.submit(n=1 << 17, out=(None, y)), second.submit(out=y)]
    for job in jobs:
        job.wait()
    same(y, np.arange(4) + 10)


def test_a_job_keeps_its_arguments_and_its_outcome(gpu):
    job = gpu.prepare("a + b").submit(a=GRID + 0, b=gpu.device(GRID))
    gc.collect()
    same(job.wait(), GRID * 2)
    assert job.done() and job.wait() is job.wait()
    failing = gpu.prepare("x[i]").submit(x=GRID, i=[9])
    wait_until(failing.done)
    with raises(Status.INVALID):
        failing.wait()


def test_under_asyncio(gpu):
    async def wait(job):
        readable = asyncio.Event()
        asyncio.get_running_loop().add_reader(gpu, readable.set)
        while not job.done():
            await asyncio.wait_for(readable.wait(), 30)
            readable.clear()
            gpu.process()
        return job.wait()

    for n in range(20):
        same(asyncio.run(wait(gpu.prepare("x + n").submit(x=GRID, n=n))), GRID + n)


def test_named_arrays(start_daemon):
    gpu = start_daemon().connect()
    gpu.put_all({"rows": GRID[:2].astype(">f4"), "tenant": [1, 2]})
    with raises(Status.EXISTS):
        gpu.put("rows", GRID, if_absent=True)
    assert gpu.append({"rows": GRID[2:], "tenant": [1, 2]}) == 2
    gpu.set("tenant", [3], [1])
    same(gpu.get("rows"), GRID)
    tenant = gpu.named("tenant")
    _, rows = gpu.search("rows", np.ones(6), 4, where="tenant == t", tenant=tenant, t=1)
    same(rows, [3, 2, 0, -1])

    large = np.arange(1 << 20)
    gpu.eval("x * 2", x=large, out=gpu.named("doubled"))
    same(gpu.get("doubled"), large * 2)
    taken = gpu.device(large)
    gpu.put("doubled", taken, take=True)
    with raises(Status.GONE):
        taken.numpy()
    gpu.share("doubled", "all")
    gpu.remove("rows")
    assert {a["name"]: a["sharing"] for a in gpu.ls()} == {"doubled": "all", "tenant": "none"}


def test_results_outlive_the_connection_but_do_not_hold_it(start_daemon):
    daemon = start_daemon(idle_slab_seconds=0)
    with daemon.leaving_nothing():
        gpu = daemon.connect()
        result, shared = gpu.eval("x + 1", x=GRID), gpu.shared(3)
        del gpu
    shared += 1
    same(result, GRID + 1)
    same(shared, np.ones(3, np.float32))
    with daemon.connect() as gpu:
        device = gpu.device(GRID)
    with raises(Status.INVALID, "closed"):
        device.numpy()


def test_what_is_dropped_is_freed_without_another_call(start_daemon):
    daemon = start_daemon(idle_slab_seconds=0)
    gpu = daemon.connect()
    large = np.zeros(1 << 20)
    for _ in range(8):
        gpu.eval("x + 1", x=large)
    with daemon.leaving_nothing():
        arrays = [gpu.zeros(1000) for _ in range(500)] + [gpu.shared(10)]
        gpu.prepare("x + 1").submit(x=large, place="device")
        gpu.eval("x + 1", x=large)
        del arrays


def test_threads_share_a_connection(gpu):
    def work(n):
        for _ in range(50):
            on_device = gpu.eval("x + n", x=GRID, n=n, place="device")
            same(gpu.prepare("x * 2").submit(x=on_device).wait(), (GRID + n) * 2)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


def test_waits_release_the_gil_time_out_and_take_ctrl_c(start_daemon):
    daemon = start_daemon()
    gpu, impatient = daemon.connect(), daemon.connect(timeout=0.3)
    add = gpu.prepare("x + 1")
    for _ in range(20):
        add(x=GRID)
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, daemon.process.pid, os.WSTOPPED)
        with raises(Status.TIMEOUT):
            impatient.eval("x", x=GRID)
        job = add.submit(x=GRID)
        with raises(Status.TIMEOUT):
            job.wait(0.02)
        for wait in (job.wait, lambda: add(x=GRID)):
            threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                wait()
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    same(job.wait(), GRID + 1)
    same(add(x=GRID + 1), GRID + 2)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_another_thread_is_in_a_call(gpu):
    add, device, stop = gpu.prepare("x + 1"), gpu.device(GRID), threading.Event()

    def keep_busy():
        while not stop.is_set():
            same(add(x=device), GRID + 1)

    def child():
        same(add(x=GRID), GRID + 1)
        with raises(Status.GONE):
            add(x=device)

    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(keep_busy)
        children = [multiprocessing.get_context("fork").Process(target=child) for _ in range(10)]
        for process in children:
            process.start()
        for process in children:
            process.join(60)
        stop.set()
        busy.result()
    assert [process.exitcode for process in children] == [0] * 10


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_the_same_shared_arrays(gpu):
    x = gpu.shared(4)
    x[:] = 1

    def child():
        assert x.sum() == 4 == gpu.eval("sum(x)", x=x)
        gpu.prepare("x + 1").submit(x=x, out=x).wait()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    same(x, np.full(4, 2, np.float32))


def test_a_pickled_connection_connects_anew(gpu):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        same(pool.apply(gpuops.Connection.eval, (gpu, "x + 1", {"x": GRID})), GRID + 1)


def test_bf16_without_ml_dtypes_says_what_to_do(daemon):
    code = "import sys; sys.modules['ml_dtypes'] = None; import gpuops\n"
    code += "gpuops.connect().eval('astype(x, bf16)', x=[1.0])"
    env = {**os.environ, "GPUOPS_SOCKET": daemon.socket, "PYTHONPATH": str(PRIVATE / "python")}
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "install ml_dtypes" in done.stderr


@pytest.mark.toolkit
def test_compiling(gpu):
    source = '#include "n.h"\n__global__ void f(int *x) { int unused; *x = N + M; }'
    options = {"arch": "sm_80", "headers": {"n.h": "#define N 1200"}}
    with pytest.warns(gpuops.CompilerWarning, match="unused"):
        assert b"1234" in gpu.compile(source, defines={"M": 34}, **options)
    with raises(Status.COMPILE_FAILED, '"M" is undefined'):
        gpu.compile(source, "cubin", **options)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [100, 1 << 20])
def test_a_kernels_arrays_are_copied_as_marked(gpu, length):
    source = """struct step { int by; };
    __global__ void f(int *in, int *inout, int *out, step s, int n) {
        int i = blockIdx.x * blockDim.x + threadIdx.x;
        if (i < n) { inout[i] += in[i]; out[i] += s.by; in[i] = -1; }
        if (i == 0) printf("ran");
    }"""
    x, y, z = (np.full(2 * length, n, np.int32) for n in (1, 2, 3))
    step = np.array([(7,)], [("by", np.int32)])[0]
    arguments = gpuops.In(x[:length]), y[::2], gpuops.Out(z[:length]), step, length
    assert "ran" in gpu.kernel(source, "f")(*arguments, grid=-(-length // 256), block=256)
    assert (x == 1).all() and (y.reshape(-1, 2) == [3, 2]).all()
    assert (z.reshape(2, -1) == [[7], [3]]).all()


@pytest.mark.skipif(bool(os.environ.get("GPUOPS_SANITIZE")), reason="builds without a sanitizer")
def test_pip_installs_it_with_the_library_inside(daemon, tmp_path):
    pytest.importorskip("scikit_build_core")
    if not shutil.which("protoc-gen-c"):
        pytest.skip("needs protobuf-c to build")
    install = [sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation"]
    install += ["--no-deps", "--target", tmp_path / "site", ROOT / "client/python"]
    subprocess.run(install, check=True)
    code = "import gpuops; print(gpuops.connect().eval('x * 2', x=[21]), gpuops.__file__)"
    env = {**os.environ, "GPUOPS_SOCKET": daemon.socket, "PYTHONPATH": str(tmp_path / "site")}
    printed = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert printed == f"[42] {tmp_path}/site/gpuops/__init__.py\n"
    assert (tmp_path / "site/gpuops/py.typed").exists()
