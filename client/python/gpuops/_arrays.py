"""Arrays on the device, and turning any argument into what the library takes."""

from __future__ import annotations

import math
import operator
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from . import _core
from ._errors import Error, Status, drop_position
from ._values import BF16, NAMES, dtype_number, numpy_dtype, plain

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray

    from ._connection import Connection
    from ._programs import Place

INOUT, IN, OUT = range(3)
SHARED, DEVICE = 2, 3
BUNDLE, FUNCTION = 1, 2
DLPACK_CPU, DLPACK_CUDA = (1, 0), 2


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


class Snapshot(np.ndarray[Any, np.dtype[Any]]):
    """A NumPy array with the values that a name had at one moment."""

    _generation: int
    __array_priority__ = -1.0

    @property
    def generation(self) -> int:
        """Of the values as they were read. Arrays that are made from this one have none."""
        if not hasattr(self, "_generation"):
            raise AttributeError("only the array that `get` returned has a generation")
        return self._generation

    def __array_wrap__(
        self, array: Any, context: Any = None, return_scalar: bool = False, /
    ) -> Any:
        if array is self:  # changed in place
            return self
        return np.asarray(array)[()] if return_scalar else np.asarray(array)

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __reduce_ex__(self, protocol: Any, /) -> Any:
        """As a plain array, so that reading a pickle does not need gpuops."""
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


class Bundle(dict[str, Any]):
    """The arrays that a bundle had at one moment. A function's text is in its `metadata`."""

    generation: int
    metadata: dict[str, str]


class _OnDevice:
    _connection: Connection

    def _describe(self) -> tuple[int, tuple[int, ...], int]:
        raise NotImplementedError

    def numpy(self) -> NDArray[Any]:
        """A copy in host memory."""
        raise NotImplementedError

    @property
    def dtype(self) -> np.dtype[Any]:
        return numpy_dtype(self._describe()[0])

    @property
    def shape(self) -> tuple[int, ...]:
        return self._describe()[1]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("an array on the device cannot be viewed without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._connection._dlpack_device

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Lends the memory, after this connection's earlier jobs, so no stream has to wait."""
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if copy is False or tuple(dl_device) != DLPACK_CPU:
                raise BufferError(f"the array is on device {self.__dlpack_device__()}")
            return self.numpy().__dlpack__(max_version=max_version)
        array, key = (self._copy_on_device(), None) if copy else self._source()
        versioned = max_version is not None and max_version[0] >= 1
        return self._connection._session.dlpack(array, key, versioned)

    def _source(self) -> tuple[_OnDevice, str | None]:
        return self, None

    def _copy_on_device(self) -> DeviceArray:
        return self._connection.device(self)

    def __bool__(self) -> bool:
        if math.prod(shape := self.shape) != 1:
            raise ValueError(f"an array of shape {shape} has no truth value: use any() or all()")
        return bool(self.numpy())

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError("compare arrays on the device in an expression, or compare their .numpy()")

    __hash__ = object.__hash__


class DeviceArray(_OnDevice):
    """An array in device memory. It is private to its connection, and gone with it."""

    def __init__(self, connection: Connection, handle: _core.Handle) -> None:
        self._connection = connection
        self._handle = handle

    def _describe(self) -> tuple[int, tuple[int, ...], int]:
        return self._handle.describe()

    def __copy__(self) -> DeviceArray:
        return self._connection.device(self)

    def __deepcopy__(self, memo: object) -> DeviceArray:
        return self.__copy__()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a DeviceArray is private to its connection: pickle its .numpy(), or a name"
        )

    def numpy(self) -> NDArray[Any]:
        dtype, shape, _ = self._describe()
        array = np.empty(shape, numpy_dtype(dtype))
        self._handle.read(0, _bytes_of(array))
        return array

    def write(self, values: ArrayLike, start: int = 0) -> None:
        """Overwrites elements from number `start` on, counted in C order."""
        self._connection._follow_writers((values,))
        array = plain(values)
        if array.dtype != self.dtype:
            raise Error(Status.INVALID, f"cannot write {array.dtype} to an array of {self.dtype}")
        self._handle.write(self._offset(start), _bytes_of(array))

    def read(self, start: int, count: int) -> NDArray[Any]:
        """Gives `count` elements from number `start` on, counted in C order."""
        array = np.empty(count, self.dtype)
        self._handle.read(self._offset(start), _bytes_of(array))
        return array

    def _offset(self, start: int) -> int:
        if not 0 <= start < 1 << 60:
            raise Error(Status.INVALID, f"element {start} is outside the array")
        return operator.index(start) * self.dtype.itemsize

    def __repr__(self) -> str:
        try:
            dtype, shape, _ = self._describe()
        except Error:
            return "DeviceArray(gone)"
        return f"DeviceArray({shape}, {NAMES[dtype]})"


class Named(_OnDevice):
    """A name, for use as an argument or as `out`. Each job sees the array as it then is."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self.name = name

    def _describe(self) -> tuple[int, tuple[int, ...], int]:
        return self._connection._session.open(self.name).describe()

    @property
    def generation(self) -> int:
        """The name's generation now."""
        return self._describe()[2]

    def numpy(self) -> Snapshot:
        if isinstance(values := self._get(), Bundle):
            raise Error(Status.INVALID, f"@{self.name} is a bundle: `get` gives its arrays")
        return values

    def _get(self) -> Snapshot | Bundle:
        try:
            return self._read()
        except Error as error:
            if error.status != Status.GONE:
                raise
        return self._read()  # Names can outlive a crash of the daemon, and snapshots do not.

    def _read(self) -> Snapshot | Bundle:
        handle = self._connection._session.snapshot(self.name)
        try:
            dtype, shape, generation = handle.describe()
            if handle.kind() in (BUNDLE, FUNCTION):
                from ._bundle_io import download

                return download(handle, generation)
            values = np.empty(shape, numpy_dtype(dtype))
            handle.read(0, _bytes_of(values))
        finally:
            del handle  # A traceback would keep it.
        snapshot = values.view(Snapshot)
        snapshot._generation = generation
        return snapshot

    def keys(self) -> list[str]:
        """Those of a bundle's arrays."""
        from ._bundle_io import read_keys

        return read_keys(self._connection._session.snapshot(self.name), self.name)

    def __getitem__(self, key: str) -> Member:
        if not isinstance(key, str):
            raise TypeError("a name takes only a bundle's key: index it in an expression")
        return Member(self, key)

    def __reduce__(self) -> tuple[object, ...]:
        return operator.methodcaller("named", self.name), (self._connection,)

    def __repr__(self) -> str:
        return f"Named({self.name!r})"


class Member(_OnDevice):
    """One array of a named bundle, to borrow with `from_dlpack` or to read."""

    def __init__(self, bundle: Named, key: str) -> None:
        self._connection = bundle._connection
        self._bundle = bundle
        self._key = key

    def _source(self) -> tuple[_OnDevice, str | None]:
        return self._bundle, self._key

    def _evaluate(self, place: Place) -> Any:
        from .bundles import quote

        try:
            return self._connection.eval(f"w[{quote(self._key)}]", w=self._bundle, place=place)
        except Error as error:
            drop_position(error)
            raise

    def _copy_on_device(self) -> DeviceArray:
        copy: DeviceArray = self._evaluate("device")
        return copy

    def _describe(self) -> tuple[int, tuple[int, ...], int]:
        return self._copy_on_device()._describe()

    def numpy(self) -> NDArray[Any]:
        values: NDArray[Any] = self._evaluate("host")
        return values

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, (self._bundle, self._key)

    def __repr__(self) -> str:
        return f"{self._bundle!r}[{self._key!r}]"


class Lowered(tuple[object, int, int]):
    """What the extension takes: an array, a handle, a name or bytes; a dtype; an access."""


def lower_memory(array: NDArray[Any], access: int) -> Lowered:
    dtype = dtype_number(array.dtype)
    return Lowered((array.view(np.uint16) if dtype == BF16 else array, dtype, access))


def _lower(value: object) -> tuple[object, ...]:
    """The extension calls this for all but Python's numbers and plain arrays."""
    if isinstance(value, DeviceArray):
        return value._handle, 0, INOUT
    if isinstance(value, Named):
        return value.name, 0, IN, value._connection._session
    if isinstance(value, Lowered):
        return value
    if isinstance(value, Member):
        advice = f"pass the bundle, and write w[{value._key!r}] in the expression"
        raise Error(Status.INVALID, f"an array of a bundle is no argument by itself: {advice}")
    if isinstance(value, str):
        raise Error(Status.INVALID, f"text is not an array: for a name, pass gpu.named({value!r})")
    return lower_memory(plain(value), IN)


def _gevent_waiters() -> type | None:
    """The extension calls this once gevent has been imported."""
    from . import _gevent

    return _gevent.GeventWaiters if _gevent.may_switch() else None


_core.set_hooks(Error, np.ndarray, numpy_dtype, _lower, _gevent_waiters)
