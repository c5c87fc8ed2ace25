"""The four named operations, from each place that an array can be in."""

import time

import numpy as np
import pytest
from harness import wait_until
from workloads import check_served


def test_mul2_prints_its_result(daemon):
    printed = daemon.ctl("run", "mul2", ",".join(map(str, range(100)))).stdout
    assert printed.split() == [str(2 * i) for i in range(100)]


def placed(gpu, place, values):
    if place == "shared":
        shared = gpu.shared(values.shape, values.dtype)
        shared[...] = values
        return shared
    return gpu.device(values) if place == "device" else values


@pytest.mark.parametrize("place", ["own", "shared", "device"])
@pytest.mark.parametrize("length", [0, 1, 65_536, 65_537, 5_000_001])
def test_increment(daemon, place, length):
    values = np.arange(length, dtype=np.int32)
    with daemon.connect() as gpu:
        result = gpu.eval("increment(x)", x=placed(gpu, place, values))
    np.testing.assert_array_equal(result, values + 1, strict=True)


@pytest.mark.parametrize("place", ["own", "shared", "device"])
@pytest.mark.parametrize(
    ("operation", "shape"),
    [("vector_add", (50_000,)), ("matrix_add", (32, 32)), ("matrix_add", (1000, 777))],
)
def test_addition(daemon, place, operation, shape):
    a, b = np.random.default_rng(1).random((2, *shape), np.float32)
    with daemon.connect() as gpu:
        result = gpu.eval(f"{operation}(a, b)", a=placed(gpu, place, a), b=placed(gpu, place, b))
    np.testing.assert_array_equal(result, a + b, strict=True)


@pytest.mark.gpu
def test_mul2_past_two_to_the_31_elements(daemon):
    length = 2**31 + 12_345
    with daemon.connect() as gpu:
        x = gpu.eval("astype(arange(n) % 101, i8)", n=length, place="device")
        doubled = gpu.eval("mul2(x)", x=x, place="device")
        for start in 0, 2**31 - 5000, length - 10_000:
            part = gpu.eval("y[start:start + 10000]", y=doubled, start=start)
            expected = (np.arange(start, start + 10_000) % 101).astype(np.int8) * np.int8(2)
            np.testing.assert_array_equal(part, expected, strict=True)
        assert gpu.eval("all(y == x + x)", x=x, y=doubled)


def test_repeating_a_request_sees_new_data(daemon):
    with daemon.connect() as gpu:
        for round_number in range(300):
            x = np.full(1024, round_number, np.int32)
            np.testing.assert_array_equal(gpu.eval("x + 1", x=x), x + 1)
            assert gpu.eval("sum(sort(x) + 1)", x=x) == 1024 * (round_number + 1)
        assert any(client["lane"] for client in gpu.query("clients")["clients"])


def test_warm_requests_take_nothing_from_the_driver(start_daemon):
    daemon = start_daemon()
    small, large = np.arange(1000.0), np.arange(2_000_000.0)

    def work():
        for _ in range(12):
            for x in small, large:
                assert gpu.eval("cumsum(x * 2)[-1], x + 1", x=x)[0] == 2 * x.sum()
        return daemon.counter("slabs_created"), daemon.counter("host_registrations")

    with daemon.connect() as gpu:
        assert work() == work()


def test_idle_clients_and_an_idle_daemon_cost_nothing(start_daemon):
    daemon = start_daemon()
    connections = [daemon.connect() for _ in range(20)]
    for gpu in connections:
        for i in range(30):
            assert gpu.eval("x + 1", x=np.array([i]))[0] == i + 1
    check_served(daemon)
    assert daemon.query("status")["memory"]["used"] == 0

    def sleeps():
        before = daemon.cpu_seconds("gpuops")
        time.sleep(0.3)
        return daemon.cpu_seconds("gpuops") - before < 0.001

    wait_until(sleeps, what="a sleeping daemon")
