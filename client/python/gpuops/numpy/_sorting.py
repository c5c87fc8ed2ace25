"""Sorting, searching and counting."""

from __future__ import annotations

import operator
from typing import Literal, overload

from . import _arithmetic
from ._array import Array, as_array, evaluated, operand, value
from ._dtypes import FLOAT64, INT64
from ._graph import make, make_items
from ._manipulation import flip, take_along_axis
from ._requests import UNKNOWN
from ._shapes import as_axis
from ._statistics import truth
from ._values import real_only


def argsort(x: Array, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Array:
    x = as_array(x)
    axis = as_axis(axis, x.ndim)
    if descending:  # flipped twice, so that equal elements keep their order
        order = real_only(value(flip(argsort(flip(x, axis), axis), axis)), "argsort")
        return Array(make(f"{{0}}.shape[{axis}]-1-{{0}}", (order,), x.shape, INT64))
    return Array(make(f"argsort({{0}},{axis})", (real_only(value(x), "argsort"),), x.shape, INT64))


def sort(x: Array, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Array:
    x = as_array(x)
    axis = as_axis(axis, x.ndim)
    if descending:
        return flip(sort(flip(x, axis), axis), axis).copy()
    return Array(make(f"sort({{0}},{axis})", (real_only(value(x), "sort"),), x.shape, x.dtype))


def searchsorted(
    x1: Array,
    x2: Array | float,
    /,
    side: Literal["left", "right"] = "left",
    sorter: Array | None = None,
) -> Array:
    if side not in ("left", "right"):
        raise ValueError(f"side is 'left' or 'right', not {side!r}")
    if (x1 := as_array(x1)).ndim != 1:
        raise ValueError(f"searchsorted searches a vector, not shape {x1.shape}")
    ordered = x1 if sorter is None else take_along_axis(x1, sorter)
    edges, keys = (real_only(each, "searchsorted") for each in (value(ordered), value(x2)))
    return Array(make(f"searchsorted({{0}},{{1}},'{side}')", (edges, keys), keys.shape, INT64))


def nonzero(x: Array, /) -> tuple[Array, ...]:
    if not (mask := truth(x)).shape:
        raise ValueError("nonzero takes no array of zero axes")
    return tuple(
        evaluated(make_items("nonzero({0})", (mask,), [(UNKNOWN, INT64)] * len(mask.shape)))
    )


@overload
def where(condition: Array, /) -> tuple[Array, ...]: ...
@overload
def where(condition: Array, x1: Array | complex, x2: Array | complex, /) -> Array: ...
def where(condition: Array, /, *choices: Array | complex) -> Array | tuple[Array, ...]:
    """With no choices it is `nonzero`, as in NumPy."""
    if not choices:
        return nonzero(condition)
    return Array(_arithmetic.where(value(condition), *map(operand, choices)))


def bincount(x: Array, /, weights: Array | None = None, minlength: int = 0) -> Array:
    bins, length = real_only(value(x), "bincount"), operator.index(minlength)
    if bins.dtype.kind not in "biu":
        raise TypeError(f"bincount takes integers, not {bins.dtype}")
    if len(bins.shape) != 1 or length < 0:
        raise ValueError(f"bincount takes a vector and a length, not {bins.shape} and {length}")
    if weights is None:
        return evaluated([make(f"bincount({{0}},None,{length})", (bins,), UNKNOWN, INT64)])[0]
    if (amounts := real_only(value(weights), "bincount")).shape != bins.shape:
        raise ValueError(f"weights of shape {amounts.shape} do not fit shape {bins.shape}")
    return evaluated([make(f"bincount({{0}},{{1}},{length})", (bins, amounts), UNKNOWN, FLOAT64)])[
        0
    ]
