"""The elementwise functions."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ._arithmetic import apply
from ._array import Array, as_array, operand, value
from ._values import Value, cast, linear, real_only

Unary = Callable[[Any], Array]
Binary = Callable[[Any, Any], Array]


def _unary(ufunc: np.ufunc) -> Unary:
    def function(x: Array, /) -> Array:
        return Array(apply(ufunc, operand(x)))

    function.__name__ = function.__qualname__ = ufunc.__name__
    return function


def _binary(ufunc: np.ufunc) -> Binary:
    def function(x1: Array | complex, x2: Array | complex, /) -> Array:
        if x2 is None:
            raise TypeError(f"{ufunc.__name__} takes arrays and numbers, not None")
        return Array(apply(ufunc, operand(x1), operand(x2)))

    function.__name__ = function.__qualname__ = ufunc.__name__
    return function


def _rounding(ufunc: np.ufunc) -> Unary:
    def function(x: Array, /) -> Array:
        number = value(x)
        return Array(number if number.dtype.kind in "biu" else apply(ufunc, number))

    function.__name__ = function.__qualname__ = ufunc.__name__
    return function


abs, sign, signbit = map(_unary, (np.absolute, np.sign, np.signbit))
negative, positive, reciprocal = map(_unary, (np.negative, np.positive, np.reciprocal))
square, sqrt, exp, expm1 = map(_unary, (np.square, np.sqrt, np.exp, np.expm1))
log, log1p, log2, log10 = map(_unary, (np.log, np.log1p, np.log2, np.log10))
sin, cos, tan = map(_unary, (np.sin, np.cos, np.tan))
asin, acos, atan = map(_unary, (np.arcsin, np.arccos, np.arctan))
sinh, cosh, tanh = map(_unary, (np.sinh, np.cosh, np.tanh))
asinh, acosh, atanh = map(_unary, (np.arcsinh, np.arccosh, np.arctanh))
isnan, isinf, isfinite = map(_unary, (np.isnan, np.isinf, np.isfinite))
logical_not, bitwise_invert = map(_unary, (np.logical_not, np.invert))
floor, ceil, trunc = map(_rounding, (np.floor, np.ceil, np.trunc))

add, subtract, multiply, divide = map(_binary, (np.add, np.subtract, np.multiply, np.divide))
floor_divide, remainder, pow = map(_binary, (np.floor_divide, np.remainder, np.power))
atan2, hypot, logaddexp = map(_binary, (np.arctan2, np.hypot, np.logaddexp))
copysign, nextafter = map(_binary, (np.copysign, np.nextafter))
minimum, maximum = map(_binary, (np.minimum, np.maximum))
equal, not_equal = map(_binary, (np.equal, np.not_equal))
less, less_equal = map(_binary, (np.less, np.less_equal))
greater, greater_equal = map(_binary, (np.greater, np.greater_equal))
logical_and, logical_or, logical_xor = map(_binary, (np.logical_and, np.logical_or, np.logical_xor))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, (np.bitwise_and, np.bitwise_or, np.bitwise_xor))
bitwise_left_shift, bitwise_right_shift = map(_binary, (np.left_shift, np.right_shift))


def round(x: Array, /, decimals: int = 0) -> Array:
    number, decimals = value(x), operator.index(decimals)
    if number.dtype.kind in "biu" and decimals >= 0:
        return Array(number)
    return Array(linear(f"round({{0}},{decimals})", number, number.shape))


def real(x: Array, /) -> Array:
    return as_array(x).real


def imag(x: Array, /) -> Array:
    return as_array(x).imag


def conj(x: Array, /) -> Array:
    return as_array(x).conj()


def clip(x: Array, /, min: Any = None, max: Any = None) -> Array:
    """The result has the dtype of `x`, unless that holds integers and a bound is a float."""
    result: Value = real_only(value(x), "clip")
    dtype = result.dtype
    for ufunc, given in ((np.maximum, min), (np.minimum, max)):
        if given is None:
            continue
        bound = operand(given)
        if type(bound) is int and dtype.kind in "iu":
            limits = np.iinfo(dtype)
            if bound < limits.min if ufunc is np.maximum else bound > limits.max:
                continue
        result = apply(ufunc, result, bound)
    if (
        result.dtype == dtype
        or dtype.kind == "b"
        or (dtype.kind != "f" and result.dtype.kind == "f")
    ):
        return Array(result)
    if dtype.kind != "f":  # A bound of a wider dtype must not wrap.
        limits = np.iinfo(dtype)
        result = apply(np.minimum, apply(np.maximum, result, limits.min), limits.max)
    return Array(cast(result, dtype))
