"""NumPy's functions of series of real numbers: covariance, interpolation and convolution."""

from __future__ import annotations

import operator

from ._array import Array, as_array, value
from ._dtypes import FLOAT64
from ._graph import make
from ._manipulation import concat
from ._nodes import Node
from ._values import promoted, real_only


def _variables(name: str, x: Array, y: Array | None, rowvar: bool) -> Node:
    """A matrix with a row for each variable."""
    matrices = [as_array(each) for each in (x, y) if each is not None]
    if any(each.ndim > 2 for each in matrices):
        raise ValueError(f"{name} takes vectors and matrices, not {[m.shape for m in matrices]}")
    rows = [m.reshape(1, m.size) if m.ndim < 2 else m if rowvar else m.T for m in matrices]
    return real_only(value(concat(rows)), name)


def _between_rows(text: str, rows: Node) -> Array:
    count = rows.shape[0]
    return Array(make(text, (rows,), () if count == 1 else (count, count), FLOAT64))


def cov(
    m: Array,
    y: Array | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> Array:
    correction = int(not bias) if ddof is None else operator.index(ddof)
    return _between_rows(f"cov({{0}},ddof={correction})", _variables("cov", m, y, rowvar))


def corrcoef(x: Array, y: Array | None = None, rowvar: bool = True) -> Array:
    return _between_rows("corrcoef({0})", _variables("corrcoef", x, y, rowvar))


def _vectors(name: str, first: Array, second: Array) -> tuple[Node, Node]:
    a, b = (real_only(each, name) for each in promoted(value(first), value(second)))
    if any(len(each.shape) != 1 or not each.shape[0] for each in (a, b)):
        raise ValueError(f"{name} takes vectors with some elements, not {a.shape} and {b.shape}")
    return a, b


def interp(
    x: Array, xp: Array, fp: Array, left: float | None = None, right: float | None = None
) -> Array:
    places = real_only(value(x), "interp")
    knots, heights = _vectors("interp", as_array(xp).astype(FLOAT64), fp)
    if knots.shape != heights.shape:
        raise ValueError(f"interp: xp has shape {knots.shape}, and fp {heights.shape}")
    ends = "None" if left is None else "{3}", "None" if right is None else "{4}"
    low, high = (0.0 if end is None else float(end) for end in (left, right))
    text = f"interp({{0}},{{1}},{{2}},{','.join(ends)})"
    return Array(make(text, (places, knots, heights, low, high), places.shape, FLOAT64))


def _slide(name: str, first: Array, second: Array, mode: str) -> Array:
    a, b = _vectors(name, first, second)
    short, long = sorted((a.shape[0], b.shape[0]))
    lengths = {"full": long + short - 1, "same": long, "valid": long - short + 1}
    if mode not in lengths:
        raise ValueError(f"mode must be 'full', 'same' or 'valid', not {mode!r}")
    return Array(make(f"{name}({{0}},{{1}},'{mode}')", (a, b), (lengths[mode],), a.dtype))


def convolve(a: Array, v: Array, mode: str = "full") -> Array:
    return _slide("convolve", a, v, mode)


def correlate(a: Array, v: Array, mode: str = "valid") -> Array:
    return _slide("correlate", a, v, mode)
