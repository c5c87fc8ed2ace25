"""Functions that rearrange, join or pick elements."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from . import _values
from ._array import Array, as_array, value
from ._graph import make
from ._indexing import check_range
from ._nodes import Node
from ._requests import UNKNOWN
from ._shapes import Axes, Shape, as_axes, as_axis, as_shape, broadcast, integers, replaced
from ._values import Value, each, flat, linear, promoted, with_known_shape
from ._views import ReadOnly

# A request has 64 variables at most, so more arrays than this are joined in stages.
_JOINED_AT_ONCE = 32


def reshape(x: Array, /, shape: Any, *, copy: bool | None = None) -> Array:
    return as_array(x).reshape(shape, copy=copy)


def ravel(x: Array, /) -> Array:
    return as_array(x).ravel()


def permute_dims(x: Array, /, axes: Axes = None) -> Array:
    return as_array(x).transpose(axes)


def matrix_transpose(x: Array, /) -> Array:
    return as_array(x).mT


def moveaxis(x: Array, source: Any, destination: Any, /) -> Array:
    x = as_array(x)
    sources, destinations = as_axes(source, x.ndim), as_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise ValueError(f"moveaxis: axes {source} cannot go to {destination}")
    moved = dict(zip(destinations, sources, strict=True))
    others = (axis for axis in range(x.ndim) if axis not in sources)
    return x._permuted(tuple(moved[i] if i in moved else next(others) for i in range(x.ndim)))


def _indexed(x: Array, axes: tuple[int, ...], item: int | slice | None, rank: int) -> Array:
    return x[(*(item if axis in axes else slice(None) for axis in range(rank)), ...)]


def expand_dims(x: Array, /, axis: Any = 0) -> Array:
    x = as_array(x)
    rank = x.ndim + len(integers(axis))
    return _indexed(x, as_axes(axis, rank), None, rank)


def squeeze(x: Array, /, axis: Axes = None) -> Array:
    x = as_array(x)
    ones = tuple(i for i, length in enumerate(x.shape) if length == 1)
    axes = ones if axis is None else as_axes(axis, x.ndim)
    if not set(axes) <= set(ones):
        raise ValueError(f"squeeze: axis {axis} of shape {x.shape} does not have length 1")
    return x.reshape([n for i, n in enumerate(x.shape) if i not in axes], copy=False)


def flip(x: Array, /, axis: Axes = None) -> Array:
    x = as_array(x)
    return _indexed(x, as_axes(axis, x.ndim), slice(None, None, -1), x.ndim)


def unstack(x: Array, /, *, axis: int = 0) -> tuple[Array, ...]:
    x = as_array(x)
    axis = as_axis(axis, x.ndim)
    return tuple(_indexed(x, (axis,), i, x.ndim) for i in range(x.shape[axis]))


def broadcast_to(x: Array, /, shape: Any) -> Array:
    x, target = as_array(x), as_shape(shape)
    _values.check_broadcast(x.shape, target)
    own = (0 if n == 1 else stride for n, stride in zip(x.shape, x._strides(), strict=True))
    strides = (*[0] * (len(target) - x.ndim), *own)
    read = functools.partial(_values.broadcast_to, shape=target)
    return x._viewed(ReadOnly(target, strides, read))


def broadcast_arrays(*arrays: Array) -> list[Array]:
    arrays = tuple(map(as_array, arrays))
    shape = broadcast(*(x.shape for x in arrays))
    return [x if x.shape == shape else broadcast_to(x, shape) for x in arrays]


def join(values: Sequence[Value], axis: int) -> Value:
    """Of one dtype, and with shapes that fit."""
    while len(values) > _JOINED_AT_ONCE:
        starts = range(0, len(values), _JOINED_AT_ONCE)
        values = [join(values[at : at + _JOINED_AT_ONCE], axis) for at in starts]
    shape = replaced(values[0].shape, axis, sum(piece.shape[axis] for piece in values))
    text = f"concatenate([{','.join(f'{{{i}}}' for i in range(len(values)))}],{axis})"
    return each(lambda *nodes: make(text, nodes, shape, nodes[0].dtype), *values)


def _to_join(arrays: Sequence[Array]) -> list[Value]:
    if not (values := [value(x) for x in arrays]):
        raise ValueError("there are no arrays to join")
    return promoted(*values)


def concat(arrays: Sequence[Array], /, axis: int | None = 0) -> Array:
    values = _to_join(arrays)
    if axis is None:
        return Array(join([*map(flat, values)], 0))
    axis = as_axis(axis, len(values[0].shape))
    for a, b in itertools.pairwise(piece.shape for piece in values):
        if len(a) != len(b) or replaced(a, axis) != replaced(b, axis):
            raise ValueError(f"shapes {a} and {b} cannot be joined along axis {axis}")
    return Array(join(values, axis))


def stack(arrays: Sequence[Array], /, axis: int = 0) -> Array:
    values = _to_join(arrays)
    shape = values[0].shape
    if other := [piece.shape for piece in values if piece.shape != shape]:
        raise ValueError(f"shapes {shape} and {other[0]} cannot be stacked")
    axis = as_axis(axis, len(shape) + 1)
    return Array(join([value(expand_dims(Array(piece), axis)) for piece in values], axis))


def roll(x: Array, /, shift: Any, axis: Axes = None) -> Array:
    rolled = value(x)
    if axis is None:
        return roll(Array(flat(rolled)), shift, 0).reshape(rolled.shape)
    shifts, axes = integers(shift), tuple(as_axis(i, len(rolled.shape)) for i in integers(axis))
    (count,) = broadcast((len(shifts),), (len(axes),))
    shifts, axes = (shifts * count)[:count], (axes * count)[:count]
    return Array(linear(f"roll({{0}},{shifts},{axes})", rolled, rolled.shape))


def tile(x: Array, repetitions: Any, /) -> Array:
    tiled, counts = value(x), as_shape(repetitions)
    pairs = itertools.zip_longest(reversed(tiled.shape), reversed(counts), fillvalue=1)
    shape = tuple(length * count for length, count in pairs)[::-1]
    return Array(linear(f"tile({{0}},{counts})", tiled, shape))


def _indices(given: Any, function: str) -> Node:
    if not isinstance(indices := value(given), Node) or indices.dtype.kind not in "iu":
        raise TypeError(f"{function} takes integers, not {indices.dtype}")
    return indices


def repeat(x: Array, repeats: Any, /, axis: int | None = None) -> Array:
    source = flat(value(x)) if axis is None else value(x)
    axis = as_axis(axis or 0, len(source.shape))
    length = source.shape[axis]
    if not isinstance(repeats, (Array, list, tuple)) and not getattr(repeats, "ndim", 0):
        (count,) = as_shape(repeats)
        shape = replaced(source.shape, axis, length * count)
        return Array(linear(f"repeat({{0}},{count},{axis})", source, shape))
    counts = _indices(repeats, "repeat")
    _values.check_broadcast(counts.shape, (length,))
    return Array(with_known_shape(linear(f"repeat({{0}},{{1}},{axis})", source, UNKNOWN, counts)))


def take(x: Array, indices: Any, /, axis: int | None = None) -> Array:
    x = ravel(x) if axis is None else as_array(x)
    return x[(*[slice(None)] * as_axis(axis or 0, x.ndim), Array(_indices(indices, "take")))]


def take_along_axis(x: Array, indices: Array, /, axis: int = -1) -> Array:
    source, picks = value(x), _indices(indices, "take_along_axis")
    if len(source.shape) != len(picks.shape):
        raise ValueError(f"indices of shape {picks.shape} do not fit shape {source.shape}")
    axis = as_axis(axis, len(source.shape))
    check_range(picks, source.shape[axis])
    shape: Shape = broadcast(replaced(source.shape, axis, 1), picks.shape)
    return Array(linear(f"take_along_axis({{0}},{{1}},{axis})", source, shape, picks))
