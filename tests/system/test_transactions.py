"""No change to a name is lost or altered, and old versions cost those who hold them."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import gpuops
import numpy as np
import pytest
from harness import wait_until
from kernel_harness import DAWDLE, KERNELS, ONE, connect_as, kernel_daemon, refused
from wire import Wire, inline, status_name, to_numpy
from workloads import exit_status, fork, wait_for_device

MIB = 1 << 20
ALICE, BOB = 60001, 60002
ENDLESS = "sum(sin(x[:, None] * x[None, :]))"


def describe(wire, name):
    return wire.call(describe={"named": name}).values[0]


def used_by(daemon, uid):
    return next(u for u in daemon.query("clients")["users"] if u["uid"] == uid)["device_bytes"]


def jobs_on_device(daemon):
    return sum(client["waiting_for"] == "device" for client in daemon.query("clients")["clients"])


def test_jobs_that_read_and_write_a_name_lose_no_update(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as gpu:
        gpu.put("n", np.int64(0))

        def count():
            for _ in range(250):
                gpu.eval("n + 1", n=gpu.named("n"), out=gpu.named("n"))

        assert [exit_status(pid) for pid in [fork(count) for _ in range(4)]] == [0] * 4
        assert gpu.get("n") == 1000


def test_a_generation_guards_a_change_that_is_computed_in_the_client(start_daemon):
    daemon = start_daemon()

    def count(_):
        done = 0
        with Wire(daemon.socket) as wire:
            while done < 50:
                generation = describe(wire, "n").generation
                reply = wire.call(run={"expression": "n", "args": [{"name": "n", "named": "n"}]})
                values = [inline(to_numpy(reply.values[0]) + 1, "n")]
                reply = wire.ask(store={"values": values, "if_generations": [generation]})
                assert status_name(reply) in ("OK", "CHANGED")
                done += status_name(reply) == "OK"

    with daemon.connect() as gpu, ThreadPoolExecutor(4) as pool:
        gpu.put("n", np.int64(0))
        list(pool.map(count, range(4)))
        assert gpu.get("n") == 200


def test_a_generation_never_comes_back(start_daemon):
    daemon, seen = start_daemon(), []
    for _ in range(2):
        with Wire(daemon.socket) as wire:
            for _ in range(2):
                wire.call(store={"values": [inline([1], "x")], "if_generations": [0]})
                seen.append(describe(wire, "x").generation)
                for change in ({"mode": "APPEND"}, {"mode": "SET", "rows": inline([0])}, {}):
                    change["values"] = [inline([2], "x")]
                    for stale in (0, *seen[:-1]):
                        reply = wire.ask(store={**change, "if_generations": [stale]})
                        assert status_name(reply) == "CHANGED"
                    wire.call(store={**change, "if_generations": seen[-1:]})
                    seen.append(describe(wire, "x").generation)
                wire.call(remove={"named": "x"})
                reply = wire.ask(store={"values": [inline([1], "x")], "if_generations": seen[-1:]})
                assert "no longer exists" in reply.message
        daemon.kill()
        daemon.start()
    assert seen == sorted(set(seen))


def test_a_change_that_waits_for_a_name_can_be_cancelled(start_daemon):
    daemon = start_daemon()
    with daemon.connect() as gpu, Wire(daemon.socket) as slow, Wire(daemon.socket) as waiting:
        gpu.put("x", np.ones(MIB))
        run = {"expression": ENDLESS, "args": [{"name": "x", "named": "x"}]}
        endless = slow.send(run={**run, "results": [{"named": "y"}]})
        wait_for_device(daemon)
        append = {"mode": "APPEND", "values": [inline([2.0], "x")]}
        assert status_name(waiting.ask(store=append, deadline_ms=20)) == "DEADLINE"
        gpu.eval("len(x)", x=gpu.named("x"), out=gpu.named("length"))
        waiting.send(store=append)
        slow.send(cancel={"request": endless})
        assert waiting.receive()[1].first_row == gpu.get("length") == MIB


@pytest.mark.parametrize(
    ("dtype", "fits", "too_large"),
    [
        ("f16", np.float64(65519), np.float64(65520)),
        ("f16", np.float32(-np.inf), np.float32(-70000)),
        ("f16", np.uint16(65504), np.uint16(65535)),
        ("f32", np.float64(np.nan), np.float64(1e39)),
        ("bf16", np.float32(3e38), np.finfo(np.float32).max),
        ("i64", np.float64(-(2**63)), np.float64(2**63)),
        ("i64", np.uint64(2**63 - 1), np.uint64(2**63)),
        ("u64", np.float32(2**63), np.float32(2**64)),
        ("u64", np.int64(2**63 - 1), np.int64(-1)),
        ("i32", np.float32(-(2**31)), np.float32(2**31)),
    ],
)
def test_narrowing_is_checked_at_the_ends_of_a_dtype(daemon, dtype, fits, too_large):
    with daemon.connect() as gpu, Wire(daemon.socket) as wire:
        gpu.eval(f"zeros(1, {dtype})", out=gpu.named("ends"))
        for change in ({"mode": "APPEND"}, {"mode": "SET", "rows": inline([0])}):
            wire.call(store={**change, "values": [inline([fits], "ends")]})
            reply = wire.ask(store={**change, "values": [inline([too_large], "ends")]})
            assert status_name(reply) == "INVALID" and f"holds {dtype}" in reply.message
        stored = gpu.eval("astype(x, f64)", x=gpu.named("ends"))
        gpu.remove("ends")
    np.testing.assert_allclose(stored, [float(fits)] * 2, rtol=2**-8)


@pytest.mark.root
@pytest.mark.parametrize("grows", [False, True])
def test_a_reader_pays_for_the_old_versions_that_it_holds(start_daemon, grows):
    daemon = start_daemon(idle_slab_seconds=0)
    with contextlib.ExitStack() as stack:
        alice, *bobs = (stack.enter_context(connect_as(daemon, uid)) for uid in (ALICE, BOB, BOB))
        jobs = []
        for bob in bobs:
            alice.put("x", np.ones(2 * MIB))
            alice.share("x", "all")
            jobs.append(bob.prepare(ENDLESS).submit(x=bob.named(f"{ALICE}/x")))
            wait_until(lambda: len(jobs) == jobs_on_device(daemon))
        if grows:
            # Past its reserved addresses, so that the same slabs are mapped anew.
            alice.append({"x": alice.eval("zeros(32 << 20)", place="device")})
        alice.remove("x")
        wait_until(lambda: used_by(daemon, ALICE) == 0)
        assert used_by(daemon, BOB) >= 32 * MIB
        for job in jobs:
            job.cancel()
            with refused("CANCELLED"):
                job.wait()
        wait_until(lambda: used_by(daemon, BOB) == used_by(daemon, ALICE) == 0)


@pytest.mark.root
@pytest.mark.toolkit
def test_a_busy_sandbox_pays_for_the_old_versions_that_it_maps():
    with kernel_daemon(idle_slab_seconds=0) as daemon:
        alice, bob = connect_as(daemon, ALICE), connect_as(daemon, BOB)
        alice.put("x", np.ones(4 * MIB, np.int32))
        alice.share("x", "all")
        bob.kernel(KERNELS, "address_of")(bob.named(f"{ALICE}/x"), np.zeros(1, np.uint64), **ONE)
        launches = daemon.counter("kernel_launches")
        job = bob.kernel(KERNELS, "misbehave").submit(DAWDLE, 0, **ONE)
        wait_until(lambda: daemon.counter("kernel_launches") > launches)
        alice.remove("x")
        wait_until(lambda: used_by(daemon, ALICE) == 0)
        assert not job.done()
        job.wait()


@pytest.mark.toolkit
def test_a_kernel_that_may_write_a_name_is_a_change_to_it():
    with kernel_daemon() as daemon, daemon.connect() as gpu, Wire(daemon.socket) as wire:
        gpu.put("x", np.ones(4, np.int32))
        before = describe(wire, "x").generation
        gpu.kernel(KERNELS, "address_of")(gpu.named("x"), np.zeros(1, np.uint64), **ONE)
        assert describe(wire, "x").generation == before
        gpu.kernel(KERNELS, "twice")(gpu.named("x"), 4, **ONE)
        assert describe(wire, "x").generation > before
        launches = daemon.counter("kernel_launches")
        job = gpu.kernel(KERNELS, "misbehave").submit(DAWDLE, gpu.named("x"), **ONE)
        wait_until(lambda: daemon.counter("kernel_launches") > launches)
        change = {"mode": "SET", "rows": inline([0]), "values": [inline([7], "x")]}
        assert wire.ask(store=change, deadline_ms=200).status == gpuops.Status.DEADLINE
        job.wait()
