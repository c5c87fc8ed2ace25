"""Kernels' variables outlast a planned end of their sandbox, and a planned handover."""

import os
import signal
import time

import numpy as np
import pytest
from descriptor_store import hand_over
from harness import wait_until
from kernel_harness import ONE, connect_as, kernel_daemon, refused, sandbox_pids
from test_kernel_variables import COUNTING, SCALING, end_sandbox, result

pytestmark = pytest.mark.toolkit

MIB = 1 << 20
HISTORY = """
__device__ int history[%d];
__global__ void exchanged(int *x, int i) { int old = history[i]; history[i] = *x; *x = old; }
"""
ADDRESSES = """
__device__ int count;
%s
__global__ void counted(int *x) { *x = ++count + !where; }
"""


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trusted")
    (folder / "scaling.cu").write_text(SCALING)
    (folder / "counting.cu").write_text(COUNTING)
    sections = f"[user {os.geteuid()}]\ntrusted = yes\n"
    options = {"sandbox_idle_seconds": 1, "max_sandboxes": 1, "trusted_folder": folder}
    with kernel_daemon(sections=sections, **options) as shared:
        yield shared


@pytest.fixture
def gpu(daemon):
    with daemon.connect() as connection:
        yield connection


def exchange(kernel, value, index):
    x = np.int32([value])
    kernel(x, index, **ONE)
    return x[0]


def pinned_bytes(daemon):
    users = daemon.query("clients")["users"]
    return next(user["pinned_bytes"] for user in users if user["uid"] == os.geteuid())


@pytest.mark.parametrize("trusted", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_a_handover_keeps_variables(daemon, gpu, trusted):
    scaling, counting = ("scaling.cu", "counting.cu") if trusted else (SCALING, COUNTING)
    rows = gpu.kernel(scaling, "scaled_rows", trusted=trusted)
    columns = gpu.kernel(scaling, "scaled_columns", trusted=trusted)
    result(rows, scale=np.float32([3]))
    # This kernel is freed at once.
    assert result(gpu.kernel(counting, "counted", trusted=trusted), np.int32) == 1
    hand_over(daemon)
    hand_over(daemon)
    counted = gpu.kernel(counting, "counted_too", trusted=trusted)
    assert (result(rows), result(columns), result(counted, np.int32)) == (3, 3, 2)
    result(columns, scale=np.float32([4]))
    del rows
    hand_over(daemon)
    assert (result(columns), result(counted, np.int32)) == (4, 3)


def test_a_handover_keeps_what_is_lost_lost():
    """On a daemon of its own, whose sandbox does not go idle and save the variables meanwhile."""
    with kernel_daemon() as daemon, daemon.connect() as gpu:
        counted = gpu.kernel(COUNTING, "counted")
        result(counted, np.int32)
        end_sandbox(gpu)
        rows, own = gpu.kernel(SCALING, "scaled_rows"), gpu.kernel(SCALING, "scaled<2>")
        result(own, scale=np.float32([4]))
        with refused("GONE"):
            result(counted, np.int32)
        hand_over(daemon)
        assert result(own) == 4
        with refused("GONE", "another copy"):
            result(rows)
        assert result(gpu.kernel(COUNTING, "counted"), np.int32) == 1


def test_a_large_variable_is_saved_whole_and_charged(daemon, gpu):
    length = MIB + 3
    kernel, values = gpu.kernel(HISTORY % length, "exchanged"), np.arange(length, dtype=np.int32)
    kernel(np.int32([0]), 0, symbols={"history": gpu.device(values)}, **ONE)
    before = pinned_bytes(daemon)
    wait_until(lambda: not sandbox_pids(daemon))
    assert pinned_bytes(daemon) >= before + values.nbytes
    hand_over(daemon)
    places = [1, MIB // 4 - 1, MIB // 4, MIB // 2 + 1, length - 1]
    assert [exchange(kernel, -1, i) for i in places] == places
    assert pinned_bytes(daemon) < before + values.nbytes


def test_what_cannot_be_saved_keeps_an_idle_sandbox_and_is_missed_after_a_handover(daemon, gpu):
    large = gpu.kernel(HISTORY % (17 * MIB), "exchanged")
    pointer = gpu.kernel(ADDRESSES % "__device__ int *where;", "counted")
    inside = gpu.kernel(
        ADDRESSES % "__device__ struct { int *p; } s = {&count};\n#define where s.p", "counted"
    )
    constant = gpu.kernel(ADDRESSES % "__device__ int *const where = &count;", "counted")
    exchange(large, 7, 0)
    for kernel in pointer, inside, constant:
        result(kernel, np.int32)
    time.sleep(1.5)
    assert exchange(large, 8, 0) == 7
    hand_over(daemon)
    with refused("GONE", "'history' lost its value because it could not be saved"):
        exchange(large, 9, 0)
    for kernel, name in (pointer, "where"), (inside, "s"):
        with refused("GONE", f"{name}' lost its value because it could not be saved"):
            result(kernel, np.int32)
    assert result(constant, np.int32) == 2


def test_a_variable_over_the_quota_is_missed_and_the_others_are_kept():
    with kernel_daemon(pinned_memory="2M") as daemon, daemon.connect() as gpu:
        large, counted = gpu.kernel(HISTORY % MIB, "exchanged"), gpu.kernel(COUNTING, "counted")
        assert (exchange(large, 7, 0), result(counted, np.int32)) == (0, 1)
        hand_over(daemon)
        assert result(counted, np.int32) == 2
        with refused("GONE", "could not be saved"):
            exchange(large, 8, 0)


def test_a_client_may_leave_while_its_variables_are_being_read(daemon, gpu):
    counted = gpu.kernel(COUNTING, "counted")
    with daemon.connect() as leaving:
        exchange(leaving.kernel(HISTORY % MIB, "exchanged"), 7, 0)
        result(counted, np.int32)
        before = pinned_bytes(daemon)
        (pid,) = sandbox_pids(daemon)
        os.kill(pid, signal.SIGSTOP)
        wait_until(lambda: pinned_bytes(daemon) >= before + 4 * MIB)
    wait_until(lambda: pinned_bytes(daemon) < before)
    os.kill(pid, signal.SIGCONT)
    assert result(counted, np.int32) == 2


@pytest.mark.root
def test_a_sandbox_that_makes_way_keeps_its_variables(daemon, gpu):
    with connect_as(daemon, 5001) as other:
        kernels = [each.kernel(COUNTING, "counted") for each in (gpu, other)]
        assert [result(kernel, np.int32) for kernel in 2 * kernels] == [1, 1, 2, 2]


@pytest.mark.gpu
def test_static_and_managed_variables_are_saved(daemon, gpu):
    source = """
        static __device__ int in_file;
        namespace { __device__ int unnamed; }
        __managed__ int managed;
        __global__ void k(int *x) {
            static int own;
            *x = ++in_file + ++unnamed + ++managed + ++own;
        }
    """
    kernel = gpu.kernel(source, "k")
    assert result(kernel, np.int32) == 4
    hand_over(daemon)
    assert result(kernel, np.int32) == 8
