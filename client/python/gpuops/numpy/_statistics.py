"""Reductions, running sums and differences."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from ._array import Array, as_array, value
from ._creation import full, ones
from ._dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    INT64,
    NAMES,
    DType,
    as_dtype,
    inexact,
    part_dtype,
    sum_dtype,
)
from ._elementwise import sqrt
from ._graph import evaluate_fallible, make, track_small
from ._manipulation import broadcast_to, concat, moveaxis
from ._nodes import Node
from ._shapes import Axes, as_axes, as_axis, reduced, replaced
from ._values import Value, cast, each, linear, parts, real_only


def _reduce(
    name: str, x: Node, axis: Axes, keepdims: bool, dtype: DType, options: str = ""
) -> Node:
    axes = as_axes(axis, len(x.shape))
    text = f"{name}({{0}},axis={axes},keepdims={bool(keepdims)}{options})"
    return track_small(make(text, (x,), reduced(x.shape, axes, keepdims), dtype), x)


def _accumulated(x: Array, dtype: Any, default: DType) -> tuple[Value, DType, str]:
    """The operand of a sum, each part's dtype, and the option that asks for it."""
    source, wanted = value(x), as_dtype(dtype, default)
    if "c" in (source.dtype.kind, wanted.kind):
        source = cast(source, wanted)
    return (
        source,
        part_dtype(wanted),
        "" if dtype is None else f",dtype={NAMES[part_dtype(wanted)]}",
    )


def sum(x: Array, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    x = as_array(x)
    source, part, option = _accumulated(x, dtype, sum_dtype(x.dtype))
    return Array(each(lambda node: _reduce("sum", node, axis, keepdims, part, option), source))


def mean(x: Array, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    x = as_array(x)
    source, part, option = _accumulated(x, dtype, inexact(x.dtype))
    if part.kind != "f":
        raise TypeError(f"a mean is a float, not {part}")
    return Array(each(lambda node: _reduce("mean", node, axis, keepdims, part, option), source))


def prod(x: Array, /, axis: Axes = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    x = as_array(x)
    source, part, option = _accumulated(x, dtype, sum_dtype(x.dtype))
    if isinstance(source, Node):
        return Array(_reduce("prod", source, axis, keepdims, part, option))
    # The daemon has no complex product, so halves are multiplied until one row is left.
    axes = as_axes(axis, x.ndim)
    shape = reduced(x.shape, axes, keepdims)
    count = math.prod(x.shape[i] for i in axes)
    rows = moveaxis(Array(source), axes, tuple(range(len(axes)))).reshape(count, *shape)
    while (half := len(rows) // 2) > 0:
        rows = concat([rows[:half] * rows[half : 2 * half], rows[2 * half :]])
    return rows[0].copy() if count else ones(shape, source.dtype)


def var(
    x: Array,
    /,
    axis: Axes = None,
    *,
    correction: float = 0,
    keepdims: bool = False,
    ddof: float = 0,
) -> Array:
    if correction and ddof:
        raise ValueError("correction and ddof are two names for one option")
    x, correction = as_array(x), float(correction or ddof)
    axes = as_axes(axis, x.ndim)
    # The standard wants NaN where NumPy may give infinity. One value gives it anyway, as 0 / 0.
    if 1 < math.prod(x.shape[i] for i in axes) <= correction:
        return full(reduced(x.shape, axes, keepdims), math.nan, part_dtype(inexact(x.dtype)))
    option = f",ddof={correction}"
    first, *others = (
        Array(_reduce("var", node, axis, keepdims, inexact(node.dtype), option))
        for node in parts(value(x))
    )
    return first + others[0] if others else first


def std(
    x: Array,
    /,
    axis: Axes = None,
    *,
    correction: float = 0,
    keepdims: bool = False,
    ddof: float = 0,
) -> Array:
    x = as_array(x)
    # An f16 variance overflows long before its root does.
    wide = x.astype(FLOAT32) if x.dtype == np.float16 else x
    root = sqrt(var(wide, axis, correction=correction, keepdims=keepdims, ddof=ddof))
    return root if wide is x else root.astype(x.dtype)


def _not_empty(name: str, x: Array, axis: Axes) -> Node:
    source = real_only(value(x), name)
    if any(source.shape[i] == 0 for i in as_axes(axis, len(source.shape))):
        raise ValueError(f"{name} of no elements has no value: the shape is {source.shape}")
    return source


def amin(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    source = _not_empty("min", x, axis)
    return Array(_reduce("min", source, axis, keepdims, source.dtype))


def amax(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    source = _not_empty("max", x, axis)
    return Array(_reduce("max", source, axis, keepdims, source.dtype))


def _position(name: str, x: Array, axis: int | None, keepdims: bool) -> Array:
    source = _not_empty(name, x, axis)
    axis = None if axis is None else as_axis(axis, len(source.shape))
    shape = reduced(source.shape, as_axes(axis, len(source.shape)), keepdims)
    text = f"{name}({{0}},{axis},keepdims={bool(keepdims)})"
    return Array(track_small(make(text, (source,), shape, INT64), source))


def argmin(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _position("argmin", x, axis, keepdims)


def argmax(x: Array, /, axis: int | None = None, *, keepdims: bool = False) -> Array:
    return _position("argmax", x, axis, keepdims)


def truth(x: Array) -> Node:
    return real_only(cast(value(x), BOOL), "a mask")


def every(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return Array(_reduce("all", truth(x), axis, keepdims, BOOL))


def some(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return Array(_reduce("any", truth(x), axis, keepdims, BOOL))


def count_nonzero(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    return Array(_reduce("count_nonzero", truth(x), axis, keepdims, INT64))


def _running(name: str, x: Array, axis: int | None, dtype: Any, initial: int | None) -> Array:
    x = as_array(x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"shape {x.shape} needs an axis")
    x = x if x.ndim else x[None]
    axis = as_axis(axis or 0, x.ndim)
    source, part, option = _accumulated(x, dtype, sum_dtype(x.dtype))
    if name == "cumsum" or isinstance(source, Node):
        text = f"{name}({{0}},{axis}{option})"
        result = Array(each(lambda node: make(text, (node,), node.shape, part), source))
    else:  # Each round doubles the number of factors.
        rows, span = moveaxis(Array(source), axis, 0), 1
        while span < len(rows):
            rows, span = concat([rows[:span], rows[:-span] * rows[span:]]), 2 * span
        result = moveaxis(rows, 0, axis).copy()
    if initial is None:
        return result
    return concat([full(replaced(x.shape, axis, 1), initial, result.dtype), result], axis)


def cumulative_sum(
    x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return _running("cumsum", x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: Array, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Array:
    return _running("cumprod", x, axis, dtype, 1 if include_initial else None)


def cumsum(x: Array, /, axis: int | None = None, dtype: Any = None) -> Array:
    return cumulative_sum(as_array(x).ravel() if axis is None else x, axis=axis, dtype=dtype)


def cumprod(x: Array, /, axis: int | None = None, dtype: Any = None) -> Array:
    return cumulative_prod(as_array(x).ravel() if axis is None else x, axis=axis, dtype=dtype)


def diff(x: Array, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Array:
    x = as_array(x)
    axis = as_axis(axis, x.ndim)
    if (n := operator.index(n)) < 0:
        raise ValueError(f"n must not be negative, and is {n}")
    pieces = [as_array(piece) for piece in (prepend, x, append) if piece is not None]
    if n and len(pieces) > 1:
        end = replaced(x.shape, axis, 1)
        x = concat([piece if piece.ndim else broadcast_to(piece, end) for piece in pieces], axis)
    result = value(x)
    for _ in range(min(n, x.shape[axis])):
        shape = replaced(result.shape, axis, result.shape[axis] - 1)
        result = linear(f"diff({{0}},1,{axis})", result, shape)
    return Array(result)


def median(x: Array, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    source = real_only(value(x), "median")
    return Array(_reduce("median", source, axis, keepdims, inexact(source.dtype)))


def quantile(x: Array, q: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    """Interpolates linearly. The axes of `q` come first."""
    source = _not_empty("quantile", x, axis)
    dtype = inexact(
        source.dtype if type(q) in (int, float) else np.result_type(source.dtype, value(q).dtype)
    )
    levels = real_only(value(q, FLOAT64), "quantile")
    axes = as_axes(axis, len(source.shape))
    text = f"astype(quantile({{0}},{{1}},{axes},keepdims={bool(keepdims)}),{NAMES[dtype]})"
    shape = (*levels.shape, *reduced(source.shape, axes, keepdims))
    evaluate_fallible(result := make(text, (source, levels), shape, dtype))
    return Array(result)


def percentile(x: Array, q: Any, /, axis: Axes = None, *, keepdims: bool = False) -> Array:
    fraction = q / 100 if type(q) in (int, float) else as_array(q) / 100
    return quantile(x, fraction, axis, keepdims=keepdims)
