"""Random arrays, with the common part of the interface of `numpy.random`.

A generator is a seed and a count of the elements drawn, so a draw is as lazy as any operation.
"""

from __future__ import annotations

import math
import operator
import os
import threading
from typing import Any

import numpy as np

from ._array import Array, as_array
from ._creation import arange, asarray
from ._dtypes import FLOAT64, INT64, NAMES, DType, as_dtype
from ._elementwise import add, log1p, multiply
from ._graph import make
from ._manipulation import take
from ._shapes import Shape, as_axis, as_shape, broadcast
from ._values import check_broadcast

__all__ = [
    "Generator", "choice", "default_rng", "exponential", "normal", "permutation", "rand", "randint",
    "randn", "random", "seed", "shuffle", "standard_normal", "uniform",
]  # fmt: skip


def _shape(size: Any, *parameters: Any) -> Shape:
    shape = broadcast(
        *(each.shape if isinstance(each, Array) else np.shape(each) for each in parameters)
    )
    if size is None:
        return shape
    check_broadcast(shape, as_shape(size))
    return as_shape(size)


class Generator:
    """The same seed and calls give the same arrays, on any backend. They are not NumPy's."""

    def __init__(self, seed: int | None = None) -> None:
        self._restart(seed)

    def _restart(self, seed: int | None) -> None:
        self._is_seeded = seed is not None
        self._seed = int.from_bytes(os.urandom(8)) if seed is None else operator.index(seed)
        if not 0 <= self._seed < 1 << 64:
            raise ValueError(f"a seed is from 0 to 2**64 - 1, not {seed}")
        self._drawn = 0

    def _draw(self, name: str, arguments: str, shape: Shape, dtype: DType) -> Array:
        with _drawing:
            offset = self._drawn
            self._drawn += math.prod(shape)
        text = f"{name}({{0}},{arguments},offset={{1}})"
        return Array(make(text, (self._seed, offset), shape, dtype))

    def _floats(self, name: str, size: Any, dtype: Any) -> Array:
        shape, wanted = _shape(size), as_dtype(dtype)
        if wanted.kind != "f":
            raise TypeError(f"{name} gives real floats, not {wanted}")
        return self._draw(name, f"{shape},{NAMES[wanted]}", shape, wanted)

    def random(self, size: Any = None, dtype: Any = FLOAT64) -> Array:
        return self._floats("uniform", size, dtype)

    def standard_normal(self, size: Any = None, dtype: Any = FLOAT64) -> Array:
        return self._floats("normal", size, dtype)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Array:
        return add(self.random(_shape(size, low, high)) * (asarray(high, dtype=FLOAT64) - low), low)

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Array:
        return add(self.standard_normal(_shape(size, loc, scale)) * _scale(scale), loc)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Array:
        return multiply(-log1p(-self.random(_shape(size, scale))), _scale(scale))

    def integers(
        self,
        low: int,
        high: int | None = None,
        size: Any = None,
        dtype: Any = INT64,
        endpoint: bool = False,
    ) -> Array:
        low, high = map(operator.index, (0, low) if high is None else (low, high))
        high += bool(endpoint)
        shape, wanted = _shape(size), as_dtype(dtype)
        if not np.iinfo(wanted).min <= low < high <= np.iinfo(wanted).max + 1:
            raise ValueError(f"{wanted} has no integers from {low} up to {high}")
        return self._draw("integers", f"{low},{high},{shape},{NAMES[wanted]}", shape, wanted)

    def permutation(self, x: Any, axis: int = 0) -> Array:
        if not isinstance(x, (int, np.integer)):
            x = as_array(x)
            return take(x, self.permutation(x.shape[as_axis(axis, x.ndim)]), axis)
        shape = as_shape(x)
        return self._draw("permutation", str(shape[0]), shape, INT64)

    def shuffle(self, x: Array, axis: int = 0) -> None:
        x[...] = self.permutation(x, axis)

    def choice(self, a: Any, size: Any = None, replace: bool = True) -> Array:
        """Picks among the rows of `a`, or the integers below it, with equal chances."""
        rows = arange(int(a)) if isinstance(a, (int, np.integer)) else as_array(a)
        shape = _shape(size)
        if replace:
            return rows[self.integers(len(rows), size=shape)]
        if math.prod(shape) > len(rows):
            raise ValueError(f"{len(rows)} rows are too few for {shape} without replacement")
        return rows[self.permutation(len(rows))[: math.prod(shape)].reshape(shape)]


def _scale(scale: Any) -> Any:
    if not isinstance(scale, Array) and np.any(np.less(scale, 0)):
        raise ValueError(f"a scale must not be negative, and is {scale}")
    return scale


def default_rng(seed: int | Generator | None = None) -> Generator:
    return seed if isinstance(seed, Generator) else Generator(seed)


_drawing = threading.RLock()
_shared = Generator()


def _renew_in_child() -> None:
    """Forked workers would otherwise all draw the same numbers."""
    global _drawing
    _drawing = threading.RLock()
    if not _shared._is_seeded:
        _shared._restart(None)


os.register_at_fork(after_in_child=_renew_in_child)

random, standard_normal = _shared.random, _shared.standard_normal
uniform, normal, exponential = _shared.uniform, _shared.normal, _shared.exponential
permutation, shuffle, choice = _shared.permutation, _shared.shuffle, _shared.choice
randint = _shared.integers


def seed(seed: int | None = None) -> None:
    """Restarts the generator that this module's functions share."""
    _shared._restart(seed)


def rand(*shape: int) -> Array:
    return random(shape)


def randn(*shape: int) -> Array:
    return standard_normal(shape)
