"""Arguments, isolation and supervision of sandboxes: on the GPU, or else on a stand-in backend."""

import contextlib
import errno
import os
import signal
import threading

import gpuops
import numpy as np
import pytest
from harness import BACKEND, wait_until
from kernel_harness import (
    ASSERT,
    BEHAVE,
    DAWDLE,
    KERNELS,
    ONE,
    OUT_OF_BOUNDS,
    TRAP,
    connect_as,
    is_alive,
    kernel_daemon,
    refused,
    sandbox_pids,
)

pytestmark = pytest.mark.toolkit
ALICE, BOB = 5001, 5002
# A sandbox takes most of a second to start on a GPU.
FAULTS = 2 if BACKEND == "cuda" else 10


@pytest.fixture(scope="module")
def daemon():
    with kernel_daemon() as shared:
        yield shared


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def doubles(gpu):
    x = np.arange(5, dtype=np.int32)
    gpu.kernel(KERNELS, "twice")(x, 5, **ONE)
    return x.tolist() == [0, 2, 4, 6, 8]


def address_of(gpu, array):
    address = np.zeros(1, np.uint64)
    gpu.kernel(KERNELS, "address_of")(array, address, **ONE)
    return address[0]


def peek(gpu, address):
    """None where the kernel faults."""
    value = np.zeros(1, np.int32)
    try:
        gpu.kernel(KERNELS, "peek")(address, value, **ONE)
    except gpuops.Error as error:
        assert error.status == gpuops.Status.KERNEL_FAULT, error
        return None
    return value[0]


def usage(daemon, uid):
    return next(user for user in daemon.query("clients")["users"] if user["uid"] == uid)


@pytest.mark.parametrize("count", [0, 1, 1000, 2_000_000])
def test_arrays_in_every_place(gpu, count):
    twice, values = gpu.kernel(KERNELS, "twice"), np.arange(count, dtype=np.int32)
    own, shared, device = values.copy(), gpu.shared(count, "i32"), gpu.device(values)
    shared[:] = values
    gpu.put("x", values)
    for array in (own, shared, device, gpu.named("x")):
        twice(array, count, **ONE)
        np.testing.assert_array_equal(np.asarray(array), values * 2)
    gpu.remove("x")


def test_memory_that_is_passed_twice_loses_no_write(gpu):
    double_into = gpu.kernel(KERNELS, "double_into")
    for x in (np.zeros(3, np.int32), np.zeros(1 << 20, np.int32), gpu.shared(3, "i32")):
        x[:2] = 3, 5
        double_into(x, x, **ONE)
        assert x[0] == 6
        with pytest.raises(gpuops.Error, match="overlap"):
            double_into(x[:2], x[1:], **ONE)
        double_into(x[:2], gpuops.In(x[1:]), **ONE)
        assert x[0] == 10


def test_in_is_not_copied_back_and_out_starts_zeroed(gpu):
    twice, x = gpu.kernel(KERNELS, "twice"), np.ones(3, np.int32)
    twice(gpuops.In(x), 3, **ONE)
    assert x.tolist() == [1, 1, 1]
    twice(gpuops.Out(x), 3, **ONE)
    assert x.tolist() == [0, 0, 0]


def test_a_named_array_that_has_grown_is_mapped_whole(gpu):
    twice, rows = gpu.kernel(KERNELS, "twice"), np.ones(700_000, np.int32)
    gpu.put("growing", rows[:4])
    twice(gpu.named("growing"), 4, **ONE)
    gpu.append({"growing": rows})
    twice(gpu.named("growing"), 4 + len(rows), **ONE)
    assert gpu.eval("sum(x)", x=gpu.named("growing")) == 16 + 2 * len(rows)
    gpu.remove("growing")


def test_scalars_take_their_parameters_types(gpu):
    widen, out = gpu.kernel(KERNELS, "widen"), np.zeros(5)
    widen(-128, 65535, -(2**40), 3, True, out, **ONE)
    assert out.tolist() == [-128, 65535, -(2**40), 3, 1]
    widen(np.int8(5), b"\x01\x01", np.int64(7), 0.1, False, out, **ONE)
    assert out.tolist() == [5, 257, 7, np.float32(0.1), 0]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((np.zeros(2, np.int64), 2), r"parameter 1 \(int\*\) takes i32, not i64"),
        ((np.zeros(2, np.int32),), "takes 2 arguments, not 1"),
        ((np.zeros(2, np.int32), 2.5), "takes an integer, not 2.5"),
        ((np.zeros(2, np.int32), 2**31), "cannot hold 2147483648"),
        ((np.zeros(2, np.int32), -(2**31) - 1), "cannot hold -2147483649"),
        ((np.zeros(2, np.int32), np.int64(2)), "takes i32, not i64"),
        ((np.zeros(2, np.int32), b"12345"), "takes 4 bytes, not 5"),
        ((np.zeros(2, np.int32), np.zeros(1, np.int32)), "is no pointer"),
        ((4096, 2), "is a pointer"),
    ],
)
def test_wrong_arguments_are_refused(gpu, args, message):
    with refused("INVALID", message):
        gpu.kernel(KERNELS, "twice")(*args, **ONE)


def test_symbols_are_never_silently_lost(gpu):
    first, second = gpu.kernel(KERNELS, "scaled"), gpu.kernel(KERNELS, "scaled")
    x = np.ones(1, np.float32)
    first(x, symbols={"scale": 3}, **ONE)
    second(x, **ONE)
    first(x, **ONE)
    first(x, symbols={"scale": gpu.device(np.float32([0.5]))}, **ONE)
    assert x[0] == 13.5
    with refused("NOT_FOUND", "no __constant__ or __device__ variable 'scales'"):
        first(x, symbols={"scales": 1}, **ONE)
    with refused("INVALID", "symbol 'scale' takes f32, not f64"):
        first(x, symbols={"scale": np.ones(1)}, **ONE)
    with refused("KERNEL_FAULT"):
        gpu.kernel(KERNELS, "misbehave")(TRAP, 0, **ONE)
    with refused("GONE", "'scale' lost its value"):
        first(x, **ONE)
    first(x, symbols={"scale": 2}, **ONE)
    assert x[0] == 27


def test_what_a_kernel_prints_goes_to_its_caller(gpu):
    say = gpu.kernel(KERNELS, "say")
    assert [line[:6] for line in say(2, **ONE).splitlines()] == ["line 0", "line 1"]
    flood = say(10_000, **ONE)
    assert flood.endswith("[the rest of the output is dropped]\n") and len(flood) < 300_000
    assert say(0, **ONE) == ""
    assert say(1, **ONE).count("\n") == 1


@contextlib.contextmanager
def bystanders(daemon, count):
    """Clients of another uid, which do checked work until the block ends."""
    stop, failures, rounds = threading.Event(), [], [0] * count

    def work(index, gpu):
        x = np.arange(1000, dtype=np.int32) + index
        try:
            with gpu:
                resident = gpu.device(x)
                while not stop.wait(0.002):
                    rounds[index] += 1
                    result = gpu.eval("a + b * n", a=x, b=resident, n=rounds[index])
                    np.testing.assert_array_equal(result, x + x * rounds[index])
                    assert index or doubles(gpu)
        except Exception as error:
            failures.append(error)

    connections = [connect_as(daemon, BOB) for _ in range(count)]
    threads = [threading.Thread(target=work, args=each) for each in enumerate(connections)]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: failures or min(rounds) > 1)
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert not failures


@pytest.mark.root
@pytest.mark.parametrize(
    ("how", "status", "message"),
    [
        (OUT_OF_BOUNDS, "KERNEL_FAULT", "illegal memory access|address space|sandbox died"),
        (ASSERT, "KERNEL_FAULT", "(?s)assert triggered.*Assertion `how != ASSERT` failed"),
        (TRAP, "KERNEL_FAULT", "trapped"),
        (DAWDLE, "DEADLINE", "deadline of 50 ms"),
    ],
    ids=["out of bounds", "assert", "trap", "deadline"],
)
def test_a_bad_kernel_harms_only_its_own_launch(daemon, how, status, message):
    with connect_as(daemon, ALICE) as gpu, bystanders(daemon, 8):
        misbehave, twice = gpu.kernel(KERNELS, "misbehave"), gpu.kernel(KERNELS, "twice")
        x = gpu.device(np.int32([1]))
        misbehave(BEHAVE, x, **ONE)
        started = daemon.counter("sandboxes_started")
        for _ in range(FAULTS):
            with refused(status, message):
                misbehave(how, x, deadline=0.05 if how == DAWDLE else None, **ONE)
            twice(x, 1, **ONE)
        assert x.numpy()[0] == 2**FAULTS
        assert daemon.counter("sandboxes_started") == started + FAULTS


@pytest.mark.root
def test_a_kernel_reaches_only_what_its_uid_may(daemon):
    secret = np.full(4, 0x5EC4E7, np.int32)
    with connect_as(daemon, ALICE) as alice, connect_as(daemon, BOB) as bob:
        private = alice.device(secret)
        address = address_of(alice, private)
        assert peek(alice, address) == secret[0]
        assert peek(bob, address) != secret[0]

        alice.put("x", secret)
        theirs = bob.named(f"{ALICE}/x")
        with pytest.raises(gpuops.Error):
            address_of(bob, theirs)
        alice.share("x", "all")
        with refused("KERNEL_FAULT"):
            bob.kernel(KERNELS, "twice")(theirs, 4, **ONE)
        np.testing.assert_array_equal(alice.get("x"), secret)

        for withdraw in (
            lambda: alice.share("x", "none"),
            lambda: alice.put("x", secret + 1),
            lambda: alice.remove("x"),
        ):
            alice.put("x", secret)
            alice.share("x", "all")
            address = address_of(bob, theirs)
            assert peek(bob, address) == secret[0]
            withdraw()
            assert peek(bob, address) != secret[0]


def test_a_sandbox_cannot_touch_the_daemon_or_its_files():
    with kernel_daemon(stand_in=True) as daemon, daemon.connect() as gpu:
        errors = np.zeros(8, np.int32)
        folder = np.frombuffer(bytes(daemon.folder) + b"\0", np.uint8)
        gpu.kernel(KERNELS, "trespass")(folder, errors, **ONE)
        assert errors.tolist() == [errno.EPERM] * 5 + [errno.EACCES] * 3


def test_a_sandbox_is_not_led_to_the_daemons_mps(tmp_path):
    env = {"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)}
    with kernel_daemon(stand_in=True, env=env) as daemon, daemon.connect() as gpu:
        x = np.ones(1, np.int32)
        gpu.kernel(KERNELS, "twice")(x, 1, **ONE)
        assert x == 2


def test_cancelling_ends_a_running_launch_and_spares_the_next(daemon, gpu):
    misbehave = gpu.kernel(KERNELS, "misbehave")
    misbehave(BEHAVE, 0, **ONE)
    with daemon.connect() as other:
        twice, x = other.kernel(KERNELS, "twice"), np.ones(1, np.int32)
        slow = misbehave.submit(DAWDLE, 0, **ONE)
        wait_until(
            lambda: "sandbox" in str([c["waiting_for"] for c in daemon.query("clients")["clients"]])
        )
        with refused("DEADLINE"):
            twice(x, 1, deadline=0.02, **ONE)
        waiting = twice.submit(x, 1, **ONE)
        slow.cancel()
        with refused("CANCELLED"):
            slow.wait()
        waiting.wait()
    assert x[0] == 2


def test_a_sandbox_that_is_killed_or_stopped_is_replaced(daemon, gpu):
    twice, x = gpu.kernel(KERNELS, "twice"), np.ones(1, np.int32)
    twice(x, 1, **ONE)
    for pid in sandbox_pids(daemon):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: daemon.query("status")["sandboxes"] == 0)
    twice(x, 1, **ONE)
    (pid,) = sandbox_pids(daemon)
    os.kill(pid, signal.SIGSTOP)
    with refused("DEADLINE"):
        twice(x, 1, deadline=0.1, **ONE)
    twice(x, 1, **ONE)
    assert x[0] == 8


def test_an_idle_sandbox_ends_and_none_outlives_the_daemon():
    with kernel_daemon(sandbox_idle_seconds=1, spin="no") as daemon, daemon.connect() as gpu:
        twice, x = gpu.kernel(KERNELS, "twice"), gpu.device(np.int32([1]))
        before = usage(daemon, os.geteuid())
        descriptors = len(os.listdir(f"/proc/{daemon.process.pid}/fd"))
        twice(x, 1, **ONE)
        during = usage(daemon, os.geteuid())
        assert during["device_bytes"] >= before["device_bytes"] + (64 << 20)
        assert during["gpu_seconds"] > before["gpu_seconds"]
        wait_until(lambda: daemon.query("status")["sandboxes"] == 0)
        assert usage(daemon, os.geteuid())["device_bytes"] == before["device_bytes"]
        # The slab keeps the descriptor that it was exported as, and the connection may gain a lane.
        wait_until(lambda: len(os.listdir(f"/proc/{daemon.process.pid}/fd")) <= descriptors + 2)
        twice(x, 1, **ONE)
        assert x.numpy()[0] == 4
        (pid,) = sandbox_pids(daemon)
        daemon.kill()
        wait_until(lambda: not is_alive(pid))


def test_freed_memory_comes_back_from_a_sandbox(daemon, gpu):
    twice = gpu.kernel(KERNELS, "twice")
    twice(0, 0, **ONE)
    before = usage(daemon, os.geteuid())
    with daemon.connect() as other:
        shared = other.shared(16 << 20, "i32")
        other.put("large", shared)
        for array in (shared, other.named("large")):
            other.kernel(KERNELS, "twice")(array, 1, **ONE)
        other.remove("large")
    del shared, array
    for key in ("device_bytes", "pinned_bytes"):
        wait_until(lambda key=key: usage(daemon, os.geteuid())[key] < before[key] + (32 << 20))
    assert sandbox_pids(daemon)


@pytest.mark.root
def test_uids_take_turns_at_too_few_sandboxes():
    with kernel_daemon(max_sandboxes=1) as daemon, bystanders(daemon, 1):
        with connect_as(daemon, ALICE) as gpu:
            assert doubles(gpu)
        assert daemon.counter("sandboxes_started") >= 2
        assert len(sandbox_pids(daemon)) <= 1


@pytest.mark.root
def test_the_operators_limits():
    sections = f"[user {BOB}]\ndevice_memory = 32M\n"
    with kernel_daemon(max_kernel_deadline_ms=50, sections=sections) as daemon:
        with daemon.connect() as gpu, refused("DEADLINE", "deadline of 50 ms"):
            gpu.kernel(KERNELS, "misbehave")(DAWDLE, 0, deadline=60, **ONE)
        with connect_as(daemon, BOB) as gpu, refused("LIMIT", "a sandbox takes"):
            gpu.kernel(KERNELS, "twice")(0, 0, **ONE)


def test_the_operator_can_turn_kernels_off(start_daemon):
    with start_daemon(backend="cpu", user_kernels="no").connect() as gpu:
        with refused("DENIED", "turned users' kernels off"):
            gpu.kernel(KERNELS, "twice")
        with refused("DENIED", "turned users' kernels off"):
            gpu.compile(KERNELS)


@pytest.mark.root
def test_a_daemon_with_no_privilege_serves_a_user_with_none():
    with kernel_daemon(uid=ALICE) as daemon, connect_as(daemon, BOB) as gpu:
        assert doubles(gpu)
        assert b".entry" in gpu.compile("#include <stdio.h>\n__global__ void k() {}")
        with connect_as(daemon, ALICE) as operator:
            assert BOB in [client["uid"] for client in operator.query("clients")["clients"]]
