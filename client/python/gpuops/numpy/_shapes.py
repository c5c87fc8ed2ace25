"""Shapes, axes and strides."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

Shape = tuple[int, ...]
# In elements, as NumPy would have them. They only decide whether a reshape is a view or a copy.
Strides = tuple[int, ...]
Axes = int | tuple[int, ...] | None


def integers(given: Any) -> tuple[int, ...]:
    several = isinstance(given, Iterable) and getattr(given, "ndim", 1) > 0
    return tuple(map(operator.index, given if several else (given,)))


def as_shape(given: Any) -> Shape:
    shape = integers(given)
    if any(length < 0 for length in shape):
        raise ValueError(f"the shape {shape} has a negative length")
    return shape


def as_axis(axis: int, rank: int) -> int:
    return normalize_axis_index(operator.index(axis), rank)


def as_axes(axes: Any, rank: int) -> tuple[int, ...]:
    return tuple(range(rank)) if axes is None else normalize_axis_tuple(integers(axes), rank)


def broadcast(*shapes: Shape) -> Shape:
    distinct = set(shapes) - {()}
    return np.broadcast_shapes(*shapes) if len(distinct) > 1 else next(iter(distinct), ())


def replaced(shape: Shape, axis: int, *lengths: int) -> Shape:
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def reduced(shape: Shape, axes: tuple[int, ...], keepdims: bool) -> Shape:
    if keepdims:
        return tuple(1 if axis in axes else length for axis, length in enumerate(shape))
    return tuple(length for axis, length in enumerate(shape) if axis not in axes)


def contiguous_strides(shape: Shape) -> Strides:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def is_contiguous(shape: Shape, strides: Strides) -> bool:
    axes = zip(shape, strides, contiguous_strides(shape), strict=True)
    return all(length == 1 or stride == wanted for length, stride, wanted in axes)


def reshaped_strides(shape: Shape, strides: Strides, target: Shape) -> Strides | None:
    """None if an axis of the target would span elements that are unevenly spaced."""
    if 0 in shape:
        return contiguous_strides(target)
    old = [(length, stride) for length, stride in zip(shape, strides, strict=True) if length > 1]
    result, left, step = [], 1, 0
    for wanted in reversed(target):
        while left % wanted:
            length, stride = old.pop()
            if left == 1:
                step = stride
            elif stride != step * left:
                return None
            left *= length
        result.append(step)
        left, step = left // wanted, step * wanted
    return tuple(reversed(result))
