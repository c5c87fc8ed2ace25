"""Users' own kernels, and modules of them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import numpy as np

from . import _core, _programs
from ._arrays import IN, INOUT, OUT, Lowered, lower_memory
from ._errors import Error, Status, job_options, uint32
from ._values import dtype_number, is_plain, is_sequence, numpy_dtype, plain, refuse_mask

if TYPE_CHECKING:
    from collections.abc import Iterable, Sequence

    from numpy.typing import ArrayLike, DTypeLike, NDArray

    from ._connection import Connection
    from ._programs import Job, Priority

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
        rb"(?m)(?:(?:^|^\xef\xbb\xbf|\r)[ \t]*#[ \t]*include|__has_include[ \t]*\()"
        rb'[ \t]*"([^"\n\0]+)"'
    )
    given = {os.path.normpath(name) for name in headers}
    found: dict[str, str] = {}
    unread = [("", code)]
    for folder, text in unread:
        for spelling in re.findall(directive, text):
            name = os.path.join(folder, os.fsdecode(spelling))
            file_path = os.path.join(os.path.dirname(path), name)
            key = os.path.normpath(name)
            if key in given or not os.path.isfile(file_path):
                continue
            with open(file_path, "rb") as file:
                content = file.read()
            if key not in found:
                found[key], headers[name] = name, content
                unread.append((os.path.dirname(name), content))
            elif content != headers[found[key]]:  # The daemon has no links for ".." to go through.
                both = f"{found[key]} and {name} are different headers"
                raise Error(Status.INVALID, f"{both}, and both are spelt {key} without links")


def source_tuple(
    code: Code,
    headers: Mapping[str, Code] | None,
    defines: Defines | None,
    options: Iterable[str],
    trusted: bool = False,
) -> _core._Source:
    if trusted:
        file = os.fsdecode(code), b""
    elif isinstance(code, str) and re.fullmatch(r"[^\n;{}#]*\.(cu|cuh|ptx|cubin)", code):
        raise Error(Status.INVALID, f"a str is the source itself: for a file, pass Path({code!r})")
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


def _geometry(grid: Extent, block: Extent, shared_bytes: int) -> tuple[object, ...]:
    return _extent("grid", grid), _extent("block", block), uint32("shared_bytes", shared_bytes)


def _options(
    grid: Extent, block: Extent, shared_bytes: int, priority: Priority, deadline: float | None
) -> tuple[object, ...]:
    return *(job_options(priority, deadline) or (0, 0)), *_geometry(grid, block, shared_bytes)


def _structs_as_bytes(array: NDArray[Any]) -> NDArray[Any]:
    return array[..., None].view(np.uint8) if array.dtype.names else array


def _unmarked(value: object) -> object:
    return value.array if isinstance(value, (In, Out)) else value


def _refuse_list(what: str, value: object) -> None:
    if is_sequence(_unmarked(value)):
        advice = "pass a NumPy array of its type, such as np.float32([...])"
        raise Error(Status.INVALID, f"a list has no dtype, and that of {what} is unknown: {advice}")


def _layout(array: NDArray[Any]) -> tuple[object, ...]:
    return array.ctypes.data, array.shape, array.strides, array.dtype


class KernelWrites(_programs.Writes):
    """The library sees to memory that kernels are given more than once. So no copy that is made
    here may hide that it is the same."""

    earlier_count = 0  # how many of `targets` are those of a sequence's earlier launches

    def _find(self, array: NDArray[Any], targets: list[NDArray[Any]]) -> NDArray[Any] | None:
        """What to give the library for the array, if it overlaps one of the targets."""
        for target in targets:
            if is_plain(array) and is_plain(target):
                if np.may_share_memory(array, target):
                    return array
            elif _layout(array) == _layout(target):
                return next(copy for given, copy in self.copies if given is target)
            elif np.shares_memory(array, target):
                raise Error(
                    Status.INVALID,
                    "an argument overlaps what an earlier one writes, and is not the same array: "
                    "give the whole array for both, or a device array",
                )
        return None

    def written_earlier(self, values: object) -> NDArray[Any] | None:
        if not self.earlier_count or is_sequence(values):
            return None
        array = np.asarray(values) if isinstance(values, np.ndarray) else plain(values)
        return self._find(array, self.targets[: self.earlier_count])

    def target(self, array: NDArray[Any]) -> NDArray[Any]:
        if self.targets and array.flags.writeable and (self.copies or not is_plain(array)):
            refuse_mask(array)
            found = self._find(np.asarray(array), self.targets)
            if found is not None and not is_plain(array):
                return found
        return super().target(array)


def _argument(value: object, writes: KernelWrites, submitter: Connection | None) -> object:
    if isinstance(value, np.ndarray):
        if value.flags.writeable:
            return lower_memory(writes.target(_structs_as_bytes(value)), INOUT)
        value = In(value)
    if isinstance(value, In):
        refuse_mask(array := value.array)
        if isinstance(array, (np.ndarray, np.void)):
            array = _structs_as_bytes(np.asarray(array))
        if (written := writes.written_earlier(array)) is not None:
            return lower_memory(written, IN)
        given = _programs.private_copy(submitter, array) if submitter else array
        return lower_memory(plain(given), IN)
    if isinstance(value, Out):
        return lower_memory(writes.target(_structs_as_bytes(value.array)), OUT)
    if isinstance(value, (bytes, np.void)):
        return Lowered((value.tobytes() if isinstance(value, np.void) else value, 0, IN))
    if isinstance(value, np.generic):
        return Lowered((value.tobytes(), dtype_number(value.dtype), IN))
    return value


def _symbols(
    symbols: Mapping[str, object], writes: KernelWrites, submitter: Connection | None
) -> dict[str, object]:
    named = {}
    for name, value in symbols.items():
        _refuse_list(f"symbol {name!r}", value)
        value = In(value) if isinstance(value, np.ndarray) else value
        named[name] = _argument(value, writes, submitter)
    return named


class Launch(NamedTuple):
    """A kernel with its arguments, for `Connection.sequence`. Made by `Kernel.bind`."""

    kernel: Kernel
    args: tuple[object, ...]
    symbols: Mapping[str, object]
    geometry: tuple[object, ...]


class Kernel:
    """A loaded kernel. `messages` holds what the compiler said about it."""

    def __init__(
        self, connection: Connection, name: str, handle: _core.Handle, messages: str
    ) -> None:
        self._connection = connection
        self._handle = handle
        self.name = name
        self.messages = messages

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
        writes = KernelWrites()
        parameters, named = self._arguments(args, symbols or {}, writes, None)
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
        writes = KernelWrites()
        parameters, named = self._arguments(args, symbols or {}, writes, self._connection)
        handle = self._handle.submit(parameters, named, None, options)
        return _programs.Job(self._connection, handle, writes)

    def bind(
        self,
        *args: object,
        grid: Extent,
        block: Extent,
        shared_bytes: int = 0,
        symbols: Mapping[str, object] | None = None,
    ) -> Launch:
        """A launch for `Connection.sequence`. Its arrays are read each time that runs."""
        return Launch(self, args, dict(symbols or {}), _geometry(grid, block, shared_bytes))

    def _arguments(
        self,
        args: tuple[object, ...],
        symbols: Mapping[str, object],
        writes: KernelWrites,
        submitter: Connection | None,
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        if self._connection._writers:
            self._connection._follow_writers(map(_unmarked, (*args, *symbols.values())))
        named = _symbols(symbols, writes, submitter)
        for index, value in enumerate(args):
            if isinstance(value, (list, tuple, range, In)) and not self._handle.parameter(index):
                _refuse_list(f"parameter {index}", value)
        return tuple([_argument(value, writes, submitter) for value in args]), named

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Kernel cannot be copied or pickled: load it again")

    def __repr__(self) -> str:
        return f"Kernel({self.name!r})"


class Variable(NamedTuple):
    """The type of a module's variable. One whose type is not known is described as bytes."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Module:
    """A source that was compiled once. `kernels` has the names of its kernels, and `messages` what
    the compiler said."""

    def __init__(self, connection: Connection, source: _core._Source) -> None:
        self._connection = connection
        self._handle, self.messages = connection._session.load_module(source)
        self.kernels, variables = self._handle.contents()
        self._types = {name: (dtype, shape) for name, dtype, shape in variables}

    @property
    def variables(self) -> dict[str, Variable]:
        """Its __constant__ and __device__ variables, by name."""
        return {name: self._variable(name) for name in self._types}

    def _variable(self, name: str) -> Variable:
        if name not in self._types:
            known = ", ".join(self._types) or "none"
            raise Error(Status.NOT_FOUND, f"the module has no variable {name!r}; it has: {known}")
        dtype, shape = self._types[name]
        return Variable(numpy_dtype(dtype), shape)

    def kernel(self, name: str) -> Kernel:
        return Kernel(self._connection, name, self._handle.kernel(name), "")

    def set(self, name: str, value: object) -> None:
        """Copies the value to the start of the variable, as a launch's `symbols` would."""
        if self._connection._writers:
            self._connection._follow_writers((_unmarked(value),))
        self._handle.set(_symbols({name: value}, KernelWrites(), None))

    def get(self, name: str, dtype: DTypeLike | None = None) -> NDArray[Any]:
        """The variable's value. With `dtype`, its bytes as a vector of that, such as a struct's."""
        own, shape = self._variable(name)
        array = np.empty(shape, own)
        self._handle.get({name: lower_memory(array, OUT)})
        return array if dtype is None else array.reshape(-1).view(dtype)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Module cannot be copied or pickled: load it again")

    def __repr__(self) -> str:
        return f"Module({list(self.kernels)})"
