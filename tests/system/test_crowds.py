"""Where clients outnumber cores. The stand-in backend says that it is a GPU, so they take turns."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from kernel_harness import kernel_daemon
from slow_calls import SlowDaemon

pytestmark = pytest.mark.toolkit
CROWD = "bench", "add", "--clients", 3, "--duration", 0.2, "--warmup", 0


def daemon_on_one_core(**config):
    wrapper = "taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))
    return kernel_daemon(stand_in=True, kind=SlowDaemon, wrapper=wrapper, **config)


def test_the_daemon_yields_its_core_to_a_crowd():
    with daemon_on_one_core() as daemon, ThreadPoolExecutor() as pool:
        with daemon.holding("sched_yield") as wait_for_call:
            crowd = pool.submit(daemon.ctl, *CROWD)
            wait_for_call()
        assert crowd.result().returncode == 0


def test_the_daemon_does_not_yield_to_clients_that_sleep():
    with daemon_on_one_core(spin="no") as daemon, daemon.holding("sched_yield"):
        daemon.ctl(*CROWD, timeout=20)
        assert daemon.counter("lane_requests") > 0
