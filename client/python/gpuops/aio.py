"""gpuops for asyncio: the same methods, awaited.

gpu = await gpuops.aio.connect()
doubled = await gpu.eval("a * 2", a=numpy.arange(100))

Each call runs the blocking method in a greenlet, which is set aside wherever it would wait.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import threading
import time
from asyncio import AbstractEventLoop, Future, get_running_loop
from collections import deque
from typing import TYPE_CHECKING, Any, TypeVar

import greenlet
from numpy import ndarray

# Those that gpuops loads at first use too, so that the loop does not wait for their files.
from . import _collections, _connection, _functions, _kernels, _programs, _sequences  # noqa: F401
from ._arrays import Member, Named
from ._errors import Error, Status
from ._waiting import TURN_TIMEOUT, Waiters

if TYPE_CHECKING:
    import os
    from collections.abc import Callable, Generator, Hashable, Iterator

    from . import _core
    from ._waiting import Callback

__all__ = ["Connection", "connect"]

_Result = TypeVar("_Result")
# These ask the daemon nothing.
_IMMEDIATE = {"named", "fileno", "process", "done", "bind", "sequence", "__getitem__"}
# Python needs their answers at once, so they cannot be awaited.
_BLOCKING = {"__array__", "__bool__", "__len__", "__copy__", "__dlpack__", "__dlpack_device__"}
_MAX_IDLE_CALLS = 256
_current: Callable[[], Any] = greenlet.getcurrent
_WOULD_BLOCK = "this would block the event loop: use await gpu.run(function, ...)"


class _Call(greenlet.greenlet):
    """Runs blocking methods, one after another. It switches to its parent once it has set
    `awaited`, and when a method has ended."""

    __slots__ = ("awaited", "failure", "is_preparing", "is_running", "loop", "result", "work")
    parent: greenlet.greenlet
    awaited: Any  # a future
    loop: Any
    work: Any  # a function, its arguments and its keywords, or None once it has ended

    def __init__(self) -> None:
        super().__init__()
        self.result: Any = None
        self.failure: BaseException | None = None
        self.is_preparing = self.is_running = False

    @staticmethod
    def run() -> None:
        """Holds no reference to its greenlet, so that an idle one can be collected."""
        while True:
            _current().call_function().switch()

    def call_function(self) -> Any:
        self.is_running = True
        try:
            function, args, keywords = self.work
            self.result = function(*args, **keywords)
        except BaseException as error:  # for its own task, as another may have started it
            self.failure = error
        self.is_running, self.work = False, None
        return self.parent


class _Idle(threading.local):
    """Calls are kept for reuse, since Python maps and unmaps a stack for each new greenlet."""

    def __init__(self) -> None:
        self.calls: deque[_Call] = deque(maxlen=_MAX_IDLE_CALLS)


_idle = _Idle()


class _Order:
    """Keeps calls in order: while one is preparing its request, later ones wait to start."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        # For each loop, the call that is preparing, and then those that wait.
        self.queues: dict[AbstractEventLoop, deque[_Call]] = {}

    def enqueue(self, call: _Call) -> None:
        self.queues[call.loop].append(call)
        turn = call.awaited = call.loop.create_future()
        if self._timeout:
            error = Error(Status.TIMEOUT, TURN_TIMEOUT)
            timer = call.loop.call_later(
                self._timeout, lambda: None if turn.done() else turn.set_exception(error)
            )
            turn.add_done_callback(lambda _: timer.cancel())

    def update(self, call: _Call) -> None:
        """After the call has run, and so may have begun or finished preparing."""
        queue = self.queues.get(call.loop)
        if not queue and call.is_preparing:
            self.queues[call.loop] = deque([call])
        elif queue and queue[0] is call and not self._start_waiting(queue):
            del self.queues[call.loop]

    @staticmethod
    def _start_waiting(queue: deque[_Call]) -> bool:
        """Until one is preparing in turn. Waking their tasks instead would let others in first."""
        while not queue[0].is_preparing:
            queue.popleft()
            if not queue:
                return False
            if not (turn := queue[0].awaited).done():
                turn.set_result(None)
                queue[0].switch()
        return True


async def _run(
    order: _Order,
    function: Callable[..., _Result],
    args: tuple[Any, ...],
    keywords: dict[str, Any],
) -> _Result:
    """Every request takes this path, so it calls no Python function that it can do without."""
    idle, queues = _idle.calls, order.queues
    call = idle.pop() if idle else _Call()
    call.parent = current = _current()
    call.gr_context = current.gr_context
    call.loop, call.work = get_running_loop(), (function, args, keywords)
    if queues and queues.get(call.loop):
        order.enqueue(call)
    else:
        call.switch()
    while True:
        if queues or call.is_preparing:
            order.update(call)
        if not call.work:
            break
        if call.dead:  # A signal handler raised as another task started it.
            raise Error(Status.INTERRUPTED, "the call was interrupted")
        awaited = call.awaited
        try:
            await awaited
        except BaseException as error:
            if not call.is_running:
                awaited.cancel()
                raise
            call.throw(type(error), error, error.__traceback__)
        else:
            if call.is_running and call.awaited is awaited:
                call.switch()
    try:
        if call.failure:
            raise call.failure
        result: _Result = call.result
        return result if type(result) is ndarray else _made_async(result)
    finally:
        call.result = call.failure = call.awaited = call.loop = None
        if not call.dead:
            call.gr_context = None
            idle.append(call)


class _AsyncioWaiters(Waiters[Future[None]]):
    @contextlib.contextmanager
    def preparing(self, seconds: float | None) -> Iterator[None]:
        call = _current()
        if type(call) is not _Call:
            raise RuntimeError(_WOULD_BLOCK)
        was_preparing, call.is_preparing = call.is_preparing, True
        try:
            yield
        finally:
            call.is_preparing = was_preparing

    def current_loop(self) -> Hashable:
        return get_running_loop()

    def watch(self, descriptor: int, on_readable: Callback) -> Callback:
        loop = get_running_loop()
        loop.add_reader(descriptor, on_readable)
        return functools.partial(loop.remove_reader, descriptor)

    def call_soon(self, callback: Callback) -> None:
        get_running_loop().call_soon(callback)

    def wake(self, waiters: list[Future[None]]) -> None:
        for future in waiters:
            if not future.done():
                future.set_result(None)

    def wait(self, job: _core.Handle, seconds: float | None) -> None:
        call = _current()
        if type(call) is not _Call:
            raise RuntimeError(_WOULD_BLOCK)
        future = call.awaited = Future(loop=call.loop)
        self.follow(job, call.loop).append(future)
        timer = None if seconds is None else call.loop.call_later(seconds, self.wake, [future])
        try:
            call.parent.switch()
        finally:
            if timer:
                timer.cancel()

    def _unfinished(self) -> list[_core.Handle]:
        """Without those of calls that were cancelled or timed out."""
        self._notice_fork()
        self.advance()
        return list(self._jobs)

    def finish(self, seconds: float | None) -> None:
        """Waits for every job, or for that long."""
        end = time.monotonic() + (seconds or math.inf)
        while (jobs := self._unfinished()) and (left := end - time.monotonic()) > 0:
            self.wait(jobs[-1], left if seconds else None)

    def cancel_all(self) -> None:
        for job in self._unfinished():
            job.cancel()


def _awaited(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def start(*args: Any, **keywords: Any) -> Any:
        if type(_current()) is _Call:  # One blocking method calls another.
            return method(*args, **keywords)
        return _run(args[0]._order, method, args, keywords)

    return start


def _only_in_run(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def check(*args: Any, **keywords: Any) -> Any:
        if type(_current()) is not _Call:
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
    if issubclass(blocking, _programs.Job):
        # A job has its place already, and the calls that are ahead may be waiting for it.
        members["_order"] = property(lambda _: _Order(None))
    elif blocking is not _connection.Connection:
        members["_order"] = property(lambda self: self._connection._order)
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
            if type(each) is not ndarray:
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
        self._order = _Order(self._options[1])
        self._session.set_waiters(_AsyncioWaiters(self._session))

    async def run(
        self, function: Callable[..., _Result], /, *args: Any, **keywords: Any
    ) -> _Result:
        """Calls a function that uses this connection as a blocking one, such as `len`."""
        return await _run(self._order, function, args, keywords)

    async def close(self) -> None:
        """Waits for the jobs that are under way, and hangs up. The timeout ends that wait too."""
        if not (waiters := self._session.waiters()):
            return
        try:
            await _run(self._order, waiters.finish, (self._options[1],), {})
        finally:
            waiters.cancel_all()  # Hanging up would wait for them, and block the loop.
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
