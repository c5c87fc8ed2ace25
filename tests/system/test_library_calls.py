"""FFTs and factorisations are calls that cannot be cut. Others go on beside them."""

import os
import time
from pathlib import Path

import numpy as np
import pytest
from harness import BACKEND
from oracle import gpuops
from test_between_users import ALICE, BOB, connect_as
from workloads import wait_for_device

MODULES = "gpuops-cufft", "gpuops-cusolver"
SIDE = 3000 if BACKEND == "cuda" else 1100
# Too large for the quick queue.
BULK = f"sum(arange({1 << (27 if BACKEND == 'cuda' else 18)}) & 1) > 0"


@pytest.mark.gpu
def test_no_library_is_loaded_before_its_first_use(start_daemon):
    daemon = start_daemon()
    maps = Path(f"/proc/{daemon.process.pid}/maps")
    with daemon.connect() as gpu:
        gpu.eval("median(x @ x), uniform(1)", x=np.eye(3))
        assert not any(module in maps.read_text() for module in MODULES)
        gpu.eval("rfft(inv(x))", x=np.eye(3))
        assert all(module in maps.read_text() for module in MODULES)


def test_work_areas_count_against_the_quota(start_daemon):
    daemon = start_daemon(device_memory="16M", idle_slab_seconds=0)
    with daemon.leaving_nothing(), daemon.connect() as gpu:
        # Its operands take 6 MiB.
        with pytest.raises(gpuops.Error) as raised:
            gpu.eval("max(rfft(arange(400009.0)))")
        assert raised.value.status == gpuops.Status.LIMIT
        assert gpu.eval("max(rfft(arange(4.0)))") == 6


def test_the_tables_for_a_prime_length_count_too(start_daemon):
    """In f64 a GPU needs about 100 MB for this one without them."""
    text = "fft(ones((n, 2), f64))[0, 0]"
    with start_daemon(device_memory="160M").connect() as gpu:
        assert gpu.eval(text, n=1 << 20) == 1 << 20
        with pytest.raises(gpuops.Error, match="quota"):
            gpu.eval(text, n=1_000_003)


@pytest.mark.parametrize("lengths", [(600_011, 700_001, 600_011), (1_048_583,)])
def test_ffts_whose_tables_are_too_large_to_keep(daemon, lengths):
    with daemon.connect() as gpu:
        for length in lengths:
            x = np.random.default_rng(length).standard_normal(length)
            np.testing.assert_allclose(gpu.eval("irfft(rfft(x), len(x))", x=x), x, atol=1e-9)


def test_many_sizes_of_fft(daemon):
    """More than the GPU keeps plans for, and then each again."""
    with daemon.connect() as gpu:
        for n in [*range(2, 22)] * 2:
            assert gpu.eval("rfft(x)[0, 0]", x=np.ones(n, "f4")) == pytest.approx(n)


def test_a_large_batch_can_be_cancelled(daemon):
    with daemon.connect() as gpu:
        text = "sum(svd(broadcast_to(normal(1, (250, 250), f32), (200, 250, 250)))[1])"
        job = gpu.prepare(text).submit(deadline=0.3)
        with pytest.raises(gpuops.Error) as raised:
            job.wait()
        assert raised.value.status == gpuops.Status.DEADLINE
        assert gpu.eval("det([[3]])") == pytest.approx(3)


@pytest.mark.root
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="the CPU backend needs two workers")
def test_a_long_call_holds_up_only_other_calls(start_daemon):
    """A uid and a drain wait behind it, and it outlasts stuck_seconds. A third uid goes on."""
    daemon = start_daemon(stuck_seconds=1)
    with (
        daemon.connect() as gpu,
        connect_as(daemon, ALICE) as alice,
        connect_as(daemon, BOB) as bob,
    ):
        small = alice.prepare("inv([[4]])")
        small(), bob.eval(BULK)
        matrix = gpu.eval(f"normal(1, ({SIDE}, {SIDE}))", place="device")
        long = gpu.prepare("svd(a)[1][0]").submit(a=matrix)
        wait_for_device(daemon)
        # Until the long call has begun, these end at once.
        while True:
            waiting = small.submit()
            time.sleep(0.1)
            if not waiting.done():
                break
            assert not long.done()
        # Memory that was shared is unregistered only once the device has drained.
        with daemon.connect() as passing:
            passing.eval("sum(x)", x=passing.shared(1 << 20, "u1"))
        for _ in range(10):
            assert bob.eval(BULK)
        assert not long.done()
        assert waiting.wait() == 0.25
        assert long.wait() > 0
    assert "fatal" not in daemon.log()
