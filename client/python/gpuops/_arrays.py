"""Dtypes, arrays on the device, and turning any argument into what the library takes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from . import _core
from ._errors import Error, Status

if TYPE_CHECKING:
    from numpy.typing import ArrayLike, DTypeLike, NDArray

    from ._connection import Connection

INOUT, IN, OUT = range(3)
SHARED, DEVICE = 2, 3
BF16 = 11
_NAMES = (
    "",
    "bool",
    "i8",
    "i16",
    "i32",
    "i64",
    "u8",
    "u16",
    "u32",
    "u64",
    "f16",
    "bf16",
    "f32",
    "f64",
)
_CODES = ("", "b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "", "f4", "f8")


def numpy_dtype(number: int) -> np.dtype[Any]:
    if number != BF16:
        return np.dtype(_CODES[number])
    try:
        import ml_dtypes
    except ImportError:
        advice = "install ml_dtypes, or convert with astype(x, f32)"
        raise Error(Status.UNSUPPORTED, f"NumPy has no bf16: {advice}") from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def dtype_number(dtype: DTypeLike) -> int:
    """Text means what it means in an expression, so "i8" is 8 bits and not NumPy's 8 bytes."""
    if isinstance(dtype, str) and dtype in (*_NAMES[1:], "bfloat16"):
        return BF16 if dtype == "bfloat16" else _NAMES.index(dtype)
    known = np.dtype(dtype)
    code = f"{known.kind}{known.itemsize}"
    if known.type.__name__ == "bfloat16":
        return BF16
    if code not in _CODES or not issubclass(known.type, (np.number, np.bool_)):
        raise Error(Status.INVALID, f"dtype {known} is not one of {', '.join(_NAMES[1:])}")
    return _CODES.index(code)


def is_plain(array: NDArray[Any]) -> bool:
    """Whether the library can take the array's memory as it lies."""
    return array.flags.c_contiguous and array.dtype.isnative


def plain(values: object) -> NDArray[Any]:
    if hasattr(values, "_mask"):
        raise Error(Status.INVALID, "a masked array would lose its mask: pass array.filled(...)")
    array = np.asarray(values)
    dtype_number(array.dtype)
    return array if is_plain(array) else array.astype(array.dtype.newbyteorder("="), order="C")


def _bytes_of(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def _read(handle: _core.Handle) -> NDArray[Any]:
    dtype, shape = handle.describe()
    array = np.empty(shape, numpy_dtype(dtype))
    handle.read(0, _bytes_of(array))
    return array


class _OnDevice:
    def _describe(self) -> tuple[int, tuple[int, ...]]:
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


class DeviceArray(_OnDevice):
    """An array in device memory. It is private to its connection, and gone with it."""

    def __init__(self, connection: Connection, handle: _core.Handle) -> None:
        self._connection = connection
        self._handle = handle

    def _describe(self) -> tuple[int, tuple[int, ...]]:
        return self._handle.describe()

    def numpy(self) -> NDArray[Any]:
        return _read(self._handle)

    def write(self, values: ArrayLike, start: int = 0) -> None:
        """Overwrites elements from number `start` on, counted in C order."""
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
        return int(start) * self.dtype.itemsize

    def __repr__(self) -> str:
        try:
            dtype, shape = self._describe()
        except Error:
            return "DeviceArray(gone)"
        return f"DeviceArray({shape}, {_NAMES[dtype]})"


class Named(_OnDevice):
    """A name, for use as an argument or as `out`. Each job sees the array as it then is."""

    def __init__(self, connection: Connection, name: str) -> None:
        self._connection = connection
        self.name = name

    def _describe(self) -> tuple[int, tuple[int, ...]]:
        return self._connection._session.open(self.name).describe()

    def numpy(self) -> NDArray[Any]:
        try:
            return _read(self._connection._session.open(self.name))
        except Error as error:
            if error.status != Status.CHANGED:
                raise
        # A job sees one snapshot however often the name changes, at the price of a device copy.
        snapshot: NDArray[Any] = self._connection.eval("x", x=self)
        return snapshot

    def __repr__(self) -> str:
        return f"Named({self.name!r})"


class Lowered(tuple[object, int, int]):
    """What the extension takes: an array, a handle, a name or bytes; a dtype; an access."""


def lower_memory(array: NDArray[Any], access: int) -> Lowered:
    dtype = dtype_number(array.dtype)
    return Lowered((array.view(np.uint16) if dtype == BF16 else array, dtype, access))


def _lower(value: object) -> tuple[object, int, int]:
    """The extension calls this for all but Python's numbers and plain arrays."""
    if isinstance(value, DeviceArray):
        return value._handle, 0, INOUT
    if isinstance(value, Named):
        return value.name, 0, IN
    if isinstance(value, Lowered):
        return value
    if isinstance(value, str):
        raise Error(Status.INVALID, f"text is not an array: for a name, pass gpu.named({value!r})")
    return lower_memory(plain(value), IN)


_core.set_hooks(Error, np.ndarray, numpy_dtype, _lower)
