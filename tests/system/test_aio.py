"""gpuops.aio and gevent: calls that wait without stopping the loop."""

import asyncio
import contextvars
import gc
import inspect
import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref

import gpuops
import numpy as np
import pytest
from descriptor_store import handing_over
from harness import PRIVATE, Daemon
from kernel_harness import refused
from numpy.testing import assert_array_equal
from workloads import LONG, LONG_INPUT, exit_status, fork

pytest.importorskip("greenlet")
X = np.arange(5.0)


@pytest.fixture(scope="module")
def daemon():
    with Daemon() as started:
        yield started


def in_loop(daemon, test, **options):
    async def connect_and_test():
        async with await gpuops.aio.connect(daemon.socket, **options) as gpu:
            await asyncio.wait_for(test(gpu), 60)

    asyncio.run(connect_and_test())


def jobs_of(daemon):
    return sum(client["jobs"] for client in daemon.query("clients")["clients"]) - 1


def descriptor_count():
    gc.collect()
    return len(os.listdir("/proc/self/fd"))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.005)


def test_every_kind_of_call(daemon):
    async def test(gpu):
        threads = threading.active_count(), len(os.listdir("/proc/self/task"))
        assert_array_equal(await gpu.eval("x * 2", x=X), X * 2)
        await gpu.put("rows", np.eye(3, dtype=np.float32))
        assert await gpu.append({"rows": [0, 0, 2]}) == 3
        await gpu.set("rows", [0], [[5, 0, 0]])
        assert (await gpu.search("rows", [0, 0, 1], 1))[1].tolist() == [3]
        assert await gpu.named("rows").shape == (4, 3)
        assert await gpu.eval("sum(r)", r=await gpu.named("rows")) == 9
        assert (await gpu.get("rows")).generation == (await gpu.ls())[0]["generation"]
        await gpu.share("rows", "all")
        await gpu.remove("rows")
        with refused("NOT_FOUND"):
            await gpu.get("rows")

        large = np.arange(1 << 20)
        on_device, shared = await gpu.device(large), await gpu.shared(large.shape, "i64")
        doubled, _ = await gpu.eval("x * 2, x", x=on_device, place="device", out=(None, shared))
        assert_array_equal(await doubled.numpy(), 2 * shared)
        program = await gpu.prepare("x + n")
        jobs = [await program.submit(x=X, n=n) for n in range(3)]
        assert [(await job.wait())[0] for job in jobs] == [0, 1, 2]
        assert (await program(x=X, n=7))[1] == 8 and jobs[0].done()

        with pytest.raises(RuntimeError, match="would block the event loop"):
            np.asarray(doubled)
        assert_array_equal(await gpu.run(np.asarray, doubled), 2 * large)
        assert (threading.active_count(), len(os.listdir("/proc/self/task"))) == threads

    in_loop(daemon, test)


def test_no_method_is_missing():
    for name, blocking in inspect.getmembers(gpuops.Connection, inspect.isfunction):
        assert name.startswith("_") or getattr(gpuops.aio.Connection, name) is not blocking


def test_no_daemon_is_an_error(tmp_path):
    with refused("NO_DAEMON"):
        asyncio.run(gpuops.aio.connect(tmp_path / "socket"))


def test_the_loop_turns_while_the_daemon_is_stopped(daemon):
    async def test(gpu):
        large = np.arange(8 << 20)
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            calls = [gpu.eval("x + n", x=X, n=n) for n in range(250)]
            calls += [gpu.put("large", large)]
            calls += [gpu.eval(f"x + {n % 20}", x=X) for n in range(250)]
            tasks = list(map(asyncio.ensure_future, calls))
            for _ in range(20):
                await asyncio.sleep(0.001)
            assert not any(task.done() for task in tasks)
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        firsts = [result[0] for result in await asyncio.gather(*tasks) if result is not None]
        assert firsts == [*range(250), *(n % 20 for n in range(250))]
        assert_array_equal(await gpu.get("large"), large)
        await gpu.remove("large")

    in_loop(daemon, test)


def test_calls_that_prepare_first_keep_their_order(daemon):
    async def test(gpu):
        q = gpu.named("q")
        await gpu.define("f", "x + 10", ["x"])
        f = await gpu.function("f")
        calls = [gpu.put("q", 1), gpu.eval("q + 100", q=q), gpu.put("q", 2), f(q), gpu.put("q", 3)]
        assert (await asyncio.gather(*calls))[1::2] == [101, 12]
        await asyncio.gather(gpu.put("q", {"w": np.ones(3 << 20)}), gpu.put("q", 4))
        assert await pickle.loads(pickle.dumps(q)).numpy() == 4
        await asyncio.gather(gpu.remove("q"), gpu.remove("f"))

    in_loop(daemon, test)


@pytest.mark.parametrize("texts", [1, 1500])
def test_more_tasks_than_a_connection_may_have_expressions(daemon, texts):
    async def test(gpu):
        calls = [gpu.eval(f"n + {n % texts}", n=n) for n in range(1500)]
        assert await asyncio.gather(*calls) == [n + n % texts for n in range(1500)]

    in_loop(daemon, test)


def test_calls_behind_one_that_prepares_can_end_early(daemon):
    async def test(gpu):
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            calls = [gpu.eval("1"), gpu.put("never", 1), *(gpu.eval(f"{n}") for n in range(500))]
            first, second, *rest = map(asyncio.ensure_future, calls)
            await asyncio.sleep(0)
            second.cancel()
            first.cancel()
            errors = await asyncio.gather(*rest, return_exceptions=True)
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        assert {error.status for error in errors} == {gpuops.Status.TIMEOUT}
        assert first.cancelled() and await gpu.ls() == []

    in_loop(daemon, test, timeout=0.5)


def test_cancelling_a_task_cancels_its_job(daemon):
    async def test(gpu):
        for start in (gpu.eval, lambda text, x: gpu.eval(text, x=x, out=gpu.named("never"))):
            task = asyncio.create_task(start(LONG, x=LONG_INPUT))
            await until(lambda: jobs_of(daemon))
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            assert await gpu.eval("sum(x)", x=X) == 10
        assert await gpu.ls() == []

    in_loop(daemon, test)


def test_a_timeout_ends_the_call_and_not_the_connection(daemon):
    async def test(gpu):
        with refused("TIMEOUT"):
            await gpu.eval(LONG, x=LONG_INPUT)
        await until(lambda: not jobs_of(daemon))
        assert await gpu.eval("sum(x)", x=X) == 10

    in_loop(daemon, test, timeout=0.5)


def test_closing_waits_for_dropped_jobs(daemon):
    async def test(gpu):
        await (await gpu.prepare("x + 1")).submit(x=X, out=gpu.named("late"))

    in_loop(daemon, test)
    with daemon.connect() as gpu:
        assert_array_equal(gpu.get("late"), X + 1)
        gpu.remove("late")


@pytest.mark.parametrize("ending", ["timeout", "cancel", "cancel of the call"])
def test_closing_ends_although_the_daemon_is_stopped(start_daemon, ending):
    daemon = start_daemon()

    async def test():
        descriptors = descriptor_count()
        gpu = await gpuops.aio.connect(daemon.socket, timeout=2 if ending == "timeout" else None)
        program = await gpu.prepare("1")
        daemon.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, daemon.process.pid, os.WSTOPPED)
        if ending == "cancel of the call":
            await cancel(gpu.put("late", 1))
        else:
            await program.submit(out=gpu.named("late"))
        await (cancel(gpu.close()) if ending == "cancel" else gpu.close())
        assert rescue.is_alive()
        del gpu, program
        await until(lambda: descriptor_count() <= descriptors)

    async def cancel(call):
        task = asyncio.ensure_future(call)
        for _ in range(10):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()

    rescue = threading.Timer(20, daemon.process.send_signal, [signal.SIGCONT])
    rescue.start()
    try:
        asyncio.run(asyncio.wait_for(test(), 60))
    finally:
        rescue.cancel()
        daemon.process.send_signal(signal.SIGCONT)


def test_a_connection_outlives_its_loop_a_fork_and_a_pickle(daemon):
    gpu = asyncio.run(gpuops.aio.connect(daemon.socket))

    def total(connection=gpu):
        return int(asyncio.run(connection.eval("sum(x)", x=X)))

    assert exit_status(fork(total)) == total() == total(pickle.loads(pickle.dumps(gpu))) == 10


def test_tasks_go_on_through_a_handover(start_daemon):
    daemon = start_daemon()

    async def test(gpu):
        async def count():
            for _ in range(100):
                await gpu.eval("n + 1", n=gpu.named("n"), out=gpu.named("n"))

        await gpu.put("n", 0)
        counting = asyncio.gather(*(count() for _ in range(8)))
        await asyncio.sleep(0.01)
        with handing_over(daemon):
            daemon.process.send_signal(signal.SIGUSR2)
            await counting
        assert await gpu.get("n") == 800

    in_loop(daemon, test)


GEVENT = """
import os, signal, sys, gpuops, numpy as np
gpu = gpuops.connect(sys.argv[1])  # before the patch, as with gunicorn's --preload
program = gpu.prepare("x + n")
import gevent.monkey
gevent.monkey.patch_all()
import gevent

os.kill(int(sys.argv[2]), signal.SIGSTOP)
try:
    calls = [gevent.spawn(gpu.eval, "x + n", x=[1], n=n) for n in range(1100)]
    calls += [gevent.spawn(lambda n=n: program.submit(x=[1], n=n).wait()) for n in range(100)]
    with gevent.Timeout(0.05, False):
        gpu.query("status")
        sys.exit("a stopped daemon answered")
finally:
    os.kill(int(sys.argv[2]), signal.SIGCONT)
print(sum(int(call.get()[0]) for call in calls))
"""


def test_gevent_runs_other_greenlets_during_a_wait(daemon):
    pytest.importorskip("gevent")
    command = [sys.executable, "-c", GEVENT, daemon.socket, str(daemon.process.pid)]
    env = {**os.environ, "PYTHONPATH": str(PRIVATE / "python")}
    try:
        assert subprocess.check_output(command, env=env, timeout=60) == b"610600\n"
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_the_loop_watches_the_connection_only_while_it_has_jobs(daemon):
    async def test(gpu):
        loop, added = asyncio.get_running_loop(), []
        add_reader = loop.add_reader
        loop.add_reader = lambda *args: (added.append(args), add_reader(*args))
        for n in range(20):
            assert await gpu.eval("n + 1", n=n) == n + 1
        assert len(added) <= 1
        await asyncio.sleep(0)
        assert not loop.remove_reader(gpu.fileno())

    in_loop(daemon, test)


def test_a_call_has_its_tasks_context_and_keeps_nothing(daemon):
    variable = contextvars.ContextVar("variable")

    async def test(gpu):
        async def ask(n):
            variable.set(n)
            x = np.arange(3)
            result = await gpu.run(lambda x: gpu.eval("x", x=x) + variable.get(), x)
            return result[0], weakref.ref(x), weakref.ref(result)

        for n, (first, *kept) in enumerate(await asyncio.gather(*map(ask, range(8)))):
            assert first == n and [each() for each in kept] == [None, None]

    in_loop(daemon, test)
