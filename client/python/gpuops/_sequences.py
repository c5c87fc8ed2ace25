"""Launches that run in order, as one job."""

from __future__ import annotations

from typing import TYPE_CHECKING

from . import _kernels, _programs
from ._errors import job_options

if TYPE_CHECKING:
    from collections.abc import Iterable

    from ._connection import Connection
    from ._kernels import Launch
    from ._programs import Job, Priority, Writes


class Sequence:
    """Made by `Connection.sequence`. It can run any number of times."""

    def __init__(self, connection: Connection, launches: Iterable[Launch]) -> None:
        self._connection = connection
        self.launches = tuple(launches)
        for launch in self.launches:
            if not isinstance(launch, _kernels.Launch):
                given = type(launch).__name__
                raise TypeError(f"a sequence takes what `Kernel.bind` gives, not {given}")

    def __call__(self, *, priority: Priority = "interactive", deadline: float | None = None) -> str:
        """Runs the launches, and gives what they printed."""
        launches, writes = self._lower(None)
        options = job_options(priority, deadline)
        output: str = writes.collect(self._connection._session.run_sequence(launches, options))
        return output

    def submit(self, *, priority: Priority = "interactive", deadline: float | None = None) -> Job:
        launches, writes = self._lower(self._connection)
        handle = self._connection._session.submit_sequence(
            launches, job_options(priority, deadline)
        )
        return _programs.Job(self._connection, handle, writes)

    def _lower(self, submitter: Connection | None) -> tuple[tuple[object, ...], Writes]:
        writes = _kernels.KernelWrites()
        lowered = []
        for kernel, args, symbols, geometry in self.launches:
            writes.earlier_count = len(writes.targets)
            arguments = kernel._arguments(args, symbols, writes, submitter)
            lowered.append((kernel._handle, *arguments, geometry))
        return tuple(lowered), writes

    def __repr__(self) -> str:
        return f"Sequence({[launch.kernel.name for launch in self.launches]})"
