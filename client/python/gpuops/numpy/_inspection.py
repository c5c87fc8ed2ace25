"""Questions about dtypes, and about the namespace itself."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ._array import Array
from ._device import Device, check_device
from ._dtypes import COMPLEX128, FLOAT64, INT64, NAMES, PARTS, DType, as_dtype
from ._graph import MAX_RANK


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        return self.smallest_normal


def _dtype_of(given: Any) -> Any:
    return given.dtype if isinstance(given, Array) else given


def finfo(type: Any, /) -> FloatInfo:
    """Has Python's floats, which unlike NumPy's do not widen the array beside them."""
    info = np.finfo(as_dtype(_dtype_of(type)))
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo._make((info.bits, *limits, info.dtype))


def iinfo(type: Any, /) -> np.iinfo[Any]:
    return np.iinfo(as_dtype(_dtype_of(type)))


def can_cast(from_: Any, to: Any, /) -> bool:
    return np.can_cast(as_dtype(_dtype_of(from_)), as_dtype(to))


def isdtype(dtype: Any, kind: Any) -> bool:
    return np.isdtype(dtype, kind)


def result_type(*arrays_and_dtypes: Any) -> DType:
    return as_dtype(np.result_type(*map(_dtype_of, arrays_and_dtypes)))


class __array_namespace_info__:
    def capabilities(self) -> dict[str, bool | int]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Device:
        return Device.DAEMON

    def devices(self) -> list[Device]:
        return [Device.DAEMON]

    def default_dtypes(self, *, device: Device | None = None) -> dict[str, DType]:
        check_device(device)
        floats = {"real floating": FLOAT64, "complex floating": COMPLEX128}
        return floats | {"integral": INT64, "indexing": INT64}

    def dtypes(self, *, device: Device | None = None, kind: Any = None) -> dict[str, DType]:
        """Those of the standard, which has no float16."""
        check_device(device)
        standard = [dtype for dtype in (*NAMES, *PARTS) if dtype != np.float16]
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}
