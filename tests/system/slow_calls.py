"""A daemon in which chosen library calls take as long as a test likes: see slow_calls.c."""

import contextlib

from harness import PRIVATE, Daemon, wait_until


class SlowDaemon(Daemon):
    def __init__(self, **options):
        super().__init__(**options)
        self.env["LD_PRELOAD"] = str(PRIVATE / "slow-calls.so")
        self.env["GPUOPS_SLOW_CALLS"] = str(self.folder)
        self.env["ASAN_OPTIONS"] = self.env.get("ASAN_OPTIONS", "") + ":verify_asan_link_order=0"

    @contextlib.contextmanager
    def holding(self, call):
        """No such call returns meanwhile. Gives a function that waits until one has been made."""
        sign = self.folder / f"{call}.waits"
        (self.folder / call).touch()
        try:
            yield lambda: wait_until(sign.exists, what=f"a call of {call}")
        finally:
            (self.folder / call).unlink()
            sign.unlink(missing_ok=True)
