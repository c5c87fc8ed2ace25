"""The standard's linear algebra extension, with NumPy's `norm` and `lstsq`.

A solver runs when it is called, so that the caller can catch its `LinAlgError`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.linalg import LinAlgError

from . import _products
from ._array import Array, as_array, value
from ._creation import eye
from ._dtypes import FLOAT32, PARTS, inexact, part_dtype, solver_dtype
from ._elementwise import abs, sqrt
from ._graph import evaluate_fallible, make, make_items
from ._manipulation import broadcast_to, matrix_transpose, moveaxis, stack
from ._nodes import Cheap
from ._products import matmul, tensordot, vecdot
from ._shapes import Axes, Shape, as_axes, broadcast, reduced
from ._statistics import amax, amin, count_nonzero, sum
from ._values import Complex, Value, cast, linear, pack, unpack
from ._views import ReadOnly

__all__ = [
    "LinAlgError", "cholesky", "cross", "det", "diagonal", "eigh", "eigvalsh", "inv", "lstsq",
    "matmul", "matrix_norm", "matrix_power", "matrix_rank", "matrix_transpose", "norm", "outer",
    "pinv", "qr", "slogdet", "solve", "svd", "svdvals", "tensordot", "trace", "vecdot",
    "vector_norm",
]  # fmt: skip


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def _matrices(x: Array, square: bool = False) -> tuple[Array, Shape, int, int]:
    """The array, the shape of its batch, and its rows and columns."""
    x = as_array(x)
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        raise LinAlgError(f"shape {x.shape} holds no {'square ' * square}matrices")
    return x, x.shape[:-2], x.shape[-2], x.shape[-1]


def _solver(
    call: str, arrays: Sequence[Array], *results: tuple[Shape, str], cutoff: Any = None
) -> list[Array]:
    """A result's kind is "same" as the arrays', "real" or "count". `call` lacks its bracket."""
    values = [value(x) for x in arrays]
    dtype = np.result_type(*(solver_dtype(each.dtype) for each in values))
    is_complex, part = dtype in PARTS, part_dtype(dtype)
    values = [cast(each, dtype) for each in values] + ([] if cutoff is None else [value(cutoff)])
    operands = tuple(pack(each) if isinstance(each, Complex) else each for each in values)
    text = f"{call},complex=True)" if is_complex else f"{call})"
    packed = [is_complex and kind == "same" for _, kind in results]
    types = [
        ((*shape, 2) if is_packed else shape, np.dtype("int32") if kind == "count" else part)
        for (shape, kind), is_packed in zip(results, packed, strict=True)
    ]
    nodes = (
        make_items(text, operands, types) if len(types) > 1 else [make(text, operands, *types[0])]
    )
    del values, operands  # or they would be kept on the device
    evaluate_fallible(*nodes)
    return [
        Array(unpack(node) if is_packed else node)
        for node, is_packed in zip(nodes, packed, strict=True)
    ]


def cholesky(x: Array, /, *, upper: bool = False) -> Array:
    x, *_ = _matrices(x, square=True)
    return _solver(f"cholesky({{0}},upper={bool(upper)}", [x], (x.shape, "same"))[0]


def det(x: Array, /) -> Array:
    x, batch, *_ = _matrices(x, square=True)
    return _solver("det({0}", [x], (batch, "same"))[0]


def slogdet(x: Array, /) -> SlogdetResult:
    x, batch, *_ = _matrices(x, square=True)
    return SlogdetResult(*_solver("slogdet({0}", [x], (batch, "same"), (batch, "real")))


def eigh(x: Array, /) -> EighResult:
    x, *_ = _matrices(x, square=True)
    return EighResult(*_solver("eigh({0}", [x], (x.shape[:-1], "real"), (x.shape, "same")))


def eigvalsh(x: Array, /) -> Array:
    x, *_ = _matrices(x, square=True)
    return _solver("eigvalsh({0}", [x], (x.shape[:-1], "real"))[0]


def inv(x: Array, /) -> Array:
    x, *_ = _matrices(x, square=True)
    return _solver("inv({0}", [x], (x.shape, "same"))[0]


def solve(x1: Array, x2: Array, /) -> Array:
    (a, batch, rows, _), b = _matrices(x1, square=True), as_array(x2)
    if not b.ndim or b.shape[-2 if b.ndim > 1 else 0] != rows:
        raise ValueError(f"solve: shapes {a.shape} and {b.shape} have different numbers of rows")
    shape = (*broadcast(batch, b.shape[:-2]), *b.shape[-2:])
    return _solver("solve({0},{1}", [a, b], (shape, "same"))[0]


def lstsq(x1: Array, x2: Array, /, rcond: float | None = None) -> tuple[Array, ...]:
    """The solution, residuals, rank and singular values, for one matrix, as NumPy gives them."""
    (a, batch, rows, columns), b = _matrices(x1), as_array(x2)
    if batch or b.ndim not in (1, 2) or len(b) != rows:
        raise LinAlgError(f"lstsq: shapes {a.shape} and {b.shape} make no system of equations")
    results = [((columns, *b.shape[1:]), "same"), (b.shape[1:], "real"), ((), "count")]
    call = "lstsq({0},{1}" + ("" if rcond is None else f",{float(rcond)}")
    x, residuals, rank, s = _solver(call, [a, b], *results, ((min(rows, columns),), "real"))
    has_residuals = rows > columns and int(rank) == columns
    return x, residuals.ravel()[: None if has_residuals else 0], rank, s


def qr(x: Array, /, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    if mode not in ("reduced", "complete"):
        raise ValueError(f"mode is 'reduced' or 'complete', not {mode!r}")
    x, batch, rows, columns = _matrices(x)
    inner = rows if mode == "complete" else min(rows, columns)
    q, r = (*batch, rows, inner), (*batch, inner, columns)
    return QRResult(*_solver(f"qr({{0}},'{mode}'", [x], (q, "same"), (r, "same")))


def svd(x: Array, /, full_matrices: bool = True) -> SVDResult:
    x, batch, rows, columns = _matrices(x)
    count = min(rows, columns)
    u = (*batch, rows, rows if full_matrices else count)
    vh = (*batch, columns if full_matrices else count, columns)
    results = (u, "same"), ((*batch, count), "real"), (vh, "same")
    return SVDResult(*_solver(f"svd({{0}},{bool(full_matrices)}", [x], *results))


def svdvals(x: Array, /) -> Array:
    x, batch, rows, columns = _matrices(x)
    return _solver("svdvals({0}", [x], ((*batch, min(rows, columns)), "real"))[0]


def _cutoff(x: Array, rtol: Any) -> Array:
    """For each matrix, the fraction of its largest singular value up to which others are zero."""
    default = max(x.shape[-2:]) * float(np.finfo(solver_dtype(x.dtype)).eps)
    return broadcast_to(as_array(default if rtol is None else rtol), x.shape[:-2])


def pinv(x: Array, /, *, rtol: Any = None) -> Array:
    x, batch, rows, columns = _matrices(x)
    result = (*batch, columns, rows), "same"
    return _solver("pinv({0},{1}", [x], result, cutoff=_cutoff(x, rtol))[0]


def matrix_rank(x: Array, /, *, rtol: Any = None) -> Array:
    x, *_ = _matrices(x)
    values = svdvals(x)
    return count_nonzero(values > values[..., :1] * _cutoff(x, rtol)[..., None], -1)


def matrix_power(x: Array, n: int, /) -> Array:
    x, _, rows, _ = _matrices(x, square=True)
    if (n := operator.index(n)) == 0:
        return broadcast_to(eye(rows, dtype=x.dtype), x.shape).copy()
    result = base = inv(x) if n < 0 else x.copy()
    for bit in f"{operator.abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def diagonal(x: Array, /, offset: int = 0) -> Array:
    x, batch, rows, columns = _matrices(x)
    offset = operator.index(offset)
    shape = (*batch, max(min(rows + min(offset, 0), columns - max(offset, 0)), 0))

    def read(matrices: Value) -> Value:
        return linear(f"diagonal({{0}},{offset},-2,-1)", matrices, shape, kind=Cheap)

    *outer, down, across = x._strides()
    return x._viewed(ReadOnly(shape, (*outer, down + across), read))


def trace(x: Array, /, offset: int = 0, *, dtype: Any = None) -> Array:
    return sum(diagonal(x, offset), -1, dtype)


def outer(x1: Array, x2: Array, /) -> Array:
    a, b = as_array(x1), as_array(x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ValueError(f"outer takes vectors, not shapes {a.shape} and {b.shape}")
    return _products.outer(a, b)


def cross(x1: Array, x2: Array, /, *, axis: int = -1) -> Array:
    a, b = moveaxis(x1, axis, 0), moveaxis(x2, axis, 0)
    if len(a) != 3 or len(b) != 3:
        raise ValueError(f"cross takes vectors of 3 elements, not {len(a)} and {len(b)}")
    return stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


def _magnitudes(x: Array) -> Array:
    return abs(x.astype(inexact(x.dtype), copy=False))


def vector_norm(x: Array, /, *, axis: Axes = None, keepdims: bool = False, ord: float = 2) -> Array:
    sizes = _magnitudes(as_array(x))
    if sizes.dtype == np.float16:  # whose powers overflow long before the norm does
        wide = vector_norm(sizes.astype(FLOAT32), axis=axis, keepdims=keepdims, ord=ord)
        return wide.astype(sizes.dtype)
    if ord in (math.inf, -math.inf):
        return (amax if ord > 0 else amin)(sizes, axis, keepdims=keepdims)
    if ord == 0:
        return count_nonzero(sizes, axis, keepdims=keepdims).astype(sizes.dtype)
    if ord == 1:
        return sum(sizes, axis, keepdims=keepdims)
    if ord == 2:
        return sqrt(sum(sizes * sizes, axis, keepdims=keepdims))
    return sum(sizes ** float(ord), axis, keepdims=keepdims) ** (1 / float(ord))


def matrix_norm(x: Array, /, *, keepdims: bool = False, ord: float | str = "fro") -> Array:
    x, *_ = _matrices(x)
    if ord == "fro":
        result = vector_norm(x, axis=(-2, -1))
    elif ord == "nuc":
        result = sum(svdvals(x), -1)
    elif isinstance(ord, str) or operator.abs(ord) not in (1, 2, math.inf):
        raise ValueError(f"a matrix has no norm of order {ord!r}")
    else:
        axis = -2 if ord in (1, -1) else -1
        lengths = svdvals(x) if ord in (2, -2) else sum(_magnitudes(x), axis)
        result = (amax if ord > 0 else amin)(lengths, -1)
    return result[..., None, None] if keepdims else result


def norm(x: Array, /, ord: Any = None, axis: Axes = None, keepdims: bool = False) -> Array:
    x = as_array(x)
    axes = as_axes(axis, x.ndim)
    if ord is None or len(axes) == 1:
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=2 if ord is None else ord)
    if len(axes) != 2:
        raise ValueError(f"a norm of order {ord!r} takes one or two axes, not {len(axes)}")
    return matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord).reshape(
        reduced(x.shape, axes, keepdims)
    )
