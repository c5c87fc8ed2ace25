"""Elementwise functions and products of values, with the dtypes that NumPy gives them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _complex
from ._dtypes import BOOL, NAMES, DType
from ._graph import make, track_small
from ._nodes import Node, Number
from ._shapes import broadcast
from ._values import Complex, Scalar, Value, cast, common_dtype, each, promoted

_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_LOGICAL = (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)
# NumPy's limit, past which a complex power goes through the logarithm.
_MAX_EXACT_POWER = 99


def _weak(number: Number, dtype: DType, compared: bool = False) -> Number:
    """A number that an expression takes beside this dtype."""
    if type(number) is not int:
        return number
    if dtype.kind != "f" and not compared:
        dtype.type(number)  # raises OverflowError
    if -(1 << 63) <= number < 1 << 64:
        return number
    # Every element is on one side of it, as of infinity. Its nearest float may equal an element's.
    return float(number) if dtype.kind == "f" else math.inf if number > 0 else -math.inf


@functools.cache
def _rule(ufunc: np.ufunc, *kinds: Any) -> Callable[..., Value]:
    """The function for operands of these dtypes, or types of number."""
    *inputs, dtype = ufunc.resolve_dtypes((*(BOOL if k is bool else k for k in kinds), None))
    name = ufunc.__name__
    if ufunc in _LOGICAL and any(kind != BOOL for kind in kinds):
        return lambda *operands: apply(ufunc, *(cast(operand, BOOL) for operand in operands))
    if inputs[0].kind == "c":
        return _complex_rule(name, inputs[0])
    if dtype.kind == "O":
        raise TypeError(f"{name} does not take {' and '.join(map(str, kinds))}")
    if len(kinds) == 1:
        text = f"{name}({{0}})"
        return lambda x: make(text, (x,), x.shape, dtype)
    slots = ["{0}", "{1}"]
    if dtype.kind == "f" and any(kind is int for kind in kinds):  # `_weak` may make it a float
        at = int(kinds[0] is int)
        slots[at] = f"astype({slots[at]},{NAMES[dtype]})" if kinds[at] != dtype else slots[at]
    text = f"{name}({','.join(slots)})"
    compared = ufunc in _COMPARISONS
    is_integer_power = ufunc is np.power and dtype.kind == "i"

    def binary(a: Any, b: Any) -> Node:
        if not isinstance(b, Node):
            if is_integer_power and b < 0:
                raise ValueError("an integer cannot have a negative power: convert it to a float")
            return make(text, (a, _weak(b, inputs[1], compared)), a.shape, dtype)
        if not isinstance(a, Node):
            return make(text, (_weak(a, inputs[0], compared), b), b.shape, dtype)
        shape = a.shape if a.shape == b.shape else broadcast(a.shape, b.shape)
        return make(text, (a, b), shape, dtype)

    return binary


def _complex_rule(name: str, dtype: DType) -> Callable[..., Value]:
    if name not in _complex.FUNCTIONS:
        raise TypeError(f"{name} takes no complex array")

    def function(*operands: Any) -> Value:
        exponent = operands[-1] if name == "power" else None
        if type(exponent) in (int, float) and exponent in range(1, _MAX_EXACT_POWER + 1):
            return _complex.integer_power(operands[0], int(operands[1]))
        return _complex.FUNCTIONS[name](*(cast(operand, dtype) for operand in operands))

    return function


def apply(ufunc: np.ufunc, a: Value | Scalar, b: Value | Scalar | None = None) -> Value:
    b_is_value = isinstance(b, (Node, Complex))
    if not b_is_value and not isinstance(a, (Node, Complex)):
        a = cast(a, common_dtype(a) if b is None else common_dtype(a, b))
    first: Any = getattr(a, "dtype", type(a))
    second: Any = getattr(b, "dtype", type(b))
    return _rule(ufunc, first)(a) if b is None else _rule(ufunc, first, second)(a, b)


def where(condition: Value, a: Value | Scalar, b: Value | Scalar) -> Value:
    mask, dtype = cast(condition, BOOL), common_dtype(a, b)
    shape = broadcast(*(x.shape for x in (mask, a, b) if isinstance(x, Value)))

    def choose(*choices: Any) -> Node:
        part = next(choice.dtype for choice in choices if isinstance(choice, Node))
        return make("where({0},{1},{2})", (mask, *choices), shape, part)  # type: ignore[arg-type]

    if dtype.kind == "c" or not (isinstance(a, Value) or isinstance(b, Value)):
        return each(choose, *promoted(a, b))
    return choose(*(_beside(choice, dtype) for choice in (a, b)))


def _beside(choice: Any, dtype: DType) -> Value | Number:
    return cast(choice, dtype) if isinstance(choice, Value) else _weak(choice, dtype)


def bilinear(function: Callable[[Node, Node], Node], a: Value, b: Value) -> Value:
    """Extends a product of real arrays to complex ones."""
    a, b = promoted(a, b)
    if isinstance(a, Node) and isinstance(b, Node):
        return function(a, b)
    assert isinstance(a, Complex) and isinstance(b, Complex)
    xu, yv = function(a.real, b.real), function(a.imag, b.imag)
    xv, yu = function(a.real, b.imag), function(a.imag, b.real)
    return Complex(
        make("{0}-{1}", (xu, yv), xu.shape, xu.dtype), make("{0}+{1}", (xv, yu), xu.shape, xu.dtype)
    )


def matmul(a: Value, b: Value) -> Value:
    if not a.shape or not b.shape:
        raise ValueError("matmul takes no array of zero axes")
    if a.shape[-1] != b.shape[-2 if len(b.shape) > 1 else 0]:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} have different inner lengths")
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    shape = (*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:-1], *columns)

    def product(a: Node, b: Node) -> Node:
        larger = max(a, b, key=lambda node: math.prod(node.shape))
        return track_small(make("{0}@{1}", (a, b), shape, a.dtype), larger)

    return bilinear(product, a, b)
