"""Functions that make arrays, or convert them."""

from __future__ import annotations

import math
import operator
from typing import Any, Literal

import numpy as np

from .._arrays import Named
from . import _requests
from ._array import Array, as_array, operand, value
from ._device import Device, check_device
from ._dtypes import BOOL, FLOAT64, NAMES, PARTS, DType, as_dtype, part_dtype
from ._graph import make
from ._manipulation import broadcast_arrays, reshape, stack
from ._nodes import Cheap, Node, leaf
from ._shapes import as_shape
from ._values import Complex, Value, broadcast_to, cast, common_dtype, filled, linear, stored


def _has_arrays(items: Any) -> bool:
    if not isinstance(items, (list, tuple)):
        return isinstance(items, Array)
    kinds = set(map(type, items))
    return not kinds.isdisjoint((Array, list, tuple)) and any(map(_has_arrays, items))


def asarray(
    obj: Any, /, *, dtype: Any = None, device: Device | None = None, copy: bool | None = None
) -> Array:
    """Also takes a device array, or a named one. With `copy=False` a name is read where it lies."""
    check_device(device)
    wanted = None if dtype is None else as_dtype(dtype)
    if copy is False:
        if not isinstance(obj, (Array, Named)) or as_dtype(dtype, obj.dtype) != obj.dtype:
            raise ValueError("only an array or a name of the same dtype is taken without a copy")
        if isinstance(obj, Array):
            return obj
        return Array(leaf(obj))._read_only(lambda same: same)
    if isinstance(obj, Array):
        return obj.astype(as_dtype(dtype, obj.dtype), copy=bool(copy))
    if _has_arrays(obj):
        return stack([asarray(item, dtype=wanted) for item in obj])
    return Array(value(obj, wanted))


def array(obj: Any, /, dtype: Any = None, *, copy: bool | None = True) -> Array:
    return asarray(obj, dtype=dtype, copy=copy)


def from_dlpack(x: Any, /, *, device: Device | None = None, copy: bool | None = None) -> Array:
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"{type(x).__name__} has no __dlpack__")
    if copy is False and not isinstance(x, (Array, Named)):
        raise BufferError("another library's memory is taken only as a copy")
    return asarray(x, device=device, copy=copy)


def astype(x: Array, dtype: Any, /, *, copy: bool = True, device: Device | None = None) -> Array:
    check_device(device)
    return as_array(x).astype(dtype, copy=copy)


def evaluate(*arrays: Array) -> None:
    """Computes the arrays now and together, and leaves them on the device."""
    _requests.evaluate(stored(as_array(x)._bases()[-1]._read() for x in arrays))


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Device | None = None) -> Array:
    check_device(device)
    fill = operand(fill_value)
    wanted = as_dtype(dtype, common_dtype(fill))
    if isinstance(fill, Value):
        return Array(broadcast_to(cast(fill, wanted), as_shape(shape)))
    return Array(filled(as_shape(shape), fill, wanted))


def zeros(shape: Any, dtype: Any = None, *, device: Device | None = None) -> Array:
    return full(shape, 0, as_dtype(dtype, FLOAT64), device=device)


def ones(shape: Any, dtype: Any = None, *, device: Device | None = None) -> Array:
    return full(shape, 1, as_dtype(dtype, FLOAT64), device=device)


def full_like(
    x: Array, /, fill_value: Any, dtype: Any = None, *, device: Device | None = None
) -> Array:
    x = as_array(x)
    return full(x.shape, fill_value, as_dtype(dtype, x.dtype), device=device)


def zeros_like(x: Array, /, dtype: Any = None, *, device: Device | None = None) -> Array:
    return full_like(x, 0, dtype, device=device)


def ones_like(x: Array, /, dtype: Any = None, *, device: Device | None = None) -> Array:
    return full_like(x, 1, dtype, device=device)


empty, empty_like = zeros, zeros_like


def _number(given: Any) -> Any:
    return given.item() if isinstance(given, (Array, np.ndarray, np.generic)) else given


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    dtype: Any = None,
    *,
    device: Device | None = None,
) -> Array:
    check_device(device)
    start, stop, step = map(_number, (0, start, step) if stop is None else (start, stop, step))
    wanted = as_dtype(dtype, np.result_type(0, start, stop, step))
    if isinstance(start, int) and isinstance(stop, int) and isinstance(step, int):
        count = max(-((start - stop) // step), 0)
    else:  # The quotient may round to 0.
        has_first = start < stop if step > 0 else start > stop
        count = max(math.ceil((stop - start) / step), int(has_first))
    part = part_dtype(wanted)
    if part.kind != "f":
        if part == BOOL or start % 1 or step % 1:
            raise ValueError(f"steps of {step} from {start} do not fit {wanted}")
        start, step = int(start), int(step)
        np.array([start, start + (count - 1) * step] if count else [], part)  # may overflow
        # In 64 bits, which wrap to the right value where u64 needs them all.
        start, step = ((number + (1 << 63)) % (1 << 64) - (1 << 63) for number in (start, step))
    else:
        start, step = float(start), float(step) if count > 1 else 0.0
    text = f"astype(arange({count})*{{1}}+{{0}},{NAMES[part]})"
    return Array(cast(make(text, (start, step), (count,), part, Cheap), wanted))


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int = 50,
    *,
    dtype: Any = None,
    device: Device | None = None,
    endpoint: bool = True,
) -> Array:
    check_device(device)
    wanted = as_dtype(dtype, common_dtype(0.0, operand(start), operand(stop)))
    start, stop, shape = _number(start), _number(stop), as_shape(operator.index(num))

    def between(first: float, last: float, part: DType) -> Node:
        text = f"linspace({{0}},{{1}},{shape[0]},{bool(endpoint)},dtype={NAMES[part]})"
        return make(text, (first, last), shape, part, Cheap)

    if wanted in PARTS:
        part = PARTS[wanted]
        real, imag = between(start.real, stop.real, part), between(start.imag, stop.imag, part)
        return Array(Complex(real, imag))
    if isinstance(start, complex) or isinstance(stop, complex):
        raise TypeError(f"{wanted} cannot hold complex numbers")
    return Array(between(start, stop, wanted))


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    k: int = 0,
    dtype: Any = None,
    *,
    device: Device | None = None,
) -> Array:
    check_device(device)
    rows, columns = shape = as_shape((n_rows, n_rows if n_cols is None else n_cols))
    wanted = as_dtype(dtype, FLOAT64)
    part = part_dtype(wanted)
    text = f"astype(arange({rows})[:,None]+{{0}}==arange({columns}),{NAMES[part]})"
    return Array(cast(make(text, (operator.index(k),), shape, part, Cheap), wanted))


def meshgrid(*arrays: Array, indexing: Literal["xy", "ij"] = "xy") -> list[Array]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"indexing is 'xy' or 'ij', not {indexing!r}")
    axes = [*range(len(arrays))]
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    lines = [
        reshape(x, tuple(-1 if other == axis else 1 for other in range(len(axes))))
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return [grid.copy() for grid in broadcast_arrays(*lines)]


def _triangle(name: str, x: Array, k: int) -> Array:
    if len((matrices := value(x)).shape) < 2:
        raise ValueError(f"{name} takes matrices, not shape {matrices.shape}")
    return Array(linear(f"{name}({{0}},{operator.index(k)})", matrices, matrices.shape))


def tril(x: Array, /, k: int = 0) -> Array:
    return _triangle("tril", x, k)


def triu(x: Array, /, k: int = 0) -> Array:
    return _triangle("triu", x, k)
