"""The Python package gives the right value or an error, where Python has a default of its own."""

import collections
import copy
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import gpuops
import numpy as np
import pytest
from gpuops import Status
from kernel_harness import KERNELS, ONE, kernel_daemon
from test_python import GRID, raises, same

IDS = [2**63 + 5, 12345678901234567]
MASKED = np.ma.masked_greater([1.0, 99.0], 50)


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection
    with daemon.connect() as connection:
        for array in connection.ls():
            connection.remove(array["name"])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_device_array_has_its_own_memory(gpu, duplicate):
    first = gpu.device([1, 2])
    second = duplicate(first)
    first.write([7])
    same(first.numpy(), [7, 2])
    same(gpu.eval("x", x=second), [1, 2])


def test_handles_are_pickled_or_refused(gpu):
    gpu.put("x", GRID)
    program, named = pickle.loads(pickle.dumps((gpu.prepare("x + 1"), gpu.named("x"))))
    same(program(x=named), GRID + 1)
    with pytest.raises(TypeError, match="private"):
        pickle.dumps(gpu.device(GRID))
    for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="Job"):
            duplicate(program.submit(x=1))


def test_truth_and_comparison_are_the_value_or_an_error(gpu):
    gpu.put_all({"no": False, "grid": GRID})
    assert not gpu.eval("any(isnan(x))", x=GRID, place="device")
    assert gpu.device([3]) and not gpu.named("no")
    for array in (gpu.device(GRID), gpu.named("grid")):
        with pytest.raises(ValueError, match="truth"):
            bool(array)
        for text in ("x == x", "x != 0", "0 == x", "x < x", "1 in x", "len(x)", "float(x)"):
            with pytest.raises(TypeError):
                eval(text, {"x": array})
        assert {array: 1}[array] == 1


@pytest.mark.parametrize(
    "x", [[MASKED], ([MASKED], [MASKED]), [1.0, np.ma.masked], collections.deque([MASKED])]
)
def test_a_mask_is_refused_at_any_depth(gpu, x):
    for use in (
        lambda: gpu.eval("sum(x)", x=x),
        lambda: gpu.prepare("sum(x)").submit(x=x),
        lambda: gpu.device(x),
        lambda: gpu.put("x", x),
    ):
        with raises(Status.INVALID, "mask"):
            use()


def test_a_name_is_used_only_with_its_own_daemon(gpu, daemon, start_daemon, tmp_path):
    other = start_daemon().connect()
    gpu.put("v", [1])
    other.put("v", [1, 2, 3])
    foreign = other.named("v")
    for use in (
        lambda: gpu.eval("len(x)", x=foreign),
        lambda: gpu.eval("x", x=[5], out=foreign),
        lambda: gpu.put("w", foreign),
        lambda: gpu.device(foreign),
        lambda: gpu.search(foreign, [1.0], 1),
    ):
        with raises(Status.INVALID, "belongs to the daemon at"):
            use()
    with raises(Status.INVALID, "another connection"):
        gpu.eval("x", x=other.device([1]))
    (tmp_path / "link").symlink_to(daemon.socket)
    same(gpuops.connect(tmp_path / "link").eval("x", x=gpu.named("v")), [1])


def test_lists_of_integers_stay_exact(gpu):
    gpu.put("ids", IDS)
    gpu.append({"ids": [np.uint64(IDS[0]), np.int64(IDS[1])]})
    gpu.set("ids", [1, 0], tuple(IDS))
    assert gpu.get("ids").tolist() == IDS[::-1] + IDS
    same(gpu.eval("x", x=[IDS, np.array([1, 2])]), np.uint64([IDS, [1, 2]]))
    same(gpu.eval("x", x=[np.uint64(IDS[1]), -1]), np.int64([IDS[1], -1]))
    same(gpu.eval("x", x=[2**60, 0.5, np.inf]), [2.0**60, 0.5, np.inf])
    with raises(Status.INVALID, "12345678901234567 would be rounded"):
        gpu.append({"ids": [IDS[1], 2.0]})
    with raises(Status.INVALID, "holds both -1 and"):
        gpu.put("ids", [IDS[0], -1])
    endless = []
    endless.append(endless)
    with raises(Status.LIMIT, "nested"):
        gpu.put("ids", endless)


@pytest.mark.parametrize(("text", "advice"), [("i8", "'int8' or 'int64'"), ("u8", "'uint64'")])
def test_dtype_text_that_numpy_reads_otherwise_is_refused(gpu, text, advice):
    for make in (gpu.zeros, gpu.shared):
        with raises(Status.INVALID, advice):
            make(1, text)


def test_narrowing_stops_at_a_dtypes_ends(gpu):
    gpu.put_all({"halves": np.float16([1]), "bytes": np.uint8([1]), "longs": [1]})
    for name, value in (("halves", 70000), ("halves", -7e4), ("bytes", 256), ("longs", 2**63)):
        with raises(Status.INVALID, name):
            gpu.append({name: [value]})
        with raises(Status.INVALID, name):
            gpu.set(name, 0, value)
    gpu.append({"halves": [65504, np.inf]})
    assert gpu.get("halves").tolist() == [1, 65504, np.inf]


def test_a_search_refuses_a_variable_that_its_filter_does_not_read(gpu):
    for where in (None, "keep"):
        with raises(Status.INVALID, "tenant"):
            gpu.search(
                GRID, GRID[0], 2, where=where, tenant=7, **({where: [True] * 4} if where else {})
            )


def test_a_variable_is_given_once(gpu):
    with raises(Status.INVALID, "'x' is given both"):
        gpu.eval("x", {"x": 1}, x=2)


def test_a_job_that_is_sent_again_has_the_inputs_that_it_was_given(start_daemon):
    daemon = start_daemon()
    gpu, x = daemon.connect(), np.zeros(4)
    program = gpu.prepare("x + 1")
    daemon.process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, daemon.process.pid, os.WSTOPPED)
    job = program.submit(x=x)
    x[:] = 7
    daemon.kill()
    daemon.start()
    same(job.wait(), np.ones(4))


def test_what_get_gives_has_a_generation_and_is_otherwise_plain(gpu):
    gpu.put_all({"x": GRID, "n": 1})
    x = gpu.get("x")
    (listed,) = [array["generation"] for array in gpu.ls() if array["name"] == "x"]
    assert x.generation == gpu.named("x").generation == listed
    for derived in (x + 1, -x, x @ x.T, x.sum(0), x[1:], x > 0, pickle.loads(pickle.dumps(x))):
        assert type(derived) is np.ndarray
    assert type(x.sum()) is np.float32 and type(gpu.get("n") + 1) is np.int64
    assert not hasattr(x.copy(), "generation") and repr(x) == repr(GRID)
    x += 1
    gpu.put("x", x, if_generation=x.generation)
    assert x.generation == listed != gpu.named("x").generation
    same(gpu.get("x"), GRID + 1)


def test_a_change_may_name_the_generations_that_it_expects(gpu):
    gpu.put_all({"a": [1], "b": [2]}, if_generation={"a": 0, "b": 0})
    old = {name: gpu.named(name).generation for name in "ba"}
    gpu.append({"a": 3, "b": 4}, if_generation=old)
    now = {name: gpu.named(name).generation for name in "ba"}
    for change in (
        lambda: gpu.put("a", [9], if_generation=0),
        lambda: gpu.put("a", [9], if_generation=old["a"]),
        lambda: gpu.append({"a": 9}, if_generation=old["a"]),
        lambda: gpu.set("a", [0], [9], if_generation=old["a"]),
        lambda: gpu.set({"a": [9], "b": [9]}, [0], if_generation=now | {"b": old["b"]}),
    ):
        with raises(Status.CHANGED):
            change()
    for wrong in (now["a"], {"a": now["a"]}, now | {"c": 1}, now | {"a": -1}):
        with raises(Status.INVALID, "if_generation"):
            gpu.append({"a": 9, "b": 9}, if_generation=wrong)
    gpu.set({"a": [5], "b": [6]}, [1], if_generation=now)
    assert (gpu.get("a").tolist(), gpu.get("b").tolist()) == ([1, 5], [2, 6])


def test_get_change_and_put_loses_no_update(gpu, daemon):
    def add(_):
        with daemon.connect() as own:
            added = 0
            while added < 50:
                try:
                    n = own.get("n")
                    own.put("n", n + 1, if_generation=n.generation)
                    added += 1
                except gpuops.Error as error:
                    assert error.status is Status.CHANGED

    gpu.put("n", 0)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(4)))
    assert gpu.get("n") == 200


@pytest.mark.parametrize("length", [4, 1 << 20])
def test_a_generation_is_that_of_the_values_read(gpu, daemon, length):
    gpu.put("x", np.zeros(length, np.int64))
    written, stop = {gpu.named("x").generation: 0}, threading.Event()

    def write():
        with daemon.connect() as own:
            while not stop.is_set():
                own.set("x", [0, -1], len(written))
                written[own.named("x").generation] = len(written)

    read = []
    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            for _ in range(200 if length == 4 else 10):
                x = gpu.get("x")
                assert x[0] == x[-1]
                read.append((x.generation, x[0]))
        finally:
            stop.set()
        writer.result()
    x = gpu.get("x")
    assert all(written[generation] == n for generation, n in [*read, (x.generation, x[0])])


@pytest.mark.toolkit
def test_a_kernel_refuses_what_it_would_misread():
    with kernel_daemon() as daemon, daemon.connect() as gpu:
        kernel, x = gpu.kernel(KERNELS, "scaled"), np.ones(1, np.float32)
        with raises(Status.INVALID, "list has no dtype"):
            kernel(x, symbols={"scale": [1.0]}, **ONE)
        with raises(Status.INVALID, "mask"):
            kernel(gpuops.In(MASKED.astype(np.float32)), **ONE)
        with pytest.raises(TypeError, match="Kernel"):
            copy.copy(kernel)
        kernel.submit(x, symbols={"scale": np.float32([3])}, **ONE).wait()
        assert x[0] == 3
