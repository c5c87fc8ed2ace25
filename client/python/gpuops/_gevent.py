"""Lets other greenlets run while a blocking call waits. Imported only once gevent has been."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

import gevent
import gevent.event
import gevent.lock
import gevent.monkey

from ._errors import Error, Status
from ._waiting import TURN_TIMEOUT, Waiters

if TYPE_CHECKING:
    from collections.abc import Hashable, Iterator

    from . import _core
    from ._waiting import Callback

_READ = 1


class GeventWaiters(Waiters[gevent.event.Event]):
    def _forget(self) -> None:
        super()._forget()
        self._turn = gevent.lock.RLock()

    @contextlib.contextmanager
    def preparing(self, seconds: float | None) -> Iterator[None]:
        self._notice_fork()
        turn = self._turn
        if not turn.acquire(timeout=seconds):
            raise Error(Status.TIMEOUT, TURN_TIMEOUT)
        try:
            yield
        finally:
            turn.release()

    def current_loop(self) -> Hashable:
        return gevent.get_hub()

    def watch(self, descriptor: int, on_readable: Callback) -> Callback:
        watcher = gevent.get_hub().loop.io(descriptor, _READ)
        watcher.start(on_readable)

        def stop() -> None:
            watcher.stop()
            watcher.close()

        return stop

    def call_soon(self, callback: Callback) -> None:
        gevent.get_hub().loop.run_callback(callback)

    def wake(self, waiters: list[gevent.event.Event]) -> None:
        for event in waiters:
            event.set()

    def wait(self, job: _core.Handle, seconds: float | None) -> None:
        ended = gevent.event.Event()
        self.follow(job, gevent.get_hub()).append(ended)
        ended.wait(seconds)


def may_switch() -> bool:
    """Not in the hub, and not in a program that has merely imported gevent."""
    current = gevent.getcurrent()
    return isinstance(current, gevent.Greenlet) or (
        current.parent is None and gevent.monkey.is_module_patched("socket")
    )
