"""The array API standard, 2024.12, computed by gpuopsd. docs/numpy.md has the details.

import gpuops.numpy as xp
x = xp.asarray([1.0, 2.0, 3.0])
float(xp.sum(xp.sqrt(x) * 2))  # one request
"""

from numpy import (
    bool,
    complex64,
    complex128,
    e,
    float16,
    float32,
    float64,
    inf,
    int8,
    int16,
    int32,
    int64,
    nan,
    newaxis,
    pi,
    uint8,
    uint16,
    uint32,
    uint64,
)

from . import fft, linalg, random, special
from ._array import Array
from ._creation import (
    arange,
    array,
    asarray,
    astype,
    empty,
    empty_like,
    evaluate,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    meshgrid,
    ones,
    ones_like,
    tril,
    triu,
    zeros,
    zeros_like,
)
from ._device import Device, use
from ._elementwise import (
    abs,
    acos,
    acosh,
    add,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    ceil,
    clip,
    conj,
    copysign,
    cos,
    cosh,
    divide,
    equal,
    exp,
    expm1,
    floor,
    floor_divide,
    greater,
    greater_equal,
    hypot,
    imag,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    nextafter,
    not_equal,
    positive,
    pow,
    real,
    reciprocal,
    remainder,
    round,
    sign,
    signbit,
    sin,
    sinh,
    sqrt,
    square,
    subtract,
    tan,
    tanh,
    trunc,
)
from ._inspection import __array_namespace_info__, can_cast, finfo, iinfo, isdtype, result_type
from ._manipulation import (
    broadcast_arrays,
    broadcast_to,
    concat,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    ravel,
    repeat,
    reshape,
    roll,
    squeeze,
    stack,
    take,
    take_along_axis,
    tile,
    unstack,
)
from ._products import dot, matmul, outer, tensordot, vecdot
from ._sets import isin, unique, unique_all, unique_counts, unique_inverse, unique_values
from ._signals import convolve, corrcoef, correlate, cov, interp
from ._sorting import argsort, bincount, nonzero, searchsorted, sort, where
from ._statistics import (
    amax,
    amin,
    argmax,
    argmin,
    count_nonzero,
    cumprod,
    cumsum,
    cumulative_prod,
    cumulative_sum,
    diff,
    mean,
    median,
    percentile,
    prod,
    quantile,
    std,
    sum,
    var,
)
from ._statistics import every as all
from ._statistics import some as any
from ._tracing import Traced, trace_function

__array_api_version__ = "2024.12"

min, max = amin, amax

# NumPy's older names.
absolute, power, mod = abs, pow, remainder
arcsin, arccos, arctan, arctan2 = asin, acos, atan, atan2
arcsinh, arccosh, arctanh = asinh, acosh, atanh
concatenate, transpose, ndarray = concat, permute_dims, Array

__all__ = [
    "Array", "Device", "Traced", "__array_api_version__", "__array_namespace_info__", "abs",
    "absolute", "acos", "acosh", "add", "all", "amax", "amin", "any", "arange", "arccos", "arccosh",
    "arcsin", "arcsinh", "arctan", "arctan2", "arctanh", "argmax", "argmin", "argsort", "array",
    "asarray", "asin", "asinh", "astype", "atan", "atan2", "atanh", "bincount", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor",
    "bool", "broadcast_arrays", "broadcast_to", "can_cast", "ceil", "clip", "complex128",
    "complex64", "concat", "concatenate", "conj", "convolve", "copysign", "corrcoef", "correlate",
    "cos", "cosh", "count_nonzero", "cov", "cumprod", "cumsum", "cumulative_prod", "cumulative_sum",
    "diff", "divide", "dot", "e", "empty", "empty_like", "equal", "evaluate", "exp", "expand_dims",
    "expm1", "eye", "fft", "finfo", "flip", "float16", "float32", "float64", "floor",
    "floor_divide", "from_dlpack", "full", "full_like", "greater", "greater_equal", "hypot",
    "iinfo", "imag", "inf", "int16", "int32", "int64", "int8", "interp", "isdtype", "isfinite",
    "isin", "isinf", "isnan", "less", "less_equal", "linalg", "linspace", "log", "log10", "log1p",
    "log2", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "matmul",
    "matrix_transpose", "max", "maximum", "mean", "median", "meshgrid", "min", "minimum", "mod",
    "moveaxis", "multiply", "nan", "ndarray", "negative", "newaxis", "nextafter", "nonzero",
    "not_equal", "ones", "ones_like", "outer", "percentile", "permute_dims", "pi", "positive",
    "pow", "power", "prod", "quantile", "random", "ravel", "real", "reciprocal", "remainder",
    "repeat", "reshape", "result_type", "roll", "round", "searchsorted", "sign", "signbit", "sin",
    "sinh", "sort", "special", "sqrt", "square", "squeeze", "stack", "std", "subtract", "sum",
    "take", "take_along_axis", "tan", "tanh", "tensordot", "tile", "trace_function", "transpose",
    "tril", "triu", "trunc", "uint16", "uint32", "uint64", "uint8", "unique", "unique_all",
    "unique_counts", "unique_inverse", "unique_values", "unstack", "use", "var", "vecdot", "where",
    "zeros", "zeros_like",
]  # fmt: skip
