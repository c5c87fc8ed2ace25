"""Signal handlers and finalizers that interrupt the Python package, and raise or call back in."""

import contextlib
import faulthandler
import gc
import os
import random
import signal
import subprocess
import sys
import threading

import gpuops
import numpy as np
import pytest
from gpuops import Status
from harness import PRIVATE
from test_python import GRID, raises, same

PACKAGE = os.path.dirname(gpuops.__file__)
LARGE = np.arange(1 << 17)


class InterruptError(Exception):
    pass


@pytest.fixture
def on_alarm():
    """Gives a function that sets the handler. pytest's time limit needs the same timer."""
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
    handler, timer = signal.getsignal(signal.SIGALRM), signal.setitimer(signal.ITIMER_REAL, 0)
    yield lambda action: signal.signal(signal.SIGALRM, lambda *_: action())
    signal.setitimer(signal.ITIMER_REAL, 0)
    signal.signal(signal.SIGALRM, handler)
    signal.setitimer(signal.ITIMER_REAL, *timer)
    faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def stopped(daemon):
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, daemon.process.pid, os.WSTOPPED)
        yield
    finally:
        daemon.process.send_signal(signal.SIGCONT)


def calls(gpu, n):
    """Each call, with the value that it must give however often it is made, and three jobs."""
    add, device, shared = gpu.prepare("x + n"), gpu.device(GRID), gpu.shared(GRID.shape)
    strided = np.zeros((6, 4), np.float32).T
    pair = gpu.prepare("x + n, x - n").submit(x=LARGE, n=n)
    writer = add.submit(x=GRID, n=n, out=strided)
    failing = gpu.prepare("x[i]").submit(x=GRID, i=[9])

    def failure():
        try:
            return failing.wait()
        except gpuops.Error as error:
            return error.status

    def change():
        gpu.put("x", GRID)
        gpu.append({"x": GRID[0]})
        gpu.set("x", [4], [np.full(6, n)])
        return gpu.get("x")

    return (pair, writer, failing), [
        (pair.wait, (LARGE + n, LARGE - n)),
        (writer.wait, GRID + n),
        (failure, Status.INVALID),
        (lambda: gpu.eval("x * 2", x=strided), (GRID + n) * 2),
        (lambda: gpu.eval(f"x + {n}", x=LARGE), LARGE + n),
        (lambda: add(x=device, n=n, out=shared), GRID + n),
        (lambda: add.submit(x=device, n=n, place="device").wait().numpy(), GRID + n),
        (lambda: gpu.device([n, 2]).read(0, 1), [n]),
        (lambda: gpu.shared(3) + gpu.zeros(3).numpy(), [0, 0, 0]),
        (lambda: gpu.search(GRID, GRID[0], 2)[1], [3, 2]),
        (lambda: gpu.query("status").keys() == gpu.query("status").keys(), True),
        (change, [*GRID, [n] * 6]),
    ]


def reaction(gpu, jobs, chance):
    """What a handler does. Its answers are checked as the interrupted call's are."""

    def interrupt():
        raise InterruptError

    def call_back():
        assert gpu.eval("x + 1", x=[1]).tolist() == [2]
        for job in jobs[:2]:
            if job.done() or chance.random() < 0.5:
                assert np.asarray(job.wait()).dtype != object
        gc.collect(0)

    return chance.choice([interrupt, call_back])


@contextlib.contextmanager
def at_instruction(count, action):
    """Acts before the package's `count`th instruction, which covers more points than signals do."""

    def trace(frame, event, _):
        nonlocal count
        if not frame.f_code.co_filename.startswith(PACKAGE) or frame.f_code.co_name == "__del__":
            return None
        frame.f_trace_opcodes = True
        count -= event == "opcode"
        if event == "opcode" and count == 0:
            action()
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)


@pytest.mark.parametrize("by_signal", [False, True])
def test_each_call_can_be_interrupted_anywhere(start_daemon, on_alarm, by_signal):
    @contextlib.contextmanager
    def by_alarm(count, action):
        on_alarm(action)
        try:
            signal.setitimer(signal.ITIMER_REAL, count * 1e-6)
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    daemon, chance, acted = start_daemon(), random.Random(14), []
    gpu = daemon.connect()
    for n in range(100):
        jobs, checks = calls(gpu, n)
        chance.shuffle(checks)
        for call, expected in checks:
            react = reaction(gpu, jobs, chance)
            count = chance.randint(1, chance.choice([30, 150, 600]))
            try:
                with (by_alarm if by_signal else at_instruction)(
                    count, lambda react=react: (acted.append(react.__name__), react())
                ):
                    answer = call()
                assert np.array_equal(answer, expected)
            except InterruptError:
                pass
            except RuntimeError as error:  # only where the machine stalled
                assert by_signal and "signal handler" in str(error)
            assert np.array_equal(call(), expected)
    assert acted.count("interrupt") > 50 and acted.count("call_back") > 50


def test_a_handler_uses_the_job_that_is_waited_for(start_daemon, on_alarm):
    daemon, answers = start_daemon(), []
    gpu = daemon.connect()
    add = gpu.prepare("x + 1")

    def handler():
        answers.append(job.done())
        daemon.process.send_signal(signal.SIGCONT)
        answers.append(job.wait())

    on_alarm(handler)
    with stopped(daemon):
        job = add.submit(x=GRID)
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        same(job.wait(), GRID + 1)
    assert answers[0] is False
    same(answers[1], GRID + 1)


def test_a_handler_inside_a_blocked_call_gets_an_error_but_may_close(start_daemon, on_alarm):
    daemon = start_daemon()
    gpu = daemon.connect()
    add = gpu.prepare("x + 1")
    with stopped(daemon):
        on_alarm(lambda: add(x=1))
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        with pytest.raises(RuntimeError, match="signal handler"):
            add(x=GRID)
        on_alarm(lambda: (gpu.close(), daemon.process.send_signal(signal.SIGCONT)))
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        same(add(x=GRID), GRID + 1)
    with raises(Status.INVALID, "closed"):
        add(x=GRID)


def test_the_collector_runs_finalizers_that_use_the_connection(daemon):
    gpu, answers = daemon.connect(), []

    class Owner:
        def __init__(self):
            self.cycle, self.array = self, gpu.device([1])
            self.job = gpu.prepare("x + 1").submit(x=self.array)

        def __del__(self):
            answers.append((self.job.wait().tolist(), gpu.eval("x", x=self.array).tolist()))

    thresholds = gc.get_threshold()
    try:
        for n in range(200):
            Owner()
            gc.set_threshold(1 + n % 20, 1, 1)
            same(gpu.prepare("x + 1").submit(x=GRID).wait(), GRID + 1)
            with raises(Status.INVALID):
                gpu.eval("x[9]", x=GRID)
            gc.set_threshold(*thresholds)
    finally:
        gc.set_threshold(*thresholds)
    gc.collect()
    assert answers == [([2], [1])] * 200


def test_threads_wait_for_one_job(daemon):
    gpu, strided = daemon.connect(), np.zeros((2, 1 << 16), np.int64).T
    job = gpu.prepare("x + 1").submit(x=strided, out=strided)
    threads = [threading.Thread(target=job.wait) for _ in range(4)]
    for thread in threads:
        thread.start()
    job.wait()[:] += 1
    for thread in threads:
        thread.join()
    assert (strided == 2).all()


EXITING = """
import gpuops, os, signal, sys, threading, time

class Owner:
    def __del__(self, write=os.write):
        try:
            self.gpu.remove("x")
        except Exception:
            write(1, b"refused ")
        self.gpu.close()
        write(1, b"closed")

sys.owner = Owner()
sys.owner.gpu = gpu = gpuops.connect(sys.argv[1])
program = gpu.prepare("x + 1")
os.kill(int(sys.argv[2]), signal.SIGSTOP)
time.sleep(0.1)
threading.Thread(target=program, args=[{"x": 1}], daemon=True).start()
time.sleep(0.1)
"""


def test_python_exits_while_a_daemon_thread_waits(start_daemon):
    daemon = start_daemon()
    command = [sys.executable, "-c", EXITING, daemon.socket, str(daemon.process.pid)]
    env = {**os.environ, "PYTHONPATH": str(PRIVATE / "python")}
    try:
        assert subprocess.check_output(command, env=env, timeout=30) == b"refused closed"
    finally:
        daemon.process.send_signal(signal.SIGCONT)
