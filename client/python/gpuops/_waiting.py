"""Waiting for jobs in an event loop, which runs other things meanwhile."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from ._errors import Error

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable
    from contextlib import AbstractContextManager

    from . import _core

    Callback = Callable[[], object]

TURN_TIMEOUT = "timed out waiting for gpuopsd, behind other calls on this connection"


class Waiters:
    """The jobs of one connection that someone waits for. A subclass supplies the loop."""

    def __init__(self, session: _core.Session) -> None:
        self._session = session
        self._forget()

    def _forget(self) -> None:
        self._process = os.getpid()
        self._callbacks: dict[_core.Handle, list[Callback]] = {}
        self._watchers: dict[Hashable, Callback] = {}

    def _notice_fork(self) -> None:
        if self._process != os.getpid():  # The parent's loops are not this process's to change.
            self._forget()

    def current_loop(self) -> Hashable:
        raise NotImplementedError

    def watch(self, descriptor: int, on_readable: Callback) -> Callback:
        """In the current loop. Gives what stops that."""
        raise NotImplementedError

    def wait(self, job: _core.Handle, seconds: float | None) -> None:
        """Until the job has ended, or for that long."""
        raise NotImplementedError

    def preparing(self, seconds: float | None) -> AbstractContextManager[object]:
        """See `Connection._preparing`. Waits no longer than that for another call's turn."""
        raise NotImplementedError

    def on_end(self, job: _core.Handle, callback: Callback) -> None:
        self._notice_fork()
        if (loop := self.current_loop()) not in self._watchers:
            self._watchers[loop] = self.watch(self._session.fileno(), self.advance)
        self._callbacks.setdefault(job, []).append(callback)

    def advance(self) -> None:
        try:
            self._session.process()
            ended = self._session.ended(self._callbacks)
        except Error:  # closed
            ended = list(self._callbacks)
        for job in ended:
            for callback in self._callbacks.pop(job, ()):
                callback()
        if not self._callbacks:
            self._watchers.pop(self.current_loop(), bool)()
