"""Dtypes, and turning what NumPy takes into a host array with the same values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _core
from ._errors import Error, Status

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

_MAX_RANK = 16
_PYTHON_KINDS = {bool: "b", int: "i", float: "f"}
BF16 = 11
NAMES = (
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
_NUMBERS = {np.dtype(code): number for number, code in enumerate(_CODES) if code}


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
    """Text is a dtype's name in an expression, or else NumPy's name for it."""
    if isinstance(dtype, np.dtype) and (number := _NUMBERS.get(dtype)):
        return number
    if isinstance(dtype, str) and dtype in ("i8", "u8"):
        stem = "int" if dtype == "i8" else "uint"
        advice = f"write '{stem}8' or '{stem}64'"
        raise Error(Status.INVALID, f"'{dtype}' is 8 bits in gpuops but 8 bytes in NumPy: {advice}")
    if isinstance(dtype, str) and dtype in (*NAMES[1:], "bfloat16"):
        return BF16 if dtype == "bfloat16" else NAMES.index(dtype)
    known = np.dtype(dtype)
    code = f"{known.kind}{known.itemsize}"
    if known.type.__name__ == "bfloat16":
        return BF16
    if code not in _CODES or not issubclass(known.type, (np.number, np.bool_)):
        raise Error(Status.INVALID, f"dtype {known} is not one of {', '.join(NAMES[1:])}")
    return _CODES.index(code)


def is_plain(array: NDArray[Any]) -> bool:
    """Whether the library can take the array's memory as it lies."""
    return array.flags.c_contiguous and array.dtype.isnative


def is_shared(array: NDArray[Any]) -> bool:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, _core.Handle) and owner.is_shared()


def is_sequence(values: object) -> bool:
    """Whether NumPy would find the dtype by looking at the items."""
    return type(values) is list or (
        isinstance(values, Sequence) and not isinstance(values, (str, bytes, memoryview))
    )


def refuse_mask(values: object) -> None:
    if hasattr(values, "_mask"):
        raise Error(Status.INVALID, "a masked array would lose its mask: pass array.filled(...)")


def _kinds(items: Any, depth: int = 1) -> set[str]:
    """NumPy's kind letters for the numbers in nested sequences, none of which may be masked."""
    if depth > _MAX_RANK:
        raise Error(Status.LIMIT, f"a list is nested more than {_MAX_RANK} deep")
    types = set(map(type, items))
    if types <= _PYTHON_KINDS.keys():
        return {_PYTHON_KINDS[known] for known in types}
    kinds = set()
    for item in items:
        if is_sequence(item):
            kinds |= _kinds(item, depth + 1)
        else:
            refuse_mask(item)
            kinds.add(np.asarray(item).dtype.kind)
    return kinds


def _from_sequence(items: Any) -> NDArray[Any]:
    """NumPy makes f64 of integers that stand beside floats, or that mix i64 and u64."""
    kinds = _kinds(items)
    array = np.asarray(items)
    if kinds.isdisjoint("iu") or array.dtype != np.float64:
        return array
    if kinds.issubset("biu"):
        integers = [int(item) for item in np.array(items, object).flat]
        low, high = min(integers, default=0), max(integers, default=0)
        if low < 0 and high >= 1 << 63:
            raise Error(Status.INVALID, f"no integer dtype holds both {low} and {high}")
        return np.array(integers, np.uint64 if high >= 1 << 63 else np.int64).reshape(array.shape)
    large = np.isfinite(array) & (abs(array) >= 2.0**53)
    if large.any():
        for item, rounded in zip(np.array(items, object)[large], array[large], strict=True):
            if int(item) != int(rounded):
                advice = "make them all integers, or all floats"
                raise Error(
                    Status.INVALID, f"{item} would be rounded in a list with floats: {advice}"
                )
    return array


def _from_object(values: Any) -> NDArray[Any]:
    """Another library's array on a GPU is copied by that library, which knows its streams."""
    if (
        isinstance(values, np.ndarray)
        or hasattr(values, "_connection")
        or not hasattr(values, "__dlpack__")
    ):
        return np.asarray(values)
    if values.__dlpack_device__()[0] != 1:
        return np.from_dlpack(values, device="cpu")
    # `__array__` can give dtypes that NumPy's DLPack lacks, such as bf16.
    return np.asarray(values) if hasattr(values, "__array__") else np.from_dlpack(values)


def plain(values: object) -> NDArray[Any]:
    if type(values) is np.ndarray:
        array = values
    else:
        refuse_mask(values)
        array = _from_sequence(values) if is_sequence(values) else _from_object(values)
    dtype_number(array.dtype)
    return array if is_plain(array) else array.astype(array.dtype.newbyteorder("="), order="C")
