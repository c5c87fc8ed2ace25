"""The connection, which has a method for each thing that the daemon does."""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import os
import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

import gpuops

from . import _core
from ._arrays import BUNDLE, DEVICE, DLPACK_CPU, DLPACK_CUDA, SHARED, Bundle, DeviceArray, Named
from ._errors import (
    CompilerWarning,
    Error,
    Status,
    add_variables,
    choice,
    job_options,
    milliseconds,
    uint32,
)
from ._values import NAMES, dtype_number, is_plain, is_shared, plain

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence
    from typing import Literal, Self

    from numpy.typing import ArrayLike, DTypeLike, NDArray

    from ._collections import Collection, ColumnType
    from ._functions import Function
    from ._kernels import Code, Defines, Kernel, Launch, Module
    from ._programs import Job, Output, Outputs, Place, Priority, Program
    from ._sequences import Sequence as LaunchSequence

    Generations = int | Mapping[str, int] | None

_PUT, _PUT_IF_ABSENT, _APPEND, _SET = range(4)
_RECENT_PROGRAMS = 128


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    device: int | None = None,
    label: str | None = None,
    timeout: float | None = None,
    spin: bool = True,
) -> Connection:
    """Connects to gpuopsd.

    The socket is `socket`, else $GPUOPS_SOCKET, else that of GPU `device` or $GPUOPS_DEVICE, else
    the default. `label` is what `gpuopsctl clients` shows. `timeout` bounds each blocking call, in
    seconds. Without `spin`, a wait sleeps at once.
    """
    return Connection(socket, device, label, timeout, spin)


def _shape(shape: int | Sequence[int]) -> tuple[int, ...]:
    return (int(shape),) if isinstance(shape, (int, np.integer)) else tuple(shape)


def _array(values: object) -> object:
    return values if isinstance(values, (DeviceArray, Named)) else plain(values)


def _generations(names: list[str], given: int | Mapping[str, int]) -> tuple[int, ...]:
    by_name = given if isinstance(given, Mapping) else dict.fromkeys(names[:1], given)
    if by_name.keys() != set(names):
        wanted = ", ".join(map(repr, names))
        raise Error(Status.INVALID, f"if_generation must be a dict with exactly the keys {wanted}")
    generations = tuple([operator.index(by_name[name]) for name in names])
    if not all(0 <= generation < 1 << 64 for generation in generations):
        raise Error(Status.INVALID, f"if_generation must be from 0 to 2**64 - 1, not {given}")
    return generations


def outputs(out: Outputs) -> tuple[Output | None, ...]:
    return out if isinstance(out, tuple) else (out,)


def run(
    connection: Connection,
    program: _core.Handle,
    args: dict[str, Any],
    out: Outputs,
    place: Place,
    options: tuple[int, int] | None,
) -> Any:
    if connection._writers:
        connection._follow_writers((*args.values(), *outputs(out)))
    if out is None and place == "host":
        made = program.run((), args, None, options)
        return made[0] if len(made) == 1 else made
    if type(out) is np.ndarray and place == "host" and out.flags.carray and out.dtype.isnative:
        program.run((), args, (out,), options)
        return out
    results = gpuops._programs.Results(connection, program.result_count(), out, place)
    return results.collect(program.run((), args, results.places, options))


class Connection:
    """Made by `connect`. Threads take turns at it. A forked or unpickled one connects anew."""

    def __init__(
        self,
        socket: str | os.PathLike[str] | None,
        device: int | None,
        label: str | None,
        timeout: float | None,
        spin: bool,
        lazy: bool = False,
    ) -> None:
        self._options = label, timeout, spin
        self._programs: dict[str, _core.Handle] = {}
        # Unfinished jobs that write to NumPy arrays, in order, even if the caller drops them.
        self._writers: dict[Job, None] = {}
        self._session = _core.Session(
            os.fsencode(socket or ""),
            None if device is None else str(device),
            label,
            milliseconds("timeout", timeout),
            spin,
            lazy,
        )

    @property
    def socket(self) -> str:
        return self._session.path()

    def close(self) -> None:
        """Gives up the device arrays. Results and shared arrays stay usable as NumPy arrays."""
        self._hang_up()

    def _hang_up(self) -> None:
        try:
            self._finish_shared_copies()
        finally:
            self._session.close()

    def _finish_shared_copies(self) -> None:
        """The library cannot see that a job writes to a shared array by way of a copy."""
        try:
            for job in list(self._writers):
                is_lasting = any(is_shared(array) for array, _ in job._writes.copies)
                if is_lasting and not job._ends_within(self._options[1] or math.inf):
                    return
        except Exception:
            return  # It is closed, cannot wait here, or Python has cleared its modules to exit.

    def __del__(self) -> None:
        # Results keep the session for their memory, but must not keep the socket open.
        if hasattr(self, "_session"):
            self._hang_up()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.socket, None, *self._options)

    def __repr__(self) -> str:
        return f"Connection({self.socket!r})"

    def fileno(self) -> int:
        """For an event loop: when it is readable, call `process`, then ask each job if `done`."""
        return self._session.fileno()

    def process(self) -> None:
        self._session.process()

    def query(self, topic: str) -> Any:
        """Topics: status, ops, arrays, all-arrays, clients, metrics."""
        import json

        return json.loads(self._session.query(topic))

    @functools.cached_property
    def _dlpack_device(self) -> tuple[int, int]:
        status = self.query("status")
        if status["backend"] == "cpu":
            return DLPACK_CPU
        return DLPACK_CUDA, _core.cuda_ordinal(status["uuid"])

    def _preparing(self) -> contextlib.AbstractContextManager[object]:
        """For the waits of a call that come before its own request. In an event loop, other calls
        would otherwise overtake it, or prepare the same expression each."""
        waiters = self._session.waiters()
        return waiters.preparing(self._options[1]) if waiters else contextlib.nullcontext()

    def _follow_writers(self, values: Iterable[object], copying: bool = False) -> None:
        """Waits for the jobs that write to these values, where a copy made here hides that from
        the library, which otherwise keeps the order of submission itself."""
        for job in list(self._writers):
            if not job.done():
                break
        arrays = [
            (value, not is_plain(value) or (copying and not is_shared(value)))
            for value in values
            if isinstance(value, np.ndarray)
        ]
        for job in list(self._writers):
            if any(job._writes.hides_order(array, copied) for array, copied in arrays):
                with self._preparing():
                    job._ends_within(math.inf)

    # Expressions

    def eval(
        self,
        expression: str,
        variables: Mapping[str, Any] | None = None,
        /,
        *,
        out: Outputs = None,
        place: Place = "host",
        priority: Priority = "interactive",
        deadline: float | None = None,
        **args: Any,
    ) -> Any:
        """Gives the expression's result, or a tuple if it has several.

        Variables are keywords, or are in `variables` if they are called `out` or the like. `out`
        supplies arrays for the results, which must have their dtypes and shapes; the other results
        are new arrays in `place`. `deadline` is in seconds.
        """
        program = self._programs.get(expression) or self._remember(expression)
        if variables is not None:
            add_variables(args, variables)
        return run(self, program, args, out, place, job_options(priority, deadline))

    def explain(
        self, expression: str, variables: Mapping[str, Any] | None = None, /, **args: Any
    ) -> str:
        """Describes the steps that `eval` would run, and whether it is express or batched."""
        return bytes(self.eval("explain:" + expression, {**(variables or {}), **args})).decode()

    def _remember(self, expression: str) -> _core.Handle:
        with self._preparing():
            program = self._programs.get(expression) or self._session.prepare(expression)
        self._programs[expression] = program
        for oldest in list(self._programs)[:-_RECENT_PROGRAMS]:
            self._programs.pop(oldest, None)
        return program

    def prepare(self, expression: str) -> Program:
        return gpuops.Program(self, expression)

    def search(
        self,
        rows: str | ArrayLike,
        queries: ArrayLike,
        /,
        k: int,
        metric: Literal["dot", "cosine", "l2", "hamming"] = "dot",
        where: str | ArrayLike | None = None,
        *,
        variables: Mapping[str, Any] | None = None,
        bias: str | ArrayLike | None = None,
        ids: str | ArrayLike | None = None,
        columns: int | None = None,
        out: Outputs = None,
        place: Place = "host",
        priority: Priority = "interactive",
        deadline: float | None = None,
        **where_args: Any,
    ) -> Any:
        """Gives the scores and numbers of the `k` best rows for each query, best first.

        `where` is a bool mask over the rows, or an expression that gives one. Its variables are
        keywords, or are in `variables` if they are called `ids` or the like. `bias` is added to
        each row's score, and `ids` are given in place of row numbers. These two and `rows` may be
        names. With `columns`, only the first so many of each row are searched. With fewer than `k`
        candidates, the remaining row numbers are -1.
        """
        if variables is not None:
            add_variables(where_args, variables)
        if columns is not None and columns < 1:
            raise ValueError(f"columns must be at least 1, not {columns}")
        text, mask = (where, None) if isinstance(where, str) else (None, where)
        if self._writers:
            arrays = rows, queries, mask, bias, ids
            self._follow_writers((*arrays, *where_args.values(), *outputs(out)))
        is_default = out is None and place == "host"
        results = None if is_default else gpuops._programs.Results(self, 2, out, place)
        made = self._session.search(
            rows,
            queries,
            uint32("k", k),
            choice("metric", metric, ("dot", "cosine", "l2", "hamming")),
            text,
            mask,
            bias,
            ids,
            0 if columns is None else uint32("columns", columns),
            where_args,
            results.places if results else None,
            job_options(priority, deadline),
        )
        return results.collect(made) if results else made

    # Arrays

    def shared(
        self,
        shape: int | Sequence[int] | None = None,
        dtype: DTypeLike | None = None,
        *,
        name: str | None = None,
    ) -> NDArray[Any]:
        """A zeroed NumPy array that the GPU reads and writes in place.

        With a `name`, this user's processes all get the same memory, until the name is removed.
        With no shape, that name must exist. A new array is f32 by default.
        """
        number = dtype_number("f32" if dtype is None else dtype)
        if name is not None and shape is None:
            array: NDArray[Any] = self._session.open_shared(name, 0, ())
            if dtype is not None and (found := dtype_number(array.dtype)) != number:
                raise Error(Status.EXISTS, f"@{name} exists as {NAMES[found]}")
        elif shape is None:
            raise TypeError("a shared array needs a shape or a name")
        elif name is None:
            array = self._session.new_array(SHARED, number, _shape(shape))
        else:
            array = self._session.open_shared(name, number, _shape(shape))
        return array

    def zeros(self, shape: int | Sequence[int], dtype: DTypeLike = "f32") -> DeviceArray:
        return DeviceArray(
            self, self._session.new_array(DEVICE, dtype_number(dtype), _shape(shape))
        )

    def device(self, values: ArrayLike) -> DeviceArray:
        """A copy in device memory."""
        if isinstance(values, (DeviceArray, Named)):
            copy: DeviceArray = self.eval("x", x=values, place="device")
            return copy
        self._follow_writers((values,))
        source = plain(values)
        array = self.zeros(source.shape, source.dtype)
        array.write(source)
        return array

    # Named arrays

    def named(self, name: str) -> Named:
        return Named(self, name)

    def put(
        self,
        name: str,
        values: ArrayLike | Mapping[str, ArrayLike],
        if_absent: bool = False,
        *,
        take: bool = False,
        temporary: bool = False,
        if_generation: Generations = None,
    ) -> None:
        """Creates or replaces a named array, or for a dict of arrays a bundle.

        With `if_absent`, a name that exists raises EXISTS.
        With `take`, a DeviceArray is given up instead of being copied. With `if_generation`, a name
        that has another generation raises CHANGED; 0 stands for a name that does not exist.
        With `temporary`, the name is never saved, until it is removed.
        """
        self.put_all(
            {name: values}, if_absent, take=take, temporary=temporary, if_generation=if_generation
        )

    def put_all(
        self,
        arrays: Mapping[str, ArrayLike | Mapping[str, ArrayLike]],
        if_absent: bool = False,
        *,
        take: bool = False,
        temporary: bool = False,
        if_generation: Generations = None,
    ) -> None:
        """Like `put` for several names, all or none. `if_generation` has a number for each."""
        self._store(
            arrays,
            _PUT_IF_ABSENT if if_absent else _PUT,
            if_generation,
            take=take,
            temporary=temporary,
        )

    def append(self, arrays: Mapping[str, ArrayLike], *, if_generation: Generations = None) -> int:
        """Adds rows to each name, all or none, and gives the number of the first new row."""
        return self._store(arrays, _APPEND, if_generation)

    def set(
        self,
        name: str | Mapping[str, ArrayLike],
        rows: ArrayLike,
        values: ArrayLike | None = None,
        *,
        if_generation: Generations = None,
    ) -> None:
        """Overwrites the rows with these numbers, all or none.

        For several names, `name` is a dict of each one's values: `set({"a": x, "b": y}, rows)`.
        """
        if isinstance(name, Mapping) == (values is not None):
            raise TypeError("set takes (name, rows, values) or ({name: values, ...}, rows)")
        if self._writers:
            self._follow_writers((rows,))
        arrays = name if isinstance(name, Mapping) else {name: values}
        self._store(arrays, _SET, if_generation, _array(rows))

    def _store(
        self,
        arrays: Mapping[str, object],
        mode: int,
        if_generation: Generations,
        rows: object = None,
        take: bool = False,
        temporary: bool = False,
    ) -> int:
        if self._writers:
            self._follow_writers(arrays.values())
        kinds = None
        if mode in (_PUT, _PUT_IF_ABSENT) and any(
            isinstance(each, Mapping) for each in arrays.values()
        ):
            from ._bundle_io import upload

            kinds = bytes(BUNDLE * isinstance(each, Mapping) for each in arrays.values())
            take = take or not any(isinstance(each, DeviceArray) for each in arrays.values())
            with self._preparing():
                arrays = {
                    name: upload(self, each) if isinstance(each, Mapping) else each
                    for name, each in arrays.items()
                }
        values = {name: _array(array) for name, array in arrays.items()}
        generations = None if if_generation is None else _generations(list(values), if_generation)
        return self._session.store(values, mode, rows, take, generations, kinds, temporary)

    def get(self, name: str) -> Any:
        """A NumPy array, or a bundle's dict of them, with the `generation` of its values."""
        return Named(self, name)._get()

    def share(self, name: str, audience: str) -> None:
        """`audience` is "none", "all" or "group:GROUP"."""
        self._session.share(name, audience)

    def remove(self, name: str) -> None:
        self._session.remove(name)

    def sync(self) -> None:
        """Waits until every change that has been acknowledged, to anyone, is on disk."""
        self._session.sync()

    def ls(self, all: bool = False) -> Any:
        """Describes this user's named arrays, or with `all` every one that it may see."""
        return self.query("all-arrays" if all else "arrays")

    # Bundles and functions

    def load(self, name: str, path: str | os.PathLike[str], **options: Any) -> None:
        """Puts a safetensors file, an index of shards or an .npz file, with `put`'s options."""
        from ._bundle_io import read

        self.put(name, read(path), **options)

    def define(
        self,
        name: str,
        expression: str,
        parameters: Sequence[str] = (),
        arrays: Mapping[str, ArrayLike] | None = None,
        results: Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        """Puts a function, whose text reads its parameters and arrays, with `put`'s options."""
        from .bundles import function_metadata

        bundle = Bundle(arrays or {})
        bundle.metadata = function_metadata(expression, parameters, results)
        self.put(name, bundle, **options)

    def function(self, name: str) -> Function:
        return gpuops.Function(self, name)

    # Collections

    def collection(
        self,
        name: str,
        key: str | None = None,
        columns: Mapping[str, ColumnType] | None = None,
        *,
        temporary: bool = False,
        sync: bool = True,
    ) -> Collection:
        """Opens a collection. With `key` and `columns` it creates it, unless it exists with those.

        A column's type is a dtype, a dtype and a shape, or "Sn" for UTF-8 of at most n bytes.
        Without `sync`, changes through this object do not wait until they are on disk.
        """
        return gpuops.Collection(self, name, key, columns, temporary, sync)

    # Users' kernels

    def kernel(
        self,
        source: Code,
        name: str,
        *,
        headers: Mapping[str, Code] | None = None,
        defines: Defines | None = None,
        options: Iterable[str] = (),
        trusted: bool = False,
    ) -> Kernel:
        """Loads CUDA C, PTX or cubin, given as text, bytes or a Path.

        `headers` go by the names that #include spells; those beside a Path are found. `options` are
        nvcc's, such as "--std=c++20". With `trusted`, `source` names a file in the operator's
        folder of trusted kernels.
        """
        files = gpuops._kernels.source_tuple(source, headers, defines, options, trusted)
        return gpuops.Kernel(self, name, *self._session.load(files, name))

    def module(
        self,
        source: Code,
        *,
        headers: Mapping[str, Code] | None = None,
        defines: Defines | None = None,
        options: Iterable[str] = (),
        trusted: bool = False,
    ) -> Module:
        """Like `kernel`, for all of the source's kernels and variables."""
        files = gpuops._kernels.source_tuple(source, headers, defines, options, trusted)
        return gpuops.Module(self, files)

    def sequence(self, launches: Iterable[Launch]) -> LaunchSequence:
        """Makes one job of up to 64 launches from `Kernel.bind`. Call it, or `submit` it."""
        return gpuops.Sequence(self, launches)

    def compile(
        self,
        source: Code,
        format: Literal["ptx", "cubin"] = "ptx",
        arch: str | None = None,
        *,
        headers: Mapping[str, Code] | None = None,
        defines: Defines | None = None,
        options: Iterable[str] = (),
    ) -> bytes:
        """`arch` is like "sm_90"; None means the daemon's GPU."""
        number = choice("format", format, ("ptx", "cubin"))
        image, messages = self._session.compile(
            gpuops._kernels.source_tuple(source, headers, defines, options), number, arch
        )
        if messages.strip():
            warnings.warn(messages, CompilerWarning, stacklevel=2)
        return image
