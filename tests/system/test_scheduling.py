"""Order, deadlines, cancellation, fair shares and back-pressure."""

import collections
import contextlib
import os
import selectors

import gpuops
import numpy as np
import pytest
from harness import BACKEND, wait_until
from wire import Wire, inline, status_name, to_numpy
from workloads import LONG, LONG_INPUT, check_served, wait_for_device

# About a slice of work on either backend.
MEDIUM = {
    "expression": LONG,
    "args": [inline(LONG_INPUT[:: 64 if BACKEND == "cuda" else 128], "x")],
}


def status_of(job):
    with pytest.raises(gpuops.Error) as raised:
        job.wait()
    return raised.value.status


def test_jobs_take_effect_in_order_whatever_serves_them(daemon):
    with daemon.connect() as gpu:
        x = gpu.zeros(4, "i64")
        big = gpu.device(np.ones(3_000_000, np.int64))
        steps = gpu.prepare("x * 3 % 1000003"), gpu.prepare("x + sum(big)")
        jobs = [steps[i % 3 == 0].submit(x=x, big=big, out=x) for i in range(100)]
        expected = 0
        for i, job in enumerate(jobs):
            job.wait()
            expected = expected + 3_000_000 if i % 3 == 0 else expected * 3 % 1000003
        assert x.numpy().tolist() == [expected] * 4


def test_a_long_job_lets_others_through_and_can_be_cancelled(daemon):
    with daemon.connect() as gpu, Wire(daemon.socket) as other:
        program, x = gpu.prepare(LONG), gpu.device(LONG_INPUT)
        running, queued = program.submit(x=x), program.submit(x=x)
        wait_for_device(daemon)
        check_served(daemon)
        other.call(run=MEDIUM)
        assert not running.done()
        queued.cancel()
        running.cancel()
        assert status_of(running) == status_of(queued) == gpuops.Status.CANCELLED
        assert gpu.eval("x + 1", x=np.array([1]))[0] == 2


def test_a_deadline_ends_a_job(daemon):
    with daemon.connect() as gpu:
        job = gpu.prepare(LONG).submit(x=LONG_INPUT, deadline=0.05)
        assert status_of(job) == gpuops.Status.DEADLINE
        assert gpu.eval("x + 1", x=np.array([1]), deadline=60)[0] == 2


def test_an_array_freed_during_a_job_is_not_reused(daemon):
    x = LONG_INPUT[::16]
    with daemon.connect() as gpu, daemon.connect() as other:
        on_device = gpu.device(x)
        job = gpu.prepare(LONG).submit(x=on_device)
        del on_device
        scribbles = [other.device(np.full_like(x, np.nan)) for _ in range(5)]
        expected = np.sin(x[::500, None] * x).sum(axis=1)
        np.testing.assert_allclose(job.wait()[::500], expected, rtol=1e-4)
        assert np.isnan(scribbles[0].numpy()).all()


def race(groups, total):
    """Keeps every wire's queue full of equal jobs, and counts each group's among the first done."""
    done = collections.Counter()
    with selectors.DefaultSelector() as selector:
        for name, (wires, options) in groups.items():
            for wire in wires:
                selector.register(wire.socket, selectors.EVENT_READ, (name, wire, options))
                for _ in range(4):
                    wire.send(run=wire.job, **options)
        while done.total() < total:
            for key, _ in selector.select():
                name, wire, options = key.data
                assert status_name(wire.receive()[1]) == "OK"
                wire.send(run=wire.job, **options)
                done[name] += 1
    return {name: done[name] / done.total() for name in groups}


def racer(stack, daemon, uid=None):
    if uid:
        os.seteuid(uid)
    try:
        wire = stack.enter_context(Wire(daemon.socket))
    finally:
        os.seteuid(os.getuid())
    x = wire.call(run={**MEDIUM, "expression": "x", "results": [{"new_array": True}]}).values[0]
    wire.job = {"expression": f"sum({LONG})", "args": [{"name": "x", "array": x.array}]}
    return wire


@pytest.mark.root
def test_uids_share_evenly_however_many_connections_they_have(start_daemon):
    daemon = start_daemon(tier="interpreter")
    with contextlib.ExitStack() as stack:
        lone = [racer(stack, daemon, 60001)]
        crowd = [racer(stack, daemon, 60002) for _ in range(16)]
        shares = race({"lone": (lone, {}), "crowd": (crowd, {})}, 400)
    assert 0.25 < shares["lone"] < 0.75, "a share for each connection would be 0.06"


def test_batch_jobs_yield_and_do_not_starve(start_daemon):
    daemon = start_daemon(tier="interpreter")
    with contextlib.ExitStack() as stack:
        wires = [racer(stack, daemon) for _ in range(8)]
        shares = race({"batch": (wires[:4], {"priority": 1}), "interactive": (wires[4:], {})}, 400)
    assert 0 < shares["batch"] < 0.3


def test_a_client_that_never_reads_is_not_read_either(start_daemon):
    daemon = start_daemon()
    request = {"expression": "x + zeros(125000)", "args": [inline(np.ones(1), "x")]}
    with Wire(daemon.socket) as wire:
        wire.socket.settimeout(1)
        with pytest.raises(TimeoutError):
            for _ in range(1_000_000):
                wire.send(run=request)
        check_served(daemon)
        flooder = next(c for c in daemon.query("clients")["clients"] if c["jobs"] > 1)
        assert flooder["jobs"] <= 64
        assert flooder["requests"] < 20, "each reply that is held takes 1 MB"
        wire.socket.settimeout(60)
        for number in range(2, 100):
            received, reply = wire.receive()
            assert (received, to_numpy(reply.values[0]).sum()) == (number, 125_000)
    wait_until(lambda: daemon.query("status")["clients"] == 1)


def test_requests_wait_for_staging_rather_than_fail(daemon):
    x = np.arange(500_000)
    with contextlib.ExitStack() as stack:
        wires = [stack.enter_context(Wire(daemon.socket)) for _ in range(8)]
        for wire in wires:
            wire.send(run={"expression": "sort(-x)[::4]", "args": [inline(x, "x")]})
        for wire in wires:
            np.testing.assert_array_equal(to_numpy(wire.receive()[1].values[0]), -x[::-4])
