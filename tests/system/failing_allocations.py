"""Drives failing_allocations.c, which fails one chosen allocation of a program."""

import contextlib
import itertools
import mmap
import os

import numpy as np
from harness import PRIVATE


class Allocations:
    """For a daemon that has `options`, or another program that has `env`."""

    def __init__(self, folder):
        (folder / "countdown").write_bytes(bytes(8))
        with open(folder / "countdown", "r+b") as file:
            self.countdown = np.frombuffer(mmap.mmap(file.fileno(), 8), np.int64)
        self.env = {
            # A path in LD_PRELOAD cannot have spaces.
            "LD_PRELOAD": "failing-allocations.so",
            "LD_LIBRARY_PATH": os.pathsep.join(
                filter(None, [str(PRIVATE), os.getenv("LD_LIBRARY_PATH")])
            ),
            "GPUOPS_COUNTDOWN": str(folder / "countdown"),
            "ASAN_OPTIONS": os.environ.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0",
        }
        # The driver's own allocations are not ours to fail.
        self.options = {"backend": "cpu", "env": self.env, "idle_slab_seconds": 0}
        self.spare = 0

    @contextlib.contextmanager
    def failing(self, number):
        self.countdown[0] = number
        try:
            yield
        finally:
            self.spare, self.countdown[0] = int(self.countdown[0]), 0

    def in_turn(self, step=1):
        """Gives numbers for `failing`, until the work inside it makes fewer allocations.

        Slow work gives a step, which GPUOPS_ALLOCATIONS=all overrides."""
        for number in itertools.count(1, 1 if os.getenv("GPUOPS_ALLOCATIONS") == "all" else step):
            yield number
            if self.spare:
                return
