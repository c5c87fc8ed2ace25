"""Fixtures of the system tests, which run the real programs on the CPU or the CUDA backend."""

import contextlib
import os
import signal

import pytest
from harness import BACKEND, PRIVATE, Daemon

REQUIREMENTS = {
    "gpu": (BACKEND == "cuda", "needs a GPU"),
    "toolkit": ((PRIVATE / "gpuops-cuda.so").exists(), "needs a build with the CUDA Toolkit"),
    "root": (os.geteuid() == 0, "needs root, to act as several users"),
}


def pytest_configure(config):
    # A script's background job starts with SIGINT ignored, and so would every child of the tests.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for name, (_, reason) in REQUIREMENTS.items():
        config.addinivalue_line("markers", f"{name}: {reason}")


def pytest_report_header():
    return f"gpuops backend: {BACKEND}"


def pytest_runtest_setup(item):
    for name, (met, reason) in REQUIREMENTS.items():
        if item.get_closest_marker(name) and not met:
            pytest.skip(reason)


@pytest.fixture(scope="module")
def daemon():
    """For tests that need no config of their own. No other file sees the names that they leave."""
    with Daemon() as shared:
        yield shared


@pytest.fixture
def start_daemon():
    with contextlib.ExitStack() as stack:
        yield lambda **options: stack.enter_context(Daemon(**options))
