"""Python threads that share a connection, or run beside one, while the daemon does not answer."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from kernel_harness import refused


@contextlib.contextmanager
def stopped(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, daemon.process.pid, os.WSTOPPED)
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def test_the_wait_for_a_turn_counts_towards_the_timeout(daemon):
    def wait(number):
        time.sleep(number * 0.03)
        start = time.monotonic()
        with refused("TIMEOUT"):
            gpu.eval("x + 1", x=1)
        return time.monotonic() - start

    with daemon.connect(timeout=0.5) as gpu:
        with stopped(daemon), ThreadPoolExecutor(8) as pool:
            seconds = list(pool.map(wait, range(8)))
        assert min(seconds) >= 0.5 and max(seconds) < 0.95
        assert gpu.eval("x + 1", x=1) == 2


def test_a_jobs_timeout_holds_while_another_thread_has_the_connection(daemon):
    with daemon.connect() as gpu, ThreadPoolExecutor(1) as pool:
        add = gpu.prepare("x + 1")
        with stopped(daemon):
            job = add.submit(x=1)
            other = pool.submit(add, x=2)
            time.sleep(0.1)
            with refused("TIMEOUT"):
                job.wait(0.1)
        assert (job.wait(), other.result()) == (2, 3)


@pytest.mark.parametrize("drops", [False, True])
def test_other_threads_run_while_a_connection_closes(daemon, drops):
    gpu = daemon.connect(timeout=10)
    add = gpu.prepare("x + 1")
    with stopped(daemon):
        add.submit(x=1, out=gpu.named("closing"))
        threading.Timer(0.2, daemon.process.send_signal, [signal.SIGCONT]).start()
        start = time.monotonic()
        if drops:
            del gpu, add
        else:
            gpu.close()
        assert time.monotonic() - start < 10, "the timer's thread did not run"
        with daemon.connect() as other:
            assert other.get("closing") == 2
            other.remove("closing")
