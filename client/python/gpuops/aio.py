"""gpuops for asyncio: the same methods, awaited.

gpu = await gpuops.aio.connect()
doubled = await gpu.eval("a * 2", a=numpy.arange(100))

Each call runs the blocking method in a greenlet, which is set aside wherever it would wait.
"""

from __future__ import annotations

import asyncio
import functools
import inspect
import os
from typing import TYPE_CHECKING, Any, TypeVar

import greenlet

from . import _connection
from ._arrays import Member, Named
from ._waiting import Waiters

if TYPE_CHECKING:
    from collections.abc import Callable, Generator, Hashable

    from . import _core
    from ._waiting import Callback

__all__ = ["Connection", "connect"]

_Result = TypeVar("_Result")
# These ask the daemon nothing.
_IMMEDIATE = {"named", "fileno", "process", "done", "bind", "sequence", "__getitem__"}
# Python needs their answers at once, so they cannot be awaited.
_BLOCKING = {"__array__", "__bool__", "__len__", "__copy__", "__dlpack__", "__dlpack_device__"}
_WOULD_BLOCK = "this would block the event loop: use await gpu.run(function, ...)"


class _Call(greenlet.greenlet):
    """It switches to its parent with a future to await."""


async def _run(function: Callable[..., _Result], /, *args: Any, **keywords: Any) -> _Result:
    call = _Call(function)
    call.gr_context = greenlet.getcurrent().gr_context
    outcome = call.switch(*args, **keywords)
    while not call.dead:
        try:
            await outcome
        except BaseException as error:
            outcome = call.throw(type(error), error, error.__traceback__)
        else:
            outcome = call.switch()
    result: _Result = _made_async(outcome)
    return result


class _AsyncioWaiters(Waiters):
    def current_loop(self) -> Hashable:
        return asyncio.get_running_loop()

    def watch(self, descriptor: int, on_readable: Callback) -> Callback:
        loop = asyncio.get_running_loop()
        loop.add_reader(descriptor, on_readable)
        return functools.partial(loop.remove_reader, descriptor)

    def wait(self, job: _core.Handle, seconds: float | None) -> None:
        call = greenlet.getcurrent()
        if not isinstance(call, _Call) or call.parent is None:
            raise RuntimeError(_WOULD_BLOCK)
        loop = asyncio.get_running_loop()
        future = loop.create_future()

        def wake() -> None:
            if not future.done():
                future.set_result(None)

        self.on_end(job, wake)
        timer = None if seconds is None else loop.call_later(seconds, wake)
        try:
            call.parent.switch(future)
        finally:
            if timer:
                timer.cancel()

    def finish(self) -> None:
        """Waits for every job."""
        while self._callbacks and self._process == os.getpid():
            self.wait(next(reversed(self._callbacks)), None)


def _awaited(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def start(*args: Any, **keywords: Any) -> Any:
        if isinstance(greenlet.getcurrent(), _Call):  # One blocking method calls another.
            return method(*args, **keywords)
        return _run(method, *args, **keywords)

    return start


def _only_in_run(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def check(*args: Any, **keywords: Any) -> Any:
        if not isinstance(greenlet.getcurrent(), _Call):
            raise RuntimeError(_WOULD_BLOCK)
        return method(*args, **keywords)

    return check


def _immediate(method: Callable[..., Any]) -> Callable[..., Any]:
    return functools.wraps(method)(lambda *args, **keys: _made_async(method(*args, **keys)))


def _itself(self: _Result) -> Generator[Any, None, _Result]:
    yield from ()
    return self


def _async_members(blocking: type) -> dict[str, Any]:
    members: dict[str, Any] = {"_is_async": True, "__await__": _itself}
    for name, member in inspect.getmembers(blocking):
        if name in _IMMEDIATE:
            members[name] = _immediate(member)
        elif name in _BLOCKING:
            members[name] = _only_in_run(member)
        elif name.startswith("_") and name != "__call__":
            continue
        elif inspect.isfunction(member):
            members[name] = _awaited(member)
        elif isinstance(member, property) and member.fget and issubclass(blocking, Named | Member):
            members[name] = property(_awaited(member.fget))
    return members


@functools.cache
def _async_class(blocking: type) -> type:
    return type(
        blocking.__name__, (blocking,), {"__module__": __name__, **_async_members(blocking)}
    )


def _made_async(result: Any) -> Any:
    """Programs, jobs, arrays on the device and the like get methods to await."""
    if type(result) is tuple:
        for each in result:
            _made_async(each)
    elif hasattr(result, "_connection") and not hasattr(result, "_is_async"):
        blocking: type = type(result)
        result.__class__ = _async_class(blocking)
    return result


if TYPE_CHECKING:
    _Methods = Any
else:
    _Methods = _async_class(_connection.Connection)


class Connection(_Methods):  # type: ignore[misc]
    """Made by `connect`. It has the methods of `gpuops.Connection`, for any number of tasks."""

    def __init__(self, *options: Any) -> None:
        super().__init__(*options, lazy=True)
        self._session.set_waiters(_AsyncioWaiters(self._session))

    async def run(
        self, function: Callable[..., _Result], /, *args: Any, **keywords: Any
    ) -> _Result:
        """Calls a function that uses this connection as a blocking one, such as `len`."""
        return await _run(function, *args, **keywords)

    async def close(self) -> None:
        """Waits for the jobs that are under way, and hangs up."""
        try:
            if waiters := self._session.waiters():
                await _run(waiters.finish)
        finally:
            self._hang_up()

    def __enter__(self) -> Connection:
        raise TypeError("use `async with` for a connection of gpuops.aio")

    async def __aenter__(self) -> Connection:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


async def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    device: int | None = None,
    label: str | None = None,
    timeout: float | None = None,
) -> Connection:
    """Like `gpuops.connect`."""
    connection = Connection(socket, device, label, timeout, False)
    await connection.query("status")
    return connection
