"""Prepared expressions, and jobs."""

from __future__ import annotations

import contextlib
import math
import os
import time
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _core
from ._arrays import DeviceArray, Named, is_plain, plain
from ._errors import Error, Status, choice, milliseconds

if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping
    from typing import Literal

    from numpy.typing import NDArray

    from ._connection import Connection

    Place = Literal["host", "device"]
    Priority = Literal["interactive", "batch"]
    Output = NDArray[Any] | DeviceArray | Named
    Outputs = Output | tuple[Output | None, ...] | None

# A wait lets go of the connection this often, so that other threads can submit and cancel.
_WAIT_SLICE_MS = 10


def job_options(priority: Priority, deadline: float | None) -> tuple[int, int] | None:
    if priority == "interactive" and deadline is None:
        return None
    return choice("priority", priority, ("interactive", "batch")), milliseconds(
        "deadline", deadline
    )


def outputs(out: Outputs) -> tuple[Output | None, ...]:
    return out if isinstance(out, tuple) else (out,)


class Writes:
    """Stands in for arrays that the library cannot write to as they lie, and copies back."""

    def __init__(self) -> None:
        self.targets: list[NDArray[Any]] = []
        self.copies: list[tuple[NDArray[Any], NDArray[Any]]] = []

    def target(self, array: NDArray[Any]) -> NDArray[Any]:
        if not array.flags.writeable:
            raise Error(Status.INVALID, "an array that is to be written to is read-only")
        self.targets.append(array)
        if is_plain(array):
            return array
        self.copies.append((array, plain(array)))
        return self.copies[-1][1]

    def collect(self, made: Any) -> Any:
        for array, copy in self.copies:
            array[...] = copy
        return made


class Results(Writes):
    """Where each of a job's results goes."""

    def __init__(self, connection: Connection, count: int, out: Outputs, place: Place) -> None:
        super().__init__()
        self._connection = connection
        self._out = (None,) * count if out is None else outputs(out)
        new = (None, ...)[choice("place", place, ("host", "device"))]
        self.places = tuple([new if given is None else self._place(given) for given in self._out])

    def _place(self, given: object) -> object:
        if isinstance(given, np.ndarray):
            return self.target(given)
        if isinstance(given, (DeviceArray, Named)):
            return given
        raise Error(Status.INVALID, f"`out` takes arrays, not {type(given).__name__}")

    def collect(self, made: tuple[Any, ...]) -> Any:
        super().collect(made)
        results = [
            DeviceArray(self._connection, new)
            if isinstance(new, _core.Handle)
            else (new if given is None else given)
            for given, new in zip(self._out, made, strict=True)
        ]
        return results[0] if len(results) == 1 else tuple(results)


class Job:
    """A submitted expression or kernel. Leave its arrays alone until `wait` or `done` says so."""

    def __init__(self, connection: Connection, handle: _core.Handle, writes: Writes) -> None:
        import threading

        self._connection = connection
        self._handle = handle
        self._writes = writes
        self._process = os.getpid()
        self._lock = threading.Lock()
        self._result: Any = None
        if writes.targets:
            connection._writers[self] = None

    def _poll(self, timeout_ms: int) -> bool:
        if self._process != os.getpid():
            raise Error(Status.GONE, "the job belongs to the process that submitted it")
        with self._lock:
            if self._result is None and (made := self._handle.wait(timeout_ms)) is not None:
                self._result = self._writes.collect(made)
                self._connection._writers.pop(self, None)
            return self._result is not None

    def wait(self, timeout: float | None = None) -> Any:
        """Gives the job's result or raises its error. A timeout does not end the job."""
        end = math.inf if timeout is None else time.monotonic() + timeout
        while not self._poll(math.ceil(min(max(end - time.monotonic(), 0) * 1e3, _WAIT_SLICE_MS))):
            if time.monotonic() >= end:
                raise Error(Status.TIMEOUT, f"the job did not end within {timeout} s")
        return self._result

    def done(self) -> bool:
        """Whether `wait` would return, or raise the job's error, at once."""
        try:
            return self._poll(0)
        except Error:
            return True

    def cancel(self) -> None:
        """Asks for the job to end early. `wait` tells whether it did."""
        self._handle.cancel()


def follow_writers(connection: Connection, values: Iterable[object]) -> None:
    """Waits for the jobs that write to these values, where a copy made here hides that from the
    library, which otherwise keeps the order of submission itself."""
    for job in list(connection._writers):
        if not job.done():
            break
        connection._writers.pop(job, None)
    arrays = [(value, is_plain(value)) for value in values if isinstance(value, np.ndarray)]
    for job in list(connection._writers):
        if any(
            np.may_share_memory(array, target)
            for array, seen_by_library in arrays
            if job._writes.copies or not seen_by_library
            for target in job._writes.targets
        ):
            with contextlib.suppress(Error):
                job.wait()


def run(
    connection: Connection,
    program: _core.Handle,
    args: dict[str, Any],
    out: Outputs,
    place: Place,
    options: tuple[int, int] | None,
) -> Any:
    if connection._writers:
        follow_writers(connection, (*args.values(), *outputs(out)))
    if out is None and place == "host":
        made = program.run((), args, None, options)
        return made[0] if len(made) == 1 else made
    if type(out) is np.ndarray and place == "host" and out.flags.carray and out.dtype.isnative:
        program.run((), args, (out,), options)
        return out
    results = Results(connection, program.result_count(), out, place)
    return results.collect(program.run((), args, results.places, options))


class Program:
    """A prepared expression. Its methods take the arguments of `Connection.eval`."""

    def __init__(self, connection: Connection, expression: str) -> None:
        self._connection = connection
        self._handle = connection._session.prepare(expression)
        self.expression = expression
        self.result_count = self._handle.result_count()

    def __call__(
        self,
        variables: Mapping[str, Any] | None = None,
        /,
        *,
        out: Outputs = None,
        place: Place = "host",
        priority: Priority = "interactive",
        deadline: float | None = None,
        **args: Any,
    ) -> Any:
        if variables is not None:
            args.update(variables)
        options = job_options(priority, deadline)
        return run(self._connection, self._handle, args, out, place, options)

    def submit(
        self,
        variables: Mapping[str, Any] | None = None,
        /,
        *,
        out: Outputs = None,
        place: Place = "host",
        priority: Priority = "interactive",
        deadline: float | None = None,
        **args: Any,
    ) -> Job:
        if variables is not None:
            args.update(variables)
        if self._connection._writers:
            follow_writers(self._connection, (*args.values(), *outputs(out)))
        results = Results(self._connection, self.result_count, out, place)
        handle = self._handle.submit((), args, results.places, job_options(priority, deadline))
        return Job(self._connection, handle, results)

    def __repr__(self) -> str:
        return f"Program({self.expression!r})"
