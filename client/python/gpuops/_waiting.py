"""Waiting for jobs in an event loop, which runs other things meanwhile."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Generic, TypeVar

from ._errors import Error

if TYPE_CHECKING:
    from collections.abc import Callable, Hashable
    from contextlib import AbstractContextManager

    from . import _core

    Callback = Callable[[], object]

TURN_TIMEOUT = "timed out waiting for gpuopsd, behind other calls on this connection"
_Waiter = TypeVar("_Waiter")
_forks: list[None] = []  # Its length tells of a fork, with no system call for each job.
os.register_at_fork(after_in_child=lambda: _forks.append(None))


class Waiters(Generic[_Waiter]):
    """The jobs of one connection that someone waits for. A subclass supplies the loop, and the
    waiters, such as futures."""

    def __init__(self, session: _core.Session) -> None:
        self._session = session
        self._forget()

    def _forget(self) -> None:
        self._forks = len(_forks)
        self._jobs: dict[_core.Handle, list[_Waiter]] = {}
        self._watchers: dict[Hashable, Callback] = {}

    def _notice_fork(self) -> None:
        if self._forks != len(_forks):  # The parent's loops are not this process's to change.
            self._forget()

    def current_loop(self) -> Hashable:
        raise NotImplementedError

    def watch(self, descriptor: int, on_readable: Callback) -> Callback:
        """In the current loop. Gives what stops that."""
        raise NotImplementedError

    def call_soon(self, callback: Callback) -> None:
        raise NotImplementedError

    def wake(self, waiters: list[_Waiter]) -> None:
        raise NotImplementedError

    def wait(self, job: _core.Handle, seconds: float | None) -> None:
        """Until the job has ended, or for that long."""
        raise NotImplementedError

    def preparing(self, seconds: float | None) -> AbstractContextManager[object]:
        """See `Connection._preparing`. Waits no longer than that for another call's turn."""
        raise NotImplementedError

    def follow(self, job: _core.Handle, loop: Hashable) -> list[_Waiter]:
        """Has the current loop move the job on. Gives the list of those to wake at its end."""
        self._notice_fork()
        if loop not in self._watchers:
            self._watchers[loop] = self.watch(self._session.fileno(), self.advance)
        return self._jobs.setdefault(job, [])

    def advance(self) -> None:
        try:
            self._session.process()
            ended = self._session.ended(self._jobs)
        except Error:  # closed
            ended = list(self._jobs)
        self.wake([waiter for job in ended for waiter in self._jobs.pop(job, ())])
        if not self._jobs:  # Those that were woken run first, and will often have new jobs.
            self.call_soon(self._stop_watching)

    def _stop_watching(self) -> None:
        if not self._jobs:
            self._watchers.pop(self.current_loop(), bool)()
