"""Dtypes, which are NumPy's own."""

from __future__ import annotations

from typing import Any

import numpy as np

DType = np.dtype[Any]

BOOL, INT64, FLOAT32, FLOAT64 = map(np.dtype, ("bool", "int64", "float32", "float64"))
COMPLEX64, COMPLEX128 = map(np.dtype, ("complex64", "complex128"))

# Each real dtype's name in an expression.
NAMES: dict[DType, str] = {BOOL: "bool"} | {
    dtype: f"{dtype.kind}{8 * dtype.itemsize}"
    for dtype in map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"))
}
PARTS: dict[DType, DType] = {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}
_KNOWN = {dtype: dtype for dtype in (*NAMES, *PARTS)}


def as_dtype(given: Any, default: DType | None = None) -> DType:
    dtype = default if given is None and default is not None else np.dtype(given)
    if (known := _KNOWN.get(dtype if dtype.isnative else dtype.newbyteorder())) is None:
        raise TypeError(f"gpuops.numpy has no dtype {dtype}")
    return known


def inexact(dtype: DType) -> DType:
    """What a mean of this dtype has."""
    return dtype if dtype.kind in "fc" else FLOAT64


def solver_dtype(dtype: DType) -> DType:
    """What an FFT or a solver computes this dtype in."""
    return np.promote_types(inexact(dtype), FLOAT32)


def part_dtype(dtype: DType) -> DType:
    return PARTS.get(dtype, dtype)


def sum_dtype(dtype: DType) -> DType:
    return np.dtype("u8") if dtype.kind == "u" else INT64 if dtype.kind in "bi" else dtype
