"""Values: a node for a real array, and a pair of nodes for a complex one."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._arrays import Named
from ._device import connection
from ._dtypes import BOOL, COMPLEX64, NAMES, PARTS, DType, as_dtype
from ._graph import MAX_RANK, make
from ._nodes import HOST_BYTES, Cheap, Node, Number, leaf
from ._requests import evaluate
from ._shapes import Shape


class Complex:
    """Uploads, FFTs and solvers have both parts in one *packed* node, with a last axis of 2."""

    __slots__ = ("dtype", "imag", "packed", "real", "shape")

    def __init__(self, real: Node, imag: Node, packed: Node | None = None) -> None:
        self.real, self.imag, self.packed = real, imag, packed
        self.shape = real.shape
        self.dtype: DType = np.promote_types(real.dtype, COMPLEX64)


Value = Node | Complex
Scalar = Number | complex


def unpack(packed: Node) -> Complex:
    shape, dtype = packed.shape[:-1], packed.dtype
    real, imag = (make(f"{{0}}[...,{i}]", (packed,), shape, dtype, Cheap) for i in (0, 1))
    return Complex(real, imag, packed)


def pack(value: Complex) -> Node:
    parts = value.real, value.imag
    return value.packed or make("stack([{0},{1}],-1)", parts, (*value.shape, 2), value.real.dtype)


def parts(value: Value) -> tuple[Node, ...]:
    return (value.real, value.imag) if isinstance(value, Complex) else (value,)


def stored(values: Iterable[Value]) -> list[Node]:
    """The nodes to evaluate, for these values to be known."""
    return [
        node
        for value in values
        for node in ([value.packed] if type(value) is Complex and value.packed else parts(value))
    ]


def each(function: Callable[..., Node], *values: Value) -> Value:
    """Applies a linear function to values that are all real, or to each part of complex ones."""
    if isinstance(values[0], Node):
        return function(*values)
    return Complex(*(function(*nodes) for nodes in zip(*map(parts, values), strict=True)))


def linear(
    text: str, value: Value, shape: Shape, *others: Node | Number, kind: type[Node] = Node
) -> Value:
    """A linear function of {0} that keeps its dtype."""
    return each(lambda node: make(text, (node, *others), shape, node.dtype, kind), value)


def with_known_shape(value: Value) -> Value:
    """Evaluates a value whose shape depends on its data."""
    evaluate(parts(value))
    return each(lambda part: part, value)  # A new Complex takes the shape from its parts.


def real_only(value: Value, function: str) -> Node:
    if isinstance(value, Complex):
        raise TypeError(f"{function} takes no complex array")
    return value


def from_host(array: np.ndarray[Any, Any]) -> Value:
    """A copy, since the caller may change its array before this is evaluated."""
    dtype = as_dtype(array.dtype)
    if array.ndim + (dtype in PARTS) > MAX_RANK:
        raise ValueError(f"an array has at most {MAX_RANK} axes, and a complex one one less")
    if dtype in PARTS:
        packed = np.asarray(array, dtype, order="C")[..., None].view(PARTS[dtype])
        return unpack(real_only(from_host(packed), "a part"))
    if array.nbytes <= HOST_BYTES:
        return leaf(np.array(array, dtype, order="C"))
    return leaf(connection().device(array))


def to_host(value: Value) -> np.ndarray[Any, Any]:
    """A new NumPy array."""
    if isinstance(value, Node):
        if type(value.data) is Named:  # a request checks that it still has this shape
            value = make("{0}", (value,), value.shape, value.dtype)
        evaluate([value])
        data = value.data
        return data.copy() if isinstance(data, np.ndarray) else np.asarray(data)
    if value.packed:
        return to_host(value.packed).view(value.dtype)[..., 0]
    evaluate(parts(value))
    array = np.empty(value.shape, value.dtype)
    array.real, array.imag = to_host(value.real), to_host(value.imag)
    return array


def filled(shape: Shape, number: Scalar, dtype: DType) -> Value:
    exact = np.array(number, dtype)  # raises if the dtype cannot hold it
    if dtype in PARTS:
        halves = (filled(shape, part.item(), PARTS[dtype]) for part in (exact.real, exact.imag))
        return Complex(*(real_only(half, "a part") for half in halves))
    return make(f"full({shape},{{0}},{NAMES[dtype]})", (exact.item(),), shape, dtype, Cheap)


def cast(value: Value | Scalar, dtype: DType) -> Value:
    if not isinstance(value, Value):
        return from_host(np.array(value, dtype))
    if value.dtype == dtype:
        return value
    if dtype in PARTS:
        part = PARTS[dtype]
        if isinstance(value, Complex):
            return each(lambda node: _cast(node, part), value)
        zeros = make(f"zeros_like({{0}},{NAMES[part]})", (value,), value.shape, part, Cheap)
        return Complex(_cast(value, part), zeros)
    if isinstance(value, Node):
        return _cast(value, dtype)
    if dtype != BOOL:
        raise TypeError(f"{dtype} would lose the imaginary part of {value.dtype}: take real(x)")
    return make("({0}!=0)|({1}!=0)", parts(value), value.shape, BOOL)


def _cast(node: Node, dtype: DType) -> Node:
    if node.dtype == dtype:
        return node
    return make(f"astype({{0}},{NAMES[dtype]})", (node,), node.shape, dtype)


def common_dtype(*values: Value | Scalar) -> DType:
    return np.result_type(*(v.dtype if isinstance(v, Value) else v for v in values))


def promoted(*values: Value | Scalar) -> list[Value]:
    dtype = common_dtype(*values)
    return [cast(value, dtype) for value in values]


def check_broadcast(shape: Shape, target: Shape) -> None:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    if len(shape) > len(target) or any(have not in (1, want) for have, want in pairs):
        raise ValueError(f"shape {shape} does not broadcast to {target}")


def broadcast_to(value: Value, shape: Shape) -> Value:
    if value.shape == shape:
        return value
    check_broadcast(value.shape, shape)
    return linear(f"broadcast_to({{0}},{shape})", value, shape, kind=Cheap)


def reshape(value: Value, shape: Shape) -> Value:
    if value.shape == shape:
        return value
    # With -1, the text serves a traced function for any length of the first axis.
    lengths = (-1, *shape[1:]) if shape and 0 not in shape else shape
    return linear(f"reshape({{0}},{lengths})", value, shape, kind=Cheap)


def flat(value: Value) -> Value:
    return reshape(value, (math.prod(value.shape),))


def transpose(value: Value, axes: tuple[int, ...]) -> Value:
    if axes == tuple(range(len(axes))):
        return value
    shape = tuple(value.shape[axis] for axis in axes)
    return linear(f"transpose({{0}},{axes})", value, shape, kind=Cheap)


def conjugate(value: Value) -> Value:
    if isinstance(value, Node):
        return value
    return Complex(value.real, make("-{0}", (value.imag,), value.shape, value.imag.dtype))
