"""Prepared expressions, and jobs."""

from __future__ import annotations

import math
import os
import time
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from . import _core
from ._arrays import DeviceArray, Named
from ._connection import outputs, run
from ._errors import Error, Status, add_variables, choice, job_options
from ._values import is_plain, is_shared, plain, refuse_mask

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping
    from typing import Literal

    from numpy.typing import NDArray

    from ._connection import Connection

    Place = Literal["host", "device"]
    Priority = Literal["interactive", "batch"]
    Output = NDArray[Any] | DeviceArray | Named
    Outputs = Output | tuple[Output | None, ...] | None

# A wait lets go of the connection this often, so that other threads can submit and cancel.
_WAIT_SLICE_MS = 10


def _slice_ms(seconds: float) -> int:
    return _WAIT_SLICE_MS if seconds * 1e3 >= _WAIT_SLICE_MS else math.ceil(max(seconds, 0) * 1e3)


def private_copy(connection: Connection, value: object) -> object:
    """A job that a restart cuts off is sent again, when the caller may have reused its input."""
    if type(value) is not np.ndarray and isinstance(value, (int, float, DeviceArray, Named, str)):
        return value
    if connection._writers:
        connection._follow_writers((value,), copying=True)
    array = value if type(value) is np.ndarray else plain(value)
    return array if array.base is not None and is_shared(array) else array.copy()


class Writes:
    """Stands in for arrays that the library cannot write to as they lie, and copies back."""

    def __init__(self) -> None:
        self.targets: list[NDArray[Any]] = []
        self.copies: list[tuple[NDArray[Any], NDArray[Any]]] = []

    def target(self, array: NDArray[Any]) -> NDArray[Any]:
        if not array.flags.writeable:
            raise Error(Status.INVALID, "an array that is to be written to is read-only")
        refuse_mask(array)
        array = np.asarray(array)
        self.targets.append(array)
        if is_plain(array):
            return array
        self.copies.append((array, plain(array)))
        return self.copies[-1][1]

    def wrap(self, made: Any) -> Any:
        """What the caller gets for what the extension gave."""
        return made

    def collect(self, made: Any) -> Any:
        for array, copy in self.copies:
            array[...] = copy
        return self.wrap(made)

    def hides_order(self, array: NDArray[Any], copied: bool) -> bool:
        """Whether this writes to the array, where a copy keeps the library from seeing so."""
        return (copied or bool(self.copies)) and any(
            np.may_share_memory(array, target) for target in self.targets
        )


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

    def wrap(self, made: tuple[Any, ...]) -> Any:
        results = [
            DeviceArray(self._connection, new)
            if isinstance(new, _core.Handle)
            else (new if given is None else given)
            for given, new in zip(self._out, made, strict=True)
        ]
        return results[0] if len(results) == 1 else tuple(results)


class Job:
    """A submitted expression or kernel. Until it ends, it owns its shared and written arrays."""

    # The extension records the job's end in one step. What is kept here can be made again, so an
    # exception or another call may come between any two lines.
    def __init__(self, connection: Connection, handle: _core.Handle, writes: Writes) -> None:
        self._connection = connection
        self._handle = handle
        self._writes = writes
        self._process = os.getpid()
        self._result: Any = None
        self._on_error: Callable[[Error], None] | None = None
        if writes.targets:
            connection._writers[self] = None
        if waiters := connection._session.waiters():  # so that the loop moves it on
            waiters.follow(handle, waiters.current_loop())

    def _ends_within(self, seconds: float) -> bool:
        end = time.monotonic() + seconds
        waiters = self._connection._session.waiters()
        while self._process == os.getpid():
            if self._handle.poll(0 if waiters else _slice_ms(seconds), self._writes.copies):
                break
            if (seconds := end - time.monotonic()) <= 0:
                return False
            if waiters:
                waiters.wait(self._handle, None if seconds == math.inf else seconds)
        self._connection._writers.pop(self, None)
        return True

    def wait(self, timeout: float | None = None) -> Any:
        """Gives the job's result or raises its error. A timeout does not end the job."""
        if not self._ends_within(math.inf if timeout is None else timeout):
            raise Error(Status.TIMEOUT, f"the job did not end within {timeout} s")
        if self._process != os.getpid():
            raise Error(Status.GONE, "the job belongs to the process that submitted it")
        if self._result is None:
            try:
                self._result = self._writes.wrap(self._handle.outcome())
            except Error as error:
                if self._on_error:
                    self._on_error(error)
                raise
        return self._result

    def done(self) -> bool:
        """Whether `wait` would return, or raise the job's error, at once."""
        return self._ends_within(0)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Job cannot be copied or pickled: use its result")

    def cancel(self) -> None:
        """Asks for the job to end early. `wait` tells whether it did."""
        self._handle.cancel()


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
            add_variables(args, variables)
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
            add_variables(args, variables)
        args = {name: private_copy(self._connection, value) for name, value in args.items()}
        if self._connection._writers:
            self._connection._follow_writers(outputs(out))
        results = Results(self._connection, self.result_count, out, place)
        handle = self._handle.submit((), args, results.places, job_options(priority, deadline))
        return Job(self._connection, handle, results)

    def __reduce__(self) -> tuple[object, ...]:
        return Program, (self._connection, self.expression)

    def __repr__(self) -> str:
        return f"Program({self.expression!r})"
