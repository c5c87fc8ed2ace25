"""Elementwise functions of complex values, as expressions over their parts.

In the formulas the first operand is x + yi and the second u + vi. Infinities, NaNs and signed
zeros give what the array API standard lists, which is what C99 does.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ._dtypes import BOOL, DType
from ._graph import make, make_items
from ._nodes import Node
from ._shapes import broadcast
from ._values import Complex, Value, parts

Function = Callable[..., Value]


def _text(formula: str, count: int) -> str:
    names = "".join(f"{name}={{{i}}}\n" for i, name in enumerate("xyuv"[: 2 * count]))
    return names + "\n".join(line.strip() for line in formula.strip().splitlines())


def _complex(formula: str) -> Callable[..., Complex]:
    texts = {count: _text(formula, count) for count in (1, 2)}

    def function(*values: Complex) -> Complex:
        result = broadcast(*(value.shape for value in values)), values[0].real.dtype
        operands = tuple(node for value in values for node in parts(value))
        return Complex(*make_items(texts[len(values)], operands, [result, result]))

    return function


def _real(formula: str, dtype: DType | None = None) -> Callable[..., Node]:
    def function(*values: Complex) -> Node:
        shape = broadcast(*(value.shape for value in values))
        operands = tuple(node for value in values for node in parts(value))
        return make(_text(formula, len(values)), operands, shape, dtype or values[0].real.dtype)

    return function


def _rotated(formula: str, rotate_back: bool = True) -> str:
    """From a formula for f(z), one for f(iz) / i, or without `rotate_back` for f(iz)."""
    before, _, last = formula.strip().rpartition("\n")
    return f"x, y = -y, x\n{before}\nre, im = {last}\n{'im, -re' if rotate_back else 're, im'}"


def _root(x: str, y: str, real: str, imag: str) -> str:
    """Statements that give the square root of x + yi."""
    return f"""
        big = where(isinf({y}), inf, sqrt(abs({x}) / 2 + hypot(({x}) / 2, ({y}) / 2)))
        small = where(isinf({y}) | (big == 0), big, abs({y}) / (2 * big))
        {real} = where({x} < 0, small, big)
        {imag} = copysign(where({x} < 0, big, small), {y})"""


# Past this modulus, z ** 2 + 1 rounds to z ** 2.
_FAR = "hypot(x, y) > 1e9"
_LOG_OF_TWICE = f"(log(hypot(x / 2, y / 2)) + {math.log(4)})"

_EXP_IMAG = (
    "where(y == 0, y, where(no_angle & (x < 0), copysign(abs(0 * exp(x)), y), exp(x) * sin(y)))"
)
_NO_ANGLE = "no_angle = isinf(x) & ~isfinite(y)"
_LOG = f"""
    m = maximum(abs(x), abs(y))
    n = minimum(abs(x), abs(y))
    h = hypot(x, y)
    re = where(h > 1e30, {_LOG_OF_TWICE} - {math.log(2)}, log(h))
    re = where((h > 0.7) & (h < 1.4), log1p((m - 1) * (m + 1) + n * n) / 2, re)"""
_SINH = """
    re = where(~isfinite(y) & ((x == 0) | isinf(x)), x, sinh(x) * cos(y))
    re, where(y == 0, y, cosh(x) * sin(y))"""
_COSH = """
    im = where((y == 0) | ((x == 0) & ~isfinite(y)), 0, sinh(x) * sin(y))
    im = where(im == 0, where(signbit(x) ^ (signbit(sin(y)) & isfinite(y)), -abs(im), abs(im)), im)
    where(isinf(x) & ~isfinite(y), inf, cosh(x) * cos(y)), im"""
# Kahan's, from "Branch Cuts for Complex Elementary Functions", as are the inverse functions.
_TANH = """
    s = sinh(x)
    b = 1 + tan(y) ** 2
    d = 1 + b * s * s
    far = (abs(x) > 20) & (isfinite(y) | isinf(x))
    re = where(far, sign(x), where(x == 0, x, b * cosh(x) * s / d))
    im = where(isfinite(y), 4 * sin(y) * cos(y), sign(where(isnan(y), 1, y))) * exp(-2 * abs(x))
    re, where(y == 0, y, where(far, im, tan(y) / d))"""
_ROOTS = _root("1 - x", "-y", "a", "b") + _root("1 + x", "y", "c", "d")
_ASIN_IMAG = f"copysign(where({_FAR}, {_LOG_OF_TWICE}, arcsinh(a * d - b * c)), y)"
_ASIN = f"""{_ROOTS}
    re = where({_FAR}, arctan2(x, abs(y)), arctan2(x, a * c - b * d))
    where(x == 0, x, re), {_ASIN_IMAG}"""
_ACOS = f"""{_ROOTS}
    re = where(x == 0, pi / 2, where({_FAR}, arctan2(abs(y), x), 2 * arctan2(a, c)))
    im = -{_ASIN_IMAG}"""
_ATANH = f"""
    h = hypot(x, y)
    d = hypot(1 - abs(x), y)
    re = where(d < 1e-9, (log(hypot(1 + abs(x), y)) - log(d)) / 2, log1p(4 * abs(x) / d / d) / 4)
    re = where(isinf(h) | (x == 0), 0, where({_FAR}, abs(x) / h / h, re))
    im = arctan2(2 * y, (1 - x) * (1 + x) - y * y) / 2
    im = where(({_FAR}) & ~isnan(y), pi / 2 - where(isinf(h), 0, abs(y) / h / h), im)
    copysign(re, x), copysign(im, y)"""
# Smith's, which does not overflow on the way.
_DIVIDE = """
    wide = abs(u) >= abs(v)
    r = where(wide, v / u, u / v)
    d = where(wide, u + v * r, v + u * r)
    zero = (u == 0) & (v == 0)
    re = where(zero, x / abs(u), where(wide, x + y * r, x * r + y) / d)
    re, where(zero, y / abs(u), where(wide, y - x * r, y * r - x) / d)"""

multiply = _complex("x * u - y * v, x * v + y * u")

# By the names of NumPy's ufuncs.
FUNCTIONS: dict[str, Function] = {
    "add": _complex("x + u, y + v"),
    "subtract": _complex("x - u, y - v"),
    "multiply": multiply,
    "divide": _complex(_DIVIDE),
    "reciprocal": _complex("u, v = x, y\nx, y = 1, 0" + _DIVIDE),
    "power": _complex(f"""{_LOG}
        im = arctan2(y, x)
        m = exp(u * re - v * im)
        n = u * im + v * re
        one = (u == 0) & (v == 0)
        zero = (h == 0) & (u > 0)
        where(one, 1, where(zero, 0, m * cos(n))), where(one | zero, 0, m * sin(n))"""),
    "negative": _complex("-x, -y"),
    "positive": lambda z: z,
    "square": lambda z: multiply(z, z),
    "rint": _complex("rint(x), rint(y)"),
    "absolute": _real("hypot(x, y)"),
    "sign": _complex("h = hypot(x, y)\nwhere(h == 0, 0, x / h), where(h == 0, 0, y / h)"),
    "equal": _real("(x == u) & (y == v)", BOOL),
    "not_equal": _real("(x != u) | (y != v)", BOOL),
    "isnan": _real("isnan(x) | isnan(y)", BOOL),
    "isinf": _real("isinf(x) | isinf(y)", BOOL),
    "isfinite": _real("isfinite(x) & isfinite(y)", BOOL),
    "sqrt": _complex(_root("x", "y", "re", "im") + "\nre, im"),
    "exp": _complex(f"{_NO_ANGLE}\nwhere(no_angle, exp(x), exp(x) * cos(y)), {_EXP_IMAG}"),
    "expm1": _complex(f"""{_NO_ANGLE}
        re = where(no_angle | (x == -inf), expm1(x), expm1(x) * cos(y) - 2 * sin(y / 2) ** 2)
        re, {_EXP_IMAG}"""),
    "log": _complex(f"{_LOG}\nre, arctan2(y, x)"),
    "log2": _complex(f"{_LOG}\nre / {math.log(2)}, arctan2(y, x) / {math.log(2)}"),
    "log10": _complex(f"{_LOG}\nre / {math.log(10)}, arctan2(y, x) / {math.log(10)}"),
    "log1p": _complex("""
        re = where(hypot(x, y) < 0.5, log1p(x * (2 + x) + y * y) / 2, log(hypot(1 + x, y)))
        re, arctan2(y, 1 + x)"""),
    "sinh": _complex(_SINH),
    "cosh": _complex(_COSH),
    "tanh": _complex(_TANH),
    "sin": _complex(_rotated(_SINH)),
    "cos": _complex(_rotated(_COSH, rotate_back=False)),
    "tan": _complex(_rotated(_TANH)),
    "arcsin": _complex(_ASIN),
    "arccos": _complex(f"{_ACOS}\nre, im"),
    "arctan": _complex(_rotated(_ATANH)),
    "arcsinh": _complex(_rotated(_ASIN)),
    "arccosh": _complex(f"{_ACOS}\nabs(im), copysign(re, y)"),
    "arctanh": _complex(_ATANH),
}


def integer_power(base: Complex, exponent: int) -> Complex:
    """By squaring, so that 1j ** 2 is exactly -1. The exponent is positive."""
    if exponent == 1:
        return base
    half = integer_power(multiply(base, base), exponent // 2)
    return multiply(half, base) if exponent % 2 else half
