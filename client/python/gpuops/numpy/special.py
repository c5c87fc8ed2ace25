"""The functions of `scipy.special` that the daemon has. SciPy looks for them here."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ._array import Array, value
from ._dtypes import FLOAT32
from ._graph import make
from ._values import cast, real_only

__all__ = ["erf", "erfc", "expit", "ndtr"]


def _function(name: str, text: str) -> Callable[[Array], Array]:
    def function(x: Array, /) -> Array:
        source = real_only(value(x), name)
        dtype = np.promote_types(source.dtype, FLOAT32)
        return Array(make(text, (real_only(cast(source, dtype), name),), source.shape, dtype))

    function.__name__ = function.__qualname__ = name
    return function


erf = _function("erf", "erf({0})")
erfc = _function("erfc", "erfc({0})")
expit = _function("expit", "sigmoid({0})")
ndtr = _function("ndtr", f"erfc({{0}}*{-math.sqrt(0.5)})/2")
