"""Products of vectors, matrices and tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ._array import Array, as_array
from ._dtypes import FLOAT32
from ._manipulation import moveaxis
from ._shapes import as_axes
from ._statistics import sum


def matmul(x1: Array, x2: Array, /) -> Array:
    return as_array(x1) @ x2


def tensordot(x1: Array, x2: Array, /, axes: int | Sequence[Sequence[int] | int] = 2) -> Array:
    a, b = as_array(x1), as_array(x2)
    if not isinstance(axes, Sequence):
        if axes < 0:
            raise ValueError(f"axes must not be negative, and is {axes}")
        axes = range(-axes, 0), range(axes)
    left, right = (as_axes(given, x.ndim) for given, x in zip(axes, (a, b), strict=True))
    inner = [a.shape[axis] for axis in left]
    if inner != [b.shape[axis] for axis in right]:
        raise ValueError(f"tensordot: axes {left} of {a.shape} do not fit {right} of {b.shape}")
    a, b = moveaxis(a, left, range(-len(left), 0)), moveaxis(b, right, range(len(right)))
    rows, columns, length = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(inner)
    product = a.reshape(math.prod(rows), length) @ b.reshape(length, math.prod(columns))
    return product.reshape((*rows, *columns))


def vecdot(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    a, b = moveaxis(x1, axis, -1), moveaxis(x2, axis, -1)
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"vecdot: vectors of {a.shape[-1]} and {b.shape[-1]} elements")
    dtype = np.promote_types(a.dtype, b.dtype)
    if dtype == np.float16:  # A product may overflow where the sum does not.
        return sum(a.astype(FLOAT32) * b, -1).astype(dtype)
    return sum(a.conj() * b, -1, dtype)


def dot(x1: Array, x2: Array, /) -> Array:
    a, b = as_array(x1), as_array(x2)
    if not a.ndim or not b.ndim:
        return a * b
    return a @ b if b.ndim <= 2 else tensordot(a, b, (-1, -2))


def outer(x1: Array, x2: Array, /) -> Array:
    return as_array(x1).ravel()[:, None] * as_array(x2).ravel()
