"""Users' own kernels."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from . import _core
from ._arrays import IN, INOUT, OUT, Lowered, lower_memory
from ._errors import Error, Status, uint32
from ._programs import Job, Writes, job_options, private_copy
from ._values import dtype_number, is_sequence, numpy_dtype, plain, refuse_mask

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from numpy.typing import ArrayLike, NDArray

    from ._connection import Connection
    from ._programs import Priority

    Code = str | bytes | os.PathLike[str]
    Defines = Mapping[str, object] | Iterable[str]
    Extent = int | Sequence[int]


class In:
    """Marks a kernel's array as only read, which spares the copy back."""

    def __init__(self, array: ArrayLike) -> None:
        self.array = array


class Out:
    """Marks a kernel's array as only written, which spares the upload. It starts zeroed."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array


def _content(code: Code) -> bytes:
    if isinstance(code, os.PathLike):
        with open(code, "rb") as file:
            return file.read()
    return code.encode() if isinstance(code, str) else code


def _add_headers_beside(path: os.PathLike[str], code: bytes, headers: dict[str, bytes]) -> None:
    """Follows each #include "..." that names a file beside the one that has it."""
    directive = (
        rb'(?m)(?:^(?:\xef\xbb\xbf)?[ \t]*#[ \t]*include|__has_include[ \t]*\()[ \t]*"([^"\n\0]+)"'
    )
    known = {os.path.normpath(name) for name in headers}
    unread = [("", code)]
    for folder, text in unread:
        for spelling in re.findall(directive, text):
            name = os.path.join(folder, os.fsdecode(spelling))
            file_path = os.path.join(os.path.dirname(path), name)
            if os.path.normpath(name) not in known and os.path.isfile(file_path):
                known.add(os.path.normpath(name))
                with open(file_path, "rb") as file:
                    headers[name] = file.read()
                unread.append((os.path.dirname(name), headers[name]))


def source_tuple(
    code: Code,
    headers: Mapping[str, Code] | None,
    defines: Defines | None,
    options: Iterable[str],
    trusted: bool = False,
) -> _core._Source:
    if trusted:
        file = os.fsdecode(code), b""
    else:
        name = os.path.basename(code) if isinstance(code, os.PathLike) else "kernel.cu"
        file = name, _content(code)
    if isinstance(defines, Mapping):
        defines = [name if value is None else f"{name}={value}" for name, value in defines.items()]
    elif isinstance(defines, str):
        defines = [defines]
    options = options.split() if isinstance(options, str) else list(options)
    for option in options:
        if not option.startswith("-"):
            raise Error(Status.INVALID, f"a compiler option starts with a dash, unlike {option!r}")
    files = {name: _content(header) for name, header in (headers or {}).items()}
    if isinstance(code, os.PathLike) and not trusted:
        _add_headers_beside(code, file[1], files)
    return file, tuple(files.items()), (*(defines or ()), *options), trusted


def _extent(option: str, extent: Extent) -> tuple[int, ...]:
    if type(extent) is int and 0 < extent < 1 << 32:
        return extent, 1, 1
    lengths = (extent,) if isinstance(extent, (int, np.integer)) else tuple(extent)
    if not 1 <= len(lengths) <= 3 or 0 in lengths:
        raise Error(Status.INVALID, f"{option} takes one to three lengths above 0, not {extent}")
    return tuple([uint32(option, length) for length in (*lengths, 1, 1)[:3]])


def _options(
    grid: Extent, block: Extent, shared_bytes: int, priority: Priority, deadline: float | None
) -> tuple[object, ...]:
    return (
        *(job_options(priority, deadline) or (0, 0)),
        _extent("grid", grid),
        _extent("block", block),
        uint32("shared_bytes", shared_bytes),
    )


def _structs_as_bytes(array: NDArray[Any]) -> NDArray[Any]:
    return array[..., None].view(np.uint8) if array.dtype.names else array


def _unmarked(value: object) -> object:
    return value.array if isinstance(value, (In, Out)) else value


def _refuse_list(what: str, value: object) -> None:
    if is_sequence(_unmarked(value)):
        advice = "pass a NumPy array of its type, such as np.float32([...])"
        raise Error(Status.INVALID, f"a list has no dtype, and that of {what} is unknown: {advice}")


def _argument(value: object, writes: Writes, submitter: Connection | None) -> object:
    if isinstance(value, np.ndarray):
        if value.flags.writeable:
            return lower_memory(writes.target(_structs_as_bytes(value)), INOUT)
        value = In(value)
    if isinstance(value, In):
        refuse_mask(array := value.array)
        if isinstance(array, (np.ndarray, np.void)):
            array = _structs_as_bytes(np.asarray(array))
        return lower_memory(plain(private_copy(submitter, array) if submitter else array), IN)
    if isinstance(value, Out):
        return lower_memory(writes.target(_structs_as_bytes(value.array)), OUT)
    if isinstance(value, (bytes, np.void)):
        return Lowered((value.tobytes() if isinstance(value, np.void) else value, 0, IN))
    if isinstance(value, np.generic):
        return Lowered((value.tobytes(), dtype_number(value.dtype), IN))
    return value


class Kernel:
    """A loaded kernel. `messages` holds what the compiler said about it."""

    def __init__(self, connection: Connection, source: _core._Source, name: str) -> None:
        self._connection = connection
        self._handle, self.messages = connection._session.load(source, name)
        self.name = name

    def parameter(self, index: int) -> np.dtype[Any] | None:
        """The dtype of a parameter, or of what it points to, where that is known."""
        number = self._handle.parameter(index)
        return numpy_dtype(number) if number else None

    def __call__(
        self,
        *args: object,
        grid: Extent,
        block: Extent,
        shared_bytes: int = 0,
        symbols: Mapping[str, object] | None = None,
        priority: Priority = "interactive",
        deadline: float | None = None,
    ) -> str:
        """Runs the kernel, and gives what it printed.

        Writable NumPy arrays are copied both ways, unless marked `In` or `Out`. A NumPy scalar must
        have its parameter's type, a Python number takes that type, and bytes are a struct.
        """
        options = _options(grid, block, shared_bytes, priority, deadline)
        parameters, named, writes = self._arguments(args, symbols or {}, None)
        output: str = writes.collect(self._handle.run(parameters, named, None, options))
        return output

    def submit(
        self,
        *args: object,
        grid: Extent,
        block: Extent,
        shared_bytes: int = 0,
        symbols: Mapping[str, object] | None = None,
        priority: Priority = "interactive",
        deadline: float | None = None,
    ) -> Job:
        options = _options(grid, block, shared_bytes, priority, deadline)
        parameters, named, writes = self._arguments(args, symbols or {}, self._connection)
        return Job(self._connection, self._handle.submit(parameters, named, None, options), writes)

    def _arguments(
        self, args: tuple[object, ...], symbols: Mapping[str, object], submitter: Connection | None
    ) -> tuple[tuple[object, ...], dict[str, object], Writes]:
        if self._connection._writers:
            self._connection._follow_writers(map(_unmarked, (*args, *symbols.values())))
        writes = Writes()
        named = {}
        for name, value in symbols.items():
            _refuse_list(f"symbol {name!r}", value)
            value = In(value) if isinstance(value, np.ndarray) else value
            named[name] = _argument(value, writes, submitter)
        for index, value in enumerate(args):
            if isinstance(value, (list, tuple, range, In)) and not self._handle.parameter(index):
                _refuse_list(f"parameter {index}", value)
        return tuple([_argument(value, writes, submitter) for value in args]), named, writes

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Kernel cannot be copied or pickled: load it again")

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"
